"""A study folder: what it was started with, its trials, and the best settings so far."""

import json
import sqlite3
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import optuna
import pandas as pd
from optuna.trial import TrialState

from quora_han.base.errors import InputError, RunError
from quora_han.base.files import Json, read_versioned_json, remove_all, write_json, write_text
from quora_han.base.locks import folder_lock
from quora_han.base.logs import log
from quora_han.runs.claim import PARTIAL
from quora_han.settings.config import VERSION_1_VALUES, as_version_1
from quora_han.settings.settings import Settings
from quora_han.settings.stored import stored_config
from quora_han.tables.dataset import Dataset
from quora_han.tables.inputs import read_inputs
from quora_han.tasks.other_metrics import better_sign
from quora_han.tasks.task import Task
from quora_han.training.local import WorkerChoice, workers_for
from quora_han.training.recorded import RecordedPreparation
from quora_han.tuning.space import search_space, starting_point
from quora_han.tuning.trials import Search, describe_values, requeue_interrupted, settled
from quora_han.vectors.building import StoreShelf
from quora_han.vectors.given import given_sources

STUDY_VERSION = 2
UNGUIDED_TRIALS = 5  # Finished before the sampler learns from them, or any trial is pruned.
FLATTERED = (
    "The best score is flattered: it was chosen on the rows that it is scored on. Train these "
    "settings and the starting ones with another seed and fold_seed, and compare the runs."
)


def tune_settings(
    input_dir: Path,
    out: Path,
    settings: Settings,
    trials: int,
    *,
    search: Sequence[str] = (),
    fixed: Collection[str] = (),
    vectors: Sequence[Path] = (),
    extra_train: Sequence[Path] = (),
    workers: WorkerChoice = 1,
) -> str:
    """Bring the study in `out` up to `trials` trials, and return its summary."""
    member, open_workers = only_member(settings), workers_for(workers)
    folder = StudyFolder(out)
    with folder_lock(out):
        folder.claim()
        if folder.is_version_1():
            member = as_version_1(member)
        try:
            inputs = read_inputs(input_dir, member, extra_train)
            member = member.with_shared(inputs.chosen)
            shelf = StoreShelf(given_sources(vectors), input_dir)
            prepared = RecordedPreparation(
                replace(member, tensorboard=False), without_test_rows(inputs), shelf
            )
            prepared.tokenise()
            prepared.make_jobs(folder.scratch)
            [job] = prepared.jobs.values()
            space = search_space(job.learner, search, fixed)
            start = starting_point(job.learner.member, space)
            sets = prepared.vector_records.values()
            folder.check_or_start(
                settings=member.flat(),
                data=inputs.digest(),
                vectors=[record["digest"] for record in sets],
                used_vectors=[record["used"]["digest"] for record in sets],
                ranges={key: repr(values) for key, values in space.items()},
            )
            study = folder.open(member.seed, inputs.task)
            if not study.trials:
                study.enqueue_trial(start)
            requeue_interrupted(study)
            runner = Search(study, space, job, inputs, lambda: folder.publish(study, member))
            if (missing := trials - len(settled(study))) > 0:
                with open_workers(folder.scratch, [job.learner] * missing) as opened:
                    runner.run(missing, opened)
            folder.publish(study, member)
            return folder.summary(study, start)
        finally:
            remove_all([folder.scratch])


def only_member(settings: Settings) -> Settings:
    member, *others = settings.named_members().values()
    if others:
        raise InputError(
            f"tune searches one model, and these settings have {len(others) + 1} members. "
            "Use --preset standard, or a config file of one member."
        )
    if member.teacher or member.teach_on_test:
        raise InputError("tune searches a model without teachers. Leave out teacher settings.")
    if member.time_budget or member.seeds != 1:
        log.warning("tune ignores time_budget and seeds: each trial trains one seed in full")
    return member


def without_test_rows(rows: Dataset) -> Dataset:
    kept = slice(len(rows.texts) - len(rows.test_ids))
    texts, targets, folds = rows.texts[kept], rows.targets[kept], rows.folds[kept]
    return replace(rows, test_ids=[], texts=texts, targets=targets, folds=folds)


