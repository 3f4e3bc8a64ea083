"""Logistic regression on TF-IDF of words, word pairs and the character n-grams of words.

The character block is kept as a product, (documents x words) @ (words x n-grams). Multiplied
out, it would take gigabytes at the competition's size. Features are CRC-32 hashes of their text,
so a saved model needs no vocabulary.
"""

from collections.abc import Callable
from typing import Any
from zlib import crc32

import numpy as np
from scipy import sparse
from scipy.optimize import minimize
from scipy.special import expit

from quora_han.data.corpus import Corpus, offsets_of, ragged_take

LINEAR_ITERATIONS = 60
GRAM_SIZES = (2, 3, 4, 5)
GRAM_WORD_LENGTH = 30
FEWEST_DOCUMENTS = 2


def presence_matrix(columns: np.ndarray, offsets: np.ndarray, width: int) -> Any:
    """A sparse 0/1 matrix from each row's columns. Column -1 is left out."""
    kept = columns >= 0
    parts = (np.ones(kept.sum(), np.float32), columns[kept], offsets_of(kept)[offsets])
    matrix = sparse.csr_matrix(parts, shape=(len(offsets) - 1, width))
    matrix.sum_duplicates()
    matrix.data[:] = 1
    return matrix


def columns_of(hashes: np.ndarray, features: np.ndarray) -> np.ndarray:
    """Each hash's place among the sorted `features`, or -1."""
    distinct, inverse = np.unique(hashes, return_inverse=True)
    places = np.searchsorted(features, distinct).astype(np.int32)
    return np.where(np.isin(distinct, features, assume_unique=True), places, -1)[inverse]


class NgramTable:
    """The n-gram features of some documents."""

    def __init__(self, corpus: Corpus, documents: np.ndarray) -> None:
        places, lengths = ragged_take(corpus.token_offsets(), documents)
        tokens, self.offsets = corpus.tokens[places], offsets_of(lengths)
        self.words = presence_matrix(tokens, self.offsets, len(corpus.vocabulary))
        spelled = [f" {word.lower()} ".encode(errors="replace") for word in corpus.vocabulary]

        single = np.array([crc32(word) for word in spelled], np.uint32)[tokens]
        previous = np.roll(single, 1)
        previous[self.offsets[:-1]] = 1
        self.term_hashes = np.stack([single, previous * np.uint32(0x9E3779B1) + single], 1).ravel()

        grams: list[int] = []
        ends = [0]
        for word, used in zip(spelled, self.words.getnnz(axis=0), strict=True):
            for size in GRAM_SIZES if used else ():
                starts = range(min(len(word), GRAM_WORD_LENGTH) - size + 1)
                grams += [crc32(word[start : start + size]) for start in starts]
            ends.append(len(grams))
        self.gram_hashes, self.gram_offsets = np.array(grams, np.uint32), np.array(ends)

    def matrices(self, terms: np.ndarray, grams: np.ndarray) -> tuple[Any, Any]:
        return (
            presence_matrix(columns_of(self.term_hashes, terms), 2 * self.offsets, len(terms)),
            presence_matrix(columns_of(self.gram_hashes, grams), self.gram_offsets, len(grams)),
        )

    def learn_features(self) -> dict[str, np.ndarray]:
        """Choose the features that recur, and weigh each by its inverse document frequency."""
        hashes = {"terms": np.unique(self.term_hashes), "grams": np.unique(self.gram_hashes)}
        terms, grams = self.matrices(**hashes)
        counts = {"terms": terms.getnnz(axis=0), "grams": grams.T @ self.words.getnnz(axis=0)}
        model: dict[str, np.ndarray] = {}
        rows = self.words.shape[0]
        for block, count in counts.items():
            kept = count >= FEWEST_DOCUMENTS
            idf = 1 + np.log((1 + rows) / (1 + np.minimum(count[kept], rows)))
            model |= {block: hashes[block][kept], f"{block}_idf": idf.astype(np.float32)}
        return model


class TfidfOperator:
    """Multiplies by the TF-IDF matrix, or its transpose. The last weight is the intercept."""

    def __init__(self, table: NgramTable, model: dict[str, np.ndarray]) -> None:
        self.terms, self.grams = table.matrices(model["terms"], model["grams"])
        self.terms.data *= model["terms_idf"][self.terms.indices]
        self.grams.data *= model["grams_idf"][self.grams.indices]
        self.words = table.words
        squares = self.terms.power(2) @ np.ones(self.terms.shape[1])
        self.term_scale = 1 / np.sqrt(np.maximum(squares, 1))
        squares = self.words @ (self.grams.power(2) @ np.ones(self.grams.shape[1]))
        self.gram_scale = 1 / np.sqrt(np.maximum(squares, 1))
        self.width = self.terms.shape[1] + self.grams.shape[1] + 1

    def logits(self, weights: np.ndarray) -> np.ndarray:
        terms, grams = np.split(weights[:-1].astype(np.float32), [self.terms.shape[1]])
        by_grams = self.gram_scale * (self.words @ (self.grams @ grams))
        return self.term_scale * (self.terms @ terms) + by_grams + weights[-1]

    def transposed(self, errors: np.ndarray) -> np.ndarray:
        terms = self.terms.T @ (self.term_scale * errors).astype(np.float32)
        grams = self.grams.T @ (self.words.T @ (self.gram_scale * errors).astype(np.float32))
        return np.concatenate([terms, grams, [errors.sum()]])


def fit_linear(
    corpus: Corpus,
    documents: np.ndarray,
    labels: np.ndarray,
    c: float,
    positive_weight: float,
    go_on: Callable[[], bool],
) -> dict[str, np.ndarray]:
    """Fit by L-BFGS, asking `go_on` before the first iteration and after each one."""
    table = NgramTable(corpus, documents)
    model = table.learn_features()
    operator = TfidfOperator(table, model)
    del table
    row_weights = np.where(labels == 1, positive_weight, 1.0)

    def objective(weights: np.ndarray) -> tuple[float, np.ndarray]:
        logits = operator.logits(weights)
        penalty = np.append(weights[:-1], 0) / c
        # Plain sums, since a threaded dot product would make the result depend on the machine.
        loss = (row_weights * (np.logaddexp(0, logits) - labels * logits)).sum()
        gradient = operator.transposed(row_weights * (expit(logits) - labels))
        return loss + (weights * penalty).sum() / 2, gradient + penalty

    def after_iteration(_: np.ndarray) -> None:
        if not go_on():
            raise StopIteration

    go_on()
    start = np.zeros(operator.width)
    options = {"maxiter": LINEAR_ITERATIONS, "maxcor": 6}
    fitted = minimize(
        objective, start, jac=True, method="L-BFGS-B", callback=after_iteration, options=options
    )
    return model | {"weights": fitted.x.astype(np.float32)}


def linear_logits(model: dict[str, np.ndarray], table: NgramTable) -> np.ndarray:
    return TfidfOperator(table, model).logits(model["weights"]).astype(np.float32)
