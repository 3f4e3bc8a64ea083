"""Finds the vectors that a saved run was trained with, wherever the run now is.

A run's saved models, as one thing that predicts.

A finished run in its folder.

The files that a run read. It holds no copy of their texts, so it records where they were.
"""

import io
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from quora_han.core.config import combine_settings, parse_config
from quora_han.core.errors import InputError, brief_repr, option_name
from quora_han.core.files import Json, read_versioned_json
from quora_han.core.logs import log_only_to
from quora_han.core.process import core_count
from quora_han.core.settings import Member, Settings
from quora_han.data.dataset import Questions
from quora_han.data.inputs import InputTables
from quora_han.data.vector_files import VectorFile
from quora_han.data.vector_lookup import SAMPLED_WORDS_KEY, WordVectors, holds_used
from quora_han.data.vector_sets import as_paths, as_store, given_sources
from quora_han.data.vector_store import STORE_CACHE, IndexedStore, VectorStore, open_store
from quora_han.models.catalog import learner_class
from quora_han.models.features import Texts
from quora_han.models.learner import TENSOR_FILE, Learner, Predictor, Weights
from quora_han.serving.predict import Scorer, as_thresholds
from quora_han.tasks.blend import Blend
from quora_han.tasks.catalog import named_task
from quora_han.tasks.metrics import Predictions, average_precision
from quora_han.training.folder import RUN_ENTRIES, RUN_VERSION, Snapshot, job_file, opened_job
from quora_han.training.plan import PlannedModel
from quora_han.training.records import file_digest
from quora_han.training.results import run_summary


class SavedVectors:
    """Its places are fixed when it is made, so a later change of directory does not move them."""

    def __init__(self, run: Path, records: dict[str, Json], given: Sequence[Path]) -> None:
        self.run, self.records, self.given = run, records, [path.absolute() for path in given]
        self.cache = STORE_CACHE.absolute()
        self.sources: dict[str, IndexedStore] = {}

    def __getstate__(self) -> Json:
        return vars(self) | {"sources": {}}

    def source(self, name: str) -> IndexedStore:
        if name not in self.sources:
            self.sources[name] = self.find(name)
        return self.sources[name]

    def find(self, name: str) -> IndexedStore:
        record, different = self.records[name], []
        words = record[SAMPLED_WORDS_KEY]
        for store in self.candidates(record):
            source = IndexedStore(**vars(store))
            if WordVectors(source, words).digest(words) == record["digest"] and (
                "used" not in record or holds_used(source, record["used"])
            ):
                return source
            different.append(str(source.path))
        cause = (
            f"those in {', '.join(different)} are different" if different else "they are missing"
        )
        raise InputError(
            f"{self.run} was trained with the {name} vectors at {record['path']}, and {cause}. "
            "Make a store from the same vector file with `quora-han embed FILE --out STORE`, and "
            "pass --vectors STORE."
        )

    def candidates(self, record: Json) -> Iterator[VectorStore]:
        """The stores that the user names; or else the recorded place, then this folder's cache."""
        if self.given:
            yield from (
                as_store(source, self.cache) for source in given_sources(self.given).values()
            )
            return
        recorded = Path(record["path"])
        if recorded.is_file():
            with suppress(InputError):
                yield as_store(VectorFile(recorded, record["member"]), self.cache)
        for folder in (recorded, *sorted(self.cache.glob("*"))):
            with suppress(InputError):
                yield open_store(folder)


COPY_AGAIN = "Copy the run again, or train it with --overwrite."


