"""The text of kernel.py, and the settings block by which it remembers how it was made."""

import ast
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from quora_han.base.errors import InputError
from quora_han.bundle.flatten import merged_imports, section
from quora_han.bundle.modules import Module, check_unique_names, load_modules

MAX_KERNEL_BYTES = 1_000_000
DEFAULT_PRESET = "ensemble"

INTRODUCTION = '''\
"""Quora Insincere Questions with a Hierarchical Attention Network, as one Kaggle kernel.

Run it with no arguments, or paste it into a notebook cell. It reads the competition's files
under /kaggle/input (or $KAGGLE_INPUT_DIR), and writes submission.csv and run/ where it runs.

`quora-han bundle` generates this file. Each section is one source file: make changes there.
"""'''

SETTINGS_BLOCK = '''\
"""A preset, and the values that override it."""

import time

KERNEL_PRESET = {preset}
KERNEL_SETTINGS = {settings}
KERNEL_IS_SMOKE_TEST = {smoke}

KERNEL_LOADED_AT = time.monotonic()  # Where the time budget starts in a notebook cell.
'''

# Spawned workers import the file again, and must not start a run of their own.
LAUNCH = """\
if __name__ == "__main__":
    run_kernel(KERNEL_PRESET, KERNEL_SETTINGS, KERNEL_LOADED_AT, smoke=KERNEL_IS_SMOKE_TEST)
"""


@dataclass(frozen=True)
class Recipe:
    """What a kernel trains."""

    preset: str = DEFAULT_PRESET
    settings: dict[str, Any] = field(default_factory=dict)
    smoke: bool = False

    def __str__(self) -> str:
        return ", ".join([f"preset {self.preset}", *(f"{k}={v}" for k, v in self.settings.items())])


def build_script(package_dir: Path, recipe: Recipe) -> str:
    package = package_dir.name
    entries = [f"    {literal(key)}: {literal(value)},\n" for key, value in recipe.settings.items()]
    block = SETTINGS_BLOCK.format(
        preset=literal(recipe.preset),
        settings="{\n" + "".join(sorted(entries)) + "}" if entries else "{}",
        smoke=recipe.smoke,
    )
    modules = [
        Module(package, "Settings", block, ast.parse(block)),
        *load_modules(package_dir, f"{package}.pipeline.kernel"),
    ]
    check_unique_names(modules)
    code = "\n\n\n".join([*map(section, modules), LAUNCH])
    script = "\n\n".join([INTRODUCTION, merged_imports(modules, code), code])
    if (size := len(script.encode())) >= MAX_KERNEL_BYTES:
        largest = max(modules, key=lambda module: len(module.source))
        raise InputError(
            f"The kernel would take {size:,} bytes, and Kaggle refuses {MAX_KERNEL_BYTES:,} or "
            f"more. Shorten what the pipeline imports; the largest part is {largest.label}."
        )
    return script


def literal(value: Any) -> str:
    """Python source for a setting, with the double quotes that the rest of the kernel uses."""
    if isinstance(value, str):
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(literal, value))}]"
    return repr(value)


def read_recipe(path: Path) -> Recipe:
    """The settings of an existing kernel, read without running it."""
    try:
        values = {
            ast.unparse(node.targets[0]): node.value
            for node in ast.parse(path.read_bytes()).body
            if isinstance(node, ast.Assign)
        }
        preset, settings = (ast.literal_eval(values[f"KERNEL_{k}"]) for k in ("PRESET", "SETTINGS"))
        return Recipe(str(preset), dict(settings))
    except (KeyError, SyntaxError, TypeError, ValueError):
        raise InputError(
            f"{path}: its settings block cannot be read. Write it again with `quora-han bundle`."
        ) from None
