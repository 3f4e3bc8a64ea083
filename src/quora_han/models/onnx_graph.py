"""Building blocks for writing an ONNX graph by hand, one operation at a time.

`Graph` collects the operations. A network's stages read a `Table` with a row for each word or
sentence, and `Segments`, which say which rows make up each sentence or document, and in what order.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

# Both versions are old enough for every ONNX Runtime that the package accepts.
OPSET = 18
IR_VERSION = 10
# Added to an attention score, this gives the step no weight in the softmax.
MASKED_SCORE = -1e30

# A tensor in a graph, known by its name: an input, a constant, or the result of an operation.
Value = str


class Graph:
    """An ONNX graph under construction. With `op = Graph()`, `op("Add", x, 1)` adds an operation.

    An operation that is asked for twice is made only once. So the networks of several folds share
    their work on indices, although each is written as if it were alone.
    """

    def __init__(self, outer: "Graph | None" = None) -> None:
        """With `outer`, this is the body of a loop in that graph, and shares its constants."""
        self.prefix = f"loop{len(outer.nodes)}_" if outer else ""
        self.constants: dict[Hashable, TensorProto] = outer.constants if outer else {}
        self.inputs: dict[str, ValueInfoProto] = {}
        self.nodes: dict[Hashable, NodeProto] = {}

    def input(self, name: str, dtype: type[np.number], *shape: int | str) -> Value:
        """Declare an input. An axis that is given by a name may have any length."""
        element_type = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        self.inputs[name] = helper.make_tensor_value_info(name, element_type, shape)
        return name

    def constant(self, value: Any) -> Value:
        """A number, list or array as a constant in float32 or int64. Equal ones are stored once."""
        array = np.asarray(value)
        array = array.astype(np.float32 if array.dtype.kind == "f" else np.int64)
        key = array.dtype, array.shape, array.tobytes()
        if key not in self.constants:
            self.constants[key] = numpy_helper.from_array(array, f"constant{len(self.constants)}")
        return self.constants[key].name

    def __call__(self, operation: str, *inputs: Any, **attributes: Any) -> Value:
        """The first result of an ONNX operation. An input is a `Value`, or else a constant."""
        names = [given if isinstance(given, Value) else self.constant(given) for given in inputs]
        key = operation, *names, str(attributes)
        if key not in self.nodes:
            result = f"{self.prefix}{operation}{len(self.nodes)}"
            self.nodes[key] = helper.make_node(operation, names, [result], **attributes)
        return self.nodes[key].output[0]

    def scan(self, step: Callable[..., list[Value]], states: list[Value], *indices: Value) -> Value:
        """Loop over the first axis of the integer tensors `indices`, starting from `states`.

        `step(graph, *states, *indices)` writes the loop's body, for one step's indices, and returns
        the new states. The result holds the first state after every step, as (steps, ...).
        """
        body = Graph(self)
        types = [TensorProto.FLOAT] * len(states) + [TensorProto.INT64] * len(indices)
        inputs = [
            helper.make_tensor_value_info(f"{body.prefix}given{number}", element_type, None)
            for number, element_type in enumerate(types)
        ]
        new_states = step(body, *(given.name for given in inputs))
        # Scan carries the states forward, and stacks any further output over the steps.
        stacked = body("Identity", new_states[0])
        outputs = [
            helper.make_tensor_value_info(name, TensorProto.FLOAT, None)
            for name in [*new_states, stacked]
        ]
        graph = helper.make_graph(list(body.nodes.values()), body.prefix, inputs, outputs)
        results = [f"{body.prefix}result{number}" for number in range(len(outputs))]
        self.nodes[body.prefix] = helper.make_node(
            "Scan", [*states, *indices], results, body=graph, num_scan_inputs=len(indices)
        )
        return results[-1]

    def serialise(self, logits: Value, *shape: int | str) -> bytes:
        """The graph's .onnx file. Its one output is `logits`, which has this shape."""
        nodes = [*self.nodes.values(), helper.make_node("Identity", [logits], ["logits"])]
        output = helper.make_tensor_value_info("logits", TensorProto.FLOAT, shape)
        graph = helper.make_graph(
            nodes, "quora-han", list(self.inputs.values()), [output], list(self.constants.values())
        )
        opsets = [helper.make_opsetid("", OPSET)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION)
        return model.SerializeToString()


@dataclass(frozen=True)
class Table:
    """A vector for each distinct word, or for each sentence, of a batch.

    It is (networks, rows, width), or (rows, width) if it is `shared` by all the networks.
    """

    values: Value
    shared: bool = False


class Segments:
    """The graph's input named `over`, which says how a table's rows make up longer units.

    `over` is "sentences" or "texts", which are made of words, or "documents", of sentences.

    - `rows` (segments, steps): the table's row at each step, padded with -1.
    - `count` (1,): the number of segments.
    - `mask` (segments, 1, steps): 0, or MASKED_SCORE in the padding.
    - `steps` (segments, steps): 0, 1, 2 and so on. The padding repeats the segment's last step, so
      a maximum over what is gathered by it needs no mask.
    - `steps_back` (segments, steps): the same from the segment's last step down to 0.
    """

    def __init__(self, op: Graph, over: str) -> None:
        self.op = op
        self.rows = op.input(over, np.int64, f"{over}_count", f"{over}_longest")
        self.count = op("Shape", self.rows, end=1)
        present = op("GreaterOrEqual", self.rows, 0)
        self.mask = op("Unsqueeze", op("Where", present, 0.0, MASKED_SCORE), [1])
        self.steps = op("Sub", op("CumSum", op("Where", present, 1, 0), 1), 1)
        self.steps_back = op("Sub", op("ReduceMax", self.steps, [1]), self.steps)

    def rows_at(self, steps: Value, shift: int = 0) -> Value:
        """The table's rows (segments, steps) at `steps + shift`, or -1 past a segment's end."""
        op = self.op
        rows = self.rows
        if shift:
            rows = op("Pad", rows, [0, 0, 0, shift], -1)
            steps = op("Add", steps, shift)
        return op("GatherElements", rows, steps, axis=1)


class Projection:
    """Every row of a table times each network's kernel, plus its bias.

    A word that occurs many times in a batch is thus multiplied only once, and then looked up.
    `kernels` is (networks, width, outputs), and `bias` is (networks, outputs). Reshaped to
    (-1, outputs), `products` has a line for each row and network, which `lines_of` finds.
    """

    def __init__(self, op: Graph, table: Table, kernels: np.ndarray, bias: np.ndarray) -> None:
        self.op = op
        self.table = table
        self.networks = len(kernels)
        numbers = np.arange(self.networks)[:, None]
        self.first_lines: Value | np.ndarray  # (networks, 1): each network's line for row 0.
        if table.shared:
            # This is one wide product, whose weights ONNX Runtime lays out when it opens the graph.
            self.products = op("Gemm", table.values, np.concatenate(kernels, axis=1), bias.ravel())
            self.first_lines = numbers
        else:
            self.products = op("Add", op("MatMul", table.values, kernels), bias[:, None])
            row_count = op("Shape", self.products, start=1, end=2)
            self.first_lines = op("Mul", row_count, numbers)

    def lines_of(self, rows: Value) -> Value:
        """The lines (..., networks, items) for the table's `rows` (..., 1, items)."""
        if self.table.shared:  # The products of one row lie side by side.
            rows = self.op("Mul", rows, self.networks)
        return self.op("Add", rows, self.first_lines)
