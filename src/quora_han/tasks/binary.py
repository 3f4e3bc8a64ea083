"""Where to cut one output's probabilities, so that `probability >= threshold` serves best.

Outputs that are each a yes or a no, and the task with just one of them.
"""

from pathlib import Path

import numpy as np

from quora_han.core.errors import InputError
from quora_han.tasks.labels import binary_labels
from quora_han.tasks.task import RowLocator, Task, Thresholds, expit, log_odds

SMOOTHING_BINS, SMOOTHING_WIDTH = 2000, 0.25  # The width is in log-odds.


def chosen_threshold(labels: np.ndarray, scores: np.ndarray, rule: float | str, aim: str) -> float:
    if not isinstance(rule, str):
        return rule
    if not labels.any():
        return 0.5
    search = smooth_threshold if rule == "smooth" else best_threshold
    return search(labels, scores, rule if ":" in rule else aim)


def best_cut(aim: str, hits: np.ndarray, flagged: np.ndarray, labels: np.ndarray) -> int:
    """Of rising cuts, the one that serves `aim`: a metric, or a promise such as recall:0.9."""
    positives, rows, (name, _, least) = labels.sum(), len(labels), aim.partition(":")
    gain = hits / (flagged + positives)  # Half of F1, which also serves metrics that need no cut.
    if name == "macro_f1":
        gain += (rows - positives - flagged + hits) / (2 * rows - positives - flagged)
    elif name == "accuracy":
        gain = 2 * hits - flagged
    elif name == "recall":
        gain = np.where(hits / positives >= float(least), hits / flagged, -1)
    elif name == "precision":  # Where no cut keeps the promise, the nearest wins.
        gain = hits / flagged + np.where(hits / flagged >= float(least), hits, 0)
    return int(np.argmax(gain))


def best_threshold(labels: np.ndarray, probabilities: np.ndarray, aim: str = "f1") -> float:
    cuts, ranks = np.unique(probabilities, return_inverse=True)
    hits, flagged = (np.bincount(ranks, part)[::-1].cumsum()[::-1] for part in (labels, None))
    return float(cuts[best_cut(aim, hits, flagged, labels)])


def smooth_threshold(labels: np.ndarray, probabilities: np.ndarray, aim: str = "f1") -> float:
    """The same, when a row near the threshold counts partly on each side. Luck moves it less."""
    odds = log_odds(probabilities)
    width = min(SMOOTHING_WIDTH, odds.std() / 4)  # A timid model's rows all lie within one width.
    if width < 1e-9:
        return best_threshold(labels, probabilities, aim)
    rows, edges = np.histogram(odds, SMOOTHING_BINS)
    positives = np.histogram(odds[labels == 1], SMOOTHING_BINS, (edges[0], edges[-1]))[0]
    cuts = (edges[1:] + edges[:-1]) / 2
    kernel = expit(np.arange(SMOOTHING_BINS - 1, -SMOOTHING_BINS, -1) * (cuts[1] - cuts[0]) / width)
    hits, flagged = (np.convolve(counts, kernel, "valid") for counts in (positives, rows))
    return float(expit(cuts[best_cut(aim, hits, flagged, labels)]))


class YesOrNo(Task):
    link = "sigmoid"

    def probabilities(self, logits: np.ndarray) -> np.ndarray:
        return expit(logits.astype(float, copy=False))

    def logits(self, probabilities: np.ndarray) -> np.ndarray:
        return log_odds(probabilities)

    def loss(self, targets: np.ndarray, logits: np.ndarray, weight: float) -> np.ndarray:
        return (1 + (weight - 1.0) * targets) * np.logaddexp(0, logits) - weight * targets * logits

    def loss_gradient(self, targets: np.ndarray, logits: np.ndarray, weight: float) -> np.ndarray:
        return (1 + (weight - 1.0) * targets) * expit(logits) - weight * targets

    def decide(self, probabilities: np.ndarray, decision: Thresholds) -> np.ndarray:
        return probabilities >= decision


class Binary(YesOrNo):
    """`classes` are the negative, then the positive."""

    name, outputs = "binary", 1

    def encode(self, columns: list[list[str]], place: RowLocator) -> np.ndarray:
        return binary_labels(columns[0], place, *self.classes)[:, None]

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

    def fit_thresholds(self, targets: np.ndarray, probabilities: np.ndarray) -> Thresholds:
        rule = self.threshold, self.metric
        return np.array([chosen_threshold(targets[:, 0], probabilities[:, 0], *rule)])

    def reported(self) -> list[str]:
        return list(dict.fromkeys([*super().reported(), "f1"]))

    def by_class(self, values: np.ndarray) -> np.ndarray:
        return np.concatenate([1 - values, values], axis=-1)

    def columns(self, stem: str) -> list[str]:
        return [stem]

    def predictions(self, decided: np.ndarray) -> np.ndarray:
        return decided[:, 0].astype(int)
