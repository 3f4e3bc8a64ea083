"""The HAN and the flat RNN as ONNX graphs, written stage by stage from their saved weights.

Each stage mirrors one in `networks.py`, and finds its weights by that stage's name. One graph holds
the networks of all folds and seeds. Most operations serve several networks at once, along a leading
axis, because a lone question's time goes mostly on the number of operations.

An RNN's states are (networks, segments, steps, 2 * units). ONNX Runtime pools them five times as
fast in that order as with the steps first.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from onnx import TensorProto

from quora_han.core.settings import Member
from quora_han.models.features import CORRECTION_SCALE, COUNT_FEATURES
from quora_han.models.learner import Parts, Weights
from quora_han.models.onnx_graph import Graph, Projection, Segments, Table, Value

# The most networks that run side by side in one loop. More would take more memory.
NETWORKS_IN_A_LOOP = 5
# Keras lays a GRU's gates side by side as update, reset and candidate, and an LSTM's as input,
# forget, candidate and output. So the candidate has this place in both.
CANDIDATE = 2
# The place in Keras' order of each gate in ONNX's order.
ONNX_GATE_ORDER = {"gru": [0, 1, 2], "lstm": [0, 3, 1, 2]}


@dataclass(frozen=True)
class RnnWeights:
    """One bidirectional layer of several networks. Each array starts (directions, networks)."""

    cell: str
    kernel: np.ndarray  # (..., inputs, gates * units)
    recurrent_kernel: np.ndarray  # (..., units, gates * units)
    bias: np.ndarray  # (..., gates * units), or for a GRU (..., 2, gates * units).


# A way to write an RNN over the segments of a table: `fused_states` or `looped_states`.
Recurrence = Callable[[Graph, RnnWeights, Table, Segments], Value]
# A network's own path from the word vectors to its features: `encode_han` or `encode_flat`.
Encode = Callable[["Stages", Table], Value]


def network_parts(
    encode: Encode, member: Member, models: list[Weights], texts_per_row: int
) -> Parts:
    """The files of an exported member, whose graphs give logits (models, rows, outputs).

    With a few models there are two graphs that give the same results: networks.onnx is the quicker
    for a few words, and bulk.onnx for many. With more, a second copy of the weights would be too
    large, so networks.onnx serves for both.
    """
    tuned_words = sorted({word for model in models for word in tuned_words_of(model)})
    outputs = len(models[0]["classification.bias"])

    def graph(side_by_side: int, recurrence: Recurrence) -> bytes:
        op = Graph()
        logits = []
        for start in range(0, len(models), side_by_side):
            stages = Stages(op, member, models[start : start + side_by_side], recurrence)
            words = stages.word_vectors(tuned_words)
            features = stages.features(words, encode(stages, words))
            if texts_per_row > 1:
                features = stages.compared(features)
            logits.append(stages.dense("classification", features))
        return op.serialise(op("Concat", *logits, axis=0), len(models), "rows", outputs)

    parts: Parts = {"tuned_words.json": tuned_words}
    if len(models) > NETWORKS_IN_A_LOOP:
        parts["networks.onnx"] = graph(NETWORKS_IN_A_LOOP, looped_states)
    else:
        parts["networks.onnx"] = graph(len(models), fused_states)
        # Many rows stay in the CPU's cache only if the networks run one at a time.
        parts["bulk.onnx"] = graph(1, looped_states)
    return parts


def encode_han(stages: "Stages", words: Table) -> Value:
    """The HAN's features (networks, rows, width): words pool into sentences, and those again."""
    word_states = stages.rnn("word_states", "sentences", words)
    sentences = Table(stages.pool("word_attention", "sentences", word_states))
    sentence_states = stages.rnn("sentence_states", "documents", sentences)
    return stages.pool("sentence_attention", "documents", sentence_states)


def encode_flat(stages: "Stages", words: Table) -> Value:
    """The flat RNN's features (networks, rows, filters): a convolution of width 1, max-pooled."""
    states = stages.rnn("word_states", "texts", words)
    filtered = stages.shaped_like(states, stages.dense_at_each_step("state_cnn", states))
    return stages.op("Relu", stages.max_over_steps(filtered))


def tuned_words_of(model: Weights) -> list[str]:
    """The words whose vectors this model corrects, in the order of its codes."""
    return json.loads(model["tuned_words"].item())


def correction_codes(model: Weights, tuned_words: list[str]) -> np.ndarray:
    """The model's scaled codes (1 + len(tuned_words), rank), in the order of `tuned_words`.

    Row 0 is zeros, for all other words. So is the row of a word that only other folds tuned.
    """
    own_row = {word: row for row, word in enumerate(tuned_words_of(model), start=1)}
    codes = np.pad(CORRECTION_SCALE * model["correction.codes"], [(1, 0), (0, 0)])
    return codes[[0, *(own_row.get(word, 0) for word in tuned_words)]]


