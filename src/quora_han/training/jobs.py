"""A job trains one fold of one model: what a worker is given, what it does, and what it returns.

A job itself is small. Its features and labels wait in the scratch folder, where every worker maps
them into memory.
"""

import math
import pickle
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from quora_han.core.logs import log_only_to, peak_memory_gib
from quora_han.data.dataset import TEST_ROW, UNLABELLED_ROW
from quora_han.models.learner import (
    FitInputs,
    FitResult,
    Learner,
    Predictor,
    StepBudget,
    check_finite,
)

# The learning curve is measured on at most this many held-out rows.
CURVE_ROWS = 2000
# A probe times predictions on about this many rows, or on a hundredth of them if that is more.
PROBE_ROWS = 2000


@dataclass(frozen=True)
class Job:
    """One fold of one seed of one member."""

    learner: Learner[Any]
    features: str  # Their name in the scratch folder.
    seed: int
    tensorboard: bool = False
    fold: int = 0
    share: float = 1.0  # The part of the full training steps to take.
    train_seconds: float = math.inf  # Not a time of day, because the clocks of a cluster differ.
    may_grow: bool = False  # It may take more than its share, if its time allows.
    probe: bool = False  # It only measures its own cost.
    rows: str = "rows"  # The labels' name in the scratch folder. A student's name holds {fold}.


class Labels(NamedTuple):
    """What the jobs share about a run's rows, beside their features. It is as in `Dataset`."""

    targets: np.ndarray
    weights: np.ndarray
    folds: np.ndarray
    groups: np.ndarray | None


@dataclass(frozen=True)
class Cost:
    """What one job of a member takes: all its training steps, and everything else."""

    steps: int
    train_seconds: float
    other_seconds: float

    def seconds(self, share: float) -> float:
        """The time of a job that takes this share of the steps."""
        return self.other_seconds + share * self.train_seconds


@dataclass
class JobResult:
    """All that a worker sends back. Only the parent process writes files and the log."""

    cost: Cost
    fitted: FitResult
    steps_planned: int
    steps_taken: int
    # (rows, outputs) for the "held_out", "test" and "unlabelled" rows.
    logits: dict[str, np.ndarray] = field(default_factory=dict)
    events: bytes = b""  # A TensorBoard file, when one is asked for.
    notes: list[str] = field(default_factory=list)  # What the job logged.
    usage: dict[str, float] = field(default_factory=dict)  # Its seconds and its memory.


def share_with_workers(content: object, folder: Path) -> None:
    """Save `content` so that every worker maps its arrays, and none copies them."""
    # Protocol 5 hands each array's buffer to the callback, and leaves it out of the pickle.
    buffers: list[pickle.PickleBuffer] = []
    pickled = pickle.dumps(content, protocol=5, buffer_callback=buffers.append)
    folder.mkdir(parents=True)
    (folder / "content.pickle").write_bytes(pickled)
    for number, buffer in enumerate(buffers):
        np.save(folder / f"{number}.npy", np.frombuffer(buffer.raw(), np.uint8))


def open_shared(folder: Path) -> Any:
    """What `share_with_workers` saved, with read-only arrays."""
    buffers = (np.load(folder / f"{number}.npy", mmap_mode="r") for number in count())
    return pickle.loads((folder / "content.pickle").read_bytes(), buffers=buffers)


def run_job(job: Job, scratch: Path, report: Callable[[float], None] = lambda _: None) -> JobResult:
    """Run a job in this process. `report` hears the share done so far, and may raise to stop it."""
    began = time.monotonic()
    cpu_before = time.process_time()
    notes: list[str] = []
    with log_only_to(lambda record: notes.append(record.getMessage())):
        try:
            result = fit_and_predict(job, scratch, report)
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # They would keep the model in memory.
            raise
        finally:
            job.learner.free_gpu_memory()
    result.notes = notes
    result.usage = {
        "seconds": time.monotonic() - began,
        "cpu_seconds": time.process_time() - cpu_before,
        "peak_memory_gib": peak_memory_gib(),
    }
    return result


