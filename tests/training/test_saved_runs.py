"""Predicting from, moving, blending and distrusting finished runs."""

import json
import pickle
import shutil
import zipfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from conftest import read_result_table, tiny_settings

import quora_han
from quora_han import InputError, RunError
from quora_han.core.sample import SAMPLE
from quora_han.data import rows as chunks
from quora_han.kaggle.validation import check_submission
from quora_han.serving import predict as predicting
from quora_han.training.blending import blend_runs

TEXTS = pd.read_csv(SAMPLE / "test.csv").question_text.tolist()


def written(run):
    return read_result_table(run.path / "test.csv").probability


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


@pytest.fixture(scope="module")
def linear_run(tmp_path_factory):
    settings = tiny_settings(model="linear", punctuation=True)
    return quora_han.train(SAMPLE, tmp_path_factory.mktemp("linear") / "run", settings)


@pytest.fixture(scope="module")
def ensemble(tmp_path_factory):
    settings = tiny_settings(members=[{}, {"model": "linear", "punctuation": True}])
    return quora_han.train(SAMPLE, tmp_path_factory.mktemp("ensemble") / "run", settings)


@pytest.fixture
def moved(tmp_path, tiny_run):
    return shutil.copytree(tiny_run.path, tmp_path / "moved")


def test_a_blend_is_reproduced_in_bulk_and_one_question_at_a_time(ensemble):
    np.testing.assert_allclose(ensemble.predict_proba(TEXTS), written(ensemble), atol=1e-5)
    alone = [ensemble.predict_proba([text])[0] for text in TEXTS[:5]]
    np.testing.assert_allclose(alone, written(ensemble)[:5], atol=1e-5)
    assert ensemble.predict_proba([]).shape == (0,)


def test_blending_finished_runs_equals_training_them_together(
    tmp_path, tiny_run, linear_run, ensemble
):
    blended = blend_runs([tiny_run, linear_run], tmp_path / "blend")
    assert blended.oof().equals(ensemble.oof())
    assert blended.metrics["cross_fold_f1"] == ensemble.metrics["cross_fold_f1"]
    np.testing.assert_allclose(blended.predict_proba(TEXTS), written(ensemble), atol=1e-5)
    repeated = quora_han.train(SAMPLE, tmp_path / "again", blended.settings)
    assert repeated.oof().equals(blended.oof())


def test_blending_refuses_other_folds(tmp_path, tiny_run):
    other = quora_han.train(SAMPLE, tmp_path / "other", tiny_settings(model="linear", fold_seed=1))
    with pytest.raises(InputError, match="differ in their rows or folds"):
        blend_runs([tiny_run, other], tmp_path / "blend")


