"""The pipeline as a scikit-learn classifier over raw strings."""

import json
import logging
import time
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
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
from quora_han.tasks.task import Task
from quora_han.training.claim import ClaimedFolder
from quora_han.training.local import WatchedTraining, workers_for
from quora_han.training.run import SavedModel

# Enough to predict with, and none of the training texts.
KEPT_FILES = ("run.json", "metrics.json", "config.toml", "models/*/*")
# Kept apart, so that predicting changes neither a classifier nor its pickle.
OPENED: WeakKeyDictionary["HANClassifier", SavedModel] = WeakKeyDictionary()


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

    pos_index: int | None = None  # A pickle from before it has none.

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
        """`y` has a class for each text, or a column of 0 and 1 for each label."""
        settings, texts, stores = self._chosen_settings(), column_of_texts(X), self._stores()
        classes, positive, kind, targets = encoded_labels(y, self.pos_label, self.pos_index)
        names = [str(name) for name in (classes if positive else classes[::-1])]
        task = named_task(kind, tuple(names), settings)
        rows = labelled_rows(texts, targets, sample_weight, groups)
        rows = training_part(rows, task, settings, Path("y"))
        folder = None if stores else input_or_sample()
        members = settings.named_members().values()
        if folder == SAMPLE and any(learner_class(member).uses_vectors for member in members):
            log.warning("using the sample's vectors, which know few words. Pass vectors=STORE")

        def read() -> tuple[Dataset, VectorSets]:
            vector_sets = CachedVectorSets(given_sources(stores), folder)
            return dataset_of(task, settings, rows, Questions([], [])), vector_sets

        with TemporaryDirectory(prefix="quora-han-") as scratch, self._logging():
            out, workers = Path(scratch), workers_for(self.workers)
            WatchedTraining(ClaimedFolder(out), settings, read, workers, time.monotonic()).run()
            paths = [path for pattern in KEPT_FILES for path in out.glob(pattern)]
            self.files_ = {str(path.relative_to(out)): path.read_bytes() for path in paths}
        self.classes_, self.positive_column_ = classes, positive
        self.metrics_ = json.loads(self.files_["metrics.json"])
        self.threshold_ = self.metrics_["threshold"]
        return self

    def predict_proba(self, X: Iterable[str]) -> np.ndarray:
        """A column for each of `classes_`."""
        task, probabilities = self._probabilities(X)
        return self._by_class(task, probabilities)

    def predict(self, X: Iterable[str]) -> np.ndarray:
        task, probabilities = self._probabilities(X)
        decided = self._by_class(task, task.decide(probabilities, as_thresholds(self.threshold_)))
        return self.classes_[decided.argmax(axis=1)] if task.exclusive else decided.astype(int)

    def _probabilities(self, X: Iterable[str]) -> tuple[Task, np.ndarray]:
        check_is_fitted(self)
        with self._logging():
            model, stores = OPENED.get(self), [path.absolute() for path in self._stores()]
            if not (model and model.files is self.files_ and model.vectors.given == stores):
                model = OPENED[self] = SavedModel(self.files_, Path("HANClassifier"), stores)
            return model.task, model.probabilities(column_of_texts(X))

    def _by_class(self, task: Task, values: np.ndarray) -> np.ndarray:
        return task.by_class(values)[:, :: 1 if self.positive_column_ else -1]

    def _chosen_settings(self) -> Settings:
        given = {key: value for key, value in self.get_params().items() if value is not None}
        named = {key: given[key] for key in given if key in SETTING_RULES and key != "vectors"}
        return load_settings(self.preset, **(self.settings or {}) | named)

    def _stores(self) -> list[Path]:
        return as_paths(self.vectors or ())

    def _logging(self) -> AbstractContextManager[None]:
        def warnings_only(record: logging.LogRecord) -> None:
            if record.levelno >= logging.WARNING:
                log_to_stderr(record)

        return log_only_to(log_to_stderr if self.verbose else warnings_only)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.string, tags.input_tags.two_d_array = True, False
        tags.classifier_tags.multi_label = True
        return tags


def column_of_texts(texts: Any) -> list[str]:
    """Also takes a table of one column, as a ColumnTransformer gives."""
    is_column = getattr(texts, "shape", ())[1:] == (1,)
    return checked_texts(np.ravel(texts) if is_column else texts)


def labelled_rows(
    texts: list[str], targets: np.ndarray, weights: ArrayLike | None, groups: ArrayLike | None
) -> Questions:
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


def encoded_labels(
    y: Any, pos_label: object, pos_index: int | None
) -> tuple[np.ndarray, int, str, np.ndarray]:
    """The classes in order, the positive one's place among two, the task, and its targets."""
    try:
        if y is None:
            raise ValueError("HANClassifier requires y to be passed, but the target y is None")
        # A column of Python objects, as pandas gives, is judged by its values.
        y = y if issparse(y) else np.asarray(y)
        assert_all_finite(y, input_name="y")
        kind = type_of_target(y.tolist() if y.dtype == object else y, "y", raise_unknown=True)
        if kind == "multilabel-indicator":
            targets = (y.toarray() if issparse(y) else y) == 1
            return np.arange(targets.shape[1]), 1, "multilabel", targets.astype(np.int8)
        classes, numbers = np.unique(column_or_1d(y, warn=True), return_inverse=True)
    except (TypeError, ValueError) as error:
        raise InputError(f"y must hold classes: {error}") from None
    if len(classes) < 2:
        raise InputError(f"y holds one class or none: {classes.tolist()}. Add rows of another.")
    if len(classes) > 2:
        if kind == "continuous":
            raise InputError("Unknown label type: continuous. y must hold classes.")
        if pos_label is not None or pos_index is not None:
            name = "pos_index" if pos_label is None else "pos_label"
            raise InputError(f"{name} is for two labels, and y has {len(classes)}. Leave it out.")
        return classes, 1, "multiclass", np.eye(len(classes), dtype=np.int8)[numbers]
    positive = positive_place(classes.tolist(), pos_label, pos_index)
    return classes, positive, "binary", (numbers == positive).astype(np.int8)[:, None]


def positive_place(classes: list, pos_label: object, pos_index: int | None) -> int:
    if pos_index not in (None, 0, 1) or not (pos_label is None or pos_index is None):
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
