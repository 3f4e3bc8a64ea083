"""The files that a run read. It holds no copy of their texts, so it records where they were."""

from pathlib import Path

import numpy as np

from quora_han.base.errors import InputError
from quora_han.base.logs import log_only_to
from quora_han.base.messages import brief_repr
from quora_han.runs.provenance import file_digest
from quora_han.runs.run import Run
from quora_han.tables.dataset import Questions
from quora_han.tables.inputs import InputTables

NAME_THEM = "Name the table that it was trained on, or its folder, with --input PATH."


def recorded_input(run: Run) -> Path:
    inputs = {entry["role"]: entry for entry in run.record.get("inputs", [])[::-1]}
    if "train" not in inputs:
        raise InputError(f"{run.path}: does not record where its texts are. {NAME_THEM}")
    path = Path(inputs["train"]["path"])
    if not path.is_file() or file_digest(path) != inputs["train"]["sha256"]:
        raise InputError(f"{run.path}: {path} has moved or changed since training. {NAME_THEM}")
    return path.parent if "test" in inputs else path


def labelled_rows_of(
    run: Run, ids: list[str], given: Path | None
) -> tuple[InputTables, Questions, np.ndarray]:
    """The run's tables, the rows with oof.csv's `ids`, and where each is in its table."""
    with log_only_to():  # Training has said all there is to say about these files.
        tables = InputTables(given or recorded_input(run), run.settings)
        train = tables.labelled(tables.train, run.task)[0]
    places = {key: at for at, key in enumerate(train.ids)}
    kept = {row["qid"]: row["text"] for row in run.read("analysis.json")["mistakes"]}
    wrong = [key for key in ids if key not in places]
    if wrong := wrong or [key for key, text in kept.items() if train.texts[places[key]] != text]:
        raise InputError(
            f"{tables.train.path}: the row {brief_repr(wrong[0])} of {run.path} is missing, or "
            f"has another text. {NAME_THEM}"
        )
    own = np.array([places[key] for key in ids])
    return tables, train.take(own), own


def texts_of_run(run: Run, given: Path | None) -> tuple[list[str], list[str]]:
    """The texts of the rows in oof.csv, and those of any test file beside them."""
    tables, train, _ = labelled_rows_of(run, run.oof()["qid"].tolist(), given)
    with log_only_to():
        return train.texts, tables.unlabelled(tables.test).texts if tables.test else []
