"""`quora-han tune`: search for one model's best settings, with Optuna.

A study is a series of trials, each with its own values from the search space. A trial trains one
fold at a time, so that a weak one can be pruned early. The study is kept in a folder, from which
the same command resumes it.
"""

import json
import sqlite3
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, TypedDict

import numpy as np
import optuna
import pandas as pd
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import FrozenTrial, TrialState

from quora_han.core.config import (
    VERSION_1_VALUES,
    as_version_1,
    config_text,
    parse_overrides,
    without_later_settings,
)
from quora_han.core.contest import ContestRules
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
from quora_han.core.settings import SIDE_MODEL, Member, Settings, Trait, rule_of
from quora_han.data.dataset import Dataset
from quora_han.data.inputs import read_inputs
from quora_han.data.vector_sets import CachedVectorSets, given_sources
from quora_han.models.learner import Learner
from quora_han.tasks.blend import cross_fit
from quora_han.tasks.task import Task
from quora_han.training.claim import PARTIAL
from quora_han.training.folder import SCRATCH_NAME
from quora_han.training.jobs import Job
from quora_han.training.local import WorkerChoice, workers_for
from quora_han.training.prepare import Preparation, with_vectors_at_hand
from quora_han.training.workers import Dispatcher, QueuedJob, Worker

STUDY_VERSION = 2
# This many trials must finish before the sampler learns from them, and before any is pruned.
STARTUP_TRIALS = 5
# A range whose high end is at least this many times its low end is drawn on a log scale.
LOG_SCALE_RATIO = 10
FLATTERED_NOTE = (
    "The best score is flattered: it was chosen on the rows that it is scored on. Train these "
    "settings and the starting ones with another seed and fold_seed, and compare the runs."
)

Distribution = CategoricalDistribution | FloatDistribution | IntDistribution
# The settings that a study varies, each with the values that it may take.
Space = dict[str, Distribution]


class StudyRecord(TypedDict):
    """What a study was started with, as study.json keeps it. To resume, it must be the same."""

    settings: Json
    data: str  # A digest of the rows, their targets and their folds.
    vectors: list[str]  # For each vector set, a digest of a sample of its words' vectors.
    used_vectors: list[str]  # For each vector set, a digest of every vector that training reads.
    ranges: dict[str, str]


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
    """Bring the study in `out` up to `trials` trials, and return its summary.

    `search` holds the values of --search, and `fixed` the keys that --set gave.
    """
    rules = ContestRules.of_folder(input_dir)
    member = only_member(settings.with_shared(rules.changes_to(settings)))
    open_workers = workers_for(workers)
    folder = StudyFolder(out)
    with folder_lock(out):
        folder.claim()
        member = folder.as_it_began(member)
        try:
            dataset = read_inputs(input_dir, member, extra_train)
            member = member.with_shared(dataset.chosen)
            vector_sets = CachedVectorSets(given_sources(vectors), input_dir)
            member = with_vectors_at_hand(member, vector_sets)
            job, vector_records = prepare_trials(member, dataset, vector_sets, folder.scratch)
            space = search_space(job.learner, search, fixed)
            start = starting_point(job.learner.member, space)

            folder.start_or_check(study_record(member, dataset, vector_records, space))
            study = folder.open_study(member.seed, dataset.task)
            if not study.trials:
                study.enqueue_trial(start)
            requeue_interrupted(study)

            write_results = partial(folder.write_results, study, member, dataset.task)
            missing = trials - len(ended_trials(study))
            if missing > 0:
                with open_workers(folder.scratch, [job.learner] * missing) as opened:
                    TrialRunner(study, space, job, dataset, opened).run(missing, write_results)
            write_results()
            return summary(study, start, dataset.task, folder.best_config)
        finally:
            remove_all([folder.scratch])


def only_member(settings: Settings) -> Settings:
    """The one model that the settings describe. Several, or a student, are refused."""
    members = list(settings.named_members().values())
    if len(members) > 1:
        raise InputError(
            f"tune searches one model, and these settings have {len(members)} members. "
            "Use --preset standard, or a config file of one member."
        )
    [member] = members
    if member.teacher or member.teach_on_test:
        raise InputError("tune searches a model without teachers. Leave out teacher settings.")
    if member.time_budget or member.seeds != 1:
        log.warning("tune ignores time_budget and seeds: each trial trains one seed in full")
    if member.feature_columns and member.model != SIDE_MODEL:
        log.warning("tune scores the model of the text alone. `train` adds the side columns to it")
    return member


