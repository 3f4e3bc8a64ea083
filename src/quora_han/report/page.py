"""Gathers one run's figures into a page that needs no other file."""

import math
import time
from pathlib import Path

import numpy as np

from quora_han.base.errors import InputError
from quora_han.base.files import write_text
from quora_han.base.logs import log
from quora_han.config.load import config_text
from quora_han.explaining.attention import attention_notes
from quora_han.explaining.explanation import Explanation
from quora_han.explaining.pages import render
from quora_han.explaining.questions import as_run, explain_mistakes
from quora_han.pipeline.run import Run
from quora_han.report.charts import learning_charts, score_charts
from quora_han.report.slices import confusion, score_by_size

HEAT_MAP_SECONDS = 10.0  # Mostly to import TensorFlow.


def write_report(
    run: Run | Path | str, out: Path | str | None = None, *, deadline: float = math.inf
) -> Path:
    """Write the page, by default as the run's report.html, and return its path.

    The heat maps are left out if they might pass `deadline`, on the `time.monotonic` clock.
    """
    run = as_run(run)
    path, table = Path(out or run.path / "report.html"), run.oof()
    labels, probabilities = table["target"].to_numpy(), table["probability"].to_numpy()
    predicted = probabilities >= run.threshold
    tokens, sentences = read_lengths(run).T
    figures = {
        "score_charts": score_charts(labels, probabilities, run.threshold),
        "learning_charts": learning_charts(run.metrics["jobs"]),
        "confusion": confusion(labels, predicted),
        "bands": {
            "Tokens": score_by_size(tokens, labels, predicted),
            "Sentences": score_by_size(sentences, labels, predicted),
        },
    }
    mistakes, mistake_notes = drawn_mistakes(run, deadline)
    page = render(
        "report.html",
        name=run.path.resolve().name,
        run=run,
        metrics=run.metrics,
        analysis=run.folder.read("analysis.json"),
        config=config_text(run.settings),
        mistakes=mistakes,
        mistake_notes=mistake_notes,
        **figures,
    )
    write_text(path, page)
    return path


def read_lengths(run: Run) -> np.ndarray:
    path = run.path / "lengths.npy"
    try:
        return np.load(path, allow_pickle=False)
    except (OSError, ValueError, EOFError) as error:
        raise InputError(f"{path}: cannot be read ({error}). Copy the run again.") from None


def drawn_mistakes(run: Run, deadline: float) -> tuple[list[Explanation], list[str]]:
    """The mistakes, as heat maps where that is possible, and what the reader should know."""
    if time.monotonic() + HEAT_MAP_SECONDS > deadline:
        cause = f"The time budget left no room for them. `quora-han report {run.path}` adds them."
    else:
        try:
            return explain_mistakes(run), attention_notes(run)
        except InputError as error:
            cause = str(error)
    note = f"The report has no heat maps. {cause}"
    log.warning("%s", note)
    return explain_mistakes(run, attention=False), [note]
