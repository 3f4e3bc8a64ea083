"""From finished jobs to the blend, the decision, the scores and the result files."""

import csv
import json
import platform
from collections.abc import Iterable, Sequence
from importlib import metadata
from itertools import chain, product
from pathlib import Path

import numpy as np

from quora_han.core.files import Json, atomic_path
from quora_han.core.logs import StageCosts, log
from quora_han.core.settings import Settings
from quora_han.data.dataset import Dataset
from quora_han.tasks.blend import cross_fit, fit_blend
from quora_han.tasks.metrics import Predictions, average_precision, score_of
from quora_han.tasks.task import GRADED_METRICS, Thresholds
from quora_han.training.folder import RunFolder, job_file, opened_job
from quora_han.training.plan import PlannedModel, by_member, describe_cuts

LIBRARIES = ("tensorflow", "keras", "numpy", "pandas", "scipy", "scikit-learn")
LISTED_MISTAKES = 12


def library_versions() -> dict[str, str]:
    found = {name: [d.version for d in metadata.distributions(name=name)] for name in LIBRARIES}
    return {"python": platform.python_version()} | {n: [*v, "unknown"][0] for n, v in found.items()}


def write_rows(path: Path, header: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    """Python prints a float in the fewest digits that read back exactly."""
    with atomic_path(path) as partial, partial.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows(chain([header], rows))


class RunResults:
    """The complete models' probabilities, as means over seeds and folds for each member."""

    def __init__(self, folder: RunFolder, models: list[PlannedModel], rows: Dataset) -> None:
        self.folder, self.rows, self.task = folder, rows, (task := rows.task)
        (self.targets, self.folds), self.jobs, self.members = rows.scored(), [], by_member(models)
        self.oof = np.zeros((len(rows.train_ids), task.outputs, len(self.members)))
        test, folds = np.zeros((len(rows.test_ids), *self.oof.shape[1:])), int(self.folds.max()) + 1
        for column, seeds in enumerate(self.members.values()):
            for model, fold in product(seeds, range(folds)):
                with opened_job(folder.path / job_file(model, fold)) as job:
                    logits = (job[f"{part}_logits"] for part in ("held_out", "test"))
                    own, new = (task.probabilities(x.reshape(-1, task.outputs)) for x in logits)
                    self.oof[self.folds == fold, :, column] += own / len(seeds)
                    test[..., column] += new / (len(seeds) * folds)
                    place = {"member": model.member, "seed": model.seed, "fold": fold}
                    self.jobs.append(place | json.loads(job["record"].item()))
        self.blend = fit_blend(task, self.targets, self.oof)
        self.test, self.prior = self.blend(test), self.targets.mean(axis=0).tolist()
        self.test[rows.blank["test"]] = self.prior

    def write_table(self, name: str, ids: list[str], **arrays: np.ndarray) -> None:
        names = [n for s in arrays for n in ([s] if s == "fold" else self.task.columns(s))]
        columns = [column for values in arrays.values() for column in values.T.tolist()]
        if ids:
            write_rows(self.folder.path / name, ["qid", *names], zip(ids, *columns, strict=True))

    def write_submission(self, decision: Thresholds | None = None) -> None:
        if decision is None:
            decision = self.task.fit_thresholds(self.targets, self.blend(self.oof))
        if ids := self.rows.test_ids:
            decided = self.task.decide(self.test, decision)
            header, columns = self.rows.submission(self.task, ids, self.test, decided)
            write_rows(self.folder.path / "submission.csv", header, zip(*columns, strict=True))

    def score(self) -> Json:
        task, targets = self.task, self.targets
        honest, decisions = cross_fit(task, targets, self.oof, self.folds, self.rows.blank["train"])
        self.probabilities = honest.probabilities
        self.decision = task.fit_thresholds(targets, self.probabilities)
        tuned = honest._replace(decided=task.decide(self.probabilities, self.decision))

        def threshold(decision: Thresholds) -> object:
            return task.plain(decision).tolist() if decision.size else None

        def scores(prefix: str, answers: Predictions) -> Json:
            return {prefix + name: score_of(task, answers, name) for name in task.reported()}

        metrics: Json = {"task": task.name, "metric": task.metric, "classes": list(task.classes)}
        metrics |= {"score": score_of(task, honest), "threshold": threshold(self.decision)}
        metrics |= scores("oof_", tuned) | scores("cross_fold_", honest)
        metrics |= {
            "oof_average_precision": average_precision(targets, self.probabilities),
            "oof_positive_share": float(tuned.decided.mean()),
            "rows": {"train": len(targets), "test": len(self.test)},
            "blend": {"weights": self.blend.weights, "bias": self.blend.bias},
        } | {"prior": self.prior, "folds": [], "members": [], "jobs": self.jobs}
        for fold, decision in enumerate(decisions):
            own = honest.take(self.folds == fold)
            entry = {"fold": fold, "threshold": threshold(decision), "rows": len(own.targets)}
            entry["average_precision"] = average_precision(own.targets, own.probabilities)
            metrics["folds"].append(entry | scores("", own))
        for column, (name, models) in enumerate(self.members.items()):
            entry = {"name": name, "seeds": [model.seed for model in models]}
            entry["average_precision"] = average_precision(targets, self.oof[..., column])
            metrics["members"].append(entry)
        if len(self.test):
            metrics["test_positive_share"] = share = task.decide(self.test, self.decision).mean()
            warn_of_shift(metrics["oof_positive_share"], share, len(self.test))
        name, _, least = str(task.threshold).partition(":")
        if least and (reached := metrics[f"oof_{name}"]) < float(least):
            log.warning(f"threshold={task.threshold} is out of reach: the {name} is {reached:.3f}")
        return metrics

    def write_tables(self) -> None:
        known = {"fold": self.folds[:, None], "target": self.targets}
        self.write_table("oof.csv", self.rows.train_ids, **known, probability=self.probabilities)
        self.write_table("test.csv", self.rows.test_ids, probability=self.test)
        self.write_submission(self.decision)

    def finish(self, metrics: Json, plan: list[PlannedModel], costs: StageCosts) -> None:
        """Complete `metrics` and write it, which marks the run as finished."""
        metrics |= {"cuts": describe_cuts(plan), "stages": costs, "versions": library_versions()}
        if late := sum(job["steps_taken"] < job["steps_planned"] for job in self.jobs):
            metrics["cuts"].append(f"the last steps of {late} jobs, at their deadlines")
        metrics["failures"] = [f"{model.label}: {model.failure}" for model in plan if model.failure]
        self.folder.write("metrics.json", metrics)

    def mistakes(self, texts: dict[int, str] | list[str]) -> list[Json]:
        """The most confident wrong answers of each kind, among the rows that `texts` holds."""
        wrong = np.argwhere(self.task.decide(self.probabilities, self.decision) != self.targets)
        wrong = wrong[np.isin(wrong[:, 0], list(texts))] if isinstance(texts, dict) else wrong
        wrong = wrong[np.argsort(self.probabilities[*wrong.T], kind="stable")]
        is_miss = self.targets[*wrong.T] == 1
        alarms, misses = wrong[~is_miss][::-1], wrong[is_miss]
        return [
            {"row": row, "qid": self.rows.train_ids[row], "fold": int(self.folds[row])}
            | {"text": texts[row], "output": output, "target": int(self.targets[row, output])}
            | {"probability": self.probabilities[row, output]}
            for row, output in alarms[:LISTED_MISTAKES].tolist() + misses[:LISTED_MISTAKES].tolist()
        ]


def warn_of_shift(oof_share: float, test_share: float, test_rows: int) -> None:
    chance = 3 * np.sqrt(oof_share * (1 - oof_share) / test_rows)
    if abs(test_share - oof_share) > max(0.25 * oof_share, chance):
        log.warning(
            f"{test_share:.1%} of test rows are predicted positive, against {oof_share:.1%} of "
            "out-of-fold rows. The test file may be unlike the training file, and the threshold "
            "may not suit it"
        )


def run_summary(path: Path, metrics: Json, settings: Settings) -> str:
    metric = metrics["metric"]
    keys = [key for key in metrics if key.startswith("cross_fold_")]
    lines = [(key, f"{metrics[key]:.4f}") for key in keys]
    if metrics["threshold"] is not None and metric not in GRADED_METRICS:
        remark = "  (threshold tuned on these rows)" * isinstance(settings.threshold, str)
        lines.append((f"oof_{metric}", f"{metrics[f'oof_{metric}']:.4f}{remark}"))
    lines.append(("oof_average_precision", f"{metrics['oof_average_precision']:.4f}"))
    if metrics["threshold"] is not None:
        lines.append(("threshold", value_range(metrics["threshold"])))
    lines += [("cut for time", cut) for cut in metrics["cuts"]]
    lines += [("dropped", failure) for failure in metrics["failures"]] + [("run folder", str(path))]
    lines += [("submission", str(path / "submission.csv"))] * bool(metrics["rows"]["test"])
    return "\n".join(f"{name:<23}{value}" for name, value in lines)


def value_range(values: float | list[float]) -> str:
    return " to ".join(dict.fromkeys(f"{end:.4f}" for end in (np.min(values), np.max(values))))
