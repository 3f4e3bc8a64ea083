"""The packages are layers, and imports run one way."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import quora_han

PACKAGE = Path(quora_han.__file__).parent
LAYERS = [
    "core",
    "tasks",
    "data",
    "models",
    "serving",
    "training",
    "analysis",
    "kaggle",
    "estimator",
    "classifier",
    "regressor",
    "cli",
    "__main__",
]


def imported_names(path):
    """Every dotted name that a file imports, inside its functions too."""
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path}, line {node.lineno}: a relative import"
            yield node.module
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def import_graph():
    """For each module, those of the package that it imports."""
    paths = {
        ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): path
        for path in PACKAGE.rglob("*.py")
        if path.name != "__init__.py"
    }
    return {name: paths.keys() & set(imported_names(path)) for name, path in paths.items()}


def layer(module):
    return LAYERS.index(module.split(".")[1])


def test_each_layer_imports_only_itself_and_those_before_it():
    imports = [(module, other) for module, others in import_graph().items() for other in others]
    assert ("quora_han.training.stages", "quora_han.data.dataset") in imports
    assert [(module, other) for module, other in imports if layer(other) > layer(module)] == []


def test_no_modules_import_each_other_in_a_circle():
    graph = import_graph()
    assert set(TopologicalSorter(graph).static_order()) == set(graph)


def test_the_architecture_page_lists_the_packages_in_their_order_with_every_file():
    page = (PACKAGE.parents[1] / "docs/architecture.md").read_text(encoding="utf-8")
    rows = {line.split("`")[1]: line for line in page.splitlines() if line.startswith("| `")}
    packages = [name for name in LAYERS if (PACKAGE / name).is_dir()]
    assert [name.removesuffix("/") for name in rows if name.endswith("/")] == packages
    for package in packages:
        files = {path.stem for path in (PACKAGE / package).rglob("*.py")} - {"__init__"}
        assert {name for name in files if f"`{name}`" not in rows[f"{package}/"]} == set()
