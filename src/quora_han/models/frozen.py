"""A linear layer on a pretrained sentence encoder, which is itself never trained.

The texts are encoded once for the whole run, so a fold takes only the seconds of a regression.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from quora_han.core.settings import Settings
from quora_han.data.text_rules import TextRules
from quora_han.models.dense_layer import DenseLayerLearner, layer_logits
from quora_han.models.encoder_sources import pinned_encoder
from quora_han.models.features import Texts
from quora_han.models.learner import FitInputs, FitResult, Parts, Predictor, Weights
from quora_han.models.row_features import RowEncodings, row_encodings
from quora_han.models.sentence_encoder import EncoderChoice


class FrozenLearner(DenseLayerLearner[RowEncodings]):
    """`model=frozen`."""

    uses_encoder = True
    exported_kind = "frozen"

    def resolved(self, asked: Settings) -> Self:
        """Fetch the encoder, and pin its revision."""
        revision = pinned_encoder(EncoderChoice.of(self.member)).revision
        member = replace(self.member, encoder_revision=revision)
        return replace(super().resolved(asked), member=member)

    def frozen_encoder(self) -> EncoderChoice:
        """The setting `encoder`."""
        return EncoderChoice.of(self.member)

    def prepare(self, texts: Texts) -> RowEncodings:
        """Each row's encoding, or the comparison of its two."""
        return row_encodings(texts, TextRules.of(self.member), self.frozen_encoder())

    def fit(self, features: RowEncodings, fitting: FitInputs) -> FitResult:
        """Fit the layer."""
        return FitResult(self.fit_layer(features, fitting))

    def load(self, weights: Weights) -> "LayerPredictor":
        """The layer with these weights."""
        return LayerPredictor(weights["weights"])

    def exported_parts(self, models: list[Weights], float_type: type[np.floating]) -> Parts:
        """Every model's weights. The export holds the encoder apart, once for all its members."""
        return {"weights.npy": np.stack([model["weights"] for model in models])}


@dataclass(frozen=True)
class LayerPredictor(Predictor[RowEncodings]):
    """One fitted layer."""

    weights: np.ndarray

    def logits(self, features: RowEncodings, rows: np.ndarray, threads: int = 1) -> np.ndarray:
        """The logits (len(rows), outputs)."""
        return layer_logits(features, rows, self.weights)
