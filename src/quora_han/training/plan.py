"""The plan: which models a run trains, and how they are cut to fit a time budget.

A plan is a list of models, the most useful first. A model is one seed of one member, and takes one
job for each fold. Its `share` says how much of it is trained: 1 for all its steps, 0 for none.

`fit_plan` goes down the list and plays out each model's jobs on paper, from the member's measured
cost and the times at which the workers come free. Models that end in time keep all their steps.
The first that does not is shortened, or cut, and all those after it are cut. Folds are never cut,
because a model needs a prediction for every training row.

This module is arithmetic only. The scheduler reads the clock and measures the costs.
"""

import heapq
from bisect import bisect_left
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from quora_han.core.settings import Member
from quora_han.training.jobs import Cost

SAFETY_FACTOR = 1.04  # The plan allows each job this multiple of its estimated time.
FEWEST_USEFUL_STEPS = 50  # No model is shortened below this many steps a fold.
SHARE_RESOLUTION = 100_000  # A share is a whole number of these parts.

# Beside other models, a shortened one is trained only if they would end before this share of the
# time, and only if it keeps this share of its steps.
FILL_BELOW = 0.95
SMALLEST_FILL_SHARE = 0.2

# What the budget keeps back for writing the results and exiting.
EXIT_SECONDS = 5.0
WRITE_SECONDS_PER_ROW = 8e-5


@dataclass(unsafe_hash=True)
class PlannedModel:
    """One seed of one member, as plan.json stores it.

    The member and the seed alone identify it, so it can be a dict's key while its share changes.
    """

    member: str
    seed: int
    share: float = field(default=1.0, compare=False)  # Of the full training steps. 0 means cut.
    failure: str = field(default="", compare=False)  # Why it was dropped, if it was.

    @property
    def label(self) -> str:
        """Its name in the log."""
        return f"{self.member} seed {self.seed}"


@dataclass(frozen=True)
class Budget:
    """A time budget. Counted from `started`, `end` comes first, then `hard_end`, then `seconds`."""

    seconds: float
    started: float  # On the scheduler's clock.
    rows: int  # The size of the results, which sets how long they take to write.

    @property
    def hard_end(self) -> float:
        """When unfinished jobs are abandoned, so that even a slow machine can write and exit."""
        exit_seconds = min(EXIT_SECONDS, self.seconds / 10)
        return self.seconds - exit_seconds - WRITE_SECONDS_PER_ROW * self.rows

    @property
    def end(self) -> float:
        """When the jobs aim to be done. They may be a second and 1% of the budget late."""
        return self.hard_end - 1 - 0.01 * self.seconds


def models_in_rounds(members: Collection[Member]) -> list[PlannedModel]:
    """The uncut plan: every member's first seed, then every member's second, and so on.

    A blend gains more from another member than from another seed, so seeds are cut first.
    """
    most_seeds = max(member.seeds for member in members)
    return [
        PlannedModel(member.name, member.seed + repeat)
        for repeat in range(most_seeds)
        for member in members
        if repeat < member.seeds
    ]


def by_member(models: Iterable[PlannedModel]) -> dict[str, list[PlannedModel]]:
    """Group the models by their member's name, keeping their order."""
    groups: dict[str, list[PlannedModel]] = {}
    for model in models:
        groups.setdefault(model.member, []).append(model)
    return groups


def fit_plan(
    models: Sequence[PlannedModel],
    costs: Mapping[str, Cost],
    folds: int,
    free_at: Sequence[float],
    end: float,
    have_one: bool,
) -> str | None:
    """Set each model's share so that all the jobs are done by `end`.

    `free_at` holds the time at which each worker comes free. `have_one` says that the run has
    a model besides these, finished or under way.

    If the plan reaches a member that `costs` lacks, no share changes and that member's name is
    returned, for the caller to measure it and call again.
    """
    shares: dict[PlannedModel, float] = {}
    for model in models:
        if model.member not in costs:
            return model.member
        cost = costs[model.member]
        share = largest_share(cost, folds, free_at, end)
        if share == 1:
            shares[model] = share
            free_at = after_jobs(free_at, folds, cost.seconds(share))
            have_one = True
            continue
        # This model is the first that does not fit whole, so the plan ends with it or before it.
        fills_a_gap = max(free_at) < FILL_BELOW * end and share >= SMALLEST_FILL_SHARE
        if share >= least_useful_share(cost) and (fills_a_gap or not have_one):
            shares[model] = share
        break
    for model in models:
        model.share = shares.get(model, 0.0)
    return None


def after_jobs(free_at: Sequence[float], jobs: int, seconds: float) -> list[float]:
    """When each worker comes free, after `jobs` more of `seconds` each go to the first free one."""
    heap = sorted(free_at)
    for _ in range(jobs):
        heapq.heapreplace(heap, heap[0] + seconds * SAFETY_FACTOR)
    return heap


def largest_share(cost: Cost, folds: int, free_at: Sequence[float], end: float) -> float:
    """The largest share of its steps with which a model's folds are all done by `end`, or 0."""

    def overruns(parts: int) -> bool:
        seconds = cost.seconds(parts / SHARE_RESOLUTION)
        return max(after_jobs(free_at, folds, seconds)) > end

    if not overruns(SHARE_RESOLUTION):
        return 1.0
    # The range starts at 1, so the index of the first size that overruns is the last that fits.
    parts = bisect_left(range(1, SHARE_RESOLUTION + 1), True, key=overruns)
    return parts / SHARE_RESOLUTION


def least_useful_share(cost: Cost) -> float:
    """The smallest share to which a model of this cost may be shortened."""
    return min(1.0, FEWEST_USEFUL_STEPS / cost.steps)


def has_too_few_steps(taken: int, planned: int, have_one: bool) -> bool:
    """Whether its deadline cut a fold so far that the model would spoil the result.

    A fold needs a quarter of its planned steps, or a tenth unless we `have_one` complete model.
    It always needs half of the fewest useful steps, or half its plan if that is shorter.
    """
    of_the_plan = planned / 4 if have_one else planned / 10
    floor = min(planned, FEWEST_USEFUL_STEPS) / 2
    return taken < max(of_the_plan, floor)


def describe_cuts(models: Iterable[PlannedModel]) -> list[str]:
    """What the time budget cut, in phrases such as "2 of 3 seeds of han". Failures are left out."""
    cuts = []
    for member, seeds in by_member(model for model in models if not model.failure).items():
        dropped = sum(model.share == 0 for model in seeds)
        if dropped == len(seeds):
            cuts.append(f"member {member}")
        elif dropped:
            cuts.append(f"{dropped} of {len(seeds)} seeds of {member}")
        for model in seeds:
            if 0 < model.share < 1:
                cuts.append(f"{model.label} to {model.share:.1%} of its steps")
    return cuts
