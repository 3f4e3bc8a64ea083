"""Any number of labels for a row: each label has its own probability and threshold."""

from itertools import chain
from pathlib import Path

import numpy as np

from quora_han.core.errors import InputError, brief_list, brief_repr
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
from quora_han.tasks.metrics import choose_threshold, expit, log_odds, target_rate
from quora_han.tasks.numbers import are_soft_labels, checked_numbers
from quora_han.tasks.task import Cells, LabelColumns, RowLocator, Thresholds

ROWS_FOR_A_THRESHOLD = 10  # A label with fewer cannot choose its own alone.
MOST_FLAGGED_PER_ROW = 5  # A label is given to at most this many times as many rows as have it.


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
        counts = zip(self.classes, targets.sum(axis=0).tolist(), strict=True)
        rare = [
            f"{brief_repr(name)} ({rows})" for name, rows in counts if rows < ROWS_FOR_A_THRESHOLD
        ]
        if rare and self.has_own_thresholds:
            log.warning(
                f"{source}: a label with fewer than {ROWS_FOR_A_THRESHOLD} rows leans on the rest "
                f"for its threshold, and may seldom be predicted: {brief_list(rare)}. Add rows"
            )
        if (targets.sum(axis=1) == 1).all():
            log.info("every row has exactly one label. If all must, pass --set task=multiclass")

    @property
    def has_own_thresholds(self) -> bool:
        """Whether each label chooses one. A fixed one serves all, as does that of pooled F1."""
        is_pooled = self.metric == "f1" and not target_rate(self.threshold)
        return isinstance(self.threshold, str) and not is_pooled

    def fit_thresholds(self, targets: np.ndarray, probabilities: np.ndarray) -> Thresholds:
        """Each label's own threshold. That of a rare label leans on the one for all labels."""
        rule = self.threshold
        metric = "accuracy" if self.metric == "accuracy" else "f1"
        if not self.has_own_thresholds:
            pooled = choose_threshold(targets.ravel(), probabilities.ravel(), rule, metric)
            return np.full(self.outputs, pooled)

        columns = list(zip(targets.T, probabilities.T, strict=True))
        thresholds = np.array([choose_threshold(*column, rule, metric) for column in columns])
        if not target_rate(rule):
            thresholds = np.maximum(thresholds, [lowest_threshold(*column) for column in columns])
        trust = targets.sum(axis=0) / ROWS_FOR_A_THRESHOLD
        if (trust < 1).any():
            pooled = choose_threshold(targets.ravel(), probabilities.ravel(), rule, metric)
            between = trust * log_odds(thresholds) + (1 - trust) * log_odds(np.array(pooled))
            thresholds = np.where(trust < 1, expit(between), thresholds)
        return thresholds

    def explained_outputs(self, probabilities: np.ndarray, decided: np.ndarray) -> list[int]:
        """Every predicted label, the likeliest first, or else the likeliest of all."""
        ranked = np.argsort(-probabilities, kind="stable")
        return ranked[decided[ranked]].tolist() or ranked[:1].tolist()

    def as_labels(self, chosen: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """A column of 0 and 1 for each label."""
        return chosen.astype(int)

    def plain_answers(self, decided: np.ndarray, shown: set[str]) -> Cells:
        """Each row's labels, joined as the sample joins them."""
        return self.answer_names(decided, sample_separator(shown, self.classes))


def lowest_threshold(labels: np.ndarray, probabilities: np.ndarray) -> float:
    """The threshold below which a label would be given to far more rows than have it.

    For a label that the model cannot tell, F1 is best when every row gets it (Lipton et al. 2014).
    """
    unflagged = len(labels) - MOST_FLAGGED_PER_ROW * int(labels.sum())
    if unflagged <= 0:
        return 0.0
    highest_unflagged = np.partition(probabilities, unflagged - 1)[unflagged - 1]
    return float(np.nextafter(highest_unflagged, 1))
