"""The bundler, on the real package and on tiny made-up ones."""

import re
import runpy
from pathlib import Path
from textwrap import dedent

import pytest
from conftest import ROOT
from hypothesis import given
from hypothesis import strategies as st

from quora_han.core.errors import InputError
from quora_han.kaggle.bundle import (
    MAX_KERNEL_BYTES,
    build_script,
    is_local_only,
    raw_string,
    read_recipe,
)
from quora_han.kaggle.metadata import KernelName
from quora_han.kaggle.recipe import Recipe, new_recipe

PACKAGE = ROOT / "src/quora_han"
QUOTES = "'" * 3


def carried_files(script, folder):
    """The text of each file in a kernel, as its loader would write it."""
    (folder / "kernel.py").write_text(script, encoding="utf-8")
    files = runpy.run_path(str(folder / "kernel.py"))["FILES"]
    return {name: text.removeprefix("\n") for name, text in files.items()}


@pytest.fixture
def bundle(tmp_path):
    """Bundles a package that has this entry, and these other modules."""

    def build(entry, **modules):
        for name, source in {"__init__": "", "kaggle.kernel": entry, **modules}.items():
            path = tmp_path / "quora_han" / f"{name.replace('.', '/')}.py"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(dedent(source), encoding="utf-8")
        return build_script(tmp_path / "quora_han", Recipe())

    return build


@pytest.fixture(scope="module")
def default_kernel():
    return build_script(PACKAGE, new_recipe(None, {}))


def test_the_first_screen_has_the_settings_and_a_network_to_edit(default_kernel):
    screen = "\n".join(default_kernel.split("\n")[:30])
    assert '\nKERNEL_PRESET = "ensemble"\nKERNEL_SETTINGS = {\n' in screen
    assert "def my_network(" in screen


def test_the_modules_travel_word_for_word_and_the_contents_find_them(default_kernel, tmp_path):
    files = carried_files(default_kernel, tmp_path)
    for name, text in files.items():
        assert text == (PACKAGE.parent / name).read_text(encoding="utf-8")
        assert text in default_kernel
    lines = default_kernel.split("\n")
    listed = re.findall(r"(?m)^# +(\d+)  (\S+\.py)$", default_kernel)
    assert [name for _, name in listed] == list(files)
    for number, name in listed:
        assert lines[int(number) - 1].startswith(f'FILES["{name}"] = ')


def test_all_that_trains_travels_whatever_the_settings_and_nothing_else(tmp_path):
    files = carried_files(build_script(PACKAGE, new_recipe("tfidf", {})), tmp_path)
    carried = {name.removesuffix(".py").replace("/", ".") for name in files}
    assert not any(map(is_local_only, carried))
    for path in (*PACKAGE.glob("tasks/*.py"), *PACKAGE.glob("models/**/*.py")):
        name = ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts)
        assert name in carried or is_local_only(name)


def test_the_kernel_leaves_room_under_kaggles_limit(default_kernel):
    room_for_own_code = 100_000
    assert len(default_kernel.encode()) < MAX_KERNEL_BYTES - room_for_own_code


def test_every_form_of_import_is_followed_unless_it_never_runs_in_a_kernel(bundle, tmp_path):
    entry = """\
        from typing import TYPE_CHECKING

        import quora_han.plain as renamed
        from quora_han import whole
        from quora_han.starred import *

        from ..relative import name

        if TYPE_CHECKING:
            from quora_han.hinted import Kind


        def work():
            from quora_han.deferred import name
            from quora_han.models.neural.export import graph
        """
    followed = ["plain", "whole", "starred", "relative", "deferred"]
    left = ["hinted", "unused", "models.neural.export"]
    modules = dict.fromkeys(followed, "import quora_han.kaggle.kernel\n")
    script = bundle(entry, **modules, **dict.fromkeys(left, "import flask\n"))
    expected = {f"quora_han/{name}.py" for name in ["__init__", "kaggle/kernel", *followed]}
    assert set(carried_files(script, tmp_path)) == expected


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("\ndef f():\n    import psutil", "other.py, line 3: imports psutil"),
        ("from click import echo", "other.py, line 1: imports click"),
        ("import cgi", "other.py, line 1: imports cgi"),
        (f"x = 1\n# {QUOTES}", "other.py, line 2: three single quotes"),
        ("def broken(:", "other.py: cannot be read as Python.*line 1"),
    ],
)
def test_a_module_that_breaks_a_rule_is_named_with_its_line(bundle, source, message):
    with pytest.raises(InputError, match=message):
        bundle("import quora_han.other\n", other=source)


