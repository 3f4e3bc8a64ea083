"""The bundler, on tiny made-up packages."""

import re
import subprocess
import sys
from textwrap import dedent

import pytest
from conftest import ROOT

from quora_han.core.errors import InputError
from quora_han.kaggle.bundle import (
    LANDMARKS,
    build_script,
    joined,
    load_modules,
    read_recipe,
    within_size_limit,
)
from quora_han.kaggle.recipe import KernelName, Recipe, new_recipe

ANSWER = "\n\ndef answer():\n    return 42\n"
PACKAGE = ROOT / "src/quora_han"


@pytest.fixture
def bundle(tmp_path):
    def build(**modules):
        (tmp_path / "tiny").mkdir(exist_ok=True)
        for name, source in modules.items():
            (tmp_path / f"tiny/{name}.py").write_text(dedent(source), encoding="utf-8")
        found = load_modules(tmp_path / "tiny", ["tiny.a"])
        return within_size_limit(joined(found, ["print(answer())"]), found)

    return build


def output_of(script):
    done = subprocess.run([sys.executable, "-I", "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def test_modules_follow_their_dependencies_with_headings_and_comments(bundle):
    script = bundle(
        a='''\
        """Doubles the base."""

        import math  # For floor.

        from tiny.b import (
            BASE,
        )

        # Worked out once, naïvely.
        DOUBLE = math.floor(2 * BASE)


        def answer():
            return DOUBLE  # Never None.
        ''',
        b="import math\n\nBASE = math.sqrt(441)\n",
        unused="import flask\n",
    )
    assert output_of(script) == "42"
    landmarks = ["# src/tiny/b.py", "# src/tiny/a.py", "# Doubles the base."]
    landmarks += ["# For floor.", "# Worked out once, naïvely.", "# Never None.", "print(answer"]
    assert sorted(landmarks, key=script.index) == landmarks
    assert script.count("import math") == 1
    assert "from tiny" not in script
    assert "unused" not in script


def test_deferred_package_imports_travel_and_leave_valid_code(bundle):
    script = bundle(
        a="""\
        from typing import TYPE_CHECKING

        if TYPE_CHECKING:
            from tiny.kinds import Count

        __all__ = ["answer"]


        def answer() -> "Count":
            from tiny.b import BASE

            if BASE:
                from tiny.b import EXTRA
            return BASE + EXTRA
        """,
        b='__all__ = ["BASE"]\nBASE, EXTRA = 40, 2\n',
        kinds="Count = int\n",
    )
    assert output_of(script).endswith("42")
    assert "Count = int" in script
    assert "TYPE_CHECKING" not in script
    assert 'def answer() -> "Count":\n    if BASE:\n        pass\n' in script


def test_an_import_after_other_code_stays_in_its_place(bundle):
    source = 'import os\n\nos.environ["QUIET"] = "1"\nimport json\n\nif os:\n    import csv\n'
    script = bundle(a=source + ANSWER)
    assert 'os.environ["QUIET"] = "1"\nimport json\n\nif os:\n    import csv\n' in script


def test_blank_lines_inside_strings_are_kept(bundle):
    script = bundle(a='import os\n\n\ndef answer():\n    return repr("""x\n\n\n\nimport y\n""")\n')
    assert output_of(script).endswith(r"'x\n\n\n\nimport y\n'")


def test_local_names_and_equal_imports_do_not_clash(bundle):
    shared = "import os.path\nimport numpy as np\n{} = [row for row in ()]\nfor _ in (): pass\n"
    script = bundle(a="from tiny.b import B\n" + shared.format("A") + ANSWER, b=shared.format("B"))
    assert script.count("import numpy as np") == 1


@pytest.mark.parametrize(
    ("a", "b", "message"),
    [
        ("from tiny.b import B\nLIMIT = 1", "B = LIMIT = 2", "clash: LIMIT.*tiny/b.py.*tiny/a.py"),
        ("from tiny.b import B\nif B:\n  def f(): ...", "B = 1\nclass f: ...", "clash: f "),
        ("from tiny.b import B\nimport csv as x", "import json as x\nB = 1", "clash: x "),
        ("from tiny.b import B\nfrom time import time", "import time\nB = 1", "clash: time "),
        ("from tiny.b import B\nB = 2", "B = 1", "clash: B "),
        ("def filter(): ...", "", "built-in filter"),
        ("from tiny.b import B", "from tiny.a import answer\nB = 1", "cycle: .*tiny.a -> tiny.b"),
        ("\ndef f():\n    import psutil", "", "a.py, line 3: imports psutil"),
        ("from click import echo", "", "imports click"),
        ("import cgi", "", "imports cgi"),
        ("from tiny.b import B as C", "B = 1", "renamed"),
        ("import tiny.b", "", "no module objects"),
        ("from tiny import b", "", "tiny is not a module file"),
        ("from tiny.b import C", "B = 1", "tiny.b has no C"),
        ("from .b import B", "B = 1", "relative import"),
        ("from math import *", "", "List the names"),
        ("from __future__ import annotations", "", "__future__"),
        ("HERE = __file__", "", "__file__"),
        ("from tiny.b import B; A = B", "B = 1", "shares its line"),
        ("def broken(:", "", "a.py: cannot be read as Python.*line 1"),
    ],
)
def test_what_one_file_cannot_hold_is_refused_by_name(bundle, a, b, message):
    with pytest.raises(InputError, match=message):
        bundle(a=a + ANSWER, b=b)


def test_the_size_limit_counts_bytes(bundle):
    room = 1_000_000 - len(bundle(a=f"# é{ANSWER}").encode())
    assert len(bundle(a=f"# é{'x' * (room - 1)}{ANSWER}").encode()) == 999_999
    with pytest.raises(InputError, match=r"1,000,000 bytes.*tiny/a\.py"):
        bundle(a=f"# é{'x' * room}{ANSWER}")


def test_settings_read_back_exactly_whatever_their_order(tmp_path):
    settings = {"learning_rate": 1e-7, "text_column": 'é "😀"\\\n', "vectors": ["a", "b"]}
    settings["members"] = [{"normalize": True}, {}]
    script = build_script(PACKAGE, Recipe("han", settings))
    (tmp_path / "kernel.py").write_text(script, encoding="utf-8")
    assert read_recipe(tmp_path / "kernel.py") == Recipe("han", settings)
    assert build_script(PACKAGE, Recipe("han", dict(reversed(settings.items())))) == script


def test_the_default_kernel_is_short_opens_with_its_contents_and_has_the_model_early():
    lines = build_script(PACKAGE, new_recipe(None, {})).splitlines()
    assert len(lines) <= 4500
    assert next(at for at, line in enumerate(lines) if "(keras.layers.Layer)" in line) < 400
    listed = dict(re.findall(r"(?m)^# +(\d+)  (.+)", "\n".join(lines[:40])))
    assert {lines[int(at) - 1].split()[1]: title for at, title in listed.items()} == {
        f"src/quora_han/{file}": title for file, title in LANDMARKS.items()
    }


@pytest.mark.parametrize(
    ("preset", "settings", "name", "travels"),
    [
        ("tfidf", {}, "import tensorflow", False),
        ("han", {}, "class LinearLearner", False),
        ("ensemble", {}, "class VectorCorrection", False),
        ("han", {"tuned_words": 5}, "class VectorCorrection", True),
        ("han", {"tensorboard": True}, "def tensorboard_events", True),
        ("han", {"vectors": ["word2vec"]}, "def binary_vector_blocks", True),
    ],
)
def test_only_what_its_settings_need_travels(preset, settings, name, travels):
    assert (name in build_script(PACKAGE, new_recipe(preset, settings))) == travels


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
