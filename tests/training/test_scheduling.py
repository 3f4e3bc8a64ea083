"""The plan, the deadlines and the handling of failures, on a fake clock."""

import math
from concurrent.futures import BrokenExecutor
from dataclasses import replace
from types import SimpleNamespace

import pytest
from conftest import tiny_member

from benchmarks.contest import BUSY_FLOOR, GPU_SPEEDS, simulate
from benchmarks.simulation import Simulation
from quora_han.core.errors import InputError, RunError
from quora_han.models.learner import StepBudget
from quora_han.models.linear import LinearLearner
from quora_han.models.neural.fit import learning_rate_at
from quora_han.models.neural.learner import NetworkLearner
from quora_han.tasks.binary import Binary
from quora_han.training.jobs import Cost, Job
from quora_han.training.plan import Budget, PlannedModel, describe_cuts, fit_plan, models_in_rounds


def models_of(**seeds):
    """The uncut plan for members of these names, with so many seeds each."""
    return models_in_rounds([replace(tiny_member(seeds=n), name=name) for name, n in seeds.items()])


def job_of(name):
    kind = LinearLearner if name == "linear" else NetworkLearner
    return Job(kind(tiny_member(), Binary()), name, 0)


def simulated_machine(seconds=20.0, **options):
    """Two CPU workers, on which a job's 1,000 steps take `seconds`, and the rest takes one more."""
    return Simulation(lambda job: Cost(1000, seconds, 1.0), **options)


def run(machine, models, budget=None, **options):
    jobs = {model.member: job_of(model.member) for model in models}
    return machine.run(models, jobs, Budget(budget, 0, 0) if budget else None, **options)


def test_every_member_gets_its_first_seed_before_any_gets_a_second():
    labels = [f"{model.member}{model.seed}" for model in models_of(a=1, b=3, c=2)]
    assert labels == ["a0", "b0", "c0", "b1", "c1", "b2"]


@pytest.mark.parametrize(
    ("end", "cuts"),
    [
        (1000, []),
        (420, ["1 of 2 seeds of a", "1 of 2 seeds of b"]),
        (215, ["1 of 2 seeds of a", "member b"]),
        (104, ["1 of 2 seeds of a", "a seed 0 to 50.0% of its steps", "member b"]),
        (312, ["1 of 2 seeds of a", "1 of 2 seeds of b", "b seed 0 to 50.0% of its steps"]),
        (5, ["member a", "member b"]),
    ],
)
def test_the_plan_cuts_seeds_then_members_then_steps(end, cuts):
    models = models_of(a=2, b=2)
    fit_plan(models, dict.fromkeys("ab", Cost(1000, 100, 0)), 4, [0, 0], end, False)
    assert describe_cuts(models) == cuts


@pytest.mark.parametrize("budget", [30, 60, 90, 110, 180, 400, 1000])
@pytest.mark.parametrize("later_slowdown", [1, 0.5, 3])
def test_a_budget_is_kept_and_used_even_if_the_machine_changes_speed(budget, later_slowdown):
    machine = simulated_machine(slowdown=lambda now: later_slowdown if now > budget / 3 else 1)
    complete = run(machine, models_of(a=20, b=20), budget)
    assert (0.7 if later_slowdown >= 1 else 0.55) * budget <= machine.now <= budget - 2
    assert complete and all(len(machine.saved[model]) == 5 for model in complete)


@pytest.mark.parametrize("seconds", [5, 20, 60, 200, 2000])
@pytest.mark.parametrize("later_slowdown", [10, 1000])
def test_a_machine_that_crawls_gives_sound_models_or_a_clear_failure_in_time(
    seconds, later_slowdown
):
    machine = simulated_machine(seconds, slowdown=lambda now: later_slowdown if now > 200 else 1)
    try:
        assert run(machine, models_of(a=50), 400)
    except RunError as error:
        assert seconds > 60 and "No model finished" in str(error)
    assert machine.now <= 396
    assert all(r.steps_taken >= max(25, r.steps_planned / 10) for r in machine.results.values())


def test_a_budget_counts_from_its_own_start_whatever_the_clock_reads():
    def shares(started, now):
        models = models_of(a=9)
        simulated_machine(now=now).run(models, {"a": job_of("a")}, Budget(400, started, 0))
        return [model.share for model in models]

    assert shares(started=5000, now=5000) == shares(started=0, now=0)
    assert sum(shares(started=5000, now=5200)) < sum(shares(started=5000, now=5000)) < 9


