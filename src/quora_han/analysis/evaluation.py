"""How a run or an exported model does on a labelled table: its score, with an interval."""

from pathlib import Path
from typing import Any, NamedTuple, TypedDict, cast

import numpy as np
import pandas as pd

from quora_han.analysis.bias import Grouping, GroupScore, group_scores, group_table
from quora_han.core.config import checked_layer
from quora_han.core.errors import InputError, brief_list, counted
from quora_han.core.files import Json
from quora_han.core.logs import log, printable
from quora_han.core.python_advice import advises_in_python
from quora_han.core.settings import RunSettings, Trait, setting_names
from quora_han.data.columns import named_columns, refuse_verdicts
from quora_han.data.dataset import Questions, widened
from quora_han.data.frames import TableSource, table_path
from quora_han.data.preview import TablePreview
from quora_han.data.questions import read_labelled
from quora_han.serving.predict import (
    READING_SETTINGS,
    probabilities_with_progress,
    reading_settings,
)
from quora_han.serving.scorer import Scorer
from quora_han.tasks.labels import describe_new_classes
from quora_han.tasks.metrics import Predictions, defined
from quora_han.tasks.task import Task
from quora_han.training.results import ABSTENTION_REMARKS, aligned, shown_score
from quora_han.training.run import Run, as_scorer

# The bootstrap draws as many resamples as fit this many cells, within the two limits.
RESAMPLED_CELLS = 10**8
MIN_RESAMPLES = 200
MAX_RESAMPLES = 10_000
# Copies of training texts draw a warning from this share of the rows on. A few are only natural.
NOTABLE_COPY_SHARE = 0.01


class Evaluation(TypedDict):
    """What `evaluate --json` prints. It also has the task's other figures, such as `recall`."""

    metric: str
    score: float | None  # None where it is undefined, as an AUC is with one class.
    rows: int
    interval: list[float | None]
    classes: list[Json]  # The worst first: each one's `class`, `rows` and figures.
    groups: list[GroupScore]


@advises_in_python
def evaluate(
    run: Scorer | Path | str,
    table: TableSource,
    *,
    terms: Path | str | None = None,
    by: str | None = None,
    **settings: Any,
) -> Evaluation:
    """Score a run or an exported model on a labelled file or DataFrame, as `evaluate --json` does.

    `settings` say how to read it, such as `text_column`. Bias is measured `by` a column, or for the
    groups of a `terms` file, or else for the built-in ones.
    """
    grouping = Grouping(Path(terms) if terms else None, by)
    return evaluate_file(as_scorer(run), table_path(table), checked_layer(settings), grouping)


def evaluate_file(
    model: Scorer, source: Path, overrides: Json, grouping: Grouping | None = None
) -> Evaluation:
    """Score a table with the model's own blend and thresholds. Nothing is fitted to its rows."""
    grouping = grouping or Grouping()
    grouping.check_suits(model.task)
    table = LabelledTable.read(model, source, overrides)
    task, questions = table.task, table.questions
    groups = {}
    if task.has_false_positives:
        values = grouping.column_values(source, table.settings, questions.table_rows)
        groups = grouping.groups(questions.texts, values)

    predictions = table.predictions()
    evaluation = {
        "metric": task.metric,
        "score": defined(task.score(predictions)),
        "rows": len(questions.ids),
        "interval": list(map(defined, score_interval(task, predictions))),
        **task.abstention_figures(predictions, model.decision),
        **task.evaluation_figures(predictions),
        "classes": [
            {"class": name, "rows": rows} | {key: defined(one) for key, one in figures.items()}
            for name, rows, figures in task.class_scores(predictions)
        ],
        "groups": group_scores(predictions, groups),
    }
    return cast(Evaluation, evaluation)


class LabelledTable(NamedTuple):
    """A table as one model reads it. `task` is the model's, with any new classes after its own."""

    model: Scorer
    settings: RunSettings
    questions: Questions
    task: Task

    @classmethod
    def read(cls, model: Scorer, source: Path, overrides: Json) -> "LabelledTable":
        """Read the table, and warn of whatever would make its score mislead."""
        allowed = (*READING_SETTINGS, *setting_names(Trait.LABELS))
        settings = reading_settings(model, source, overrides, allowed)
        preview = TablePreview(source, named_columns(settings), settings, whole=True)
        refuse_verdicts(preview, settings)
        questions, task = read_labelled(source, settings, model.task)
        targets = questions.targets = task.scored_targets(questions.targets)

        if new := describe_new_classes(task, model.classes, targets):
            if not targets[:, : model.task.outputs].any():
                raise InputError(
                    f"{source}: none of its classes, such as {new}, is among those of "
                    f"{model.path}: {brief_list(model.classes, 5)}. Check --label and the spelling."
                )
            log.warning(
                f"{source} has classes that {model.path} lacks, whose rows count as wrong: {new}"
            )
        if (targets == targets[0]).all():
            log.warning(f"{source}: every row has the same label, so the score says little")
        warn_of_training_rows(model, questions, has_ids=bool(settings.id_column))
        return cls(model, settings, questions, task)

    def predictions(self) -> Predictions:
        """The model's answers. It gives a class that it lacks no probability."""
        model = self.model
        probabilities = probabilities_with_progress(model, self.questions.rows)
        decided = model.task.decide(probabilities, model.decision)
        answers = (widened(values, self.task.outputs) for values in (probabilities, decided))
        return Predictions(self.questions.targets, *answers)


def warn_of_training_rows(model: Scorer, questions: Questions, has_ids: bool) -> None:
    """Warn if the model has trained on some of the rows. An older run knows only their ids."""
    copies = np.count_nonzero(model.has_trained_on(questions.rows))
    if copies >= NOTABLE_COPY_SHARE * len(questions.ids):
        log.warning(
            f"{copies:,} of the {len(questions.ids):,} rows repeat a text that {model.path} was "
            "trained on, so its score is flattered"
        )
        return
    trained_ids = model.oof()["qid"] if has_ids and isinstance(model, Run) else ()
    if seen := set(questions.ids).intersection(trained_ids):
        log.warning(
            f"{counted(len(seen), 'id is', 'ids are')} also in the training table. If the rows "
            "are, the score is flattered"
        )


def evaluation_summary(evaluation: Evaluation, grouping: Grouping) -> str:
    """The evaluation as text for a terminal."""
    lines = [(evaluation["metric"], shown_score(evaluation["score"]))]
    if evaluation["score"] is not None:
        lines.append(("95% interval", " to ".join(map(shown_score, evaluation["interval"]))))
    remarks = ABSTENTION_REMARKS if "answered" in evaluation else {}
    for name, value in evaluation.items():
        if name != "score" and isinstance(value, float | None):
            lines.append((name, shown_score(value) + remarks.get(name, "")))
    parts = [aligned([*lines, ("rows", f"{evaluation['rows']:,}")])]
    if evaluation["classes"]:
        table = pd.DataFrame(evaluation["classes"]).set_index("class").rename_axis(None)
        heading = "Each class, over every row, answered or not:\n" if remarks else ""
        parts.append(heading + printable(table.to_string(na_rep="-", float_format="{:.3f}".format)))
    if groups := grouping.worth_showing(evaluation["groups"]):
        parts.append(group_table(groups))
    return "\n\n".join(parts)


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
