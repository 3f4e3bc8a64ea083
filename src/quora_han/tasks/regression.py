"""One number for each row, or several: a price, a rating or a score for each of some criteria.

What the other tasks call probabilities are estimates here, in the targets' own units. Logits are
the same in standard units, so that a learning rate means the same for any target.
"""

import math
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import ClassVar, Self

import numpy as np

from quora_han.core.errors import InputError, brief_list, brief_repr
from quora_han.core.files import Json
from quora_han.core.logs import log
from quora_han.core.settings import RunSettings, column_names
from quora_han.tasks.metrics import Metric, Predictions, RowScorer, mean_scorer, target_rate
from quora_han.tasks.numbers import checked_numbers
from quora_han.tasks.regression_metrics import (
    cut_points,
    kappa_scorer,
    pearson_scorer,
    rmse_scorer,
    spearman_scorer,
)
from quora_han.tasks.task import Cells, ClassScore, LabelColumns, RowLocator, Task, Thresholds

MOST_RATINGS = 101  # As on a scale from 0 to 100.
MOST_STRATA = 10
ROWS_FOR_A_STRATUM = 50
# An error of this many times the usual one more likely comes from the label than from the model.
OUTLYING_ERROR = 4
STRAY_SHARE = 0.01  # Among whole numbers, fractions in fewer of the rows are taken for slips.
# A target this many times as far from the median as the middle 90% are wide may be a code.
OUTLYING_TARGET = 20


