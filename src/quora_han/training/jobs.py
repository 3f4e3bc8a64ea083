"""What a worker is given, and what it gives back. One job trains one fold of one model.

Runs one job in this process, wherever that is.
"""

import math
import pickle
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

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
from quora_han.tasks.metrics import average_precision


@dataclass(frozen=True)
class Job:
    learner: Learner
    features: str  # Their name in the scratch folder.
    seed: int
    tensorboard: bool = False
    fold: int = 0
    share: float = 1.0  # The part of the full training steps to take.
    train_seconds: float = math.inf  # The deadline, relative because clocks differ in a cluster.
    may_grow: bool = False  # Past its share, up to its deadline, if the estimate was gloomy.
    probe: bool = False  # Only measure the cost.
    rows: str = "rows"  # In the scratch folder. A student's name holds {fold}.


@dataclass(frozen=True)
class Cost:
    """What one job of a member takes: all its steps, and everything else."""

    steps: int
    train_seconds: float
    other_seconds: float

    def seconds(self, share: float) -> float:
        return self.other_seconds + share * self.train_seconds


@dataclass
class JobResult:
    cost: Cost
    fitted: FitResult
    steps_planned: int
    steps_taken: int
    logits: dict[str, np.ndarray] = field(default_factory=dict)  # By the kind of row.
    events: bytes = b""  # A TensorBoard file, when asked for.
    notes: list[str] = field(default_factory=list)  # For the log, which only the parent writes.
    usage: dict[str, float] = field(default_factory=dict)


def share_with_workers(content: object, folder: Path) -> None:
    """Save `content` so that every worker maps its arrays, and none copies them."""
    buffers: list[pickle.PickleBuffer] = []
    folder.mkdir(parents=True)
    (folder / "shell").write_bytes(pickle.dumps(content, 5, buffer_callback=buffers.append))
    for number, buffer in enumerate(buffers):
        np.save(folder / f"{number}.npy", np.frombuffer(buffer.raw(), np.uint8))


def open_shared(folder: Path) -> Any:
    buffers = (np.load(folder / f"{number}.npy", mmap_mode="r") for number in count())
    return pickle.loads((folder / "shell").read_bytes(), buffers=buffers)


CURVE_ROWS = PROBE_ROWS = 2000


def run_job(job: Job, scratch: Path, report: Callable[[float], None] = lambda _: None) -> JobResult:
    """`report` hears the share of the job done so far, and may raise to stop it."""
    began, cpu_before, notes = time.monotonic(), time.process_time(), []
    with log_only_to(lambda record: notes.append(record.getMessage())):
        result = fit_and_predict(job, scratch, report)
    usage = {"seconds": time.monotonic() - began, "cpu_seconds": time.process_time() - cpu_before}
    return replace(result, notes=notes, usage=usage | {"peak_memory_gib": peak_memory_gib()})


def fit_and_predict(job: Job, scratch: Path, report: Callable[[float], None]) -> JobResult:
    targets, weights, folds = open_shared(scratch / job.rows.format(fold=job.fold))
    kinds = {"held_out": job.fold, "test": TEST_ROW, "unlabelled": UNLABELLED_ROW}
    train = np.flatnonzero(~np.isin(folds[: len(weights)], (job.fold, TEST_ROW)))  # With labels.
    learner, held_out = job.learner, np.flatnonzero(folds == job.fold)
    steps, watched = learner.steps(len(train)), held_out[:: math.ceil(len(held_out) / CURVE_ROWS)]
    planned, most = max(1, round(steps * job.share)), steps * job.may_grow
    step_budget = StepBudget(planned, job.train_seconds, most, job.probe, report)
    features = open_shared(scratch / job.features)
    scored = np.flatnonzero(np.isin(folds, list(kinds.values())))

    def curve_point(predictor: Predictor) -> dict[str, float]:
        if job.probe or not targets[watched].any():
            return {}
        check_finite((logits := predictor.logits(features, watched)).sum(), "a prediction")
        losses = learner.task.loss(targets[watched], logits, learner.member.positive_weight)
        precision = average_precision(targets[watched], learner.task.probabilities(logits))
        loss = float(losses.sum()) / len(watched)
        return {"held_out_loss": loss, "held_out_average_precision": precision}

    lesson = train, targets[train], weights[train, None] / (weights[train].mean() or 1)
    fitting = FitInputs(*lesson, (job.seed, job.fold), step_budget, curve_point)
    fitted = learner.fit(features, fitting)
    predict = partial(learner.load(fitted.weights).logits, features)
    cost = Cost(steps, step_budget.step_seconds() * steps, 0)
    # The steps taken are `total`, since converging early is not being cut short.
    result = JobResult(cost, fitted, step_budget.planned, step_budget.total)
    if job.probe:
        predict_seconds = seconds_to_predict(predict, scored)
    else:
        check_finite((logits := predict(scored)).sum(), "a prediction")
        result.logits = {name: logits[folds[scored] == kind] for name, kind in kinds.items()}
        result.events = (
            learner.tensorboard_events(features, fitted.history) if job.tensorboard else b""
        )
        predict_seconds = time.monotonic() - step_budget.last_done
    result.cost = replace(cost, other_seconds=step_budget.set_up_seconds + predict_seconds)
    return result


def seconds_to_predict(predict: Callable[[np.ndarray], object], rows: np.ndarray) -> float:
    """Estimated from one row and from a sample. The first call also traces the graph."""
    sample, seconds = rows[:: min(len(rows) // PROBE_ROWS + 1, 100)], []
    for part in (sample[:PROBE_ROWS], rows[:1], sample):
        began = time.monotonic()
        predict(part)
        seconds.append(time.monotonic() - began)
    return seconds[1] + max(0, seconds[2] - seconds[1]) * len(rows) / len(sample)
