"""From a table's label columns to its task and its targets, without the rows that have no label."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from quora_han.core.errors import InputError, brief_list, brief_repr, counted
from quora_han.core.logs import log
from quora_han.core.settings import RunSettings, column_names
from quora_han.data.table_files import column_key
from quora_han.tasks.catalog import (
    TASKS,
    asked_task_name,
    check_class_count,
    task_of_fractions,
    task_of_labels,
)
from quora_han.tasks.label_cells import read_label_cells
from quora_han.tasks.labels import JOINER, NO_WORDS, label_key
from quora_han.tasks.multilabel import Multilabel
from quora_han.tasks.task import LabelColumns, RowLocator, Task


class Targets(NamedTuple):
    """What a table's labels say."""

    task: Task
    rows: np.ndarray  # The numbers of the rows that have a label.
    values: np.ndarray  # (rows, outputs), for those rows.


def read_targets(
    columns: LabelColumns, locate: RowLocator, settings: RunSettings, task: Task | None = None
) -> Targets:
    """Read the columns that the setting `label_column` names.

    Without a `task`, they decide one. A given task comes back with any new classes after its own.
    """
    if task and len(columns) > 1:
        columns = in_class_order(columns, column_names(settings.label_column), task.classes)
    known = task.classes if task else ()
    is_missing = rows_marked_missing(columns, settings.missing_labels, known)
    cells = blanked(columns, is_missing)

    task_name = (
        task.name if task else asked_task_name(settings) or task_of_fractions(cells, settings)
    )
    if len(cells) == 1:
        separator = separator_for(cells[0], settings, TASKS.get(task_name))
        lone, are_lists = read_label_cells(cells[0], locate, separator, known)
        cells = [lone]
        if are_lists and settings.positive_label == RunSettings.positive_label:
            task_name = task_name or Multilabel.name
    is_empty = empty_rows(cells)
    if (is_missing if task and task.has_label_lists else is_empty).all():
        raise InputError(
            f"{locate(0)}: no row has a label. Fill them in, or check the settings label_column "
            "and missing_labels."
        )
    if task is None:
        task = task_of_labels(cells, locate, settings, task_name)
    else:
        task = task.with_classes_in(cells)
        check_class_count(task.classes)

    if task.needs_every_column:
        is_empty = np.any([rows_with(column, {""}) for column in cells], axis=0)
        if is_empty.all():
            raise InputError(f"{locate(0)}: no row has all of its targets. Check label_column.")
    if not (task.has_label_lists and empty_is_an_answer(cells)):
        is_missing |= is_empty
    rows = np.flatnonzero(~is_missing)
    if is_missing.any():
        warn_of_unlabelled(columns, np.flatnonzero(is_missing), locate, task)
        cells = [[column[row] for row in rows.tolist()] for column in cells]
    values = task.encode(cells, lambda at: locate(rows[at]))
    if settings.task == settings.metric == "auto":
        refuse_soft_labels(
            cells, values != task.scored_targets(values), lambda at: locate(rows[at])
        )
    task.review_labels(cells, values, are_new=not known)
    return Targets(task, rows, values)


def refuse_soft_labels(columns: LabelColumns, is_soft: np.ndarray, locate: RowLocator) -> None:
    """Where no metric or task asks for soft labels, a fraction among classes is a slip."""
    if is_soft.any():
        row, column = np.argwhere(is_soft)[0]
        raise InputError(
            f"{locate(row)}: {brief_repr(columns[column][row])} is not a class. Correct it. To "
            "train on soft labels, name a metric for classes, such as --metric auc."
        )


def separator_for(column: list[str], settings: RunSettings, kind: type[Task] | None) -> str:
    """The setting `label_separator`, or what the task implies in place of `auto`: "" or `|`."""
    if settings.label_separator != "auto":
        return settings.label_separator
    if kind is None:
        return "auto" if settings.positive_label == RunSettings.positive_label else ""
    if not kind.has_label_lists:
        return ""
    return JOINER if any(JOINER in cell for cell in set(column)) else "auto"


def in_class_order(
    columns: LabelColumns, names: Sequence[str], classes: Sequence[str]
) -> LabelColumns:
    """A column for each class, matched by name. They keep their order if no name is a class's."""
    by_key = dict(zip(map(column_key, names), columns, strict=True))
    keys = list(map(column_key, classes))
    if len(by_key) < len(columns) or by_key.keys().isdisjoint(keys):
        return columns
    if by_key.keys() != set(keys):
        raise InputError(
            f"label_column names {brief_list(names)}, but the run's labels are "
            f"{brief_list(classes)}. Name a column for each, and rename those that differ."
        )
    return [by_key[key] for key in keys]


def rows_with(column: list[str], keys: set[str]) -> np.ndarray:
    """Whether each cell's `label_key` is one of `keys`, (rows,)."""
    spellings = {spelling for spelling in set(column) if label_key(spelling) in keys}
    if not spellings:
        return np.zeros(len(column), bool)
    return np.array([cell in spellings for cell in column])


def rows_marked_missing(
    columns: LabelColumns, missing_labels: Sequence[str], classes: Sequence[str]
) -> np.ndarray:
    """Whether any of a row's cells says that its label is missing, (rows,)."""
    keys = set(map(label_key, missing_labels)) - set(map(label_key, classes)) - {""}
    return np.any([rows_with(column, keys) for column in columns], axis=0)


def empty_rows(columns: LabelColumns) -> np.ndarray:
    """Whether all of a row's cells are empty, (rows,)."""
    return np.all([rows_with(column, {""}) for column in columns], axis=0)


def blanked(columns: LabelColumns, mask: np.ndarray) -> LabelColumns:
    """The columns, with the masked rows' cells made empty."""
    if not mask.any():
        return columns
    is_blanked = mask.tolist()
    return [
        ["" if blank else cell for cell, blank in zip(column, is_blanked, strict=True)]
        for column in columns
    ]


def empty_is_an_answer(columns: LabelColumns) -> bool:
    """Whether an empty row means that no label applies. It does not where a 0 would say so."""
    return len(columns) == 1 or not any(rows_with(one, set(NO_WORDS)).any() for one in columns)


def warn_of_unlabelled(
    columns: LabelColumns, rows: np.ndarray, locate: RowLocator, task: Task
) -> None:
    """Count the rows that are set aside, by what their label says."""
    spellings = Counter(",".join(column[row].strip() for column in columns) for row in rows)
    found = [
        f"{count:,} {brief_repr(spelling) if spelling.strip(',') else 'empty'}"
        for spelling, count in spellings.most_common()
    ]
    remedy = "If empty means that none of several labels applies, pass --set task=multilabel"
    if len(columns) > 1:
        remedy = "If empty means no, write 0"
    if any(spelling.strip(",") for spelling in spellings):
        remedy = "If such a spelling is a class, leave it out of the setting missing_labels"
    if task.needs_every_column:
        remedy = "A row needs a number for every target"
    unlabelled = counted(len(rows), "row has no label, and is", "rows have no label, and are")
    log.warning(f"{locate(rows[0])}: {unlabelled} set aside ({brief_list(found, 4)}). {remedy}")
