"""Times real runs against their budgets, with every process slowed to a tenth half-way.

It exits 1 if one ends late, or with neither a sound submission nor a clear failure.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pandas as pd

from benchmarks.generate import WORK, source_folder
from quora_han.core.files import Json
from quora_han.kaggle.bundle import build_script
from quora_han.kaggle.project import package_source
from quora_han.kaggle.recipe import new_recipe
from quora_han.training.plan import has_too_few_steps

BUDGET = 90  # In seconds.
SLICE_SECONDS = 0.2  # A slowed run is stopped for a part of each such slice of time.
MANY_SMALL = {"folds": 3, "epochs": 1, "seeds": 100}
CASES = [  # What runs, its settings, and the share of its speed that is left from half-way.
    ("train", MANY_SMALL, 1.0),
    ("train", MANY_SMALL, 0.1),
    ("train", {"epochs": 40}, 0.1),
    ("kernel", MANY_SMALL, 0.1),
    ("kernel", {"epochs": 40}, 0.1),
]


def throttled(command: list[str], folder: Path, speed: float) -> tuple[int, float]:
    """Run a command that keeps `speed` of its speed from half-way. Return its code and seconds."""
    environment = os.environ | {"KAGGLE_INPUT_DIR": str(source_folder().resolve())}
    with (folder / "log").open("w") as log:
        began = time.monotonic()
        run = subprocess.Popen(
            command, cwd=folder, env=environment, stdout=log, stderr=log, start_new_session=True
        )
        while run.poll() is None:
            if speed < 1 and time.monotonic() - began > BUDGET / 2:
                with suppress(ProcessLookupError):
                    os.killpg(run.pid, signal.SIGSTOP)
                    time.sleep(SLICE_SECONDS * (1 - speed))
                    os.killpg(run.pid, signal.SIGCONT)
            time.sleep(SLICE_SECONDS * min(speed, 0.1))
    return run.returncode, time.monotonic() - began


def verdict(folder: Path, code: int) -> tuple[bool, str]:
    """Whether the run ended with a sound submission or a clear failure, and a summary of it."""
    if code:
        text = (folder / "log").read_text()
        errors = [line.partition("error: ")[2] for line in text.splitlines() if "error: " in line]
        return bool(errors) and "Traceback" not in text, f"Exit {code}: {''.join(errors[:1])}"
    metrics = json.loads((folder / "run/metrics.json").read_text())
    flagged = pd.read_csv(folder / "run/submission.csv")["prediction"].mean()
    jobs = metrics["jobs"]
    undertrained = any(
        has_too_few_steps(job["steps_taken"], job["steps_planned"], False) for job in jobs
    )
    summary = f"{len(jobs)} jobs, F1 {metrics['cross_fold_f1']:.2f}, {flagged:.1%} flagged"
    return 0.01 < flagged < 0.3 and not undertrained, summary


def prepared_command(kind: str, settings: Json, folder: Path) -> list[str]:
    """The command that trains in `folder`, which is emptied and given the kernel if needed."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    if kind == "kernel":
        script = build_script(package_source(), new_recipe("standard", settings))
        (folder / "kernel.py").write_text(script, encoding="utf-8")
        return [sys.executable, "kernel.py"]
    options = [f"--input={source_folder().resolve()}", "--out=run"]
    options += [f"--set={key}={value}" for key, value in settings.items()]
    return [sys.executable, "-m", "quora_han", "train", *options]


def main() -> int:
    """Print a row for each case, and return 1 if one was late or unsound."""
    print(f"| Run | Speed from half-way | Seconds, of {BUDGET} | Outcome |\n|---|---|---|---|")
    missed = False
    for number, (kind, changes, speed) in enumerate(CASES):
        folder = WORK / f"budget-{number}"
        command = prepared_command(kind, changes | {"time_budget": BUDGET}, folder)
        code, seconds = throttled(command, folder, speed)
        sound, summary = verdict(folder, code)
        missed |= seconds > BUDGET or not sound
        size = "many small models" if changes is MANY_SMALL else "one long model"
        print(f"| {kind}, {size} | {speed:g} | {seconds:.1f} | {summary} |", flush=True)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
