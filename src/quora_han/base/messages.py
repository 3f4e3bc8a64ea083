"""Users' values in messages."""


def brief_repr(value: str) -> str:
    """A value from a file, short and safe enough for a message."""
    return repr(value if len(value) <= 60 else value[:60] + "...")
