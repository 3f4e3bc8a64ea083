"""What a kernel is made from: its competition, its settings, its name and its metadata."""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NotRequired, TypedDict

from quora_han.core.config import combine_settings
from quora_han.core.errors import InputError
from quora_han.core.files import Json
from quora_han.core.logs import log
from quora_han.core.settings import Settings, UnchosenName, has_quora_text
from quora_han.data.vector_files import COMPETITION_VECTOR_NAMES
from quora_han.kaggle.kernel import QUORA
from quora_han.models.catalog import learner_class
from quora_han.training.teaching import teachers_by_student

KERNEL_FILE = Path("kernel/kernel.py")
STARTER_FILE = Path("kernel/starter.py")
METADATA_FILE = Path("kernel-metadata.json")
PLACEHOLDER_OWNER = "your-kaggle-username"
DEFAULT_PRESET = "ensemble"
KAGGLE_LIMIT_SECONDS = 7200  # What the Quora contest allows a kernel with a GPU.
KERNEL_DEFAULTS = {"time_budget": KAGGLE_LIMIT_SECONDS - 300}
GPU_MACHINE = "NvidiaTeslaT4"  # Kaggle's name for its machine with two T4 GPUs.


@dataclass(frozen=True)
class Competition:
    """A Kaggle competition, known by the name that ends its address."""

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
        """The advice for when Kaggle refuses access to the competition."""
        page = f"https://www.kaggle.com/competitions/{self.slug}/rules"
        return f"Accept the competition's rules at {page}, then try again."


@dataclass(frozen=True)
class Recipe:
    """What a kernel trains: a preset with its overrides and plug-ins, or else the starter."""

    preset: str = DEFAULT_PRESET
    settings: Json = field(default_factory=dict)
    plugins: tuple[Path, ...] = ()
    smoke: bool = False
    competition: Competition = field(default_factory=Competition)
    starter: bool = False  # The starter is sent as it is, so the fields above do not apply to it.

    def __str__(self) -> str:
        if self.starter:
            return f"the starter, {STARTER_FILE}"
        parts = [f"preset {self.preset}"]
        for key, value in self.settings.items():
            parts.append(f"{key}={len(value) if key == 'members' else value}")
        if not self.competition.is_quora:
            parts.append(f"competition {self.competition.slug}")
        parts += [f"plug-in {path}" for path in self.plugins]
        return ", ".join(parts)

    @property
    def code_file(self) -> Path:
        """The file that Kaggle runs."""
        return STARTER_FILE if self.starter else KERNEL_FILE

    def combined(self) -> Settings:
        """The preset with the overrides applied."""
        return combine_settings(self.preset, self.settings)

    def members(self) -> list[Settings]:
        """The settings of each member that the full kernel trains. The starter has none."""
        return [] if self.starter else list(self.combined().named_members().values())

    def uses_gpu(self) -> bool:
        """Whether the kernel should ask for a GPU."""
        trains_on_gpu = any(learner_class(member).uses_gpu for member in self.members())
        return self.starter or trains_on_gpu or bool(self.encoders())

    def uses_vectors(self) -> bool:
        """Whether the kernel reads word vectors from a file or a store."""
        return self.starter or any(learner_class(one).needs_vectors(one) for one in self.members())

    def encoders(self) -> list[tuple[str, str]]:
        """The name of each encoder that the kernel needs, and any revision that is asked for."""
        members = [one for one in self.members() if learner_class(one).needs_encoder(one)]
        return list(dict.fromkeys((member.encoder, member.encoder_revision) for member in members))


def new_recipe(preset: str | None, settings: Json, plugins: Sequence[Path] = ()) -> Recipe:
    """Fill in the kernel's defaults, and check the settings here rather than on Kaggle."""
    recipe = Recipe(preset or DEFAULT_PRESET, KERNEL_DEFAULTS | settings, tuple(plugins))
    combined = recipe.combined()
    if bool(teachers_by_student(combined)) != combined.teach_on_test:
        raise InputError(
            "In a kernel, teachers label the texts of test.csv. Pass --set teach_on_test=true "
            "where a member has a teacher, and only there."
        )
    return recipe


def tested_recipe(tested: Settings, overrides: Json, plugins: Sequence[Path] = ()) -> Recipe:
    """The settings of a config or a run, with the kernel's own time budget.

    They are written as changes to `han`, the one preset that never changes.
    """

    def changes(settings: Settings, base: Json) -> Json:
        values = settings.flat() | KERNEL_DEFAULTS | overrides
        return {key: value for key, value in values.items() if value != base.get(key)}

    han = Settings().flat()
    shared = changes(tested, han)
    is_label_named = not isinstance(tested.label_column, UnchosenName)
    if is_label_named and not has_quora_text(tested):
        # A label called `target` equals the default, but without it the kernel would infer one.
        shared["label_column"] = tested.label_column
    settings = shared | overrides
    if tested.members:
        settings["members"] = [changes(member, han | shared) for member in tested.members]
    if tested.train_rows and "train_rows" not in overrides:
        log.warning(
            "The kernel trains on %d rows only. --set train_rows=0 uses all.", tested.train_rows
        )
    return new_recipe("han", settings, plugins)


def for_competition(recipe: Recipe, competition: Competition) -> Recipe:
    """The recipe for that competition, with a warning for each of Quora's rules that it breaks."""
    if recipe.starter:
        if not competition.is_quora:
            raise InputError(
                f"The starter is written for the Quora contest, not for {competition.slug}. Pass "
                f"--competition {QUORA}, or bundle the full kernel with `quora-han bundle`."
            )
        return recipe
    if competition.is_quora and not 0 < recipe.combined().time_budget < KAGGLE_LIMIT_SECONDS:
        log.warning(
            "time_budget does not keep the kernel within the contest's %d seconds on a GPU.",
            KAGGLE_LIMIT_SECONDS,
        )
    if competition.is_quora and recipe.encoders():
        log.warning(
            "A pretrained encoder has outside weights, which breaks the rules of the Quora "
            "contest. Submit a version with --preset ensemble."
        )
    return replace(recipe, competition=competition)


def warn_of_other_vectors(names: Iterable[str]) -> None:
    """Warn if a run used vectors that are not in the Quora contest's embeddings.zip."""
    if other := set(names) - set(COMPETITION_VECTOR_NAMES.values()):
        log.warning("The run used the %s vectors, which the competition does not have.", min(other))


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


class KernelMetadata(TypedDict):
    """The content of kernel-metadata.json, which tells Kaggle's client what to push."""

    id: str
    title: str
    code_file: str
    language: str
    kernel_type: str
    is_private: bool
    enable_gpu: bool
    enable_internet: bool
    machine_shape: NotRequired[str]
    competition_sources: list[str]
    dataset_sources: list[str]


def kernel_metadata(name: KernelName, recipe: Recipe, datasets: Sequence[str]) -> KernelMetadata:
    """The metadata of a private kernel without internet, with these datasets attached."""
    metadata: KernelMetadata = {
        "id": name.ref,
        "title": name.title,
        "code_file": recipe.code_file.as_posix(),
        "language": "python",
        "kernel_type": "script",
        "is_private": True,
        "enable_gpu": recipe.uses_gpu(),
        "enable_internet": False,  # The client's default is true, which the contest forbids.
        "machine_shape": GPU_MACHINE,
        "competition_sources": [recipe.competition.slug],
        "dataset_sources": list(datasets),
    }
    if not metadata["enable_gpu"]:
        del metadata["machine_shape"]
    return metadata


@dataclass(frozen=True)
class Bundled:
    """The choices that an existing kernel-metadata.json records."""

    name: KernelName = field(default_factory=KernelName)
    competition: Competition = field(default_factory=Competition)
    starter: bool = False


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
    sources = metadata.get("competition_sources")
    competition = str(sources[0]) if sources and isinstance(sources, list) else QUORA
    starter = metadata.get("code_file") == STARTER_FILE.as_posix()
    return Bundled(KernelName(owner, slug, title), Competition(competition), starter)
