"""Two classes: one logit, and the threshold with the best F1."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import expit, logit
from sklearn.metrics import average_precision_score, precision_recall_curve

from quora_han.base.errors import InputError
from quora_han.settings.settings import RunSettings
from quora_han.tasks.labels import binary_labels
from quora_han.tasks.task import Decision, Place, Task

SMOOTHING_WIDTH = 0.25  # In log-odds.
SMOOTHING_BINS = 2000


@dataclass(frozen=True)
class Binary(Task):
    positive_label: str = "1"
    threshold: float | str = "auto"
    outputs, metric, link = 1, "f1", "sigmoid"

    def encode(self, spellings: list[str], place: Place) -> np.ndarray:
        return binary_labels(spellings, place, self.positive_label)[:, None]

    def strata(self, targets: np.ndarray) -> np.ndarray:
        return targets[:, 0]

    def check(self, targets: np.ndarray, folds: int, source: Path) -> None:
        positives = int(targets.sum())
        count, kind = min((positives, "positive"), (len(targets) - positives, "negative"))
        if count == 0:
            raise InputError(
                f"{source}: one class only, as no row is {kind}. Add rows of both classes, "
                "or check the settings label_column and positive_label."
            )
        if count < folds:
            raise InputError(
                f"{source}: fewer {kind} rows ({count}) than folds ({folds}). "
                "Add rows, or lower the setting folds."
            )

    def probabilities(self, logits: np.ndarray) -> np.ndarray:
        return expit(logits.astype(float, copy=False))

    def logits(self, probabilities: np.ndarray) -> np.ndarray:
        return logit(np.clip(probabilities, 1e-7, 1 - 1e-7))

    def loss(self, targets: np.ndarray, logits: np.ndarray, weight: float) -> np.ndarray:
        return np.where(targets, weight, 1.0) * (np.logaddexp(0, logits) - targets * logits)

    def slope(self, targets: np.ndarray, logits: np.ndarray, weight: float) -> np.ndarray:
        return np.where(targets, weight, 1.0) * (expit(logits) - targets)

    def fit_decision(self, targets: np.ndarray, probabilities: np.ndarray) -> Decision:
        if not isinstance(self.threshold, str):
            return np.full(self.outputs, self.threshold)
        search = smooth_threshold if self.threshold == "smooth" else best_threshold
        return np.array(list(map(search, targets.T, probabilities.T)))

    def decide(self, probabilities: np.ndarray, decision: Decision) -> np.ndarray:
        return probabilities >= decision

    def score(self, targets: np.ndarray, decided: np.ndarray, counts: ArrayLike = 1) -> float:
        """F1, with each row counted `counts` times."""
        hits, marked = (targets * decided).sum(axis=1), (targets + decided).sum(axis=1)
        return float(2 * (hits * counts).sum() / max((marked * counts).sum(), 1))

    def average_precision(self, targets: np.ndarray, scores: np.ndarray) -> float:
        return float(average_precision_score(targets.ravel(), scores.ravel()))

    def plain(self, values: np.ndarray) -> np.ndarray:
        return values[..., 0]

    def columns(self, stem: str) -> list[str]:
        return [stem]


def task_for(settings: RunSettings) -> Task:
    return Binary(settings.positive_label, settings.threshold)


def best_threshold(labels: np.ndarray, probabilities: np.ndarray) -> float:
    """The probability at which `probabilities >= threshold` has the highest F1."""
    precision, recall, thresholds = precision_recall_curve(labels, probabilities)
    f1 = 2 * precision * recall / np.maximum(precision + recall, 1e-300)
    return float(thresholds[np.argmax(f1[:-1])])


def smooth_threshold(labels: np.ndarray, probabilities: np.ndarray) -> float:
    """The same, when a row near the threshold counts partly on each side. Luck moves it less."""
    odds = Binary().logits(probabilities)
    width = min(SMOOTHING_WIDTH, odds.std() / 4)  # A timid model's rows all lie within one width.
    if width < 1e-9:
        return best_threshold(labels, probabilities)
    rows, edges = np.histogram(odds, SMOOTHING_BINS)
    positives = np.histogram(odds[labels == 1], SMOOTHING_BINS, (edges[0], edges[-1]))[0]
    cuts = (edges[1:] + edges[:-1]) / 2
    kernel = expit(np.arange(SMOOTHING_BINS - 1, -SMOOTHING_BINS, -1) * (cuts[1] - cuts[0]) / width)
    hits, flagged = (np.convolve(counts, kernel, "valid") for counts in (positives, rows))
    return float(expit(cuts[np.argmax(hits / (flagged + positives.sum()))]))
