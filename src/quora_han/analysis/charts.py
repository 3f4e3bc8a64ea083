"""The report's charts. Their labels are fixed words and members' names, never a user's texts."""

import base64
import io
import threading
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from sklearn.metrics import precision_recall_curve

from quora_han.training.records import JobRecord

BLUE = "#2563d9"
RED = "#d9482f"
GREY = "#8a93a0"
UNIT_RANGE = (0, 1.02)
CURVE_POINTS = 400  # Along each axis of a precision-recall curve.
CALIBRATION_BINS = 10
ERROR_BINS = 40
DRAWN_ROWS = 1000  # As dots.
# A chart of learning curves shows this many members, and this many jobs of each.
DRAWN_MEMBERS = 8
DRAWN_JOBS = 25

STYLE: dict[Any, Any] = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e8ebef",
    "legend.facecolor": "#f3f5f8",
    "svg.hashsalt": "quora-han",  # So that the same chart gives the same bytes.
}
STYLE_LOCK = threading.Lock()  # Two threads would restore each other's style.


class CalibrationBin(NamedTuple):
    """Some probabilities of like size: their mean, and the share that came true."""

    predicted: float
    observed: float
    cases: int


class Curve:
    """Precision and recall at a few hundred thresholds, however many rows there are.

    `chosen` is the exact precision and recall at `threshold`.
    """

    def __init__(self, labels: np.ndarray, probabilities: np.ndarray, threshold: float) -> None:
        precision, recall, thresholds = precision_recall_curve(labels, probabilities)
        chosen = np.searchsorted(thresholds, threshold)
        # Even steps along each axis that is drawn, since most rows crowd near probability 0.
        steps = np.linspace(0, 1, CURVE_POINTS)
        by_threshold = np.searchsorted(thresholds, steps)
        by_recall = np.searchsorted(-recall, -steps)
        kept = np.concatenate([by_threshold, by_recall, [0, chosen]])
        kept = np.unique(kept.clip(max=len(thresholds) - 1))

        self.precision = precision[kept]
        self.recall = recall[kept]
        self.thresholds = thresholds[kept]
        self.threshold = threshold
        # Where nothing is flagged, scikit-learn puts the precision at 1.
        self.chosen = (precision[chosen], recall[chosen]) if recall[chosen] else (0.0, 0.0)


def score_charts(
    labels: np.ndarray, probabilities: np.ndarray, threshold: float | None
) -> dict[str, str]:
    """Images of how well probabilities, (rows,), fit their labels, by title.

    Without a `threshold` they are many outputs pooled, and no one point was chosen.
    """
    curve = Curve(labels, probabilities, threshold or 0)
    charts = {}
    if threshold is not None:
        charts["F1 against the threshold"] = as_image(partial(draw_threshold, curve))
    charts["Precision and recall"] = as_image(
        partial(draw_precision_recall, curve, threshold is not None)
    )
    charts["Calibration"] = as_image(partial(draw_calibration, labels, probabilities))
    return charts


def estimate_charts(targets: np.ndarray, estimates: np.ndarray) -> dict[str, str]:
    """Images of how well estimates, (rows,), fit their targets, by title."""
    return {
        "Targets against estimates": as_image(partial(draw_estimates, targets, estimates)),
        "Errors": as_image(partial(draw_errors, estimates - targets)),
    }


def learning_charts(jobs: list[JobRecord], ranking_name: str) -> dict[str, str]:
    """Images of each learning curve that the jobs recorded, by title."""
    jobs = [job for job in jobs if job["history"]]
    ranking_title = ranking_name.replace("_", " ")
    curves = [
        ("Training loss", "loss", "loss"),
        ("Held-out loss", "held_out_loss", "loss"),
        (f"Held-out {ranking_title}", f"held_out_{ranking_name}", ranking_title),
    ]
    return {
        title: as_image(partial(draw_learning, jobs, key, label))
        for title, key, label in curves
        if any(key in point for job in jobs for point in job["history"])
    }


