"""From finished jobs to the blend, the threshold, the scores and the result files."""

import json
import platform
from dataclasses import asdict, dataclass
from importlib import metadata
from typing import Any

import numpy as np
from scipy.special import expit
from sklearn.metrics import average_precision_score

from quora_han.base.logs import log
from quora_han.config.settings import Settings
from quora_han.pipeline.folder import RunFolder
from quora_han.pipeline.submission import write_submission, write_table
from quora_han.training.planner import PlannedModel, describe_cuts
from quora_han.training.scoring import best_threshold, cross_fit, f1_of, fit_blend

LIBRARIES = ("tensorflow", "keras", "numpy", "pandas", "scipy", "scikit-learn")
LISTED_MISTAKES = 12


@dataclass
class ScoredRows:
    ids: list[str]
    labels: np.ndarray
    folds: np.ndarray
    test_ids: list[str] | None


def library_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in LIBRARIES:
        found = next(iter(metadata.distributions(name=name)), None)
        versions[name] = found.version if found else "unknown"
    return versions


def by_member(models: list[PlannedModel]) -> dict[str, list[PlannedModel]]:
    names = dict.fromkeys(model.member for model in models)
    return {name: [model for model in models if model.member == name] for name in names}


class Outcome:
    """The complete models' predictions: means over seeds and folds, a column for each member."""

    def __init__(
        self, folder: RunFolder, models: list[PlannedModel], rows: ScoredRows, settings: Settings
    ) -> None:
        self.folder, self.rows, self.members = folder, rows, by_member(models)
        self.fixed = None if settings.threshold == "auto" else float(settings.threshold)
        self.oof = np.zeros((len(rows.ids), len(self.members)))
        self.test = np.zeros((len(rows.test_ids or []), len(self.members)))
        self.jobs = []
        for column, seeds in enumerate(self.members.values()):
            for model, fold in ((m, fold) for m in seeds for fold in range(settings.folds)):
                with folder.open_job(model, fold) as job:
                    held_out, test = (
                        expit(job[f"{part}_logits"].astype(float)) for part in ("held_out", "test")
                    )
                    self.oof[rows.folds == fold, column] += held_out / len(seeds)
                    self.test[:, column] += test / (len(seeds) * settings.folds)
                    place = {"member": model.member, "seed": model.seed, "fold": fold}
                    self.jobs.append(place | json.loads(job["record"].item()))
        self.blend = fit_blend(rows.labels, self.oof)

    def threshold_for(self, probabilities: np.ndarray) -> float:
        return best_threshold(self.rows.labels, probabilities) if self.fixed is None else self.fixed

    def write_interim_submission(self) -> None:
        if self.rows.test_ids:
            predicted = self.blend(self.test) >= self.threshold_for(self.blend(self.oof))
            write_submission(self.folder.path / "submission.csv", self.rows.test_ids, predicted)

    def score(self) -> dict[str, Any]:
        labels, folds = self.rows.labels, self.rows.folds
        self.probabilities, thresholds = cross_fit(labels, self.oof, folds, self.fixed)
        self.threshold = self.threshold_for(self.probabilities)
        predicted, honest = self.probabilities >= self.threshold, self.probabilities >= thresholds
        metrics: dict[str, Any] = {
            "threshold": self.threshold,
            "oof_f1": f1_of(labels, predicted),
            "cross_fold_f1": f1_of(labels, honest),
            "oof_average_precision": average_precision_score(labels, self.probabilities),
            "oof_positive_share": float(predicted.mean()),
            "rows": {"train": len(labels), "test": len(self.test)},
            "folds": [],
            "members": [],
            "blend": asdict(self.blend),
            "jobs": self.jobs,
        }
        for fold in np.unique(folds).tolist():
            own = folds == fold
            precision = average_precision_score(labels[own], self.probabilities[own])
            metrics["folds"].append(
                {"fold": fold, "rows": int(own.sum()), "threshold": float(thresholds[own][0])}
                | {"f1": f1_of(labels[own], honest[own]), "average_precision": precision}
            )
        for (name, seeds), column in zip(self.members.items(), self.oof.T, strict=True):
            metrics["members"].append(
                {"name": name, "seeds": [model.seed for model in seeds]}
                | {"average_precision": average_precision_score(labels, column)}
            )
        if len(self.test):
            share = float(np.mean(self.blend(self.test) >= self.threshold))
            metrics["test_positive_share"] = share
            warn_of_shift(metrics["oof_positive_share"], share, len(self.test))
        return metrics

    def write_tables(self) -> None:
        rows, path = self.rows, self.folder.path
        columns = {"fold": rows.folds, "target": rows.labels, "probability": self.probabilities}
        write_table(path / "oof.csv", rows.ids, **columns)
        if rows.test_ids:
            probabilities = self.blend(self.test)
            write_table(path / "test.csv", rows.test_ids, probability=probabilities)
            write_submission(
                path / "submission.csv", rows.test_ids, probabilities >= self.threshold
            )

    def finish(
        self, metrics: dict[str, Any], plan: list[PlannedModel], costs: dict[str, dict[str, float]]
    ) -> None:
        """Write metrics.json, whose presence marks the run as finished."""
        cuts = describe_cuts(plan)
        if late := sum(job["steps_taken"] < job["steps_planned"] for job in self.jobs):
            cuts.append(f"the last steps of {late} jobs, at their deadlines")
        failures = [f"{model.label}: {model.failure}" for model in plan if model.failure]
        facts = {
            "cuts": cuts,
            "failures": failures,
            "stages": costs,
            "versions": library_versions(),
        }
        self.folder.write("metrics.json", metrics | facts)

    def mistakes(self, texts: dict[int, str] | list[str]) -> list[dict[str, Any]]:
        """The most confident wrong answers of each kind, among the rows that `texts` holds."""
        rows = np.array(list(texts), int) if isinstance(texts, dict) else np.arange(len(self.oof))
        labels, probabilities = self.rows.labels, self.probabilities
        wrong = rows[(probabilities[rows] >= self.threshold) != labels[rows]]
        wrong = wrong[np.argsort(probabilities[wrong], kind="stable")]
        alarms, misses = wrong[labels[wrong] == 0][::-1], wrong[labels[wrong] == 1]
        return [
            {"row": row, "qid": self.rows.ids[row], "fold": int(self.rows.folds[row])}
            | {"target": int(labels[row]), "probability": probabilities[row], "text": texts[row]}
            for row in alarms[:LISTED_MISTAKES].tolist() + misses[:LISTED_MISTAKES].tolist()
        ]


def warn_of_shift(oof_share: float, test_share: float, test_rows: int) -> None:
    chance = 3 * np.sqrt(oof_share * (1 - oof_share) / test_rows)
    if abs(test_share - oof_share) > max(0.25 * oof_share, chance):
        log.warning(
            "%.1f%% of test rows are predicted positive, against %.1f%% of out-of-fold rows. "
            "The test file may be unlike the training file, and the threshold may not suit it",
            100 * test_share,
            100 * oof_share,
        )
