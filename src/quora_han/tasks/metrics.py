"""The metrics, as functions of how often each row counts.

A score counts every row once. A bootstrap draws other counts and calls the same function again, so
whatever does not depend on the counts is worked out only once.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

# Maps how often each row counts, (rows,), to the score.
RowScorer = Callable[[np.ndarray], float]


class Metric(NamedTuple):
    """What a task says about one of its metrics."""

    title: str  # As it is written inside a sentence.
    higher_is_better: bool = True
    is_graded: bool = False  # It judges probabilities, so no threshold changes it.
    needs_calibration: bool = False  # It gains when even a lone member's logits are rescaled.


class Predictions(NamedTuple):
    """Some rows' targets beside what a model made of them. Each array is (rows, outputs)."""

    targets: np.ndarray
    probabilities: np.ndarray
    decided: np.ndarray

    def take(self, rows: np.ndarray) -> "Predictions":
        """The same for some of the rows, given by their numbers or by a mask."""
        return Predictions(self.targets[rows], self.probabilities[rows], self.decided[rows])


def mean_scorer(values: np.ndarray) -> RowScorer:
    """The mean of one value for each row, such as its loss or whether it is right."""
    return lambda counts: counts @ values / counts.sum()


def ratio_scorer(hits: np.ndarray, totals: np.ndarray, skip_absent: bool = False) -> RowScorer:
    """The mean over columns of hits / totals, which are both (rows, columns).

    Precision, recall and F1 are all such ratios. A column with a total of zero scores 0, or is
    left out of the mean with `skip_absent`.
    """

    def score(counts: np.ndarray) -> float:
        column_totals = counts @ totals
        ratios = counts @ hits / np.maximum(column_totals, 0.5)
        columns = np.count_nonzero(column_totals) if skip_absent else len(ratios)
        return ratios.sum() / max(columns, 1)

    return score


def auc_scorer(targets: np.ndarray, probabilities: np.ndarray) -> RowScorer:
    """The mean ROC AUC of the outputs that have both positive and negative rows."""
    ranks = [np.unique(column, return_inverse=True)[1] for column in probabilities.T]

    def score(counts: np.ndarray) -> float:
        areas = []
        for labels, rank in zip(targets.T, ranks, strict=True):
            positives = np.bincount(rank, counts * labels)
            negatives = np.bincount(rank, counts * (1 - labels))
            area = auc_by_rank(positives, negatives)
            if area is not None:
                areas.append(area)
        return float(np.mean(areas)) if areas else 0.5

    return score


def auc_by_rank(positives: np.ndarray, negatives: np.ndarray) -> float | None:
    """The ROC AUC, from how many rows of each kind have each rank. None if a kind is missing."""
    pairs = positives.sum() * negatives.sum()
    if not pairs:
        return None
    beaten = negatives.cumsum() - negatives / 2  # A tie counts as half.
    return float(positives @ beaten / pairs)


def average_precision(targets: np.ndarray, probabilities: np.ndarray) -> float:
    """The mean of the precision at each positive's own probability, with all outputs pooled."""
    # The probabilities are negated, so that the surest sorts first.
    every = np.sort(-probabilities, axis=None)
    positives = np.sort(-probabilities[targets == 1])
    hits = np.searchsorted(positives, positives, "right")
    flagged = np.searchsorted(every, positives, "right")
    return float((hits / flagged).sum() / max(len(hits), 1))
