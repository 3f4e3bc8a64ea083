"""Reads a run's tables, and checks everything that can be checked before training."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from sklearn.model_selection import train_test_split

from quora_han.base.errors import InputError
from quora_han.base.logs import log
from quora_han.config.settings import Settings
from quora_han.data.questions import (
    Columns,
    Questions,
    check_classes,
    find_table,
    read_ids,
    read_questions,
)
from quora_han.training.job import EXTRA_ROW, TEST_ROW
from quora_han.training.scoring import stratified_folds


@dataclass
class Inputs:
    """All rows in one order: training, then extra, then test."""

    train_ids: list[str]
    test_ids: list[str] | None
    texts: list[str]
    labels: np.ndarray  # Zero for test rows.
    folds: np.ndarray

    def digest(self) -> str:
        digest = hashlib.sha256(self.labels.tobytes() + self.folds.tobytes())
        for strings in (self.train_ids, self.test_ids or [], self.texts):
            digest.update("\0".join(strings).encode(errors="replace"))
        return digest.hexdigest()


def columns_for(settings: Settings) -> Columns:
    return Columns(**{key: getattr(settings, key) for key in vars(Columns())})


def labels_of(questions: Questions) -> np.ndarray:
    return np.zeros(len(questions), np.int8) if questions.labels is None else questions.labels


def missing_input(folder: Path, names: list[str]) -> InputError:
    return InputError(
        f"{folder}: missing {', '.join(names)}. Put the competition's files there; "
        "`quora-han kaggle download` fetches them."
    )


def read_inputs(
    folder: Path, settings: Settings, extra_train: Path | None = None, require_test: bool = False
) -> Inputs:
    train_path, test_path = find_table(folder, "train"), find_table(folder, "test")
    if train_path is None or (require_test and test_path is None):
        needed = {"train.csv": train_path, "test.csv": test_path or not require_test}
        raise missing_input(folder, [name for name, found in needed.items() if not found])
    columns = columns_for(settings)
    train = read_questions(train_path, columns, labelled=True)
    check_classes(train_path, labels_of(train), settings.folds)
    if 0 < settings.train_rows < len(train):
        train = stratified_part(train, settings)

    parts = [(train, stratified_folds(labels_of(train), settings.folds, settings.fold_seed))]
    if extra_train:
        extra = without_repeats(read_questions(extra_train, columns, labelled=True), train)
        parts.append((extra, np.full(len(extra), EXTRA_ROW, np.int16)))
    test = read_questions(test_path, columns, labelled=False) if test_path else None
    if test:
        check_test_ids(folder, train, test, columns)
        parts.append((test, np.full(len(test), TEST_ROW, np.int16)))
    inputs = Inputs(
        train.ids,
        test.ids if test else None,
        [text for part, _ in parts for text in part.texts],
        np.concatenate([labels_of(part) for part, _ in parts]),
        np.concatenate([folds for _, folds in parts]),
    )
    counts = [np.count_nonzero(inputs.folds == kind) for kind in (EXTRA_ROW, TEST_ROW)]
    positive = 100 * labels_of(train).mean()
    log.info(
        "rows: %d training (%.1f%% positive), %d extra, %d test", len(train), positive, *counts
    )
    return inputs


def stratified_part(train: Questions, settings: Settings) -> Questions:
    labels, size = labels_of(train), settings.train_rows
    rarer = np.bincount(labels).min()
    if size * rarer // len(train) < settings.folds:
        raise InputError(
            f"train_rows={size} leaves too few rows of one class for {settings.folds} folds. "
            f"Raise it to {-(-settings.folds * len(train) // rarer)} or more."
        )
    rows, _ = train_test_split(  # It insists on leaving out a row of each class.
        np.arange(len(train)),
        train_size=min(size, len(train) - 2),
        stratify=labels,
        random_state=settings.fold_seed,
    )
    return train.take(np.sort(rows))


def without_repeats(extra: Questions, train: Questions) -> Questions:
    """Drop extra rows that repeat a training question, whose label would leak into the score."""

    def plain(text: str) -> str:
        return " ".join(text.casefold().split())

    seen = set(map(plain, train.texts))
    kept = np.flatnonzero([plain(text) not in seen for text in extra.texts])
    if len(kept) < len(extra):
        log.warning("dropped %d extra rows that repeat a training question", len(extra) - len(kept))
    return extra.take(kept)


def check_test_ids(folder: Path, train: Questions, test: Questions, columns: Columns) -> None:
    if not columns.id_column:
        return
    ids = set(test.ids)
    if shared := ids.intersection(train.ids):
        log.warning("%d test ids also appear in training, such as %r", len(shared), min(shared))
    sample = find_table(folder, "sample_submission")
    if sample and (unmatched := ids.symmetric_difference(read_ids(sample, columns))):
        raise InputError(
            f"{sample} and the test file differ in {len(unmatched)} ids, such as "
            f"{min(unmatched)!r}. Download both again, or remove {sample.name}."
        )
