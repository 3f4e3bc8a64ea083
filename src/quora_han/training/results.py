"""From finished jobs to the blend, the thresholds, the scores and the result files."""

import csv
import json
import platform
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from importlib import metadata
from itertools import product
from pathlib import Path
from typing import cast

import numpy as np

from quora_han.core.files import atomic_path
from quora_han.core.logs import StageCosts, log
from quora_han.core.settings import Settings
from quora_han.data.dataset import Dataset
from quora_han.data.rows import Rows
from quora_han.tasks.blend import BlendPrior, cross_fit, fit_blend
from quora_han.tasks.catalog import TASKS
from quora_han.tasks.metrics import Predictions, defined, target_rate
from quora_han.tasks.task import Thresholds
from quora_han.training.folder import RunFolder, job_file, opened_job
from quora_han.training.plan import PlannedModel, by_member, describe_cuts
from quora_han.training.records import (
    FoldMetrics,
    JobRecord,
    MemberMetrics,
    Metrics,
    MistakeRecord,
    figure,
    stored_threshold,
)

RECORDED_LIBRARIES = ("tensorflow", "keras", "numpy", "pandas", "scipy", "scikit-learn")
# The run keeps the texts of this many mistakes of each kind, for the report.
LISTED_MISTAKES = 12
# What two figures mean where a model abstains.
ABSTENTION_REMARKS = {
    "answered": "  (the share of rows that get an answer)",
    "precision": "  (accuracy on the answered rows)",
}


