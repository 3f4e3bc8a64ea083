"""What a run's JSON files hold, and what they tell of where its rows came from.

The records are plain dicts, and `docs/formats.md` explains their keys.
"""

import hashlib
from collections.abc import Mapping
from importlib import metadata
from itertools import compress
from typing import Literal, NamedTuple, NotRequired, TypedDict, cast

import numpy as np

from quora_han.core.errors import COMMAND
from quora_han.core.files import Json
from quora_han.core.logs import StageCosts
from quora_han.core.settings import RunSettings
from quora_han.data.dataset import TEST_ROW, BlankRows, Dataset
from quora_han.data.rows import Rows
from quora_han.data.side_columns import SideColumnRecord
from quora_han.data.table_files import table_digest

# A number; a list with one for each label; or None for a task without thresholds.
StoredThreshold = float | list[float] | None
Part = Literal["train", "test"]


class JobRecord(TypedDict):
    """One fold of one model."""

    member: str
    seed: int
    fold: int
    steps_planned: int
    steps_taken: int
    history: list[dict[str, float]]
    device: str
    seconds: float
    cpu_seconds: float
    peak_memory_gib: float


class FoldMetrics(TypedDict):
    """One fold's rows. It also has the ranking score, and each reported metric, by name."""

    fold: int
    threshold: StoredThreshold
    rows: int


class MemberMetrics(TypedDict):
    """One member of the blend. It also has the ranking score, by name."""

    name: str
    seeds: list[int]


class BlendRecord(TypedDict):
    """The blend's weight for each member, and its bias."""

    weights: list[float]
    bias: float | list[float]


class RowCounts(TypedDict):
    """How many rows were scored, and how many are in the submission."""

    train: int
    test: int


class Metrics(TypedDict):
    """metrics.json. It also has figures that the task names, such as `cross_fold_f1`."""

    task: str
    metric: str
    classes: list[str]
    units: NotRequired[Json]  # As `Task.stored` gives them. Only a regression has any.
    score: float
    score_without_side_columns: NotRequired[float]
    threshold: StoredThreshold
    rows: RowCounts
    blend: BlendRecord
    prior: NotRequired[list[float]]  # Version 1 has none.
    folds: list[FoldMetrics]
    members: list[MemberMetrics]
    jobs: list[JobRecord]
    cuts: list[str]
    failures: list[str]
    warnings: NotRequired[list[str]]  # Those of the log. Older runs have none.
    stages: StageCosts
    versions: dict[str, str]


class MistakeRecord(TypedDict):
    """One wrong answer, with its text."""

    row: int
    qid: str
    fold: int
    text: str
    second_text: NotRequired[str]  # Of a pair.
    output: NotRequired[int]  # Version 1 knew only one.
    target: float
    probability: float


def mistaken_rows(records: list[MistakeRecord]) -> Rows:
    """The texts of these mistakes, without their side columns."""
    second_texts = [record["second_text"] for record in records if "second_text" in record]
    return Rows([record["text"] for record in records], second_texts or None)


class Analysis(TypedDict, total=False):
    """analysis.json. Only a run that reads word vectors has the last three."""

    mistakes: list[MistakeRecord]
    blank_rows: BlankRows
    submission_order: list[int]  # As `Dataset` has it.
    side_columns: list[SideColumnRecord]
    unknown_share: float
    cut_share: float
    unknown_words: list[tuple[str, int]]


class InputRecord(TypedDict):
    """A table that the run read."""

    role: str
    path: str
    rows: int
    sha256: str


class DataRecord(TypedDict, total=False):
    """Where a run's rows came from. Older runs, and imported predictions, do not say."""

    inputs: list[InputRecord]
    text_digests: dict[str, str] | None  # Of the "train" texts, and of the "test" texts.


