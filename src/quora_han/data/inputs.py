"""Reads an input folder or one table, and checks everything that can be checked before training."""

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
from quora_han.data.dataset import Dataset, Questions, dataset_of, text_key, training_part
from quora_han.data.questions import read_labelled, read_questions
from quora_han.data.submission import submission_form
from quora_han.data.table_files import TABLE_SUFFIXES, column_key, find_table
from quora_han.data.tables import read_columns
from quora_han.tasks.task import Task

USUAL_STEMS = ("train", "test", "sample_submission")


def own_tables(folder: Path) -> list[Path]:
    """Those that no competition would have named."""
    tables = (path for path in sorted(folder.glob("[!.]*")) if path.is_file())
    suffixes = tuple(suffix for suffix in TABLE_SUFFIXES if suffix != ".zip")
    tables = (path for path in tables if path.name.lower().endswith(suffixes))
    return [path for path in tables if path.name.lower().partition(".")[0] not in USUAL_STEMS]


def missing_input(folder: Path, names: list[str]) -> InputError:
    own = [path.name for path in own_tables(folder)]
    if folder.name == "input" and not own and not find_table(folder, "train"):
        remedy = "For a competition, `quora-han kaggle download` fetches its files. "
    elif folder.exists():
        remedy = f"It holds {brief_list(own)}. " * bool(own)
    elif folder.suffix:
        return InputError(f"{folder}: no such file. Name a table or a folder in --input.")
    else:
        remedy = "There is no such folder. "
    return InputError(
        f"{folder}: missing {', '.join(names)}. {remedy}"
        "To train on one table, pass it to `quora-han train --input`."
    )


class InputTables:
    """The tables at a path, and the settings that read them."""

    def __init__(self, source: Path, asked: RunSettings, require_test: bool = False) -> None:
        train, test, sample = (find_table(source, stem) for stem in USUAL_STEMS)
        if not (train or test or sample) and len(own := own_tables(source)) == 1:
            train = own[0]
            log.info("training on %s, the folder's only table", train)
        train = source if source.is_file() else train
        if train is None or (require_test and test is None):
            needed = {"train.csv": train, "test.csv": test or not require_test}
            raise missing_input(source, [name for name, found in needed.items() if not found])
        self.train = TablePreview(train, named_columns(asked), asked)
        likely = [*self.train.names, *named_columns(asked)]
        self.test = TablePreview(test, likely, asked) if test else None
        plain = replace(asked, header=True, quoting="auto")
        self.sample = TablePreview(sample, likely, plain) if sample and test else None
        # A column's number in one file says nothing of another.
        others = (self.test, self.sample) if asked.header else ()
        self.asked, self.settings = asked, with_columns(asked, self.train, *others)

    def unlabelled(self, table: TablePreview) -> Questions:
        """Without a header, columns that stood after the labels have moved up."""
        settings, labels = self.settings, column_names(self.settings.label_column)
        kept = [name for name in self.train.names if name not in labels]
        if not settings.header and len(table.names) == len(kept):
            moved = dict(zip(kept, table.names, strict=True))
            texts = tuple(moved.get(name, name) for name in column_names(settings.text_column))
            settings = replace(
                settings, text_column=texts, id_column=moved.get(settings.id_column, "")
            )
        return read_questions(table.path, settings)

    def labelled(self, table: TablePreview, task: Task | None = None) -> tuple[Questions, Task]:
        """An id that was inferred from the test file need not be in this one."""
        name = self.settings.id_column
        is_absent = name != self.asked.id_column and name not in table
        settings = replace(self.settings, id_column="") if is_absent else self.settings
        return read_labelled(table.path, settings, task)


def distinct_files(paths: Sequence[Path]) -> list[Path]:
    return list({path.resolve(): path for path in paths}.values())


def read_inputs(
    source: Path, asked: RunSettings, extra_train: Sequence[Path] = (), require_test: bool = False
) -> Dataset:
    tables = InputTables(source, asked, require_test)
    settings, extras, test = tables.settings, [], Questions([], [])
    train, task = tables.labelled(tables.train)
    log_choices(settings, task)
    sources = [("train", tables.train.path, len(train.ids))]
    train = training_part(train, task, settings, tables.train.path)
    for path in distinct_files(extra_train):
        more = tables.labelled(TablePreview(path, named_columns(settings), settings), task)[0]
        sources.append(("extra", path, len(more.ids)))
        extras.append(without_leaks(more, train))
    if tables.test:
        test = tables.unlabelled(tables.test)
        sources.append(("test", tables.test.path, len(test.ids)))
        shared = set(test.ids).intersection(train.ids) if settings.id_column else None
        if shared and settings.id_column in tables.train:
            log.warning("%d test ids also appear in training, such as %r", len(shared), min(shared))
    rows = dataset_of(task, settings, train, test, *extras)
    rows.chosen, rows.sources = {key: getattr(settings, key) for key in COLUMN_KEYS}, sources
    if (sample := tables.sample) and tables.test:
        content = sample.table.names, read_columns(sample.table)
        copied = set(map(column_key, tables.test.names))
        form = submission_form(sample.path, content, task, test.ids, settings, copied)
        rows.submission = form or rows.submission
    return rows


def log_choices(settings: RunSettings, task: Task) -> None:
    log_columns(settings, COLUMN_KEYS)
    classes = f"{len(task.classes)} classes ({brief_list(task.classes, 5)})"
    classes = f"the positive class is {task.classes[1]!r}" if task.outputs == 1 else classes
    log.info("task: %s, scored by %s; %s", task.name, task.metric, classes)


def without_leaks(extra: Questions, train: Questions) -> Questions:
    """Drop extra rows that repeat a training question or join its group, as they would leak."""
    seen = set(map(text_key, train.texts))
    kept = np.array([text_key(text) not in seen for text in extra.texts])
    if dropped := np.count_nonzero(~kept):
        log.warning("dropped %d extra rows that repeat a training question", dropped)
    if extra.groups is not None and train.groups is not None:
        groups = set(train.groups)
        apart = np.array([group not in groups for group in extra.groups])
        if dropped := np.count_nonzero(kept & ~apart):
            log.warning("dropped %d extra rows that share a group with training rows", dropped)
        kept &= apart
    return extra.take(np.flatnonzero(kept))
