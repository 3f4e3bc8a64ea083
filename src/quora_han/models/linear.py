"""Logistic regression on the TF-IDF of words, word pairs and the character n-grams of words.

The features come in two blocks, each scaled to about unit length: "terms" are words and pairs of
neighbouring words, and "grams" are character n-grams. A feature is known only by its hash.
A few "figures" may join them: how alike a pair's texts are, or in a regression the text's size.
There the model is ridge regression.

The block of n-grams is kept as a product, (documents, words) @ (words, n-grams). Multiplied out,
it would take gigabytes at the competition's size.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from quora_han.core.ragged import offsets_of
from quora_han.data.text_rules import TextRules
from quora_han.models.features import HashedWords, Texts, columns_of
from quora_han.models.learner import (
    FitInputs,
    FitResult,
    Parts,
    Predictor,
    Weights,
)
from quora_han.models.linear_fit import Centred
from quora_han.models.penalty import PenalisedLearner, searched_c
from quora_han.models.row_features import row_words

if TYPE_CHECKING:
    from scipy.sparse import csr_matrix

# L-BFGS stops after this many iterations, unless it has converged sooner.
LINEAR_ITERATIONS = 60
# It has converged when a step would lower the mean loss by less than this.
TOLERANCE = 1e-4
MANY_CLASSES_TOLERANCE = 1e-3  # There a step costs far more, and the last ones change no answer.
# The past steps that L-BFGS remembers. Each takes two arrays as large as the weights.
LBFGS_HISTORY = 6
# A feature must occur in this many documents. A rarer one could only memorise its own row.
FEWEST_DOCUMENTS = 2


class LinearLearner(PenalisedLearner[HashedWords]):
    """`model=linear`. For each block, its weights hold the features' hashes and their IDF.

    Under "weights" they hold the coefficients, flattened from (features + 1, outputs), in the order
    of a `TfidfMatrix`'s columns.
    """

    exported_kind = "linear"

    def prepare(self, texts: Texts) -> HashedWords:
        """Tokenise the texts, and hash each distinct word and its character n-grams."""
        return row_words(texts, TextRules.of(self.member), self.task.follows_text_size)

    def steps(self, rows: int) -> int:
        """A step is one iteration of L-BFGS over all the rows."""
        return LINEAR_ITERATIONS

    def fit(self, features: HashedWords, fitting: FitInputs) -> FitResult:
        """Choose the features from the training rows alone, and fit their coefficients."""
        table = NgramTable(features, fitting.rows)
        vocabulary = table.learn_vocabulary(self.fewest_documents(features))
        tfidf = TfidfMatrix(table, vocabulary)
        del table  # Its hashes, two for each token, need not stay in memory during the fit.
        return FitResult(vocabulary | {"weights": self.fit_coefficients(tfidf, fitting)})

    def fewest_documents(self, features: HashedWords) -> int:
        """How many of the training rows must have a feature, for it to be kept."""
        return FEWEST_DOCUMENTS

    def fit_coefficients(self, tfidf: "TfidfMatrix", fitting: FitInputs) -> np.ndarray:
        """Minimise the summed loss plus an L2 penalty, whose strength is 1 / `linear_c`."""
        has_two_classes = self.task.has_positive_class and self.task.outputs == 1
        if has_two_classes and self.texts_per_row == 1:
            return self.fit_two_classes(tfidf, fitting)
        centred = Centred(tfidf, len(fitting.rows))
        problem = self.problem(centred, fitting)
        tolerance = MANY_CLASSES_TOLERANCE if self.task.competing_outputs > 1 else TOLERANCE
        if self.chooses_penalty and not self.task.has_usual_penalty:
            problem.c = searched_c(problem, fitting, tolerance)
        fitting.step_budget.begin()
        weights = problem.solve(tolerance, fitting.step_budget.advance)
        weights[-1] -= centred.shift(weights)
        return weights.ravel()

    def fit_two_classes(self, tfidf: "TfidfMatrix", fitting: FitInputs) -> np.ndarray:
        """The same with SciPy's L-BFGS, by which the contest's kernel keeps its exact results."""
        task = self.task
        positive_weight = self.member.positive_weight
        intercept = slice(-task.outputs, None)

        def loss_and_gradient(weights: np.ndarray) -> tuple[float, np.ndarray]:
            logits = tfidf.logits(weights[:, None])
            losses = task.loss(fitting.targets, logits, positive_weight)
            errors = task.loss_gradient(fitting.targets, logits, positive_weight)
            penalty_gradient = weights / self.member.linear_c
            penalty_gradient[intercept] = 0
            # These are plain sums, as a threaded dot product's result would depend on the machine.
            loss = (fitting.row_weights * losses).sum() + (weights * penalty_gradient).sum() / 2
            gradient = tfidf.gradient(fitting.row_weights * errors).ravel() + penalty_gradient
            return loss, gradient

        def after_step(_: np.ndarray) -> None:
            if not fitting.step_budget.advance():
                raise StopIteration  # SciPy then returns the weights that it has reached.

        fitting.step_budget.begin()
        from scipy.optimize import minimize

        start = np.zeros(tfidf.width * task.outputs)
        start[intercept] = task.initial_logits(fitting.targets)
        result = minimize(
            loss_and_gradient,
            start,
            jac=True,
            method="L-BFGS-B",
            options={"maxcor": LBFGS_HISTORY},
            callback=after_step,
        )
        return result.x.astype(np.float32)

    def load(self, weights: Weights) -> "LinearPredictor":
        """The regression with these features and coefficients."""
        return LinearPredictor(weights)

    def exported_parts(self, models: list[Weights], float_type: type[np.floating]) -> Parts:
        """All the models as one table for each block, so that a text is looked up only once.

        A table is (features, models, outputs + 1). It holds each coefficient times the IDF, and
        then the IDF squared, from which a text's length is found. It is 0 where a model lacks the
        feature.
        """
        outputs = self.task.outputs
        coefficients = [coefficients_by_block(model, outputs) for model in models]
        intercepts = np.stack([own["intercept"] for own in coefficients])
        parts: Parts = {"bias.npy": intercepts}
        if coefficients[0]["figures"].size:
            parts["figures.npy"] = np.stack([own["figures"] for own in coefficients])
        for block in ("terms", "grams"):
            hashes = np.unique(np.concatenate([model[block] for model in models]))
            table = np.zeros((len(hashes), len(models), outputs + 1), float_type)
            for number, model in enumerate(models):
                idf = model[f"{block}_idf"][:, None]
                rows = np.searchsorted(hashes, model[block])
                table[rows, number] = idf * np.hstack([coefficients[number][block], idf])
            parts[f"{block}.npy"] = hashes
            parts[f"{block}-table.npy"] = table
        return parts


@dataclass(frozen=True)
class LinearPredictor(Predictor[HashedWords]):
    """One fitted regression."""

    model: Weights

    def logits(self, features: HashedWords, rows: np.ndarray, threads: int = 1) -> np.ndarray:
        """The logits (len(rows), outputs). Features that the model has not seen are ignored."""
        tfidf = TfidfMatrix(NgramTable(features, rows), self.model)
        # The order in which a text's words are summed depends on the other texts in the batch.
        # In float32, that order would change the last digits of its answer.
        return tfidf.logits(
            self.model["weights"].reshape(tfidf.width, -1), word_sum_type=np.float64
        )


def coefficients_by_block(model: Weights, outputs: int) -> dict[str, np.ndarray]:
    """A model's coefficients: (features, outputs) for each block, and the intercept (outputs,)."""
    terms = len(model["terms"])
    weights = model["weights"].reshape(-1, outputs)
    of_terms, of_grams, figures = np.split(weights[:-1], [terms, terms + len(model["grams"])])
    return {"terms": of_terms, "grams": of_grams, "figures": figures, "intercept": weights[-1]}


