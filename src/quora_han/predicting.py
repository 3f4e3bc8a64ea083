"""Scores a CSV of any size with a saved run."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from quora_han.base.errors import InputError
from quora_han.base.files import atomic_path
from quora_han.base.logs import progress_bar
from quora_han.data.questions import iter_questions
from quora_han.pipeline.folder import RUN_ENTRIES
from quora_han.pipeline.inputs import columns_for
from quora_han.pipeline.run import Run
from quora_han.pipeline.submission import write_rows

CHUNK_ROWS = 100_000
READING_SETTINGS = ("id_column", "text_column", "encoding")


def predict_file(run: Run, source: Path, out: Path, overrides: dict[str, Any]) -> int:
    """Write `qid,probability,prediction` for each row, and return the number of rows."""
    if fixed := sorted(set(overrides) - set(READING_SETTINGS)):
        raise InputError(
            f"{fixed[0]} was fixed by training. Only {', '.join(READING_SETTINGS)} can be set here."
        )
    if out.resolve() in [path.resolve() for path in (source, *map(run.path.joinpath, RUN_ENTRIES))]:
        raise InputError(f"{out}: this is the input, or part of the run. Choose another --out.")
    columns = columns_for(replace(run.settings, **overrides))
    # A first pass finds any fault in seconds, before the slow work.
    total = sum(len(chunk) for chunk in iter_questions(source, columns, CHUNK_ROWS))

    def rows() -> Iterator[tuple[str, float, int]]:
        with progress_bar("predict", total, unit="row") as bar:
            for chunk in iter_questions(source, columns, CHUNK_ROWS):
                for qid, value in zip(
                    chunk.ids, run.predict_proba(chunk.texts).tolist(), strict=True
                ):
                    yield qid, value, int(value >= run.threshold)
                bar.update(len(chunk))

    with atomic_path(out) as partial:
        write_rows(partial, ["qid", "probability", "prediction"], rows())
    return total
