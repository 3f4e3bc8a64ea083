"""What all networks share: the vectors going in, dropout, the CNN branch and the last layer."""

from collections.abc import Callable

import numpy as np

from quora_han.base.ragged import owners_of
from quora_han.learners.neural.backend import Tensor, keras, tf
from quora_han.learners.neural.batch import COUNT_FEATURES, Batch
from quora_han.learners.neural.layers import Affine, NgramCnn, Stage
from quora_han.learners.neural.parcel import Feed
from quora_han.settings.catalog import VECTOR_CORRECTION, find_part
from quora_han.settings.settings import Member

RunStage = Callable[[str, Tensor], Tensor]


class Network(keras.layers.Layer):
    """A subclass adds its stages in `assemble`, and joins them up in `encode`."""

    def __init__(self, member: Member, dim: int, outputs: int, path: str) -> None:
        super().__init__(name=member.model, dtype="float32")
        self.member, self.dim, self.compute_path = member, dim, path
        self.stages: dict[str, Stage] = {}
        if member.tuned_words:
            self.add(find_part(VECTOR_CORRECTION)(member, dim))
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
            feed["channels"] = [owners_of(batch.texts)[first]]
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
    with tf.device("CPU"):  # The card's generator reads its seed on the host.
        seed = tf.bitcast(tf.reshape(seed, [2, 2]), tf.int64) + tf.constant([salt, 0], tf.int64)
    draws = tf.raw_ops.StatelessRandomUniform(shape=shape, seed=seed)
    return tf.cast(draws >= rate, tf.float32) * (1 / (1 - rate))
