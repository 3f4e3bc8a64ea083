"""The recurrent layers of several networks, both ways, as one loop.

ONNX's own GRU and LSTM would project every token. This projects each distinct word once.
"""

import numpy as np

from quora_han.export.graph import Graph, Value
from quora_han.export.segments import Segments, Table, projected

CANDIDATE = 2  # In Keras' order of gates, for both cells.


def recurrent_states(
    op: Graph, cell: str, weights: dict[str, np.ndarray], table: Table, segments: Segments
) -> Value:
    """(networks, segments, steps, 2 * units). A weight is (directions, networks, ...)."""
    _, networks, units, width = (kernel := weights["recurrent_kernel"]).shape
    gates = width // units
    # Only a GRU has a second bias, for its recurrent terms. The reset gate scales its candidate's.
    bias, *second = np.moveaxis(weights["bias"].reshape(2, networks, -1, width), 2, 0)
    bias = bias + sum(second) * (np.arange(width) // units != CANDIDATE)

    ways = segments.steps, segments.steps_back
    rows = op("Concat", *(op("Unsqueeze", segments.rows_at(way), [0, 1]) for way in ways), axis=0)
    rows = op("Transpose", rows, perm=[3, 0, 1, 2])
    side_by_side = np.concatenate(weights["kernel"], axis=2), np.concatenate(bias, axis=1)
    products, lines_of = projected(op, table, *side_by_side)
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
    states = op("Reshape", op.scan(step, zeros, *places), [-1, units])

    # One look-up turns the backward states round, and lays each beside its forward state.
    in_a_step = op("Squeeze", op("Mul", segments.count, 2 * networks))
    lanes = op("Reshape", op("Range", 0, in_a_step, 1), [2, networks, -1, 1])
    steps = op("Concat", *(op("Unsqueeze", way, [2]) for way in ways), axis=2)
    both = op("Add", op("Mul", steps, in_a_step), op("Transpose", lanes, perm=[1, 2, 3, 0]))
    return op("Reshape", op("Gather", states, both), [0, 0, 0, -1])
