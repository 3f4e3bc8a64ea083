"""The folds, the F1 threshold, and the blend of members."""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, logit
from sklearn.metrics import precision_recall_curve
from sklearn.model_selection import StratifiedKFold

BLEND_PULL = 30.0  # Toward equal weights. It decides on small data, and fades on large.


def stratified_folds(labels: np.ndarray, folds: int, seed: int) -> np.ndarray:
    assigned = np.empty(len(labels), np.int16)
    splitter = StratifiedKFold(folds, shuffle=True, random_state=seed)
    for fold, (_, held_out) in enumerate(splitter.split(labels, labels)):
        assigned[held_out] = fold
    return assigned


def f1_of(labels: np.ndarray, predicted: np.ndarray) -> float:
    hits = np.count_nonzero(predicted & (labels == 1))
    return float(2 * hits / max(int(np.count_nonzero(predicted) + np.count_nonzero(labels)), 1))


def best_threshold(labels: np.ndarray, probabilities: np.ndarray) -> float:
    """The probability at which `probabilities >= threshold` has the highest F1."""
    precision, recall, thresholds = precision_recall_curve(labels, probabilities)
    f1 = 2 * precision * recall / np.maximum(precision + recall, 1e-300)
    return float(thresholds[np.argmax(f1[:-1])])


def member_logits(probabilities: np.ndarray) -> np.ndarray:
    return logit(np.clip(probabilities, 1e-7, 1 - 1e-7))


@dataclass(frozen=True)
class Blend:
    """A weighted sum of the members' log-odds. Each row is blended without regard to others."""

    weights: list[float]
    bias: float

    def __call__(self, probabilities: np.ndarray) -> np.ndarray:
        """(rows, members) -> (rows,)."""
        if len(self.weights) == 1:
            return probabilities[:, 0]
        return expit((member_logits(probabilities) * self.weights).sum(axis=1) + self.bias)


def fit_blend(labels: np.ndarray, probabilities: np.ndarray) -> Blend:
    """Logistic regression on the members' log-odds, with no weight below zero."""
    members = probabilities.shape[1]
    if members == 1:
        return Blend([1.0], 0.0)
    logits = member_logits(probabilities)

    def objective(values: np.ndarray) -> tuple[float, np.ndarray]:
        blended = logits @ values[:-1] + values[-1]
        spread, errors = values[:-1] - values[:-1].mean(), expit(blended) - labels
        loss = (np.logaddexp(0, blended) - labels * blended).sum() + BLEND_PULL * spread @ spread
        gradient = np.append(errors @ logits + 2 * BLEND_PULL * spread, errors.sum())
        return loss / len(labels), gradient / len(labels)

    start, bounds = [1 / members] * members + [0], [(0, 10)] * members + [(-20, 20)]
    fitted = minimize(
        objective, start, jac=True, bounds=bounds, options={"gtol": 1e-7, "ftol": 1e-12}
    )
    return Blend(fitted.x[:-1].tolist(), float(fitted.x[-1]))


def cross_fit(
    labels: np.ndarray, probabilities: np.ndarray, folds: np.ndarray, threshold: float | None
) -> tuple[np.ndarray, np.ndarray]:
    """Each row's blended probability and its threshold, both learned from the other folds."""
    blended, thresholds = np.empty(len(labels)), np.empty(len(labels))
    for fold in np.unique(folds):
        own, others = folds == fold, folds != fold
        scores = fit_blend(labels[others], probabilities[others])(probabilities)
        blended[own] = scores[own]
        thresholds[own] = (
            best_threshold(labels[others], scores[others]) if threshold is None else threshold
        )
    return blended, thresholds
