"""A finished run as the teacher of another."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from quora_han.base.errors import InputError
from quora_han.base.logs import log
from quora_han.runs.provenance import Provenance, are_other_rows, data_record
from quora_han.runs.run import Run
from quora_han.settings.settings import Settings
from quora_han.tables.chunks import sized_chunks
from quora_han.tables.dataset import Dataset
from quora_han.training.teaching import fixed_mean


class FinishedTeacher:
    def __init__(self, run: Run, vectors: Sequence[Path]) -> None:
        self.run = run
        self.digest = hashlib.sha256(self.run.files["oof.csv"]).hexdigest()
        try:
            for name in self.run.record["vectors"]:
                self.run.vectors.source(name)
        except InputError:  # Only now, since the student's vectors may be others.
            self.run = Run(run.path, vectors)

    def check(self, rows: Dataset, settings: Settings) -> None:
        run, table = self.run, self.run.oof()
        if (run.task.name, run.task.classes) != (rows.task.name, rows.task.classes):
            raise InputError(f"{run.path}: its task or classes differ. Name another --teacher.")
        is_alike = table["qid"].tolist() == rows.train_ids and not are_other_rows(
            Provenance(run.record, run.settings), Provenance(data_record(rows), settings), "train"
        )
        if not is_alike or (table["fold"] != rows.scored()[1]).any():
            raise InputError(
                f"{run.path}: its rows or folds differ, so it has seen this run's held-out labels. "
                "Train both on the same file, with the same folds, fold_seed and train_rows."
            )
        run.probabilities([""], 0)  # What it lacks to predict is named before any work.

    def lesson(self, texts: list[str], fold: int) -> np.ndarray:
        run = self.run
        log.info("%s fold %d: labelling %d texts", run.path, fold, len(texts))
        chunks = map(run.texts, sized_chunks(texts, len))
        parts = [run.member_probabilities(chunk, fold) for chunk in chunks]
        run.loaded.clear()
        weights = [member.teaching_weight for member in run.members.values()]
        return fixed_mean(run.task, np.concatenate(parts), weights)


def without_teachers(settings: Settings) -> Settings:
    members = tuple(replace(m, teacher=()) for m in settings.members if m.in_blend)
    return replace(settings, teacher=(), members=members)
