"""Which settings a study varies, and over what values."""

from collections.abc import Collection, Sequence
from typing import Any

from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)

from quora_han.base.errors import InputError
from quora_han.base.files import Json
from quora_han.learners.learner import Learner
from quora_han.settings.catalog import ADDED_PARTS
from quora_han.settings.config import parse_overrides
from quora_han.settings.rules import SETTING_RULES
from quora_han.settings.settings import RUN_WIDE_KEYS, Member

Space = dict[str, BaseDistribution]

# What is varied by default: (low, high), or [choices]. A plug-in's model is a network.
NETWORK_RANGES: Json = {"learning_rate": (3e-4, 1e-2), "epochs": (2, 8), "units": (32, 128)}
NETWORK_RANGES |= {"dropout": (0.0, 0.5), "spatial_dropout": (0.0, 0.5)}
NETWORK_RANGES |= {"positive_weight": (1.0, 4.0), "cell": ["gru", "lstm"]}
USUAL_RANGES: dict[str, Json] = {
    "linear": {"linear_c": (0.1, 100.0), "positive_weight": (1.0, 4.0)},
    "transformer": {"learning_rate": (1e-5, 3e-4), "epochs": (1, 5)},
}
# Trials share one corpus, one set of vectors and one split.
SHARED_KEYS = {
    *RUN_WIDE_KEYS,
    *("punctuation", "normalize", "max_words", "max_sentences"),
    *("name", "model", "seeds", "case_fallback", "vector_merge"),
    *(key for key, rule in SETTING_RULES.items() if rule.each),
}


def search_space(start: Learner, search: Sequence[str], fixed: Collection[str]) -> Space:
    """The ranges that `search` spells out, or else the usual ones for settings not `fixed`."""
    if search:
        space = dict(map(parse_range, search))
        if both := sorted(space.keys() & fixed):
            raise InputError(f"{both[0]} is given with both --set and --search. Choose one.")
        return space
    now = start.member.flat()
    space = {
        key: CategoricalDistribution(values)
        if isinstance(values, list)
        else number_range(key, min(*values, now[key]), max(*values, now[key]))
        for key, values in USUAL_RANGES.get(start.member.model, NETWORK_RANGES).items()
        if key not in fixed and (key != "positive_weight" or start.task.link == "sigmoid")
    }
    if not space:
        raise InputError("--set leaves nothing to search. Set less, or name a range with --search.")
    return space


def number_range(key: str, low: Any, high: Any) -> BaseDistribution:
    """Drawn evenly, or evenly in the logarithm if the range spans a factor of ten."""
    distribution = IntDistribution if SETTING_RULES[key].kind is int else FloatDistribution
    return distribution(low, high, log=0 < 10 * low <= high)


def parse_range(pair: str) -> tuple[str, BaseDistribution]:
    key, _, text = (part.strip() for part in pair.partition("="))
    of_text_rules = {own for rule in ADDED_PARTS["text_rules"].values() for own, _ in rule.values}
    if key in SHARED_KEYS | of_text_rules:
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


def starting_point(start: Member, space: Space) -> Json:
    """The starting settings as a trial, as far as they lie in the space."""

    def holds(values: Any, value: Any) -> bool:
        if isinstance(values, CategoricalDistribution):
            return value in values.choices
        return values.low <= value <= values.high

    now = start.flat()
    return {key: now[key] for key in space if key in now and holds(space[key], now[key])}
