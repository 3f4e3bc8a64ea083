"""The planner, the deadlines and the handling of failures, on a fake clock."""

from concurrent.futures import BrokenExecutor, Future
from types import SimpleNamespace

import pytest

from quora_han import InputError, RunError, Settings
from quora_han.training import scheduler as scheduler_module
from quora_han.training.hardware import visible_gpus, worker_devices
from quora_han.training.job import Cost, Job, JobResult
from quora_han.training.pace import Pace, learning_rate_at
from quora_han.training.planner import PlannedModel, describe_cuts, fit_plan
from quora_han.training.scheduler import Budget, Scheduler


def models_of(**seeds):
    return [PlannedModel(name, seed) for name, count in seeds.items() for seed in range(count)]


@pytest.mark.parametrize(
    ("end", "cuts"),
    [
        (1000, []),
        (420, ["member b"]),
        (215, ["1 of 2 seeds of a", "member b"]),
        (104, ["1 of 2 seeds of a", "a seed 0 to 50.0% of its steps", "member b"]),
        (312, ["a seed 1 to 50.0% of its steps", "member b"]),
        (5, ["member a", "member b"]),
    ],
)
def test_the_plan_cuts_members_then_seeds_then_steps(end, cuts):
    models = models_of(a=2, b=2)
    fit_plan(models, lambda _: Cost(1000, 100, 0), 4, [0, 0], end, have_model=False)
    assert describe_cuts(models) == cuts


class World:
    """Fake time, workers that spend it, and a ledger in memory."""

    def __init__(self, monkeypatch, seconds=20.0, slowdown=lambda now: 1, fault=lambda job: None):
        self.now, self.seconds, self.slowdown, self.fault = 0.0, seconds, slowdown, fault
        self.pending, self.saved, self.submitted = {}, {}, []
        monkeypatch.setattr(scheduler_module, "wait", self.wait)

    def submit(self, job):
        self.submitted.append(job)
        cost = Cost(1000, self.seconds * self.slowdown(self.now), 1.0)
        planned = round(1000 * job.share)
        allowed = 1e9 if job.train_seconds is None else job.train_seconds
        steps = max(1, min(planned, int(1000 * allowed / cost.train_seconds)))
        future = Future()
        end = self.now + (2 if job.probe else cost.seconds(steps / 1000))
        self.pending[future] = end, self.fault(job) or JobResult(cost, planned, steps)
        return future

    def wait(self, futures, timeout=None, _when=None):
        ends = [self.pending[future][0] for future in futures]
        self.now = max(self.now, min(*ends, self.now + timeout) if timeout else max(ends))
        done = {future for future in futures if self.pending[future][0] <= self.now}
        for future in done:
            result = self.pending.pop(future)[1]
            (future.set_exception if isinstance(result, Exception) else future.set_result)(result)
        return SimpleNamespace(done=done)

    def has_job(self, model, fold):
        return (model.label, fold) in self.saved

    def save_job(self, model, fold, result):
        self.saved[model.label, fold] = result

    def save_plan(self, models):
        self.plan = [model.share for model in models]

    def run(self, models, budget=None, **options):
        templates = {m.member: Job(Settings(), m.member, 0, 0) for m in models}
        workers = [SimpleNamespace(submit=self.submit, number=number) for number in range(2)]
        budget = Budget(budget, 0, 2) if budget else None
        return Scheduler(
            models, templates, 5, workers, self, budget, clock=lambda: self.now, **options
        ).run()


@pytest.mark.parametrize("budget", [30, 60, 90, 110, 180, 400, 1000])
@pytest.mark.parametrize("later_speed", [1, 0.5, 3])
def test_a_budget_is_kept_and_used_even_if_the_machine_changes_speed(
    monkeypatch, budget, later_speed
):
    world = World(monkeypatch, slowdown=lambda now: later_speed if now > budget / 3 else 1)
    complete = world.run(models_of(a=20, b=20), budget)
    assert world.now <= budget
    assert world.now >= (0.7 if later_speed >= 1 else 0.55) * budget
    assert complete and all(world.has_job(model, fold) for model in complete for fold in range(5))


