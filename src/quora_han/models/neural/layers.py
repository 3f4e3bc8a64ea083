"""The layers of our networks, which work on a batch without padding.

A batch lays its *items* end to end, and lengths say which *segment* each belongs to. The items are
words in sentences, sentences in documents, or words in whole texts. Take these two documents:

    "Cats purr. Dogs bark too."    "Cats nap."

Their `Batch` holds each distinct word's vector once, and then only small arrays of integers:

    vectors     (6, dim)           a row each for cats, purr, dogs, bark, too and nap
    words       [0 1 2 3 4 0 5]    each word's row in `vectors`
    sentences   [2 3 2]            the words in each sentence
    documents   [2 1]              the sentences in each document
    texts       [5 2]              the words in each document

The lengths [2 3 2] give the words the *segment ids* [0 0 1 1 1 2 2]. Summing the words' states
(7, dim) by those ids gives one vector for each sentence, (3, dim). Those are in turn the items of
the segments [2 1], and summing again gives one vector for each document, (2, dim).

So there is no mask: a sum, a softmax or a maximum sees only its own segment's items, and a text's
score cannot depend on the other texts in its batch. No segment is ever empty.
"""

from collections.abc import Callable
from itertools import islice
from typing import Literal, NamedTuple

import numpy as np

from quora_han.core.errors import unused_name
from quora_han.core.ragged import positions_within, segment_ids
from quora_han.core.settings import Member
from quora_han.data.corpus import Corpus
from quora_han.models.features import CORRECTION_SCALE, Batch
from quora_han.models.neural.backend import Tensor, keras, tf

# The field of a `Batch` that holds the lengths of a layer's segments.
SegmentKind = Literal["sentences", "documents", "texts"]
# What a function under `tf.custom_gradient` returns: its value, and how to find its gradient.
WithGradient = tuple[Tensor, Callable[[Tensor], Tensor]]


class Segments(NamedTuple):
    """Which items belong together."""

    lengths: Tensor  # (segments,): the number of items in each.
    ids: Tensor  # (items,): the segment of each.


class SeededLayer(keras.layers.Layer):
    """A layer whose weights have fixed names, and can be drawn again from a numpy generator.

    A run stores the weights under those names. Drawing them again lets one traced network serve
    many folds and seeds.
    """

    def __init__(self, name: str) -> None:
        super().__init__(name=name, dtype="float32")
        self.built = True  # A subclass makes its weights in its constructor.

    def named_weights(self) -> dict[str, keras.Variable]:
        """Every weight, those of nested layers too, under a name that Keras will not change."""
        named: dict[str, keras.Variable] = {}
        for weight in self.weights:
            named[unused_name(weight.name, set(named))] = weight
        return named

    def initialise(self, random: np.random.Generator) -> None:
        """Draw the kernels from `random` as Keras would by default. Biases are left alone."""
        for name, weight in self.named_weights().items():
            if name.endswith("recurrent_kernel"):
                weight.assign(orthogonal(random, weight.shape))
            elif name.endswith(("kernel", "context")):
                weight.assign(glorot_uniform(random, weight.shape))


class IndexedLayer(SeededLayer):
    """A layer whose index arithmetic is done in numpy, before the batch goes to TensorFlow.

    `indices(batch)` makes a list of integer arrays. They come back as tensors, in the same order,
    in `call(values, indices, training)`. That leaves the graph little to do but multiply and look
    up, and a GPU never has to stop and tell its host a size.
    """

    def indices(self, batch: Batch) -> list[np.ndarray]:
        """The integer arrays that `call` needs for this batch."""
        raise NotImplementedError


class SegmentLayer(IndexedLayer):
    """A layer that treats each segment on its own.

    Its input has one row for each item. With `reads_word_vectors` the input is the batch's
    `vectors` instead, with one row for each distinct word, so that a product with the layer's
    kernel is computed once for a word, however often the word occurs.
    """

    def __init__(self, name: str, within: SegmentKind, reads_word_vectors: bool = False) -> None:
        super().__init__(name)
        self.within = within
        self.reads_word_vectors = reads_word_vectors

    def segment_lengths(self, batch: Batch) -> np.ndarray:
        """The number of items in each segment: (segments,)."""
        return getattr(batch, self.within)

    def input_rows(self, batch: Batch) -> np.ndarray:
        """Each item's row in this layer's input: (items,)."""
        if self.reads_word_vectors:
            return batch.words
        return np.arange(self.segment_lengths(batch).sum())


class Dense(SeededLayer):
    """A fully connected layer with no activation.

    Shapes: values (rows, dim) -> (rows, width).
    """

    def __init__(self, name: str, dim: int, width: int) -> None:
        super().__init__(name)
        self.kernel = self.add_weight(shape=(dim, width), name="kernel")
        self.bias = self.add_weight(shape=(width,), initializer="zeros", name="bias")

    def call(self, values: Tensor) -> Tensor:
        """Multiply by the kernel, and add the bias."""
        return tf.nn.bias_add(tf.matmul(values, self.kernel), self.bias)


