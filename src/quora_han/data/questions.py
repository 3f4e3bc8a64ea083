"""Reads and checks the texts that users give, with their ids, labels, weights and groups.

Training reads a whole table at once. Prediction takes the rows as a stream and cuts it into
chunks, so that its memory depends on neither the number of rows nor their length.
"""

import math
import threading
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np

from quora_han.core.errors import InputError, brief_repr
from quora_han.core.logs import log
from quora_han.core.settings import RunSettings, column_names
from quora_han.data.dataset import Questions
from quora_han.data.rows import (
    CELL_CHARS,
    CHUNK_CHARS,
    MAX_TEXT_CHARS,
    Rows,
    joined_text,
    other_cells,
)
from quora_han.data.table_files import TableFile
from quora_han.data.tables import WantedColumns, line_word, read_table, table_member
from quora_han.data.targets import read_targets
from quora_han.tasks.task import RowLocator, Task

Row = TypeVar("Row")
TextRow = tuple[int, str, str, Sequence[str]]  # The line, the id, the text and other values.

# The comma of `1,5` or `0,125`, but not one that could separate thousands, as in `1,500`.
DECIMAL_COMMA = r"(?<=^0),|,(?!\d{3}\b)"


# A file's rows, one at a time.


def identified_rows(
    path: Path, settings: RunSettings, *keys: str, also: WantedColumns = ()
) -> Iterator[tuple[int, str, Sequence[str]]]:
    """Yield each row's line, id and values, and refuse an id that is missing or repeated.

    The values are those of the columns that the settings `keys` name, of those that are `also`
    wanted, and then the id column's. Without an id column, the rows are numbered from 0.
    """
    wanted = [(key, name) for key in keys for name in column_names(getattr(settings, key))]
    wanted += also
    if settings.id_column:
        wanted.append(("id_column", settings.id_column))
    rows = read_table(path, wanted, settings)
    if not settings.id_column:
        for number, (line, values) in enumerate(rows):
            yield line, str(number), values
        return

    unit = line_word(path, settings)
    first_lines: dict[str, int] = {}
    for line, values in rows:
        question_id = values[-1].strip()
        if not question_id:
            raise InputError(f"{path}, {unit} {line}: the id is missing. Give the row its own id.")
        first_line = first_lines.setdefault(question_id, line)
        if first_line != line:
            raise InputError(
                f"{path}, {unit} {line}: the id {brief_repr(question_id)} is repeated from {unit} "
                f"{first_line}. Remove one row, or give each its own id."
            )
        yield line, question_id, values


def text_rows(
    path: Path, settings: RunSettings, *keys: str, also: WantedColumns = ()
) -> Iterator[TextRow]:
    """`identified_rows` with each row's text, for which several text columns are joined.

    The values start with the row's `other_cells`: any second text, and any side columns.
    """
    text_key = "pair_columns" if settings.pair_columns else "text_column"
    joined = 1 if settings.pair_columns else len(column_names(settings.text_column))
    rows = identified_rows(path, settings, text_key, "feature_columns", *keys, also=also)
    for line, question_id, values in rows:
        text = values[0] if joined == 1 else joined_text(values[:joined])
        longest = max(text, values[1], key=len) if settings.pair_columns else text
        if len(longest) > MAX_TEXT_CHARS:
            raise overlong_question(f"{path}, {line_word(path, settings)} {line}", longest)
        yield line, question_id, text, values[joined:]


def rows_of_chunk(chunk: list[TextRow], settings: RunSettings) -> Rows:
    """What a model reads of some `text_rows`."""
    columns = [[values[at] for *_, values in chunk] for at in range(other_cells(settings))]
    return Rows.of(settings, [text for _, _, text, _ in chunk], columns)


def line_rows(path: Path, settings: RunSettings) -> Iterator[TextRow]:
    """`text_rows` for a file with a text on each line. Blank lines count, and ids start at 0.

    Only a line feed ends a line, as for `wc -l` and `paste`, so each gets exactly one answer.
    """
    file = TableFile(path, table_member(path), settings.encoding, line_end="\n")
    for number, line in enumerate(file.lines(), 1):
        text = line.removesuffix("\n").removesuffix("\r")
        if len(text) > MAX_TEXT_CHARS:
            raise overlong_question(f"{path}, line {number}", text)
        yield number, str(number - 1), text, ()


def overlong_question(place: str, text: str) -> InputError:
    """The error for a text that passes MAX_TEXT_CHARS."""
    return InputError(
        f"{place}: the text has {len(text):,} characters, "
        f"past the limit of {MAX_TEXT_CHARS:,}. Shorten it, or remove the row."
    )


# A whole file.


def read_ids(path: Path, settings: RunSettings) -> list[str]:
    """The ids of a file that need hold no questions, such as sample_submission.csv."""
    return [question_id for _, question_id, _ in identified_rows(path, settings)]


def read_questions(path: Path, settings: RunSettings) -> Questions:
    """The ids and texts of a file that need hold no labels, such as test.csv."""
    questions, _, _ = read_with_columns(path, settings)
    return questions


