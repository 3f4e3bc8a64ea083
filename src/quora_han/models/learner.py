"""Counts a job's steps, and shortens the job when they would overrun its deadline.

What every kind of model offers. FitInputs gives weights, and weights give a predictor.
"""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Generic, Self, TypeVar

import numpy as np

from quora_han.core.errors import RunError
from quora_han.core.settings import Member, Settings
from quora_han.models.features import Texts
from quora_han.tasks.task import Task

PROBE_SECONDS, PROBE_STEPS = 0.8, 4
WARM_UP_SHARE = 0.2


@dataclass
class StepBudget:
    planned: int
    seconds: float = math.inf  # Allowed from now.
    most: int = 0  # It may grow to this many steps, if there is time.
    probe: bool = False  # Stop as soon as the speed is known.
    report: Callable[[float], None] = lambda share_done: None
    clock: Callable[[], float] = time.monotonic

    def __post_init__(self) -> None:
        self.started, self.set_up_seconds = self.clock(), 0.0

    def begin(self) -> None:
        """Call this after the set-up that every job repeats, and again to start over."""
        self.first_done = self.last_done = self.clock()
        self.set_up_seconds = self.set_up_seconds or self.first_done - self.started
        self.done, self.total = 0, self.planned

    def advance(self) -> bool:
        """Count one step, and say whether to take another."""
        self.done, self.last_done = self.done + 1, self.clock()
        spent = self.last_done - self.started
        if self.done == 1:  # The first step also traces the graph, so it says nothing of speed.
            self.first_done = self.last_done
        elif self.probe:
            if self.done >= PROBE_STEPS and self.last_done - self.first_done >= PROBE_SECONDS:
                self.total = self.done
        elif spent > WARM_UP_SHARE * self.seconds:  # An early estimate could cut a job that fits.
            affordable = self.done + max(0, int((self.seconds - spent) / self.step_seconds()))
            self.total = min(max(self.planned, self.most), affordable)
        self.report(self.done / self.total)
        return self.done < self.total

    def progress(self) -> float:
        """Where the middle of the next step lies, from 0 to 1."""
        return (self.done + 0.5) / self.total

    def step_seconds(self) -> float:
        return max(self.last_done - self.first_done, 1e-9) / max(self.done - 1, 1)


Weights = dict[str, np.ndarray]
TENSOR_FILE = ".safetensors"  # The bytes under this name are kept as a file of their own.
Features = TypeVar("Features")


class Predictor(ABC, Generic[Features]):
    """Owns its weights and never changes, so threads may share it."""

    @abstractmethod
    def logits(self, features: Features, rows: np.ndarray, threads: int = 1) -> np.ndarray: ...

    def attention(self, features: Features, rows: np.ndarray) -> list[np.ndarray]:
        """The weights of the rows' tokens and of their sentences, if the model has any."""
        return []


@dataclass
class FitInputs:
    """What a learner may know about one job. The held-out labels are not among it."""

    rows: np.ndarray
    targets: np.ndarray  # One for each of `rows`. A teacher's lie between 0 and 1.
    row_weights: np.ndarray  # Likewise, as a column with a mean of 1.
    seed: tuple[int, int]
    step_budget: StepBudget
    curve_point: Callable[[Predictor], dict[str, float]]  # To be recorded, never to steer.


@dataclass
class FitResult:
    weights: Weights
    history: list[dict[str, float]] = field(default_factory=list)
    device: str = "CPU"


@dataclass(frozen=True)
class Learner(ABC, Generic[Features]):
    """One member's way of learning a task. Its module imports no heavy library until it fits."""

    member: Member
    task: Task
    uses_vectors = uses_gpu = uses_encoder = False

    @abstractmethod
    def prepare(self, texts: Texts) -> Features:
        """Runs once, and sees no label. All the member's jobs share the result."""

    @abstractmethod
    def steps(self, rows: int) -> int:
        """How often a full fit calls `step_budget.advance`."""

    @abstractmethod
    def fit(self, features: Features, fitting: FitInputs) -> FitResult: ...

    @abstractmethod
    def load(self, weights: Weights) -> Predictor[Features]: ...

    def resolved(self, asked: Settings) -> Self:
        """With its own choices made. It fetches what it needs, or refuses, before any work."""
        return self

    def gpu_fault(self) -> str:
        """Why this process cannot train on its GPU, or nothing if it can."""
        return ""

    def tensorboard_events(self, features: Features, history: list[dict[str, float]]) -> bytes:
        """A fit's TensorBoard file, if the model has one."""
        return b""


def check_finite(value: float, what: str) -> None:
    if not math.isfinite(value):
        raise RunError(f"{what} is {value}. Lower learning_rate, or check the vectors' scale.")


Parts = dict[str, Any]  # By file name: an array for .npy, any value for .json, or else bytes.
