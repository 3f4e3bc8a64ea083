"""`quora-han settings`, and the page of the manual that is made from it."""

import re
import tomllib

from click.testing import CliRunner
from conftest import EXAMPLE, ROOT, heading_anchors, run_command

from quora_han import Settings, load_settings
from quora_han.cli.main import quora_han
from quora_han.core.settings import SETTING_RULES

MANUAL = ROOT / "docs/settings.md"


def listing(*arguments):
    result = CliRunner().invoke(quora_han, ["settings", *arguments], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_every_setting_is_listed_with_its_default_and_its_help_in_80_columns():
    text = listing()
    assert max(map(len, text.splitlines())) < 80
    defaults = tomllib.loads("\n".join(re.findall(r"^\w+ = .*", text, re.MULTILINE)))
    assert list(defaults) == list(SETTING_RULES)
    assert Settings(**defaults) == load_settings("han")
    unwrapped = " ".join(text.split())
    assert all(
        rule.help.endswith(".") and rule.help in unwrapped for rule in SETTING_RULES.values()
    )


def test_listing_the_settings_imports_no_numpy():
    done = run_command("settings", PYTHONPROFILEIMPORTTIME="1")
    assert done.returncode == 0 and "folds = 5" in done.stdout
    assert "click" in done.stderr and "numpy" not in done.stderr


def test_a_plugins_choices_and_settings_are_listed():
    text = listing("--plugin", str(EXAMPLE))
    assert "Takes: cross_entropy, focal" in text
    assert re.search(r"Added by plug-ins.*\nblocks = .*`model=own`", text, re.DOTALL)


def test_the_manuals_reference_is_up_to_date():
    reference = MANUAL.read_text(encoding="utf-8").partition("-->\n\n")[2]
    assert reference == listing("--markdown"), (
        "docs/settings.md is stale. Delete what follows its comment and the blank line after it, "
        "and run `quora-han settings --markdown >> docs/settings.md`."
    )


def test_every_page_and_heading_that_the_help_names_exists():
    for page, anchor in re.findall(r"\]\(([\w-]+\.md)#?([\w-]*)\)", listing("--markdown")):
        anchors = heading_anchors(ROOT / "docs" / page)
        assert not anchor or anchor in anchors
