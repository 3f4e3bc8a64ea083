"""The training loop of a network.

A trained network.

A fold's curves and graph as the bytes of a TensorBoard file.
"""

import json
import math
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np

from quora_han.core.errors import InputError
from quora_han.core.ragged import split_by_size
from quora_han.core.settings import Member
from quora_han.models.features import BatchMaker, EmbeddedCorpus
from quora_han.models.learner import FitInputs, FitResult, Learner, Predictor, Weights, check_finite
from quora_han.models.neural.backend import (
    check_tensorflow_is_usable,
    execution_for,
    on_best_path,
    ready_ahead,
    tf,
)
from quora_han.models.neural.engine import GraphSpec, StepInputs, borrowed_trainer, reader_for
from quora_han.models.neural.layers import VectorCorrection
from quora_han.tasks.task import Task

LOSS_CHECK_STEPS, PART_TOKENS = 64, 64_000


def fit_network(
    learner: Learner, features: EmbeddedCorpus, fitting: FitInputs, path: str
) -> FitResult:
    member, task, rows, targets = learner.member, learner.task, fitting.rows, fitting.targets
    step_budget, random, tuned_words = fitting.step_budget, np.random.default_rng(fitting.seed), []
    step_budget.begin()
    if member.tuned_words:
        choose = VectorCorrection.commonest_words
        tuned_words = choose(features.corpus, rows, member.tuned_words)
    make, words = BatchMaker(features, tuned_words), np.array(json.dumps(tuned_words).encode())
    epoch_steps = math.ceil(len(rows) / member.batch_size)
    sizes = np.diff(features.corpus.token_offsets())[rows]
    fitted = FitResult({}, device="CPU" if path == "packed" else f"GPU ({path})")
    with borrowed_trainer(GraphSpec(member, task, features.vectors.shape[1], path)) as trainer:
        trainer.start(random)
        trainer.network.classification.bias.assign(np.float32(task.initial_logits(targets)))
        noise_key = int(random.integers(2**40))

        def pack(numbered: tuple[int, tuple]) -> tuple[StepInputs, bool]:
            step, (part, group) = numbered
            batch, weights = make(rows[part]), fitting.row_weights[part] * (len(part) / len(group))
            step_inputs = trainer.pack(batch, targets[part], (noise_key, step), weights)
            return step_inputs, part[-1] == group[-1]

        # Batches are random: sorting the rows by length would cost accuracy.
        epochs = (np.array_split(random.permutation(len(rows)), epoch_steps) for _ in count())
        most = max(PART_TOKENS, 64 * member.batch_size)  # Long texts go in parts, to bound memory.
        parts = (
            (p, g) for epoch in epochs for g in epoch for p in split_by_size(g, sizes[g], most)
        )
        for step_inputs, ends_batch in ready_ahead(pack, enumerate(parts), path):
            trainer.step(step_inputs, learning_rate_at(member, step_budget.progress()))
            if not ends_batch:
                continue
            going = step_budget.advance()
            ends_epoch = step_budget.done % epoch_steps == 0 or not going
            if ends_epoch or step_budget.done % LOSS_CHECK_STEPS == 0:
                check_finite(
                    loss := float(trainer.loss_sum), f"the loss by step {step_budget.done}"
                )
            if ends_epoch:
                trainer.loss_sum.assign(0.0)
                fitted.weights = trainer.network.arrays() | {"tuned_words": words}
                point = fitting.curve_point(NetworkPredictor(member, task, fitted.weights))
                loss /= step_budget.done % epoch_steps or epoch_steps
                fitted.history.append(
                    {"epoch": step_budget.done / epoch_steps, "loss": loss} | point
                )
            if not going:
                break
    return fitted


def learning_rate_at(member: Member, progress: float) -> float:
    if member.schedule == "constant":
        return member.learning_rate
    rise = 0.2  # One cycle (Smith 2018): a short climb to the peak, then a cosine descent.
    if progress < rise:
        return member.learning_rate * (0.1 + 0.9 * progress / rise)
    descent = (progress - rise) / (1 - rise)
    return member.learning_rate * (0.01 + 0.495 * (1 + math.cos(math.pi * descent)))


PREDICT_TOKENS = 12_000


class NetworkPredictor(Predictor[EmbeddedCorpus]):
    def __init__(self, member: Member, task: Task, weights: Weights) -> None:
        check_tensorflow_is_usable()
        self.member, self.task = member, task
        self.tuned_words = json.loads(weights["tuned_words"].item())
        self.weights = {k: tf.constant(value) for k, value in weights.items() if k != "tuned_words"}

    def logits(self, features: EmbeddedCorpus, rows: np.ndarray, threads: int = 1) -> np.ndarray:
        """Predict in groups of similar length, each with about the same number of tokens."""
        lengths = np.diff(features.corpus.token_offsets())[rows]
        order = np.argsort(lengths, kind="stable")
        groups = split_by_size(rows[order], lengths[order], PREDICT_TOKENS)
        outputs = on_best_path(False, partial(self.read, features, groups, threads))
        return np.concatenate([output[0] for output in outputs])[np.argsort(order)]

    def attention(self, features: EmbeddedCorpus, rows: np.ndarray) -> list[np.ndarray]:
        return on_best_path(False, partial(self.read, features, [rows], 1))[0][1:]

    def read(self, features: EmbeddedCorpus, groups: list, threads: int, path: str) -> list[list]:
        reader = reader_for(GraphSpec(self.member, self.task, features.vectors.shape[1], path))
        if reader.shapes != {name: tuple(weight.shape) for name, weight in self.weights.items()}:
            raise InputError(
                f"The weights of {self.member.name} do not fit its settings. Copy the run again, "
                "and load any plug-in as it was in training."
            )
        weights = [self.weights[name] for name in reader.shapes]
        make = BatchMaker(features, self.tuned_words)

        def pack(group: np.ndarray) -> StepInputs:
            return reader.pack(make(group))

        def run(step_inputs: StepInputs) -> list[np.ndarray]:
            with execution_for(path):
                outputs = reader.outputs(weights, tuple(map(tf.constant, step_inputs)))
                return [part.numpy() for part in outputs]

        if path == "packed" and min(threads, len(groups)) > 1:
            with ThreadPoolExecutor(threads) as pool:
                return list(pool.map(lambda group: run(pack(group)), groups))
        return list(map(run, ready_ahead(pack, groups, path)))


def tensorboard_events(
    member: Member, task: Task, features: EmbeddedCorpus, history: list[dict[str, float]]
) -> bytes:
    spec = partial(GraphSpec, member, task, features.vectors.shape[1])
    graph = on_best_path(False, lambda path: reader_for(spec(path))).outputs.graph.as_graph_def()
    event, summary = tf.compat.v1.Event, tf.compat.v1.Summary
    events = [event(file_version="brain.Event:2"), event(graph_def=graph.SerializeToString())]
    for epoch, figures in enumerate(history, 1):
        values = [summary.Value(tag=tag, simple_value=value) for tag, value in figures.items()]
        events.append(event(step=epoch, wall_time=time.time(), summary=summary(value=values)))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "events"
        with tf.io.TFRecordWriter(str(path)) as writer:
            for record in events:
                writer.write(record.SerializeToString())
        return path.read_bytes()
