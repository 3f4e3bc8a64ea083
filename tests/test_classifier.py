import pickle
import tempfile

import numpy as np
import pandas as pd
import pytest
from conftest import TINY
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.metrics import f1_score
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from quora_han import HANClassifier, InputError
from quora_han.locations import SAMPLE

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
        ({}, ["a", "b", "c"], [0, 1, 2], "exactly two labels"),
        ({}, ["a", "b"], [0, np.nan], "exactly two labels"),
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


def test_it_must_be_fitted_first():
    with pytest.raises(NotFittedError):
        HANClassifier().predict(["Why?"])
