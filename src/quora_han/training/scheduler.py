"""Hands jobs to workers, keeps the plan up to date, and decides what a failure costs."""

import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, wait
from dataclasses import dataclass, field, replace
from typing import Protocol

from quora_han.base.errors import InputError, RunError
from quora_han.base.logs import log, progress_bar
from quora_han.training.job import Cost, Job, JobResult
from quora_han.training.planner import PlannedModel, describe_cuts, fit_plan, seconds_needed
from quora_han.training.workers import Worker

FEWEST_KEPT_STEPS = 0.25  # Of those planned. A model cut further would only spoil the others.
# A shortened model's jobs may take more steps, up to their deadlines, if the estimate was gloomy.
ROOM_TO_GROW = 1.2
BAR_FORMAT = "{desc}: {percentage:3.0f}%|{bar}| {elapsed} gone, {remaining} left"


class Ledger(Protocol):
    """Where the scheduler's results go."""

    def has_job(self, model: PlannedModel, fold: int) -> bool: ...
    def save_job(self, model: PlannedModel, fold: int, result: JobResult) -> None: ...
    def save_plan(self, models: list[PlannedModel]) -> None: ...


@dataclass(frozen=True)
class Budget:
    seconds: float
    started: float  # On the scheduler's clock.
    reserve: float  # For what follows training.

    @property
    def hard_end(self) -> float:
        """When unfinished jobs are abandoned."""
        return self.seconds - self.reserve

    @property
    def end(self) -> float:
        """When the plan and the jobs' deadlines aim to be done."""
        return self.hard_end - 1 - 0.015 * self.seconds


@dataclass
class Task:
    model: PlannedModel
    fold: int
    retried: bool = False
    began: float = 0.0
    worker: Worker | None = None


