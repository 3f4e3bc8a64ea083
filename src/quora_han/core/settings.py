"""The parts that settings choose by name. A place is `module:name`, and loads on first use.

What each setting accepts.

Every setting, with its default and its limits. `docs/settings.md` explains each one.

The settings that name one column, or several.
"""

import codecs
import difflib
import math
import re
from collections.abc import Collection
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

from quora_han.core.errors import InputError, unused_name
from quora_han.core.files import Json

# The `AddedPart`s of plug-ins, by the setting that chooses each and then by name.
ADDED_PARTS: dict[str, dict[str, Any]] = {"model": {}, "loss": {}, "text_rules": {}}


PLUGIN_HINT = "If a plug-in adds it, pass --plugin FILE.py (in Python, `quora_han.load_plugin`)."
PROMISE = re.compile(r"(precision|recall):(0?\.\d*[1-9]\d*|1(\.0*)?)")


@dataclass(frozen=True)
class Rule:
    kind: type
    within: tuple[float, float] = (-math.inf, math.inf)
    one_of: Collection[str] | None = None
    each: tuple[int, int] | None = None  # For a list: the fewest and the most values.
    words: tuple[str, ...] = ()  # Allowed in place of a number.
    several: bool = False  # One value, or else a list of them.


SETTING_RULES: dict[str, Rule] = {}


def setting(default: object, kind: type | None = None, *, new: bool = False, **rule: Any) -> Any:
    """A field with its rule. A `new` one is keyword-only, so that the others keep their places."""
    limits = Rule(kind or type(default), **rule)
    return field(default=default, kw_only=new, metadata={"rule": limits})


def add_choice(key: str, name: str) -> None:
    """Let the setting `key` take one more name, for a task or a learner from outside."""
    rule = SETTING_RULES[key]
    SETTING_RULES[key] = replace(rule, one_of=(*(rule.one_of or ()), name))


def checked_value(key: str, value: object) -> Any:
    """Return `value` in the setting's own type, or say what the setting accepts."""
    if key not in SETTING_RULES:
        nearest = difflib.get_close_matches(key.lower(), SETTING_RULES, n=1, cutoff=0)[0]
        raise InputError(f"Unknown setting {key!r}. Did you mean {nearest!r}? {PLUGIN_HINT}")
    if SETTING_RULES[key].several and isinstance(value, list | tuple) and value:
        names = tuple(dict.fromkeys(checked_item(key, item) for item in value))
        return names if names[1:] else names[0]
    if not (each := SETTING_RULES[key].each):
        return checked_item(key, value)
    items = value if isinstance(value, list | tuple) else [value]
    if not each[0] <= len(items) <= each[1]:
        raise InputError(f"{key} takes {each[0]} to {each[1]} values, not {len(items)}.")
    return tuple(checked_item(key, item) for item in items)


def checked_item(key: str, value: Any) -> object:
    rule, added = SETTING_RULES[key], ADDED_PARTS.get(key, {})
    if hasattr(value, "item"):  # A numpy scalar, as grids and searches produce.
        value = value.item()
    if value in (*rule.words, *added) or (key == "threshold" and PROMISE.fullmatch(str(value))):
        return value
    if key == "positive_label" and isinstance(value, int):
        value = str(value).lower()
    if rule.kind in (int, float):
        low, high = rule.within
        if type(value) in (int, float) and low <= value <= high and rule.kind(value) == value:
            return rule.kind(value)
        wanted = f"a {'whole ' if rule.kind is int else ''}number from {low} to {high}"
    elif rule.one_of is not None:
        if value in (names := list(dict.fromkeys([*rule.one_of, *added]))):
            return value
        wanted = f"one of {', '.join(names) or 'the names that plug-ins add'}"
    elif not isinstance(value, rule.kind) or re.search(r"[\ud800-\udfff]", str(value)):
        wanted = "true or false" if rule.kind is bool else "text"
    elif key == "name" and not re.fullmatch(r"[A-Za-z0-9_-]{0,64}", str(value)):
        wanted = "up to 64 letters, digits, hyphens and underscores"
    elif key == "encoding" and not is_text_encoding(str(value)):
        wanted = "the name of a text encoding, such as utf-8, cp1252 or utf-16"
    else:
        return value
    wanted, hint = ", or ".join([wanted, *rule.words]), f" {PLUGIN_HINT}" * (key in ADDED_PARTS)
    raise InputError(f"{key} must be {wanted}, not {value!r:.80}.{hint}")