def read_labelled(
    path: Path, settings: RunSettings, task: Task | None = None
) -> tuple[Questions, Task]:
    """The questions that have a label, with their targets, weights and groups.

    Without a `task`, the labels decide on one.
    """
    optional = [key for key in ("group_column", "weight_column") if getattr(settings, key)]
    every, columns, place = read_with_columns(path, settings, "label_column", *optional)
    label_columns = len(columns) - len(optional)
    task, rows, targets = read_targets(columns[:label_columns], place, settings, task)

    def labelled(cells: list[str]) -> list[str]:
        return cells if len(rows) == len(cells) else [cells[row] for row in rows.tolist()]

    inputs = every.rows.with_columns(list(map(labelled, every.rows.columns())))
    questions = Questions(labelled(every.ids), inputs, targets, table_rows=rows)
    cells_of = dict(zip(optional, map(labelled, columns[label_columns:]), strict=True))
    if settings.weight_column:
        questions.weights = checked_weights(cells_of["weight_column"], lambda at: place(rows[at]))
    if settings.group_column:
        # A row without a value is a group by itself, named after its place in the file.
        values = zip(rows.tolist(), cells_of["group_column"], strict=True)
        questions.groups = np.array([value.strip() or place(row) for row, value in values], object)
    return questions, task


def read_with_columns(
    path: Path, settings: RunSettings, *keys: str
) -> tuple[Questions, list[list[str]], RowLocator]:
    """The questions, the columns that the settings `keys` name, and how a message names a row."""
    ids = []
    texts = []
    lines = array("q")
    cells: list[str] = []  # Row after row in one list, which is cheaper than a list for each.
    for line, question_id, text, values in text_rows(path, settings, *keys):
        ids.append(question_id)
        texts.append(text)
        lines.append(line)
        cells += values
    if not any(map(str.strip, texts)):
        log.warning("%s: every text is empty. Check the setting text_column.", path)

    width = len(cells) // len(lines)
    wanted_columns = width - 1 if settings.id_column else width  # The id's column comes last.
    columns = [cells[position::width] for position in range(wanted_columns)]
    own = other_cells(settings)
    questions = Questions(ids, Rows.of(settings, texts, columns[:own]))
    label = f"{path}, {line_word(path, settings)}"
    return questions, columns[own:], lambda row: f"{label} {lines[row]}"


# Values from a file, or from a user's program.


def checked_weights(values: Sequence[Any] | np.ndarray, place: RowLocator) -> np.ndarray:
    """The rows' weights as floats: (rows,). Each must be 0 or more, and some must be above 0."""
    import pandas as pd  # An exported model runs without pandas.

    spellings = pd.Series(values).astype(str).str.replace(DECIMAL_COMMA, ".", regex=True)
    weights = pd.to_numeric(spellings, errors="coerce").to_numpy(float)
    is_valid = (weights >= 0) & (weights < math.inf)  # What is not a number is NaN, and fails.
    if not is_valid.all():
        row = np.flatnonzero(~is_valid)[0]
        raise InputError(
            f"{place(row)}: the weight is {brief_repr(str(values[row]))}. "
            "Give a plain number of 0 or more, such as 1.5 or 1500."
        )
    if not weights.any():
        raise InputError(f"{place(0)}: every weight is zero. Give some rows a weight above it.")
    return weights


# Rows from a pipe.


def chunks_as_they_come(rows: Iterable[Row], chars: Callable[[Row], int]) -> Iterator[list[Row]]:
    """`sized_chunks` for a pipe: each chunk is whatever arrived while the last was in use.

    So a slow writer gets each answer at once, and a fast one gets full chunks. If reading fails,
    the error is raised after all the rows before it.
    """
    buffer = RowBuffer(chars)
    threading.Thread(target=buffer.fill, args=(rows,), daemon=True).start()
    while chunk := buffer.take():
        yield chunk
    if buffer.error is not None:
        raise buffer.error


class RowBuffer(Generic[Row]):
    """Up to one chunk of rows, on their way from the thread that reads to the one that predicts."""

    def __init__(self, chars: Callable[[Row], int]) -> None:
        self.chars = chars
        self.changed = threading.Condition()
        self.rows: list[Row] = []
        self.size = 0
        self.is_finished = False
        self.error: Exception | None = None

    def fill(self, rows: Iterable[Row]) -> None:
        """Add the rows as they arrive, waiting whenever the buffer is full."""
        try:
            for row in rows:
                with self.changed:
                    while self.size >= CHUNK_CHARS:
                        self.changed.wait()
                    self.rows.append(row)
                    self.size += self.chars(row) + CELL_CHARS
                    self.changed.notify()
        except Exception as error:
            self.error = error
        with self.changed:
            self.is_finished = True
            self.changed.notify()

    def take(self) -> list[Row]:
        """Wait for a row, and take all that there are. The list is empty when no more will come."""
        with self.changed:
            self.changed.wait_for(lambda: self.rows or self.is_finished)
            chunk = self.rows
            self.rows = []
            self.size = 0
            self.changed.notify()
        return chunk
