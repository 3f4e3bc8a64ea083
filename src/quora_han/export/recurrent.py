"""The recurrent layers of several networks, both ways, as one loop.

ONNX's own GRU and LSTM would project every token. This projects each distinct word once.
"""

from itertools import groupby

import numpy as np

from quora_han.export.graph import Graph, Value

SHUT = 1e4  # A gate's input at the padding, which keeps the backward state at zero.
# For each cell, in Keras' order of gates: those with a sigmoid, the candidate, and the padding.
CELLS = {"gru": ([0, 1], 2, [SHUT, 0, 0]), "lstm": ([0, 1, 3], 2, [-SHUT, 0, 0, 0])}


def recurrent_states(
    op: Graph, cell: str, weights: dict[str, np.ndarray], tables: list[Value], rows: Value
) -> list[Value]:
    """Each network's (segments, steps, 2 * units). A weight is (directions, networks, ...)."""
    gates, candidate, padding = CELLS[cell]
    _, networks, units, width = weights["recurrent_kernel"].shape
    # Only a GRU has a second bias, for its recurrent terms. The reset gate scales its candidate's.
    bias, *second = np.moveaxis(weights["bias"].reshape(2, networks, -1, width), 2, 0)
    bias = bias + sum(second) * (np.arange(width) // units != candidate)
    table = op("Reshape", projected(op, tables, weights["kernel"], bias, padding), [-1, units])

    # A step's arrays are (gates, directions, networks, segments, units).
    offsets = np.arange(networks * 2 * len(padding)).reshape(networks, 2, -1).T[..., None]
    kernels = weights["recurrent_kernel"].reshape(2, networks, units, -1, units)
    kernels, forward = np.moveaxis(kernels, 3, 0), op("Transpose", rows)
    ways = (op("Unsqueeze", way, [1, 2]) for way in (forward, reversed_steps(op, forward)))
    starts = op("Mul", op("Concat", *ways, axis=1), offsets.size)
    at_gates = op("Add", op("Unsqueeze", starts, [1]), offsets[gates])

    def step(op: Graph, *given: Value) -> list[Value]:
        state, *memory, of_gates, of_candidate = given
        sums = op("Add", op("Gather", table, of_gates), op("MatMul", state, kernels[gates]))
        opened = [op("Slice", op("Sigmoid", sums), [at], [at + 1]) for at in range(len(gates))]
        read, kept = op("Gather", table, of_candidate), op("MatMul", state, kernels[candidate])
        if cell == "gru":
            kept = op("Mul", opened[1], op("Add", kept, second[0][:, :, None, -units:]))
            new = op("Tanh", op("Add", read, kept))
            return [op("Add", new, op("Mul", opened[0], op("Sub", state, new)))]
        new = op("Mul", opened[0], op("Tanh", op("Add", read, kept)))
        new = op("Add", new, op("Mul", opened[1], *memory))
        return [op("Mul", opened[2], op("Tanh", new)), new]

    shape = op("Concat", [1, 2, networks], op("Shape", rows, end=1), [units], axis=0)
    zeros = [op("ConstantOfShape", shape)] * (1 if cell == "gru" else 2)
    states = op.scan(step, zeros, at_gates, op("Add", starts, offsets[candidate]))
    states = op("Reshape", states, [0, 2 * networks, -1, units])

    def of_network(at: int) -> Value:
        ahead, back = (op("Gather", states, way * networks + at, axis=1) for way in (0, 1))
        both = op("Concat", ahead, reversed_steps(op, back), axis=2)
        return op("Transpose", both, perm=[1, 0, 2])

    return list(map(of_network, range(networks)))


def projected(
    op: Graph, tables: list[Value], kernel: np.ndarray, bias: np.ndarray, padding: list
) -> Value:
    """(rows, networks * directions * gates * units), and a last row that is `padding` for each."""
    last = np.repeat(padding, bias.shape[-1] // len(padding)) - bias
    kernel, products = np.concatenate([kernel, last[:, :, None]], axis=2), []
    for table, own in groupby(range(len(tables)), tables.__getitem__):  # Words are mostly shared.
        # Only the last row has a 1 in the new column. That saves a copy of the wide product.
        marker = np.eye(kernel.shape[2])[-1:]
        table, at = op("Concat", op("Pad", table, [0, 0, 0, 1]), marker, axis=0), list(own)
        wide = kernel[:, at].transpose(2, 1, 0, 3).reshape(kernel.shape[2], -1)
        products.append(op("Gemm", table, wide, bias[:, at].swapaxes(0, 1).ravel()))
    return op("Concat", *products, axis=1) if products[1:] else products[0]


def reversed_steps(op: Graph, values: Value) -> Value:
    return op("Slice", values, [-1], [-(2**62)], [0], [-1])
