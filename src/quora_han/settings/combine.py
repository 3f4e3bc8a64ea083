"""From a preset and overrides to settings, from those to members, and back to a config file."""

import json
import math
from collections.abc import Callable
from typing import NamedTuple

from quora_han.base.errors import InputError
from quora_han.base.files import Json
from quora_han.settings.catalog import ADDED_PARTS, find_part
from quora_han.settings.presets import PRESETS
from quora_han.settings.rules import checked_value
from quora_han.settings.settings import RUN_WIDE_KEYS, Member, Settings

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
    first = find_part(place) if isinstance(place := PRESETS[preset], str) else place
    for layer in (first, *map(checked_layer, layers)):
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


def config_text(settings: Settings, toml: Callable[[Json], str]) -> str:
    """Every setting as TOML. A member lists only where it differs from the flat keys."""
    flat = {"format_version": CONFIG_VERSION} | settings.flat()
    own = ({k: v for k, v in m.flat().items() if v != flat.get(k)} for m in settings.members)
    return "\n[[members]]\n".join(map(toml, [flat, *own]))
