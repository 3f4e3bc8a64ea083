"""The `runs` command: a line for each run in a folder, with the settings that set it apart."""

import time
from collections import Counter
from pathlib import Path

from quora_han.analysis.comparison import settings_as_text, total_seconds
from quora_han.core.errors import InputError, brief_list
from quora_han.core.logs import printable
from quora_han.training.records import figure
from quora_han.training.run import Run

LISTING_TITLES = ("run", "score", "AP", "data", "finished", "seconds", "settings that differ")
LONGEST_VALUE = 48  # A setting's value is cut after this many characters.


def list_runs(folder: Path) -> str:
    """A table of the runs in `folder`, the oldest first. One that does not open says why."""
    runs, faults = [], []
    for path in run_folders(folder):
        try:
            runs.append(Run(path))
        except InputError as error:
            faults.append(str(error))
    if not (runs or faults):
        raise InputError(f"{folder}: holds no runs. Name the folder that `train --out` wrote into.")

    runs.sort(key=finished_at)
    rows = [LISTING_TITLES, *map(listing_row, runs, unusual_settings(runs))] if runs else []
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return printable("\n".join(lines + faults))


def run_folders(folder: Path) -> list[Path]:
    """The runs up to two folders down. A link such as runs/latest yields to its run's own name."""
    records = [path for depth in ("", "*/", "*/*/") for path in folder.glob(f"{depth}run.json")]
    by_real_path: dict[Path, Path] = {}
    for path in sorted((record.parent for record in records), key=Path.is_symlink):
        by_real_path.setdefault(path.resolve(), path)
    paths = sorted(by_real_path.values())
    return [path for path in paths if path == folder or not path.name.startswith(".")]


def finished_at(run: Run) -> float:
    """When the run wrote its last file."""
    return (run.path / "metrics.json").stat().st_mtime


def listing_row(run: Run, settings: list[str]) -> tuple[str, ...]:
    """A cell for each of `LISTING_TITLES`."""
    metrics = run.metrics
    inputs = run.record.get("inputs", [])
    data = f"{metrics['rows']['train']:,} rows"
    if extra_rows := sum(one["rows"] for one in inputs if one["role"] == "extra"):
        data += f" + {extra_rows:,}"
    if inputs:
        folder_and_file = "/".join(Path(inputs[0]["path"]).parts[-2:])
        data = f"{folder_and_file}, {data}"
    ranking_score = figure(metrics, f"oof_{run.task.ranking_name}")
    return (
        str(run.path),
        f"{metrics['metric']} {metrics['score']:.4f}",
        f"{ranking_score:.4f}",
        data,
        time.strftime("%Y-%m-%d %H:%M", time.localtime(finished_at(run))),
        f"{total_seconds(run):,.0f}",
        brief_list(settings),
    )


def unusual_settings(runs: list[Run]) -> list[list[str]]:
    """For each run, as key=value, the settings that no more than half of the runs share."""

    def shortened(value: str) -> str:
        return value if len(value) <= LONGEST_VALUE else f"{value[:LONGEST_VALUE]}…"

    settings = [settings_as_text(run).items() for run in runs]
    counts = Counter(pair for own in settings for pair in own)
    return [
        [f"{key}={shortened(value)}" for key, value in own if 2 * counts[key, value] <= len(runs)]
        for own in settings
    ]
