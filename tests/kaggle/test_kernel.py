"""The generated kernel, alone in an empty folder, where the package cannot be imported."""

import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from dataclasses import replace
from pathlib import Path
from unittest import mock

import nbformat
import numpy as np
import pandas as pd
import pytest
from conftest import ROOT, run_command
from fake_kaggle import COMPETITION, run_without_package, stand_in_driver
from nbclient import NotebookClient

from quora_han import add_network, load_settings, train
from quora_han.core.errors import InputError
from quora_han.core.presets import PRESETS
from quora_han.core.settings import ADDED_PARTS, MINILM, Settings
from quora_han.data.inputs import read_inputs
from quora_han.data.vector_files import VectorFile
from quora_han.data.vector_sets import locate_vector_file
from quora_han.data.vector_store import build_store
from quora_han.kaggle.bundle import build_script
from quora_han.kaggle.datasets import encoder_upload
from quora_han.kaggle.kernel import (
    Kernel,
    kernel_settings,
    make_submission,
    read_mounts,
    run_kernel,
)
from quora_han.kaggle.recipe import new_recipe
from quora_han.models.encoders import encoder_slug
from quora_han.training.run import rows_of_run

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
# Settings that the default kernel does not use, as a user would type them at its top.
EDITS = {
    "folds": 2,
    "epochs": 1,
    "units": 4,
    "metric": "accuracy",
    "group_column": "qid",
    "tensorboard": True,
    "members": [
        {"model": "mine", "vectors": ["glove"]},
        {"model": "han", "tuned_words": 20, "vectors": ["word2vec"]},
    ],
}
# As sitecustomize.py, this takes the package off the path of a notebook and of its workers.
UNINSTALL = """\
import pathlib, sys
sys.path[:] = [path for path in sys.path if not pathlib.Path(path, "quora_han").is_dir()]
"""


def mount(folder, *names):
    folder.mkdir(parents=True, exist_ok=True)
    for name in names:
        (folder / name).symlink_to(SAMPLE / name)
    return folder


def edited_kernel(preset, settings):
    """The default kernel, after an edit of its first screen and no new bundle."""
    script = build_script(PACKAGE, new_recipe(None, {}))
    edit = f"KERNEL_PRESET = {preset!r}\nKERNEL_SETTINGS = {settings!r}\n"
    return re.sub(r"(?s)KERNEL_PRESET = .*?\n}\n", edit, script, count=1)


def with_fault(script):
    """The kernel with a fault in one module, and the place that a traceback should name."""
    opening = "def read_mounts("
    lines = (PACKAGE / "kaggle/kernel.py").read_text(encoding="utf-8").split("\n")
    number = next(at for at, line in enumerate(lines, 1) if line.startswith(opening))
    return script.replace(opening, f"1 / 0\n{opening}"), number


def run_script(script, folder, mounts, *python, **environment):
    """Run a kernel as Kaggle does, in folder/working."""
    (folder / "script.py").write_text(script, encoding="utf-8")
    working = folder / "working"
    return run_without_package([folder / "script.py"], working, mounts, *python, **environment)


@pytest.fixture
def refusal(tmp_path, monkeypatch, capsys):
    """Runs the kernel's entry on tmp_path/input, and returns the message with which it stops."""
    monkeypatch.chdir(tmp_path)

    def run(preset, overrides):
        kernel = Kernel(COMPETITION, preset, overrides)
        with (
            mock.patch.dict(os.environ, KAGGLE_INPUT_DIR="input"),
            mock.patch.dict(sys.modules, huggingface_hub=None),  # As good as no internet.
            pytest.raises(SystemExit, match="2"),
        ):
            run_kernel(make_submission, kernel, 0.0, has_file=False)
        return capsys.readouterr().err

    return run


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


def test_a_failed_kernel_exits_non_zero_and_disowns_an_old_submission(refusal):
    Path("submission.csv").write_text("old")
    shown = refusal("han", {})
    assert "input:\n  nothing" in shown
    assert "from an earlier run" in shown
    assert Path("submission.csv").read_text() == "old"


