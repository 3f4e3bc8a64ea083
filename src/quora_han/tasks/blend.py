"""The blend of a run's members, and scoring that learns nothing from a row's own fold.

The members' probabilities are always one array of (rows, outputs, members).
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from quora_han.core.settings import MemberSettings
from quora_han.tasks.metrics import Predictions
from quora_han.tasks.task import Task, Thresholds

# The penalty on unequal weights. It decides on small data, and fades on large.
EQUAL_WEIGHT_PENALTY = 30.0
# The same for leaving stated shares. They may be wrong for a table, so they give way sooner.
STATED_WEIGHT_PENALTY = 8.0
WEIGHT_BOUNDS = (0, 10)
BIAS_BOUNDS = (-20, 20)


@dataclass(frozen=True)
class Blend:
    """A weighted sum of the members' logits. Each row is blended without regard to others."""

    weights: list[float]
    bias: float
    task: Task = field(repr=False)

    def __call__(self, probabilities: np.ndarray) -> np.ndarray:
        """(rows, outputs, members) -> (rows, outputs)."""
        if self.weights == [1] and self.bias == 0:  # A lone member passes through exactly.
            return probabilities[..., 0].copy()
        logits = self.task.logits(probabilities)
        return self.task.probabilities((logits * self.weights).sum(axis=-1) + self.bias)


def stated_shares(members: Sequence[MemberSettings]) -> np.ndarray | None:
    """The members' `blend_weight` as shares of 1, or None unless each of them states one."""
    weights = [member.blend_weight for member in members]
    if "auto" in weights:
        return None
    return np.array(weights) / np.sum(weights)


def fit_blend(
    task: Task, targets: np.ndarray, probabilities: np.ndarray, shares: np.ndarray | None = None
) -> Blend:
    """Lower the task's own loss, with a weight of 0 or more for each member and one bias.

    The weights are drawn toward `shares`, or without them toward each other.
    """
    from scipy.optimize import minimize  # An exported model runs without SciPy.

    members = probabilities.shape[-1]
    if members == 1 and not task.metrics[task.metric].needs_calibration:
        return Blend([1.0], 0.0, task)
    logits = task.logits(probabilities).reshape(-1, members)
    class_weights = task.class_weights(targets)
    penalty = EQUAL_WEIGHT_PENALTY if shares is None else STATED_WEIGHT_PENALTY

    def loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        weights, bias = parameters[:-1], parameters[-1]
        blended = (logits @ weights + bias).reshape(targets.shape)
        spread = weights - (weights.mean() if shares is None else shares)
        loss = (class_weights * task.loss(targets, blended, 1)).sum()
        loss += penalty * spread @ spread
        errors = (class_weights * task.loss_gradient(targets, blended, 1)).ravel()
        gradient = np.append(errors @ logits + 2 * penalty * spread, errors.sum())
        return loss / len(targets), gradient / len(targets)

    best = minimize(
        loss_and_gradient,
        x0=[1 / members] * members + [0],
        jac=True,
        bounds=[WEIGHT_BOUNDS] * members + [BIAS_BOUNDS],
        options={"gtol": 1e-7, "ftol": 1e-12},
    ).x
    return Blend(best[:-1].tolist(), float(best[-1]), task)


def cross_fit(
    task: Task,
    targets: np.ndarray,
    probabilities: np.ndarray,
    folds: np.ndarray,
    blank: list[int],
    shares: np.ndarray | None = None,
) -> tuple[Predictions, list[Thresholds]]:
    """Each fold's predictions, by a blend and thresholds that the other folds chose.

    The rows in `blank` have no words, and get the other folds' mean target. Also returns each
    fold's thresholds.
    """
    blended = np.empty(targets.shape)
    thresholds_by_fold = []
    decided_by_fold = []
    for fold in np.unique(folds):
        held_out = folds == fold
        others = ~held_out
        scores = fit_blend(task, targets[others], probabilities[others], shares)(probabilities)
        scores[blank] = targets[others].mean(axis=0)
        thresholds = task.fit_thresholds(targets[others], scores[others])
        blended[held_out] = scores[held_out]
        thresholds_by_fold.append(thresholds)
        decided_by_fold.append(task.decide(scores[held_out], thresholds))
    decided = np.empty(targets.shape, decided_by_fold[0].dtype)
    decided[np.argsort(folds, kind="stable")] = np.concatenate(decided_by_fold)
    return Predictions(targets, blended, decided), thresholds_by_fold
