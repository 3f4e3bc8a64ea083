"""Settings from a config file and from the command line."""

import io
import re
import tomllib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from quora_han.base.errors import InputError
from quora_han.base.files import Json, check_version
from quora_han.settings.combine import CONFIG_VERSION, checked_layer, combine_settings
from quora_han.settings.rules import SETTING_RULES, Rule, checked_value
from quora_han.settings.settings import Settings

MAX_CONFIG_BYTES = 1_000_000
# The keys that not every version 2 run has, with the values that it meant.
LATER_VALUES: Json = {
    "prose": False,
    "header": "auto",
    "quoting": "auto",
    "encoder": Settings.encoder,
    "encoder_revision": "",
    "max_tokens": 512,
    "teacher": (),
    "teaching_weight": 1.0,
    "in_blend": True,
    "teach_on_test": False,
    "identity_weight": 1.0,
}
# What a version 1 file means where it is silent, whatever the presets say.
VERSION_1_VALUES = LATER_VALUES | {
    "threshold": "auto",
    "vector_merge": "mean",
    "loss": "cross_entropy",
    "text_rules": (),
    "max_words": 40,
    "max_sentences": 12,
    "task": "binary",
    "metric": "f1",
    "group_column": "",
    "weight_column": "",
}
# The values that version 1 lacks, and what its presets had in their place.
VERSION_1_STAND_INS = {
    ("threshold", "smooth"): "auto",
    ("vector_merge", "scaled"): "mean",
    ("max_words", "auto"): 40,
    ("max_sentences", "auto"): 12,
    ("prose", True): False,
    ("linear_c", "auto"): 2.0,
    ("task", "auto"): "binary",
    ("metric", "auto"): "f1",
}


def load_settings(
    preset: str = "standard", config: Path | str | None = None, **overrides: Any
) -> Settings:
    """Combine a preset, a TOML file and overrides. Later wins; overrides reach every member."""
    return combine_settings(preset, read_config(Path(config)) if config else {}, overrides)


def as_version_1(settings: Settings) -> Settings:
    """What the same command meant to the release that began a version 1 run or study."""
    values = {key: VERSION_1_STAND_INS.get((key, now), now) for key, now in settings.flat().items()}
    return Settings.from_flat(values | {"members": tuple(map(as_version_1, settings.members))})


def read_config(path: Path) -> Json:
    try:
        with path.open("rb") as file:
            return parse_config(path, file)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Check the path of the config file.") from None


def parse_config(path: Path, content: IO[bytes]) -> Json:
    try:
        with io.TextIOWrapper(content, "utf-8-sig") as file:
            text = file.read(MAX_CONFIG_BYTES + 1)
        if len(text) > MAX_CONFIG_BYTES:
            raise ValueError(f"over {MAX_CONFIG_BYTES:,} characters")
        layer = tomllib.loads(f"{text}\n")  # So that a fault in the last line is given its place.
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: not UTF-8 text. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{path}: not a valid TOML config: {error}. "
            'Write one setting a line, such as units = 64 or cell = "lstm".'
        ) from None
    if not layer:
        raise InputError(f"{path}: holds no settings. Save it again, or leave out --config.")
    version = layer.pop("format_version", CONFIG_VERSION)
    check_version(path, version, CONFIG_VERSION)
    try:
        is_stored = layer.keys() >= VERSION_1_VALUES.keys() - LATER_VALUES.keys()
        implied = VERSION_1_VALUES if version == 1 else LATER_VALUES if is_stored else {}
        return implied | checked_layer(layer)
    except InputError as error:
        raise InputError(f"{path}{line_of_fault(text)}: {error}") from None


def line_of_fault(text: str) -> str:
    """Find the first line that is a faulty setting by itself; the TOML parser keeps no places."""
    for number, line in enumerate(text.split("\n"), 1):
        try:
            if not re.match(r"\s*format_version", line):
                checked_layer(tomllib.loads(line))
        except InputError:
            return f", line {number}"
        except tomllib.TOMLDecodeError:
            continue
    return ""


def parse_overrides(pairs: Iterable[str]) -> Json:
    """Read `key=value` pairs. Text needs no quotes, and a list no brackets."""
    overrides = {}
    for pair in pairs:
        key, equals, text = (part.strip() for part in pair.partition("="))
        if not equals:
            raise InputError(f"--set takes key=value, such as units=64, not {pair!r}.")
        rule = SETTING_RULES.get(key, Rule(str))
        items = filter(None, (item.strip() for item in text.strip("[]").split(",")))
        each = [parse_value(item, rule.kind) for item in items]
        is_list = rule.each or (rule.several and text.startswith("[") and text.endswith("]"))
        value = each if is_list else parse_value(text, rule.kind)
        overrides[key] = checked_value(key, value)
    return overrides


def parse_value(text: str, kind: type) -> object:
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        text = text[1:-1]
    if kind is bool:
        return {"true": True, "false": False}.get(text.lower(), text)
    if kind is not str:
        for number in (int, float):
            with suppress(ValueError):
                return number(text)
    return text
