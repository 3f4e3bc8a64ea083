"""What the releases stored and offered. Each fixture was written by the commit of its version."""

import inspect
import json
import pickle
import shutil
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import pytest
from conftest import ROOT

import quora_han
from quora_han.cli import main
from quora_han.core.sample import SAMPLE
from quora_han.data.vector_store import open_store
from quora_han.models.features import BatchMaker
from quora_han.training.blending import blend_runs
from quora_han.training.tuning import tune_settings

VERSION_1 = ROOT / "tests/fixtures/version-1"
TEXTS = pd.read_csv(SAMPLE / "test.csv").question_text.tolist()
RECORDED = json.loads((VERSION_1 / "probabilities.json").read_text())
# 9f3d0fe kept every flag and parameter of 7c8a1b1, so these lists are its own.
TRAINING_FLAGS = (
    "--input --sample --vectors --extra-train --preset --config --set --workers --scheduler --out "
    "--plugin"
)
KERNEL_FLAGS = "--owner --competition --preset --config --from-run --set --plugin"
RELEASED_FLAGS = {
    "embed": "--out --member",
    "train": f"{TRAINING_FLAGS} --unlabelled --teacher --resume --overwrite --no-report "
    "--require-test",
    "tune": f"{TRAINING_FLAGS} --trials --search",
    "predict": "--out --lines --threshold --vectors --set --plugin",
    "export": "--out --words --precision --fold --input --vectors --plugin",
    "evaluate": "--json --terms --by --vectors --set --plugin",
    "explain": "--json --class --html --vectors --plugin",
    "report": "--out --terms --by --input --vectors --plugin",
    "mistakes": "--out --input --plugin",
    "runs": "--plugin",
    "compare": "--plugin",
    "blend": "--out --overwrite --plugin",
    "bundle": f"{KERNEL_FLAGS} --check",
    "kaggle download": "--input --force --competition",
    "kaggle upload-vectors": "--owner --timeout",
    "kaggle push": f"{KERNEL_FLAGS} --smoke --vectors --resume --version --input --timeout",
    "kaggle submit": "--version --message -m --again --timeout --competition --run",
}
RELEASED_PARAMETERS = {
    "train": "input_dir out settings vectors extra_train resume overwrite "
    "workers stream_vectors require_test started unlabelled teacher",
    "HANClassifier": "preset vectors pos_label pos_index folds seed epochs batch_size "
    "learning_rate max_words max_sentences cell units positive_weight threshold settings workers "
    "verbose",
    "Run": "path vectors",
    "load_run": "path vectors",
    "load_model": "path",
    "load_settings": "preset config overrides",
    "load_plugin": "path",
    "add_loss": "name",
    "add_network": "name",
    "add_text_rule": "name",
    "explain": "run text class_name",
    "explain_mistakes": "run attention",
    "compare": "runs",
    "write_report": "run out deadline terms by source",
    "question_table": "folder settings",
    "start_notebook": "",
}


@pytest.mark.parametrize("name", RELEASED_FLAGS)
def test_every_released_flag_remains(name):
    found = main.quora_han
    for word in name.split():
        found = found.commands[word]
    assert set(RELEASED_FLAGS[name].split()) <= {flag for p in found.params for flag in p.opts}


def test_every_released_parameter_keeps_its_name_and_place():
    for name, released in RELEASED_PARAMETERS.items():
        now = list(inspect.signature(getattr(quora_han, name)).parameters)
        assert now[: len(released.split())] == released.split()
    keys = list(json.loads((VERSION_1 / "run/run.json").read_text())["members"]["han"])
    assert list(inspect.signature(quora_han.Settings).parameters)[: len(keys) + 1] == [
        *keys,
        "members",
    ]


@pytest.mark.slow
@pytest.mark.parametrize("preset", RECORDED)
def test_training_gives_the_released_probabilities(tmp_path, preset, monkeypatch):
    """But for shared dropout masks: in the release each token had a row, and its text's mask."""
    settings, make = quora_han.load_settings(preset, folds=2, epochs=2), BatchMaker.__call__

    def unshared(maker, rows):
        batch = make(maker, rows)
        return batch._replace(vectors=batch.vectors[batch.words], words=np.arange(len(batch.words)))

    with monkeypatch.context() as patch:
        if settings.spatial_dropout:
            patch.setattr(BatchMaker, "__call__", unshared)
        run = quora_han.train(SAMPLE, tmp_path / "run", settings)
    # L-BFGS magnifies the rounding of another CPU's BLAS routines to about 1e-4.
    close = partial(np.testing.assert_allclose, rtol=0, atol=5e-4 if preset == "tfidf" else 1e-5)
    close(run.oof().probability[::6], RECORDED[preset]["oof"])
    close(run.predict_proba(TEXTS), RECORDED[preset]["test"])


