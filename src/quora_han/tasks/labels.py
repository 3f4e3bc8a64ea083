"""The label column's spellings, turned into 0 and 1."""

import re
from collections import Counter
from unicodedata import normalize

import numpy as np

from quora_han.base.errors import InputError
from quora_han.base.messages import brief_repr
from quora_han.tasks.task import Place

MISSING_LABELS = frozenset({"", "na", "n/a", "#n/a", "<na>", "nan", "null", "\\n", "?"})
WHOLE_NUMBER_LABEL = re.compile(r"([-+]?[0-9]{1,18})(?:[.,]0*)?(?:e\+?0+)?")


def label_key(spelling: str) -> str:
    """One key for all spellings of a label: 1, 1.0, 1,00 and TRUE are the same."""
    key = normalize("NFKC", spelling).strip().casefold()
    if number := WHOLE_NUMBER_LABEL.fullmatch(key):
        return str(int(number[1]))
    return {"true": "1", "false": "0"}.get(key, key)


def binary_labels(
    spellings: list[str], place: Place, negative_label: str, positive_label: str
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
