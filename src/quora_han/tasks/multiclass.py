"""One class of many: a softmax, and the likeliest class wins.

With a threshold, `predict` abstains where the likeliest class has less than that. A score and a
submission still take the likeliest class of every row.
"""

from pathlib import Path

import numpy as np

from quora_han.core.errors import InputError, brief_list, brief_repr
from quora_han.core.logs import log
from quora_han.core.settings import RunSettings, column_names
from quora_han.tasks.classification import ManyOutputs, confidently_wrong
from quora_han.tasks.labels import (
    class_numbers,
    class_spellings,
    indicator_targets,
    sorted_classes,
    warn_of_rare,
)
from quora_han.tasks.metrics import Predictions, choose_threshold, target_rate
from quora_han.tasks.numbers import are_shares_of_one, numbers_in
from quora_han.tasks.task import Cells, LabelColumns, RowLocator, Thresholds

LONGEST_RATING_SCALE = 11  # From 0 to 10.
SURE_PROBABILITY = 0.8  # Below this, an explanation shows the runner-up.


class Multiclass(ManyOutputs):
    """Targets are one-hot, or shares. No class is positive, so `positive_weight` has no effect."""

    name = "multiclass"
    default_metric = "accuracy"
    link = "softmax"

    @classmethod
    def classes_in(
        cls, columns: LabelColumns, locate: RowLocator, settings: RunSettings
    ) -> tuple[str, ...]:
        """The values of the one label column, or else the names of several."""
        if len(columns) > 1:
            return column_names(settings.label_column)
        return sorted_classes(columns[0], locate)

    def encode(self, columns: LabelColumns, locate: RowLocator) -> np.ndarray:
        """From one column of class names, or from a column of 0 and 1, or of shares, for each."""
        if len(columns) == 1:
            numbers = class_numbers(columns[0], self.classes, locate)
            return np.eye(self.outputs, dtype=np.int8)[numbers]
        if len(columns) == self.outputs and are_shares_of_one(columns):
            shares = np.column_stack([numbers_in(cells) for cells in columns])
            return shares / shares.sum(axis=1, keepdims=True)
        targets = indicator_targets(columns, self.classes, locate)
        wrong = np.flatnonzero(targets.sum(axis=1) != 1)
        if len(wrong):
            raise InputError(
                f"{locate(wrong[0])}: {targets[wrong[0]].sum()} classes are marked, not one. "
                "Correct the row, or pass --set task=multilabel."
            )
        return targets

    def scored_targets(self, targets: np.ndarray) -> np.ndarray:
        """A row of shares is scored as its largest one's class."""
        return np.eye(self.outputs, dtype=np.int8)[targets.argmax(axis=1)]

    def strata(self, targets: np.ndarray) -> np.ndarray:
        """The classes."""
        return targets.argmax(axis=1)

    def check(self, targets: np.ndarray, folds: int, source: Path) -> None:
        """Two classes must occur, and a threshold cannot aim at a recall."""
        if np.count_nonzero(targets.any(axis=0)) < 2:
            raise InputError(f"{source}: one class only. Add rows, or check label_column.")
        if (aim := target_rate(self.threshold)) and aim.name == "recall":
            raise InputError(
                f"threshold={self.threshold} has no meaning where the likeliest of "
                f"{self.outputs} classes wins. To abstain when unsure, use precision:{aim.least}."
            )
        warn_of_rare(self.classes, targets, folds, source)
        advise_on_numbers(self.classes)

    def probabilities(self, logits: np.ndarray) -> np.ndarray:
        """The softmax, in float64."""
        return np.exp(log_softmax(logits.astype(float, copy=False)))

    def logits(self, probabilities: np.ndarray) -> np.ndarray:
        """The logarithm, kept finite at 0."""
        return np.log(np.maximum(probabilities, 1e-15))

    def loss(self, targets: np.ndarray, logits: np.ndarray, positive_weight: float) -> np.ndarray:
        """Cross-entropy. Its sum over the outputs is the row's loss."""
        return -log_softmax(logits) * targets

    def loss_gradient(
        self, targets: np.ndarray, logits: np.ndarray, positive_weight: float
    ) -> np.ndarray:
        """The probability less the target."""
        return self.probabilities(logits) - targets

    def decide(self, probabilities: np.ndarray, thresholds: Thresholds) -> np.ndarray:
        """The likeliest class, one-hot."""
        return np.eye(self.outputs, dtype=bool)[probabilities.argmax(axis=1)]

    @property
    def needs_calibration(self) -> bool:
        """Always, so that a threshold means what it says. The likeliest class stays the same."""
        return True

    def fit_thresholds(self, targets: np.ndarray, probabilities: np.ndarray) -> Thresholds:
        """The least probability at which a row is answered, if the setting asks for one."""
        if isinstance(self.threshold, str) and not target_rate(self.threshold):
            return np.empty(0)
        is_right = targets.argmax(axis=1) == probabilities.argmax(axis=1)
        confidence = probabilities.max(axis=1)
        threshold = choose_threshold(is_right, confidence, self.threshold, self.metric)
        if aim := target_rate(self.threshold):
            answered = is_right[confidence >= threshold]
            if not answered.size or answered.mean() < aim.least:
                threshold = 1.0  # No answer is better than a broken promise.
        return np.array([threshold])

    def decide_or_abstain(self, probabilities: np.ndarray, thresholds: Thresholds) -> np.ndarray:
        """The likeliest class if it reaches the threshold, and otherwise a row of zeros."""
        decided = self.decide(probabilities, thresholds)
        return decided & (probabilities >= thresholds) if thresholds.size else decided

    def class_threshold(self, thresholds: Thresholds, number: int) -> float | None:
        """All classes have the same one, if any."""
        return float(thresholds[0]) if thresholds.size else None

    def abstention_figures(
        self, predictions: Predictions, thresholds: Thresholds
    ) -> dict[str, float | None]:
        """The share that is `answered`, and as `precision` the accuracy on those rows."""
        if not thresholds.size:
            return {}
        answers = self.decide_or_abstain(predictions.probabilities, thresholds)
        answered = int(answers.sum())
        right = int(predictions.targets[answers].sum())
        return {
            "answered": answered / len(answers),
            "precision": right / answered if answered else None,
        }

    def uncertainty(self, probabilities: np.ndarray, thresholds: Thresholds) -> np.ndarray:
        """1 less the lead of the likeliest class over the next, which is called the margin."""
        second, best = np.sort(probabilities, axis=1)[:, -2:].T
        return 1 - (best - second)

    def plain_answers(self, decided: np.ndarray, shown: set[str]) -> Cells:
        """The class, in the sample's spelling."""
        spellings = np.array(class_spellings(self.classes, shown), object)
        return spellings[decided.argmax(axis=1)].tolist()

    def review_sample(self, path: Path, shown: set[str], has_class_columns: bool) -> None:
        """Also warn if the sample hints at probabilities, or at other names for the classes."""
        super().review_sample(path, shown, has_class_columns)
        if self.submits_probabilities(shown):
            return
        if has_class_columns:
            log.warning(
                f"{path} has a column for each class, and the submission holds 0 and 1 there. If "
                "the competition scores probabilities, pass --set metric=log_loss"
            )
        elif foreign := self.foreign_values(shown):
            log.warning(
                f"{path} holds {brief_repr(foreign[0])}, which is not a class. The submission "
                f"names the classes as training does: {brief_list(self.classes, 5)}"
            )

    def explained_outputs(self, probabilities: np.ndarray, decided: np.ndarray) -> list[int]:
        """The likeliest class, and the runner-up too if the model is unsure."""
        best, runner_up = np.argsort(-probabilities, kind="stable")[:2].tolist()
        is_sure = decided.any() and probabilities[best] >= SURE_PROBABILITY
        return [best] if is_sure else [best, runner_up]

    def mistaken_outputs(self, predictions: Predictions) -> np.ndarray:
        """The predicted class."""
        return predictions.probabilities.argmax(axis=1)

    def likely_label_errors(self, predictions: Predictions) -> np.ndarray:
        """The rows that were confidently given another class."""
        targets, probabilities, decided = predictions
        return confidently_wrong(targets == 1, decided == 1, probabilities)


def advise_on_numbers(classes: tuple[str, ...]) -> None:
    """Point out classes that are all numbers, whose order a model of classes cannot use."""
    numbers = numbers_in(classes)
    if np.isnan(numbers).any():
        return
    if len(numbers) <= LONGEST_RATING_SCALE:
        log.info("the classes are numbers. If they are ratings, pass --metric qwk")
        return
    # Classes are usually numbered without gaps, and amounts seldom are.
    say = log.info if np.ptp(numbers) == len(numbers) - 1 else log.warning
    say(
        "each of %d numbers is read as a class. If they are amounts, pass --metric rmse, or for "
        "ratings --metric qwk",
        len(numbers),
    )


def log_softmax(logits: np.ndarray) -> np.ndarray:
    """Over the last axis. The largest logit is taken off first, so that nothing overflows."""
    shifted = logits - logits.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))
