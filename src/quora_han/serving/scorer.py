"""What a run and an exported model both do."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

from quora_han.learners.texts import Texts
from quora_han.settings.settings import RunSettings
from quora_han.tables.chunks import sized_chunks
from quora_han.tables.questions import checked_texts
from quora_han.tasks.blend import Blend
from quora_han.tasks.task import Decision, Task


def as_decision(threshold: float | list[float] | None) -> Decision:
    return np.array([] if threshold is None else threshold, float, ndmin=1)


class Scorer(ABC):
    classes: list[str]
    threshold: Any  # A number; one for each label; or None where the likeliest class wins.
    prior: list[float] | None  # For a text without words. A version 1 run asks its models.
    task: Task
    blend: Blend
    settings: RunSettings
    chunk_chars: int | None = None

    @abstractmethod
    def texts(self, strings: list[str]) -> Texts: ...

    @abstractmethod
    def member_probabilities(self, texts: Texts) -> np.ndarray:
        """(rows, outputs, members)."""

    @property
    def decision(self) -> Decision:
        return as_decision(self.threshold)

    def holds(self, path: Path) -> bool:
        """Whether writing there would damage it."""
        return False

    def predict_proba(self, texts: Iterable[str]) -> np.ndarray:
        """Each text's probability of being positive, or a column for each of `classes`."""
        return self.task.plain(self.probabilities(texts))

    def predict(self, texts: Iterable[str]) -> np.ndarray:
        """For each text: 1 or 0 in a binary task, its class, or its labels joined by `|`."""
        return self.task.predictions(self.task.decide(self.probabilities(texts), self.decision))

    def probabilities(self, texts: Iterable[str]) -> np.ndarray:
        return self.blended(texts, self.member_probabilities)

    def blended(self, texts: Iterable[str], members: Callable[[Texts], np.ndarray]) -> np.ndarray:
        parts = [np.empty((0, self.task.outputs))]
        for chunk in map(self.texts, sized_chunks(checked_texts(texts), len, self.chunk_chars)):
            parts.append(self.blend(members(chunk)))
            if self.prior:
                parts[-1][chunk.wordless()] = self.prior
        return np.concatenate(parts)
