"""The files of a run folder: writing them, and reading them back.

`docs/formats.md` describes each file.
"""

import json
import logging
import os
import re
import zipfile
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import numpy as np

from quora_han.core.config import config_text
from quora_han.core.errors import InputError
from quora_han.core.files import atomic_path, remove_all, write_json, write_text
from quora_han.core.logs import log_line, printable
from quora_han.core.settings import Settings, checked_value
from quora_han.models.learner import TENSOR_FILE
from quora_han.training.jobs import JobResult
from quora_han.training.plan import PlannedModel
from quora_han.training.records import RunRecord

RUN_VERSION = 2
SCRATCH_NAME = ".quora-han-scratch"
# A run's files and folders, in the order in which they are removed. The results come first, so a
# folder whose clearing is interrupted never looks finished.
RUN_ENTRIES = (
    "metrics.json",
    "submission.csv",
    "oof.csv",
    "test.csv",
    "report.html",
    "analysis.json",
    "lengths.npy",
    "labelled.npy",
    "models",
    "tensorboard",
    "plan.json",
    "config.toml",
    "train.log",
    "run.json",
)
# What a job leaves under models/ and tensorboard/, and the files of a frozen encoder.
JOB_FILE = re.compile(
    r".*\bseed\d+-fold\d+(\.npz|\.safetensors|/events\.out\.tfevents\.0)"
    r"|models/encoder\.[0-9a-f]{12}/\w+\.(json|onnx|safetensors)"
)


class RunFolder:
    """A run folder that is being written."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.scratch = path / SCRATCH_NAME
        self.saved: defaultdict[PlannedModel, set[int]] = defaultdict(set)  # Each model's folds.
        # Until the run starts, the folder may still hold another, so the log's lines are held back.
        self.keeps_log = False
        self.held_lines: list[str] = []
        self.warnings: list[str] = []  # Those of the log, which the summary repeats.

    def start(self, record: RunRecord, settings: Settings) -> None:
        """Remove an earlier run's files, and no others, and mark the folder as ours."""
        remove_all(self.path / name for name in self.own_files())
        self.write("run.json", {"made_by": "quora-han", **record})
        write_text(self.path / "config.toml", config_text(settings))
        self.keeps_log = True

    def own_files(self) -> list[str]:
        """The files here that have a run's names. A user may keep others, also under models/."""
        names = [name for name in RUN_ENTRIES if (self.path / name).is_file()]
        for entry in RUN_ENTRIES:
            nested = (str(path.relative_to(self.path)) for path in self.path.glob(f"{entry}/*/*"))
            names += filter(JOB_FILE.fullmatch, nested)
        return names

    def add_to_log(self, record: logging.LogRecord) -> None:
        """Append a line to train.log."""
        if record.levelno >= logging.WARNING:
            self.warnings.append(printable(record.getMessage()))
        self.held_lines.append(log_line(record) + "\n")
        if self.keeps_log:
            # A full disk is reported by the write that matters, not by the log.
            with suppress(OSError), (self.path / "train.log").open("a", encoding="utf-8") as file:
                file.writelines(self.held_lines)
            self.held_lines.clear()

    def write(self, name: str, content: Mapping[str, object]) -> None:
        """Write one of the run's JSON files, with the format's version."""
        write_json(self.path / name, {"format_version": RUN_VERSION, **content})

    def write_bytes(self, name: str, content: bytes) -> None:
        """Write a file so that it appears whole or not at all."""
        with atomic_path(self.path / name) as partial:
            partial.write_bytes(content)

    def save_encoder(self, folder: str, files: Mapping[str, bytes]) -> None:
        """Write a frozen encoder's files, once for all the members and folds that use it."""
        for name, content in files.items():
            self.write_bytes(encoder_file(folder, name), content)

    def save_lengths(self, lengths: np.ndarray) -> None:
        """Write each training row's numbers of tokens and of sentences, (rows, 2)."""
        with atomic_path(self.path / "lengths.npy") as partial:
            np.save(partial, lengths)

    def save_labelled(self, hashes: np.ndarray) -> None:
        """Write the `copy_hashes` of the rows that were trained on."""
        with atomic_path(self.path / "labelled.npy") as partial:
            np.save(partial, np.unique(hashes))

    def save_plan(self, models: list[PlannedModel]) -> None:
        """Write plan.json, which a resumed run follows."""
        self.write("plan.json", {"models": [vars(model) for model in models]})

    def save_job(self, model: PlannedModel, fold: int, result: JobResult) -> None:
        """Write a job's files. The .npz goes last, because it marks the job as done."""
        fitted = result.fitted
        if result.events:
            name = f"{model.member}-seed{model.seed}-fold{fold}"
            self.write_bytes(f"tensorboard/{name}/events.out.tfevents.0", result.events)
        if TENSOR_FILE in fitted.weights:
            self.write_bytes(tensor_file(model, fold), bytes(fitted.weights.pop(TENSOR_FILE)))

        record = {
            "steps_planned": result.steps_planned,
            "steps_taken": result.steps_taken,
            "history": fitted.history,
            "device": fitted.device,
            **result.usage,
        }
        arrays: dict[str, Any] = {
            "record": json.dumps(record).encode(),
            **{f"weight.{name}": value for name, value in fitted.weights.items()},
            **{f"{part}_logits": logits for part, logits in result.logits.items()},
        }
        with atomic_path(self.path / job_file(model, fold)) as partial:
            np.savez(partial, **arrays)
        self.saved[model].add(fold)


