"""`quora-han bundle` on the real package, and the starter's way to Kaggle."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
from click.testing import CliRunner
from conftest import ROOT
from fake_kaggle import COMPETITION, FakeKaggle

import quora_han
from quora_han.cli.kaggle import bundle as bundle_command
from quora_han.cli.kaggle import push as push_command
from quora_han.core.config import config_text
from quora_han.core.errors import InputError, RunError
from quora_han.kaggle.bundle import read_recipe
from quora_han.kaggle.recipe import Recipe

KERNEL = Path("kernel/kernel.py")
STARTER = Path("kernel/starter.py")
METADATA = Path("kernel-metadata.json")
EDITED_STARTER = "EPOCHS = 9  # My own édit.\n"


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def starter(in_empty_folder):
    STARTER.parent.mkdir()
    STARTER.write_text(EDITED_STARTER, encoding="utf-8")


@pytest.fixture
def fake(tmp_path):
    """The fake service, with nothing in the environment but the way to it."""
    service = FakeKaggle(tmp_path / "service")
    with mock.patch.dict(os.environ, service.client_environment(), clear=True):
        yield service
    service.close()


def push(*arguments):
    return CliRunner().invoke(push_command, arguments, catch_exceptions=False)


def bundle(*arguments):
    result = CliRunner().invoke(bundle_command, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def test_the_default_kernel_is_the_ensemble_within_the_time_limit_and_lints_clean():
    bundle()
    assert read_recipe(KERNEL) == Recipe("ensemble", {"time_budget": 6900})
    shutil.copy(ROOT / "pyproject.toml", ".")
    linted = subprocess.run(
        [sys.executable, "-m", "ruff", "check", KERNEL], capture_output=True, text=True
    )
    assert linted.returncode == 0, linted.stdout + linted.stderr


@pytest.mark.slow
def test_the_same_sources_give_the_same_bytes():
    kernels = []
    for hash_seed in "12":
        subprocess.run(
            [Path(sys.executable).with_name("quora-han"), "bundle"],
            env=os.environ | {"PYTHONHASHSEED": hash_seed},
            check=True,
        )
        kernels.append(KERNEL.read_bytes())
    assert kernels[0] == kernels[1]


@pytest.mark.slow
def test_check_keeps_the_last_choices_and_notices_an_edit():
    shutil.copytree(ROOT / "src", "src", ignore=shutil.ignore_patterns("__pycache__", "sample"))
    bundle("--owner", "ada", "--preset", "han", "--set", "epochs=2")
    assert "up to date" in bundle("--check")
    before = KERNEL.read_bytes()
    with Path("src/quora_han/core/errors.py").open("a") as source:
        source.write("# A new thought.\n")
    with pytest.raises(
        RunError, match=r"stale\. Run: quora-han bundle --preset han --set epochs=2$"
    ):
        bundle("--check")
    assert KERNEL.read_bytes() == before
    bundle()
    assert "# A new thought." in KERNEL.read_text(encoding="utf-8")
    assert json.loads(METADATA.read_text())["id"] == "ada/quora-han"


@pytest.mark.slow
def test_check_notices_missing_files_and_changed_metadata():
    with pytest.raises(RunError, match="missing"):
        bundle("--check")
    bundle()
    METADATA.write_text(json.dumps(json.loads(METADATA.read_text()) | {"enable_internet": True}))
    with pytest.raises(RunError, match=r"kernel-metadata\.json is stale"):
        bundle("--check")


@pytest.mark.parametrize("arguments", [("--set", "epoks=1"), ("--preset", "x"), ("--owner", "a b")])
def test_bad_options_write_nothing(arguments):
    with pytest.raises(InputError):
        bundle(*arguments)
    assert not list(Path().iterdir())


@pytest.mark.slow
def test_the_plain_client_can_push_from_the_root(fake):
    bundle("--owner", "dummy")
    pushed = subprocess.run(
        [sys.executable, "-m", "kaggle", "kernels", "push"],
        env=fake.client_environment(),
        capture_output=True,
        text=True,
    )
    assert pushed.stdout.startswith("Kernel version 1 successfully pushed")  # With no warning.
    sent = fake.requests["SaveKernel"][0]
    assert sent["text"] == KERNEL.read_text(encoding="utf-8")
    assert (sent["machineShape"], sent["competitionDataSources"]) == (
        "NvidiaTeslaT4",
        [COMPETITION],
    )


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["standard", "ensemble"])
def test_a_config_is_shipped_exactly_but_under_the_kernels_budget(preset):
    tested = quora_han.load_settings(preset, units=7, time_budget=60)
    Path("best.toml").write_text(config_text(tested))
    bundle("--config", "best.toml", "--set", "epochs=2")
    expected = quora_han.load_settings(preset, units=7, time_budget=6900, epochs=2)
    assert read_recipe(KERNEL).combined() == expected
    assert "up to date" in bundle("--check")


@pytest.mark.slow
def test_a_runs_settings_are_shipped_and_a_kernel_without_networks_asks_for_no_gpu(tiny_run):
    bundle("--from-run", str(tiny_run.path))
    assert read_recipe(KERNEL).combined() == replace(tiny_run.settings, time_budget=6900)
    assert json.loads(METADATA.read_text())["enable_gpu"]
    bundle("--preset", "tfidf")
    assert not json.loads(METADATA.read_text())["enable_gpu"]


@pytest.mark.slow
def test_a_kernel_that_chooses_a_network_written_in_it_is_not_overwritten_by_a_push(fake):
    bundle("--owner", "dummy")
    edited = KERNEL.read_text(encoding="utf-8").replace('"time_budget": 6900', '"model": "mine"')
    KERNEL.write_text(edited, encoding="utf-8")
    with pytest.raises(InputError, match=r"(?s)--plugin.*kaggle kernels push"):
        push()
    assert KERNEL.read_text(encoding="utf-8") == edited


def test_the_starter_stays_chosen_until_a_plain_bundle(starter):
    assert "the starter" in bundle("--starter")
    metadata = json.loads(METADATA.read_text())
    assert metadata["code_file"] == "kernel/starter.py"
    assert metadata["enable_gpu"] and not metadata["enable_internet"]
    assert not KERNEL.exists()
    assert "up to date: the starter" in bundle("--check")
    bundle()
    assert json.loads(METADATA.read_text()) == metadata | {"code_file": "kernel/kernel.py"}
    with pytest.raises(RunError, match=r"stale\. Run: quora-han bundle --starter$"):
        bundle("--check", "--starter")
    assert STARTER.read_text(encoding="utf-8") == EDITED_STARTER


@pytest.mark.slow
def test_push_sends_the_users_starter_and_keeps_to_it_until_given_settings(starter, fake):
    for arguments in (["--starter", "--owner", "dummy"], []):
        pushed = push(*arguments)
        assert pushed.exit_code == 0 and "the starter" in pushed.stderr
        sent = fake.requests["SaveKernel"][-1]
        assert sent["text"] == EDITED_STARTER
        assert sent["enableGpu"] and sent["competitionDataSources"] == [COMPETITION]
    assert "preset tfidf" in push("--preset", "tfidf").stderr
    assert fake.requests["SaveKernel"][-1]["text"] == KERNEL.read_text(encoding="utf-8")
    assert STARTER.read_text(encoding="utf-8") == EDITED_STARTER


@pytest.mark.parametrize(
    "option",
    [
        "--preset=han",
        "--set=epochs=1",
        "--config=best.toml",
        "--from-run=run",
        "--plugin=rule.py",
        "--smoke",
        "--vectors=store",
    ],
)
def test_an_option_that_cannot_apply_to_the_starter_is_refused(starter, fake, option):
    Path("rule.py").write_text("import quora_han\nquora_han.add_text_rule('r')(lambda c: c)\n")
    refused = push("--starter", option)
    assert refused.exit_code == 2
    assert f"{option.partition('=')[0]} does not apply to the starter" in refused.stderr
    assert not fake.requests and not METADATA.exists()


def test_a_starter_that_kaggle_could_not_run_is_refused(starter, fake):
    with pytest.raises(InputError, match="written for the Quora contest"):
        bundle("--starter", "--competition", "tweets")
    bundle("--starter")
    assert "--smoke does not apply" in push("--smoke").stderr
    STARTER.write_text("#" * 1_000_000)
    with pytest.raises(InputError, match="Kaggle refuses"):
        push()
    STARTER.unlink()
    with pytest.raises(InputError, match=r"starter\.py: no such file"):
        push()
    assert not fake.requests
