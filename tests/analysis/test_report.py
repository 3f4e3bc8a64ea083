import json
import re
import shutil
import time
from dataclasses import replace
from html import unescape

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from conftest import TINY_ARGUMENTS, tiny_settings, write_task
from sklearn.metrics import confusion_matrix

import quora_han
from quora_han.analysis import report as page
from quora_han.analysis.charts import CURVE_POINTS, Curve
from quora_han.analysis.classes import commonest_mix_ups
from quora_han.analysis.report import calibration_caption, score_by_size
from quora_han.cli import training
from quora_han.cli.training import report_if_possible
from quora_han.core.sample import SAMPLE
from quora_han.tasks.binary import Binary
from quora_han.tasks.metrics import Predictions
from quora_han.tasks.multilabel import Multilabel
from quora_han.training.blending import blend_runs

WEIGHT = 'title="sentence attention"'
LINEAR_ARGUMENTS = ["--sample", *TINY_ARGUMENTS, "--set=model=linear", "--workers=1"]


def report_of(run, tmp_path, **options):
    path = quora_han.write_report(run, tmp_path / "page.html", **options)
    return path.read_text(encoding="utf-8")


def test_the_page_holds_the_runs_figures(tiny_run, tmp_path):
    html, table = report_of(tiny_run, tmp_path), tiny_run.oof()
    matrix = confusion_matrix(table["target"], table["probability"] >= tiny_run.threshold)
    assert re.findall(r'class="(?:right|wrong)">(\d+)', html) == list(map(str, matrix.ravel()))
    assert f"{tiny_run.metrics['cross_fold_f1']:.4f}" in html
    assert html.count('src="data:image/svg+xml') == 6
    assert html.count('class="mistake"') == len(tiny_run.read("analysis.json")["mistakes"])
    assert WEIGHT in html


def test_missing_vectors_cost_only_the_heat_maps(tiny_run, tmp_path, monkeypatch, no_charts):
    copy = shutil.copytree(tiny_run.path, tmp_path / "run")
    record = json.loads((copy / "run.json").read_text())
    for vectors in record["vectors"].values():
        vectors["path"] = vectors["made_from"]["path"] = str(tmp_path / "gone.zip")
    (copy / "run.json").write_text(json.dumps(record))
    monkeypatch.setenv("QUORA_HAN_CACHE", str(tmp_path))
    html = report_of(copy, tmp_path)
    assert "--vectors STORE" in html and 'class="mistake"' in html and WEIGHT not in html


def test_a_near_deadline_costs_only_the_heat_maps(tiny_run, tmp_path, no_charts):
    html = report_of(tiny_run, tmp_path, deadline=time.monotonic())
    assert "quora-han report" in html and 'class="mistake"' in html and WEIGHT not in html


def test_a_spent_budget_skips_the_report(tiny_run, tmp_path):
    run = quora_han.load_run(shutil.copytree(tiny_run.path, tmp_path / "run"))
    run.settings = replace(run.settings, time_budget=60)
    assert report_if_possible(run, started=time.monotonic() - 60) is None
    assert not (run.path / "report.html").exists()


def test_a_blend_shows_its_members_and_whose_attention_it_draws(tiny_run, tmp_path, no_charts):
    linear = quora_han.train(SAMPLE, tmp_path / "linear", tiny_settings(model="linear"))
    html = report_of(blend_runs([linear, tiny_run], tmp_path / "blend"), tmp_path)
    assert "Blend weight" in html and "rest of the blend: linear" in html and WEIGHT in html


def test_long_documents_without_a_test_file(tmp_path, no_charts):
    texts = [f"It is {('good', 'bad')[row % 2]}. " * (30 + row) for row in range(20)]
    texts[0] = "It is bad. " * 2000
    rows = {"qid": range(20), "question_text": texts, "target": [0, 1] * 10}
    pd.DataFrame(rows).to_csv(tmp_path / "train.csv", index=False)
    settings = tiny_settings(model="linear", max_sentences=100)
    html = report_of(quora_han.train(tmp_path, tmp_path / "run", settings), tmp_path)
    for phrase in ("no test file", "no word vectors", "no attention", "first 5,000 characters"):
        assert phrase in html


