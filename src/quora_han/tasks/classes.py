"""Classes by name."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from quora_han.base.errors import InputError
from quora_han.base.logs import log
from quora_han.base.messages import brief_repr
from quora_han.tasks.labels import MISSING_LABELS, label_key
from quora_han.tasks.task import Place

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


def class_numbers(spellings: list[str], classes: Sequence[str], place: Place) -> list[int]:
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
            f"{some_of(rare)}. Check the spelling, or add rows"
        )


def some_of(names: Sequence[str], most: int = 8) -> str:
    return ", ".join(names[:most]) + f" and {len(names) - most} more" * (len(names) > most)
