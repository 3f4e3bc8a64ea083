"""The real scheduler on a fake clock, with workers whose jobs cost what they are told to."""

from collections import defaultdict
from collections.abc import Callable, Collection
from concurrent.futures import Future
from dataclasses import dataclass, field
from types import SimpleNamespace
from unittest import mock

from quora_han.models.learner import FitResult, StepBudget
from quora_han.training.jobs import Cost, Job, JobResult
from quora_han.training.plan import Budget, PlannedModel
from quora_han.training.scheduler import Scheduler


@dataclass(eq=False)
class SimulatedWorker:
    world: "World"
    has_gpu: bool
    training_seconds: float = 0.0  # In real jobs. Probes do not count.

    def submit(self, job: Job) -> Future[JobResult]:
        return self.world.begin(job, self)

    def progress(self) -> float:
        return 0.0


@dataclass
class World:
    """Time, the workers that spend it, and a ledger in memory."""

    cost_of: Callable[[Job], Cost]
    cards: tuple[bool, ...] = (False, False)
    now: float = 0.0
    probe_seconds: float = 2.0
    interim_seconds: float = 0.0  # For which the parent is busy with each interim submission.
    slowdown: Callable[[float], float] = lambda now: 1.0
    fault: Callable[[Job], Exception | None] = lambda job: None
    submitted: list[tuple[Job, SimulatedWorker]] = field(default_factory=list)
    results: dict[tuple[str, int], JobResult] = field(default_factory=dict)
    saved: defaultdict[PlannedModel, set[int]] = field(default_factory=lambda: defaultdict(set))
    published: list[int] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.workers = [SimulatedWorker(self, has_gpu) for has_gpu in self.cards]
        self.pending: dict[Future, tuple[float, JobResult | Exception]] = {}

    def begin(self, job: Job, worker: SimulatedWorker) -> Future[JobResult]:
        """Each step takes what the machine's speed at that moment makes it."""
        self.submitted.append((job, worker))
        cost, future, at = self.cost_of(job), Future[JobResult](), self.now
        planned, step = max(1, round(cost.steps * job.share)), cost.train_seconds / cost.steps
        step_budget = StepBudget(
            planned, job.train_seconds, cost.steps * job.may_grow, clock=lambda: at
        )
        step_budget.begin()
        going = not job.probe
        while going:
            at += step * self.slowdown(at)
            going = step_budget.advance()
        steps = step_budget.done
        speed = (at - self.now) / (steps * step) if steps else self.slowdown(at)
        other = cost.other_seconds * self.slowdown(at)
        measured = Cost(cost.steps, cost.train_seconds * speed, other)
        result = JobResult(
            measured, FitResult({}), planned, steps, usage={"seconds": at - self.now}
        )
        end = at + (self.probe_seconds if job.probe else other)
        worker.training_seconds += 0 if job.probe else end - self.now
        self.pending[future] = end, self.fault(job) or result
        return future

    def wait(self, futures: Collection[Future], timeout: float, _when: str) -> SimpleNamespace:
        first = min(self.pending[future][0] for future in futures)
        self.now = max(self.now, min(first, self.now + timeout))
        done = [future for future in futures if self.pending[future][0] <= self.now]
        for future in done:
            outcome = self.pending.pop(future)[1]
            (future.set_exception if isinstance(outcome, Exception) else future.set_result)(outcome)
        return SimpleNamespace(done=done)

    def save_job(self, model: PlannedModel, fold: int, result: JobResult) -> None:
        self.results[model.label, fold] = result
        self.saved[model].add(fold)

    def save_plan(self, models: list[PlannedModel]) -> None:
        pass

    def publish(self, complete: list[PlannedModel]) -> None:
        self.published.append(len(complete))
        self.now += self.interim_seconds

    def run(
        self,
        models: list[PlannedModel],
        jobs: dict[str, Job],
        budget: Budget | None,
        follow_plan: bool = False,
    ) -> list[PlannedModel]:
        scheduler = Scheduler(
            models, jobs, 5, self.workers, self, budget, follow_plan, lambda: self.now
        )
        with mock.patch("quora_han.training.workers.wait", self.wait):
            return scheduler.run(self.publish, lambda _: None)
