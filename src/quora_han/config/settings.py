"""Every setting, with its default and its limits. `docs/settings.md` explains each one."""

import codecs
import difflib
import re
from dataclasses import dataclass, field, fields
from typing import Any

from quora_han.base.errors import InputError

MAX_MEMBERS = 200


def setting(default: Any, *, run_wide: bool = False, **rule: Any) -> Any:
    """A field and its rule: `kind`, `within`, `one_of`, `each` (a list) or `auto` (allowed)."""
    rule.setdefault("kind", type(default))
    return field(default=default, metadata={"run_wide": run_wide, **rule})


@dataclass(frozen=True)
class Settings:
    """The settings of a run, or of one member. The defaults are the `han` preset."""

    # The whole run
    folds: int = setting(5, within=(2, 100), run_wide=True)
    fold_seed: int = setting(0, within=(0, 2**32 - 1), run_wide=True)
    train_rows: int = setting(0, within=(0, 10**9), run_wide=True)
    threshold: float | str = setting("auto", kind=float, within=(0, 1), auto=True, run_wide=True)
    time_budget: float = setting(0.0, within=(0, 10**7), run_wide=True)
    id_column: str = setting("qid", run_wide=True)
    text_column: str = setting("question_text", run_wide=True)
    label_column: str = setting("target", run_wide=True)
    positive_label: str = setting("1", run_wide=True)
    encoding: str = setting("utf-8", run_wide=True)
    tensorboard: bool = setting(False, run_wide=True)

    # The member
    name: str = setting("")
    model: str = setting("han", one_of=("han", "flat", "linear"))
    seed: int = setting(0, within=(0, 2**32 - 1))
    seeds: int | str = setting(1, within=(1, 1000), auto=True)

    # Text
    max_words: int = setting(40, within=(1, 2000))
    max_sentences: int = setting(12, within=(1, 1000))
    punctuation: bool = setting(False)
    normalize: bool = setting(False)
    case_fallback: bool = setting(False)
    count_features: bool = setting(False)

    # Vectors
    vectors: tuple[str, ...] = setting(("auto",), kind=str, each=(1, 8))
    vector_weights: tuple[float, ...] = setting((), kind=float, each=(0, 8), within=(1e-6, 1000))
    vector_merge: str = setting("mean", one_of=("mean", "concat"))
    tuned_words: int = setting(0, within=(0, 500_000))
    tuned_rank: int = setting(16, within=(1, 300))

    # The network
    cell: str = setting("gru", one_of=("gru", "lstm"))
    units: int = setting(50, within=(1, 1024))
    attention_units: int = setting(100, within=(1, 2048))
    attention_activation: str = setting("relu", one_of=("relu", "tanh"))
    pooling: str = setting("attention", one_of=("attention", "mean", "max", "attention+max"))
    cnn: str = setting("none", one_of=("none", "document", "hierarchical"))
    cnn_widths: tuple[int, ...] = setting((1, 2, 3), kind=int, each=(1, 8), within=(1, 16))
    cnn_filters: int = setting(48, within=(1, 1024))
    dropout: float = setting(0.0, within=(0, 0.9))
    spatial_dropout: float | str = setting(0.0, within=(0, 0.9), auto=True)

    # Training
    epochs: int | str = setting(5, within=(1, 10_000), auto=True)
    batch_size: int | str = setting(128, within=(1, 16_384), auto=True)
    learning_rate: float = setting(0.001, within=(1e-8, 100))
    schedule: str = setting("constant", one_of=("constant", "one_cycle"))
    optimizer: str = setting("adam", one_of=("adam", "sgd"))
    momentum: float = setting(0.9, within=(0, 0.999))
    positive_weight: float = setting(2.0, within=(0.001, 1000))
    linear_c: float = setting(4.0, within=(1e-6, 1e6))
    mixed_precision: bool = setting(True)

    members: tuple["Settings", ...] = ()

    def __post_init__(self) -> None:
        for key, value in self.flat().items():
            object.__setattr__(self, key, checked_value(key, value))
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

    def flat(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in SETTING_RULES}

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


SETTING_RULES: dict[str, Any] = {
    spec.name: spec.metadata for spec in fields(Settings) if spec.metadata
}
RUN_WIDE_KEYS = tuple(key for key, rule in SETTING_RULES.items() if rule["run_wide"])


def unused_name(stem: str, taken: set[str]) -> str:
    candidates = [stem, *(f"{stem[:56]}-{number}" for number in range(2, len(taken) + 3))]
    return next(name for name in candidates if name not in taken)


def checked_value(key: str, value: Any) -> Any:
    """Return `value` in the setting's own type, or say what the setting accepts."""
    if key not in SETTING_RULES:
        nearest = difflib.get_close_matches(key.lower(), SETTING_RULES, n=1, cutoff=0)[0]
        raise InputError(f"Unknown setting {key!r}. Did you mean {nearest!r}?")
    if "each" not in SETTING_RULES[key]:
        return checked_item(key, value)
    items = value if isinstance(value, list | tuple) else [value]
    fewest, most = SETTING_RULES[key]["each"]
    if not fewest <= len(items) <= most:
        raise InputError(f"{key} takes {fewest} to {most} values, not {len(items)}.")
    return tuple(checked_item(key, item) for item in items)


def checked_item(key: str, value: Any) -> Any:
    rule = SETTING_RULES[key]
    kind = rule["kind"]
    if hasattr(value, "item"):  # A numpy scalar, as grids and searches produce.
        value = value.item()
    if rule.get("auto") and value == "auto":
        return value
    if key == "positive_label" and isinstance(value, int):
        value = str(value).lower()
    if kind in (int, float):
        low, high = rule["within"]
        if type(value) in (int, float) and low <= value <= high and kind(value) == value:
            return kind(value)
        wanted = f"a {'whole ' if kind is int else ''}number from {low} to {high}"
    elif "one_of" in rule:
        if value in rule["one_of"]:
            return value
        wanted = f"one of {', '.join(rule['one_of'])}"
    elif not isinstance(value, kind):
        wanted = "true or false" if kind is bool else "text"
    elif key == "name" and not re.fullmatch(r"[A-Za-z0-9_-]{0,64}", value):
        wanted = "up to 64 letters, digits, hyphens and underscores"
    elif key == "encoding" and not is_text_encoding(value):
        wanted = "the name of a text encoding, such as utf-8, cp1252 or utf-16"
    else:
        return value
    also = ", or auto" if rule.get("auto") else ""
    raise InputError(f"{key} must be {wanted}{also}, not {value!r:.80}.")


def is_text_encoding(name: str) -> bool:
    try:
        return isinstance(codecs.decode("a".encode(name), name), str)
    except (LookupError, ValueError):
        return False
