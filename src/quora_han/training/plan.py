"""Fits the models into the time that is left. It is arithmetic only, and reads no clock."""

import heapq
from bisect import bisect_left
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from itertools import chain, repeat

from quora_han.core.settings import Member
from quora_han.training.jobs import Cost

Costs = dict[str, Cost]  # By member.
CAUTION = 1.04  # Estimates are stretched by this.
FEWEST_USEFUL_STEPS = 50
FILL_BELOW = 0.95  # A plan that ends before this share of the budget takes one shortened model,
FEWEST_FILL_SHARE = 0.2  # if that model gets at least this share of its steps.


@dataclass(unsafe_hash=True)
class PlannedModel:
    """One seed of one member: a job for each fold."""

    member: str
    seed: int
    share: float = field(default=1.0, compare=False)  # Of the full training steps. 0 means cut.
    failure: str = field(default="", compare=False)

    @property
    def label(self) -> str:
        return f"{self.member} seed {self.seed}"


@dataclass(frozen=True)
class Budget:
    """Its times count from `started`."""

    seconds: float
    started: float  # On the scheduler's clock.
    rows: int

    @property
    def hard_end(self) -> float:
        """When unfinished jobs are abandoned. The rest lets a slow machine write and exit."""
        return self.seconds - min(5.0, self.seconds / 10) - 8e-5 * self.rows

    @property
    def end(self) -> float:
        """When the plan and the jobs' deadlines aim to be done."""
        return self.hard_end - 1 - 0.01 * self.seconds


def models_in_rounds(members: Collection[Member]) -> list[PlannedModel]:
    """Every member's first seed, then every second one: variety gains more than repeats do."""
    rounds = range(max(member.seeds for member in members))
    return [PlannedModel(m.name, m.seed + n) for n in rounds for m in members if n < m.seeds]


def by_member(models: Iterable[PlannedModel]) -> dict[str, list[PlannedModel]]:
    groups: dict[str, list[PlannedModel]] = {}
    for model in models:
        groups.setdefault(model.member, []).append(model)
    return groups


def after_jobs(free_at: list[float], jobs: int, seconds: float) -> list[float]:
    """When each worker is free again, once each job has gone to the first free one."""
    free_at = sorted(free_at)
    for _ in range(jobs):
        heapq.heapreplace(free_at, free_at[0] + seconds * CAUTION)
    return free_at


def largest_share(cost: Cost, folds: int, free_at: list[float], end: float) -> float:
    def overruns(part: int) -> bool:
        return max(after_jobs(free_at, folds, cost.seconds(part / 100_000))) > end

    parts = bisect_left(range(1, 100_001), True, key=overruns) if overruns(100_000) else 100_000
    return parts / 100_000


def least_useful_share(cost: Cost) -> float:
    return min(1.0, FEWEST_USEFUL_STEPS / cost.steps)


def has_too_few_steps(taken: int, planned: int, have_one: bool) -> bool:
    """A fold cut this far would spoil the result. The bar is lower while there is no other."""
    return taken < max(planned / (4 if have_one else 10), min(planned, FEWEST_USEFUL_STEPS) / 2)


def fit_plan(
    models: list[PlannedModel], costs: Costs, folds: int, free_at: list, end: float, have_one: bool
) -> str | None:
    """Set each model's share, or name the member whose cost must be measured first.

    The cut falls from the back. So it takes seeds, then members, then the last one's steps.
    """
    shares = []
    for model in models:
        if not (cost := costs.get(model.member)):
            return model.member
        share = largest_share(cost, folds, free_at, end)
        room_to_fill = max(free_at) < FILL_BELOW * end and share >= FEWEST_FILL_SHARE
        if share >= least_useful_share(cost) and (share == 1 or not have_one or room_to_fill):
            shares.append(share)
            free_at, have_one = after_jobs(free_at, folds, cost.seconds(share)), True
        if share < 1:
            break
    for model, share in zip(models, chain(shares, repeat(0.0)), strict=False):
        model.share = share
    return None


def describe_cuts(models: list[PlannedModel]) -> list[str]:
    cuts = []
    for member, own in by_member(model for model in models if not model.failure).items():
        if dropped := sum(model.share == 0 for model in own):
            part = "member" if dropped == len(own) else f"{dropped} of {len(own)} seeds of"
            cuts.append(f"{part} {member}")
        cuts += [f"{m.label} to {m.share:.1%} of its steps" for m in own if 0 < m.share < 1]
    return cuts
