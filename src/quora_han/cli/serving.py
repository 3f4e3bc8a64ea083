"""The commands that put a finished run to use."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import quora_han
from quora_han.base.errors import InputError
from quora_han.base.outputs import is_stdout
from quora_han.cli.command import command
from quora_han.cli.options import (
    FILE,
    PATH,
    plugin_option,
    reading_option,
    source_option,
    vectors_option,
)
from quora_han.settings.config import parse_overrides

if TYPE_CHECKING:
    from quora_han.serving.scorer import Scorer


def run_or_model(path: Path, vectors: tuple[Path, ...]) -> "Scorer":
    if not path.exists():
        raise InputError(f"{path}: not a run folder or a model's file, as nothing has that name.")
    if path.is_dir():
        return quora_han.load_run(path, vectors)
    if vectors:
        raise InputError(f"{path}: an exported model has its own vectors. Leave out --vectors.")
    return quora_han.load_model(path)


@command()
@click.argument("run", type=PATH, metavar="RUN_OR_MODEL")
@click.argument("file", type=FILE)
@click.option("--out", type=FILE, default="-", help="The CSV to write. Default: stdout.")
@click.option("--lines", is_flag=True, help="FILE has a text on each line, and no header.")
@click.option("--threshold", type=float, help="In place of the one that training chose.")
@vectors_option
@reading_option
@plugin_option()
def predict(
    run: Path, file: Path, out: Path, vectors: tuple[Path, ...], pairs: tuple[str, ...], **how: Any
) -> None:
    """Score a table of texts with a run or an exported model.

    FILE may be - for stdin. Answers then come as the rows do.
    """
    from quora_han.runs.outputs import check_output
    from quora_han.serving.predict import predict_file

    check_output(out)
    try:
        rows = predict_file(run_or_model(run, vectors), file, out, parse_overrides(pairs), **how)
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
    from quora_han.export.model import Compaction, export_run

    facts = export_run(quora_han.load_run(run, vectors), out, source, Compaction(**how))
    click.echo("\n".join(f"{name:<23}{value}" for name, value in facts.items()))
