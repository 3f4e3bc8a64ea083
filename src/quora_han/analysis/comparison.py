"""Models side by side, with a paired interval that tells progress from noise.

Runs that scored the same rows are compared out of fold. Any runs or exported models can be compared
on a labelled table that none of them trained on.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from html import escape
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from quora_han.analysis.evaluation import LabelledTable, score_interval
from quora_han.core.config import checked_layer
from quora_han.core.errors import InputError
from quora_han.core.files import Json
from quora_han.core.logs import printable
from quora_han.core.python_advice import advises_in_python
from quora_han.data.frames import TableSource, table_path
from quora_han.serving.scorer import Scorer
from quora_han.tasks.labels import label_key
from quora_han.tasks.metrics import Predictions
from quora_han.tasks.task import Task
from quora_han.training.imported import runs_or_predictions
from quora_han.training.records import figure
from quora_han.training.results import value_range
from quora_han.training.run import Run, as_scorer

SHOWN_CLASSES = 10  # Of those that got worse.
ON_A_TABLE = "compare them on labelled rows that neither trained on, with --on FILE"


@dataclass
class Comparison:
    """`settings` has a row for each setting that differs, and `scores` a row for each model.

    On a table, `worse_classes` has the classes that a model does worse on than the first.
    """

    settings: pd.DataFrame
    scores: pd.DataFrame
    notes: list[str]
    worse_classes: dict[str, pd.DataFrame] = field(default_factory=dict)  # By the model's name.

    def table(self) -> pd.DataFrame:
        """The settings and the scores as text, with a column for each model."""
        columns = {}
        for name, row in self.scores.iterrows():
            figures = row.drop(["difference", "low", "high", "verdict"]).dropna()
            cells = {key: value_range(value) for key, value in figures.items()}
            if "seconds" in figures:
                cells["seconds"] = f"{row['seconds']:,.0f}"
            if row["verdict"] != "baseline":
                cells["difference"] = f"{row['difference']:+z.4f}"
                cells["95% interval"] = f"{row['low']:+z.4f} to {row['high']:+z.4f}"
            columns[name] = cells
        settings = self.settings.rename(index={"threshold": "threshold rule"})
        verdicts = self.scores[["verdict"]].T
        return pd.concat([settings, pd.DataFrame(columns), verdicts]).fillna("")

    def class_tables(self) -> dict[str, pd.DataFrame]:
        """The classes that fell most, under a heading for each model."""
        tables = {}
        for name, classes in self.worse_classes.items():
            heading = f"Classes that got worse in {name}: {len(classes):,}"
            if len(classes) > SHOWN_CLASSES:
                heading += f", of which these {SHOWN_CLASSES} fell most"
            tables[heading] = classes.head(SHOWN_CLASSES).round(3)
        return tables

    def __repr__(self) -> str:
        parts = [self.table().to_string()]
        parts += [f"{title}\n{table.to_string()}" for title, table in self.class_tables().items()]
        return printable("\n\n".join([*parts, "\n".join(self.notes)]))

    def _repr_html_(self) -> str:
        parts = [self.table().to_html()]
        for title, table in self.class_tables().items():
            parts += [f"<p>{escape(title)}</p>", table.to_html()]
        return "".join([*parts, *(f"<p>{escape(note)}</p>" for note in self.notes)])


@advises_in_python
def compare(
    *runs: Scorer | Path | str, on: "TableSource | None" = None, **settings: Any
) -> Comparison:
    """Set runs beside the first. They must have scored the same rows.

    `on` is a labelled file or DataFrame to score in their place, and exported models may then be
    compared too. `settings` say how to read it, such as `text_column`.
    """
    if len(runs) < 2:
        raise InputError("Name two or more runs to compare. The first is the baseline.")
    if on is not None:
        return compare_on(list(map(as_scorer, runs)), table_path(on), checked_layer(settings))
    if settings:
        raise InputError(f"{next(iter(settings))} says how to read a table. Name one with --on.")
    return compare_out_of_fold(runs_or_predictions(list(map(with_own_rows, runs))))


def with_own_rows(given: Scorer | Path | str) -> Run | Path | str:
    """Refuse an exported model, which keeps no out-of-fold rows."""
    path = given.path if isinstance(given, Scorer) else Path(given)
    if path.is_file():
        raise InputError(f"{path}: not a run folder. If these are exported models, {ON_A_TABLE}.")
    return given if isinstance(given, Run) else path


def against_baseline(
    task: Task, predictions: Predictions, baseline: Predictions | None
) -> dict[str, object]:
    """The difference in the score, its interval and the verdict. The first has no `baseline`."""
    if baseline is None:
        return {"difference": 0.0, "low": 0.0, "high": 0.0, "verdict": "baseline"}
    low, high = score_interval(task, predictions, baseline)
    least_gain, most_gain = sorted(task.better_sign * end for end in (low, high))
    verdict = "within noise"
    if least_gain > 0:
        verdict = "better"
    elif most_gain < 0:
        verdict = "worse"
    difference = task.score(predictions) - task.score(baseline)
    return {"difference": difference, "low": low, "high": high, "verdict": verdict}


# On a labelled table


def compare_on(models: list[Scorer], source: Path, overrides: Json) -> Comparison:
    """Score each model on the table, by the first one's metric."""
    tables = [LabelledTable.read(model, source, overrides) for model in models]
    task, answers = on_same_classes(tables, source)
    if np.isnan(task.score(answers[0])):
        raise InputError(f"{source}: its {task.metric} is undefined. Use rows whose labels differ.")

    names = distinct_names(models)
    rows = [
        {
            task.metric: task.score(own),
            **task.abstention_figures(own, model.decision),
            **against_baseline(task, own, answers[0] if number else None),
        }
        for number, (model, own) in enumerate(zip(models, answers, strict=True))
    ]
    scores = pd.DataFrame(rows, names)
    ending = ["difference", "low", "high", "verdict"]
    scores = scores[[*scores.columns.drop(ending), *ending]]
    fallen = {
        name: classes
        for name, own in zip(names[1:], answers[1:], strict=True)
        if len(classes := worse_classes(task, answers[0], own))
    }

    notes = [
        f"The difference is in {task.metric} on the {len(answers[0].targets):,} rows of {source}, "
        "from the first model. Its interval is a paired bootstrap over the rows."
    ]
    if "answered" in scores:
        notes.append(
            f"The {task.metric} counts every row, and the precision the answered ones. The verdict "
            f"follows the {task.metric}, but a model that stops answering altogether is worse."
        )
        is_silent = scores["answered"] == 0
        scores.loc[is_silent & ~is_silent.iloc[0], "verdict"] = "worse"
    if any(model.task.metric != task.metric for model in models):
        notes.append(f"All are scored by {task.metric}, though not all were trained for it.")
    if fallen:
        notes.append("A class with few rows often falls by chance.")
    return Comparison(pd.DataFrame(columns=names), scores, notes, fallen)


