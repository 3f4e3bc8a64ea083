"""The `bundle` command and the `kaggle` group.

Each function imports what it needs itself, so that `--help` loads no numpy.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import quora_han
from quora_han.cli.options import (
    FILE,
    SHORTHANDS,
    Command,
    Decorator,
    command,
    plugin_option,
    shorthand_options,
)
from quora_han.core.config import load_settings, parse_overrides
from quora_han.core.logs import log, printable

if TYPE_CHECKING:
    from quora_han.kaggle.recipe import Competition, Recipe


FOLDER = click.Path(file_okay=False, path_type=Path)
HOUR = 3600  # In seconds.
QUEUE_SECONDS = 4 * HOUR  # What a push allows for Kaggle's queue, beside the run itself.
SCORING_SECONDS = 3 * HOUR  # What a submission allows, beside any second run of the kernel.

owner_option = click.option(
    "--owner",
    metavar="NAME",
    help="Your Kaggle username. Default: the one last bundled, or else your Kaggle login.",
)
competition_option = click.option(
    "--competition", "slug", metavar="SLUG", help="Default: the one last named, or else Quora's."
)
version_option = click.option(
    "--version",
    "number",
    metavar="N",
    type=click.IntRange(min=1),
    help="A kernel version. Default: the one last pushed.",
)


def timeout_option(subject: str, default: str) -> Decorator:
    """The --timeout option of a command that waits for `subject`. Unless given, it is None."""
    return click.option(
        "--timeout",
        metavar="SECONDS",
        type=click.IntRange(min=0),
        help=f"How long to wait for {subject}. Default: {default}.",
    )


def seconds(timeout: int | None, default: float) -> float:
    """The --timeout if it was given, since 0 is a choice too, or else the default."""
    return default if timeout is None else timeout


def recipe_options(function: Callable[..., Any]) -> Callable[..., Any]:
    """Add the options that `RecipeOptions` holds."""
    options = [
        click.option(
            "--starter", is_flag=True, help="Use kernel/starter.py in place of the full kernel."
        ),
        click.option("--preset", metavar="NAME", help="The preset. Default: ensemble."),
        click.option("--config", type=FILE, help="Ship the settings that `train --config` uses."),
        click.option("--from-run", type=FOLDER, metavar="RUN", help="Ship this run's settings."),
        click.option(
            "--set",
            "pairs",
            metavar="KEY=VALUE",
            multiple=True,
            help="Change one setting. Repeats.",
        ),
        click.option(
            "--kaggle-model", metavar="HANDLE", help="Use an encoder that Kaggle hosts: no upload."
        ),
        click.option(
            "--docker-image", metavar="NAME", help='Pin the image on Kaggle, until it is set to "".'
        ),
        shorthand_options(*SHORTHANDS),
        plugin_option(expose=True),
    ]
    for option in reversed(options):
        function = option(function)
    return function


@dataclass(frozen=True)
class RecipeOptions:
    """The options of `bundle` and `push` that say what the kernel trains."""

    starter: bool
    preset: str | None
    config: Path | None
    from_run: Path | None
    pairs: tuple[str, ...]
    plugins: tuple[Path, ...]
    kaggle_model: str | None
    docker_image: str | None

    def for_full_kernel(self) -> list[str]:
        """The names of the given options that only the full kernel takes."""
        values = {
            "--preset": self.preset,
            "--config": self.config,
            "--from-run": self.from_run,
            "--set": self.pairs,
            "--plugin": self.plugins,
            "--kaggle-model": self.kaggle_model,
        }
        return [name for name, value in values.items() if value]

    def recipe(self, competition: "Competition", *, keep_last: bool) -> "Recipe":
        """What the options ask for. With `keep_last`, no options mean what was last bundled."""
        from quora_han.kaggle.metadata import warn_of_edits
        from quora_han.kaggle.project import (
            last_bundled,
            own_metadata,
            remembered_rules,
            starter_recipe,
        )
        from quora_han.kaggle.recipe import for_competition, with_kaggle_model

        given = self.for_full_kernel()
        if self.starter and given:
            raise not_for_the_starter(given[0])
        if self.starter or (keep_last and not given and last_bundled().starter):
            recipe = starter_recipe()
        else:
            recipe = self.full_recipe(competition, keep_last)
            changes = remembered_rules(competition).changes_to(recipe.combined())
            recipe = replace(recipe, settings=recipe.settings | changes)
        if self.kaggle_model is not None:
            recipe = with_kaggle_model(recipe, self.kaggle_model)
        recipe = for_competition(replace(recipe, docker_image=self.docker_image), competition)
        warn_of_edits(own_metadata(), recipe)
        return recipe

    def full_recipe(self, competition: "Competition", keep_last: bool) -> "Recipe":
        """The full kernel's settings: from a run, a config, the last bundle or a preset."""
        from quora_han.kaggle.project import last_recipe, without_other_rules
        from quora_han.kaggle.recipe import new_recipe, tested_recipe, warn_of_other_vectors

        if self.from_run and (self.preset or self.config):
            raise click.UsageError("--from-run brings all its settings. Change them with --set.")
        overrides = parse_overrides(self.pairs)
        if self.from_run:
            run = quora_han.load_run(self.from_run)
            if competition.is_quora:
                warn_of_other_vectors(run.record["vectors"])
            if run.record.get("teacher"):
                log.warning("The run learned from another run, which the kernel will not have.")
            return tested_recipe(run.settings, overrides, self.plugins)
        if self.config:
            settings = load_settings(self.preset or "standard", self.config)
            return tested_recipe(settings, overrides, self.plugins)
        if keep_last and not (self.preset or self.pairs):
            return without_other_rules(last_recipe(self.plugins), competition)
        return new_recipe(self.preset, overrides, self.plugins)


