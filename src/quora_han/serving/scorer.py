"""What a run and an exported model have in common: they blend their members, and decide."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from quora_han.core.files import Json
from quora_han.core.settings import Member, RunSettings
from quora_han.data.rows import GivenRows, Rows, checked_rows, copy_hashes
from quora_han.models.features import Texts
from quora_han.tasks.blend import Blend
from quora_han.tasks.task import Task, Thresholds


def as_thresholds(threshold: float | list[float] | None) -> Thresholds:
    """A stored threshold as an array, with one for each output or none at all."""
    return np.array([] if threshold is None else threshold, float, ndmin=1)


class MemberView(NamedTuple):
    """What an explanation may know of one member of the blend."""

    member: Member
    uses_vectors: bool
    attention_gaps: list[str] | None = None  # What bypasses its attention, if it has any to show.


class Scorer(ABC):
    """A finished model. It blends its members and decides, a chunk of texts at a time."""

    origin: Path  # Its file or folder, as the user named it.
    classes: list[str]
    threshold: float | list[float] | None  # A list for labels. None where nothing is cut.
    prior: list[float] | None  # The answer for a text without words. A version 1 run has none.
    task: Task
    blend: Blend
    settings: RunSettings
    chunk_chars: int | None = None  # The size of a chunk, if it is not the usual one.

    @property
    def path(self) -> Path:
        """How a message names it."""
        return self.origin

    @abstractmethod
    def texts(self, rows: Rows) -> Texts:
        """The rows, ready for the members to make their features of."""

    @abstractmethod
    def member_probabilities(self, texts: Texts) -> np.ndarray:
        """Each member's mean over its models, (texts, outputs, members)."""

    @abstractmethod
    def member_views(self) -> list[MemberView]:
        """The members, in the order of the blend's weights."""

    @abstractmethod
    def labelled_hashes(self) -> np.ndarray:
        """The `copy_hashes` of the rows that it trained on. An earlier release recorded none."""

    def attention(
        self, name: str, texts: Texts, rows: np.ndarray, fold: int | None
    ) -> list[np.ndarray]:
        """A member's mean attention on the rows' tokens and sentences, if its view has any."""
        return []

    def has_trained_on(self, rows: Rows) -> np.ndarray:
        """Whether each row repeats a text of training, whatever its letter case and spacing."""
        return np.isin(copy_hashes(rows.copy_keys()), self.labelled_hashes())

    def holds(self, path: Path) -> bool:
        """Whether writing to `path` would damage the model."""
        return False

    def input_paths(self) -> list[Path]:
        """Where the files that training read were, as far as the model knows."""
        return []

    def input_digests(self) -> list[str]:
        """The SHA-256 of each table that training read, as far as the model knows."""
        return []

    @property
    def decision(self) -> Thresholds:
        """`threshold` in the form that the task decides by."""
        return as_thresholds(self.threshold)

    def predict_proba(self, texts: GivenRows) -> np.ndarray:
        """Each text's probability of being positive, or a column for each of `classes`.

        A model with a pair or side columns takes a DataFrame or a list of dicts, and one with only
        a pair a list of tuples too. A regression gives its estimates, before any cut points.
        """
        return self.task.squeeze(self.probabilities(texts))

    def predict(self, texts: GivenRows) -> np.ndarray:
        """For each text: 1 or 0 of two classes, its class, its labels joined by `|`, or numbers.

        A model that abstains gives "" where it is not sure enough.
        """
        return self.decide(self.probabilities(texts))

    def decide(self, probabilities: np.ndarray) -> np.ndarray:
        """What `predict` would give, from the result of `predict_proba`."""
        by_output = np.reshape(probabilities, (-1, self.task.outputs))
        return self.task.predictions(self.task.decide_or_abstain(by_output, self.decision))

    def best_classes(self, probabilities: np.ndarray, count: int) -> list[list[Json]]:
        """Each row's likeliest classes, if it has any, from the result of `predict_proba`."""
        by_output = np.reshape(probabilities, (-1, self.task.outputs))
        names, values = (part.tolist() for part in self.task.best_classes(by_output, count))
        return [
            [{"class": name, "probability": value} for name, value in zip(*row, strict=True)]
            for row in zip(names, values, strict=True)
        ]

    def probabilities(self, texts: GivenRows) -> np.ndarray:
        """The same as `predict_proba`, but always (texts, outputs)."""
        return self.blended(texts, self.member_probabilities)

    def blended(self, texts: GivenRows, members: Callable[[Texts], np.ndarray]) -> np.ndarray:
        """The blend, (texts, outputs), of the probabilities that `members` gives for each chunk."""
        parts = [np.empty((0, self.task.outputs))]
        for rows in checked_rows(texts, self.settings).chunks(self.chunk_chars):
            chunk = self.texts(rows)
            probabilities = self.blend(members(chunk))
            if self.prior:
                probabilities[chunk.blank_rows()] = self.prior
            parts.append(probabilities)
        return np.concatenate(parts)