@pytest.mark.parametrize("wanted", [True, False])
def test_train_writes_the_report_unless_told_not_to(tmp_path, wanted, no_charts):
    arguments = [*LINEAR_ARGUMENTS, f"--out={tmp_path}", *([] if wanted else ["--no-report"])]
    result = CliRunner().invoke(training.train, arguments, catch_exceptions=False)
    assert (tmp_path / "report.html").exists() == wanted == ("report.html" in result.stdout)


def test_a_failed_report_does_not_fail_training(tmp_path, monkeypatch):
    monkeypatch.setattr(page, "score_charts", lambda *_: 1 / 0)
    result = CliRunner().invoke(training.train, [*LINEAR_ARGUMENTS, f"--out={tmp_path}"])
    assert result.exit_code == 0 and (tmp_path / "submission.csv").exists()
    assert "no report" in result.stderr and "ZeroDivisionError" in result.stderr


def test_a_curve_stays_small_and_marks_the_exact_threshold():
    random = np.random.default_rng(0)
    probabilities = random.random(100_000) ** 4
    labels = random.random(100_000) < probabilities
    curve, predicted = Curve(labels, probabilities, 0.3), probabilities >= 0.3
    assert len(curve.thresholds) <= 2 * CURVE_POINTS + 2
    assert curve.chosen == pytest.approx((labels[predicted].mean(), predicted[labels].mean()))
    assert Curve(labels, probabilities, 1.0).chosen == (0, 0)


def test_bands_hold_every_row_once():
    sizes, labels = np.array([1] * 90 + [2] * 8 + [30, 70]), np.arange(100) % 2
    said = np.c_[(labels == 1) & (sizes == 1)]
    bands = score_by_size(Binary(), sizes, Predictions(np.c_[labels], said, said))
    assert [(band.name, band.rows, band.score) for band in bands] == [
        ("1", 90, 1),
        ("2", 8, 0),
        ("3–30", 1, 0),
        ("31–70", 1, 0),
    ]


def test_the_page_names_the_positive_class_and_the_sample(tiny_run, tmp_path, no_charts):
    html = report_of(tiny_run, tmp_path)
    assert "positive class is “insincere”" in html and "packaged sample" in html
    folder = write_task(tmp_path / "input", "binary")
    html = report_of(
        quora_han.train(folder, tmp_path / "run", tiny_settings(model="linear")), tmp_path
    )
    assert "positive class is “rude”" in html and "packaged sample" not in html


@pytest.mark.parametrize(
    ("shift", "verdicts"), [(0, ["about right"]), (0.1, ["run low"]), (-0.1, ["run high"])]
)
def test_the_calibration_caption_follows_the_data(shift, verdicts):
    chances, draws = np.random.default_rng(0).random((2, 20_000))
    caption = calibration_caption(draws < chances + shift, chances)
    assert re.findall("about right|run low|run high", caption) == verdicts


def test_one_bad_point_is_not_hidden_by_the_many_good_ones():
    said = np.repeat([0.001, 0.35, 0.95], [50_000, 100, 4])
    came_true = np.r_[np.arange(50_000) < 50, np.arange(100) < 58, [1, 1, 1, 0]]
    caption = calibration_caption(came_true, said)
    assert caption.endswith("run low: where the model said 35%, 58% of 100 cases came true.")
    assert "may be chance" in calibration_caption(came_true[-4:], said[-4:])


