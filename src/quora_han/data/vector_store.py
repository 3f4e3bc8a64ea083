"""The vector store: a vector file parsed once, into a folder that opens without parsing.

vectors.npy    (rows, dim) float32, mapped from disk. Row 0 is NULL (zeros) and row 1 is UNK.
tokens.json    The token of each row, with null for those two.
manifest.json  What the store holds. It is written last, so a folder that has it is complete.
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
from typing import IO, TypedDict, cast

import numpy as np

from quora_han.core.cache import cached_path
from quora_han.core.errors import InputError
from quora_han.core.files import atomic_path, folder_lock, read_versioned_json
from quora_han.core.logs import log
from quora_han.data.vector_files import FoundVectors, UnknownVector, VectorFile
from quora_han.data.vector_formats import VectorBlock

STORE_FORMAT_VERSION = 1
STORE_MATRIX = "vectors.npy"
STORE_TOKENS = "tokens.json"
STORE_MANIFEST = "manifest.json"
STORE_FILES = (STORE_MATRIX, STORE_TOKENS, STORE_MANIFEST)
STORE_UNK_ROW = 1
STORE_RESERVED_ROWS = 2  # NULL and UNK come before the words.
STORE_TOKENS_START = b"[null, null"  # How every tokens.json begins.
GLOVE_STORE = "vectors/glove"  # Where in the cache `embed glove` puts its store.

# The file's name, the zip's member, and the figures of `VectorFile.fingerprint`.
SourceRecord = dict[str, str | int | None]


class StoreManifest(TypedDict, total=False):
    """The content of manifest.json. A store inside an exported model has an empty one."""

    format_version: int
    name: str
    source: SourceRecord
    source_path: str  # Where the vector file was. A run notes it, to remake a store that is gone.
    rows: int
    dim: int
    dtype: str
    checksum: str  # Of vectors.npy.
    bytes: dict[str, int]  # The sizes of the other two files, by name.


def damaged_store(folder: Path, cause: object) -> InputError:
    """The error for a store whose files are faulty or do not fit together."""
    return InputError(f"{folder}: a damaged store ({cause}). Remake it with `quora-han embed`.")


# Reading


@dataclass(frozen=True, eq=False)
class VectorStore:
    """An open store. It stays whole even if the folder is rebuilt meanwhile."""

    path: Path
    name: str
    manifest: StoreManifest = field(repr=False)
    matrix: np.ndarray = field(repr=False)  # (rows, dim)
    tokens_json: bytes = field(repr=False)  # Unparsed, it takes a sixth of the list's memory.

    @property
    def origin(self) -> VectorFile | None:
        """The vector file that it was made from, if its manifest says where that was."""
        if "source_path" not in self.manifest:
            return None
        member = self.manifest["source"].get("member")
        return VectorFile(Path(self.manifest["source_path"]), str(member) if member else None)

    def tokens(self) -> list[str | None]:
        """The token of each row, with None for NULL and UNK. Each call parses them anew."""
        try:
            tokens = json.loads(self.tokens_json)
        except (ValueError, RecursionError) as error:
            raise damaged_store(self.path, f"{STORE_TOKENS}: {error}") from None
        if not isinstance(tokens, list) or len(tokens) != len(self.matrix):
            raise damaged_store(self.path, f"{STORE_TOKENS} does not hold a token for each row")
        word_types = set(map(type, tokens[STORE_RESERVED_ROWS:]))
        if tokens[:STORE_RESERVED_ROWS] != [None, None] or word_types - {str}:
            raise damaged_store(self.path, f"{STORE_TOKENS} is not two nulls and then text")
        return tokens

    def lookup(self, tokens: Sequence[str]) -> FoundVectors:
        """The rows of distinct `tokens` in the mapped matrix."""
        # A dict of the few tokens asked for is far cheaper than one of the store's millions.
        position_of: dict[str | None, int] = {token: index for index, token in enumerate(tokens)}
        # For each row of the store, its token's position in `tokens`, or -1.
        positions = np.fromiter(
            map(position_of.get, self.tokens(), repeat(-1)), np.int32, len(self.matrix)
        )
        wanted_rows = np.flatnonzero(positions >= 0)
        rows = np.full(len(tokens), -1, np.int32)
        rows[positions[wanted_rows]] = wanted_rows
        return FoundVectors(rows, self.matrix, np.array(self.matrix[STORE_UNK_ROW]))


class IndexedStore(VectorStore):
    """A store that stays open for many small look-ups, so it indexes its tokens once.

    The index is a sorted array of hashes, which takes a tenth of the memory of a dict. The tokens
    themselves are never compared, since two 64-bit hashes all but never collide.
    """

    @cached_property
    def index(self) -> tuple[np.ndarray, np.ndarray]:
        """The tokens' hashes in rising order, and the row of each. Both are (rows,)."""
        hashes = token_hashes(self.tokens())
        rows = np.argsort(hashes).astype(np.int32)
        return hashes[rows], rows

    def rows_of(self, tokens: Sequence[str]) -> np.ndarray:
        """Each token's row, as (tokens,), or -1 where the store lacks it."""
        hashes, rows = self.index
        wanted = token_hashes(tokens)
        # Searching all but the last hash keeps every result a valid index.
        nearest = np.searchsorted(hashes[:-1], wanted)
        return np.where(hashes[nearest] == wanted, rows[nearest], -1)

    def lookup(self, tokens: Sequence[str]) -> FoundVectors:
        return FoundVectors(self.rows_of(tokens), self.matrix, self.matrix[STORE_UNK_ROW].copy())


