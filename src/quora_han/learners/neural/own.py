"""A plug-in's network: ordinary Keras over padded word vectors and a mask."""

import random as python_random
from functools import partial

import numpy as np

from quora_han.base.errors import RunError
from quora_han.learners.neural.backend import Tensor, keras, tf
from quora_han.learners.neural.batch import Batch
from quora_han.learners.neural.engine import BUILD_LOCK
from quora_han.learners.neural.layers import Stage, take
from quora_han.learners.neural.network import Network, RunStage
from quora_han.plugins.part import AddedPart
from quora_han.settings.catalog import ADDED_PARTS
from quora_han.settings.settings import Member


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
