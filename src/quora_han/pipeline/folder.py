"""The run folder's layout. `docs/formats.md` describes each file."""

import json
import shutil
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from quora_han.base.errors import InputError
from quora_han.base.files import atomic_path, folder_lock, read_versioned_json, write_json
from quora_han.config.settings import checked_value
from quora_han.training.job import JobResult
from quora_han.training.planner import PlannedModel

RUN_VERSION = 1
# Results come first, so a folder whose clearing is interrupted never looks finished.
RUN_ENTRIES = (
    *("metrics.json", "submission.csv", "oof.csv", "test.csv", "report.html", "analysis.json"),
    *("lengths.npy", "models", "tensorboard", "plan.json", "config.toml", "train.log", "run.json"),
)
JOB_FIELDS = (
    "steps_planned",
    "steps_taken",
    "history",
    "device",
    "seconds",
    "cpu_seconds",
    "peak_memory_gib",
)


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.scratch = path / ".scratch"

    def read(self, name: str) -> dict[str, Any]:
        return read_versioned_json(self.path / name, RUN_VERSION)

    def write(self, name: str, content: dict[str, Any]) -> None:
        write_json(self.path / name, {"format_version": RUN_VERSION} | content)

    def is_ours(self) -> bool:
        try:
            return json.loads((self.path / "run.json").read_bytes())["made_by"] == "quora-han"
        except (OSError, ValueError, KeyError, TypeError):
            return False

    def is_finished(self) -> bool:
        return self.is_ours() and (self.path / "metrics.json").exists()

    def has_work(self) -> bool:
        return self.is_finished() or (self.is_ours() and any(self.path.glob("models/*/seed*.npz")))

    def leftovers(self) -> list[Path]:
        places = (".scratch", ".partial-*", "models/*/.partial-*", "tensorboard/*/.partial-*")
        return [path for place in places for path in self.path.glob(place)]

    @contextmanager
    def claimed(self, *, resume: bool = False, overwrite: bool = False) -> Iterator[None]:
        """Be the folder's only writer, after making sure that nothing of value is in the way."""
        if resume and overwrite:
            raise InputError("--resume keeps a run and --overwrite discards it. Choose one.")
        is_new = not self.path.exists()
        with folder_lock(self.path):
            if not overwrite:
                self.refuse_to_destroy(resume)
            remove_all(self.leftovers())
            try:
                yield
            finally:
                remove_all(self.leftovers())
                if is_new and not any(self.path.iterdir()):
                    self.path.rmdir()

    def refuse_to_destroy(self, resume: bool) -> None:
        if not self.is_ours() and set(self.path.iterdir()) - set(self.leftovers()):
            cause = "holds files that are not a run's. Choose another folder, or pass --overwrite"
        elif resume or not self.has_work():
            return
        elif self.is_finished():
            cause = "holds a finished run. Choose another folder, or pass --overwrite"
        else:
            cause = "holds an unfinished run. Pass --resume to go on, or --overwrite to start again"
        raise InputError(f"{self.path}: {cause}.")

    def start(self, record: dict[str, Any]) -> None:
        """Remove an earlier run's files, and no others, and mark the folder as ours."""
        remove_all([self.path / name for name in RUN_ENTRIES])
        self.write("run.json", {"made_by": "quora-han"} | record)

    def save_plan(self, models: list[PlannedModel]) -> None:
        self.write("plan.json", {"models": [asdict(model) for model in models]})

    def saved_plan(self) -> list[PlannedModel]:
        return [PlannedModel(**model) for model in self.read("plan.json")["models"]]

    def job_path(self, model: PlannedModel, fold: int) -> Path:
        member = checked_value("name", model.member)  # A run from elsewhere names no other path.
        return self.path / "models" / member / f"seed{model.seed:d}-fold{fold}.npz"

    def has_job(self, model: PlannedModel, fold: int) -> bool:
        return self.job_path(model, fold).exists()

    def save_job(self, model: PlannedModel, fold: int, result: JobResult) -> None:
        path = self.job_path(model, fold)
        if result.events:
            events = (
                self.path / "tensorboard" / f"{model.member}-{path.stem}" / "events.out.tfevents.0"
            )
            with atomic_path(events) as partial:
                partial.write_bytes(result.events)
        arrays: dict[str, Any] = {f"weight.{name}": value for name, value in result.weights.items()}
        with atomic_path(path) as partial:
            np.savez(
                partial,
                record=json.dumps({key: getattr(result, key) for key in JOB_FIELDS}).encode(),
                tuned_words=json.dumps(result.tuned_words).encode(),
                held_out_logits=result.held_out_logits,
                test_logits=result.test_logits,
                **arrays,
            )

    @contextmanager
    def open_job(self, model: PlannedModel, fold: int) -> Iterator[Any]:
        path = self.job_path(model, fold)
        try:
            with np.load(path, allow_pickle=False) as arrays:
                yield arrays
        except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
            raise InputError(
                f"{path}: cannot be read ({error}). Copy the run again, or delete this file and "
                "train with --resume."
            ) from None


def remove_all(paths: Sequence[Path]) -> None:
    for path in paths:
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)
