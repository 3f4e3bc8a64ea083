"""What a kernel is made from: its competition, its settings and its plug-ins."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from quora_han.core.config import combine_settings
from quora_han.core.errors import InputError
from quora_han.core.files import Json
from quora_han.core.logs import log
from quora_han.core.settings import Settings, UnchosenName, has_quora_text
from quora_han.data.columns import check_text_or_pair
from quora_han.data.vector_files import COMPETITION_VECTOR_NAMES
from quora_han.kaggle.kernel import QUORA
from quora_han.models.catalog import learner_class
from quora_han.models.encoders import is_kaggle_model
from quora_han.training.teaching import teachers_by_student

KERNEL_FILE = Path("kernel/kernel.py")
STARTER_FILE = Path("kernel/starter.py")
DEFAULT_PRESET = "ensemble"
KAGGLE_LIMIT_SECONDS = 7200  # What the Quora contest allows a kernel with a GPU.
KERNEL_DEFAULTS = {"time_budget": KAGGLE_LIMIT_SECONDS - 300}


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
    docker_image: str | None = None  # None keeps the metadata's own, and "" removes that.

    def __str__(self) -> str:
        if self.starter:
            return f"the starter, {STARTER_FILE}"
        parts = [f"preset {self.preset}"]
        for key, value in self.settings.items():
            if key == "members":
                value = len(value)
            elif isinstance(value, list | tuple):
                value = ",".join(map(str, value))
            parts.append(f"{key}={value}")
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
        trains_on_gpu = any(learner_class(member).gpu_library for member in self.members())
        return self.starter or trains_on_gpu or bool(self.encoders())

    def uses_vectors(self) -> bool:
        """Whether the kernel reads word vectors from a file or a store."""
        return self.starter or any(learner_class(one).needs_vectors(one) for one in self.members())

    def encoders(self) -> list[tuple[str, str]]:
        """The name of each encoder that the kernel needs, and any revision that is asked for."""
        members = [one for one in self.members() if learner_class(one).needs_encoder(one)]
        return list(dict.fromkeys((member.encoder, member.encoder_revision) for member in members))

    def kaggle_models(self) -> list[str]:
        """The handles of the encoders that Kaggle hosts."""
        return [name for name, _ in self.encoders() if is_kaggle_model(name)]

    def uploaded_encoders(self) -> list[tuple[str, str]]:
        """The other `encoders`, which go to Kaggle as datasets."""
        return [(name, revision) for name, revision in self.encoders() if not is_kaggle_model(name)]

    def time_budget(self) -> float:
        """The seconds within which the kernel means to end, or 0 if it has no such limit."""
        return KAGGLE_LIMIT_SECONDS if self.starter else self.combined().time_budget


def new_recipe(preset: str | None, settings: Json, plugins: Sequence[Path] = ()) -> Recipe:
    """Fill in the kernel's defaults, and check the settings here rather than on Kaggle."""
    recipe = Recipe(preset or DEFAULT_PRESET, KERNEL_DEFAULTS | settings, tuple(plugins))
    combined = recipe.combined()
    check_text_or_pair(combined)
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


def with_kaggle_model(recipe: Recipe, handle: str) -> Recipe:
    """The recipe with a model that Kaggle hosts as every member's encoder."""
    handle = handle.removeprefix("https://www.kaggle.com/models/").strip("/")
    if not is_kaggle_model(handle):
        raise InputError(
            f"{handle!r} is not a Kaggle model's handle. Give OWNER/MODEL/FRAMEWORK/VARIATION/N, "
            "which ends with the number of a version."
        )
    if not recipe.encoders():
        raise InputError(
            f"--kaggle-model attaches an encoder, and this kernel uses none ({recipe}). Add "
            "--preset transformer, quick or best."
        )

    def without_encoder(values: Json) -> Json:
        return {
            key: own for key, own in values.items() if key not in ("encoder", "encoder_revision")
        }

    settings: Json = without_encoder(recipe.settings) | {"encoder": handle}
    if "members" in settings:
        settings["members"] = list(map(without_encoder, settings["members"]))
    return replace(recipe, settings=settings)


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