def as_image(draw: Callable[[Axes], None]) -> str:
    """The chart as a data URL, so that the page needs no other file."""
    svg = io.BytesIO()
    with STYLE_LOCK, matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(4.4, 3.2))
        draw(figure.add_axes((0.15, 0.15, 0.82, 0.82)))
        figure.savefig(svg, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()


def f1_of(precision: np.ndarray | float, recall: np.ndarray | float) -> np.ndarray:
    """The harmonic mean, which is 0 where both are."""
    return 2 * precision * recall / np.maximum(precision + recall, 1e-12)


def draw_threshold(curve: Curve, axes: Axes) -> None:
    """F1 at each threshold, with the chosen one marked."""
    axes.plot(curve.thresholds, f1_of(curve.precision, curve.recall), color=BLUE)
    f1 = f1_of(*curve.chosen)
    label = f"chosen: F1 {f1:.3f} at {curve.threshold:.3f}"
    axes.plot(curve.threshold, f1, "o", color=RED, label=label)
    axes.set(xlabel="threshold", ylabel="F1", xlim=UNIT_RANGE, ylim=UNIT_RANGE)
    axes.legend()


def draw_precision_recall(curve: Curve, mark_chosen: bool, axes: Axes) -> None:
    """Precision against recall, above the line that guessing would give."""
    axes.plot(curve.recall, curve.precision, color=BLUE)
    if mark_chosen:
        precision, recall = curve.chosen
        axes.plot(recall, precision, "o", color=RED, label="chosen threshold")
    base_rate = curve.precision[0]
    axes.axhline(base_rate, color=GREY, linestyle="--", label="guessing")
    axes.set(xlabel="recall", ylabel="precision", xlim=UNIT_RANGE, ylim=UNIT_RANGE)
    axes.legend(loc="lower left", bbox_to_anchor=(0, min(base_rate, 0.05) + 0.03))


def calibration_bins(labels: np.ndarray, probabilities: np.ndarray) -> list[CalibrationBin]:
    """The points of the calibration chart: each tenth of the range that has any probabilities."""
    bins = np.minimum(probabilities * CALIBRATION_BINS, CALIBRATION_BINS - 1).astype(int)
    sums = (np.bincount(bins, values).tolist() for values in (None, probabilities, labels))
    return [
        CalibrationBin(said / rows, true / rows, rows)
        for rows, said, true in zip(*sums, strict=True)
        if rows
    ]


def draw_calibration(labels: np.ndarray, probabilities: np.ndarray, axes: Axes) -> None:
    """For each bin of probabilities, their mean against the share of rows that are positive."""
    predicted, observed, _ = zip(*calibration_bins(labels, probabilities), strict=True)
    axes.plot([0, 1], [0, 1], color=GREY, linestyle="--", label="calibrated")
    axes.plot(predicted, observed, "o-", color=BLUE, label="this run")
    axes.set(xlabel="predicted probability", ylabel="share positive")
    axes.set(xlim=UNIT_RANGE, ylim=UNIT_RANGE)
    axes.legend()


def draw_estimates(targets: np.ndarray, estimates: np.ndarray, axes: Axes) -> None:
    """Some rows as dots, and the mean target in each band of estimates."""
    drawn = slice(None, None, len(targets) // DRAWN_ROWS + 1)
    axes.plot(estimates[drawn], targets[drawn], ".", color=BLUE, alpha=0.25, markersize=4)
    bands = np.array_split(np.argsort(estimates), min(CALIBRATION_BINS, len(targets)))
    means = [(estimates[band].mean(), targets[band].mean()) for band in bands]
    axes.axline(means[0][:1] * 2, slope=1, color=GREY, linestyle="--", label="exact")
    axes.plot(*np.transpose(means), "o-", color=RED, markersize=4, label="mean target")
    axes.set(xlabel="estimate", ylabel="target")
    axes.legend(loc="upper left")


def draw_errors(errors: np.ndarray, axes: Axes) -> None:
    """How many rows have an error of each size."""
    axes.hist(errors, bins=ERROR_BINS, color=BLUE)
    axes.axvline(0, color=GREY, linestyle="--")
    axes.set(xlabel="estimate less target", ylabel="rows")


def draw_learning(jobs: list[JobRecord], key: str, label: str, axes: Axes) -> None:
    """The figure `key` by epoch: a faint line for each job, and a firm one for a member's mean."""
    members = list(dict.fromkeys(job["member"] for job in jobs))[:DRAWN_MEMBERS]
    for number, member in enumerate(members):
        colour = f"C{number}" if len(members) > 1 else BLUE
        curves = [
            [(point["epoch"], point[key]) for point in job["history"] if key in point]
            for job in jobs
            if job["member"] == member
        ]
        longest = max(map(len, curves))
        if not longest:
            continue
        for curve in filter(None, curves[:DRAWN_JOBS]):
            axes.plot(*np.transpose(curve), color=colour, alpha=0.4, linewidth=0.8)
        mean = np.mean([curve for curve in curves if len(curve) == longest], axis=0)
        # The space keeps a name that starts with an underscore, which a legend would drop.
        axes.plot(*mean.T, "o-", color=colour, markersize=4, label=f" {member:.24}")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set(xlabel="epoch", ylabel=label)
    if len(members) > 1 and axes.lines:
        axes.legend(fontsize="small")
