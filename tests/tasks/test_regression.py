"""Numbers as targets: reading them, their metrics, their cut points, and soft labels."""

import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn import metrics

from quora_han import InputError, load_settings
from quora_han.data.dataset import split_rows
from quora_han.data.targets import read_targets
from quora_han.tasks.blend import BlendPrior, cross_fit
from quora_han.tasks.metrics import Predictions
from quora_han.tasks.multilabel import Multilabel
from quora_han.tasks.numbers import number_in
from quora_han.tasks.regression import Regression


def read(*columns, **settings):
    names = ["y", "z"][: len(columns)]
    return read_targets(
        list(columns), "line {}".format, load_settings(label_column=names, **settings)
    )


@pytest.mark.parametrize(
    ("cells", "numbers"),
    [
        (["1.5", "-2", "3e-1", " +4. ", ".25"], [1.5, -2, 0.3, 4, 0.25]),
        (["1", "1,5", "2", "2,5", "5"], [1, 1.5, 2, 2.5, 5]),
        (["0,53", "-1,27", "1,234", "1.000,5"], [0.53, -1.27, 1.234, 1000.5]),
        (["3,7", "4,2", "2,9", "3,3"], [3.7, 4.2, 2.9, 3.3]),
        (["1,500", "20.5", "1,234,567.25"], [1500, 20.5, 1234567.25]),
        (["−0.5", "１.５", "2"], [-0.5, 1.5, 2]),
        (["0.5", "NA", "", "1.5"], [0.5, 1.5]),
    ],
)
def test_numbers_with_fractions_are_a_regression_however_they_are_written(cells, numbers):
    task, _, values = read(cells)
    assert (task.name, task.metric, values[:, 0].tolist()) == ("regression", "rmse", numbers)


@given(st.floats(-1e12, 1e12))
def test_a_number_reads_back_exactly_with_either_mark(number):
    assert number_in(repr(number)) == number_in(repr(number).replace(".", ","), True) == number


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ([["1.5", "2", "high"]], "line 2: 'y' is 'high', not a number"),
        ([["1.5", "inf"]], "line 1: 'y' is 'inf', not a number"),
        ([["1.5", "1e999"]], "line 1: .* not a number"),
        ([["1,5", "2.5"]], "line 1: .*other rows have a decimal comma"),
        ([["7", "1,500"]], "line 1: .*thousands or a fraction"),
        ([["1", "2"], ["3", "x"]], "line 1: 'z' is 'x', not a number.*write NA"),
        ([["1", "2"], ["B1", "C2"]], "line 0: .*Write ordered labels as numbers"),
    ],
)
def test_a_doubtful_number_is_refused_with_its_line(columns, message):
    with pytest.raises(InputError, match=message):
        read(*columns, metric="rmse")


SHARES = ["0", "0.25", "0.5", "1"]


@pytest.mark.parametrize(
    ("columns", "settings", "name"),
    [
        ([list("12345")], {}, "multiclass"),
        ([list("12345")], {"metric": "qwk"}, "regression"),
        ([list("0101")], {"task": "regression"}, "regression"),
        ([["1,2", "2,3", "1", "3", "2"]], {}, "multilabel"),
        ([["1.5", "2.5", "3.5"]], {"metric": "accuracy"}, "multiclass"),
        ([SHARES], {}, "regression"),
        ([SHARES], {"task": "multiclass"}, "multiclass"),
        ([SHARES], {"metric": "auc"}, "binary"),
        ([SHARES], {"task": "binary"}, "binary"),
        ([SHARES, list("0110")], {}, "regression"),
        ([SHARES, list("0110")], {"metric": "f1"}, "multilabel"),
    ],
)
def test_the_numbers_and_the_metric_choose_the_task(columns, settings, name):
    assert read(*columns, **settings).task.name == name


def test_soft_labels_train_as_they_are_and_are_cut_to_be_scored():
    task, _, values = read(SHARES, metric="auc")
    assert values[:, 0].tolist() == [0, 0.25, 0.5, 1]
    assert task.scored_targets(values)[:, 0].tolist() == [0, 0, 1, 1]


@pytest.mark.parametrize("columns", [1, 2])
def test_a_lone_fraction_among_zeros_and_ones_is_a_slip(columns):
    with pytest.raises(InputError, match=r"line 40: .*'0\.5'"):
        read(*[["0", "1"] * 20 + ["0.5"]] * columns)


@pytest.mark.parametrize(
    ("columns", "advice"),
    [
        ([list("12345") * 5], "--metric qwk"),
        ([[str(3 * age) for age in range(30)] * 5], "warning: .*--metric rmse"),
        ([list("01") * 5, list("10") * 5], "--set task=multiclass"),
    ],
)
def test_the_log_names_the_other_reading_of_whole_numbers(columns, advice, capsys):
    task, _, values = read(*columns)
    task.check(values, 2, "train.csv")
    assert re.search(advice, capsys.readouterr().err)


