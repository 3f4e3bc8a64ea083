"""Hands a batch's many arrays to TensorFlow as four, since each one costs a copy to the GPU.

Traced graphs. Tracing takes seconds, so a process keeps them from one job to the next.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from itertools import chain, islice

import numpy as np
from numpy.typing import ArrayLike

from quora_han.core.settings import ADDED_PARTS, Member
from quora_han.models.features import COUNT_FEATURES, Batch
from quora_han.models.neural.backend import BUILD_LOCK, Tensor, execution_for, keras, tf
from quora_han.models.neural.layers import Feed
from quora_han.models.neural.networks import NETWORKS, Network, OwnNetwork
from quora_han.tasks.task import Task

StepInputs = tuple[np.ndarray, ...]


class Packer:
    """On a GPU, TensorFlow keeps int32 on the host, so there indices are int64 and only the
    shapes and the seed are int32. Nothing then has to come back from the GPU.
    """

    def __init__(self, example: Feed, dim: int, path: str) -> None:
        self.example, self.index_type = example, np.int32 if path == "packed" else np.int64
        lines = [tf.TensorSpec([None], kind) for kind in (tf.float32, self.index_type, tf.int32)]
        self.signature = (tf.TensorSpec([None, dim]), *lines)

    def pack(self, vectors: np.ndarray, feed: Feed, seed: Sequence[int] = (0, 0)) -> StepInputs:
        joined: dict[bool, list[np.ndarray]] = {False: [], True: []}
        places, ends = [], [0, 0]
        for part in chain(*feed.values()):
            joined[is_index := part.dtype.kind == "i"].append(part)
            places += [ends[is_index], part.size, *part.shape]
            ends[is_index] += part.size
        floats = np.concatenate(joined[False], axis=None, dtype=np.float32)
        indices = np.concatenate(joined[True], axis=None, dtype=self.index_type)
        places += np.array(seed, np.int64).view(np.int32).tolist()
        return vectors, floats, indices, np.array(places, np.int32)

    def unpack(self, step_inputs: tuple) -> tuple[Tensor, Feed, Tensor]:
        vectors, *joined, places = step_inputs
        widths = [width for part in chain(*self.example.values()) for width in (1, 1, part.ndim)]
        places = iter(tf.split(places, [*widths, 4]))

        def next_like(example: np.ndarray) -> Tensor:
            is_index, (start, size, shape) = example.dtype.kind == "i", islice(places, 3)
            part = tf.slice(joined[is_index], start, size)
            part = part if example.ndim == 1 else tf.reshape(part, shape)
            return part if is_index else tf.ensure_shape(part, [None, *example.shape[1:]])

        feed = {name: list(map(next_like, parts)) for name, parts in self.example.items()}
        return vectors, feed, next(places)


UNTRACED_KEYS = ("name", "seed", "seeds", "epochs", "batch_size", "learning_rate", "schedule")
LINK_LOSSES = {
    "sigmoid": tf.nn.weighted_cross_entropy_with_logits,
    "softmax": lambda targets, logits, weight: -targets * tf.nn.log_softmax(logits),
}
FIRST_LOSS_SCALE, LOSS_SCALE_GROWTH = 2.0**15, 2 ** (1 / 2000)


class GraphSpec:
    """All that shapes a graph. Members that differ only outside it have equal blueprints."""

    def __init__(self, member: Member, task: Task, dim: int, path: str) -> None:
        self.member, self.task, self.dim, self.path = member, task, dim, path
        chosen = {"model": member.model, "loss": member.loss}.items()
        self.added = {k: ADDED_PARTS[k][n].of(member) for k, n in chosen if n in ADDED_PARTS[k]}
        traced = [pair for pair in member.flat().items() if pair[0] not in UNTRACED_KEYS]
        self.key = (*traced, *self.added.values(), task.outputs, task.link, dim, path)

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, GraphSpec) and self.key == other.key

    def build(self) -> tuple[Network, Batch]:
        """The network, and a batch of one word that shows what it is fed."""
        kind, one = NETWORKS.get(self.member.model, OwnNetwork), np.ones(1, int)
        floats = np.zeros((1, self.dim)), np.zeros((1, COUNT_FEATURES))
        example = Batch(floats[0], one, one, one, one, one, floats[1])
        return kind(self.member, self.dim, self.task.outputs, self.path), example


def traced(function: Callable, path: str, *signature: object) -> tf.types.experimental.Callable:
    with execution_for(path):
        return tf.function(function, autograph=False).get_concrete_function(*signature)


class Reader:
    """A network as a pure function of its weights and a batch, which any thread may call."""

    def __init__(self, spec: GraphSpec) -> None:
        self.network, example = spec.build()
        self.packer = Packer(self.network.feed(example, False), spec.dim, spec.path)
        self.shapes = {name: tuple(w.shape) for name, w in self.network.named_weights().items()}
        weights = [tf.TensorSpec(w.shape, w.dtype) for w in self.network.named_weights().values()]
        self.outputs = traced(self.forward, spec.path, weights, self.packer.signature)

    def pack(self, batch: Batch) -> StepInputs:
        return self.packer.pack(batch.vectors, self.network.feed(batch, False))

    def forward(self, weights: list[Tensor], step_inputs: tuple) -> list[Tensor]:
        with tf.name_scope("inputs"):
            vectors, feed, _ = self.packer.unpack(step_inputs)
        with keras.StatelessScope(zip(self.network.named_weights().values(), weights, strict=True)):
            return self.network(vectors, feed)


class Trainer:
    """A network with its optimizer. It serves one job at a time."""

    def __init__(self, spec: GraphSpec) -> None:
        self.spec, member = spec, spec.member
        self.network, example = spec.build()
        is_adam, kinds = member.optimizer == "adam", keras.optimizers
        self.optimizer = kinds.Adam() if is_adam else kinds.SGD(momentum=member.momentum)
        self.optimizer.build(self.network.trainable_weights)
        # The losses add up on the GPU, as fetching each one would make it wait.
        self.loss_sum, self.loss_scale = tf.Variable(0.0), tf.Variable(FIRST_LOSS_SCALE)
        state = (*self.optimizer.variables, self.loss_sum, self.loss_scale)
        self.blank = [(variable, variable.numpy()) for variable in state]
        feed = self.feed(example, np.zeros((1, spec.task.outputs)), 1)
        self.packer = Packer(feed, spec.dim, spec.path)
        self.traced_step = traced(self.update, spec.path, self.packer.signature)

    def start(self, random: np.random.Generator) -> None:
        """Begin again with fresh weights and an optimizer that remembers nothing."""
        self.network.initialise(random)
        for variable, value in self.blank:
            variable.assign(value)

    def feed(self, batch: Batch, targets: np.ndarray, row_weights: ArrayLike) -> Feed:
        # The gradient of a mean would send the count of rows to the GPU, so the weights carry it.
        shares = np.broadcast_to(np.divide(row_weights, len(targets)), targets.shape)
        step = [np.zeros(1), targets.astype(np.float32), shares]
        return {"step": step} | self.network.feed(batch, True)

    def pack(
        self, batch: Batch, targets: np.ndarray, seed: Sequence[int], row_weights: ArrayLike = 1
    ) -> StepInputs:
        return self.packer.pack(batch.vectors, self.feed(batch, targets, row_weights), seed)

    def step(self, step_inputs: StepInputs, learning_rate: float) -> None:
        step_inputs[1][0] = learning_rate  # It follows the deadline, so it cannot be packed ahead.
        with execution_for(self.spec.path):
            self.traced_step(tuple(map(tf.constant, step_inputs)))

    def loss(self, vectors: Tensor, feed: Feed, seed: Tensor) -> Tensor:
        (_, targets, shares), spec = feed["step"], self.spec
        logits = self.network(vectors, feed, seed=seed)[0]
        if "loss" in spec.added:
            losses = spec.added["loss"](targets, logits)
            losses = losses[:, None] if losses.shape.rank == 1 else losses
            shares /= spec.task.outputs
        else:
            link_loss, weight = LINK_LOSSES[spec.task.link], spec.member.positive_weight
            losses = link_loss(targets, logits, weight)
        return sum(self.network.losses, tf.reduce_sum(losses * shares))

    def update(self, step_inputs: tuple) -> None:
        vectors, feed, seed = self.packer.unpack(step_inputs)
        weights, mixed = self.network.trainable_weights, self.spec.path == "mixed"
        with tf.GradientTape() as tape:
            loss = self.loss(vectors, feed, seed)
        scale = self.loss_scale.read_value() if mixed else None
        found = tape.gradient(loss, [weight.value for weight in weights], scale, "zero")
        gradients = list(map(tf.convert_to_tensor, found))
        if mixed:  # Keras' own loss scaling branches, which makes the host wait for the GPU.
            finite = tf.math.is_finite(tf.add_n(list(map(tf.reduce_sum, gradients))))
            gradients = [tf.where(finite, part / scale, 0.0) for part in gradients]
            self.loss_scale.assign(scale * tf.where(finite, LOSS_SCALE_GROWTH, 0.5))
        self.optimizer.learning_rate.assign(feed["step"][0][0])
        self.optimizer.apply(gradients, weights)
        self.loss_sum.assign_add(loss)


cached_reader = lru_cache(8)(Reader)
idle_trainers: Callable[[GraphSpec], list[Trainer]] = lru_cache(8)(lambda spec: [])


def reader_for(spec: GraphSpec) -> Reader:
    with BUILD_LOCK:
        return cached_reader(spec)


@contextmanager
def borrowed_trainer(spec: GraphSpec) -> Iterator[Trainer]:
    with BUILD_LOCK:
        idle = idle_trainers(spec)
        trainer = idle.pop() if idle else Trainer(spec)
    yield trainer
    idle.append(trainer)
