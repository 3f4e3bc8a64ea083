"""The kernel's entry: find what Kaggle mounted, train, and leave submission.csv."""

import os
import shutil
import sys
from pathlib import Path
from typing import Any

from quora_han.base.clock import process_start
from quora_han.base.errors import InputError, RunError
from quora_han.base.files import atomic_path, write_text
from quora_han.base.logs import log, log_to_console
from quora_han.config.load import load_settings
from quora_han.data.questions import find_table
from quora_han.vectors.files import vector_files_in
from quora_han.vectors.store import is_store

COMPETITION = "quora-insincere-questions-classification"
SMOKE_MARKER = "SMOKE_TEST.txt"
MOUNT_LISTING_LIMIT = 60


def describe_mounts(root: Path) -> str:
    entries = sorted(
        f"  {path.relative_to(root)}{'/' if path.is_dir() else ''}"
        for pattern in ("*", "*/*", "competitions/*/*", "datasets/*/*", "datasets/*/*/*")
        for path in root.glob(pattern)
    )
    if len(entries) > MOUNT_LISTING_LIMIT:
        entries[MOUNT_LISTING_LIMIT:] = [f"  and {len(entries) - MOUNT_LISTING_LIMIT} more"]
    return f"Mounted under {root}:\n" + ("\n".join(entries) or "  nothing")


def find_kernel_inputs(root: Path) -> tuple[Path, list[Path]]:
    """The competition's folder and any attached vector stores, in each of Kaggle's layouts."""
    places = (root / COMPETITION, root / "competitions" / COMPETITION, root)
    competition = next((place for place in places if find_table(place, "train")), None)
    if competition is None or not find_table(competition, "test"):
        raise InputError(
            f"Found no train.csv and test.csv of {COMPETITION}. Attach the competition to the "
            "kernel. If it is attached, run again: a first run sometimes finds a new source "
            f"missing.\n{describe_mounts(root)}"
        )
    # One mount can show up in two layouts, through a link.
    mounts = {path.resolve() for pattern in ("*", "datasets/*/*") for path in root.glob(pattern)}
    stores = sorted(filter(is_store, mounts))
    if not stores and not vector_files_in(competition):
        raise InputError(
            f"Found neither embeddings.zip in {competition} nor an attached vector store. Attach "
            f"the whole competition, or a store, and run again.\n{describe_mounts(root)}"
        )
    return competition, stores


def runs_as_script() -> bool:
    """Whether a spawned worker could import this code again. In a notebook cell it cannot."""
    script = getattr(sys.modules["__main__"], "__file__", None)
    return script == runs_as_script.__code__.co_filename and Path(str(script)).is_file()


def make_kernel_submission(
    preset: str, overrides: dict[str, Any], loaded_at: float, smoke: bool
) -> None:
    from quora_han.pipeline.train import train

    settings = load_settings(preset, **overrides)
    competition, stores = find_kernel_inputs(
        Path(os.environ.get("KAGGLE_INPUT_DIR") or "/kaggle/input")
    )
    log.info("Competition files: %s", competition)
    log.info("Attached vector stores: %s", ", ".join(map(str, stores)) or "none")
    as_script = runs_as_script()
    if not as_script:
        log.info("Running in one process, because workers cannot import a notebook cell's code.")
    out = Path("run")
    run = train(
        competition,
        out,
        settings,
        vectors=stores,
        stream_vectors=True,
        require_test=True,
        overwrite=(out / "config.toml").is_file(),  # Only ever the kernel's own earlier run.
        workers=None if as_script else 1,
        started=process_start() if as_script else loaded_at,
    )
    if smoke:
        write_text(Path(SMOKE_MARKER), "This run used a few thousand rows. Do not submit it.\n")
    with atomic_path(Path("submission.csv")) as partial:
        shutil.copyfile(run.path / "submission.csv", partial)
    print(run.summary())


def run_kernel(
    preset: str, overrides: dict[str, Any], loaded_at: float, *, smoke: bool = False
) -> None:
    """Write submission.csv and run/ into the current folder, or exit with a non-zero code."""
    log.handlers.clear()  # A notebook keeps those of the cell's last run.
    log_to_console()
    try:
        make_kernel_submission(preset, overrides, loaded_at, smoke)
    except (InputError, RunError, OSError) as error:
        log.error("%s", error)
        if Path("submission.csv").exists():
            log.error("The submission.csv in this folder is from an earlier run.")
        raise SystemExit(2 if isinstance(error, InputError) else 1) from None
