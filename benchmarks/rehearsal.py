"""Runs `embed` and the committed kernel at a tenth of the competition's size and at the whole.

It exits 1 if a limit is broken. It needs Linux, and about 8 GB of disk.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from benchmarks.generate import WORK, generate, source_folder
from quora_han.core.logs import StageCosts
from quora_han.core.settings import RunSettings
from quora_han.data.questions import read_ids
from quora_han.kaggle.validation import check_submission

BUDGET_SECONDS = {0.1: 180, 1: 1800}  # By the share of the competition's size.
GROWTH_ALLOWED = 12.5  # Ten times the size, and a quarter more for the noise of one run.


class Watched(NamedTuple):
    """The time and the peak memory of a command."""

    seconds: float
    private_gib: float
    total_gib: float  # Of all its processes, with shared pages counted once.


class Rehearsal(NamedTuple):
    """What `embed` and the kernel cost at one size."""

    stages: StageCosts
    kernel: Watched
    seconds_before_training: float


def watch(command: list[str | Path], **options: Any) -> Watched:
    """Run a command, and sample the memory of its processes twice a second."""
    began = time.monotonic()
    private = total = 0
    process = psutil.Popen(command, **options)
    while process.poll() is None:
        with suppress(psutil.Error):
            sizes = [p.memory_full_info() for p in (process, *process.children(recursive=True))]
            private = max(private, sum(size.rss - size.shared for size in sizes))
            total = max(total, sum(size.pss for size in sizes))
        with suppress(psutil.TimeoutExpired):
            process.wait(0.5)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return Watched(time.monotonic() - began, private / 2**30, total / 2**30)


def kernel_with_budget(seconds: int) -> str:
    """The text of the committed kernel, with another time budget at its top."""
    kernel = Path("kernel/kernel.py").read_text(encoding="utf-8")
    setting = r'(?m)(^KERNEL_SETTINGS = {\n(?: .*\n)*? +"time_budget": )[\d.]+'
    kernel, edits = re.subn(setting, rf"\g<1>{seconds}", kernel, count=1)
    if not edits:
        raise SystemExit(
            "kernel/kernel.py: no time_budget in its settings block. Run `make bundle`."
        )
    return kernel


def rehearse(scale: float) -> Rehearsal:
    """Run `embed` and the kernel on generated inputs of `scale` times the competition's size."""
    inputs = generate(source_folder(), scale).resolve()
    folder = WORK / f"rehearsal-{scale:g}"
    shutil.rmtree(folder, ignore_errors=True)
    mount = folder / "input/quora-insincere-questions-classification"
    mount.parent.mkdir(parents=True)
    mount.symlink_to(inputs)
    store = folder / "store"
    embed = watch(
        [sys.executable, "-m", "quora_han", "embed", mount / "embeddings.zip", "--out", store]
    )
    shutil.rmtree(store)

    (folder / "kernel.py").write_text(kernel_with_budget(BUDGET_SECONDS[scale]), encoding="utf-8")
    environment = os.environ | {"KAGGLE_INPUT_DIR": str(mount.parent.resolve())}
    kernel = watch([sys.executable, "kernel.py"], cwd=folder, env=environment)
    check_submission(folder / "submission.csv", read_ids(mount / "test.csv", RunSettings()))
    stages = json.loads((folder / "run/metrics.json").read_text())["stages"]
    later = sum(stages[name]["seconds"] for name in ("cross-validate", "threshold", "write"))
    stages = {"embed": {"seconds": embed.seconds, "peak_memory_gib": embed.private_gib}} | stages
    return Rehearsal(stages, kernel, kernel.seconds - later)


def print_stages(tenth: Rehearsal, full: Rehearsal) -> None:
    """Print each stage's time and memory at both sizes, as a Markdown table."""
    print("| Stage | A tenth, s | Whole, s | A tenth, GiB | Whole, GiB |\n|---|---|---|---|---|")
    for name in full.stages:
        cells = [
            f"{size.stages[name][cost]:.2f}"
            for cost in ("seconds", "peak_memory_gib")
            for size in (tenth, full)
        ]
        print(f"| {name} | {' | '.join(cells)} |")


def steepest_growth(tenth: Rehearsal, full: Rehearsal) -> float:
    """The largest factor by which a stage's time or memory, or the total memory, has grown."""
    factors = [full.kernel.total_gib / tenth.kernel.total_gib]
    for name in full.stages:
        if name != "cross-validate":  # That one takes whatever time its budget leaves.
            for cost in ("seconds", "peak_memory_gib"):
                factors.append(full.stages[name][cost] / tenth.stages[name][cost])
    return max(factors)


def main() -> int:
    """Print the measurements, and return 1 if one is over its limit."""
    tenth = rehearse(0.1)
    full = rehearse(1)
    print_stages(tenth, full)
    checks = [
        ("`embed`, private GiB", full.stages["embed"]["peak_memory_gib"], 1),
        ("Seconds until training starts", full.seconds_before_training, 300),
        ("All processes, GiB", full.kernel.total_gib, 10),
        ("Seconds in all", full.kernel.seconds, BUDGET_SECONDS[1]),
        ("Steepest growth in time or memory", steepest_growth(tenth, full), GROWTH_ALLOWED),
    ]
    print("\n| Check | Measured | Limit |\n|---|---|---|")
    for name, value, limit in checks:
        warning = " OVER THE LIMIT" if value > limit else ""
        print(f"| {name} | {value:.2f}{warning} | {limit} |")
    return int(any(value > limit for _, value, limit in checks))


if __name__ == "__main__":
    sys.exit(main())
