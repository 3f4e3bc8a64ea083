"""Training on a user's machine: with a lock, cached vector stores, plug-ins and resuming."""

import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path

from quora_han.base.errors import InputError
from quora_han.base.files import Json
from quora_han.base.invocation import COMMAND, switch
from quora_han.base.logs import log
from quora_han.jobs.plan import PlannedModel
from quora_han.jobs.workers import Worker, local_workers
from quora_han.plugins.loading import plugins_for_workers
from quora_han.runs.claim import ClaimedFolder
from quora_han.runs.folder import RUN_VERSION
from quora_han.runs.run import Run, as_run
from quora_han.settings.config import as_version_1, load_settings
from quora_han.settings.settings import BUILT_IN_KEYS, Settings
from quora_han.tables.columns import with_columns_of_run
from quora_han.tables.dataset import Dataset
from quora_han.tables.inputs import distinct_files, read_inputs
from quora_han.tables.questions import read_questions
from quora_han.training.finished_teacher import FinishedTeacher, without_teachers
from quora_han.training.notebook import log_suited_to_notebook
from quora_han.training.prepare import Preparation
from quora_han.training.progress import WatchedTraining
from quora_han.training.stages import OpenWorkers
from quora_han.vectors.building import StoreShelf
from quora_han.vectors.given import StreamShelf, as_paths, given_sources
from quora_han.vectors.sources import VectorShelf
from quora_han.vectors.used import are_same_vectors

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

    def read() -> tuple[Dataset, VectorShelf]:
        rows = read_inputs(source, chosen, as_paths(extra_train or ()), require_test)
        shelf = StreamShelf if stream_vectors else StoreShelf
        return rows, shelf(given_sources(as_paths(vectors)), source)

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
            remedy = f"or use {switch('overwrite')}"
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
