"""What every kind of model offers. Fitting gives weights, and weights give a predictor."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Generic, Self, TypeVar

import numpy as np

from quora_han.base.errors import RunError
from quora_han.learners.pace import Pace
from quora_han.learners.texts import Texts
from quora_han.settings.catalog import LEARNERS, find_part
from quora_han.settings.settings import Member, MemberSettings, Settings
from quora_han.tasks.task import Task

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
class Fitting:
    """What a learner may know about one job. The held-out labels are not among it."""

    rows: np.ndarray
    targets: np.ndarray  # One for each of `rows`. A teacher's lie between 0 and 1.
    row_weights: np.ndarray  # Likewise, as a column with a mean of 1.
    seed: tuple[int, int]
    pace: Pace
    curve_point: Callable[[Predictor], dict[str, float]]  # To be recorded, never to steer.


@dataclass
class Fitted:
    weights: Weights
    history: list[dict[str, float]] = field(default_factory=list)
    device: str = "CPU"


@dataclass(frozen=True)
class Learner(ABC, Generic[Features]):
    """One member's way of learning a task. Its module imports no heavy library until it fits."""

    member: Member
    task: Task
    uses_vectors = uses_card = uses_encoder = False

    @abstractmethod
    def prepare(self, texts: Texts) -> Features:
        """Runs once, and sees no label. All the member's jobs share the result."""

    @abstractmethod
    def steps(self, rows: int) -> int:
        """How often a full fit calls `pace.advance`."""

    @abstractmethod
    def fit(self, features: Features, fitting: Fitting) -> Fitted: ...

    @abstractmethod
    def load(self, weights: Weights) -> Predictor[Features]: ...

    def settled(self, asked: Settings) -> Self:
        """With its own choices made. It fetches what it needs, or refuses, before any work."""
        return self

    def card_fault(self) -> str:
        """Why this process cannot train on its card, or nothing if it can."""
        return ""

    def board_events(self, features: Features, history: list[dict[str, float]]) -> bytes:
        """A fit's TensorBoard file, if the model has one."""
        return b""


def check_finite(value: float, what: str) -> None:
    if not math.isfinite(value):
        raise RunError(f"{what} is {value}. Lower learning_rate, or check the vectors' scale.")


def learner_class(member: MemberSettings) -> type[Learner]:
    return find_part(LEARNERS[member.model][0])
