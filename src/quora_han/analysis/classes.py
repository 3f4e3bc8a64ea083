"""For a report on many classes or labels: which are weak, and which are taken for which.

Each finding comes with the numbers of a few rows that show it, the most confident mistakes first.
"""

from typing import NamedTuple

import numpy as np

from quora_han.tasks.metrics import Predictions
from quora_han.tasks.task import Task, Thresholds

SHOWN_MIX_UPS = 10
WEAK_CLASSES = 10  # So many of the worst get examples.
EXAMPLES = 3


class MixUp(NamedTuple):
    """The rows that lack one class in their answer, and have another wrongly."""

    labelled: str
    predicted: str
    rows: int
    examples: list[int]


class ClassLine(NamedTuple):
    """One line of the table of classes."""

    name: str
    rows: int
    predicted: int  # The rows that were given it.
    threshold: float | None
    figures: dict[str, float]
    examples: list[int]


def commonest_mix_ups(task: Task, predictions: Predictions) -> list[MixUp]:
    """The pairs of a missed class and a wrongly given one that share the most rows."""
    targets, probabilities, decided = predictions
    is_missed, is_false = targets > decided, targets < decided
    wrong = np.flatnonzero(is_missed.any(axis=1) & is_false.any(axis=1))
    counts = is_missed[wrong].T.astype(np.float32) @ is_false[wrong].astype(np.float32)
    commonest = np.argsort(-counts, axis=None, kind="stable")[:SHOWN_MIX_UPS]
    mix_ups = []
    for missed, given in zip(*np.unravel_index(commonest, counts.shape), strict=True):
        rows = np.flatnonzero(is_missed[:, missed] & is_false[:, given])
        if len(rows):
            examples = highest(rows, probabilities[rows, given])
            mix_ups.append(MixUp(task.classes[missed], task.classes[given], len(rows), examples))
    return mix_ups


def class_lines(task: Task, predictions: Predictions, thresholds: Thresholds) -> list[ClassLine]:
    """Each class, the worst first. Its examples are its own missed rows, and then false alarms."""
    targets, probabilities, decided = predictions
    lines = []
    for place, (name, rows, figures) in enumerate(task.class_scores(predictions)):
        output = task.classes.index(name)
        examples = []
        if place < WEAK_CLASSES:
            missed = np.flatnonzero(targets[:, output] > decided[:, output])
            false = np.flatnonzero(targets[:, output] < decided[:, output])
            examples = highest(missed, -probabilities[missed, output])
            examples += highest(false, probabilities[false, output])
        predicted = int(decided[:, output].sum())
        threshold = task.class_threshold(thresholds, output)
        lines.append(ClassLine(name, rows, predicted, threshold, figures, examples[:EXAMPLES]))
    return lines


def highest(rows: np.ndarray, values: np.ndarray) -> list[int]:
    """The few rows whose values are the highest."""
    return rows[np.argsort(-values, kind="stable")[:EXAMPLES]].tolist()
