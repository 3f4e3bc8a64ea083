"""The commands that make vector stores, runs and studies.

Each imports its work only when it runs, so that `--help` stays quick.
"""

import math
import threading
import time
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click

import quora_han
from quora_han.cli.options import (
    FILE,
    PATH,
    chosen_input,
    chosen_settings,
    chosen_workers,
    command,
    overwrite_option,
    plugin_option,
    training_options,
)
from quora_han.core.cache import cached_path
from quora_han.core.config import parse_overrides
from quora_han.core.errors import RunError
from quora_han.core.logs import log, log_only_to
from quora_han.core.process import process_start
from quora_han.core.sample import SAMPLE, SAMPLE_NOTICE
from quora_han.core.watchdog import Watchdog

# This much of a time budget is kept back for the report.
REPORT_SECONDS = 12.0
# The report is begun only if there is time for its charts.
CHART_SECONDS = 6.0
CHART_SECONDS_PER_ROW = 4e-6
# It is abandoned this long before the deadline, so that the process can still end.
EXIT_SECONDS = 4.0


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
    from quora_han.data.vector_sets import build_glove_store, locate_vector_file
    from quora_han.data.vector_store import GLOVE_STORE, build_store

    if str(source) == "glove" and not source.is_file():
        click.echo(build_glove_store(out or cached_path(GLOVE_STORE), member).path)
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
    preset: str | None,
    config: Path | None,
    pairs: tuple[str, ...],
    workers: int | None,
    scheduler: str | None,
    no_report: bool,
    **options: Any,
) -> None:
    """Cross-validate a model, and write any submission.

    \b
    Your own table, with its columns found or named:
      quora-han train --input tickets.csv --out runs/first
      quora-han train --input tickets.csv --text body --label team --out runs/b

    \b
    A competition's folder, by its metric:
      quora-han train --input input --metric auc --preset best --out runs/best

    \b
    A quick trial of one setting:
      quora-han train --sample --set cell=lstm --set folds=2 --out runs/trial
    """
    from quora_han.training.local import default_settings
    from quora_han.training.results import aligned

    folder = chosen_input(input_dir, sample)
    # `make submit` is for Quora's contest first, and that bars the encoder of the preset `quick`.
    if preset or config or (options["require_test"] and holds_quora_files(folder, pairs)):
        settings = chosen_settings(folder, preset, config, pairs)
    else:
        resumed = options["out"] if options["resume"] else None
        is_taught = bool(options["teacher"])
        overrides = parse_overrides(pairs)
        settings = default_settings(folder, options["vectors"], resumed, is_taught, overrides)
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
    if not no_report and (page := report_if_possible(run, started)):
        click.echo(aligned([("report", str(page))]))
    if folder == SAMPLE:
        click.echo(SAMPLE_NOTICE)


def holds_quora_files(folder: Path, pairs: tuple[str, ...]) -> bool:
    """Whether the input has the columns of Quora's contest."""
    from quora_han.data.inputs import InputTables, is_quora

    with log_only_to():  # Training reads the tables again, and says what it finds.
        tables = InputTables(folder, chosen_settings(folder, None, None, pairs), require_test=True)
    return is_quora(tables.settings)


def report_if_possible(run: "quora_han.Run", started: float) -> Path | None:
    """Write the report after training. It may neither fail the run nor break its time budget."""
    deadline = started + (run.settings.time_budget or math.inf)
    page = None
    obstacle = "the time budget left no room for it"

    def write() -> None:
        nonlocal page, obstacle
        try:
            page = quora_han.write_report(run, deadline=deadline)
        except Exception as error:
            obstacle = f"it failed with {error!r}"

    needed = CHART_SECONDS + CHART_SECONDS_PER_ROW * run.metrics["rows"]["train"]
    if deadline == math.inf:
        write()
    elif time.monotonic() + needed <= deadline:
        # A thread can be left behind, if the machine turns out to be too slow.
        writer = threading.Thread(target=write, daemon=True)
        writer.start()
        writer.join(deadline - EXIT_SECONDS - time.monotonic())
    if page is None:
        log.warning("the run has no report: %s. `quora-han report %s` makes it", obstacle, run.path)
    return page


@command()
@click.argument("runs", type=PATH, nargs=-1, required=True)
@click.option("--out", type=PATH, required=True, metavar="RUN", help="The run folder to make.")
@overwrite_option
@plugin_option()
def blend(runs: tuple[Path, ...], out: Path, overwrite: bool) -> None:
    """Make one run from several that share their folds, without training.

    A folder with only oof.csv and test.csv counts as a run.
    """
    from quora_han.training.blending import blend_runs
    from quora_han.training.imported import runs_or_predictions

    click.echo(blend_runs(runs_or_predictions(runs), out, overwrite).summary())


@command()
@click.option("--out", type=PATH, required=True, metavar="STUDY", help="The study's folder.")
@click.option(
    "--trials",
    type=click.IntRange(1, 100_000),
    default=20,
    show_default=True,
    help="How many the study should hold in all.",
)
@click.option(
    "--search",
    multiple=True,
    metavar="KEY=RANGE",
    help="Search only this, such as units=32..128 or cell=gru,lstm. Repeats.",
)
@training_options
def tune(
    input_dir: Path | None,
    sample: bool,
    preset: str | None,
    config: Path | None,
    pairs: tuple[str, ...],
    workers: int | None,
    scheduler: str | None,
    **options: Any,
) -> None:
    """Search the settings, and write the best as a config file.

    A setting given with --set is not searched. The same command again resumes the study.
    """
    folder = chosen_input(input_dir, sample)
    settings = chosen_settings(folder, preset, config, pairs)
    if not find_spec("optuna"):
        raise RunError("tune needs Optuna. Install it with `pip install '.[tune]'`.")
    from quora_han.training.tuning import tune_settings

    if folder == SAMPLE:
        log.warning(SAMPLE_NOTICE)
    summary = tune_settings(
        folder,
        settings=settings,
        fixed=parse_overrides(pairs).keys(),
        workers=chosen_workers(workers, scheduler),
        **options,
    )
    click.echo(summary)