class Pooling(SegmentLayer):
    """One vector for each segment: by attention, the mean or the maximum, as `pooling` says.

    Attention is that of Yang et al. (2016). For the states h_t of one segment's items:

        u_t     = activation(h_t W + b)
        alpha_t = softmax over t of (u_t . context)
        pooled  = sum over t of alpha_t h_t

    Shapes: states (items, dim) -> pooled (segments, width) and alpha (items,). The width is `dim`
    for each kind of pooling, so "attention+max" doubles it. Without attention, alpha is None.
    """

    def __init__(self, name: str, within: SegmentKind, dim: int, member: Member) -> None:
        super().__init__(name, within)
        self.kinds = member.pooling.split("+")
        self.width = dim * len(self.kinds)
        if "attention" in self.kinds:
            self.context = self.add_weight(shape=(member.attention_units, 1), name="context")
            self.project = Dense("project", dim, member.attention_units)
            self.activation = keras.activations.get(member.attention_activation)

    def indices(self, batch: Batch) -> list[np.ndarray]:
        """The two fields of `Segments`."""
        lengths = self.segment_lengths(batch)
        return [lengths, segment_ids(lengths)]

    def call(
        self, states: Tensor, indices: list[Tensor], training: bool
    ) -> tuple[Tensor, Tensor | None]:
        """Return the pooled vectors, and the attention weights if there are any."""
        segments = Segments(*indices)
        pooled = []
        alpha = None
        if "attention" in self.kinds:
            hidden = self.activation(self.project(states))
            scores = tf.matmul(hidden, self.context)[:, 0]
            alpha = segment_softmax(scores, segments)
            pooled.append(segment_sum(alpha[:, None] * states, segments))
        if "mean" in self.kinds:
            sums = segment_sum(states, segments)
            pooled.append(sums / tf.cast(segments.lengths[:, None], tf.float32))
        if "max" in self.kinds:
            pooled.append(segment_max(states, segments))
        return tf.concat(pooled, 1), alpha


class NgramCnn(SegmentLayer):
    """Convolutions of several widths, with the maximum over each segment and a ReLU (Kim 2014).

    One window starts at each item, and reads zeros past its segment's end. So a segment may be
    shorter than a window, and no window is all padding.

    A *tap* is one position of one convolution: the widths (1, 2, 3) have six, which read 0, 0, 1,
    0, 1 and 2 items ahead. Every row of the input is multiplied by every tap in one product. A
    window's value is then a sum of look-ups in that product, one for each of its taps.

    Shapes: values (rows, dim) -> (segments, width), where width is len(widths) * filters.
    """

    def __init__(
        self,
        name: str,
        within: SegmentKind,
        dim: int,
        widths: tuple[int, ...],
        filters: int,
        reads_word_vectors: bool = False,
    ) -> None:
        super().__init__(name, within, reads_word_vectors)
        self.widths = widths
        self.filters = filters
        self.taps = sum(widths)
        self.width = len(widths) * filters
        self.kernel = self.add_weight(shape=(dim, self.taps * filters), name="kernel")
        self.bias = self.add_weight(shape=(self.width,), initializer="zeros", name="bias")

    def indices(self, batch: Batch) -> list[np.ndarray]:
        """The two fields of `Segments`, and each window's look-ups in the product (taps, items)."""
        lengths = self.segment_lengths(batch)
        rows = self.input_rows(batch)
        ahead = positions_within(np.array(self.widths))[:, None]  # (taps, 1)
        items_left = np.repeat(lengths, lengths) - positions_within(lengths)  # (items,)
        rows_ahead = rows.take(np.arange(len(rows)) + ahead, mode="clip")  # (taps, items)
        # `call` puts a row of zeros first, which is what a tap reads past its segment's end.
        rows_read = np.where(ahead < items_left, rows_ahead + 1, 0)
        lookups = rows_read * self.taps + np.arange(self.taps)[:, None]
        return [lengths, segment_ids(lengths), lookups]

    def call(self, values: Tensor, indices: list[Tensor], training: bool) -> Tensor:
        """Return each filter's largest response in each segment."""
        lengths, ids, lookups = indices
        segments = Segments(lengths, ids)
        products = tf.matmul(with_zero_row(values), self.kernel)  # (1 + rows, taps * filters)
        terms = take(tf.reshape(products, [-1, self.filters]), lookups)  # (taps, items, filters)
        taps = iter(tf.unstack(terms, self.taps))
        pooled = []
        for width in self.widths:
            windows = tf.add_n(list(islice(taps, width)))  # (items, filters)
            pooled.append(segment_max(windows, segments))
        # The bias and the ReLU do not change which window is largest, so they can come last.
        return tf.nn.relu(tf.concat(pooled, 1) + self.bias)


