"""Training with a progress bar, and a full record of what it read.

A finished run as the teacher of another.

Training on a user's machine: with a lock, cached vector stores, plug-ins and resuming.
"""

import hashlib
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from tqdm import tqdm

from quora_han.core.config import as_version_1, load_settings
from quora_han.core.errors import COMMAND, InputError, option_name
from quora_han.core.files import Json
from quora_han.core.logs import (
    LISTENERS,
    NotebookBar,
    log,
    log_suited_to_notebook,
    progress_bar,
    tell_reader,
)
from quora_han.core.plugins import plugins_for_workers
from quora_han.core.settings import BUILT_IN_KEYS, Settings
from quora_han.data.columns import with_columns_of_run
from quora_han.data.dataset import Dataset
from quora_han.data.inputs import distinct_files, read_inputs
from quora_han.data.questions import read_questions, sized_chunks
from quora_han.data.vector_lookup import are_same_vectors
from quora_han.data.vector_sets import CachedVectorSets, VectorSets, as_paths, given_sources
from quora_han.training.claim import ClaimedFolder
from quora_han.training.folder import RUN_VERSION
from quora_han.training.plan import PlannedModel
from quora_han.training.prepare import Preparation, RecordedPreparation
from quora_han.training.records import Provenance, are_other_rows, data_record, maker_record
from quora_han.training.run import Run, as_run
from quora_han.training.scheduler import Scheduler
from quora_han.training.stages import OpenWorkers
from quora_han.training.teaching import TaughtTraining, fixed_mean
from quora_han.training.workers import Worker, local_workers

BAR_FORMAT = "{desc}: {percentage:3.0f}%|{bar}| {elapsed} gone, {remaining} left"


def training_bar() -> tqdm:
    if tell_reader in LISTENERS.get():
        return NotebookBar(desc="train", total=1, bar_format=BAR_FORMAT.replace("|{bar}|", ","))
    return progress_bar("train", 1, bar_format=BAR_FORMAT, smoothing=0)


class WatchedTraining(TaughtTraining):
    preparation, next_drawing = RecordedPreparation, 0.0

    def record(self, prepared: Preparation) -> Json:
        return maker_record() | data_record(prepared.dataset) | super().record(prepared)

    def cross_validate(self, prepared: Preparation, plan: list, resumed: bool) -> list:
        with training_bar() as self.bar:
            complete = super().cross_validate(prepared, plan, resumed)
            self.bar.n = 1
        return complete

    def show(self, scheduler: Scheduler) -> None:
        if not self.bar.disable and (began := time.monotonic()) > self.next_drawing:
            self.bar.n = share_done(scheduler)
            self.bar.refresh()
            self.next_drawing = began + 20 * (
                time.monotonic() - began
            )  # A long plan is slow to sum.


def share_done(scheduler: Scheduler) -> float:
    planned = scheduler.planned()
    done = sum(model.share * len(scheduler.done[model]) for model in planned)
    for ticket, worker in scheduler.dispatcher.running.values():
        done += 0 if ticket.job.probe else ticket.job.share * worker.progress()
    return min(1, done / (scheduler.folds * sum(model.share for model in planned) or 1))


class FinishedTeacher:
    def __init__(self, run: Run, vectors: Sequence[Path]) -> None:
        self.run = run
        self.digest = hashlib.sha256(self.run.files["oof.csv"]).hexdigest()
        try:
            for name in self.run.record["vectors"]:
                self.run.vectors.source(name)
        except InputError:  # Only now, since the student's vectors may be others.
            self.run = Run(run.path, vectors)

    def check(self, rows: Dataset, settings: Settings) -> None:
        run, table = self.run, self.run.oof()
        if (run.task.name, run.task.classes) != (rows.task.name, rows.task.classes):
            raise InputError(f"{run.path}: its task or classes differ. Name another --teacher.")
        is_alike = table["qid"].tolist() == rows.train_ids and not are_other_rows(
            Provenance(run.record, run.settings), Provenance(data_record(rows), settings), "train"
        )
        if not is_alike or (table["fold"] != rows.scored()[1]).any():
            raise InputError(
                f"{run.path}: its rows or folds differ, so it has seen this run's held-out labels. "
                "Train both on the same file, with the same folds, fold_seed and train_rows."
            )
        run.probabilities([""], 0)  # What it lacks to predict is named before any work.

    def lesson(self, texts: list[str], fold: int) -> np.ndarray:
        run = self.run
        log.info("%s fold %d: labelling %d texts", run.path, fold, len(texts))
        chunks = map(run.texts, sized_chunks(texts, len))
        parts = [run.member_probabilities(chunk, fold) for chunk in chunks]
        run.loaded.clear()
        weights = [member.teaching_weight for member in run.members.values()]
        return fixed_mean(run.task, np.concatenate(parts), weights)


def without_teachers(settings: Settings) -> Settings:
    members = tuple(replace(m, teacher=()) for m in settings.members if m.in_blend)
    return replace(settings, teacher=(), members=members)


MAX_WORKERS = 256
WorkerChoice = int | Callable[[Path], AbstractContextManager[Sequence[Worker]]] | None


