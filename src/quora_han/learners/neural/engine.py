"""Traced graphs. Tracing takes seconds, so a process keeps them from one job to the next."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike

from quora_han.learners.neural.backend import Tensor, keras, tf
from quora_han.learners.neural.batch import COUNT_FEATURES, Batch
from quora_han.learners.neural.devices import execution_for
from quora_han.learners.neural.network import Network
from quora_han.learners.neural.parcel import Feed, Packer, Parcel
from quora_han.settings.catalog import ADDED_PARTS, LEARNERS, find_part
from quora_han.settings.settings import Member
from quora_han.tasks.task import Task

UNTRACED_KEYS = ("name", "seed", "seeds", "epochs", "batch_size", "learning_rate", "schedule")
LINK_LOSSES = {
    "sigmoid": tf.nn.weighted_cross_entropy_with_logits,
    "softmax": lambda targets, logits, weight: -targets * tf.nn.log_softmax(logits),
}
BUILD_LOCK = threading.RLock()
FIRST_LOSS_SCALE, LOSS_SCALE_GROWTH = 2.0**15, 2 ** (1 / 2000)


class Blueprint:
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
        return isinstance(other, Blueprint) and self.key == other.key

    def build(self) -> tuple[Network, Batch]:
        """The network, and a batch of one word that shows what it is fed."""
        kind, one = find_part(LEARNERS[self.member.model][1]), np.ones(1, int)
        floats = np.zeros((1, self.dim)), np.zeros((1, COUNT_FEATURES))
        example = Batch(floats[0], one, one, one, one, one, floats[1])
        return kind(self.member, self.dim, self.task.outputs, self.path), example


def traced(function: Callable, path: str, *signature: object) -> tf.types.experimental.Callable:
    with execution_for(path):
        return tf.function(function, autograph=False).get_concrete_function(*signature)


class Reader:
    """A network as a pure function of its weights and a batch, which any thread may call."""

    def __init__(self, blueprint: Blueprint) -> None:
        self.network, example = blueprint.build()
        self.packer = Packer(self.network.feed(example, False), blueprint.dim, blueprint.path)
        self.shapes = {name: tuple(w.shape) for name, w in self.network.named_weights().items()}
        weights = [tf.TensorSpec(w.shape, w.dtype) for w in self.network.named_weights().values()]
        self.outputs = traced(self.forward, blueprint.path, weights, self.packer.signature)

    def pack(self, batch: Batch) -> Parcel:
        return self.packer.pack(batch.vectors, self.network.feed(batch, False))

    def forward(self, weights: list[Tensor], parcel: tuple) -> list[Tensor]:
        with tf.name_scope("inputs"):
            vectors, feed, _ = self.packer.unpack(parcel)
        with keras.StatelessScope(zip(self.network.named_weights().values(), weights, strict=True)):
            return self.network(vectors, feed)


class Trainer:
    """A network with its optimizer. It serves one job at a time."""

    def __init__(self, blueprint: Blueprint) -> None:
        self.blueprint, member = blueprint, blueprint.member
        self.network, example = blueprint.build()
        is_adam, kinds = member.optimizer == "adam", keras.optimizers
        self.optimizer = kinds.Adam() if is_adam else kinds.SGD(momentum=member.momentum)
        self.optimizer.build(self.network.trainable_weights)
        # The losses add up on the card, as fetching each one would make it wait.
        self.loss_sum, self.loss_scale = tf.Variable(0.0), tf.Variable(FIRST_LOSS_SCALE)
        state = (*self.optimizer.variables, self.loss_sum, self.loss_scale)
        self.blank = [(variable, variable.numpy()) for variable in state]
        feed = self.feed(example, np.zeros((1, blueprint.task.outputs)), 1)
        self.packer = Packer(feed, blueprint.dim, blueprint.path)
        self.traced_step = traced(self.update, blueprint.path, self.packer.signature)

    def start(self, random: np.random.Generator) -> None:
        """Begin again with fresh weights and an optimizer that remembers nothing."""
        self.network.initialise(random)
        for variable, value in self.blank:
            variable.assign(value)

    def feed(self, batch: Batch, targets: np.ndarray, row_weights: ArrayLike) -> Feed:
        # The gradient of a mean would send the count of rows to the card, so the weights carry it.
        shares = np.broadcast_to(np.divide(row_weights, len(targets)), targets.shape)
        step = [np.zeros(1), targets.astype(np.float32), shares]
        return {"step": step} | self.network.feed(batch, True)

    def pack(
        self, batch: Batch, targets: np.ndarray, seed: Sequence[int], row_weights: ArrayLike = 1
    ) -> Parcel:
        return self.packer.pack(batch.vectors, self.feed(batch, targets, row_weights), seed)

    def step(self, parcel: Parcel, learning_rate: float) -> None:
        parcel[1][0] = learning_rate  # It follows the deadline, so it cannot be packed ahead.
        with execution_for(self.blueprint.path):
            self.traced_step(tuple(map(tf.constant, parcel)))

    def loss(self, vectors: Tensor, feed: Feed, seed: Tensor) -> Tensor:
        (_, targets, shares), blueprint = feed["step"], self.blueprint
        logits = self.network(vectors, feed, seed=seed)[0]
        if "loss" in blueprint.added:
            losses = blueprint.added["loss"](targets, logits)
            losses = losses[:, None] if losses.shape.rank == 1 else losses
            shares /= blueprint.task.outputs
        else:
            link_loss, weight = LINK_LOSSES[blueprint.task.link], blueprint.member.positive_weight
            losses = link_loss(targets, logits, weight)
        return sum(self.network.losses, tf.reduce_sum(losses * shares))

    def update(self, parcel: tuple) -> None:
        vectors, feed, seed = self.packer.unpack(parcel)
        weights, mixed = self.network.trainable_weights, self.blueprint.path == "mixed"
        with tf.GradientTape() as tape:
            loss = self.loss(vectors, feed, seed)
        scale = self.loss_scale.read_value() if mixed else None
        found = tape.gradient(loss, [weight.value for weight in weights], scale, "zero")
        gradients = list(map(tf.convert_to_tensor, found))
        if mixed:  # Keras' own loss scaling branches, which makes the host wait for the card.
            finite = tf.math.is_finite(tf.add_n(list(map(tf.reduce_sum, gradients))))
            gradients = [tf.where(finite, part / scale, 0.0) for part in gradients]
            self.loss_scale.assign(scale * tf.where(finite, LOSS_SCALE_GROWTH, 0.5))
        self.optimizer.learning_rate.assign(feed["step"][0][0])
        self.optimizer.apply(gradients, weights)
        self.loss_sum.assign_add(loss)


cached_reader = lru_cache(8)(Reader)
idle_trainers: Callable[[Blueprint], list[Trainer]] = lru_cache(8)(lambda blueprint: [])


def reader_for(blueprint: Blueprint) -> Reader:
    with BUILD_LOCK:
        return cached_reader(blueprint)


@contextmanager
def borrowed_trainer(blueprint: Blueprint) -> Iterator[Trainer]:
    with BUILD_LOCK:
        idle = idle_trainers(blueprint)
        trainer = idle.pop() if idle else Trainer(blueprint)
    yield trainer
    idle.append(trainer)
