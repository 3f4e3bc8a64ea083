"""Which settings a study varies, and over what values."""

from collections.abc import Collection, Sequence
from dataclasses import fields
from typing import Any

from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)

from quora_han.base.errors import InputError
from quora_han.config.load import parse_overrides
from quora_han.config.settings import RUN_WIDE_KEYS, SETTING_RULES, Settings
from quora_han.data.text import TextRules

Space = dict[str, BaseDistribution]

# Trials share one corpus, one set of vectors and one split.
SHARED_KEYS = {
    *RUN_WIDE_KEYS,
    *(rule.name for rule in fields(TextRules)),
    *("name", "model", "seeds", "case_fallback", "vector_merge"),
    *(key for key, rule in SETTING_RULES.items() if "each" in rule),
}
LINEAR_RANGES: dict[str, Any] = {"linear_c": (0.1, 100.0), "positive_weight": (1.0, 4.0)}
NETWORK_RANGES: dict[str, Any] = {
    "learning_rate": (3e-4, 1e-2),
    "epochs": (2, 8),
    "units": (32, 128),
    "dropout": (0.0, 0.5),
    "spatial_dropout": (0.0, 0.5),
    "positive_weight": (1.0, 4.0),
}


def search_space(start: Settings, search: Sequence[str], fixed: Collection[str]) -> Space:
    """The ranges that `search` spells out, or else the usual ones for settings not `fixed`."""
    if search:
        space = dict(map(parse_range, search))
        if both := sorted(space.keys() & fixed):
            raise InputError(f"{both[0]} is given with both --set and --search. Choose one.")
        return space
    ranges = LINEAR_RANGES if start.model == "linear" else NETWORK_RANGES
    space = {
        key: number_range(key, min(low, getattr(start, key)), max(high, getattr(start, key)))
        for key, (low, high) in ranges.items()
        if key not in fixed
    }
    if start.model != "linear" and "cell" not in fixed:
        space["cell"] = CategoricalDistribution(SETTING_RULES["cell"]["one_of"])
    if not space:
        raise InputError("--set leaves nothing to search. Set less, or name a range with --search.")
    return space


def number_range(key: str, low: Any, high: Any) -> BaseDistribution:
    """Drawn evenly, or evenly in the logarithm if the range spans a factor of ten."""
    distribution = IntDistribution if SETTING_RULES[key]["kind"] is int else FloatDistribution
    return distribution(low, high, log=0 < 10 * low <= high)


def parse_range(pair: str) -> tuple[str, BaseDistribution]:
    key, _, text = (part.strip() for part in pair.partition("="))
    if key in SHARED_KEYS:
        raise InputError(
            f"{key} cannot be searched: it is a list, or all trials share it. Train a run for each "
            "value, and use `quora-han compare`."
        )
    parts = text.split(".." if ".." in text else ",")
    values = [parse_overrides([f"{key}={part}"])[key] for part in parts] if text else []
    if ".." not in text and len(set(values)) > 1:
        return key, CategoricalDistribution(list(dict.fromkeys(values)))
    if len(values) == 2 and {*map(type, values)} <= {int, float} and values[0] < values[1]:
        return key, number_range(key, *values)
    raise InputError(
        f"--search takes a range such as units=32..128, or choices such as cell=gru,lstm, "
        f"not {pair!r}."
    )


def starting_point(start: Settings, space: Space) -> dict[str, Any]:
    """The starting settings as a trial, as far as they lie in the space."""

    def holds(values: Any, value: Any) -> bool:
        if isinstance(values, CategoricalDistribution):
            return value in values.choices
        return values.low <= value <= values.high

    return {key: getattr(start, key) for key in space if holds(space[key], getattr(start, key))}