@dataclass(frozen=True)
class Regression(Task):
    """`classes` are the names of the targets.

    `centres` and `scales` are only a choice of units, rounded to two digits. Each fold's models and
    the blend fit their own bias, so the units tell them nothing about held-out rows.
    """

    centres: list[float] = field(default_factory=lambda: [0.0], hash=False)
    scales: list[float] = field(default_factory=lambda: [1.0], hash=False)
    # Estimates stay at 0 or more if all targets do, and also at 1 or less if all are shares.
    lowest: float | None = None
    highest: float | None = None
    ratings: list[float] = field(default_factory=list, hash=False)  # The answers under `qwk`.

    name = "regression"
    metrics: ClassVar[dict[str, Metric]] = {
        "rmse": Metric("RMSE", higher_is_better=False, is_graded=True, needs_calibration=True),
        "mae": Metric("MAE", higher_is_better=False, is_graded=True, needs_calibration=True),
        "pearson": Metric("Pearson correlation", is_graded=True),
        "spearman": Metric("Spearman correlation", is_graded=True),
        "qwk": Metric("quadratic weighted kappa"),
    }
    default_metric = "rmse"
    link = "identity"
    ranking_name = "correlation"
    report_template = "report_regression.html"
    follows_text_size = True
    needs_every_column = True
    quantity = "estimate"
    threshold_name = "cut points"

    # Reading the targets

    @classmethod
    def classes_in(
        cls, columns: LabelColumns, locate: RowLocator, settings: RunSettings
    ) -> tuple[str, ...]:
        """The names of the label columns."""
        return tuple(map(str, column_names(settings.label_column)))

    def encode(self, columns: LabelColumns, locate: RowLocator) -> np.ndarray:
        """The numbers in each column."""
        if len(columns) != self.outputs:
            raise InputError(
                f"label_column has {len(columns)} names, and the run's targets are "
                f"{brief_list(self.classes)}. Name a column for each."
            )
        named = zip(columns, self.classes, strict=True)
        return np.column_stack([checked_numbers(cells, name, locate) for cells, name in named])

    def review_labels(self, columns: LabelColumns, targets: np.ndarray, are_new: bool) -> None:
        """Mention the other reading of numbers that all lie from 0 to 1."""
        are_shares = targets.min() >= 0 and targets.max() <= 1
        if are_new and are_shares and self.metric == self.default_metric:
            log.info("the targets lie from 0 to 1. If they are soft labels, pass --metric auc")

    def check(self, targets: np.ndarray, folds: int, source: Path) -> None:
        """Some target must vary, and under `qwk` take only a few values."""
        is_constant = np.ptp(targets, axis=0) == 0
        if is_constant.all():
            raise InputError(f"{source}: every row has the same target. Check label_column.")
        for name in np.array(self.classes, object)[is_constant]:
            log.warning(f"{source}: the target {brief_repr(name)} is the same in every row")
        for name, column in zip(self.classes, targets.T, strict=True):
            warn_of_odd_target(column, name, source)
        if isinstance(self.threshold, float) or target_rate(self.threshold):
            raise InputError(
                f"threshold={self.threshold} has no meaning for numbers. Leave it out."
            )
        if not self.is_graded and (distinct := len(np.unique(targets))) > MOST_RATINGS:
            raise InputError(
                f"{source}: the targets take {distinct:,} values, and qwk is for ratings with up "
                f"to {MOST_RATINGS}. Pass --metric rmse, or round them."
            )

    def fitted_to(self, targets: np.ndarray) -> Self:
        """This task, with the units, the limits and the ratings of these targets."""
        centres, scales = [], []
        for column in targets.T:
            deviation = float(column.std()) if np.ptp(column) else 1.0
            decimals = 1 - math.floor(math.log10(deviation))
            centres.append(round(float(column.mean()), decimals))
            scales.append(round(deviation, decimals))
        are_amounts = targets.min() >= 0
        return replace(
            self,
            centres=centres,
            scales=scales,
            lowest=0.0 if are_amounts else None,
            highest=1.0 if are_amounts and targets.max() <= 1 else None,
            ratings=[] if self.is_graded else np.unique(targets[~is_stray(targets)]).tolist(),
        )

    def stored(self) -> Json:
        """All that `fitted_to` sets."""
        keys = ("centres", "scales", "lowest", "highest", "ratings")
        return {key: getattr(self, key) for key in keys}

    def strata(self, targets: np.ndarray) -> np.ndarray:
        """Bands of about equal size, from the lowest targets to the highest."""
        size = self.logits(targets).mean(axis=1)
        bands = np.clip(len(size) // ROWS_FOR_A_STRATUM, 2, MOST_STRATA)
        edges = np.quantile(size, np.arange(1, bands) / bands)
        # A value that many rows share lies on an edge, and so gets a band of its own.
        places = np.searchsorted(edges, size, "left") + np.searchsorted(edges, size, "right")
        return np.unique(places, return_inverse=True)[1]

    def describe_classes(self) -> str:
        """The targets' names."""
        return f"it predicts {brief_list(self.classes, 6)}"

    def describe_rows(self, targets: np.ndarray) -> str:
        """Their number, and the range of their targets."""
        return f"{len(targets)} training (from {targets.min():.4g} to {targets.max():.4g})"

    # Training

    def probabilities(self, logits: np.ndarray) -> np.ndarray:
        """The estimates, from standard units to the targets' own."""
        estimates = logits.astype(float) * self.scales + self.centres
        return estimates if self.lowest is None else estimates.clip(self.lowest, self.highest)

    def logits(self, probabilities: np.ndarray) -> np.ndarray:
        """The estimates in standard units. The outputs are the second axis, even before members."""
        by_output = np.moveaxis(probabilities, 1, -1)
        return np.moveaxis((by_output - self.centres) / self.scales, -1, 1)

    def spreads(self) -> np.ndarray:
        """Nearly all targets lie within two deviations of their mean."""
        return 4 * np.array(self.scales)

    def link_targets(self, targets: np.ndarray) -> np.ndarray:
        """The targets in standard units."""
        return self.logits(targets)

    def loss(self, targets: np.ndarray, logits: np.ndarray, positive_weight: float) -> np.ndarray:
        """Half the squared error, in standard units."""
        return (logits - self.logits(targets)) ** 2 / 2

    def loss_gradient(
        self, targets: np.ndarray, logits: np.ndarray, positive_weight: float
    ) -> np.ndarray:
        """The error, in standard units."""
        return logits - self.logits(targets)

    def initial_logits(self, targets: np.ndarray) -> np.ndarray:
        """The targets' means."""
        return self.logits(targets).mean(axis=0)

    # Deciding and scoring

    def fit_thresholds(self, targets: np.ndarray, probabilities: np.ndarray) -> Thresholds:
        """Under `qwk`, the cut points between the ratings, for one target after another."""
        if not self.ratings:
            return np.empty(0)
        ratings = np.array(self.ratings)
        columns = zip(targets.T, probabilities.T, strict=True)
        return np.concatenate([cut_points(own, estimates, ratings) for own, estimates in columns])

    def decide(self, probabilities: np.ndarray, thresholds: Thresholds) -> np.ndarray:
        """The estimates themselves, or under `qwk` the rating whose cut points hold each."""
        if not self.ratings:
            return probabilities
        cuts = thresholds.reshape(-1, self.outputs, len(self.ratings) - 1)  # Perhaps for each row.
        return np.array(self.ratings)[(probabilities[..., None] >= cuts).sum(axis=-1)]

    def scorer(self, predictions: Predictions, metric: str) -> RowScorer:
        """Each metric is the mean of the targets' own."""
        targets, estimates, decided = predictions
        if metric == "qwk":
            return kappa_scorer(targets, decided)
        if metric == "mae":
            return mean_scorer(np.abs(estimates - targets).mean(axis=1))
        scorers = {"rmse": rmse_scorer, "pearson": pearson_scorer, "spearman": spearman_scorer}
        return scorers[metric](targets, estimates)

    def ranking_score(self, targets: np.ndarray, probabilities: np.ndarray) -> float:
        """Pearson's correlation, or 0 where it is undefined."""
        return float(np.nan_to_num(pearson_scorer(targets, probabilities)(np.ones(len(targets)))))

    def evaluation_figures(self, predictions: Predictions) -> dict[str, float]:
        """The other metrics that are defined on these rows."""
        names = [name for name in ("rmse", "mae", "pearson", "spearman") if name != self.metric]
        scores = {name: self.score(predictions, name) for name in names}
        return {name: score for name, score in scores.items() if not math.isnan(score)}

    def class_scores(self, predictions: Predictions) -> list[ClassScore]:
        """Each of several targets has its deviation, and its own score."""
        scores = []
        for output, name in enumerate(self.classes if self.outputs > 1 else ()):
            own = Predictions(*(values[:, [output]] for values in predictions))
            figures = {"deviation": float(own.targets.std()), self.metric: self.score(own)}
            scores.append(ClassScore(name, len(own.targets), figures))
        return sorted(scores, key=lambda score: self.better_sign * score.figures[self.metric])

    # Writing answers

    def predictions(self, decided: np.ndarray) -> np.ndarray:
        """A number for each row, or a column for each of several targets."""
        return self.squeeze(self.as_written(decided))

    def as_written(self, decided: np.ndarray) -> np.ndarray:
        """Ratings that are all whole become integers, since a competition may refuse `3.0`."""
        are_whole = self.ratings and all(rating.is_integer() for rating in self.ratings)
        return decided.astype(int) if are_whole else decided

    def answer_names(self, decided: np.ndarray, separator: str = "|") -> list[str]:
        """Each row's numbers, to a few digits."""
        return [separator.join(f"{number:.5g}" for number in row) for row in decided.tolist()]

    def columns(self, stem: str) -> list[str]:
        """An estimate is the `prediction`, unless cut points make a rating of it."""
        if stem == "probability":
            stem = "estimate" if self.ratings else "prediction"
        return [stem] if self.outputs == 1 else super().columns(stem)

    def exact_columns(self) -> list[str]:
        """The targets are floats too."""
        return [*self.columns("target"), *super().exact_columns()]

    def result_table(self, probabilities: np.ndarray, decided: np.ndarray) -> dict[str, Cells]:
        """The predictions, and under `qwk` the estimates before them."""
        estimates = super().result_table(probabilities, decided)
        return estimates | self.default_submission(probabilities, decided)

    def output_table(self, probabilities: np.ndarray, decided: np.ndarray) -> dict[str, Cells]:
        """The same columns as a run's own tables have."""
        return self.result_table(probabilities, decided)

    def default_submission(
        self, probabilities: np.ndarray, decided: np.ndarray
    ) -> dict[str, Cells]:
        """A column of predictions for each target."""
        predictions = self.as_written(decided).T.tolist()
        return dict(zip(self.columns("prediction"), predictions, strict=True))

    @property
    def fits_one_column(self) -> bool:
        """Only a lone target does."""
        return self.outputs == 1

    def class_cells(
        self, probabilities: np.ndarray, decided: np.ndarray, shown: set[str], number: int
    ) -> Cells:
        """One target's predictions."""
        return self.as_written(decided)[:, number].tolist()

    # Explanations and mistakes

    def shown_answer(self, decided: np.ndarray, output: int) -> str | float:
        """The prediction for the target that is explained."""
        return self.as_written(decided)[0, output].item()

    def mistake_table(self, wrong: Predictions) -> dict[str, Cells]:
        """The numbers stay numbers, so that a spreadsheet can sort them."""
        table = {
            "label": wrong.targets,
            "prediction": self.as_written(wrong.decided),
            "error": wrong.decided - wrong.targets,
        }
        return {
            name: cells
            for stem, values in table.items()
            for name, cells in zip(self.columns(stem), values.T.tolist(), strict=True)
        }

    def likely_label_errors(self, predictions: Predictions) -> np.ndarray:
        """The rows with an error far beyond the usual one."""
        squares = (predictions.probabilities - predictions.targets) ** 2
        return (squares > OUTLYING_ERROR**2 * squares.mean(axis=0)).any(axis=1)


def is_stray(targets: np.ndarray) -> np.ndarray:
    """Whether each target is one of a very few fractions among whole numbers."""
    is_fraction = targets % 1 != 0
    return is_fraction & (is_fraction.mean() < STRAY_SHARE)


def warn_of_odd_target(targets: np.ndarray, name: str, source: Path) -> None:
    """Point out a value that is likely a slip, a total or a code such as -999. It sways the fit."""
    if len(strays := targets[is_stray(targets)]):
        log.warning(
            f"{source}: nearly all of {name!r} are whole numbers, but {len(strays)} are not, such "
            f"as {strays[0]:g}. If those are slips, correct them"
        )
    others = targets[:-1]
    if abs(targets[-1]) > np.abs(others).max() and math.isclose(targets[-1], others.sum()):
        log.warning(f"{source}: the last row's {name!r} is the sum of the others. Remove a total")
    low, median, high = np.quantile(targets, (0.05, 0.5, 0.95))
    farthest = targets[np.abs(targets - median).argmax()]
    if high > low and abs(farthest - median) > OUTLYING_TARGET * (high - low):
        log.warning(
            f"{source}: {name!r} is mostly from {low:g} to {high:g}, but reaches {farthest:g}. If "
            "that means no value, name it in the setting missing_labels. If the tail is real, "
            "train on the target's logarithm"
        )
