"""Every task, through everything that follows training."""

import json
import re
import shutil

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from conftest import tiny_settings, write_task
from sklearn.metrics import accuracy_score, f1_score, log_loss

import quora_han
from quora_han.cli.main import quora_han as command
from quora_han.core.sample import SAMPLE
from quora_han.tasks.metrics import Predictions
from quora_han.training.blending import blend_runs
from quora_han.training.tuning import tune_settings

CLASSES = {
    "binary": ["fine", "rude"],
    "multiclass": ["How", "What", "Why", "other"],
    "multilabel": ["rude", "why", "how"],
}


def linear(source, out, **overrides):
    return quora_han.train(source, out, tiny_settings(model="linear", **overrides))


def output_of(*arguments):
    return CliRunner().invoke(command, list(map(str, arguments)), catch_exceptions=False).stdout


@pytest.fixture(scope="module", params=CLASSES)
def run(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    return linear(write_task(folder / "input", request.param), folder / "run")


@pytest.fixture
def source(run):
    return run.path.parent / "input"


def test_the_run_states_its_task_and_a_cross_fitted_score(run):
    table, metrics = run.oof(), run.metrics
    assert metrics["classes"] == run.classes == CLASSES[metrics["task"]]
    targets, chances = (table.filter(like=stem).to_numpy() for stem in ("target", "probability"))
    if metrics["task"] == "multiclass":
        expected = "accuracy", accuracy_score(targets.argmax(axis=1), chances.argmax(axis=1))
    else:
        cuts = np.array([np.ravel(fold["threshold"]) for fold in metrics["folds"]])[table.fold]
        each = f1_score(targets.squeeze(), (chances >= cuts).squeeze(), average=None)
        expected = ("f1", each[1]) if metrics["task"] == "binary" else ("macro_f1", each.mean())
    assert (metrics["metric"], pytest.approx(metrics["score"])) == expected


def test_predict_agrees_with_the_submission_and_needs_no_ids(run, source, tmp_path):
    pd.read_csv(source / "test.csv")[["body"]].to_csv(tmp_path / "new.csv", index=False)
    output_of("predict", run.path, tmp_path / "new.csv", "--out", tmp_path / "out.csv")
    found = pd.read_csv(tmp_path / "out.csv", na_filter=False)
    assert list(found) == [*run.table("test.csv"), "prediction"]
    sent = pd.read_csv(run.path / "submission.csv")
    assert list(sent) == list(pd.read_csv(source / "sample_submission.csv"))
    expected = {
        "binary": lambda: (sent.verdict == "rude").astype(int),
        "multiclass": lambda: sent.opening,
        "multilabel": lambda: sent[run.classes].apply(lambda r: "|".join(r.index[r == 1]), axis=1),
    }[run.task.name]()
    assert found.prediction.tolist() == expected.tolist() and expected.nunique() > 1


def test_evaluate_scores_a_labelled_file_with_an_interval(run, source, tmp_path):
    table = pd.read_csv(source / "train.csv")[:200]
    labels = table.columns[3:]
    table.loc[:49, labels] = table.loc[150:, labels].to_numpy()  # So that the score is not 1.
    table.to_csv(tmp_path / "labelled.csv")
    result = json.loads(output_of("evaluate", run.path, tmp_path / "labelled.csv", "--json"))
    said = run.predict(table.body)
    expected = {
        "binary": lambda: f1_score(table.verdict == "rude", said),
        "multiclass": lambda: accuracy_score(table.opening, said),
        "multilabel": lambda: np.mean([f1_score(table[n], [n in s for s in said]) for n in labels]),
    }[run.task.name]()
    assert (result["metric"], result["rows"]) == (run.task.metric, 200)
    assert result["interval"][0] < result["score"] < result["interval"][1] < 1
    assert result["score"] == pytest.approx(expected)
    assert "95% interval" in output_of("evaluate", run.path, tmp_path / "labelled.csv")


def test_explain_follows_the_predicted_class_or_a_named_one(run):
    text = "Why is the sky blue?"
    usual, named = (
        quora_han.explain(run, text),
        quora_han.explain(run, text, run.classes[0].upper()),
    )
    chances = run.task.by_class(run.probabilities([text]))[0]
    assert (named.class_name, named.probability) == (run.classes[0], pytest.approx(chances[0]))
    assert usual.prediction == run.predict([text])[0]
    if run.task.outputs > 1:
        assert usual.class_name.lower() == usual.strongest(1)[0].text.lower() == "why"
    assert f"probability of {run.classes[0]}" in output_of(
        "explain", run.path, text, "--class", run.classes[0]
    )
    with pytest.raises(quora_han.InputError, match="no class 'nope'"):
        quora_han.explain(run, text, "nope")


def test_the_report_lists_each_class(run, tmp_path):
    page = quora_han.write_report(run, tmp_path / "page.html").read_text()
    assert f"{run.metrics['score']:.4f}" in page
    assert all(f"<td>{name}</td>" in page for name in run.classes)
    assert ('id="classes"' in page) == (run.task.outputs > 1)


@pytest.mark.slow
def test_a_blend_keeps_the_submissions_form(run, source, tmp_path):
    other = linear(source, tmp_path / "other", linear_c=0.5)
    blend = blend_runs([run, other], tmp_path / "blend")
    ours, theirs = (pd.read_csv(each.path / "submission.csv") for each in (blend, run))
    assert (ours == theirs).to_numpy().mean() > 0.9 and blend.task == run.task


@pytest.mark.slow
def test_a_run_resumes_and_repeats_from_its_config(run, source, tmp_path):
    out = shutil.copytree(run.path, tmp_path / "run")
    for name in ("metrics.json", "models/linear/seed0-fold1.npz"):
        (out / name).unlink()
    resumed = quora_han.train(source, out, tiny_settings(model="linear"), resume=True)
    settings = quora_han.load_settings(config=out / "config.toml")
    for again in (resumed, quora_han.train(source, tmp_path / "again", settings)):
        assert again.files["submission.csv"] == run.files["submission.csv"]


@pytest.mark.slow
def test_with_log_loss_lower_wins_in_compare_and_tune(source, tmp_path):
    weak, strong = (
        linear(source, tmp_path / f"{c}", metric="log_loss", linear_c=c) for c in (1e-4, 30)
    )
    scores = quora_han.compare(weak, strong).scores.iloc[1]
    assert scores.verdict == "better" and scores.low < scores.difference < scores.high < 0
    if strong.task.exclusive:
        targets, chances, _ = map(strong.task.squeeze, strong.answers())
        assert strong.metrics["score"] == pytest.approx(log_loss(targets, chances), abs=1e-4)
    summary = tune_settings(source, tmp_path / "study", weak.settings, 3)
    trials = pd.read_csv(tmp_path / "study/trials.csv").cross_fold_log_loss
    assert f"best cross_fold_log_loss {trials.min():.4f}" in summary and trials.nunique() == 3


@pytest.mark.parametrize("kept", ["precision", "recall"])
def test_a_promised_threshold_is_reported_cross_fitted(tmp_path, kept):
    run = linear(write_task(tmp_path / "in", "binary"), tmp_path / "run", threshold=f"{kept}:0.95")
    assert run.metrics[f"oof_{kept}"] >= 0.95 and f"cross_fold_{kept}" in run.summary()
    assert run.metrics[f"cross_fold_{kept}"] != run.metrics[f"oof_{kept}"]


@pytest.mark.slow
def test_an_auc_on_one_class_is_undefined(tmp_path, command):
    folder = write_task(tmp_path / "input", "binary")
    table = pd.read_csv(folder / "train.csv")
    # One group holds every positive row, so the other fold has none.
    table.assign(g=table.verdict).to_csv(tmp_path / "grouped.csv", index=False)
    table[table.verdict == "fine"].to_csv(tmp_path / "fine.csv", index=False)
    settings = quora_han.load_settings("tfidf", folds=2, metric="auc")
    run = quora_han.train(folder, tmp_path / "run", settings)
    evaluate = f"evaluate {run.path} {tmp_path / 'fine.csv'}"
    assert command(evaluate).out.split()[:2] == ["auc", "undefined"]
    assert json.loads(command(f"{evaluate} --json").out)["score"] is None

    settings = quora_han.load_settings("tfidf", folds=2, metric="auc", group_column="g")
    run = quora_han.train(tmp_path / "grouped.csv", tmp_path / "grouped", settings)
    assert [fold["auc"] for fold in run.metrics["folds"]] == [None, None]
    assert "undefined" in quora_han.write_report(run).read_text()


def test_a_very_rare_label_leans_on_the_others_and_is_not_given_to_every_row(tmp_path):
    table = pd.read_csv(SAMPLE / "train.csv")
    opening = table.question_text.str.split().str[0]
    table = table.assign(
        why=opening == "Why", grief=table.index % 100 == 7, luck=table.index % 24 == 5
    )
    labels = ("target", "why", "grief", "luck")
    settings = quora_han.load_settings("tfidf", folds=2, label_column=labels)
    run = quora_han.train(table, tmp_path / "run", settings)
    assert re.search(r"leans on the rest .*: 'grief' \(6\)\. Add rows", run.summary())

    targets, _, decided = run.tuned_answers()
    assert decided[:, 2].sum() <= targets[:, 2].sum()
    # Nothing in a text tells `luck`, though it has rows enough.
    assert decided[:, 3].sum() <= 5 * targets[:, 3].sum()
    noise = Predictions(*(values[:, 2:] for values in run.tuned_answers()))
    assert not run.task.likely_label_errors(noise).any()
    assert "grief" not in run.predict(["Happy birthday!"])[0]
