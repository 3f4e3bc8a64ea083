"""Other people's predictions, a folder with oof.csv and test.csv, made into a run."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from quora_han.base.logs import log
from quora_han.jobs.job import Cost, JobResult
from quora_han.jobs.plan import PlannedModel
from quora_han.learners.learner import Fitted
from quora_han.runs.claim import ClaimedFolder
from quora_han.runs.results import Outcome
from quora_han.runs.run import Run, as_run
from quora_han.settings.config import load_settings
from quora_han.tables.dataset import Dataset
from quora_han.tables.folds import split_rows
from quora_han.tables.predictions import PredictionTable

UNKNOWN_USAGE = {"seconds": 0.0, "cpu_seconds": 0.0, "peak_memory_gib": 0.0}
FOLDS_DOUBT = "If it was not held out on the same folds, a blend's score may flatter."


def runs_or_predictions(given: Sequence[Run | Path | str]) -> list[Run]:
    """Predictions take the rows, the folds and the task of the first run, or else of the first."""
    runs = {at: as_run(one) for at, one in enumerate(given) if not is_predictions(one)}
    for at, one in enumerate(given):
        if at not in runs and not isinstance(one, Run):
            runs[at] = ImportedRun(Path(one), next(iter(runs.values()), None))
    return [runs[at] for at in range(len(given))]


def is_predictions(given: Run | Path | str) -> bool:
    if isinstance(given, Run):
        return False
    return Path(given, "oof.csv").is_file() and not Path(given, "run.json").exists()


class ImportedRun(Run):
    def __init__(self, source: Path, pattern: Run | None) -> None:
        self.source, self.scratch = source, TemporaryDirectory(prefix="quora-han-")
        name = re.sub(r"[^A-Za-z0-9_-]+", "-", source.resolve().name).strip("-")[:50] or "outside"
        base = pattern.settings if pattern else load_settings("han", threshold="smooth")
        oof = PredictionTable(source / "oof.csv", base.id_column)
        rows = pattern_rows(pattern) if pattern else own_rows(oof, base.folds)
        self.remarks = fold_remarks(oof, rows)
        for remark in self.remarks:
            log.warning("%s", remark)
        oof.check_targets(rows.task, rows.train_ids, rows.targets)
        held_out = oof.probabilities(rows.task, rows.train_ids)
        tested = np.empty((0, rows.task.outputs))
        if (source / "test.csv").is_file() and (rows.test_ids or not pattern):
            test = PredictionTable(source / "test.csv", base.id_column)
            rows.test_ids = rows.test_ids or test.ids
            tested = test.probabilities(rows.task, rows.test_ids)
        else:
            rows.test_ids = []

        settings = replace(base, model="outside", name=name, members=(), teacher=(), seed=0)
        settings = replace(settings, folds=int(rows.folds.max()) + 1, seeds=1, in_blend=True)
        member = replace(settings, epochs=1, batch_size=1, spatial_dropout=0.0, linear_c=1.0)
        folder, model = ClaimedFolder(Path(self.scratch.name)), PlannedModel(name, 0)
        folder.start({"data_digest": "", "vectors": {}, "members": {name: member.flat()}}, settings)
        for fold in range(settings.folds):
            parts = {"held_out": held_out[rows.folds == fold], "test": tested}
            logits = {part: rows.task.logits(values) for part, values in parts.items()}
            fitted = Fitted({}, device="authors' machines")
            result = JobResult(Cost(0, 0, 0), fitted, 0, 0, logits, usage=UNKNOWN_USAGE)
            folder.save_job(model, fold, result)
        folder.save_plan([model])
        outcome = Outcome(folder, [model], rows)
        metrics = outcome.score()
        outcome.write_tables()
        np.save(folder.path / "lengths.npy", np.ones((len(rows.train_ids), 2), np.int32))
        folder.write("analysis.json", {"mistakes": []})
        outcome.finish(metrics, [model], {})
        super().__init__(folder.path)

    @property
    def path(self) -> Path:
        return self.source


def pattern_rows(run: Run) -> Dataset:
    table = run.oof()
    targets, folds = table[run.task.columns("target")].to_numpy(), table["fold"].to_numpy()
    return Dataset(run.task, table["qid"].tolist(), run.test_ids(), [], targets, folds)


def own_rows(oof: PredictionTable, folds: int) -> Dataset:
    settings = load_settings("han", threshold="smooth", folds=folds)
    task = oof.task(settings)
    targets, given = oof.targets(task, oof.ids), oof.folds(oof.ids)
    split = split_rows(task.strata(targets), None, settings) if given is None else given
    return Dataset(task, oof.ids, [], [], targets, split)


def fold_remarks(oof: PredictionTable, rows: Dataset) -> list[str]:
    if (folds := oof.folds(rows.train_ids)) is None:
        return [f"{oof.path} has no fold column, so its folds are unknown. {FOLDS_DOUBT}"]
    pairs = set(zip(folds.tolist(), rows.folds.tolist(), strict=True))
    if len(pairs) == folds.max() + 1 == rows.folds.max() + 1:
        return []
    return [f"{oof.path} has different folds, so a blend's score may flatter."]
