"""Files that appear whole or not at all, carry a version, and have one writer."""

import fcntl
import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from quora_han.base.errors import InputError


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yield a temporary name beside `path`, and rename it to `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".partial-{uuid.uuid4().hex[:8]}-{path.name}")
    try:
        yield partial
        with partial.open("rb") as written:
            os.fsync(written.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic_path(path) as partial:
        partial.write_text(text, encoding="utf-8")


def write_json(path: Path, content: Any) -> None:
    write_text(path, json.dumps(content, indent=1, allow_nan=False) + "\n")


def check_version(path: Path, found: object, supported: int) -> None:
    if not isinstance(found, int) or found < 1:
        raise InputError(f"{path}: no valid format_version. Restore the file, or make it again.")
    if found > supported:
        raise InputError(
            f"{path}: format_version {found} is newer than this release reads ({supported}). "
            "Upgrade quora-han."
        )


def read_versioned_json(path: Path, supported: int) -> dict[str, Any]:
    try:
        content = json.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InputError(
            f"{path}: cannot be read ({error}). Restore the file, or make it again."
        ) from None
    version = content.get("format_version") if isinstance(content, dict) else None
    check_version(path, version, supported)
    return content


@contextmanager
def folder_lock(folder: Path, *, wait: bool = False) -> Iterator[None]:
    """Create `folder` and be its only writer. The system frees the lock if the process dies."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except (FileExistsError, NotADirectoryError, PermissionError) as error:
        raise InputError(
            f"{folder}: cannot be made a folder ({error.strerror}). Choose another place."
        ) from None
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except BlockingIOError:
            raise InputError(
                f"{folder}: another command is writing here. Wait for it, or choose another folder."
            ) from None
        yield
    finally:
        os.close(descriptor)
