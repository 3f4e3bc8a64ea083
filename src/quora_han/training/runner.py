"""Runs one job in this process, wherever that is."""

import threading
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from quora_han.base.logs import peak_memory_gib
from quora_han.model.linear import LINEAR_ITERATIONS, NgramTable, fit_linear, linear_logits
from quora_han.training.job import Cost, Job, JobData, JobResult
from quora_han.training.pace import Pace

# Jobs in one process share their traced networks, and so must take turns.
ONE_JOB_AT_A_TIME = threading.Lock()


def run_job(job: Job, scratch: Path, report: Callable[[float], None] = lambda _: None) -> JobResult:
    """`report` hears the share of the job done so far, and may raise to stop it."""
    with ONE_JOB_AT_A_TIME:
        began, cpu_before = time.monotonic(), time.process_time()
        data = JobData.open(scratch / job.data)
        if job.settings.model == "linear":
            result = fit_linear_job(job, data, report)
        else:
            from quora_han.training.fit import fit_network  # Only now is TensorFlow needed.

            result = fit_network(job.later(time.monotonic() - began), data, report)
    result.seconds, result.peak_memory_gib = time.monotonic() - began, peak_memory_gib()
    result.cpu_seconds = time.process_time() - cpu_before
    return result


def fit_linear_job(job: Job, data: JobData, report: Callable[[float], None]) -> JobResult:
    train, held_out, test = data.split(job.fold)
    settings, labels = job.settings, data.labels[train]
    pace = Pace(job, LINEAR_ITERATIONS + 1, report)  # The first step makes the features.
    model = fit_linear(
        data.corpus, train, labels, settings.linear_c, settings.positive_weight, pace.advance
    )
    other_seconds = pace.first_done - pace.began
    train_seconds = pace.step_seconds() * LINEAR_ITERATIONS
    if job.probe:
        other_seconds *= 1 + (len(held_out) + len(test)) / len(train)
        return JobResult(Cost(pace.full_steps, train_seconds, other_seconds))
    logits = linear_logits(model, NgramTable(data.corpus, np.concatenate([held_out, test])))
    other_seconds += time.monotonic() - pace.last_done
    return JobResult(
        Cost(pace.full_steps, train_seconds, other_seconds),
        pace.planned,
        pace.total,  # Converging early is not being cut short.
        model,
        held_out_logits=logits[: len(held_out)],
        test_logits=logits[len(held_out) :],
    )
