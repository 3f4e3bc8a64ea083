"""A table of someone's predictions: an id, probabilities, and perhaps folds and targets.

Other people's predictions, a folder with oof.csv and test.csv, made into a run.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

from quora_han.core.config import load_settings
from quora_han.core.errors import InputError, brief_list, brief_repr
from quora_han.core.logs import log
from quora_han.core.settings import RunSettings
from quora_han.data.dataset import Dataset, split_rows
from quora_han.data.table_files import column_key
from quora_han.data.tables import column_position, open_table
from quora_han.models.learner import FitResult
from quora_han.tasks.catalog import named_task
from quora_han.tasks.task import Task
from quora_han.training.claim import ClaimedFolder
from quora_han.training.jobs import Cost, JobResult
from quora_han.training.plan import PlannedModel
from quora_han.training.results import RunResults
from quora_han.training.run import Run, as_run


class PredictionTable:
    def __init__(self, path: Path, id_column: str) -> None:
        likely = ["qid", "id", id_column, "probability"]
        self.path, self.table = path, open_table(path, filter(None, likely), RunSettings())
        self.names = [name.strip() for name in self.table.names if name.strip()]
        rows = list(self.table.rows([column_position(self.table, name) for name in self.names]))
        self.lines = np.array([line for line, _ in rows])
        cells = zip(*(values for _, values in rows), strict=True)
        self.cells = dict(zip(self.names, cells, strict=True))
        self.id_name = next(filter(None, map(self.named, likely[:3])), self.names[0])
        self.ids = [cell.strip() for cell in self.cells[self.id_name]]
        self.index = pd.Index(self.ids)
        if len(again := np.flatnonzero(self.index.duplicated())):
            cause = f"the id {brief_repr(self.ids[again[0]])} is repeated"
            raise self.fault(again[0], f"{cause}. Keep one row for each id.")

    def fault(self, row: int, message: str) -> InputError:
        return InputError(f"{self.path}, line {self.lines[row]}: {message}")

    def named(self, name: str) -> str:
        """As the table spells it, or nothing."""
        alike = (own for own in self.names if column_key(own) == column_key(name))
        return name if name in self.names else next(alike, "")

    def places(self, ids: list[str]) -> np.ndarray:
        places = self.index.get_indexer(ids)
        if (places < 0).any():
            raise InputError(
                f"{self.path}: {np.sum(places < 0)} of the first run's ids are missing, such as "
                f"{brief_repr(ids[places.argmin()])}. Predict the same rows, under the same ids."
            )
        if len(extra := np.setdiff1d(np.arange(len(self.ids)), places)):
            cause = f"the id {brief_repr(self.ids[extra[0]])} is not in the first run"
            raise self.fault(extra[0], f"{cause}. Predict the same rows, under the same ids.")
        return places

    def numbers(self, names: list[str], ids: list[str]) -> np.ndarray:
        """All from 0 to 1, so a comma can only be a decimal one."""
        columns = []
        for name in names:
            cells = pd.Series(self.cells[name]).str.strip().str.lower().str.replace(",", ".")
            numbers = pd.to_numeric(cells.replace({"true": "1", "false": "0"}), errors="coerce")
            if len(wrong := np.flatnonzero(~numbers.between(0, 1))):
                cause = f"{name} is {brief_repr(self.cells[name][wrong[0]])}"
                raise self.fault(wrong[0], f"{cause}, not a number from 0 to 1. Correct it.")
            columns.append(numbers.to_numpy(float))
        return np.stack(columns, axis=1)[self.places(ids)]

    def probabilities(self, task: Task, ids: list[str]) -> np.ndarray:
        """Under our names, or the classes', or in the only other column."""
        others = [n for n in self.names if n not in (self.id_name, self.named("fold"))]
        untargeted = [name for name in others if column_key(name) != "target"]
        unnamed = (untargeted or others) if task.outputs == 1 else task.classes
        for names in (task.columns("probability"), unnamed):
            if all(found := list(map(self.named, names))) and len(found) == task.outputs:
                return self.numbers(found, ids)
        raise InputError(
            f"{self.table.place}: no column {brief_list(task.columns('probability'), 3)} among "
            f"{brief_list(list(map(brief_repr, self.names)))}. Rename the probabilities' columns."
        )

    def has_targets(self, task: Task) -> bool:
        """A lone `target` beside the id holds the probabilities, as in a submission."""
        known = {self.id_name, self.named("fold"), *map(self.named, task.columns("target"))}
        return all(map(self.named, task.columns("target"))) and bool(set(self.names) - known)

    def targets(self, task: Task, ids: list[str]) -> np.ndarray:
        if not self.has_targets(task):
            raise InputError(
                f"{self.table.place}: no column of targets beside the probabilities. Add "
                f"{brief_list(task.columns('target'), 3)}, or name a run on the same rows too."
            )
        return (self.numbers(list(map(self.named, task.columns("target"))), ids) > 0.5).astype("i1")

    def check_targets(self, task: Task, ids: list[str], expected: np.ndarray) -> None:
        if self.has_targets(task) and (wrong := self.targets(task, ids) != expected).any():
            row = self.places(ids)[wrong.any(axis=1).argmax()]
            raise self.fault(row, "its target is not the first run's. Check that the ids agree.")

    def folds(self, ids: list[str]) -> np.ndarray | None:
        """Counted from 0, however the table names them."""
        cells = np.char.strip(self.cells.get(self.named("fold"), ("",)))
        names, folds = np.unique(cells, return_inverse=True)
        return folds[self.places(ids)] if len(names) > 1 else None

    def task(self, settings: RunSettings) -> Task:
        classes = tuple(n.partition(":")[2] for n in self.names if n.startswith("probability:"))
        if not classes:
            return named_task("binary", ("0", "1"), settings)
        task = named_task("multiclass", classes, settings)
        is_exclusive = (self.targets(task, self.ids).sum(axis=1) == 1).all()
        return task if is_exclusive else named_task("multilabel", classes, settings)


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
            fitted = FitResult({}, device="authors' machines")
            result = JobResult(Cost(0, 0, 0), fitted, 0, 0, logits, usage=UNKNOWN_USAGE)
            folder.save_job(model, fold, result)
        folder.save_plan([model])
        outcome = RunResults(folder, [model], rows)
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
