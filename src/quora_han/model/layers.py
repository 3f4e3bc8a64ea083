"""Layers over items laid end to end. `Runs` says which items belong together.

There is no padding here to mask: a sum, softmax or maximum sees only its own run's items.
"""

from typing import Any

from quora_han.model.backend import keras, tf
from quora_han.model.batches import Runs
from quora_han.model.packed import GruSteps, LstmSteps, packed_rnn, permute

# Adam moves a rare word's code as fast as any weight, which learns the labels by heart.
CORRECTION_SCALE = 0.02


# TensorFlow's own gradients of these two also guard against negative ids, at twice the cost.
def run_sum(values: Any, runs: Runs) -> Any:
    @tf.custom_gradient
    def total(values: Any) -> tuple:
        sums = tf.math.unsorted_segment_sum(values, runs.owner, tf.size(runs.lengths))
        return sums, lambda d_sums: tf.gather(d_sums, runs.owner)

    return total(values)


def run_max(values: Any, runs: Runs) -> Any:
    @tf.custom_gradient
    def largest(values: Any) -> tuple:
        maxima = tf.math.unsorted_segment_max(values, runs.owner, tf.size(runs.lengths))

        def gradient(d_maxima: Any) -> Any:
            winners = tf.cast(tf.equal(values, tf.gather(maxima, runs.owner)), tf.float32)
            return winners * tf.gather(d_maxima / run_sum(winners, runs), runs.owner)

        return maxima, gradient

    return largest(values)


def built_dense(inputs: int, outputs: int, name: str, **options: Any) -> Any:
    layer = keras.layers.Dense(outputs, name=name, **options)
    layer.build((None, inputs))
    return layer


class BiRnn(keras.layers.Layer):
    """A bidirectional GRU or LSTM over each run of `table[rows]`.

    Shapes: table (distinct, dim) and rows (items,) -> (items, 2 * units).

    The paths share their weights. `packed` suits a CPU. The others pad the runs for Keras' own
    layers: `cudnn` lets those use cuDNN, `mixed` also float16, and `plain` neither.
    """

    def __init__(self, cell: str, dim: int, units: int, path: str, name: str) -> None:
        super().__init__(name=name)
        self.cell_name, self.compute_path = cell, path
        self.directions = [
            (keras.layers.GRU if cell == "gru" else keras.layers.LSTM)(
                units,
                return_sequences=True,
                use_cudnn=False if path == "plain" else "auto",
                dtype="mixed_float16" if path == "mixed" else "float32",
                name=direction,
            )
            for direction in ("forward", "backward")
        ]
        for layer in self.directions:
            layer.build((None, None, dim))
        self.built = True

    def call(self, table: Any, rows: Any, runs: Runs, training: bool = False) -> Any:
        if self.compute_path == "packed":
            states = [self.packed(side, table, rows, runs, training) for side in (0, 1)]
        else:
            states = [self.padded(side, table, rows, runs) for side in (0, 1)]
        return tf.concat(states, 1)

    def packed(self, side: int, table: Any, rows: Any, runs: Runs, training: bool) -> Any:
        weights = self.directions[side].cell
        kernel, bias = (
            tf.convert_to_tensor(weights.recurrent_kernel),
            tf.convert_to_tensor(weights.bias),
        )
        cell: Any = LstmSteps
        inner_bias = None
        if self.cell_name == "gru":
            # Only the candidate's recurrent bias lies inside the reset gate. The rest can be
            # added once for each distinct word.
            cell, inner_bias = GruSteps, bias[1, -weights.units :]
            bias = bias[0] + tf.pad(bias[1, : -weights.units], [[0, weights.units]])
        projected = tf.nn.bias_add(tf.matmul(table, weights.kernel), bias)
        rows = tf.gather(rows, runs.packed[side])
        states = packed_rnn(cell, projected, kernel, inner_bias, rows, runs.step_sizes, training)
        return permute(states, runs.slots[side], runs.packed[side])

    def padded(self, side: int, table: Any, rows: Any, runs: Runs) -> Any:
        # Reversing each run first puts its padding last in both directions. Those steps are
        # never read back, so cuDNN gets no mask, and no row that it could find empty.
        longest, last = tf.size(runs.step_sizes), runs.lengths[:, None] - 1
        steps = tf.minimum(tf.range(longest), last)
        items = tf.cumsum(runs.lengths, exclusive=True)[:, None] + (last - steps if side else steps)
        states = self.directions[side](tf.gather(table, tf.gather(rows, items)))
        step = tf.gather(runs.lengths, runs.owner) - 1 - runs.place if side else runs.place
        states = tf.reshape(tf.cast(states, tf.float32), [-1, self.directions[side].units])
        return tf.gather(states, runs.owner * longest + step)


