"""Builds kernel/kernel.py, the one file that Kaggle takes, from the package's source.

The file has the settings, a short loader, and then each module that the kernel's entry imports,
word for word in a string. The loader writes those strings to files and imports them as usual.
So a module that travels obeys only two rules: it imports no library that Kaggle's image lacks,
and it never holds the three single quotes that would end its string.
"""

import ast
import json
import re
import sys
import tokenize
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib.util import resolve_name
from pathlib import Path

from quora_han.core.errors import InputError
from quora_han.core.logs import log
from quora_han.kaggle.recipe import Recipe

PACKAGE = "quora_han"
MAX_KERNEL_BYTES = 1_000_000  # Kaggle refuses this many or more.
QUOTES = "'''"

KAGGLE_LIBRARIES = {
    "IPython",
    "cloudpickle",
    "huggingface_hub",
    "keras",
    "numpy",
    "openpyxl",
    "pandas",
    "pyarrow",
    "safetensors",
    "scipy",
    "sklearn",
    "tensorflow",
    "tokenizers",
    "torch",
    "tqdm",
    "transformers",
    "triton",  # It comes with PyTorch's CUDA build.
}
# These are in Python 3.11, where the bundler may run, but not in the 3.13 that Kaggle runs.
REMOVED_FROM_PYTHON = {
    "aifc", "asynchat", "asyncore", "audioop", "cgi", "cgitb", "chunk", "crypt", "distutils",
    "imghdr", "imp", "lib2to3", "mailcap", "msilib", "nis", "nntplib", "ossaudiodev", "pipes",
    "smtpd", "sndhdr", "spwd", "sunau", "telnetlib", "uu", "xdrlib",
}  # fmt: skip
IMPORTABLE = {PACKAGE} | KAGGLE_LIBRARIES | (sys.stdlib_module_names - REMOVED_FROM_PYTHON)

# What only a user's machine needs. A travelling module may import these inside a function that
# the kernel never calls, such as a learner's export, and they stay behind.
LOCAL_ONLY = (
    "analysis",
    "classifier",
    "cli",
    "core.python_advice",
    "data.frames",
    "data.spreadsheet",
    "estimator",
    "regressor",
    "serving",
    "kaggle.bundle",
    "kaggle.client",
    "kaggle.datasets",
    "kaggle.dry_run",
    "kaggle.launcher",
    "kaggle.metadata",
    "kaggle.project",
    "kaggle.push",
    "kaggle.recipe",
    "kaggle.submissions",
    "kaggle.validation",
    "models.neural.export",
    "models.onnx_graph",
    "models.onnx_session",
    "models.transformer_onnx",
    "training.blending",
    "training.claim",
    "training.outputs",
    "training.cluster",
    "training.export",
    "training.imported",
    "training.local",
    "training.run",
    "training.tuning",
)

FIRST_SCREEN = '''\
"""{subject} with a Hierarchical Attention Network, as one Kaggle kernel.

Run it as a script, or paste it into a notebook cell. It reads the competition's files under
/kaggle/input (or $KAGGLE_INPUT_DIR), and writes submission.csv and run/ where it runs.
`quora-han bundle` builds this file anew each time. For a short kernel to read, see starter.py.
"""

# Any preset of core/presets.py below, and any settings of core/settings.py that override it.
KERNEL_PRESET = {preset}
KERNEL_SETTINGS = {settings}
COMPETITION = {competition}


def my_network(vectors, mask, *, units):
    """Your own network: vectors (texts, words, dim) and mask (texts, words) -> (texts, features).

    To train it alone, choose the preset "standard" and add "model": "mine" to the settings.
    A setting reaches every member of "ensemble", so to blend it with the HAN, add this instead:
    "members": [{{"model": "han"}}, {{"model": "mine"}}]. Keyword-only parameters are settings.
    """
    from keras import layers  # Import it here, so that it loads after the process is set up.

    return layers.Bidirectional(layers.LSTM(units))(vectors, mask=mask)


KERNEL_NETWORKS = {{"mine": my_network}}


'''