def not_for_the_starter(option: str) -> click.UsageError:
    """The error for an option that only the full kernel takes."""
    shorthands = ", and nor does a shorthand for it, such as --metric" if option == "--set" else ""
    return click.UsageError(
        f"{option} does not apply to the starter{shorthands}. It is sent as it is: edit the "
        "constants at the top of kernel/starter.py, or go back to the full kernel with "
        "`quora-han bundle`."
    )


def chosen_competition(slug: str | None) -> "Competition":
    """The competition that --competition names, or else the one last named."""
    from quora_han.kaggle.project import remembered_competition
    from quora_han.kaggle.recipe import Competition

    return remembered_competition() if slug is None else Competition(slug)


@command()
@click.option("--owner", metavar="NAME", help="Your Kaggle username. Default: as last bundled.")
@competition_option
@recipe_options
@click.option("--check", is_flag=True, help="Write nothing, and fail if the files are stale.")
def bundle(owner: str | None, slug: str | None, check: bool, **choices: Any) -> None:
    """Write kernel/kernel.py and kernel-metadata.json from the source."""
    from quora_han.kaggle.metadata import METADATA_FILE
    from quora_han.kaggle.project import (
        bundled_competition,
        check_bundle,
        last_name,
        remember_competition,
        write_bundle,
    )
    from quora_han.kaggle.push import usual_datasets

    competition = bundled_competition() if check and not slug else chosen_competition(slug)
    name = last_name(owner)
    recipe = RecipeOptions(**choices).recipe(competition, keep_last=check)
    files = str(METADATA_FILE) if recipe.starter else f"{recipe.code_file} and {METADATA_FILE}"
    if check:
        check_bundle(name, recipe, usual_datasets(recipe))
        click.echo(f"{files} {'is' if recipe.starter else 'are'} up to date: {recipe}")
    else:
        write_bundle(Path(), name, recipe, usual_datasets(recipe))
        remember_competition(competition)
        click.echo(f"Wrote {files} for {name.ref}: {recipe}")


@click.group()
def kaggle() -> None:
    """Download the data, run the kernel on Kaggle and submit its output."""


@kaggle.command(cls=Command)
@click.option(
    "--input", "folder", type=FOLDER, default="input", show_default=True, help="Where they go."
)
@click.option("--force", is_flag=True, help="Download again, and replace existing files.")
@competition_option
def download(folder: Path, force: bool, slug: str | None) -> None:
    """Fetch and unpack the competition's files."""
    from quora_han.kaggle.datasets import download_competition
    from quora_han.kaggle.project import remember_competition

    competition = chosen_competition(slug)
    download_competition(folder, competition, force=force)
    remember_competition(competition)
    click.echo(folder)


