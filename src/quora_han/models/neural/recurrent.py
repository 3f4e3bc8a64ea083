"""A bidirectional GRU or LSTM, in one form for a CPU and another for a GPU.

The two forms share their weights, whose layout and equations are those of Keras and cuDNN.

On a CPU the segments are *packed*. They advance together, longest first, and each drops out when
it ends, so no work is done on padding. The segments [a b], [c d e] and [f] take three steps:

    step 0:  c a f
    step 1:  d b         the packed order is c a f d b e, and the step sizes are [3 2 1]
    step 2:  e

The segments that are still running are always the first rows of the state, so a step only has to
cut the state short. The gradient of this loop is written by hand, because the automatic one spends
more time saving and slicing tensors than on arithmetic.

On a GPU the segments are *padded* for Keras' own layers, which can use cuDNN. They run in a few
groups of similar length, so that little of the work is padding.

Throughout, `d_x` is the gradient of the loss with respect to `x`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from quora_han.core.ragged import offsets_of, positions_within, segment_ids
from quora_han.core.settings import Member
from quora_han.models.features import Batch
from quora_han.models.neural.backend import Tensor, keras, tf
from quora_han.models.neural.layers import SegmentKind, SegmentLayer, WithGradient, take

# On a GPU, a batch runs in this many groups of similar length. Most documents have one sentence,
# so they need fewer groups than words do.
LENGTH_GROUPS = {"sentences": 4, "texts": 4, "documents": 2}

# One tensor for each step of a loop. Their first dimensions differ, as the step sizes do.
StepArray: TypeAlias = tf.TensorArray


class BiRnn(SegmentLayer):
    """A GRU or an LSTM in each direction over each segment.

    Shapes: values (rows, dim) -> (items, 2 * units), each item's forward and backward state.
    The compute path "packed" uses the packed form, and the other three the padded one.
    """

    def __init__(
        self,
        name: str,
        within: SegmentKind,
        dim: int,
        member: Member,
        path: str,
        reads_word_vectors: bool = False,
    ) -> None:
        super().__init__(name, within, reads_word_vectors)
        self.units = member.units
        self.is_gru = member.cell == "gru"
        self.is_packed = path == "packed"
        # Keras' layers hold the weights on every path, though the packed form never calls them.
        rnn_class = keras.layers.GRU if self.is_gru else keras.layers.LSTM
        options = {
            "return_sequences": True,
            "use_cudnn": False if path == "plain" else "auto",
            "dtype": "mixed_float16" if path == "mixed" else "float32",
        }
        self.directions = [
            rnn_class(self.units, name="forward", **options),
            rnn_class(self.units, name="backward", **options),
        ]
        for rnn in self.directions:
            rnn.build((None, None, dim))

    def named_weights(self) -> dict[str, keras.Variable]:
        """The weights of both directions, under names such as "forward.kernel"."""
        return {
            f"{rnn.name}.{weight.name}": weight for rnn in self.directions for weight in rnn.weights
        }

    def indices(self, batch: Batch) -> list[np.ndarray]:
        """The forward direction's arrays, and then as many for the backward direction."""
        lengths = self.segment_lengths(batch)
        rows = self.input_rows(batch)
        if self.is_packed:
            return packed_order(lengths, rows)
        return padded_order(lengths, rows, LENGTH_GROUPS[self.within])

    def call(self, values: Tensor, indices: list[Tensor], training: bool) -> Tensor:
        """Run both directions. They differ only in their weights and in the order of the items."""
        half = len(indices) // 2
        states = []
        for rnn, order in zip(self.directions, (indices[:half], indices[half:]), strict=True):
            if self.is_packed:
                states.append(self.run_packed(rnn, values, order, training))
            else:
                states.append(self.run_padded(rnn, values, order))
        return tf.concat(states, 1)

    def run_packed(
        self, rnn: keras.Layer, values: Tensor, order: list[Tensor], training: bool
    ) -> Tensor:
        """One direction's states (items, units), by our own loop over the weights of `rnn`."""
        rows, step_sizes, slots, items = order
        recurrent_kernel = tf.convert_to_tensor(rnn.cell.recurrent_kernel)
        bias = tf.convert_to_tensor(rnn.cell.bias)
        cell: Cell
        if self.is_gru:
            # Keras gives a GRU two rows of biases: for the input terms and for the recurrent ones.
            # They are summed beforehand, except for the candidate's, which the reset gate scales.
            cell = GruCell()
            candidate_bias = bias[1, -self.units :]
            bias = bias[0] + tf.pad(bias[1, : -self.units], [[0, self.units]])
        else:
            cell = LstmCell()
            candidate_bias = tf.zeros([self.units])
        # The input terms do not depend on the state, so one product serves all the steps.
        input_terms = tf.nn.bias_add(tf.matmul(values, rnn.cell.kernel), bias)
        loop = PackedLoop(cell, self.units, rows, step_sizes, training)
        packed_states = loop.run(input_terms, recurrent_kernel, candidate_bias)
        return permute(packed_states, slots, inverse=items)

    def run_padded(self, rnn: keras.Layer, values: Tensor, order: list[Tensor]) -> Tensor:
        """One direction's states (items, units), by calling `rnn` on each group of segments."""
        slots, *groups = order
        padded_states = []
        for rows in groups:
            states = rnn(take(values, rows))  # (segments, steps, units)
            padded_states.append(tf.reshape(states, [-1, self.units]))
        return tf.cast(take(tf.concat(padded_states, 0), slots), tf.float32)


