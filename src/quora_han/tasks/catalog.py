"""Which task the labels pose."""

from collections import Counter
from difflib import get_close_matches

from quora_han.core.errors import InputError, brief_list, brief_repr
from quora_han.core.settings import RunSettings, column_names
from quora_han.tasks.binary import Binary
from quora_han.tasks.labels import NO_WORDS, YES_WORDS, counted_classes, in_natural_order, label_key
from quora_han.tasks.multiclass import Multiclass
from quora_han.tasks.multilabel import Multilabel, listed_labels
from quora_han.tasks.task import RowLocator, Task

TASKS: dict[str, tuple[type[Task], str]] = {  # Each with its usual metric.
    "binary": (Binary, "f1"),
    "multiclass": (Multiclass, "accuracy"),
    "multilabel": (Multilabel, "macro_f1"),
}
MOST_CLASSES = 1000
STRAY_SHARE, LOOK_ALIKE_SHARE = 0.001, 0.05


def named_task(name: str, classes: tuple[str, ...], settings: RunSettings) -> Task:
    if len(classes) > MOST_CLASSES:
        raise InputError(
            f"The labels have {len(classes):,} classes, past the limit of {MOST_CLASSES:,}. "
            "Check the setting label_column, or merge the rare classes."
        )
    kind, usual = TASKS[name]
    metric = usual if settings.metric == "auto" else settings.metric
    return kind(classes, metric, settings.threshold)


def task_of_labels(columns: list[list[str]], place: RowLocator, settings: RunSettings) -> Task:
    name = settings.task
    if len(columns) > 1:
        if name == "binary":
            raise InputError("task=binary takes one label_column. Name one, or leave task out.")
        name = "multilabel" if name == "auto" else name
        return named_task(name, column_names(settings.label_column), settings)
    counts = counted_classes(columns[0])
    if name == "auto":
        name = kind_of_labels(counts, columns[0], place, settings)
    if name == "binary":
        return named_task(name, two_classes(counts, settings.positive_label), settings)
    if name == "multilabel":
        counts = counted_classes([label for cell in columns[0] for label in listed_labels(cell)])
    if len(counts) < 2:
        raise InputError(f"{place(0)}: one class only. Add rows, or check label_column.")
    return named_task(name, in_natural_order(list(counts)), settings)


def kind_of_labels(
    counts: Counter[str], spellings: list[str], place: RowLocator, settings: RunSettings
) -> str:
    if len(counts) <= 2 or settings.positive_label != RunSettings.positive_label:
        return "binary"
    if any("|" in name and set(listed_labels(name)) & counts.keys() for name in counts):
        return "multilabel"
    if typos := likely_typos(counts, settings.folds):
        row = next(row for row, spelling in enumerate(spellings) if spelling.strip() in typos)
        main = " and ".join(brief_repr(name) for name in counts if name not in typos)
        raise InputError(
            f"{place(row)}: a third label, {brief_repr(spellings[row])}, beside {main}. Correct "
            "it, or remove the row. If it is a class of its own, pass --set task=multiclass."
        )
    if len(counts) > max(20, len(spellings) / 2):
        raise InputError(
            f"{place(0)}: most labels differ ({brief_list(list(map(brief_repr, counts)), 3)}), so "
            "they hardly look like classes. Check label_column, or pass --set task=multiclass."
        )
    return "multiclass"


def likely_typos(counts: Counter[str], folds: int) -> list[str]:
    """All labels but two, if each is rare and either looks like one of those or spoils a 0/1."""
    ranked = [name for name, _ in counts.most_common()]
    pair = [[name for name in ranked if label_key(name) in side] for side in (NO_WORDS, YES_WORDS)]
    main = [side[0] for side in pair] if all(pair) else ranked[:2]
    keys, few = {label_key(name): name for name in main}, max(folds, STRAY_SHARE * counts.total())
    # Where the two resemble each other, as class_a and class_b do, a third is no surprise.
    share = 0 if get_close_matches(main[0], main[1:], 1, 0.7) else LOOK_ALIKE_SHARE

    def is_typo(name: str) -> bool:
        if counts[name] < few and all(pair):
            return True
        key = label_key(name)
        near = get_close_matches(key, keys, 1, 0.7) or [k for k in keys if sorted(k) == sorted(key)]
        return bool(near) and counts[name] < max(few, share * counts[keys[near[0]]])

    others = [name for name in ranked if name not in main]
    is_minority = 2 * sum(counts[name] for name in others) < counts.total()
    return others if is_minority and all(map(is_typo, others)) else []


def two_classes(counts: Counter[str], positive_label: str) -> tuple[str, str]:
    """The negative and the positive: the one that is asked for or says so, or else the rarer."""
    ranked = sorted(counts, key=lambda name: (-counts[name], name))
    positives = [name for name in ranked if label_key(name) == label_key(positive_label)]
    if positive_label == RunSettings.positive_label and len(ranked) > 1:
        positives += [name for name in ranked if label_key(name) in YES_WORDS]
        positives += [name for name in ranked[1::-1] if label_key(name) not in NO_WORDS]
    positive = next(iter(positives), positive_label)
    others = [name for name in ranked if name != positive]
    negatives = [name for name in others if label_key(name) == "0"] + others
    return next(iter(negatives), "0"), positive
