"""What a graph's stages read: a table of rows, and segments that say which rows, in order."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from quora_han.export.graph import Graph, Value

FAR_BELOW = -1e30


class Segments:
    """The graph's input `over`: (segments, steps) of rows, padded with -1."""

    def __init__(self, op: Graph, over: str) -> None:
        self.op, self.rows = op, op.input(over, np.int64, f"{over}_count", f"{over}_longest")
        self.count = op("Shape", self.rows, end=1)
        present = op("GreaterOrEqual", self.rows, 0)
        self.mask = op("Unsqueeze", op("Where", present, 0.0, FAR_BELOW), [1])
        # The padding repeats a segment's last step, so a maximum needs no mask.
        self.steps = op("Sub", op("CumSum", op("Where", present, 1, 0), 1), 1)
        self.steps_back = op("Sub", op("ReduceMax", self.steps, [1]), self.steps)

    def rows_at(self, steps: Value, shift: int = 0) -> Value:
        """Row -1 past a segment's end."""
        op, rows = self.op, self.rows
        if shift:
            rows, steps = op("Pad", rows, [0, 0, 0, shift], -1), op("Add", steps, shift)
        return op("GatherElements", rows, steps, axis=1)


@dataclass(frozen=True)
class Table:
    """(networks, rows, width), or (rows, width) if the networks share it."""

    values: Value
    shared: bool = False


def projected(
    op: Graph, table: Table, kernels: np.ndarray, bias: np.ndarray
) -> tuple[Value, Callable[[Value], Value]]:
    """A line of products for each row and network, and the lines for rows, (..., 1, items)."""
    networks = np.arange(len(kernels))[:, None]
    if table.shared:  # One wide product, whose weights ONNX Runtime lays out beforehand.
        products = op("Gemm", table.values, np.concatenate(kernels, axis=1), bias.ravel())
        return products, lambda rows: op("Add", op("Mul", rows, len(kernels)), networks)
    products = op("Add", op("MatMul", table.values, kernels), bias[:, None])
    firsts = op("Mul", op("Shape", products, start=1, end=2), networks)
    return products, lambda rows: op("Add", rows, firsts)
