"""`train` on a user's machine, which adds a locked folder, cached vector stores and resuming."""

import hashlib
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import cast

import numpy as np

from quora_han.core.config import as_version_1, load_settings, read_toml, without_later_settings
from quora_han.core.contest import ContestRules
from quora_han.core.errors import COMMAND, InputError, counted, option_name
from quora_han.core.files import Json
from quora_han.core.logs import log, log_suited_to_notebook
from quora_han.core.plugins import edited_parts, plugins_for_workers
from quora_han.core.process import MAX_WORKERS
from quora_han.core.python_advice import advises_in_python
from quora_han.core.settings import BUILT_IN_KEYS, Settings
from quora_han.data.columns import with_columns_of_run
from quora_han.data.dataset import Dataset, InputFile
from quora_han.data.frames import TableSource, table_path, table_paths
from quora_han.data.inputs import distinct_files, read_inputs
from quora_han.data.questions import read_questions
from quora_han.data.rows import Rows
from quora_han.data.vector_lookup import are_same_vectors
from quora_han.data.vector_sets import CachedVectorSets, VectorSets, as_paths, given_sources
from quora_han.training.claim import STAGING, ClaimedFolder
from quora_han.training.folder import RUN_VERSION
from quora_han.training.plan import PlannedModel
from quora_han.training.records import Provenance, RunRecord, data_record
from quora_han.training.run import Run, as_run
from quora_han.training.stages import OpenWorkers, Training
from quora_han.training.teaching import mean_of_teachers
from quora_han.training.workers import Worker, local_workers

# To set one of these is to ask for a model, and so not for the preset `quick`.
MODEL_KEYS = {"model", "vectors", "loss", "teacher"}

# A number of workers; None to suit the machine; or what opens a cluster's, given a scratch folder.
WorkerChoice = int | Callable[[Path], AbstractContextManager[Sequence[Worker]]] | None


@advises_in_python
def train(
    input_dir: TableSource,
    out: Path | str,
    settings: Settings | None = None,
    *,
    vectors: Sequence[Path | str] = (),
    extra_train: "TableSource | Sequence[TableSource] | None" = None,
    resume: bool = False,
    overwrite: bool = False,
    workers: WorkerChoice = 1,
    stream_vectors: bool = False,
    require_test: bool = False,
    started: float | None = None,
    unlabelled: "TableSource | Sequence[TableSource]" = (),
    teacher: Run | Path | str | None = None,
) -> Run:
    """Cross-validate on `input_dir`, a folder, a table or a DataFrame, and return the run in `out`.

    Without `settings`, the preset is `standard` where word vectors are at hand, or else `quick`.
    `workers=None` suits the machine. More than one worker spawns processes, so a script must
    call this under `if __name__ == "__main__":`. `stream_vectors` reads the vector files without
    making a store. The time budget counts from `started`, on the `time.monotonic` clock, or else
    from this call. Teachers label the texts of the `unlabelled` tables, and the finished run
    `teacher` takes the place of the settings' own.
    """
    if started is None:
        started = time.monotonic()
    source = table_path(input_dir)
    out = Path(out)
    with log_suited_to_notebook():
        resumed = out if resume else None
        chosen = settings or default_settings(source, as_paths(vectors), resumed, bool(teacher), {})
        chosen = chosen.with_shared(ContestRules.of_folder(source).changes_to(chosen))
    input_folder = source.parent if source.is_file() else source
    if out.resolve() == input_folder.resolve():
        raise InputError(f"{out}: a run would overwrite the input's files. Choose another folder.")

    outside_teacher = None
    if teacher:
        outside_teacher = FinishedTeacher(as_run(teacher), as_paths(vectors))
        if outside_teacher.run.folder == out.resolve():
            raise InputError(f"{out}: this is the teacher. Choose another folder.")
        chosen = without_teachers(chosen)

    def read() -> tuple[Dataset, VectorSets]:
        dataset = read_inputs(source, chosen, table_paths(extra_train), require_test)
        kind = VectorSets if stream_vectors else CachedVectorSets
        return dataset, kind(given_sources(as_paths(vectors)), source)

    open_workers = workers_for(workers)
    claim = ClaimedFolder(out).claimed(resume=resume, overwrite=overwrite)
    with log_suited_to_notebook(), claim as folder:
        is_resumed = resume and folder.has_work()
        if is_resumed:
            chosen = as_it_began(folder, chosen)
        Training(
            folder,
            chosen,
            read,
            open_workers,
            started,
            read_unlabelled=partial(read_unlabelled, table_paths(unlabelled), chosen),
            outside_teacher=outside_teacher,
            resume=partial(resume_run, folder) if is_resumed else None,
        ).run()
    return Run(out)


