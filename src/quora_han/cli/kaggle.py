"""The `bundle` command and the `kaggle` group."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

FOLDER = click.Path(file_okay=False, path_type=Path)
HOUR = 3600

owner_option = click.option(
    "--owner",
    metavar="NAME",
    help="Your Kaggle username. Default: the one last bundled, or else your Kaggle login.",
)
preset_option = click.option("--preset", metavar="NAME", help="The preset. Default: ensemble.")
set_option = click.option(
    "--set", "pairs", metavar="KEY=VALUE", multiple=True, help="Change one setting. Repeats."
)
version_option = click.option(
    "--version",
    "number",
    metavar="N",
    type=click.IntRange(min=1),
    help="A kernel version. Default: the one last pushed.",
)


def timeout_option(default: int, subject: str) -> Callable[..., Any]:
    return click.option(
        "--timeout",
        metavar="SECONDS",
        type=click.IntRange(min=0),
        default=default,
        show_default=True,
        help=f"How long to wait for {subject}.",
    )


@click.command()
@click.option("--owner", metavar="NAME", help="Your Kaggle username. Default: as last bundled.")
@preset_option
@set_option
@click.option("--check", is_flag=True, help="Write nothing, and fail if the files are stale.")
def bundle(owner: str | None, preset: str | None, pairs: tuple[str, ...], check: bool) -> None:
    """Write kernel/kernel.py and kernel-metadata.json from the source."""
    from quora_han.bundle.metadata import KERNEL_FILE, METADATA_FILE
    from quora_han.bundle.project import (
        check_bundle,
        last_name,
        last_recipe,
        new_recipe,
        write_bundle,
    )
    from quora_han.config.load import parse_overrides

    name = last_name(owner)
    keep_settings = check and not (preset or pairs)
    recipe = last_recipe() if keep_settings else new_recipe(preset, parse_overrides(pairs))
    if check:
        check_bundle(name, recipe)
        click.echo(f"{KERNEL_FILE} and {METADATA_FILE} are up to date.")
    else:
        write_bundle(Path(), name, recipe)
        click.echo(f"Wrote {KERNEL_FILE} and {METADATA_FILE} for {name.ref}: {recipe}")


@click.group()
def kaggle() -> None:
    """Download the data, run the kernel on Kaggle and submit its output."""


@kaggle.command()
@click.option(
    "--input", "folder", type=FOLDER, default="input", show_default=True, help="Where they go."
)
@click.option("--force", is_flag=True, help="Download again, and replace existing files.")
def download(folder: Path, force: bool) -> None:
    """Fetch and unpack the competition's files."""
    from quora_han.kaggle.download import download_competition

    download_competition(folder, force=force)
    click.echo(folder)


@kaggle.command("upload-vectors")
@click.argument("store", type=FOLDER)
@owner_option
@timeout_option(HOUR, "Kaggle to process the files")
def upload_vectors(store: Path, owner: str | None, timeout: int) -> None:
    """Upload a vector store as a private dataset, unless it is unchanged."""
    from quora_han.bundle.project import last_name
    from quora_han.kaggle.client import resolve_owner
    from quora_han.kaggle.datasets import upload_store
    from quora_han.vectors.store import open_store

    opened = open_store(store)
    click.echo(upload_store(opened, resolve_owner(last_name(owner).owner), timeout))


@kaggle.command()
@owner_option
@preset_option
@set_option
@click.option(
    "--smoke", is_flag=True, help="Train on a few thousand rows, to prove the set-up in minutes."
)
@click.option(
    "--vectors",
    "stores",
    metavar="STORE",
    type=FOLDER,
    multiple=True,
    help="Attach this store, uploading it if needed. May bar the version from scoring. Repeats.",
)
@click.option("--resume", is_flag=True, help="Push nothing: follow an earlier version again.")
@version_option
@click.option(
    "--input",
    "input_dir",
    type=FOLDER,
    default="input",
    show_default=True,
    help="The submission's ids are checked against test.csv here, if there is one.",
)
@timeout_option(6 * HOUR, "the kernel, queue included")
def push(
    owner: str | None,
    preset: str | None,
    pairs: tuple[str, ...],
    smoke: bool,
    stores: tuple[Path, ...],
    resume: bool,
    number: int | None,
    input_dir: Path,
    timeout: int,
) -> None:
    """Bundle, run the kernel on Kaggle, then download and check its output.

    Without --preset or --set, it keeps the settings last bundled. It submits nothing.
    """
    if resume and (owner or preset or pairs or smoke or stores):
        raise click.UsageError("--resume pushes nothing, so it takes no options for a new version.")
    if number and not resume:
        raise click.UsageError("--version goes with --resume. Kaggle numbers new versions itself.")

    from quora_han.bundle.project import last_name, last_recipe, new_recipe
    from quora_han.config.load import parse_overrides
    from quora_han.kaggle.kernels import follow_version, known_version
    from quora_han.kaggle.push import push_project

    if resume:
        version = known_version(number)
    else:
        recipe = new_recipe(preset, parse_overrides(pairs)) if preset or pairs else last_recipe()
        version = push_project(last_name(owner), recipe, stores, smoke=smoke, timeout=timeout)
    click.echo(follow_version(version, input_dir, timeout))


@kaggle.command()
@version_option
@click.option("--message", "-m", default="", help="A note for Kaggle's list of submissions.")
@click.option("--again", is_flag=True, help="Spend a submission even if this version has had one.")
@timeout_option(3 * HOUR, "the score")
def submit(number: int | None, message: str, again: bool, timeout: int) -> None:
    """Submit a finished version and print its score. This spends one of the day's submissions."""
    from quora_han.kaggle.kernels import known_version
    from quora_han.kaggle.submissions import submit_version

    click.echo(submit_version(known_version(number), message, timeout, again=again))