LOADER = '''\
# The loader =======================================================================================

import sys
import tempfile
import time
from pathlib import Path

# Where any plug-ins were when this was bundled. Their text is below, under plugins/.
KERNEL_PLUGINS = {plugins}
FILES = {{}}  # The text of each file, by its path. The rest of the kernel fills it in.


def unpack_files():
    """Write FILES to a temporary folder, from which this process and its workers import them."""
    global unpacked  # Tracebacks need the folder, so it lasts until the exit or a cell's next run.
    unpacked = tempfile.TemporaryDirectory(prefix="kernel-", ignore_cleanup_errors=True)
    folder = Path(unpacked.name)
    for name, text in FILES.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text.removeprefix("\\n"), encoding="utf-8")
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
{imports}

    plugins = [folder / name for name in FILES if name.startswith("plugins/")]
    kernel = Kernel(COMPETITION, KERNEL_PRESET, KERNEL_SETTINGS, KERNEL_NETWORKS, plugins)
    has_file = Path(globals().get("__file__", "")).is_file()
    run_kernel({work}, kernel, loaded_at, has_file=has_file)


# The files, word for word =========================================================================
#
#  Line  File
'''
FULL_RUN_IMPORTS = "    from quora_han.kaggle.kernel import Kernel, make_submission, run_kernel"
SMOKE_TEST_IMPORTS = """\
    from quora_han.kaggle.kernel import Kernel, run_kernel
    from quora_han.kaggle.smoke import smoke_test"""

LAUNCH = """
if __name__ == "__main__":
    main()
elif __name__ == "__mp_main__":  # A worker imports this script again, and must start no run.
    forget_other_copies()
"""


@dataclass(frozen=True)
class SourceFile:
    """A Python file that travels in the kernel."""

    name: str  # Its path in the kernel, such as quora_han/training/stages.py.
    origin: Path  # Its path on this machine, for messages.
    text: str
    tree: ast.Module

    @classmethod
    def read(cls, origin: Path, name: str) -> "SourceFile":
        """Read and parse the file at `origin`, which travels as `name`."""
        try:
            with tokenize.open(origin) as file:
                text = file.read()
            tree = ast.parse(text, origin.name)
        except (OSError, SyntaxError, ValueError) as error:
            raise InputError(
                f"{origin}: cannot be read as Python: {error}. Mend it first."
            ) from None
        # The loader writes UTF-8, so a line that declares another encoding has to say so.
        text = re.sub(r"\A((?:#.*\n)?#.*?coding[:=][ \t]*)[-\w.]+", r"\1utf-8", text)
        return cls(name, origin, text, tree)

    def fault(self, line: int, message: str) -> InputError:
        """An error that names this file and one of its lines."""
        return InputError(f"{self.origin}, line {line}: {message}")


@dataclass(frozen=True)
class Import:
    """One name that a file imports."""

    name: str  # In full: `from a.b import c` gives a.b.c, whether c is a module or not.
    line: int
    in_function: bool

    @property
    def library(self) -> str:
        """The top-level package that the name belongs to."""
        return self.name.partition(".")[0]


def build_script(package_dir: Path, recipe: Recipe) -> str:
    """The text of the kernel that runs `recipe` with the source in `package_dir`."""
    entry = f"{PACKAGE}.kaggle.smoke" if recipe.smoke else f"{PACKAGE}.kaggle.kernel"
    plugins = [
        SourceFile.read(path, f"plugins/{number}/{path.name}")
        for number, path in enumerate(recipe.plugins, 1)
    ]
    wanted = [entry]
    for plugin in plugins:
        wanted += names_for_plugin(package_dir, plugin)
    files = [*plugins, *travelling_modules(package_dir, wanted)]
    script = with_files(opening(recipe), files) + LAUNCH
    largest = max(files, key=lambda file: len(file.text))
    check_size(len(script.encode()), f"Its largest part is {largest.origin}.")
    return script


