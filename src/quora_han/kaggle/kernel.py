"""The kernel's entry: train on what Kaggle mounted, and leave submission.csv."""

import os
import shutil
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

from quora_han.base.errors import InputError, RunError
from quora_han.base.files import Json, atomic_path
from quora_han.base.logs import log
from quora_han.base.process import process_start
from quora_han.base.watchdog import Watchdog
from quora_han.jobs.workers import local_workers
from quora_han.kaggle.competition import read_mounts
from quora_han.runs.folder import RunFolder
from quora_han.runs.results import run_summary
from quora_han.settings.catalog import TEACHING, find_part
from quora_han.settings.combine import combine_settings
from quora_han.settings.settings import Settings
from quora_han.training.stages import Training


def runs_as_script() -> bool:
    """Whether a spawned worker could import this code again. In a notebook cell it cannot."""
    script = getattr(sys.modules["__main__"], "__file__", None)
    return script == runs_as_script.__code__.co_filename and Path(str(script)).is_file()


def kernel_training(settings: Settings, started: float, competition: str) -> Training:
    out, root = Path("run"), Path(os.environ.get("KAGGLE_INPUT_DIR") or "/kaggle/input")
    if any(out.glob("[!.]*")) and not (out / "run.json").exists():
        raise InputError(f"{out}: holds files that are not a run's. Move them away.")
    workers = partial(local_workers, workers=None, set_up=tuple if runs_as_script() else None)
    read = partial(read_mounts, root, settings, competition)
    is_taught = any(member.teacher for member in settings.named_members().values())
    kind = find_part(TEACHING) if is_taught else Training
    return kind(RunFolder(out), settings, read, workers, started)


def make_submission(settings: Settings, started: float, competition: str) -> None:
    metrics = kernel_training(settings, started, competition).run()
    with atomic_path(Path("submission.csv")) as copy:
        shutil.copyfile("run/submission.csv", copy)
    print(run_summary(Path("run"), metrics, settings))


def run_kernel(work: Callable, slug: str, preset: str, overrides: Json, loaded_at: float) -> None:
    """Write submission.csv and run/ into the current folder, or exit with a non-zero code."""
    watchdog, code, started = Watchdog(), 0, process_start() if runs_as_script() else loaded_at
    try:
        settings = combine_settings(preset, overrides)
        if runs_as_script():
            watchdog.arm(started, settings.time_budget)
        else:
            log.info("Running in one process, because workers cannot import a notebook cell.")
        work(settings, started, slug)
    except (InputError, RunError, OSError) as error:
        log.error("%s", error)
        if Path("submission.csv").exists():
            log.error("The submission.csv in this folder is from an earlier run.")
        code = 2 if isinstance(error, InputError) else 1
    if code or runs_as_script():
        watchdog.exit(code)
