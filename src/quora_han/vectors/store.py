"""The vector store: a matrix to map from disk, its tokens, and a manifest written last."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import repeat
from pathlib import Path

import numpy as np

from quora_han.base.errors import InputError
from quora_han.base.files import Json, read_versioned_json
from quora_han.vectors.files import FoundVectors

STORE_FORMAT_VERSION = 1
STORE_MATRIX, STORE_TOKENS, STORE_MANIFEST = "vectors.npy", "tokens.json", "manifest.json"
STORE_FILES = (STORE_MATRIX, STORE_TOKENS, STORE_MANIFEST)
STORE_UNK_ROW = 1


def damaged_store(folder: Path, cause: object) -> InputError:
    return InputError(f"{folder}: a damaged store ({cause}). Remake it with `quora-han embed`.")


@dataclass(frozen=True, eq=False)
class VectorStore:
    """An open store. It stays whole even if the folder is rebuilt meanwhile."""

    path: Path
    name: str
    manifest: Json = field(repr=False)
    matrix: np.ndarray = field(repr=False)
    tokens_json: bytes = field(repr=False)  # A sixth of the memory of the parsed list.

    def tokens(self) -> list[str | None]:
        """The token of each row; None for NULL and UNK."""
        try:
            tokens = json.loads(self.tokens_json)
        except (ValueError, RecursionError) as error:
            raise damaged_store(self.path, f"{STORE_TOKENS}: {error}") from None
        if not isinstance(tokens, list) or len(tokens) != len(self.matrix):
            raise damaged_store(self.path, f"{STORE_TOKENS} does not hold a token for each row")
        if tokens[:2] != [None, None] or set(map(type, tokens[2:])) - {str}:
            raise damaged_store(self.path, f"{STORE_TOKENS} is not two nulls and then text")
        return tokens

    def lookup(self, tokens: Sequence[str]) -> FoundVectors:
        """The rows of distinct `tokens` in the mapped matrix."""
        # Indexing the few tokens asked for is far cheaper than indexing the store's millions.
        wanted: dict[str | None, int] = {token: place for place, token in enumerate(tokens)}
        places = np.fromiter(map(wanted.get, self.tokens(), repeat(-1)), np.int32, len(self.matrix))
        found = np.flatnonzero(places >= 0)
        rows = np.full(len(tokens), -1, np.int32)
        rows[places[found]] = found
        return FoundVectors(rows, self.matrix, np.array(self.matrix[STORE_UNK_ROW]))


def is_store(folder: Path) -> bool:
    """Whether `folder` has a store's manifest. `open_store` checks the rest."""
    try:
        manifest = json.loads((folder / STORE_MANIFEST).read_bytes())
    except (OSError, ValueError):
        return False
    return isinstance(manifest, dict) and manifest.keys() >= {"format_version", "rows", "dim"}


def open_store(folder: Path) -> VectorStore:
    if not (folder / STORE_MANIFEST).is_file():
        raise InputError(
            f"{folder}: not a finished vector store, as it has no {STORE_MANIFEST}. "
            "Make one with `quora-han embed SOURCE --out DIR`."
        )
    manifest = read_versioned_json(folder / STORE_MANIFEST, STORE_FORMAT_VERSION)
    try:
        for name in (STORE_MATRIX, STORE_TOKENS):
            size, expected = (folder / name).stat().st_size, manifest["bytes"][name]
            if size != expected:
                raise ValueError(f"{name} has {size} bytes, expected {expected}")
        matrix = np.lib.format.open_memmap(folder / STORE_MATRIX, mode="r")
        shape = (manifest["rows"], manifest["dim"])
        if matrix.shape != shape or matrix.dtype != np.float32 or len(matrix) <= STORE_UNK_ROW:
            raise ValueError(f"{STORE_MATRIX} is not the float32 matrix that the manifest states")
        tokens_json = (folder / STORE_TOKENS).read_bytes()
        store = VectorStore(folder, str(manifest["name"]), manifest, matrix, tokens_json)
    except KeyError as error:
        raise damaged_store(folder, f"{STORE_MANIFEST} lacks {error}") from None
    except (OSError, ValueError, TypeError) as error:
        raise damaged_store(folder, error) from None
    if read_versioned_json(folder / STORE_MANIFEST, STORE_FORMAT_VERSION) != manifest:
        raise InputError(f"{folder}: the store was rebuilt while it was being opened. Try again.")
    return store