@dataclass(frozen=True)
class Stages:
    """Writes the stages of some networks, which run side by side, into the graph `op`.

    In each method, `name` is the stage's name among the weights, and `over` names its `Segments`.
    """

    op: Graph
    member: Member
    models: list[Weights]
    recurrence: Recurrence

    def weight(self, name: str) -> np.ndarray:
        """One weight of all the networks, as (networks, ...)."""
        return np.stack([model[name] for model in self.models])

    def word_vectors(self, tuned_words: list[str]) -> Table:
        """The batch's word vectors, with each network's corrections if it has tuned words.

        `tuned_words` are those of all folds, which the input "tuned_rows" numbers from 1.
        """
        op = self.op
        dim = len(self.models[0]["word_states.forward.kernel"])
        vectors = op.input("vectors", np.float32, "words", dim)
        if not self.member.tuned_words:
            return Table(vectors, shared=True)
        rows = op.input("tuned_rows", np.int64, "words")
        all_codes = [correction_codes(model, tuned_words) for model in self.models]
        codes = op("Gather", all_codes, rows, axis=1)
        return Table(op("Add", vectors, op("MatMul", codes, self.weight("correction.kernel"))))

    def rnn(self, name: str, over: str, table: Table) -> Value:
        """The states (networks, segments, steps, 2 * units) of a bidirectional RNN."""

        def both_directions(part: str) -> np.ndarray:
            forward = self.weight(f"{name}.forward.{part}")
            backward = self.weight(f"{name}.backward.{part}")
            return np.stack([forward, backward])

        weights = RnnWeights(
            cell=self.member.cell,
            kernel=both_directions("kernel"),
            recurrent_kernel=both_directions("recurrent_kernel"),
            bias=both_directions("bias"),
        )
        return self.recurrence(self.op, weights, table, Segments(self.op, over))

    def pool(self, name: str, over: str, states: Value) -> Value:
        """Pool an RNN's states over the steps, as `pooling` says: (networks, segments, width)."""
        op = self.op
        poolings = self.member.pooling.split("+")
        scores = Segments(op, over).mask  # With nothing added, equal scores give the mean.
        if "attention" in poolings:
            scores = op("Add", self.attention_scores(name, states), scores)
        pooled = []
        if "attention" in poolings or "mean" in poolings:
            pooled.append(op("Squeeze", op("MatMul", op("Softmax", scores), states), [2]))
        if "max" in poolings:
            pooled.append(self.max_over_steps(states))
        return op("Concat", *pooled, axis=2)

    def attention_scores(self, name: str, states: Value) -> Value:
        """Each step's score before the softmax, as (networks, segments, 1, steps)."""
        op = self.op
        activation = self.member.attention_activation.capitalize()  # ONNX's Relu or Tanh.
        hidden = op(activation, self.dense_at_each_step(name, states))
        scores = self.shaped_like(states, op("MatMul", hidden, self.weight(f"{name}.context")))
        return op("Reshape", scores, [0, 0, 1, -1])

    def cnn(self, name: str, over: str, table: Table) -> Value:
        """Convolutions of each width, max-pooled: (networks, segments, widths * filters).

        A tap is one position in a window of one width. Each row of the table is multiplied by
        every tap's filters once. A window's result is then the sum of one look-up for each tap.
        """
        op = self.op
        widths = self.member.cnn_widths
        segments = Segments(op, over)
        # A row of zeros is put first, for the windows that pass the end of their segment.
        table = replace(table, values=op("Pad", table.values, [1, 0], 0.0, [-2]))
        kernels = self.weight(f"{name}.kernel")
        projection = Projection(op, table, kernels, bias=np.zeros_like(kernels[:, 0]))
        by_tap = op("Reshape", projection.products, [-1, self.member.cnn_filters])
        shape = op("Concat", [-1], op("Shape", segments.rows), axis=0)

        def look_up(tap: int, shift: int) -> Value:
            rows = op("Add", segments.rows_at(segments.steps, shift), 1)
            lines = op("Reshape", projection.lines_of(op("Reshape", rows, [1, -1])), shape)
            return op("Gather", by_tap, op("Add", op("Mul", lines, sum(widths)), tap))

        pooled = []
        first_tap = 0
        for width in widths:
            windows = look_up(first_tap, shift=0)
            for shift in range(1, width):
                windows = op("Add", windows, look_up(first_tap + shift, shift))
            pooled.append(self.max_over_steps(windows))
            first_tap += width
        bias = self.weight(f"{name}.bias")[:, None]
        return op("Relu", op("Add", op("Concat", *pooled, axis=2), bias))

    def features(self, words: Table, encoded: Value) -> Value:
        """Each text's features (networks, texts, width): `encoded`, any CNN's, and any counts."""
        op = self.op
        features = [encoded]
        if self.member.cnn == "document":
            features.append(self.cnn("word_cnn", "texts", words))
        elif self.member.cnn == "hierarchical":
            sentences = Table(self.cnn("word_cnn", "sentences", words))
            features.append(self.cnn("sentence_cnn", "documents", sentences))
        if self.member.count_features:
            counts = op.input("counts", np.float32, "counted", COUNT_FEATURES)
            features.append(op("Expand", counts, [len(self.models), 1, 1]))
        return op("Concat", *features, axis=2)

    def compared(self, features: Value) -> Value:
        """The features (networks, pairs, 4 * width) of each two texts that follow each other."""
        op = self.op
        end = np.iinfo(np.int64).max
        first, second = (op("Slice", features, [start], [end], [1], [2]) for start in (0, 1))
        difference = op("Abs", op("Sub", first, second))
        return op("Concat", first, second, difference, op("Mul", first, second), axis=2)

    def dense(self, name: str, values: Value) -> Value:
        """A layer without activation: (networks, rows, inputs) -> (networks, rows, width)."""
        product = self.op("MatMul", values, self.weight(f"{name}.kernel"))
        return self.op("Add", product, self.weight(f"{name}.bias")[:, None])

    def dense_at_each_step(self, name: str, states: Value) -> Value:
        """`dense` on an RNN's states, as one product: (networks, segments * steps, width)."""
        return self.dense(name, self.op("Reshape", states, [0, -1, 2 * self.member.units]))

    def shaped_like(self, states: Value, values: Value) -> Value:
        """`values` (networks, segments * steps, width), with the segments and steps of `states`."""
        op = self.op
        return op("Reshape", values, op("Concat", op("Shape", states, end=3), [-1], axis=0))

    def max_over_steps(self, values: Value) -> Value:
        """(networks, segments, steps, width) -> (networks, segments, width)."""
        return self.op("ReduceMax", values, [2], keepdims=0)


