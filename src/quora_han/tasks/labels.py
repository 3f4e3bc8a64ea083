"""Labels as people spell them: reading a table's, and answering in a sample submission's."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from unicodedata import normalize

import numpy as np

from quora_han.core.errors import InputError, brief_list, brief_repr
from quora_han.core.logs import log
from quora_han.tasks.task import LabelColumns, RowLocator, Task

JOINER = "|"  # It joins a row's labels, inside the program and in what `predict` writes.
# These two sets hold keys, as `label_key` gives them.
YES_WORDS = frozenset({"1", "yes", "y", "positive", "pos"})
NO_WORDS = frozenset({"0", "no", "n", "negative", "neg"})

# A whole number as spreadsheets write it: 1, +1, 1.0, 1,00 or 1.0e+00.
WHOLE_NUMBER = re.compile(r"([-+]?[0-9]{1,18})(?:[.,]0*)?(?:e\+?0+)?")
SCIENTIFIC_ZERO = re.compile(r"0(\.0*)?e[-+]?\d+")  # Databases write 0E-8.
FRACTION = re.compile(r"0?\.\d*[1-9]\d*|[1-9](\.\d*)?[eE]-0*[1-9]\d*")  # 0.5, .5 or 5e-01.

# A sample that shows one word of a pair, in one of these cases, is answered with that pair.
OPPOSITES = (("0", "1"), ("false", "true"), ("no", "yes"), ("n", "y"), ("negative", "positive"))
LETTER_CASES = (str, str.lower, str.upper, str.title)


def label_key(spelling: str) -> str:
    """One key for all spellings of a label: 1, 1.0, 1,00 and TRUE are the same."""
    key = normalize("NFKC", spelling).strip().casefold()
    if number := WHOLE_NUMBER.fullmatch(key):
        return str(int(number[1]))
    if SCIENTIFIC_ZERO.fullmatch(key):
        return "0"
    return {"true": "1", "false": "0"}.get(key, key)


def count_classes(spellings: Sequence[str]) -> Counter[str]:
    """Each class's number of rows, under its commonest spelling. Empty labels are left out."""
    names: dict[str, str] = {}
    counts: Counter[str] = Counter()
    for spelling, rows in Counter(spellings).most_common():
        if key := label_key(spelling):
            name = names.setdefault(key, spelling.strip())
            counts[name] += rows
    return counts


def log_merged_spellings(spellings: Iterable[str]) -> None:
    """Say which spellings count as one class, since `m` and `M` may have been meant as two."""
    by_key = defaultdict(list)
    for spelling in dict.fromkeys(map(str.strip, spellings)):
        by_key[label_key(spelling)].append(brief_repr(spelling))
    if merged := [" = ".join(names) for names in by_key.values() if len(names) > 1]:
        log.info("spellings that were merged into one class: %s", brief_list(merged))


def sorted_classes(spellings: Sequence[str], locate: RowLocator) -> tuple[str, ...]:
    """The classes that occur, in numeric order if all are numbers. There must be two or more."""
    names = count_classes(spellings)
    if len(names) < 2:
        raise InputError(f"{locate(0)}: one class only. Add rows, or check label_column.")
    try:
        return tuple(sorted(names, key=float))
    except ValueError:
        return tuple(sorted(names))


def split_labels(cell: str, separator: str = JOINER) -> list[str]:
    """The labels of a cell such as `anger|fear`."""
    return [name.strip() for name in cell.split(separator) if name.strip()]


def class_numbers(spellings: list[str], classes: Sequence[str], locate: RowLocator) -> list[int]:
    """Each label's place in `classes`."""
    number_of_key = {label_key(name): number for number, name in enumerate(classes)}
    number_of_spelling = {}
    for spelling in dict.fromkeys(spellings):
        key = label_key(spelling)
        if key not in number_of_key:
            raise InputError(
                f"{locate(spellings.index(spelling))}: {brief_repr(spelling)} is not a class of "
                f"the training table ({brief_list(classes, 5)}). Correct it, or name it in the "
                "setting missing_labels if it means that the row has no label."
            )
        number_of_spelling[spelling] = number_of_key[key]
    return [number_of_spelling[spelling] for spelling in spellings]