def test_a_file_is_scored_in_chunks(tmp_path, tiny_run, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_CHARS", 2000)
    assert predicting.predict_file(tiny_run, SAMPLE / "test.csv", tmp_path / "out.csv", {}) == 100
    table = read_result_table(tmp_path / "out.csv")
    assert list(table) == ["qid", "probability", "prediction"]
    np.testing.assert_allclose(table.probability, written(tiny_run), atol=1e-5)
    assert table.prediction.tolist() == (table.probability >= tiny_run.threshold).tolist()


def test_a_bad_file_leaves_the_old_output_alone(tmp_path, tiny_run):
    source, out = tmp_path / "in.csv", tmp_path / "out.csv"
    source.write_bytes("id,text\n1,café\n".encode("cp1252"))
    out.write_text("old")
    with pytest.raises(InputError, match="encoding"):
        predicting.predict_file(tiny_run, source, out, {"id_column": "id", "text_column": "text"})
    assert out.read_text() == "old"
    reading = {"id_column": "id", "text_column": "text", "encoding": "cp1252"}
    assert predicting.predict_file(tiny_run, source, out, reading) == 1


def test_a_word_unseen_in_training_gets_its_real_vector(tmp_path, tiny_run):
    with zipfile.ZipFile(SAMPLE / "embeddings.zip") as archive:
        lines = archive.read(archive.namelist()[0]).decode().splitlines()
    pizza = next(line for line in lines if line.startswith("pizza "))
    more = [*lines, pizza.replace("pizza", "Unseenium")]
    (tmp_path / "more.txt").write_text("\n".join(more) + "\n", encoding="utf-8")
    run = quora_han.load_run(tiny_run.path, [tmp_path / "more.txt"])
    known, twin, unknown = run.predict_proba(["Why pizza", "Why Unseenium", "Why Qwzx"])
    assert twin == pytest.approx(known, abs=1e-6) and abs(unknown - known) > 1e-4


def test_a_run_from_elsewhere_asks_for_its_vectors(tmp_path, moved, tiny_run, monkeypatch):
    elsewhere = {"path": "/kaggle/input/x", "made_from": {"path": "/home/ada/x", "member": None}}
    edit_json(moved / "run.json", lambda run: run["vectors"]["glove"].update(elsewhere))
    monkeypatch.setenv("QUORA_HAN_CACHE", str(tmp_path))
    with pytest.raises(InputError, match=r"missing.*--vectors STORE"):
        quora_han.load_run(moved).predict_proba(TEXTS)
    (tmp_path / "other.txt").write_text("the " + " ".join(["1"] * 300) + "\n")
    with pytest.raises(InputError, match="are different"):
        quora_han.load_run(moved, [tmp_path / "other.txt"]).predict_proba(TEXTS)
    found = quora_han.load_run(moved, [SAMPLE / "embeddings.zip"]).predict_proba(TEXTS)
    np.testing.assert_allclose(found, written(tiny_run), atol=1e-5)


@pytest.mark.parametrize("name", ["run.json", "metrics.json"])
def test_a_newer_run_is_refused_by_name(moved, name):
    edit_json(moved / name, lambda content: content.update(format_version=3))
    with pytest.raises(InputError, match=f"{name}: format_version 3 is newer"):
        quora_han.load_run(moved)


def test_a_pickle_in_a_run_is_never_executed(tmp_path, moved):
    class Trap:
        def __reduce__(self):
            return Path.touch, (tmp_path / "sprung",)

    np.savez(moved / "models/han/seed0-fold0.npz", **{"weight.x": np.array([Trap()], object)})
    with pytest.raises(InputError, match=r"seed0-fold0\.npz: cannot be read"):
        quora_han.load_run(moved).predict_proba(TEXTS)
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize("texts", ["one string", ["fine", None], ["x" * 1_000_001]], ids=len)
def test_what_is_not_a_list_of_questions_is_refused(tiny_run, texts):
    with pytest.raises(InputError):
        tiny_run.predict_proba(texts)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("id,prediction\na,1\nb,0\n", "header"),
        ("qid,prediction\na,0.7\nb,0\n", "line 2"),
        ("qid,prediction\na,1\na,0\n", "repeated"),
        ("qid,prediction\na,1\n", "such as 'b'"),
    ],
)
def test_an_invalid_submission_is_caught(tmp_path, content, message):
    (tmp_path / "submission.csv").write_text(content)
    with pytest.raises(RunError, match=message):
        check_submission(tmp_path / "submission.csv", ["a", "b"])


@pytest.mark.slow
@pytest.mark.parametrize("event", ["overwritten", "relinked", "moved away from"])
def test_a_loaded_run_stays_what_it_was_or_refuses(tmp_path, monkeypatch, event):
    def train(out, **overrides):
        return quora_han.train(
            SAMPLE, out, tiny_settings(model="linear", **overrides), overwrite=True
        )

    monkeypatch.chdir(tmp_path)
    first = train("first")
    expected, table = first.predict_proba(TEXTS), first.oof()
    Path("latest").symlink_to("first")
    run, other = quora_han.load_run("latest"), train("elsewhere/latest", linear_c=0.01)
    if event == "overwritten":
        train("first", linear_c=0.01)
        for use in (
            run.oof,
            partial(run.predict_proba, TEXTS),
            partial(quora_han.compare, other, run),
        ):
            with pytest.raises(InputError, match="since the run was loaded"):
                use()
        return
    if event == "relinked":
        Path("latest").unlink()
        Path("latest").symlink_to(other.path)
    else:
        monkeypatch.chdir("elsewhere")
    assert (run.predict_proba(TEXTS) == expected).all() and run.oof().equals(table)
    assert run.path.samefile(tmp_path / "first")


def test_a_run_that_has_predicted_can_be_pickled(tiny_run):
    expected = tiny_run.predict_proba(TEXTS)
    assert (pickle.loads(pickle.dumps(tiny_run)).predict_proba(TEXTS) == expected).all()


def test_a_store_that_is_gone_is_rebuilt_from_its_vector_file(tiny_run, tmp_path, monkeypatch):
    shutil.copytree(tiny_run.path, tmp_path / "run")
    record = json.loads((tmp_path / "run/run.json").read_text())
    record["vectors"]["glove"]["path"] = str(tmp_path / "gone")
    (tmp_path / "run/run.json").write_text(json.dumps(record))
    monkeypatch.setenv("QUORA_HAN_CACHE", str(tmp_path / "cache"))
    found = quora_han.load_run(tmp_path / "run").predict_proba(["Why?"])
    assert found == tiny_run.predict_proba(["Why?"]) and any(tmp_path.glob("cache/vectors/glove-*"))
