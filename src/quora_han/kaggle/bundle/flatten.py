"""Joining modules into one text. Lines are copied, not regenerated, so comments survive."""

import ast
import re
import textwrap
from collections import defaultdict
from collections.abc import Iterator
from itertools import takewhile

from quora_han.kaggle.bundle.modules import STANDARD_LIBRARY, Import, Module, library_of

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