def check_size(size: int, remedy: str) -> None:
    """Refuse a kernel of `size` bytes if Kaggle would."""
    if size >= MAX_KERNEL_BYTES:
        raise InputError(
            f"The kernel would take {size:,} bytes, and Kaggle refuses {MAX_KERNEL_BYTES:,} or "
            f"more. {remedy}"
        )


def travelling_modules(package_dir: Path, wanted: Sequence[str]) -> list[SourceFile]:
    """The modules that define the `wanted` names and all that they import, checked and sorted."""
    modules: dict[Path, SourceFile] = {}
    waiting = list(wanted)
    while waiting:
        for path in files_loaded_by(package_dir, waiting.pop()):
            if path in modules:
                continue
            module = SourceFile.read(path, f"{PACKAGE}/{path.relative_to(package_dir).as_posix()}")
            check_rules(module)
            modules[path] = module
            for imported in imports_of(module):
                stays_behind = imported.in_function and is_local_only(imported.name)
                if imported.library == PACKAGE and not stays_behind:
                    waiting.append(imported.name)
    return sorted(modules.values(), key=lambda module: module.name)


def files_loaded_by(package_dir: Path, name: str) -> list[Path]:
    """What Python runs to reach a dotted name: each package's __init__.py, then the module."""
    place = package_dir
    candidates = [place / "__init__.py"]
    for part in name.split(".")[1:]:
        candidates += [place / f"{part}.py", place / part / "__init__.py"]
        place /= part
    # Where file names ignore case, a class such as Settings would otherwise pass for a module.
    return [path for path in candidates if path.is_file() and path in path.parent.iterdir()]


def is_local_only(name: str) -> bool:
    """Whether a dotted name lies in a part of the package that only a user's machine needs."""
    return any(f"{name}.".startswith(f"{PACKAGE}.{part}.") for part in LOCAL_ONLY)


def imports_of(file: SourceFile) -> Iterator[Import]:
    """Every import that can run, in functions too. Those under `if TYPE_CHECKING` cannot."""
    own_package = file.name.rpartition("/")[0].replace("/", ".")

    def search(node: ast.AST, in_function: bool) -> Iterator[Import]:
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield Import(alias.name, node.lineno, in_function)
        elif isinstance(node, ast.ImportFrom):
            source = resolve_name("." * node.level + (node.module or ""), own_package)
            for alias in node.names:
                yield Import(f"{source}.{alias.name}", node.lineno, in_function)
        elif isinstance(node, ast.If) and ast.unparse(node.test).endswith("TYPE_CHECKING"):
            for statement in node.orelse:
                yield from search(statement, in_function)
        else:
            is_function = isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
            for child in ast.iter_child_nodes(node):
                yield from search(child, in_function or is_function)

    return search(file.tree, False)


def check_rules(module: SourceFile) -> None:
    """Refuse a module that breaks one of the two rules for travelling."""
    for imported in imports_of(module):
        if imported.library not in IMPORTABLE:
            raise module.fault(
                imported.line,
                f"imports {imported.library}, which the kernel cannot count on in Kaggle's image. "
                f"Use the standard library or {', '.join(sorted(KAGGLE_LIBRARIES))}, or move this "
                "code to a module that the kernel does not import.",
            )
    for number, line in enumerate(module.text.split("\n"), 1):
        if QUOTES in line:
            raise module.fault(
                number,
                "three single quotes in a row would end the string that carries this module in "
                "the kernel. Use double quotes.",
            )


