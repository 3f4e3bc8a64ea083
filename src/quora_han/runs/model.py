"""A run's saved models, as one thing that predicts."""

import io
import json
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from quora_han.base.errors import InputError
from quora_han.base.files import Json, read_versioned_json
from quora_han.jobs.hardware import core_count
from quora_han.jobs.plan import PlannedModel
from quora_han.learners.learner import TENSOR_FILE, Learner, Predictor, Weights, learner_class
from quora_han.learners.texts import Texts
from quora_han.runs.folder import RUN_VERSION, job_file, opened_job
from quora_han.runs.saved_vectors import SavedVectors
from quora_han.serving.scorer import Scorer
from quora_han.settings.combine import combine_settings
from quora_han.settings.config import parse_config
from quora_han.settings.settings import Member, Settings
from quora_han.tasks.blend import Blend
from quora_han.tasks.choice import named_task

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
