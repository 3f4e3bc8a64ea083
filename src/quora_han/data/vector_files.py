"""Files of word vectors: finding them in an input folder, and reading one in a single pass.

A file may be text or word2vec's binary, and plain, compressed or a member of a zip.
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

UNK_SAMPLE_VECTORS = 10_000  # Only the first vectors shape UNK, so a partial read can draw it too.
UNK_SEED = 2016
VECTOR_CHUNK_BYTES = 1 << 21  # How much of a file is read, and then parsed, at a time.
VECTOR_CHUNKS_AHEAD = 4  # How far the reading thread may run ahead of the parser.

# How each of the competition's four files begins its name, and the short name that settings use.
COMPETITION_VECTOR_NAMES = {
    "glove.840b": "glove",
    "paragram_300": "paragram",
    "wiki-news-300d": "fasttext",
    "googlenews-vectors": "word2vec",
}
VECTOR_FILE_NAME = re.compile(r"(?!readme|licen[sc]e|\.).*\.(txt|vec|bin)(\.gz|\.bz2)?", re.I)
UNPACKED_FILE_GLOBS = ("*", "*/*", "embeddings/*/*")  # Where an input folder may hold them.

CONVERT_TO_TEXT = "Write each word and its numbers on a line of a .txt file"
# Other ways to keep vectors, which are refused by their first bytes, and what the message says.
OTHER_CONTAINERS = {
    rb"\x80[\x02-\x05]|c(copy_reg|gensim[.\w]+)\n|\(dp\d\n": (
        "a pickle, such as a gensim model, and is not opened because it could run code. If you "
        "trust it, load it yourself and export it with gensim's save_word2vec_format"
    ),
    rb"\xba\x16\x4f\x2f": "a fastText model. Pass the .vec file that comes with it",
    rb"\x93NUMPY": f"a numpy array, which has no words. {CONVERT_TO_TEXT}",
    # HDF5, SQLite, Parquet and safetensors.
    rb"\x89HDF|SQLite format 3|PAR1\x15|(?s:.{2})\0{6}\{\"": (
        f"a database or tensors. {CONVERT_TO_TEXT}"
    ),
    rb"\{\s*\"": f"JSON. {CONVERT_TO_TEXT}",
}


@dataclass
class FoundVectors:
    """What a file or a store holds for some tokens, and its vector for unknown words."""

    rows: np.ndarray  # (tokens,), int32: an index into `matrix`, or -1 when the token is absent
    matrix: np.ndarray  # (any, dim), float32; may be a store's read-only memmap
    unk: np.ndarray  # (dim,), float32


class UnknownVector:
    """Makes UNK: a Gaussian draw with the mean and deviation of a file's first vectors."""

    def __init__(self) -> None:
        self.dim = 0
        # There is a sum for each vector, so that rounding does not depend on where blocks end.
        self.sums: list[float] = []
        self.sums_of_squares: list[float] = []

    def observe(self, vectors: np.ndarray) -> None:
        """Add the file's next vectors, (rows, dim), to the sample until that is full."""
        self.dim = vectors.shape[1]
        sample = vectors[: UNK_SAMPLE_VECTORS - len(self.sums)].astype(np.float64)
        self.sums += sample.sum(axis=1).tolist()
        self.sums_of_squares += np.square(sample).sum(axis=1).tolist()

    def draw(self) -> np.ndarray:
        """The vector, as (dim,) float32. The same sample always gives the same one."""
        count = len(self.sums) * self.dim
        mean = math.fsum(self.sums) / count
        variance = math.fsum(self.sums_of_squares) / count - mean**2
        deviation = math.sqrt(max(0.0, variance))
        # Unlike Generator, RandomState promises the same numbers in every numpy release.
        return np.random.RandomState(UNK_SEED).normal(mean, deviation, self.dim).astype(np.float32)