def fit_and_predict(job: Job, scratch: Path, report: Callable[[float], None]) -> JobResult:
    """Fit on every labelled row outside the job's fold, and predict all the other rows."""
    learner = job.learner
    targets, weights, folds, groups = open_shared(scratch / job.rows.format(fold=job.fold))
    labelled_folds = folds[: len(weights)]
    train = np.flatnonzero(~np.isin(labelled_folds, (job.fold, TEST_ROW)))
    parts = {"held_out": job.fold, "test": TEST_ROW, "unlabelled": UNLABELLED_ROW}
    to_predict = np.flatnonzero(np.isin(folds, list(parts.values())))
    held_out = np.flatnonzero(folds == job.fold)
    curve_rows = held_out[:: math.ceil(len(held_out) / CURVE_ROWS)]
    curve_targets = learner.task.scored_targets(targets[curve_rows])

    steps = learner.steps(len(train))
    step_budget = StepBudget(
        planned=max(1, round(steps * job.share)),
        seconds=job.train_seconds,
        most=steps if job.may_grow else 0,
        probe=job.probe,
        report=report,
    )
    features = open_shared(scratch / job.features)
    inputs = FitInputs(
        rows=train,
        targets=targets[train],
        row_weights=weights[train, None] / (weights[train].mean() or 1),
        seed=(job.seed, job.fold),
        step_budget=step_budget,
        curve_point=partial(curve_point, job, features, curve_rows, curve_targets),
        groups=None if groups is None else groups[train],
    )
    fitted = learner.fit(features, inputs)

    predict = partial(learner.load(fitted.weights).logits, features)
    logits_by_part = {}
    events = b""
    if job.probe:
        predict_seconds = seconds_to_predict(predict, to_predict)
    else:
        logits = predict(to_predict)
        check_finite(logits.sum(), "a prediction")
        logits_by_part = {name: logits[folds[to_predict] == mark] for name, mark in parts.items()}
        if job.tensorboard:
            events = learner.tensorboard_events(features, fitted.history)
        predict_seconds = time.monotonic() - step_budget.last_done

    cost = Cost(
        steps,
        train_seconds=step_budget.step_seconds() * steps,
        other_seconds=step_budget.set_up_seconds + predict_seconds,
    )
    # The steps taken are `total`, not `done`, because a fit that converges early was not cut short.
    return JobResult(cost, fitted, step_budget.planned, step_budget.total, logits_by_part, events)


def curve_point(
    job: Job, features: Any, rows: np.ndarray, targets: np.ndarray, predictor: Predictor[Any]
) -> dict[str, float]:
    """The loss and the ranking score on some held-out rows, for the learning curve."""
    if job.probe or not targets.any():
        return {}
    task = job.learner.task
    logits = predictor.logits(features, rows)
    check_finite(logits.sum(), "a prediction")
    losses = task.loss(targets, logits, job.learner.member.positive_weight)
    return {
        "held_out_loss": float(losses.sum()) / len(rows),
        f"held_out_{task.ranking_name}": task.ranking_score(targets, task.probabilities(logits)),
    }


def seconds_to_predict(predict: Callable[[np.ndarray], object], rows: np.ndarray) -> float:
    """Estimate the time to predict `rows`, as a cost for the call plus a cost for each row."""

    def seconds_for(part: np.ndarray) -> float:
        began = time.monotonic()
        predict(part)
        return time.monotonic() - began

    sample = rows[:: min(len(rows) // PROBE_ROWS + 1, 100)]
    predict(sample[:PROBE_ROWS])  # The first call also traces the graph, so it is not timed.
    for_one_row = seconds_for(rows[:1])
    for_sample = max(0, seconds_for(sample) - for_one_row)
    return for_one_row + for_sample * len(rows) / len(sample)