# The padded form, for a GPU.


def padded_order(lengths: np.ndarray, rows: np.ndarray, groups: int) -> list[np.ndarray]:
    """The indices that pad segments in `groups` groups of similar length.

    `lengths` is (segments,), and `rows` (items,) is each item's row in the layer's input. The
    result has 1 + groups arrays for the forward direction, and then as many for the backward one:

    - slots (items,): where each item's state is, once the groups' states are laid end to end;
    - for each group, the row to read at each step (segments in the group, its longest length).

    The backward direction reads each segment reversed, so that padding comes last in both. The
    padded steps read their segment's final item again, and their states are never used. So cuDNN
    needs no mask, and never meets an empty row.
    """
    by_length = np.argsort(lengths, kind="stable")
    widths = padded_widths(lengths[by_length], groups)

    ids = segment_ids(lengths)
    positions = positions_within(lengths)
    first_slots = offsets_of(widths)[np.argsort(by_length)][ids]
    forward = [first_slots + positions]
    backward = [first_slots + lengths[ids] - 1 - positions]

    starts = offsets_of(lengths)[:-1, None]
    for group in np.split(by_length, np.flatnonzero(np.diff(widths)) + 1):
        last = lengths[group, None] - 1
        steps = np.minimum(np.arange(last.max() + 1), last)
        forward.append(rows[starts[group] + steps])
        backward.append(rows[starts[group] + last - steps])

    # The traced graph runs every group. One that this batch does not need is given a single item.
    fillers = [rows[:1, None]] * (1 + groups - len(forward))
    return forward + fillers + backward + fillers


def padded_widths(sorted_lengths: np.ndarray, groups: int) -> np.ndarray:
    """The width that each segment is padded to: the longest length in its group.

    All start in one group. It is cut up to `groups - 1` times, each time where that saves the most
    padding. So the lengths [1 1 2 9] in two groups have the widths [2 2 2 9].
    """
    widths = np.full_like(sorted_lengths, sorted_lengths[-1])
    for _ in range(groups - 1):
        group_starts = np.searchsorted(widths, widths)
        # A cut after a segment narrows it, and those before it in its group, to its own length.
        narrowed = np.arange(len(sorted_lengths)) - group_starts + 1
        cut = np.argmax((widths - sorted_lengths) * narrowed)
        widths[group_starts[cut] : cut + 1] = sorted_lengths[cut]
    return widths


# The packed form, for a CPU.


def packed_order(lengths: np.ndarray, rows: np.ndarray) -> list[np.ndarray]:
    """The indices that pack segments: all first items, longest segment first, then all second ones.

    `lengths` is (segments,), and `rows` (items,) is each item's row in the layer's input. The
    result has four arrays for the forward direction, and then four for the backward one:

    - rows (items,): the rows to read, in packed order;
    - step_sizes (steps,): how many segments are still running at each step;
    - slots (items,): each item's place in the packed order;
    - items (items,): the item at each place, which is the inverse of `slots`.
    """
    ids = segment_ids(lengths)
    ranks = np.argsort(np.argsort(-lengths, kind="stable"))  # The longest segment has rank 0.
    forward_steps = positions_within(lengths)
    backward_steps = lengths[ids] - 1 - forward_steps
    step_sizes = np.bincount(forward_steps)
    indices = []
    for steps in (forward_steps, backward_steps):
        slots = offsets_of(step_sizes)[steps] + ranks[ids]
        items = np.empty_like(ids)
        items[slots] = np.arange(len(slots))
        indices += [rows[items], step_sizes, slots, items]
    return indices


