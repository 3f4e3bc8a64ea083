"""The files that a run read. It holds no copy of their texts, so it records where they were."""

from pathlib import Path

from quora_han.base.errors import InputError
from quora_han.base.logs import log_only_to
from quora_han.base.messages import brief_repr
from quora_han.runs.provenance import file_digest
from quora_han.runs.run import Run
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


def texts_of_run(run: Run, given: Path | None) -> tuple[list[str], list[str]]:
    """The texts of the rows in oof.csv, and those of any test file beside them."""
    with log_only_to():  # Training has said all there is to say about these files.
        tables = InputTables(given or recorded_input(run), run.settings)
        train = tables.labelled(tables.train, run.task)[0]
        test = tables.unlabelled(tables.test).texts if tables.test else []
    texts, ids = dict(zip(train.ids, train.texts, strict=True)), run.oof()["qid"].tolist()
    kept = {row["qid"]: row["text"] for row in run.read("analysis.json")["mistakes"]}
    if wrong := [key for key in ids if key not in texts or kept.get(key, texts[key]) != texts[key]]:
        raise InputError(
            f"{tables.train.path}: the row {brief_repr(wrong[0])} of {run.path} is missing, or "
            f"has another text. {NAME_THEM}"
        )
    return [texts[key] for key in ids], test