def test_a_fold_with_too_few_steps_never_counts_even_in_the_only_model():
    machine = Simulation(
        lambda job: Cost(1000, 100, 0), slowdown=lambda now: 100 if now > 150 else 1
    )
    with pytest.raises(RunError, match=r"No model finished.*took only \d+ steps"):
        run(machine, models_of(a=1), 400)


def test_a_hopeless_budget_names_one_that_works():
    machine = simulated_machine(500)
    with pytest.raises(InputError, match="Nothing useful fits") as refusal:
        run(machine, models_of(a=1), 20)
    assert all(job.probe for job, _ in machine.submitted)
    named = int(str(refusal.value).split("time_budget=")[2].split(".")[0])
    assert run(simulated_machine(500), models_of(a=1), named)


def test_a_resumed_run_follows_its_plan():
    machine = simulated_machine()
    models = [PlannedModel("a", 0, share=0.5), PlannedModel("a", 1, share=0)]
    machine.saved[models[0]].add(2)
    run(machine, models, 10_000, follow_plan=True)
    assert [(job.fold, job.share) for job, _ in machine.submitted] == [
        (f, 0.5) for f in (0, 1, 3, 4)
    ]


@pytest.mark.parametrize("budget", [None, 1000])
def test_a_failing_member_is_dropped_and_the_others_succeed(budget):
    machine = simulated_machine(fault=lambda job: RunError("NaN") if job.features == "b" else None)
    models = models_of(a=1, b=1, c=1)
    assert [model.member for model in run(machine, models, budget)] == ["a", "c"]
    assert "NaN" in models[1].failure and machine.published[0] == 1


def test_a_dead_workers_job_runs_again_once():
    deaths = [BrokenExecutor()]
    machine = simulated_machine(fault=lambda job: deaths.pop() if deaths else None)
    assert run(machine, models_of(a=1)) and len(machine.submitted) == 6

    machine = simulated_machine(fault=lambda job: BrokenExecutor() if job.fold == 0 else None)
    with pytest.raises(RunError, match="died twice"):
        run(machine, models_of(a=1))
    assert [job.fold for job, _ in machine.submitted].count(0) == 2


@pytest.mark.parametrize("probe_slowdown", [1.2, 1.5, 2])
def test_a_shortened_model_takes_more_steps_when_the_probe_was_too_slow(probe_slowdown):
    machine = simulated_machine(100, slowdown=lambda now: probe_slowdown if now < 2 else 1)
    [model] = run(machine, models_of(a=1), 90)
    end = Budget(90, 0, 0).end
    assert 0.9 * end <= machine.now <= end + 0.1
    assert min(result.steps_taken for result in machine.results.values()) > 1100 * model.share


@pytest.mark.parametrize("budget", [None, 1000])
def test_cpu_learners_run_beside_the_gpus(budget):
    machine = simulated_machine(has_gpu=(True, True, False))
    assert len(run(machine, models_of(a=1, linear=1, b=1), budget)) == 3
    assert all(worker.has_gpu == (job.features != "linear") for job, worker in machine.submitted)
    assert machine.now < 21 * 5 + 5  # The networks' ten jobs on two GPUs, and nothing more.


@pytest.mark.slow
@pytest.mark.parametrize("speed", GPU_SPEEDS)
def test_the_simulated_contest_trains_every_member_and_keeps_the_gpus_busy(speed):
    contest = simulate(speed)
    assert list(contest.seeds) == contest.members
    assert contest.busy >= BUSY_FLOOR and contest.seconds < contest.budget


@pytest.mark.parametrize(("allowed", "steps"), [(math.inf, 100), (101, 100), (40, 40), (-5, 2)])
def test_a_deadline_shortens_the_steps_and_the_schedule_with_them(allowed, steps):
    member = tiny_member(schedule="one_cycle", learning_rate=1)
    clock = SimpleNamespace(now=0)
    step_budget = StepBudget(100, allowed, clock=lambda: clock.now)
    step_budget.begin()
    rates = []
    going = True
    while going:
        rates.append(learning_rate_at(member, step_budget.progress()))
        clock.now += 1
        going = step_budget.advance()
    assert len(rates) == steps
    assert steps < 10 or (max(rates) > 0.9 and rates[-1] < 0.02)


@pytest.mark.slow
@pytest.mark.parametrize("budget", [None, 10**6])
def test_planning_and_publishing_grow_no_faster_than_the_seeds(monkeypatch, budget):
    def models_read(seeds):
        machine = Simulation(lambda job: Cost(1, 0.1, 0.1))
        saves = []
        monkeypatch.setattr(machine, "save_plan", lambda models: saves.append(len(models)))
        assert len(run(machine, models_of(a=seeds), budget)) == seeds
        return sum(saves) + sum(machine.published)

    assert models_read(1000) < 25 * models_read(100)
