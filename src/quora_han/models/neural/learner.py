"""Networks over word vectors, as a learner. TensorFlow loads only where one fits or predicts."""

import math
from functools import partial

from quora_han.data.text_rules import TextRules
from quora_han.data.vector_lookup import VectorRecipe
from quora_han.models.features import EmbeddedCorpus, Texts
from quora_han.models.learner import FitInputs, FitResult, Learner, Predictor, Weights


class NetworkLearner(Learner[EmbeddedCorpus]):
    uses_vectors = uses_gpu = True

    def prepare(self, texts: Texts) -> EmbeddedCorpus:
        return texts.embedded(TextRules.of(self.member), VectorRecipe.of(self.member))

    def steps(self, rows: int) -> int:
        return math.ceil(rows / self.member.batch_size) * self.member.epochs

    def fit(self, features: EmbeddedCorpus, fitting: FitInputs) -> FitResult:
        fitting.step_budget.begin()
        from quora_han.models.neural.backend import on_best_path
        from quora_han.models.neural.fit import fit_network

        fit = partial(fit_network, self, features, fitting)
        return on_best_path(self.member.mixed_precision, fit)

    def load(self, weights: Weights) -> Predictor[EmbeddedCorpus]:
        from quora_han.models.neural.fit import NetworkPredictor

        return NetworkPredictor(self.member, self.task, weights)

    def gpu_fault(self) -> str:
        from quora_han.models.neural.backend import tensorflow_gpu_fault

        return tensorflow_gpu_fault()

    def tensorboard_events(
        self, features: EmbeddedCorpus, history: list[dict[str, float]]
    ) -> bytes:
        from quora_han.models.neural.fit import tensorboard_events

        return tensorboard_events(self.member, self.task, features, history)
