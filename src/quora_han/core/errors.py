"""The two kinds of failure that users see as a message, without a traceback.

Users' values in messages.

How we were called: by a command, or from a program or a notebook.

Names that must not collide.
"""

import sys
from collections.abc import Sequence
from contextvars import ContextVar


class RunError(Exception):
    """The work failed for a reason outside the user's input. The exit code is 1."""


class InputError(ValueError):
    """A fault in the user's files or options. The exit code is 2."""


def brief_repr(value: str) -> str:
    """A value from a file, short and safe enough for a message."""
    return repr(value if len(value) <= 60 else value[:60] + "...")


# None in a user's own program, whose arguments are not ours to keep.
COMMAND: ContextVar[list[str] | None] = ContextVar("command", default=None)


def option_name(name: str) -> str:
    """An option as this caller would write it."""
    return f"--{name}" if COMMAND.get() else f"{name}=True (--{name})"


def in_notebook() -> bool:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return hasattr(shell, "kernel")


def unused_name(stem: str, taken: set[str]) -> str:
    candidates = [stem, *(f"{stem[:56]}-{number}" for number in range(2, len(taken) + 3))]
    return next(name for name in candidates if name not in taken)


def brief_list(names: Sequence[str], most: int = 8) -> str:
    return ", ".join(names[:most]) + f" and {len(names) - most} more" * (len(names) > most)