def indicator_targets(
    columns: LabelColumns, names: Sequence[str], locate: RowLocator
) -> np.ndarray:
    """Targets, (rows, labels), from a column of yes and no for each label.

    An empty cell is a no only in a column that spells no in no other way.
    """
    if len(columns) != len(names):
        raise InputError(f"label_column has {len(columns)} names, for {len(names)} labels.")
    targets = np.empty((len(columns[0]), len(names)), np.int8)
    for output, (name, column) in enumerate(zip(names, columns, strict=True)):
        keys = {spelling: label_key(spelling) for spelling in dict.fromkeys(column)}
        allowed = YES_WORDS | (NO_WORDS if NO_WORDS.intersection(keys.values()) else {""})
        for spelling, key in keys.items():
            if key not in allowed:
                raise InputError(
                    f"{locate(column.index(spelling))}: the label {name!r} is "
                    f"{brief_repr(spelling)}, not 0 or 1. Correct it, or leave that column out of "
                    "the setting label_column. If the columns hold amounts, pass --metric rmse."
                )
        targets[:, output] = [keys[spelling] in YES_WORDS for spelling in column]
    return targets


def warn_of_rare(classes: Sequence[str], targets: np.ndarray, folds: int, source: Path) -> None:
    """Name the classes that have fewer rows than there are folds."""
    counts = zip(classes, targets.sum(axis=0).tolist(), strict=True)
    rare = [f"{brief_repr(name)} ({rows})" for name, rows in counts if rows < folds]
    if rare:
        log.warning(
            f"{source}: too rare to be in each of {folds} folds, so hardly learned or scored: "
            f"{brief_list(rare)}. Check the spelling, or add rows"
        )


def describe_new_classes(task: Task, known: Sequence[str], targets: np.ndarray) -> str:
    """The task's classes after those that were `known`, each with its rows; or "" if none."""
    rows = np.count_nonzero(targets[:, len(known) :], axis=0).tolist()
    counts = zip(task.classes[len(known) :], rows, strict=True)
    return brief_list([f"{brief_repr(name)} ({count:,})" for name, count in counts])


def class_spellings(classes: Sequence[str], shown: set[str]) -> list[str]:
    """How to submit each class: as the sample shows it, or else in the sample's letter case."""
    in_sample = {label_key(spelling): spelling for spelling in sorted(shown)}
    pairs = [(name, in_sample[label_key(name)]) for name in classes if label_key(name) in in_sample]
    fitting = (case for case in LETTER_CASES if all(case(ours) == theirs for ours, theirs in pairs))
    case = next(fitting, str)
    return [in_sample.get(label_key(name), case(name)) for name in classes]


def two_spellings(classes: Sequence[str], shown: set[str]) -> list[str]:
    """How to submit the negative and the positive class.

    A sample often shows only one value, and may say 0 or False where training had other words.
    """
    if shown <= set(classes) - {""}:
        return list(classes)
    if are_numbered(classes):
        return class_spellings(classes, shown)
    example = min(shown)
    if decimals := re.fullmatch(r"[01]([.,]0+)", example):
        return [f"0{decimals[1]}", f"1{decimals[1]}"]
    key = label_key(example)
    names_a_class = key in map(label_key, classes) and key not in ("0", "1")
    if not names_a_class:
        for negative, positive in OPPOSITES:
            for case in LETTER_CASES:
                if example in (case(negative), case(positive)):
                    return [case(negative), case(positive)]
    if is_fraction(example):
        return ["0", "1"]
    return class_spellings(classes, shown)


def are_numbered(classes: Sequence[str]) -> bool:
    """Whether two classes are numbers such as 1 and 2, which cannot stand for a no and a yes."""
    keys = set(map(label_key, classes))
    return all(map(WHOLE_NUMBER.fullmatch, keys)) and keys not in ({"0", "1"}, {"-1", "1"})


def is_fraction(cell: str) -> bool:
    """Whether a cell is a decimal strictly between 0 and 1, as a probability would be."""
    return bool(FRACTION.fullmatch(cell))
