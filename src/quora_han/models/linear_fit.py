"""Fits a linear layer under the task's loss and an L2 penalty, by L-BFGS in float32.

With many classes there are millions of weights, and a general optimiser spends most of its time
and memory on them. This one uses the fact that the logits are linear in the weights: a line search
needs no product with the features, and the features' scales give a preconditioner.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from quora_han.tasks.task import Task

# L-BFGS remembers up to this many steps, within this much memory. Each takes twice the weights'.
MOST_REMEMBERED_STEPS = 5
HISTORY_BYTES = 150_000_000
# A step is long enough once the loss's gradient along it has shrunk to this share.
LINE_SEARCH_SHARE = 0.7
LINE_SEARCH_TRIES = 12


class Features(Protocol):
    """A matrix of (rows, width). Its last column is all ones, for a bias without a penalty."""

    def logits(self, weights: np.ndarray) -> np.ndarray:
        """The matrix times `weights` (width, outputs), as (rows, outputs)."""

    def gradient(self, errors: np.ndarray) -> np.ndarray:
        """The weights' gradient (width, outputs), from the logits' one (rows, outputs)."""

    def column_squares(self) -> np.ndarray:
        """About the sum of squares in each column, (width,)."""


class Centred:
    """Sparse `Features` as if each column's mean were taken off, which would make them dense.

    The bias makes up the difference, so the model is the same. But a shift of all rows at once is
    the direction in which the loss is steepest by far, and without it L-BFGS needs half the steps.
    """

    def __init__(self, features: Features, rows: int) -> None:
        self.features = features
        self.means = features.gradient(np.full((rows, 1), 1 / rows, np.float32))[:, 0]
        self.means[-1] = 0

    def shift(self, weights: np.ndarray) -> np.ndarray:
        """The logits of the mean row, without the bias, (outputs,)."""
        return np.einsum("i,ij->j", self.means, weights)

    def logits(self, weights: np.ndarray) -> np.ndarray:
        """The centred matrix times `weights`."""
        logits = self.features.logits(weights)
        logits -= self.shift(weights)
        return logits

    def gradient(self, errors: np.ndarray) -> np.ndarray:
        """The weights' gradient. Centring the errors is the same as centring the columns."""
        gradient = self.features.gradient(errors - errors.mean(axis=0))
        gradient[-1] = errors.sum(axis=0)
        return gradient

    def column_squares(self) -> np.ndarray:
        """Those of the features, which centring hardly changes."""
        return self.features.column_squares()


class Step(NamedTuple):
    """One step that L-BFGS remembers."""

    move: np.ndarray  # The change in the weights.
    change: np.ndarray  # The change in their gradient.
    curvature: float  # The dot product of the two.


@dataclass
class LinearProblem:
    """The summed loss of some rows, plus the squared weights over twice `c`."""

    features: Features
    task: Task
    targets: np.ndarray  # (rows, outputs)
    row_weights: np.ndarray  # (rows, 1)
    positive_weight: float
    c: float

    def solve(
        self, tolerance: float, go_on: Callable[[], bool], start: np.ndarray | None = None
    ) -> np.ndarray:
        """The weights (width, outputs), from `start` or else from the classes' base rates.

        It stops when `go_on`, which is asked after each step, says no, or when a step promises to
        lower the mean loss by less than `tolerance`.
        """
        squares = self.features.column_squares()
        penalty = np.append(np.full(len(squares) - 1, 1 / self.c), 0).astype(np.float32)[:, None]
        if start is None:
            start = np.zeros((len(squares), self.task.outputs), np.float32)
            start[-1] = self.task.initial_logits(self.targets)
        weights = start.copy()
        logits = self.features.logits(weights)
        errors = self.errors(logits)
        gradient = self.features.gradient(errors) + penalty * weights
        remembered = np.clip(HISTORY_BYTES // (2 * weights.nbytes), 1, MOST_REMEMBERED_STEPS)
        history: deque[Step] = deque(maxlen=int(remembered))

        while True:
            # The mean squared error stands in for the loss's second derivative, which it tracks.
            sharpness = max(dot(errors, errors) / errors.size, 1e-6)
            scales = 1 / (np.float32(sharpness) * squares.astype(np.float32)[:, None] + penalty)
            move = descent_direction(gradient, history, scales)
            descent = dot(gradient, move)
            if -descent <= tolerance * len(self.targets):
                return weights
            logit_move = self.features.logits(move)
            penalised = penalty * move
            penalty_terms = dot(weights, penalised), dot(move, penalised)
            del penalised
            length, errors = self.line_search(logits, logit_move, descent, *penalty_terms)

            move *= length
            weights += move
            logits += length * logit_move
            change = gradient  # Its memory is used again.
            gradient = self.features.gradient(errors)
            gradient += penalty * weights
            np.subtract(gradient, change, out=change)
            if (curvature := dot(move, change)) > 0:
                history.append(Step(move, change, curvature))
            if not go_on():
                return weights

    def errors(self, logits: np.ndarray) -> np.ndarray:
        """The loss's gradient with respect to the logits, (rows, outputs) float32."""
        errors = self.task.loss_gradient(self.targets, logits, self.positive_weight)
        errors *= self.row_weights
        return errors.astype(np.float32)

    def line_search(
        self, logits: np.ndarray, move: np.ndarray, descent: float, offset: float, growth: float
    ) -> tuple[float, np.ndarray]:
        """How far to go along a direction that moves the logits by `move`, and the errors there.

        The loss is convex, so its gradient along the line is enough to find its least. That starts
        at `descent`, and the penalty's part of it is `offset + length * growth`.
        """
        short, long = (0.0, descent), None  # Each is a length, and the gradient there.
        length = 1.0
        for tries_left in reversed(range(LINE_SEARCH_TRIES)):
            errors = self.errors(logits + length * move)
            along = dot(errors, move) + offset + length * growth
            if abs(along) <= LINE_SEARCH_SHARE * -descent or not tries_left:
                break
            if along < 0:
                short = length, along
            else:
                long = length, along
            if long is None:
                length *= 3
            else:  # Where a straight line through the two would cross zero, but not near an end.
                share = min(max(short[1] / (short[1] - long[1]), 0.1), 0.9)
                length = short[0] + share * (long[0] - short[0])
        return length, errors


def descent_direction(gradient: np.ndarray, history: deque[Step], scales: np.ndarray) -> np.ndarray:
    """The two loops of L-BFGS (Nocedal 1980). `scales` is the guess at the inverse Hessian."""
    direction = np.negative(gradient, order="C")
    shares = []
    for step in reversed(history):
        shares.append(dot(step.move, direction) / step.curvature)
        add_multiple(direction, -shares[-1], step.change)
    if history:
        last = history[-1]
        by_row = np.einsum("ij,ij->i", last.change, last.change)
        scales = scales * np.float32(last.curvature / dot(by_row[:, None], scales))
    direction *= scales
    for step in history:
        share = shares.pop() - dot(step.change, direction) / step.curvature
        add_multiple(direction, share, step.move)
    return direction


def dot(one: np.ndarray, other: np.ndarray) -> float:
    """The sum of the products of two matrices' entries. BLAS's would depend on its threads."""
    return float(np.einsum("ij,ij->i", one, other).sum(dtype=float))


def add_multiple(total: np.ndarray, factor: float, term: np.ndarray) -> None:
    """`total += factor * term` for float32 matrices, in one pass and with no copy."""
    from scipy.linalg.blas import saxpy

    saxpy(term.reshape(-1), total.reshape(-1), a=factor)
