"""Any number of labels for a row: each label has its own probability and threshold."""

from itertools import chain
from pathlib import Path

import numpy as np

from quora_han.core.errors import InputError
from quora_han.core.logs import log
from quora_han.core.settings import RunSettings, column_names
from quora_han.tasks.classification import ManyOutputs, SigmoidOutputs
from quora_han.tasks.label_cells import sample_separator
from quora_han.tasks.labels import (
    class_numbers,
    indicator_targets,
    sorted_classes,
    split_labels,
    warn_of_rare,
)
from quora_han.tasks.metrics import choose_threshold, target_rate
from quora_han.tasks.numbers import are_soft_labels, checked_numbers
from quora_han.tasks.task import Cells, LabelColumns, RowLocator, Thresholds


class Multilabel(ManyOutputs, SigmoidOutputs):
    """`classes` are the labels. A row's targets are 1 for each label that it has."""

    name = "multilabel"
    default_metric = "macro_f1"
    exclusive = False
    has_label_lists = True

    @classmethod
    def classes_in(
        cls, columns: LabelColumns, locate: RowLocator, settings: RunSettings
    ) -> tuple[str, ...]:
        """The labels that the one column lists, or else the names of several columns."""
        if len(columns) > 1:
            return column_names(settings.label_column)
        return sorted_classes([name for cell in columns[0] for name in split_labels(cell)], locate)

    def encode(self, columns: LabelColumns, locate: RowLocator) -> np.ndarray:
        """From one column of labels joined by `|`, or from a column for each label."""
        if len(columns) == self.outputs and are_soft_labels(chain(*columns)):
            named = zip(columns, self.classes, strict=True)
            return np.column_stack([checked_numbers(cells, name, locate) for cells, name in named])
        if len(columns) > 1:
            return indicator_targets(columns, self.classes, locate)
        rows, names = [], []
        for row, cell in enumerate(columns[0]):
            for name in split_labels(cell):
                rows.append(row)
                names.append(name)
        targets = np.zeros((len(columns[0]), self.outputs), np.int8)
        targets[rows, class_numbers(names, self.classes, lambda at: locate(rows[at]))] = 1
        return targets

    def strata(self, targets: np.ndarray) -> np.ndarray:
        """Each row's rarest label, which is the hardest to share out. No label is a stratum too."""
        rarest = (targets / (1 + targets.sum(axis=0))).argmax(axis=1)
        return np.where(targets.any(axis=1), rarest, self.outputs)

    def check(self, targets: np.ndarray, folds: int, source: Path) -> None:
        """The rows must differ in their labels."""
        if (targets == targets[0]).all():
            raise InputError(f"{source}: every row has the same labels. Check label_column.")
        warn_of_rare(self.classes, targets, folds, source)
        if (targets.sum(axis=1) == 1).all():
            log.info("every row has exactly one label. If all must, pass --set task=multiclass")

    def fit_thresholds(self, targets: np.ndarray, probabilities: np.ndarray) -> Thresholds:
        """Each label's own threshold, except under pooled F1, where one is best for them all."""
        rule = self.threshold
        if self.metric == "f1" and not target_rate(rule):
            shared = choose_threshold(targets.ravel(), probabilities.ravel(), rule, "f1")
            return np.full(self.outputs, shared)
        metric = "accuracy" if self.metric == "accuracy" else "f1"
        columns = zip(targets.T, probabilities.T, strict=True)
        return np.array([choose_threshold(labels, own, rule, metric) for labels, own in columns])

    def as_labels(self, chosen: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """A column of 0 and 1 for each label."""
        return chosen.astype(int)

    def plain_answers(self, decided: np.ndarray, shown: set[str]) -> Cells:
        """Each row's labels, joined as the sample joins them."""
        return self.answer_names(decided, sample_separator(shown, self.classes))
