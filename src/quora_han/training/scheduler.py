"""The scheduler: runs a plan's jobs on the workers, and keeps the plan within the time budget.

Nothing is queued in advance. When a worker falls idle with no job waiting for it, the scheduler
starts the plan's next model, by queueing a job for each fold that is not saved yet. With a time
budget, three things then keep the run on time:

1. The plan is fitted again before a model starts, with the newest costs. A member's first cost
   comes from a probe, a job that only times a few steps, and each finished job replaces it.
2. Each job gets a deadline, and takes fewer steps if the machine slows down.
3. At the budget's hard end, whatever is unfinished is abandoned.

GPU workers and CPU workers take different members, so each kind has a plan of its own.

A model counts once all its folds are saved. If a fold fails, or its deadline leaves it too few
steps, that model is dropped and the others go on. The run fails only if no model is complete.
"""

import math
import time
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from quora_han.core.errors import InputError, RunError, counted
from quora_han.core.logs import log
from quora_han.training.jobs import Cost, Job, JobResult
from quora_han.training.plan import (
    Budget,
    PlannedModel,
    after_jobs,
    describe_cuts,
    fit_plan,
    has_too_few_steps,
    least_useful_share,
)
from quora_han.training.workers import Dispatcher, QueuedJob, Worker

# Fitting the plan and writing an interim result each go through all the models, so doing either
# for every model would take quadratic time.
REPLAN_PARTS = 50  # A fitted plan is followed for one part in this many, and at least one model.
INTERIM_GROWTH = 1.1  # An interim result waits until the complete models grow by this factor.

# The budget that is suggested when nothing fits has this much to spare.
SUGGESTED_RESERVE_SECONDS = 6
SUGGESTED_BUDGET_FACTOR = 1.15


class RunStorage(Protocol):
    """Where the scheduler saves its work: a run folder, or a stand-in for one."""

    saved: defaultdict[PlannedModel, set[int]]  # The folds that each model has here.

    def save_job(self, model: PlannedModel, fold: int, result: JobResult) -> None:
        """Keep a finished fold, and add it to `saved`."""

    def save_plan(self, models: list[PlannedModel]) -> None:
        """Keep the plan as it stands, for a resumed run to follow."""


