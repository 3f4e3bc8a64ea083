"""Predicting, as a run and an exported model both do it: from a list of texts, or from a file."""

import csv
import io
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import IO

import numpy as np

from quora_han.core.errors import InputError, brief_list
from quora_han.core.files import Json, is_stream, user_output
from quora_han.core.logs import log_only_to, progress_bar
from quora_han.core.settings import RunSettings, Trait, setting_names, text_columns
from quora_han.data.columns import log_columns, with_columns_of_run
from quora_han.data.questions import (
    TextRow,
    chunks_as_they_come,
    line_rows,
    rows_of_chunk,
    text_rows,
)
from quora_han.data.rows import GivenRows, Rows, cells_size, checked_rows, other_cells, sized_chunks
from quora_han.data.table_files import is_pipe, opened_pipe
from quora_han.models.features import Texts
from quora_han.tasks.blend import Blend
from quora_han.tasks.task import Cells, Task, Thresholds

READING_SETTINGS = setting_names(Trait.READING)


def as_thresholds(threshold: float | list[float] | None) -> Thresholds:
    """A stored threshold as an array, with one for each output or none at all."""
    return np.array([] if threshold is None else threshold, float, ndmin=1)


class Scorer(ABC):
    """A finished model. It blends its members and decides, a chunk of texts at a time."""

    classes: list[str]
    threshold: float | list[float] | None  # A list for labels. None where the likeliest class wins.
    prior: list[float] | None  # The answer for a text without words. A version 1 run has none.
    task: Task
    blend: Blend
    settings: RunSettings
    chunk_chars: int | None = None  # The size of a chunk, if it is not the usual one.

    @abstractmethod
    def texts(self, rows: Rows) -> Texts:
        """The rows, ready for the members to make their features of."""

    @abstractmethod
    def member_probabilities(self, texts: Texts) -> np.ndarray:
        """Each member's mean over its models, (texts, outputs, members)."""

    def holds(self, path: Path) -> bool:
        """Whether writing to `path` would damage the model."""
        return False

    def input_paths(self) -> list[Path]:
        """Where the files that training read were, as far as the model knows."""
        return []

    def input_digests(self) -> list[str]:
        """The SHA-256 of each table that training read, as far as the model knows."""
        return []

    @property
    def decision(self) -> Thresholds:
        """`threshold` in the form that the task decides by."""
        return as_thresholds(self.threshold)

    def predict_proba(self, texts: GivenRows) -> np.ndarray:
        """Each text's probability of being positive, or a column for each of `classes`.

        A model with a pair or side columns takes a DataFrame or a list of dicts, and one with only
        a pair a list of tuples too. A regression gives its estimates, before any cut points.
        """
        return self.task.squeeze(self.probabilities(texts))

    def predict(self, texts: GivenRows) -> np.ndarray:
        """For each text: 1 or 0 of two classes, its class, its labels joined by `|`, or numbers."""
        return self.task.predictions(self.task.decide(self.probabilities(texts), self.decision))

    def probabilities(self, texts: GivenRows) -> np.ndarray:
        """The same as `predict_proba`, but always (texts, outputs)."""
        return self.blended(texts, self.member_probabilities)

    def blended(self, texts: GivenRows, members: Callable[[Texts], np.ndarray]) -> np.ndarray:
        """The blend, (texts, outputs), of the probabilities that `members` gives for each chunk."""
        parts = [np.empty((0, self.task.outputs))]
        for rows in checked_rows(texts, self.settings).chunks(self.chunk_chars):
            chunk = self.texts(rows)
            probabilities = self.blend(members(chunk))
            if self.prior:
                probabilities[chunk.blank_rows()] = self.prior
            parts.append(probabilities)
        return np.concatenate(parts)


def predict_file(
    scorer: Scorer,
    source: Path,
    out: Path,
    overrides: Json,
    lines: bool = False,
    threshold: float | None = None,
) -> int:
    """Write each row's id, probabilities and prediction, and return the number of rows.

    `source` is a table of any size, or with `lines` a text on each line. It may be a pipe, and the
    answers then come as the rows do. `overrides` are settings that say how to read it.
    """
    thresholds = scorer.decision if threshold is None else scorer.task.thresholds_at(threshold)
    if lines and other_cells(scorer.settings):
        names = brief_list([*text_columns(scorer.settings), *scorer.settings.feature_columns])
        raise InputError(f"This model reads the columns {names}. Pass a table, without --lines.")
    is_piped = is_pipe(source)
    with ExitStack() as stack:
        if is_piped:
            source = stack.enter_context(opened_pipe(source, once=lines))
        read_rows: Callable[[Path, RunSettings], Iterable[TextRow]]
        if lines:
            check_overrides(overrides, ["encoding"])
            settings = RunSettings(**overrides)
            read_rows = line_rows
        else:
            settings = reading_settings(scorer, source, overrides, READING_SETTINGS)
            read_rows = text_rows
        # A first pass over a file finds any fault in seconds, before the slow work.
        with log_only_to():  # The second pass gives the same warnings.
            total = None if is_piped else sum(1 for _ in read_rows(source, settings))

        file = stack.enter_context(user_output(out))
        bar = None
        if not is_stream(out):  # There it would be mixed up with the answers.
            bar = stack.enter_context(progress_bar("predict", total, unit="row"))
        write_rows(file, [list(answer_table(scorer, [], thresholds))])
        in_chunks = chunks_as_they_come if is_piped else sized_chunks
        done = 0
        for chunk in in_chunks(read_rows(source, settings), row_size):
            write_rows(file, zip(*answer_table(scorer, chunk, thresholds).values(), strict=True))
            done += len(chunk)
            if bar is not None:
                bar.update(len(chunk))
    return done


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


def answer_table(scorer: Scorer, rows: list[TextRow], thresholds: Thresholds) -> dict[str, Cells]:
    """The output's columns for these rows, by name. With no rows, it only shows the header."""
    ids = [row_id for _, row_id, _, _ in rows]
    probabilities = scorer.probabilities(rows_of_chunk(rows, scorer.settings))
    decided = scorer.task.decide(probabilities, thresholds)
    return {"qid": ids, **scorer.task.output_table(probabilities, decided)}


def write_rows(file: IO[bytes], rows: Iterable[Iterable[object]]) -> None:
    """Write rows as CSV and flush them, so that the reader of a pipe has them at once."""
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    file.write(text.getvalue().encode())
    file.flush()
