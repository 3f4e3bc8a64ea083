"""The metrics. Each is a function of how often every row counts, so that resampling is cheap.

The metrics that are not a ratio of hits, as F1, precision and recall are.

How far a score would move on other rows of the same kind.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from quora_han.tasks.task import Task

OTHER_METRIC_NAMES = ("accuracy", "auc", "log_loss")


class Predictions(NamedTuple):
    targets: np.ndarray
    probabilities: np.ndarray
    decided: np.ndarray

    def take(self, rows: np.ndarray) -> "Predictions":
        return Predictions(*(part[rows] for part in self))


def score_of(task: Task, answers: Predictions, metric: str = "") -> float:
    return float(scorer(task, answers, metric or task.metric)(np.ones(len(answers.targets))))


def scorer(task: Task, answers: Predictions, metric: str) -> Callable[[np.ndarray], float]:
    targets, _, decided = answers
    if metric in OTHER_METRIC_NAMES:
        return other_scorer(task, answers, metric)
    if metric == "macro_f1":
        targets, decided = task.by_class(targets), task.by_class(decided)
    hits = 1.0 * targets * decided
    of_what = 1.0 * {"precision": decided, "recall": targets}.get(metric, (targets + decided) / 2)
    if metric != "macro_f1":
        hits, of_what = hits.sum(axis=1, keepdims=True), of_what.sum(axis=1, keepdims=True)

    def mean_ratio(counts: np.ndarray) -> float:
        ratios = counts @ hits / np.maximum(totals := counts @ of_what, 0.5)
        # As in scikit-learn, a class that never occurs is left out, and such a label scores 0.
        return ratios.sum() / (max(np.count_nonzero(totals), 1) if task.exclusive else len(ratios))

    return mean_ratio


def average_precision(targets: np.ndarray, probabilities: np.ndarray) -> float:
    """Over all outputs pooled."""
    every, positives = np.sort(-probabilities, axis=None), np.sort(-probabilities[targets == 1])
    hits, flagged = (np.searchsorted(part, positives, "right") for part in (positives, every))
    return float((hits / flagged).sum() / max(len(hits), 1))


def better_sign(task: Task) -> int:
    return -1 if task.metric == "log_loss" else 1


def other_scorer(task: Task, answers: Predictions, metric: str) -> Callable[[np.ndarray], float]:
    targets, probabilities, decided = answers
    if metric == "auc":
        ranks = [np.unique(column, return_inverse=True)[1] for column in probabilities.T]
        return partial(mean_auc, targets.T, ranks)
    if metric == "accuracy":
        return partial(weighted_mean, (targets == decided).all(axis=1))
    losses = task.loss(targets, task.logits(probabilities), 1)
    return partial(weighted_mean, losses.sum(axis=1) if task.exclusive else losses.mean(axis=1))


def weighted_mean(values: np.ndarray, counts: np.ndarray) -> float:
    return counts @ values / counts.sum()


def auc_by_rank(yes: np.ndarray, no: np.ndarray) -> float | None:
    """From how many positives and negatives have each rank. None without both."""
    pairs = yes.sum() * no.sum()
    return float(yes @ (no.cumsum() - no / 2) / pairs) if pairs else None


def mean_auc(outputs: np.ndarray, ranks: list[np.ndarray], counts: np.ndarray) -> float:
    areas = []
    for labels, rank in zip(outputs, ranks, strict=True):
        yes, no = (np.bincount(rank, counts * side) for side in (labels, 1 - labels))
        if (area := auc_by_rank(yes, no)) is not None:
            areas.append(area)
    return float(np.mean(areas or 0.5))


FEWEST_RESAMPLES, MOST_RESAMPLES, RESAMPLED_CELLS = 200, 10_000, 10**8


def score_interval(
    task: Task, answers: Predictions, baseline: Predictions | None = None
) -> tuple[float, float]:
    """The 95% bootstrap interval of the score, less any baseline's on the same rows.

    Rows that the metric cannot tell apart are drawn as one kind, and F1 sees only eight.
    """
    import pandas as pd  # An exported model runs without it.

    sides = [answers] if baseline is None else [answers, baseline]
    seen = [side.probabilities if task.is_graded else side.decided for side in sides]
    keys = pd.util.hash_pandas_object(pd.DataFrame(np.hstack([answers.targets, *seen])), False)
    _, rows, sizes = np.unique(keys.to_numpy(), return_index=True, return_counts=True)
    first, *others = (scorer(task, side.take(rows), task.metric) for side in sides)
    count = np.clip(RESAMPLED_CELLS // (len(rows) * task.outputs), FEWEST_RESAMPLES, MOST_RESAMPLES)
    random, shares = np.random.default_rng(0), sizes / len(keys)
    draws = (random.multinomial(len(keys), shares).astype(float) for _ in range(count))
    scores = [first(draw) - sum(other(draw) for other in others) for draw in draws]
    low, high = np.quantile(scores, [0.025, 0.975])
    return float(low), float(high)
