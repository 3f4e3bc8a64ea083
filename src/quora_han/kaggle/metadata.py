"""kernel-metadata.json, which tells Kaggle's client what to push, and what to attach to it.

We write the kernel's name, its machine and the sources that it needs. All else is the user's own,
and stays as it is from one bundle to the next.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from quora_han.core.errors import InputError
from quora_han.core.files import Json
from quora_han.core.logs import log
from quora_han.kaggle.kernel import QUORA
from quora_han.kaggle.recipe import STARTER_FILE, Competition, Recipe
from quora_han.models.encoders import ENCODER_PREFIX

METADATA_FILE = Path("kernel-metadata.json")
PLACEHOLDER_OWNER = "your-kaggle-username"
GPU_MACHINE = "NvidiaTeslaT4"  # Kaggle's name for its machine with two T4 GPUs.
VECTORS_PREFIX = "quora-han-vectors-"  # It starts the name of each dataset that holds a store.
SOURCE_KEYS = ("competition_sources", "dataset_sources", "model_sources", "kernel_sources")
# Contests that score a kernel forbid the internet, and the client's default allows it.
FIXED_VALUES = {"is_private": True, "enable_internet": False}


def slugify(title: str) -> str:
    """The slug that Kaggle derives from a title."""
    return re.sub(r"[^a-z0-9]+", "-", title.lower()).strip("-")


@dataclass(frozen=True)
class KernelName:
    """A kernel's name, held to the rules that Kaggle has and its client does not enforce."""

    owner: str = PLACEHOLDER_OWNER
    slug: str = "quora-han"
    title: str = "Quora HAN"

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]*", self.owner):
            raise InputError(
                f"{self.owner!r} is not a Kaggle username. Give the name that ends your profile's "
                "address, as in kaggle.com/NAME."
            )
        if not (5 <= len(self.title) <= 50 and self.title.isascii() and len(self.slug) >= 5):
            raise InputError(
                f"{METADATA_FILE}: the title {self.title!r} has {len(self.title)} characters, and "
                f"needs 5 to 50, all ASCII. The slug {self.slug!r} needs at least 5. Change the "
                "title and the id together."
            )
        if slugify(self.title) != self.slug:
            raise InputError(
                f"{METADATA_FILE}: Kaggle derives the slug from the title, and {self.title!r} "
                f"gives {slugify(self.title)!r}, not {self.slug!r}. Make the id and title agree."
            )

    @property
    def ref(self) -> str:
        """The name as Kaggle writes it: owner/slug."""
        return f"{self.owner}/{self.slug}"


@dataclass(frozen=True)
class Bundled:
    """The choices that an existing kernel-metadata.json records."""

    name: KernelName = field(default_factory=KernelName)
    competition: Competition = field(default_factory=Competition)
    starter: bool = False
    content: Json = field(default_factory=dict)  # The whole file.


def read_metadata(path: Path) -> Bundled:
    """Read and check a metadata file, which the user may have edited."""
    try:
        metadata = json.loads(path.read_bytes())
        owner, slug = metadata["id"].split("/")
        title = str(metadata["title"])
    except (AttributeError, KeyError, TypeError, ValueError):
        raise InputError(
            f'{path}: expected JSON with a "title" and an "id" of the form owner/slug. '
            "Mend it, or delete it and run `quora-han bundle`."
        ) from None
    for key in SOURCE_KEYS:
        sources = metadata.get(key, [])
        if not (isinstance(sources, list) and all(isinstance(one, str) for one in sources)):
            raise InputError(f'{path}: "{key}" must be a list of names, such as ["name"]. Mend it.')
    competition = next(iter(metadata.get("competition_sources", [])), QUORA)
    starter = metadata.get("code_file") == STARTER_FILE.as_posix()
    return Bundled(KernelName(owner, slug, title), Competition(competition), starter, metadata)


def kernel_metadata(name: KernelName, recipe: Recipe, datasets: Sequence[str], own: Json) -> Json:
    """The metadata of a private kernel without internet, with these datasets attached.

    `own` is what `users_own` kept of the last metadata.
    """
    metadata: Json = {
        "id": name.ref,
        "title": name.title,
        "code_file": recipe.code_file.as_posix(),
        "language": "python",
        "kernel_type": "script",
        "is_private": FIXED_VALUES["is_private"],
        "enable_gpu": recipe.uses_gpu(),
        "enable_internet": FIXED_VALUES["enable_internet"],
        "machine_shape": own.get("machine_shape") or GPU_MACHINE,
        "competition_sources": [recipe.competition.slug],
        "dataset_sources": list(datasets),
    }
    if models := recipe.kaggle_models():
        metadata["model_sources"] = models
    for key, value in own.items():
        if key in SOURCE_KEYS:
            metadata[key] = list(dict.fromkeys([*metadata.get(key, []), *value]))
        else:
            metadata.setdefault(key, value)
    if not metadata["enable_gpu"]:
        del metadata["machine_shape"]
    if recipe.docker_image:
        metadata["docker_image"] = recipe.docker_image
    elif recipe.docker_image is not None:
        metadata.pop("docker_image", None)
    return metadata


def users_own(bundled: Bundled, uploads: Sequence[str], settings: Json) -> Json:
    """The metadata without the sources that we attached.

    Those are its first competition, our `uploads`, and the models that the kernel's `settings`
    name. A copy of the project has no record of the uploads, so their names tell them too.
    """
    prefixes = tuple(f"{bundled.name.owner}/{one}" for one in (VECTORS_PREFIX, ENCODER_PREFIX))
    encoders = [values.get("encoder") for values in (settings, *settings.get("members", []))]
    ours = [bundled.competition.slug, *uploads, *encoders]
    # Kaggle would follow `id_no` in place of `id`, so a renamed kernel would replace the old one.
    own = {key: value for key, value in bundled.content.items() if key != "id_no"}
    for key in SOURCE_KEYS:
        sources = [one for one in own.pop(key, []) if not (one in ours or one.startswith(prefixes))]
        if sources:
            own[key] = sources
    return own


def warn_of_edits(own: Json, recipe: Recipe) -> None:
    """Warn of what the user wrote that cannot stay, or that would cost the kernel its score."""
    for key, value in FIXED_VALUES.items():
        if str(own.get(key, value)).lower() != str(value).lower():
            log.warning(
                f"{METADATA_FILE}: {key} is set back to {json.dumps(value)}. To send it otherwise, "
                "edit it after bundling, and run `kaggle kernels push`."
            )
    if own.get("machine_shape", GPU_MACHINE) != GPU_MACHINE and not recipe.uses_gpu():
        log.warning(f"{METADATA_FILE}: machine_shape is removed, since this kernel needs no GPU.")
    sources = [source for key in SOURCE_KEYS for source in own.get(key, [])]
    if sources and recipe.competition.is_quora:
        log.warning(
            f"{METADATA_FILE} attaches {', '.join(sources)}. The Quora contest allows no second "
            "source, so remove that for the version that you submit."
        )
