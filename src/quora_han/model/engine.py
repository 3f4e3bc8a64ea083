"""A network with its traced training step and prediction, kept from one job to the next."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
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


def flatten_batch(batch: Batch) -> tuple[np.ndarray, ...]:
    """Join the index arrays into one: handing TensorFlow an array costs more than splitting it."""
    indices = [batch.tuned_rows, batch.words, *batch.sentences, *batch.documents, *batch.texts]
    sizes = np.array([part.size for part in indices], np.int32)
    return batch.vectors, batch.counts, np.concatenate(indices, axis=None), sizes


def unflatten_batch(vectors: Any, counts: Any, indices: Any, sizes: Any) -> Batch:
    tuned_rows, words, *rest = tf.split(indices, sizes)
    runs = []
    for start in range(0, len(rest), len(Runs._fields)):
        *lines, slots, packed = rest[start : start + len(Runs._fields)]
        runs.append(Runs._make([*lines, tf.reshape(slots, [2, -1]), tf.reshape(packed, [2, -1])]))
    return Batch._make([vectors, tuned_rows, words, *runs, counts])


def flat_signature(dim: int) -> tuple[Any, ...]:
    return (
        tf.TensorSpec([None, dim]),
        tf.TensorSpec([None, COUNT_FEATURES]),
        tf.TensorSpec([None], tf.int32),
        tf.TensorSpec([2 + 3 * len(Runs._fields)], tf.int32),
    )


@contextmanager
def lean_execution() -> Iterator[None]:
    """Run graphs as written, in this thread. On a CPU, the default executor's scheduling costs as
    much as our small operations do, and the graph optimiser's rewrites make them slower.
    """
    option = "disable_meta_optimizer"
    before = tf.config.optimizer.get_experimental_options().get(option, False)
    tf.config.optimizer.set_experimental_options({option: True})
    try:
        with tf.experimental.function_executor_type("SINGLE_THREADED_EXECUTOR"):
            yield
    finally:
        tf.config.optimizer.set_experimental_options({option: before})


class Engine:
    def __init__(self, settings: Settings, dim: int, path: str) -> None:
        self.settings, self.path = settings, path
        self.network = Network(settings, dim, path)
        self.optimizer: Any = None
        self.inline = path == "packed" and not has_gpu()
        batch = flat_signature(dim)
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

    def forward(self, flat: tuple) -> Outputs:
        with tf.name_scope("inputs"):
            batch = unflatten_batch(*flat)
        return self.network(batch)

    def loss(self, batch: Batch, labels: Any, noise_seed: Any) -> Any:
        logits = self.network(batch, noise_seed=noise_seed).logits
        weight = self.settings.positive_weight
        return tf.reduce_mean(tf.nn.weighted_cross_entropy_with_logits(labels, logits, weight))

    def update(self, flat: tuple, labels: Any, learning_rate: Any, noise_seed: Any) -> Any:
        weights = self.network.trainable_weights
        with tf.GradientTape() as tape:
            loss = self.loss(unflatten_batch(*flat), labels, noise_seed)
            scaled = self.optimizer.scale_loss(loss)
        gradients = [tf.convert_to_tensor(part) for part in tape.gradient(scaled, weights)]
        self.rule.learning_rate.assign(learning_rate)
        self.optimizer.apply(gradients, weights)
        return loss

    def execute(self, function: Any, batch: Batch, *arguments: Any) -> Any:
        with lean_execution() if self.inline else nullcontext():
            return function(flatten_batch(batch), *arguments)

    def step(self, batch: Batch, labels: np.ndarray, rate: float, noise_seed: np.ndarray) -> float:
        return float(self.execute(self.traced_step, batch, labels, np.float32(rate), noise_seed))

    def outputs(self, batch: Batch) -> Outputs:
        parts = self.execute(self.traced_outputs, batch)
        return Outputs(*(None if part is None else part.numpy() for part in parts))

    def batches(self, make: BatchMaker, groups: Iterable[np.ndarray]) -> Iterator[Batch]:
        # On a CPU the other cores have jobs of their own, so a second thread gains nothing.
        return map(make, groups) if self.path == "packed" else prefetched(make, groups)

    def logits(self, make: BatchMaker, documents: np.ndarray, threads: int = 1) -> np.ndarray:
        """Predict in groups of similar length, each with about the same number of tokens."""
        lengths = np.diff(make.corpus.token_offsets())[documents]
        order = np.argsort(lengths, kind="stable")
        cuts = np.flatnonzero(np.diff(np.cumsum(lengths[order]) // PREDICT_TOKENS)) + 1
        groups = np.split(documents[order], cuts) if len(order) else []
        parts = [self.outputs(make(group)).logits for group in groups[:1]]  # This one traces.
        if threads > 1 and self.inline and len(groups) > 2:
            with lean_execution(), ThreadPoolExecutor(threads) as pool:
                parts += pool.map(lambda group: self.outputs(make(group)).logits, groups[1:])
        else:
            parts += (self.outputs(batch).logits for batch in self.batches(make, groups[1:]))
        logits = np.empty(len(documents), np.float32)
        logits[order] = np.concatenate([[], *parts])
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
