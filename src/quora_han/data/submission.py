"""A submission in the form of the competition's sample: its header, order and spellings.

Checks a submission as Kaggle would.
"""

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
from quora_han.tasks.multilabel import class_names
from quora_han.tasks.task import Task

OPPOSITES = (("0", "1"), ("false", "true"), ("no", "yes"), ("n", "y"), ("negative", "positive"))
CASES = (str, str.lower, str.upper, str.title)


@dataclass
class SubmissionForm:
    header: list[str]
    columns: list[Sequence[str]]  # As the sample has them. Those that hold no answer are kept.
    rows: np.ndarray  # The test row for each of the sample's.
    answers: dict[int, int | None]  # Each column's class, or None for the one that has them all.

    def __call__(
        self, task: Task, ids: list[str], chances: np.ndarray, decided: np.ndarray
    ) -> Table:
        columns = list(map(list, self.columns))
        chances, decided = task.by_class(chances[self.rows]), task.by_class(decided[self.rows])
        shown = {cell.strip() for at in self.answers for cell in set(self.columns[at])}
        for at, own in self.answers.items():
            if task.is_graded and (own is not None or task.outputs == 1):
                columns[at] = chances[:, -1 if own is None else own].tolist()
            elif own is not None:
                spelled = np.array(two_spellings(("0", "1"), shown), object)
                columns[at] = spelled[decided[:, own].astype(int)].tolist()
            elif task.exclusive:
                spell = two_spellings if task.outputs == 1 else class_spellings
                spelled = np.array(spell(task.classes, shown), object)
                columns[at] = spelled[decided.argmax(axis=1)].tolist()
            else:
                columns[at] = class_names(task, decided, separator_in(shown, task.classes))
        return self.header, columns


def class_spellings(classes: Sequence[str], shown: set[str]) -> list[str]:
    """The sample's own where it shows them, and the rest in the same style."""
    own = {label_key(spelling): spelling for spelling in sorted(shown)}
    pairs = [(name, own[label_key(name)]) for name in classes if label_key(name) in own]
    style = next((case for case in CASES if all(case(a) == b for a, b in pairs)), str)
    return [own.get(label_key(name), style(name)) for name in classes]


def two_spellings(classes: Sequence[str], shown: set[str]) -> list[str]:
    """The negative and the positive. A sample may say 0 or False where training said otherwise."""
    if shown <= set(classes) - {""}:
        return list(classes)
    first = min(shown)
    if decimals := re.fullmatch(r"[01]([.,]0+)", first):
        return [f"0{decimals[1]}", f"1{decimals[1]}"]
    is_ours = label_key(first) in map(label_key, classes) and label_key(first) not in ("0", "1")
    for pair in () if is_ours else OPPOSITES:
        for case in CASES:
            if first in (spelled := list(map(case, pair))):
                return spelled
    return ["0", "1"] if is_fraction(first) else class_spellings(classes, shown)


def is_fraction(cell: str) -> bool:
    return bool(re.fullmatch(r"0?\.\d*[1-9]\d*", cell))


def separator_in(shown: set[str], classes: Sequence[str]) -> str:
    lists = shown - set(classes)
    return next((mark for mark in "|;, " if any(mark in cell for cell in lists)), "|")


def filled_columns(sample: Table) -> tuple[list[str], list[Sequence[str]]]:
    filled = [
        (name.strip(), cells) for name, cells in zip(*sample, strict=True) if name or any(cells)
    ]
    return [name for name, _ in filled], [cells for _, cells in filled]


