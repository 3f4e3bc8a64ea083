"""Scores settings on single folds, which is how ideas are screened cheaply."""

import hashlib
import json
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from queue import SimpleQueue
from typing import NamedTuple

import numpy as np
from sklearn.metrics import average_precision_score

from quora_han import Settings
from quora_han.base.files import write_json
from quora_han.pipeline.inputs import read_inputs
from quora_han.pipeline.prepare import prepare_jobs, tokenise
from quora_han.pipeline.sources import as_stores, choose_sources
from quora_han.training.workers import local_workers


class Trial(NamedTuple):
    average_precision: float
    cpu_seconds: float
    logits: list[float]


def run_trials(
    source: Path, variants: Sequence[Settings], repeats: int, kept: Path, extra: Path | None = None
) -> Iterator[list[Trial]]:
    """Each variant's trials. Trial n has seed n and holds out fold n. Results stay in `kept`."""
    inputs = read_inputs(source, variants[0], extra)
    named = {str(index): settings for index, settings in enumerate(variants)}
    members, sources = choose_sources(named, [], source)
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        corpora = tokenise(inputs.texts, members)
        jobs = prepare_jobs(inputs, members, corpora, as_stores(sources), scratch).templates
        free: SimpleQueue = SimpleQueue()

        def trial(member: str, number: int) -> Trial:
            job = replace(jobs[member], seed=number, fold=number)
            key = repr((sorted(job.settings.flat().items()), number, inputs.digest()))
            path = kept / f"{hashlib.sha256(key.encode()).hexdigest()[:16]}.json"
            if not path.exists():
                worker = free.get()
                try:
                    result = worker.submit(job).result()
                finally:
                    free.put(worker)
                logits = result.held_out_logits.astype(np.float64)
                score = average_precision_score(inputs.labels[inputs.folds == number], logits)
                write_json(path, [score, result.cpu_seconds, logits.tolist()])
            return Trial(*json.loads(path.read_text()))

        with local_workers(scratch, None, len(jobs) * repeats) as workers:
            for worker in workers:
                free.put(worker)
            with ThreadPoolExecutor(len(workers)) as threads:
                rows = [[threads.submit(trial, m, n) for n in range(repeats)] for m in jobs]
                for row in rows:
                    yield [future.result() for future in row]
