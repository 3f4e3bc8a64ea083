"""Which vectors an exported model keeps, and in how many bits."""

import numpy as np

from quora_han.serving.file import Parts
from quora_han.vectors.indexed import IndexedStore
from quora_han.vectors.lookup import COPY_ROWS
from quora_han.vectors.store import STORE_MATRIX, STORE_TOKENS, STORE_UNK_ROW


def vector_parts(store: IndexedStore, needed: list[str], commonest: int, precision: str) -> Parts:
    """Vector files list their commonest words first."""
    first = np.arange(min(STORE_UNK_ROW + 1 + commonest, len(store.matrix)))
    rows, tokens = np.union1d(first, np.maximum(store.rows_of(needed), 0)), store.tokens()
    matrix = np.empty((len(rows), store.matrix.shape[1]), precision)
    scales = np.ones((len(rows), 1), np.float32)
    for start in range(0, len(rows), COPY_ROWS):
        vectors = store.matrix[rows[block := slice(start, start + COPY_ROWS)]]
        if precision != "float32":  # A scale for each row keeps any vectors within range.
            scales[block] = np.maximum(np.abs(vectors).max(axis=1, keepdims=True), 1e-30) / 127
        vectors = vectors / scales[block]
        matrix[block] = vectors.round() if precision == "int8" else vectors
    kept = [tokens[row] for row in rows.tolist()]
    return {STORE_TOKENS: kept, STORE_MATRIX: matrix, "scales.npy": scales}
