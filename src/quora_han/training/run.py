"""A finished run, opened: its scores, its tables, and its models as one thing that predicts."""

import hashlib
import io
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np

from quora_han.core.cache import LOCAL_CACHE, user_cache
from quora_han.core.config import VERSION_2_VALUES, combine_settings, parse_config
from quora_han.core.errors import InputError, brief_repr, option_name
from quora_han.core.files import Json, read_versioned_json
from quora_han.core.logs import log_only_to
from quora_han.core.plugins import warn_of_edited_parts
from quora_han.core.process import core_count
from quora_han.core.settings import Member, Settings
from quora_han.data.dataset import Questions
from quora_han.data.input_files import find_sample
from quora_han.data.inputs import InputTables
from quora_han.data.questions import read_questions
from quora_han.data.rows import GivenRows, Rows
from quora_han.data.table_files import table_digest
from quora_han.data.vector_files import VectorFile
from quora_han.data.vector_lookup import SAMPLED_WORDS_KEY, WordVectors, holds_used
from quora_han.data.vector_sets import as_paths, as_store, given_sources
from quora_han.data.vector_store import IndexedStore, VectorStore, open_store
from quora_han.models.catalog import learner_class
from quora_han.models.encoder_sources import open_network
from quora_han.models.features import Texts
from quora_han.models.learner import TENSOR_FILE, Learner, Predictor, Weights
from quora_han.models.sentence_encoder import EncoderChoice, SentenceEncoder
from quora_han.serving.model import load_model
from quora_han.serving.scorer import MemberView, Scorer, as_thresholds
from quora_han.tasks.binary import Binary
from quora_han.tasks.blend import Blend
from quora_han.tasks.catalog import named_task
from quora_han.tasks.metrics import Predictions
from quora_han.training.folder import (
    RUN_ENTRIES,
    RUN_VERSION,
    Snapshot,
    encoder_file,
    job_file,
    opened_job,
    tensor_file,
)
from quora_han.training.plan import PlannedModel
from quora_han.training.records import (
    Analysis,
    Metrics,
    Provenance,
    RunRecord,
    figure,
    mistaken_rows,
)
from quora_han.training.results import run_summary

if TYPE_CHECKING:
    import pandas as pd

COPY_AGAIN = "Copy the run again, or train it with --overwrite."
NAME_THE_INPUT = "Name the table that it was trained on, or its folder, with --input PATH."