class VectorCorrection(IndexedLayer):
    """Fine-tunes the commonest words, by a change of low rank to their frozen vectors.

    Each of `tuned_words` words has a trainable code of `tuned_rank` numbers, which starts at zero.
    A kernel that all share turns the code into a correction. Other words keep their vectors.
    The code is scaled down first: Adam moves a rare word's code as fast as any other weight, and
    the network would otherwise learn the training labels by heart.

    Shapes: vectors (distinct words, dim) -> the same.
    """

    def __init__(self, member: Member, dim: int) -> None:
        super().__init__("correction")
        codes_shape = (member.tuned_words, member.tuned_rank)
        self.codes = self.add_weight(shape=codes_shape, initializer="zeros", name="codes")
        self.kernel = self.add_weight(shape=(member.tuned_rank, dim), name="kernel")

    def indices(self, batch: Batch) -> list[np.ndarray]:
        """The number of each distinct word's code, from 1, or 0 for a word that is not tuned."""
        return [batch.tuned_rows]

    def call(self, vectors: Tensor, indices: list[Tensor], training: bool) -> Tensor:
        """Return the corrected vectors."""
        [tuned_rows] = indices
        codes = take(with_zero_row(self.codes), tuned_rows)
        return vectors + tf.matmul(CORRECTION_SCALE * codes, self.kernel)


def commonest_words(corpus: Corpus, rows: np.ndarray, limit: int) -> list[str]:
    """The words for `VectorCorrection` to tune: up to `limit` of the commonest in these rows."""
    tokens, _, _ = corpus.select(rows)
    counts = np.bincount(tokens)
    counts[0] = 0  # Token 0 stands in for a text without words.
    commonest = np.argsort(-counts, kind="stable")[:limit]
    return [corpus.vocabulary[token] for token in commonest[counts[commonest] > 0]]


def glorot_uniform(random: np.random.Generator, shape: tuple[int, int]) -> np.ndarray:
    """A random kernel by Keras' default for all but recurrent ones (Glorot and Bengio 2010)."""
    limit = np.sqrt(6 / sum(shape))
    return random.uniform(-limit, limit, shape).astype(np.float32)


def orthogonal(random: np.random.Generator, shape: tuple[int, int]) -> np.ndarray:
    """A random kernel with orthonormal rows, which is Keras' default for a recurrent one."""
    rows, columns = shape
    basis, triangle = np.linalg.qr(random.normal(size=(columns, rows)))
    return (basis * np.sign(np.diag(triangle))).astype(np.float32).T


def with_zero_row(values: Tensor) -> Tensor:
    """Put a row of zeros first, for index 0 to look up: (rows, dim) -> (1 + rows, dim)."""
    return tf.pad(values, [[1, 0], [0, 0]])


def segment_softmax(scores: Tensor, segments: Segments) -> Tensor:
    """A softmax within each segment: (items,) -> (items,)."""
    # Subtracting each segment's largest score changes no result, and keeps `exp` from overflowing.
    largest = tf.stop_gradient(take(segment_max(scores, segments), segments.ids))
    weights = tf.exp(scores - largest)
    return weights / take(segment_sum(weights, segments), segments.ids)


# TensorFlow has the next three operations, but its own gradients for them are slower on a CPU, and
# make a GPU wait for its host. In these, `d_x` is the gradient of the loss with respect to `x`.


def take(values: Tensor, rows: Tensor) -> Tensor:
    """`values[rows]`, where `rows` may have any shape and may repeat a row."""

    def gradient(d_taken: Tensor) -> Tensor:
        return tf.math.unsorted_segment_sum(d_taken, rows, tf.shape(values)[0])

    @tf.custom_gradient
    def gather(values: Tensor) -> WithGradient:
        return tf.gather(values, rows), gradient

    return gather(values)


def segment_sum(values: Tensor, segments: Segments) -> Tensor:
    """The sum within each segment: (items, ...) -> (segments, ...)."""

    def gradient(d_sums: Tensor) -> Tensor:
        return tf.gather(d_sums, segments.ids)

    @tf.custom_gradient
    def total(values: Tensor) -> WithGradient:
        sums = tf.math.unsorted_segment_sum(values, segments.ids, tf.size(segments.lengths))
        return sums, gradient

    return total(values)


def segment_max(values: Tensor, segments: Segments) -> Tensor:
    """The maximum within each segment: (items, ...) -> (segments, ...)."""

    @tf.custom_gradient
    def largest(values: Tensor) -> WithGradient:
        maxima = tf.math.unsorted_segment_max(values, segments.ids, tf.size(segments.lengths))

        def gradient(d_maxima: Tensor) -> Tensor:
            # The items that tie for a maximum share its gradient equally.
            winners = tf.cast(tf.equal(values, tf.gather(maxima, segments.ids)), tf.float32)
            shares = d_maxima / segment_sum(winners, segments)
            return winners * tf.gather(shares, segments.ids)

        return maxima, gradient

    return largest(values)
