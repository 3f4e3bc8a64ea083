import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, logit
from sklearn import metrics

from quora_han.core.settings import RunSettings
from quora_han.data.dataset import Questions, dataset_of, split_rows
from quora_han.data.rows import Rows
from quora_han.tasks.binary import Binary
from quora_han.tasks.blend import BlendPrior, cross_fit, fit_blend
from quora_han.tasks.metrics import Predictions, average_precision, best_threshold, smooth_threshold
from quora_han.tasks.multiclass import Multiclass
from quora_han.tasks.multilabel import Multilabel

scores = st.sampled_from([0.0, 0.25, 0.5, 1.0]) | st.floats(0, 1)
BINARY = Binary()


def score_at(cut, labels, probabilities, metric="f1"):
    answers = Predictions(np.c_[labels], np.c_[probabilities], np.c_[probabilities >= cut])
    return BINARY.score(answers, metric)


@pytest.mark.parametrize("metric", ["f1", "macro_f1", "accuracy"])
@given(st.lists(st.tuples(st.integers(0, 1), scores), max_size=30), scores)
def test_threshold_search_equals_brute_force(metric, rows, one_positive):
    labels, probabilities = map(np.array, zip((1, one_positive), (0, 0.5), *rows, strict=True))
    best = max(score_at(cut, labels, probabilities, metric) for cut in probabilities)
    found = best_threshold(labels, probabilities, metric)
    assert score_at(found, labels, probabilities, metric) == pytest.approx(best, abs=1e-12)
    assert 0 <= smooth_threshold(labels, probabilities, metric) <= 1


@pytest.mark.parametrize(("kept", "other"), [("precision", "recall"), ("recall", "precision")])
def test_a_promise_is_kept_at_the_least_cost(kept, other):
    random = np.random.default_rng(0)
    probabilities = random.random(500)
    labels = (random.random(500) < probabilities).astype(int)
    cuts = [cut for cut in probabilities if score_at(cut, labels, probabilities, kept) >= 0.9]
    found = best_threshold(labels, probabilities, f"{kept}:0.9")
    best = max(score_at(cut, labels, probabilities, other) for cut in cuts)
    assert found in cuts and score_at(found, labels, probabilities, other) == best


@pytest.mark.parametrize("kind", [Binary, Multiclass, Multilabel])
def test_every_metric_equals_scikit_learns_also_on_counted_rows(kind):
    random, task = np.random.default_rng(0), kind(("a", "b", "c")[: 2 if kind is Binary else 3])
    logits, counts = random.normal(size=(300, task.outputs)).round(1), random.integers(0, 3, 300)
    cut, chances = np.full(task.outputs, 0.5), task.probabilities(logits)
    targets = task.decide(task.probabilities(logits + random.normal(size=logits.shape)), cut)
    answers = Predictions(targets.astype(np.int8), chances, task.decide(chances, cut))
    truth, scored, said = map(task.squeeze, answers)
    pooled = metrics.average_precision_score(targets, chances, average="micro")
    assert average_precision(targets, chances) == pytest.approx(pooled)
    weighted = {"sample_weight": counts}
    losses = [
        metrics.log_loss(*pair, **weighted) for pair in zip(targets.T, chances.T, strict=True)
    ]
    expected = {
        "f1": metrics.f1_score(
            truth, said, average="binary" if kind is Binary else "micro", **weighted
        ),
        "macro_f1": metrics.f1_score(truth, said, average="macro", **weighted),
        "accuracy": metrics.accuracy_score(truth, said, **weighted),
        "auc": metrics.roc_auc_score(truth, scored, **weighted),
        "log_loss": metrics.log_loss(truth, scored, **weighted)
        if task.exclusive
        else np.mean(losses),
    }
    assert {name: task.scorer(answers, name)(counts) for name in expected} == pytest.approx(
        expected
    )