class SavedModel(Scorer):
    """Made from a run's files, on disk or in memory. Threads may share it."""

    settings: Settings

    def __init__(self, files: Mapping[str, bytes], origin: Path, vectors: Sequence[Path]) -> None:
        self.files, self.origin = files, origin
        self.record, self.metrics = self.read("run.json"), self.read("metrics.json")
        config = parse_config(origin / "config.toml", io.BytesIO(files["config.toml"]))
        self.settings = combine_settings("han", config)
        self.members: dict[str, Settings] = {}
        self.learners: dict[str, Learner] = {}
        self.models: dict[str, list[PlannedModel]] = {}
        try:
            if "task" not in self.metrics:  # Version 1 knew one task, and one metric.
                self.metrics |= {"task": "binary", "classes": ["0", self.settings.positive_label]}
                self.metrics |= {"metric": "f1", "score": self.metrics["cross_fold_f1"]}
            self.classes = list(self.metrics["classes"])
            self.task = named_task(self.metrics["task"], tuple(self.classes), self.settings)
            self.threshold, self.prior = self.metrics["threshold"], self.metrics.get("prior")
            self.blend = Blend(**self.metrics["blend"], task=self.task)
            for entry in self.metrics["members"]:
                name = entry["name"]
                self.members[name] = Settings.from_flat(self.record["members"][name])
                member = Member.from_flat(self.members[name].flat() | {"name": name})
                self.learners[name] = learner_class(member)(member, self.task)
                self.models[name] = [PlannedModel(name, int(seed)) for seed in entry["seeds"]]
            self.vectors = SavedVectors(origin, self.record["vectors"], vectors)
            self.job_seconds = {
                (job["member"], job["seed"], job["fold"]): job["seconds"]
                for job in self.metrics["jobs"]
            }
            if (folds := len(self.metrics["folds"])) != self.settings.folds:
                raise InputError(
                    f"{origin / 'config.toml'}: says folds = {self.settings.folds}, but the run "
                    f"was trained with {folds}. Restore it, and make changes in a copy."
                )
        except (KeyError, TypeError) as error:
            raise InputError(f"{origin}: the run is damaged ({error!r}). Copy it again.") from None
        self.loaded: dict[str, Predictor] = {}

    def __getstate__(self) -> Json:
        return vars(self) | {"loaded": {}}

    def read(self, name: str) -> Json:
        return read_versioned_json(self.origin / name, RUN_VERSION, self.files[name])

    def predict_proba(self, texts: Iterable[str], *, fold: int | None = None) -> np.ndarray:
        """Each text's probability of being positive, or a column for each of `classes`.

        It comes from every fold's models, or from one's.
        """
        return self.task.plain(self.probabilities(texts, fold))

    def probabilities(self, texts: Iterable[str], fold: int | None = None) -> np.ndarray:
        return self.blended(texts, partial(self.member_probabilities, fold=fold))

    def member_probabilities(self, texts: Texts, fold: int | None = None) -> np.ndarray:
        rows, means = np.arange(len(texts.strings)), []
        for name, learner in self.learners.items():
            features = learner.prepare(texts)
            logits = [p.logits(features, rows, core_count()) for p in self.predictors(name, fold)]
            means.append(np.mean(list(map(self.task.probabilities, logits)), axis=0))
        return np.stack(means, axis=-1)

    def texts(self, strings: list[str]) -> Texts:
        members = [learner.member for learner in self.learners.values()]
        return Texts(strings, members, self.vectors.source)

    def predictors(self, name: str, fold: int | None = None) -> list[Predictor]:
        """A member's predictors, for each of its seeds."""
        folds = range(self.settings.folds) if fold is None else [fold]
        return [self.predictor(model, fold) for model in self.models[name] for fold in folds]

    def predictor(self, model: PlannedModel, fold: int) -> Predictor:
        if (file := job_file(model, fold)) not in self.loaded:
            self.loaded[file] = self.learners[model.member].load(self.weights(model, fold))
        return self.loaded[file]

    def weights(self, model: PlannedModel, fold: int) -> Weights:
        file = job_file(model, fold)
        with opened_job(self.origin / file, io.BytesIO(self.files[file])) as job:
            # Version 1 keeps tuned_words beside the weights, without their prefix.
            keys = [key for key in job if key.startswith("weight.") or key == "tuned_words"]
            weights = {key.removeprefix("weight."): job[key] for key in keys}
            seconds = json.loads(job["record"].item())["seconds"]
        # No two jobs take the same time, so this tells a file of another fold or run.
        if seconds != self.job_seconds.get((model.member, model.seed, fold)):
            raise InputError(f"{self.origin / file}: not the model that was scored. {COPY_AGAIN}")
        if (tensors := file.removesuffix(".npz") + TENSOR_FILE) in self.files:
            weights[TENSOR_FILE] = np.frombuffer(self.files[tensors], np.uint8)
        return weights


