"""Networks over word vectors, as a learner. TensorFlow loads only where one fits or predicts."""

import math
from functools import partial
from typing import ClassVar

from quora_han.base.files import Json
from quora_han.learners.learner import Fitted, Fitting, Learner, Predictor, Weights
from quora_han.learners.texts import Embedded, Texts
from quora_han.settings.catalog import LEARNERS, TENSORBOARD_EVENTS, find_part
from quora_han.text.rules import TextRules
from quora_han.vectors.lookup import VectorRecipe


class NetworkLearner(Learner[Embedded]):
    uses_vectors = uses_card = True
    search_ranges: ClassVar[Json] = {"learning_rate": (3e-4, 1e-2), "epochs": (2, 8)}
    search_ranges |= {"units": (32, 128), "dropout": (0.0, 0.5), "spatial_dropout": (0.0, 0.5)}
    search_ranges |= {"positive_weight": (1.0, 4.0), "cell": ["gru", "lstm"]}

    def prepare(self, texts: Texts) -> Embedded:
        return texts.embedded(TextRules.of(self.member), VectorRecipe.of(self.member))

    def steps(self, rows: int) -> int:
        return math.ceil(rows / self.member.batch_size) * self.member.epochs

    def fit(self, features: Embedded, fitting: Fitting) -> Fitted:
        fitting.pace.begin()
        from quora_han.learners.neural.devices import on_best_path
        from quora_han.learners.neural.fit import fit_network

        fit = partial(fit_network, self, features, fitting)
        return on_best_path(self.member.mixed_precision, fit)

    def load(self, weights: Weights) -> Predictor[Embedded]:
        from quora_han.learners.neural.predictor import NetworkPredictor

        return NetworkPredictor(self.member, self.task, weights)

    def card_fault(self) -> str:
        from quora_han.learners.neural.devices import tensorflow_card_fault

        return tensorflow_card_fault()

    def attention_gaps(self) -> list[str] | None:
        return find_part(LEARNERS[self.member.model][1]).attention_gaps(self.member)

    def board_events(self, features: Embedded, history: list[dict[str, float]]) -> bytes:
        return find_part(TENSORBOARD_EVENTS)(self.member, self.task, features, history)
