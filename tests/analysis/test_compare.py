import numpy as np
import pytest
from click.testing import CliRunner
from conftest import tiny_settings

import quora_han
from quora_han.analysis.evaluation import score_interval
from quora_han.cli.runs import compare
from quora_han.core.sample import SAMPLE
from quora_han.tasks.binary import Binary
from quora_han.tasks.metrics import Predictions
from quora_han.training.blending import blend_runs


def answers_of(labels, decided):
    return Predictions(np.c_[labels], np.c_[decided] * 1.0, np.c_[decided])


def f1_of(labels, decided):
    return Binary().score(answers_of(labels, decided))


def linear_run(out, **overrides):
    return quora_han.train(SAMPLE, out, tiny_settings(model="linear", **overrides))


@pytest.fixture(scope="module")
def baseline(tmp_path_factory):
    return linear_run(tmp_path_factory.mktemp("compare") / "baseline")


def test_the_interval_matches_resampling_the_rows():
    random = np.random.default_rng(1)
    labels = (random.random(2000) < 0.2).astype(int)
    first = (labels == 1) ^ (random.random(2000) < 0.15)
    second = np.where(random.random(2000) < 0.1, labels == 1, first)
    differences = [
        f1_of(labels[rows], second[rows]) - f1_of(labels[rows], first[rows])
        for rows in random.integers(2000, size=(3000, 2000))
    ]
    expected = np.quantile(differences, [0.025, 0.975])
    found = score_interval(Binary(), answers_of(labels, second), answers_of(labels, first))
    assert found == pytest.approx(expected, abs=0.002)


def test_the_paired_decisions_are_those_of_cross_fold_f1(tiny_run):
    assert Binary().score(tiny_run.answers()) == tiny_run.metrics["cross_fold_f1"]


@pytest.mark.slow
def test_it_shows_only_the_settings_that_differ_and_a_verdict(baseline, tmp_path):
    worse = linear_run(tmp_path / "worse", threshold=0.0)
    comparison = quora_han.compare(baseline, worse, baseline)
    assert comparison.settings.to_numpy().tolist() == [["auto", "0.0", "auto"]]
    assert comparison.scores["verdict"].tolist() == ["baseline", "worse", "within noise"]
    row = comparison.scores.iloc[1]
    assert row["low"] < row["difference"] < row["high"] < 0
    output = CliRunner().invoke(compare, [str(worse.path), str(baseline.path)]).stdout
    assert "better" in output and "95% interval" in output and "units" not in output


def test_a_blend_lists_its_members(baseline, tiny_run, tmp_path):
    blend = blend_runs([tiny_run, baseline], tmp_path / "<b>")
    comparison = quora_han.compare(tiny_run, blend)
    assert comparison.settings.loc["members"].tolist() == ["-", "han,linear"]
    assert "&lt;b&gt;" in comparison._repr_html_()


def test_other_folds_are_paired_with_a_note(baseline, tmp_path):
    other = linear_run(tmp_path / "run", fold_seed=1)
    assert "different folds" in quora_han.compare(baseline, other).notes[-1]


def test_other_rows_and_a_lone_run_are_refused(baseline, tmp_path):
    with pytest.raises(quora_han.InputError, match="different rows"):
        quora_han.compare(baseline, linear_run(tmp_path / "run", train_rows=300))
    with pytest.raises(quora_han.InputError, match="two or more"):
        quora_han.compare(baseline)