def token_hashes(tokens: Sequence[str | None]) -> np.ndarray:
    """Python's hash of each token, as int64. They hold only in this process and its forks."""
    return np.fromiter(map(hash, tokens), np.int64, len(tokens))


def is_store(folder: Path) -> bool:
    """Whether `folder` has a store's manifest. `open_store` checks the rest."""
    try:
        manifest = json.loads((folder / STORE_MANIFEST).read_bytes())
    except (OSError, ValueError):
        return False
    return isinstance(manifest, dict) and manifest.keys() >= {"format_version", "rows", "dim"}


def open_store(folder: Path) -> VectorStore:
    """Open a store, checking its sizes and shape but not its checksum, which would read it all."""
    if not (folder / STORE_MANIFEST).is_file():
        raise InputError(
            f"{folder}: not a finished vector store, as it has no {STORE_MANIFEST}. "
            "Make one with `quora-han embed SOURCE --out DIR`."
        )
    manifest = read_manifest(folder)
    try:
        check_file_sizes(folder, manifest)
        matrix = map_matrix(folder, manifest)
        tokens_json = (folder / STORE_TOKENS).read_bytes()
        name = str(manifest["name"])
    except KeyError as error:
        raise damaged_store(folder, f"{STORE_MANIFEST} lacks {error}") from None
    except (OSError, ValueError, TypeError) as error:
        raise damaged_store(folder, error) from None
    if read_manifest(folder) != manifest:
        raise InputError(f"{folder}: the store was rebuilt while it was being opened. Try again.")
    return VectorStore(folder, name, manifest, matrix, tokens_json)


def read_manifest(folder: Path) -> StoreManifest:
    """Read a store's manifest, refusing one from a newer release."""
    return cast(StoreManifest, read_versioned_json(folder / STORE_MANIFEST, STORE_FORMAT_VERSION))


def check_file_sizes(folder: Path, manifest: StoreManifest) -> None:
    """Raise ValueError unless the matrix and the tokens have the sizes in the manifest."""
    for name in (STORE_MATRIX, STORE_TOKENS):
        size = (folder / name).stat().st_size
        expected = manifest["bytes"][name]
        if size != expected:
            raise ValueError(f"{name} has {size} bytes, expected {expected}")


def map_matrix(folder: Path, manifest: StoreManifest) -> np.ndarray:
    """Map the matrix read-only. Raise ValueError unless it is the one in the manifest."""
    matrix = np.lib.format.open_memmap(folder / STORE_MATRIX, mode="r")
    shape = (manifest["rows"], manifest["dim"])
    if matrix.shape != shape or matrix.dtype != np.float32 or len(matrix) < STORE_RESERVED_ROWS:
        raise ValueError(f"{STORE_MATRIX} is not the float32 matrix that the manifest states")
    return matrix


# Writing


def build_store(source: VectorFile, out: Path) -> VectorStore:
    """Stream `source` into a store at `out`. If that fails, a store already there stays good."""
    with folder_lock(out):
        check_store_target(out)
        return write_store(source, out)


def cached_store(source: VectorFile) -> VectorStore:
    """The store of `source` in the cache, built if it is absent, damaged or out of date."""
    identity = ascii((STORE_FORMAT_VERSION, str(source.path.resolve()), source.member))
    digest = hashlib.sha256(identity.encode()).hexdigest()[:12]
    folder = cached_path(f"vectors/{source.name}-{digest}")
    with folder_lock(folder, wait=True):
        with suppress(InputError):
            store = open_store(folder)
            if store.manifest.get("source") == source_record(source):
                return store
        log.info("Building the %s vector store in %s; later runs reuse it", source.name, folder)
        return write_store(source, folder)


def source_record(source: VectorFile) -> SourceRecord:
    """What a manifest says of its source, by which the cache notices a change."""
    return {"file": source.path.name, "member": source.member, **source.fingerprint()}


