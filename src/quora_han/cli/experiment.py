"""The commands that look into runs, and search for better settings."""

import json
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click

import quora_han
from quora_han.base.errors import RunError
from quora_han.base.logs import log
from quora_han.cli.command import command
from quora_han.cli.options import (
    FILE,
    PATH,
    chosen_input,
    chosen_settings,
    chosen_workers,
    plugin_option,
    reading_option,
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
@vectors_option
@plugin_option()
def report(run: Path, out: Path | None, vectors: tuple[Path, ...]) -> None:
    """Write one page of a run's scores, curves and mistakes."""
    click.echo(quora_han.write_report(quora_han.load_run(run, vectors), out))


@command()
@click.argument("run", type=PATH)
@click.argument("file", type=FILE)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@vectors_option
@reading_option
@plugin_option()
def evaluate(
    run: Path, file: Path, as_json: bool, vectors: tuple[Path, ...], pairs: tuple[str, ...]
) -> None:
    """Score a run on a labelled table, with an interval."""
    from quora_han.analysis.evaluation import evaluate_file, evaluation_summary

    result = evaluate_file(quora_han.load_run(run, vectors), file, parse_overrides(pairs))
    click.echo(json.dumps(result, indent=1) if as_json else evaluation_summary(result))


@command()
@click.argument("runs", type=PATH, nargs=-1, required=True)
@plugin_option()
def compare(runs: tuple[Path, ...]) -> None:
    """Set runs beside the first, and tell progress from noise."""
    click.echo(quora_han.compare(*runs))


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
