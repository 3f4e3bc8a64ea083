"""How a run does on labelled rows: its score with an interval, and its mistakes with their text."""

import csv
import io
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypedDict, cast

import numpy as np
import pandas as pd

from quora_han.analysis.bias import Grouping, GroupScore, group_scores, group_table
from quora_han.core.config import checked_layer
from quora_han.core.files import Json, is_stream, write_output
from quora_han.core.logs import log, progress_bar
from quora_han.core.settings import Trait, setting_names
from quora_han.data.columns import named_columns, refuse_verdicts
from quora_han.data.frames import TableSource, table_path
from quora_han.data.preview import TablePreview
from quora_han.data.questions import read_labelled
from quora_han.serving.predict import READING_SETTINGS, reading_settings
from quora_han.tasks.metrics import Predictions, defined
from quora_han.tasks.task import Task
from quora_han.training.outputs import check_output
from quora_han.training.run import Run, as_run, read_training_rows

# The bootstrap draws as many resamples as fit this many cells, within the two limits.
RESAMPLED_CELLS = 10**8
MIN_RESAMPLES = 200
MAX_RESAMPLES = 10_000
# A spreadsheet would run a cell that starts like this as a formula.
FORMULA_START = re.compile(r"[\t\r]|\s*[=+\-@＝＋－＠]")
# One that splits at semicolons or tabs ignores our quotes, and would start a formula here too.
INNER_FORMULA = re.compile(r"""(?<=[;\t\r\n])(?=[ "]{0,20}[=+\-@＝＋－＠])""")


class Evaluation(TypedDict):
    """What `evaluate --json` prints. It also has the task's other figures, such as `recall`."""

    metric: str
    score: float | None  # None where it is undefined, as an AUC is with one class.
    rows: int
    interval: list[float | None]
    groups: list[GroupScore]


def evaluate(
    run: Run | Path | str,
    table: TableSource,
    *,
    terms: Path | str | None = None,
    by: str | None = None,
    **settings: Any,
) -> Evaluation:
    """Score a run on a labelled file or DataFrame, and return what `evaluate --json` prints.

    `settings` say how to read it, such as `text_column`. Bias is measured `by` a column, or for the
    groups of a `terms` file, or else for the built-in ones.
    """
    grouping = Grouping(Path(terms) if terms else None, by)
    return evaluate_file(as_run(run), table_path(table), checked_layer(settings), grouping)


def evaluate_file(
    run: Run, source: Path, overrides: Json, grouping: Grouping | None = None
) -> Evaluation:
    """Score a table with the run's own blend and thresholds. Nothing is fitted to its rows."""
    allowed = (*READING_SETTINGS, *setting_names(Trait.LABELS))
    settings = reading_settings(run, source, overrides, allowed)
    refuse_verdicts(TablePreview(source, named_columns(settings), settings, whole=True), settings)
    questions, task = read_labelled(source, settings, run.task)
    targets = task.scored_targets(questions.targets)
    if (targets == targets[0]).all():
        log.warning(f"{source}: every row has the same label, so the score says little")
    if settings.id_column and (seen := set(questions.ids).intersection(run.oof()["qid"])):
        log.warning(
            f"{len(seen)} ids are also in the training table. If the rows are, the score is "
            "flattered"
        )
    groups = {}
    grouping = grouping or Grouping()
    grouping.check_suits(task)
    if task.has_false_positives:
        values = grouping.column_values(source, settings, questions.table_rows)
        groups = grouping.groups(questions.texts, values)

    chunks = list(questions.rows.chunks())
    bar = progress_bar("evaluate", len(chunks), iterable=chunks, unit="chunk", delay=1)
    probabilities = np.concatenate(list(map(run.probabilities, bar)))
    predictions = task.apply(targets, probabilities, run.decision)
    evaluation = {
        "metric": task.metric,
        "score": defined(task.score(predictions)),
        "rows": len(probabilities),
        "interval": list(map(defined, score_interval(task, predictions))),
        **task.evaluation_figures(predictions),
        "groups": group_scores(predictions, groups),
    }
    return cast(Evaluation, evaluation)


