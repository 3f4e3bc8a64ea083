"""The report's path, which a notebook shows as the page itself.

Scores for parts of the out-of-fold rows.

The report's words that follow the data.

Gathers one run's figures into a page that needs no other file.
"""

import io
import math
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path, PosixPath

import numpy as np
import pandas as pd

from quora_han.analysis.bias import Grouping, group_scores
from quora_han.analysis.charts import learning_charts, score_charts
from quora_han.analysis.explain import attention_notes, explain_mistakes
from quora_han.analysis.explanation import Explanation, render
from quora_han.core.config import config_text
from quora_han.core.errors import InputError
from quora_han.core.files import write_output
from quora_han.core.logs import log
from quora_han.core.sample import SAMPLE
from quora_han.core.settings import RunSettings
from quora_han.tasks.metrics import Predictions, score_of
from quora_han.tasks.multilabel import class_names
from quora_han.tasks.task import Task, Thresholds
from quora_han.training.folder import check_output
from quora_han.training.run import Run, as_run, labelled_rows_of


class PagePath(PosixPath):
    def _repr_html_(self) -> str | None:
        if self.suffix != ".html" or not self.is_file():
            return None
        # Without the base, the page's own links would lead to the notebook's address.
        page = self.read_text("utf-8").replace("<title>", '<base href="about:srcdoc"><title>', 1)
        return render("report_frame.html", page=page, path=str(self))


BAND_QUANTILES = (0.2, 0.4, 0.6, 0.8, 0.95, 0.99, 1)
LISTED_MIX_UPS = 10


@dataclass
class Band:
    name: str
    rows: int
    positives: int
    score: float


@dataclass
class ClassScore:
    name: str
    rows: int
    precision: float
    recall: float
    f1: float
    threshold: float | None


def score_by_size(task: Task, sizes: np.ndarray, answers: Predictions) -> list[Band]:
    """Bands that follow the data, so that they suit questions and long documents alike."""
    bands, low = [], int(sizes.min())
    for high in np.unique(np.quantile(sizes, BAND_QUANTILES, method="lower")).tolist():
        own = answers.take((low <= sizes) & (sizes <= high))
        name = f"{low}–{high}" if low < high else str(high)
        bands.append(Band(name, len(own.targets), int(own.targets.sum()), score_of(task, own)))
        low = high + 1
    return bands


def score_by_class(task: Task, answers: Predictions, decision: Thresholds) -> list[ClassScore]:
    """The worst first. Two classes have the confusion matrix instead."""
    if task.outputs == 1:
        return []
    targets, _, decided = answers
    totals = (part.sum(axis=0).tolist() for part in (targets, decided, targets * decided))
    cuts = decision.tolist() or [None] * task.outputs
    scores = [
        ClassScore(
            name, rows, hits / (said or 1), hits / (rows or 1), 2 * hits / (rows + said or 1), cut
        )
        for name, cut, rows, said, hits in zip(task.classes, cuts, *totals, strict=True)
    ]
    return sorted(scores, key=lambda score: score.f1)


def commonest_mix_ups(task: Task, answers: Predictions) -> list[tuple[tuple[str, str], int]]:
    """Each is a row's label and its prediction, with how often they went together."""
    if task.outputs == 1:
        return []
    wrong = answers.take((answers.targets != answers.decided).any(axis=1))
    pairs = zip(
        *(class_names(task, part, ", ") for part in (wrong.targets, wrong.decided)), strict=True
    )
    return Counter(pairs).most_common(LISTED_MIX_UPS)


def confusion(labels: np.ndarray, predicted: np.ndarray) -> list[list[int]]:
    """Counts by label, then by prediction."""
    return np.bincount(2 * labels + predicted, minlength=4).reshape(2, 2).tolist()


NOTABLE_GAP, SURE_DEVIATIONS = 0.03, 2


def class_words(run: Run) -> tuple[str, str]:
    """What to call a binary task's negative and positive rows."""
    settings, (no, yes) = run.settings, run.classes[:2]
    columns = settings.text_column, settings.label_column
    if columns == (RunSettings.text_column, RunSettings.label_column) and (no, yes) == ("0", "1"):
        return "sincere", "insincere"
    if yes.isdigit() or yes.lower() in ("true", "false", "yes", "no"):  # Alone it says nothing.
        return f"{settings.label_column} = {no}", f"{settings.label_column} = {yes}"
    return no, yes


def is_sample(ids: pd.Series) -> bool:
    known = pd.read_csv(SAMPLE / "train.csv", dtype=str)["qid"]
    return len(ids) <= len(known) and bool(ids.isin(known).all())


