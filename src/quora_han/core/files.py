"""Files that appear whole or not at all, their format versions, and one writer for a folder."""

import hashlib
import json
import os
import re
import shutil
import sys
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

from quora_han.core.errors import InputError

Json = dict[str, Any]

STDOUT_DESCRIPTOR = 1
# The paths of a descriptor that the shell has opened already, as in `--out /dev/fd/3 3>>FILE`.
OPEN_DESCRIPTOR = re.compile(r"/dev/(std(out|err)|fd/\d+)|/proc/[\w-]+/fd/\d+")


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yield a temporary name beside `path`, and rename it to `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".partial-{uuid.uuid4().hex[:8]}-{path.name}")
    try:
        yield partial
        # Without this, a power cut could keep the rename and lose the content.
        with partial.open("r+b") as written:
            os.fsync(written.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Write UTF-8 text, whole or not at all."""
    with atomic_path(path) as partial:
        partial.write_text(text, encoding="utf-8")


def write_json(path: Path, content: object) -> None:
    """Write JSON, whole or not at all. NaN and infinity are refused, as JSON has neither."""
    write_text(path, json.dumps(content, indent=1, allow_nan=False) + "\n")


def check_version(path: Path, found: object, supported: int) -> None:
    """Refuse a file whose `format_version` is not a whole number from 1 to `supported`."""
    if not isinstance(found, int) or found < 1:
        raise InputError(f"{path}: no valid format_version. Restore the file, or make it again.")
    if found > supported:
        raise InputError(
            f"{path}: format_version {found} is newer than this release reads ({supported}). "
            "Upgrade quora-han."
        )


def read_versioned_json(path: Path, supported: int, data: bytes | None = None) -> Json:
    """A JSON object, with its version checked. Pass `data` if the file's bytes are in memory."""
    try:
        content = json.loads(path.read_bytes() if data is None else data)
    except (OSError, ValueError) as error:
        raise InputError(f"{path}: cannot be read ({error}). Restore it, or remake it.") from None
    version = content.get("format_version") if isinstance(content, dict) else None
    check_version(path, version, supported)
    return content


def file_digest(path: Path) -> str:
    """The SHA-256 of a file's bytes."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def visible_files(folder: Path, pattern: str = "*") -> list[Path]:
    """The folder's files in order, without the hidden ones that systems and editors leave."""
    return sorted(
        path
        for path in folder.glob(pattern)
        if path.is_file() and not any(part[0] == "." for part in path.relative_to(folder).parts)
    )


def remove_all(paths: Iterable[Path]) -> None:
    """Remove files and whole folders, where they exist. A link is removed, and never followed."""
    for path in paths:
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)


@contextmanager
def folder_lock(folder: Path, *, wait: bool = False) -> Iterator[None]:
    """Create `folder` and be its only writer. The system frees the lock if the process dies.

    If another process holds the lock, `wait` chooses between waiting for it and refusing.
    """
    import fcntl  # Not at the top: Windows lacks it, and serving takes no lock.

    try:
        folder.mkdir(parents=True, exist_ok=True)
        TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(
            f"{folder}: cannot be made a folder to write in ({error.strerror}). "
            "Choose another place."
        ) from None
    mode = fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, mode)
        except BlockingIOError:
            raise InputError(
                f"{folder}: another command is writing here. Wait for it, or choose another folder."
            ) from None
        yield
    finally:
        os.close(descriptor)


def is_stdout(path: Path) -> bool:
    """Whether `path` is `-`, or any name for what the standard output is connected to."""
    if str(path) == "-":
        return True
    return path.exists() and os.path.samestat(path.stat(), os.fstat(STDOUT_DESCRIPTOR))


def is_stream(path: Path) -> bool:
    """Whether `path` is a pipe, a device or an open descriptor, which must never be replaced."""
    is_special = path.exists() and not path.is_file()
    return is_special or is_stdout(path) or bool(OPEN_DESCRIPTOR.fullmatch(str(path)))


@contextmanager
def user_output(path: Path) -> Iterator[IO[bytes]]:
    """Open the place that the user named for a result: the standard output, a stream or a file.

    A file appears whole or not at all, and a link to one stays a link.
    """
    if is_stdout(path):
        sys.stdout.flush()
        with open(STDOUT_DESCRIPTOR, "wb", closefd=False) as file:
            yield file
    elif is_stream(path):
        with path.open("ab") as file:
            yield file
    else:
        with atomic_path(path.resolve()) as partial, partial.open("wb") as file:
            yield file


def write_output(path: Path, text: str) -> None:
    """Write UTF-8 text to the place that the user named for it."""
    with user_output(path) as file:
        file.write(text.encode())