def default_settings(
    source: Path, vectors: Sequence[Path], resumed: Path | None, is_taught: bool, overrides: Json
) -> Settings:
    """The settings for a training that names no preset or config.

    The run in the folder `resumed` keeps its own, whatever vectors have come or gone since.
    """
    for folder in map(ClaimedFolder, (resumed / STAGING, resumed) if resumed else ()):
        config = folder.path / "config.toml"
        # A replacement that was killed while it moved in has left its metrics.json behind.
        if config.is_file() and (folder.has_work() or folder.has_metrics()):
            return load_settings("han", config, **overrides)
    overrides = ContestRules.of_folder(source).defaults() | overrides
    asks_for_model = is_taught or overrides.keys() & MODEL_KEYS
    if asks_for_model or vectors or CachedVectorSets({}, source).sets:
        return load_settings("standard", **overrides)
    log.info("no word vectors are at hand, so the preset is quick")
    return load_settings("quick", **overrides)


def workers_for(choice: WorkerChoice) -> OpenWorkers:
    """What opens the chosen workers."""
    if callable(choice):
        return lambda scratch, learners: choice(scratch)
    if choice is not None and not 1 <= choice <= MAX_WORKERS:
        raise InputError(f"workers must be from 1 to {MAX_WORKERS}, not {choice}.")
    # A lone worker is a thread of this process, which has the plug-ins already.
    set_up = None if choice == 1 else plugins_for_workers()
    return partial(local_workers, workers=choice, set_up=set_up)


def read_unlabelled(paths: list[Path], settings: Settings, dataset: Dataset) -> Rows:
    """The rows of these tables, which are read as the dataset's were and join its sources."""
    without_ids = settings.with_shared(dataset.chosen | {"id_column": ""})
    rows = Rows.blank(without_ids, 0)
    for path in distinct_files(paths):
        questions = read_questions(path, with_columns_of_run(without_ids, path, {}))
        dataset.sources.append(InputFile("unlabelled", path, len(questions.ids)))
        rows += questions.rows
    return rows


def as_it_began(folder: ClaimedFolder, settings: Settings) -> Settings:
    """What the same command meant to the release that began the run in the folder."""
    config = folder.path / "config.toml"
    if not config.is_file():
        return settings
    with config.open("rb") as file:
        _, stored = read_toml(config, file)
    is_version_1 = stored.get("format_version") == 1
    if is_version_1 and load_settings("han", config) == as_version_1(settings):
        return as_version_1(settings)
    if "prose_version" not in stored:  # That release's presets had neither of these members.
        members = tuple(one for one in settings.members if one.model not in ("frozen", "bayes"))
        settings = replace(settings, members=members)
    return without_later_settings(settings, stored)


def resume_run(folder: ClaimedFolder, record: RunRecord, settings: Settings) -> list[PlannedModel]:
    """Take up the run in `folder`, if nothing has changed since it began, and return its plan."""
    saved = folder.read("run.json")
    change = changed_settings(folder.path / "config.toml", settings)
    change = change or changed_inputs(cast(RunRecord, saved), record)
    if change:
        raise InputError(
            f"{folder.path}: cannot resume, because {change}, or use {option_name('overwrite')}."
        )
    folder.write("run.json", {**saved, **record, "format_version": RUN_VERSION})
    folder.keeps_log = True
    folder.saved = folder.saved_folds()
    done = sum(map(len, folder.saved.values()))
    log.info("resuming: %s done", counted(done, "job is", "jobs are"))
    # A model that failed gets another try.
    return [PlannedModel(**entry | {"failure": ""}) for entry in folder.read("plan.json")["models"]]


