"""An exported model's file: a zip of JSON, arrays and ONNX graphs, each of which is a part.

model.json     The header: the task, the blend, the members and the names of the vector sets.
members/NAME/  A member's graphs or tables.
vectors/N/     The Nth vector set, cut down to the likely words and kept in fewer bits.
encoders/ID/   A frozen encoder, however many members read with it.
labelled.npy   A hash of each text that the model was trained on.
"""

import json
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import numpy as np

from quora_han.core.files import Json
from quora_han.data.vector_files import FoundVectors
from quora_han.data.vector_lookup import COPY_ROWS
from quora_han.data.vector_store import (
    STORE_MATRIX,
    STORE_RESERVED_ROWS,
    STORE_TOKENS,
    STORE_UNK_ROW,
    IndexedStore,
)
from quora_han.models.learner import Parts

MODEL_VERSION = 2
MODEL_HEADER = "model.json"
LABELLED_HASHES = "labelled.npy"
VECTOR_SCALES = "scales.npy"
SCALED_PEAK = 127  # A vector's largest number is scaled to this, the most that int8 holds.
SMALLEST_PEAK = 1e-30  # Keeps the scale of an all-zero vector above zero.


class MemberEntry(TypedDict):
    """What the header says of one member."""

    kind: str  # A key of `members.MEMBER_KINDS`.
    settings: Json  # Its name, and the settings by which it reads text and vectors.


class ModelHeader(TypedDict):
    """The content of model.json."""

    format_version: int
    made_by: str
    task: str
    classes: list[str]
    units: NotRequired[Json]  # As `Task.stored` gives them. Not in version 1.
    threshold: float | list[float] | None
    blend: Json  # The arguments of `Blend`.
    prior: NotRequired[list[float] | None]  # The answer for a text without words.
    reading: Json  # The settings for reading a table.
    inputs: NotRequired[list[str]]  # The SHA-256 of each table of training. Not in version 1.
    encoders: NotRequired[list[str]]  # The folders of the frozen encoders. Not in version 1.
    members: list[MemberEntry]
    vectors: list[str]  # The names of the sets, in the order of their folders.


@dataclass(frozen=True)
class PartReader:
    """Reads the parts in one folder of the zip, which checks each one's checksum as it is read."""

    archive: zipfile.ZipFile
    folder: str = ""  # Empty, or ending in a slash.

    def __contains__(self, name: str) -> bool:
        return self.folder + name in self.archive.namelist()

    def within(self, folder: str) -> "PartReader":
        """A reader for a folder inside this one."""
        return replace(self, folder=f"{self.folder}{folder}/")

    def content(self, name: str) -> bytes:
        """A part's bytes."""
        return self.archive.read(self.folder + name)

    def files(self) -> dict[str, bytes]:
        """Every part in the folder, by its name."""
        places = [place for place in self.archive.namelist() if place.startswith(self.folder)]
        return {place.removeprefix(self.folder): self.archive.read(place) for place in places}

    def json(self, name: str) -> Any:
        """The value in a .json part."""
        return json.loads(self.content(name))

    def array(self, name: str) -> np.ndarray:
        """The array in a .npy part. One of objects is refused, as unpickling could run code."""
        with self.archive.open(self.folder + name) as file:
            array = np.lib.format.read_array(file, allow_pickle=False)
            # The checksum is only checked at the part's end, so that must have been reached.
            if file.read(1):
                raise ValueError(f"{name} is longer than its shape")
        return array


def write_parts(archive: zipfile.ZipFile, folder: str, parts: Parts) -> None:
    """Add parts under `folder`: an array as .npy, bytes as they are, and anything else as JSON."""
    for name, part in parts.items():
        with archive.open(folder + name, "w", force_zip64=True) as file:
            if isinstance(part, np.ndarray):
                np.lib.format.write_array(file, part, allow_pickle=False)
            elif isinstance(part, bytes):
                file.write(part)
            else:
                file.write(json.dumps(part).encode())


def is_model_file(path: Path) -> bool:
    """Whether the file is a zip with an exported model's header."""
    try:
        with zipfile.ZipFile(path) as archive:
            return MODEL_HEADER in archive.namelist()
    except zipfile.BadZipFile:
        return False


# The vectors


def vector_parts(store: IndexedStore, needed: list[str], commonest: int, precision: str) -> Parts:
    """The parts for one vector set: its `commonest` words and those `needed`, as `precision`.

    `precision` is float32, float16 or int8. For the last two, each vector is divided by a scale
    of its own, which brings it within range whatever its size.
    """
    # Vector files list their commonest words first.
    first_rows = np.arange(min(STORE_RESERVED_ROWS + commonest, len(store.matrix)))
    needed_rows = store.rows_of(needed)
    rows = np.union1d(first_rows, needed_rows[needed_rows >= 0])

    matrix = np.empty((len(rows), store.matrix.shape[1]), precision)
    scales = np.ones((len(rows), 1), np.float32)
    for start in range(0, len(rows), COPY_ROWS):
        block = slice(start, start + COPY_ROWS)
        vectors = store.matrix[rows[block]]
        if precision != "float32":
            peaks = np.abs(vectors).max(axis=1, keepdims=True)
            scales[block] = np.maximum(peaks, SMALLEST_PEAK) / SCALED_PEAK
        scaled = vectors / scales[block]
        matrix[block] = scaled.round() if precision == "int8" else scaled

    tokens = store.tokens()
    kept_tokens = [tokens[row] for row in rows.tolist()]
    return {STORE_TOKENS: kept_tokens, STORE_MATRIX: matrix, VECTOR_SCALES: scales}


@dataclass(frozen=True, eq=False)
class CompactStore(IndexedStore):
    """A store in memory, in which a vector is its row of `matrix` times its scale."""

    scales: np.ndarray = field(repr=False)  # (rows, 1), float32

    def lookup(self, tokens: Sequence[str]) -> FoundVectors:
        """A small float32 matrix: the vectors of the `tokens` that are known, and then UNK."""
        store_rows = self.rows_of(tokens)
        known = store_rows >= 0
        taken = np.append(store_rows[known], STORE_UNK_ROW)
        matrix = self.matrix[taken] * self.scales[taken]
        rows = np.where(known, np.cumsum(known) - 1, -1)
        return FoundVectors(rows, matrix, unk=matrix[-1])


def compact_store(path: Path, name: str, parts: PartReader) -> CompactStore:
    """Read what `vector_parts` made. `path` is the model's file, which messages name."""
    return CompactStore(
        path,
        name,
        manifest={},
        matrix=parts.array(STORE_MATRIX),
        tokens_json=parts.content(STORE_TOKENS),
        scales=parts.array(VECTOR_SCALES),
    )
