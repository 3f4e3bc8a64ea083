"""What the three tasks with classes share: their metrics, their sigmoid and their mistakes."""

from abc import abstractmethod
from dataclasses import replace
from pathlib import Path
from typing import ClassVar, Self

import numpy as np

from quora_han.core.errors import InputError, brief_list
from quora_han.core.logs import log
from quora_han.core.settings import RunSettings
from quora_han.tasks.label_cells import list_writer
from quora_han.tasks.labels import (
    count_classes,
    is_fraction,
    label_key,
    log_merged_spellings,
    split_labels,
    two_spellings,
)
from quora_han.tasks.metrics import (
    Metric,
    Predictions,
    RowScorer,
    auc_scorer,
    average_precision,
    expit,
    log_odds,
    mean_scorer,
    ratio_scorer,
    target_rate,
)
from quora_han.tasks.task import Cells, ClassScore, LabelColumns, Task, Thresholds

# Test rows may be flagged this much more or less often, relatively, without a warning.
TOLERATED_SHIFT = 0.25
# Added to each class's rows, so that a class with a handful does not take over the blend.
RARITY_SMOOTHING = 10
# Least squares overstates how well the classes part, so its penalty converts with this factor.
LINEAR_C_FACTOR = 0.5
LINEAR_C_RANGE = (0.3, 40.0)
F1_TO_DOUBT_LABELS = 0.5  # Where a model does worse, a mistake is likelier to be its own.
SOFT_LABEL_CUT = 0.5  # From here on, a soft label is scored as a yes.


