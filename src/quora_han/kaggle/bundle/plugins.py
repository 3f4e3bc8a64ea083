"""A plug-in's file as a part of the kernel."""

import ast
import tokenize
from pathlib import Path

from quora_han.base.errors import InputError
from quora_han.base.logs import log
from quora_han.kaggle.bundle.modules import KAGGLE_LIBRARIES, STANDARD_LIBRARY, library_of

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
