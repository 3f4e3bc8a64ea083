"""A whole training, as one list of stages. The command, Python and the kernel all run this."""

import math
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tqdm import tqdm

from quora_han.core.errors import InputError, RunError
from quora_han.core.files import remove_all
from quora_han.core.logs import (
    LISTENERS,
    NotebookBar,
    StageCosts,
    log,
    log_only_to,
    progress_bar,
    stage,
    tell_reader,
)
from quora_han.core.plugins import part_digests
from quora_han.core.process import MAX_WORKERS
from quora_han.core.settings import RUN_WIDE_KEYS, Settings
from quora_han.data.dataset import Dataset
from quora_han.data.rows import Rows
from quora_han.data.vector_sets import VectorSets
from quora_han.models.learner import Learner
from quora_han.training.folder import RunFolder
from quora_han.training.plan import Budget, PlannedModel, models_in_rounds
from quora_han.training.prepare import Preparation, with_side_member, with_vectors_at_hand
from quora_han.training.records import Metrics, RunRecord, data_record, new_run_record
from quora_han.training.results import RunResults, library_versions
from quora_han.training.scheduler import Scheduler
from quora_han.training.teaching import OutsideTeacher, Teaching
from quora_han.training.workers import Worker

# Each wave of teachers gets this share of the time that is left.
TEACHERS_SHARE = 0.7
# A frozen encoder must have done its work by this share of the time budget.
ENCODING_SHARE = 0.7
# Summing a long plan is slow, so the bar rests this many times as long as it took to draw.
BAR_REST = 20

# Opens workers, given the scratch folder and the learner of each job that there is to do.
OpenWorkers = Callable[[Path, Sequence[Learner[Any]]], AbstractContextManager[Sequence[Worker]]]
# Takes up an unfinished run, given this one's record and settings, and returns the stored plan.
Resume = Callable[[RunRecord, Settings], list[PlannedModel]]


