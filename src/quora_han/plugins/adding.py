"""What a plug-in calls. Its function's keyword-only parameters become settings."""

import inspect
import re
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from quora_han.base.errors import InputError
from quora_han.plugins.part import AddedPart
from quora_han.settings.catalog import ADDED_PARTS, LEARNERS, NETWORK_LEARNER
from quora_han.settings.rules import SETTING_RULES, Rule
from quora_han.settings.settings import BUILT_IN_KEYS, RUN_WIDE_KEYS

Function = TypeVar("Function", bound=Callable)
OWN_NETWORK = (NETWORK_LEARNER, "learners.neural.own:OwnNetwork")
LARGEST_ADDED_NUMBER = 10**12


def add_network(name: str) -> Callable[[Function], Function]:
    """Decorate `network(vectors, mask, *, ...)`, which `model=NAME` then chooses.

    It applies Keras layers to vectors (texts, words, dim) and a mask (texts, words), and returns
    features (texts, any). The last layer is added for it.
    """
    return partial(add_part, "model", name)


def add_loss(name: str) -> Callable[[Function], Function]:
    """Decorate `loss(targets, logits, *, ...)`, which `loss=NAME` then chooses for networks.

    Both are (texts, outputs). Training lowers the mean of what it returns.
    """
    return partial(add_part, "loss", name)


def add_text_rule(name: str) -> Callable[[Function], Function]:
    """Decorate `rule(chunk, *, ...)`, which `text_rules=NAME` then turns on.

    It gets each distinct run of text between spaces, and returns the text to read in its place.
    """
    return partial(add_part, "text_rules", name)


def add_part(key: str, name: str, function: Function) -> Function:
    if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z0-9_-]{1,56}", name)):
        raise InputError(f"{name!r} cannot name a part. Use letters, digits, - and _, up to 56.")
    if name in (SETTING_RULES[key].one_of or ()) and name not in ADDED_PARTS[key]:
        raise InputError(f"{key}={name} is built in. Give yours another name.")
    parameters = inspect.signature(function).parameters.values()
    values = {p.name: p.default for p in parameters if p.kind == p.KEYWORD_ONLY}
    rules = {own: rule_for(own, usual) for own, usual in values.items()}
    SETTING_RULES.update(rules)
    ADDED_PARTS[key][name] = AddedPart(function, tuple(values.items()))
    if key == "model":
        LEARNERS[name] = OWN_NETWORK
    return function


def rule_for(key: str, default: object) -> Rule:
    if key in (*RUN_WIDE_KEYS, "members", "added", "format_version", "preset", "config"):
        raise InputError(f"A plug-in cannot take {key}, which is not a member's. Rename it.")
    if key in BUILT_IN_KEYS:
        return SETTING_RULES[key]
    if type(default) not in (bool, int, float, str):
        raise InputError(f"The new setting {key} needs a default: a number, a string or a bool.")
    return Rule(type(default), (-LARGEST_ADDED_NUMBER, LARGEST_ADDED_NUMBER))
