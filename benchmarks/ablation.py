"""Rebuilds the tables in docs/scores.md. With --resume it keeps the results that it already has.

Name `presets` or `ideas` to rebuild only that table.
"""

import re
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.generate import WORK, source_folder
from benchmarks.trials import run_trials
from quora_han import Run, Settings, load_run, load_settings, train
from quora_han.core.files import write_text
from quora_han.core.process import configure_process

PAGE, KEPT, SEEDS = Path("docs/scores.md"), WORK / "ablation", 3


def han(**changes: Any) -> Settings:
    return load_settings("han", **changes)


def standard(**changes: Any) -> Settings:
    return load_settings("standard", **changes)


# Each idea's settings, and those that it is measured against.
IDEAS = {
    "`han`: attention, against mean pooling": (han(), han(pooling="mean")),
    "`han`: attention, against max pooling": (han(), han(pooling="max")),
    "CNN over the document": (standard(), standard(cnn="none")),
    "Hierarchical CNN (off)": (standard(cnn="hierarchical"), standard(cnn="none")),
    "Max pooling beside attention": (standard(), standard(pooling="attention")),
    "Punctuation as tokens": (standard(), standard(punctuation=False)),
    "`normalize` and `case_fallback`": (standard(), standard(normalize=False, case_fallback=False)),
    "Count features": (standard(), standard(count_features=False)),
    "Spatial dropout": (standard(), standard(spatial_dropout=0)),
    "One cycle, against a constant 0.001": (
        standard(),
        standard(schedule="constant", learning_rate=0.001),
    ),
    "Fine-tuning 5,000 words (off)": (standard(tuned_words=5000), standard()),
}


def row(*cells: Any) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def header(*names: str) -> str:
    return f"{row(*names)}\n{'|---' * len(names)}|"


def ideas(source: Path) -> Iterator[str]:
    variants = list(dict.fromkeys(settings for pair in IDEAS.values() for settings in pair))
    trials = dict(zip(variants, run_trials(source, variants, SEEDS, KEPT / "trials"), strict=True))
    yield header("Idea", "Gain in AP", "Spread", "Seconds with", "Seconds without")
    for idea, pair in IDEAS.items():
        with_it, without = ([t.average_precision for t in trials[side]] for side in pair)
        gains = np.subtract(with_it, without)
        seconds = (f"{np.mean([t.cpu_seconds for t in trials[side]]):.0f}" for side in pair)
        yield row(idea, f"{gains.mean():+.3f}", f"{gains.std(ddof=1):.3f}", *seconds)


def whole_run(source: Path, preset: str, seed: int, extra: bool) -> Run:
    out = KEPT / f"{preset}{'-extra' * extra}-seed{seed}"
    if (out / "metrics.json").exists():
        return load_run(out)
    settings, more = load_settings(preset, seed=seed), source / "extra.csv" if extra else None
    return train(source, out, settings, extra_train=more, overwrite=True, workers=None)


def mean_and_spread(values: list[float]) -> str:
    return f"{np.mean(values):.3f}" + (f" ± {np.std(values, ddof=1):.3f}" if values[1:] else "")


def presets(source: Path) -> Iterator[str]:
    wanted = [(name, SEEDS, False) for name in ("han", "bilstm", "standard")]
    wanted = [("tfidf", 1, False), *wanted, ("ensemble", 1, False)]
    if (source / "extra.csv").exists():
        wanted.append(("ensemble", 1, True))
    yield header("Preset", "Seeds", "`cross_fold_f1`", "AP", "CPU seconds", "AP of each member")
    for preset, seeds, extra in wanted:
        runs = [whole_run(source, preset, seed, extra).metrics for seed in range(seeds)]
        scores = [[run[key] for run in runs] for key in ("cross_fold_f1", "oof_average_precision")]
        seconds = np.mean([sum(job["cpu_seconds"] for job in run["jobs"]) for run in runs])
        members = [f"{m['name']} {m['average_precision']:.3f}" for m in runs[0]["members"]]
        yield row(
            f"`{preset}`{' with `extra.csv`' * extra}",
            seeds,
            *map(mean_and_spread, scores),
            f"{seconds:.0f}",
            ", ".join(members) if members[1:] else "",
        )


def main(arguments: list[str]) -> None:
    tables = {table.__name__: table for table in (presets, ideas)}
    if unknown := set(arguments) - {*tables, "--resume"}:
        raise SystemExit(f"Unknown argument {min(unknown)}.\n{__doc__}")
    source = source_folder()
    if "--resume" not in arguments:
        shutil.rmtree(KEPT, ignore_errors=True)
    for name in [name for name in arguments if name in tables] or tables:
        table = "\n".join(tables[name](source))
        print(table, flush=True)
        place = rf"(?s)(?<=<!-- {name} -->\n).*?(?=<!-- end -->)"
        write_text(PAGE, re.sub(place, f"{table}\n", PAGE.read_text(encoding="utf-8"), count=1))


if __name__ == "__main__":
    configure_process()
    main(sys.argv[1:])
