"""A run's rows in one order, each with its fold."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from quora_han.base.files import Json
from quora_han.base.logs import log
from quora_han.settings.catalog import FAIRNESS, find_part
from quora_han.settings.settings import RunSettings
from quora_han.tables.folds import first_copies, folds_of, kept_rows
from quora_han.tasks.task import Task

Table = tuple[list[str], Sequence[Sequence]]  # A header, and the columns.
EXTRA_ROW, TEST_ROW, UNLABELLED_ROW = -1, -2, -3
TABLE_SUFFIXES = [".csv", ".csv.zip", ".csv.gz", ".zip", ".tsv", ".tsv.zip", ".tsv.gz"]
TABLE_SUFFIXES += [".jsonl", ".jsonl.zip", ".jsonl.gz", ".ndjson", ".parquet"]


@dataclass
class Questions:
    ids: list[str]
    texts: list[str]
    targets: np.ndarray = field(default_factory=lambda: np.empty(0))
    weights: np.ndarray | None = None
    groups: np.ndarray | None = None  # Rows with one value share a fold.

    def take(self, rows: np.ndarray) -> "Questions":
        ids, texts = ([column[row] for row in rows.tolist()] for column in (self.ids, self.texts))
        optional = (None if part is None else part[rows] for part in (self.weights, self.groups))
        return Questions(ids, texts, self.targets[rows], *optional)


def plain_submission(task: Task, ids: list[str], chances: np.ndarray, decided: np.ndarray) -> Table:
    if not task.is_graded:
        return ["qid", "prediction"], [ids, task.predictions(decided).tolist()]
    names = task.columns("probability") if task.outputs > 1 else ["prediction"]
    return ["qid", *names], [ids, *chances.T.tolist()]


@dataclass
class Dataset:
    """Training rows, then extra rows, test rows and those for a teacher to label."""

    task: Task
    train_ids: list[str]
    test_ids: list[str]
    texts: list[str]
    targets: np.ndarray  # Zero for test rows.
    folds: np.ndarray  # The fold that scores each row, or its kind, such as TEST_ROW.
    weights: np.ndarray = field(default_factory=lambda: np.empty(0))  # Test rows have none.
    chosen: Json = field(default_factory=dict)  # The settings that followed from the tables.
    sources: list[tuple[str, Path, int]] = field(default_factory=list)  # Role, file and rows.
    blank: Json = field(default_factory=lambda: {"train": [], "test": []})  # Rows without words.
    submission: Callable[[Task, list[str], np.ndarray, np.ndarray], Table] = plain_submission

    def scored(self) -> tuple[np.ndarray, np.ndarray]:
        """The training rows' targets and folds."""
        return self.targets[: len(self.train_ids)], self.folds[: len(self.train_ids)]

    def size(self) -> int:
        """In rows of one output, by what it costs to score and write the results."""
        return len(self.texts) * (self.task.outputs + 7) // 8

    def digest(self) -> str:
        digest = hashlib.sha256(self.targets.tobytes() + self.folds.tobytes())
        for strings in (self.train_ids, self.test_ids, self.texts):
            digest.update("\0".join(strings).encode(errors="replace"))
        digest.update(self.weights.tobytes() if (self.weights != 1).any() else b"")
        return digest.hexdigest()


def find_table(folder: Path, stem: str) -> Path | None:
    """The folder's table called `stem`, plain or compressed, in any letter case."""
    files = sorted(path for path in folder.glob("*") if path.is_file() or path.is_symlink())
    by_name = {path.name.lower(): path for path in files}
    names = (stem.lower() + suffix for suffix in TABLE_SUFFIXES)
    return next((by_name[name] for name in names if name in by_name), None)


def column_key(name: str) -> str:
    """One key for `question_text` and ` Question Text`."""
    return "_".join(name.casefold().split())


def training_part(rows: Questions, task: Task, settings: RunSettings, source: Path) -> Questions:
    """The rows that `train_rows` keeps, after a check that they suit the folds."""
    task.check(rows.targets, settings.folds, source)
    if not 0 < settings.train_rows < len(rows.ids):
        return rows
    return rows.take(np.sort(kept_rows(task.strata(rows.targets), settings, task.outputs == 1)))


def dataset_of(
    task: Task, settings: RunSettings, train: Questions, test: Questions, *extras: Questions
) -> Dataset:
    labelled, blank = (train, *extras), np.zeros((len(test.ids), task.outputs), np.int8)
    texts = [text for part in (*labelled, test) for text in part.texts]
    targets = np.concatenate([*(part.targets for part in labelled), blank])
    weights = [np.ones(len(p.ids)) if p.weights is None else p.weights for p in labelled]
    folds = np.full(len(texts), EXTRA_ROW, np.int16)
    folds[len(texts) - len(test.ids) :] = TEST_ROW
    firsts = first_copies(train.texts, train.targets)
    folds[: len(firsts)] = folds_of(task.strata(train.targets), firsts, train.groups, settings)
    share = f" ({train.targets.mean():.1%} positive)" * (task.outputs == 1)
    counts = len(train.ids), share, np.sum(folds == EXTRA_ROW), len(test.ids)
    log.info("rows: %d training%s, %d extra, %d test", *counts)
    rows = Dataset(task, train.ids, test.ids, texts, targets, folds, np.concatenate(weights))
    return rows if (weight := settings.identity_weight) == 1 else find_part(FAIRNESS)(rows, weight)
