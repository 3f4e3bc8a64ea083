"""Plug-ins: a user's own networks, losses and text rules.

A plug-in decorates a function, which a setting then chooses by name. We call such a function a
part. Its keyword-only parameters become settings.
"""

import inspect
import pickle
import re
import runpy
import traceback
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from quora_han.core.code_digest import code_digest
from quora_han.core.errors import InputError, brief_repr
from quora_han.core.logs import log
from quora_han.core.settings import (
    ADDED_PARTS,
    BUILT_IN_KEYS,
    PLUGINS,
    RUN_WIDE_KEYS,
    SETTING_RULES,
    MemberSettings,
    Rule,
    Trait,
)

# A member is named after its model, and this leaves room for a number within a member's 64.
PART_NAME = re.compile(r"[A-Za-z0-9_-]{1,56}")
# What a config file or `load_settings` would not pass on to a member.
RESERVED_KEYS = (*RUN_WIDE_KEYS, "members", "added", "format_version", "preset", "config")
LARGEST_ADDED_NUMBER = 10**12  # Every number has limits, so that infinity is refused.

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class AddedPart:
    """A plug-in's function, with a value for each setting that it takes."""

    function: Callable[..., Any]
    values: tuple[tuple[str, Any], ...]
    choice: str = field(compare=False)  # How the settings choose it, such as "loss=focal".
    digest: str = field(compare=False)  # Of its code.

    def __call__(self, *arguments: object, given: str = "") -> Any:
        """Call it. If it fails, the error names its file and line, and what it was `given`."""
        try:
            return self.function(*arguments, **dict(self.values))
        except Exception as error:
            raise self.fault(f"failed{given} with {error!r:.300}", error) from error

    def rewrite(self, chunk: str) -> str:
        """Call a text rule, which must return text."""
        given = f" on {brief_repr(chunk)}"
        result = self(chunk, given=given)
        if not isinstance(result, str):
            raise self.fault(f"returned {result!r:.40}{given}, and not a string")
        return result

    @property
    def file(self) -> Path:
        """The file that defines it. A notebook's cell has a made-up name."""
        code = getattr(inspect.unwrap(self.function), "__code__", None)
        return Path(code.co_filename if code else "<plug-in>")

    def fault(self, cause: str, error: Exception | None = None) -> InputError:
        """An error that names the line that raised `error`, or else the function's first."""
        code = getattr(inspect.unwrap(self.function), "__code__", None)
        line = (error and line_of_error(error, self.file)) or (code.co_firstlineno if code else 1)
        return InputError(f"{self.file}, line {line}: {self.choice} {cause}. Mend the plug-in.")

    def of(self, member: MemberSettings) -> "AddedPart":
        """A copy with this member's values in place of the function's defaults."""
        chosen = member.flat()
        values = tuple((key, chosen.get(key, default)) for key, default in self.values)
        return replace(self, values=values)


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
    """Let the setting `key` choose `function` by `name`, and declare the settings that it takes."""
    if not (isinstance(name, str) and PART_NAME.fullmatch(name)):
        raise InputError(f"{name!r} cannot name a part. Use letters, digits, - and _, up to 56.")
    if name in (SETTING_RULES[key].one_of or ()) and name not in ADDED_PARTS[key]:
        raise InputError(f"{key}={name} is built in. Give yours another name.")
    defaults = {
        parameter.name: parameter.default
        for parameter in inspect.signature(function).parameters.values()
        if parameter.kind == parameter.KEYWORD_ONLY
    }
    choice = f"{key}={name}"
    rules = {own: rule_for(own, default, choice) for own, default in defaults.items()}
    SETTING_RULES.update(rules)
    ADDED_PARTS[key][name] = AddedPart(
        function, tuple(defaults.items()), choice, code_digest(function)
    )
    keep_text_rules_from_search()
    return function


