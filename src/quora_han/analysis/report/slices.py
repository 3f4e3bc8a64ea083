"""Scores for parts of the out-of-fold rows."""

from dataclasses import dataclass

import numpy as np

from quora_han.tasks.task import Task

BAND_QUANTILES = (0.2, 0.4, 0.6, 0.8, 0.95, 0.99, 1)


@dataclass
class Band:
    name: str
    rows: int
    positives: int
    f1: float


def score_by_size(
    task: Task, sizes: np.ndarray, targets: np.ndarray, decided: np.ndarray
) -> list[Band]:
    """F1 in bands that follow the data, so that they suit questions and long documents alike."""
    bands, low = [], int(sizes.min())
    for high in np.unique(np.quantile(sizes, BAND_QUANTILES, method="lower")).tolist():
        own = (low <= sizes) & (sizes <= high)
        name = f"{low}–{high}" if low < high else str(high)
        f1 = task.score(targets[own], decided[own])
        bands.append(Band(name, int(own.sum()), int(targets[own].sum()), f1))
        low = high + 1
    return bands


def confusion(labels: np.ndarray, predicted: np.ndarray) -> list[list[int]]:
    """Counts by label, then by prediction."""
    return np.bincount(2 * labels + predicted, minlength=4).reshape(2, 2).tolist()
