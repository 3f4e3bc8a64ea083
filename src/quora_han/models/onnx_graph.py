"""Writes an ONNX graph one operation at a time.

What a graph's stages read: a table of rows, and segments that say which rows, in order.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import repeat
from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

OPSET, IR_VERSION = 18, 10  # Old enough for every ONNX Runtime that we admit.
Value = str  # The name of an input, or of an operation's result.


class Graph:
    """An operation that is asked for twice is made once, so folds share the work on indices."""

    def __init__(self, outer: "Graph | None" = None) -> None:
        self.prefix = f"loop{len(outer.nodes)}_" if outer else ""
        self.inputs: dict[str, Any] = {}
        self.nodes: dict[tuple, Any] = {}
        self.constants: dict[tuple, Any] = outer.constants if outer else {}

    def input(self, name: str, kind: type, *shape: int | str) -> Value:
        number = helper.np_dtype_to_tensor_dtype(np.dtype(kind))
        self.inputs[name] = helper.make_tensor_value_info(name, number, shape)
        return name

    def constant(self, value: Any) -> Value:
        array = np.asarray(value)
        array = array.astype(np.float32 if array.dtype.kind == "f" else np.int64)
        tensor = numpy_helper.from_array(array, f"constant{len(self.constants)}")
        return self.constants.setdefault((array.dtype, array.shape, array.tobytes()), tensor).name

    def __call__(self, operation: str, *inputs: Any, **attributes: Any) -> Value:
        """An input is a `Value`, or the numbers of a constant."""
        names = [given if isinstance(given, str) else self.constant(given) for given in inputs]
        result = f"{self.prefix}{operation}{len(self.nodes)}"
        node = helper.make_node(operation, names, [result], **attributes)
        return self.nodes.setdefault((operation, *names, str(attributes)), node).output[0]

    def scan(self, step: Callable[..., list[Value]], states: list[Value], *rows: Value) -> Value:
        """Every step's first state. `step` maps a graph, the states and indices to new states."""
        body = Graph(self)
        kinds = [TensorProto.FLOAT] * len(states) + [TensorProto.INT64] * len(rows)
        given = [f"{body.prefix}given{at}" for at in range(len(kinds))]
        made = step(body, *given)
        made.append(body("Identity", made[0]))
        inputs = map(helper.make_tensor_value_info, given, kinds, repeat(None))
        outputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in made]
        graph = helper.make_graph(list(body.nodes.values()), body.prefix, list(inputs), outputs)
        results = [f"{body.prefix}result{at}" for at in range(len(made))]
        self.nodes[body.prefix,] = helper.make_node(
            "Scan", [*states, *rows], results, body=graph, num_scan_inputs=len(rows)
        )
        return results[-1]

    def content(self, logits: Value, *shape: int | str) -> bytes:
        nodes = [*self.nodes.values(), helper.make_node("Identity", [logits], ["logits"])]
        output = helper.make_tensor_value_info("logits", 1, shape)
        inputs, constants = list(self.inputs.values()), list(self.constants.values())
        graph = helper.make_graph(nodes, "quora-han", inputs, [output], constants)
        opsets = [helper.make_opsetid("", OPSET)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION)
        return model.SerializeToString()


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
