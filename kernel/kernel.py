"""Quora Insincere Questions with a Hierarchical Attention Network, as one Kaggle kernel.

Run it with no arguments, or paste it into a notebook cell. It reads the competition's files
under /kaggle/input (or $KAGGLE_INPUT_DIR), and writes submission.csv and run/ where it runs.

`quora-han bundle` generates this file. Each section is one source file: make changes there.
"""

import codecs
import csv
import difflib
import fcntl
import gzip
import hashlib
import heapq
import io
import itertools
import json
import logging
import lzma
import math
import multiprocessing
import os
import platform
import re
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
import tomllib
import unicodedata
import uuid
import zipfile
import zlib
from array import array
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import (
    BrokenExecutor,
    FIRST_COMPLETED,
    Future,
    ProcessPoolExecutor,
    ThreadPoolExecutor,
    wait,
)
from contextlib import (
    AbstractContextManager,
    ExitStack,
    closing,
    contextmanager,
    nullcontext,
    suppress,
)
from dataclasses import asdict, dataclass, field, fields, replace
from functools import lru_cache, partial
from importlib import metadata
from itertools import chain, dropwhile, islice, repeat, tee
from operator import itemgetter
from pathlib import Path, PurePosixPath
from typing import Any, IO, NamedTuple, Protocol, cast
from zlib import crc32

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.optimize import minimize
from scipy.special import expit, logit
from sklearn.metrics import average_precision_score, precision_recall_curve
from sklearn.model_selection import StratifiedKFold, train_test_split
from tqdm import tqdm

# ==================================================================================================
# Settings
# A preset, and the values that override it.
# ==================================================================================================


KERNEL_PRESET = "ensemble"
KERNEL_SETTINGS = {
    "time_budget": 6900,
}
KERNEL_IS_SMOKE_TEST = False

KERNEL_LOADED_AT = time.monotonic()  # Where the time budget starts in a notebook cell.


# ==================================================================================================
# src/quora_han/base/clock.py
# When this process began, for a time budget that includes start-up.
# ==================================================================================================


IMPORTED_AT = time.monotonic()


def process_start() -> float:
    """The start of this process on the `time.monotonic` clock."""
    stat = Path("/proc/self/stat")
    if not stat.exists():
        return IMPORTED_AT
    ticks_after_boot = int(stat.read_bytes().rpartition(b")")[2].split()[19])
    uptime = float(Path("/proc/uptime").read_text().split()[0])
    age = uptime - ticks_after_boot / os.sysconf("SC_CLK_TCK")
    # A container may report its own uptime beside the host's ticks.
    return min(IMPORTED_AT, time.monotonic() - age) if age < 600 else IMPORTED_AT


# ==================================================================================================
# src/quora_han/base/errors.py
# The two kinds of failure that users see as a message, without a traceback.
# ==================================================================================================


class RunError(Exception):
    """The work failed for a reason outside the user's input. The exit code is 1."""


class InputError(ValueError):
    """A fault in the user's files or options. The exit code is 2."""


