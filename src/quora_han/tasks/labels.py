"""Labels as people spell them: reading a table's, and answering in a sample submission's."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from unicodedata import normalize

import numpy as np

from quora_han.core.errors import InputError, brief_list, brief_repr
from quora_han.core.logs import log
from quora_han.tasks.task import LabelColumns, RowLocator

# These three sets hold keys, as `label_key` gives them.
MISSING_LABELS = frozenset({"", "na", "n/a", "#n/a", "<na>", "nan", "null", "\\n", "?"})
YES_WORDS = frozenset({"1", "yes", "y", "positive", "pos"})
NO_WORDS = frozenset({"0", "no", "n", "negative", "neg"})

# A whole number as spreadsheets write it: 1, +1, 1.0, 1,00 or 1.0e+00.
WHOLE_NUMBER = re.compile(r"([-+]?[0-9]{1,18})(?:[.,]0*)?(?:e\+?0+)?")

# A sample that shows one word of a pair, in one of these cases, is answered with that pair.
OPPOSITES = (("0", "1"), ("false", "true"), ("no", "yes"), ("n", "y"), ("negative", "positive"))
LETTER_CASES = (str, str.lower, str.upper, str.title)


def label_key(spelling: str) -> str:
    """One key for all spellings of a label: 1, 1.0, 1,00 and TRUE are the same."""
    key = normalize("NFKC", spelling).strip().casefold()
    if number := WHOLE_NUMBER.fullmatch(key):
        return str(int(number[1]))
    return {"true": "1", "false": "0"}.get(key, key)


def count_classes(spellings: Sequence[str]) -> Counter[str]:
    """Each class's number of rows, under its commonest spelling. Missing labels are left out."""
    names: dict[str, str] = {}
    counts: Counter[str] = Counter()
    for spelling, rows in Counter(spellings).most_common():
        key = label_key(spelling)
        if key not in MISSING_LABELS:
            name = names.setdefault(key, spelling.strip())
            counts[name] += rows
    return counts


def sorted_classes(spellings: Sequence[str], locate: RowLocator) -> tuple[str, ...]:
    """The classes that occur, in numeric order if all are numbers. There must be two or more."""
    names = count_classes(spellings)
    if len(names) < 2:
        raise InputError(f"{locate(0)}: one class only. Add rows, or check label_column.")
    try:
        return tuple(sorted(names, key=float))
    except ValueError:
        return tuple(sorted(names))


def split_labels(cell: str) -> list[str]:
    """The labels of a cell such as `anger|fear`."""
    return [name.strip() for name in cell.split("|") if name.strip()]


def class_numbers(spellings: list[str], classes: Sequence[str], locate: RowLocator) -> list[int]:
    """Each label's place in `classes`."""
    number_of_key = {label_key(name): number for number, name in enumerate(classes)}
    number_of_spelling = {}
    for spelling in dict.fromkeys(spellings):
        key = label_key(spelling)
        if key in number_of_key:
            number_of_spelling[spelling] = number_of_key[key]
            continue
        if key in MISSING_LABELS:
            cause = f"the label is missing (found {spelling!r}). Fill it in"
        else:
            cause = f"{brief_repr(spelling)} is not a class of the training table. Correct it"
        raise InputError(f"{locate(spellings.index(spelling))}: {cause}, or remove the row.")
    return [number_of_spelling[spelling] for spelling in spellings]


def indicator_targets(
    columns: LabelColumns, names: Sequence[str], locate: RowLocator
) -> np.ndarray:
    """Targets, (rows, labels), from a column of yes and no for each label."""
    if len(columns) != len(names):
        raise InputError(f"label_column has {len(columns)} names, for {len(names)} labels.")
    targets = np.empty((len(columns[0]), len(names)), np.int8)
    for output, (name, column) in enumerate(zip(names, columns, strict=True)):
        keys = {spelling: label_key(spelling) for spelling in dict.fromkeys(column)}
        for spelling, key in keys.items():
            if key not in YES_WORDS and key not in NO_WORDS:
                raise InputError(
                    f"{locate(column.index(spelling))}: the label {name!r} is "
                    f"{brief_repr(spelling)}, not 0 or 1. Correct it, or leave that column out of "
                    "the setting label_column."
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


def is_fraction(cell: str) -> bool:
    """Whether a cell is a decimal strictly between 0 and 1, as a probability would be."""
    return bool(re.fullmatch(r"0?\.\d*[1-9]\d*", cell))
