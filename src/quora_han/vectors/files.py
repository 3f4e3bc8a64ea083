"""Vector files as downloaded: finding them, and streaming them once."""

import re
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import numpy as np

from quora_han.base.errors import InputError
from quora_han.base.logs import progress_bar
from quora_han.data.streams import (
    brief_repr,
    is_zip_name,
    open_input_bytes,
    read_faults_named,
    source_label,
    zip_members,
)
from quora_han.vectors.formats import (
    VectorBlock,
    VectorSelection,
    binary_vector_blocks,
    text_vector_blocks,
)
from quora_han.vectors.unknown import UNK_SAMPLE_VECTORS, UnknownVector

COMPETITION_VECTOR_NAMES = {
    "glove.840b": "glove",
    "paragram_300": "paragram",
    "wiki-news-300d": "fasttext",
    "googlenews-vectors": "word2vec",
}
VECTOR_FILE_NAME = re.compile(r"(?!readme|licen[sc]e|\.).*\.(txt|vec|bin)(\.gz)?", re.IGNORECASE)
VECTOR_CHUNK_BYTES = 1 << 20
VECTOR_CHUNKS_AHEAD = 8


@dataclass
class FoundVectors:
    rows: np.ndarray  # (tokens,), int32: an index into `matrix`, or -1 when the token is absent
    matrix: np.ndarray  # (any, dim), float32; may be a store's read-only memmap
    unk: np.ndarray  # (dim,), float32


@dataclass(frozen=True)
class VectorFile:
    """A file of vectors at `path`, or the `member` of a zip there."""

    path: Path
    member: str | None = None

    @property
    def file_name(self) -> PurePosixPath:
        return PurePosixPath(PurePosixPath(self.member or self.path).name.removesuffix(".gz"))

    @property
    def name(self) -> str:
        """The short name of one of the competition's four files, or else the file's stem."""
        stem = self.file_name.stem
        known = COMPETITION_VECTOR_NAMES.items()
        return next((name for prefix, name in known if stem.lower().startswith(prefix)), stem)

    def fingerprint(self) -> dict[str, int]:
        """Figures that change when the content does, found without reading it."""
        if self.member and (entry := zip_members(self.path).get(self.member)):
            return {"bytes": entry.file_size, "crc32": entry.CRC}
        with read_faults_named(str(self.path)):
            status = self.path.stat()
        return {
            "bytes": status.st_size,
            "modified_ns": status.st_mtime_ns,
            "changed_ns": status.st_ctime_ns,  # Copying tools restore the other time.
        }

    def chunks(self) -> Generator[bytes, None, None]:
        """The bytes, read ahead in a thread so that inflating overlaps parsing."""
        total = None if self.path.suffix.lower() == ".gz" else self.fingerprint()["bytes"]
        with (
            open_input_bytes(self.path, self.member) as stream,
            ThreadPoolExecutor(1) as reader,
            progress_bar(f"{self.name} vectors", total, unit="B", unit_scale=True) as bar,
        ):
            ahead = deque(
                reader.submit(stream.read, VECTOR_CHUNK_BYTES) for _ in range(VECTOR_CHUNKS_AHEAD)
            )
            while chunk := ahead.popleft().result():
                ahead.append(reader.submit(stream.read, VECTOR_CHUNK_BYTES))
                bar.update(len(chunk))
                yield chunk

    def blocks(self, selection: VectorSelection | None = None) -> Iterator[VectorBlock]:
        """Every vector in file order, repeats included; or at least those selected."""
        binary = self.file_name.suffix.lower() == ".bin"
        parse = binary_vector_blocks if binary else text_vector_blocks
        with closing(self.chunks()) as chunks:
            yield from parse(chunks, source_label(self.path, self.member), selection)

    def lookup(self, tokens: Sequence[str]) -> FoundVectors:
        """The vectors of distinct `tokens`, from one pass that skips most other lines."""
        pending = {token: place for place, token in enumerate(tokens)}
        unknown, places, parts = UnknownVector(), [], []
        for block in self.blocks(VectorSelection(UNK_SAMPLE_VECTORS, tokens)):
            unknown.observe(block.vectors)
            found = np.array([pending.pop(token, -1) for token in block.tokens])
            places.append(found[found >= 0])
            parts.append(block.vectors[found >= 0])
        matrix = np.concatenate(parts)
        rows = np.full(len(tokens), -1, np.int32)
        rows[np.concatenate(places)] = np.arange(len(matrix))
        return FoundVectors(rows, matrix, unknown.draw())


def zipped_vector_files(path: Path) -> list[VectorFile]:
    members = list(zip_members(path))
    likely = [name for name in members if VECTOR_FILE_NAME.fullmatch(PurePosixPath(name).name)]
    return [VectorFile(path, name) for name in likely or members]


def locate_vector_file(path: Path, member: str | None = None) -> VectorFile:
    """`member` is a member's name or a short one. The default is GloVe, or the only file."""
    if not path.is_file():
        raise InputError(f"{path}: no such file. Pass a vector file, or a zip that holds one.")
    if not is_zip_name(path):
        if member not in (None, VectorFile(path).name):
            raise InputError(f"{path}: not a zip, so it has no member {member!r}. Leave that out.")
        return VectorFile(path)
    if member in zip_members(path):
        return VectorFile(path, member)
    files = zipped_vector_files(path)
    if member is None and len(files) == 1:
        return files[0]
    name = (member or "glove").lower()
    matches = [file for file in files if name in (file.name.lower(), file.file_name.name.lower())]
    if len(matches) != 1:
        listed = ", ".join(brief_repr(str(file.member)) for file in files[:20]) or "nothing"
        raise InputError(
            f"{path}: {'several members match' if matches else 'no member matches'} {name!r}. "
            f"Choose one with --member; the zip holds {listed}."
        )
    return matches[0]


def vector_files_in(folder: Path) -> dict[str, VectorFile]:
    """An input folder's vector files by name. The zip wins, as its checksum shows damage."""
    known = COMPETITION_VECTOR_NAMES.values()
    files = [
        VectorFile(path)
        for pattern in ("*", "*/*", "embeddings/*/*")
        for path in sorted(folder.glob(pattern))
        if VECTOR_FILE_NAME.fullmatch(path.name)
        and (VectorFile(path).name in known or path.relative_to(folder).parts[0] == "embeddings")
        and path.is_file()
    ]
    if (folder / "embeddings.zip").is_file():
        files = zipped_vector_files(folder / "embeddings.zip") + files
    by_name: dict[str, VectorFile] = {}
    for file in files:
        by_name.setdefault(file.name, file)
    return by_name