class SavedVectors:
    """Finds the vectors that a run was trained with, wherever the run now is.

    Its paths are made absolute at once, so a later change of directory does not move them.
    """

    def __init__(self, run: Path, records: dict[str, Json], given: Sequence[Path]) -> None:
        self.run = run
        self.records = records
        self.given = [path.absolute() for path in given]
        self.caches = [user_cache() / "vectors", LOCAL_CACHE.absolute() / "vectors"]
        self.sources: dict[str, IndexedStore] = {}

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds no open store."""
        return vars(self) | {"sources": {}}

    def source(self, name: str) -> IndexedStore:
        """The store of the vector set `name`, which is opened on first use."""
        if name not in self.sources:
            self.sources[name] = self.find(name)
        return self.sources[name]

    def find(self, name: str) -> IndexedStore:
        """The first candidate that holds the very vectors that training read."""
        record = self.records[name]
        sampled = record[SAMPLED_WORDS_KEY]
        different = []
        for candidate in self.candidates(record):
            store = IndexedStore(**vars(candidate))
            has_sampled = WordVectors(store, sampled).digest(sampled) == record["digest"]
            # An older run recorded only the sampled words.
            if has_sampled and ("used" not in record or holds_used(store, record["used"])):
                return store
            different.append(str(store.path))

        cause = "they are missing"
        if different:
            cause = f"those in {', '.join(different)} are different"
        raise InputError(
            f"{self.run} was trained with the {name} vectors at {record['path']}, and {cause}. "
            "Make a store from the same vector file with `quora-han embed FILE --out STORE`, and "
            "pass --vectors STORE."
        )

    def candidates(self, record: Json) -> Iterator[VectorStore]:
        """The stores that the user names; or else the recorded place, the caches and the file."""
        if self.given:
            yield from map(as_store, given_sources(self.given).values())
            return
        recorded = Path(record["path"])
        if recorded.is_file():
            with suppress(InputError):
                yield as_store(VectorFile(recorded, record["member"]))
        for folder in (
            recorded,
            *(store for one in self.caches for store in sorted(one.glob("*"))),
        ):
            with suppress(InputError):
                yield open_store(folder)
        if "made_from" in record and Path(record["made_from"]["path"]).is_file():
            origin = record["made_from"]
            with suppress(InputError):
                yield as_store(VectorFile(Path(origin["path"]), origin["member"]))


class SavedModel(Scorer):
    """A run's models, made from its files on disk or in memory. Threads may share it.

    `origin` names the files in messages.
    """

    settings: Settings

    def __init__(self, files: Mapping[str, bytes], origin: Path, vectors: Sequence[Path]) -> None:
        self.files = files
        self.origin = origin
        self.record = cast(RunRecord, self.read("run.json"))
        metrics = self.read("metrics.json")
        config = parse_config(origin / "config.toml", io.BytesIO(files["config.toml"]))
        self.settings = combine_settings("han", config)
        self.loaded: dict[str, Predictor[Any]] = {}  # By the job's file.
        self.encoders: dict[EncoderChoice, SentenceEncoder] = {}
        try:
            self.metrics = upgraded_metrics(metrics, self.settings)
            self.restore_task()
            if "classes" not in metrics:
                self.task = replace(cast(Binary, self.task), knows_negative=False)
            self.restore_members()
            self.vectors = SavedVectors(origin, self.record["vectors"], vectors)
            folds = len(self.metrics["folds"])
        except (KeyError, TypeError) as error:
            raise InputError(f"{origin}: the run is damaged ({error!r}). Copy it again.") from None
        if folds != self.settings.folds:
            raise InputError(
                f"{origin / 'config.toml'}: says folds = {self.settings.folds}, but the run "
                f"was trained with {folds}. Restore it, and make changes in a copy."
            )
        warn_of_edited_parts(origin, self.record.get("plugins", {}))

    def restore_task(self) -> None:
        """Set the task, the blend and the threshold as training left them."""
        metrics = self.metrics
        self.classes = list(metrics["classes"])
        self.task = named_task(
            metrics["task"], tuple(self.classes), self.settings, metrics.get("units")
        )
        self.threshold = metrics["threshold"]
        self.prior = metrics.get("prior")
        self.blend = Blend(metrics["blend"]["weights"], metrics["blend"]["bias"], self.task)

    def restore_members(self) -> None:
        """Set the settings, the learner and the models of each member of the blend."""
        self.members: dict[str, Settings] = {}
        self.learners: dict[str, Learner[Any]] = {}
        self.models: dict[str, list[PlannedModel]] = {}
        texts_per_row = Rows.blank(self.settings).texts_per_row
        for entry in self.metrics["members"]:
            name = entry["name"]
            self.members[name] = Settings.from_flat(VERSION_2_VALUES | self.record["members"][name])
            member = Member.from_flat(self.members[name].flat() | {"name": name})
            self.learners[name] = learner_class(member)(member, self.task, texts_per_row)
            self.models[name] = [PlannedModel(name, int(seed)) for seed in entry["seeds"]]
        self.job_seconds = {
            (job["member"], job["seed"], job["fold"]): job["seconds"]
            for job in self.metrics["jobs"]
        }

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds no loaded model."""
        return vars(self) | {"loaded": {}, "encoders": {}}

    def encoder_files(self, choice: EncoderChoice) -> dict[str, bytes]:
        """The files of a frozen encoder that the run holds, each checked against its digest."""
        files = {}
        for name, digest in self.record.get("encoders", {})[choice.folder].items():
            place = encoder_file(choice.folder, name)
            files[name] = self.files[place]
            if hashlib.sha256(files[name]).hexdigest() != digest:
                raise InputError(f"{self.origin / place}: cut off or changed. {COPY_AGAIN}")
        return files

    def encoder(self, choice: EncoderChoice) -> SentenceEncoder:
        """A frozen encoder that the run holds, which is loaded on first use."""
        if choice not in self.encoders:
            self.encoders[choice] = SentenceEncoder(self.encoder_files(choice), open_network)
        return self.encoders[choice]

    def frozen_encoders(self) -> list[EncoderChoice]:
        """The encoders that the members read with, each once."""
        choices = (learner.frozen_encoder() for learner in self.learners.values())
        return list(dict.fromkeys(filter(None, choices)))

    def read(self, name: str) -> Json:
        """The content of one of the run's JSON files."""
        return read_versioned_json(self.origin / name, RUN_VERSION, self.files[name])

    def predict_proba(self, texts: GivenRows, *, fold: int | None = None) -> np.ndarray:
        """Each text's probability of being positive, or a column for each of `classes`.

        It comes from the models of every fold, or only from those of `fold`.
        """
        return self.task.squeeze(self.probabilities(texts, fold))

    def probabilities(self, texts: GivenRows, fold: int | None = None) -> np.ndarray:
        """The same as `predict_proba`, but always (texts, outputs)."""
        return self.blended(texts, partial(self.member_probabilities, fold=fold))

    def texts(self, rows: Rows) -> Texts:
        """The rows, ready for the members to make their features of."""
        members = [learner.member for learner in self.learners.values()]
        return Texts(rows, members, self.vectors.source, self.encoder)

    def member_probabilities(self, texts: Texts, fold: int | None = None) -> np.ndarray:
        """Each member's mean over its seeds and folds, (texts, outputs, members)."""
        rows = np.arange(len(texts.rows))
        means = []
        for name, learner in self.learners.items():
            features = learner.prepare(texts)
            of_models = [
                self.task.probabilities(predictor.logits(features, rows, core_count()))
                for predictor in self.predictors(name, fold)
            ]
            means.append(np.mean(of_models, axis=0))
        return np.stack(means, axis=-1)

    def member_views(self) -> list[MemberView]:
        """As each member's learner describes it."""
        return [
            MemberView(learner.member, learner.uses_vectors, learner.attention_gaps())
            for learner in self.learners.values()
        ]

    def attention(
        self, name: str, texts: Texts, rows: np.ndarray, fold: int | None
    ) -> list[np.ndarray]:
        """The mean over the member's seeds, and over all folds or only the one."""
        features = self.learners[name].prepare(texts)
        of_models = [one.attention(features, rows) for one in self.predictors(name, fold)]
        return [np.mean(weights, axis=0, dtype=float) for weights in zip(*of_models, strict=True)]

    def labelled_hashes(self) -> np.ndarray:
        """Those in labelled.npy."""
        if "labelled.npy" not in self.files:
            return np.empty(0, np.uint32)
        return self.array("labelled.npy")

    def array(self, name: str) -> np.ndarray:
        """The content of one of the run's .npy files."""
        try:
            return np.load(io.BytesIO(self.files[name]), allow_pickle=False)
        except (OSError, ValueError, EOFError) as error:
            path = self.origin / name
            raise InputError(f"{path}: cannot be read ({error}). Copy the run again.") from None

    def predictors(self, name: str, fold: int | None = None) -> list[Predictor[Any]]:
        """A member's predictors for each of its seeds, in every fold or in one."""
        folds = range(self.settings.folds) if fold is None else [fold]
        return [self.predictor(model, fold) for model in self.models[name] for fold in folds]

    def predictor(self, model: PlannedModel, fold: int) -> Predictor[Any]:
        """One job's model, which is loaded on first use."""
        file = job_file(model, fold)
        if file not in self.loaded:
            self.loaded[file] = self.learners[model.member].load(self.weights(model, fold))
        return self.loaded[file]

    def weights(self, model: PlannedModel, fold: int) -> Weights:
        """One job's weights, after a check that its file is the one that was scored."""
        file = job_file(model, fold)
        with opened_job(self.origin / file, io.BytesIO(self.files[file])) as job:
            # Version 1 keeps tuned_words beside the weights, without their prefix.
            keys = [key for key in job if key.startswith("weight.") or key == "tuned_words"]
            weights = {key.removeprefix("weight."): job[key] for key in keys}
            seconds = json.loads(job["record"].item())["seconds"]
        # No two jobs take exactly the same time, so this exposes a file of another fold or run.
        if seconds != self.job_seconds.get((model.member, model.seed, fold)):
            raise InputError(f"{self.origin / file}: not the model that was scored. {COPY_AGAIN}")
        if tensor_file(model, fold) in self.files:
            weights[TENSOR_FILE] = np.frombuffer(self.files[tensor_file(model, fold)], np.uint8)
        return weights