@pytest.mark.parametrize("version", [1, 2])
def test_a_run_of_each_version_opens_whole(tmp_path, version):
    folder = ROOT / f"tests/fixtures/version-{version}"
    assert open_store(VERSION_1 / "store").matrix.shape[1] == 8
    run = quora_han.load_run(folder / "run", [VERSION_1 / "store"])
    assert run.record["format_version"] == version
    assert [member.model for member in run.members.values()] == ["han", "flat", "linear"]
    np.testing.assert_allclose(
        run.predict_proba(TEXTS), run.table("test.csv").probability, atol=1e-5
    )
    assert quora_han.load_settings(config=folder / "run/config.toml") == run.settings
    assert "sentence attention" in quora_han.write_report(run, tmp_path / "page.html").read_text()


@pytest.mark.parametrize("task", ["multiclass", "multilabel"])
def test_a_version_2_run_of_another_task_opens(task):
    run = quora_han.load_run(ROOT / "tests/fixtures/version-2" / task, [VERSION_1 / "store"])
    written = run.table("test.csv").iloc[:, 1:]
    assert run.task.name == task and list(written) == [f"probability:{c}" for c in run.classes]
    np.testing.assert_allclose(run.predict_proba(TEXTS), written, atol=1e-5)


def test_a_version_1_config_opens():
    run = quora_han.load_run(VERSION_1 / "run")
    assert quora_han.load_settings(config=VERSION_1 / "config.toml") == run.settings


def test_a_version_1_run_with_two_vector_sets_predicts_as_before():
    run = quora_han.load_run(VERSION_1 / "two-sets", [VERSION_1 / "store", VERSION_1 / "faint.txt"])
    np.testing.assert_allclose(
        run.predict_proba(TEXTS), run.table("test.csv").probability, atol=1e-5
    )


def test_a_version_1_run_resumes_and_blends(tmp_path):
    out = shutil.copytree(VERSION_1 / "run", tmp_path / "run")
    old = quora_han.load_run(VERSION_1 / "run")
    for name in ("metrics.json", "models/linear/seed0-fold1.npz"):
        (out / name).unlink()
    today = [replace(member, threshold="smooth") for member in old.settings.members]
    asked = replace(old.settings, threshold="smooth", members=tuple(today))
    run = quora_han.train(SAMPLE, out, asked, vectors=[VERSION_1 / "store"], resume=True)
    assert run.settings == old.settings
    np.testing.assert_allclose(run.oof().probability, old.oof().probability, atol=1e-3)
    assert len(blend_runs([old, run], tmp_path / "blend").members) == 6


@pytest.mark.parametrize("version", [1, 2])
def test_a_study_of_each_version_goes_on(tmp_path, version):
    study = shutil.copytree(ROOT / f"tests/fixtures/version-{version}/study", tmp_path / "study")
    earlier = pd.read_csv(study / "trials.csv")
    settings = quora_han.load_settings("tfidf", folds=2, train_rows=200)
    assert "3 complete" in tune_settings(SAMPLE, study, settings, 3)
    assert set(earlier.linear_c) < set(pd.read_csv(study / "trials.csv").linear_c)


@pytest.mark.parametrize("version", [1, 2])
def test_a_pickled_classifier_of_each_release_predicts_as_before(version):
    folder = ROOT / f"tests/fixtures/version-{version}"
    model = pickle.loads((folder / "classifier.pickle").read_bytes())
    expected = json.loads((folder / "classifier.json").read_text())
    model.set_params(vectors=VERSION_1 / "store")
    np.testing.assert_allclose(
        model.predict_proba(TEXTS[:20]), expected["probabilities"], atol=1e-5
    )
    assert model.predict(TEXTS[:20]).tolist() == expected["predictions"]
