"""Layers over items laid end to end in segments: words in sentences, or sentences in documents.

There is no padding to mask, as a sum, softmax or maximum sees only its own segment's items.

Fine-tuning of the commonest words, as a low-rank change to their frozen vectors.
"""

from itertools import islice
from typing import TYPE_CHECKING

import numpy as np

from quora_han.core.errors import unused_name
from quora_han.core.ragged import positions_within, segment_ids
from quora_han.core.settings import Member
from quora_han.data.corpus import Corpus
from quora_han.models.features import Batch
from quora_han.models.neural.backend import Tensor, keras, tf

if TYPE_CHECKING:
    from quora_han.core.settings import Member
    from quora_han.models.features import Batch


class Stage(keras.layers.Layer):
    """A layer whose index arithmetic, `indices`, is done in numpy before the batch is sent.

    `over` names the lengths in `Batch` that it follows. With `on_words` its input has a row for
    each distinct word, and otherwise one for each item.
    """

    def __init__(self, name: str, over: str = "texts") -> None:
        super().__init__(name=name, dtype="float32")
        self.over, self.on_words, self.built = over, False, True

    def segments(self, batch: "Batch") -> tuple[np.ndarray, np.ndarray]:
        """Each segment's length, and each item's row in the input."""
        lengths = getattr(batch, self.over)
        return lengths, batch.words if self.on_words else np.arange(lengths.sum())

    def indices(self, batch: "Batch") -> list[np.ndarray]:
        lengths = getattr(batch, self.over)
        return [lengths, segment_ids(lengths)]

    def named_weights(self) -> dict[str, keras.Variable]:
        """Every weight, those of nested layers too, under a name that Keras will not change."""
        named: dict[str, keras.Variable] = {}
        for weight in self.weights:
            named[unused_name(weight.name, set(named))] = weight
        return named

    def initialise(self, random: np.random.Generator) -> None:
        """Draw Keras' default weights from `random`, so one traced network serves many jobs."""
        for name, weight in self.named_weights().items():
            if name.endswith("recurrent_kernel"):
                basis, triangle = np.linalg.qr(random.normal(size=weight.shape[::-1]))
                weight.assign(np.float32(basis * np.sign(np.diag(triangle))).T)
            elif name.endswith(("kernel", "context")):
                limit = np.sqrt(6 / sum(weight.shape))
                weight.assign(np.float32(random.uniform(-limit, limit, weight.shape)))


class Pool(Stage):
    """One vector for each segment, by attention (Yang et al. 2016), the mean or the maximum.

    Shapes: states (items, dim) -> (segments, self.width), and the attention (items,) or None.
    """

    def __init__(self, name: str, over: str, dim: int, member: "Member") -> None:
        super().__init__(name, over)
        self.kinds = member.pooling.split("+")
        self.width = dim * len(self.kinds)
        if "attention" in self.kinds:
            self.context = self.add_weight(shape=(member.attention_units, 1), name="context")
            self.project = Affine("project", dim, member.attention_units)
            self.activation = keras.activations.get(member.attention_activation)

    def call(self, states: Tensor, segments: list, training: bool) -> tuple[Tensor, Tensor]:
        (lengths, owner), pooled, attention = segments, [], None
        if "attention" in self.kinds:
            scores = tf.matmul(self.activation(self.project(states)), self.context)[:, 0]
            weights = tf.exp(scores - tf.stop_gradient(take(segment_max(scores, segments), owner)))
            attention = weights / take(segment_sum(weights, segments), owner)
            pooled.append(segment_sum(attention[:, None] * states, segments))
        if "mean" in self.kinds:
            pooled.append(segment_sum(states, segments) / tf.cast(lengths[:, None], tf.float32))
        if "max" in self.kinds:
            pooled.append(segment_max(states, segments))
        return tf.concat(pooled, 1), attention


