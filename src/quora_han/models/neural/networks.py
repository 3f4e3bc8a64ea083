"""The Hierarchical Attention Network, and the other networks over word vectors.

Every network has the same outline:

    word vectors -> one or two branches -> their features, side by side -> a dense layer -> logits

`Han` is the branch that the project is named for. `FlatRnn` or a plug-in's model can take its
place, `CnnBranch` can run beside it, and `Network` is the outline. Nothing here needs a mask,
because a batch has no padding: `layers` shows how it is laid out.
"""

import random as python_random
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np

from quora_han.core.errors import RunError
from quora_han.core.plugins import AddedPart
from quora_han.core.ragged import segment_ids
from quora_han.core.settings import ADDED_PARTS, Member
from quora_han.models.features import COUNT_FEATURES, Batch
from quora_han.models.neural.backend import BUILD_LOCK, Tensor, keras, tf
from quora_han.models.neural.layers import (
    Dense,
    IndexedLayer,
    NgramCnn,
    Pooling,
    SeededLayer,
    SegmentKind,
    VectorCorrection,
    take,
    with_zero_row,
)
from quora_han.models.neural.recurrent import BiRnn

# Each is added to a step's seed, so that the two kinds of dropout draw different random numbers.
SPATIAL_DROPOUT_SALT = 3
FEATURE_DROPOUT_SALT = 4
# A pair's features are u, v, |u - v| and u * v, as in InferSent (Conneau et al. 2017).
PAIR_PARTS = 4

# What a network needs of a batch besides its word vectors, by the name of the layer that reads it.
BatchArrays = dict[str, list[np.ndarray]]
BatchTensors = dict[str, list[Tensor]]
# `apply(layer, values)` calls a layer with its own indices for the current batch.
Apply = Callable[[IndexedLayer, Tensor], Any]


class Branch(ABC):
    """A way to turn a batch's word vectors into one row of features for each document."""

    layers: list[IndexedLayer]  # In the order in which their weights are drawn.
    width: int  # The number of features.

    @abstractmethod
    def encode(self, vectors: Tensor, apply: Apply) -> tuple[Tensor, list[Tensor]]:
        """Shapes: vectors (distinct words, dim) -> features (documents, width), and attention.

        The attention is the weights of the words (words,) and of the sentences (sentences,), or an
        empty list for a branch that has none.
        """


class Han(Branch):
    """The Hierarchical Attention Network (Yang et al. 2016).

    A document is read in two levels, each a bidirectional RNN and then attention. The first level
    makes a vector of each sentence from its words. The second makes a vector of the document from
    its sentences. The attention weights say which words and sentences counted.
    """

    def __init__(self, member: Member, dim: int, path: str) -> None:
        state_dim = 2 * member.units  # The forward and the backward state, side by side.
        self.word_encoder = BiRnn(
            "word_states", "sentences", dim, member, path, reads_word_vectors=True
        )
        self.word_attention = Pooling("word_attention", "sentences", state_dim, member)
        sentence_dim = self.word_attention.width
        self.sentence_encoder = BiRnn("sentence_states", "documents", sentence_dim, member, path)
        self.sentence_attention = Pooling("sentence_attention", "documents", state_dim, member)
        self.layers = [
            self.word_encoder,
            self.word_attention,
            self.sentence_encoder,
            self.sentence_attention,
        ]
        self.width = self.sentence_attention.width

    def encode(self, vectors: Tensor, apply: Apply) -> tuple[Tensor, list[Tensor]]:
        """Read the words of each sentence, and then the sentences of each document."""
        # The word encoder. h_it is the state of word t in sentence i: (words, 2 * units).
        word_states = apply(self.word_encoder, vectors)
        # Word attention. s_i = sum over t of alpha_it h_it: (sentences, width).
        sentences, word_alpha = apply(self.word_attention, word_states)

        # The sentences already lie in their documents' order, so gathering them moves nothing.
        # This only gives the step a name in TensorBoard's graph.
        sentences = tf.identity(sentences, "gather")

        # The sentence encoder. h_i is the state of sentence i: (sentences, 2 * units).
        sentence_states = apply(self.sentence_encoder, sentences)
        # Sentence attention. v = sum over i of alpha_i h_i: (documents, width).
        documents, sentence_alpha = apply(self.sentence_attention, sentence_states)

        if word_alpha is None:  # The `pooling` setting chose the mean or the maximum.
            return documents, []
        return documents, [word_alpha, sentence_alpha]


