"""A place that the user names for a result: a file, a pipe or the standard output."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from quora_han.base.files import atomic_path

OPEN_DESCRIPTOR = re.compile(r"/dev/(std(out|err)|fd/\d+)|/proc/[\w-]+/fd/\d+")


def is_stdout(path: Path) -> bool:
    return str(path) == "-" or (path.exists() and os.path.samestat(path.stat(), os.fstat(1)))


def is_stream(path: Path) -> bool:
    """Whether it must be written to, and never replaced."""
    is_special = path.exists() and not path.is_file()
    return is_special or is_stdout(path) or bool(OPEN_DESCRIPTOR.fullmatch(str(path)))


@contextmanager
def user_output(path: Path) -> Iterator[IO[bytes]]:
    """A file appears whole or not at all, and a link to one stays a link."""
    if is_stdout(path):
        sys.stdout.flush()
        with open(1, "wb", closefd=False) as file:
            yield file
    elif is_stream(path):
        with path.open("ab") as file:
            yield file
    else:
        with atomic_path(path.resolve()) as partial, partial.open("wb") as file:
            yield file


def write_output(path: Path, text: str) -> None:
    with user_output(path) as file:
        file.write(text.encode())
