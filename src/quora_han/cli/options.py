"""What every command does before its own work.

Options that several commands share.
"""

from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import quora_han
from quora_han.core.config import load_settings, parse_overrides
from quora_han.core.errors import COMMAND
from quora_han.core.presets import PRESETS
from quora_han.core.sample import SAMPLE
from quora_han.core.settings import Settings


class Command(click.Command):
    def parse_args(self, context: click.Context, args: list[str]) -> list[str]:
        """Click keeps the last of a repeated option, which would leave a file unused in silence."""
        context.meta["command"] = ["quora-han", str(self.name), *args]
        given = self.make_parser(context).parse_args(list(args))[2]
        for option, times in Counter(given).items():
            if times > 1 and isinstance(option.type, click.Path) and not option.multiple:
                message = f"{option.opts[0]} takes one path, and was given {times}. Keep one."
                raise click.UsageError(message, context)
        return super().parse_args(context, args)

    def invoke(self, context: click.Context) -> Any:
        token = COMMAND.set(context.meta["command"])
        try:
            return super().invoke(context)
        finally:
            COMMAND.reset(token)


command = partial(click.command, cls=Command)


if TYPE_CHECKING:
    from quora_han.training.local import WorkerChoice


Decorator = Callable[[Callable], Callable]
PATH = click.Path(path_type=Path)
FILE = click.Path(path_type=Path, dir_okay=False)


def loaded_plugins(
    _context: click.Context, _option: click.Parameter, paths: tuple[Path, ...]
) -> tuple[Path, ...]:
    for path in dict.fromkeys(paths):
        quora_han.load_plugin(path)
    return tuple(dict.fromkeys(paths))


def plugin_option(*, expose: bool = False) -> Decorator:
    return click.option(
        "--plugin",
        "plugins",
        type=FILE,
        multiple=True,
        metavar="FILE.py",
        callback=loaded_plugins,
        expose_value=expose,
        help="Load your own networks, losses or text rules. Repeats.",
    )


vectors_option = click.option(
    "--vectors", type=PATH, multiple=True, metavar="STORE", help="A vector store. Repeats."
)
reading_option = click.option(
    "--set", "pairs", multiple=True, metavar="KEY=VALUE", help="A column, or how to read."
)
source_option = click.option(
    "--input", "source", type=PATH, help="The training table or folder, if it has moved."
)
terms_option = click.option(
    "--terms", type=FILE, help="A TOML file of groups and their terms, in place of the built-in."
)
by_option = click.option("--by", metavar="COLUMN", help="Measure bias for each of its values.")
overwrite_option = click.option("--overwrite", is_flag=True, help="Replace the run in --out.")


def training_options(command: Callable) -> Callable:
    """The data, the settings and the workers, for commands that train."""
    options = [
        click.option(
            "--input",
            "input_dir",
            type=PATH,
            metavar="PATH",
            help="A folder with train.csv, or one table.",
        ),
        click.option("--sample", is_flag=True, help="Use the packaged sample in place of --input."),
        vectors_option,
        plugin_option(),
        click.option(
            "--extra-train",
            type=FILE,
            multiple=True,
            help="More labelled rows, never scored. Repeats.",
        ),
        click.option(
            "--preset", type=click.Choice(list(PRESETS)), default="standard", show_default=True
        ),
        click.option("--config", type=FILE, help="A TOML file of settings."),
        click.option(
            "--set", "pairs", multiple=True, metavar="KEY=VALUE", help="A setting. Repeats."
        ),
        click.option(
            "--workers", type=click.IntRange(1, 256), help="Default: one a GPU, or a core."
        ),
        click.option("--scheduler", metavar="ADDRESS", help="Run the jobs on this Dask cluster."),
    ]
    for option in reversed(options):
        command = option(command)
    return command


def chosen_input(input_dir: Path | None, sample: bool) -> Path:
    if sample == (input_dir is not None):
        raise click.UsageError("Pass either --input DIR or --sample.")
    return input_dir or SAMPLE


def chosen_settings(preset: str, config: Path | None, pairs: tuple[str, ...]) -> Settings:
    return load_settings(preset, config, **parse_overrides(pairs))


def chosen_workers(workers: int | None, scheduler: str | None) -> "WorkerChoice":
    if not scheduler:
        return workers
    if workers:
        raise click.UsageError("Pass --workers or --scheduler, not both.")
    from quora_han.training.cluster import cluster_opener

    return cluster_opener(scheduler)
