"""Reading the modules that travel in the kernel, and refusing what one file cannot hold."""

import ast
import builtins
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

from quora_han.base.errors import InputError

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
