"""Table files below the level of their format: their lines, folders of texts, and pipes.

`OpenTable` is what the reader of each format offers. `delimited.py` has the one for CSV and TSV,
and `record_tables.py` has the others.
"""

import codecs
import hashlib
import io
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from tempfile import TemporaryFile
from typing import IO, Any, ClassVar, Protocol

from quora_han.core.errors import InputError
from quora_han.core.files import file_digest, visible_files
from quora_han.data.streams import (
    UNPACKERS,
    Signatures,
    open_input_bytes,
    read_faults_named,
    source_label,
)

NumberedRows = Iterator[tuple[int, Sequence[str]]]  # The line where each row starts; its values.

# The name of a file with one text in a folder of such. Newsgroup posts have only a number.
TEXT_FILE_NAME = re.compile(r"(?i).*\.(txt|text|md|eml)|[^.]+|[\d.]+|\d+\.[0-9a-f]{32}")
MAX_ROW_CHARS = 4_000_000  # So that an unclosed quote cannot pull a whole file into memory.
START_CHARS = 100  # Enough of a file's start to tell its format.
BYTE_ORDER_MARK = "\ufeff"
# A byte that does not decode is read as a lone surrogate, so that its line can be named.
UNDECODED_BYTE = re.compile(r"[\ud800-\udfff]")
NOT_TEXT: Signatures = {rb"PAR1\x15": "a Parquet file. End its name in .parquet"}
# The two encodings to suggest when one fails, by its name in `codecs`.
ENCODINGS_TO_TRY = {
    "utf-8": ("cp1252", "utf-16"),
    "utf-8-sig": ("cp1252", "utf-16"),
    "cp1252": ("latin-1", "utf-16"),
    "iso8859-1": ("utf-16", "utf-16-le"),
}


class OpenTable(Protocol):
    """A table whose column names are known, and whose rows can be read any number of times."""

    names: list[str]
    place: str  # How a message names the file and its header's line.
    remedy: str  # What else to suggest when a column is missing.

    def rows(self, positions: list[int], keys: Sequence[str] = ()) -> NumberedRows:
        """Each row's values in the columns at `positions`, as text.

        `keys` holds the setting that names each of those columns, so that a cell which does not
        suit its setting can be refused. A preview passes none, and then no cell is refused.
        """


@dataclass(frozen=True)
class TableFile:
    """Where a table is stored: in a file, in the `member` of a zip, or in a folder."""

    path: Path
    member: str | None
    encoding: str
    line_end: str | None = None  # The only thing that ends a line, if a lone "\r" must not.
    known_separator: ClassVar[str] = ""  # Between the fields of `lines`, if we write them.

    def __str__(self) -> str:
        """How a message names it."""
        return source_label(self.path, self.member)

    @property
    def suffix(self) -> str:
        """The suffix that tells the format, in lower case: `.csv` for `Train.CSV.gz`."""
        name = PurePosixPath((self.member or self.path.name).lower())
        if name.suffix in UNPACKERS:
            name = name.with_suffix("")
        return name.suffix

    def lines(self) -> Iterator[str]:
        """The decoded lines, with their line breaks. Each call reads from the start."""
        with open_input_bytes(self.path, self.member, NOT_TEXT) as stream:
            text = self.decoded(stream)
            number = 1
            try:
                line = text.readline(MAX_ROW_CHARS + 1).removeprefix(BYTE_ORDER_MARK)
                if "\0" in line:  # UTF-16 without its mark is valid UTF-8, but it is not text.
                    raise UnicodeError
                while line:
                    if not line.isascii() and UNDECODED_BYTE.search(line):
                        raise UnicodeError
                    if len(line) >= MAX_ROW_CHARS:
                        raise overlong_row(str(self), number)
                    yield line
                    number += 1
                    line = text.readline(MAX_ROW_CHARS + 1)
            except UnicodeError:
                raise wrong_encoding(f"{self}, line {number}", self.encoding) from None

    def start(self) -> str:
        """The first few characters after any white space, which may tell the format."""
        with open_input_bytes(self.path, self.member, NOT_TEXT) as stream, suppress(UnicodeError):
            return self.decoded(stream).read(START_CHARS).removeprefix(BYTE_ORDER_MARK).lstrip()
        return ""  # Reading its lines will name the fault.

    def text(self) -> str:
        """The whole decoded text, however long its lines are."""
        with open_input_bytes(self.path, self.member, NOT_TEXT) as stream:
            try:
                text = self.decoded(stream).read().removeprefix(BYTE_ORDER_MARK)
            except UnicodeError:
                raise wrong_encoding(str(self), self.encoding) from None
        if fault := UNDECODED_BYTE.search(text) or re.match(r".?\0", text):
            line = text.count("\n", 0, fault.start()) + 1
            raise wrong_encoding(f"{self}, line {line}", self.encoding)
        return text

    def decoded(self, stream: IO[bytes]) -> io.TextIOWrapper:
        """The stream as text, in which each byte that does not decode is an UNDECODED_BYTE."""
        try:
            return io.TextIOWrapper(stream, self.encoding, "surrogateescape", self.line_end)
        except LookupError:
            raise InputError(
                f"{self}: the `encoding` setting {self.encoding!r} is not a text encoding. "
                "Try utf-8, cp1252 or utf-16."
            ) from None


