"""Reads an input folder or one table, and checks all that can be checked before training."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from quora_han.core.logs import log
from quora_han.core.settings import RunSettings, column_names
from quora_han.data.columns import (
    COLUMN_KEYS,
    likely_id,
    log_columns,
    named_columns,
    refuse_verdicts,
    review_unused_columns,
    with_columns,
)
from quora_han.data.dataset import (
    Dataset,
    InputFile,
    Questions,
    dataset_of,
    training_part,
)
from quora_han.data.input_files import DOUBTFUL_SUFFIXES, TABLE_SUFFIXES, find_input_files
from quora_han.data.preview import HELD_OUT_WORDS, TablePreview
from quora_han.data.questions import read_labelled, read_questions
from quora_han.data.side_columns import with_side_columns
from quora_han.data.submission import Sample, SampleSubmission
from quora_han.data.table_files import class_folders
from quora_han.data.tables import read_columns
from quora_han.tasks.labels import describe_new_classes
from quora_han.tasks.task import Task

SURPRISING_SHARE = 0.05  # So many more rows without any label draw a warning.
# The name of a file or folder with rows that were set apart for validation.
HELD_OUT_NAME = re.compile(rf"(?i)(.*[_.-])?({HELD_OUT_WORDS})([_.-].*)?")


def read_inputs(
    source: Path, asked: RunSettings, extra_train: Sequence[Path] = (), require_test: bool = False
) -> Dataset:
    """The dataset of a folder or of one table, with any extra training tables."""
    tables = InputTables(source, asked, require_test)
    settings = tables.settings

    train, task = tables.labelled(tables.train)
    log_columns(settings, (*COLUMN_KEYS, "feature_columns") if train.rows.side else COLUMN_KEYS)
    review_unused_columns(tables.train, settings)
    warn_of_held_out_files(source, [*tables.paths(), *extra_train])
    log.info("task: %s, scored by %s; %s", task.name, task.metric, task.describe_classes())
    sources = [InputFile("train", tables.train.path, len(train.ids))]
    train = training_part(train, task, settings, tables.train.path)

    extras = []
    for path in distinct_files(extra_train):
        table = TablePreview(path, named_columns(settings), settings, whole=True)
        known = task.classes
        extra, task = tables.labelled(table, task)
        sources.append(InputFile("extra", path, len(extra.ids)))
        extras.append(without_leaks(extra, train))
        review_extra_rows(path, extras[-1].targets, train.targets, task, known)

    test = Questions.none(settings)
    if tables.test:
        test = tables.unlabelled(tables.test)
        sources.append(InputFile("test", tables.test.path, len(test.ids)))
        if settings.id_column in tables.train and settings.id_column in tables.test:
            warn_of_shared_ids(train, test)

    dataset = dataset_of(task, settings, train, test, *extras)
    dataset.chosen = {key: getattr(settings, key) for key in (*COLUMN_KEYS, "feature_columns")}
    dataset.sources = sources
    if tables.sample and tables.test:
        whole = whole_table(tables.sample)
        if settings.sample_file:  # One of the usual names would be found again.
            sources.append(InputFile("sample", tables.sample.path, len(test.ids)))
        as_test = tables.settings_for(tables.test)
        sample = SampleSubmission(tables.sample.path, whole, task, as_test)
        read_test = partial(whole_table, tables.test)
        form = sample.form(test.ids, tables.train.names, tables.test.names, read_test)
        if form:
            dataset.submission = form
            dataset.submission_order = [] if form.is_by_id else form.rows.tolist()
    elif tables.test and not is_quora(settings):
        log.warning(
            f"{source}: no sample submission was found, so submission.csv has a header of our own. "
            "If the competition has one, put it there, or name it in the setting sample_file"
        )
    return dataset


def whole_table(table: TablePreview) -> Sample:
    """A table's header, and all of its cells."""
    return table.table.names, read_columns(table.table)


def is_quora(settings: RunSettings) -> bool:
    """Whether the columns are those of Quora's contest, whose submission is our default."""
    keys = (*COLUMN_KEYS, "pair_columns")
    return all(getattr(settings, key) == getattr(RunSettings, key) for key in keys)


