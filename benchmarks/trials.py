"""Scores settings on single folds, which is how ideas are screened cheaply."""

import hashlib
import json
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from quora_han import Settings
from quora_han.core.files import write_json
from quora_han.data.inputs import read_inputs
from quora_han.data.vector_sets import CachedVectorSets
from quora_han.tasks.metrics import average_precision
from quora_han.training.jobs import Job
from quora_han.training.local import workers_for
from quora_han.training.prepare import Preparation
from quora_han.training.workers import Dispatcher, QueuedJob


class Trial(NamedTuple):
    average_precision: float
    cpu_seconds: float


def run_trials(
    source: Path, variants: Sequence[Settings], repeats: int, kept: Path
) -> list[list[Trial]]:
    """Each variant's trials. Trial n has seed n and holds out fold n. Results stay in `kept`."""
    rows = read_inputs(source, variants[0])
    members = tuple(replace(variant, name=str(number)) for number, variant in enumerate(variants))
    prepared = Preparation(
        replace(variants[0], members=members), rows, CachedVectorSets({}, source)
    )

    def path_of(job: Job) -> Path:
        key = repr((replace(job.learner.member, name=""), job.fold, rows.digest()))
        return kept / f"{hashlib.sha256(key.encode()).hexdigest()[:16]}.json"

    with tempfile.TemporaryDirectory() as scratch:
        prepared.make_jobs(Path(scratch))
        jobs = [
            [replace(job, seed=n, fold=n) for n in range(repeats)] for job in prepared.jobs.values()
        ]
        tickets = [
            QueuedJob(job, path_of(job).stem) for job in chain(*jobs) if not path_of(job).exists()
        ]
        with workers_for(None)(
            Path(scratch), [ticket.job.learner for ticket in tickets]
        ) as workers:
            for ticket in chain.from_iterable(Dispatcher(workers, waiting=tickets).rounds()):
                if not ticket.result:
                    raise SystemExit(ticket.failure)
                targets, logits = (
                    rows.targets[rows.folds == ticket.job.fold],
                    ticket.result.logits["held_out"],
                )
                score = average_precision(targets, rows.task.probabilities(logits))
                write_json(path_of(ticket.job), [score, ticket.result.usage["cpu_seconds"]])
    return [[Trial(*json.loads(path_of(job).read_text())) for job in row] for row in jobs]
