"""What `make submit` runs: `train` into a new run folder, then publish its submission."""

import os
import shutil
import time
from itertools import count
from pathlib import Path

import click

from quora_han.cli.main import exit_code_of
from quora_han.cli.training import train
from quora_han.core.errors import InputError
from quora_han.core.files import atomic_path
from quora_han.core.sample import SAMPLE, input_or_sample
from quora_han.core.watchdog import Watchdog

RUNS, SUBMISSION = Path("runs"), Path("submission.csv")


def new_run_folder() -> Path:
    RUNS.mkdir(exist_ok=True)
    stamp = time.strftime("%Y%m%d-%H%M%S")
    for number in count(1):
        folder = RUNS / (stamp if number == 1 else f"{stamp}-{number}")
        try:
            folder.mkdir()
        except FileExistsError:
            continue
        break
    return folder


def newest_run_folder() -> Path:
    records = sorted(RUNS.glob("[0-9]*/run.json"))
    if not records:
        raise InputError("runs/ holds no run to resume. Leave out --resume.")
    return records[-1].parent


@click.command(context_settings={"ignore_unknown_options": True})
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def submit(arguments: tuple[str, ...]) -> None:
    """Train on $QUORA_HAN_INPUT, or else on input/ or the sample. ARGUMENTS go to `train`."""
    named = os.environ.get("QUORA_HAN_INPUT")
    folder = Path(named).expanduser() if named else input_or_sample()
    source = ["--sample"] if folder == SAMPLE else ["--input", str(folder)]
    options = {argument.partition("=")[0] for argument in arguments}
    if "--out" in options:
        raise InputError(
            "`make submit` names its own run folder. For --out, use `quora-han train`."
        )
    if {"--sample", "--input"} & options:
        source = []
    out = newest_run_folder() if "--resume" in arguments else new_run_folder()
    try:
        train.main(
            [*arguments, *source, "--out", str(out), "--require-test"],
            standalone_mode=False,
            obj=click.get_current_context().obj,
        )
    finally:
        if out.exists() and not any(out.iterdir()):
            out.rmdir()
    with atomic_path(SUBMISSION) as partial:
        shutil.copyfile(out / SUBMISSION, partial)
    link = RUNS / f".latest-{out.name}"
    link.unlink(missing_ok=True)
    link.symlink_to(out.name)
    link.replace(RUNS / "latest")
    click.echo(f"Wrote ./{SUBMISSION}. {RUNS / 'latest'} is this run.")


if __name__ == "__main__":
    watchdog = Watchdog()
    if code := exit_code_of(submit, watchdog):
        old = f"./{SUBMISSION} is unchanged: it is from an earlier run."
        click.echo(
            f"The run failed. {old if SUBMISSION.exists() else 'No submission was made.'}", err=True
        )
    watchdog.exit(code)
