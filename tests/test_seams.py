"""A task and a learner from outside the package get all that the built-in ones do."""

import json
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from toys import Amount, LengthLearner

import quora_han
from quora_han.cli.main import quora_han as commands
from quora_han.core.sample import SAMPLE
from quora_han.models.catalog import add_learner
from quora_han.tasks.catalog import TASKS, add_task


@pytest.fixture(autouse=True)
def toys_added(plugins_forgotten):
    with mock.patch.dict(TASKS):
        add_task(Amount)
        add_learner("length", LengthLearner)
        yield


def price_of(texts):
    return np.array([len(text) / 4 + 0.125 for text in texts])


@pytest.fixture
def contest(tmp_path):
    """The sample's questions with a price that follows their length, and a shuffled sample."""
    folder = tmp_path / "input"
    folder.mkdir()
    train, test = (pd.read_csv(SAMPLE / f"{name}.csv") for name in ("train", "test"))
    train = train.drop(columns="target").assign(price=price_of(train.question_text))
    train.to_csv(folder / "train.csv", index=False)
    test.to_csv(folder / "test.csv", index=False)
    test[["qid"]][::-1].assign(price=0).to_csv(folder / "sample_submission.csv", index=False)
    return folder


def amount_settings(**overrides):
    values = {"task": "amount", "label_column": "price", "folds": 2} | overrides
    return quora_han.load_settings("han", **values)


def command(*arguments):
    return CliRunner().invoke(commands, list(map(str, arguments)), catch_exceptions=False).stdout


def test_a_toy_task_and_a_toy_learner_train_report_and_predict(contest, tmp_path):
    quora_han.train(contest, tmp_path / "run", amount_settings(model="length"))
    run = quora_han.load_run(tmp_path / "run")
    assert run.metrics["score"] == run.metrics["cross_fold_mean_error"] < 0.01
    assert "oof_correlation        1.0000" in run.summary() and "threshold" not in run.summary()

    test = pd.read_csv(contest / "test.csv")
    expected = price_of(test.question_text)
    submission = run.table("submission.csv")
    assert submission.qid.tolist() == test.qid.tolist()[::-1]
    np.testing.assert_allclose(submission.price[::-1], expected, atol=0.05)
    np.testing.assert_allclose(run.predict(test.question_text), expected, atol=0.05)
    command("predict", run.path, contest / "test.csv", "--out", tmp_path / "out.csv")
    np.testing.assert_allclose(pd.read_csv(tmp_path / "out.csv").prediction, expected, atol=0.05)

    page = quora_han.write_report(run).read_text(encoding="utf-8")
    assert f"Cross-fold mean error <strong>{run.metrics['score']:.4f}" in page
    assert "Chart: Held-out correlation" in page and page.count('class="mistake"') == 12
    assert "precision" not in page.partition("Time and settings</h2>")[0].partition("<main")[2]

    effects = {word.text: word.effect for word in quora_han.explain(run, "Why elephants").words}
    assert effects == pytest.approx({"Why": 2 / 4, "elephants": 8 / 4}, abs=0.01)


@pytest.mark.slow
def test_a_built_in_learner_learns_a_toy_task_and_runs_are_compared_by_its_metric(
    contest, tmp_path
):
    words = quora_han.train(contest, tmp_path / "words", amount_settings(model="linear"))
    length = quora_han.train(contest, tmp_path / "length", amount_settings(model="length"))
    assert words.metrics["oof_correlation"] > 0.3
    assert quora_han.compare(words, length).scores.verdict.tolist() == ["baseline", "better"]

    evaluation = json.loads(command("evaluate", words.path, contest / "train.csv", "--json"))
    assert 0 < evaluation["score"] < words.metrics["score"] and evaluation["groups"] == []
    command("blend", words.path, length.path, "--out", tmp_path / "blend")
    assert quora_han.load_run(tmp_path / "blend").metrics["score"] < words.metrics["score"] / 2


@pytest.mark.slow
def test_a_toy_learner_joins_a_blend_of_classes_in_worker_processes(tmp_path):
    members = [{"model": "length"}, {"model": "linear"}]
    settings = quora_han.load_settings("tfidf", folds=2, members=members)
    run = quora_han.train(SAMPLE, tmp_path / "run", settings, workers=2)
    assert list(run.members) == ["length", "linear"] and not run.metrics["failures"]
    texts = pd.read_csv(SAMPLE / "test.csv").question_text
    np.testing.assert_allclose(
        run.predict_proba(texts), run.table("test.csv").probability, atol=1e-5
    )


def test_a_metric_of_another_task_is_refused(tmp_path):
    settings = quora_han.load_settings("tfidf", metric="mean_error")
    with pytest.raises(quora_han.InputError, match="metric=mean_error cannot score a binary task"):
        quora_han.train(SAMPLE, tmp_path / "run", settings)