class RunResults:
    """What the complete models say about the training rows and the test rows.

    `oof` is (training rows, outputs, members): each member's out-of-fold probabilities, as the mean
    over its seeds. `test` is (test rows, outputs): the blend of the means over seeds and folds.
    """

    def __init__(
        self, folder: RunFolder, models: list[PlannedModel], dataset: Dataset, settings: Settings
    ) -> None:
        self.folder = folder
        self.dataset = dataset
        self.task = dataset.task
        self.targets, self.folds = dataset.scored()
        self.members = by_member(models)
        self.oof, test_by_member, self.jobs = self.read_jobs()

        self.blend_prior = BlendPrior.of([settings.named_members()[name] for name in self.members])
        self.blend = fit_blend(self.task, self.targets, self.oof, self.blend_prior)
        self.prior = self.targets.mean(axis=0).tolist()
        self.test = self.blend(test_by_member)
        self.test[dataset.blank["test"]] = self.prior

    def read_jobs(self) -> tuple[np.ndarray, np.ndarray, list[JobRecord]]:
        """Each member's out-of-fold and test probabilities, and every job's record."""
        task = self.task
        fold_count = int(self.folds.max()) + 1
        oof = np.zeros((len(self.dataset.train_ids), task.outputs, len(self.members)))
        test = np.zeros((len(self.dataset.test_ids), task.outputs, len(self.members)))
        records = []
        for column, seeds in enumerate(self.members.values()):
            for model, fold in product(seeds, range(fold_count)):
                with opened_job(self.folder.path / job_file(model, fold)) as job:
                    # Version 1 stores its one output without an axis for it.
                    held_out = task.probabilities(job["held_out_logits"].reshape(-1, task.outputs))
                    tested = task.probabilities(job["test_logits"].reshape(-1, task.outputs))
                    oof[self.folds == fold, :, column] += held_out / len(seeds)
                    test[..., column] += tested / (len(seeds) * fold_count)
                    stored = json.loads(job["record"].item())
                records.append({"member": model.member, "seed": model.seed, "fold": fold} | stored)
        return oof, test, records

    @cached_property
    def cross_fitted(self) -> tuple[Predictions, list[Thresholds]]:
        """Each fold's predictions by what the other folds chose, and each fold's thresholds."""
        blank = self.dataset.blank["train"]
        return cross_fit(self.task, self.targets, self.oof, self.folds, blank, self.blend_prior)

    @cached_property
    def thresholds(self) -> Thresholds:
        """The run's own thresholds, which are chosen on all out-of-fold rows."""
        honest, _ = self.cross_fitted
        return self.task.fit_thresholds(self.targets, honest.probabilities)

    @cached_property
    def tuned(self) -> Predictions:
        """The out-of-fold predictions at `thresholds`. Their score is slightly flattered."""
        honest, _ = self.cross_fitted
        return self.task.apply(self.targets, honest.probabilities, self.thresholds)

    def score(self) -> Metrics:
        """The content of metrics.json, but for what `finish` adds."""
        task = self.task
        honest, thresholds_by_fold = self.cross_fitted
        figures = {
            **self.reported_scores(self.tuned, self.thresholds, "oof_"),
            **self.reported_scores(honest, np.array(thresholds_by_fold)[self.folds], "cross_fold_"),
            f"oof_{task.ranking_name}": task.ranking_score(self.targets, honest.probabilities),
            **task.review_decisions(self.tuned, task.decide(self.test, self.thresholds)),
        }
        warn_if_out_of_reach(task.threshold, figures)
        metrics = {
            "task": task.name,
            "metric": task.metric,
            "classes": list(task.classes),
            **({"units": task.stored()} if task.stored() else {}),
            "score": task.score(honest),
            **self.without_side_columns(),
            "threshold": stored_threshold(self.thresholds),
            **figures,
            "rows": {"train": len(self.targets), "test": len(self.test)},
            "blend": {"weights": self.blend.weights, "bias": self.blend.bias},
            "prior": self.prior,
            "folds": self.fold_metrics(),
            "members": self.member_metrics(),
            "jobs": self.jobs,
        }
        return cast(Metrics, metrics)

    def without_side_columns(self) -> dict[str, float]:
        """The score of the members that read the text, if the blend has others too."""
        shares, side_members = self.blend_prior
        if not side_members:
            return {}
        of_text = np.delete(self.oof, side_members, axis=-1)
        honest, _ = cross_fit(self.task, self.targets, of_text, self.folds, [], BlendPrior(shares))
        return {"score_without_side_columns": self.task.score(honest)}

    def reported_scores(
        self, predictions: Predictions, thresholds: Thresholds, prefix: str = ""
    ) -> dict[str, float | None]:
        """Each figure that the task reports, under its name after `prefix`."""
        task = self.task
        scores = {name: defined(task.score(predictions, name)) for name in task.reported_metrics()}
        scores |= task.abstention_figures(predictions, thresholds)
        return {prefix + name: score for name, score in scores.items()}

    def fold_metrics(self) -> list[FoldMetrics]:
        """Each fold's scores, at the thresholds that the other folds chose."""
        honest, thresholds_by_fold = self.cross_fitted
        entries = []
        for fold, thresholds in enumerate(thresholds_by_fold):
            own = honest.take(self.folds == fold)
            entry = {
                "fold": fold,
                "threshold": stored_threshold(thresholds),
                "rows": len(own.targets),
                self.task.ranking_name: self.task.ranking_score(own.targets, own.probabilities),
                **self.reported_scores(own, thresholds),
            }
            entries.append(cast(FoldMetrics, entry))
        return entries

    def member_metrics(self) -> list[MemberMetrics]:
        """Each member's seeds, and its ranking score by itself."""
        entries = []
        for column, (name, models) in enumerate(self.members.items()):
            score = self.task.ranking_score(self.targets, self.oof[..., column])
            seeds = [model.seed for model in models]
            entry = {"name": name, "seeds": seeds, self.task.ranking_name: score}
            entries.append(cast(MemberMetrics, entry))
        return entries

    def mistakes(self, rows: Rows, numbers: Sequence[int] | None = None) -> list[MistakeRecord]:
        """The worst mistakes. `rows` are the run's, or else only those with these `numbers`."""
        places = np.arange(len(self.targets))  # Of each training row in `rows`.
        if numbers is not None:
            places[:] = -1
            places[list(numbers)] = np.arange(len(numbers))
        records = []
        for row, output in self.task.worst_mistakes(self.tuned, places >= 0, LISTED_MISTAKES):
            record = MistakeRecord(
                row=row,
                qid=self.dataset.train_ids[row],
                fold=int(self.folds[row]),
                text=rows.texts[places[row]],
                output=output,
                target=self.targets[row, output].item(),
                probability=self.tuned.probabilities[row, output],
            )
            if rows.second_texts is not None:
                record["second_text"] = rows.second_texts[places[row]]
            records.append(record)
        return records

    def write_tables(self) -> None:
        """Write oof.csv, and test.csv and submission.csv if there are test rows."""
        dataset, task = self.dataset, self.task
        honest, _ = self.cross_fitted
        oof = {
            "qid": dataset.train_ids,
            "fold": self.folds.tolist(),
            **dict(zip(task.columns("target"), self.targets.T.tolist(), strict=True)),
            **task.result_table(honest.probabilities, honest.decided),
        }
        write_columns(self.folder.path / "oof.csv", list(oof), oof.values())
        if dataset.test_ids:
            answers = task.result_table(self.test, task.decide(self.test, self.thresholds))
            test = {"qid": dataset.test_ids, **answers}
            write_columns(self.folder.path / "test.csv", list(test), test.values())
        self.write_submission(self.thresholds)

    def write_analysis(self, analysis: Mapping[str, object]) -> None:
        """Write analysis.json, with the submission's order if a blend could not tell it."""
        order = {"submission_order": self.dataset.submission_order}
        self.folder.write("analysis.json", {**analysis, **order})

    def write_interim_submission(self) -> None:
        """Write a submission while jobs still run. It skips the slow cross-fitting."""
        self.write_submission(self.task.fit_thresholds(self.targets, self.blend(self.oof)))

    def write_submission(self, thresholds: Thresholds) -> None:
        """Write submission.csv, if there are test rows."""
        if ids := self.dataset.test_ids:
            decided = self.task.decide(self.test, thresholds)
            header, columns = self.dataset.submission(self.task, ids, self.test, decided)
            write_columns(self.folder.path / "submission.csv", header, columns)

    def finish(self, metrics: Metrics, plan: list[PlannedModel], costs: StageCosts) -> None:
        """Complete `metrics` and write it, which marks the run as finished."""
        metrics["cuts"] = describe_cuts(plan)
        if late := sum(job["steps_taken"] < job["steps_planned"] for job in self.jobs):
            metrics["cuts"].append(f"the last steps of {late} jobs, at their deadlines")
        metrics["stages"] = costs
        metrics["versions"] = library_versions()
        metrics["failures"] = [f"{model.label}: {model.failure}" for model in plan if model.failure]
        metrics["warnings"] = list(dict.fromkeys(self.folder.warnings))
        self.folder.write("metrics.json", metrics)