class NgramTable:
    """The hashes that occur in some documents, before any are chosen as features."""

    def __init__(self, hashed: HashedWords, documents: np.ndarray) -> None:
        self.hashed = hashed
        tokens, self.token_offsets, self.term_hashes = hashed.select(documents)
        self.words = presence_matrix(tokens, self.token_offsets, len(hashed.words))
        self.figures = np.empty((len(documents), 0), np.float32)
        if hashed.figures is not None:
            self.figures = hashed.figures[documents]

    def term_matrix(self, hashes: np.ndarray) -> "csr_matrix":
        """Which of the sorted `hashes` each document has, as (documents, len(hashes))."""
        offsets = 2 * self.token_offsets  # Each token has two hashes: its word's and its pair's.
        return presence_matrix(columns_of(self.term_hashes, hashes), offsets, len(hashes))

    def gram_matrix(self, hashes: np.ndarray) -> "csr_matrix":
        """Which of the sorted `hashes` each distinct word has, as (words, len(hashes))."""
        columns = columns_of(self.hashed.grams, hashes)
        return presence_matrix(columns, self.hashed.gram_offsets, len(hashes))

    def learn_vocabulary(self, fewest_documents: int) -> Weights:
        """For each block, the sorted hashes that so many documents have, and their IDF."""
        terms = np.unique(self.term_hashes)
        term_counts = self.term_matrix(terms).getnnz(axis=0)
        grams = np.unique(self.hashed.grams)
        # An n-gram is counted once for each distinct word of a document that has it.
        gram_counts = self.gram_matrix(grams).T @ self.words.getnnz(axis=0)

        documents = self.words.shape[0]
        vocabulary: Weights = {}
        for block, hashes, counts in (("terms", terms, term_counts), ("grams", grams, gram_counts)):
            kept = counts >= fewest_documents
            idf = 1 + np.log((1 + documents) / (1 + np.minimum(counts[kept], documents)))
            vocabulary[block] = hashes[kept]
            vocabulary[f"{block}_idf"] = idf.astype(np.float32)
        return vocabulary