@dataclass
class Training:
    """One run, from its input files to a finished folder."""

    folder: RunFolder
    settings: Settings
    read: Callable[[], tuple[Dataset, VectorSets]]
    open_workers: OpenWorkers
    started: float  # When the time budget began, on the `time.monotonic` clock.
    # Gives the rows for teachers to label.
    read_unlabelled: Callable[[Dataset], Rows] = lambda dataset: dataset.rows.take([])
    outside_teacher: OutsideTeacher | None = None
    resume: Resume | None = None

    def __post_init__(self) -> None:
        self.teaching = Teaching(self.settings, self.outside_teacher)

    def run(self) -> Metrics:
        """Fill the run folder, and return its metrics."""
        costs: StageCosts = {}
        with log_only_to(*LISTENERS.get(), self.folder.add_to_log), self.scratch_folder():
            with stage("read", costs):
                prepared = self.read_inputs()
            with stage("tokenise", costs):
                prepared.tokenise()
            with stage("vectors", costs):
                prepared.make_jobs(self.folder.scratch)
                plan = self.start_or_resume(prepared)
            with stage("cross-validate", costs):
                complete = self.cross_validate(prepared, plan)
            with stage("threshold", costs):
                results = RunResults(self.folder, complete, prepared.dataset, self.settings)
                metrics = results.score()
            with stage("write", costs):
                self.write_results(results, prepared)
            results.finish(metrics, plan, costs)
        return metrics

    @contextmanager
    def prepared(self) -> Iterator[Preparation]:
        """Only the stages that come before any job, for a caller that runs jobs of its own."""
        with self.scratch_folder():
            prepared = self.read_inputs()
            prepared.tokenise()
            prepared.make_jobs(self.folder.scratch)
            yield prepared

    @contextmanager
    def scratch_folder(self) -> Iterator[None]:
        """Remove the workers' shared files afterwards, and any that a killed run left before."""
        remove_all([self.folder.scratch])
        try:
            yield
        finally:
            remove_all([self.folder.scratch])

    def read_inputs(self) -> Preparation:
        """Read the tables, take the columns that they chose, and make the learners."""
        versions = (f"{name} {version}" for name, version in library_versions().items())
        log.info("versions: %s", ", ".join(versions))
        dataset, vector_sets = self.read()
        self.settings = with_side_member(self.settings.with_shared(dataset.chosen))
        unlabelled = self.read_unlabelled(dataset)
        dataset = self.teaching.with_unlabelled(dataset, unlabelled, self.settings)
        self.settings = with_vectors_at_hand(self.settings, vector_sets)
        deadline = self.started + ENCODING_SHARE * (self.settings.time_budget or math.inf)
        return Preparation(self.settings, dataset, vector_sets, deadline)

    def start_or_resume(self, prepared: Preparation) -> list[PlannedModel]:
        """Record the run in its folder, and return the plan of its models."""
        shared = {key: getattr(self.settings, key) for key in RUN_WIDE_KEYS}
        encoders = prepared.release_encoders()
        record = new_run_record(
            data_record(prepared.dataset),
            data_digest=prepared.dataset.digest(),
            vectors=prepared.vector_records,
            members={member.name: shared | member.flat() for member in prepared.members},
            teacher=self.outside_teacher.digest if self.outside_teacher else "",
            plugins=part_digests(prepared.members),
            encoders=encoders,
        )
        if self.resume:
            plan = self.resume(record, self.settings)
        else:
            self.folder.start(record, self.settings)
            plan = models_in_rounds(prepared.members)
        for name, files in encoders.items():
            self.folder.save_encoder(name, files)
        return plan

    def cross_validate(self, prepared: Preparation, plan: list[PlannedModel]) -> list[PlannedModel]:
        """Train any teachers, and then the members of the blend. Returns its complete models."""
        dataset = prepared.dataset
        waves = self.teaching.waves

        def write_interim_submission(complete: list[PlannedModel]) -> None:
            RunResults(self.folder, complete, dataset, self.settings).write_interim_submission()

        with training_progress() as show_progress:
            teachers: list[PlannedModel] = []
            for wave in waves:
                self.teaching.give_soft_labels(wave, teachers, plan, prepared, self.folder)
                teachers += self.train_teachers(wave, prepared, plan, show_progress)

            blended = {member.name for member in prepared.members if member.in_blend}
            untrained = blended.difference(*waves)
            self.teaching.give_soft_labels(untrained, teachers, plan, prepared, self.folder)
            seconds = self.settings.time_budget
            budget = Budget(seconds, self.started, dataset.size()) if seconds else None
            with self.scheduler(blended, prepared, plan, budget) as scheduler:
                return scheduler.run(write_interim_submission, show_progress)

    def train_teachers(
        self,
        wave: set[str],
        prepared: Preparation,
        plan: list[PlannedModel],
        show_progress: Callable[[Scheduler], None],
    ) -> list[PlannedModel]:
        """Train one wave of teachers, and return their complete models.

        They have workers of their own, which give back their memory and their GPUs afterwards.
        """
        budget = None
        if self.settings.time_budget:
            spent = time.monotonic() - self.started
            end = spent + TEACHERS_SHARE * (self.settings.time_budget - spent)
            budget = Budget(round(end), self.started, 0)
        try:
            with self.scheduler(wave, prepared, plan, budget) as scheduler:
                return scheduler.run(lambda complete: None, show_progress)
        except RunError as error:  # The members that need no teacher can still make a run.
            log.warning("no teacher of %s finished. %s", ", ".join(sorted(wave)), error)
            return []
        except InputError as error:
            share = f"Teachers get {TEACHERS_SHARE:.0%} of the time"
            raise InputError(f"{share}, and these figures are theirs. {error}") from None

    @contextmanager
    def scheduler(
        self,
        members: Collection[str],
        prepared: Preparation,
        plan: list[PlannedModel],
        budget: Budget | None,
    ) -> Iterator[Scheduler]:
        """A scheduler for these members' part of the plan, with its workers open."""
        folds = self.settings.folds
        jobs = {name: job for name, job in prepared.jobs.items() if name in members}
        learner_of_each_job = [
            job.learner
            for job in jobs.values()
            for _ in range(min(job.learner.member.seeds * folds, MAX_WORKERS))
        ]
        follow_plan = self.resume is not None
        with self.open_workers(self.folder.scratch, learner_of_each_job) as workers:
            yield Scheduler(plan, jobs, folds, workers, self.folder, budget, follow_plan)

    def write_results(self, results: RunResults, prepared: Preparation) -> None:
        """Write the tables, the submission, and what the report needs."""
        results.write_tables()
        self.folder.save_lengths(prepared.lengths)
        self.folder.save_labelled(prepared.dataset.labelled_hashes)
        mistakes = results.mistakes(prepared.dataset.rows)
        results.write_analysis({**prepared.analysis, "mistakes": mistakes})


@contextmanager
def training_progress() -> Iterator[Callable[[Scheduler], None]]:
    """A bar for a terminal, a log or a notebook. It yields the function that updates it."""
    bar: tqdm[Any]
    times = "{elapsed} gone, {remaining} left"
    if tell_reader in LISTENERS.get():
        bar = NotebookBar(
            desc="train", total=1, miniters=0, bar_format="{desc}: {percentage:3.0f}%, " + times
        )
    else:
        layout = "{desc}: {percentage:3.0f}%|{bar}| " + times
        bar = progress_bar("train", 1, bar_format=layout, smoothing=0, miniters=0)
    next_drawing = 0.0

    def show(scheduler: Scheduler) -> None:
        nonlocal next_drawing
        began = time.monotonic()
        if began > next_drawing:
            bar.update(share_done(scheduler) - bar.n)
            next_drawing = began + BAR_REST * (time.monotonic() - began)

    with bar:
        yield show
        bar.n = 1


def share_done(scheduler: Scheduler) -> float:
    """How much of the plan is done, from 0 to 1. A running job counts by its steps so far."""
    planned = scheduler.planned()
    total = scheduler.folds * sum(model.share for model in planned)
    done = sum(model.share * len(scheduler.done[model]) for model in planned)
    for queued, worker in scheduler.dispatcher.running.values():
        if not queued.job.probe:
            done += queued.job.share * worker.progress()
    return min(1, done / (total or 1))
