"""One class of many: a softmax, and the likeliest wins."""

from pathlib import Path

import numpy as np

from quora_han.core.errors import InputError
from quora_han.tasks.labels import class_numbers, warn_of_rare
from quora_han.tasks.multilabel import ManyOutputs, label_columns
from quora_han.tasks.task import RowLocator, Thresholds


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


class Multiclass(ManyOutputs):
    """No class is the positive one, so the loss leaves `weight` out."""

    name, link = "multiclass", "softmax"

    def encode(self, columns: list[list[str]], place: RowLocator) -> np.ndarray:
        if len(columns) == 1:
            numbers = class_numbers(columns[0], self.classes, place)
            return np.eye(self.outputs, dtype=np.int8)[numbers]
        targets = label_columns(columns, self.classes, place)
        if len(wrong := np.flatnonzero(targets.sum(axis=1) != 1)):
            raise InputError(
                f"{place(wrong[0])}: {targets[wrong[0]].sum()} classes are marked, not one. "
                "Correct the row, or pass --set task=multilabel."
            )
        return targets

    def strata(self, targets: np.ndarray) -> np.ndarray:
        return targets.argmax(axis=1)

    def check(self, targets: np.ndarray, folds: int, source: Path) -> None:
        if np.count_nonzero(targets.any(axis=0)) < 2:
            raise InputError(f"{source}: one class only. Add rows, or check label_column.")
        if isinstance(self.threshold, float) or ":" in str(self.threshold):
            raise InputError(
                f"threshold={self.threshold} has no meaning where the likeliest of "
                f"{self.outputs} classes wins. Leave it out, or pass --set task=multilabel."
            )
        warn_of_rare(self.classes, targets, folds, source)

    def probabilities(self, logits: np.ndarray) -> np.ndarray:
        return np.exp(log_softmax(logits.astype(float, copy=False)))

    def logits(self, probabilities: np.ndarray) -> np.ndarray:
        return np.log(np.maximum(probabilities, 1e-15))

    def loss(self, targets: np.ndarray, logits: np.ndarray, weight: float) -> np.ndarray:
        return -log_softmax(logits) * targets

    def loss_gradient(self, targets: np.ndarray, logits: np.ndarray, weight: float) -> np.ndarray:
        return self.probabilities(logits) - targets

    def fit_thresholds(self, targets: np.ndarray, probabilities: np.ndarray) -> Thresholds:
        return np.empty(0)

    def decide(self, probabilities: np.ndarray, decision: Thresholds) -> np.ndarray:
        return np.eye(self.outputs, dtype=bool)[probabilities.argmax(axis=1)]
