"""The built-in networks in ONNX's own operations, stage by stage as in `learners/neural`.

States are (networks, segments, steps, width), which ONNX Runtime pools five times as fast as
steps first. Most operations serve all networks, since a lone question pays for each operation.
"""

import json
from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from itertools import count

import numpy as np

from quora_han.export.graph import Graph, Value
from quora_han.export.recurrent import Recurrence, fused_states, looped_states
from quora_han.export.segments import Segments, Table, projected
from quora_han.learners.learner import Weights
from quora_han.learners.neural.batch import COUNT_FEATURES
from quora_han.serving.file import Parts
from quora_han.settings.settings import Member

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
        from quora_han.learners.neural.correction import CORRECTION_SCALE  # It loads TensorFlow.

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
