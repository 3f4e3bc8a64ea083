"""Checks a submission as Kaggle would."""

import csv
from collections.abc import Sequence
from pathlib import Path

from quora_han.base.errors import RunError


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
