"""The whole job: read, tokenise, look up vectors, cross-validate, choose the threshold, write."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

import numpy as np

from quora_han.core.files import Json, atomic_path, remove_all
from quora_han.core.logs import LISTENERS, StageCosts, log, log_only_to, stage
from quora_han.core.settings import RUN_WIDE_KEYS, Settings
from quora_han.data.dataset import Dataset
from quora_han.data.vector_sets import VectorSets
from quora_han.models.learner import Learner
from quora_han.training.folder import RunFolder
from quora_han.training.plan import Budget, PlannedModel, models_in_rounds
from quora_han.training.prepare import Preparation
from quora_han.training.results import RunResults, library_versions
from quora_han.training.scheduler import Scheduler
from quora_han.training.workers import Worker

OpenWorkers = Callable[[Path, Sequence[Learner]], AbstractContextManager[Sequence[Worker]]]


@dataclass
class Training:
    folder: RunFolder
    settings: Settings
    read: Callable[[], tuple[Dataset, VectorSets]]
    open_workers: OpenWorkers
    started: float  # When the time budget began, on the `time.monotonic` clock.
    costs: StageCosts = field(default_factory=dict, init=False)
    preparation = Preparation

    def run(self) -> Json:
        """Fill the run folder, and return its metrics."""
        with log_only_to(*LISTENERS.get(), self.folder.add_to_log), self.prepared() as prepared:
            plan, resumed = self.open_folder(prepared)
            with stage("cross-validate", self.costs):
                complete = self.cross_validate(prepared, plan, resumed)
            with stage("threshold", self.costs):
                outcome = RunResults(self.folder, complete, prepared.dataset)
                metrics = outcome.score()
            with stage("write", self.costs):
                outcome.write_tables()
                with atomic_path(self.folder.path / "lengths.npy") as lengths:
                    np.save(lengths, prepared.lengths)
                mistakes = outcome.mistakes(prepared.dataset.texts)
                self.folder.write("analysis.json", prepared.analysis | {"mistakes": mistakes})
            outcome.finish(metrics, plan, self.costs)
        return metrics

    @contextmanager
    def prepared(self) -> Iterator[Preparation]:
        log.info("versions: %s", ", ".join(map(" ".join, library_versions().items())))
        remove_all([self.folder.scratch])
        try:
            with stage("read", self.costs):
                dataset, vector_sets = self.read()
                self.settings = self.settings.with_shared(dataset.chosen)
                prepared = self.preparation(self.settings, dataset, vector_sets)
            with stage("tokenise", self.costs):
                prepared.tokenise()
            with stage("vectors", self.costs):
                prepared.make_jobs(self.folder.scratch)
            yield prepared
        finally:
            remove_all([self.folder.scratch])

    def show(self, scheduler: Scheduler) -> None:
        """Called a few times a second. A kernel's log has no use for a progress bar."""

    def record(self, prepared: Preparation) -> Json:
        shared = {key: getattr(self.settings, key) for key in RUN_WIDE_KEYS}
        members = {member.name: shared | member.flat() for member in prepared.members}
        digest = prepared.dataset.digest()
        return {"data_digest": digest, "vectors": prepared.vector_records, "members": members}

    def open_folder(self, prepared: Preparation) -> tuple[list[PlannedModel], bool]:
        """Returns the plan, and whether it is an earlier one to be followed."""
        self.folder.start(self.record(prepared), self.settings)
        return models_in_rounds(prepared.members), False

    def cross_validate(self, prepared: Preparation, plan: list, resumed: bool) -> list:
        seconds, rows = self.settings.time_budget, prepared.dataset
        budget = Budget(seconds, self.started, rows.size()) if seconds else None
        with self.scheduler(prepared.jobs, plan, resumed, budget) as jobs:
            return jobs.run(
                lambda m: RunResults(self.folder, m, rows).write_submission(), self.show
            )

    @contextmanager
    def scheduler(self, jobs: dict, plan: list, resumed: bool, budget: Budget | None) -> Iterator:
        folder, folds = self.folder, self.settings.folds
        each = ([job.learner] * min(job.learner.member.seeds * folds, 256) for job in jobs.values())
        with self.open_workers(folder.scratch, list(chain(*each))) as workers:
            yield Scheduler(plan, jobs, folds, workers, folder, budget, resumed)
