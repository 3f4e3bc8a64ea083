"""Files of questions: ids and texts kept as written, and labels as 0 or 1."""

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np

from quora_han.base.errors import InputError
from quora_han.base.logs import log
from quora_han.data.labels import binary_labels
from quora_han.data.streams import brief_repr
from quora_han.data.tables import read_table

MAX_QUESTION_CHARS = 1_000_000
TABLE_SUFFIXES = (".csv", ".csv.zip", ".csv.gz", ".zip", ".tsv", ".tsv.zip", ".tsv.gz")


@dataclass(frozen=True)
class Columns:
    """How to read a file. An empty `id_column` numbers the rows from 0."""

    id_column: str = "qid"
    text_column: str = "question_text"
    label_column: str = "target"
    positive_label: str = "1"
    encoding: str = "utf-8"


@dataclass
class Questions:
    ids: list[str]
    texts: list[str]
    labels: np.ndarray | None

    def __len__(self) -> int:
        return len(self.ids)

    def take(self, rows: np.ndarray) -> "Questions":
        """The rows picked by an array of positions, or by a boolean mask."""
        picked = np.arange(len(self))[rows].tolist() if len(rows) else []
        return Questions(
            [self.ids[row] for row in picked],
            [self.texts[row] for row in picked],
            None if self.labels is None else self.labels[picked],
        )


def find_table(folder: Path, stem: str) -> Path | None:
    """The folder's table called `stem`, plain or compressed, in any letter case."""
    files = sorted(path for path in folder.glob("*") if path.is_file() or path.is_symlink())
    by_name = {path.name.lower(): path for path in files}
    names = (stem.lower() + suffix for suffix in TABLE_SUFFIXES)
    return next((by_name[name] for name in names if name in by_name), None)


def identified_rows(
    path: Path, columns: Columns, wanted: dict[str, str]
) -> Iterator[tuple[int, str, Sequence[str]]]:
    """Yield (line, id, values). The values start with those of `wanted`, text first."""
    has_text = "text_column" in wanted
    if columns.id_column:
        wanted = wanted | {"id_column": columns.id_column}
    first_lines: dict[str, int] = {}
    for number, (line, values) in enumerate(read_table(path, wanted, columns.encoding)):
        if has_text and len(values[0]) > MAX_QUESTION_CHARS:
            raise InputError(
                f"{path}, line {line}: the question has {len(values[0]):,} characters, past the "
                f"limit of {MAX_QUESTION_CHARS:,}. Shorten it, or remove the row."
            )
        if not columns.id_column:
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


def read_questions(path: Path, columns: Columns, *, labelled: bool) -> Questions:
    wanted = {"text_column": columns.text_column}
    if labelled:
        wanted["label_column"] = columns.label_column
    ids, texts, spellings, lines = [], [], [], array("q")
    for line, question_id, values in identified_rows(path, columns, wanted):
        ids.append(question_id)
        texts.append(values[0])
        if labelled:
            spellings.append(values[1])
            lines.append(line)
    if not any(map(str.strip, texts)):
        log.warning("%s: every question is empty. Check the setting text_column.", path)
    labels = binary_labels(path, spellings, lines, columns.positive_label) if labelled else None
    return Questions(ids, texts, labels)


def iter_questions(path: Path, columns: Columns, chunk_rows: int) -> Iterator[Questions]:
    """Stream a file without its labels. A fault is raised when its chunk is reached."""
    rows = identified_rows(path, columns, {"text_column": columns.text_column})
    while chunk := list(islice(rows, chunk_rows)):
        yield Questions([row[1] for row in chunk], [row[2][0] for row in chunk], None)


def read_ids(path: Path, columns: Columns) -> list[str]:
    """The ids of a file that need hold no questions, such as sample_submission.csv."""
    return [question_id for _, question_id, _ in identified_rows(path, columns, {})]


def check_classes(path: Path, labels: np.ndarray, folds: int) -> None:
    """Refuse labels that cannot give every fold both classes."""
    positives = int(np.count_nonzero(labels))
    counts = {"positive": positives, "negative": len(labels) - positives}
    for kind, count in counts.items():
        if count == 0:
            raise InputError(
                f"{path}: one class only, as no row is {kind}. Add rows of both classes, "
                "or check the settings label_column and positive_label."
            )
    for kind, count in counts.items():
        if count < folds:
            raise InputError(
                f"{path}: fewer {kind} rows ({count}) than folds ({folds}). "
                "Add rows, or lower the setting folds."
            )
