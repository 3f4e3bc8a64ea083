"""The commands that use finished runs: to predict, to export, and to look into them.

Each imports its work only when it runs, so that `--help` stays quick.
"""

import json
from itertools import zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import quora_han
from quora_han.cli.options import (
    FILE,
    PATH,
    by_option,
    command,
    plugin_option,
    reading_option,
    shorthand_options,
    source_option,
    terms_option,
    vectors_option,
)
from quora_han.core.config import parse_overrides
from quora_han.core.errors import InputError, brief_list
from quora_han.core.files import is_stdout
from quora_han.core.logs import log
from quora_han.core.settings import RunSettings, text_columns

if TYPE_CHECKING:
    from quora_han.serving.predict import Scorer


def run_or_model(path: Path, vectors: tuple[Path, ...]) -> "Scorer":
    """Open a run's folder, or an exported model's file."""
    if not path.exists():
        raise InputError(f"{path}: not a run folder or a model's file, as nothing has that name.")
    if path.is_dir():
        return quora_han.load_run(path, vectors)
    if vectors:
        raise InputError(f"{path}: an exported model has its own vectors. Leave out --vectors.")
    return quora_han.load_model(path)


@command()
@click.argument("run", type=PATH, metavar="RUN_OR_MODEL")
@click.argument("file", type=PATH)
@click.option("--out", type=FILE, default="-", help="The CSV to write. Default: stdout.")
@click.option("--lines", is_flag=True, help="FILE has a text on each line, and no header.")
@click.option("--threshold", type=float, help="In place of the one that training chose.")
@vectors_option
@shorthand_options("text", "pair")
@reading_option
@plugin_option()
def predict(
    run: Path, file: Path, out: Path, vectors: tuple[Path, ...], pairs: tuple[str, ...], **how: Any
) -> None:
    """Score a table of texts with a run or an exported model.

    FILE may be - for stdin. Answers then come as the rows do.
    """
    from quora_han.serving.predict import predict_file
    from quora_han.training.outputs import check_output

    model = run_or_model(run, vectors)
    check_output(out, model, [file, *vectors])
    try:
        rows = predict_file(model, file, out, parse_overrides(pairs), **how)
    except BrokenPipeError:  # The reader has all that it wants, as `head` has.
        return
    if not is_stdout(out):
        click.echo(f"{out}: {rows} rows")


@command()
@click.argument("run", type=PATH)
@click.option("--out", type=FILE, required=True, metavar="MODEL", help="The file to write.")
@click.option(
    "--words",
    type=click.IntRange(0),
    default=100_000,
    show_default=True,
    help="The store's commonest words to keep, beside those of training.",
)
@click.option(
    "--precision",
    type=click.Choice(["int8", "float16", "float32"]),
    default="float16",
    show_default=True,
    help="Of the vectors.",
)
@click.option("--fold", type=click.IntRange(0), help="Keep only this fold's models, for speed.")
@source_option
@vectors_option
@plugin_option()
def export(
    run: Path, out: Path, source: Path | None, vectors: tuple[Path, ...], **how: Any
) -> None:
    """Write a run as one file that predicts without TensorFlow or the vector store."""
    from quora_han.training.export import Compaction, export_run

    facts = export_run(quora_han.load_run(run, vectors), out, source, Compaction(**how))
    click.echo("\n".join(f"{name:<23}{value}" for name, value in facts.items()))


@command()
@click.argument("run", type=PATH)
@click.argument("text")
@click.argument("second", required=False)
@click.option(
    "--feature",
    "features",
    multiple=True,
    metavar="NAME=VALUE",
    help="A side column's value. Repeats.",
)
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
    second: str | None,
    features: tuple[str, ...],
    as_json: bool,
    class_name: str | None,
    html: Path | None,
    vectors: tuple[Path, ...],
) -> None:
    """Show a question's attention, and each word's effect. SECOND is for a run on pairs."""
    from quora_han.analysis.explanation import print_explanation, write_heat_map
    from quora_han.training.outputs import check_output

    loaded = quora_han.load_run(run, vectors)
    if html:
        check_output(html, loaded, vectors)
    texts = [text] if second is None else [text, second]
    explanation = quora_han.explain(
        loaded, named_cells(loaded.settings, texts, features), class_name
    )
    if html:
        write_heat_map(explanation, html)
        log.info("wrote %s", html)
    if as_json:
        click.echo(json.dumps(explanation.to_dict(), indent=1))
    else:
        print_explanation(explanation)


def named_cells(settings: RunSettings, texts: list[str], features: tuple[str, ...]) -> Any:
    """What `explain` takes for these texts and values of --feature. Other columns are missing."""
    if not features:
        return tuple(texts)
    if len(texts) != (len(settings.pair_columns) or 1):
        raise click.UsageError("Give SECOND for a run on pairs, and only there.")
    cells = dict(zip_longest(text_columns(settings), texts)) | dict.fromkeys(
        settings.feature_columns
    )
    for name, _, value in (feature.partition("=") for feature in features):
        if name not in settings.feature_columns:
            known = brief_list(settings.feature_columns) or "none"
            raise InputError(f"{name!r} is not a side column of the run. It has {known}.")
        cells[name] = value
    return cells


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
    from quora_han.analysis.evaluation import write_mistakes

    wrong, doubted = write_mistakes(quora_han.load_run(run), out, source)
    click.echo(
        f"{out}: {wrong} mistakes, {doubted} of them likely label errors", err=is_stdout(out)
    )


@command()
@click.argument("folder", type=PATH, default="runs", metavar="[DIR]")
@plugin_option()
def runs(folder: Path) -> None:
    """List the runs in DIR, by default runs/, with the settings that differ."""
    from quora_han.analysis.comparison import list_runs

    click.echo(list_runs(folder))


@command()
@click.argument("run", type=PATH)
@click.argument("file", type=PATH)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@terms_option
@by_option
@vectors_option
@shorthand_options("text", "pair", "label")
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