class Classification(Task):
    """A task whose decisions are 0 or 1. So are its targets, unless they are soft labels."""

    metrics: ClassVar[dict[str, Metric]] = {
        "f1": Metric("F1"),
        "macro_f1": Metric("macro F1"),
        "accuracy": Metric("accuracy"),
        "auc": Metric("AUC", is_graded=True),
        "log_loss": Metric(
            "log loss", higher_is_better=False, is_graded=True, needs_calibration=True
        ),
    }
    ranking_name = "average_precision"
    has_false_positives = True
    has_usual_penalty = True
    value_range = (0, 1)
    exclusive: ClassVar[bool] = True  # Each row has exactly one of the classes.

    @property
    def competing_outputs(self) -> int:
        """All of them."""
        return self.outputs

    def review_labels(self, columns: LabelColumns, targets: np.ndarray, are_new: bool) -> None:
        """Mention soft labels, spellings that were merged, and a class that may mean no label."""
        if (targets != self.scored_targets(targets)).any():
            log.info("soft labels: they train as they are, and are rounded to be scored")
        elif are_new and len(columns) == 1:
            spellings = list(dict.fromkeys(columns[0]))
            if self.has_label_lists:
                spellings = [name for cell in spellings for name in split_labels(cell)]
            log_merged_spellings(spellings)
            if "-1" in map(label_key, self.classes):
                log.warning(
                    "-1 is read as a class. If it means that a row has no label, pass "
                    "--set missing_labels=-1"
                )

    def scored_targets(self, targets: np.ndarray) -> np.ndarray:
        """Soft labels are cut at one half."""
        return (targets >= SOFT_LABEL_CUT).astype(np.int8)

    def inverse_penalty(self, ridge_penalty: float, ridge_error: float) -> float:
        """As in discriminant analysis, logistic weights are about ridge's over its error."""
        return float(np.clip(LINEAR_C_FACTOR / (ridge_penalty * ridge_error), *LINEAR_C_RANGE))

    def scorer(self, predictions: Predictions, metric: str) -> RowScorer:
        """Beside `metrics`, it knows precision and recall. Each is defined as in scikit-learn."""
        targets, probabilities, decided = predictions
        if metric == "auc":
            return auc_scorer(targets, probabilities)
        if metric == "accuracy":
            return mean_scorer((targets == decided).all(axis=1))
        if metric == "log_loss":
            losses = self.row_losses(predictions)
            return mean_scorer(losses.sum(axis=1) if self.exclusive else losses.mean(axis=1))
        if metric == "macro_f1":
            targets = self.by_class(targets).astype(float)
            decided = self.by_class(decided).astype(float)
            return ratio_scorer(targets * decided, (targets + decided) / 2, self.exclusive)

        # The rest pool all outputs.
        hits = (targets * decided).sum(axis=1, keepdims=True, dtype=float)
        positives = targets.sum(axis=1, keepdims=True, dtype=float)
        flagged = decided.sum(axis=1, keepdims=True, dtype=float)
        totals = {"precision": flagged, "recall": positives, "f1": (positives + flagged) / 2}
        return ratio_scorer(hits, totals[metric])

    def ranking_score(self, targets: np.ndarray, probabilities: np.ndarray) -> float:
        """Average precision, with all outputs pooled."""
        return average_precision(targets, probabilities)

    def review_decisions(self, out_of_fold: Predictions, test: np.ndarray) -> dict[str, float]:
        """State the shares that are flagged, and warn of a shift."""
        oof_share = float(out_of_fold.decided.mean())
        figures = {"oof_positive_share": oof_share}
        if len(test):
            figures["test_positive_share"] = float(test.mean())
            warn_of_shift(oof_share, figures["test_positive_share"], len(test))
        return figures

    def evaluation_figures(self, predictions: Predictions) -> dict[str, float]:
        """Average precision is added where any row is positive."""
        figures = super().evaluation_figures(predictions)
        targets, probabilities, _ = predictions
        if targets.any():
            figures[self.ranking_name] = self.ranking_score(targets, probabilities)
        return figures

    def class_scores(self, predictions: Predictions) -> list[ClassScore]:
        """The precision, recall and F1 of each class that has a row, or is predicted for one."""
        targets = self.by_class(predictions.targets).astype(bool)
        decided = self.by_class(predictions.decided).astype(bool)
        counts = (values.sum(axis=0).tolist() for values in (targets, decided, targets & decided))
        scores = []
        for name, rows, flagged, hits in zip(self.classes, *counts, strict=True):
            if rows or flagged:
                figures = {
                    "precision": hits / max(flagged, 1),
                    "recall": hits / max(rows, 1),
                    "f1": 2 * hits / (rows + flagged),
                }
                scores.append(ClassScore(name, rows, figures))
        return sorted(scores, key=lambda score: score.figures["f1"])

    @property
    def class_metric(self) -> str:
        """F1, whatever the run's own metric."""
        return "f1"

    def trivial_score(self, targets: np.ndarray) -> float:
        """The better of always giving the likeliest answer, and of always saying yes."""
        rates = np.tile(targets.mean(axis=0), (len(targets), 1))
        guesses = (self.apply(targets, rates, self.thresholds_at(cut)) for cut in (0.5, 0))
        return max(map(self.score, guesses), key=lambda score: self.better_sign * score)

    def thresholds_at(self, probability: float) -> Thresholds:
        """One, which serves every output."""
        if not 0 <= probability <= 1:
            raise InputError(f"--threshold must be from 0 to 1, not {probability}.")
        return np.array([probability])

    def best_classes(self, probabilities: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        """There are no more places than classes."""
        by_class = self.by_class(probabilities)
        ranked = np.argsort(-by_class, axis=1, kind="stable")[:, :count]
        return np.array(self.classes, object)[ranked], np.take_along_axis(by_class, ranked, axis=1)

    def answer_names(self, decided: np.ndarray, separator: str = "|") -> list[str]:
        """The names of each row's classes."""
        names = np.array(self.classes, object)
        return [separator.join(names[row]) for row in self.by_class(decided).astype(bool)]

    def titled(self, answers: np.ndarray, settings: RunSettings) -> Cells:
        """The titles of each row's classes."""
        titles = np.array(self.class_titles(settings), object)
        return [", ".join(titles[row]) or "(none)" for row in self.by_class(answers).astype(bool)]

    def as_labels(self, chosen: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Answers in the form of scikit-learn's `y`. `chosen` has a column for each of `labels`."""
        return labels[chosen.argmax(axis=1)]

    def submits_probabilities(self, shown: set[str]) -> bool:
        """Whether the metric judges probabilities, or the sample's values `shown` are such."""
        return self.is_graded or any(map(is_fraction, shown - set(self.classes)))

    def foreign_values(self, shown: set[str]) -> list[str]:
        """The sample's values that are neither a class, nor a list of classes, nor empty."""
        if list_writer(shown, self.classes):
            return []
        known = {"", *map(label_key, self.classes)}
        return sorted(cell for cell in shown if label_key(cell) not in known)

    def answer_cells(
        self, probabilities: np.ndarray, decided: np.ndarray, shown: set[str]
    ) -> Cells:
        """Each row's classes, as a list if the sample has lists."""
        if write := list_writer(shown, self.classes):
            names = np.array(self.classes, object)
            return [write(names[row].tolist()) for row in self.by_class(decided).astype(bool)]
        return self.plain_answers(decided, shown)

    @abstractmethod
    def plain_answers(self, decided: np.ndarray, shown: set[str]) -> Cells:
        """`answer_cells` for a sample whose cells are not lists."""

    def class_cells(
        self, probabilities: np.ndarray, decided: np.ndarray, shown: set[str], number: int
    ) -> Cells:
        """The class's probability if it is wanted, or else a no or a yes as the sample has it."""
        if self.submits_probabilities(shown):
            return self.by_class(probabilities)[:, number].tolist()
        spellings = np.array(two_spellings(("0", "1"), shown), object)
        return spellings[self.by_class(decided)[:, number].astype(int)].tolist()

    def review_sample(self, path: Path, shown: set[str], has_class_columns: bool) -> None:
        """Warn if the sample holds probabilities, and the run is scored by its decisions."""
        has_room = has_class_columns or self.outputs == 1
        if self.submits_probabilities(shown) and not has_room:
            log.warning(f"{path} has no column for each class, so the submission holds decisions")
        elif self.submits_probabilities(shown) and not self.is_graded:
            log.warning(
                f"{path} holds probabilities, so the submission does too, but the run is scored by "
                f"{self.metric}. To score it as the competition may, pass --set metric=auc or "
                "metric=log_loss"
            )

    def worst_mistakes(
        self, predictions: Predictions, candidates: np.ndarray, limit: int
    ) -> list[tuple[int, int]]:
        """Up to `limit` of the most confident false alarms, and then as many misses."""
        targets, probabilities, decided = predictions
        is_wrong = (decided != targets) & candidates[:, None]
        order = np.argsort(probabilities[is_wrong], kind="stable")
        places = np.argwhere(is_wrong)[order]
        is_miss = targets[is_wrong][order] == 1
        false_alarms = places[~is_miss][::-1][:limit].tolist()
        misses = places[is_miss][:limit].tolist()
        return [(row, output) for row, output in false_alarms + misses]


class SigmoidOutputs(Classification):
    """Each output is a yes or a no of its own, with its own threshold."""

    link = "sigmoid"
    has_positive_class = True

    def probabilities(self, logits: np.ndarray) -> np.ndarray:
        """The sigmoid, in float64."""
        return expit(logits.astype(float, copy=False))

    def logits(self, probabilities: np.ndarray) -> np.ndarray:
        """The log-odds."""
        return log_odds(probabilities)

    def loss(self, targets: np.ndarray, logits: np.ndarray, positive_weight: float) -> np.ndarray:
        """Cross-entropy in which a positive counts `positive_weight` times."""
        weights = 1 + (positive_weight - 1.0) * targets
        return weights * np.logaddexp(0, logits) - positive_weight * targets * logits

    def loss_gradient(
        self, targets: np.ndarray, logits: np.ndarray, positive_weight: float
    ) -> np.ndarray:
        """With a `positive_weight` of 1, this is the probability less the target."""
        weights = 1 + (positive_weight - 1.0) * targets
        return weights * expit(logits) - positive_weight * targets

    def decide(self, probabilities: np.ndarray, thresholds: Thresholds) -> np.ndarray:
        """Yes wherever the probability reaches the threshold."""
        return probabilities >= thresholds

    def uncertainty(self, probabilities: np.ndarray, thresholds: Thresholds) -> np.ndarray:
        """It is 1 where any output is at its threshold, and falls with the distance in log-odds."""
        distances = np.abs(log_odds(probabilities) - log_odds(thresholds))
        return 2 * expit(-distances.min(axis=1))

    def reported_metrics(self) -> list[str]:
        """A threshold that aims at a precision or a recall adds both."""
        if target_rate(self.threshold):
            return [self.metric, "precision", "recall"]
        return [self.metric]

    def class_threshold(self, thresholds: Thresholds, number: int) -> float | None:
        """That of its output."""
        return float(self.by_class(thresholds)[number])

    def evaluation_figures(self, predictions: Predictions) -> dict[str, float]:
        """Precision and recall are added, since the thresholds trade one for the other."""
        rates = {name: self.score(predictions, name) for name in ("precision", "recall")}
        return rates | super().evaluation_figures(predictions)

    def likely_label_errors(self, predictions: Predictions) -> np.ndarray:
        """The rows with a confidently wrong yes or no, in an output that the model knows well."""
        is_true, is_given = predictions.targets == 1, predictions.decided == 1
        f1 = (
            2
            * (is_true & is_given).sum(axis=0)
            / (is_true.sum(axis=0) + is_given.sum(axis=0) + 1e-9)
        )
        judged = f1 >= F1_TO_DOUBT_LABELS
        is_true, is_given = is_true[:, judged], is_given[:, judged]
        probabilities = predictions.probabilities[:, judged]
        wrong_yes = confidently_wrong(is_true, is_given, probabilities)
        return wrong_yes | confidently_wrong(~is_true, ~is_given, 1 - probabilities)


class ManyOutputs(Classification):
    """A task with an output for each class or label."""

    report_template = "report_many_classes.html"

    def with_classes_in(self, columns: LabelColumns) -> Self:
        """Only one column of names can bring new classes. A column for each is matched by name."""
        if len(columns) > 1:
            return self
        spellings = columns[0]
        if self.has_label_lists:
            spellings = [name for cell in spellings for name in split_labels(cell)]
        known = set(map(label_key, self.classes))
        found = count_classes(spellings)
        new = sorted(name for name in found if label_key(name) not in known)
        return replace(self, classes=(*self.classes, *new))

    def describe_classes(self) -> str:
        """Their number, and the first few."""
        return f"{len(self.classes)} classes ({brief_list(self.classes, 5)})"

    def initial_logits(self, targets: np.ndarray) -> np.ndarray:
        """The base rates, which would take a network many steps to find."""
        rates = (targets.sum(axis=0, keepdims=True) + 1) / (len(targets) + 2)
        return self.logits(rates)[0]

    def class_weights(self, targets: np.ndarray) -> np.ndarray:
        """A metric that is a mean over the classes cares as much for a rare one."""
        if self.metric not in ("macro_f1", "auc"):
            return np.ones(1)
        weights = 1 / (targets.sum(axis=0) + RARITY_SMOOTHING)
        if self.exclusive:  # A softmax has one loss for the row, so the row takes its class's.
            weights = (targets @ weights)[:, None]
        return weights / weights.mean()

    def predictions(self, decided: np.ndarray) -> np.ndarray:
        """Each row's class, or its labels joined by `|`."""
        return np.array(self.answer_names(decided), object)

    def default_submission(
        self, probabilities: np.ndarray, decided: np.ndarray
    ) -> dict[str, Cells]:
        """A graded metric gets a column of probabilities for each class."""
        if self.is_graded:
            return dict(zip(self.columns("probability"), probabilities.T.tolist(), strict=True))
        return super().default_submission(probabilities, decided)

    @property
    def band_metric(self) -> str:
        """Macro F1 falls with the number of rows, since a small set lacks many of the classes."""
        if self.metric != "macro_f1":
            return self.metric
        return "accuracy" if self.exclusive else "f1"


def confidently_wrong(
    is_true: np.ndarray, is_given: np.ndarray, confidence: np.ndarray
) -> np.ndarray:
    """The rows that were wrongly given an answer with at least its usual confidence, (rows,).

    The usual confidence is the mean over the rows for which that answer was right. This is a
    stricter form of confident learning (Northcutt et al. 2021).
    """
    is_right = is_given & is_true
    right_rows = is_right.sum(axis=0)
    mean = (confidence * is_right).sum(axis=0) / np.maximum(right_rows, 1)
    usual = np.where(right_rows, mean, np.inf)
    return (is_given & ~is_true & (confidence >= usual)).any(axis=1)


def warn_of_shift(oof_share: float, test_share: float, test_rows: int) -> None:
    """Warn if test rows are flagged far more or less often than chance would explain."""
    standard_error = np.sqrt(oof_share * (1 - oof_share) / test_rows)
    if abs(test_share - oof_share) > max(TOLERATED_SHIFT * oof_share, 3 * standard_error):
        log.warning(
            f"{test_share:.1%} of test rows are predicted positive, against {oof_share:.1%} of "
            "out-of-fold rows. The test file may be unlike the training file, and the threshold "
            "may not suit it"
        )
