"""Checks a submission that a kernel wrote, as the competition would before it scores it."""

import csv
from collections.abc import Sequence
from pathlib import Path

from quora_han.core.errors import RunError, counted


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
        strays = counted(len(unmatched), "id is", "ids are")
        raise RunError(f"{path}: {strays} missing or extra, such as {min(unmatched)!r}.")
