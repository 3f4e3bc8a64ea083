"""Real runs that are killed, starved of disk, or sent to a cluster, against an unbroken one."""

import json
import os
import resource
import signal
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest
from conftest import TINY_ARGUMENTS, read_result_table, run_command

import quora_han
from quora_han.data.submission import check_submission

pytestmark = pytest.mark.slow

MEMBERS = '[[members]]\nmodel = "linear"\n[[members]]\nspatial_dropout = 0.2\n'


@pytest.fixture(scope="module")
def arguments(tmp_path_factory):
    config = tmp_path_factory.mktemp("config") / "members.toml"
    config.write_text(MEMBERS)
    longer = ["--set=folds=4", "--set=epochs=8", "--config", config]
    return ["train", "--sample", "--no-report", *TINY_ARGUMENTS, *longer]


@pytest.fixture(scope="module")
def unbroken(arguments, tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken") / "run"
    assert run_command(*arguments, "--out", out, "--workers=1").returncode == 0
    return out


def start(*arguments):
    return subprocess.Popen(
        [sys.executable, "-m", "quora_han", *map(str, arguments)],
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        # A shell's background job hands down an ignored Ctrl-C.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )


def wait_until(condition):
    deadline = time.monotonic() + 240
    while not condition():
        assert time.monotonic() < deadline, "the run never got there"
        time.sleep(0.01)


def saved_jobs(out, member="*"):
    return {path: path.stat().st_mtime_ns for path in out.glob(f"models/{member}/seed*.npz")}


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def assert_same_result(out, unbroken):
    assert not quora_han.load_run(out).metrics["failures"]
    for name in ("oof.csv", "test.csv"):
        new, old = (read_result_table(run / name).probability for run in (out, unbroken))
        np.testing.assert_allclose(new, old, rtol=0, atol=1e-5)


def test_a_run_stopped_again_and_again_resumes_to_the_unbroken_result(
    tmp_path, arguments, unbroken
):
    out, kept = tmp_path / "run", {}
    stops = [
        (lambda: (out / "config.toml").exists(), signal.SIGKILL),
        (lambda: saved_jobs(out), signal.SIGKILL),
        (lambda: (out / "submission.csv").exists(), signal.SIGINT),
        (lambda: saved_jobs(out, "han"), signal.SIGKILL),
    ]
    for reached, how in stops:
        run = start(*arguments, "--out", out, "--workers=2", "--resume")
        wait_until(reached)
        children = psutil.Process(run.pid).children(recursive=True)
        # Ctrl-C reaches the whole group. A kill of the parent alone must take the workers too.
        (os.killpg if how == signal.SIGINT else os.kill)(run.pid, how)
        errors = run.communicate()[1]
        wait_until(lambda children=children: all(map(is_gone, children)))
        assert run.returncode != 0 and not (out / "metrics.json").exists()
        if how == signal.SIGINT:
            assert "interrupted" in errors and "Traceback" not in errors
            assert check_submission(out / "submission.csv", None) == 100
        kept = saved_jobs(out) | kept
    assert run_command(*arguments, "--out", out, "--workers=2", "--resume").returncode == 0
    assert_same_result(out, unbroken)
    assert len(kept) >= 5 and kept.items() <= saved_jobs(out).items()
    assert not list(out.rglob(".*"))


def test_a_worker_killed_in_a_job_changes_nothing(tmp_path, arguments, unbroken):
    run = start(*arguments, "--out", tmp_path / "run", "--workers=2")
    wait_until(lambda: saved_jobs(tmp_path / "run", "han"))
    time.sleep(0.3)
    children = psutil.Process(run.pid).children()
    next(child for child in children if "spawn_main" in " ".join(child.cmdline())).kill()
    errors = run.communicate()[1]
    assert run.returncode == 0 and "its worker died; running it again" in errors, errors
    assert_same_result(tmp_path / "run", unbroken)


def test_a_disk_that_fills_gives_a_message_and_a_run_that_resumes(tmp_path, arguments, unbroken):
    out = tmp_path / "run"
    run = start(*arguments, "--out", out, "--workers=1")
    wait_until(lambda: saved_jobs(out, "linear"))
    resource.prlimit(run.pid, resource.RLIMIT_FSIZE, (20_000, 20_000))
    errors = run.communicate()[1]
    assert run.returncode == 1 and "File too large" in errors and "Traceback" not in errors
    assert not list(out.rglob(".*"))
    assert run_command(*arguments, "--out", out, "--workers=1", "--resume").returncode == 0
    assert_same_result(out, unbroken)


def test_a_dask_cluster_gives_the_same_result_though_a_worker_is_killed(
    tmp_path, arguments, unbroken
):
    from distributed import Client, LocalCluster

    local = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": tmp_path / "dask"}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, **local) as cluster,
        Client(cluster) as client,
    ):
        out, pids = tmp_path / "run", client.run(os.getpid)
        run = start(*arguments, "--out", out, "--scheduler", cluster.scheduler_address)
        wait_until(lambda: len(saved_jobs(out, "linear")) == 4)
        wait_until(lambda: all(client.processing().values()))
        # From here on the workers have only what was sent to them.
        (out / ".quora-han-scratch").rename(tmp_path / "out of reach")
        os.kill(min(pids.values()), signal.SIGKILL)
        errors = run.communicate()[1]
        assert run.returncode == 0, errors
    assert_same_result(out, unbroken)


def test_a_time_budget_cuts_the_work_and_says_so(tmp_path, arguments):
    more = ["--set=seeds=1000", "--set=model=han", "--set=time_budget=80", "--workers=2"]
    done = run_command(*arguments, "--out", tmp_path / "run", *more)
    assert done.returncode == 0 and "of 1000 seeds of han" in done.stdout, done.stderr
    shares = [m["share"] for m in json.loads((tmp_path / "run/plan.json").read_text())["models"]]
    assert shares[0] > 0 and shares[-1] == 0
    assert check_submission(tmp_path / "run/submission.csv", None) == 100


def test_a_plugin_reaches_dask_workers_that_never_saw_its_file(tmp_path):
    from distributed import LocalCluster

    rule = "import quora_han\nquora_han.add_text_rule('short')(lambda chunk: chunk[:4])\n"
    loss = "quora_han.add_loss('squares')(lambda targets, logits: (logits - targets) ** 2)\n"
    (tmp_path / "mine.py").write_text(rule + loss)
    arguments = [
        "train",
        "--sample",
        "--no-report",
        *TINY_ARGUMENTS,
        "--plugin",
        tmp_path / "mine.py",
    ]
    arguments += ["--set=text_rules=short", "--set=loss=squares", "--set=model=flat"]
    local = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": tmp_path / "dask"}
    with LocalCluster(n_workers=1, threads_per_worker=1, **local) as cluster:
        done = run_command(
            *arguments, "--out", tmp_path / "run", "--scheduler", cluster.scheduler_address
        )
    assert done.returncode == 0 and "1 Dask workers" in done.stderr, done.stderr