class InputTables:
    """The training, test and sample tables at a path.

    `settings` are those that were `asked` for, with the columns that had to be inferred filled in.
    """

    def __init__(self, source: Path, asked: RunSettings, require_test: bool = False) -> None:
        train, test, sample = find_input_files(source, asked, require_test)
        self.train = TablePreview(train, named_columns(asked), asked, whole=True)
        likely_names = [*self.train.names, *named_columns(asked)]
        self.test = TablePreview(test, likely_names, asked, whole=True) if test else None
        self.sample = None
        if sample and test:  # A sample has a header, whatever the other tables have.
            with_header = replace(asked, header=True, quoting="auto")
            self.sample = TablePreview(sample, likely_names, with_header)

        self.asked = asked
        if asked.header:
            settings = with_columns(asked, self.train, self.test, self.sample)
            self.settings = with_side_columns(settings, self.train, self.test)
        else:  # A column's number in one file says nothing about another file.
            self.settings = with_side_columns(with_columns(asked, self.train), self.train, None)

    def paths(self) -> list[Path]:
        """Where the tables are."""
        return [table.path for table in (self.train, self.test, self.sample) if table]

    def labelled(self, table: TablePreview, task: Task | None = None) -> tuple[Questions, Task]:
        """The rows of a training table. Without a `task`, its labels decide on one."""
        refuse_verdicts(table, self.settings)
        return read_labelled(table.path, self.settings_for(table), task)

    def settings_for(self, table: TablePreview) -> RunSettings:
        """How to read one of the tables. The id need only be in the training or the test table."""
        settings = self.settings
        name = settings.id_column
        if not name or name in table:
            return settings
        was_inferred = name != self.asked.id_column
        if table is self.test:  # There it may have another name, but it must not be lost.
            own = likely_id(table, settings, self.sample) if name in self.train else ""
            return replace(settings, id_column=own or name)
        is_only_in_test = self.test and name in self.test and name not in self.train
        return replace(settings, id_column="") if was_inferred or is_only_in_test else settings

    def unlabelled(self, table: TablePreview) -> Questions:
        """The rows of a test table."""
        settings = self.settings
        labels = column_names(settings.label_column)
        unlabelled_names = [name for name in self.train.names if name not in labels]
        if settings.header or len(table.names) != len(unlabelled_names):
            return read_questions(table.path, self.settings_for(table))

        # Columns are known by number, and those that stood after the labels have moved up.
        moved = dict(zip(unlabelled_names, table.names, strict=True))
        renumbered: dict[str, Any] = {
            key: tuple(moved.get(name, name) for name in column_names(getattr(settings, key)))
            for key in ("text_column", "pair_columns", "feature_columns")
        }
        id_column = moved.get(settings.id_column, "")
        return read_questions(table.path, replace(settings, id_column=id_column, **renumbered))


def warn_of_held_out_files(folder: Path, used: Sequence[Path]) -> None:
    """Point out a validation file in the input folder, which training does not read."""
    read = {path.resolve() for path in used}
    if folder.resolve() in read:  # Its folders are classes.
        return
    endings = (*TABLE_SUFFIXES, *DOUBTFUL_SUFFIXES, ".txt")
    for path in sorted(folder.glob("[!.]*")):
        is_unread = HELD_OUT_NAME.fullmatch(path.name) and path.resolve() not in read
        if is_unread and (path.name.lower().endswith(endings) or class_folders(path)):
            log.warning(
                f"{path} is not used, since the training rows are cross-validated. To score it, "
                f"run `quora-han evaluate RUN {shlex.quote(str(path))}` after training"
            )


def distinct_files(paths: Sequence[Path]) -> list[Path]:
    """Each file once, even if several paths lead to it."""
    return list({path.resolve(): path for path in paths}.values())


def warn_of_shared_ids(train: Questions, test: Questions) -> None:
    """Warn if some test rows have the ids of training rows."""
    if shared := set(test.ids).intersection(train.ids):
        log.warning("%d test ids also appear in training, such as %r", len(shared), min(shared))


def review_extra_rows(
    path: Path, targets: np.ndarray, train_targets: np.ndarray, task: Task, known: Sequence[str]
) -> None:
    """Warn of classes beyond those that were `known`, and of rows that may not be labelled yet."""
    if new := describe_new_classes(task, known, targets):
        caveat = ", and macro F1 may count them as 0" if task.metric == "macro_f1" else ""
        log.warning(
            f"{path} adds classes that the training table lacks: {new}. No fold has their "
            f"rows{caveat}, so judge the run with `compare --on`. If one is a slip, correct it"
        )
    if task.has_label_lists and len(targets):
        share, usual = (1 - own.any(axis=1).mean() for own in (targets, train_targets))
        if share > usual + SURPRISING_SHARE:
            log.warning(
                f"{path}: {share:.0%} of the rows have no label, against {usual:.0%} in training. "
                "They teach that none applies. If they are not labelled yet, delete them"
            )


def without_leaks(extra: Questions, train: Questions) -> Questions:
    """Drop the extra rows that repeat a training text or share its group.

    Every fold trains on the extra rows, so these would give held-out labels away.
    """
    training_keys = set(train.rows.copy_keys())
    kept = np.array([key not in training_keys for key in extra.rows.copy_keys()])
    if dropped := np.count_nonzero(~kept):
        log.warning("dropped %d extra rows that repeat a training text", dropped)
    if extra.groups is not None and train.groups is not None:
        training_groups = set(train.groups)
        in_new_group = np.array([group not in training_groups for group in extra.groups])
        if dropped := np.count_nonzero(kept & ~in_new_group):
            log.warning("dropped %d extra rows that share a group with training rows", dropped)
        kept &= in_new_group
    return extra.take(np.flatnonzero(kept))