def fused_states(op: Graph, weights: RnnWeights, table: Table, segments: Segments) -> Value:
    """An RNN as ONNX's own GRU or LSTM, once for each network.

    It is one operation for all the steps, but it multiplies a repeated word each time it occurs.
    """
    _, networks, units, width = weights.recurrent_kernel.shape
    columns = np.arange(width).reshape(-1, units)[ONNX_GATE_ORDER[weights.cell]].ravel()
    kernel = weights.kernel[..., columns].swapaxes(2, 3)
    recurrent_kernel = weights.recurrent_kernel[..., columns].swapaxes(2, 3)
    # ONNX takes the input's bias and then the recurrent one. Keras' LSTM has only the first.
    bias = weights.bias[..., columns].reshape(2, networks, -1)
    bias = np.pad(bias, [(0, 0), (0, 0), (0, 2 * width - bias.shape[2])])
    options = {"hidden_size": units, "direction": "bidirectional"}
    if weights.cell == "gru":
        options["linear_before_reset"] = 1  # This is Keras' reset_after.

    rows = op("Transpose", segments.rows_at(segments.steps))  # (steps, segments)
    lengths = op("Add", op("ReduceMax", segments.steps, [1], keepdims=0), 1)
    lengths = op("Cast", lengths, to=TensorProto.INT32)
    by_network = []
    for network in range(networks):
        values = table.values if table.shared else op("Gather", table.values, network)
        inputs = op("Gather", values, rows)
        own_weights = kernel[:, network], recurrent_kernel[:, network], bias[:, network]
        by_network.append(op(weights.cell.upper(), inputs, *own_weights, lengths, **options))
    states = op("Concat", *by_network, axis=2)
    # These operations put the backward states in reading order themselves.
    return join_directions(op, states, segments, segments.steps, networks, units)


