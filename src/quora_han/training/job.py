"""What a worker is given, and what it gives back. One job trains one fold of one model."""

import json
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from quora_han.config.settings import Settings
from quora_han.data.corpus import Corpus

EXTRA_ROW, TEST_ROW = -1, -2
DATA_ARRAYS = ("tokens", "sentence_offsets", "document_offsets", "vectors", "labels", "folds")


@dataclass
class JobData:
    """Training, extra and test rows as one corpus, which workers map from a folder."""

    corpus: Corpus
    vectors: np.ndarray
    labels: np.ndarray
    folds: np.ndarray  # The fold that scores each row, or EXTRA_ROW, or TEST_ROW.

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True)
        (folder / "vocabulary.json").write_text(json.dumps(self.corpus.vocabulary))
        for name in DATA_ARRAYS:
            np.save(folder / f"{name}.npy", (vars(self.corpus) | vars(self))[name])

    @classmethod
    def open(cls, folder: Path) -> "JobData":
        arrays = [
            np.asarray(np.load(folder / f"{name}.npy", mmap_mode="r")) for name in DATA_ARRAYS
        ]
        tokens, sentences, documents, vectors, labels, folds = arrays
        vocabulary = json.loads((folder / "vocabulary.json").read_text())
        return cls(Corpus(vocabulary, tokens, sentences, documents), vectors, labels, folds)

    def split(self, fold: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The rows to train on, the held-out rows and the test rows."""
        held_out, test = self.folds == fold, self.folds == TEST_ROW
        return np.flatnonzero(~held_out & ~test), np.flatnonzero(held_out), np.flatnonzero(test)


@dataclass(frozen=True)
class Job:
    settings: Settings  # One member's, with no `auto` left.
    data: str  # The name of its JobData folder.
    seed: int
    fold: int
    share: float = 1.0  # The part of the full training steps to take.
    train_seconds: float | None = None  # The deadline, relative because clocks differ in a cluster.
    probe: bool = False  # Only measure the cost.

    def later(self, seconds: float) -> "Job":
        """The same job once `seconds` of its time have gone."""
        if self.train_seconds is None:
            return self
        return replace(self, train_seconds=self.train_seconds - seconds)


@dataclass(frozen=True)
class Cost:
    """What one job of a member takes: all its steps, and everything else."""

    steps: int
    train_seconds: float
    other_seconds: float

    def seconds(self, share: float) -> float:
        return self.other_seconds + share * self.train_seconds


@dataclass
class JobResult:
    cost: Cost
    steps_planned: int = 0
    steps_taken: int = 0
    weights: dict[str, np.ndarray] = field(default_factory=dict)
    tuned_words: list[str] = field(default_factory=list)
    held_out_logits: np.ndarray = field(default_factory=lambda: np.empty(0))
    test_logits: np.ndarray = field(default_factory=lambda: np.empty(0))
    history: list[dict[str, float]] = field(default_factory=list)
    events: bytes = b""  # A TensorBoard file, when asked for.
    notes: list[str] = field(default_factory=list)  # For the log, which only the parent writes.
    device: str = "CPU"
    seconds: float = 0.0
    cpu_seconds: float = 0.0
    peak_memory_gib: float = 0.0
