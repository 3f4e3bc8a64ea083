"""Writing and checking the two generated files of the project in the current folder."""

import json
import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from quora_han.base.errors import RunError
from quora_han.base.files import write_json, write_text
from quora_han.base.logs import log
from quora_han.bundle.metadata import (
    KERNEL_FILE,
    METADATA_FILE,
    KernelName,
    kernel_metadata,
    read_kernel_name,
)
from quora_han.bundle.script import DEFAULT_PRESET, Recipe, build_script, read_recipe
from quora_han.config.load import load_settings

KAGGLE_LIMIT_SECONDS = 7200
KERNEL_DEFAULTS = {"time_budget": KAGGLE_LIMIT_SECONDS - 300}
SMOKE_SETTINGS = {"train_rows": 4000, "folds": 2, "seeds": 1, "epochs": 1}


def new_recipe(preset: str | None, settings: dict[str, Any]) -> Recipe:
    """Fill in the kernel's defaults, and check the settings now rather than on Kaggle."""
    recipe = Recipe(preset or DEFAULT_PRESET, KERNEL_DEFAULTS | settings)
    if not 0 < load_settings(recipe.preset, **recipe.settings).time_budget < KAGGLE_LIMIT_SECONDS:
        log.warning(
            "time_budget does not keep the kernel within the contest's %d seconds on a GPU.",
            KAGGLE_LIMIT_SECONDS,
        )
    return recipe


def smoke_recipe(recipe: Recipe) -> Recipe:
    return replace(new_recipe(recipe.preset, recipe.settings | SMOKE_SETTINGS), smoke=True)


def last_recipe() -> Recipe:
    last = read_recipe(KERNEL_FILE) if KERNEL_FILE.exists() else Recipe()
    return new_recipe(last.preset, last.settings)


def last_name(owner: str | None = None) -> KernelName:
    """The kernel's name as last bundled, under `owner` if one is given."""
    name = read_kernel_name(METADATA_FILE) if METADATA_FILE.exists() else KernelName()
    return name if owner is None else replace(name, owner=owner)


def package_source() -> Path:
    """The project's own src/ when run from its root, and otherwise the installed package."""
    installed = Path(__file__).parents[1]
    local = Path("src", installed.name)
    return local if local.is_dir() else installed


def write_bundle(
    folder: Path, name: KernelName, recipe: Recipe, datasets: Sequence[str] = ()
) -> None:
    write_text(folder / KERNEL_FILE, build_script(package_source(), recipe))
    write_json(folder / METADATA_FILE, kernel_metadata(name, datasets))


def check_bundle(name: KernelName, recipe: Recipe) -> None:
    script = build_script(package_source(), recipe)
    remedy = f"Run: {bundle_command(recipe)}"
    if not (KERNEL_FILE.exists() and METADATA_FILE.exists()):
        raise RunError(f"{KERNEL_FILE} or {METADATA_FILE} is missing from this folder. {remedy}")
    if KERNEL_FILE.read_text(encoding="utf-8") != script:
        raise RunError(f"{KERNEL_FILE} is stale. {remedy}")
    if json.loads(METADATA_FILE.read_bytes()) != kernel_metadata(name):
        raise RunError(f"{METADATA_FILE} is stale. {remedy}")


def bundle_command(recipe: Recipe) -> str:
    words = ["quora-han", "bundle"]
    if recipe.preset != DEFAULT_PRESET:
        words += ["--preset", recipe.preset]
    for key, value in recipe.settings.items():
        if KERNEL_DEFAULTS.get(key) != value:
            words += ["--set", f"{key}={value if isinstance(value, str) else json.dumps(value)}"]
    return shlex.join(words)
