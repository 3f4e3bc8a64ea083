"""Every out-of-fold mistake with its text, as a table to read and to mend labels from."""

import csv
import io
import re
from pathlib import Path

import numpy as np

from quora_han.core.errors import InputError
from quora_han.core.files import is_stream, write_output
from quora_han.training.folder import check_output
from quora_han.training.run import Run, read_training_rows

# A spreadsheet would run a cell that starts like this as a formula.
FORMULA_START = re.compile(r"[\t\r]|\s*[=+\-@＝＋－＠]")


def write_mistakes(run: Run, out: Path, source: Path | None) -> tuple[int, int]:
    """Write the mistakes, the largest loss first. `source` is the training table, if it has moved.

    Returns how many there are, and how many of them are likely label errors.
    """
    check_output(out)
    task = run.task
    oof = run.oof()
    tables, questions, _ = read_training_rows(run, oof["qid"].tolist(), source)
    if out.resolve() in {table.path.resolve() for table in (tables.train, tables.test) if table}:
        raise InputError(f"{out}: this is the run's input. Choose another --out.")

    predictions = run.tuned_answers(oof)
    is_wrong = (predictions.targets != predictions.decided).any(axis=1)
    worst_first = np.argsort(-task.row_losses(predictions).sum(axis=1), kind="stable")
    rows = worst_first[is_wrong[worst_first]]
    wrong = predictions.take(rows)
    quoted = wrong.probabilities[np.arange(len(rows)), task.mistaken_outputs(wrong)]
    label_errors = task.likely_label_errors(predictions)[rows]
    columns = {
        "rank": range(1, len(rows) + 1),
        "qid": [as_text(questions.ids[row]) for row in rows],
        "fold": oof["fold"].to_numpy()[rows].tolist(),
        "label": map(as_text, task.answer_names(wrong.targets)),
        "prediction": map(as_text, task.answer_names(wrong.decided)),
        "probability": quoted.tolist(),
        "likely_label_error": label_errors.astype(int).tolist(),
        "text": [as_text(questions.texts[row]) for row in rows],
    }

    content = io.StringIO()
    if not is_stream(out):
        content.write("\ufeff")  # Without the byte-order mark, Excel would not read it as UTF-8.
    writer = csv.writer(content)
    writer.writerow(columns)
    writer.writerows(zip(*columns.values(), strict=True))
    write_output(out, content.getvalue())
    return len(rows), int(label_errors.sum())


def as_text(cell: str) -> str:
    """The cell, with the apostrophe that keeps a spreadsheet from running it if it needs one."""
    return f"'{cell}" if FORMULA_START.match(cell) else cell
