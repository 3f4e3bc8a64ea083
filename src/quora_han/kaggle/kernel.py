"""A competition's files as Kaggle mounts them.

The kernel's entry: train on what Kaggle mounted, and leave submission.csv.
"""

import os
import shutil
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

from quora_han.core.config import combine_settings
from quora_han.core.errors import InputError, RunError
from quora_han.core.files import Json, atomic_path
from quora_han.core.logs import log
from quora_han.core.process import process_start
from quora_han.core.settings import (
    Settings,
)
from quora_han.core.watchdog import Watchdog
from quora_han.data.dataset import Dataset
from quora_han.data.inputs import read_inputs
from quora_han.data.table_files import find_table
from quora_han.data.vector_sets import VectorSets, by_set_name
from quora_han.data.vector_store import is_store, open_store
from quora_han.models.catalog import learner_class
from quora_han.training.folder import RunFolder
from quora_han.training.results import run_summary
from quora_han.training.stages import Training
from quora_han.training.workers import local_workers

QUORA = "quora-insincere-questions-classification"
SMOKE_MARKER = "SMOKE_TEST.txt"
MOUNT_LISTING_LIMIT = 60


def missing_mount(root: Path, cause: str) -> InputError:
    patterns = ("*", "*/*", "competitions/*/*", "datasets/*/*", "datasets/*/*/*")
    found = sorted(f"  {path.relative_to(root)}" for each in patterns for path in root.glob(each))
    listed = "\n".join(found[:MOUNT_LISTING_LIMIT]) or "  nothing"
    return InputError(
        f"{cause} Attach the whole competition. If it is attached, run again: a first run "
        f"sometimes finds a new source missing.\nMounted under {root}:\n{listed}"
    )


def read_mounts(root: Path, settings: Settings, slug: str = QUORA) -> tuple[Dataset, VectorSets]:
    """Find the competition and any attached vector stores, in each of Kaggle's layouts."""
    places = (root / slug, root / "competitions" / slug, root)
    folder = next((place for place in places if find_table(place, "train")), root)
    if not (find_table(folder, "train") and find_table(folder, "test")):
        raise missing_mount(root, f"Found no train.csv and test.csv of {slug}.")
    # One mount can show up in two layouts, through a link.
    mounts = {path.resolve() for pattern in ("*", "datasets/*/*") for path in root.glob(pattern)}
    stores = sorted(filter(is_store, mounts))
    log.info("inputs: %s", ", ".join(map(str, [folder, *stores])))
    vector_sets = VectorSets(by_set_name(map(open_store, stores)), folder)
    members = settings.named_members()
    if not vector_sets.sets and any(
        learner_class(member).uses_vectors for member in members.values()
    ):
        raise missing_mount(root, f"Found neither embeddings.zip in {folder} nor a vector store.")
    return read_inputs(folder, settings), vector_sets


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
    return Training(RunFolder(out), settings, read, workers, started)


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
