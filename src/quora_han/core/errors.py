"""The two kinds of failure that users see without a traceback, and helpers for messages.

A message names the file and the line, gives the cause, and ends with the remedy. Its wording may
depend on the caller: a command, a program or a notebook.
"""

import sys
from collections.abc import Sequence
from contextvars import ContextVar

BRIEF_CHARACTERS = 60
STEM_CHARACTERS = 56  # Leaves room for a number within the 64 characters of a member's name.

# The command line that is running. It is None in a user's own program, whose arguments we must
# not record.
COMMAND: ContextVar[list[str] | None] = ContextVar("command", default=None)


class RunError(Exception):
    """The work failed for a reason outside the user's input. The exit code is 1."""


class InputError(ValueError):
    """A fault in the user's files or options. The exit code is 2."""


def brief_repr(value: str) -> str:
    """A value from a file, short and safe enough for a message."""
    if len(value) > BRIEF_CHARACTERS:
        value = value[:BRIEF_CHARACTERS] + "..."
    return repr(value)


def brief_list(names: Sequence[str], most: int = 8) -> str:
    """The first `most` names, and a count of the rest: "a, b and 3 more"."""
    listed = ", ".join(names[:most])
    if len(names) > most:
        return f"{listed} and {len(names) - most} more"
    return listed


def counted(count: int, singular: str, plural: str = "") -> str:
    """A count with its noun, such as "1 row" or "2,000 rows". The usual plural adds an s."""
    return f"{count:,} {singular if count == 1 else plural or f'{singular}s'}"


def option_name(name: str) -> str:
    """A flag as this caller would write it: on the command line, or as an argument in Python."""
    return f"--{name}" if COMMAND.get() else f"{name}=True (--{name})"


def in_notebook() -> bool:
    """Whether this process is a notebook's kernel. It never imports IPython to find out."""
    if "IPython" not in sys.modules:
        return False
    return hasattr(sys.modules["IPython"].get_ipython(), "kernel")


def unused_name(stem: str, taken: set[str]) -> str:
    """The first of `stem`, `stem-2`, `stem-3` and so on that is not taken."""
    name = stem
    number = 1
    while name in taken:
        number += 1
        name = f"{stem[:STEM_CHARACTERS]}-{number}"
    return name
