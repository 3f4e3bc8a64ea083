"""Vector files as the competition has them: finding them, and streaming them once."""

import re
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import TypeVar

import numpy as np

from quora_han.base.errors import InputError
from quora_han.settings.catalog import ANY_VECTOR_FILE, find_part
from quora_han.vectors.unknown import UNK_SAMPLE_VECTORS, UnknownVector

COMPETITION_VECTOR_NAMES = {
    "glove.840b": "glove",
    "paragram_300": "paragram",
    "wiki-news-300d": "fasttext",
    "googlenews-vectors": "word2vec",
}
VECTOR_FILE_NAME = re.compile(r"(?!readme|licen[sc]e|\.).*\.(txt|vec|bin)(\.gz|\.bz2)?", re.I)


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

    @staticmethod
    def members_of(path: Path) -> list[str]:
        with zip_or_text_faults_named(path), zipfile.ZipFile(path) as archive:
            return archive.namelist()

    def lines(self) -> Iterator[list[bytes]]:
        """Blocks of lines, read ahead in a thread so that inflating overlaps parsing."""
        source = zipfile.Path(self.path, self.member) if self.member else self.path
        with source.open("rb") as stream, ThreadPoolExecutor(1) as thread:
            ahead = thread.submit(read := lambda: stream.read(1 << 22) + stream.readline())
            while block := ahead.result():
                ahead = thread.submit(read)
                yield block.rstrip().split(b"\n")

    def lookup(self, tokens: Sequence[str]) -> FoundVectors:
        """The vectors of distinct `tokens`, from one pass that skips most other lines."""
        if not (self.member or self.path.name).endswith((".txt", ".vec")):
            return find_part(ANY_VECTOR_FILE)(self.path, self.member).lookup(tokens)
        wanted = {token.encode(errors="replace"): place for place, token in enumerate(tokens)}
        rows, unknown = np.full(len(tokens), -1, np.int32), UnknownVector()
        parts, dim = list[np.ndarray](), 0
        with zip_or_text_faults_named(self.path):
            for lines in self.lines():
                if not dim:  # fastText's file starts with its count of vectors and their width.
                    lines = lines[bool(re.fullmatch(rb"\d+ \d+\s*", lines[0])) :]
                    dim = lines[0].rstrip().count(b" ")
                if len(unknown.sums) == UNK_SAMPLE_VECTORS:
                    lines[1:] = [line for line in lines[1:] if line[: line.find(b" ")] in wanted]
                # Some of GloVe's tokens hold spaces, so the numbers are counted from the end.
                split = [x.split(b" ", x.count(b" ") + 1 - dim) for x in map(bytes.rstrip, lines)]
                vectors = np.loadtxt([fields[-1] for fields in split], np.float32, None, ndmin=2)
                unknown.observe(np.asarray_chkfinite(vectors))
                places = np.array([wanted.pop(b" ".join(fields[:-1]), -1) for fields in split])
                rows[places[places >= 0]] = sum(map(len, parts)) + np.arange(np.sum(places >= 0))
                parts.append(vectors[places >= 0])
            return FoundVectors(rows, np.concatenate(parts), unknown.draw())


FileKind = TypeVar("FileKind", bound=VectorFile)


@contextmanager
def zip_or_text_faults_named(path: Path) -> Iterator[None]:
    try:
        yield
    except (EOFError, IndexError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        remedy = "Download it again, or make a store of it with `quora-han embed`."
        raise InputError(f"{path}: damaged, or not plain vectors ({error}). {remedy}") from None


def vector_files_in(folder: Path, kind: type[VectorFile] = VectorFile) -> dict[str, VectorFile]:
    """An input folder's vector files by name. The zip wins, as its checksum shows damage."""
    known, archive = COMPETITION_VECTOR_NAMES.values(), folder / "embeddings.zip"
    files = zipped_vector_files(archive, kind) if archive.is_file() else []
    for path in (p for each in ("*", "*/*", "embeddings/*/*") for p in sorted(folder.glob(each))):
        is_meant = kind(path).name in known or path.relative_to(folder).parts[0] == "embeddings"
        if is_meant and VECTOR_FILE_NAME.fullmatch(path.name) and path.is_file():
            files.append(kind(path))
    return {f.name: next(first for first in files if first.name == f.name) for f in files}


def zipped_vector_files(path: Path, kind: type[FileKind]) -> list[FileKind]:
    members = kind.members_of(path)
    likely = [name for name in members if VECTOR_FILE_NAME.fullmatch(PurePosixPath(name).name)]
    return [kind(path, name) for name in likely or members]
