"""The pipeline as a scikit-learn classifier over raw strings."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import issparse
from sklearn.base import ClassifierMixin
from sklearn.utils import Tags, assert_all_finite
from sklearn.utils.multiclass import type_of_target
from sklearn.utils.validation import column_or_1d

from quora_han.core.errors import InputError
from quora_han.core.files import Json
from quora_han.core.logs import log
from quora_han.data.rows import GivenRows
from quora_han.estimator import HANEstimator, labelled_rows, rows_in
from quora_han.serving.scorer import as_thresholds
from quora_han.tasks.catalog import named_task
from quora_han.tasks.classification import Classification
from quora_han.tasks.task import Task


class HANClassifier(ClassifierMixin, HANEstimator):
    """Trains a model on each of `folds` folds, and predicts with their mean.

    With two classes, `predict` cuts at the threshold with the best out-of-fold F1 for `pos_label`,
    which by default is the greater. `pos_index` names it by its place in `classes_` instead, which
    survives where scikit-learn renumbers the labels. With more classes the likeliest wins, and
    several labels each have a threshold. `vectors` names stores or vector files; without it they
    come from input/, or else from the sample. A setting left as None keeps the preset's value, and
    `settings` is a dict of any others. If it names `pair_columns` or `feature_columns`, `X` is a
    DataFrame or a list of dicts.

    Fitting sets `classes_`, `threshold_` and `metrics_`. A pickle holds the weights, and finds the
    vectors where they were, or at `vectors`.
    """

    pos_index: int | None = None  # For pickles that were made before there was this parameter.

    def __init__(
        self,
        preset: str = "standard",
        *,
        vectors: Path | str | Sequence[Path | str] | None = None,
        pos_label: object = None,
        pos_index: int | None = None,
        folds: int | None = None,
        seed: int | None = None,
        epochs: int | None = None,
        batch_size: int | None = None,
        learning_rate: float | None = None,
        max_words: int | None = None,
        max_sentences: int | None = None,
        cell: str | None = None,
        units: int | None = None,
        positive_weight: float | None = None,
        threshold: float | str | None = None,
        settings: Json | None = None,
        workers: int | None = 1,
        verbose: bool = False,
    ) -> None:
        self.preset = preset
        self.vectors = vectors
        self.pos_label = pos_label
        self.pos_index = pos_index
        self.folds = folds
        self.seed = seed
        self.epochs = epochs
        self.batch_size = batch_size
        self.learning_rate = learning_rate
        self.max_words = max_words
        self.max_sentences = max_sentences
        self.cell = cell
        self.units = units
        self.positive_weight = positive_weight
        self.threshold = threshold
        self.settings = settings
        self.workers = workers
        self.verbose = verbose

    def fit(
        self,
        X: GivenRows,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        groups: ArrayLike | None = None,
    ) -> "HANClassifier":
        """Cross-validate. `y` has a class for each text, or a column of 0 and 1 for each label.

        Texts with the same value in `groups` share a fold.
        """
        settings = self._chosen_settings()
        texts = rows_in(X, settings)
        labels = encode_labels(y, self.pos_label, self.pos_index)
        task = named_task(labels.task_name, labels.task_classes(), settings)
        self._train(task, labelled_rows(texts, labels.targets, sample_weight, groups), settings)
        self.classes_ = labels.classes
        self.positive_column_ = labels.positive_column
        self.threshold_ = self.metrics_["threshold"]
        if "cross_fold_answered" in self.metrics_:
            log.warning(
                "scikit-learn needs a class for every row, so `predict` does not abstain. Keep the "
                "rows where `predict_proba` reaches `threshold_`"
            )
        return self

    def predict_proba(self, X: GivenRows) -> np.ndarray:
        """Each text's probabilities, with a column for each of `classes_`."""
        model, probabilities = self._probabilities(X)
        return self._by_class(model.task, probabilities)

    def predict(self, X: GivenRows) -> np.ndarray:
        """Each text's class, or a column of 0 and 1 for each label."""
        model, probabilities = self._probabilities(X)
        task = cast(Classification, model.task)
        decided = task.decide(probabilities, as_thresholds(self.threshold_))
        return task.as_labels(self._by_class(task, decided), self.classes_)

    def _by_class(self, task: Task, values: np.ndarray) -> np.ndarray:
        """From a column for each output to one for each of `classes_`."""
        by_class = task.by_class(values)
        # A task has the positive class second, but in `classes_` it may sort first.
        return by_class if self.positive_column_ == 1 else by_class[:, ::-1]

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags


class EncodedLabels(NamedTuple):
    """scikit-learn's `y`, in the form that a task takes."""

    task_name: str
    classes: np.ndarray  # In scikit-learn's order.
    targets: np.ndarray  # (texts, outputs)
    positive_column: int = 1  # Where the positive one of two classes is.

    def task_classes(self) -> tuple[str, ...]:
        """The classes in the task's order, which has the positive one second."""
        names = tuple(str(name) for name in self.classes)
        return names if self.positive_column == 1 else names[::-1]


def encode_labels(y: Any, pos_label: object, pos_index: int | None) -> EncodedLabels:
    """Tell the task from `y`, as scikit-learn does, and encode its targets."""
    try:
        if y is None:
            raise ValueError("HANClassifier requires y to be passed, but the target y is None")
        y = y if issparse(y) else np.asarray(y)
        assert_all_finite(y, input_name="y")
        # A column of Python objects, as pandas gives, is judged by its values.
        kind = type_of_target(y.tolist() if y.dtype == object else y, "y", raise_unknown=True)
        if kind == "multilabel-indicator":
            targets = ((y.toarray() if issparse(y) else y) == 1).astype(np.int8)
            return EncodedLabels("multilabel", np.arange(targets.shape[1]), targets)
        classes, numbers = np.unique(column_or_1d(y, warn=True), return_inverse=True)
    except (TypeError, ValueError) as error:
        raise InputError(f"y must hold classes: {error}") from None

    if len(classes) < 2:
        raise InputError(f"y holds one class or none: {classes.tolist()}. Add rows of another.")
    if len(classes) == 2:
        positive = positive_column(classes.tolist(), pos_label, pos_index)
        targets = (numbers == positive).astype(np.int8)[:, None]
        return EncodedLabels("binary", classes, targets, positive)
    if kind == "continuous":
        raise InputError(
            "Unknown label type: continuous. y must hold classes. For amounts, use HANRegressor."
        )
    if pos_label is not None or pos_index is not None:
        name = "pos_index" if pos_label is None else "pos_label"
        raise InputError(f"{name} is for two labels, and y has {len(classes)}. Leave it out.")
    return EncodedLabels("multiclass", classes, np.eye(len(classes), dtype=np.int8)[numbers])


def positive_column(classes: list[object], pos_label: object, pos_index: int | None) -> int:
    """Which of two classes is the positive one. By default it is the second."""
    are_both_given = pos_label is not None and pos_index is not None
    if are_both_given or pos_index not in (None, 0, 1):
        raise InputError("Pass pos_label, or else pos_index as 0 or 1.")
    if pos_label is None:
        return 1 if pos_index is None else int(pos_index)
    if pos_label in classes:
        return classes.index(pos_label)
    remedy = f"Choose from {classes}."
    if classes == [0, 1]:
        remedy = (
            "cross_val_predict, VotingClassifier and StackingClassifier re-encode the labels as 0 "
            "and 1, so the name is lost there. Pass pos_index=0 for the label that sorts first, or "
            "pos_index=1 for the other."
        )
    raise InputError(f"pos_label={pos_label!r} is not in y. {remedy}")
