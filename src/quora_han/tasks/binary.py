"""Two classes: one probability, for the positive class, and one threshold."""

from collections import Counter
from pathlib import Path

import numpy as np

from quora_han.core.errors import InputError, brief_repr
from quora_han.core.settings import RunSettings
from quora_han.tasks.classification import SigmoidOutputs
from quora_han.tasks.labels import (
    MISSING_LABELS,
    NO_WORDS,
    YES_WORDS,
    count_classes,
    label_key,
    two_spellings,
)
from quora_han.tasks.metrics import Predictions, choose_threshold
from quora_han.tasks.task import Cells, LabelColumns, RowLocator, Thresholds


class Binary(SigmoidOutputs):
    """`classes` are the negative one and then the positive one. Targets are (rows, 1)."""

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
        counts = count_classes(columns[0])
        commonest_first = sorted(counts, key=lambda name: (-counts[name], name))
        positive = positive_class(commonest_first, settings.positive_label)
        others = [name for name in commonest_first if name != positive]
        zeros = [name for name in others if label_key(name) == "0"]
        return next(iter(zeros + others), "0"), positive

    def encode(self, columns: LabelColumns, locate: RowLocator) -> np.ndarray:
        """1 for the positive class and 0 for the one other label that may occur."""
        spellings = columns[0]
        keys = {spelling: label_key(spelling) for spelling in dict.fromkeys(spellings)}
        row_keys = [keys[spelling] for spelling in spellings]
        if fault := self.label_fault(keys, Counter(row_keys)):
            spelling, cause = fault
            raise InputError(f"{locate(spellings.index(spelling))}: {cause}")
        positive = label_key(self.classes[1])
        return np.array([key == positive for key in row_keys], np.int8)[:, None]

    def label_fault(self, keys: dict[str, str], counts: Counter[str]) -> tuple[str, str] | None:
        """A spelling that is not one of two classes, and why. `keys` maps spellings to keys."""
        negative_label, positive_label = self.classes
        positive = label_key(positive_label)
        others = [key for key, _ in counts.most_common() if key != positive]
        negative = label_key(negative_label)
        if others and negative not in others:
            negative = others[0]

        for spelling, key in keys.items():
            if key != positive and key in MISSING_LABELS:
                cause = f"the label is missing (found {spelling!r})."
                return spelling, f"{cause} Fill it in, or remove the row."
        # Without a positive row, only a lone label that can be the opposite class is believable.
        is_all_negative = len(others) == 1 and (positive != "1" or negative in ("0", "-1"))
        if positive not in counts and not is_all_negative:
            found = ", ".join(map(brief_repr, list(keys)[:5]))
            cause = f"no label equals the setting positive_label ({positive_label!r})"
            remedy = "Set positive_label to the one to be found."
            return next(iter(keys)), f"{cause}; found {found}. {remedy}"
        for spelling, key in keys.items():
            if key not in (positive, negative):
                pair = f"{positive_label!r} and {brief_repr(negative)}"
                cause = f"a third label, {brief_repr(spelling)}, beside {pair}."
                return spelling, f"{cause} Correct it, or remove the row."
        return None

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
                "or check the settings label_column and positive_label."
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
        """The class in the sample's spelling, or the probability under a graded metric."""
        if self.is_graded:
            return probabilities[:, 0].tolist()
        spellings = np.array(two_spellings(self.classes, shown), object)
        return spellings[self.predictions(decided)].tolist()

    def class_of_output(self, output: int) -> int:
        """The only output is the positive class's."""
        return 1

    def output_name(self, output: int) -> str | None:
        """An explanation speaks of positive and negative, so it needs no name."""
        return None

    def confusion_matrix(self, predictions: Predictions) -> list[list[int]]:
        """The number of rows by their label, and then by their prediction."""
        cells = 2 * predictions.targets[:, 0] + predictions.decided[:, 0]
        return np.bincount(cells, minlength=4).reshape(2, 2).tolist()

    def class_titles(self, settings: RunSettings) -> tuple[str, str]:
        """What the report calls the negative and the positive rows."""
        negative, positive = self.classes
        has_quora_columns = (
            settings.text_column == RunSettings.text_column
            and settings.label_column == RunSettings.label_column
        )
        if has_quora_columns and self.classes == ("0", "1"):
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
