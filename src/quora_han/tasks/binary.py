"""Two classes: one probability, for the positive class, and one threshold."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from quora_han.core.errors import InputError, brief_list, brief_repr
from quora_han.core.logs import log
from quora_han.core.settings import RunSettings, has_quora_text
from quora_han.tasks.classification import SigmoidOutputs
from quora_han.tasks.labels import (
    NO_WORDS,
    YES_WORDS,
    class_numbers,
    count_classes,
    label_key,
    two_spellings,
)
from quora_han.tasks.metrics import Predictions, choose_threshold
from quora_han.tasks.numbers import are_soft_labels, checked_numbers
from quora_han.tasks.task import Cells, LabelColumns, RowLocator, Thresholds


@dataclass(frozen=True)
class Binary(SigmoidOutputs):
    """`classes` are the negative one and then the positive one. Targets are (rows, 1)."""

    # A version 1 run recorded only its positive class.
    knows_negative: bool = field(default=True, compare=False)

    name = "binary"
    default_metric = "f1"
    report_template = "report_two_classes.html"
    samples_every_stratum = True
    outputs = 1

    @classmethod
    def classes_in(
        cls, columns: LabelColumns, locate: RowLocator, settings: RunSettings
    ) -> tuple[str, ...]:
        """The negative class is a 0 if there is one, or else the commonest of the others."""
        if len(columns) > 1:
            raise InputError("task=binary takes one label_column. Name one, or leave task out.")
        spellings = columns[0]
        if settings.positive_label == RunSettings.positive_label and are_soft_labels(spellings):
            return "0", "1"
        counts = count_classes(spellings)
        commonest_first = sorted(counts, key=lambda name: (-counts[name], name))
        positive = positive_class(commonest_first, settings.positive_label)
        others = [name for name in commonest_first if name != positive]
        zeros = [name for name in others if label_key(name) == "0"]
        negative = next(iter(zeros + others), "0")

        if positive not in counts and others != zeros:
            found = brief_list(list(map(brief_repr, commonest_first)), 5)
            raise InputError(
                f"{locate(0)}: no label equals the setting positive_label ({positive!r}); found "
                f"{found}. Set positive_label to the one to be found."
            )
        if len(others) > 1:
            strays = set(map(label_key, others)) - {label_key(negative)}
            row = next(row for row, cell in enumerate(spellings) if label_key(cell) in strays)
            raise InputError(
                f"{locate(row)}: a third label, {brief_repr(spellings[row])}, beside "
                f"{positive!r} and {brief_repr(negative)}. Correct it, or remove the row. If it "
                "means that the row has no label, name it in the setting missing_labels."
            )
        return negative, positive

    def encode(self, columns: LabelColumns, locate: RowLocator) -> np.ndarray:
        """1 for the positive class, 0 for the negative one, or a soft label between the two."""
        if len(columns) > 1:
            raise InputError("A run with two classes takes one label_column. Name one.")
        if tuple(map(label_key, self.classes)) == ("0", "1") and are_soft_labels(columns[0]):
            return checked_numbers(columns[0], "the label", locate)[:, None]
        classes = self.classes if self.knows_negative else self.classes_with_guess(columns[0])
        return np.array(class_numbers(columns[0], classes, locate), np.int8)[:, None]

    def classes_with_guess(self, spellings: list[str]) -> tuple[str, ...]:
        """The classes, with the commonest label but the positive one taken for the negative."""
        negative, positive = self.classes
        names = {label_key(name): name for name, _ in count_classes(spellings).most_common()}
        others = [name for key, name in names.items() if key != label_key(positive)]
        if not others or label_key(negative) in names:
            return self.classes
        log.warning(
            f"{brief_repr(others[0])} is read as the negative class. This run is from a release "
            "that did not record its own"
        )
        return others[0], positive

    def strata(self, targets: np.ndarray) -> np.ndarray:
        """The two classes."""
        return targets[:, 0]

    def check(self, targets: np.ndarray, folds: int, source: Path) -> None:
        """Every fold needs a row of each class."""
        positives = int(targets.sum())
        rows, kind = min((positives, "positive"), (len(targets) - positives, "negative"))
        if rows == 0:
            raise InputError(
                f"{source}: one class only, as no row is {kind}. Add rows of both classes, "
                "or check the settings label_column and positive_label. Fractions count as "
                "positive from 0.5 on; to predict the fractions themselves, pass --metric rmse."
            )
        if rows < folds:
            raise InputError(
                f"{source}: fewer {kind} rows ({rows}) than folds ({folds}). "
                "Add rows, or lower the setting folds."
            )

    def describe_classes(self) -> str:
        """Which class is the positive one."""
        return f"the positive class is {self.classes[1]!r}"

    def describe_rows(self, targets: np.ndarray) -> str:
        """Their number, and the share of positives."""
        return f"{len(targets)} training ({targets.mean():.1%} positive)"

    def fit_thresholds(self, targets: np.ndarray, probabilities: np.ndarray) -> Thresholds:
        """The one threshold, (1,)."""
        cut = choose_threshold(targets[:, 0], probabilities[:, 0], self.threshold, self.metric)
        return np.array([cut])

    def reported_metrics(self) -> list[str]:
        """F1 is always among them."""
        names = super().reported_metrics()
        return names if "f1" in names else [*names, "f1"]

    def predictions(self, decided: np.ndarray) -> np.ndarray:
        """1 for a positive row, and 0 for a negative one."""
        return decided[:, 0].astype(int)

    def columns(self, stem: str) -> list[str]:
        """The only output needs no class's name."""
        return [stem]

    def by_class(self, values: np.ndarray) -> np.ndarray:
        """The negative class gets what the positive one leaves of 1."""
        return np.concatenate([1 - values, values], axis=-1)

    def default_submission(
        self, probabilities: np.ndarray, decided: np.ndarray
    ) -> dict[str, Cells]:
        """0 or 1, or the probability under a graded metric."""
        if self.is_graded:
            return {"prediction": probabilities[:, 0].tolist()}
        return super().default_submission(probabilities, decided)

    def answer_cells(
        self, probabilities: np.ndarray, decided: np.ndarray, shown: set[str]
    ) -> Cells:
        """The probability if it is wanted, or else the class in the sample's spelling."""
        if self.submits_probabilities(shown):
            return probabilities[:, 0].tolist()
        return super().answer_cells(probabilities, decided, shown)

    def plain_answers(self, decided: np.ndarray, shown: set[str]) -> Cells:
        """The class, or the no and yes that the sample has in its place."""
        spellings = np.array(two_spellings(self.classes, shown), object)
        return spellings[self.predictions(decided)].tolist()

    def review_sample(self, path: Path, shown: set[str], has_class_columns: bool) -> None:
        """Also warn if it takes a guess to match the classes with the sample's values."""
        super().review_sample(path, shown, has_class_columns)
        if has_class_columns or self.submits_probabilities(shown):
            return
        keys = list(map(label_key, self.classes))
        is_no_and_yes = keys[0] in NO_WORDS and keys[1] in YES_WORDS
        if not is_no_and_yes and (foreign := self.foreign_values(shown)):
            no, yes = map(brief_repr, two_spellings(self.classes, shown))
            negative, positive = map(brief_repr, self.classes)
            log.warning(
                f"{path} holds {brief_repr(foreign[0])}, which is not a class. The submission says "
                f"{yes} for {positive}, the positive_label, and {no} for {negative}"
            )

    def class_of_output(self, output: int) -> int:
        """The only output is the positive class's."""
        return 1

    def output_name(self, output: int) -> str | None:
        """The only output needs no name."""
        return None

    def confusion_matrix(self, predictions: Predictions) -> list[list[int]]:
        """The number of rows by their label, and then by their prediction."""
        cells = 2 * predictions.targets[:, 0] + predictions.decided[:, 0]
        return np.bincount(cells, minlength=4).reshape(2, 2).tolist()

    def class_titles(self, settings: RunSettings) -> tuple[str, str]:
        """What a reader is shown for the negative and the positive class."""
        negative, positive = self.classes
        has_quora_label = settings.label_column == RunSettings.label_column
        if has_quora_text(settings) and has_quora_label and self.classes == ("0", "1"):
            return "sincere", "insincere"
        if positive.isdigit() or positive.lower() in ("true", "false", "yes", "no"):
            # Such a name means nothing without its column's.
            return f"{settings.label_column} = {negative}", f"{settings.label_column} = {positive}"
        return negative, positive


def positive_class(commonest_first: list[str], positive_label: str) -> str:
    """The class that the setting names, or else one that says yes, or else the rarer of two."""
    asked = label_key(positive_label)
    candidates = [name for name in commonest_first if label_key(name) == asked]
    if positive_label == RunSettings.positive_label and len(commonest_first) > 1:
        candidates += [name for name in commonest_first if label_key(name) in YES_WORDS]
        rarer_first = reversed(commonest_first[:2])
        candidates += [name for name in rarer_first if label_key(name) not in NO_WORDS]
    return candidates[0] if candidates else positive_label