@pytest.mark.parametrize(
    ("preset", "overrides", "message"),
    [
        ("best-ever", {}, "Unknown preset.*Edit KERNEL_PRESET"),
        ("han", {"epoks": 1}, "Did you mean 'epochs'.*KERNEL_SETTINGS"),
        ("han", {"model": "theirs"}, "model must be one of.*KERNEL_SETTINGS"),
        ("han", {"teach_on_test": True}, "Remove it from KERNEL_SETTINGS"),
        ("distilled", {"teach_on_test": False}, "Remove it from KERNEL_SETTINGS"),
        ("ensemble", {"vectors": ["glove", "word2vec"]}, "attached ones are glove.*KERNEL_SETT"),
        ("transformer", {}, "MiniLM-L6-v2 is not attached.*KERNEL_PRESET"),
    ],
)
def test_what_cannot_work_is_refused_before_the_tables_are_read(
    tmp_path, refusal, preset, overrides, message
):
    mount(tmp_path / "input", "test.csv", "embeddings.zip")
    Path("input/train.csv").write_text("")  # Reading it would give another error.
    shown = refusal(preset, overrides)
    assert re.search(message, shown), shown
    assert "--plugin" not in shown and "--set" not in shown


@pytest.mark.parametrize("preset", PRESETS)
def test_every_preset_is_taken_and_teachers_get_the_test_texts(preset):
    expected = load_settings(preset, teach_on_test=preset == "distilled")
    assert kernel_settings(Kernel(COMPETITION, preset, {})) == expected


@pytest.mark.slow
def test_a_traceback_names_the_real_file_and_line_even_where_the_package_is_installed(tmp_path):
    script, line = with_fault(edited_kernel("tfidf", {}))
    done = run_script(script, tmp_path, SAMPLE, PYTHONPATH=str(PACKAGE.parent))
    assert done.returncode == 1
    place = re.search(rf'"(.*)/quora_han/kaggle/kernel.py", line {line}, .*\n +1 / 0', done.stdout)
    assert place, done.stdout
    assert not Path(place[1]).exists()


def assert_same_result(working, reference):
    for name in ("oof.csv", "test.csv"):
        found, expected = (pd.read_csv(run / name) for run in (working / "run", reference))
        assert found["qid"].tolist() == expected["qid"].tolist()
        np.testing.assert_allclose(found["probability"], expected["probability"], rtol=0, atol=1e-5)
    assert (working / "submission.csv").read_text() == (working / "run/submission.csv").read_text()


@pytest.mark.slow
def test_with_workers_and_the_zip_alone_the_kernel_matches_train(tmp_path):
    options = ["--sample", "--out", tmp_path / "run", "--preset", "ensemble", "--workers", "1"]
    settings = SMALL | {"time_budget": 6900}
    options += [f"--set={key}={value}" for key, value in settings.items()]
    local = run_command("train", *options, "--no-report", CUDA_VISIBLE_DEVICES="")
    assert local.returncode == 0, local.stderr

    mount(tmp_path / "input/competitions" / COMPETITION, *TABLES, "embeddings.zip")
    done = run_script(edited_kernel("ensemble", settings), tmp_path, tmp_path / "input")
    assert done.returncode == 0, done.stdout
    working = tmp_path / "working"
    assert_same_result(working, tmp_path / "run")
    assert {path.name for path in working.iterdir()} == {"run", "submission.csv"}
    assert {path.name for path in working.rglob("*.npy")} == {"lengths.npy", "labelled.npy"}
    assert re.search(r"\d worker processes", done.stdout)
    assert not {"\r", "\x1b"} & set(done.stdout)


@pytest.fixture(scope="module")
def edited_run(tmp_path_factory):
    """The sample with a word2vec file among its vectors, and a local run of `EDITS` on it."""
    folder = tmp_path_factory.mktemp("edited")
    inputs = mount(folder / "input", *TABLES)
    words = sorted(set(" ".join(pd.read_csv(SAMPLE / "train.csv").question_text).split()))
    vectors = np.random.default_rng(0).normal(size=(len(words), 8)).astype("<f4")
    rows = [f"{word} ".encode() + row.tobytes() for word, row in zip(words, vectors, strict=True)]
    shutil.copyfile(SAMPLE / "embeddings.zip", inputs / "embeddings.zip")
    with zipfile.ZipFile(inputs / "embeddings.zip", "a") as archive:
        content = b"\n".join([f"{len(words)} 8".encode(), *rows, b""])
        archive.writestr("GoogleNews-vectors-negative300.bin", content)

    first_screen = {"__name__": "first_screen"}
    exec(edited_kernel("standard", EDITS), first_screen)
    with mock.patch.dict(ADDED_PARTS["model"]):
        add_network("mine")(first_screen["my_network"])
        train(inputs, folder / "run", load_settings("standard", **EDITS))
    return folder


