"""A loaded run, and a fitted classifier, open their vectors and build their predictors once."""

import pickle
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from conftest import ROOT
from hypothesis import given
from hypothesis import strategies as st

import quora_han
from quora_han.core.sample import SAMPLE
from quora_han.data.vector_store import IndexedStore, VectorStore, open_store
from quora_han.models.neural.learner import NetworkLearner

VERSION_1 = ROOT / "tests/fixtures/version-1"
STORE = open_store(VERSION_1 / "store")


def classifier():
    return pickle.loads((VERSION_1 / "classifier.pickle").read_bytes()).set_params(
        vectors=STORE.path
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "load", [lambda: quora_han.load_run(VERSION_1 / "run", [STORE.path]), classifier]
)
def test_a_second_call_reads_no_store_and_loads_no_weights(load):
    model = load()
    first, pickled = model.predict_proba(["Why?"]), pickle.dumps(load())
    with (
        mock.patch.object(VectorStore, "tokens", side_effect=AssertionError),
        mock.patch.object(NetworkLearner, "load", side_effect=AssertionError),
    ):
        assert model.predict_proba(["What is new?", "Why?"])[1:] == pytest.approx(first, abs=1e-6)
    assert len(pickle.dumps(model)) == len(pickled)


@pytest.mark.slow
def test_a_classifier_follows_a_new_fit_and_other_vectors(tmp_path):
    table, model = pd.read_csv(SAMPLE / "train.csv"), quora_han.HANClassifier("tfidf", folds=2)
    texts = table.question_text
    before = model.fit(texts, table.target).predict_proba(texts)
    np.testing.assert_allclose(
        model.fit(texts, 1 - table.target).predict_proba(texts), 1 - before, atol=0.01
    )
    (model := classifier()).predict(["Why?"])
    with pytest.raises(quora_han.InputError, match="not a finished vector store"):
        model.set_params(vectors=tmp_path).predict(["Why?"])


@given(st.lists(st.sampled_from(STORE.tokens()[2:]) | st.text(), unique=True))
def test_the_index_finds_what_a_scan_finds(tokens):
    found = IndexedStore(**vars(STORE)).lookup(tokens)
    assert found.rows.tolist() == STORE.lookup(tokens).rows.tolist()
