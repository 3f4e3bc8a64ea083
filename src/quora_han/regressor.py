"""The pipeline as a scikit-learn regressor over raw strings."""

from collections.abc import Sequence
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import RegressorMixin
from sklearn.utils import Tags, check_array

from quora_han.core.errors import InputError
from quora_han.core.files import Json
from quora_han.data.rows import GivenRows
from quora_han.estimator import HANEstimator, labelled_rows, rows_in
from quora_han.tasks.catalog import named_task
from quora_han.tasks.regression import Regression


class HANRegressor(RegressorMixin, HANEstimator):
    """Trains a model on each of `folds` folds, and predicts a number, or several, with their mean.

    Under `metric="qwk"` it predicts one of the ratings in `y`. The other parameters are those of
    `HANClassifier`. Fitting sets `metrics_`.
    """

    def __init__(
        self,
        preset: str = "standard",
        *,
        vectors: Path | str | Sequence[Path | str] | None = None,
        metric: str | None = None,
        folds: int | None = None,
        seed: int | None = None,
        epochs: int | None = None,
        batch_size: int | None = None,
        learning_rate: float | None = None,
        max_words: int | None = None,
        max_sentences: int | None = None,
        cell: str | None = None,
        units: int | None = None,
        settings: Json | None = None,
        workers: int | None = 1,
        verbose: bool = False,
    ) -> None:
        self.preset = preset
        self.vectors = vectors
        self.metric = metric
        self.folds = folds
        self.seed = seed
        self.epochs = epochs
        self.batch_size = batch_size
        self.learning_rate = learning_rate
        self.max_words = max_words
        self.max_sentences = max_sentences
        self.cell = cell
        self.units = units
        self.settings = settings
        self.workers = workers
        self.verbose = verbose

    def fit(
        self,
        X: GivenRows,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        groups: ArrayLike | None = None,
    ) -> Self:
        """Cross-validate. `y` has a number for each text, or a column for each of several targets.

        Texts with the same value in `groups` share a fold.
        """
        settings = self._chosen_settings()
        texts = rows_in(X, settings)
        try:
            if y is None:
                raise ValueError("HANRegressor requires y to be passed, but the target y is None")
            numbers = check_array(y, dtype=float, ensure_2d=False, input_name="y")
        except (TypeError, ValueError) as error:
            raise InputError(f"y must hold numbers: {error}") from None
        targets = numbers.reshape(len(numbers), -1)
        names = tuple(f"y{column}" for column in range(targets.shape[1]))
        task = named_task(Regression.name, names, settings)
        self._train(task, labelled_rows(texts, targets, sample_weight, groups), settings)
        self.target_shape_ = numbers.shape[1:]
        return self

    def predict(self, X: GivenRows) -> np.ndarray:
        """Each text's number, or its row of numbers if `y` had columns."""
        model, estimates = self._probabilities(X)
        return model.task.decide(estimates, model.decision).reshape(-1, *self.target_shape_)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags
