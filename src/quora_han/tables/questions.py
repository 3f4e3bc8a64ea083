"""Questions as users give them: in a file saved by any program, or as strings."""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path

import pandas as pd

from quora_han.base.errors import InputError, brief_repr
from quora_han.base.logs import log
from quora_han.settings.settings import RunSettings
from quora_han.tables.dataset import Questions
from quora_han.tables.rows import read_table
from quora_han.tasks.task import Task

MAX_QUESTION_CHARS = 1_000_000


def identified_rows(
    path: Path, settings: RunSettings, wanted: dict[str, str]
) -> Iterator[tuple[int, str, Sequence[str]]]:
    """Yield (line, id, values). The values start with those of `wanted`, text first."""
    has_text = "text_column" in wanted
    if settings.id_column:
        wanted = wanted | {"id_column": settings.id_column}
    first_lines: dict[str, int] = {}
    for number, (line, values) in enumerate(read_table(path, wanted, settings.encoding)):
        if has_text and len(values[0]) > MAX_QUESTION_CHARS:
            raise InputError(
                f"{path}, line {line}: the question has {len(values[0]):,} characters, past the "
                f"limit of {MAX_QUESTION_CHARS:,}. Shorten it, or remove the row."
            )
        if not settings.id_column:
            yield line, str(number), values
            continue
        question_id = values[-1].strip()
        if not question_id:
            raise InputError(f"{path}, line {line}: the id is missing. Give the row its own id.")
        if first_lines.setdefault(question_id, line) != line:
            raise InputError(
                f"{path}, line {line}: the id {brief_repr(question_id)} is repeated from line "
                f"{first_lines[question_id]}. Remove one row, or give each its own id."
            )
        yield line, question_id, values


def read_questions(path: Path, settings: RunSettings, task: Task | None = None) -> Questions:
    """With a `task`, the labels are read too."""
    wanted = {"text_column": settings.text_column}
    if task:
        wanted["label_column"] = settings.label_column
    ids, texts, spellings, lines = [], [], [], array("q")
    for line, question_id, values in identified_rows(path, settings, wanted):
        ids.append(question_id)
        texts.append(values[0])
        if task:
            spellings.append(values[1])
            lines.append(line)
    if not any(map(str.strip, texts)):
        log.warning("%s: every question is empty. Check the setting text_column.", path)
    if not task:
        return Questions(ids, texts)
    return Questions(ids, texts, task.encode(spellings, lambda row: f"{path}, line {lines[row]}"))


def iter_questions(path: Path, settings: RunSettings, chunk_rows: int) -> Iterator[Questions]:
    """Stream a file without its labels. A fault is raised when its chunk is reached."""
    rows = identified_rows(path, settings, {"text_column": settings.text_column})
    while chunk := list(islice(rows, chunk_rows)):
        yield Questions([row[1] for row in chunk], [row[2][0] for row in chunk])


def read_ids(path: Path, settings: RunSettings) -> list[str]:
    """The ids of a file that need hold no questions, such as sample_submission.csv."""
    return [question_id for _, question_id, _ in identified_rows(path, settings, {})]


def checked_texts(texts: Iterable[str]) -> list[str]:
    if isinstance(texts, str | pd.DataFrame):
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
