"""A pretrained encoder, as a learner. PyTorch loads only where one fits or predicts."""

import math
from dataclasses import replace
from typing import Self

from quora_han.base.files import Json
from quora_han.base.logs import log
from quora_han.learners.learner import Fitted, Fitting, Learner, Predictor, Weights
from quora_han.learners.texts import Texts
from quora_han.learners.transformer.encoder import find_encoder, require_extra
from quora_han.learners.transformer.strings import PackedStrings, packed_strings
from quora_han.settings.settings import Settings
from quora_han.text.rules import TextRules

DESTRUCTIVE_RATE = 5e-4


class TransformerLearner(Learner[PackedStrings]):
    uses_card = uses_encoder = True

    def settled(self, asked: Settings) -> Self:
        """An encoder knows the language already, so `auto` is half of what a network takes."""
        require_extra("torch", "transformers")
        member, keys = self.member, ("epochs", "batch_size")
        values: Json = {
            k: (getattr(member, k) + 1) // 2 for k in keys if getattr(asked, k) == "auto"
        }
        revision = find_encoder(member.encoder, member.encoder_revision).revision
        log.info("encoder: %s at %s", member.encoder, revision[:19])
        if member.learning_rate > DESTRUCTIVE_RATE:
            log.warning("so high a learning_rate erases what an encoder knows. Try 0.0001")
        return replace(self, member=replace(member, encoder_revision=revision, **values))

    def prepare(self, texts: Texts) -> PackedStrings:
        return packed_strings(texts, TextRules.of(self.member))

    def steps(self, rows: int) -> int:
        return math.ceil(rows / self.member.batch_size) * self.member.epochs

    def fit(self, features: PackedStrings, fitting: Fitting) -> Fitted:
        from quora_han.learners.transformer.fit import fit_transformer

        return fit_transformer(self.member, self.task, features, fitting)

    def load(self, weights: Weights) -> Predictor[PackedStrings]:
        require_extra("torch", "transformers")
        from quora_han.learners.transformer.model import EncoderModel

        return EncoderModel.restored(weights, self.member, self.task)

    def card_fault(self) -> str:
        from quora_han.learners.transformer.backend import torch

        if not torch.cuda.is_available():
            return f"PyTorch {torch.__version__} finds no card that it can use"
        torch.ones(1, device="cuda").sum().item()
        return ""
