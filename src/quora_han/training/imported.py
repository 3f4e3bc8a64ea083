"""Other people's predictions, a folder with oof.csv and test.csv, made into a run.

Such a run can be compared and blended like any other, but it cannot score new texts.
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
from quora_han.core.settings import RunSettings, Settings
from quora_han.data.dataset import Dataset, split_rows
from quora_han.data.preview import LABEL_NAMES
from quora_han.data.rows import Rows
from quora_han.data.table_files import column_key, spelled_in
from quora_han.data.tables import column_position, open_table
from quora_han.models.learner import FitResult
from quora_han.tasks.catalog import named_task
from quora_han.tasks.labels import label_key
from quora_han.tasks.numbers import number_in
from quora_han.tasks.task import Task
from quora_han.training.folder import RunFolder
from quora_han.training.jobs import Cost, JobResult
from quora_han.training.plan import PlannedModel
from quora_han.training.records import RunRecord
from quora_han.training.results import RunResults
from quora_han.training.run import Run, as_run

UNKNOWN_USAGE = {"seconds": 0.0, "cpu_seconds": 0.0, "peak_memory_gib": 0.0}
TARGET_TOLERANCE = 1e-3
SAME_ROWS = "Predict the same rows, under the same ids."


class PredictionTable:
    """A table of someone's predictions: an id, probabilities, and perhaps folds and targets.

    Methods that take `ids` give their rows in that order.
    """

    def __init__(self, path: Path, id_column: str) -> None:
        id_names = [name for name in ("qid", "id", id_column) if name]
        self.path = path
        self.table = open_table(path, [*id_names, "probability"], RunSettings())
        self.names = [name.strip() for name in self.table.names if name.strip()]
        rows = list(self.table.rows([column_position(self.table, name) for name in self.names]))
        self.lines = [line for line, _ in rows]
        columns = zip(*(values for _, values in rows), strict=True)
        self.cells = dict(zip(self.names, columns, strict=True))

        self.id_name = next(filter(None, map(self.spelled, id_names)), self.names[0])
        self.ids = [cell.strip() for cell in self.cells[self.id_name]]
        self.index = pd.Index(self.ids)
        repeated = np.flatnonzero(self.index.duplicated())
        if len(repeated):
            cause = f"the id {brief_repr(self.ids[repeated[0]])} is repeated"
            raise self.fault(repeated[0], f"{cause}. Keep one row for each id.")

    def fault(self, row: int, message: str) -> InputError:
        """An error that names a row's line."""
        return InputError(f"{self.path}, line {self.lines[row]}: {message}")

    def spelled(self, name: str) -> str:
        """A column's name as the table spells it, or "" if there is no such column."""
        return spelled_in(self.names, name)

    def rows_of(self, ids: list[str]) -> np.ndarray:
        """The row of each id. The table must have these ids and no others."""
        rows = self.index.get_indexer(ids)
        if (rows < 0).any():
            raise InputError(
                f"{self.path}: {np.sum(rows < 0)} of the first run's ids are missing, such as "
                f"{brief_repr(ids[rows.argmin()])}. {SAME_ROWS}"
            )
        extra = np.setdiff1d(np.arange(len(self.ids)), rows)
        if len(extra):
            cause = f"the id {brief_repr(self.ids[extra[0]])} is not in the first run"
            raise self.fault(extra[0], f"{cause}. {SAME_ROWS}")
        return rows

    def numbers(self, names: list[str], ids: list[str], task: Task) -> np.ndarray:
        """These columns, (ids, names), in the range that the task allows. A comma is a decimal."""
        low, high = task.value_range
        wanted = "a number" if np.isinf(high) else f"a number from {low} to {high}"
        columns = []
        for name in names:
            numbers = np.array([number_in(label_key(cell), True) for cell in self.cells[name]])
            wrong = np.flatnonzero(~((low <= numbers) & (numbers <= high)))
            if len(wrong):
                cause = f"{name} is {brief_repr(self.cells[name][wrong[0]])}"
                raise self.fault(wrong[0], f"{cause}, not {wanted}. Correct it.")
            columns.append(numbers)
        return np.stack(columns, axis=1)[self.rows_of(ids)]

    def probabilities(self, task: Task, ids: list[str]) -> np.ndarray:
        """(ids, outputs), from columns with our names or the classes', or the only other one."""
        others = [name for name in self.names if name not in (self.id_name, self.spelled("fold"))]
        others = [name for name in others if column_key(name) != "target"] or others
        only_other = others if len(others) == 1 else []
        # A regression's classes are the names of its targets, which the table may hold too.
        classes = task.classes if set(map(self.spelled, task.classes)) <= set(others) else ()
        if only_other and self.holds_labels(only_other[0]):
            raise InputError(
                f"{self.table.place}: no column probability, and {only_other[0]!r} holds only 0 "
                "and 1, as labels do. Add the probabilities, or rename it if it holds predictions."
            )
        for names in (task.columns("probability"), classes, only_other):
            found = [self.spelled(name) for name in names]
            if len(found) == task.outputs and all(found):
                return self.numbers(found, ids, task)
        raise InputError(
            f"{self.table.place}: no column {brief_list(task.columns('probability'), 3)} among "
            f"{brief_list(list(map(brief_repr, self.names)))}. Rename the probabilities' columns."
        )

    def holds_labels(self, name: str) -> bool:
        """Whether a column has the name of labels, and their values."""
        has_name = column_key(name) in ("target", "y_true", "truth", *LABEL_NAMES)
        return has_name and set(map(label_key, set(self.cells[name]))) <= {"0", "1"}

    def has_targets(self, task: Task) -> bool:
        """Whether it has labels. A lone `target` beside the id holds probabilities instead."""
        target_names = [self.spelled(name) for name in task.columns("target")]
        others = set(self.names) - {self.id_name, self.spelled("fold"), *target_names}
        return all(target_names) and bool(others)

    def targets(self, task: Task, ids: list[str]) -> np.ndarray:
        """The labels as they are scored, (ids, outputs)."""
        return task.scored_targets(self.written_targets(task, ids))

    def written_targets(self, task: Task, ids: list[str]) -> np.ndarray:
        """The labels as the table has them, which may be shares."""
        if not self.has_targets(task):
            raise InputError(
                f"{self.table.place}: no column of targets beside the probabilities. Add "
                f"{brief_list(task.columns('target'), 3)}, or name a run on the same rows too."
            )
        names = [self.spelled(name) for name in task.columns("target")]
        return self.numbers(names, ids, task)

    def check_targets(self, task: Task, ids: list[str], expected: np.ndarray) -> None:
        """Refuse a table that has labels, unless they are the expected ones."""
        if not self.has_targets(task):
            return
        # Someone else's table may hold a target to fewer digits.
        errors = np.abs(self.targets(task, ids) - expected)
        is_wrong = (errors > TARGET_TOLERANCE * task.spreads()).any(axis=1)
        if is_wrong.any():
            row = self.rows_of(ids)[is_wrong.argmax()]
            raise self.fault(row, "its target is not the first run's. Check that the ids agree.")

    def folds(self, ids: list[str]) -> np.ndarray | None:
        """Each row's fold, counted from 0 however the table names them, or None if it has none."""
        name = self.spelled("fold")
        if not name:
            return None
        distinct, folds = np.unique(np.char.strip(self.cells[name]), return_inverse=True)
        return folds[self.rows_of(ids)] if len(distinct) > 1 else None

    def infer_task(self, settings: RunSettings) -> Task:
        """The task that the table's columns and labels show."""
        prefix = "probability:"
        classes = tuple(name.removeprefix(prefix) for name in self.names if name.startswith(prefix))
        if not classes and (regression := self.regression(settings)):
            return regression
        if not classes:
            return named_task("binary", ("0", "1"), settings)
        task = named_task("multiclass", classes, settings)
        totals = self.written_targets(task, self.ids).sum(axis=1)
        has_one_class_each = np.allclose(totals, 1, atol=0.02)  # Shares may be rounded.
        return task if has_one_class_each else named_task("multilabel", classes, settings)

    def regression(self, settings: RunSettings) -> Task | None:
        """The task of a table whose targets are not all 0 or 1."""
        names = [name for name in self.names if column_key(name).partition(":")[0] == "target"]
        classes = tuple(name.partition(":")[2] or name for name in names)
        task = named_task("regression", classes, settings)
        if not (names and self.has_targets(task)):
            return None
        targets = self.targets(task, self.ids)
        return None if np.isin(targets, (0, 1)).all() else task.fitted_to(targets)


