"""Refuses a place for a result where writing would damage any run or store."""

from pathlib import Path

from quora_han.base.errors import InputError
from quora_han.runs.folder import RUN_ENTRIES
from quora_han.vectors.store import STORE_FILES, is_store


def check_output(path: Path, but: str = "") -> None:
    """`but` is the one file of a run that the command may replace."""
    for place in (target := path.resolve(), *target.parents):
        if (
            place.name in RUN_ENTRIES
            and place.name != but
            and (place.parent / "run.json").is_file()
        ):
            raise InputError(
                f"{path}: this is part of the run {place.parent}. Choose another name."
            )
    if target.name in STORE_FILES and is_store(target.parent):
        raise InputError(f"{path}: this is part of a vector store. Choose another name.")
