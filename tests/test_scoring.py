import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit
from sklearn.metrics import f1_score

from quora_han.training.scoring import best_threshold, cross_fit, f1_of, fit_blend, stratified_folds

scores = st.sampled_from([0.0, 0.25, 0.5, 1.0]) | st.floats(0, 1)


@given(st.lists(st.tuples(st.integers(0, 1), scores), max_size=30), scores)
def test_threshold_search_equals_brute_force(rows, one_positive):
    labels, probabilities = map(np.array, zip((1, one_positive), *rows, strict=True))
    best = max(f1_of(labels, probabilities >= cut) for cut in probabilities)
    predicted = probabilities >= best_threshold(labels, probabilities)
    assert f1_score(labels, predicted) == pytest.approx(best, abs=1e-12)


def test_folds_are_stratified_and_follow_their_seed():
    labels = np.array([1] * 10 + [0] * 90)
    folds = stratified_folds(labels, 5, seed=0)
    assert np.bincount(folds).tolist() == [20] * 5
    assert np.bincount(folds, labels).tolist() == [2] * 5
    assert (folds == stratified_folds(labels, 5, seed=0)).all()
    assert (folds != stratified_folds(labels, 5, seed=1)).any()


@pytest.fixture
def members():
    """A useful member, one of noise, and one that is wrong."""
    random = np.random.default_rng(0)
    labels = random.integers(0, 2, 3000)
    return labels, expit(random.normal(size=(3000, 3)) + labels[:, None] * [2, 0, -1])


def test_the_blend_favours_the_useful_member_and_takes_each_row_alone(members):
    labels, probabilities = members
    blend = fit_blend(labels, probabilities)
    assert blend.weights[0] > 3 * blend.weights[1] and min(blend.weights) >= 0
    assert blend(probabilities[7:8])[0] == blend(probabilities)[7]


def test_a_folds_labels_reach_neither_its_blend_nor_its_threshold(members):
    labels, probabilities = members
    folds = np.arange(len(labels)) % 3
    before = cross_fit(labels, probabilities, folds, None)
    after = cross_fit(np.where(folds == 0, 1 - labels, labels), probabilities, folds, None)
    for old, new in zip(before, after, strict=True):
        assert (old[folds == 0] == new[folds == 0]).all()
        assert (old[folds == 1] != new[folds == 1]).any()