class NgramCnn(Stage):
    """Convolutions of several widths, max pooled over each segment (Kim 2014).

    Shapes: table (rows, dim) -> (segments, self.width). One window starts at each item and reads
    zeros past its segment's end, so a short segment works and no window is all padding.
    """

    def __init__(self, name: str, over: str, dim: int, widths: tuple, filters: int) -> None:
        super().__init__(name, over)
        self.widths, self.filters, self.width = widths, filters, len(widths) * filters
        self.kernel = self.add_weight(shape=(dim, sum(widths) * filters), name="kernel")
        self.bias = self.add_weight(shape=(self.width,), initializer="zeros", name="bias")

    def indices(self, batch: "Batch") -> list[np.ndarray]:
        lengths, rows = self.segments(batch)
        shifts = positions_within(np.array(self.widths))[:, None]
        inside = shifts < np.repeat(lengths, lengths) - positions_within(lengths)
        read = inside * (rows.take(np.arange(len(rows)) + shifts, mode="clip") + 1)
        return [lengths, segment_ids(lengths), read * len(shifts) + np.arange(len(shifts))[:, None]]

    def call(self, table: Tensor, indices: list, training: bool) -> Tensor:
        # Each tap meets each row once, and a window is then a sum of look-ups.
        products = tf.matmul(tf.pad(table, [[1, 0], [0, 0]]), self.kernel)
        found = take(tf.reshape(products, [-1, self.filters]), indices[2])
        taps = iter(tf.unstack(found, sum(self.widths)))
        pooled = [segment_max(tf.add_n(list(islice(taps, w))), indices[:2]) for w in self.widths]
        return tf.nn.relu(tf.concat(pooled, 1) + self.bias)


class Affine(Stage):
    def __init__(self, name: str, dim: int, width: int) -> None:
        super().__init__(name)
        self.kernel = self.add_weight(shape=(dim, width), name="kernel")
        self.bias = self.add_weight(shape=(width,), initializer="zeros", name="bias")

    def call(self, values: Tensor) -> Tensor:
        return tf.nn.bias_add(tf.matmul(values, self.kernel), self.bias)


# TensorFlow's own gradients of these three are slower on a CPU, and make a GPU wait for its host.
def take(values: Tensor, rows: Tensor) -> Tensor:
    def gradient(d_taken: Tensor) -> Tensor:
        return tf.math.unsorted_segment_sum(d_taken, rows, tf.shape(values)[0])

    return tf.custom_gradient(lambda values: (tf.gather(values, rows), gradient))(values)


def segment_sum(values: Tensor, segments: list) -> Tensor:
    def total(values: Tensor) -> tuple:
        sums = tf.math.unsorted_segment_sum(values, segments[1], tf.size(segments[0]))
        return sums, lambda d_sums: tf.gather(d_sums, segments[1])

    return tf.custom_gradient(total)(values)


def segment_max(values: Tensor, segments: list) -> Tensor:
    def largest(values: Tensor) -> tuple:
        maxima = tf.math.unsorted_segment_max(values, segments[1], tf.size(segments[0]))

        def gradient(d_maxima: Tensor) -> Tensor:
            winners = tf.cast(tf.equal(values, tf.gather(maxima, segments[1])), tf.float32)
            return winners * tf.gather(d_maxima / segment_sum(winners, segments), segments[1])

        return maxima, gradient

    return tf.custom_gradient(largest)(values)


# Adam moves a rare word's code as fast as any weight, which learns the labels by heart.
CORRECTION_SCALE = 0.02


class VectorCorrection(Stage):
    """Shapes: vectors (distinct, dim) -> the same. Row 0 of the codes, for other words, is zero."""

    def __init__(self, member: Member, dim: int) -> None:
        super().__init__("correction")
        shape = (member.tuned_words, member.tuned_rank)
        self.codes = self.add_weight(shape=shape, initializer="zeros", name="codes")
        self.kernel = self.add_weight(shape=(member.tuned_rank, dim), name="kernel")

    @staticmethod
    def commonest_words(corpus: Corpus, rows: np.ndarray, limit: int) -> list[str]:
        counts = np.bincount(corpus.select(rows)[0])
        counts[0] = 0
        order = np.argsort(-counts, kind="stable")[:limit]
        return [corpus.vocabulary[token] for token in order[counts[order] > 0]]

    def indices(self, batch: Batch) -> list[np.ndarray]:
        return [batch.tuned_rows]

    def call(self, vectors: Tensor, indices: list, training: bool) -> Tensor:
        codes = take(tf.pad(self.codes, [[1, 0], [0, 0]]), indices[0])
        return vectors + tf.matmul(CORRECTION_SCALE * codes, self.kernel)


Feed = dict[str, list]  # Arrays by the name of the stage that reads them.
