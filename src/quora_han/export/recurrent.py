"""The recurrent layers of several networks, both ways, in two forms with the same results.

Each gives (networks, segments, steps, 2 * units). A weight is (directions, networks, ...).
"""

from collections.abc import Callable

import numpy as np
from onnx import TensorProto

from quora_han.export.graph import Graph, Value
from quora_han.export.segments import Segments, Table, projected

CANDIDATE = 2  # In Keras' order of gates, for both cells.
ONNX_GATES = {"gru": [0, 1, 2], "lstm": [0, 3, 1, 2]}  # Their places in that order.
Recurrence = Callable[[Graph, str, dict[str, np.ndarray], Table, Segments], Value]


def fused_states(
    op: Graph, cell: str, weights: dict[str, np.ndarray], table: Table, segments: Segments
) -> Value:
    """ONNX's own GRU or LSTM. It projects every token, but is one operation for all steps."""
    _, networks, units, width = weights["recurrent_kernel"].shape
    columns = np.arange(width).reshape(-1, units)[ONNX_GATES[cell]].ravel()
    kernels = [
        weights[part][..., columns].swapaxes(2, 3) for part in ("kernel", "recurrent_kernel")
    ]
    bias = weights["bias"][..., columns].reshape(2, networks, -1)
    bias = np.pad(bias, [(0, 0), (0, 0), (0, 2 * width - bias.shape[2])])  # An LSTM has only one.
    rows = op("Transpose", segments.rows_at(segments.steps))
    lengths = op("Add", op("ReduceMax", segments.steps, [1], keepdims=0), 1)
    lengths = op("Cast", lengths, to=TensorProto.INT32)
    options = {"hidden_size": units, "direction": "bidirectional"}
    options |= {"linear_before_reset": 1} if cell == "gru" else {}

    def states_of(network: int) -> Value:
        values = table.values if table.shared else op("Gather", table.values, network)
        own = (weight[:, network] for weight in (*kernels, bias))
        return op(cell.upper(), op("Gather", values, rows), *own, lengths, **options)

    states = op("Concat", *map(states_of, range(networks)), axis=2)
    return side_by_side(op, states, segments, segments.steps, networks, units)


def looped_states(
    op: Graph, cell: str, weights: dict[str, np.ndarray], table: Table, segments: Segments
) -> Value:
    """One loop for all networks, which projects each distinct word once."""
    _, networks, units, width = (kernel := weights["recurrent_kernel"]).shape
    gates = width // units
    # Only a GRU has a second bias, for its recurrent terms. The reset gate scales its candidate's.
    bias, *second = np.moveaxis(weights["bias"].reshape(2, networks, -1, width), 2, 0)
    bias = bias + sum(second) * (np.arange(width) // units != CANDIDATE)

    ways = segments.steps, segments.steps_back
    rows = op("Concat", *(op("Unsqueeze", segments.rows_at(way), [0, 1]) for way in ways), axis=0)
    rows = op("Transpose", rows, perm=[3, 0, 1, 2])
    both_ways = np.concatenate(weights["kernel"], axis=2), np.concatenate(bias, axis=1)
    products, lines_of = projected(op, table, *both_ways)
    blocks, starts = op("Reshape", products, [-1, units]), op("Mul", lines_of(rows), 2 * gates)

    def step(op: Graph, state: Value, *given: Value) -> list[Value]:
        """Its arrays are (directions, networks, segments, units)."""
        memory, reads = given[:-gates], [op("Gather", blocks, at) for at in given[-gates:]]
        recurrent = op("MatMul", state, kernel)
        terms = [op("Slice", recurrent, [at], [at + units], [3]) for at in range(0, width, units)]

        def opened(gate: int) -> Value:
            return op("Sigmoid", op("Add", reads[gate], terms[gate]))

        if cell == "gru":
            kept = op("Mul", opened(1), op("Add", terms[CANDIDATE], second[0][:, :, None, -units:]))
            new = op("Tanh", op("Add", reads[CANDIDATE], kept))
            return [op("Add", new, op("Mul", opened(0), op("Sub", state, new)))]
        new = op("Mul", opened(0), op("Tanh", op("Add", reads[CANDIDATE], terms[CANDIDATE])))
        new = op("Add", new, op("Mul", opened(1), *memory))
        return [op("Mul", opened(3), op("Tanh", new)), new]

    shape = op("Concat", [2, networks], segments.count, [units], axis=0)
    zeros = [op("ConstantOfShape", shape)] * (1 if cell == "gru" else 2)
    places = (op("Add", starts, [[[gate]], [[gates + gate]]]) for gate in range(gates))
    states = op.scan(step, zeros, *places)
    return side_by_side(op, states, segments, segments.steps_back, networks, units)


def side_by_side(
    op: Graph, states: Value, segments: Segments, backward_steps: Value, networks: int, units: int
) -> Value:
    """One look-up in (steps, directions, networks, segments, units) pairs a word's two states."""
    states, ways = op("Reshape", states, [-1, units]), (segments.steps, backward_steps)
    in_a_step = op("Squeeze", op("Mul", segments.count, 2 * networks))
    lanes = op("Reshape", op("Range", 0, in_a_step, 1), [2, networks, -1, 1])
    steps = op("Concat", *(op("Unsqueeze", way, [2]) for way in ways), axis=2)
    both = op("Add", op("Mul", steps, in_a_step), op("Transpose", lanes, perm=[1, 2, 3, 0]))
    return op("Reshape", op("Gather", states, both), [0, 0, 0, -1])
