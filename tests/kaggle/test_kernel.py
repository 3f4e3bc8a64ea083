"""The generated kernel, alone in an empty folder, where the package cannot be imported."""

import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from conftest import ROOT
from fake_kaggle import COMPETITION, run_without_package, stand_in_driver

from quora_han import load_settings, train
from quora_han.core.errors import InputError
from quora_han.core.settings import Settings
from quora_han.data.inputs import read_inputs
from quora_han.data.vector_files import VectorFile
from quora_han.data.vector_sets import locate_vector_file
from quora_han.data.vector_store import build_store
from quora_han.kaggle.bundle import build_script
from quora_han.kaggle.kernel import make_submission, read_mounts, run_kernel
from quora_han.kaggle.recipe import new_recipe

PACKAGE = ROOT / "src/quora_han"
SAMPLE = PACKAGE / "sample"
TABLES = ("train.csv", "test.csv")
SMALL = {"folds": 2, "epochs": 1, "units": 4, "seeds": 1}
KAGGLE_VERSIONS = {
    "tensorflow": "2.20",
    "keras": "3.13",
    "numpy": "2.1",
    "pandas": "2.2",
    "scikit-learn": "1.6",
}
# As IPython runs a cell: in a main module that has no file, beside arguments that are not ours.
NOTEBOOK = """
import pathlib, sys
cell = pathlib.Path(sys.argv[1]).read_text(encoding="utf-8")
sys.argv = ["ipykernel_launcher.py", "-f", "connection.json"]
exec(compile(cell, "<cell 1>", "exec"))
"""


def mount(folder, *names):
    folder.mkdir(parents=True, exist_ok=True)
    for name in names:
        (folder / name).symlink_to(SAMPLE / name)
    return folder


def write_kernel(path, preset="han", **settings):
    path.parent.mkdir(exist_ok=True)
    path.write_text(build_script(PACKAGE, new_recipe(preset, SMALL | settings)), encoding="utf-8")
    return path


@pytest.mark.parametrize("competition", [COMPETITION, f"competitions/{COMPETITION}", "."])
@pytest.mark.parametrize("store", ["vectors", "datasets/ada/vectors"])
def test_inputs_are_found_in_every_layout(tmp_path, competition, store):
    root, source = tmp_path / "input", tmp_path / "glove.txt"
    mount(root / competition, *TABLES)
    mount(root / "another-contest", *TABLES)
    source.write_text("Why 1 2\n")
    build_store(VectorFile(source), root / store)
    rows, vector_sets = read_mounts(root, Settings())
    assert rows.digest() == read_inputs(SAMPLE, Settings()).digest()
    assert (vector_sets.folder, vector_sets.open("glove").path) == (
        root / competition,
        (root / store).resolve(),
    )


@pytest.mark.parametrize(
    ("mounted", "message"),
    [
        (TABLES, "neither embeddings.zip"),
        (("train.csv", "embeddings.zip"), "no train.csv and test.csv"),
    ],
)
def test_a_missing_input_is_reported_with_what_is_mounted(tmp_path, mounted, message):
    mount(tmp_path / "competitions" / COMPETITION, *mounted)
    with pytest.raises(InputError, match=message) as refusal:
        read_mounts(tmp_path, Settings())
    assert f"  competitions/{COMPETITION}/train.csv" in str(refusal.value)


