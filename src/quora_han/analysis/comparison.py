"""Runs side by side, with an interval that tells progress from noise."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from quora_han.base.errors import InputError
from quora_han.base.files import Json
from quora_han.base.logs import printable
from quora_han.runs.run import Run, as_run
from quora_han.tasks.task import Task

RESAMPLES = 10_000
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
            cells = {key: " ".join(map("{:.4f}".format, np.ravel(value))) for key, value in scores}
            cells["seconds"] = f"{row['seconds']:,.0f}"
            if row["verdict"] != "baseline":
                cells["difference"] = f"{row['difference']:+z.4f}"
                cells["95% interval"] = f"{row['low']:+z.4f} to {row['high']:+z.4f}"
            columns[name] = cells
        verdicts = self.scores[["verdict"]].T
        return pd.concat([self.settings, pd.DataFrame(columns), verdicts]).fillna("")

    def __repr__(self) -> str:
        return printable("\n".join([self.table().to_string(), "", *self.notes]))

    def _repr_html_(self) -> str:
        return self.table().to_html() + "".join(f"<p>{note}</p>" for note in self.notes)


def compare(*runs: Run | Path | str) -> Comparison:
    """Set runs beside the first. They must have scored the same rows."""
    opened = [as_run(run) for run in runs]
    if len(opened) < 2:
        raise InputError("Name two or more runs to compare. The first is the baseline.")
    tables = [decisions(run) for run in opened]
    first, task = tables[0], opened[0].task
    labels, said = task.columns("target"), task.columns("predicted")
    key = f"cross_fold_{task.metric}"
    scores = (key, f"oof_{task.metric}", "oof_average_precision", "threshold")
    rows: list[Json] = []
    for run, table in zip(opened, tables, strict=True):
        if not table.reindex(columns=labels).equals(first[labels]):
            raise InputError(
                f"{run.path} and {opened[0].path} scored different rows or labels, so they cannot "
                "be paired. Train both on the same train.csv, with the same train_rows (and, if "
                "that is set, the same fold_seed)."
            )
        low, high = paired_interval(
            task, *(part.to_numpy() for part in (first[labels], first[said], table[said]))
        )
        verdict = "better" if low > 0 else "worse" if high < 0 else "within noise"
        rows.append(
            {score: run.metrics[score] for score in scores}
            | {"seconds": sum(cost["seconds"] for cost in run.metrics["stages"].values())}
            | {"difference": run.metrics[key] - opened[0].metrics[key]}
            | {"low": low, "high": high, "verdict": verdict if rows else "baseline"}
        )
    names = column_names(opened)
    settings = pd.DataFrame([described(run) for run in opened], names).T.fillna("-")
    notes = [INTERVAL_NOTE.format(score=key)]
    if not all(table["fold"].equals(first["fold"]) for table in tables):
        notes.append("The runs have different folds, which adds noise.")
    elif len({run.record["data_digest"] for run in opened} - {""}) > 1:
        notes.append("The runs differ in their texts, extra rows or test files.")
    return Comparison(settings[settings.nunique(axis=1) > 1], pd.DataFrame(rows, names), notes)


def decisions(run: Run) -> pd.DataFrame:
    """The rows by id, each decided as the other folds chose, as in the cross-fold score."""
    table, task = run.oof().set_index("qid").sort_index(), run.task
    by_fold = np.array([np.ravel(fold["threshold"]) for fold in run.metrics["folds"]])
    decided = task.decide(table[task.columns("probability")].to_numpy(), by_fold[table["fold"]])
    return table.assign(**dict(zip(task.columns("predicted"), decided.T, strict=True)))


def paired_interval(
    task: Task, targets: np.ndarray, first: np.ndarray, second: np.ndarray
) -> tuple[float, float]:
    """The 95% bootstrap interval of the second decisions' score less the first's.

    Rows come in few kinds, so a resample is one multinomial draw however many rows there are.
    """
    kinds = pd.DataFrame(np.hstack([targets, first, second])).value_counts().sort_index()
    labels, *decided = np.split(kinds.index.to_frame().to_numpy(), 3, axis=1)
    random, shares = np.random.default_rng(0), kinds.to_numpy() / len(targets)
    draws = (random.multinomial(len(targets), shares) for _ in range(RESAMPLES))
    before, after = np.transpose([[task.score(labels, d, draw) for d in decided] for draw in draws])
    low, high = np.quantile(after - before, [0.025, 0.975])
    return float(low), float(high)


def described(run: Run) -> dict[str, str]:
    """The run's settings as text. A member lists only where it differs from the flat keys."""
    members = run.settings.named_members()
    flat = (run.settings if len(members) > 1 else next(iter(members.values()))).flat()
    values = flat | {"vectors": tuple(run.record["vectors"]), "name": ""}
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
