"""A run's rows in one order, each with its fold."""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from sklearn.model_selection import StratifiedKFold, train_test_split

from quora_han.base.errors import InputError
from quora_han.base.logs import log
from quora_han.settings.settings import RunSettings
from quora_han.tasks.task import Task

EXTRA_ROW, TEST_ROW = -1, -2
TABLE_SUFFIXES = (".csv", ".csv.zip", ".csv.gz", ".zip", ".tsv", ".tsv.zip", ".tsv.gz")


@dataclass
class Questions:
    ids: list[str]
    texts: list[str]
    targets: np.ndarray = field(default_factory=lambda: np.empty(0))

    def take(self, rows: np.ndarray) -> "Questions":
        ids, texts = ([column[row] for row in rows.tolist()] for column in (self.ids, self.texts))
        return Questions(ids, texts, self.targets[rows])


@dataclass
class Dataset:
    """Training rows, then extra rows, then test rows."""

    task: Task
    train_ids: list[str]
    test_ids: list[str]
    texts: list[str]
    targets: np.ndarray  # Zero for test rows.
    folds: np.ndarray  # The fold that scores each row, or EXTRA_ROW, or TEST_ROW.

    def scored(self) -> tuple[np.ndarray, np.ndarray]:
        """The training rows' targets and folds."""
        return self.targets[: len(self.train_ids)], self.folds[: len(self.train_ids)]

    def digest(self) -> str:
        digest = hashlib.sha256(self.targets.tobytes() + self.folds.tobytes())
        for strings in (self.train_ids, self.test_ids, self.texts):
            digest.update("\0".join(strings).encode(errors="replace"))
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
    strata, size, total = task.strata(rows.targets), settings.train_rows, len(rows.ids)
    if not 0 < size < total:
        return rows
    if size * (rarest := np.bincount(strata).min()) // total < settings.folds:
        raise InputError(
            f"train_rows={size} leaves too few rows of one class for {settings.folds} folds. "
            f"Raise it to {-(-settings.folds * total // rarest)} or more."
        )
    size = min(size, total - len(set(strata.tolist())))  # The split leaves a row of each class.
    options = {"train_size": size, "stratify": strata, "random_state": settings.fold_seed}
    return rows.take(np.sort(train_test_split(np.arange(total), **options)[0]))


def dataset_of(
    task: Task, settings: RunSettings, train: Questions, test: Questions, *extras: Questions
) -> Dataset:
    texts = [text for part in (train, *extras, test) for text in part.texts]
    blank = np.zeros((len(test.ids), task.outputs), np.int8)
    targets = np.concatenate([*(part.targets for part in (train, *extras)), blank])
    folds, strata = np.full(len(texts), EXTRA_ROW, np.int16), task.strata(train.targets)
    folds[len(texts) - len(test.ids) :] = TEST_ROW
    splitter = StratifiedKFold(settings.folds, shuffle=True, random_state=settings.fold_seed)
    for fold, (_, held_out) in enumerate(splitter.split(strata, strata)):
        folds[held_out] = fold
    counts = len(train.ids), 100 * train.targets.mean(), np.sum(folds == EXTRA_ROW), len(test.ids)
    log.info("rows: %d training (%.1f%% positive), %d extra, %d test", *counts)
    return Dataset(task, train.ids, test.ids, texts, targets, folds)
