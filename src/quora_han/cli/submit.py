"""What `make submit` runs: `train` into a new run folder, then publish its submission."""

import os
import shutil
import time
from pathlib import Path
from typing import NoReturn

import click

from quora_han.cli.main import exit_code_of
from quora_han.cli.training import train
from quora_han.core.errors import InputError
from quora_han.core.files import atomic_path
from quora_han.core.sample import SAMPLE, input_or_sample
from quora_han.core.watchdog import Watchdog

RUNS = Path("runs")
LATEST = RUNS / "latest"  # A link to the run that the submission came from.
SUBMISSION = Path("submission.csv")


@click.command(context_settings={"ignore_unknown_options": True})
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def submit(arguments: tuple[str, ...]) -> None:
    """Train on $QUORA_HAN_INPUT, or else on input/ or the sample. ARGUMENTS go to `train`."""
    options = {argument.partition("=")[0] for argument in arguments}
    if "--out" in options:
        raise InputError(
            "`make submit` names its own run folder. For --out, use `quora-han train`."
        )
    source = [] if options & {"--sample", "--input"} else default_source()
    out = newest_run_folder() if "--resume" in arguments else new_run_folder()
    try:
        train.main(
            [*arguments, *source, "--out", str(out), "--require-test"],
            standalone_mode=False,
            obj=click.get_current_context().obj,  # The watchdog.
        )
    finally:
        if out.exists() and not any(out.iterdir()):  # A refused run leaves nothing behind.
            out.rmdir()
    publish(out)
    click.echo(f"Wrote ./{SUBMISSION}. {LATEST} is this run.")


def default_source() -> list[str]:
    """The options that give `train` its data, when the user's own arguments name none."""
    named = os.environ.get("QUORA_HAN_INPUT")
    folder = Path(named).expanduser() if named else input_or_sample()
    return ["--sample"] if folder == SAMPLE else ["--input", str(folder)]


def new_run_folder() -> Path:
    """Make a folder named after the time. Runs that start in the same second get a number too."""
    RUNS.mkdir(exist_ok=True)
    stamp = time.strftime("%Y%m%d-%H%M%S")
    folder = RUNS / stamp
    number = 1
    while True:
        try:
            folder.mkdir()  # If two processes try the same name, only one succeeds.
            return folder
        except FileExistsError:
            number += 1
            folder = RUNS / f"{stamp}-{number}"


def newest_run_folder() -> Path:
    """The last run that `make submit` began, whether or not it finished."""
    records = sorted(RUNS.glob("[0-9]*/run.json"))
    if not records:
        raise InputError("runs/ holds no run to resume. Leave out --resume.")
    return records[-1].parent


def publish(run: Path) -> None:
    """Copy the run's submission to the current folder, and point `runs/latest` at the run."""
    with atomic_path(SUBMISSION) as partial:
        shutil.copyfile(run / SUBMISSION, partial)
    # The new link replaces the old one in a single step, so `runs/latest` is never missing.
    link = RUNS / f".latest-{run.name}"
    link.unlink(missing_ok=True)
    link.symlink_to(run.name)
    link.replace(LATEST)


def main() -> NoReturn:
    """Run `submit`. If it fails, say so, lest an older submission be taken for this run's."""
    watchdog = Watchdog()
    code = exit_code_of(submit, watchdog)
    if code != 0:
        if SUBMISSION.exists():
            outcome = f"./{SUBMISSION} is unchanged: it is from an earlier run."
        else:
            outcome = "No submission was made."
        click.echo(f"The run failed. {outcome}", err=True)
    watchdog.exit(code)


if __name__ == "__main__":
    main()
