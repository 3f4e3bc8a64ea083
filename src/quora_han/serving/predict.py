"""The `predict` command: a table of answers for a file or a pipe of any size."""

import csv
import io
import operator
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np

from quora_han.core.errors import InputError, brief_list
from quora_han.core.files import Json, is_stream, user_output
from quora_han.core.logs import log, log_only_to, progress_bar
from quora_han.core.settings import RunSettings, Trait, setting_names, text_columns
from quora_han.data.columns import log_columns, with_columns_of_run
from quora_han.data.questions import (
    TextRow,
    chunks_as_they_come,
    line_rows,
    rows_of_chunk,
    text_rows,
)
from quora_han.data.rows import Rows, cells_size, other_cells, sized_chunks
from quora_han.data.spreadsheet import as_text
from quora_han.data.table_files import is_pipe, opened_pipe
from quora_han.serving.scorer import Scorer
from quora_han.tasks.task import Cells

READING_SETTINGS = setting_names(Trait.READING)


@dataclass(frozen=True)
class AnswerForm:
    """What the user asks of the output, beside its usual columns."""

    threshold: float | None = None  # In place of the model's own.
    top: int | None = None  # So many of the likeliest classes, in place of a column for each.
    keep: tuple[str, ...] = ()  # The input's columns to copy. One entry may list several, as A,B.

    def kept_columns(self) -> list[str]:
        """Each column's name, once."""
        names = (name.strip() for entry in self.keep for name in entry.split(","))
        return list(dict.fromkeys(filter(None, names)))


def predict_file(
    scorer: Scorer,
    source: Path,
    out: Path,
    overrides: Json,
    lines: bool = False,
    form: AnswerForm | None = None,
) -> int:
    """Write each row's id, probabilities and prediction, and return the number of rows.

    `source` is a table of any size, or with `lines` a text on each line. It may be a pipe, and the
    answers then come as the rows do. `overrides` are settings that say how to read it.
    """
    form = form or AnswerForm()
    table = AnswerTable(scorer, form, is_for_spreadsheets=not is_stream(out))
    if lines and other_cells(scorer.settings):
        names = brief_list([*text_columns(scorer.settings), *scorer.settings.feature_columns])
        raise InputError(f"This model reads the columns {names}. Pass a table, without --lines.")
    if lines and form.keep:
        raise InputError("--keep copies columns, and a file of lines has none. Pass a table.")
    is_piped = is_pipe(source)
    with ExitStack() as stack:
        if is_piped:
            source = stack.enter_context(opened_pipe(source, once=lines))
        read_rows: Callable[[], Iterable[TextRow]]
        if lines:
            check_overrides(overrides, ["encoding"])
            read_rows = partial(line_rows, source, RunSettings(**overrides))
        else:
            settings = reading_settings(scorer, source, overrides, READING_SETTINGS)
            kept = [("--keep", name) for name in table.kept]
            read_rows = partial(text_rows, source, settings, also=kept)
        # A first pass over a file finds any fault in seconds, before the slow work.
        with log_only_to():  # The second pass gives the same warnings.
            total = None if is_piped else sum(1 for _ in read_rows())

        file = stack.enter_context(user_output(out))
        bar = None
        if not is_stream(out):  # There it would be mixed up with the answers.
            bar = stack.enter_context(progress_bar("predict", total, unit="row"))
        write_rows(file, [table.header])
        in_chunks = chunks_as_they_come if is_piped else sized_chunks
        done = 0
        for chunk in in_chunks(read_rows(), row_size):
            write_rows(file, zip(*table.columns(chunk), strict=True))
            done += len(chunk)
            if bar is not None:
                bar.update(len(chunk))
    if table.escaped_cells:
        log.warning(
            f"{out}: {table.escaped_cells:,} kept cells gained an apostrophe, so that a "
            "spreadsheet does not run them as formulas. For exact copies, write to a pipe"
        )
    return done


