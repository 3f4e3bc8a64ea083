"""The run folder's layout. `docs/formats.md` describes each file.

A run folder as it was at one moment.

Refuses a place for a result where writing would damage any run or store.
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
from typing import IO

import numpy as np

from quora_han.core.config import config_text
from quora_han.core.errors import InputError
from quora_han.core.files import Json, atomic_path, remove_all, write_json, write_text
from quora_han.core.logs import log_line
from quora_han.core.settings import Settings, checked_value
from quora_han.data.vector_store import STORE_FILES, is_store
from quora_han.models.learner import TENSOR_FILE
from quora_han.training.jobs import JobResult
from quora_han.training.plan import PlannedModel

RUN_VERSION = 2
# Results come first, so a folder whose clearing is interrupted never looks finished.
RUN_ENTRIES = (
    *("metrics.json", "submission.csv", "oof.csv", "test.csv", "report.html", "analysis.json"),
    *("lengths.npy", "models", "tensorboard", "plan.json", "config.toml", "train.log", "run.json"),
)
JOB_FILE = re.compile(r".*\bseed\d+-fold\d+(\.npz|\.safetensors|/events\.out\.tfevents\.0)")


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path, self.scratch = path, path / ".quora-han-scratch"
        self.held_lines: list[str] = []
        self.saved = defaultdict[PlannedModel, set[int]](set)  # The folds that each model has here.
        self.keeps_log = False  # Until it does, the folder may still hold another run.

    def add_to_log(self, record: logging.LogRecord) -> None:
        self.held_lines.append(log_line(record) + "\n")
        if self.keeps_log:
            # A full disk is reported by the write that matters, not by the log.
            with suppress(OSError), (self.path / "train.log").open("a", encoding="utf-8") as file:
                file.writelines(self.held_lines)
            self.held_lines.clear()

    def write(self, name: str, content: Json) -> None:
        write_json(self.path / name, {"format_version": RUN_VERSION} | content)

    def own_files(self) -> list[str]:
        """Those with a run's names. A user may keep others here, also under models/."""
        deep = (path for name in RUN_ENTRIES for path in self.path.glob(f"{name}/*/*"))
        jobs = list(filter(JOB_FILE.fullmatch, (str(path.relative_to(self.path)) for path in deep)))
        return [name for name in RUN_ENTRIES if (self.path / name).is_file()] + jobs

    def start(self, record: Json, settings: Settings) -> None:
        """Remove an earlier run's files, and no others, and mark the folder as ours."""
        remove_all(self.path / name for name in self.own_files())
        self.write("run.json", {"made_by": "quora-han"} | record)
        write_text(self.path / "config.toml", config_text(settings))
        self.keeps_log = True

    def save_plan(self, models: list[PlannedModel]) -> None:
        self.write("plan.json", {"models": list(map(vars, models))})

    def save_job(self, model: PlannedModel, fold: int, result: JobResult) -> None:
        path, fitted = self.path / job_file(model, fold), result.fitted
        events = self.path / f"tensorboard/{model.member}-{path.stem}/events.out.tfevents.0"
        tensors = bytes(fitted.weights.pop(TENSOR_FILE, b""))
        for place, content in ((events, result.events), (path.with_suffix(TENSOR_FILE), tensors)):
            if content:
                with atomic_path(place) as partial:
                    partial.write_bytes(content)
        record = {"steps_planned": result.steps_planned, "steps_taken": result.steps_taken}
        facts = record | {"history": fitted.history, "device": fitted.device} | result.usage
        arrays: Json = {f"weight.{name}": value for name, value in fitted.weights.items()}
        arrays |= {f"{rows}_logits": logits for rows, logits in result.logits.items()}
        with atomic_path(path) as partial:
            np.savez(partial, record=json.dumps(facts).encode(), **arrays)
        self.saved[model].add(fold)


def job_file(model: PlannedModel, fold: int) -> str:
    member = checked_value("name", model.member)  # A run from elsewhere names no other path.
    return f"models/{member}/seed{model.seed:d}-fold{fold}.npz"


@contextmanager
def opened_job(path: Path, content: IO[bytes] | None = None) -> Iterator[Mapping[str, np.ndarray]]:
    try:
        with np.load(content or path, allow_pickle=False) as arrays:
            yield arrays
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
        remedy = "Copy the run again, or delete this file and train with --resume."
        raise InputError(f"{path}: cannot be read ({error}). {remedy}") from None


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
