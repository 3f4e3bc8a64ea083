"""A linear layer on a pretrained sentence encoder, which is itself never trained.

The texts are encoded once for the whole run, so a fold takes only the seconds of a regression.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from quora_han.core.settings import Settings
from quora_han.data.text_rules import TextRules
from quora_han.models.encoder_sources import pinned_encoder
from quora_han.models.features import Texts, encodings
from quora_han.models.learner import (
    FitInputs,
    FitResult,
    Learner,
    Parts,
    Predictor,
    SearchRanges,
    Weights,
)
from quora_han.models.linear_fit import LinearProblem
from quora_han.models.sentence_encoder import EncoderChoice

# L-BFGS stops after this many iterations, or when one would lower the mean loss by less than this.
ITERATIONS = 80
TOLERANCE = 1e-4
BLOCK_ROWS = 20_000  # The encodings are rotated this many at a time, to bound the memory.
# The penalties among which ridge regression chooses, and the limits of the `linear_c` that follows.
RIDGE_PENALTIES = np.geomspace(0.03, 300, 33)
LINEAR_C_RANGE = (0.3, 40.0)
LINEAR_C_FACTOR = 0.5  # Least squares overstates how well the classes part.


@dataclass(frozen=True)
class FrozenLearner(Learner[np.ndarray]):
    """`model=frozen`. Its weights are one matrix, (width + 1, outputs), with the bias last."""

    chooses_penalty: bool = False  # Whether `linear_c` is `auto`, and so follows each fold's rows.

    uses_encoder = True
    exported_kind = "frozen"

    def resolved(self, asked: Settings) -> Self:
        """Fetch the encoder, and pin its revision."""
        revision = pinned_encoder(EncoderChoice.of(self.member)).revision
        member = replace(self.member, encoder_revision=revision)
        return replace(self, member=member, chooses_penalty=asked.linear_c == "auto")

    def frozen_encoder(self) -> EncoderChoice:
        """The setting `encoder`."""
        return EncoderChoice.of(self.member)

    def prepare(self, texts: Texts) -> np.ndarray:
        """Each text's encoding, (texts, width)."""
        return encodings(texts, TextRules.of(self.member), self.frozen_encoder())

    def steps(self, rows: int) -> int:
        """A step is one iteration of L-BFGS over all the rows."""
        return ITERATIONS

    def fit(self, features: np.ndarray, fitting: FitInputs) -> FitResult:
        """Fit the layer on the encodings' principal components, where L-BFGS needs few steps."""
        components = PrincipalComponents(features, fitting.rows, fitting.row_weights)
        c = self.member.linear_c
        if self.chooses_penalty:
            c = suitable_c(components, fitting.targets, fitting.row_weights)
        positive_weight = self.member.positive_weight
        problem = LinearProblem(
            components, self.task, fitting.targets, fitting.row_weights, positive_weight, c
        )
        fitting.step_budget.begin()
        weights = problem.solve(TOLERANCE, fitting.step_budget.advance)
        return FitResult({"weights": components.on_encodings(weights), "linear_c": np.array(c)})

    def load(self, weights: Weights) -> "LayerPredictor":
        """The layer with these weights."""
        return LayerPredictor(weights["weights"])

    def search_ranges(self) -> SearchRanges:
        """The strength of the penalty, and the weight of the positive class."""
        return {"linear_c": (0.1, 100.0), "positive_weight": (1.0, 4.0)}

    def exported_parts(self, models: list[Weights], float_type: type[np.floating]) -> Parts:
        """Every model's weights. The export holds the encoder apart, once for all its members."""
        return {"weights.npy": np.stack([model["weights"] for model in models])}


@dataclass(frozen=True)
class LayerPredictor(Predictor[np.ndarray]):
    """One fitted layer."""

    weights: np.ndarray

    def logits(self, features: np.ndarray, rows: np.ndarray, threads: int = 1) -> np.ndarray:
        """The logits (len(rows), outputs)."""
        return features[rows] @ self.weights[:-1] + self.weights[-1]


class PrincipalComponents:
    """Some rows' encodings as the `Features` of a `LinearProblem`, with uncorrelated columns.

    They are centred, rotated, and scaled to a mean squared length of 1. A rotation does not change
    an L2 penalty, and the scale makes one penalty mean the same for every encoder.
    """

    def __init__(self, encodings: np.ndarray, rows: np.ndarray, row_weights: np.ndarray) -> None:
        blocks = [slice(start, start + BLOCK_ROWS) for start in range(0, len(rows), BLOCK_ROWS)]
        self.matrix = np.ones((len(rows), encodings.shape[1] + 1), np.float32)
        columns = self.matrix[:, :-1]
        for block in blocks:
            columns[block] = encodings[rows[block]]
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

    def on_encodings(self, weights: np.ndarray) -> np.ndarray:
        """The weights that give the same logits from the encodings as they came."""
        rotated_back = self.rotation @ weights[:-1]
        bias = weights[-1] - self.centre @ rotated_back
        return np.vstack([rotated_back, bias]).astype(np.float32)


def suitable_c(components: PrincipalComponents, targets: np.ndarray, weights: np.ndarray) -> float:
    """The inverse penalty for these rows: high where the classes part cleanly, and low in noise.

    On uncorrelated columns, ridge regression has its cross-validated error in closed form for every
    penalty (Golub, Heath and Wahba 1979). As in discriminant analysis, a logistic model's weights
    are about ridge's over the variance of its errors, so the best penalty converts to a `linear_c`.
    """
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
    return float(np.clip(LINEAR_C_FACTOR / (RIDGE_PENALTIES[best] * errors[best]), *LINEAR_C_RANGE))