# ==================================================================================================
# src/quora_han/base/files.py
# Files that appear whole or not at all, carry a version, and have one writer.
# ==================================================================================================


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yield a temporary name beside `path`, and rename it to `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".partial-{uuid.uuid4().hex[:8]}-{path.name}")
    try:
        yield partial
        with partial.open("rb") as written:
            os.fsync(written.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic_path(path) as partial:
        partial.write_text(text, encoding="utf-8")


def write_json(path: Path, content: Any) -> None:
    write_text(path, json.dumps(content, indent=1, allow_nan=False) + "\n")


def check_version(path: Path, found: object, supported: int) -> None:
    if not isinstance(found, int) or found < 1:
        raise InputError(f"{path}: no valid format_version. Restore the file, or make it again.")
    if found > supported:
        raise InputError(
            f"{path}: format_version {found} is newer than this release reads ({supported}). "
            "Upgrade quora-han."
        )


def read_versioned_json(path: Path, supported: int) -> dict[str, Any]:
    try:
        content = json.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InputError(
            f"{path}: cannot be read ({error}). Restore the file, or make it again."
        ) from None
    version = content.get("format_version") if isinstance(content, dict) else None
    check_version(path, version, supported)
    return content


@contextmanager
def folder_lock(folder: Path, *, wait: bool = False) -> Iterator[None]:
    """Create `folder` and be its only writer. The system frees the lock if the process dies."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except (FileExistsError, NotADirectoryError, PermissionError) as error:
        raise InputError(
            f"{folder}: cannot be made a folder ({error.strerror}). Choose another place."
        ) from None
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except BlockingIOError:
            raise InputError(
                f"{folder}: another command is writing here. Wait for it, or choose another folder."
            ) from None
        yield
    finally:
        os.close(descriptor)


# ==================================================================================================
# src/quora_han/base/logs.py
# The log, progress bars and the cost of each stage.
# ==================================================================================================


log = logging.getLogger("quora_han")

# Control characters other than tab and line feed, and the marks that reorder text.
UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Spell out the characters that a terminal would obey instead of showing."""
    return UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


class PlainFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        level = "" if record.levelno < logging.WARNING else f"{record.levelname.lower()}: "
        return printable(f"{self.formatTime(record, '%H:%M:%S')} {level}{record.getMessage()}")


class ConsoleHandler(logging.Handler):
    """Writes to stderr above any progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(self.format(record), file=sys.stderr)


def log_to_console() -> None:
    if not any(isinstance(handler, ConsoleHandler) for handler in log.handlers):
        console = ConsoleHandler()
        console.setFormatter(PlainFormatter())
        log.addHandler(console)
    log.setLevel(logging.INFO)
    log.propagate = False


class FileLog(logging.Handler):
    """Holds lines back until there is a run folder to put them in."""

    def __init__(self) -> None:
        super().__init__()
        self.setFormatter(PlainFormatter())
        self.held: list[str] = []
        self.path: Path | None = None

    def start(self, path: Path) -> None:
        self.path = path

    def emit(self, record: logging.LogRecord) -> None:
        self.held.append(self.format(record) + "\n")
        if self.path:
            # A full disk is reported by the write that matters, not by the log.
            with suppress(OSError), self.path.open("a", encoding="utf-8") as file:
                file.writelines(self.held)
            self.held.clear()


@contextmanager
def log_to_file() -> Iterator[Callable[[Path], None]]:
    """Record the log from now on. The yielded function names the file."""
    handler = FileLog()
    log.addHandler(handler)
    try:
        yield handler.start
    finally:
        log.removeHandler(handler)


def progress_bar(description: str, total: float | None, **options: Any) -> tqdm:
    """A bar on a terminal. It stays silent in a log file, where redrawing is noise."""
    return tqdm(desc=description, total=total, disable=None, leave=False, **options)


def peak_memory_gib() -> float:
    """This process's peak resident memory, since the current stage began where Linux tells."""
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**30
    found = re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())
    return (int(found[1]) if found else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss) / 2**20


@contextmanager
def stage(name: str, costs: dict[str, dict[str, float]]) -> Iterator[None]:
    """Log what the block cost, and record it in `costs`."""
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")  # Restarts the peak-memory count.
    start = time.perf_counter()
    yield
    seconds, peak = time.perf_counter() - start, peak_memory_gib()
    costs[name] = {"seconds": round(seconds, 3), "peak_memory_gib": round(peak, 3)}
    log.info("%s: %.1f s, peak memory %.2f GiB", name, seconds, peak)


# ==================================================================================================
# src/quora_han/config/settings.py
# Every setting, with its default and its limits. `docs/settings.md` explains each one.
# ==================================================================================================


MAX_MEMBERS = 200


def setting(default: Any, *, run_wide: bool = False, **rule: Any) -> Any:
    """A field and its rule: `kind`, `within`, `one_of`, `each` (a list) or `auto` (allowed)."""
    rule.setdefault("kind", type(default))
    return field(default=default, metadata={"run_wide": run_wide, **rule})


@dataclass(frozen=True)
class Settings:
    """The settings of a run, or of one member. The defaults are the `han` preset."""

    # The whole run
    folds: int = setting(5, within=(2, 100), run_wide=True)
    fold_seed: int = setting(0, within=(0, 2**32 - 1), run_wide=True)
    train_rows: int = setting(0, within=(0, 10**9), run_wide=True)
    threshold: float | str = setting("auto", kind=float, within=(0, 1), auto=True, run_wide=True)
    time_budget: float = setting(0.0, within=(0, 10**7), run_wide=True)
    id_column: str = setting("qid", run_wide=True)
    text_column: str = setting("question_text", run_wide=True)
    label_column: str = setting("target", run_wide=True)
    positive_label: str = setting("1", run_wide=True)
    encoding: str = setting("utf-8", run_wide=True)
    tensorboard: bool = setting(False, run_wide=True)

    # The member
    name: str = setting("")
    model: str = setting("han", one_of=("han", "flat", "linear"))
    seed: int = setting(0, within=(0, 2**32 - 1))
    seeds: int | str = setting(1, within=(1, 1000), auto=True)

    # Text
    max_words: int = setting(40, within=(1, 2000))
    max_sentences: int = setting(12, within=(1, 1000))
    punctuation: bool = setting(False)
    normalize: bool = setting(False)
    case_fallback: bool = setting(False)
    count_features: bool = setting(False)

    # Vectors
    vectors: tuple[str, ...] = setting(("auto",), kind=str, each=(1, 8))
    vector_weights: tuple[float, ...] = setting((), kind=float, each=(0, 8), within=(1e-6, 1000))
    vector_merge: str = setting("mean", one_of=("mean", "concat"))
    tuned_words: int = setting(0, within=(0, 500_000))
    tuned_rank: int = setting(16, within=(1, 300))

    # The network
    cell: str = setting("gru", one_of=("gru", "lstm"))
    units: int = setting(50, within=(1, 1024))
    attention_units: int = setting(100, within=(1, 2048))
    attention_activation: str = setting("relu", one_of=("relu", "tanh"))
    pooling: str = setting("attention", one_of=("attention", "mean", "max", "attention+max"))
    cnn: str = setting("none", one_of=("none", "document", "hierarchical"))
    cnn_widths: tuple[int, ...] = setting((1, 2, 3), kind=int, each=(1, 8), within=(1, 16))
    cnn_filters: int = setting(48, within=(1, 1024))
    dropout: float = setting(0.0, within=(0, 0.9))
    spatial_dropout: float | str = setting(0.0, within=(0, 0.9), auto=True)

    # Training
    epochs: int | str = setting(5, within=(1, 10_000), auto=True)
    batch_size: int | str = setting(128, within=(1, 16_384), auto=True)
    learning_rate: float = setting(0.001, within=(1e-8, 100))
    schedule: str = setting("constant", one_of=("constant", "one_cycle"))
    optimizer: str = setting("adam", one_of=("adam", "sgd"))
    momentum: float = setting(0.9, within=(0, 0.999))
    positive_weight: float = setting(2.0, within=(0.001, 1000))
    linear_c: float = setting(4.0, within=(1e-6, 1e6))
    mixed_precision: bool = setting(True)

    members: tuple["Settings", ...] = ()

    def __post_init__(self) -> None:
        for key, value in self.flat().items():
            object.__setattr__(self, key, checked_value(key, value))
        if len(self.vector_weights) not in (0, len(self.vectors)):
            raise InputError(
                f"vector_weights has {len(self.vector_weights)} numbers, but vectors has "
                f"{len(self.vectors)} names. Give one weight for each name, or none."
            )
        if len(self.members) > MAX_MEMBERS:
            raise InputError(f"A run takes at most {MAX_MEMBERS} members. Remove some.")
        names = [member.name.lower() for member in self.members if member.name]
        if len(set(names)) < len(names):
            raise InputError("Two members have the same name. Give each its own, or none.")

    def flat(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in SETTING_RULES}

    def named_members(self) -> dict[str, "Settings"]:
        """The run's members by name. A run that lists none is its own only member."""
        members = self.members or (self,)
        taken = {member.name for member in members}
        named: dict[str, Settings] = {}
        for member in members:
            name = member.name or unused_name(member.model, taken)
            taken.add(name)
            named[name] = member
        return named


SETTING_RULES: dict[str, Any] = {
    spec.name: spec.metadata for spec in fields(Settings) if spec.metadata
}
RUN_WIDE_KEYS = tuple(key for key, rule in SETTING_RULES.items() if rule["run_wide"])


def unused_name(stem: str, taken: set[str]) -> str:
    candidates = [stem, *(f"{stem[:56]}-{number}" for number in range(2, len(taken) + 3))]
    return next(name for name in candidates if name not in taken)


def checked_value(key: str, value: Any) -> Any:
    """Return `value` in the setting's own type, or say what the setting accepts."""
    if key not in SETTING_RULES:
        nearest = difflib.get_close_matches(key.lower(), SETTING_RULES, n=1, cutoff=0)[0]
        raise InputError(f"Unknown setting {key!r}. Did you mean {nearest!r}?")
    if "each" not in SETTING_RULES[key]:
        return checked_item(key, value)
    items = value if isinstance(value, list | tuple) else [value]
    fewest, most = SETTING_RULES[key]["each"]
    if not fewest <= len(items) <= most:
        raise InputError(f"{key} takes {fewest} to {most} values, not {len(items)}.")
    return tuple(checked_item(key, item) for item in items)


def checked_item(key: str, value: Any) -> Any:
    rule = SETTING_RULES[key]
    kind = rule["kind"]
    if hasattr(value, "item"):  # A numpy scalar, as grids and searches produce.
        value = value.item()
    if rule.get("auto") and value == "auto":
        return value
    if key == "positive_label" and isinstance(value, int):
        value = str(value).lower()
    if kind in (int, float):
        low, high = rule["within"]
        if type(value) in (int, float) and low <= value <= high and kind(value) == value:
            return kind(value)
        wanted = f"a {'whole ' if kind is int else ''}number from {low} to {high}"
    elif "one_of" in rule:
        if value in rule["one_of"]:
            return value
        wanted = f"one of {', '.join(rule['one_of'])}"
    elif not isinstance(value, kind):
        wanted = "true or false" if kind is bool else "text"
    elif key == "name" and not re.fullmatch(r"[A-Za-z0-9_-]{0,64}", value):
        wanted = "up to 64 letters, digits, hyphens and underscores"
    elif key == "encoding" and not is_text_encoding(value):
        wanted = "the name of a text encoding, such as utf-8, cp1252 or utf-16"
    else:
        return value
    also = ", or auto" if rule.get("auto") else ""
    raise InputError(f"{key} must be {wanted}{also}, not {value!r:.80}.")


def is_text_encoding(name: str) -> bool:
    try:
        return isinstance(codecs.decode("a".encode(name), name), str)
    except (LookupError, ValueError):
        return False


# ==================================================================================================
# src/quora_han/config/presets.py
# The named starting points, and how `auto` settings follow the size of the data.
# ==================================================================================================


BETTER_TEXT = {"punctuation": True, "normalize": True}
BETTER_NETWORK = BETTER_TEXT | {
    "case_fallback": True,
    "count_features": True,
    "spatial_dropout": "auto",
    "epochs": "auto",
    "batch_size": "auto",
    "learning_rate": 0.003,
    "schedule": "one_cycle",
    "positive_weight": 1.0,
}
STANDARD = BETTER_NETWORK | {
    "units": 64,
    "attention_units": 64,
    "attention_activation": "tanh",
    "pooling": "attention+max",
    "cnn": "document",
    "cnn_widths": (1, 2),
    "cnn_filters": 128,
    "dropout": 0.2,
}
BILSTM = BETTER_NETWORK | {
    "model": "flat",
    "cell": "lstm",
    "units": 128,
    "cnn": "none",
    "cnn_filters": 128,
    "dropout": 0.0,
}
TFIDF = BETTER_TEXT | {"model": "linear", "linear_c": 2.0, "positive_weight": 1.0}
ENSEMBLE = STANDARD | {
    "vectors": ("auto", "paragram?"),
    "vector_weights": (0.7, 0.3),
    "members": [
        {"name": "han"},
        {"name": "tfidf"} | TFIDF,
        {"name": "bilstm", "seeds": "auto"} | BILSTM,
        {"name": "han-lstm", "seeds": "auto", "cell": "lstm"},
        {"name": "bigru", "seeds": "auto"} | BILSTM | {"cell": "gru", "units": 96},
    ],
}
PRESETS: dict[str, dict[str, Any]] = {
    "han": {},
    "standard": STANDARD,
    "ensemble": ENSEMBLE,
    "bilstm": BILSTM,
    "tfidf": TFIDF,
}

SMALL_ROWS, LARGE_ROWS = 24_000, 1_000_000
ROWS_FOR_A_SEED, MOST_SEEDS = 125_000, 8


def scaled_to(settings: Settings, rows: int) -> Settings:
    """Fill in the `auto` settings for a model that trains on `rows` rows.

    They move with the logarithm of the rows, from what we measured to be best at `SMALL_ROWS` to
    the contest winners' range at `LARGE_ROWS`. Seeds grow so as to fill the contest's two hours.
    """
    size = min(max(math.log(rows / SMALL_ROWS) / math.log(LARGE_ROWS / SMALL_ROWS), -1), 1)
    chosen: dict[str, Any] = {
        "epochs": round(4 - 4 * min(size, 0)),
        "batch_size": 2 ** round(7 + 2 * size),
        "spatial_dropout": round(0.2 - 0.1 * max(size, 0), 2),
        "seeds": min(max(rows // ROWS_FOR_A_SEED, 1), MOST_SEEDS),
    }
    automatic = {key: value for key, value in chosen.items() if getattr(settings, key) == "auto"}
    return replace(settings, **automatic)


# ==================================================================================================
# src/quora_han/config/load.py
# Settings from a preset, a config file and overrides, and back to a config file.
# ==================================================================================================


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


# ==================================================================================================
# src/quora_han/data/streams.py
# The bytes of an input file, whether it is plain, gzipped or a member of a zip.
# ==================================================================================================


# What a failed download leaves in place of the data.
FAILED_DOWNLOADS = {
    rb"version https://git-lfs": "a Git LFS pointer, not the data. Run `git lfs pull`",
    rb"(?i)\s*<(!doctype html|html>|html [a-z]|head>|\?xml )": (
        "an HTML or XML page, not the data. Sign in and download the file again"
    ),
}
STILL_PACKED = {
    rb"PK\x03\x04|\xd0\xcf\x11\xe0": (
        "a workbook or an archive. Save it as plain text, or end its name in .zip if it is a zip"
    ),
    rb"\x1f\x8b": "gzip data. Unpack it, or end its name in .gz",
}


def source_label(path: Path, member: str | None) -> str:
    return f"{path} ({member})" if member else str(path)


def is_zip_name(path: Path) -> bool:
    return path.suffix.lower() == ".zip"


@contextmanager
def read_faults_named(label: str) -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, gzip.BadGzipFile, EOFError, zlib.error, lzma.LZMAError) as error:
        raise InputError(
            f"{label}: the archive is cut off or damaged ({error}). Download it again."
        ) from None
    except OSError as error:
        raise InputError(
            f"{label}: cannot be read ({error.strerror or error}). Check the path."
        ) from None


def refuse_impostors(stream: IO[bytes], label: str, signatures: dict[bytes, str]) -> None:
    start = cast(io.BufferedReader, stream).peek(512)[:512].removeprefix(codecs.BOM_UTF8)
    for signature, cause in signatures.items():
        if re.match(signature, start):
            raise InputError(f"{label}, line 1: this is {cause}.")


def zip_members(path: Path) -> dict[str, zipfile.ZipInfo]:
    """The files in a zip, without the hidden ones that macOS adds."""
    with read_faults_named(str(path)), path.open("rb") as file:
        refuse_impostors(file, str(path), FAILED_DOWNLOADS)
        with zipfile.ZipFile(file) as archive:
            return {
                entry.filename: entry
                for entry in archive.infolist()
                if not entry.is_dir() and not PurePosixPath(entry.filename).name.startswith(".")
            }


@contextmanager
def open_input_bytes(path: Path, member: str | None) -> Iterator[IO[bytes]]:
    """Open for reading. Any read fault inside the block becomes an InputError."""
    label = source_label(path, member)
    with read_faults_named(label), ExitStack() as stack:
        stream: IO[bytes] = stack.enter_context(path.open("rb"))
        refuse_impostors(stream, label, FAILED_DOWNLOADS)
        if member is not None:
            archive = stack.enter_context(zipfile.ZipFile(stream))
            try:
                stream = stack.enter_context(archive.open(member))
            except (KeyError, RuntimeError) as error:  # Absent, encrypted, or an unknown method.
                raise InputError(
                    f"{label}: cannot be unpacked ({error}). Unpack it, and pass the file itself."
                ) from None
        elif path.suffix.lower() == ".gz":
            stream = cast(IO[bytes], stack.enter_context(gzip.open(stream)))
        refuse_impostors(stream, label, FAILED_DOWNLOADS | STILL_PACKED)
        yield stream


def brief_repr(value: str) -> str:
    """A value from a file, short and safe enough for a message."""
    return repr(value if len(value) <= 60 else value[:60] + "...")


# ==================================================================================================
# src/quora_han/data/labels.py
# The label column's spellings, turned into 0 and 1.
# ==================================================================================================


MISSING_LABELS = frozenset({"", "na", "n/a", "#n/a", "<na>", "nan", "null", "\\n", "?"})
WHOLE_NUMBER_LABEL = re.compile(r"([-+]?[0-9]{1,18})(?:[.,]0*)?(?:e\+?0+)?")


def label_key(spelling: str) -> str:
    """One key for all spellings of a label: 1, 1.0, 1,00 and TRUE are the same."""
    key = spelling.strip().casefold()
    if number := WHOLE_NUMBER_LABEL.fullmatch(key):
        return str(int(number[1]))
    return {"true": "1", "false": "0"}.get(key, key)


def binary_labels(
    path: Path, spellings: list[str], lines: Sequence[int], positive_label: str
) -> np.ndarray:
    counts = Counter(spellings)
    keys = {spelling: label_key(spelling) for spelling in counts}
    positive = label_key(positive_label)

    def fault(spelling: str, cause: str) -> InputError:
        return InputError(f"{path}, line {lines[spellings.index(spelling)]}: {cause}")

    others: Counter[str] = Counter()
    for spelling, key in keys.items():
        if key != positive:
            if key in MISSING_LABELS:
                raise fault(
                    spelling,
                    f"the label is missing (found {spelling!r}). Fill it in, or remove the row.",
                )
            others[key] += counts[spelling]

    # Without a positive row, only a lone label that can be the opposite class is believable.
    lone_negative = len(others) == 1 and (positive != "1" or bool(others.keys() & {"0", "-1"}))
    if positive not in keys.values() and not lone_negative:
        raise fault(
            spellings[0],
            f"no label equals the setting positive_label ({positive_label!r}); found "
            f"{', '.join(map(brief_repr, list(counts)[:5]))}. "
            "Set positive_label to the one that means insincere.",
        )
    if len(others) > 1:
        negative = "0" if "0" in others else others.most_common(1)[0][0]
        third = next(spelling for spelling, key in keys.items() if key not in (positive, negative))
        raise fault(
            third,
            f"a third label, {brief_repr(third)}, beside {positive_label!r} and "
            f"{brief_repr(negative)}. Correct it, or remove the row.",
        )
    is_positive = {spelling: key == positive for spelling, key in keys.items()}
    return np.fromiter(map(is_positive.__getitem__, spellings), np.int8, len(spellings))


# ==================================================================================================
# src/quora_han/data/tables.py
# Named columns of a CSV file, each row with the line on which it starts.
# ==================================================================================================


MAX_ROW_CHARS = 4_000_000
HEADER_SEARCH_LINES = 100
TABLE_SEPARATORS = ",;\t|"
# Bytes that do not decode arrive as lone surrogates, so that their line can be named.
UNDECODED_BYTE = re.compile(r"[\ud800-\udfff]")


@dataclass(frozen=True)
class TableHeader:
    line: int
    separator: str
    names: list[str]
    padded: bool  # A space follows each separator, as in a typed file.


def table_member(path: Path) -> str | None:
    """Which member to read when `path` is a zip: its only table, or the one named like it."""
    if not is_zip_name(path):
        return None
    members = list(zip_members(path))
    tables = [name for name in members if name.lower().endswith((".csv", ".tsv"))]
    stem = path.name.lower().partition(".")[0]
    namesakes = [name for name in tables if PurePosixPath(name).stem.lower() == stem]
    for candidates in (members, tables, namesakes):
        if len(candidates) == 1:
            return candidates[0]
    listed = ", ".join(map(brief_repr, members[:10])) or "nothing"
    raise InputError(f"{path}: expected one table in the zip, found {listed}. Unpack it first.")


def column_key(name: str) -> str:
    """One key for `question_text` and ` Question Text`."""
    return "_".join(name.casefold().split())


def table_lines(text: io.TextIOWrapper, label: str) -> Iterator[str]:
    readline, number = text.readline, 1
    try:
        line = readline(MAX_ROW_CHARS + 1).removeprefix("\ufeff")
        if "\0" in line:  # UTF-16 without its mark is valid UTF-8, but it is not text.
            raise UnicodeError
        while line:
            if not line.isascii() and UNDECODED_BYTE.search(line):
                raise UnicodeError
            if len(line) >= MAX_ROW_CHARS:
                raise overlong_row(label, number)
            yield line
            number += 1
            line = readline(MAX_ROW_CHARS + 1)
    except UnicodeError:
        raise InputError(
            f"{label}, line {number}: not {text.encoding.upper()} text. Save the file as UTF-8, "
            "or name its encoding in the `encoding` setting, as in --set encoding=cp1252 or "
            "--set encoding=utf-16."
        ) from None


def overlong_row(label: str, line: int) -> InputError:
    return InputError(
        f"{label}, line {line}: the row passes the limit of {MAX_ROW_CHARS:,} characters. "
        "Shorten it, or close the quote that it leaves open."
    )


def find_header(lines: Iterator[str], wanted: dict[str, str], label: str) -> TableHeader:
    """Consume lines up to the first that names every wanted column, under any separator."""
    keys = {column_key(name) for name in wanted.values()}
    nearest, nearest_score = None, (-1, False)
    for number, line in enumerate(islice(lines, HEADER_SEARCH_LINES), 1):
        for separator in TABLE_SEPARATORS if line.strip() else "":
            names = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
            padded = 0 < line.count(separator) == line.count(separator + " ")
            header = TableHeader(number, separator, names, padded)
            score = (len(keys.intersection(map(column_key, names))), len(names) > 1)
            if score[0] == len(keys):
                return header
            if score > nearest_score:
                nearest, nearest_score = header, score
    if nearest is None:
        raise InputError(f"{label}, line 1: no header and no rows. Check that the file is whole.")
    present = set(map(column_key, nearest.names))
    missing = {key: name for key, name in wanted.items() if column_key(name) not in present}
    remedy = f"Correct the header, or name the right column in the setting {' and '.join(missing)}."
    if "id_column" in missing:
        remedy += ' An empty id_column (--set id_column="") numbers the rows from 0.'
    raise InputError(
        f"{label}, line {nearest.line}: no column {' or '.join(map(repr, missing.values()))} "
        f"among {', '.join(map(brief_repr, nearest.names[:12]))}. {remedy}"
    )


def column_position(header: TableHeader, name: str, label: str) -> int:
    places = [at for at, found in enumerate(header.names) if column_key(found) == column_key(name)]
    places = [at for at in places if header.names[at].strip() == name] or places
    if len(places) > 1:
        raise InputError(
            f"{label}, line {header.line}: {len(places)} columns are called {name!r}. "
            "Rename all but one."
        )
    return places[0]


def rows_below(
    header: TableHeader, positions: list[int], lines: Iterator[str], label: str
) -> Iterator[tuple[int, Sequence[str]]]:
    """The values at `positions` of each row that holds anything and is as wide as the header."""
    start, row_chars, width = header.line + 1, 0, len(header.names)
    pick = (
        itemgetter(*positions) if len(positions) > 1 else lambda row: [row[at] for at in positions]
    )

    # Joined files repeat their header, byte-order mark and all.
    first, *others = header.names
    repeats = [header.names, ["\ufeff" + first, *others]] if others else []

    def metered_lines() -> Iterator[str]:
        nonlocal row_chars
        for line in lines:
            row_chars += len(line)
            if row_chars >= MAX_ROW_CHARS:
                raise overlong_row(label, start)
            yield line

    reader = csv.reader(
        metered_lines(), delimiter=header.separator, skipinitialspace=header.padded, strict=True
    )
    try:
        for row in reader:
            # In a table of one column, a quoted empty field is a value, not an empty row.
            if row and (row[0].strip() or "".join(row).strip() or width == len(row) == 1):
                if len(row) != width and (len(row) < width or "".join(row[width:]).strip()):
                    raise InputError(
                        f"{label}, line {start}: found {len(row)} fields, expected {width}. "
                        f"Complete the row, and put text that holds {header.separator!r} or a "
                        "line break in double quotes."
                    )
                if row not in repeats:
                    yield start, pick(row)
            start, row_chars = header.line + reader.line_num + 1, 0
    except csv.Error as error:
        raise InputError(
            f"{label}, line {start}: a quote in this row is unclosed or misplaced ({error} on "
            f'line {header.line + reader.line_num}). Close it, and write a quote inside it as "".'
        ) from None


def read_table(
    path: Path, wanted: dict[str, str], encoding: str
) -> Iterator[tuple[int, Sequence[str]]]:
    """Yield (line, values) for each row. `wanted` maps a setting to the column that it names."""
    member = table_member(path)
    label = source_label(path, member)
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARS))
    with open_input_bytes(path, member) as stream:
        try:
            text = io.TextIOWrapper(stream, encoding, errors="surrogateescape")
        except LookupError:
            raise InputError(
                f"{label}: the `encoding` setting {encoding!r} is not a text encoding. "
                "Try utf-8, cp1252 or utf-16."
            ) from None
        lines = table_lines(text, label)
        header = find_header(lines, wanted, label)
        positions = [column_position(header, name, label) for name in wanted.values()]
        rows = rows_below(header, positions, lines, label)
        first = next(rows, None)
        if first is None:
            raise InputError(
                f"{label}, line {header.line}: no rows below the header. "
                "Check that the file is whole."
            )
        yield first
        yield from rows


# ==================================================================================================
# src/quora_han/data/questions.py
# Files of questions: ids and texts kept as written, and labels as 0 or 1.
# ==================================================================================================


MAX_QUESTION_CHARS = 1_000_000
TABLE_SUFFIXES = (".csv", ".csv.zip", ".csv.gz", ".zip", ".tsv", ".tsv.zip", ".tsv.gz")


@dataclass(frozen=True)
class Columns:
    """How to read a file. An empty `id_column` numbers the rows from 0."""

    id_column: str = "qid"
    text_column: str = "question_text"
    label_column: str = "target"
    positive_label: str = "1"
    encoding: str = "utf-8"


@dataclass
class Questions:
    ids: list[str]
    texts: list[str]
    labels: np.ndarray | None

    def __len__(self) -> int:
        return len(self.ids)

    def take(self, rows: np.ndarray) -> "Questions":
        """The rows picked by an array of positions, or by a boolean mask."""
        picked = np.arange(len(self))[rows].tolist() if len(rows) else []
        return Questions(
            [self.ids[row] for row in picked],
            [self.texts[row] for row in picked],
            None if self.labels is None else self.labels[picked],
        )


def find_table(folder: Path, stem: str) -> Path | None:
    """The folder's table called `stem`, plain or compressed, in any letter case."""
    files = sorted(path for path in folder.glob("*") if path.is_file() or path.is_symlink())
    by_name = {path.name.lower(): path for path in files}
    names = (stem.lower() + suffix for suffix in TABLE_SUFFIXES)
    return next((by_name[name] for name in names if name in by_name), None)


def identified_rows(
    path: Path, columns: Columns, wanted: dict[str, str]
) -> Iterator[tuple[int, str, Sequence[str]]]:
    """Yield (line, id, values). The values start with those of `wanted`, text first."""
    has_text = "text_column" in wanted
    if columns.id_column:
        wanted = wanted | {"id_column": columns.id_column}
    first_lines: dict[str, int] = {}
    for number, (line, values) in enumerate(read_table(path, wanted, columns.encoding)):
        if has_text and len(values[0]) > MAX_QUESTION_CHARS:
            raise InputError(
                f"{path}, line {line}: the question has {len(values[0]):,} characters, past the "
                f"limit of {MAX_QUESTION_CHARS:,}. Shorten it, or remove the row."
            )
        if not columns.id_column:
            yield line, str(number), values
            continue
        question_id = values[-1].strip()
        if not question_id:
            raise InputError(f"{path}, line {line}: the id is missing. Give the row its own id.")
        if first_lines.setdefault(question_id, line) != line:
            raise InputError(
                f"{path}, line {line}: the id {brief_repr(question_id)} is repeated from line "
                f"{first_lines[question_id]}. Remove one row, or give each its own id."
            )
        yield line, question_id, values


def read_questions(path: Path, columns: Columns, *, labelled: bool) -> Questions:
    wanted = {"text_column": columns.text_column}
    if labelled:
        wanted["label_column"] = columns.label_column
    ids, texts, spellings, lines = [], [], [], array("q")
    for line, question_id, values in identified_rows(path, columns, wanted):
        ids.append(question_id)
        texts.append(values[0])
        if labelled:
            spellings.append(values[1])
            lines.append(line)
    if not any(map(str.strip, texts)):
        log.warning("%s: every question is empty. Check the setting text_column.", path)
    labels = binary_labels(path, spellings, lines, columns.positive_label) if labelled else None
    return Questions(ids, texts, labels)


def iter_questions(path: Path, columns: Columns, chunk_rows: int) -> Iterator[Questions]:
    """Stream a file without its labels. A fault is raised when its chunk is reached."""
    rows = identified_rows(path, columns, {"text_column": columns.text_column})
    while chunk := list(islice(rows, chunk_rows)):
        yield Questions([row[1] for row in chunk], [row[2][0] for row in chunk], None)


def read_ids(path: Path, columns: Columns) -> list[str]:
    """The ids of a file that need hold no questions, such as sample_submission.csv."""
    return [question_id for _, question_id, _ in identified_rows(path, columns, {})]


def check_classes(path: Path, labels: np.ndarray, folds: int) -> None:
    """Refuse labels that cannot give every fold both classes."""
    positives = int(np.count_nonzero(labels))
    counts = {"positive": positives, "negative": len(labels) - positives}
    for kind, count in counts.items():
        if count == 0:
            raise InputError(
                f"{path}: one class only, as no row is {kind}. Add rows of both classes, "
                "or check the settings label_column and positive_label."
            )
    for kind, count in counts.items():
        if count < folds:
            raise InputError(
                f"{path}: fewer {kind} rows ({count}) than folds ({folds}). "
                "Add rows, or lower the setting folds."
            )


# ==================================================================================================
# src/quora_han/data/text.py
# The text rules. They work on one whitespace-free chunk at a time.
#
# A chunk's tokens, and whether it ends a sentence, never depend on its neighbours. So a corpus
# needs these rules only once for each distinct chunk, and everything else is array work.
# ==================================================================================================


@dataclass(frozen=True)
class TextRules:
    punctuation: bool
    normalize: bool
    max_words: int
    max_sentences: int

    @classmethod
    def of(cls, settings: Settings) -> "TextRules":
        return cls(
            settings.punctuation, settings.normalize, settings.max_words, settings.max_sentences
        )


class Token(NamedTuple):
    """A token, the characters `start:end` that it came from, and whether a sentence ends here."""

    text: str
    start: int
    end: int
    closes: bool


# `\w` leaves out combining marks, which would cut Hindi words and decomposed accents apart.
COMBINING_MARKS = "".join(
    chr(code) for code in range(0x300, 0x2000) if unicodedata.category(chr(code))[0] == "M"
)
WORD_PATTERN = rf"[^\W_](?:[^\W_]|[{COMBINING_MARKS}])*+"
TOKEN_PATTERN = re.compile(
    rf"(?P<word>{WORD_PATTERN}(?:(?:['’]|(?<=\d)[.,](?=\d)){WORD_PATTERN})*+)"
    r"|(?P<stop>[.?!…。？！।؟]++)"
    r"|[^\x00-\x1f\x7f-\x9f\u200b-\u200f\ufe0f\ufeff]"
)
CONTRACTION = re.compile(r"(?i)(?<=\w)(?:n't|'(?:s|m|d|re|ve|ll))$")
# Each stays one character, so that tokens keep their places in the text as typed.
PLAIN_MARKS = str.maketrans("‘’´`“”„–—？！。", "''''\"\"\"--?!.")
ABBREVIATIONS = frozenset(
    ("mr", "mrs", "ms", "dr", "prof", "st", "jr", "sr", "vs", "etc", "rs", "approx", "inc", "eg")
)
MATH_OPEN, MATH_CLOSE, MATH_WORD = "[math]", "[/math]", "formula"


def mask_math(text: str) -> str:
    """Put one word in place of each [math] span, padded so that nothing else moves."""
    parts, done = [], 0
    while (start := text.find(MATH_OPEN, done)) >= 0 and (end := text.find(MATH_CLOSE, start)) >= 0:
        end += len(MATH_CLOSE)
        parts += [text[done:start], f" {MATH_WORD}".ljust(end - start)]
        done = end
    return "".join(parts) + text[done:]


def split_chunk(chunk: str, rules: TextRules) -> list[Token]:
    """Tokenise a chunk. A dropped mark that ends a sentence stays, as a token without text."""
    if rules.normalize:
        chunk = chunk.translate(PLAIN_MARKS)
    found = list(TOKEN_PATTERN.finditer(chunk))
    last_word = max((index for index, match in enumerate(found) if match["word"]), default=-1)
    tokens: list[Token] = []
    ends_sentence = False
    for index, match in enumerate(found):
        text, (start, end) = match[0], match.span()
        if match["word"]:
            tokens += split_word(text, start, rules)
            continue
        closes = False
        if match["stop"] and index > last_word:
            ends_sentence |= text != "." or not (index and is_abbreviation(found, index - 1))
        elif match["stop"]:
            closes = text.strip(".…") != ""  # "Why?Because" has two sentences, "B.Tech" one.
        if rules.punctuation:
            tokens.append(Token(text[-1], start, end, closes))
        elif closes:
            tokens.append(Token("", start, end, True))
    if ends_sentence:  # Only now, so that a closing quote stays with its sentence.
        tokens.append(Token("", len(chunk), len(chunk), True))
    return tokens


def is_abbreviation(found: list[re.Match[str]], index: int) -> bool:
    word = found[index][0]
    initial = len(word) == 1 and word.isalpha()
    after_dot = index > 0 and found[index - 1][0] == "."
    return word.lower() in ABBREVIATIONS or (initial and (word.isupper() or after_dot))


def split_word(word: str, start: int, rules: TextRules) -> list[Token]:
    """Part a contraction as GloVe does: it knows "Trump" and "'s", but not "Trump's"."""
    word = word.replace("’", "'")
    ending = CONTRACTION.search(word)
    cut = ending.start() if ending else len(word)
    stem = unicodedata.normalize("NFKC", word[:cut]) if rules.normalize else word[:cut]
    tokens = [Token(stem, start, start + cut, False)]
    if ending:
        tokens.append(Token(ending[0], start + cut, start + len(word), False))
    return tokens


def split_sentences(text: str, rules: TextRules) -> list[list[Token]]:
    """Every sentence of `text`, uncut, with places counted from the start of `text`."""
    sentences: list[list[Token]] = [[]]
    for chunk in re.finditer(r"\S+", mask_math(text) if rules.normalize else text):
        for word, start, end, closes in split_chunk(chunk[0], rules):
            if word:
                sentences[-1].append(
                    Token(word, chunk.start() + start, chunk.start() + end, closes)
                )
            if closes:
                sentences.append([])
    return [sentence for sentence in sentences if sentence]


# ==================================================================================================
# src/quora_han/data/corpus.py
# A corpus as flat arrays: small, quick to cut into batches, and shared through memmaps.
# ==================================================================================================


BLOCK_DOCUMENTS = 20_000
DOCUMENT_BREAK = "\0"


@dataclass
class Corpus:
    """Documents of sentences of token ids.

    Id 0 is the empty token. It is the only word of a document that has no other, so no document
    and no sentence is ever empty.
    """

    vocabulary: list[str]
    tokens: np.ndarray
    sentence_offsets: np.ndarray  # Into `tokens`, with one more entry than there are sentences.
    document_offsets: np.ndarray  # Into the sentences, likewise.
    cut_tokens: int = 0

    def __len__(self) -> int:
        return len(self.document_offsets) - 1

    def token_offsets(self) -> np.ndarray:
        """Where each document starts in `tokens`, and where the last one ends."""
        return self.sentence_offsets[self.document_offsets]

    def select(self, documents: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The documents' token ids, the words in each sentence, and the sentences in each."""
        sentences, sentence_counts = ragged_take(self.document_offsets, documents)
        places, word_counts = ragged_take(self.sentence_offsets, sentences)
        return self.tokens[places], word_counts, sentence_counts


def offsets_of(lengths: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])


def ragged_take(offsets: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The places of every item in the chosen rows of a ragged array, and the rows' lengths."""
    starts = offsets[rows]
    lengths = offsets[rows + 1] - starts
    ends = np.cumsum(lengths)
    return np.repeat(starts - ends + lengths, lengths) + np.arange(lengths.sum()), lengths


def places_in_runs(lengths: np.ndarray) -> np.ndarray:
    """0, 1, 2... starting again for each run."""
    return np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths)


class ChunkTable:
    """Remembers each distinct chunk's token ids. Id -1 marks the end of a sentence."""

    def __init__(self, rules: TextRules) -> None:
        self.rules = rules
        self.chunk_ids: dict[str, int] = defaultdict(
            itertools.count(1).__next__, {DOCUMENT_BREAK: 0}
        )
        self.token_ids: dict[str, int] = defaultdict(itertools.count(1).__next__, {"": 0})
        self.offsets = np.array([0, 1])
        self.items = np.array([-1], np.int32)

    def encode(self, texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """The ids of all the texts end to end, and the text that each id belongs to."""
        if self.rules.normalize:
            texts = [mask_math(text) if MATH_OPEN in text else text for text in texts]
        # The rules treat every control character alike, so the swap changes no token.
        joined = f" {DOCUMENT_BREAK} ".join([text.replace(DOCUMENT_BREAK, "\1") for text in texts])
        chunks = joined.split()
        ids = np.fromiter(map(self.chunk_ids.__getitem__, chunks), np.int64, len(chunks))
        self.learn_new_chunks()
        places, lengths = ragged_take(self.offsets, ids)
        return self.items[places], np.repeat(np.cumsum(ids == 0, dtype=np.int32), lengths)

    def learn_new_chunks(self) -> None:
        items: list[int] = []
        ends = []
        for chunk in itertools.islice(self.chunk_ids, len(self.offsets) - 1, None):
            if chunk.isascii() and chunk.isalnum():  # Most chunks are one plain word.
                items.append(self.token_ids[chunk])
            else:
                for token in split_chunk(chunk, self.rules):
                    if token.text:
                        items.append(self.token_ids[token.text])
                    if token.closes:
                        items.append(-1)
            ends.append(len(items))
        self.offsets = np.concatenate([self.offsets, len(self.items) + np.array(ends, np.int64)])
        self.items = np.concatenate([self.items, np.array(items, np.int32)])


def cut_block(
    items: np.ndarray, owners: np.ndarray, documents: int, rules: TextRules
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Apply the limits. Returns token ids, words in each sentence and sentences in each text."""
    is_token = items >= 0
    opens_sentence = np.concatenate([[True], ~is_token])[:-1][is_token]
    tokens, starts = items[is_token], np.flatnonzero(opens_sentence)
    word_counts = np.diff(starts, append=len(tokens))
    sentence_counts = np.bincount(owners[is_token][starts], minlength=documents)

    kept = places_in_runs(sentence_counts) < rules.max_sentences
    allowed = np.minimum(word_counts, rules.max_words) * kept
    tokens = tokens[places_in_runs(word_counts) < np.repeat(allowed, word_counts)]
    word_counts, sentence_counts = allowed[kept], np.minimum(sentence_counts, rules.max_sentences)

    gaps = offsets_of(sentence_counts)[:-1][sentence_counts == 0]
    tokens = np.insert(tokens, offsets_of(word_counts)[gaps], 0)
    return tokens, np.insert(word_counts, gaps, 1), np.maximum(sentence_counts, 1)


def build_corpus(texts: Sequence[str], rules: TextRules) -> Corpus:
    table = ChunkTable(rules)
    blocks, found = [], 0
    with progress_bar("tokenise", len(texts), unit="row", delay=1) as bar:
        for start in range(0, max(len(texts), 1), BLOCK_DOCUMENTS):
            block = texts[start : start + BLOCK_DOCUMENTS]
            items, owners = table.encode(block)
            found += int(np.count_nonzero(items > 0))
            blocks.append(cut_block(items, owners, len(block), rules))
            bar.update(len(block))
    tokens, word_counts, sentence_counts = (
        np.concatenate(part) for part in zip(*blocks, strict=True)
    )
    return Corpus(
        list(table.token_ids),
        tokens,
        offsets_of(word_counts),
        offsets_of(sentence_counts),
        cut_tokens=found - int(np.count_nonzero(tokens)),
    )


# ==================================================================================================
# src/quora_han/training/job.py
# What a worker is given, and what it gives back. One job trains one fold of one model.
# ==================================================================================================


EXTRA_ROW, TEST_ROW = -1, -2
DATA_ARRAYS = ("tokens", "sentence_offsets", "document_offsets", "vectors", "labels", "folds")


@dataclass
class JobData:
    """Training, extra and test rows as one corpus, which workers map from a folder."""

    corpus: Corpus
    vectors: np.ndarray
    labels: np.ndarray
    folds: np.ndarray  # The fold that scores each row, or EXTRA_ROW, or TEST_ROW.

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True)
        (folder / "vocabulary.json").write_text(json.dumps(self.corpus.vocabulary))
        for name in DATA_ARRAYS:
            np.save(folder / f"{name}.npy", (vars(self.corpus) | vars(self))[name])

    @classmethod
    def open(cls, folder: Path) -> "JobData":
        arrays = [
            np.asarray(np.load(folder / f"{name}.npy", mmap_mode="r")) for name in DATA_ARRAYS
        ]
        tokens, sentences, documents, vectors, labels, folds = arrays
        vocabulary = json.loads((folder / "vocabulary.json").read_text())
        return cls(Corpus(vocabulary, tokens, sentences, documents), vectors, labels, folds)

    def split(self, fold: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The rows to train on, the held-out rows and the test rows."""
        held_out, test = self.folds == fold, self.folds == TEST_ROW
        return np.flatnonzero(~held_out & ~test), np.flatnonzero(held_out), np.flatnonzero(test)


@dataclass(frozen=True)
class Job:
    settings: Settings  # One member's, with no `auto` left.
    data: str  # The name of its JobData folder.
    seed: int
    fold: int
    share: float = 1.0  # The part of the full training steps to take.
    train_seconds: float | None = None  # The deadline, relative because clocks differ in a cluster.
    probe: bool = False  # Only measure the cost.

    def later(self, seconds: float) -> "Job":
        """The same job once `seconds` of its time have gone."""
        if self.train_seconds is None:
            return self
        return replace(self, train_seconds=self.train_seconds - seconds)


@dataclass(frozen=True)
class Cost:
    """What one job of a member takes: all its steps, and everything else."""

    steps: int
    train_seconds: float
    other_seconds: float

    def seconds(self, share: float) -> float:
        return self.other_seconds + share * self.train_seconds


@dataclass
class JobResult:
    cost: Cost
    steps_planned: int = 0
    steps_taken: int = 0
    weights: dict[str, np.ndarray] = field(default_factory=dict)
    tuned_words: list[str] = field(default_factory=list)
    held_out_logits: np.ndarray = field(default_factory=lambda: np.empty(0))
    test_logits: np.ndarray = field(default_factory=lambda: np.empty(0))
    history: list[dict[str, float]] = field(default_factory=list)
    events: bytes = b""  # A TensorBoard file, when asked for.
    notes: list[str] = field(default_factory=list)  # For the log, which only the parent writes.
    device: str = "CPU"
    seconds: float = 0.0
    cpu_seconds: float = 0.0
    peak_memory_gib: float = 0.0


# ==================================================================================================
# src/quora_han/training/planner.py
# Fits the models into the time that is left. It is arithmetic only, and reads no clock.
# ==================================================================================================


CAUTION = 1.04  # Estimates are stretched by this.
FEWEST_USEFUL_STEPS = 50
FILL_BELOW = 0.85  # A plan that ends before this share of the budget takes one shortened model,
FEWEST_FILL_SHARE = 0.2  # if that model gets at least this share of its steps.


@dataclass
class PlannedModel:
    """One seed of one member: a job for each fold."""

    member: str
    seed: int
    share: float = 1.0  # Of the full training steps. 0 means cut.
    failure: str = ""

    @property
    def label(self) -> str:
        return f"{self.member} seed {self.seed}"


def after_jobs(free_at: list[float], jobs: int, seconds: float) -> list[float]:
    """When each worker is free again, once each job has gone to the first free one."""
    free_at = sorted(free_at)
    for _ in range(jobs):
        heapq.heapreplace(free_at, free_at[0] + seconds * CAUTION)
    return free_at


def largest_share(cost: Cost, folds: int, free_at: list[float], end: float) -> float:
    def fits(share: float) -> bool:
        return max(after_jobs(free_at, folds, cost.seconds(share))) <= end

    if fits(1):
        return 1.0
    low, high = 0.0, 1.0
    for _ in range(30):
        middle = (low + high) / 2
        low, high = (middle, high) if fits(middle) else (low, middle)
    return low


def least_useful_share(cost: Cost) -> float:
    return min(1.0, FEWEST_USEFUL_STEPS / cost.steps)


def seconds_needed(cost: Cost, folds: int, workers: int) -> float:
    """The time for the shortest model that is worth having."""
    return math.ceil(folds / workers) * cost.seconds(least_useful_share(cost)) * CAUTION


def fit_plan(
    models: list[PlannedModel],
    cost_of: Callable[[str], Cost | None],
    folds: int,
    free_at: list[float],
    end: float,
    *,
    have_model: bool,
) -> None:
    """Set each model's share. Times count from the start of the budget.

    Models stand in order of worth, seeds within members, and the cut falls from the back. So it
    takes members, then seeds, then the steps of the last one left. `cost_of` is asked only about
    members that the time may reach, and gives None for one that cannot run.
    """
    out_of_time = False
    for model in models:
        model.share = 0.0
        if out_of_time or (cost := cost_of(model.member)) is None:
            continue
        share = largest_share(cost, folds, free_at, end)
        out_of_time = share < 1
        if share < least_useful_share(cost):
            continue
        room_to_fill = max(free_at) < FILL_BELOW * end and share >= FEWEST_FILL_SHARE
        if share == 1 or not have_model or room_to_fill:
            model.share, have_model = share, True
            free_at = after_jobs(free_at, folds, cost.seconds(share))


def describe_cuts(models: list[PlannedModel]) -> list[str]:
    cuts = []
    for member in dict.fromkeys(model.member for model in models):
        own = [model for model in models if model.member == member and not model.failure]
        dropped = sum(model.share == 0 for model in own)
        if dropped:
            part = "member" if dropped == len(own) else f"{dropped} of {len(own)} seeds of"
            cuts.append(f"{part} {member}")
        cuts += [f"{m.label} to {m.share:.1%} of its steps" for m in own if 0 < m.share < 1]
    return cuts


# ==================================================================================================
# src/quora_han/pipeline/folder.py
# The run folder's layout. `docs/formats.md` describes each file.
# ==================================================================================================


RUN_VERSION = 1
# Results come first, so a folder whose clearing is interrupted never looks finished.
RUN_ENTRIES = (
    *("metrics.json", "submission.csv", "oof.csv", "test.csv", "report.html", "analysis.json"),
    *("lengths.npy", "models", "tensorboard", "plan.json", "config.toml", "train.log", "run.json"),
)
JOB_FIELDS = (
    "steps_planned",
    "steps_taken",
    "history",
    "device",
    "seconds",
    "cpu_seconds",
    "peak_memory_gib",
)


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.scratch = path / ".scratch"

    def read(self, name: str) -> dict[str, Any]:
        return read_versioned_json(self.path / name, RUN_VERSION)

    def write(self, name: str, content: dict[str, Any]) -> None:
        write_json(self.path / name, {"format_version": RUN_VERSION} | content)

    def is_ours(self) -> bool:
        try:
            return json.loads((self.path / "run.json").read_bytes())["made_by"] == "quora-han"
        except (OSError, ValueError, KeyError, TypeError):
            return False

    def is_finished(self) -> bool:
        return self.is_ours() and (self.path / "metrics.json").exists()

    def has_work(self) -> bool:
        return self.is_finished() or (self.is_ours() and any(self.path.glob("models/*/seed*.npz")))

    def leftovers(self) -> list[Path]:
        places = (".scratch", ".partial-*", "models/*/.partial-*", "tensorboard/*/.partial-*")
        return [path for place in places for path in self.path.glob(place)]

    @contextmanager
    def claimed(self, *, resume: bool = False, overwrite: bool = False) -> Iterator[None]:
        """Be the folder's only writer, after making sure that nothing of value is in the way."""
        if resume and overwrite:
            raise InputError("--resume keeps a run and --overwrite discards it. Choose one.")
        is_new = not self.path.exists()
        with folder_lock(self.path):
            if not overwrite:
                self.refuse_to_destroy(resume)
            remove_all(self.leftovers())
            try:
                yield
            finally:
                remove_all(self.leftovers())
                if is_new and not any(self.path.iterdir()):
                    self.path.rmdir()

    def refuse_to_destroy(self, resume: bool) -> None:
        if not self.is_ours() and set(self.path.iterdir()) - set(self.leftovers()):
            cause = "holds files that are not a run's. Choose another folder, or pass --overwrite"
        elif resume or not self.has_work():
            return
        elif self.is_finished():
            cause = "holds a finished run. Choose another folder, or pass --overwrite"
        else:
            cause = "holds an unfinished run. Pass --resume to go on, or --overwrite to start again"
        raise InputError(f"{self.path}: {cause}.")

    def start(self, record: dict[str, Any]) -> None:
        """Remove an earlier run's files, and no others, and mark the folder as ours."""
        remove_all([self.path / name for name in RUN_ENTRIES])
        self.write("run.json", {"made_by": "quora-han"} | record)

    def save_plan(self, models: list[PlannedModel]) -> None:
        self.write("plan.json", {"models": [asdict(model) for model in models]})

    def saved_plan(self) -> list[PlannedModel]:
        return [PlannedModel(**model) for model in self.read("plan.json")["models"]]

    def job_path(self, model: PlannedModel, fold: int) -> Path:
        member = checked_value("name", model.member)  # A run from elsewhere names no other path.
        return self.path / "models" / member / f"seed{model.seed:d}-fold{fold}.npz"

    def has_job(self, model: PlannedModel, fold: int) -> bool:
        return self.job_path(model, fold).exists()

    def save_job(self, model: PlannedModel, fold: int, result: JobResult) -> None:
        path = self.job_path(model, fold)
        if result.events:
            events = (
                self.path / "tensorboard" / f"{model.member}-{path.stem}" / "events.out.tfevents.0"
            )
            with atomic_path(events) as partial:
                partial.write_bytes(result.events)
        arrays: dict[str, Any] = {f"weight.{name}": value for name, value in result.weights.items()}
        with atomic_path(path) as partial:
            np.savez(
                partial,
                record=json.dumps({key: getattr(result, key) for key in JOB_FIELDS}).encode(),
                tuned_words=json.dumps(result.tuned_words).encode(),
                held_out_logits=result.held_out_logits,
                test_logits=result.test_logits,
                **arrays,
            )

    @contextmanager
    def open_job(self, model: PlannedModel, fold: int) -> Iterator[Any]:
        path = self.job_path(model, fold)
        try:
            with np.load(path, allow_pickle=False) as arrays:
                yield arrays
        except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
            raise InputError(
                f"{path}: cannot be read ({error}). Copy the run again, or delete this file and "
                "train with --resume."
            ) from None


def remove_all(paths: Sequence[Path]) -> None:
    for path in paths:
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)


# ==================================================================================================
# src/quora_han/training/scoring.py
# The folds, the F1 threshold, and the blend of members.
# ==================================================================================================


BLEND_PULL = 30.0  # Toward equal weights. It decides on small data, and fades on large.


def stratified_folds(labels: np.ndarray, folds: int, seed: int) -> np.ndarray:
    assigned = np.empty(len(labels), np.int16)
    splitter = StratifiedKFold(folds, shuffle=True, random_state=seed)
    for fold, (_, held_out) in enumerate(splitter.split(labels, labels)):
        assigned[held_out] = fold
    return assigned


def f1_of(labels: np.ndarray, predicted: np.ndarray) -> float:
    hits = np.count_nonzero(predicted & (labels == 1))
    return float(2 * hits / max(int(np.count_nonzero(predicted) + np.count_nonzero(labels)), 1))


def best_threshold(labels: np.ndarray, probabilities: np.ndarray) -> float:
    """The probability at which `probabilities >= threshold` has the highest F1."""
    precision, recall, thresholds = precision_recall_curve(labels, probabilities)
    f1 = 2 * precision * recall / np.maximum(precision + recall, 1e-300)
    return float(thresholds[np.argmax(f1[:-1])])


def member_logits(probabilities: np.ndarray) -> np.ndarray:
    return logit(np.clip(probabilities, 1e-7, 1 - 1e-7))


@dataclass(frozen=True)
class Blend:
    """A weighted sum of the members' log-odds. Each row is blended without regard to others."""

    weights: list[float]
    bias: float

    def __call__(self, probabilities: np.ndarray) -> np.ndarray:
        """(rows, members) -> (rows,)."""
        if len(self.weights) == 1:
            return probabilities[:, 0]
        return expit((member_logits(probabilities) * self.weights).sum(axis=1) + self.bias)


def fit_blend(labels: np.ndarray, probabilities: np.ndarray) -> Blend:
    """Logistic regression on the members' log-odds, with no weight below zero."""
    members = probabilities.shape[1]
    if members == 1:
        return Blend([1.0], 0.0)
    logits = member_logits(probabilities)

    def objective(values: np.ndarray) -> tuple[float, np.ndarray]:
        blended = logits @ values[:-1] + values[-1]
        spread, errors = values[:-1] - values[:-1].mean(), expit(blended) - labels
        loss = (np.logaddexp(0, blended) - labels * blended).sum() + BLEND_PULL * spread @ spread
        gradient = np.append(errors @ logits + 2 * BLEND_PULL * spread, errors.sum())
        return loss / len(labels), gradient / len(labels)

    start, bounds = [1 / members] * members + [0], [(0, 10)] * members + [(-20, 20)]
    fitted = minimize(
        objective, start, jac=True, bounds=bounds, options={"gtol": 1e-7, "ftol": 1e-12}
    )
    return Blend(fitted.x[:-1].tolist(), float(fitted.x[-1]))


def cross_fit(
    labels: np.ndarray, probabilities: np.ndarray, folds: np.ndarray, threshold: float | None
) -> tuple[np.ndarray, np.ndarray]:
    """Each row's blended probability and its threshold, both learned from the other folds."""
    blended, thresholds = np.empty(len(labels)), np.empty(len(labels))
    for fold in np.unique(folds):
        own, others = folds == fold, folds != fold
        scores = fit_blend(labels[others], probabilities[others])(probabilities)
        blended[own] = scores[own]
        thresholds[own] = (
            best_threshold(labels[others], scores[others]) if threshold is None else threshold
        )
    return blended, thresholds


# ==================================================================================================
# src/quora_han/pipeline/inputs.py
# Reads a run's tables, and checks everything that can be checked before training.
# ==================================================================================================


@dataclass
class Inputs:
    """All rows in one order: training, then extra, then test."""

    train_ids: list[str]
    test_ids: list[str] | None
    texts: list[str]
    labels: np.ndarray  # Zero for test rows.
    folds: np.ndarray

    def digest(self) -> str:
        digest = hashlib.sha256(self.labels.tobytes() + self.folds.tobytes())
        for strings in (self.train_ids, self.test_ids or [], self.texts):
            digest.update("\0".join(strings).encode(errors="replace"))
        return digest.hexdigest()


def columns_for(settings: Settings) -> Columns:
    return Columns(**{key: getattr(settings, key) for key in vars(Columns())})


def labels_of(questions: Questions) -> np.ndarray:
    return np.zeros(len(questions), np.int8) if questions.labels is None else questions.labels


def missing_input(folder: Path, names: list[str]) -> InputError:
    return InputError(
        f"{folder}: missing {', '.join(names)}. Put the competition's files there; "
        "`quora-han kaggle download` fetches them."
    )


def read_inputs(
    folder: Path, settings: Settings, extra_train: Path | None = None, require_test: bool = False
) -> Inputs:
    train_path, test_path = find_table(folder, "train"), find_table(folder, "test")
    if train_path is None or (require_test and test_path is None):
        needed = {"train.csv": train_path, "test.csv": test_path or not require_test}
        raise missing_input(folder, [name for name, found in needed.items() if not found])
    columns = columns_for(settings)
    train = read_questions(train_path, columns, labelled=True)
    check_classes(train_path, labels_of(train), settings.folds)
    if 0 < settings.train_rows < len(train):
        train = stratified_part(train, settings)

    parts = [(train, stratified_folds(labels_of(train), settings.folds, settings.fold_seed))]
    if extra_train:
        extra = without_repeats(read_questions(extra_train, columns, labelled=True), train)
        parts.append((extra, np.full(len(extra), EXTRA_ROW, np.int16)))
    test = read_questions(test_path, columns, labelled=False) if test_path else None
    if test:
        check_test_ids(folder, train, test, columns)
        parts.append((test, np.full(len(test), TEST_ROW, np.int16)))
    inputs = Inputs(
        train.ids,
        test.ids if test else None,
        [text for part, _ in parts for text in part.texts],
        np.concatenate([labels_of(part) for part, _ in parts]),
        np.concatenate([folds for _, folds in parts]),
    )
    counts = [np.count_nonzero(inputs.folds == kind) for kind in (EXTRA_ROW, TEST_ROW)]
    positive = 100 * labels_of(train).mean()
    log.info(
        "rows: %d training (%.1f%% positive), %d extra, %d test", len(train), positive, *counts
    )
    return inputs


def stratified_part(train: Questions, settings: Settings) -> Questions:
    labels, size = labels_of(train), settings.train_rows
    rarer = np.bincount(labels).min()
    if size * rarer // len(train) < settings.folds:
        raise InputError(
            f"train_rows={size} leaves too few rows of one class for {settings.folds} folds. "
            f"Raise it to {-(-settings.folds * len(train) // rarer)} or more."
        )
    rows, _ = train_test_split(  # It insists on leaving out a row of each class.
        np.arange(len(train)),
        train_size=min(size, len(train) - 2),
        stratify=labels,
        random_state=settings.fold_seed,
    )
    return train.take(np.sort(rows))


def without_repeats(extra: Questions, train: Questions) -> Questions:
    """Drop extra rows that repeat a training question, whose label would leak into the score."""

    def plain(text: str) -> str:
        return " ".join(text.casefold().split())

    seen = set(map(plain, train.texts))
    kept = np.flatnonzero([plain(text) not in seen for text in extra.texts])
    if len(kept) < len(extra):
        log.warning("dropped %d extra rows that repeat a training question", len(extra) - len(kept))
    return extra.take(kept)


def check_test_ids(folder: Path, train: Questions, test: Questions, columns: Columns) -> None:
    if not columns.id_column:
        return
    ids = set(test.ids)
    if shared := ids.intersection(train.ids):
        log.warning("%d test ids also appear in training, such as %r", len(shared), min(shared))
    sample = find_table(folder, "sample_submission")
    if sample and (unmatched := ids.symmetric_difference(read_ids(sample, columns))):
        raise InputError(
            f"{sample} and the test file differ in {len(unmatched)} ids, such as "
            f"{min(unmatched)!r}. Download both again, or remove {sample.name}."
        )


# ==================================================================================================
# src/quora_han/vectors/decimals.py
# Decimal text to float32, a whole block at a time and bit for bit as `float` reads it.
# ==================================================================================================


EVERY_BYTE = 0x0101010101010101
# Masks that keep the first n bytes of a little-endian word.
FIRST_BYTES = np.array([(1 << 8 * count) - 1 for count in range(9)], dtype=np.uint64)


def float_or_nan(field: bytes) -> float:
    try:
        return float(field)
    except ValueError:
        return np.nan


def space_offsets(text: bytes) -> np.ndarray:
    return np.flatnonzero(np.frombuffer(text, np.uint8) == ord(" "))


def parse_decimals(text: bytes, ends: np.ndarray) -> np.ndarray:
    """Parse the fields that the spaces at `ends` close. One that is no number becomes NaN.

    Nearly every number in a vector file has a sign or none, one digit, a point and up to eight
    decimals. Those decimals fit one 64-bit word, so array arithmetic converts them all at once,
    several times faster than a general parser, which gets the remaining fields.
    """
    padded = text + bytes(16)
    characters = np.frombuffer(padded, np.uint8)
    word_at = np.ndarray(len(padded) - 7, "<u8", padded, strides=(1,))
    starts = np.concatenate(([0], ends + 1))[:-1]

    negative = characters.take(starts) == ord("-")
    first_digit = starts + negative
    units = characters.take(first_digit) - np.uint8(ord("0"))
    places = ends - first_digit - 2
    usual = (units < 10) & (characters[1:].take(first_digit) == ord(".")) & (places <= 8)

    digits = word_at[2:][first_digit]
    digits ^= np.uint64(ord("0") * EVERY_BYTE)
    digits &= FIRST_BYTES.take(places, mode="clip")
    # Adding 118 sets a byte's top bit when the byte is above 9.
    usual &= ((digits + np.uint64(118 * EVERY_BYTE)) | digits) & np.uint64(128 * EVERY_BYTE) == 0
    # Join neighbours: eight digits, four pairs, two groups of four, one number.
    for bits, scale, keep in ((8, 10, 0x00FF00FF00FF00FF), (16, 100, 0x0000FFFF0000FFFF)):
        digits *= np.uint64((scale << bits) + 1)
        digits >>= np.uint64(bits)
        digits &= np.uint64(keep)
    digits *= np.uint64((10_000 << 32) + 1)
    digits >>= np.uint64(32)

    # Both sides of the division are exact, so it rounds once, as `float` does.
    values = units * 1e8
    values += digits.view(np.int64)
    values /= 1e8 - 2e8 * negative

    others = np.flatnonzero(~usual)
    with np.errstate(over="ignore"):
        if len(others) > len(values) // 2 and not text.translate(None, b"0123456789.+-eE "):
            with suppress(ValueError):
                line = io.BytesIO(text[:-1] + b" 0")  # Never blank, which loadtxt warns about.
                return np.loadtxt(line, delimiter=" ")[:-1].astype(np.float32)
        spans = zip(starts[others].tolist(), ends[others].tolist(), strict=True)
        values[others] = [float_or_nan(text[start:end]) for start, end in spans]
        return values.astype(np.float32)


# ==================================================================================================
# src/quora_han/vectors/formats.py
# The two layouts of a vector file: lines of text, and word2vec's binary records.
# ==================================================================================================


MAX_VECTOR_LINE_BYTES = 1 << 20
WIDTH_SAMPLE_LINES = 25
VECTOR_PARSER_THREADS = 2
VECTOR_HEADER = re.compile(rb"([0-9]{1,12}) ([0-9]{1,9})\s*")
DECIMAL_FIELD = re.compile(rb"[-+]?[0-9]*\.[0-9]+(?:[eE][-+]?[0-9]+)?")
DAMAGED_VECTORS_REMEDY = "Correct the line, or download the file again if it is damaged."


@dataclass
class VectorBlock:
    tokens: list[str]
    vectors: np.ndarray  # (len(tokens), dim), float32


@dataclass(frozen=True)
class VectorSelection:
    """What a partial read parses: the first `leading` vectors, and those of `tokens`."""

    leading: int
    tokens: Sequence[str]


def decode_vector_token(token: bytes) -> str:
    # Paragram holds invalid bytes. Spelled out, they cannot turn into another word.
    return token.decode("utf-8", "backslashreplace")


def numbered_vector_lines(chunks: Iterable[bytes], label: str) -> Iterator[list[tuple[int, bytes]]]:
    """Blocks of (line number, line), without blank lines."""
    rest, next_number, old_mac = b"", 1, None
    for chunk in chunks:
        if old_mac is None:
            old_mac = b"\n" not in chunk and b"\r" in chunk[:-1]
            chunk = chunk.removeprefix(codecs.BOM_UTF8)
        lines = io.BytesIO(chunk.replace(b"\r", b"\n") if old_mac else chunk).readlines() or [b""]
        lines[0] = rest + lines[0]
        if len(longest := max(lines, key=len)) > MAX_VECTOR_LINE_BYTES:
            raise InputError(
                f"{label}, line {next_number + lines.index(longest)}: the line passes the limit "
                f"of {MAX_VECTOR_LINE_BYTES:,} bytes. Check that this is a vector file."
            )
        rest = b"" if lines[-1].endswith(b"\n") else lines.pop()
        yield [entry for entry in enumerate(lines, next_number) if not entry[1].isspace()]
        next_number += len(lines)
    if rest.strip():
        yield [(next_number, rest)]


def with_single_spaces(line: bytes) -> bytes:
    return re.sub(rb"(?<=\S) {2,}", b" ", line.replace(b"\t", b" "))


def usual_vector_width(lines: list[bytes]) -> int:
    """The commonest count of fields from a line's first number on, so no odd line can set it."""
    widths: Counter[int] = Counter()
    for line in lines:
        fields = line.rstrip().split(b" ")[1:]
        widths[len(list(dropwhile(is_token_word, fields)))] += 1
    del widths[0]
    # On a tie the wider wins, as a short line is an error and a long one could pass for a token.
    return max(widths, key=lambda width: (widths[width], width), default=0)


def is_token_word(field: bytes) -> bool:
    return math.isnan(float_or_nan(field)) and field.lower() != b"nan"


def split_spaced_token(label: str, number: int, line: bytes, dim: int) -> tuple[bytes, bytes]:
    """Split a line that has not exactly `dim` spaces into its token and its numbers."""
    fields = line.split(b" ")
    words = fields[:-dim]
    surplus = sum(bool(DECIMAL_FIELD.fullmatch(word)) for word in words[1:])
    if not words or surplus > 1 or (surplus and b"" in fields[-dim:]):
        raise InputError(
            f"{label}, line {number}: found {len(fields) - 1 - fields[1:].count(b'')} numbers, "
            f"expected {dim} with one space between them. {DAMAGED_VECTORS_REMEDY}"
        )
    token = b" ".join(words)
    if surplus:
        log.warning(
            "%s, line %d: read %s as the token. If that is a number too many, correct the line.",
            label,
            number,
            brief_repr(decode_vector_token(token)),
        )
    return token, line[len(token) + 1 :]


def parse_vector_lines(label: str, entries: list[tuple[int, bytes]], dim: int) -> VectorBlock:
    parts = [line.rstrip().partition(b" ") for _, line in entries]
    tokens, numbers = [part[0] for part in parts], [part[2] for part in parts]
    text = b" ".join([*numbers, b""])
    ends = space_offsets(text)
    line_ends = np.cumsum([len(fields) + 1 for fields in numbers])
    field_counts = np.diff(ends.searchsorted(line_ends), prepend=0)
    if (field_counts != dim).any():
        for row in np.flatnonzero(field_counts != dim):
            number, line = entries[row]
            tokens[row], numbers[row] = split_spaced_token(label, number, line.rstrip(), dim)
        text = b" ".join([*numbers, b""])
        ends = space_offsets(text)
    vectors = parse_decimals(text, ends).reshape(len(tokens), dim)
    if not np.isfinite(vectors).all():
        row, column = np.argwhere(~np.isfinite(vectors))[0]
        field = decode_vector_token(numbers[row].split(b" ")[column])
        raise InputError(
            f"{label}, line {entries[row][0]}: found {brief_repr(field)} where a finite number "
            f"should be, one of {dim} after the token. {DAMAGED_VECTORS_REMEDY}"
        )
    return VectorBlock(list(map(decode_vector_token, tokens)), vectors)


def check_vector_count(place: str, found: int, promised: int) -> None:
    if found != promised:
        raise InputError(
            f"{place}: the file ends after {found:,} vectors, but its header says {promised:,}. "
            "Download it again if it is truncated, or correct the header."
        )


def text_vector_blocks(
    chunks: Iterable[bytes], label: str, selection: VectorSelection | None
) -> Iterator[VectorBlock]:
    blocks = numbered_vector_lines(chunks, label)
    head: list[tuple[int, bytes]] = []
    while len(head) < WIDTH_SAMPLE_LINES and (block := next(blocks, None)) is not None:
        head += block
    sample = [line for _, line in head[:WIDTH_SAMPLE_LINES]]
    gaps = [b"\t" in line or b"  " in line for line in map(bytes.strip, sample)]
    loose = sum(gaps) * 2 > len(sample)  # The file parts its fields by tabs or runs of spaces.
    sample = list(map(with_single_spaces, sample)) if loose else sample
    header = VECTOR_HEADER.fullmatch(sample[0]) if sample else None
    dim = usual_vector_width(sample[1:] if header else sample)
    if header and dim == 1 != int(header[2]):
        header = None  # A numeral's vector, in a file of width 1.
    if not dim or (header and not int(header[2])):
        raise InputError(
            f"{label}, line {head[0][0] if head else 1}: no vectors found. Expected UTF-8 lines of "
            "a token and its numbers, parted by spaces, or a word2vec file named *.bin."
        )
    if header:
        dim, head = int(header[2]), head[1:]

    # A line's first word shows whether it can matter, even if its token holds spaces.
    first_words = {token.partition(" ")[0] for token in selection.tokens} if selection else set()
    count, last = 0, head[-1]

    def needed_lines() -> Iterator[list[tuple[int, bytes]]]:
        nonlocal count, last
        needed: list[tuple[int, bytes]] = []
        for block in filter(None, chain([head], blocks)):
            if loose:
                block = [(number, with_single_spaces(line)) for number, line in block]
            leading = max(0, selection.leading - count) if selection else len(block)
            count, last = count + len(block), block[-1]
            needed = block[:leading] + [
                entry
                for entry in islice(block, leading, None)
                if decode_vector_token(entry[1][: entry[1].find(b" ")]) in first_words
            ]
            if needed:
                yield needed
        if last not in needed[-1:]:
            yield [last]  # A truncated file shows in its last line.

    # numpy lets go of the interpreter lock, so a few blocks are parsed side by side.
    with ThreadPoolExecutor(VECTOR_PARSER_THREADS) as parsers:
        parsing: deque[Future[VectorBlock]] = deque()
        for entries in needed_lines():
            parsing.append(parsers.submit(parse_vector_lines, label, entries, dim))
            if len(parsing) > 2 * VECTOR_PARSER_THREADS:
                yield parsing.popleft().result()
        yield from (block.result() for block in parsing)
    if header:
        check_vector_count(f"{label}, line {last[0]}", count, int(header[1]))
    if not last[1][-1:].isspace():
        log.warning("%s, line %d: no line break ends the file. Is it whole?", label, last[0])


def binary_vector_blocks(
    chunks: Iterable[bytes], label: str, selection: VectorSelection | None
) -> Iterator[VectorBlock]:
    """After a header line, each record is a token, a space and little-endian float32 values."""
    chunks = iter(chunks)
    first_line, _, first_chunk = next(chunks, b"").partition(b"\n")
    header = VECTOR_HEADER.fullmatch(first_line)
    if not header or not int(header[1]) or not 0 < 4 * int(header[2]) < MAX_VECTOR_LINE_BYTES:
        raise InputError(
            f"{label}, line 1: expected word2vec's header, a count of vectors and a width below "
            f"{MAX_VECTOR_LINE_BYTES // 4:,}. For a fastText model, use its .vec file."
        )
    dim, count, rest = int(header[2]), 0, b""
    wanted = set(selection.tokens) if selection else set()
    for chunk in chain([first_chunk], chunks):
        data, start = rest + chunk, 0
        tokens, records, numbers = [], [], []
        while (space := data.find(b" ", start)) >= 0 and (end := space + 1 + 4 * dim) <= len(data):
            token = decode_vector_token(data[start:space].lstrip(b"\n"))
            start, count = end, count + 1
            if selection is None or count <= selection.leading or token in wanted:
                tokens.append(token)
                records.append(data[space + 1 : end])
                numbers.append(count)
        rest = data[start:]
        vectors = np.frombuffer(b"".join(records), "<f4").reshape(len(tokens), dim)
        if not (finite := np.isfinite(vectors).all(axis=1)).all():
            raise InputError(
                f"{label}, vector {numbers[finite.argmin()]}: holds a NaN or an infinity. "
                "Download the file again."
            )
        if len(rest) > MAX_VECTOR_LINE_BYTES:
            raise InputError(
                f"{label}, vector {count + 1}: the record passes the limit of "
                f"{MAX_VECTOR_LINE_BYTES:,} bytes. Check that this is a word2vec file."
            )
        if tokens:
            yield VectorBlock(tokens, vectors)
    if rest.strip():
        raise InputError(
            f"{label}, vector {count + 1}: the file is truncated, or is not word2vec binary. "
            "Download it again, or end its name in .txt if it is text."
        )
    check_vector_count(f"{label}, vector {count}", count, int(header[1]))


# ==================================================================================================
# src/quora_han/vectors/unknown.py
# The UNK vector, which a full and a partial read of a file must draw alike.
# ==================================================================================================


UNK_SAMPLE_VECTORS = 10_000
UNK_SEED = 2016


class UnknownVector:
    """A Gaussian draw with the mean and deviation of the first vectors that it observes."""

    def __init__(self) -> None:
        self.dim = 0
        # Kept by row, so that rounding does not depend on where the blocks were cut.
        self.sums: list[float] = []
        self.squares: list[float] = []

    def observe(self, vectors: np.ndarray) -> None:
        self.dim = vectors.shape[1]
        sample = vectors[: UNK_SAMPLE_VECTORS - len(self.sums)].astype(np.float64)
        self.sums += sample.sum(axis=1).tolist()
        self.squares += np.square(sample).sum(axis=1).tolist()

    def draw(self) -> np.ndarray:
        count = len(self.sums) * self.dim
        mean = math.fsum(self.sums) / count
        deviation = math.sqrt(max(0.0, math.fsum(self.squares) / count - mean**2))
        # Unlike Generator, RandomState promises the same numbers in every numpy release.
        return np.random.RandomState(UNK_SEED).normal(mean, deviation, self.dim).astype(np.float32)


# ==================================================================================================
# src/quora_han/vectors/files.py
# Vector files as downloaded: finding them, and streaming them once.
# ==================================================================================================


COMPETITION_VECTOR_NAMES = {
    "glove.840b": "glove",
    "paragram_300": "paragram",
    "wiki-news-300d": "fasttext",
    "googlenews-vectors": "word2vec",
}
VECTOR_FILE_NAME = re.compile(r"(?!readme|licen[sc]e|\.).*\.(txt|vec|bin)(\.gz)?", re.IGNORECASE)
VECTOR_CHUNK_BYTES = 1 << 20
VECTOR_CHUNKS_AHEAD = 8


@dataclass
class FoundVectors:
    rows: np.ndarray  # (tokens,), int32: an index into `matrix`, or -1 when the token is absent
    matrix: np.ndarray  # (any, dim), float32; may be a store's read-only memmap
    unk: np.ndarray  # (dim,), float32


@dataclass(frozen=True)
class VectorFile:
    """A file of vectors at `path`, or the `member` of a zip there."""

    path: Path
    member: str | None = None

    @property
    def file_name(self) -> PurePosixPath:
        return PurePosixPath(PurePosixPath(self.member or self.path).name.removesuffix(".gz"))

    @property
    def name(self) -> str:
        """The short name of one of the competition's four files, or else the file's stem."""
        stem = self.file_name.stem
        known = COMPETITION_VECTOR_NAMES.items()
        return next((name for prefix, name in known if stem.lower().startswith(prefix)), stem)

    def fingerprint(self) -> dict[str, int]:
        """Figures that change when the content does, found without reading it."""
        if self.member and (entry := zip_members(self.path).get(self.member)):
            return {"bytes": entry.file_size, "crc32": entry.CRC}
        with read_faults_named(str(self.path)):
            status = self.path.stat()
        return {
            "bytes": status.st_size,
            "modified_ns": status.st_mtime_ns,
            "changed_ns": status.st_ctime_ns,  # Copying tools restore the other time.
        }

    def chunks(self) -> Generator[bytes, None, None]:
        """The bytes, read ahead in a thread so that inflating overlaps parsing."""
        total = None if self.path.suffix.lower() == ".gz" else self.fingerprint()["bytes"]
        with (
            open_input_bytes(self.path, self.member) as stream,
            ThreadPoolExecutor(1) as reader,
            progress_bar(f"{self.name} vectors", total, unit="B", unit_scale=True) as bar,
        ):
            ahead = deque(
                reader.submit(stream.read, VECTOR_CHUNK_BYTES) for _ in range(VECTOR_CHUNKS_AHEAD)
            )
            while chunk := ahead.popleft().result():
                ahead.append(reader.submit(stream.read, VECTOR_CHUNK_BYTES))
                bar.update(len(chunk))
                yield chunk

    def blocks(self, selection: VectorSelection | None = None) -> Iterator[VectorBlock]:
        """Every vector in file order, repeats included; or at least those selected."""
        binary = self.file_name.suffix.lower() == ".bin"
        parse = binary_vector_blocks if binary else text_vector_blocks
        with closing(self.chunks()) as chunks:
            yield from parse(chunks, source_label(self.path, self.member), selection)

    def lookup(self, tokens: Sequence[str]) -> FoundVectors:
        """The vectors of distinct `tokens`, from one pass that skips most other lines."""
        pending = {token: place for place, token in enumerate(tokens)}
        unknown, places, parts = UnknownVector(), [], []
        for block in self.blocks(VectorSelection(UNK_SAMPLE_VECTORS, tokens)):
            unknown.observe(block.vectors)
            found = np.array([pending.pop(token, -1) for token in block.tokens])
            places.append(found[found >= 0])
            parts.append(block.vectors[found >= 0])
        matrix = np.concatenate(parts)
        rows = np.full(len(tokens), -1, np.int32)
        rows[np.concatenate(places)] = np.arange(len(matrix))
        return FoundVectors(rows, matrix, unknown.draw())


def zipped_vector_files(path: Path) -> list[VectorFile]:
    members = list(zip_members(path))
    likely = [name for name in members if VECTOR_FILE_NAME.fullmatch(PurePosixPath(name).name)]
    return [VectorFile(path, name) for name in likely or members]


def locate_vector_file(path: Path, member: str | None = None) -> VectorFile:
    """`member` is a member's name or a short one. The default is GloVe, or the only file."""
    if not path.is_file():
        raise InputError(f"{path}: no such file. Pass a vector file, or a zip that holds one.")
    if not is_zip_name(path):
        if member not in (None, VectorFile(path).name):
            raise InputError(f"{path}: not a zip, so it has no member {member!r}. Leave that out.")
        return VectorFile(path)
    if member in zip_members(path):
        return VectorFile(path, member)
    files = zipped_vector_files(path)
    if member is None and len(files) == 1:
        return files[0]
    name = (member or "glove").lower()
    matches = [file for file in files if name in (file.name.lower(), file.file_name.name.lower())]
    if len(matches) != 1:
        listed = ", ".join(brief_repr(str(file.member)) for file in files[:20]) or "nothing"
        raise InputError(
            f"{path}: {'several members match' if matches else 'no member matches'} {name!r}. "
            f"Choose one with --member; the zip holds {listed}."
        )
    return matches[0]


def vector_files_in(folder: Path) -> dict[str, VectorFile]:
    """An input folder's vector files by name. The zip wins, as its checksum shows damage."""
    known = COMPETITION_VECTOR_NAMES.values()
    files = [
        VectorFile(path)
        for pattern in ("*", "*/*", "embeddings/*/*")
        for path in sorted(folder.glob(pattern))
        if VECTOR_FILE_NAME.fullmatch(path.name)
        and (VectorFile(path).name in known or path.relative_to(folder).parts[0] == "embeddings")
        and path.is_file()
    ]
    if (folder / "embeddings.zip").is_file():
        files = zipped_vector_files(folder / "embeddings.zip") + files
    by_name: dict[str, VectorFile] = {}
    for file in files:
        by_name.setdefault(file.name, file)
    return by_name


# ==================================================================================================
# src/quora_han/vectors/store.py
# The vector store: a matrix to map from disk, its tokens, and a manifest written last.
# ==================================================================================================


STORE_FORMAT_VERSION = 1
STORE_MATRIX, STORE_TOKENS, STORE_MANIFEST = "vectors.npy", "tokens.json", "manifest.json"
STORE_FILES = (STORE_MATRIX, STORE_TOKENS, STORE_MANIFEST)
STORE_UNK_ROW = 1
STORE_TOKENS_START = b"[null, null"


def damaged_store(folder: Path, cause: object) -> InputError:
    return InputError(
        f"{folder}: the vector store is damaged ({cause}). Make it again with `quora-han embed`."
    )


@dataclass(frozen=True, eq=False)
class VectorStore:
    """An open store. It stays whole even if the folder is rebuilt meanwhile."""

    path: Path
    name: str
    manifest: dict[str, Any] = field(repr=False)
    matrix: np.ndarray = field(repr=False)
    tokens_json: bytes = field(repr=False)  # A sixth of the memory of the parsed list.

    def tokens(self) -> list[str | None]:
        """The token of each row; None for NULL and UNK."""
        try:
            tokens = json.loads(self.tokens_json)
        except (ValueError, RecursionError) as error:
            raise damaged_store(self.path, f"{STORE_TOKENS}: {error}") from None
        if not isinstance(tokens, list) or len(tokens) != len(self.matrix):
            raise damaged_store(self.path, f"{STORE_TOKENS} does not hold a token for each row")
        if tokens[:2] != [None, None] or set(map(type, tokens[2:])) - {str}:
            raise damaged_store(self.path, f"{STORE_TOKENS} is not two nulls and then text")
        return tokens

    def lookup(self, tokens: Sequence[str]) -> FoundVectors:
        """The rows of distinct `tokens` in the mapped matrix."""
        # Indexing the few tokens asked for is far cheaper than indexing the store's millions.
        wanted: dict[str | None, int] = {token: place for place, token in enumerate(tokens)}
        places = np.fromiter(map(wanted.get, self.tokens(), repeat(-1)), np.int32, len(self.matrix))
        found = np.flatnonzero(places >= 0)
        rows = np.full(len(tokens), -1, np.int32)
        rows[places[found]] = found
        return FoundVectors(rows, self.matrix, np.array(self.matrix[STORE_UNK_ROW]))


def is_store(folder: Path) -> bool:
    """Whether `folder` has a store's manifest. `open_store` checks the rest."""
    try:
        manifest = json.loads((folder / STORE_MANIFEST).read_bytes())
    except (OSError, ValueError):
        return False
    return isinstance(manifest, dict) and manifest.keys() >= {"format_version", "rows", "dim"}


def open_store(folder: Path) -> VectorStore:
    if not (folder / STORE_MANIFEST).is_file():
        raise InputError(
            f"{folder}: not a finished vector store, as it has no {STORE_MANIFEST}. "
            "Make one with `quora-han embed SOURCE --out DIR`."
        )
    manifest = read_versioned_json(folder / STORE_MANIFEST, STORE_FORMAT_VERSION)
    try:
        for name in (STORE_MATRIX, STORE_TOKENS):
            size, expected = (folder / name).stat().st_size, manifest["bytes"][name]
            if size != expected:
                raise ValueError(f"{name} has {size} bytes, expected {expected}")
        matrix = np.lib.format.open_memmap(folder / STORE_MATRIX, mode="r")
        shape = (manifest["rows"], manifest["dim"])
        if matrix.shape != shape or matrix.dtype != np.float32 or len(matrix) <= STORE_UNK_ROW:
            raise ValueError(f"{STORE_MATRIX} is not the float32 matrix that the manifest states")
        tokens_json = (folder / STORE_TOKENS).read_bytes()
        store = VectorStore(folder, str(manifest["name"]), manifest, matrix, tokens_json)
    except KeyError as error:
        raise damaged_store(folder, f"{STORE_MANIFEST} lacks {error}") from None
    except (OSError, ValueError, TypeError) as error:
        raise damaged_store(folder, error) from None
    if read_versioned_json(folder / STORE_MANIFEST, STORE_FORMAT_VERSION) != manifest:
        raise InputError(f"{folder}: the store was rebuilt while it was being opened. Try again.")
    return store


def write_matrix_header(file: IO[bytes], rows: int, dim: int) -> None:
    # numpy pads the header so that its length does not depend on the number of rows.
    header = {"descr": "<f4", "fortran_order": False, "shape": (rows, dim)}
    np.lib.format.write_array_header_1_0(file, header)


def stream_into_store(
    source: VectorFile, matrix_file: IO[bytes], tokens_file: IO[bytes]
) -> tuple[int, int]:
    """Append each token's first vector, then fill in the header and UNK. Returns the shape."""
    seen: set[str] = set()
    unknown, repeats = UnknownVector(), 0
    tokens_file.write(STORE_TOKENS_START)
    for block in source.blocks():
        unknown.observe(block.vectors)
        if not seen:
            write_matrix_header(matrix_file, 0, unknown.dim)
            matrix_file.write(np.zeros((2, unknown.dim), "<f4").data)
        fresh = []
        for row, token in enumerate(block.tokens):
            if token not in seen:
                seen.add(token)
                fresh.append(row)
        repeats += len(block.tokens) - len(fresh)
        if fresh:
            matrix_file.write(block.vectors[fresh].data)
            tokens_file.write(
                f", {json.dumps([block.tokens[row] for row in fresh])[1:-1]}".encode()
            )
    tokens_file.write(b"]\n")
    matrix_file.seek(0)
    write_matrix_header(matrix_file, len(seen) + 2, unknown.dim)
    matrix_file.write(np.stack([np.zeros(unknown.dim, "<f4"), unknown.draw()]).data)
    if repeats:
        log.info("%s: %d repeated tokens keep their first vector", source.name, repeats)
    return len(seen) + 2, unknown.dim


def store_source_record(source: VectorFile) -> dict[str, Any]:
    return {"file": source.path.name, "member": source.member, **source.fingerprint()}


def store_partials(folder: Path) -> list[Path]:
    return [path for name in STORE_FILES for path in folder.glob(f".partial-*-{name}")]


def write_store(source: VectorFile, out: Path) -> VectorStore:
    """Replace the store in `out`, whose lock the caller holds."""
    for leftover in store_partials(out):
        leftover.unlink()
    record = store_source_record(source)
    # The renames happen in reverse order, which puts the manifest last.
    with (
        atomic_path(out / STORE_MANIFEST) as manifest_path,
        atomic_path(out / STORE_MATRIX) as matrix_path,
        atomic_path(out / STORE_TOKENS) as tokens_path,
    ):
        with matrix_path.open("wb") as matrix_file, tokens_path.open("wb") as tokens_file:
            rows, dim = stream_into_store(source, matrix_file, tokens_file)
        with matrix_path.open("rb") as written, ThreadPoolExecutor(1) as background:
            synced = background.submit(os.fsync, written.fileno())
            checksum = hashlib.file_digest(written, "sha256").hexdigest()
            synced.result()
        manifest = {
            "format_version": STORE_FORMAT_VERSION,
            "name": source.name,
            "source": record,
            "rows": rows,
            "dim": dim,
            "dtype": "float32",
            "checksum": f"sha256:{checksum}",
            "bytes": {
                STORE_MATRIX: matrix_path.stat().st_size,
                STORE_TOKENS: tokens_path.stat().st_size,
            },
        }
        manifest_path.write_text(json.dumps(manifest, indent=1) + "\n", encoding="utf-8")
        # Only renames remain, and the old manifest must not vouch for a mix of old and new.
        (out / STORE_MANIFEST).unlink(missing_ok=True)
    return open_store(out)


def check_store_target(out: Path) -> None:
    """Refuse a folder that holds anything but a store or what a broken build left."""
    if is_store(out):
        read_versioned_json(out / STORE_MANIFEST, STORE_FORMAT_VERSION)
        return
    ours = set(store_partials(out))
    with suppress(OSError), (out / STORE_TOKENS).open("rb") as tokens_file:
        if tokens_file.read(len(STORE_TOKENS_START)) == STORE_TOKENS_START:
            ours.update(out / name for name in STORE_FILES)
    if foreign := sorted(set(out.iterdir()) - ours):
        raise InputError(
            f"{out}: not a vector store, and it holds {foreign[0].name!r}. "
            "Choose a new or empty folder."
        )


def build_store(source: VectorFile, out: Path) -> VectorStore:
    """Stream `source` into a store at `out`. If that fails, a store already there stays good."""
    with folder_lock(out):
        check_store_target(out)
        return write_store(source, out)


def cached_store(source: VectorFile, cache: Path) -> VectorStore:
    """The store of `source` under `cache`, built if it is absent, damaged or out of date."""
    identity = ascii((STORE_FORMAT_VERSION, str(source.path.resolve()), source.member))
    folder = cache / f"{source.name}-{hashlib.sha256(identity.encode()).hexdigest()[:12]}"
    with folder_lock(folder, wait=True):
        with suppress(InputError):
            store = open_store(folder)
            if store.manifest.get("source") == store_source_record(source):
                return store
        log.info("Building the %s vector store in %s; later runs reuse it", source.name, folder)
        return write_store(source, folder)


# ==================================================================================================
# src/quora_han/vectors/lookup.py
# From a corpus's vocabulary to its own small matrix, out of one or several vector sets.
# ==================================================================================================


VectorSource = VectorFile | VectorStore
WITNESS_WORDS = 200
COPY_ROWS = 20_000


@dataclass(frozen=True)
class VectorRecipe:
    """Which sets a member reads, and how it makes one vector of them."""

    names: tuple[str, ...]
    weights: tuple[float, ...]
    merge: str
    case_fallback: bool

    @classmethod
    def of(cls, settings: Settings) -> "VectorRecipe":
        weights = settings.vector_weights or (1.0,) * len(settings.vectors)
        return cls(settings.vectors, weights, settings.vector_merge, settings.case_fallback)


def other_spellings(word: str) -> tuple[str, ...]:
    """What to try before UNK: other letter cases, or a round number of the same size."""
    if number := re.fullmatch(r"([\d,]+)(\.\d+)?", word):
        return ("1" + "0" * min(len(number[1].replace(",", "")) - 1, 6),)
    return word.lower(), word.capitalize(), word.upper()


def spellings(vocabulary: Iterable[str], case_fallback: bool) -> list[str]:
    """Every token that a look-up of `vocabulary` may ask for."""
    words = dict.fromkeys(vocabulary)
    if case_fallback:
        words |= dict.fromkeys(other for word in words for other in other_spellings(word))
    return list(words)


class WordVectors:
    """What one vector set holds for some tokens, fetched in one pass."""

    def __init__(self, source: VectorSource, tokens: Sequence[str]) -> None:
        self.found = source.lookup(tokens)
        pairs = zip(tokens, self.found.rows.tolist(), strict=True)
        self.row_of = {token: row for token, row in pairs if row >= 0}
        self.dim = len(self.found.unk)

    def rows(self, vocabulary: list[str], case_fallback: bool) -> np.ndarray:
        rows = np.array([self.row_of.get(word, -1) for word in vocabulary])
        for index in np.flatnonzero(rows < 0) if case_fallback else ():
            known = (self.row_of[o] for o in other_spellings(vocabulary[index]) if o in self.row_of)
            rows[index] = next(known, -1)
        return rows

    def take(self, rows: np.ndarray) -> np.ndarray:
        vectors = np.tile(self.found.unk, (len(rows), 1))
        vectors[rows >= 0] = self.found.matrix[rows[rows >= 0]]
        return vectors

    def witnesses(self) -> list[str]:
        """A few known words from all over the vocabulary, to recognise this set by."""
        return list(self.row_of)[:: len(self.row_of) // WITNESS_WORDS + 1]

    def digest(self, words: list[str]) -> str:
        # UNK stays out: its last bits may differ between versions of numpy.
        rows = self.rows(words, case_fallback=False)
        return hashlib.sha256(
            (rows >= 0).tobytes() + self.take(rows[rows >= 0]).tobytes()
        ).hexdigest()


def vocabulary_vectors(
    vocabulary: list[str], recipe: VectorRecipe, sets: dict[str, WordVectors]
) -> tuple[np.ndarray, np.ndarray]:
    """One vector for each word, and whether any set knows it. The empty token gets NULL."""
    parts = [sets[name] for name in recipe.names]
    dims = [part.dim for part in parts]
    if recipe.merge == "mean" and len(set(dims)) > 1:
        raise InputError(
            f"The vector sets {', '.join(recipe.names)} have widths {dims}, so they have no mean. "
            "Set vector_merge=concat."
        )
    rows = np.stack([part.rows(vocabulary, recipe.case_fallback) for part in parts])
    known = rows.max(axis=0) >= 0
    weights = np.array(recipe.weights, np.float32)[:, None]
    if recipe.merge == "mean":  # Over the sets that know the word; over their UNKs if none does.
        weights = weights * ((rows >= 0) | ~known)
        weights /= weights.sum(axis=0)
    weights = np.broadcast_to(weights, rows.shape)

    matrix = np.empty(
        (len(vocabulary), dims[0] if recipe.merge == "mean" else sum(dims)), np.float32
    )
    for start in range(0, len(vocabulary), COPY_ROWS):
        block = slice(start, start + COPY_ROWS)
        scaled = [p.take(rows[i, block]) * weights[i, block, None] for i, p in enumerate(parts)]
        matrix[block] = sum(scaled) if recipe.merge == "mean" else np.hstack(scaled)
    matrix[0], known[0] = 0, True
    return matrix, known


# ==================================================================================================
# src/quora_han/pipeline/prepare.py
# Turns rows into what jobs read: a corpus and its vectors, for each way that members differ.
# ==================================================================================================


LISTED_UNKNOWN_WORDS = 40


@dataclass
class Prepared:
    templates: dict[str, Job] = field(default_factory=dict)  # By member.
    vector_records: dict[str, dict[str, Any]] = field(default_factory=dict)  # By vector set.
    coverage: dict[str, Any] = field(default_factory=dict)  # Of the first member with vectors.


def tokenise(texts: list[str], members: dict[str, Settings]) -> dict[TextRules, Corpus]:
    corpora = {}
    for rules in dict.fromkeys(map(TextRules.of, members.values())):
        corpus = corpora[rules] = build_corpus(texts, rules)
        log.info(
            "text: %d tokens, %d distinct; %.2f%% cut off by max_words and max_sentences",
            len(corpus.tokens),
            len(corpus.vocabulary) - 1,
            100 * cut_share(corpus),
        )
    return corpora


def cut_share(corpus: Corpus) -> float:
    return corpus.cut_tokens / (len(corpus.tokens) + corpus.cut_tokens)


def prepare_jobs(
    inputs: Inputs,
    members: dict[str, Settings],
    corpora: dict[TextRules, Corpus],
    sources: dict[str, VectorSource],
    scratch: Path,
) -> Prepared:
    """Look up the vectors, write the jobs' data under `scratch`, and describe each member's job."""
    words = (word for corpus in corpora.values() for word in corpus.vocabulary)
    tokens = spellings(words, any(member.case_fallback for member in members.values()))
    sets = {name: WordVectors(source, tokens) for name, source in sources.items()}
    prepared = Prepared(vector_records={n: vector_record(sources[n], sets[n]) for n in sets})

    rows = np.count_nonzero((inputs.folds > 0) | (inputs.folds == EXTRA_ROW))
    folders: dict[tuple[TextRules, VectorRecipe | None], str] = {}
    for name, member in members.items():
        rules = TextRules.of(member)
        recipe = None if member.model == "linear" else VectorRecipe.of(member)
        if (rules, recipe) not in folders:
            corpus, vectors = corpora[rules], np.zeros((1, 1), np.float32)
            if recipe:
                vectors, known = vocabulary_vectors(corpus.vocabulary, recipe, sets)
                coverage = measure_coverage(corpus, known, recipe)
                prepared.coverage = prepared.coverage or coverage
            folder = folders[rules, recipe] = f"data-{len(folders)}"
            JobData(corpus, vectors, inputs.labels, inputs.folds).save(scratch / folder)
        settings = scaled_to(member, int(rows))
        prepared.templates[name] = Job(settings, folders[rules, recipe], member.seed, fold=0)
    return prepared


def vector_record(source: VectorSource, vectors: WordVectors) -> dict[str, Any]:
    """Where a vector set was, and how to recognise it elsewhere."""
    witnesses = vectors.witnesses()
    return {
        "path": str(source.path.resolve()),
        "member": source.member if isinstance(source, VectorFile) else None,
        "witnesses": witnesses,
        "digest": vectors.digest(witnesses),
    }


def measure_coverage(corpus: Corpus, known: np.ndarray, recipe: VectorRecipe) -> dict[str, Any]:
    unknown = np.bincount(corpus.tokens, minlength=len(known)) * ~known
    share = float(unknown.sum() / len(corpus.tokens))
    log.info("vectors (%s): %.2f%% of tokens have none", ", ".join(recipe.names), 100 * share)
    if share > 0.5:
        log.warning("most tokens have no vector. Check the vector file and the text_column setting")
    commonest = np.argsort(-unknown, kind="stable")[:LISTED_UNKNOWN_WORDS]
    return {
        "unknown_share": share,
        "cut_share": cut_share(corpus),
        "unknown_words": [[corpus.vocabulary[i], int(unknown[i])] for i in commonest if unknown[i]],
    }


# ==================================================================================================
# src/quora_han/pipeline/submission.py
# Writes result tables, and checks a submission as Kaggle would.
# ==================================================================================================


def write_rows(path: Path, header: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    """Python prints a float in the fewest digits that read back exactly."""
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(header)
        writer.writerows(rows)


def write_table(path: Path, ids: Sequence[str], **columns: np.ndarray) -> None:
    rows = zip(ids, *(values.tolist() for values in columns.values()), strict=True)
    with atomic_path(path) as partial:
        write_rows(partial, ["qid", *columns], rows)


def write_submission(path: Path, ids: Sequence[str], predicted: np.ndarray) -> None:
    with atomic_path(path) as partial:
        rows = zip(ids, predicted.astype(int).tolist(), strict=True)
        write_rows(partial, ["qid", "prediction"], rows)
        check_submission(partial, ids)


def check_submission(path: Path, expected_ids: Sequence[str] | None) -> int:
    """Return the number of rows, or raise a RunError that says why Kaggle would refuse them."""
    ids = []
    with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        reader = csv.reader(file)
        if next(reader, None) != ["qid", "prediction"]:
            raise RunError(f"{path}, line 1: the header is not qid,prediction.")
        for row in reader:
            if len(row) != 2 or row[1] not in ("0", "1"):
                raise RunError(f"{path}, line {reader.line_num}: not an id and a 0 or 1.")
            ids.append(row[0])
    if not ids or len(set(ids)) < len(ids):
        raise RunError(f"{path}: {'an id is repeated' if ids else 'no rows'}.")
    if expected_ids is not None and (unmatched := set(ids).symmetric_difference(expected_ids)):
        raise RunError(
            f"{path}: {len(unmatched)} ids are missing or extra, such as {min(unmatched)!r}."
        )
    return len(ids)


# ==================================================================================================
# src/quora_han/pipeline/results.py
# From finished jobs to the blend, the threshold, the scores and the result files.
# ==================================================================================================


LIBRARIES = ("tensorflow", "keras", "numpy", "pandas", "scipy", "scikit-learn")
LISTED_MISTAKES = 12


@dataclass
class ScoredRows:
    ids: list[str]
    labels: np.ndarray
    folds: np.ndarray
    test_ids: list[str] | None


def library_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in LIBRARIES:
        found = next(iter(metadata.distributions(name=name)), None)
        versions[name] = found.version if found else "unknown"
    return versions


def by_member(models: list[PlannedModel]) -> dict[str, list[PlannedModel]]:
    names = dict.fromkeys(model.member for model in models)
    return {name: [model for model in models if model.member == name] for name in names}


class Outcome:
    """The complete models' predictions: means over seeds and folds, a column for each member."""

    def __init__(
        self, folder: RunFolder, models: list[PlannedModel], rows: ScoredRows, settings: Settings
    ) -> None:
        self.folder, self.rows, self.members = folder, rows, by_member(models)
        self.fixed = None if settings.threshold == "auto" else float(settings.threshold)
        self.oof = np.zeros((len(rows.ids), len(self.members)))
        self.test = np.zeros((len(rows.test_ids or []), len(self.members)))
        self.jobs = []
        for column, seeds in enumerate(self.members.values()):
            for model, fold in ((m, fold) for m in seeds for fold in range(settings.folds)):
                with folder.open_job(model, fold) as job:
                    held_out, test = (
                        expit(job[f"{part}_logits"].astype(float)) for part in ("held_out", "test")
                    )
                    self.oof[rows.folds == fold, column] += held_out / len(seeds)
                    self.test[:, column] += test / (len(seeds) * settings.folds)
                    place = {"member": model.member, "seed": model.seed, "fold": fold}
                    self.jobs.append(place | json.loads(job["record"].item()))
        self.blend = fit_blend(rows.labels, self.oof)

    def threshold_for(self, probabilities: np.ndarray) -> float:
        return best_threshold(self.rows.labels, probabilities) if self.fixed is None else self.fixed

    def write_interim_submission(self) -> None:
        if self.rows.test_ids:
            predicted = self.blend(self.test) >= self.threshold_for(self.blend(self.oof))
            write_submission(self.folder.path / "submission.csv", self.rows.test_ids, predicted)

    def score(self) -> dict[str, Any]:
        labels, folds = self.rows.labels, self.rows.folds
        self.probabilities, thresholds = cross_fit(labels, self.oof, folds, self.fixed)
        self.threshold = self.threshold_for(self.probabilities)
        predicted, honest = self.probabilities >= self.threshold, self.probabilities >= thresholds
        metrics: dict[str, Any] = {
            "threshold": self.threshold,
            "oof_f1": f1_of(labels, predicted),
            "cross_fold_f1": f1_of(labels, honest),
            "oof_average_precision": average_precision_score(labels, self.probabilities),
            "oof_positive_share": float(predicted.mean()),
            "rows": {"train": len(labels), "test": len(self.test)},
            "folds": [],
            "members": [],
            "blend": asdict(self.blend),
            "jobs": self.jobs,
        }
        for fold in np.unique(folds).tolist():
            own = folds == fold
            precision = average_precision_score(labels[own], self.probabilities[own])
            metrics["folds"].append(
                {"fold": fold, "rows": int(own.sum()), "threshold": float(thresholds[own][0])}
                | {"f1": f1_of(labels[own], honest[own]), "average_precision": precision}
            )
        for (name, seeds), column in zip(self.members.items(), self.oof.T, strict=True):
            metrics["members"].append(
                {"name": name, "seeds": [model.seed for model in seeds]}
                | {"average_precision": average_precision_score(labels, column)}
            )
        if len(self.test):
            share = float(np.mean(self.blend(self.test) >= self.threshold))
            metrics["test_positive_share"] = share
            warn_of_shift(metrics["oof_positive_share"], share, len(self.test))
        return metrics

    def write_tables(self) -> None:
        rows, path = self.rows, self.folder.path
        columns = {"fold": rows.folds, "target": rows.labels, "probability": self.probabilities}
        write_table(path / "oof.csv", rows.ids, **columns)
        if rows.test_ids:
            probabilities = self.blend(self.test)
            write_table(path / "test.csv", rows.test_ids, probability=probabilities)
            write_submission(
                path / "submission.csv", rows.test_ids, probabilities >= self.threshold
            )

    def finish(
        self, metrics: dict[str, Any], plan: list[PlannedModel], costs: dict[str, dict[str, float]]
    ) -> None:
        """Write metrics.json, whose presence marks the run as finished."""
        cuts = describe_cuts(plan)
        if late := sum(job["steps_taken"] < job["steps_planned"] for job in self.jobs):
            cuts.append(f"the last steps of {late} jobs, at their deadlines")
        failures = [f"{model.label}: {model.failure}" for model in plan if model.failure]
        facts = {
            "cuts": cuts,
            "failures": failures,
            "stages": costs,
            "versions": library_versions(),
        }
        self.folder.write("metrics.json", metrics | facts)

    def mistakes(self, texts: dict[int, str] | list[str]) -> list[dict[str, Any]]:
        """The most confident wrong answers of each kind, among the rows that `texts` holds."""
        rows = np.array(list(texts), int) if isinstance(texts, dict) else np.arange(len(self.oof))
        labels, probabilities = self.rows.labels, self.probabilities
        wrong = rows[(probabilities[rows] >= self.threshold) != labels[rows]]
        wrong = wrong[np.argsort(probabilities[wrong], kind="stable")]
        alarms, misses = wrong[labels[wrong] == 0][::-1], wrong[labels[wrong] == 1]
        return [
            {"row": row, "qid": self.rows.ids[row], "fold": int(self.rows.folds[row])}
            | {"target": int(labels[row]), "probability": probabilities[row], "text": texts[row]}
            for row in alarms[:LISTED_MISTAKES].tolist() + misses[:LISTED_MISTAKES].tolist()
        ]


def warn_of_shift(oof_share: float, test_share: float, test_rows: int) -> None:
    chance = 3 * np.sqrt(oof_share * (1 - oof_share) / test_rows)
    if abs(test_share - oof_share) > max(0.25 * oof_share, chance):
        log.warning(
            "%.1f%% of test rows are predicted positive, against %.1f%% of out-of-fold rows. "
            "The test file may be unlike the training file, and the threshold may not suit it",
            100 * test_share,
            100 * oof_share,
        )


# ==================================================================================================
# src/quora_han/model/batches.py
# A batch without padding: its own distinct vectors, and indices that say what belongs where.
# ==================================================================================================


COUNT_FEATURES = 5


class Runs(NamedTuple):
    """How items laid end to end form runs: words into sentences, or sentences into documents.

    Packed order lists the first item of every run, longest run first, then every second item,
    and so on. Row 0 of `slots` and `packed` reads the runs forward, and row 1 backward.
    """

    lengths: Any  # (runs,)
    owner: Any  # (items,) the run of each item
    place: Any  # (items,) its place in that run
    step_sizes: Any  # (longest,) how many runs reach each step
    slots: Any  # (2, items) where each item stands in packed order
    packed: Any  # (2, items) the item that stands at each slot


class Batch(NamedTuple):
    vectors: Any  # (distinct words, dim)
    tuned_rows: Any  # (distinct words,) each one's row in the trainable correction, or 0
    words: Any  # (tokens,) into `vectors`
    sentences: Runs  # tokens into sentences
    documents: Runs  # sentences into documents
    texts: Runs  # tokens straight into documents
    counts: Any  # (documents, COUNT_FEATURES)


def runs_of(lengths: np.ndarray) -> Runs:
    owner = np.repeat(np.arange(len(lengths)), lengths)
    place = places_in_runs(lengths)
    rank = np.argsort(np.argsort(-lengths, kind="stable"))
    step_sizes = np.bincount(place)
    steps = np.stack([place, lengths[owner] - 1 - place])
    slots = (np.cumsum(step_sizes) - step_sizes)[steps] + rank[owner]
    packed = np.empty_like(slots)
    packed[0, slots[0]] = packed[1, slots[1]] = np.arange(len(owner))
    return Runs(
        *(part.astype(np.int32) for part in (lengths, owner, place, step_sizes, slots, packed))
    )


class BatchMaker:
    """Cuts batches from a corpus. `vectors` has one row for each word of its vocabulary."""

    def __init__(self, corpus: Corpus, vectors: np.ndarray, tuned_words: list[str]) -> None:
        self.corpus = corpus
        self.vectors = np.asarray(vectors)  # A plain view indexes faster than a memmap.
        words = corpus.vocabulary
        rows = {word: row for row, word in enumerate(tuned_words, 1)}
        self.tuned_rows = np.array([rows.get(word, 0) for word in words], np.int32)
        self.word_traits = np.array(
            [(word[:1].isupper(), word.isupper() and len(word) > 1) for word in words], bool
        )

    def __call__(self, documents: np.ndarray) -> Batch:
        tokens, word_counts, sentence_counts = self.corpus.select(documents)
        distinct, words = np.unique(tokens, return_inverse=True)
        texts = runs_of(np.add.reduceat(word_counts, np.cumsum(sentence_counts) - sentence_counts))
        return Batch(
            vectors=self.vectors[distinct],
            tuned_rows=self.tuned_rows[distinct],
            words=words.astype(np.int32),
            sentences=runs_of(word_counts),
            documents=runs_of(sentence_counts),
            texts=texts,
            counts=self.counts(tokens, texts, sentence_counts),
        )

    def counts(self, tokens: np.ndarray, texts: Runs, sentence_counts: np.ndarray) -> np.ndarray:
        """Length, sentences, and the shares of capitalised, shouted and repeated words.

        The scales are constants, so nothing is fitted to the data.
        """
        size = len(self.tuned_rows)
        capitals, shouts = (np.bincount(texts.owner, trait) for trait in self.word_traits[tokens].T)
        pairs = np.sort(texts.owner.astype(np.int64) * size + tokens)
        repeats = np.bincount(pairs // size, np.diff(pairs, prepend=-1) == 0)
        shares = [4 * amount / texts.lengths for amount in (capitals, shouts, repeats)]
        sizes = [np.log(texts.lengths / 12), np.log(sentence_counts)]
        return np.stack(sizes + shares, axis=1).astype(np.float32)


# ==================================================================================================
# src/quora_han/model/backend.py
# The one place that imports TensorFlow and Keras, without their start-up noise.
# ==================================================================================================


@contextmanager
def native_stderr_silenced() -> Iterator[None]:
    """TensorFlow's C++ writes some notices before it has read its own log level."""
    saved = os.dup(2)
    with open(os.devnull, "w") as nowhere:  # noqa: PTH123
        os.dup2(nowhere.fileno(), 2)
    try:
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)


os.environ["KERAS_BACKEND"] = "tensorflow"
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
# oneDNN prepares and keeps a routine for each matrix shape, and ours change with every step.
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")

with native_stderr_silenced():
    import keras
    import tensorflow as tf

tf.get_logger().setLevel("ERROR")
# One thread fixes the order of sums, so a job gives one result wherever it runs. Cores are
# better spent on whole jobs anyway. A program that already ran TensorFlow keeps its own choice.
with suppress(RuntimeError):
    tf.config.threading.set_intra_op_parallelism_threads(1)


def has_gpu() -> bool:
    with native_stderr_silenced():
        return bool(tf.config.list_logical_devices("GPU"))


# ==================================================================================================
# src/quora_han/model/packed.py
# A GRU and an LSTM that do no work on padding, for CPUs.
#
# The runs advance together, longest first, and each drops out when it ends. The input projection
# arrives as a table with one row for each distinct word. The gradient is written out, because the
# automatic one spends more time saving and slicing tensors than on arithmetic. The equations and
# the weight layout are those of Keras and cuDNN.
# ==================================================================================================


def through_tanh(output: Any, gradient: Any) -> Any:
    return tf.raw_ops.TanhGrad(y=output, dy=gradient)


def through_sigmoid(output: Any, gradient: Any) -> Any:
    return tf.raw_ops.SigmoidGrad(y=output, dy=gradient)


class GruSteps:
    """One step each way. `backward` returns the gradients of the gates' inputs, of their
    recurrent terms, and of the earlier state by every path but those terms.
    """

    gates, states, saved = 3, 1, 5

    @staticmethod
    def forward(inputs: list, recurrent: list, state: list) -> tuple[list, list]:
        update = tf.sigmoid(inputs[0] + recurrent[0])
        reset = tf.sigmoid(inputs[1] + recurrent[1])
        candidate = tf.tanh(inputs[2] + reset * recurrent[2])
        gap = state[0] - candidate
        return [candidate + update * gap], [update, reset, candidate, gap, recurrent[2]]

    @staticmethod
    def backward(d_state: list, saved: list) -> tuple[Any, Any, list]:
        update, reset, candidate, gap, recurrent = saved
        d_kept = d_state[0] * update
        d_candidate = through_tanh(candidate, d_state[0] - d_kept)
        d_update = through_sigmoid(update, d_state[0] * gap)
        d_reset = through_sigmoid(reset, d_candidate * recurrent)
        d_inputs = tf.concat([d_update, d_reset, d_candidate], 1)
        return d_inputs, tf.concat([d_update, d_reset, d_candidate * reset], 1), [d_kept]


class LstmSteps:
    gates, states, saved = 4, 2, 6

    @staticmethod
    def forward(inputs: list, recurrent: list, state: list) -> tuple[list, list]:
        admit, keep, show = (tf.sigmoid(inputs[gate] + recurrent[gate]) for gate in (0, 1, 3))
        candidate = tf.tanh(inputs[2] + recurrent[2])
        cell = keep * state[1] + admit * candidate
        squashed = tf.tanh(cell)
        return [show * squashed, cell], [admit, keep, candidate, show, squashed, state[1]]

    @staticmethod
    def backward(d_state: list, saved: list) -> tuple[Any, Any, list]:
        admit, keep, candidate, show, squashed, earlier_cell = saved
        d_cell = d_state[1] + through_tanh(squashed, d_state[0] * show)
        d_gates = [
            through_sigmoid(admit, d_cell * candidate),
            through_sigmoid(keep, d_cell * earlier_cell),
            through_tanh(candidate, d_cell * admit),
            through_sigmoid(show, d_state[0] * squashed),
        ]
        d_inputs = tf.concat(d_gates, 1)
        return d_inputs, d_inputs, [None, d_cell * keep]


def packed_rnn(
    cell: Any, table: Any, kernel: Any, bias: Any, rows: Any, step_sizes: Any, training: bool
) -> Any:
    """Run one direction, and return its states in packed order.

    Shapes: table (distinct, gates * units), kernel (units, gates * units), bias (units,), added
    to the last gate's recurrent term, or None, and rows (items,) -> (items, units).
    """
    units, steps = kernel.shape[0], tf.size(step_sizes)
    state_shapes = [tf.TensorShape([None, units])] * cell.states
    scalar, unknown = tf.TensorShape([]), tf.TensorShape(None)

    def tape(values: Any = None) -> Any:
        array = tf.TensorArray(
            tf.float32 if values is None else values.dtype, steps, infer_shape=False
        )
        return array if values is None else array.split(values, step_sizes)

    def run_forward(table: Any, kernel: Any, bias: Any) -> list:
        # With each gate's block as a row of its own, one gather also splits the gates.
        blocks, gate_numbers = tf.reshape(table, [-1, units]), tf.range(cell.gates)[:, None]
        step_rows, kernels = tape(rows * cell.gates), tf.split(kernel, cell.gates, 1)

        def step(t: Any, state: list, tapes: list) -> tuple:
            first = step_rows.read(t)
            state = [tf.slice(part, [0, 0], [tf.size(first), units]) for part in state]
            inputs = tf.unstack(tf.gather(blocks, first + gate_numbers), cell.gates)
            recurrent = [tf.matmul(state[0], part) for part in kernels]
            if cell is GruSteps:
                recurrent[-1] = tf.nn.bias_add(recurrent[-1], bias)
            after, saved = cell.forward(inputs, recurrent, state)
            kept = zip(tapes, [after[0], state[0], *saved], strict=False)
            after = [tf.ensure_shape(part, [None, units]) for part in after]
            return t + 1, after, [array.write(t, value) for array, value in kept]

        tapes = [tape() for _ in range(2 + cell.saved if training else 1)]
        return tf.while_loop(
            lambda t, *_: t < steps,
            step,
            (0, [tf.zeros([step_sizes[0], units])] * cell.states, tapes),
            shape_invariants=(scalar, state_shapes, [unknown] * len(tapes)),
        )[2]

    def run_backward(d_outputs: Any, tapes: list, kernel: Any, distinct: Any) -> tuple:
        step_gradients, transposed = tape(d_outputs), tf.transpose(kernel)

        def step(t: Any, d_state: list, d_kernel: Any, d_bias: Any, d_tape: Any) -> tuple:
            d_output = step_gradients.read(t)
            ended = tf.zeros([tf.shape(d_output)[0] - tf.shape(d_state[0])[0], units])
            d_state = [tf.concat([part, ended], 0) for part in d_state]
            earlier, *saved = (array.read(t) for array in tapes[1:])
            d_inputs, d_recurrent, d_state = cell.backward(
                [d_state[0] + d_output, *d_state[1:]], saved
            )
            d_hidden = tf.matmul(d_recurrent, transposed)
            d_state[0] = d_hidden if d_state[0] is None else d_hidden + d_state[0]
            d_kernel += tf.matmul(earlier, d_recurrent, transpose_a=True)
            if cell is GruSteps:
                d_bias += tf.ensure_shape(tf.reduce_sum(d_recurrent, 0), d_bias.shape)
            d_state = [tf.ensure_shape(part, [None, units]) for part in d_state]
            d_kernel = tf.ensure_shape(d_kernel, kernel.shape)
            return t - 1, d_state, d_kernel, d_bias, d_tape.write(t, d_inputs)

        d_bias = tf.zeros([cell.gates * units])
        _, _, d_kernel, d_bias, d_tape = tf.while_loop(
            lambda t, *_: t >= 0,
            step,
            (
                steps - 1,
                [tf.zeros([0, units])] * cell.states,
                tf.zeros_like(kernel),
                d_bias,
                tape(),
            ),
            shape_invariants=(scalar, state_shapes, kernel.shape, d_bias.shape, unknown),
        )
        return sum_rows(d_tape.concat(), rows, distinct), d_kernel, d_bias[-units:]

    @tf.custom_gradient
    def run(table: Any, kernel: Any, bias: Any) -> tuple:
        tapes = run_forward(*map(tf.stop_gradient, (table, kernel, bias)))
        outputs = tf.ensure_shape(tapes[0].concat(), [None, units])
        return outputs, lambda d_outputs: run_backward(
            tf.convert_to_tensor(d_outputs), tapes, kernel, tf.shape(table)[0]
        )

    return run(table, kernel, tf.zeros([units]) if bias is None else bias)


def sum_rows(values: Any, rows: Any, count: Any) -> Any:
    return tf.math.unsorted_segment_sum(values, rows, count)


def permute(values: Any, order: Any, inverse: Any) -> Any:
    """`values[order]`. The gradient of a permutation is one more gather, not a scatter."""

    @tf.custom_gradient
    def run(values: Any) -> tuple:
        return tf.gather(values, order), lambda gradient: tf.gather(gradient, inverse)

    return run(values)


# ==================================================================================================
# src/quora_han/model/layers.py
# Layers over items laid end to end. `Runs` says which items belong together.
#
# There is no padding here to mask: a sum, softmax or maximum sees only its own run's items.
# ==================================================================================================


# Adam moves a rare word's code as fast as any weight, which learns the labels by heart.
CORRECTION_SCALE = 0.02


# TensorFlow's own gradients of these two also guard against negative ids, at twice the cost.
def run_sum(values: Any, runs: Runs) -> Any:
    @tf.custom_gradient
    def total(values: Any) -> tuple:
        sums = tf.math.unsorted_segment_sum(values, runs.owner, tf.size(runs.lengths))
        return sums, lambda d_sums: tf.gather(d_sums, runs.owner)

    return total(values)


def run_max(values: Any, runs: Runs) -> Any:
    @tf.custom_gradient
    def largest(values: Any) -> tuple:
        maxima = tf.math.unsorted_segment_max(values, runs.owner, tf.size(runs.lengths))

        def gradient(d_maxima: Any) -> Any:
            winners = tf.cast(tf.equal(values, tf.gather(maxima, runs.owner)), tf.float32)
            return winners * tf.gather(d_maxima / run_sum(winners, runs), runs.owner)

        return maxima, gradient

    return largest(values)


def built_dense(inputs: int, outputs: int, name: str, **options: Any) -> Any:
    layer = keras.layers.Dense(outputs, name=name, **options)
    layer.build((None, inputs))
    return layer


class BiRnn(keras.layers.Layer):
    """A bidirectional GRU or LSTM over each run of `table[rows]`.

    Shapes: table (distinct, dim) and rows (items,) -> (items, 2 * units).

    The paths share their weights. `packed` suits a CPU. The others pad the runs for Keras' own
    layers: `cudnn` lets those use cuDNN, `mixed` also float16, and `plain` neither.
    """

    def __init__(self, cell: str, dim: int, units: int, path: str, name: str) -> None:
        super().__init__(name=name)
        self.cell_name, self.compute_path = cell, path
        self.directions = [
            (keras.layers.GRU if cell == "gru" else keras.layers.LSTM)(
                units,
                return_sequences=True,
                use_cudnn=False if path == "plain" else "auto",
                dtype="mixed_float16" if path == "mixed" else "float32",
                name=direction,
            )
            for direction in ("forward", "backward")
        ]
        for layer in self.directions:
            layer.build((None, None, dim))
        self.built = True

    def call(self, table: Any, rows: Any, runs: Runs, training: bool = False) -> Any:
        if self.compute_path == "packed":
            states = [self.packed(side, table, rows, runs, training) for side in (0, 1)]
        else:
            states = [self.padded(side, table, rows, runs) for side in (0, 1)]
        return tf.concat(states, 1)

    def packed(self, side: int, table: Any, rows: Any, runs: Runs, training: bool) -> Any:
        weights = self.directions[side].cell
        kernel, bias = (
            tf.convert_to_tensor(weights.recurrent_kernel),
            tf.convert_to_tensor(weights.bias),
        )
        cell: Any = LstmSteps
        inner_bias = None
        if self.cell_name == "gru":
            # Only the candidate's recurrent bias lies inside the reset gate. The rest can be
            # added once for each distinct word.
            cell, inner_bias = GruSteps, bias[1, -weights.units :]
            bias = bias[0] + tf.pad(bias[1, : -weights.units], [[0, weights.units]])
        projected = tf.nn.bias_add(tf.matmul(table, weights.kernel), bias)
        rows = tf.gather(rows, runs.packed[side])
        states = packed_rnn(cell, projected, kernel, inner_bias, rows, runs.step_sizes, training)
        return permute(states, runs.slots[side], runs.packed[side])

    def padded(self, side: int, table: Any, rows: Any, runs: Runs) -> Any:
        # Reversing each run first puts its padding last in both directions. Those steps are
        # never read back, so cuDNN gets no mask, and no row that it could find empty.
        longest, last = tf.size(runs.step_sizes), runs.lengths[:, None] - 1
        steps = tf.minimum(tf.range(longest), last)
        items = tf.cumsum(runs.lengths, exclusive=True)[:, None] + (last - steps if side else steps)
        states = self.directions[side](tf.gather(table, tf.gather(rows, items)))
        step = tf.gather(runs.lengths, runs.owner) - 1 - runs.place if side else runs.place
        states = tf.reshape(tf.cast(states, tf.float32), [-1, self.directions[side].units])
        return tf.gather(states, runs.owner * longest + step)


class Pool(keras.layers.Layer):
    """One vector for each run, by attention (Yang et al. 2016), the mean or the maximum.

    Shapes: states (items, dim) -> (runs, self.width), and the attention (items,) or None.
    """

    def __init__(self, kind: str, dim: int, units: int, activation: str, name: str) -> None:
        super().__init__(name=name)
        self.kinds = kind.split("+")
        self.width = dim * len(self.kinds)
        if "attention" in self.kinds:
            self.context = self.add_weight(shape=(units, 1), name="context")
            self.project = built_dense(dim, units, "project", activation=activation)
        self.built = True

    def call(self, states: Any, runs: Runs) -> tuple[Any, Any]:
        pooled, attention = [], None
        if "attention" in self.kinds:
            scores = tf.matmul(self.project(states), self.context)[:, 0]
            weights = tf.exp(
                scores - tf.stop_gradient(tf.gather(run_max(scores, runs), runs.owner))
            )
            attention = weights / tf.gather(run_sum(weights, runs), runs.owner)
            pooled.append(run_sum(attention[:, None] * states, runs))
        if "mean" in self.kinds:
            pooled.append(run_sum(states, runs) / tf.cast(runs.lengths[:, None], tf.float32))
        if "max" in self.kinds:
            pooled.append(run_max(states, runs))
        return tf.concat(pooled, 1), attention


class NgramCnn(keras.layers.Layer):
    """Convolutions of several widths, max pooled over each run (Kim 2014).

    Shapes: table (distinct, dim) and rows (items,) -> (runs, self.width).

    One window starts at each item and reads zeros past the run's end, so a short run works and
    no window is all padding.
    """

    def __init__(self, dim: int, widths: tuple[int, ...], filters: int, name: str) -> None:
        super().__init__(name=name)
        self.widths, self.filters, self.width = widths, filters, len(widths) * filters
        self.kernel = self.add_weight(shape=(dim, sum(widths) * filters), name="kernel")
        self.bias = self.add_weight(shape=(self.width,), initializer="zeros", name="bias")
        self.built = True

    def call(self, table: Any, rows: Any, runs: Runs) -> Any:
        # Each tap meets each distinct word once; a window is then a sum of look-ups.
        taps = sum(self.widths)
        products = tf.reshape(
            tf.matmul(tf.pad(table, [[1, 0], [0, 0]]), self.kernel), [-1, self.filters]
        )
        remaining = tf.gather(runs.lengths, runs.owner) - runs.place
        shifted = [
            tf.where(remaining > shift, tf.roll(rows, -shift, 0) + 1, 0) * taps
            for shift in range(max(self.widths))
        ]
        pooled, first_tap = [], 0
        for width in self.widths:
            looked_up = [
                tf.gather(products, shifted[tap] + first_tap + tap) for tap in range(width)
            ]
            pooled.append(run_max(tf.add_n(looked_up), runs))
            first_tap += width
        return tf.nn.relu(tf.concat(pooled, 1) + self.bias)


class VectorCorrection(keras.layers.Layer):
    """Fine-tuning as a low-rank change to frozen vectors. Row 0, for other words, changes none.

    Shapes: vectors (distinct, dim) and rows (distinct,) -> (distinct, dim).
    """

    def __init__(self, words: int, rank: int, dim: int, name: str) -> None:
        super().__init__(name=name)
        self.codes = self.add_weight(shape=(words, rank), initializer="zeros", name="codes")
        self.kernel = self.add_weight(shape=(rank, dim), name="kernel")
        self.built = True

    def call(self, vectors: Any, rows: Any) -> Any:
        codes = tf.gather(tf.pad(self.codes, [[1, 0], [0, 0]]), rows)
        return vectors + tf.matmul(CORRECTION_SCALE * codes, self.kernel)


# ==================================================================================================
# src/quora_han/model/network.py
# The Hierarchical Attention Network, its optional branches, and its flat reference model.
# ==================================================================================================


class Outputs(NamedTuple):
    logits: Any  # (documents,)
    word_attention: Any  # (tokens,), or None for a model without attention
    sentence_attention: Any  # (sentences,), likewise


class Network(keras.layers.Layer):
    """Batch -> Outputs. With a `noise_seed` of two integers it applies dropout."""

    def __init__(self, settings: Settings, dim: int, path: str) -> None:
        super().__init__(name=settings.model)
        self.settings = settings
        cell, units, states = settings.cell, settings.units, 2 * settings.units
        attention = (settings.attention_units, settings.attention_activation)
        stages: list[Any] = []

        def add(layer: Any) -> Any:
            stages.append(layer)
            return layer

        if settings.tuned_words:
            add(VectorCorrection(settings.tuned_words, settings.tuned_rank, dim, "correction"))
        add(BiRnn(cell, dim, units, path, "word_states"))
        if settings.model == "flat":
            width = add(NgramCnn(states, (1,), settings.cnn_filters, "state_cnn")).width
        else:
            width = add(Pool(settings.pooling, states, *attention, "word_attention")).width
            add(BiRnn(cell, width, units, path, "sentence_states"))
            width = add(Pool(settings.pooling, states, *attention, "sentence_attention")).width
        width += COUNT_FEATURES * settings.count_features
        if settings.cnn != "none":
            cnn = add(NgramCnn(dim, settings.cnn_widths, settings.cnn_filters, "word_cnn"))
            width += cnn.width
            if settings.cnn == "hierarchical":
                add(NgramCnn(cnn.width, settings.cnn_widths, settings.cnn_filters, "sentence_cnn"))
        add(built_dense(width, 1, "classification"))
        self.stages = {layer.name: layer for layer in stages}
        self.built = True
        self.unset = self.arrays()

    def call(self, batch: Batch, noise_seed: Any = None) -> Outputs:
        settings, stages, training = self.settings, self.stages, noise_seed is not None

        def noise(rate: Any, shape: Any, salt: int) -> Any:
            draws = tf.random.stateless_uniform(
                shape, noise_seed + tf.constant([salt, 0], tf.int64)
            )
            return tf.cast(draws >= rate, tf.float32) * (1 / (1 - rate))

        with tf.name_scope("inputs"):
            table, words = batch.vectors, batch.words
            if settings.tuned_words:
                table = stages["correction"](table, batch.tuned_rows)
            if training and settings.spatial_dropout:
                # Each document loses its own channels, so its words can no longer share rows.
                shape = [tf.size(batch.texts.lengths), table.shape[1]]
                kept = tf.gather(noise(settings.spatial_dropout, shape, 3), batch.texts.owner)
                table, words = tf.gather(table, words) * kept, tf.range(tf.size(words))

        word_attention = sentence_attention = None
        with tf.name_scope("gather"):
            # Sentences lie in document order, so the roll-up needs only their row numbers.
            sentence_rows = tf.range(tf.size(batch.sentences.lengths))
        if settings.model == "flat":
            states = stages["word_states"](table, words, batch.texts, training=training)
            features = [stages["state_cnn"](states, tf.range(tf.size(words)), batch.texts)]
        else:
            states = stages["word_states"](table, words, batch.sentences, training=training)
            sentences, word_attention = stages["word_attention"](states, batch.sentences)
            in_context = stages["sentence_states"](
                sentences, sentence_rows, batch.documents, training=training
            )
            document, sentence_attention = stages["sentence_attention"](in_context, batch.documents)
            features = [document]

        if settings.cnn == "document":
            features.append(stages["word_cnn"](table, words, batch.texts))
        elif settings.cnn == "hierarchical":
            phrases = stages["word_cnn"](table, words, batch.sentences)
            features.append(stages["sentence_cnn"](phrases, sentence_rows, batch.documents))
        joined = tf.concat(features, 1)
        if training and settings.dropout:
            joined *= noise(settings.dropout, tf.shape(joined), 4)
        if settings.count_features:
            joined = tf.concat([joined, batch.counts], 1)
        return Outputs(stages["classification"](joined)[:, 0], word_attention, sentence_attention)

    def named_weights(self) -> dict[str, Any]:
        """The weights under names of our own, which stay put when Keras changes its paths."""
        named: dict[str, Any] = {}
        for name, layer in self.stages.items():
            parts = layer.directions if isinstance(layer, BiRnn) else [layer]
            for part in parts:
                prefix = name if part is layer else f"{name}.{part.name}"
                named |= {f"{prefix}.{weight.name}": weight for weight in part.weights}
        return named

    def arrays(self) -> dict[str, np.ndarray]:
        return {name: weight.numpy() for name, weight in self.named_weights().items()}

    def assign(self, arrays: dict[str, np.ndarray]) -> None:
        for name, weight in self.named_weights().items():
            weight.assign(arrays[name])

    def initialise(self, random: np.random.Generator) -> None:
        """Draw Keras' default weights from `random`, so one traced network serves many jobs."""
        fresh = dict(self.unset)  # Biases start the same every time.
        for name, value in self.unset.items():
            if name.endswith("recurrent_kernel"):
                basis, triangle = np.linalg.qr(random.normal(size=value.shape[::-1]))
                fresh[name] = (basis * np.sign(np.diag(triangle))).T.astype(np.float32)
            elif name.endswith(("kernel", "context")):
                limit = np.sqrt(6 / sum(value.shape))
                fresh[name] = random.uniform(-limit, limit, value.shape).astype(np.float32)
        self.assign(fresh)


# ==================================================================================================
# src/quora_han/model/engine.py
# A network with its traced training step and prediction, kept from one job to the next.
# ==================================================================================================


PREDICT_TOKENS = 12_000
UNTRACED_KEYS = ("name", "seed", "seeds", "epochs", "batch_size", "learning_rate", "schedule")


def flatten_batch(batch: Batch) -> tuple[np.ndarray, ...]:
    """Join the index arrays into one: handing TensorFlow an array costs more than splitting it."""
    indices = [batch.tuned_rows, batch.words, *batch.sentences, *batch.documents, *batch.texts]
    sizes = np.array([part.size for part in indices], np.int32)
    return batch.vectors, batch.counts, np.concatenate(indices, axis=None), sizes


def unflatten_batch(vectors: Any, counts: Any, indices: Any, sizes: Any) -> Batch:
    tuned_rows, words, *rest = tf.split(indices, sizes)
    runs = []
    for start in range(0, len(rest), len(Runs._fields)):
        *lines, slots, packed = rest[start : start + len(Runs._fields)]
        runs.append(Runs._make([*lines, tf.reshape(slots, [2, -1]), tf.reshape(packed, [2, -1])]))
    return Batch._make([vectors, tuned_rows, words, *runs, counts])


def flat_signature(dim: int) -> tuple[Any, ...]:
    return (
        tf.TensorSpec([None, dim]),
        tf.TensorSpec([None, COUNT_FEATURES]),
        tf.TensorSpec([None], tf.int32),
        tf.TensorSpec([2 + 3 * len(Runs._fields)], tf.int32),
    )


@contextmanager
def lean_execution() -> Iterator[None]:
    """Run graphs as written, in this thread. On a CPU, the default executor's scheduling costs as
    much as our small operations do, and the graph optimiser's rewrites make them slower.
    """
    option = "disable_meta_optimizer"
    before = tf.config.optimizer.get_experimental_options().get(option, False)
    tf.config.optimizer.set_experimental_options({option: True})
    try:
        with tf.experimental.function_executor_type("SINGLE_THREADED_EXECUTOR"):
            yield
    finally:
        tf.config.optimizer.set_experimental_options({option: before})


class Engine:
    def __init__(self, settings: Settings, dim: int, path: str) -> None:
        self.settings, self.path = settings, path
        self.network = Network(settings, dim, path)
        self.optimizer: Any = None
        self.inline = path == "packed" and not has_gpu()
        batch = flat_signature(dim)
        step = [batch, tf.TensorSpec([None]), tf.TensorSpec([]), tf.TensorSpec([2], tf.int64)]
        self.traced_outputs = tf.function(self.forward, input_signature=[batch], autograph=False)
        self.traced_step = tf.function(self.update, input_signature=step, autograph=False)

    def start_training(self, random: np.random.Generator) -> None:
        """Begin again with fresh weights and an optimizer that remembers nothing."""
        self.network.initialise(random)
        if self.optimizer is None:
            if self.settings.optimizer == "adam":
                self.rule = keras.optimizers.Adam()
            else:
                self.rule = keras.optimizers.SGD(momentum=self.settings.momentum)
            mixed = self.path == "mixed"
            self.optimizer = keras.optimizers.LossScaleOptimizer(self.rule) if mixed else self.rule
            self.optimizer.build(self.network.trainable_weights)
            self.blank_optimizer = [value.numpy() for value in self.optimizer.variables]
        for variable, value in zip(self.optimizer.variables, self.blank_optimizer, strict=True):
            variable.assign(value)

    def forward(self, flat: tuple) -> Outputs:
        with tf.name_scope("inputs"):
            batch = unflatten_batch(*flat)
        return self.network(batch)

    def loss(self, batch: Batch, labels: Any, noise_seed: Any) -> Any:
        logits = self.network(batch, noise_seed=noise_seed).logits
        weight = self.settings.positive_weight
        return tf.reduce_mean(tf.nn.weighted_cross_entropy_with_logits(labels, logits, weight))

    def update(self, flat: tuple, labels: Any, learning_rate: Any, noise_seed: Any) -> Any:
        weights = self.network.trainable_weights
        with tf.GradientTape() as tape:
            loss = self.loss(unflatten_batch(*flat), labels, noise_seed)
            scaled = self.optimizer.scale_loss(loss)
        gradients = [tf.convert_to_tensor(part) for part in tape.gradient(scaled, weights)]
        self.rule.learning_rate.assign(learning_rate)
        self.optimizer.apply(gradients, weights)
        return loss

    def execute(self, function: Any, batch: Batch, *arguments: Any) -> Any:
        with lean_execution() if self.inline else nullcontext():
            return function(flatten_batch(batch), *arguments)

    def step(self, batch: Batch, labels: np.ndarray, rate: float, noise_seed: np.ndarray) -> float:
        return float(self.execute(self.traced_step, batch, labels, np.float32(rate), noise_seed))

    def outputs(self, batch: Batch) -> Outputs:
        parts = self.execute(self.traced_outputs, batch)
        return Outputs(*(None if part is None else part.numpy() for part in parts))

    def batches(self, make: BatchMaker, groups: Iterable[np.ndarray]) -> Iterator[Batch]:
        # On a CPU the other cores have jobs of their own, so a second thread gains nothing.
        return map(make, groups) if self.path == "packed" else prefetched(make, groups)

    def logits(self, make: BatchMaker, documents: np.ndarray, threads: int = 1) -> np.ndarray:
        """Predict in groups of similar length, each with about the same number of tokens."""
        lengths = np.diff(make.corpus.token_offsets())[documents]
        order = np.argsort(lengths, kind="stable")
        cuts = np.flatnonzero(np.diff(np.cumsum(lengths[order]) // PREDICT_TOKENS)) + 1
        groups = np.split(documents[order], cuts) if len(order) else []
        parts = [self.outputs(make(group)).logits for group in groups[:1]]  # This one traces.
        if threads > 1 and self.inline and len(groups) > 2:
            with lean_execution(), ThreadPoolExecutor(threads) as pool:
                parts += pool.map(lambda group: self.outputs(make(group)).logits, groups[1:])
        else:
            parts += (self.outputs(batch).logits for batch in self.batches(make, groups[1:]))
        logits = np.empty(len(documents), np.float32)
        logits[order] = np.concatenate([[], *parts])
        return logits


def prefetched(
    make: Callable[[np.ndarray], Batch], groups: Iterable[np.ndarray]
) -> Iterator[Batch]:
    """Prepare the next batch while the card works on this one."""
    with ThreadPoolExecutor(1) as thread:
        ready = None
        for group in groups:
            current, ready = ready, thread.submit(make, group)
            if current:
                yield current.result()
        if ready:
            yield ready.result()


def compute_paths(settings: Settings) -> list[str]:
    """The ways to run the recurrent layers here: the fastest, then what to fall back on."""
    if not has_gpu():
        return ["packed"]
    return ["mixed" if settings.mixed_precision else "cudnn", "plain"]


def engine_for(settings: Settings, dim: int, path: str) -> Engine:
    """Jobs that differ only outside the graph share an engine, and so trace it only once."""
    defaults = {key: getattr(Settings, key) for key in (*RUN_WIDE_KEYS, *UNTRACED_KEYS)}
    return cached_engine(replace(settings, **defaults), dim, path)


cached_engine = lru_cache(maxsize=8)(Engine)


# ==================================================================================================
# src/quora_han/model/linear.py
# Logistic regression on TF-IDF of words, word pairs and the character n-grams of words.
#
# The character block is kept as a product, (documents x words) @ (words x n-grams). Multiplied
# out, it would take gigabytes at the competition's size. Features are CRC-32 hashes of their text,
# so a saved model needs no vocabulary.
# ==================================================================================================


LINEAR_ITERATIONS = 60
GRAM_SIZES = (2, 3, 4, 5)
GRAM_WORD_LENGTH = 30
FEWEST_DOCUMENTS = 2


def presence_matrix(columns: np.ndarray, offsets: np.ndarray, width: int) -> Any:
    """A sparse 0/1 matrix from each row's columns. Column -1 is left out."""
    kept = columns >= 0
    parts = (np.ones(kept.sum(), np.float32), columns[kept], offsets_of(kept)[offsets])
    matrix = sparse.csr_matrix(parts, shape=(len(offsets) - 1, width))
    matrix.sum_duplicates()
    matrix.data[:] = 1
    return matrix


def columns_of(hashes: np.ndarray, features: np.ndarray) -> np.ndarray:
    """Each hash's place among the sorted `features`, or -1."""
    distinct, inverse = np.unique(hashes, return_inverse=True)
    places = np.searchsorted(features, distinct).astype(np.int32)
    return np.where(np.isin(distinct, features, assume_unique=True), places, -1)[inverse]


class NgramTable:
    """The n-gram features of some documents."""

    def __init__(self, corpus: Corpus, documents: np.ndarray) -> None:
        places, lengths = ragged_take(corpus.token_offsets(), documents)
        tokens, self.offsets = corpus.tokens[places], offsets_of(lengths)
        self.words = presence_matrix(tokens, self.offsets, len(corpus.vocabulary))
        spelled = [f" {word.lower()} ".encode(errors="replace") for word in corpus.vocabulary]

        single = np.array([crc32(word) for word in spelled], np.uint32)[tokens]
        previous = np.roll(single, 1)
        previous[self.offsets[:-1]] = 1
        self.term_hashes = np.stack([single, previous * np.uint32(0x9E3779B1) + single], 1).ravel()

        grams: list[int] = []
        ends = [0]
        for word, used in zip(spelled, self.words.getnnz(axis=0), strict=True):
            for size in GRAM_SIZES if used else ():
                starts = range(min(len(word), GRAM_WORD_LENGTH) - size + 1)
                grams += [crc32(word[start : start + size]) for start in starts]
            ends.append(len(grams))
        self.gram_hashes, self.gram_offsets = np.array(grams, np.uint32), np.array(ends)

    def matrices(self, terms: np.ndarray, grams: np.ndarray) -> tuple[Any, Any]:
        return (
            presence_matrix(columns_of(self.term_hashes, terms), 2 * self.offsets, len(terms)),
            presence_matrix(columns_of(self.gram_hashes, grams), self.gram_offsets, len(grams)),
        )

    def learn_features(self) -> dict[str, np.ndarray]:
        """Choose the features that recur, and weigh each by its inverse document frequency."""
        hashes = {"terms": np.unique(self.term_hashes), "grams": np.unique(self.gram_hashes)}
        terms, grams = self.matrices(**hashes)
        counts = {"terms": terms.getnnz(axis=0), "grams": grams.T @ self.words.getnnz(axis=0)}
        model: dict[str, np.ndarray] = {}
        rows = self.words.shape[0]
        for block, count in counts.items():
            kept = count >= FEWEST_DOCUMENTS
            idf = 1 + np.log((1 + rows) / (1 + np.minimum(count[kept], rows)))
            model |= {block: hashes[block][kept], f"{block}_idf": idf.astype(np.float32)}
        return model


class TfidfOperator:
    """Multiplies by the TF-IDF matrix, or its transpose. The last weight is the intercept."""

    def __init__(self, table: NgramTable, model: dict[str, np.ndarray]) -> None:
        self.terms, self.grams = table.matrices(model["terms"], model["grams"])
        self.terms.data *= model["terms_idf"][self.terms.indices]
        self.grams.data *= model["grams_idf"][self.grams.indices]
        self.words = table.words
        squares = self.terms.power(2) @ np.ones(self.terms.shape[1])
        self.term_scale = 1 / np.sqrt(np.maximum(squares, 1))
        squares = self.words @ (self.grams.power(2) @ np.ones(self.grams.shape[1]))
        self.gram_scale = 1 / np.sqrt(np.maximum(squares, 1))
        self.width = self.terms.shape[1] + self.grams.shape[1] + 1

    def logits(self, weights: np.ndarray) -> np.ndarray:
        terms, grams = np.split(weights[:-1].astype(np.float32), [self.terms.shape[1]])
        by_grams = self.gram_scale * (self.words @ (self.grams @ grams))
        return self.term_scale * (self.terms @ terms) + by_grams + weights[-1]

    def transposed(self, errors: np.ndarray) -> np.ndarray:
        terms = self.terms.T @ (self.term_scale * errors).astype(np.float32)
        grams = self.grams.T @ (self.words.T @ (self.gram_scale * errors).astype(np.float32))
        return np.concatenate([terms, grams, [errors.sum()]])


def fit_linear(
    corpus: Corpus,
    documents: np.ndarray,
    labels: np.ndarray,
    c: float,
    positive_weight: float,
    go_on: Callable[[], bool],
) -> dict[str, np.ndarray]:
    """Fit by L-BFGS, asking `go_on` before the first iteration and after each one."""
    table = NgramTable(corpus, documents)
    model = table.learn_features()
    operator = TfidfOperator(table, model)
    del table
    row_weights = np.where(labels == 1, positive_weight, 1.0)

    def objective(weights: np.ndarray) -> tuple[float, np.ndarray]:
        logits = operator.logits(weights)
        penalty = np.append(weights[:-1], 0) / c
        # Plain sums, since a threaded dot product would make the result depend on the machine.
        loss = (row_weights * (np.logaddexp(0, logits) - labels * logits)).sum()
        gradient = operator.transposed(row_weights * (expit(logits) - labels))
        return loss + (weights * penalty).sum() / 2, gradient + penalty

    def after_iteration(_: np.ndarray) -> None:
        if not go_on():
            raise StopIteration

    go_on()
    start = np.zeros(operator.width)
    options = {"maxiter": LINEAR_ITERATIONS, "maxcor": 6}
    fitted = minimize(
        objective, start, jac=True, method="L-BFGS-B", callback=after_iteration, options=options
    )
    return model | {"weights": fitted.x.astype(np.float32)}


def linear_logits(model: dict[str, np.ndarray], table: NgramTable) -> np.ndarray:
    return TfidfOperator(table, model).logits(model["weights"]).astype(np.float32)


# ==================================================================================================
# src/quora_han/pipeline/sources.py
# Decides which vector sets a run uses, and finds them.
# ==================================================================================================


STORE_CACHE = Path(".cache/vectors")


def given_sources(paths: Sequence[Path]) -> dict[str, VectorSource]:
    """The stores or vector files that the user named, by the name of their set."""
    sources: dict[str, VectorSource] = {}
    for path in dict.fromkeys(paths):
        source = locate_vector_file(path) if path.is_file() else open_store(path)
        sources[unused_name(source.name, set(sources))] = source
    return sources


def choose_sources(
    members: dict[str, Settings], given: Sequence[Path], folder: Path | None
) -> tuple[dict[str, Settings], dict[str, VectorSource]]:
    """The members with their vector sets spelled out, and where each of those sets is."""
    stores = given_sources(given)
    available: dict[str, VectorSource] = {**(vector_files_in(folder) if folder else {}), **stores}
    automatic = list(stores) or (list(available) if len(available) == 1 else ["glove"])
    chosen, used = dict(members), {}
    for name, member in members.items():
        if member.model == "linear":
            continue
        weights: dict[str, float] = {}
        for wanted, weight in zip(member.vectors, VectorRecipe.of(member).weights, strict=True):
            for found in automatic if wanted == "auto" else [wanted.removesuffix("?")]:
                if found in available:
                    weights[found], used[found] = weight, available[found]
                elif not wanted.endswith("?"):
                    raise missing_vectors(found, folder, list(available))
        if not weights:
            raise missing_vectors(member.vectors[0], folder, list(available))
        chosen[name] = replace(
            member, vectors=tuple(weights), vector_weights=tuple(weights.values())
        )
    return chosen, used


def missing_vectors(name: str, folder: Path | None, available: list[str]) -> InputError:
    cause = f"only {', '.join(available)} at hand" if available else "embeddings.zip is missing"
    return InputError(
        f"{folder or 'vectors'}: no {name} vectors ({cause}). Put the competition's embeddings.zip "
        "in the input folder, or pass a store made by `quora-han embed` with --vectors."
    )


def as_stores(sources: dict[str, VectorSource]) -> dict[str, VectorSource]:
    return {
        name: cached_store(source, STORE_CACHE) if isinstance(source, VectorFile) else source
        for name, source in sources.items()
    }


# ==================================================================================================
# src/quora_han/pipeline/saved_vectors.py
# Finds the vectors that a saved run was trained with, wherever the run now is.
# ==================================================================================================


class SavedVectors:
    def __init__(
        self, run: Path, records: dict[str, dict[str, Any]], given: Sequence[Path]
    ) -> None:
        self.run, self.records, self.given = run, records, given
        self.sources: dict[str, VectorSource] = {}

    def of(self, vocabulary: list[str], recipe: VectorRecipe) -> tuple[np.ndarray, np.ndarray]:
        """One vector for each word, and whether any set knows it."""
        tokens = spellings(vocabulary, recipe.case_fallback)
        sets = {name: WordVectors(self.source(name), tokens) for name in recipe.names}
        return vocabulary_vectors(vocabulary, recipe, sets)

    def source(self, name: str) -> VectorSource:
        if name not in self.sources:
            self.sources[name] = self.find(name)
        return self.sources[name]

    def find(self, name: str) -> VectorSource:
        record, different = self.records[name], []
        words = record["witnesses"]
        for source in self.candidates(record):
            if WordVectors(source, words).digest(words) == record["digest"]:
                return source
            different.append(str(source.path))
        cause = (
            f"those in {', '.join(different)} are different" if different else "they are missing"
        )
        raise InputError(
            f"{self.run} was trained with the {name} vectors at {record['path']}, and {cause}. "
            "Make a store from the same vector file with `quora-han embed FILE --out STORE`, and "
            "pass --vectors STORE."
        )

    def candidates(self, record: dict[str, Any]) -> Iterator[VectorSource]:
        """The stores that the user names; or else the recorded place, then this folder's cache."""
        if self.given:
            yield from as_stores(given_sources(self.given)).values()
            return
        recorded = Path(record["path"])
        if recorded.is_file():
            with suppress(InputError):
                yield from as_stores({"": VectorFile(recorded, record["member"])}).values()
        for folder in (recorded, *sorted(STORE_CACHE.glob("*"))):
            with suppress(InputError):
                yield open_store(folder)


# ==================================================================================================
# src/quora_han/training/hardware.py
# What this machine offers, found without starting TensorFlow.
# ==================================================================================================


WORKER_MEMORY_GIB = 2.0


def visible_gpus() -> list[str]:
    """The names by which CUDA_VISIBLE_DEVICES can pick each NVIDIA card that we may use."""
    if (chosen := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [name.strip() for name in chosen.split(",") if name.strip() not in ("", "-1")]
    if not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"]
    with suppress(subprocess.SubprocessError):
        return subprocess.check_output(query, text=True, timeout=30).split()
    return []


def core_count() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def memory_gib() -> float:
    size = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with suppress(OSError, ValueError):  # A container's limit, if there is one.
        size = min(size, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return size / 2**30


def worker_devices(workers: int | None, gpus: list[str], cores: int, memory: float) -> list[str]:
    """Each worker's card, or "" for a CPU core. One share of the memory stays with the parent."""
    if workers is None:
        workers = max(1, min(len(gpus) or cores, int(memory / WORKER_MEMORY_GIB) - 1))
    return [gpus[index % len(gpus)] if gpus else "" for index in range(workers)]


# ==================================================================================================
# src/quora_han/pipeline/run.py
# A finished run: its settings, its scores, and predictions from its saved models.
# ==================================================================================================


class Run:
    """A finished run folder. `settings`, `metrics` and `threshold` are as training left them."""

    def __init__(self, path: Path, vectors: Sequence[Path] = ()) -> None:
        self.path, self.folder = path, RunFolder(path)
        if not (path / "run.json").exists():
            raise InputError(f"{path}: not a run folder. Name one that `quora-han train` made.")
        self.record = self.folder.read("run.json")
        if not self.folder.is_finished():
            raise InputError(f"{path}: this run is unfinished. Finish it with `train --resume`.")
        self.metrics = self.folder.read("metrics.json")
        self.settings = load_settings("han", path / "config.toml")
        try:
            self.threshold = float(self.metrics["threshold"])
            self.blend = Blend(**self.metrics["blend"])
            self.members: dict[str, Settings] = {}
            self.models: dict[str, list[PlannedModel]] = {}
            for member in self.metrics["members"]:
                name = member["name"]
                self.members[name] = Settings(**self.record["members"][name])
                self.models[name] = [PlannedModel(name, int(seed)) for seed in member["seeds"]]
            self.vectors = SavedVectors(path, self.record["vectors"], vectors)
        except (KeyError, TypeError) as error:
            raise InputError(f"{path}: the run is damaged ({error!r}). Copy it again.") from None

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r}, cross_fold_f1={self.metrics['cross_fold_f1']:.4f})"

    def oof(self) -> pd.DataFrame:
        """The out-of-fold table: qid, fold, target, probability."""
        return read_result_table(self.path / "oof.csv")

    def predict_proba(self, texts: Iterable[str], *, fold: int | None = None) -> np.ndarray:
        """Each text's probability of being positive, from every fold's models or from one's."""
        texts = checked_texts(texts)
        if not texts:
            return np.empty(0)
        folds = range(self.settings.folds) if fold is None else [fold]
        rules = {name: TextRules.of(member) for name, member in self.members.items()}
        corpora = {rule: build_corpus(texts, rule) for rule in set(rules.values())}
        columns = [self.member_probabilities(n, corpora[rules[n]], folds) for n in self.members]
        return self.blend(np.stack(columns, axis=1))

    def predict(self, texts: Iterable[str]) -> np.ndarray:
        """1 for each text whose probability reaches the run's threshold, else 0."""
        return (self.predict_proba(texts) >= self.threshold).astype(int)

    def member_probabilities(self, name: str, corpus: Corpus, folds: Sequence[int]) -> np.ndarray:
        rows = np.arange(len(corpus))
        if self.members[name].model == "linear":
            table = NgramTable(corpus, rows)
            logits = [linear_logits(weights, table) for weights, _ in self.saved(name, folds)]
        else:
            logits = [
                engine.logits(make, rows, core_count())
                for engine, make in self.engines(name, corpus, folds)
            ]
        return expit(np.array(logits, float)).mean(axis=0)

    def saved(self, name: str, folds: Sequence[int]) -> Iterable[tuple[dict[str, Any], list[str]]]:
        """The weights and the fine-tuned words of each of a member's fold models."""
        for model in self.models[name]:
            for fold in folds:
                with self.folder.open_job(model, fold) as job:
                    keys = [key for key in job.files if key.startswith("weight.")]
                    weights = {key.removeprefix("weight."): job[key] for key in keys}
                    tuned_words = json.loads(job["tuned_words"].item())
                yield weights, tuned_words

    def engines(
        self, name: str, corpus: Corpus, folds: Sequence[int]
    ) -> Iterable[tuple[Any, BatchMaker]]:
        """One engine, loaded in turn with each of a network member's fold models."""

        settings = replace(self.members[name], mixed_precision=False)
        vectors, _ = self.vectors.of(corpus.vocabulary, VectorRecipe.of(settings))
        engine = engine_for(settings, vectors.shape[1], compute_paths(settings)[-1])
        for weights, tuned_words in self.saved(name, folds):
            try:
                engine.network.assign(weights)
            except (KeyError, ValueError):
                raise InputError(
                    f"{self.path}: the weights of {name} do not fit its settings. "
                    "Copy the run again."
                ) from None
            yield engine, BatchMaker(corpus, vectors, tuned_words)

    def summary(self) -> str:
        metrics = self.metrics
        lines = [
            f"cross_fold_f1          {metrics['cross_fold_f1']:.4f}",
            f"oof_f1                 {metrics['oof_f1']:.4f}"
            + ("  (threshold tuned on these rows)" if self.settings.threshold == "auto" else ""),
            f"oof_average_precision  {metrics['oof_average_precision']:.4f}",
            f"threshold              {self.threshold:.4f}",
            *(f"cut for time           {cut}" for cut in metrics["cuts"]),
            *(f"dropped                {failure}" for failure in metrics["failures"]),
            f"run folder             {self.path}",
        ]
        if (self.path / "submission.csv").exists():
            lines.append(f"submission             {self.path / 'submission.csv'}")
        return "\n".join(lines)


def load_run(path: Path | str, vectors: Sequence[Path | str] = ()) -> Run:
    """Open a finished run. `vectors` names its stores, if they have moved since training."""
    return Run(Path(path), as_paths(vectors))


def as_paths(paths: Path | str | Sequence[Path | str]) -> list[Path]:
    return [Path(paths)] if isinstance(paths, str | Path) else [Path(path) for path in paths]


def read_result_table(path: Path) -> pd.DataFrame:
    try:
        # Python's own `float` reads back exactly what was written; older pandas does not.
        exact = {"probability": float}
        return pd.read_csv(path, dtype={"qid": str}, na_filter=False, converters=exact)
    except (OSError, ValueError) as error:
        raise InputError(f"{path}: cannot be read ({error}). Copy the run again.") from None


def checked_texts(texts: Iterable[str]) -> list[str]:
    if isinstance(texts, str | pd.DataFrame):
        raise InputError("Pass a list or a column of strings, not one string or a whole table.")
    texts = list(texts)
    for index, text in enumerate(texts):
        if not isinstance(text, str):
            raise InputError(
                f"Text {index} is {text!r:.40}, not a string. Use '' for a missing one."
            )
        if len(text) > MAX_QUESTION_CHARS:
            raise InputError(
                f"Text {index} has over {MAX_QUESTION_CHARS:,} characters. Shorten it."
            )
    return texts


# ==================================================================================================
# src/quora_han/training/events.py
# A fold's curves and graph as the bytes of a TensorBoard file.
# ==================================================================================================


def tensorboard_events(engine: Engine, history: list[dict[str, float]]) -> bytes:
    graph = engine.traced_outputs.get_concrete_function().graph.as_graph_def()
    event, summary = tf.compat.v1.Event, tf.compat.v1.Summary
    events = [event(file_version="brain.Event:2"), event(graph_def=graph.SerializeToString())]
    for epoch, figures in enumerate(history, 1):
        values = [summary.Value(tag=tag, simple_value=value) for tag, value in figures.items()]
        events.append(event(step=epoch, wall_time=time.time(), summary=summary(value=values)))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "events"
        with tf.io.TFRecordWriter(str(path)) as writer:
            for record in events:
                writer.write(record.SerializeToString())
        return path.read_bytes()


# ==================================================================================================
# src/quora_han/training/pace.py
# Counts a job's steps, and shortens the job when they would overrun its deadline.
# ==================================================================================================


PROBE_SECONDS, PROBE_STEPS = 0.8, 4
WARM_UP_SHARE = 0.2


class Pace:
    def __init__(
        self,
        job: Job,
        full_steps: int,
        report: Callable[[float], None],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.job, self.full_steps, self.report, self.clock = job, full_steps, report, clock
        self.planned = self.total = max(1, round(full_steps * job.share))
        self.done = 0
        self.begin()

    def begin(self) -> None:
        self.began = self.first_done = self.last_done = self.clock()

    def advance(self) -> bool:
        """Count one step, and say whether to take another."""
        self.done += 1
        self.last_done = self.clock()
        if self.done == 1:  # The first step also traces the graph, so it says nothing of speed.
            self.first_done = self.last_done
        elif self.job.probe:
            if self.done >= PROBE_STEPS and self.last_done - self.first_done >= PROBE_SECONDS:
                self.total = self.done
        elif (allowed := self.job.train_seconds) is not None:
            spent = self.last_done - self.began
            if spent > WARM_UP_SHARE * allowed:  # An early estimate could cut a job that fits.
                affordable = self.done + max(0, int((allowed - spent) / self.step_seconds()))
                self.total = min(self.planned, affordable)
        self.report(self.done / self.total)
        return self.done < self.total

    def progress(self) -> float:
        """Where the middle of the next step lies, from 0 to 1."""
        return (self.done + 0.5) / self.total

    def step_seconds(self) -> float:
        return max(self.last_done - self.first_done, 1e-9) / max(self.done - 1, 1)


def learning_rate_at(settings: Settings, progress: float) -> float:
    if settings.schedule == "constant":
        return settings.learning_rate
    rise = 0.2  # One cycle (Smith 2018): a short climb to the peak, then a cosine descent.
    if progress < rise:
        return settings.learning_rate * (0.1 + 0.9 * progress / rise)
    descent = (progress - rise) / (1 - rise)
    return settings.learning_rate * (0.01 + 0.495 * (1 + math.cos(math.pi * descent)))


# ==================================================================================================
# src/quora_han/training/fit.py
# Train one fold of a network, and predict its held-out and test rows.
# ==================================================================================================


CURVE_ROWS = 2000
PROBE_ROWS = 2000


def fit_network(job: Job, data: JobData, report: Callable[[float], None]) -> JobResult:
    *fast_paths, safe_path = compute_paths(job.settings)
    began, notes = time.monotonic(), []
    for path in fast_paths:
        try:
            return fit_on_path(job, data, report, path)
        except Exception as error:
            cause = " ".join(str(error).split())[-300:]
            notes.append(f"the {path} path failed ({cause}); ran again in plain float32")
    result = fit_on_path(job.later(time.monotonic() - began), data, report, safe_path)
    result.notes += notes
    return result


def fit_on_path(job: Job, data: JobData, report: Callable[[float], None], path: str) -> JobResult:
    settings, began = job.settings, time.monotonic()
    train, held_out, test = data.split(job.fold)
    random = np.random.default_rng([job.seed, job.fold])
    tuned_words = commonest_words(data, train, settings.tuned_words)
    make = BatchMaker(data.corpus, data.vectors, tuned_words)
    set_up_seconds = time.monotonic() - began
    engine = engine_for(settings, data.vectors.shape[1], path)
    engine.start_training(random)

    epoch_steps = math.ceil(len(train) / int(settings.batch_size))
    pace = Pace(job.later(time.monotonic() - began), epoch_steps * int(settings.epochs), report)
    groups, labelled = tee(shuffled_groups(train, epoch_steps, random))
    curve_rows = held_out[:: math.ceil(len(held_out) / CURVE_ROWS) or 1]
    noise_key = random.integers(2**40)
    history, losses, going = [], [], True
    batches = engine.batches(make, groups)
    while going:
        labels = data.labels[next(labelled)].astype(np.float32)
        rate = learning_rate_at(settings, pace.progress())
        noise_seed = np.array([noise_key, pace.done])
        losses.append(engine.step(next(batches), labels, rate, noise_seed))
        check_finite(losses[-1], f"the loss at step {pace.done + 1}")
        going = pace.advance()
        if not job.probe and (pace.done % epoch_steps == 0 or not going):
            figures = {"epoch": pace.done / epoch_steps, "loss": float(np.mean(losses))}
            history.append(figures | curve_point(engine, make, data, curve_rows, settings))
            losses = []

    train_seconds = pace.step_seconds() * pace.full_steps
    if job.probe:
        row_seconds = seconds_to_predict_a_row(engine, make, train)
        train_seconds += row_seconds * len(curve_rows) * int(settings.epochs)
        other_seconds = set_up_seconds + row_seconds * (len(held_out) + len(test) + len(curve_rows))
        result = JobResult(Cost(pace.full_steps, train_seconds, other_seconds))
    else:
        held_out_logits, test_logits = engine.logits(make, held_out), engine.logits(make, test)
        check_finite(held_out_logits.sum() + test_logits.sum(), "a prediction")
        other_seconds = set_up_seconds + time.monotonic() - pace.last_done
        result = JobResult(
            Cost(pace.full_steps, train_seconds, other_seconds),
            pace.planned,
            pace.done,
            engine.network.arrays(),
            tuned_words,
            held_out_logits,
            test_logits,
            history,
            tensorboard_events(engine, history) if settings.tensorboard else b"",
        )
    result.device = "CPU" if path == "packed" else f"GPU ({path})"
    return result


def check_finite(value: float, what: str) -> None:
    if not math.isfinite(value):
        raise RunError(f"{what} is {value}. Lower learning_rate, or check the vectors' scale.")


def commonest_words(data: JobData, rows: np.ndarray, limit: int) -> list[str]:
    if not limit:
        return []
    counts = np.bincount(data.corpus.select(rows)[0])
    counts[0] = 0
    order = np.argsort(-counts, kind="stable")[:limit]
    return [data.corpus.vocabulary[token] for token in order[counts[order] > 0]]


def shuffled_groups(
    rows: np.ndarray, epoch_steps: int, random: np.random.Generator
) -> Iterator[np.ndarray]:
    """Random batches for ever. With no padding to pay for, nothing is gained by sorting them."""
    while True:
        yield from np.array_split(random.permutation(rows), epoch_steps)


def curve_point(
    engine: Engine, make: BatchMaker, data: JobData, rows: np.ndarray, settings: Settings
) -> dict[str, float]:
    """Held-out figures for the learning curve. They are recorded, and never steer training."""
    logits, labels = engine.logits(make, rows), data.labels[rows]
    if not labels.any():
        return {}
    check_finite(logits.sum(), "a prediction")
    losses = np.where(
        labels, settings.positive_weight * np.logaddexp(0, -logits), np.logaddexp(0, logits)
    )
    return {
        "held_out_loss": float(losses.mean()),
        "held_out_average_precision": float(average_precision_score(labels, logits)),
    }


def seconds_to_predict_a_row(engine: Engine, make: BatchMaker, rows: np.ndarray) -> float:
    sample = rows[:: len(rows) // PROBE_ROWS + 1]
    engine.logits(make, sample)  # The first pass also traces the graph and claims its memory.
    began = time.monotonic()
    engine.logits(make, sample)
    return (time.monotonic() - began) / len(sample)


# ==================================================================================================
# src/quora_han/training/runner.py
# Runs one job in this process, wherever that is.
# ==================================================================================================


# Jobs in one process share their traced networks, and so must take turns.
ONE_JOB_AT_A_TIME = threading.Lock()


def run_job(job: Job, scratch: Path, report: Callable[[float], None] = lambda _: None) -> JobResult:
    """`report` hears the share of the job done so far, and may raise to stop it."""
    with ONE_JOB_AT_A_TIME:
        began, cpu_before = time.monotonic(), time.process_time()
        data = JobData.open(scratch / job.data)
        if job.settings.model == "linear":
            result = fit_linear_job(job, data, report)
        else:
            # Only now is TensorFlow needed.

            result = fit_network(job.later(time.monotonic() - began), data, report)
    result.seconds, result.peak_memory_gib = time.monotonic() - began, peak_memory_gib()
    result.cpu_seconds = time.process_time() - cpu_before
    return result


def fit_linear_job(job: Job, data: JobData, report: Callable[[float], None]) -> JobResult:
    train, held_out, test = data.split(job.fold)
    settings, labels = job.settings, data.labels[train]
    pace = Pace(job, LINEAR_ITERATIONS + 1, report)  # The first step makes the features.
    model = fit_linear(
        data.corpus, train, labels, settings.linear_c, settings.positive_weight, pace.advance
    )
    other_seconds = pace.first_done - pace.began
    train_seconds = pace.step_seconds() * LINEAR_ITERATIONS
    if job.probe:
        other_seconds *= 1 + (len(held_out) + len(test)) / len(train)
        return JobResult(Cost(pace.full_steps, train_seconds, other_seconds))
    logits = linear_logits(model, NgramTable(data.corpus, np.concatenate([held_out, test])))
    other_seconds += time.monotonic() - pace.last_done
    return JobResult(
        Cost(pace.full_steps, train_seconds, other_seconds),
        pace.planned,
        pace.total,  # Converging early is not being cut short.
        model,
        held_out_logits=logits[: len(held_out)],
        test_logits=logits[len(held_out) :],
    )


# ==================================================================================================
# src/quora_han/training/workers.py
# Places to run jobs. Each worker is an executor that takes one job at a time.
# ==================================================================================================


SINGLE_THREADED = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
# By default glibc hands each freed tensor back to the system, and pays to fault it in again.
KEEP_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**28)}
WORKER_STATE: dict[str, Any] = {}


class Worker(Protocol):
    def submit(self, job: Job) -> Future[JobResult]:
        """Start the job. If the worker dies, the future raises BrokenExecutor."""

    def progress(self) -> float:
        """The share of the current job that is done."""


WorkerOpener = Callable[[Path], AbstractContextManager[Sequence[Worker]]]


class JobStopped(BaseException):
    """Unwinds a job that nobody waits for, past any handler that would try it again."""


class ThreadWorker:
    """Runs jobs in this process."""

    def __init__(self, scratch: Path) -> None:
        self.scratch, self.executor = scratch, ThreadPoolExecutor(1)
        self.share_done, self.closed = 0.0, False

    def submit(self, job: Job) -> Future[JobResult]:
        self.share_done = 0.0
        return self.executor.submit(run_job, job, self.scratch, self.hear)

    def hear(self, share_done: float) -> None:
        if self.closed:
            raise JobStopped
        self.share_done = share_done

    def progress(self) -> float:
        return self.share_done

    def close(self) -> None:
        self.closed = True
        self.executor.shutdown()


class ProcessWorker:
    """Runs jobs in a process of its own, so that its death takes no other job with it."""

    def __init__(self, scratch: Path, device: str) -> None:
        self.scratch, self.device = scratch, device
        self.context = multiprocessing.get_context("spawn")
        self.share_done = self.context.RawValue("d", 0.0)
        self.start()

    def start(self) -> None:
        before = set(multiprocessing.active_children())
        self.executor = ProcessPoolExecutor(1, self.context, start_worker, (self.share_done,))
        # The child inherits these before it imports anything.
        variables = SINGLE_THREADED | KEEP_FREED_MEMORY | {"CUDA_VISIBLE_DEVICES": self.device}
        with environment(variables), interrupts_blocked():
            self.executor.submit(os.getpid)
        self.processes = set(multiprocessing.active_children()) - before

    def submit(self, job: Job) -> Future[JobResult]:
        self.share_done.value = 0.0
        try:
            return self.executor.submit(run_in_worker, job, self.scratch)
        except BrokenExecutor:
            self.close()
            self.start()
            return self.executor.submit(run_in_worker, job, self.scratch)

    def progress(self) -> float:
        return self.share_done.value

    def close(self) -> None:
        for process in self.processes:
            process.kill()
        self.executor.shutdown(cancel_futures=True)


@contextmanager
def environment(variables: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(before)


@contextmanager
def interrupts_blocked() -> Iterator[None]:
    """Ctrl-C is the parent's to handle. A child keeps this mask from its first instruction."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def start_worker(share_done: Any) -> None:
    def leave_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    WORKER_STATE["share_done"] = share_done
    threading.Thread(target=leave_with_parent, daemon=True).start()


def run_in_worker(job: Job, scratch: Path) -> JobResult:
    return run_job(job, scratch, lambda share: setattr(WORKER_STATE["share_done"], "value", share))


def open_workers(
    choice: int | WorkerOpener | None, scratch: Path, jobs: int
) -> AbstractContextManager[Sequence[Worker]]:
    return choice(scratch) if callable(choice) else local_workers(scratch, choice, jobs)


@contextmanager
def local_workers(scratch: Path, workers: int | None, jobs: int) -> Iterator[Sequence[Worker]]:
    """`workers` processes, or as many as suit the machine. One worker means this process."""
    gpus, cores = visible_gpus(), core_count()
    devices = worker_devices(workers, gpus, cores, memory_gib())[:jobs]
    where = "this process" if len(devices) == 1 else f"{len(devices)} worker processes"
    log.info("devices: %d cores, %d GPUs; jobs run in %s", cores, len(gpus), where)
    with ExitStack() as stack:
        opened = []
        for device in devices:
            worker = ThreadWorker(scratch) if len(devices) == 1 else ProcessWorker(scratch, device)
            stack.callback(worker.close)
            opened.append(worker)
        yield opened


# ==================================================================================================
# src/quora_han/training/scheduler.py
# Hands jobs to workers, keeps the plan up to date, and decides what a failure costs.
# ==================================================================================================


FEWEST_KEPT_STEPS = 0.25  # Of those planned. A model cut further would only spoil the others.
# A shortened model's jobs may take more steps, up to their deadlines, if the estimate was gloomy.
ROOM_TO_GROW = 1.2
BAR_FORMAT = "{desc}: {percentage:3.0f}%|{bar}| {elapsed} gone, {remaining} left"


class Ledger(Protocol):
    """Where the scheduler's results go."""

    def has_job(self, model: PlannedModel, fold: int) -> bool: ...
    def save_job(self, model: PlannedModel, fold: int, result: JobResult) -> None: ...
    def save_plan(self, models: list[PlannedModel]) -> None: ...


@dataclass(frozen=True)
class Budget:
    seconds: float
    started: float  # On the scheduler's clock.
    reserve: float  # For what follows training.

    @property
    def hard_end(self) -> float:
        """When unfinished jobs are abandoned."""
        return self.seconds - self.reserve

    @property
    def end(self) -> float:
        """When the plan and the jobs' deadlines aim to be done."""
        return self.hard_end - 1 - 0.015 * self.seconds


@dataclass
class Task:
    model: PlannedModel
    fold: int
    retried: bool = False
    began: float = 0.0
    worker: Worker | None = None


@dataclass
class Scheduler:
    models: list[PlannedModel]
    templates: dict[str, Job]  # By member.
    folds: int
    workers: Sequence[Worker]
    ledger: Ledger
    budget: Budget | None = None
    follow_plan: bool = False  # Keep the shares as they are, as a resumed run does.
    on_model: Callable[[list[PlannedModel]], None] = lambda complete: None
    clock: Callable[[], float] = time.monotonic

    costs: dict[str, Cost | None] = field(default_factory=dict, init=False)
    waiting: deque[Task] = field(default_factory=deque, init=False)
    running: dict[Future[JobResult], Task] = field(default_factory=dict, init=False)
    opened: int = field(default=0, init=False)  # How many models are past changing.
    announced: list[str] | None = field(default=None, init=False)

    def run(self) -> list[PlannedModel]:
        """Run the plan, and return the models whose folds are all done."""
        published = 0
        with progress_bar("train", 1, bar_format=BAR_FORMAT, smoothing=0) as bar:
            while self.start_jobs():
                if len(complete := self.complete()) > published:
                    published = len(complete)
                    self.on_model(complete)
                if complete and self.budget and self.now() > self.budget.hard_end:
                    log.warning("out of time: abandoning the unfinished models")
                    break
                for future in wait(self.running, 0.25, FIRST_COMPLETED).done:
                    self.collect(future)
                if not bar.disable:
                    bar.n = self.share_done()
                    bar.refresh()
        complete = self.complete()
        if not complete:
            cause = next(model for model in self.models if model.failure)
            raise RunError(f"No model finished. {cause.label}: {cause.failure}")
        for model in self.models:
            if model not in complete and not model.failure:
                model.share = 0.0
        self.announce()
        return complete

    def now(self) -> float:
        return self.clock() - (self.budget.started if self.budget else 0)

    def missing_folds(self, model: PlannedModel) -> list[int]:
        return [fold for fold in range(self.folds) if not self.ledger.has_job(model, fold)]

    def complete(self) -> list[PlannedModel]:
        return [m for m in self.models if m.share and not m.failure and not self.missing_folds(m)]

    def free_workers(self) -> list[Worker]:
        busy = [task.worker for task in self.running.values()]
        return [worker for worker in self.workers if worker not in busy]

    def share_done(self) -> float:
        planned = [model for model in self.models if model.share and not model.failure]
        left = sum(model.share * len(self.missing_folds(model)) for model in planned)
        left -= sum(t.model.share * t.worker.progress() for t in self.running.values() if t.worker)
        return min(1, max(0, 1 - left / (self.folds * sum(model.share for model in planned) or 1)))

    def start_jobs(self) -> bool:
        """Give every free worker a job, and say whether any job is under way."""
        for worker in self.free_workers():
            if not self.waiting:
                self.open_next_model()
            if self.waiting:
                job = self.job_for(self.waiting[0])
                task = replace(self.waiting.popleft(), worker=worker, began=self.now())
                self.running[worker.submit(job)] = task
        return bool(self.running)

    def open_next_model(self) -> None:
        if self.opened == len(self.models):
            return
        if self.budget and not self.follow_plan:
            self.revise(self.budget)
        self.announce()
        # If all that remain are cut, they stay open: a failure or a quick job may free the time.
        for index, model in enumerate(self.models[self.opened :], self.opened):
            if model.share and not model.failure and (folds := self.missing_folds(model)):
                self.waiting.extend(Task(model, fold) for fold in folds)
                self.opened = index + 1
                return
        if not self.budget or self.follow_plan:
            self.opened = len(self.models)

    def job_for(self, task: Task) -> Job:
        model = task.model
        job = replace(
            self.templates[model.member], seed=model.seed, fold=task.fold, share=model.share
        )
        if not self.budget:
            return job
        if model.share < 1 and not self.follow_plan:
            job = replace(job, share=min(1, model.share * ROOM_TO_GROW))
        cost = self.costs.get(model.member)
        turns = math.ceil(len(self.waiting) / len(self.workers))
        allowed = (self.budget.end - self.now()) / turns
        return replace(job, train_seconds=allowed - (cost.other_seconds if cost else 0.1 * allowed))

    def revise(self, budget: Budget) -> None:
        """Plan the models not yet begun, with the newest measurements."""
        undecided = [model for model in self.models[self.opened :] if not model.failure]
        have_model = any(m.share and not m.failure for m in self.models[: self.opened])
        known = None
        while known != len(self.costs):  # A probe takes time itself, so plan again after one.
            known = len(self.costs)
            fit_plan(
                undecided,
                self.cost_of,
                self.folds,
                self.free_at(),
                budget.end,
                have_model=have_model,
            )
        runnable = [cost for model in undecided if (cost := self.costs.get(model.member))]
        if runnable and not have_model and not any(model.share for model in undecided):
            needed = self.now() + seconds_needed(runnable[0], self.folds, len(self.workers))
            needed = math.ceil(1.15 * (needed + budget.seconds - budget.end))
            raise InputError(
                f"Nothing useful fits in time_budget={budget.seconds:g}. The shortest useful model "
                f"needs about time_budget={needed}. Raise it, or lower train_rows."
            )

    def free_at(self) -> list[float]:
        times = [self.now()] * len(self.free_workers())
        for task in self.running.values():
            cost = self.costs[task.model.member]
            times.append(
                max(self.now(), task.began + (cost.seconds(task.model.share) if cost else 0))
            )
        return times

    def cost_of(self, member: str) -> Cost | None:
        if member not in self.costs:
            self.costs[member] = self.probe(member)
        return self.costs[member]

    def probe(self, member: str) -> Cost | None:
        """Time a few steps on every free worker at once, since that is how the jobs will run."""
        job, cause = replace(self.templates[member], probe=True), ""
        for _ in range(2):
            futures = wait([worker.submit(job) for worker in self.free_workers()]).done
            if costs := [future.result().cost for future in futures if not future.exception()]:
                return max(costs, key=lambda cost: cost.seconds(1))
            cause = describe_failure(futures.pop().exception())
        for model in self.models:
            if model.member == member:
                self.drop(model, cause)
        return None

    def collect(self, future: Future[JobResult]) -> None:
        task = self.running.pop(future)
        model, error = task.model, future.exception()
        label = f"{model.label} fold {task.fold}"
        if model.failure:
            return
        if isinstance(error, BrokenExecutor) and not task.retried:
            log.warning("%s: its worker died; running it again", label)
            self.waiting.appendleft(replace(task, retried=True))
            return
        if error:
            self.drop(model, f"fold {task.fold}: {describe_failure(error)}")
            return
        result = future.result()
        self.costs[model.member] = result.cost
        for note in result.notes:
            log.warning("%s: %s", label, note)
        steps = f"{result.steps_taken} steps"
        if result.steps_taken < result.steps_planned:
            steps += f" (the deadline cut it from {result.steps_planned})"
        if result.steps_taken < FEWEST_KEPT_STEPS * result.steps_planned and self.complete():
            self.drop(model, f"fold {task.fold} took only {steps}")
            return
        self.ledger.save_job(model, task.fold, result)
        log.info("%s: %s in %.1f s on the %s", label, steps, result.seconds, result.device)

    def drop(self, model: PlannedModel, cause: str) -> None:
        log.warning("dropping %s: %s", model.label, cause)
        model.failure = cause
        self.waiting = deque(task for task in self.waiting if task.model is not model)

    def announce(self) -> None:
        """Save the plan, and log it if it has changed."""
        self.ledger.save_plan(self.models)
        cuts = describe_cuts(self.models)
        if cuts != self.announced:
            self.announced = cuts
            count = sum(bool(model.share and not model.failure) for model in self.models)
            cut = f"; cut to fit the time budget: {', '.join(cuts)}" if cuts else ""
            log.info("plan: %d models of %d folds%s", count, self.folds, cut)


def describe_failure(error: BaseException | None) -> str:
    if isinstance(error, BrokenExecutor):
        return (
            "its worker died twice. If memory ran out, use fewer --workers or a smaller batch_size."
        )
    return str(error) if isinstance(error, RunError) else f"{type(error).__name__}: {error}"[:600]


# ==================================================================================================
# src/quora_han/pipeline/train.py
# The whole job: read, tokenise, look up vectors, cross-validate, choose the threshold, write.
# ==================================================================================================


MAX_WORKERS = 256
WRITING_SECONDS, WRITING_SECONDS_PER_ROW = 2.0, 3e-5


def train(
    input_dir: Path | str,
    out: Path | str,
    settings: Settings | None = None,
    *,
    vectors: Sequence[Path | str] = (),
    extra_train: Path | str | None = None,
    resume: bool = False,
    overwrite: bool = False,
    workers: int | WorkerOpener | None = 1,
    stream_vectors: bool = False,
    require_test: bool = False,
    started: float | None = None,
) -> Run:
    """Cross-validate on `input_dir`, fill the run folder `out`, and return the finished run.

    `workers=None` suits the machine. More than one worker spawns processes, so a script must
    call this under `if __name__ == "__main__":`. `stream_vectors` reads the vector files without
    making a store. The time budget counts from `started`, on the `time.monotonic` clock, or else
    from this call.
    """
    started = time.monotonic() if started is None else started
    settings = settings or load_settings()
    folder, extra = Path(input_dir), Path(extra_train) if extra_train else None
    if Path(out).resolve() == folder.resolve():
        raise InputError(f"{out}: a run would overwrite the input's files. Choose another folder.")
    training = Training(
        Path(out), settings, as_paths(vectors), folder, stream_vectors, workers, started
    )
    read = partial(read_inputs, folder, settings, extra, require_test)
    return training.run(read, resume=resume, overwrite=overwrite)


@dataclass
class Training:
    out: Path
    settings: Settings
    vectors: Sequence[Path]
    input_dir: Path | None
    stream_vectors: bool
    workers: int | WorkerOpener | None
    started: float
    costs: dict[str, dict[str, float]] = field(default_factory=dict, init=False)

    def run(self, read: Callable[[], Inputs], *, resume: bool, overwrite: bool) -> Run:
        log_to_console()
        if isinstance(self.workers, int) and not 1 <= self.workers <= MAX_WORKERS:
            raise InputError(f"workers must be from 1 to {MAX_WORKERS}, not {self.workers}.")
        folder = self.folder = RunFolder(self.out)
        with folder.claimed(resume=resume, overwrite=overwrite), log_to_file() as start_log_file:
            log.info("versions: %s", ", ".join(map(" ".join, library_versions().items())))
            with stage("read", self.costs):
                inputs = read()
                members, sources = choose_sources(
                    self.settings.named_members(), self.vectors, self.input_dir
                )
            with stage("tokenise", self.costs):
                corpora = tokenise(inputs.texts, members)
            with stage("vectors", self.costs):
                sources = sources if self.stream_vectors else as_stores(sources)
                prepared = prepare_jobs(inputs, members, corpora, sources, folder.scratch)
            resumed = self.open_folder(inputs, prepared, resume)
            start_log_file(self.out / "train.log")

            scored = len(inputs.train_ids)
            rows = ScoredRows(
                inputs.train_ids, inputs.labels[:scored], inputs.folds[:scored], inputs.test_ids
            )
            with stage("cross-validate", self.costs):
                plan, complete = self.cross_validate(prepared, rows, resumed)
            with stage("threshold", self.costs):
                outcome = Outcome(folder, complete, rows, self.settings)
                metrics = outcome.score()
            with stage("write", self.costs):
                outcome.write_tables()
                self.write_lengths(next(iter(corpora.values())), scored)
                mistakes = outcome.mistakes(inputs.texts)
                folder.write("analysis.json", prepared.coverage | {"mistakes": mistakes})
            outcome.finish(metrics, plan, self.costs)
        return Run(self.out)

    def open_folder(self, inputs: Inputs, prepared: Prepared, resume: bool) -> bool:
        """Start the run folder, or check that it holds this very run. Says if it is resumed."""
        record = {
            "data_digest": inputs.digest(),
            "vectors": prepared.vector_records,
            "members": {name: job.settings.flat() for name, job in prepared.templates.items()},
        }
        resumed = resume and self.folder.has_work()
        if resumed:
            self.check_unchanged(json.loads(json.dumps(record)))
            self.folder.write("run.json", self.folder.read("run.json") | record)
            (self.out / "metrics.json").unlink(missing_ok=True)
        else:
            self.folder.start(record)
            write_text(self.out / "config.toml", config_text(self.settings))
        return resumed

    def check_unchanged(self, record: dict[str, Any]) -> None:
        def digests(record: dict[str, Any]) -> list[str]:
            return [entry["digest"] for entry in record["vectors"].values()]

        saved, config = self.folder.read("run.json"), self.out / "config.toml"
        before = load_settings("han", config)
        if before != self.settings:
            keys = [key for key, value in vars(before).items() if value != vars(self.settings)[key]]
            cause = f"the settings changed ({', '.join(keys)}). Pass --config {config}"
        elif saved["data_digest"] != record["data_digest"]:
            cause = "the data changed. Pass the same --input and --extra-train"
        elif digests(saved) != digests(record):
            cause = "the vectors changed. Pass the same --vectors"
        else:
            return
        raise InputError(f"{self.out}: cannot resume, because {cause}, or use --overwrite.")

    def cross_validate(
        self, prepared: Prepared, rows: ScoredRows, resumed: bool
    ) -> tuple[list[PlannedModel], list[PlannedModel]]:
        """Returns the plan as it ended, and its complete models."""
        settings, folder = self.settings, self.folder
        if resumed:
            plan = [replace(model, failure="") for model in folder.saved_plan()]
            log.info("resuming: %d jobs are done", len(list(self.out.glob("models/*/seed*.npz"))))
        else:
            plan = [
                PlannedModel(name, job.seed + offset)
                for name, job in prepared.templates.items()
                for offset in range(int(job.settings.seeds))
            ]
        budget = None
        if settings.time_budget:
            row_count = len(rows.ids) + len(rows.test_ids or [])
            reserve = WRITING_SECONDS + WRITING_SECONDS_PER_ROW * row_count
            budget = Budget(settings.time_budget, self.started, reserve)

        def keep_a_submission(complete: list[PlannedModel]) -> None:
            Outcome(folder, complete, rows, settings).write_interim_submission()

        with open_workers(self.workers, folder.scratch, len(plan) * settings.folds) as workers:
            scheduler = Scheduler(
                plan,
                prepared.templates,
                settings.folds,
                workers,
                folder,
                budget,
                resumed,
                keep_a_submission,
            )
            return plan, scheduler.run()

    def write_lengths(self, corpus: Corpus, rows: int) -> None:
        lengths = [np.diff(corpus.token_offsets()), np.diff(corpus.document_offsets)]
        with atomic_path(self.out / "lengths.npy") as partial_path:
            np.save(partial_path, np.stack(lengths, axis=1)[:rows].astype(np.int32))


# ==================================================================================================
# src/quora_han/pipeline/kernel.py
# The kernel's entry: find what Kaggle mounted, train, and leave submission.csv.
# ==================================================================================================


COMPETITION = "quora-insincere-questions-classification"
SMOKE_MARKER = "SMOKE_TEST.txt"
MOUNT_LISTING_LIMIT = 60


def describe_mounts(root: Path) -> str:
    entries = sorted(
        f"  {path.relative_to(root)}{'/' if path.is_dir() else ''}"
        for pattern in ("*", "*/*", "competitions/*/*", "datasets/*/*", "datasets/*/*/*")
        for path in root.glob(pattern)
    )
    if len(entries) > MOUNT_LISTING_LIMIT:
        entries[MOUNT_LISTING_LIMIT:] = [f"  and {len(entries) - MOUNT_LISTING_LIMIT} more"]
    return f"Mounted under {root}:\n" + ("\n".join(entries) or "  nothing")


def find_kernel_inputs(root: Path) -> tuple[Path, list[Path]]:
    """The competition's folder and any attached vector stores, in each of Kaggle's layouts."""
    places = (root / COMPETITION, root / "competitions" / COMPETITION, root)
    competition = next((place for place in places if find_table(place, "train")), None)
    if competition is None or not find_table(competition, "test"):
        raise InputError(
            f"Found no train.csv and test.csv of {COMPETITION}. Attach the competition to the "
            "kernel. If it is attached, run again: a first run sometimes finds a new source "
            f"missing.\n{describe_mounts(root)}"
        )
    # One mount can show up in two layouts, through a link.
    mounts = {path.resolve() for pattern in ("*", "datasets/*/*") for path in root.glob(pattern)}
    stores = sorted(filter(is_store, mounts))
    if not stores and not vector_files_in(competition):
        raise InputError(
            f"Found neither embeddings.zip in {competition} nor an attached vector store. Attach "
            f"the whole competition, or a store, and run again.\n{describe_mounts(root)}"
        )
    return competition, stores


def runs_as_script() -> bool:
    """Whether a spawned worker could import this code again. In a notebook cell it cannot."""
    script = getattr(sys.modules["__main__"], "__file__", None)
    return script == runs_as_script.__code__.co_filename and Path(str(script)).is_file()


def make_kernel_submission(
    preset: str, overrides: dict[str, Any], loaded_at: float, smoke: bool
) -> None:
    settings = load_settings(preset, **overrides)
    competition, stores = find_kernel_inputs(
        Path(os.environ.get("KAGGLE_INPUT_DIR") or "/kaggle/input")
    )
    log.info("Competition files: %s", competition)
    log.info("Attached vector stores: %s", ", ".join(map(str, stores)) or "none")
    as_script = runs_as_script()
    if not as_script:
        log.info("Running in one process, because workers cannot import a notebook cell's code.")
    out = Path("run")
    run = train(
        competition,
        out,
        settings,
        vectors=stores,
        stream_vectors=True,
        require_test=True,
        overwrite=(out / "config.toml").is_file(),  # Only ever the kernel's own earlier run.
        workers=None if as_script else 1,
        started=process_start() if as_script else loaded_at,
    )
    if smoke:
        write_text(Path(SMOKE_MARKER), "This run used a few thousand rows. Do not submit it.\n")
    with atomic_path(Path("submission.csv")) as partial:
        shutil.copyfile(run.path / "submission.csv", partial)
    print(run.summary())


def run_kernel(
    preset: str, overrides: dict[str, Any], loaded_at: float, *, smoke: bool = False
) -> None:
    """Write submission.csv and run/ into the current folder, or exit with a non-zero code."""
    log.handlers.clear()  # A notebook keeps those of the cell's last run.
    log_to_console()
    try:
        make_kernel_submission(preset, overrides, loaded_at, smoke)
    except (InputError, RunError, OSError) as error:
        log.error("%s", error)
        if Path("submission.csv").exists():
            log.error("The submission.csv in this folder is from an earlier run.")
        raise SystemExit(2 if isinstance(error, InputError) else 1) from None


if __name__ == "__main__":
    run_kernel(KERNEL_PRESET, KERNEL_SETTINGS, KERNEL_LOADED_AT, smoke=KERNEL_IS_SMOKE_TEST)
