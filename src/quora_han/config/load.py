"""Settings from a preset, a config file and overrides, and back to a config file."""

import json
import re
import tomllib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from quora_han.base.errors import InputError
from quora_han.base.files import check_version
from quora_han.config.presets import PRESETS
from quora_han.config.settings import RUN_WIDE_KEYS, SETTING_RULES, Settings, checked_value

CONFIG_VERSION = 1
MAX_CONFIG_BYTES = 1_000_000


def load_settings(
    preset: str = "standard", config: Path | str | None = None, **overrides: Any
) -> Settings:
    """Combine a preset, a TOML file and overrides. Later wins; overrides reach every member."""
    if preset not in PRESETS:
        raise InputError(f"Unknown preset {preset!r}. Choose one of {', '.join(PRESETS)}.")
    flat: dict[str, Any] = {}
    tables: list[dict[str, Any]] = []
    from_file = read_config(Path(config)) if config else {}
    for layer in (PRESETS[preset], from_file, checked_layer(overrides)):
        values = {key: value for key, value in layer.items() if key != "members"}
        flat |= values
        tables = layer.get("members", [table | values for table in tables])
    return Settings(**flat, members=tuple(Settings(**flat | table) for table in tables))


def checked_layer(layer: dict[str, Any]) -> dict[str, Any]:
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


def read_config(path: Path) -> dict[str, Any]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_CONFIG_BYTES + 1)
        if len(text) > MAX_CONFIG_BYTES:
            raise ValueError(f"over {MAX_CONFIG_BYTES:,} characters")
        layer = tomllib.loads(f"{text}\n")  # So that a fault in the last line is given its place.
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Check the path of the config file.") from None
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
    check_version(path, layer.pop("format_version", CONFIG_VERSION), CONFIG_VERSION)
    try:
        return checked_layer(layer)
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


def parse_overrides(pairs: Iterable[str]) -> dict[str, Any]:
    """Read `key=value` pairs. Text needs no quotes, and a list no brackets."""
    overrides = {}
    for pair in pairs:
        key, equals, text = (part.strip() for part in pair.partition("="))
        if not equals:
            raise InputError(f"--set takes key=value, such as units=64, not {pair!r}.")
        rule = SETTING_RULES.get(key, {})
        value: Any
        if "each" in rule:
            items = [item.strip() for item in text.strip("[]").split(",")]
            value = [parse_value(item, rule["kind"]) for item in items if item]
        else:
            value = parse_value(text, rule.get("kind", str))
        overrides[key] = checked_value(key, value)
    return overrides


def parse_value(text: str, kind: type) -> Any:
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        text = text[1:-1]
    if kind is bool:
        return {"true": True, "false": False}.get(text.lower(), text)
    if kind is not str:
        for number in (int, float):
            with suppress(ValueError):
                return number(text)
    return text


def config_text(settings: Settings) -> str:
    """Every setting as TOML. A member lists only where it differs from the flat keys."""

    def lines(values: dict[str, Any]) -> list[str]:
        return [f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in values.items()]

    flat = settings.flat()
    text = lines({"format_version": CONFIG_VERSION} | flat)
    for member in settings.members:
        own = {key: value for key, value in member.flat().items() if value != flat[key]}
        text += ["", "[[members]]", *lines(own)]
    return "\n".join(text) + "\n"
