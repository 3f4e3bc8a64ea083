"""Scores a table of any size with a saved run."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from quora_han.base.errors import InputError
from quora_han.base.files import Json
from quora_han.base.logs import progress_bar
from quora_han.runs.folder import RUN_ENTRIES
from quora_han.runs.results import write_rows
from quora_han.runs.run import Run
from quora_han.settings.settings import RunSettings
from quora_han.tables.columns import log_columns, with_columns_of_run
from quora_han.tables.questions import iter_questions

CHUNK_ROWS = 100_000
READING_SETTINGS = ("id_column", "text_column", "encoding", "header", "quoting")


def reading_settings(
    run: Run, source: Path, overrides: Json, allowed: Sequence[str]
) -> RunSettings:
    if fixed := sorted(set(overrides) - set(allowed)):
        raise InputError(
            f"{fixed[0]} was fixed by training. Only {', '.join(allowed)} can be set here."
        )
    settings = with_columns_of_run(run.settings, source, overrides)
    if (
        settings.id_column != run.settings.id_column
        or settings.text_column != run.settings.text_column
    ):
        log_columns(settings, ("id_column", "text_column"))
    return settings


def predict_file(run: Run, source: Path, out: Path, overrides: Json) -> int:
    """Write each row's id, probabilities and prediction, and return the number of rows."""
    if out.resolve() in [path.resolve() for path in (source, *map(run.path.joinpath, RUN_ENTRIES))]:
        raise InputError(f"{out}: this is the input, or part of the run. Choose another --out.")
    settings, task = reading_settings(run, source, overrides, READING_SETTINGS), run.task
    # A first pass finds any fault in seconds, before the slow work.
    total = sum(len(chunk.ids) for chunk in iter_questions(source, settings, CHUNK_ROWS))

    def rows() -> Iterator[tuple]:
        with progress_bar("predict", total, unit="row") as bar:
            for chunk in iter_questions(source, settings, CHUNK_ROWS):
                probabilities = run.probabilities(chunk.texts)
                said = task.predictions(task.decide(probabilities, run.decision)).tolist()
                yield from zip(chunk.ids, *probabilities.T.tolist(), said, strict=True)
                bar.update(len(chunk.ids))

    write_rows(out, ["qid", *task.columns("probability"), "prediction"], rows())
    return total
