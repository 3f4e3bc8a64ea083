"""What each setting accepts."""

import codecs
import difflib
import math
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from quora_han.base.errors import InputError
from quora_han.settings.catalog import ADDED_PARTS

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