def is_text_file(path: Path) -> bool:
    """Whether a file's name suits a single text."""
    return bool(TEXT_FILE_NAME.fullmatch(path.name))


def class_folders(folder: Path) -> list[Path]:
    """The folders inside `folder` that each hold one class's texts, a file for each."""
    return [path for path in sorted(folder.glob("[!.]*")) if holds_texts(path)]


def text_files(folder: Path) -> list[Path]:
    """The files that are a folder's rows, in order. One beside the classes' folders is a note."""
    nested = [path for one in class_folders(folder) for path in visible_files(one, "**/*")]
    return list(filter(is_text_file, nested or visible_files(folder)))


def table_digest(path: Path) -> str:
    """The SHA-256 of a table's file, or of the names and the digests of a folder's texts."""
    if not path.is_dir():
        return file_digest(path)
    lines = (f"{file.relative_to(path)} {file_digest(file)}" for file in text_files(path))
    return hashlib.sha256(os.fsencode("\n".join(lines))).hexdigest()


def holds_texts(folder: Path) -> bool:
    """Whether this is a folder in which at least half of the files are single texts."""
    files = visible_files(folder)
    return 0 < len(files) <= 2 * sum(map(is_text_file, files))


def column_key(name: str) -> str:
    """The form in which column names are compared: `question_text` for ` Question Text`."""
    return "_".join(name.casefold().split())


def spelled_in(names: Sequence[str], name: str) -> str:
    """A column's name as it is spelled among a table's `names`, or "" if it is not there."""
    alike = (own for own in names if column_key(own) == column_key(name))
    return name if name in names else next(alike, "")


def wrong_encoding(place: str, encoding: str) -> InputError:
    """The error for bytes that do not decode, with two other encodings to try."""
    first, second = ENCODINGS_TO_TRY.get(codecs.lookup(encoding).name, ("utf-8", "latin-1"))
    return InputError(
        f"{place}: not {encoding.upper()} text. Mend the line if it is the only one, or name the "
        f"file's encoding in the `encoding` setting, as in --set encoding={first} or "
        f"--set encoding={second}."
    )


def overlong_row(label: str, line: int) -> InputError:
    """The error for a row that passes MAX_ROW_CHARS."""
    return InputError(
        f"{label}, line {line}: the row passes the limit of {MAX_ROW_CHARS:,} characters. "
        "Shorten it, or close the quote that it leaves open."
    )


def no_rows(place: str, cause: str) -> InputError:
    """The error for a table without rows."""
    return InputError(f"{place}: {cause}. Check that the file is whole.")


# Pipes. The readers open a file several times: to find its header, to preview it and to read it.
# A pipe gives its bytes only once, so they are copied to a temporary file, the spool, on the way.


def is_pipe(path: Path) -> bool:
    """Whether the path is `-`, for standard input, or exists but is neither file nor folder."""
    return str(path) == "-" or (path.exists() and not path.is_file() and not path.is_dir())


def is_folder(path: Path) -> bool:
    """Whether the path is a folder. A pipe is none, even if one happens to be called `stdin`."""
    return not isinstance(path, PipePath) and path.is_dir()


class PipeReader(io.RawIOBase):
    """Reads a pipe from its start: first what earlier readers left in the spool, then the rest."""

    def __init__(self, pipe: int, spool: IO[bytes] | None) -> None:
        self.pipe = pipe
        self.spool = spool
        self.position = 0

    def readable(self) -> bool:
        """Always true. `io.BufferedReader` asks."""
        return True

    def readinto(self, buffer: Any) -> int:
        """Put the bytes that are ready in `buffer`, without waiting to fill it, and count them."""
        content = self.next_bytes(len(buffer))
        buffer[: len(content)] = content
        self.position += len(content)
        return len(content)

    def next_bytes(self, size: int) -> bytes:
        """Up to `size` bytes from this reader's position."""
        if self.spool is None:
            return os.read(self.pipe, size)
        content = os.pread(self.spool.fileno(), size, self.position)
        if not content:
            content = os.read(self.pipe, size)
            self.spool.write(content)
            self.spool.flush()
        return content


class PipePath(type(Path())):  # type: ignore[misc]  # Before Python 3.12, Path itself will not do.
    """A pipe that the readers can take for a path."""

    pipe: int  # Its file descriptor.
    spool: IO[bytes] | None

    def open(self, *_: Any, **__: Any) -> Any:
        """A new reader of the pipe's bytes, whatever mode is asked for."""
        return io.BufferedReader(PipeReader(self.pipe, self.spool))

    def is_file(self, **_: Any) -> bool:
        """Always false, even if a file happens to be called `stdin`."""
        return False


@contextmanager
def opened_pipe(source: Path, *, once: bool) -> Iterator[Path]:
    """Yield a path that reads the pipe. If it will be opened only `once`, nothing is spooled."""
    is_stdin = str(source) == "-"
    path = PipePath("stdin" if is_stdin else source)
    with read_faults_named(str(path)):
        path.pipe = os.dup(0) if is_stdin else os.open(source, os.O_RDONLY)
    with io.FileIO(path.pipe), TemporaryFile() as spool:  # The FileIO closes the descriptor.
        path.spool = None if once else spool
        yield path
