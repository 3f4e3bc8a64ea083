"""The label column's spellings, turned into 0 and 1."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from quora_han.base.errors import InputError
from quora_han.data.streams import brief_repr

MISSING_LABELS = frozenset({"", "na", "n/a", "#n/a", "<na>", "nan", "null", "\\n", "?"})
WHOLE_NUMBER_LABEL = re.compile(r"([-+]?[0-9]{1,18})(?:[.,]0*)?(?:e\+?0+)?")


def label_key(spelling: str) -> str:
    """One key for all spellings of a label: 1, 1.0, 1,00 and TRUE are the same."""
    key = spelling.strip().casefold()
    if number := WHOLE_NUMBER_LABEL.fullmatch(key):
        return str(int(number[1]))
    return {"true": "1", "false": "0"}.get(key, key)


def binary_labels(
    path: Path, spellings: list[str], lines: Sequence[int], positive_label: str
) -> np.ndarray:
    counts = Counter(spellings)
    keys = {spelling: label_key(spelling) for spelling in counts}
    positive = label_key(positive_label)

    def fault(spelling: str, cause: str) -> InputError:
        return InputError(f"{path}, line {lines[spellings.index(spelling)]}: {cause}")

    others: Counter[str] = Counter()
    for spelling, key in keys.items():
        if key != positive:
            if key in MISSING_LABELS:
                raise fault(
                    spelling,
                    f"the label is missing (found {spelling!r}). Fill it in, or remove the row.",
                )
            others[key] += counts[spelling]

    # Without a positive row, only a lone label that can be the opposite class is believable.
    lone_negative = len(others) == 1 and (positive != "1" or bool(others.keys() & {"0", "-1"}))
    if positive not in keys.values() and not lone_negative:
        raise fault(
            spellings[0],
            f"no label equals the setting positive_label ({positive_label!r}); found "
            f"{', '.join(map(brief_repr, list(counts)[:5]))}. "
            "Set positive_label to the one that means insincere.",
        )
    if len(others) > 1:
        negative = "0" if "0" in others else others.most_common(1)[0][0]
        third = next(spelling for spelling, key in keys.items() if key not in (positive, negative))
        raise fault(
            third,
            f"a third label, {brief_repr(third)}, beside {positive_label!r} and "
            f"{brief_repr(negative)}. Correct it, or remove the row.",
        )
    is_positive = {spelling: key == positive for spelling, key in keys.items()}
    return np.fromiter(map(is_positive.__getitem__, spellings), np.int8, len(spellings))