@kaggle.command("upload-vectors", cls=Command)
@click.argument("store", type=FOLDER)
@owner_option
@timeout_option("Kaggle to process the files", "an hour")
def upload_vectors(store: Path, owner: str | None, timeout: int | None) -> None:
    """Upload a vector store as a private dataset, unless it is unchanged."""
    from quora_han.data.vector_store import open_store
    from quora_han.kaggle.client import resolve_owner
    from quora_han.kaggle.datasets import store_upload, upload_dataset
    from quora_han.kaggle.project import last_name

    upload = store_upload(open_store(store))
    account = resolve_owner(last_name(owner).owner)
    click.echo(upload_dataset(upload, account, seconds(timeout, HOUR)))


@kaggle.command(cls=Command)
@owner_option
@competition_option
@recipe_options
@click.option(
    "--smoke", is_flag=True, help="Train on a few thousand rows, to prove the set-up in minutes."
)
@click.option(
    "--vectors",
    "stores",
    metavar="STORE",
    type=FOLDER,
    multiple=True,
    help="Attach this store, uploading it if needed. Quora may refuse to score that. Repeats.",
)
@click.option("--resume", is_flag=True, help="Push nothing: follow an earlier version again.")
@version_option
@click.option(
    "--input",
    "input_dir",
    type=FOLDER,
    default="input",
    show_default=True,
    help="The submission is checked against the competition's files here, if there are any.",
)
@click.option("--dry-run", is_flag=True, help="Say what would be sent and spent, and stop there.")
@timeout_option("the kernel", "its time_budget, and 4 hours for the queue")
def push(
    owner: str | None,
    slug: str | None,
    smoke: bool,
    stores: tuple[Path, ...],
    resume: bool,
    number: int | None,
    input_dir: Path,
    dry_run: bool,
    timeout: int | None,
    **choices: Any,
) -> None:
    """Bundle, run the kernel on Kaggle, then download and check its output.

    Unless given settings, it keeps the kernel and settings last bundled. It submits nothing.
    """
    if resume and (owner or slug or smoke or stores or dry_run or any(choices.values())):
        raise click.UsageError("--resume pushes nothing, so it takes no options for a new version.")
    if number and not resume:
        raise click.UsageError("--version goes with --resume. Kaggle numbers new versions itself.")

    from quora_han.kaggle.dry_run import describe_push
    from quora_han.kaggle.project import last_name
    from quora_han.kaggle.push import follow_version, known_version, push_project

    if resume:
        version = known_version(number)
    else:
        recipe = RecipeOptions(**choices).recipe(chosen_competition(slug), keep_last=True)
        if recipe.starter and (smoke or stores):
            raise not_for_the_starter("--smoke" if smoke else "--vectors")
        name = last_name(owner)
        if dry_run:
            click.echo(printable(describe_push(name, recipe, stores, smoke=smoke)))
            return
        for_uploads = seconds(timeout, QUEUE_SECONDS)
        version = push_project(name, recipe, stores, smoke=smoke, timeout=for_uploads)
    wait = seconds(timeout, QUEUE_SECONDS + version.longest_run())
    click.echo(follow_version(version, input_dir, wait))


@kaggle.command(cls=Command)
@version_option
@click.option("--message", "-m", default="", help="A note for Kaggle's list of submissions.")
@click.option("--again", is_flag=True, help="Spend a submission even if this version has had one.")
@timeout_option("the score", "3 hours, and a kernel's time_budget")
@competition_option
@click.option("--run", type=FOLDER, metavar="RUN", help="Upload this run's submission.csv instead.")
def submit(
    number: int | None,
    message: str,
    again: bool,
    timeout: int | None,
    slug: str | None,
    run: Path | None,
) -> None:
    """Submit a finished version and print its score. This spends one of the day's submissions."""
    if run and number:
        raise click.UsageError("Pass --run or --version, not both.")
    from quora_han.kaggle.project import remember_competition
    from quora_han.kaggle.push import known_version
    from quora_han.kaggle.submissions import file_entry, submit_entry, version_entry

    if run:
        entry = file_entry(run, chosen_competition(slug))
        remember_competition(entry.competition)
        wait = seconds(timeout, SCORING_SECONDS)
    else:
        version = known_version(number, slug)
        entry = version_entry(version)
        # Kaggle may run the kernel again, on rows that it keeps hidden.
        wait = seconds(timeout, SCORING_SECONDS + version.longest_run())
    click.echo(submit_entry(entry, message, wait, again=again))