class ImportedRun(Run):
    """The predictions in the folder `source`, written as a run into a temporary folder.

    They take the rows, the folds and the task of `reference`, if there is one.
    """

    def __init__(self, source: Path, reference: Run | None) -> None:
        self.source = source
        self.scratch = TemporaryDirectory(prefix="quora-han-")
        settings = reference.settings if reference else load_settings("han", threshold="smooth")
        oof = PredictionTable(source / "oof.csv", settings.id_column)
        dataset = dataset_of_run(reference) if reference else dataset_of_table(oof, settings)
        task = dataset.task
        self.remarks = fold_remarks(oof, dataset)
        for remark in self.remarks:
            log.warning("%s", remark)

        oof.check_targets(task, dataset.train_ids, dataset.targets)
        held_out = oof.probabilities(task, dataset.train_ids)
        if (source / "test.csv").is_file() and (dataset.test_ids or not reference):
            test = PredictionTable(source / "test.csv", settings.id_column)
            dataset.test_ids = dataset.test_ids or test.ids
            tested = test.probabilities(task, dataset.test_ids)
        else:
            dataset.test_ids = []
            tested = np.empty((0, task.outputs))

        name = re.sub(r"[^A-Za-z0-9_-]+", "-", source.resolve().name).strip("-")[:50] or "outside"
        settings = outside_settings(settings, name, folds=int(dataset.folds.max()) + 1)
        write_run(RunFolder(Path(self.scratch.name)), settings, dataset, held_out, tested)
        super().__init__(Path(self.scratch.name))

    @property
    def path(self) -> Path:
        """The folder of the predictions, and not the temporary one."""
        return self.source


