"""From a preset and overrides to settings, from those to members, and back to a config file.

Settings from a config file and from the command line.

Settings as the text of a config file, for code that stays on the user's machine.
"""

import io
import json
import math
import re
import tomllib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

from quora_han.core.errors import InputError
from quora_han.core.files import Json, check_version
from quora_han.core.presets import PRESETS
from quora_han.core.settings import (
    ADDED_PARTS,
    RUN_WIDE_KEYS,
    SETTING_RULES,
    Member,
    Rule,
    Settings,
    checked_value,
)

CONFIG_VERSION = 2
SMALL_ROWS, LARGE_ROWS = 24_000, 1_000_000
ROWS_FOR_A_SEED, MOST_SEEDS = 125_000, 8
SHORT_TEXT_TOKENS, MOST_BATCH_TOKENS, ROWS_FOR_A_CLASS = 40, 16_000, 1200


class DataShape(NamedTuple):
    """What `auto` follows."""

    rows: int  # That a fold trains on.
    outputs: int = 1
    tokens: float = 15  # In a text, on average.
    max_words: int = 40
    max_sentences: int = 12


def combine_settings(preset: str, *layers: Json) -> Settings:
    """Later layers win, and their flat keys reach every member."""
    if preset not in PRESETS:
        raise InputError(f"Unknown preset {preset!r}. Choose one of {', '.join(PRESETS)}.")
    flat: Json = {}
    tables: list[Json] = []
    for layer in (PRESETS[preset], *map(checked_layer, layers)):
        values = {key: value for key, value in layer.items() if key != "members"}
        flat |= values
        tables = layer.get("members", [table | values for table in tables])
    members = tuple(Settings.from_flat(flat | table) for table in tables)
    return Settings.from_flat(flat | {"members": members})


def checked_layer(layer: Json) -> Json:
    checked = {key: checked_value(key, value) for key, value in layer.items() if key != "members"}
    if "members" in layer:
        tables = layer["members"]
        if not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
            raise InputError("members must be a list of tables. Start each with [[members]].")
        for key in (*RUN_WIDE_KEYS, "members"):
            if any(key in table for table in tables):
                raise InputError(f"{key} holds for the whole run. Move it above [[members]].")
        checked["members"] = [checked_layer(table) for table in tables]
    return checked


def resolve_member(name: str, asked: Settings, data: DataShape, vectors: Json) -> Member:
    """The member that trains on such data, with these weights for its vector sets.

    `auto` moves with the logarithm of the rows, from what we measured to be best at `SMALL_ROWS`
    to the contest winners' range at `LARGE_ROWS`. A long text teaches as much as several, and a
    class with few rows needs more passes. Seeds grow so as to fill the two hours.
    """

    def size(rows: float) -> float:
        return min(max(math.log(rows / SMALL_ROWS) / math.log(LARGE_ROWS / SMALL_ROWS), -1), 1)

    lessons = data.rows * max(1, data.tokens / SHORT_TEXT_TOKENS)
    scarcity = math.log(min(max(ROWS_FOR_A_CLASS * (data.outputs - 1) / data.rows, 1), 20))
    widest = max(math.log2(MOST_BATCH_TOKENS / data.tokens), 0)
    automatic = {
        "epochs": round(4 - 4 * min(size(lessons), 0) + 4 * scarcity),
        "batch_size": 2 ** round(min(7 + 2 * size(data.rows), widest)),
        "spatial_dropout": round(0.2 - 0.1 * max(size(data.rows), 0), 2),
        "seeds": min(max(data.rows // ROWS_FOR_A_SEED, 1), MOST_SEEDS),
        "linear_c": round(2 * math.exp(scarcity), 1),
        "max_words": data.max_words,
        "max_sentences": data.max_sentences,
    }
    values = asked.flat() | {"name": name}
    values |= {key: value for key, value in automatic.items() if values[key] == "auto"}
    if vectors:
        values |= {"vectors": tuple(vectors), "vector_weights": tuple(vectors.values())}
    for parts in ADDED_PARTS.values():  # Recorded, so that a plug-in's defaults may change.
        for used in parts.keys() & {asked.model, asked.loss, *asked.text_rules}:
            values = dict(parts[used].values) | values
    return Member.from_flat(values)


def plain_toml(values: Json) -> str:
    """For the kernel, since Kaggle's image has no TOML writer. JSON escapes all but U+007F."""
    lines = (f"{key} = {json.dumps(value, ensure_ascii=False)}\n" for key, value in values.items())
    return "".join(lines).replace("\x7f", r"\u007f")


def config_text(settings: Settings) -> str:
    """Every setting as TOML. A member lists only where it differs from the flat keys."""
    flat = {"format_version": CONFIG_VERSION} | settings.flat()
    own = ({k: v for k, v in m.flat().items() if v != flat.get(k)} for m in settings.members)
    return "\n[[members]]\n".join(map(plain_toml, [flat, *own]))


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
