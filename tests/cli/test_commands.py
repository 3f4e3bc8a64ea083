"""The command line and `make submit`, as separate processes."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import click
import numpy as np
import pytest
from conftest import ROOT, TINY_ARGUMENTS, read_result_table, run_command, write_task

import quora_han
from quora_han.core.logs import printable
from quora_han.core.sample import SAMPLE

QUICK = "--preset tfidf --set folds=2 --workers 1 --no-report"


def test_help_imports_nothing_heavy():
    done = run_command("train", "--help", PYTHONPROFILEIMPORTTIME="1")
    assert done.returncode == 0 and "--extra-train" in done.stdout
    assert (
        "click" in done.stderr and "tensorflow" not in done.stderr and " pandas" not in done.stderr
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train --sample --out r --set epoch=1", "Did you mean 'epochs'"),
        ("train --out r", "either --input DIR or --sample"),
        ("train --input nowhere --out r", "nowhere: missing train.csv"),
        ("train --sample --out r --extra-train none.csv", "none.csv"),
        ("predict nowhere in.csv --out r", "not a run folder"),
        ("embed none.txt --out r", "none.txt"),
    ],
)
def test_a_users_fault_exits_2_with_a_message_and_leaves_nothing(tmp_path, arguments, message):
    done = run_command(*arguments.split(), cwd=tmp_path)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr and "Traceback" not in done.stderr
    assert not list(tmp_path.iterdir())


def test_control_characters_are_spelled_out():
    assert printable("a\x1b[2J\rb\x9b\u202eé\n") == "a\\x1b[2J\\rb\\x9b\\u202eé\n"


@pytest.mark.slowest
@pytest.mark.slow
def test_other_processes_and_hash_seeds_give_the_same_run_and_predictions(tmp_path, tiny_run):
    assert (
        run_command("embed", SAMPLE / "embeddings.zip", "--out", tmp_path / "store").returncode == 0
    )
    arguments = [
        "train",
        "--sample",
        *TINY_ARGUMENTS,
        "--vectors",
        tmp_path / "store",
        "--no-report",
    ]
    for workers in ("1", "2"):
        out = tmp_path / workers
        done = run_command(*arguments, "--out", out, "--workers", workers, PYTHONHASHSEED=workers)
        assert done.returncode == 0, done.stderr
        assert (out / "oof.csv").read_bytes() == (tiny_run.path / "oof.csv").read_bytes()
        assert "SAMPLE" in done.stderr.splitlines()[0] and "SAMPLE" in done.stdout.splitlines()[-1]
        # Every line is one of ours, which begin with the time of day.
        assert all(line[2] == line[5] == ":" for line in done.stderr.splitlines()), done.stderr

    done = run_command("predict", tiny_run.path, SAMPLE / "test.csv", "--out", tmp_path / "p.csv")
    assert done.returncode == 0, done.stderr
    new, old = (
        read_result_table(path) for path in (tmp_path / "p.csv", tiny_run.path / "test.csv")
    )
    np.testing.assert_allclose(new.probability, old.probability, atol=1e-5)


@pytest.fixture
def make(tmp_path):
    """The real Makefile in a folder of its own, with this environment as its .venv."""
    (tmp_path / "input").mkdir()
    shutil.copy(ROOT / "input/README.md", tmp_path / "input")
    shutil.copy(ROOT / "Makefile", tmp_path)
    outer = ("MAKEFLAGS", "INPUT", "ARGS")
    environment = {key: value for key, value in os.environ.items() if key not in outer}

    def run(*variables, arguments=QUICK):
        ready = [f"BIN={Path(sys.executable).parent}", "--old-file=.venv/.installed"]
        return subprocess.run(
            ["make", "submit", *ready, f"ARGS={arguments}", *variables],
            cwd=tmp_path,
            env=environment | {"LC_ALL": "C"},
            capture_output=True,
            text=True,
        )

    return run


@pytest.mark.slow
def test_make_submit_uses_the_sample_only_when_there_is_no_input_at_all(tmp_path, make):
    done = make()
    assert done.returncode == 0 and "SAMPLE" in done.stdout, done.stderr
    good = (tmp_path / "submission.csv").read_bytes()
    assert good == (tmp_path / "runs/latest/submission.csv").read_bytes()

    explicit = make("INPUT=input")
    shutil.copy(SAMPLE / "train.csv", tmp_path / "input")
    for done, missing in ((explicit, "missing train.csv, test.csv"), (make(), "missing test.csv")):
        assert done.returncode != 0 and missing in done.stderr and "SAMPLE" not in done.stderr
        assert "from an earlier run" in done.stderr
    assert (tmp_path / "submission.csv").read_bytes() == good
    assert len(list((tmp_path / "runs").iterdir())) == 2


@pytest.mark.slow
def test_make_submit_takes_any_path_and_resumes_the_newest_run(tmp_path, make):
    folder = shutil.copytree(SAMPLE, tmp_path / "mes données $HOME 'x'")
    before = sorted(folder.iterdir())
    done = make(f"INPUT={folder}")
    assert done.returncode == 0 and "SAMPLE" not in done.stdout, done.stderr
    assert sorted(folder.iterdir()) == before
    assert "resuming: 2 jobs" in make(f"INPUT={folder}", arguments=f"{QUICK} --resume").stderr


def test_columns_and_the_metric_have_options_of_their_own(tmp_path, command):
    folder = write_task(tmp_path / "input", "multilabel")
    train = f"train --input {folder} --out {tmp_path / 'run'} {QUICK}"
    command(f"{train} --text body,lang --label why,how --metric auc")
    settings = quora_han.load_run(tmp_path / "run").settings
    chosen = settings.text_column, settings.label_column, settings.metric
    assert chosen == (("body", "lang"), ("why", "how"), "auc")
    evaluate = f"evaluate {tmp_path / 'run'} {folder / 'train.csv'} --text body --label how,why"
    assert float(command(evaluate).out.split()[1]) > 0.9
    with pytest.raises(quora_han.InputError, match="Pass --workers"):
        command(f"{train} --set workers=1")
    with pytest.raises(click.UsageError, match="metric is given twice"):
        command(f"{train} --metric auc --set metric=f1")


def test_long_work_logs_its_time_left_where_no_bar_can_be_drawn(tmp_path, command, monkeypatch):
    monkeypatch.setattr("quora_han.core.logs.LOGGED_PROGRESS_SECONDS", 1e-6)
    logged = command(f"train --sample --out {tmp_path / 'run'} {QUICK}").err
    assert re.search(r"train: \d+%, \d\d:\d\d gone, about \d\d:\d\d left", logged)
    assert "\r" not in logged