def on_same_classes(tables: list[LabelledTable], source: Path) -> tuple[Task, list[Predictions]]:
    """The first model's task with the classes of all, and each model's answers in that order."""
    first = tables[0]
    names: dict[str, str] = {}
    for table in tables:
        if table.task.name != first.task.name:
            raise InputError(
                f"The task of {first.model.path} is {first.task.name}, and that of "
                f"{table.model.path} is {table.task.name}. Score each with `quora-han evaluate`."
            )
        for name in table.task.classes:
            names.setdefault(label_key(name), name)

    task = first.task
    answers = [table.predictions() for table in tables]
    if any(table.task.outputs > 1 for table in tables):
        task = replace(task, classes=tuple(names.values()))
        answers = [
            in_order(own, table.task.classes, list(names))
            for table, own in zip(tables, answers, strict=True)
        ]
    for table, own in zip(tables, answers, strict=True):
        has_same_rows = np.array_equal(table.questions.table_rows, first.questions.table_rows)
        if not (has_same_rows and np.array_equal(own.targets, answers[0].targets)):
            raise InputError(
                f"{source}: {first.model.path} and {table.model.path} read different labels from "
                "it, so they cannot be paired. Name one column for both with --label, or score "
                "each with `quora-han evaluate`."
            )
    return task, answers


def in_order(predictions: Predictions, classes: Sequence[str], keys: list[str]) -> Predictions:
    """Move each class's column to the place of its key. Any other key gets zeros."""
    places = [keys.index(label_key(name)) for name in classes]

    def moved(values: np.ndarray) -> np.ndarray:
        wider = np.zeros((len(values), len(keys)), values.dtype)
        wider[:, places] = values
        return wider

    return Predictions(*map(moved, predictions))


def worse_classes(task: Task, baseline: Predictions, predictions: Predictions) -> pd.DataFrame:
    """The classes, or a regression's targets, whose own score fell, the largest fall first."""
    metric = task.class_metric
    before = {name: figures[metric] for name, _, figures in task.class_scores(baseline)}
    table = pd.DataFrame.from_dict(
        {
            name: (rows, before[name], figures[metric])
            for name, rows, figures in task.class_scores(predictions)
            if rows
        },
        orient="index",
        columns=["rows", f"{metric} before", f"{metric} after"],
    )
    changes = table[f"{metric} after"] - table[f"{metric} before"]
    gains = changes if task.metrics[metric].higher_is_better else -changes
    return table.loc[gains[gains < 0].sort_values(kind="stable").index]


