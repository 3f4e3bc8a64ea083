"""What a run and an exported model both do.

Scores a table of any size, or lines of text, from a file or as they come down a pipe.
"""

import csv
import io
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import IO, Any

import numpy as np

from quora_han.core.errors import InputError
from quora_han.core.files import Json, is_stream, user_output
from quora_han.core.logs import progress_bar
from quora_han.core.settings import RunSettings
from quora_han.data.columns import log_columns, with_columns_of_run
from quora_han.data.questions import (
    TextRow,
    checked_texts,
    chunks_as_they_come,
    line_rows,
    sized_chunks,
    text_rows,
)
from quora_han.data.table_files import is_pipe, opened_pipe
from quora_han.models.features import Texts
from quora_han.tasks.blend import Blend
from quora_han.tasks.task import Task, Thresholds


def as_thresholds(threshold: float | list[float] | None) -> Thresholds:
    return np.array([] if threshold is None else threshold, float, ndmin=1)


class Scorer(ABC):
    classes: list[str]
    threshold: Any  # A number; one for each label; or None where the likeliest class wins.
    prior: list[float] | None  # For a text without words. A version 1 run asks its models.
    task: Task
    blend: Blend
    settings: RunSettings
    chunk_chars: int | None = None

    @abstractmethod
    def texts(self, strings: list[str]) -> Texts: ...

    @abstractmethod
    def member_probabilities(self, texts: Texts) -> np.ndarray:
        """(rows, outputs, members)."""

    @property
    def decision(self) -> Thresholds:
        return as_thresholds(self.threshold)

    def holds(self, path: Path) -> bool:
        """Whether writing there would damage it."""
        return False

    def predict_proba(self, texts: Iterable[str]) -> np.ndarray:
        """Each text's probability of being positive, or a column for each of `classes`."""
        return self.task.plain(self.probabilities(texts))

    def predict(self, texts: Iterable[str]) -> np.ndarray:
        """For each text: 1 or 0 in a binary task, its class, or its labels joined by `|`."""
        return self.task.predictions(self.task.decide(self.probabilities(texts), self.decision))

    def probabilities(self, texts: Iterable[str]) -> np.ndarray:
        return self.blended(texts, self.member_probabilities)

    def blended(self, texts: Iterable[str], members: Callable[[Texts], np.ndarray]) -> np.ndarray:
        parts = [np.empty((0, self.task.outputs))]
        for chunk in map(self.texts, sized_chunks(checked_texts(texts), len, self.chunk_chars)):
            parts.append(self.blend(members(chunk)))
            if self.prior:
                parts[-1][chunk.wordless()] = self.prior
        return np.concatenate(parts)


READING_SETTINGS = ("id_column", "text_column", "encoding", "header", "quoting")


def check_overrides(overrides: Json, allowed: Sequence[str]) -> None:
    if other := sorted(set(overrides) - set(allowed)):
        cause = "has no meaning with --lines"
        cause = cause if other[0] in READING_SETTINGS else "was fixed by training"
        raise InputError(f"{other[0]} {cause}. Only {', '.join(allowed)} can be set here.")


def reading_settings(
    scorer: Scorer, source: Path, overrides: Json, allowed: Sequence[str]
) -> RunSettings:
    check_overrides(overrides, allowed)
    before, now = scorer.settings, with_columns_of_run(scorer.settings, source, overrides)
    if (now.id_column, now.text_column) != (before.id_column, before.text_column):
        log_columns(now, ("id_column", "text_column"))
    return now


def chosen_thresholds(scorer: Scorer, threshold: float | None) -> Thresholds:
    if threshold is None:
        return scorer.decision
    if not scorer.decision.size:
        raise InputError("--threshold has no meaning where the likeliest class wins. Leave it out.")
    if not 0 <= threshold <= 1:
        raise InputError(f"--threshold must be from 0 to 1, not {threshold}.")
    return np.full_like(scorer.decision, threshold)


def predict_file(
    scorer: Scorer,
    source: Path,
    out: Path,
    overrides: Json,
    lines: bool = False,
    threshold: float | None = None,
) -> int:
    """Write each row's id, probabilities and prediction, and return the number of rows."""
    is_piped, decision, task = is_pipe(source), chosen_thresholds(scorer, threshold), scorer.task
    if scorer.holds(out) or (not is_piped and out.resolve() == source.resolve()):
        raise InputError(f"{out}: this is the input, or part of the model. Choose another --out.")
    with opened_pipe(source, once=lines) if is_piped else nullcontext(source) as path:
        if lines:
            check_overrides(overrides, ["encoding"])
            read, settings = line_rows, RunSettings(**overrides)
        else:
            read, settings = text_rows, reading_settings(scorer, path, overrides, READING_SETTINGS)
        # A first pass finds any fault in seconds, before the slow work.
        total, done = None if is_piped else sum(1 for _ in read(path, settings)), 0
        split = chunks_as_they_come if is_piped else sized_chunks
        bar = nullcontext() if is_stream(out) else progress_bar("predict", total, unit="row")
        with user_output(out) as file, bar as shown:
            send(file, [["qid", *task.columns("probability"), "prediction"]])
            for chunk in split(read(path, settings), lambda row: len(row[2])):
                send(file, answers(scorer, chunk, decision))
                done += len(chunk)
                if shown is not None:
                    shown.update(len(chunk))
    return done


def answers(scorer: Scorer, chunk: list[TextRow], decision: Thresholds) -> Iterator[tuple]:
    _, ids, texts, _ = zip(*chunk, strict=True)
    probabilities = scorer.probabilities(texts)
    said = scorer.task.predictions(scorer.task.decide(probabilities, decision))
    return zip(ids, *probabilities.T.tolist(), said.tolist(), strict=True)


def send(file: IO[bytes], rows: Iterable[Iterable[object]]) -> None:
    csv.writer(text := io.StringIO(), lineterminator="\n").writerows(rows)
    file.write(text.getvalue().encode())
    file.flush()