def rule_for(key: str, default: object, part: str) -> Rule:
    """The rule for a part's parameter: a built-in setting's own, or one made from the default."""
    if key in RESERVED_KEYS:
        raise InputError(f"A plug-in cannot take {key}, which is not a member's. Rename it.")
    if key in BUILT_IN_KEYS:
        return SETTING_RULES[key]
    if type(default) not in (bool, int, float, str):
        raise InputError(f"The new setting {key} needs a default: a number, a string or a bool.")
    return Rule(
        PLUGINS,
        default,
        f"A parameter of `{part}`.",
        kind=type(default),
        traits=Trait.SEARCHABLE,
        within=(-LARGEST_ADDED_NUMBER, LARGEST_ADDED_NUMBER),
    )


def keep_text_rules_from_search() -> None:
    """A setting that a text rule takes changes the corpus, which all trials of a study share."""
    for part in ADDED_PARTS["text_rules"].values():
        for key, _ in part.values:
            rule = SETTING_RULES[key]
            SETTING_RULES[key] = replace(rule, traits=rule.traits & ~Trait.SEARCHABLE)


def added_parts() -> list[tuple[str, str, Callable[..., Any]]]:
    """Every part of this process, as the arguments that `add_part` was given."""
    return [
        (key, name, part.function)
        for key, parts in ADDED_PARTS.items()
        for name, part in parts.items()
    ]


def parts_by_choice() -> dict[str, AddedPart]:
    """Every part of this process, under a key such as "loss=focal"."""
    return {part.choice: part for parts in ADDED_PARTS.values() for part in parts.values()}


def plugin_files() -> list[Path]:
    """The files that define this process's parts."""
    return [part.file for part in parts_by_choice().values()]


def part_digests(members: Iterable[MemberSettings]) -> dict[str, str]:
    """The digest of each part that these members use, for a run to record."""
    chosen = set()
    for member in members:
        chosen |= {f"model={member.model}", f"loss={member.loss}"}
        chosen |= {f"text_rules={name}" for name in member.text_rules}
    return {key: part.digest for key, part in parts_by_choice().items() if key in chosen}


def edited_parts(recorded: dict[str, str]) -> list[str]:
    """The parts whose code differs from a run's record. One without source cannot be compared."""
    digests = {key: part.digest for key, part in parts_by_choice().items() if part.digest}
    return [key for key, then in recorded.items() if then and digests.get(key, then) != then]


def warn_of_edited_parts(model: Path, recorded: dict[str, str]) -> None:
    """Warn of each part whose code has changed since `model` was trained with it."""
    for key in edited_parts(recorded):
        log.warning(
            f"{key} in {parts_by_choice()[key].file} differs from the code that {model} was "
            "trained with, so its answers may be wrong. Restore the plug-in, or train again"
        )


def load_plugin(path: Path | str) -> None:
    """Run a Python file that adds networks, losses or text rules. Load only what you trust."""
    path = Path(path)
    if not path.is_file():
        raise InputError(f"{path}: no such file. Check the path of the plug-in.")
    before = parts_by_choice()
    try:
        runpy.run_path(str(path), run_name="quora_han_plugin")
    except Exception as error:
        cause = error if isinstance(error, InputError) else f"{error!r:.300}. Mend the plug-in."
        line = line_of_error(error, path) or getattr(error, "lineno", None) or 1
        raise InputError(f"{path}, line {line}: {cause}") from None
    for key, part in parts_by_choice().items():
        earlier = before.get(key, part)
        if earlier.digest != part.digest and earlier.file.resolve() != part.file.resolve():
            log.warning(f"{path} and {earlier.file} both add {key}. The one in {path} is used")
    if parts_by_choice() == before:
        raise InputError(
            f"{path}: adds nothing. Decorate a function with quora_han.add_network, add_loss or "
            "add_text_rule, outside any `if __name__` block."
        )


def line_of_error(error: Exception, path: Path) -> int | None:
    """The last line of the plug-in that ran. A syntax error runs none, and carries its own."""
    frames = reversed(traceback.extract_tb(error.__traceback__))
    return next((frame.lineno for frame in frames if Path(frame.filename) == path), None)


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


def restore_parts(pickled: bytes) -> None:
    """In a worker, add the parts that `plugins_for_workers` pickled."""
    for key, name, function in pickle.loads(pickled):
        add_part(key, name, function)
