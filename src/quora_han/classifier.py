"""The pipeline as a scikit-learn classifier over raw strings."""

import json
import logging
import time
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, column_or_1d

from quora_han.base.errors import InputError
from quora_han.base.files import Json
from quora_han.base.logs import log, log_only_to, tell_user
from quora_han.learners.learner import learner_class
from quora_han.locations import SAMPLE, input_or_sample
from quora_han.runs.folder import RunFolder
from quora_han.runs.model import SavedModel
from quora_han.settings.config import load_settings
from quora_han.settings.rules import SETTING_RULES
from quora_han.settings.settings import Settings
from quora_han.tables.dataset import Dataset, Questions, dataset_of, training_part
from quora_han.tables.questions import checked_texts
from quora_han.tasks.binary import task_for
from quora_han.training.local import workers_for
from quora_han.training.progress import WatchedTraining
from quora_han.vectors.building import StoreShelf
from quora_han.vectors.given import as_paths, given_sources
from quora_han.vectors.sources import VectorShelf

# Enough to predict with, and none of the training texts.
KEPT_FILES = ("run.json", "metrics.json", "config.toml", "models/*/*.npz")


class HANClassifier(ClassifierMixin, BaseEstimator):
    """Trains a model on each of `folds` folds, and predicts with their mean.

    `predict` cuts at the threshold with the best out-of-fold F1 for `pos_label`, which by default
    is the greater of the two labels. `vectors` names stores or vector files; without it they come
    from input/, or else from the sample. A setting left as None keeps the preset's value, and
    `settings` is a dict of any others.

    Fitting sets `classes_`, `threshold_` and `metrics_`. A pickle holds the weights, and finds the
    vectors where they were, or at `vectors`.
    """

    def __init__(
        self,
        preset: str = "standard",
        *,
        vectors: Path | str | Sequence[Path | str] | None = None,
        pos_label: object = None,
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

    def fit(self, X: Iterable[str], y: ArrayLike) -> "HANClassifier":
        settings, texts, labels = self._chosen_settings(), column_of_texts(X), column_or_1d(y)
        if len(texts) != len(labels):
            raise InputError(
                f"X has {len(texts)} texts and y {len(labels)} labels. Give one for each."
            )
        classes, positive = two_classes(labels, self.pos_label)
        task, stores = task_for(settings), self._stores()
        targets = (labels == classes[positive]).astype(np.int8)[:, None]
        rows = Questions([str(row) for row in range(len(texts))], texts, targets)
        rows = training_part(rows, task, settings, Path("y"))
        folder = None if stores else input_or_sample()
        members = settings.named_members().values()
        if folder == SAMPLE and any(learner_class(member).uses_vectors for member in members):
            log.warning("using the sample's vectors, which know few words. Pass vectors=STORE")

        def read() -> tuple[Dataset, VectorShelf]:
            shelf = StoreShelf(given_sources(stores), folder)
            return dataset_of(task, settings, rows, Questions([], [])), shelf

        with TemporaryDirectory(prefix="quora-han-") as scratch, self._logging():
            out, workers = Path(scratch), workers_for(self.workers)
            WatchedTraining(RunFolder(out), settings, read, workers, time.monotonic()).run()
            paths = [path for pattern in KEPT_FILES for path in out.glob(pattern)]
            self.files_ = {str(path.relative_to(out)): path.read_bytes() for path in paths}
        self.classes_, self.positive_column_ = classes, positive
        self.metrics_ = json.loads(self.files_["metrics.json"])
        self.threshold_ = self.metrics_["threshold"]
        return self

    def predict_proba(self, X: Iterable[str]) -> np.ndarray:
        """A column for each of `classes_`."""
        check_is_fitted(self)
        with self._logging():
            model = SavedModel(self.files_, Path("HANClassifier"), self._stores())
            positive = model.predict_proba(column_of_texts(X))
        columns = [1 - positive, positive]
        return np.stack(columns if self.positive_column_ else columns[::-1], axis=1)

    def predict(self, X: Iterable[str]) -> np.ndarray:
        reached = self.predict_proba(X)[:, self.positive_column_] >= self.threshold_
        return self.classes_[np.where(reached, self.positive_column_, 1 - self.positive_column_)]

    def _chosen_settings(self) -> Settings:
        given = {key: value for key, value in self.get_params().items() if value is not None}
        named = {key: given[key] for key in given if key in SETTING_RULES and key != "vectors"}
        return load_settings(self.preset, **(self.settings or {}) | named)

    def _stores(self) -> list[Path]:
        return as_paths(self.vectors or ())

    def _logging(self) -> AbstractContextManager[None]:
        def warnings_only(record: logging.LogRecord) -> None:
            if record.levelno >= logging.WARNING:
                tell_user(record)

        return log_only_to(tell_user if self.verbose else warnings_only)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.string, tags.input_tags.two_d_array = True, False
        tags.classifier_tags.multi_class = False
        return tags


def column_of_texts(texts: Any) -> list[str]:
    """Also takes a table of one column, as a ColumnTransformer gives."""
    is_column = getattr(texts, "shape", ())[1:] == (1,)
    return checked_texts(np.ravel(texts) if is_column else texts)


def two_classes(labels: np.ndarray, pos_label: object) -> tuple[np.ndarray, int]:
    """The classes in order, and the place of the positive one."""
    classes = np.unique(labels)
    if len(classes) != 2 or (classes != classes).any():  # NaN differs from itself.
        raise InputError(
            f"y must hold exactly two labels, not {classes[:5].tolist()}. Relabel or drop rows."
        )
    if pos_label is not None and pos_label not in classes.tolist():
        raise InputError(f"pos_label={pos_label!r} is not in y. Choose from {classes.tolist()}.")
    return classes, 1 if pos_label is None else classes.tolist().index(pos_label)