class Run(SavedModel):
    """`settings`, `metrics` and `threshold` are as training left them.

    It stays the run that was loaded. If it needs a file that has since changed, it raises.
    """

    remarks: Sequence[str] = ()  # What a reader of its scores should know.

    def __init__(self, path: Path, vectors: Sequence[Path] = ()) -> None:
        snapshot = Snapshot(path)
        if "run.json" not in snapshot:
            raise InputError(f"{path}: not a run folder. Name one that `quora-han train` made.")
        if "metrics.json" not in snapshot:
            raise InputError(
                f"{path}: this run is unfinished. Train it with {option_name('resume')}."
            )
        self.folder = snapshot.folder
        super().__init__(snapshot, path, vectors)

    @property
    def path(self) -> Path:
        """The folder as it was named, for as long as that name leads there."""
        return self.origin if self.origin.resolve() == self.folder else self.folder

    def __repr__(self) -> str:
        key = f"cross_fold_{self.task.metric}"
        return f"Run({str(self.path)!r}, {key}={self.metrics[key]:.4f})"

    def holds(self, path: Path) -> bool:
        return any(path.resolve().is_relative_to(self.folder / name) for name in RUN_ENTRIES)

    def oof(self) -> pd.DataFrame:
        """The out-of-fold table: qid, fold, and each output's target and probability."""
        table = self.table("oof.csv")
        if not self.was_scored(table):
            raise InputError(
                f"{self.path / 'oof.csv'}: its folds, labels or probabilities are not those that "
                f"were scored. {COPY_AGAIN}"
            )
        return table

    def was_scored(self, table: pd.DataFrame) -> bool:
        try:
            folds = table["fold"].to_numpy(int)
            parts = [table[self.task.columns(s)].to_numpy(float) for s in ("target", "probability")]
            return len(table) == self.metrics["rows"]["train"] and all(
                np.count_nonzero(own := folds == fold["fold"]) == fold["rows"]
                and abs(average_precision(*(p[own] for p in parts)) - fold["average_precision"])
                < 1e-9
                for fold in self.metrics["folds"]
            )
        except (KeyError, ValueError):
            return False

    def test_ids(self) -> list[str]:
        return self.table("test.csv")["qid"].tolist() if self.metrics["rows"]["test"] else []

    def answers(self, table: pd.DataFrame | None = None) -> Predictions:
        """Every training row, decided as the other folds chose, as it is in the score.

        Pass `oof()`, in any order of rows, where it has been read already.
        """
        table, task = self.oof() if table is None else table, self.task
        targets, chances = (table[task.columns(s)].to_numpy() for s in ("target", "probability"))
        by_fold = np.array([as_thresholds(fold["threshold"]) for fold in self.metrics["folds"]])
        return Predictions(targets, chances, task.decide(chances, by_fold[table["fold"]]))

    def table(self, name: str) -> pd.DataFrame:
        content = io.BytesIO(self.files[name])
        # Python's own `float` reads back exactly what was written; older pandas does not.
        exact = dict.fromkeys(self.task.columns("probability"), float)
        try:
            return pd.read_csv(content, dtype={"qid": str}, na_filter=False, converters=exact)
        except ValueError as error:
            path = self.path / name
            raise InputError(f"{path}: cannot be read ({error}). Copy the run again.") from None

    def summary(self) -> str:
        return run_summary(self.path, self.metrics, self.settings)


def load_run(path: Path | str, vectors: Sequence[Path | str] = ()) -> Run:
    """Open a finished run. `vectors` names its stores, if they have moved since training."""
    return Run(Path(path), as_paths(vectors))


def as_run(run: Run | Path | str) -> Run:
    return run if isinstance(run, Run) else load_run(run)


NAME_THEM = "Name the table that it was trained on, or its folder, with --input PATH."


def recorded_input(run: Run) -> Path:
    inputs = {entry["role"]: entry for entry in run.record.get("inputs", [])[::-1]}
    if "train" not in inputs:
        raise InputError(f"{run.path}: does not record where its texts are. {NAME_THEM}")
    path = Path(inputs["train"]["path"])
    if not path.is_file() or file_digest(path) != inputs["train"]["sha256"]:
        raise InputError(f"{run.path}: {path} has moved or changed since training. {NAME_THEM}")
    return path.parent if "test" in inputs else path


def labelled_rows_of(
    run: Run, ids: list[str], given: Path | None
) -> tuple[InputTables, Questions, np.ndarray]:
    """The run's tables, the rows with oof.csv's `ids`, and where each is in its table."""
    with log_only_to():  # Training has said all there is to say about these files.
        tables = InputTables(given or recorded_input(run), run.settings)
        train = tables.labelled(tables.train, run.task)[0]
    places = {key: at for at, key in enumerate(train.ids)}
    kept = {row["qid"]: row["text"] for row in run.read("analysis.json")["mistakes"]}
    wrong = [key for key in ids if key not in places]
    if wrong := wrong or [key for key, text in kept.items() if train.texts[places[key]] != text]:
        raise InputError(
            f"{tables.train.path}: the row {brief_repr(wrong[0])} of {run.path} is missing, or "
            f"has another text. {NAME_THEM}"
        )
    own = np.array([places[key] for key in ids])
    return tables, train.take(own), own


def texts_of_run(run: Run, given: Path | None) -> tuple[list[str], list[str]]:
    """The texts of the rows in oof.csv, and those of any test file beside them."""
    tables, train, _ = labelled_rows_of(run, run.oof()["qid"].tolist(), given)
    with log_only_to():
        return train.texts, tables.unlabelled(tables.test).texts if tables.test else []