def assert_edits_took_effect(working, edited_run, log):
    assert re.search(r"\d worker processes", log), log
    assert_same_result(working, edited_run / "run")
    assert json.loads((working / "run/metrics.json").read_text())["metric"] == "accuracy"
    assert list(working.rglob("*tfevents*"))


@pytest.mark.slow
def test_edited_settings_and_the_users_network_work_in_a_script(tmp_path, edited_run):
    done = run_script(edited_kernel("standard", EDITS), tmp_path, edited_run / "input")
    assert done.returncode == 0, done.stdout
    assert_edits_took_effect(tmp_path / "working", edited_run, done.stdout)


@pytest.mark.slow
@pytest.mark.slowest
def test_a_notebook_cell_can_fail_and_run_again_and_uses_workers(tmp_path, edited_run):
    mount(tmp_path / "input" / COMPETITION, *TABLES)
    for name in ("glove", "word2vec"):  # Stores alone, with no embeddings.zip.
        vectors = locate_vector_file(edited_run / "input/embeddings.zip", name)
        build_store(vectors, tmp_path / "input/datasets/ada" / name)
    working = tmp_path / "working"
    shutil.copytree(edited_run / "run", working / "run")  # As when the cell has been run before.
    (working / "run/oof.csv").write_text("old")
    (tmp_path / "sitecustomize.py").write_text(UNINSTALL)
    (tmp_path / "temporary").mkdir()

    script = edited_kernel("standard", EDITS)
    faulty, line = with_fault(script)
    sources = ["import quora_han", faulty, edited_kernel("han", {"epoks": 1}), script]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources)))
    environment = os.environ | {
        "PYTHONPATH": str(tmp_path),
        "KAGGLE_INPUT_DIR": str(tmp_path / "input"),
        "TMPDIR": str(tmp_path / "temporary"),
        "CUDA_VISIBLE_DEVICES": "",
    }
    client = NotebookClient(notebook, timeout=600, allow_errors=True)
    client.execute(cwd=working, env=environment)

    errors = [[o.ename for o in cell.outputs if "ename" in o] for cell in notebook.cells]
    assert errors == [["ModuleNotFoundError"], ["ZeroDivisionError"], ["SystemExit"], []]
    traceback = "".join(notebook.cells[1].outputs[-1].traceback)
    assert f"quora_han/kaggle/kernel.py:{line}" in traceback
    log = "".join(output.get("text", "") for output in notebook.cells[-1].outputs)
    assert_edits_took_effect(working, edited_run, log)
    # Jupyter may kill its process before the last run's files are removed, but none pile up.
    assert len(list((tmp_path / "temporary").glob("kernel-*"))) <= 1


@pytest.mark.slowest
@pytest.mark.slow
def test_a_kernel_distils_from_a_mounted_encoder_as_train_does(tmp_path, tiny_encoder):
    mount(tmp_path / "input" / COMPETITION, *TABLES, "embeddings.zip")
    shutil.copytree(tiny_encoder, tmp_path / "input/datasets/ada/an-encoder")
    script = edited_kernel("distilled", SMALL)
    done = run_script(script, tmp_path, tmp_path / "input", HF_HUB_OFFLINE="1")
    assert done.returncode == 0, done.stdout
    settings = load_settings("distilled", **SMALL, teach_on_test=True, encoder=tiny_encoder)
    assert_same_result(tmp_path / "working", train(SAMPLE, tmp_path / "run", settings).path)


@pytest.mark.slow
def test_a_quick_kernel_runs_alone_from_an_attached_encoder(tmp_path, tiny_encoder):
    mount(tmp_path / "input" / COMPETITION, *TABLES)
    attached = tmp_path / "input/datasets/ada" / encoder_slug(MINILM)
    attached.mkdir(parents=True)
    for name, path in encoder_upload(MINILM, "").files.items():
        (attached / name).symlink_to(path)
    script = edited_kernel("quick", {"folds": 2})
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "nothing")}
    done = run_script(script, tmp_path, tmp_path / "input", **offline)
    assert done.returncode == 0, done.stdout
    assert any((tmp_path / "working").rglob("model.safetensors"))
    local = train(SAMPLE, tmp_path / "run", load_settings("quick", folds=2))
    found = pd.read_csv(tmp_path / "working/run/test.csv").probability
    np.testing.assert_allclose(found, local.table("test.csv").probability, atol=1e-3)


