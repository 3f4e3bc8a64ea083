"""Gathers one run's figures into a page that needs no other file."""

import io
import math
import time
from pathlib import Path

import numpy as np

from quora_han.analysis.bias import Grouping, group_scores
from quora_han.analysis.explain.attention import attention_notes
from quora_han.analysis.explain.explanation import Explanation
from quora_han.analysis.explain.questions import explain_mistakes
from quora_han.analysis.pages import render
from quora_han.analysis.report.charts import learning_charts, score_charts
from quora_han.analysis.report.shown import PagePath
from quora_han.analysis.report.slices import (
    commonest_mix_ups,
    confusion,
    score_by_class,
    score_by_size,
)
from quora_han.analysis.report.wording import calibration_caption, class_words, is_sample
from quora_han.base.errors import InputError
from quora_han.base.logs import log
from quora_han.base.outputs import write_output
from quora_han.runs.inputs import labelled_rows_of
from quora_han.runs.outputs import check_output
from quora_han.runs.run import Run, as_run
from quora_han.settings.stored import stored_config

HEAT_MAP_SECONDS = 10.0  # Mostly to import TensorFlow.
GROUP_SECONDS = 2e-5  # For each row, mostly to read it again.
METRIC_TITLES = {
    "f1": "F1",
    "macro_f1": "macro F1",
    "accuracy": "accuracy",
    "auc": "AUC",
    "log_loss": "log loss",
}


def write_report(
    run: Run | Path | str,
    out: Path | str | None = None,
    *,
    deadline: float = math.inf,
    terms: Path | str | None = None,
    by: str | None = None,
    source: Path | str | None = None,
) -> Path:
    """Write the page, by default as the run's report.html. A notebook shows the path as the page.

    Bias is measured `by` a column, or for the groups of a `terms` file, or else for the built-in
    ones. `source` is the training table, if it has moved. The groups and the heat maps are left out
    if they might pass `deadline`, on the `time.monotonic` clock.
    """
    run, grouping = as_run(run), Grouping(Path(terms) if terms else None, by)
    path, task, table = PagePath(out or run.path / "report.html"), run.task, run.oof()
    answers = run.answers(table)
    check_output(path, but="report.html")
    answers = answers._replace(decided=task.decide(answers.probabilities, run.decision))
    tokens, sentences = read_lengths(run).T
    labels, probabilities, decided = (part.ravel() for part in answers)
    threshold = run.threshold if task.outputs == 1 else None
    figures = {
        "score_charts": score_charts(labels, probabilities, threshold),
        "calibration": calibration_caption(labels, probabilities),
        "learning_charts": learning_charts(run.metrics["jobs"]),
        "confusion": confusion(labels, decided),
        "classes": score_by_class(task, answers, run.decision),
        "mix_ups": commonest_mix_ups(task, answers),
        "bands": {
            "Tokens": score_by_size(task, tokens, answers),
            "Sentences": score_by_size(task, sentences, answers),
        },
    }
    ids, given = table["qid"].tolist(), Path(source) if source else None
    groups, no_groups = measured_groups(run, ids, grouping, given, deadline)
    mistakes, mistake_notes = drawn_mistakes(run, deadline)
    page = render(
        "report.html",
        name=run.folder.name,
        run=run,
        metrics=run.metrics,
        metric_name=METRIC_TITLES[task.metric],
        analysis=run.read("analysis.json"),
        config=stored_config(run.settings),
        class_words=class_words(run),
        is_sample=is_sample(table["qid"]),
        grouping=grouping,
        groups=group_scores(answers, groups),
        no_groups=no_groups,
        mistakes=mistakes,
        mistake_notes=mistake_notes,
        **figures,
    )
    write_output(path, page)
    return path


def measured_groups(
    run: Run, ids: list[str], grouping: Grouping, source: Path | None, deadline: float
) -> tuple[dict[str, np.ndarray], str]:
    """Each group's rows, and what to say if there are none."""
    if time.monotonic() + HEAT_MAP_SECONDS + GROUP_SECONDS * len(ids) > deadline:
        return {}, f"The time budget left no room for this. `quora-han report {run.path}` adds it."
    try:
        tables, rows, places = labelled_rows_of(run, ids, source)
    except InputError as error:
        if source or grouping != Grouping():
            raise
        return {}, f"This needs the training texts. {error}"
    values = grouping.values(tables.train.path, tables.settings)
    values = [values[at] for at in places] if values else []
    return grouping.groups(rows.texts, values), "No text holds a term of any group."


def read_lengths(run: Run) -> np.ndarray:
    path, content = run.path / "lengths.npy", io.BytesIO(run.files["lengths.npy"])
    try:
        return np.load(content, allow_pickle=False)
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
