"""A task and a learner that the package knows nothing of. Workers import them from here."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from quora_han.core.errors import InputError
from quora_han.core.settings import column_names
from quora_han.models.learner import FitResult, Learner, Predictor
from quora_han.tasks.metrics import Metric, mean_scorer
from quora_han.tasks.task import Task


class Amount(Task):
    """A number for each row. It has no classes, no thresholds, and a metric of its own."""

    name = "amount"
    metrics: ClassVar = {"mean_error": Metric("mean error", higher_is_better=False)}
    default_metric = "mean_error"
    link = "identity"
    ranking_name = "correlation"

    @classmethod
    def classes_in(cls, columns, locate, settings):
        return column_names(settings.label_column)

    def encode(self, columns, locate):
        return np.array(columns, float).T

    def strata(self, targets):
        return (targets[:, 0] > np.median(targets)).astype(int)

    def check(self, targets, folds, source):
        if not np.ptp(targets):
            raise InputError(f"{source}: every amount is the same.")

    def probabilities(self, logits):
        return logits.astype(float)

    def logits(self, probabilities):
        return probabilities

    def loss(self, targets, logits, positive_weight):
        return (logits - targets) ** 2 / 2

    def loss_gradient(self, targets, logits, positive_weight):
        return logits - targets

    def decide(self, probabilities, thresholds):
        return probabilities

    def scorer(self, predictions, metric):
        return mean_scorer(np.abs(predictions.decided - predictions.targets).mean(axis=1))

    def ranking_score(self, targets, probabilities):
        return float(np.corrcoef(targets.ravel(), probabilities.ravel())[0, 1])

    def predictions(self, decided):
        return decided[:, 0]


@dataclass(frozen=True)
class LinePredictor(Predictor):
    line: np.ndarray

    def logits(self, features, rows, threads=1):
        return features[rows] @ self.line


class LengthLearner(Learner):
    """A straight line through a text's length, fitted to any task's loss by gradient descent."""

    def prepare(self, texts):
        lengths = np.array([len(text) for text in texts.strings])
        return np.column_stack([lengths / 50 - 1, np.ones(len(lengths))])

    def steps(self, rows):
        return 300

    def fit(self, features, fitting):
        own = features[fitting.rows]
        line = np.zeros((2, self.task.outputs))
        fitting.step_budget.begin()
        while fitting.step_budget.advance():
            line -= own.T @ self.task.loss_gradient(fitting.targets, own @ line, 1) / len(own)
        point = {"epoch": 1.0} | fitting.curve_point(LinePredictor(line))
        return FitResult({"line": line}, [point])

    def load(self, weights):
        return LinePredictor(weights["line"])
