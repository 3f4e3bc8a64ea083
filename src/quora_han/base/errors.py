"""The two kinds of failure that users see as a message, without a traceback."""


class RunError(Exception):
    """The work failed for a reason outside the user's input. The exit code is 1."""


class InputError(ValueError):
    """A fault in the user's files or options. The exit code is 2."""
