"""The pipeline as a scikit-learn classifier over raw strings."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.validation import check_is_fitted, column_or_1d

from quora_han.base.errors import InputError
from quora_han.base.logs import log
from quora_han.config.load import load_settings
from quora_han.config.settings import SETTING_RULES, Settings
from quora_han.data.questions import Questions, check_classes
from quora_han.locations import SAMPLE, input_or_sample
from quora_han.pipeline.inputs import Inputs, labels_of, stratified_part
from quora_han.pipeline.run import Run, as_paths, checked_texts
from quora_han.pipeline.train import Training
from quora_han.training.scoring import stratified_folds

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
        pos_label: Any = None,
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
        settings: dict[str, Any] | None = None,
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

    def fit(self, X: Any, y: Any) -> "HANClassifier":
        settings, texts, y = self._chosen_settings(), column_of_texts(X), column_or_1d(y)
        if len(texts) != len(y):
            raise InputError(f"X has {len(texts)} texts and y {len(y)} labels. Give one for each.")
        classes, positive = two_classes(y, self.pos_label)
        inputs = as_inputs(texts, (y == classes[positive]).astype(np.int8), settings)
        stores = self._stores()
        folder = None if stores else input_or_sample()
        if folder == SAMPLE and any(m.model != "linear" for m in settings.named_members().values()):
            log.warning("using the sample's vectors, which know few words. Pass vectors=STORE")
        with TemporaryDirectory(prefix="quora-han-") as scratch, quiet(unless=self.verbose):
            out = Path(scratch)
            training = Training(
                out, settings, stores, folder, False, self.workers, time.monotonic()
            )
            run = training.run(lambda: inputs, resume=False, overwrite=False)
            paths = [path for pattern in KEPT_FILES for path in out.glob(pattern)]
            self.files_ = {str(path.relative_to(out)): path.read_bytes() for path in paths}
        self.classes_, self.positive_column_ = classes, positive
        self.threshold_, self.metrics_ = run.threshold, run.metrics
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """A column for each of `classes_`."""
        check_is_fitted(self)
        texts = column_of_texts(X)
        with TemporaryDirectory(prefix="quora-han-") as scratch, quiet(unless=self.verbose):
            for name, content in self.files_.items():
                path = Path(scratch, name)
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content)
            positive = Run(Path(scratch), self._stores()).predict_proba(texts)
        columns = [1 - positive, positive]
        return np.stack(columns if self.positive_column_ else columns[::-1], axis=1)

    def predict(self, X: Any) -> np.ndarray:
        reached = self.predict_proba(X)[:, self.positive_column_] >= self.threshold_
        return self.classes_[np.where(reached, self.positive_column_, 1 - self.positive_column_)]

    def _chosen_settings(self) -> Settings:
        given = {key: value for key, value in self.get_params().items() if value is not None}
        named = {key: given[key] for key in given if key in SETTING_RULES and key != "vectors"}
        return load_settings(self.preset, **(self.settings or {}) | named)

    def _stores(self) -> list[Path]:
        return as_paths(self.vectors or ())

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.string, tags.input_tags.two_d_array = True, False
        tags.classifier_tags.multi_class = False
        return tags


def column_of_texts(texts: Any) -> list[str]:
    """Also takes a table of one column, as a ColumnTransformer gives."""
    is_column = getattr(texts, "shape", ())[1:] == (1,)
    return checked_texts(np.ravel(texts) if is_column else texts)


def two_classes(labels: np.ndarray, pos_label: Any) -> tuple[np.ndarray, int]:
    """The classes in order, and the place of the positive one."""
    classes = np.unique(labels)
    if len(classes) != 2 or (classes != classes).any():  # NaN differs from itself.
        raise InputError(
            f"y must hold exactly two labels, not {classes[:5].tolist()}. Relabel or drop rows."
        )
    if pos_label is not None and pos_label not in classes.tolist():
        raise InputError(f"pos_label={pos_label!r} is not in y. Choose from {classes.tolist()}.")
    return classes, 1 if pos_label is None else classes.tolist().index(pos_label)


def as_inputs(texts: list[str], labels: np.ndarray, settings: Settings) -> Inputs:
    check_classes(Path("y"), labels, settings.folds)
    rows = Questions([str(row) for row in range(len(texts))], texts, labels)
    if 0 < settings.train_rows < len(rows):
        rows = stratified_part(rows, settings)
    folds = stratified_folds(labels_of(rows), settings.folds, settings.fold_seed)
    return Inputs(rows.ids, None, rows.texts, labels_of(rows), folds)


@contextmanager
def quiet(*, unless: bool) -> Iterator[None]:
    def passes(record: logging.LogRecord) -> bool:
        return unless or record.levelno >= logging.WARNING

    log.addFilter(passes)
    try:
        yield
    finally:
        log.removeFilter(passes)
