"""Reads an input folder, and checks everything that can be checked before training."""

from pathlib import Path

import numpy as np

from quora_han.base.errors import InputError
from quora_han.base.logs import log
from quora_han.settings.settings import RunSettings
from quora_han.tables.dataset import Dataset, Questions, dataset_of, find_table, training_part
from quora_han.tables.questions import read_ids, read_questions
from quora_han.tasks.binary import task_for


def missing_input(folder: Path, names: list[str]) -> InputError:
    return InputError(
        f"{folder}: missing {', '.join(names)}. Put the competition's files there; "
        "`quora-han kaggle download` fetches them."
    )


def read_inputs(
    folder: Path, settings: RunSettings, extra_train: Path | None = None, require_test: bool = False
) -> Dataset:
    train_path, test_path = find_table(folder, "train"), find_table(folder, "test")
    if train_path is None or (require_test and test_path is None):
        needed = {"train.csv": train_path, "test.csv": test_path or not require_test}
        raise missing_input(folder, [name for name, found in needed.items() if not found])
    task, extras, test = task_for(settings), [], Questions([], [])
    train = training_part(read_questions(train_path, settings, task), task, settings, train_path)
    if extra_train:
        extras.append(without_repeats(read_questions(extra_train, settings, task), train))
    if test_path:
        test = read_questions(test_path, settings)
        check_test_ids(folder, train, test, settings)
    return dataset_of(task, settings, train, test, *extras)


def without_repeats(extra: Questions, train: Questions) -> Questions:
    """Drop extra rows that repeat a training question, whose label would leak into the score."""

    def plain(text: str) -> str:
        return " ".join(text.casefold().split())

    seen = set(map(plain, train.texts))
    kept = np.flatnonzero([plain(text) not in seen for text in extra.texts])
    if dropped := len(extra.ids) - len(kept):
        log.warning("dropped %d extra rows that repeat a training question", dropped)
    return extra.take(kept)


def check_test_ids(folder: Path, train: Questions, test: Questions, settings: RunSettings) -> None:
    if not settings.id_column:
        return
    ids = set(test.ids)
    if shared := ids.intersection(train.ids):
        log.warning("%d test ids also appear in training, such as %r", len(shared), min(shared))
    sample = find_table(folder, "sample_submission")
    if sample and (unmatched := ids.symmetric_difference(read_ids(sample, settings))):
        raise InputError(
            f"{sample} and the test file differ in {len(unmatched)} ids, such as "
            f"{min(unmatched)!r}. Download both again, or remove {sample.name}."
        )
