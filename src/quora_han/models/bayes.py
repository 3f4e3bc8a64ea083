"""Naive Bayes on the TF-IDF features of `linear`, whose predictor and exported form it shares.

Each feature votes by itself, with the mean target of the rows that have it. So a word that only one
author ever used counts in full, where a regression needs it no longer once the others fit the rows.
Its logits are too sure of themselves, and the blend scales them.
"""

import numpy as np

from quora_han.models.features import HashedWords
from quora_han.models.learner import FitInputs, SearchRanges
from quora_han.models.linear import FEWEST_DOCUMENTS, LinearLearner, TfidfMatrix

# For each class, every feature is taken to have this much TF-IDF weight at the base rates already.
SMOOTHING = 0.02
# What a vote counts for among the terms, the n-grams and the figures. A word's n-grams
# all say much the same.
BLOCK_SCALES = (0.8, 0.3, 0.8)
# Features that occur only once are kept if the tokens times the outputs are no more than this.
MOST_CELLS_WITH_SINGLES = 20_000_000


class BayesLearner(LinearLearner):
    """`model=bayes`."""

    def steps(self, rows: int) -> int:
        """It is one pass over the rows."""
        return 1

    def fewest_documents(self, features: HashedWords) -> int:
        """A single one is enough, unless the model would then be too large."""
        cells = len(features.corpus.tokens) * self.task.outputs
        return 1 if cells <= MOST_CELLS_WITH_SINGLES else FEWEST_DOCUMENTS

    def fit_coefficients(self, tfidf: TfidfMatrix, fitting: FitInputs) -> np.ndarray:
        """Each feature's coefficient is how far its rows' mean target lies from that of all."""
        task = self.task
        fitting.step_budget.begin()
        sums = tfidf.gradient(fitting.row_weights * fitting.targets)  # (width, outputs)
        weights = tfidf.gradient(fitting.row_weights)  # (width, 1). The last is the rows'.

        overall = sums[:-1].sum(axis=0, keepdims=True) / max(weights[:-1].sum(), 1e-9)
        smoothing = SMOOTHING * max(task.competing_outputs, 2)
        means = (sums[:-1] + smoothing * overall) / (weights[:-1] + smoothing)
        scales = np.repeat(BLOCK_SCALES, tfidf.block_widths)[:, None]
        votes = scales * (task.logits(means) - task.logits(overall))
        intercept = task.logits(sums[-1:] / max(weights[-1, 0], 1e-9))
        fitting.step_budget.advance()
        return np.concatenate([votes, intercept], dtype=np.float32).ravel()

    def search_ranges(self) -> SearchRanges:
        """It has no setting of its own."""
        return {}
