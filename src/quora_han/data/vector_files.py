"""The UNK vector, which a full and a partial read of a file must draw alike.

Vector files as the competition has them: finding them, and streaming them once.

Vector files as people have them: compressed, binary, or saved again by an editor.
"""

import math
import re
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import numpy as np

from quora_han.core.logs import progress_bar
from quora_han.data.streams import (
    UNPACKERS,
    open_input_bytes,
    read_faults_named,
    source_label,
    zip_members,
)
from quora_han.data.vector_formats import (
    VectorBlock,
    VectorSelection,
    binary_vector_blocks,
    text_vector_blocks,
)

UNK_SAMPLE_VECTORS, UNK_SEED = 10_000, 2016


class UnknownVector:
    """A Gaussian draw with the mean and deviation of the first vectors that it observes."""

    def __init__(self) -> None:
        # Kept by row, so that rounding does not depend on where the blocks were cut.
        self.dim, self.sums, self.squares = 0, list[float](), list[float]()

    def observe(self, vectors: np.ndarray) -> None:
        self.dim = vectors.shape[1]
        sample = vectors[: UNK_SAMPLE_VECTORS - len(self.sums)].astype(np.float64)
        self.sums += sample.sum(axis=1).tolist()
        self.squares += np.square(sample).sum(axis=1).tolist()

    def draw(self) -> np.ndarray:
        count = len(self.sums) * self.dim
        mean = math.fsum(self.sums) / count
        deviation = math.sqrt(max(0.0, math.fsum(self.squares) / count - mean**2))
        # Unlike Generator, RandomState promises the same numbers in every numpy release.
        return np.random.RandomState(UNK_SEED).normal(mean, deviation, self.dim).astype(np.float32)


COMPETITION_VECTOR_NAMES = {
    "glove.840b": "glove",
    "paragram_300": "paragram",
    "wiki-news-300d": "fasttext",
    "googlenews-vectors": "word2vec",
}
VECTOR_FILE_NAME = re.compile(r"(?!readme|licen[sc]e|\.).*\.(txt|vec|bin)(\.gz|\.bz2)?", re.I)


VECTOR_CHUNK_BYTES = 1 << 21
VECTOR_CHUNKS_AHEAD = 4
AS_TEXT = "Write each word and its numbers on a line of a .txt file"
# Known by their first bytes, and never opened: a pickle can run code.
OTHER_CONTAINERS = {
    rb"\x80[\x02-\x05]|c(copy_reg|gensim[.\w]+)\n|\(dp\d\n": (
        "a pickle, such as a gensim model, and is not opened because it could run code. If you "
        "trust it, load it yourself and export it with gensim's save_word2vec_format"
    ),
    rb"\xba\x16\x4f\x2f": "a fastText model. Pass the .vec file that comes with it",
    rb"\x93NUMPY": f"a numpy array, which has no words. {AS_TEXT}",
    rb"\x89HDF|SQLite format 3|PAR1\x15|(?s:.{2})\0{6}\{\"": f"a database or tensors. {AS_TEXT}",
    rb"\{\s*\"": f"JSON. {AS_TEXT}",
}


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
        return PurePosixPath(re.sub(r"(?i).*/|\.(gz|bz2)$", "", self.member or self.path.name))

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
        total = None if self.path.suffix.lower() in UNPACKERS else self.fingerprint()["bytes"]
        with (
            open_input_bytes(self.path, self.member, OTHER_CONTAINERS) as stream,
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


def vector_files_in(folder: Path) -> dict[str, VectorFile]:
    """An input folder's vector files by name. The zip wins, as its checksum shows damage."""
    known, archive = COMPETITION_VECTOR_NAMES.values(), folder / "embeddings.zip"
    files = zipped_vector_files(archive) if archive.is_file() else []
    for path in (p for each in ("*", "*/*", "embeddings/*/*") for p in sorted(folder.glob(each))):
        is_meant = (
            VectorFile(path).name in known or path.relative_to(folder).parts[0] == "embeddings"
        )
        if is_meant and VECTOR_FILE_NAME.fullmatch(path.name) and path.is_file():
            files.append(VectorFile(path))
    return {f.name: next(first for first in files if first.name == f.name) for f in files}


def zipped_vector_files(path: Path) -> list[VectorFile]:
    members = list(zip_members(path))
    likely = [name for name in members if VECTOR_FILE_NAME.fullmatch(PurePosixPath(name).name)]
    return [VectorFile(path, name) for name in likely or members]