class FlatRnn(Branch):
    """A reference model in the style of the contest's first place, which ignores sentences.

    It is one bidirectional RNN over the whole text, a convolution of width 1, and the maximum.
    """

    def __init__(self, member: Member, dim: int, path: str) -> None:
        self.rnn = BiRnn("word_states", "texts", dim, member, path, reads_word_vectors=True)
        self.cnn = NgramCnn("state_cnn", "texts", 2 * member.units, (1,), member.cnn_filters)
        self.layers = [self.rnn, self.cnn]
        self.width = self.cnn.width

    def encode(self, vectors: Tensor, apply: Apply) -> tuple[Tensor, list[Tensor]]:
        """Read all the words of each document as one sequence."""
        word_states = apply(self.rnn, vectors)  # (words, 2 * units)
        return apply(self.cnn, word_states), []


class CnnBranch(Branch):
    """Convolutions over the word vectors, which find short phrases wherever they stand.

    With `cnn="document"` one CNN reads the whole text. With `cnn="hierarchical"` one reads the
    words of each sentence, and another reads the sentences of each document.
    """

    def __init__(self, member: Member, dim: int) -> None:
        widths = member.cnn_widths
        filters = member.cnn_filters
        within: SegmentKind = "texts" if member.cnn == "document" else "sentences"
        word_cnn = NgramCnn("word_cnn", within, dim, widths, filters, reads_word_vectors=True)
        self.layers = [word_cnn]
        if member.cnn == "hierarchical":
            sentence_cnn = NgramCnn("sentence_cnn", "documents", word_cnn.width, widths, filters)
            self.layers.append(sentence_cnn)
        self.width = word_cnn.width

    def encode(self, vectors: Tensor, apply: Apply) -> tuple[Tensor, list[Tensor]]:
        """Apply the one or two CNNs in turn."""
        features = vectors
        for cnn in self.layers:
            features = apply(cnn, features)
        return features, []


class PluginBranch(Branch):
    """A network that a user added with `quora_han.add_network`."""

    def __init__(self, member: Member, dim: int) -> None:
        self.model = PaddedModel(member, dim)
        self.layers = [self.model]
        self.width = self.model.width

    def encode(self, vectors: Tensor, apply: Apply) -> tuple[Tensor, list[Tensor]]:
        """Apply the user's model."""
        return apply(self.model, vectors), []


def make_branches(member: Member, dim: int, path: str) -> list[Branch]:
    """The branches that a member's `model` and `cnn` settings ask for."""
    branches: list[Branch]
    if member.model == "han":
        branches = [Han(member, dim, path)]
    elif member.model == "flat":
        branches = [FlatRnn(member, dim, path)]
    else:
        return [PluginBranch(member, dim)]
    if member.cnn != "none":
        branches.append(CnnBranch(member, dim))
    return branches


