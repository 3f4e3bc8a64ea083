"""The guard that every command passes before it writes a file that the user has named."""

from collections.abc import Iterable
from pathlib import Path
from tempfile import TemporaryFile
from typing import Literal

from quora_han.core.errors import InputError
from quora_han.core.files import file_digest, is_stream
from quora_han.core.plugins import plugin_files
from quora_han.data.table_files import is_text_file, text_files
from quora_han.data.vector_store import STORE_FILES, is_store
from quora_han.serving.file import is_model_file
from quora_han.serving.scorer import Scorer
from quora_han.training.folder import RUN_ENTRIES

STUDY_FILES = ("study.json", "study.db", "trials.csv", "best.toml")
# What a command may replace, because it makes such files itself.
Replaceable = Literal["", "report", "model"]


def check_output(
    path: Path,
    model: Scorer | None = None,
    inputs: Iterable[Path | None] = (),
    replaces: Replaceable = "",
) -> None:
    """Refuse a place that cannot be written, or where writing would destroy something.

    `model` is the run or the exported model that the command uses, and `inputs` are the other
    files and folders that it reads.
    """
    if path.is_dir() and str(path) != "-":
        raise InputError(f"{path}: this is a folder. Name a file.")
    if str(path) == "-" or (path.exists() and not path.is_file()):
        return  # A pipe or a device holds nothing to lose.
    target = path.resolve()
    loss = stored_work_at(target, replaces)
    if not loss and target.is_file():
        loss = input_at(target, model, inputs)
    if loss:
        raise InputError(f"{path}: this is {loss}. Choose another name.")
    if not is_stream(path):
        check_writable(path)


def stored_work_at(target: Path, replaces: Replaceable) -> str:
    """Which run, study, store or exported model `target` belongs to, in words, or "" if none."""
    for place in (target, *target.parents):
        is_spared = replaces == "report" and place == target and place.name == "report.html"
        if place.name in RUN_ENTRIES and not is_spared and (place.parent / "run.json").is_file():
            return f"part of the run {place.parent}"
    if target.name in STUDY_FILES and (target.parent / "study.json").is_file():
        return f"part of the study {target.parent}"
    if target.name in STORE_FILES and is_store(target.parent):
        return "part of a vector store"
    if replaces != "model" and target.is_file() and is_model_file(target):
        return "an exported model"
    return ""


def input_at(target: Path, model: Scorer | None, inputs: Iterable[Path | None]) -> str:
    """Which input the existing file `target` is, in words, or "" if none."""

    def is_among(paths: Iterable[Path | None]) -> bool:
        existing = [path for path in paths if path and path.exists()]
        if is_text_file(target):  # It may be a row of a folder of texts.
            existing += [file for path in existing if path.is_dir() for file in text_files(path)]
        return any(map(target.samefile, existing))

    if is_among([*inputs, *plugin_files()]):
        return "an input of this command"
    # A digest also knows a table that has been moved since.
    if model and (is_among(model.input_paths()) or file_digest(target) in model.input_digests()):
        return "an input of the model's training"
    return ""


def check_writable(path: Path) -> None:
    """Refuse a file whose folder could not be made or written to. Nothing is left behind."""
    nearest = next(folder for folder in path.resolve().parents if folder.exists())
    try:
        TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise InputError(
            f"{path}: cannot be written in {nearest} ({error.strerror}). Choose another place."
        ) from None
