"""A pretrained encoder as a learner.

PyTorch is imported only when a transformer fits, predicts or is exported.
"""

import math
from dataclasses import replace
from typing import Self

import numpy as np

from quora_han.core.logs import log
from quora_han.core.settings import Settings
from quora_han.data.text_rules import TextRules
from quora_han.models.devices import PYTORCH
from quora_han.models.encoders import find_encoder, require_extra
from quora_han.models.features import PackedStrings, Texts, packed_strings
from quora_han.models.learner import (
    FitInputs,
    FitResult,
    Learner,
    Parts,
    Predictor,
    SearchRanges,
    Weights,
)

# A learning rate above this draws a warning, as it would undo the encoder's pretraining.
DESTRUCTIVE_RATE = 5e-4


class TransformerLearner(Learner[PackedStrings]):
    """`model=transformer`: the pretrained `encoder`, fine-tuned under a new last layer."""

    uses_encoder = True
    gpu_library = PYTORCH
    can_be_student = True
    exported_kind = "encoders"

    def resolved(self, asked: Settings) -> Self:
        """Fetch the encoder, and pin its revision so that every fold starts from the same files.

        An encoder knows the language already, so `auto` gives half a network's epochs and batch.
        It has yet to learn to compare two texts, so pairs get twice the steps, in smaller batches.
        """
        require_extra("torch", "transformers")
        member = self.member
        if asked.epochs == "auto":
            member = replace(member, epochs=math.ceil(member.epochs / 2))
        if asked.batch_size == "auto":
            member = replace(
                member, batch_size=math.ceil(member.batch_size / 2 / self.texts_per_row)
            )
        revision = find_encoder(member.encoder, member.encoder_revision).revision
        log.info("encoder: %s at %.19s", member.encoder, revision)
        if member.learning_rate > DESTRUCTIVE_RATE:
            log.warning("so high a learning_rate erases what an encoder knows. Try 0.0001")
        return replace(self, member=replace(member, encoder_revision=revision))

    def prepare(self, texts: Texts) -> PackedStrings:
        """Clean the texts. Each job tokenises its own rows, with the encoder's tokeniser."""
        return packed_strings(texts, TextRules.of(self.member))

    def steps(self, rows: int) -> int:
        """A step is one batch."""
        return math.ceil(rows / self.member.batch_size) * self.member.epochs

    def fit(self, features: PackedStrings, fitting: FitInputs) -> FitResult:
        """Fine-tune the encoder with PyTorch."""
        from quora_han.models.transformer_torch import FineTuning

        return FineTuning(self.member, self.task, features, fitting).run()

    def load(self, weights: Weights) -> Predictor[PackedStrings]:
        """The fine-tuned encoder. It needs none of the pretrained one's files."""
        require_extra("torch", "transformers")
        from quora_han.models.transformer_torch import EncoderModel

        return EncoderModel.restored(weights, self.member, self.task)

    def free_gpu_memory(self) -> None:
        """PyTorch keeps the memory of freed tensors until it is asked for it."""
        from quora_han.models.transformer_torch import empty_gpu_cache

        empty_gpu_cache()

    def search_ranges(self) -> SearchRanges:
        """How fast and how long the encoder is fine-tuned."""
        return {"learning_rate": (1e-5, 3e-4), "epochs": (1, 5)}

    def exported_parts(self, models: list[Weights], float_type: type[np.floating]) -> Parts:
        """An ONNX graph for each model, and the tokeniser. The weights stay in half precision."""
        require_extra("torch", "transformers", "onnxscript")
        from quora_han.models.transformer_onnx import encoder_parts

        return encoder_parts(self.member, self.task, models, self.texts_per_row)