def is_text_encoding(name: str) -> bool:
    try:
        return isinstance(codecs.decode("a".encode(name), name), str)
    except (LookupError, ValueError):
        return False


MAX_MEMBERS = 200
MODEL_NAMES = ("han", "flat", "linear", "transformer", "outside")
TASK_NAMES = ("auto", "binary", "multiclass", "multilabel")
METRIC_NAMES = ("auto", "f1", "macro_f1", "accuracy", "auc", "log_loss")
THRESHOLD_RULES = ("auto", "smooth", "precision:0.9", "recall:0.9")


@dataclass(frozen=True)
class RunSettings:
    """What all members share."""

    folds: int = setting(5, within=(2, 100))
    fold_seed: int = setting(0, within=(0, 2**32 - 1))
    train_rows: int = setting(0, within=(0, 10**9))
    threshold: float | str = setting("auto", float, within=(0, 1), words=THRESHOLD_RULES)
    time_budget: float = setting(0.0, within=(0, 10**7))
    id_column: str = setting("qid")
    text_column: str | tuple[str, ...] = setting("question_text", several=True)
    label_column: str | tuple[str, ...] = setting("target", several=True)
    positive_label: str = setting("1")
    encoding: str = setting("utf-8")
    tensorboard: bool = setting(False)
    task: str = setting("auto", one_of=TASK_NAMES, new=True)
    metric: str = setting("auto", one_of=METRIC_NAMES, new=True)
    group_column: str = setting("", new=True)
    weight_column: str = setting("", new=True)
    identity_weight: float = setting(1.0, within=(0.001, 1000), new=True)
    header: bool | str = setting("auto", bool, words=("auto",), new=True)
    quoting: str = setting("auto", one_of=("auto", "double", "none", "backslash"), new=True)
    teach_on_test: bool = setting(False, new=True)


@dataclass(frozen=True)
class MemberSettings:
    """What one member asks for."""

    name: str = setting("")
    model: str = setting("han", one_of=MODEL_NAMES)
    seed: int = setting(0, within=(0, 2**32 - 1))
    seeds: int | str = setting(1, within=(1, 1000), words=("auto",))

    # Text
    max_words: int | str = setting(40, within=(1, 2000), words=("auto",))
    max_sentences: int | str = setting(12, within=(1, 1000), words=("auto",))
    punctuation: bool = setting(False)
    normalize: bool = setting(False)
    case_fallback: bool = setting(False)
    count_features: bool = setting(False)
    prose: bool = setting(False, new=True)
    text_rules: tuple[str, ...] = setting((), str, one_of=(), each=(0, 32), new=True)

    # Vectors
    vectors: tuple[str, ...] = setting(("auto",), str, each=(1, 8))
    vector_weights: tuple[float, ...] = setting((), float, each=(0, 8), within=(1e-6, 1000))
    vector_merge: str = setting("mean", one_of=("mean", "scaled", "concat"))
    tuned_words: int = setting(0, within=(0, 500_000))
    tuned_rank: int = setting(16, within=(1, 300))

    # The network
    cell: str = setting("gru", one_of=("gru", "lstm"))
    units: int = setting(50, within=(1, 1024))
    attention_units: int = setting(100, within=(1, 2048))
    attention_activation: str = setting("relu", one_of=("relu", "tanh"))
    pooling: str = setting("attention", one_of=("attention", "mean", "max", "attention+max"))
    cnn: str = setting("none", one_of=("none", "document", "hierarchical"))
    cnn_widths: tuple[int, ...] = setting((1, 2, 3), int, each=(1, 8), within=(1, 16))
    cnn_filters: int = setting(48, within=(1, 1024))
    dropout: float = setting(0.0, within=(0, 0.9))
    spatial_dropout: float | str = setting(0.0, within=(0, 0.9), words=("auto",))

    # A transformer, and teaching
    encoder: str = setting("sentence-transformers/all-MiniLM-L6-v2", new=True)
    encoder_revision: str = setting("", new=True)
    max_tokens: int = setting(512, within=(8, 8192), new=True)
    teacher: tuple[str, ...] = setting((), str, each=(0, MAX_MEMBERS), new=True)
    teaching_weight: float = setting(1.0, within=(1e-6, 1000), new=True)
    in_blend: bool = setting(True, new=True)

    # Training
    epochs: int | str = setting(5, within=(1, 10_000), words=("auto",))
    batch_size: int | str = setting(128, within=(1, 16_384), words=("auto",))
    learning_rate: float = setting(0.001, within=(1e-8, 100))
    schedule: str = setting("constant", one_of=("constant", "one_cycle"))
    optimizer: str = setting("adam", one_of=("adam", "sgd"))
    momentum: float = setting(0.9, within=(0, 0.999))
    loss: str = setting("cross_entropy", one_of=("cross_entropy",), new=True)
    positive_weight: float = setting(2.0, within=(0.001, 1000))
    linear_c: float | str = setting(4.0, within=(1e-6, 1e6), words=("auto",))
    mixed_precision: bool = setting(True)

    added: tuple[tuple[str, Any], ...] = field(default=(), kw_only=True)  # Plug-ins' settings.

    def flat(self) -> Json:
        own = {spec.name: getattr(self, spec.name) for spec in fields(self) if spec.metadata}
        return own | dict(self.added)

    @classmethod
    def from_flat(cls, values: Json) -> Self:
        """The inverse of `flat`. It leaves out the built-in settings that this class lacks."""
        own = {spec.name: values[spec.name] for spec in fields(cls) if spec.name in values}
        added = sorted(pair for pair in values.items() if pair[0] not in BUILT_IN_KEYS)
        own["added"] = tuple(added)
        return cls(**own)


