"""A run's score on a labelled table."""

from pathlib import Path

import numpy as np

from quora_han.analysis.bias import Grouping, group_scores, group_table
from quora_han.core.files import Json
from quora_han.core.logs import log, progress_bar
from quora_han.data.questions import read_labelled, sized_chunks
from quora_han.serving.predict import READING_SETTINGS, reading_settings
from quora_han.tasks.metrics import Predictions, average_precision, score_interval, score_of
from quora_han.training.run import Run


def evaluate_file(
    run: Run, source: Path, overrides: Json, grouping: Grouping | None = None
) -> Json:
    """With the run's own blend and thresholds: nothing is fitted to these rows."""
    settings = reading_settings(run, source, overrides, (*READING_SETTINGS, "label_column"))
    rows, task = read_labelled(source, settings, run.task)
    if settings.id_column and (seen := len(set(rows.ids).intersection(run.oof()["qid"]))):
        log.warning(
            "%d ids are also in the training table. If the rows are, the score is flattered", seen
        )
    grouping = grouping or Grouping()
    groups = grouping.groups(rows.texts, grouping.values(source, settings))
    chunks = list(sized_chunks(rows.texts, len))
    bar = progress_bar("evaluate", len(chunks), iterable=chunks, unit="chunk", delay=1)
    chances = np.concatenate(list(map(run.probabilities, bar)))
    answers = Predictions(rows.targets, chances, task.decide(chances, run.decision))
    others = [*task.reported()[1:], *["precision", "recall"] * bool(run.decision.size)]
    result: Json = {"metric": task.metric, "score": score_of(task, answers), "rows": len(chances)}
    result["interval"] = list(score_interval(task, answers))
    result |= {name: score_of(task, answers, name) for name in others}
    if rows.targets.any():
        result["average_precision"] = average_precision(rows.targets, chances)
    return result | {"groups": group_scores(answers, groups)}


def evaluation_summary(result: Json) -> str:
    low, high = result["interval"]
    lines = {result["metric"]: f"{result['score']:.4f}", "95% interval": f"{low:.4f} to {high:.4f}"}
    lines |= {k: f"{v:.4f}" for k, v in result.items() if isinstance(v, float) and k != "score"}
    lines["rows"] = f"{result['rows']:,}"
    summary = "\n".join(f"{name:<23}{value}" for name, value in lines.items())
    return f"{summary}\n\n{group_table(result['groups'])}" if result["groups"] else summary
