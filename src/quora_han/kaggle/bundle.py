"""Reading the modules that travel in the kernel, and refusing what one file cannot hold.

Joining modules into one text. Lines are copied, not regenerated, so comments survive.

A plug-in's file as a part of the kernel.

The text of kernel.py, and the settings block by which it remembers how it was made.
"""

import ast
import builtins
import json
import re
import sys
import textwrap
import tokenize
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from itertools import takewhile
from pathlib import Path

from quora_han.core.errors import InputError
from quora_han.core.logs import log
from quora_han.kaggle.recipe import Recipe

Import = ast.Import | ast.ImportFrom

KAGGLE_LIBRARIES = {"keras", "numpy", "pandas", "pyarrow", "scipy", "sklearn", "tensorflow", "tqdm"}
KAGGLE_LIBRARIES |= {"huggingface_hub", "safetensors", "tokenizers", "torch", "transformers"}
KAGGLE_LIBRARIES |= {"triton"}  # It comes with PyTorch's CUDA build.
# In Python 3.11, where the bundler may run, but gone from the 3.13 that Kaggle runs.
REMOVED_FROM_PYTHON = {
    *("aifc", "asynchat", "asyncore", "audioop", "cgi", "cgitb", "chunk", "crypt", "distutils"),
    *("imghdr", "imp", "lib2to3", "mailcap", "msilib", "nis", "nntplib", "ossaudiodev", "pipes"),
    *("smtpd", "sndhdr", "spwd", "sunau", "telnetlib", "uu", "xdrlib"),
}
STANDARD_LIBRARY = sys.stdlib_module_names - REMOVED_FROM_PYTHON
MODULE_IDENTITY = {"__file__", "__name__", "__package__"}
DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
INNER_SCOPES = (ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


@dataclass(frozen=True)
class Module:
    package: str
    label: str  # The path as headings and messages show it.
    source: str
    tree: ast.Module

    def is_internal(self, node: ast.AST) -> bool:
        """Whether `node` imports from this module's own package."""
        return isinstance(node, ast.ImportFrom) and library_of(node.module) == self.package

    def internal_imports(self) -> list[ast.ImportFrom]:
        imports = (node for node in ast.walk(self.tree) if isinstance(node, ast.ImportFrom))
        return [node for node in imports if self.is_internal(node)]

    def fault(self, node: ast.stmt | ast.expr, message: str) -> InputError:
        return InputError(f"{self.label}, line {node.lineno}: {message}")


def library_of(dotted_name: str | None) -> str:
    return (dotted_name or "").partition(".")[0]


def load_modules(package_dir: Path, roots: Sequence[str]) -> list[Module]:
    """The `roots` in their order, the last of them at the end, and all that they import."""
    modules: dict[str, Module] = {}
    needs: dict[str, list[str]] = {}
    waiting = list(roots)
    while waiting:
        name = waiting.pop()
        if name in modules:
            continue
        module = modules[name] = read_module(package_dir, name)
        for node in module.internal_imports():
            if not module_path(package_dir, str(node.module)).is_file():
                raise module.fault(
                    node,
                    f"{node.module} is not a module file, and __init__.py files do not travel. "
                    "Import each name from the file that defines it.",
                )
        needs[name] = sorted({str(node.module) for node in module.internal_imports()})
        waiting += needs[name]
    check_no_cycle(needs)
    check_imported_names_exist(modules)
    # An import in a function, or for annotations alone, can wait for its module.
    first = {
        name: sorted({str(n.module) for n in module.internal_imports() if n in module.tree.body})
        for name, module in modules.items()
    }
    *early, entry = roots
    deferred, seen = set(modules) - set(dependencies_first(entry, first, set())), set[str]()
    order = [*early, *sorted(deferred), entry]
    return [modules[name] for root in order for name in dependencies_first(root, first, seen)]


def module_path(package_dir: Path, name: str) -> Path:
    return package_dir.parent / f"{name.replace('.', '/')}.py"


def read_module(package_dir: Path, name: str) -> Module:
    path = module_path(package_dir, name)
    label = f"src/{path.relative_to(package_dir.parent).as_posix()}"
    try:
        source = path.read_text(encoding="utf-8-sig")
        module = Module(package_dir.name, label, source, ast.parse(source, label))
    except (OSError, SyntaxError, ValueError) as error:
        raise InputError(f"{label}: cannot be read as Python: {error}. Mend it first.") from None
    for node in ast.walk(module.tree):
        if isinstance(node, Import):
            check_import(module, node)
        elif isinstance(node, ast.Name) and node.id in MODULE_IDENTITY:
            raise module.fault(
                node,
                f"{node.id} means something else in the kernel, or is missing in a notebook "
                "cell. Pass the value in from code that stays local.",
            )
    return module


def check_import(module: Module, node: Import) -> None:
    plain_form = f"Write `from {module.package}.part.module import name`."
    if isinstance(node, ast.Import):
        libraries = [library_of(alias.name) for alias in node.names]
    elif node.level:
        raise module.fault(node, f"a relative import cannot be bundled. {plain_form}")
    elif node.names[0].name == "*":
        raise module.fault(node, "`import *` hides which names arrive. List the names.")
    elif module.is_internal(node):
        if any(alias.asname for alias in node.names):
            raise module.fault(node, f"a name cannot be renamed in the kernel. {plain_form}")
        return
    else:
        libraries = [library_of(node.module)]
    for library in libraries:
        if library == module.package:
            raise module.fault(node, f"the kernel has no module objects. {plain_form}")
        if library == "__future__":
            raise module.fault(
                node, "a __future__ import would change every module in the kernel. Remove it."
            )
        if library not in STANDARD_LIBRARY and library not in KAGGLE_LIBRARIES:
            raise module.fault(
                node,
                f"imports {library}, which the kernel cannot count on in Kaggle's image. Use the "
                f"standard library or {', '.join(sorted(KAGGLE_LIBRARIES))}, or move this code "
                "to a module that the pipeline does not import.",
            )


def check_no_cycle(needs: dict[str, list[str]]) -> None:
    try:
        TopologicalSorter(needs).prepare()
    except CycleError as error:
        raise InputError(
            f"Import cycle: {' -> '.join(reversed(error.args[1]))}. "
            "Move what these modules share into one that imports none of them."
        ) from None


def dependencies_first(name: str, needs: dict[str, list[str]], seen: set[str]) -> Iterator[str]:
    """Depth first, so that a module stands close to the first one that uses it."""
    if name not in seen:
        seen.add(name)
        for needed in needs[name]:
            yield from dependencies_first(needed, needs, seen)
        yield name


def check_imported_names_exist(modules: dict[str, Module]) -> None:
    offered = {name: dict(bindings(module, module.tree)) for name, module in modules.items()}
    for module in modules.values():
        for node in module.internal_imports():
            for alias in node.names:
                if alias.name not in offered[str(node.module)]:
                    raise module.fault(
                        node, f"{node.module} has no {alias.name}. Correct the import."
                    )


def bindings(module: Module, scope: ast.AST) -> Iterator[tuple[str, str | None]]:
    """Each top-level name with what it stands for, or None if it comes from the package."""
    for node in ast.iter_child_nodes(scope):
        if isinstance(node, ast.Import):
            for alias in node.names:
                library = library_of(alias.name)
                yield (alias.asname, alias.name) if alias.asname else (library, library)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                origin = None if module.is_internal(node) else f"{node.module}.{alias.name}"
                yield alias.asname or alias.name, origin
        elif isinstance(node, DEFINITIONS):
            yield node.name, module.label
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id, module.label
        elif not isinstance(node, INNER_SCOPES):
            yield from bindings(module, node)


def check_unique_names(modules: list[Module]) -> None:
    """All modules share one namespace in the kernel, so a name must mean one thing."""
    first: dict[str, tuple[str, Module]] = {}
    for module in modules:
        for name, origin in bindings(module, module.tree):
            if origin is None or name in ("_", "__all__"):
                continue
            if hasattr(builtins, name):
                raise InputError(
                    f"Name clash: {name} in {module.label} would hide Python's built-in {name} "
                    "from every module in the kernel. Rename it."
                )
            first_origin, first_module = first.setdefault(name, (origin, module))
            if first_origin != origin and first_module is not module:
                raise InputError(
                    f"Name clash: {name} means one thing in {first_module.label} and another in "
                    f"{module.label}, and the kernel has one namespace. Rename one of them."
                )


LINE_WIDTH = 100
LINTER_COMMENT = re.compile(r"#\s*(noqa|type:)")


def leading_imports(module: Module) -> list[Import]:
    """The opening run of imports. A later one stays put: code above it may prepare for it."""
    statements = module.tree.body[ast.get_docstring(module.tree) is not None :]
    opening = takewhile(lambda node: isinstance(node, Import), statements)
    return [node for node in opening if isinstance(node, Import)]


def merged_imports(modules: list[Module], code: str) -> str:
    """Every module's opening imports of other libraries, each once, the standard library first."""
    plain: set[tuple[str, str]] = set()
    names_from: dict[str, set[str]] = defaultdict(set)
    for module in modules:
        for node in leading_imports(module):
            for alias in node.names:
                if isinstance(node, ast.Import):
                    plain.add((alias.name, f"import {ast.unparse(alias)}"))
                # The blocks that TYPE_CHECKING guarded may all be gone.
                elif not module.is_internal(node) and (
                    alias.name != "TYPE_CHECKING" or alias.name in code
                ):
                    names_from[str(node.module)].add(ast.unparse(alias))
    statements = sorted(plain) + [
        (source, from_import(source, sorted(names))) for source, names in sorted(names_from.items())
    ]
    groups = (
        [text for source, text in statements if (library_of(source) in STANDARD_LIBRARY) == wanted]
        for wanted in (True, False)
    )
    return "\n\n".join("\n".join(group) for group in groups if group)


def from_import(source: str, names: list[str]) -> str:
    line = f"from {source} import {', '.join(names)}"
    if len(line) <= LINE_WIDTH:
        return line
    wrapped = textwrap.wrap(", ".join(names), LINE_WIDTH - 4)
    return "\n".join([f"from {source} import (", *(f"    {part}" for part in wrapped), ")"])


def heading(label: str) -> str:
    return f"# {label} ".ljust(LINE_WIDTH, "=")


def section(module: Module) -> str:
    """A heading, then the module without its docstring and the imports that the kernel replaces."""
    about = (ast.get_docstring(module.tree) or "").splitlines()
    wrapped = [f"# {part}" for line in about for part in textwrap.wrap(line, LINE_WIDTH - 2)]
    return "\n".join([heading(module.label), *wrapped, "", remaining_code(module)])


def remaining_code(module: Module) -> str:
    lines: list[str | None] = list(module.source.split("\n"))
    for node, replacement in removals(module):
        first, last = node.lineno - 1, (node.end_lineno or node.lineno) - 1
        # Column offsets count UTF-8 bytes.
        indent = (lines[first] or "").encode()[: node.col_offset].decode()
        comment = (lines[last] or "").encode()[node.end_col_offset :].decode().strip()
        if indent.strip() or comment[:1] not in ("", "#"):
            raise module.fault(node, "this statement shares its line. Give it a line of its own.")
        kept = f"{replacement}  {'' if LINTER_COMMENT.match(comment) else comment}".strip()
        lines[first : last + 1] = [indent + kept if kept else None] + [None] * (last - first)
    return close_gaps(lines).strip("\n")


def close_gaps(lines: list[str | None]) -> str:
    """Join the kept lines. The blank lines that followed a removed statement go with it."""
    kept: list[str] = []
    after_removal = False
    for line in lines:
        if line is None:
            after_removal = True
        elif line or not after_removal or (kept and kept[-1] and not kept[-1].endswith(":")):
            kept.append(line)
            after_removal = after_removal and not line
    return "\n".join(kept)


def removals(module: Module) -> Iterator[tuple[ast.stmt, str]]:
    """The statements to take out, each with the text that takes its place."""
    whole: list[ast.stmt] = [*leading_imports(module)]
    if ast.get_docstring(module.tree) is not None:
        whole.append(module.tree.body[0])
    whole += [node for node in module.tree.body if only_serves_the_package(module, node)]
    yield from ((node, "") for node in whole)
    yield from nested_removals(module, module.tree, whole)


def only_serves_the_package(module: Module, node: ast.stmt) -> bool:
    if isinstance(node, ast.Assign):
        return ast.unparse(node.targets[0]) == "__all__"
    return (
        isinstance(node, ast.If)
        and ast.unparse(node.test) == "TYPE_CHECKING"
        and not node.orelse
        and all(map(module.is_internal, node.body))
    )


def nested_removals(
    module: Module, parent: ast.AST, gone: list[ast.stmt]
) -> Iterator[tuple[ast.stmt, str]]:
    for _, block in ast.iter_fields(parent):
        if not isinstance(block, list):
            continue
        for node in block:
            if not isinstance(node, ast.AST) or node in gone:
                continue
            if isinstance(node, ast.ImportFrom) and module.is_internal(node):
                empties_block = node is block[0] and all(map(module.is_internal, block))
                yield node, "pass" if empties_block else ""
            else:
                yield from nested_removals(module, node, gone)


# Lets a plug-in's `import quora_han` work where there is no package.
PACKAGE_STAND_IN = """\
sys.modules["quora_han"] = SimpleNamespace(
    add_network=add_network, add_loss=add_loss, add_text_rule=add_text_rule
)"""
OFFERED_NAMES = {"add_network", "add_loss", "add_text_rule"}


def plugin_function(path: Path, number: int) -> str:
    """The file as the body of a function, so that its names cannot clash with the kernel's."""
    with tokenize.open(path) as file:
        source = file.read()
    tree, inside_strings = ast.parse(source), set[int]()
    for node in ast.walk(tree):
        if cause := reason_to_refuse(node):
            raise InputError(f"{path}, line {getattr(node, 'lineno', 1)}: {cause}")
        if isinstance(node, ast.Constant | ast.JoinedStr):
            inside_strings.update(range(node.lineno + 1, (node.end_lineno or 0) + 1))
    for library in sorted(libraries_of(tree) - STANDARD_LIBRARY - KAGGLE_LIBRARIES - {"quora_han"}):
        log.warning("%s imports %s. Make sure that Kaggle's image has it.", path, library)
    lines = [
        f"    {line}" if line and at not in inside_strings else line
        for at, line in enumerate(source.rstrip().split("\n"), 1)
    ]
    opening = [f"def plugin_{number}():", '    __name__ = "quora_han_plugin"  # noqa: F841']
    return "\n".join([*opening, *lines, "", "", f"plugin_{number}()"])


def libraries_of(tree: ast.AST) -> set[str]:
    nodes = list(ast.walk(tree))
    plain = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    sources = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    return set(map(library_of, [*plain, *sources]))


def reason_to_refuse(node: ast.AST) -> str:
    if isinstance(node, ast.Global):
        return "`global` cannot travel in the kernel. Keep the value in a dict."
    if isinstance(node, ast.Name) and node.id == "__file__":
        return "no other file travels with the kernel. Put the data in the plug-in itself."
    used = set()
    if isinstance(node, ast.ImportFrom):
        if node.names[0].name == "*" or node.module == "__future__":
            return "`import *` and __future__ cannot travel in the kernel. Do without them."
        used = {alias.name for alias in node.names if library_of(node.module) == "quora_han"}
    elif isinstance(node, ast.Attribute) and ast.unparse(node.value) == "quora_han":
        used = {node.attr}
    if missing := used - OFFERED_NAMES:
        return f"the kernel has no quora_han.{min(missing)}. It offers only the add_ functions."
    return ""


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
configure_process()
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
