"""The networks over word vectors, as learners: the HAN, the flat RNN and a plug-in's network.

TensorFlow is imported only when a network fits or predicts, and ONNX only when one is exported.
"""

import math
from functools import partial

import numpy as np

from quora_han.models.devices import TENSORFLOW
from quora_han.models.features import EmbeddedCorpus, Texts
from quora_han.models.learner import (
    FitInputs,
    FitResult,
    Learner,
    Parts,
    Predictor,
    SearchRanges,
    Weights,
)


class NetworkLearner(Learner[EmbeddedCorpus]):
    """What all networks share. They read word vectors, and TensorFlow trains them in batches."""

    uses_vectors = True
    gpu_library = TENSORFLOW
    can_be_student = True

    def prepare(self, texts: Texts) -> EmbeddedCorpus:
        """Tokenise the texts, and look up a vector for each distinct word."""
        return texts.embedded(self.member)

    def steps(self, rows: int) -> int:
        """A step is one batch."""
        return math.ceil(rows / self.member.batch_size) * self.member.epochs

    def fit(self, features: EmbeddedCorpus, fitting: FitInputs) -> FitResult:
        """Train the network on the fastest compute path that works in this process."""
        # A process imports TensorFlow only once, so that must not count as every job's set-up.
        fitting.step_budget.begin()
        from quora_han.models.neural.backend import on_best_path
        from quora_han.models.neural.fit import fit_network

        fit_on_path = partial(fit_network, self, features, fitting)
        return on_best_path(self.member.mixed_precision, fit_on_path)

    def load(self, weights: Weights) -> Predictor[EmbeddedCorpus]:
        """The network with these weights."""
        from quora_han.models.neural.fit import NetworkPredictor

        return NetworkPredictor(self.member, self.task, weights)

    def tensorboard_events(
        self, features: EmbeddedCorpus, history: list[dict[str, float]]
    ) -> bytes:
        """The network's graph and its learning curves."""
        from quora_han.models.neural.fit import tensorboard_events

        return tensorboard_events(self.member, self.task, features, history)

    def search_ranges(self) -> SearchRanges:
        """How the network trains, and the size and cell of its recurrent layers."""
        return {
            "learning_rate": (3e-4, 1e-2),
            "epochs": (2, 8),
            "units": (32, 128),
            "dropout": (0.0, 0.5),
            "spatial_dropout": (0.0, 0.5),
            "positive_weight": (1.0, 4.0),
            "cell": ["gru", "lstm"],
        }


class HanLearner(NetworkLearner):
    """`model=han`: an RNN and attention over each sentence's words, then over the sentences."""

    exported_kind = "networks"

    def attention_gaps(self) -> list[str] | None:
        """The features that reach the last layer without passing through the attention."""
        if "attention" not in self.member.pooling:
            return None
        gaps = []
        if self.member.cnn != "none":
            gaps.append("a CNN branch")
        if "max" in self.member.pooling:
            gaps.append("max pooling")
        if self.member.count_features:
            gaps.append("count features")
        return gaps

    def exported_parts(self, models: list[Weights], float_type: type[np.floating]) -> Parts:
        """ONNX graphs that hold all the models. Their weights stay in float32."""
        from quora_han.models.neural.export import encode_han, network_parts

        return network_parts(encode_han, self.member, models, self.texts_per_row)


class FlatLearner(NetworkLearner):
    """`model=flat`: one RNN over the whole text, with no sentences and no attention."""

    exported_kind = "networks"

    def exported_parts(self, models: list[Weights], float_type: type[np.floating]) -> Parts:
        """ONNX graphs that hold all the models. Their weights stay in float32."""
        from quora_han.models.neural.export import encode_flat, network_parts

        return network_parts(encode_flat, self.member, models, self.texts_per_row)


class PluginNetworkLearner(NetworkLearner):
    """A network that a plug-in added with `quora_han.add_network`."""

    def check_exportable(self) -> None:
        """Always refuse, because only the plug-in's code can build the network."""
        remedy = "Let it teach a HAN with `train --teacher RUN`"
        raise self.plugin_code_error(f"network {self.member.model}", remedy)
