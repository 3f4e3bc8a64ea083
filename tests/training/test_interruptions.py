"""Real runs that are killed, starved of disk, or sent to a cluster, against an unbroken one.

No result here depends on the machine's speed. Gates hold each run at the point where the test
acts on it, and the time budget is kept on a clock that only the jobs move.
"""

import json
import math
import os
import resource
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from click.testing import CliRunner
from conftest import TINY_ARGUMENTS, read_result_table, run_command
from gates import Gates

import quora_han
from quora_han.cli.training import train
from quora_han.kaggle.validation import check_submission
from quora_han.training import workers
from quora_han.training.jobs import Cost, run_job
from quora_han.training.scheduler import Scheduler

pytestmark = pytest.mark.slow

# With four folds, the jobs start in the order linear-0 to linear-3, then han-0 to han-3.
MEMBERS = '[[members]]\nmodel = "linear"\n[[members]]\nspatial_dropout = 0.2\n'
ON_THE_SAMPLE = ["--sample", "--no-report", *TINY_ARGUMENTS]
HANG_SECONDS = 240


@pytest.fixture(scope="module")
def arguments(tmp_path_factory):
    config = tmp_path_factory.mktemp("config") / "members.toml"
    config.write_text(MEMBERS)
    return ["train", *ON_THE_SAMPLE, "--set=folds=4", "--config", config]


