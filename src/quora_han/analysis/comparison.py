"""Runs side by side, with an interval that tells progress from noise.

The runs in a folder, one to a line.
"""

import time
from collections import Counter
from dataclasses import dataclass
from html import escape
from pathlib import Path

import numpy as np
import pandas as pd

from quora_han.core.errors import InputError, brief_list
from quora_han.core.files import Json
from quora_han.core.logs import printable
from quora_han.tasks.metrics import better_sign, score_interval, score_of
from quora_han.training.imported import runs_or_predictions
from quora_han.training.results import value_range
from quora_han.training.run import Run

INTERVAL_NOTE = (
    "The difference is in {score}, from the first run. Its interval is a paired bootstrap "
    "over the rows. It leaves out the luck of training: change seed to see that."
)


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
            scores = row.iloc[: row.index.get_loc("seconds")].items()
            cells = {key: value_range(value) for key, value in scores if value is not None}
            cells["seconds"] = f"{row['seconds']:,.0f}"
            if row["verdict"] != "baseline":
                cells["difference"] = f"{row['difference']:+z.4f}"
                cells["95% interval"] = f"{row['low']:+z.4f} to {row['high']:+z.4f}"
            columns[name] = cells
        verdicts = self.scores[["verdict"]].T
        settings = self.settings.rename(index={"threshold": "threshold rule"})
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
    task, tables = opened[0].task, [run.oof().sort_values("qid") for run in opened]
    keys, key = ["qid", *task.columns("target")], f"cross_fold_{task.metric}"
    labelled, baseline = tables[0][keys].to_numpy(), opened[0].answers(tables[0])
    baseline_score = score_of(task, baseline)
    rows: list[Json] = []
    for run, table in zip(opened, tables, strict=True):
        is_alike = np.array_equal(table.reindex(columns=keys).to_numpy(), labelled)
        if not is_alike or run.task.name != task.name:
            raise InputError(
                f"{run.path} and {opened[0].path} scored different rows or labels, so they cannot "
                "be paired. Train both on the same train.csv, with the same train_rows (and, if "
                "that is set, the same fold_seed)."
            )
        answers = run.answers(table)
        score = score_of(task, answers)
        low, high = score_interval(task, answers, baseline) if rows else (0.0, 0.0)
        least, most = sorted(better_sign(task) * end for end in (low, high))
        verdict = "better" if least > 0 else "worse" if most < 0 else "within noise"
        tuned = answers._replace(decided=run.task.decide(answers.probabilities, run.decision))
        rows.append(
            {key: score, f"oof_{task.metric}": score_of(task, tuned)}
            | {name: run.metrics[name] for name in ("oof_average_precision", "threshold")}
            | {"seconds": sum(cost["seconds"] for cost in run.metrics["stages"].values())}
            | {"difference": score - baseline_score}
            | {"low": low, "high": high, "verdict": verdict if rows else "baseline"}
        )
    names = column_names(opened)
    settings = pd.DataFrame([described(run) for run in opened], names).T.fillna("-")
    notes = [INTERVAL_NOTE.format(score=key), *(note for run in opened for note in run.remarks)]
    if any(run.task.metric != task.metric for run in opened):
        notes.append(f"All are scored by {task.metric}, though not all were trained for it.")
    if not all(np.array_equal(table["fold"], tables[0]["fold"]) for table in tables):
        notes.append("The runs have different folds, which adds noise.")
    elif len({run.record["data_digest"] for run in opened} - {""}) > 1:
        notes.append("The runs differ in their texts, extra rows or test files.")
    return Comparison(settings[settings.nunique(axis=1) > 1], pd.DataFrame(rows, names), notes)


def described(run: Run) -> dict[str, str]:
    """The run's settings as text. A member lists only where it differs from the flat keys."""
    members = run.settings.named_members()
    flat = (run.settings if len(members) > 1 else next(iter(members.values()))).flat()
    values = flat | {"vectors": tuple(run.record["vectors"]), "name": ""}
    values |= {"task": run.task.name, "metric": run.task.metric}
    values["cut for time"] = "yes" if run.metrics["cuts"] else "no"
    if len(members) > 1:
        values["members"] = tuple(run.members)
        for name, member in members.items():
            own = {key: value for key, value in member.flat().items() if value != flat.get(key)}
            values |= {f"{name}.{key}": value for key, value in own.items() if key != "name"}
    return {key: setting_text(value) for key, value in values.items()}


def setting_text(value: object) -> str:
    if isinstance(value, tuple):
        return ",".join(map(setting_text, value)) or "-"
    return str(value).lower() if isinstance(value, bool) else str(value)


def column_names(runs: list[Run]) -> list[str]:
    for names in ([run.path.name for run in runs], [str(run.path) for run in runs]):
        if len(set(names)) == len(runs) and all(names):
            return names
    return [f"{number}: {run.path}" for number, run in enumerate(runs, 1)]


LONGEST_VALUE = 48
TITLES = ("run", "score", "AP", "data", "finished", "seconds", "settings that differ")


def list_runs(folder: Path) -> str:
    """Those up to two folders down, the oldest first. One that does not open says why."""
    records = [path for depth in ("", "*/", "*/*/") for path in folder.glob(f"{depth}run.json")]
    places = {path.parent.resolve(): path.parent for path in sorted(records, key=is_link)[::-1]}
    runs, faults = [], []
    for place in sorted(places.values()):
        try:
            runs += [Run(place)] if not place.name.startswith(".") or place == folder else []
        except InputError as error:
            faults.append(str(error))
    if not (runs or faults):
        raise InputError(f"{folder}: holds no runs. Name the folder that `train --out` wrote into.")
    runs.sort(key=finished_at)
    lines = [TITLES, *map(cells_of, runs, unusual_settings(runs))] if runs else []
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    table = ["  ".join(map(str.ljust, cells, widths)).rstrip() for cells in lines]
    return printable("\n".join(table + faults))


def is_link(record: Path) -> bool:
    return record.parent.is_symlink()


def finished_at(run: Run) -> float:
    return (run.path / "metrics.json").stat().st_mtime


def cells_of(run: Run, settings: list[str]) -> tuple[str, ...]:
    metrics, inputs = run.metrics, run.record.get("inputs", [])
    files = ["/".join(Path(one["path"]).parts[-2:]) for one in inputs[:1]]
    extra = sum(one["rows"] for one in inputs if one["role"] == "extra")
    return (
        str(run.path),
        f"{metrics['metric']} {metrics['score']:.4f}",
        f"{metrics['oof_average_precision']:.4f}",
        ", ".join([*files, f"{metrics['rows']['train']:,} rows" + f" + {extra:,}" * bool(extra)]),
        time.strftime("%Y-%m-%d %H:%M", time.localtime(finished_at(run))),
        f"{sum(cost['seconds'] for cost in metrics['stages'].values()):,.0f}",
        brief_list(settings),
    )


def unusual_settings(runs: list[Run]) -> list[list[str]]:
    """For each run, the values that most of the runs do not share."""
    pairs = [described(run).items() for run in runs]
    counts = Counter(pair for own in pairs for pair in own)
    return [[f"{k}={brief(v)}" for k, v in own if 2 * counts[k, v] <= len(runs)] for own in pairs]


def brief(value: str) -> str:
    return value if len(value) <= LONGEST_VALUE else f"{value[:LONGEST_VALUE]}…"
