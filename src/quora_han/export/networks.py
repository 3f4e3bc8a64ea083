"""The built-in networks in ONNX's own operations, stage by stage as in `learners/neural`.

A kind of segment arrives as a table of its items' rows, padded with -1. States are
(segments, steps, width), which ONNX Runtime pools five times as fast as steps first.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count

import numpy as np

from quora_han.export.graph import Graph, Value
from quora_han.export.recurrent import recurrent_states
from quora_han.learners.learner import Weights
from quora_han.learners.neural.batch import COUNT_FEATURES
from quora_han.serving.file import Parts
from quora_han.settings.settings import Member

WAYS, IN_ONE_LOOP = ("forward", "backward"), 5  # More networks in a loop would take more memory.
FAR_BELOW, TO_THE_END = -1e30, 2**62


@dataclass
class Stages:
    op: Graph
    member: Member
    weights: Weights

    def rows(self, over: str) -> Value:
        return self.op.input(over, np.int64, f"{over}_count", f"{over}_longest")

    def present(self, over: str) -> Value:
        return self.op("GreaterOrEqual", self.rows(over), 0)

    def mask(self, over: str, new_axis: int) -> Value:
        return self.op(
            "Unsqueeze", self.op("Where", self.present(over), 0.0, FAR_BELOW), [new_axis]
        )

    def affine(self, name: str, values: Value) -> Value:
        product = self.op("MatMul", values, self.weights[f"{name}.kernel"])
        return self.op("Add", product, self.weights[f"{name}.bias"])

    def vectors(self, tuned_words: list[str]) -> Value:
        """`tuned_words` are those of all folds."""
        op, dim = self.op, len(self.weights["word_states.forward.kernel"])
        vectors = op.input("vectors", np.float32, "words", dim)
        if not self.member.tuned_words:
            return vectors
        from quora_han.learners.neural.correction import CORRECTION_SCALE  # It loads TensorFlow.

        own = {w: row for row, w in enumerate(json.loads(self.weights["tuned_words"].item()), 1)}
        codes = np.pad(CORRECTION_SCALE * self.weights["correction.codes"], [(1, 0), (0, 0)])
        codes = codes[[0, *(own.get(word, 0) for word in tuned_words)]]
        found = op("Gather", codes, op.input("tuned_rows", np.int64, "words"))
        return op("Add", vectors, op("MatMul", found, self.weights["correction.kernel"]))

    def largest(self, over: str, states: Value) -> Value:
        return self.op("ReduceMax", self.op("Add", states, self.mask(over, 2)), [1], keepdims=0)

    def pool(self, name: str, over: str, states: Value) -> Value:
        op, kinds, pooled = self.op, self.member.pooling.split("+"), []
        scores = self.mask(over, 1)  # Equal scores give the mean.
        if "attention" in kinds:
            hidden = op(self.member.attention_activation.capitalize(), self.affine(name, states))
            own = op("MatMul", hidden, self.weights[f"{name}.context"])
            scores = op("Add", op("Reshape", own, [0, 1, -1]), scores)
        if kinds != ["max"]:
            pooled.append(op("Flatten", op("MatMul", op("Softmax", scores), states)))
        if "max" in kinds:
            pooled.append(self.largest(over, states))
        return op("Concat", *pooled, axis=1)

    def windows(self, over: str, shift: int) -> Value:
        """The row that each window reads at `shift`. Those in the padding repeat the first."""
        op, padded = self.op, self.op("Pad", self.rows(over), [0, 0, 0, shift], -1)
        rows = op("Slice", padded, [shift], [TO_THE_END], [1])
        return op("Where", self.present(over), rows, op("Slice", rows, [0], [1], [1]))

    def cnn(self, name: str, over: str, table: Value) -> Value:
        op, widths, pooled = self.op, self.member.cnn_widths, []
        table = op("Pad", table, [0, 0, 1, 0])  # Row -1 is zero.
        table = op("MatMul", table, self.weights[f"{name}.kernel"])
        table, taps = op("Reshape", table, [-1, self.member.cnn_filters]), count()  # A row a tap.
        for width in widths:
            starts = (op("Mul", self.windows(over, at), sum(widths)) for at in range(width))
            found = [op("Gather", table, op("Add", start, next(taps))) for start in starts]
            total = op("Sum", *found) if width > 1 else found[0]
            pooled.append(op("ReduceMax", total, [1], keepdims=0))
        return op("Relu", op("Add", op("Concat", *pooled, axis=1), self.weights[f"{name}.bias"]))

    def logits(self, table: Value, encoded: Value) -> Value:
        features = [encoded]
        if self.member.cnn == "document":
            features.append(self.cnn("word_cnn", "texts", table))
        elif self.member.cnn == "hierarchical":
            sentences = self.cnn("word_cnn", "sentences", table)
            features.append(self.cnn("sentence_cnn", "documents", sentences))
        if self.member.count_features:
            features.append(self.op.input("counts", np.float32, "rows", COUNT_FEATURES))
        return self.affine("classification", self.op("Concat", *features, axis=1))


def rnn(networks: list[Stages], name: str, over: str, tables: list[Value]) -> list[Value]:
    weights = {
        part: np.array([[own.weights[f"{name}.{way}.{part}"] for own in networks] for way in WAYS])
        for part in ("kernel", "recurrent_kernel", "bias")
    }
    first = networks[0]
    return recurrent_states(first.op, first.member.cell, weights, tables, first.rows(over))


def encode_han(networks: list[Stages], tables: list[Value]) -> list[Value]:
    for level, over in (("word", "sentences"), ("sentence", "documents")):
        states = zip(networks, rnn(networks, f"{level}_states", over, tables), strict=True)
        tables = [network.pool(f"{level}_attention", over, own) for network, own in states]
    return tables


def encode_flat(networks: list[Stages], tables: list[Value]) -> list[Value]:
    states = zip(networks, rnn(networks, "word_states", "texts", tables), strict=True)
    return [n.op("Relu", n.largest("texts", n.affine("state_cnn", own))) for n, own in states]


def network_parts(encode: Callable[[list, list], list], member: Member, models: list) -> Parts:
    op, logits = Graph(), list[Value]()
    tuned = sorted({word for each in models for word in json.loads(each["tuned_words"].item())})
    for at in range(0, len(models), IN_ONE_LOOP):
        networks = [Stages(op, member, weights) for weights in models[at : at + IN_ONE_LOOP]]
        tables = [network.vectors(tuned) for network in networks]
        logits += map(Stages.logits, networks, tables, encode(networks, tables))
    shape = len(models), "rows", len(models[0]["classification.bias"])
    content = op.content(op("Concat", *(op("Unsqueeze", x, [0]) for x in logits), axis=0), *shape)
    return {"networks.onnx": content, "tuned_words.json": tuned}
