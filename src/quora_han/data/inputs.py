"""Reads an input folder or one table, and checks all that can be checked before training."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from quora_han.core.errors import InputError, brief_list
from quora_han.core.logs import log
from quora_han.core.settings import RunSettings, column_names
from quora_han.data.columns import (
    COLUMN_KEYS,
    TablePreview,
    log_columns,
    named_columns,
    with_columns,
)
from quora_han.data.dataset import (
    Dataset,
    InputFile,
    Questions,
    dataset_of,
    text_key,
    training_part,
)
from quora_han.data.questions import read_labelled, read_questions
from quora_han.data.submission import submission_form
from quora_han.data.table_files import TABLE_SUFFIXES, column_key, find_table
from quora_han.data.tables import read_columns
from quora_han.tasks.task import Task

COMPETITION_STEMS = ("train", "test", "sample_submission")


def read_inputs(
    source: Path, asked: RunSettings, extra_train: Sequence[Path] = (), require_test: bool = False
) -> Dataset:
    """The dataset of a folder or of one table, with any extra training tables."""
    tables = InputTables(source, asked, require_test)
    settings = tables.settings

    train, task = tables.labelled(tables.train)
    log_columns(settings, COLUMN_KEYS)
    log.info("task: %s, scored by %s; %s", task.name, task.metric, task.describe_classes())
    sources = [InputFile("train", tables.train.path, len(train.ids))]
    train = training_part(train, task, settings, tables.train.path)

    extras = []
    for path in distinct_files(extra_train):
        extra, _ = tables.labelled(TablePreview(path, named_columns(settings), settings), task)
        sources.append(InputFile("extra", path, len(extra.ids)))
        extras.append(without_leaks(extra, train))

    test = Questions([], [])
    if tables.test:
        test = tables.unlabelled(tables.test)
        sources.append(InputFile("test", tables.test.path, len(test.ids)))
        if settings.id_column and settings.id_column in tables.train:
            warn_of_shared_ids(train, test)

    dataset = dataset_of(task, settings, train, test, *extras)
    dataset.chosen = {key: getattr(settings, key) for key in COLUMN_KEYS}
    dataset.sources = sources
    if tables.sample and tables.test:
        sample = tables.sample.table.names, read_columns(tables.sample.table)
        test_columns = set(map(column_key, tables.test.names))
        form = submission_form(tables.sample.path, sample, task, test.ids, settings, test_columns)
        dataset.submission = form or dataset.submission
    return dataset


class InputTables:
    """The training, test and sample tables at a path.

    `settings` are those that were `asked` for, with the columns that had to be inferred filled in.
    """

    def __init__(self, source: Path, asked: RunSettings, require_test: bool = False) -> None:
        train, test, sample = find_input_files(source, require_test)
        self.train = TablePreview(train, named_columns(asked), asked)
        likely_names = [*self.train.names, *named_columns(asked)]
        self.test = TablePreview(test, likely_names, asked) if test else None
        self.sample = None
        if sample and test:  # A sample has a header, whatever the other tables have.
            with_header = replace(asked, header=True, quoting="auto")
            self.sample = TablePreview(sample, likely_names, with_header)

        self.asked = asked
        if asked.header:
            self.settings = with_columns(asked, self.train, self.test, self.sample)
        else:  # A column's number in one file says nothing about another file.
            self.settings = with_columns(asked, self.train)

    def labelled(self, table: TablePreview, task: Task | None = None) -> tuple[Questions, Task]:
        """The rows of a training table. Without a `task`, its labels decide on one."""
        settings = self.settings
        # An id column that was inferred from the test file need not be in this one.
        if settings.id_column != self.asked.id_column and settings.id_column not in table:
            settings = replace(settings, id_column="")
        return read_labelled(table.path, settings, task)

    def unlabelled(self, table: TablePreview) -> Questions:
        """The rows of a test table."""
        settings = self.settings
        labels = column_names(settings.label_column)
        unlabelled_names = [name for name in self.train.names if name not in labels]
        if not settings.header and len(table.names) == len(unlabelled_names):
            # Columns are known by number, and those that stood after the labels have moved up.
            moved = dict(zip(unlabelled_names, table.names, strict=True))
            texts = tuple(moved.get(name, name) for name in column_names(settings.text_column))
            id_column = moved.get(settings.id_column, "")
            settings = replace(settings, text_column=texts, id_column=id_column)
        return read_questions(table.path, settings)


def find_input_files(source: Path, require_test: bool) -> tuple[Path, Path | None, Path | None]:
    """The training table, the test table and the sample submission at `source`."""
    train, test, sample = (find_table(source, stem) for stem in COMPETITION_STEMS)
    if source.is_file():
        train = source
    elif not (train or test or sample) and len(others := other_tables(source)) == 1:
        train = others[0]
        log.info("training on %s, the folder's only table", train)

    missing = []
    if train is None:
        missing.append("train.csv")
    if test is None and require_test:
        missing.append("test.csv")
    if train is None or missing:
        raise missing_input(source, missing)
    return train, test, sample


def other_tables(folder: Path) -> list[Path]:
    """The folder's tables that do not have a competition's names."""
    # A bare zip is as likely to hold vectors.
    suffixes = tuple(suffix for suffix in TABLE_SUFFIXES if suffix != ".zip")
    return [
        path
        for path in sorted(folder.glob("[!.]*"))
        if path.is_file()
        and path.name.lower().endswith(suffixes)
        and path.name.lower().partition(".")[0] not in COMPETITION_STEMS
    ]


def missing_input(folder: Path, names: list[str]) -> InputError:
    """The error for an input that lacks these files, with the remedy that suits what is there."""
    others = [path.name for path in other_tables(folder)]
    if others:
        hint = f"It holds {brief_list(others)}. "
    elif folder.name == "input" and not find_table(folder, "train"):
        hint = "For a competition, `quora-han kaggle download` fetches its files. "
    elif folder.exists():
        hint = ""
    elif folder.suffix:
        return InputError(f"{folder}: no such file. Name a table or a folder in --input.")
    else:
        hint = "There is no such folder. "
    return InputError(
        f"{folder}: missing {', '.join(names)}. {hint}"
        "To train on one table, pass it to `quora-han train --input`."
    )


def distinct_files(paths: Sequence[Path]) -> list[Path]:
    """Each file once, even if several paths lead to it."""
    return list({path.resolve(): path for path in paths}.values())


def warn_of_shared_ids(train: Questions, test: Questions) -> None:
    """Warn if some test rows have the ids of training rows."""
    if shared := set(test.ids).intersection(train.ids):
        log.warning("%d test ids also appear in training, such as %r", len(shared), min(shared))


def without_leaks(extra: Questions, train: Questions) -> Questions:
    """Drop the extra rows that repeat a training text or share its group.

    Every fold trains on the extra rows, so these would give held-out labels away.
    """
    training_texts = set(map(text_key, train.texts))
    kept = np.array([text_key(text) not in training_texts for text in extra.texts])
    if dropped := np.count_nonzero(~kept):
        log.warning("dropped %d extra rows that repeat a training question", dropped)
    if extra.groups is not None and train.groups is not None:
        training_groups = set(train.groups)
        in_new_group = np.array([group not in training_groups for group in extra.groups])
        if dropped := np.count_nonzero(kept & ~in_new_group):
            log.warning("dropped %d extra rows that share a group with training rows", dropped)
        kept &= in_new_group
    return extra.take(np.flatnonzero(kept))
