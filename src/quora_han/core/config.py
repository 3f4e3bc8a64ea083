"""From a preset, a config file and overrides to `Settings`, and from `Settings` back to a file.

Each of the three is a layer: a dict of settings, perhaps with a list of tables under "members".
`resolve_member` then fills in each `auto` from the data.
"""

import io
import json
import math
import re
import tomllib
from collections import ChainMap
from collections.abc import Container, Iterable
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import IO, Any, NamedTuple

from quora_han.core.errors import InputError
from quora_han.core.files import Json, check_version
from quora_han.core.presets import PRESETS, preset_layer
from quora_han.core.settings import (
    ADDED_PARTS,
    RUN_WIDE_KEYS,
    SETTING_RULES,
    Member,
    Settings,
    checked_value,
    rule_of,
)

CONFIG_VERSION = 2
MAX_CONFIG_CHARACTERS = 1_000_000
BARE_TOML_KEY = re.compile(r"[A-Za-z0-9_-]+")

# What `auto` is anchored to.
SMALL_ROWS = 24_000  # A fold's training rows in the slice on which we measured the best values.
LARGE_ROWS = 1_000_000  # About a fold's training rows in the contest.
ROWS_FOR_A_SEED = 125_000
MOST_SEEDS = 8
SHORT_TEXT_TOKENS = 40  # For `epochs`, a longer text counts as several rows.
MOST_BATCH_TOKENS = 16_000
ROWS_FOR_A_CLASS = 1200  # With fewer, a model trains for longer and with a lighter penalty.
MOST_SCARCITY = 20  # Classes with under 1/20 of those rows get no more than that.

# What an older file means where it is silent, whatever the presets say.
VERSION_2_VALUES: Json = {
    key: rule.absent_in_v2 for key, rule in SETTING_RULES.items() if rule.absent_in_v2 is not None
}
VERSION_1_VALUES: Json = VERSION_2_VALUES | {
    key: rule.absent_in_v1 for key, rule in SETTING_RULES.items() if rule.absent_in_v1 is not None
}
# Version 2 began with these settings, so every config that it stored has them all.
KEYS_SINCE_VERSION_2 = VERSION_1_VALUES.keys() - VERSION_2_VALUES.keys()


def load_settings(
    preset: str = "standard", config: Path | str | None = None, **overrides: Any
) -> Settings:
    """Combine a preset, a TOML file and overrides. Later wins; overrides reach every member."""
    from_file = read_config(Path(config)) if config else {}
    return combine_settings(preset, from_file, overrides)


def combine_settings(preset: str, *layers: Json) -> Settings:
    """Lay each layer over the preset. Later layers win, and their flat keys reach every member."""
    if preset not in PRESETS:
        raise InputError(f"Unknown preset {preset!r}. Choose one of {', '.join(PRESETS)}.")
    flat: Json = {}
    tables: list[Json] = []
    checked = list(map(checked_layer, layers))
    metric = ChainMap(*reversed(checked)).get("metric", "auto")
    for layer in (preset_layer(preset, metric), *checked):
        values = {key: value for key, value in layer.items() if key != "members"}
        flat |= values
        tables = [table | values for table in tables]
        if "members" in layer:  # A layer's own members replace the earlier ones.
            tables = layer["members"]
    members = tuple(Settings.from_flat(flat | table) for table in tables)
    return Settings.from_flat(flat | {"members": members})


def checked_layer(layer: Json) -> Json:
    """The layer with every value checked and in its setting's type, its members' too."""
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


def read_config(path: Path) -> Json:
    """The checked layer that a TOML file holds."""
    try:
        with path.open("rb") as file:
            return parse_config(path, file)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Check the path of the config file.") from None


def parse_config(path: Path, content: IO[bytes]) -> Json:
    """The checked layer that `content` holds. `path` only names it in messages."""
    text, layer = read_toml(path, content)
    if not layer:
        raise InputError(f"{path}: holds no settings. Save it again, or leave out --config.")
    implied: Json = {}
    if "format_version" in layer:
        version = layer.pop("format_version")
        check_version(path, version, CONFIG_VERSION)
        implied = implied_values(version, layer)
    try:
        return implied | checked_layer(layer)
    except InputError as error:
        line = first_faulty_line(text)
        place = f"{path}, line {line}" if line else str(path)
        raise InputError(f"{place}: {error}") from None