def evaluation_summary(evaluation: Evaluation) -> str:
    """The evaluation as text for a terminal."""
    lines = {evaluation["metric"]: "undefined"}
    if evaluation["score"] is not None:
        low, high = evaluation["interval"]
        lines[evaluation["metric"]] = f"{evaluation['score']:.4f}"
        lines["95% interval"] = f"{low:.4f} to {high:.4f}"
    for name, value in evaluation.items():
        if isinstance(value, float) and name != "score":
            lines[name] = f"{value:.4f}"
    lines["rows"] = f"{evaluation['rows']:,}"
    summary = "\n".join(f"{name:<23}{value}" for name, value in lines.items())
    if evaluation["groups"]:
        return f"{summary}\n\n{group_table(evaluation['groups'])}"
    return summary


def score_interval(
    task: Task, predictions: Predictions, baseline: Predictions | None = None
) -> tuple[float, float]:
    """The 95% bootstrap interval of the score, or of its lead over a baseline on the same rows.

    Rows that the metric cannot tell apart are drawn as one kind, with a count. That makes a
    million rows cheap: for the F1 of two models there are only eight kinds.
    """
    sides = [predictions] if baseline is None else [predictions, baseline]
    judged = [side.probabilities if task.is_graded else side.decided for side in sides]
    table = pd.DataFrame(np.hstack([predictions.targets, *judged]))
    kinds = pd.util.hash_pandas_object(table, index=False).to_numpy()
    _, examples, sizes = np.unique(kinds, return_index=True, return_counts=True)
    score = task.scorer(predictions.take(examples), task.metric)
    baseline_score = task.scorer(baseline.take(examples), task.metric) if baseline else None

    resamples = RESAMPLED_CELLS // (len(examples) * task.outputs)
    random = np.random.default_rng(0)
    shares = sizes / len(kinds)
    scores = []
    for _ in range(np.clip(resamples, MIN_RESAMPLES, MAX_RESAMPLES)):
        counts = random.multinomial(len(kinds), shares).astype(float)
        scores.append(score(counts) - baseline_score(counts) if baseline_score else score(counts))
    kept = [score for score in scores if not np.isnan(score)]  # One that lacks a class has no AUC.
    low, high = np.quantile(kept or [np.nan], [0.025, 0.975])
    return float(low), float(high)


def write_mistakes(run: Run, out: Path, source: Path | None) -> tuple[int, int]:
    """Write the mistakes, the largest loss first. `source` is the training table, if it has moved.

    Returns how many there are, and how many of them are likely label errors.
    """
    check_output(out, run)
    task = run.task
    oof = run.oof()
    tables, questions, _ = read_training_rows(run, oof["qid"].tolist(), source)
    check_output(out, inputs=tables.paths())

    predictions = run.tuned_answers(oof)
    is_wrong = (predictions.targets != predictions.decided).any(axis=1)
    worst_first = np.argsort(-task.row_losses(predictions).sum(axis=1), kind="stable")
    rows = worst_first[is_wrong[worst_first]]
    texts = questions.rows.take(rows).text_columns()
    label_errors = task.likely_label_errors(predictions)[rows]
    columns: dict[str, Iterable[object]] = {
        "rank": range(1, len(rows) + 1),
        "qid": [questions.ids[row] for row in rows],
        "fold": oof["fold"].to_numpy()[rows].tolist(),
        **task.mistake_table(predictions.take(rows)),
        "likely_label_error": label_errors.astype(int).tolist(),
        **dict(zip(("text", "second_text"), texts, strict=False)),
    }

    content = io.StringIO()
    if not is_stream(out):
        content.write("\ufeff")  # Without the byte-order mark, Excel would not read it as UTF-8.
    csv.writer(content).writerow(map(as_text, columns))
    writer = csv.writer(content, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerows(zip(*(map(as_text, cells) for cells in columns.values()), strict=True))
    write_output(out, content.getvalue())
    return len(rows), int(label_errors.sum())


def as_text(cell: object) -> object:
    """The cell, with an apostrophe wherever a spreadsheet might start to run it as a formula."""
    if not isinstance(cell, str):
        return cell
    cell = INNER_FORMULA.sub("'", cell)
    return f"'{cell}" if FORMULA_START.match(cell) else cell
