"""Training one network on one fold, and predicting with the weights that result."""

import json
import math
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from quora_han.core.errors import InputError
from quora_han.core.ragged import split_by_size
from quora_han.core.settings import Member
from quora_han.models.features import BatchMaker, EmbeddedCorpus
from quora_han.models.learner import FitInputs, FitResult, Learner, Predictor, Weights, check_finite
from quora_han.models.neural.backend import (
    Tensor,
    check_tensorflow_is_usable,
    on_best_path,
    prefetch,
    tf,
)
from quora_han.models.neural.engine import GraphSpec, StepInputs, borrowed_trainer, forward_pass_for
from quora_han.models.neural.layers import commonest_words
from quora_han.tasks.task import Task

# Fetching the loss makes a GPU wait, so a fit looks for divergence only once in this many batches.
LOSS_CHECK_STEPS = 64
# To bound memory, a batch of long texts trains in parts of about this many tokens.
PART_TOKENS = 64_000
# A part may also hold this many tokens for each row of a batch, so that a large batch of short
# texts stays whole.
PART_TOKENS_PER_ROW = 64
# Prediction takes the texts in batches of about this many tokens.
PREDICT_TOKENS = 12_000
# The one-cycle schedule reaches its peak after this share of the steps.
PEAK_PROGRESS = 0.2


class BatchPart(NamedTuple):
    """The rows of one update of the weights: a whole batch, or a part of a batch of long texts."""

    places: np.ndarray  # Where its rows are among the job's training rows.
    share: float  # Its share of the batch's rows.
    ends_batch: bool


def fit_network(
    learner: Learner[EmbeddedCorpus], features: EmbeddedCorpus, fitting: FitInputs, path: str
) -> FitResult:
    """Train a network on a compute path, for as many batches as the step budget allows.

    All that is random comes from `fitting.seed`, in this order: the first weights, the key for
    dropout, and each epoch's shuffle.
    """
    member = learner.member
    task = learner.task
    step_budget = fitting.step_budget
    step_budget.begin()
    random = np.random.default_rng(fitting.seed)

    tuned_words: list[str] = []
    if member.tuned_words:
        documents = features.documents_of(fitting.rows)
        tuned_words = commonest_words(features.corpus, documents, member.tuned_words)
    stored_words = np.array(json.dumps(tuned_words).encode())  # Weights can hold only arrays.
    make_batch = BatchMaker(features, tuned_words)
    epoch_steps = math.ceil(len(fitting.rows) / member.batch_size)
    part_tokens = max(PART_TOKENS, PART_TOKENS_PER_ROW * member.batch_size)
    lengths = text_lengths(features, fitting.rows)
    link_targets = task.link_targets(fitting.targets)

    result = FitResult({}, device="CPU" if path == "packed" else f"GPU ({path})")
    with borrowed_trainer(GraphSpec.of(member, task, features, path)) as trainer:
        trainer.start(random)
        trainer.network.classification.bias.assign(np.float32(task.initial_logits(fitting.targets)))
        dropout_key = int(random.integers(2**40))

        def pack(numbered_part: tuple[int, BatchPart]) -> tuple[StepInputs, bool]:
            number, part = numbered_part
            batch = make_batch(fitting.rows[part.places])
            targets = link_targets[part.places]
            row_weights = fitting.row_weights[part.places] * part.share
            return trainer.pack(batch, targets, (dropout_key, number), row_weights), part.ends_batch

        def record_epoch() -> None:
            steps_in_epoch = step_budget.done - epoch_steps * len(result.history)
            loss = float(trainer.loss_sum) / steps_in_epoch
            trainer.loss_sum.assign(0.0)
            result.weights = trainer.network.weight_values() | {"tuned_words": stored_words}
            scores = fitting.curve_point(NetworkPredictor(member, task, result.weights))
            result.history.append({"epoch": step_budget.done / epoch_steps, "loss": loss} | scores)

        parts = shuffled_batches(lengths, epoch_steps, part_tokens, random)
        for step_inputs, ends_batch in prefetch(pack, enumerate(parts), path):
            trainer.step(step_inputs, learning_rate_at(member, step_budget.progress()))
            if not ends_batch:
                continue
            is_last = not step_budget.advance()
            ends_epoch = is_last or step_budget.done % epoch_steps == 0
            if ends_epoch or step_budget.done % LOSS_CHECK_STEPS == 0:
                check_finite(float(trainer.loss_sum), f"the loss by step {step_budget.done}")
            if ends_epoch:
                record_epoch()
            if is_last:
                break
    return result


def shuffled_batches(
    lengths: np.ndarray, epoch_steps: int, part_tokens: int, random: np.random.Generator
) -> Iterator[BatchPart]:
    """Epoch after epoch without end, shuffle the rows and deal them into `epoch_steps` batches.

    `lengths` is each row's number of tokens. A batch of more than `part_tokens` comes in parts.
    The batches are wholly random, because sorting the rows by length would cost accuracy.
    """
    while True:
        for batch in np.array_split(random.permutation(len(lengths)), epoch_steps):
            parts = split_by_size(batch, lengths[batch], part_tokens)
            for part in parts:
                yield BatchPart(part, len(part) / len(batch), ends_batch=part is parts[-1])


