"""Networks over word vectors, as a learner. TensorFlow loads only where one fits or predicts."""

import math
from functools import partial

from quora_han.learners.learner import Fitted, Fitting, Learner, Predictor, Weights
from quora_han.learners.texts import Embedded, Texts
from quora_han.settings.catalog import TENSORBOARD_EVENTS, find_part
from quora_han.text.rules import TextRules
from quora_han.vectors.lookup import VectorRecipe


class NetworkLearner(Learner[Embedded]):
    uses_vectors = uses_card = True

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

    def board_events(self, features: Embedded, history: list[dict[str, float]]) -> bytes:
        return find_part(TENSORBOARD_EVENTS)(self.member, self.task, features, history)
