"""The metrics. Each is a function of how often every row counts, so that resampling is cheap."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from quora_han.settings.catalog import OTHER_METRICS, find_part
from quora_han.tasks.task import Task

OTHER_METRIC_NAMES = ("accuracy", "auc", "log_loss")


class Answers(NamedTuple):
    targets: np.ndarray
    probabilities: np.ndarray
    decided: np.ndarray

    def take(self, rows: np.ndarray) -> "Answers":
        return Answers(*(part[rows] for part in self))


def score_of(task: Task, answers: Answers, metric: str = "") -> float:
    return float(scorer(task, answers, metric or task.metric)(np.ones(len(answers.targets))))


def scorer(task: Task, answers: Answers, metric: str) -> Callable[[np.ndarray], float]:
    targets, _, decided = answers
    if metric in OTHER_METRIC_NAMES:
        return find_part(OTHER_METRICS)(task, answers, metric)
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