@dataclass(frozen=True)
class VectorFile:
    """A file of vectors at `path`, or the `member` of a zip there."""

    path: Path
    member: str | None = None

    @property
    def file_name(self) -> PurePosixPath:
        """The file's or the member's name, without its folders or a last .gz or .bz2."""
        return PurePosixPath(re.sub(r"(?i).*/|\.(gz|bz2)$", "", self.member or self.path.name))

    @property
    def name(self) -> str:
        """The short name of one of the competition's four files, or else the file's stem."""
        stem = self.file_name.stem
        for prefix, short_name in COMPETITION_VECTOR_NAMES.items():
            if stem.lower().startswith(prefix):
                return short_name
        return stem

    def fingerprint(self) -> dict[str, int]:
        """Figures that change when the content does, found without reading it."""
        entry = zip_members(self.path).get(self.member) if self.member else None
        if entry is not None:
            return {"bytes": entry.file_size, "crc32": entry.CRC}
        with read_faults_named(str(self.path)):
            status = self.path.stat()
        return {
            "bytes": status.st_size,
            "modified_ns": status.st_mtime_ns,
            "changed_ns": status.st_ctime_ns,  # Copying tools can restore only the time above.
        }

    def lookup(self, tokens: Sequence[str]) -> FoundVectors:
        """The vectors of distinct `tokens`, from one pass that skips most other lines."""
        # A token leaves `pending` when it is found, so one that is repeated keeps its first vector.
        pending = {token: position for position, token in enumerate(tokens)}
        unknown = UnknownVector()
        found_positions = []
        found_vectors = []
        for block in self.blocks(VectorSelection(UNK_SAMPLE_VECTORS, tokens)):
            unknown.observe(block.vectors)
            positions = np.array([pending.pop(token, -1) for token in block.tokens])
            wanted = positions >= 0
            found_positions.append(positions[wanted])
            found_vectors.append(block.vectors[wanted])
        matrix = np.concatenate(found_vectors)
        rows = np.full(len(tokens), -1, np.int32)
        rows[np.concatenate(found_positions)] = np.arange(len(matrix))
        return FoundVectors(rows, matrix, unknown.draw())

    def blocks(self, selection: VectorSelection | None = None) -> Iterator[VectorBlock]:
        """Every vector in the file's order, repeats included; or at least those selected."""
        is_binary = self.file_name.suffix.lower() == ".bin"
        parse = binary_vector_blocks if is_binary else text_vector_blocks
        with closing(self.chunks()) as chunks:
            yield from parse(chunks, source_label(self.path, self.member), selection)

    def chunks(self) -> Generator[bytes, None, None]:
        """The unpacked bytes, read ahead in a thread so that decompressing overlaps parsing."""
        # A .gz or .bz2 file does not say how large it is once unpacked.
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


def vector_files_in(folder: Path) -> dict[str, VectorFile]:
    """An input folder's vector files by name.

    A member of embeddings.zip wins over its unpacked copy, as the zip's checksum shows damage.
    """
    archive = folder / "embeddings.zip"
    zipped = zipped_vector_files(archive) if archive.is_file() else []
    by_name: dict[str, VectorFile] = {}
    for file in (*zipped, *unpacked_vector_files(folder)):
        by_name.setdefault(file.name, file)
    return by_name


def zipped_vector_files(path: Path) -> list[VectorFile]:
    """The members of a zip that are named like vector files, or all of them if none is."""
    members = list(zip_members(path))
    likely = [name for name in members if VECTOR_FILE_NAME.fullmatch(PurePosixPath(name).name)]
    return [VectorFile(path, name) for name in likely or members]


def unpacked_vector_files(folder: Path) -> Iterator[VectorFile]:
    """The competition's vector files in an input folder, and any others under embeddings/."""
    for pattern in UNPACKED_FILE_GLOBS:
        for path in sorted(folder.glob(pattern)):
            if not (VECTOR_FILE_NAME.fullmatch(path.name) and path.is_file()):
                continue
            file = VectorFile(path)
            is_under_embeddings = path.relative_to(folder).parts[0] == "embeddings"
            if is_under_embeddings or file.name in COMPETITION_VECTOR_NAMES.values():
                yield file
