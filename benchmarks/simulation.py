"""The real scheduler on a fake clock, with workers whose jobs cost what they are told to.

A simulated job is worked out in full when it is submitted, by the real `StepBudget`. Its result is
held back until the clock reaches its end, and the clock moves when the dispatcher waits.
"""

from collections import defaultdict
from collections.abc import Callable, Collection
from concurrent.futures import Future
from dataclasses import dataclass
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

from quora_han.models.devices import PYTORCH, TENSORFLOW
from quora_han.models.learner import FitResult, StepBudget
from quora_han.training.jobs import Cost, Job, JobResult
from quora_han.training.plan import Budget, PlannedModel
from quora_han.training.scheduler import Scheduler

FOLDS = 5


class RunningJob(NamedTuple):
    """When a job will end, and what it will then give or raise."""

    end: float
    outcome: JobResult | Exception


@dataclass(eq=False)
class SimulatedWorker:
    """A worker that leaves its jobs to the simulation."""

    simulation: "Simulation"
    has_gpu: bool
    training_seconds: float = 0.0  # Spent on jobs other than probes.

    def __post_init__(self) -> None:
        self.gpu_libraries = (TENSORFLOW, PYTORCH) if self.has_gpu else ()

    def submit(self, job: Job) -> Future[JobResult]:
        """Start the job."""
        return self.simulation.start(job, self)

    def progress(self) -> float:
        """Always 0, since nothing shows it."""
        return 0.0


@dataclass
class Simulation:
    """A clock, the workers that spend its time, and a stand-in for the run folder."""

    cost_of: Callable[[Job], Cost]  # At the machine's normal speed.
    has_gpu: tuple[bool, ...] = (False, False)  # One for each worker.
    now: float = 0.0
    probe_seconds: float = 2.0
    interim_seconds: float = 0.0  # How long the parent takes over each interim submission.
    slowdown: Callable[[float], float] = lambda now: 1.0  # Multiplies the cost of work done then.
    fault: Callable[[Job], Exception | None] = lambda job: None  # What a job raises, if anything.

    def __post_init__(self) -> None:
        self.workers = [SimulatedWorker(self, has_gpu) for has_gpu in self.has_gpu]
        self.running: dict[Future[JobResult], RunningJob] = {}
        self.saved: defaultdict[PlannedModel, set[int]] = defaultdict(set)
        # What has happened, for tests to read.
        self.submitted: list[tuple[Job, SimulatedWorker]] = []
        self.results: dict[tuple[str, int], JobResult] = {}  # By the model's label and the fold.
        self.published: list[int] = []  # How many models each interim submission had.

    def run(
        self,
        models: list[PlannedModel],
        jobs: dict[str, Job],
        budget: Budget | None,
        follow_plan: bool = False,
    ) -> list[PlannedModel]:
        """Have the scheduler run the plan, and return the complete models."""
        scheduler = Scheduler(
            models, jobs, FOLDS, self.workers, self, budget, follow_plan, clock=lambda: self.now
        )
        with mock.patch("quora_han.training.workers.wait", self.wait):
            return scheduler.run(self.publish, lambda scheduler: None)

    def start(self, job: Job, worker: SimulatedWorker) -> Future[JobResult]:
        """Work out a job that starts now, and return a future that `wait` will complete."""
        self.submitted.append((job, worker))
        end, result = self.work_out(job)
        if not job.probe:
            worker.training_seconds += end - self.now
        future: Future[JobResult] = Future()
        self.running[future] = RunningJob(end, self.fault(job) or result)
        return future

    def work_out(self, job: Job) -> tuple[float, JobResult]:
        """A job's end and its result. Each step takes as long as the machine's speed makes it."""
        cost = self.cost_of(job)
        step_seconds = cost.train_seconds / cost.steps
        planned = max(1, round(cost.steps * job.share))
        most = cost.steps if job.may_grow else 0
        time = self.now
        step_budget = StepBudget(planned, job.train_seconds, most, clock=lambda: time)
        step_budget.begin()
        if job.probe:
            mean_slowdown = self.slowdown(time)
        else:
            time += step_seconds * self.slowdown(time)
            while step_budget.advance():
                time += step_seconds * self.slowdown(time)
            mean_slowdown = (time - self.now) / (step_budget.done * step_seconds)

        other_seconds = cost.other_seconds * self.slowdown(time)
        measured = Cost(cost.steps, cost.train_seconds * mean_slowdown, other_seconds)
        result = JobResult(
            measured, FitResult({}), planned, step_budget.done, usage={"seconds": time - self.now}
        )
        end = time + (self.probe_seconds if job.probe else other_seconds)
        return end, result

    def wait(
        self, futures: Collection[Future[JobResult]], timeout: float, return_when: str
    ) -> SimpleNamespace:
        """Stands in for `concurrent.futures.wait`: moves the clock to the next end or timeout."""
        first_end = min(self.running[future].end for future in futures)
        self.now = max(self.now, min(first_end, self.now + timeout))
        done = [future for future in futures if self.running[future].end <= self.now]
        for future in done:
            outcome = self.running.pop(future).outcome
            if isinstance(outcome, Exception):
                future.set_exception(outcome)
            else:
                future.set_result(outcome)
        return SimpleNamespace(done=done)

    def save_job(self, model: PlannedModel, fold: int, result: JobResult) -> None:
        """Keep a finished fold in memory."""
        self.results[model.label, fold] = result
        self.saved[model].add(fold)

    def save_plan(self, models: list[PlannedModel]) -> None:
        """Do nothing, since the caller has the plan."""

    def publish(self, complete: list[PlannedModel]) -> None:
        """Spend the time of an interim submission."""
        self.published.append(len(complete))
        self.now += self.interim_seconds
