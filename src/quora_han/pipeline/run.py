"""A finished run: its settings, its scores, and predictions from its saved models."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit

from quora_han.base.errors import InputError
from quora_han.config.load import load_settings
from quora_han.config.settings import Settings
from quora_han.data.corpus import Corpus, build_corpus
from quora_han.data.questions import MAX_QUESTION_CHARS
from quora_han.data.text import TextRules
from quora_han.model.batches import BatchMaker
from quora_han.model.linear import NgramTable, linear_logits
from quora_han.pipeline.folder import RunFolder
from quora_han.pipeline.saved_vectors import SavedVectors
from quora_han.training.hardware import core_count
from quora_han.training.planner import PlannedModel
from quora_han.training.scoring import Blend
from quora_han.vectors.lookup import VectorRecipe


class Run:
    """A finished run folder. `settings`, `metrics` and `threshold` are as training left them."""

    def __init__(self, path: Path, vectors: Sequence[Path] = ()) -> None:
        self.path, self.folder = path, RunFolder(path)
        if not (path / "run.json").exists():
            raise InputError(f"{path}: not a run folder. Name one that `quora-han train` made.")
        self.record = self.folder.read("run.json")
        if not self.folder.is_finished():
            raise InputError(f"{path}: this run is unfinished. Finish it with `train --resume`.")
        self.metrics = self.folder.read("metrics.json")
        self.settings = load_settings("han", path / "config.toml")
        try:
            self.threshold = float(self.metrics["threshold"])
            self.blend = Blend(**self.metrics["blend"])
            self.members: dict[str, Settings] = {}
            self.models: dict[str, list[PlannedModel]] = {}
            for member in self.metrics["members"]:
                name = member["name"]
                self.members[name] = Settings(**self.record["members"][name])
                self.models[name] = [PlannedModel(name, int(seed)) for seed in member["seeds"]]
            self.vectors = SavedVectors(path, self.record["vectors"], vectors)
        except (KeyError, TypeError) as error:
            raise InputError(f"{path}: the run is damaged ({error!r}). Copy it again.") from None

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r}, cross_fold_f1={self.metrics['cross_fold_f1']:.4f})"

    def oof(self) -> pd.DataFrame:
        """The out-of-fold table: qid, fold, target, probability."""
        return read_result_table(self.path / "oof.csv")

    def predict_proba(self, texts: Iterable[str], *, fold: int | None = None) -> np.ndarray:
        """Each text's probability of being positive, from every fold's models or from one's."""
        texts = checked_texts(texts)
        if not texts:
            return np.empty(0)
        folds = range(self.settings.folds) if fold is None else [fold]
        rules = {name: TextRules.of(member) for name, member in self.members.items()}
        corpora = {rule: build_corpus(texts, rule) for rule in set(rules.values())}
        columns = [self.member_probabilities(n, corpora[rules[n]], folds) for n in self.members]
        return self.blend(np.stack(columns, axis=1))

    def predict(self, texts: Iterable[str]) -> np.ndarray:
        """1 for each text whose probability reaches the run's threshold, else 0."""
        return (self.predict_proba(texts) >= self.threshold).astype(int)

    def member_probabilities(self, name: str, corpus: Corpus, folds: Sequence[int]) -> np.ndarray:
        rows = np.arange(len(corpus))
        if self.members[name].model == "linear":
            table = NgramTable(corpus, rows)
            logits = [linear_logits(weights, table) for weights, _ in self.saved(name, folds)]
        else:
            logits = [
                engine.logits(make, rows, core_count())
                for engine, make in self.engines(name, corpus, folds)
            ]
        return expit(np.array(logits, float)).mean(axis=0)

    def saved(self, name: str, folds: Sequence[int]) -> Iterable[tuple[dict[str, Any], list[str]]]:
        """The weights and the fine-tuned words of each of a member's fold models."""
        for model in self.models[name]:
            for fold in folds:
                with self.folder.open_job(model, fold) as job:
                    keys = [key for key in job.files if key.startswith("weight.")]
                    weights = {key.removeprefix("weight."): job[key] for key in keys}
                    tuned_words = json.loads(job["tuned_words"].item())
                yield weights, tuned_words

    def engines(
        self, name: str, corpus: Corpus, folds: Sequence[int]
    ) -> Iterable[tuple[Any, BatchMaker]]:
        """One engine, loaded in turn with each of a network member's fold models."""
        from quora_han.model.engine import compute_paths, engine_for

        settings = replace(self.members[name], mixed_precision=False)
        vectors, _ = self.vectors.of(corpus.vocabulary, VectorRecipe.of(settings))
        engine = engine_for(settings, vectors.shape[1], compute_paths(settings)[-1])
        for weights, tuned_words in self.saved(name, folds):
            try:
                engine.network.assign(weights)
            except (KeyError, ValueError):
                raise InputError(
                    f"{self.path}: the weights of {name} do not fit its settings. "
                    "Copy the run again."
                ) from None
            yield engine, BatchMaker(corpus, vectors, tuned_words)

    def summary(self) -> str:
        metrics = self.metrics
        lines = [
            f"cross_fold_f1          {metrics['cross_fold_f1']:.4f}",
            f"oof_f1                 {metrics['oof_f1']:.4f}"
            + ("  (threshold tuned on these rows)" if self.settings.threshold == "auto" else ""),
            f"oof_average_precision  {metrics['oof_average_precision']:.4f}",
            f"threshold              {self.threshold:.4f}",
            *(f"cut for time           {cut}" for cut in metrics["cuts"]),
            *(f"dropped                {failure}" for failure in metrics["failures"]),
            f"run folder             {self.path}",
        ]
        if (self.path / "submission.csv").exists():
            lines.append(f"submission             {self.path / 'submission.csv'}")
        return "\n".join(lines)


def load_run(path: Path | str, vectors: Sequence[Path | str] = ()) -> Run:
    """Open a finished run. `vectors` names its stores, if they have moved since training."""
    return Run(Path(path), as_paths(vectors))


def as_paths(paths: Path | str | Sequence[Path | str]) -> list[Path]:
    return [Path(paths)] if isinstance(paths, str | Path) else [Path(path) for path in paths]


def read_result_table(path: Path) -> pd.DataFrame:
    try:
        # Python's own `float` reads back exactly what was written; older pandas does not.
        exact = {"probability": float}
        return pd.read_csv(path, dtype={"qid": str}, na_filter=False, converters=exact)
    except (OSError, ValueError) as error:
        raise InputError(f"{path}: cannot be read ({error}). Copy the run again.") from None


def checked_texts(texts: Iterable[str]) -> list[str]:
    if isinstance(texts, str | pd.DataFrame):
        raise InputError("Pass a list or a column of strings, not one string or a whole table.")
    texts = list(texts)
    for index, text in enumerate(texts):
        if not isinstance(text, str):
            raise InputError(
                f"Text {index} is {text!r:.40}, not a string. Use '' for a missing one."
            )
        if len(text) > MAX_QUESTION_CHARS:
            raise InputError(
                f"Text {index} has over {MAX_QUESTION_CHARS:,} characters. Shorten it."
            )
    return texts
