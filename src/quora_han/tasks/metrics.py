"""The metrics, and the thresholds that serve them best.

A metric is a function of how often each row counts. A score counts every row once. A bootstrap
draws other counts and calls the function again, so all else is worked out only once.

A threshold cuts one output, whose labels and probabilities are (rows,), and flags the rows where
`probability >= threshold`. Its `aim` is a metric's name, or a rule such as recall:0.9.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

# The smooth search counts rows in this many bins of log-odds.
SMOOTHING_BINS = 2000
# It blurs each cut by a sigmoid of this width, in log-odds.
SMOOTHING_WIDTH = 0.25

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


def defined(score: float) -> float | None:
    """The score, or None in place of the NaN that an undefined one is. JSON has no NaN."""
    return None if np.isnan(score) else score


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
    """The mean ROC AUC of the outputs that have both positive and negative rows, or NaN if none."""
    ranks = [np.unique(column, return_inverse=True)[1] for column in probabilities.T]

    def score(counts: np.ndarray) -> float:
        areas = []
        for labels, rank in zip(targets.T, ranks, strict=True):
            positives = np.bincount(rank, counts * labels)
            negatives = np.bincount(rank, counts * (1 - labels))
            area = auc_by_rank(positives, negatives)
            if area is not None:
                areas.append(area)
        return float(np.mean(areas)) if areas else np.nan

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


class TargetRate(NamedTuple):
    """A precision or a recall that the threshold must keep."""

    name: str
    least: float


def target_rate(rule: float | str) -> TargetRate | None:
    """What a rule such as precision:0.9 asks for, or None for any other rule."""
    name, _, least = str(rule).partition(":")
    return TargetRate(name, float(least)) if least else None


def expit(logits: np.ndarray) -> np.ndarray:
    """The sigmoid. SciPy has one, but an exported model runs without SciPy."""
    return 1 / (1 + np.exp(np.minimum(-logits, 80)))


def log_odds(probabilities: np.ndarray, margin: float = 1e-7) -> np.ndarray:
    """The inverse of the sigmoid, kept finite by a `margin` from 0 and 1."""
    clipped = np.clip(probabilities, margin, 1 - margin)
    return np.log(clipped / (1 - clipped))


def choose_threshold(
    labels: np.ndarray, probabilities: np.ndarray, rule: float | str, metric: str
) -> float:
    """The threshold that `rule`, a value of the setting `threshold`, gives on these rows."""
    if not isinstance(rule, str):
        return rule
    if not labels.any():
        return 0.5
    if rule == "smooth":
        return smooth_threshold(labels, probabilities, metric)
    return best_threshold(labels, probabilities, rule if target_rate(rule) else metric)


def best_threshold(labels: np.ndarray, probabilities: np.ndarray, aim: str = "f1") -> float:
    """The exact optimum. Every distinct probability is tried as the cut, so there is no grid."""
    cuts, ranks = np.unique(probabilities, return_inverse=True)
    # A cut flags its own rows and all above it, which is a running sum from the top.
    hits = np.bincount(ranks, labels)[::-1].cumsum()[::-1]
    flagged = np.bincount(ranks)[::-1].cumsum()[::-1]
    return float(cuts[best_cut(aim, hits, flagged, labels)])


def smooth_threshold(labels: np.ndarray, probabilities: np.ndarray, aim: str = "f1") -> float:
    """The optimum when a row near the cut counts partly on each side. Luck moves it less."""
    odds = log_odds(probabilities)
    # All of a timid model's rows would lie within the usual width, so it gets a narrower one.
    width = min(SMOOTHING_WIDTH, odds.std() / 4)
    if width < 1e-9:
        return best_threshold(labels, probabilities, aim)

    rows, edges = np.histogram(odds, SMOOTHING_BINS)
    positives, _ = np.histogram(odds[labels == 1], SMOOTHING_BINS, (edges[0], edges[-1]))
    cuts = (edges[1:] + edges[:-1]) / 2
    # How much of a row is flagged, for each distance in bins between the row and the cut.
    distances = np.arange(SMOOTHING_BINS - 1, -SMOOTHING_BINS, -1)
    flagged_part = expit(distances * (cuts[1] - cuts[0]) / width)
    hits = np.convolve(positives, flagged_part, "valid")
    flagged = np.convolve(rows, flagged_part, "valid")
    return float(expit(cuts[best_cut(aim, hits, flagged, labels)]))


def best_cut(aim: str, hits: np.ndarray, flagged: np.ndarray, labels: np.ndarray) -> int:
    """Which cut serves `aim` best, given the rows that each flags and the positives among them."""
    positives = labels.sum()
    rows = len(labels)
    half_f1 = hits / (flagged + positives)
    rate = target_rate(aim)
    if rate and rate.name == "recall":
        gain = np.where(hits / positives >= rate.least, hits / flagged, -1)
    elif rate:
        # The most hits at that precision. If no cut reaches it, the most precise one wins.
        precision = hits / flagged
        gain = precision + np.where(precision >= rate.least, hits, 0)
    elif aim == "macro_f1":
        true_negatives = rows - positives - flagged + hits
        gain = half_f1 + true_negatives / (2 * rows - positives - flagged)
    elif aim == "accuracy":
        gain = 2 * hits - flagged
    else:  # F1 also chooses for the metrics that no threshold changes.
        gain = half_f1
    return int(np.argmax(gain))
