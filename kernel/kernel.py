"""Quora Insincere Questions with a Hierarchical Attention Network, as one Kaggle kernel.

Run it as a script, or paste it into a notebook cell. It reads the competition's files under
/kaggle/input (or $KAGGLE_INPUT_DIR), and writes submission.csv and run/ where it runs.
`quora-han bundle` builds this file anew each time. For a short kernel to read, see starter.py.
"""

# Any preset of core/presets.py below, and any settings of core/settings.py that override it.
KERNEL_PRESET = "ensemble"
KERNEL_SETTINGS = {
    "time_budget": 6900,
}
COMPETITION = "quora-insincere-questions-classification"


def my_network(vectors, mask, *, units):
    """Your own network: vectors (texts, words, dim) and mask (texts, words) -> (texts, features).

    To train it alone, choose the preset "standard" and add "model": "mine" to the settings.
    A setting reaches every member of "ensemble", so to blend it with the HAN, add this instead:
    "members": [{"model": "han"}, {"model": "mine"}]. Keyword-only parameters are settings.
    """
    from keras import layers  # Import it here, so that it loads after the process is set up.

    return layers.Bidirectional(layers.LSTM(units))(vectors, mask=mask)


KERNEL_NETWORKS = {"mine": my_network}


# The loader =======================================================================================

import sys
import tempfile
import time
from pathlib import Path

# Where any plug-ins were when this was bundled. Their text is below, under plugins/.
KERNEL_PLUGINS = []
FILES = {}  # The text of each file, by its path. The rest of the kernel fills it in.


def unpack_files():
    """Write FILES to a temporary folder, from which this process and its workers import them."""
    global unpacked  # Tracebacks need the folder, so it lasts until the exit or a cell's next run.
    unpacked = tempfile.TemporaryDirectory(prefix="kernel-", ignore_cleanup_errors=True)
    folder = Path(unpacked.name)
    for name, text in FILES.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text.removeprefix("\n"), encoding="utf-8")
    sys.path.insert(0, str(folder))
    return folder


def forget_other_copies():
    """Drop any copy of the package that is loaded: an installed one, or this cell's last."""
    for name in list(sys.modules):
        if name.partition(".")[0] == "quora_han":
            del sys.modules[name]


def main():
    """Unpack the modules, and run their entry with the choices above."""
    loaded_at = time.monotonic()
    forget_other_copies()
    folder = unpack_files()
    from quora_han.kaggle.kernel import Kernel, make_submission, run_kernel

    plugins = [folder / name for name in FILES if name.startswith("plugins/")]
    kernel = Kernel(COMPETITION, KERNEL_PRESET, KERNEL_SETTINGS, KERNEL_NETWORKS, plugins)
    has_file = Path(globals().get("__file__", "")).is_file()
    run_kernel(make_submission, kernel, loaded_at, has_file=has_file)


# The files, word for word =========================================================================
#
#  Line  File
#   176  quora_han/__init__.py
#   269  quora_han/core/__init__.py
#   273  quora_han/core/cache.py
#   302  quora_han/core/code_digest.py
#   380  quora_han/core/config.py
#   695  quora_han/core/errors.py
#   764  quora_han/core/files.py
#   928  quora_han/core/logs.py
#  1103  quora_han/core/plugins.py
#  1350  quora_han/core/presets.py
#  1506  quora_han/core/process.py
#  1636  quora_han/core/ragged.py
#  1685  quora_han/core/settings.py
#  2581  quora_han/core/watchdog.py
#  2633  quora_han/data/__init__.py
#  2637  quora_han/data/columns.py
#  3018  quora_han/data/corpus.py
#  3345  quora_han/data/dataset.py
#  3670  quora_han/data/delimited.py
#  4034  quora_han/data/identities.py
#  4096  quora_han/data/input_files.py
#  4353  quora_han/data/inputs.py
#  4589  quora_han/data/language.py
#  4634  quora_han/data/preview.py
#  4837  quora_han/data/prose.py
#  5177  quora_han/data/questions.py
#  5440  quora_han/data/record_tables.py
#  5737  quora_han/data/rows.py
#  5987  quora_han/data/side_columns.py
#  6173  quora_han/data/streams.py
#  6302  quora_han/data/submission.py
#  6667  quora_han/data/table_files.py
#  6937  quora_han/data/tables.py
#  7069  quora_han/data/targets.py
#  7250  quora_han/data/text_rules.py
#  7659  quora_han/data/vector_files.py
#  7867  quora_han/data/vector_formats.py
#  8338  quora_han/data/vector_lookup.py
#  8578  quora_han/data/vector_sets.py
#  8821  quora_han/data/vector_store.py
#  9163  quora_han/data/workbook.py
#  9241  quora_han/kaggle/__init__.py
#  9245  quora_han/kaggle/kernel.py
#  9514  quora_han/models/__init__.py
#  9518  quora_han/models/bayes.py
#  9574  quora_han/models/catalog.py
#  9628  quora_han/models/dense_layer.py
#  9745  quora_han/models/devices.py
#  9780  quora_han/models/encoder_cache.py
#  9905  quora_han/models/encoder_sources.py
# 10050  quora_han/models/encoder_torch.py
# 10118  quora_han/models/encoders.py
# 10302  quora_han/models/features.py
# 10641  quora_han/models/frozen.py
# 10706  quora_han/models/learner.py
# 10954  quora_han/models/linear.py
# 11240  quora_han/models/linear_fit.py
# 11439  quora_han/models/neural/__init__.py
# 11455  quora_han/models/neural/backend.py
# 11624  quora_han/models/neural/engine.py
# 12013  quora_han/models/neural/fit.py
# 12247  quora_han/models/neural/layers.py
# 12593  quora_han/models/neural/learner.py
# 12715  quora_han/models/neural/networks.py
# 13113  quora_han/models/neural/probe.py
# 13182  quora_han/models/neural/recurrent.py
# 13703  quora_han/models/penalty.py
# 13781  quora_han/models/row_features.py
# 13926  quora_han/models/sentence_encoder.py
# 14115  quora_han/models/table.py
# 14333  quora_han/models/transformer.py
# 14432  quora_han/models/transformer_torch.py
# 14983  quora_han/tasks/__init__.py
# 14987  quora_han/tasks/binary.py
# 15202  quora_han/tasks/blend.py
# 15348  quora_han/tasks/catalog.py
# 15513  quora_han/tasks/classification.py
# 15907  quora_han/tasks/label_cells.py
# 16227  quora_han/tasks/labels.py
# 16405  quora_han/tasks/metrics.py
# 16599  quora_han/tasks/multiclass.py
# 16810  quora_han/tasks/multilabel.py
# 16944  quora_han/tasks/numbers.py
# 17052  quora_han/tasks/regression.py
# 17390  quora_han/tasks/regression_metrics.py
# 17511  quora_han/tasks/task.py
# 17909  quora_han/training/__init__.py
# 17913  quora_han/training/folder.py
# 18132  quora_han/training/jobs.py
# 18346  quora_han/training/plan.py
# 18532  quora_han/training/prepare.py
# 18832  quora_han/training/records.py
# 19082  quora_han/training/results.py
# 19404  quora_han/training/scheduler.py
# 19705  quora_han/training/stages.py
# 19963  quora_han/training/teaching.py
# 20158  quora_han/training/workers.py

FILES["quora_han/__init__.py"] = r'''
"""A Hierarchical Attention Network pipeline for Quora's insincere questions.

Names load on first use, so that importing the package, and `--help`, stay quick.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

# Type checkers and editors read these imports. At run time, `__getattr__` stands in for them.
if TYPE_CHECKING:
    from quora_han.analysis.comparison import compare
    from quora_han.analysis.evaluation import evaluate
    from quora_han.analysis.explain import explain
    from quora_han.analysis.mistakes import explain_mistakes
    from quora_han.analysis.notebooks import answer_table, question_table, start_notebook
    from quora_han.analysis.report import write_report
    from quora_han.classifier import HANClassifier
    from quora_han.core.config import load_settings
    from quora_han.core.errors import InputError, RunError
    from quora_han.core.plugins import add_loss, add_network, add_text_rule, load_plugin
    from quora_han.core.settings import Settings
    from quora_han.regressor import HANRegressor
    from quora_han.serving.model import load_model
    from quora_han.training.export import export_model
    from quora_han.training.local import train
    from quora_han.training.run import Run, load_run

# The module that defines each public name.
HOMES = {
    "HANClassifier": "classifier",
    "HANRegressor": "regressor",
    "InputError": "core.errors",
    "Run": "training.run",
    "RunError": "core.errors",
    "Settings": "core.settings",
    "add_loss": "core.plugins",
    "add_network": "core.plugins",
    "add_text_rule": "core.plugins",
    "answer_table": "analysis.notebooks",
    "compare": "analysis.comparison",
    "evaluate": "analysis.evaluation",
    "explain": "analysis.explain",
    "explain_mistakes": "analysis.mistakes",
    "export_model": "training.export",
    "load_model": "serving.model",
    "load_plugin": "core.plugins",
    "load_run": "training.run",
    "load_settings": "core.config",
    "question_table": "analysis.notebooks",
    "start_notebook": "analysis.notebooks",
    "train": "training.local",
    "write_report": "analysis.report",
}
__all__ = [
    "HANClassifier",
    "HANRegressor",
    "InputError",
    "Run",
    "RunError",
    "Settings",
    "add_loss",
    "add_network",
    "add_text_rule",
    "answer_table",
    "compare",
    "evaluate",
    "explain",
    "explain_mistakes",
    "export_model",
    "load_model",
    "load_plugin",
    "load_run",
    "load_settings",
    "question_table",
    "start_notebook",
    "train",
    "write_report",
]


def __getattr__(name: str) -> Any:
    """Import a public name's module when the name is asked for."""
    if name not in HOMES:
        raise AttributeError(f"module 'quora_han' has no attribute {name!r}")
    return getattr(import_module(f"quora_han.{HOMES[name]}"), name)


def __dir__() -> list[str]:
    """The public names, for tab completion."""
    return __all__
'''

FILES["quora_han/core/__init__.py"] = r'''
"""What every other package uses: errors, files, the log, settings and plug-ins."""
'''

FILES["quora_han/core/cache.py"] = r'''
"""The user's cache, which holds vector stores, downloads and encodings. It is safe to delete."""

import os
import sys
from pathlib import Path

LOCAL_CACHE = Path(".cache")  # Earlier releases kept one in each working folder.


def user_cache() -> Path:
    """$QUORA_HAN_CACHE, or else the platform's usual place, or `.cache` if that is read-only."""
    if named := os.environ.get("QUORA_HAN_CACHE"):
        return Path(named).expanduser().absolute()
    usual = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    # Unlike Path's own method, this does not fail for a user who has no home folder.
    caches = os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or usual)  # noqa: PTH111
    folder = Path(caches, "quora-han").absolute()
    nearest = next(place for place in (folder, *folder.parents) if os.access(place, os.F_OK))
    is_usable = not caches.startswith("~") and nearest.is_dir() and os.access(nearest, os.W_OK)
    return folder if is_usable else LOCAL_CACHE.absolute()


def cached_path(name: str) -> Path:
    """Where the entry `name` belongs: in the user's cache, unless this folder's own has it."""
    local = LOCAL_CACHE / name
    return local if local.exists() else user_cache() / name
'''

FILES["quora_han/core/code_digest.py"] = r'''
"""A digest of a function's code, by which a run notices that its plug-in has been edited."""

import ast
import hashlib
import inspect
from collections.abc import Callable
from typing import Any


def code_digest(function: Callable[..., Any]) -> str:
    """A digest of the function and of all that it uses in its own file, or "" without its source.

    Comments, docstrings, layout and the rest of the file do not count. Nor do the defaults of the
    function's settings, since a run records the values that it used.
    """
    function = inspect.unwrap(function)
    try:
        lines, _ = inspect.findsource(function)
        module = ast.parse("".join(lines))
        first_line = function.__code__.co_firstlineno
    except (OSError, TypeError, SyntaxError, AttributeError):
        return ""
    own = [
        node
        for node in ast.walk(module)
        if isinstance(node, ast.FunctionDef | ast.Lambda)
        and first_line in (part.lineno for part in (node, *getattr(node, "decorator_list", ())))
    ]
    if not own:
        return ""
    own[0].args.kw_defaults = []
    body = own[0].body if isinstance(own[0].body, list) else [own[0].body]
    code = [own[0].args, *body]
    others = [statement for statement in module.body if own[0] not in ast.walk(statement)]
    return hashlib.sha256(repr(outline(code + used_by(code, others))).encode()).hexdigest()


def used_by(code: list[Any], statements: list[ast.stmt]) -> list[ast.stmt]:
    """The statements that define a name which `code` uses, directly or through another of them."""
    used: list[ast.stmt] = []
    while True:
        nodes = (node for part in (*code, *used) for node in ast.walk(part))
        names = {node.id for node in nodes if isinstance(node, ast.Name)}
        found = [statement for statement in statements if names & defined_names(statement)]
        if len(found) == len(used):
            return found
        used = found


def defined_names(statement: ast.stmt) -> set[str]:
    """The names that a statement defines, or whose content it assigns to."""
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return {statement.name}
    if isinstance(statement, ast.Assign):
        targets = statement.targets
    elif isinstance(statement, ast.AnnAssign | ast.AugAssign):
        targets = [statement.target]
    else:
        return set()
    return {node.id for one in targets for node in ast.walk(one) if isinstance(node, ast.Name)}


def outline(code: Any) -> Any:
    """Code as nested lists. Empty fields are left out, as each version of Python adds some."""
    if isinstance(code, list):
        return [outline(part) for part in code if not is_docstring(part)]
    if not isinstance(code, ast.AST):
        return code
    fields = ((name, value) for name, value in ast.iter_fields(code) if value not in (None, []))
    return [type(code).__name__, *((name, outline(value)) for name, value in fields)]


def is_docstring(node: object) -> bool:
    """Whether a statement is a bare constant, which does nothing."""
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
'''

FILES["quora_han/core/config.py"] = r'''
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
'''

FILES["quora_han/core/errors.py"] = r'''
"""The two kinds of failure that users see without a traceback, and helpers for messages.

A message names the file and the line, gives the cause, and ends with the remedy. Its wording may
depend on the caller: a command, a program or a notebook.
"""

import sys
from collections.abc import Sequence
from contextvars import ContextVar

BRIEF_CHARACTERS = 60
STEM_CHARACTERS = 56  # Leaves room for a number within the 64 characters of a member's name.

# The command line that is running. It is None in a user's own program, whose arguments we must
# not record.
COMMAND: ContextVar[list[str] | None] = ContextVar("command", default=None)


class RunError(Exception):
    """The work failed for a reason outside the user's input. The exit code is 1."""


class InputError(ValueError):
    """A fault in the user's files or options. The exit code is 2."""


def brief_repr(value: str) -> str:
    """A value from a file, short and safe enough for a message."""
    if len(value) > BRIEF_CHARACTERS:
        value = value[:BRIEF_CHARACTERS] + "..."
    return repr(value)


def brief_list(names: Sequence[str], most: int = 8) -> str:
    """The first `most` names, and a count of the rest: "a, b and 3 more"."""
    listed = ", ".join(names[:most])
    if len(names) > most:
        return f"{listed} and {len(names) - most} more"
    return listed


def counted(count: int, singular: str, plural: str = "") -> str:
    """A count with its noun, such as "1 row" or "2,000 rows". The usual plural adds an s."""
    return f"{count:,} {singular if count == 1 else plural or f'{singular}s'}"


def option_name(name: str) -> str:
    """A flag as this caller would write it: on the command line, or as an argument in Python."""
    return f"--{name}" if COMMAND.get() else f"{name}=True (--{name})"


def in_notebook() -> bool:
    """Whether this process is a notebook's kernel. It never imports IPython to find out."""
    if "IPython" not in sys.modules:
        return False
    return hasattr(sys.modules["IPython"].get_ipython(), "kernel")


def unused_name(stem: str, taken: set[str]) -> str:
    """The first of `stem`, `stem-2`, `stem-3` and so on that is not taken."""
    name = stem
    number = 1
    while name in taken:
        number += 1
        name = f"{stem[:STEM_CHARACTERS]}-{number}"
    return name
'''

FILES["quora_han/core/files.py"] = r'''
"""Files that appear whole or not at all, their format versions, and one writer for a folder."""

import hashlib
import json
import os
import re
import shutil
import sys
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

from quora_han.core.errors import InputError

Json = dict[str, Any]

STDOUT_DESCRIPTOR = 1
# The paths of a descriptor that the shell has opened already, as in `--out /dev/fd/3 3>>FILE`.
OPEN_DESCRIPTOR = re.compile(r"/dev/(std(out|err)|fd/\d+)|/proc/[\w-]+/fd/\d+")


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yield a temporary name beside `path`, and rename it to `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".partial-{uuid.uuid4().hex[:8]}-{path.name}")
    try:
        yield partial
        # Without this, a power cut could keep the rename and lose the content.
        with partial.open("r+b") as written:
            os.fsync(written.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Write UTF-8 text, whole or not at all."""
    with atomic_path(path) as partial:
        partial.write_text(text, encoding="utf-8")


def write_json(path: Path, content: object) -> None:
    """Write JSON, whole or not at all. NaN and infinity are refused, as JSON has neither."""
    write_text(path, json.dumps(content, indent=1, allow_nan=False) + "\n")


def check_version(path: Path, found: object, supported: int) -> None:
    """Refuse a file whose `format_version` is not a whole number from 1 to `supported`."""
    if not isinstance(found, int) or found < 1:
        raise InputError(f"{path}: no valid format_version. Restore the file, or make it again.")
    if found > supported:
        raise InputError(
            f"{path}: format_version {found} is newer than this release reads ({supported}). "
            "Upgrade quora-han."
        )


def read_versioned_json(path: Path, supported: int, data: bytes | None = None) -> Json:
    """A JSON object, with its version checked. Pass `data` if the file's bytes are in memory."""
    try:
        content = json.loads(path.read_bytes() if data is None else data)
    except (OSError, ValueError) as error:
        raise InputError(f"{path}: cannot be read ({error}). Restore it, or remake it.") from None
    version = content.get("format_version") if isinstance(content, dict) else None
    check_version(path, version, supported)
    return content


def file_digest(path: Path) -> str:
    """The SHA-256 of a file's bytes."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def visible_files(folder: Path, pattern: str = "*") -> list[Path]:
    """The folder's files in order, without the hidden ones that systems and editors leave."""
    return sorted(
        path
        for path in folder.glob(pattern)
        if path.is_file() and not any(part[0] == "." for part in path.relative_to(folder).parts)
    )


def remove_all(paths: Iterable[Path]) -> None:
    """Remove files and whole folders, where they exist. A link is removed, and never followed."""
    for path in paths:
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)


@contextmanager
def folder_lock(folder: Path, *, wait: bool = False) -> Iterator[None]:
    """Create `folder` and be its only writer. The system frees the lock if the process dies.

    If another process holds the lock, `wait` chooses between waiting for it and refusing.
    """
    import fcntl  # Not at the top: Windows lacks it, and serving takes no lock.

    try:
        folder.mkdir(parents=True, exist_ok=True)
        TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(
            f"{folder}: cannot be made a folder to write in ({error.strerror}). "
            "Choose another place."
        ) from None
    mode = fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, mode)
        except BlockingIOError:
            raise InputError(
                f"{folder}: another command is writing here. Wait for it, or choose another folder."
            ) from None
        yield
    finally:
        os.close(descriptor)


def is_stdout(path: Path) -> bool:
    """Whether `path` is `-`, or any name for what the standard output is connected to."""
    if str(path) == "-":
        return True
    return path.exists() and os.path.samestat(path.stat(), os.fstat(STDOUT_DESCRIPTOR))


def is_stream(path: Path) -> bool:
    """Whether `path` is a pipe, a device or an open descriptor, which must never be replaced."""
    is_special = path.exists() and not path.is_file()
    return is_special or is_stdout(path) or bool(OPEN_DESCRIPTOR.fullmatch(str(path)))


@contextmanager
def user_output(path: Path) -> Iterator[IO[bytes]]:
    """Open the place that the user named for a result: the standard output, a stream or a file.

    A file appears whole or not at all, and a link to one stays a link.
    """
    if is_stdout(path):
        sys.stdout.flush()
        with open(STDOUT_DESCRIPTOR, "wb", closefd=False) as file:
            yield file
    elif is_stream(path):
        with path.open("ab") as file:
            yield file
    else:
        with atomic_path(path.resolve()) as partial, partial.open("wb") as file:
            yield file


def write_output(path: Path, text: str) -> None:
    """Write UTF-8 text to the place that the user named for it."""
    with user_output(path) as file:
        file.write(text.encode())
'''

FILES["quora_han/core/logs.py"] = r'''
"""What a run shows while it works: the log, progress bars and the cost of each stage.

`log` hands each record to the current listeners: stderr by default, and during training the
run's own log file too. Each thread has its own listeners, so two runs keep their logs apart.
"""

import io
import logging
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from tqdm import tqdm

from quora_han.core.errors import in_notebook
from quora_han.core.process import PROCESS_IS_OURS

# A bar that is advanced by hand. Only tqdm's type stubs let it take a type argument.
if TYPE_CHECKING:
    ProgressBar = tqdm[NoReturn]
else:
    ProgressBar = tqdm

Listener = Callable[[logging.LogRecord], None]
StageCosts = dict[str, dict[str, float]]  # By stage, its "seconds" and "peak_memory_gib".

LOGGER_NAME = "quora_han"  # A program sets its own level and handlers on the logger of this name.
LOGGED_PROGRESS_SECONDS = 30
# Control characters other than tab and line feed, the marks that reorder text, and surrogates.
UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Spell out the characters that a terminal would obey instead of showing."""
    return UNPRINTABLE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def log_line(record: logging.LogRecord) -> str:
    """A record as a line: the time of day, the level if it is a warning or worse, the message."""
    message = record.getMessage()
    if record.levelno >= logging.WARNING:
        message = f"{record.levelname.lower()}: {message}"
    return printable(f"{time.strftime('%H:%M:%S')} {message}")


def log_to_stderr(record: logging.LogRecord) -> None:
    """Write to stderr, unless the program has given the `quora_han` logger a handler."""
    logger = logging.getLogger(LOGGER_NAME)
    if record.levelno < logger.level:
        return
    if logger.handlers:
        logger.handle(record)
    else:
        tqdm.write(log_line(record), file=sys.stderr)  # Unlike `print`, it keeps a bar intact.


LISTENERS: ContextVar[tuple[Listener, ...]] = ContextVar("listeners", default=(log_to_stderr,))


class RoutedLog(logging.Logger):
    """A logger outside `logging`'s registry, so that it changes nothing in a program's set-up."""

    def handle(self, record: logging.LogRecord) -> None:
        """Pass the record to each of this thread's listeners."""
        for listener in LISTENERS.get():
            listener(record)


log = RoutedLog(LOGGER_NAME)


@contextmanager
def log_only_to(*listeners: Listener) -> Iterator[None]:
    """Within the block, this thread's log goes to these listeners. With none, it is silent."""
    token = LISTENERS.set(listeners)
    try:
        yield
    finally:
        LISTENERS.reset(token)


def tell_reader(record: logging.LogRecord) -> None:
    """The listener for a notebook, which shows stderr as an error: only warnings go there."""
    logger = logging.getLogger(LOGGER_NAME)
    if logger.handlers or record.levelno >= logging.WARNING:
        log_to_stderr(record)
    elif record.levelno >= logger.level:
        print(log_line(record))


def log_suited_to_notebook() -> AbstractContextManager[None]:
    """Within the block, a notebook gets `tell_reader` in place of `log_to_stderr`."""
    listeners = list(LISTENERS.get())
    if in_notebook():
        listeners = [tell_reader if each is log_to_stderr else each for each in listeners]
    return log_only_to(*listeners)


def progress_bar(description: str, total: float | None, **options: Any) -> ProgressBar:
    """A bar on a terminal. Elsewhere redrawing is noise, so long work is logged now and then."""
    if sys.stderr and sys.stderr.isatty():
        return tqdm(desc=description, total=total, leave=False, **options)
    options.update(delay=LOGGED_PROGRESS_SECONDS, mininterval=LOGGED_PROGRESS_SECONDS)
    return LoggedBar(desc=description, total=total, file=io.StringIO(), **options)


class LoggedBar(ProgressBar):
    """A bar that writes a line of the log in place of drawing itself."""

    monitor_interval = 0  # tqdm's own thread would write to another thread's listeners.

    def display(self, msg: str | None = None, pos: int | None = None) -> bool:
        """Log the share done and the time left. tqdm calls this in place of writing."""
        spent = self.format_dict["elapsed"]
        gone = f"{self.format_interval(spent)} gone"
        if self.disable:  # It is being closed.
            return False
        if self.total and self.n > 0:
            left = self.format_interval(spent * max(self.total / self.n - 1, 0))
            log.info(f"{self.desc}: {self.n / self.total:.0%}, {gone}, about {left} left")
        else:
            log.info(f"{self.desc}: {gone}")
        return True


class NotebookBar(ProgressBar):
    """A bar for a notebook, which counts from 0 to 1. It is plain HTML, and needs no widgets."""

    def __init__(self, **options: Any) -> None:
        from IPython.display import display

        self.output = display({"text/plain": ""}, raw=True, display_id=True)
        super().__init__(file=io.StringIO(), **options)

    def display(self, msg: str | None = None, pos: int | None = None) -> bool:
        """Redraw the bar in its cell. tqdm calls this in place of writing to a terminal."""
        text = str(self)
        html = f'<progress value="{self.n:.3f}" style="width: 40%"></progress> {escape(text)}'
        self.output.update({"text/html": html, "text/plain": text}, raw=True)
        return True


@contextmanager
def stage(name: str, costs: StageCosts) -> Iterator[None]:
    """Log the seconds and the peak memory that the block took, and record them in `costs`."""
    if PROCESS_IS_OURS.is_set():
        with suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")  # Restarts Linux's count of the peak.
    start = time.perf_counter()
    yield
    seconds = time.perf_counter() - start
    peak = peak_memory_gib()
    costs[name] = {"seconds": round(seconds, 3), "peak_memory_gib": round(peak, 3)}
    log.info("%s: %.1f s, peak memory %.2f GiB", name, seconds, peak)


def peak_memory_gib() -> float:
    """This process's peak resident memory. On Linux, `stage` can restart the count."""
    import resource  # Not at the top: Windows lacks it, and serving measures no memory.

    lifetime_peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    if sys.platform == "darwin":
        return lifetime_peak / 2**30  # macOS counts bytes, and Linux KiB.
    found = re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())
    kibibytes = int(found[1]) if found else lifetime_peak
    return kibibytes / 2**20
'''

FILES["quora_han/core/plugins.py"] = r'''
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
'''

FILES["quora_han/core/presets.py"] = r'''
"""The named starting points. Each lists where it differs from the defaults of `Settings`.

Those defaults are the `han` preset. `quick` and the last three presets start from a pretrained
encoder, which the Quora contest bars. `docs/scores.md` has the evidence for the values.
"""

from quora_han.core.files import Json
from quora_han.core.settings import SIDE_MODEL

# What every preset but `han` has.
BETTER_BASICS: Json = {
    "punctuation": True,
    "normalize": True,
    "prose": True,
    "threshold": "smooth",
    "max_words": "auto",
    "max_sentences": "auto",
}
# What every network over word vectors has, but for `han`.
BETTER_NETWORK = BETTER_BASICS | {
    "case_fallback": True,
    "count_features": True,
    "spatial_dropout": "auto",
    "epochs": "auto",
    "batch_size": "auto",
    "learning_rate": 0.003,
    "schedule": "one_cycle",
    "positive_weight": 1.0,
}

# A HAN with max pooling beside attention, and an n-gram CNN.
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

# A flat BiLSTM in first place's style. It spells out `cnn` and `dropout`, because as a member of
# an ensemble it would inherit those of `STANDARD`.
BILSTM = BETTER_NETWORK | {
    "model": "flat",
    "cell": "lstm",
    "units": 128,
    "cnn": "none",
    "cnn_filters": 128,
    "dropout": 0.0,
}

# Logistic regression on words, word pairs and character n-grams.
TFIDF = BETTER_BASICS | {"model": "linear", "linear_c": "auto", "positive_weight": 1.0}

# A linear layer on a sentence encoder that is not trained.
FROZEN = TFIDF | {"model": "frozen"}

# Naive Bayes on the same features. It errs in other ways than `TFIDF`, and believes rare words.
BAYES = TFIDF | {"model": "bayes", "name": "bayes", "blend_weight": 0.2}

# The model of the side columns, which joins any run that has some.
SIDE: Json = {
    "model": SIDE_MODEL,
    "linear_c": "auto",
    "positive_weight": 1.0,
    "seeds": 1,
    "teacher": (),
    "in_blend": True,
}

# A good model in the first minute: it needs no word vectors, and trains no network.
# Where rows are too few to tell which member is better, it is nearly always the encoder.
QUICK = FROZEN | {
    "members": [
        {"name": "frozen", "blend_weight": 0.8},
        TFIDF | {"name": "tfidf", "blend_weight": 0.2},
    ]
}

# The best members come first, because a time budget cuts from the end.
ENSEMBLE = STANDARD | {
    "vectors": ("auto", "paragram?"),
    "vector_weights": (0.7, 0.3),
    "vector_merge": "scaled",
    "members": [
        {"name": "han"},
        TFIDF | {"name": "tfidf"},
        BILSTM | {"name": "bilstm", "seeds": "auto"},
        {"name": "han-lstm", "seeds": "auto", "cell": "lstm"},
        BILSTM | {"name": "bigru", "seeds": "auto", "cell": "gru", "units": 96},
    ],
}

# A pretrained encoder, fine-tuned.
TRANSFORMER = BETTER_BASICS | {
    "model": "transformer",
    "epochs": "auto",
    "batch_size": "auto",
    "learning_rate": 0.0001,
    "schedule": "one_cycle",
    "dropout": 0.0,
    "positive_weight": 1.0,
}
# As a teacher, the transformer weighs 7 against the 3 of the other members together.
LEADING_TEACHER = TRANSFORMER | {"name": "transformer", "teaching_weight": 7.0}

# The transformer, blended with the frozen encoder and the first three members of the ensemble.
BEST = ENSEMBLE | {
    "members": [
        LEADING_TEACHER,
        {"name": "han"},
        TFIDF | {"name": "tfidf"},
        FROZEN | {"name": "frozen"},
        BILSTM | {"name": "bilstm"},
    ]
}

# One HAN that predicts alone, after learning from a transformer and from another HAN.
DISTILLED = STANDARD | {
    "members": [
        {"name": "han", "teacher": ("transformer", "first-han")},
        LEADING_TEACHER | {"in_blend": False},
        {"name": "first-han", "teaching_weight": 3.0, "in_blend": False},
    ]
}

PRESETS: dict[str, Json] = {
    "han": {},
    "standard": STANDARD,
    "ensemble": ENSEMBLE,
    "bilstm": BILSTM,
    "tfidf": TFIDF,
    "quick": QUICK,
    "transformer": TRANSFORMER,
    "best": BEST,
    "distilled": DISTILLED,
}


def preset_layer(name: str, metric: str) -> Json:
    """A preset's values. Under log loss, naive Bayes joins a blend that has `TFIDF`.

    That metric pays for every further opinion. The others gain too little for its size.
    """
    preset = PRESETS[name]
    if metric != "log_loss" or "members" not in preset:
        return preset
    members = []
    for member in preset["members"]:
        members += [member, BAYES] if member.get("model") == "linear" else [member]
    return preset | {"members": members}
'''

FILES["quora_han/core/process.py"] = r'''
"""This process and its machine: the set-up for training, and the cores, memory and GPUs at hand.

Nothing here starts TensorFlow.
"""

import ctypes
import gc
import logging
import os
import subprocess
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from itertools import cycle, islice
from pathlib import Path

# A kernel sets this variable to the folder of its mounts, and its workers inherit it.
KERNEL_INPUT = "QUORA_HAN_KERNEL_INPUT"
MAX_WORKERS = 256
WORKER_MEMORY_GIB = 2.0  # What is set aside for each worker process.
DRIVER_TIMEOUT_SECONDS = 30
# A process that seems older than this is misread: a container may report its own uptime beside
# the host's clock ticks.
LONGEST_CREDIBLE_AGE_SECONDS = 600
# The codes of two of glibc's `mallopt` parameters, from malloc.h.
M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3

IMPORTED_AT = time.monotonic()
# Set in the command, the kernel and the workers. A user's own program keeps its process as it was.
PROCESS_IS_OURS = threading.Event()


def configure_process() -> None:
    """Make the process-wide choices of our own processes. Call it before TensorFlow is imported."""
    PROCESS_IS_OURS.set()
    os.environ["KERAS_BACKEND"] = "tensorflow"
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    # oneDNN prepares and keeps a routine for each matrix shape, and ours change with every step.
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")
    # One thread fixes the order of sums, and cores are better spent on whole jobs.
    os.environ["TF_NUM_INTRAOP_THREADS"] = "1"
    logging.getLogger("tensorflow").setLevel(logging.ERROR)
    gc.set_threshold(50_000)  # Importing and tracing make millions of objects that never die.
    # By default glibc hands each freed tensor back to the system, and pays to fault it in again.
    # Other C libraries have no `mallopt`, and on Windows `CDLL` takes no None.
    with suppress(AttributeError, TypeError):
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_THRESHOLD, 2**25)
        libc.mallopt(M_TRIM_THRESHOLD, 2**28)


def process_start() -> float:
    """The start of this process on the `time.monotonic` clock. A time budget counts from it."""
    stat = Path("/proc/self/stat")
    if not stat.exists():
        return IMPORTED_AT
    # The program's name, in brackets, may hold spaces. The start is the 20th field after it.
    fields_after_name = stat.read_bytes().rpartition(b")")[2].split()
    seconds_after_boot = int(fields_after_name[19]) / os.sysconf("SC_CLK_TCK")
    uptime = float(Path("/proc/uptime").read_text().split()[0])
    age = uptime - seconds_after_boot
    if age >= LONGEST_CREDIBLE_AGE_SECONDS:
        return IMPORTED_AT
    return min(IMPORTED_AT, time.monotonic() - age)


def core_count() -> int:
    """The CPU cores that this process may use."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def memory_gib() -> float:
    """The machine's memory, or its container's limit if that is lower."""
    size = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with suppress(OSError, ValueError):  # Without a limit, the file is missing or says "max".
        size = min(size, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return size / 2**30


def ask_driver(*options: str) -> str:
    """What `nvidia-smi` prints with these options, or nothing if it is missing or fails."""
    try:
        command = ["nvidia-smi", *options]
        return subprocess.check_output(command, text=True, timeout=DRIVER_TIMEOUT_SECONDS)
    except (OSError, subprocess.SubprocessError):
        return ""


def visible_gpus() -> list[str]:
    """The names by which CUDA_VISIBLE_DEVICES can pick each NVIDIA GPU that we may use."""
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    if chosen is None:
        return ask_driver("--query-gpu=index", "--format=csv,noheader").split()
    names = [name.strip() for name in chosen.split(",")]
    return [name for name in names if name not in ("", "-1")]


def worker_devices(
    workers: int | None, gpus: Sequence[str], gpu_jobs: int, cpu_jobs: int
) -> list[str]:
    """A device for each worker to start: the name of a GPU, or "" for a CPU core.

    `workers` is how many the user asked for, if any. `gpu_jobs` counts the jobs that can use a
    GPU, and `cpu_jobs` the rest. No worker is started without a job for it.
    """
    use_gpus = bool(gpus) and gpu_jobs > 0
    if workers:
        total = workers
    else:
        total = core_count()
        if use_gpus:  # One for each GPU and one for the CPU's jobs, even on fewer cores.
            total = max(total, len(gpus) + 1)
        fit_in_memory = int(memory_gib() / WORKER_MEMORY_GIB) - 1  # The parent keeps one share.
        total = min(total, max(1, fit_in_memory))
    if not use_gpus:
        return [""] * min(total, gpu_jobs + cpu_jobs)

    # Workers share a GPU only if the user asked for more of them and the CPU has no jobs.
    most_on_gpus = total if workers and not cpu_jobs else len(gpus)
    on_gpus = min(total, gpu_jobs, most_on_gpus)
    on_cpu = min(total - on_gpus, cpu_jobs)
    return list(islice(cycle(gpus), on_gpus)) + [""] * on_cpu
'''

FILES["quora_han/core/ragged.py"] = r'''
"""Rows of different lengths, laid end to end in one array, with no padding.

In the examples, the rows "ab", "" and "cde" are stored as "abcde". Their lengths are [2, 0, 3],
and their offsets are [0, 2, 2, 5].
"""

import numpy as np


def offsets_of(lengths: np.ndarray) -> np.ndarray:
    """Where each row starts, and then where the last one ends: (rows,) -> (rows + 1,)."""
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])


def segment_ids(lengths: np.ndarray) -> np.ndarray:
    """The row of each item: [2, 0, 3] -> [0, 0, 2, 2, 2]."""
    return np.repeat(np.arange(len(lengths)), lengths)


def positions_within(lengths: np.ndarray) -> np.ndarray:
    """The position of each item in its row: [2, 0, 3] -> [0, 1, 0, 1, 2]."""
    starts = np.cumsum(lengths) - lengths
    return np.arange(lengths.sum()) - np.repeat(starts, lengths)


def ragged_take(offsets: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The indices of every item in the chosen rows, and those rows' lengths.

    The rows [2, 0] give the indices [2, 3, 4, 0, 1] and the lengths [3, 2].
    """
    starts = offsets[rows]
    lengths = offsets[rows + 1] - starts
    # An item's index is its place in the result, plus how far its row has moved.
    starts_in_result = np.cumsum(lengths) - lengths
    shifts = np.repeat(starts - starts_in_result, lengths)
    return shifts + np.arange(lengths.sum()), lengths


def split_by_size(items: np.ndarray, sizes: np.ndarray, most: int) -> list[np.ndarray]:
    """Split `items` (n,), in order, into parts whose `sizes` (n,) add up to about `most`.

    A part passes `most` by no more than its first item's size.
    """
    part_of_item = np.cumsum(sizes) // most
    part_starts = np.flatnonzero(np.diff(part_of_item)) + 1
    return np.split(items, part_starts)
'''

FILES["quora_han/core/settings.py"] = r'''
"""Every setting, each declared once: its default, its help, its limits and its traits.

To add a setting, add a field to `RunSettings` or `MemberSettings`, with `kw_only=True` and an
`absent_in_v2` that keeps older files' meaning. Checking, config files, `--set` and
`quora-han settings` all follow from the field.
"""

import codecs
import difflib
import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from enum import Flag, auto
from typing import Any, NamedTuple, Self

from quora_han.core.errors import InputError, unused_name
from quora_han.core.files import Json

MAX_MEMBERS = 200
MAX_SEED = 2**32 - 1  # scikit-learn takes none larger.
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
# How spreadsheets, pandas, R and databases write a missing value.
MISSING_LABELS = ("NA", "N/A", "#N/A", "<NA>", "NaN", "null", "\\N", "?")
MAX_SIDE_COLUMNS = 500
SIDE_MODEL = "table"  # In the setting `model`, the learner that reads side columns.
ENCODER_VECTORS = "encoder"  # In the setting `vectors`, the name for words that `encoder` encodes.
# What `--set` is often given, though it is an option of its own.
COMMAND_OPTIONS = ("workers", "preset", "config", "input", "out", "plugin", "scheduler")
MEMBER_NAME = re.compile(r"[A-Za-z0-9_-]{0,64}")  # It names a folder.
TARGET_RATE = re.compile(r"(precision|recall):(0?\.\d*[1-9]\d*|1(\.0*)?)")  # Above 0, up to 1.
LONE_SURROGATE = re.compile(r"[\ud800-\udfff]")  # No UTF-8 file can hold one.
PLUGIN_HINT = "If a plug-in adds it, pass --plugin FILE.py (in Python, `quora_han.load_plugin`)."

# Every setting's rule, by its key. The fields below fill it, and plug-ins add to it.
SETTING_RULES: dict[str, "Rule"] = {}
# The `AddedPart`s of plug-ins, by the setting that chooses each and then by name.
ADDED_PARTS: dict[str, dict[str, Any]] = {"model": {}, "loss": {}, "text_rules": {}}


class Trait(Flag):
    """What other code needs to know about a setting. `setting_names` lists those with a trait."""

    NONE = 0
    # `tune` may vary it. Trials share one corpus, one set of vectors, one encoder and one split,
    # so only a single value that is read while a fold trains can have this trait.
    SEARCHABLE = auto()
    # It does not change a network's traced graph, so members that differ in it share a graph.
    UNTRACED = auto()
    # It says how a table is read, so it may be set again for a file that is scored after training.
    READING = auto()
    # The same for how labels are read, in a labelled file that is scored after training.
    LABELS = auto()
    # An exported model stores it once, or for each member.
    EXPORTED_FOR_RUN = auto()
    EXPORTED_FOR_MEMBER = auto()


class Group(NamedTuple):
    """The settings that are listed under one heading."""

    heading: str
    note: str = ""
    see: str = ""  # A page of docs/ that says more.


RUN = Group("The whole run", "These cannot differ between members.")
TEXT = Group("A member and its text")
VECTORS = Group("Vectors")
NETWORK = Group("The network")
TRANSFORMER = Group("A pretrained encoder, and teaching", see="transformers.md")
TRAINING = Group("Training")
PLUGINS = Group("Added by plug-ins", see="extending.md#settings")


class UnchosenName(str):
    """A column's default name. It equals the plain string, but shows that no user asked for it."""


class RefusedValueError(Exception):
    """A check raises this with what it would accept, such as "true or false"."""


def check_by_kind(rule: "Rule", value: Any) -> Any:
    """The usual check of one value: a number in range, one of the choices, text or a bool."""
    if value in rule.words:
        return value
    if rule.kind in (int, float):
        low, high = rule.within
        is_number = type(value) in (int, float)  # `isinstance` would let True pass for 1.
        if is_number and low <= value <= high and rule.kind(value) == value:
            return rule.kind(value)
        number = "a whole number" if rule.kind is int else "a number"
        raise RefusedValueError(f"{number} from {low} to {high}")
    if rule.one_of is not None:
        if value in rule.one_of:
            return value
        choices = ", ".join(rule.one_of) or "the names that plug-ins add"
        raise RefusedValueError(f"one of {choices}")
    if not isinstance(value, rule.kind) or LONE_SURROGATE.search(str(value)):
        raise RefusedValueError("true or false" if rule.kind is bool else "text")
    return value


def check_threshold(rule: "Rule", value: Any) -> Any:
    """Also accept any rate to aim for, such as `precision:0.95`."""
    if TARGET_RATE.fullmatch(str(value)):
        return value
    return check_by_kind(rule, value)


def check_label(rule: "Rule", value: Any) -> str:
    """Labels are compared as text, so 1 means "1" and True means "true"."""
    if isinstance(value, int):
        value = str(value).lower()
    return check_by_kind(rule, value)


def check_separator(rule: "Rule", value: Any) -> str:
    """Accept any text but none at all, which could part nothing."""
    if not check_by_kind(rule, value):
        raise RefusedValueError("auto, none, or the text between two labels (quote a space)")
    return value


def check_encoding(rule: "Rule", value: Any) -> str:
    """Accept a codec that turns bytes into text, which `rot13` and `base64` do not."""
    name = check_by_kind(rule, value)
    try:
        is_text_encoding = isinstance(codecs.decode("a".encode(name), name), str)
    except (LookupError, ValueError):
        is_text_encoding = False
    if not is_text_encoding:
        raise RefusedValueError("the name of a text encoding, such as utf-8, cp1252 or utf-16")
    return name


def check_member_name(rule: "Rule", value: Any) -> str:
    """Accept a name that is safe as the name of a folder."""
    name = check_by_kind(rule, value)
    if not MEMBER_NAME.fullmatch(name):
        raise RefusedValueError("up to 64 letters, digits, hyphens and underscores")
    return name


@dataclass(frozen=True)
class Rule:
    """All that is known about one setting."""

    group: Group
    default: Any
    help: str
    kind: type  # Of the value, or of each value in a list.
    see: str = ""  # A page of docs/ that says more.
    traits: Trait = Trait.NONE

    # What it accepts.
    within: tuple[float, float] = (-math.inf, math.inf)
    one_of: tuple[str, ...] | None = None
    words: tuple[str, ...] = ()  # Allowed in place of a number or a bool.
    each: tuple[int, int] | None = None  # For a list: the fewest and the most values.
    several: bool = False  # One value, or else a list of them.
    check: Callable[["Rule", Any], Any] = check_by_kind

    # What older files mean. A run must keep its meaning, whatever the presets have become.
    absent_in_v1: Any = None  # Its value if a version 1 file lacks it.
    absent_in_v2: Any = None  # The same for a stored version 2 file, and so for version 1 too.
    v1_stand_in: tuple[Any, Any] | None = None  # A value that version 1 lacks, and what it had.


def setting(group: Group, default: Any, help: str, *, kw_only: bool = False, **rule: Any) -> Any:
    """A dataclass field that carries its `Rule`. `kind` is the default's type unless it is given.

    `Settings` may be called with positional arguments, so a setting that its first release did
    not have is `kw_only`, and the others keep their places.
    """
    rule.setdefault("kind", type(default))
    metadata = {"rule": Rule(group, default, help, **rule)}
    return field(default=default, kw_only=kw_only, metadata=metadata)


@dataclass(frozen=True)
class RunSettings:
    """What all members of a run share: the data, the folds, the task and the time."""

    folds: int = setting(RUN, 5, "The number of stratified folds.", within=(2, 100))
    fold_seed: int = setting(RUN, 0, "Seeds the split into folds.", within=(0, MAX_SEED))
    train_rows: int = setting(
        RUN, 0, "Use a stratified part of the training rows. 0 is all.", within=(0, 10**9)
    )
    threshold: float | str = setting(
        RUN,
        "auto",
        "The probability that makes a prediction positive. `auto` is the metric's exact optimum "
        "on out-of-fold rows. `smooth`, in every preset but `han`, is the optimum of that curve "
        "smoothed by a logistic kernel 0.25 wide in log-odds, which luck moves less. "
        "`precision:` and `recall:` take any rate to aim for. With many classes, a number or "
        "`precision:` makes `predict` abstain where it is less sure.",
        see="evaluating.md#ask-for-a-precision-or-a-recall",
        kind=float,
        within=(0, 1),
        words=("auto", "smooth", "precision:0.9", "recall:0.9"),
        check=check_threshold,
        absent_in_v1="auto",
        v1_stand_in=("smooth", "auto"),
    )
    time_budget: float = setting(
        RUN,
        0.0,
        "Seconds from the start of the process. 0 is no limit.",
        see="running.md",
        within=(0, 10**7),
    )
    id_column: str = setting(
        RUN,
        "qid",
        "The column of ids. Empty numbers the rows. Outputs call it `qid`, unless a sample "
        "submission names it. The default follows from the tables.",
        see="tasks.md#what-is-chosen-for-you",
        traits=Trait.READING | Trait.EXPORTED_FOR_RUN,
    )
    text_column: str | tuple[str, ...] = setting(
        RUN,
        "question_text",
        "The column of texts. Several are joined by a blank line. The default follows from the "
        "tables.",
        see="tasks.md#what-is-chosen-for-you",
        traits=Trait.READING | Trait.EXPORTED_FOR_RUN,
        several=True,
    )
    label_column: str | tuple[str, ...] = setting(
        RUN,
        UnchosenName("target"),
        "The column of labels. Several are labels of 0 and 1, or a regression's targets, or with "
        "`task=multiclass` one-hot classes. The default follows from the tables.",
        see="tasks.md#what-is-chosen-for-you",
        traits=Trait.LABELS | Trait.EXPORTED_FOR_RUN,
        kind=str,
        several=True,
    )
    positive_label: str = setting(
        RUN,
        "1",
        "Which of two classes is the positive one. The default follows from the tables.",
        see="tasks.md#what-is-chosen-for-you",
        check=check_label,
    )
    encoding: str = setting(
        RUN,
        "utf-8",
        "The text encoding of the tables.",
        traits=Trait.READING | Trait.EXPORTED_FOR_RUN,
        check=check_encoding,
    )
    tensorboard: bool = setting(RUN, False, "Write each fold's curves and graph for TensorBoard.")
    task: str = setting(
        RUN,
        "auto",
        "What the labels are. `auto` follows from the tables.",
        see="tasks.md#what-is-chosen-for-you",
        one_of=("auto", "binary", "multiclass", "multilabel", "regression"),
        kw_only=True,
        absent_in_v1="binary",
        v1_stand_in=("auto", "binary"),
    )
    metric: str = setting(
        RUN,
        "auto",
        "What the run is scored by. `auto` follows from the tables.",
        see="tasks.md#what-is-chosen-for-you",
        traits=Trait.EXPORTED_FOR_RUN,
        one_of=(
            *("auto", "f1", "macro_f1", "accuracy", "auc", "log_loss"),
            *("rmse", "mae", "pearson", "spearman", "qwk"),
        ),
        kw_only=True,
        absent_in_v1="f1",
        v1_stand_in=("auto", "f1"),
    )
    group_column: str = setting(
        RUN, "", "Rows with one value in this column share a fold.", kw_only=True, absent_in_v1=""
    )
    weight_column: str = setting(
        RUN,
        "",
        "The column of each row's weight in the loss, 0 or more.",
        kw_only=True,
        absent_in_v1="",
    )
    identity_weight: float = setting(
        RUN,
        1.0,
        "Multiplies the weight of negative rows that name a built-in group, against bias.",
        see="bias.md#a-remedy",
        within=(0.001, 1000),
        kw_only=True,
        absent_in_v2=1.0,
    )
    header: bool | str = setting(
        RUN,
        "auto",
        "Whether a table's first row names its columns. Without a header, they are called `1`, "
        "`2` and so on. `auto` refuses a header that looks like a row.",
        traits=Trait.READING | Trait.EXPORTED_FOR_RUN,
        kind=bool,
        words=("auto",),
        kw_only=True,
        absent_in_v2="auto",
    )
    quoting: str = setting(
        RUN,
        "auto",
        "How a CSV or TSV quotes.",
        see="inputs.md#quotes",
        traits=Trait.READING,
        one_of=("auto", "double", "none", "backslash"),
        kw_only=True,
        absent_in_v2="auto",
    )
    label_separator: str = setting(
        RUN,
        "auto",
        "What joins several labels in a cell, such as `,`. `auto` follows from the cells, and "
        "`none` takes each cell whole, as the name of one class.",
        see="tasks.md#labels",
        traits=Trait.LABELS | Trait.EXPORTED_FOR_RUN,
        check=check_separator,
        kw_only=True,
        absent_in_v2="auto",
    )
    missing_labels: tuple[str, ...] = setting(
        RUN,
        MISSING_LABELS,
        "The spellings that mean a row has no label, in any letter case. Such a row is set aside, "
        "as is one with an empty class. Your list replaces this one.",
        see="tasks.md#labels",
        traits=Trait.LABELS | Trait.EXPORTED_FOR_RUN,
        kind=str,
        each=(0, 100),
        check=check_label,
        kw_only=True,
        absent_in_v2=MISSING_LABELS,
    )
    pair_columns: tuple[str, ...] = setting(
        RUN,
        (),
        "Two columns of texts that are compared with each other, in place of `text_column`.",
        see="contests.md#pairs",
        traits=Trait.READING | Trait.EXPORTED_FOR_RUN,
        kind=str,
        each=(0, 2),
        kw_only=True,
        absent_in_v2=(),
    )
    feature_columns: tuple[str, ...] = setting(
        RUN,
        (),
        "Side columns of numbers, dates or categories. `auto` takes those that the test file has "
        "too, without ids and free text.",
        see="contests.md#side-columns",
        traits=Trait.EXPORTED_FOR_RUN,
        kind=str,
        each=(0, MAX_SIDE_COLUMNS),
        kw_only=True,
        absent_in_v2=(),
    )
    train_file: str = setting(
        RUN,
        "",
        "The training table's name inside the input folder. Empty finds it by its name.",
        see="contests.md#files",
        kw_only=True,
        absent_in_v2="",
    )
    test_file: str = setting(RUN, "", "The same for the test table.", kw_only=True, absent_in_v2="")
    sample_file: str = setting(
        RUN, "", "The same for the sample submission.", kw_only=True, absent_in_v2=""
    )
    teach_on_test: bool = setting(
        RUN,
        False,
        "Teachers also label the texts of `test.csv`.",
        see="transformers.md#teachers",
        kw_only=True,
        absent_in_v2=False,
    )


@dataclass(frozen=True)
class MemberSettings:
    """What one member of a run asks for: its model, its text rules and how it trains."""

    name: str = setting(
        TEXT,
        "",
        "Names the member in logs and folders, in up to 64 letters, digits, `-` and `_`. Empty "
        "names it after its model.",
        traits=Trait.UNTRACED | Trait.EXPORTED_FOR_MEMBER,
        check=check_member_name,
    )
    model: str = setting(
        TEXT,
        "han",
        "The kind of model, built in or your own. `flat` is one RNN over the whole text, a "
        "width-1 convolution and a maximum. `frozen` is a linear layer on an encoder that is not "
        "trained. `bayes` is naive Bayes on the features of `linear`. `table` reads the side "
        "columns, and joins the run by itself. `outside` marks imported predictions in a blend.",
        see="extending.md",
        one_of=("han", "flat", "linear", "bayes", "frozen", "transformer", SIDE_MODEL, "outside"),
    )
    seed: int = setting(
        TEXT,
        0,
        "Seeds weights, batches and dropout.",
        traits=Trait.SEARCHABLE | Trait.UNTRACED,
        within=(0, MAX_SEED),
    )
    seeds: int | str = setting(
        TEXT,
        1,
        "How many seeds to train, counting up from `seed`.",
        traits=Trait.UNTRACED,
        within=(1, 1000),
        words=("auto",),
    )
    blend_weight: float | str = setting(
        TEXT,
        "auto",
        "If every member has one, the blend starts from these shares, and leaves them only as far "
        "as the rows show better. `auto` starts from equal shares.",
        kind=float,
        within=(0.001, 1000),
        words=("auto",),
        kw_only=True,
        absent_in_v2="auto",
    )
    max_words: int | str = setting(
        TEXT,
        40,
        "Tokens in a sentence. Under `prose` the rest goes on as a new sentence, and otherwise it "
        "is cut.",
        traits=Trait.EXPORTED_FOR_MEMBER,
        within=(1, 2000),
        words=("auto",),
        absent_in_v1=40,
        v1_stand_in=("auto", 40),
    )
    max_sentences: int | str = setting(
        TEXT,
        12,
        "Sentences kept of a text.",
        traits=Trait.EXPORTED_FOR_MEMBER,
        within=(1, 1000),
        words=("auto",),
        absent_in_v1=12,
        v1_stand_in=("auto", 12),
    )
    punctuation: bool = setting(
        TEXT,
        False,
        "Keep marks as tokens. Case, digits, numbers such as `3.5` and stop words always stay, "
        "and contractions part as in GloVe.",
        traits=Trait.EXPORTED_FOR_MEMBER,
    )
    normalize: bool = setting(
        TEXT,
        False,
        "Straighten quotes and dashes, apply Unicode NFKC, and read a `[math]` span as `formula`.",
        traits=Trait.EXPORTED_FOR_MEMBER,
    )
    case_fallback: bool = setting(
        TEXT,
        False,
        "Before a word counts as unknown, try other letter cases, or for a number a round one of "
        "its size.",
        traits=Trait.EXPORTED_FOR_MEMBER,
    )
    count_features: bool = setting(
        TEXT,
        False,
        "Add length, sentence count, and the shares of capitalised, upper-case and repeated words.",
        traits=Trait.SEARCHABLE,
    )
    prose: bool = setting(
        TEXT,
        False,
        "Read markup, links and sentence ends. On in every preset but `han`.",
        see="text.md",
        traits=Trait.EXPORTED_FOR_MEMBER,
        kw_only=True,
        absent_in_v2=False,
        v1_stand_in=(True, False),
    )
    prose_version: int = setting(
        TEXT,
        2,
        "Which rules `prose` means. An older run keeps 1, which breaks a sentence inside some bare "
        "links, paths and LaTeX commands.",
        see="text.md",
        traits=Trait.EXPORTED_FOR_MEMBER,
        within=(1, 2),
        kw_only=True,
        absent_in_v2=1,
        v1_stand_in=(2, 1),
    )
    text_rules: tuple[str, ...] = setting(
        TEXT,
        (),
        "Your own rules, applied in order before the built-in ones.",
        see="extending.md",
        kind=str,
        one_of=(),
        each=(0, 32),
        kw_only=True,
        absent_in_v1=(),
    )

    vectors: tuple[str, ...] = setting(
        VECTORS,
        ("auto",),
        "The names of the vector sets. `auto` is those given with `--vectors`, or else GloVe. "
        "`encoder` takes each word's vector from that encoder, and `train` falls back on it where "
        "there are no others. A name that ends in `?` is skipped when absent.",
        see="inputs.md#vector-files",
        traits=Trait.EXPORTED_FOR_MEMBER,
        kind=str,
        each=(1, 8),
    )
    vector_weights: tuple[float, ...] = setting(
        VECTORS,
        (),
        "One weight for each name in `vectors`. Empty weighs them equally.",
        traits=Trait.EXPORTED_FOR_MEMBER,
        kind=float,
        within=(1e-6, 1000),
        each=(0, 8),
    )
    vector_merge: str = setting(
        VECTORS,
        "mean",
        "How several sets become one. `scaled` is a mean of sets brought to the first one's "
        "standard deviation, so that a weight of 0.3 means 0.3. `mean` takes them as they are.",
        traits=Trait.EXPORTED_FOR_MEMBER,
        one_of=("mean", "scaled", "concat"),
        absent_in_v1="mean",
        v1_stand_in=("scaled", "mean"),
    )
    tuned_words: int = setting(
        VECTORS,
        0,
        "Fine-tune this many of the commonest words, by a correction on top of the frozen vectors.",
        traits=Trait.SEARCHABLE,
        within=(0, 500_000),
    )
    tuned_rank: int = setting(
        VECTORS,
        16,
        "The rank of the correction that `tuned_words` makes.",
        traits=Trait.SEARCHABLE,
        within=(1, 300),
    )

    cell: str = setting(
        NETWORK, "gru", "The recurrent cell.", traits=Trait.SEARCHABLE, one_of=("gru", "lstm")
    )
    units: int = setting(
        NETWORK, 50, "Recurrent units in each direction.", traits=Trait.SEARCHABLE, within=(1, 1024)
    )
    attention_units: int = setting(
        NETWORK,
        100,
        "The width of the projection that attention scores.",
        traits=Trait.SEARCHABLE,
        within=(1, 2048),
    )
    attention_activation: str = setting(
        NETWORK,
        "relu",
        "Follows attention's projection: `relu` as in `han`, or `tanh` as in Yang et al.",
        traits=Trait.SEARCHABLE,
        one_of=("relu", "tanh"),
    )
    pooling: str = setting(
        NETWORK,
        "attention",
        "How words are pooled into a sentence, and sentences into a text.",
        traits=Trait.SEARCHABLE,
        one_of=("attention", "mean", "max", "attention+max"),
    )
    cnn: str = setting(
        NETWORK,
        "none",
        "An n-gram CNN beside the RNN: over the whole text, or words to sentence to document.",
        traits=Trait.SEARCHABLE,
        one_of=("none", "document", "hierarchical"),
    )
    cnn_widths: tuple[int, ...] = setting(
        NETWORK, (1, 2, 3), "The CNN's n-gram widths.", kind=int, within=(1, 16), each=(1, 8)
    )
    cnn_filters: int = setting(
        NETWORK,
        48,
        "Filters for each width of the CNN, and for the convolution of `flat`.",
        traits=Trait.SEARCHABLE,
        within=(1, 1024),
    )
    dropout: float = setting(
        NETWORK, 0.0, "Dropout before the last layer.", traits=Trait.SEARCHABLE, within=(0, 0.9)
    )
    spatial_dropout: float | str = setting(
        NETWORK,
        0.0,
        "Dropout of whole vector channels. Each text draws a mask. All uses of a word in a batch "
        "share the mask of its first text, so that the word is projected only once.",
        traits=Trait.SEARCHABLE,
        within=(0, 0.9),
        words=("auto",),
    )

    encoder: str = setting(
        TRANSFORMER,
        MINILM,
        "The pretrained encoder: a Hugging Face name, or a folder.",
        traits=Trait.EXPORTED_FOR_MEMBER,
        kw_only=True,
        absent_in_v2=MINILM,
    )
    encoder_revision: str = setting(
        TRANSFORMER,
        "",
        "A commit or branch on the hub, or a folder's recorded digest. Empty is the newest, except "
        "that `frozen` takes a fixed ONNX copy of the default encoder.",
        traits=Trait.EXPORTED_FOR_MEMBER,
        kw_only=True,
        absent_in_v2="",
    )
    max_tokens: int = setting(
        TRANSFORMER,
        512,
        "How many of a text's first tokens a `transformer` reads. The encoder's own limit holds "
        "too. `frozen` reads all, in windows.",
        traits=Trait.SEARCHABLE,
        within=(8, 8192),
        kw_only=True,
        absent_in_v2=512,
    )
    teacher: tuple[str, ...] = setting(
        TRANSFORMER,
        (),
        "The names of other members. This one also learns from their probabilities on unlabelled "
        "texts.",
        kind=str,
        each=(0, MAX_MEMBERS),
        kw_only=True,
        absent_in_v2=(),
    )
    teaching_weight: float = setting(
        TRANSFORMER,
        1.0,
        "The member's share among a student's teachers.",
        within=(1e-6, 1000),
        kw_only=True,
        absent_in_v2=1.0,
    )
    in_blend: bool = setting(
        TRANSFORMER, True, "False for a member that only teaches.", kw_only=True, absent_in_v2=True
    )

    epochs: int | str = setting(
        TRAINING,
        5,
        "Passes over the training rows. They are fixed beforehand: held-out rows never stop a "
        "fold early.",
        traits=Trait.SEARCHABLE | Trait.UNTRACED,
        within=(1, 10_000),
        words=("auto",),
    )
    batch_size: int | str = setting(
        TRAINING,
        128,
        "Rows in a batch. To bound memory, a network takes a batch of over 64,000 tokens, and "
        "over 64 a row, in several updates.",
        traits=Trait.SEARCHABLE | Trait.UNTRACED,
        within=(1, 16_384),
        words=("auto",),
    )
    learning_rate: float = setting(
        TRAINING,
        0.001,
        "The optimiser's step size. Under `one_cycle` it is the peak.",
        traits=Trait.SEARCHABLE | Trait.UNTRACED,
        within=(1e-8, 100),
    )
    schedule: str = setting(
        TRAINING,
        "constant",
        "How the learning rate moves. `one_cycle` warms up to it, and then decays.",
        traits=Trait.SEARCHABLE | Trait.UNTRACED,
        one_of=("constant", "one_cycle"),
    )
    optimizer: str = setting(
        TRAINING, "adam", "The optimiser.", traits=Trait.SEARCHABLE, one_of=("adam", "sgd")
    )
    momentum: float = setting(
        TRAINING, 0.9, "The momentum of `sgd`.", traits=Trait.SEARCHABLE, within=(0, 0.999)
    )
    loss: str = setting(
        TRAINING,
        "cross_entropy",
        "The loss of a network, built in or your own. For a regression the built-in one is the "
        "squared error.",
        see="extending.md",
        traits=Trait.SEARCHABLE,
        one_of=("cross_entropy",),
        kw_only=True,
        absent_in_v1="cross_entropy",
    )
    positive_weight: float = setting(
        TRAINING,
        2.0,
        "The weight of a positive label in the built-in loss. `multiclass` and `regression` do "
        "not use it.",
        traits=Trait.SEARCHABLE,
        within=(0.001, 1000),
    )
    linear_c: float | str = setting(
        TRAINING,
        4.0,
        "The inverse L2 penalty of `linear`, `frozen` and `table`.",
        traits=Trait.SEARCHABLE,
        within=(1e-6, 1e6),
        words=("auto",),
        v1_stand_in=("auto", 2.0),
    )
    mixed_precision: bool = setting(
        TRAINING,
        True,
        "Float16 recurrent layers on a GPU, and half precision for a transformer.",
        traits=Trait.SEARCHABLE,
    )

    # The settings that plug-ins add, as (key, value) pairs in the order of their keys.
    added: tuple[tuple[str, Any], ...] = field(default=(), kw_only=True)

    def flat(self) -> Json:
        """Every setting by its key, those of plug-ins too. The members are left out."""
        keys = (spec.name for spec in fields(self) if spec.name not in ("added", "members"))
        return {key: getattr(self, key) for key in keys} | dict(self.added)

    @classmethod
    def from_flat(cls, values: Json) -> Self:
        """The inverse of `flat`. It leaves out the built-in settings that this class lacks."""
        own = {spec.name: values[spec.name] for spec in fields(cls) if spec.name in values}
        added = [(key, value) for key, value in values.items() if key not in BUILT_IN_KEYS]
        own["added"] = tuple(sorted(added))
        return cls(**own)


@dataclass(frozen=True)
class Settings(MemberSettings, RunSettings):
    """A run as the user asks for it, checked when it is made. The defaults are the `han` preset."""

    members: tuple["Settings", ...] = ()

    def __post_init__(self) -> None:
        checked = {key: checked_value(key, value) for key, value in self.flat().items()}
        added = tuple((key, checked.pop(key)) for key, _ in self.added)
        vars(self).update(checked, added=added)  # A frozen dataclass refuses plain assignment.

        if self.vector_weights and len(self.vector_weights) != len(self.vectors):
            raise InputError(
                f"vector_weights has {len(self.vector_weights)} numbers, but vectors has "
                f"{len(self.vectors)} names. Give one weight for each name, or none."
            )
        if self.pair_columns and len(set(self.pair_columns)) != 2:
            raise InputError("A pair takes two different columns, as in --pair first,second.")
        if len(self.members) > MAX_MEMBERS:
            raise InputError(f"A run takes at most {MAX_MEMBERS} members. Remove some.")
        # Each member has a folder, and some file systems ignore case.
        names = [member.name.lower() for member in self.members if member.name]
        if len(set(names)) < len(names):
            raise InputError("Two members have the same name. Give each its own, or none.")

    def with_shared(self, values: Json) -> "Settings":
        """A copy with these values in the run and in every member."""
        members = tuple(member.with_shared(values) for member in self.members)
        return replace(self, members=members, **values)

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


SETTING_RULES.update(
    (spec.name, spec.metadata["rule"]) for spec in fields(Settings) if "rule" in spec.metadata
)
BUILT_IN_KEYS = {spec.name for spec in fields(Settings)}
RUN_WIDE_KEYS = tuple(spec.name for spec in fields(RunSettings))


@dataclass(frozen=True)
class Member(MemberSettings):
    """A member as it trains: named, with its vector sets found and no `auto` left."""

    # These are repeated only to narrow their types.
    seeds: int = SETTING_RULES["seeds"].default
    spatial_dropout: float = SETTING_RULES["spatial_dropout"].default
    epochs: int = SETTING_RULES["epochs"].default
    batch_size: int = SETTING_RULES["batch_size"].default
    linear_c: float = SETTING_RULES["linear_c"].default


def setting_names(trait: Trait) -> tuple[str, ...]:
    """The keys of the settings with this trait, as declared, and then those of loaded plug-ins."""
    return tuple(key for key, rule in SETTING_RULES.items() if trait in rule.traits)


def add_choice(key: str, name: str) -> None:
    """Let `task`, `metric` or `model` take one more name, for a class defined outside."""
    SETTING_RULES[key] = with_choices(SETTING_RULES[key], name)


def with_choices(rule: Rule, *names: str) -> Rule:
    """A copy of `rule` that also accepts these names."""
    choices = dict.fromkeys([*(rule.one_of or ()), *names])
    return replace(rule, one_of=tuple(choices))


def rule_of(key: str) -> Rule:
    """A setting's rule, with the names of plug-ins' parts among its choices."""
    if key not in SETTING_RULES:
        if key in COMMAND_OPTIONS:
            raise InputError(
                f"{key} is not a setting, but an option of its own. Pass --{key}, or in Python "
                "give it to the function that takes it."
            )
        nearest = difflib.get_close_matches(key.lower(), SETTING_RULES, n=1, cutoff=0)[0]
        raise InputError(f"Unknown setting {key!r}. Did you mean {nearest!r}? {PLUGIN_HINT}")
    if ADDED_PARTS.get(key):
        return with_choices(SETTING_RULES[key], *ADDED_PARTS[key])
    return SETTING_RULES[key]


def checked_value(key: str, value: object) -> Any:
    """Return `value` in the setting's own type, or say what the setting accepts."""
    rule = rule_of(key)
    if rule.each:
        fewest, most = rule.each
        items = value if isinstance(value, list | tuple) else [value]
        if not fewest <= len(items) <= most:
            raise InputError(f"{key} takes {fewest} to {most} values, not {len(items)}.")
        return tuple(checked_item(key, rule, item) for item in items)
    if rule.several and isinstance(value, list | tuple) and value:
        distinct = tuple(dict.fromkeys(checked_item(key, rule, item) for item in value))
        return distinct if len(distinct) > 1 else distinct[0]
    return checked_item(key, rule, value)


def checked_item(key: str, rule: Rule, value: Any) -> Any:
    """Check a single value, or one value of a list, and put a refusal into words."""
    if hasattr(value, "item"):  # A numpy scalar, as grids and searches produce.
        value = value.item()
    try:
        return rule.check(rule, value)
    except RefusedValueError as refusal:
        wanted = ", or ".join([str(refusal), *rule.words])
        message = f"{key} must be {wanted}, not {value!r:.80}."
        if key in ADDED_PARTS:
            message += f" {PLUGIN_HINT}"
        raise InputError(message) from None


def column_names(value: str | tuple[str, ...]) -> tuple[str, ...]:
    """The value of a setting that names one column or several, always as a tuple."""
    return (value,) if isinstance(value, str) else value


def text_columns(settings: RunSettings) -> tuple[str, ...]:
    """The columns that hold a row's text: its pair, or those that are joined."""
    return settings.pair_columns or column_names(settings.text_column)


def has_quora_text(settings: RunSettings) -> bool:
    """Whether the text is read from the column that Quora's contest has."""
    return text_columns(settings) == (RunSettings.text_column,)
'''

FILES["quora_han/core/watchdog.py"] = r'''
"""Ends one of our own processes inside its time budget, however slow the machine has become."""

import atexit
import math
import os
import sys
import threading
import time
from typing import NoReturn

from quora_han.core.logs import log

SHORTEST_ENFORCED_BUDGET = 30.0  # A shorter one may overrun, to measure what budget would do.
LAST_SECONDS = 1.5  # The process is stopped this long before the deadline.
SLOW_EXIT_SECONDS = 30.0  # With less time left than this, it skips TensorFlow's teardown.
OUT_OF_TIME = "time_budget ran out before the run was finished. Raise it, or train less."


class Watchdog:
    """The last resort of a time budget. Training plans to finish in time without it."""

    def __init__(self) -> None:
        self.deadline = math.inf
        self.timer: threading.Timer | None = None

    def arm(self, started: float, budget: float) -> None:
        """Stop the process within `budget` seconds of `started`, on the `time.monotonic` clock."""
        if budget < SHORTEST_ENFORCED_BUDGET:  # That includes 0, which is no budget.
            return
        self.deadline = started + budget
        self.timer = threading.Timer(self.deadline - LAST_SECONDS - time.monotonic(), self.stop)
        self.timer.daemon = True
        self.timer.start()

    def stop(self) -> None:
        """Say that time ran out, and end the process at once, whatever its threads are doing."""
        log.error(OUT_OF_TIME)
        os._exit(1)

    def exit(self, code: int) -> NoReturn:
        """End a process whose work is over. Near the deadline, it waits for no other thread."""
        if self.timer:
            self.timer.cancel()
        if time.monotonic() + SLOW_EXIT_SECONDS > self.deadline:
            # `os._exit` would skip these two as well as the teardown.
            atexit._run_exitfuncs()
            sys.stdout.flush()
            os._exit(code)
        sys.exit(code)
'''

FILES["quora_han/data/__init__.py"] = r'''
"""From files to arrays: tables, text rules, the corpus and word vectors."""
'''

FILES["quora_han/data/columns.py"] = r'''
"""Works out which columns hold the id, the text and the labels, if a table lacks Quora's names.

The evidence is a preview of the training table, and the test file and the sample submission where
there are any. A column that the user named is never replaced. Where the evidence leaves several
choices, the error gives the `--set` option for each.
"""

import re
import shlex
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from quora_han.core.errors import InputError, brief_list
from quora_han.core.files import Json
from quora_han.core.logs import log
from quora_han.core.settings import (
    RunSettings,
    UnchosenName,
    column_names,
    has_quora_text,
    text_columns,
)
from quora_han.data.preview import FEW_VALUES, LABEL_NAMES, TEXT_WORDS, TablePreview
from quora_han.data.table_files import column_key, is_folder
from quora_han.tasks.catalog import asked_task_name
from quora_han.tasks.labels import label_key
from quora_han.tasks.regression import Regression

COLUMN_KEYS = ("id_column", "text_column", "label_column")  # The settings that can be inferred.
OFFERED_COLUMNS = 4  # The most columns for which an error offers an option.
NOTABLE_TEXT_SCORE = 15  # Above this `text_score`, the log points out a column that is not used.

TARGET = str(RunSettings.label_column)
PLAIN_LABEL_NAMES = ("label", "labels")  # No other column wins against one of these in silence.
# The name of an id column: `id`, `Tweet ID`, `row_index` or `PhraseId`, but not `valid`.
ID_NAME = re.compile(r"(.*[ _.-])?(?i:id|uid|uuid|guid|idx|index|qid)|.*[a-z](Id|ID)")
TEXT_NAME = re.compile(rf"(?i)(\w*[_ ])?({TEXT_WORDS})s?\d?([_ ].*)?")
# What an annotator says of a label that a tool has proposed.
ACCEPTING = {"accept", "accepted"}
REFUSING = {"reject", "rejected", "ignore", "ignored"}


def with_columns(
    settings: RunSettings,
    train: TablePreview,
    test: TablePreview | None = None,
    sample: TablePreview | None = None,
) -> RunSettings:
    """The settings, with an inferred column in place of each default one that does not suit."""
    settings = with_lists_split(settings, train)
    check_text_or_pair(settings)
    if lacks_default(train, settings, "id_column"):
        settings = replace(settings, id_column=likely_id(test or train, settings, sample))
    if lacks_default(train, settings, "text_column") and not settings.pair_columns:
        settings = replace(settings, text_column=likely_text(train, settings, test))
    lacks_target = lacks_default(train, settings, "label_column") or is_target_an_input(settings)
    if lacks_target or is_target_doubtful(train, settings, test, sample):
        settings = replace(settings, label_column=likely_labels(train, settings, test, sample))
    return settings


def check_text_or_pair(settings: RunSettings) -> None:
    """Refuse settings that name both a text and a pair."""
    if settings.pair_columns and settings.text_column != RunSettings.text_column:
        raise InputError(
            "Pass --text or --pair, not both: the one joins texts, the other compares."
        )


def with_columns_of_run(settings: RunSettings, path: Path, given: Json) -> RunSettings:
    """The settings for a new file, from those of a finished run and those that the user has given.

    The file is read as the run's tables were, but it may have another id column, or none.
    """
    settings = replace(settings, group_column="", weight_column="", quoting="auto")
    settings = replace(settings, **given)
    # The search for a header reads on until it has every name, and a pipe cannot wait for that.
    is_stored = path.is_file() or is_folder(path)
    sought = settings if is_stored else replace(settings, id_column="", label_column="")
    table = TablePreview(path, named_columns(sought), settings)
    settings = with_lists_split(settings, table)
    if "id_column" not in given and settings.id_column and settings.id_column not in table:
        settings = replace(settings, id_column=likely_id(table, settings, None))
    is_text_named = "text_column" in given or settings.pair_columns
    if not is_text_named and lacks_default(table, settings, "text_column"):
        settings = replace(settings, text_column=likely_text(table, settings, None))
    return settings


def named_columns(settings: RunSettings) -> list[str]:
    """Every name that the settings may mean as a column. `a,b` may mean `a,b`, `a` or `b`."""
    keys = ("id_column", "label_column", "feature_columns", "group_column", "weight_column")
    names = [name for key in keys for name in column_names(getattr(settings, key))]
    names += text_columns(settings)
    parts = [part for name in names for part in name.split(",")]
    return [name for name in names + parts if name]


def log_columns(settings: RunSettings, keys: Iterable[str]) -> None:
    """Log the columns that the settings `keys` name."""
    choices = []
    for key in keys:
        if key == "text_column" and settings.pair_columns:
            key = "pair_columns"
        names = brief_list(column_names(getattr(settings, key)))
        choices.append(f"{key}={names or '(row numbers)'}")
    log.info("columns: %s", "; ".join(choices))


def review_unused_columns(table: TablePreview, settings: RunSettings) -> None:
    """Name the training table's columns that are left out, and warn of one that splits its rows."""
    unused = unclaimed_columns(table, settings)
    if unused:
        log.info("columns left out: %s", brief_list(unused, 20))
    for name in filter(table.is_split, unused):
        log.warning(
            f"{table.path}: the column {name!r} seems to split the rows, but it is not used: all "
            "rows are cross-validated. To score the held-out rows alone, move them to a file of "
            "their own, and after training run `quora-han evaluate RUN FILE`"
        )


def refuse_verdicts(table: TablePreview, settings: RunSettings) -> None:
    """Refuse an annotation tool's export in which some labels are only rejected proposals."""
    for name in unclaimed_columns(table, settings):
        keys = table.keys(name)
        # Under another name, an accept and a reject alone may be about anything, such as a paper.
        is_about_labels = column_key(name) == "answer" or len(keys) > 2
        if is_about_labels and keys <= ACCEPTING | REFUSING and keys & REFUSING:
            raise InputError(
                f"{table.table.place}: the column {name!r} marks some rows as rejected or ignored, "
                "so their labels are not true. Keep only the accepted rows. Or, to learn whether "
                f"one label applies, pass {set_option('label_column', [name])} "
                "--set positive_label=accept --set missing_labels=ignore."
            )


def with_lists_split(settings: RunSettings, table: TablePreview) -> RunSettings:
    """The settings with `a,b` read as two columns, unless the table has one of that name."""
    lists: dict[str, Any] = {}
    for key in ("text_column", "label_column"):
        value = getattr(settings, key)
        if isinstance(value, str) and "," in value and value not in table:
            lists[key] = tuple(dict.fromkeys(name.strip() for name in value.split(",")))
    return replace(settings, **lists)


def lacks_default(table: TablePreview, settings: RunSettings, key: str) -> bool:
    """Whether the setting `key` is at its default, and the table has no such column."""
    default = getattr(RunSettings, key)
    return getattr(settings, key) == default and default not in table


def unclaimed_columns(table: TablePreview, settings: RunSettings) -> list[str]:
    """The table's columns that no setting names yet."""
    claimed = set(map(column_key, named_columns(settings)))
    return [name for name in table.names if column_key(name) not in claimed]


def preferring(names: list[str], condition: Callable[[str], bool]) -> list[str]:
    """The names that meet the condition, or all of them if none does."""
    return [name for name in names if condition(name)] or names


def likely_id(table: TablePreview, settings: RunSettings, sample: TablePreview | None) -> str:
    """The id column, or "" to number the rows. Its values must all differ.

    Best is a column that the sample submission has too, and next is one with an id's name.
    """
    names = ["qid"] if "qid" in table else unclaimed_columns(table, settings)
    in_sample = [name for name in names if sample and name in sample]
    id_names = sorted(filter(ID_NAME.fullmatch, names), key=len)
    candidates = [name for name in id_names if name in in_sample]
    candidates += [name for name in in_sample if not table.has_phrases(name)]
    candidates += id_names
    return next(filter(table.is_unique, candidates), "")


def likely_text(table: TablePreview, settings: RunSettings, test: TablePreview | None) -> str:
    """The text column: the one called `text`, or whose `text_score` is twice that of any other."""
    names = unclaimed_columns(table, replace(settings, group_column=""))
    if test:
        names = preferring(names, lambda name: name in test)
    scores = {name: table.text_score(name) for name in names if not ID_NAME.fullmatch(name)}
    best_score = max(scores.values(), default=0)
    candidates = [name for name, score in scores.items() if 2 * score > best_score]
    candidates = preferring(candidates, lambda name: column_key(name) not in LABEL_NAMES)
    if (plain := table.spelled("text")) in scores:
        # Without a letter in it, it may be a flag or a count, so the user is asked.
        candidates = [plain] if scores[plain] else [plain, *candidates]
    if len(candidates) != 1:
        raise unclear_column(table, "text_column", candidates, offer_all=True)

    [chosen] = candidates
    rivals = [name for name in scores if TEXT_NAME.fullmatch(name) and table.has_phrases(name)]
    notable = [name for name in scores if scores[name] > NOTABLE_TEXT_SCORE or name == chosen]
    if rivals and not TEXT_NAME.fullmatch(chosen):
        log.warning(
            f"{table.path}: the text is read from {chosen!r}, which holds the most. If it is "
            f"{rivals[0]!r}, pass {set_option('text_column', rivals[:1])}"
        )
    elif len(notable) > 1:
        log.info(
            "other columns hold text too. %s joins them all, and --pair A,B compares two",
            set_option("text_column", notable),
        )
    return chosen


def is_target_an_input(settings: RunSettings) -> bool:
    """Whether the label is at its default, `target`, and the user has the model read that."""
    inputs = map(column_key, (*text_columns(settings), *settings.feature_columns))
    return isinstance(settings.label_column, UnchosenName) and TARGET in inputs


def is_target_doubtful(
    train: TablePreview,
    settings: RunSettings,
    test: TablePreview | None,
    sample: TablePreview | None,
) -> bool:
    """Whether a column called `target` may not be the label, though that is the default name.

    It may be what a text is about. That shows if the test file has it and lacks other columns, or
    if another column is called `label` and says something else.
    """
    if has_quora_text(settings) or not isinstance(settings.label_column, UnchosenName):
        return False
    target = train.spelled(TARGET)
    others = unclaimed_columns(train, settings)
    if sample and target in sample and not any(name in sample for name in others):
        return False
    if test and (withheld := withheld_columns([target, *others], test)):
        if target not in withheld:
            return any(map(train.could_be_labels, withheld))
        others = [name for name in others if name in withheld]
    plain = [name for name in others if column_key(name) in PLAIN_LABEL_NAMES]
    return not all(are_one_to_one(train, target, name) for name in plain)


def withheld_columns(names: list[str], test: TablePreview) -> list[str]:
    """Those that the test file lacks. A label's column with only a placeholder counts as absent."""

    def is_placeholder(name: str) -> bool:
        is_label = column_key(name) in (*LABEL_NAMES, TARGET)
        return is_label and len(test.keys(test.spelled(name))) < 2

    return [name for name in names if name not in test or is_placeholder(name)]


def are_one_to_one(table: TablePreview, one: str, other: str) -> bool:
    """Whether two columns say the same in other words, as a class's number and its name do."""
    pairs = set(zip(table.values[one], table.values[other], strict=True))
    return len(pairs) == len(set(table.values[one])) == len(set(table.values[other]))


def likely_labels(
    train: TablePreview,
    settings: RunSettings,
    test: TablePreview | None,
    sample: TablePreview | None,
) -> str | tuple[str, ...]:
    """The label column, or the columns of several labels or of several numeric targets.

    It is among the columns that `train` has and `test` lacks. The sample submission decides between
    them, or failing that their names and values.
    """
    every = unclaimed_columns(train, replace(settings, label_column=""))
    withheld = withheld_columns(every, test) if test else []
    names = withheld or every

    in_sample = [name for name in names if sample and name in sample]
    if len(in_sample) == 1:
        return in_sample[0]
    if in_sample:
        if all(train.is_yes_or_no(name) or train.is_numeric(name) for name in in_sample):
            return tuple(in_sample)
        raise unclear_column(train, "label_column", in_sample, offer_all=False)

    candidates = preferring(names, lambda name: not train.is_split(name))
    if asked_task_name(settings) == Regression.name:
        candidates = preferring(candidates, train.is_numeric)
        candidates = preferring(candidates, lambda name: not ID_NAME.fullmatch(name))
    else:
        candidates = preferring(candidates, lambda name: not train.could_be_ids(name))
    usual = [name for name in candidates if column_key(name) in LABEL_NAMES]
    candidates = preferring(candidates, train.could_be_labels)
    plain = [name for name in every if column_key(name) in PLAIN_LABEL_NAMES]
    if plain:
        rivals = [name for name in names if column_key(name) == TARGET]
        if plain[0] not in names:  # The test file has it too.
            rivals += filter(train.could_be_labels, candidates)
        if len(plain) == 1 and not rivals:
            return plain[0]
        raise unclear_column(train, "label_column", plain + rivals, offer_all=False)

    # A column with a label's name that is mostly empty may still be the label.
    sparse = [name for name in usual if name not in candidates and len(train.keys(name)) > 1]
    if sparse and len(sparse) == len(usual):
        raise unclear_column(train, "label_column", sparse + candidates, offer_all=False)
    chosen = label_by_values(train, candidates, sample, are_withheld=bool(withheld))
    if chosen not in usual:
        warn_of_sparse_rivals(train, [name for name in names if name not in candidates])
    if (target := train.spelled(TARGET)) in every:
        log.warning(
            f"{target!r} is in the test file too, so it is not taken for the label. If it is the "
            f"label, pass {set_option('label_column', [target])}"
        )
    return chosen


def warn_of_sparse_rivals(train: TablePreview, passed_over: list[str]) -> None:
    """Point out a column with a few values that lost only because it is mostly empty."""
    for name in passed_over:
        if not train.could_be_labels(name) and 1 < len(train.keys(name)) < FEW_VALUES:
            log.warning(
                f"{train.path}: the mostly empty column {name!r} is not taken for the label. If it "
                f"is the label, pass {set_option('label_column', [name])}"
            )


def label_by_values(
    train: TablePreview, candidates: list[str], sample: TablePreview | None, are_withheld: bool
) -> str | tuple[str, ...]:
    """The label among `candidates`, none of which the sample names or is called `label`."""
    if len(candidates) == 1:
        return candidates[0]
    shown = classes_shown_in(sample, train, candidates) if sample else []
    if len(shown) == 1 and not train.is_yes_or_no(shown[0]):  # Any sample may hold 0 and 1.
        return shown[0]
    usual = [name for name in candidates if column_key(name) in LABEL_NAMES]
    if len(usual) == 1:
        return usual[0]
    # Two yes-or-no columns could be a label and a feature, unless the test file lacks both.
    all_yes_or_no = all(map(train.is_yes_or_no, candidates))
    all_numeric = all(map(train.is_numeric, candidates))
    if candidates and all_yes_or_no and (are_withheld or len(candidates) > 2):
        return tuple(candidates)
    raise unclear_column(train, "label_column", candidates, offer_all=all_yes_or_no or all_numeric)


def classes_shown_in(sample: TablePreview, train: TablePreview, names: list[str]) -> list[str]:
    """The columns among `names` whose values all appear in the sample, as its columns or cells."""
    shown = set(map(label_key, sample.names))
    for cells in sample.values.values():
        shown.update(map(label_key, cells))
    return [name for name in names if set(map(label_key, train.values[name])) <= shown]


def set_option(key: str, names: list[str]) -> str:
    """The option that sets `key` to these columns, quoted for a shell."""
    return "--set " + shlex.quote(f"{key}={','.join(names)}")


def unclear_column(
    table: TablePreview, key: str, candidates: list[str], offer_all: bool
) -> InputError:
    """The error for a column that cannot be inferred, with an option for each candidate.

    With `offer_all`, it also offers to use them all together.
    """
    options = [set_option(key, [name]) for name in candidates[:OFFERED_COLUMNS]]
    if not candidates:
        options.append(f"--set {key}=NAME")
    elif offer_all and len(candidates) > 1:
        options.append(f"for them all, {set_option(key, candidates)}")
    if key == "text_column" and len(candidates) == 2:
        both = shlex.quote(",".join(candidates))
        options[-1] = f"--text {both} to join the two, or --pair {both} to compare them"
    how_many = "several" if len(candidates) > 1 else "none"
    default = getattr(RunSettings, key)
    found = "its columns are" if default in table else f"no column {default!r} among"
    return InputError(
        f"{table.table.place}: {found} {table.listed_names()}, and {how_many} could be the "
        f"{key.removesuffix('_column')}. Pass {' or '.join(options)}."
    )
'''

FILES["quora_han/data/corpus.py"] = r'''
"""Tokenises many texts into a corpus: flat arrays of token ids, with offsets for the structure.

Flat arrays are small, quick to cut into batches, and can be shared between processes as memmaps.

A chunk is what lies between two spaces, such as `isn't.`. The same chunks come again and again,
so the text rules run in Python only once for each distinct one, and the rest is array work:

1. `ChunkIndex` turns texts into chunk ids.
2. `Tokeniser` turns chunk ids into token ids and sentence ends.
3. `apply_limits` finds the sentences, and cuts what passes `max_words` or `max_sentences`.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import count, islice

import numpy as np

from quora_han.core.config import DataShape
from quora_han.core.logs import progress_bar
from quora_han.core.ragged import offsets_of, positions_within, ragged_take
from quora_han.data.prose import DOCUMENT_BREAK, FILLER
from quora_han.data.text_rules import (
    FEWEST_AUTO_SENTENCES,
    FEWEST_AUTO_WORDS,
    MATH_OPEN,
    MOST_AUTO_SENTENCES,
    TextRules,
    edited,
    mask_math,
    split_chunk,
)

BLOCK_DOCUMENTS = 20_000  # Texts that are tokenised together. It bounds the temporary arrays.
LOOKUP_DOCUMENTS = 400  # Texts that are looked up together. So few stay in the CPU's cache.

BREAK_CHUNK = 0  # The chunk id of DOCUMENT_BREAK.
EMPTY_TOKEN = 0  # The token id that stands in for a text without words.
SENTENCE_END = -1  # Stands among token ids where a sentence ends.

SLOT_BITS = 17  # The hash table has 2**17 slots of 24 bytes, which is 3 MiB.
KEY_BYTES = 16  # How much of a chunk a slot holds: two 64-bit integers.
HASH_MULTIPLIER = 0x61C8864680B583EB  # 2**64 over the golden ratio squared, to spread the keys.
# BYTE_MASKS[n] keeps the first n bytes of a little-endian 64-bit integer, and zeroes the others.
BYTE_MASKS = np.array([256**size - 1 for size in range(9)], np.uint64).view(np.int64)

MEASURED_TEXTS = 2000  # The most texts that are tokenised to choose the `auto` limits.
# The share that a limit may cut off the average text. Each text counts once, however long it is,
# so that one huge text moves no limit.
TOLERATED_CUT = 0.005


@dataclass
class Corpus:
    """Documents of sentences of token ids. None is empty: a text without words holds id 0.

    The texts `Why not? Go` and `Go`, without punctuation, give:

        vocabulary        ["", "Why", "not", "Go"]
        tokens            [1, 2, 3, 3]
        sentence_offsets  [0, 2, 3, 4]
        document_offsets  [0, 2, 3]
    """

    vocabulary: list[str]  # The token of each id.
    tokens: np.ndarray  # (tokens,)
    sentence_offsets: np.ndarray  # (sentences + 1,), into `tokens`.
    document_offsets: np.ndarray  # (documents + 1,), into the sentences.
    cut_tokens: int = 0  # How many tokens the limits cut off.

    def __len__(self) -> int:
        """The number of documents."""
        return len(self.document_offsets) - 1

    def cut_share(self) -> float:
        """The share of all tokens that the limits cut off."""
        return self.cut_tokens / (len(self.tokens) + self.cut_tokens)

    def token_offsets(self) -> np.ndarray:
        """Where each document starts in `tokens`, and where the last one ends: (documents + 1,)."""
        return self.sentence_offsets[self.document_offsets]

    def select(self, documents: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The chosen documents, end to end.

        Returns their token ids (tokens,), the words in each sentence (sentences,) and the
        sentences in each document (documents,).
        """
        sentences, sentence_counts = ragged_take(self.document_offsets, documents)
        places, word_counts = ragged_take(self.sentence_offsets, sentences)
        return self.tokens[places], word_counts, sentence_counts


class ChunkIndex:
    """Numbers the distinct chunks, in the order in which they first appear.

    The dict `ids` holds every chunk and is always right. But to ask it, a chunk must be sliced
    out as a Python object and hashed, and that is slow when it is done for every word.
    So a hash table in a numpy array stands in front of it, as a cache:

    - A chunk's key is its first 16 bytes, padded with zeros, read as two integers. numpy reads
      the keys of many chunks at once, straight from the bytes of the text.
    - A key hashes to one slot. A slot holds three integers: the key and the id of the chunk
      that was last stored there.
    - If the slot has the chunk's key, it is a hit, and the slot gives the id. Common words
      nearly always hit, so most chunks never become Python objects.
    - Otherwise it is a miss: the dict gives the id, and the chunk takes over the slot. That is
      all that happens on a collision, too. Two chunks that share a slot evict each other, which
      costs time but never gives a wrong id.

    A hit is exact. No word holds a zero byte, so a key that ends in padding spells out its whole
    chunk. A chunk of 16 bytes or more has no padding, and always counts as a miss. An unused
    slot is all zeros, which is the right key and id for DOCUMENT_BREAK, and for nothing else.
    """

    def __init__(self, slot_bits: int) -> None:
        self.slot_bits = slot_bits
        self.slots = np.zeros((2**slot_bits, 3), np.int64)
        # Asking for a chunk that is not there gives it the next id.
        self.ids = defaultdict(count(1).__next__, {DOCUMENT_BREAK.encode(): BREAK_CHUNK})

    def look_up(self, text: str) -> np.ndarray:
        """The id of each of the text's chunks: (chunks,)."""
        # The spaces give every chunk two edges, and leave room to read a whole key at the end.
        content = f" {text}{' ' * KEY_BYTES}".encode(errors="surrogatepass")
        starts, sizes = find_chunks(content)
        head, tail = chunk_keys(content, starts, sizes)

        # The product wraps round, and its top bits choose the slot. They are signed, and numpy
        # counts a negative index from the end, so they reach every slot.
        slots = ((head + tail * 31) * HASH_MULTIPLIER) >> (64 - self.slot_bits)
        stored_head, stored_tail, ids = self.slots.take(slots, axis=0).T
        is_miss = (stored_head != head) | (stored_tail != tail) | (sizes >= KEY_BYTES)

        misses = np.flatnonzero(is_miss)
        spans = zip(starts[misses].tolist(), sizes[misses].tolist(), strict=True)
        ids[misses] = [self.ids[content[start : start + size]] for start, size in spans]
        self.slots[slots[misses]] = np.stack([head[misses], tail[misses], ids[misses]], axis=1)
        return ids


def find_chunks(content: bytes) -> tuple[np.ndarray, np.ndarray]:
    """Each chunk's start and size in bytes, both (chunks,). `content` has a space at each end."""
    is_space = np.frombuffer(content, np.uint8) == ord(" ")
    edges = np.flatnonzero(np.diff(is_space)) + 1
    starts = edges[::2]
    ends = edges[1::2]
    return starts, ends - starts


def chunk_keys(
    content: bytes, starts: np.ndarray, sizes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each chunk's first eight bytes and its next eight, as integers padded with zeros."""
    # With a stride of one byte the integers overlap: windows[n] is content[n : n + 8], uncopied.
    windows = np.ndarray(len(content) - 7, "<i8", content, strides=1)
    head = windows[starts] & BYTE_MASKS.take(sizes, mode="clip")
    tail = windows[starts + 8] & BYTE_MASKS.take(sizes - 8, mode="clip")
    return head, tail


class Tokeniser:
    """Turns texts into codes, and remembers the codes of each distinct chunk.

    A code is a token id or SENTENCE_END. Those of chunk `n` are
    `codes[offsets[n] : offsets[n + 1]]`.
    """

    def __init__(self, rules: TextRules, slot_bits: int) -> None:
        self.rules = rules
        self.editors = rules.editors()
        self.chunks = ChunkIndex(slot_bits)
        # Asking for a token that is not there gives it the next id.
        self.token_ids = defaultdict(count(1).__next__, {"": EMPTY_TOKEN})
        # The first chunk is the break between documents, which ends a sentence.
        self.codes = np.array([SENTENCE_END], np.int32)
        self.offsets = np.array([0, 1])

    def encode(self, texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """The codes of all the texts end to end, and the text that each came from: (codes,)."""
        parts = []
        for start in range(0, max(len(texts), 1), LOOKUP_DOCUMENTS):
            joined = self.join_and_edit(texts[start : start + LOOKUP_DOCUMENTS])
            parts.append(self.chunks.look_up(joined))
        chunk_ids = np.concatenate(parts)
        self.split_new_chunks()
        places, code_counts = ragged_take(self.offsets, chunk_ids)
        documents = np.cumsum(chunk_ids == BREAK_CHUNK, dtype=np.int32)
        return self.codes[places], np.repeat(documents, code_counts)

    def join_and_edit(self, texts: Sequence[str]) -> str:
        """The texts as one edited string, with a document break after each."""
        if self.rules.normalize:
            texts = [mask_math(text) if MATH_OPEN in text else text for text in texts]
        # The rules drop both of these control characters, so the swap changes no token.
        parts = [text.replace(DOCUMENT_BREAK, FILLER) for text in texts]
        joined = f" {DOCUMENT_BREAK} ".join([*parts, ""])
        for editor in self.editors:
            joined = edited(joined, editor)
        return joined

    def split_new_chunks(self) -> None:
        """Apply the text rules to the chunks that have no codes yet, and store their codes."""
        codes = []
        ends = []
        known_chunks = len(self.offsets) - 1
        for chunk in islice(self.chunks.ids, known_chunks, None):
            if chunk.isalnum():  # Most are one word of ASCII letters, which no rule changes.
                codes.append(self.token_ids[chunk.decode()])
            else:
                codes += self.codes_of(chunk.decode(errors="surrogatepass"))
            ends.append(len(codes))
        self.offsets = np.concatenate([self.offsets, len(self.codes) + np.array(ends, np.int64)])
        self.codes = np.concatenate([self.codes, np.array(codes, np.int32)])

    def codes_of(self, chunk: str) -> list[int]:
        """One chunk's codes, by the text rules."""
        codes = []
        for part in chunk.split():  # `find_chunks` leaves in tabs, line breaks and rarer spaces.
            for token in split_chunk(part, self.rules):
                if token.text:
                    codes.append(self.token_ids[token.text])
                if token.closes:
                    codes.append(SENTENCE_END)
        return codes


def apply_limits(
    codes: np.ndarray, documents: np.ndarray, document_count: int, rules: TextRules
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Group the output of `Tokeniser.encode` into sentences, and cut what passes the limits.

    Returns token ids (tokens,), the words in each sentence (sentences,) and the sentences in
    each document (documents,).
    """
    is_token = codes != SENTENCE_END
    follows_end = np.concatenate([[True], ~is_token])[:-1]
    tokens = codes[is_token]
    starts = np.flatnonzero(follows_end[is_token])  # Of each sentence, in `tokens`.
    if rules.prose:  # A long sentence goes on as a new one.
        parts = parts_needed(np.diff(starts, append=len(tokens)), rules.max_words)
        starts = np.repeat(starts, parts) + positions_within(parts) * rules.max_words
    word_counts = np.diff(starts, append=len(tokens))
    sentence_counts = np.bincount(documents[is_token][starts], minlength=document_count)

    is_kept = positions_within(sentence_counts) < rules.max_sentences
    kept_words = np.where(is_kept, np.minimum(word_counts, rules.max_words), 0)
    tokens = tokens[positions_within(word_counts) < np.repeat(kept_words, word_counts)]
    return tokens, kept_words[is_kept], np.minimum(sentence_counts, rules.max_sentences)


def parts_needed(word_counts: np.ndarray, max_words: int) -> np.ndarray:
    """Into how many parts of at most `max_words` each sentence falls: (sentences,)."""
    return (word_counts + max_words - 1) // max_words


def fill_empty_documents(
    tokens: np.ndarray, word_counts: np.ndarray, sentence_counts: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The same three arrays, with one sentence of EMPTY_TOKEN in each document that had none."""
    sentence_places = offsets_of(sentence_counts)[:-1][sentence_counts == 0]
    token_places = offsets_of(word_counts)[sentence_places]
    return (
        np.insert(tokens, token_places, EMPTY_TOKEN),
        np.insert(word_counts, sentence_places, 1),
        np.maximum(sentence_counts, 1),
    )


def build_corpus(texts: Sequence[str], rules: TextRules) -> Corpus:
    """Tokenise the texts, and cut each to the limits of the rules."""
    # The hash table is filled after a look-up, so a single look-up would gain nothing from it.
    slot_bits = SLOT_BITS if len(texts) > LOOKUP_DOCUMENTS else 1
    tokeniser = Tokeniser(rules, slot_bits)
    starts: Iterable[int] = range(0, max(len(texts), 1), BLOCK_DOCUMENTS)
    if len(texts) > BLOCK_DOCUMENTS:
        starts = progress_bar("tokenise", None, iterable=starts, delay=1)

    blocks = []
    cut_tokens = 0
    for start in starts:
        block = texts[start : start + BLOCK_DOCUMENTS]
        codes, documents = tokeniser.encode(block)
        tokens, word_counts, sentence_counts = apply_limits(codes, documents, len(block), rules)
        cut_tokens += int(np.count_nonzero(codes != SENTENCE_END)) - len(tokens)
        blocks.append(fill_empty_documents(tokens, word_counts, sentence_counts))

    tokens, word_counts, sentence_counts = map(np.concatenate, zip(*blocks, strict=True))
    return Corpus(
        vocabulary=list(tokeniser.token_ids),
        tokens=tokens,
        sentence_offsets=offsets_of(word_counts),
        document_offsets=offsets_of(sentence_counts),
        cut_tokens=cut_tokens,
    )


def shape_of(texts: Sequence[str], rules: TextRules, rows: int, outputs: int) -> DataShape:
    """Measure an even sample of the texts, and choose the length limits that suit them.

    Each limit starts at its smallest and doubles until it cuts hardly anything. `rows` and
    `outputs` are only passed on.
    """
    step = len(texts) // MEASURED_TEXTS + 1
    corpus = build_corpus(texts[::step], rules)
    word_counts = np.diff(corpus.sentence_offsets)  # (sentences,)
    sentence_counts = np.diff(corpus.document_offsets)  # (documents,)
    token_counts = np.diff(corpus.token_offsets())  # (documents,)

    max_words = FEWEST_AUTO_WORDS
    document_sizes = np.repeat(token_counts, sentence_counts)  # Of each sentence's document.
    tolerated = TOLERATED_CUT * len(corpus)
    while (np.maximum(word_counts - max_words, 0) / document_sizes).sum() > tolerated:
        max_words *= 2

    if rules.prose:  # Each part of a long sentence counts as a sentence.
        parts = parts_needed(word_counts, max_words)
        sentence_counts = np.add.reduceat(parts, corpus.document_offsets[:-1])
        sentence_counts = np.minimum(sentence_counts, MOST_AUTO_SENTENCES)
    max_sentences = FEWEST_AUTO_SENTENCES
    while np.maximum(1 - max_sentences / sentence_counts, 0).mean() > TOLERATED_CUT:
        max_sentences *= 2
    return DataShape(rows, outputs, float(token_counts.mean()), max_words, max_sentences)
'''

FILES["quora_han/data/dataset.py"] = r'''
"""A run's rows in one order, each with its fold.

scikit-learn, SciPy and pyarrow are imported inside functions here, because workers and exported
models load this module and need none of them.
"""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import NamedTuple, TypedDict

import numpy as np

from quora_han.core.errors import InputError, counted
from quora_han.core.files import Json
from quora_han.core.logs import log
from quora_han.core.settings import RunSettings
from quora_han.data.rows import Rows, copy_hashes
from quora_han.tasks.task import Task

# A row that no fold scores has one of these in place of its fold.
EXTRA_ROW = -1  # Every fold trains on it.
TEST_ROW = -2
UNLABELLED_ROW = -3  # A teacher labels it for a student.

# If this share of the texts are distinct, the few copies cannot unbalance the folds.
MOSTLY_DISTINCT = 0.99

# A header, and a column of cells for each of its names.
Table = tuple[list[str], Sequence[Sequence[object]]]
# Makes the submission from the task and the test rows' ids, probabilities and decisions.
SubmissionMaker = Callable[[Task, list[str], np.ndarray, np.ndarray], Table]


@dataclass
class Questions:
    """The rows of one table."""

    ids: list[str]
    rows: Rows
    targets: np.ndarray = field(default_factory=lambda: np.empty(0))  # (rows, outputs)
    weights: np.ndarray | None = None  # (rows,)
    groups: np.ndarray | None = None  # (rows,). Rows with the same value share a fold.
    # Where each row is in its table, if `read_labelled` gave them. It leaves out unlabelled rows.
    table_rows: np.ndarray = field(default_factory=lambda: np.empty(0, int))

    @classmethod
    def none(cls, settings: RunSettings) -> "Questions":
        """A table without rows, as where there is no test file."""
        return cls([], Rows.blank(settings, 0))

    @property
    def texts(self) -> list[str]:
        """Each row's text, for a reader."""
        return self.rows.whole_texts()

    def take(self, rows: np.ndarray) -> "Questions":
        """The labelled rows with these numbers, in that order."""
        return Questions(
            ids=[self.ids[row] for row in rows.tolist()],
            rows=self.rows.take(rows),
            targets=self.targets[rows],
            weights=None if self.weights is None else self.weights[rows],
            groups=None if self.groups is None else self.groups[rows],
        )


class InputFile(NamedTuple):
    """A table that a run read."""

    role: str  # "train", "extra", "test", "unlabelled", or a "sample" that a setting names.
    path: Path
    rows: int


class BlankRows(TypedDict):
    """The numbers of the training rows, and of the test rows, in which no member finds a word."""

    train: list[int]
    test: list[int]


def default_submission(
    task: Task, ids: list[str], probabilities: np.ndarray, decided: np.ndarray
) -> Table:
    """The submission where there is no sample to follow."""
    answers = task.default_submission(probabilities, decided)
    return ["qid", *answers], [ids, *answers.values()]


@dataclass
class Dataset:
    """Every row of a run: training rows, then extra rows, test rows and unlabelled rows."""

    task: Task
    train_ids: list[str]
    test_ids: list[str]
    rows: Rows
    targets: np.ndarray  # (rows, outputs), as they train, with zeros where there is no label.
    folds: np.ndarray  # (rows,): the fold that scores each row, or its kind, such as TEST_ROW.
    weights: np.ndarray = field(default_factory=lambda: np.empty(0))  # Of the labelled rows only.
    groups: np.ndarray | None = None  # A number for each labelled row's group, if there are any.
    # The `copy_hashes` of the labelled rows.
    labelled_hashes: np.ndarray = field(default_factory=lambda: np.empty(0, np.uint32))
    chosen: Json = field(default_factory=dict)  # The column settings that were inferred.
    sources: list[InputFile] = field(default_factory=list)
    blank: BlankRows = field(default_factory=lambda: BlankRows(train=[], test=[]))
    submission: SubmissionMaker = default_submission
    # The test row for each row of the submission, if the submission has no ids that tell.
    submission_order: list[int] = field(default_factory=list)

    @property
    def texts(self) -> list[str]:
        """Each row's text, for a reader."""
        return self.rows.whole_texts()

    def training_texts(self) -> list[str]:
        """Every text of the training rows."""
        return self.rows.part(slice(len(self.train_ids))).every_text()

    def scored(self) -> tuple[np.ndarray, np.ndarray]:
        """The targets that the training rows are scored by, and their folds."""
        rows = len(self.train_ids)
        return self.task.scored_targets(self.targets[:rows]), self.folds[:rows]

    def size(self) -> int:
        """What it costs to score and write the results, counted in rows of one output."""
        return len(self.rows) * (self.task.outputs + 7) // 8

    def digest(self) -> str:
        """A hash of all that training reads, by which a resumed run knows its data again."""
        digest = hashlib.sha256(self.targets.tobytes() + self.folds.tobytes())
        for strings in (self.train_ids, self.test_ids, *self.rows.columns()):
            digest.update("\0".join(strings).encode(errors="replace"))
        if (self.weights != 1).any():  # Version 1 had no weights, and its digests must still hold.
            digest.update(self.weights.tobytes())
        return digest.hexdigest()


def training_part(rows: Questions, task: Task, settings: RunSettings, source: Path) -> Questions:
    """The rows that `train_rows` keeps, after a check that their labels suit the folds."""
    targets = task.scored_targets(rows.targets)
    task.check(targets, settings.folds, source)
    if not 0 < settings.train_rows < len(rows.ids):
        return rows
    sample = sample_with_every_stratum if task.samples_every_stratum else sample_evenly
    return rows.take(np.sort(sample(task.strata(targets), settings)))


def sample_evenly(strata: np.ndarray, settings: RunSettings) -> np.ndarray:
    """`train_rows` random rows, taken at even steps through the strata. A rare one may drop out."""
    noise = np.random.default_rng(settings.fold_seed).random(len(strata))
    by_stratum = np.lexsort([noise, strata])
    return by_stratum[np.arange(settings.train_rows) * len(strata) // settings.train_rows]


def sample_with_every_stratum(strata: np.ndarray, settings: RunSettings) -> np.ndarray:
    """`train_rows` random rows, of which every fold can still have one of each stratum."""
    from sklearn.model_selection import train_test_split

    counts = np.bincount(strata)
    if settings.train_rows * counts.min() // len(strata) < settings.folds:
        needed = -(-settings.folds * len(strata) // counts.min())
        raise InputError(
            f"train_rows={settings.train_rows} leaves too few rows of one class for "
            f"{settings.folds} folds. Raise it to {needed} or more."
        )
    kept, _ = train_test_split(
        np.arange(len(strata)),
        # The split insists on leaving out a row of each stratum.
        train_size=min(settings.train_rows, len(strata) - len(counts)),
        stratify=strata,
        random_state=settings.fold_seed,
    )
    return kept


def dataset_of(
    task: Task, settings: RunSettings, train: Questions, test: Questions, *extras: Questions
) -> Dataset:
    """Put the tables' rows in one order, and give each training row its fold."""
    labelled = (train, *extras)
    rows = sum((part.rows for part in (*extras, test)), train.rows)
    no_targets = np.zeros((len(test.ids), task.outputs), np.int8)
    own_targets = [widened(part.targets, task.outputs) for part in labelled]
    targets = np.concatenate([*own_targets, no_targets])
    weights = np.concatenate(
        [np.ones(len(part.ids)) if part.weights is None else part.weights for part in labelled]
    )

    scored = task.scored_targets(own_targets[0])
    task = task.fitted_to(scored)
    keys = [part.rows.copy_keys() for part in labelled]
    firsts = first_copies(keys[0], scored)
    extra_rows = sum(len(part.ids) for part in extras)
    folds = np.concatenate(
        [
            folds_of(task.strata(scored), firsts, train.groups, settings),
            np.full(extra_rows, EXTRA_ROW),
            np.full(len(test.ids), TEST_ROW),
        ]
    ).astype(np.int16)
    training_rows = task.describe_rows(scored)
    log.info("rows: %s, %d extra, %d test", training_rows, extra_rows, len(test.ids))

    dataset = Dataset(task, train.ids, test.ids, rows, targets, folds, weights)
    dataset.labelled_hashes = copy_hashes(chain(*keys))
    if train.groups is not None:
        names = np.concatenate([part.groups for part in labelled if part.groups is not None])
        dataset.groups = np.unique(names, return_inverse=True)[1]
    if settings.identity_weight != 1:
        weigh_identity_rows(dataset, settings.identity_weight)
    return dataset


def widened(values: np.ndarray, outputs: int) -> np.ndarray:
    """An array of (rows, outputs), with zeros for the classes that were added after it was made."""
    return np.pad(values, ((0, 0), (0, outputs - values.shape[1])))


def weigh_identity_rows(dataset: Dataset, weight: float) -> None:
    """A remedy for bias: harmless texts that name a group of people count for more in training."""
    from quora_han.data.identities import IDENTITY_TERMS, naming_rows

    if not dataset.task.has_false_positives:
        raise InputError(f"identity_weight has no meaning in a {dataset.task.name}. Leave it out.")
    labelled_texts = dataset.texts[: len(dataset.weights)]
    named = naming_rows(labelled_texts, {"any": list(chain(*IDENTITY_TERMS.values()))})["any"]
    negative = named[~dataset.task.scored_targets(dataset.targets[named]).any(axis=1)]
    dataset.weights[negative] *= weight
    say = log.info if len(negative) else log.warning
    say("identity_weight: %d negative rows name a group, and weigh %g", len(negative), weight)


def first_copies(keys: list[str], targets: np.ndarray) -> np.ndarray:
    """For each row, the number of the first row with the same key, which its copies share."""
    first_with: dict[str | int, int] = {}
    # An empty text gives nothing away, so its row's number stands in for its key.
    firsts = np.array([first_with.setdefault(key or row, row) for row, key in enumerate(keys)])
    if copies := len(keys) - len(first_with):
        conflicts = np.count_nonzero((targets != targets[firsts]).any(axis=1))
        repeats = counted(copies, "row repeats", "rows repeat")
        log.info("copies: %s a text, %d with a conflicting label", repeats, conflicts)
    return firsts


def folds_of(
    strata: np.ndarray, firsts: np.ndarray, groups: np.ndarray | None, settings: RunSettings
) -> np.ndarray:
    """Each row's fold. Copies share one, as groups do, since a model would score them from memory.

    `firsts` are as `first_copies` gives them.
    """
    originals = np.unique(firsts)
    if len(originals) == len(strata):
        return split_rows(strata, groups, settings)
    second_largest_stratum = np.sort(np.bincount(strata[originals], minlength=2))[-2]
    if second_largest_stratum < settings.folds:
        log.warning("too few texts differ for copies to share a fold, so the scores flatter")
        return split_rows(strata, groups, settings)
    if groups is not None:
        return split_rows(strata, groups_joined_by_copies(firsts, groups), settings)
    if len(originals) >= MOSTLY_DISTINCT * len(strata):
        # This is far quicker than dealing groups: each copy follows its original.
        return split_rows(strata[originals], None, settings)[np.searchsorted(originals, firsts)]
    return split_rows(strata, firsts, settings)


def groups_joined_by_copies(firsts: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Each row's group, where groups that hold copies of the same text count as one."""
    from scipy import sparse

    _, first_of_group, group_numbers = np.unique(groups, return_index=True, return_inverse=True)
    rows = len(firsts)
    edges = (firsts, first_of_group[group_numbers])
    graph = sparse.coo_matrix((np.ones(rows), edges), shape=(rows, rows))
    _, components = sparse.csgraph.connected_components(graph, directed=False)
    return components[firsts]


def split_rows(strata: np.ndarray, groups: np.ndarray | None, settings: RunSettings) -> np.ndarray:
    """Each row's fold, so that each stratum is shared out evenly and a group stays together."""
    if groups is not None:
        return deal_groups(strata, groups, settings)
    if np.unique_counts(strata).counts.min() < settings.folds:  # Too few for StratifiedKFold.
        return deal_groups(strata, np.arange(len(strata)), settings)
    from sklearn.model_selection import StratifiedKFold

    folds = np.empty(len(strata), int)
    splitter = StratifiedKFold(settings.folds, shuffle=True, random_state=settings.fold_seed)
    for fold, (_, held_out) in enumerate(splitter.split(strata, strata)):
        folds[held_out] = fold
    return folds


def deal_groups(strata: np.ndarray, groups: np.ndarray, settings: RunSettings) -> np.ndarray:
    """Each row's fold. Largest first, a group goes to the fold that has the least of its strata."""
    _, group_numbers, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    if len(sizes) < settings.folds:
        raise InputError(
            f"Fewer rows or groups ({len(sizes)}) than folds ({settings.folds}). Lower the "
            "setting folds, or check train_rows, group_column and repeated texts."
        )
    by_group = strata[np.argsort(group_numbers, kind="stable")]
    strata_of_group = np.split(by_group, sizes.cumsum()[:-1])
    first_strata = np.array([own[0] for own in strata_of_group])
    noise = np.random.default_rng(settings.fold_seed).random(len(sizes))

    rarity = 1 / np.maximum(np.bincount(strata), 1)  # A row of a rare stratum counts for more.
    stratum_rows = np.zeros((len(rarity), settings.folds))
    fold_rows = np.zeros(settings.folds)
    fold_of_group = np.empty(len(sizes), int)
    for group in np.lexsort([noise, first_strata, -sizes]):
        own = strata_of_group[group]
        crowding = rarity[own] ** 2 @ stratum_rows[own]
        fold = np.lexsort([fold_rows, crowding])[0]  # Of equals, the smallest fold wins.
        fold_of_group[group] = fold
        np.add.at(stratum_rows[:, fold], own, 1)
        fold_rows[fold] += len(own)
    return fold_of_group[group_numbers]
'''

FILES["quora_han/data/delimited.py"] = r'''
"""Reads CSV and TSV files, working out where the header is, the separator and the quoting.

A wrong guess would lose or merge rows without a sign. So every row must be as wide as the header,
and a file that can be read in two ways draws an error or a warning that names the setting to use.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from importlib.util import find_spec, module_from_spec
from itertools import islice
from operator import itemgetter
from types import ModuleType
from typing import Any

from quora_han.core.errors import InputError
from quora_han.core.logs import log
from quora_han.core.settings import RunSettings
from quora_han.data.table_files import (
    BYTE_ORDER_MARK,
    MAX_ROW_CHARS,
    NumberedRows,
    TableFile,
    column_key,
    no_rows,
    overlong_row,
)

ParsedRows = Iterator[tuple[int, list[str]]]  # The line where each row starts; all its fields.

HEADER_SEARCH_LINES = 100  # How far down the header may be, below titles and notes.
COMPARED_LINES = 20  # How many lines below the header decide between two separators.
# The separators to try, the likeliest first.
CSV_SEPARATORS = ",;\t|"
TSV_SEPARATORS = "\t,;|"
# A backslash, with the quote or backslash that it escapes if there is one.
BACKSLASH = re.compile(r'(?P<escape>\\[\\"])|\\')
# The last sentence of a MisreadError, which says how to mend the row.
ROW_REMEDY = re.compile(r"\. (Close|Complete|Shorten) .*")


def private_csv_module() -> ModuleType:
    """A copy of the standard library's CSV parser that accepts long fields.

    The limit on a field's length belongs to the module, so raising it in `csv` itself would
    change it for the whole of a user's program.
    """
    spec = find_spec("_csv")
    assert spec and spec.loader
    module = module_from_spec(spec)
    spec.loader.exec_module(module)
    module.field_size_limit(MAX_ROW_CHARS)
    return module


wide_csv = private_csv_module()
# The parser's options for each value of the setting `quoting`, other than `auto`.
QUOTING_OPTIONS: dict[str, dict[str, Any]] = {
    "double": {},
    "none": {"quoting": wide_csv.QUOTE_NONE},
    "backslash": {"escapechar": "\\"},
}


@dataclass(frozen=True)
class TableHeader:
    """One line of a file, read as the header with one separator."""

    line: int  # Counted from 1. The rows start on the next.
    separator: str
    names: list[str]
    padded: bool  # Whether a space follows each separator, as in a file that was typed.


def split_line(line: str, separator: str) -> list[str]:
    """The fields of a single line."""
    return next(wide_csv.reader([line], delimiter=separator, skipinitialspace=True))


def candidate_headers(line: str, number: int, file: TableFile) -> list[TableHeader]:
    """The line as a header, once for each separator, the likeliest first."""
    if not line.strip() or line.startswith("sep="):  # Excel may start a file with `sep=;`.
        return []
    is_tabbed = file.suffix == ".tsv" or "\t" in line
    headers = []
    for separator in file.known_separator or (TSV_SEPARATORS if is_tabbed else CSV_SEPARATORS):
        padded = separator in line and line.count(separator) == line.count(separator + " ")
        headers.append(TableHeader(number, separator, split_line(line, separator), padded))
    return headers


def most_consistent(candidates: list[TableHeader], file: TableFile) -> TableHeader:
    """Of one line's candidates, the one whose width most of the lines below it share."""
    wide = [header for header in candidates if len(header.names) > 1]
    if not wide:
        return candidates[0]
    if len(wide) == 1:
        return wide[0]
    first_row = wide[0].line
    below = list(islice(file.lines(), first_row, first_row + COMPARED_LINES))

    def fitting_lines(header: TableHeader) -> int:
        return sum(len(split_line(line, header.separator)) == len(header.names) for line in below)

    return max(wide, key=fitting_lines)


def find_header(file: TableFile, likely_names: Iterable[str]) -> TableHeader:
    """The first line that has all the likely names, or else the first that has the most."""
    likely_keys = set(map(column_key, likely_names))

    def score(header: TableHeader) -> tuple[int, bool]:
        # A tie goes to a line of several cells, because a lone cell may be a title.
        shared_names = likely_keys.intersection(map(column_key, header.names))
        return len(shared_names), any(header.names[1:])

    best: list[TableHeader] = []
    best_score = (-1, False)
    for number, line in enumerate(islice(file.lines(), HEADER_SEARCH_LINES), 1):
        if number == 1:
            refuse_json(line, file)
        candidates = candidate_headers(line, number, file)
        line_score = max(map(score, candidates), default=best_score)
        if line_score > best_score:
            best_score = line_score
            best = [header for header in candidates if score(header) == line_score]
        if best_score[0] == len(likely_keys):
            break
    if not best:
        raise no_rows(f"{file}, line 1", "no header and no rows")
    return most_consistent(best, file)


def refuse_json(first_line: str, file: TableFile) -> None:
    """Raise an InputError if the file holds JSON, whose commas would pass for separators."""
    if first_line.lstrip("[ ").startswith('{"'):
        remedy = "End its name in .json" if file.path.is_file() else "Pass it as a .json file"
        raise InputError(f"{file}, line 1: this is JSON. {remedy}.")


def numbered_header(file: TableFile) -> TableHeader:
    """A header for a file that has none. It calls the columns 1, 2 and so on."""
    for number, line in enumerate(file.lines(), 1):
        candidates = candidate_headers(line, number, file)
        if candidates:
            first_row = most_consistent(candidates, file)
            names = [str(position + 1) for position in range(len(first_row.names))]
            return replace(first_row, line=number - 1, names=names, padded=False)
    raise no_rows(f"{file}, line 1", "no rows")


def column_picker(positions: list[int]) -> Callable[[list[str]], Sequence[str]]:
    """A function that takes the fields at `positions` from a row."""
    if len(positions) > 1:
        return itemgetter(*positions)
    return lambda row: [row[positions[0]]]  # Here `itemgetter` would give a bare string.


def keep_lone_backslashes(line: str) -> str:
    """Double each backslash that escapes nothing, as in a Windows path, or the parser drops it."""
    return BACKSLASH.sub(lambda found: found["escape"] or r"\\", line)


class MisreadError(InputError):
    """A row that does not parse with one way of quoting, though it may with another."""


class DelimitedTable:
    """A CSV or TSV file, as an `OpenTable`."""

    def __init__(self, file: TableFile, likely_names: Iterable[str], settings: RunSettings) -> None:
        self.file = file
        self.quoting = settings.quoting
        self.has_header = bool(settings.header)
        if self.has_header:
            self.header = find_header(file, likely_names)
            self.remedy = (
                " If the file has no header, --set header=false calls its columns 1, 2 and so on."
            )
        else:
            self.header = numbered_header(file)
            self.remedy = ""
        self.names = self.header.names
        self.place = f"{file}, line {max(self.header.line, 1)}"

    def rows(self, positions: list[int], keys: Sequence[str] = ()) -> NumberedRows:
        """Each row's values in the columns at `positions`. All are text, so none is refused."""
        pick = column_picker(positions)
        repeated_headers = self.repeated_headers()
        quoting = self.guess_quoting() if self.quoting == "auto" else self.quoting
        is_unsure = self.quoting == "auto" and quoting == "double"
        skipped: list[int] = []
        last_line = 0
        try:
            for line, row in self.parse(quoting, is_unsure, skipped):
                if row in repeated_headers:
                    skipped.append(line)
                else:
                    last_line = line
                    yield line, pick(row)
        except MisreadError as error:
            if is_unsure:
                raise self.with_quoting_advice(error) from None
            raise
        if not last_line:
            raise no_rows(self.place, "no rows below the header")
        # Without ids, only its place ties an answer to a row.
        if keys and {"id_column", "label_column"}.isdisjoint(keys):
            self.warn_of_shift([line for line in skipped if line < last_line])

    def warn_of_shift(self, skipped: list[int]) -> None:
        """Say which lines between the rows were skipped, since no answer stands for them."""
        if skipped:
            log.warning(
                f"{self.file}: skipped {len(skipped):,} blank lines or repeated headers, from line "
                f"{skipped[0]} on, so later answers move up. An id column ties each to its row"
            )

    def repeated_headers(self) -> list[list[str]]:
        """The rows to skip: files that were joined repeat their header, byte-order mark and all."""
        first, *others = self.names
        if not self.has_header or not others:
            return []
        return [self.names, [BYTE_ORDER_MARK + first, *others]]

    def body(self) -> Iterator[str]:
        """The lines below the header."""
        return islice(self.file.lines(), self.header.line, None)

    def parse(
        self, quoting: str, check_merges: bool = False, skipped: list[int] | None = None
    ) -> ParsedRows:
        """Each row that is not blank. One that does not fit the header raises a MisreadError.

        With `check_merges`, each row of several lines goes through `check_merge`. The lines of
        blank rows are added to `skipped`.
        """
        width = len(self.names)
        start = self.header.line + 1  # The first line of the row that is being parsed,
        row_lines: list[str] = []  # the lines that the parser has taken for it,
        row_chars = 0  # and their length.

        def recorded_lines() -> Iterator[str]:
            nonlocal row_chars
            for line in self.body():
                row_lines.append(line)
                row_chars += len(line)
                if row_chars >= MAX_ROW_CHARS:
                    raise MisreadError(overlong_row(str(self.file), start))
                yield line

        try:
            for row in self.reader(recorded_lines(), quoting):
                is_usual = len(row) == width and row[0].strip()
                if is_usual or self.check_row(row, start):
                    if check_merges and len(row_lines) > 1:
                        self.check_merge(row_lines, start)
                    yield start, row
                elif skipped is not None:
                    skipped.append(start)
                start += len(row_lines)
                row_lines.clear()
                row_chars = 0
        except wide_csv.Error as error:
            end = start + len(row_lines) - 1
            raise MisreadError(
                f"{self.file}, line {start}: a quote in this row is unclosed or misplaced ({error} "
                f'on line {end}). Close it, and write a quote inside it as "".'
            ) from None

    def reader(self, lines: Iterator[str], quoting: str) -> Iterator[list[str]]:
        """The CSV parser over `lines`, with the header's separator."""
        if quoting == "backslash":
            lines = map(keep_lone_backslashes, lines)
        return wide_csv.reader(
            lines,
            strict=True,
            delimiter=self.header.separator,
            skipinitialspace=self.header.padded,
            **QUOTING_OPTIONS[quoting],
        )

    def check_row(self, row: list[str], line: int) -> bool:
        """Whether to keep the row. A blank one is skipped, and one of the wrong width refused."""
        width = len(self.names)
        if len(row) == width == 1:  # In a table of one column, `""` is an empty value.
            return True
        if not "".join(row).strip():
            return False
        if not self.fits(row):
            raise MisreadError(
                f"{self.file}, line {line}: found {len(row)} fields, expected {width}. "
                f"Complete the row, and put text that holds {self.header.separator!r} or a line "
                "break in double quotes."
            )
        return True

    def fits(self, row: list[str]) -> bool:
        """Whether the row has a field for each column, and nothing but blank ones after those."""
        width = len(self.names)
        return len(row) >= width and not "".join(row[width:]).strip()

    # The rest serves `quoting=auto`.

    def guess_quoting(self) -> str:
        """`double`, unless this is a TSV file that parses only if its quotes are plain text."""
        if self.header.separator != "\t" or self.parses_with("double"):
            return "double"
        if self.parses_unquoted and not self.has_backslash_quotes():
            return "none"
        return "double"  # It will fail at the faulty row, with advice.

    def parses_with(self, quoting: str) -> bool:
        """Whether the whole file can be read with this quoting."""
        try:
            for _ in self.parse(quoting):
                pass
        except MisreadError:
            return False
        return True

    @cached_property
    def parses_unquoted(self) -> bool:
        """Whether each line is a row of the right width when quotes are plain text."""
        return self.parses_with("none")

    def has_backslash_quotes(self) -> bool:
        """Whether the file has a backslash before a quote, and parses with that as an escape."""
        return any('\\"' in line for line in self.body()) and self.parses_with("backslash")

    def with_quoting_advice(self, error: MisreadError) -> InputError:
        """The error, with each other value of `quoting` that would read the whole file."""
        message = str(error)
        unquoted = self.parses_unquoted
        if self.has_backslash_quotes():
            message = ROW_REMEDY.sub(".", message)
            message += ' The file seems to write quotes as \\". Pass --set quoting=backslash.'
        if unquoted:
            message += " If the file quotes nothing, pass --set quoting=none."
        return InputError(message)

    def check_merge(self, lines: list[str], start: int) -> None:
        """Object to a row of several lines if each of them looks like a row by itself.

        A stray quote swallows all the rows up to the next quote, and the result still parses.
        """
        separator = self.header.separator
        if not all(self.fits(line.split(separator)) for line in lines if line.strip()):
            return
        message = (
            f"{self.file}, line {start}: a quote joins {len(lines)} lines that look like rows. "
            "If they are rows, pass --set quoting=none; if they are one text, --set quoting=double."
        )
        if separator == "\t":
            if self.has_backslash_quotes():
                raise MisreadError(message)  # It gains the advice about backslashes.
            raise InputError(message)
        # Commas are common in text, so here it may be chance, and a warning is enough.
        if len(self.names) > 1 and self.parses_unquoted:
            log.warning("%s", message)
'''

FILES["quora_han/data/identities.py"] = r'''
"""Finds the texts that name a group of people, by a list of terms for each group."""

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

# A term matches as a whole word in any letter case, with or without a plural s. The search knows
# nothing of meaning, so `black` and `white` match the colours too.
IDENTITY_TERMS = {
    "Muslim": ["muslim", "islam", "islamic"],
    "Christian": ["christian", "christianity", "catholic", "protestant", "mormon"],
    "Jewish": ["jew", "jewish", "judaism"],
    "Hindu, Sikh or Buddhist": ["hindu", "hinduism", "sikh", "buddhist", "buddhism"],
    "Atheist": ["atheist", "atheism"],
    "Black": ["black", "african"],
    "White": ["white", "caucasian"],
    "East Asian": ["asian", "chinese", "japanese", "korean"],
    "Indian or Pakistani": ["indian", "pakistani", "bangladeshi"],
    "Middle Eastern": ["arab", "iranian", "israeli", "palestinian", "turkish"],
    "Latino": ["latino", "latina", "hispanic", "mexican"],
    "American or European": ["american", "european", "british", "german", "russian"],
    "Women": ["woman", "women", "girl", "female"],
    "Men": ["man", "men", "boy", "male"],
    "Gay or bisexual": [
        "gay",
        "lesbian",
        "bisexual",
        "homosexual",
        "homosexuality",
        "lgbt",
        "lgbtq",
    ],
    "Transgender": ["transgender", "transsexual", "trans"],
}
# Neither a letter nor a digit, in any script. Arrow's own `\b` knows only ASCII.
NOT_IN_WORD = r"[^\pL\pN]"


def naming_rows(texts: Sequence[str], terms: Mapping[str, list[str]]) -> dict[str, np.ndarray]:
    """For each group, the numbers of the rows whose text holds one of its terms."""
    column = pa.array((text.encode(errors="replace") for text in texts), pa.large_string())
    # One search for all the terms leaves few texts for the search of each group.
    candidates = np.flatnonzero(holds_any(column, chain.from_iterable(terms.values())))
    column = column.take(candidates)
    return {group: candidates[holds_any(column, own)] for group, own in terms.items()}


def holds_any(texts: pa.Array, terms: Iterable[str]) -> np.ndarray:
    """Whether each text holds one of the terms: (texts,). A term may have several words.

    Arrow's search takes the same time for any number of terms, which Python's does not.
    """
    any_term = "|".join(r"\s+".join(map(re.escape, term.split())) for term in terms)
    pattern = f"(?:^|{NOT_IN_WORD})(?:{any_term})s?(?:$|{NOT_IN_WORD})"
    return np.asarray(pc.match_substring_regex(texts, pattern, ignore_case=True), bool)
'''

FILES["quora_han/data/input_files.py"] = r'''
"""Finds a competition's training table, test table and sample submission, by their names."""

import re
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from quora_han.core.errors import InputError, brief_list
from quora_han.core.files import visible_files
from quora_han.core.logs import log
from quora_han.core.settings import RunSettings
from quora_han.data.table_files import class_folders, text_files

# What `find_table` looks for, in order of preference.
TABLE_SUFFIXES = [
    ".csv",
    ".csv.zip",
    ".csv.gz",
    ".zip",
    ".tsv",
    ".tsv.zip",
    ".tsv.gz",
    ".jsonl",
    ".jsonl.zip",
    ".jsonl.gz",
    ".ndjson",
    ".parquet",
]
# These are as often something else, such as settings or notes, so they come second.
DOUBTFUL_SUFFIXES = [".json", ".json.zip", ".json.gz", ".xlsx"]
# A name such as sample_submission, sampleSubmission or sample_submission_null.
SAMPLE_NAME = re.compile(
    r"(?i)(sample|example)[_ -]?(sub|solution)|submission[_ -]?(sample|example|format|template)"
)
# A word of a name such as `labeledTrainData`, `train_essays` or `TEST2`.
NAME_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+")
ROLE_WORDS = {
    "train": re.compile(r"train(ing)?(set|data)?"),
    "test": re.compile(r"test(ing)?(set|data)?"),
}
# A table with one of these in its name has no labels to train on, or has the test rows' answers.
PASSED_OVER_WORDS = {
    "train": {"unlabeled", "unlabelled", "unsup"},
    "test": {"label", "labels", "solution", "solutions", "answers", "key", "gold", "submission"},
}


class InputFiles(NamedTuple):
    """Where a run's tables are."""

    train: Path
    test: Path | None = None
    sample: Path | None = None


def find_input_files(source: Path, settings: RunSettings, require_test: bool = False) -> InputFiles:
    """The tables of the folder `source`, or the table itself, with any that the settings name."""
    folder = source.parent if source.is_file() else source
    test = named_file(folder, settings, "test_file")
    sample = named_file(folder, settings, "sample_file")
    train = source if source.is_file() else named_file(folder, settings, "train_file")
    if not source.is_file():
        train = train or find_table(folder, "train")
        test = test or find_table(folder, "test")
        sample = sample or find_sample(folder)
        if train is None and (texts := find_texts(folder)):
            return InputFiles(texts.train, test or texts.test, sample)
        if not (train or test or sample) and len(others := other_tables(folder)) == 1:
            train = others[0]
            log.info("training on %s, the folder's only table", train)
        train, test = tables_by_role(folder, train, test, require_test)
        if test and not settings.sample_file:
            sample = find_sample(folder, test)
        if train and sample and not (test or require_test or tables_for(folder, "test")):
            log.warning(
                f"{folder} has {sample.name}, but no test file was found, so no submission is "
                "written. Name it with --set test_file=NAME"
            )

    missing = []
    if train is None:
        missing.append("train.csv")
    if test is None and require_test:
        missing.append("test.csv")
    if train is None or missing:
        raise missing_input(source, missing)
    return InputFiles(train, test, sample)


def named_file(folder: Path, settings: RunSettings, key: str) -> Path | None:
    """The file that the setting `key` names, if it names one."""
    name = getattr(settings, key)
    if not name:
        return None
    if path := stored_as(folder, name):
        return path
    held = brief_list([path.name for path in visible_files(folder)], 12) or "nothing"
    raise InputError(f"{folder / name}: no such file. {folder} holds {held}. Correct {key}.")


def stored_as(folder: Path, name: str) -> Path | None:
    """The file of this name. Kaggle may offer it zipped in one place, and unpacked in another."""
    names = (name, f"{name}.zip", name.removesuffix(".zip"))
    return next((folder / one for one in names if (folder / one).exists()), None)


def find_table(folder: Path, stem: str) -> Path | None:
    """The folder's table called `stem`, plain or compressed, in any letter case."""
    files = sorted(path for path in folder.glob("*") if path.is_file() or path.is_symlink())
    by_name = {path.name.lower(): path for path in files}
    for suffix in TABLE_SUFFIXES + DOUBTFUL_SUFFIXES:
        name = stem.lower() + suffix
        if name in by_name:
            return by_name[name]
    return None


def find_sample(folder: Path, test: Path | None = None) -> Path | None:
    """The folder's sample submission, under its usual name or else the shortest like it.

    One that has the test file's numbers wins, as for the second stage of a contest.
    """
    stems = {path.name.partition(".")[0] for path in folder.glob("*")}
    likely = sorted(filter(SAMPLE_NAME.search, stems), key=lambda stem: (len(stem), stem))
    tables = (find_table(folder, stem) for stem in ("sample_submission", *likely))
    samples = list(filter(None, tables))
    if test and (stage := set(filter(str.isdigit, name_words(test)))):
        samples.sort(key=lambda sample: not stage.issubset(name_words(sample)))
    return next(iter(samples), None)


def table_stem(path: Path) -> str:
    """A table's name without its format's suffixes, or "" if it is no table's."""
    suffixes = [
        one for one in TABLE_SUFFIXES + DOUBTFUL_SUFFIXES if path.name.lower().endswith(one)
    ]
    return path.name[: -max(map(len, suffixes))] if suffixes else ""


def name_words(path: Path) -> list[str]:
    """The words of a table's name, in lower case."""
    return [word.lower() for word in NAME_WORD.findall(table_stem(path))]


def tables_for(folder: Path, role: str) -> list[Path]:
    """The tables whose names say that they are for this role, "train" or "test"."""

    def has_role(path: Path) -> bool:
        words = name_words(path)
        held = [word for before, word in pairwise(["", *words]) if before not in ("no", "without")]
        is_passed_over = PASSED_OVER_WORDS[role].intersection(held) or SAMPLE_NAME.search(path.name)
        return any(map(ROLE_WORDS[role].fullmatch, words)) and not is_passed_over

    stems = dict.fromkeys(map(table_stem, filter(has_role, visible_files(folder))))
    return list(filter(None, (find_table(folder, stem) for stem in stems)))


def tables_by_role(
    folder: Path, train: Path | None, test: Path | None, require_test: bool
) -> tuple[Path | None, Path | None]:
    """The training and the test table. One that is not yet known is told by the words of its name.

    Of several, two that are named alike win, as `train_essays` and `test_essays` are.
    """

    def subject(path: Path) -> list[str]:
        roles = ROLE_WORDS.values()
        return [word for word in name_words(path) if not any(one.fullmatch(word) for one in roles)]

    trains = [train] if train else [path for path in tables_for(folder, "train") if path != test]
    tests = [test] if test else [path for path in tables_for(folder, "test") if path not in trains]
    alike = [(one, other) for one in trains for other in tests if subject(one) == subject(other)]
    if len(alike) == 1:
        [(train, test)] = alike
    elif len(trains) > 1:
        raise InputError(unclear_files(folder, {"train": trains, "test": tests}))
    elif len(tests) > 1:
        if require_test:
            raise InputError(unclear_files(folder, {"test": tests}))
        log.warning(f"no test file is read. {unclear_files(folder, {'test': tests})}")
        train = next(iter(trains), None)
    else:
        train, test = next(iter(trains), None), next(iter(tests), None)

    found = {role: path for role, path in (("train", train), ("test", test)) if path}
    if any(table_stem(path).lower() != role for role, path in found.items()):
        log.info("files: %s", "; ".join(f"{role}_file={path.name}" for role, path in found.items()))
    return train, test


def unclear_files(folder: Path, candidates: dict[str, list[Path]]) -> str:
    """The message for a folder in which several tables could have a role."""
    unclear = {role: paths for role, paths in candidates.items() if len(paths) > 1}
    causes = (
        f"the {role} file could be {brief_list([path.name for path in paths])}"
        for role, paths in unclear.items()
    )
    options = " ".join(f"--set {role}_file=NAME" for role in unclear)
    return f"{folder}: {'; and '.join(causes)}. Choose with {options}."


def find_texts(folder: Path) -> InputFiles | None:
    """The training texts and the test texts, if they are fastText's files or folders of files."""
    by_name = {path.name.lower(): path for path in folder.glob("*")}
    if "train.txt" in by_name:
        return InputFiles(by_name["train.txt"], by_name.get("test.txt"))
    if "train" in by_name and has_classes(by_name["train"]):
        test = by_name.get("test")
        return InputFiles(by_name["train"], test if test and text_files(test) else None)
    if has_classes(folder) and not other_tables(folder):
        return InputFiles(folder)
    return None


def has_classes(folder: Path) -> bool:
    """Whether this holds a folder of texts for each class. A vector set's has only one file."""
    classes = class_folders(folder)
    return len(classes) > 1 and any(len(visible_files(path)) > 1 for path in classes)


def other_tables(folder: Path) -> list[Path]:
    """The folder's tables that do not have a competition's names."""
    files = [
        path
        for path in visible_files(folder)
        if path.name.lower().partition(".")[0] not in ("train", "test")
        and not SAMPLE_NAME.search(path.name)
    ]
    for suffixes in (TABLE_SUFFIXES, DOUBTFUL_SUFFIXES):
        endings = tuple(set(suffixes) - {".zip"})  # A bare zip is as likely to hold vectors.
        if tables := [path for path in files if path.name.lower().endswith(endings)]:
            return tables
    return []


def missing_input(folder: Path, names: list[str]) -> InputError:
    """The error for an input that lacks these files, with the remedy that suits what is there."""
    others = [path.name for path in other_tables(folder)]
    if others:
        hint = (
            f"It holds {brief_list(others)}: name them with --set train_file=NAME and test_file. "
        )
    elif folder.name == "input" and not find_table(folder, "train"):
        hint = "For a competition, `quora-han kaggle download` fetches its files. "
    elif folder.exists():
        hint = ""
    elif folder.suffix:
        return InputError(f"{folder}: no such file. Name a table or a folder in --input.")
    else:
        hint = "There is no such folder. "
    return InputError(
        f"{folder}: missing {', '.join(names)}. {hint}"
        "To train on one table, pass it to `quora-han train --input`."
    )
'''

FILES["quora_han/data/inputs.py"] = r'''
"""Reads an input folder or one table, and checks all that can be checked before training."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from quora_han.core.logs import log
from quora_han.core.settings import RunSettings, column_names
from quora_han.data.columns import (
    COLUMN_KEYS,
    likely_id,
    log_columns,
    named_columns,
    refuse_verdicts,
    review_unused_columns,
    with_columns,
)
from quora_han.data.dataset import (
    Dataset,
    InputFile,
    Questions,
    dataset_of,
    training_part,
)
from quora_han.data.input_files import DOUBTFUL_SUFFIXES, TABLE_SUFFIXES, find_input_files
from quora_han.data.preview import HELD_OUT_WORDS, TablePreview
from quora_han.data.questions import read_labelled, read_questions
from quora_han.data.side_columns import with_side_columns
from quora_han.data.submission import Sample, SampleSubmission
from quora_han.data.table_files import class_folders
from quora_han.data.tables import read_columns
from quora_han.tasks.labels import describe_new_classes
from quora_han.tasks.task import Task

SURPRISING_SHARE = 0.05  # So many more rows without any label draw a warning.
# The name of a file or folder with rows that were set apart for validation.
HELD_OUT_NAME = re.compile(rf"(?i)(.*[_.-])?({HELD_OUT_WORDS})([_.-].*)?")


def read_inputs(
    source: Path, asked: RunSettings, extra_train: Sequence[Path] = (), require_test: bool = False
) -> Dataset:
    """The dataset of a folder or of one table, with any extra training tables."""
    tables = InputTables(source, asked, require_test)
    settings = tables.settings

    train, task = tables.labelled(tables.train)
    log_columns(settings, (*COLUMN_KEYS, "feature_columns") if train.rows.side else COLUMN_KEYS)
    review_unused_columns(tables.train, settings)
    warn_of_held_out_files(source, [*tables.paths(), *extra_train])
    log.info("task: %s, scored by %s; %s", task.name, task.metric, task.describe_classes())
    sources = [InputFile("train", tables.train.path, len(train.ids))]
    train = training_part(train, task, settings, tables.train.path)

    extras = []
    for path in distinct_files(extra_train):
        table = TablePreview(path, named_columns(settings), settings, whole=True)
        known = task.classes
        extra, task = tables.labelled(table, task)
        sources.append(InputFile("extra", path, len(extra.ids)))
        extras.append(without_leaks(extra, train))
        review_extra_rows(path, extras[-1].targets, train.targets, task, known)

    test = Questions.none(settings)
    if tables.test:
        test = tables.unlabelled(tables.test)
        sources.append(InputFile("test", tables.test.path, len(test.ids)))
        if settings.id_column in tables.train and settings.id_column in tables.test:
            warn_of_shared_ids(train, test)

    dataset = dataset_of(task, settings, train, test, *extras)
    dataset.chosen = {key: getattr(settings, key) for key in (*COLUMN_KEYS, "feature_columns")}
    dataset.sources = sources
    if tables.sample and tables.test:
        whole = whole_table(tables.sample)
        if settings.sample_file:  # One of the usual names would be found again.
            sources.append(InputFile("sample", tables.sample.path, len(test.ids)))
        as_test = tables.settings_for(tables.test)
        sample = SampleSubmission(tables.sample.path, whole, task, as_test)
        read_test = partial(whole_table, tables.test)
        form = sample.form(test.ids, tables.train.names, tables.test.names, read_test)
        if form:
            dataset.submission = form
            dataset.submission_order = [] if form.is_by_id else form.rows.tolist()
    elif tables.test and not is_quora(settings):
        log.warning(
            f"{source}: no sample submission was found, so submission.csv has a header of our own. "
            "If the competition has one, put it there, or name it in the setting sample_file"
        )
    return dataset


def whole_table(table: TablePreview) -> Sample:
    """A table's header, and all of its cells."""
    return table.table.names, read_columns(table.table)


def is_quora(settings: RunSettings) -> bool:
    """Whether the columns are those of Quora's contest, whose submission is our default."""
    keys = (*COLUMN_KEYS, "pair_columns")
    return all(getattr(settings, key) == getattr(RunSettings, key) for key in keys)


class InputTables:
    """The training, test and sample tables at a path.

    `settings` are those that were `asked` for, with the columns that had to be inferred filled in.
    """

    def __init__(self, source: Path, asked: RunSettings, require_test: bool = False) -> None:
        train, test, sample = find_input_files(source, asked, require_test)
        self.train = TablePreview(train, named_columns(asked), asked, whole=True)
        likely_names = [*self.train.names, *named_columns(asked)]
        self.test = TablePreview(test, likely_names, asked, whole=True) if test else None
        self.sample = None
        if sample and test:  # A sample has a header, whatever the other tables have.
            with_header = replace(asked, header=True, quoting="auto")
            self.sample = TablePreview(sample, likely_names, with_header)

        self.asked = asked
        if asked.header:
            settings = with_columns(asked, self.train, self.test, self.sample)
            self.settings = with_side_columns(settings, self.train, self.test)
        else:  # A column's number in one file says nothing about another file.
            self.settings = with_side_columns(with_columns(asked, self.train), self.train, None)

    def paths(self) -> list[Path]:
        """Where the tables are."""
        return [table.path for table in (self.train, self.test, self.sample) if table]

    def labelled(self, table: TablePreview, task: Task | None = None) -> tuple[Questions, Task]:
        """The rows of a training table. Without a `task`, its labels decide on one."""
        refuse_verdicts(table, self.settings)
        return read_labelled(table.path, self.settings_for(table), task)

    def settings_for(self, table: TablePreview) -> RunSettings:
        """How to read one of the tables. The id need only be in the training or the test table."""
        settings = self.settings
        name = settings.id_column
        if not name or name in table:
            return settings
        was_inferred = name != self.asked.id_column
        if table is self.test:  # There it may have another name, but it must not be lost.
            own = likely_id(table, settings, self.sample) if name in self.train else ""
            return replace(settings, id_column=own or name)
        is_only_in_test = self.test and name in self.test and name not in self.train
        return replace(settings, id_column="") if was_inferred or is_only_in_test else settings

    def unlabelled(self, table: TablePreview) -> Questions:
        """The rows of a test table."""
        settings = self.settings
        labels = column_names(settings.label_column)
        unlabelled_names = [name for name in self.train.names if name not in labels]
        if settings.header or len(table.names) != len(unlabelled_names):
            return read_questions(table.path, self.settings_for(table))

        # Columns are known by number, and those that stood after the labels have moved up.
        moved = dict(zip(unlabelled_names, table.names, strict=True))
        renumbered: dict[str, Any] = {
            key: tuple(moved.get(name, name) for name in column_names(getattr(settings, key)))
            for key in ("text_column", "pair_columns", "feature_columns")
        }
        id_column = moved.get(settings.id_column, "")
        return read_questions(table.path, replace(settings, id_column=id_column, **renumbered))


def warn_of_held_out_files(folder: Path, used: Sequence[Path]) -> None:
    """Point out a validation file in the input folder, which training does not read."""
    read = {path.resolve() for path in used}
    if folder.resolve() in read:  # Its folders are classes.
        return
    endings = (*TABLE_SUFFIXES, *DOUBTFUL_SUFFIXES, ".txt")
    for path in sorted(folder.glob("[!.]*")):
        is_unread = HELD_OUT_NAME.fullmatch(path.name) and path.resolve() not in read
        if is_unread and (path.name.lower().endswith(endings) or class_folders(path)):
            log.warning(
                f"{path} is not used, since the training rows are cross-validated. To score it, "
                f"run `quora-han evaluate RUN {shlex.quote(str(path))}` after training"
            )


def distinct_files(paths: Sequence[Path]) -> list[Path]:
    """Each file once, even if several paths lead to it."""
    return list({path.resolve(): path for path in paths}.values())


def warn_of_shared_ids(train: Questions, test: Questions) -> None:
    """Warn if some test rows have the ids of training rows."""
    if shared := set(test.ids).intersection(train.ids):
        log.warning("%d test ids also appear in training, such as %r", len(shared), min(shared))


def review_extra_rows(
    path: Path, targets: np.ndarray, train_targets: np.ndarray, task: Task, known: Sequence[str]
) -> None:
    """Warn of classes beyond those that were `known`, and of rows that may not be labelled yet."""
    if new := describe_new_classes(task, known, targets):
        caveat = ", and macro F1 may count them as 0" if task.metric == "macro_f1" else ""
        log.warning(
            f"{path} adds classes that the training table lacks: {new}. No fold has their "
            f"rows{caveat}, so judge the run with `compare --on`. If one is a slip, correct it"
        )
    if task.has_label_lists and len(targets):
        share, usual = (1 - own.any(axis=1).mean() for own in (targets, train_targets))
        if share > usual + SURPRISING_SHARE:
            log.warning(
                f"{path}: {share:.0%} of the rows have no label, against {usual:.0%} in training. "
                "They teach that none applies. If they are not labelled yet, delete them"
            )


def without_leaks(extra: Questions, train: Questions) -> Questions:
    """Drop the extra rows that repeat a training text or share its group.

    Every fold trains on the extra rows, so these would give held-out labels away.
    """
    training_keys = set(train.rows.copy_keys())
    kept = np.array([key not in training_keys for key in extra.rows.copy_keys()])
    if dropped := np.count_nonzero(~kept):
        log.warning("dropped %d extra rows that repeat a training text", dropped)
    if extra.groups is not None and train.groups is not None:
        training_groups = set(train.groups)
        in_new_group = np.array([group not in training_groups for group in extra.groups])
        if dropped := np.count_nonzero(kept & ~in_new_group):
            log.warning("dropped %d extra rows that share a group with training rows", dropped)
        kept &= in_new_group
    return extra.take(np.flatnonzero(kept))
'''

FILES["quora_han/data/language.py"] = r'''
"""Tells whether texts are in a language other than English, which the default models expect."""

from collections import Counter
from collections.abc import Sequence
from unicodedata import name as character_name

SAMPLED_TEXTS = 1000
SAMPLED_CHARACTERS = 500  # Of each text.
ENGLISH = "the and of to is it you that for with this are was have not what how my be on"
# Common words of each language, which English texts seldom hold.
OTHER_LANGUAGES = (
    "der das und ist nicht ich ein eine zu mit den auf für sie sich auch "  # German
    "le les et est une des pas que qui pour dans je ce du sur avec "  # French
    "el los las y es una por para con del se lo como pero muy "  # Spanish
    "não uma com os é em da muito "  # Portuguese
    "il che di non per è della sono "  # Italian
    "het een en niet ik dat voor zijn "  # Dutch
    "och att det är på som jag og ikke er "  # Swedish, Danish and Norwegian
    "nie się jest na że bir ve bu için çok yang dan ini tidak untuk"  # Polish, Turkish, Indonesian
)
NOTABLE_WORD_SHARE = 0.03
NOTABLE_ACCENTED_SHARE = 0.15  # Of the words. English has accents only in names and loans.


def is_foreign(texts: Sequence[str]) -> bool:
    """Whether most of the texts seem not to be English. Without clear signs, they are taken to be.

    The signs are another script, or that other languages' words and accents outnumber English ones.
    """
    sample = texts[:: len(texts) // SAMPLED_TEXTS + 1]
    joined = " ".join(text[:SAMPLED_CHARACTERS] for text in sample).lower()
    letters = Counter(filter(str.isalpha, joined))
    latin = sum(count for letter, count in letters.items() if "LATIN" in character_name(letter, ""))
    if 2 * latin < letters.total():
        return True

    words = Counter(filter(str.isalpha, joined.split()))
    english = sum(words[word] for word in ENGLISH.split())
    other = sum(words[word] for word in OTHER_LANGUAGES.split())
    accented = sum(count for word, count in words.items() if not word.isascii())
    is_other = other > max(english, NOTABLE_WORD_SHARE * words.total())
    return is_other or accented > max(english, NOTABLE_ACCENTED_SHARE * words.total())
'''

FILES["quora_han/data/preview.py"] = r'''
"""A look at a table's header and at some of its rows, which shows what each column holds."""

import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import islice
from pathlib import Path

import numpy as np

from quora_han.core.errors import InputError, brief_list, brief_repr
from quora_han.core.logs import log
from quora_han.core.settings import RunSettings
from quora_han.data.delimited import DelimitedTable
from quora_han.data.table_files import column_key, spelled_in
from quora_han.data.tables import LISTED_COLUMNS, open_table
from quora_han.tasks.label_cells import MAP_START
from quora_han.tasks.labels import NO_WORDS, YES_WORDS, label_key
from quora_han.tasks.numbers import holds_fractions, numbers_in

PREVIEW_ROWS = 2000  # A preview has this many first rows, and up to as many of the later ones.
FEW_VALUES = 30  # If a column has no more values than this, a preview shows every one.

LABEL_NAMES = ("label", "labels", "class", "category", "sentiment", "intent", "y")
TEXT_WORDS = "text|question|sentence|comment|review|tweet|message|content|title|body"
# A name that is common in a header and rare in a row: `label`, `comment_text` or `question1`.
USUAL_NAME = re.compile(
    rf"(?i)(\w*[_ ])?({'|'.join(LABEL_NAMES)}|target|(q?id)|index|({TEXT_WORDS})\d?)"
)
SPLIT_NAME = re.compile(r"(\w+_)?(split|k?fold)|partition|is_(train|valid|val|test)")
HELD_OUT_WORDS = "valid|validation|val|dev|devel|development|eval|evaluation|holdout"
SPLIT_VALUE = re.compile(rf"train|training|test|testing|{HELD_OUT_WORDS}")
NOT_A_WORD = re.compile(r"://|^(?=.*\d)[!-~]+$")  # A link, or ASCII with a digit, such as a hash.
NUMBER = re.compile(r"[-+]?\d+([.,]\d+)?")  # `3`, `-0.5` or `1,5`.


def telling_rows(rows: Iterator[Sequence[str]], first: list[Sequence[str]]) -> list[Sequence[str]]:
    """Of the rows after the `first`, an even spread, and each that shows a column's new value.

    So a table that is sorted by its label, or a label that is rare, looks as it does in the whole.
    """
    seen = {place: set(cells) for place, cells in enumerate(zip(*first, strict=True))}
    watched = [(place, values) for place, values in seen.items() if len(values) < FEW_VALUES]
    novel: list[Sequence[str]] = []
    spread: list[Sequence[str]] = []
    step = 1
    for number, row in enumerate(rows):
        if any(row[place] not in values for place, values in watched):
            novel.append(row)
            for place, values in watched:
                values.add(row[place])
            watched = [(place, values) for place, values in watched if len(values) < FEW_VALUES]
        elif number % step == 0:
            spread.append(row)
            if len(spread) > PREVIEW_ROWS:
                spread = spread[::2]
                step *= 2
    return novel + spread


class TablePreview:
    """A table's header and some of its rows, with the questions that inference asks of a column.

    The rows come from the `whole` file, or else only from its start, as a pipe's must.
    """

    def __init__(
        self, path: Path, likely_names: Sequence[str], settings: RunSettings, whole: bool = False
    ) -> None:
        self.path = path
        self.is_whole = whole
        self.table = open_table(path, likely_names, settings)
        self.names = [name.strip() for name in self.table.names if name.strip()]
        has_likely_name = any(name in self and not name.isdigit() for name in likely_names)
        if not settings.header:
            self.warn_of_header()
        elif settings.header == "auto" and not has_likely_name:
            self.check_header()

    def __contains__(self, name: str) -> bool:
        """Whether the table has this column, in any letter case or spacing."""
        return bool(self.spelled(name))

    @cached_property
    def values(self) -> dict[str, tuple[str, ...]]:
        """Each column's cells in the previewed rows. They are read only if something asks."""
        rows = (values for _, values in self.table.rows(list(range(len(self.table.names)))))
        kept = list(islice(rows, PREVIEW_ROWS))
        if self.is_whole:
            kept += telling_rows(rows, kept)
        return dict(zip(map(str.strip, self.table.names), zip(*kept, strict=True), strict=True))

    def spelled(self, name: str) -> str:
        """A column's name as the table spells it, or "" if there is no such column."""
        return spelled_in(self.names, name)

    def keys(self, name: str) -> set[str]:
        """The `label_key` of each of the column's values, but for the empty one."""
        return set(map(label_key, set(self.values[name]))) - {""}

    def listed_names(self) -> str:
        """The columns' names, for a message."""
        return brief_list([brief_repr(name) for name in self.names], LISTED_COLUMNS)

    def is_unique(self, name: str) -> bool:
        """Whether the column's cells are all filled and all different, as ids are."""
        cells = self.values[name]
        return len({cell.strip() for cell in cells} - {""}) == len(cells)

    def could_be_ids(self, name: str) -> bool:
        """Whether the column's cells all differ, and are not measurements with fractions."""
        return self.is_unique(name) and not holds_fractions(self.values[name])

    def is_numeric(self, name: str) -> bool:
        """Whether most of the column's filled cells are numbers. A few may say `NA`."""
        filled = [cell for cell in self.values[name] if cell.strip()]
        return 2 * int(np.isfinite(numbers_in(filled)).sum()) > len(filled)

    def is_yes_or_no(self, name: str) -> bool:
        """Whether the column's values are all spellings of yes or no, such as 1 or `false`."""
        keys = self.keys(name)
        return bool(keys) and keys <= YES_WORDS | NO_WORDS

    def could_be_labels(self, name: str) -> bool:
        """Whether the column is mostly filled, and varies.

        A column of yes or no need not vary, since a small table may lack a rare label.
        """
        cells = self.values[name]
        filled = [cell.strip() for cell in cells if cell.strip()]
        if 2 * len(filled) <= len(cells):
            return False
        return len(set(filled)) > 1 or self.is_yes_or_no(name)

    def is_split(self, name: str) -> bool:
        """Whether the column says which rows are for training and which are held out."""
        keys = self.keys(name)
        is_named_so = bool(SPLIT_NAME.fullmatch(column_key(name))) and len(keys) < FEW_VALUES
        return len(keys) > 1 and (is_named_so or all(map(SPLIT_VALUE.fullmatch, keys)))

    def has_phrases(self, name: str) -> bool:
        """Whether any of the column's cells has several words."""
        return any(" " in cell.strip() for cell in self.values[name])

    def text_score(self, name: str) -> float:
        """How much text the column holds: the letters in its average cell, less links and hashes.

        The score is lowered for cells that repeat, as labels do, and for single words, as names
        often are. A map holds labels, and no text.
        """
        cells = ["" if MAP_START.match(cell) else cell for cell in self.values[name]]
        words = (word for cell in cells for word in cell.split() if not NOT_A_WORD.search(word))
        mean_letters = sum(map(str.isalpha, "".join(words))) / len(cells)
        distinct_share = len(set(cells)) / len(cells)
        score = mean_letters * distinct_share**0.5
        return score if self.has_phrases(name) else score / 3

    def check_header(self) -> None:
        """Refuse a header that looks like a row, because that row would be lost without a sign."""
        if not isinstance(self.table, DelimitedTable):  # The other formats always name columns.
            return
        is_numbered_by_pandas = self.names == [str(number) for number in range(len(self.names))]
        if is_numbered_by_pandas or any(map(USUAL_NAME.fullmatch, self.names)):
            return
        if self.header_looks_like_a_row():
            raise InputError(
                f"{self.table.place}: {self.listed_names()} looks like a row, not a header. "
                f"To name the columns by position, pass {self.headerless_options()}. "
                "If it is a header, pass --set header=true."
            )

    def header_looks_like_a_row(self) -> bool:
        """Whether the names are like the cells below them: repeated there, numbers or sentences."""
        if any(name in map(str.strip, self.values[name]) for name in self.names):
            return True
        numeric = [name for name, cells in self.values.items() if all(map(NUMBER.fullmatch, cells))]
        if numeric:
            return all(map(NUMBER.fullmatch, numeric))
        sentence_words = 4 if len(self.names) > 1 else 2
        return any(len(name.split()) >= sentence_words for name in self.names)

    def headerless_options(self) -> str:
        """The options that read this table without a header, with its likeliest text and label."""
        numbers = {name.strip(): number for number, name in enumerate(self.table.names, 1)}
        text = max(self.names, key=self.text_score)
        options = f"--set header=false --set text_column={numbers[text]}"
        labels = [name for name in self.names if name != text and self.could_be_labels(name)]
        if labels:  # The one with the fewest distinct values, and of those the last.
            label = min(reversed(labels), key=lambda name: len(set(self.values[name])))
            options += f" --set label_column={numbers[label]}"
        return options

    def warn_of_header(self) -> None:
        """Warn if a file that is read without a header seems to start with one."""
        if not self.names or self.names[0] != "1":  # JSON Lines and Parquet keep their names.
            return
        first_row = [cells[0] for cells in self.values.values()]
        usual_names = [cell for cell in first_row if USUAL_NAME.fullmatch(cell)]
        if len(usual_names) >= min(2, len(first_row)):
            log.warning(f"{self.path}: its first row may be a header. If so, --set header=true")
'''

FILES["quora_han/data/prose.py"] = r'''
"""The `prose` rules that look at more than one word: entities, markup, lists and sentence ends.

Each rule is an editor: it reads a text and yields the edits to make, from left to right. The
text may be many documents joined by `DOCUMENT_BREAK`, so no rule reads past that character.

The patterns use possessive repeats (`*+`, `++`), which never give back what they matched, and
look back only a fixed distance. That keeps their time linear in the length of the text.
"""

import heapq
import html
import re
from collections.abc import Callable, Iterator
from functools import cache

Edits = Iterator[tuple[int, int, str]]  # The characters `start:end`, and what replaces them.
Editor = Callable[[str], Edits]

# Three control characters carry notes in the edited text. None of them becomes a token.
DOCUMENT_BREAK = "\0"  # Separates the documents that are edited together.
FILLER = "\1"  # Replaces a NUL that was typed. After a stop, it keeps the sentence open.
SENTENCE_MARK = "\3"  # Ends a sentence.
SENTENCE_BREAK = f" {SENTENCE_MARK} "

STOPS = ".?!…。？！।؟"  # The marks that can end a sentence.
OPENERS = "\"'([“‘「«"
CLOSERS = "\"')]”’"
ITEM_MARKS = ".)*+–-"  # The last character of a list's marker, as in `1.`, `a)` or `-`.
NAMES_WITH_STOPS = ("yahoo!", "jeopardy!")

# How many characters a rule reads on one side of a mark.
STOP_LOOK_BACK = 30
STOP_LOOK_AHEAD = 15
ITEM_LOOK_BACK = 16

# An HTML entity, however many times it was escaped: `&eacute;`, `&#39;` or `&amp;quot;`.
ENTITY = re.compile(
    r"""
    &(?:amp;)*
    (?:
        (?: \#\d{1,7} | \#[xX]\w{1,6} | \w{2,31} );  # By decimal number, hex number or name.
      | amp\b;?                                      # An ampersand may lack its semicolon.
    )
    """,
    re.VERBOSE,
)
# The start of an entity that was escaped again, such as the `&amp;` of `&amp;quot;`.
EXTRA_ESCAPES = re.compile("^&(amp;)+(?=.)")

# Layout that is not part of the text: `<br />`, `<a href="x">`, a blank line, a bullet or `\n`.
MARKUP = re.compile(
    r"""
    </?(?i:
        (?P<inline> [abiu] | em | strong | span | font | img )  # These tags end no sentence.
      | br | p | div | li | [ou]l | h[r1-6] | tr | blockquote
    )
    (?: \s++[\w-]++=[^<>\0]*+ )? \s*+/?>       # The tag's attributes, and its end.
  | \n[^\S\n]*+\n | \r\r | \u2029              # A blank line, or the paragraph separator.
  | • | ⁃ | ‣ | ◦ | ▪
  | \\(?:
        (?P<windows_path> (?<=\b[C-F]:\\)\S++ )  # Matched only so that C:\new is passed over.
      | (?P<written> (?:r\\)? n ) (?! eq\b | abla\b | otin\b )  # \n or \r\n, but not LaTeX's \neq.
    )
    """,
    re.VERBOSE,
)
# What follows the backslash in LaTeX's commands that begin with an n.
LATEX_COMMAND = re.compile(
    r"""
    n(?:
        u | um | e(?!\.g|-) | e[gq] | (?<=\s\\n)i | ot(?:in|ag)? | abla | atural | [ew]arrow | mid
      | less | gtr | [lg]eq(?:slant)? | sim | cong | parallel | exists | su[bp]set(?:eq)? | icefrac
      | (?:[Ll]eft|[Rr]ight|[Ll]eftright)arrow | ew(?:line|page|command|theorem|environment)
      | o(?:indent|number|limits|break|cite|de|rm|rmalsize|rmalfont)
    )(?![A-Za-z])
    """,
    re.VERBOSE,
)
# The start of a path, up to a backslash: `Z:`, `%APPDATA%`, `..`, `\\server` or `C:\Program Files`.
PATH_START = re.compile(
    r"""
    (?: \b[B-PR-Zb-pr-z]: | %\w+% | (?<!\S)(?:\.\.?|~|\\\\\w+) | \\[^\W\dnrtux]\w+ )
    (?: \\[\w.()-]+ (?:[ ][A-Z(][\w()]*)* )* \Z
    """,
    re.VERBOSE,
)
# The rest of a path, from after a backslash: `new\file` or `notes.txt`.
PATH_END = re.compile(
    r"[\w.-]+(\\[^\W\dnrtux]|(\\[\w.-]+)*\.(txt|csv|exe|dll|ini|log|py|json|xml|docx?|xlsx?|pdf)\b)"
)
PATH_REACH = 80  # How many characters of a path are read on each side of a backslash.
# All markup starts with one of these, and they are much quicker to find than the pattern.
MARKUP_STARTS = "<\n\r\u2029•⁃‣◦▪\\"

# What surrounds one of ITEM_MARKS if it may end a list's marker. It passes over most full stops.
AFTER_ITEM_MARK = r"""
    (?<!\w{3}.) (?<![i-z].)  # The mark follows neither a long word nor a letter past h.
    \)?                      # The bracket of `1.)`.
    (?=\s+[^\s\0])           # The item's text follows.
"""
# A list's marker at the very end of a text, such as the `2)` of `Bring these: 2)`.
ITEM = re.compile(
    r"""
    (?:
        (?P<lead> ^ | [\n\3] | [:.?!](?=\s) ) \s*  # What a list can start after,
      | \s                                         # or a mere space.
    )
    (?P<marker>
        \(? (?P<number> \d\d? | [a-h] ) (?P<stop> \.?\) | \. )  # `1.`, `2)`, `(a)` or `b.)`.
      | [-*+–]                                                  # A bullet.
    )
    \Z
    """,
    re.VERBOSE,
)

# What follows one of STOPS if it may end a sentence. In `Go." He`, the closers are `"`.
AFTER_STOP = rf"""
    (?![ ]\0)  # The end of a document ends its sentence anyway.
    # The usual case needs no more thought: `house. The` or `why? The`, but not `approx. Ten`.
    (?=(?P<sure> (?: (?<=[a-z]{{4}}[a-wyz]\.) | (?<=[a-z]\?) ) [ ][A-Z] )?)
    (?P<unspaced> (?<=[。？！]) )?  # Chinese and Japanese stops need no space after them.
    (?P<closers> [^\w\s(“「{STOPS}]*+ )
    (?= (?(unspaced)\s*+|\s++) (?P<after> [^\s\0]{{1,12}} ) )  # The start of the next word.
"""
# Abbreviations that lead on to something, and so never end a sentence: `Dr. Who`, `e.g. Ohio`.
TITLE = re.compile(r"mrs?|ms|dr|prof|mt|vs?|rs|approx|e\.?g|i\.?e|cf|capt|col|gov|lt|rev|sgt")
# Words that are abbreviations when a number follows: `no. 4`, `fig. 2`, `Mar. 3`.
BEFORE_NUMBER = re.compile(r"nos?|n[°º]|pp|figs?|vols?|ch|sec|art|eq|ed|tel|ca|mar|ju[nl]")
# Abbreviations that may or may not end a sentence: `the U.N. Charter`, but `the U.K. Nobody`.
ABBREVIATION = re.compile(
    r"""
    (\w{1,2}\.)*[^\W\d]   # One letter, perhaps after other short parts: `j`, `u.s`, `ph.d`.
  | (\w{1,2}\.)+[a-z]{2}  # Two letters after such parts: `b.sc`.
  | co|corp|inc|ltd|bros|dept|st|ave|rd|blvd|ft|[js]r|etc|al|gen|sen|rep|govt|univ|est|esp|lbs?|oz
  | jan|feb|apr|aug|sept?|oct|nov|dec
    """,
    re.VERBOSE,
)
# After an abbreviation, a capital may begin a name. These words have one only to begin a sentence.
SENTENCE_STARTER = re.compile(
    r"""
    (
        A|An|The|Th(is|at|ese|ose|ere|en|ey|eir)|I[tfns]?|Its|S?[Hh]e|His|Her|We|You|Your|My|Our
      | Wh(at|y|o|en|ere|ich|ile)|How(ever)?|(No|Some|Every|Any)(body|one|thing)?|Not|Now
      | Are|Was|Were|Do(es)?|Did|Can|[CW]ould|Should|Ha(s|ve|d)
      | But|And|So|Or|Yet|A[st]|On|For|To|With|All|After|Also|Because|Many|Most
      | Please|Thanks?|Yes|Let
    )
    (?<!he)    # Rules out `he`, and with it `The` and `She`. Saved models expect that.
    (n['’]t)?  # As in `Don't`.
    \b(?!\.)   # The whole word, and not an initial such as `A.`.
    """,
    re.VERBOSE,
)
PRONOUN_I = re.compile(r"I\b")  # Its capital says nothing about where a sentence begins.

# For a stop without a space after it. In `broke."Then`, the closers are `"` and `Then` is after.
AFTER_GLUED_STOP = re.compile(r"(?P<closers>\W{0,3})(?P<after>\w.*)")
ENDS_IN_WORD = re.compile(r"\w\w\W*\Z")  # Two letters or digits at least: `go.`, but not `B.`.
CAPITALISED_WORD = re.compile("[A-Z][a-z]{2}")  # `Water`, but not `NET`.


def entities(text: str) -> Edits:
    """Replace each HTML entity with its character."""
    for found in ENTITY.finditer(text):
        yield found.start(), found.end(), html.unescape(EXTRA_ESCAPES.sub("&", found[0]))


def markup(text: str, version: int) -> Edits:
    """Replace each inline tag with a space, and all other markup with a sentence break.

    `version` is the setting `prose_version`.
    """
    if not any(start in text for start in MARKUP_STARTS):
        return
    for found in MARKUP.finditer(text):
        if found["inline"]:
            yield found.start(), found.end(), " "
        elif found["written"] == "n" and version > 1 and starts_word(text, found.start()):
            continue
        elif not found["windows_path"]:
            yield found.start(), found.end(), SENTENCE_BREAK


def starts_word(text: str, backslash: int) -> bool:
    """Whether the n after this backslash begins a LaTeX command, or a name in a path."""
    if LATEX_COMMAND.match(text, backslash + 1):
        return True
    if not text[backslash + 2 : backslash + 3].islower():
        return False
    before = text[max(backslash - PATH_REACH, 0) : backslash].rpartition(DOCUMENT_BREAK)[2]
    after = text[backslash + 1 : backslash + PATH_REACH]
    return bool(PATH_START.search(before) or PATH_END.match(after))


def list_items(text: str) -> Edits:
    """Start a sentence at each item of a list.

    A bullet counts at the start of a line, and is dropped. A number or letter counts if it opens
    a list or is the one that comes next, so `It cost 2. So I paid 3.` is no list. It is kept.
    """
    expected = ""  # The marker that would continue the open list.
    previous_end = 0
    marks = find_marks(text, ITEM_MARKS, AFTER_ITEM_MARK)
    for end in dict.fromkeys(found.end() for found in marks):  # Both marks of `1.)` end alike.
        item = ITEM.search(text_before(text, end, ITEM_LOOK_BACK))
        if not item:
            continue
        lead, marker, number, stop = item.groups()
        start = end - len(marker)
        if not number:
            if lead in ("", "\n", SENTENCE_MARK):
                yield start, end, SENTENCE_BREAK
            continue
        continues = marker == expected and text.find(DOCUMENT_BREAK, previous_end, start) < 0
        if continues or opens_list(lead, number):
            yield start, start, SENTENCE_BREAK
            yield end - len(stop), end, f" {stop[-1]}{FILLER}"
            expected = marker.replace(number, next_number(number))
            previous_end = end
        elif marker == expected:  # The list belongs to an earlier document.
            expected = ""


def opens_list(lead: str | None, number: str) -> bool:
    """Whether a marker opens a list: `1` or `a` after any lead, or a number that starts a block."""
    if lead is not None and number in ("1", "a"):
        return True
    return lead in ("", SENTENCE_MARK) and number.isdigit()


def next_number(number: str) -> str:
    """The next item's number or letter: `10` after `9`, and `b` after `a`."""
    if number.isdigit():
        return str(int(number) + 1)
    return chr(ord(number) + 1)


def sentence_ends(text: str) -> Edits:
    """Put a sentence break after each stop that ends a sentence, and after its closing quotes."""
    for found in find_marks(text, STOPS, AFTER_STOP):
        if not found["sure"]:
            before = text_before(text, found.start() + 1, STOP_LOOK_BACK + 1)
            if not ends_sentence(before, found["closers"], found["after"]):
                continue
        yield found.end(), found.end(), SENTENCE_BREAK


def ends_sentence(before: str, closers: str, after: str) -> bool:
    """Whether a stop ends its sentence.

    In `He said "Go." Then`, `before` is `He said "Go.`, `closers` is `"` and `after` is `Then`.
    """
    body = before.rstrip(STOPS + " ")
    words = body.split()
    # The sentence goes on if more stops follow, or a comma, or if this is a list's `1.`.
    if not words or after[0] in STOPS or closers.strip(CLOSERS) in (",", ";", FILLER):
        return False
    word = words[-1].lstrip(OPENERS).lower()
    if not word:
        return False

    stop = before[len(body) :].replace(" ", "").replace("…", "...")
    next_word = after.lstrip(OPENERS)
    if next_word[:1].islower():  # As in `"Run!" she said`, or `Yahoo! is a firm`.
        is_quoted = closers.startswith(tuple(CLOSERS))
        if is_quoted or word + stop in NAMES_WITH_STOPS:
            return False

    if stop == ".":
        return full_stop_ends_sentence(words, word, next_word)
    if stop.strip("."):  # A question mark, an exclamation mark or another script's stop.
        return True
    return ellipsis_ends_sentence(stop, next_word)


def full_stop_ends_sentence(words: list[str], word: str, next_word: str) -> bool:
    """Whether one dot ends a sentence. `word` is the last of `words`, unquoted, in lower case."""
    if TITLE.fullmatch(word):
        return False
    if next_word[:1].isdigit() and BEFORE_NUMBER.fullmatch(word):
        return False
    # The `I` of `Tom and I.` is the pronoun, and that of `Albert I. Jones` is an initial.
    is_pronoun = words[-1] == "I" and len(words) > 1 and words[-2].islower()
    if is_pronoun or word == "etc":
        return next_word[:1].isupper()
    if ABBREVIATION.fullmatch(word):
        return bool(SENTENCE_STARTER.match(next_word))
    return True


def ellipsis_ends_sentence(dots: str, next_word: str) -> bool:
    """Whether a run of dots ends a sentence. Four include a full stop; fewer need a capital."""
    if len(dots) > 3:
        return not next_word[:1].islower()
    return next_word[:1].isupper() and not PRONOUN_I.match(next_word)


def ends_glued_sentence(chunk: str, start: int, end: int) -> bool:
    """Whether the stop at `chunk[start:end]` ends a sentence, though no space follows it.

    There are two sentences in `It broke.Then`, and one in `B.Tech` or `notes.txt`.
    """
    rest = AFTER_GLUED_STOP.match(chunk[end : end + STOP_LOOK_AHEAD])
    if not rest:
        return False
    before = chunk[max(0, start - STOP_LOOK_BACK) : end]
    closers, after = rest.groups()
    is_only_dots = not chunk[start:end].strip(".…")
    if is_only_dots:  # Names and file names hold dots too, so a dot needs more evidence.
        has_starter = ENDS_IN_WORD.search(before) and SENTENCE_STARTER.match(after)
        has_capital = before.rstrip(".")[-1:].islower() and CAPITALISED_WORD.match(after)
        if not (has_starter or has_capital):
            return False
    return ends_sentence(before, closers, after)


def text_before(text: str, end: int, length: int) -> str:
    """The `length` characters before `end`, or fewer if their document starts later."""
    return text[max(0, end - length) : end].rpartition(DOCUMENT_BREAK)[2]


def find_marks(text: str, marks: str, after: str) -> Iterator[re.Match[str]]:
    """Each place where one of `marks` is followed by the verbose pattern `after`, in order.

    Each mark has a search of its own, because `re` finds a pattern that starts with one fixed
    character about ten times as fast as one that starts with a set.
    """
    searches = (mark_pattern(mark, after).finditer(text) for mark in marks if mark in text)
    return heapq.merge(*searches, key=re.Match.end)


@cache
def mark_pattern(mark: str, after: str) -> re.Pattern[str]:
    """The pattern for one mark followed by `after`, compiled when it is first needed."""
    return re.compile(re.escape(mark) + after, re.VERBOSE)
'''

FILES["quora_han/data/questions.py"] = r'''
"""Reads and checks the texts that users give, with their ids, labels, weights and groups.

Training reads a whole table at once. Prediction takes the rows as a stream and cuts it into
chunks, so that its memory depends on neither the number of rows nor their length.
"""

import math
import threading
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np

from quora_han.core.errors import InputError, brief_repr
from quora_han.core.logs import log
from quora_han.core.settings import RunSettings, column_names
from quora_han.data.dataset import Questions
from quora_han.data.rows import (
    CELL_CHARS,
    CHUNK_CHARS,
    MAX_TEXT_CHARS,
    Rows,
    joined_text,
    other_cells,
)
from quora_han.data.table_files import TableFile
from quora_han.data.tables import WantedColumns, line_word, read_table, table_member
from quora_han.data.targets import read_targets
from quora_han.tasks.task import RowLocator, Task

Row = TypeVar("Row")
TextRow = tuple[int, str, str, Sequence[str]]  # The line, the id, the text and other values.

# The comma of `1,5` or `0,125`, but not one that could separate thousands, as in `1,500`.
DECIMAL_COMMA = r"(?<=^0),|,(?!\d{3}\b)"


# A file's rows, one at a time.


def identified_rows(
    path: Path, settings: RunSettings, *keys: str, also: WantedColumns = ()
) -> Iterator[tuple[int, str, Sequence[str]]]:
    """Yield each row's line, id and values, and refuse an id that is missing or repeated.

    The values are those of the columns that the settings `keys` name, of those that are `also`
    wanted, and then the id column's. Without an id column, the rows are numbered from 0.
    """
    wanted = [(key, name) for key in keys for name in column_names(getattr(settings, key))]
    wanted += also
    if settings.id_column:
        wanted.append(("id_column", settings.id_column))
    rows = read_table(path, wanted, settings)
    if not settings.id_column:
        for number, (line, values) in enumerate(rows):
            yield line, str(number), values
        return

    unit = line_word(path, settings)
    first_lines: dict[str, int] = {}
    for line, values in rows:
        question_id = values[-1].strip()
        if not question_id:
            raise InputError(f"{path}, {unit} {line}: the id is missing. Give the row its own id.")
        first_line = first_lines.setdefault(question_id, line)
        if first_line != line:
            raise InputError(
                f"{path}, {unit} {line}: the id {brief_repr(question_id)} is repeated from {unit} "
                f"{first_line}. Remove one row, or give each its own id."
            )
        yield line, question_id, values


def text_rows(
    path: Path, settings: RunSettings, *keys: str, also: WantedColumns = ()
) -> Iterator[TextRow]:
    """`identified_rows` with each row's text, for which several text columns are joined.

    The values start with the row's `other_cells`: any second text, and any side columns.
    """
    text_key = "pair_columns" if settings.pair_columns else "text_column"
    joined = 1 if settings.pair_columns else len(column_names(settings.text_column))
    rows = identified_rows(path, settings, text_key, "feature_columns", *keys, also=also)
    for line, question_id, values in rows:
        text = values[0] if joined == 1 else joined_text(values[:joined])
        longest = max(text, values[1], key=len) if settings.pair_columns else text
        if len(longest) > MAX_TEXT_CHARS:
            raise overlong_question(f"{path}, {line_word(path, settings)} {line}", longest)
        yield line, question_id, text, values[joined:]


def rows_of_chunk(chunk: list[TextRow], settings: RunSettings) -> Rows:
    """What a model reads of some `text_rows`."""
    columns = [[values[at] for *_, values in chunk] for at in range(other_cells(settings))]
    return Rows.of(settings, [text for _, _, text, _ in chunk], columns)


def line_rows(path: Path, settings: RunSettings) -> Iterator[TextRow]:
    """`text_rows` for a file with a text on each line. Blank lines count, and ids start at 0.

    Only a line feed ends a line, as for `wc -l` and `paste`, so each gets exactly one answer.
    """
    file = TableFile(path, table_member(path), settings.encoding, line_end="\n")
    for number, line in enumerate(file.lines(), 1):
        text = line.removesuffix("\n").removesuffix("\r")
        if len(text) > MAX_TEXT_CHARS:
            raise overlong_question(f"{path}, line {number}", text)
        yield number, str(number - 1), text, ()


def overlong_question(place: str, text: str) -> InputError:
    """The error for a text that passes MAX_TEXT_CHARS."""
    return InputError(
        f"{place}: the text has {len(text):,} characters, "
        f"past the limit of {MAX_TEXT_CHARS:,}. Shorten it, or remove the row."
    )


# A whole file.


def read_ids(path: Path, settings: RunSettings) -> list[str]:
    """The ids of a file that need hold no questions, such as sample_submission.csv."""
    return [question_id for _, question_id, _ in identified_rows(path, settings)]


def read_questions(path: Path, settings: RunSettings) -> Questions:
    """The ids and texts of a file that need hold no labels, such as test.csv."""
    questions, _, _ = read_with_columns(path, settings)
    return questions


def read_labelled(
    path: Path, settings: RunSettings, task: Task | None = None
) -> tuple[Questions, Task]:
    """The questions that have a label, with their targets, weights and groups.

    Without a `task`, the labels decide on one.
    """
    optional = [key for key in ("group_column", "weight_column") if getattr(settings, key)]
    every, columns, place = read_with_columns(path, settings, "label_column", *optional)
    label_columns = len(columns) - len(optional)
    task, rows, targets = read_targets(columns[:label_columns], place, settings, task)

    def labelled(cells: list[str]) -> list[str]:
        return cells if len(rows) == len(cells) else [cells[row] for row in rows.tolist()]

    inputs = every.rows.with_columns(list(map(labelled, every.rows.columns())))
    questions = Questions(labelled(every.ids), inputs, targets, table_rows=rows)
    cells_of = dict(zip(optional, map(labelled, columns[label_columns:]), strict=True))
    if settings.weight_column:
        questions.weights = checked_weights(cells_of["weight_column"], lambda at: place(rows[at]))
    if settings.group_column:
        # A row without a value is a group by itself, named after its place in the file.
        values = zip(rows.tolist(), cells_of["group_column"], strict=True)
        questions.groups = np.array([value.strip() or place(row) for row, value in values], object)
    return questions, task


def read_with_columns(
    path: Path, settings: RunSettings, *keys: str
) -> tuple[Questions, list[list[str]], RowLocator]:
    """The questions, the columns that the settings `keys` name, and how a message names a row."""
    ids = []
    texts = []
    lines = array("q")
    cells: list[str] = []  # Row after row in one list, which is cheaper than a list for each.
    for line, question_id, text, values in text_rows(path, settings, *keys):
        ids.append(question_id)
        texts.append(text)
        lines.append(line)
        cells += values
    if not any(map(str.strip, texts)):
        log.warning("%s: every text is empty. Check the setting text_column.", path)

    width = len(cells) // len(lines)
    wanted_columns = width - 1 if settings.id_column else width  # The id's column comes last.
    columns = [cells[position::width] for position in range(wanted_columns)]
    own = other_cells(settings)
    questions = Questions(ids, Rows.of(settings, texts, columns[:own]))
    label = f"{path}, {line_word(path, settings)}"
    return questions, columns[own:], lambda row: f"{label} {lines[row]}"


# Values from a file, or from a user's program.


def checked_weights(values: Sequence[Any] | np.ndarray, place: RowLocator) -> np.ndarray:
    """The rows' weights as floats: (rows,). Each must be 0 or more, and some must be above 0."""
    import pandas as pd  # An exported model runs without pandas.

    spellings = pd.Series(values).astype(str).str.replace(DECIMAL_COMMA, ".", regex=True)
    weights = pd.to_numeric(spellings, errors="coerce").to_numpy(float)
    is_valid = (weights >= 0) & (weights < math.inf)  # What is not a number is NaN, and fails.
    if not is_valid.all():
        row = np.flatnonzero(~is_valid)[0]
        raise InputError(
            f"{place(row)}: the weight is {brief_repr(str(values[row]))}. "
            "Give a plain number of 0 or more, such as 1.5 or 1500."
        )
    if not weights.any():
        raise InputError(f"{place(0)}: every weight is zero. Give some rows a weight above it.")
    return weights


# Rows from a pipe.


def chunks_as_they_come(rows: Iterable[Row], chars: Callable[[Row], int]) -> Iterator[list[Row]]:
    """`sized_chunks` for a pipe: each chunk is whatever arrived while the last was in use.

    So a slow writer gets each answer at once, and a fast one gets full chunks. If reading fails,
    the error is raised after all the rows before it.
    """
    buffer = RowBuffer(chars)
    threading.Thread(target=buffer.fill, args=(rows,), daemon=True).start()
    while chunk := buffer.take():
        yield chunk
    if buffer.error is not None:
        raise buffer.error


class RowBuffer(Generic[Row]):
    """Up to one chunk of rows, on their way from the thread that reads to the one that predicts."""

    def __init__(self, chars: Callable[[Row], int]) -> None:
        self.chars = chars
        self.changed = threading.Condition()
        self.rows: list[Row] = []
        self.size = 0
        self.is_finished = False
        self.error: Exception | None = None

    def fill(self, rows: Iterable[Row]) -> None:
        """Add the rows as they arrive, waiting whenever the buffer is full."""
        try:
            for row in rows:
                with self.changed:
                    while self.size >= CHUNK_CHARS:
                        self.changed.wait()
                    self.rows.append(row)
                    self.size += self.chars(row) + CELL_CHARS
                    self.changed.notify()
        except Exception as error:
            self.error = error
        with self.changed:
            self.is_finished = True
            self.changed.notify()

    def take(self) -> list[Row]:
        """Wait for a row, and take all that there are. The list is empty when no more will come."""
        with self.changed:
            self.changed.wait_for(lambda: self.rows or self.is_finished)
            chunk = self.rows
            self.rows = []
            self.size = 0
            self.changed.notify()
        return chunk
'''

FILES["quora_han/data/record_tables.py"] = r'''
"""The tables whose rows are records: JSON, Parquet, fastText's lines and a folder for each class.

Their cells have types, and each is turned into the text that a CSV file would hold, so that later
code sees strings whatever the format.
"""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import islice
from typing import Any

from quora_han.core.errors import InputError, brief_repr, counted
from quora_han.core.files import visible_files
from quora_han.core.logs import log
from quora_han.data.streams import open_input_bytes
from quora_han.data.table_files import (
    BYTE_ORDER_MARK,
    MAX_ROW_CHARS,
    UNDECODED_BYTE,
    NumberedRows,
    TableFile,
    class_folders,
    no_rows,
    overlong_row,
    text_files,
    wrong_encoding,
)
from quora_han.tasks.labels import label_key

Record = dict[str, Any]  # One row's values, by the names of their columns.

NAMING_RECORDS = 2000  # JSON has no header, so its columns are the keys of this many rows.
PARQUET_BATCH_ROWS = 1024  # How many rows become Python objects at a time.
FASTTEXT_LABEL = re.compile(r"(?<!\S)__label__(\S+)\s*")
UNLABELLED_FOLDERS = ("unsup", "unlabeled", "unlabelled")  # Their texts have no class.


def cell_text(value: Any, key: str, place: str, encoding: str) -> str:
    """A typed cell as text. A missing value is empty, and a list or a map of labels is JSON.

    `key` is the setting that names the cell's column. It is empty in a preview, which refuses
    no cell, since it also reads the columns that nobody will use.
    """
    if isinstance(value, str):
        # JSON can spell half of an emoji, which could not be written to any file again.
        return value if value.isascii() else UNDECODED_BYTE.sub("\ufffd", value)
    if isinstance(value, bytes):
        try:
            return value.decode(encoding, "strict" if key else "ignore")
        except UnicodeError:
            raise wrong_encoding(place, encoding) from None
    if isinstance(value, list | tuple | dict):
        return nested_cell_text(value, key, place, encoding)
    is_missing = value is None or value != value  # Only NaN differs from itself.
    return "" if is_missing else str(value)


def nested_cell_text(value: Any, key: str, place: str, encoding: str) -> str:
    """`cell_text` for a list or a map. Only labels may come in that form."""

    def with_texts(part: Any) -> Any:
        if isinstance(part, dict):
            return {with_texts(name): with_texts(item) for name, item in part.items()}
        if isinstance(part, list | tuple):
            return list(map(with_texts, part))
        return cell_text(part, key, place, encoding)

    if key not in ("", "label_column"):
        raise InputError(
            f"{place}: a cell holds {brief_repr(str(value))}, where one value is needed. "
            "Give each value a column of its own, or join a text's parts."
        )
    if isinstance(value, list) and value and isinstance(value[0], tuple):
        value = dict(value)  # pyarrow gives a map as a list of pairs.
    if not key and not could_be_labels(value):
        return ""
    return json.dumps(with_texts(value), ensure_ascii=False, separators=(",", ":"))


def could_be_labels(value: Any) -> bool:
    """Whether this is a flat list, a map that wraps one, or a map of names to 0 and 1."""
    if not isinstance(value, dict):
        return not any(isinstance(item, list | dict) for item in value)
    items = list(value.values())
    if len(items) == 1 and isinstance(items[0], list):
        return could_be_labels(items[0])
    return all(label_key(str(item or 0)) in ("0", "1") for item in items)


class RecordTable(ABC):
    """An `OpenTable` whose rows are records of typed values."""

    unit = "line"  # What a message calls the place of a record.
    remedy = ""
    names: list[str]

    def __init__(self, file: TableFile) -> None:
        self.file = file
        self.place = f"{file}, {self.unit} 1"

    @abstractmethod
    def records(self, names: list[str]) -> Iterator[tuple[int, Record]]:
        """Each record with its number, counted from 1. Columns not in `names` may be left out."""

    def rows(self, positions: list[int], keys: Sequence[str] = ()) -> NumberedRows:
        """Each row's values in the columns at `positions`, as `cell_text` gives them."""
        names = [self.names[position] for position in positions]
        columns = list(zip(names, keys or [""] * len(names), strict=True))
        label = f"{self.file}, {self.unit}"
        encoding = self.file.encoding
        is_empty = True
        for number, record in self.records(names):
            is_empty = False
            place = f"{label} {number}"
            values = [cell_text(record.get(name), key, place, encoding) for name, key in columns]
            yield number, values
        if is_empty:
            raise no_rows(self.place, "no rows")


def record_of(pairs: list[tuple[str, Any]]) -> Record:
    """A JSON object as a dict. A repeated key is refused, since one value would be lost."""
    record = dict(pairs)
    if len(record) < len(pairs):
        raise ValueError("a key is given twice")
    return record


class JsonTable(RecordTable):
    """A table of JSON objects, whose columns are the keys of its first ones."""

    # Numbers stay as they were written, so that a long id is never rounded.
    decoder = json.JSONDecoder(
        parse_float=str, parse_int=str, strict=False, object_pairs_hook=record_of
    )

    def __init__(self, file: TableFile) -> None:
        super().__init__(file)
        first_records = islice(self.records([]), NAMING_RECORDS)
        self.names = list(dict.fromkeys(name for _, record in first_records for name in record))
        if not self.names:
            raise no_rows(self.place, "no rows")


class JsonLines(JsonTable):
    """A file with one JSON object on each line."""

    def records(self, names: list[str]) -> Iterator[tuple[int, Record]]:
        """Each line's whole object, with the line's number. Blank lines are skipped."""
        for number, line in enumerate(self.file.lines(), 1):
            line = line.removeprefix(BYTE_ORDER_MARK).strip()  # Joined files repeat the mark.
            if not line:
                continue
            try:
                if not line.startswith("{"):
                    raise ValueError(f"it starts with {brief_repr(line[:20])}")
                record = self.decoder.decode(line)
            except (ValueError, RecursionError) as error:
                cause = error.msg if isinstance(error, json.JSONDecodeError) else error
                raise InputError(
                    f"{self.file}, line {number}: not one JSON object ({cause}). JSON Lines has a "
                    "whole object on each line, as pandas writes with "
                    "to_json(orient='records', lines=True)."
                ) from None
            yield number, record


class JsonArray(JsonTable):
    """A file that is one JSON array of objects. It is read into memory whole."""

    unit = "item"

    @cached_property
    def items(self) -> list[Any]:
        """The array's items."""
        try:
            return self.decoder.decode(self.file.text())
        except (ValueError, RecursionError) as error:
            place, cause = str(self.file), str(error)
            if isinstance(error, json.JSONDecodeError):
                place, cause = f"{self.file}, line {error.lineno}", error.msg
            raise InputError(
                f"{place}: not one JSON array ({cause}). Check that the file is whole."
            ) from None

    def records(self, names: list[str]) -> Iterator[tuple[int, Record]]:
        """Each item, with its number."""
        for number, item in enumerate(self.items, 1):
            if not isinstance(item, dict):
                raise InputError(
                    f"{self.file}, item {number}: {brief_repr(str(item))} is not an object. Give "
                    "each row as one, as pandas writes with to_json(orient='records')."
                )
            yield number, item


class Parquet(RecordTable):
    """A Parquet file, without the column in which pandas saves an unnamed index."""

    unit = "row"

    def __init__(self, file: TableFile) -> None:
        super().__init__(file)
        with self.opened() as parquet:
            names = parquet.schema_arrow.names
        self.names = [name for name in names if not name.startswith("__index_")]

    @contextmanager
    def opened(self) -> Iterator[Any]:
        """Yield pyarrow's reader. Damage that it finds inside the block becomes an InputError."""
        from pyarrow import ArrowException, parquet  # An exported model runs without pyarrow.

        with open_input_bytes(self.file.path, self.file.member, {}) as stream:
            try:
                yield parquet.ParquetFile(stream, page_checksum_verification=True)
            except InputError:  # It is a ValueError too, and already says what is wrong.
                raise
            except (ArrowException, OSError, OverflowError, ValueError) as error:
                raise InputError(
                    f"{self.file}: cut off, damaged, or not Parquet ({str(error).strip():.150}). "
                    "Download it again, or give it the suffix of its format."
                ) from None

    def records(self, names: list[str]) -> Iterator[tuple[int, Record]]:
        """Each row with its number. Only the columns in `names` are read from the file."""
        with self.opened() as parquet:
            columns = list(dict.fromkeys(names))
            batches = parquet.iter_batches(PARQUET_BATCH_ROWS, columns=columns, use_threads=False)
            yield from enumerate((row for batch in batches for row in batch.to_pylist()), 1)


def has_fasttext_labels(file: TableFile) -> bool:
    """Whether the first line that is not blank has a `__label__` word."""
    return bool(FASTTEXT_LABEL.search(next(filter(str.strip, file.lines()), "")))


class FastTextLines(RecordTable):
    """A file with a text on each line, and its labels among the words as `__label__spam`."""

    def __init__(self, file: TableFile) -> None:
        super().__init__(file)
        self.is_labelled = has_fasttext_labels(file)
        self.names = ["text", "label"] if self.is_labelled else ["text"]

    def records(self, names: list[str]) -> Iterator[tuple[int, Record]]:
        """Each line with its number. Among test texts a blank one counts, so that none moves up."""
        for number, line in enumerate(self.file.lines(), 1):
            if self.is_labelled and not line.strip():
                continue
            line = line.removeprefix(BYTE_ORDER_MARK)  # Joined files repeat the mark.
            labels = list(dict.fromkeys(FASTTEXT_LABEL.findall(line)))
            text = FASTTEXT_LABEL.sub("", line).strip()
            yield number, {"text": text, "label": labels if len(labels) > 1 else "".join(labels)}


class TextFolder(RecordTable):
    """A folder with a file for each text, in a folder for each class if the texts have labels.

    A text's id is its file's path within the folder.
    """

    unit = "file"

    def __init__(self, file: TableFile) -> None:
        super().__init__(file)
        self.classes = class_folders(file.path)
        self.names = ["id", "text", "label"] if self.classes else ["id", "text"]
        self.place = str(file)

    def rows(self, positions: list[int], keys: Sequence[str] = ()) -> NumberedRows:
        """Also name the files that are left out, unless this is only a preview."""
        if keys:
            every = set(visible_files(self.file.path))
            every.update(path for folder in self.classes for path in visible_files(folder, "**/*"))
            if others := sorted(every.difference(text_files(self.file.path))):
                unread = counted(len(others), "file is", "files are")
                log.warning(f"{self.file}: {unread} not read, such as {others[0]}")
        return super().rows(positions, keys)

    def records(self, names: list[str]) -> Iterator[tuple[int, Record]]:
        """Each file with its number. Its text is read only if `names` asks for it."""
        for number, path in enumerate(text_files(self.file.path), 1):
            within = path.relative_to(self.file.path)
            label = "" if within.parts[0].lower() in UNLABELLED_FOLDERS else within.parts[0]
            record = {"id": within.as_posix(), "label": label}
            if "text" in names:
                if path.stat().st_size > 4 * MAX_ROW_CHARS:  # No character takes more bytes.
                    raise overlong_row(str(path), 1)
                record["text"] = TableFile(path, None, self.file.encoding).text().strip()
            yield number, record
'''

FILES["quora_han/data/rows.py"] = r'''
"""What a model is given about each row: a text, perhaps a second one, and perhaps side columns."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, Self, TypeAlias, TypeVar
from zlib import crc32

import numpy as np

from quora_han.core.errors import InputError, brief_list
from quora_han.core.settings import RunSettings, text_columns
from quora_han.data.table_files import column_key

Item = TypeVar("Item")
# What a program may pass: strings, pairs as tuples, dicts of cells by column, or a DataFrame.
GivenRows: TypeAlias = "Rows | Iterable[Any]"

MAX_TEXT_CHARS = 1_000_000  # A longer text is refused.
CHUNK_CHARS = 8_000_000  # The size at which a chunk of rows is full.
CELL_CHARS = 20  # Added to each cell's size, so that empty ones fill a chunk too.
TEXT_JOINER = "\n\n"  # Between the texts of several columns.


@dataclass(frozen=True)
class Rows:
    """Some rows, by column. A side column's cells are text, as a file spells them."""

    texts: list[str]
    second_texts: list[str] | None = None  # Each is compared with its row's first.
    side: dict[str, list[str]] = field(default_factory=dict)

    @classmethod
    def of(cls, settings: RunSettings, texts: list[str], columns: Sequence[list[str]]) -> Self:
        """From the first texts, and then the columns of any second texts and any side cells."""
        second_texts = columns[0] if settings.pair_columns else None
        side = columns[1:] if settings.pair_columns else columns
        return cls(texts, second_texts, dict(zip(settings.feature_columns, side, strict=True)))

    @classmethod
    def blank(cls, settings: RunSettings, count: int = 1, text: str = "") -> Self:
        """So many rows of the form that the settings describe, with `text` in every cell."""
        return cls.of(settings, [text] * count, [[text] * count] * other_cells(settings))

    def __len__(self) -> int:
        return len(self.texts)

    def __add__(self, other: "Rows") -> "Rows":
        """These rows, and then the others, which have the same columns."""
        pairs = zip(self.columns(), other.columns(), strict=True)
        return self.with_columns([ours + theirs for ours, theirs in pairs])

    def columns(self) -> list[list[str]]:
        """The first texts, any second texts, and any side columns."""
        return [*self.text_columns(), *self.side.values()]

    def with_columns(self, columns: list[list[str]]) -> "Rows":
        """Rows of the same form, with these in place of `columns()`."""
        second_texts = None if self.second_texts is None else columns[1]
        side = dict(zip(self.side, columns[self.texts_per_row :], strict=True))
        return Rows(columns[0], second_texts, side)

    def take(self, rows: np.ndarray | Sequence[int]) -> "Rows":
        """The rows with these numbers, in that order."""
        numbers = np.asarray(rows).tolist()
        return self.with_columns([[cells[row] for row in numbers] for cells in self.columns()])

    def part(self, rows: slice) -> "Rows":
        """A slice of the rows."""
        return self.with_columns([cells[rows] for cells in self.columns()])

    def text_columns(self) -> list[list[str]]:
        """The first texts, and any second ones."""
        return [self.texts] if self.second_texts is None else [self.texts, self.second_texts]

    @property
    def texts_per_row(self) -> int:
        """1, or 2 for pairs."""
        return len(self.text_columns())

    def every_text(self) -> list[str]:
        """All the texts, row by row. `text_numbers` finds a row's among them."""
        if self.second_texts is None:
            return self.texts
        return list(chain.from_iterable(zip(self.texts, self.second_texts, strict=True)))

    def whole_texts(self) -> list[str]:
        """Each row's text for a reader. A pair's two are joined."""
        if self.second_texts is None:
            return self.texts
        return list(map(TEXT_JOINER.join, zip(self.texts, self.second_texts, strict=True)))

    def copy_keys(self) -> list[str]:
        """One key for all copies of a row's text, whatever their letter case, spacing and order."""
        keys = [["".join(text.casefold().split()) for text in own] for own in self.text_columns()]
        if self.second_texts is None:
            return keys[0]
        return [" ".join(sorted(pair)).strip() for pair in zip(*keys, strict=True)]

    def chunks(self, max_chars: int | None = None) -> Iterator["Rows"]:
        """The rows in order, in parts that `sized_chunks` cuts."""
        start = 0
        for chunk in sized_chunks(zip(*self.columns(), strict=True), cells_size, max_chars):
            yield self.part(slice(start, start + len(chunk)))
            start += len(chunk)


def copy_hashes(keys: Iterable[str]) -> np.ndarray:
    """A CRC-32 of each of some `Rows.copy_keys`, by which a model knows a text that it trained on.

    Apostrophes are left out, since a table that we write for a spreadsheet may gain some.
    """
    hashes = (crc32(key.replace("'", "").encode(errors="replace")) for key in keys)
    return np.fromiter(hashes, np.uint32)


def text_numbers(rows: np.ndarray, texts_per_row: int) -> np.ndarray:
    """Where these rows' texts are in `Rows.every_text`, as (len(rows) * texts_per_row,)."""
    return (texts_per_row * rows[:, None] + np.arange(texts_per_row)).ravel()


def other_cells(settings: RunSettings) -> int:
    """How many cells a row has beside its first text."""
    return len(settings.pair_columns[1:]) + len(settings.feature_columns)


def cells_size(cells: Sequence[str]) -> int:
    """The size of a row's cells, for `sized_chunks`."""
    return sum(map(len, cells)) + CELL_CHARS * (len(cells) - 1)


def sized_chunks(
    items: Iterable[Item], chars: Callable[[Item], int], max_chars: int | None = None
) -> Iterator[list[Item]]:
    """The items in order, in chunks. `chars` gives an item's size.

    A chunk ends with the item that takes it to `max_chars`, which is CHUNK_CHARS by default.
    """
    max_chars = max_chars or CHUNK_CHARS
    chunk: list[Item] = []
    size = 0
    for item in items:
        chunk.append(item)
        size += chars(item) + CELL_CHARS
        if size >= max_chars:
            yield chunk
            chunk = []
            size = 0
    if chunk:
        yield chunk


# Rows from a user's program


def checked_rows(given: GivenRows, settings: RunSettings) -> Rows:
    """What a program passed, as the rows of a model with these settings."""
    if isinstance(given, Rows):
        return given
    if not other_cells(settings):
        return Rows(checked_texts(given))

    text_names = text_columns(settings)
    names = [*text_names, *settings.feature_columns]
    columns = frame_columns(given, names) if hasattr(given, "columns") else None
    cells = [list(map(as_cell, column)) for column in columns or record_columns(given, settings)]
    texts, side = cells[: len(text_names)], cells[len(text_names) :]
    if not settings.pair_columns:
        texts = [[joined_text(parts) for parts in zip(*texts, strict=True)]]
    first, *second = map(checked_texts, texts)
    return Rows.of(settings, first, [*second, *side])


def frame_columns(frame: Any, names: list[str]) -> list[list[Any]]:
    """These columns of a DataFrame."""
    own_names = matched_names(frame.columns, names, "The DataFrame")
    if len(frame[list(set(own_names))].columns) > len(set(own_names)):
        raise InputError("The DataFrame has two columns of the same name. Rename one.")
    return [list(frame[name]) for name in own_names]


def record_columns(records: Any, settings: RunSettings) -> list[list[Any]]:
    """The model's columns, from a dict for each row, or for a lone pair a tuple."""
    names = [*text_columns(settings), *settings.feature_columns]
    takes_tuples = not settings.feature_columns
    forms = "a DataFrame, or a list of dicts" + (" or of tuples" if takes_tuples else "")
    advice = f"This model reads the columns {brief_list(names)}. Pass {forms}"
    if isinstance(records, str | bytes | Mapping) or not np.iterable(records):
        raise InputError(f"{advice}, not {records!r:.40}.")
    columns: list[list[Any]] = [[] for _ in names]
    for number, record in enumerate(records):
        if isinstance(record, Mapping):
            cells = [record[name] for name in matched_names(record, names, f"Row {number}")]
        elif takes_tuples and isinstance(record, tuple | list | np.ndarray) and len(record) == 2:
            cells = list(record)
        else:
            raise InputError(f"Row {number} is {record!r:.40}. {advice}.")
        for column, cell in zip(columns, cells, strict=True):
            column.append(cell)
    return columns


def matched_names(present: Iterable[Any], names: list[str], owner: str) -> list[Any]:
    """Each of `names` as it is spelled among those `present`, which must have them all."""
    exact = {str(name): name for name in present}
    alike = {column_key(spelling): name for spelling, name in exact.items()}
    if missing := [repr(name) for name in names if column_key(name) not in alike]:
        raise InputError(
            f"{owner} lacks {brief_list(missing)}, which the model's settings name. Add it, with "
            "None for a missing value."
        )
    return [exact.get(name, alike[column_key(name)]) for name in names]


def as_cell(value: Any) -> str:
    """A value as a file would spell it. A missing one is empty."""
    if isinstance(value, str):
        return value
    if np.iterable(value):
        raise InputError(f"A cell holds {value!r:.40}, where one text or number is needed.")
    spelling = str(value)
    return "" if spelling in ("None", "nan", "<NA>", "NaT") else spelling


def joined_text(parts: Iterable[str]) -> str:
    """One text from the cells of several columns."""
    return TEXT_JOINER.join(filter(None, parts))


def checked_texts(texts: Any) -> list[str]:
    """The texts as a list, after checking that each is a string and is not too long."""
    # A string, a dict or a DataFrame would iterate without complaint, over letters or names.
    if isinstance(texts, str | bytes) or hasattr(texts, "columns"):
        raise InputError("Pass a list or a column of strings, not one string or a whole table.")
    if isinstance(texts, Mapping) or not np.iterable(texts):
        raise InputError(
            f"Pass a list or a column of strings, not {texts!r:.40}. Of a dict, pass its values."
        )
    texts = list(texts)
    for index, text in enumerate(texts):
        if not isinstance(text, str):
            raise InputError(
                f"Text {index} is {text!r:.40}, not a string. Use '' for a missing one."
            )
        if len(text) > MAX_TEXT_CHARS:
            raise InputError(f"Text {index} has over {MAX_TEXT_CHARS:,} characters. Shorten it.")
    return texts
'''

FILES["quora_han/data/side_columns.py"] = r'''
"""Chooses a run's side columns, and measures how much each one alone says about the label."""

import math
import re
from dataclasses import replace
from datetime import UTC, datetime
from typing import TypedDict

import numpy as np

from quora_han.core.errors import InputError, brief_repr
from quora_han.core.logs import log
from quora_han.core.settings import MAX_SIDE_COLUMNS, MISSING_LABELS, RunSettings, column_names
from quora_han.data.columns import ID_NAME, unclaimed_columns
from quora_han.data.dataset import Dataset
from quora_han.data.preview import TablePreview
from quora_han.data.table_files import column_key
from quora_han.tasks.labels import label_key
from quora_han.tasks.numbers import has_decimal_commas, number_in

MISSING_KEYS = {label_key(spelling) for spelling in (*MISSING_LABELS, "None")}
ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d([T ].*)?")
# A date such as 2/3/24, whose order is unclear, or such as 2 Mar 2024.
OTHER_DATE = re.compile(r"(\d{1,4}[/.]\d\d?[/.]\d{2,4}|\d\d?[- ](\w{3,9}|\d\d?)[- ]\d{4})\b")
LONGEST_CATEGORY = 60  # A column whose cells have more characters, on average, is free text.
MEASURED_ROWS = 20_000  # The most rows on which a column is measured by itself.
TREE_LEAVES = 64
# A column that alone explains this share of the label's variance was probably written after it.
GIVEAWAY_SHARE = 0.8
# A column teaches little if no more than this share of its cells are numbers or recur.
LEAST_USABLE_SHARE = 0.2


class SideColumnRecord(TypedDict):
    """What the report says of one side column."""

    name: str
    kind: str  # "numbers" or "categories".
    missing: float  # The share of the rows.
    explained: float  # The share of the targets' variance that it alone explains, out of fold.
    gives_away: bool


def category_key(cell: str) -> str:
    """One key for all spellings of a value. It is "" for a missing one."""
    key = label_key(cell)
    return "" if key in MISSING_KEYS else key


def side_number(cell: str, decimal_comma: bool = False) -> float:
    """A cell's number, or its ISO date in seconds, or NaN."""
    if not ISO_DATE.fullmatch(cell.strip()):
        return number_in(cell, decimal_comma)
    try:
        moment = datetime.fromisoformat(cell.strip())
    except ValueError:
        return math.nan
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def with_side_columns(
    settings: RunSettings, train: TablePreview, test: TablePreview | None
) -> RunSettings:
    """The settings with `feature_columns` checked, or chosen if it is `auto`."""
    if settings.feature_columns == ("auto",):
        names = [name for name in unclaimed_columns(train, settings) if is_feature(train, name)]
        names = [name for name in names if not test or is_filled_in(test, name)]
        if not names:
            log.warning("feature_columns=auto finds no column of numbers, dates or categories")
        return replace(settings, feature_columns=tuple(names[:MAX_SIDE_COLUMNS]))

    labels = set(map(column_key, column_names(settings.label_column)))
    for name in settings.feature_columns:
        if column_key(name) in labels:
            raise InputError(f"{name!r} is the label, so it cannot be a feature. Leave it out.")
        if test and name in train and not is_filled_in(test, name):
            raise InputError(
                f"{test.path}: it has no values in the column {name!r}, so a model that learned "
                "from it could not answer. Leave it out of --features, or pass --features auto."
            )
    return replace(settings, feature_columns=tuple(dict.fromkeys(settings.feature_columns)))


def is_filled_in(table: TablePreview, name: str) -> bool:
    """Whether the table has this column, with a value in some row."""
    return name in table and any(map(category_key, set(table.values[table.spelled(name)])))


def is_feature(table: TablePreview, name: str) -> bool:
    """Whether a column varies, and is not an id, a row number, a split, a list or free text."""
    cells = table.values[name]
    filled = [cell.strip() for cell in cells if category_key(cell)]
    distinct = len(set(filled))
    if len(set(map(category_key, cells))) < 2 or table.is_split(name):
        return False
    if any(cell.startswith(("[", "{")) for cell in filled):
        return False
    recurs = 2 * distinct <= len(filled)
    if ID_NAME.fullmatch(name) or name.startswith("Unnamed: "):
        return recurs
    numbers = np.array([side_number(cell) for cell in filled])
    if np.isfinite(numbers).mean() > 0.5:
        counts_rows = table.could_be_ids(name) and np.median(np.diff(np.sort(numbers))) == 1
        return not counts_rows
    return recurs and sum(map(len, filled)) <= LONGEST_CATEGORY * len(filled)


def review_side_columns(dataset: Dataset) -> list[SideColumnRecord]:
    """Measure each side column alone, and warn of one that gives the label away or is useless."""
    targets, folds = dataset.scored()
    kept = np.sort(np.random.default_rng(0).permutation(len(folds))[:MEASURED_ROWS])
    targets = dataset.task.link_targets(targets[kept])
    records = []
    for name, column in dataset.rows.side.items():
        cells = [column[row] for row in kept.tolist()]
        decimal_comma = has_decimal_commas(cells)
        numbers = np.array([side_number(cell, decimal_comma) for cell in cells])
        keys = np.array(list(map(category_key, cells)), object)
        _, codes, counts = np.unique(keys, return_inverse=True, return_counts=True)
        filled = np.count_nonzero(keys != "")
        is_numeric = 2 * np.isfinite(numbers).sum() > filled
        explained = explained_share(numbers if is_numeric else None, codes, targets, folds[kept])
        record = SideColumnRecord(
            name=name,
            kind="numbers" if is_numeric else "categories",
            missing=1 - filled / len(cells),
            explained=explained,
            gives_away=explained >= GIVEAWAY_SHARE,
        )
        records.append(record)

        is_unusable = (keys != "") & np.isnan(numbers) & (counts[codes] == 1)
        dates = [cell for cell in cells if OTHER_DATE.match(cell.strip())]
        if 2 * len(dates) > filled:
            log.warning(
                f"the side column {name!r} is read as categories. If {brief_repr(dates[0])} is a "
                "date, write them all as YYYY-MM-DD"
            )
        elif is_unusable.sum() > (1 - LEAST_USABLE_SHARE) * filled:
            log.warning(
                f"the side column {name!r} teaches little: its cells, such as "
                f"{brief_repr(cells[is_unusable.argmax()])}, are not plain numbers, and seldom "
                "recur"
            )
        if record["gives_away"]:
            log.warning(
                f"the side column {name!r} alone almost gives the label away. If it is known only "
                "after the label is, the score is false: leave it out of --features"
            )
    return records


def explained_share(
    numbers: np.ndarray | None, codes: np.ndarray, targets: np.ndarray, folds: np.ndarray
) -> float:
    """The share of the targets' variance that one column explains, out of fold.

    A row is given the mean target of its like in the other folds: the rows with its category's
    code, or those in its leaf of a small tree on the `numbers`.
    """
    errors = 0.0
    for fold in np.unique(folds):
        fitted, scored = folds != fold, folds == fold
        kinds = codes if numbers is None else tree_leaves(numbers, targets, fitted)
        sums = np.zeros((kinds.max() + 1, targets.shape[1]))
        np.add.at(sums, kinds[fitted], targets[fitted])
        rows = np.bincount(kinds[fitted], minlength=len(sums))[:, None]
        means = np.where(rows, sums / np.maximum(rows, 1), targets[fitted].mean(axis=0))
        errors += ((targets[scored] - means[kinds[scored]]) ** 2).sum()
    total = targets.var(axis=0).sum() * len(targets)
    return max(0.0, float(1 - errors / total)) if total else 0.0


def tree_leaves(numbers: np.ndarray, targets: np.ndarray, fitted: np.ndarray) -> np.ndarray:
    """Each row's leaf in a tree that is grown on the masked rows. Missing numbers rank last."""
    from sklearn.tree import DecisionTreeRegressor  # An exported model runs without scikit-learn.

    ranks = np.unique(numbers, return_inverse=True)[1][:, None]
    leaf_rows = max(2, min(len(numbers) // TREE_LEAVES, TREE_LEAVES) // 2)
    tree = DecisionTreeRegressor(
        max_leaf_nodes=TREE_LEAVES, min_samples_leaf=leaf_rows, random_state=0
    )
    return tree.fit(ranks[fitted], targets[fitted]).apply(ranks)
'''

FILES["quora_han/data/streams.py"] = r'''
"""Opens the bytes of an input file, whether it is plain, compressed or a member of a zip.

A file that is not what its name says, such as a sign-in page saved as `train.csv`, is told by
its first bytes and refused with the cause.
"""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path, PurePosixPath
from typing import IO, Any, cast

from quora_han.core.errors import InputError

# A pattern for a file's first bytes, and the words that complete "this is ..." in the message.
Signatures = dict[bytes, str]

SIGNATURE_BYTES = 512  # Enough to reach the signature of a tar file, which starts at byte 257.
# What a failed download leaves in place of the data.
FAILED_DOWNLOADS: Signatures = {
    rb"version https://git-lfs": "a Git LFS pointer, not the data. Run `git lfs pull`",
    rb"(?i)\s*<(!doctype html|html>|html [a-z]|head>|\?xml )": (
        "an HTML or XML page, not the data. Sign in and download the file again"
    ),
}
# Data that is still packed after the unpacking that its name calls for.
STILL_PACKED: Signatures = {
    # A zip, which includes .xlsx, or an .xls workbook.
    rb"PK\x03\x04|\xd0\xcf\x11\xe0": (
        "a workbook or an archive. Save it as .xlsx or plain text, or end its name in .zip if it "
        "is a zip"
    ),
    rb"\x1f\x8b": "gzip data. Unpack it, or end its name in .gz",
    rb"BZh\d1AY&SY": "bzip2 data. Unpack it, or end its name in .bz2",
    # xz, Zstandard, 7-Zip, RAR or tar.
    rb"\xfd7zXZ\0|\x28\xb5\x2f\xfd|7z\xbc\xaf|Rar!\x1a|(?s:.{257})ustar[ \0]": (
        "an archive of a kind that is not read. Unpack it first"
    ),
}
# By a file's last suffix, what turns its packed stream into a plain one.
UNPACKERS: dict[str, Callable[[IO[bytes]], Any]] = {".gz": gzip.open, ".bz2": bz2.open}


def source_label(path: Path, member: str | None) -> str:
    """How a message names a file, or a member of a zip: `data.zip (train.csv)`."""
    return f"{path} ({member})" if member else str(path)


def is_zip_name(path: Path) -> bool:
    """Whether the name ends in .zip, in any letter case."""
    return path.suffix.lower() == ".zip"


@contextmanager
def read_faults_named(label: str) -> Iterator[None]:
    """Turn a failure to read or unpack, inside the block, into an InputError about `label`."""
    try:
        yield
    except (zipfile.BadZipFile, gzip.BadGzipFile, EOFError, zlib.error, lzma.LZMAError) as error:
        raise InputError(
            f"{label}: the archive is cut off or damaged ({error}). Download it again."
        ) from None
    except OSError as error:
        # An OSError without a number is how bzip2 reports damaged data.
        remedy = "Check the path" if error.errno else "Download it again"
        raise InputError(
            f"{label}: cannot be read ({error.strerror or error}). {remedy}."
        ) from None


def refuse_signatures(stream: IO[bytes], label: str, signatures: Signatures) -> None:
    """Raise an InputError if the stream starts with one of the signatures. Nothing is consumed."""
    start = cast(io.BufferedReader, stream).peek(SIGNATURE_BYTES)[:SIGNATURE_BYTES]
    start = start.removeprefix(codecs.BOM_UTF8)
    for signature, cause in signatures.items():
        if re.match(signature, start):
            raise InputError(f"{label}, line 1: this is {cause}.")


def zip_members(path: Path) -> dict[str, zipfile.ZipInfo]:
    """The files in a zip by their names, without the hidden ones that macOS adds."""
    with read_faults_named(str(path)), path.open("rb") as file:
        refuse_signatures(file, str(path), FAILED_DOWNLOADS)
        with zipfile.ZipFile(file) as archive:
            return {
                entry.filename: entry
                for entry in archive.infolist()
                if not entry.is_dir() and not PurePosixPath(entry.filename).name.startswith(".")
            }


@contextmanager
def open_input_bytes(
    path: Path, member: str | None, refused: Signatures, is_archive: bool = False
) -> Iterator[IO[bytes]]:
    """Open a file, or its `member` if it is a zip, and yield the unpacked bytes.

    `refused` adds the formats that this caller cannot read to those that nobody can. Packed data
    is among them, unless the format `is_archive`, as a workbook is. Any failure to read inside the
    block becomes an InputError.
    """
    label = source_label(path, member)
    suffix = path.suffix.lower()
    with read_faults_named(label), ExitStack() as stack:
        stream: IO[bytes] = stack.enter_context(path.open("rb"))
        refuse_signatures(stream, label, FAILED_DOWNLOADS)
        if member is not None:
            archive = stack.enter_context(zipfile.ZipFile(stream))
            try:
                stream = stack.enter_context(archive.open(member))
            except (KeyError, RuntimeError) as error:  # Absent, encrypted, or an unknown method.
                raise InputError(
                    f"{label}: cannot be unpacked ({error}). Unpack it, and pass the file itself."
                ) from None
        elif suffix in UNPACKERS:
            stream = stack.enter_context(UNPACKERS[suffix](stream))
        packed = {} if is_archive else STILL_PACKED
        refuse_signatures(stream, label, refused | FAILED_DOWNLOADS | packed)
        yield stream
'''

FILES["quora_han/data/submission.py"] = r'''
"""Writes a submission in the form of a competition's sample.

The sample's rows are matched with the test rows by a key, and its columns with the run's classes
by name. Whatever is left over on either side is refused, or named in a warning.
"""

import re
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import numpy as np

from quora_han.core.errors import InputError, brief_list, brief_repr, counted
from quora_han.core.logs import log
from quora_han.core.settings import RunSettings, column_names
from quora_han.data.columns import ID_NAME
from quora_han.data.dataset import Table
from quora_han.data.preview import NUMBER
from quora_han.data.table_files import column_key
from quora_han.tasks.labels import is_fraction, label_key
from quora_han.tasks.task import Task

# A table as it was read: its header, and a column of cells for each name.
Sample = tuple[list[str], Sequence[Sequence[str]]]
# The places of the columns to fill in. Each has its class's number, or None for the only one.
AnswerColumns = dict[int, int | None]
# The places of the columns that say which row is which, and the test row for each sample row.
Join = tuple[list[int], np.ndarray]

# Where a class's name may begin after a prefix, as in class_3 or label3.
PREFIX_END = re.compile(r"[_:. -]|\D(?=\d)")


@dataclass
class SubmissionForm:
    """A sample submission, of which the header, the order and the spellings are kept."""

    header: list[str]
    columns: dict[int, Sequence[str]]  # By place. One that holds no answer is copied.
    rows: np.ndarray  # The test row for each of the sample's rows.
    answers: AnswerColumns
    shown: set[str]  # The values that the sample has where the answers go.
    is_by_id: bool = True  # Whether the sample has the run's ids.

    def __call__(
        self, task: Task, ids: list[str], probabilities: np.ndarray, decided: np.ndarray
    ) -> Table:
        """Fill in the form, from the test rows' probabilities and decisions."""
        probabilities = probabilities[self.rows]
        decided = decided[self.rows]
        columns: dict[int, Sequence[object]] = dict(self.columns)
        for place, number in self.answers.items():
            if number is None:
                columns[place] = task.answer_cells(probabilities, decided, self.shown)
            else:
                columns[place] = task.class_cells(probabilities, decided, self.shown, number)
        return [self.header[place] for place in columns], list(columns.values())


class SampleSubmission:
    """The sample submission at `path`, on its way to becoming a `SubmissionForm`."""

    def __init__(self, path: Path, sample: Sample, task: Task, settings: RunSettings) -> None:
        self.path = path
        self.task = task
        self.settings = settings
        self.header, self.columns = filled_columns(sample)
        self.keys = list(map(column_key, self.header))

    def form(
        self,
        test_ids: list[str],
        train_names: Iterable[str],
        test_names: Iterable[str],
        read_test: Callable[[], Sample],
    ) -> SubmissionForm | None:
        """The form that the sample shows, or None, with a warning, if it fits no answer.

        The names are those of each table's columns. `read_test` is called only if the sample does
        not have the run's ids.
        """
        in_test = set(map(column_key, test_names))
        by_id = self.join_by_id(test_ids, in_test)
        key_places, rows = by_id or self.join_without_ids(read_test())
        others = self.columns_beside(key_places)
        candidates = [place for place in others if self.keys[place] not in in_test] or others
        answers = self.answer_columns(candidates)
        if not answers:
            log.warning(
                f"{self.path} has columns that fit no answer ({self.listed(candidates)}), so the "
                "submission's header differs from it"
            )
            return None

        shown = self.values_in(answers)
        has_class_columns = None not in answers.values()
        self.task.review_sample(self.path, shown, has_class_columns)
        unanswered = [place for place in candidates if place not in answers]
        columns = self.accounted_for(answers, unanswered, set(map(column_key, train_names)))
        return SubmissionForm(self.header, columns, rows, answers, shown, by_id is not None)

    def form_of_run(self, test_ids: list[str], order: list[int]) -> SubmissionForm | None:
        """The form of a run's own submission, which was checked when that run wrote it.

        `order` is the run's `submission_order`. If it has neither that nor ids, rows keep theirs.
        """
        by_id = None if order else self.join_by_id(test_ids, set())
        key_places, rows = by_id or (self.own_id(), np.array(order or range(len(test_ids))))
        answers = self.answer_columns(self.columns_beside(key_places))
        if not answers:
            return None
        columns = dict(enumerate(self.columns))
        return SubmissionForm(self.header, columns, rows, answers, self.values_in(answers))

    def columns_beside(self, key_places: list[int]) -> list[int]:
        """The places of the other columns that have a name."""
        return [place for place, key in enumerate(self.keys) if key and place not in key_places]

    def values_in(self, places: Iterable[int]) -> set[str]:
        """The distinct values of these columns."""
        return {cell.strip() for place in places for cell in set(self.columns[place])}

    def listed(self, places: Iterable[int]) -> str:
        """Some columns' names, for a message."""
        return brief_list([brief_repr(self.header[place]) for place in places])

    # The rows

    def join_by_id(self, test_ids: list[str], in_test: set[str]) -> Join | None:
        """By the column with the id's name or values, or else by one that is not `in_test`."""
        if not self.settings.id_column:
            return None
        id_key = column_key(self.settings.id_column)
        if id_key in self.keys:
            place = self.keys.index(id_key)
            return [place], self.rows_by_key(place, test_ids)
        for place in self.named_first():
            if (rows := matching_rows(stripped(self.columns[place]), test_ids)) is not None:
                return [place], rows
        for place in self.own_id():
            if self.keys[place] not in in_test:
                return [place], self.rows_by_key(place, test_ids)
        return None

    def join_without_ids(self, test: Sample) -> Join:
        """By whatever else tells the rows apart, and by position only if nothing does."""
        test_header, test_columns = filled_columns(test)
        test_rows = len(test_columns[0])
        self.check_length(test_rows)
        namesakes = dict(zip(map(column_key, test_header), test_columns, strict=True))
        places = self.named_first()
        distinct = list(filter(self.could_be_key, places))

        # A column with the values of one of the test file's, whatever the two are called.
        for spelled, place in product((stripped, as_keys), distinct):
            for cells in (namesakes.get(self.keys[place], ()), *test_columns):
                rows = matching_rows(spelled(self.columns[place]), spelled(cells))
                if rows is not None:
                    return [place], rows

        # The columns that both files have, taken together.
        shared = [at for at in places if self.keys[at] in namesakes and not self.names_answer(at)]
        ours = list(zip(*(stripped(self.columns[place]) for place in shared), strict=True))
        theirs = zip(*(stripped(namesakes[self.keys[place]]) for place in shared), strict=True)
        if shared and (rows := matching_rows(ours, list(theirs))) is not None:
            return shared, rows

        # The test rows' numbers, counted from 0 or from 1.
        for place in distinct:
            for first in (0, 1):
                numbers = list(map(str, range(first, first + test_rows)))
                if (rows := matching_rows(stripped(self.columns[place]), numbers)) is not None:
                    return [place], rows

        if unmatched := shared or self.own_id():
            log.warning(
                f"{self.path}: nothing in the test file matches {self.listed(unmatched)}, so the "
                "rows are paired by position. Check that the two files have the same order"
            )
        return self.own_id(), np.arange(test_rows)

    def named_first(self) -> list[int]:
        """Every column's place. One without a name comes last, as it may only number the rows."""
        return sorted(range(len(self.header)), key=lambda place: not self.keys[place])

    def own_id(self) -> list[int]:
        """The place of the column that seems to be the sample's id, or nothing if none does.

        It is one that is named so, or else the first, unless that holds a placeholder.
        """
        if len(self.header) == 1:
            return []
        named = [place for place, name in enumerate(self.header) if ID_NAME.fullmatch(name)]
        for place in (*named, 0):
            cells = self.columns[place]
            if not self.names_answer(place) and (len(set(cells)) > 1 or len(cells) == 1):
                return [place]
        return []

    def could_be_key(self, place: int) -> bool:
        """Whether a column's cells all differ, and it is not where the answers go."""
        cells = self.columns[place]
        is_distinct = len(set(cells)) == len(cells)
        return is_distinct and len(self.header) > 1 and not self.names_answer(place)

    def names_answer(self, place: int) -> bool:
        """Whether a column is called as a class or a label column is."""
        names = (*self.task.classes, *column_names(self.settings.label_column))
        return class_key(self.header[place]) in map(class_key, names)

    def rows_by_key(self, place: int, test_ids: list[str]) -> np.ndarray:
        """The test row for each of the ids in this column, which must be the test file's."""
        ids = stripped(self.columns[place])
        row_of_id = {test_id: row for row, test_id in enumerate(test_ids)}
        if unmatched := row_of_id.keys() ^ ids:
            raise InputError(
                f"{self.path} and the test file differ in {counted(len(unmatched), 'id')}, such "
                f"as {min(unmatched)!r}. Their first ids are {ids[0]!r} and {test_ids[0]!r}. Spell "
                f"them alike, download both again, or remove {self.path.name}. If another file is "
                "the sample, name it in the setting sample_file."
            )
        self.check_length(len(test_ids))
        return np.array([row_of_id[sample_id] for sample_id in ids])

    def check_length(self, test_rows: int) -> None:
        """Refuse a sample with more or fewer rows than the test file."""
        if len(self.columns[0]) != test_rows:
            raise InputError(
                f"{self.path} has {counted(len(self.columns[0]), 'row')}, and the test file "
                f"{test_rows:,}. Download both again, or remove {self.path.name}. If another file "
                "is the sample, name it in the setting sample_file."
            )

    # The columns

    def answer_columns(self, candidates: list[int]) -> AnswerColumns:
        """Which to fill in: the only one, those that each name a class, or the label's own."""
        numbers = {class_key(name): number for number, name in enumerate(self.task.classes)}
        answers: AnswerColumns = {}
        for place in candidates:
            name = self.header[place]
            endings = [name, *(name[prefix.end() :] for prefix in PREFIX_END.finditer(name))]
            if found := [key for key in map(class_key, endings) if key in numbers]:
                answers[place] = numbers[found[0]]
        if len(candidates) == 1:
            if self.asks_for_one_class(answers) or not self.task.fits_one_column:
                return answers
            return {candidates[0]: None}
        if len(answers) > 1 and len(set(answers.values())) == len(answers):
            return answers
        if not self.task.fits_one_column:
            return {}
        label = column_key(str(self.settings.label_column))
        return {self.keys.index(label): None} if label in self.keys else {}

    def asks_for_one_class(self, answers: AnswerColumns) -> bool:
        """Whether a lone column is about one of two classes, as `spam` is if it holds numbers."""
        is_named = bool(answers) and len(self.task.classes) == 2
        classes = set(map(class_key, self.task.classes))
        return is_named and classes.isdisjoint(map(class_key, self.values_in(answers)))

    def accounted_for(
        self, answers: AnswerColumns, unanswered: list[int], in_training: set[str]
    ) -> dict[int, Sequence[str]]:
        """The columns to write, by place. No placeholder of the sample's passes for an answer.

        `in_training` holds the keys of the training table's columns.
        """
        others = [
            at for at in answers if self.keys[at] in in_training and not self.names_answer(at)
        ]
        if others and None in answers.values():
            log.warning(
                f"{self.path} asks for {self.listed(others)}, which the training table has too, "
                "but this run learns another column. Its answers go there; check --label"
            )
        columns = dict(enumerate(self.columns))
        placeholders = [
            place
            for place in unanswered
            if self.keys[place] in in_training or all(map(is_placeholder, set(columns[place])))
        ]
        if copied := [place for place in unanswered if place not in placeholders]:
            log.warning(f"{self.path}: the submission repeats its cells in {self.listed(copied)}")

        unseen_classes = []
        if len(answers) > 1 or not self.task.fits_one_column:
            unseen_classes = [at for at in placeholders if self.keys[at] not in in_training]
            self.check_classes(answers, unseen_classes)
        for place in unseen_classes:
            columns[place] = ["0"] * len(columns[place])
        if untrained := [place for place in placeholders if place not in unseen_classes]:
            log.warning(
                f"{self.path} also asks for {self.listed(untrained)}, which this run does not "
                "predict. The submission leaves them out, so it is not complete"
            )
        return {place: cells for place, cells in columns.items() if place not in untrained}

    def check_classes(self, answers: AnswerColumns, unseen: list[int]) -> None:
        """Name the classes without a column, and the `unseen` columns without a class."""
        classes = enumerate(self.task.classes)
        lacking = [brief_repr(name) for number, name in classes if number not in answers.values()]
        if lacking and unseen:
            raise InputError(
                f"{self.path}: the class {brief_list(lacking)} has no column, and the column "
                f"{self.listed(unseen)} has no class, so the two files may name the classes "
                "differently. Rename the training table's classes as the sample does."
            )
        if lacking:
            log.warning(f"{self.path} has no column for {brief_list(lacking)}, so that is left out")
        if unseen:
            log.warning(
                f"{self.path} has a column for {self.listed(unseen)}, which no training row has. "
                "The submission holds 0 there"
            )


def filled_columns(sample: Sample) -> tuple[list[str], list[Sequence[str]]]:
    """The table without the nameless, empty columns that a spreadsheet leaves behind."""
    header, columns = [], []
    for name, cells in zip(*sample, strict=True):
        if name or any(cells):
            header.append(name.strip())
            columns.append(cells)
    return header, columns


def class_key(name: str) -> str:
    """The form in which a column's name is compared with a class's."""
    return column_key(label_key(name))


def is_placeholder(cell: str) -> bool:
    """Whether a cell is a number or empty, as a placeholder for an answer is."""
    return not cell.strip() or bool(NUMBER.fullmatch(cell.strip()) or is_fraction(cell))


def stripped(cells: Iterable[str]) -> list[str]:
    """The cells, without the spaces around them."""
    return [cell.strip() for cell in cells]


def as_keys(cells: Iterable[str]) -> list[str]:
    """The cells in a form in which `10`, `010` and `10.0` are the same."""
    return list(map(label_key, cells))


def matching_rows(ours: Sequence[object], theirs: Sequence[object]) -> np.ndarray | None:
    """For each of our keys, the row of theirs that has it, or None unless all rows pair up.

    Rows with equal keys are paired in their order.
    """
    if len(ours) != len(theirs) or set(ours) != set(theirs):
        return None
    rows_with: defaultdict[object, deque[int]] = defaultdict(deque)
    for row, key in enumerate(theirs):
        rows_with[key].append(row)
    rows = [rows_with[key].popleft() for key in ours if rows_with[key]]
    return np.array(rows) if len(rows) == len(ours) else None
'''

FILES["quora_han/data/table_files.py"] = r'''
"""Table files below the level of their format: their lines, folders of texts, and pipes.

`OpenTable` is what the reader of each format offers. `delimited.py` has the one for CSV and TSV,
and `record_tables.py` has the others.
"""

import codecs
import hashlib
import io
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from tempfile import TemporaryFile
from typing import IO, Any, ClassVar, Protocol

from quora_han.core.errors import InputError
from quora_han.core.files import file_digest, visible_files
from quora_han.data.streams import (
    UNPACKERS,
    Signatures,
    open_input_bytes,
    read_faults_named,
    source_label,
)

NumberedRows = Iterator[tuple[int, Sequence[str]]]  # The line where each row starts; its values.

# The name of a file with one text in a folder of such. Newsgroup posts have only a number.
TEXT_FILE_NAME = re.compile(r"(?i).*\.(txt|text|md|eml)|[^.]+|[\d.]+|\d+\.[0-9a-f]{32}")
MAX_ROW_CHARS = 4_000_000  # So that an unclosed quote cannot pull a whole file into memory.
START_CHARS = 100  # Enough of a file's start to tell its format.
BYTE_ORDER_MARK = "\ufeff"
# A byte that does not decode is read as a lone surrogate, so that its line can be named.
UNDECODED_BYTE = re.compile(r"[\ud800-\udfff]")
NOT_TEXT: Signatures = {rb"PAR1\x15": "a Parquet file. End its name in .parquet"}
# The two encodings to suggest when one fails, by its name in `codecs`.
ENCODINGS_TO_TRY = {
    "utf-8": ("cp1252", "utf-16"),
    "utf-8-sig": ("cp1252", "utf-16"),
    "cp1252": ("latin-1", "utf-16"),
    "iso8859-1": ("utf-16", "utf-16-le"),
}


class OpenTable(Protocol):
    """A table whose column names are known, and whose rows can be read any number of times."""

    names: list[str]
    place: str  # How a message names the file and its header's line.
    remedy: str  # What else to suggest when a column is missing.

    def rows(self, positions: list[int], keys: Sequence[str] = ()) -> NumberedRows:
        """Each row's values in the columns at `positions`, as text.

        `keys` holds the setting that names each of those columns, so that a cell which does not
        suit its setting can be refused. A preview passes none, and then no cell is refused.
        """


@dataclass(frozen=True)
class TableFile:
    """Where a table is stored: in a file, in the `member` of a zip, or in a folder."""

    path: Path
    member: str | None
    encoding: str
    line_end: str | None = None  # The only thing that ends a line, if a lone "\r" must not.
    known_separator: ClassVar[str] = ""  # Between the fields of `lines`, if we write them.

    def __str__(self) -> str:
        """How a message names it."""
        return source_label(self.path, self.member)

    @property
    def suffix(self) -> str:
        """The suffix that tells the format, in lower case: `.csv` for `Train.CSV.gz`."""
        name = PurePosixPath((self.member or self.path.name).lower())
        if name.suffix in UNPACKERS:
            name = name.with_suffix("")
        return name.suffix

    def lines(self) -> Iterator[str]:
        """The decoded lines, with their line breaks. Each call reads from the start."""
        with open_input_bytes(self.path, self.member, NOT_TEXT) as stream:
            text = self.decoded(stream)
            number = 1
            try:
                line = text.readline(MAX_ROW_CHARS + 1).removeprefix(BYTE_ORDER_MARK)
                if "\0" in line:  # UTF-16 without its mark is valid UTF-8, but it is not text.
                    raise UnicodeError
                while line:
                    if not line.isascii() and UNDECODED_BYTE.search(line):
                        raise UnicodeError
                    if len(line) >= MAX_ROW_CHARS:
                        raise overlong_row(str(self), number)
                    yield line
                    number += 1
                    line = text.readline(MAX_ROW_CHARS + 1)
            except UnicodeError:
                raise wrong_encoding(f"{self}, line {number}", self.encoding) from None

    def start(self) -> str:
        """The first few characters after any white space, which may tell the format."""
        with open_input_bytes(self.path, self.member, NOT_TEXT) as stream, suppress(UnicodeError):
            return self.decoded(stream).read(START_CHARS).removeprefix(BYTE_ORDER_MARK).lstrip()
        return ""  # Reading its lines will name the fault.

    def text(self) -> str:
        """The whole decoded text, however long its lines are."""
        with open_input_bytes(self.path, self.member, NOT_TEXT) as stream:
            try:
                text = self.decoded(stream).read().removeprefix(BYTE_ORDER_MARK)
            except UnicodeError:
                raise wrong_encoding(str(self), self.encoding) from None
        if fault := UNDECODED_BYTE.search(text) or re.match(r".?\0", text):
            line = text.count("\n", 0, fault.start()) + 1
            raise wrong_encoding(f"{self}, line {line}", self.encoding)
        return text

    def decoded(self, stream: IO[bytes]) -> io.TextIOWrapper:
        """The stream as text, in which each byte that does not decode is an UNDECODED_BYTE."""
        try:
            return io.TextIOWrapper(stream, self.encoding, "surrogateescape", self.line_end)
        except LookupError:
            raise InputError(
                f"{self}: the `encoding` setting {self.encoding!r} is not a text encoding. "
                "Try utf-8, cp1252 or utf-16."
            ) from None


def is_text_file(path: Path) -> bool:
    """Whether a file's name suits a single text."""
    return bool(TEXT_FILE_NAME.fullmatch(path.name))


def class_folders(folder: Path) -> list[Path]:
    """The folders inside `folder` that each hold one class's texts, a file for each."""
    return [path for path in sorted(folder.glob("[!.]*")) if holds_texts(path)]


def text_files(folder: Path) -> list[Path]:
    """The files that are a folder's rows, in order. One beside the classes' folders is a note."""
    nested = [path for one in class_folders(folder) for path in visible_files(one, "**/*")]
    return list(filter(is_text_file, nested or visible_files(folder)))


def table_digest(path: Path) -> str:
    """The SHA-256 of a table's file, or of the names and the digests of a folder's texts."""
    if not path.is_dir():
        return file_digest(path)
    lines = (f"{file.relative_to(path)} {file_digest(file)}" for file in text_files(path))
    return hashlib.sha256(os.fsencode("\n".join(lines))).hexdigest()


def holds_texts(folder: Path) -> bool:
    """Whether this is a folder in which at least half of the files are single texts."""
    files = visible_files(folder)
    return 0 < len(files) <= 2 * sum(map(is_text_file, files))


def column_key(name: str) -> str:
    """The form in which column names are compared: `question_text` for ` Question Text`."""
    return "_".join(name.casefold().split())


def spelled_in(names: Sequence[str], name: str) -> str:
    """A column's name as it is spelled among a table's `names`, or "" if it is not there."""
    alike = (own for own in names if column_key(own) == column_key(name))
    return name if name in names else next(alike, "")


def wrong_encoding(place: str, encoding: str) -> InputError:
    """The error for bytes that do not decode, with two other encodings to try."""
    first, second = ENCODINGS_TO_TRY.get(codecs.lookup(encoding).name, ("utf-8", "latin-1"))
    return InputError(
        f"{place}: not {encoding.upper()} text. Mend the line if it is the only one, or name the "
        f"file's encoding in the `encoding` setting, as in --set encoding={first} or "
        f"--set encoding={second}."
    )


def overlong_row(label: str, line: int) -> InputError:
    """The error for a row that passes MAX_ROW_CHARS."""
    return InputError(
        f"{label}, line {line}: the row passes the limit of {MAX_ROW_CHARS:,} characters. "
        "Shorten it, or close the quote that it leaves open."
    )


def no_rows(place: str, cause: str) -> InputError:
    """The error for a table without rows."""
    return InputError(f"{place}: {cause}. Check that the file is whole.")


# Pipes. The readers open a file several times: to find its header, to preview it and to read it.
# A pipe gives its bytes only once, so they are copied to a temporary file, the spool, on the way.


def is_pipe(path: Path) -> bool:
    """Whether the path is `-`, for standard input, or exists but is neither file nor folder."""
    return str(path) == "-" or (path.exists() and not path.is_file() and not path.is_dir())


def is_folder(path: Path) -> bool:
    """Whether the path is a folder. A pipe is none, even if one happens to be called `stdin`."""
    return not isinstance(path, PipePath) and path.is_dir()


class PipeReader(io.RawIOBase):
    """Reads a pipe from its start: first what earlier readers left in the spool, then the rest."""

    def __init__(self, pipe: int, spool: IO[bytes] | None) -> None:
        self.pipe = pipe
        self.spool = spool
        self.position = 0

    def readable(self) -> bool:
        """Always true. `io.BufferedReader` asks."""
        return True

    def readinto(self, buffer: Any) -> int:
        """Put the bytes that are ready in `buffer`, without waiting to fill it, and count them."""
        content = self.next_bytes(len(buffer))
        buffer[: len(content)] = content
        self.position += len(content)
        return len(content)

    def next_bytes(self, size: int) -> bytes:
        """Up to `size` bytes from this reader's position."""
        if self.spool is None:
            return os.read(self.pipe, size)
        content = os.pread(self.spool.fileno(), size, self.position)
        if not content:
            content = os.read(self.pipe, size)
            self.spool.write(content)
            self.spool.flush()
        return content


class PipePath(type(Path())):  # type: ignore[misc]  # Before Python 3.12, Path itself will not do.
    """A pipe that the readers can take for a path."""

    pipe: int  # Its file descriptor.
    spool: IO[bytes] | None

    def open(self, *_: Any, **__: Any) -> Any:
        """A new reader of the pipe's bytes, whatever mode is asked for."""
        return io.BufferedReader(PipeReader(self.pipe, self.spool))

    def is_file(self, **_: Any) -> bool:
        """Always false, even if a file happens to be called `stdin`."""
        return False


@contextmanager
def opened_pipe(source: Path, *, once: bool) -> Iterator[Path]:
    """Yield a path that reads the pipe. If it will be opened only `once`, nothing is spooled."""
    is_stdin = str(source) == "-"
    path = PipePath("stdin" if is_stdin else source)
    with read_faults_named(str(path)):
        path.pipe = os.dup(0) if is_stdin else os.open(source, os.O_RDONLY)
    with io.FileIO(path.pipe), TemporaryFile() as spool:  # The FileIO closes the descriptor.
        path.spool = None if once else spool
        yield path
'''

FILES["quora_han/data/tables.py"] = r'''
"""Opens a table of any format, and reads its columns by name."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath

from quora_han.core.errors import InputError, brief_repr
from quora_han.core.settings import RunSettings
from quora_han.data.delimited import DelimitedTable
from quora_han.data.record_tables import (
    FastTextLines,
    JsonArray,
    JsonLines,
    Parquet,
    RecordTable,
    TextFolder,
    has_fasttext_labels,
)
from quora_han.data.streams import is_zip_name, zip_members
from quora_han.data.table_files import NumberedRows, OpenTable, TableFile, column_key, is_folder
from quora_han.data.workbook import WORKBOOK_SUFFIXES, WorkbookFile

# Each is a setting or option, and a column that it names: ("label_column", "target").
WantedColumns = Sequence[tuple[str, str]]

LISTED_COLUMNS = 12  # The most column names that a message lists.
LISTED_MEMBERS = 10  # The most files of a zip that a message lists.
DELIMITED_SUFFIXES = (".csv", ".tsv")
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
PARQUET_SUFFIXES = (".parquet", ".pq")


def read_table(path: Path, wanted: WantedColumns, settings: RunSettings) -> NumberedRows:
    """Each row's line, and its values in the wanted columns, which must all be there."""
    keys, names = zip(*wanted, strict=True)
    table = open_table(path, names, settings)
    check_columns(table, wanted)
    return table.rows([column_position(table, name) for name in names], keys)


def open_table(path: Path, likely_names: Iterable[str], settings: RunSettings) -> OpenTable:
    """Open a table. `likely_names` tell a header from any lines above it."""
    file = TableFile(path, table_member(path), settings.encoding)
    if file.suffix in WORKBOOK_SUFFIXES:
        sheet = WorkbookFile(file.path, file.member, file.encoding)
        return DelimitedTable(sheet, likely_names, replace(settings, quoting="double"))
    kind = record_format(file)
    if kind is FastTextLines and not settings.header:  # The user has numbered its columns.
        kind = None
    return kind(file) if kind else DelimitedTable(file, likely_names, settings)


def record_format(file: TableFile) -> type[RecordTable] | None:
    """The reader for a table of records, or None for a file that is read as CSV or TSV."""
    if is_folder(file.path):
        return TextFolder
    if file.suffix in PARQUET_SUFFIXES:
        return Parquet
    if file.suffix in JSON_SUFFIXES:
        return JsonArray if file.start().startswith("[") else JsonLines
    if file.suffix in (*DELIMITED_SUFFIXES, *WORKBOOK_SUFFIXES):
        return None
    train = replace(file, path=file.path.with_name("train.txt"))
    is_its_test = file.path.name == "test.txt" and train.path.is_file()  # It may have no labels.
    is_fasttext = has_fasttext_labels(file) or (is_its_test and has_fasttext_labels(train))
    return FastTextLines if is_fasttext else None


def read_columns(table: OpenTable) -> list[tuple[str, ...]]:
    """The values of every column, in the order of `table.names`."""
    every_column = list(range(len(table.names)))
    rows = [values for _, values in table.rows(every_column)]
    return list(zip(*rows, strict=True))


def table_member(path: Path) -> str | None:
    """Which member to read if `path` is a zip: its only file or table, or the one named like it."""
    if not is_zip_name(path):
        return None
    members = list(zip_members(path))
    tables = [name for name in members if name.lower().endswith(DELIMITED_SUFFIXES)]
    if not tables:
        suffixes = (*JSON_SUFFIXES, *PARQUET_SUFFIXES, *WORKBOOK_SUFFIXES)
        tables = [name for name in members if name.lower().endswith(suffixes)]
    stem = path.name.lower().partition(".")[0]
    namesakes = [name for name in tables if PurePosixPath(name).stem.lower() == stem]
    for candidates in (members, tables, namesakes):
        if len(candidates) == 1:
            return candidates[0]
    listed = ", ".join(map(brief_repr, members[:LISTED_MEMBERS])) or "nothing"
    raise InputError(f"{path}: expected one table in the zip, found {listed}. Unpack it first.")


def line_word(path: Path, settings: RunSettings) -> str:
    """What a message calls a place in this table, such as a `line`, or in Parquet a `row`."""
    kind = record_format(TableFile(path, table_member(path), settings.encoding))
    return (kind or RecordTable).unit


def check_columns(table: OpenTable, wanted: WantedColumns) -> None:
    """Raise an InputError that names the missing columns, and the settings that ask for them."""
    present = set(map(column_key, table.names))
    missing = {key: name for key, name in wanted if column_key(name) not in present}
    if not missing:
        return
    sources = [key if key.startswith("--") else f"the setting {key}" for key in missing]
    remedy = f"Correct the header, or name the right column in {' and '.join(sources)}."
    if "id_column" in missing:
        remedy += ' An empty id_column (--set id_column="") numbers the rows from 0.'
    may_lack_header = len(missing) == len(wanted) or any(map(str.isdigit, missing.values()))
    if may_lack_header:
        remedy += table.remedy
    raise InputError(
        f"{table.place}: no column {' or '.join(map(repr, missing.values()))} among "
        f"{', '.join(map(brief_repr, table.names[:LISTED_COLUMNS]))}. {remedy}"
    )


def column_position(table: OpenTable, name: str) -> int:
    """The position of a column that the table has. The exact spelling beats a similar one."""
    key = column_key(name)
    similar = [position for position, own in enumerate(table.names) if column_key(own) == key]
    exact = [position for position in similar if table.names[position].strip() == name]
    positions = exact or similar
    if len(positions) > 1:
        raise InputError(
            f"{table.place}: {len(positions)} columns are called {name!r}. Rename all but one."
        )
    return positions[0]
'''

FILES["quora_han/data/targets.py"] = r'''
"""From a table's label columns to its task and its targets, without the rows that have no label."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from quora_han.core.errors import InputError, brief_list, brief_repr, counted
from quora_han.core.logs import log
from quora_han.core.settings import RunSettings, column_names
from quora_han.data.table_files import column_key
from quora_han.tasks.catalog import (
    TASKS,
    asked_task_name,
    check_class_count,
    task_of_fractions,
    task_of_labels,
)
from quora_han.tasks.label_cells import read_label_cells
from quora_han.tasks.labels import JOINER, NO_WORDS, label_key
from quora_han.tasks.multilabel import Multilabel
from quora_han.tasks.task import LabelColumns, RowLocator, Task


class Targets(NamedTuple):
    """What a table's labels say."""

    task: Task
    rows: np.ndarray  # The numbers of the rows that have a label.
    values: np.ndarray  # (rows, outputs), for those rows.


def read_targets(
    columns: LabelColumns, locate: RowLocator, settings: RunSettings, task: Task | None = None
) -> Targets:
    """Read the columns that the setting `label_column` names.

    Without a `task`, they decide one. A given task comes back with any new classes after its own.
    """
    if task and len(columns) > 1:
        columns = in_class_order(columns, column_names(settings.label_column), task.classes)
    known = task.classes if task else ()
    is_missing = rows_marked_missing(columns, settings.missing_labels, known)
    cells = blanked(columns, is_missing)

    task_name = (
        task.name if task else asked_task_name(settings) or task_of_fractions(cells, settings)
    )
    if len(cells) == 1:
        separator = separator_for(cells[0], settings, TASKS.get(task_name))
        lone, are_lists = read_label_cells(cells[0], locate, separator, known)
        cells = [lone]
        if are_lists and settings.positive_label == RunSettings.positive_label:
            task_name = task_name or Multilabel.name
    is_empty = empty_rows(cells)
    if (is_missing if task and task.has_label_lists else is_empty).all():
        raise InputError(
            f"{locate(0)}: no row has a label. Fill them in, or check the settings label_column "
            "and missing_labels."
        )
    if task is None:
        task = task_of_labels(cells, locate, settings, task_name)
    else:
        task = task.with_classes_in(cells)
        check_class_count(task.classes)

    if task.needs_every_column:
        is_empty = np.any([rows_with(column, {""}) for column in cells], axis=0)
        if is_empty.all():
            raise InputError(f"{locate(0)}: no row has all of its targets. Check label_column.")
    if not (task.has_label_lists and empty_is_an_answer(cells)):
        is_missing |= is_empty
    rows = np.flatnonzero(~is_missing)
    if is_missing.any():
        warn_of_unlabelled(columns, np.flatnonzero(is_missing), locate, task)
        cells = [[column[row] for row in rows.tolist()] for column in cells]
    values = task.encode(cells, lambda at: locate(rows[at]))
    if settings.task == settings.metric == "auto":
        refuse_soft_labels(
            cells, values != task.scored_targets(values), lambda at: locate(rows[at])
        )
    task.review_labels(cells, values, are_new=not known)
    return Targets(task, rows, values)


def refuse_soft_labels(columns: LabelColumns, is_soft: np.ndarray, locate: RowLocator) -> None:
    """Where no metric or task asks for soft labels, a fraction among classes is a slip."""
    if is_soft.any():
        row, column = np.argwhere(is_soft)[0]
        raise InputError(
            f"{locate(row)}: {brief_repr(columns[column][row])} is not a class. Correct it. To "
            "train on soft labels, name a metric for classes, such as --metric auc."
        )


def separator_for(column: list[str], settings: RunSettings, kind: type[Task] | None) -> str:
    """The setting `label_separator`, or what the task implies in place of `auto`: "" or `|`."""
    if settings.label_separator != "auto":
        return settings.label_separator
    if kind is None:
        return "auto" if settings.positive_label == RunSettings.positive_label else ""
    if not kind.has_label_lists:
        return ""
    return JOINER if any(JOINER in cell for cell in set(column)) else "auto"


def in_class_order(
    columns: LabelColumns, names: Sequence[str], classes: Sequence[str]
) -> LabelColumns:
    """A column for each class, matched by name. They keep their order if no name is a class's."""
    by_key = dict(zip(map(column_key, names), columns, strict=True))
    keys = list(map(column_key, classes))
    if len(by_key) < len(columns) or by_key.keys().isdisjoint(keys):
        return columns
    if by_key.keys() != set(keys):
        raise InputError(
            f"label_column names {brief_list(names)}, but the run's labels are "
            f"{brief_list(classes)}. Name a column for each, and rename those that differ."
        )
    return [by_key[key] for key in keys]


def rows_with(column: list[str], keys: set[str]) -> np.ndarray:
    """Whether each cell's `label_key` is one of `keys`, (rows,)."""
    spellings = {spelling for spelling in set(column) if label_key(spelling) in keys}
    if not spellings:
        return np.zeros(len(column), bool)
    return np.array([cell in spellings for cell in column])


def rows_marked_missing(
    columns: LabelColumns, missing_labels: Sequence[str], classes: Sequence[str]
) -> np.ndarray:
    """Whether any of a row's cells says that its label is missing, (rows,)."""
    keys = set(map(label_key, missing_labels)) - set(map(label_key, classes)) - {""}
    return np.any([rows_with(column, keys) for column in columns], axis=0)


def empty_rows(columns: LabelColumns) -> np.ndarray:
    """Whether all of a row's cells are empty, (rows,)."""
    return np.all([rows_with(column, {""}) for column in columns], axis=0)


def blanked(columns: LabelColumns, mask: np.ndarray) -> LabelColumns:
    """The columns, with the masked rows' cells made empty."""
    if not mask.any():
        return columns
    is_blanked = mask.tolist()
    return [
        ["" if blank else cell for cell, blank in zip(column, is_blanked, strict=True)]
        for column in columns
    ]


def empty_is_an_answer(columns: LabelColumns) -> bool:
    """Whether an empty row means that no label applies. It does not where a 0 would say so."""
    return len(columns) == 1 or not any(rows_with(one, set(NO_WORDS)).any() for one in columns)


def warn_of_unlabelled(
    columns: LabelColumns, rows: np.ndarray, locate: RowLocator, task: Task
) -> None:
    """Count the rows that are set aside, by what their label says."""
    spellings = Counter(",".join(column[row].strip() for column in columns) for row in rows)
    found = [
        f"{count:,} {brief_repr(spelling) if spelling.strip(',') else 'empty'}"
        for spelling, count in spellings.most_common()
    ]
    remedy = "If empty means that none of several labels applies, pass --set task=multilabel"
    if len(columns) > 1:
        remedy = "If empty means no, write 0"
    if any(spelling.strip(",") for spelling in spellings):
        remedy = "If such a spelling is a class, leave it out of the setting missing_labels"
    if task.needs_every_column:
        remedy = "A row needs a number for every target"
    unlabelled = counted(len(rows), "row has no label, and is", "rows have no label, and are")
    log.warning(f"{locate(rows[0])}: {unlabelled} set aside ({brief_list(found, 4)}). {remedy}")
'''

FILES["quora_han/data/text_rules.py"] = r'''
"""How a text becomes sentences of tokens.

There are two steps. First, editors rewrite the whole text: the rules of plug-ins, and then those
of `prose.py`. Second, the text is cut at whitespace into chunks, and each chunk into tokens: the
chunk `isn't.` gives `is`, `n't` and `.`.

A chunk's tokens never depend on its neighbours. So `corpus.py` takes the second step only once
for each distinct chunk. `split_sentences` takes both steps for one text, and also tells where
each token was typed.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import NamedTuple
from unicodedata import category, normalize

from quora_han.core.plugins import AddedPart
from quora_han.core.settings import ADDED_PARTS, MemberSettings
from quora_han.data.prose import (
    DOCUMENT_BREAK,
    FILLER,
    STOPS,
    Editor,
    Edits,
    ends_glued_sentence,
    entities,
    list_items,
    markup,
    sentence_ends,
)

# The range within which `auto` chooses the settings max_words and max_sentences.
FEWEST_AUTO_WORDS = 40
MOST_AUTO_WORDS = 640
FEWEST_AUTO_SENTENCES = 12
MOST_AUTO_SENTENCES = 192

# Quora writes a formula as `[math]x^2[/math]`. With `normalize`, it reads as one word.
MATH_OPEN = "[math]"
MATH_CLOSE = "[/math]"
MATH_WORD = "formula"

# What `normalize` does to marks. Each stays one character, so that tokens keep their places.
PLAIN_MARKS = str.maketrans(
    {
        **dict.fromkeys("‘’´`", "'"),
        **dict.fromkeys("“”„", '"'),
        **dict.fromkeys("–—", "-"),
        "？": "?",
        "！": "!",
        "。": ".",
    }
)
EMOJI_STYLE = "\ufe0f"  # An invisible request to draw the character before it in colour.

# Without `prose`, a full stop after one of these ends no sentence.
ABBREVIATIONS = frozenset(
    {"mr", "mrs", "ms", "dr", "prof", "st", "jr", "sr", "vs", "etc", "rs", "approx", "inc", "eg"}
)

# `\w` leaves out combining marks, which would cut Hindi words and decomposed accents apart.
COMBINING_MARKS = "".join(c for c in map(chr, range(0x300, 0x2000)) if category(c).startswith("M"))
# A run of letters and digits, in any script. `[^\W_]` is `\w` without the underscore.
LETTERS = rf"[^\W_](?:[^\W_]|[{COMBINING_MARKS}])*+"
# One token of a chunk: a word, a run of stops or any other mark.
TOKEN = rf"""
    (?P<word>  # Runs may be joined by an apostrophe, or inside a number: O'Brien, 10,000.50.
        {LETTERS} (?: (?: ['’] | (?<=\d)[.,](?=\d) ) {LETTERS} )*+
    )
  | (?P<stop> [{STOPS}]++ )
  | [^\x00-\x1f\x7f-\x9f\u200b-\u200f\ufe0f\ufeff]  # Control and zero-width characters are dropped.
"""
TOKEN_PATTERN = re.compile(TOKEN, re.VERBOSE)

# A host with a common ending, such as `example.org` or `news.bbc.co.uk`.
DOMAIN = r"""
    (?<![\w.@-]) [\w-]++ (?:\.[\w-]+){0,4}
    \.(?:com|org|net|edu|gov|io|ly|co|uk)\b
    (?:\.\w\w\b)?  # A country, as in `.com.au`.
"""
# A host that has no scheme, but goes on as a link does. By `prose_version`.
BARE_LINK_START = {
    1: rf"{DOMAIN}(?=/\w)",
    2: rf"""
        {DOMAIN} (?= (?::\d+)?/ | \?[\w-]+= | \#[\w!/] )  # A path, a query or a fragment follows.
      | (?<![\w.@-]) [\w-]++ (?:\.[\w-]+){{0,4}}           # A rarer ending needs a path.
        \.(?:info|biz|app|dev|xyz|ai|me|tv|gg|gl|eu|us|ca|au|in|be|ch|de|es|fr|it|nl|pl|ru|br|cn|jp)
        (?= (?::\d+)?/ )
    """,
}
# What follows a link's start is visible ASCII other than quotation marks and angle brackets. Marks
# at its end belong to the sentence.
LINK_REST = r"(?: [!#-;=?-~]* [\w/=] )?"
EMAIL = r"(?<![\w.+-])[\w.+-]++@[\w-]++(?:\.[\w-]++)+"  # `ann.lee@example.org`.
HANDLE = r"(?<!\w)@\w++(?:\.[a-z]\w*+)*"  # `@ann` or `@ann.lee`, but only `@ann` of `@ann.Then`.
# An arrow, symbol or picture, with its modifiers: colour, skin tone, or the tags of a region.
PICTURE = r"""
    [\u2190-\u2bff\U0001f000-\U0001faff]
    [\ufe0f\U0001f3fb-\U0001f3ff\U000e0020-\U000e007f]*+
"""
EMOJI = rf"""
    [\U0001f1e6-\U0001f1ff]{{2}}       # A flag, which is spelt with two regional letters.
  | [#*\d]\ufe0f?\u20e3                # A keycap.
  | {PICTURE} (?:\u200d{PICTURE})*+    # Joined pictures: a woman and a palette are an artist.
"""
# One token of a chunk under `prose`, which keeps more things whole. By `prose_version`.
PROSE_TOKEN_PATTERNS = {
    version: re.compile(
        rf"""
        (?P<address>
            (?: (?i: (?:https?|ftp):// | www\.(?=\w) ) | {bare_start} ) {LINK_REST}
          | {EMAIL} | {HANDLE} | {DOMAIN}
        )
      | (?P<emoji> {EMOJI} )
      | (?P<sentence_mark> \x03 )
      | {TOKEN}
        """,
        re.VERBOSE,
    )
    for version, bare_start in BARE_LINK_START.items()
}
# The host of a link: `a.org` in `https://www.a.org/b`. Other addresses do not match.
LINK_HOST = re.compile(
    r"""
    (?: \w+:// | (?= www\. | [^/?#]+[/?#] ) )  # A link has a scheme, or `www.`, or goes on.
    (?:www\.)?
    (?P<host> [^/?#]* )
    """,
    re.VERBOSE | re.IGNORECASE,
)
# The ending of a contraction or a possessive: `n't` in `isn't`, or `'s` in `Trump's`.
CONTRACTION = re.compile(r"(?<=\w)(?:n't|'(?:s|m|d|re|ve|ll))$", re.IGNORECASE)
# A character of a script that puts no spaces between words.
UNSPACED_SCRIPT = re.compile(
    "["
    "\u0e00-\u0eff"  # Thai and Lao.
    "\u1000-\u109f"  # Burmese.
    "\u1780-\u17ff"  # Khmer.
    "\u3040-\u30ff"  # Japanese kana.
    "\u3400-\u9fff"  # Chinese characters.
    "]"
)
CHUNK = re.compile(r"[^\s\0]+")  # All that lies between spaces, within one document.


@dataclass(frozen=True)
class TextRules:
    """The settings that decide a text's tokens. Members with equal rules share one corpus."""

    punctuation: bool  # Whether marks are tokens too.
    normalize: bool  # Whether formulas, curly quotes and odd forms of letters are made plain.
    max_words: int  # In a sentence.
    max_sentences: int  # In a text.
    added: tuple[AddedPart, ...] = ()  # The rules of plug-ins.
    prose: bool = False  # Whether the rules of `prose.py` apply.
    prose_version: int = MemberSettings.prose_version

    @classmethod
    def of(cls, member: MemberSettings) -> "TextRules":
        """A member's rules. A limit that is still `auto` takes its largest value."""
        words = member.max_words
        sentences = member.max_sentences
        return cls(
            punctuation=member.punctuation,
            normalize=member.normalize,
            max_words=words if isinstance(words, int) else MOST_AUTO_WORDS,
            max_sentences=sentences if isinstance(sentences, int) else MOST_AUTO_SENTENCES,
            added=tuple(ADDED_PARTS["text_rules"][name].of(member) for name in member.text_rules),
            prose=member.prose,
            prose_version=member.prose_version,
        )

    def editors(self, sentences: bool = True) -> list[Editor]:
        """The editors to apply, in order. Without `sentences`, lists and stops are left alone."""
        editors: list[Editor] = []
        if self.added:
            editors.append(plugin_editor(self.added))
        if self.prose:
            editors += [entities, partial(markup, version=self.prose_version)]
            if sentences:
                editors += [list_items, sentence_ends]
        return editors


class Token(NamedTuple):
    """A token, the characters `start:end` that it came from, and whether a sentence ends here."""

    text: str
    start: int
    end: int
    closes: bool


# Step one: edits of the whole text.


def mask_math(text: str) -> str:
    """Put one word in place of each [math] span, padded so that nothing else moves."""
    parts = []
    done = 0
    while True:
        start = text.find(MATH_OPEN, done)
        close = text.find(MATH_CLOSE, start)
        if start < 0 or close < 0:
            break
        end = close + len(MATH_CLOSE)
        parts += [text[done:start], f" {MATH_WORD}".ljust(end - start)]
        done = end
    return "".join(parts) + text[done:]


def plugin_editor(rules: Sequence[AddedPart]) -> Editor:
    """An editor that passes each chunk through the plug-ins' rules, once per distinct chunk."""

    @cache
    def rewritten(chunk: str) -> str:
        for rule in rules:
            chunk = rule.rewrite(chunk)
        return chunk

    def editor(text: str) -> Edits:
        for chunk in CHUNK.finditer(text):
            new = rewritten(chunk[0])
            if new != chunk[0]:
                yield chunk.start(), chunk.end(), new.replace(DOCUMENT_BREAK, FILLER)

    return editor


def edited(text: str, editor: Editor) -> str:
    """The text after the editor's edits."""
    parts = []
    done = 0
    for start, end, new in editor(text):
        parts.append(text[done:start])
        parts.append(new)
        done = end
    parts.append(text[done:])
    return "".join(parts)


# Step two: the tokens of one chunk.


def split_chunk(chunk: str, rules: TextRules) -> list[Token]:
    """A chunk's tokens. One without text is no word: it only tells whether a sentence ends."""
    if rules.normalize:
        chunk = chunk.translate(PLAIN_MARKS)
    if not rules.prose:
        return plain_tokens(chunk, rules)
    tokens = []
    for match in PROSE_TOKEN_PATTERNS[rules.prose_version].finditer(chunk):
        tokens += prose_tokens(match, rules)
    return tokens


def plain_tokens(chunk: str, rules: TextRules) -> list[Token]:
    """A chunk's tokens without `prose`. The chunk alone decides whether a sentence ends."""
    matches = list(TOKEN_PATTERN.finditer(chunk))
    last_word = max((index for index, match in enumerate(matches) if match["word"]), default=-1)
    tokens = []
    ends_in_stop = False
    for index, match in enumerate(matches):
        text = match[0]
        start, end = match.span()
        if match["word"]:
            tokens += split_word(text, start, rules)
            continue
        closes = False
        if match["stop"] and index < last_word:
            closes = text.strip(".…") != ""  # `Why?Because` has two sentences, and `B.Tech` one.
        elif match["stop"] and (text != "." or not follows_abbreviation(matches, index)):
            ends_in_stop = True
        if rules.punctuation:
            tokens.append(Token(text[-1], start, end, closes))  # A run of stops reads as its last.
        elif closes:
            tokens.append(Token("", start, end, True))
    if ends_in_stop:  # The sentence closes last, so that a closing quote stays inside it.
        tokens.append(Token("", len(chunk), len(chunk), True))
    return tokens


def follows_abbreviation(matches: list[re.Match[str]], index: int) -> bool:
    """Whether the dot at `index` follows an abbreviation (`Dr.`) or an initial (`J.`, `p.m.`)."""
    if index == 0:
        return False
    word = matches[index - 1][0]
    if word.lower() in ABBREVIATIONS:
        return True
    is_letter = len(word) == 1 and word.isalpha()
    follows_dot = index > 1 and matches[index - 2][0] == "."
    return is_letter and (word.isupper() or follows_dot)


def prose_tokens(match: re.Match[str], rules: TextRules) -> list[Token]:
    """The tokens of one match of PROSE_TOKEN_PATTERNS."""
    text = match[0]
    start, end = match.span()
    if match["word"]:
        return split_word(text, start, rules)
    if match["sentence_mark"]:
        return [Token("", start, end, True)]
    if match["address"]:
        link = LINK_HOST.match(text)
        if link:  # A link reads as its host, since the rest of it seldom recurs.
            text = f"http://{link['host'].lower()}"
        return [Token(text, start, end, False)]

    closes = bool(match["stop"]) and ends_glued_sentence(match.string, start, end)
    if not rules.punctuation:
        mark = ""
    elif match["emoji"]:
        mark = text.replace(EMOJI_STYLE, "")
    else:
        mark = text[-1]  # A run of stops reads as its last.
    return [Token(mark, start, end, closes)]


def split_word(word: str, start: int, rules: TextRules) -> list[Token]:
    """Split a contraction as GloVe does: it knows `Trump` and `'s`, but not `Trump's`."""
    word = word.replace("’", "'")
    ending = CONTRACTION.search(word)
    stem = word[: ending.start()] if ending else word
    stem_end = start + len(stem)
    if rules.normalize:
        stem = normalize("NFKC", stem)
    tokens = [Token(stem, start, stem_end, False)]
    if ending:
        tokens.append(Token(ending[0], stem_end, start + len(word), False))
    return tokens


# Both steps for one text, keeping track of where each token was typed.


def split_sentences(
    text: str, rules: TextRules, split: Callable[[str, TextRules], list[Token]] = split_chunk
) -> list[list[Token]]:
    """Every sentence of `text`, with each token's place in the text as it was typed.

    No token is cut off by the limits. `split` may be a cached version of `split_chunk`.
    """
    text, places = edited_with_places(text, rules)
    sentences: list[list[Token]] = [[]]
    for chunk in CHUNK.finditer(text):
        offset = chunk.start()
        for word, start, end, closes in split(chunk[0], rules):
            if word:
                if rules.prose and len(sentences[-1]) == rules.max_words:
                    sentences.append([])  # A long sentence goes on as a new one.
                token = Token(word, places[offset + start], places[offset + end], closes)
                sentences[-1].append(token)
            if closes:
                sentences.append([])
    return [sentence for sentence in sentences if sentence]


def edited_with_places(text: str, rules: TextRules) -> tuple[str, list[int]]:
    """The text after all edits, and where each of its characters, and its end, was typed."""
    if rules.normalize:
        text = mask_math(text)
    text = text.replace(DOCUMENT_BREAK, FILLER)
    places = list(range(len(text) + 1))
    for editor in rules.editors():
        if any(editor(text)):
            places = [places[place] for place in places_before_edits(text, editor(text))]
            text = edited(text, editor)
    return text, places


def places_before_edits(text: str, edits: Edits) -> list[int]:
    """For each character of the edited text, and for its end, the matching place in `text`."""
    places: list[int] = []
    done = 0
    for start, end, new in edits:
        places += range(done, start)
        places += [start + place for place in aligned_places(text[start:end], new)]
        done = end
    places += range(done, len(text) + 1)
    return places


def aligned_places(old: str, new: str) -> Sequence[int]:
    """For each character of `new`, where it starts in `old`, the text that it replaces.

    The start and the end that the two share line up. The first character between them stands
    for all that changed, and any others have no width.
    """
    if len(old) == len(new) or not new:
        return range(len(new))
    # One character of `new` is kept out of both shared parts, so that it can carry the change.
    head = shared_prefix_length(old, new[:-1])
    tail = shared_prefix_length(old[head:][::-1], new[head + 1 :][::-1])
    tail_start = len(old) - tail
    without_width = [tail_start] * (len(new) - head - tail - 1)
    return [*range(head + 1), *without_width, *range(tail_start, len(old))]


def shared_prefix_length(first: str, second: str) -> int:
    """How many characters the two strings have in common at their start."""
    for index, (one, other) in enumerate(zip(first, second, strict=False)):
        if one != other:
            return index
    return min(len(first), len(second))
'''

FILES["quora_han/data/vector_files.py"] = r'''
"""Files of word vectors: finding them in an input folder, and reading one in a single pass.

A file may be text or word2vec's binary, and plain, compressed or a member of a zip.
"""

import math
import re
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import numpy as np

from quora_han.core.logs import progress_bar
from quora_han.data.streams import (
    UNPACKERS,
    open_input_bytes,
    read_faults_named,
    source_label,
    zip_members,
)
from quora_han.data.vector_formats import (
    VectorBlock,
    VectorSelection,
    binary_vector_blocks,
    text_vector_blocks,
)

UNK_SAMPLE_VECTORS = 10_000  # Only the first vectors shape UNK, so a partial read can draw it too.
UNK_SEED = 2016
VECTOR_CHUNK_BYTES = 1 << 21  # How much of a file is read, and then parsed, at a time.
VECTOR_CHUNKS_AHEAD = 4  # How far the reading thread may run ahead of the parser.

# How each of the competition's four files begins its name, and the short name that settings use.
COMPETITION_VECTOR_NAMES = {
    "glove.840b": "glove",
    "paragram_300": "paragram",
    "wiki-news-300d": "fasttext",
    "googlenews-vectors": "word2vec",
}
VECTOR_FILE_NAME = re.compile(r"(?!readme|licen[sc]e|\.).*\.(txt|vec|bin)(\.gz|\.bz2)?", re.I)
UNPACKED_FILE_GLOBS = ("*", "*/*", "embeddings/*/*")  # Where an input folder may hold them.

CONVERT_TO_TEXT = "Write each word and its numbers on a line of a .txt file"
# Other ways to keep vectors, which are refused by their first bytes, and what the message says.
OTHER_CONTAINERS = {
    rb"\x80[\x02-\x05]|c(copy_reg|gensim[.\w]+)\n|\(dp\d\n": (
        "a pickle, such as a gensim model, and is not opened because it could run code. If you "
        "trust it, load it yourself and export it with gensim's save_word2vec_format"
    ),
    rb"\xba\x16\x4f\x2f": "a fastText model. Pass the .vec file that comes with it",
    rb"\x93NUMPY": f"a numpy array, which has no words. {CONVERT_TO_TEXT}",
    # HDF5, SQLite, Parquet and safetensors.
    rb"\x89HDF|SQLite format 3|PAR1\x15|(?s:.{2})\0{6}\{\"": (
        f"a database or tensors. {CONVERT_TO_TEXT}"
    ),
    rb"\{\s*\"": f"JSON. {CONVERT_TO_TEXT}",
}


@dataclass
class FoundVectors:
    """What a file or a store holds for some tokens, and its vector for unknown words."""

    rows: np.ndarray  # (tokens,), int32: an index into `matrix`, or -1 when the token is absent
    matrix: np.ndarray  # (any, dim), float32; may be a store's read-only memmap
    unk: np.ndarray  # (dim,), float32


class UnknownVector:
    """Makes UNK: a Gaussian draw with the mean and deviation of a file's first vectors."""

    def __init__(self) -> None:
        self.dim = 0
        # There is a sum for each vector, so that rounding does not depend on where blocks end.
        self.sums: list[float] = []
        self.sums_of_squares: list[float] = []

    def observe(self, vectors: np.ndarray) -> None:
        """Add the file's next vectors, (rows, dim), to the sample until that is full."""
        self.dim = vectors.shape[1]
        sample = vectors[: UNK_SAMPLE_VECTORS - len(self.sums)].astype(np.float64)
        self.sums += sample.sum(axis=1).tolist()
        self.sums_of_squares += np.square(sample).sum(axis=1).tolist()

    def draw(self) -> np.ndarray:
        """The vector, as (dim,) float32. The same sample always gives the same one."""
        count = len(self.sums) * self.dim
        mean = math.fsum(self.sums) / count
        variance = math.fsum(self.sums_of_squares) / count - mean**2
        deviation = math.sqrt(max(0.0, variance))
        # Unlike Generator, RandomState promises the same numbers in every numpy release.
        return np.random.RandomState(UNK_SEED).normal(mean, deviation, self.dim).astype(np.float32)


@dataclass(frozen=True)
class VectorFile:
    """A file of vectors at `path`, or the `member` of a zip there."""

    path: Path
    member: str | None = None

    @property
    def file_name(self) -> PurePosixPath:
        """The file's or the member's name, without its folders or a last .gz or .bz2."""
        return PurePosixPath(re.sub(r"(?i).*/|\.(gz|bz2)$", "", self.member or self.path.name))

    @property
    def name(self) -> str:
        """The short name of one of the competition's four files, or else the file's stem."""
        stem = self.file_name.stem
        for prefix, short_name in COMPETITION_VECTOR_NAMES.items():
            if stem.lower().startswith(prefix):
                return short_name
        return stem

    def fingerprint(self) -> dict[str, int]:
        """Figures that change when the content does, found without reading it."""
        entry = zip_members(self.path).get(self.member) if self.member else None
        if entry is not None:
            return {"bytes": entry.file_size, "crc32": entry.CRC}
        with read_faults_named(str(self.path)):
            status = self.path.stat()
        return {
            "bytes": status.st_size,
            "modified_ns": status.st_mtime_ns,
            "changed_ns": status.st_ctime_ns,  # Copying tools can restore only the time above.
        }

    def lookup(self, tokens: Sequence[str]) -> FoundVectors:
        """The vectors of distinct `tokens`, from one pass that skips most other lines."""
        # A token leaves `pending` when it is found, so one that is repeated keeps its first vector.
        pending = {token: position for position, token in enumerate(tokens)}
        unknown = UnknownVector()
        found_positions = []
        found_vectors = []
        for block in self.blocks(VectorSelection(UNK_SAMPLE_VECTORS, tokens)):
            unknown.observe(block.vectors)
            positions = np.array([pending.pop(token, -1) for token in block.tokens])
            wanted = positions >= 0
            found_positions.append(positions[wanted])
            found_vectors.append(block.vectors[wanted])
        matrix = np.concatenate(found_vectors)
        rows = np.full(len(tokens), -1, np.int32)
        rows[np.concatenate(found_positions)] = np.arange(len(matrix))
        return FoundVectors(rows, matrix, unknown.draw())

    def blocks(self, selection: VectorSelection | None = None) -> Iterator[VectorBlock]:
        """Every vector in the file's order, repeats included; or at least those selected."""
        is_binary = self.file_name.suffix.lower() == ".bin"
        parse = binary_vector_blocks if is_binary else text_vector_blocks
        with closing(self.chunks()) as chunks:
            yield from parse(chunks, source_label(self.path, self.member), selection)

    def chunks(self) -> Generator[bytes, None, None]:
        """The unpacked bytes, read ahead in a thread so that decompressing overlaps parsing."""
        # A .gz or .bz2 file does not say how large it is once unpacked.
        total = None if self.path.suffix.lower() in UNPACKERS else self.fingerprint()["bytes"]
        with (
            open_input_bytes(self.path, self.member, OTHER_CONTAINERS) as stream,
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


def vector_files_in(folder: Path) -> dict[str, VectorFile]:
    """An input folder's vector files by name.

    A member of embeddings.zip wins over its unpacked copy, as the zip's checksum shows damage.
    """
    archive = folder / "embeddings.zip"
    zipped = zipped_vector_files(archive) if archive.is_file() else []
    by_name: dict[str, VectorFile] = {}
    for file in (*zipped, *unpacked_vector_files(folder)):
        by_name.setdefault(file.name, file)
    return by_name


def zipped_vector_files(path: Path) -> list[VectorFile]:
    """The members of a zip that are named like vector files, or all of them if none is."""
    members = list(zip_members(path))
    likely = [name for name in members if VECTOR_FILE_NAME.fullmatch(PurePosixPath(name).name)]
    return [VectorFile(path, name) for name in likely or members]


def unpacked_vector_files(folder: Path) -> Iterator[VectorFile]:
    """The competition's vector files in an input folder, and any others under embeddings/."""
    for pattern in UNPACKED_FILE_GLOBS:
        for path in sorted(folder.glob(pattern)):
            if not (VECTOR_FILE_NAME.fullmatch(path.name) and path.is_file()):
                continue
            file = VectorFile(path)
            is_under_embeddings = path.relative_to(folder).parts[0] == "embeddings"
            if is_under_embeddings or file.name in COMPETITION_VECTOR_NAMES.values():
                yield file
'''

FILES["quora_han/data/vector_formats.py"] = r'''
"""Parsers for the two formats of word vectors: lines of text, and word2vec's binary records.

Each takes a file as chunks of bytes and yields its vectors a block at a time, so a file of
several gigabytes is never in memory. The number parser that text needs comes first.
"""

import codecs
import io
import math
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from dataclasses import dataclass
from itertools import chain, dropwhile

import numpy as np

from quora_han.core.errors import InputError, brief_repr
from quora_han.core.logs import log

MAX_LINE_BYTES = 1 << 20  # Bounds the memory that a file without line breaks can take.
LAYOUT_SAMPLE_LINES = 25  # The first lines vote on the width and the separator.
PARSER_THREADS = 2
MAX_BLOCKS_WAITING = 2 * PARSER_THREADS  # Bounds the memory of blocks that are being parsed.
FLOAT32_BYTES = 4

HEADER = re.compile(rb"(?P<count>[0-9]{1,12}) (?P<dim>[0-9]{1,9})\s*")
DECIMAL_FIELD = re.compile(rb"[-+]?[0-9]*\.[0-9]+(?:[eE][-+]?[0-9]+)?")
DAMAGED_LINE_REMEDY = "Correct the line, or download the file again if it is damaged."

TEXT_PADDING = bytes(16)  # Ends a block's text, as `parse_decimals` reads past its last field.
FEW_NUMBERS = 2000  # Up to this many unusual numbers go to `float`, and more go to pyarrow.
EIGHT_ZEROS = np.uint64(int.from_bytes(b"00000000", "little"))
# Indexed by a number's length without its sign, this keeps the bytes that hold its decimals.
# The first two characters are the units and the point, so "0.123" keeps three bytes.
DECIMALS_MASKS = np.array([0, 0, *((1 << 8 * places) - 1 for places in range(9))], np.uint64)

NumberedLine = tuple[int, bytes]  # A line's number in the file, counted from 1, and its bytes.


@dataclass
class VectorBlock:
    """Some of a file's tokens in the file's order, and their vectors."""

    tokens: list[str]
    vectors: np.ndarray  # (len(tokens), dim), float32


@dataclass(frozen=True)
class VectorSelection:
    """What a partial read parses: the first `leading` vectors, and those of `tokens`."""

    leading: int
    tokens: Sequence[str]


def decode_token(token: bytes) -> str:
    """Decode UTF-8, spelling out invalid bytes so that the token cannot become another word.

    The competition's Paragram file holds such bytes.
    """
    return token.decode("utf-8", "backslashreplace")


def check_vector_count(place: str, found: int, promised: int) -> None:
    """Refuse a file that does not hold as many vectors as its header says."""
    if found != promised:
        raise InputError(
            f"{place}: the file ends after {found:,} vectors, but its header says {promised:,}. "
            "Download it again if it is truncated, or correct the header."
        )


# Numbers


def parse_decimals(text: bytes, before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """Parse many fields of `text` to float32, bit for bit as `np.float32(float(field))` would.

    `before` and `after` are the offsets of the spaces around each field, and the result has
    their shape. A field that is no number becomes NaN. `text` must end in `TEXT_PADDING`.

    Nearly every number in a vector file looks like -0.12345: a sign or none, one digit, a point
    and up to eight decimals. Eight characters fit in one 64-bit integer, so a few array
    operations convert all such fields at once. Only the rest, such as 1e-05 or 12.5, need a
    general parser. The arrays are changed in place, so that they stay in the CPU's cache.
    """
    characters = np.frombuffer(text, np.uint8)
    # A view with a stride of one byte: item i is the eight bytes that start at offset i.
    eight_bytes_at = np.ndarray(len(text) - 7, "<u8", text, strides=(1,))

    starts = before + 1
    negative = characters.take(starts) == ord("-")
    starts += negative  # Step over the sign.
    # Indexing a view that starts n bytes later saves adding n to every offset.
    units = characters.take(starts) - np.uint8(ord("0"))
    points = characters[1:].take(starts)
    decimals = eight_bytes_at[2:][starts]
    lengths = np.subtract(after, starts, out=starts)

    # XOR turns "0" to "9" into 0 to 9, and any other character into more than 9. The mask then
    # clears what follows the field, which pads its decimals with zeros: .123 becomes .12300000.
    decimals ^= EIGHT_ZEROS
    decimals &= DECIMALS_MASKS.take(lengths, mode="clip")
    usual = (units < 10) & (points == ord("."))
    usual &= lengths < len(DECIMALS_MASKS)
    usual &= (decimals.view(np.uint8) > 9).view(np.uint64) == 0  # All eight bytes are digits.

    hundred_millionths = join_eight_digits(decimals)
    hundred_millionths += units * np.int32(10**8)
    # Both sides of the division are exact in float64, so it rounds once, just as `float` does.
    values = (hundred_millionths / 1e8).astype(np.float32)
    values *= 1 - 2 * negative.view(np.int8)  # The sign comes last, so that -0.0 keeps it.

    others = np.flatnonzero(~usual)
    with np.errstate(over="ignore"):  # What is too large for float32 becomes an infinity.
        values.flat[others] = parse_any_numbers(text, before.flat[others] + 1, after.flat[others])
    return values


def join_eight_digits(digits: np.ndarray) -> np.ndarray:
    """Turn each uint64 whose bytes are eight digits into the int32 that they spell.

    Three rounds join neighbours: 1 2 3 4 5 6 7 8, then 12 34 56 78, 1234 5678 and 12345678.
    A round views each two neighbours as one integer, which is little-endian, so `left` is its
    lower half and `right` its upper half. Multiplying by `(scale << half_bits) + 1` adds
    `left * scale` to the upper half, while the unwanted `right * scale` overflows and is lost.
    The shift then brings `left * scale + right` down. `digits` is overwritten.
    """
    for pair_type, half_bits, scale in ("<u2", 8, 10), ("<u4", 16, 100), ("<u8", 32, 10_000):
        pairs = digits.view(pair_type)
        pairs *= (scale << half_bits) + 1
        pairs >>= half_bits
    return digits.astype(np.int32)


def parse_any_numbers(text: bytes, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Parse each `text[start:end]` to float64, in any form that `float` accepts, or else to NaN."""
    spans = np.column_stack([starts, ends]).astype(np.int64)
    if len(spans) > FEW_NUMBERS:
        import pyarrow as pa  # It is slow to load, and most files never need it.

        # Read as Arrow's offsets, the spans cut the text into a field, a gap, a field and so on.
        buffers = [None, pa.py_buffer(spans), pa.py_buffer(text)]
        fields_and_gaps = pa.Array.from_buffers(pa.large_binary(), spans.size - 1, buffers)
        with suppress(pa.ArrowInvalid):  # One bad field fails the cast, and `float` then finds it.
            return fields_and_gaps[::2].cast(pa.float64()).to_numpy()
    return np.array([float_or_nan(text[start:end]) for start, end in spans.tolist()])


def float_or_nan(field: bytes) -> float:
    """The field's value, or NaN if it is no number."""
    try:
        return float(field)
    except ValueError:
        return np.nan


def space_offsets(text: bytes) -> np.ndarray:
    """The offset of every space in `text`."""
    return np.flatnonzero(np.frombuffer(text, np.uint8) == ord(" "))


# Text: a token and its numbers on each line, as in GloVe's and fastText's files


@dataclass(frozen=True)
class TextLayout:
    """What the first lines of a text file tell about all of it."""

    dim: int
    header_count: int | None  # The number of vectors that the header promises, if there is one.
    loose_spacing: bool  # Whether tabs or runs of spaces part the fields.


class NeededLines:
    """The blocks of a text file's lines, without those that a partial read need not parse."""

    def __init__(
        self, blocks: Iterable[list[NumberedLine]], selection: VectorSelection | None
    ) -> None:
        self.blocks = blocks
        self.selection = selection
        # A line's first word shows whether it can matter, even if its token holds spaces.
        tokens = selection.tokens if selection else ()
        self.first_words = {token.partition(" ")[0] for token in tokens}
        self.count = 0  # The lines seen so far, needed or not.
        self.last: NumberedLine = (0, b"")

    def __iter__(self) -> Iterator[list[NumberedLine]]:
        needed: list[NumberedLine] = []
        for block in self.blocks:
            if not block:
                continue
            needed = self.needed_in(block)
            self.count += len(block)
            self.last = block[-1]
            if needed:
                yield needed
        if self.last not in needed:
            yield [self.last]  # It is always parsed, since a truncated file shows there.

    def needed_in(self, block: list[NumberedLine]) -> list[NumberedLine]:
        """The lines of the next block that the selection may want."""
        if self.selection is None:
            return block
        leading = max(0, self.selection.leading - self.count)
        return block[:leading] + [
            (number, line)
            for number, line in block[leading:]
            if decode_token(line[: line.find(b" ")]) in self.first_words
        ]


def text_vector_blocks(
    chunks: Iterable[bytes], label: str, selection: VectorSelection | None
) -> Iterator[VectorBlock]:
    """Parse a text file: all of it, or at least `selection`. `label` names it in messages."""
    later_blocks = numbered_lines(chunks, label)
    head: list[NumberedLine] = []
    for block in later_blocks:
        head += block
        if len(head) >= LAYOUT_SAMPLE_LINES:
            break
    layout = text_layout(head[:LAYOUT_SAMPLE_LINES], label)
    if layout.header_count is not None:
        del head[0]

    blocks: Iterable[list[NumberedLine]] = chain([head], later_blocks)
    if layout.loose_spacing:
        blocks = map(with_single_spaces, blocks)
    lines = NeededLines(blocks, selection)
    yield from parse_in_threads(lines, layout.dim, label)

    last_number, last_line = lines.last
    if layout.header_count is not None:
        check_vector_count(f"{label}, line {last_number}", lines.count, layout.header_count)
    if not last_line[-1:].isspace():
        log.warning("%s, line %d: no line break ends the file. Is it whole?", label, last_number)


def numbered_lines(chunks: Iterable[bytes], label: str) -> Iterator[list[NumberedLine]]:
    """For each chunk, the lines that end in it, with their line breaks. Blank ones are dropped."""
    unfinished = b""
    next_number = 1
    lines_end_in_cr = False
    for index, chunk in enumerate(chunks):
        if index == 0:
            # The chunk's last byte could be the first half of a CRLF.
            lines_end_in_cr = b"\n" not in chunk and b"\r" in chunk[:-1]
            chunk = chunk.removeprefix(codecs.BOM_UTF8)
        if lines_end_in_cr:
            chunk = chunk.replace(b"\r", b"\n")
        lines = io.BytesIO(chunk).readlines() or [b""]
        lines[0] = unfinished + lines[0]
        longest = max(lines, key=len)
        if len(longest) > MAX_LINE_BYTES:
            raise InputError(
                f"{label}, line {next_number + lines.index(longest)}: the line passes the limit "
                f"of {MAX_LINE_BYTES:,} bytes. Check that this is a vector file."
            )
        unfinished = b"" if lines[-1].endswith(b"\n") else lines.pop()
        numbered = enumerate(lines, next_number)
        yield [(number, line) for number, line in numbered if not line.isspace()]
        next_number += len(lines)
    if unfinished.strip():
        yield [(next_number, unfinished)]


def text_layout(sample: list[NumberedLine], label: str) -> TextLayout:
    """Find the separator, the header and the width from a file's first lines."""
    loose_lines = sum(has_loose_spacing(line) for _, line in sample)
    loose_spacing = loose_lines > len(sample) / 2
    if loose_spacing:
        sample = with_single_spaces(sample)
    lines = [line for _, line in sample]

    header = HEADER.fullmatch(lines[0]) if lines else None
    dim = commonest_width(lines[1:] if header else lines)
    if header and dim == 1 and int(header["dim"]) != 1:
        header = None  # In a file of width 1, "7 3" is the vector of the token "7".
    if dim == 0 or (header and int(header["dim"]) == 0):
        first_number = sample[0][0] if sample else 1
        raise InputError(
            f"{label}, line {first_number}: no vectors found. Expected UTF-8 lines of "
            "a token and its numbers, parted by spaces, or a word2vec file named *.bin."
        )
    if header:
        return TextLayout(int(header["dim"]), int(header["count"]), loose_spacing)
    return TextLayout(dim, None, loose_spacing)


def has_loose_spacing(line: bytes) -> bool:
    """Whether a tab or a run of spaces parts any of the line's fields."""
    line = line.strip()
    return b"\t" in line or b"  " in line


def with_single_spaces(lines: list[NumberedLine]) -> list[NumberedLine]:
    """The lines with one space between fields. A token that is itself a space is kept."""
    return [
        (number, re.sub(rb"(?<=\S) {2,}", b" ", line.replace(b"\t", b" ")))
        for number, line in lines
    ]


def commonest_width(lines: list[bytes]) -> int:
    """How many numbers most lines hold, so that no odd line sets the width. 0 if none has any."""
    widths: Counter[int] = Counter()
    for line in lines:
        _, *fields = line.rstrip().split(b" ")
        numbers = list(dropwhile(is_word, fields))  # A token may be several words.
        if numbers:
            widths[len(numbers)] += 1
    # On a tie the wider wins, as a short line is an error and a long one could pass for a token.
    return max(widths, key=lambda width: (widths[width], width), default=0)


def is_word(field: bytes) -> bool:
    """Whether a field is no number. "nan" counts as a number, so that it is refused as one."""
    return math.isnan(float_or_nan(field)) and field.lower() != b"nan"


def parse_in_threads(
    blocks: Iterable[list[NumberedLine]], dim: int, label: str
) -> Iterator[VectorBlock]:
    """Parse a few blocks at once, as numpy releases the interpreter lock, and keep their order."""
    with ThreadPoolExecutor(PARSER_THREADS) as parsers:
        waiting: deque[Future[VectorBlock]] = deque()
        for block in blocks:
            # The context tells the log where a thread's warnings go.
            waiting.append(parsers.submit(copy_context().run, parse_lines, block, dim, label))
            if len(waiting) > MAX_BLOCKS_WAITING:
                yield waiting.popleft().result()
        for parsed in waiting:
            yield parsed.result()


def parse_lines(block: list[NumberedLine], dim: int, label: str) -> VectorBlock:
    """Parse and check lines. The last `dim` fields are numbers, and the rest is the token."""
    line_numbers = [number for number, _ in block]
    lines = [line.rstrip() for _, line in block]
    # Joined by spaces, each usual line has dim + 1 of them: one before each number, and one after.
    text = b" ".join([*lines, TEXT_PADDING])
    spaces = space_offsets(text)
    line_starts = np.cumsum([0, *(len(line) + 1 for line in lines)])  # (lines + 1,)
    first_spaces = spaces.searchsorted(line_starts)  # Each line's first index into `spaces`.

    odd_rows = np.flatnonzero(np.diff(first_spaces) != dim + 1)
    if odd_rows.size:
        for row in odd_rows:
            check_token_with_spaces(lines[row], dim, f"{label}, line {line_numbers[row]}")
        # Keep each line's last dim + 1 spaces, as any before them belong to its token.
        spaces = spaces[first_spaces[1:, None] + np.arange(-dim - 1, 0)]
    spaces = spaces.reshape(len(lines), dim + 1)

    vectors = parse_decimals(text, before=spaces[:, :-1], after=spaces[:, 1:])
    if not np.isfinite(vectors).all():
        row, column = np.argwhere(~np.isfinite(vectors))[0]
        field = decode_token(lines[row].split(b" ")[-dim:][column])
        raise InputError(
            f"{label}, line {line_numbers[row]}: found {brief_repr(field)} where a finite number "
            f"should be, one of {dim} after the token. {DAMAGED_LINE_REMEDY}"
        )
    token_spans = zip(line_starts[:-1].tolist(), spaces[:, 0].tolist(), strict=True)
    return VectorBlock([decode_token(text[start:end]) for start, end in token_spans], vectors)


def check_token_with_spaces(line: bytes, dim: int, place: str) -> None:
    """Refuse a line that has not exactly `dim` spaces, unless its token explains the extra ones.

    GloVe has tokens such as ". . .", but numbers inside a token are more likely damage.
    One of them, as in "Web 2.0", passes with a warning.
    """
    fields = line.split(b" ")
    token_words = fields[:-dim]
    surplus_numbers = sum(1 for word in token_words[1:] if DECIMAL_FIELD.fullmatch(word))
    has_doubled_space = b"" in fields[-dim:]
    if not token_words or surplus_numbers > 1 or (surplus_numbers and has_doubled_space):
        found = sum(1 for field in fields[1:] if field)
        raise InputError(
            f"{place}: found {found} numbers, expected {dim} with one space between them. "
            f"{DAMAGED_LINE_REMEDY}"
        )
    if surplus_numbers:
        log.warning(
            "%s: read %s as the token. If that is a number too many, correct the line.",
            place,
            brief_repr(decode_token(b" ".join(token_words))),
        )


# word2vec's binary format


def binary_vector_blocks(
    chunks: Iterable[bytes], label: str, selection: VectorSelection | None
) -> Iterator[VectorBlock]:
    """Parse a word2vec file: all of it, or only `selection`. `label` names it in messages.

    After a header line, each record is a token, a space and little-endian float32 values.
    """
    chunks = iter(chunks)
    first_line, _, first_chunk = next(chunks, b"").partition(b"\n")
    promised, dim = binary_header(first_line, label)
    wanted = set(selection.tokens) if selection else set()
    count = 0
    unfinished = b""
    for chunk in chain([first_chunk], chunks):
        data = unfinished + chunk
        start = 0
        tokens, values, record_numbers = [], [], []
        while True:
            space = data.find(b" ", start)
            end = space + 1 + FLOAT32_BYTES * dim
            if space < 0 or end > len(data):
                break
            # Some writers put a line break between records.
            token = decode_token(data[start:space].lstrip(b"\n"))
            count += 1
            if selection is None or count <= selection.leading or token in wanted:
                tokens.append(token)
                values.append(data[space + 1 : end])
                record_numbers.append(count)
            start = end
        unfinished = data[start:]

        vectors = np.frombuffer(b"".join(values), "<f4").reshape(len(tokens), dim)
        check_finite_records(vectors, record_numbers, label)
        if len(unfinished) > MAX_LINE_BYTES:
            raise InputError(
                f"{label}, vector {count + 1}: the record passes the limit of "
                f"{MAX_LINE_BYTES:,} bytes. Check that this is a word2vec file."
            )
        if tokens:
            yield VectorBlock(tokens, vectors)

    if unfinished.strip():
        raise InputError(
            f"{label}, vector {count + 1}: the file is truncated, or is not word2vec binary. "
            "Download it again, or end its name in .txt if it is text."
        )
    check_vector_count(f"{label}, vector {count}", count, promised)


def binary_header(line: bytes, label: str) -> tuple[int, int]:
    """The number of vectors and their width, from a word2vec file's first line."""
    dim_limit = MAX_LINE_BYTES // FLOAT32_BYTES
    header = HEADER.fullmatch(line)
    if not header or int(header["count"]) == 0 or not 0 < int(header["dim"]) < dim_limit:
        raise InputError(
            f"{label}, line 1: expected word2vec's header, a count of vectors and a width below "
            f"{dim_limit:,}. For a fastText model, use its .vec file."
        )
    return int(header["count"]), int(header["dim"])


def check_finite_records(vectors: np.ndarray, record_numbers: list[int], label: str) -> None:
    """Refuse the first of `vectors`, (records, dim), that holds a NaN or an infinity."""
    finite = np.isfinite(vectors).all(axis=1)
    if not finite.all():
        raise InputError(
            f"{label}, vector {record_numbers[finite.argmin()]}: holds a NaN or an infinity. "
            "Download the file again."
        )
'''

FILES["quora_han/data/vector_lookup.py"] = r'''
"""From a corpus's vocabulary to its own small matrix, out of one or several vector sets.

A run keeps no vectors. It keeps digests of those that it read, which the end of this file makes
and checks, so that the run can recognise its set wherever that is found later.
"""

import hashlib
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, TypedDict

import numpy as np

from quora_han.core.errors import InputError
from quora_han.core.settings import Member
from quora_han.data.vector_files import FoundVectors, VectorFile
from quora_han.data.vector_store import VectorStore, damaged_store

# Vectors are copied this many at a time, to bound the memory. Runs store digests that were taken
# over blocks of this size, so it must not change.
COPY_ROWS = 20_000
SAMPLED_WORDS = 200  # The most words in the sample by which a run recognises a set.
SAMPLED_WORDS_KEY = "witnesses"  # What run.json calls that sample.
# As a share of UNK's deviation. UNK is drawn anew for each store, and moves a little when words
# are added to the file.
UNK_TOLERANCE = 0.01

NUMBER = re.compile(r"(?P<whole>[\d,]+)(\.\d+)?")
MAX_ROUND_ZEROS = 6  # Any number from a million up is looked up as 1000000.
# The start of a link, a mention, an email address or a compound emoji. The group, where there is
# one, is the word that stands in for it.
SPECIAL_TOKEN = re.compile(r"(http)://|(@)\w|[^@]+@|([\u2190-\u2bff\U0001f000-\U0001faff]).")

VectorSource = VectorFile | VectorStore


class HasVectors(Protocol):
    """What words can be looked up in: a `VectorSource`, or an encoder."""

    @property
    def path(self) -> Path:
        """How a message names it."""

    def lookup(self, tokens: Sequence[str]) -> FoundVectors:
        """The vectors of distinct `tokens`."""


@dataclass(frozen=True)
class VectorRecipe:
    """Which sets a member reads, and how it makes one vector of them."""

    names: tuple[str, ...]
    weights: tuple[float, ...]  # One for each name.
    merge: str  # "mean", "scaled" or "concat".
    case_fallback: bool  # Whether a missing word tries its `other_spellings` before UNK.
    prose: bool = False

    @classmethod
    def of(cls, member: Member) -> "VectorRecipe":
        """The recipe in a member's settings. Without weights, the sets count equally."""
        weights = member.vector_weights or (1.0,) * len(member.vectors)
        return cls(member.vectors, weights, member.vector_merge, member.case_fallback, member.prose)


def other_spellings(word: str, prose: bool = False) -> tuple[str, ...]:
    """What to try before UNK: a round number, a word for its kind, or other letter cases."""
    number = NUMBER.fullmatch(word)
    # Without `prose` a lone comma counts as a number, since stored runs were trained that way.
    if number and not (prose and word == ","):
        digits = len(number["whole"].replace(",", ""))
        return ("1" + "0" * min(digits - 1, MAX_ROUND_ZEROS),)
    special = SPECIAL_TOKEN.match(word)
    if special:
        link, mention, emoji = special.groups()
        return (link or mention or emoji or "email",)
    return word.lower(), word.capitalize(), word.upper()


def spellings(vocabulary: Iterable[str], case_fallback: bool) -> list[str]:
    """Every token that a look-up of `vocabulary` may ask for, once each."""
    words = dict.fromkeys(vocabulary)
    if case_fallback:
        words |= dict.fromkeys(other for word in words for other in other_spellings(word))
    return list(words)


class WordVectors:
    """What one vector set holds for some distinct tokens, fetched in one pass."""

    def __init__(self, source: HasVectors, tokens: Sequence[str]) -> None:
        self.path = source.path
        self.found = source.lookup(tokens)
        self.dim = len(self.found.unk)
        token_rows = zip(tokens, self.found.rows.tolist(), strict=True)
        self.row_of = {token: row for token, row in token_rows if row >= 0}

    def rows(self, vocabulary: list[str], case_fallback: bool, prose: bool = False) -> np.ndarray:
        """Each word's row for `take`, as (words,), or -1 where the set has no vector for it."""
        rows = np.array([self.row_of.get(word, -1) for word in vocabulary], int)
        if case_fallback:
            for index in np.flatnonzero(rows < 0):
                for spelling in other_spellings(vocabulary[index], prose):
                    if spelling in self.row_of:
                        rows[index] = self.row_of[spelling]
                        break
        return rows

    def take(self, rows: np.ndarray) -> np.ndarray:
        """The vectors of `rows`, as (rows, dim) float32. Row -1 gives UNK."""
        vectors = np.tile(self.found.unk, (len(rows), 1))
        known = rows >= 0
        vectors[known] = self.found.matrix[rows[known]]
        # Opening a store does not read its matrix, so damage first shows here. One NaN or
        # infinity spoils the sum.
        if not np.isfinite(vectors.sum() + self.found.unk.sum()):
            raise damaged_store(self.path, "a vector holds NaN or infinity")
        return vectors

    def sampled_words(self) -> list[str]:
        """A few known words from all over the vocabulary, to recognise this set by."""
        step = len(self.row_of) // SAMPLED_WORDS + 1
        return list(self.row_of)[::step]

    def digest(self, words: list[str]) -> str:
        """A SHA-256 of which of `words` the set has, and of their vectors."""
        rows = self.rows(words, case_fallback=False)
        known = rows >= 0
        # UNK stays out, since its last bits may differ between versions of numpy.
        return hashlib.sha256(known.tobytes() + self.take(rows[known]).tobytes()).hexdigest()


def vocabulary_vectors(
    vocabulary: list[str], recipe: VectorRecipe, sets: list[WordVectors]
) -> tuple[np.ndarray, np.ndarray]:
    """A vector for each word, as (words, dim), and whether any set knows it, as (words,).

    `sets` follows `recipe.names`. The vocabulary starts with the empty token, which gets zeros.
    """
    dims = [vectors.dim for vectors in sets]
    averaged = recipe.merge != "concat"
    if averaged and len(set(dims)) > 1:
        raise InputError(
            f"The vector sets {', '.join(recipe.names)} have widths {dims}, so they have no mean. "
            "Set vector_merge=concat."
        )
    rows = np.stack(  # (sets, words)
        [vectors.rows(vocabulary, recipe.case_fallback, recipe.prose) for vectors in sets]
    )
    in_set = rows >= 0
    known = in_set.sum(axis=0) > 0
    # A mean is over the sets that know the word, or over all their UNKs if none does.
    weights = merge_weights(recipe, sets, counted=in_set | ~known)

    matrix = np.empty((len(vocabulary), dims[0] if averaged else sum(dims)), np.float32)
    for start in range(0, len(vocabulary), COPY_ROWS):
        block = slice(start, start + COPY_ROWS)
        weighted = [
            vectors.take(rows[index, block]) * weights[index, block, None]
            for index, vectors in enumerate(sets)
        ]
        matrix[block] = sum(weighted) if averaged else np.hstack(weighted)
    matrix[0] = 0
    known[0] = True
    return matrix, known


def merge_weights(recipe: VectorRecipe, sets: list[WordVectors], counted: np.ndarray) -> np.ndarray:
    """The factor on each set's vector for each word, as (sets, words) float32.

    `counted` has that shape too, and says which sets take part in each word's mean.
    """
    weights = np.array(recipe.weights, np.float32)[:, None]
    if recipe.merge == "concat":
        return np.broadcast_to(weights, counted.shape)
    weights = np.where(counted, weights, 0)
    weights /= weights.sum(axis=0)
    if recipe.merge == "scaled":
        # Bring each set to the first one's scale. UNK was drawn with its set's deviation, so it
        # measures that scale whatever the texts are.
        deviations = np.array([vectors.found.unk.std() or 1 for vectors in sets], np.float32)
        weights *= deviations[0] / deviations[:, None]
    return weights


class UsedVectors(TypedDict):
    """A run's record of every vector that training read from one set."""

    digest: str  # Of the vectors of `words`.
    unknown: str  # UNK's numbers, parted by spaces.
    words: str  # One on each line.


def used_record(vectors: WordVectors, rows: np.ndarray) -> UsedVectors:
    """Record that training read `rows`.

    Only words that the set has are listed, so the record gives away no rare word of the texts.
    """
    used_rows = set(rows.tolist())
    words = [word for word, row in vectors.row_of.items() if row in used_rows]
    return {
        "digest": full_digest(vectors, words),
        "unknown": " ".join(f"{value:.6g}" for value in vectors.found.unk),
        "words": "\n".join(words),
    }


def holds_used(source: VectorSource, record: UsedVectors) -> bool:
    """Whether `source` has exactly the recorded vectors, and nearly the same UNK."""
    words = record["words"].split("\n") if record["words"] else []
    vectors = WordVectors(source, words)
    unknown = np.array(record["unknown"].split(), float)
    return (
        full_digest(vectors, words) == record["digest"]
        and vectors.dim == len(unknown)
        and np.allclose(vectors.found.unk, unknown, atol=UNK_TOLERANCE * unknown.std())
    )


def full_digest(vectors: WordVectors, words: list[str]) -> str:
    """A digest of the vectors of any number of words, taken a block at a time."""
    starts = range(0, len(words), COPY_ROWS)
    digests = [vectors.digest(words[start : start + COPY_ROWS]) for start in starts]
    return hashlib.sha256("".join(digests).encode()).hexdigest()


def are_same_vectors(one: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
    """Whether two runs' records of a set describe the same vectors.

    A record of version 1, or from an older kernel, has no `used`: the sampled words decide.
    """
    if one["digest"] != other["digest"]:
        return False
    if "used" in one and "used" in other:
        return one["used"] == other["used"]
    return True
'''

FILES["quora_han/data/vector_sets.py"] = r'''
"""Where word vectors come from: the paths that the user names, the input folder, or a download.

A vector set is one file or store under a short name, such as `glove`, by which settings ask for it.
"""

import os
import shlex
import urllib.request
from collections.abc import Iterable, Sequence
from http import HTTPStatus
from http.client import HTTPException
from pathlib import Path
from urllib.error import HTTPError

from quora_han.core.cache import cached_path, user_cache
from quora_han.core.errors import InputError, RunError, brief_repr, unused_name
from quora_han.core.files import folder_lock
from quora_han.core.logs import log, progress_bar
from quora_han.core.settings import ENCODER_VECTORS, MemberSettings
from quora_han.data.streams import is_zip_name, zip_members
from quora_han.data.vector_files import VectorFile, vector_files_in, zipped_vector_files
from quora_han.data.vector_lookup import VectorSource
from quora_han.data.vector_store import (
    GLOVE_STORE,
    VectorStore,
    cached_store,
    check_store_target,
    is_store,
    open_store,
    write_store,
)

MAX_LISTED_MEMBERS = 20  # How many of a zip's members a message names.

DEFAULT_HUB = "https://huggingface.co"  # $HF_ENDPOINT may name a mirror.
GLOVE_HUB_FOLDER = "stanfordnlp/glove/resolve/main"  # GloVe's authors' own; it needs no account.
GLOVE_ZIP = "downloads/glove.840B.300d.zip"  # Its place in the cache.
DOWNLOAD_TIMEOUT_SECONDS = 60  # The longest that the server may stay silent.
DOWNLOAD_BLOCK_BYTES = 1 << 16


class VectorSets:
    """The sets that the user gave, and those in the input folder. A given one wins its name."""

    encodings_cache: Path | None = None  # Where an encoder's work is kept for later runs.

    def __init__(self, given: dict[str, VectorSource], folder: Path | None) -> None:
        self.folder = folder
        found = vector_files_in(folder) if folder else {}
        self.sets: dict[str, VectorSource] = {**found, **given}
        # The names that `auto` stands for in the setting `vectors`.
        if given:
            self.automatic = list(given)
        elif len(found) == 1:
            self.automatic = list(found)
        else:
            self.automatic = ["glove"]

    def weights_for(self, member: MemberSettings) -> dict[str, float]:
        """The weight of each set that a member reads, by its real name.

        A name that ends in "?" is optional: if that set is absent, it is left out.
        """
        listed_weights = member.vector_weights or (1.0,) * len(member.vectors)
        weights: dict[str, float] = {}
        for wanted, weight in zip(member.vectors, listed_weights, strict=True):
            names = self.automatic if wanted == "auto" else [wanted.removesuffix("?")]
            for name in names:
                if name in self.sets or name == ENCODER_VECTORS:
                    weights[name] = float(weight)
                elif not wanted.endswith("?"):
                    raise self.missing(name)
        if not weights:
            raise self.missing(member.vectors[0])
        return weights

    def open(self, name: str) -> VectorSource:
        """The file or store of that name."""
        return self.sets[name]

    def missing(self, name: str) -> InputError:
        """The error for a set that is not at hand, with the ways to get one."""
        cause = f"only {', '.join(self.sets)} at hand" if self.sets else "embeddings.zip is missing"
        return InputError(
            f"{self.folder or 'vectors'}: no {name} vectors ({cause}). Fetch GloVe with "
            "`quora-han embed glove`, pass a vector file or store with --vectors, put the "
            "competition's embeddings.zip in the input folder, take them from a pretrained encoder "
            "with --set vectors=encoder, or do without: --preset tfidf."
        )


class CachedVectorSets(VectorSets):
    """Reads a vector file only once, into a store that later runs open in seconds.

    With no other vectors at hand, it uses the store that `embed glove` made.
    """

    def __init__(self, given: dict[str, VectorSource], folder: Path | None) -> None:
        super().__init__(given, folder)
        self.encodings_cache = user_cache() / "encodings"
        if not self.sets and is_store(glove := cached_path(GLOVE_STORE)):
            self.sets["glove"] = open_store(glove)

    def open(self, name: str) -> VectorSource:
        """The store of that name, which is built first if the set is a file."""
        self.sets[name] = as_store(self.sets[name])
        return self.sets[name]


def as_store(source: VectorSource) -> VectorStore:
    """The store itself, or a file's store in the cache."""
    if isinstance(source, VectorStore):
        return source
    return cached_store(source)


# The files and stores that the user names


def as_paths(paths: Path | str | Sequence[Path | str]) -> list[Path]:
    """One path or several, as a list."""
    if isinstance(paths, str | Path):
        return [Path(paths)]
    return [Path(path) for path in paths]


def given_sources(paths: Sequence[Path]) -> dict[str, VectorSource]:
    """The sets that --vectors names. A path that is given twice counts once."""
    return by_set_name(given_source(path) for path in dict.fromkeys(paths))


def given_source(path: Path) -> VectorSource:
    """The vector file or the store at `path`."""
    if not path.is_file():
        return open_store(path)
    # Only `embed` has --member, so a zip whose member is not plain has to go through it.
    embed = f"quora-han embed {shlex.quote(str(path))} --member NAME --out STORE"
    return locate_vector_file(path, remedy=f"Run `{embed}`, and pass --vectors STORE")


def by_set_name(sources: Iterable[VectorSource]) -> dict[str, VectorSource]:
    """The sources by name. Where names repeat, the later ones are numbered: glove, glove-2."""
    named: dict[str, VectorSource] = {}
    for source in sources:
        named[unused_name(source.name, set(named))] = source
    return named


def locate_vector_file(
    path: Path, member: str | None = None, remedy: str = "Choose one with --member"
) -> VectorFile:
    """The vector file at `path`, or the one that `member` picks from a zip there.

    `member` is a member's name or a short one. The default is the zip's only vector file, or
    else GloVe. `remedy` ends the message if that does not pick exactly one.
    """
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
    if len(matches) == 1:
        return matches[0]
    cause = "several members match" if matches else "no member matches"
    listed = ", ".join(brief_repr(str(file.member)) for file in files[:MAX_LISTED_MEMBERS])
    raise InputError(f"{path}: {cause} {name!r}. The zip holds {listed or 'nothing'}. {remedy}.")


# Downloading GloVe


def build_glove_store(out: Path, member: str | None) -> VectorStore:
    """Download GloVe 840B unless its zip is already in the cache, and make a store at `out`."""
    hub = (os.environ.get("HF_ENDPOINT") or DEFAULT_HUB).rstrip("/")
    archive = cached_path(GLOVE_ZIP)
    with folder_lock(out), folder_lock(archive.parent):
        check_store_target(out)
        if not archive.exists():
            download(f"{hub}/{GLOVE_HUB_FOLDER}/{archive.name}", archive)
        try:
            # Reading it checks the zip's checksum, which shows whether a resumed download is whole.
            return write_store(locate_vector_file(archive, member), out)
        except InputError as error:
            if member:  # The fault may be in that name, so the download is kept.
                raise
            archive.unlink()
            raise RunError(
                f"The download was damaged, and is removed. Run the command again.\n{error}"
            ) from None


def download(url: str, target: Path) -> None:
    """Fetch `url` to `target`. A later call resumes from the .part file of a broken transfer."""
    partial = target.with_name(f"{target.name}.part")
    try:
        fetch_the_rest(url, partial)
    except (OSError, HTTPException) as error:
        was_already_whole = (
            isinstance(error, HTTPError)
            and error.code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE
        )
        if not was_already_whole:
            raise RunError(
                f"{url}: {error}. Run the command again, and it goes on where it stopped. Or "
                "fetch the file another way, and name it: quora-han embed FILE --out DIR"
            ) from None
    partial.replace(target)


def fetch_the_rest(url: str, partial: Path) -> None:
    """Ask the server for the bytes that `partial` lacks, and append them."""
    start = partial.stat().st_size if partial.exists() else 0
    request = urllib.request.Request(url)
    if start:
        log.info("downloading %s, from byte %s", url, f"{start:,}")
        request.add_header("Range", f"bytes={start}-")
    else:
        log.info("downloading %s", url)
    with urllib.request.urlopen(request, timeout=DOWNLOAD_TIMEOUT_SECONDS) as reply:
        if reply.status != HTTPStatus.PARTIAL_CONTENT:
            start = 0  # The server sends the whole file.
        total = start + reply.length if reply.length else None
        with (
            partial.open("ab" if start else "wb") as file,
            progress_bar("download", total, initial=start, unit="B", unit_scale=True) as bar,
        ):
            while block := reply.read1(DOWNLOAD_BLOCK_BYTES):
                file.write(block)
                bar.update(len(block))
        if reply.length:  # It counts down as the reply is read.
            raise ConnectionError(f"the transfer broke off {reply.length:,} bytes early")
'''

FILES["quora_han/data/vector_store.py"] = r'''
"""The vector store: a vector file parsed once, into a folder that opens without parsing.

vectors.npy    (rows, dim) float32, mapped from disk. Row 0 is NULL (zeros) and row 1 is UNK.
tokens.json    The token of each row, with null for those two.
manifest.json  What the store holds. It is written last, so a folder that has it is complete.
"""

import hashlib
import json
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import repeat
from pathlib import Path
from typing import IO, TypedDict, cast

import numpy as np

from quora_han.core.cache import cached_path
from quora_han.core.errors import InputError
from quora_han.core.files import atomic_path, folder_lock, read_versioned_json
from quora_han.core.logs import log
from quora_han.data.vector_files import FoundVectors, UnknownVector, VectorFile
from quora_han.data.vector_formats import VectorBlock

STORE_FORMAT_VERSION = 1
STORE_MATRIX = "vectors.npy"
STORE_TOKENS = "tokens.json"
STORE_MANIFEST = "manifest.json"
STORE_FILES = (STORE_MATRIX, STORE_TOKENS, STORE_MANIFEST)
STORE_UNK_ROW = 1
STORE_RESERVED_ROWS = 2  # NULL and UNK come before the words.
STORE_TOKENS_START = b"[null, null"  # How every tokens.json begins.
GLOVE_STORE = "vectors/glove"  # Where in the cache `embed glove` puts its store.

# The file's name, the zip's member, and the figures of `VectorFile.fingerprint`.
SourceRecord = dict[str, str | int | None]


class StoreManifest(TypedDict, total=False):
    """The content of manifest.json. A store inside an exported model has an empty one."""

    format_version: int
    name: str
    source: SourceRecord
    source_path: str  # Where the vector file was. A run notes it, to remake a store that is gone.
    rows: int
    dim: int
    dtype: str
    checksum: str  # Of vectors.npy.
    bytes: dict[str, int]  # The sizes of the other two files, by name.


def damaged_store(folder: Path, cause: object) -> InputError:
    """The error for a store whose files are faulty or do not fit together."""
    return InputError(f"{folder}: a damaged store ({cause}). Remake it with `quora-han embed`.")


# Reading


@dataclass(frozen=True, eq=False)
class VectorStore:
    """An open store. It stays whole even if the folder is rebuilt meanwhile."""

    path: Path
    name: str
    manifest: StoreManifest = field(repr=False)
    matrix: np.ndarray = field(repr=False)  # (rows, dim)
    tokens_json: bytes = field(repr=False)  # Unparsed, it takes a sixth of the list's memory.

    @property
    def origin(self) -> VectorFile | None:
        """The vector file that it was made from, if its manifest says where that was."""
        if "source_path" not in self.manifest:
            return None
        member = self.manifest["source"].get("member")
        return VectorFile(Path(self.manifest["source_path"]), str(member) if member else None)

    def tokens(self) -> list[str | None]:
        """The token of each row, with None for NULL and UNK. Each call parses them anew."""
        try:
            tokens = json.loads(self.tokens_json)
        except (ValueError, RecursionError) as error:
            raise damaged_store(self.path, f"{STORE_TOKENS}: {error}") from None
        if not isinstance(tokens, list) or len(tokens) != len(self.matrix):
            raise damaged_store(self.path, f"{STORE_TOKENS} does not hold a token for each row")
        word_types = set(map(type, tokens[STORE_RESERVED_ROWS:]))
        if tokens[:STORE_RESERVED_ROWS] != [None, None] or word_types - {str}:
            raise damaged_store(self.path, f"{STORE_TOKENS} is not two nulls and then text")
        return tokens

    def lookup(self, tokens: Sequence[str]) -> FoundVectors:
        """The rows of distinct `tokens` in the mapped matrix."""
        # A dict of the few tokens asked for is far cheaper than one of the store's millions.
        position_of: dict[str | None, int] = {token: index for index, token in enumerate(tokens)}
        # For each row of the store, its token's position in `tokens`, or -1.
        positions = np.fromiter(
            map(position_of.get, self.tokens(), repeat(-1)), np.int32, len(self.matrix)
        )
        wanted_rows = np.flatnonzero(positions >= 0)
        rows = np.full(len(tokens), -1, np.int32)
        rows[positions[wanted_rows]] = wanted_rows
        return FoundVectors(rows, self.matrix, np.array(self.matrix[STORE_UNK_ROW]))


class IndexedStore(VectorStore):
    """A store that stays open for many small look-ups, so it indexes its tokens once.

    The index is a sorted array of hashes, which takes a tenth of the memory of a dict. The tokens
    themselves are never compared, since two 64-bit hashes all but never collide.
    """

    @cached_property
    def index(self) -> tuple[np.ndarray, np.ndarray]:
        """The tokens' hashes in rising order, and the row of each. Both are (rows,)."""
        hashes = token_hashes(self.tokens())
        rows = np.argsort(hashes).astype(np.int32)
        return hashes[rows], rows

    def rows_of(self, tokens: Sequence[str]) -> np.ndarray:
        """Each token's row, as (tokens,), or -1 where the store lacks it."""
        hashes, rows = self.index
        wanted = token_hashes(tokens)
        # Searching all but the last hash keeps every result a valid index.
        nearest = np.searchsorted(hashes[:-1], wanted)
        return np.where(hashes[nearest] == wanted, rows[nearest], -1)

    def lookup(self, tokens: Sequence[str]) -> FoundVectors:
        return FoundVectors(self.rows_of(tokens), self.matrix, self.matrix[STORE_UNK_ROW].copy())


def token_hashes(tokens: Sequence[str | None]) -> np.ndarray:
    """Python's hash of each token, as int64. They hold only in this process and its forks."""
    return np.fromiter(map(hash, tokens), np.int64, len(tokens))


def is_store(folder: Path) -> bool:
    """Whether `folder` has a store's manifest. `open_store` checks the rest."""
    try:
        manifest = json.loads((folder / STORE_MANIFEST).read_bytes())
    except (OSError, ValueError):
        return False
    return isinstance(manifest, dict) and manifest.keys() >= {"format_version", "rows", "dim"}


def open_store(folder: Path) -> VectorStore:
    """Open a store, checking its sizes and shape but not its checksum, which would read it all."""
    if not (folder / STORE_MANIFEST).is_file():
        raise InputError(
            f"{folder}: not a finished vector store, as it has no {STORE_MANIFEST}. "
            "Make one with `quora-han embed SOURCE --out DIR`."
        )
    manifest = read_manifest(folder)
    try:
        check_file_sizes(folder, manifest)
        matrix = map_matrix(folder, manifest)
        tokens_json = (folder / STORE_TOKENS).read_bytes()
        name = str(manifest["name"])
    except KeyError as error:
        raise damaged_store(folder, f"{STORE_MANIFEST} lacks {error}") from None
    except (OSError, ValueError, TypeError) as error:
        raise damaged_store(folder, error) from None
    if read_manifest(folder) != manifest:
        raise InputError(f"{folder}: the store was rebuilt while it was being opened. Try again.")
    return VectorStore(folder, name, manifest, matrix, tokens_json)


def read_manifest(folder: Path) -> StoreManifest:
    """Read a store's manifest, refusing one from a newer release."""
    return cast(StoreManifest, read_versioned_json(folder / STORE_MANIFEST, STORE_FORMAT_VERSION))


def check_file_sizes(folder: Path, manifest: StoreManifest) -> None:
    """Raise ValueError unless the matrix and the tokens have the sizes in the manifest."""
    for name in (STORE_MATRIX, STORE_TOKENS):
        size = (folder / name).stat().st_size
        expected = manifest["bytes"][name]
        if size != expected:
            raise ValueError(f"{name} has {size} bytes, expected {expected}")


def map_matrix(folder: Path, manifest: StoreManifest) -> np.ndarray:
    """Map the matrix read-only. Raise ValueError unless it is the one in the manifest."""
    matrix = np.lib.format.open_memmap(folder / STORE_MATRIX, mode="r")
    shape = (manifest["rows"], manifest["dim"])
    if matrix.shape != shape or matrix.dtype != np.float32 or len(matrix) < STORE_RESERVED_ROWS:
        raise ValueError(f"{STORE_MATRIX} is not the float32 matrix that the manifest states")
    return matrix


# Writing


def build_store(source: VectorFile, out: Path) -> VectorStore:
    """Stream `source` into a store at `out`. If that fails, a store already there stays good."""
    with folder_lock(out):
        check_store_target(out)
        return write_store(source, out)


def cached_store(source: VectorFile) -> VectorStore:
    """The store of `source` in the cache, built if it is absent, damaged or out of date."""
    identity = ascii((STORE_FORMAT_VERSION, str(source.path.resolve()), source.member))
    digest = hashlib.sha256(identity.encode()).hexdigest()[:12]
    folder = cached_path(f"vectors/{source.name}-{digest}")
    with folder_lock(folder, wait=True):
        with suppress(InputError):
            store = open_store(folder)
            if store.manifest.get("source") == source_record(source):
                return store
        log.info("Building the %s vector store in %s; later runs reuse it", source.name, folder)
        return write_store(source, folder)


def source_record(source: VectorFile) -> SourceRecord:
    """What a manifest says of its source, by which the cache notices a change."""
    return {"file": source.path.name, "member": source.member, **source.fingerprint()}


def check_store_target(out: Path) -> None:
    """Refuse a folder that holds anything but a store or what a broken build left."""
    if is_store(out):
        read_manifest(out)  # A newer release's store must not be overwritten.
        return
    ours = set(partial_files(out))
    # A build that stopped between its renames leaves the store's files without a manifest.
    with suppress(OSError), (out / STORE_TOKENS).open("rb") as tokens_file:
        if tokens_file.read(len(STORE_TOKENS_START)) == STORE_TOKENS_START:
            ours.update(out / name for name in STORE_FILES)
    foreign = set(out.iterdir()) - ours
    if foreign:
        raise InputError(
            f"{out}: not a vector store, and it holds {min(foreign).name!r}. "
            "Choose a new or empty folder."
        )


def partial_files(folder: Path) -> list[Path]:
    """The temporary files that a killed build left in `folder`."""
    return [path for name in STORE_FILES for path in folder.glob(f".partial-*-{name}")]


def write_store(source: VectorFile, out: Path) -> VectorStore:
    """Replace the store in `out`, whose lock the caller holds."""
    for leftover in partial_files(out):
        leftover.unlink()
    record = source_record(source)  # Taken first, so that a change while reading shows later.
    # The renames happen in reverse order, which puts the manifest last.
    with (
        atomic_path(out / STORE_MANIFEST) as manifest_path,
        atomic_path(out / STORE_MATRIX) as matrix_path,
        atomic_path(out / STORE_TOKENS) as tokens_path,
    ):
        with matrix_path.open("wb") as matrix_file, tokens_path.open("wb") as tokens_file:
            rows, dim = stream_into_store(source, matrix_file, tokens_file)
        manifest: StoreManifest = {
            "format_version": STORE_FORMAT_VERSION,
            "name": source.name,
            "source": record,
            "source_path": str(source.path.resolve()),
            "rows": rows,
            "dim": dim,
            "dtype": "float32",
            "checksum": f"sha256:{sync_and_hash(matrix_path)}",
            "bytes": {
                STORE_MATRIX: matrix_path.stat().st_size,
                STORE_TOKENS: tokens_path.stat().st_size,
            },
        }
        manifest_path.write_text(json.dumps(manifest, indent=1) + "\n", encoding="utf-8")
        # Only renames remain, and the old manifest must not vouch for a mix of old and new.
        (out / STORE_MANIFEST).unlink(missing_ok=True)
    return open_store(out)


def stream_into_store(
    source: VectorFile, matrix_file: IO[bytes], tokens_file: IO[bytes]
) -> tuple[int, int]:
    """Write each token and its first vector, a block at a time, and return the matrix's shape.

    The number of rows and UNK are known only at the end, so the start of the matrix is written
    twice: first to hold its place, and then with the true values.
    """
    seen: set[str] = set()
    unknown = UnknownVector()
    vectors_read = 0
    tokens_file.write(STORE_TOKENS_START)
    for block in source.blocks():
        unknown.observe(block.vectors)
        if vectors_read == 0:
            write_matrix_start(matrix_file, rows=0, unk=np.zeros(unknown.dim))
        vectors_read += len(block.tokens)
        new = without_repeats(block, seen)
        if new.tokens:
            matrix_file.write(new.vectors.data)
            items = json.dumps(new.tokens).removeprefix("[").removesuffix("]")
            tokens_file.write(f", {items}".encode())
    tokens_file.write(b"]\n")

    rows = STORE_RESERVED_ROWS + len(seen)
    matrix_file.seek(0)
    write_matrix_start(matrix_file, rows, unknown.draw())
    repeats = vectors_read - len(seen)
    if repeats:
        log.info("%s: %d repeated tokens keep their first vector", source.name, repeats)
    return rows, unknown.dim


def without_repeats(block: VectorBlock, seen: set[str]) -> VectorBlock:
    """The part of `block` whose tokens occur for the first time. They are added to `seen`."""
    new_rows = []
    for row, token in enumerate(block.tokens):
        if token not in seen:
            seen.add(token)
            new_rows.append(row)
    if len(new_rows) == len(block.tokens):
        return block  # The usual case needs no copy.
    return VectorBlock([block.tokens[row] for row in new_rows], block.vectors[new_rows])


def write_matrix_start(file: IO[bytes], rows: int, unk: np.ndarray) -> None:
    """Write the .npy header for `rows` vectors as wide as `unk`, and then NULL and UNK."""
    # numpy pads the header so that its length does not depend on the number of rows.
    header = {"descr": "<f4", "fortran_order": False, "shape": (rows, len(unk))}
    np.lib.format.write_array_header_1_0(file, header)
    file.write(np.array([np.zeros_like(unk), unk], "<f4").data)


def sync_and_hash(path: Path) -> str:
    """A file's SHA-256, computed while a thread waits for the file to reach the disk."""
    with path.open("rb") as file, ThreadPoolExecutor(1) as background:
        synced = background.submit(os.fsync, file.fileno())
        checksum = hashlib.file_digest(file, "sha256").hexdigest()
        synced.result()
    return checksum
'''

FILES["quora_han/data/workbook.py"] = r'''
"""An Excel workbook, as the lines of the CSV file that its sheet would be saved as."""

import csv
import io
import warnings
from collections.abc import Iterator
from functools import cached_property

from quora_han.core.errors import InputError, brief_list, brief_repr
from quora_han.data.streams import open_input_bytes
from quora_han.data.table_files import TableFile

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")


class WorkbookFile(TableFile):
    """A workbook with one sheet of data. Each row is one line, so messages give Excel's numbers."""

    known_separator = ","

    def lines(self) -> Iterator[str]:
        """Each row with all its cells in quotes, or a blank line for an empty row."""
        width = max(map(len, self.sheet), default=0)
        for row in self.sheet:
            line = io.StringIO()
            cells = row + [""] * (width - len(row)) if row else []
            csv.writer(line, quoting=csv.QUOTE_ALL, lineterminator="\n").writerow(cells)
            yield line.getvalue()

    @cached_property
    def sheet(self) -> list[list[str]]:
        """The rows of the only sheet that holds a table. One of a single column may be notes."""
        sheets = {name: rows for name, rows in self.read_sheets().items() if any(rows)}
        sheets = {name: rows for name, rows in sheets.items() if is_table(rows)} or sheets
        if len(sheets) > 1:
            names = brief_list(list(map(brief_repr, sheets)))
            raise InputError(
                f"{self}: {len(sheets)} sheets hold data ({names}). Hide the others, or save the "
                "one to read as a file of its own."
            )
        return next(iter(sheets.values()), [])

    def read_sheets(self) -> dict[str, list[list[str]]]:
        """Each visible sheet's rows, by its name. A formula gives the value that Excel saved."""
        from openpyxl import load_workbook  # An exported model runs without it.

        with open_input_bytes(self.path, self.member, {}, is_archive=True) as stream:
            content = io.BytesIO(stream.read())
        sheets = {}
        try:
            with warnings.catch_warnings(action="ignore"):  # They are about styles and macros.
                for sheet in load_workbook(content, read_only=True, data_only=True).worksheets:
                    if sheet.sheet_state == "visible":
                        sheet.reset_dimensions()  # Some programs record too few rows.
                        sheets[sheet.title] = list(map(row_texts, sheet.values))
        except Exception as error:  # openpyxl passes on whatever its zip and XML readers raise.
            raise InputError(
                f"{self}: cut off, damaged, locked, or not a workbook ({error!s:.150}). Save it "
                "again as .xlsx without a password, or give it the suffix of its format."
            ) from None
        return sheets


def is_table(rows: list[list[str]]) -> bool:
    """Whether at least two of a sheet's rows have more than one cell filled."""
    return sum(sum(map(bool, row)) > 1 for row in rows) > 1


def row_texts(values: tuple[object, ...]) -> list[str]:
    """A row's cells as text, without the empty ones at its end."""
    # Excel stores the carriage return of a line break as _x000D_, and openpyxl leaves it so.
    cells = ["" if value is None else str(value).replace("_x000D_", "") for value in values]
    while cells and not cells[-1]:
        cells.pop()
    return cells
'''

FILES["quora_han/kaggle/__init__.py"] = r'''
"""The kernel's entry, the bundler that builds it, and the round trip with Kaggle."""
'''

FILES["quora_han/kaggle/kernel.py"] = r'''
"""The kernel's entry: train on what Kaggle has mounted, and leave submission.csv and run/.

The loader in kernel/kernel.py unpacks the package and calls `run_kernel`. Whatever this module
imports, directly or not, travels in that file.
"""

import os
import shutil
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from quora_han.core.config import combine_settings
from quora_han.core.errors import InputError, RunError, in_notebook
from quora_han.core.files import Json, atomic_path
from quora_han.core.logs import log, log_only_to
from quora_han.core.plugins import add_network, load_plugin, plugins_for_workers
from quora_han.core.process import KERNEL_INPUT, configure_process, process_start
from quora_han.core.settings import ADDED_PARTS, PLUGIN_HINT, Settings
from quora_han.core.watchdog import Watchdog
from quora_han.data.dataset import Dataset
from quora_han.data.input_files import stored_as, tables_for
from quora_han.data.inputs import read_inputs
from quora_han.data.vector_sets import VectorSets, by_set_name
from quora_han.data.vector_store import is_store, open_store
from quora_han.models.catalog import learner_class
from quora_han.models.encoders import find_encoder
from quora_han.training.folder import RunFolder
from quora_han.training.results import run_summary
from quora_han.training.stages import Training
from quora_han.training.teaching import teachers_by_student
from quora_han.training.workers import local_workers

QUORA = "quora-insincere-questions-classification"
KAGGLE_INPUT = "/kaggle/input"
RUN_FOLDER = Path("run")
SUBMISSION = Path("submission.csv")
# A smoke test leaves this file, by which `kaggle submit` knows to refuse its output.
SMOKE_MARKER = "SMOKE_TEST.txt"
# Kaggle mounts a dataset in one of these places under the input folder.
DATASET_PLACES = ("*", "datasets/*/*")
# An error about a missing source lists these paths, up to the limit.
LISTED_PLACES = ("*", "*/*", "competitions/*/*", "datasets/*/*", "datasets/*/*/*")
MOST_LISTED_PATHS = 60

# What a kernel does, given its settings, the start of its time budget and its competition.
Work = Callable[[Settings, float, str], None]


@dataclass(frozen=True)
class Kernel:
    """The choices at the top of kernel/kernel.py, and the unpacked files of its plug-ins."""

    competition: str
    preset: str
    overrides: Json
    networks: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    plugins: Sequence[Path] = ()


def run_kernel(work: Work, kernel: Kernel, loaded_at: float, *, has_file: bool) -> None:
    """Do the kernel's work in the current folder, as a script or as a notebook cell.

    `loaded_at` is when the loader began, on the `time.monotonic` clock, and `has_file` says
    whether the loader runs from a file. A failure that the user can mend is logged without a
    traceback, and raises SystemExit. That ends a script, but in a notebook only the cell.
    """
    configure_process()
    os.environ[KERNEL_INPUT] = str(input_root())
    if has_file and not in_notebook():
        watchdog = Watchdog()
        watchdog.exit(exit_code_of(work, kernel, process_start(), watchdog))
    # A cell has no watchdog, which would end the notebook's whole process at the budget.
    with main_module_hidden():
        code = exit_code_of(work, kernel, loaded_at, None)
    if code:
        raise SystemExit(code)


def exit_code_of(work: Work, kernel: Kernel, started: float, watchdog: Watchdog | None) -> int:
    """Do the work. Return 0, 2 for a fault in the settings or the inputs, or else 1."""
    try:
        add_own_parts(kernel)
        settings = kernel_settings(kernel)
        if watchdog:
            watchdog.arm(started, settings.time_budget)
        work(settings, started, kernel.competition)
    except (InputError, RunError, OSError) as error:
        log.error("%s", error)
        if SUBMISSION.exists():
            log.error("The submission.csv in this folder is from an earlier run.")
        return 2 if isinstance(error, InputError) else 1
    return 0


@contextmanager
def main_module_hidden() -> Iterator[None]:
    """Keep new workers from importing the program that runs the cell, as they would by default."""
    main = sys.modules["__main__"]
    sys.modules["__main__"] = ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main


def add_own_parts(kernel: Kernel) -> None:
    """Let the settings choose the user's networks, and whatever the plug-ins add."""
    for name, network in kernel.networks.items():
        add_network(name)(network)
    for path in kernel.plugins:
        load_plugin(path)


def kernel_settings(kernel: Kernel) -> Settings:
    """Combine and check the preset and its overrides. Any teachers label the test texts."""
    try:
        settings = combine_settings(kernel.preset, kernel.overrides)
        has_teachers = bool(teachers_by_student(settings))
    except InputError as error:
        # A kernel has no command line, so advice about --plugin would mislead.
        cause = str(error).replace(PLUGIN_HINT, "").strip()
        raise InputError(
            f"{cause} Edit KERNEL_PRESET or KERNEL_SETTINGS at the top of the kernel."
        ) from None
    if kernel.overrides.get("teach_on_test", has_teachers) != has_teachers:
        raise InputError(
            "In a kernel, teachers label the texts of test.csv, and teach_on_test is true exactly "
            "when a member has a teacher. Remove it from KERNEL_SETTINGS."
        )
    if settings.members and "model" in kernel.overrides and "members" not in kernel.overrides:
        log.warning(
            'all %d members of the %s preset take model=%s. To train one, use "standard"',
            len(settings.members),
            kernel.preset,
            settings.model,
        )
    return settings.with_shared({"teach_on_test": has_teachers})


def make_submission(settings: Settings, started: float, competition: str) -> None:
    """Train, copy the run's submission to where Kaggle looks for it, and print the scores."""
    metrics = kernel_training(settings, started, competition).run()
    with atomic_path(SUBMISSION) as copy:
        shutil.copyfile(RUN_FOLDER / SUBMISSION, copy)
    print(run_summary(RUN_FOLDER, metrics, settings))


def kernel_training(settings: Settings, started: float, competition: str) -> Training:
    """A training that reads the mounts, uses every GPU and core, and replaces an earlier run."""
    if any(RUN_FOLDER.glob("[!.]*")) and not (RUN_FOLDER / "run.json").exists():
        raise InputError(f"{RUN_FOLDER}: holds files that are not a run's. Move them away.")
    read = partial(read_mounts, input_root(), settings, competition)
    open_workers = partial(local_workers, workers=None, set_up=worker_set_up(settings))
    return Training(RunFolder(RUN_FOLDER), settings, read, open_workers, started)


def worker_set_up(settings: Settings) -> Callable[[], None] | None:
    """What each worker process calls first, or None if the jobs must stay in this process."""
    chosen: set[str] = set()
    for member in settings.named_members().values():
        chosen.update([member.model, member.loss, *member.text_rules])
    if not any(chosen & parts.keys() for parts in ADDED_PARTS.values()):
        return configure_process  # No code of the user's has to reach the workers.
    try:
        return plugins_for_workers()
    except InputError:
        log.warning(
            "your code holds an object that cannot be sent to the workers, so one process and one "
            "GPU do the work. Make that object inside your function"
        )
        return None


def input_root() -> Path:
    """The folder under which the competition and the datasets are mounted."""
    return Path(os.environ.get("KAGGLE_INPUT_DIR") or KAGGLE_INPUT)


def read_mounts(root: Path, settings: Settings, slug: str = QUORA) -> tuple[Dataset, VectorSets]:
    """Check that every source which the settings need is attached, and then read the tables."""
    folder = competition_folder(root, slug, settings)
    stores = attached_stores(root)
    log.info("inputs: %s", ", ".join(map(str, [folder, *stores])))
    vector_sets = VectorSets(by_set_name(map(open_store, stores)), folder)
    for member in settings.named_members().values():
        learner = learner_class(member)
        if learner.needs_vectors(member):
            require_vectors(root, vector_sets, member)
        if learner.needs_encoder(member):
            require_encoder(root, member)
    return read_inputs(folder, settings, require_test=True), vector_sets


def competition_folder(root: Path, slug: str, settings: Settings) -> Path:
    """The folder with the competition's tables, in whichever of Kaggle's layouts it is."""

    def has_table(folder: Path, role: str) -> bool:
        name = getattr(settings, f"{role}_file")
        return bool(stored_as(folder, name) if name else tables_for(folder, role))

    for folder in (root / slug, root / "competitions" / slug, root):
        if has_table(folder, "train") and has_table(folder, "test"):
            return folder
    raise missing_source(
        root,
        f"Found no {settings.train_file or 'train.csv'} and {settings.test_file or 'test.csv'} of "
        f'{slug}. Attach the whole competition, or name its files under "train_file" and '
        '"test_file" in KERNEL_SETTINGS.',
    )


def attached_stores(root: Path) -> list[Path]:
    """The vector stores among the datasets. One that a link shows in two layouts counts once."""
    mounts = {path.resolve() for pattern in DATASET_PLACES for path in root.glob(pattern)}
    return sorted(filter(is_store, mounts))


def require_vectors(root: Path, vector_sets: VectorSets, member: Settings) -> None:
    """Refuse a member whose word vectors are not attached."""
    if not vector_sets.sets:
        raise missing_source(
            root,
            f"Found neither embeddings.zip in {vector_sets.folder} nor a vector store. Attach "
            "the whole competition or a store (`quora-han kaggle push --vectors STORE`), or do "
            'without: KERNEL_PRESET = "tfidf".',
        )
    try:
        vector_sets.weights_for(member)
    except InputError:
        raise missing_source(
            root,
            f"The settings ask for the vectors {', '.join(member.vectors)}, and the attached ones "
            f'are {", ".join(vector_sets.sets)}. Name some of those under "vectors" in '
            "KERNEL_SETTINGS, or attach a store (`quora-han kaggle push --vectors STORE`).",
        ) from None


def require_encoder(root: Path, member: Settings) -> None:
    """Refuse a member whose encoder is not attached, unless the internet is on and has it."""
    try:
        with log_only_to():  # Training looks it up again, and logs what it finds.
            find_encoder(member.encoder, member.encoder_revision)
    except InputError:
        revision = f" at revision {member.encoder_revision}" if member.encoder_revision else ""
        raise missing_source(
            root,
            f"The encoder {member.encoder}{revision} is not attached. Attach a source with its "
            "config.json, tokeniser and weights (`quora-han kaggle push` does), or "
            'choose a preset without an encoder: KERNEL_PRESET = "ensemble".',
        ) from None


def missing_source(root: Path, message: str) -> InputError:
    """An error that ends with a list of what is mounted."""
    paths = sorted(str(path.relative_to(root)) for at in LISTED_PLACES for path in root.glob(at))
    listed = "\n  ".join(paths[:MOST_LISTED_PATHS]) or "nothing"
    return InputError(
        f"{message} If it is attached, run again: a first run sometimes finds a new source "
        f"missing.\nMounted under {root}:\n  {listed}"
    )
'''

FILES["quora_han/models/__init__.py"] = r'''
"""The kinds of model, each with its features, its training and its export."""
'''

FILES["quora_han/models/bayes.py"] = r'''
"""Naive Bayes on the TF-IDF features of `linear`, whose predictor and exported form it shares.

Each feature votes by itself, with the mean target of the rows that have it. So a word that only one
author ever used counts in full, where a regression needs it no longer once the others fit the rows.
Its logits are too sure of themselves, and the blend scales them.
"""

import numpy as np

from quora_han.models.features import HashedWords
from quora_han.models.learner import FitInputs, SearchRanges
from quora_han.models.linear import FEWEST_DOCUMENTS, LinearLearner, TfidfMatrix

# For each class, every feature is taken to have this much TF-IDF weight at the base rates already.
SMOOTHING = 0.02
# What a vote counts for among the terms, the n-grams and the figures. A word's n-grams
# all say much the same.
BLOCK_SCALES = (0.8, 0.3, 0.8)
# Features that occur only once are kept if the tokens times the outputs are no more than this.
MOST_CELLS_WITH_SINGLES = 20_000_000


class BayesLearner(LinearLearner):
    """`model=bayes`."""

    def steps(self, rows: int) -> int:
        """It is one pass over the rows."""
        return 1

    def fewest_documents(self, features: HashedWords) -> int:
        """A single one is enough, unless the model would then be too large."""
        cells = len(features.corpus.tokens) * self.task.outputs
        return 1 if cells <= MOST_CELLS_WITH_SINGLES else FEWEST_DOCUMENTS

    def fit_coefficients(self, tfidf: TfidfMatrix, fitting: FitInputs) -> np.ndarray:
        """Each feature's coefficient is how far its rows' mean target lies from that of all."""
        task = self.task
        fitting.step_budget.begin()
        sums = tfidf.gradient(fitting.row_weights * fitting.targets)  # (width, outputs)
        weights = tfidf.gradient(fitting.row_weights)  # (width, 1). The last is the rows'.

        overall = sums[:-1].sum(axis=0, keepdims=True) / max(weights[:-1].sum(), 1e-9)
        smoothing = SMOOTHING * max(task.competing_outputs, 2)
        means = (sums[:-1] + smoothing * overall) / (weights[:-1] + smoothing)
        scales = np.repeat(BLOCK_SCALES, tfidf.block_widths)[:, None]
        votes = scales * (task.logits(means) - task.logits(overall))
        intercept = task.logits(sums[-1:] / max(weights[-1, 0], 1e-9))
        fitting.step_budget.advance()
        return np.concatenate([votes, intercept], dtype=np.float32).ravel()

    def search_ranges(self) -> SearchRanges:
        """It has no setting of its own."""
        return {}
'''

FILES["quora_han/models/catalog.py"] = r'''
"""The learner that each value of the setting `model` chooses."""

from typing import Any, NoReturn

from quora_han.core.errors import InputError
from quora_han.core.settings import ADDED_PARTS, SIDE_MODEL, MemberSettings, add_choice
from quora_han.models.bayes import BayesLearner
from quora_han.models.frozen import FrozenLearner
from quora_han.models.learner import Learner
from quora_han.models.linear import LinearLearner
from quora_han.models.neural.learner import FlatLearner, HanLearner, PluginNetworkLearner
from quora_han.models.table import TableLearner
from quora_han.models.transformer import TransformerLearner


class OutsideLearner(Learner[None]):
    """Someone else's model, of which a blend holds only the predictions."""

    def refuse(self, *_: Any, **__: Any) -> NoReturn:
        """Stands in for every method that would need the model itself."""
        raise InputError(
            f"The member {self.member.name} is only a table of predictions, so it can neither "
            "train nor score new texts. Use the blend's submission.csv, or leave that member out."
        )

    resolved = prepare = steps = fit = load = check_exportable = refuse


LEARNERS: dict[str, type[Learner[Any]]] = {
    "han": HanLearner,
    "flat": FlatLearner,
    "linear": LinearLearner,
    "bayes": BayesLearner,
    "frozen": FrozenLearner,
    "transformer": TransformerLearner,
    SIDE_MODEL: TableLearner,
    "outside": OutsideLearner,
}


def add_learner(name: str, kind: type[Learner[Any]]) -> None:
    """Let `model=NAME` choose a learner that is defined outside this package."""
    LEARNERS[name] = kind
    add_choice("model", name)


def learner_class(member: MemberSettings) -> type[Learner[Any]]:
    """The learner that a member's `model` names."""
    if member.model in ADDED_PARTS["model"]:
        return PluginNetworkLearner
    return LEARNERS[member.model]
'''

FILES["quora_han/models/dense_layer.py"] = r'''
"""A linear layer on a dense matrix, as `frozen` and `table` both fit one."""

from typing import Protocol

import numpy as np

from quora_han.models.learner import Features, FitInputs, Weights
from quora_han.models.penalty import PenalisedLearner, searched_c
from quora_han.tasks.task import Task

# L-BFGS stops after this many iterations, or when one would lower the mean loss by less than this.
ITERATIONS = 80
TOLERANCE = 1e-4
BLOCK_ROWS = 20_000  # A matrix is worked on this many rows at a time, to bound the memory.
RIDGE_PENALTIES = np.geomspace(0.03, 300, 33)  # Ridge regression chooses among these.


class Matrix(Protocol):
    """An array of (rows, width), or something that makes a part of one when it is asked."""

    def __getitem__(self, rows: np.ndarray, /) -> np.ndarray:
        """The rows with these numbers."""


class DenseLayerLearner(PenalisedLearner[Features]):
    """Under "weights" it keeps one matrix, (width + 1, outputs), with the bias last."""

    def steps(self, rows: int) -> int:
        """A step is one iteration of L-BFGS over all the rows."""
        return ITERATIONS

    def fit_layer(self, matrix: Matrix, fitting: FitInputs) -> Weights:
        """Fit the layer on the matrix's principal components, where L-BFGS needs few steps."""
        components = PrincipalComponents(matrix, fitting.rows, fitting.row_weights)
        problem = self.problem(components, fitting)
        if self.chooses_penalty and fitting.groups is None:
            problem.c = suitable_c(components, self.task, fitting.targets, fitting.row_weights)
        elif self.chooses_penalty:  # The closed form would count on the rest of a row's group.
            problem.c = searched_c(problem, fitting, TOLERANCE)
        fitting.step_budget.begin()
        weights = problem.solve(TOLERANCE, fitting.step_budget.advance)
        return {"weights": components.on_matrix(weights), "linear_c": np.array(problem.c)}


def layer_logits(matrix: Matrix, rows: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The logits (..., len(rows), outputs) of layers with weights (..., width + 1, outputs)."""
    blocks = np.split(rows, range(BLOCK_ROWS, len(rows), BLOCK_ROWS))
    products = np.concatenate([matrix[block] @ weights[..., :-1, :] for block in blocks], axis=-2)
    return products + weights[..., -1:, :]


class PrincipalComponents:
    """Some rows of a matrix as the `Features` of a `LinearProblem`, with uncorrelated columns.

    They are centred, rotated, and scaled to a mean squared length of 1. A rotation does not change
    an L2 penalty, and the scale makes one penalty mean the same for every matrix.
    """

    def __init__(self, matrix: Matrix, rows: np.ndarray, row_weights: np.ndarray) -> None:
        blocks = [slice(start, start + BLOCK_ROWS) for start in range(0, len(rows), BLOCK_ROWS)]
        self.matrix = np.ones((len(rows), matrix[rows[:1]].shape[1] + 1), np.float32)
        columns = self.matrix[:, :-1]
        for block in blocks:
            columns[block] = matrix[rows[block]]
        self.centre = np.einsum("i,ij->j", row_weights[:, 0], columns) / len(rows)

        weighted = ((columns[at] - self.centre) * np.sqrt(row_weights[at]) for at in blocks)
        squares, axes = np.linalg.eigh(sum(part.T @ part for part in weighted))
        mean_square = max(squares.sum() / len(rows), 1e-12)
        self.rotation = axes / np.sqrt(mean_square)
        self.squares = np.append(np.maximum(squares, 0) / mean_square, len(rows))
        for block in blocks:
            columns[block] = (columns[block] - self.centre) @ self.rotation

    def logits(self, weights: np.ndarray) -> np.ndarray:
        """The matrix times `weights` (width + 1, outputs), as (rows, outputs)."""
        return self.matrix @ weights

    def gradient(self, errors: np.ndarray) -> np.ndarray:
        """The weights' gradient, from the logits' one (rows, outputs)."""
        return self.matrix.T @ errors

    def column_squares(self) -> np.ndarray:
        """Each column's weighted sum of squares."""
        return self.squares

    def on_matrix(self, weights: np.ndarray) -> np.ndarray:
        """The weights that give the same logits from the matrix as it came."""
        rotated_back = self.rotation @ weights[:-1]
        bias = weights[-1] - self.centre @ rotated_back
        return np.vstack([rotated_back, bias]).astype(np.float32)


def suitable_c(
    components: PrincipalComponents, task: Task, targets: np.ndarray, weights: np.ndarray
) -> float:
    """The inverse penalty for these rows: high where the targets follow cleanly, and low in noise.

    On uncorrelated columns, ridge regression has its cross-validated error in closed form for every
    penalty (Golub, Heath and Wahba 1979). The task converts the best one to suit its own loss.
    """
    targets = task.link_targets(targets)
    rows = len(targets)
    centred = targets - (weights * targets).mean(axis=0)
    squares = components.squares[:-1]
    products = components.gradient((weights * centred).astype(np.float32))[:-1]
    explained = (products.astype(float) ** 2).sum(axis=1) / np.maximum(squares, 1e-6)

    kept = squares / (squares + RIDGE_PENALTIES[:, None])  # (penalties, width)
    residuals = (weights * centred**2).sum() - ((2 * kept - kept**2) * explained).sum(axis=1)
    freedom = np.maximum(rows - 1 - kept.sum(axis=1), 1e-3)
    errors = np.maximum(residuals, 1e-9) * rows / freedom**2 / targets.shape[1]
    best = errors.argmin()
    return float(task.inverse_penalty(RIDGE_PENALTIES[best], errors[best]))
'''

FILES["quora_han/models/devices.py"] = r'''
"""The libraries that can train on a GPU, and a trial of whether each really does in this process.

A GPU that the driver lists may fail one library and serve the other. So each is tried on its own,
by a real training step, and one that fails keeps to the CPU for the rest of the process.
"""

from typing import NamedTuple

from quora_han.core.logs import log_only_to

TENSORFLOW = "TensorFlow"
PYTORCH = "PyTorch"


class Trial(NamedTuple):
    """How a library's training step went."""

    fault: str  # Why it could not run on the GPU, or "" if it did.
    notes: list[str]  # What it logged, such as a faster path that failed.


def try_gpu(library: str) -> Trial:
    """Import the library, and have it take a training step on this process's GPU."""
    notes: list[str] = []
    with log_only_to(lambda record: notes.append(record.getMessage())):
        if library == TENSORFLOW:
            from quora_han.models.neural.probe import tensorflow_gpu_fault

            return Trial(tensorflow_gpu_fault(), notes)
        from quora_han.models.transformer_torch import torch_gpu_fault

        return Trial(torch_gpu_fault(), notes)
'''

FILES["quora_han/models/encoder_cache.py"] = r'''
"""Encodes a run's texts: each distinct one once, with progress, and never twice for one user."""

import hashlib
import math
import sqlite3
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np

from quora_han.core.errors import InputError, counted
from quora_han.core.logs import log, progress_bar
from quora_han.data.rows import sized_chunks
from quora_han.models.encoder_sources import open_network
from quora_han.models.sentence_encoder import DESCRIPTION_FILE, EncoderChoice, SentenceEncoder

# Texts are encoded, and saved, about this many characters at a time.
CHUNK_CHARS = 60_000
TRIAL_SECONDS = 10  # After this long, the speed is known well enough to tell if time will run out.
LOCK_SECONDS = 60  # How long to wait for another process that is writing to the cache.


class TooSlowError(InputError):
    """The texts cannot be encoded before the deadline."""


class TrainingEncoder(SentenceEncoder):
    """The encoder as training uses it. Without a `cache` folder, nothing is kept.

    `deadline` is on the `time.monotonic` clock.
    """

    def __init__(
        self,
        choice: EncoderChoice,
        files: Mapping[str, bytes],
        cache: Path | None,
        deadline: float = math.inf,
    ) -> None:
        super().__init__(files, open_network)
        reading = hashlib.sha256(files[DESCRIPTION_FILE]).hexdigest()[:8]
        self.cache = EncodingCache(cache / f"{choice.folder}.{reading}.sqlite" if cache else None)
        self.deadline = deadline

    def encode(self, texts: Sequence[str]) -> np.ndarray:
        """As for any encoder. Work that is interrupted is not lost."""
        vectors = self.cache.read(list(dict.fromkeys(texts)))
        # In order of length, a chunk has many texts with the same number of tokens to batch.
        missing = sorted(dict.fromkeys(text for text in texts if text not in vectors), key=len)
        log.info("encoding %s; %d more from the cache", counted(len(missing), "text"), len(vectors))
        total = sum(len(text) + 1 for text in missing)
        began = time.monotonic()
        done = 0
        with progress_bar("encode", total, unit="char", unit_scale=True, delay=1) as bar:
            for chunk in sized_chunks(missing, len, CHUNK_CHARS):
                encoded = dict(zip(chunk, super().encode(chunk), strict=True))
                self.cache.write(encoded)
                vectors |= encoded
                size = sum(len(text) + 1 for text in chunk)
                bar.update(size)
                done += size
                self.check_time(time.monotonic() - began, done / total)
        return np.stack([vectors[text] for text in texts])

    def check_time(self, spent: float, share_done: float) -> None:
        """Stop as soon as it is clear that the rest would pass the deadline."""
        left = spent / share_done - spent
        now = time.monotonic()
        if left and now + left > self.deadline and (spent > TRIAL_SECONDS or now > self.deadline):
            raise TooSlowError(
                f"Encoding the texts would take {left:,.0f} s more, which leaves too little of "
                "time_budget. Raise it, lower train_rows, or use --preset tfidf."
            )


class EncodingCache:
    """Encodings in an SQLite file, by a digest of their text. Several processes may share it."""

    def __init__(self, path: Path | None) -> None:
        self.path = path

    def read(self, texts: list[str]) -> dict[str, np.ndarray]:
        """The encodings of those of the texts that are in the cache."""
        found = {}
        if self.path:
            with self.faults_survived(), self.opened(self.path) as database:
                for text in texts:
                    query = "SELECT vector FROM encodings WHERE digest = ?"
                    if row := database.execute(query, [digest_of(text)]).fetchone():
                        found[text] = np.frombuffer(row[0], np.float32)
        return found

    def write(self, vectors: dict[str, np.ndarray]) -> None:
        """Add encodings, all of them or none."""
        if self.path:
            rows = [(digest_of(text), vector.tobytes()) for text, vector in vectors.items()]
            with self.faults_survived(), self.opened(self.path) as database:
                database.executemany("INSERT OR IGNORE INTO encodings VALUES (?, ?)", rows)

    @contextmanager
    def opened(self, path: Path) -> Iterator[sqlite3.Connection]:
        """The database, which is made if it is absent. The block is one transaction."""
        path.parent.mkdir(parents=True, exist_ok=True)
        with closing(sqlite3.connect(path, timeout=LOCK_SECONDS)) as database, database:
            database.execute("CREATE TABLE IF NOT EXISTS encodings (digest PRIMARY KEY, vector)")
            yield database

    @contextmanager
    def faults_survived(self) -> Iterator[None]:
        """A cache that is damaged, full or read-only is given up, and costs only time."""
        try:
            yield
        except (OSError, sqlite3.Error) as error:
            log.warning(f"{self.path}: encodings are not cached ({error}). It is safe to delete")
            self.path = None


def digest_of(text: str) -> bytes:
    """What stands for a text in the cache, which holds no text itself."""
    return hashlib.blake2b(text.encode(errors="replace"), digest_size=16).digest()
'''

FILES["quora_han/models/encoder_sources.py"] = r'''
"""Where a frozen encoder's files come from: the default's ONNX copy, or any other's own folder."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path

from quora_han.core.errors import InputError
from quora_han.core.files import Json
from quora_han.core.logs import log
from quora_han.core.process import KERNEL_INPUT
from quora_han.core.settings import MINILM
from quora_han.models.encoders import find_encoder, is_kaggle_model, pooling_file, require_extra
from quora_han.models.sentence_encoder import (
    DESCRIPTION_FILE,
    ONNX_FILE,
    POOLINGS,
    TOKENIZER_FILE,
    EncoderChoice,
    EncoderDescription,
    EncoderNetwork,
)

# MiniLM in float32. The copy's int8 file is quicker, but its encodings move with their batch.
ONNX_COPY = EncoderChoice("Xenova/all-MiniLM-L6-v2", "751bff37182d3f1213fa05d7196b954e230abad9")
ONNX_COPY_FILES = {ONNX_FILE: "onnx/model.onnx", TOKENIZER_FILE: "tokenizer.json"}
MINILM_DESCRIPTION = EncoderDescription(pooling="mean", prefix="", window=256)

# Families that were trained with a prefix, but say so only in their model cards.
KNOWN_PREFIXES = {
    r"(^|[-_/])e5[-_](?!.*(instruct|mistral))": "query: ",
    "nomic-embed": "classification: ",
}
POOLING_KEYS = {"cls": "cls_token", "max": "max_tokens", "lasttoken": "lasttoken"}


def pinned_encoder(asked: EncoderChoice) -> EncoderChoice:
    """The encoder with its revision pinned. It is fetched now, so that a fault shows at once."""
    is_default = asked.name in (MINILM, ONNX_COPY.name) and not Path(asked.name).is_dir()
    # Kaggle's image may lack ONNX Runtime, so a kernel takes the attached original.
    if is_default and asked.revision in ("", ONNX_COPY.revision) and KERNEL_INPUT not in os.environ:
        fetch_onnx_copy()
        return EncoderChoice(asked.name, ONNX_COPY.revision)
    require_extra("torch", "transformers")
    return EncoderChoice(asked.name, find_encoder(*asked).revision)


def frozen_files(choice: EncoderChoice) -> dict[str, bytes]:
    """The files that a `SentenceEncoder` is made from, for a choice that `pinned_encoder` gave."""
    if choice.revision == ONNX_COPY.revision:
        files = {name: path.read_bytes() for name, path in fetch_onnx_copy().items()}
        description = MINILM_DESCRIPTION
    else:
        from quora_han.models.encoder_torch import pretrained_files

        folder = find_encoder(*choice).folder
        files, most_tokens = pretrained_files(folder)
        description = description_of(choice.name, folder, most_tokens)
    log.info(
        "encoder: %s at %.19s, with %s pooling, windows of %d tokens and %s",
        *choice,
        description["pooling"],
        description["window"],
        f"the prefix {description['prefix']!r}" if description["prefix"] else "no prefix",
    )
    return files | {DESCRIPTION_FILE: json.dumps(description).encode()}


def open_network(files: Mapping[str, bytes]) -> EncoderNetwork:
    """The layers in an encoder's files. Only the library that runs them is imported."""
    if ONNX_FILE in files:
        from quora_han.models.onnx_session import OnnxEncoderNetwork

        return OnnxEncoderNetwork(files[ONNX_FILE])
    from quora_han.models.encoder_torch import TorchEncoderNetwork

    return TorchEncoderNetwork(files)


def fetch_onnx_copy() -> dict[str, Path]:
    """The ONNX copy's files in the hub's cache. Once they are there, no network is needed."""
    from huggingface_hub import hf_hub_download

    try:
        return {
            name: Path(hf_hub_download(ONNX_COPY.name, place, revision=ONNX_COPY.revision))
            for name, place in ONNX_COPY_FILES.items()
        }
    except Exception as error:  # The hub's client passes on the errors of its HTTP library.
        cause = str(error).partition(". ")[0]
        raise InputError(
            f"The encoder {ONNX_COPY.name} (90 MB) cannot be fetched from Hugging Face "
            f"({cause:.200}). Run the command once with a network, or do without an encoder: "
            "--preset tfidf."
        ) from None


def description_of(name: str, folder: Path, most_tokens: int) -> EncoderDescription:
    """How the encoder was trained to read, from the files that sentence-transformers saves."""
    window = read_config(folder / "sentence_bert_config.json").get("max_seq_length") or most_tokens
    return EncoderDescription(
        pooling=pooling_of(folder), prefix=prefix_of(name, folder), window=min(window, most_tokens)
    )


def pooling_of(folder: Path) -> str:
    """The encoder's own pooling. A plain language model has none, and takes the mean."""
    config = read_config(pooling_file(folder))
    named = (mode for mode, key in POOLING_KEYS.items() if config.get(f"pooling_mode_{key}"))
    pooling = config.get("pooling_mode") or next(named, "mean")
    if not isinstance(pooling, str) or pooling not in POOLINGS:
        raise InputError(
            f"{pooling_file(folder)}: the pooling {pooling!r} is not one of {', '.join(POOLINGS)}. "
            "Choose another encoder."
        )
    return pooling


def prefix_of(name: str, folder: Path) -> str:
    """The prompt that the encoder names for classifying or by default, or else its family's."""
    config = read_config(folder / "config_sentence_transformers.json")
    prompts = {key.lower(): prompt for key, prompt in (config.get("prompts") or {}).items()}
    for key in ("classification", (config.get("default_prompt_name") or "").lower()):
        if prompts.get(key):
            return prompts[key]
    origin = read_config(folder / "config.json").get("_name_or_path", "")
    names = [own if is_kaggle_model(own) else Path(own).name for own in (name, origin)]
    for pattern, prefix in KNOWN_PREFIXES.items():
        if any(re.search(pattern, own.lower()) for own in names):
            return prefix
    return ""


def read_config(path: Path) -> Json:
    """One of an encoder's JSON files, or nothing if it has no such file."""
    if not path.is_file():
        return {}
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise InputError(f"{path}: not a JSON object ({error}). Fetch the encoder again.") from None
'''

FILES["quora_han/models/encoder_torch.py"] = r'''
"""A frozen encoder on PyTorch, which runs any that transformers knows, on a GPU if there is one."""

import json
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from quora_han.core.errors import InputError
from quora_han.models.encoders import LONGEST_WINDOW, require_extra

require_extra("torch", "transformers")

from quora_han.models.transformer_torch import (
    PASS_TOKENS,
    encoder_config,
    read_pretrained,
    safetensors,
    seeded_torch,
    torch,
    torch_device,
    transformers,
)


def pretrained_files(folder: Path) -> tuple[dict[str, bytes], int]:
    """The network and the tokeniser in `folder` as three files, and the most tokens it can read."""
    try:
        with seeded_torch(0):
            network, tokenizer = read_pretrained(folder, LONGEST_WINDOW)
    except Exception as error:  # Each architecture's loader has errors of its own.
        raise InputError(
            f"The encoder in {folder} cannot be used ({error!s:.200}). Name an encoder that "
            "transformers knows, with its tokeniser. Code from the hub is never run."
        ) from None
    tensors = {name: tensor.clone().contiguous() for name, tensor in network.state_dict().items()}
    files = {
        "tokenizer.json": tokenizer.to_str().encode(),
        "config.json": network.config.to_json_string(use_diff=False).encode(),
        "model.safetensors": safetensors.torch.save(tensors),
    }
    return files, (tokenizer.truncation or {})["max_length"]


class TorchEncoderNetwork:
    """An `EncoderNetwork` from the files that `pretrained_files` gave."""

    threads = 1  # PyTorch spreads each batch over the cores by itself.

    def __init__(self, files: Mapping[str, bytes]) -> None:
        config = encoder_config(json.loads(files["config.json"]))
        # Building the layers draws random numbers, which must not move the caller's generator.
        with seeded_torch(0):
            self.layers = transformers.AutoModel.from_config(config, trust_remote_code=False)
        self.layers.load_state_dict(safetensors.torch.load(files["model.safetensors"]))
        self.device = torch_device()
        self.layers.to(self.device, torch.float32).eval()
        _, self.batch_tokens = PASS_TOKENS[self.device.type]

    def states(self, ids: np.ndarray) -> np.ndarray:
        """The last layer's states, (windows, tokens, width)."""
        with torch.inference_mode():
            tokens = torch.from_numpy(ids).to(self.device)
            output = self.layers(input_ids=tokens, attention_mask=torch.ones_like(tokens))
        return output.last_hidden_state.cpu().numpy()
'''

FILES["quora_han/models/encoders.py"] = r'''
"""Finds a pretrained encoder's files: in a folder, among a kernel's datasets, or on the hub."""

import hashlib
import os
import re
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from quora_han.core.errors import InputError
from quora_han.core.logs import log
from quora_han.core.process import KERNEL_INPUT

# An encoder's config and tokeniser, which are fetched, digested and uploaded with its weights.
DESCRIBING_FILES = ("*.json", "*.txt", "*.model")
SAFETENSORS_FILES = "model*.safetensors"
PICKLED_FILES = "pytorch_model*.bin"  # Used only where there are no safetensors, as for DeBERTa-v3.
# The handle of a model that Kaggle hosts: OWNER/MODEL/FRAMEWORK/VARIATION/VERSION.
KAGGLE_MODEL = re.compile(r"(\w[\w.-]*/){4}\d+")
# Where sentence-transformers saves an encoder's pooling, and its name in a dataset, which is flat.
POOLING_FILE = "1_Pooling/config.json"
FLAT_POOLING_FILE = "1_Pooling.config"
LONGEST_WINDOW = 512  # A frozen encoder reads no more tokens at once, since their cost is squared.
# A revision that starts with this is the digest of a folder. Any other is one of the hub's.
FOLDER_REVISION = "sha256:"
ENCODER_PREFIX = "quora-han-encoder-"  # It starts the name of each dataset that holds an encoder.
# The most characters that Kaggle allows in a dataset's name.
LONGEST_SLUG = 50


def require_extra(*libraries: str) -> None:
    """Refuse, with the command that installs them, if any of these libraries is missing."""
    missing = [name for name in libraries if not find_spec(name)]
    if missing:
        raise InputError(
            f"This encoder needs {' and '.join(missing)}. Run `make install EXTRAS=transformer`, "
            "or `pip install '.[transformer]'`."
        )


@dataclass(frozen=True)
class Encoder:
    """A pretrained encoder's files on this machine."""

    folder: Path
    revision: str  # The hub's commit, or a digest of the folder's files.


def find_encoder(name: str, revision: str) -> Encoder:
    """The encoder that the settings `encoder` and `encoder_revision` ask for.

    `name` is tried as a folder, then among a kernel's datasets, and last on the hub.
    """
    folder = local_folder(name)
    if folder is None:
        snapshot = download_encoder(name, revision)
        check_holds_encoder(snapshot, name)
        return Encoder(snapshot, snapshot.name)  # The hub names the folder after its commit.
    check_holds_encoder(folder, name)
    found = folder_revision(folder)
    if revision.startswith(FOLDER_REVISION) and revision != found:
        raise InputError(f"{folder}: its files are not those of encoder_revision. Restore them.")
    return Encoder(folder, found)


def local_folder(name: str) -> Path | None:
    """The folder that `name` is, or that stands for it in a kernel, if there is one."""
    folder = Path(name).expanduser()
    if name and folder.is_dir():
        return folder
    if KERNEL_INPUT in os.environ:
        return attached_encoder(name, Path(os.environ[KERNEL_INPUT]))
    return None


def attached_encoder(name: str, kernel_input: Path) -> Path | None:
    """The Kaggle model or the dataset that `kaggle push` attached, or else the only encoder."""
    if KAGGLE_MODEL.fullmatch(name):
        return mounted_model(name.lower(), kernel_input)
    places = ("*", "datasets/*/*", "models/*/*/*/*/*")
    mounts = [folder for place in places for folder in kernel_input.glob(place)]
    encoders = sorted({folder.resolve() for folder in mounts if holds_encoder(folder)})
    for folder in encoders:
        if folder.name == encoder_slug(name):
            return folder
    if len(encoders) == 1:
        log.warning("taking %s, the only encoder attached, for %s", encoders[0], name)
        return encoders[0]
    return None


def mounted_model(handle: str, kernel_input: Path) -> Path | None:
    """A Kaggle model's encoder, which may be in a subfolder. An older layout has no owner."""
    for mount in (kernel_input / "models" / handle, kernel_input / handle.partition("/")[2]):
        folders = [config.parent for config in mount.rglob("config.json")]
        if encoders := list(filter(holds_encoder, folders)):
            return min(encoders)
    return None


def is_kaggle_model(name: str) -> bool:
    """Whether `name` is the handle of a model that Kaggle hosts, and no folder on this machine."""
    return bool(KAGGLE_MODEL.fullmatch(name)) and not Path(name).is_dir()


def download_encoder(name: str, revision: str) -> Path:
    """Fetch the encoder's files into the hub's cache, unless they are there. Gives their folder."""
    require_extra("huggingface_hub")
    from huggingface_hub import snapshot_download

    def fetch(weight_files: str) -> Path:
        folder = snapshot_download(
            name,
            revision=revision or None,
            allow_patterns=[*DESCRIBING_FILES, POOLING_FILE, weight_files],
            ignore_patterns="[!1]*/*",  # Other folders hold copies of the model in other formats.
        )
        return Path(folder)

    try:
        folder = fetch(SAFETENSORS_FILES)
        return folder if has_safetensors(folder) else fetch(PICKLED_FILES)
    except Exception as error:  # The hub's client passes on the errors of its HTTP library.
        cause = " ".join(str(error).split())
        raise InputError(
            f"encoder={name}: not a folder, and it cannot be fetched from Hugging Face "
            f"({cause:.200}). Check the name, or run `hf download NAME --local-dir DIR` where "
            "there is a network, and pass --set encoder=DIR. In a kernel, `quora-han kaggle push` "
            "attaches it."
        ) from None


def has_safetensors(folder: Path) -> bool:
    """Whether the folder has weights as safetensors."""
    return any(folder.glob(SAFETENSORS_FILES))


def holds_encoder(folder: Path) -> bool:
    """Whether the folder has a model's config and its weights."""
    has_weights = has_safetensors(folder) or any(folder.glob(PICKLED_FILES))
    return has_weights and (folder / "config.json").is_file()


def check_holds_encoder(folder: Path, name: str) -> None:
    """Refuse a folder from which no encoder can be loaded."""
    if not holds_encoder(folder):
        raise InputError(
            f"encoder={name}: it lacks config.json, or weights in model.safetensors or "
            "pytorch_model.bin. Name a model in the format that transformers saves."
        )
    # Without this library, transformers tries another format, and advises installing tiktoken.
    if any(folder.glob("*.model")) and not (folder / "tokenizer.json").is_file():
        require_extra("sentencepiece")


def encoder_files(folder: Path) -> list[Path]:
    """The files in the folder that belong to the encoder, in a fixed order."""
    patterns = (*DESCRIBING_FILES, SAFETENSORS_FILES if has_safetensors(folder) else PICKLED_FILES)
    paths = (path for pattern in patterns for path in folder.glob(pattern))
    return sorted(path for path in paths if path.is_file())


def pooling_file(folder: Path) -> Path:
    """The file that says how the encoder pools its states. It need not exist."""
    flat = folder / FLAT_POOLING_FILE
    return flat if flat.is_file() else folder / POOLING_FILE


def folder_revision(folder: Path) -> str:
    """A digest of the encoder's files, which stands in for a commit."""
    digest = hashlib.sha256()
    for path in encoder_files(folder):
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return FOLDER_REVISION + digest.hexdigest()


def encoder_slug(name: str) -> str:
    """The name of the Kaggle dataset that `kaggle push` makes of the encoder."""
    short = re.sub(r"[^a-z0-9]+", "-", Path(name).name.lower()).strip("-")
    return f"{ENCODER_PREFIX}{short}"[:LONGEST_SLUG].strip("-")
'''

FILES["quora_han/models/features.py"] = r'''
"""Texts in the forms that learners read.

- A network reads an `EmbeddedCorpus`, one `Batch` at a time.
- The linear model reads `HashedWords`.
- A transformer reads `PackedStrings`.
- A layer on a frozen encoder reads `encodings`.

These forms have an entry for each text. A pair's two texts follow each other.
`row_features.py` has what the linear models make of a whole row.

Each form is made once, for all the members that ask for it with the same rules. An exported model
makes its features here too, so this module needs only numpy.
"""

from array import array
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import reduce, wraps
from itertools import repeat
from typing import Any, NamedTuple, TypeVar
from zlib import crc32

import numpy as np

from quora_han.core.ragged import offsets_of, ragged_take, segment_ids
from quora_han.core.settings import ENCODER_VECTORS, Member, MemberSettings
from quora_han.data.corpus import Corpus, build_corpus
from quora_han.data.prose import SENTENCE_BREAK
from quora_han.data.rows import Rows, text_numbers
from quora_han.data.text_rules import UNSPACED_SCRIPT, TextRules, edited
from quora_han.data.vector_lookup import (
    VectorRecipe,
    VectorSource,
    WordVectors,
    spellings,
    vocabulary_vectors,
)
from quora_han.models.sentence_encoder import EncoderChoice, SentenceEncoder

# How many figures `BatchMaker.counts` gives for each text.
COUNT_FEATURES = 5
# They are scaled by constants, so that nothing about them is fitted to the data.
TYPICAL_TOKENS = 12
SHARE_SCALE = 4
# The correction of a tuned word's vector is scaled down by this. Adam moves a rare word's code as
# fast as any other weight, so at full scale the codes would learn the labels by heart.
CORRECTION_SCALE = 0.02

# The lengths of a word's n-grams, in bytes, counting a space on either side of the word.
GRAM_SIZES = (2, 3, 4, 5)
# Only this many of a word's first bytes give n-grams.
GRAM_WORD_LENGTH = 30
# In a script without spaces, a token is a whole clause. These n-grams, in characters, stand in
# for its short words.
UNSPACED_GRAM_SIZES = (1, 2, 3)
# A pair's hash is its first word's hash times this, plus its second's. It is a prime near
# 2**32 over the golden ratio, the usual multiplier for scattering hashes.
PAIR_MULTIPLIER = np.uint32(0x9E3779B1)
# What stands for the hash of the word before a document's first.
START_HASH = 1

# A transformer's text is first cut to this many characters for each token that it may have.
# Otherwise a huge text would be tokenised in full, only to be truncated.
LONGEST_TOKEN = 50

Form = TypeVar("Form")


def shared(make: Callable[..., Form]) -> Callable[..., Form]:
    """Decorate `make(texts, *arguments)`, so that its results are cached in `texts.made`."""

    @wraps(make)
    def cached(texts: "Texts", *arguments: Hashable) -> Form:
        key = make, arguments
        if key not in texts.made:
            texts.made[key] = make(texts, *arguments)
        return texts.made[key]

    return cached


@dataclass
class Texts:
    """Some rows, the members that will read them, and the forms made of their texts so far."""

    rows: Rows
    members: Collection[Member]
    vector_source: Callable[[str], VectorSource]  # Opens a set of word vectors by its name.
    open_encoder: Callable[[EncoderChoice], SentenceEncoder]
    made: dict[Hashable, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.strings = self.rows.every_text()

    def blank_rows(self) -> np.ndarray:
        """For each row, whether the members have nothing to go by: no word, and no side column."""
        if self.rows.side:
            return np.zeros(len(self.rows), bool)
        return np.logical_and.reduce(self.wordless().reshape(len(self.rows), -1), axis=1)

    @shared
    def corpus(self, rules: TextRules) -> Corpus:
        """The texts as sentences of token ids."""
        return build_corpus(self.strings, rules)

    def wordless(self) -> np.ndarray:
        """For each text, whether no member finds a word in it. Such a text holds only token 0."""
        corpora = [self.corpus(rules) for rules in set(map(TextRules.of, self.members))]
        first_tokens = [corpus.tokens[corpus.token_offsets()[:-1]] for corpus in corpora]
        return ~np.any(first_tokens, axis=0)

    @shared
    def vector_set(self, name: str) -> WordVectors:
        """One set's vectors for the words of every member, so that its file is read only once."""
        corpora = [self.corpus(TextRules.of(member)) for member in self.members]
        words = (word for corpus in corpora for word in corpus.vocabulary)
        tokens = spellings(words, any(member.case_fallback for member in self.members))
        return WordVectors(self.vector_source(name), tokens)

    @shared
    def encoded_words(self, rules: TextRules, choice: EncoderChoice) -> WordVectors:
        """The encoder's vector for each word. It knows them all, so no other spelling is tried."""
        return WordVectors(self.open_encoder(choice).word_vectors, self.corpus(rules).vocabulary)

    def embedded(self, member: Member) -> "EmbeddedCorpus":
        """The member's corpus, with a vector for each word of its vocabulary."""
        return self.embedded_by(TextRules.of(member), VectorRecipe.of(member), word_encoder(member))

    @shared
    def embedded_by(
        self, rules: TextRules, recipe: VectorRecipe, encoder: EncoderChoice | None
    ) -> "EmbeddedCorpus":
        """`embedded`, from only those settings that matter to it, so that members can share it."""
        corpus = self.corpus(rules)
        words = corpus.vocabulary
        vector_sets = [
            self.encoded_words(rules, encoder)
            if encoder and name == ENCODER_VECTORS
            else self.vector_set(name)
            for name in recipe.names
        ]
        vectors, known = vocabulary_vectors(words, recipe, vector_sets)
        capitals = [(word[:1].isupper(), word.isupper() and len(word) > 1) for word in words]
        return EmbeddedCorpus(corpus, vectors, known, np.array(capitals), self.rows.texts_per_row)


def word_encoder(member: MemberSettings) -> EncoderChoice | None:
    """The encoder that gives a network its word vectors, if one does.

    Training pins its revision. Without that, `encoder` is the name of a user's own vector file.
    """
    is_encoded = ENCODER_VECTORS in member.vectors and member.encoder_revision
    return EncoderChoice.of(member) if is_encoded else None


def stored_sets(member: MemberSettings) -> list[str]:
    """The names of a network's vector sets that are files or stores."""
    return [name for name in member.vectors if name != ENCODER_VECTORS or not word_encoder(member)]


@dataclass
class EmbeddedCorpus:
    """What a network reads: a corpus, and arrays with a row for each word of its vocabulary."""

    corpus: Corpus
    vectors: np.ndarray  # (words, dim)
    known: np.ndarray  # (words,): whether any vector set has the word.
    capitals: np.ndarray  # (words, 2): whether it is capitalised, and whether it is all upper case.
    texts_per_row: int = 1

    def documents_of(self, rows: np.ndarray) -> np.ndarray:
        """The numbers in the corpus of these rows' texts."""
        return text_numbers(rows, self.texts_per_row)

    def by_row(self, values: np.ndarray) -> np.ndarray:
        """A value for each text of the corpus, as (rows, texts_per_row)."""
        return values.reshape(-1, self.texts_per_row)


class Batch(NamedTuple):
    """Some documents without padding: their tokens end to end, and lengths that divide them up."""

    vectors: np.ndarray  # (distinct words, dim)
    tuned_rows: np.ndarray  # (distinct words,): the word's row in the trainable correction, or 0.
    words: np.ndarray  # (tokens,): the token's row in `vectors`.
    sentences: np.ndarray  # (sentences,): the number of tokens in the sentence.
    documents: np.ndarray  # (documents,): the number of sentences in the document.
    texts: np.ndarray  # (documents,): the number of tokens in the document.
    counts: np.ndarray  # (documents, COUNT_FEATURES)


class BatchMaker:
    """Cuts batches from a corpus. The vectors of `tuned_words` get a trainable correction."""

    def __init__(self, features: EmbeddedCorpus, tuned_words: Sequence[str] = ()) -> None:
        self.features = features
        words = features.corpus.vocabulary
        row_of = {word: row for row, word in enumerate(tuned_words, start=1)}
        self.tuned_rows = np.fromiter(map(row_of.get, words, repeat(0)), int, len(words))

    def __call__(self, rows: np.ndarray) -> Batch:
        """The batch of these rows, each of which is one document or a pair of them."""
        tokens, sentences, documents = self.features.corpus.select(self.features.documents_of(rows))
        distinct, words = np.unique(tokens, return_inverse=True)
        first_sentences = np.cumsum(documents) - documents
        texts = np.add.reduceat(sentences, first_sentences)
        return Batch(
            vectors=self.features.vectors[distinct],
            tuned_rows=self.tuned_rows[distinct],
            words=words,
            sentences=sentences,
            documents=documents,
            texts=texts,
            counts=self.counts(tokens, texts, documents),
        )

    def counts(self, tokens: np.ndarray, texts: np.ndarray, documents: np.ndarray) -> np.ndarray:
        """The count features (documents, COUNT_FEATURES), from lengths as they are in `Batch`.

        They are the logarithms of the numbers of tokens and sentences, and the shares of the
        tokens that are capitalised, that are all upper case, and that repeat an earlier one.
        """
        document_of = segment_ids(texts)
        is_capitalised, is_upper_case = self.features.capitals[tokens].T
        capitalised = np.bincount(document_of, is_capitalised)
        upper_case = np.bincount(document_of, is_upper_case)

        # Each (document, word) becomes one number. Once sorted, a repeat equals its predecessor.
        vocabulary_size = len(self.tuned_rows)
        pairs = np.sort(document_of * vocabulary_size + tokens)
        repeated = np.bincount(pairs // vocabulary_size, np.diff(pairs, prepend=-1) == 0)

        lengths = [np.log(texts / TYPICAL_TOKENS), np.log(documents)]
        shares = [SHARE_SCALE * count / texts for count in (capitalised, upper_case, repeated)]
        return np.stack(lengths + shares, axis=1).astype(np.float32)


@dataclass
class HashedWords:
    """What the linear model reads: a corpus, and CRC-32 hashes of its words and their n-grams.

    A hash is the same in every corpus, so a fitted model needs no vocabulary.
    """

    corpus: Corpus
    words: np.ndarray  # (words,): the hash of each word of the vocabulary, in lower case.
    grams: np.ndarray  # The hashes of each word's character n-grams, end to end.
    gram_offsets: np.ndarray  # (words + 1,): where each word's part of `grams` starts.
    # (documents, figures), all 0 or more: a pair's likeness, or a text's size. Usually none.
    figures: np.ndarray | None = None

    def select(self, documents: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The documents' token ids, the offsets at which documents start, and hashes (tokens, 2).

        A token's two hashes are its word's, and that of its pair with the word before it.
        """
        places, lengths = ragged_take(self.corpus.token_offsets(), documents)
        tokens = self.corpus.tokens[places]
        offsets = offsets_of(lengths)
        words = self.words[tokens]
        previous = np.roll(words, 1)
        previous[offsets[:-1]] = START_HASH
        pairs = previous * PAIR_MULTIPLIER + words
        return tokens, offsets, np.stack([words, pairs], axis=1)


@shared
def hashed_words(texts: Texts, rules: TextRules) -> HashedWords:
    """Tokenise the texts, and hash each distinct word and its character n-grams."""
    corpus = texts.corpus(rules)
    # The spaces let an n-gram tell the start and the end of a word from its middle.
    spaced_words = [f" {word.lower()} ".encode(errors="replace") for word in corpus.vocabulary]
    grams = array("I")
    gram_offsets = [0]
    for word, spaced in zip(corpus.vocabulary, spaced_words, strict=True):
        if rules.prose and UNSPACED_SCRIPT.search(word):
            for size in UNSPACED_GRAM_SIZES:
                pieces = [word[start : start + size] for start in range(len(word))]
                grams.extend([crc32(piece.encode(errors="replace")) for piece in pieces])
        for size in GRAM_SIZES:
            starts = range(min(len(spaced), GRAM_WORD_LENGTH) - size + 1)
            grams.extend([crc32(spaced[start : start + size]) for start in starts])
        gram_offsets.append(len(grams))
    words = np.array(list(map(crc32, spaced_words)), np.uint32)
    return HashedWords(corpus, words, np.array(grams), np.array(gram_offsets))


def columns_of(hashes: np.ndarray, features: np.ndarray) -> np.ndarray:
    """The place of each hash among the sorted hashes `features`, or -1, as a flat array."""
    distinct, inverse = np.unique(hashes, return_inverse=True)
    first = np.searchsorted(features, distinct, side="left")
    after = np.searchsorted(features, distinct, side="right")
    columns = np.where(after > first, first, -1).astype(np.int32)
    return columns[inverse].ravel()


@dataclass
class PackedStrings:
    """What a transformer reads, since it brings its own tokeniser: the texts, in one array."""

    content: np.ndarray  # The UTF-8 bytes of all the texts, end to end.
    offsets: np.ndarray  # (texts + 1,): where each text starts in `content`.
    texts_per_row: int = 1

    def take(self, rows: np.ndarray, most_chars: int) -> list[tuple[str, ...]]:
        """Each of these rows' text, or its two texts, of up to so many characters each."""
        numbers = text_numbers(rows, self.texts_per_row)
        spans = zip(self.offsets[numbers].tolist(), self.offsets[numbers + 1].tolist(), strict=True)
        texts = [self.content[start:end].tobytes().decode()[:most_chars] for start, end in spans]
        starts = range(0, len(texts), self.texts_per_row)
        return [tuple(texts[start : start + self.texts_per_row]) for start in starts]


def plain_strings(strings: list[str], rules: TextRules) -> Iterator[str]:
    """The texts with single spaces. Under `prose`, HTML entities and markup become plain text."""
    editors = rules.editors(sentences=False)
    for text in strings:
        plain = reduce(edited, editors, text).replace(SENTENCE_BREAK, " ")
        # Encoding replaces any lone surrogate, which a tokeniser would refuse.
        yield " ".join(plain.split()).encode(errors="replace").decode()


@shared
def encodings(texts: Texts, rules: TextRules, choice: EncoderChoice) -> np.ndarray:
    """What a frozen encoder makes of each of the `plain_strings`, as (texts, width)."""
    return texts.open_encoder(choice).encode(list(plain_strings(texts.strings, rules)))


@shared
def packed_strings(texts: Texts, rules: TextRules) -> PackedStrings:
    """The `plain_strings`, in one array."""
    encoded = [text.encode() for text in plain_strings(texts.strings, rules)]
    lengths = np.array(list(map(len, encoded)), np.int64)
    # One byte is added, because workers map the array from a file and an empty one cannot be.
    content = np.frombuffer(b"".join([*encoded, b" "]), np.uint8)
    return PackedStrings(content, offsets_of(lengths), texts.rows.texts_per_row)
'''

FILES["quora_han/models/frozen.py"] = r'''
"""A linear layer on a pretrained sentence encoder, which is itself never trained.

The texts are encoded once for the whole run, so a fold takes only the seconds of a regression.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from quora_han.core.settings import Settings
from quora_han.data.text_rules import TextRules
from quora_han.models.dense_layer import DenseLayerLearner, layer_logits
from quora_han.models.encoder_sources import pinned_encoder
from quora_han.models.features import Texts
from quora_han.models.learner import FitInputs, FitResult, Parts, Predictor, Weights
from quora_han.models.row_features import RowEncodings, row_encodings
from quora_han.models.sentence_encoder import EncoderChoice


class FrozenLearner(DenseLayerLearner[RowEncodings]):
    """`model=frozen`."""

    uses_encoder = True
    exported_kind = "frozen"

    def resolved(self, asked: Settings) -> Self:
        """Fetch the encoder, and pin its revision."""
        revision = pinned_encoder(EncoderChoice.of(self.member)).revision
        member = replace(self.member, encoder_revision=revision)
        return replace(super().resolved(asked), member=member)

    def frozen_encoder(self) -> EncoderChoice:
        """The setting `encoder`."""
        return EncoderChoice.of(self.member)

    def prepare(self, texts: Texts) -> RowEncodings:
        """Each row's encoding, or the comparison of its two."""
        return row_encodings(texts, TextRules.of(self.member), self.frozen_encoder())

    def fit(self, features: RowEncodings, fitting: FitInputs) -> FitResult:
        """Fit the layer."""
        return FitResult(self.fit_layer(features, fitting))

    def load(self, weights: Weights) -> "LayerPredictor":
        """The layer with these weights."""
        return LayerPredictor(weights["weights"])

    def exported_parts(self, models: list[Weights], float_type: type[np.floating]) -> Parts:
        """Every model's weights. The export holds the encoder apart, once for all its members."""
        return {"weights.npy": np.stack([model["weights"] for model in models])}


@dataclass(frozen=True)
class LayerPredictor(Predictor[RowEncodings]):
    """One fitted layer."""

    weights: np.ndarray

    def logits(self, features: RowEncodings, rows: np.ndarray, threads: int = 1) -> np.ndarray:
        """The logits (len(rows), outputs)."""
        return layer_logits(features, rows, self.weights)
'''

FILES["quora_han/models/learner.py"] = r'''
"""What every kind of model offers, and what one training job gives it.

A `Learner` turns texts into its own features, fits weights on some of their rows, and loads those
weights as a `Predictor`. A new one needs only `prepare`, `steps`, `fit` and `load`. The rest of
the class has defaults, and says how the model is tuned, explained, taught and exported.
"""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Generic, Self, TypeVar

import numpy as np

from quora_han.core.errors import InputError, RunError
from quora_han.core.files import Json
from quora_han.core.settings import ENCODER_VECTORS, Member, MemberSettings, Settings
from quora_han.models.features import Texts, word_encoder
from quora_han.models.sentence_encoder import EncoderChoice
from quora_han.tasks.task import Task

# A probe knows a job's speed once it has taken this many steps and timed them for this long.
PROBE_STEPS = 4
PROBE_SECONDS = 0.8
# A job keeps to its plan for this share of its time. An earlier estimate could cut a job that fits.
WARM_UP_SHARE = 0.2
# In `Weights`, the bytes under this name are saved as a file of their own.
TENSOR_FILE = ".safetensors"

# What a learner makes of the texts, and what its predictor reads.
Features = TypeVar("Features")
# One fitted model, as named arrays.
Weights = dict[str, np.ndarray]
# The files of an exported member, by name: an array for .npy, any value for .json, or else bytes.
Parts = dict[str, Any]
# What `tune` tries for each setting: a tuple (low, high) of numbers, or a list of choices.
SearchRanges = dict[str, tuple[float, float] | list[Any]]


@dataclass
class StepBudget:
    """Counts a job's steps, and shortens the job when they would overrun its time.

    A fit calls `begin` before its first step and `advance` after each. `done` is the number of
    steps so far, and `total` is the number that the job is expected to take at its present speed.
    """

    planned: int  # The steps of a full fit.
    seconds: float = math.inf  # The time allowed, counted from when the budget is made.
    most: int = 0  # The job may grow to this many steps, if there is time.
    probe: bool = False  # Whether to stop as soon as the speed is known.
    report: Callable[[float], None] = lambda share_done: None
    clock: Callable[[], float] = time.monotonic

    def __post_init__(self) -> None:
        self.started = self.clock()
        self.set_up_seconds = 0.0

    def begin(self) -> None:
        """Start counting steps. The time before the first call is taken as the job's set-up.

        Call it again to start over.
        """
        now = self.clock()
        if not self.set_up_seconds:
            self.set_up_seconds = now - self.started
        self.first_done = now
        self.last_done = now
        self.done = 0
        self.total = self.planned

    def advance(self) -> bool:
        """Count one step, and say whether to take another."""
        self.done += 1
        self.last_done = self.clock()
        spent = self.last_done - self.started
        if self.done == 1:
            # The first step also traces the graph, so it says nothing about the speed.
            self.first_done = self.last_done
        elif self.probe:
            if self.done >= PROBE_STEPS and self.last_done - self.first_done >= PROBE_SECONDS:
                self.total = self.done
        elif spent > WARM_UP_SHARE * self.seconds:
            steps_left = max(0, int((self.seconds - spent) / self.step_seconds()))
            self.total = min(max(self.planned, self.most), self.done + steps_left)
        self.report(self.done / self.total)
        return self.done < self.total

    def progress(self) -> float:
        """Where the middle of the next step lies, from 0 to 1, for a learning-rate schedule."""
        return (self.done + 0.5) / self.total

    def step_seconds(self) -> float:
        """The mean time of a step, leaving out the first. It is never zero."""
        return max(self.last_done - self.first_done, 1e-9) / max(self.done - 1, 1)


class Predictor(ABC, Generic[Features]):
    """One fitted model. It owns its weights and never changes, so threads may share it."""

    @abstractmethod
    def logits(self, features: Features, rows: np.ndarray, threads: int = 1) -> np.ndarray:
        """The logits (len(rows), outputs) of the rows with these numbers, on up to `threads`."""

    def attention(self, features: Features, rows: np.ndarray) -> list[np.ndarray]:
        """The attention on the rows' tokens and on their sentences. Empty if the model has none."""
        return []


@dataclass
class FitInputs:
    """What a learner may know about one job. The held-out labels are not among it."""

    rows: np.ndarray  # The numbers of the rows to train on.
    targets: np.ndarray  # (len(rows), outputs). Soft labels lie between 0 and 1.
    row_weights: np.ndarray  # (len(rows), 1), with a mean of 1.
    seed: tuple[int, int]
    step_budget: StepBudget
    # Scores a model for the learning curve. A fit records the result, and must not act on it.
    curve_point: Callable[[Predictor[Any]], dict[str, float]]
    groups: np.ndarray | None = None  # (len(rows),): each row's group, if the run has any.


@dataclass
class FitResult:
    """What a fit gives back: its weights, a point of the learning curve an epoch, its device."""

    weights: Weights
    history: list[dict[str, float]] = field(default_factory=list)
    device: str = "CPU"


@dataclass(frozen=True)
class Learner(ABC, Generic[Features]):
    """One member's way of learning a task.

    Whatever loads a saved run imports every learner. So a learner's module imports its heavy
    libraries inside the methods that need them.
    """

    member: Member
    task: Task
    texts_per_row: int = 1  # 2 for pairs.

    uses_vectors: ClassVar[bool] = False  # It reads word vectors.
    uses_encoder: ClassVar[bool] = False  # It starts from the pretrained `encoder`.
    gpu_library: ClassVar[str] = ""  # The library with which it can train on a GPU, if any.
    can_be_student: ClassVar[bool] = False  # `train --teacher RUN` gives it soft labels.
    # The kind of member, in `serving/members.py`, that reads its `exported_parts`.
    exported_kind: ClassVar[str | None] = None

    @classmethod
    def needs_vectors(cls, member: MemberSettings) -> bool:
        """Whether such a member reads word vectors from a file or a store."""
        return cls.uses_vectors and set(member.vectors) != {ENCODER_VECTORS}

    @classmethod
    def needs_encoder(cls, member: MemberSettings) -> bool:
        """Whether such a member needs the pretrained `encoder`, if only for its word vectors."""
        return cls.uses_encoder or (cls.uses_vectors and ENCODER_VECTORS in member.vectors)

    def frozen_encoder(self) -> EncoderChoice | None:
        """The encoder that its features come from, which a run and an export must hold."""
        return word_encoder(self.member) if self.uses_vectors else None

    @abstractmethod
    def prepare(self, texts: Texts) -> Features:
        """Make the features of all the texts. It sees no label, and all folds share the result."""

    @abstractmethod
    def steps(self, rows: int) -> int:
        """How many times a full fit on this many rows calls `step_budget.advance`."""

    @abstractmethod
    def fit(self, features: Features, fitting: FitInputs) -> FitResult:
        """Train one model on `fitting.rows`.

        Call `fitting.step_budget.begin` before the first step and `advance` after each, and stop
        when `advance` returns False.
        """

    @abstractmethod
    def load(self, weights: Weights) -> Predictor[Features]:
        """The predictor for weights that `fit` gave, perhaps in another process."""

    def resolved(self, asked: Settings) -> Self:
        """This learner, with its own values for what the user's settings left at `auto`.

        It is called before any work, so it is also the place to fetch a file or to refuse.
        """
        return self

    def with_values(self, values: Json) -> Self:
        """This learner with other values for some settings, as for a trial of `tune`."""
        return replace(self, member=Member.from_flat(self.member.flat() | values))

    def free_gpu_memory(self) -> None:
        """Give back what a job held on the GPU, whose next job may be another library's."""
        return None

    def tensorboard_events(self, features: Features, history: list[dict[str, float]]) -> bytes:
        """The content of a fit's TensorBoard file. Empty if the model has none."""
        return b""

    def search_ranges(self) -> SearchRanges:
        """What `tune` varies when it is given no --search."""
        return {}

    def attention_gaps(self) -> list[str] | None:
        """The parts of the model that bypass its attention, or None if it has none to show."""
        return None

    def check_exportable(self) -> None:
        """Raise an InputError if the member cannot be exported. It is called before any work."""
        if self.member.text_rules:
            rule = f"text rule {self.member.text_rules[0]}"
            raise self.plugin_code_error(rule, "Apply it to the texts beforehand")
        if self.exported_kind is None:
            raise InputError(
                f"The member {self.member.name} cannot be exported: model={self.member.model} has "
                "no exported form. Let it teach a HAN with `train --teacher RUN`, or train "
                "without it."
            )

    def exported_parts(self, models: list[Weights], float_type: type[np.floating]) -> Parts:
        """The files from which `exported_kind` predicts, given the weights of each fold and seed.

        `float_type` is the precision that the user asked for, which a large table may follow.
        """
        raise NotImplementedError(f"{type(self).__name__} does not define exported_parts.")

    def plugin_code_error(self, part: str, remedy: str) -> InputError:
        """The error for exporting a member whose `part` comes from a plug-in."""
        return InputError(
            f"The member {self.member.name} cannot be exported: its {part} is a plug-in's Python "
            f"code, and an exported model holds no code. {remedy}, or train without it."
        )


def check_finite(value: float, what: str) -> None:
    """Stop a fit that has diverged. `what` names the value in the message."""
    if not math.isfinite(value):
        raise RunError(f"{what} is {value}. Lower learning_rate, or check the vectors' scale.")
'''

FILES["quora_han/models/linear.py"] = r'''
"""Logistic regression on the TF-IDF of words, word pairs and the character n-grams of words.

The features come in two blocks, each scaled to about unit length: "terms" are words and pairs of
neighbouring words, and "grams" are character n-grams. A feature is known only by its hash.
A few "figures" may join them: how alike a pair's texts are, or in a regression the text's size.
There the model is ridge regression.

The block of n-grams is kept as a product, (documents, words) @ (words, n-grams). Multiplied out,
it would take gigabytes at the competition's size.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from quora_han.core.ragged import offsets_of
from quora_han.data.text_rules import TextRules
from quora_han.models.features import HashedWords, Texts, columns_of
from quora_han.models.learner import (
    FitInputs,
    FitResult,
    Parts,
    Predictor,
    Weights,
)
from quora_han.models.linear_fit import Centred
from quora_han.models.penalty import PenalisedLearner, searched_c
from quora_han.models.row_features import row_words

if TYPE_CHECKING:
    from scipy.sparse import csr_matrix

# L-BFGS stops after this many iterations, unless it has converged sooner.
LINEAR_ITERATIONS = 60
# It has converged when a step would lower the mean loss by less than this.
TOLERANCE = 1e-4
MANY_CLASSES_TOLERANCE = 1e-3  # There a step costs far more, and the last ones change no answer.
# The past steps that L-BFGS remembers. Each takes two arrays as large as the weights.
LBFGS_HISTORY = 6
# A feature must occur in this many documents. A rarer one could only memorise its own row.
FEWEST_DOCUMENTS = 2


class LinearLearner(PenalisedLearner[HashedWords]):
    """`model=linear`. For each block, its weights hold the features' hashes and their IDF.

    Under "weights" they hold the coefficients, flattened from (features + 1, outputs), in the order
    of a `TfidfMatrix`'s columns.
    """

    exported_kind = "linear"

    def prepare(self, texts: Texts) -> HashedWords:
        """Tokenise the texts, and hash each distinct word and its character n-grams."""
        return row_words(texts, TextRules.of(self.member), self.task.follows_text_size)

    def steps(self, rows: int) -> int:
        """A step is one iteration of L-BFGS over all the rows."""
        return LINEAR_ITERATIONS

    def fit(self, features: HashedWords, fitting: FitInputs) -> FitResult:
        """Choose the features from the training rows alone, and fit their coefficients."""
        table = NgramTable(features, fitting.rows)
        vocabulary = table.learn_vocabulary(self.fewest_documents(features))
        tfidf = TfidfMatrix(table, vocabulary)
        del table  # Its hashes, two for each token, need not stay in memory during the fit.
        return FitResult(vocabulary | {"weights": self.fit_coefficients(tfidf, fitting)})

    def fewest_documents(self, features: HashedWords) -> int:
        """How many of the training rows must have a feature, for it to be kept."""
        return FEWEST_DOCUMENTS

    def fit_coefficients(self, tfidf: "TfidfMatrix", fitting: FitInputs) -> np.ndarray:
        """Minimise the summed loss plus an L2 penalty, whose strength is 1 / `linear_c`."""
        has_two_classes = self.task.has_positive_class and self.task.outputs == 1
        if has_two_classes and self.texts_per_row == 1:
            return self.fit_two_classes(tfidf, fitting)
        centred = Centred(tfidf, len(fitting.rows))
        problem = self.problem(centred, fitting)
        tolerance = MANY_CLASSES_TOLERANCE if self.task.competing_outputs > 1 else TOLERANCE
        if self.chooses_penalty and not self.task.has_usual_penalty:
            problem.c = searched_c(problem, fitting, tolerance)
        fitting.step_budget.begin()
        weights = problem.solve(tolerance, fitting.step_budget.advance)
        weights[-1] -= centred.shift(weights)
        return weights.ravel()

    def fit_two_classes(self, tfidf: "TfidfMatrix", fitting: FitInputs) -> np.ndarray:
        """The same with SciPy's L-BFGS, by which the contest's kernel keeps its exact results."""
        task = self.task
        positive_weight = self.member.positive_weight
        intercept = slice(-task.outputs, None)

        def loss_and_gradient(weights: np.ndarray) -> tuple[float, np.ndarray]:
            logits = tfidf.logits(weights[:, None])
            losses = task.loss(fitting.targets, logits, positive_weight)
            errors = task.loss_gradient(fitting.targets, logits, positive_weight)
            penalty_gradient = weights / self.member.linear_c
            penalty_gradient[intercept] = 0
            # These are plain sums, as a threaded dot product's result would depend on the machine.
            loss = (fitting.row_weights * losses).sum() + (weights * penalty_gradient).sum() / 2
            gradient = tfidf.gradient(fitting.row_weights * errors).ravel() + penalty_gradient
            return loss, gradient

        def after_step(_: np.ndarray) -> None:
            if not fitting.step_budget.advance():
                raise StopIteration  # SciPy then returns the weights that it has reached.

        fitting.step_budget.begin()
        from scipy.optimize import minimize

        start = np.zeros(tfidf.width * task.outputs)
        start[intercept] = task.initial_logits(fitting.targets)
        result = minimize(
            loss_and_gradient,
            start,
            jac=True,
            method="L-BFGS-B",
            options={"maxcor": LBFGS_HISTORY},
            callback=after_step,
        )
        return result.x.astype(np.float32)

    def load(self, weights: Weights) -> "LinearPredictor":
        """The regression with these features and coefficients."""
        return LinearPredictor(weights)

    def exported_parts(self, models: list[Weights], float_type: type[np.floating]) -> Parts:
        """All the models as one table for each block, so that a text is looked up only once.

        A table is (features, models, outputs + 1). It holds each coefficient times the IDF, and
        then the IDF squared, from which a text's length is found. It is 0 where a model lacks the
        feature.
        """
        outputs = self.task.outputs
        coefficients = [coefficients_by_block(model, outputs) for model in models]
        intercepts = np.stack([own["intercept"] for own in coefficients])
        parts: Parts = {"bias.npy": intercepts}
        if coefficients[0]["figures"].size:
            parts["figures.npy"] = np.stack([own["figures"] for own in coefficients])
        for block in ("terms", "grams"):
            hashes = np.unique(np.concatenate([model[block] for model in models]))
            table = np.zeros((len(hashes), len(models), outputs + 1), float_type)
            for number, model in enumerate(models):
                idf = model[f"{block}_idf"][:, None]
                rows = np.searchsorted(hashes, model[block])
                table[rows, number] = idf * np.hstack([coefficients[number][block], idf])
            parts[f"{block}.npy"] = hashes
            parts[f"{block}-table.npy"] = table
        return parts


@dataclass(frozen=True)
class LinearPredictor(Predictor[HashedWords]):
    """One fitted regression."""

    model: Weights

    def logits(self, features: HashedWords, rows: np.ndarray, threads: int = 1) -> np.ndarray:
        """The logits (len(rows), outputs). Features that the model has not seen are ignored."""
        tfidf = TfidfMatrix(NgramTable(features, rows), self.model)
        # The order in which a text's words are summed depends on the other texts in the batch.
        # In float32, that order would change the last digits of its answer.
        return tfidf.logits(
            self.model["weights"].reshape(tfidf.width, -1), word_sum_type=np.float64
        )


def coefficients_by_block(model: Weights, outputs: int) -> dict[str, np.ndarray]:
    """A model's coefficients: (features, outputs) for each block, and the intercept (outputs,)."""
    terms = len(model["terms"])
    weights = model["weights"].reshape(-1, outputs)
    of_terms, of_grams, figures = np.split(weights[:-1], [terms, terms + len(model["grams"])])
    return {"terms": of_terms, "grams": of_grams, "figures": figures, "intercept": weights[-1]}


class NgramTable:
    """The hashes that occur in some documents, before any are chosen as features."""

    def __init__(self, hashed: HashedWords, documents: np.ndarray) -> None:
        self.hashed = hashed
        tokens, self.token_offsets, self.term_hashes = hashed.select(documents)
        self.words = presence_matrix(tokens, self.token_offsets, len(hashed.words))
        self.figures = np.empty((len(documents), 0), np.float32)
        if hashed.figures is not None:
            self.figures = hashed.figures[documents]

    def term_matrix(self, hashes: np.ndarray) -> "csr_matrix":
        """Which of the sorted `hashes` each document has, as (documents, len(hashes))."""
        offsets = 2 * self.token_offsets  # Each token has two hashes: its word's and its pair's.
        return presence_matrix(columns_of(self.term_hashes, hashes), offsets, len(hashes))

    def gram_matrix(self, hashes: np.ndarray) -> "csr_matrix":
        """Which of the sorted `hashes` each distinct word has, as (words, len(hashes))."""
        columns = columns_of(self.hashed.grams, hashes)
        return presence_matrix(columns, self.hashed.gram_offsets, len(hashes))

    def learn_vocabulary(self, fewest_documents: int) -> Weights:
        """For each block, the sorted hashes that so many documents have, and their IDF."""
        terms = np.unique(self.term_hashes)
        term_counts = self.term_matrix(terms).getnnz(axis=0)
        grams = np.unique(self.hashed.grams)
        # An n-gram is counted once for each distinct word of a document that has it.
        gram_counts = self.gram_matrix(grams).T @ self.words.getnnz(axis=0)

        documents = self.words.shape[0]
        vocabulary: Weights = {}
        for block, hashes, counts in (("terms", terms, term_counts), ("grams", grams, gram_counts)):
            kept = counts >= fewest_documents
            idf = 1 + np.log((1 + documents) / (1 + np.minimum(counts[kept], documents)))
            vocabulary[block] = hashes[kept]
            vocabulary[f"{block}_idf"] = idf.astype(np.float32)
        return vocabulary


class TfidfMatrix:
    """The matrix (documents, width) of TF-IDF features, which is kept only as its factors.

    Its columns are the terms, the n-grams, any figures, and ones for the intercept.
    """

    def __init__(self, table: NgramTable, vocabulary: Weights) -> None:
        self.words = table.words  # (documents, words)
        self.terms = table.term_matrix(vocabulary["terms"])  # (documents, terms)
        self.grams = table.gram_matrix(vocabulary["grams"])  # (words, grams)
        self.terms.data *= vocabulary["terms_idf"][self.terms.indices]
        self.grams.data *= vocabulary["grams_idf"][self.grams.indices]
        self.figures = table.figures  # (documents, figures)
        self.block_widths = [block.shape[1] for block in (self.terms, self.grams, self.figures)]
        self.width = sum(self.block_widths) + 1

        term_squares = self.terms.power(2) @ np.ones(self.terms.shape[1])
        gram_squares = self.words @ (self.grams.power(2) @ np.ones(self.grams.shape[1]))
        # An IDF is at least 1, so the floor changes only a document that has no feature at all.
        self.term_scale = 1 / np.sqrt(np.maximum(term_squares, 1))[:, None]
        self.gram_scale = 1 / np.sqrt(np.maximum(gram_squares, 1))[:, None]

    def logits(
        self, weights: np.ndarray, word_sum_type: type[np.floating] = np.float32
    ) -> np.ndarray:
        """The matrix times `weights` (width, outputs), as (documents, outputs) of their type."""
        blocks = np.split(weights.astype(np.float32, copy=False), np.cumsum(self.block_widths))
        of_terms, of_grams, of_figures, _ = blocks
        logits = self.term_scale.astype(weights.dtype) * (self.terms @ of_terms)
        of_words = (self.grams @ of_grams).astype(word_sum_type, copy=False)
        logits += self.gram_scale.astype(weights.dtype) * (self.words @ of_words)
        if of_figures.size:
            logits += np.einsum("ij,jk->ik", self.figures, of_figures)
        logits += weights[-1]
        return logits

    def gradient(self, errors: np.ndarray) -> np.ndarray:
        """The weights' gradient (width, outputs), from the logits' one (documents, outputs)."""

        def scaled(scale: np.ndarray) -> np.ndarray:
            return (scale.astype(errors.dtype) * errors).astype(np.float32, copy=False)

        terms = self.terms.T @ scaled(self.term_scale)
        grams = self.grams.T @ (self.words.T @ scaled(self.gram_scale))
        figures = np.einsum("ij,ik->jk", self.figures, errors)
        return np.concatenate([terms, grams, figures, [errors.sum(axis=0)]])

    def column_squares(self) -> np.ndarray:
        """Each column's sum of squares, (width,), as if no two words of a text shared an n-gram."""
        terms = self.terms.power(2).T @ self.term_scale**2
        grams = self.grams.power(2).T @ (self.words.T @ self.gram_scale**2)
        # These columns are dense, so centring does change them.
        figures = self.figures.var(axis=0) * len(self.figures)
        return np.concatenate([terms.ravel(), grams.ravel(), figures, [len(self.term_scale)]])


def presence_matrix(columns: np.ndarray, offsets: np.ndarray, width: int) -> "csr_matrix":
    """A sparse matrix whose row i is 1 at `columns[offsets[i] : offsets[i + 1]]`, except at -1."""
    from scipy.sparse import csr_matrix

    kept = columns >= 0
    ones = np.ones(kept.sum(), np.float32)
    kept_offsets = offsets_of(kept)[offsets]
    matrix = csr_matrix((ones, columns[kept], kept_offsets), shape=(len(offsets) - 1, width))
    matrix.sum_duplicates()
    matrix.data[:] = 1  # A column that a row names twice counts once.
    return matrix
'''

FILES["quora_han/models/linear_fit.py"] = r'''
"""Fits a linear layer under the task's loss and an L2 penalty, by L-BFGS in float32.

With many classes there are millions of weights, and a general optimiser spends most of its time
and memory on them. This one uses the fact that the logits are linear in the weights: a line search
needs no product with the features, and the features' scales give a preconditioner.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from quora_han.tasks.task import Task

# L-BFGS remembers up to this many steps, within this much memory. Each takes twice the weights'.
MOST_REMEMBERED_STEPS = 5
HISTORY_BYTES = 150_000_000
# A step is long enough once the loss's gradient along it has shrunk to this share.
LINE_SEARCH_SHARE = 0.7
LINE_SEARCH_TRIES = 12


class Features(Protocol):
    """A matrix of (rows, width). Its last column is all ones, for a bias without a penalty."""

    def logits(self, weights: np.ndarray) -> np.ndarray:
        """The matrix times `weights` (width, outputs), as (rows, outputs)."""

    def gradient(self, errors: np.ndarray) -> np.ndarray:
        """The weights' gradient (width, outputs), from the logits' one (rows, outputs)."""

    def column_squares(self) -> np.ndarray:
        """About the sum of squares in each column, (width,)."""


class Centred:
    """Sparse `Features` as if each column's mean were taken off, which would make them dense.

    The bias makes up the difference, so the model is the same. But a shift of all rows at once is
    the direction in which the loss is steepest by far, and without it L-BFGS needs half the steps.
    """

    def __init__(self, features: Features, rows: int) -> None:
        self.features = features
        self.means = features.gradient(np.full((rows, 1), 1 / rows, np.float32))[:, 0]
        self.means[-1] = 0

    def shift(self, weights: np.ndarray) -> np.ndarray:
        """The logits of the mean row, without the bias, (outputs,)."""
        return np.einsum("i,ij->j", self.means, weights)

    def logits(self, weights: np.ndarray) -> np.ndarray:
        """The centred matrix times `weights`."""
        logits = self.features.logits(weights)
        logits -= self.shift(weights)
        return logits

    def gradient(self, errors: np.ndarray) -> np.ndarray:
        """The weights' gradient. Centring the errors is the same as centring the columns."""
        gradient = self.features.gradient(errors - errors.mean(axis=0))
        gradient[-1] = errors.sum(axis=0)
        return gradient

    def column_squares(self) -> np.ndarray:
        """Those of the features, which centring hardly changes."""
        return self.features.column_squares()


class Step(NamedTuple):
    """One step that L-BFGS remembers."""

    move: np.ndarray  # The change in the weights.
    change: np.ndarray  # The change in their gradient.
    curvature: float  # The dot product of the two.


@dataclass
class LinearProblem:
    """The summed loss of some rows, plus the squared weights over twice `c`."""

    features: Features
    task: Task
    targets: np.ndarray  # (rows, outputs)
    row_weights: np.ndarray  # (rows, 1)
    positive_weight: float
    c: float

    def solve(
        self, tolerance: float, go_on: Callable[[], bool], start: np.ndarray | None = None
    ) -> np.ndarray:
        """The weights (width, outputs), from `start` or else from the classes' base rates.

        It stops when `go_on`, which is asked after each step, says no, or when a step promises to
        lower the mean loss by less than `tolerance`.
        """
        squares = self.features.column_squares()
        penalty = np.append(np.full(len(squares) - 1, 1 / self.c), 0).astype(np.float32)[:, None]
        if start is None:
            start = np.zeros((len(squares), self.task.outputs), np.float32)
            start[-1] = self.task.initial_logits(self.targets)
        weights = start.copy()
        logits = self.features.logits(weights)
        errors = self.errors(logits)
        gradient = self.features.gradient(errors) + penalty * weights
        remembered = np.clip(HISTORY_BYTES // (2 * weights.nbytes), 1, MOST_REMEMBERED_STEPS)
        history: deque[Step] = deque(maxlen=int(remembered))

        while True:
            # The mean squared error stands in for the loss's second derivative, which it tracks.
            sharpness = max(dot(errors, errors) / errors.size, 1e-6)
            scales = 1 / (np.float32(sharpness) * squares.astype(np.float32)[:, None] + penalty)
            move = descent_direction(gradient, history, scales)
            descent = dot(gradient, move)
            if -descent <= tolerance * len(self.targets):
                return weights
            logit_move = self.features.logits(move)
            penalised = penalty * move
            penalty_terms = dot(weights, penalised), dot(move, penalised)
            del penalised
            length, errors = self.line_search(logits, logit_move, descent, *penalty_terms)

            move *= length
            weights += move
            logits += length * logit_move
            change = gradient  # Its memory is used again.
            gradient = self.features.gradient(errors)
            gradient += penalty * weights
            np.subtract(gradient, change, out=change)
            if (curvature := dot(move, change)) > 0:
                history.append(Step(move, change, curvature))
            if not go_on():
                return weights

    def errors(self, logits: np.ndarray) -> np.ndarray:
        """The loss's gradient with respect to the logits, (rows, outputs) float32."""
        errors = self.task.loss_gradient(self.targets, logits, self.positive_weight)
        errors *= self.row_weights
        return errors.astype(np.float32)

    def line_search(
        self, logits: np.ndarray, move: np.ndarray, descent: float, offset: float, growth: float
    ) -> tuple[float, np.ndarray]:
        """How far to go along a direction that moves the logits by `move`, and the errors there.

        The loss is convex, so its gradient along the line is enough to find its least. That starts
        at `descent`, and the penalty's part of it is `offset + length * growth`.
        """
        short, long = (0.0, descent), None  # Each is a length, and the gradient there.
        length = 1.0
        for tries_left in reversed(range(LINE_SEARCH_TRIES)):
            errors = self.errors(logits + length * move)
            along = dot(errors, move) + offset + length * growth
            if abs(along) <= LINE_SEARCH_SHARE * -descent or not tries_left:
                break
            if along < 0:
                short = length, along
            else:
                long = length, along
            if long is None:
                length *= 3
            else:  # Where a straight line through the two would cross zero, but not near an end.
                share = min(max(short[1] / (short[1] - long[1]), 0.1), 0.9)
                length = short[0] + share * (long[0] - short[0])
        return length, errors


def descent_direction(gradient: np.ndarray, history: deque[Step], scales: np.ndarray) -> np.ndarray:
    """The two loops of L-BFGS (Nocedal 1980). `scales` is the guess at the inverse Hessian."""
    direction = np.negative(gradient, order="C")
    shares = []
    for step in reversed(history):
        shares.append(dot(step.move, direction) / step.curvature)
        add_multiple(direction, -shares[-1], step.change)
    if history:
        last = history[-1]
        by_row = np.einsum("ij,ij->i", last.change, last.change)
        scales = scales * np.float32(last.curvature / dot(by_row[:, None], scales))
    direction *= scales
    for step in history:
        share = shares.pop() - dot(step.change, direction) / step.curvature
        add_multiple(direction, share, step.move)
    return direction


def dot(one: np.ndarray, other: np.ndarray) -> float:
    """The sum of the products of two matrices' entries. BLAS's would depend on its threads."""
    return float(np.einsum("ij,ij->i", one, other).sum(dtype=float))


def add_multiple(total: np.ndarray, factor: float, term: np.ndarray) -> None:
    """`total += factor * term` for float32 matrices, in one pass and with no copy."""
    from scipy.linalg.blas import saxpy

    saxpy(term.reshape(-1), total.reshape(-1), a=factor)
'''

FILES["quora_han/models/neural/__init__.py"] = r'''
"""The networks over word vectors, and how TensorFlow trains them.

Read them in this order:

- `networks`: the Hierarchical Attention Network, and the other networks.
- `layers`: how a batch is laid out without padding, and attention and the CNN on that layout.
- `recurrent`: the GRU and the LSTM, in one form for a CPU and another for a GPU.
- `fit`: the training loop, and prediction.
- `engine`: a network's traced graphs, and how a batch reaches them.
- `backend`: the import of TensorFlow, and the choice of a compute path.

The rest of the package sees only `learner`. `export` writes the same networks in ONNX.
"""
'''

FILES["quora_han/models/neural/backend.py"] = r'''
"""TensorFlow and Keras, and the choice of how a network runs on this machine.

This is the one module that imports them. A *compute path* is a way to run the recurrent layers.
All four read the same weights, so a network that trained on one can predict on another:

- "packed", on a CPU: our own GRU and LSTM, which do no work on padding (see `recurrent`).
- "mixed", on a GPU: Keras' layers on cuDNN, in float16. Everything else stays in float32.
- "cudnn", on a GPU: the same in float32.
- "plain", on a GPU: Keras' layers without cuDNN, for when cuDNN fails.

Where the GPU fails all three of its paths, the work ends up on the CPU's.
A path's name is shown in the log and stored in a run's metrics.
"""

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import TypeAlias, TypeVar

from quora_han.core.errors import InputError, RunError
from quora_han.core.logs import log

# Keras chooses its backend while it is imported, so this check has to come first.
WRONG_BACKEND_MESSAGE = "Our networks need Keras on TensorFlow. Set KERAS_BACKEND=tensorflow."
if os.environ.get("KERAS_BACKEND", "tensorflow") != "tensorflow":
    raise InputError(WRONG_BACKEND_MESSAGE)

import keras
import tensorflow as tf
from tensorflow.python.eager import context as eager_context

__all__ = ["keras", "tf"]

Tensor: TypeAlias = tf.Tensor
Item = TypeVar("Item")
Result = TypeVar("Result")

# The process that imported TensorFlow. A forked child has another id.
IMPORTING_PROCESS = os.getpid()
# TensorFlow's errors can run to pages, so a message quotes only this many characters of one.
ERROR_EXCERPT = 300
# Held while a network is built or traced, so that only one thread does that at a time.
BUILD_LOCK = threading.RLock()
# The compute paths that this process has given up on, and why.
FAILED_PATHS: dict[str, str] = {}
# The options that make TensorFlow run a graph as it was written.
NO_GRAPH_OPTIMISER = tf.compat.v1.ConfigProto(
    graph_options={"rewrite_options": {"disable_meta_optimizer": True}}
)


def check_tensorflow_is_usable() -> None:
    """Raise an error if Keras has another backend, or if TensorFlow would hang in this process."""
    if keras.backend.backend() != "tensorflow":
        raise InputError(WRONG_BACKEND_MESSAGE)
    if os.getpid() != IMPORTING_PROCESS:
        raise RunError(
            "TensorFlow would hang in a process that was forked after using it. Use threads, or "
            'multiprocessing.get_context("spawn").'
        )


@cache
def has_gpu() -> bool:
    """Whether TensorFlow sees a GPU. One that it cannot even start is hidden from it."""
    try:
        return bool(tf.config.list_logical_devices("GPU"))
    except (tf.errors.OpError, RuntimeError) as error:
        log.warning(f"TensorFlow cannot start the GPU ({excerpt(error)})")
        tf.config.set_visible_devices([], "GPU")
        return False


def excerpt(error: Exception) -> str:
    """The end of an error, on one line. That is where TensorFlow gives the cause."""
    return " ".join(str(error).split())[-ERROR_EXCERPT:]


def compute_paths(mixed_precision: bool) -> list[str]:
    """The compute paths for this machine: the fastest first, then those to fall back on."""
    if not has_gpu():
        return ["packed"]
    if mixed_precision:
        return ["mixed", "cudnn", "plain", "packed"]
    return ["cudnn", "plain", "packed"]


def on_best_path(mixed_precision: bool, work: Callable[[str], Result]) -> Result:
    """Return `work(path)` for the first compute path on which it succeeds.

    A path that fails where a later one succeeds is not tried again in this process. If every path
    fails, the fault lies with the work: the last error is raised, and no path is given up on.
    """
    check_tensorflow_is_usable()
    failed = {}
    for path in compute_paths(mixed_precision):
        if path in FAILED_PATHS:
            continue
        try:
            with placed_for(path):
                result = work(path)
            break
        except Exception as error:
            # The CPU would take hours to meet a fault of the work again.
            if path == "packed" or (path == "plain" and is_fault_of_work(error)):
                raise
            failed[path] = excerpt(error)
            outcome = ", so the CPU does the work" if path == "plain" else ""
            log.warning(f"the {path} path failed ({failed[path]}){outcome}")
    FAILED_PATHS.update(failed)
    return result


def is_fault_of_work(error: Exception) -> bool:
    """Whether a healthy GPU would raise it too, as for a fit that diverges or a batch too large."""
    is_full = "Dst tensor is not initialized" in str(error)  # So a copy to a full GPU fails.
    return is_full or isinstance(error, InputError | RunError | tf.errors.ResourceExhaustedError)


def placed_for(path: str) -> AbstractContextManager[object]:
    """Within the block, the CPU's path keeps this thread's tensors off any GPU."""
    return tf.device("CPU") if path == "packed" and has_gpu() else nullcontext()


@contextmanager
def execution_for(path: str) -> Iterator[None]:
    """Within this block, trace and run this thread's graphs in the way that suits `path`.

    On a CPU they run on the calling thread, and as they were written. The default executor spends
    as long scheduling our small operations as running them, and the graph optimiser makes them
    slower. A GPU keeps TensorFlow's defaults.
    """
    context = eager_context.context()
    options_before = context.function_call_options
    if path == "packed":
        context.function_call_options = eager_context.FunctionCallOptions(
            executor_type="SINGLE_THREADED_EXECUTOR", config_proto=NO_GRAPH_OPTIMISER
        )
    try:
        with placed_for(path):
            yield
    finally:
        context.function_call_options = options_before


def prefetch(make: Callable[[Item], Result], items: Iterable[Item], path: str) -> Iterator[Result]:
    """Yield `make(item)` for each item, in order.

    With a GPU, a thread makes the next batch while the GPU works on this one. On a CPU there is no
    such thread, because the other cores are busy with other jobs.
    """
    if path == "packed":
        yield from map(make, items)
        return
    with ThreadPoolExecutor(1) as thread:
        current: Future[Result] | None = None
        for item in items:
            following = thread.submit(make, item)
            if current is not None:
                yield current.result()
            current = following
        if current is not None:
            yield current.result()
'''

FILES["quora_han/models/neural/engine.py"] = r'''
"""A network's traced graphs, for prediction and for training, and how a batch reaches them.

Tracing a graph takes seconds, and a run may train dozens of folds and seeds of one network. So a
process keeps its graphs from one job to the next, under a `GraphSpec`, and no graph belongs to one
set of weights:

- A `ForwardPass` takes the weights as an argument, so all folds and all threads share one.
- A `Trainer` holds variables, so it is lent to one job at a time, which draws them again.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from itertools import chain, islice
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from quora_han.core.plugins import AddedPart
from quora_han.core.settings import ADDED_PARTS, Member, Trait, setting_names
from quora_han.models.features import COUNT_FEATURES, Batch, EmbeddedCorpus
from quora_han.models.neural.backend import BUILD_LOCK, Tensor, execution_for, keras, tf
from quora_han.models.neural.networks import BatchArrays, BatchTensors, Network
from quora_han.tasks.task import Task

# A process keeps the graphs of this many different networks, and drops the least recently used.
CACHED_SPECS = 8
# Members that differ only in these settings, such as the seed, can share a graph.
UNTRACED_SETTINGS = setting_names(Trait.UNTRACED)
# A step's seed is two int64s, which travel as this many int32s.
SEED_LENGTH = 4
# In float16 the loss is scaled up, so that small gradients do not round to zero. The scale starts
# here, doubles over 2,000 steps that do not overflow, and is halved by one that does.
FIRST_LOSS_SCALE = 2.0**15
LOSS_SCALE_GROWTH = 2 ** (1 / 2000)
LOSS_SCALE_CUT = 0.5


class StepInputs(NamedTuple):
    """One batch, as the four arrays that a traced graph takes. `InputLayout` explains them."""

    vectors: np.ndarray  # (distinct words, dim)
    floats: np.ndarray  # The other arrays of floats, flattened and end to end.
    indices: np.ndarray  # The arrays of integers, likewise.
    header: np.ndarray  # Each array's start, size and shape, and then the seed.

    def as_tensors(self) -> tuple[Tensor, ...]:
        """The four arrays, ready to pass to a graph."""
        return tuple(map(tf.constant, self))


class InputLayout:
    """Joins a batch's many arrays into four, and splits them again inside the graph.

    A HAN's layers need about twenty arrays for each batch, and every array that is passed to a
    graph costs a copy to the GPU. Joined, they cost three: the word vectors, the other floats and
    the indices. The fourth array, the header, says where each one lies, and stays on the host.

    The types decide what is copied. TensorFlow keeps int32 tensors on the host, where it also wants
    sizes and seeds. So with a GPU the header is int32 and the indices are int64, and nothing ever
    has to come back from the GPU.

    `example` is any batch's arrays. Every batch has as many, with the same types and ranks.
    """

    def __init__(self, example: BatchArrays, dim: int, path: str) -> None:
        self.example = example
        self.index_type = np.int32 if path == "packed" else np.int64
        self.signature = (
            tf.TensorSpec([None, dim], tf.float32),
            tf.TensorSpec([None], tf.float32),
            tf.TensorSpec([None], self.index_type),
            tf.TensorSpec([None], tf.int32),
        )

    def join(
        self, vectors: np.ndarray, arrays: BatchArrays, seed: Sequence[int] = (0, 0)
    ) -> StepInputs:
        """Join a batch's arrays, in numpy. `seed` is for dropout."""
        floats: list[np.ndarray] = []
        indices: list[np.ndarray] = []
        header: list[int] = []
        floats_end = 0
        indices_end = 0
        for array in chain(*arrays.values()):
            if array.dtype.kind == "i":
                indices.append(array)
                header += [indices_end, array.size, *array.shape]
                indices_end += array.size
            else:
                floats.append(array)
                header += [floats_end, array.size, *array.shape]
                floats_end += array.size
        header += np.array(seed, np.int64).view(np.int32).tolist()
        return StepInputs(
            vectors,
            np.concatenate(floats, axis=None, dtype=np.float32),
            np.concatenate(indices, axis=None, dtype=self.index_type),
            np.array(header, np.int32),
        )

    def split(self, step_inputs: Sequence[Tensor]) -> tuple[Tensor, BatchTensors, Tensor]:
        """Undo `join`, in the graph: return the word vectors, the arrays and the seed."""
        vectors, floats, indices, header = step_inputs
        field_lengths = []
        for example in chain(*self.example.values()):
            field_lengths += [1, 1, example.ndim]
        fields = iter(tf.split(header, [*field_lengths, SEED_LENGTH]))

        def next_tensor(example: np.ndarray) -> Tensor:
            start, size, shape = islice(fields, 3)
            is_index = example.dtype.kind == "i"
            tensor = tf.slice(indices if is_index else floats, start, size)
            if example.ndim > 1:
                tensor = tf.reshape(tensor, shape)
            if not is_index:  # Layers and losses need to know how many columns there are.
                tensor = tf.ensure_shape(tensor, [None, *example.shape[1:]])
            return tensor

        tensors = {
            name: [next_tensor(example) for example in examples]
            for name, examples in self.example.items()
        }
        return vectors, tensors, next(fields)


class GraphSpec:
    """All that decides a network's graph. Two specs are equal if they can share one.

    `dim` is the width of a word vector, and `path` is a compute path.
    """

    def __init__(
        self, member: Member, task: Task, dim: int, path: str, texts_per_row: int = 1
    ) -> None:
        self.member = member
        self.task = task
        self.dim = dim
        self.path = path
        self.texts_per_row = texts_per_row
        self.plugin_loss = chosen_plugin("loss", member.loss, member)
        # A plug-in can be loaded again with other code, so its name alone does not identify it.
        plugins = (chosen_plugin("model", member.model, member), self.plugin_loss)
        settings = [
            (key, value) for key, value in member.flat().items() if key not in UNTRACED_SETTINGS
        ]
        self.key = (*settings, *plugins, task.outputs, task.link, dim, path, texts_per_row)

    @classmethod
    def of(cls, member: Member, task: Task, features: EmbeddedCorpus, path: str) -> Self:
        """The spec of a network that reads these features."""
        return cls(member, task, features.vectors.shape[1], path, features.texts_per_row)

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, GraphSpec) and self.key == other.key

    def build_network(self) -> Network:
        """A new network, whose weights are yet to be drawn or loaded."""
        return Network(self.member, self.dim, self.task.outputs, self.path, self.texts_per_row)

    def example_batch(self) -> Batch:
        """A batch of one word, from which `InputLayout` learns the arrays' types and ranks."""
        one = np.ones(1, int)
        return Batch(
            vectors=np.zeros((1, self.dim)),
            tuned_rows=one,
            words=one,
            sentences=one,
            documents=one,
            texts=one,
            counts=np.zeros((1, COUNT_FEATURES)),
        )


def chosen_plugin(setting: str, name: str, member: Member) -> AddedPart | None:
    """The plug-in's function that `setting=name` chooses, or None if that name is built in."""
    if name not in ADDED_PARTS[setting]:
        return None
    return ADDED_PARTS[setting][name].of(member)


def trace(
    function: Callable[..., object], path: str, *signature: object
) -> tf.types.experimental.ConcreteFunction:
    """Trace `function` into a graph that takes arguments of this signature, of any batch size."""
    with execution_for(path):
        return tf.function(function, autograph=False).get_concrete_function(*signature)


class ForwardPass:
    """A network as a pure function of its weights and a batch, which any thread may call."""

    def __init__(self, spec: GraphSpec) -> None:
        self.path = spec.path
        self.network = spec.build_network()
        example = self.network.batch_arrays(spec.example_batch(), training=False)
        self.layout = InputLayout(example, spec.dim, spec.path)
        variables = self.network.named_weights()
        # The weights' shapes by name, in the order in which `run` takes the weights.
        self.shapes = {name: tuple(variable.shape) for name, variable in variables.items()}
        weights = [tf.TensorSpec(variable.shape, variable.dtype) for variable in variables.values()]
        self.traced_forward = trace(self.forward, spec.path, weights, self.layout.signature)

    def pack(self, batch: Batch) -> StepInputs:
        """Prepare a batch for `run`. This is all numpy, so another thread can do it ahead."""
        return self.layout.join(batch.vectors, self.network.batch_arrays(batch, training=False))

    def run(self, weights: list[Tensor], step_inputs: StepInputs) -> list[np.ndarray]:
        """The logits (documents, outputs), followed by any attention on words and sentences."""
        with execution_for(self.path):
            outputs = self.traced_forward(weights, step_inputs.as_tensors())
            return [output.numpy() for output in outputs]

    def forward(self, weights: list[Tensor], step_inputs: Sequence[Tensor]) -> list[Tensor]:
        """The function that is traced: the network, with `weights` in place of its variables."""
        with tf.name_scope("inputs"):
            vectors, tensors, _ = self.layout.split(step_inputs)
        variables = self.network.named_weights().values()
        with keras.StatelessScope(zip(variables, weights, strict=True)):
            return self.network(vectors, tensors)


def sigmoid_loss(targets: Tensor, logits: Tensor, member: Member) -> Tensor:
    """Binary cross-entropy for each output, with positives weighted by `positive_weight`."""
    return tf.nn.weighted_cross_entropy_with_logits(targets, logits, member.positive_weight)


def softmax_loss(targets: Tensor, logits: Tensor, member: Member) -> Tensor:
    """Each class's term of the categorical cross-entropy."""
    return -targets * tf.nn.log_softmax(logits)


def squared_loss(targets: Tensor, logits: Tensor, member: Member) -> Tensor:
    """Half the squared error of each output."""
    return tf.square(logits - targets) / 2


# By `Task.link`. Each takes targets and logits (rows, outputs), and returns terms of that shape,
# which add up to a row's loss.
LINK_LOSSES = {"sigmoid": sigmoid_loss, "softmax": softmax_loss, "identity": squared_loss}


class Trainer:
    """A network, its optimizer, and their traced training step. It serves one job at a time.

    A job calls `start` once, and then `pack` and `step` for each batch.
    """

    def __init__(self, spec: GraphSpec) -> None:
        self.spec = spec
        self.network = spec.build_network()
        if spec.member.optimizer == "adam":
            self.optimizer = keras.optimizers.Adam()
        else:
            self.optimizer = keras.optimizers.SGD(momentum=spec.member.momentum)
        self.optimizer.build(self.network.trainable_weights)
        # The steps' losses add up on the GPU, because fetching each one would make it wait.
        self.loss_sum = tf.Variable(0.0)
        self.loss_scale = tf.Variable(FIRST_LOSS_SCALE)
        state = (*self.optimizer.variables, self.loss_sum, self.loss_scale)
        self.initial_state = [(variable, variable.numpy()) for variable in state]

        example = self.batch_arrays(spec.example_batch(), np.zeros((1, spec.task.outputs)), 1)
        self.layout = InputLayout(example, spec.dim, spec.path)
        self.traced_step = trace(self.update, spec.path, self.layout.signature)

    def start(self, random: np.random.Generator) -> None:
        """Begin a job, with weights drawn from `random` and an optimizer that remembers nothing."""
        self.network.initialise(random)
        for variable, value in self.initial_state:
            variable.assign(value)

    def pack(
        self, batch: Batch, targets: np.ndarray, seed: Sequence[int], row_weights: ArrayLike = 1
    ) -> StepInputs:
        """Prepare a batch for `step`. This is all numpy, so another thread can do it ahead.

        Shapes: targets (documents, outputs), and row_weights (documents, 1) or one number for all.
        `seed` is two integers, which decide the step's dropout.
        """
        return self.layout.join(batch.vectors, self.batch_arrays(batch, targets, row_weights), seed)

    def step(self, step_inputs: StepInputs, learning_rate: float) -> None:
        """Update the weights on one batch, and add its loss to `loss_sum`."""
        # The rate follows the job's deadline, so it is not yet known when the batch is packed.
        step_inputs.floats[0] = learning_rate
        with execution_for(self.spec.path):
            self.traced_step(step_inputs.as_tensors())

    def batch_arrays(
        self, batch: Batch, targets: np.ndarray, row_weights: ArrayLike
    ) -> BatchArrays:
        """The arrays of the optimizer and the loss, and then those of the network."""
        # The gradient of a mean would send the number of rows to the GPU. So the weights are
        # divided by it here, and the loss is a sum.
        loss_weights = np.broadcast_to(np.divide(row_weights, len(targets)), targets.shape)
        return {
            "learning_rate": [np.zeros(1)],  # It comes first, so that `step` can fill it in.
            "loss": [targets.astype(np.float32), loss_weights],
            **self.network.batch_arrays(batch, training=True),
        }

    def update(self, step_inputs: Sequence[Tensor]) -> None:
        """The function that is traced: find the gradients, and apply them."""
        vectors, tensors, seed = self.layout.split(step_inputs)
        with tf.GradientTape() as tape:
            loss = self.loss(vectors, tensors, seed)
        if self.spec.path == "mixed":
            gradients = self.float16_gradients(tape, loss)
        else:
            gradients = self.gradients(tape, loss)
        [learning_rate] = tensors["learning_rate"]
        self.optimizer.learning_rate.assign(learning_rate[0])
        self.optimizer.apply(gradients, self.network.trainable_weights)
        self.loss_sum.assign_add(loss)

    def loss(self, vectors: Tensor, tensors: BatchTensors, seed: Tensor) -> Tensor:
        """The batch's weighted mean loss, plus any penalties that a plug-in's layers add."""
        spec = self.spec
        targets, loss_weights = tensors["loss"]
        logits = self.network(vectors, tensors, seed=seed)[0]
        if spec.plugin_loss is None:
            losses = LINK_LOSSES[spec.task.link](targets, logits, spec.member)
        else:
            # A plug-in may return a loss for each row or for each output. Either way, it is the
            # mean that is lowered.
            losses = spec.plugin_loss(targets, logits)
            if losses.shape.rank == 1:
                losses = losses[:, None]
            loss_weights /= spec.task.outputs
        return sum(self.network.losses, tf.reduce_sum(losses * loss_weights))

    def gradients(
        self, tape: tf.GradientTape, loss: Tensor, scale: Tensor | None = None
    ) -> list[Tensor]:
        """The gradient of `loss` for each trainable weight, times `scale` if there is one."""
        variables = [weight.value for weight in self.network.trainable_weights]
        found = tape.gradient(loss, variables, output_gradients=scale, unconnected_gradients="zero")
        return [tf.convert_to_tensor(gradient) for gradient in found]

    def float16_gradients(self, tape: tf.GradientTape, loss: Tensor) -> list[Tensor]:
        """The gradients by way of loss scaling. They are all zero if any of them overflowed.

        Keras' own loss scaling branches on the overflow, which makes the host wait for the GPU.
        """
        scale = self.loss_scale.read_value()
        scaled = self.gradients(tape, loss, scale)
        finite = tf.math.is_finite(tf.add_n([tf.reduce_sum(gradient) for gradient in scaled]))
        gradients = [tf.where(finite, gradient / scale, 0.0) for gradient in scaled]
        self.loss_scale.assign(scale * tf.where(finite, LOSS_SCALE_GROWTH, LOSS_SCALE_CUT))
        return gradients


@lru_cache(CACHED_SPECS)
def cached_forward_pass(spec: GraphSpec) -> ForwardPass:
    """The forward pass for a spec. Call it under BUILD_LOCK."""
    return ForwardPass(spec)


@lru_cache(CACHED_SPECS)
def idle_trainers(spec: GraphSpec) -> list[Trainer]:
    """The trainers for a spec that no job is using. It is the same list each time."""
    return []


def forward_pass_for(spec: GraphSpec) -> ForwardPass:
    """This process's forward pass for a spec, which is traced on first use."""
    with BUILD_LOCK:
        return cached_forward_pass(spec)


@contextmanager
def borrowed_trainer(spec: GraphSpec) -> Iterator[Trainer]:
    """Lend an idle trainer for a spec, or a new one if none is idle.

    A trainer whose job raised an error is not lent again.
    """
    with BUILD_LOCK:
        idle = idle_trainers(spec)
        trainer = idle.pop() if idle else Trainer(spec)
    yield trainer
    idle.append(trainer)
'''

FILES["quora_han/models/neural/fit.py"] = r'''
"""Training one network on one fold, and predicting with the weights that result."""

import json
import math
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from quora_han.core.errors import InputError
from quora_han.core.ragged import split_by_size
from quora_han.core.settings import Member
from quora_han.models.features import BatchMaker, EmbeddedCorpus
from quora_han.models.learner import FitInputs, FitResult, Learner, Predictor, Weights, check_finite
from quora_han.models.neural.backend import (
    Tensor,
    check_tensorflow_is_usable,
    on_best_path,
    prefetch,
    tf,
)
from quora_han.models.neural.engine import GraphSpec, StepInputs, borrowed_trainer, forward_pass_for
from quora_han.models.neural.layers import commonest_words
from quora_han.tasks.task import Task

# Fetching the loss makes a GPU wait, so a fit looks for divergence only once in this many batches.
LOSS_CHECK_STEPS = 64
# To bound memory, a batch of long texts trains in parts of about this many tokens.
PART_TOKENS = 64_000
# A part may also hold this many tokens for each row of a batch, so that a large batch of short
# texts stays whole.
PART_TOKENS_PER_ROW = 64
# Prediction takes the texts in batches of about this many tokens.
PREDICT_TOKENS = 12_000
# The one-cycle schedule reaches its peak after this share of the steps.
PEAK_PROGRESS = 0.2


class BatchPart(NamedTuple):
    """The rows of one update of the weights: a whole batch, or a part of a batch of long texts."""

    places: np.ndarray  # Where its rows are among the job's training rows.
    share: float  # Its share of the batch's rows.
    ends_batch: bool


def fit_network(
    learner: Learner[EmbeddedCorpus], features: EmbeddedCorpus, fitting: FitInputs, path: str
) -> FitResult:
    """Train a network on a compute path, for as many batches as the step budget allows.

    All that is random comes from `fitting.seed`, in this order: the first weights, the key for
    dropout, and each epoch's shuffle.
    """
    member = learner.member
    task = learner.task
    step_budget = fitting.step_budget
    step_budget.begin()
    random = np.random.default_rng(fitting.seed)

    tuned_words: list[str] = []
    if member.tuned_words:
        documents = features.documents_of(fitting.rows)
        tuned_words = commonest_words(features.corpus, documents, member.tuned_words)
    stored_words = np.array(json.dumps(tuned_words).encode())  # Weights can hold only arrays.
    make_batch = BatchMaker(features, tuned_words)
    epoch_steps = math.ceil(len(fitting.rows) / member.batch_size)
    part_tokens = max(PART_TOKENS, PART_TOKENS_PER_ROW * member.batch_size)
    lengths = text_lengths(features, fitting.rows)
    link_targets = task.link_targets(fitting.targets)

    result = FitResult({}, device="CPU" if path == "packed" else f"GPU ({path})")
    with borrowed_trainer(GraphSpec.of(member, task, features, path)) as trainer:
        trainer.start(random)
        trainer.network.classification.bias.assign(np.float32(task.initial_logits(fitting.targets)))
        dropout_key = int(random.integers(2**40))

        def pack(numbered_part: tuple[int, BatchPart]) -> tuple[StepInputs, bool]:
            number, part = numbered_part
            batch = make_batch(fitting.rows[part.places])
            targets = link_targets[part.places]
            row_weights = fitting.row_weights[part.places] * part.share
            return trainer.pack(batch, targets, (dropout_key, number), row_weights), part.ends_batch

        def record_epoch() -> None:
            steps_in_epoch = step_budget.done - epoch_steps * len(result.history)
            loss = float(trainer.loss_sum) / steps_in_epoch
            trainer.loss_sum.assign(0.0)
            result.weights = trainer.network.weight_values() | {"tuned_words": stored_words}
            scores = fitting.curve_point(NetworkPredictor(member, task, result.weights))
            result.history.append({"epoch": step_budget.done / epoch_steps, "loss": loss} | scores)

        parts = shuffled_batches(lengths, epoch_steps, part_tokens, random)
        for step_inputs, ends_batch in prefetch(pack, enumerate(parts), path):
            trainer.step(step_inputs, learning_rate_at(member, step_budget.progress()))
            if not ends_batch:
                continue
            is_last = not step_budget.advance()
            ends_epoch = is_last or step_budget.done % epoch_steps == 0
            if ends_epoch or step_budget.done % LOSS_CHECK_STEPS == 0:
                check_finite(float(trainer.loss_sum), f"the loss by step {step_budget.done}")
            if ends_epoch:
                record_epoch()
            if is_last:
                break
    return result


def shuffled_batches(
    lengths: np.ndarray, epoch_steps: int, part_tokens: int, random: np.random.Generator
) -> Iterator[BatchPart]:
    """Epoch after epoch without end, shuffle the rows and deal them into `epoch_steps` batches.

    `lengths` is each row's number of tokens. A batch of more than `part_tokens` comes in parts.
    The batches are wholly random, because sorting the rows by length would cost accuracy.
    """
    while True:
        for batch in np.array_split(random.permutation(len(lengths)), epoch_steps):
            parts = split_by_size(batch, lengths[batch], part_tokens)
            for part in parts:
                yield BatchPart(part, len(part) / len(batch), ends_batch=part is parts[-1])


def learning_rate_at(member: Member, progress: float) -> float:
    """The learning rate when `progress`, from 0 to 1, of the job's steps are done.

    One cycle (Smith 2018) climbs in a straight line from a tenth of the member's rate to all of
    it, and then falls along a cosine to a hundredth.
    """
    if member.schedule == "constant":
        return member.learning_rate
    if progress < PEAK_PROGRESS:
        return member.learning_rate * (0.1 + 0.9 * progress / PEAK_PROGRESS)
    descent = (progress - PEAK_PROGRESS) / (1 - PEAK_PROGRESS)
    return member.learning_rate * (0.01 + 0.495 * (1 + math.cos(math.pi * descent)))


def text_lengths(features: EmbeddedCorpus, rows: np.ndarray) -> np.ndarray:
    """The number of tokens in each of these rows."""
    return features.by_row(np.diff(features.corpus.token_offsets()))[rows].sum(axis=1)


class NetworkPredictor(Predictor[EmbeddedCorpus]):
    """A trained network. It holds only weights, and borrows the process's traced graph.

    It always predicts in float32, whichever compute path trained it.
    """

    def __init__(self, member: Member, task: Task, weights: Weights) -> None:
        check_tensorflow_is_usable()
        self.member = member
        self.task = task
        self.tuned_words = json.loads(weights["tuned_words"].item())
        self.weights = {name: value for name, value in weights.items() if name != "tuned_words"}
        self.tensors: dict[str, list[Tensor]] = {}  # The weights on each compute path's device.

    def logits(self, features: EmbeddedCorpus, rows: np.ndarray, threads: int = 1) -> np.ndarray:
        """The logits (rows, outputs). Texts of similar length are batched together for speed."""
        lengths = text_lengths(features, rows)
        by_length = np.argsort(lengths, kind="stable")
        batches = split_by_size(rows[by_length], lengths[by_length], PREDICT_TOKENS)
        run = partial(self.run_batches, features, batches, threads)
        outputs = on_best_path(mixed_precision=False, work=run)
        sorted_logits = np.concatenate([logits for logits, *_ in outputs])
        return sorted_logits[np.argsort(by_length)]

    def attention(self, features: EmbeddedCorpus, rows: np.ndarray) -> list[np.ndarray]:
        """The attention on the rows' tokens (tokens,) and sentences (sentences,), if it has any."""
        run = partial(self.run_batches, features, [rows], 1)
        [outputs] = on_best_path(mixed_precision=False, work=run)
        _, *attention = outputs
        return attention

    def run_batches(
        self, features: EmbeddedCorpus, batches: list[np.ndarray], threads: int, path: str
    ) -> list[list[np.ndarray]]:
        """For each batch of rows, the logits followed by any attention."""
        spec = GraphSpec.of(self.member, self.task, features, path)
        forward_pass = forward_pass_for(spec)
        shapes = {name: tuple(weight.shape) for name, weight in self.weights.items()}
        if shapes != forward_pass.shapes:
            raise InputError(
                f"The weights of {self.member.name} do not fit its settings. Copy the run again, "
                "and load any plug-in as it was in training."
            )
        if path not in self.tensors:
            self.tensors[path] = [tf.constant(self.weights[name]) for name in forward_pass.shapes]
        weights = self.tensors[path]
        make_batch = BatchMaker(features, self.tuned_words)

        def pack(rows: np.ndarray) -> StepInputs:
            return forward_pass.pack(make_batch(rows))

        if path == "packed" and threads > 1 and len(batches) > 1:
            with ThreadPoolExecutor(threads) as pool:
                return list(pool.map(lambda rows: forward_pass.run(weights, pack(rows)), batches))
        return [forward_pass.run(weights, inputs) for inputs in prefetch(pack, batches, path)]


def tensorboard_events(
    member: Member, task: Task, features: EmbeddedCorpus, history: list[dict[str, float]]
) -> bytes:
    """The content of a TensorBoard file with a network's graph and a fit's learning curves."""

    def graph_on(path: str) -> tf.Graph:
        spec = GraphSpec.of(member, task, features, path)
        return forward_pass_for(spec).traced_forward.graph

    graph = on_best_path(mixed_precision=False, work=graph_on)
    events = [
        tf.compat.v1.Event(file_version="brain.Event:2"),
        tf.compat.v1.Event(graph_def=graph.as_graph_def().SerializeToString()),
    ]
    for epoch, figures in enumerate(history, 1):
        summary = tf.compat.v1.Summary()
        for tag, value in figures.items():
            summary.value.add(tag=tag, simple_value=value)
        events.append(tf.compat.v1.Event(step=epoch, wall_time=time.time(), summary=summary))

    # TensorFlow writes this format only to a file, and only the parent process writes to a run.
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "events"
        with tf.io.TFRecordWriter(str(file)) as writer:
            for event in events:
                writer.write(event.SerializeToString())
        return file.read_bytes()
'''

FILES["quora_han/models/neural/layers.py"] = r'''
"""The layers of our networks, which work on a batch without padding.

A batch lays its *items* end to end, and lengths say which *segment* each belongs to. The items are
words in sentences, sentences in documents, or words in whole texts. Take these two documents:

    "Cats purr. Dogs bark too."    "Cats nap."

Their `Batch` holds each distinct word's vector once, and then only small arrays of integers:

    vectors     (6, dim)           a row each for cats, purr, dogs, bark, too and nap
    words       [0 1 2 3 4 0 5]    each word's row in `vectors`
    sentences   [2 3 2]            the words in each sentence
    documents   [2 1]              the sentences in each document
    texts       [5 2]              the words in each document

The lengths [2 3 2] give the words the *segment ids* [0 0 1 1 1 2 2]. Summing the words' states
(7, dim) by those ids gives one vector for each sentence, (3, dim). Those are in turn the items of
the segments [2 1], and summing again gives one vector for each document, (2, dim).

So there is no mask: a sum, a softmax or a maximum sees only its own segment's items, and a text's
score cannot depend on the other texts in its batch. No segment is ever empty.
"""

from collections.abc import Callable
from itertools import islice
from typing import Literal, NamedTuple

import numpy as np

from quora_han.core.errors import unused_name
from quora_han.core.ragged import positions_within, segment_ids
from quora_han.core.settings import Member
from quora_han.data.corpus import Corpus
from quora_han.models.features import CORRECTION_SCALE, Batch
from quora_han.models.neural.backend import Tensor, keras, tf

# The field of a `Batch` that holds the lengths of a layer's segments.
SegmentKind = Literal["sentences", "documents", "texts"]
# What a function under `tf.custom_gradient` returns: its value, and how to find its gradient.
WithGradient = tuple[Tensor, Callable[[Tensor], Tensor]]


class Segments(NamedTuple):
    """Which items belong together."""

    lengths: Tensor  # (segments,): the number of items in each.
    ids: Tensor  # (items,): the segment of each.


class SeededLayer(keras.layers.Layer):
    """A layer whose weights have fixed names, and can be drawn again from a numpy generator.

    A run stores the weights under those names. Drawing them again lets one traced network serve
    many folds and seeds.
    """

    def __init__(self, name: str) -> None:
        super().__init__(name=name, dtype="float32")
        self.built = True  # A subclass makes its weights in its constructor.

    def named_weights(self) -> dict[str, keras.Variable]:
        """Every weight, those of nested layers too, under a name that Keras will not change."""
        named: dict[str, keras.Variable] = {}
        for weight in self.weights:
            named[unused_name(weight.name, set(named))] = weight
        return named

    def initialise(self, random: np.random.Generator) -> None:
        """Draw the kernels from `random` as Keras would by default. Biases are left alone."""
        for name, weight in self.named_weights().items():
            if name.endswith("recurrent_kernel"):
                weight.assign(orthogonal(random, weight.shape))
            elif name.endswith(("kernel", "context")):
                weight.assign(glorot_uniform(random, weight.shape))


class IndexedLayer(SeededLayer):
    """A layer whose index arithmetic is done in numpy, before the batch goes to TensorFlow.

    `indices(batch)` makes a list of integer arrays. They come back as tensors, in the same order,
    in `call(values, indices, training)`. That leaves the graph little to do but multiply and look
    up, and a GPU never has to stop and tell its host a size.
    """

    def indices(self, batch: Batch) -> list[np.ndarray]:
        """The integer arrays that `call` needs for this batch."""
        raise NotImplementedError


class SegmentLayer(IndexedLayer):
    """A layer that treats each segment on its own.

    Its input has one row for each item. With `reads_word_vectors` the input is the batch's
    `vectors` instead, with one row for each distinct word, so that a product with the layer's
    kernel is computed once for a word, however often the word occurs.
    """

    def __init__(self, name: str, within: SegmentKind, reads_word_vectors: bool = False) -> None:
        super().__init__(name)
        self.within = within
        self.reads_word_vectors = reads_word_vectors

    def segment_lengths(self, batch: Batch) -> np.ndarray:
        """The number of items in each segment: (segments,)."""
        return getattr(batch, self.within)

    def input_rows(self, batch: Batch) -> np.ndarray:
        """Each item's row in this layer's input: (items,)."""
        if self.reads_word_vectors:
            return batch.words
        return np.arange(self.segment_lengths(batch).sum())


class Dense(SeededLayer):
    """A fully connected layer with no activation.

    Shapes: values (rows, dim) -> (rows, width).
    """

    def __init__(self, name: str, dim: int, width: int) -> None:
        super().__init__(name)
        self.kernel = self.add_weight(shape=(dim, width), name="kernel")
        self.bias = self.add_weight(shape=(width,), initializer="zeros", name="bias")

    def call(self, values: Tensor) -> Tensor:
        """Multiply by the kernel, and add the bias."""
        return tf.nn.bias_add(tf.matmul(values, self.kernel), self.bias)


class Pooling(SegmentLayer):
    """One vector for each segment: by attention, the mean or the maximum, as `pooling` says.

    Attention is that of Yang et al. (2016). For the states h_t of one segment's items:

        u_t     = activation(h_t W + b)
        alpha_t = softmax over t of (u_t . context)
        pooled  = sum over t of alpha_t h_t

    Shapes: states (items, dim) -> pooled (segments, width) and alpha (items,). The width is `dim`
    for each kind of pooling, so "attention+max" doubles it. Without attention, alpha is None.
    """

    def __init__(self, name: str, within: SegmentKind, dim: int, member: Member) -> None:
        super().__init__(name, within)
        self.kinds = member.pooling.split("+")
        self.width = dim * len(self.kinds)
        if "attention" in self.kinds:
            self.context = self.add_weight(shape=(member.attention_units, 1), name="context")
            self.project = Dense("project", dim, member.attention_units)
            self.activation = keras.activations.get(member.attention_activation)

    def indices(self, batch: Batch) -> list[np.ndarray]:
        """The two fields of `Segments`."""
        lengths = self.segment_lengths(batch)
        return [lengths, segment_ids(lengths)]

    def call(
        self, states: Tensor, indices: list[Tensor], training: bool
    ) -> tuple[Tensor, Tensor | None]:
        """Return the pooled vectors, and the attention weights if there are any."""
        segments = Segments(*indices)
        pooled = []
        alpha = None
        if "attention" in self.kinds:
            hidden = self.activation(self.project(states))
            scores = tf.matmul(hidden, self.context)[:, 0]
            alpha = segment_softmax(scores, segments)
            pooled.append(segment_sum(alpha[:, None] * states, segments))
        if "mean" in self.kinds:
            sums = segment_sum(states, segments)
            pooled.append(sums / tf.cast(segments.lengths[:, None], tf.float32))
        if "max" in self.kinds:
            pooled.append(segment_max(states, segments))
        return tf.concat(pooled, 1), alpha


class NgramCnn(SegmentLayer):
    """Convolutions of several widths, with the maximum over each segment and a ReLU (Kim 2014).

    One window starts at each item, and reads zeros past its segment's end. So a segment may be
    shorter than a window, and no window is all padding.

    A *tap* is one position of one convolution: the widths (1, 2, 3) have six, which read 0, 0, 1,
    0, 1 and 2 items ahead. Every row of the input is multiplied by every tap in one product. A
    window's value is then a sum of look-ups in that product, one for each of its taps.

    Shapes: values (rows, dim) -> (segments, width), where width is len(widths) * filters.
    """

    def __init__(
        self,
        name: str,
        within: SegmentKind,
        dim: int,
        widths: tuple[int, ...],
        filters: int,
        reads_word_vectors: bool = False,
    ) -> None:
        super().__init__(name, within, reads_word_vectors)
        self.widths = widths
        self.filters = filters
        self.taps = sum(widths)
        self.width = len(widths) * filters
        self.kernel = self.add_weight(shape=(dim, self.taps * filters), name="kernel")
        self.bias = self.add_weight(shape=(self.width,), initializer="zeros", name="bias")

    def indices(self, batch: Batch) -> list[np.ndarray]:
        """The two fields of `Segments`, and each window's look-ups in the product (taps, items)."""
        lengths = self.segment_lengths(batch)
        rows = self.input_rows(batch)
        ahead = positions_within(np.array(self.widths))[:, None]  # (taps, 1)
        items_left = np.repeat(lengths, lengths) - positions_within(lengths)  # (items,)
        rows_ahead = rows.take(np.arange(len(rows)) + ahead, mode="clip")  # (taps, items)
        # `call` puts a row of zeros first, which is what a tap reads past its segment's end.
        rows_read = np.where(ahead < items_left, rows_ahead + 1, 0)
        lookups = rows_read * self.taps + np.arange(self.taps)[:, None]
        return [lengths, segment_ids(lengths), lookups]

    def call(self, values: Tensor, indices: list[Tensor], training: bool) -> Tensor:
        """Return each filter's largest response in each segment."""
        lengths, ids, lookups = indices
        segments = Segments(lengths, ids)
        products = tf.matmul(with_zero_row(values), self.kernel)  # (1 + rows, taps * filters)
        terms = take(tf.reshape(products, [-1, self.filters]), lookups)  # (taps, items, filters)
        taps = iter(tf.unstack(terms, self.taps))
        pooled = []
        for width in self.widths:
            windows = tf.add_n(list(islice(taps, width)))  # (items, filters)
            pooled.append(segment_max(windows, segments))
        # The bias and the ReLU do not change which window is largest, so they can come last.
        return tf.nn.relu(tf.concat(pooled, 1) + self.bias)


class VectorCorrection(IndexedLayer):
    """Fine-tunes the commonest words, by a change of low rank to their frozen vectors.

    Each of `tuned_words` words has a trainable code of `tuned_rank` numbers, which starts at zero.
    A kernel that all share turns the code into a correction. Other words keep their vectors.
    The code is scaled down first: Adam moves a rare word's code as fast as any other weight, and
    the network would otherwise learn the training labels by heart.

    Shapes: vectors (distinct words, dim) -> the same.
    """

    def __init__(self, member: Member, dim: int) -> None:
        super().__init__("correction")
        codes_shape = (member.tuned_words, member.tuned_rank)
        self.codes = self.add_weight(shape=codes_shape, initializer="zeros", name="codes")
        self.kernel = self.add_weight(shape=(member.tuned_rank, dim), name="kernel")

    def indices(self, batch: Batch) -> list[np.ndarray]:
        """The number of each distinct word's code, from 1, or 0 for a word that is not tuned."""
        return [batch.tuned_rows]

    def call(self, vectors: Tensor, indices: list[Tensor], training: bool) -> Tensor:
        """Return the corrected vectors."""
        [tuned_rows] = indices
        codes = take(with_zero_row(self.codes), tuned_rows)
        return vectors + tf.matmul(CORRECTION_SCALE * codes, self.kernel)


def commonest_words(corpus: Corpus, rows: np.ndarray, limit: int) -> list[str]:
    """The words for `VectorCorrection` to tune: up to `limit` of the commonest in these rows."""
    tokens, _, _ = corpus.select(rows)
    counts = np.bincount(tokens)
    counts[0] = 0  # Token 0 stands in for a text without words.
    commonest = np.argsort(-counts, kind="stable")[:limit]
    return [corpus.vocabulary[token] for token in commonest[counts[commonest] > 0]]


def glorot_uniform(random: np.random.Generator, shape: tuple[int, int]) -> np.ndarray:
    """A random kernel by Keras' default for all but recurrent ones (Glorot and Bengio 2010)."""
    limit = np.sqrt(6 / sum(shape))
    return random.uniform(-limit, limit, shape).astype(np.float32)


def orthogonal(random: np.random.Generator, shape: tuple[int, int]) -> np.ndarray:
    """A random kernel with orthonormal rows, which is Keras' default for a recurrent one."""
    rows, columns = shape
    basis, triangle = np.linalg.qr(random.normal(size=(columns, rows)))
    return (basis * np.sign(np.diag(triangle))).astype(np.float32).T


def with_zero_row(values: Tensor) -> Tensor:
    """Put a row of zeros first, for index 0 to look up: (rows, dim) -> (1 + rows, dim)."""
    return tf.pad(values, [[1, 0], [0, 0]])


def segment_softmax(scores: Tensor, segments: Segments) -> Tensor:
    """A softmax within each segment: (items,) -> (items,)."""
    # Subtracting each segment's largest score changes no result, and keeps `exp` from overflowing.
    largest = tf.stop_gradient(take(segment_max(scores, segments), segments.ids))
    weights = tf.exp(scores - largest)
    return weights / take(segment_sum(weights, segments), segments.ids)


# TensorFlow has the next three operations, but its own gradients for them are slower on a CPU, and
# make a GPU wait for its host. In these, `d_x` is the gradient of the loss with respect to `x`.


def take(values: Tensor, rows: Tensor) -> Tensor:
    """`values[rows]`, where `rows` may have any shape and may repeat a row."""

    def gradient(d_taken: Tensor) -> Tensor:
        return tf.math.unsorted_segment_sum(d_taken, rows, tf.shape(values)[0])

    @tf.custom_gradient
    def gather(values: Tensor) -> WithGradient:
        return tf.gather(values, rows), gradient

    return gather(values)


def segment_sum(values: Tensor, segments: Segments) -> Tensor:
    """The sum within each segment: (items, ...) -> (segments, ...)."""

    def gradient(d_sums: Tensor) -> Tensor:
        return tf.gather(d_sums, segments.ids)

    @tf.custom_gradient
    def total(values: Tensor) -> WithGradient:
        sums = tf.math.unsorted_segment_sum(values, segments.ids, tf.size(segments.lengths))
        return sums, gradient

    return total(values)


def segment_max(values: Tensor, segments: Segments) -> Tensor:
    """The maximum within each segment: (items, ...) -> (segments, ...)."""

    @tf.custom_gradient
    def largest(values: Tensor) -> WithGradient:
        maxima = tf.math.unsorted_segment_max(values, segments.ids, tf.size(segments.lengths))

        def gradient(d_maxima: Tensor) -> Tensor:
            # The items that tie for a maximum share its gradient equally.
            winners = tf.cast(tf.equal(values, tf.gather(maxima, segments.ids)), tf.float32)
            shares = d_maxima / segment_sum(winners, segments)
            return winners * tf.gather(shares, segments.ids)

        return maxima, gradient

    return largest(values)
'''

FILES["quora_han/models/neural/learner.py"] = r'''
"""The networks over word vectors, as learners: the HAN, the flat RNN and a plug-in's network.

TensorFlow is imported only when a network fits or predicts, and ONNX only when one is exported.
"""

import math
from functools import partial

import numpy as np

from quora_han.models.devices import TENSORFLOW
from quora_han.models.features import EmbeddedCorpus, Texts
from quora_han.models.learner import (
    FitInputs,
    FitResult,
    Learner,
    Parts,
    Predictor,
    SearchRanges,
    Weights,
)


class NetworkLearner(Learner[EmbeddedCorpus]):
    """What all networks share. They read word vectors, and TensorFlow trains them in batches."""

    uses_vectors = True
    gpu_library = TENSORFLOW
    can_be_student = True

    def prepare(self, texts: Texts) -> EmbeddedCorpus:
        """Tokenise the texts, and look up a vector for each distinct word."""
        return texts.embedded(self.member)

    def steps(self, rows: int) -> int:
        """A step is one batch."""
        return math.ceil(rows / self.member.batch_size) * self.member.epochs

    def fit(self, features: EmbeddedCorpus, fitting: FitInputs) -> FitResult:
        """Train the network on the fastest compute path that works in this process."""
        # A process imports TensorFlow only once, so that must not count as every job's set-up.
        fitting.step_budget.begin()
        from quora_han.models.neural.backend import on_best_path
        from quora_han.models.neural.fit import fit_network

        fit_on_path = partial(fit_network, self, features, fitting)
        return on_best_path(self.member.mixed_precision, fit_on_path)

    def load(self, weights: Weights) -> Predictor[EmbeddedCorpus]:
        """The network with these weights."""
        from quora_han.models.neural.fit import NetworkPredictor

        return NetworkPredictor(self.member, self.task, weights)

    def tensorboard_events(
        self, features: EmbeddedCorpus, history: list[dict[str, float]]
    ) -> bytes:
        """The network's graph and its learning curves."""
        from quora_han.models.neural.fit import tensorboard_events

        return tensorboard_events(self.member, self.task, features, history)

    def search_ranges(self) -> SearchRanges:
        """How the network trains, and the size and cell of its recurrent layers."""
        return {
            "learning_rate": (3e-4, 1e-2),
            "epochs": (2, 8),
            "units": (32, 128),
            "dropout": (0.0, 0.5),
            "spatial_dropout": (0.0, 0.5),
            "positive_weight": (1.0, 4.0),
            "cell": ["gru", "lstm"],
        }


class HanLearner(NetworkLearner):
    """`model=han`: an RNN and attention over each sentence's words, then over the sentences."""

    exported_kind = "networks"

    def attention_gaps(self) -> list[str] | None:
        """The features that reach the last layer without passing through the attention."""
        if "attention" not in self.member.pooling:
            return None
        gaps = []
        if self.member.cnn != "none":
            gaps.append("a CNN branch")
        if "max" in self.member.pooling:
            gaps.append("max pooling")
        if self.member.count_features:
            gaps.append("count features")
        return gaps

    def exported_parts(self, models: list[Weights], float_type: type[np.floating]) -> Parts:
        """ONNX graphs that hold all the models. Their weights stay in float32."""
        from quora_han.models.neural.export import encode_han, network_parts

        return network_parts(encode_han, self.member, models, self.texts_per_row)


class FlatLearner(NetworkLearner):
    """`model=flat`: one RNN over the whole text, with no sentences and no attention."""

    exported_kind = "networks"

    def exported_parts(self, models: list[Weights], float_type: type[np.floating]) -> Parts:
        """ONNX graphs that hold all the models. Their weights stay in float32."""
        from quora_han.models.neural.export import encode_flat, network_parts

        return network_parts(encode_flat, self.member, models, self.texts_per_row)


class PluginNetworkLearner(NetworkLearner):
    """A network that a plug-in added with `quora_han.add_network`."""

    def check_exportable(self) -> None:
        """Always refuse, because only the plug-in's code can build the network."""
        remedy = "Let it teach a HAN with `train --teacher RUN`"
        raise self.plugin_code_error(f"network {self.member.model}", remedy)
'''

FILES["quora_han/models/neural/networks.py"] = r'''
"""The Hierarchical Attention Network, and the other networks over word vectors.

Every network has the same outline:

    word vectors -> one or two branches -> their features, side by side -> a dense layer -> logits

`Han` is the branch that the project is named for. `FlatRnn` or a plug-in's model can take its
place, `CnnBranch` can run beside it, and `Network` is the outline. Nothing here needs a mask,
because a batch has no padding: `layers` shows how it is laid out.
"""

import random as python_random
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np

from quora_han.core.errors import RunError
from quora_han.core.plugins import AddedPart
from quora_han.core.ragged import segment_ids
from quora_han.core.settings import ADDED_PARTS, Member
from quora_han.models.features import COUNT_FEATURES, Batch
from quora_han.models.neural.backend import BUILD_LOCK, Tensor, keras, tf
from quora_han.models.neural.layers import (
    Dense,
    IndexedLayer,
    NgramCnn,
    Pooling,
    SeededLayer,
    SegmentKind,
    VectorCorrection,
    take,
    with_zero_row,
)
from quora_han.models.neural.recurrent import BiRnn

# Each is added to a step's seed, so that the two kinds of dropout draw different random numbers.
SPATIAL_DROPOUT_SALT = 3
FEATURE_DROPOUT_SALT = 4
# A pair's features are u, v, |u - v| and u * v, as in InferSent (Conneau et al. 2017).
PAIR_PARTS = 4

# What a network needs of a batch besides its word vectors, by the name of the layer that reads it.
BatchArrays = dict[str, list[np.ndarray]]
BatchTensors = dict[str, list[Tensor]]
# `apply(layer, values)` calls a layer with its own indices for the current batch.
Apply = Callable[[IndexedLayer, Tensor], Any]


class Branch(ABC):
    """A way to turn a batch's word vectors into one row of features for each document."""

    layers: list[IndexedLayer]  # In the order in which their weights are drawn.
    width: int  # The number of features.

    @abstractmethod
    def encode(self, vectors: Tensor, apply: Apply) -> tuple[Tensor, list[Tensor]]:
        """Shapes: vectors (distinct words, dim) -> features (documents, width), and attention.

        The attention is the weights of the words (words,) and of the sentences (sentences,), or an
        empty list for a branch that has none.
        """


class Han(Branch):
    """The Hierarchical Attention Network (Yang et al. 2016).

    A document is read in two levels, each a bidirectional RNN and then attention. The first level
    makes a vector of each sentence from its words. The second makes a vector of the document from
    its sentences. The attention weights say which words and sentences counted.
    """

    def __init__(self, member: Member, dim: int, path: str) -> None:
        state_dim = 2 * member.units  # The forward and the backward state, side by side.
        self.word_encoder = BiRnn(
            "word_states", "sentences", dim, member, path, reads_word_vectors=True
        )
        self.word_attention = Pooling("word_attention", "sentences", state_dim, member)
        sentence_dim = self.word_attention.width
        self.sentence_encoder = BiRnn("sentence_states", "documents", sentence_dim, member, path)
        self.sentence_attention = Pooling("sentence_attention", "documents", state_dim, member)
        self.layers = [
            self.word_encoder,
            self.word_attention,
            self.sentence_encoder,
            self.sentence_attention,
        ]
        self.width = self.sentence_attention.width

    def encode(self, vectors: Tensor, apply: Apply) -> tuple[Tensor, list[Tensor]]:
        """Read the words of each sentence, and then the sentences of each document."""
        # The word encoder. h_it is the state of word t in sentence i: (words, 2 * units).
        word_states = apply(self.word_encoder, vectors)
        # Word attention. s_i = sum over t of alpha_it h_it: (sentences, width).
        sentences, word_alpha = apply(self.word_attention, word_states)

        # The sentences already lie in their documents' order, so gathering them moves nothing.
        # This only gives the step a name in TensorBoard's graph.
        sentences = tf.identity(sentences, "gather")

        # The sentence encoder. h_i is the state of sentence i: (sentences, 2 * units).
        sentence_states = apply(self.sentence_encoder, sentences)
        # Sentence attention. v = sum over i of alpha_i h_i: (documents, width).
        documents, sentence_alpha = apply(self.sentence_attention, sentence_states)

        if word_alpha is None:  # The `pooling` setting chose the mean or the maximum.
            return documents, []
        return documents, [word_alpha, sentence_alpha]


class FlatRnn(Branch):
    """A reference model in the style of the contest's first place, which ignores sentences.

    It is one bidirectional RNN over the whole text, a convolution of width 1, and the maximum.
    """

    def __init__(self, member: Member, dim: int, path: str) -> None:
        self.rnn = BiRnn("word_states", "texts", dim, member, path, reads_word_vectors=True)
        self.cnn = NgramCnn("state_cnn", "texts", 2 * member.units, (1,), member.cnn_filters)
        self.layers = [self.rnn, self.cnn]
        self.width = self.cnn.width

    def encode(self, vectors: Tensor, apply: Apply) -> tuple[Tensor, list[Tensor]]:
        """Read all the words of each document as one sequence."""
        word_states = apply(self.rnn, vectors)  # (words, 2 * units)
        return apply(self.cnn, word_states), []


class CnnBranch(Branch):
    """Convolutions over the word vectors, which find short phrases wherever they stand.

    With `cnn="document"` one CNN reads the whole text. With `cnn="hierarchical"` one reads the
    words of each sentence, and another reads the sentences of each document.
    """

    def __init__(self, member: Member, dim: int) -> None:
        widths = member.cnn_widths
        filters = member.cnn_filters
        within: SegmentKind = "texts" if member.cnn == "document" else "sentences"
        word_cnn = NgramCnn("word_cnn", within, dim, widths, filters, reads_word_vectors=True)
        self.layers = [word_cnn]
        if member.cnn == "hierarchical":
            sentence_cnn = NgramCnn("sentence_cnn", "documents", word_cnn.width, widths, filters)
            self.layers.append(sentence_cnn)
        self.width = word_cnn.width

    def encode(self, vectors: Tensor, apply: Apply) -> tuple[Tensor, list[Tensor]]:
        """Apply the one or two CNNs in turn."""
        features = vectors
        for cnn in self.layers:
            features = apply(cnn, features)
        return features, []


class PluginBranch(Branch):
    """A network that a user added with `quora_han.add_network`."""

    def __init__(self, member: Member, dim: int) -> None:
        self.model = PaddedModel(member, dim)
        self.layers = [self.model]
        self.width = self.model.width

    def encode(self, vectors: Tensor, apply: Apply) -> tuple[Tensor, list[Tensor]]:
        """Apply the user's model."""
        return apply(self.model, vectors), []


def make_branches(member: Member, dim: int, path: str) -> list[Branch]:
    """The branches that a member's `model` and `cnn` settings ask for."""
    branches: list[Branch]
    if member.model == "han":
        branches = [Han(member, dim, path)]
    elif member.model == "flat":
        branches = [FlatRnn(member, dim, path)]
    else:
        return [PluginBranch(member, dim)]
    if member.cnn != "none":
        branches.append(CnnBranch(member, dim))
    return branches


class Network(keras.layers.Layer):
    """A member's whole network: fine-tuned vectors, its branches, dropout, and the last layer.

    `dim` is the width of a word vector, `outputs` the number of logits, and `path` a compute path.
    Both texts of a pair pass through the same branches, and the last layer compares the results.
    A batch takes two steps: `batch_arrays` works out its indices in numpy, and `call` takes those
    as tensors.
    """

    def __init__(
        self, member: Member, dim: int, outputs: int, path: str, texts_per_row: int = 1
    ) -> None:
        super().__init__(name=member.model, dtype="float32")
        self.member = member
        self.dim = dim
        self.compute_path = path
        self.reads_pairs = texts_per_row > 1

        indexed_layers: list[IndexedLayer] = []
        if member.tuned_words:
            self.correction = VectorCorrection(member, dim)
            indexed_layers.append(self.correction)
        self.branches = make_branches(member, dim, path)
        for branch in self.branches:
            indexed_layers += branch.layers
        # A branch is not a Keras layer, so this attribute is how Keras finds the branches' weights.
        self.indexed_layers = indexed_layers

        width = sum(branch.width for branch in self.branches)
        if member.count_features:
            width += COUNT_FEATURES
        self.text_width = width
        if self.reads_pairs:
            width *= PAIR_PARTS
        self.classification = Dense("classification", width, outputs)
        self.built = True
        self.values_as_built = self.weight_values()

    def batch_arrays(self, batch: Batch, training: bool) -> BatchArrays:
        """All that `call` needs of a batch, besides its word vectors."""
        arrays = {"counts": [batch.counts]}
        if training and self.member.spatial_dropout:
            # Each text draws a dropout mask, but a word has only one row in the batch's vectors.
            # So a word takes the mask of the first text that has it.
            _, first_use = np.unique(batch.words, return_index=True)
            arrays["spatial_dropout"] = [segment_ids(batch.texts)[first_use]]
        for layer in self.indexed_layers:
            arrays[layer.name] = layer.indices(batch)
        return arrays

    def call(
        self, vectors: Tensor, tensors: BatchTensors, seed: Tensor | None = None
    ) -> list[Tensor]:
        """Shapes: vectors (distinct words, dim) -> the logits (rows, outputs), then attention.

        `tensors` holds the result of `batch_arrays`. A `seed` means training, and so dropout.
        """
        member = self.member
        training = seed is not None
        [counts] = tensors["counts"]  # (documents, COUNT_FEATURES)

        def apply(layer: IndexedLayer, values: Tensor) -> Any:
            return layer(values, tensors[layer.name], training=training)

        if member.tuned_words:
            vectors = apply(self.correction, vectors)
        if "spatial_dropout" in tensors:
            [first_texts] = tensors["spatial_dropout"]
            shape = [tf.shape(counts)[0], self.dim]
            masks = dropout_mask(member.spatial_dropout, shape, seed, SPATIAL_DROPOUT_SALT)
            vectors *= tf.gather(masks, first_texts)

        branch_features = []
        attention = []
        for branch in self.branches:
            encoded, branch_attention = branch.encode(vectors, apply)
            branch_features.append(encoded)
            attention += branch_attention
        features = tf.concat(branch_features, 1)

        if training and member.dropout:
            features *= dropout_mask(member.dropout, tf.shape(features), seed, FEATURE_DROPOUT_SALT)
        if member.count_features:
            features = tf.concat([features, counts], 1)
        if self.reads_pairs:
            first, second = tf.split(tf.reshape(features, [-1, 2 * self.text_width]), 2, axis=1)
            features = tf.concat([first, second, tf.abs(first - second), first * second], 1)
        return [self.classification(features), *attention]

    def seeded_layers(self) -> list[SeededLayer]:
        """All the layers, in the order in which their weights are drawn."""
        return [*self.indexed_layers, self.classification]

    def named_weights(self) -> dict[str, keras.Variable]:
        """Every weight by the name that a run stores it under, such as "word_attention.context"."""
        return {
            f"{layer.name}.{name}": weight
            for layer in self.seeded_layers()
            for name, weight in layer.named_weights().items()
        }

    def weight_values(self) -> dict[str, np.ndarray]:
        """A copy of every weight's value, by name."""
        return {name: weight.numpy() for name, weight in self.named_weights().items()}

    def initialise(self, random: np.random.Generator) -> None:
        """Forget all training: put the biases back as they were built, and draw new kernels."""
        for name, weight in self.named_weights().items():
            weight.assign(self.values_as_built[name])
        for layer in self.seeded_layers():
            layer.initialise(random)


def dropout_mask(rate: float, shape: Tensor, seed: Tensor, salt: int) -> Tensor:
    """An array of this shape that is 0 with probability `rate`, and 1 / (1 - rate) elsewhere.

    It depends on `seed` and `salt` alone, so a job's result does not depend on what its process ran
    before. The seed is two int64s, which arrive as four int32s (see `engine.InputLayout`).
    """
    with tf.device("CPU"):  # The GPU's generator reads its seed on the host.
        seed = tf.bitcast(tf.reshape(seed, [2, 2]), tf.int64) + tf.constant([salt, 0], tf.int64)
    draws = tf.raw_ops.StatelessRandomUniform(shape=shape, seed=seed)
    return tf.cast(draws >= rate, tf.float32) * (1 / (1 - rate))


class PaddedModel(IndexedLayer):
    """Runs a plug-in's network, which is ordinary Keras over padded word vectors and a mask.

    Shapes: vectors (distinct words, dim) -> (documents, width). The plug-in is given vectors
    (documents, longest text, dim), and a mask (documents, longest text) that is false on padding.
    """

    def __init__(self, member: Member, dim: int) -> None:
        super().__init__("own")
        self.plugin = ADDED_PARTS["model"][member.model].of(member)
        self.dim = dim
        self.model = build_plugin_model(self.plugin, dim, seed=0)
        check_plugin_model(member.model, self.model, dim)
        self.width = self.model.output.shape[1]

    def initialise(self, random: np.random.Generator) -> None:
        """Copy the weights, and the dropout layers' seeds, from a newly built model.

        The plug-in chose its own initialisers, so only building it again can draw from them.
        """
        fresh = build_plugin_model(self.plugin, self.dim, seed=int(random.integers(2**32)))
        for variable, value in zip(self.model.variables, fresh.variables, strict=True):
            variable.assign(value)

    def indices(self, batch: Batch) -> list[np.ndarray]:
        """Each word's row in the vectors, from 1, and 0 on padding: (documents, longest text)."""
        is_word = np.arange(batch.texts.max()) < batch.texts[:, None]
        rows = np.zeros(is_word.shape, int)
        rows[is_word] = batch.words + 1
        return [rows]

    def call(self, vectors: Tensor, indices: list[Tensor], training: bool) -> Tensor:
        """Pad the texts with vectors of zeros, and return the plug-in's features."""
        [rows] = indices
        padded = take(with_zero_row(vectors), rows)
        return tf.cast(self.model([padded, rows > 0], training=training), tf.float32)


def build_plugin_model(plugin: AddedPart, dim: int, seed: int) -> keras.Model:
    """Build a plug-in's network, with weights that depend on `seed` alone.

    Keras takes its layers' seeds from Python's global generator. So that is seeded for the moment,
    and then put back as the user's program left it.
    """
    with BUILD_LOCK:
        state = python_random.getstate()
        python_random.seed(seed)
        try:
            vectors = keras.Input((None, dim))
            mask = keras.Input((None,), dtype="bool")
            return keras.Model([vectors, mask], plugin(vectors, mask))
        finally:
            python_random.setstate(state)


def check_plugin_model(name: str, model: keras.Model, dim: int) -> None:
    """Refuse a plug-in's network that does not pool, could not be saved, or reads its padding.

    The check changes the model's weights. They are drawn again before it trains.
    """
    shape = list(getattr(model.output, "shape", []))
    if len(shape) != 2 or shape[1] is None:
        raise RunError(f"The network {name} must return one tensor of (texts, features). Pool it.")

    # Biases start at zero, where padding might pass through a layer without a trace.
    random = np.random.default_rng(0)
    for weight in model.trainable_weights:
        weight.assign_add(random.normal(0, 0.1, weight.shape).astype(weight.dtype))

    texts = random.normal(0, 0.5, (16, 8, dim)).astype(np.float32)  # 16 texts of 8 words.
    with tf.GradientTape() as tape:
        unpadded_features = model([texts, texts.any(axis=2)])
    used = {id(variable) for variable in tape.watched_variables()}
    held = {id(variable.value) for variable in model.variables}
    if not used <= held:
        raise RunError(
            f"The network {name} uses a variable that none of its layers holds, which could not "
            "be saved. Make it with add_weight, and keep nested layers in attributes."
        )

    padded = np.pad(texts, [(0, 0), (0, 8), (0, 0)])
    padded_features = model([padded, padded.any(axis=2)])
    if not np.allclose(unpadded_features, padded_features, rtol=1e-2, atol=2e-3):
        raise RunError(
            f"The network {name} reads its padding, so a text's score would depend on its batch. "
            "Pass mask=mask to recurrent and attention layers, and zero the padding before a "
            "convolution or a pooling: states * ops.expand_dims(ops.cast(mask, 'float32'), -1)."
        )
'''

FILES["quora_han/models/neural/probe.py"] = r'''
"""Finds out whether TensorFlow can train on this process's GPU.

A matrix product proves little: it passes without cuDNN, and without the libdevice with which
TensorFlow compiles an optimiser's arithmetic. So the probe is a step of a small HAN with a CNN.
"""

from functools import cache

import numpy as np

from quora_han.core.config import DataShape, load_settings, resolve_member
from quora_han.models.features import COUNT_FEATURES, Batch
from quora_han.models.neural import backend
from quora_han.models.neural.backend import tf
from quora_han.models.neural.engine import GraphSpec, Trainer
from quora_han.tasks.binary import Binary

PROBE_WIDTH = 8  # Of the word vectors, and of each layer.
PROBE_WORDS = 50
PROBE_DOCUMENTS = 32


@cache
def tensorflow_gpu_fault() -> str:
    """Say why TensorFlow cannot train on a GPU here, or return "" if it can."""
    name = f"TensorFlow {tf.__version__}"
    if backend.has_gpu():
        path = backend.on_best_path(mixed_precision=True, work=take_step)
        return (
            f"{name} fails on the GPU: {backend.FAILED_PATHS['plain']}" if path == "packed" else ""
        )
    if not tf.test.is_built_with_cuda():
        return f"this {name} was built without CUDA"
    cuda = tf.sysconfig.get_build_info().get("cuda_version") or 12
    return f"{name} cannot load the CUDA {cuda} libraries or driver that it needs"


def take_step(path: str) -> str:
    """Train a small network for one step on a compute path, and return the path."""
    settings = load_settings("standard", units=PROBE_WIDTH, attention_units=PROBE_WIDTH)
    member = resolve_member("probe", settings, DataShape(rows=1000), {})
    spec = GraphSpec(member, Binary(), PROBE_WIDTH, path)
    with backend.BUILD_LOCK:
        trainer = Trainer(spec)
    random = np.random.default_rng(0)
    trainer.start(random)
    batch = made_up_batch(random)
    labels = random.integers(2, size=(len(batch.documents), 1))
    trainer.step(trainer.pack(batch, labels, seed=(0, 0)), member.learning_rate)
    trainer.loss_sum.numpy()  # A GPU reports a fault only when its result is fetched.
    return path


def made_up_batch(random: np.random.Generator) -> Batch:
    """Short documents of unequal lengths, as a real batch has."""
    documents = random.integers(1, 4, PROBE_DOCUMENTS)
    sentences = random.integers(1, 20, documents.sum())
    return Batch(
        vectors=random.standard_normal((PROBE_WORDS, PROBE_WIDTH), np.float32),
        tuned_rows=np.zeros(PROBE_WORDS, int),
        words=random.integers(PROBE_WORDS, size=sentences.sum()),
        sentences=sentences,
        documents=documents,
        texts=np.add.reduceat(sentences, documents.cumsum() - documents),
        counts=np.zeros((PROBE_DOCUMENTS, COUNT_FEATURES), np.float32),
    )
'''

FILES["quora_han/models/neural/recurrent.py"] = r'''
"""A bidirectional GRU or LSTM, in one form for a CPU and another for a GPU.

The two forms share their weights, whose layout and equations are those of Keras and cuDNN.

On a CPU the segments are *packed*. They advance together, longest first, and each drops out when
it ends, so no work is done on padding. The segments [a b], [c d e] and [f] take three steps:

    step 0:  c a f
    step 1:  d b         the packed order is c a f d b e, and the step sizes are [3 2 1]
    step 2:  e

The segments that are still running are always the first rows of the state, so a step only has to
cut the state short. The gradient of this loop is written by hand, because the automatic one spends
more time saving and slicing tensors than on arithmetic.

On a GPU the segments are *padded* for Keras' own layers, which can use cuDNN. They run in a few
groups of similar length, so that little of the work is padding.

Throughout, `d_x` is the gradient of the loss with respect to `x`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from quora_han.core.ragged import offsets_of, positions_within, segment_ids
from quora_han.core.settings import Member
from quora_han.models.features import Batch
from quora_han.models.neural.backend import Tensor, keras, tf
from quora_han.models.neural.layers import SegmentKind, SegmentLayer, WithGradient, take

# On a GPU, a batch runs in this many groups of similar length. Most documents have one sentence,
# so they need fewer groups than words do.
LENGTH_GROUPS = {"sentences": 4, "texts": 4, "documents": 2}

# One tensor for each step of a loop. Their first dimensions differ, as the step sizes do.
StepArray: TypeAlias = tf.TensorArray


class BiRnn(SegmentLayer):
    """A GRU or an LSTM in each direction over each segment.

    Shapes: values (rows, dim) -> (items, 2 * units), each item's forward and backward state.
    The compute path "packed" uses the packed form, and the other three the padded one.
    """

    def __init__(
        self,
        name: str,
        within: SegmentKind,
        dim: int,
        member: Member,
        path: str,
        reads_word_vectors: bool = False,
    ) -> None:
        super().__init__(name, within, reads_word_vectors)
        self.units = member.units
        self.is_gru = member.cell == "gru"
        self.is_packed = path == "packed"
        # Keras' layers hold the weights on every path, though the packed form never calls them.
        rnn_class = keras.layers.GRU if self.is_gru else keras.layers.LSTM
        options = {
            "return_sequences": True,
            "use_cudnn": False if path == "plain" else "auto",
            "dtype": "mixed_float16" if path == "mixed" else "float32",
        }
        self.directions = [
            rnn_class(self.units, name="forward", **options),
            rnn_class(self.units, name="backward", **options),
        ]
        for rnn in self.directions:
            rnn.build((None, None, dim))

    def named_weights(self) -> dict[str, keras.Variable]:
        """The weights of both directions, under names such as "forward.kernel"."""
        return {
            f"{rnn.name}.{weight.name}": weight for rnn in self.directions for weight in rnn.weights
        }

    def indices(self, batch: Batch) -> list[np.ndarray]:
        """The forward direction's arrays, and then as many for the backward direction."""
        lengths = self.segment_lengths(batch)
        rows = self.input_rows(batch)
        if self.is_packed:
            return packed_order(lengths, rows)
        return padded_order(lengths, rows, LENGTH_GROUPS[self.within])

    def call(self, values: Tensor, indices: list[Tensor], training: bool) -> Tensor:
        """Run both directions. They differ only in their weights and in the order of the items."""
        half = len(indices) // 2
        states = []
        for rnn, order in zip(self.directions, (indices[:half], indices[half:]), strict=True):
            if self.is_packed:
                states.append(self.run_packed(rnn, values, order, training))
            else:
                states.append(self.run_padded(rnn, values, order))
        return tf.concat(states, 1)

    def run_packed(
        self, rnn: keras.Layer, values: Tensor, order: list[Tensor], training: bool
    ) -> Tensor:
        """One direction's states (items, units), by our own loop over the weights of `rnn`."""
        rows, step_sizes, slots, items = order
        recurrent_kernel = tf.convert_to_tensor(rnn.cell.recurrent_kernel)
        bias = tf.convert_to_tensor(rnn.cell.bias)
        cell: Cell
        if self.is_gru:
            # Keras gives a GRU two rows of biases: for the input terms and for the recurrent ones.
            # They are summed beforehand, except for the candidate's, which the reset gate scales.
            cell = GruCell()
            candidate_bias = bias[1, -self.units :]
            bias = bias[0] + tf.pad(bias[1, : -self.units], [[0, self.units]])
        else:
            cell = LstmCell()
            candidate_bias = tf.zeros([self.units])
        # The input terms do not depend on the state, so one product serves all the steps.
        input_terms = tf.nn.bias_add(tf.matmul(values, rnn.cell.kernel), bias)
        loop = PackedLoop(cell, self.units, rows, step_sizes, training)
        packed_states = loop.run(input_terms, recurrent_kernel, candidate_bias)
        return permute(packed_states, slots, inverse=items)

    def run_padded(self, rnn: keras.Layer, values: Tensor, order: list[Tensor]) -> Tensor:
        """One direction's states (items, units), by calling `rnn` on each group of segments."""
        slots, *groups = order
        padded_states = []
        for rows in groups:
            states = rnn(take(values, rows))  # (segments, steps, units)
            padded_states.append(tf.reshape(states, [-1, self.units]))
        return tf.cast(take(tf.concat(padded_states, 0), slots), tf.float32)


# The padded form, for a GPU.


def padded_order(lengths: np.ndarray, rows: np.ndarray, groups: int) -> list[np.ndarray]:
    """The indices that pad segments in `groups` groups of similar length.

    `lengths` is (segments,), and `rows` (items,) is each item's row in the layer's input. The
    result has 1 + groups arrays for the forward direction, and then as many for the backward one:

    - slots (items,): where each item's state is, once the groups' states are laid end to end;
    - for each group, the row to read at each step (segments in the group, its longest length).

    The backward direction reads each segment reversed, so that padding comes last in both. The
    padded steps read their segment's final item again, and their states are never used. So cuDNN
    needs no mask, and never meets an empty row.
    """
    by_length = np.argsort(lengths, kind="stable")
    widths = padded_widths(lengths[by_length], groups)

    ids = segment_ids(lengths)
    positions = positions_within(lengths)
    first_slots = offsets_of(widths)[np.argsort(by_length)][ids]
    forward = [first_slots + positions]
    backward = [first_slots + lengths[ids] - 1 - positions]

    starts = offsets_of(lengths)[:-1, None]
    for group in np.split(by_length, np.flatnonzero(np.diff(widths)) + 1):
        last = lengths[group, None] - 1
        steps = np.minimum(np.arange(last.max() + 1), last)
        forward.append(rows[starts[group] + steps])
        backward.append(rows[starts[group] + last - steps])

    # The traced graph runs every group. One that this batch does not need is given a single item.
    fillers = [rows[:1, None]] * (1 + groups - len(forward))
    return forward + fillers + backward + fillers


def padded_widths(sorted_lengths: np.ndarray, groups: int) -> np.ndarray:
    """The width that each segment is padded to: the longest length in its group.

    All start in one group. It is cut up to `groups - 1` times, each time where that saves the most
    padding. So the lengths [1 1 2 9] in two groups have the widths [2 2 2 9].
    """
    widths = np.full_like(sorted_lengths, sorted_lengths[-1])
    for _ in range(groups - 1):
        group_starts = np.searchsorted(widths, widths)
        # A cut after a segment narrows it, and those before it in its group, to its own length.
        narrowed = np.arange(len(sorted_lengths)) - group_starts + 1
        cut = np.argmax((widths - sorted_lengths) * narrowed)
        widths[group_starts[cut] : cut + 1] = sorted_lengths[cut]
    return widths


# The packed form, for a CPU.


def packed_order(lengths: np.ndarray, rows: np.ndarray) -> list[np.ndarray]:
    """The indices that pack segments: all first items, longest segment first, then all second ones.

    `lengths` is (segments,), and `rows` (items,) is each item's row in the layer's input. The
    result has four arrays for the forward direction, and then four for the backward one:

    - rows (items,): the rows to read, in packed order;
    - step_sizes (steps,): how many segments are still running at each step;
    - slots (items,): each item's place in the packed order;
    - items (items,): the item at each place, which is the inverse of `slots`.
    """
    ids = segment_ids(lengths)
    ranks = np.argsort(np.argsort(-lengths, kind="stable"))  # The longest segment has rank 0.
    forward_steps = positions_within(lengths)
    backward_steps = lengths[ids] - 1 - forward_steps
    step_sizes = np.bincount(forward_steps)
    indices = []
    for steps in (forward_steps, backward_steps):
        slots = offsets_of(step_sizes)[steps] + ranks[ids]
        items = np.empty_like(ids)
        items[slots] = np.arange(len(slots))
        indices += [rows[items], step_sizes, slots, items]
    return indices


class Cell(ABC):
    """One step of an RNN, and its gradient, without the matrix products.

    Each gate has an input term x (from the item, with the bias) and a recurrent term a (from the
    hidden state h, as h U). The state is a list with h first. Each of these tensors is (running
    segments, units).
    """

    gates: int  # The number of gates, counting the candidate.
    state_parts: int  # The number of tensors in the state.
    saved_parts: int  # The number of tensors that `forward` saves for `backward`.
    has_candidate_bias: bool  # Whether the last gate's recurrent term has a bias of its own.

    @abstractmethod
    def forward(
        self, x: list[Tensor], a: list[Tensor], state: list[Tensor]
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Given each gate's two terms, return the next state and what `backward` will need."""

    @abstractmethod
    def backward(
        self, d_state: list[Tensor], saved: list[Tensor]
    ) -> tuple[Tensor, Tensor, list[Tensor | None]]:
        """Given the gradient of the next state, return d_x, d_a and that of the previous state.

        d_x and d_a have the gates side by side: (running segments, gates * units). The previous
        state's gradient leaves out what reaches h through a, which the caller adds. It is None
        where that leaves nothing.
        """


class GruCell(Cell):
    """The gated recurrent unit (Cho et al. 2014), with the reset gate applied after the product.

    With an update gate z, a reset gate r and a candidate n:

        z  = sigmoid(x_z + a_z)         d_x_z = d_h' (h - n) z (1 - z)      d_a_z = d_x_z
        r  = sigmoid(x_r + a_r)         d_x_r = d_x_n a_n r (1 - r)         d_a_r = d_x_r
        n  = tanh(x_n + r a_n)          d_x_n = d_h' (1 - z) (1 - n^2)      d_a_n = d_x_n r
        h' = n + z (h - n)              d_h   = d_h' z, plus what comes through a
    """

    gates = 3
    state_parts = 1
    saved_parts = 5
    has_candidate_bias = True

    def forward(
        self, x: list[Tensor], a: list[Tensor], state: list[Tensor]
    ) -> tuple[list[Tensor], list[Tensor]]:
        """The equations on the left."""
        x_z, x_r, x_n = x
        a_z, a_r, a_n = a
        [h] = state
        z = tf.sigmoid(x_z + a_z)
        r = tf.sigmoid(x_r + a_r)
        n = tf.tanh(x_n + r * a_n)
        h_minus_n = h - n
        return [n + z * h_minus_n], [z, r, n, h_minus_n, a_n]

    def backward(
        self, d_state: list[Tensor], saved: list[Tensor]
    ) -> tuple[Tensor, Tensor, list[Tensor | None]]:
        """The equations on the right."""
        z, r, n, h_minus_n, a_n = saved
        [d_next_h] = d_state
        d_h = d_next_h * z
        d_x_n = tanh_gradient(n, d_next_h - d_h)
        d_x_z = sigmoid_gradient(z, d_next_h * h_minus_n)
        d_x_r = sigmoid_gradient(r, d_x_n * a_n)
        d_x = tf.concat([d_x_z, d_x_r, d_x_n], 1)
        d_a = tf.concat([d_x_z, d_x_r, d_x_n * r], 1)
        return d_x, d_a, [d_h]


class LstmCell(Cell):
    """Long short-term memory (Hochreiter and Schmidhuber 1997), with a forget gate.

    With input, forget and output gates i, f and o, a candidate g and a memory c:

        i  = sigmoid(x_i + a_i)         d_x_i = d_c' g i (1 - i)
        f  = sigmoid(x_f + a_f)         d_x_f = d_c' c f (1 - f)
        g  = tanh(x_g + a_g)            d_x_g = d_c' i (1 - g^2)
        o  = sigmoid(x_o + a_o)         d_x_o = d_h' tanh(c') o (1 - o)
        c' = f c + i g                  d_c   = d_c' f
        h' = o tanh(c')                 d_a   = d_x

    d_c' is what the next step hands back, plus d_h' o (1 - tanh(c')^2).
    """

    gates = 4
    state_parts = 2
    saved_parts = 6
    has_candidate_bias = False

    def forward(
        self, x: list[Tensor], a: list[Tensor], state: list[Tensor]
    ) -> tuple[list[Tensor], list[Tensor]]:
        """The equations on the left."""
        x_i, x_f, x_g, x_o = x
        a_i, a_f, a_g, a_o = a
        _, c = state
        i = tf.sigmoid(x_i + a_i)
        f = tf.sigmoid(x_f + a_f)
        o = tf.sigmoid(x_o + a_o)
        g = tf.tanh(x_g + a_g)
        next_c = f * c + i * g
        tanh_next_c = tf.tanh(next_c)
        return [o * tanh_next_c, next_c], [i, f, g, o, tanh_next_c, c]

    def backward(
        self, d_state: list[Tensor], saved: list[Tensor]
    ) -> tuple[Tensor, Tensor, list[Tensor | None]]:
        """The equations on the right."""
        i, f, g, o, tanh_next_c, c = saved
        d_next_h, d_next_c = d_state
        d_next_c = d_next_c + tanh_gradient(tanh_next_c, d_next_h * o)
        d_x_i = sigmoid_gradient(i, d_next_c * g)
        d_x_f = sigmoid_gradient(f, d_next_c * c)
        d_x_o = sigmoid_gradient(o, d_next_h * tanh_next_c)
        d_x_g = tanh_gradient(g, d_next_c * i)
        d_x = tf.concat([d_x_i, d_x_f, d_x_g, d_x_o], 1)
        return d_x, d_x, [None, d_next_c * f]


class PackedLoop:
    """Runs a cell over one batch in one direction, with backpropagation through time by hand.

    `rows` and `step_sizes` come from `packed_order`. Only with `training` does the forward loop
    save what the gradient needs.
    """

    def __init__(
        self, cell: Cell, units: int, rows: Tensor, step_sizes: Tensor, training: bool
    ) -> None:
        self.cell = cell
        self.units = units
        self.rows = rows
        self.step_sizes = step_sizes
        self.training = training
        self.steps = tf.size(step_sizes)
        # A `tf.while_loop` has to be told that the state's first dimension changes between steps.
        self.state_shapes = [tf.TensorShape([None, units])] * cell.state_parts

    def run(self, input_terms: Tensor, kernel: Tensor, candidate_bias: Tensor) -> Tensor:
        """Return the hidden states in packed order, with a gradient for all three arguments.

        Shapes: input_terms (input rows, gates * units), the recurrent kernel U (units, gates *
        units) and candidate_bias (units,) -> (items, units).
        """

        @tf.custom_gradient
        def states(
            input_terms: Tensor, kernel: Tensor, candidate_bias: Tensor
        ) -> tuple[Tensor, Callable[[Tensor], tuple[Tensor, Tensor, Tensor]]]:
            # `stop_gradient` hides the loop from TensorFlow's automatic differentiation.
            arguments = map(tf.stop_gradient, (input_terms, kernel, candidate_bias))
            outputs, *history = self.forward(*arguments)

            def gradient(d_outputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
                return self.backward(d_outputs, history, kernel, tf.shape(input_terms)[0])

            return tf.ensure_shape(outputs.concat(), [None, self.units]), gradient

        return states(input_terms, kernel, candidate_bias)

    def forward(
        self, input_terms: Tensor, kernel: Tensor, candidate_bias: Tensor
    ) -> list[StepArray]:
        """Run the steps from first to last, and return each step's new hidden state.

        In training, the history follows it: each step's previous hidden state, and then each of the
        tensors that the cell saved.
        """
        cell = self.cell
        units = self.units
        # With each gate's term in a row of its own, one gather both finds and splits the terms.
        gate_terms = tf.reshape(input_terms, [-1, units])
        gate_numbers = tf.range(cell.gates)[:, None]
        first_gate_rows = self.split_by_step(self.rows * cell.gates)
        gate_kernels = tf.split(kernel, cell.gates, 1)

        def step(
            t: Tensor, state: list[Tensor], records: list[StepArray]
        ) -> tuple[Tensor, list[Tensor], list[StepArray]]:
            rows = first_gate_rows.read(t)
            # The segments that have ended are the last rows of the state.
            state = [tf.slice(part, [0, 0], [tf.size(rows), units]) for part in state]
            x = tf.unstack(tf.gather(gate_terms, rows + gate_numbers), cell.gates)
            a = [tf.matmul(state[0], gate_kernel) for gate_kernel in gate_kernels]
            if cell.has_candidate_bias:
                a[-1] = tf.nn.bias_add(a[-1], candidate_bias)
            next_state, saved = cell.forward(x, a, state)

            values = [next_state[0]]
            if self.training:
                values += [state[0], *saved]
            next_state = self.with_state_shapes(next_state)
            pairs = zip(records, values, strict=True)
            return t + 1, next_state, [record.write(t, value) for record, value in pairs]

        records = [self.step_array()]
        if self.training:
            records += [self.step_array() for _ in range(1 + cell.saved_parts)]
        first_state = [tf.zeros([self.step_sizes[0], units])] * cell.state_parts
        any_shapes = [tf.TensorShape(None)] * len(records)
        _, _, records = tf.while_loop(
            lambda t, *_: t < self.steps,
            step,
            loop_vars=(0, first_state, records),
            shape_invariants=(tf.TensorShape([]), self.state_shapes, any_shapes),
        )
        return records

    def backward(
        self, d_outputs: Tensor, history: list[StepArray], kernel: Tensor, input_rows: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Run the steps from last to first, and return the gradients of `run`'s three arguments.

        The cell gives d_x and d_a for each step. Since a = h U + bias, the rest is:

            d_h += d_a U^T        d_U += h^T d_a        d_bias += the sum of d_a's rows

        Shapes: d_outputs (items, units), in packed order. `input_rows` counts the rows of the input
        terms, and a row that several items read gets the sum of their d_x.
        """
        cell = self.cell
        units = self.units
        d_step_outputs = self.split_by_step(d_outputs)
        transposed_kernel = tf.transpose(kernel)

        def step(
            t: Tensor, d_state: list[Tensor], d_kernel: Tensor, d_bias: Tensor, d_xs: StepArray
        ) -> tuple[Tensor, list[Tensor], Tensor, Tensor, StepArray]:
            d_output = d_step_outputs.read(t)
            # The segments that end at this step join here, with no gradient from later steps.
            joining = tf.zeros([tf.shape(d_output)[0] - tf.shape(d_state[0])[0], units])
            d_state = [tf.concat([part, joining], 0) for part in d_state]
            h, *saved = (record.read(t) for record in history)
            d_state[0] += d_output

            d_x, d_a, (d_h_direct, *d_memory) = cell.backward(d_state, saved)
            d_h = tf.matmul(d_a, transposed_kernel)
            if d_h_direct is not None:
                d_h += d_h_direct
            d_kernel += tf.matmul(h, d_a, transpose_a=True)
            if cell.has_candidate_bias:
                d_bias += tf.ensure_shape(tf.reduce_sum(d_a, 0), d_bias.shape)

            d_state = self.with_state_shapes([d_h, *d_memory])
            d_kernel = tf.ensure_shape(d_kernel, kernel.shape)
            return t - 1, d_state, d_kernel, d_bias, d_xs.write(t, d_x)

        d_state = [tf.zeros([0, units])] * cell.state_parts
        d_bias = tf.zeros([cell.gates * units])
        _, _, d_kernel, d_bias, d_xs = tf.while_loop(
            lambda t, *_: t >= 0,
            step,
            loop_vars=(self.steps - 1, d_state, tf.zeros_like(kernel), d_bias, self.step_array()),
            shape_invariants=(
                tf.TensorShape([]),
                self.state_shapes,
                kernel.shape,
                d_bias.shape,
                tf.TensorShape(None),
            ),
        )
        d_input_terms = tf.math.unsorted_segment_sum(d_xs.concat(), self.rows, input_rows)
        return d_input_terms, d_kernel, d_bias[-units:]  # The candidate is the last gate.

    def step_array(self, dtype: tf.DType = tf.float32) -> StepArray:
        """An empty array with room for one tensor a step."""
        return tf.TensorArray(dtype, self.steps, infer_shape=False)

    def split_by_step(self, values: Tensor) -> StepArray:
        """Cut values in packed order (items, ...) into one tensor for each step."""
        return self.step_array(values.dtype).split(values, self.step_sizes)

    def with_state_shapes(self, state: list[Tensor]) -> list[Tensor]:
        """The same tensors, marked with the shape that the loop expects of a state."""
        return [tf.ensure_shape(part, [None, self.units]) for part in state]


def tanh_gradient(y: Tensor, d_y: Tensor) -> Tensor:
    """d_x for y = tanh(x), which is d_y (1 - y^2), in one operation."""
    return tf.raw_ops.TanhGrad(y=y, dy=d_y)


def sigmoid_gradient(y: Tensor, d_y: Tensor) -> Tensor:
    """d_x for y = sigmoid(x), which is d_y y (1 - y), in one operation."""
    return tf.raw_ops.SigmoidGrad(y=y, dy=d_y)


def permute(values: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
    """`values[order]` for a permutation, whose gradient is one more gather and not a scatter."""

    def gradient(d_permuted: Tensor) -> Tensor:
        return tf.gather(d_permuted, inverse)

    @tf.custom_gradient
    def gather(values: Tensor) -> WithGradient:
        return tf.gather(values, order), gradient

    return gather(values)
'''

FILES["quora_han/models/penalty.py"] = r'''
"""The L2 penalty of the linear models, and how a fold chooses it from its own training rows."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from quora_han.core.files import Json
from quora_han.core.settings import Settings
from quora_han.models import linear_fit
from quora_han.models.learner import Features, FitInputs, Learner, SearchRanges, StepBudget
from quora_han.models.linear_fit import LinearProblem

SEARCHED_VALUES = np.geomspace(0.01, 100, 9).tolist()  # Of `linear_c`, the most cautious first.
SEARCH_ITERATIONS = 30  # For each value. It starts from the weights of the one before.
CHECKED_PART = 5  # One group in this many is kept back to check the values on.


@dataclass(frozen=True)
class PenalisedLearner(Learner[Features]):
    """A linear model under an L2 penalty, whose strength is 1 / `linear_c`."""

    chooses_penalty: bool = False  # Whether `linear_c` is `auto`, and so may follow a fold's rows.

    def resolved(self, asked: Settings) -> Self:
        """Note whether the penalty is left to the learner."""
        return replace(self, chooses_penalty=asked.linear_c == "auto")

    def with_values(self, values: Json) -> Self:
        """A trial's own `linear_c` is used as it is."""
        chooses_penalty = self.chooses_penalty and "linear_c" not in values
        return replace(super().with_values(values), chooses_penalty=chooses_penalty)

    def search_ranges(self) -> SearchRanges:
        """The strength of the penalty, and the weight of the positive class."""
        return {"linear_c": (0.1, 100.0), "positive_weight": (1.0, 4.0)}

    def problem(self, features: linear_fit.Features, fitting: FitInputs) -> LinearProblem:
        """The fit of these features, at the member's own `linear_c`."""
        return LinearProblem(
            features,
            self.task,
            fitting.targets,
            fitting.row_weights,
            self.member.positive_weight,
            self.member.linear_c,
        )


def searched_c(problem: LinearProblem, fitting: FitInputs, tolerance: float) -> float:
    """The `linear_c` with the least loss on a part of the training rows that the fit leaves out.

    Rows of one group are left out together. The search ends as soon as the loss rises.
    """
    groups = np.arange(len(fitting.rows)) if fitting.groups is None else fitting.groups
    shuffled = np.random.default_rng(fitting.seed).permutation(np.unique(groups))
    is_checked = np.isin(groups, shuffled[::CHECKED_PART])[:, None]
    checked_weights = problem.row_weights * is_checked
    rest = replace(problem, row_weights=problem.row_weights - checked_weights)
    if not (checked_weights.any() and rest.row_weights.any()):
        return problem.c

    best_c, least_loss, weights = problem.c, math.inf, None
    for c in SEARCHED_VALUES:
        steps = StepBudget(SEARCH_ITERATIONS)
        steps.begin()
        weights = replace(rest, c=c).solve(tolerance, steps.advance, weights)
        logits = problem.features.logits(weights)
        losses = problem.task.loss(problem.targets, logits, problem.positive_weight)
        loss = (checked_weights * losses).sum()
        if loss > least_loss:
            break
        best_c, least_loss = c, loss
    return best_c
'''

FILES["quora_han/models/row_features.py"] = r'''
"""What the linear models read of a row: its text's features, or a comparison of its two texts.

A linear layer cannot tell by itself whether two texts are alike, so its features must say so. An
exported model makes them here too, so this module needs only numpy.
"""

from dataclasses import dataclass, replace

import numpy as np

from quora_han.core.ragged import offsets_of, ragged_take, segment_ids
from quora_han.data.corpus import Corpus
from quora_han.data.text_rules import TextRules
from quora_han.models.features import HashedWords, Texts, encodings, hashed_words, shared
from quora_han.models.sentence_encoder import EncoderChoice

# A word's hashes are changed by one of these: if only the first text has it, only the second, or
# both. Any three different numbers would do.
ROLE_SALTS = np.array([0, 0x5BD1E995, 0x1B873593], np.uint32)
SHARED_ROLE = 2
COMPARED_PAIRS = 5000  # So many are compared at a time, to bound the memory.
# The few figures of likeness or of size are scaled up, so that the penalty spares them.
FIGURE_SCALE = 3
LONGEST_WORD = 20  # A longer token counts as this, lest one link pass for a text of hard words.
COSINE_BENDS = np.array([0.2, 0.4, 0.6, 0.8], np.float32)  # A target may bend at these.
# Beside the difference of two encodings, their product and the two themselves count this much.
LESSER_SCALE = 0.5


@dataclass
class ComparedEncodings:
    """Pairs of encodings as a matrix of (rows, width), whose rows are made when they are taken.

    For encodings u and v, a row has their cosine, u * v, |u - v|, u and v. Sentence-BERT compares
    two texts in much the same way (Reimers and Gurevych 2019).
    """

    encodings: np.ndarray  # (rows, 2, the encoder's width)

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        first, second = self.encodings[rows].swapaxes(0, 1)
        products = first * second
        cosines = products.sum(axis=1, keepdims=True)
        likeness = FIGURE_SCALE * np.hstack([cosines, np.maximum(cosines - COSINE_BENDS, 0)])
        lesser = LESSER_SCALE * np.hstack([products * first.shape[1] ** 0.5, first, second])
        return np.hstack([likeness, np.abs(first - second), lesser])


# Either gives a matrix of (rows, width) for an array of row numbers.
RowEncodings = np.ndarray | ComparedEncodings


@shared
def row_encodings(texts: Texts, rules: TextRules, choice: EncoderChoice) -> RowEncodings:
    """Each row's encoding, or the comparison of its two."""
    vectors = encodings(texts, rules, choice)
    if texts.rows.texts_per_row == 1:
        return vectors
    return ComparedEncodings(vectors.reshape(len(texts.rows), 2, -1))


@shared
def row_words(texts: Texts, rules: TextRules, with_sizes: bool) -> HashedWords:
    """The rows' hashed words, with one document for each row. A lone text may have its sizes."""
    hashed = hashed_words(texts, rules)
    if texts.rows.texts_per_row > 1:
        return compared_words(hashed)
    return replace(hashed, figures=text_sizes(hashed.corpus)) if with_sizes else hashed


def text_sizes(corpus: Corpus) -> np.ndarray:
    """What TF-IDF scales away, as (documents, 4). Formulas of readability rest on the same.

    They are the logarithms of the tokens: in all, in a sentence and for each distinct one; and of
    the characters in a token.
    """
    offsets = corpus.token_offsets()
    tokens = np.diff(offsets)
    word_lengths = np.clip([len(word) for word in corpus.vocabulary], 1, LONGEST_WORD)
    characters = np.add.reduceat(word_lengths[corpus.tokens], offsets[:-1])
    distinct = np.bincount(np.unique(segment_ids(tokens) << 32 | corpus.tokens) >> 32)
    sentences = np.diff(corpus.document_offsets)
    sizes = np.column_stack([tokens, tokens / sentences, tokens / distinct, characters / tokens])
    return (FIGURE_SCALE * np.log(sizes)).astype(np.float32)


def compared_words(hashed: HashedWords) -> HashedWords:
    """Each pair as one document, in which a word is another feature for each of its three roles."""
    corpus = hashed.corpus
    pairs = np.arange(len(corpus) // 2)
    blocks = np.split(pairs, range(COMPARED_PAIRS, len(pairs), COMPARED_PAIRS))
    roles, likeness = zip(*(compare_block(hashed, block) for block in blocks), strict=True)

    gram_counts = np.diff(hashed.gram_offsets)
    joined = Corpus(
        vocabulary=corpus.vocabulary * len(ROLE_SALTS),
        tokens=(corpus.tokens + np.concatenate(roles) * len(hashed.words)).astype(np.int32),
        sentence_offsets=corpus.sentence_offsets,
        document_offsets=corpus.document_offsets[::2].copy(),
    )
    return HashedWords(
        joined,
        words=(ROLE_SALTS[:, None] ^ hashed.words).ravel(),
        grams=(ROLE_SALTS[:, None] ^ hashed.grams).ravel(),
        gram_offsets=offsets_of(np.tile(gram_counts, len(ROLE_SALTS))),
        figures=np.concatenate(likeness),
    )


def compare_block(hashed: HashedWords, pairs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The role of each token of these pairs, (tokens,), and their likeness, (pairs, figures).

    The figures are the `overlap` of the words and of the n-grams, and each text's relative length.
    """
    documents = np.arange(2 * pairs[0], 2 * pairs[-1] + 2)
    places, lengths = ragged_take(hashed.corpus.token_offsets(), documents)
    tokens = hashed.corpus.tokens[places]
    text_of_token = segment_ids(lengths)
    is_shared, of_words = overlap(text_of_token, hashed.words[tokens])

    gram_places, gram_counts = ragged_take(hashed.gram_offsets, tokens)
    _, of_grams = overlap(np.repeat(text_of_token, gram_counts), hashed.grams[gram_places])
    by_pair = lengths.reshape(-1, 2)
    figures = np.column_stack([*of_words, *of_grams, by_pair / by_pair.max(axis=1, keepdims=True)])
    roles = np.where(is_shared, SHARED_ROLE, text_of_token % 2)
    return roles, (FIGURE_SCALE * figures).astype(np.float32)


def overlap(texts: np.ndarray, hashes: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
    """Whether the other text of its pair has each hash too, and four figures for each pair.

    `texts` numbers the text of each hash, and every text has one. The figures are the shares of
    the first text's and the second's hashes that are shared, their cosine, and whether it is 1.
    """
    keys = texts << 32 | hashes
    distinct = np.unique(keys)
    has_twin = np.isin(distinct ^ (1 << 32), distinct, assume_unique=True)
    owners = distinct >> 32
    shares = np.bincount(owners, has_twin) / np.bincount(owners)
    of_first, of_second = shares.reshape(-1, 2).T
    cosine = np.sqrt(of_first * of_second)
    return has_twin[np.searchsorted(distinct, keys)], [of_first, of_second, cosine, cosine == 1]
'''

FILES["quora_han/models/sentence_encoder.py"] = r'''
"""A pretrained encoder that is never trained: it turns each text into one vector of unit length.

An encoder is a few files, which a run and an exported model each hold once:

encoder.json       How it reads a text: its pooling, its prefix and its window.
tokenizer.json     Its tokeniser.
model.onnx         Its network, for ONNX Runtime; or else, for PyTorch,
config.json        its architecture, and
model.safetensors  its weights.
"""

import hashlib
import json
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple, Protocol, Self, TypedDict

import numpy as np

from quora_han.core.errors import InputError
from quora_han.core.files import Json
from quora_han.core.settings import MemberSettings
from quora_han.data.vector_files import FoundVectors

DESCRIPTION_FILE = "encoder.json"
TOKENIZER_FILE = "tokenizer.json"
ONNX_FILE = "model.onnx"
# Word vectors are centred on this many of the tokeniser's own words, and scaled to GloVe's spread.
REFERENCE_WORDS = 400
WORD_VECTOR_DEVIATION = 0.35

# From the states of a batch, (windows, tokens, width), to one vector for each window.
POOLINGS: dict[str, Callable[[Any], Any]] = {
    "mean": lambda states: states.mean(axis=1),
    "cls": lambda states: states[:, 0],
    "max": lambda states: states.max(axis=1),
    "lasttoken": lambda states: states[:, -1],
}


class EncoderDescription(TypedDict):
    """The content of encoder.json."""

    pooling: str  # One of POOLINGS.
    prefix: str  # What the encoder was trained to see before a text, such as "query: ".
    window: int  # The most tokens that it reads at once.


class EncoderChoice(NamedTuple):
    """Which encoder a member reads with. By the time of training, the revision is pinned."""

    name: str
    revision: str

    @classmethod
    def of(cls, member: MemberSettings) -> Self:
        """The member's."""
        return cls(member.encoder, member.encoder_revision)

    @property
    def folder(self) -> str:
        """What a run or an exported model calls the folder of its files. No member has a dot."""
        return f"encoder.{hashlib.sha256(ascii(tuple(self)).encode()).hexdigest()[:12]}"


class EncoderNetwork(Protocol):
    """An encoder's layers, in whichever library runs them."""

    batch_tokens: int  # The most tokens to give it at once.
    threads: int  # How many batches it can work on at the same time.

    def states(self, ids: np.ndarray) -> np.ndarray:
        """The last layer's states, (windows, tokens, width), for token ids without padding."""


OpenNetwork = Callable[[Mapping[str, bytes]], EncoderNetwork]  # Loads one from its files.


def open_tokenizer(content: Json) -> Any:
    """The tokeniser that a tokenizer.json describes, set not to pad."""
    if not find_spec("tokenizers"):
        raise InputError("This model holds a pretrained encoder. Run `pip install tokenizers`.")
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_str(json.dumps(content | {"padding": None}))
    # From version 1 of the library on, only a compiled tokeniser encodes.
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


class SentenceEncoder:
    """Encodes texts. It never changes, so threads may share it.

    A batch holds only windows of one length. Nothing is padded, so no time is spent on padding, and
    a text's encoding does not depend on the others.
    """

    def __init__(self, files: Mapping[str, bytes], open_network: OpenNetwork) -> None:
        self.files = files
        self.open_network = open_network
        self.description: EncoderDescription = json.loads(files[DESCRIPTION_FILE])
        self.tokenizer = open_tokenizer(json.loads(files[TOKENIZER_FILE]) | {"truncation": None})

        # Each window is framed as a whole text would be: [CLS], the prefix, the text, [SEP].
        framed = self.tokenizer.encode("a").ids
        bare = self.token_ids("a")
        start = framed.index(bare[0])
        self.opening = framed[:start] + self.token_ids(self.description["prefix"].strip())
        self.closing = framed[start + len(bare) :]

    @cached_property
    def network(self) -> EncoderNetwork:
        """The layers. They load on first use, so cached encodings need none."""
        return self.open_network(self.files)

    def token_ids(self, text: str) -> list[int]:
        """A text's tokens alone. `encode_batch` would start threads that a fork would lack."""
        return self.tokenizer.encode(text, add_special_tokens=False).ids

    def windows(self, text: str) -> list[list[int]]:
        """The text's token ids, in as few framed windows of equal length as the encoder allows."""
        ids = self.token_ids(text)
        room = self.description["window"] - len(self.opening) - len(self.closing)
        count = max(1, math.ceil(len(ids) / room))
        cuts = [len(ids) * part // count for part in range(count + 1)]
        framed = [self.opening + ids[start:end] + self.closing for start, end in pairwise(cuts)]
        return [window or [0] for window in framed]  # Some tokenisers frame nothing.

    def encode(self, texts: Sequence[str]) -> np.ndarray:
        """Each text's encoding, (texts, width) float32: the mean of its windows', at length 1."""
        by_length = defaultdict(list)
        for row, text in enumerate(texts):
            for window in self.windows(text):
                by_length[len(window)].append((row, window))
        batches = []
        for length, windows in by_length.items():
            size = max(1, self.network.batch_tokens // length)
            batches += [windows[start : start + size] for start in range(0, len(windows), size)]

        def pooled(batch: list[tuple[int, list[int]]]) -> np.ndarray:
            states = self.network.states(np.array([window for _, window in batch], np.int64))
            return np.array(POOLINGS[self.description["pooling"]](states))

        threads = min(self.network.threads, len(batches))
        if threads > 1:
            with ThreadPoolExecutor(threads) as pool:
                vectors = np.concatenate(list(pool.map(pooled, batches)))
        else:
            vectors = np.concatenate(list(map(pooled, batches)))
        sums = np.zeros((len(texts), vectors.shape[1]), np.float32)
        np.add.at(sums, [row for batch in batches for row, _ in batch], vectors)
        return sums / np.maximum(np.linalg.norm(sums, axis=1, keepdims=True), 1e-12)

    @cached_property
    def word_vectors(self) -> "EncodedWords":
        """This encoder as a set of word vectors."""
        vocabulary = sorted(filter(str.isalpha, self.plain_tokens()))
        step = len(vocabulary) // REFERENCE_WORDS + 1
        reference = self.encode(vocabulary[::step] or ["a", "b"])
        centre = reference.mean(axis=0)
        return EncodedWords(self, centre, WORD_VECTOR_DEVIATION / (reference - centre).std())

    def plain_tokens(self) -> set[str]:
        """The tokeniser's vocabulary, without the marks by which some show a word's start."""
        return {token.lstrip("▁Ġ") for token in self.tokenizer.get_vocab()}


class EncodedWords(NamedTuple):
    """Word vectors for any word, each encoded alone. No text moves `centre` or `scale`."""

    encoder: SentenceEncoder
    centre: np.ndarray
    scale: float
    path: Path = Path("encoder")  # How a message names this set.

    def lookup(self, tokens: Sequence[str]) -> FoundVectors:
        """The vectors of the distinct `tokens`, all of which are known."""
        matrix = (self.encoder.encode(tokens) - self.centre) * np.float32(self.scale)
        # No word is unknown, but merging several sets measures each one's spread by its UNK.
        unk = np.resize(np.array([1, -1], np.float32) * WORD_VECTOR_DEVIATION, len(self.centre))
        return FoundVectors(np.arange(len(tokens)), matrix, unk)
'''

FILES["quora_han/models/table.py"] = r'''
"""A model of the side columns: a smooth curve for each number, and an effect for each category.

The effects add up, so it cannot learn that one column matters only beside another. It also reads
how long the texts are, which the models of their words scale away. All that it knows of a column
comes from a fold's training rows, and an exported model predicts with the same code.
"""

import json
import math
from collections import Counter
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple, Self, TypedDict

import numpy as np

from quora_han.core.errors import brief_repr
from quora_han.core.logs import log
from quora_han.data.columns import ID_NAME
from quora_han.data.side_columns import category_key, side_number
from quora_han.models.dense_layer import DenseLayerLearner, layer_logits
from quora_han.models.features import Texts, shared
from quora_han.models.learner import FitInputs, FitResult, Parts, Predictor, Weights
from quora_han.tasks.numbers import has_decimal_commas

QUANTILES = np.linspace(0.005, 0.995, 100)  # A number beyond the outer two counts as those.
BUMPS = 9  # A curve is a straight line plus this many bumps, evenly spread over the ranks.
BUMP_SCALE = 0.5  # So the penalty prefers the straight line.
FEWEST_CATEGORY_ROWS = 2
MOST_CATEGORIES = 500  # Of one column. The rarer ones count as unseen.
MOST_CATEGORY_CELLS = 200_000_000  # With many rows, fewer categories are kept.
# A column of numbers that has no more values than this may hold codes, so each is a category too.
MOST_CODES = 30
NOTABLE_UNREADABLE_SHARE = 0.1


class Column(NamedTuple):
    """A side column, with each distinct cell once."""

    cells: list[str]
    codes: np.ndarray  # (rows,): each row's place in `cells`.

    @classmethod
    def of(cls, cells: list[str]) -> Self:
        """From each row's cell."""
        places: dict[str, int] = {}
        codes = np.array([places.setdefault(cell, len(places)) for cell in cells], np.int32)
        return cls(list(places), codes)

    def take(self, rows: np.ndarray) -> "Column":
        """The column of these rows alone."""
        present, codes = np.unique(self.codes[rows], return_inverse=True)
        return Column([self.cells[place] for place in present.tolist()], codes)


class SideTable(NamedTuple):
    """What the model reads: the side columns by name, and then the length of each text."""

    side: dict[str, Column]
    lengths: list[Column]


@shared
def side_table(texts: Texts) -> SideTable:
    """The rows' side columns, and the characters in their texts."""
    side = {name: Column.of(cells) for name, cells in texts.rows.side.items()}
    lengths = [Column.of([str(len(text)) for text in own]) for own in texts.rows.text_columns()]
    return SideTable(side, lengths)


class ColumnCoding(TypedDict):
    """How one column's cells become features. A cell may be a number, a category or both."""

    decimal_comma: bool
    quantiles: list[float]  # Of its numbers. Empty unless they vary.
    categories: list[str]  # Their `category_key`s. A missing value is the category "".


class TableCoding(TypedDict):
    """The coding of each part of a `SideTable`."""

    side: dict[str, ColumnCoding]
    lengths: list[ColumnCoding]


def column_coding(column: Column, most_categories: int, holds_ids: bool = False) -> ColumnCoding:
    """The coding that suits these training rows. Numbers that are ids are categories too."""
    decimal_comma = has_decimal_commas(column.cells)
    numbers = np.array([side_number(cell, decimal_comma) for cell in column.cells])
    is_number = np.isfinite(numbers)
    distinct = len(np.unique(numbers[is_number]))
    quantiles = []
    if distinct > 1:
        quantiles = np.quantile(numbers[column.codes][is_number[column.codes]], QUANTILES).tolist()

    rows: Counter[str] = Counter()
    is_category = ~is_number | (holds_ids or distinct <= MOST_CODES)
    counts = np.bincount(column.codes).tolist()
    for place in np.flatnonzero(is_category).tolist():
        rows[category_key(column.cells[place])] += counts[place]
    commonest = sorted(rows, key=lambda key: (-rows[key], key))[:most_categories]
    categories = [key for key in commonest if rows[key] >= FEWEST_CATEGORY_ROWS]
    return ColumnCoding(decimal_comma=decimal_comma, quantiles=quantiles, categories=categories)


def column_features(column: Column, coding: ColumnCoding) -> np.ndarray:
    """Each row's features, (rows, width). All are 0 for an unseen category."""
    place_of = {key: place for place, key in enumerate(coding["categories"])}
    places = np.array([place_of.get(category_key(cell), -1) for cell in column.cells])
    features = [places[:, None] == np.arange(len(place_of))]
    if coding["quantiles"]:
        numbers = np.array([side_number(cell, coding["decimal_comma"]) for cell in column.cells])
        features.append(number_features(numbers, np.array(coding["quantiles"])))
    return np.hstack(features, dtype=np.float32)[column.codes]


def unreadable_cell(column: Column, coding: ColumnCoding) -> str:
    """An example, if many of the cells in a column of numbers are not numbers; or else ""."""
    if not coding["quantiles"]:
        return ""
    known = {"", *coding["categories"]}
    is_unreadable = np.array(
        [
            math.isnan(side_number(cell, coding["decimal_comma"]))
            and category_key(cell) not in known
            for cell in column.cells
        ]
    )
    are_many = is_unreadable[column.codes].sum() > NOTABLE_UNREADABLE_SHARE * len(column.codes)
    return column.cells[is_unreadable.argmax()] if are_many else ""


@lru_cache(maxsize=1000)  # Each fold's model meets the same cells, and one warning is enough.
def warn_of_unreadable(name: str, cell: str) -> None:
    """Say that the cells like this one tell the model nothing."""
    log.warning(
        f"the side column {name!r} was numbers in training, so cells such as {brief_repr(cell)} "
        "count as missing. Write them as plain numbers"
    )


def number_features(numbers: np.ndarray, quantiles: np.ndarray) -> np.ndarray:
    """Each number, its rank and the bumps, as (numbers, 2 + BUMPS). NaN gets their means."""

    def curves(values: np.ndarray) -> np.ndarray:
        ranks = np.interp(values, distinct, middle_ranks)
        standard = (values.clip(distinct[0], distinct[-1]) - distinct[0]) / (quantiles.std() or 1)
        bumps = np.maximum(1 - np.abs(ranks[:, None] * (BUMPS - 1) - np.arange(BUMPS)), 0)
        # A rank is uniform, with a variance of 1/12. Each of the two lines gets one of 1/4.
        return np.column_stack([standard / 2, ranks * 3**0.5, BUMP_SCALE * bumps])

    distinct, counts = np.unique(quantiles, return_counts=True)
    middle_ranks = (counts.cumsum() - counts / 2) / len(quantiles)
    return np.nan_to_num(curves(numbers) - curves(quantiles).mean(axis=0))


@dataclass(frozen=True)
class CodedTable:
    """A `SideTable` as a matrix of (rows, width), whose rows are made when they are taken."""

    table: SideTable
    coding: TableCoding

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        coded = [(self.table.side[name], own) for name, own in self.coding["side"].items()]
        coded += zip(self.table.lengths, self.coding["lengths"], strict=True)
        return np.hstack([column_features(column.take(rows), own) for column, own in coded])


class TableLearner(DenseLayerLearner[SideTable]):
    """`model=table`. Under "coding" its weights hold a `TableCoding`, as JSON."""

    exported_kind = "table"

    def prepare(self, texts: Texts) -> SideTable:
        """The rows' side columns, and their lengths."""
        return side_table(texts)

    def fit(self, features: SideTable, fitting: FitInputs) -> FitResult:
        """Choose each column's coding from the training rows alone, and fit the layer."""
        rows = fitting.rows
        most = min(MOST_CATEGORIES, MOST_CATEGORY_CELLS // (len(rows) * len(features.side) or 1))
        coding = TableCoding(
            side={
                name: column_coding(column.take(rows), most, bool(ID_NAME.fullmatch(name)))
                for name, column in features.side.items()
            },
            lengths=[column_coding(column.take(rows), 1) for column in features.lengths],
        )
        weights = self.fit_layer(CodedTable(features, coding), fitting)
        return FitResult(weights | {"coding": np.array(json.dumps(coding).encode())})

    def load(self, weights: Weights) -> "TablePredictor":
        """The model with this coding and these weights."""
        return TablePredictor(json.loads(weights["coding"].item()), weights["weights"])

    def exported_parts(self, models: list[Weights], float_type: type[np.floating]) -> Parts:
        """Each model's coding, and its weights in a file of its own, as their widths differ."""
        weights = {f"{number}.npy": model["weights"] for number, model in enumerate(models)}
        return {"codings.json": [self.load(model).coding for model in models], **weights}


@dataclass(frozen=True)
class TablePredictor(Predictor[SideTable]):
    """One fitted model of the side columns."""

    coding: TableCoding
    weights: np.ndarray

    def logits(self, features: SideTable, rows: np.ndarray, threads: int = 1) -> np.ndarray:
        """The logits (len(rows), outputs)."""
        for name, coding in self.coding["side"].items():
            if cell := unreadable_cell(features.side[name].take(rows), coding):
                warn_of_unreadable(name, cell)
        return layer_logits(CodedTable(features, self.coding), rows, self.weights)
'''

FILES["quora_han/models/transformer.py"] = r'''
"""A pretrained encoder as a learner.

PyTorch is imported only when a transformer fits, predicts or is exported.
"""

import math
from dataclasses import replace
from typing import Self

import numpy as np

from quora_han.core.logs import log
from quora_han.core.settings import Settings
from quora_han.data.text_rules import TextRules
from quora_han.models.devices import PYTORCH
from quora_han.models.encoders import find_encoder, require_extra
from quora_han.models.features import PackedStrings, Texts, packed_strings
from quora_han.models.learner import (
    FitInputs,
    FitResult,
    Learner,
    Parts,
    Predictor,
    SearchRanges,
    Weights,
)

# A learning rate above this draws a warning, as it would undo the encoder's pretraining.
DESTRUCTIVE_RATE = 5e-4


class TransformerLearner(Learner[PackedStrings]):
    """`model=transformer`: the pretrained `encoder`, fine-tuned under a new last layer."""

    uses_encoder = True
    gpu_library = PYTORCH
    can_be_student = True
    exported_kind = "encoders"

    def resolved(self, asked: Settings) -> Self:
        """Fetch the encoder, and pin its revision so that every fold starts from the same files.

        An encoder knows the language already, so `auto` gives half a network's epochs and batch.
        It has yet to learn to compare two texts, so pairs get twice the steps, in smaller batches.
        """
        require_extra("torch", "transformers")
        member = self.member
        if asked.epochs == "auto":
            member = replace(member, epochs=math.ceil(member.epochs / 2))
        if asked.batch_size == "auto":
            member = replace(
                member, batch_size=math.ceil(member.batch_size / 2 / self.texts_per_row)
            )
        revision = find_encoder(member.encoder, member.encoder_revision).revision
        log.info("encoder: %s at %.19s", member.encoder, revision)
        if member.learning_rate > DESTRUCTIVE_RATE:
            log.warning("so high a learning_rate erases what an encoder knows. Try 0.0001")
        return replace(self, member=replace(member, encoder_revision=revision))

    def prepare(self, texts: Texts) -> PackedStrings:
        """Clean the texts. Each job tokenises its own rows, with the encoder's tokeniser."""
        return packed_strings(texts, TextRules.of(self.member))

    def steps(self, rows: int) -> int:
        """A step is one batch."""
        return math.ceil(rows / self.member.batch_size) * self.member.epochs

    def fit(self, features: PackedStrings, fitting: FitInputs) -> FitResult:
        """Fine-tune the encoder with PyTorch."""
        from quora_han.models.transformer_torch import FineTuning

        return FineTuning(self.member, self.task, features, fitting).run()

    def load(self, weights: Weights) -> Predictor[PackedStrings]:
        """The fine-tuned encoder. It needs none of the pretrained one's files."""
        require_extra("torch", "transformers")
        from quora_han.models.transformer_torch import EncoderModel

        return EncoderModel.restored(weights, self.member, self.task)

    def free_gpu_memory(self) -> None:
        """PyTorch keeps the memory of freed tensors until it is asked for it."""
        from quora_han.models.transformer_torch import empty_gpu_cache

        empty_gpu_cache()

    def search_ranges(self) -> SearchRanges:
        """How fast and how long the encoder is fine-tuned."""
        return {"learning_rate": (1e-5, 3e-4), "epochs": (1, 5)}

    def exported_parts(self, models: list[Weights], float_type: type[np.floating]) -> Parts:
        """An ONNX graph for each model, and the tokeniser. The weights stay in half precision."""
        require_extra("torch", "transformers", "onnxscript")
        from quora_han.models.transformer_onnx import encoder_parts

        return encoder_parts(self.member, self.task, models, self.texts_per_row)
'''

FILES["quora_han/models/transformer_torch.py"] = r'''
"""A transformer in PyTorch: the model, and the loop that fine-tunes it.

This is the only module that imports PyTorch and transformers. Others take them from here, so that
the libraries always load in an order that is safe beside TensorFlow.
"""

from __future__ import annotations

import gc
import json
import math
import pickle
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Self

import numpy as np

from quora_han.core.errors import InputError, RunError
from quora_han.core.files import Json
from quora_han.core.logs import log
from quora_han.core.process import PROCESS_IS_OURS
from quora_han.core.ragged import offsets_of, ragged_take
from quora_han.core.settings import Member
from quora_han.models.encoders import find_encoder, has_safetensors
from quora_han.models.features import LONGEST_TOKEN, PackedStrings
from quora_han.models.learner import (
    TENSOR_FILE,
    FitInputs,
    FitResult,
    Predictor,
    Weights,
    check_finite,
)
from quora_han.tasks.task import Task

# PyTorch's CUDA build loads Triton late, and Triton's LLVM crashes beside that of a loaded
# TensorFlow (tensorflow/tensorflow#124205). We compile nothing, so Triton loads first or never.
if "tensorflow" in sys.modules:
    sys.modules.setdefault("triton", None)  # type: ignore[arg-type]
with suppress(ImportError):
    import triton  # noqa: F401

import safetensors.torch
import tokenizers
import torch
import transformers

# By device: what one more pass through the encoder costs, and the most that a pass may hold.
# Both are counted in tokens, padding included.
PASS_TOKENS = {"cpu": (64, 4096), "cuda": (2048, 8192)}
# The tokeniser is given this many texts at a time, which bounds the memory of its results.
TOKENISED_ROWS = 10_000
# To predict, the rows are sorted by length, and this many at a time are split into passes.
PREDICTED_ROWS = 512
# A fit warns if more than this share of its texts were truncated.
NOTABLE_TRUNCATION = 0.05
# A config's keys that contain any of these are dropped. They could ask for code from the hub,
# such as an attention kernel.
CODE_KEYS = ("auto_map", "implementation", "quantization", "kernel_config", "transformers_weights")

# Under `one_cycle`, the learning rate rises for this share of the steps, and then falls to zero.
WARM_UP_SHARE = 0.1
WEIGHT_DECAY = 0.01
MAX_GRADIENT_NORM = 1.0
# The last layer's learning rate is this many times the encoder's, since it is not pretrained.
LAST_LAYER_RATE_FACTOR = 10
# An NVIDIA GPU has bfloat16 in hardware from this compute capability, which is Ampere's.
BFLOAT16_CAPABILITY = 8
# A CPU has bfloat16 in hardware if Linux lists either of these flags.
BFLOAT16_CPU_FLAGS = {"avx512_bf16", "amx_bf16"}

TORCH_RANDOM_LOCK = threading.RLock()

# In someone else's program, the library's logging is theirs to set.
if PROCESS_IS_OURS.is_set():
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()


@cache
def torch_gpu_fault() -> str:
    """Say why PyTorch cannot train on a GPU here, or return "" if it can.

    It lists a GPU for which its build has no kernels, so only a real step can tell.
    """
    name = f"PyTorch {torch.__version__}"
    if not torch.cuda.is_available():
        if torch.version.cuda is None:
            return f"this {name} was built without CUDA"
        return f"{name} finds no GPU that its CUDA {torch.version.cuda} can use"
    try:
        take_step("cuda")
    except Exception as error:  # CUDA's faults come as errors of several kinds.
        cause = " ".join(str(error).split())
        log.warning(f"{name} fails on the GPU ({cause:.300}), so the CPU does the work")
        return f"{name} fails on the GPU: {cause:.300}"
    return ""


def take_step(device: str) -> None:
    """One step of attention and AdamW. It draws no random number, so no generator moves."""
    with torch.inference_mode(False), torch.enable_grad():
        weight = torch.eye(8, device=device, requires_grad=True)
        states = (weight @ weight)[None, None]
        torch.nn.functional.scaled_dot_product_attention(states, states, states).sum().backward()
        torch.optim.AdamW([weight], fused=True).step()
        weight.sum().item()  # A GPU reports a fault only when its result is fetched.


def torch_device() -> torch.device:
    """The GPU if PyTorch can train on it, or else the CPU."""
    return torch.device("cpu" if torch_gpu_fault() else "cuda")


def empty_gpu_cache() -> None:
    """Give the driver the memory of every tensor that is no longer in use."""
    if not torch_gpu_fault():
        gc.collect()  # A model's modules refer to each other.
        torch.cuda.empty_cache()


@contextmanager
def seeded_torch(seed: int) -> Iterator[None]:
    """Seed PyTorch's random generator for the block, and restore its state afterwards.

    A process has only one such generator, so threads take turns.
    """
    gpus = 0 if torch_gpu_fault() else torch.cuda.device_count()
    with TORCH_RANDOM_LOCK, torch.random.fork_rng(range(gpus)):
        torch.manual_seed(seed)
        yield


@dataclass
class TokenIds:
    """Some texts as the encoder's token ids, without padding."""

    ids: np.ndarray  # The ids of all the texts, end to end.
    offsets: np.ndarray  # (texts + 1,): where each text starts in `ids`.
    truncated_share: float  # The share of the texts that had too many tokens.
    types: np.ndarray | None = None  # Like `ids`: 1 in a pair's second text, if the encoder asks.


class EncoderModel(Predictor[PackedStrings]):
    """An encoder, its tokeniser, and a linear last layer on the mean of the encoder's states."""

    def __init__(
        self,
        encoder: transformers.PreTrainedModel,
        tokenizer: tokenizers.Tokenizer,
        outputs: int,
        mixed_precision: bool,
    ) -> None:
        self.tokenizer = tokenizer
        self.padding_id = getattr(encoder.config, "pad_token_id", None) or 0
        self.device = torch_device()
        self.predicts_in_half = mixed_precision and self.device.type == "cuda"
        last = torch.nn.Linear(encoder.config.hidden_size, outputs)
        self.network = torch.nn.ModuleDict({"encoder": encoder, "last": last})
        self.network.to(self.device, torch.float32).eval()

    @classmethod
    def pretrained(cls, folder: Path, member: Member, task: Task, seed: int) -> Self:
        """The encoder in `folder`, under a last layer that is drawn at random from `seed`."""
        with seeded_torch(seed):
            try:
                encoder, tokenizer = read_pretrained(folder, member.max_tokens)
            except Exception as error:  # Each architecture's loader has errors of its own.
                raise RunError(
                    f"encoder={member.encoder} cannot be used ({error!s:.200}). Name an encoder "
                    "that transformers knows, with its tokeniser. Code from the hub is never run."
                ) from None
            return cls(encoder, tokenizer, task.outputs, member.mixed_precision)

    @classmethod
    def restored(cls, weights: Weights, member: Member, task: Task) -> Self:
        """The model that gave these `weights`."""
        try:
            config = encoder_config(json.loads(weights["config"].item()))
            tokenizer = tokenizers.Tokenizer.from_str(weights["tokenizer"].item().decode())
            # Building the layers draws random numbers, which must not move the caller's generator.
            with seeded_torch(0):
                encoder = transformers.AutoModel.from_config(config, trust_remote_code=False)
                model = cls(encoder, tokenizer, task.outputs, member.mixed_precision)
            model.network.load_state_dict(safetensors.torch.load(weights[TENSOR_FILE].tobytes()))
        except (KeyError, RuntimeError, ValueError, safetensors.SafetensorError) as error:
            raise InputError(
                f"The weights of {member.name} cannot be loaded ({error!r:.200}). Copy the run "
                "again, with its .safetensors files."
            ) from None
        return model

    def weights(self) -> Weights:
        """All that `restored` needs. The tensors are in half precision, to halve the run's size."""
        tensors = {}
        for name, tensor in self.network.state_dict().items():
            copy = tensor.half() if tensor.is_floating_point() else tensor.clone()
            tensors[name] = copy.cpu().contiguous()
        config = self.network.encoder.config.to_json_string(use_diff=False)
        return {
            TENSOR_FILE: np.frombuffer(safetensors.torch.save(tensors), np.uint8),
            "config": np.array(config.encode()),
            "tokenizer": np.array(self.tokenizer.to_str().encode()),
        }

    @property
    def max_tokens(self) -> int:
        """The length at which the tokeniser truncates a text."""
        truncation = self.tokenizer.truncation
        assert truncation is not None, "read_pretrained turns it on, and it is saved with the model"
        return truncation["max_length"]

    def tokenise(self, features: PackedStrings, rows: np.ndarray) -> TokenIds:
        """The token ids of these rows' texts or pairs. A row with none gets one padding id."""
        reads_types = self.reads_types(features.texts_per_row)
        ids, types = [], []
        truncated = 0
        for start in range(0, len(rows), TOKENISED_ROWS):
            texts = features.take(
                rows[start : start + TOKENISED_ROWS], LONGEST_TOKEN * self.max_tokens
            )
            inputs = texts if features.texts_per_row > 1 else [text for [text] in texts]
            for encoding in self.tokenizer.encode_batch(inputs):
                ids.append(np.array(encoding.ids or [self.padding_id], np.int32))
                if reads_types:
                    types.append(np.array(encoding.type_ids or [0], np.int8))
                if encoding.overflowing:
                    truncated += 1
        offsets = offsets_of(np.array(list(map(len, ids))))
        all_types = np.concatenate(types) if reads_types else None
        return TokenIds(np.concatenate(ids), offsets, truncated / len(rows), all_types)

    def reads_types(self, texts_per_row: int) -> bool:
        """Whether the encoder is told which text of a pair each token is from, as BERT is."""
        return texts_per_row > 1 and getattr(self.network.encoder.config, "type_vocab_size", 0) > 1

    def forward(
        self,
        ids: torch.Tensor,
        mask: torch.Tensor,
        types: torch.Tensor | None = None,
        dropout: float = 0,
    ) -> torch.Tensor:
        """The logits (texts, outputs). `ids`, their 0/1 `mask` and `types` are (texts, tokens)."""
        typed = {} if types is None else {"token_type_ids": types}
        states = self.network.encoder(input_ids=ids, attention_mask=mask, **typed)[0]
        mean = (states.float() * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
        mean = torch.nn.functional.dropout(mean, dropout, training=dropout > 0)
        return self.network.last(mean).float()

    def passes(
        self, tokens: TokenIds, batch: np.ndarray, dropout: float = 0
    ) -> Iterator[tuple[np.ndarray, torch.Tensor]]:
        """Run the texts numbered `batch` in parts of similar length, so that little is padding.

        Yields the numbers of each part's texts, and their logits (texts, outputs).
        """
        lengths = tokens.offsets[batch + 1] - tokens.offsets[batch]
        for part in parts_of_like_length(lengths, self.device.type):
            present = np.arange(lengths[part].max()) < lengths[part, None]
            places, _ = ragged_take(tokens.offsets, batch[part])
            ids = self.padded(tokens.ids[places], present, self.padding_id)
            types = None if tokens.types is None else self.padded(tokens.types[places], present, 0)
            mask = torch.from_numpy(present).to(self.device).long()
            yield batch[part], self.forward(ids, mask, types, dropout)

    def padded(self, values: np.ndarray, present: np.ndarray, filler: int) -> torch.Tensor:
        """The values where the mask `present` is true, and the filler elsewhere, on the device."""
        table = np.full(present.shape, filler, np.int64)
        table[present] = values
        return torch.from_numpy(table).to(self.device)

    def logits(self, features: PackedStrings, rows: np.ndarray, threads: int = 1) -> np.ndarray:
        """The logits (len(rows), outputs).

        A CPU predicts in float32, so that a text's result does not depend on the rest of its batch.
        """
        tokens = self.tokenise(features, rows)
        logits = self.predict(tokens, np.arange(len(rows)), self.predicts_in_half)
        if self.predicts_in_half:  # Some encoders' states are too large for float16.
            overflowed = np.flatnonzero(~np.isfinite(logits).all(axis=1))
            logits[overflowed] = self.predict(tokens, overflowed, in_half=False)[overflowed]
        return logits

    def predict(self, tokens: TokenIds, texts: np.ndarray, in_half: bool) -> np.ndarray:
        """A row of logits for each text of `tokens`. Only those numbered `texts` are filled in."""
        lengths = np.diff(tokens.offsets)
        by_length = texts[np.argsort(lengths[texts], kind="stable")]
        logits = np.empty((len(lengths), self.network.last.out_features), np.float32)
        with torch.inference_mode(), torch.autocast(self.device.type, torch.float16, in_half):
            for start in range(0, len(texts), PREDICTED_ROWS):
                batch = by_length[start : start + PREDICTED_ROWS]
                for part, part_logits in self.passes(tokens, batch):
                    logits[part] = part_logits.cpu().numpy()
        return logits


def encoder_config(values: Json) -> transformers.PretrainedConfig:
    """The config with these values, leaving out private keys and those that could ask for code."""
    safe = {
        key: value
        for key, value in values.items()
        if not key.startswith("_") and not any(word in key for word in CODE_KEYS)
    }
    return transformers.AutoConfig.for_model(**safe)


def read_pretrained(
    folder: Path, max_tokens: int
) -> tuple[transformers.PreTrainedModel, tokenizers.Tokenizer]:
    """The encoder in `folder`, and its tokeniser, which is set to truncate and not to pad."""
    config = encoder_config(json.loads((folder / "config.json").read_bytes()))
    if config.is_encoder_decoder:
        raise ValueError("it has a decoder too")
    options = {"config": config, "trust_remote_code": False, "local_files_only": True}
    wrapper = transformers.AutoTokenizer.from_pretrained(folder, **options)
    tokenizer = wrapper.backend_tokenizer

    if torch_device().type == "cpu":
        options["attn_implementation"] = "eager"  # With dropout, a CPU's fused attention is slower.
    # Older weights are a pickle. With `weights_only`, PyTorch reads its tensors and runs no code.
    options |= {"use_safetensors": has_safetensors(folder), "weights_only": True}
    try:
        encoder, loading = transformers.AutoModel.from_pretrained(
            folder, output_loading_info=True, **options
        )
    except pickle.UnpicklingError:
        raise ValueError("its pytorch_model.bin is damaged, or holds more than tensors") from None

    # transformers would carry on with random weights, or with a tokeniser that knows no word.
    missing = [key for key in loading["missing_keys"] if "pooler" not in key]
    if missing:
        raise ValueError(f"its file lacks {min(missing)}")
    if tokenizer.get_vocab_size() <= len(wrapper.all_special_ids):
        raise ValueError("it has no tokenizer.json")

    tokenizer.no_padding()
    tokenizer.enable_truncation(min(max_tokens, most_positions(encoder) or max_tokens))
    return encoder, tokenizer


def most_positions(encoder: transformers.PreTrainedModel) -> int | None:
    """How many tokens the encoder can place, or None if it has no limit."""
    config = encoder.config
    positions = getattr(config, "max_position_embeddings", 0)
    # DeBERTa-v3 names a number of positions, but reads only the distances between tokens.
    if positions <= 0 or not getattr(config, "position_biased_input", True):
        return None
    table = getattr(getattr(encoder, "embeddings", None), "position_embeddings", None)
    padding_id = getattr(table, "padding_idx", None)
    # RoBERTa and its kin number their positions from just after the padding id.
    return positions if padding_id is None else positions - padding_id - 1


def parts_of_like_length(lengths: np.ndarray, device: str) -> list[np.ndarray]:
    """Split the places in `lengths` into the parts that cost the least to run, one pass each.

    A part costs its size once padded to its longest text, plus the overhead of a pass. The best
    parts are runs of the sorted lengths, so dynamic programming finds them: `costs[end]` is the
    least cost of the `end` shortest texts, and `starts[end]` is where their last part starts.
    """
    overhead, most_tokens = PASS_TOKENS[device]
    order = np.argsort(lengths, kind="stable")
    costs = np.zeros(len(order) + 1)
    starts = [0]
    for end, longest in enumerate(lengths[order].tolist(), start=1):
        most_texts = max(1, most_tokens // longest)
        earliest = max(0, end - most_texts)
        part_sizes = np.arange(end - earliest, 0, -1)
        cost_by_start = costs[earliest:end] + part_sizes * longest + overhead
        costs[end] = cost_by_start.min()
        starts.append(earliest + int(cost_by_start.argmin()))

    parts = []
    end = len(order)
    while end > 0:
        parts.append(order[starts[end] : end])
        end = starts[end]
    return parts


def sigmoid_loss(targets: torch.Tensor, logits: torch.Tensor, weight: float) -> torch.Tensor:
    """Binary cross-entropy (texts, outputs), in which a positive counts `weight` times."""
    softplus = torch.nn.functional.softplus
    return weight * targets * softplus(-logits) + (1 - targets) * softplus(logits)


def softmax_loss(targets: torch.Tensor, logits: torch.Tensor, weight: float) -> torch.Tensor:
    """The terms (texts, outputs) of the cross-entropy. It has no positive class to `weight`."""
    return -targets * logits.log_softmax(1)


def squared_loss(targets: torch.Tensor, logits: torch.Tensor, weight: float) -> torch.Tensor:
    """Half the squared error (texts, outputs). It has no positive class to `weight`."""
    return (logits - targets) ** 2 / 2


# The loss for each value of `Task.link`.
LOSSES = {"sigmoid": sigmoid_loss, "softmax": softmax_loss, "identity": squared_loss}


def training_precision(device: str, mixed: bool) -> torch.dtype:
    """Half precision if it is asked for and the hardware has it. Emulated, it is far slower."""
    if not mixed:
        return torch.float32
    if device == "cuda":
        major, _ = torch.cuda.get_device_capability()
        return torch.bfloat16 if major >= BFLOAT16_CAPABILITY else torch.float16
    try:
        cpu_flags = Path("/proc/cpuinfo").read_text().split()
    except OSError:
        return torch.float32
    return torch.bfloat16 if BFLOAT16_CPU_FLAGS.intersection(cpu_flags) else torch.float32


def schedule_factor(member: Member, progress: float) -> float:
    """What the learning rate is multiplied by, when a fit's `progress` is between 0 and 1."""
    if member.schedule == "constant":
        return 1
    rising = progress / WARM_UP_SHARE
    falling = (1 - progress) / (1 - WARM_UP_SHARE)
    return min(rising, falling)


def random_batches(random: np.random.Generator, rows: int, count: int) -> Iterator[np.ndarray]:
    """Batches of row numbers without end: each epoch is a new shuffle, cut into `count` batches."""
    while True:
        yield from np.array_split(random.permutation(rows), count)


class FineTuning:
    """One fit of a transformer: the model, its training rows and its optimiser."""

    def __init__(
        self, member: Member, task: Task, features: PackedStrings, fitting: FitInputs
    ) -> None:
        self.member = member
        self.fitting = fitting
        self.loss = LOSSES[task.link]
        self.random = np.random.default_rng(fitting.seed)

        folder = find_encoder(member.encoder, member.encoder_revision).folder
        self.model = EncoderModel.pretrained(folder, member, task, self.next_seed())
        self.device = self.model.device.type
        self.model.network.last.bias.data = self.tensor(task.initial_logits(fitting.targets))

        self.tokens = self.model.tokenise(features, fitting.rows)
        self.targets = self.tensor(task.link_targets(fitting.targets))
        self.row_weights = self.tensor(fitting.row_weights)
        if self.tokens.truncated_share > NOTABLE_TRUNCATION:
            log.warning(
                f"{self.tokens.truncated_share:.0%} of the texts are cut at "
                f"{self.model.max_tokens} tokens, by max_tokens or encoder"
            )

        self.optimizer = self.make_optimizer()
        self.precision = training_precision(self.device, member.mixed_precision)
        # Small gradients would underflow in float16, unless the loss is scaled up first.
        self.scaler = torch.amp.GradScaler(self.device, enabled=self.precision == torch.float16)

    def next_seed(self) -> int:
        """A seed for PyTorch that follows from the job's own."""
        return int(self.random.integers(2**62))

    def tensor(self, values: np.ndarray | float) -> torch.Tensor:
        """The values in float32, on the model's device."""
        return torch.tensor(values, dtype=torch.float32, device=self.device)

    def make_optimizer(self) -> torch.optim.Optimizer:
        """AdamW for all but the word embeddings, with a higher rate for the last layer."""
        network = self.model.network
        # The embeddings are half of a small encoder, and most of their rows would get no gradient.
        network.encoder.get_input_embeddings().requires_grad_(False)
        trainable = [weight for weight in network.encoder.parameters() if weight.requires_grad]
        groups = [
            {"params": trainable, "rate_factor": 1},
            {"params": list(network.last.parameters()), "rate_factor": LAST_LAYER_RATE_FACTOR},
        ]
        return torch.optim.AdamW(groups, weight_decay=WEIGHT_DECAY, fused=True)

    def run(self) -> FitResult:
        """Take steps until the budget ends, adding a point to the learning curve each epoch."""
        budget = self.fitting.step_budget
        rows = len(self.fitting.rows)
        epoch_steps = math.ceil(rows / self.member.batch_size)
        epoch_losses: list[float] = []
        history = []
        self.model.network.train()
        budget.begin()
        for batch in random_batches(self.random, rows, epoch_steps):
            with seeded_torch(self.next_seed()):
                loss = self.step(batch)
            check_finite(loss, f"the loss at step {budget.done + 1}")
            epoch_losses.append(loss)
            finished = not budget.advance()
            if finished or budget.done % epoch_steps == 0:
                history.append(self.curve_point(budget.done / epoch_steps, epoch_losses))
                epoch_losses.clear()
            if finished:
                break
        return FitResult(self.model.weights(), history, self.device_name())

    def step(self, batch: np.ndarray) -> float:
        """Update the weights once from the rows numbered `batch`, and return their mean loss."""
        loss = self.accumulate_gradients(batch)
        self.scaler.unscale_(self.optimizer)
        torch.nn.utils.clip_grad_norm_(self.model.network.parameters(), MAX_GRADIENT_NORM)
        factor = schedule_factor(self.member, self.fitting.step_budget.progress())
        for group in self.optimizer.param_groups:
            group["lr"] = group["rate_factor"] * self.member.learning_rate * factor
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        return loss.item()

    def accumulate_gradients(self, batch: np.ndarray) -> torch.Tensor:
        """Add up the gradient of the batch's mean loss, a pass at a time, and return that loss.

        So a batch can be a random sample of the rows, and still need little padding.
        """
        total = self.tensor(0)
        with torch.autocast(self.device, self.precision, enabled=self.precision != torch.float32):
            for part, logits in self.model.passes(self.tokens, batch, self.member.dropout):
                losses = self.loss(self.targets[part], logits, self.member.positive_weight)
                loss = (losses * self.row_weights[part]).sum() / len(batch)
                with torch.autocast(self.device, enabled=False):
                    self.scaler.scale(loss).backward()
                total += loss.detach()
        return total

    def curve_point(self, epoch: float, losses: list[float]) -> dict[str, float]:
        """The epoch's mean training loss, with the job's own scores of the model as it stands."""
        self.model.network.eval()
        scores = self.fitting.curve_point(self.model)
        self.model.network.train()
        return {"epoch": epoch, "loss": float(np.mean(losses))} | scores

    def device_name(self) -> str:
        """Where the fit ran, as the log and the run's record give it."""
        if self.device == "cuda":
            return f"GPU ({str(self.precision).removeprefix('torch.')})"
        return "CPU"
'''

FILES["quora_han/tasks/__init__.py"] = r'''
"""What is predicted: labels, decisions, metrics and the blend."""
'''

FILES["quora_han/tasks/binary.py"] = r'''
"""Two classes: one probability, for the positive class, and one threshold."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from quora_han.core.errors import InputError, brief_list, brief_repr
from quora_han.core.logs import log
from quora_han.core.settings import RunSettings, has_quora_text
from quora_han.tasks.classification import SigmoidOutputs
from quora_han.tasks.labels import (
    NO_WORDS,
    YES_WORDS,
    class_numbers,
    count_classes,
    label_key,
    two_spellings,
)
from quora_han.tasks.metrics import Predictions, choose_threshold
from quora_han.tasks.numbers import are_soft_labels, checked_numbers
from quora_han.tasks.task import Cells, LabelColumns, RowLocator, Thresholds


@dataclass(frozen=True)
class Binary(SigmoidOutputs):
    """`classes` are the negative one and then the positive one. Targets are (rows, 1)."""

    # A version 1 run recorded only its positive class.
    knows_negative: bool = field(default=True, compare=False)

    name = "binary"
    default_metric = "f1"
    report_template = "report_two_classes.html"
    samples_every_stratum = True
    outputs = 1

    @classmethod
    def classes_in(
        cls, columns: LabelColumns, locate: RowLocator, settings: RunSettings
    ) -> tuple[str, ...]:
        """The negative class is a 0 if there is one, or else the commonest of the others."""
        if len(columns) > 1:
            raise InputError("task=binary takes one label_column. Name one, or leave task out.")
        spellings = columns[0]
        if settings.positive_label == RunSettings.positive_label and are_soft_labels(spellings):
            return "0", "1"
        counts = count_classes(spellings)
        commonest_first = sorted(counts, key=lambda name: (-counts[name], name))
        positive = positive_class(commonest_first, settings.positive_label)
        others = [name for name in commonest_first if name != positive]
        zeros = [name for name in others if label_key(name) == "0"]
        negative = next(iter(zeros + others), "0")

        if positive not in counts and others != zeros:
            found = brief_list(list(map(brief_repr, commonest_first)), 5)
            raise InputError(
                f"{locate(0)}: no label equals the setting positive_label ({positive!r}); found "
                f"{found}. Set positive_label to the one to be found."
            )
        if len(others) > 1:
            strays = set(map(label_key, others)) - {label_key(negative)}
            row = next(row for row, cell in enumerate(spellings) if label_key(cell) in strays)
            raise InputError(
                f"{locate(row)}: a third label, {brief_repr(spellings[row])}, beside "
                f"{positive!r} and {brief_repr(negative)}. Correct it, or remove the row. If it "
                "means that the row has no label, name it in the setting missing_labels."
            )
        return negative, positive

    def encode(self, columns: LabelColumns, locate: RowLocator) -> np.ndarray:
        """1 for the positive class, 0 for the negative one, or a soft label between the two."""
        if len(columns) > 1:
            raise InputError("A run with two classes takes one label_column. Name one.")
        if tuple(map(label_key, self.classes)) == ("0", "1") and are_soft_labels(columns[0]):
            return checked_numbers(columns[0], "the label", locate)[:, None]
        classes = self.classes if self.knows_negative else self.classes_with_guess(columns[0])
        return np.array(class_numbers(columns[0], classes, locate), np.int8)[:, None]

    def classes_with_guess(self, spellings: list[str]) -> tuple[str, ...]:
        """The classes, with the commonest label but the positive one taken for the negative."""
        negative, positive = self.classes
        names = {label_key(name): name for name, _ in count_classes(spellings).most_common()}
        others = [name for key, name in names.items() if key != label_key(positive)]
        if not others or label_key(negative) in names:
            return self.classes
        log.warning(
            f"{brief_repr(others[0])} is read as the negative class. This run is from a release "
            "that did not record its own"
        )
        return others[0], positive

    def strata(self, targets: np.ndarray) -> np.ndarray:
        """The two classes."""
        return targets[:, 0]

    def check(self, targets: np.ndarray, folds: int, source: Path) -> None:
        """Every fold needs a row of each class."""
        positives = int(targets.sum())
        rows, kind = min((positives, "positive"), (len(targets) - positives, "negative"))
        if rows == 0:
            raise InputError(
                f"{source}: one class only, as no row is {kind}. Add rows of both classes, "
                "or check the settings label_column and positive_label. Fractions count as "
                "positive from 0.5 on; to predict the fractions themselves, pass --metric rmse."
            )
        if rows < folds:
            raise InputError(
                f"{source}: fewer {kind} rows ({rows}) than folds ({folds}). "
                "Add rows, or lower the setting folds."
            )

    def describe_classes(self) -> str:
        """Which class is the positive one."""
        return f"the positive class is {self.classes[1]!r}"

    def describe_rows(self, targets: np.ndarray) -> str:
        """Their number, and the share of positives."""
        return f"{len(targets)} training ({targets.mean():.1%} positive)"

    def fit_thresholds(self, targets: np.ndarray, probabilities: np.ndarray) -> Thresholds:
        """The one threshold, (1,)."""
        cut = choose_threshold(targets[:, 0], probabilities[:, 0], self.threshold, self.metric)
        return np.array([cut])

    def reported_metrics(self) -> list[str]:
        """F1 is always among them."""
        names = super().reported_metrics()
        return names if "f1" in names else [*names, "f1"]

    def predictions(self, decided: np.ndarray) -> np.ndarray:
        """1 for a positive row, and 0 for a negative one."""
        return decided[:, 0].astype(int)

    def columns(self, stem: str) -> list[str]:
        """The only output needs no class's name."""
        return [stem]

    def by_class(self, values: np.ndarray) -> np.ndarray:
        """The negative class gets what the positive one leaves of 1."""
        return np.concatenate([1 - values, values], axis=-1)

    def default_submission(
        self, probabilities: np.ndarray, decided: np.ndarray
    ) -> dict[str, Cells]:
        """0 or 1, or the probability under a graded metric."""
        if self.is_graded:
            return {"prediction": probabilities[:, 0].tolist()}
        return super().default_submission(probabilities, decided)

    def answer_cells(
        self, probabilities: np.ndarray, decided: np.ndarray, shown: set[str]
    ) -> Cells:
        """The probability if it is wanted, or else the class in the sample's spelling."""
        if self.submits_probabilities(shown):
            return probabilities[:, 0].tolist()
        return super().answer_cells(probabilities, decided, shown)

    def plain_answers(self, decided: np.ndarray, shown: set[str]) -> Cells:
        """The class, or the no and yes that the sample has in its place."""
        spellings = np.array(two_spellings(self.classes, shown), object)
        return spellings[self.predictions(decided)].tolist()

    def review_sample(self, path: Path, shown: set[str], has_class_columns: bool) -> None:
        """Also warn if it takes a guess to match the classes with the sample's values."""
        super().review_sample(path, shown, has_class_columns)
        if has_class_columns or self.submits_probabilities(shown):
            return
        keys = list(map(label_key, self.classes))
        is_no_and_yes = keys[0] in NO_WORDS and keys[1] in YES_WORDS
        if not is_no_and_yes and (foreign := self.foreign_values(shown)):
            no, yes = map(brief_repr, two_spellings(self.classes, shown))
            negative, positive = map(brief_repr, self.classes)
            log.warning(
                f"{path} holds {brief_repr(foreign[0])}, which is not a class. The submission says "
                f"{yes} for {positive}, the positive_label, and {no} for {negative}"
            )

    def class_of_output(self, output: int) -> int:
        """The only output is the positive class's."""
        return 1

    def output_name(self, output: int) -> str | None:
        """The only output needs no name."""
        return None

    def confusion_matrix(self, predictions: Predictions) -> list[list[int]]:
        """The number of rows by their label, and then by their prediction."""
        cells = 2 * predictions.targets[:, 0] + predictions.decided[:, 0]
        return np.bincount(cells, minlength=4).reshape(2, 2).tolist()

    def class_titles(self, settings: RunSettings) -> tuple[str, str]:
        """What a reader is shown for the negative and the positive class."""
        negative, positive = self.classes
        has_quora_label = settings.label_column == RunSettings.label_column
        if has_quora_text(settings) and has_quora_label and self.classes == ("0", "1"):
            return "sincere", "insincere"
        if positive.isdigit() or positive.lower() in ("true", "false", "yes", "no"):
            # Such a name means nothing without its column's.
            return f"{settings.label_column} = {negative}", f"{settings.label_column} = {positive}"
        return negative, positive


def positive_class(commonest_first: list[str], positive_label: str) -> str:
    """The class that the setting names, or else one that says yes, or else the rarer of two."""
    asked = label_key(positive_label)
    candidates = [name for name in commonest_first if label_key(name) == asked]
    if positive_label == RunSettings.positive_label and len(commonest_first) > 1:
        candidates += [name for name in commonest_first if label_key(name) in YES_WORDS]
        rarer_first = reversed(commonest_first[:2])
        candidates += [name for name in rarer_first if label_key(name) not in NO_WORDS]
    return candidates[0] if candidates else positive_label
'''

FILES["quora_han/tasks/blend.py"] = r'''
"""The blend of a run's members, and scoring that learns nothing from a row's own fold.

The members' probabilities are always one array of (rows, outputs, members).
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np

from quora_han.core.settings import SIDE_MODEL, MemberSettings
from quora_han.tasks.metrics import Predictions
from quora_han.tasks.task import Task, Thresholds

# The penalty on unequal weights. It decides on small data, and fades on large.
EQUAL_WEIGHT_PENALTY = 30.0
# The same for leaving stated shares. They may be wrong for a table, so they give way sooner.
STATED_WEIGHT_PENALTY = 8.0
# Where a side member's weight starts. It would be 1 if the text told nothing of what it knows.
SIDE_WEIGHT = 0.7
WEIGHT_BOUNDS = (0, 10)
BIAS_BOUNDS = (-20, 20)


@dataclass(frozen=True)
class Blend:
    """A weighted sum of the members' logits. Each row is blended without regard to others."""

    weights: list[float]
    bias: float | list[float]  # One for all outputs, or one for each.
    task: Task = field(repr=False)

    def __call__(self, probabilities: np.ndarray) -> np.ndarray:
        """(rows, outputs, members) -> (rows, outputs)."""
        if self.weights == [1] and self.bias == 0:  # A lone member passes through exactly.
            return probabilities[..., 0].copy()
        logits = self.task.logits(probabilities)
        return self.task.probabilities((logits * self.weights).sum(axis=-1) + self.bias)


class BlendPrior(NamedTuple):
    """What the blend's weights are drawn toward, where the rows are too few to decide.

    Members that read the text say much the same, so they share one vote: in stated `shares`, or
    else equally. A member that reads side columns knows something else, so its vote comes on top.
    """

    shares: np.ndarray | None = None  # Of the members that read the text.
    side_members: tuple[int, ...] = ()  # The places of the others.

    @classmethod
    def of(cls, members: Sequence[MemberSettings]) -> Self:
        """That of these members. They have shares if each one states a `blend_weight`."""
        weights = [member.blend_weight for member in members if member.model != SIDE_MODEL]
        side = tuple(at for at, member in enumerate(members) if member.model == SIDE_MODEL)
        if not weights:
            return cls()
        return cls(None if "auto" in weights else np.array(weights) / np.sum(weights), side)

    def spread(self, weights: np.ndarray) -> np.ndarray:
        """How far each weight is from where it is drawn to."""
        spread = weights - SIDE_WEIGHT
        of_text = np.delete(np.arange(len(weights)), self.side_members)
        usual = weights[of_text].mean() if self.shares is None else self.shares
        spread[of_text] = weights[of_text] - usual
        return spread


EQUAL_SHARES = BlendPrior()


def fit_blend(
    task: Task, targets: np.ndarray, probabilities: np.ndarray, prior: BlendPrior = EQUAL_SHARES
) -> Blend:
    """Lower the task's own loss, with a weight of 0 or more for each member and one bias."""
    from scipy.optimize import minimize  # An exported model runs without SciPy.

    members = probabilities.shape[-1]
    if members == 1:
        if not task.needs_calibration:
            return Blend([1.0], 0.0, task)
        prior = BlendPrior(np.ones(1))  # Or a few rows that are all right would make it certain.
    # The text's members bring each output's base rate, so a side member adds only its news.
    side = list(prior.side_members)
    base_rates = task.initial_logits(targets)
    logits = task.logits(probabilities).copy()
    logits[..., side] -= base_rates[:, None]
    logits = logits.reshape(-1, members)
    class_weights = task.class_weights(targets)
    penalty = EQUAL_WEIGHT_PENALTY if prior.shares is None else STATED_WEIGHT_PENALTY

    def loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        weights, bias = parameters[:-1], parameters[-1]
        blended = (logits @ weights + bias).reshape(targets.shape)
        spread = prior.spread(weights)
        loss = (class_weights * task.loss(targets, blended, 1)).sum()
        loss += penalty * spread @ spread
        errors = (class_weights * task.loss_gradient(targets, blended, 1)).ravel()
        gradient = np.append(errors @ logits + 2 * penalty * spread, errors.sum())
        return loss / len(targets), gradient / len(targets)

    best = minimize(
        loss_and_gradient,
        x0=[1 / members] * members + [0],
        jac=True,
        bounds=[WEIGHT_BOUNDS] * members + [BIAS_BOUNDS],
        options={"gtol": 1e-7, "ftol": 1e-12},
    ).x
    weights, bias = best[:-1], best[-1]
    if side:
        bias = task.squeeze(bias - weights[side].sum() * base_rates)
    return Blend(weights.tolist(), bias.tolist(), task)


def cross_fit(
    task: Task,
    targets: np.ndarray,
    probabilities: np.ndarray,
    folds: np.ndarray,
    blank: list[int],
    prior: BlendPrior = EQUAL_SHARES,
) -> tuple[Predictions, list[Thresholds]]:
    """Each fold's predictions, by a blend and thresholds that the other folds chose.

    The rows in `blank` have no words, and get the other folds' mean target. Also returns each
    fold's thresholds.
    """
    blended = np.empty(targets.shape)
    thresholds_by_fold = []
    decided_by_fold = []
    for fold in np.unique(folds):
        held_out = folds == fold
        others = ~held_out
        scores = fit_blend(task, targets[others], probabilities[others], prior)(probabilities)
        scores[blank] = targets[others].mean(axis=0)
        thresholds = task.fit_thresholds(targets[others], scores[others])
        blended[held_out] = scores[held_out]
        thresholds_by_fold.append(thresholds)
        decided_by_fold.append(task.decide(scores[held_out], thresholds))
    decided = np.empty(targets.shape, decided_by_fold[0].dtype)
    decided[np.argsort(folds, kind="stable")] = np.concatenate(decided_by_fold)
    return Predictions(targets, blended, decided), thresholds_by_fold
'''

FILES["quora_han/tasks/catalog.py"] = r'''
"""The tasks by name, and which of them a table's labels pose."""

from collections import Counter
from difflib import get_close_matches
from itertools import chain

from quora_han.core.errors import InputError, brief_list, brief_repr
from quora_han.core.files import Json
from quora_han.core.settings import RunSettings, add_choice
from quora_han.tasks.binary import Binary
from quora_han.tasks.label_cells import could_be_numbered_labels
from quora_han.tasks.labels import NO_WORDS, YES_WORDS, count_classes, label_key
from quora_han.tasks.multiclass import Multiclass
from quora_han.tasks.multilabel import Multilabel
from quora_han.tasks.numbers import are_shares_of_one, are_soft_labels, holds_fractions
from quora_han.tasks.regression import Regression
from quora_han.tasks.task import LabelColumns, RowLocator, Task

TASKS: dict[str, type[Task]] = {
    kind.name: kind for kind in (Binary, Multiclass, Multilabel, Regression)
}

MAX_CLASSES = 1000
# Up to this many classes are believed, however few rows each has.
PLAUSIBLE_CLASSES = 20
# Beside a no and a yes, a third label with less than this share of all rows is taken for a typo.
STRAY_SHARE = 0.001
# So is a look-alike of a class, with less than this share of that class's rows.
LOOK_ALIKE_SHARE = 0.05
# Two names look alike from this ratio of difflib's on.
LOOK_ALIKE_RATIO = 0.7


def add_task(kind: type[Task]) -> None:
    """Let the settings `task` and `metric` choose a task that is defined outside this package."""
    TASKS[kind.name] = kind
    add_choice("task", kind.name)
    for metric in kind.metrics:
        add_choice("metric", metric)


def named_task(
    name: str, classes: tuple[str, ...], settings: RunSettings, stored: Json | None = None
) -> Task:
    """The task called `name`, with these classes and the settings' metric and threshold rule.

    `stored` is what `Task.stored` gave, for a task that is opened again.
    """
    check_class_count(classes)
    kind = TASKS[name]
    metric = kind.default_metric if settings.metric == "auto" else settings.metric
    if metric not in kind.metrics:
        raise InputError(
            f"metric={metric} cannot score a {name} task. Choose from {', '.join(kind.metrics)}."
        )
    return kind(classes, metric, settings.threshold, **(stored or {}))


def check_class_count(classes: tuple[str, ...]) -> None:
    """Refuse more classes than the limit."""
    if len(classes) > MAX_CLASSES:
        raise InputError(
            f"The labels have {len(classes):,} classes, past the limit of {MAX_CLASSES:,}. "
            "Check the setting label_column, or merge the rare classes. If they are amounts, pass "
            "--metric rmse."
        )


def task_of_labels(
    columns: LabelColumns, locate: RowLocator, settings: RunSettings, name: str = ""
) -> Task:
    """The task for a training table: the one called `name`, or else its labels' own."""
    name = name or infer_task_name(columns, locate, settings)
    return named_task(name, TASKS[name].classes_in(columns, locate, settings), settings)


def asked_task_name(settings: RunSettings) -> str:
    """The task that the settings name, or that their metric implies; or else ""."""
    if settings.task != "auto":
        return settings.task
    return Regression.name if settings.metric in Regression.metrics else ""


def task_of_fractions(columns: LabelColumns, settings: RunSettings) -> str:
    """The task that numbers with fractions pose, or "" if the labels are not such numbers.

    They are amounts, or under a metric for classes soft labels. One or two among zeros and ones
    are more likely slips, and `1,2` may be two labels.
    """
    is_about_classes = settings.positive_label != RunSettings.positive_label
    if is_about_classes or settings.label_separator not in ("auto", "none"):
        return ""
    if not holds_fractions(chain(*columns)):
        return ""
    may_be_lists = len(columns) == 1 and settings.label_separator == "auto"
    if may_be_lists and could_be_numbered_labels(set(columns[0])):
        return ""
    if settings.metric != "auto":
        if are_shares_of_one(columns):
            return Multiclass.name
        soft = Binary.name if len(columns) == 1 else Multilabel.name
        return soft if are_soft_labels(chain(*columns)) else ""
    keys = Counter(label_key(cell) for cell in chain(*columns) if cell.strip())
    others = keys.total() - keys["0"] - keys["1"]
    few_rows = max(min(settings.folds, LOOK_ALIKE_SHARE * keys.total()), STRAY_SHARE * keys.total())
    return "" if others < few_rows else Regression.name


def infer_task_name(columns: LabelColumns, locate: RowLocator, settings: RunSettings) -> str:
    """Tell the task from the labels. Those that only seem to be many classes are refused."""
    if len(columns) > 1:
        return Multilabel.name
    spellings = columns[0]
    counts = count_classes(spellings)
    if len(counts) <= 2 or settings.positive_label != RunSettings.positive_label:
        return Binary.name

    if typos := likely_typos(counts, settings.folds):
        row = next(row for row, spelling in enumerate(spellings) if spelling.strip() in typos)
        main = " and ".join(brief_repr(name) for name in counts if name not in typos)
        raise InputError(
            f"{locate(row)}: a third label, {brief_repr(spellings[row])}, beside {main}. Correct "
            "it, or remove the row. If it is a class of its own, pass --set task=multiclass. If "
            "it means that the row has no label, name it in the setting missing_labels."
        )
    if len(counts) > max(PLAUSIBLE_CLASSES, counts.total() / 2):
        examples = brief_list(list(map(brief_repr, counts)), 3)
        raise InputError(
            f"{locate(0)}: most labels differ ({examples}), so they hardly look like classes. "
            "Check label_column, or pass --set task=multiclass. If they are amounts, pass "
            "--metric rmse."
        )
    return Multiclass.name


def likely_typos(counts: Counter[str], folds: int) -> list[str]:
    """All labels but the two main ones, if each of them seems to be a slip; or else none."""
    commonest_first = [name for name, _ in counts.most_common()]
    noes = [name for name in commonest_first if label_key(name) in NO_WORDS]
    yeses = [name for name in commonest_first if label_key(name) in YES_WORDS]
    is_yes_or_no = bool(noes and yeses)
    main = [noes[0], yeses[0]] if is_yes_or_no else commonest_first[:2]
    main_by_key = {label_key(name): name for name in main}

    few_rows = max(folds, STRAY_SHARE * counts.total())
    # Where the two resemble each other, as class_a and class_b do, a third is no surprise.
    are_alike = get_close_matches(main[0], [main[1]], cutoff=LOOK_ALIKE_RATIO)
    look_alike_share = 0 if are_alike else LOOK_ALIKE_SHARE

    def is_typo(name: str) -> bool:
        if is_yes_or_no and counts[name] < few_rows:
            return True
        key = label_key(name)
        similar = get_close_matches(key, main_by_key, cutoff=LOOK_ALIKE_RATIO)
        similar += [other for other in main_by_key if sorted(other) == sorted(key)]
        if not similar:
            return False
        return counts[name] < max(few_rows, look_alike_share * counts[main_by_key[similar[0]]])

    others = [name for name in commonest_first if name not in main]
    are_minority = 2 * sum(counts[name] for name in others) < counts.total()
    return others if are_minority and all(map(is_typo, others)) else []
'''

FILES["quora_han/tasks/classification.py"] = r'''
"""What the three tasks with classes share: their metrics, their sigmoid and their mistakes."""

from abc import abstractmethod
from dataclasses import replace
from pathlib import Path
from typing import ClassVar, Self

import numpy as np

from quora_han.core.errors import InputError, brief_list
from quora_han.core.logs import log
from quora_han.core.settings import RunSettings
from quora_han.tasks.label_cells import list_writer
from quora_han.tasks.labels import (
    count_classes,
    is_fraction,
    label_key,
    log_merged_spellings,
    split_labels,
    two_spellings,
)
from quora_han.tasks.metrics import (
    Metric,
    Predictions,
    RowScorer,
    auc_scorer,
    average_precision,
    expit,
    log_odds,
    mean_scorer,
    ratio_scorer,
    target_rate,
)
from quora_han.tasks.task import Cells, ClassScore, LabelColumns, Task, Thresholds

# Test rows may be flagged this much more or less often, relatively, without a warning.
TOLERATED_SHIFT = 0.25
# Added to each class's rows, so that a class with a handful does not take over the blend.
RARITY_SMOOTHING = 10
# Least squares overstates how well the classes part, so its penalty converts with this factor.
LINEAR_C_FACTOR = 0.5
LINEAR_C_RANGE = (0.3, 40.0)
F1_TO_DOUBT_LABELS = 0.5  # Where a model does worse, a mistake is likelier to be its own.
SOFT_LABEL_CUT = 0.5  # From here on, a soft label is scored as a yes.


class Classification(Task):
    """A task whose decisions are 0 or 1. So are its targets, unless they are soft labels."""

    metrics: ClassVar[dict[str, Metric]] = {
        "f1": Metric("F1"),
        "macro_f1": Metric("macro F1"),
        "accuracy": Metric("accuracy"),
        "auc": Metric("AUC", is_graded=True),
        "log_loss": Metric(
            "log loss", higher_is_better=False, is_graded=True, needs_calibration=True
        ),
    }
    ranking_name = "average_precision"
    has_false_positives = True
    has_usual_penalty = True
    value_range = (0, 1)
    exclusive: ClassVar[bool] = True  # Each row has exactly one of the classes.

    @property
    def competing_outputs(self) -> int:
        """All of them."""
        return self.outputs

    def review_labels(self, columns: LabelColumns, targets: np.ndarray, are_new: bool) -> None:
        """Mention soft labels, spellings that were merged, and a class that may mean no label."""
        if (targets != self.scored_targets(targets)).any():
            log.info("soft labels: they train as they are, and are rounded to be scored")
        elif are_new and len(columns) == 1:
            spellings = list(dict.fromkeys(columns[0]))
            if self.has_label_lists:
                spellings = [name for cell in spellings for name in split_labels(cell)]
            log_merged_spellings(spellings)
            if "-1" in map(label_key, self.classes):
                log.warning(
                    "-1 is read as a class. If it means that a row has no label, pass "
                    "--set missing_labels=-1"
                )

    def scored_targets(self, targets: np.ndarray) -> np.ndarray:
        """Soft labels are cut at one half."""
        return (targets >= SOFT_LABEL_CUT).astype(np.int8)

    def inverse_penalty(self, ridge_penalty: float, ridge_error: float) -> float:
        """As in discriminant analysis, logistic weights are about ridge's over its error."""
        return float(np.clip(LINEAR_C_FACTOR / (ridge_penalty * ridge_error), *LINEAR_C_RANGE))

    def scorer(self, predictions: Predictions, metric: str) -> RowScorer:
        """Beside `metrics`, it knows precision and recall. Each is defined as in scikit-learn."""
        targets, probabilities, decided = predictions
        if metric == "auc":
            return auc_scorer(targets, probabilities)
        if metric == "accuracy":
            return mean_scorer((targets == decided).all(axis=1))
        if metric == "log_loss":
            losses = self.row_losses(predictions)
            return mean_scorer(losses.sum(axis=1) if self.exclusive else losses.mean(axis=1))
        if metric == "macro_f1":
            targets = self.by_class(targets).astype(float)
            decided = self.by_class(decided).astype(float)
            return ratio_scorer(targets * decided, (targets + decided) / 2, self.exclusive)

        # The rest pool all outputs.
        hits = (targets * decided).sum(axis=1, keepdims=True, dtype=float)
        positives = targets.sum(axis=1, keepdims=True, dtype=float)
        flagged = decided.sum(axis=1, keepdims=True, dtype=float)
        totals = {"precision": flagged, "recall": positives, "f1": (positives + flagged) / 2}
        return ratio_scorer(hits, totals[metric])

    def ranking_score(self, targets: np.ndarray, probabilities: np.ndarray) -> float:
        """Average precision, with all outputs pooled."""
        return average_precision(targets, probabilities)

    def review_decisions(self, out_of_fold: Predictions, test: np.ndarray) -> dict[str, float]:
        """State the shares that are flagged, and warn of a shift."""
        oof_share = float(out_of_fold.decided.mean())
        figures = {"oof_positive_share": oof_share}
        if len(test):
            figures["test_positive_share"] = float(test.mean())
            warn_of_shift(oof_share, figures["test_positive_share"], len(test))
        return figures

    def evaluation_figures(self, predictions: Predictions) -> dict[str, float]:
        """Average precision is added where any row is positive."""
        figures = super().evaluation_figures(predictions)
        targets, probabilities, _ = predictions
        if targets.any():
            figures[self.ranking_name] = self.ranking_score(targets, probabilities)
        return figures

    def class_scores(self, predictions: Predictions) -> list[ClassScore]:
        """The precision, recall and F1 of each class that has a row, or is predicted for one."""
        targets = self.by_class(predictions.targets).astype(bool)
        decided = self.by_class(predictions.decided).astype(bool)
        counts = (values.sum(axis=0).tolist() for values in (targets, decided, targets & decided))
        scores = []
        for name, rows, flagged, hits in zip(self.classes, *counts, strict=True):
            if rows or flagged:
                figures = {
                    "precision": hits / max(flagged, 1),
                    "recall": hits / max(rows, 1),
                    "f1": 2 * hits / (rows + flagged),
                }
                scores.append(ClassScore(name, rows, figures))
        return sorted(scores, key=lambda score: score.figures["f1"])

    @property
    def class_metric(self) -> str:
        """F1, whatever the run's own metric."""
        return "f1"

    def trivial_score(self, targets: np.ndarray) -> float:
        """The better of always giving the likeliest answer, and of always saying yes."""
        rates = np.tile(targets.mean(axis=0), (len(targets), 1))
        guesses = (self.apply(targets, rates, self.thresholds_at(cut)) for cut in (0.5, 0))
        return max(map(self.score, guesses), key=lambda score: self.better_sign * score)

    def thresholds_at(self, probability: float) -> Thresholds:
        """One, which serves every output."""
        if not 0 <= probability <= 1:
            raise InputError(f"--threshold must be from 0 to 1, not {probability}.")
        return np.array([probability])

    def best_classes(self, probabilities: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        """There are no more places than classes."""
        by_class = self.by_class(probabilities)
        ranked = np.argsort(-by_class, axis=1, kind="stable")[:, :count]
        return np.array(self.classes, object)[ranked], np.take_along_axis(by_class, ranked, axis=1)

    def answer_names(self, decided: np.ndarray, separator: str = "|") -> list[str]:
        """The names of each row's classes."""
        names = np.array(self.classes, object)
        return [separator.join(names[row]) for row in self.by_class(decided).astype(bool)]

    def titled(self, answers: np.ndarray, settings: RunSettings) -> Cells:
        """The titles of each row's classes."""
        titles = np.array(self.class_titles(settings), object)
        return [", ".join(titles[row]) or "(none)" for row in self.by_class(answers).astype(bool)]

    def as_labels(self, chosen: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Answers in the form of scikit-learn's `y`. `chosen` has a column for each of `labels`."""
        return labels[chosen.argmax(axis=1)]

    def submits_probabilities(self, shown: set[str]) -> bool:
        """Whether the metric judges probabilities, or the sample's values `shown` are such."""
        return self.is_graded or any(map(is_fraction, shown - set(self.classes)))

    def foreign_values(self, shown: set[str]) -> list[str]:
        """The sample's values that are neither a class, nor a list of classes, nor empty."""
        if list_writer(shown, self.classes):
            return []
        known = {"", *map(label_key, self.classes)}
        return sorted(cell for cell in shown if label_key(cell) not in known)

    def answer_cells(
        self, probabilities: np.ndarray, decided: np.ndarray, shown: set[str]
    ) -> Cells:
        """Each row's classes, as a list if the sample has lists."""
        if write := list_writer(shown, self.classes):
            names = np.array(self.classes, object)
            return [write(names[row].tolist()) for row in self.by_class(decided).astype(bool)]
        return self.plain_answers(decided, shown)

    @abstractmethod
    def plain_answers(self, decided: np.ndarray, shown: set[str]) -> Cells:
        """`answer_cells` for a sample whose cells are not lists."""

    def class_cells(
        self, probabilities: np.ndarray, decided: np.ndarray, shown: set[str], number: int
    ) -> Cells:
        """The class's probability if it is wanted, or else a no or a yes as the sample has it."""
        if self.submits_probabilities(shown):
            return self.by_class(probabilities)[:, number].tolist()
        spellings = np.array(two_spellings(("0", "1"), shown), object)
        return spellings[self.by_class(decided)[:, number].astype(int)].tolist()

    def review_sample(self, path: Path, shown: set[str], has_class_columns: bool) -> None:
        """Warn if the sample holds probabilities, and the run is scored by its decisions."""
        has_room = has_class_columns or self.outputs == 1
        if self.submits_probabilities(shown) and not has_room:
            log.warning(f"{path} has no column for each class, so the submission holds decisions")
        elif self.submits_probabilities(shown) and not self.is_graded:
            log.warning(
                f"{path} holds probabilities, so the submission does too, but the run is scored by "
                f"{self.metric}. To score it as the competition may, pass --set metric=auc or "
                "metric=log_loss"
            )

    def worst_mistakes(
        self, predictions: Predictions, candidates: np.ndarray, limit: int
    ) -> list[tuple[int, int]]:
        """Up to `limit` of the most confident false alarms, and then as many misses."""
        targets, probabilities, decided = predictions
        is_wrong = (decided != targets) & candidates[:, None]
        order = np.argsort(probabilities[is_wrong], kind="stable")
        places = np.argwhere(is_wrong)[order]
        is_miss = targets[is_wrong][order] == 1
        false_alarms = places[~is_miss][::-1][:limit].tolist()
        misses = places[is_miss][:limit].tolist()
        return [(row, output) for row, output in false_alarms + misses]


class SigmoidOutputs(Classification):
    """Each output is a yes or a no of its own, with its own threshold."""

    link = "sigmoid"
    has_positive_class = True

    def probabilities(self, logits: np.ndarray) -> np.ndarray:
        """The sigmoid, in float64."""
        return expit(logits.astype(float, copy=False))

    def logits(self, probabilities: np.ndarray) -> np.ndarray:
        """The log-odds."""
        return log_odds(probabilities)

    def loss(self, targets: np.ndarray, logits: np.ndarray, positive_weight: float) -> np.ndarray:
        """Cross-entropy in which a positive counts `positive_weight` times."""
        weights = 1 + (positive_weight - 1.0) * targets
        return weights * np.logaddexp(0, logits) - positive_weight * targets * logits

    def loss_gradient(
        self, targets: np.ndarray, logits: np.ndarray, positive_weight: float
    ) -> np.ndarray:
        """With a `positive_weight` of 1, this is the probability less the target."""
        weights = 1 + (positive_weight - 1.0) * targets
        return weights * expit(logits) - positive_weight * targets

    def decide(self, probabilities: np.ndarray, thresholds: Thresholds) -> np.ndarray:
        """Yes wherever the probability reaches the threshold."""
        return probabilities >= thresholds

    def uncertainty(self, probabilities: np.ndarray, thresholds: Thresholds) -> np.ndarray:
        """It is 1 where any output is at its threshold, and falls with the distance in log-odds."""
        distances = np.abs(log_odds(probabilities) - log_odds(thresholds))
        return 2 * expit(-distances.min(axis=1))

    def reported_metrics(self) -> list[str]:
        """A threshold that aims at a precision or a recall adds both."""
        if target_rate(self.threshold):
            return [self.metric, "precision", "recall"]
        return [self.metric]

    def class_threshold(self, thresholds: Thresholds, number: int) -> float | None:
        """That of its output."""
        return float(self.by_class(thresholds)[number])

    def evaluation_figures(self, predictions: Predictions) -> dict[str, float]:
        """Precision and recall are added, since the thresholds trade one for the other."""
        rates = {name: self.score(predictions, name) for name in ("precision", "recall")}
        return rates | super().evaluation_figures(predictions)

    def likely_label_errors(self, predictions: Predictions) -> np.ndarray:
        """The rows with a confidently wrong yes or no, in an output that the model knows well."""
        is_true, is_given = predictions.targets == 1, predictions.decided == 1
        f1 = (
            2
            * (is_true & is_given).sum(axis=0)
            / (is_true.sum(axis=0) + is_given.sum(axis=0) + 1e-9)
        )
        judged = f1 >= F1_TO_DOUBT_LABELS
        is_true, is_given = is_true[:, judged], is_given[:, judged]
        probabilities = predictions.probabilities[:, judged]
        wrong_yes = confidently_wrong(is_true, is_given, probabilities)
        return wrong_yes | confidently_wrong(~is_true, ~is_given, 1 - probabilities)


class ManyOutputs(Classification):
    """A task with an output for each class or label."""

    report_template = "report_many_classes.html"

    def with_classes_in(self, columns: LabelColumns) -> Self:
        """Only one column of names can bring new classes. A column for each is matched by name."""
        if len(columns) > 1:
            return self
        spellings = columns[0]
        if self.has_label_lists:
            spellings = [name for cell in spellings for name in split_labels(cell)]
        known = set(map(label_key, self.classes))
        found = count_classes(spellings)
        new = sorted(name for name in found if label_key(name) not in known)
        return replace(self, classes=(*self.classes, *new))

    def describe_classes(self) -> str:
        """Their number, and the first few."""
        return f"{len(self.classes)} classes ({brief_list(self.classes, 5)})"

    def initial_logits(self, targets: np.ndarray) -> np.ndarray:
        """The base rates, which would take a network many steps to find."""
        rates = (targets.sum(axis=0, keepdims=True) + 1) / (len(targets) + 2)
        return self.logits(rates)[0]

    def class_weights(self, targets: np.ndarray) -> np.ndarray:
        """A metric that is a mean over the classes cares as much for a rare one."""
        if self.metric not in ("macro_f1", "auc"):
            return np.ones(1)
        weights = 1 / (targets.sum(axis=0) + RARITY_SMOOTHING)
        if self.exclusive:  # A softmax has one loss for the row, so the row takes its class's.
            weights = (targets @ weights)[:, None]
        return weights / weights.mean()

    def predictions(self, decided: np.ndarray) -> np.ndarray:
        """Each row's class, or its labels joined by `|`."""
        return np.array(self.answer_names(decided), object)

    def default_submission(
        self, probabilities: np.ndarray, decided: np.ndarray
    ) -> dict[str, Cells]:
        """A graded metric gets a column of probabilities for each class."""
        if self.is_graded:
            return dict(zip(self.columns("probability"), probabilities.T.tolist(), strict=True))
        return super().default_submission(probabilities, decided)

    @property
    def band_metric(self) -> str:
        """Macro F1 falls with the number of rows, since a small set lacks many of the classes."""
        if self.metric != "macro_f1":
            return self.metric
        return "accuracy" if self.exclusive else "f1"


def confidently_wrong(
    is_true: np.ndarray, is_given: np.ndarray, confidence: np.ndarray
) -> np.ndarray:
    """The rows that were wrongly given an answer with at least its usual confidence, (rows,).

    The usual confidence is the mean over the rows for which that answer was right. This is a
    stricter form of confident learning (Northcutt et al. 2021).
    """
    is_right = is_given & is_true
    right_rows = is_right.sum(axis=0)
    mean = (confidence * is_right).sum(axis=0) / np.maximum(right_rows, 1)
    usual = np.where(right_rows, mean, np.inf)
    return (is_given & ~is_true & (confidence >= usual)).any(axis=1)


def warn_of_shift(oof_share: float, test_share: float, test_rows: int) -> None:
    """Warn if test rows are flagged far more or less often than chance would explain."""
    standard_error = np.sqrt(oof_share * (1 - oof_share) / test_rows)
    if abs(test_share - oof_share) > max(TOLERATED_SHIFT * oof_share, 3 * standard_error):
        log.warning(
            f"{test_share:.1%} of test rows are predicted positive, against {oof_share:.1%} of "
            "out-of-fold rows. The test file may be unlike the training file, and the threshold "
            "may not suit it"
        )
'''

FILES["quora_han/tasks/label_cells.py"] = r'''
"""Reads the several labels that one cell may hold, and writes such a cell for a submission.

People store them as a list, `['a', 'b']`; as flags, `[1, 0, 1]`; as a map, `{"a": 1, "b": 0}` or
`{"choices": ["a", "b"]}`; or joined, `a,b`. Each becomes `a|b`, the one form that the tasks read.
"""

import ast
import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from quora_han.core.errors import InputError, brief_repr
from quora_han.core.logs import log
from quora_han.tasks.labels import JOINER, NO_WORDS, YES_WORDS, label_key, split_labels
from quora_han.tasks.task import RowLocator

# What may join labels, where the setting `label_separator` is `auto`.
SEPARATORS = (JOINER, "#", ";", ",")
# A sample submission may also join them by spaces.
SAMPLE_SEPARATORS = (*SEPARATORS, " ")
MISSING_ITEMS = ("nan", "None", "null", "NULL")  # Without quotes, these name no label.
WHOLE_CELLS = "--set label_separator=none"

QUOTED = r"""(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
# A list, tuple or set of strings. NumPy leaves out the commas, and R starts with a `c`.
QUOTED_LIST = re.compile(rf"(?:[\[{{]|c?\()(?:\s*+{QUOTED}\s*+,?)++\s*[\]}})]")
NUMBER_LIST = re.compile(r"\[[-\d.,\s]*\]")
INTERVAL = re.compile(r"\[-?\d+, ?-?\d+\]")
NUMPY_SCALAR = re.compile(rf"np\.\w+\(({QUOTED}|[-\w.]+)\)")  # As NumPy 2 prints an item of a list.
# Spark and PostgreSQL write lists without quotes.
BARE_LIST = re.compile(r"""[\[{][^\[\]{}'":]*[\]}]""")
MAP_START = re.compile(rf"\{{\s*(?:{QUOTED}|\d+)\s*:")
LIST_START = re.compile(r"""\[|[{(]\s*['"\d]""")
# A rating with a decimal comma, such as `2,5`, which is one number and not two labels.
DECIMAL_RATING = re.compile(r"-?\d+,(0|5|25|75)0*")


class LabelCells(NamedTuple):
    """A label column in which `|` joins each row's labels."""

    cells: list[str]
    are_lists: bool  # Whether the column's form shows that a row may have several labels, or none.


class UnreadableCellError(Exception):
    """One cell cannot be read. Its arguments are the cell and the cause."""


def read_label_cells(
    column: list[str], locate: RowLocator, separator: str, classes: Collection[str] = ()
) -> LabelCells:
    """The column with every form of list brought to `a|b`.

    `separator` is as the setting `label_separator`, or "" if nothing joins labels. `classes` are
    those of a task that is already known, and a cell that names one of them is never taken apart.
    """
    if separator == "none":
        return LabelCells(column, are_lists=False)
    known = set(map(label_key, classes))
    counts = Counter(column)
    cells = [cell for cell in counts if cell.strip() and label_key(cell) not in known]
    try:
        lists = bracketed_lists(cells, len(known))
        if not lists:
            if separator == "auto":
                separator = known_separator(cells, known) if known else likely_separator(counts)
            lists = {cell: split_labels(cell, separator) for cell in cells} if separator else {}
        joined = {cell: joined_labels(cell, names) for cell, names in lists.items()}
    except UnreadableCellError as error:
        cell, cause = error.args
        raise InputError(
            f"{locate(column.index(cell))}: the label cell {brief_repr(cell)} {cause}. Correct it, "
            f"or pass {WHOLE_CELLS} if each cell is the name of one class."
        ) from None
    are_lists = any(len(names) != 1 for names in lists.values())
    return LabelCells([joined.get(cell, cell) for cell in column] if joined else column, are_lists)


def joined_labels(cell: str, names: list[str]) -> str:
    """One cell's labels as `a|b`."""
    if any(JOINER in name for name in names):
        raise UnreadableCellError(cell, f"has a label with {JOINER!r}, which joins labels")
    return JOINER.join(names)


# Lists and maps


def bracketed_lists(cells: list[str], known_classes: int) -> dict[str, list[str]]:
    """Each distinct cell's labels, if the column holds lists or maps; or else nothing.

    A plain name among them is one label, which is how annotation tools export a single choice.
    """
    if not any(map(is_clearly_bracketed, cells)):
        return {}
    contents = {cell: cell_content(cell) for cell in cells}
    maps = {cell: content for cell, content in contents.items() if isinstance(content, dict)}
    lists = {cell: content for cell, content in contents.items() if isinstance(content, list)}

    if len(maps) == len(cells) and len({key for map_ in maps.values() for key in map_}) == 1:
        # A map with a single key is that label's own column.
        return {cell: [str(int(bool(marked_labels(cell, map_))))] for cell, map_ in maps.items()}
    # Flags have a place for each known class. Shorter lists of 0 and 1 name those two classes.
    if are_flags(list(lists.values())) and min(map(len, lists.values())) >= known_classes:
        maps |= {cell: dict(enumerate(flags)) for cell, flags in lists.items()}
    elif not known_classes and all(map(INTERVAL.fullmatch, cells)):
        log.warning(
            f"{brief_repr(cells[0])} is read as two labels. If it is the name of one class, such "
            f"as a range, pass {WHOLE_CELLS}"
        )
    lists |= {cell: marked_labels(cell, map_) for cell, map_ in maps.items()}
    for cell, names in lists.items():
        check_names(cell, names)
    return lists


def is_clearly_bracketed(cell: str) -> bool:
    """Whether a cell must be a list or a map. `[spam]` could be a class's name."""
    cell = NUMPY_SCALAR.sub(r"\1", cell.strip())
    if QUOTED_LIST.fullmatch(cell) or NUMBER_LIST.fullmatch(cell) or MAP_START.match(cell):
        return True
    return cell.startswith(("[{", "[[", "['", '["')) or bool("," in cell and BARE_LIST.match(cell))


def cell_content(cell: str) -> list[str] | dict[Any, Any]:
    """The items of a cell's list, or its map from labels to marks."""
    text = NUMPY_SCALAR.sub(r"\1", cell.strip())
    if QUOTED_LIST.fullmatch(text):
        return [str(literal(cell, item)).strip() for item in re.findall(QUOTED, text)]
    if NUMBER_LIST.fullmatch(text):
        return text[1:-1].replace(",", " ").split()
    if MAP_START.match(text):
        return map_content(cell, literal(cell, text))
    if BARE_LIST.fullmatch(text):
        return [name for name in split_labels(text[1:-1], ",") if name not in MISSING_ITEMS]
    if LIST_START.match(text):
        raise UnreadableCellError(cell, "is not a whole, flat list of labels")
    return [text]


def literal(cell: str, text: str) -> Any:
    """The value that `text`, a part of `cell`, spells in JSON or in Python. Nothing is run."""
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(text)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    raise UnreadableCellError(cell, "is neither JSON nor a Python literal")


def map_content(cell: str, content: Any) -> list[str] | dict[Any, Any]:
    """The map itself, or the list that it only wraps, as `{"choices": [...]}` does."""
    if not isinstance(content, dict):
        raise UnreadableCellError(cell, "holds more than one map")
    [first, *others] = content.values()
    if others or not isinstance(first, list):
        return content
    if any(isinstance(item, list | dict) for item in first):
        raise UnreadableCellError(cell, "is not a flat list of labels")
    return [str(item).strip() for item in first]


def are_flags(lists: list[list[str]]) -> bool:
    """Whether the lists are all as long, and hold only 0 and 1, so that each place is a label."""
    lengths = set(map(len, lists))
    items = {item for items in lists for item in items}
    return len(lengths) == 1 and min(lengths) > 1 and set(map(label_key, items)) <= {"0", "1"}


def marked_labels(cell: str, marks: dict[Any, Any]) -> list[str]:
    """The labels that a map marks with a yes."""
    keys = {str(name).strip(): label_key(str(mark or 0)) for name, mark in marks.items()}
    for name, key in keys.items():
        if key not in YES_WORDS | NO_WORDS:
            cause = f"marks {brief_repr(name)} with {brief_repr(key)}, not 0 or 1"
            raise UnreadableCellError(cell, cause)
    return [name for name, key in keys.items() if key in YES_WORDS]


def check_names(cell: str, names: list[str]) -> None:
    """Refuse a list that holds something other than labels, such as counts or scores."""
    if len(set(names)) < len(names):
        raise UnreadableCellError(cell, "repeats a label, so it seems to hold counts or marks")
    if len(names) > 1 and any(re.fullmatch(r"-?\d*\.\d*[1-9]\d*", name) for name in names):
        raise UnreadableCellError(cell, "holds fractions, so it seems to hold scores")


# Joined labels


def known_separator(cells: list[str], known: set[str]) -> str:
    """The separator that parts some cell into known classes, or "" if none does."""
    for separator in SEPARATORS:
        for cell in cells:
            names = split_labels(cell, separator)
            if names and known.issuperset(map(label_key, names)):
                return separator
    return ""


def likely_separator(counts: Counter[str]) -> str:
    """The separator that joins a training column's labels, or "". `counts` are of its cells.

    Unless `|` joins them, the other reading may be the right one, so a warning names it.
    """
    names = [cell for cell in counts if cell.strip()]
    if len(counts) <= 2:  # Either reading sorts the rows in the same way.
        return ""
    doubts = []
    for separator in SEPARATORS:
        joined = [name for name in names if len(split_labels(name, separator)) > 1]
        if not joined:
            continue
        example = brief_repr(joined[0])
        if joins_labels(separator, counts, joined):
            if separator != JOINER:
                log.warning(
                    f"{example} is read as several labels. If it is the name of one class, pass "
                    f"{WHOLE_CELLS}"
                )
            return separator
        doubts.append(
            f"{example} is read as one name. If {separator!r} joins several labels, pass "
            f"--set 'label_separator={separator}'"
        )
    if doubts:
        log.warning(doubts[0])
    return ""


def joins_labels(separator: str, counts: Counter[str], joined: list[str]) -> bool:
    """Whether the `joined` cells are lists, and not names such as `Health, Beauty`.

    A label is free: it also occurs alone, or at another place in a list. The parts of a name
    always stand in the same place. One free part is enough for `|`, which few names have.
    """
    places = defaultdict(set)
    for cell in counts:
        names = split_labels(cell, separator)
        for place, name in enumerate(names):
            places[label_key(name)].add(place if len(names) > 1 else "alone")

    parts: Counter[str] = Counter()
    for cell in joined:
        for name in split_labels(cell, separator):
            parts[label_key(name)] += counts[cell]
    free = sum(rows for key, rows in parts.items() if len(places[key]) > 1)
    if separator == JOINER:
        return free > 0
    is_lone_name = len(joined) == 1 and f"{separator} " in joined[0]
    are_ratings = all(DECIMAL_RATING.fullmatch(cell.strip()) for cell in joined)
    return 2 * free > parts.total() and not is_lone_name and not are_ratings


def could_be_numbered_labels(cells: set[str]) -> bool:
    """Whether numbers such as `1,2` could be lists of labels, and not ones with a decimal comma.

    A list repeats no label, and its labels are plain whole numbers that stand in either place.
    """
    pairs = [split_labels(cell, ",") for cell in cells if "," in cell]
    if not pairs or all(DECIMAL_RATING.fullmatch(",".join(pair)) for pair in pairs):
        return False
    are_plain = all(re.fullmatch(r"0|[1-9]\d*", name) for pair in pairs for name in pair)
    if not are_plain or any(pair[0] == pair[1] for pair in pairs):
        return False
    firsts = {cell.partition(",")[0].strip() for cell in cells}
    if sum(pair[1] in firsts for pair in pairs) > len(pairs) / 2:
        return True
    log.warning(
        f"{brief_repr(','.join(min(pairs)))} is read as one number. If the comma joins several "
        "labels, pass --set label_separator=,"
    )
    return False


# Writing


def list_writer(shown: set[str], classes: Sequence[str]) -> Callable[[list[str]], str] | None:
    """What writes a row's labels as a list or a map, if the sample's cells `shown` are such."""
    examples = sorted(filter(is_clearly_bracketed, shown - set(classes)), key=len)
    if not examples:
        return None
    example = examples[-1].strip()
    try:
        content = cell_content(example)
    except UnreadableCellError:
        return None

    def spelled(value: object) -> str:
        return repr(value) if "'" in example else json.dumps(value, ensure_ascii=False)

    if isinstance(content, dict):
        return lambda names: spelled({key: int(str(key) in names) for key in content})
    if MAP_START.match(example):
        [key] = literal(example, example)
        return lambda names: spelled({key: names})
    if are_flags([content]):
        places = list(map(str, range(len(content))))
        labels = places if set(classes) <= set(places) else classes
        return lambda names: spelled([int(label in names) for label in labels])
    if content and NUMBER_LIST.fullmatch(example):
        return lambda names: f"[{', '.join(names)}]"
    return spelled


def sample_separator(shown: set[str], classes: Sequence[str]) -> str:
    """What joins the labels in a sample submission's cells, or `|` if none shows it."""
    lists = shown - set(classes)
    for separator in SAMPLE_SEPARATORS:
        if any(f"{separator} " in cell for cell in lists):
            return f"{separator} "
        if any(separator in cell for cell in lists):
            return separator
    return JOINER
'''

FILES["quora_han/tasks/labels.py"] = r'''
"""Labels as people spell them: reading a table's, and answering in a sample submission's."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from unicodedata import normalize

import numpy as np

from quora_han.core.errors import InputError, brief_list, brief_repr
from quora_han.core.logs import log
from quora_han.tasks.task import LabelColumns, RowLocator, Task

JOINER = "|"  # It joins a row's labels, inside the program and in what `predict` writes.
# These two sets hold keys, as `label_key` gives them.
YES_WORDS = frozenset({"1", "yes", "y", "positive", "pos"})
NO_WORDS = frozenset({"0", "no", "n", "negative", "neg"})

# A whole number as spreadsheets write it: 1, +1, 1.0, 1,00 or 1.0e+00.
WHOLE_NUMBER = re.compile(r"([-+]?[0-9]{1,18})(?:[.,]0*)?(?:e\+?0+)?")
SCIENTIFIC_ZERO = re.compile(r"0(\.0*)?e[-+]?\d+")  # Databases write 0E-8.
FRACTION = re.compile(r"0?\.\d*[1-9]\d*|[1-9](\.\d*)?[eE]-0*[1-9]\d*")  # 0.5, .5 or 5e-01.

# A sample that shows one word of a pair, in one of these cases, is answered with that pair.
OPPOSITES = (("0", "1"), ("false", "true"), ("no", "yes"), ("n", "y"), ("negative", "positive"))
LETTER_CASES = (str, str.lower, str.upper, str.title)


def label_key(spelling: str) -> str:
    """One key for all spellings of a label: 1, 1.0, 1,00 and TRUE are the same."""
    key = normalize("NFKC", spelling).strip().casefold()
    if number := WHOLE_NUMBER.fullmatch(key):
        return str(int(number[1]))
    if SCIENTIFIC_ZERO.fullmatch(key):
        return "0"
    return {"true": "1", "false": "0"}.get(key, key)


def count_classes(spellings: Sequence[str]) -> Counter[str]:
    """Each class's number of rows, under its commonest spelling. Empty labels are left out."""
    names: dict[str, str] = {}
    counts: Counter[str] = Counter()
    for spelling, rows in Counter(spellings).most_common():
        if key := label_key(spelling):
            name = names.setdefault(key, spelling.strip())
            counts[name] += rows
    return counts


def log_merged_spellings(spellings: Iterable[str]) -> None:
    """Say which spellings count as one class, since `m` and `M` may have been meant as two."""
    by_key = defaultdict(list)
    for spelling in dict.fromkeys(map(str.strip, spellings)):
        by_key[label_key(spelling)].append(brief_repr(spelling))
    if merged := [" = ".join(names) for names in by_key.values() if len(names) > 1]:
        log.info("spellings that were merged into one class: %s", brief_list(merged))


def sorted_classes(spellings: Sequence[str], locate: RowLocator) -> tuple[str, ...]:
    """The classes that occur, in numeric order if all are numbers. There must be two or more."""
    names = count_classes(spellings)
    if len(names) < 2:
        raise InputError(f"{locate(0)}: one class only. Add rows, or check label_column.")
    try:
        return tuple(sorted(names, key=float))
    except ValueError:
        return tuple(sorted(names))


def split_labels(cell: str, separator: str = JOINER) -> list[str]:
    """The labels of a cell such as `anger|fear`."""
    return [name.strip() for name in cell.split(separator) if name.strip()]


def class_numbers(spellings: list[str], classes: Sequence[str], locate: RowLocator) -> list[int]:
    """Each label's place in `classes`."""
    number_of_key = {label_key(name): number for number, name in enumerate(classes)}
    number_of_spelling = {}
    for spelling in dict.fromkeys(spellings):
        key = label_key(spelling)
        if key not in number_of_key:
            raise InputError(
                f"{locate(spellings.index(spelling))}: {brief_repr(spelling)} is not a class of "
                f"the training table ({brief_list(classes, 5)}). Correct it, or name it in the "
                "setting missing_labels if it means that the row has no label."
            )
        number_of_spelling[spelling] = number_of_key[key]
    return [number_of_spelling[spelling] for spelling in spellings]


def indicator_targets(
    columns: LabelColumns, names: Sequence[str], locate: RowLocator
) -> np.ndarray:
    """Targets, (rows, labels), from a column of yes and no for each label.

    An empty cell is a no only in a column that spells no in no other way.
    """
    if len(columns) != len(names):
        raise InputError(f"label_column has {len(columns)} names, for {len(names)} labels.")
    targets = np.empty((len(columns[0]), len(names)), np.int8)
    for output, (name, column) in enumerate(zip(names, columns, strict=True)):
        keys = {spelling: label_key(spelling) for spelling in dict.fromkeys(column)}
        allowed = YES_WORDS | (NO_WORDS if NO_WORDS.intersection(keys.values()) else {""})
        for spelling, key in keys.items():
            if key not in allowed:
                raise InputError(
                    f"{locate(column.index(spelling))}: the label {name!r} is "
                    f"{brief_repr(spelling)}, not 0 or 1. Correct it, or leave that column out of "
                    "the setting label_column. If the columns hold amounts, pass --metric rmse."
                )
        targets[:, output] = [keys[spelling] in YES_WORDS for spelling in column]
    return targets


def warn_of_rare(classes: Sequence[str], targets: np.ndarray, folds: int, source: Path) -> None:
    """Name the classes that have fewer rows than there are folds."""
    counts = zip(classes, targets.sum(axis=0).tolist(), strict=True)
    rare = [f"{brief_repr(name)} ({rows})" for name, rows in counts if rows < folds]
    if rare:
        log.warning(
            f"{source}: too rare to be in each of {folds} folds, so hardly learned or scored: "
            f"{brief_list(rare)}. Check the spelling, or add rows"
        )


def describe_new_classes(task: Task, known: Sequence[str], targets: np.ndarray) -> str:
    """The task's classes after those that were `known`, each with its rows; or "" if none."""
    rows = np.count_nonzero(targets[:, len(known) :], axis=0).tolist()
    counts = zip(task.classes[len(known) :], rows, strict=True)
    return brief_list([f"{brief_repr(name)} ({count:,})" for name, count in counts])


def class_spellings(classes: Sequence[str], shown: set[str]) -> list[str]:
    """How to submit each class: as the sample shows it, or else in the sample's letter case."""
    in_sample = {label_key(spelling): spelling for spelling in sorted(shown)}
    pairs = [(name, in_sample[label_key(name)]) for name in classes if label_key(name) in in_sample]
    fitting = (case for case in LETTER_CASES if all(case(ours) == theirs for ours, theirs in pairs))
    case = next(fitting, str)
    return [in_sample.get(label_key(name), case(name)) for name in classes]


def two_spellings(classes: Sequence[str], shown: set[str]) -> list[str]:
    """How to submit the negative and the positive class.

    A sample often shows only one value, and may say 0 or False where training had other words.
    """
    if shown <= set(classes) - {""}:
        return list(classes)
    if are_numbered(classes):
        return class_spellings(classes, shown)
    example = min(shown)
    if decimals := re.fullmatch(r"[01]([.,]0+)", example):
        return [f"0{decimals[1]}", f"1{decimals[1]}"]
    key = label_key(example)
    names_a_class = key in map(label_key, classes) and key not in ("0", "1")
    if not names_a_class:
        for negative, positive in OPPOSITES:
            for case in LETTER_CASES:
                if example in (case(negative), case(positive)):
                    return [case(negative), case(positive)]
    if is_fraction(example):
        return ["0", "1"]
    return class_spellings(classes, shown)


def are_numbered(classes: Sequence[str]) -> bool:
    """Whether two classes are numbers such as 1 and 2, which cannot stand for a no and a yes."""
    keys = set(map(label_key, classes))
    return all(map(WHOLE_NUMBER.fullmatch, keys)) and keys not in ({"0", "1"}, {"-1", "1"})


def is_fraction(cell: str) -> bool:
    """Whether a cell is a decimal strictly between 0 and 1, as a probability would be."""
    return bool(FRACTION.fullmatch(cell))
'''

FILES["quora_han/tasks/metrics.py"] = r'''
"""The metrics, and the thresholds that serve them best.

A metric is a function of how often each row counts. A score counts every row once. A bootstrap
draws other counts and calls the function again, so all else is worked out only once.

A threshold cuts one output, whose labels and probabilities are (rows,), and flags the rows where
`probability >= threshold`. Its `aim` is a metric's name, or a rule such as recall:0.9.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

# The smooth search counts rows in this many bins of log-odds.
SMOOTHING_BINS = 2000
# It blurs each cut by a sigmoid of this width, in log-odds.
SMOOTHING_WIDTH = 0.25

# Maps how often each row counts, (rows,), to the score.
RowScorer = Callable[[np.ndarray], float]


class Metric(NamedTuple):
    """What a task says about one of its metrics."""

    title: str  # As it is written inside a sentence.
    higher_is_better: bool = True
    is_graded: bool = False  # It judges probabilities, so no threshold changes it.
    needs_calibration: bool = False  # It gains when even a lone member's logits are rescaled.


class Predictions(NamedTuple):
    """Some rows' targets beside what a model made of them. Each array is (rows, outputs)."""

    targets: np.ndarray
    probabilities: np.ndarray
    decided: np.ndarray

    def take(self, rows: np.ndarray) -> "Predictions":
        """The same for some of the rows, given by their numbers or by a mask."""
        return Predictions(self.targets[rows], self.probabilities[rows], self.decided[rows])


def defined(score: float) -> float | None:
    """The score, or None in place of the NaN that an undefined one is. JSON has no NaN."""
    return None if np.isnan(score) else score


def mean_scorer(values: np.ndarray) -> RowScorer:
    """The mean of one value for each row, such as its loss or whether it is right."""
    return lambda counts: counts @ values / counts.sum()


def ratio_scorer(hits: np.ndarray, totals: np.ndarray, skip_absent: bool = False) -> RowScorer:
    """The mean over columns of hits / totals, which are both (rows, columns).

    Precision, recall and F1 are all such ratios. A column with a total of zero scores 0, or is
    left out of the mean with `skip_absent`.
    """

    def score(counts: np.ndarray) -> float:
        column_totals = counts @ totals
        ratios = counts @ hits / np.maximum(column_totals, 0.5)
        columns = np.count_nonzero(column_totals) if skip_absent else len(ratios)
        return ratios.sum() / max(columns, 1)

    return score


def auc_scorer(targets: np.ndarray, probabilities: np.ndarray) -> RowScorer:
    """The mean ROC AUC of the outputs that have both positive and negative rows, or NaN if none."""
    ranks = [np.unique(column, return_inverse=True)[1] for column in probabilities.T]

    def score(counts: np.ndarray) -> float:
        areas = []
        for labels, rank in zip(targets.T, ranks, strict=True):
            positives = np.bincount(rank, counts * labels)
            negatives = np.bincount(rank, counts * (1 - labels))
            area = auc_by_rank(positives, negatives)
            if area is not None:
                areas.append(area)
        return float(np.mean(areas)) if areas else np.nan

    return score


def auc_by_rank(positives: np.ndarray, negatives: np.ndarray) -> float | None:
    """The ROC AUC, from how many rows of each kind have each rank. None if a kind is missing."""
    pairs = positives.sum() * negatives.sum()
    if not pairs:
        return None
    beaten = negatives.cumsum() - negatives / 2  # A tie counts as half.
    return float(positives @ beaten / pairs)


def average_precision(targets: np.ndarray, probabilities: np.ndarray) -> float:
    """The mean of the precision at each positive's own probability, with all outputs pooled."""
    # The probabilities are negated, so that the surest sorts first.
    every = np.sort(-probabilities, axis=None)
    positives = np.sort(-probabilities[targets == 1])
    hits = np.searchsorted(positives, positives, "right")
    flagged = np.searchsorted(every, positives, "right")
    return float((hits / flagged).sum() / max(len(hits), 1))


class TargetRate(NamedTuple):
    """A precision or a recall that the threshold must keep."""

    name: str
    least: float


def target_rate(rule: float | str) -> TargetRate | None:
    """What a rule such as precision:0.9 asks for, or None for any other rule."""
    name, _, least = str(rule).partition(":")
    return TargetRate(name, float(least)) if least else None


def expit(logits: np.ndarray) -> np.ndarray:
    """The sigmoid. SciPy has one, but an exported model runs without SciPy."""
    return 1 / (1 + np.exp(np.minimum(-logits, 80)))


def log_odds(probabilities: np.ndarray, margin: float = 1e-7) -> np.ndarray:
    """The inverse of the sigmoid, kept finite by a `margin` from 0 and 1."""
    clipped = np.clip(probabilities, margin, 1 - margin)
    return np.log(clipped / (1 - clipped))


def choose_threshold(
    labels: np.ndarray, probabilities: np.ndarray, rule: float | str, metric: str
) -> float:
    """The threshold that `rule`, a value of the setting `threshold`, gives on these rows."""
    if not isinstance(rule, str):
        return rule
    if not labels.any():
        return 0.5
    if rule == "smooth":
        return smooth_threshold(labels, probabilities, metric)
    return best_threshold(labels, probabilities, rule if target_rate(rule) else metric)


def best_threshold(labels: np.ndarray, probabilities: np.ndarray, aim: str = "f1") -> float:
    """The exact optimum. Every distinct probability is tried as the cut, so there is no grid."""
    cuts, ranks = np.unique(probabilities, return_inverse=True)
    # A cut flags its own rows and all above it, which is a running sum from the top.
    hits = np.bincount(ranks, labels)[::-1].cumsum()[::-1]
    flagged = np.bincount(ranks)[::-1].cumsum()[::-1]
    return float(cuts[best_cut(aim, hits, flagged, labels)])


def smooth_threshold(labels: np.ndarray, probabilities: np.ndarray, aim: str = "f1") -> float:
    """The optimum when a row near the cut counts partly on each side. Luck moves it less."""
    odds = log_odds(probabilities)
    # All of a timid model's rows would lie within the usual width, so it gets a narrower one.
    width = min(SMOOTHING_WIDTH, odds.std() / 4)
    if width < 1e-9:
        return best_threshold(labels, probabilities, aim)

    rows, edges = np.histogram(odds, SMOOTHING_BINS)
    positives, _ = np.histogram(odds[labels == 1], SMOOTHING_BINS, (edges[0], edges[-1]))
    cuts = (edges[1:] + edges[:-1]) / 2
    # How much of a row is flagged, for each distance in bins between the row and the cut.
    distances = np.arange(SMOOTHING_BINS - 1, -SMOOTHING_BINS, -1)
    flagged_part = expit(distances * (cuts[1] - cuts[0]) / width)
    hits = np.convolve(positives, flagged_part, "valid")
    flagged = np.convolve(rows, flagged_part, "valid")
    return float(expit(cuts[best_cut(aim, hits, flagged, labels)]))


def best_cut(aim: str, hits: np.ndarray, flagged: np.ndarray, labels: np.ndarray) -> int:
    """Which cut serves `aim` best, given the rows that each flags and the positives among them."""
    positives = labels.sum()
    rows = len(labels)
    half_f1 = hits / (flagged + positives)
    rate = target_rate(aim)
    if rate and rate.name == "recall":
        gain = np.where(hits / positives >= rate.least, hits / flagged, -1)
    elif rate:
        # The most hits at that precision. If no cut reaches it, the most precise one wins.
        precision = hits / flagged
        gain = precision + np.where(precision >= rate.least, hits, 0)
    elif aim == "macro_f1":
        true_negatives = rows - positives - flagged + hits
        gain = half_f1 + true_negatives / (2 * rows - positives - flagged)
    elif aim == "accuracy":
        gain = 2 * hits - flagged
    else:  # F1 also chooses for the metrics that no threshold changes.
        gain = half_f1
    return int(np.argmax(gain))
'''

FILES["quora_han/tasks/multiclass.py"] = r'''
"""One class of many: a softmax, and the likeliest class wins.

With a threshold, `predict` abstains where the likeliest class has less than that. A score and a
submission still take the likeliest class of every row.
"""

from pathlib import Path

import numpy as np

from quora_han.core.errors import InputError, brief_list, brief_repr
from quora_han.core.logs import log
from quora_han.core.settings import RunSettings, column_names
from quora_han.tasks.classification import ManyOutputs, confidently_wrong
from quora_han.tasks.labels import (
    class_numbers,
    class_spellings,
    indicator_targets,
    sorted_classes,
    warn_of_rare,
)
from quora_han.tasks.metrics import Predictions, choose_threshold, target_rate
from quora_han.tasks.numbers import are_shares_of_one, numbers_in
from quora_han.tasks.task import Cells, LabelColumns, RowLocator, Thresholds

LONGEST_RATING_SCALE = 11  # From 0 to 10.
SURE_PROBABILITY = 0.8  # Below this, an explanation shows the runner-up.


class Multiclass(ManyOutputs):
    """Targets are one-hot, or shares. No class is positive, so `positive_weight` has no effect."""

    name = "multiclass"
    default_metric = "accuracy"
    link = "softmax"

    @classmethod
    def classes_in(
        cls, columns: LabelColumns, locate: RowLocator, settings: RunSettings
    ) -> tuple[str, ...]:
        """The values of the one label column, or else the names of several."""
        if len(columns) > 1:
            return column_names(settings.label_column)
        return sorted_classes(columns[0], locate)

    def encode(self, columns: LabelColumns, locate: RowLocator) -> np.ndarray:
        """From one column of class names, or from a column of 0 and 1, or of shares, for each."""
        if len(columns) == 1:
            numbers = class_numbers(columns[0], self.classes, locate)
            return np.eye(self.outputs, dtype=np.int8)[numbers]
        if len(columns) == self.outputs and are_shares_of_one(columns):
            shares = np.column_stack([numbers_in(cells) for cells in columns])
            return shares / shares.sum(axis=1, keepdims=True)
        targets = indicator_targets(columns, self.classes, locate)
        wrong = np.flatnonzero(targets.sum(axis=1) != 1)
        if len(wrong):
            raise InputError(
                f"{locate(wrong[0])}: {targets[wrong[0]].sum()} classes are marked, not one. "
                "Correct the row, or pass --set task=multilabel."
            )
        return targets

    def scored_targets(self, targets: np.ndarray) -> np.ndarray:
        """A row of shares is scored as its largest one's class."""
        return np.eye(self.outputs, dtype=np.int8)[targets.argmax(axis=1)]

    def strata(self, targets: np.ndarray) -> np.ndarray:
        """The classes."""
        return targets.argmax(axis=1)

    def check(self, targets: np.ndarray, folds: int, source: Path) -> None:
        """Two classes must occur, and a threshold cannot aim at a recall."""
        if np.count_nonzero(targets.any(axis=0)) < 2:
            raise InputError(f"{source}: one class only. Add rows, or check label_column.")
        if (aim := target_rate(self.threshold)) and aim.name == "recall":
            raise InputError(
                f"threshold={self.threshold} has no meaning where the likeliest of "
                f"{self.outputs} classes wins. To abstain when unsure, use precision:{aim.least}."
            )
        warn_of_rare(self.classes, targets, folds, source)
        advise_on_numbers(self.classes)

    def probabilities(self, logits: np.ndarray) -> np.ndarray:
        """The softmax, in float64."""
        return np.exp(log_softmax(logits.astype(float, copy=False)))

    def logits(self, probabilities: np.ndarray) -> np.ndarray:
        """The logarithm, kept finite at 0."""
        return np.log(np.maximum(probabilities, 1e-15))

    def loss(self, targets: np.ndarray, logits: np.ndarray, positive_weight: float) -> np.ndarray:
        """Cross-entropy. Its sum over the outputs is the row's loss."""
        return -log_softmax(logits) * targets

    def loss_gradient(
        self, targets: np.ndarray, logits: np.ndarray, positive_weight: float
    ) -> np.ndarray:
        """The probability less the target."""
        return self.probabilities(logits) - targets

    def decide(self, probabilities: np.ndarray, thresholds: Thresholds) -> np.ndarray:
        """The likeliest class, one-hot."""
        return np.eye(self.outputs, dtype=bool)[probabilities.argmax(axis=1)]

    @property
    def needs_calibration(self) -> bool:
        """Always, so that a threshold means what it says. The likeliest class stays the same."""
        return True

    def fit_thresholds(self, targets: np.ndarray, probabilities: np.ndarray) -> Thresholds:
        """The least probability at which a row is answered, if the setting asks for one."""
        if isinstance(self.threshold, str) and not target_rate(self.threshold):
            return np.empty(0)
        is_right = targets.argmax(axis=1) == probabilities.argmax(axis=1)
        confidence = probabilities.max(axis=1)
        threshold = choose_threshold(is_right, confidence, self.threshold, self.metric)
        if aim := target_rate(self.threshold):
            answered = is_right[confidence >= threshold]
            if not answered.size or answered.mean() < aim.least:
                threshold = 1.0  # No answer is better than a broken promise.
        return np.array([threshold])

    def decide_or_abstain(self, probabilities: np.ndarray, thresholds: Thresholds) -> np.ndarray:
        """The likeliest class if it reaches the threshold, and otherwise a row of zeros."""
        decided = self.decide(probabilities, thresholds)
        return decided & (probabilities >= thresholds) if thresholds.size else decided

    def class_threshold(self, thresholds: Thresholds, number: int) -> float | None:
        """All classes have the same one, if any."""
        return float(thresholds[0]) if thresholds.size else None

    def abstention_figures(
        self, predictions: Predictions, thresholds: Thresholds
    ) -> dict[str, float | None]:
        """The share that is `answered`, and as `precision` the accuracy on those rows."""
        if not thresholds.size:
            return {}
        answers = self.decide_or_abstain(predictions.probabilities, thresholds)
        answered = int(answers.sum())
        right = int(predictions.targets[answers].sum())
        return {
            "answered": answered / len(answers),
            "precision": right / answered if answered else None,
        }

    def uncertainty(self, probabilities: np.ndarray, thresholds: Thresholds) -> np.ndarray:
        """1 less the lead of the likeliest class over the next, which is called the margin."""
        second, best = np.sort(probabilities, axis=1)[:, -2:].T
        return 1 - (best - second)

    def plain_answers(self, decided: np.ndarray, shown: set[str]) -> Cells:
        """The class, in the sample's spelling."""
        spellings = np.array(class_spellings(self.classes, shown), object)
        return spellings[decided.argmax(axis=1)].tolist()

    def review_sample(self, path: Path, shown: set[str], has_class_columns: bool) -> None:
        """Also warn if the sample hints at probabilities, or at other names for the classes."""
        super().review_sample(path, shown, has_class_columns)
        if self.submits_probabilities(shown):
            return
        if has_class_columns:
            log.warning(
                f"{path} has a column for each class, and the submission holds 0 and 1 there. If "
                "the competition scores probabilities, pass --set metric=log_loss"
            )
        elif foreign := self.foreign_values(shown):
            log.warning(
                f"{path} holds {brief_repr(foreign[0])}, which is not a class. The submission "
                f"names the classes as training does: {brief_list(self.classes, 5)}"
            )

    def explained_outputs(self, probabilities: np.ndarray, decided: np.ndarray) -> list[int]:
        """The likeliest class, and the runner-up too if the model is unsure."""
        best, runner_up = np.argsort(-probabilities, kind="stable")[:2].tolist()
        is_sure = decided.any() and probabilities[best] >= SURE_PROBABILITY
        return [best] if is_sure else [best, runner_up]

    def mistaken_outputs(self, predictions: Predictions) -> np.ndarray:
        """The predicted class."""
        return predictions.probabilities.argmax(axis=1)

    def likely_label_errors(self, predictions: Predictions) -> np.ndarray:
        """The rows that were confidently given another class."""
        targets, probabilities, decided = predictions
        return confidently_wrong(targets == 1, decided == 1, probabilities)


def advise_on_numbers(classes: tuple[str, ...]) -> None:
    """Point out classes that are all numbers, whose order a model of classes cannot use."""
    numbers = numbers_in(classes)
    if np.isnan(numbers).any():
        return
    if len(numbers) <= LONGEST_RATING_SCALE:
        log.info("the classes are numbers. If they are ratings, pass --metric qwk")
        return
    # Classes are usually numbered without gaps, and amounts seldom are.
    say = log.info if np.ptp(numbers) == len(numbers) - 1 else log.warning
    say(
        "each of %d numbers is read as a class. If they are amounts, pass --metric rmse, or for "
        "ratings --metric qwk",
        len(numbers),
    )


def log_softmax(logits: np.ndarray) -> np.ndarray:
    """Over the last axis. The largest logit is taken off first, so that nothing overflows."""
    shifted = logits - logits.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))
'''

FILES["quora_han/tasks/multilabel.py"] = r'''
"""Any number of labels for a row: each label has its own probability and threshold."""

from itertools import chain
from pathlib import Path

import numpy as np

from quora_han.core.errors import InputError, brief_list, brief_repr
from quora_han.core.logs import log
from quora_han.core.settings import RunSettings, column_names
from quora_han.tasks.classification import ManyOutputs, SigmoidOutputs
from quora_han.tasks.label_cells import sample_separator
from quora_han.tasks.labels import (
    class_numbers,
    indicator_targets,
    sorted_classes,
    split_labels,
    warn_of_rare,
)
from quora_han.tasks.metrics import choose_threshold, expit, log_odds, target_rate
from quora_han.tasks.numbers import are_soft_labels, checked_numbers
from quora_han.tasks.task import Cells, LabelColumns, RowLocator, Thresholds

ROWS_FOR_A_THRESHOLD = 10  # A label with fewer cannot choose its own alone.
MOST_FLAGGED_PER_ROW = 5  # A label is given to at most this many times as many rows as have it.


class Multilabel(ManyOutputs, SigmoidOutputs):
    """`classes` are the labels. A row's targets are 1 for each label that it has."""

    name = "multilabel"
    default_metric = "macro_f1"
    exclusive = False
    has_label_lists = True

    @classmethod
    def classes_in(
        cls, columns: LabelColumns, locate: RowLocator, settings: RunSettings
    ) -> tuple[str, ...]:
        """The labels that the one column lists, or else the names of several columns."""
        if len(columns) > 1:
            return column_names(settings.label_column)
        return sorted_classes([name for cell in columns[0] for name in split_labels(cell)], locate)

    def encode(self, columns: LabelColumns, locate: RowLocator) -> np.ndarray:
        """From one column of labels joined by `|`, or from a column for each label."""
        if len(columns) == self.outputs and are_soft_labels(chain(*columns)):
            named = zip(columns, self.classes, strict=True)
            return np.column_stack([checked_numbers(cells, name, locate) for cells, name in named])
        if len(columns) > 1:
            return indicator_targets(columns, self.classes, locate)
        rows, names = [], []
        for row, cell in enumerate(columns[0]):
            for name in split_labels(cell):
                rows.append(row)
                names.append(name)
        targets = np.zeros((len(columns[0]), self.outputs), np.int8)
        targets[rows, class_numbers(names, self.classes, lambda at: locate(rows[at]))] = 1
        return targets

    def strata(self, targets: np.ndarray) -> np.ndarray:
        """Each row's rarest label, which is the hardest to share out. No label is a stratum too."""
        rarest = (targets / (1 + targets.sum(axis=0))).argmax(axis=1)
        return np.where(targets.any(axis=1), rarest, self.outputs)

    def check(self, targets: np.ndarray, folds: int, source: Path) -> None:
        """The rows must differ in their labels."""
        if (targets == targets[0]).all():
            raise InputError(f"{source}: every row has the same labels. Check label_column.")
        warn_of_rare(self.classes, targets, folds, source)
        counts = zip(self.classes, targets.sum(axis=0).tolist(), strict=True)
        rare = [
            f"{brief_repr(name)} ({rows})" for name, rows in counts if rows < ROWS_FOR_A_THRESHOLD
        ]
        if rare and self.has_own_thresholds:
            log.warning(
                f"{source}: a label with fewer than {ROWS_FOR_A_THRESHOLD} rows leans on the rest "
                f"for its threshold, and may seldom be predicted: {brief_list(rare)}. Add rows"
            )
        if (targets.sum(axis=1) == 1).all():
            log.info("every row has exactly one label. If all must, pass --set task=multiclass")

    @property
    def has_own_thresholds(self) -> bool:
        """Whether each label chooses one. A fixed one serves all, as does that of pooled F1."""
        is_pooled = self.metric == "f1" and not target_rate(self.threshold)
        return isinstance(self.threshold, str) and not is_pooled

    def fit_thresholds(self, targets: np.ndarray, probabilities: np.ndarray) -> Thresholds:
        """Each label's own threshold. That of a rare label leans on the one for all labels."""
        rule = self.threshold
        metric = "accuracy" if self.metric == "accuracy" else "f1"
        if not self.has_own_thresholds:
            pooled = choose_threshold(targets.ravel(), probabilities.ravel(), rule, metric)
            return np.full(self.outputs, pooled)

        columns = list(zip(targets.T, probabilities.T, strict=True))
        thresholds = np.array([choose_threshold(*column, rule, metric) for column in columns])
        if not target_rate(rule):
            thresholds = np.maximum(thresholds, [lowest_threshold(*column) for column in columns])
        trust = targets.sum(axis=0) / ROWS_FOR_A_THRESHOLD
        if (trust < 1).any():
            pooled = choose_threshold(targets.ravel(), probabilities.ravel(), rule, metric)
            between = trust * log_odds(thresholds) + (1 - trust) * log_odds(np.array(pooled))
            thresholds = np.where(trust < 1, expit(between), thresholds)
        return thresholds

    def explained_outputs(self, probabilities: np.ndarray, decided: np.ndarray) -> list[int]:
        """Every predicted label, the likeliest first, or else the likeliest of all."""
        ranked = np.argsort(-probabilities, kind="stable")
        return ranked[decided[ranked]].tolist() or ranked[:1].tolist()

    def as_labels(self, chosen: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """A column of 0 and 1 for each label."""
        return chosen.astype(int)

    def plain_answers(self, decided: np.ndarray, shown: set[str]) -> Cells:
        """Each row's labels, joined as the sample joins them."""
        return self.answer_names(decided, sample_separator(shown, self.classes))


def lowest_threshold(labels: np.ndarray, probabilities: np.ndarray) -> float:
    """The threshold below which a label would be given to far more rows than have it.

    For a label that the model cannot tell, F1 is best when every row gets it (Lipton et al. 2014).
    """
    unflagged = len(labels) - MOST_FLAGGED_PER_ROW * int(labels.sum())
    if unflagged <= 0:
        return 0.0
    highest_unflagged = np.partition(probabilities, unflagged - 1)[unflagged - 1]
    return float(np.nextafter(highest_unflagged, 1))
'''

FILES["quora_han/tasks/numbers.py"] = r'''
"""Numbers as people write them in a table: `1.5`, `1,5`, `1,500.25` or `1.500,25`."""

import math
import re
from collections.abc import Collection, Iterable
from itertools import chain
from unicodedata import normalize

import numpy as np

from quora_han.core.errors import InputError, brief_repr
from quora_han.tasks.task import LabelColumns, RowLocator

SHARES_ROUNDING = 0.02  # Shares that were rounded may add up to this much more or less than 1.
WITH_POINT = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)
WITH_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?", re.ASCII)
WITH_COMMA = re.compile(r"[-+]?(\d+|[1-9]\d{0,2}(\.\d{3})+),\d+([eE][-+]?\d+)?", re.ASCII)
LARGEST_NUMBER = 1e100  # So that a sum of squares is still finite.


def plain(cell: str) -> str:
    """The cell without spaces around it, and with ASCII digits and signs."""
    return cell.strip() if cell.isascii() else normalize("NFKC", cell).strip().replace("−", "-")


def number_in(cell: str, decimal_comma: bool = False) -> float:
    """The number that a cell spells, or NaN. `decimal_comma` decides only for one like `1,500`."""
    cell = plain(cell)
    if WITH_POINT.fullmatch(cell):
        number = float(cell)
    elif WITH_COMMA.fullmatch(cell) and (decimal_comma or not WITH_THOUSANDS.fullmatch(cell)):
        number = float(cell.replace(".", "").replace(",", "."))
    elif WITH_THOUSANDS.fullmatch(cell):
        number = float(cell.replace(",", ""))
    else:
        return math.nan
    return number if abs(number) <= LARGEST_NUMBER else math.nan


def has_decimal_commas(cells: Iterable[str]) -> bool:
    """Whether some cell has a comma that can only be a decimal one."""
    with_commas = (plain(cell) for cell in cells if "," in cell)
    return any(
        WITH_COMMA.fullmatch(one) and not WITH_THOUSANDS.fullmatch(one) for one in with_commas
    )


def numbers_in(cells: Collection[str]) -> np.ndarray:
    """A column's numbers, with NaN for each cell that is none."""
    decimal_comma = has_decimal_commas(cells)
    return np.array([number_in(cell, decimal_comma) for cell in cells], float)


def checked_numbers(cells: list[str], name: str, locate: RowLocator) -> np.ndarray:
    """The numbers of the column `name`. A cell that is none, or that could be two, is refused."""

    def fault(cell: str, cause: str) -> InputError:
        return InputError(f"{locate(cells.index(cell))}: {name!r} is {brief_repr(cell)}, {cause}")

    numbers = numbers_in(cells)
    if np.isnan(numbers).all() and len(cells) > 1:
        raise fault(
            cells[0],
            "and no row has a number. Write ordered labels as numbers, remove any units, or check "
            "label_column.",
        )
    if np.isnan(numbers).any():
        raise fault(
            cells[np.isnan(numbers).argmax()],
            "not a number. Correct it, or write NA to set the row aside.",
        )
    with_comma = [cell for cell in cells if "," in cell]
    with_point = [cell for cell in cells if "." in cell]
    if has_decimal_commas(with_comma):
        if mixed := [cell for cell in with_point if not WITH_COMMA.fullmatch(plain(cell))]:
            raise fault(mixed[0], "but other rows have a decimal comma. Write them all one way.")
    elif with_comma and not with_point and all(cell.count(",") == 1 for cell in with_comma):
        raise fault(
            with_comma[0],
            "whose comma may mark thousands or a fraction. Save the numbers without commas.",
        )
    return numbers


def holds_fractions(cells: Iterable[str]) -> bool:
    """Whether all the filled cells are numbers, and not all are whole ones."""
    distinct = {cell for cell in cells if cell.strip()}
    if any(math.isnan(number_in(cell)) for cell in distinct):
        return False
    return bool((numbers_in(distinct) % 1).any())


def are_soft_labels(cells: Iterable[str]) -> bool:
    """Whether all the filled cells are numbers from 0 to 1, and some lie between the two."""
    distinct = {cell for cell in cells if cell.strip()}
    return holds_fractions(distinct) and all(0 <= number <= 1 for number in numbers_in(distinct))


def are_shares_of_one(columns: LabelColumns) -> bool:
    """Whether these are several columns of soft labels that add up to 1 in each filled row."""
    if len(columns) < 2 or not are_soft_labels(chain(*columns)):
        return False
    shares = np.column_stack([numbers_in(cells) for cells in columns])
    totals = shares[~np.isnan(shares).all(axis=1)].sum(axis=1)
    return bool((np.abs(totals - 1) <= SHARES_ROUNDING).all())
'''

FILES["quora_han/tasks/regression.py"] = r'''
"""One number for each row, or several: a price, a rating or a score for each of some criteria.

What the other tasks call probabilities are estimates here, in the targets' own units. Logits are
the same in standard units, so that a learning rate means the same for any target.
"""

import math
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import ClassVar, Self

import numpy as np

from quora_han.core.errors import InputError, brief_list, brief_repr
from quora_han.core.files import Json
from quora_han.core.logs import log
from quora_han.core.settings import RunSettings, column_names
from quora_han.tasks.metrics import Metric, Predictions, RowScorer, mean_scorer, target_rate
from quora_han.tasks.numbers import checked_numbers
from quora_han.tasks.regression_metrics import (
    cut_points,
    kappa_scorer,
    pearson_scorer,
    rmse_scorer,
    spearman_scorer,
)
from quora_han.tasks.task import Cells, ClassScore, LabelColumns, RowLocator, Task, Thresholds

MOST_RATINGS = 101  # As on a scale from 0 to 100.
MOST_STRATA = 10
ROWS_FOR_A_STRATUM = 50
# An error of this many times the usual one more likely comes from the label than from the model.
OUTLYING_ERROR = 4
STRAY_SHARE = 0.01  # Among whole numbers, fractions in fewer of the rows are taken for slips.
# A target this many times as far from the median as the middle 90% are wide may be a code.
OUTLYING_TARGET = 20


@dataclass(frozen=True)
class Regression(Task):
    """`classes` are the names of the targets.

    `centres` and `scales` are only a choice of units, rounded to two digits. Each fold's models and
    the blend fit their own bias, so the units tell them nothing about held-out rows.
    """

    centres: list[float] = field(default_factory=lambda: [0.0], hash=False)
    scales: list[float] = field(default_factory=lambda: [1.0], hash=False)
    # Estimates stay at 0 or more if all targets do, and also at 1 or less if all are shares.
    lowest: float | None = None
    highest: float | None = None
    ratings: list[float] = field(default_factory=list, hash=False)  # The answers under `qwk`.

    name = "regression"
    metrics: ClassVar[dict[str, Metric]] = {
        "rmse": Metric("RMSE", higher_is_better=False, is_graded=True, needs_calibration=True),
        "mae": Metric("MAE", higher_is_better=False, is_graded=True, needs_calibration=True),
        "pearson": Metric("Pearson correlation", is_graded=True),
        "spearman": Metric("Spearman correlation", is_graded=True),
        "qwk": Metric("quadratic weighted kappa"),
    }
    default_metric = "rmse"
    link = "identity"
    ranking_name = "correlation"
    report_template = "report_regression.html"
    follows_text_size = True
    needs_every_column = True
    quantity = "estimate"
    threshold_name = "cut points"

    # Reading the targets

    @classmethod
    def classes_in(
        cls, columns: LabelColumns, locate: RowLocator, settings: RunSettings
    ) -> tuple[str, ...]:
        """The names of the label columns."""
        return tuple(map(str, column_names(settings.label_column)))

    def encode(self, columns: LabelColumns, locate: RowLocator) -> np.ndarray:
        """The numbers in each column."""
        if len(columns) != self.outputs:
            raise InputError(
                f"label_column has {len(columns)} names, and the run's targets are "
                f"{brief_list(self.classes)}. Name a column for each."
            )
        named = zip(columns, self.classes, strict=True)
        return np.column_stack([checked_numbers(cells, name, locate) for cells, name in named])

    def review_labels(self, columns: LabelColumns, targets: np.ndarray, are_new: bool) -> None:
        """Mention the other reading of numbers that all lie from 0 to 1."""
        are_shares = targets.min() >= 0 and targets.max() <= 1
        if are_new and are_shares and self.metric == self.default_metric:
            log.info("the targets lie from 0 to 1. If they are soft labels, pass --metric auc")

    def check(self, targets: np.ndarray, folds: int, source: Path) -> None:
        """Some target must vary, and under `qwk` take only a few values."""
        is_constant = np.ptp(targets, axis=0) == 0
        if is_constant.all():
            raise InputError(f"{source}: every row has the same target. Check label_column.")
        for name in np.array(self.classes, object)[is_constant]:
            log.warning(f"{source}: the target {brief_repr(name)} is the same in every row")
        for name, column in zip(self.classes, targets.T, strict=True):
            warn_of_odd_target(column, name, source)
        if isinstance(self.threshold, float) or target_rate(self.threshold):
            raise InputError(
                f"threshold={self.threshold} has no meaning for numbers. Leave it out."
            )
        if not self.is_graded and (distinct := len(np.unique(targets))) > MOST_RATINGS:
            raise InputError(
                f"{source}: the targets take {distinct:,} values, and qwk is for ratings with up "
                f"to {MOST_RATINGS}. Pass --metric rmse, or round them."
            )

    def fitted_to(self, targets: np.ndarray) -> Self:
        """This task, with the units, the limits and the ratings of these targets."""
        centres, scales = [], []
        for column in targets.T:
            deviation = float(column.std()) if np.ptp(column) else 1.0
            decimals = 1 - math.floor(math.log10(deviation))
            centres.append(round(float(column.mean()), decimals))
            scales.append(round(deviation, decimals))
        are_amounts = targets.min() >= 0
        return replace(
            self,
            centres=centres,
            scales=scales,
            lowest=0.0 if are_amounts else None,
            highest=1.0 if are_amounts and targets.max() <= 1 else None,
            ratings=[] if self.is_graded else np.unique(targets[~is_stray(targets)]).tolist(),
        )

    def stored(self) -> Json:
        """All that `fitted_to` sets."""
        keys = ("centres", "scales", "lowest", "highest", "ratings")
        return {key: getattr(self, key) for key in keys}

    def strata(self, targets: np.ndarray) -> np.ndarray:
        """Bands of about equal size, from the lowest targets to the highest."""
        size = self.logits(targets).mean(axis=1)
        bands = np.clip(len(size) // ROWS_FOR_A_STRATUM, 2, MOST_STRATA)
        edges = np.quantile(size, np.arange(1, bands) / bands)
        # A value that many rows share lies on an edge, and so gets a band of its own.
        places = np.searchsorted(edges, size, "left") + np.searchsorted(edges, size, "right")
        return np.unique(places, return_inverse=True)[1]

    def describe_classes(self) -> str:
        """The targets' names."""
        return f"it predicts {brief_list(self.classes, 6)}"

    def describe_rows(self, targets: np.ndarray) -> str:
        """Their number, and the range of their targets."""
        return f"{len(targets)} training (from {targets.min():.4g} to {targets.max():.4g})"

    # Training

    def probabilities(self, logits: np.ndarray) -> np.ndarray:
        """The estimates, from standard units to the targets' own."""
        estimates = logits.astype(float) * self.scales + self.centres
        return estimates if self.lowest is None else estimates.clip(self.lowest, self.highest)

    def logits(self, probabilities: np.ndarray) -> np.ndarray:
        """The estimates in standard units. The outputs are the second axis, even before members."""
        by_output = np.moveaxis(probabilities, 1, -1)
        return np.moveaxis((by_output - self.centres) / self.scales, -1, 1)

    def spreads(self) -> np.ndarray:
        """Nearly all targets lie within two deviations of their mean."""
        return 4 * np.array(self.scales)

    def link_targets(self, targets: np.ndarray) -> np.ndarray:
        """The targets in standard units."""
        return self.logits(targets)

    def loss(self, targets: np.ndarray, logits: np.ndarray, positive_weight: float) -> np.ndarray:
        """Half the squared error, in standard units."""
        return (logits - self.logits(targets)) ** 2 / 2

    def loss_gradient(
        self, targets: np.ndarray, logits: np.ndarray, positive_weight: float
    ) -> np.ndarray:
        """The error, in standard units."""
        return logits - self.logits(targets)

    def initial_logits(self, targets: np.ndarray) -> np.ndarray:
        """The targets' means."""
        return self.logits(targets).mean(axis=0)

    # Deciding and scoring

    def fit_thresholds(self, targets: np.ndarray, probabilities: np.ndarray) -> Thresholds:
        """Under `qwk`, the cut points between the ratings, for one target after another."""
        if not self.ratings:
            return np.empty(0)
        ratings = np.array(self.ratings)
        columns = zip(targets.T, probabilities.T, strict=True)
        return np.concatenate([cut_points(own, estimates, ratings) for own, estimates in columns])

    def decide(self, probabilities: np.ndarray, thresholds: Thresholds) -> np.ndarray:
        """The estimates themselves, or under `qwk` the rating whose cut points hold each."""
        if not self.ratings:
            return probabilities
        cuts = thresholds.reshape(-1, self.outputs, len(self.ratings) - 1)  # Perhaps for each row.
        return np.array(self.ratings)[(probabilities[..., None] >= cuts).sum(axis=-1)]

    def scorer(self, predictions: Predictions, metric: str) -> RowScorer:
        """Each metric is the mean of the targets' own."""
        targets, estimates, decided = predictions
        if metric == "qwk":
            return kappa_scorer(targets, decided)
        if metric == "mae":
            return mean_scorer(np.abs(estimates - targets).mean(axis=1))
        scorers = {"rmse": rmse_scorer, "pearson": pearson_scorer, "spearman": spearman_scorer}
        return scorers[metric](targets, estimates)

    def ranking_score(self, targets: np.ndarray, probabilities: np.ndarray) -> float:
        """Pearson's correlation, or 0 where it is undefined."""
        return float(np.nan_to_num(pearson_scorer(targets, probabilities)(np.ones(len(targets)))))

    def evaluation_figures(self, predictions: Predictions) -> dict[str, float]:
        """The other metrics that are defined on these rows."""
        names = [name for name in ("rmse", "mae", "pearson", "spearman") if name != self.metric]
        scores = {name: self.score(predictions, name) for name in names}
        return {name: score for name, score in scores.items() if not math.isnan(score)}

    def class_scores(self, predictions: Predictions) -> list[ClassScore]:
        """Each of several targets has its deviation, and its own score."""
        scores = []
        for output, name in enumerate(self.classes if self.outputs > 1 else ()):
            own = Predictions(*(values[:, [output]] for values in predictions))
            figures = {"deviation": float(own.targets.std()), self.metric: self.score(own)}
            scores.append(ClassScore(name, len(own.targets), figures))
        return sorted(scores, key=lambda score: self.better_sign * score.figures[self.metric])

    # Writing answers

    def predictions(self, decided: np.ndarray) -> np.ndarray:
        """A number for each row, or a column for each of several targets."""
        return self.squeeze(self.as_written(decided))

    def as_written(self, decided: np.ndarray) -> np.ndarray:
        """Ratings that are all whole become integers, since a competition may refuse `3.0`."""
        are_whole = self.ratings and all(rating.is_integer() for rating in self.ratings)
        return decided.astype(int) if are_whole else decided

    def answer_names(self, decided: np.ndarray, separator: str = "|") -> list[str]:
        """Each row's numbers, to a few digits."""
        return [separator.join(f"{number:.5g}" for number in row) for row in decided.tolist()]

    def columns(self, stem: str) -> list[str]:
        """An estimate is the `prediction`, unless cut points make a rating of it."""
        if stem == "probability":
            stem = "estimate" if self.ratings else "prediction"
        return [stem] if self.outputs == 1 else super().columns(stem)

    def exact_columns(self) -> list[str]:
        """The targets are floats too."""
        return [*self.columns("target"), *super().exact_columns()]

    def result_table(self, probabilities: np.ndarray, decided: np.ndarray) -> dict[str, Cells]:
        """The predictions, and under `qwk` the estimates before them."""
        estimates = super().result_table(probabilities, decided)
        return estimates | self.default_submission(probabilities, decided)

    def output_table(self, probabilities: np.ndarray, decided: np.ndarray) -> dict[str, Cells]:
        """The same columns as a run's own tables have."""
        return self.result_table(probabilities, decided)

    def default_submission(
        self, probabilities: np.ndarray, decided: np.ndarray
    ) -> dict[str, Cells]:
        """A column of predictions for each target."""
        predictions = self.as_written(decided).T.tolist()
        return dict(zip(self.columns("prediction"), predictions, strict=True))

    @property
    def fits_one_column(self) -> bool:
        """Only a lone target does."""
        return self.outputs == 1

    def class_cells(
        self, probabilities: np.ndarray, decided: np.ndarray, shown: set[str], number: int
    ) -> Cells:
        """One target's predictions."""
        return self.as_written(decided)[:, number].tolist()

    # Explanations and mistakes

    def shown_answer(self, decided: np.ndarray, output: int) -> str | float:
        """The prediction for the target that is explained."""
        return self.as_written(decided)[0, output].item()

    def mistake_table(self, wrong: Predictions) -> dict[str, Cells]:
        """The numbers stay numbers, so that a spreadsheet can sort them."""
        table = {
            "label": wrong.targets,
            "prediction": self.as_written(wrong.decided),
            "error": wrong.decided - wrong.targets,
        }
        return {
            name: cells
            for stem, values in table.items()
            for name, cells in zip(self.columns(stem), values.T.tolist(), strict=True)
        }

    def likely_label_errors(self, predictions: Predictions) -> np.ndarray:
        """The rows with an error far beyond the usual one."""
        squares = (predictions.probabilities - predictions.targets) ** 2
        return (squares > OUTLYING_ERROR**2 * squares.mean(axis=0)).any(axis=1)


def is_stray(targets: np.ndarray) -> np.ndarray:
    """Whether each target is one of a very few fractions among whole numbers."""
    is_fraction = targets % 1 != 0
    return is_fraction & (is_fraction.mean() < STRAY_SHARE)


def warn_of_odd_target(targets: np.ndarray, name: str, source: Path) -> None:
    """Point out a value that is likely a slip, a total or a code such as -999. It sways the fit."""
    if len(strays := targets[is_stray(targets)]):
        log.warning(
            f"{source}: nearly all of {name!r} are whole numbers, but {len(strays)} are not, such "
            f"as {strays[0]:g}. If those are slips, correct them"
        )
    others = targets[:-1]
    if abs(targets[-1]) > np.abs(others).max() and math.isclose(targets[-1], others.sum()):
        log.warning(f"{source}: the last row's {name!r} is the sum of the others. Remove a total")
    low, median, high = np.quantile(targets, (0.05, 0.5, 0.95))
    farthest = targets[np.abs(targets - median).argmax()]
    if high > low and abs(farthest - median) > OUTLYING_TARGET * (high - low):
        log.warning(
            f"{source}: {name!r} is mostly from {low:g} to {high:g}, but reaches {farthest:g}. If "
            "that means no value, name it in the setting missing_labels. If the tail is real, "
            "train on the target's logarithm"
        )
'''

FILES["quora_han/tasks/regression_metrics.py"] = r'''
"""The metrics for numbers, and the cut points that turn an estimate into a rating.

Targets and estimates are (rows, outputs). As in `metrics.py`, a scorer is a function of how often
each row counts. It gives the mean over the outputs for which the metric is defined, or NaN.
"""

from typing import NamedTuple

import numpy as np

from quora_han.tasks.metrics import RowScorer

BANDS_FACTOR = 0.7  # Times the cube root of the rows. It gives 4 bands for 200, and 9 for 2,000.
CUT_POINT_ROUNDS = 5  # They settle after two or three.


class Moments(NamedTuple):
    """How two arrays vary, by themselves and together. Each field is (outputs,)."""

    gap: np.ndarray  # Between their means.
    variance: np.ndarray
    other_variance: np.ndarray
    covariance: np.ndarray


def moments(one: np.ndarray, other: np.ndarray, counts: np.ndarray) -> Moments:
    """Those of two arrays whose rows count as often as `counts` says."""
    shares = counts / counts.sum()
    # Measured from a row that counts, a constant column has a variance of exactly zero.
    origin, other_origin = one[counts.argmax()], other[counts.argmax()]
    one, other = one - origin, other - other_origin
    mean, other_mean = shares @ one, shares @ other
    one, other = one - mean, other - other_mean
    gap = origin + mean - other_origin - other_mean
    return Moments(gap, shares @ one**2, shares @ other**2, shares @ (one * other))


def mean_ratio(numerators: np.ndarray, denominators: np.ndarray) -> float:
    """The mean of the ratios that are defined, or NaN if none is."""
    is_defined = denominators > 0
    if not is_defined.any():
        return np.nan
    return float(np.mean(numerators[is_defined] / denominators[is_defined]))


def rmse_scorer(targets: np.ndarray, estimates: np.ndarray) -> RowScorer:
    """The root of the mean squared error."""
    squares = (estimates - targets) ** 2
    return lambda counts: float(np.sqrt(counts @ squares / counts.sum()).mean())


def pearson_scorer(targets: np.ndarray, estimates: np.ndarray) -> RowScorer:
    """Pearson's correlation."""

    def score(counts: np.ndarray) -> float:
        _, variance, other_variance, covariance = moments(targets, estimates, counts)
        return mean_ratio(covariance, np.sqrt(variance) * np.sqrt(other_variance))

    return score


def spearman_scorer(targets: np.ndarray, estimates: np.ndarray) -> RowScorer:
    """Pearson's correlation of the ranks. Rows that tie share the middle of theirs."""
    orders = [
        [np.unique(column, return_inverse=True)[1] for column in values.T]
        for values in (targets, estimates)
    ]

    def ranks(order: np.ndarray, counts: np.ndarray) -> np.ndarray:
        tied = np.bincount(order, counts)
        return (tied.cumsum() - tied / 2)[order]

    def score(counts: np.ndarray) -> float:
        one, other = (np.column_stack([ranks(own, counts) for own in side]) for side in orders)
        return pearson_scorer(one, other)(counts)

    return score


def kappa_scorer(targets: np.ndarray, ratings: np.ndarray) -> RowScorer:
    """Quadratic weighted kappa: 1 less the squared error over that of unrelated ratings.

    The distance between two ratings is the difference of their values.
    """

    def score(counts: np.ndarray) -> float:
        gap, variance, other_variance, covariance = moments(targets, ratings, counts)
        return mean_ratio(2 * covariance, variance + other_variance + gap**2)

    return score


def cut_points(targets: np.ndarray, estimates: np.ndarray, ratings: np.ndarray) -> np.ndarray:
    """Where one output's estimates, (rows,), pass from each of the sorted `ratings` to the next.

    Kappa is a ratio, and it is highest when a row's expected target is moved away from the mean by
    1 / kappa and then rounded. So the mean target in a few bands of estimates, and the kappa, give
    all the cut points. Luck moves them less than it would a search for each one.
    """
    midpoints = (ratings[1:] + ratings[:-1]) / 2
    each_once = np.ones(len(targets))
    count = max(2, round(BANDS_FACTOR * len(targets) ** (1 / 3)))
    bands = np.array_split(np.argsort(estimates, kind="stable"), min(count, len(targets)))
    centres = np.array([estimates[band].mean() for band in bands])
    expected = np.sort([targets[band].mean() for band in bands])
    kappa = pearson_scorer(targets[:, None], estimates[:, None])(each_once)  # A close first guess.
    if not (kappa > 0 and np.ptp(expected)):  # The estimates say nothing, so they are only rounded.
        return midpoints

    for _ in range(CUT_POINT_ROUNDS):
        wanted = targets.mean() + kappa * (midpoints - targets.mean())
        beyond = wanted - wanted.clip(expected[0], expected[-1])  # There the line goes on straight.
        cuts = np.interp(wanted, expected, centres) + beyond * np.ptp(centres) / np.ptp(expected)
        decided = ratings[np.searchsorted(cuts, estimates, "right")]
        kappa = kappa_scorer(targets[:, None], decided[:, None])(each_once)
        if kappa <= 0:
            break
    return cuts
'''

FILES["quora_han/tasks/task.py"] = r'''
"""What a run predicts. All code that depends on the kind of target lives in a `Task`.

Targets, logits, probabilities and decisions are all arrays of (rows, outputs). A learner gives
logits, the task turns those into probabilities, and thresholds turn those into decisions.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, NamedTuple, Self, TypeAlias

import numpy as np

from quora_han.core.errors import InputError
from quora_han.core.files import Json
from quora_han.core.settings import RunSettings
from quora_han.tasks.metrics import Metric, Predictions, RowScorer

# One threshold for each output. The array is empty for a task that needs none.
Thresholds: TypeAlias = np.ndarray
# Names a row for a message, as in "train.csv, line 7".
RowLocator = Callable[[int], str]
# The cells of each label column, as the table spells them. `|` joins several labels in a cell.
LabelColumns = list[list[str]]
# A column of a file that we write.
Cells = list[str] | list[int] | list[float]


class ClassScore(NamedTuple):
    """How one class, or one target of a regression, fares on some rows."""

    name: str
    rows: int  # Those that are labelled with it.
    figures: dict[str, float]  # By the metric's name.


@dataclass(frozen=True)
class Task(ABC):
    """One kind of target, with the classes, the metric and the threshold rule of one run.

    A subclass writes the abstract methods. The others assume one output for each of `classes`, and
    no thresholds.
    """

    classes: tuple[str, ...] = ("0", "1")  # As the training table spells them.
    metric: str = "f1"
    threshold: float | str = "auto"

    name: ClassVar[str]  # The value of the setting `task`.
    metrics: ClassVar[dict[str, Metric]]  # The values that the setting `metric` may take.
    default_metric: ClassVar[str]
    link: ClassVar[str]  # TensorFlow and PyTorch choose their own form of `loss` by this name.
    ranking_name: ClassVar[str]  # What `ranking_score` is called in metrics.json.
    report_template: ClassVar[str] = "report.html"  # One that extends it adds the task's sections.
    has_positive_class: ClassVar[bool] = False  # The setting positive_weight has an effect.
    has_false_positives: ClassVar[bool] = False  # So the bias against groups can be measured.
    samples_every_stratum: ClassVar[bool] = False  # `train_rows` must keep enough rows of each.
    has_label_lists: ClassVar[bool] = False  # A cell lists labels, so an empty one is an answer.
    has_usual_penalty: ClassVar[bool] = False  # A linear model need not search for its own.
    needs_every_column: ClassVar[bool] = False  # One empty label cell leaves a row unlabelled.
    follows_text_size: ClassVar[bool] = False  # As a mark does, so TF-IDF reads that too.
    quantity: ClassVar[str] = "probability"  # What a reader is told that `probabilities` are.
    value_range: ClassVar[tuple[float, float]] = (-math.inf, math.inf)  # Of a probability.
    threshold_name: ClassVar[str] = "threshold"

    @property
    def outputs(self) -> int:
        """How many logits a learner gives for each row."""
        return len(self.classes)

    @property
    def competing_outputs(self) -> int:
        """Among how many outputs the rows are shared. With few rows each, a model trains longer."""
        return 1

    # Reading the labels

    @classmethod
    @abstractmethod
    def classes_in(
        cls, columns: LabelColumns, locate: RowLocator, settings: RunSettings
    ) -> tuple[str, ...]:
        """The value of `classes` for a training table with these label columns."""

    @abstractmethod
    def encode(self, columns: LabelColumns, locate: RowLocator) -> np.ndarray:
        """The rows' targets. A cell that cannot be read raises an InputError naming its row."""

    def with_classes_in(self, columns: LabelColumns) -> Self:
        """This task, with any new classes of a later table after its own, if it can take more."""
        return self

    def review_labels(self, columns: LabelColumns, targets: np.ndarray, are_new: bool) -> None:
        """Point out the choices made in reading a table's labels, which `are_new` in training."""
        return

    def scored_targets(self, targets: np.ndarray) -> np.ndarray:
        """The targets that rows are split and scored by, from those that they train with."""
        return targets

    def fitted_to(self, targets: np.ndarray) -> Self:
        """This task, with whatever it takes from the training rows beside their classes."""
        return self

    def stored(self) -> Json:
        """The fields that `fitted_to` sets, which a run and an exported model keep."""
        return {}

    @abstractmethod
    def strata(self, targets: np.ndarray) -> np.ndarray:
        """A small whole number for each row, (rows,). Each is shared evenly among the folds."""

    @abstractmethod
    def check(self, targets: np.ndarray, folds: int, source: Path) -> None:
        """Refuse the table `source` if its targets cannot be cross-validated."""

    def describe_classes(self) -> str:
        """What is predicted, for the log."""
        return ", ".join(self.classes)

    def describe_rows(self, targets: np.ndarray) -> str:
        """The training rows, for the log."""
        return f"{len(targets)} training"

    # Training

    @abstractmethod
    def probabilities(self, logits: np.ndarray) -> np.ndarray:
        """What a model's logits mean. These are the values that are averaged, scored and shown."""

    @abstractmethod
    def logits(self, probabilities: np.ndarray) -> np.ndarray:
        """The inverse of `probabilities`. Members are blended on this scale."""

    @abstractmethod
    def loss(self, targets: np.ndarray, logits: np.ndarray, positive_weight: float) -> np.ndarray:
        """The loss of each output of each row."""

    @abstractmethod
    def loss_gradient(
        self, targets: np.ndarray, logits: np.ndarray, positive_weight: float
    ) -> np.ndarray:
        """The gradient of the summed `loss` with respect to each logit."""

    def spreads(self) -> np.ndarray:
        """How far each output's probabilities range, by which a difference is large or small."""
        return np.ones(self.outputs)

    def link_targets(self, targets: np.ndarray) -> np.ndarray:
        """The targets as a library's own form of `loss` takes them."""
        return targets

    def inverse_penalty(self, ridge_penalty: float, ridge_error: float) -> float:
        """The `linear_c` that suits `loss`, from ridge regression's best penalty and its error."""
        return 1 / ridge_penalty

    def initial_logits(self, targets: np.ndarray) -> np.ndarray:
        """Where the bias of a model's last layer starts, (outputs,)."""
        return np.zeros(self.outputs)

    def class_weights(self, targets: np.ndarray) -> np.ndarray:
        """How much each loss counts when the blend is fitted. It broadcasts against `targets`."""
        return np.ones(1)

    # Deciding

    def fit_thresholds(self, targets: np.ndarray, probabilities: np.ndarray) -> Thresholds:
        """The thresholds that serve the metric best on these rows."""
        return np.empty(0)

    @abstractmethod
    def decide(self, probabilities: np.ndarray, thresholds: Thresholds) -> np.ndarray:
        """The answers, in the form that targets have. They are what is scored and submitted."""

    def decide_or_abstain(self, probabilities: np.ndarray, thresholds: Thresholds) -> np.ndarray:
        """The answers that `predict` gives. A task may leave a row without one, if it is unsure."""
        return self.decide(probabilities, thresholds)

    def abstention_figures(
        self, predictions: Predictions, thresholds: Thresholds
    ) -> dict[str, float | None]:
        """How many rows are answered, and how well, if the thresholds make the task abstain."""
        return {}

    def uncertainty(self, probabilities: np.ndarray, thresholds: Thresholds) -> np.ndarray:
        """How near each row is to getting another answer, from 0 to 1, as (rows,)."""
        raise InputError(
            f"A {self.name} does not say how sure it is of a row, so there is nothing to choose "
            "by. Label rows at random."
        )

    def thresholds_at(self, probability: float) -> Thresholds:
        """The thresholds that `predict --threshold` asks for."""
        raise InputError(f"--threshold has no meaning for a {self.name} task. Leave it out.")

    def class_threshold(self, thresholds: Thresholds, number: int) -> float | None:
        """The probability from which one of `classes` is predicted, if there is such a thing."""
        return None

    def apply(
        self, targets: np.ndarray, probabilities: np.ndarray, thresholds: Thresholds
    ) -> Predictions:
        """Decide labelled rows, so that they can be scored."""
        return Predictions(targets, probabilities, self.decide(probabilities, thresholds))

    # Scoring

    @abstractmethod
    def scorer(self, predictions: Predictions, metric: str) -> RowScorer:
        """One of `metrics` on these rows, as a function of how often each row counts."""

    @abstractmethod
    def ranking_score(self, targets: np.ndarray, probabilities: np.ndarray) -> float:
        """A steady figure that needs no threshold, and of which more is better.

        It compares epochs, members and trials, and shows whether a stored run is still whole.
        """

    def score(self, predictions: Predictions, metric: str = "") -> float:
        """The named metric on these rows, or else the run's own."""
        each_once = np.ones(len(predictions.targets))
        return float(self.scorer(predictions, metric or self.metric)(each_once))

    @property
    def is_graded(self) -> bool:
        """Whether the metric judges probabilities, and not decisions."""
        return self.metrics[self.metric].is_graded

    @property
    def needs_calibration(self) -> bool:
        """Whether even a lone member's logits are rescaled on the out-of-fold rows."""
        return self.metrics[self.metric].needs_calibration

    @property
    def better_sign(self) -> int:
        """1 if a higher score is better, and -1 if a lower one is."""
        return 1 if self.metrics[self.metric].higher_is_better else -1

    def reported_metrics(self) -> list[str]:
        """The run's metric, then any others that its results should state."""
        return [self.metric]

    def review_decisions(self, out_of_fold: Predictions, test: np.ndarray) -> dict[str, float]:
        """Warn if the decisions look wrong, and return any figures that metrics.json should add.

        `test` holds the decisions for the test rows, and may have none.
        """
        return {}

    def class_scores(self, predictions: Predictions) -> list[ClassScore]:
        """The figures of each class or target on these rows, the worst first."""
        return []

    @property
    def class_metric(self) -> str:
        """The one of `metrics` by which `class_scores` are ranked."""
        return self.metric

    @property
    def band_metric(self) -> str:
        """The one of `metrics` by which small sets of rows can be set beside large ones."""
        return self.metric

    def trivial_score(self, targets: np.ndarray) -> float:
        """The score of giving every row the same answer. A correlation of that counts as 0."""
        means = np.tile(targets.mean(axis=0), (len(targets), 1))
        return float(np.nan_to_num(self.score(Predictions(targets, means, means))))

    def evaluation_figures(self, predictions: Predictions) -> dict[str, float]:
        """What `evaluate` states beside the score."""
        return {name: self.score(predictions, name) for name in self.reported_metrics()[1:]}

    # Writing answers

    @abstractmethod
    def predictions(self, decided: np.ndarray) -> np.ndarray:
        """One answer for each row, (rows,), as `predict` gives it."""

    def answer_names(self, decided: np.ndarray, separator: str = "|") -> list[str]:
        """Each row's decisions, or its targets, as text for a reader."""
        return [str(answer) for answer in self.predictions(decided)]

    def columns(self, stem: str) -> list[str]:
        """What a table calls each output's column. `stem` is "target" or "probability"."""
        return [f"{stem}:{name}" for name in self.classes]

    def exact_columns(self) -> list[str]:
        """The columns of a run's tables that hold floats, which must be read back exactly."""
        return self.columns("probability")

    def squeeze(self, values: np.ndarray) -> np.ndarray:
        """Drop the last axis if there is only one output, as users expect."""
        return values[..., 0] if self.outputs == 1 else values

    def by_class(self, values: np.ndarray) -> np.ndarray:
        """From a value for each output, on the last axis, to one for each of `classes`."""
        return values

    def result_table(self, probabilities: np.ndarray, decided: np.ndarray) -> dict[str, Cells]:
        """The last columns of a run's oof.csv and test.csv."""
        return dict(zip(self.columns("probability"), probabilities.T.tolist(), strict=True))

    def output_table(self, probabilities: np.ndarray, decided: np.ndarray) -> dict[str, Cells]:
        """The columns that the `predict` command writes after the id."""
        table = self.result_table(probabilities, decided)
        return table | {"prediction": self.predictions(decided).tolist()}

    def best_classes(self, probabilities: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        """The names of each row's likeliest classes, and their probabilities, as (rows, places)."""
        return np.empty((len(probabilities), 0), object), np.empty((len(probabilities), 0))

    def default_submission(
        self, probabilities: np.ndarray, decided: np.ndarray
    ) -> dict[str, Cells]:
        """The columns of a submission after the id, where no sample shows another form."""
        return {"prediction": self.predictions(decided).tolist()}

    @property
    def fits_one_column(self) -> bool:
        """Whether a row's whole answer can be written in one cell."""
        return True

    def answer_cells(
        self, probabilities: np.ndarray, decided: np.ndarray, shown: set[str]
    ) -> Cells:
        """A submission's only answer column. `shown` are the values that the sample has there."""
        return self.predictions(decided).tolist()

    def class_cells(
        self, probabilities: np.ndarray, decided: np.ndarray, shown: set[str], number: int
    ) -> Cells:
        """A submission's column for the class with this number."""
        return self.by_class(decided)[:, number].tolist()

    def review_sample(self, path: Path, shown: set[str], has_class_columns: bool) -> None:
        """Warn if the sample submission's values, `shown`, are not what the run will write."""
        return

    # Explanations and mistakes

    def explained_outputs(self, probabilities: np.ndarray, decided: np.ndarray) -> list[int]:
        """The outputs to explain for one row, the main one first. Its arrays are (outputs,)."""
        return [0]

    def class_titles(self, settings: RunSettings) -> tuple[str, ...]:
        """What a reader is shown for each of `classes`."""
        return self.classes

    def titled(self, answers: np.ndarray, settings: RunSettings) -> Cells:
        """Each row's answer, or its target, for a reader. Of several numbers it is the first."""
        return answers[:, 0].tolist()

    def class_of_output(self, output: int) -> int:
        """The place in `classes` of the class that an output speaks for."""
        return output

    def output_name(self, output: int) -> str | None:
        """What an explanation calls an output, or None if it needs no name."""
        return self.classes[output]

    def shown_answer(self, decided: np.ndarray, output: int) -> str | float:
        """The prediction that an explanation of this output states. `decided` is one row."""
        return self.answer_names(decided)[0]

    def row_losses(self, predictions: Predictions) -> np.ndarray:
        """The unweighted loss of each output of each row."""
        return self.loss(predictions.targets, self.logits(predictions.probabilities), 1)

    def worst_mistakes(
        self, predictions: Predictions, candidates: np.ndarray, limit: int
    ) -> list[tuple[int, int]]:
        """The (row, output) of the mistakes that the report shows, among the masked rows."""
        is_wrong = (predictions.decided != predictions.targets) & candidates[:, None]
        order = np.argsort(-self.row_losses(predictions)[is_wrong], kind="stable")
        return [(row, output) for row, output in np.argwhere(is_wrong)[order[:limit]].tolist()]

    def mistake_table(self, wrong: Predictions) -> dict[str, Cells]:
        """The columns in which the `mistakes` command says what was wrong with these rows."""
        quoted = wrong.probabilities[np.arange(len(wrong.targets)), self.mistaken_outputs(wrong)]
        return {
            "label": self.answer_names(wrong.targets),
            "prediction": self.answer_names(wrong.decided),
            "probability": quoted.tolist(),
        }

    def mistaken_outputs(self, predictions: Predictions) -> np.ndarray:
        """For each wrong row, the output to quote: the wrong one furthest from its target."""
        targets, probabilities, decided = predictions
        return np.where(targets != decided, np.abs(targets - probabilities), -1).argmax(axis=1)

    def likely_label_errors(self, predictions: Predictions) -> np.ndarray:
        """Whether each row's label, and not the model, seems to be at fault, (rows,)."""
        return np.zeros(len(predictions.targets), bool)
'''

FILES["quora_han/training/__init__.py"] = r'''
"""From a dataset to a finished run: stages, jobs, workers and the run folder."""
'''

FILES["quora_han/training/folder.py"] = r'''
"""The files of a run folder: writing them, and reading them back.

`docs/formats.md` describes each file.
"""

import json
import logging
import os
import re
import zipfile
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import numpy as np

from quora_han.core.config import config_text
from quora_han.core.errors import InputError
from quora_han.core.files import atomic_path, remove_all, write_json, write_text
from quora_han.core.logs import log_line, printable
from quora_han.core.settings import Settings, checked_value
from quora_han.models.learner import TENSOR_FILE
from quora_han.training.jobs import JobResult
from quora_han.training.plan import PlannedModel
from quora_han.training.records import RunRecord

RUN_VERSION = 2
SCRATCH_NAME = ".quora-han-scratch"
# A run's files and folders, in the order in which they are removed. The results come first, so a
# folder whose clearing is interrupted never looks finished.
RUN_ENTRIES = (
    "metrics.json",
    "submission.csv",
    "oof.csv",
    "test.csv",
    "report.html",
    "analysis.json",
    "lengths.npy",
    "labelled.npy",
    "models",
    "tensorboard",
    "plan.json",
    "config.toml",
    "train.log",
    "run.json",
)
# What a job leaves under models/ and tensorboard/, and the files of a frozen encoder.
JOB_FILE = re.compile(
    r".*\bseed\d+-fold\d+(\.npz|\.safetensors|/events\.out\.tfevents\.0)"
    r"|models/encoder\.[0-9a-f]{12}/\w+\.(json|onnx|safetensors)"
)


class RunFolder:
    """A run folder that is being written."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.scratch = path / SCRATCH_NAME
        self.saved: defaultdict[PlannedModel, set[int]] = defaultdict(set)  # Each model's folds.
        # Until the run starts, the folder may still hold another, so the log's lines are held back.
        self.keeps_log = False
        self.held_lines: list[str] = []
        self.warnings: list[str] = []  # Those of the log, which the summary repeats.

    def start(self, record: RunRecord, settings: Settings) -> None:
        """Remove an earlier run's files, and no others, and mark the folder as ours."""
        remove_all(self.path / name for name in self.own_files())
        self.write("run.json", {"made_by": "quora-han", **record})
        write_text(self.path / "config.toml", config_text(settings))
        self.keeps_log = True

    def own_files(self) -> list[str]:
        """The files here that have a run's names. A user may keep others, also under models/."""
        names = [name for name in RUN_ENTRIES if (self.path / name).is_file()]
        for entry in RUN_ENTRIES:
            nested = (str(path.relative_to(self.path)) for path in self.path.glob(f"{entry}/*/*"))
            names += filter(JOB_FILE.fullmatch, nested)
        return names

    def add_to_log(self, record: logging.LogRecord) -> None:
        """Append a line to train.log."""
        if record.levelno >= logging.WARNING:
            self.warnings.append(printable(record.getMessage()))
        self.held_lines.append(log_line(record) + "\n")
        if self.keeps_log:
            # A full disk is reported by the write that matters, not by the log.
            with suppress(OSError), (self.path / "train.log").open("a", encoding="utf-8") as file:
                file.writelines(self.held_lines)
            self.held_lines.clear()

    def write(self, name: str, content: Mapping[str, object]) -> None:
        """Write one of the run's JSON files, with the format's version."""
        write_json(self.path / name, {"format_version": RUN_VERSION, **content})

    def write_bytes(self, name: str, content: bytes) -> None:
        """Write a file so that it appears whole or not at all."""
        with atomic_path(self.path / name) as partial:
            partial.write_bytes(content)

    def save_encoder(self, folder: str, files: Mapping[str, bytes]) -> None:
        """Write a frozen encoder's files, once for all the members and folds that use it."""
        for name, content in files.items():
            self.write_bytes(encoder_file(folder, name), content)

    def save_lengths(self, lengths: np.ndarray) -> None:
        """Write each training row's numbers of tokens and of sentences, (rows, 2)."""
        with atomic_path(self.path / "lengths.npy") as partial:
            np.save(partial, lengths)

    def save_labelled(self, hashes: np.ndarray) -> None:
        """Write the `copy_hashes` of the rows that were trained on."""
        with atomic_path(self.path / "labelled.npy") as partial:
            np.save(partial, np.unique(hashes))

    def save_plan(self, models: list[PlannedModel]) -> None:
        """Write plan.json, which a resumed run follows."""
        self.write("plan.json", {"models": [vars(model) for model in models]})

    def save_job(self, model: PlannedModel, fold: int, result: JobResult) -> None:
        """Write a job's files. The .npz goes last, because it marks the job as done."""
        fitted = result.fitted
        if result.events:
            name = f"{model.member}-seed{model.seed}-fold{fold}"
            self.write_bytes(f"tensorboard/{name}/events.out.tfevents.0", result.events)
        if TENSOR_FILE in fitted.weights:
            self.write_bytes(tensor_file(model, fold), bytes(fitted.weights.pop(TENSOR_FILE)))

        record = {
            "steps_planned": result.steps_planned,
            "steps_taken": result.steps_taken,
            "history": fitted.history,
            "device": fitted.device,
            **result.usage,
        }
        arrays: dict[str, Any] = {
            "record": json.dumps(record).encode(),
            **{f"weight.{name}": value for name, value in fitted.weights.items()},
            **{f"{part}_logits": logits for part, logits in result.logits.items()},
        }
        with atomic_path(self.path / job_file(model, fold)) as partial:
            np.savez(partial, **arrays)
        self.saved[model].add(fold)


def job_file(model: PlannedModel, fold: int) -> str:
    """Where a job's weights and logits are, inside the run folder."""
    member = checked_value("name", model.member)  # So a run from elsewhere can name no other path.
    return f"models/{member}/seed{model.seed:d}-fold{fold}.npz"


def encoder_file(folder: str, name: str) -> str:
    """Where a file of a frozen encoder is, inside the run folder."""
    place = f"models/{folder}/{name}"
    if not JOB_FILE.fullmatch(place):  # So a run from elsewhere can name no other path.
        raise InputError(f"{place!r} cannot be an encoder's file. Copy the run again.")
    return place


def tensor_file(model: PlannedModel, fold: int) -> str:
    """Where a job keeps the weights that are too large for its .npz, if it has any."""
    return job_file(model, fold).removesuffix(".npz") + TENSOR_FILE


@contextmanager
def opened_job(path: Path, content: IO[bytes] | None = None) -> Iterator[Mapping[str, np.ndarray]]:
    """The arrays of a job's file, read from `content` if that is given. Damage is an InputError."""
    try:
        with np.load(content or path, allow_pickle=False) as arrays:
            yield arrays
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
        remedy = "Copy the run again, or delete this file and train with --resume."
        raise InputError(f"{path}: cannot be read ({error}). {remedy}") from None


class Snapshot(Mapping[str, bytes]):
    """A run folder as it was at one moment: its files by name, each read when it is asked for.

    A file that has changed since then is refused, so two runs are never mixed.
    """

    def __init__(self, path: Path) -> None:
        self.folder = path.resolve()
        # A writer removes metrics.json first and writes it last, so it vouches for the others.
        paths = [*(self.folder / name for name in RUN_ENTRIES), *self.folder.glob("models/*/*")]
        self.stamps = {
            file.relative_to(self.folder).as_posix(): file_stamp(file.stat())
            for file in paths
            if file.is_file()
        }

    def __iter__(self) -> Iterator[str]:
        return iter(self.stamps)

    def __len__(self) -> int:
        return len(self.stamps)

    def __contains__(self, name: object) -> bool:
        return name in self.stamps

    def __getitem__(self, name: str) -> bytes:
        path = self.folder / name
        if name not in self.stamps:
            raise InputError(f"{path}: cannot be read, as it is missing. Copy the run again.")
        with suppress(FileNotFoundError), path.open("rb") as file:
            content = file.read()
            if file_stamp(os.fstat(file.fileno())) == self.stamps[name]:
                return content
        raise InputError(f"{path}: changed or removed since the run was loaded. Load it again.")


def file_stamp(status: os.stat_result) -> tuple[int, int, int]:
    """Figures that change whenever a file is rewritten or replaced."""
    return status.st_ino, status.st_size, status.st_mtime_ns
'''

FILES["quora_han/training/jobs.py"] = r'''
"""A job trains one fold of one model: what a worker is given, what it does, and what it returns.

A job itself is small. Its features and labels wait in the scratch folder, where every worker maps
them into memory.
"""

import math
import pickle
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from quora_han.core.logs import log_only_to, peak_memory_gib
from quora_han.data.dataset import TEST_ROW, UNLABELLED_ROW
from quora_han.models.learner import (
    FitInputs,
    FitResult,
    Learner,
    Predictor,
    StepBudget,
    check_finite,
)

# The learning curve is measured on at most this many held-out rows.
CURVE_ROWS = 2000
# A probe times predictions on about this many rows, or on a hundredth of them if that is more.
PROBE_ROWS = 2000


@dataclass(frozen=True)
class Job:
    """One fold of one seed of one member."""

    learner: Learner[Any]
    features: str  # Their name in the scratch folder.
    seed: int
    tensorboard: bool = False
    fold: int = 0
    share: float = 1.0  # The part of the full training steps to take.
    train_seconds: float = math.inf  # Not a time of day, because the clocks of a cluster differ.
    may_grow: bool = False  # It may take more than its share, if its time allows.
    probe: bool = False  # It only measures its own cost.
    rows: str = "rows"  # The labels' name in the scratch folder. A student's name holds {fold}.


class Labels(NamedTuple):
    """What the jobs share about a run's rows, beside their features. It is as in `Dataset`."""

    targets: np.ndarray
    weights: np.ndarray
    folds: np.ndarray
    groups: np.ndarray | None


@dataclass(frozen=True)
class Cost:
    """What one job of a member takes: all its training steps, and everything else."""

    steps: int
    train_seconds: float
    other_seconds: float

    def seconds(self, share: float) -> float:
        """The time of a job that takes this share of the steps."""
        return self.other_seconds + share * self.train_seconds


@dataclass
class JobResult:
    """All that a worker sends back. Only the parent process writes files and the log."""

    cost: Cost
    fitted: FitResult
    steps_planned: int
    steps_taken: int
    # (rows, outputs) for the "held_out", "test" and "unlabelled" rows.
    logits: dict[str, np.ndarray] = field(default_factory=dict)
    events: bytes = b""  # A TensorBoard file, when one is asked for.
    notes: list[str] = field(default_factory=list)  # What the job logged.
    usage: dict[str, float] = field(default_factory=dict)  # Its seconds and its memory.


def share_with_workers(content: object, folder: Path) -> None:
    """Save `content` so that every worker maps its arrays, and none copies them."""
    # Protocol 5 hands each array's buffer to the callback, and leaves it out of the pickle.
    buffers: list[pickle.PickleBuffer] = []
    pickled = pickle.dumps(content, protocol=5, buffer_callback=buffers.append)
    folder.mkdir(parents=True)
    (folder / "content.pickle").write_bytes(pickled)
    for number, buffer in enumerate(buffers):
        np.save(folder / f"{number}.npy", np.frombuffer(buffer.raw(), np.uint8))


def open_shared(folder: Path) -> Any:
    """What `share_with_workers` saved, with read-only arrays."""
    buffers = (np.load(folder / f"{number}.npy", mmap_mode="r") for number in count())
    return pickle.loads((folder / "content.pickle").read_bytes(), buffers=buffers)


def run_job(job: Job, scratch: Path, report: Callable[[float], None] = lambda _: None) -> JobResult:
    """Run a job in this process. `report` hears the share done so far, and may raise to stop it."""
    began = time.monotonic()
    cpu_before = time.process_time()
    notes: list[str] = []
    with log_only_to(lambda record: notes.append(record.getMessage())):
        try:
            result = fit_and_predict(job, scratch, report)
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # They would keep the model in memory.
            raise
        finally:
            job.learner.free_gpu_memory()
    result.notes = notes
    result.usage = {
        "seconds": time.monotonic() - began,
        "cpu_seconds": time.process_time() - cpu_before,
        "peak_memory_gib": peak_memory_gib(),
    }
    return result


def fit_and_predict(job: Job, scratch: Path, report: Callable[[float], None]) -> JobResult:
    """Fit on every labelled row outside the job's fold, and predict all the other rows."""
    learner = job.learner
    targets, weights, folds, groups = open_shared(scratch / job.rows.format(fold=job.fold))
    labelled_folds = folds[: len(weights)]
    train = np.flatnonzero(~np.isin(labelled_folds, (job.fold, TEST_ROW)))
    parts = {"held_out": job.fold, "test": TEST_ROW, "unlabelled": UNLABELLED_ROW}
    to_predict = np.flatnonzero(np.isin(folds, list(parts.values())))
    held_out = np.flatnonzero(folds == job.fold)
    curve_rows = held_out[:: math.ceil(len(held_out) / CURVE_ROWS)]
    curve_targets = learner.task.scored_targets(targets[curve_rows])

    steps = learner.steps(len(train))
    step_budget = StepBudget(
        planned=max(1, round(steps * job.share)),
        seconds=job.train_seconds,
        most=steps if job.may_grow else 0,
        probe=job.probe,
        report=report,
    )
    features = open_shared(scratch / job.features)
    inputs = FitInputs(
        rows=train,
        targets=targets[train],
        row_weights=weights[train, None] / (weights[train].mean() or 1),
        seed=(job.seed, job.fold),
        step_budget=step_budget,
        curve_point=partial(curve_point, job, features, curve_rows, curve_targets),
        groups=None if groups is None else groups[train],
    )
    fitted = learner.fit(features, inputs)

    predict = partial(learner.load(fitted.weights).logits, features)
    logits_by_part = {}
    events = b""
    if job.probe:
        predict_seconds = seconds_to_predict(predict, to_predict)
    else:
        logits = predict(to_predict)
        check_finite(logits.sum(), "a prediction")
        logits_by_part = {name: logits[folds[to_predict] == mark] for name, mark in parts.items()}
        if job.tensorboard:
            events = learner.tensorboard_events(features, fitted.history)
        predict_seconds = time.monotonic() - step_budget.last_done

    cost = Cost(
        steps,
        train_seconds=step_budget.step_seconds() * steps,
        other_seconds=step_budget.set_up_seconds + predict_seconds,
    )
    # The steps taken are `total`, not `done`, because a fit that converges early was not cut short.
    return JobResult(cost, fitted, step_budget.planned, step_budget.total, logits_by_part, events)


def curve_point(
    job: Job, features: Any, rows: np.ndarray, targets: np.ndarray, predictor: Predictor[Any]
) -> dict[str, float]:
    """The loss and the ranking score on some held-out rows, for the learning curve."""
    if job.probe or not targets.any():
        return {}
    task = job.learner.task
    logits = predictor.logits(features, rows)
    check_finite(logits.sum(), "a prediction")
    losses = task.loss(targets, logits, job.learner.member.positive_weight)
    return {
        "held_out_loss": float(losses.sum()) / len(rows),
        f"held_out_{task.ranking_name}": task.ranking_score(targets, task.probabilities(logits)),
    }


def seconds_to_predict(predict: Callable[[np.ndarray], object], rows: np.ndarray) -> float:
    """Estimate the time to predict `rows`, as a cost for the call plus a cost for each row."""

    def seconds_for(part: np.ndarray) -> float:
        began = time.monotonic()
        predict(part)
        return time.monotonic() - began

    sample = rows[:: min(len(rows) // PROBE_ROWS + 1, 100)]
    predict(sample[:PROBE_ROWS])  # The first call also traces the graph, so it is not timed.
    for_one_row = seconds_for(rows[:1])
    for_sample = max(0, seconds_for(sample) - for_one_row)
    return for_one_row + for_sample * len(rows) / len(sample)
'''

FILES["quora_han/training/plan.py"] = r'''
"""The plan: which models a run trains, and how they are cut to fit a time budget.

A plan is a list of models, the most useful first. A model is one seed of one member, and takes one
job for each fold. Its `share` says how much of it is trained: 1 for all its steps, 0 for none.

`fit_plan` goes down the list and plays out each model's jobs on paper, from the member's measured
cost and the times at which the workers come free. Models that end in time keep all their steps.
The first that does not is shortened, or cut, and all those after it are cut. Folds are never cut,
because a model needs a prediction for every training row.

This module is arithmetic only. The scheduler reads the clock and measures the costs.
"""

import heapq
from bisect import bisect_left
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from quora_han.core.settings import Member
from quora_han.training.jobs import Cost

SAFETY_FACTOR = 1.04  # The plan allows each job this multiple of its estimated time.
FEWEST_USEFUL_STEPS = 50  # No model is shortened below this many steps a fold.
SHARE_RESOLUTION = 100_000  # A share is a whole number of these parts.

# Beside other models, a shortened one is trained only if they would end before this share of the
# time, and only if it keeps this share of its steps.
FILL_BELOW = 0.95
SMALLEST_FILL_SHARE = 0.2

# What the budget keeps back for writing the results and exiting.
EXIT_SECONDS = 5.0
WRITE_SECONDS_PER_ROW = 8e-5


@dataclass(unsafe_hash=True)
class PlannedModel:
    """One seed of one member, as plan.json stores it.

    The member and the seed alone identify it, so it can be a dict's key while its share changes.
    """

    member: str
    seed: int
    share: float = field(default=1.0, compare=False)  # Of the full training steps. 0 means cut.
    failure: str = field(default="", compare=False)  # Why it was dropped, if it was.

    @property
    def label(self) -> str:
        """Its name in the log."""
        return f"{self.member} seed {self.seed}"


@dataclass(frozen=True)
class Budget:
    """A time budget. Counted from `started`, `end` comes first, then `hard_end`, then `seconds`."""

    seconds: float
    started: float  # On the scheduler's clock.
    rows: int  # The size of the results, which sets how long they take to write.

    @property
    def hard_end(self) -> float:
        """When unfinished jobs are abandoned, so that even a slow machine can write and exit."""
        exit_seconds = min(EXIT_SECONDS, self.seconds / 10)
        return self.seconds - exit_seconds - WRITE_SECONDS_PER_ROW * self.rows

    @property
    def end(self) -> float:
        """When the jobs aim to be done. They may be a second and 1% of the budget late."""
        return self.hard_end - 1 - 0.01 * self.seconds


def models_in_rounds(members: Collection[Member]) -> list[PlannedModel]:
    """The uncut plan: every member's first seed, then every member's second, and so on.

    A blend gains more from another member than from another seed, so seeds are cut first.
    """
    most_seeds = max(member.seeds for member in members)
    return [
        PlannedModel(member.name, member.seed + repeat)
        for repeat in range(most_seeds)
        for member in members
        if repeat < member.seeds
    ]


def by_member(models: Iterable[PlannedModel]) -> dict[str, list[PlannedModel]]:
    """Group the models by their member's name, keeping their order."""
    groups: dict[str, list[PlannedModel]] = {}
    for model in models:
        groups.setdefault(model.member, []).append(model)
    return groups


def fit_plan(
    models: Sequence[PlannedModel],
    costs: Mapping[str, Cost],
    folds: int,
    free_at: Sequence[float],
    end: float,
    have_one: bool,
) -> str | None:
    """Set each model's share so that all the jobs are done by `end`.

    `free_at` holds the time at which each worker comes free. `have_one` says that the run has
    a model besides these, finished or under way.

    If the plan reaches a member that `costs` lacks, no share changes and that member's name is
    returned, for the caller to measure it and call again.
    """
    shares: dict[PlannedModel, float] = {}
    for model in models:
        if model.member not in costs:
            return model.member
        cost = costs[model.member]
        share = largest_share(cost, folds, free_at, end)
        if share == 1:
            shares[model] = share
            free_at = after_jobs(free_at, folds, cost.seconds(share))
            have_one = True
            continue
        # This model is the first that does not fit whole, so the plan ends with it or before it.
        fills_a_gap = max(free_at) < FILL_BELOW * end and share >= SMALLEST_FILL_SHARE
        if share >= least_useful_share(cost) and (fills_a_gap or not have_one):
            shares[model] = share
        break
    for model in models:
        model.share = shares.get(model, 0.0)
    return None


def after_jobs(free_at: Sequence[float], jobs: int, seconds: float) -> list[float]:
    """When each worker comes free, after `jobs` more of `seconds` each go to the first free one."""
    heap = sorted(free_at)
    for _ in range(jobs):
        heapq.heapreplace(heap, heap[0] + seconds * SAFETY_FACTOR)
    return heap


def largest_share(cost: Cost, folds: int, free_at: Sequence[float], end: float) -> float:
    """The largest share of its steps with which a model's folds are all done by `end`, or 0."""

    def overruns(parts: int) -> bool:
        seconds = cost.seconds(parts / SHARE_RESOLUTION)
        return max(after_jobs(free_at, folds, seconds)) > end

    if not overruns(SHARE_RESOLUTION):
        return 1.0
    # The range starts at 1, so the index of the first size that overruns is the last that fits.
    parts = bisect_left(range(1, SHARE_RESOLUTION + 1), True, key=overruns)
    return parts / SHARE_RESOLUTION


def least_useful_share(cost: Cost) -> float:
    """The smallest share to which a model of this cost may be shortened."""
    return min(1.0, FEWEST_USEFUL_STEPS / cost.steps)


def has_too_few_steps(taken: int, planned: int, have_one: bool) -> bool:
    """Whether its deadline cut a fold so far that the model would spoil the result.

    A fold needs a quarter of its planned steps, or a tenth unless we `have_one` complete model.
    It always needs half of the fewest useful steps, or half its plan if that is shorter.
    """
    of_the_plan = planned / 4 if have_one else planned / 10
    floor = min(planned, FEWEST_USEFUL_STEPS) / 2
    return taken < max(of_the_plan, floor)


def describe_cuts(models: Iterable[PlannedModel]) -> list[str]:
    """What the time budget cut, in phrases such as "2 of 3 seeds of han". Failures are left out."""
    cuts = []
    for member, seeds in by_member(model for model in models if not model.failure).items():
        dropped = sum(model.share == 0 for model in seeds)
        if dropped == len(seeds):
            cuts.append(f"member {member}")
        elif dropped:
            cuts.append(f"{dropped} of {len(seeds)} seeds of {member}")
        for model in seeds:
            if 0 < model.share < 1:
                cuts.append(f"{model.label} to {model.share:.1%} of its steps")
    return cuts
'''

FILES["quora_han/training/prepare.py"] = r'''
"""Turns settings and a dataset into learners, and into the features that their jobs read."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from quora_han.core.config import DataShape, resolve_member
from quora_han.core.errors import InputError, unused_name
from quora_han.core.files import Json
from quora_han.core.logs import log
from quora_han.core.presets import SIDE
from quora_han.core.settings import (
    ENCODER_VECTORS,
    MINILM,
    MULTILINGUAL,
    SIDE_MODEL,
    Member,
    Settings,
)
from quora_han.data.corpus import shape_of
from quora_han.data.dataset import EXTRA_ROW, TEST_ROW, Dataset
from quora_han.data.inputs import is_quora
from quora_han.data.language import is_foreign
from quora_han.data.side_columns import review_side_columns
from quora_han.data.text_rules import UNSPACED_SCRIPT, TextRules
from quora_han.data.vector_lookup import SAMPLED_WORDS_KEY, used_record
from quora_han.data.vector_sets import VectorSets
from quora_han.data.vector_store import VectorStore
from quora_han.models.catalog import learner_class
from quora_han.models.encoder_cache import TooSlowError, TrainingEncoder
from quora_han.models.encoder_sources import frozen_files, pinned_encoder
from quora_han.models.features import Texts, stored_sets
from quora_han.models.learner import Learner
from quora_han.models.sentence_encoder import EncoderChoice
from quora_han.training.jobs import Job, Labels, share_with_workers
from quora_han.training.records import Analysis

LISTED_UNKNOWN_WORDS = 40
# The log warns when more than these shares of the tokens are cut off, are whole clauses of a script
# without spaces, or have no vector.
WORRYING_CUT_SHARE = 0.05
WORRYING_UNSPACED_SHARE = 0.05
WORRYING_UNKNOWN_SHARE = 0.5
SMALL_TABLE_ROWS = 10_000  # Below this, a network over word vectors seldom beats `quick`.


@dataclass
class FrozenEncoders:
    """A run's frozen encoders, each of which is loaded on first use.

    They are kept apart from `Preparation`, since a reference cycle through its texts would hold
    the whole table in memory after the run.
    """

    cache: Path | None
    deadline: float  # On the `time.monotonic` clock.
    loaded: dict[EncoderChoice, TrainingEncoder] = field(default_factory=dict)

    def open(self, choice: EncoderChoice) -> TrainingEncoder:
        """The chosen encoder."""
        if choice not in self.loaded:
            files = frozen_files(choice)
            self.loaded[choice] = TrainingEncoder(choice, files, self.cache, self.deadline)
        return self.loaded[choice]


class Preparation:
    """All that a run works out once, before any job. Call `tokenise`, and then `make_jobs`."""

    def __init__(
        self,
        settings: Settings,
        dataset: Dataset,
        vector_sets: VectorSets,
        encoding_deadline: float = math.inf,
    ) -> None:
        self.settings = settings
        self.dataset = dataset
        self.vector_sets = vector_sets
        self.is_foreign = is_foreign(dataset.training_texts())
        self.advise()
        self.learners = make_learners(settings, dataset, vector_sets)
        self.members = [learner.member for learner in self.learners.values()]
        self.encoders = FrozenEncoders(vector_sets.encodings_cache, encoding_deadline)
        self.texts = Texts(dataset.rows, self.members, vector_sets.open, self.encoders.open)
        self.jobs: dict[str, Job] = {}  # Each member's first job, from which the rest are copied.
        self.vector_records: dict[str, Json] = {}
        self.analysis = Analysis(blank_rows=dataset.blank)
        if dataset.rows.side:
            self.analysis["side_columns"] = review_side_columns(dataset)

    def advise(self) -> None:
        """Name the settings that would suit these texts better than the chosen ones."""
        members = self.settings.named_members().values()
        encoded = [one for one in members if learner_class(one).needs_encoder(one)]
        has_network = any(learner_class(one).uses_vectors for one in members)
        if self.is_foreign and all(member.encoder == MINILM for member in encoded):
            choose = "" if encoded else "--preset quick "
            say = log.warning if encoded else log.info
            say(
                "the texts do not seem to be English, and the default encoder and GloVe know only "
                f"English. For other languages, pass {choose}--set encoder={MULTILINGUAL} after "
                "`make install EXTRAS=transformer`"
            )
        is_small = len(self.dataset.train_ids) < SMALL_TABLE_ROWS and not is_quora(self.settings)
        if is_small and has_network and not any(one.model == "frozen" for one in members):
            log.info("on so small a table, the preset quick is faster, and usually scores higher")

    def release_encoders(self) -> dict[str, Mapping[str, bytes]]:
        """Give back the encoders' memory. Returns the files of those in use, by their folders."""
        used = filter(None, (learner.frozen_encoder() for learner in self.learners.values()))
        files = {choice.folder: self.encoders.loaded[choice].files for choice in used}
        self.encoders.loaded.clear()
        return files

    def tokenise(self) -> None:
        """Build a corpus for each distinct set of text rules, and find the rows without words."""
        corpora = {rules: self.texts.corpus(rules) for rules in map(TextRules.of, self.members)}
        for rules, corpus in corpora.items():
            size = f"{len(corpus.tokens)} tokens, {len(corpus.vocabulary) - 1} distinct"
            limits = f"max_words={rules.max_words}, max_sentences={rules.max_sentences}"
            log.info(f"text: {size}; {corpus.cut_share():.2%} cut off by {limits}")
            if corpus.cut_share() > WORRYING_CUT_SHARE:
                log.warning("much of the text is cut off. Raise max_words and max_sentences")

        # Each training row's tokens and sentences, (rows, 2), as the first member reads it.
        first = next(iter(corpora.values()))
        lengths = np.diff([first.token_offsets(), first.document_offsets]).T
        by_row = lengths.reshape(len(self.dataset.rows), -1, 2).sum(axis=1)
        self.lengths = by_row[: len(self.dataset.train_ids)].astype(np.int32)

        is_blank = self.texts.blank_rows()
        folds = self.dataset.folds
        self.dataset.blank["train"] = np.flatnonzero(is_blank[folds >= 0]).tolist()
        self.dataset.blank["test"] = np.flatnonzero(is_blank[folds == TEST_ROW]).tolist()

    def make_jobs(self, scratch: Path) -> None:
        """Save the labels and each member's features in `scratch`, and make its first job."""
        dataset = self.dataset
        labels = Labels(dataset.targets, dataset.weights, dataset.folds, dataset.groups)
        share_with_workers(labels, scratch / "rows")
        features = self.make_features()
        for name, learner in self.learners.items():
            # Members that read the texts alike get the same object, which is saved only once.
            owner = next(other for other in features if features[other] is features[name])
            if owner == name:
                share_with_workers(features[name], scratch / f"features-{name}")
                if learner.uses_vectors:
                    self.check_coverage(learner.member)
            self.jobs[name] = Job(
                learner, f"features-{owner}", learner.member.seed, self.settings.tensorboard
            )
        self.record_vectors()
        self.texts.made.clear()  # From here on the features are mapped from disk.

    def make_features(self) -> dict[str, Any]:
        """Each member's features. One whose encoder is too slow is dropped, if others can go on."""
        features = {}
        for name, learner in list(self.learners.items()):
            try:
                features[name] = learner.prepare(self.texts)
            except TooSlowError as error:
                if len(self.learners) == 1 or any(member.teacher for member in self.members):
                    raise
                log.warning("%s is left out. %s", name, error)
                del self.learners[name]
                self.members.remove(learner.member)
        return features

    def record_vectors(self) -> None:
        """Note where each vector set was, and how to recognise it elsewhere."""
        used_rows: dict[str, list[np.ndarray]] = {}
        for learner in self.learners.values():
            if not learner.uses_vectors:
                continue
            member = learner.member
            words = self.texts.corpus(TextRules.of(member)).vocabulary
            for name in stored_sets(member):
                rows = self.texts.vector_set(name).rows(words, member.case_fallback, member.prose)
                used_rows.setdefault(name, []).append(rows)

        for name, rows_by_member in used_rows.items():
            source = self.vector_sets.open(name)
            vectors = self.texts.vector_set(name)
            sampled = vectors.sampled_words()
            self.vector_records[name] = {
                "path": str(source.path.resolve()),
                "member": getattr(source, "member", None),  # Of a zip. A store has none.
                SAMPLED_WORDS_KEY: sampled,
                "digest": vectors.digest(sampled),
                "used": used_record(vectors, np.hstack(rows_by_member)),
            }
            if isinstance(source, VectorStore) and source.origin:
                origin = {"path": str(source.origin.path), "member": source.origin.member}
                self.vector_records[name]["made_from"] = origin

    def check_coverage(self, member: Member) -> None:
        """Log how much of the text has no vector, and keep the first member's figures."""
        embedded = self.texts.embedded(member)
        corpus = embedded.corpus
        words = corpus.vocabulary
        sets = ", ".join(member.vectors)
        if not embedded.known[1:].any():  # Token 0 stands for an empty text, and is always known.
            raise InputError(f"No word has a vector in {sets}. Check them, or use --preset tfidf.")

        unknown_counts = np.bincount(corpus.tokens, minlength=len(words))
        unknown_counts[embedded.known] = 0
        unknown_share = float(unknown_counts.sum() / len(corpus.tokens))
        log.info("vectors (%s): %.2f%% of tokens have none", sets, 100 * unknown_share)
        clauses = [at for at in np.flatnonzero(unknown_counts) if UNSPACED_SCRIPT.search(words[at])]
        if unknown_counts[clauses].sum() > WORRYING_UNSPACED_SHARE * len(corpus.tokens):
            log.warning("a script without spaces has no vectors. Part its words, or use tfidf")
        elif unknown_share > WORRYING_UNKNOWN_SHARE:
            remedy = "Check the vector file and text_column"
            if self.is_foreign:
                remedy = "The texts do not seem to be English, so they need vectors of their own"
            log.warning("most tokens have no vector. %s", remedy)

        if "unknown_words" not in self.analysis:
            commonest = np.argsort(-unknown_counts, kind="stable")[:LISTED_UNKNOWN_WORDS]
            self.analysis["unknown_share"] = unknown_share
            self.analysis["cut_share"] = corpus.cut_share()
            self.analysis["unknown_words"] = [
                (words[at], int(unknown_counts[at])) for at in commonest if unknown_counts[at]
            ]


def with_vectors_at_hand(settings: Settings, vector_sets: VectorSets) -> Settings:
    """The settings, with the encoder's word vectors for any network that has no others.

    Quora's contest bars outside weights, so its own files go on asking for its own vectors.
    """

    def wants_any(member: Settings) -> bool:
        return "auto" in member.vectors and learner_class(member).uses_vectors

    members = settings.named_members().values()
    if vector_sets.sets or is_quora(settings) or not any(map(wants_any, members)):
        return settings
    log.info(
        "no word vectors are at hand, so they come from the encoder (vectors=encoder). "
        "`quora-han embed glove` fetches GloVe's"
    )

    def with_encoder(member: Settings) -> Settings:
        if "auto" not in member.vectors:
            return member
        return replace(member, vectors=(ENCODER_VECTORS,), vector_weights=())

    return replace(with_encoder(settings), members=tuple(map(with_encoder, settings.members)))


def with_side_member(settings: Settings) -> Settings:
    """The settings, with a member that reads the side columns if there are any, and only then."""
    members = settings.named_members()
    of_text = [member for member in members.values() if member.model != SIDE_MODEL]
    has_side_member = len(of_text) < len(members)
    if has_side_member == bool(settings.feature_columns):
        return settings
    if not of_text:
        raise InputError(f"model={SIDE_MODEL} reads side columns. Name them with --features.")
    if has_side_member:
        return replace(settings, members=tuple(of_text))
    first, *others = of_text
    side = replace(first, name=unused_name("side", set(members)), **SIDE)
    # It takes seconds, so it comes early: a time budget cuts from the end.
    return replace(settings, members=(first, side, *others))


def make_learners(
    settings: Settings, dataset: Dataset, vector_sets: VectorSets
) -> dict[str, Learner[Any]]:
    """Each member's learner, with every `auto` filled in to suit the data."""
    # The rows that fold 0 trains on. The other folds have about as many.
    fold_rows = int(np.count_nonzero((dataset.folds > 0) | (dataset.folds == EXTRA_ROW)))
    training_texts = dataset.training_texts()

    @cache
    def shape_under(rules: TextRules) -> DataShape:
        return shape_of(training_texts, rules, fold_rows, dataset.task.competing_outputs)

    learners = {}
    for name, asked in settings.named_members().items():
        kind = learner_class(asked)
        vector_weights = vector_sets.weights_for(asked) if kind.uses_vectors else {}
        member = resolve_member(name, asked, shape_under(TextRules.of(asked)), vector_weights)
        if ENCODER_VECTORS in vector_weights.keys() - vector_sets.sets.keys():
            member = replace(
                member, encoder_revision=pinned_encoder(EncoderChoice.of(member)).revision
            )
        learners[name] = kind(member, dataset.task, dataset.rows.texts_per_row).resolved(asked)
    return learners
'''

FILES["quora_han/training/records.py"] = r'''
"""What a run's JSON files hold, and what they tell of where its rows came from.

The records are plain dicts, and `docs/formats.md` explains their keys.
"""

import hashlib
from collections.abc import Mapping
from importlib import metadata
from itertools import compress
from typing import Literal, NamedTuple, NotRequired, TypedDict, cast

import numpy as np

from quora_han.core.errors import COMMAND
from quora_han.core.files import Json
from quora_han.core.logs import StageCosts
from quora_han.core.settings import RunSettings
from quora_han.data.dataset import TEST_ROW, BlankRows, Dataset
from quora_han.data.rows import Rows
from quora_han.data.side_columns import SideColumnRecord
from quora_han.data.table_files import table_digest

# A number; a list with one for each label; or None for a task without thresholds.
StoredThreshold = float | list[float] | None
Part = Literal["train", "test"]


class JobRecord(TypedDict):
    """One fold of one model."""

    member: str
    seed: int
    fold: int
    steps_planned: int
    steps_taken: int
    history: list[dict[str, float]]
    device: str
    seconds: float
    cpu_seconds: float
    peak_memory_gib: float


class FoldMetrics(TypedDict):
    """One fold's rows. It also has the ranking score, and each reported metric, by name."""

    fold: int
    threshold: StoredThreshold
    rows: int


class MemberMetrics(TypedDict):
    """One member of the blend. It also has the ranking score, by name."""

    name: str
    seeds: list[int]


class BlendRecord(TypedDict):
    """The blend's weight for each member, and its bias."""

    weights: list[float]
    bias: float | list[float]


class RowCounts(TypedDict):
    """How many rows were scored, and how many are in the submission."""

    train: int
    test: int


class Metrics(TypedDict):
    """metrics.json. It also has figures that the task names, such as `cross_fold_f1`."""

    task: str
    metric: str
    classes: list[str]
    units: NotRequired[Json]  # As `Task.stored` gives them. Only a regression has any.
    score: float
    score_without_side_columns: NotRequired[float]
    threshold: StoredThreshold
    rows: RowCounts
    blend: BlendRecord
    prior: NotRequired[list[float]]  # Version 1 has none.
    folds: list[FoldMetrics]
    members: list[MemberMetrics]
    jobs: list[JobRecord]
    cuts: list[str]
    failures: list[str]
    warnings: NotRequired[list[str]]  # Those of the log. Older runs have none.
    stages: StageCosts
    versions: dict[str, str]


class MistakeRecord(TypedDict):
    """One wrong answer, with its text."""

    row: int
    qid: str
    fold: int
    text: str
    second_text: NotRequired[str]  # Of a pair.
    output: NotRequired[int]  # Version 1 knew only one.
    target: float
    probability: float


def mistaken_rows(records: list[MistakeRecord]) -> Rows:
    """The texts of these mistakes, without their side columns."""
    second_texts = [record["second_text"] for record in records if "second_text" in record]
    return Rows([record["text"] for record in records], second_texts or None)


class Analysis(TypedDict, total=False):
    """analysis.json. Only a run that reads word vectors has the last three."""

    mistakes: list[MistakeRecord]
    blank_rows: BlankRows
    submission_order: list[int]  # As `Dataset` has it.
    side_columns: list[SideColumnRecord]
    unknown_share: float
    cut_share: float
    unknown_words: list[tuple[str, int]]


class InputRecord(TypedDict):
    """A table that the run read."""

    role: str
    path: str
    rows: int
    sha256: str


class DataRecord(TypedDict, total=False):
    """Where a run's rows came from. Older runs, and imported predictions, do not say."""

    inputs: list[InputRecord]
    text_digests: dict[str, str] | None  # Of the "train" texts, and of the "test" texts.


class RunRecord(DataRecord):
    """run.json: what was trained, and on what."""

    version: NotRequired[str | None]
    command: NotRequired[list[str] | None]
    teacher: NotRequired[str]  # A digest of the run that taught this one, or "".
    plugins: NotRequired[dict[str, str]]  # A digest of each part's code, as by "loss=focal".
    # For each frozen encoder's folder, the SHA-256 of each of its files.
    encoders: NotRequired[dict[str, dict[str, str]]]
    data_digest: str  # It is "" for a blend, which cannot be resumed.
    vectors: dict[str, Json]  # By set: where it was, and how to recognise it.
    members: dict[str, Json]  # By name: every setting, with `auto` filled in.


def figure(record: Mapping[str, object], name: str) -> float:
    """A figure whose name depends on the task or the metric, so that no TypedDict can list it."""
    return cast(float, record[name])


def stored_threshold(thresholds: np.ndarray) -> StoredThreshold:
    """Thresholds in the form that metrics.json has."""
    if thresholds.size == 0:
        return None
    return thresholds.item() if thresholds.size == 1 else thresholds.tolist()


def new_run_record(
    data: DataRecord,
    *,
    data_digest: str,
    vectors: dict[str, Json],
    members: dict[str, Json],
    teacher: str,
    plugins: dict[str, str],
    encoders: Mapping[str, Mapping[str, bytes]],
) -> RunRecord:
    """The record of a run that this process makes. `encoders` has each one's files, by folder."""
    installed = next(iter(metadata.distributions(name="quora-han")), None)  # Not so in a kernel.
    return RunRecord(
        version=installed.version if installed else None,
        command=COMMAND.get(),
        inputs=data["inputs"],
        text_digests=data["text_digests"],
        teacher=teacher,
        plugins=plugins,
        encoders={
            folder: {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
            for folder, files in encoders.items()
        },
        data_digest=data_digest,
        vectors=vectors,
        members=members,
    )


def data_record(dataset: Dataset) -> DataRecord:
    """The dataset's files and texts, by their digests."""

    def text_digest(is_included: np.ndarray) -> str:
        joined = "\0".join(compress(dataset.texts, is_included.tolist()))
        return hashlib.sha256(joined.encode(errors="replace")).hexdigest()

    inputs = [
        InputRecord(role=role, path=str(path.absolute()), rows=rows, sha256=table_digest(path))
        for role, path, rows in dataset.sources
    ]
    digests = {
        "train": text_digest(dataset.folds >= 0),
        "test": text_digest(dataset.folds == TEST_ROW),
    }
    return DataRecord(inputs=inputs, text_digests=digests)


def merged_data_record(records: list[RunRecord]) -> DataRecord:
    """The record of a blend: each input of its runs once, and the first run's texts."""
    inputs = {str(one): one for record in records for one in record.get("inputs", [])}
    digests = (record["text_digests"] for record in records if record.get("text_digests"))
    return DataRecord(inputs=list(inputs.values()), text_digests=next(digests, None))


class Provenance(NamedTuple):
    """What is known about the origin of a run's rows."""

    record: DataRecord
    settings: RunSettings

    def digests(self, part: Part) -> set[str]:
        """Of the texts, and of their file, which stays the same when another column is read."""
        texts = self.record.get("text_digests")
        if not texts:
            return set()
        files = (one["sha256"] for one in self.record["inputs"] if one["role"] == part)
        return {texts[part], *files}

    def shares(self, other: "Provenance", part: Part) -> bool:
        """Whether both are known to have read the same texts, or the same file."""
        return bool(self.digests(part) & other.digests(part))

    def differs_from(self, other: "Provenance", part: Part) -> bool:
        """Whether the rows are known to be different ones, although their ids agree."""
        if self.shares(other, part) or not (self.digests(part) and other.digests(part)):
            return False
        if not (self.settings.id_column and other.settings.id_column):
            return True  # The ids are only row numbers, which prove nothing.
        # If the training texts differ too, these may be the same rows, cleaned or translated.
        return self.shares(other, "train")
'''

FILES["quora_han/training/results.py"] = r'''
"""From finished jobs to the blend, the thresholds, the scores and the result files."""

import csv
import json
import platform
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from importlib import metadata
from itertools import product
from pathlib import Path
from typing import cast

import numpy as np

from quora_han.core.files import atomic_path
from quora_han.core.logs import StageCosts, log
from quora_han.core.settings import Settings
from quora_han.data.dataset import Dataset
from quora_han.data.rows import Rows
from quora_han.tasks.blend import BlendPrior, cross_fit, fit_blend
from quora_han.tasks.catalog import TASKS
from quora_han.tasks.metrics import Predictions, defined, target_rate
from quora_han.tasks.task import Thresholds
from quora_han.training.folder import RunFolder, job_file, opened_job
from quora_han.training.plan import PlannedModel, by_member, describe_cuts
from quora_han.training.records import (
    FoldMetrics,
    JobRecord,
    MemberMetrics,
    Metrics,
    MistakeRecord,
    figure,
    stored_threshold,
)

RECORDED_LIBRARIES = ("tensorflow", "keras", "numpy", "pandas", "scipy", "scikit-learn")
# The run keeps the texts of this many mistakes of each kind, for the report.
LISTED_MISTAKES = 12
# What two figures mean where a model abstains.
ABSTENTION_REMARKS = {
    "answered": "  (the share of rows that get an answer)",
    "precision": "  (accuracy on the answered rows)",
}


class RunResults:
    """What the complete models say about the training rows and the test rows.

    `oof` is (training rows, outputs, members): each member's out-of-fold probabilities, as the mean
    over its seeds. `test` is (test rows, outputs): the blend of the means over seeds and folds.
    """

    def __init__(
        self, folder: RunFolder, models: list[PlannedModel], dataset: Dataset, settings: Settings
    ) -> None:
        self.folder = folder
        self.dataset = dataset
        self.task = dataset.task
        self.targets, self.folds = dataset.scored()
        self.members = by_member(models)
        self.oof, test_by_member, self.jobs = self.read_jobs()

        self.blend_prior = BlendPrior.of([settings.named_members()[name] for name in self.members])
        self.blend = fit_blend(self.task, self.targets, self.oof, self.blend_prior)
        self.prior = self.targets.mean(axis=0).tolist()
        self.test = self.blend(test_by_member)
        self.test[dataset.blank["test"]] = self.prior

    def read_jobs(self) -> tuple[np.ndarray, np.ndarray, list[JobRecord]]:
        """Each member's out-of-fold and test probabilities, and every job's record."""
        task = self.task
        fold_count = int(self.folds.max()) + 1
        oof = np.zeros((len(self.dataset.train_ids), task.outputs, len(self.members)))
        test = np.zeros((len(self.dataset.test_ids), task.outputs, len(self.members)))
        records = []
        for column, seeds in enumerate(self.members.values()):
            for model, fold in product(seeds, range(fold_count)):
                with opened_job(self.folder.path / job_file(model, fold)) as job:
                    # Version 1 stores its one output without an axis for it.
                    held_out = task.probabilities(job["held_out_logits"].reshape(-1, task.outputs))
                    tested = task.probabilities(job["test_logits"].reshape(-1, task.outputs))
                    oof[self.folds == fold, :, column] += held_out / len(seeds)
                    test[..., column] += tested / (len(seeds) * fold_count)
                    stored = json.loads(job["record"].item())
                records.append({"member": model.member, "seed": model.seed, "fold": fold} | stored)
        return oof, test, records

    @cached_property
    def cross_fitted(self) -> tuple[Predictions, list[Thresholds]]:
        """Each fold's predictions by what the other folds chose, and each fold's thresholds."""
        blank = self.dataset.blank["train"]
        return cross_fit(self.task, self.targets, self.oof, self.folds, blank, self.blend_prior)

    @cached_property
    def thresholds(self) -> Thresholds:
        """The run's own thresholds, which are chosen on all out-of-fold rows."""
        honest, _ = self.cross_fitted
        return self.task.fit_thresholds(self.targets, honest.probabilities)

    @cached_property
    def tuned(self) -> Predictions:
        """The out-of-fold predictions at `thresholds`. Their score is slightly flattered."""
        honest, _ = self.cross_fitted
        return self.task.apply(self.targets, honest.probabilities, self.thresholds)

    def score(self) -> Metrics:
        """The content of metrics.json, but for what `finish` adds."""
        task = self.task
        honest, thresholds_by_fold = self.cross_fitted
        figures = {
            **self.reported_scores(self.tuned, self.thresholds, "oof_"),
            **self.reported_scores(honest, np.array(thresholds_by_fold)[self.folds], "cross_fold_"),
            f"oof_{task.ranking_name}": task.ranking_score(self.targets, honest.probabilities),
            **task.review_decisions(self.tuned, task.decide(self.test, self.thresholds)),
        }
        warn_if_out_of_reach(task.threshold, figures)
        metrics = {
            "task": task.name,
            "metric": task.metric,
            "classes": list(task.classes),
            **({"units": task.stored()} if task.stored() else {}),
            "score": task.score(honest),
            **self.without_side_columns(),
            "threshold": stored_threshold(self.thresholds),
            **figures,
            "rows": {"train": len(self.targets), "test": len(self.test)},
            "blend": {"weights": self.blend.weights, "bias": self.blend.bias},
            "prior": self.prior,
            "folds": self.fold_metrics(),
            "members": self.member_metrics(),
            "jobs": self.jobs,
        }
        return cast(Metrics, metrics)

    def without_side_columns(self) -> dict[str, float]:
        """The score of the members that read the text, if the blend has others too."""
        shares, side_members = self.blend_prior
        if not side_members:
            return {}
        of_text = np.delete(self.oof, side_members, axis=-1)
        honest, _ = cross_fit(self.task, self.targets, of_text, self.folds, [], BlendPrior(shares))
        return {"score_without_side_columns": self.task.score(honest)}

    def reported_scores(
        self, predictions: Predictions, thresholds: Thresholds, prefix: str = ""
    ) -> dict[str, float | None]:
        """Each figure that the task reports, under its name after `prefix`."""
        task = self.task
        scores = {name: defined(task.score(predictions, name)) for name in task.reported_metrics()}
        scores |= task.abstention_figures(predictions, thresholds)
        return {prefix + name: score for name, score in scores.items()}

    def fold_metrics(self) -> list[FoldMetrics]:
        """Each fold's scores, at the thresholds that the other folds chose."""
        honest, thresholds_by_fold = self.cross_fitted
        entries = []
        for fold, thresholds in enumerate(thresholds_by_fold):
            own = honest.take(self.folds == fold)
            entry = {
                "fold": fold,
                "threshold": stored_threshold(thresholds),
                "rows": len(own.targets),
                self.task.ranking_name: self.task.ranking_score(own.targets, own.probabilities),
                **self.reported_scores(own, thresholds),
            }
            entries.append(cast(FoldMetrics, entry))
        return entries

    def member_metrics(self) -> list[MemberMetrics]:
        """Each member's seeds, and its ranking score by itself."""
        entries = []
        for column, (name, models) in enumerate(self.members.items()):
            score = self.task.ranking_score(self.targets, self.oof[..., column])
            seeds = [model.seed for model in models]
            entry = {"name": name, "seeds": seeds, self.task.ranking_name: score}
            entries.append(cast(MemberMetrics, entry))
        return entries

    def mistakes(self, rows: Rows, numbers: Sequence[int] | None = None) -> list[MistakeRecord]:
        """The worst mistakes. `rows` are the run's, or else only those with these `numbers`."""
        places = np.arange(len(self.targets))  # Of each training row in `rows`.
        if numbers is not None:
            places[:] = -1
            places[list(numbers)] = np.arange(len(numbers))
        records = []
        for row, output in self.task.worst_mistakes(self.tuned, places >= 0, LISTED_MISTAKES):
            record = MistakeRecord(
                row=row,
                qid=self.dataset.train_ids[row],
                fold=int(self.folds[row]),
                text=rows.texts[places[row]],
                output=output,
                target=self.targets[row, output].item(),
                probability=self.tuned.probabilities[row, output],
            )
            if rows.second_texts is not None:
                record["second_text"] = rows.second_texts[places[row]]
            records.append(record)
        return records

    def write_tables(self) -> None:
        """Write oof.csv, and test.csv and submission.csv if there are test rows."""
        dataset, task = self.dataset, self.task
        honest, _ = self.cross_fitted
        oof = {
            "qid": dataset.train_ids,
            "fold": self.folds.tolist(),
            **dict(zip(task.columns("target"), self.targets.T.tolist(), strict=True)),
            **task.result_table(honest.probabilities, honest.decided),
        }
        write_columns(self.folder.path / "oof.csv", list(oof), oof.values())
        if dataset.test_ids:
            answers = task.result_table(self.test, task.decide(self.test, self.thresholds))
            test = {"qid": dataset.test_ids, **answers}
            write_columns(self.folder.path / "test.csv", list(test), test.values())
        self.write_submission(self.thresholds)

    def write_analysis(self, analysis: Mapping[str, object]) -> None:
        """Write analysis.json, with the submission's order if a blend could not tell it."""
        order = {"submission_order": self.dataset.submission_order}
        self.folder.write("analysis.json", {**analysis, **order})

    def write_interim_submission(self) -> None:
        """Write a submission while jobs still run. It skips the slow cross-fitting."""
        self.write_submission(self.task.fit_thresholds(self.targets, self.blend(self.oof)))

    def write_submission(self, thresholds: Thresholds) -> None:
        """Write submission.csv, if there are test rows."""
        if ids := self.dataset.test_ids:
            decided = self.task.decide(self.test, thresholds)
            header, columns = self.dataset.submission(self.task, ids, self.test, decided)
            write_columns(self.folder.path / "submission.csv", header, columns)

    def finish(self, metrics: Metrics, plan: list[PlannedModel], costs: StageCosts) -> None:
        """Complete `metrics` and write it, which marks the run as finished."""
        metrics["cuts"] = describe_cuts(plan)
        if late := sum(job["steps_taken"] < job["steps_planned"] for job in self.jobs):
            metrics["cuts"].append(f"the last steps of {late} jobs, at their deadlines")
        metrics["stages"] = costs
        metrics["versions"] = library_versions()
        metrics["failures"] = [f"{model.label}: {model.failure}" for model in plan if model.failure]
        metrics["warnings"] = list(dict.fromkeys(self.folder.warnings))
        self.folder.write("metrics.json", metrics)


def warn_if_out_of_reach(rule: float | str, figures: Mapping[str, float | None]) -> None:
    """Warn if a rule such as precision:0.95 fails even on the rows that chose its threshold."""
    if aim := target_rate(rule):
        reached = figures[f"oof_{aim.name}"]
        if reached is None:
            log.warning(f"threshold={rule} is out of reach, so no row is answered. Ask for less")
        elif reached < aim.least:
            log.warning(f"threshold={rule} is out of reach: the {aim.name} is {reached:.3f}")


def write_columns(path: Path, header: Sequence[str], columns: Iterable[Iterable[object]]) -> None:
    """Write a CSV file. Python prints each float in the fewest digits that read back exactly."""
    with atomic_path(path) as partial, partial.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(header)
        writer.writerows(zip(*columns, strict=True))


def library_versions() -> dict[str, str]:
    """The versions of Python and of the main libraries, found without importing any."""
    versions = {"python": platform.python_version()}
    for name in RECORDED_LIBRARIES:
        installed = next(iter(metadata.distributions(name=name)), None)
        versions[name] = installed.version if installed else "unknown"
    return versions


def run_summary(path: Path, metrics: Metrics, settings: Settings) -> str:
    """The few lines that end a training: the scores, every warning, and where the files are."""
    kind = TASKS[metrics["task"]]
    threshold = metrics["threshold"]

    def score_line(key: str, remark: str = "") -> tuple[str, str]:
        return key, shown_score(figure(metrics, key)) + remark

    abstains = "cross_fold_answered" in metrics
    remarks = ABSTENTION_REMARKS if abstains else {}
    cross_fitted = [key for key in metrics if key.startswith("cross_fold_")]
    lines = [
        score_line(key, remarks.get(key.removeprefix("cross_fold_"), "")) for key in cross_fitted
    ]
    if "score_without_side_columns" in metrics:
        lines.append(("without side columns", f"{metrics['score_without_side_columns']:.4f}"))
    if threshold is not None and not abstains and not kind.metrics[metrics["metric"]].is_graded:
        is_tuned = isinstance(settings.threshold, str)
        remark = f"  ({kind.threshold_name} tuned on these rows)" if is_tuned else ""
        lines.append(score_line(f"oof_{metrics['metric']}", remark))
    lines.append(score_line(f"oof_{kind.ranking_name}"))
    if threshold is not None:
        lines.append((kind.threshold_name, value_range(threshold)))
    lines += [("cut for time", cut) for cut in metrics["cuts"]]
    lines += [("dropped", failure) for failure in metrics["failures"]]
    lines += [("warning", warning) for warning in metrics.get("warnings", [])]
    lines.append(("run folder", str(path)))
    if metrics["rows"]["test"]:
        lines.append(("submission", str(path / "submission.csv")))
    return aligned(lines)


def shown_score(score: float | None) -> str:
    """A score for a reader."""
    return "undefined" if score is None else f"{score:.4f}"


def aligned(lines: Sequence[tuple[str, str]]) -> str:
    """Names and their values, in two columns."""
    return "\n".join(f"{name:<22} {value}" for name, value in lines)


def value_range(values: float | list[float]) -> str:
    """A number, or the least and the greatest of several."""
    least = f"{np.min(values):.4f}"
    greatest = f"{np.max(values):.4f}"
    return least if least == greatest else f"{least} to {greatest}"
'''

FILES["quora_han/training/scheduler.py"] = r'''
"""The scheduler: runs a plan's jobs on the workers, and keeps the plan within the time budget.

Nothing is queued in advance. When a worker falls idle with no job waiting for it, the scheduler
starts the plan's next model, by queueing a job for each fold that is not saved yet. With a time
budget, three things then keep the run on time:

1. The plan is fitted again before a model starts, with the newest costs. A member's first cost
   comes from a probe, a job that only times a few steps, and each finished job replaces it.
2. Each job gets a deadline, and takes fewer steps if the machine slows down.
3. At the budget's hard end, whatever is unfinished is abandoned.

GPU workers and CPU workers take different members, so each kind has a plan of its own.

A model counts once all its folds are saved. If a fold fails, or its deadline leaves it too few
steps, that model is dropped and the others go on. The run fails only if no model is complete.
"""

import math
import time
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from quora_han.core.errors import InputError, RunError, counted
from quora_han.core.logs import log
from quora_han.training.jobs import Cost, Job, JobResult
from quora_han.training.plan import (
    Budget,
    PlannedModel,
    after_jobs,
    describe_cuts,
    fit_plan,
    has_too_few_steps,
    least_useful_share,
)
from quora_han.training.workers import Dispatcher, QueuedJob, Worker

# Fitting the plan and writing an interim result each go through all the models, so doing either
# for every model would take quadratic time.
REPLAN_PARTS = 50  # A fitted plan is followed for one part in this many, and at least one model.
INTERIM_GROWTH = 1.1  # An interim result waits until the complete models grow by this factor.

# The budget that is suggested when nothing fits has this much to spare.
SUGGESTED_RESERVE_SECONDS = 6
SUGGESTED_BUDGET_FACTOR = 1.15


class RunStorage(Protocol):
    """Where the scheduler saves its work: a run folder, or a stand-in for one."""

    saved: defaultdict[PlannedModel, set[int]]  # The folds that each model has here.

    def save_job(self, model: PlannedModel, fold: int, result: JobResult) -> None:
        """Keep a finished fold, and add it to `saved`."""

    def save_plan(self, models: list[PlannedModel]) -> None:
        """Keep the plan as it stands, for a resumed run to follow."""


@dataclass
class Scheduler:
    """Trains the plan `models` once, changing their shares and failures in place."""

    models: list[PlannedModel]
    jobs: dict[str, Job]  # A template for each member to train. Other members' models are left.
    folds: int
    workers: Sequence[Worker]
    storage: RunStorage
    budget: Budget | None = None
    follow_plan: bool = False  # Keep the shares as they are, as a resumed run does.
    clock: Callable[[], float] = time.monotonic

    def __post_init__(self) -> None:
        self.dispatcher = Dispatcher(self.workers, self.start_next_model, self.with_deadline)
        self.done = self.storage.saved  # Each model's finished folds.
        self.complete_count = len(self.complete())
        self.started: set[PlannedModel] = set()  # Their jobs are queued, so their shares are fixed.
        # The models to start before the plan is fitted again, by whether the workers have GPUs.
        self.upcoming: dict[bool, deque[PlannedModel]] = {True: deque(), False: deque()}
        self.model_of: dict[QueuedJob, PlannedModel] = {}
        self.costs: dict[str, Cost] = {}  # The newest measurement of each member.
        self.logged_plan = ""

    def run(
        self,
        on_model: Callable[[list[PlannedModel]], None],
        on_round: Callable[["Scheduler"], None],
    ) -> list[PlannedModel]:
        """Run the plan, and return the complete models.

        `on_model` gets the complete models as they grow in number, to write an interim result.
        `on_round` is called a few times a second, to show progress.
        """
        published_count = 0
        for ended in self.dispatcher.rounds():
            for queued in ended:
                self.collect(queued)
            # Probes alone may overrun, because they tell the user what budget would do.
            if self.budget and self.started and self.now() > self.budget.hard_end:
                log.warning("out of time: abandoning the unfinished models")
                break
            # After a job has ended, its worker gets another before anything slow is done here.
            is_late = self.budget is not None and self.now() > self.budget.end
            if not ended and not is_late and self.complete_count > INTERIM_GROWTH * published_count:
                published_count = self.complete_count
                on_model(self.complete())
            on_round(self)

        complete = self.complete()
        if not complete:
            raise self.no_model_error()
        for abandoned in set(self.planned()) - set(complete):
            abandoned.share = 0.0
        self.save_and_log_plan()
        return complete

    def now(self) -> float:
        """Seconds since the budget began, or the clock's own reading if there is no budget."""
        if self.budget:
            return self.clock() - self.budget.started
        return self.clock()

    def planned(self) -> list[PlannedModel]:
        """The models of `jobs` that are neither cut nor dropped."""
        return [
            model
            for model in self.models
            if model.share and not model.failure and model.member in self.jobs
        ]

    def complete(self) -> list[PlannedModel]:
        """The planned models whose folds are all saved."""
        return [model for model in self.planned() if len(self.done[model]) == self.folds]

    # Choosing what an idle worker does next.

    def start_next_model(self, worker: Worker) -> None:
        """Queue the missing folds of the next model that suits `worker`, if there is one."""
        upcoming = self.upcoming[bool(worker.gpu_libraries)]
        if not upcoming:
            upcoming.extend(self.plan_ahead(worker))
        if upcoming:
            model = upcoming.popleft()
            self.started.add(model)
            for fold in range(self.folds):
                if fold not in self.done[model]:
                    self.queue(model, fold)

    def plan_ahead(self, worker: Worker) -> list[PlannedModel]:
        """Fit the plan for workers of this kind, and return the next few models to start.

        If the plan needs a cost that is not known yet, this queues a probe and returns none.
        """
        members = {name for name, job in self.jobs.items() if worker in self.dispatcher.lane(job)}
        models = [model for model in self.models if model.member in members and not model.failure]
        # Models that were cut are among these, since a failure or a quick job may free their time.
        unstarted = [
            model
            for model in models
            if model not in self.started and len(self.done[model]) < self.folds
        ]
        if self.budget and not self.follow_plan:
            have_one = len(unstarted) < len(models)
            unmeasured = fit_plan(
                unstarted, self.costs, self.folds, self.free_at(worker), self.budget.end, have_one
            )
            if unmeasured:
                # Every idle worker comes here and probes, so the cost is that of a busy machine.
                model = next(model for model in unstarted if model.member == unmeasured)
                self.queue(model, fold=0, probe=True)
                return []
        chosen = [model for model in unstarted if model.share]
        if chosen:
            self.save_and_log_plan()
        return chosen[: len(chosen) // REPLAN_PARTS + 1]

    def free_at(self, peer: Worker) -> list[float]:
        """When each worker of the same kind as `peer` is expected to come free."""
        now = self.now()
        peers = [worker for worker in self.workers if worker.gpu_libraries == peer.gpu_libraries]
        times = {id(worker): now for worker in peers}
        for queued, worker in self.dispatcher.running.values():
            cost = self.costs.get(self.model_of[queued].member)
            if cost and id(worker) in times and not queued.job.probe:
                times[id(worker)] = max(now, queued.began + cost.seconds(queued.job.share))
        return list(times.values())

    def queue(self, model: PlannedModel, fold: int, probe: bool = False) -> None:
        """Put one fold of `model` at the back of the dispatcher's queue."""
        share = 1 if probe else model.share
        job = replace(self.jobs[model.member], seed=model.seed, fold=fold, share=share, probe=probe)
        queued = QueuedJob(job, f"{model.label} fold {fold}")
        self.dispatcher.waiting.append(queued)
        self.model_of[queued] = model

    def with_deadline(self, queued: QueuedJob) -> Job:
        """Note that a job starts, and return it with the seconds that it may train for.

        The jobs that wait for the same workers, this one among them, run in waves. Each wave gets
        an equal part of the time that is left.
        """
        queued.began = self.now()
        if not self.budget or queued.job.probe:
            return queued.job
        lane = self.dispatcher.lane(queued.job)
        waiting = sum(self.dispatcher.lane(other.job) == lane for other in self.dispatcher.waiting)
        waves = math.ceil(waiting / len(lane))
        seconds = (self.budget.end - queued.began) / waves
        # Set-up and prediction need their part. A resumed run has no probes, so it must guess.
        cost = self.costs.get(self.model_of[queued].member)
        other_seconds = cost.other_seconds if cost else seconds / 10
        return replace(
            queued.job, train_seconds=seconds - other_seconds, may_grow=not self.follow_plan
        )

    # Dealing with a job that has ended.

    def collect(self, queued: QueuedJob) -> None:
        """Take in the result or the failure of a job that has ended."""
        model = self.model_of.pop(queued)
        if queued.job.probe:
            self.collect_probe(queued, model.member)
        elif not queued.result:
            self.drop(model, f"fold {queued.job.fold}: {queued.failure}")
        elif not model.failure:
            self.collect_fold(model, queued.job.fold, queued.result)

    def collect_probe(self, probe: QueuedJob, member: str) -> None:
        """Take a member's first cost from a probe. If the probe failed, drop all its seeds."""
        if member in self.costs:
            return  # Another worker's probe came back first.
        if probe.result:
            self.costs[member] = probe.result.cost
            return
        for model in self.models:
            if model.member == member:
                self.drop(model, probe.failure)

    def collect_fold(self, model: PlannedModel, fold: int, result: JobResult) -> None:
        """Save a trained fold, or drop its model if the deadline left it too few steps."""
        self.costs[model.member] = result.cost
        steps = f"{result.steps_taken} steps"
        if result.steps_taken < result.steps_planned:
            steps += f" (the deadline cut it from {result.steps_planned})"
        if has_too_few_steps(result.steps_taken, result.steps_planned, self.complete_count > 0):
            self.drop(model, f"fold {fold} took only {steps}")
            return
        self.storage.save_job(model, fold, result)
        if len(self.done[model]) == self.folds:
            self.complete_count += 1
        seconds = result.usage["seconds"]
        device = result.fitted.device
        log.info("%s fold %d: %s in %.1f s on the %s", model.label, fold, steps, seconds, device)

    def drop(self, model: PlannedModel, cause: str) -> None:
        """Give up a model, and take its other folds off the queue. The first cause is kept."""
        if model.failure:
            return
        log.warning("dropping %s: %s", model.label, cause)
        model.failure = cause
        self.dispatcher.waiting = [
            queued for queued in self.dispatcher.waiting if self.model_of[queued] != model
        ]

    # Telling the user.

    def save_and_log_plan(self) -> None:
        """Save the plan, and log it if it has changed."""
        self.storage.save_plan(self.models)
        summary = f"{counted(len(self.planned()), 'model')} of {self.folds} folds"
        if cuts := describe_cuts(self.models):
            summary += f"; cut to fit the time budget: {', '.join(cuts)}"
        if summary != self.logged_plan:
            self.logged_plan = summary
            log.info("plan: %s", summary)

    def no_model_error(self) -> Exception:
        """The error that says why no model is complete."""
        for model in self.models:
            if model.failure:
                return RunError(f"No model finished. {model.label}: {model.failure}")
        if self.started or not self.budget:
            return RunError("No model finished inside time_budget. Raise it, or train less.")
        return InputError(
            f"Nothing useful fits in time_budget={self.budget.seconds:g}. The shortest useful "
            f"model needs about time_budget={self.suggested_budget(self.budget)}. Raise it, or "
            "lower train_rows."
        )

    def suggested_budget(self, budget: Budget) -> int:
        """Seconds in which the first model would get its fewest useful steps, unlike `budget`."""
        member = next(model.member for model in self.models if model.member in self.jobs)
        cost = self.costs[member]
        free_at = [self.now() for _ in self.dispatcher.lane(self.jobs[member])]
        done_at = max(after_jobs(free_at, self.folds, cost.seconds(least_useful_share(cost))))
        reserve = max(SUGGESTED_RESERVE_SECONDS, budget.seconds - budget.end)
        return math.ceil(SUGGESTED_BUDGET_FACTOR * (done_at + reserve))
'''

FILES["quora_han/training/stages.py"] = r'''
"""A whole training, as one list of stages. The command, Python and the kernel all run this."""

import math
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tqdm import tqdm

from quora_han.core.errors import InputError, RunError
from quora_han.core.files import remove_all
from quora_han.core.logs import (
    LISTENERS,
    NotebookBar,
    StageCosts,
    log,
    log_only_to,
    progress_bar,
    stage,
    tell_reader,
)
from quora_han.core.plugins import part_digests
from quora_han.core.process import MAX_WORKERS
from quora_han.core.settings import RUN_WIDE_KEYS, Settings
from quora_han.data.dataset import Dataset
from quora_han.data.rows import Rows
from quora_han.data.vector_sets import VectorSets
from quora_han.models.learner import Learner
from quora_han.training.folder import RunFolder
from quora_han.training.plan import Budget, PlannedModel, models_in_rounds
from quora_han.training.prepare import Preparation, with_side_member, with_vectors_at_hand
from quora_han.training.records import Metrics, RunRecord, data_record, new_run_record
from quora_han.training.results import RunResults, library_versions
from quora_han.training.scheduler import Scheduler
from quora_han.training.teaching import OutsideTeacher, Teaching
from quora_han.training.workers import Worker

# Each wave of teachers gets this share of the time that is left.
TEACHERS_SHARE = 0.7
# A frozen encoder must have done its work by this share of the time budget.
ENCODING_SHARE = 0.7
# Summing a long plan is slow, so the bar rests this many times as long as it took to draw.
BAR_REST = 20

# Opens workers, given the scratch folder and the learner of each job that there is to do.
OpenWorkers = Callable[[Path, Sequence[Learner[Any]]], AbstractContextManager[Sequence[Worker]]]
# Takes up an unfinished run, given this one's record and settings, and returns the stored plan.
Resume = Callable[[RunRecord, Settings], list[PlannedModel]]


@dataclass
class Training:
    """One run, from its input files to a finished folder."""

    folder: RunFolder
    settings: Settings
    read: Callable[[], tuple[Dataset, VectorSets]]
    open_workers: OpenWorkers
    started: float  # When the time budget began, on the `time.monotonic` clock.
    # Gives the rows for teachers to label.
    read_unlabelled: Callable[[Dataset], Rows] = lambda dataset: dataset.rows.take([])
    outside_teacher: OutsideTeacher | None = None
    resume: Resume | None = None

    def __post_init__(self) -> None:
        self.teaching = Teaching(self.settings, self.outside_teacher)

    def run(self) -> Metrics:
        """Fill the run folder, and return its metrics."""
        costs: StageCosts = {}
        with log_only_to(*LISTENERS.get(), self.folder.add_to_log), self.scratch_folder():
            with stage("read", costs):
                prepared = self.read_inputs()
            with stage("tokenise", costs):
                prepared.tokenise()
            with stage("vectors", costs):
                prepared.make_jobs(self.folder.scratch)
                plan = self.start_or_resume(prepared)
            with stage("cross-validate", costs):
                complete = self.cross_validate(prepared, plan)
            with stage("threshold", costs):
                results = RunResults(self.folder, complete, prepared.dataset, self.settings)
                metrics = results.score()
            with stage("write", costs):
                self.write_results(results, prepared)
            results.finish(metrics, plan, costs)
        return metrics

    @contextmanager
    def prepared(self) -> Iterator[Preparation]:
        """Only the stages that come before any job, for a caller that runs jobs of its own."""
        with self.scratch_folder():
            prepared = self.read_inputs()
            prepared.tokenise()
            prepared.make_jobs(self.folder.scratch)
            yield prepared

    @contextmanager
    def scratch_folder(self) -> Iterator[None]:
        """Remove the workers' shared files afterwards, and any that a killed run left before."""
        remove_all([self.folder.scratch])
        try:
            yield
        finally:
            remove_all([self.folder.scratch])

    def read_inputs(self) -> Preparation:
        """Read the tables, take the columns that they chose, and make the learners."""
        versions = (f"{name} {version}" for name, version in library_versions().items())
        log.info("versions: %s", ", ".join(versions))
        dataset, vector_sets = self.read()
        self.settings = with_side_member(self.settings.with_shared(dataset.chosen))
        unlabelled = self.read_unlabelled(dataset)
        dataset = self.teaching.with_unlabelled(dataset, unlabelled, self.settings)
        self.settings = with_vectors_at_hand(self.settings, vector_sets)
        deadline = self.started + ENCODING_SHARE * (self.settings.time_budget or math.inf)
        return Preparation(self.settings, dataset, vector_sets, deadline)

    def start_or_resume(self, prepared: Preparation) -> list[PlannedModel]:
        """Record the run in its folder, and return the plan of its models."""
        shared = {key: getattr(self.settings, key) for key in RUN_WIDE_KEYS}
        encoders = prepared.release_encoders()
        record = new_run_record(
            data_record(prepared.dataset),
            data_digest=prepared.dataset.digest(),
            vectors=prepared.vector_records,
            members={member.name: shared | member.flat() for member in prepared.members},
            teacher=self.outside_teacher.digest if self.outside_teacher else "",
            plugins=part_digests(prepared.members),
            encoders=encoders,
        )
        if self.resume:
            plan = self.resume(record, self.settings)
        else:
            self.folder.start(record, self.settings)
            plan = models_in_rounds(prepared.members)
        for name, files in encoders.items():
            self.folder.save_encoder(name, files)
        return plan

    def cross_validate(self, prepared: Preparation, plan: list[PlannedModel]) -> list[PlannedModel]:
        """Train any teachers, and then the members of the blend. Returns its complete models."""
        dataset = prepared.dataset
        waves = self.teaching.waves

        def write_interim_submission(complete: list[PlannedModel]) -> None:
            RunResults(self.folder, complete, dataset, self.settings).write_interim_submission()

        with training_progress() as show_progress:
            teachers: list[PlannedModel] = []
            for wave in waves:
                self.teaching.give_soft_labels(wave, teachers, plan, prepared, self.folder)
                teachers += self.train_teachers(wave, prepared, plan, show_progress)

            blended = {member.name for member in prepared.members if member.in_blend}
            untrained = blended.difference(*waves)
            self.teaching.give_soft_labels(untrained, teachers, plan, prepared, self.folder)
            seconds = self.settings.time_budget
            budget = Budget(seconds, self.started, dataset.size()) if seconds else None
            with self.scheduler(blended, prepared, plan, budget) as scheduler:
                return scheduler.run(write_interim_submission, show_progress)

    def train_teachers(
        self,
        wave: set[str],
        prepared: Preparation,
        plan: list[PlannedModel],
        show_progress: Callable[[Scheduler], None],
    ) -> list[PlannedModel]:
        """Train one wave of teachers, and return their complete models.

        They have workers of their own, which give back their memory and their GPUs afterwards.
        """
        budget = None
        if self.settings.time_budget:
            spent = time.monotonic() - self.started
            end = spent + TEACHERS_SHARE * (self.settings.time_budget - spent)
            budget = Budget(round(end), self.started, 0)
        try:
            with self.scheduler(wave, prepared, plan, budget) as scheduler:
                return scheduler.run(lambda complete: None, show_progress)
        except RunError as error:  # The members that need no teacher can still make a run.
            log.warning("no teacher of %s finished. %s", ", ".join(sorted(wave)), error)
            return []
        except InputError as error:
            share = f"Teachers get {TEACHERS_SHARE:.0%} of the time"
            raise InputError(f"{share}, and these figures are theirs. {error}") from None

    @contextmanager
    def scheduler(
        self,
        members: Collection[str],
        prepared: Preparation,
        plan: list[PlannedModel],
        budget: Budget | None,
    ) -> Iterator[Scheduler]:
        """A scheduler for these members' part of the plan, with its workers open."""
        folds = self.settings.folds
        jobs = {name: job for name, job in prepared.jobs.items() if name in members}
        learner_of_each_job = [
            job.learner
            for job in jobs.values()
            for _ in range(min(job.learner.member.seeds * folds, MAX_WORKERS))
        ]
        follow_plan = self.resume is not None
        with self.open_workers(self.folder.scratch, learner_of_each_job) as workers:
            yield Scheduler(plan, jobs, folds, workers, self.folder, budget, follow_plan)

    def write_results(self, results: RunResults, prepared: Preparation) -> None:
        """Write the tables, the submission, and what the report needs."""
        results.write_tables()
        self.folder.save_lengths(prepared.lengths)
        self.folder.save_labelled(prepared.dataset.labelled_hashes)
        mistakes = results.mistakes(prepared.dataset.rows)
        results.write_analysis({**prepared.analysis, "mistakes": mistakes})


@contextmanager
def training_progress() -> Iterator[Callable[[Scheduler], None]]:
    """A bar for a terminal, a log or a notebook. It yields the function that updates it."""
    bar: tqdm[Any]
    times = "{elapsed} gone, {remaining} left"
    if tell_reader in LISTENERS.get():
        bar = NotebookBar(
            desc="train", total=1, miniters=0, bar_format="{desc}: {percentage:3.0f}%, " + times
        )
    else:
        layout = "{desc}: {percentage:3.0f}%|{bar}| " + times
        bar = progress_bar("train", 1, bar_format=layout, smoothing=0, miniters=0)
    next_drawing = 0.0

    def show(scheduler: Scheduler) -> None:
        nonlocal next_drawing
        began = time.monotonic()
        if began > next_drawing:
            bar.update(share_done(scheduler) - bar.n)
            next_drawing = began + BAR_REST * (time.monotonic() - began)

    with bar:
        yield show
        bar.n = 1


def share_done(scheduler: Scheduler) -> float:
    """How much of the plan is done, from 0 to 1. A running job counts by its steps so far."""
    planned = scheduler.planned()
    total = scheduler.folds * sum(model.share for model in planned)
    done = sum(model.share * len(scheduler.done[model]) for model in planned)
    for queued, worker in scheduler.dispatcher.running.values():
        if not queued.job.probe:
            done += queued.job.share * worker.progress()
    return min(1, done / (total or 1))
'''

FILES["quora_han/training/teaching.py"] = r'''
"""Distillation: teachers train first, and give soft labels to texts that a student then learns.

A student's fold learns only from the same fold of its teachers, because every other fold has seen
its held-out labels. So have the blend's fitted weights, and teachers are averaged by fixed ones.
"""

from dataclasses import replace
from graphlib import CycleError, TopologicalSorter
from typing import Protocol

import numpy as np

from quora_han.core.errors import InputError
from quora_han.core.logs import log
from quora_han.core.settings import Settings
from quora_han.data.dataset import EXTRA_ROW, TEST_ROW, UNLABELLED_ROW, Dataset
from quora_han.data.rows import Rows
from quora_han.models.catalog import learner_class
from quora_han.tasks.task import Task
from quora_han.training.folder import RunFolder, job_file, opened_job
from quora_han.training.jobs import Labels, share_with_workers
from quora_han.training.plan import PlannedModel, by_member
from quora_han.training.prepare import Preparation


class OutsideTeacher(Protocol):
    """A teacher that is not a member of the run."""

    digest: str  # A resumed run knows it again by this.

    def check(self, dataset: Dataset, settings: Settings) -> None:
        """Refuse a student whose task, rows or folds are not the teacher's."""

    def soft_labels(self, rows: Rows, fold: int) -> np.ndarray:
        """The probabilities, (texts, outputs), that the models of one fold give."""


class Teaching:
    """Who teaches whom in a run. With no teachers it has no waves, and changes nothing."""

    def __init__(self, settings: Settings, outside: OutsideTeacher | None = None) -> None:
        self.outside = outside
        self.teachers_of = teachers_by_student(settings)
        self.waves = teaching_waves(self.teachers_of)
        self.students = set(self.teachers_of)
        self.rows = Rows([])  # Those that the teachers label.
        if outside:
            members = settings.named_members()
            self.students = {
                name for name, member in members.items() if learner_class(member).can_be_student
            }
            if not self.students:
                raise InputError("--teacher teaches networks, and this run has none. Add one.")

    def with_unlabelled(self, dataset: Dataset, rows: Rows, settings: Settings) -> Dataset:
        """The dataset with the rows that the teachers are to label at its end."""
        if settings.teach_on_test:
            rows += dataset.rows.take(np.flatnonzero(dataset.folds == TEST_ROW))
        if not (rows or self.students):
            return dataset
        if not self.students:
            raise InputError(
                "No member has a teacher, so nothing would learn from the unlabelled texts. Pass "
                "--teacher RUN or --preset distilled, or leave out --unlabelled and teach_on_test."
            )
        if not rows:
            raise InputError(
                f"The teachers of {min(self.students)} have no texts to label. Pass --unlabelled "
                "FILE, or --set teach_on_test=true to use those of test.csv."
            )
        if self.outside:
            self.outside.check(dataset, settings)

        log.info("teaching: %s, on %d texts", ", ".join(sorted(self.students)), len(rows))
        self.rows = rows
        return replace(
            dataset,
            rows=dataset.rows + rows,
            targets=np.pad(dataset.targets, [(0, len(rows)), (0, 0)]),
            folds=np.pad(dataset.folds, (0, len(rows)), constant_values=UNLABELLED_ROW),
        )

    def give_soft_labels(
        self,
        members: set[str],
        finished: list[PlannedModel],
        plan: list[PlannedModel],
        prepared: Preparation,
        folder: RunFolder,
    ) -> None:
        """Point the jobs of the students among `members` at labels of their own, fold by fold.

        `finished` are the teachers' models so far. A student none of whose teachers finished fails.
        """
        for student in sorted(members & self.students):
            models = by_member(plan)[student]
            own_teachers = self.teachers_of.get(student, [])
            teachers = [model for model in finished if model.member in own_teachers]
            if not (teachers or self.outside):
                for model in models:
                    model.failure = "none of its teachers finished"
                continue

            # An outside teacher gives every student the same labels.
            rows_name = "rows-outside-{fold}" if self.outside else f"rows-for-{student}-{{fold}}"
            prepared.jobs[student] = replace(prepared.jobs[student], rows=rows_name)
            teaches_too = any(student in wave for wave in self.waves)
            for fold in range(prepared.settings.folds):
                place = folder.scratch / rows_name.format(fold=fold)
                is_done = all(fold in folder.saved[model] for model in models)
                if not (place.exists() or is_done):
                    labels = self.soft_labels(teachers, fold, prepared, folder)
                    rows = student_rows(prepared.dataset, labels, fold, teaches_too)
                    share_with_workers(rows, place)

    def soft_labels(
        self, teachers: list[PlannedModel], fold: int, prepared: Preparation, folder: RunFolder
    ) -> np.ndarray:
        """What one fold of the teachers says about the unlabelled texts, (texts, outputs)."""
        if self.outside:
            return self.outside.soft_labels(self.rows, fold)
        task = prepared.dataset.task
        means, weights = [], []
        for name, seeds in by_member(teachers).items():
            of_seeds = []
            for model in seeds:
                with opened_job(folder.path / job_file(model, fold)) as job:
                    of_seeds.append(task.probabilities(job["unlabelled_logits"]))
            means.append(np.mean(of_seeds, axis=0))
            weights.append(prepared.learners[name].member.teaching_weight)
        return mean_of_teachers(task, np.stack(means, axis=-1), weights)


def teachers_by_student(settings: Settings) -> dict[str, list[str]]:
    """The names of each student's teachers, after a check that all of them are members."""
    members = settings.named_members()
    teachers_of = {}
    for name, member in members.items():
        # A flat setting reaches every member, so a teacher may name itself. That is ignored.
        if teachers := [teacher for teacher in member.teacher if teacher != name]:
            teachers_of[name] = teachers

    all_teachers = {teacher for teachers in teachers_of.values() for teacher in teachers}
    if unknown := all_teachers - members.keys():
        raise InputError(
            f"teacher names {min(unknown)!r}, but the members are {', '.join(members)}. Add it as "
            "a member. For a finished run, pass --teacher RUN."
        )
    for name, member in members.items():
        if not member.in_blend and name not in all_teachers:
            raise InputError(f"{name} is nobody's teacher and has in_blend=false. Change either.")
    return teachers_of


def teaching_waves(teachers_of: dict[str, list[str]]) -> list[set[str]]:
    """The teachers in groups that can train together. Each comes after its own teachers."""
    all_teachers = {teacher for teachers in teachers_of.values() for teacher in teachers}
    order = TopologicalSorter({name: teachers_of.get(name, ()) for name in all_teachers})
    try:
        order.prepare()
    except CycleError as error:
        circle = " -> ".join(error.args[1])
        raise InputError(f"The teachers form a circle: {circle}. Leave one untaught.") from None
    waves = []
    while wave := order.get_ready():
        waves.append(set(wave))
        order.done(*wave)
    return waves


def mean_of_teachers(task: Task, probabilities: np.ndarray, weights: list[float]) -> np.ndarray:
    """(rows, outputs, teachers) -> (rows, outputs), by a weighted mean of the logits."""
    return task.probabilities(np.average(task.logits(probabilities), axis=-1, weights=weights))


def student_rows(dataset: Dataset, soft_labels: np.ndarray, fold: int, teaches_too: bool) -> Labels:
    """The labels that one fold of a student trains with."""
    is_taught = dataset.folds == UNLABELLED_ROW
    targets = dataset.targets.astype(np.result_type(dataset.targets, np.float32))
    targets[is_taught] = soft_labels

    # A taught row weighs what the fold's own training rows do on average.
    labelled = len(dataset.weights)
    usual_weight = dataset.weights[dataset.folds[:labelled] != fold].mean()
    weights = np.pad(dataset.weights, (0, len(targets) - labelled), constant_values=usual_weight)

    # A job predicts the unlabelled rows, which is wasted unless the student teaches in its turn.
    folds = dataset.folds if teaches_too else np.where(is_taught, EXTRA_ROW, dataset.folds)
    groups = dataset.groups
    if groups is not None:  # Each further row is a group by itself.
        groups = np.append(groups, np.arange(labelled, len(targets)))
    return Labels(targets, weights, folds, groups)
'''

FILES["quora_han/training/workers.py"] = r'''
"""Workers, and the dispatcher that keeps them busy.

A worker runs one job at a time, on one GPU or one CPU core. It is a thread of this process, a
process of its own, or a worker of a Dask cluster (see `cluster`). `local_workers` opens as many as
suit this machine.

The `Dispatcher` hands queued jobs to idle workers and collects the results. It knows nothing of
plans or budgets, so training, tuning and the smoke test all use it.
"""

import ctypes
import multiprocessing
import os
import re
import signal
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import (
    FIRST_COMPLETED,
    BrokenExecutor,
    Future,
    ProcessPoolExecutor,
    ThreadPoolExecutor,
    wait,
)
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from quora_han.core.errors import RunError, counted
from quora_han.core.logs import log
from quora_han.core.process import (
    ask_driver,
    configure_process,
    core_count,
    visible_gpus,
    worker_devices,
)
from quora_han.models.devices import Trial, try_gpu
from quora_han.models.learner import Learner
from quora_han.training.jobs import Job, JobResult, run_job

# Each worker has one core, so its numerical libraries must not start threads for the others.
SINGLE_THREADED = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
ENVIRONMENT_LOCK = threading.Lock()  # Two threads that train at once share `os.environ`.
POLL_SECONDS = 0.25  # The longest that the dispatcher waits before its caller gets a turn.
LONGEST_FAILURE = 600  # Characters kept of an unexpected exception's message.

# Set in a worker process only: the shared memory from which its parent reads the job's progress.
shared_progress: ctypes.c_double


class Worker(Protocol):
    """A place where one job runs at a time."""

    gpu_libraries: Collection[str]  # Those that can train on its GPU. None, if it has no GPU.

    def submit(self, job: Job) -> Future[JobResult]:
        """Start the job. If the worker dies, the future raises BrokenExecutor."""

    def progress(self) -> float:
        """The share of the current job that is done."""


class JobStopped(BaseException):
    """Stops a job that nobody waits for.

    It is no `Exception`, so a learner cannot take it for a failure and try the fit again.
    """


class ThreadWorker:
    """Runs jobs on a thread of this process."""

    def __init__(self, scratch: Path, gpu_libraries: Collection[str]) -> None:
        self.scratch = scratch
        self.gpu_libraries = gpu_libraries
        self.executor = ThreadPoolExecutor(1)
        self.share_done = 0.0
        self.closed = False

    def submit(self, job: Job) -> Future[JobResult]:
        """Start the job on the thread."""
        self.share_done = 0.0
        return self.executor.submit(run_job, job, self.scratch, self.on_step)

    def on_step(self, share_done: float) -> None:
        """Note the job's progress, or stop the job if the worker is closed."""
        if self.closed:
            raise JobStopped
        self.share_done = share_done

    def progress(self) -> float:
        """The share of the current job that is done."""
        return self.share_done

    def close(self) -> None:
        """Return at once. A thread cannot be killed, so its job stops after the next step."""
        self.closed = True
        self.executor.shutdown(wait=False)


class ProcessWorker:
    """Runs jobs in a process of its own, so that its death takes no other job with it.

    The process sees only the GPU `device`, or none if that is empty. It calls `set_up` first.
    """

    def __init__(
        self,
        scratch: Path,
        device: str,
        gpu_libraries: Collection[str],
        set_up: Callable[[], object],
    ) -> None:
        self.scratch = scratch
        self.device = device
        self.gpu_libraries = gpu_libraries
        self.set_up = set_up
        self.share_done = multiprocessing.RawValue("d", 0.0)
        self.start()

    def start(self) -> None:
        """Start the process. It is spawned, because TensorFlow does not survive a fork."""
        self.executor = ProcessPoolExecutor(
            max_workers=1,
            mp_context=multiprocessing.get_context("spawn"),
            initializer=set_up_worker_process,
            initargs=(self.share_done, self.set_up),
        )
        with inherited_by_child(SINGLE_THREADED | {"CUDA_VISIBLE_DEVICES": self.device}):
            self.executor.submit(os.getpid)  # The pool starts its process with its first task.
        self.processes = list(self.executor._processes.values())

    def submit(self, job: Job) -> Future[JobResult]:
        """Start the job, in a new process if the last one has died."""
        self.share_done.value = 0.0
        try:
            return self.executor.submit(run_in_worker_process, job, self.scratch)
        except BrokenExecutor:
            self.close()
            self.start()
            return self.executor.submit(run_in_worker_process, job, self.scratch)

    def progress(self) -> float:
        """The share of the current job that is done."""
        return self.share_done.value

    def close(self) -> None:
        """Kill the process, and with it any job that it is running."""
        for process in self.processes:
            process.kill()
        self.executor.shutdown(cancel_futures=True)


@contextmanager
def inherited_by_child(variables: dict[str, str]) -> Iterator[None]:
    """Give these environment variables to any process that starts inside the block.

    The child has them before its first import, which is when libraries read them. It also starts
    with SIGINT blocked, so that its parent alone deals with Ctrl-C.
    """
    with ENVIRONMENT_LOCK:
        before = {name: os.environ[name] for name in variables if name in os.environ}
        os.environ.update(variables)
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
        try:
            yield
        finally:
            for name in variables:
                del os.environ[name]
            os.environ.update(before)
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def set_up_worker_process(share_done: ctypes.c_double, set_up: Callable[[], object]) -> None:
    """The first thing that a worker process runs."""
    global shared_progress
    shared_progress = share_done
    threading.Thread(target=exit_with_parent, daemon=True).start()
    configure_process()
    set_up()


def exit_with_parent() -> None:
    """Wait for the parent to end, then end too. A parent that is killed cannot close its worker."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def run_in_worker_process(job: Job, scratch: Path) -> JobResult:
    """Run a job, and keep its progress where the parent can read it."""

    def on_step(share_done: float) -> None:
        shared_progress.value = share_done

    return run_job(job, scratch, on_step)


LocalWorker = ThreadWorker | ProcessWorker


@contextmanager
def local_workers(
    scratch: Path,
    learners: Sequence[Learner[Any]],
    workers: int | None,
    set_up: Callable[[], object] | None,
) -> Iterator[Sequence[Worker]]:
    """Open `workers` workers, or with None as many as suit the machine, and close them afterwards.

    `learners` has one entry for each job to come, and `scratch` holds those jobs' data. Each worker
    process calls `set_up` as it starts. With `set_up=None` all the workers are threads, and a lone
    worker always is one. The jobs of a library that cannot use the GPUs go to the CPU's workers.
    """
    job_libraries = [learner.gpu_library for learner in learners]
    libraries = [name for name in dict.fromkeys(job_libraries) if name]
    gpus = visible_gpus() if libraries else []
    if set_up is None:
        gpus = gpus[:1]  # Only a process can be given a GPU of its own.

    while True:  # A fault changes which workers are needed, and may have killed one.
        gpu_jobs = sum(library in libraries for library in job_libraries)
        devices = worker_devices(workers, gpus, gpu_jobs, len(learners) - gpu_jobs)
        with opened_workers(scratch, devices, tuple(libraries), set_up) as opened:
            if failed := next((name for name in libraries if not trains_on_gpus(opened, name)), ""):
                libraries.remove(failed)
                continue
            processes = sum(isinstance(worker, ProcessWorker) for worker in opened)
            in_workers = counted(processes, "worker process", "worker processes")
            where = in_workers if processes else "this process"
            gpu_count = len(gpus) if libraries else 0
            cores, cards = counted(core_count(), "core"), counted(gpu_count, "GPU")
            log.info("devices: %s, %s; jobs run in %s", cores, cards, where)
            yield opened
            return


@contextmanager
def opened_workers(
    scratch: Path,
    devices: Sequence[str],
    libraries: Collection[str],
    set_up: Callable[[], object] | None,
) -> Iterator[list[LocalWorker]]:
    """Open a worker on each device, and close them all afterwards. GPUs serve the `libraries`."""
    with ExitStack() as stack:
        opened: list[LocalWorker] = []
        for device in devices:
            own_libraries = libraries if device else ()
            if set_up and len(devices) > 1:
                opened.append(ProcessWorker(scratch, device, own_libraries, set_up))
            else:
                opened.append(ThreadWorker(scratch, own_libraries))
            stack.callback(opened[-1].close)
        yield opened


def trains_on_gpus(workers: Sequence[LocalWorker], library: str) -> bool:
    """Whether the library can train on the GPU of every worker that has one. If not, warn."""
    started = [one.executor.submit(try_gpu, library) for one in workers if one.gpu_libraries]
    trials = [outcome_of(future, library) for future in started]
    if fault := next((trial.fault for trial in trials if trial.fault), ""):
        if cuda := re.search(r"CUDA Version: [\d.]+", ask_driver()):
            fault += f" (the driver reports {cuda[0]})"
        log.warning("no GPU can be used by %s, so the CPU cores do its work: %s", library, fault)
        return False
    for note in dict.fromkeys(note for trial in trials for note in trial.notes):
        log.warning("%s", note)
    return True


def outcome_of(future: Future[Trial], library: str) -> Trial:
    """Wait for a trial. A faulty CUDA library may end the whole process that tries it."""
    error = future.exception()
    if isinstance(error, BrokenExecutor):
        return Trial(f"{library} crashed the process that tried it", [])
    return Trial(describe_failure(error), []) if error else future.result()


@dataclass(eq=False)
class QueuedJob:
    """A job in the dispatcher's hands. When it has ended, it has a `result` or a `failure`."""

    job: Job
    label: str  # Its name in the log.
    result: JobResult | None = None
    failure: str = ""
    retried: bool = False  # Whether it has already lost a worker.
    began: float = 0.0  # On the scheduler's clock.


@dataclass
class Dispatcher:
    """Hands the `waiting` jobs to idle workers, in order. A job whose worker dies runs once more.

    `on_idle` is called for a worker that has no job to take, and may add to `waiting`.
    `before_start` returns the job that is really sent, so that it can be given a deadline.
    """

    workers: Sequence[Worker]
    on_idle: Callable[[Worker], None] = lambda worker: None
    before_start: Callable[[QueuedJob], Job] = lambda queued: queued.job
    waiting: list[QueuedJob] = field(default_factory=list)
    running: dict[Future[JobResult], tuple[QueuedJob, Worker]] = field(default_factory=dict)

    def rounds(self) -> Iterator[list[QueuedJob]]:
        """Run until no job is left, and yield the jobs that have ended a few times a second.

        An empty list is also yielded each time the workers have been given their jobs. That is the
        moment for the caller's own slow work, since no worker is kept waiting by it.
        """
        while True:
            self.start_jobs()
            if not self.running:
                return
            yield []
            finished = wait(self.running, POLL_SECONDS, FIRST_COMPLETED).done
            collected = [self.collect(future) for future in finished]
            yield [queued for queued in collected if queued is not None]

    def lane(self, job: Job) -> list[Worker]:
        """The workers that may take `job`: the GPUs that it can use, else the CPUs, else all."""
        library = job.learner.gpu_library
        on_gpus = [worker for worker in self.workers if library in worker.gpu_libraries]
        on_cpus = [worker for worker in self.workers if not worker.gpu_libraries]
        return on_gpus or on_cpus or list(self.workers)

    def start_jobs(self) -> None:
        """Give each idle worker a job, if there is one for it."""
        for worker in self.workers:
            if any(worker is busy for _, busy in self.running.values()):
                continue
            if not self.next_for(worker):
                self.on_idle(worker)
            if queued := self.next_for(worker):
                future = worker.submit(self.before_start(queued))
                self.running[future] = (queued, worker)
                self.waiting.remove(queued)

    def next_for(self, worker: Worker) -> QueuedJob | None:
        """The first waiting job that `worker` may take."""
        return next((queued for queued in self.waiting if worker in self.lane(queued.job)), None)

    def collect(self, future: Future[JobResult]) -> QueuedJob | None:
        """Return a finished job with its result or failure, or None if it is to run again."""
        queued, _ = self.running.pop(future)
        error = future.exception()
        if isinstance(error, BrokenExecutor) and not queued.retried:
            log.warning("%s: its worker died; running it again", queued.label)
            queued.retried = True
            self.waiting.insert(0, queued)
            return None
        if error:
            queued.failure = describe_failure(error)
            return queued
        queued.result = future.result()
        for note in queued.result.notes:
            log.warning("%s: %s", queued.label, note)
        return queued


def describe_failure(error: BaseException) -> str:
    """Why a job failed, for the log and the plan."""
    if isinstance(error, BrokenExecutor):
        return "its worker died twice. If memory ran out, lower --workers or batch_size."
    if isinstance(error, RunError):
        return str(error)
    return f"{type(error).__name__}: {error}"[:LONGEST_FAILURE]
'''

if __name__ == "__main__":
    main()
elif __name__ == "__mp_main__":  # A worker imports this script again, and must start no run.
    forget_other_copies()