def learning_rate_at(member: Member, progress: float) -> float:
    """The learning rate when `progress`, from 0 to 1, of the job's steps are done.

    One cycle (Smith 2018) climbs in a straight line from a tenth of the member's rate to all of
    it, and then falls along a cosine to a hundredth.
    """
    if member.schedule == "constant":
        return member.learning_rate
    if progress < PEAK_PROGRESS:
        return member.learning_rate * (0.1 + 0.9 * progress / PEAK_PROGRESS)
    descent = (progress - PEAK_PROGRESS) / (1 - PEAK_PROGRESS)
    return member.learning_rate * (0.01 + 0.495 * (1 + math.cos(math.pi * descent)))


def text_lengths(features: EmbeddedCorpus, rows: np.ndarray) -> np.ndarray:
    """The number of tokens in each of these rows."""
    return features.by_row(np.diff(features.corpus.token_offsets()))[rows].sum(axis=1)


class NetworkPredictor(Predictor[EmbeddedCorpus]):
    """A trained network. It holds only weights, and borrows the process's traced graph.

    It always predicts in float32, whichever compute path trained it.
    """

    def __init__(self, member: Member, task: Task, weights: Weights) -> None:
        check_tensorflow_is_usable()
        self.member = member
        self.task = task
        self.tuned_words = json.loads(weights["tuned_words"].item())
        self.weights = {name: value for name, value in weights.items() if name != "tuned_words"}
        self.tensors: dict[str, list[Tensor]] = {}  # The weights on each compute path's device.

    def logits(self, features: EmbeddedCorpus, rows: np.ndarray, threads: int = 1) -> np.ndarray:
        """The logits (rows, outputs). Texts of similar length are batched together for speed."""
        lengths = text_lengths(features, rows)
        by_length = np.argsort(lengths, kind="stable")
        batches = split_by_size(rows[by_length], lengths[by_length], PREDICT_TOKENS)
        run = partial(self.run_batches, features, batches, threads)
        outputs = on_best_path(mixed_precision=False, work=run)
        sorted_logits = np.concatenate([logits for logits, *_ in outputs])
        return sorted_logits[np.argsort(by_length)]

    def attention(self, features: EmbeddedCorpus, rows: np.ndarray) -> list[np.ndarray]:
        """The attention on the rows' tokens (tokens,) and sentences (sentences,), if it has any."""
        run = partial(self.run_batches, features, [rows], 1)
        [outputs] = on_best_path(mixed_precision=False, work=run)
        _, *attention = outputs
        return attention

    def run_batches(
        self, features: EmbeddedCorpus, batches: list[np.ndarray], threads: int, path: str
    ) -> list[list[np.ndarray]]:
        """For each batch of rows, the logits followed by any attention."""
        spec = GraphSpec.of(self.member, self.task, features, path)
        forward_pass = forward_pass_for(spec)
        shapes = {name: tuple(weight.shape) for name, weight in self.weights.items()}
        if shapes != forward_pass.shapes:
            raise InputError(
                f"The weights of {self.member.name} do not fit its settings. Copy the run again, "
                "and load any plug-in as it was in training."
            )
        if path not in self.tensors:
            self.tensors[path] = [tf.constant(self.weights[name]) for name in forward_pass.shapes]
        weights = self.tensors[path]
        make_batch = BatchMaker(features, self.tuned_words)

        def pack(rows: np.ndarray) -> StepInputs:
            return forward_pass.pack(make_batch(rows))

        if path == "packed" and threads > 1 and len(batches) > 1:
            with ThreadPoolExecutor(threads) as pool:
                return list(pool.map(lambda rows: forward_pass.run(weights, pack(rows)), batches))
        return [forward_pass.run(weights, inputs) for inputs in prefetch(pack, batches, path)]


def tensorboard_events(
    member: Member, task: Task, features: EmbeddedCorpus, history: list[dict[str, float]]
) -> bytes:
    """The content of a TensorBoard file with a network's graph and a fit's learning curves."""

    def graph_on(path: str) -> tf.Graph:
        spec = GraphSpec.of(member, task, features, path)
        return forward_pass_for(spec).traced_forward.graph

    graph = on_best_path(mixed_precision=False, work=graph_on)
    events = [
        tf.compat.v1.Event(file_version="brain.Event:2"),
        tf.compat.v1.Event(graph_def=graph.as_graph_def().SerializeToString()),
    ]
    for epoch, figures in enumerate(history, 1):
        summary = tf.compat.v1.Summary()
        for tag, value in figures.items():
            summary.value.add(tag=tag, simple_value=value)
        events.append(tf.compat.v1.Event(step=epoch, wall_time=time.time(), summary=summary))

    # TensorFlow writes this format only to a file, and only the parent process writes to a run.
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "events"
        with tf.io.TFRecordWriter(str(file)) as writer:
            for event in events:
                writer.write(event.SerializeToString())
        return file.read_bytes()
