"""A GRU and an LSTM that do no work on padding, for CPUs.

The segments advance together, longest first, and each drops out when it ends. The input projection
arrives as a table with one row for each distinct word. The gradient is written out, because the
automatic one spends more time saving and slicing tensors than on arithmetic. The equations and
the weight layout are those of Keras and cuDNN.
"""

from typing import TypeAlias

from quora_han.learners.neural.backend import Tensor, tf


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
