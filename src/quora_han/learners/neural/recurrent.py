"""Bidirectional recurrent layers. Their paths share one set of weights."""

from typing import TYPE_CHECKING

import numpy as np

from quora_han.base.ragged import offsets_of, owners_of, places_within
from quora_han.learners.neural.backend import Tensor, keras, tf
from quora_han.learners.neural.layers import Stage, take
from quora_han.learners.neural.packed import Cell, GruSteps, LstmSteps, packed_rnn, permute

if TYPE_CHECKING:
    from quora_han.learners.neural.batch import Batch
    from quora_han.settings.settings import Member


# A batch runs on a card in this many groups of like length. Most documents have one sentence.
LENGTH_GROUPS = {"sentences": 4, "texts": 4, "documents": 2}


class BiRnn(Stage):
    """A GRU or LSTM each way over each segment. Shapes: table (rows, dim) -> (items, 2 * units).

    The `packed` path suits a CPU. The others pad the segments for Keras' own layers: `cudnn` lets
    those use cuDNN, `mixed` also float16, and `plain` neither.
    """

    def __init__(self, name: str, over: str, dim: int, member: "Member", path: str) -> None:
        super().__init__(name, over)
        self.is_gru, self.is_packed = member.cell == "gru", path == "packed"
        self.units = member.units
        kind = keras.layers.GRU if self.is_gru else keras.layers.LSTM
        options = {"return_sequences": True, "use_cudnn": False if path == "plain" else "auto"}
        options["dtype"] = "mixed_float16" if path == "mixed" else "float32"
        self.sides = [kind(self.units, name=name, **options) for name in ("forward", "backward")]
        for side in self.sides:
            side.build((None, None, dim))

    def named_weights(self) -> dict[str, keras.Variable]:
        return {f"{side.name}.{w.name}": w for side in self.sides for w in side.weights}

    def indices(self, batch: "Batch") -> list[np.ndarray]:
        if self.is_packed:
            return packed_order(*self.segments(batch))
        return padded_order(*self.segments(batch), LENGTH_GROUPS[self.over])

    def call(self, table: Tensor, indices: list, training: bool) -> Tensor:
        run, half = self.packed if self.is_packed else self.padded, len(indices) // 2
        orders = zip(self.sides, (indices[:half], indices[half:]), strict=True)
        return tf.concat([run(side, table, order, training) for side, order in orders], 1)

    def packed(self, side: keras.Layer, table: Tensor, order: list, training: bool) -> Tensor:
        kernel, bias = map(tf.convert_to_tensor, (side.cell.recurrent_kernel, side.cell.bias))
        cell: Cell = GruSteps if self.is_gru else LstmSteps
        inner_bias = bias[1, -self.units :] if self.is_gru else tf.zeros([self.units])
        if self.is_gru:  # All but the bias inside the reset gate is added once for each row.
            bias = bias[0] + tf.pad(bias[1, : -self.units], [[0, self.units]])
        projected = tf.nn.bias_add(tf.matmul(table, side.cell.kernel), bias)
        states = packed_rnn(cell, projected, kernel, inner_bias, order[:2], training)
        return permute(states, *order[2:])

    def padded(self, side: keras.Layer, table: Tensor, order: list, training: bool) -> Tensor:
        states = [tf.reshape(side(take(table, rows)), [-1, self.units]) for rows in order[1:]]
        return tf.cast(take(tf.concat(states, 0), order[0]), tf.float32)


def packed_order(lengths: np.ndarray, rows: np.ndarray) -> list[np.ndarray]:
    """Every segment's first item, longest segment first, then every second item, and so on.

    For each side: the rows in that order, the items at each step, and the order and its inverse.
    """
    owner, place, indices = owners_of(lengths), places_within(lengths), []
    rank, step_sizes = np.argsort(np.argsort(-lengths, kind="stable")), np.bincount(place)
    for step in (place, lengths[owner] - 1 - place):
        slots, items = offsets_of(step_sizes)[step] + rank[owner], np.empty_like(owner)
        items[slots] = np.arange(len(slots))
        indices += [rows[items], step_sizes, slots, items]
    return indices


def padded_order(lengths: np.ndarray, rows: np.ndarray, groups: int) -> list[np.ndarray]:
    """For each side: where each item's state lands, then each group's (segments, steps) of rows.

    The backward side reads reversed segments, so padding comes last on both. Those steps are never
    read back, so cuDNN gets no mask, and no row that it could find empty.
    """
    order, starts = np.argsort(lengths, kind="stable"), offsets_of(lengths)[:-1, None]
    widths, owner = padded_widths(lengths[order], groups), owners_of(lengths)
    landing, place = offsets_of(widths)[np.argsort(order)][owner], places_within(lengths)
    forward, backward = [landing + place], [landing + lengths[owner] - 1 - place]
    for group in np.split(order, np.flatnonzero(np.diff(widths)) + 1):
        last = lengths[group, None] - 1
        steps = np.minimum(np.arange(last.max() + 1), last)
        forward.append(rows[starts[group] + steps])
        backward.append(rows[starts[group] + last - steps])
    unused = [rows[:1, None]] * (groups + 1 - len(forward))  # The graph has room for every group.
    return forward + unused + backward + unused


def padded_widths(ordered: np.ndarray, groups: int) -> np.ndarray:
    """Cut sorted lengths into groups, each time where that saves the most padding."""
    widths = np.full_like(ordered, ordered[-1])
    for _ in range(groups - 1):
        first = np.searchsorted(widths, widths)
        cut = np.argmax((widths - ordered) * (np.arange(len(ordered)) - first + 1))
        widths[first[cut] : cut + 1] = ordered[cut]
    return widths
