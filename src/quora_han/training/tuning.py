"""Which settings a study varies, and over what values.

Runs a study's trials on the workers, a fold at a time, so that a weak one can be stopped.

A study folder: what it was started with, its trials, and the best settings so far.
"""

import json
import sqlite3
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import optuna
import pandas as pd
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from optuna.trial import FrozenTrial, TrialState

from quora_han.core.config import VERSION_1_VALUES, as_version_1, config_text, parse_overrides
from quora_han.core.errors import InputError, RunError
from quora_han.core.files import (
    Json,
    folder_lock,
    read_versioned_json,
    remove_all,
    write_json,
    write_text,
)
from quora_han.core.logs import log, progress_bar
from quora_han.core.settings import ADDED_PARTS, RUN_WIDE_KEYS, SETTING_RULES, Member, Settings
from quora_han.data.dataset import Dataset
from quora_han.data.inputs import read_inputs
from quora_han.data.vector_sets import CachedVectorSets, given_sources
from quora_han.models.learner import Learner
from quora_han.tasks.blend import cross_fit
from quora_han.tasks.metrics import average_precision, better_sign, score_of
from quora_han.tasks.task import Task
from quora_han.training.claim import PARTIAL
from quora_han.training.jobs import Job
from quora_han.training.local import WorkerChoice, workers_for
from quora_han.training.prepare import RecordedPreparation
from quora_han.training.workers import Dispatcher, QueuedJob, Worker

Space = dict[str, BaseDistribution]

# Trials share one corpus, one set of vectors and one split.
SHARED_KEYS = {
    *RUN_WIDE_KEYS,
    *("punctuation", "normalize", "max_words", "max_sentences"),
    *("name", "model", "seeds", "case_fallback", "vector_merge"),
    *(key for key, rule in SETTING_RULES.items() if rule.each),
}


def search_space(start: Learner, search: Sequence[str], fixed: Collection[str]) -> Space:
    """The ranges that `search` spells out, or else the usual ones for settings not `fixed`."""
    if search:
        space = dict(map(parse_range, search))
        if both := sorted(space.keys() & fixed):
            raise InputError(f"{both[0]} is given with both --set and --search. Choose one.")
        return space
    if not start.search_ranges():
        raise InputError(
            f"model={start.member.model} has no ranges to search by default. Name one with "
            "--search, such as --search learning_rate=0.001..0.1."
        )
    now = start.member.flat()
    space = {
        key: CategoricalDistribution(values)
        if isinstance(values, list)
        else number_range(key, min(*values, now[key]), max(*values, now[key]))
        for key, values in start.search_ranges().items()
        if key not in fixed and (key != "positive_weight" or start.task.link == "sigmoid")
    }
    if not space:
        raise InputError("--set leaves nothing to search. Set less, or name a range with --search.")
    return space


def number_range(key: str, low: Any, high: Any) -> BaseDistribution:
    """Drawn evenly, or evenly in the logarithm if the range spans a factor of ten."""
    distribution = IntDistribution if SETTING_RULES[key].kind is int else FloatDistribution
    return distribution(low, high, log=0 < 10 * low <= high)


def parse_range(pair: str) -> tuple[str, BaseDistribution]:
    key, _, text = (part.strip() for part in pair.partition("="))
    of_text_rules = {own for rule in ADDED_PARTS["text_rules"].values() for own, _ in rule.values}
    if key in SHARED_KEYS | of_text_rules:
        raise InputError(
            f"{key} cannot be searched: it is a list, or all trials share it. Train a run for each "
            "value, and use `quora-han compare`."
        )
    parts = text.split(".." if ".." in text else ",")
    values = [parse_overrides([f"{key}={part}"])[key] for part in parts] if text else []
    if ".." not in text and len(set(values)) > 1:
        return key, CategoricalDistribution(list(dict.fromkeys(values)))
    if len(values) == 2 and {*map(type, values)} <= {int, float} and values[0] < values[1]:
        return key, number_range(key, *values)
    raise InputError(
        f"--search takes a range such as units=32..128, or choices such as cell=gru,lstm, "
        f"not {pair!r}."
    )