def looped_states(op: Graph, weights: RnnWeights, table: Table, segments: Segments) -> Value:
    """An RNN as one loop over the steps, for both directions and all the networks.

    Each distinct word is multiplied by the input kernel only once, before the loop. A step then
    looks up those products for each of its gates.
    """
    _, networks, units, width = weights.recurrent_kernel.shape
    gates = width // units

    directions = [
        op("Unsqueeze", segments.rows_at(steps), [0, 1])
        for steps in (segments.steps, segments.steps_back)
    ]
    # The row that each step reads, as (steps, directions, 1, segments).
    rows = op("Transpose", op("Concat", *directions, axis=0), perm=[3, 0, 1, 2])

    # A line of the projection holds the forward direction's gates, and then the backward one's.
    kernel = np.concatenate(weights.kernel, axis=2)
    bias = np.concatenate(input_bias(weights), axis=1)
    projection = Projection(op, table, kernel, bias)
    by_gate = op("Reshape", projection.products, [-1, units])
    first_gates = op("Mul", projection.lines_of(rows), 2 * gates)

    def terms(body: Graph, state: Value, places: tuple[Value, ...]) -> GateTerms:
        inputs = [body("Gather", by_gate, place) for place in places]
        product = body("MatMul", state, weights.recurrent_kernel)
        starts = range(0, width, units)
        recurrent = [body("Slice", product, [start], [start + units], [3]) for start in starts]
        return GateTerms(body, inputs, recurrent)

    def gru_step(body: Graph, state: Value, *places: Value) -> list[Value]:
        candidate_bias = weights.bias[:, :, 1, None, -units:]
        return [gru_cell(terms(body, state, places), state, candidate_bias)]

    def lstm_step(body: Graph, state: Value, memory: Value, *places: Value) -> list[Value]:
        return lstm_cell(terms(body, state, places), memory)

    zeros = op("ConstantOfShape", op("Concat", [2, networks], segments.count, [units], axis=0))
    places = [op("Add", first_gates, [[[gate]], [[gates + gate]]]) for gate in range(gates)]
    if weights.cell == "gru":
        states = op.scan(gru_step, [zeros], *places)
    else:
        states = op.scan(lstm_step, [zeros, zeros], *places)
    return join_directions(op, states, segments, segments.steps_back, networks, units)


def input_bias(weights: RnnWeights) -> np.ndarray:
    """All the bias that can be added before the loop, as (directions, networks, gates * units).

    A GRU has a second bias, for its recurrent terms. The candidate's part of that must wait for
    the loop, because the reset gate scales it.
    """
    if weights.cell == "lstm":
        return weights.bias
    units = weights.recurrent_kernel.shape[2]
    bias = weights.bias[:, :, 0].copy()
    bias[..., : CANDIDATE * units] += weights.bias[:, :, 1, : CANDIDATE * units]
    return bias


@dataclass(frozen=True)
class GateTerms:
    """What the input and the last state give to each gate in one step, in Keras' order of gates.

    Each value is (directions, networks, segments, units).
    """

    op: Graph
    inputs: list[Value]
    recurrent: list[Value]

    def gate(self, place: int, activation: str = "Sigmoid") -> Value:
        """The activation of the sum of one gate's two terms."""
        return self.op(activation, self.op("Add", self.inputs[place], self.recurrent[place]))


def gru_cell(terms: GateTerms, state: Value, candidate_bias: np.ndarray) -> Value:
    """A GRU's next state."""
    op = terms.op
    reset = terms.gate(1)
    recalled = op("Mul", reset, op("Add", terms.recurrent[CANDIDATE], candidate_bias))
    candidate = op("Tanh", op("Add", terms.inputs[CANDIDATE], recalled))
    update = terms.gate(0)
    return op("Add", candidate, op("Mul", update, op("Sub", state, candidate)))


def lstm_cell(terms: GateTerms, memory: Value) -> list[Value]:
    """An LSTM's next state and memory."""
    op = terms.op
    input_gate = terms.gate(0)
    added = op("Mul", input_gate, terms.gate(CANDIDATE, "Tanh"))
    forget_gate = terms.gate(1)
    memory = op("Add", added, op("Mul", forget_gate, memory))
    output_gate = terms.gate(3)
    return [op("Mul", output_gate, op("Tanh", memory)), memory]


def join_directions(
    op: Graph, states: Value, segments: Segments, backward_steps: Value, networks: int, units: int
) -> Value:
    """Put each item's forward and backward states side by side, with a single look-up.

    Shapes: (steps, directions, networks, segments, units) -> (networks, segments, steps,
    2 * units). `backward_steps` (segments, steps) says at which step each backward state lies.
    """
    flat_states = op("Reshape", states, [-1, units])
    states_in_a_step = op("Squeeze", op("Mul", segments.count, 2 * networks))
    within_step = op("Reshape", op("Range", 0, states_in_a_step, 1), [2, networks, -1, 1])
    forward = op("Unsqueeze", segments.steps, [2])
    backward = op("Unsqueeze", backward_steps, [2])
    step_starts = op("Mul", op("Concat", forward, backward, axis=2), states_in_a_step)
    # The place of each wanted state, as (networks, segments, steps, directions).
    places = op("Add", step_starts, op("Transpose", within_step, perm=[1, 2, 3, 0]))
    return op("Reshape", op("Gather", flat_states, places), [0, 0, 0, -1])
