"""The commands that use finished runs: to predict, to export, and to look into them.

Each imports its work only when it runs, so that `--help` stays quick.
"""

import json
from itertools import zip_longest
from pathlib import Path
from typing import Any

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
from quora_han.core.errors import InputError, RunError, brief_list, counted
from quora_han.core.files import is_stdout, write_output
from quora_han.core.logs import log
from quora_han.core.settings import RunSettings, text_columns


@command()
@click.argument("run", type=PATH, metavar="RUN_OR_MODEL")
@click.argument("file", type=PATH)
@click.option("--out", type=FILE, default="-", help="The CSV to write. Default: stdout.")
@click.option("--lines", is_flag=True, help="FILE has a text on each line, and no header.")
@click.option(
    "--threshold",
    type=float,
    help="In place of the one that training chose. With many classes, abstain below it.",
)
@click.option(
    "--top",
    type=click.IntRange(1),
    metavar="K",
    help="Write the K likeliest classes, in place of a column for each.",
)
@click.option("--keep", multiple=True, metavar="A,B", help="Copy these columns of FILE. Repeats.")
@vectors_option
@shorthand_options("text", "pair")
@reading_option
@plugin_option()
def predict(
    run: Path,
    file: Path,
    out: Path,
    lines: bool,
    vectors: tuple[Path, ...],
    pairs: tuple[str, ...],
    **form: Any,
) -> None:
    """Score a table of texts with a run or an exported model.

    FILE may be - for stdin. Answers then come as the rows do.
    """
    from quora_han.serving.predict import AnswerForm, predict_file
    from quora_han.training.outputs import check_output
    from quora_han.training.run import as_scorer

    model = as_scorer(run, vectors)
    check_output(out, model, [file, *vectors])
    try:
        rows = predict_file(model, file, out, parse_overrides(pairs), lines, AnswerForm(**form))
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
    """Write a run as one file, ready to serve.

    It predicts without TensorFlow or the vector store.
    """
    from quora_han.training.export import Compaction, export_run

    facts = export_run(quora_han.load_run(run, vectors), out, source, Compaction(**how))
    click.echo("\n".join(f"{name:<23}{value}" for name, value in facts.items()))


@command()
@click.argument("run", type=PATH, metavar="RUN_OR_MODEL")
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
    """Show how each word of a text moves the answer.

    A run with attention shows that too. SECOND is for a model of pairs.
    """
    from quora_han.analysis.pages import render
    from quora_han.analysis.terminal import print_explanation
    from quora_han.training.outputs import check_output
    from quora_han.training.run import as_scorer

    loaded = as_scorer(run, vectors)
    if html:
        check_output(html, loaded, vectors)
    texts = [text] if second is None else [text, second]
    explanation = quora_han.explain(
        loaded, named_cells(loaded.settings, texts, features), class_name
    )
    if html:
        write_output(html, render("explanation_page.html", explanation=explanation))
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
    from quora_han.analysis.mistakes import write_mistakes

    wrong, doubted = write_mistakes(quora_han.load_run(run), out, source)
    doubts = counted(doubted, "of them a likely label error", "of them likely label errors")
    click.echo(f"{out}: {counted(wrong, 'mistake')}, {doubts}", err=is_stdout(out))


@command()
@click.argument("folder", type=PATH, default="runs", metavar="[DIR]")
@plugin_option()
def runs(folder: Path) -> None:
    """List the runs in DIR, by default runs/, with the settings that differ."""
    from quora_han.analysis.listing import list_runs

    click.echo(list_runs(folder))


@command()
@click.argument("run", type=PATH, metavar="RUN_OR_MODEL")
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
    """Score a run or an exported model on a labelled table."""
    from quora_han.analysis.bias import Grouping
    from quora_han.analysis.evaluation import evaluate_file, evaluation_summary
    from quora_han.training.run import as_scorer

    grouping = Grouping(**how)
    result = evaluate_file(as_scorer(run, vectors), file, parse_overrides(pairs), grouping)
    click.echo(json.dumps(result, indent=1) if as_json else evaluation_summary(result, grouping))


@command()
@click.argument("paths", type=PATH, nargs=-1, required=True, metavar="RUNS...")
@click.option(
    "--on",
    "table",
    type=PATH,
    metavar="FILE",
    help="Score runs or exported models on this labelled table.",
)
@click.option("--fail-if-worse", is_flag=True, help="Exit with 1 if one is clearly worse.")
@vectors_option
@shorthand_options("text", "pair", "label")
@reading_option
@plugin_option()
def compare(
    paths: tuple[Path, ...],
    table: Path | None,
    fail_if_worse: bool,
    vectors: tuple[Path, ...],
    pairs: tuple[str, ...],
) -> None:
    """Set runs beside the first, and tell progress from noise."""
    if vectors and not table:
        raise click.UsageError("--vectors is for scoring a table. Name one with --on.")
    models = [
        quora_han.load_run(path, vectors) if vectors and path.is_dir() else path for path in paths
    ]
    comparison = quora_han.compare(*models, on=table, **parse_overrides(pairs))
    click.echo(comparison)
    worse = comparison.scores.index[comparison.scores["verdict"] == "worse"].tolist()
    if fail_if_worse and worse:
        raise RunError(f"clearly worse than {paths[0]}: {brief_list(worse)}.")


@command()
@click.argument("run", type=PATH, metavar="RUN_OR_MODEL")
@click.argument("file", type=PATH)
@click.option(
    "--rows", type=click.IntRange(1), default=200, show_default=True, help="How many to pick."
)
@click.option("--out", type=FILE, default="-", help="The CSV to write. Default: stdout.")
@click.option(
    "--skip",
    type=PATH,
    multiple=True,
    metavar="FILE",
    help="Leave out this table's texts, as those of training are. Repeats.",
)
@vectors_option
@shorthand_options("text", "pair")
@reading_option
@plugin_option()
def suggest(
    run: Path,
    file: Path,
    rows: int,
    out: Path,
    skip: tuple[Path, ...],
    vectors: tuple[Path, ...],
    pairs: tuple[str, ...],
) -> None:
    """Pick the rows of a table that are most worth labelling next.

    Fill in their labels, and pass the file to `train --extra-train`.
    """
    from quora_han.analysis.suggest import write_suggestions
    from quora_han.training.outputs import check_output
    from quora_han.training.run import as_scorer

    model = as_scorer(run, vectors)
    check_output(out, model, [file, *skip, *vectors])
    picked = write_suggestions(model, file, out, rows, parse_overrides(pairs), skip)
    if not is_stdout(out):
        click.echo(f"{out}: {counted(picked, 'row')} to label")
