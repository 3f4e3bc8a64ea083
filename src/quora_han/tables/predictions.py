"""A table of someone's predictions: an id, probabilities, and perhaps folds and targets."""

from pathlib import Path

import numpy as np
import pandas as pd

from quora_han.base.errors import InputError
from quora_han.base.messages import brief_repr
from quora_han.settings.settings import RunSettings
from quora_han.tables.dataset import column_key
from quora_han.tables.rows import column_position, open_table
from quora_han.tasks.choice import named_task
from quora_han.tasks.classes import some_of
from quora_han.tasks.task import Task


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
            f"{self.table.place}: no column {some_of(task.columns('probability'), 3)} among "
            f"{some_of(list(map(brief_repr, self.names)))}. Rename the probabilities' columns."
        )

    def has_targets(self, task: Task) -> bool:
        """A lone `target` beside the id holds the probabilities, as in a submission."""
        known = {self.id_name, self.named("fold"), *map(self.named, task.columns("target"))}
        return all(map(self.named, task.columns("target"))) and bool(set(self.names) - known)

    def targets(self, task: Task, ids: list[str]) -> np.ndarray:
        if not self.has_targets(task):
            raise InputError(
                f"{self.table.place}: no column of targets beside the probabilities. Add "
                f"{some_of(task.columns('target'), 3)}, or name a run on the same rows too."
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
