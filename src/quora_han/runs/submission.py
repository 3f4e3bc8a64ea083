"""Checks a submission as Kaggle would."""

import csv
from collections.abc import Sequence
from pathlib import Path

from quora_han.base.errors import RunError


def check_submission(path: Path, expected_ids: Sequence[str] | None) -> int:
    """Return the number of rows, or raise a RunError that says why Kaggle would refuse them."""
    ids = []
    with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        reader = csv.reader(file)
        if next(reader, None) != ["qid", "prediction"]:
            raise RunError(f"{path}, line 1: the header is not qid,prediction.")
        for row in reader:
            if len(row) != 2 or row[1] not in ("0", "1"):
                raise RunError(f"{path}, line {reader.line_num}: not an id and a 0 or 1.")
            ids.append(row[0])
    if not ids or len(set(ids)) < len(ids):
        raise RunError(f"{path}: {'an id is repeated' if ids else 'no rows'}.")
    if expected_ids is not None and (unmatched := set(ids).symmetric_difference(expected_ids)):
        raise RunError(
            f"{path}: {len(unmatched)} ids are missing or extra, such as {min(unmatched)!r}."
        )
    return len(ids)
