"""Other people's predictions, in `blend` and `compare`."""

import numpy as np
import pytest
from conftest import run_command, tiny_settings, write_task

import quora_han
from quora_han import InputError
from quora_han.core.sample import SAMPLE
from quora_han.training.blending import blend_runs
from quora_han.training.imported import runs_or_predictions


@pytest.fixture(scope="module")
def linear(tmp_path_factory):
    return quora_han.train(SAMPLE, tmp_path_factory.mktemp("linear"), tiny_settings(model="linear"))


def predictions(folder, run, change=lambda table: table, **form):
    folder.mkdir()
    for name in ("oof.csv", "test.csv"):
        change(run.table(name).sample(frac=1, random_state=0)).to_csv(folder / name, **form)
    return folder


@pytest.mark.slow
def test_they_blend_as_their_run_does_but_cannot_predict(tmp_path, tiny_run, linear):
    theirs = predictions(tmp_path / "Ann's model", linear, index=False)
    done = run_command("blend", theirs, tiny_run.path, "--out", tmp_path / "blend")
    assert done.returncode == 0 and "flatter" not in done.stderr, done.stderr
    blend = quora_han.load_run(tmp_path / "blend")
    expected = blend_runs([tiny_run, linear], tmp_path / "expected")
    for name in ("oof.csv", "test.csv"):
        found, wanted = (run.table(name) for run in (blend, expected))
        assert found.qid.equals(wanted.qid)
        np.testing.assert_allclose(found.probability, wanted.probability, atol=1e-5)
    assert "Ann-s-model" in quora_han.write_report(blend).read_text()
    with pytest.raises(InputError, match="Ann-s-model is only a table of predictions"):
        blend.predict_proba(["Why?"])


def renamed(name):
    return lambda table: table[["qid", "probability"]].set_axis(["id", name], axis=1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "form", "remark"),
    [
        (lambda table: table.assign(fold=2 - table.get("fold", 0)), {}, ""),
        (lambda table: table.assign(fold=table.index % 3), {}, "has different folds"),
        (renamed("pred"), {"sep": ";", "decimal": ","}, "folds are unknown"),
        (renamed("target"), {"index": False}, "folds are unknown"),
    ],
)
def test_any_form_compares_and_doubtful_folds_are_named(tmp_path, linear, change, form, remark):
    result = quora_han.compare(predictions(tmp_path / "theirs", linear, change, **form), linear)
    assert result.scores.loc["theirs", "cross_fold_f1"] == linear.metrics["score"]
    assert len(result.notes) == 1 + bool(remark) and remark in result.notes[-1]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda table: table[1:], "1 of the first run's ids are missing"),
        (lambda table: table.iloc[[0, 1, 0]], "line 4: the id .* is repeated"),
        (lambda table: table.assign(probability=1.5), "line 2: probability is '1.5', not a"),
        (lambda table: table.assign(target=1), "its target is not the first run's"),
        (lambda table: table[["qid"]].assign(a=0, b=1), "no column probability"),
    ],
)
def test_faults_are_named(tmp_path, linear, change, message):
    with pytest.raises(InputError, match=rf"oof\.csv.*{message}"):
        quora_han.compare(linear, predictions(tmp_path / "theirs", linear, change))


@pytest.mark.slow
@pytest.mark.parametrize("task", ["binary", "multiclass", "multilabel"])
def test_two_folders_blend_without_any_run(tmp_path, task):
    settings = quora_han.load_settings("tfidf", folds=3)
    run = quora_han.train(write_task(tmp_path / "input", task), tmp_path / "run", settings)
    opened = runs_or_predictions([predictions(tmp_path / name, run) for name in "ab"])
    assert opened[1].metrics["score"] == pytest.approx(run.metrics["score"], abs=0.005)
    blend = blend_runs(opened, tmp_path / "blend")
    assert (blend.task.name, len(blend.table("submission.csv"))) == (task, 100)
