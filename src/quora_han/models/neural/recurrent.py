"""Bidirectional recurrent layers. Their paths share one set of weights.

A GRU and an LSTM that do no work on padding, for CPUs.

The segments advance together, longest first, and each drops out when it ends. The input projection
arrives as a table with one row for each distinct word. The gradient is written out, because the
automatic one spends more time saving and slicing tensors than on arithmetic. The equations and
the weight layout are those of Keras and cuDNN.
"""

from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from quora_han.core.ragged import offsets_of, positions_within, segment_ids
from quora_han.models.neural.backend import Tensor, keras, tf
from quora_han.models.neural.layers import Stage, take

if TYPE_CHECKING:
    from quora_han.core.settings import Member
    from quora_han.models.features import Batch


# A batch runs on a GPU in this many groups of like length. Most documents have one sentence.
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
    owner, place, indices = segment_ids(lengths), positions_within(lengths), []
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
    widths, owner = padded_widths(lengths[order], groups), segment_ids(lengths)
    landing, place = offsets_of(widths)[np.argsort(order)][owner], positions_within(lengths)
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


def through_tanh(output: Tensor, gradient: Tensor) -> Tensor:
    return tf.raw_ops.TanhGrad(y=output, dy=gradient)


def through_sigmoid(output: Tensor, gradient: Tensor) -> Tensor:
    return tf.raw_ops.SigmoidGrad(y=output, dy=gradient)


class GruSteps:
    """One step each way. `backward` returns the gradients of the gates' inputs, of their
    recurrent terms, and of the earlier state by every path but those terms.
    """

    gates, states, saved = 3, 1, 5

    @staticmethod
    def forward(inputs: list, recurrent: list, state: list) -> tuple[list, list]:
        update = tf.sigmoid(inputs[0] + recurrent[0])
        reset = tf.sigmoid(inputs[1] + recurrent[1])
        candidate = tf.tanh(inputs[2] + reset * recurrent[2])
        gap = state[0] - candidate
        return [candidate + update * gap], [update, reset, candidate, gap, recurrent[2]]

    @staticmethod
    def backward(d_state: list, saved: list) -> tuple[Tensor, Tensor, list]:
        update, reset, candidate, gap, recurrent = saved
        d_kept = d_state[0] * update
        d_candidate = through_tanh(candidate, d_state[0] - d_kept)
        d_update = through_sigmoid(update, d_state[0] * gap)
        d_reset = through_sigmoid(reset, d_candidate * recurrent)
        d_inputs = tf.concat([d_update, d_reset, d_candidate], 1)
        return d_inputs, tf.concat([d_update, d_reset, d_candidate * reset], 1), [d_kept]


class LstmSteps:
    gates, states, saved = 4, 2, 6

    @staticmethod
    def forward(inputs: list, recurrent: list, state: list) -> tuple[list, list]:
        in_gate, forget, out_gate = (tf.sigmoid(inputs[at] + recurrent[at]) for at in (0, 1, 3))
        candidate = tf.tanh(inputs[2] + recurrent[2])
        cell = forget * state[1] + in_gate * candidate
        squashed = tf.tanh(cell)
        saved = [in_gate, forget, candidate, out_gate, squashed, state[1]]
        return [out_gate * squashed, cell], saved

    @staticmethod
    def backward(d_state: list, saved: list) -> tuple[Tensor, Tensor, list]:
        in_gate, forget, candidate, out_gate, squashed, earlier_cell = saved
        d_cell = d_state[1] + through_tanh(squashed, d_state[0] * out_gate)
        d_in = through_sigmoid(in_gate, d_cell * candidate)
        d_forget = through_sigmoid(forget, d_cell * earlier_cell)
        d_out = through_sigmoid(out_gate, d_state[0] * squashed)
        d_inputs = tf.concat([d_in, d_forget, through_tanh(candidate, d_cell * in_gate), d_out], 1)
        return d_inputs, d_inputs, [None, d_cell * forget]


Cell = type[GruSteps] | type[LstmSteps]
Tape: TypeAlias = tf.TensorArray


