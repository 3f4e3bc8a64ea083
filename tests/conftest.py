import os
import shutil
import subprocess
import sys

import pytest
from hypothesis import settings as hypothesis_settings

import quora_han
from quora_han.locations import SAMPLE

hypothesis_settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis_settings.load_profile("seeded")

TINY = {"folds": 2, "epochs": 2, "units": 8, "attention_units": 8, "batch_size": 32}
TINY_ARGUMENTS = ["--preset", "han", *(f"--set={key}={value}" for key, value in TINY.items())]


def tiny_settings(**overrides):
    return quora_han.load_settings("han", **TINY | overrides)


def run_command(*arguments, cwd=None, **environment):
    """Run `quora-han` in a process of its own."""
    return subprocess.run(
        [sys.executable, "-m", "quora_han", *map(str, arguments)],
        cwd=cwd,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=600,
    )


@pytest.fixture(autouse=True, scope="session")
def away_from_the_checkout(tmp_path_factory):
    """Stores made on the way go to the current folder's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("work"))
        yield


@pytest.fixture
def sample_copy(tmp_path):
    return shutil.copytree(SAMPLE, tmp_path / "input")


@pytest.fixture(scope="session")
def tiny_run(tmp_path_factory):
    """A finished `han` run on the sample. Tests must not change it."""
    return quora_han.train(SAMPLE, tmp_path_factory.mktemp("tiny") / "run", tiny_settings())
