"""A linear layer on a dense matrix, as `frozen` and `table` both fit one."""

from typing import Protocol

import numpy as np

from quora_han.models.learner import Features, FitInputs, Weights
from quora_han.models.penalty import PenalisedLearner, searched_c
from quora_han.tasks.task import Task

# L-BFGS stops after this many iterations, or when one would lower the mean loss by less than this.
ITERATIONS = 80
TOLERANCE = 1e-4
BLOCK_ROWS = 20_000  # A matrix is worked on this many rows at a time, to bound the memory.
RIDGE_PENALTIES = np.geomspace(0.03, 300, 33)  # Ridge regression chooses among these.


class Matrix(Protocol):
    """An array of (rows, width), or something that makes a part of one when it is asked."""

    def __getitem__(self, rows: np.ndarray, /) -> np.ndarray:
        """The rows with these numbers."""


class DenseLayerLearner(PenalisedLearner[Features]):
    """Under "weights" it keeps one matrix, (width + 1, outputs), with the bias last."""

    def steps(self, rows: int) -> int:
        """A step is one iteration of L-BFGS over all the rows."""
        return ITERATIONS

    def fit_layer(self, matrix: Matrix, fitting: FitInputs) -> Weights:
        """Fit the layer on the matrix's principal components, where L-BFGS needs few steps."""
        components = PrincipalComponents(matrix, fitting.rows, fitting.row_weights)
        problem = self.problem(components, fitting)
        if self.chooses_penalty and fitting.groups is None:
            problem.c = suitable_c(components, self.task, fitting.targets, fitting.row_weights)
        elif self.chooses_penalty:  # The closed form would count on the rest of a row's group.
            problem.c = searched_c(problem, fitting, TOLERANCE)
        fitting.step_budget.begin()
        weights = problem.solve(TOLERANCE, fitting.step_budget.advance)
        return {"weights": components.on_matrix(weights), "linear_c": np.array(problem.c)}


def layer_logits(matrix: Matrix, rows: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The logits (..., len(rows), outputs) of layers with weights (..., width + 1, outputs)."""
    blocks = np.split(rows, range(BLOCK_ROWS, len(rows), BLOCK_ROWS))
    products = np.concatenate([matrix[block] @ weights[..., :-1, :] for block in blocks], axis=-2)
    return products + weights[..., -1:, :]


class PrincipalComponents:
    """Some rows of a matrix as the `Features` of a `LinearProblem`, with uncorrelated columns.

    They are centred, rotated, and scaled to a mean squared length of 1. A rotation does not change
    an L2 penalty, and the scale makes one penalty mean the same for every matrix.
    """

    def __init__(self, matrix: Matrix, rows: np.ndarray, row_weights: np.ndarray) -> None:
        blocks = [slice(start, start + BLOCK_ROWS) for start in range(0, len(rows), BLOCK_ROWS)]
        self.matrix = np.ones((len(rows), matrix[rows[:1]].shape[1] + 1), np.float32)
        columns = self.matrix[:, :-1]
        for block in blocks:
            columns[block] = matrix[rows[block]]
        self.centre = np.einsum("i,ij->j", row_weights[:, 0], columns) / len(rows)

        weighted = ((columns[at] - self.centre) * np.sqrt(row_weights[at]) for at in blocks)
        squares, axes = np.linalg.eigh(sum(part.T @ part for part in weighted))
        mean_square = max(squares.sum() / len(rows), 1e-12)
        self.rotation = axes / np.sqrt(mean_square)
        self.squares = np.append(np.maximum(squares, 0) / mean_square, len(rows))
        for block in blocks:
            columns[block] = (columns[block] - self.centre) @ self.rotation

    def logits(self, weights: np.ndarray) -> np.ndarray:
        """The matrix times `weights` (width + 1, outputs), as (rows, outputs)."""
        return self.matrix @ weights

    def gradient(self, errors: np.ndarray) -> np.ndarray:
        """The weights' gradient, from the logits' one (rows, outputs)."""
        return self.matrix.T @ errors

    def column_squares(self) -> np.ndarray:
        """Each column's weighted sum of squares."""
        return self.squares

    def on_matrix(self, weights: np.ndarray) -> np.ndarray:
        """The weights that give the same logits from the matrix as it came."""
        rotated_back = self.rotation @ weights[:-1]
        bias = weights[-1] - self.centre @ rotated_back
        return np.vstack([rotated_back, bias]).astype(np.float32)


def suitable_c(
    components: PrincipalComponents, task: Task, targets: np.ndarray, weights: np.ndarray
) -> float:
    """The inverse penalty for these rows: high where the targets follow cleanly, and low in noise.

    On uncorrelated columns, ridge regression has its cross-validated error in closed form for every
    penalty (Golub, Heath and Wahba 1979). The task converts the best one to suit its own loss.
    """
    targets = task.link_targets(targets)
    rows = len(targets)
    centred = targets - (weights * targets).mean(axis=0)
    squares = components.squares[:-1]
    products = components.gradient((weights * centred).astype(np.float32))[:-1]
    explained = (products.astype(float) ** 2).sum(axis=1) / np.maximum(squares, 1e-6)

    kept = squares / (squares + RIDGE_PENALTIES[:, None])  # (penalties, width)
    residuals = (weights * centred**2).sum() - ((2 * kept - kept**2) * explained).sum(axis=1)
    freedom = np.maximum(rows - 1 - kept.sum(axis=1), 1e-3)
    errors = np.maximum(residuals, 1e-9) * rows / freedom**2 / targets.shape[1]
    best = errors.argmin()
    return float(task.inverse_penalty(RIDGE_PENALTIES[best], errors[best]))