def test_a_hopeless_budget_names_one_that_works(monkeypatch):
    world = World(monkeypatch, seconds=500)
    with pytest.raises(InputError, match="Nothing useful fits") as refusal:
        world.run(models_of(a=1), 20)
    assert all(job.probe for job in world.submitted)
    named = int(str(refusal.value).split("time_budget=")[2].split(".")[0])
    assert World(monkeypatch, seconds=500).run(models_of(a=1), named)


def test_a_resumed_run_follows_its_plan(monkeypatch):
    world = World(monkeypatch)
    models = [PlannedModel("a", 0, share=0.5), PlannedModel("a", 1, share=0)]
    world.saved["a seed 0", 2] = None
    world.run(models, 10_000, follow_plan=True)
    assert [(job.fold, job.share) for job in world.submitted] == [(f, 0.5) for f in (0, 1, 3, 4)]


@pytest.mark.parametrize("budget", [None, 1000])
def test_a_failing_member_is_dropped_and_the_others_succeed(monkeypatch, budget):
    world = World(monkeypatch, fault=lambda job: RunError("NaN") if job.data == "b" else None)
    models, published = models_of(a=1, b=1, c=1), []
    complete = world.run(models, budget, on_model=lambda done: published.append(len(done)))
    assert [model.member for model in complete] == ["a", "c"]
    assert "NaN" in models[1].failure and published[0] == 1


def test_a_dead_workers_job_runs_again_once(monkeypatch):
    deaths = [BrokenExecutor()]
    world = World(monkeypatch, fault=lambda job: deaths.pop() if deaths else None)
    assert world.run(models_of(a=1)) and len(world.submitted) == 6

    world = World(monkeypatch, fault=lambda job: BrokenExecutor() if job.fold == 0 else None)
    with pytest.raises(RunError, match="died twice"):
        world.run(models_of(a=1))
    assert [job.fold for job in world.submitted].count(0) == 2


@pytest.mark.parametrize(("allowed", "steps"), [(None, 100), (101, 100), (40, 40), (-5, 2)])
def test_a_deadline_shortens_the_steps_and_the_schedule_with_them(allowed, steps):
    clock = SimpleNamespace(now=0)
    settings = Settings(schedule="one_cycle", learning_rate=1)
    pace = Pace(
        Job(settings, "", 0, 0, train_seconds=allowed), 100, lambda _: None, lambda: clock.now
    )
    rates, going = [], True
    while going:
        rates.append(learning_rate_at(settings, pace.progress()))
        clock.now += 1
        going = pace.advance()
    assert len(rates) == steps
    assert steps < 10 or (max(rates) > 0.9 and rates[-1] < 0.02)


@pytest.mark.parametrize(
    ("workers", "gpus", "cores", "memory", "expected"),
    [
        (None, ["0", "1"], 4, 29, ["0", "1"]),
        (None, [], 4, 29, [""] * 4),
        (None, [], 64, 8, [""] * 3),
        (None, [], 8, 1, [""]),
        (3, ["2", "5"], 4, 29, ["2", "5", "2"]),
    ],
)
def test_device_assignment(workers, gpus, cores, memory, expected):
    assert worker_devices(workers, gpus, cores, memory) == expected


def test_cards_come_from_the_environment_or_else_the_driver(monkeypatch, tmp_path):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 0; echo 1\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert visible_gpus() == ["0", "1"]
    for value, cards in (("3", ["3"]), ("", []), ("-1", [])):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", value)
        assert visible_gpus() == cards


def test_a_shortened_model_takes_more_steps_when_the_probe_was_too_slow(monkeypatch):
    world = World(monkeypatch, seconds=100, slowdown=lambda now: 1.3 if now < 2 else 1)
    world.run(models_of(a=1), 90)
    assert 0.8 * 90 <= world.now <= 90
