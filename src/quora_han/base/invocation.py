"""How we were called: by a command, or from a program or a notebook."""

import sys
from contextvars import ContextVar

# None in a user's own program, whose arguments are not ours to keep.
COMMAND: ContextVar[list[str] | None] = ContextVar("command", default=None)


def switch(name: str) -> str:
    """An option as this caller would write it."""
    return f"--{name}" if COMMAND.get() else f"{name}=True (--{name})"


def in_notebook() -> bool:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return hasattr(shell, "kernel")
