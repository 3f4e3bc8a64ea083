"""The metrics for numbers, and the cut points that turn an estimate into a rating.

Targets and estimates are (rows, outputs). As in `metrics.py`, a scorer is a function of how often
each row counts. It gives the mean over the outputs for which the metric is defined, or NaN.
"""

from typing import NamedTuple

import numpy as np

from quora_han.tasks.metrics import RowScorer

BANDS_FACTOR = 0.7  # Times the cube root of the rows. It gives 4 bands for 200, and 9 for 2,000.
CUT_POINT_ROUNDS = 5  # They settle after two or three.


class Moments(NamedTuple):
    """How two arrays vary, by themselves and together. Each field is (outputs,)."""

    gap: np.ndarray  # Between their means.
    variance: np.ndarray
    other_variance: np.ndarray
    covariance: np.ndarray


def moments(one: np.ndarray, other: np.ndarray, counts: np.ndarray) -> Moments:
    """Those of two arrays whose rows count as often as `counts` says."""
    shares = counts / counts.sum()
    # Measured from a row that counts, a constant column has a variance of exactly zero.
    origin, other_origin = one[counts.argmax()], other[counts.argmax()]
    one, other = one - origin, other - other_origin
    mean, other_mean = shares @ one, shares @ other
    one, other = one - mean, other - other_mean
    gap = origin + mean - other_origin - other_mean
    return Moments(gap, shares @ one**2, shares @ other**2, shares @ (one * other))


def mean_ratio(numerators: np.ndarray, denominators: np.ndarray) -> float:
    """The mean of the ratios that are defined, or NaN if none is."""
    is_defined = denominators > 0
    if not is_defined.any():
        return np.nan
    return float(np.mean(numerators[is_defined] / denominators[is_defined]))


def rmse_scorer(targets: np.ndarray, estimates: np.ndarray) -> RowScorer:
    """The root of the mean squared error."""
    squares = (estimates - targets) ** 2
    return lambda counts: float(np.sqrt(counts @ squares / counts.sum()).mean())


def pearson_scorer(targets: np.ndarray, estimates: np.ndarray) -> RowScorer:
    """Pearson's correlation."""

    def score(counts: np.ndarray) -> float:
        _, variance, other_variance, covariance = moments(targets, estimates, counts)
        return mean_ratio(covariance, np.sqrt(variance) * np.sqrt(other_variance))

    return score


def spearman_scorer(targets: np.ndarray, estimates: np.ndarray) -> RowScorer:
    """Pearson's correlation of the ranks. Rows that tie share the middle of theirs."""
    orders = [
        [np.unique(column, return_inverse=True)[1] for column in values.T]
        for values in (targets, estimates)
    ]

    def ranks(order: np.ndarray, counts: np.ndarray) -> np.ndarray:
        tied = np.bincount(order, counts)
        return (tied.cumsum() - tied / 2)[order]

    def score(counts: np.ndarray) -> float:
        one, other = (np.column_stack([ranks(own, counts) for own in side]) for side in orders)
        return pearson_scorer(one, other)(counts)

    return score


def kappa_scorer(targets: np.ndarray, ratings: np.ndarray) -> RowScorer:
    """Quadratic weighted kappa: 1 less the squared error over that of unrelated ratings.

    The distance between two ratings is the difference of their values.
    """

    def score(counts: np.ndarray) -> float:
        gap, variance, other_variance, covariance = moments(targets, ratings, counts)
        return mean_ratio(2 * covariance, variance + other_variance + gap**2)

    return score


def cut_points(targets: np.ndarray, estimates: np.ndarray, ratings: np.ndarray) -> np.ndarray:
    """Where one output's estimates, (rows,), pass from each of the sorted `ratings` to the next.

    Kappa is a ratio, and it is highest when a row's expected target is moved away from the mean by
    1 / kappa and then rounded. So the mean target in a few bands of estimates, and the kappa, give
    all the cut points. Luck moves them less than it would a search for each one.
    """
    midpoints = (ratings[1:] + ratings[:-1]) / 2
    each_once = np.ones(len(targets))
    count = max(2, round(BANDS_FACTOR * len(targets) ** (1 / 3)))
    bands = np.array_split(np.argsort(estimates, kind="stable"), min(count, len(targets)))
    centres = np.array([estimates[band].mean() for band in bands])
    expected = np.sort([targets[band].mean() for band in bands])
    kappa = pearson_scorer(targets[:, None], estimates[:, None])(each_once)  # A close first guess.
    if not (kappa > 0 and np.ptp(expected)):  # The estimates say nothing, so they are only rounded.
        return midpoints

    for _ in range(CUT_POINT_ROUNDS):
        wanted = targets.mean() + kappa * (midpoints - targets.mean())
        beyond = wanted - wanted.clip(expected[0], expected[-1])  # There the line goes on straight.
        cuts = np.interp(wanted, expected, centres) + beyond * np.ptp(centres) / np.ptp(expected)
        decided = ratings[np.searchsorted(cuts, estimates, "right")]
        kappa = kappa_scorer(targets[:, None], decided[:, None])(each_once)
        if kappa <= 0:
            break
    return cuts
