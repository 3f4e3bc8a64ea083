"""The commands that look into runs, and search for better settings."""

import json
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click

import quora_han
from quora_han.base.errors import RunError
from quora_han.base.logs import log
from quora_han.base.outputs import is_stdout
from quora_han.cli.command import command
from quora_han.cli.options import (
    FILE,
    PATH,
    by_option,
    chosen_input,
    chosen_settings,
    chosen_workers,
    plugin_option,
    reading_option,
    source_option,
    terms_option,
    training_options,
    vectors_option,
)
from quora_han.locations import SAMPLE, SAMPLE_NOTICE
from quora_han.settings.config import parse_overrides


@command()
@click.argument("run", type=PATH)
@click.argument("text")
@click.option("--json", "as_json", is_flag=True, help="Print JSON in place of colours.")
@click.option(
    "--class", "class_name", metavar="NAME", help="Default: the positive or predicted one."
)
@click.option("--html", type=FILE, help="Also write the heat map as a page.")
@vectors_option
@plugin_option()
def explain(
    run: Path,
    text: str,
    as_json: bool,
    class_name: str | None,
    html: Path | None,
    vectors: tuple[Path, ...],
) -> None:
    """Show a question's attention, and each word's effect."""
    from quora_han.analysis.explain.explanation import write_heat_map
    from quora_han.analysis.explain.terminal import print_explanation

    explanation = quora_han.explain(quora_han.load_run(run, vectors), text, class_name)
    if html:
        write_heat_map(explanation, html)
        log.info("wrote %s", html)
    if as_json:
        click.echo(json.dumps(explanation.to_dict(), indent=1))
    else:
        print_explanation(explanation)


@command()
@click.argument("run", type=PATH)
@click.option("--out", type=FILE, help="The page to write. Default: RUN/report.html.")
@terms_option
@by_option
@source_option
@vectors_option
@plugin_option()
def report(run: Path, out: Path | None, vectors: tuple[Path, ...], **how: Any) -> None:
    """Write one page of a run's scores, curves, bias and mistakes."""
    click.echo(quora_han.write_report(quora_han.load_run(run, vectors), out, **how))


@command()
@click.argument("run", type=PATH)
@click.option("--out", type=FILE, required=True, help="The CSV to write, or - for stdout.")
@source_option
@plugin_option()
def mistakes(run: Path, out: Path, source: Path | None) -> None:
    """Write every out-of-fold mistake with its text, the worst first."""
    from quora_han.analysis.mistakes import write_mistakes

    wrong, doubted = write_mistakes(quora_han.load_run(run), out, source)
    click.echo(
        f"{out}: {wrong} mistakes, {doubted} of them likely label errors", err=is_stdout(out)
    )


@command()
@click.argument("folder", type=PATH, default="runs", metavar="[DIR]")
@plugin_option()
def runs(folder: Path) -> None:
    """List the runs in DIR, by default runs/, with the settings that differ."""
    from quora_han.analysis.listing import list_runs

    click.echo(list_runs(folder))


@command()
@click.argument("run", type=PATH)
@click.argument("file", type=FILE)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@terms_option
@by_option
@vectors_option
@reading_option
@plugin_option()
def evaluate(
    run: Path,
    file: Path,
    as_json: bool,
    vectors: tuple[Path, ...],
    pairs: tuple[str, ...],
    **how: Any,
) -> None:
    """Score a run on a labelled table, with an interval and each group's bias."""
    from quora_han.analysis.bias import Grouping
    from quora_han.analysis.evaluation import evaluate_file, evaluation_summary

    loaded = quora_han.load_run(run, vectors)
    result = evaluate_file(loaded, file, parse_overrides(pairs), Grouping(**how))
    click.echo(json.dumps(result, indent=1) if as_json else evaluation_summary(result))


@command()
@click.argument("folders", type=PATH, nargs=-1, required=True, metavar="RUNS...")
@plugin_option()
def compare(folders: tuple[Path, ...]) -> None:
    """Set runs beside the first, and tell progress from noise."""
    click.echo(quora_han.compare(*folders))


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
    preset: str,
    config: Path | None,
    pairs: tuple[str, ...],
    workers: int | None,
    scheduler: str | None,
    **options: Any,
) -> None:
    """Search the settings, and write the best as a config file.

    A setting given with --set is not searched. The same command again resumes the study.
    """
    folder, settings = chosen_input(input_dir, sample), chosen_settings(preset, config, pairs)
    if not find_spec("optuna"):
        raise RunError("tune needs Optuna. Install it with `pip install '.[tune]'`.")
    from quora_han.tuning.study import tune_settings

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
