"""The Kaggle files of the project in the current folder.

The bundle is the kernel and its metadata. The ledger records what has been sent to Kaggle, so
that an interrupted command can carry on.
"""

import json
import shlex
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from quora_han.core.contest import ContestRules
from quora_han.core.errors import InputError, RunError
from quora_han.core.files import Json, folder_lock, read_versioned_json, write_json, write_text
from quora_han.core.plugins import load_plugin
from quora_han.kaggle.bundle import build_script, check_size, read_recipe
from quora_han.kaggle.metadata import (
    METADATA_FILE,
    Bundled,
    KernelName,
    kernel_metadata,
    read_metadata,
    users_own,
)
from quora_han.kaggle.recipe import (
    DEFAULT_PRESET,
    KERNEL_DEFAULTS,
    KERNEL_FILE,
    STARTER_FILE,
    Competition,
    Recipe,
    new_recipe,
)

KAGGLE_RUNS = Path("runs/kaggle")
LEDGER_FILE = KAGGLE_RUNS / "ledger.json"
LEDGER_VERSION = 1
UPLOAD_KEY = "upload of "  # In the ledger, before a dataset's owner/slug.


def last_bundled() -> Bundled:
    """What the project's metadata records, or the defaults if there is none."""
    return read_metadata(METADATA_FILE) if METADATA_FILE.exists() else Bundled()


def last_name(owner: str | None = None) -> KernelName:
    """The kernel's name as last bundled, under `owner` if one is given."""
    name = last_bundled().name
    return name if owner is None else replace(name, owner=owner)


def bundled_competition() -> Competition:
    """The competition that the last bundle was for."""
    return last_bundled().competition


def last_recipe(plugins: Sequence[Path] = ()) -> Recipe:
    """The settings at the top of the full kernel, with these `plugins` or else its own."""
    last = read_recipe(KERNEL_FILE) if KERNEL_FILE.exists() else Recipe()
    if not plugins:
        for path in last.plugins:
            load_plugin(path)
    try:
        return new_recipe(last.preset, last.settings, plugins or last.plugins)
    except InputError as error:
        raise InputError(
            f"{KERNEL_FILE}: {error}\nBundling keeps only that file's settings, and not a network "
            "that was written in it. To send the file as it is, run `kaggle kernels push`."
        ) from None


def starter_recipe() -> Recipe:
    """The recipe that sends the project's starter, which must be there and small enough."""
    if not STARTER_FILE.is_file():
        raise InputError(
            f"{STARTER_FILE}: no such file. Run this from the project's root, or copy the starter "
            "here from the repository. `quora-han bundle` makes the full kernel anywhere."
        )
    check_size(STARTER_FILE.stat().st_size, f"Shorten {STARTER_FILE}.")
    return Recipe(starter=True)


def package_source() -> Path:
    """The project's own src/ when run from its root, and otherwise the installed package."""
    installed = Path(__file__).parents[1]
    local = Path("src", installed.name)
    return local if local.is_dir() else installed


def next_metadata(name: KernelName, recipe: Recipe, datasets: Sequence[str]) -> Json:
    """The metadata for the recipe and these datasets, with what the user wrote in the project's."""
    return kernel_metadata(name, recipe, datasets, own_metadata())


def own_metadata() -> Json:
    """What the user wrote in the project's metadata."""
    settings: Json = {}
    with suppress(InputError, OSError):  # Bundling is the remedy for a kernel that cannot be read.
        settings = read_recipe(KERNEL_FILE).settings
    return users_own(last_bundled(), uploaded_datasets(), settings)


def write_bundle(
    folder: Path, name: KernelName, recipe: Recipe, datasets: Sequence[str] = ()
) -> None:
    """Fill `folder` with what `kaggle kernels push` needs. The user's starter is only ever read."""
    metadata = next_metadata(name, recipe, datasets)  # It reads the kernel that is replaced.
    code_file = folder / recipe.code_file
    if not recipe.starter:
        write_text(code_file, build_script(package_source(), recipe))
    elif code_file.resolve() != STARTER_FILE.resolve():
        code_file.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(STARTER_FILE, code_file)
    write_json(folder / METADATA_FILE, metadata)


def check_bundle(name: KernelName, recipe: Recipe, datasets: Sequence[str] = ()) -> None:
    """Raise RunError unless the project's files are what `write_bundle` would write."""
    code_file = recipe.code_file
    remedy = f"Run: {bundle_command(recipe)}"
    if not (code_file.exists() and METADATA_FILE.exists()):
        raise RunError(f"{code_file} or {METADATA_FILE} is missing from this folder. {remedy}")
    if not recipe.starter:
        script = build_script(package_source(), recipe)
        if code_file.read_text(encoding="utf-8") != script:
            raise RunError(f"{code_file} is stale. {remedy}")
    if json.loads(METADATA_FILE.read_bytes()) != next_metadata(name, recipe, datasets):
        raise RunError(f"{METADATA_FILE} is stale. {remedy}")


def bundle_command(recipe: Recipe) -> str:
    """The command that bundles `recipe`, for a message."""
    words = ["quora-han", "bundle"]
    if recipe.starter:
        words.append("--starter")
    if recipe.docker_image is not None:
        words += ["--docker-image", recipe.docker_image]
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


def read_ledger() -> Json:
    """Every entry of the ledger. Its keys name the things sent, so they are not fixed."""
    if not LEDGER_FILE.exists():
        return {"format_version": LEDGER_VERSION}
    return read_versioned_json(LEDGER_FILE, LEDGER_VERSION)


def recall(key: str) -> Any:
    """The ledger's entry for `key`, or None."""
    return read_ledger().get(key)


def record(key: str, value: Any) -> None:
    """Set one entry of the ledger, under a lock, since two commands may run at once."""
    with folder_lock(KAGGLE_RUNS, wait=True):
        write_json(LEDGER_FILE, read_ledger() | {key: value})


def uploaded_datasets() -> list[str]:
    """The owner/slug of each dataset that this project has uploaded, in order of first upload."""
    return [
        key.removeprefix(UPLOAD_KEY)
        for key, entry in read_ledger().items()
        if key.startswith(UPLOAD_KEY) and entry
    ]


def remembered_competition() -> Competition:
    """The competition last named: to a download since the last bundle, or else to that bundle."""
    slug = recall("competition")
    return Competition(slug) if slug else bundled_competition()


def remember_competition(competition: Competition) -> None:
    """Make `competition` the default. The ledger holds it only while the metadata does not."""
    slug = None if competition == bundled_competition() else competition.slug
    if slug != recall("competition"):
        record("competition", slug)


def remembered_rules(competition: Competition) -> ContestRules:
    """What Kaggle said of the competition when it was downloaded from this folder."""
    return ContestRules(**recall(f"rules of {competition.slug}") or {})


def remember_rules(competition: Competition, rules: ContestRules) -> None:
    """Keep the rules for `bundle`, `push` and `submit`, which read no input folder."""
    record(f"rules of {competition.slug}", asdict(rules))


def without_other_rules(last: Recipe, competition: Competition) -> Recipe:
    """The last bundle's recipe for `competition`, without a metric that another contest set."""
    if competition == bundled_competition():
        return last
    derived = remembered_rules(bundled_competition()).defaults().items()
    kept = {key: value for key, value in last.settings.items() if (key, value) not in derived}
    return replace(last, settings=kept)