def test_a_small_band_scores_as_a_large_one_of_the_same_quality():
    task = Multilabel(tuple("abcdefghij"), "macro_f1")
    targets = np.eye(10)[[*range(10)] * 10 + [0]]
    sizes = np.r_[np.ones(100, int), 9]
    bands = score_by_size(task, sizes, Predictions(targets, targets, targets))
    assert [(band.rows, band.score) for band in bands] == [(100, 1), (1, 1)]


def test_labels_are_set_against_labels_and_not_sets_against_sets():
    task = Multilabel(("a", "b", "c", "d"), "macro_f1")
    targets = np.array([[1, 0, 0, 0], [1, 0, 1, 0], [1, 0, 0, 1], [0, 0, 1, 0]])
    decided = np.array([[0, 1, 0, 0], [0, 1, 1, 0], [0, 1, 0, 1], [0, 0, 0, 0]])
    probabilities = decided * np.c_[[0.6, 0.9, 0.7, 0]]
    mix_ups = commonest_mix_ups(task, Predictions(targets, probabilities, decided))
    assert mix_ups == [("a", "b", 3, [1, 2, 0])]


def test_many_classes_get_advice_examples_and_each_groups_error_rate(tmp_path, no_charts):
    random = np.random.default_rng(0)
    team = np.repeat(["cards", "loans", "travel", "<b>rare"], [150, 150, 150, 6])
    said = np.where(team == "<b>rare", "loans", team)
    region = random.choice(["north", "south", "east"], len(team), p=[0.45, 0.45, 0.1])
    said[region == "east"] = "something"
    said[0] = "travel"
    numbers = random.permutation(len(team))
    texts = [f"about {word} <i>number {number}" for number, word in zip(numbers, said, strict=True)]
    table = pd.DataFrame({"text": texts, "label": team, "region": region})
    run = quora_han.train(table, tmp_path / "my run", quora_han.load_settings("tfidf", folds=3))
    html = report_of(run, tmp_path, by="region")
    assert "<b>" not in html and "<i>" not in html

    advice = unescape(html.partition('id="advice"')[2].partition("</ul>")[0])
    assert "beats a trivial guess" in advice and f"against {150 / 456:.3f}" in advice
    assert "More rows would help most for “<b>rare”" in advice
    assert f"quora-han mistakes '{run.path}'" in advice and "--preset quick" in advice

    pairs = html.partition('id="mix-ups"')[2].partition("</table>")[0]
    assert pairs.count("<details>") == pairs.count("<tr>") - 1 > 1
    assert f"about travel &lt;i&gt;number {numbers[0]}<" in pairs

    wrong = (run.tuned_answers().decided != run.tuned_answers().targets).any(axis=1)
    assert f"The error rate is {wrong[region == 'east'].mean():.1%} for “east”" in html
    assert "False pos." not in html


@pytest.mark.parametrize(
    ("text_column", "title"), [("question_text", "insincere"), ("text", "target = 1")]
)
def test_the_advice_calls_a_weak_class_by_its_title(tmp_path, no_charts, text_column, title):
    texts = pd.read_csv(SAMPLE / "train.csv").question_text
    table = pd.DataFrame({text_column: texts, "target": (texts.index % 10 == 0).astype(int)})
    run = quora_han.train(table, tmp_path / "run", quora_han.load_settings("tfidf", folds=2))
    assert f"More rows would help most for “{title}”" in report_of(run, tmp_path)


@pytest.mark.parametrize(
    "labels", [["no", "no", "yes"], ["a", "b", "c"], ["a|b", "b", "c"], [0.5, 1.25, 7]]
)
def test_a_model_that_learned_nothing_is_told_so(tmp_path, no_charts, labels):
    texts = pd.read_csv(SAMPLE / "train.csv").question_text
    table = pd.DataFrame(
        {"text": texts, "label": np.random.default_rng(0).choice(labels, len(texts))}
    )
    run = quora_han.train(table, tmp_path / "run", quora_han.load_settings("tfidf"))
    assert "not clearly better than a trivial guess" in report_of(run, tmp_path)