PEERS = {
    "rmse": metrics.root_mean_squared_error,
    "mae": metrics.mean_absolute_error,
    "pearson": lambda one, other: stats.pearsonr(one, other).statistic,
    "spearman": lambda one, other: stats.spearmanr(one, other).statistic,
    "qwk": lambda one, other: metrics.cohen_kappa_score(one, other, weights="quadratic"),
}


@pytest.mark.parametrize("metric", PEERS)
def test_each_metric_is_the_mean_of_its_peers_over_the_targets_and_counts_rows(metric):
    random = np.random.default_rng(0)
    targets = random.integers(1, 6, (200, 2)).astype(float)
    answers = (targets + random.integers(-2, 3, (200, 2))).clip(1, 5)
    counts = random.integers(0, 3, 200)
    score = Regression(("a", "b"), metric).scorer(Predictions(targets, answers, answers), metric)
    repeated = (np.repeat(values, counts, axis=0).T for values in (targets, answers))
    assert score(counts.astype(float)) == pytest.approx(
        np.mean(list(map(PEERS[metric], *repeated)))
    )


def test_a_correlation_with_a_constant_is_undefined():
    targets, constant = np.arange(7.0)[:, None], np.full((7, 1), 0.1)
    task = Regression(("y",), "pearson")
    assert np.isnan(task.score(Predictions(targets, constant, constant)))


def rated(rows, signal, seed=0):
    """Lopsided ratings, and estimates that keep close to their mean."""
    random = np.random.default_rng(seed)
    quality = random.normal(size=(rows, 1))
    targets = (3.8 + signal * quality + random.normal(size=(rows, 1))).round().clip(1, 5)
    return targets, 3.6 + 0.5 * quality


def test_cut_points_beat_rounding_and_come_close_to_the_best_of_a_search():
    targets, estimates = rated(5000, signal=1)
    task = Regression(("y",), "qwk").fitted_to(targets)
    cuts = task.fit_thresholds(targets, estimates)

    def kappa(cuts):
        return task.score(task.apply(targets, estimates, np.sort(cuts)))

    nearby = cuts + np.random.default_rng(0).normal(0, 0.1, (300, 4))
    assert kappa(cuts) > kappa(np.arange(1.5, 5)) + 0.05
    assert kappa(cuts) > max(map(kappa, nearby)) - 0.005


@pytest.mark.parametrize("metric", ["qwk", "pearson", "rmse"])
def test_with_random_targets_no_cut_point_or_blend_scores_above_chance(metric):
    scores = []
    for seed in range(30):
        targets, estimates = rated(100, signal=0, seed=seed)
        members = estimates[..., None] + np.random.default_rng(seed).normal(size=(100, 1, 6))
        task = Regression(("y",), metric).fitted_to(targets)
        honest, _ = cross_fit(
            task, targets, members, np.arange(100) % 5, [], BlendPrior(None, (5,))
        )
        scores.append(
            targets.std() - task.score(honest) if metric == "rmse" else task.score(honest)
        )
    assert np.mean(scores) < 0.02


def test_a_side_member_does_not_count_the_base_rates_twice():
    random = np.random.default_rng(0)
    of_text, of_side = random.normal(size=(2, 4000, 2))
    base_rates = np.array([-3, 1])
    task = Multilabel(("rare", "common"), "log_loss")
    truth = task.probabilities(base_rates + of_text + of_side)
    targets = (random.random(truth.shape) < truth).astype(int)
    members = task.probabilities(np.stack([base_rates + of_text, base_rates + of_side], axis=-1))

    def distance_from_truth(prior):
        honest, _ = cross_fit(task, targets, members, np.arange(4000) % 2, [], prior)
        return np.abs(honest.probabilities - truth).mean()

    assert distance_from_truth(BlendPrior(None, (1,))) < distance_from_truth(BlendPrior()) / 2


@pytest.mark.parametrize("zeros", [0, 0.9])
def test_folds_are_balanced_on_the_target(zeros):
    random = np.random.default_rng(0)
    targets = random.normal(size=(1000, 1)) * (random.random((1000, 1)) >= zeros)
    folds = split_rows(Regression(("y",), "rmse").strata(targets), None, load_settings())
    assert np.ptp([targets[folds == fold].mean() for fold in range(5)]) < 0.05


def test_estimates_of_shares_stay_between_0_and_1_and_others_are_free():
    def limits(*targets):
        task = Regression(("y",), "rmse").fitted_to(np.array(targets)[:, None])
        return task.probabilities(np.array([[-50.0], [50.0]]))[:, 0].tolist()

    assert limits(0.2, 0.8) == [0, 1]
    assert limits(1, 3) == [0, 52]
    assert limits(-1, 1) == [-50, 50]
