"""What the commands share: their base class, their common options, and what those choose."""

from collections import Counter
from collections.abc import Callable
from functools import partial, wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import click

from quora_han.core.config import combine_settings, parse_overrides, read_config
from quora_han.core.contest import ContestRules
from quora_han.core.errors import COMMAND
from quora_han.core.plugins import load_plugin
from quora_han.core.presets import PRESETS
from quora_han.core.process import MAX_WORKERS
from quora_han.core.python_advice import SETTING_OF_OPTION
from quora_han.core.sample import SAMPLE
from quora_han.core.settings import Settings

if TYPE_CHECKING:
    from quora_han.training.local import WorkerChoice

CommandFunction = Callable[..., Any]
Decorator = Callable[[CommandFunction], CommandFunction]

PATH = click.Path(path_type=Path)
FILE = click.Path(path_type=Path, dir_okay=False)


class Shorthand(NamedTuple):
    """How `--help` shows an option that stands for a setting."""

    metavar: str
    help: str


SHORTHANDS = {
    "text": Shorthand("COLUMN", "The column of texts. A,B joins several."),
    "pair": Shorthand("A,B", "Two columns of texts to compare with each other."),
    "features": Shorthand("A,B", "Side columns of numbers or categories, or auto."),
    "label": Shorthand("COLUMN", "The column of labels. A,B are several labels."),
    "metric": Shorthand("NAME", "What to score by, such as accuracy, auc or rmse."),
}


class Command(click.Command):
    """A command that refuses a repeated path, and lets a run record how it was started."""

    def parse_args(self, context: click.Context, args: list[str]) -> list[str]:
        """Keep the command line as it was typed, and check it before Click reads it."""
        context.meta["command"] = ["quora-han", str(self.name), *args]
        self.refuse_repeated_paths(context, args)
        return super().parse_args(context, args)

    def refuse_repeated_paths(self, context: click.Context, args: list[str]) -> None:
        """Click keeps the last of a repeated option, which would leave a file unused in silence."""
        _values, _rest, options_given = self.make_parser(context).parse_args(list(args))
        for option, times in Counter(options_given).items():
            if times > 1 and isinstance(option.type, click.Path) and not option.multiple:
                message = f"{option.opts[0]} takes one path, and was given {times}. Keep one."
                raise click.UsageError(message, context)

    def invoke(self, context: click.Context) -> Any:
        """Run the command, with its command line in `COMMAND`."""
        token = COMMAND.set(context.meta["command"])
        try:
            return super().invoke(context)
        finally:
            COMMAND.reset(token)


command = partial(click.command, cls=Command)  # Use `@command()` in place of `@click.command()`.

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


def shorthand_options(*names: str) -> Decorator:
    """Add options such as `--text`, each of which is short for one `--set`."""

    def decorate(function: CommandFunction) -> CommandFunction:
        @wraps(function)
        def with_shorthands(*, pairs: tuple[str, ...], **options: Any) -> Any:
            given = {SETTING_OF_OPTION[name]: options.pop(name) for name in names}
            for key, value in given.items():
                if value is not None and key in (pair.partition("=")[0].strip() for pair in pairs):
                    raise click.UsageError(f"{key} is given twice: by --set, and by its option.")
            added = [f"{key}={value}" for key, value in given.items() if value is not None]
            return function(pairs=(*pairs, *added), **options)

        for name in reversed(names):  # Decorators apply from the bottom up.
            metavar, help_text = SHORTHANDS[name]
            click.option(f"--{name}", metavar=metavar, help=help_text)(with_shorthands)
        return with_shorthands

    return decorate


def plugin_option(*, expose: bool = False) -> Decorator:
    """`--plugin`, which loads its files before the command runs. `expose` passes it their paths."""
    return click.option(
        "--plugin",
        "plugins",
        type=FILE,
        multiple=True,
        metavar="FILE.py",
        callback=load_plugins,
        expose_value=expose,
        help="Load your own networks, losses or text rules. Repeats.",
    )


def load_plugins(
    _context: click.Context, _option: click.Parameter, paths: tuple[Path, ...]
) -> tuple[Path, ...]:
    """Load each file once, in the order given, and return their paths."""
    distinct = tuple(dict.fromkeys(paths))
    for path in distinct:
        load_plugin(path)
    return distinct


def training_options(function: CommandFunction) -> CommandFunction:
    """Add the options for the data, the settings and the workers to a command that trains."""
    options = [
        click.option(
            "--input",
            "input_dir",
            type=PATH,
            metavar="PATH",
            help="A folder with train.csv, or one table.",
        ),
        click.option("--sample", is_flag=True, help="Use the packaged sample in place of --input."),
        shorthand_options(*SHORTHANDS),
        vectors_option,
        plugin_option(),
        click.option(
            "--extra-train",
            type=FILE,
            multiple=True,
            help="More labelled rows, never scored. Repeats.",
        ),
        click.option(
            "--preset",
            type=click.Choice(list(PRESETS)),
            help="Default: standard. Without word vectors, `train` takes quick.",
        ),
        click.option("--config", type=FILE, help="A TOML file of settings."),
        click.option(
            "--set",
            "pairs",
            multiple=True,
            metavar="KEY=VALUE",
            help="A setting. `quora-han settings` lists them. Repeats.",
        ),
        click.option(
            "--workers",
            type=click.IntRange(1, MAX_WORKERS),
            help="Default: one for each GPU, or for each core.",
        ),
        click.option("--scheduler", metavar="ADDRESS", help="Run the jobs on this Dask cluster."),
    ]
    for option in reversed(options):  # Decorators apply from the bottom up.
        function = option(function)
    return function


def chosen_input(input_dir: Path | None, sample: bool) -> Path:
    """The data that `--input` or `--sample` names. Exactly one of them must be given."""
    if input_dir is not None and not sample:
        return input_dir
    if input_dir is None and sample:
        return SAMPLE
    raise click.UsageError("Pass either --input DIR or --sample.")


def chosen_settings(
    source: Path, preset: str | None, config: Path | None, pairs: tuple[str, ...]
) -> Settings:
    """The settings that `--preset`, `--config` and `--set` give together for this input."""
    defaults = ContestRules.of_folder(source).defaults()
    from_file = read_config(config) if config else {}
    return combine_settings(preset or "standard", defaults, from_file, parse_overrides(pairs))


def chosen_workers(workers: int | None, scheduler: str | None) -> "WorkerChoice":
    """The number of local workers, None to let the machine decide, or a way to open a cluster."""
    if not scheduler:
        return workers
    if workers:
        raise click.UsageError("Pass --workers or --scheduler, not both.")
    from quora_han.training.cluster import cluster_opener

    return cluster_opener(scheduler)
