"""Making a vector store, where the user asks or in the cache."""

import hashlib
import json
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import numpy as np

from quora_han.base.errors import InputError
from quora_han.base.files import atomic_path, read_versioned_json
from quora_han.base.locks import folder_lock
from quora_han.base.logs import log
from quora_han.vectors.any_file import AnyVectorFile
from quora_han.vectors.given import StreamShelf
from quora_han.vectors.lookup import VectorSource
from quora_han.vectors.store import (
    STORE_FILES,
    STORE_FORMAT_VERSION,
    STORE_MANIFEST,
    STORE_MATRIX,
    STORE_TOKENS,
    VectorStore,
    is_store,
    open_store,
)
from quora_han.vectors.unknown import UnknownVector

STORE_CACHE = Path(".cache/vectors")
GLOVE_STORE = STORE_CACHE / "glove"  # Where `embed glove` puts it.
STORE_TOKENS_START = b"[null, null"


def write_matrix_header(file: IO[bytes], rows: int, dim: int) -> None:
    # numpy pads the header so that its length does not depend on the number of rows.
    header = {"descr": "<f4", "fortran_order": False, "shape": (rows, dim)}
    np.lib.format.write_array_header_1_0(file, header)


def stream_into_store(
    source: AnyVectorFile, matrix_file: IO[bytes], tokens_file: IO[bytes]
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


def store_source_record(source: AnyVectorFile) -> dict[str, Any]:
    return {"file": source.path.name, "member": source.member, **source.fingerprint()}


def store_partials(folder: Path) -> list[Path]:
    return [path for name in STORE_FILES for path in folder.glob(f".partial-*-{name}")]


def write_store(source: AnyVectorFile, out: Path) -> VectorStore:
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


def build_store(source: AnyVectorFile, out: Path) -> VectorStore:
    """Stream `source` into a store at `out`. If that fails, a store already there stays good."""
    with folder_lock(out):
        check_store_target(out)
        return write_store(source, out)


def cached_store(source: AnyVectorFile, cache: Path) -> VectorStore:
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


def as_store(source: VectorSource, cache: Path = STORE_CACHE) -> VectorStore:
    if isinstance(source, VectorStore):
        return source
    return cached_store(AnyVectorFile(source.path, source.member), cache)


class StoreShelf(StreamShelf):
    """Reads a vector file only once, into a store that later runs open in seconds."""

    def __init__(self, given: dict[str, VectorSource], folder: Path | None) -> None:
        super().__init__(given, folder)
        if not self.sets and is_store(GLOVE_STORE):
            self.sets["glove"] = open_store(GLOVE_STORE)

    def open(self, name: str) -> VectorSource:
        self.sets[name] = as_store(self.sets[name])
        return self.sets[name]