def packed_rnn(
    cell: Cell, table: Tensor, kernel: Tensor, bias: Tensor, order: list, training: bool
) -> Tensor:
    """Run one direction, and return its states in packed order.

    Shapes: table (distinct, gates * units), kernel (units, gates * units), bias (units,), added
    to the last gate's recurrent term -> (items, units). `order` is each item's row in `table`, and
    how many segments reach each step.
    """
    (rows, step_sizes), units, steps = order, kernel.shape[0], tf.size(order[1])
    state_shapes = [tf.TensorShape([None, units])] * cell.states
    scalar, unknown = tf.TensorShape([]), tf.TensorShape(None)

    def tape(values: Tensor = None) -> Tape:
        kind = tf.float32 if values is None else values.dtype
        array = tf.TensorArray(kind, steps, infer_shape=False)
        return array if values is None else array.split(values, step_sizes)

    def run_forward(table: Tensor, kernel: Tensor, bias: Tensor) -> list:
        # With each gate's block as a row of its own, one gather also splits the gates.
        blocks, gate_numbers = tf.reshape(table, [-1, units]), tf.range(cell.gates)[:, None]
        step_rows, kernels = tape(rows * cell.gates), tf.split(kernel, cell.gates, 1)

        def step(t: Tensor, state: list, tapes: list) -> tuple:
            first = step_rows.read(t)
            state = [tf.slice(part, [0, 0], [tf.size(first), units]) for part in state]
            inputs = tf.unstack(tf.gather(blocks, first + gate_numbers), cell.gates)
            recurrent = [tf.matmul(state[0], part) for part in kernels]
            if cell is GruSteps:
                recurrent[-1] = tf.nn.bias_add(recurrent[-1], bias)
            after, saved = cell.forward(inputs, recurrent, state)
            kept = zip(tapes, [after[0], state[0], *saved], strict=False)
            after = [tf.ensure_shape(part, [None, units]) for part in after]
            return t + 1, after, [array.write(t, value) for array, value in kept]

        tapes = [tape() for _ in range(2 + cell.saved if training else 1)]
        start = (0, [tf.zeros([step_sizes[0], units])] * cell.states, tapes)
        shapes = (scalar, state_shapes, [unknown] * len(tapes))
        return tf.while_loop(lambda t, *_: t < steps, step, start, shapes)[2]

    def run_backward(d_outputs: Tensor, tapes: list, kernel: Tensor, distinct: Tensor) -> tuple:
        step_gradients, transposed = tape(d_outputs), tf.transpose(kernel)

        def step(t: Tensor, d_state: list, d_kernel: Tensor, d_bias: Tensor, d_tape: Tape) -> tuple:
            d_output = step_gradients.read(t)
            ended = tf.zeros([tf.shape(d_output)[0] - tf.shape(d_state[0])[0], units])
            d_state = [tf.concat([part, ended], 0) for part in d_state]
            earlier, *saved = (array.read(t) for array in tapes[1:])
            d_state[0] += d_output
            d_inputs, d_recurrent, d_state = cell.backward(d_state, saved)
            d_hidden = tf.matmul(d_recurrent, transposed)
            d_state[0] = d_hidden if d_state[0] is None else d_hidden + d_state[0]
            d_kernel += tf.matmul(earlier, d_recurrent, transpose_a=True)
            if cell is GruSteps:
                d_bias += tf.ensure_shape(tf.reduce_sum(d_recurrent, 0), d_bias.shape)
            d_state = [tf.ensure_shape(part, [None, units]) for part in d_state]
            d_kernel = tf.ensure_shape(d_kernel, kernel.shape)
            return t - 1, d_state, d_kernel, d_bias, d_tape.write(t, d_inputs)

        d_state, d_bias = [tf.zeros([0, units])] * cell.states, tf.zeros([cell.gates * units])
        start = (steps - 1, d_state, tf.zeros_like(kernel), d_bias, tape())
        shapes = (scalar, state_shapes, kernel.shape, d_bias.shape, unknown)
        *_, d_kernel, d_bias, d_tape = tf.while_loop(lambda t, *_: t >= 0, step, start, shapes)
        d_table = tf.math.unsorted_segment_sum(d_tape.concat(), rows, distinct)
        return d_table, d_kernel, d_bias[-units:]

    @tf.custom_gradient
    def run(table: Tensor, kernel: Tensor, bias: Tensor) -> tuple:
        tapes = run_forward(*map(tf.stop_gradient, (table, kernel, bias)))
        outputs = tf.ensure_shape(tapes[0].concat(), [None, units])
        return outputs, lambda d_outputs: run_backward(d_outputs, tapes, kernel, tf.shape(table)[0])

    return run(table, kernel, bias)


def permute(values: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
    """`values[order]`. The gradient of a permutation is one more gather, not a scatter."""

    def run(values: Tensor) -> tuple:
        return tf.gather(values, order), lambda gradient: tf.gather(gradient, inverse)

    return tf.custom_gradient(run)(values)