class Network(keras.layers.Layer):
    """A member's whole network: fine-tuned vectors, its branches, dropout, and the last layer.

    `dim` is the width of a word vector, `outputs` the number of logits, and `path` a compute path.
    Both texts of a pair pass through the same branches, and the last layer compares the results.
    A batch takes two steps: `batch_arrays` works out its indices in numpy, and `call` takes those
    as tensors.
    """

    def __init__(
        self, member: Member, dim: int, outputs: int, path: str, texts_per_row: int = 1
    ) -> None:
        super().__init__(name=member.model, dtype="float32")
        self.member = member
        self.dim = dim
        self.compute_path = path
        self.reads_pairs = texts_per_row > 1

        indexed_layers: list[IndexedLayer] = []
        if member.tuned_words:
            self.correction = VectorCorrection(member, dim)
            indexed_layers.append(self.correction)
        self.branches = make_branches(member, dim, path)
        for branch in self.branches:
            indexed_layers += branch.layers
        # A branch is not a Keras layer, so this attribute is how Keras finds the branches' weights.
        self.indexed_layers = indexed_layers

        width = sum(branch.width for branch in self.branches)
        if member.count_features:
            width += COUNT_FEATURES
        self.text_width = width
        if self.reads_pairs:
            width *= PAIR_PARTS
        self.classification = Dense("classification", width, outputs)
        self.built = True
        self.values_as_built = self.weight_values()

    def batch_arrays(self, batch: Batch, training: bool) -> BatchArrays:
        """All that `call` needs of a batch, besides its word vectors."""
        arrays = {"counts": [batch.counts]}
        if training and self.member.spatial_dropout:
            # Each text draws a dropout mask, but a word has only one row in the batch's vectors.
            # So a word takes the mask of the first text that has it.
            _, first_use = np.unique(batch.words, return_index=True)
            arrays["spatial_dropout"] = [segment_ids(batch.texts)[first_use]]
        for layer in self.indexed_layers:
            arrays[layer.name] = layer.indices(batch)
        return arrays

    def call(
        self, vectors: Tensor, tensors: BatchTensors, seed: Tensor | None = None
    ) -> list[Tensor]:
        """Shapes: vectors (distinct words, dim) -> the logits (rows, outputs), then attention.

        `tensors` holds the result of `batch_arrays`. A `seed` means training, and so dropout.
        """
        member = self.member
        training = seed is not None
        [counts] = tensors["counts"]  # (documents, COUNT_FEATURES)

        def apply(layer: IndexedLayer, values: Tensor) -> Any:
            return layer(values, tensors[layer.name], training=training)

        if member.tuned_words:
            vectors = apply(self.correction, vectors)
        if "spatial_dropout" in tensors:
            [first_texts] = tensors["spatial_dropout"]
            shape = [tf.shape(counts)[0], self.dim]
            masks = dropout_mask(member.spatial_dropout, shape, seed, SPATIAL_DROPOUT_SALT)
            vectors *= tf.gather(masks, first_texts)

        branch_features = []
        attention = []
        for branch in self.branches:
            encoded, branch_attention = branch.encode(vectors, apply)
            branch_features.append(encoded)
            attention += branch_attention
        features = tf.concat(branch_features, 1)

        if training and member.dropout:
            features *= dropout_mask(member.dropout, tf.shape(features), seed, FEATURE_DROPOUT_SALT)
        if member.count_features:
            features = tf.concat([features, counts], 1)
        if self.reads_pairs:
            first, second = tf.split(tf.reshape(features, [-1, 2 * self.text_width]), 2, axis=1)
            features = tf.concat([first, second, tf.abs(first - second), first * second], 1)
        return [self.classification(features), *attention]

    def seeded_layers(self) -> list[SeededLayer]:
        """All the layers, in the order in which their weights are drawn."""
        return [*self.indexed_layers, self.classification]

    def named_weights(self) -> dict[str, keras.Variable]:
        """Every weight by the name that a run stores it under, such as "word_attention.context"."""
        return {
            f"{layer.name}.{name}": weight
            for layer in self.seeded_layers()
            for name, weight in layer.named_weights().items()
        }

    def weight_values(self) -> dict[str, np.ndarray]:
        """A copy of every weight's value, by name."""
        return {name: weight.numpy() for name, weight in self.named_weights().items()}

    def initialise(self, random: np.random.Generator) -> None:
        """Forget all training: put the biases back as they were built, and draw new kernels."""
        for name, weight in self.named_weights().items():
            weight.assign(self.values_as_built[name])
        for layer in self.seeded_layers():
            layer.initialise(random)


def dropout_mask(rate: float, shape: Tensor, seed: Tensor, salt: int) -> Tensor:
    """An array of this shape that is 0 with probability `rate`, and 1 / (1 - rate) elsewhere.

    It depends on `seed` and `salt` alone, so a job's result does not depend on what its process ran
    before. The seed is two int64s, which arrive as four int32s (see `engine.InputLayout`).
    """
    with tf.device("CPU"):  # The GPU's generator reads its seed on the host.
        seed = tf.bitcast(tf.reshape(seed, [2, 2]), tf.int64) + tf.constant([salt, 0], tf.int64)
    draws = tf.raw_ops.StatelessRandomUniform(shape=shape, seed=seed)
    return tf.cast(draws >= rate, tf.float32) * (1 / (1 - rate))