class Cell(ABC):
    """One step of an RNN, and its gradient, without the matrix products.

    Each gate has an input term x (from the item, with the bias) and a recurrent term a (from the
    hidden state h, as h U). The state is a list with h first. Each of these tensors is (running
    segments, units).
    """

    gates: int  # The number of gates, counting the candidate.
    state_parts: int  # The number of tensors in the state.
    saved_parts: int  # The number of tensors that `forward` saves for `backward`.
    has_candidate_bias: bool  # Whether the last gate's recurrent term has a bias of its own.

    @abstractmethod
    def forward(
        self, x: list[Tensor], a: list[Tensor], state: list[Tensor]
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Given each gate's two terms, return the next state and what `backward` will need."""

    @abstractmethod
    def backward(
        self, d_state: list[Tensor], saved: list[Tensor]
    ) -> tuple[Tensor, Tensor, list[Tensor | None]]:
        """Given the gradient of the next state, return d_x, d_a and that of the previous state.

        d_x and d_a have the gates side by side: (running segments, gates * units). The previous
        state's gradient leaves out what reaches h through a, which the caller adds. It is None
        where that leaves nothing.
        """


class GruCell(Cell):
    """The gated recurrent unit (Cho et al. 2014), with the reset gate applied after the product.

    With an update gate z, a reset gate r and a candidate n:

        z  = sigmoid(x_z + a_z)         d_x_z = d_h' (h - n) z (1 - z)      d_a_z = d_x_z
        r  = sigmoid(x_r + a_r)         d_x_r = d_x_n a_n r (1 - r)         d_a_r = d_x_r
        n  = tanh(x_n + r a_n)          d_x_n = d_h' (1 - z) (1 - n^2)      d_a_n = d_x_n r
        h' = n + z (h - n)              d_h   = d_h' z, plus what comes through a
    """

    gates = 3
    state_parts = 1
    saved_parts = 5
    has_candidate_bias = True

    def forward(
        self, x: list[Tensor], a: list[Tensor], state: list[Tensor]
    ) -> tuple[list[Tensor], list[Tensor]]:
        """The equations on the left."""
        x_z, x_r, x_n = x
        a_z, a_r, a_n = a
        [h] = state
        z = tf.sigmoid(x_z + a_z)
        r = tf.sigmoid(x_r + a_r)
        n = tf.tanh(x_n + r * a_n)
        h_minus_n = h - n
        return [n + z * h_minus_n], [z, r, n, h_minus_n, a_n]

    def backward(
        self, d_state: list[Tensor], saved: list[Tensor]
    ) -> tuple[Tensor, Tensor, list[Tensor | None]]:
        """The equations on the right."""
        z, r, n, h_minus_n, a_n = saved
        [d_next_h] = d_state
        d_h = d_next_h * z
        d_x_n = tanh_gradient(n, d_next_h - d_h)
        d_x_z = sigmoid_gradient(z, d_next_h * h_minus_n)
        d_x_r = sigmoid_gradient(r, d_x_n * a_n)
        d_x = tf.concat([d_x_z, d_x_r, d_x_n], 1)
        d_a = tf.concat([d_x_z, d_x_r, d_x_n * r], 1)
        return d_x, d_a, [d_h]


class LstmCell(Cell):
    """Long short-term memory (Hochreiter and Schmidhuber 1997), with a forget gate.

    With input, forget and output gates i, f and o, a candidate g and a memory c:

        i  = sigmoid(x_i + a_i)         d_x_i = d_c' g i (1 - i)
        f  = sigmoid(x_f + a_f)         d_x_f = d_c' c f (1 - f)
        g  = tanh(x_g + a_g)            d_x_g = d_c' i (1 - g^2)
        o  = sigmoid(x_o + a_o)         d_x_o = d_h' tanh(c') o (1 - o)
        c' = f c + i g                  d_c   = d_c' f
        h' = o tanh(c')                 d_a   = d_x

    d_c' is what the next step hands back, plus d_h' o (1 - tanh(c')^2).
    """

    gates = 4
    state_parts = 2
    saved_parts = 6
    has_candidate_bias = False

    def forward(
        self, x: list[Tensor], a: list[Tensor], state: list[Tensor]
    ) -> tuple[list[Tensor], list[Tensor]]:
        """The equations on the left."""
        x_i, x_f, x_g, x_o = x
        a_i, a_f, a_g, a_o = a
        _, c = state
        i = tf.sigmoid(x_i + a_i)
        f = tf.sigmoid(x_f + a_f)
        o = tf.sigmoid(x_o + a_o)
        g = tf.tanh(x_g + a_g)
        next_c = f * c + i * g
        tanh_next_c = tf.tanh(next_c)
        return [o * tanh_next_c, next_c], [i, f, g, o, tanh_next_c, c]

    def backward(
        self, d_state: list[Tensor], saved: list[Tensor]
    ) -> tuple[Tensor, Tensor, list[Tensor | None]]:
        """The equations on the right."""
        i, f, g, o, tanh_next_c, c = saved
        d_next_h, d_next_c = d_state
        d_next_c = d_next_c + tanh_gradient(tanh_next_c, d_next_h * o)
        d_x_i = sigmoid_gradient(i, d_next_c * g)
        d_x_f = sigmoid_gradient(f, d_next_c * c)
        d_x_o = sigmoid_gradient(o, d_next_h * tanh_next_c)
        d_x_g = tanh_gradient(g, d_next_c * i)
        d_x = tf.concat([d_x_i, d_x_f, d_x_g, d_x_o], 1)
        return d_x, d_x, [None, d_next_c * f]


class PackedLoop:
    """Runs a cell over one batch in one direction, with backpropagation through time by hand.

    `rows` and `step_sizes` come from `packed_order`. Only with `training` does the forward loop
    save what the gradient needs.
    """

    def __init__(
        self, cell: Cell, units: int, rows: Tensor, step_sizes: Tensor, training: bool
    ) -> None:
        self.cell = cell
        self.units = units
        self.rows = rows
        self.step_sizes = step_sizes
        self.training = training
        self.steps = tf.size(step_sizes)
        # A `tf.while_loop` has to be told that the state's first dimension changes between steps.
        self.state_shapes = [tf.TensorShape([None, units])] * cell.state_parts

    def run(self, input_terms: Tensor, kernel: Tensor, candidate_bias: Tensor) -> Tensor:
        """Return the hidden states in packed order, with a gradient for all three arguments.

        Shapes: input_terms (input rows, gates * units), the recurrent kernel U (units, gates *
        units) and candidate_bias (units,) -> (items, units).
        """

        @tf.custom_gradient
        def states(
            input_terms: Tensor, kernel: Tensor, candidate_bias: Tensor
        ) -> tuple[Tensor, Callable[[Tensor], tuple[Tensor, Tensor, Tensor]]]:
            # `stop_gradient` hides the loop from TensorFlow's automatic differentiation.
            arguments = map(tf.stop_gradient, (input_terms, kernel, candidate_bias))
            outputs, *history = self.forward(*arguments)

            def gradient(d_outputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
                return self.backward(d_outputs, history, kernel, tf.shape(input_terms)[0])

            return tf.ensure_shape(outputs.concat(), [None, self.units]), gradient

        return states(input_terms, kernel, candidate_bias)

    def forward(
        self, input_terms: Tensor, kernel: Tensor, candidate_bias: Tensor
    ) -> list[StepArray]:
        """Run the steps from first to last, and return each step's new hidden state.

        In training, the history follows it: each step's previous hidden state, and then each of the
        tensors that the cell saved.
        """
        cell = self.cell
        units = self.units
        # With each gate's term in a row of its own, one gather both finds and splits the terms.
        gate_terms = tf.reshape(input_terms, [-1, units])
        gate_numbers = tf.range(cell.gates)[:, None]
        first_gate_rows = self.split_by_step(self.rows * cell.gates)
        gate_kernels = tf.split(kernel, cell.gates, 1)

        def step(
            t: Tensor, state: list[Tensor], records: list[StepArray]
        ) -> tuple[Tensor, list[Tensor], list[StepArray]]:
            rows = first_gate_rows.read(t)
            # The segments that have ended are the last rows of the state.
            state = [tf.slice(part, [0, 0], [tf.size(rows), units]) for part in state]
            x = tf.unstack(tf.gather(gate_terms, rows + gate_numbers), cell.gates)
            a = [tf.matmul(state[0], gate_kernel) for gate_kernel in gate_kernels]
            if cell.has_candidate_bias:
                a[-1] = tf.nn.bias_add(a[-1], candidate_bias)
            next_state, saved = cell.forward(x, a, state)

            values = [next_state[0]]
            if self.training:
                values += [state[0], *saved]
            next_state = self.with_state_shapes(next_state)
            pairs = zip(records, values, strict=True)
            return t + 1, next_state, [record.write(t, value) for record, value in pairs]

        records = [self.step_array()]
        if self.training:
            records += [self.step_array() for _ in range(1 + cell.saved_parts)]
        first_state = [tf.zeros([self.step_sizes[0], units])] * cell.state_parts
        any_shapes = [tf.TensorShape(None)] * len(records)
        _, _, records = tf.while_loop(
            lambda t, *_: t < self.steps,
            step,
            loop_vars=(0, first_state, records),
            shape_invariants=(tf.TensorShape([]), self.state_shapes, any_shapes),
        )
        return records

    def backward(
        self, d_outputs: Tensor, history: list[StepArray], kernel: Tensor, input_rows: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Run the steps from last to first, and return the gradients of `run`'s three arguments.

        The cell gives d_x and d_a for each step. Since a = h U + bias, the rest is:

            d_h += d_a U^T        d_U += h^T d_a        d_bias += the sum of d_a's rows

        Shapes: d_outputs (items, units), in packed order. `input_rows` counts the rows of the input
        terms, and a row that several items read gets the sum of their d_x.
        """
        cell = self.cell
        units = self.units
        d_step_outputs = self.split_by_step(d_outputs)
        transposed_kernel = tf.transpose(kernel)

        def step(
            t: Tensor, d_state: list[Tensor], d_kernel: Tensor, d_bias: Tensor, d_xs: StepArray
        ) -> tuple[Tensor, list[Tensor], Tensor, Tensor, StepArray]:
            d_output = d_step_outputs.read(t)
            # The segments that end at this step join here, with no gradient from later steps.
            joining = tf.zeros([tf.shape(d_output)[0] - tf.shape(d_state[0])[0], units])
            d_state = [tf.concat([part, joining], 0) for part in d_state]
            h, *saved = (record.read(t) for record in history)
            d_state[0] += d_output

            d_x, d_a, (d_h_direct, *d_memory) = cell.backward(d_state, saved)
            d_h = tf.matmul(d_a, transposed_kernel)
            if d_h_direct is not None:
                d_h += d_h_direct
            d_kernel += tf.matmul(h, d_a, transpose_a=True)
            if cell.has_candidate_bias:
                d_bias += tf.ensure_shape(tf.reduce_sum(d_a, 0), d_bias.shape)

            d_state = self.with_state_shapes([d_h, *d_memory])
            d_kernel = tf.ensure_shape(d_kernel, kernel.shape)
            return t - 1, d_state, d_kernel, d_bias, d_xs.write(t, d_x)

        d_state = [tf.zeros([0, units])] * cell.state_parts
        d_bias = tf.zeros([cell.gates * units])
        _, _, d_kernel, d_bias, d_xs = tf.while_loop(
            lambda t, *_: t >= 0,
            step,
            loop_vars=(self.steps - 1, d_state, tf.zeros_like(kernel), d_bias, self.step_array()),
            shape_invariants=(
                tf.TensorShape([]),
                self.state_shapes,
                kernel.shape,
                d_bias.shape,
                tf.TensorShape(None),
            ),
        )
        d_input_terms = tf.math.unsorted_segment_sum(d_xs.concat(), self.rows, input_rows)
        return d_input_terms, d_kernel, d_bias[-units:]  # The candidate is the last gate.

    def step_array(self, dtype: tf.DType = tf.float32) -> StepArray:
        """An empty array with room for one tensor a step."""
        return tf.TensorArray(dtype, self.steps, infer_shape=False)

    def split_by_step(self, values: Tensor) -> StepArray:
        """Cut values in packed order (items, ...) into one tensor for each step."""
        return self.step_array(values.dtype).split(values, self.step_sizes)

    def with_state_shapes(self, state: list[Tensor]) -> list[Tensor]:
        """The same tensors, marked with the shape that the loop expects of a state."""
        return [tf.ensure_shape(part, [None, self.units]) for part in state]


def tanh_gradient(y: Tensor, d_y: Tensor) -> Tensor:
    """d_x for y = tanh(x), which is d_y (1 - y^2), in one operation."""
    return tf.raw_ops.TanhGrad(y=y, dy=d_y)


def sigmoid_gradient(y: Tensor, d_y: Tensor) -> Tensor:
    """d_x for y = sigmoid(x), which is d_y y (1 - y), in one operation."""
    return tf.raw_ops.SigmoidGrad(y=y, dy=d_y)


def permute(values: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
    """`values[order]` for a permutation, whose gradient is one more gather and not a scatter."""

    def gradient(d_permuted: Tensor) -> Tensor:
        return tf.gather(d_permuted, inverse)

    @tf.custom_gradient
    def gather(values: Tensor) -> WithGradient:
        return tf.gather(values, order), gradient

    return gather(values)
