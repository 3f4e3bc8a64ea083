"""What a run predicts. Targets, logits and probabilities are arrays of (rows, outputs)."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, TypeAlias

import numpy as np

Thresholds: TypeAlias = np.ndarray  # A threshold for each output, or none where the likeliest wins.
RowLocator = Callable[[int], str]  # Names a row in a message.
GRADED_METRICS = ("auc", "log_loss")


def expit(logits: np.ndarray) -> np.ndarray:  # An exported model runs without SciPy.
    return 1 / (1 + np.exp(np.minimum(-logits, 80)))


def log_odds(probabilities: np.ndarray) -> np.ndarray:
    return np.log((kept := np.clip(probabilities, 1e-7, 1 - 1e-7)) / (1 - kept))


@dataclass(frozen=True)
class Task(ABC):
    classes: tuple[str, ...] = ("0", "1")  # As the training table spells them.
    metric: str = "f1"
    threshold: float | str = "auto"
    name: ClassVar[str]
    link: ClassVar[str]  # How logits become probabilities, for learners that bring their own loss.
    exclusive: ClassVar[bool] = True  # A row has exactly one class.

    @abstractmethod
    def encode(self, columns: list[list[str]], place: RowLocator) -> np.ndarray: ...
    @abstractmethod
    def strata(self, targets: np.ndarray) -> np.ndarray: ...  # What folds must share evenly.
    @abstractmethod
    def check(self, targets: np.ndarray, folds: int, source: Path) -> None: ...
    @abstractmethod
    def probabilities(self, logits: np.ndarray) -> np.ndarray: ...
    @abstractmethod
    def logits(self, probabilities: np.ndarray) -> np.ndarray: ...
    @abstractmethod
    def loss(self, targets: np.ndarray, logits: np.ndarray, weight: float) -> np.ndarray: ...
    @abstractmethod
    def loss_gradient(
        self, targets: np.ndarray, logits: np.ndarray, weight: float
    ) -> np.ndarray: ...
    @abstractmethod
    def fit_thresholds(self, targets: np.ndarray, probabilities: np.ndarray) -> Thresholds: ...
    @abstractmethod
    def decide(self, probabilities: np.ndarray, decision: Thresholds) -> np.ndarray: ...
    @abstractmethod
    def by_class(self, values: np.ndarray) -> np.ndarray: ...  # A column for each of `classes`.
    @abstractmethod
    def columns(self, stem: str) -> list[str]: ...
    @abstractmethod
    def predictions(self, decided: np.ndarray) -> np.ndarray: ...  # One value for each row.

    @property
    def outputs(self) -> int:
        return len(self.classes)

    @property
    def is_graded(self) -> bool:
        """The metric judges probabilities, not decisions."""
        return self.metric in GRADED_METRICS

    def reported(self) -> list[str]:
        """The metric, then what else a run should state."""
        promise = ["precision", "recall"] * (":" in str(self.threshold))
        return [self.metric, *promise]

    def plain(self, values: np.ndarray) -> np.ndarray:
        """In the shape that users see."""
        return values[..., 0] if self.outputs == 1 else values

    def initial_logits(self, targets: np.ndarray) -> np.ndarray:
        return np.zeros(self.outputs)  # One rate is soon found, and the write-up starts here.

    def class_weights(self, targets: np.ndarray) -> np.ndarray:
        """How much each row or output counts in a blend."""
        return np.ones(1)