@dataclass(frozen=True)
class Settings(MemberSettings, RunSettings):
    """A run as the user asks for it. The defaults are the `han` preset."""

    members: tuple["Settings", ...] = ()

    def __post_init__(self) -> None:
        checked = {key: checked_value(key, value) for key, value in self.flat().items()}
        added = tuple((key, checked.pop(key)) for key, _ in self.added)
        vars(self).update(checked, added=added)
        if len(self.vector_weights) not in (0, len(self.vectors)):
            raise InputError(
                f"vector_weights has {len(self.vector_weights)} numbers, but vectors has "
                f"{len(self.vectors)} names. Give one weight for each name, or none."
            )
        if len(self.members) > MAX_MEMBERS:
            raise InputError(f"A run takes at most {MAX_MEMBERS} members. Remove some.")
        names = [member.name.lower() for member in self.members if member.name]
        if len(set(names)) < len(names):
            raise InputError("Two members have the same name. Give each its own, or none.")

    def with_shared(self, values: Json) -> "Settings":
        """With these values in the run and in every member."""
        return replace(self, members=tuple(m.with_shared(values) for m in self.members), **values)

    def named_members(self) -> dict[str, "Settings"]:
        """The run's members by name. A run that lists none is its own only member."""
        members = self.members or (self,)
        taken = {member.name for member in members}
        named: dict[str, Settings] = {}
        for member in members:
            name = member.name or unused_name(member.model, taken)
            taken.add(name)
            named[name] = member
        return named


@dataclass(frozen=True)
class Member(MemberSettings):
    """A member as it trains: named, with its vector sets found and no `auto` left."""

    seeds: int = setting(1)
    spatial_dropout: float = setting(0.0)
    epochs: int = setting(5)
    batch_size: int = setting(128)
    linear_c: float = setting(4.0)


SETTING_RULES.update({f.name: f.metadata["rule"] for f in fields(Settings) if f.metadata})
BUILT_IN_KEYS = {spec.name for spec in fields(Settings)}
RUN_WIDE_KEYS = tuple(spec.name for spec in fields(RunSettings))


def column_names(value: str | tuple[str, ...]) -> tuple[str, ...]:
    return (value,) if isinstance(value, str) else value