def upgraded_metrics(metrics: Json, settings: Settings) -> Metrics:
    """metrics.json of any version, with today's keys. Version 1 knew one task and one metric."""
    if "task" not in metrics:
        metrics = metrics | {
            "task": "binary",
            "classes": ["0", settings.positive_label],
            "metric": "f1",
            "score": metrics["cross_fold_f1"],
        }
    return cast(Metrics, metrics)


class Run(SavedModel):
    """A finished run in its folder. `settings`, `metrics` and `threshold` are as it was trained.

    It stays the run that was loaded: if it needs a file that has since changed, it raises.
    """

    remarks: Sequence[str] = ()  # What a reader of its scores should know.

    def __init__(self, path: Path, vectors: Sequence[Path] = ()) -> None:
        if path.is_file():
            raise InputError(f"{path}: a file, not a run folder. Name one that `train` made.")
        snapshot = Snapshot(path)
        if "run.json" not in snapshot:
            raise InputError(f"{path}: not a run folder. Name one that `quora-han train` made.")
        if "metrics.json" not in snapshot:
            raise InputError(
                f"{path}: this run is unfinished. Train it with {option_name('resume')}."
            )
        self.folder = snapshot.folder
        super().__init__(snapshot, path, vectors)

    def __repr__(self) -> str:
        key = f"cross_fold_{self.task.metric}"
        return f"Run({str(self.path)!r}, {key}={figure(self.metrics, key):.4f})"

    @property
    def path(self) -> Path:
        """The folder as it was named, for as long as that name leads there."""
        return self.origin if self.origin.resolve() == self.folder else self.folder

    @property
    def provenance(self) -> Provenance:
        """What is known about the origin of its rows."""
        return Provenance(self.record, self.settings)

    def holds(self, path: Path) -> bool:
        """Whether `path` is one of the run's files."""
        return any(path.resolve().is_relative_to(self.folder / name) for name in RUN_ENTRIES)

    def input_paths(self) -> list[Path]:
        """The tables and the vectors that it read, and any sample submission beside a test file."""
        inputs = self.record.get("inputs", [])
        sets = [one.get("made_from", one) for one in self.record["vectors"].values()]
        paths = [Path(one["path"]) for one in (*inputs, *sets)]
        samples = (find_sample(Path(one["path"]).parent) for one in inputs if one["role"] == "test")
        return [*paths, *filter(None, samples)]

    def input_digests(self) -> list[str]:
        """Those in run.json. A version 1 run has none."""
        return [one["sha256"] for one in self.record.get("inputs", [])]

    def summary(self) -> str:
        """The lines that the `train` command ends with."""
        return run_summary(self.path, self.metrics, self.settings)

    def analysis(self) -> Analysis:
        """What training noted for the report."""
        return cast(Analysis, self.read("analysis.json"))

    def table(self, name: str) -> "pd.DataFrame":
        """One of the run's CSV files."""
        import pandas as pd  # It is slow to load, and predicting does without it.

        content = io.BytesIO(self.files[name])
        # Python's own `float` reads back exactly what was written; older pandas does not.
        exact = dict.fromkeys(self.task.exact_columns(), float)
        try:
            return pd.read_csv(content, dtype={"qid": str}, na_filter=False, converters=exact)
        except ValueError as error:
            path = self.path / name
            raise InputError(f"{path}: cannot be read ({error}). Copy the run again.") from None

    def oof(self) -> "pd.DataFrame":
        """The out-of-fold table: qid, fold, and each output's target and probability."""
        table = self.table("oof.csv")
        if not self.was_scored(table):
            raise InputError(
                f"{self.path / 'oof.csv'}: its folds, labels or probabilities are not those that "
                f"were scored. {COPY_AGAIN}"
            )
        return table

    def was_scored(self, table: "pd.DataFrame") -> bool:
        """Whether each fold of the table has the size and the score that metrics.json states."""
        task = self.task
        try:
            folds = table["fold"].to_numpy(int)
            targets = table[task.columns("target")].to_numpy(float)
            probabilities = table[task.columns("probability")].to_numpy(float)
            for stated in self.metrics["folds"]:
                own = folds == stated["fold"]
                if np.count_nonzero(own) != stated["rows"]:
                    return False
                score = task.ranking_score(targets[own], probabilities[own])
                if not abs(score - figure(stated, task.ranking_name)) < 1e-9:
                    return False
            return len(table) == self.metrics["rows"]["train"]
        except (KeyError, ValueError):
            return False

    def test_ids(self) -> list[str]:
        """The ids of the test rows, if there were any."""
        return self.table("test.csv")["qid"].tolist() if self.metrics["rows"]["test"] else []

    def answers(self, table: "pd.DataFrame | None" = None) -> Predictions:
        """Every training row, decided by the other folds' thresholds, as it is in the score.

        Pass `oof()`, with its rows in any order, where it has been read already.
        """
        if table is None:
            table = self.oof()
        targets = table[self.task.columns("target")].to_numpy()
        probabilities = table[self.task.columns("probability")].to_numpy()
        by_fold = np.array([as_thresholds(fold["threshold"]) for fold in self.metrics["folds"]])
        return self.task.apply(targets, probabilities, by_fold[table["fold"]])

    def tuned_answers(self, table: "pd.DataFrame | None" = None) -> Predictions:
        """The same rows, decided by the run's own thresholds, as `predict` would decide them."""
        targets, probabilities, _ = self.answers(table)
        return self.task.apply(targets, probabilities, self.decision)


