"""Where to cut one output's probabilities, so that `probability >= threshold` serves best.

Labels and probabilities are (rows,). An `aim` is a metric's name, or a rule such as recall:0.9.
"""

from typing import NamedTuple

import numpy as np

# The smooth search counts rows in this many bins of log-odds.
SMOOTHING_BINS = 2000
# It blurs each cut by a sigmoid of this width, in log-odds.
SMOOTHING_WIDTH = 0.25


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


def log_odds(probabilities: np.ndarray) -> np.ndarray:
    """The inverse of the sigmoid, kept finite at 0 and 1."""
    clipped = np.clip(probabilities, 1e-7, 1 - 1e-7)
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