def calibration_caption(labels: np.ndarray, probabilities: np.ndarray) -> str:
    """Each half of the range is judged by itself, since a timid model errs both ways."""
    verdicts = []
    for name, own in {"below 0.5": probabilities < 0.5, "above 0.5": probabilities >= 0.5}.items():
        if rows := np.count_nonzero(own):
            said, seen = probabilities[own].mean(), labels[own].mean()
            noise = SURE_DEVIATIONS * np.sqrt(said * (1 - said) / rows)
            is_off = abs(said - seen) > max(NOTABLE_GAP, noise)
            verdict = ("run high" if said > seen else "run low") if is_off else "are about right"
            verdicts.append(
                f"Probabilities {name} {verdict}: their mean is {said:.1%}; {seen:.1%} came true."
            )
    return " ".join(verdicts)


HEAT_MAP_SECONDS = 10.0  # Mostly to import TensorFlow.
GROUP_SECONDS = 2e-5  # For each row, mostly to read it again.
METRIC_TITLES = {
    "f1": "F1",
    "macro_f1": "macro F1",
    "accuracy": "accuracy",
    "auc": "AUC",
    "log_loss": "log loss",
}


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
    run, grouping = as_run(run), Grouping(Path(terms) if terms else None, by)
    path, task, table = PagePath(out or run.path / "report.html"), run.task, run.oof()
    answers = run.answers(table)
    check_output(path, but="report.html")
    answers = answers._replace(decided=task.decide(answers.probabilities, run.decision))
    tokens, sentences = read_lengths(run).T
    labels, probabilities, decided = (part.ravel() for part in answers)
    threshold = run.threshold if task.outputs == 1 else None
    figures = {
        "score_charts": score_charts(labels, probabilities, threshold),
        "calibration": calibration_caption(labels, probabilities),
        "learning_charts": learning_charts(run.metrics["jobs"]),
        "confusion": confusion(labels, decided),
        "classes": score_by_class(task, answers, run.decision),
        "mix_ups": commonest_mix_ups(task, answers),
        "bands": {
            "Tokens": score_by_size(task, tokens, answers),
            "Sentences": score_by_size(task, sentences, answers),
        },
    }
    ids, given = table["qid"].tolist(), Path(source) if source else None
    groups, no_groups = measured_groups(run, ids, grouping, given, deadline)
    mistakes, mistake_notes = drawn_mistakes(run, deadline)
    page = render(
        "report.html",
        name=run.folder.name,
        run=run,
        metrics=run.metrics,
        metric_name=METRIC_TITLES[task.metric],
        analysis=run.read("analysis.json"),
        config=config_text(run.settings),
        class_words=class_words(run),
        is_sample=is_sample(table["qid"]),
        grouping=grouping,
        groups=group_scores(answers, groups),
        no_groups=no_groups,
        mistakes=mistakes,
        mistake_notes=mistake_notes,
        **figures,
    )
    write_output(path, page)
    return path


def measured_groups(
    run: Run, ids: list[str], grouping: Grouping, source: Path | None, deadline: float
) -> tuple[dict[str, np.ndarray], str]:
    """Each group's rows, and what to say if there are none."""
    if time.monotonic() + HEAT_MAP_SECONDS + GROUP_SECONDS * len(ids) > deadline:
        return {}, f"The time budget left no room for this. `quora-han report {run.path}` adds it."
    try:
        tables, rows, places = labelled_rows_of(run, ids, source)
    except InputError as error:
        if source or grouping != Grouping():
            raise
        return {}, f"This needs the training texts. {error}"
    values = grouping.values(tables.train.path, tables.settings)
    values = [values[at] for at in places] if values else []
    return grouping.groups(rows.texts, values), "No text holds a term of any group."


def read_lengths(run: Run) -> np.ndarray:
    path, content = run.path / "lengths.npy", io.BytesIO(run.files["lengths.npy"])
    try:
        return np.load(content, allow_pickle=False)
    except (OSError, ValueError, EOFError) as error:
        raise InputError(f"{path}: cannot be read ({error}). Copy the run again.") from None


def drawn_mistakes(run: Run, deadline: float) -> tuple[list[Explanation], list[str]]:
    """The mistakes, as heat maps where that is possible, and what the reader should know."""
    if time.monotonic() + HEAT_MAP_SECONDS > deadline:
        cause = f"The time budget left no room for them. `quora-han report {run.path}` adds them."
    else:
        try:
            return explain_mistakes(run), attention_notes(run)
        except InputError as error:
            cause = str(error)
    note = f"The report has no heat maps. {cause}"
    log.warning("%s", note)
    return explain_mistakes(run, attention=False), [note]
