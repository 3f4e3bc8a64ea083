"""One page about a run, which needs no other file.

The run's task names the template, and the template asks a `Report` for the figures that it shows.
"""

import math
import time
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PosixPath
from typing import NamedTuple

import numpy as np
import pandas as pd

from quora_han.analysis.advice import Advice, next_steps
from quora_han.analysis.attention import attention_notes
from quora_han.analysis.bias import Grouping, GroupScore, bias_finding, group_scores
from quora_han.analysis.charts import (
    CalibrationBin,
    calibration_bins,
    estimate_charts,
    learning_charts,
    score_charts,
)
from quora_han.analysis.classes import ClassLine, MixUp, class_lines, commonest_mix_ups
from quora_han.analysis.explanation import Explanation, in_words
from quora_han.analysis.mistakes import explain_mistakes
from quora_han.analysis.pages import render
from quora_han.core.config import config_text
from quora_han.core.errors import InputError
from quora_han.core.files import write_output
from quora_han.core.logs import log
from quora_han.core.python_advice import advises_in_python
from quora_han.core.sample import SAMPLE
from quora_han.data.input_files import find_input_files
from quora_han.tasks.metrics import Predictions, defined
from quora_han.tasks.task import Task
from quora_han.training.outputs import check_output
from quora_han.training.run import Run, TrainingRows, as_run, read_training_rows

# What the two slow sections are expected to take, when there is a deadline.
HEAT_MAP_SECONDS = 10.0  # Mostly to import TensorFlow.
BIAS_SECONDS_PER_ROW = 2e-5  # Mostly to read the row again.
# Where each band of text lengths ends.
BAND_QUANTILES = (0.2, 0.4, 0.6, 0.8, 0.95, 0.99, 1)
# Probabilities are said to be off only by at least this much, and by this many standard errors.
NOTABLE_CALIBRATION_GAP = 0.05
NOTABLE_STANDARD_ERRORS = 2


class PagePath(PosixPath):
    """The path of a report, which a notebook shows as the page itself."""

    def _repr_html_(self) -> str | None:
        if self.suffix != ".html" or not self.is_file():
            return None
        # Without the base, the page's own links would lead to the notebook's address.
        page = self.read_text("utf-8").replace("<title>", '<base href="about:srcdoc"><title>', 1)
        return render("report_frame.html", page=page, path=str(self))


@advises_in_python
def write_report(
    run: Run | Path | str,
    out: Path | str | None = None,
    *,
    deadline: float = math.inf,
    terms: Path | str | None = None,
    by: str | None = None,
    source: Path | str | None = None,
) -> Path:
    """Write the page, by default as the run's report.html. A notebook shows the path as the page.

    Bias is measured `by` a column, or for the groups of a `terms` file, or else for the built-in
    ones. `source` is the training table, if it has moved. The groups and the heat maps are left out
    if they might pass `deadline`, on the `time.monotonic` clock.
    """
    run = as_run(run)
    path = PagePath(out or run.path / "report.html")
    grouping = Grouping(Path(terms) if terms else None, by)
    grouping.check_suits(run.task)
    report = Report(run, grouping, Path(source) if source else None, deadline)
    tables = find_input_files(Path(source), run.settings) if source else ()
    check_output(path, run, [grouping.terms, *tables], replaces="report")
    page = render(
        run.task.report_template,
        report=report,
        run=run,
        task=run.task,
        metrics=run.metrics,
        analysis=run.analysis(),
    )
    write_output(path, page)
    return path


@dataclass
class Band:
    """The rows whose lengths lie in one range."""

    name: str
    rows: int
    positives: int
    score: float | None


class Example(NamedTuple):
    """A training row that shows a mistake."""

    text: str
    labelled: str
    predicted: str