def prepare_trials(
    member: Settings, dataset: Dataset, vector_sets: CachedVectorSets, scratch: Path
) -> tuple[Job, list[Json]]:
    """Write the features that all trials share into `scratch`.

    Returns the first fold's job at the starting settings, and the record of each vector set.
    """
    prepared = Preparation(
        replace(member, tensorboard=False), without_test_rows(dataset), vector_sets
    )
    prepared.tokenise()
    prepared.make_jobs(scratch)
    [job] = prepared.jobs.values()
    return job, list(prepared.vector_records.values())


def without_test_rows(dataset: Dataset) -> Dataset:
    """The dataset without its test rows, which come last. A trial has no use for them."""
    kept = len(dataset.rows) - len(dataset.test_ids)
    return replace(
        dataset,
        test_ids=[],
        rows=dataset.rows.part(slice(kept)),
        targets=dataset.targets[:kept],
        folds=dataset.folds[:kept],
    )


def study_record(
    member: Settings, dataset: Dataset, vector_records: list[Json], space: Space
) -> StudyRecord:
    """All that a trial's score depends on, beside the trial's own values."""
    return StudyRecord(
        settings=member.flat(),
        data=dataset.digest(),
        vectors=[record["digest"] for record in vector_records],
        used_vectors=[record["used"]["digest"] for record in vector_records],
        ranges={key: repr(distribution) for key, distribution in space.items()},
    )


# The search space


def search_space(learner: Learner[Any], search: Sequence[str], fixed: Collection[str]) -> Space:
    """The ranges that `search` spells out, or else the learner's own for settings not `fixed`."""
    if not search:
        return default_space(learner, fixed)
    space = dict(map(parse_range, search))
    conflicts = space.keys() & fixed
    if conflicts:
        raise InputError(f"{min(conflicts)} is given with both --set and --search. Choose one.")
    return space


def default_space(learner: Learner[Any], fixed: Collection[str]) -> Space:
    """The learner's own ranges, each widened if need be to hold the starting value."""
    ranges = learner.search_ranges()
    if not ranges:
        raise InputError(
            f"model={learner.member.model} has no ranges to search by default. Name one with "
            "--search, such as --search learning_rate=0.001..0.1."
        )
    start = learner.member.flat()
    space: Space = {}
    for key, values in ranges.items():
        has_no_effect = key == "positive_weight" and not learner.task.has_positive_class
        if key in fixed or has_no_effect:
            continue
        if isinstance(values, list):
            space[key] = CategoricalDistribution(values)
        else:
            low, high = values
            space[key] = number_range(key, min(low, start[key]), max(high, start[key]))
    if not space:
        raise InputError("--set leaves nothing to search. Set less, or name a range with --search.")
    return space


def parse_range(pair: str) -> tuple[str, Distribution]:
    """Read one value of --search, which is `key=low..high` or `key=first,second`."""
    key, _, text = (part.strip() for part in pair.partition("="))
    check_searchable(key)

    def values_between(separator: str) -> list[Any]:
        return [parse_overrides([f"{key}={part}"])[key] for part in text.split(separator)]

    if ".." in text:
        ends = values_between("..")
        are_numbers = all(type(end) in (int, float) for end in ends)
        if len(ends) == 2 and are_numbers and ends[0] < ends[1]:
            return key, number_range(key, *ends)
    elif text:
        choices = list(dict.fromkeys(values_between(",")))
        if len(choices) > 1:
            return key, CategoricalDistribution(choices)
    raise InputError(
        "--search takes a range such as units=32..128, or choices such as cell=gru,lstm, "
        f"not {pair!r}."
    )


def check_searchable(key: str) -> None:
    """Refuse a setting that trials cannot differ in, since they share their features and folds."""
    if Trait.SEARCHABLE not in rule_of(key).traits:
        raise InputError(
            f"{key} cannot be searched: it is a list, or all trials share it. Train a run for each "
            "value, and use `quora-han compare`."
        )


def number_range(key: str, low: Any, high: Any) -> Distribution:
    """A range of the setting's own type of number. A wide one is drawn on a log scale."""
    log_scale = low > 0 and high >= LOG_SCALE_RATIO * low
    if rule_of(key).kind is int:
        return IntDistribution(low, high, log=log_scale)
    return FloatDistribution(low, high, log=log_scale)


def starting_point(member: Member, space: Space) -> Json:
    """The first trial's values: the member's own, as far as they lie in the space."""
    start = member.flat()
    return {key: start[key] for key in space if key in start and lies_in(space[key], start[key])}


def lies_in(distribution: Distribution, value: Any) -> bool:
    """Whether a trial could draw this value."""
    if isinstance(distribution, CategoricalDistribution):
        return value in distribution.choices
    return distribution.low <= value <= distribution.high


# Running the trials


@dataclass
class RunningTrial:
    """A trial, and its out-of-fold probabilities (rows, outputs), which fill in fold by fold."""

    trial: optuna.Trial
    probabilities: np.ndarray