class AnswerTable:
    """The output, a chunk of rows at a time: the id, any kept columns, and then the answers."""

    def __init__(self, scorer: Scorer, form: AnswerForm, is_for_spreadsheets: bool) -> None:
        self.scorer = scorer
        self.form = form
        self.kept = form.kept_columns()
        self.is_for_spreadsheets = is_for_spreadsheets
        self.escaped_cells = 0
        self.thresholds = scorer.decision
        if form.threshold is not None:
            self.thresholds = scorer.task.thresholds_at(form.threshold)

        answer_names = list(self.answers([]))
        if taken := [name for name in self.kept if name in answer_names]:
            raise InputError(
                f"--keep {taken[0]}: the output has a column of that name already. Rename it in "
                "the input."
            )
        # A kept `qid` is the input's own, so it stands in for the one that would be added.
        self.adds_ids = "qid" not in self.kept
        self.header = [*(["qid"] if self.adds_ids else []), *self.kept, *answer_names]

    def columns(self, rows: list[TextRow]) -> list[Cells]:
        """The cells of these rows, for each name in `header`."""
        columns: list[Cells] = [[row_id for _, row_id, _, _ in rows]] if self.adds_ids else []
        first = other_cells(self.scorer.settings)
        for place in range(first, first + len(self.kept)):
            columns.append(self.copied([values[place] for *_, values in rows]))
        return [*columns, *self.answers(rows).values()]

    def copied(self, cells: list[str]) -> list[str]:
        """A kept column as it is written."""
        if not self.is_for_spreadsheets:
            return cells
        safe = list(map(as_text, cells))
        self.escaped_cells += sum(map(operator.ne, safe, cells))
        return safe

    def answers(self, rows: list[TextRow]) -> dict[str, Cells]:
        """The model's own columns, by name."""
        task = self.scorer.task
        probabilities = self.scorer.probabilities(rows_of_chunk(rows, self.scorer.settings))
        decided = task.decide_or_abstain(probabilities, self.thresholds)
        if not self.form.top:
            return task.output_table(probabilities, decided)
        names, values = task.best_classes(probabilities, self.form.top)
        if not names.shape[1]:
            raise InputError(f"--top ranks classes, and a {task.name} has none. Leave it out.")
        table: dict[str, Cells] = {}
        for place in range(names.shape[1]):
            table[f"top{place + 1}"] = names[:, place].tolist()
            table[f"top{place + 1}_probability"] = values[:, place].tolist()
        return table | {"prediction": task.predictions(decided).tolist()}


def probabilities_with_progress(scorer: Scorer, rows: Rows) -> np.ndarray:
    """`Scorer.probabilities`, with a progress bar if it takes a while."""
    chunks = list(rows.chunks())
    bar = progress_bar("predict", len(chunks), iterable=chunks, unit="chunk", delay=1)
    return np.concatenate(list(map(scorer.probabilities, bar)))


def reading_settings(
    scorer: Scorer, source: Path, overrides: Json, allowed: Sequence[str]
) -> RunSettings:
    """How to read `source`: as the model's training table was, but for the `allowed` overrides."""
    check_overrides(overrides, allowed)
    trained = scorer.settings
    if overrides.get("text_column" if trained.pair_columns else "pair_columns"):
        reads, option = ("a pair", "--pair A,B") if trained.pair_columns else ("one text", "--text")
        raise InputError(f"This model reads {reads} from each row. Name that with {option}.")
    if len(overrides.get("pair_columns", trained.pair_columns)) != len(trained.pair_columns):
        raise InputError("A pair takes two different columns, as in --pair first,second.")
    settings = with_columns_of_run(trained, source, overrides)
    if (settings.id_column, settings.text_column) != (trained.id_column, trained.text_column):
        log_columns(settings, ("id_column", "text_column"))
    return settings


def check_overrides(overrides: Json, allowed: Sequence[str]) -> None:
    """Refuse a setting that is not among the `allowed`."""
    for key in sorted(overrides):
        if key not in allowed:
            is_for_tables = key in READING_SETTINGS
            cause = "has no meaning with --lines" if is_for_tables else "was fixed by training"
            raise InputError(f"{key} {cause}. Only {', '.join(allowed)} can be set here.")


def row_size(row: TextRow) -> int:
    """The size of a row's cells, by which a chunk fills."""
    _, _, text, others = row
    return cells_size([text, *others])


def write_rows(file: IO[bytes], rows: Iterable[Iterable[object]]) -> None:
    """Write rows as CSV and flush them, so that the reader of a pipe has them at once."""
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    file.write(text.getvalue().encode())
    file.flush()
