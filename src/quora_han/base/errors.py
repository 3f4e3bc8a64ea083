"""The two kinds of failure that users see as a message, without a traceback."""


class RunError(Exception):
    """The work failed for a reason outside the user's input. The exit code is 1."""


class InputError(ValueError):
    """A fault in the user's files or options. The exit code is 2."""


def brief_repr(value: str) -> str:
    """A value from a file, short and safe enough for a message."""
    return repr(value if len(value) <= 60 else value[:60] + "...")
