import pickle
import tempfile

import numpy as np
import pandas as pd
import pytest
from conftest import TINY
from sklearn.base import clone
from sklearn.ensemble import StackingClassifier, VotingClassifier
from sklearn.exceptions import NotFittedError
from sklearn.metrics import f1_score
from sklearn.model_selection import cross_val_predict, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils import estimator_checks

from quora_han import HANClassifier, InputError
from quora_han.core.sample import SAMPLE

ROWS = pd.read_csv(SAMPLE / "train.csv", na_filter=False)
TEXTS, LABELS = ROWS["question_text"], ROWS["target"]


def linear(**parameters):
    return HANClassifier("han", folds=2, settings={"model": "linear"}, **parameters)


def test_it_is_the_model_that_train_makes_and_leaves_nothing(tiny_run, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    fitted = HANClassifier("han", vectors=SAMPLE / "embeddings.zip", settings=TINY)
    fitted = pickle.loads(pickle.dumps(fitted.fit(TEXTS, LABELS)))
    monkeypatch.setattr(tempfile, "mkdtemp", None)  # Predicting needs no folder.
    texts = TEXTS[:50]
    assert fitted.threshold_ == pytest.approx(tiny_run.threshold, abs=1e-5)
    expected = tiny_run.predict_proba(texts)
    assert fitted.predict_proba(texts) == pytest.approx(np.c_[1 - expected, expected], abs=1e-5)
    assert fitted.predict(texts).tolist() == tiny_run.predict(texts).tolist()
    assert list(tmp_path.iterdir()) == []


def test_any_two_labels_and_either_as_the_positive():
    names = np.where(LABELS, "insincere", "sincere")
    fitted, numbered = linear(pos_label="insincere").fit(TEXTS, names), linear().fit(TEXTS, LABELS)
    assert fitted.classes_.tolist() == ["insincere", "sincere"]
    assert fitted.predict_proba(TEXTS) == pytest.approx(numbered.predict_proba(TEXTS)[:, ::-1])
    assert f1_score(names, fitted.predict(TEXTS), pos_label="insincere") > 0.7
    assert fitted.predict_proba([]).shape == (0, 2)
    assert fitted.predict(ROWS[["question_text"]]).tolist() == fitted.predict(TEXTS).tolist()


def test_it_works_in_a_pipeline_under_cross_validation(capsys):
    pipeline = make_pipeline(FunctionTransformer(lambda texts: texts.str.strip()), linear())
    pipeline = clone(pipeline.set_params(hanclassifier__positive_weight=3))
    assert pipeline[-1].positive_weight == 3
    assert cross_val_score(pipeline, TEXTS, LABELS, cv=2, scoring="roc_auc").min() > 0.7
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("parameters", "texts", "labels", "message"),
    [
        ({}, ["a", "b", "c"], [0.5, 1.5, 2.5], "continuous"),
        ({}, ["a", "b"], [0, np.nan], "NaN"),
        ({}, ["a", "b"], [0, 1, 1], "one for each"),
        ({}, ["a", None], [0, 1], "not a string"),
        ({}, ["a", "b"], [0, 1], "than folds"),
        ({"pos_label": "yes"}, ["a", "b"], [0, 1], "not in y"),
        ({"cell": "rnn"}, ["a", "b"], [0, 1], "gru, lstm"),
    ],
)
def test_bad_input_is_refused(parameters, texts, labels, message):
    with pytest.raises(InputError, match=message):
        linear(**parameters).fit(texts, labels)


class OverNumbers(HANClassifier):
    """scikit-learn's checks feed rows of numbers, which this spells out as words."""

    def fit(self, X, y, sample_weight=None):
        return super().fit(spelled(X), y, sample_weight)

    def _probabilities(self, X):
        return super()._probabilities(spelled(X))


def spelled(X):
    rows = np.asarray(X, float)
    return [
        " ".join(f"c{at}v{2 * value:.0f}".replace("-", "m") for at, value in enumerate(row))
        for row in rows
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        *("estimator_cloneable", "estimator_repr", "no_attributes_set_in_init", "valid_tag_types"),
        *("parameters_default_constructible", "get_params_invariance", "set_params", "mixin_order"),
        *("do_not_raise_errors_in_init_or_set_params", "estimators_fit_returns_self"),
        *("estimators_overwrite_params", "dont_overwrite_parameters", "dict_unchanged"),
        *("estimators_unfitted", "estimators_pickle", "fit_idempotent", "fit_check_is_fitted"),
        *("fit_score_takes_y", "pipeline_consistency", "requires_y_none", "supervised_y_2d"),
        *("supervised_y_no_nan", "classifiers_classes", "classifiers_one_label"),
        *("classifiers_regression_target", "classifier_data_not_an_array"),
        *("methods_sample_order_invariance", "methods_subset_invariance"),
        *("sample_weights_list", "sample_weights_not_an_array", "sample_weights_pandas_series"),
        *("sample_weights_shape", "sample_weights_not_overwritten"),
        "classifiers_multilabel_representation_invariance",
        "classifiers_multilabel_output_format_predict",
        "classifiers_multilabel_output_format_predict_proba",
    ],
)
def test_scikit_learns_checks_hold(name):
    """All but those of a numeric X: its width, dtype, sparseness and NaN."""
    getattr(estimator_checks, f"check_{name}")("HANClassifier", OverNumbers("tfidf", folds=2))


def test_the_order_of_the_texts_does_not_change_their_probabilities():
    fitted = linear().fit(TEXTS, LABELS)
    order = np.random.default_rng(0).permutation(len(TEXTS))
    shuffled = fitted.predict_proba(TEXTS.iloc[order])
    assert shuffled == pytest.approx(fitted.predict_proba(TEXTS)[order], abs=1e-12)


def test_many_classes_keep_their_own_values():
    classes = TEXTS.str.split().str[0].map({"Why": 10, "How": 2}).fillna(-1).astype(int)
    fitted = linear().fit(TEXTS, classes)
    assert fitted.classes_.tolist() == [-1, 2, 10] and fitted.score(TEXTS, classes) > 0.95
    assert fitted.predict_proba(TEXTS).sum(axis=1) == pytest.approx(1)


def test_it_must_be_fitted_first():
    with pytest.raises(NotFittedError):
        HANClassifier().predict(["Why?"])


@pytest.mark.slow
@pytest.mark.parametrize(
    "scores_of",
    [
        lambda own, y: cross_val_predict(own, TEXTS, y, cv=2, method="predict_proba"),
        lambda own, y: (
            VotingClassifier([("a", own)], voting="soft").fit(TEXTS, y).predict_proba(TEXTS)
        ),
        lambda own, y: StackingClassifier([("a", own)], cv=2).fit(TEXTS, y).predict_proba(TEXTS),
    ],
    ids=["cross_val_predict", "voting", "stacking"],
)
def test_the_positive_class_is_chosen_by_its_place_where_labels_are_renumbered(scores_of):
    names = np.where(LABELS, "insincere", "sincere")
    with pytest.raises(InputError, match=r"re-encode the labels.*pos_index=0"):
        scores_of(linear(pos_label="insincere"), names)
    expected = scores_of(linear(), LABELS)[:, ::-1]
    assert scores_of(linear(pos_index=0), names) == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("choice", [{"pos_index": 2}, {"pos_index": 1, "pos_label": 1}], ids=str)
def test_an_unclear_choice_of_the_positive_class_is_refused(choice):
    with pytest.raises(InputError, match="pos_index as 0 or 1"):
        linear(**choice).fit(TEXTS, LABELS)
