"""Every out-of-fold mistake with its text, as a table to read and mend labels from."""

import csv
import io
import re
from pathlib import Path

import numpy as np

from quora_han.core.errors import InputError
from quora_han.core.files import is_stream, write_output
from quora_han.tasks.multilabel import class_names
from quora_han.tasks.task import Task
from quora_han.training.folder import check_output
from quora_han.training.run import Run, labelled_rows_of

HEADER = ("rank", "qid", "fold", "label", "prediction", "probability", "likely_label_error", "text")
FORMULA_START = re.compile(r"[\t\r]|\s*[=+\-@＝＋－＠]")


def write_mistakes(run: Run, out: Path, source: Path | None) -> tuple[int, int]:
    """Returns how many there are, and how many of them are likely label errors."""
    check_output(out)
    task, table = run.task, run.oof()
    tables, rows, _ = labelled_rows_of(run, table["qid"].tolist(), source)
    if out.resolve() in {table.path.resolve() for table in (tables.train, tables.test) if table}:
        raise InputError(f"{out}: this is the run's input. Choose another --out.")
    targets, chances, _ = run.answers(table)
    decided = task.decide(chances, run.decision)
    order = np.argsort(-task.loss(targets, task.logits(chances), 1).sum(axis=1), kind="stable")
    order = order[(targets != decided).any(axis=1)[order]]
    doubted = likely_label_errors(task, targets, chances, decided)[order]
    # A row's probability is that of its output which lies furthest from the label.
    gaps = np.where(targets != decided, np.abs(targets - chances), -1)
    output = (chances if task.exclusive else gaps)[order].argmax(axis=1)
    columns = (
        range(1, len(order) + 1),
        (as_text(rows.ids[at]) for at in order),
        table["fold"].to_numpy()[order].tolist(),
        *(map(as_text, class_names(task, part[order])) for part in (targets, decided)),
        chances[order, output].tolist(),
        doubted.astype(int).tolist(),
        (as_text(rows.texts[at]) for at in order),
    )
    csv.writer(content := io.StringIO()).writerows([HEADER, *zip(*columns, strict=True)])
    # Without the byte-order mark, Excel would not read it as UTF-8.
    write_output(out, "\ufeff" * (not is_stream(out)) + content.getvalue())
    return len(order), int(doubted.sum())


def likely_label_errors(
    task: Task, targets: np.ndarray, chances: np.ndarray, decided: np.ndarray
) -> np.ndarray:
    """The model is surer of the wrong answer than it is, on average, of that answer when right.

    This is a stricter form of confident learning (Northcutt et al. 2021).
    """
    doubted = np.zeros(targets.shape, bool)
    for answer, sureness in [(1, chances), (0, 1 - chances)][: 1 if task.link == "softmax" else 2]:
        is_right = (decided == answer) & (targets == answer)
        total, rows = (sureness * is_right).sum(axis=0), is_right.sum(axis=0)
        usual = np.where(rows, total / np.maximum(rows, 1), np.inf)
        doubted |= (decided == answer) & ~is_right & (sureness >= usual)
    return doubted.max(axis=1)


def as_text(cell: str) -> str:
    """A spreadsheet would run a cell that starts as a formula does."""
    return f"'{cell}" if FORMULA_START.match(cell) else cell
