"""Reads an input folder or one table, and checks all that can be checked before training."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from quora_han.core.errors import InputError, brief_list
from quora_han.core.files import visible_files
from quora_han.core.logs import log
from quora_han.core.settings import RunSettings, column_names
from quora_han.data.columns import (
    COLUMN_KEYS,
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
    text_key,
    training_part,
)
from quora_han.data.preview import HELD_OUT_WORDS, TablePreview
from quora_han.data.questions import read_labelled, read_questions
from quora_han.data.submission import Sample, SampleSubmission
from quora_han.data.table_files import (
    DOUBTFUL_SUFFIXES,
    SAMPLE_NAME,
    TABLE_SUFFIXES,
    class_folders,
    find_sample,
    find_table,
    text_files,
)
from quora_han.data.tables import read_columns
from quora_han.tasks.task import Task

# The name of a file or folder with rows that were set apart for validation.
HELD_OUT_NAME = re.compile(rf"(?i)(.*[_.-])?({HELD_OUT_WORDS})([_.-].*)?")


def read_inputs(
    source: Path, asked: RunSettings, extra_train: Sequence[Path] = (), require_test: bool = False
) -> Dataset:
    """The dataset of a folder or of one table, with any extra training tables."""
    tables = InputTables(source, asked, require_test)
    settings = tables.settings

    train, task = tables.labelled(tables.train)
    log_columns(settings, COLUMN_KEYS)
    review_unused_columns(tables.train, settings)
    warn_of_held_out_files(source, [tables.train.path, *extra_train])
    log.info("task: %s, scored by %s; %s", task.name, task.metric, task.describe_classes())
    sources = [InputFile("train", tables.train.path, len(train.ids))]
    train = training_part(train, task, settings, tables.train.path)

    extras = []
    for path in distinct_files(extra_train):
        table = TablePreview(path, named_columns(settings), settings, whole=True)
        extra, _ = tables.labelled(table, task)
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
        sample = SampleSubmission(tables.sample.path, whole_table(tables.sample), task, settings)
        read_test = partial(whole_table, tables.test)
        form = sample.form(test.ids, tables.train.names, tables.test.names, read_test)
        if form:
            dataset.submission = form
            dataset.submission_order = [] if form.is_by_id else form.rows.tolist()
    elif tables.test and not is_quora(settings):
        log.warning(
            f"{source}: no sample submission was found, so submission.csv has a header of our own. "
            "If the competition has one, put it there as sample_submission.csv"
        )
    return dataset


def whole_table(table: TablePreview) -> Sample:
    """A table's header, and all of its cells."""
    return table.table.names, read_columns(table.table)


def is_quora(settings: RunSettings) -> bool:
    """Whether the columns are those of Quora's contest, whose submission is our default."""
    return all(getattr(settings, key) == getattr(RunSettings, key) for key in COLUMN_KEYS)


class InputTables:
    """The training, test and sample tables at a path.

    `settings` are those that were `asked` for, with the columns that had to be inferred filled in.
    """

    def __init__(self, source: Path, asked: RunSettings, require_test: bool = False) -> None:
        train, test, sample = find_input_files(source, require_test)
        self.train = TablePreview(train, named_columns(asked), asked, whole=True)
        likely_names = [*self.train.names, *named_columns(asked)]
        self.test = TablePreview(test, likely_names, asked, whole=True) if test else None
        self.sample = None
        if sample and test:  # A sample has a header, whatever the other tables have.
            with_header = replace(asked, header=True, quoting="auto")
            self.sample = TablePreview(sample, likely_names, with_header)

        self.asked = asked
        if asked.header:
            self.settings = with_columns(asked, self.train, self.test, self.sample)
        else:  # A column's number in one file says nothing about another file.
            self.settings = with_columns(asked, self.train)

    def paths(self) -> list[Path]:
        """Where the tables are."""
        return [table.path for table in (self.train, self.test, self.sample) if table]

    def labelled(self, table: TablePreview, task: Task | None = None) -> tuple[Questions, Task]:
        """The rows of a training table. Without a `task`, its labels decide on one."""
        refuse_verdicts(table, self.settings)
        return read_labelled(table.path, self.settings_for(table), task)

    def settings_for(self, table: TablePreview) -> RunSettings:
        """How to read a training table. It need not have an id that came from the test file."""
        settings = self.settings
        if settings.id_column != self.asked.id_column and settings.id_column not in table:
            return replace(settings, id_column="")
        return settings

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
    train = find_table(source, "train")
    test = find_table(source, "test")
    sample = find_sample(source)
    if source.is_file():
        train = source
    elif train is None and (texts := find_texts(source)):
        train, test = texts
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


def find_texts(folder: Path) -> tuple[Path, Path | None] | None:
    """The training texts and the test texts, if they are fastText's files or folders of files."""
    by_name = {path.name.lower(): path for path in folder.glob("*")}
    if "train.txt" in by_name:
        return by_name["train.txt"], by_name.get("test.txt")
    if "train" in by_name and has_classes(by_name["train"]):
        test = by_name.get("test")
        return by_name["train"], test if test and text_files(test) else None
    if has_classes(folder) and not other_tables(folder):
        return folder, None
    return None


def has_classes(folder: Path) -> bool:
    """Whether this holds a folder of texts for each class. A vector set's has only one file."""
    classes = class_folders(folder)
    return len(classes) > 1 and any(len(visible_files(path)) > 1 for path in classes)


def other_tables(folder: Path) -> list[Path]:
    """The folder's tables that do not have a competition's names."""
    files = [
        path
        for path in visible_files(folder)
        if path.name.lower().partition(".")[0] not in ("train", "test")
        and not SAMPLE_NAME.search(path.name)
    ]
    for suffixes in (TABLE_SUFFIXES, DOUBTFUL_SUFFIXES):
        endings = tuple(set(suffixes) - {".zip"})  # A bare zip is as likely to hold vectors.
        if tables := [path for path in files if path.name.lower().endswith(endings)]:
            return tables
    return []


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
