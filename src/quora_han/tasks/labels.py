"""The label column's spellings, turned into 0 and 1.

Classes by name.
"""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from unicodedata import normalize

import numpy as np

from quora_han.core.errors import InputError, brief_list, brief_repr
from quora_han.core.logs import log
from quora_han.tasks.task import RowLocator

MISSING_LABELS = frozenset({"", "na", "n/a", "#n/a", "<na>", "nan", "null", "\\n", "?"})
WHOLE_NUMBER_LABEL = re.compile(r"([-+]?[0-9]{1,18})(?:[.,]0*)?(?:e\+?0+)?")


def label_key(spelling: str) -> str:
    """One key for all spellings of a label: 1, 1.0, 1,00 and TRUE are the same."""
    key = normalize("NFKC", spelling).strip().casefold()
    if number := WHOLE_NUMBER_LABEL.fullmatch(key):
        return str(int(number[1]))
    return {"true": "1", "false": "0"}.get(key, key)


def binary_labels(
    spellings: list[str], place: RowLocator, negative_label: str, positive_label: str
) -> np.ndarray:
    keys = {spelling: label_key(spelling) for spelling in dict.fromkeys(spellings)}
    counts, positive = Counter(map(keys.__getitem__, spellings)), label_key(positive_label)
    others = [key for key, _ in counts.most_common() if key != positive]
    negative = next((key for key in others if key == label_key(negative_label)), [*others, ""][0])
    # Without a positive row, only a lone label that can be the opposite class is believable.
    is_lone_negative = len(others) == 1 and (positive != "1" or negative in ("0", "-1"))
    if wrong := [s for s, key in keys.items() if key != positive and key in MISSING_LABELS]:
        cause = f"the label is missing (found {wrong[0]!r}). Fill it in, or remove the row."
    elif positive not in counts and not is_lone_negative:
        wrong, found = list(keys), ", ".join(map(brief_repr, list(keys)[:5]))
        cause = f"no label equals the setting positive_label ({positive_label!r}); found {found}. "
        cause += "Set positive_label to the one to be found."
    elif wrong := [s for s, key in keys.items() if key not in (positive, negative)]:
        cause = f"a third label, {brief_repr(wrong[0])}, beside {positive_label!r} and "
        cause += f"{brief_repr(negative)}. Correct it, or remove the row."
    else:
        return np.array([keys[spelling] == positive for spelling in spellings], np.int8)
    raise InputError(f"{place(spellings.index(wrong[0]))}: {cause}")


# As `label_key` gives them, for which true is 1 and false is 0.
YES_WORDS = frozenset({"1", "yes", "y", "positive", "pos"})
NO_WORDS = frozenset({"0", "no", "n", "negative", "neg"})


def counted_classes(spellings: Sequence[str]) -> Counter[str]:
    """Each class's rows, under its commonest spelling."""
    names: dict[str, str] = {}
    counts = Counter[str]()
    for spelling, rows in Counter(spellings).most_common():
        if (key := label_key(spelling)) not in MISSING_LABELS:
            counts[names.setdefault(key, spelling.strip())] += rows
    return counts


def in_natural_order(names: Sequence[str]) -> tuple[str, ...]:
    try:
        return tuple(sorted(names, key=float))
    except ValueError:
        return tuple(sorted(names))


def class_numbers(spellings: list[str], classes: Sequence[str], place: RowLocator) -> list[int]:
    numbers = {label_key(name): number for number, name in enumerate(classes)}
    found = {}
    for spelling in dict.fromkeys(spellings):
        if (key := label_key(spelling)) in numbers:
            found[spelling] = numbers[key]
            continue
        cause = f"{brief_repr(spelling)} is not a class of the training table. Correct it"
        if key in MISSING_LABELS:
            cause = f"the label is missing (found {spelling!r}). Fill it in"
        raise InputError(f"{place(spellings.index(spelling))}: {cause}, or remove the row.")
    return [found[spelling] for spelling in spellings]


def warn_of_rare(classes: Sequence[str], targets: np.ndarray, folds: int, source: Path) -> None:
    counts = zip(classes, targets.sum(axis=0).tolist(), strict=True)
    if rare := [f"{brief_repr(name)} ({rows})" for name, rows in counts if rows < folds]:
        log.warning(
            f"{source}: too rare to be in each of {folds} folds, so hardly learned or scored: "
            f"{brief_list(rare)}. Check the spelling, or add rows"
        )