def read_toml(path: Path, content: IO[bytes]) -> tuple[str, Json]:
    """A config's text, and what it says."""
    try:
        with io.TextIOWrapper(content, "utf-8-sig") as file:
            text = file.read(MAX_CONFIG_CHARACTERS + 1)
        if len(text) > MAX_CONFIG_CHARACTERS:
            raise ValueError(f"over {MAX_CONFIG_CHARACTERS:,} characters")
        # With a final line feed, the parser also gives the place of a fault in the last line.
        return text, tomllib.loads(f"{text}\n")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: not UTF-8 text. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{path}: not a valid TOML config: {error}. "
            'Write one setting a line, such as units = 64 or cell = "lstm".'
        ) from None


def implied_values(version: int, layer: Json) -> Json:
    """What a config that states its `format_version` means by the settings that it lacks.

    A stored config lists every setting of its release, so one that it lacks was added later, and
    takes the value that keeps the run as it was. A version 2 file with only a few settings was
    written by hand, and leaves the rest to the preset.
    """
    if version == 1:
        return VERSION_1_VALUES
    is_stored = layer.keys() >= KEYS_SINCE_VERSION_2
    return VERSION_2_VALUES if is_stored else {}


def first_faulty_line(text: str) -> int | None:
    """The first line that is a faulty setting by itself. The TOML parser keeps no places."""
    for number, line in enumerate(text.split("\n"), 1):
        if line.lstrip().startswith("format_version"):
            continue
        try:
            checked_layer(tomllib.loads(line))
        except InputError:
            return number
        except tomllib.TOMLDecodeError:  # The line is part of a value that spans several.
            continue
    return None


def as_version_1(settings: Settings) -> Settings:
    """What the same command meant to the release that began a version 1 run or study."""
    values = settings.flat()
    for key, rule in SETTING_RULES.items():
        if rule.v1_stand_in:
            newer_value, stand_in = rule.v1_stand_in
            if values[key] == newer_value:
                values[key] = stand_in
    members = tuple(as_version_1(member) for member in settings.members)
    return Settings.from_flat(values | {"members": members})


def without_later_settings(settings: Settings, stored: Container[str]) -> Settings:
    """The settings for taking up a run or a study whose record has only the keys `stored`.

    A setting that came later, and is at its default, takes the value that keeps the work as it was.
    """
    later = {}
    for key, value in VERSION_2_VALUES.items():
        default = SETTING_RULES[key].default
        if key not in stored and value != default and getattr(settings, key) == default:
            later[key] = value
    return settings.with_shared(later)


def parse_overrides(pairs: Iterable[str]) -> Json:
    """The checked layer that `--set key=value` gives. Text needs no quotes, a list no brackets."""
    overrides = {}
    for pair in pairs:
        key, equals, text = (part.strip() for part in pair.partition("="))
        if not equals:
            raise InputError(f"--set takes key=value, such as units=64, not {pair!r}.")
        rule = rule_of(key)
        # A column's name may hold a comma, so a list of columns does need its brackets.
        has_brackets = text.startswith("[") and text.endswith("]")
        if rule.each or (rule.several and has_brackets):
            items = [item.strip() for item in text.strip("[]").split(",")]
            value: object = [parse_value(item, rule.kind) for item in items if item]
        else:
            value = parse_value(text, rule.kind)
        overrides[key] = checked_value(key, value)
    return overrides


def parse_value(text: str, kind: type) -> object:
    """Read typed text as a `kind`. What cannot be read stays text, such as `auto` for a number."""
    is_quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "'\""
    if is_quoted:
        text = text[1:-1]
    if kind is bool:
        return {"true": True, "false": False}.get(text.lower(), text)
    if kind is not str:
        for number in (int, float):
            with suppress(ValueError):
                return number(text)
    return text


