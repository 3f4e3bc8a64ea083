"""Which workers a machine gets."""

import re

import pytest
from conftest import TINY_ARGUMENTS, run_command
from fake_kaggle import stand_in_driver

from quora_han.core import process as hardware
from quora_han.core.process import core_count, visible_gpus, worker_devices


@pytest.mark.parametrize(
    ("workers", "gpus", "machine", "jobs", "expected"),
    [
        (None, ["0", "1"], (4, 29), (20, 0), ["0", "1"]),
        (None, ["0", "1"], (4, 29), (20, 5), ["0", "1", "", ""]),
        (None, ["0", "1"], (2, 29), (20, 5), ["0", "1", ""]),
        (None, ["0", "1"], (4, 29), (0, 5), [""] * 4),
        (None, [], (4, 29), (20, 5), [""] * 4),
        (None, [], (64, 8), (20, 5), [""] * 3),
        (None, [], (8, 1), (20, 5), [""]),
        (None, [], (8, 29), (2, 0), [""] * 2),
        (3, ["2", "5"], (4, 29), (20, 0), ["2", "5", "2"]),
        (3, ["2", "5"], (4, 29), (20, 5), ["2", "5", ""]),
        (1, ["2", "5"], (4, 29), (20, 5), ["2"]),
    ],
)
def test_device_assignment(monkeypatch, workers, gpus, machine, jobs, expected):
    monkeypatch.setattr(hardware, "core_count", lambda: machine[0])
    monkeypatch.setattr(hardware, "memory_gib", lambda: machine[1])
    assert worker_devices(workers, gpus, *jobs) == expected


def test_gpus_come_from_the_environment_or_else_the_driver(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", stand_in_driver(tmp_path, 2))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert visible_gpus() == ["0", "1"]
    for value, gpus in (("3", ["3"]), ("", []), ("-1", [])):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", value)
        assert visible_gpus() == gpus


@pytest.mark.slowest
@pytest.mark.slow
@pytest.mark.parametrize("gpus", [1, 3])
def test_a_gpu_that_tensorflow_cannot_use_draws_a_warning_and_the_cores_take_over(
    tmp_path, monkeypatch, gpus
):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    arguments = ["train", "--sample", "--no-report", *TINY_ARGUMENTS, "--set=folds=4"]
    done = run_command(*arguments, "--out", tmp_path / "run", PATH=stand_in_driver(tmp_path, gpus))
    assert done.returncode == 0, done.stderr
    assert re.search(r"warning: no GPU can be used.*TensorFlow 2.*CUDA Version: 13\.0", done.stderr)
    assert f"0 GPUs; jobs run in {min(core_count(), 4)} worker processes" in done.stderr
