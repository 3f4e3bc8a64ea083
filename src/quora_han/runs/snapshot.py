"""A run folder as it was at one moment."""

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from quora_han.base.errors import InputError
from quora_han.runs.folder import RUN_ENTRIES


class Snapshot(Mapping[str, bytes]):
    """Reads files by name, and refuses any that has changed since it was made."""

    def __init__(self, path: Path) -> None:
        self.folder = path.resolve()
        # A writer removes metrics.json first and writes it last, so it vouches for the others.
        found = [self.folder / name for name in RUN_ENTRIES] + list(self.folder.glob("models/*/*"))
        self.marks = {
            file.relative_to(self.folder).as_posix(): mark_of(file.stat())
            for file in found
            if file.is_file()
        }

    def __iter__(self) -> Iterator[str]:
        return iter(self.marks)

    def __len__(self) -> int:
        return len(self.marks)

    def __contains__(self, name: object) -> bool:
        return name in self.marks

    def __getitem__(self, name: str) -> bytes:
        path = self.folder / name
        if name not in self.marks:
            raise InputError(f"{path}: cannot be read, as it is missing. Copy the run again.")
        with suppress(FileNotFoundError), path.open("rb") as file:
            content = file.read()
            if mark_of(os.fstat(file.fileno())) == self.marks[name]:
                return content
        raise InputError(f"{path}: changed or removed since the run was loaded. Load it again.")


def mark_of(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns
