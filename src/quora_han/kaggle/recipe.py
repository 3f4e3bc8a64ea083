"""kernel-metadata.json, with the naming rules that the Kaggle client does not enforce.

What a kernel trains, and so which modules it needs.
"""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from quora_han.core.config import combine_settings
from quora_han.core.errors import InputError
from quora_han.core.files import Json
from quora_han.core.logs import log
from quora_han.core.settings import (
    Settings,
)
from quora_han.data.vector_files import COMPETITION_VECTOR_NAMES
from quora_han.kaggle.kernel import QUORA
from quora_han.models.catalog import learner_class
from quora_han.training.teaching import teachers_by_student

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


DEFAULT_PRESET = "ensemble"
KAGGLE_LIMIT_SECONDS = 7200
KERNEL_DEFAULTS = {"time_budget": KAGGLE_LIMIT_SECONDS - 300}
TEXT_VECTOR_SETS = {"auto", "glove", "paragram", "fasttext"}


@dataclass(frozen=True)
class Recipe:
    preset: str = DEFAULT_PRESET
    settings: Json = field(default_factory=dict)
    plugins: tuple[Path, ...] = ()
    smoke: bool = False
    competition: Competition = field(default_factory=Competition)

    def __str__(self) -> str:
        values = [f"{k}={len(v) if k == 'members' else v}" for k, v in self.settings.items()]
        values += [f"competition {self.competition.slug}"] * (not self.competition.is_quora)
        return ", ".join(
            [f"preset {self.preset}", *values, *(f"plug-in {p}" for p in self.plugins)]
        )

    def combined(self) -> Settings:
        return combine_settings(self.preset, self.settings)

    def members(self) -> list[Settings]:
        return list(self.combined().named_members().values())

    def uses_gpu(self) -> bool:
        return any(learner_class(member).uses_gpu for member in self.members())

    def uses_vectors(self) -> bool:
        return any(learner_class(member).uses_vectors for member in self.members())

    def encoders(self) -> list[tuple[str, str]]:
        """Each one's name, and any revision that is asked for."""
        using = (member for member in self.members() if learner_class(member).uses_encoder)
        return list(dict.fromkeys((member.encoder, member.encoder_revision) for member in using))

    def modules(self) -> list[str]:
        """Those that no import leads to, as settings choose them. Each model comes first."""
        return []


def new_recipe(preset: str | None, settings: Json, plugins: Sequence[Path] = ()) -> Recipe:
    """Fill in the kernel's defaults, and check the settings now rather than on Kaggle."""
    recipe = Recipe(preset or DEFAULT_PRESET, KERNEL_DEFAULTS | settings, tuple(plugins))
    settings_in_full = recipe.combined()
    if bool(teachers_by_student(settings_in_full)) != settings_in_full.teach_on_test:
        raise InputError(
            "In a kernel, teachers label the texts of test.csv. Pass --set teach_on_test=true "
            "where a member has a teacher, and only there."
        )
    return recipe


def for_competition(recipe: Recipe, competition: Competition) -> Recipe:
    if competition.is_quora and not 0 < recipe.combined().time_budget < KAGGLE_LIMIT_SECONDS:
        log.warning(
            "time_budget does not keep the kernel within the contest's %d seconds on a GPU.",
            KAGGLE_LIMIT_SECONDS,
        )
    if competition.is_quora and recipe.encoders():
        log.warning(
            "A transformer starts from outside weights, which breaks the rules of the Quora "
            "contest. Submit a version with --preset ensemble."
        )
    return replace(recipe, competition=competition)


def tested_recipe(tested: Settings, overrides: Json, plugins: Sequence[Path] = ()) -> Recipe:
    """Settings from a config or a run, with the kernel's own time budget.

    They are written against `han`, the one preset that never changes.
    """

    def changes(settings: Settings, base: Json) -> Json:
        values = settings.flat() | KERNEL_DEFAULTS | overrides
        return {key: value for key, value in values.items() if value != base.get(key)}

    flat = changes(tested, Settings().flat())
    tables = [changes(member, Settings().flat() | flat) for member in tested.members]
    if tested.train_rows and "train_rows" not in overrides:
        log.warning(
            "The kernel trains on %d rows only. --set train_rows=0 uses all.", tested.train_rows
        )
    return new_recipe("han", flat | overrides | ({"members": tables} if tables else {}), plugins)


def warn_of_other_vectors(names: Iterable[str]) -> None:
    if other := set(names) - set(COMPETITION_VECTOR_NAMES.values()):
        log.warning("The run used the %s vectors, which the competition does not have.", min(other))
