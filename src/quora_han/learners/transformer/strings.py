"""Texts as one array of bytes, for a learner that brings its own tokeniser."""

from dataclasses import dataclass
from functools import reduce

import numpy as np

from quora_han.base.ragged import offsets_of
from quora_han.learners.texts import Texts, shared
from quora_han.text.prose import SENTENCE_BREAK
from quora_han.text.rules import TextRules, edited

LONGEST_TOKEN = 50  # In characters. A huge text would be tokenised only to be cut.


@dataclass
class PackedStrings:
    content: np.ndarray
    offsets: np.ndarray

    def take(self, rows: np.ndarray) -> list[str]:
        spans = zip(self.offsets[rows].tolist(), self.offsets[rows + 1].tolist(), strict=True)
        return [self.content[start:end].tobytes().decode() for start, end in spans]


@shared
def packed_strings(texts: Texts, rules: TextRules) -> PackedStrings:
    """With entities and markup read, as an encoder's own training text had them."""
    editors = rules.editors(sentences=False)
    plain = (reduce(edited, editors, text).replace(SENTENCE_BREAK, " ") for text in texts.strings)
    encoded = [" ".join(text.split()).encode(errors="replace") for text in plain]
    lengths = np.array(list(map(len, encoded)), np.int64)
    # One byte more, since an empty array cannot be mapped.
    return PackedStrings(np.frombuffer(b"".join([*encoded, b" "]), np.uint8), offsets_of(lengths))
