"""Scores a CSV of any size with a saved run."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from quora_han.base.errors import InputError
from quora_han.base.files import Json
from quora_han.base.logs import progress_bar
from quora_han.runs.folder import RUN_ENTRIES
from quora_han.runs.results import write_rows
from quora_han.runs.run import Run
from quora_han.tables.questions import iter_questions

CHUNK_ROWS = 100_000
READING_SETTINGS = ("id_column", "text_column", "encoding")


def predict_file(run: Run, source: Path, out: Path, overrides: Json) -> int:
    """Write `qid,probability,prediction` for each row, and return the number of rows."""
    if fixed := sorted(set(overrides) - set(READING_SETTINGS)):
        raise InputError(
            f"{fixed[0]} was fixed by training. Only {', '.join(READING_SETTINGS)} can be set here."
        )
    if out.resolve() in [path.resolve() for path in (source, *map(run.path.joinpath, RUN_ENTRIES))]:
        raise InputError(f"{out}: this is the input, or part of the run. Choose another --out.")
    settings, task = replace(run.settings, **overrides), run.task
    # A first pass finds any fault in seconds, before the slow work.
    total = sum(len(chunk.ids) for chunk in iter_questions(source, settings, CHUNK_ROWS))

    def rows() -> Iterator[tuple]:
        with progress_bar("predict", total, unit="row") as bar:
            for chunk in iter_questions(source, settings, CHUNK_ROWS):
                probabilities = run.probabilities(chunk.texts)
                decided = task.decide(probabilities, run.decision).astype(int)
                yield from zip(
                    chunk.ids, *probabilities.T.tolist(), *decided.T.tolist(), strict=True
                )
                bar.update(len(chunk.ids))

    write_rows(out, ["qid", *task.columns("probability"), *task.columns("prediction")], rows())
    return total