# Out of fold


def compare_out_of_fold(runs: list[Run]) -> Comparison:
    """Score each run's out-of-fold rows, by the first one's metric."""
    tables = [run.oof().sort_values("qid") for run in runs]
    check_same_rows(runs, tables)

    task = runs[0].task
    baseline = runs[0].answers(tables[0])
    rows = [score_row(task, runs[0], tables[0], baseline=None)]
    for run, table in zip(runs[1:], tables[1:], strict=True):
        rows.append(score_row(task, run, table, baseline))

    names = distinct_names(runs)
    settings = pd.DataFrame([settings_as_text(run) for run in runs], names).T.fillna("-")
    differing = settings[settings.nunique(axis=1) > 1]
    return Comparison(differing, pd.DataFrame(rows, names), comparison_notes(runs, tables))


def check_same_rows(runs: list[Run], tables: list[pd.DataFrame]) -> None:
    """Refuse runs whose out-of-fold tables differ from the first's in their ids or labels."""
    first = runs[0]
    targets = first.task.columns("target")
    expected = tables[0][["qid", *targets]].to_numpy()
    for run, table in zip(runs, tables, strict=True):
        has_same_task = (run.task.name, run.task.columns("target")) == (first.task.name, targets)
        if not (has_same_task and np.array_equal(table[["qid", *targets]].to_numpy(), expected)):
            raise InputError(
                f"{run.path} and {first.path} scored different rows or labels, so they cannot "
                f"be paired. Either {ON_A_TABLE}, or train both on the same table, with the same "
                "train_rows (and, if that is set, the same fold_seed)."
            )


def score_row(
    task: Task, run: Run, table: pd.DataFrame, baseline: Predictions | None
) -> dict[str, object]:
    """One row of `Comparison.scores`, by the metric of `task`. The first run has no `baseline`."""
    predictions = run.answers(table)
    ranking_key = f"oof_{task.ranking_name}"
    return {
        f"cross_fold_{task.metric}": task.score(predictions),
        f"oof_{task.metric}": task.score(run.tuned_answers(table)),
        ranking_key: figure(run.metrics, ranking_key),
        "threshold": run.threshold,
        "seconds": total_seconds(run),
        **against_baseline(task, predictions, baseline),
    }


def comparison_notes(runs: list[Run], tables: list[pd.DataFrame]) -> list[str]:
    """What a reader must know to trust the comparison."""
    metric = runs[0].task.metric
    notes = [
        f"The difference is in cross_fold_{metric}, from the first run. Its interval is a paired "
        "bootstrap over the rows. It leaves out the luck of training: change seed to see that."
    ]
    notes += [remark for run in runs for remark in run.remarks]
    if any(run.task.metric != metric for run in runs):
        notes.append(f"All are scored by {metric}, though not all were trained for it.")
    if not all(np.array_equal(table["fold"], tables[0]["fold"]) for table in tables):
        notes.append("The runs have different folds, which adds noise.")
    elif len({run.record["data_digest"] for run in runs} - {""}) > 1:
        notes.append("The runs differ in their texts, extra rows or test files.")
    return notes


def distinct_names(runs: Sequence[Scorer]) -> list[str]:
    """The shortest names that tell the runs apart: their folders', their paths, or numbers."""
    for names in ([run.path.name for run in runs], [str(run.path) for run in runs]):
        if len(set(names)) == len(runs) and all(names):
            return names
    return [f"{number}: {run.path}" for number, run in enumerate(runs, 1)]


def total_seconds(run: Run) -> float:
    """The time that all of a run's stages took."""
    return sum(cost["seconds"] for cost in run.metrics["stages"].values())


def settings_as_text(run: Run) -> dict[str, str]:
    """The run's settings. Of several members, each lists only where it differs from the run."""
    members = run.settings.named_members()
    flat = run.settings.flat() if len(members) > 1 else next(iter(members.values())).flat()
    values = flat | {
        "name": "",
        "vectors": tuple(run.record["vectors"]),
        "task": run.task.name,
        "metric": run.task.metric,
        "cut for time": "yes" if run.metrics["cuts"] else "no",
    }
    if len(members) > 1:
        values["members"] = tuple(run.members)
        for name, member in members.items():
            for key, value in member.flat().items():
                if key != "name" and value != flat.get(key):
                    values[f"{name}.{key}"] = value
    return {key: value_as_text(value) for key, value in values.items()}


def value_as_text(value: object) -> str:
    """A setting's value as `--set` would take it."""
    if isinstance(value, tuple):
        return ",".join(map(value_as_text, value)) or "-"
    return str(value).lower() if isinstance(value, bool) else str(value)