def train(
    input_dir: Path | str,
    out: Path | str,
    settings: Settings | None = None,
    *,
    vectors: Sequence[Path | str] = (),
    extra_train: Path | str | Sequence[Path | str] | None = None,
    resume: bool = False,
    overwrite: bool = False,
    workers: WorkerChoice = 1,
    stream_vectors: bool = False,
    require_test: bool = False,
    started: float | None = None,
    unlabelled: Path | str | Sequence[Path | str] = (),
    teacher: Run | Path | str | None = None,
) -> Run:
    """Cross-validate on `input_dir`, a folder or one table, and return the run made in `out`.

    `workers=None` suits the machine. More than one worker spawns processes, so a script must
    call this under `if __name__ == "__main__":`. `stream_vectors` reads the vector files without
    making a store. The time budget counts from `started`, on the `time.monotonic` clock, or else
    from this call. Teachers label the texts of the `unlabelled` tables, and the finished run
    `teacher` takes the place of the settings' own.
    """
    started = time.monotonic() if started is None else started
    chosen, source = settings or load_settings(), Path(input_dir)
    if Path(out).resolve() == (source.parent if source.is_file() else source).resolve():
        raise InputError(f"{out}: a run would overwrite the input's files. Choose another folder.")

    def read() -> tuple[Dataset, VectorSets]:
        rows = read_inputs(source, chosen, as_paths(extra_train or ()), require_test)
        vector_sets = VectorSets if stream_vectors else CachedVectorSets
        return rows, vector_sets(given_sources(as_paths(vectors)), source)

    def read_unlabelled(rows: Dataset) -> list[str]:
        known, texts = chosen.with_shared(rows.chosen | {"id_column": ""}), []
        for path in distinct_files(as_paths(unlabelled)):
            more = read_questions(path, with_columns_of_run(known, path, {})).texts
            rows.sources.append(("unlabelled", path, len(more)))
            texts += more
        return texts

    outside = FinishedTeacher(as_run(teacher), as_paths(vectors)) if teacher else None
    if outside:
        chosen = without_teachers(chosen)
        if outside.run.folder == Path(out).resolve():
            raise InputError(f"{out}: this is the teacher. Choose another folder.")
    opener = workers_for(workers)
    claim = ClaimedFolder(Path(out)).claimed(resume=resume, overwrite=overwrite)
    with log_suited_to_notebook(), claim as folder:
        kind = ResumedTraining if resume and folder.has_work() else WatchedTraining
        if kind is ResumedTraining and began_as_version_1(folder, chosen):
            chosen = as_version_1(chosen)
        kind(folder, chosen, read, opener, started, read_unlabelled, outside).run()
    return Run(Path(out))


def workers_for(choice: WorkerChoice) -> OpenWorkers:
    if callable(choice):
        return lambda scratch, learners: choice(scratch)
    if choice is not None and not 1 <= choice <= MAX_WORKERS:
        raise InputError(f"workers must be from 1 to {MAX_WORKERS}, not {choice}.")
    return partial(
        local_workers, workers=choice, set_up=None if choice == 1 else plugins_for_workers()
    )


def began_as_version_1(folder: ClaimedFolder, settings: Settings) -> bool:
    config = folder.path / "config.toml"
    is_old = config.is_file() and config.read_bytes().startswith(b"format_version = 1\n")
    return is_old and load_settings("han", config) == as_version_1(settings)


class ResumedTraining(WatchedTraining):
    folder: ClaimedFolder

    def open_folder(self, prepared: Preparation) -> tuple[list[PlannedModel], bool]:
        folder, record = self.folder, self.record(prepared)
        saved = folder.read("run.json")
        if cause := self.change_since(saved, record):
            remedy = f"or use {option_name('overwrite')}"
            raise InputError(f"{folder.path}: cannot resume, because {cause}, {remedy}.")
        folder.write("run.json", saved | record | {"format_version": RUN_VERSION})
        folder.keeps_log, folder.saved = True, folder.saved_folds()
        log.info("resuming: %d jobs are done", sum(map(len, folder.saved.values())))
        models = folder.read("plan.json")["models"]
        return [PlannedModel(**model | {"failure": ""}) for model in models], True

    def change_since(self, saved: Json, record: Json) -> str:
        config, now = self.folder.path / "config.toml", self.settings
        if (before := load_settings("han", config)) != now:
            old, new = (side.flat() | {"members": side.members} for side in (before, now))
            keys = [key for key in old | new if old.get(key) != new.get(key)]
            same = f"--config {config}" if COMMAND.get() else f"load_settings(config='{config}')"
            return f"the settings changed ({', '.join(keys)}). Pass {same}"
        for name, member in record["members"].items():
            old = saved["members"].get(name, member)
            added = sorted(member.keys() - BUILT_IN_KEYS)
            if keys := [key for key in added if member[key] != old.get(key)]:
                return f"a plug-in's defaults changed ({', '.join(keys)}). Restore them"
            if old.get("encoder_revision", "") != member["encoder_revision"]:
                return f"the encoder of {name} changed. Restore it"
        if saved.get("teacher", "") != record["teacher"]:
            return "the teacher changed. Pass the same --teacher"
        if saved["data_digest"] != record["data_digest"]:
            return "the data or its folds changed. Repeat --input, --extra-train and --unlabelled"
        then, sets = saved["vectors"].values(), record["vectors"].values()
        if len(then) != len(sets) or not all(map(are_same_vectors, then, sets)):
            return "the vectors changed. Pass the same --vectors"
        return ""
