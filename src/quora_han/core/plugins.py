"""One thing that a plug-in added.

What a plug-in calls. Its function's keyword-only parameters become settings.

Running a plug-in's file, and carrying what it added to the workers.
"""

import inspect
import pickle
import re
import runpy
import traceback
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from quora_han.core.errors import InputError
from quora_han.core.settings import (
    ADDED_PARTS,
    BUILT_IN_KEYS,
    RUN_WIDE_KEYS,
    SETTING_RULES,
    MemberSettings,
    Rule,
)


@dataclass(frozen=True)
class AddedPart:
    """A plug-in's function, with a value for each setting that it takes."""

    function: Callable[..., Any]
    values: tuple[tuple[str, Any], ...]

    def __call__(self, *arguments: object) -> Any:
        return self.function(*arguments, **dict(self.values))

    def of(self, member: MemberSettings) -> "AddedPart":
        """With this member's values."""
        own = member.flat()
        return replace(self, values=tuple((key, own.get(key, usual)) for key, usual in self.values))


Function = TypeVar("Function", bound=Callable)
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
    return function


def rule_for(key: str, default: object) -> Rule:
    if key in (*RUN_WIDE_KEYS, "members", "added", "format_version", "preset", "config"):
        raise InputError(f"A plug-in cannot take {key}, which is not a member's. Rename it.")
    if key in BUILT_IN_KEYS:
        return SETTING_RULES[key]
    if type(default) not in (bool, int, float, str):
        raise InputError(f"The new setting {key} needs a default: a number, a string or a bool.")
    return Rule(type(default), (-LARGEST_ADDED_NUMBER, LARGEST_ADDED_NUMBER))


def load_plugin(path: Path | str) -> None:
    """Run a Python file that adds networks, losses or text rules. Load only what you trust."""
    path, before = Path(path), added_parts()
    if not path.is_file():
        raise InputError(f"{path}: no such file. Check the path of the plug-in.")
    try:
        runpy.run_path(str(path), run_name="quora_han_plugin")
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == str(path)]
        line = lines[-1] if lines else getattr(error, "lineno", None) or 1
        cause = error if isinstance(error, InputError) else f"{error!r:.300}. Mend the plug-in."
        raise InputError(f"{path}, line {line}: {cause}") from None
    if added_parts() == before:
        raise InputError(
            f"{path}: adds nothing. Decorate a function with quora_han.add_network, add_loss or "
            "add_text_rule, outside any `if __name__` block."
        )


def added_parts() -> list[tuple[str, str, Callable]]:
    return [
        (key, name, part.function) for key in ADDED_PARTS for name, part in ADDED_PARTS[key].items()
    ]


def plugins_for_workers() -> Callable[[], None]:
    """A call that adds this process's parts to another, which need not have their files."""
    import cloudpickle  # An exported model runs without it.

    try:
        return partial(restore_parts, cloudpickle.dumps(added_parts()))
    except (TypeError, pickle.PicklingError) as error:
        raise InputError(
            f"A plug-in cannot be sent to the workers ({error}). Make that object inside its "
            "function, or pass --workers 1."
        ) from None


def restore_parts(packed: bytes) -> None:
    for part in pickle.loads(packed):
        add_part(*part)
