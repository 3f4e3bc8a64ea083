"""Train one fold of a network, and predict its held-out and test rows."""

import math
import time
from collections.abc import Callable, Iterator
from itertools import tee

import numpy as np
from sklearn.metrics import average_precision_score

from quora_han.base.errors import RunError
from quora_han.config.settings import Settings
from quora_han.model.batches import BatchMaker
from quora_han.model.engine import Engine, compute_paths, engine_for
from quora_han.training.events import tensorboard_events
from quora_han.training.job import Cost, Job, JobData, JobResult
from quora_han.training.pace import Pace, learning_rate_at

CURVE_ROWS = 2000
PROBE_ROWS = 2000


def fit_network(job: Job, data: JobData, report: Callable[[float], None]) -> JobResult:
    *fast_paths, safe_path = compute_paths(job.settings)
    began, notes = time.monotonic(), []
    for path in fast_paths:
        try:
            return fit_on_path(job, data, report, path)
        except Exception as error:
            cause = " ".join(str(error).split())[-300:]
            notes.append(f"the {path} path failed ({cause}); ran again in plain float32")
    result = fit_on_path(job.later(time.monotonic() - began), data, report, safe_path)
    result.notes += notes
    return result


def fit_on_path(job: Job, data: JobData, report: Callable[[float], None], path: str) -> JobResult:
    settings, began = job.settings, time.monotonic()
    train, held_out, test = data.split(job.fold)
    random = np.random.default_rng([job.seed, job.fold])
    tuned_words = commonest_words(data, train, settings.tuned_words)
    make = BatchMaker(data.corpus, data.vectors, tuned_words)
    set_up_seconds = time.monotonic() - began
    engine = engine_for(settings, data.vectors.shape[1], path)
    engine.start_training(random)

    epoch_steps = math.ceil(len(train) / int(settings.batch_size))
    pace = Pace(job.later(time.monotonic() - began), epoch_steps * int(settings.epochs), report)
    groups, labelled = tee(shuffled_groups(train, epoch_steps, random))
    curve_rows = held_out[:: math.ceil(len(held_out) / CURVE_ROWS) or 1]
    noise_key = random.integers(2**40)
    history, losses, going = [], [], True
    batches = engine.batches(make, groups)
    while going:
        labels = data.labels[next(labelled)].astype(np.float32)
        rate = learning_rate_at(settings, pace.progress())
        noise_seed = np.array([noise_key, pace.done])
        losses.append(engine.step(next(batches), labels, rate, noise_seed))
        check_finite(losses[-1], f"the loss at step {pace.done + 1}")
        going = pace.advance()
        if not job.probe and (pace.done % epoch_steps == 0 or not going):
            figures = {"epoch": pace.done / epoch_steps, "loss": float(np.mean(losses))}
            history.append(figures | curve_point(engine, make, data, curve_rows, settings))
            losses = []

    train_seconds = pace.step_seconds() * pace.full_steps
    if job.probe:
        row_seconds = seconds_to_predict_a_row(engine, make, train)
        train_seconds += row_seconds * len(curve_rows) * int(settings.epochs)
        other_seconds = set_up_seconds + row_seconds * (len(held_out) + len(test) + len(curve_rows))
        result = JobResult(Cost(pace.full_steps, train_seconds, other_seconds))
    else:
        held_out_logits, test_logits = engine.logits(make, held_out), engine.logits(make, test)
        check_finite(held_out_logits.sum() + test_logits.sum(), "a prediction")
        other_seconds = set_up_seconds + time.monotonic() - pace.last_done
        result = JobResult(
            Cost(pace.full_steps, train_seconds, other_seconds),
            pace.planned,
            pace.done,
            engine.network.arrays(),
            tuned_words,
            held_out_logits,
            test_logits,
            history,
            tensorboard_events(engine, history) if settings.tensorboard else b"",
        )
    result.device = "CPU" if path == "packed" else f"GPU ({path})"
    return result


def check_finite(value: float, what: str) -> None:
    if not math.isfinite(value):
        raise RunError(f"{what} is {value}. Lower learning_rate, or check the vectors' scale.")


def commonest_words(data: JobData, rows: np.ndarray, limit: int) -> list[str]:
    if not limit:
        return []
    counts = np.bincount(data.corpus.select(rows)[0])
    counts[0] = 0
    order = np.argsort(-counts, kind="stable")[:limit]
    return [data.corpus.vocabulary[token] for token in order[counts[order] > 0]]


def shuffled_groups(
    rows: np.ndarray, epoch_steps: int, random: np.random.Generator
) -> Iterator[np.ndarray]:
    """Random batches for ever. With no padding to pay for, nothing is gained by sorting them."""
    while True:
        yield from np.array_split(random.permutation(rows), epoch_steps)


def curve_point(
    engine: Engine, make: BatchMaker, data: JobData, rows: np.ndarray, settings: Settings
) -> dict[str, float]:
    """Held-out figures for the learning curve. They are recorded, and never steer training."""
    logits, labels = engine.logits(make, rows), data.labels[rows]
    if not labels.any():
        return {}
    check_finite(logits.sum(), "a prediction")
    losses = np.where(
        labels, settings.positive_weight * np.logaddexp(0, -logits), np.logaddexp(0, logits)
    )
    return {
        "held_out_loss": float(losses.mean()),
        "held_out_average_precision": float(average_precision_score(labels, logits)),
    }


def seconds_to_predict_a_row(engine: Engine, make: BatchMaker, rows: np.ndarray) -> float:
    sample = rows[:: len(rows) // PROBE_ROWS + 1]
    engine.logits(make, sample)  # The first pass also traces the graph and claims its memory.
    began = time.monotonic()
    engine.logits(make, sample)
    return (time.monotonic() - began) / len(sample)
