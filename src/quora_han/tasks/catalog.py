"""The tasks by name, and which of them a table's labels pose."""

from collections import Counter
from difflib import get_close_matches
from itertools import chain

from quora_han.core.errors import InputError, brief_list, brief_repr
from quora_han.core.files import Json
from quora_han.core.settings import RunSettings, add_choice
from quora_han.tasks.binary import Binary
from quora_han.tasks.label_cells import could_be_numbered_labels
from quora_han.tasks.labels import NO_WORDS, YES_WORDS, count_classes, label_key
from quora_han.tasks.multiclass import Multiclass
from quora_han.tasks.multilabel import Multilabel
from quora_han.tasks.numbers import are_shares_of_one, are_soft_labels, holds_fractions
from quora_han.tasks.regression import Regression
from quora_han.tasks.task import LabelColumns, RowLocator, Task

TASKS: dict[str, type[Task]] = {
    kind.name: kind for kind in (Binary, Multiclass, Multilabel, Regression)
}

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


def named_task(
    name: str, classes: tuple[str, ...], settings: RunSettings, stored: Json | None = None
) -> Task:
    """The task called `name`, with these classes and the settings' metric and threshold rule.

    `stored` is what `Task.stored` gave, for a task that is opened again.
    """
    check_class_count(classes)
    kind = TASKS[name]
    metric = kind.default_metric if settings.metric == "auto" else settings.metric
    if metric not in kind.metrics:
        raise InputError(
            f"metric={metric} cannot score a {name} task. Choose from {', '.join(kind.metrics)}."
        )
    return kind(classes, metric, settings.threshold, **(stored or {}))


def check_class_count(classes: tuple[str, ...]) -> None:
    """Refuse more classes than the limit."""
    if len(classes) > MAX_CLASSES:
        raise InputError(
            f"The labels have {len(classes):,} classes, past the limit of {MAX_CLASSES:,}. "
            "Check the setting label_column, or merge the rare classes. If they are amounts, pass "
            "--metric rmse."
        )


def task_of_labels(
    columns: LabelColumns, locate: RowLocator, settings: RunSettings, name: str = ""
) -> Task:
    """The task for a training table: the one called `name`, or else its labels' own."""
    name = name or infer_task_name(columns, locate, settings)
    return named_task(name, TASKS[name].classes_in(columns, locate, settings), settings)


def asked_task_name(settings: RunSettings) -> str:
    """The task that the settings name, or that their metric implies; or else ""."""
    if settings.task != "auto":
        return settings.task
    return Regression.name if settings.metric in Regression.metrics else ""


def task_of_fractions(columns: LabelColumns, settings: RunSettings) -> str:
    """The task that numbers with fractions pose, or "" if the labels are not such numbers.

    They are amounts, or under a metric for classes soft labels. One or two among zeros and ones
    are more likely slips, and `1,2` may be two labels.
    """
    is_about_classes = settings.positive_label != RunSettings.positive_label
    if is_about_classes or settings.label_separator not in ("auto", "none"):
        return ""
    if not holds_fractions(chain(*columns)):
        return ""
    may_be_lists = len(columns) == 1 and settings.label_separator == "auto"
    if may_be_lists and could_be_numbered_labels(set(columns[0])):
        return ""
    if settings.metric != "auto":
        if are_shares_of_one(columns):
            return Multiclass.name
        soft = Binary.name if len(columns) == 1 else Multilabel.name
        return soft if are_soft_labels(chain(*columns)) else ""
    keys = Counter(label_key(cell) for cell in chain(*columns) if cell.strip())
    others = keys.total() - keys["0"] - keys["1"]
    few_rows = max(min(settings.folds, LOOK_ALIKE_SHARE * keys.total()), STRAY_SHARE * keys.total())
    return "" if others < few_rows else Regression.name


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
            "Check label_column, or pass --set task=multiclass. If they are amounts, pass "
            "--metric rmse."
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