@dataclass
class Scheduler:
    models: list[PlannedModel]
    templates: dict[str, Job]  # By member.
    folds: int
    workers: Sequence[Worker]
    ledger: Ledger
    budget: Budget | None = None
    follow_plan: bool = False  # Keep the shares as they are, as a resumed run does.
    on_model: Callable[[list[PlannedModel]], None] = lambda complete: None
    clock: Callable[[], float] = time.monotonic

    costs: dict[str, Cost | None] = field(default_factory=dict, init=False)
    waiting: deque[Task] = field(default_factory=deque, init=False)
    running: dict[Future[JobResult], Task] = field(default_factory=dict, init=False)
    opened: int = field(default=0, init=False)  # How many models are past changing.
    announced: list[str] | None = field(default=None, init=False)

    def run(self) -> list[PlannedModel]:
        """Run the plan, and return the models whose folds are all done."""
        published = 0
        with progress_bar("train", 1, bar_format=BAR_FORMAT, smoothing=0) as bar:
            while self.start_jobs():
                if len(complete := self.complete()) > published:
                    published = len(complete)
                    self.on_model(complete)
                if complete and self.budget and self.now() > self.budget.hard_end:
                    log.warning("out of time: abandoning the unfinished models")
                    break
                for future in wait(self.running, 0.25, FIRST_COMPLETED).done:
                    self.collect(future)
                if not bar.disable:
                    bar.n = self.share_done()
                    bar.refresh()
        complete = self.complete()
        if not complete:
            cause = next(model for model in self.models if model.failure)
            raise RunError(f"No model finished. {cause.label}: {cause.failure}")
        for model in self.models:
            if model not in complete and not model.failure:
                model.share = 0.0
        self.announce()
        return complete

    def now(self) -> float:
        return self.clock() - (self.budget.started if self.budget else 0)

    def missing_folds(self, model: PlannedModel) -> list[int]:
        return [fold for fold in range(self.folds) if not self.ledger.has_job(model, fold)]

    def complete(self) -> list[PlannedModel]:
        return [m for m in self.models if m.share and not m.failure and not self.missing_folds(m)]

    def free_workers(self) -> list[Worker]:
        busy = [task.worker for task in self.running.values()]
        return [worker for worker in self.workers if worker not in busy]

    def share_done(self) -> float:
        planned = [model for model in self.models if model.share and not model.failure]
        left = sum(model.share * len(self.missing_folds(model)) for model in planned)
        left -= sum(t.model.share * t.worker.progress() for t in self.running.values() if t.worker)
        return min(1, max(0, 1 - left / (self.folds * sum(model.share for model in planned) or 1)))

    def start_jobs(self) -> bool:
        """Give every free worker a job, and say whether any job is under way."""
        for worker in self.free_workers():
            if not self.waiting:
                self.open_next_model()
            if self.waiting:
                job = self.job_for(self.waiting[0])
                task = replace(self.waiting.popleft(), worker=worker, began=self.now())
                self.running[worker.submit(job)] = task
        return bool(self.running)

    def open_next_model(self) -> None:
        if self.opened == len(self.models):
            return
        if self.budget and not self.follow_plan:
            self.revise(self.budget)
        self.announce()
        # If all that remain are cut, they stay open: a failure or a quick job may free the time.
        for index, model in enumerate(self.models[self.opened :], self.opened):
            if model.share and not model.failure and (folds := self.missing_folds(model)):
                self.waiting.extend(Task(model, fold) for fold in folds)
                self.opened = index + 1
                return
        if not self.budget or self.follow_plan:
            self.opened = len(self.models)

    def job_for(self, task: Task) -> Job:
        model = task.model
        job = replace(
            self.templates[model.member], seed=model.seed, fold=task.fold, share=model.share
        )
        if not self.budget:
            return job
        if model.share < 1 and not self.follow_plan:
            job = replace(job, share=min(1, model.share * ROOM_TO_GROW))
        cost = self.costs.get(model.member)
        turns = math.ceil(len(self.waiting) / len(self.workers))
        allowed = (self.budget.end - self.now()) / turns
        return replace(job, train_seconds=allowed - (cost.other_seconds if cost else 0.1 * allowed))

    def revise(self, budget: Budget) -> None:
        """Plan the models not yet begun, with the newest measurements."""
        undecided = [model for model in self.models[self.opened :] if not model.failure]
        have_model = any(m.share and not m.failure for m in self.models[: self.opened])
        known = None
        while known != len(self.costs):  # A probe takes time itself, so plan again after one.
            known = len(self.costs)
            fit_plan(
                undecided,
                self.cost_of,
                self.folds,
                self.free_at(),
                budget.end,
                have_model=have_model,
            )
        runnable = [cost for model in undecided if (cost := self.costs.get(model.member))]
        if runnable and not have_model and not any(model.share for model in undecided):
            needed = self.now() + seconds_needed(runnable[0], self.folds, len(self.workers))
            needed = math.ceil(1.15 * (needed + budget.seconds - budget.end))
            raise InputError(
                f"Nothing useful fits in time_budget={budget.seconds:g}. The shortest useful model "
                f"needs about time_budget={needed}. Raise it, or lower train_rows."
            )

    def free_at(self) -> list[float]:
        times = [self.now()] * len(self.free_workers())
        for task in self.running.values():
            cost = self.costs[task.model.member]
            times.append(
                max(self.now(), task.began + (cost.seconds(task.model.share) if cost else 0))
            )
        return times

    def cost_of(self, member: str) -> Cost | None:
        if member not in self.costs:
            self.costs[member] = self.probe(member)
        return self.costs[member]

    def probe(self, member: str) -> Cost | None:
        """Time a few steps on every free worker at once, since that is how the jobs will run."""
        job, cause = replace(self.templates[member], probe=True), ""
        for _ in range(2):
            futures = wait([worker.submit(job) for worker in self.free_workers()]).done
            if costs := [future.result().cost for future in futures if not future.exception()]:
                return max(costs, key=lambda cost: cost.seconds(1))
            cause = describe_failure(futures.pop().exception())
        for model in self.models:
            if model.member == member:
                self.drop(model, cause)
        return None

    def collect(self, future: Future[JobResult]) -> None:
        task = self.running.pop(future)
        model, error = task.model, future.exception()
        label = f"{model.label} fold {task.fold}"
        if model.failure:
            return
        if isinstance(error, BrokenExecutor) and not task.retried:
            log.warning("%s: its worker died; running it again", label)
            self.waiting.appendleft(replace(task, retried=True))
            return
        if error:
            self.drop(model, f"fold {task.fold}: {describe_failure(error)}")
            return
        result = future.result()
        self.costs[model.member] = result.cost
        for note in result.notes:
            log.warning("%s: %s", label, note)
        steps = f"{result.steps_taken} steps"
        if result.steps_taken < result.steps_planned:
            steps += f" (the deadline cut it from {result.steps_planned})"
        if result.steps_taken < FEWEST_KEPT_STEPS * result.steps_planned and self.complete():
            self.drop(model, f"fold {task.fold} took only {steps}")
            return
        self.ledger.save_job(model, task.fold, result)
        log.info("%s: %s in %.1f s on the %s", label, steps, result.seconds, result.device)

    def drop(self, model: PlannedModel, cause: str) -> None:
        log.warning("dropping %s: %s", model.label, cause)
        model.failure = cause
        self.waiting = deque(task for task in self.waiting if task.model is not model)

    def announce(self) -> None:
        """Save the plan, and log it if it has changed."""
        self.ledger.save_plan(self.models)
        cuts = describe_cuts(self.models)
        if cuts != self.announced:
            self.announced = cuts
            count = sum(bool(model.share and not model.failure) for model in self.models)
            cut = f"; cut to fit the time budget: {', '.join(cuts)}" if cuts else ""
            log.info("plan: %d models of %d folds%s", count, self.folds, cut)


def describe_failure(error: BaseException | None) -> str:
    if isinstance(error, BrokenExecutor):
        return (
            "its worker died twice. If memory ran out, use fewer --workers or a smaller batch_size."
        )
    return str(error) if isinstance(error, RunError) else f"{type(error).__name__}: {error}"[:600]
