"""The vector store: a matrix to map from disk, its tokens, and a manifest written last.

A store that stays open, for many small look-ups.

Making a vector store, where the user asks or in the cache.
"""

import hashlib
import json
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import repeat
from pathlib import Path
from typing import IO, Any

import numpy as np

from quora_han.core.errors import InputError
from quora_han.core.files import Json, atomic_path, folder_lock, read_versioned_json
from quora_han.core.logs import log
from quora_han.data.vector_files import FoundVectors, UnknownVector, VectorFile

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


STORE_CACHE = Path(".cache/vectors")
GLOVE_STORE = STORE_CACHE / "glove"  # Where `embed glove` puts it.
STORE_TOKENS_START = b"[null, null"


def write_matrix_header(file: IO[bytes], rows: int, dim: int) -> None:
    # numpy pads the header so that its length does not depend on the number of rows.
    header = {"descr": "<f4", "fortran_order": False, "shape": (rows, dim)}
    np.lib.format.write_array_header_1_0(file, header)


def stream_into_store(
    source: VectorFile, matrix_file: IO[bytes], tokens_file: IO[bytes]
) -> tuple[int, int]:
    """Append each token's first vector, then fill in the header and UNK. Returns the shape."""
    seen: set[str] = set()
    unknown, repeats = UnknownVector(), 0
    tokens_file.write(STORE_TOKENS_START)
    for block in source.blocks():
        unknown.observe(block.vectors)
        if not seen:
            write_matrix_header(matrix_file, 0, unknown.dim)
            matrix_file.write(np.zeros((2, unknown.dim), "<f4").data)
        fresh = []
        for row, token in enumerate(block.tokens):
            if token not in seen:
                seen.add(token)
                fresh.append(row)
        repeats += len(block.tokens) - len(fresh)
        if fresh:
            every = len(fresh) == len(block.tokens)
            matrix_file.write((block.vectors if every else block.vectors[fresh]).data)
            tokens_file.write(
                f", {json.dumps([block.tokens[row] for row in fresh])[1:-1]}".encode()
            )
    tokens_file.write(b"]\n")
    matrix_file.seek(0)
    write_matrix_header(matrix_file, len(seen) + 2, unknown.dim)
    matrix_file.write(np.stack([np.zeros(unknown.dim, "<f4"), unknown.draw()]).data)
    if repeats:
        log.info("%s: %d repeated tokens keep their first vector", source.name, repeats)
    return len(seen) + 2, unknown.dim


def store_source_record(source: VectorFile) -> dict[str, Any]:
    return {"file": source.path.name, "member": source.member, **source.fingerprint()}


def store_partials(folder: Path) -> list[Path]:
    return [path for name in STORE_FILES for path in folder.glob(f".partial-*-{name}")]


def write_store(source: VectorFile, out: Path) -> VectorStore:
    """Replace the store in `out`, whose lock the caller holds."""
    for leftover in store_partials(out):
        leftover.unlink()
    record = store_source_record(source)
    # The renames happen in reverse order, which puts the manifest last.
    with (
        atomic_path(out / STORE_MANIFEST) as manifest_path,
        atomic_path(out / STORE_MATRIX) as matrix_path,
        atomic_path(out / STORE_TOKENS) as tokens_path,
    ):
        with matrix_path.open("wb") as matrix_file, tokens_path.open("wb") as tokens_file:
            rows, dim = stream_into_store(source, matrix_file, tokens_file)
        with matrix_path.open("rb") as written, ThreadPoolExecutor(1) as background:
            synced = background.submit(os.fsync, written.fileno())
            checksum = hashlib.file_digest(written, "sha256").hexdigest()
            synced.result()
        manifest = {
            "format_version": STORE_FORMAT_VERSION,
            "name": source.name,
            "source": record,
            "rows": rows,
            "dim": dim,
            "dtype": "float32",
            "checksum": f"sha256:{checksum}",
            "bytes": {
                STORE_MATRIX: matrix_path.stat().st_size,
                STORE_TOKENS: tokens_path.stat().st_size,
            },
        }
        manifest_path.write_text(json.dumps(manifest, indent=1) + "\n", encoding="utf-8")
        # Only renames remain, and the old manifest must not vouch for a mix of old and new.
        (out / STORE_MANIFEST).unlink(missing_ok=True)
    return open_store(out)


def check_store_target(out: Path) -> None:
    """Refuse a folder that holds anything but a store or what a broken build left."""
    if is_store(out):
        read_versioned_json(out / STORE_MANIFEST, STORE_FORMAT_VERSION)
        return
    ours = set(store_partials(out))
    with suppress(OSError), (out / STORE_TOKENS).open("rb") as tokens_file:
        if tokens_file.read(len(STORE_TOKENS_START)) == STORE_TOKENS_START:
            ours.update(out / name for name in STORE_FILES)
    if foreign := sorted(set(out.iterdir()) - ours):
        raise InputError(
            f"{out}: not a vector store, and it holds {foreign[0].name!r}. "
            "Choose a new or empty folder."
        )


def build_store(source: VectorFile, out: Path) -> VectorStore:
    """Stream `source` into a store at `out`. If that fails, a store already there stays good."""
    with folder_lock(out):
        check_store_target(out)
        return write_store(source, out)


def cached_store(source: VectorFile, cache: Path) -> VectorStore:
    """The store of `source` under `cache`, built if it is absent, damaged or out of date."""
    identity = ascii((STORE_FORMAT_VERSION, str(source.path.resolve()), source.member))
    folder = cache / f"{source.name}-{hashlib.sha256(identity.encode()).hexdigest()[:12]}"
    with folder_lock(folder, wait=True):
        with suppress(InputError):
            store = open_store(folder)
            if store.manifest.get("source") == store_source_record(source):
                return store
        log.info("Building the %s vector store in %s; later runs reuse it", source.name, folder)
        return write_store(source, folder)