def config_text(settings: Settings) -> str:
    """Every setting as TOML, in groups. A member lists only where it differs from the flat keys."""
    flat = settings.flat()
    sections = [plain_toml({"format_version": CONFIG_VERSION})]
    for group, keys in groupby(flat, lambda key: SETTING_RULES[key].group):
        values = {key: flat[key] for key in keys}
        sections.append(f"# {group.heading}\n{plain_toml(values)}")
    for member in settings.members:
        own = {key: value for key, value in member.flat().items() if value != flat.get(key)}
        sections.append(f"[[members]]\n{plain_toml(own)}")
    return "\n".join(sections)


def plain_toml(values: Json) -> str:
    """One `key = value` line for each. It is written here, as Kaggle's image has no TOML writer."""
    lines = []
    for key, value in values.items():
        # A plug-in's setting is any Python name, and TOML wants one such as `größe` in quotes.
        name = key if BARE_TOML_KEY.fullmatch(key) else toml_value(key)
        lines.append(f"{name} = {toml_value(value)}\n")
    return "".join(lines)


def toml_value(value: object) -> str:
    """Text, a number, a bool or a list of those. JSON is TOML here, but for leaving U+007F bare."""
    return json.dumps(value, ensure_ascii=False).replace("\x7f", r"\u007f")


class DataShape(NamedTuple):
    """The measures of the data that `auto` follows."""

    rows: int  # That a fold trains on.
    outputs: int = 1  # As `Task.competing_outputs` counts them.
    tokens: float = 15  # In a text, on average.
    max_words: int = 40
    max_sentences: int = 12


def resolve_member(name: str, asked: Settings, data: DataShape, vectors: Json) -> Member:
    """The member that trains on such data. `vectors` has the weight of each set that was found."""
    values = asked.flat() | {"name": name}
    for key, value in automatic_values(data).items():
        if values[key] == "auto":
            values[key] = value
    if vectors:
        values |= {"vectors": tuple(vectors), "vector_weights": tuple(vectors.values())}
    # The run records the defaults of the plug-ins that it uses, because their files may change.
    chosen = {asked.model, asked.loss, *asked.text_rules}
    for parts in ADDED_PARTS.values():
        for part_name in parts.keys() & chosen:
            values = dict(parts[part_name].values) | values
    return Member.from_flat(values)


def automatic_values(data: DataShape) -> Json:
    """What `auto` means for each setting, on such data.

    The values move with the logarithm of the rows, from what we measured to be best at
    `SMALL_ROWS` to the contest winners' range at `LARGE_ROWS`. A long text teaches as much as
    several, and a class with few rows needs more passes. Seeds grow so as to fill the two hours.
    """
    size = relative_size(data.rows)
    size_by_tokens = relative_size(data.rows * max(1, data.tokens / SHORT_TEXT_TOKENS))
    scarcity = ROWS_FOR_A_CLASS * (data.outputs - 1) / data.rows
    log_scarcity = math.log(clip(scarcity, 1, MOST_SCARCITY))
    largest_batch_exponent = max(math.log2(MOST_BATCH_TOKENS / data.tokens), 0)
    return {
        "epochs": round(4 - 4 * min(size_by_tokens, 0) + 4 * log_scarcity),
        "batch_size": 2 ** round(min(7 + 2 * size, largest_batch_exponent)),
        "spatial_dropout": round(0.2 - 0.1 * max(size, 0), 2),
        "seeds": clip(data.rows // ROWS_FOR_A_SEED, 1, MOST_SEEDS),
        "linear_c": round(2 * math.exp(log_scarcity), 1),
        "max_words": data.max_words,
        "max_sentences": data.max_sentences,
    }


def relative_size(rows: float) -> float:
    """The rows on a log scale from -1 to 1, on which `SMALL_ROWS` is 0 and `LARGE_ROWS` is 1."""
    return clip(math.log(rows / SMALL_ROWS) / math.log(LARGE_ROWS / SMALL_ROWS), -1, 1)


def clip(value: float, low: float, high: float) -> float:
    """The nearest number to `value` from `low` to `high`."""
    return min(max(value, low), high)
