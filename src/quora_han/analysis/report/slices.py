"""Scores for parts of the out-of-fold rows."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from quora_han.tasks.many import class_names
from quora_han.tasks.metrics import Answers, score_of
from quora_han.tasks.task import Decision, Task

BAND_QUANTILES = (0.2, 0.4, 0.6, 0.8, 0.95, 0.99, 1)
LISTED_MIX_UPS = 10


@dataclass
class Band:
    name: str
    rows: int
    positives: int
    score: float


@dataclass
class ClassScore:
    name: str
    rows: int
    precision: float
    recall: float
    f1: float
    threshold: float | None


def score_by_size(task: Task, sizes: np.ndarray, answers: Answers) -> list[Band]:
    """Bands that follow the data, so that they suit questions and long documents alike."""
    bands, low = [], int(sizes.min())
    for high in np.unique(np.quantile(sizes, BAND_QUANTILES, method="lower")).tolist():
        own = answers.take((low <= sizes) & (sizes <= high))
        name = f"{low}–{high}" if low < high else str(high)
        bands.append(Band(name, len(own.targets), int(own.targets.sum()), score_of(task, own)))
        low = high + 1
    return bands


def score_by_class(task: Task, answers: Answers, decision: Decision) -> list[ClassScore]:
    """The worst first. Two classes have the confusion matrix instead."""
    if task.outputs == 1:
        return []
    targets, _, decided = answers
    totals = (part.sum(axis=0).tolist() for part in (targets, decided, targets * decided))
    cuts = decision.tolist() or [None] * task.outputs
    scores = [
        ClassScore(
            name, rows, hits / (said or 1), hits / (rows or 1), 2 * hits / (rows + said or 1), cut
        )
        for name, cut, rows, said, hits in zip(task.classes, cuts, *totals, strict=True)
    ]
    return sorted(scores, key=lambda score: score.f1)


def commonest_mix_ups(task: Task, answers: Answers) -> list[tuple[tuple[str, str], int]]:
    """Each is a row's label and its prediction, with how often they went together."""
    if task.outputs == 1:
        return []
    wrong = answers.take((answers.targets != answers.decided).any(axis=1))
    pairs = zip(
        *(class_names(task, part, ", ") for part in (wrong.targets, wrong.decided)), strict=True
    )
    return Counter(pairs).most_common(LISTED_MIX_UPS)


def confusion(labels: np.ndarray, predicted: np.ndarray) -> list[list[int]]:
    """Counts by label, then by prediction."""
    return np.bincount(2 * labels + predicted, minlength=4).reshape(2, 2).tolist()
