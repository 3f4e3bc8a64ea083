"""The recurrent layers of several networks, both ways, in two forms with the same results.

Each gives (networks, segments, steps, 2 * units). A weight is (directions, networks, ...).

The built-in networks in ONNX's own operations, stage by stage as in `learners/neural`.

States are (networks, segments, steps, width), which ONNX Runtime pools five times as fast as
steps first. Most operations serve all networks, since a lone question pays for each operation.
"""

import json
from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from itertools import count

import numpy as np
from onnx import TensorProto

from quora_han.core.settings import Member
from quora_han.models.features import COUNT_FEATURES
from quora_han.models.learner import Parts, Weights
from quora_han.models.neural.learner import CORRECTION_SCALE
from quora_han.models.onnx_graph import Graph, Segments, Table, Value, projected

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


WAYS, IN_ONE_LOOP = ("forward", "backward"), 5  # More networks in a loop would take more memory.


class Stages:
    def __init__(
        self, op: Graph, member: Member, models: list[Weights], states: Recurrence
    ) -> None:
        self.op, self.member, self.models, self.states = op, member, models, states

    def weight(self, name: str) -> np.ndarray:
        return np.stack([weights[name] for weights in self.models])

    def affine(self, name: str, values: Value) -> Value:
        """(networks, rows, dim) -> (networks, rows, width)."""
        product = self.op("MatMul", values, self.weight(f"{name}.kernel"))
        return self.op("Add", product, self.weight(f"{name}.bias")[:, None])

    def vectors(self, tuned_words: list[str]) -> Table:
        """`tuned_words` are those of all folds."""
        op, dim = self.op, len(self.models[0]["word_states.forward.kernel"])
        vectors = op.input("vectors", np.float32, "words", dim)
        if not self.member.tuned_words:
            return Table(vectors, shared=True)

        def codes(weights: Weights) -> np.ndarray:
            own = {w: row for row, w in enumerate(json.loads(weights["tuned_words"].item()), 1)}
            table = np.pad(CORRECTION_SCALE * weights["correction.codes"], [(1, 0), (0, 0)])
            return table[[0, *(own.get(word, 0) for word in tuned_words)]]

        rows = op.input("tuned_rows", np.int64, "words")
        found = op("Gather", list(map(codes, self.models)), rows, axis=1)
        return Table(op("Add", vectors, op("MatMul", found, self.weight("correction.kernel"))))

    def rnn(self, name: str, over: str, table: Table) -> Value:
        weights = {
            part: np.stack([self.weight(f"{name}.{way}.{part}") for way in WAYS])
            for part in ("kernel", "recurrent_kernel", "bias")
        }
        return self.states(self.op, self.member.cell, weights, table, Segments(self.op, over))

    def at_each_step(self, name: str, states: Value) -> Value:
        """(networks, segments * steps, width), as one product for each network."""
        return self.affine(name, self.op("Reshape", states, [0, -1, 2 * self.member.units]))

    def shaped_like(self, states: Value, values: Value) -> Value:
        op = self.op
        return op("Reshape", values, op("Concat", op("Shape", states, end=3), [-1], axis=0))

    def largest(self, states: Value) -> Value:
        return self.op("ReduceMax", states, [2], keepdims=0)

    def pool(self, name: str, over: str, states: Value) -> Value:
        op, kinds, pooled = self.op, self.member.pooling.split("+"), []
        scores = Segments(op, over).mask  # Equal scores give the mean.
        if "attention" in kinds:
            activation = self.member.attention_activation.capitalize()
            hidden = op(activation, self.at_each_step(name, states))
            own = self.shaped_like(states, op("MatMul", hidden, self.weight(f"{name}.context")))
            scores = op("Add", op("Reshape", own, [0, 0, 1, -1]), scores)
        if kinds != ["max"]:
            pooled.append(op("Squeeze", op("MatMul", op("Softmax", scores), states), [2]))
        if "max" in kinds:
            pooled.append(self.largest(states))
        return op("Concat", *pooled, axis=2)

    def cnn(self, name: str, over: str, table: Table) -> Value:
        op, segments, widths = self.op, Segments(self.op, over), self.member.cnn_widths
        # A row of zeros comes first, for the windows that pass their segment's end.
        table = replace(table, values=op("Pad", table.values, [1, 0], 0.0, [-2]))
        kernels, taps, pooled = self.weight(f"{name}.kernel"), count(), []
        products, lines_of = projected(op, table, kernels, bias=np.zeros_like(kernels[:, 0]))
        blocks = op("Reshape", products, [-1, self.member.cnn_filters])
        shape = op("Concat", [-1], op("Shape", segments.rows), axis=0)

        def found(shift: int) -> Value:
            rows = op("Reshape", op("Add", segments.rows_at(segments.steps, shift), 1), [1, -1])
            lines = op("Reshape", lines_of(rows), shape)
            return op("Gather", blocks, op("Add", op("Mul", lines, sum(widths)), next(taps)))

        for width in widths:
            pooled.append(self.largest(reduce(partial(op, "Add"), map(found, range(width)))))
        bias = self.weight(f"{name}.bias")[:, None]
        return op("Relu", op("Add", op("Concat", *pooled, axis=2), bias))

    def logits(self, table: Table, encoded: Value) -> Value:
        op, features = self.op, [encoded]
        if self.member.cnn == "document":
            features.append(self.cnn("word_cnn", "texts", table))
        elif self.member.cnn == "hierarchical":
            sentences = Table(self.cnn("word_cnn", "sentences", table))
            features.append(self.cnn("sentence_cnn", "documents", sentences))
        if self.member.count_features:
            counts = op.input("counts", np.float32, "rows", COUNT_FEATURES)
            features.append(op("Expand", counts, [len(self.models), 1, 1]))
        return self.affine("classification", op("Concat", *features, axis=2))


def encode_han(stages: Stages, table: Table) -> Value:
    for level, over in (("word", "sentences"), ("sentence", "documents")):
        states = stages.rnn(f"{level}_states", over, table)
        table = Table(stages.pool(f"{level}_attention", over, states))
    return table.values


def encode_flat(stages: Stages, table: Table) -> Value:
    states = stages.rnn("word_states", "texts", table)
    filtered = stages.shaped_like(states, stages.at_each_step("state_cnn", states))
    return stages.op("Relu", stages.largest(filtered))


def network_parts(encode: Callable[[Stages, Table], Value], member: Member, models: list) -> Parts:
    tuned = sorted({word for each in models for word in json.loads(each["tuned_words"].item())})

    def graph(together: int, states: Recurrence) -> bytes:
        op, logits = Graph(), list[Value]()
        for at in range(0, len(models), together):
            stages = Stages(op, member, models[at : at + together], states)
            table = stages.vectors(tuned)
            logits.append(stages.logits(table, encode(stages, table)))
        shape = len(models), "rows", len(models[0]["classification.bias"])
        return op.content(op("Concat", *logits, axis=0), *shape)

    parts: Parts = {"tuned_words.json": tuned}
    if len(models) > IN_ONE_LOOP:  # Only a few networks can afford a second copy of their weights.
        return parts | {"networks.onnx": graph(IN_ONE_LOOP, looped_states)}
    # Many rows stay in the CPU's cache only for one network at a time.
    bulk = graph(1, looped_states)
    return parts | {"networks.onnx": graph(len(models), fused_states), "bulk.onnx": bulk}
