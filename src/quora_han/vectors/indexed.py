"""A store that stays open, for many small look-ups."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from quora_han.vectors.files import FoundVectors
from quora_han.vectors.store import STORE_UNK_ROW, VectorStore


def hashes_of(tokens: Sequence[str | None]) -> np.ndarray:
    """Of 64 bits, so two tokens never meet. They hold only in this process and its forks."""
    return np.fromiter(map(hash, tokens), np.int64, len(tokens))


class IndexedStore(VectorStore):
    @cached_property
    def index(self) -> tuple[np.ndarray, np.ndarray]:
        """The tokens' hashes in order, and their rows: a tenth of the memory of a dict."""
        order = np.argsort(hashes := hashes_of(self.tokens())).astype(np.int32)
        return hashes[order], order

    def rows_of(self, tokens: Sequence[str]) -> np.ndarray:
        (hashes, rows), wanted = self.index, hashes_of(tokens)
        places = np.searchsorted(hashes[:-1], wanted)
        return np.where(hashes[places] == wanted, rows[places], -1)

    def lookup(self, tokens: Sequence[str]) -> FoundVectors:
        return FoundVectors(self.rows_of(tokens), self.matrix, self.matrix[STORE_UNK_ROW].copy())
