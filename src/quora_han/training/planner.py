"""Fits the models into the time that is left. It is arithmetic only, and reads no clock."""

import heapq
import math
from collections.abc import Callable
from dataclasses import dataclass

from quora_han.training.job import Cost

CAUTION = 1.04  # Estimates are stretched by this.
FEWEST_USEFUL_STEPS = 50
FILL_BELOW = 0.85  # A plan that ends before this share of the budget takes one shortened model,
FEWEST_FILL_SHARE = 0.2  # if that model gets at least this share of its steps.


@dataclass
class PlannedModel:
    """One seed of one member: a job for each fold."""

    member: str
    seed: int
    share: float = 1.0  # Of the full training steps. 0 means cut.
    failure: str = ""

    @property
    def label(self) -> str:
        return f"{self.member} seed {self.seed}"


def after_jobs(free_at: list[float], jobs: int, seconds: float) -> list[float]:
    """When each worker is free again, once each job has gone to the first free one."""
    free_at = sorted(free_at)
    for _ in range(jobs):
        heapq.heapreplace(free_at, free_at[0] + seconds * CAUTION)
    return free_at


def largest_share(cost: Cost, folds: int, free_at: list[float], end: float) -> float:
    def fits(share: float) -> bool:
        return max(after_jobs(free_at, folds, cost.seconds(share))) <= end

    if fits(1):
        return 1.0
    low, high = 0.0, 1.0
    for _ in range(30):
        middle = (low + high) / 2
        low, high = (middle, high) if fits(middle) else (low, middle)
    return low


def least_useful_share(cost: Cost) -> float:
    return min(1.0, FEWEST_USEFUL_STEPS / cost.steps)


def seconds_needed(cost: Cost, folds: int, workers: int) -> float:
    """The time for the shortest model that is worth having."""
    return math.ceil(folds / workers) * cost.seconds(least_useful_share(cost)) * CAUTION


def fit_plan(
    models: list[PlannedModel],
    cost_of: Callable[[str], Cost | None],
    folds: int,
    free_at: list[float],
    end: float,
    *,
    have_model: bool,
) -> None:
    """Set each model's share. Times count from the start of the budget.

    Models stand in order of worth, seeds within members, and the cut falls from the back. So it
    takes members, then seeds, then the steps of the last one left. `cost_of` is asked only about
    members that the time may reach, and gives None for one that cannot run.
    """
    out_of_time = False
    for model in models:
        model.share = 0.0
        if out_of_time or (cost := cost_of(model.member)) is None:
            continue
        share = largest_share(cost, folds, free_at, end)
        out_of_time = share < 1
        if share < least_useful_share(cost):
            continue
        room_to_fill = max(free_at) < FILL_BELOW * end and share >= FEWEST_FILL_SHARE
        if share == 1 or not have_model or room_to_fill:
            model.share, have_model = share, True
            free_at = after_jobs(free_at, folds, cost.seconds(share))


def describe_cuts(models: list[PlannedModel]) -> list[str]:
    cuts = []
    for member in dict.fromkeys(model.member for model in models):
        own = [model for model in models if model.member == member and not model.failure]
        dropped = sum(model.share == 0 for model in own)
        if dropped:
            part = "member" if dropped == len(own) else f"{dropped} of {len(own)} seeds of"
            cuts.append(f"{part} {member}")
        cuts += [f"{m.label} to {m.share:.1%} of its steps" for m in own if 0 < m.share < 1]
    return cuts