def starting_point(start: Member, space: Space) -> Json:
    """The starting settings as a trial, as far as they lie in the space."""

    def holds(values: Any, value: Any) -> bool:
        if isinstance(values, CategoricalDistribution):
            return value in values.choices
        return values.low <= value <= values.high

    now = start.flat()
    return {key: now[key] for key in space if key in now and holds(space[key], now[key])}


def settled(study: optuna.Study) -> list[FrozenTrial]:
    """The trials that ended by themselves. An interrupted one does not count."""
    return [
        trial
        for trial in study.trials
        if trial.state in (TrialState.COMPLETE, TrialState.PRUNED) or "failure" in trial.user_attrs
    ]


def requeue_interrupted(study: optuna.Study) -> None:
    for trial in study.get_trials(states=[TrialState.RUNNING]):
        study.enqueue_trial(trial.params)
        study.tell(trial.number, state=TrialState.FAIL)


@dataclass
class Search:
    study: optuna.Study
    space: Space
    start: Job
    dataset: Dataset
    on_trial: Callable[[], None]
    attempts: dict[QueuedJob, tuple[optuna.Trial, np.ndarray]] = field(default_factory=dict)

    def run(self, count: int, workers: Sequence[Worker]) -> None:
        unstarted = list(range(count))

        def queue(job: Job, trial: optuna.Trial, probabilities: np.ndarray) -> None:
            dispatcher.waiting.append(
                ticket := QueuedJob(job, f"trial {trial.number} fold {job.fold}")
            )
            self.attempts[ticket] = trial, probabilities

        def begin_trial(worker: Worker) -> None:
            if unstarted and worker in dispatcher.lane(self.start):
                unstarted.pop()
                trial = self.study.ask(self.space)
                queue(self.job_for(trial.params), trial, np.zeros(self.dataset.scored()[0].shape))

        dispatcher = Dispatcher(workers, begin_trial)
        with progress_bar("tune", count, unit="trial") as bar:
            for ticket in chain.from_iterable(dispatcher.rounds()):
                trial, probabilities = self.attempts.pop(ticket)
                if outcome := self.conclude(ticket, trial, probabilities):
                    log.info("trial %d: %s", trial.number, outcome)
                    self.on_trial()
                    bar.update()
                else:
                    queue(replace(ticket.job, fold=ticket.job.fold + 1), trial, probabilities)

    def job_for(self, values: Json) -> Job:
        member = Member.from_flat(self.start.learner.member.flat() | values)
        return replace(
            self.start, learner=replace(self.start.learner, member=member), seed=member.seed
        )

    def conclude(self, ticket: QueuedJob, trial: optuna.Trial, probabilities: np.ndarray) -> str:
        """Take in a fold's result. Says how the trial ended, or nothing if it goes on."""
        task, (targets, folds), fold = self.dataset.task, self.dataset.scored(), ticket.job.fold
        if not ticket.result:
            trial.set_user_attr("failure", ticket.failure)
            self.study.tell(trial, state=TrialState.FAIL)
            return f"failed: {ticket.failure}"
        probabilities[folds == fold] = task.probabilities(ticket.result.logits["held_out"])
        # On a part of the rows, average precision is steadier than the score.
        done = folds <= fold
        trial.report(
            better_sign(task) * average_precision(targets[done], probabilities[done]), fold
        )
        if done.all():
            blank = self.dataset.blank["train"]
            answers, _ = cross_fit(task, targets, probabilities[..., None], folds, blank)
            score = score_of(task, answers)
            self.study.tell(trial, score)
            return f"cross_fold_{task.metric} {score:.4f}, with {describe_values(trial.params)}"
        if trial.should_prune():
            self.study.tell(trial, state=TrialState.PRUNED)
            return f"pruned after fold {fold}, with {describe_values(trial.params)}"
        return ""


def describe_values(values: dict) -> str:
    return " ".join(
        f"{key}={value:.3g}" if isinstance(value, float) else f"{key}={value}"
        for key, value in values.items()
    )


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
            vector_sets = CachedVectorSets(given_sources(vectors), input_dir)
            prepared = RecordedPreparation(
                replace(member, tensorboard=False), without_test_rows(inputs), vector_sets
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
                self.best, heading + config_text(Settings.from_flat(member.flat() | best.params))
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
