"""The blend of a run's members, and scoring that learns nothing from a row's own fold.

The members' probabilities are always one array of (rows, outputs, members).
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np

from quora_han.core.settings import SIDE_MODEL, MemberSettings
from quora_han.tasks.metrics import Predictions
from quora_han.tasks.task import Task, Thresholds

# The penalty on unequal weights. It decides on small data, and fades on large.
EQUAL_WEIGHT_PENALTY = 30.0
# The same for leaving stated shares. They may be wrong for a table, so they give way sooner.
STATED_WEIGHT_PENALTY = 8.0
# Where a side member's weight starts. It would be 1 if the text told nothing of what it knows.
SIDE_WEIGHT = 0.7
WEIGHT_BOUNDS = (0, 10)
BIAS_BOUNDS = (-20, 20)


@dataclass(frozen=True)
class Blend:
    """A weighted sum of the members' logits. Each row is blended without regard to others."""

    weights: list[float]
    bias: float | list[float]  # One for all outputs, or one for each.
    task: Task = field(repr=False)

    def __call__(self, probabilities: np.ndarray) -> np.ndarray:
        """(rows, outputs, members) -> (rows, outputs)."""
        if self.weights == [1] and self.bias == 0:  # A lone member passes through exactly.
            return probabilities[..., 0].copy()
        logits = self.task.logits(probabilities)
        return self.task.probabilities((logits * self.weights).sum(axis=-1) + self.bias)


class BlendPrior(NamedTuple):
    """What the blend's weights are drawn toward, where the rows are too few to decide.

    Members that read the text say much the same, so they share one vote: in stated `shares`, or
    else equally. A member that reads side columns knows something else, so its vote comes on top.
    """

    shares: np.ndarray | None = None  # Of the members that read the text.
    side_members: tuple[int, ...] = ()  # The places of the others.

    @classmethod
    def of(cls, members: Sequence[MemberSettings]) -> Self:
        """That of these members. They have shares if each one states a `blend_weight`."""
        weights = [member.blend_weight for member in members if member.model != SIDE_MODEL]
        side = tuple(at for at, member in enumerate(members) if member.model == SIDE_MODEL)
        if not weights:
            return cls()
        return cls(None if "auto" in weights else np.array(weights) / np.sum(weights), side)

    def spread(self, weights: np.ndarray) -> np.ndarray:
        """How far each weight is from where it is drawn to."""
        spread = weights - SIDE_WEIGHT
        of_text = np.delete(np.arange(len(weights)), self.side_members)
        usual = weights[of_text].mean() if self.shares is None else self.shares
        spread[of_text] = weights[of_text] - usual
        return spread


EQUAL_SHARES = BlendPrior()


def fit_blend(
    task: Task, targets: np.ndarray, probabilities: np.ndarray, prior: BlendPrior = EQUAL_SHARES
) -> Blend:
    """Lower the task's own loss, with a weight of 0 or more for each member and one bias."""
    from scipy.optimize import minimize  # An exported model runs without SciPy.

    members = probabilities.shape[-1]
    if members == 1:
        if not task.needs_calibration:
            return Blend([1.0], 0.0, task)
        prior = BlendPrior(np.ones(1))  # Or a few rows that are all right would make it certain.
    # The text's members bring each output's base rate, so a side member adds only its news.
    side = list(prior.side_members)
    base_rates = task.initial_logits(targets)
    logits = task.logits(probabilities).copy()
    logits[..., side] -= base_rates[:, None]
    logits = logits.reshape(-1, members)
    class_weights = task.class_weights(targets)
    penalty = EQUAL_WEIGHT_PENALTY if prior.shares is None else STATED_WEIGHT_PENALTY

    def loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        weights, bias = parameters[:-1], parameters[-1]
        blended = (logits @ weights + bias).reshape(targets.shape)
        spread = prior.spread(weights)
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
    weights, bias = best[:-1], best[-1]
    if side:
        bias = task.squeeze(bias - weights[side].sum() * base_rates)
    return Blend(weights.tolist(), bias.tolist(), task)


def cross_fit(
    task: Task,
    targets: np.ndarray,
    probabilities: np.ndarray,
    folds: np.ndarray,
    blank: list[int],
    prior: BlendPrior = EQUAL_SHARES,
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
        scores = fit_blend(task, targets[others], probabilities[others], prior)(probabilities)
        scores[blank] = targets[others].mean(axis=0)
        thresholds = task.fit_thresholds(targets[others], scores[others])
        blended[held_out] = scores[held_out]
        thresholds_by_fold.append(thresholds)
        decided_by_fold.append(task.decide(scores[held_out], thresholds))
    decided = np.empty(targets.shape, decided_by_fold[0].dtype)
    decided[np.argsort(folds, kind="stable")] = np.concatenate(decided_by_fold)
    return Predictions(targets, blended, decided), thresholds_by_fold