def names_for_plugin(package_dir: Path, plugin: SourceFile) -> list[str]:
    """The package's names that a plug-in uses, whose modules must travel with it.

    It refuses a name that stays on the user's machine, and warns of what else Kaggle may lack.
    """
    used = list(imports_of(plugin))
    for node in ast.walk(plugin.tree):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) == PACKAGE:
            used.append(Import(f"{PACKAGE}.{node.attr}", node.lineno, in_function=False))
        elif isinstance(node, ast.Name) and node.id == "__file__":
            log.warning("%s, line %d: no file beside it travels.", plugin.origin, node.lineno)
    for library in sorted({imported.library for imported in used} - IMPORTABLE):
        log.warning("%s imports %s. Make sure that Kaggle's image has it.", plugin.origin, library)

    homes = public_names(package_dir)
    names = []
    for imported in used:
        name = homes.get(imported.name, imported.name)
        if is_local_only(name):
            raise plugin.fault(
                imported.line,
                f"the kernel has no {imported.name}, which only a user's machine needs. Move this "
                "code out of the plug-in.",
            )
        if imported.library == PACKAGE:
            names.append(name)
    return names


def public_names(package_dir: Path) -> dict[str, str]:
    """The module of each name that the package loads on first use, such as quora_han.train."""
    tree = SourceFile.read(package_dir / "__init__.py", f"{PACKAGE}/__init__.py").tree
    imports = (node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom))
    return {f"{PACKAGE}.{alias.name}": str(node.module) for node in imports for alias in node.names}


def opening(recipe: Recipe) -> str:
    """The kernel's first screen and its loader."""
    subject = "Quora Insincere Questions" if recipe.competition.is_quora else "Text classification"
    first_screen = FIRST_SCREEN.format(
        subject=subject,
        preset=literal(recipe.preset),
        settings=literal(recipe.settings),
        competition=literal(recipe.competition.slug),
    )
    loader = LOADER.format(
        plugins=literal([path.as_posix() for path in recipe.plugins]),
        imports=SMOKE_TEST_IMPORTS if recipe.smoke else FULL_RUN_IMPORTS,
        work="smoke_test" if recipe.smoke else "make_submission",
    )
    return first_screen + loader


def with_files(start: str, files: Sequence[SourceFile]) -> str:
    """`start`, then a list of contents with line numbers, and then the files."""
    blocks = [f"\nFILES[{literal(file.name)}] = {raw_string(file.text)}\n" for file in files]
    contents = []
    lines_before = start.count("\n") + len(files)
    for file, block in zip(files, blocks, strict=True):
        contents.append(f"# {lines_before + 2:>5}  {file.name}\n")  # A blank line opens the block.
        lines_before += block.count("\n")
    return "".join([start, *contents, *blocks])


def raw_string(text: str) -> str:
    """Python source for a line break and `text`, in which the text stands as it is.

    Only a plug-in may hold three single quotes. Those go into a short string of their own, with
    any quotes and backslashes that touch them, and Python joins the pieces.
    """
    if not text.endswith("\n"):
        text += "\n"
    text = re.sub(r"['\\]*'{3}['\\]*", lambda run: f"{QUOTES} {run[0]!r} r{QUOTES}", text)
    return f"r{QUOTES}\n{text}{QUOTES}"


def literal(value: object, indent: str = "") -> str:
    """Python source for a setting, with double quotes, and a dict's keys sorted, one a line."""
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
        assigned = {
            ast.unparse(node.targets[0]): node.value
            for node in ast.parse(path.read_bytes()).body
            if isinstance(node, ast.Assign)
        }
        preset = ast.literal_eval(assigned["KERNEL_PRESET"])
        settings = ast.literal_eval(assigned["KERNEL_SETTINGS"])
        plugins = ast.literal_eval(assigned.get("KERNEL_PLUGINS", "[]"))
        return Recipe(str(preset), dict(settings), tuple(map(Path, plugins)))
    except (KeyError, SyntaxError, TypeError, ValueError):
        raise InputError(
            f"{path}: its settings block cannot be read. Write it again with `quora-han bundle`."
        ) from None
