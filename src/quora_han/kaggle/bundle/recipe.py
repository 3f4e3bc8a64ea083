"""What a kernel trains, and so which modules it needs."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from quora_han.base.errors import InputError
from quora_han.base.files import Json
from quora_han.base.logs import log
from quora_han.kaggle.bundle.metadata import Competition
from quora_han.kaggle.competition import table_reader
from quora_han.learners.learner import learner_class
from quora_han.settings.catalog import (
    ANY_TABLES,
    ANY_VECTOR_FILE,
    FAIRNESS,
    JOINED_GROUPS,
    LEARNERS,
    OTHER_METRICS,
    OWN_TEXT_RULES,
    TEACHING,
    TENSORBOARD_EVENTS,
    VECTOR_CORRECTION,
)
from quora_han.settings.combine import combine_settings
from quora_han.settings.presets import PRESETS
from quora_han.settings.settings import Settings
from quora_han.tasks.metrics import OTHER_METRIC_NAMES
from quora_han.training.teaching import teachers_by_student
from quora_han.vectors.files import COMPETITION_VECTOR_NAMES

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

    def uses_card(self) -> bool:
        return any(learner_class(member).uses_card for member in self.members())

    def uses_vectors(self) -> bool:
        return any(learner_class(member).uses_vectors for member in self.members())

    def encoders(self) -> list[tuple[str, str]]:
        """Each one's name, and any revision that is asked for."""
        using = (member for member in self.members() if learner_class(member).uses_encoder)
        return list(dict.fromkeys((member.encoder, member.encoder_revision) for member in using))

    def modules(self) -> list[str]:
        """Those that no import leads to, as settings choose them. Each model comes first."""
        places = [place for member in self.members() for place in LEARNERS[member.model][::-1]]
        for member in self.members():
            if learner_class(member).uses_vectors:
                places += [VECTOR_CORRECTION] * bool(member.tuned_words)
                places += [TENSORBOARD_EVENTS] * member.tensorboard
                sets = {name.removesuffix("?") for name in member.vectors}
                places += [ANY_VECTOR_FILE] * bool(sets - TEXT_VECTOR_SETS)
        places.append(reader := table_reader(self.competition.slug, self.combined()))
        if reader == ANY_TABLES or self.combined().metric in OTHER_METRIC_NAMES:
            places.append(OTHER_METRICS)
        places += [PRESETS[self.preset]] * isinstance(PRESETS[self.preset], str)
        places += [JOINED_GROUPS] * bool(self.combined().group_column)
        places += [FAIRNESS] * (self.combined().identity_weight != 1)
        places += [TEACHING] * any(member.teacher for member in self.members())
        places += ["plugins.adding", OWN_TEXT_RULES] * bool(self.plugins)
        return list(dict.fromkeys(place.partition(":")[0] for place in places))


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