def load_run(path: Path | str, vectors: Sequence[Path | str] = ()) -> Run:
    """Open a finished run. `vectors` names its stores, if they have moved since training."""
    return Run(Path(path), as_paths(vectors))


def as_run(run: Run | Path | str) -> Run:
    """The run itself, or the one in that folder."""
    return run if isinstance(run, Run) else load_run(run)


def as_scorer(model: Scorer | Path | str, vectors: Sequence[Path] = ()) -> Scorer:
    """The run or the exported model itself, or the one at that path."""
    if isinstance(model, Scorer):
        return model
    path = Path(model)
    if not path.exists():
        raise InputError(f"{path}: not a run folder or a model's file, as nothing has that name.")
    if path.is_dir():
        return load_run(path, vectors)
    if vectors:
        raise InputError(f"{path}: an exported model has its own vectors. Leave out --vectors.")
    return load_model(path)


class TrainingRows(NamedTuple):
    """A run's training rows, read again from their table, since a run keeps no copy of them."""

    tables: InputTables
    questions: Questions
    row_numbers: np.ndarray  # Where each is in the training table.


def read_training_rows(run: Run, ids: list[str], source: Path | None) -> TrainingRows:
    """The rows with oof.csv's `ids`, from `source` or else from where the run found them."""
    with log_only_to():  # Training has said all that there is to say about these files.
        tables = InputTables(source, run.settings) if source else recorded_tables(run)
        train = read_questions(tables.train.path, tables.settings_for(tables.train))
    row_of_id = {qid: row for row, qid in enumerate(train.ids)}
    wrong = [qid for qid in ids if qid not in row_of_id]
    if not wrong:  # The texts of the worst mistakes are the only ones that the run can compare.
        kept = run.analysis()["mistakes"]
        found = train.rows.take([row_of_id[one["qid"]] for one in kept]).whole_texts()
        texts = zip(kept, found, mistaken_rows(kept).whole_texts(), strict=True)
        wrong = [one["qid"] for one, text, recorded in texts if text != recorded]
    if wrong:
        raise InputError(
            f"{tables.train.path}: the row {brief_repr(wrong[0])} of {run.path} is missing, or "
            f"has another text. {NAME_THE_INPUT}"
        )
    rows = [row_of_id[qid] for qid in ids]
    return TrainingRows(tables, Questions(ids, train.rows.take(rows)), np.array(rows))