class TrialRunner:
    """Runs trials on the workers. Each has one fold in training at a time."""

    def __init__(
        self,
        study: optuna.Study,
        space: Space,
        first_job: Job,
        dataset: Dataset,
        workers: Sequence[Worker],
    ) -> None:
        self.study = study
        self.space = space
        self.first_job = first_job
        self.dataset = dataset
        self.targets, self.folds = dataset.scored()
        self.dispatcher = Dispatcher(workers, on_idle=self.start_trial)
        self.running: dict[QueuedJob, RunningTrial] = {}
        self.unstarted = 0

    def run(self, count: int, after_trial: Callable[[], None]) -> None:
        """Run `count` more trials, and call `after_trial` as each one ends."""
        self.unstarted = count
        with progress_bar("tune", count, unit="trial") as bar:
            for ended in chain.from_iterable(self.dispatcher.rounds()):
                running = self.running.pop(ended)
                outcome = self.record_fold(ended, running)
                if outcome is None:
                    self.queue(replace(ended.job, fold=ended.job.fold + 1), running)
                else:
                    log.info("trial %d: %s", running.trial.number, outcome)
                    after_trial()
                    bar.update()

    def start_trial(self, idle: Worker) -> None:
        """Draw a trial for an idle worker. Drawn this late, it learns from all that have ended."""
        if self.unstarted == 0 or idle not in self.dispatcher.lane(self.first_job):
            return
        self.unstarted -= 1
        trial = self.study.ask(dict(self.space))
        learner = self.first_job.learner.with_values(trial.params)
        job = replace(self.first_job, learner=learner, seed=learner.member.seed)
        self.queue(job, RunningTrial(trial, np.zeros(self.targets.shape)))

    def queue(self, job: Job, running: RunningTrial) -> None:
        """Put one fold of a trial in line for a worker."""
        queued = QueuedJob(job, f"trial {running.trial.number} fold {job.fold}")
        self.dispatcher.waiting.append(queued)
        self.running[queued] = running

    def record_fold(self, ended: QueuedJob, running: RunningTrial) -> str | None:
        """Give the study a fold's result. Returns how the trial ended, or None if it goes on."""
        trial = running.trial
        if not ended.result:
            trial.set_user_attr("failure", ended.failure)
            self.study.tell(trial, state=TrialState.FAIL)
            return f"failed: {ended.failure}"

        task = self.dataset.task
        fold = ended.job.fold
        logits = ended.result.logits["held_out"]
        running.probabilities[self.folds == fold] = task.probabilities(logits)
        # Pruning goes by the ranking, which on a part of the rows is steadier than the metric.
        # The sign makes it improve in the study's direction.
        done = self.folds <= fold
        ranking = task.ranking_score(self.targets[done], running.probabilities[done])
        trial.report(task.better_sign * ranking, step=fold)

        if done.all():
            score = self.cross_fold_score(running.probabilities)
            self.study.tell(trial, score)
            return f"{score_name(task)} {score:.4f}, with {describe_values(trial.params)}"
        if trial.should_prune():
            self.study.tell(trial, state=TrialState.PRUNED)
            return f"pruned after fold {fold}, with {describe_values(trial.params)}"
        return None

    def cross_fold_score(self, probabilities: np.ndarray) -> float:
        """The score that `train` would report, with each fold's threshold chosen on the others."""
        task = self.dataset.task
        one_member = probabilities[..., None]
        blank_rows = self.dataset.blank["train"]
        predictions, _ = cross_fit(task, self.targets, one_member, self.folds, blank_rows)
        return task.score(predictions)


def ended_trials(study: optuna.Study) -> list[FrozenTrial]:
    """The trials that completed, were pruned or failed. An interrupted one does not count."""
    return [
        trial
        for trial in study.trials
        if trial.state in (TrialState.COMPLETE, TrialState.PRUNED) or "failure" in trial.user_attrs
    ]


def requeue_interrupted(study: optuna.Study) -> None:
    """Close the trials that an earlier command left running, and queue their values again."""
    for trial in study.get_trials(states=[TrialState.RUNNING]):
        study.enqueue_trial(trial.params)
        study.tell(trial.number, state=TrialState.FAIL)


# The study's files, and its summary


