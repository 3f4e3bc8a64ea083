"""The text of kernel.py, and the settings block by which it remembers how it was made."""

import ast
import json
from pathlib import Path

from quora_han.base.errors import InputError
from quora_han.kaggle.bundle.flatten import heading, merged_imports, section
from quora_han.kaggle.bundle.modules import Module, check_unique_names, load_modules
from quora_han.kaggle.bundle.plugins import PACKAGE_STAND_IN, plugin_function
from quora_han.kaggle.bundle.recipe import Recipe

MAX_KERNEL_BYTES = 1_000_000

INTRODUCTION = '''\
"""{subject} with a Hierarchical Attention Network, as one Kaggle kernel.

Run it with no arguments, or paste it into a notebook cell. It reads the competition's files
under /kaggle/input (or $KAGGLE_INPUT_DIR), and writes submission.csv and run/ where it runs.
`quora-han bundle` makes it from the source files that head its sections.
"""

COMPETITION = {competition}
# A preset, and the values that override it.
KERNEL_PRESET = {preset}
KERNEL_SETTINGS = {settings}
KERNEL_PLUGINS = {plugins}  # Their code is at the end.

# Contents, by line
'''
LANDMARKS = {
    "settings/presets.py": "The presets",
    "learners/neural/layers.py": "Attention and the CNN",
    "learners/neural/han.py": "The Hierarchical Attention Network",
    "settings/settings.py": "Every setting",
    "text/rules.py": "The text rules",
    "learners/linear.py": "The linear model",
    "learners/neural/fit.py": "The training loop",
    "tasks/thresholds.py": "The threshold",
    "jobs/plan.py": "The time budget",
    "training/stages.py": "The stages of a run",
    "kaggle/kernel.py": "Where it starts",
}
FIRST_MODULES = ("settings.presets", "base.process")
START = '''\
"""The time budget of a notebook cell counts from here."""

import sys
import time
from types import SimpleNamespace

KERNEL_LOADED_AT = time.monotonic()
own_process()
'''
# Spawned workers import the file again, and must not start a run of their own.
LAUNCH = """\
if __name__ == "__main__":
    run_kernel({work}, COMPETITION, KERNEL_PRESET, KERNEL_SETTINGS, KERNEL_LOADED_AT)
"""


def build_script(package_dir: Path, recipe: Recipe) -> str:
    package, entry = package_dir.name, "kaggle.smoke" if recipe.smoke else "kaggle.kernel"
    names = (*FIRST_MODULES, *recipe.modules(), entry)
    modules = load_modules(package_dir, [f"{package}.{name}" for name in names])
    start = START if recipe.plugins else START.replace("from types import SimpleNamespace\n", "")
    modules.insert(len(FIRST_MODULES), Module(package, "Start", start, ast.parse(start)))
    closing = [f"{heading('Plug-ins')}\n\n{PACKAGE_STAND_IN}"] * bool(recipe.plugins)
    closing += [plugin_function(path, number) for number, path in enumerate(recipe.plugins, 1)]
    closing.append(LAUNCH.format(work="smoke_test" if recipe.smoke else "make_submission"))
    opening = INTRODUCTION.format(
        subject="Quora Insincere Questions"
        if recipe.competition.is_quora
        else "Text classification",
        competition=literal(recipe.competition.slug),
        preset=literal(recipe.preset),
        settings=literal(recipe.settings),
        plugins=literal([path.as_posix() for path in recipe.plugins]),
    )
    body = joined(modules, closing)
    return within_size_limit(opening + contents(package, opening, body) + body, modules)


def joined(modules: list[Module], closing: list[str]) -> str:
    check_unique_names(modules)
    code = "\n\n\n".join([*map(section, modules), *closing])
    return f"\n{merged_imports(modules, code)}\n\n{code}"


def contents(package: str, opening: str, body: str) -> str:
    titles = {heading(f"src/{package}/{file}"): title for file, title in LANDMARKS.items()}
    found = [(at, titles[line]) for at, line in enumerate(body.split("\n"), 1) if line in titles]
    before = opening.count("\n") + len(found)
    return "".join(f"# {before + at:>5}  {title}\n" for at, title in found)


def within_size_limit(script: str, modules: list[Module]) -> str:
    if (size := len(script.encode())) >= MAX_KERNEL_BYTES:
        largest = max(modules, key=lambda module: len(module.source))
        raise InputError(
            f"The kernel would take {size:,} bytes, and Kaggle refuses {MAX_KERNEL_BYTES:,} or "
            f"more. Shorten any plug-in, or what the pipeline imports; its largest part is "
            f"{largest.label}."
        )
    return script


def literal(value: object, indent: str = "") -> str:
    """Python source for a setting, with the double quotes that the rest of the kernel uses."""
    if isinstance(value, str):
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, list | tuple):
        return f"[{', '.join(literal(item, indent) for item in value)}]"
    if isinstance(value, dict) and value:
        inner = indent + "    "
        entries = [
            f"{inner}{literal(key)}: {literal(value[key], inner)},\n" for key in sorted(value)
        ]
        return "{\n" + "".join(entries) + indent + "}"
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
        plugins = ast.literal_eval(values.get("KERNEL_PLUGINS", "[]"))
        return Recipe(str(preset), dict(settings), tuple(map(Path, plugins)))
    except (KeyError, SyntaxError, TypeError, ValueError):
        raise InputError(
            f"{path}: its settings block cannot be read. Write it again with `quora-han bundle`."
        ) from None
