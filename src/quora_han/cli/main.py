"""The `quora-han` command: its list of settings, and how failures become messages and exit codes.

The other commands are in the modules beside this one.
"""

import os
import signal
import textwrap
from typing import NoReturn

import click

from quora_han.cli.doctor import doctor
from quora_han.cli.kaggle import bundle, kaggle
from quora_han.cli.options import command, plugin_option
from quora_han.cli.runs import (
    compare,
    evaluate,
    explain,
    export,
    mistakes,
    predict,
    report,
    runs,
    suggest,
)
from quora_han.cli.training import blend, embed, train, tune
from quora_han.core.config import toml_value
from quora_han.core.errors import InputError, RunError
from quora_han.core.logs import printable
from quora_han.core.process import configure_process
from quora_han.core.settings import SETTING_RULES, Group, Rule, rule_of
from quora_han.core.watchdog import Watchdog

EXIT_FAILURE = 1
EXIT_USER_FAULT = 2
TERMINAL_COLUMNS = 79
SETTINGS_INTRODUCTION = (
    "The defaults shown are those of the `han` preset. Other presets change some, `standard` "
    "among them, and a run's `config.toml` lists the values that it used. Change a setting with "
    "`--set KEY=VALUE`, or in a `--config` file."
)


@command()
@click.option("--markdown", is_flag=True, help="As the tables of docs/settings.md.")
@plugin_option()
def settings(markdown: bool) -> None:
    """List every setting, with its default and its help."""
    click.echo(printable(settings_as_markdown() if markdown else settings_as_text()))


def settings_as_text() -> str:
    """Every setting for a terminal: a line as in a config file, then its help and its range."""
    paragraphs = [wrapped(SETTINGS_INTRODUCTION)]
    for group, rules in rules_by_group().items():
        heading = [group.heading, "=" * len(group.heading)]
        if group.note or group.see:
            heading.append(wrapped(with_page(group.note, group.see)))
        paragraphs.append("\n".join(heading))
        for key, rule in rules.items():
            lines = [
                f"{key} = {toml_value(rule.default)}",
                wrapped(with_page(rule.help, rule.see), indent="    "),
                wrapped(f"Takes: {accepted_values(rule).replace('`', '')}", indent="    "),
            ]
            paragraphs.append("\n".join(lines))
    return "\n\n".join(paragraphs)


def settings_as_markdown() -> str:
    """Every setting for the manual: a table for each group."""
    paragraphs = [SETTINGS_INTRODUCTION]
    for group, rules in rules_by_group().items():
        paragraphs.append(f"### {group.heading}")
        if group.note or group.see:
            paragraphs.append(with_link(group.note, group.see))
        rows = ["| Key | Default | Takes | Meaning |", "|---|---|---|---|"]
        for key, rule in rules.items():
            default = toml_value(rule.default)
            meaning = with_link(rule.help, rule.see)
            rows.append(f"| `{key}` | `{default}` | {accepted_values(rule)} | {meaning} |")
        paragraphs.append("\n".join(rows))
    return "\n\n".join(paragraphs)


def rules_by_group() -> dict[Group, dict[str, Rule]]:
    """Every setting's rule, by its group and then by its key, in the order of declaration."""
    groups: dict[Group, dict[str, Rule]] = {}
    for key in SETTING_RULES:
        rule = rule_of(key)
        groups.setdefault(rule.group, {})[key] = rule
    return groups


def accepted_values(rule: Rule) -> str:
    """What a setting accepts, such as "1 to 1,000, `auto`"."""
    if rule.kind in (int, float):
        low, high = rule.within
        one_value = f"{readable_number(low)} to {readable_number(high)}"
    elif rule.kind is bool:
        one_value = "`true`, `false`"
    elif rule.one_of is None:
        one_value = "text"
    else:
        one_value = ", ".join(f"`{name}`" for name in rule.one_of) or "a name that a plug-in adds"

    if rule.each:
        fewest, most = rule.each
        return f"a list of {fewest} to {most} values, each {one_value}"
    if rule.several:
        return f"{one_value}, or a list of several"
    return ", ".join([one_value, *(f"`{word}`" for word in rule.words)])


def readable_number(number: float) -> str:
    """A limit with commas between its thousands, and without a needless ".0"."""
    return f"{number:,.15g}"


def with_page(text: str, page: str) -> str:
    """`text`, and then the page of the manual that says more, if there is one."""
    if not page:
        return text
    return f"{text} See docs/{page}.".lstrip()


def with_link(text: str, page: str) -> str:
    """`text`, and then a Markdown link to the page that says more, if there is one."""
    if not page:
        return text
    file_name = page.partition("#")[0]
    return f"{text} See [{file_name}]({page}).".lstrip()


def wrapped(text: str, indent: str = "") -> str:
    """`text` in lines that fit a terminal. A path or an option is never split at its hyphens."""
    return textwrap.fill(
        text,
        TERMINAL_COLUMNS,
        initial_indent=indent,
        subsequent_indent=indent,
        break_on_hyphens=False,
    )


JOBS = {
    "Train": [train, blend, tune, embed],
    "Use a model": [predict, export, explain],
    "Judge and improve it": [report, evaluate, compare, mistakes, suggest, runs],
    "Enter a Kaggle competition": [kaggle, bundle],
    "Look things up": [settings, doctor],
}


class CommandsByJob(click.Group):
    """A group whose help lists its commands under the headings of `JOBS`."""

    def format_commands(self, context: click.Context, formatter: click.HelpFormatter) -> None:
        """Write a section for each job."""
        for job, commands in JOBS.items():
            with formatter.section(job):
                formatter.write_dl(
                    [(f"{one.name:<8}", one.get_short_help_str(70)) for one in commands]
                )


@click.group(
    cls=CommandsByJob,
    commands=[one for commands in JOBS.values() for one in commands],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="quora-han")
def quora_han() -> None:
    """Train a Hierarchical Attention Network on Quora's insincere questions, or any texts."""


def exit_code_of(command: click.Command, watchdog: Watchdog) -> int:
    """Run a command, and turn any failure into one line on stderr.

    Set QUORA_HAN_DEBUG=1 to see the traceback of an unexpected failure.
    """
    configure_process()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Clean up as after Ctrl-C.
    try:
        return command.main(standalone_mode=False, obj=watchdog) or 0
    except click.ClickException as error:
        error.show()
        return error.exit_code
    except InputError as error:
        return failed(str(error), EXIT_USER_FAULT)
    except RunError as error:
        return failed(str(error))
    except (click.Abort, KeyboardInterrupt):
        return failed("interrupted.")
    except OSError as error:
        return failed(f"{error.filename or 'input/output'}: {error.strerror or error}.")
    except ModuleNotFoundError as error:
        return failed(f"this needs {error.name}. For the full install, run `pip install .`.")
    except Exception as error:
        if os.environ.get("QUORA_HAN_DEBUG"):
            raise
        return failed(f"{error!r}. Set QUORA_HAN_DEBUG=1 to see where.")


def failed(message: str, exit_code: int = EXIT_FAILURE) -> int:
    """Print an error, and return the exit code."""
    click.echo(printable(f"error: {message}"), err=True)
    return exit_code


def main() -> NoReturn:
    """The entry point of `quora-han` and of `python -m quora_han`."""
    watchdog = Watchdog()
    watchdog.exit(exit_code_of(quora_han, watchdog))