def runs_or_predictions(given: Sequence[Run | Path | str]) -> list[Run]:
    """Open runs and folders of predictions.

    Predictions follow the first real run. If there is none, they follow the first folder.
    """
    runs = {at: as_run(one) for at, one in enumerate(given) if not is_predictions(one)}
    for at, one in enumerate(given):
        if at not in runs and not isinstance(one, Run):
            runs[at] = ImportedRun(Path(one), reference=next(iter(runs.values()), None))
    return [runs[at] for at in range(len(given))]


def is_predictions(given: Run | Path | str) -> bool:
    """Whether this is a folder that has an oof.csv, but is no run."""
    if isinstance(given, Run):
        return False
    return Path(given, "oof.csv").is_file() and not Path(given, "run.json").exists()


def dataset_of_run(run: Run) -> Dataset:
    """A run's ids, labels and folds, without texts."""
    table = run.oof()
    targets = table[run.task.columns("target")].to_numpy()
    folds = table["fold"].to_numpy()
    return Dataset(run.task, table["qid"].tolist(), run.test_ids(), Rows([]), targets, folds)


def dataset_of_table(oof: PredictionTable, settings: Settings) -> Dataset:
    """A table's own ids, labels and folds. One without folds is split as training would."""
    task = oof.infer_task(settings)
    targets = oof.targets(task, oof.ids)
    folds = oof.folds(oof.ids)
    if folds is None:
        folds = split_rows(task.strata(targets), None, settings)
    return Dataset(task, oof.ids, [], Rows([]), targets, folds)


def fold_remarks(oof: PredictionTable, dataset: Dataset) -> list[str]:
    """A warning, unless the table is known to have the dataset's folds."""
    folds = oof.folds(dataset.train_ids)
    if folds is None:
        return [
            f"{oof.path} has no fold column, so its folds are unknown. If it was not held out on "
            "the same folds, a blend's score may flatter."
        ]
    # The same split under other numbers pairs each of its folds with exactly one of ours.
    pairs = set(zip(folds.tolist(), dataset.folds.tolist(), strict=True))
    if len(pairs) == folds.max() + 1 == dataset.folds.max() + 1:
        return []
    return [f"{oof.path} has different folds, so a blend's score may flatter."]


def outside_settings(base: Settings, name: str, folds: int) -> Settings:
    """The settings of a run whose only member is someone else's model."""
    return replace(
        base,
        model="outside",
        name=name,
        folds=folds,
        members=(),
        teacher=(),
        seed=0,
        seeds=1,
        in_blend=True,
    )


def write_run(
    folder: RunFolder,
    settings: Settings,
    dataset: Dataset,
    held_out: np.ndarray,
    tested: np.ndarray,
) -> None:
    """Write a finished run whose jobs have no weights, and gave these probabilities."""
    task = dataset.task
    # A stored member has no `auto` left. These values mean nothing to an outside model.
    member = replace(settings, epochs=1, batch_size=1, spatial_dropout=0.0, linear_c=1.0)
    record = RunRecord(data_digest="", vectors={}, members={settings.name: member.flat()})
    folder.start(record, settings)

    model = PlannedModel(settings.name, 0)
    for fold in range(settings.folds):
        logits = {
            "held_out": task.logits(held_out[dataset.folds == fold]),
            "test": task.logits(tested),
        }
        fitted = FitResult({}, device="authors' machines")
        result = JobResult(Cost(0, 0, 0), fitted, 0, 0, logits, usage=UNKNOWN_USAGE)
        folder.save_job(model, fold, result)
    folder.save_plan([model])

    results = RunResults(folder, [model], dataset, settings)
    metrics = results.score()
    results.write_tables()
    folder.save_lengths(np.ones((len(dataset.train_ids), 2), np.int32))
    folder.write("analysis.json", {"mistakes": []})
    results.finish(metrics, [model], {})
