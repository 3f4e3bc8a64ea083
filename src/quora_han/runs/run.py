"""A finished run in its folder."""

import io
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from quora_han.base.errors import InputError
from quora_han.base.invocation import switch
from quora_han.runs.folder import RUN_ENTRIES
from quora_han.runs.model import COPY_AGAIN, SavedModel
from quora_han.runs.results import run_summary
from quora_han.runs.snapshot import Snapshot
from quora_han.serving.scorer import as_decision
from quora_han.tasks.metrics import Answers, average_precision
from quora_han.vectors.given import as_paths


class Run(SavedModel):
    """`settings`, `metrics` and `threshold` are as training left them.

    It stays the run that was loaded. If it needs a file that has since changed, it raises.
    """

    remarks: Sequence[str] = ()  # What a reader of its scores should know.

    def __init__(self, path: Path, vectors: Sequence[Path] = ()) -> None:
        snapshot = Snapshot(path)
        if "run.json" not in snapshot:
            raise InputError(f"{path}: not a run folder. Name one that `quora-han train` made.")
        if "metrics.json" not in snapshot:
            raise InputError(f"{path}: this run is unfinished. Train it with {switch('resume')}.")
        self.folder = snapshot.folder
        super().__init__(snapshot, path, vectors)

    @property
    def path(self) -> Path:
        """The folder as it was named, for as long as that name leads there."""
        return self.origin if self.origin.resolve() == self.folder else self.folder

    def __repr__(self) -> str:
        key = f"cross_fold_{self.task.metric}"
        return f"Run({str(self.path)!r}, {key}={self.metrics[key]:.4f})"

    def holds(self, path: Path) -> bool:
        return any(path.resolve().is_relative_to(self.folder / name) for name in RUN_ENTRIES)

    def oof(self) -> pd.DataFrame:
        """The out-of-fold table: qid, fold, and each output's target and probability."""
        table = self.table("oof.csv")
        if not self.was_scored(table):
            raise InputError(
                f"{self.path / 'oof.csv'}: its folds, labels or probabilities are not those that "
                f"were scored. {COPY_AGAIN}"
            )
        return table

    def was_scored(self, table: pd.DataFrame) -> bool:
        try:
            folds = table["fold"].to_numpy(int)
            parts = [table[self.task.columns(s)].to_numpy(float) for s in ("target", "probability")]
            return len(table) == self.metrics["rows"]["train"] and all(
                np.count_nonzero(own := folds == fold["fold"]) == fold["rows"]
                and abs(average_precision(*(p[own] for p in parts)) - fold["average_precision"])
                < 1e-9
                for fold in self.metrics["folds"]
            )
        except (KeyError, ValueError):
            return False

    def test_ids(self) -> list[str]:
        return self.table("test.csv")["qid"].tolist() if self.metrics["rows"]["test"] else []

    def answers(self, table: pd.DataFrame | None = None) -> Answers:
        """Every training row, decided as the other folds chose, as it is in the score.

        Pass `oof()`, in any order of rows, where it has been read already.
        """
        table, task = self.oof() if table is None else table, self.task
        targets, chances = (table[task.columns(s)].to_numpy() for s in ("target", "probability"))
        by_fold = np.array([as_decision(fold["threshold"]) for fold in self.metrics["folds"]])
        return Answers(targets, chances, task.decide(chances, by_fold[table["fold"]]))

    def table(self, name: str) -> pd.DataFrame:
        content = io.BytesIO(self.files[name])
        # Python's own `float` reads back exactly what was written; older pandas does not.
        exact = dict.fromkeys(self.task.columns("probability"), float)
        try:
            return pd.read_csv(content, dtype={"qid": str}, na_filter=False, converters=exact)
        except ValueError as error:
            path = self.path / name
            raise InputError(f"{path}: cannot be read ({error}). Copy the run again.") from None

    def summary(self) -> str:
        return run_summary(self.path, self.metrics, self.settings)


def load_run(path: Path | str, vectors: Sequence[Path | str] = ()) -> Run:
    """Open a finished run. `vectors` names its stores, if they have moved since training."""
    return Run(Path(path), as_paths(vectors))


def as_run(run: Run | Path | str) -> Run:
    return run if isinstance(run, Run) else load_run(run)