@dataclass
class Scheduler:
    """Trains the plan `models` once, changing their shares and failures in place."""

    models: list[PlannedModel]
    jobs: dict[str, Job]  # A template for each member to train. Other members' models are left.
    folds: int
    workers: Sequence[Worker]
    storage: RunStorage
    budget: Budget | None = None
    follow_plan: bool = False  # Keep the shares as they are, as a resumed run does.
    clock: Callable[[], float] = time.monotonic

    def __post_init__(self) -> None:
        self.dispatcher = Dispatcher(self.workers, self.start_next_model, self.with_deadline)
        self.done = self.storage.saved  # Each model's finished folds.
        self.complete_count = len(self.complete())
        self.started: set[PlannedModel] = set()  # Their jobs are queued, so their shares are fixed.
        # The models to start before the plan is fitted again, by whether the workers have GPUs.
        self.upcoming: dict[bool, deque[PlannedModel]] = {True: deque(), False: deque()}
        self.model_of: dict[QueuedJob, PlannedModel] = {}
        self.costs: dict[str, Cost] = {}  # The newest measurement of each member.
        self.logged_plan = ""

    def run(
        self,
        on_model: Callable[[list[PlannedModel]], None],
        on_round: Callable[["Scheduler"], None],
    ) -> list[PlannedModel]:
        """Run the plan, and return the complete models.

        `on_model` gets the complete models as they grow in number, to write an interim result.
        `on_round` is called a few times a second, to show progress.
        """
        published_count = 0
        for ended in self.dispatcher.rounds():
            for queued in ended:
                self.collect(queued)
            # Probes alone may overrun, because they tell the user what budget would do.
            if self.budget and self.started and self.now() > self.budget.hard_end:
                log.warning("out of time: abandoning the unfinished models")
                break
            # After a job has ended, its worker gets another before anything slow is done here.
            is_late = self.budget is not None and self.now() > self.budget.end
            if not ended and not is_late and self.complete_count > INTERIM_GROWTH * published_count:
                published_count = self.complete_count
                on_model(self.complete())
            on_round(self)

        complete = self.complete()
        if not complete:
            raise self.no_model_error()
        for abandoned in set(self.planned()) - set(complete):
            abandoned.share = 0.0
        self.save_and_log_plan()
        return complete

    def now(self) -> float:
        """Seconds since the budget began, or the clock's own reading if there is no budget."""
        if self.budget:
            return self.clock() - self.budget.started
        return self.clock()

    def planned(self) -> list[PlannedModel]:
        """The models of `jobs` that are neither cut nor dropped."""
        return [
            model
            for model in self.models
            if model.share and not model.failure and model.member in self.jobs
        ]

    def complete(self) -> list[PlannedModel]:
        """The planned models whose folds are all saved."""
        return [model for model in self.planned() if len(self.done[model]) == self.folds]

    # Choosing what an idle worker does next.

    def start_next_model(self, worker: Worker) -> None:
        """Queue the missing folds of the next model that suits `worker`, if there is one."""
        upcoming = self.upcoming[bool(worker.gpu_libraries)]
        if not upcoming:
            upcoming.extend(self.plan_ahead(worker))
        if upcoming:
            model = upcoming.popleft()
            self.started.add(model)
            for fold in range(self.folds):
                if fold not in self.done[model]:
                    self.queue(model, fold)

    def plan_ahead(self, worker: Worker) -> list[PlannedModel]:
        """Fit the plan for workers of this kind, and return the next few models to start.

        If the plan needs a cost that is not known yet, this queues a probe and returns none.
        """
        members = {name for name, job in self.jobs.items() if worker in self.dispatcher.lane(job)}
        models = [model for model in self.models if model.member in members and not model.failure]
        # Models that were cut are among these, since a failure or a quick job may free their time.
        unstarted = [
            model
            for model in models
            if model not in self.started and len(self.done[model]) < self.folds
        ]
        if self.budget and not self.follow_plan:
            have_one = len(unstarted) < len(models)
            unmeasured = fit_plan(
                unstarted, self.costs, self.folds, self.free_at(worker), self.budget.end, have_one
            )
            if unmeasured:
                # Every idle worker comes here and probes, so the cost is that of a busy machine.
                model = next(model for model in unstarted if model.member == unmeasured)
                self.queue(model, fold=0, probe=True)
                return []
        chosen = [model for model in unstarted if model.share]
        if chosen:
            self.save_and_log_plan()
        return chosen[: len(chosen) // REPLAN_PARTS + 1]

    def free_at(self, peer: Worker) -> list[float]:
        """When each worker of the same kind as `peer` is expected to come free."""
        now = self.now()
        peers = [worker for worker in self.workers if worker.gpu_libraries == peer.gpu_libraries]
        times = {id(worker): now for worker in peers}
        for queued, worker in self.dispatcher.running.values():
            cost = self.costs.get(self.model_of[queued].member)
            if cost and id(worker) in times and not queued.job.probe:
                times[id(worker)] = max(now, queued.began + cost.seconds(queued.job.share))
        return list(times.values())

    def queue(self, model: PlannedModel, fold: int, probe: bool = False) -> None:
        """Put one fold of `model` at the back of the dispatcher's queue."""
        share = 1 if probe else model.share
        job = replace(self.jobs[model.member], seed=model.seed, fold=fold, share=share, probe=probe)
        queued = QueuedJob(job, f"{model.label} fold {fold}")
        self.dispatcher.waiting.append(queued)
        self.model_of[queued] = model

    def with_deadline(self, queued: QueuedJob) -> Job:
        """Note that a job starts, and return it with the seconds that it may train for.

        The jobs that wait for the same workers, this one among them, run in waves. Each wave gets
        an equal part of the time that is left.
        """
        queued.began = self.now()
        if not self.budget or queued.job.probe:
            return queued.job
        lane = self.dispatcher.lane(queued.job)
        waiting = sum(self.dispatcher.lane(other.job) == lane for other in self.dispatcher.waiting)
        waves = math.ceil(waiting / len(lane))
        seconds = (self.budget.end - queued.began) / waves
        # Set-up and prediction need their part. A resumed run has no probes, so it must guess.
        cost = self.costs.get(self.model_of[queued].member)
        other_seconds = cost.other_seconds if cost else seconds / 10
        return replace(
            queued.job, train_seconds=seconds - other_seconds, may_grow=not self.follow_plan
        )

    # Dealing with a job that has ended.

    def collect(self, queued: QueuedJob) -> None:
        """Take in the result or the failure of a job that has ended."""
        model = self.model_of.pop(queued)
        if queued.job.probe:
            self.collect_probe(queued, model.member)
        elif not queued.result:
            self.drop(model, f"fold {queued.job.fold}: {queued.failure}")
        elif not model.failure:
            self.collect_fold(model, queued.job.fold, queued.result)

    def collect_probe(self, probe: QueuedJob, member: str) -> None:
        """Take a member's first cost from a probe. If the probe failed, drop all its seeds."""
        if member in self.costs:
            return  # Another worker's probe came back first.
        if probe.result:
            self.costs[member] = probe.result.cost
            return
        for model in self.models:
            if model.member == member:
                self.drop(model, probe.failure)

    def collect_fold(self, model: PlannedModel, fold: int, result: JobResult) -> None:
        """Save a trained fold, or drop its model if the deadline left it too few steps."""
        self.costs[model.member] = result.cost
        steps = f"{result.steps_taken} steps"
        if result.steps_taken < result.steps_planned:
            steps += f" (the deadline cut it from {result.steps_planned})"
        if has_too_few_steps(result.steps_taken, result.steps_planned, self.complete_count > 0):
            self.drop(model, f"fold {fold} took only {steps}")
            return
        self.storage.save_job(model, fold, result)
        if len(self.done[model]) == self.folds:
            self.complete_count += 1
        seconds = result.usage["seconds"]
        device = result.fitted.device
        log.info("%s fold %d: %s in %.1f s on the %s", model.label, fold, steps, seconds, device)

    def drop(self, model: PlannedModel, cause: str) -> None:
        """Give up a model, and take its other folds off the queue. The first cause is kept."""
        if model.failure:
            return
        log.warning("dropping %s: %s", model.label, cause)
        model.failure = cause
        self.dispatcher.waiting = [
            queued for queued in self.dispatcher.waiting if self.model_of[queued] != model
        ]

    # Telling the user.

    def save_and_log_plan(self) -> None:
        """Save the plan, and log it if it has changed."""
        self.storage.save_plan(self.models)
        summary = f"{counted(len(self.planned()), 'model')} of {self.folds} folds"
        if cuts := describe_cuts(self.models):
            summary += f"; cut to fit the time budget: {', '.join(cuts)}"
        if summary != self.logged_plan:
            self.logged_plan = summary
            log.info("plan: %s", summary)

    def no_model_error(self) -> Exception:
        """The error that says why no model is complete."""
        for model in self.models:
            if model.failure:
                return RunError(f"No model finished. {model.label}: {model.failure}")
        if self.started or not self.budget:
            return RunError("No model finished inside time_budget. Raise it, or train less.")
        return InputError(
            f"Nothing useful fits in time_budget={self.budget.seconds:g}. The shortest useful "
            f"model needs about time_budget={self.suggested_budget(self.budget)}. Raise it, or "
            "lower train_rows."
        )

    def suggested_budget(self, budget: Budget) -> int:
        """Seconds in which the first model would get its fewest useful steps, unlike `budget`."""
        member = next(model.member for model in self.models if model.member in self.jobs)
        cost = self.costs[member]
        free_at = [self.now() for _ in self.dispatcher.lane(self.jobs[member])]
        done_at = max(after_jobs(free_at, self.folds, cost.seconds(least_useful_share(cost))))
        reserve = max(SUGGESTED_RESERVE_SECONDS, budget.seconds - budget.end)
        return math.ceil(SUGGESTED_BUDGET_FACTOR * (done_at + reserve))
