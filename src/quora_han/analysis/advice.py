"""What to do next, in a few sentences that follow from one run's out-of-fold rows."""

import shlex
from typing import NamedTuple

import numpy as np

from quora_han.core.errors import brief_list, counted
from quora_han.core.settings import has_quora_text
from quora_han.tasks.classification import Classification
from quora_han.tasks.metrics import Predictions
from quora_han.tasks.task import ClassScore
from quora_han.training.records import figure
from quora_han.training.run import Run

NAMED_CLASSES = 3
WEAK_SHARE = 0.8  # A class is weak below this share of the median class's F1.
SMALL_TABLE = 5000  # With fewer rows, more labels usually gain more than a larger model.


class Advice(NamedTuple):
    """A finding, and any command or option that acts on it."""

    text: str
    command: str = ""


def next_steps(run: Run, predictions: Predictions) -> list[Advice]:
    """The advice that applies to this run, in the order in which to read it."""
    steps = [
        against_a_guess(run, predictions),
        weak_classes(run, predictions),
        doubtful_labels(run, predictions),
        what_to_try(run),
    ]
    return [step for step in steps if step]


def against_a_guess(run: Run, predictions: Predictions) -> Advice:
    """Whether the model has learned anything, judged by the spread between its folds."""
    task = run.task
    score, guess = run.metrics["score"], task.trivial_score(predictions.targets)
    figures = (
        f"Its {task.metrics[task.metric].title} is {score:.3f}, against {guess:.3f} for giving "
        "every row the same answer."
    )
    by_fold = [figure(fold, task.metric) for fold in run.metrics["folds"]]
    defined = [one for one in by_fold if one is not None]
    chance = 2 * np.std(defined, ddof=1) / np.sqrt(len(defined)) if len(defined) > 1 else 0
    if task.better_sign * (score - guess) > chance:
        return Advice(f"The model beats a trivial guess. {figures}")
    return Advice(
        f"The model is not clearly better than a trivial guess. {figures} Check that it read the "
        "right columns, and that a person could tell the label from the text."
    )


def weak_classes(run: Run, predictions: Predictions) -> Advice | None:
    """The classes that trail the rest. Small ones need rows, and large ones a clearer meaning."""
    task = run.task
    if not isinstance(task, Classification):
        return None
    titles = dict(zip(task.classes, task.class_titles(run.settings), strict=True))
    scores = [score for score in task.class_scores(predictions) if score.rows]
    usual_f1 = np.median([score.figures["f1"] for score in scores])
    usual_rows = np.median([score.rows for score in scores])
    weak = [score for score in scores if score.figures["f1"] < WEAK_SHARE * usual_f1]

    def listed(classes: list[ClassScore]) -> str:
        named = [
            f"“{titles[name]}” (F1 {figures['f1']:.2f} on {counted(rows, 'row')})"
            for name, rows, figures in classes
        ]
        return brief_list(named, NAMED_CLASSES)

    sentences = []
    if small := [score for score in weak if score.rows <= usual_rows]:
        sentences.append(f"More rows would help most for {listed(small)}.")
    if large := [score for score in weak if score.rows > usual_rows]:
        sentences.append(f"For {listed(large)}, look for an overlap with other classes first.")
    return Advice(" ".join(sentences)) if sentences else None


def doubtful_labels(run: Run, predictions: Predictions) -> Advice | None:
    """How many rows look mislabelled, and the classes that most of them are in."""
    task = run.task
    doubted = predictions.take(task.likely_label_errors(predictions))
    count = len(doubted.targets)
    if not count:
        return None
    text = counted(count, "row looks", "rows look")
    text += " mislabelled, since the model is sure of another answer."
    if isinstance(task, Classification):
        titles = task.class_titles(run.settings)
        counts = task.by_class(doubted.targets).sum(axis=0).astype(int)
        most = [at for at in np.argsort(-counts, kind="stable")[:NAMED_CLASSES] if counts[at] > 1]
        if most:
            named = ", ".join(f"“{titles[at]}” ({counts[at]:,})" for at in most)
            text += f" Their commonest labels are {named}."
    command = shlex.join(["quora-han", "mistakes", str(run.path), "--out", "mistakes.csv"])
    return Advice(f"{text} To list the mistakes:", command)


def what_to_try(run: Run) -> Advice:
    """The likeliest gain: the next larger preset, or more labels, or more seeds."""
    if run.metrics["cuts"]:
        return Advice("The time budget cut training short. Try", "--set time_budget=0")
    more_seeds = Advice("Averaging more seeds usually gains a little. Try", "--set seeds=3")
    if has_quora_text(run.settings):  # Its contest bars the presets with outside weights.
        blend = Advice("A blend of several models usually scores higher. Try", "--preset ensemble")
        return blend if len(run.members) == 1 else more_seeds

    models = {member.model for member in run.members.values()}
    if not models & {"frozen", "transformer"}:
        return Advice("A pretrained encoder often scores higher. Try", "--preset quick")
    if run.metrics["rows"]["train"] < SMALL_TABLE and isinstance(run.task, Classification):
        command = ["quora-han", "suggest", str(run.path), "unlabelled.csv", "--out", "to-label.csv"]
        text = "The table is small, so more labels should gain most. To pick the rows:"
        return Advice(text, shlex.join(command))
    if "transformer" not in models:
        return Advice("A fine-tuned encoder is slow, but often scores higher. Try", "--preset best")
    return more_seeds
