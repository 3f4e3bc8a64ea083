"""What a run predicts. All code that depends on the kind of target lives in a `Task`.

Targets, logits, probabilities and decisions are all arrays of (rows, outputs). A learner gives
logits, the task turns those into probabilities, and thresholds turn those into decisions.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, NamedTuple, Self, TypeAlias

import numpy as np

from quora_han.core.errors import InputError
from quora_han.core.files import Json
from quora_han.core.settings import RunSettings
from quora_han.tasks.metrics import Metric, Predictions, RowScorer

# One threshold for each output. The array is empty for a task that needs none.
Thresholds: TypeAlias = np.ndarray
# Names a row for a message, as in "train.csv, line 7".
RowLocator = Callable[[int], str]
# The cells of each label column, as the table spells them. `|` joins several labels in a cell.
LabelColumns = list[list[str]]
# A column of a file that we write.
Cells = list[str] | list[int] | list[float]


class ClassScore(NamedTuple):
    """How one class, or one target of a regression, fares on some rows."""

    name: str
    rows: int  # Those that are labelled with it.
    figures: dict[str, float]  # By the metric's name.


@dataclass(frozen=True)
class Task(ABC):
    """One kind of target, with the classes, the metric and the threshold rule of one run.

    A subclass writes the abstract methods. The others assume one output for each of `classes`, and
    no thresholds.
    """

    classes: tuple[str, ...] = ("0", "1")  # As the training table spells them.
    metric: str = "f1"
    threshold: float | str = "auto"

    name: ClassVar[str]  # The value of the setting `task`.
    metrics: ClassVar[dict[str, Metric]]  # The values that the setting `metric` may take.
    default_metric: ClassVar[str]
    link: ClassVar[str]  # TensorFlow and PyTorch choose their own form of `loss` by this name.
    ranking_name: ClassVar[str]  # What `ranking_score` is called in metrics.json.
    report_template: ClassVar[str] = "report.html"  # One that extends it adds the task's sections.
    has_positive_class: ClassVar[bool] = False  # The setting positive_weight has an effect.
    has_false_positives: ClassVar[bool] = False  # So the bias against groups can be measured.
    samples_every_stratum: ClassVar[bool] = False  # `train_rows` must keep enough rows of each.
    has_label_lists: ClassVar[bool] = False  # A cell lists labels, so an empty one is an answer.
    has_usual_penalty: ClassVar[bool] = False  # A linear model need not search for its own.
    needs_every_column: ClassVar[bool] = False  # One empty label cell leaves a row unlabelled.
    follows_text_size: ClassVar[bool] = False  # As a mark does, so TF-IDF reads that too.
    quantity: ClassVar[str] = "probability"  # What a reader is told that `probabilities` are.
    value_range: ClassVar[tuple[float, float]] = (-math.inf, math.inf)  # Of a probability.
    threshold_name: ClassVar[str] = "threshold"

    @property
    def outputs(self) -> int:
        """How many logits a learner gives for each row."""
        return len(self.classes)

    @property
    def competing_outputs(self) -> int:
        """Among how many outputs the rows are shared. With few rows each, a model trains longer."""
        return 1

    # Reading the labels

    @classmethod
    @abstractmethod
    def classes_in(
        cls, columns: LabelColumns, locate: RowLocator, settings: RunSettings
    ) -> tuple[str, ...]:
        """The value of `classes` for a training table with these label columns."""

    @abstractmethod
    def encode(self, columns: LabelColumns, locate: RowLocator) -> np.ndarray:
        """The rows' targets. A cell that cannot be read raises an InputError naming its row."""

    def with_classes_in(self, columns: LabelColumns) -> Self:
        """This task, with any new classes of a later table after its own, if it can take more."""
        return self

    def review_labels(self, columns: LabelColumns, targets: np.ndarray, are_new: bool) -> None:
        """Point out the choices made in reading a table's labels, which `are_new` in training."""
        return

    def scored_targets(self, targets: np.ndarray) -> np.ndarray:
        """The targets that rows are split and scored by, from those that they train with."""
        return targets

    def fitted_to(self, targets: np.ndarray) -> Self:
        """This task, with whatever it takes from the training rows beside their classes."""
        return self

    def stored(self) -> Json:
        """The fields that `fitted_to` sets, which a run and an exported model keep."""
        return {}

    @abstractmethod
    def strata(self, targets: np.ndarray) -> np.ndarray:
        """A small whole number for each row, (rows,). Each is shared evenly among the folds."""

    @abstractmethod
    def check(self, targets: np.ndarray, folds: int, source: Path) -> None:
        """Refuse the table `source` if its targets cannot be cross-validated."""

    def describe_classes(self) -> str:
        """What is predicted, for the log."""
        return ", ".join(self.classes)

    def describe_rows(self, targets: np.ndarray) -> str:
        """The training rows, for the log."""
        return f"{len(targets)} training"

    # Training

    @abstractmethod
    def probabilities(self, logits: np.ndarray) -> np.ndarray:
        """What a model's logits mean. These are the values that are averaged, scored and shown."""

    @abstractmethod
    def logits(self, probabilities: np.ndarray) -> np.ndarray:
        """The inverse of `probabilities`. Members are blended on this scale."""

    @abstractmethod
    def loss(self, targets: np.ndarray, logits: np.ndarray, positive_weight: float) -> np.ndarray:
        """The loss of each output of each row."""

    @abstractmethod
    def loss_gradient(
        self, targets: np.ndarray, logits: np.ndarray, positive_weight: float
    ) -> np.ndarray:
        """The gradient of the summed `loss` with respect to each logit."""

    def spreads(self) -> np.ndarray:
        """How far each output's probabilities range, by which a difference is large or small."""
        return np.ones(self.outputs)

    def link_targets(self, targets: np.ndarray) -> np.ndarray:
        """The targets as a library's own form of `loss` takes them."""
        return targets

    def inverse_penalty(self, ridge_penalty: float, ridge_error: float) -> float:
        """The `linear_c` that suits `loss`, from ridge regression's best penalty and its error."""
        return 1 / ridge_penalty

    def initial_logits(self, targets: np.ndarray) -> np.ndarray:
        """Where the bias of a model's last layer starts, (outputs,)."""
        return np.zeros(self.outputs)

    def class_weights(self, targets: np.ndarray) -> np.ndarray:
        """How much each loss counts when the blend is fitted. It broadcasts against `targets`."""
        return np.ones(1)

    # Deciding

    def fit_thresholds(self, targets: np.ndarray, probabilities: np.ndarray) -> Thresholds:
        """The thresholds that serve the metric best on these rows."""
        return np.empty(0)

    @abstractmethod
    def decide(self, probabilities: np.ndarray, thresholds: Thresholds) -> np.ndarray:
        """The answers, in the form that targets have. They are what is scored and submitted."""

    def decide_or_abstain(self, probabilities: np.ndarray, thresholds: Thresholds) -> np.ndarray:
        """The answers that `predict` gives. A task may leave a row without one, if it is unsure."""
        return self.decide(probabilities, thresholds)

    def abstention_figures(
        self, predictions: Predictions, thresholds: Thresholds
    ) -> dict[str, float | None]:
        """How many rows are answered, and how well, if the thresholds make the task abstain."""
        return {}

    def uncertainty(self, probabilities: np.ndarray, thresholds: Thresholds) -> np.ndarray:
        """How near each row is to getting another answer, from 0 to 1, as (rows,)."""
        raise InputError(
            f"A {self.name} does not say how sure it is of a row, so there is nothing to choose "
            "by. Label rows at random."
        )

    def thresholds_at(self, probability: float) -> Thresholds:
        """The thresholds that `predict --threshold` asks for."""
        raise InputError(f"--threshold has no meaning for a {self.name} task. Leave it out.")

    def class_threshold(self, thresholds: Thresholds, number: int) -> float | None:
        """The probability from which one of `classes` is predicted, if there is such a thing."""
        return None

    def apply(
        self, targets: np.ndarray, probabilities: np.ndarray, thresholds: Thresholds
    ) -> Predictions:
        """Decide labelled rows, so that they can be scored."""
        return Predictions(targets, probabilities, self.decide(probabilities, thresholds))

    # Scoring

    @abstractmethod
    def scorer(self, predictions: Predictions, metric: str) -> RowScorer:
        """One of `metrics` on these rows, as a function of how often each row counts."""

    @abstractmethod
    def ranking_score(self, targets: np.ndarray, probabilities: np.ndarray) -> float:
        """A steady figure that needs no threshold, and of which more is better.

        It compares epochs, members and trials, and shows whether a stored run is still whole.
        """

    def score(self, predictions: Predictions, metric: str = "") -> float:
        """The named metric on these rows, or else the run's own."""
        each_once = np.ones(len(predictions.targets))
        return float(self.scorer(predictions, metric or self.metric)(each_once))

    @property
    def is_graded(self) -> bool:
        """Whether the metric judges probabilities, and not decisions."""
        return self.metrics[self.metric].is_graded

    @property
    def needs_calibration(self) -> bool:
        """Whether even a lone member's logits are rescaled on the out-of-fold rows."""
        return self.metrics[self.metric].needs_calibration

    @property
    def better_sign(self) -> int:
        """1 if a higher score is better, and -1 if a lower one is."""
        return 1 if self.metrics[self.metric].higher_is_better else -1

    def reported_metrics(self) -> list[str]:
        """The run's metric, then any others that its results should state."""
        return [self.metric]

    def review_decisions(self, out_of_fold: Predictions, test: np.ndarray) -> dict[str, float]:
        """Warn if the decisions look wrong, and return any figures that metrics.json should add.

        `test` holds the decisions for the test rows, and may have none.
        """
        return {}

    def class_scores(self, predictions: Predictions) -> list[ClassScore]:
        """The figures of each class or target on these rows, the worst first."""
        return []

    @property
    def class_metric(self) -> str:
        """The one of `metrics` by which `class_scores` are ranked."""
        return self.metric

    @property
    def band_metric(self) -> str:
        """The one of `metrics` by which small sets of rows can be set beside large ones."""
        return self.metric

    def trivial_score(self, targets: np.ndarray) -> float:
        """The score of giving every row the same answer. A correlation of that counts as 0."""
        means = np.tile(targets.mean(axis=0), (len(targets), 1))
        return float(np.nan_to_num(self.score(Predictions(targets, means, means))))

    def evaluation_figures(self, predictions: Predictions) -> dict[str, float]:
        """What `evaluate` states beside the score."""
        return {name: self.score(predictions, name) for name in self.reported_metrics()[1:]}

    # Writing answers

    @abstractmethod
    def predictions(self, decided: np.ndarray) -> np.ndarray:
        """One answer for each row, (rows,), as `predict` gives it."""

    def answer_names(self, decided: np.ndarray, separator: str = "|") -> list[str]:
        """Each row's decisions, or its targets, as text for a reader."""
        return [str(answer) for answer in self.predictions(decided)]

    def columns(self, stem: str) -> list[str]:
        """What a table calls each output's column. `stem` is "target" or "probability"."""
        return [f"{stem}:{name}" for name in self.classes]

    def exact_columns(self) -> list[str]:
        """The columns of a run's tables that hold floats, which must be read back exactly."""
        return self.columns("probability")

    def squeeze(self, values: np.ndarray) -> np.ndarray:
        """Drop the last axis if there is only one output, as users expect."""
        return values[..., 0] if self.outputs == 1 else values

    def by_class(self, values: np.ndarray) -> np.ndarray:
        """From a value for each output, on the last axis, to one for each of `classes`."""
        return values

    def result_table(self, probabilities: np.ndarray, decided: np.ndarray) -> dict[str, Cells]:
        """The last columns of a run's oof.csv and test.csv."""
        return dict(zip(self.columns("probability"), probabilities.T.tolist(), strict=True))

    def output_table(self, probabilities: np.ndarray, decided: np.ndarray) -> dict[str, Cells]:
        """The columns that the `predict` command writes after the id."""
        table = self.result_table(probabilities, decided)
        return table | {"prediction": self.predictions(decided).tolist()}

    def best_classes(self, probabilities: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        """The names of each row's likeliest classes, and their probabilities, as (rows, places)."""
        return np.empty((len(probabilities), 0), object), np.empty((len(probabilities), 0))

    def default_submission(
        self, probabilities: np.ndarray, decided: np.ndarray
    ) -> dict[str, Cells]:
        """The columns of a submission after the id, where no sample shows another form."""
        return {"prediction": self.predictions(decided).tolist()}

    @property
    def fits_one_column(self) -> bool:
        """Whether a row's whole answer can be written in one cell."""
        return True

    def answer_cells(
        self, probabilities: np.ndarray, decided: np.ndarray, shown: set[str]
    ) -> Cells:
        """A submission's only answer column. `shown` are the values that the sample has there."""
        return self.predictions(decided).tolist()

    def class_cells(
        self, probabilities: np.ndarray, decided: np.ndarray, shown: set[str], number: int
    ) -> Cells:
        """A submission's column for the class with this number."""
        return self.by_class(decided)[:, number].tolist()

    def review_sample(self, path: Path, shown: set[str], has_class_columns: bool) -> None:
        """Warn if the sample submission's values, `shown`, are not what the run will write."""
        return

    # Explanations and mistakes

    def explained_outputs(self, probabilities: np.ndarray, decided: np.ndarray) -> list[int]:
        """The outputs to explain for one row, the main one first. Its arrays are (outputs,)."""
        return [0]

    def class_titles(self, settings: RunSettings) -> tuple[str, ...]:
        """What a reader is shown for each of `classes`."""
        return self.classes

    def titled(self, answers: np.ndarray, settings: RunSettings) -> Cells:
        """Each row's answer, or its target, for a reader. Of several numbers it is the first."""
        return answers[:, 0].tolist()

    def class_of_output(self, output: int) -> int:
        """The place in `classes` of the class that an output speaks for."""
        return output

    def output_name(self, output: int) -> str | None:
        """What an explanation calls an output, or None if it needs no name."""
        return self.classes[output]

    def shown_answer(self, decided: np.ndarray, output: int) -> str | float:
        """The prediction that an explanation of this output states. `decided` is one row."""
        return self.answer_names(decided)[0]

    def row_losses(self, predictions: Predictions) -> np.ndarray:
        """The unweighted loss of each output of each row."""
        return self.loss(predictions.targets, self.logits(predictions.probabilities), 1)

    def worst_mistakes(
        self, predictions: Predictions, candidates: np.ndarray, limit: int
    ) -> list[tuple[int, int]]:
        """The (row, output) of the mistakes that the report shows, among the masked rows."""
        is_wrong = (predictions.decided != predictions.targets) & candidates[:, None]
        order = np.argsort(-self.row_losses(predictions)[is_wrong], kind="stable")
        return [(row, output) for row, output in np.argwhere(is_wrong)[order[:limit]].tolist()]

    def mistake_table(self, wrong: Predictions) -> dict[str, Cells]:
        """The columns in which the `mistakes` command says what was wrong with these rows."""
        quoted = wrong.probabilities[np.arange(len(wrong.targets)), self.mistaken_outputs(wrong)]
        return {
            "label": self.answer_names(wrong.targets),
            "prediction": self.answer_names(wrong.decided),
            "probability": quoted.tolist(),
        }

    def mistaken_outputs(self, predictions: Predictions) -> np.ndarray:
        """For each wrong row, the output to quote: the wrong one furthest from its target."""
        targets, probabilities, decided = predictions
        return np.where(targets != decided, np.abs(targets - probabilities), -1).argmax(axis=1)

    def likely_label_errors(self, predictions: Predictions) -> np.ndarray:
        """Whether each row's label, and not the model, seems to be at fault, (rows,)."""
        return np.zeros(len(predictions.targets), bool)