@pytest.mark.slow
def test_a_kernel_finds_named_files_and_learns_numbers_from_pairs_and_side_columns(tmp_path):
    folder = tmp_path / "input" / COMPETITION
    folder.mkdir(parents=True)
    table = pd.read_csv(SAMPLE / "train.csv").rename(columns={"question_text": "first"})
    table = table.assign(second=table["first"].str[:20], size=table.index % 7)
    table["mark"] = table.pop("target") + table["size"] / 4
    table[:500].to_csv(folder / "marked.tsv", sep="\t", index=False)
    table[500:].drop(columns="mark").to_json(folder / "unmarked.json", orient="records")
    table[["qid"]][500:].assign(mark=0)[::-1].to_csv(folder / "form.csv", index=False)
    settings = {"train_file": "marked.tsv", "test_file": "unmarked.json", "sample_file": "form.csv"}
    settings |= {"pair_columns": ["first", "second"], "feature_columns": ["auto"], "folds": 2}
    done = run_script(edited_kernel("tfidf", settings), tmp_path, tmp_path / "input")
    assert done.returncode == 0, done.stdout
    local = train(folder, tmp_path / "run", load_settings("tfidf", **settings))
    assert local.metrics["oof_correlation"] > 0.8
    found = pd.read_csv(tmp_path / "working/submission.csv")
    pd.testing.assert_frame_equal(found, local.table("submission.csv"), check_dtype=False)
    train_rows, test_rows = rows_of_run(local, None)
    assert (len(train_rows), len(test_rows)) == (500, len(found))


def test_the_default_kernel_is_free_of_outside_weights():
    assert new_recipe(None, {}).encoders() == []


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("qid,question_text,target\na,b,1\n", "train.csv: one class only"),
        ("qid,question_text,target\na,b,1\na,c,0\n", "train.csv, line 3: .*repeated"),
        ("qid,question_text,target\na,b,1\nb,c\n", "train.csv, line 3: found 2 fields"),
        ("", "train.csv"),
    ],
)
def test_a_faulty_mounted_table_is_named(tmp_path, content, message):
    (mount(tmp_path, "test.csv", "embeddings.zip") / "train.csv").write_text(content)
    with pytest.raises(InputError, match=message):
        read_mounts(tmp_path, Settings())


@pytest.mark.slow
@pytest.mark.slowest
def test_a_smoke_test_whose_gpu_is_unusable_says_why_and_fails(tmp_path):
    recipe = replace(new_recipe("han", SMALL | {"members": [{}, {"model": "linear"}]}), smoke=True)
    gpus = {"PATH": stand_in_driver(tmp_path, 1), "CUDA_VISIBLE_DEVICES": "0"}
    done = run_script(build_script(PACKAGE, recipe), tmp_path, SAMPLE, **gpus)
    assert done.returncode == 1 and not (tmp_path / "working/submission.csv").exists()
    assert re.search(r"(?m)^han +CPU +[\d,]+ .*\nlinear +CPU +[\d,]+ ", done.stdout), done.stdout
    for phrase in ("CUDA Version: 13.0", "would fit 2 of 2 models", "got none: han ran on the CPU"):
        assert phrase in done.stdout
    assert "--docker-image NAME" in done.stdout and '"torch" and push with --starter' in done.stdout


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
    done = run_script(edited_kernel("ensemble", SMALL), tmp_path, tmp_path / "input", kaggle_python)
    assert done.returncode == 0, done.stdout
    versions = json.loads((working / "run/metrics.json").read_text())["versions"]
    for name, version in {"python": "3.13", **KAGGLE_VERSIONS}.items():
        assert versions[name].startswith(f"{version}.")
    submission = pd.read_csv(working / "submission.csv", dtype=str)
    assert submission["qid"].tolist() == pd.read_csv(SAMPLE / "test.csv", dtype=str)["qid"].tolist()
