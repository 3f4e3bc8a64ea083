"""The pipeline as a scikit-learn classifier over raw strings."""

import json
import logging
import time
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple, cast
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import issparse
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags, assert_all_finite
from sklearn.utils.multiclass import type_of_target
from sklearn.utils.validation import check_is_fitted, column_or_1d

from quora_han.core.config import load_settings
from quora_han.core.errors import InputError
from quora_han.core.files import Json
from quora_han.core.logs import log, log_only_to, log_to_stderr
from quora_han.core.sample import SAMPLE, input_or_sample
from quora_han.core.settings import SETTING_RULES, Settings
from quora_han.data.dataset import Dataset, Questions, dataset_of, training_part
from quora_han.data.questions import checked_texts, checked_weights
from quora_han.data.vector_sets import CachedVectorSets, VectorSets, as_paths, given_sources
from quora_han.models.catalog import learner_class
from quora_han.serving.predict import as_thresholds
from quora_han.tasks.catalog import named_task
from quora_han.tasks.classification import Classification
from quora_han.tasks.task import Task
from quora_han.training.folder import RunFolder
from quora_han.training.local import workers_for
from quora_han.training.run import SavedModel
from quora_han.training.stages import Training

# The files of a run that a classifier keeps: enough to predict, and none of the training texts.
KEPT_FILES = ("run.json", "metrics.json", "config.toml", "models/*/*")
# Each classifier's opened model. It is kept apart, so that predicting changes neither the
# classifier nor its pickle.
OPENED_MODELS: WeakKeyDictionary["HANClassifier", SavedModel] = WeakKeyDictionary()


class HANClassifier(ClassifierMixin, BaseEstimator):
    """Trains a model on each of `folds` folds, and predicts with their mean.

    With two classes, `predict` cuts at the threshold with the best out-of-fold F1 for `pos_label`,
    which by default is the greater. `pos_index` names it by its place in `classes_` instead, which
    survives where scikit-learn renumbers the labels. With more classes the likeliest wins, and
    several labels each have a threshold. `vectors` names stores or vector files; without it they
    come from input/, or else from the sample. A setting left as None keeps the preset's value, and
    `settings` is a dict of any others.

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
        X: Iterable[str],
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        groups: ArrayLike | None = None,
    ) -> "HANClassifier":
        """Cross-validate. `y` has a class for each text, or a column of 0 and 1 for each label.

        Texts with the same value in `groups` share a fold.
        """
        settings = self._chosen_settings()
        texts = column_of_texts(X)
        labels = encode_labels(y, self.pos_label, self.pos_index)
        task = named_task(labels.task_name, labels.task_classes(), settings)
        rows = labelled_rows(texts, labels.targets, sample_weight, groups)
        rows = training_part(rows, task, settings, Path("y"))

        stores = self._stores()
        vector_folder = None if stores else input_or_sample()
        members = settings.named_members().values()
        if vector_folder == SAMPLE and any(learner_class(one).uses_vectors for one in members):
            log.warning("using the sample's vectors, which know few words. Pass vectors=STORE")

        def read() -> tuple[Dataset, VectorSets]:
            vector_sets = CachedVectorSets(given_sources(stores), vector_folder)
            return dataset_of(task, settings, rows, Questions([], [])), vector_sets

        with TemporaryDirectory(prefix="quora-han-") as scratch, self._logging():
            out = Path(scratch)
            workers = workers_for(self.workers)
            Training(RunFolder(out), settings, read, workers, time.monotonic()).run()
            paths = [path for pattern in KEPT_FILES for path in out.glob(pattern)]
            self.files_ = {str(path.relative_to(out)): path.read_bytes() for path in paths}
        self.classes_ = labels.classes
        self.positive_column_ = labels.positive_column
        self.metrics_ = json.loads(self.files_["metrics.json"])
        self.threshold_ = self.metrics_["threshold"]
        return self

    def predict_proba(self, X: Iterable[str]) -> np.ndarray:
        """Each text's probabilities, with a column for each of `classes_`."""
        task, probabilities = self._probabilities(X)
        return self._by_class(task, probabilities)

    def predict(self, X: Iterable[str]) -> np.ndarray:
        """Each text's class, or a column of 0 and 1 for each label."""
        task, probabilities = self._probabilities(X)
        decided = task.decide(probabilities, as_thresholds(self.threshold_))
        return task.as_labels(self._by_class(task, decided), self.classes_)

    def _probabilities(self, X: Iterable[str]) -> tuple[Classification, np.ndarray]:
        """The fitted task, and the texts' probabilities, (texts, outputs)."""
        check_is_fitted(self)
        with self._logging():
            model = OPENED_MODELS.get(self)
            stores = [path.absolute() for path in self._stores()]
            if model is None or model.files is not self.files_ or model.vectors.given != stores:
                model = SavedModel(self.files_, Path("HANClassifier"), stores)
                OPENED_MODELS[self] = model
            return cast(Classification, model.task), model.probabilities(column_of_texts(X))

    def _by_class(self, task: Task, values: np.ndarray) -> np.ndarray:
        """From a column for each output to one for each of `classes_`."""
        by_class = task.by_class(values)
        # A task has the positive class second, but in `classes_` it may sort first.
        return by_class if self.positive_column_ == 1 else by_class[:, ::-1]

    def _chosen_settings(self) -> Settings:
        """The preset, under `settings`, under the parameters that are settings and were given."""
        given = {
            key: value
            for key, value in self.get_params().items()
            # Here `vectors` are paths, and not the names that the setting takes.
            if key in SETTING_RULES and key != "vectors" and value is not None
        }
        return load_settings(self.preset, **(self.settings or {}) | given)

    def _stores(self) -> list[Path]:
        """The paths in `vectors`."""
        return as_paths(self.vectors or ())

    def _logging(self) -> AbstractContextManager[None]:
        """Show the whole log if `verbose`, and otherwise only its warnings."""

        def warnings_only(record: logging.LogRecord) -> None:
            if record.levelno >= logging.WARNING:
                log_to_stderr(record)

        return log_only_to(log_to_stderr if self.verbose else warnings_only)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.string = True
        tags.input_tags.two_d_array = False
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


def column_of_texts(texts: Any) -> list[str]:
    """The texts as a list. A table of one column will do, as a ColumnTransformer gives."""
    is_column = getattr(texts, "shape", ())[1:] == (1,)
    return checked_texts(np.ravel(texts) if is_column else texts)


def labelled_rows(
    texts: list[str], targets: np.ndarray, weights: ArrayLike | None, groups: ArrayLike | None
) -> Questions:
    """The arguments of `fit` as numbered rows, after a check that their lengths agree."""
    rows = Questions([str(row) for row in range(len(texts))], texts, targets)
    if weights is not None:
        rows.weights = checked_weights(column_or_1d(weights), "sample_weight[{}]".format)
    if groups is not None:
        rows.groups = column_or_1d(groups).astype(str)
    for name, given in {"y": targets, "sample_weight": rows.weights, "groups": rows.groups}.items():
        if given is not None and len(given) != len(texts):
            raise InputError(
                f"X has {len(texts)} texts and {name} {len(given)} values. Give one for each."
            )
    return rows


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
        raise InputError("Unknown label type: continuous. y must hold classes.")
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
