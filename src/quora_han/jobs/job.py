"""What a worker is given, and what it gives back. One job trains one fold of one model."""

import math
import pickle
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from quora_han.learners.learner import Fitted, Learner


@dataclass(frozen=True)
class Job:
    learner: Learner
    features: str  # Their name in the scratch folder.
    seed: int
    tensorboard: bool = False
    fold: int = 0
    share: float = 1.0  # The part of the full training steps to take.
    train_seconds: float = math.inf  # The deadline, relative because clocks differ in a cluster.
    may_grow: bool = False  # Past its share, up to its deadline, if the estimate was gloomy.
    probe: bool = False  # Only measure the cost.
    rows: str = "rows"  # In the scratch folder. A student's name holds {fold}.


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
    fitted: Fitted
    steps_planned: int
    steps_taken: int
    logits: dict[str, np.ndarray] = field(default_factory=dict)  # By the kind of row.
    events: bytes = b""  # A TensorBoard file, when asked for.
    notes: list[str] = field(default_factory=list)  # For the log, which only the parent writes.
    usage: dict[str, float] = field(default_factory=dict)


def share_with_workers(content: object, folder: Path) -> None:
    """Save `content` so that every worker maps its arrays, and none copies them."""
    buffers: list[pickle.PickleBuffer] = []
    folder.mkdir(parents=True)
    (folder / "shell").write_bytes(pickle.dumps(content, 5, buffer_callback=buffers.append))
    for number, buffer in enumerate(buffers):
        np.save(folder / f"{number}.npy", np.frombuffer(buffer.raw(), np.uint8))


def open_shared(folder: Path) -> Any:
    buffers = (np.load(folder / f"{number}.npy", mmap_mode="r") for number in count())
    return pickle.loads((folder / "shell").read_bytes(), buffers=buffers)