@pytest.fixture(scope="module")
def unbroken(arguments, tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken") / "run"
    assert run_command(*arguments, "--out", out, "--workers=1").returncode == 0
    return out


@pytest.fixture
def gates(tmp_path):
    return Gates(tmp_path / "gates")


@pytest.fixture
def start(gates):
    """Starts the command behind `gates`. A run that a failed test leaves waiting is killed."""
    runs = []

    def start(*arguments):
        run = subprocess.Popen(
            [sys.executable, Path(__file__).with_name("gates.py"), *map(str, arguments)],
            env=os.environ | {"GATES": str(gates.folder)},
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
            # A shell's background job hands down an ignored Ctrl-C.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        runs.append(run)
        return run

    yield start
    for run in runs:
        run.kill()
        run.wait()


def wait_until(condition, run=None):
    """Wait for `condition`, and fail at once if `run` ends first."""
    deadline = time.monotonic() + HANG_SECONDS
    while not condition():
        assert run is None or run.poll() is None, run.communicate()[1]
        assert time.monotonic() < deadline, "the run never got there"
        time.sleep(0.01)


def saved_jobs(out):
    return {path: path.stat().st_mtime_ns for path in out.glob("models/*/seed*.npz")}


def is_gone(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def assert_same_result(out, unbroken):
    assert not quora_han.load_run(out).metrics["failures"]
    for name in ("oof.csv", "test.csv"):
        new, old = (read_result_table(run / name).probability for run in (out, unbroken))
        np.testing.assert_allclose(new, old, rtol=0, atol=1e-5)


def local_cluster(folder, size):
    from distributed import LocalCluster

    return LocalCluster(
        n_workers=size,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        local_directory=folder,
    )


@pytest.mark.slowest
def test_a_run_stopped_again_and_again_resumes_to_the_unbroken_result(
    tmp_path, arguments, unbroken, gates, start
):
    out = tmp_path / "run"
    command = [*arguments, "--out", out, "--workers=2", "--resume"]
    kept = {}

    def stop(how, *, held, when):
        gates.close(*held)
        run = start(*command)
        wait_until(when, run)
        children = psutil.Process(run.pid).children(recursive=True)
        if how == signal.SIGINT:
            os.killpg(run.pid, how)  # Ctrl-C reaches the whole group.
        else:
            os.kill(run.pid, how)  # A kill of the parent alone must take the workers too.
        errors = run.communicate()[1]
        wait_until(lambda: all(map(is_gone, children)))
        gates.open_all()
        assert run.returncode != 0 and not (out / "metrics.json").exists()
        for path, written in saved_jobs(out).items():
            kept.setdefault(path, written)
        return errors

    def both_workers_are_held():
        return len(gates.held_processes()) == 2

    stop(signal.SIGKILL, held=["linear-0", "linear-1"], when=(out / "config.toml").exists)
    assert not kept
    stop(signal.SIGKILL, held=["linear-2", "linear-3"], when=both_workers_are_held)
    assert len(kept) == 2
    errors = stop(signal.SIGINT, held=["han-0", "han-1"], when=(out / "submission.csv").exists)
    assert "interrupted" in errors and "Traceback" not in errors
    assert check_submission(out / "submission.csv", None) == 100
    stop(signal.SIGKILL, held=["han-2", "han-3"], when=both_workers_are_held)
    assert len(kept) == 6

    assert run_command(*command).returncode == 0
    assert_same_result(out, unbroken)
    assert kept.items() <= saved_jobs(out).items()
    assert not list(out.rglob(".*"))


@pytest.mark.slowest
def test_a_worker_killed_in_a_job_changes_nothing(tmp_path, arguments, unbroken, gates, start):
    gates.close("han-2")
    run = start(*arguments, "--out", tmp_path / "run", "--workers=2")
    wait_until(gates.held_processes, run)
    os.kill(gates.held_processes()[0], signal.SIGKILL)
    gates.open_all()
    errors = run.communicate()[1]
    assert run.returncode == 0, errors
    assert "han seed 0 fold 2: its worker died; running it again" in errors
    assert_same_result(tmp_path / "run", unbroken)


def test_a_disk_that_fills_gives_a_message_and_a_run_that_resumes(
    tmp_path, arguments, unbroken, gates, start
):
    out = tmp_path / "run"
    gates.close("linear-1")
    run = start(*arguments, "--out", out, "--workers=1")
    wait_until(gates.held_processes, run)
    resource.prlimit(run.pid, resource.RLIMIT_FSIZE, (20_000, 20_000))
    gates.open_all()
    errors = run.communicate()[1]
    assert run.returncode == 1 and "File too large" in errors and "Traceback" not in errors
    assert saved_jobs(out) and not list(out.rglob(".*"))
    assert run_command(*arguments, "--out", out, "--workers=1", "--resume").returncode == 0
    assert_same_result(out, unbroken)


def test_a_dask_cluster_gives_the_same_result_though_a_worker_is_killed(
    tmp_path, arguments, unbroken, gates, start
):
    out = tmp_path / "run"
    gates.close("han-0", "han-1")
    with local_cluster(tmp_path / "dask", 2) as cluster, cluster.get_client() as client:
        client.run(gates.install_on_dask_worker)
        run = start(*arguments, "--out", out, "--scheduler", cluster.scheduler_address)
        wait_until(lambda: len(gates.held_processes()) == 2, run)
        # From here on the workers have only what was sent to them.
        (out / ".quora-han-scratch").rename(tmp_path / "out of reach")
        os.kill(gates.held_processes()[0], signal.SIGKILL)
        gates.open_all()
        errors = run.communicate()[1]
        assert run.returncode == 0, errors
    assert_same_result(out, unbroken)


def test_a_time_budget_cuts_the_work_and_says_so(tmp_path, monkeypatch):
    clock = SimpleNamespace(now=0.0)

    def run_job_in_ten_seconds(job, scratch, report):
        """Really train, with no deadline on the real clock, and move the scheduler's."""
        result = run_job(replace(job, train_seconds=math.inf), scratch, report)
        cost = Cost(result.cost.steps, train_seconds=9, other_seconds=1)
        clock.now += 1 if job.probe else cost.seconds(job.share)
        return replace(result, cost=cost)

    monkeypatch.setattr(workers, "run_job", run_job_in_ten_seconds)
    monkeypatch.setattr(Scheduler, "now", lambda scheduler: clock.now)
    out = tmp_path / "run"
    options = ["--set=seeds=1000", "--set=time_budget=80", "--workers=1", f"--out={out}"]
    done = CliRunner().invoke(train, [*ON_THE_SAMPLE, *options], catch_exceptions=False)

    # The probe and three models of two folds take 61 seconds, and a fourth would end too late.
    assert done.exit_code == 0 and "997 of 1000 seeds of han" in done.stdout, done.output
    assert clock.now == 61
    plan = json.loads((out / "plan.json").read_text())["models"]
    assert [model["share"] for model in plan] == [1] * 3 + [0] * 997
    assert check_submission(out / "submission.csv", None) == 100


@pytest.mark.slowest
def test_a_plugin_reaches_dask_workers_that_never_saw_its_file(tmp_path):
    plugin = tmp_path / "mine.py"
    plugin.write_text(
        "import quora_han\n"
        "quora_han.add_text_rule('short')(lambda chunk: chunk[:4])\n"
        "quora_han.add_loss('squares')(lambda targets, logits: (logits - targets) ** 2)\n"
    )
    settings = ["--set=text_rules=short", "--set=loss=squares", "--set=model=flat"]
    command = ["train", *ON_THE_SAMPLE, "--plugin", plugin, *settings, "--out", tmp_path / "run"]
    with local_cluster(tmp_path / "dask", 1) as cluster:
        done = run_command(*command, "--scheduler", cluster.scheduler_address)
    assert done.returncode == 0 and "1 Dask workers" in done.stderr, done.stderr
