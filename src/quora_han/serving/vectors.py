"""The vectors in an exported model."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from quora_han.serving.file import PartReader
from quora_han.vectors.files import FoundVectors
from quora_han.vectors.indexed import IndexedStore
from quora_han.vectors.store import STORE_MATRIX, STORE_TOKENS, STORE_UNK_ROW


@dataclass(frozen=True, eq=False)
class CompactStore(IndexedStore):
    """A vector is its row of `matrix`, which may be small integers, times its scale."""

    scales: np.ndarray = field(repr=False)

    def lookup(self, tokens: Sequence[str]) -> FoundVectors:
        rows = self.rows_of(tokens)
        taken = np.append(rows[rows >= 0], STORE_UNK_ROW)
        vectors = self.matrix[taken] * self.scales[taken]
        return FoundVectors(np.cumsum(rows >= 0) * (rows >= 0) - 1, vectors, vectors[-1])


def compact_store(path: Path, name: str, parts: PartReader) -> CompactStore:
    matrix, tokens = parts.array(STORE_MATRIX), parts.content(STORE_TOKENS)
    return CompactStore(path, name, {}, matrix, tokens, parts.array("scales.npy"))
