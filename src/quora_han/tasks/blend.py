"""The blend of members, and scoring that learns nothing from a row's own fold."""

from dataclasses import dataclass, field

import numpy as np

from quora_han.tasks.binary import Binary
from quora_han.tasks.metrics import Predictions
from quora_han.tasks.task import Task, Thresholds

BLEND_PULL = 30.0  # Toward equal weights. It decides on small data, and fades on large.


@dataclass(frozen=True)
class Blend:
    """A weighted sum of the members' logits. Each row is blended without regard to others."""

    weights: list[float]
    bias: float
    task: Task = field(default=Binary(), repr=False)

    def __call__(self, probabilities: np.ndarray) -> np.ndarray:
        """(rows, outputs, members) -> (rows, outputs)."""
        if (self.weights, self.bias) == ([1], 0):
            return probabilities[..., 0].copy()
        logits = self.task.logits(probabilities)
        return self.task.probabilities((logits * self.weights).sum(axis=-1) + self.bias)


def fit_blend(task: Task, targets: np.ndarray, probabilities: np.ndarray) -> Blend:
    """Logistic regression on the members' logits, with no weight below zero."""
    from scipy.optimize import minimize

    members = probabilities.shape[-1]
    if members == 1 and task.metric != "log_loss":  # Only log loss gains from calibrating.
        return Blend([1.0], 0.0, task)
    logits, class_weights = (
        task.logits(probabilities).reshape(-1, members),
        task.class_weights(targets),
    )

    def objective(values: np.ndarray) -> tuple[float, np.ndarray]:
        blended = (logits @ values[:-1] + values[-1]).reshape(targets.shape)
        spread = values[:-1] - values[:-1].mean()
        errors = (class_weights * task.loss_gradient(targets, blended, 1)).ravel()
        loss = (class_weights * task.loss(targets, blended, 1)).sum() + BLEND_PULL * spread @ spread
        gradient = np.append(errors @ logits + 2 * BLEND_PULL * spread, errors.sum())
        return loss / len(targets), gradient / len(targets)

    start, bounds = [1 / members] * members + [0], [(0, 10)] * members + [(-20, 20)]
    options = {"gtol": 1e-7, "ftol": 1e-12}
    fitted = minimize(objective, start, jac=True, bounds=bounds, options=options)
    return Blend(fitted.x[:-1].tolist(), float(fitted.x[-1]), task)


def cross_fit(
    task: Task, targets: np.ndarray, probabilities: np.ndarray, folds: np.ndarray, blank: list
) -> tuple[Predictions, list[Thresholds]]:
    """Each fold's answers, from a blend and a decision that the other folds chose."""
    blended, decided, decisions = np.empty(targets.shape), np.empty(targets.shape, bool), []
    for fold in np.unique(folds):
        own, others = folds == fold, folds != fold
        scores = fit_blend(task, targets[others], probabilities[others])(probabilities)
        scores[blank] = targets[others].mean(axis=0)
        decisions.append(task.fit_thresholds(targets[others], scores[others]))
        blended[own], decided[own] = scores[own], task.decide(scores[own], decisions[-1])
    return Predictions(targets, blended, decided), decisions