class StudyFolder:
    def __init__(self, path: Path) -> None:
        self.path, self.scratch = path, path / ".quora-han-scratch"
        self.record, self.best = path / "study.json", path / "best.toml"

    def claim(self) -> None:
        leftovers = [self.scratch, *self.path.glob(PARTIAL)]
        if not self.record.exists() and set(self.path.iterdir()) - set(leftovers):
            raise InputError(
                f"{self.path}: holds files that are not a study's. Choose another folder."
            )
        remove_all(leftovers)

    def is_version_1(self) -> bool:
        return (
            self.record.exists()
            and read_versioned_json(self.record, STUDY_VERSION)["format_version"] == 1
        )

    def check_or_start(self, **record: object) -> None:
        if not self.record.exists():
            write_json(self.record, {"format_version": STUDY_VERSION} | record)
        saved = read_versioned_json(self.record, STUDY_VERSION)
        saved["settings"] = json.loads(json.dumps(VERSION_1_VALUES)) | saved.get("settings", {})
        saved.setdefault("used_vectors", record["used_vectors"])  # Version 1 only sampled them.
        for part, now in json.loads(json.dumps(record)).items():
            if now != (before := saved.get(part)):
                if isinstance(before, dict):
                    keys = [key for key in before | now if before.get(key) != now.get(key)]
                    part += f" ({', '.join(keys)})"
                raise InputError(
                    f"{self.path}: cannot resume, because the {part} changed. Repeat the study's "
                    "first command, or choose another --out."
                )

    def open(self, seed: int, task: Task) -> optuna.Study:
        self.score = f"cross_fold_{task.metric}"
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        connect = partial(sqlite3.connect, self.path / "study.db")  # A URL would need quoting.
        storage = optuna.storages.RDBStorage("sqlite://", engine_kwargs={"creator": connect})
        study = optuna.create_study(
            storage=storage,
            study_name="quora-han",
            direction="maximize" if better_sign(task) > 0 else "minimize",
            pruner=optuna.pruners.MedianPruner(UNGUIDED_TRIALS),
            load_if_exists=True,
        )
        # With its first seed, a resumed study would draw its first trials again.
        seed = (seed + len(study.trials)) % 2**32
        study.sampler = optuna.samplers.TPESampler(n_startup_trials=UNGUIDED_TRIALS, seed=seed)
        return study

    def publish(self, study: optuna.Study, member: Settings) -> None:
        rows = [
            {"trial": trial.number, "state": trial.state.name.lower()}
            | {self.score: trial.value if trial.state == TrialState.COMPLETE else None}
            | trial.params
            for trial in settled(study)
        ]
        write_text(self.path / "trials.csv", pd.DataFrame(rows).to_csv(index=False))
        if study.get_trials(states=[TrialState.COMPLETE]):
            best = study.best_trial
            heading = f"# Trial {best.number}: {self.score} {best.value:.4f}, a flattered score.\n"
            write_text(
                self.best, heading + stored_config(Settings.from_flat(member.flat() | best.params))
            )

    def summary(self, study: optuna.Study, start: Json) -> str:
        trials = settled(study)
        complete = [trial for trial in trials if trial.state == TrialState.COMPLETE]
        if not complete:
            raise RunError(f"No trial finished. The last: {trials[-1].user_attrs['failure']}")
        states, best = Counter(trial.state.name.lower() for trial in trials), study.best_trial
        lines = {"trials": ", ".join(f"{count} {state}" for state, count in states.items())}
        if baseline := [trial for trial in complete if trial.params == start]:
            lines[f"starting {self.score}"] = f"{baseline[0].value:.4f}"
        lines[f"best {self.score}"] = f"{best.value:.4f}  (trial {best.number})"
        lines["best settings"] = describe_values(best.params)
        lines["config file"] = str(self.best)
        return "\n".join([*(f"{name:<23} {value}" for name, value in lines.items()), FLATTERED])
