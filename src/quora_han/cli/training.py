"""The commands that make stores and runs."""

from pathlib import Path
from typing import Any

import click

import quora_han
from quora_han.base.logs import log
from quora_han.base.process import process_start
from quora_han.base.watchdog import Watchdog
from quora_han.cli.command import command
from quora_han.cli.options import (
    FILE,
    PATH,
    chosen_input,
    chosen_settings,
    chosen_workers,
    overwrite_option,
    plugin_option,
    training_options,
)
from quora_han.locations import SAMPLE, SAMPLE_NOTICE

REPORT_SECONDS = 12.0  # Kept back from a time budget.


@command()
@click.argument("source", type=PATH)
@click.option("--out", type=PATH, metavar="DIR", help="The store to make. GloVe's has a default.")
@click.option(
    "--member", type=click.Path(), metavar="NAME", help="The file inside a zip. Default: GloVe."
)
def embed(source: Path, out: Path | None, member: str | None) -> None:
    """Turn a vector file, or a zip that holds one, into a vector store.

    SOURCE `glove` downloads GloVe 840B (2 GB), unless a file has that name.
    """
    from quora_han.vectors.building import GLOVE_STORE, build_store
    from quora_han.vectors.download import build_glove_store
    from quora_han.vectors.given import locate_vector_file

    if str(source) == "glove" and not source.is_file():
        click.echo(build_glove_store(out or GLOVE_STORE, member).path)
    elif out:
        click.echo(build_store(locate_vector_file(source, member), out).path)
    else:
        raise click.UsageError("Missing option '--out'.")


@command()
@click.option("--out", type=PATH, required=True, metavar="RUN", help="The run folder to make.")
@training_options
@click.option(
    "--unlabelled", type=FILE, multiple=True, help="Texts for a teacher to label. Repeats."
)
@click.option("--teacher", type=PATH, metavar="RUN", help="A run on the same folds, to learn from.")
@click.option("--resume", is_flag=True, help="Finish an interrupted run.")
@overwrite_option
@click.option("--no-report", is_flag=True, help="Do not write report.html.")
@click.option("--require-test", is_flag=True, hidden=True)
def train(
    input_dir: Path | None,
    sample: bool,
    preset: str,
    config: Path | None,
    pairs: tuple[str, ...],
    workers: int | None,
    scheduler: str | None,
    no_report: bool,
    **options: Any,
) -> None:
    """Cross-validate, choose the threshold and write the submission."""
    folder, settings = chosen_input(input_dir, sample), chosen_settings(preset, config, pairs)
    if folder == SAMPLE:
        log.warning(SAMPLE_NOTICE)
    started = process_start()
    if watchdog := click.get_current_context().find_object(Watchdog):
        watchdog.arm(started, settings.time_budget)
    run = quora_han.train(
        folder,
        settings=settings,
        workers=chosen_workers(workers, scheduler),
        started=started if no_report else started - REPORT_SECONDS,
        **options,
    )
    click.echo(run.summary())
    if not no_report:
        from quora_han.analysis.report.after_training import report_if_possible

        if page := report_if_possible(run, started):
            click.echo(f"report                 {page}")
    if folder == SAMPLE:
        click.echo(SAMPLE_NOTICE)


@command()
@click.argument("runs", type=PATH, nargs=-1, required=True)
@click.option("--out", type=PATH, required=True, metavar="RUN", help="The run folder to make.")
@overwrite_option
@plugin_option()
def blend(runs: tuple[Path, ...], out: Path, overwrite: bool) -> None:
    """Make one run from several that share their folds, without training.

    A folder with only oof.csv and test.csv counts as a run.
    """
    from quora_han.runs.blend import blend_runs
    from quora_han.runs.imported import runs_or_predictions

    click.echo(blend_runs(runs_or_predictions(runs), out, overwrite).summary())