def job_file(model: PlannedModel, fold: int) -> str:
    """Where a job's weights and logits are, inside the run folder."""
    member = checked_value("name", model.member)  # So a run from elsewhere can name no other path.
    return f"models/{member}/seed{model.seed:d}-fold{fold}.npz"


def encoder_file(folder: str, name: str) -> str:
    """Where a file of a frozen encoder is, inside the run folder."""
    place = f"models/{folder}/{name}"
    if not JOB_FILE.fullmatch(place):  # So a run from elsewhere can name no other path.
        raise InputError(f"{place!r} cannot be an encoder's file. Copy the run again.")
    return place


def tensor_file(model: PlannedModel, fold: int) -> str:
    """Where a job keeps the weights that are too large for its .npz, if it has any."""
    return job_file(model, fold).removesuffix(".npz") + TENSOR_FILE


@contextmanager
def opened_job(path: Path, content: IO[bytes] | None = None) -> Iterator[Mapping[str, np.ndarray]]:
    """The arrays of a job's file, read from `content` if that is given. Damage is an InputError."""
    try:
        with np.load(content or path, allow_pickle=False) as arrays:
            yield arrays
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
        remedy = "Copy the run again, or delete this file and train with --resume."
        raise InputError(f"{path}: cannot be read ({error}). {remedy}") from None


class Snapshot(Mapping[str, bytes]):
    """A run folder as it was at one moment: its files by name, each read when it is asked for.

    A file that has changed since then is refused, so two runs are never mixed.
    """

    def __init__(self, path: Path) -> None:
        self.folder = path.resolve()
        # A writer removes metrics.json first and writes it last, so it vouches for the others.
        paths = [*(self.folder / name for name in RUN_ENTRIES), *self.folder.glob("models/*/*")]
        self.stamps = {
            file.relative_to(self.folder).as_posix(): file_stamp(file.stat())
            for file in paths
            if file.is_file()
        }

    def __iter__(self) -> Iterator[str]:
        return iter(self.stamps)

    def __len__(self) -> int:
        return len(self.stamps)

    def __contains__(self, name: object) -> bool:
        return name in self.stamps

    def __getitem__(self, name: str) -> bytes:
        path = self.folder / name
        if name not in self.stamps:
            raise InputError(f"{path}: cannot be read, as it is missing. Copy the run again.")
        with suppress(FileNotFoundError), path.open("rb") as file:
            content = file.read()
            if file_stamp(os.fstat(file.fileno())) == self.stamps[name]:
                return content
        raise InputError(f"{path}: changed or removed since the run was loaded. Load it again.")


def file_stamp(status: os.stat_result) -> tuple[int, int, int]:
    """Figures that change whenever a file is rewritten or replaced."""
    return status.st_ino, status.st_size, status.st_mtime_ns
