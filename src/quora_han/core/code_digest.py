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
