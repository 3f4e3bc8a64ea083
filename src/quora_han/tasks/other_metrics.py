"""The metrics that are not a ratio of hits, as F1, precision and recall are."""

from collections.abc import Callable
from functools import partial

import numpy as np

from quora_han.tasks.metrics import Answers
from quora_han.tasks.task import Task


def better_sign(task: Task) -> int:
    return -1 if task.metric == "log_loss" else 1


def other_scorer(task: Task, answers: Answers, metric: str) -> Callable[[np.ndarray], float]:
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