def test_groups_stay_together_and_classes_are_shared_out():
    random = np.random.default_rng(0)
    strata, groups = random.choice(3, 900, p=[0.8, 0.17, 0.03]), random.integers(200, size=900)
    folds = split_rows(strata, groups, RunSettings())
    assert all(len(set(folds[groups == group])) == 1 for group in set(groups))
    for stratum in range(3):
        assert np.ptp(np.bincount(folds[strata == stratum], minlength=5)) <= 6
    rare = split_rows(np.array([0] * 20 + [1] * 3 + [2]), None, RunSettings())
    assert len(set(rare[20:23])) == 3 and np.ptp(np.bincount(rare)) == 1


def test_log_loss_calibrates_a_lone_member_and_other_metrics_leave_it(members):
    targets, probabilities = members[0], members[1][..., :1]
    scores = []
    for task in (BINARY, Binary(metric="log_loss")):
        answers, _ = cross_fit(task, targets, probabilities, np.arange(len(targets)) % 3, [])
        scores.append(task.score(answers, "log_loss"))
    assert scores[1] < 0.8 * scores[0] and fit_blend(BINARY, targets, probabilities).bias == 0


def test_a_macro_metrics_blend_heeds_the_member_that_knows_the_rare_label():
    random = np.random.default_rng(0)
    targets = (random.random((5000, 2)) < [0.5, 0.02]).astype(np.int8)
    signal = (2 * targets - 1)[..., None] * np.eye(2) + logit([[0.5], [0.02]])
    probabilities = expit(signal + random.normal(size=signal.shape))
    micro, macro = (
        fit_blend(Multilabel(metric=metric), targets, probabilities).weights
        for metric in ("f1", "macro_f1")
    )
    assert macro[1] / macro[0] > 2 * micro[1] / micro[0]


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
        np.mean([score_at(cut, labels, unseen) for cut in cuts]) for cuts in (exact, smooth)
    )
    assert np.std(smooth) < np.std(exact) and after > before


def test_smoothing_does_not_blur_a_timid_model_that_separates_the_classes():
    labels = np.arange(100) % 10 == 0
    probabilities = 0.1 + 0.01 * labels + np.linspace(0, 0.001, 100)
    assert ((probabilities >= smooth_threshold(labels, probabilities)) == labels).all()


def test_folds_are_stratified_and_follow_their_seed():
    def folds_for(seed):
        rows = Questions([""] * 100, Rows([""] * 100), np.c_[labels])
        return dataset_of(BINARY, RunSettings(fold_seed=seed), rows, Questions([], Rows([]))).folds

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


@pytest.mark.parametrize("threshold", ["auto", "smooth", "precision:0.9", "recall:0.9"])
def test_a_folds_labels_reach_neither_its_blend_nor_its_threshold(members, threshold):
    (targets, probabilities), task = members, Binary(threshold=threshold)
    folds = np.arange(len(targets)) % 3
    before = cross_fit(task, targets, probabilities, folds, [1, 3])
    after = cross_fit(
        task, np.where(folds[:, None] == 0, 1 - targets, targets), probabilities, folds, [1, 3]
    )
    assert before[1][0] == after[1][0] and before[1][1] != after[1][1]
    for old, new in zip(before[0][1:], after[0][1:], strict=True):
        assert (old[folds == 0] == new[folds == 0]).all()
        assert (old[folds == 1] != new[folds == 1]).any()


@pytest.mark.parametrize(("rows", "leader"), [(20, 0), (3000, 1)])
def test_stated_shares_decide_with_few_rows_and_give_way_with_many(rows, leader):
    random = np.random.default_rng(0)
    targets = np.arange(rows)[:, None] % 2
    logits = (2 * targets[..., None] - 1) * [0.2, 0.6] + random.normal(size=(rows, 1, 2))
    blend = fit_blend(
        BINARY, targets, BINARY.probabilities(logits), BlendPrior(np.array([0.8, 0.2]))
    )
    assert np.argmax(blend.weights) == leader and min(blend.weights) > 0
