"""Writing and checking the two generated files of the project in the current folder.

What this project has sent to Kaggle, so that an interrupted command can carry on.
"""

import json
import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from quora_han.core.errors import RunError
from quora_han.core.files import Json, folder_lock, read_versioned_json, write_json, write_text
from quora_han.core.plugins import load_plugin
from quora_han.kaggle.bundle import build_script, read_recipe
from quora_han.kaggle.recipe import (
    DEFAULT_PRESET,
    KERNEL_DEFAULTS,
    KERNEL_FILE,
    METADATA_FILE,
    Competition,
    KernelName,
    Recipe,
    kernel_metadata,
    new_recipe,
    read_competition,
    read_kernel_name,
)


def last_recipe(plugins: Sequence[Path] = ()) -> Recipe:
    """As last bundled. Without other `plugins`, it loads those that the kernel names."""
    last = read_recipe(KERNEL_FILE) if KERNEL_FILE.exists() else Recipe()
    for path in () if plugins else last.plugins:
        load_plugin(path)
    return new_recipe(last.preset, last.settings, plugins or last.plugins)


def last_name(owner: str | None = None) -> KernelName:
    """The kernel's name as last bundled, under `owner` if one is given."""
    name = read_kernel_name(METADATA_FILE) if METADATA_FILE.exists() else KernelName()
    return name if owner is None else replace(name, owner=owner)


def bundled_competition() -> Competition:
    return read_competition(METADATA_FILE) if METADATA_FILE.exists() else Competition()


def package_source() -> Path:
    """The project's own src/ when run from its root, and otherwise the installed package."""
    installed = Path(__file__).parents[1]
    local = Path("src", installed.name)
    return local if local.is_dir() else installed


def write_bundle(
    folder: Path, name: KernelName, recipe: Recipe, datasets: Sequence[str] = ()
) -> None:
    write_text(folder / KERNEL_FILE, build_script(package_source(), recipe))
    write_json(
        folder / METADATA_FILE,
        kernel_metadata(name, recipe.uses_gpu(), recipe.competition, datasets),
    )


def check_bundle(name: KernelName, recipe: Recipe, datasets: Sequence[str] = ()) -> None:
    script = build_script(package_source(), recipe)
    remedy = f"Run: {bundle_command(recipe)}"
    if not (KERNEL_FILE.exists() and METADATA_FILE.exists()):
        raise RunError(f"{KERNEL_FILE} or {METADATA_FILE} is missing from this folder. {remedy}")
    if KERNEL_FILE.read_text(encoding="utf-8") != script:
        raise RunError(f"{KERNEL_FILE} is stale. {remedy}")
    metadata = kernel_metadata(name, recipe.uses_gpu(), recipe.competition, datasets)
    if json.loads(METADATA_FILE.read_bytes()) != metadata:
        raise RunError(f"{METADATA_FILE} is stale. {remedy}")


def bundle_command(recipe: Recipe) -> str:
    words = ["quora-han", "bundle"]
    if recipe.competition != bundled_competition():
        words += ["--competition", recipe.competition.slug]
    for path in recipe.plugins:
        words += ["--plugin", str(path)]
    if "members" in recipe.settings:
        return shlex.join(words) + ", with the --config or --from-run that made it"
    if recipe.preset != DEFAULT_PRESET:
        words += ["--preset", recipe.preset]
    for key, value in recipe.settings.items():
        if KERNEL_DEFAULTS.get(key) != value:
            words += ["--set", f"{key}={value if isinstance(value, str) else json.dumps(value)}"]
    return shlex.join(words)


KAGGLE_RUNS = Path("runs/kaggle")
LEDGER_FILE = KAGGLE_RUNS / "ledger.json"
LEDGER_VERSION = 1


def read_ledger() -> Json:
    if not LEDGER_FILE.exists():
        return {"format_version": LEDGER_VERSION}
    return read_versioned_json(LEDGER_FILE, LEDGER_VERSION)


def recall(key: str) -> Any:
    return read_ledger().get(key)


def remembered_competition() -> Competition:
    """The one last named: to a download since the last bundle, or else to that bundle."""
    slug = recall("competition")
    return Competition(slug) if slug else bundled_competition()


def remember_competition(competition: Competition) -> None:
    slug = None if competition == bundled_competition() else competition.slug
    if slug != recall("competition"):
        record("competition", slug)


def record(key: str, value: Any) -> None:
    with folder_lock(KAGGLE_RUNS, wait=True):
        write_json(LEDGER_FILE, read_ledger() | {key: value})
