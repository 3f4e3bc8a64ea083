"""The tasks by name, and which of them a table's labels pose."""

from collections import Counter
from difflib import get_close_matches

from quora_han.core.errors import InputError, brief_list, brief_repr
from quora_han.core.settings import RunSettings, add_choice
from quora_han.tasks.binary import Binary
from quora_han.tasks.labels import NO_WORDS, YES_WORDS, count_classes, label_key
from quora_han.tasks.multiclass import Multiclass
from quora_han.tasks.multilabel import Multilabel
from quora_han.tasks.task import LabelColumns, RowLocator, Task

TASKS: dict[str, type[Task]] = {kind.name: kind for kind in (Binary, Multiclass, Multilabel)}

MAX_CLASSES = 1000
# Up to this many classes are believed, however few rows each has.
PLAUSIBLE_CLASSES = 20
# Beside a no and a yes, a third label with less than this share of all rows is taken for a typo.
STRAY_SHARE = 0.001
# So is a look-alike of a class, with less than this share of that class's rows.
LOOK_ALIKE_SHARE = 0.05
# Two names look alike from this ratio of difflib's on.
LOOK_ALIKE_RATIO = 0.7


def add_task(kind: type[Task]) -> None:
    """Let the settings `task` and `metric` choose a task that is defined outside this package."""
    TASKS[kind.name] = kind
    add_choice("task", kind.name)
    for metric in kind.metrics:
        add_choice("metric", metric)


def named_task(name: str, classes: tuple[str, ...], settings: RunSettings) -> Task:
    """The task called `name`, with these classes and the settings' metric and threshold rule."""
    if len(classes) > MAX_CLASSES:
        raise InputError(
            f"The labels have {len(classes):,} classes, past the limit of {MAX_CLASSES:,}. "
            "Check the setting label_column, or merge the rare classes."
        )
    kind = TASKS[name]
    metric = kind.default_metric if settings.metric == "auto" else settings.metric
    if metric not in kind.metrics:
        raise InputError(
            f"metric={metric} cannot score a {name} task. Choose from {', '.join(kind.metrics)}."
        )
    return kind(classes, metric, settings.threshold)


def task_of_labels(
    columns: LabelColumns, locate: RowLocator, settings: RunSettings, implied: str = ""
) -> Task:
    """The task for a training table: the one that the settings name, or else its labels' own.

    `implied` is the task's name, if the form in which the labels were stored has told it.
    """
    name = settings.task
    if name == "auto":
        name = implied or infer_task_name(columns, locate, settings)
    return named_task(name, TASKS[name].classes_in(columns, locate, settings), settings)


def infer_task_name(columns: LabelColumns, locate: RowLocator, settings: RunSettings) -> str:
    """Tell the task from the labels. Those that only seem to be many classes are refused."""
    if len(columns) > 1:
        return Multilabel.name
    spellings = columns[0]
    counts = count_classes(spellings)
    if len(counts) <= 2 or settings.positive_label != RunSettings.positive_label:
        return Binary.name

    if typos := likely_typos(counts, settings.folds):
        row = next(row for row, spelling in enumerate(spellings) if spelling.strip() in typos)
        main = " and ".join(brief_repr(name) for name in counts if name not in typos)
        raise InputError(
            f"{locate(row)}: a third label, {brief_repr(spellings[row])}, beside {main}. Correct "
            "it, or remove the row. If it is a class of its own, pass --set task=multiclass. If "
            "it means that the row has no label, name it in the setting missing_labels."
        )
    if len(counts) > max(PLAUSIBLE_CLASSES, counts.total() / 2):
        examples = brief_list(list(map(brief_repr, counts)), 3)
        raise InputError(
            f"{locate(0)}: most labels differ ({examples}), so they hardly look like classes. "
            "Check label_column, or pass --set task=multiclass."
        )
    return Multiclass.name


def likely_typos(counts: Counter[str], folds: int) -> list[str]:
    """All labels but the two main ones, if each of them seems to be a slip; or else none."""
    commonest_first = [name for name, _ in counts.most_common()]
    noes = [name for name in commonest_first if label_key(name) in NO_WORDS]
    yeses = [name for name in commonest_first if label_key(name) in YES_WORDS]
    is_yes_or_no = bool(noes and yeses)
    main = [noes[0], yeses[0]] if is_yes_or_no else commonest_first[:2]
    main_by_key = {label_key(name): name for name in main}

    few_rows = max(folds, STRAY_SHARE * counts.total())
    # Where the two resemble each other, as class_a and class_b do, a third is no surprise.
    are_alike = get_close_matches(main[0], [main[1]], cutoff=LOOK_ALIKE_RATIO)
    look_alike_share = 0 if are_alike else LOOK_ALIKE_SHARE

    def is_typo(name: str) -> bool:
        if is_yes_or_no and counts[name] < few_rows:
            return True
        key = label_key(name)
        similar = get_close_matches(key, main_by_key, cutoff=LOOK_ALIKE_RATIO)
        similar += [other for other in main_by_key if sorted(other) == sorted(key)]
        if not similar:
            return False
        return counts[name] < max(few_rows, look_alike_share * counts[main_by_key[similar[0]]])

    others = [name for name in commonest_first if name not in main]
    are_minority = 2 * sum(counts[name] for name in others) < counts.total()
    return others if are_minority and all(map(is_typo, others)) else []
