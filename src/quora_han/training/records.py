"""What a run records of where it came from, and whether two runs saw the same rows."""

import hashlib
from importlib import metadata
from itertools import compress
from pathlib import Path
from typing import NamedTuple

from quora_han.core.errors import COMMAND
from quora_han.core.files import Json
from quora_han.core.settings import RunSettings
from quora_han.data.dataset import TEST_ROW, Dataset


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def maker_record() -> Json:
    return {"version": metadata.version("quora-han"), "command": COMMAND.get()}


def data_record(rows: Dataset) -> Json:
    inputs = [
        {"role": role, "path": str(path.absolute()), "rows": count, "sha256": file_digest(path)}
        for role, path, count in rows.sources
    ]
    digests: Json = {}
    for part, own in {"train": rows.folds >= 0, "test": rows.folds == TEST_ROW}.items():
        joined = "\0".join(compress(rows.texts, own.tolist()))
        digests[part] = hashlib.sha256(joined.encode(errors="replace")).hexdigest()
    return {"inputs": inputs, "text_digests": digests}


def merged_data_record(records: list[Json]) -> Json:
    """Of a blend: every input of its runs, and the first one's texts."""
    inputs = {str(one): one for record in records for one in record.get("inputs", [])}
    digests = next((one["text_digests"] for one in records if one.get("text_digests")), None)
    return {"inputs": list(inputs.values()), "text_digests": digests}


class Provenance(NamedTuple):
    record: Json
    settings: RunSettings

    def marks(self, part: str) -> set[str]:
        """Of the texts, and of their file, which stays the same when another column is read."""
        if not (texts := self.record.get("text_digests")):
            return set()
        return {
            texts[part],
            *(one["sha256"] for one in self.record["inputs"] if one["role"] == part),
        }


def are_other_rows(one: Provenance, other: Provenance, part: str) -> bool:
    """Whether the "train" or "test" rows are known to differ, though their ids agree.

    Where all texts differ under ids of their own, they may be the same rows, cleaned or translated.
    """
    ours, theirs = one.marks(part), other.marks(part)
    if ours & theirs or not (ours and theirs):
        return False
    has_ids = one.settings.id_column and other.settings.id_column
    return not has_ids or bool(one.marks("train") & other.marks("train"))