def test_a_failed_kernel_exits_non_zero_and_disowns_an_old_submission(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KAGGLE_INPUT_DIR", str(tmp_path / "absent"))
    Path("submission.csv").write_text("old")
    with pytest.raises(SystemExit, match="2"):
        run_kernel(make_submission, COMPETITION, "han", {}, 0.0)
    shown = capsys.readouterr().err
    assert "absent:\n  nothing" in shown
    assert "from an earlier run" in shown
    assert Path("submission.csv").read_text() == "old"


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    """What `quora-han train` makes of the ensemble preset, in one process."""
    folder = tmp_path_factory.mktemp("reference")
    options = ["--input", SAMPLE, "--out", "run", "--preset", "ensemble", "--workers", "1"]
    options += [f"--set={key}={value}" for key, value in (SMALL | {"time_budget": 6900}).items()]
    subprocess.run(
        [Path(sys.executable).with_name("quora-han"), "train", *options],
        cwd=folder,
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
        check=True,
    )
    return folder / "run"


def assert_same_result(working, reference):
    for name in ("oof.csv", "test.csv"):
        found, expected = (pd.read_csv(run / name) for run in (working / "run", reference))
        assert found["qid"].tolist() == expected["qid"].tolist()
        np.testing.assert_allclose(found["probability"], expected["probability"], rtol=0, atol=1e-5)
    assert (working / "submission.csv").read_text() == (working / "run/submission.csv").read_text()


@pytest.mark.slow
def test_with_workers_and_the_zip_alone_the_kernel_matches_train(tmp_path, reference):
    mount(tmp_path / "input/competitions" / COMPETITION, *TABLES, "embeddings.zip")
    working = tmp_path / "working"
    write_kernel(working / "kernel.py", "ensemble")
    done = run_without_package(["kernel.py"], working, tmp_path / "input")
    assert done.returncode == 0, done.stdout
    assert_same_result(working, reference)
    assert {path.name for path in working.iterdir()} == {"kernel.py", "run", "submission.csv"}
    assert [path.name for path in working.rglob("*.npy")] == ["lengths.npy"]
    assert "2 worker processes" in done.stdout
    assert not {"\r", "\x1b"} & set(done.stdout)


@pytest.mark.slow
def test_in_a_notebook_cell_with_a_store_alone_the_kernel_matches_train(tmp_path, reference):
    mount(tmp_path / "input" / COMPETITION, *TABLES)
    vectors = locate_vector_file(SAMPLE / "embeddings.zip")
    build_store(vectors, tmp_path / "input/datasets/ada/vectors")
    working = tmp_path / "working"
    shutil.copytree(reference, working / "run")  # As when the cell has been run before.
    (working / "run/oof.csv").write_text("old")
    cell = write_kernel(tmp_path / "cell.txt", "ensemble")
    done = run_without_package(["-c", NOTEBOOK, cell], working, tmp_path / "input")
    assert done.returncode == 0, done.stdout
    assert "Running in one process" in done.stdout
    assert_same_result(working, reference)


@pytest.mark.slow
def test_a_kernel_distils_from_a_mounted_encoder_as_train_does(tmp_path, tiny_encoder):
    mount(tmp_path / "input" / COMPETITION, *TABLES, "embeddings.zip")
    shutil.copytree(tiny_encoder, tmp_path / "input/datasets/ada/an-encoder")
    write_kernel(tmp_path / "working/kernel.py", "distilled", teach_on_test=True)
    done = run_without_package(["kernel.py"], tmp_path / "working", tmp_path / "input")
    assert done.returncode == 0, done.stdout
    settings = load_settings("distilled", **SMALL, teach_on_test=True, encoder=tiny_encoder)
    assert_same_result(tmp_path / "working", train(SAMPLE, tmp_path / "run", settings).path)


def test_the_default_kernel_is_free_of_outside_weights():
    assert not re.search(
        r"import (torch|transformers)", build_script(PACKAGE, new_recipe(None, {}))
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("qid,text,target\na,b,1\n", "no column 'question_text'"),
        ("qid,question_text,target\na,b,1\na,c,0\n", "repeated id"),
        ("qid,question_text,target\na,b,1\nb,c,\n", "row 2: the target is not 0 or 1"),
        ("qid,question_text,target\na,b,1.0\nb,c,2\n", "row 2: the target is not 0 or 1"),
        ("", "train.csv"),
    ],
)
def test_a_faulty_mounted_table_is_named(tmp_path, content, message):
    (mount(tmp_path, "test.csv", "embeddings.zip") / "train.csv").write_text(content)
    with pytest.raises(InputError, match=message):
        read_mounts(tmp_path, Settings())


@pytest.mark.slow
def test_a_smoke_test_whose_card_is_unusable_says_why_and_fails(tmp_path):
    recipe = replace(new_recipe("han", SMALL | {"members": [{}, {"model": "linear"}]}), smoke=True)
    (tmp_path / "kernel.py").write_text(build_script(PACKAGE, recipe), encoding="utf-8")
    cards = {"PATH": stand_in_driver(tmp_path, cards=1), "CUDA_VISIBLE_DEVICES": "0"}
    done = run_without_package([tmp_path / "kernel.py"], tmp_path / "working", SAMPLE, **cards)
    assert done.returncode == 1 and not (tmp_path / "working/submission.csv").exists()
    assert re.search(r"(?m)^han +CPU +[\d,]+ .*\nlinear +CPU +[\d,]+ ", done.stdout), done.stdout
    for phrase in ("CUDA Version: 13.0", "would fit 2 of 2 models", "got none: han ran on the CPU"):
        assert phrase in done.stdout


def uv(*arguments):
    command = [sys.executable, "-m", "uv", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def cannot_run(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@pytest.fixture
def kaggle_python():
    """Python 3.13 with Kaggle's libraries and nothing else, kept for the next run."""
    folder = ROOT / ".cache/kaggle-image-3.13"
    python = folder / "bin/python"
    if not python.exists():
        pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
        wanted = next(pyenv.glob("versions/3.13*/bin/python"), "3.13")
        if (made := uv("venv", "--clear", "--python", wanted, folder)).returncode:
            cannot_run(f"Python 3.13 is not available: {made.stderr}")
    pins = [f"{name}=={version}.*" for name, version in KAGGLE_VERSIONS.items()]
    if (installed := uv("pip", "install", "--python", python, *pins, "tqdm")).returncode:
        cannot_run(f"Kaggle's library versions could not be installed: {installed.stderr}")
    return python


@pytest.mark.slow
def test_the_kernel_runs_under_kaggles_library_versions(tmp_path, kaggle_python):
    mount(tmp_path / "input" / COMPETITION, *TABLES, "embeddings.zip")
    working = tmp_path / "working"
    write_kernel(working / "kernel.py", "ensemble")
    done = run_without_package(["kernel.py"], working, tmp_path / "input", kaggle_python)
    assert done.returncode == 0, done.stdout
    versions = json.loads((working / "run/metrics.json").read_text())["versions"]
    for name, version in {"python": "3.13", **KAGGLE_VERSIONS}.items():
        assert versions[name].startswith(f"{version}.")
    submission = pd.read_csv(working / "submission.csv", dtype=str)
    assert submission["qid"].tolist() == pd.read_csv(SAMPLE / "test.csv", dtype=str)["qid"].tolist()