def submission_form(
    path: Path,
    sample: Table,
    task: Task,
    test_ids: list[str],
    settings: RunSettings,
    copied: set[str],
) -> SubmissionForm | None:
    """`copied` are the keys of the test file's columns. None means that the sample is no help."""
    header, columns = filled_columns(sample)
    keys, id_column = list(map(column_key, header)), settings.id_column
    id_at = keys.index(column_key(id_column)) if id_column and column_key(id_column) in keys else 0
    has_id = id_column or (keys[1:] and label_key(header[0]) not in map(label_key, task.classes))
    others = [at for at in range(len(keys)) if keys[at] and (at != id_at or not has_id)]
    answers = answer_columns(
        header, [at for at in others if keys[at] not in copied] or others, task
    )
    if not answers and (label := column_key(str(settings.label_column))) in keys:
        answers = {keys.index(label): None}
    if not answers or (not id_column and keys[0] in copied):
        cause = "ids, which id_column leaves out" if answers else "columns that fit no answer"
        log.warning(
            f"{path} has {cause} ({brief_list(list(map(brief_repr, header)))}), so the "
            "submission's header differs from it"
        )
        return None
    first = next(iter(answers))
    if (
        not task.is_graded
        and is_fraction(columns[first][0])
        and columns[first][0] not in task.classes
    ):
        log.warning(
            f"{path} holds probabilities, but with metric={task.metric} the submission holds "
            "decisions. If the competition scores them, pass --set metric=auc or metric=log_loss"
        )
    if task.is_graded and task.outputs > 1 and answers[first] is None:
        log.warning(f"{path} has no column for each class, so the submission holds decisions")
    rows = sample_rows(path, columns[id_at], test_ids, bool(id_column))
    return SubmissionForm(header, columns, rows, answers)


def answer_columns(header: list[str], others: list[int], task: Task) -> dict[int, int | None]:
    def key(name: str) -> str:
        return column_key(label_key(name))

    if len(others) == 1:
        return {others[0]: None}
    numbers = {key(name): number for number, name in enumerate(task.classes)}
    found: dict[int, int | None] = {}
    for at in others:  # A class may follow a prefix, as in class_3.
        starts = [0, *(mark.end() for mark in re.finditer(r"[_:. -]|\D(?=\d)", header[at]))]
        named = (numbers.get(key(header[at][start:])) for start in starts)
        found[at] = next((number for number in named if number is not None), None)
    known = [number for number in found.values() if number is not None]
    if len(set(known)) < max(len(known), 2):
        return {}
    # A class that training never saw keeps the sample's own values.
    return {at: number for at, number in found.items() if number is not None}


def sample_rows(path: Path, ids: Sequence[str], test_ids: list[str], by_id: bool) -> np.ndarray:
    places, ids = {own: row for row, own in enumerate(test_ids)}, list(map(str.strip, ids))
    if by_id and (unmatched := places.keys() ^ ids):
        raise InputError(
            f"{path} and the test file differ in {len(unmatched)} ids, such as "
            f"{min(unmatched)!r}. Download both again, or remove {path.name}."
        )
    if len(ids) != len(test_ids):
        raise InputError(
            f"{path} has {len(ids)} rows, and the test file {len(test_ids)}. "
            f"Download both again, or remove {path.name}."
        )
    return np.array([places[own] for own in ids]) if by_id else np.arange(len(ids))


def check_submission(path: Path, expected_ids: Sequence[str] | None) -> int:
    """Return the number of rows, or raise a RunError that says why Quora's contest would refuse."""
    rows = submission_rows(path, ["qid", "prediction"])
    if wrong := [line for line, row in rows if row[1] not in ("0", "1")]:
        raise RunError(f"{path}, line {wrong[0]}: not an id and a 0 or 1.")
    return check_ids(path, [row[0] for _, row in rows], expected_ids)


def check_against_sample(path: Path, header: list[str] | None, ids: Sequence[str] | None) -> int:
    """The same for any competition, as far as its sample's header and first column are known."""
    rows = submission_rows(path, header)
    is_keyed = ids is not None and len(set(ids)) == len(ids)
    return check_ids(path, [row[0] for _, row in rows], ids) if is_keyed else len(rows)


def submission_rows(path: Path, header: list[str] | None) -> list[tuple[int, list[str]]]:
    with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        reader = csv.reader(file)
        if (found := next(reader, [])) != (header or found):
            raise RunError(f"{path}, line 1: the header is not {','.join(header or ())}.")
        rows = [(reader.line_num, row) for row in reader]
    if wrong := [line for line, row in rows if len(row) != len(found)]:
        raise RunError(f"{path}, line {wrong[0]}: not as many fields as the header has.")
    if not rows:
        raise RunError(f"{path}: no rows.")
    return rows


def check_ids(path: Path, ids: list[str], expected: Sequence[str] | None) -> int:
    if len(set(ids)) < len(ids):
        raise RunError(f"{path}: an id is repeated.")
    if expected is not None and (unmatched := set(ids).symmetric_difference(expected)):
        raise RunError(
            f"{path}: {len(unmatched)} ids are missing or extra, such as {min(unmatched)!r}."
        )
    return len(ids)