def changed_settings(config: Path, settings: Settings) -> str:
    """Which settings differ from the stored ones, with the remedy; or "" if none does."""
    before = load_settings("han", config)
    if before == settings:
        return ""
    old = before.flat() | {"members": before.members}
    new = settings.flat() | {"members": settings.members}
    keys = [key for key in old | new if old.get(key) != new.get(key)]
    same = f"--config {config}" if COMMAND.get() else f"load_settings(config='{config}')"
    return f"the settings changed ({', '.join(keys)}). Pass {same}"


def changed_inputs(saved: RunRecord, record: RunRecord) -> str:
    """What else has changed since the run began, with the remedy; or "" if nothing has."""
    for name, member in record["members"].items():
        old = saved["members"].get(name, member)
        plugin_keys = sorted(member.keys() - BUILT_IN_KEYS)
        if changed := [key for key in plugin_keys if member[key] != old.get(key)]:
            return f"a plug-in's defaults changed ({', '.join(changed)}). Restore them"
        if old.get("encoder_revision", "") != member["encoder_revision"]:
            return f"the encoder of {name} changed. Restore it"
    if edited := edited_parts(saved.get("plugins", {})):
        return f"the code of a plug-in changed ({', '.join(edited)}). Restore it"
    if saved.get("teacher", "") != record["teacher"]:
        return "the teacher changed. Pass the same --teacher"
    if saved["data_digest"] != record["data_digest"]:
        return "the data or its folds changed. Repeat --input, --extra-train and --unlabelled"
    old_sets = saved["vectors"].values()
    new_sets = record["vectors"].values()
    if len(old_sets) != len(new_sets) or not all(map(are_same_vectors, old_sets, new_sets)):
        return "the vectors changed. Pass the same --vectors"
    return ""


class FinishedTeacher:
    """A finished run as the teacher of another."""

    def __init__(self, run: Run, vectors: Sequence[Path]) -> None:
        self.run = run
        self.digest = hashlib.sha256(run.files["oof.csv"]).hexdigest()
        try:
            for name in run.record["vectors"]:
                run.vectors.source(name)
        except InputError:
            # The student's vectors are only the second choice, since they may be other ones.
            self.run = Run(run.path, vectors)

    def check(self, dataset: Dataset, settings: Settings) -> None:
        """Refuse a student whose task, rows or folds are not the teacher's."""
        run = self.run
        table = run.oof()
        if (run.task.name, run.task.classes) != (dataset.task.name, dataset.task.classes):
            raise InputError(f"{run.path}: its task or classes differ. Name another --teacher.")
        is_pair_alike = len(run.settings.pair_columns) == len(settings.pair_columns)
        if not is_pair_alike or set(run.settings.feature_columns) - dataset.rows.side.keys():
            raise InputError(
                f"{run.path}: it reads other columns. Pass the same --pair and --features."
            )
        _, folds = dataset.scored()
        if (
            table["qid"].tolist() != dataset.train_ids
            or run.provenance.differs_from(Provenance(data_record(dataset), settings), "train")
            or (table["fold"] != folds).any()
        ):
            raise InputError(
                f"{run.path}: its rows or folds differ, so it has seen this run's held-out labels. "
                "Train both on the same file, with the same folds, fold_seed and train_rows."
            )
        # If it cannot predict, that shows before any work.
        run.probabilities(Rows.blank(run.settings), fold=0)

    def soft_labels(self, rows: Rows, fold: int) -> np.ndarray:
        """The probabilities, (texts, outputs), that the models of one fold give."""
        run = self.run
        log.info("%s fold %d: labelling %d texts", run.path, fold, len(rows))
        parts = [run.member_probabilities(run.texts(chunk), fold) for chunk in rows.chunks()]
        run.loaded.clear()  # The next fold needs other models, and a transformer's are large.
        weights = [member.teaching_weight for member in run.members.values()]
        return mean_of_teachers(run.task, np.concatenate(parts), weights)


def without_teachers(settings: Settings) -> Settings:
    """The settings with only the members of the blend, none of which has a teacher."""
    members = tuple(replace(member, teacher=()) for member in settings.members if member.in_blend)
    return replace(settings, teacher=(), members=members)
