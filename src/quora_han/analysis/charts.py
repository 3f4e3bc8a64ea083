"""The report's charts. Their labels are fixed words and member names, never questions."""

import base64
import io
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from sklearn.metrics import precision_recall_curve

from quora_han.core.files import Json

BLUE, RED, GREY = "#2563d9", "#d9482f", "#8a93a0"
CURVE_POINTS, CALIBRATION_BINS, NAMED_CURVES = 400, 10, 8
STYLE: dict[Any, Any] = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.color": "#e8ebef",
    "legend.facecolor": "#f3f5f8",
    "svg.hashsalt": "quora-han",
}
STYLE_LOCK = threading.Lock()  # Two threads would restore each other's style.
UNIT = (0, 1.02)


def as_image(draw: Callable[[Axes], None]) -> str:
    """The chart as the address of an image that holds its own data."""
    with STYLE_LOCK, matplotlib.rc_context(STYLE):
        figure, svg = Figure(figsize=(4.4, 3.2)), io.BytesIO()
        draw(figure.add_axes((0.15, 0.15, 0.82, 0.82)))
        figure.savefig(svg, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()


class Curve:
    """Precision and recall at a few hundred thresholds, however many rows there are."""

    def __init__(self, labels: np.ndarray, probabilities: np.ndarray, threshold: float) -> None:
        precision, recall, thresholds = precision_recall_curve(labels, probabilities)
        steps = np.linspace(0, 1, CURVE_POINTS)
        chosen = np.searchsorted(thresholds, threshold)
        # Even steps along each axis that is drawn, since most rows crowd near probability 0.
        places = np.r_[np.searchsorted(thresholds, steps), np.searchsorted(-recall, -steps), chosen]
        kept = np.unique(np.append(places, 0).clip(max=len(thresholds) - 1))
        self.precision, self.recall = precision[kept], recall[kept]
        self.thresholds, self.threshold = thresholds[kept], threshold
        self.chosen = precision[chosen] * (recall[chosen] > 0), recall[chosen]


def harmonic_mean(precision: np.ndarray, recall: np.ndarray) -> np.ndarray:
    return 2 * precision * recall / np.maximum(precision + recall, 1e-12)


def draw_threshold(curve: Curve, axes: Axes) -> None:
    axes.plot(curve.thresholds, harmonic_mean(curve.precision, curve.recall), color=BLUE)
    f1 = harmonic_mean(*curve.chosen)
    label = f"chosen: F1 {f1:.3f} at {curve.threshold:.3f}"
    axes.plot(curve.threshold, f1, "o", color=RED, label=label)
    axes.set(xlabel="threshold", ylabel="F1", xlim=UNIT, ylim=UNIT)
    axes.legend()


def draw_precision_recall(curve: Curve, marked: bool, axes: Axes) -> None:
    precision, recall = curve.chosen
    axes.plot(curve.recall, curve.precision, color=BLUE)
    if marked:
        axes.plot(recall, precision, "o", color=RED, label="chosen threshold")
    axes.axhline(curve.precision[0], color=GREY, linestyle="--", label="guessing")
    axes.set(xlabel="recall", ylabel="precision", xlim=UNIT, ylim=UNIT)
    axes.legend(loc="lower left", bbox_to_anchor=(0, min(curve.precision[0], 0.05) + 0.03))


def draw_calibration(labels: np.ndarray, probabilities: np.ndarray, axes: Axes) -> None:
    bins = np.minimum(probabilities * CALIBRATION_BINS, CALIBRATION_BINS - 1).astype(int)
    rows = np.bincount(bins)
    said, seen = (np.bincount(bins, v)[rows > 0] / rows[rows > 0] for v in (probabilities, labels))
    axes.plot([0, 1], [0, 1], color=GREY, linestyle="--", label="calibrated")
    axes.plot(said, seen, "o-", color=BLUE, label="this run")
    axes.set(xlabel="predicted probability", ylabel="share positive", xlim=UNIT, ylim=UNIT)
    axes.legend()


def draw_learning(jobs: list[Json], key: str, label: str, axes: Axes) -> None:
    """A faint line for each job, and a firm one for the mean of each member."""
    members = list(dict.fromkeys(job["member"] for job in jobs))[:NAMED_CURVES]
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
        for curve in filter(None, curves[:25]):
            axes.plot(*np.transpose(curve), color=colour, alpha=0.4, linewidth=0.8)
        mean = np.mean([curve for curve in curves if len(curve) == longest], axis=0)
        # A legend drops labels that start with an underscore.
        axes.plot(*mean.T, "o-", color=colour, markersize=4, label=f" {member:.24}")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set(xlabel="epoch", ylabel=label)
    if len(members) > 1 and axes.lines:
        axes.legend(fontsize="small")


def score_charts(
    labels: np.ndarray, probabilities: np.ndarray, threshold: float | None
) -> dict[str, str]:
    """Without a `threshold`, these are many outputs pooled, and no one point was chosen."""
    curve = Curve(labels, probabilities, threshold or 0)
    drawings = (
        {"F1 against the threshold": partial(draw_threshold, curve)}
        if threshold is not None
        else {}
    )
    drawings["Precision and recall"] = partial(draw_precision_recall, curve, bool(drawings))
    drawings["Calibration"] = partial(draw_calibration, labels, probabilities)
    return {title: as_image(draw) for title, draw in drawings.items()}


def learning_charts(jobs: list[Json]) -> dict[str, str]:
    jobs = [job for job in jobs if job["history"]]
    charts = {
        "Training loss": ("loss", "loss"),
        "Held-out loss": ("held_out_loss", "loss"),
        "Held-out average precision": ("held_out_average_precision", "average precision"),
    }
    return {
        title: as_image(partial(draw_learning, jobs, key, label))
        for title, (key, label) in charts.items()
        if any(key in point for job in jobs for point in job["history"])
    }
