"""A pipe that can be opened again and again, as the table readers open a file."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PosixPath
from tempfile import TemporaryFile
from typing import IO, Any

from quora_han.base.streams import read_faults_named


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
