"""A trained network."""

import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from quora_han.base.errors import InputError
from quora_han.base.ragged import cut_by_size
from quora_han.learners.learner import Predictor, Weights
from quora_han.learners.neural.backend import tf
from quora_han.learners.neural.batch import BatchMaker
from quora_han.learners.neural.devices import (
    check_tensorflow_is_usable,
    execution_for,
    on_best_path,
    ready_ahead,
)
from quora_han.learners.neural.engine import Blueprint, reader_for
from quora_han.learners.neural.parcel import Parcel
from quora_han.learners.texts import Embedded
from quora_han.settings.settings import Member
from quora_han.tasks.task import Task

PREDICT_TOKENS = 12_000


class NetworkPredictor(Predictor[Embedded]):
    def __init__(self, member: Member, task: Task, weights: Weights) -> None:
        check_tensorflow_is_usable()
        self.member, self.task = member, task
        self.tuned_words = json.loads(weights["tuned_words"].item())
        self.weights = {k: tf.constant(value) for k, value in weights.items() if k != "tuned_words"}

    def logits(self, features: Embedded, rows: np.ndarray, threads: int = 1) -> np.ndarray:
        """Predict in groups of similar length, each with about the same number of tokens."""
        lengths = np.diff(features.corpus.token_offsets())[rows]
        order = np.argsort(lengths, kind="stable")
        groups = cut_by_size(rows[order], lengths[order], PREDICT_TOKENS)
        outputs = on_best_path(False, partial(self.read, features, groups, threads))
        return np.concatenate([output[0] for output in outputs])[np.argsort(order)]

    def attention(self, features: Embedded, rows: np.ndarray) -> list[np.ndarray]:
        return on_best_path(False, partial(self.read, features, [rows], 1))[0][1:]

    def read(self, features: Embedded, groups: list, threads: int, path: str) -> list[list]:
        reader = reader_for(Blueprint(self.member, self.task, features.vectors.shape[1], path))
        if reader.shapes != {name: tuple(weight.shape) for name, weight in self.weights.items()}:
            raise InputError(
                f"The weights of {self.member.name} do not fit its settings. Copy the run again, "
                "and load any plug-in as it was in training."
            )
        weights = [self.weights[name] for name in reader.shapes]
        make = BatchMaker(features, self.tuned_words)

        def pack(group: np.ndarray) -> Parcel:
            return reader.pack(make(group))

        def run(parcel: Parcel) -> list[np.ndarray]:
            with execution_for(path):
                outputs = reader.outputs(weights, tuple(map(tf.constant, parcel)))
                return [part.numpy() for part in outputs]

        if path == "packed" and min(threads, len(groups)) > 1:
            with ThreadPoolExecutor(threads) as pool:
                return list(pool.map(lambda group: run(pack(group)), groups))
        return list(map(run, ready_ahead(pack, groups, path)))
