"""What the tasks with an output for each class or label share.

Any number of labels for a row: each has its own probability and threshold.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from quora_han.core.errors import InputError, brief_repr
from quora_han.tasks.binary import YesOrNo, chosen_threshold
from quora_han.tasks.labels import NO_WORDS, YES_WORDS, class_numbers, label_key, warn_of_rare
from quora_han.tasks.task import RowLocator, Task, Thresholds


def class_names(task: Task, decided: np.ndarray, mark: str = "|") -> list[str]:
    names = np.array(task.classes, object)
    return [mark.join(names[row]) for row in task.by_class(decided).astype(bool)]


class ManyOutputs(Task):
    def by_class(self, values: np.ndarray) -> np.ndarray:
        return values

    def columns(self, stem: str) -> list[str]:
        return [f"{stem}:{name}" for name in self.classes]

    def predictions(self, decided: np.ndarray) -> np.ndarray:
        return np.array(class_names(self, decided), object)

    def initial_logits(self, targets: np.ndarray) -> np.ndarray:
        """The base rates, which would take a network many steps to find."""
        return self.logits((targets.sum(axis=0, keepdims=True) + 1) / (len(targets) + 2))[0]

    def class_weights(self, targets: np.ndarray) -> np.ndarray:
        """A metric that is a mean over the classes cares as much for a rare one."""
        if self.metric not in ("macro_f1", "auc"):
            return np.ones(1)
        rarity = 1 / (targets.sum(axis=0) + 10)
        class_weights = (targets @ rarity)[:, None] if self.exclusive else rarity
        return class_weights / class_weights.mean()


class Multilabel(ManyOutputs, YesOrNo):
    name, exclusive = "multilabel", False

    def encode(self, columns: list[list[str]], place: RowLocator) -> np.ndarray:
        if len(columns) > 1:
            return label_columns(columns, self.classes, place)
        pairs = [(row, name) for row, cell in enumerate(columns[0]) for name in listed_labels(cell)]
        rows, names = [row for row, _ in pairs], [name for _, name in pairs]
        targets = np.zeros((len(columns[0]), self.outputs), np.int8)
        targets[rows, class_numbers(names, self.classes, lambda at: place(rows[at]))] = 1
        return targets

    def strata(self, targets: np.ndarray) -> np.ndarray:
        """Each row's rarest label, which is the hardest to share out."""
        rarest = (targets / (1 + targets.sum(axis=0))).argmax(axis=1)
        return np.where(targets.any(axis=1), rarest, self.outputs)

    def check(self, targets: np.ndarray, folds: int, source: Path) -> None:
        if (targets == targets[0]).all():
            raise InputError(f"{source}: every row has the same labels. Check label_column.")
        warn_of_rare(self.classes, targets, folds, source)

    def fit_thresholds(self, targets: np.ndarray, probabilities: np.ndarray) -> Thresholds:
        rule = self.threshold, "accuracy" if self.metric == "accuracy" else "f1"
        if self.metric == "f1" and ":" not in str(self.threshold):  # One cut is best for them all.
            shared = chosen_threshold(targets.ravel(), probabilities.ravel(), *rule)
            return np.full(self.outputs, shared)
        pairs = zip(targets.T, probabilities.T, strict=True)
        return np.array([chosen_threshold(*pair, *rule) for pair in pairs])


def listed_labels(cell: str) -> list[str]:
    return [name.strip() for name in cell.split("|") if name.strip()]


def label_columns(columns: list[list[str]], names: Sequence[str], place: RowLocator) -> np.ndarray:
    """From a column of yes and no for each label."""
    if len(columns) != len(names):
        raise InputError(f"label_column has {len(columns)} names, for {len(names)} labels.")
    targets = np.empty((len(columns[0]), len(names)), np.int8)
    for at, (name, column) in enumerate(zip(names, columns, strict=True)):
        keys = {spelling: label_key(spelling) for spelling in dict.fromkeys(column)}
        if wrong := [spelling for spelling, key in keys.items() if key not in YES_WORDS | NO_WORDS]:
            raise InputError(
                f"{place(column.index(wrong[0]))}: the label {name!r} is {brief_repr(wrong[0])}, "
                "not 0 or 1. Correct it, or leave that column out of the setting label_column."
            )
        targets[:, at] = [keys[spelling] in YES_WORDS for spelling in column]
    return targets