class TfidfMatrix:
    """The matrix (documents, width) of TF-IDF features, which is kept only as its factors.

    Its columns are the terms, the n-grams, any figures, and ones for the intercept.
    """

    def __init__(self, table: NgramTable, vocabulary: Weights) -> None:
        self.words = table.words  # (documents, words)
        self.terms = table.term_matrix(vocabulary["terms"])  # (documents, terms)
        self.grams = table.gram_matrix(vocabulary["grams"])  # (words, grams)
        self.terms.data *= vocabulary["terms_idf"][self.terms.indices]
        self.grams.data *= vocabulary["grams_idf"][self.grams.indices]
        self.figures = table.figures  # (documents, figures)
        self.block_widths = [block.shape[1] for block in (self.terms, self.grams, self.figures)]
        self.width = sum(self.block_widths) + 1

        term_squares = self.terms.power(2) @ np.ones(self.terms.shape[1])
        gram_squares = self.words @ (self.grams.power(2) @ np.ones(self.grams.shape[1]))
        # An IDF is at least 1, so the floor changes only a document that has no feature at all.
        self.term_scale = 1 / np.sqrt(np.maximum(term_squares, 1))[:, None]
        self.gram_scale = 1 / np.sqrt(np.maximum(gram_squares, 1))[:, None]

    def logits(
        self, weights: np.ndarray, word_sum_type: type[np.floating] = np.float32
    ) -> np.ndarray:
        """The matrix times `weights` (width, outputs), as (documents, outputs) of their type."""
        blocks = np.split(weights.astype(np.float32, copy=False), np.cumsum(self.block_widths))
        of_terms, of_grams, of_figures, _ = blocks
        logits = self.term_scale.astype(weights.dtype) * (self.terms @ of_terms)
        of_words = (self.grams @ of_grams).astype(word_sum_type, copy=False)
        logits += self.gram_scale.astype(weights.dtype) * (self.words @ of_words)
        if of_figures.size:
            logits += np.einsum("ij,jk->ik", self.figures, of_figures)
        logits += weights[-1]
        return logits

    def gradient(self, errors: np.ndarray) -> np.ndarray:
        """The weights' gradient (width, outputs), from the logits' one (documents, outputs)."""

        def scaled(scale: np.ndarray) -> np.ndarray:
            return (scale.astype(errors.dtype) * errors).astype(np.float32, copy=False)

        terms = self.terms.T @ scaled(self.term_scale)
        grams = self.grams.T @ (self.words.T @ scaled(self.gram_scale))
        figures = np.einsum("ij,ik->jk", self.figures, errors)
        return np.concatenate([terms, grams, figures, [errors.sum(axis=0)]])

    def column_squares(self) -> np.ndarray:
        """Each column's sum of squares, (width,), as if no two words of a text shared an n-gram."""
        terms = self.terms.power(2).T @ self.term_scale**2
        grams = self.grams.power(2).T @ (self.words.T @ self.gram_scale**2)
        # These columns are dense, so centring does change them.
        figures = self.figures.var(axis=0) * len(self.figures)
        return np.concatenate([terms.ravel(), grams.ravel(), figures, [len(self.term_scale)]])


def presence_matrix(columns: np.ndarray, offsets: np.ndarray, width: int) -> "csr_matrix":
    """A sparse matrix whose row i is 1 at `columns[offsets[i] : offsets[i + 1]]`, except at -1."""
    from scipy.sparse import csr_matrix

    kept = columns >= 0
    ones = np.ones(kept.sum(), np.float32)
    kept_offsets = offsets_of(kept)[offsets]
    matrix = csr_matrix((ones, columns[kept], kept_offsets), shape=(len(offsets) - 1, width))
    matrix.sum_duplicates()
    matrix.data[:] = 1  # A column that a row names twice counts once.
    return matrix
