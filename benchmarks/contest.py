"""Simulates the kernel's two hours on two GPUs and four cores. It exits 1 below a floor.

The scheduler and the plan are the real ones. Every cost below is an assumption: nothing here has
run on a GPU.
"""

import sys
from collections import Counter
from typing import NamedTuple

from benchmarks.generate import TEST_ROWS, TRAIN_ROWS
from benchmarks.simulation import World
from quora_han.core.config import DataShape, resolve_member
from quora_han.core.logs import log_only_to
from quora_han.kaggle.recipe import new_recipe
from quora_han.models.catalog import learner_class
from quora_han.tasks.binary import Binary
from quora_han.training.jobs import Cost, Job
from quora_han.training.plan import Budget, models_in_rounds

PREPARATION_SECONDS, PROBE_SECONDS, INTERIM_SECONDS = 300, 15, 10
STEP_SECONDS = {"han": 0.03, "han-lstm": 0.03, "bilstm": 0.025, "bigru": 0.02, "tfidf": 2.0}
OTHER_SECONDS = {"tfidf": 80}  # Set-up and prediction. A network's are 15.
CARD_SPEEDS = (0.5, 1, 2)  # Times the assumed one.
BUSY_FLOOR = 0.9


class Contest(NamedTuple):
    seeds: Counter[str]
    members: list[str]
    busy: float  # The GPUs' share of the time from the end of preparation to that of the budget.
    seconds: float
    budget: float


def simulate(card_speed: float) -> Contest:
    settings, rows, jobs = new_recipe(None, {}).combined(), TRAIN_ROWS * 4 // 5, {}
    for name, asked in settings.named_members().items():
        jobs[name] = Job(
            learner_class(asked)(resolve_member(name, asked, DataShape(rows), {}), Binary()), "", 0
        )

    def cost_of(job: Job) -> Cost:
        name, steps = job.learner.member.name, job.learner.steps(rows)
        speed = card_speed if job.learner.uses_gpu else 1
        return Cost(steps, steps * STEP_SECONDS[name] / speed, OTHER_SECONDS.get(name, 15) / speed)

    world = World(
        cost_of, (True, True, False, False), PREPARATION_SECONDS, PROBE_SECONDS, INTERIM_SECONDS
    )
    budget = Budget(settings.time_budget, 0, TRAIN_ROWS + TEST_ROWS)
    with log_only_to():
        complete = world.run(
            models_in_rounds([j.learner.member for j in jobs.values()]), jobs, budget
        )
    busy = sum(worker.training_seconds for worker in world.workers if worker.has_gpu) / 2
    share = busy / (budget.seconds - PREPARATION_SECONDS)
    return Contest(
        Counter(m.member for m in complete), list(jobs), share, world.now, budget.seconds
    )


def main() -> int:
    print("| The GPUs' speed | Seeds trained | GPUs busy | Last job ends, s |\n|---|---|---|---|")
    missed = False
    for speed in CARD_SPEEDS:
        contest = simulate(speed)
        seeds = ", ".join(f"{name} {contest.seeds[name]}" for name in contest.members)
        print(f"| {speed}× | {seeds} | {contest.busy:.1%} | {contest.seconds:,.0f} |")
        missed |= contest.busy < BUSY_FLOOR or len(contest.seeds) < len(contest.members)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
