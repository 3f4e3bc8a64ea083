"""The `quora-han` command, and how failures become messages and exit codes."""

import os
import signal
from typing import NoReturn

import click

from quora_han.cli.kaggle import bundle, kaggle
from quora_han.cli.runs import compare, evaluate, explain, export, mistakes, predict, report, runs
from quora_han.cli.training import blend, embed, train, tune
from quora_han.core.errors import InputError, RunError
from quora_han.core.logs import printable
from quora_han.core.process import configure_process
from quora_han.core.watchdog import Watchdog


@click.group(
    commands=[
        embed,
        train,
        predict,
        export,
        evaluate,
        explain,
        report,
        mistakes,
        runs,
        compare,
        blend,
        tune,
        bundle,
        kaggle,
    ],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="quora-han")
def quora_han() -> None:
    """Train a Hierarchical Attention Network on Quora's insincere questions, or any texts."""


def exit_code_of(command: click.Command, watchdog: Watchdog) -> int:
    """Run a command. Set QUORA_HAN_DEBUG=1 to see the traceback of an unexpected failure."""
    configure_process()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        return command.main(standalone_mode=False, obj=watchdog) or 0
    except click.ClickException as error:
        error.show()
        return error.exit_code
    except InputError as error:
        code, message = 2, str(error)
    except RunError as error:
        code, message = 1, str(error)
    except (click.Abort, KeyboardInterrupt):
        code, message = 1, "interrupted."
    except OSError as error:
        code, message = 1, f"{error.filename or 'input/output'}: {error.strerror or error}."
    except ModuleNotFoundError as error:
        code, message = 1, f"this needs {error.name}. For the full install, run `pip install .`."
    except Exception as error:
        if os.environ.get("QUORA_HAN_DEBUG"):
            raise
        code, message = 1, f"{error!r}. Set QUORA_HAN_DEBUG=1 to see where."
    click.echo(printable(f"error: {message}"), err=True)
    return code


def main() -> NoReturn:
    watchdog = Watchdog()
    watchdog.exit(exit_code_of(quora_han, watchdog))
