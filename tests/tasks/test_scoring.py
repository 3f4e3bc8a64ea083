import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit
from sklearn.metrics import f1_score

from quora_han.settings.settings import RunSettings
from quora_han.tables.dataset import Questions, dataset_of
from quora_han.tasks.binary import Binary, best_threshold, smooth_threshold
from quora_han.tasks.blend import cross_fit, fit_blend

scores = st.sampled_from([0.0, 0.25, 0.5, 1.0]) | st.floats(0, 1)
BINARY = Binary()


@given(st.lists(st.tuples(st.integers(0, 1), scores), max_size=30), scores)
def test_threshold_search_equals_brute_force(rows, one_positive):
    labels, probabilities = map(np.array, zip((1, one_positive), *rows, strict=True))
    best = max(BINARY.score(np.c_[labels], np.c_[probabilities >= cut]) for cut in probabilities)
    predicted = probabilities >= best_threshold(labels, probabilities)
    assert f1_score(labels, predicted) == pytest.approx(best, abs=1e-12)
    assert 0 <= smooth_threshold(labels, probabilities) <= 1


def test_the_smooth_threshold_is_steadier_and_scores_better_on_unseen_rows():
    def draw(rows):
        probabilities = expit(random.normal(-4, 2, rows))
        return (random.random(rows) < probabilities).astype(int), probabilities

    random = np.random.default_rng(0)
    (labels, unseen), samples = draw(200_000), [draw(3000) for _ in range(30)]
    exact, smooth = (
        [search(*part) for part in samples] for search in (best_threshold, smooth_threshold)
    )
    before, after = (
        np.mean([BINARY.score(np.c_[labels], np.c_[unseen >= cut]) for cut in cuts])
        for cuts in (exact, smooth)
    )
    assert np.std(smooth) < np.std(exact) and after > before


def test_smoothing_does_not_blur_a_timid_model_that_separates_the_classes():
    labels = np.arange(100) % 10 == 0
    probabilities = 0.1 + 0.01 * labels + np.linspace(0, 0.001, 100)
    assert ((probabilities >= smooth_threshold(labels, probabilities)) == labels).all()


def test_folds_are_stratified_and_follow_their_seed():
    def folds_for(seed):
        rows = Questions([""] * 100, [""] * 100, np.c_[labels])
        return dataset_of(BINARY, RunSettings(fold_seed=seed), rows, Questions([], [])).folds

    labels = np.array([1] * 10 + [0] * 90)
    assert np.bincount(folds_for(0)).tolist() == [20] * 5
    assert np.bincount(folds_for(0), labels).tolist() == [2] * 5
    assert (folds_for(0) == folds_for(0)).all() and (folds_for(0) != folds_for(1)).any()


@pytest.fixture
def members():
    """A useful member, one of noise, and one that is wrong."""
    random = np.random.default_rng(0)
    targets = random.integers(0, 2, (3000, 1))
    return targets, expit(random.normal(size=(3000, 3)) + targets * [2, 0, -1])[:, None]


def test_the_blend_favours_the_useful_member_and_takes_each_row_alone(members):
    targets, probabilities = members
    blend = fit_blend(BINARY, targets, probabilities)
    assert blend.weights[0] > 3 * blend.weights[1] and min(blend.weights) >= 0
    assert blend(probabilities[7:8])[0] == blend(probabilities)[7]


@pytest.mark.parametrize("threshold", ["auto", "smooth"])
def test_a_folds_labels_reach_neither_its_blend_nor_its_threshold(members, threshold):
    (targets, probabilities), task = members, Binary(threshold=threshold)
    folds = np.arange(len(targets)) % 3
    before = cross_fit(task, targets, probabilities, folds)
    after = cross_fit(
        task, np.where(folds[:, None] == 0, 1 - targets, targets), probabilities, folds
    )
    for old, new in zip(before, after, strict=True):
        assert (old[folds == 0] == new[folds == 0]).all()
        assert (old[folds == 1] != new[folds == 1]).any()