class Report:
    """The figures of a run's page. Each is worked out only if the template asks for it."""

    def __init__(self, run: Run, grouping: Grouping, source: Path | None, deadline: float) -> None:
        self.run = run
        self.grouping = grouping
        self.source = source
        self.deadline = deadline
        oof = run.oof()
        self.ids: list[str] = oof["qid"].tolist()
        self.predictions = run.tuned_answers(oof)

    def is_of_sample(self) -> bool:
        """Whether the run was trained on the packaged sample."""
        sample_ids = set(pd.read_csv(SAMPLE / "train.csv", dtype=str)["qid"])
        return sample_ids.issuperset(self.ids)

    def advice(self) -> list[Advice]:
        """What to do next."""
        return next_steps(self.run, self.predictions)

    def mix_ups(self) -> list[MixUp]:
        """The classes that are most often taken for each other."""
        return commonest_mix_ups(self.run.task, self.predictions)

    def class_lines(self) -> list[ClassLine]:
        """The table of classes."""
        return class_lines(self.run.task, self.predictions, self.run.decision)

    @cached_property
    def training_rows(self) -> TrainingRows | str:
        """The training table, read again, or else why it cannot be."""
        if not self.has_time_for(HEAT_MAP_SECONDS + BIAS_SECONDS_PER_ROW * len(self.ids)):
            command = f"`quora-han report {self.run.path}`"
            return f"The time budget left no room for this. {command} adds it."
        try:
            return read_training_rows(self.run, self.ids, self.source)
        except InputError as error:
            if self.source or self.grouping != Grouping():  # The user asked for these sections.
                raise
            return f"This needs the training texts. {error}"

    def examples(self, rows: list[int]) -> list[Example]:
        """These rows' texts and answers, if the texts are at hand."""
        if isinstance(self.training_rows, str):
            return []
        task = self.run.task
        examples = []
        texts = self.training_rows.questions.rows.take(rows).whole_texts()
        for row, text in zip(rows, texts, strict=True):
            targets, _, decided = self.predictions.take(np.array([row]))
            answers = (in_words(task.shown_answer(values, 0)) for values in (targets, decided))
            examples.append(Example(text, *answers))
        return examples

    def config(self) -> str:
        """Every setting, as a config file."""
        return config_text(self.run.settings)

    def score_charts(self, threshold: float | None) -> dict[str, str]:
        """The charts of precision, recall and calibration, with all outputs pooled."""
        targets, probabilities, _ = self.predictions
        return score_charts(targets.ravel(), probabilities.ravel(), threshold)

    def estimate_charts(self) -> dict[str, str]:
        """The charts of a regression's estimates and errors, with all targets pooled."""
        targets, estimates, _ = self.predictions
        if self.run.task.outputs > 1:  # Their own units may differ.
            targets, estimates = map(self.run.task.logits, (targets, estimates))
        return estimate_charts(targets.ravel(), estimates.ravel())

    def calibration(self) -> str:
        """What the calibration chart shows, in words."""
        targets, probabilities, _ = self.predictions
        return calibration_caption(targets.ravel(), probabilities.ravel())

    def learning_charts(self) -> dict[str, str]:
        """The charts of the learning curves."""
        return learning_charts(self.run.metrics["jobs"], self.run.task.ranking_name)

    def bands(self) -> dict[str, list[Band]]:
        """The score by the number of tokens, and by the number of sentences."""
        run = self.run
        tokens, sentences = run.array("lengths.npy").T
        return {
            "Tokens": score_by_size(run.task, tokens, self.predictions),
            "Sentences": score_by_size(run.task, sentences, self.predictions),
        }

    def bias(self) -> tuple[list[GroupScore], str]:
        """Each group's measures, and the finding in a sentence, or why there are no measures."""
        if isinstance(self.training_rows, str):
            return [], self.training_rows
        tables, questions, row_numbers = self.training_rows
        values = self.grouping.column_values(tables.train.path, tables.settings, row_numbers)
        groups = self.grouping.groups(questions.texts, values)
        if not groups:
            return [], "No text holds a term of any group."
        return group_scores(self.predictions, groups), bias_finding(self.predictions, groups)

    def mistakes(self) -> tuple[list[Explanation], list[str]]:
        """The worst mistakes, as heat maps where that is possible, and notes for the reader."""
        run = self.run
        if self.has_time_for(HEAT_MAP_SECONDS):
            try:
                return explain_mistakes(run), attention_notes(run)
            except InputError as error:
                cause = str(error)
        else:
            command = f"`quora-han report {run.path}`"
            cause = f"The time budget left no room for them. {command} adds them."
        note = f"The report has no heat maps. {cause}"
        log.warning("%s", note)
        return explain_mistakes(run, attention=False), [note]

    def has_time_for(self, seconds: float) -> bool:
        """Whether work that takes this long would end before the deadline."""
        return time.monotonic() + seconds <= self.deadline


def score_by_size(task: Task, sizes: np.ndarray, predictions: Predictions) -> list[Band]:
    """The score in bands of `sizes`. They follow the data, so they suit short and long texts."""
    bands = []
    low = int(sizes.min())
    for high in np.unique(np.quantile(sizes, BAND_QUANTILES, method="lower")).tolist():
        own = predictions.take((low <= sizes) & (sizes <= high))
        name = f"{low}–{high}" if low < high else str(high)
        positives = int(np.count_nonzero(own.targets))
        bands.append(
            Band(name, len(own.targets), positives, defined(task.score(own, task.band_metric)))
        )
        low = high + 1
    return bands


def calibration_caption(labels: np.ndarray, probabilities: np.ndarray) -> str:
    """What the calibration chart shows: its furthest point on each side of the diagonal."""

    def gap(point: CalibrationBin) -> float:
        return abs(point.observed - point.predicted)

    def is_past_chance(point: CalibrationBin) -> bool:
        standard_error = math.sqrt(point.predicted * (1 - point.predicted) / point.cases)
        return gap(point) > NOTABLE_STANDARD_ERRORS * standard_error

    def described(point: CalibrationBin) -> str:
        return (
            f"where the model said {point.predicted:.0%}, {point.observed:.0%} of {point.cases:,} "
            "cases came true"
        )

    far = [
        one for one in calibration_bins(labels, probabilities) if gap(one) > NOTABLE_CALIBRATION_GAP
    ]
    if not far:
        return (
            "The probabilities are about right: each comes true as often as it says, to within "
            f"{NOTABLE_CALIBRATION_GAP}."
        )
    off = list(filter(is_past_chance, far))
    sides = {
        "low": [point for point in off if point.observed > point.predicted],
        "high": [point for point in off if point.observed < point.predicted],
    }
    sentences = [
        f"Some probabilities run {side}: {described(max(points, key=gap))}."
        for side, points in sides.items()
        if points
    ]
    if (furthest := max(far, key=gap)) not in off:
        sentences.append(f"The furthest point of calibration may be chance: {described(furthest)}.")
    return " ".join(sentences)
