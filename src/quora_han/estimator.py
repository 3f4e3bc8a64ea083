"""What the scikit-learn classifier and regressor share: fitting a run, and keeping its files."""

import json
import logging
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, column_or_1d

from quora_han.core.config import load_settings
from quora_han.core.errors import InputError
from quora_han.core.files import Json
from quora_han.core.logs import log, log_only_to, log_to_stderr
from quora_han.core.sample import SAMPLE, input_or_sample
from quora_han.core.settings import SETTING_RULES, RunSettings, Settings
from quora_han.data.dataset import Dataset, Questions, dataset_of, training_part
from quora_han.data.questions import checked_weights
from quora_han.data.rows import GivenRows, Rows, checked_rows, other_cells
from quora_han.data.vector_sets import CachedVectorSets, VectorSets, as_paths, given_sources
from quora_han.models.catalog import learner_class
from quora_han.tasks.task import Task
from quora_han.training.folder import RunFolder
from quora_han.training.local import workers_for
from quora_han.training.run import SavedModel
from quora_han.training.stages import Training

# The files of a run that an estimator keeps: enough to predict, and none of the training texts.
KEPT_FILES = ("run.json", "metrics.json", "config.toml", "models/*/*")
# Each estimator's opened model. It is kept apart, so that predicting changes neither the
# estimator nor its pickle.
OPENED_MODELS: WeakKeyDictionary["HANEstimator", SavedModel] = WeakKeyDictionary()


class HANEstimator(BaseEstimator):
    """A subclass has these parameters, and any others that are named as settings are."""

    preset: str
    vectors: Path | str | Sequence[Path | str] | None
    settings: Json | None
    workers: int | None
    verbose: bool

    def _train(self, task: Task, rows: Questions, settings: Settings) -> None:
        """Cross-validate on the rows, and keep the run's files and its metrics."""
        rows = training_part(rows, task, settings, Path("y"))
        stores = self._stores()
        vector_folder = None if stores else input_or_sample()
        members = settings.named_members().values()
        needs_vectors = any(learner_class(one).needs_vectors(one) for one in members)
        if vector_folder == SAMPLE and needs_vectors:
            log.warning("using the sample's vectors, which know few words. Pass vectors=STORE")

        def read() -> tuple[Dataset, VectorSets]:
            vector_sets = CachedVectorSets(given_sources(stores), vector_folder)
            return dataset_of(task, settings, rows, Questions.none(settings)), vector_sets

        with TemporaryDirectory(prefix="quora-han-") as scratch, self._logging():
            out = Path(scratch)
            workers = workers_for(self.workers)
            Training(RunFolder(out), settings, read, workers, time.monotonic()).run()
            paths = [path for pattern in KEPT_FILES for path in out.glob(pattern)]
            self.files_ = {str(path.relative_to(out)): path.read_bytes() for path in paths}
        self.metrics_ = json.loads(self.files_["metrics.json"])

    def _probabilities(self, X: GivenRows) -> tuple[SavedModel, np.ndarray]:
        """The fitted model, and the rows' probabilities, (rows, outputs)."""
        check_is_fitted(self)
        with self._logging():
            model = OPENED_MODELS.get(self)
            stores = [path.absolute() for path in self._stores()]
            if model is None or model.files is not self.files_ or model.vectors.given != stores:
                model = SavedModel(self.files_, Path(type(self).__name__), stores)
                OPENED_MODELS[self] = model
            return model, model.probabilities(rows_in(X, model.settings))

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
        return tags


def rows_in(X: Any, settings: RunSettings) -> Rows:
    """The rows of `X`. For a lone text a table of one column will do, as a ColumnTransformer's."""
    if settings.feature_columns == ("auto",):
        raise InputError("An estimator cannot choose its side columns. Name them in its settings.")
    is_column = getattr(X, "shape", ())[1:] == (1,) and not other_cells(settings)
    return checked_rows(np.ravel(X) if is_column else X, settings)


def labelled_rows(
    texts: Rows, targets: np.ndarray, weights: ArrayLike | None, groups: ArrayLike | None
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
