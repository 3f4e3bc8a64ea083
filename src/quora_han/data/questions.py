"""Questions as users give them: in a file saved by any program, or as strings.

Rows in chunks, so that memory follows neither their number nor their length.
"""

import math
import threading
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np

from quora_han.core.errors import InputError, brief_repr
from quora_han.core.logs import log
from quora_han.core.settings import RunSettings, column_names
from quora_han.data.dataset import Questions
from quora_han.data.table_files import TableFile
from quora_han.data.tables import line_word, read_table, table_member
from quora_han.tasks.catalog import task_of_labels
from quora_han.tasks.task import RowLocator, Task

MAX_QUESTION_CHARS = 1_000_000
TextRow = tuple[int, str, str, Sequence[str]]  # The line, the id, the text and other values.


def identified_rows(
    path: Path, settings: RunSettings, *keys: str
) -> Iterator[tuple[int, str, Sequence[str]]]:
    """Yield (line, id, values). The values start with the columns that the settings `keys` name."""
    keys += ("id_column",) * bool(settings.id_column)
    wanted = [(key, name) for key in keys for name in column_names(getattr(settings, key))]
    first_lines, unit = dict[str, int](), line_word(path)
    for number, (line, values) in enumerate(read_table(path, wanted, settings)):
        if not settings.id_column:
            yield line, str(number), values
            continue
        question_id = values[-1].strip()
        if not question_id:
            raise InputError(f"{path}, {unit} {line}: the id is missing. Give the row its own id.")
        if first_lines.setdefault(question_id, line) != line:
            raise InputError(
                f"{path}, {unit} {line}: the id {brief_repr(question_id)} is repeated from {unit} "
                f"{first_lines[question_id]}. Remove one row, or give each its own id."
            )
        yield line, question_id, values


def text_rows(path: Path, settings: RunSettings, *keys: str) -> Iterator[TextRow]:
    """Several texts are joined by a blank line."""
    parts = len(column_names(settings.text_column))
    for line, question_id, values in identified_rows(path, settings, "text_column", *keys):
        text = values[0] if parts == 1 else "\n\n".join(filter(None, values[:parts]))
        if len(text) > MAX_QUESTION_CHARS:
            raise overlong_question(path, line, text)
        yield line, question_id, text, values[parts:]


def line_rows(path: Path, settings: RunSettings, *_: str) -> Iterator[TextRow]:
    """A text on each line, blank ones too, numbered from 0."""
    for number, line in enumerate(TableFile(path, table_member(path), settings.encoding).lines()):
        if len(text := line.removesuffix("\n")) > MAX_QUESTION_CHARS:
            raise overlong_question(path, number + 1, text)
        yield number + 1, str(number), text, ()


def overlong_question(path: Path, line: int, text: str) -> InputError:
    return InputError(
        f"{path}, {line_word(path)} {line}: the question has {len(text):,} characters, "
        f"past the limit of {MAX_QUESTION_CHARS:,}. Shorten it, or remove the row."
    )


def read_with(
    path: Path, settings: RunSettings, *keys: str
) -> tuple[Questions, list[list], RowLocator]:
    """The questions, the columns that the settings `keys` name, and a way to name a row."""
    rows, lines, cells = Questions([], []), array("q"), list[str]()
    for line, question_id, text, values in text_rows(path, settings, *keys):
        rows.ids.append(question_id)
        rows.texts.append(text)
        lines.append(line)
        cells += values
    if not any(map(str.strip, rows.texts)):
        log.warning("%s: every question is empty. Check the setting text_column.", path)
    width = len(cells) // len(lines)
    columns = [cells[at::width] for at in range(width - bool(settings.id_column))]
    label = f"{path}, {line_word(path)}"
    return rows, columns, lambda row: f"{label} {lines[row]}"


def read_questions(path: Path, settings: RunSettings) -> Questions:
    return read_with(path, settings)[0]


def read_labelled(
    path: Path, settings: RunSettings, task: Task | None = None
) -> tuple[Questions, Task]:
    """Without a `task`, the labels decide it."""
    optional = [key for key in ("group_column", "weight_column") if getattr(settings, key)]
    rows, columns, place = read_with(path, settings, "label_column", *optional)
    if settings.weight_column:
        rows.weights = checked_weights(columns.pop(), place)
    if settings.group_column:  # A row without a value is a group by itself.
        values = enumerate(map(str.strip, columns.pop()))
        rows.groups = np.array([value or place(row) for row, value in values], object)
    task = task or task_of_labels(columns, place, settings)
    rows.targets = task.encode(columns, place)
    return rows, task


def checked_weights(values: Sequence | np.ndarray, place: RowLocator) -> np.ndarray:
    import pandas as pd

    # A spreadsheet's decimal comma is read, unless it could part thousands, as in 1,500.
    plain = pd.Series(values).astype(str).str.replace(r"(?<=^0),|,(?!\d{3}\b)", ".", regex=True)
    weights = pd.to_numeric(plain, errors="coerce").to_numpy(float)
    if len(wrong := np.flatnonzero(~((weights >= 0) & (weights < math.inf)))):
        raise InputError(
            f"{place(wrong[0])}: the weight is {brief_repr(str(values[wrong[0]]))}. "
            "Give a plain number of 0 or more, such as 1.5 or 1500."
        )
    if not weights.any():
        raise InputError(f"{place(0)}: every weight is zero. Give some rows a weight above it.")
    return weights


def read_ids(path: Path, settings: RunSettings) -> list[str]:
    """The ids of a file that need hold no questions, such as sample_submission.csv."""
    return [question_id for _, question_id, _ in identified_rows(path, settings)]


def checked_texts(texts: Iterable[str]) -> list[str]:
    if isinstance(texts, str) or hasattr(texts, "columns"):
        raise InputError("Pass a list or a column of strings, not one string or a whole table.")
    texts = list(texts)
    for index, text in enumerate(texts):
        if not isinstance(text, str):
            raise InputError(
                f"Text {index} is {text!r:.40}, not a string. Use '' for a missing one."
            )
        if len(text) > MAX_QUESTION_CHARS:
            raise InputError(
                f"Text {index} has over {MAX_QUESTION_CHARS:,} characters. Shorten it."
            )
    return texts


Row = TypeVar("Row")
CHUNK_CHARS = 8_000_000
ROW_CHARS = 20  # What even an empty text costs.


def sized_chunks(
    rows: Iterable[Row], chars: Callable[[Row], int], most: int | None = None
) -> Iterator[list[Row]]:
    chunk, size = list[Row](), 0
    for row in rows:
        chunk.append(row)
        if (size := size + chars(row) + ROW_CHARS) >= (most or CHUNK_CHARS):
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def chunks_as_they_come(rows: Iterable[Row], chars: Callable[[Row], int]) -> Iterator[list[Row]]:
    """Each holds what arrived while the last was in use. A fault follows the rows before it."""
    change, waiting, size, ending = threading.Condition(), list[Row](), 0, list[Exception]()

    def read() -> None:
        nonlocal size
        try:
            for row in rows:
                with change:
                    while size >= CHUNK_CHARS:
                        change.wait()
                    waiting.append(row)
                    size += chars(row) + ROW_CHARS
                    change.notify()
            raise StopIteration
        except Exception as error:
            with change:
                ending.append(error)
                change.notify()

    threading.Thread(target=read, daemon=True).start()
    while True:
        with change:
            change.wait_for(lambda: waiting or ending)
            chunk, size = waiting.copy(), 0
            waiting.clear()
            change.notify()
        if chunk:
            yield chunk
        elif isinstance(ending[0], StopIteration):
            return
        else:
            raise ending[0]
