"""A network with its traced training step and prediction, kept from one job to the next."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from quora_han.config.settings import RUN_WIDE_KEYS, Settings
from quora_han.model.backend import has_gpu, keras, tf
from quora_han.model.batches import COUNT_FEATURES, Batch, BatchMaker, Runs
from quora_han.model.network import Network, Outputs

PREDICT_TOKENS = 12_000
UNTRACED_KEYS = ("name", "seed", "seeds", "epochs", "batch_size", "learning_rate", "schedule")


def batch_signature(dim: int) -> Batch:
    line, pair = tf.TensorSpec([None], tf.int32), tf.TensorSpec([2, None], tf.int32)
    runs = Runs(line, line, line, line, pair, pair)
    vectors, counts = tf.TensorSpec([None, dim]), tf.TensorSpec([None, COUNT_FEATURES])
    return Batch(vectors, line, line, runs, runs, runs, counts)


class Engine:
    def __init__(self, settings: Settings, dim: int, path: str) -> None:
        self.settings, self.path = settings, path
        self.network = Network(settings, dim, path)
        self.optimizer: Any = None
        batch = batch_signature(dim)
        step = [batch, tf.TensorSpec([None]), tf.TensorSpec([]), tf.TensorSpec([2], tf.int64)]
        self.traced_outputs = tf.function(self.forward, input_signature=[batch], autograph=False)
        self.traced_step = tf.function(self.update, input_signature=step, autograph=False)

    def start_training(self, random: np.random.Generator) -> None:
        """Begin again with fresh weights and an optimizer that remembers nothing."""
        self.network.initialise(random)
        if self.optimizer is None:
            if self.settings.optimizer == "adam":
                self.rule = keras.optimizers.Adam()
            else:
                self.rule = keras.optimizers.SGD(momentum=self.settings.momentum)
            mixed = self.path == "mixed"
            self.optimizer = keras.optimizers.LossScaleOptimizer(self.rule) if mixed else self.rule
            self.optimizer.build(self.network.trainable_weights)
            self.blank_optimizer = [value.numpy() for value in self.optimizer.variables]
        for variable, value in zip(self.optimizer.variables, self.blank_optimizer, strict=True):
            variable.assign(value)

    def forward(self, batch: Batch) -> Outputs:
        return self.network(batch)

    def loss(self, batch: Batch, labels: Any, noise_seed: Any) -> Any:
        logits = self.network(batch, noise_seed=noise_seed).logits
        weight = self.settings.positive_weight
        return tf.reduce_mean(tf.nn.weighted_cross_entropy_with_logits(labels, logits, weight))

    def update(self, batch: Batch, labels: Any, learning_rate: Any, noise_seed: Any) -> Any:
        weights = self.network.trainable_weights
        with tf.GradientTape() as tape:
            loss = self.loss(batch, labels, noise_seed)
            scaled = self.optimizer.scale_loss(loss)
        gradients = [tf.convert_to_tensor(part) for part in tape.gradient(scaled, weights)]
        self.rule.learning_rate.assign(learning_rate)
        self.optimizer.apply(gradients, weights)
        return loss

    def execute(self, function: Any, *arguments: Any) -> Any:
        # The default executor's scheduling costs as much as a small operation does.
        inline = tf.experimental.function_executor_type("SINGLE_THREADED_EXECUTOR")
        with inline if self.path == "packed" and not has_gpu() else nullcontext():
            return function(*arguments)

    def step(self, batch: Batch, labels: np.ndarray, rate: float, noise_seed: np.ndarray) -> float:
        return float(self.execute(self.traced_step, batch, labels, np.float32(rate), noise_seed))

    def outputs(self, batch: Batch) -> Outputs:
        parts = self.execute(self.traced_outputs, batch)
        return Outputs(*(None if part is None else part.numpy() for part in parts))

    def batches(self, make: BatchMaker, groups: Iterable[np.ndarray]) -> Iterator[Batch]:
        # On a CPU the other cores have jobs of their own, so a second thread gains nothing.
        return map(make, groups) if self.path == "packed" else prefetched(make, groups)

    def logits(self, make: BatchMaker, documents: np.ndarray) -> np.ndarray:
        """Predict in groups of similar length, each with about the same number of tokens."""
        lengths = np.diff(make.corpus.token_offsets())[documents]
        order = np.argsort(lengths, kind="stable")
        cuts = np.flatnonzero(np.diff(np.cumsum(lengths[order]) // PREDICT_TOKENS)) + 1
        batches = self.batches(make, np.split(documents[order], cuts) if len(order) else [])
        logits = np.empty(len(documents), np.float32)
        logits[order] = np.concatenate([[], *(self.outputs(batch).logits for batch in batches)])
        return logits


def prefetched(
    make: Callable[[np.ndarray], Batch], groups: Iterable[np.ndarray]
) -> Iterator[Batch]:
    """Prepare the next batch while the card works on this one."""
    with ThreadPoolExecutor(1) as thread:
        ready = None
        for group in groups:
            current, ready = ready, thread.submit(make, group)
            if current:
                yield current.result()
        if ready:
            yield ready.result()


def compute_paths(settings: Settings) -> list[str]:
    """The ways to run the recurrent layers here: the fastest, then what to fall back on."""
    if not has_gpu():
        return ["packed"]
    return ["mixed" if settings.mixed_precision else "cudnn", "plain"]


def engine_for(settings: Settings, dim: int, path: str) -> Engine:
    """Jobs that differ only outside the graph share an engine, and so trace it only once."""
    defaults = {key: getattr(Settings, key) for key in (*RUN_WIDE_KEYS, *UNTRACED_KEYS)}
    return cached_engine(replace(settings, **defaults), dim, path)


cached_engine = lru_cache(maxsize=8)(Engine)