def check_store_target(out: Path) -> None:
    """Refuse a folder that holds anything but a store or what a broken build left."""
    if is_store(out):
        read_manifest(out)  # A newer release's store must not be overwritten.
        return
    ours = set(partial_files(out))
    # A build that stopped between its renames leaves the store's files without a manifest.
    with suppress(OSError), (out / STORE_TOKENS).open("rb") as tokens_file:
        if tokens_file.read(len(STORE_TOKENS_START)) == STORE_TOKENS_START:
            ours.update(out / name for name in STORE_FILES)
    foreign = set(out.iterdir()) - ours
    if foreign:
        raise InputError(
            f"{out}: not a vector store, and it holds {min(foreign).name!r}. "
            "Choose a new or empty folder."
        )


def partial_files(folder: Path) -> list[Path]:
    """The temporary files that a killed build left in `folder`."""
    return [path for name in STORE_FILES for path in folder.glob(f".partial-*-{name}")]


def write_store(source: VectorFile, out: Path) -> VectorStore:
    """Replace the store in `out`, whose lock the caller holds."""
    for leftover in partial_files(out):
        leftover.unlink()
    record = source_record(source)  # Taken first, so that a change while reading shows later.
    # The renames happen in reverse order, which puts the manifest last.
    with (
        atomic_path(out / STORE_MANIFEST) as manifest_path,
        atomic_path(out / STORE_MATRIX) as matrix_path,
        atomic_path(out / STORE_TOKENS) as tokens_path,
    ):
        with matrix_path.open("wb") as matrix_file, tokens_path.open("wb") as tokens_file:
            rows, dim = stream_into_store(source, matrix_file, tokens_file)
        manifest: StoreManifest = {
            "format_version": STORE_FORMAT_VERSION,
            "name": source.name,
            "source": record,
            "source_path": str(source.path.resolve()),
            "rows": rows,
            "dim": dim,
            "dtype": "float32",
            "checksum": f"sha256:{sync_and_hash(matrix_path)}",
            "bytes": {
                STORE_MATRIX: matrix_path.stat().st_size,
                STORE_TOKENS: tokens_path.stat().st_size,
            },
        }
        manifest_path.write_text(json.dumps(manifest, indent=1) + "\n", encoding="utf-8")
        # Only renames remain, and the old manifest must not vouch for a mix of old and new.
        (out / STORE_MANIFEST).unlink(missing_ok=True)
    return open_store(out)


def stream_into_store(
    source: VectorFile, matrix_file: IO[bytes], tokens_file: IO[bytes]
) -> tuple[int, int]:
    """Write each token and its first vector, a block at a time, and return the matrix's shape.

    The number of rows and UNK are known only at the end, so the start of the matrix is written
    twice: first to hold its place, and then with the true values.
    """
    seen: set[str] = set()
    unknown = UnknownVector()
    vectors_read = 0
    tokens_file.write(STORE_TOKENS_START)
    for block in source.blocks():
        unknown.observe(block.vectors)
        if vectors_read == 0:
            write_matrix_start(matrix_file, rows=0, unk=np.zeros(unknown.dim))
        vectors_read += len(block.tokens)
        new = without_repeats(block, seen)
        if new.tokens:
            matrix_file.write(new.vectors.data)
            items = json.dumps(new.tokens).removeprefix("[").removesuffix("]")
            tokens_file.write(f", {items}".encode())
    tokens_file.write(b"]\n")

    rows = STORE_RESERVED_ROWS + len(seen)
    matrix_file.seek(0)
    write_matrix_start(matrix_file, rows, unknown.draw())
    repeats = vectors_read - len(seen)
    if repeats:
        log.info("%s: %d repeated tokens keep their first vector", source.name, repeats)
    return rows, unknown.dim


def without_repeats(block: VectorBlock, seen: set[str]) -> VectorBlock:
    """The part of `block` whose tokens occur for the first time. They are added to `seen`."""
    new_rows = []
    for row, token in enumerate(block.tokens):
        if token not in seen:
            seen.add(token)
            new_rows.append(row)
    if len(new_rows) == len(block.tokens):
        return block  # The usual case needs no copy.
    return VectorBlock([block.tokens[row] for row in new_rows], block.vectors[new_rows])


def write_matrix_start(file: IO[bytes], rows: int, unk: np.ndarray) -> None:
    """Write the .npy header for `rows` vectors as wide as `unk`, and then NULL and UNK."""
    # numpy pads the header so that its length does not depend on the number of rows.
    header = {"descr": "<f4", "fortran_order": False, "shape": (rows, len(unk))}
    np.lib.format.write_array_header_1_0(file, header)
    file.write(np.array([np.zeros_like(unk), unk], "<f4").data)


def sync_and_hash(path: Path) -> str:
    """A file's SHA-256, computed while a thread waits for the file to reach the disk."""
    with path.open("rb") as file, ThreadPoolExecutor(1) as background:
        synced = background.submit(os.fsync, file.fileno())
        checksum = hashlib.file_digest(file, "sha256").hexdigest()
        synced.result()
    return checksum
