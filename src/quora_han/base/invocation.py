"""The command that is running, for the runs that it makes to record."""

from contextvars import ContextVar

# None in a user's own program, whose arguments are not ours to keep.
COMMAND: ContextVar[list[str] | None] = ContextVar("command", default=None)