def test_the_size_limit_counts_bytes(bundle):
    room = 1_000_000 - len(bundle("# é\n").encode())
    assert len(bundle(f"# é{'x' * (room - 1)}\n").encode()) == 999_999
    with pytest.raises(InputError, match=r"1,000,000 bytes.*kaggle/kernel\.py"):
        bundle(f"# é{'x' * room}\n")


@given(st.lists(st.sampled_from(["'", QUOTES, '"', "\\", "\n", "a"])).map("".join))
def test_any_text_comes_back_from_its_string(text):
    assert eval(raw_string(f"{text}\n")) == f"\n{text}\n"


def test_plugins_travel_as_files_with_what_they_import(tmp_path, capsys):
    source = f"{QUOTES}Café.{QUOTES}\nfrom math import *\nimport flask, quora_han.kaggle.smoke\n"
    paths = (tmp_path / "mine.py", tmp_path / "old/mine.py")
    paths[0].write_text(source, encoding="utf-8")
    paths[1].parent.mkdir()
    paths[1].write_text("# coding: latin-1\nname = 'é'", encoding="latin-1")
    files = carried_files(build_script(PACKAGE, Recipe(plugins=paths)), tmp_path)
    assert files["plugins/1/mine.py"] == source
    assert files["plugins/2/mine.py"] == "# coding: utf-8\nname = 'é'\n"
    assert "quora_han/kaggle/smoke.py" in files
    assert "imports flask" in capsys.readouterr().err
    assert read_recipe(tmp_path / "kernel.py").plugins == paths


@pytest.mark.parametrize(
    "code", ["quora_han.train", "from quora_han import load_run", "import quora_han.cli.main"]
)
def test_a_plugin_that_needs_what_stays_behind_is_refused(tmp_path, code):
    (tmp_path / "mine.py").write_text(f"import quora_han\n{code}\n")
    with pytest.raises(InputError, match=r"mine\.py, line 2: the kernel has no quora_han\."):
        build_script(PACKAGE, Recipe(plugins=(tmp_path / "mine.py",)))


@pytest.mark.slow
def test_settings_read_back_exactly_whatever_their_order(tmp_path):
    settings = {"learning_rate": 1e-7, "text_column": 'é "😀"\\\n', "vectors": ["a", "b"]}
    settings["members"] = [{"normalize": True}, {}]
    script = build_script(PACKAGE, Recipe("han", settings))
    (tmp_path / "kernel.py").write_text(script, encoding="utf-8")
    assert read_recipe(tmp_path / "kernel.py") == Recipe("han", settings)
    assert build_script(PACKAGE, Recipe("han", dict(reversed(settings.items())))) == script


def test_the_settings_of_a_released_kernel_are_read(tmp_path):
    opening = """\
        COMPETITION = "quora-insincere-questions-classification"
        # A preset, and the values that override it.
        KERNEL_PRESET = "han"
        KERNEL_SETTINGS = {
            "time_budget": 6900,
        }
        KERNEL_PLUGINS = ["mine.py"]  # Their code is at the end.
        """
    (tmp_path / "kernel.py").write_text(dedent(opening))
    expected = Recipe("han", {"time_budget": 6900}, (Path("mine.py"),))
    assert read_recipe(tmp_path / "kernel.py") == expected


@pytest.mark.parametrize(
    ("owner", "slug", "title", "message"),
    [
        ("me/you", "quora-han", "Quora HAN", "not a Kaggle username"),
        ("", "quora-han", "Quora HAN", "not a Kaggle username"),
        ("me", "han", "HAN", "5 to 50"),
        ("me", "a" * 51, "a" * 51, "has 51 characters.*5 to 50"),
        ("me", "quora-han", "My best model", "gives 'my-best-model', not 'quora-han'"),
    ],
)
def test_names_that_kaggle_would_refuse_or_change_are_refused(owner, slug, title, message):
    with pytest.raises(InputError, match=message):
        KernelName(owner, slug, title)
