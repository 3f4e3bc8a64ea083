"""kernel-metadata.json, with the naming rules that the Kaggle client does not enforce."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from quora_han.base.errors import InputError
from quora_han.base.files import Json
from quora_han.kaggle.competition import QUORA

PLACEHOLDER_OWNER = "your-kaggle-username"
KERNEL_FILE = Path("kernel/kernel.py")
METADATA_FILE = Path("kernel-metadata.json")


def slugify(title: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", title.lower()).strip("-")


def check_owner(owner: str) -> None:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]*", owner):
        raise InputError(
            f"{owner!r} is not a Kaggle username. Give the name that ends your profile's address, "
            "as in kaggle.com/NAME."
        )


@dataclass(frozen=True)
class Competition:
    slug: str = QUORA

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]*", self.slug):
            raise InputError(
                f"{self.slug!r} is not a competition's slug. Give the name that ends its address, "
                "as in kaggle.com/competitions/SLUG."
            )

    @property
    def is_quora(self) -> bool:
        """That contest brings its own vectors, bars other sources, and takes only kernels."""
        return self.slug == QUORA

    @property
    def accept_the_rules(self) -> str:
        page = f"https://www.kaggle.com/competitions/{self.slug}/rules"
        return f"Accept the competition's rules at {page}, then try again."


@dataclass(frozen=True)
class KernelName:
    owner: str = PLACEHOLDER_OWNER
    slug: str = "quora-han"
    title: str = "Quora HAN"

    def __post_init__(self) -> None:
        check_owner(self.owner)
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
        return f"{self.owner}/{self.slug}"


def kernel_metadata(
    name: KernelName, gpu: bool, competition: Competition, datasets: Sequence[str] = ()
) -> Json:
    return {
        "id": name.ref,
        "title": name.title,
        "code_file": KERNEL_FILE.as_posix(),
        "language": "python",
        "kernel_type": "script",
        "is_private": True,
        "enable_gpu": gpu,
        "enable_internet": False,  # The client's default is true, which the contest forbids.
        **({"machine_shape": "NvidiaTeslaT4"} if gpu else {}),
        "competition_sources": [competition.slug],
        "dataset_sources": list(datasets),
    }


def read_competition(path: Path) -> Competition:
    read_kernel_name(path)  # It says what is wrong with a file that cannot be read.
    sources = json.loads(path.read_bytes()).get("competition_sources")
    return Competition(str(sources[0])) if sources and isinstance(sources, list) else Competition()


def read_kernel_name(path: Path) -> KernelName:
    try:
        metadata = json.loads(path.read_bytes())
        owner, slug = metadata["id"].split("/")
        title = str(metadata["title"])
    except (AttributeError, KeyError, TypeError, ValueError):
        raise InputError(
            f'{path}: expected JSON with a "title" and an "id" of the form owner/slug. '
            "Mend it, or delete it and run `quora-han bundle`."
        ) from None
    return KernelName(owner, slug, title)
