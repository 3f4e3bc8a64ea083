"""Writes result tables, and checks a submission as Kaggle would."""

import csv
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from quora_han.base.errors import RunError
from quora_han.base.files import atomic_path


def write_rows(path: Path, header: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    """Python prints a float in the fewest digits that read back exactly."""
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(header)
        writer.writerows(rows)


def write_table(path: Path, ids: Sequence[str], **columns: np.ndarray) -> None:
    rows = zip(ids, *(values.tolist() for values in columns.values()), strict=True)
    with atomic_path(path) as partial:
        write_rows(partial, ["qid", *columns], rows)


def write_submission(path: Path, ids: Sequence[str], predicted: np.ndarray) -> None:
    with atomic_path(path) as partial:
        rows = zip(ids, predicted.astype(int).tolist(), strict=True)
        write_rows(partial, ["qid", "prediction"], rows)
        check_submission(partial, ids)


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
