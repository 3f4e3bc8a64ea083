"""Simulates the kernel's two hours on two GPUs and four cores.

It exits 1 if a member gets no model, or if the GPUs are idle for too long. The scheduler and the
plan are the real ones. Every cost below is an assumption: nothing here has run on a GPU.
"""

import sys
from collections import Counter
from typing import NamedTuple

from benchmarks.generate import TEST_ROWS, TRAIN_ROWS
from benchmarks.simulation import FOLDS, Simulation
from quora_han.core.config import DataShape, resolve_member
from quora_han.core.logs import log_only_to
from quora_han.core.settings import Settings
from quora_han.kaggle.recipe import new_recipe
from quora_han.models.catalog import learner_class
from quora_han.tasks.binary import Binary
from quora_han.training.jobs import Cost, Job
from quora_han.training.plan import Budget, models_in_rounds

FOLD_ROWS = TRAIN_ROWS * (FOLDS - 1) // FOLDS  # The rows that one job trains on.
HAS_GPU = (True, True, False, False)  # One for each worker.

PREPARATION_SECONDS = 300  # Everything before the first job.
PROBE_SECONDS = 15
INTERIM_SECONDS = 10
STEP_SECONDS = {"han": 0.03, "han-lstm": 0.03, "bilstm": 0.025, "bigru": 0.02, "tfidf": 2.0}
# A job's set-up and prediction.
NETWORK_OTHER_SECONDS = 15
LINEAR_OTHER_SECONDS = 80

GPU_SPEEDS = (0.5, 1, 2)  # Times the assumed one.
BUSY_FLOOR = 0.9


class Contest(NamedTuple):
    """The outcome of one simulated run."""

    seeds: Counter[str]  # How many each member completed.
    members: list[str]
    busy: float  # The share of the budget after preparation for which the GPUs trained.
    seconds: float  # When the last job ended.
    budget: float


def simulate(gpu_speed: float) -> Contest:
    """Simulate the kernel's default recipe, on GPUs at this multiple of the assumed speed."""
    settings = new_recipe(None, {}).combined()
    jobs = job_templates(settings)
    simulation = Simulation(
        lambda job: assumed_cost(job, gpu_speed),
        has_gpu=HAS_GPU,
        now=PREPARATION_SECONDS,
        probe_seconds=PROBE_SECONDS,
        interim_seconds=INTERIM_SECONDS,
    )
    plan = models_in_rounds([job.learner.member for job in jobs.values()])
    budget = Budget(settings.time_budget, 0, TRAIN_ROWS + TEST_ROWS)
    with log_only_to():
        complete = simulation.run(plan, jobs, budget)

    gpus = [worker for worker in simulation.workers if worker.has_gpu]
    busy_seconds = sum(worker.training_seconds for worker in gpus) / len(gpus)
    return Contest(
        seeds=Counter(model.member for model in complete),
        members=list(jobs),
        busy=busy_seconds / (budget.seconds - PREPARATION_SECONDS),
        seconds=simulation.now,
        budget=budget.seconds,
    )


def job_templates(settings: Settings) -> dict[str, Job]:
    """A job for each member, with a real learner and no data."""
    jobs = {}
    for name, asked in settings.named_members().items():
        member = resolve_member(name, asked, DataShape(FOLD_ROWS), {})
        jobs[name] = Job(learner_class(asked)(member, Binary()), features="", seed=0)
    return jobs


def assumed_cost(job: Job, gpu_speed: float) -> Cost:
    """What a whole job is assumed to take."""
    steps = job.learner.steps(FOLD_ROWS)
    train_seconds = steps * STEP_SECONDS[job.learner.member.name]
    if job.learner.gpu_library:
        return Cost(steps, train_seconds / gpu_speed, NETWORK_OTHER_SECONDS / gpu_speed)
    return Cost(steps, train_seconds, LINEAR_OTHER_SECONDS)


def main() -> int:
    """Print a table with a row for each speed, and return the exit code."""
    print("| The GPUs' speed | Seeds trained | GPUs busy | Last job ends, s |\n|---|---|---|---|")
    exit_code = 0
    for speed in GPU_SPEEDS:
        contest = simulate(speed)
        seeds = ", ".join(f"{name} {contest.seeds[name]}" for name in contest.members)
        print(f"| {speed}× | {seeds} | {contest.busy:.1%} | {contest.seconds:,.0f} |")
        if contest.busy < BUSY_FLOOR or len(contest.seeds) < len(contest.members):
            exit_code = 1
    return exit_code


if __name__ == "__main__":
    sys.exit(main())
