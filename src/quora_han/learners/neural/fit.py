"""The training loop of a network."""

import json
import math
from itertools import count

import numpy as np

from quora_han.base.ragged import cut_by_size
from quora_han.learners.learner import Fitted, Fitting, Learner, check_finite
from quora_han.learners.neural.batch import BatchMaker
from quora_han.learners.neural.devices import ready_ahead
from quora_han.learners.neural.engine import Blueprint, borrowed_trainer
from quora_han.learners.neural.parcel import Parcel
from quora_han.learners.neural.predictor import NetworkPredictor
from quora_han.learners.texts import Embedded
from quora_han.settings.catalog import VECTOR_CORRECTION, find_part
from quora_han.settings.settings import Member

LOSS_CHECK_STEPS, PART_TOKENS = 64, 64_000


def fit_network(learner: Learner, features: Embedded, fitting: Fitting, path: str) -> Fitted:
    member, task, rows, targets = learner.member, learner.task, fitting.rows, fitting.targets
    pace, random, tuned_words = fitting.pace, np.random.default_rng(fitting.seed), []
    pace.begin()
    if member.tuned_words:
        choose = find_part(VECTOR_CORRECTION).commonest_words
        tuned_words = choose(features.corpus, rows, member.tuned_words)
    make, words = BatchMaker(features, tuned_words), np.array(json.dumps(tuned_words).encode())
    epoch_steps = math.ceil(len(rows) / member.batch_size)
    sizes = np.diff(features.corpus.token_offsets())[rows]
    fitted = Fitted({}, device="CPU" if path == "packed" else f"GPU ({path})")
    with borrowed_trainer(Blueprint(member, task, features.vectors.shape[1], path)) as trainer:
        trainer.start(random)
        trainer.network.classification.bias.assign(np.float32(task.first_logits(targets)))
        noise_key = int(random.integers(2**40))

        def pack(numbered: tuple[int, tuple]) -> tuple[Parcel, bool]:
            step, (part, group) = numbered
            batch, weights = make(rows[part]), fitting.row_weights[part] * (len(part) / len(group))
            parcel = trainer.pack(batch, targets[part], (noise_key, step), weights)
            return parcel, part[-1] == group[-1]

        # Batches are random: sorting the rows by length would cost accuracy.
        epochs = (np.array_split(random.permutation(len(rows)), epoch_steps) for _ in count())
        most = max(PART_TOKENS, 64 * member.batch_size)  # Long texts go in parts, to bound memory.
        parts = ((p, g) for epoch in epochs for g in epoch for p in cut_by_size(g, sizes[g], most))
        for parcel, ends_batch in ready_ahead(pack, enumerate(parts), path):
            trainer.step(parcel, learning_rate_at(member, pace.progress()))
            if not ends_batch:
                continue
            going = pace.advance()
            ends_epoch = pace.done % epoch_steps == 0 or not going
            if ends_epoch or pace.done % LOSS_CHECK_STEPS == 0:
                check_finite(loss := float(trainer.loss_sum), f"the loss by step {pace.done}")
            if ends_epoch:
                trainer.loss_sum.assign(0.0)
                fitted.weights = trainer.network.arrays() | {"tuned_words": words}
                point = fitting.curve_point(NetworkPredictor(member, task, fitted.weights))
                loss /= pace.done % epoch_steps or epoch_steps
                fitted.history.append({"epoch": pace.done / epoch_steps, "loss": loss} | point)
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
