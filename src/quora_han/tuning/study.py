"""A study folder: what it was started with, its trials, and the best settings so far."""

import json
import sqlite3
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import optuna
import pandas as pd
from optuna.trial import TrialState

from quora_han.base.errors import InputError, RunError
from quora_han.base.files import folder_lock, read_versioned_json, write_json, write_text
from quora_han.base.logs import log
from quora_han.config.load import config_text
from quora_han.config.settings import Settings
from quora_han.pipeline.folder import remove_all
from quora_han.pipeline.inputs import Inputs, read_inputs
from quora_han.pipeline.prepare import Prepared, prepare_jobs, tokenise
from quora_han.pipeline.sources import as_stores, choose_sources
from quora_han.training.job import Job
from quora_han.training.workers import WorkerOpener, open_workers
from quora_han.tuning.space import search_space, starting_point
from quora_han.tuning.trials import Search, describe_values, requeue_interrupted, settled

STUDY_VERSION = 1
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
    extra_train: Path | None = None,
    workers: int | WorkerOpener | None = 1,
) -> str:
    """Bring the study in `out` up to `trials` trials, and return its summary."""
    member, folder = only_member(settings), StudyFolder(out)
    with folder_lock(out):
        folder.claim()
        try:
            inputs = read_inputs(input_dir, member, extra_train)
            prepared = prepare(inputs, member, vectors, input_dir, folder.scratch)
            [template] = prepared.templates.values()
            space = search_space(template.settings, search, fixed)
            start = starting_point(template.settings, space)
            folder.check_or_start(
                settings=member.flat(),
                data=inputs.digest(),
                vectors=[record["digest"] for record in prepared.vector_records.values()],
                ranges={key: repr(values) for key, values in space.items()},
            )
            study = folder.open(member.seed)
            if not study.trials:
                study.enqueue_trial(start)
            requeue_interrupted(study)

            def job_for(values: dict[str, Any]) -> Job:
                chosen = replace(template.settings, **values)
                return replace(template, settings=chosen, seed=chosen.seed)

            scored = len(inputs.train_ids)
            labels, folds = inputs.labels[:scored], inputs.folds[:scored]
            runner = Search(
                study, space, job_for, labels, folds, lambda: folder.publish(study, member)
            )
            if (missing := trials - len(settled(study))) > 0:
                with open_workers(workers, folder.scratch, missing) as opened:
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
    if member.time_budget or member.seeds != 1:
        log.warning("tune ignores time_budget and seeds: each trial trains one seed in full")
    return member


def prepare(
    inputs: Inputs, member: Settings, vectors: Sequence[Path], input_dir: Path, scratch: Path
) -> Prepared:
    """The jobs' data, without the test rows, which no trial needs."""
    kept = len(inputs.texts) - len(inputs.test_ids or [])
    inputs = Inputs(
        inputs.train_ids, None, inputs.texts[:kept], inputs.labels[:kept], inputs.folds[:kept]
    )
    members, sources = choose_sources({member.model: member}, vectors, input_dir)
    corpora = tokenise(inputs.texts, members)
    return prepare_jobs(inputs, members, corpora, as_stores(sources), scratch)


class StudyFolder:
    def __init__(self, path: Path) -> None:
        self.path, self.scratch = path, path / ".scratch"
        self.record, self.best = path / "study.json", path / "best.toml"

    def claim(self) -> None:
        leftovers = [self.scratch, *self.path.glob(".partial-*")]
        if not self.record.exists() and set(self.path.iterdir()) - set(leftovers):
            raise InputError(
                f"{self.path}: holds files that are not a study's. Choose another folder."
            )
        remove_all(leftovers)

    def check_or_start(self, **record: Any) -> None:
        if not self.record.exists():
            write_json(self.record, {"format_version": STUDY_VERSION} | record)
        saved = read_versioned_json(self.record, STUDY_VERSION)
        for part, now in json.loads(json.dumps(record)).items():
            if now != (before := saved.get(part)):
                if isinstance(before, dict):
                    keys = [key for key in before | now if before.get(key) != now.get(key)]
                    part += f" ({', '.join(keys)})"
                raise InputError(
                    f"{self.path}: cannot resume, because the {part} changed. Repeat the study's "
                    "first command, or choose another --out."
                )

    def open(self, seed: int) -> optuna.Study:
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        connect = partial(sqlite3.connect, self.path / "study.db")  # A URL would need quoting.
        storage = optuna.storages.RDBStorage("sqlite://", engine_kwargs={"creator": connect})
        study = optuna.create_study(
            storage=storage,
            study_name="quora-han",
            direction="maximize",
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
            | {"cross_fold_f1": trial.value if trial.state == TrialState.COMPLETE else None}
            | trial.params
            for trial in settled(study)
        ]
        write_text(self.path / "trials.csv", pd.DataFrame(rows).to_csv(index=False))
        if study.get_trials(states=[TrialState.COMPLETE]):
            best = study.best_trial
            heading = f"# Trial {best.number}: cross_fold_f1 {best.value:.4f}, a flattered score.\n"
            write_text(self.best, heading + config_text(replace(member, **best.params)))

    def summary(self, study: optuna.Study, start: dict[str, Any]) -> str:
        trials = settled(study)
        complete = [trial for trial in trials if trial.state == TrialState.COMPLETE]
        if not complete:
            raise RunError(f"No trial finished. The last: {trials[-1].user_attrs['failure']}")
        states, best = Counter(trial.state.name.lower() for trial in trials), study.best_trial
        lines = {"trials": ", ".join(f"{count} {state}" for state, count in states.items())}
        if baseline := [trial for trial in complete if trial.params == start]:
            lines["starting cross_fold_f1"] = f"{baseline[0].value:.4f}"
        lines["best cross_fold_f1"] = f"{best.value:.4f}  (trial {best.number})"
        lines["best settings"] = describe_values(best.params)
        lines["config file"] = str(self.best)
        return "\n".join([*(f"{name:<24}{value}" for name, value in lines.items()), FLATTERED])
