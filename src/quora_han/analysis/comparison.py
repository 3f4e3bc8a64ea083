"""Runs side by side: `compare` tells progress from noise, and `runs` lists a folder's."""

import time
from collections import Counter
from dataclasses import dataclass
from html import escape
from pathlib import Path

import numpy as np
import pandas as pd

from quora_han.analysis.evaluation import score_interval
from quora_han.core.errors import InputError, brief_list
from quora_han.core.logs import printable
from quora_han.tasks.metrics import Predictions
from quora_han.tasks.task import Task
from quora_han.training.imported import runs_or_predictions
from quora_han.training.records import figure
from quora_han.training.results import value_range
from quora_han.training.run import Run

LISTING_TITLES = ("run", "score", "AP", "data", "finished", "seconds", "settings that differ")
# The listing cuts a setting's value after this many characters.
LONGEST_VALUE = 48


@dataclass
class Comparison:
    """`settings` has a row for each setting that differs, and `scores` a row for each run."""

    settings: pd.DataFrame
    scores: pd.DataFrame
    notes: list[str]

    def table(self) -> pd.DataFrame:
        """Everything as text, with a column for each run."""
        columns = {}
        for name, row in self.scores.iterrows():
            figures = row.loc[:"threshold"]
            cells = {key: value_range(value) for key, value in figures.items() if value is not None}
            cells["seconds"] = f"{row['seconds']:,.0f}"
            if row["verdict"] != "baseline":
                cells["difference"] = f"{row['difference']:+z.4f}"
                cells["95% interval"] = f"{row['low']:+z.4f} to {row['high']:+z.4f}"
            columns[name] = cells
        settings = self.settings.rename(index={"threshold": "threshold rule"})
        verdicts = self.scores[["verdict"]].T
        return pd.concat([settings, pd.DataFrame(columns), verdicts]).fillna("")

    def __repr__(self) -> str:
        return printable("\n".join([self.table().to_string(), "", *self.notes]))

    def _repr_html_(self) -> str:
        return self.table().to_html() + "".join(f"<p>{escape(note)}</p>" for note in self.notes)


def compare(*runs: Run | Path | str) -> Comparison:
    """Set runs beside the first. They must have scored the same rows."""
    opened = runs_or_predictions(runs)
    if len(opened) < 2:
        raise InputError("Name two or more runs to compare. The first is the baseline.")
    tables = [run.oof().sort_values("qid") for run in opened]
    check_same_rows(opened, tables)

    task = opened[0].task
    baseline = opened[0].answers(tables[0])
    rows = [score_row(task, opened[0], tables[0], baseline=None)]
    for run, table in zip(opened[1:], tables[1:], strict=True):
        rows.append(score_row(task, run, table, baseline))

    names = distinct_names(opened)
    settings = pd.DataFrame([settings_as_text(run) for run in opened], names).T.fillna("-")
    differing = settings[settings.nunique(axis=1) > 1]
    return Comparison(differing, pd.DataFrame(rows, names), comparison_notes(opened, tables))


def check_same_rows(runs: list[Run], tables: list[pd.DataFrame]) -> None:
    """Refuse runs whose out-of-fold tables differ from the first's in their ids or labels."""
    first = runs[0]
    columns = ["qid", *first.task.columns("target")]
    expected = tables[0][columns].to_numpy()
    for run, table in zip(runs, tables, strict=True):
        is_alike = np.array_equal(table.reindex(columns=columns).to_numpy(), expected)
        if not is_alike or run.task.name != first.task.name:
            raise InputError(
                f"{run.path} and {first.path} scored different rows or labels, so they cannot "
                "be paired. Train both on the same train.csv, with the same train_rows (and, if "
                "that is set, the same fold_seed)."
            )


def score_row(
    task: Task, run: Run, table: pd.DataFrame, baseline: Predictions | None
) -> dict[str, object]:
    """One row of `Comparison.scores`, by the metric of `task`. The first run has no `baseline`."""
    predictions = run.answers(table)
    score = task.score(predictions)
    difference = low = high = 0.0
    verdict = "baseline"
    if baseline is not None:
        difference = score - task.score(baseline)
        low, high = score_interval(task, predictions, baseline)
        least_gain, most_gain = sorted(task.better_sign * end for end in (low, high))
        if least_gain > 0:
            verdict = "better"
        elif most_gain < 0:
            verdict = "worse"
        else:
            verdict = "within noise"
    ranking_key = f"oof_{task.ranking_name}"
    return {
        f"cross_fold_{task.metric}": score,
        f"oof_{task.metric}": task.score(run.tuned_answers(table)),
        ranking_key: figure(run.metrics, ranking_key),
        "threshold": run.threshold,
        "seconds": total_seconds(run),
        "difference": difference,
        "low": low,
        "high": high,
        "verdict": verdict,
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


def distinct_names(runs: list[Run]) -> list[str]:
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


def list_runs(folder: Path) -> str:
    """A table of the runs in `folder`, the oldest first. One that does not open says why."""
    runs, faults = [], []
    for path in run_folders(folder):
        try:
            runs.append(Run(path))
        except InputError as error:
            faults.append(str(error))
    if not (runs or faults):
        raise InputError(f"{folder}: holds no runs. Name the folder that `train --out` wrote into.")

    runs.sort(key=finished_at)
    rows = [LISTING_TITLES, *map(listing_row, runs, unusual_settings(runs))] if runs else []
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return printable("\n".join(lines + faults))


def run_folders(folder: Path) -> list[Path]:
    """The runs up to two folders down. A link such as runs/latest yields to its run's own name."""
    records = [path for depth in ("", "*/", "*/*/") for path in folder.glob(f"{depth}run.json")]
    by_real_path: dict[Path, Path] = {}
    for path in sorted((record.parent for record in records), key=Path.is_symlink):
        by_real_path.setdefault(path.resolve(), path)
    paths = sorted(by_real_path.values())
    return [path for path in paths if path == folder or not path.name.startswith(".")]


def finished_at(run: Run) -> float:
    """When the run wrote its last file."""
    return (run.path / "metrics.json").stat().st_mtime


def listing_row(run: Run, settings: list[str]) -> tuple[str, ...]:
    """A cell for each of `LISTING_TITLES`."""
    metrics = run.metrics
    inputs = run.record.get("inputs", [])
    data = f"{metrics['rows']['train']:,} rows"
    if extra_rows := sum(one["rows"] for one in inputs if one["role"] == "extra"):
        data += f" + {extra_rows:,}"
    if inputs:
        folder_and_file = "/".join(Path(inputs[0]["path"]).parts[-2:])
        data = f"{folder_and_file}, {data}"
    ranking_score = figure(metrics, f"oof_{run.task.ranking_name}")
    return (
        str(run.path),
        f"{metrics['metric']} {metrics['score']:.4f}",
        f"{ranking_score:.4f}",
        data,
        time.strftime("%Y-%m-%d %H:%M", time.localtime(finished_at(run))),
        f"{total_seconds(run):,.0f}",
        brief_list(settings),
    )


def unusual_settings(runs: list[Run]) -> list[list[str]]:
    """For each run, as key=value, the settings that no more than half of the runs share."""

    def shortened(value: str) -> str:
        return value if len(value) <= LONGEST_VALUE else f"{value[:LONGEST_VALUE]}…"

    settings = [settings_as_text(run).items() for run in runs]
    counts = Counter(pair for own in settings for pair in own)
    return [
        [f"{key}={shortened(value)}" for key, value in own if 2 * counts[key, value] <= len(runs)]
        for own in settings
    ]
