"""What all networks share: the vectors going in, dropout, the CNN branch and the last layer.

The Hierarchical Attention Network (Yang et al. 2016).

A reference model in the style of the contest's first place.

A plug-in's network: ordinary Keras over padded word vectors and a mask.
"""

import random as python_random
from collections.abc import Callable
from functools import partial

import numpy as np

from quora_han.core.errors import RunError
from quora_han.core.plugins import AddedPart
from quora_han.core.ragged import segment_ids
from quora_han.core.settings import ADDED_PARTS, Member
from quora_han.models.features import COUNT_FEATURES, Batch
from quora_han.models.neural.backend import BUILD_LOCK, Tensor, keras, tf
from quora_han.models.neural.layers import (
    Affine,
    Feed,
    NgramCnn,
    Pool,
    Stage,
    VectorCorrection,
    take,
)
from quora_han.models.neural.recurrent import BiRnn

RunStage = Callable[[str, Tensor], Tensor]


class Network(keras.layers.Layer):
    """A subclass adds its stages in `assemble`, and joins them up in `encode`."""

    def __init__(self, member: Member, dim: int, outputs: int, path: str) -> None:
        super().__init__(name=member.model, dtype="float32")
        self.member, self.dim, self.compute_path = member, dim, path
        self.stages: dict[str, Stage] = {}
        if member.tuned_words:
            self.add(VectorCorrection(member, dim))
        width = self.assemble(member, dim, path) + COUNT_FEATURES * member.count_features
        self.classification, self.built = Affine("classification", width, outputs), True
        self.unset = self.arrays()

    def assemble(self, member: Member, dim: int, path: str) -> int:
        """Returns the width of the features."""
        raise NotImplementedError

    def encode(self, run: RunStage, table: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """Each document's features, and any attention over its tokens and its sentences."""
        raise NotImplementedError

    def add(self, stage: Stage, on_words: bool = False) -> Stage:
        self.stages[stage.name], stage.on_words = stage, on_words
        return stage

    def add_cnn(self) -> int:
        kind, shape = self.member.cnn, (self.member.cnn_widths, self.member.cnn_filters)
        if kind == "none":
            return 0
        over = "texts" if kind == "document" else "sentences"
        width = self.add(NgramCnn("word_cnn", over, self.dim, *shape), on_words=True).width
        if kind == "hierarchical":
            self.add(NgramCnn("sentence_cnn", "documents", width, *shape))
        return width

    def cnn_features(self, run: RunStage, table: Tensor) -> list[Tensor]:
        found = [run("word_cnn", table)] if "word_cnn" in self.stages else []
        return [run("sentence_cnn", *found)] if "sentence_cnn" in self.stages else found

    def feed(self, batch: Batch, training: bool) -> Feed:
        feed = {"counts": [batch.counts]}
        if training and self.member.spatial_dropout:
            # A word has one row for the batch, so it takes the mask of the first text that has it.
            first = np.unique(batch.words, return_index=True)[1]
            feed["channels"] = [segment_ids(batch.texts)[first]]
        return feed | {name: stage.indices(batch) for name, stage in self.stages.items()}

    def call(self, table: Tensor, feed: Feed, seed: Tensor = None) -> list[Tensor]:
        """The logits, then any attention. With a `seed` it trains, and so applies dropout."""
        member, training, [counts] = self.member, seed is not None, feed["counts"]

        def run(name: str, values: Tensor) -> Tensor:
            return self.stages[name](values, feed[name], training=training)

        if member.tuned_words:
            table = run("correction", table)
        if "channels" in feed:
            kept = dropout_mask(member.spatial_dropout, [tf.shape(counts)[0], self.dim], seed, 3)
            table *= tf.gather(kept, *feed["channels"])
        features, attention = self.encode(run, table)
        joined = tf.concat(features, 1)
        if training and member.dropout:
            joined *= dropout_mask(member.dropout, tf.shape(joined), seed, 4)
        if member.count_features:
            joined = tf.concat([joined, counts], 1)
        return [self.classification(joined), *attention]

    def named_weights(self) -> dict[str, keras.Variable]:
        stages = (*self.stages.values(), self.classification)
        return {f"{s.name}.{name}": w for s in stages for name, w in s.named_weights().items()}

    def arrays(self) -> dict[str, np.ndarray]:
        return {name: weight.numpy() for name, weight in self.named_weights().items()}

    def initialise(self, random: np.random.Generator) -> None:
        for name, weight in self.named_weights().items():
            weight.assign(self.unset[name])  # Biases start the same every time.
        for stage in (*self.stages.values(), self.classification):
            stage.initialise(random)


def dropout_mask(rate: float, shape: Tensor, seed: Tensor, salt: int) -> Tensor:
    with tf.device("CPU"):  # The GPU's generator reads its seed on the host.
        seed = tf.bitcast(tf.reshape(seed, [2, 2]), tf.int64) + tf.constant([salt, 0], tf.int64)
    draws = tf.raw_ops.StatelessRandomUniform(shape=shape, seed=seed)
    return tf.cast(draws >= rate, tf.float32) * (1 / (1 - rate))


class Han(Network):
    """An RNN and attention over each sentence's words, then over each document's sentences."""

    def assemble(self, member: Member, dim: int, path: str) -> int:
        self.add(BiRnn("word_states", "sentences", dim, member, path), on_words=True)
        width = self.add(Pool("word_attention", "sentences", 2 * member.units, member)).width
        self.add(BiRnn("sentence_states", "documents", width, member, path))
        self.add(Pool("sentence_attention", "documents", 2 * member.units, member))
        return width + self.add_cnn()

    def encode(self, run: RunStage, table: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        sentences, on_words = run("word_attention", run("word_states", table))
        sentences = tf.identity(sentences, "gather")  # They lie in document order already.
        documents, on_sentences = run("sentence_attention", run("sentence_states", sentences))
        attention = [] if on_words is None else [on_words, on_sentences]
        return [documents, *self.cnn_features(run, table)], attention


class FlatRnn(Network):
    """One RNN over the whole text, a convolution of width 1, and the maximum."""

    def assemble(self, member: Member, dim: int, path: str) -> int:
        self.add(BiRnn("word_states", "texts", dim, member, path), on_words=True)
        self.add(NgramCnn("state_cnn", "texts", 2 * member.units, (1,), member.cnn_filters))
        return member.cnn_filters + self.add_cnn()

    def encode(self, run: RunStage, table: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        return [run("state_cnn", run("word_states", table)), *self.cnn_features(run, table)], []


class OwnNetwork(Network):
    def assemble(self, member: Member, dim: int, path: str) -> int:
        return self.add(PaddedModel(member, dim)).width

    def encode(self, run: RunStage, table: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        return [run("own", table)], []


class PaddedModel(Stage):
    """Shapes: table (distinct, dim) -> (documents, self.width)."""

    def __init__(self, member: Member, dim: int) -> None:
        super().__init__("own")
        self.make = partial(keras_model, ADDED_PARTS["model"][member.model].of(member), dim)
        self.model = self.make(0)
        check_own_model(member.model, self.model, dim)
        self.width = self.model.output.shape[1]

    def initialise(self, random: np.random.Generator) -> None:
        """Take the weights, and the dropout layers' seeds, of a model built anew."""
        fresh = self.make(int(random.integers(2**32)))
        for variable, value in zip(self.model.variables, fresh.variables, strict=True):
            variable.assign(value)

    def indices(self, batch: Batch) -> list[np.ndarray]:
        mask = np.arange(batch.texts.max()) < batch.texts[:, None]
        rows = np.zeros(mask.shape, int)
        rows[mask] = batch.words + 1
        return [rows]

    def call(self, table: Tensor, indices: list, training: bool) -> Tensor:
        vectors = take(tf.pad(table, [[1, 0], [0, 0]]), indices[0])
        return tf.cast(self.model([vectors, indices[0] > 0], training=training), tf.float32)


def keras_model(network: AddedPart, dim: int, seed: int) -> keras.Model:
    """Keras takes its layers' seeds from Python's generator, so that is lent for the moment."""
    with BUILD_LOCK:
        state = python_random.getstate()
        python_random.seed(seed)
        try:
            inputs = [keras.Input((None, dim)), keras.Input((None,), dtype="bool")]
            return keras.Model(inputs, network(*inputs))
        finally:
            python_random.setstate(state)


def check_own_model(name: str, model: keras.Model, dim: int) -> None:
    shape = list(getattr(model.output, "shape", []))
    if len(shape) != 2 or shape[1] is None:
        raise RunError(f"The network {name} must return one tensor of (texts, features). Pool it.")
    random = np.random.default_rng(0)
    for weight in model.trainable_weights:  # Biases start at zero, which would hide their padding.
        weight.assign_add(random.normal(0, 0.1, weight.shape).astype(weight.dtype))
    words = random.normal(0, 0.5, (16, 8, dim)).astype(np.float32)
    padded = np.pad(words, [(0, 0), (0, 8), (0, 0)])
    with tf.GradientTape() as tape:
        alone = model([words, words.any(axis=2)])
    if {id(found) for found in tape.watched_variables()} - {id(v.value) for v in model.variables}:
        raise RunError(
            f"The network {name} uses a variable that none of its layers holds, which could not "
            "be saved. Make it with add_weight, and keep nested layers in attributes."
        )
    if not np.allclose(alone, model([padded, padded.any(axis=2)]), rtol=1e-2, atol=2e-3):
        raise RunError(
            f"The network {name} reads its padding, so a text's score would depend on its batch. "
            "Pass mask=mask to recurrent and attention layers, and zero the padding before a "
            "convolution or a pooling: states * ops.expand_dims(ops.cast(mask, 'float32'), -1)."
        )


NETWORKS: dict[str, type[Network]] = {"han": Han, "flat": FlatRnn}