def warn_if_out_of_reach(rule: float | str, figures: Mapping[str, float | None]) -> None:
    """Warn if a rule such as precision:0.95 fails even on the rows that chose its threshold."""
    if aim := target_rate(rule):
        reached = figures[f"oof_{aim.name}"]
        if reached is None:
            log.warning(f"threshold={rule} is out of reach, so no row is answered. Ask for less")
        elif reached < aim.least:
            log.warning(f"threshold={rule} is out of reach: the {aim.name} is {reached:.3f}")


def write_columns(path: Path, header: Sequence[str], columns: Iterable[Iterable[object]]) -> None:
    """Write a CSV file. Python prints each float in the fewest digits that read back exactly."""
    with atomic_path(path) as partial, partial.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(header)
        writer.writerows(zip(*columns, strict=True))


def library_versions() -> dict[str, str]:
    """The versions of Python and of the main libraries, found without importing any."""
    versions = {"python": platform.python_version()}
    for name in RECORDED_LIBRARIES:
        installed = next(iter(metadata.distributions(name=name)), None)
        versions[name] = installed.version if installed else "unknown"
    return versions


def run_summary(path: Path, metrics: Metrics, settings: Settings) -> str:
    """The few lines that end a training: the scores, every warning, and where the files are."""
    kind = TASKS[metrics["task"]]
    threshold = metrics["threshold"]

    def score_line(key: str, remark: str = "") -> tuple[str, str]:
        return key, shown_score(figure(metrics, key)) + remark

    abstains = "cross_fold_answered" in metrics
    remarks = ABSTENTION_REMARKS if abstains else {}
    cross_fitted = [key for key in metrics if key.startswith("cross_fold_")]
    lines = [
        score_line(key, remarks.get(key.removeprefix("cross_fold_"), "")) for key in cross_fitted
    ]
    if "score_without_side_columns" in metrics:
        lines.append(("without side columns", f"{metrics['score_without_side_columns']:.4f}"))
    if threshold is not None and not abstains and not kind.metrics[metrics["metric"]].is_graded:
        is_tuned = isinstance(settings.threshold, str)
        remark = f"  ({kind.threshold_name} tuned on these rows)" if is_tuned else ""
        lines.append(score_line(f"oof_{metrics['metric']}", remark))
    lines.append(score_line(f"oof_{kind.ranking_name}"))
    if threshold is not None:
        lines.append((kind.threshold_name, value_range(threshold)))
    lines += [("cut for time", cut) for cut in metrics["cuts"]]
    lines += [("dropped", failure) for failure in metrics["failures"]]
    lines += [("warning", warning) for warning in metrics.get("warnings", [])]
    lines.append(("run folder", str(path)))
    if metrics["rows"]["test"]:
        lines.append(("submission", str(path / "submission.csv")))
    return aligned(lines)


def shown_score(score: float | None) -> str:
    """A score for a reader."""
    return "undefined" if score is None else f"{score:.4f}"


def aligned(lines: Sequence[tuple[str, str]]) -> str:
    """Names and their values, in two columns."""
    return "\n".join(f"{name:<22} {value}" for name, value in lines)


def value_range(values: float | list[float]) -> str:
    """A number, or the least and the greatest of several."""
    least = f"{np.min(values):.4f}"
    greatest = f"{np.max(values):.4f}"
    return least if least == greatest else f"{least} to {greatest}"
