"""What every kind of table file offers, and the lines of those that are text.

A pipe that can be opened again and again, as the table readers open a file.
"""

import codecs
import io
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PosixPath, PurePosixPath
from tempfile import TemporaryFile
from typing import IO, Any, Protocol

from quora_han.core.errors import InputError
from quora_han.data.streams import UNPACKERS, open_input_bytes, read_faults_named, source_label

NumberedRows = Iterator[tuple[int, Sequence[str]]]  # Each row's line, and its values.
MAX_ROW_CHARS = 4_000_000
# Bytes that do not decode arrive as lone surrogates, so that their line can be named.
UNDECODED_BYTE = re.compile(r"[\ud800-\udfff]")
NOT_TEXT = {rb"PAR1\x15": "a Parquet file. End its name in .parquet"}


class OpenTable(Protocol):
    place: str  # The file, and its header's line.
    names: list[str]
    remedy: str  # For a column that is missing.

    def rows(self, positions: list[int], keys: Sequence[str] = ()) -> NumberedRows:
        """`keys` are the settings that name those columns. A mere look gives none."""


@dataclass(frozen=True)
class TableFile:
    path: Path
    member: str | None
    encoding: str

    def __str__(self) -> str:
        return source_label(self.path, self.member)

    @property
    def suffix(self) -> str:
        name = PurePosixPath((self.member or self.path.name).lower())
        return (name.with_suffix("") if name.suffix in UNPACKERS else name).suffix

    def lines(self) -> Iterator[str]:
        """From the start, each time it is called."""
        with open_input_bytes(self.path, self.member, NOT_TEXT) as stream:
            try:
                text = io.TextIOWrapper(stream, self.encoding, errors="surrogateescape")
            except LookupError:
                raise InputError(
                    f"{self}: the `encoding` setting {self.encoding!r} is not a text encoding. "
                    "Try utf-8, cp1252 or utf-16."
                ) from None
            yield from checked_lines(text, str(self))


def checked_lines(text: io.TextIOWrapper, label: str) -> Iterator[str]:
    readline, number = text.readline, 1
    try:
        line = readline(MAX_ROW_CHARS + 1).removeprefix("\ufeff")
        if "\0" in line:  # UTF-16 without its mark is valid UTF-8, but it is not text.
            raise UnicodeError
        while line:
            if not line.isascii() and UNDECODED_BYTE.search(line):
                raise UnicodeError
            if len(line) >= MAX_ROW_CHARS:
                raise overlong_row(label, number)
            yield line
            number += 1
            line = readline(MAX_ROW_CHARS + 1)
    except UnicodeError:
        raise wrong_encoding(f"{label}, line {number}", text.encoding) from None


def wrong_encoding(place: str, encoding: str) -> InputError:
    others = {
        "utf-8": ("cp1252", "utf-16"),
        "utf-8-sig": ("cp1252", "utf-16"),
        "cp1252": ("latin-1", "utf-16"),
        "iso8859-1": ("utf-16", "utf-16-le"),
    }.get(codecs.lookup(encoding).name, ("utf-8", "latin-1"))
    return InputError(
        f"{place}: not {encoding.upper()} text. Mend the line if it is the only one, or name the "
        f"file's encoding in the `encoding` setting, as in --set encoding={others[0]} or "
        f"--set encoding={others[1]}."
    )


def overlong_row(label: str, line: int) -> InputError:
    return InputError(
        f"{label}, line {line}: the row passes the limit of {MAX_ROW_CHARS:,} characters. "
        "Shorten it, or close the quote that it leaves open."
    )


def no_rows(place: str, cause: str) -> InputError:
    return InputError(f"{place}: {cause}. Check that the file is whole.")


def is_pipe(path: Path) -> bool:
    return str(path) == "-" or (path.exists() and not path.is_file())


class PipeReader(io.RawIOBase):
    """Reads what earlier readers left in `spool`, and then what the pipe has ready."""

    def __init__(self, pipe: int, spool: IO[bytes] | None) -> None:
        self.pipe, self.spool, self.place = pipe, spool, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        content = os.pread(self.spool.fileno(), len(buffer), self.place) if self.spool else b""
        if not content:
            content = os.read(self.pipe, len(buffer))
            if self.spool:
                self.spool.write(content)
                self.spool.flush()
        buffer[: len(content)] = content
        self.place += len(content)
        return len(content)


class PipePath(PosixPath):
    pipe: int
    spool: IO[bytes] | None

    def open(self, *_: Any, **__: Any) -> Any:
        return io.BufferedReader(PipeReader(self.pipe, self.spool))

    def is_file(self, **_: Any) -> bool:
        return False


@contextmanager
def opened_pipe(source: Path, *, once: bool) -> Iterator[Path]:
    """Unless it is read only `once`, what has come is kept in a temporary file."""
    is_stdin = str(source) == "-"
    path = PipePath("stdin" if is_stdin else source)
    with read_faults_named(str(path)):
        path.pipe = os.dup(0) if is_stdin else os.open(source, os.O_RDONLY)
    with io.FileIO(path.pipe), TemporaryFile() as spool:
        path.spool = None if once else spool
        yield path


TABLE_SUFFIXES = [".csv", ".csv.zip", ".csv.gz", ".zip", ".tsv", ".tsv.zip", ".tsv.gz"]

TABLE_SUFFIXES += [".jsonl", ".jsonl.zip", ".jsonl.gz", ".ndjson", ".parquet"]


def find_table(folder: Path, stem: str) -> Path | None:
    """The folder's table called `stem`, plain or compressed, in any letter case."""
    files = sorted(path for path in folder.glob("*") if path.is_file() or path.is_symlink())
    by_name = {path.name.lower(): path for path in files}
    names = (stem.lower() + suffix for suffix in TABLE_SUFFIXES)
    return next((by_name[name] for name in names if name in by_name), None)


def column_key(name: str) -> str:
    """One key for `question_text` and ` Question Text`."""
    return "_".join(name.casefold().split())
