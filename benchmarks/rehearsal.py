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
from quora_han.core.settings import RunSettings
from quora_han.data.questions import read_ids
from quora_han.data.submission import check_submission

BUDGET_SECONDS = {0.1: 180, 1: 1800}
GROWTH_ALLOWED = 12.5  # Ten times the size, and a quarter more for the noise of one run.


class Watched(NamedTuple):
    seconds: float
    private_gib: float
    total_gib: float  # Of all its processes, with shared pages counted once.


def watch(command: list[Any], **options: Any) -> Watched:
    began, private, total = time.monotonic(), 0, 0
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


def rehearse(scale: float) -> dict[str, Any]:
    inputs, folder = generate(source_folder(), scale).resolve(), WORK / f"rehearsal-{scale:g}"
    shutil.rmtree(folder, ignore_errors=True)
    mount = folder / "input/quora-insincere-questions-classification"
    mount.parent.mkdir(parents=True)
    mount.symlink_to(inputs)
    store = folder / "store"
    embed = watch(
        [sys.executable, "-m", "quora_han", "embed", mount / "embeddings.zip", "--out", store]
    )
    shutil.rmtree(store)

    kernel = Path("kernel/kernel.py").read_text(encoding="utf-8")
    kernel, edits = re.subn(
        r'(?m)^( +"time_budget": )[\d.]+', rf"\g<1>{BUDGET_SECONDS[scale]}", kernel
    )
    if edits != 1:
        raise SystemExit(
            "kernel/kernel.py: no time_budget in its settings block. Run `make bundle`."
        )
    (folder / "kernel.py").write_text(kernel, encoding="utf-8")
    environment = os.environ | {"KAGGLE_INPUT_DIR": str(mount.parent.resolve())}
    whole = watch([sys.executable, "kernel.py"], cwd=folder, env=environment)
    check_submission(folder / "submission.csv", read_ids(mount / "test.csv", RunSettings()))
    stages = json.loads((folder / "run/metrics.json").read_text())["stages"]
    later = sum(stages[name]["seconds"] for name in ("cross-validate", "threshold", "write"))
    stages = {"embed": {"seconds": embed.seconds, "peak_memory_gib": embed.private_gib}} | stages
    return {"stages": stages, "whole": whole, "training_starts": whole.seconds - later}


def main() -> int:
    tenth, full = rehearse(0.1), rehearse(1)
    checks = [
        ("`embed`, private GiB", full["stages"]["embed"]["peak_memory_gib"], 1),
        ("Seconds until training starts", full["training_starts"], 300),
        ("All processes, GiB", full["whole"].total_gib, 10),
        ("Seconds in all", full["whole"].seconds, BUDGET_SECONDS[1]),
    ]
    print("| Stage | A tenth, s | Whole, s | A tenth, GiB | Whole, GiB |\n|---|---|---|---|---|")
    growth = []
    for name, large in full["stages"].items():
        pairs = [(tenth["stages"][name][key], large[key]) for key in ("seconds", "peak_memory_gib")]
        print(
            f"| {name} | " + " | ".join(f"{value:.2f}" for pair in pairs for value in pair) + " |"
        )
        if name != "cross-validate":  # That one takes whatever time its budget leaves.
            growth += [after / before for before, after in pairs]
    growth.append(full["whole"].total_gib / tenth["whole"].total_gib)
    checks.append(("Steepest growth in time or memory", max(growth), GROWTH_ALLOWED))
    print("\n| Check | Measured | Limit |\n|---|---|---|")
    for name, value, limit in checks:
        print(f"| {name} | {value:.2f}{' OVER THE LIMIT' * (value > limit)} | {limit} |")
    return int(any(value > limit for _, value, limit in checks))


if __name__ == "__main__":
    sys.exit(main())