class RunRecord(DataRecord):
    """run.json: what was trained, and on what."""

    version: NotRequired[str | None]
    command: NotRequired[list[str] | None]
    teacher: NotRequired[str]  # A digest of the run that taught this one, or "".
    plugins: NotRequired[dict[str, str]]  # A digest of each part's code, as by "loss=focal".
    # For each frozen encoder's folder, the SHA-256 of each of its files.
    encoders: NotRequired[dict[str, dict[str, str]]]
    data_digest: str  # It is "" for a blend, which cannot be resumed.
    vectors: dict[str, Json]  # By set: where it was, and how to recognise it.
    members: dict[str, Json]  # By name: every setting, with `auto` filled in.


def figure(record: Mapping[str, object], name: str) -> float:
    """A figure whose name depends on the task or the metric, so that no TypedDict can list it."""
    return cast(float, record[name])


def stored_threshold(thresholds: np.ndarray) -> StoredThreshold:
    """Thresholds in the form that metrics.json has."""
    if thresholds.size == 0:
        return None
    return thresholds.item() if thresholds.size == 1 else thresholds.tolist()


def new_run_record(
    data: DataRecord,
    *,
    data_digest: str,
    vectors: dict[str, Json],
    members: dict[str, Json],
    teacher: str,
    plugins: dict[str, str],
    encoders: Mapping[str, Mapping[str, bytes]],
) -> RunRecord:
    """The record of a run that this process makes. `encoders` has each one's files, by folder."""
    installed = next(iter(metadata.distributions(name="quora-han")), None)  # Not so in a kernel.
    return RunRecord(
        version=installed.version if installed else None,
        command=COMMAND.get(),
        inputs=data["inputs"],
        text_digests=data["text_digests"],
        teacher=teacher,
        plugins=plugins,
        encoders={
            folder: {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
            for folder, files in encoders.items()
        },
        data_digest=data_digest,
        vectors=vectors,
        members=members,
    )


def data_record(dataset: Dataset) -> DataRecord:
    """The dataset's files and texts, by their digests."""

    def text_digest(is_included: np.ndarray) -> str:
        joined = "\0".join(compress(dataset.texts, is_included.tolist()))
        return hashlib.sha256(joined.encode(errors="replace")).hexdigest()

    inputs = [
        InputRecord(role=role, path=str(path.absolute()), rows=rows, sha256=table_digest(path))
        for role, path, rows in dataset.sources
    ]
    digests = {
        "train": text_digest(dataset.folds >= 0),
        "test": text_digest(dataset.folds == TEST_ROW),
    }
    return DataRecord(inputs=inputs, text_digests=digests)


def merged_data_record(records: list[RunRecord]) -> DataRecord:
    """The record of a blend: each input of its runs once, and the first run's texts."""
    inputs = {str(one): one for record in records for one in record.get("inputs", [])}
    digests = (record["text_digests"] for record in records if record.get("text_digests"))
    return DataRecord(inputs=list(inputs.values()), text_digests=next(digests, None))


class Provenance(NamedTuple):
    """What is known about the origin of a run's rows."""

    record: DataRecord
    settings: RunSettings

    def digests(self, part: Part) -> set[str]:
        """Of the texts, and of their file, which stays the same when another column is read."""
        texts = self.record.get("text_digests")
        if not texts:
            return set()
        files = (one["sha256"] for one in self.record["inputs"] if one["role"] == part)
        return {texts[part], *files}

    def shares(self, other: "Provenance", part: Part) -> bool:
        """Whether both are known to have read the same texts, or the same file."""
        return bool(self.digests(part) & other.digests(part))

    def differs_from(self, other: "Provenance", part: Part) -> bool:
        """Whether the rows are known to be different ones, although their ids agree."""
        if self.shares(other, part) or not (self.digests(part) and other.digests(part)):
            return False
        if not (self.settings.id_column and other.settings.id_column):
            return True  # The ids are only row numbers, which prove nothing.
        # If the training texts differ too, these may be the same rows, cleaned or translated.
        return self.shares(other, "train")
