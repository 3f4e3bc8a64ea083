"""Logistic regression on TF-IDF of words, word pairs and the character n-grams of words.

The character block is kept as a product, (documents x words) @ (words x n-grams). Multiplied
out, it would take gigabytes at the competition's size.

The linear models of every fold as one table, so that a text is looked up once.
"""

from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.optimize import minimize

from quora_han.core.ragged import offsets_of
from quora_han.data.text_rules import TextRules
from quora_han.models.features import HashedWords, Texts, columns_of, hashed_words
from quora_han.models.learner import FitInputs, FitResult, Learner, Parts, Predictor, Weights

LINEAR_ITERATIONS, FEWEST_DOCUMENTS = 60, 2


def presence_matrix(columns: np.ndarray, offsets: np.ndarray, width: int) -> sparse.csr_matrix:
    """A sparse 0/1 matrix from each row's columns. Column -1 is left out."""
    kept = columns >= 0
    parts = (np.ones(kept.sum(), np.float32), columns[kept], offsets_of(kept)[offsets])
    matrix = sparse.csr_matrix(parts, shape=(len(offsets) - 1, width))
    matrix.sum_duplicates()
    matrix.data[:] = 1
    return matrix


class NgramTable:
    """The n-gram features of some documents."""

    def __init__(self, hashed: HashedWords, documents: np.ndarray) -> None:
        tokens, self.offsets, self.term_hashes = hashed.select(documents)
        self.words = presence_matrix(tokens, self.offsets, len(hashed.words))
        self.grams = hashed.grams, hashed.gram_offsets

    def matrices(self, terms: np.ndarray, grams: np.ndarray) -> list[sparse.csr_matrix]:
        blocks = (self.term_hashes, 2 * self.offsets, terms), (*self.grams, grams)
        return [presence_matrix(columns_of(h, kept), ends, len(kept)) for h, ends, kept in blocks]

    def learn_features(self) -> Weights:
        """Choose the features that recur, and weigh each by its inverse document frequency."""
        hashes = {"terms": np.unique(self.term_hashes), "grams": np.unique(self.grams[0])}
        terms, grams = self.matrices(**hashes)
        counts = {"terms": terms.getnnz(axis=0), "grams": grams.T @ self.words.getnnz(axis=0)}
        model: Weights = {}
        rows = self.words.shape[0]
        for block, found in counts.items():
            kept = found >= FEWEST_DOCUMENTS
            idf = 1 + np.log((1 + rows) / (1 + np.minimum(found[kept], rows)))
            model |= {block: hashes[block][kept], f"{block}_idf": idf.astype(np.float32)}
        return model


class TfidfOperator:
    """Multiplies by the TF-IDF matrix, or its transpose. The last weight is the intercept."""

    def __init__(self, table: NgramTable, model: Weights) -> None:
        self.terms, self.grams = table.matrices(model["terms"], model["grams"])
        self.terms.data *= model["terms_idf"][self.terms.indices]
        self.grams.data *= model["grams_idf"][self.grams.indices]
        self.words = table.words
        squares = self.terms.power(2) @ np.ones(self.terms.shape[1])
        self.term_scale = 1 / np.sqrt(np.maximum(squares, 1))[:, None]
        squares = self.words @ (self.grams.power(2) @ np.ones(self.grams.shape[1]))
        self.gram_scale = 1 / np.sqrt(np.maximum(squares, 1))[:, None]
        self.width = self.terms.shape[1] + self.grams.shape[1] + 1

    def logits(self, weights: np.ndarray) -> np.ndarray:
        weights = weights.reshape(self.width, -1)  # A column for each output.
        terms, grams = np.split(weights[:-1].astype(np.float32), [self.terms.shape[1]])
        by_grams = self.gram_scale * (self.words @ (self.grams @ grams))
        return self.term_scale * (self.terms @ terms) + by_grams + weights[-1]

    def transposed(self, errors: np.ndarray) -> np.ndarray:
        terms = self.terms.T @ (self.term_scale * errors).astype(np.float32)
        grams = self.grams.T @ (self.words.T @ (self.gram_scale * errors).astype(np.float32))
        return np.concatenate([terms, grams, [errors.sum(axis=0)]])


@dataclass(frozen=True)
class LinearPredictor(Predictor[HashedWords]):
    model: Weights

    def logits(self, features: HashedWords, rows: np.ndarray, threads: int = 1) -> np.ndarray:
        operator = TfidfOperator(NgramTable(features, rows), self.model)
        return operator.logits(self.model["weights"]).astype(np.float32)


class LinearLearner(Learner[HashedWords]):
    def prepare(self, texts: Texts) -> HashedWords:
        return hashed_words(texts, TextRules.of(self.member))

    def steps(self, rows: int) -> int:
        return LINEAR_ITERATIONS

    def fit(self, features: HashedWords, fitting: FitInputs) -> FitResult:
        task, weight = self.task, self.member.positive_weight
        table = NgramTable(features, fitting.rows)
        model = table.learn_features()
        operator = TfidfOperator(table, model)
        del table

        def objective(weights: np.ndarray) -> tuple[float, np.ndarray]:
            logits, penalty = operator.logits(weights), weights / self.member.linear_c
            penalty[-task.outputs :] = 0
            # Plain sums, since a threaded dot product would make the result depend on the machine.
            loss = (fitting.row_weights * task.loss(fitting.targets, logits, weight)).sum()
            errors = fitting.row_weights * task.loss_gradient(fitting.targets, logits, weight)
            slope = operator.transposed(errors).ravel() + penalty
            return loss + (weights * penalty).sum() / 2, slope

        def each_step(_: np.ndarray) -> None:
            if not fitting.step_budget.advance():
                raise StopIteration

        fitting.step_budget.begin()
        start = np.zeros(operator.width * task.outputs)
        start[-task.outputs :] = task.initial_logits(fitting.targets)
        options = {"method": "L-BFGS-B", "options": {"maxcor": 6}, "callback": each_step}
        weights = minimize(objective, start, jac=True, **options).x.astype(np.float32)
        return FitResult(model | {"weights": weights})

    def load(self, weights: Weights) -> LinearPredictor:
        return LinearPredictor(weights)


def linear_parts(models: list[Weights], kind: type) -> Parts:
    widths = [len(model["terms"]) + len(model["grams"]) + 1 for model in models]
    weights = [model["weights"].reshape(n, -1) for model, n in zip(models, widths, strict=True)]
    parts: Parts = {"bias.npy": np.stack([own[-1] for own in weights])}
    for block in ("terms", "grams"):
        features = np.unique(np.concatenate([model[block] for model in models]))
        table: np.ndarray = np.zeros((len(features), len(models), weights[0].shape[1] + 1), kind)
        for at, (model, own) in enumerate(zip(models, weights, strict=True)):
            start, idf = len(model["terms"]) * (block == "grams"), model[f"{block}_idf"][:, None]
            values = idf * np.hstack([own[start : start + len(idf)], idf])
            table[np.searchsorted(features, model[block]), at] = values
        parts |= {f"{block}.npy": features, f"{block}-table.npy": table}
    return parts
