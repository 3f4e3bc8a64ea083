"""Submissions: writing one in the form of a competition's sample, and checking one."""

import csv
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from quora_han.core.errors import InputError, RunError, brief_list, brief_repr
from quora_han.core.logs import log
from quora_han.core.settings import RunSettings
from quora_han.data.dataset import Table
from quora_han.data.table_files import column_key
from quora_han.tasks.labels import label_key
from quora_han.tasks.task import Task

# A sample submission as it was read: its header, and a column of cells for each name.
Sample = tuple[list[str], Sequence[Sequence[str]]]
# The places of the columns to fill in. Each has its class's number, or None for the only one.
AnswerColumns = dict[int, int | None]

# Where a class's name may begin after a prefix, as in class_3 or label3.
PREFIX_END = re.compile(r"[_:. -]|\D(?=\d)")


@dataclass
class SubmissionForm:
    """A sample submission, of which the header, the order and the spellings are kept."""

    header: list[str]
    columns: list[Sequence[str]]  # The sample's cells. A column that holds no answer is copied.
    rows: np.ndarray  # The test row for each of the sample's rows.
    answers: AnswerColumns

    def __call__(
        self, task: Task, ids: list[str], probabilities: np.ndarray, decided: np.ndarray
    ) -> Table:
        """Fill in the form, from the test rows' probabilities and decisions."""
        probabilities = probabilities[self.rows]
        decided = decided[self.rows]
        shown = {cell.strip() for place in self.answers for cell in set(self.columns[place])}
        columns: list[Sequence[object]] = list(self.columns)
        for place, number in self.answers.items():
            if number is None:
                columns[place] = task.answer_cells(probabilities, decided, shown)
            else:
                columns[place] = task.class_cells(probabilities, decided, shown, number)
        return self.header, columns


def submission_form(
    path: Path,
    sample: Sample,
    task: Task,
    test_ids: list[str],
    settings: RunSettings,
    test_columns: set[str],
) -> SubmissionForm | None:
    """The form that the sample at `path` shows, or None, with a warning, if it fits no answer.

    `test_columns` are the keys of the test file's columns, which a sample may merely repeat.
    """
    header, columns = filled_columns(sample)
    keys = [column_key(name) for name in header]
    id_key = column_key(settings.id_column)
    id_place = keys.index(id_key) if settings.id_column and id_key in keys else 0
    starts_with_class = label_key(header[0]) in map(label_key, task.classes)
    has_id = bool(settings.id_column) or (len(keys) > 1 and not starts_with_class)

    candidates = [at for at, key in enumerate(keys) if key and not (has_id and at == id_place)]
    not_repeated = [at for at in candidates if keys[at] not in test_columns]
    answers = answer_columns(header, not_repeated or candidates, task)
    label_column = column_key(str(settings.label_column))
    if not answers and label_column in keys:
        answers = {keys.index(label_column): None}

    if not answers or (not settings.id_column and keys[0] in test_columns):
        cause = "ids, which id_column leaves out" if answers else "columns that fit no answer"
        names = brief_list(list(map(brief_repr, header)))
        log.warning(f"{path} has {cause} ({names}), so the submission's header differs from it")
        return None
    first = next(iter(answers))
    task.review_sample(path, columns[first][0], has_class_columns=answers[first] is not None)
    rows = sample_rows(path, columns[id_place], test_ids, by_id=bool(settings.id_column))
    return SubmissionForm(header, columns, rows, answers)


def filled_columns(sample: Sample) -> tuple[list[str], list[Sequence[str]]]:
    """The sample without the nameless, empty columns that a spreadsheet leaves behind."""
    header, columns = [], []
    for name, cells in zip(*sample, strict=True):
        if name or any(cells):
            header.append(name.strip())
            columns.append(cells)
    return header, columns


def answer_columns(header: list[str], candidates: list[int], task: Task) -> AnswerColumns:
    """Which of the candidates to fill in: the only one, or those that each name a class."""
    if len(candidates) == 1:
        return {candidates[0]: None}

    def key(name: str) -> str:
        return column_key(label_key(name))

    class_numbers = {key(name): number for number, name in enumerate(task.classes)}
    answers: AnswerColumns = {}
    for place in candidates:
        name = header[place]
        endings = [name, *(name[prefix.end() :] for prefix in PREFIX_END.finditer(name))]
        numbers = [class_numbers[key(end)] for end in endings if key(end) in class_numbers]
        if numbers:  # A class that training never saw keeps the sample's own values.
            answers[place] = numbers[0]
    names_each_once = len(set(answers.values())) == len(answers)
    return answers if len(answers) > 1 and names_each_once else {}


def sample_rows(path: Path, ids: Sequence[str], test_ids: list[str], by_id: bool) -> np.ndarray:
    """The test row for each of the sample's `ids`, matched by id or else by position."""
    ids = [cell.strip() for cell in ids]
    row_of_id = {test_id: row for row, test_id in enumerate(test_ids)}
    if by_id and (unmatched := row_of_id.keys() ^ ids):
        raise InputError(
            f"{path} and the test file differ in {len(unmatched)} ids, such as "
            f"{min(unmatched)!r}. Download both again, or remove {path.name}."
        )
    if len(ids) != len(test_ids):
        raise InputError(
            f"{path} has {len(ids)} rows, and the test file {len(test_ids)}. "
            f"Download both again, or remove {path.name}."
        )
    if by_id:
        return np.array([row_of_id[sample_id] for sample_id in ids])
    return np.arange(len(ids))


def check_submission(path: Path, expected_ids: Sequence[str] | None) -> int:
    """Return the number of rows, or raise a RunError that says why Quora's contest would refuse."""
    rows = submission_rows(path, ["qid", "prediction"])
    for line, (_, prediction) in rows:
        if prediction not in ("0", "1"):
            raise RunError(f"{path}, line {line}: not an id and a 0 or 1.")
    check_ids(path, [row[0] for _, row in rows], expected_ids)
    return len(rows)


def check_against_sample(path: Path, header: list[str] | None, ids: Sequence[str] | None) -> int:
    """The same for any competition, as far as its sample's header and first column are known."""
    rows = submission_rows(path, header)
    if ids is not None and len(set(ids)) == len(ids):  # A column with repeats holds no ids.
        check_ids(path, [row[0] for _, row in rows], ids)
    return len(rows)


def submission_rows(path: Path, header: list[str] | None) -> list[tuple[int, list[str]]]:
    """Each row with its line, after a check of the header and of every row's width."""
    with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        reader = csv.reader(file)
        found = next(reader, [])
        if header and found != header:
            raise RunError(f"{path}, line 1: the header is not {','.join(header)}.")
        rows = [(reader.line_num, row) for row in reader]
    for line, row in rows:
        if len(row) != len(found):
            raise RunError(f"{path}, line {line}: not as many fields as the header has.")
    if not rows:
        raise RunError(f"{path}: no rows.")
    return rows


def check_ids(path: Path, ids: list[str], expected: Sequence[str] | None) -> None:
    """Refuse ids that repeat, or that are not the expected ones."""
    if len(set(ids)) < len(ids):
        raise RunError(f"{path}: an id is repeated.")
    if expected is not None and (unmatched := set(ids).symmetric_difference(expected)):
        raise RunError(
            f"{path}: {len(unmatched)} ids are missing or extra, such as {min(unmatched)!r}."
        )
