"""Outputs that are each a yes or a no, and the task with just one of them."""

from pathlib import Path

import numpy as np

from quora_han.base.errors import InputError
from quora_han.settings.catalog import ANY_LABELS, find_part
from quora_han.tasks.task import Decision, Place, Task, expit, log_odds
from quora_han.tasks.thresholds import chosen_threshold


class YesOrNo(Task):
    link = "sigmoid"

    def probabilities(self, logits: np.ndarray) -> np.ndarray:
        return expit(logits.astype(float, copy=False))

    def logits(self, probabilities: np.ndarray) -> np.ndarray:
        return log_odds(probabilities)

    def loss(self, targets: np.ndarray, logits: np.ndarray, weight: float) -> np.ndarray:
        return (1 + (weight - 1.0) * targets) * np.logaddexp(0, logits) - weight * targets * logits

    def slope(self, targets: np.ndarray, logits: np.ndarray, weight: float) -> np.ndarray:
        return (1 + (weight - 1.0) * targets) * expit(logits) - weight * targets

    def decide(self, probabilities: np.ndarray, decision: Decision) -> np.ndarray:
        return probabilities >= decision


class Binary(YesOrNo):
    """`classes` are the negative, then the positive."""

    name, outputs = "binary", 1

    def encode(self, columns: list[list[str]], place: Place) -> np.ndarray:
        return find_part(ANY_LABELS)(columns[0], place, *self.classes)[:, None]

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

    def fit_decision(self, targets: np.ndarray, probabilities: np.ndarray) -> Decision:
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
