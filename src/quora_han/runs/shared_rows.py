"""The rows that several runs share. Like ids prove little, as they may be mere row numbers."""

import csv
import io
from collections.abc import Sequence
from itertools import combinations

import numpy as np

from quora_han.base.errors import InputError
from quora_han.runs.provenance import Provenance, are_other_rows
from quora_han.runs.run import Run
from quora_han.tables.dataset import Dataset
from quora_han.tables.form import submission_form
from quora_han.tasks.task import Task

SURE_DEVIATIONS = 5


def shared_rows(runs: Sequence[Run], task: Task) -> Dataset:
    first, keys = runs[0], ["qid", "fold", *task.columns("target")]
    table, ids = first.oof()[keys], first.test_ids()
    for run in runs[1:]:
        is_alike = run.task.name == task.name and run.oof().reindex(columns=keys).equals(table)
        if not is_alike or run.test_ids() != ids:
            raise InputError(
                f"{run.path} and {first.path} differ in their rows or folds, or in test.csv. "
                "Train both on the same files, with the same folds, fold_seed and train_rows."
            )
    for one, other in combinations(runs, 2):
        check_same_texts(one, other)
    targets, folds = table[keys[2:]].to_numpy(), table["fold"].to_numpy()
    rows = Dataset(task, table["qid"].tolist(), ids, [], targets, folds)
    if ids:  # The first run's submission stands in for the competition's sample.
        header, *cells = csv.reader(io.StringIO(first.files["submission.csv"].decode(), newline=""))
        path, sample = first.path / "submission.csv", (header, list(zip(*cells, strict=True)))
        form = submission_form(path, sample, task, ids, first.settings, set())
        rows.submission = form or rows.submission
    return rows


def check_same_texts(one: Run, other: Run) -> None:
    ours, theirs = (Provenance(run.record, run.settings) for run in (one, other))
    parts = [part for part in ("train", "test") if are_other_rows(ours, theirs, part)]
    if parts or (not ours.marks("test") & theirs.marks("test") and disagree_on_test(one, other)):
        files = "training files" if "train" in parts else "test files"
        raise InputError(
            f"{other.path} and {one.path} were made on different {files}, though the ids agree. "
            "Train both on the same files."
        )


def disagree_on_test(one: Run, other: Run) -> bool:
    """For runs with no record to compare: models that agree out of fold agree on the same rows."""

    def agreement(name: str) -> float:
        tables = (run.table(name)[run.task.columns("probability")] for run in (one, other))
        ranks = [table.rank().to_numpy().ravel() for table in tables]
        return np.corrcoef(ranks)[0, 1] if all(map(np.ptp, ranks)) else np.nan

    if not (rows := one.metrics["rows"]["test"]):
        return False
    known, tested = agreement("oof.csv"), agreement("test.csv")
    return tested < min(known / 3, known - SURE_DEVIATIONS / np.sqrt(rows))
