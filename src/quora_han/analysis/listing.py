"""The runs in a folder, one to a line."""

import time
from collections import Counter
from pathlib import Path

from quora_han.analysis.comparison import described
from quora_han.base.errors import InputError
from quora_han.base.logs import printable
from quora_han.runs.run import Run
from quora_han.tasks.classes import some_of

LONGEST_VALUE = 48
TITLES = ("run", "score", "AP", "data", "finished", "seconds", "settings that differ")


def list_runs(folder: Path) -> str:
    """Those up to two folders down, the oldest first. One that does not open says why."""
    records = [path for depth in ("", "*/", "*/*/") for path in folder.glob(f"{depth}run.json")]
    places = {path.parent.resolve(): path.parent for path in sorted(records, key=is_link)[::-1]}
    runs, faults = [], []
    for place in sorted(places.values()):
        try:
            runs += [Run(place)] if not place.name.startswith(".") or place == folder else []
        except InputError as error:
            faults.append(str(error))
    if not (runs or faults):
        raise InputError(f"{folder}: holds no runs. Name the folder that `train --out` wrote into.")
    runs.sort(key=finished_at)
    lines = [TITLES, *map(cells_of, runs, unusual_settings(runs))] if runs else []
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    table = ["  ".join(map(str.ljust, cells, widths)).rstrip() for cells in lines]
    return printable("\n".join(table + faults))


def is_link(record: Path) -> bool:
    return record.parent.is_symlink()


def finished_at(run: Run) -> float:
    return (run.path / "metrics.json").stat().st_mtime


def cells_of(run: Run, settings: list[str]) -> tuple[str, ...]:
    metrics, inputs = run.metrics, run.record.get("inputs", [])
    files = ["/".join(Path(one["path"]).parts[-2:]) for one in inputs[:1]]
    extra = sum(one["rows"] for one in inputs if one["role"] == "extra")
    return (
        str(run.path),
        f"{metrics['metric']} {metrics['score']:.4f}",
        f"{metrics['oof_average_precision']:.4f}",
        ", ".join([*files, f"{metrics['rows']['train']:,} rows" + f" + {extra:,}" * bool(extra)]),
        time.strftime("%Y-%m-%d %H:%M", time.localtime(finished_at(run))),
        f"{sum(cost['seconds'] for cost in metrics['stages'].values()):,.0f}",
        some_of(settings),
    )


def unusual_settings(runs: list[Run]) -> list[list[str]]:
    """For each run, the values that most of the runs do not share."""
    pairs = [described(run).items() for run in runs]
    counts = Counter(pair for own in pairs for pair in own)
    return [[f"{k}={brief(v)}" for k, v in own if 2 * counts[k, v] <= len(runs)] for own in pairs]


def brief(value: str) -> str:
    return value if len(value) <= LONGEST_VALUE else f"{value[:LONGEST_VALUE]}…"
