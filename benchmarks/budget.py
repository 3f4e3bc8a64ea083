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
from quora_han.kaggle.bundle import build_script
from quora_han.kaggle.project import package_source
from quora_han.kaggle.recipe import new_recipe
from quora_han.training.plan import has_too_few_steps

BUDGET, SLICE_SECONDS = 90, 0.2
MANY_SMALL = {"folds": 3, "epochs": 1, "seeds": 100}
CASES = [  # What runs, its settings, and the share of its speed that is left from half-way.
    ("train", MANY_SMALL, 1.0),
    ("train", MANY_SMALL, 0.1),
    ("train", {"epochs": 40}, 0.1),
    ("kernel", MANY_SMALL, 0.1),
    ("kernel", {"epochs": 40}, 0.1),
]


def throttled(command: list[str], folder: Path, speed: float) -> tuple[int, float]:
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
    if code:
        text = (folder / "log").read_text()
        errors = [line.partition("error: ")[2] for line in text.splitlines() if "error: " in line]
        return bool(errors) and "Traceback" not in text, f"Exit {code}: {''.join(errors[:1])}"
    metrics = json.loads((folder / "run/metrics.json").read_text())
    share = pd.read_csv(folder / "run/submission.csv")["prediction"].mean()
    starved = any(
        has_too_few_steps(j["steps_taken"], j["steps_planned"], False) for j in metrics["jobs"]
    )
    said = f"{len(metrics['jobs'])} jobs, F1 {metrics['cross_fold_f1']:.2f}, {share:.1%} flagged"
    return 0.01 < share < 0.3 and not starved, said


def main() -> int:
    print(f"| Run | Speed from half-way | Seconds, of {BUDGET} | RunResults |\n|---|---|---|---|")
    missed = False
    for number, (kind, changes, speed) in enumerate(CASES):
        folder, settings = WORK / f"budget-{number}", changes | {"time_budget": BUDGET}
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        command = [sys.executable, "kernel.py"]
        if kind == "kernel":
            script = build_script(package_source(), new_recipe("standard", settings))
            (folder / "kernel.py").write_text(script, encoding="utf-8")
        else:
            command[1:] = ["-m", "quora_han", "train", f"--input={source_folder().resolve()}"]
            command += ["--out=run", *(f"--set={key}={value}" for key, value in settings.items())]
        code, seconds = throttled(command, folder, speed)
        sound, said = verdict(folder, code)
        missed |= seconds > BUDGET or not sound
        size = "many small models" if changes is MANY_SMALL else "one long model"
        print(f"| {kind}, {size} | {speed:g} | {seconds:.1f} | {said} |", flush=True)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