class PaddedModel(IndexedLayer):
    """Runs a plug-in's network, which is ordinary Keras over padded word vectors and a mask.

    Shapes: vectors (distinct words, dim) -> (documents, width). The plug-in is given vectors
    (documents, longest text, dim), and a mask (documents, longest text) that is false on padding.
    """

    def __init__(self, member: Member, dim: int) -> None:
        super().__init__("own")
        self.plugin = ADDED_PARTS["model"][member.model].of(member)
        self.dim = dim
        self.model = build_plugin_model(self.plugin, dim, seed=0)
        check_plugin_model(member.model, self.model, dim)
        self.width = self.model.output.shape[1]

    def initialise(self, random: np.random.Generator) -> None:
        """Copy the weights, and the dropout layers' seeds, from a newly built model.

        The plug-in chose its own initialisers, so only building it again can draw from them.
        """
        fresh = build_plugin_model(self.plugin, self.dim, seed=int(random.integers(2**32)))
        for variable, value in zip(self.model.variables, fresh.variables, strict=True):
            variable.assign(value)

    def indices(self, batch: Batch) -> list[np.ndarray]:
        """Each word's row in the vectors, from 1, and 0 on padding: (documents, longest text)."""
        is_word = np.arange(batch.texts.max()) < batch.texts[:, None]
        rows = np.zeros(is_word.shape, int)
        rows[is_word] = batch.words + 1
        return [rows]

    def call(self, vectors: Tensor, indices: list[Tensor], training: bool) -> Tensor:
        """Pad the texts with vectors of zeros, and return the plug-in's features."""
        [rows] = indices
        padded = take(with_zero_row(vectors), rows)
        return tf.cast(self.model([padded, rows > 0], training=training), tf.float32)


def build_plugin_model(plugin: AddedPart, dim: int, seed: int) -> keras.Model:
    """Build a plug-in's network, with weights that depend on `seed` alone.

    Keras takes its layers' seeds from Python's global generator. So that is seeded for the moment,
    and then put back as the user's program left it.
    """
    with BUILD_LOCK:
        state = python_random.getstate()
        python_random.seed(seed)
        try:
            vectors = keras.Input((None, dim))
            mask = keras.Input((None,), dtype="bool")
            return keras.Model([vectors, mask], plugin(vectors, mask))
        finally:
            python_random.setstate(state)


def check_plugin_model(name: str, model: keras.Model, dim: int) -> None:
    """Refuse a plug-in's network that does not pool, could not be saved, or reads its padding.

    The check changes the model's weights. They are drawn again before it trains.
    """
    shape = list(getattr(model.output, "shape", []))
    if len(shape) != 2 or shape[1] is None:
        raise RunError(f"The network {name} must return one tensor of (texts, features). Pool it.")

    # Biases start at zero, where padding might pass through a layer without a trace.
    random = np.random.default_rng(0)
    for weight in model.trainable_weights:
        weight.assign_add(random.normal(0, 0.1, weight.shape).astype(weight.dtype))

    texts = random.normal(0, 0.5, (16, 8, dim)).astype(np.float32)  # 16 texts of 8 words.
    with tf.GradientTape() as tape:
        unpadded_features = model([texts, texts.any(axis=2)])
    used = {id(variable) for variable in tape.watched_variables()}
    held = {id(variable.value) for variable in model.variables}
    if not used <= held:
        raise RunError(
            f"The network {name} uses a variable that none of its layers holds, which could not "
            "be saved. Make it with add_weight, and keep nested layers in attributes."
        )

    padded = np.pad(texts, [(0, 0), (0, 8), (0, 0)])
    padded_features = model([padded, padded.any(axis=2)])
    if not np.allclose(unpadded_features, padded_features, rtol=1e-2, atol=2e-3):
        raise RunError(
            f"The network {name} reads its padding, so a text's score would depend on its batch. "
            "Pass mask=mask to recurrent and attention layers, and zero the padding before a "
            "convolution or a pooling: states * ops.expand_dims(ops.cast(mask, 'float32'), -1)."
        )
