"""Turns the plan into jobs, keeps it up to date, and decides what a failure costs."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from quora_han.core.errors import InputError, RunError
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


class Ledger(Protocol):
    saved: defaultdict[PlannedModel, set[int]]

    def save_job(self, model: PlannedModel, fold: int, result: JobResult) -> None: ...
    def save_plan(self, models: list[PlannedModel]) -> None: ...


@dataclass
class Scheduler:
    models: list[PlannedModel]
    jobs: dict[str, Job]  # The first of each member that is to train now.
    folds: int
    workers: Sequence[Worker]
    ledger: Ledger
    budget: Budget | None = None
    follow_plan: bool = False  # Keep the shares as they are, as a resumed run does.
    clock: Callable[[], float] = time.monotonic

    def __post_init__(self) -> None:
        self.dispatcher = Dispatcher(self.workers, self.open_next_model, self.with_deadline)
        self.done = self.ledger.saved
        self.whole = len(self.complete())
        self.next_up: dict[bool, list[PlannedModel]] = {True: [], False: []}  # By `has_gpu`.
        self.model_of: dict[QueuedJob, PlannedModel] = {}
        self.opened: set[PlannedModel] = set()  # These are past changing.
        self.costs: dict[str, Cost] = {}
        self.announced = ""

    def run(self, on_model: Callable[[list], None], on_round: Callable) -> list[PlannedModel]:
        """Run the plan, and return the models whose folds are all done."""
        published, budget = 0, self.budget
        for ended in self.dispatcher.rounds():
            for ticket in ended:
                self.collect(ticket, self.model_of.pop(ticket))
            if budget and self.opened and self.now() > budget.hard_end:
                log.warning("out of time: abandoning the unfinished models")
                break
            in_time = not (ended or (budget and self.now() > budget.end))
            if in_time and self.whole > 1.1 * published:  # Each call reads all the models.
                published = self.whole
                on_model(self.complete())
            on_round(self)
        if not (complete := self.complete()):
            raise self.reason_for_nothing()
        for model in set(self.planned()) - set(complete):
            model.share = 0.0
        self.announce()
        return complete

    def now(self) -> float:
        return self.clock() - (self.budget.started if self.budget else 0)

    def planned(self) -> list[PlannedModel]:
        return [m for m in self.models if m.share and not m.failure and m.member in self.jobs]

    def complete(self) -> list[PlannedModel]:
        return [model for model in self.planned() if len(self.done[model]) == self.folds]

    def open_next_model(self, worker: Worker) -> None:
        if not (next_up := self.next_up[worker.has_gpu]):
            self.plan_ahead(worker)
        if next_up:
            self.opened.add(model := next_up.pop())
            for fold in sorted(set(range(self.folds)) - self.done[model]):
                self.queue(model, fold)

    def plan_ahead(self, worker: Worker) -> None:
        """GPUs and CPUs are planned apart, each with the newest measurements."""
        members = {name for name, job in self.jobs.items() if worker in self.dispatcher.lane(job)}
        models = [model for model in self.models if model.member in members and not model.failure]
        undecided = [m for m in models if m not in self.opened and len(self.done[m]) < self.folds]
        if (budget := self.budget) and not self.follow_plan:
            have_one, free_at = len(undecided) < len(models), self.free_at(worker)
            if name := fit_plan(undecided, self.costs, self.folds, free_at, budget.end, have_one):
                # Every idle worker probes at once, since that is how the jobs will run.
                return self.queue(next(m for m in undecided if m.member == name), 0, probe=True)
        # Those that are cut stay undecided: a failure or a quick job may free the time.
        if chosen := [model for model in undecided if model.share]:
            self.announce()
        # A long plan is followed for a stretch, as planning for each model takes quadratic time.
        self.next_up[worker.has_gpu] += chosen[len(chosen) // 50 :: -1]

    def queue(self, model: PlannedModel, fold: int, probe: bool = False) -> None:
        share = 1 if probe else model.share
        job = replace(self.jobs[model.member], seed=model.seed, fold=fold, share=share, probe=probe)
        self.dispatcher.waiting.append(ticket := QueuedJob(job, f"{model.label} fold {fold}"))
        self.model_of[ticket] = model

    def free_at(self, peer: Worker) -> list[float]:
        """When each worker of the same kind will be free."""
        times = {id(w): self.now() for w in self.workers if w.has_gpu == peer.has_gpu}
        for ticket, worker in self.dispatcher.running.values():
            cost = self.costs.get(self.model_of[ticket].member)
            if cost and id(worker) in times and not ticket.job.probe:
                times[id(worker)] = max(self.now(), ticket.began + cost.seconds(ticket.job.share))
        return list(times.values())

    def with_deadline(self, ticket: QueuedJob) -> Job:
        job, lane, ticket.began = ticket.job, self.dispatcher.lane(ticket.job), self.now()
        if not self.budget or job.probe:
            return job
        queued = sum(self.dispatcher.lane(other.job) == lane for other in self.dispatcher.waiting)
        allowed = (self.budget.end - self.now()) / math.ceil(queued / len(lane))
        cost = self.costs.get(self.model_of[ticket].member)
        allowed -= cost.other_seconds if cost else allowed / 10
        return replace(job, train_seconds=allowed, may_grow=not self.follow_plan)

    def collect(self, ticket: QueuedJob, model: PlannedModel) -> None:
        result, fold = ticket.result, ticket.job.fold
        if ticket.job.probe and result:
            self.costs.setdefault(model.member, result.cost)
        elif ticket.job.probe:
            for other in self.models if model.member not in self.costs else ():
                if other.member == model.member:
                    self.drop(other, ticket.failure)
        elif not result:
            self.drop(model, f"fold {fold}: {ticket.failure}")
        elif not model.failure:
            self.costs[model.member] = result.cost
            taken, planned = result.steps_taken, result.steps_planned
            steps = f"{taken} steps" + f" (the deadline cut it from {planned})" * (taken < planned)
            if has_too_few_steps(taken, planned, self.whole > 0):
                return self.drop(model, f"fold {fold} took only {steps}")
            self.ledger.save_job(model, fold, result)
            self.whole += len(self.done[model]) == self.folds
            seconds, device = result.usage["seconds"], result.fitted.device
            log.info("%s: %s in %.1f s on the %s", ticket.label, steps, seconds, device)

    def drop(self, model: PlannedModel, cause: str) -> None:
        if not model.failure:
            log.warning("dropping %s: %s", model.label, cause)
            model.failure, waiting = cause, self.dispatcher.waiting
            waiting[:] = [ticket for ticket in waiting if self.model_of[ticket] != model]

    def announce(self) -> None:
        """Save the plan, and log it if it has changed."""
        self.ledger.save_plan(self.models)
        cuts, models = ", ".join(describe_cuts(self.models)), len(self.planned())
        plan = f"{models} model{'s' * (models != 1)} of {self.folds} folds"
        if (plan := plan + f"; cut to fit the time budget: {cuts}" * bool(cuts)) != self.announced:
            self.announced = plan
            log.info("plan: %s", plan)

    def reason_for_nothing(self) -> Exception:
        if failed := next((model for model in self.models if model.failure), None):
            return RunError(f"No model finished. {failed.label}: {failed.failure}")
        if self.opened or not self.budget:
            return RunError("No model finished inside time_budget. Raise it, or train less.")
        name = next(model.member for model in self.models if model.member in self.jobs)
        cost, workers = self.costs[name], len(self.dispatcher.lane(self.jobs[name]))
        shortest = cost.seconds(least_useful_share(cost))
        ends = max(after_jobs([self.now()] * workers, self.folds, shortest))
        needed = math.ceil(1.15 * (ends + max(6, self.budget.seconds - self.budget.end)))
        return InputError(
            f"Nothing useful fits in time_budget={self.budget.seconds:g}. The shortest useful "
            f"model needs about time_budget={needed}. Raise it, or lower train_rows."
        )