class StudyFolder:
    """A study's folder: study.json, Optuna's study.db, trials.csv and best.toml."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.record = path / "study.json"
        self.best_config = path / "best.toml"
        self.scratch = path / SCRATCH_NAME

    def claim(self) -> None:
        """Refuse a folder that holds other files, and clear what a killed command left behind."""
        leftovers = {self.scratch, *self.path.glob(PARTIAL)}
        if not self.record.exists() and set(self.path.iterdir()) - leftovers:
            raise InputError(
                f"{self.path}: holds files that are not a study's. Choose another folder."
            )
        remove_all(list(leftovers))

    def as_it_began(self, member: Settings) -> Settings:
        """What the same command meant to the release that began the study here, if there is one."""
        if not self.record.exists():
            return member
        saved = read_versioned_json(self.record, STUDY_VERSION)
        if saved["format_version"] == 1:
            return as_version_1(member)
        return without_later_settings(member, saved.get("settings", {}))

    def start_or_check(self, record: StudyRecord) -> None:
        """Write a new study's record, or refuse to resume a study whose record differs."""
        if not self.record.exists():
            write_json(self.record, {"format_version": STUDY_VERSION, **record})
        saved = read_versioned_json(self.record, STUDY_VERSION)
        # An older record lacks the newer settings, and one of version 1 lacks `used_vectors`.
        saved["settings"] = as_stored(VERSION_1_VALUES) | saved.get("settings", {})
        saved.setdefault("used_vectors", record["used_vectors"])
        for part, now in as_stored(record).items():
            before = saved.get(part)
            if before == now:
                continue
            if isinstance(before, dict):
                keys = [key for key in before | now if before.get(key) != now.get(key)]
                part += f" ({', '.join(keys)})"
            raise InputError(
                f"{self.path}: cannot resume, because the {part} changed. Repeat the study's "
                "first command, or choose another --out."
            )

    def open_study(self, seed: int, task: Task) -> optuna.Study:
        """The Optuna study in the folder's database, which is made if it is absent."""
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        # In a database URL, the path would need quoting.
        connect = partial(sqlite3.connect, self.path / "study.db")
        study = optuna.create_study(
            storage=optuna.storages.RDBStorage("sqlite://", engine_kwargs={"creator": connect}),
            study_name="quora-han",
            direction="maximize" if task.better_sign > 0 else "minimize",
            pruner=optuna.pruners.MedianPruner(STARTUP_TRIALS),
            load_if_exists=True,
        )
        # With the seed that it began with, a resumed study would draw its first trials again.
        seed = (seed + len(study.trials)) % 2**32
        study.sampler = optuna.samplers.TPESampler(n_startup_trials=STARTUP_TRIALS, seed=seed)
        return study

    def write_results(self, study: optuna.Study, member: Settings, task: Task) -> None:
        """Write trials.csv, and best.toml once a trial has completed."""
        score = score_name(task)
        rows = [
            {
                "trial": trial.number,
                "state": trial.state.name.lower(),
                score: trial.value if trial.state == TrialState.COMPLETE else None,
                **trial.params,
            }
            for trial in ended_trials(study)
        ]
        write_text(self.path / "trials.csv", pd.DataFrame(rows).to_csv(index=False))
        if study.get_trials(states=[TrialState.COMPLETE]):
            best = study.best_trial
            heading = f"# Trial {best.number}: {score} {best.value:.4f}, a flattered score.\n"
            best_settings = Settings.from_flat(member.flat() | best.params)
            write_text(self.best_config, heading + config_text(best_settings))


def as_stored(values: object) -> Json:
    """The values as they would come back from a JSON file, with lists in place of tuples."""
    return json.loads(json.dumps(values))


def summary(study: optuna.Study, start: Json, task: Task, best_config: Path) -> str:
    """What the command prints: how the trials ended, and the best one beside the starting one."""
    trials = ended_trials(study)
    complete = [trial for trial in trials if trial.state == TrialState.COMPLETE]
    if not complete:
        raise RunError(f"No trial finished. The last: {trials[-1].user_attrs['failure']}")
    states = Counter(trial.state.name.lower() for trial in trials)
    at_start = [trial for trial in complete if trial.params == start]
    best = study.best_trial

    lines = {"trials": ", ".join(f"{count} {state}" for state, count in states.items())}
    if at_start:
        lines[f"starting {score_name(task)}"] = f"{at_start[0].value:.4f}"
    lines[f"best {score_name(task)}"] = f"{best.value:.4f}  (trial {best.number})"
    lines["best settings"] = describe_values(best.params)
    lines["config file"] = str(best_config)
    table = [f"{heading:<23} {value}" for heading, value in lines.items()]
    return "\n".join([*table, FLATTERED_NOTE])


def score_name(task: Task) -> str:
    """What a run's metrics call the score that a study optimises."""
    return f"cross_fold_{task.metric}"


def describe_values(values: Json) -> str:
    """A trial's values as `key=value` pairs, with three digits of each float."""
    return " ".join(
        f"{key}={value:.3g}" if isinstance(value, float) else f"{key}={value}"
        for key, value in values.items()
    )
