"""An exported model's file: a zip of JSON, arrays and ONNX graphs, in folders.

The vectors in an exported model.

Which vectors an exported model keeps, and in how many bits.
"""

import json
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from quora_han.data.vector_files import FoundVectors
from quora_han.data.vector_lookup import COPY_ROWS
from quora_han.data.vector_store import STORE_MATRIX, STORE_TOKENS, STORE_UNK_ROW, IndexedStore
from quora_han.models.learner import Parts

MODEL_VERSION, MODEL_HEADER = 1, "model.json"


@dataclass(frozen=True)
class PartReader:
    """The zip's checksums vouch for each part as it is read."""

    archive: zipfile.ZipFile
    folder: str = ""

    def within(self, folder: str) -> "PartReader":
        return replace(self, folder=f"{self.folder}{folder}/")

    def __contains__(self, name: str) -> bool:
        return self.folder + name in self.archive.namelist()

    def content(self, name: str) -> bytes:
        return self.archive.read(self.folder + name)

    def json(self, name: str) -> Any:
        return json.loads(self.content(name))

    def array(self, name: str) -> np.ndarray:
        with self.archive.open(self.folder + name) as file:
            array = np.lib.format.read_array(file, allow_pickle=False)
            if file.read(1):
                raise ValueError(f"{name} is longer than its shape")
        return array


def write_parts(archive: zipfile.ZipFile, folder: str, parts: Parts) -> None:
    for name, part in parts.items():
        with archive.open(folder + name, "w", force_zip64=True) as file:
            if isinstance(part, np.ndarray):
                np.lib.format.write_array(file, part, allow_pickle=False)
            else:
                file.write(part if isinstance(part, bytes) else json.dumps(part).encode())


def is_model_file(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return MODEL_HEADER in archive.namelist()
    except zipfile.BadZipFile:
        return False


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