class Pool(keras.layers.Layer):
    """One vector for each run, by attention (Yang et al. 2016), the mean or the maximum.

    Shapes: states (items, dim) -> (runs, self.width), and the attention (items,) or None.
    """

    def __init__(self, kind: str, dim: int, units: int, activation: str, name: str) -> None:
        super().__init__(name=name)
        self.kinds = kind.split("+")
        self.width = dim * len(self.kinds)
        if "attention" in self.kinds:
            self.context = self.add_weight(shape=(units, 1), name="context")
            self.project = built_dense(dim, units, "project", activation=activation)
        self.built = True

    def call(self, states: Any, runs: Runs) -> tuple[Any, Any]:
        pooled, attention = [], None
        if "attention" in self.kinds:
            scores = tf.matmul(self.project(states), self.context)[:, 0]
            weights = tf.exp(
                scores - tf.stop_gradient(tf.gather(run_max(scores, runs), runs.owner))
            )
            attention = weights / tf.gather(run_sum(weights, runs), runs.owner)
            pooled.append(run_sum(attention[:, None] * states, runs))
        if "mean" in self.kinds:
            pooled.append(run_sum(states, runs) / tf.cast(runs.lengths[:, None], tf.float32))
        if "max" in self.kinds:
            pooled.append(run_max(states, runs))
        return tf.concat(pooled, 1), attention


class NgramCnn(keras.layers.Layer):
    """Convolutions of several widths, max pooled over each run (Kim 2014).

    Shapes: table (distinct, dim) and rows (items,) -> (runs, self.width).

    One window starts at each item and reads zeros past the run's end, so a short run works and
    no window is all padding.
    """

    def __init__(self, dim: int, widths: tuple[int, ...], filters: int, name: str) -> None:
        super().__init__(name=name)
        self.widths, self.filters, self.width = widths, filters, len(widths) * filters
        self.kernel = self.add_weight(shape=(dim, sum(widths) * filters), name="kernel")
        self.bias = self.add_weight(shape=(self.width,), initializer="zeros", name="bias")
        self.built = True

    def call(self, table: Any, rows: Any, runs: Runs) -> Any:
        # Each tap meets each distinct word once; a window is then a sum of look-ups.
        taps = sum(self.widths)
        products = tf.reshape(
            tf.matmul(tf.pad(table, [[1, 0], [0, 0]]), self.kernel), [-1, self.filters]
        )
        remaining = tf.gather(runs.lengths, runs.owner) - runs.place
        shifted = [
            tf.where(remaining > shift, tf.roll(rows, -shift, 0) + 1, 0) * taps
            for shift in range(max(self.widths))
        ]
        pooled, first_tap = [], 0
        for width in self.widths:
            looked_up = [
                tf.gather(products, shifted[tap] + first_tap + tap) for tap in range(width)
            ]
            pooled.append(run_max(tf.add_n(looked_up), runs))
            first_tap += width
        return tf.nn.relu(tf.concat(pooled, 1) + self.bias)


class VectorCorrection(keras.layers.Layer):
    """Fine-tuning as a low-rank change to frozen vectors. Row 0, for other words, changes none.

    Shapes: vectors (distinct, dim) and rows (distinct,) -> (distinct, dim).
    """

    def __init__(self, words: int, rank: int, dim: int, name: str) -> None:
        super().__init__(name=name)
        self.codes = self.add_weight(shape=(words, rank), initializer="zeros", name="codes")
        self.kernel = self.add_weight(shape=(rank, dim), name="kernel")
        self.built = True

    def call(self, vectors: Any, rows: Any) -> Any:
        codes = tf.gather(tf.pad(self.codes, [[1, 0], [0, 0]]), rows)
        return vectors + tf.matmul(CORRECTION_SCALE * codes, self.kernel)