def recorded_tables(run: Run) -> InputTables:
    """The table that the run was trained on, which must be unchanged, and any test table."""
    inputs = run.record.get("inputs", [])
    train = next((one for one in inputs if one["role"] == "train"), None)
    if train is None:
        raise InputError(f"{run.path}: does not record where its texts are. {NAME_THE_INPUT}")
    path = Path(train["path"])
    if not path.exists() or table_digest(path) != train["sha256"]:
        cause = f"{path} has moved or changed since training"
        raise InputError(f"{run.path}: {cause}. {NAME_THE_INPUT}")
    tests = (one["path"] for one in inputs if one["role"] == "test")
    test = next(filter(os.path.exists, tests), "")
    settings = replace(run.settings, train_file="", test_file=test, sample_file="")
    if path.is_dir() and test:  # A folder of texts would be taken for the input folder.
        return InputTables(path.parent, settings)
    return InputTables(path, settings)


def rows_of_run(run: Run, source: Path | None) -> tuple[Rows, Rows | None]:
    """The rows in oof.csv, and those of any test file beside them."""
    tables, train, _ = read_training_rows(run, run.oof()["qid"].tolist(), source)
    if not tables.test:
        return train.rows, None
    with log_only_to():
        return train.rows, tables.unlabelled(tables.test).rows
