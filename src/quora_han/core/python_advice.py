"""Messages give their remedy as a command's options. A caller in Python is told how to type it."""

import inspect
import re
from collections.abc import Callable, Collection
from functools import wraps
from typing import ParamSpec, TypeVar

from quora_han.core.config import parse_overrides
from quora_han.core.errors import COMMAND, InputError

# The options that are short for one `--set`.
SETTING_OF_OPTION = {
    "text": "text_column",
    "pair": "pair_columns",
    "features": "feature_columns",
    "label": "label_column",
    "metric": "metric",
}
PARAMETER_OF_OPTION = {"input": "source"}  # Any other has the option's own name.
# An option, and the word after it. One in brackets has its form for Python before it already.
OPTION = re.compile(r"""(?<![\w-])--([a-z-]+)(?![\w)-])(?: ('[^']*'|\S*[^\s.;:)`]))?""")
LINKING_WORDS = {"and", "or", "to", "is", "must", "has", "takes", "leaves", "gave"}  # Not values.
HINT_START = " In Python: "

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def advises_in_python(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Decorate a public function, so that its errors also give their options as its arguments."""
    parameters = inspect.signature(function).parameters
    settings = parameters.get("settings")
    takes_keywords = settings is not None and settings.kind is settings.VAR_KEYWORD

    @wraps(function)
    def advising(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        try:
            return function(*args, **kwargs)
        except InputError as error:
            message = str(error)
            if not COMMAND.get() and HINT_START not in message:
                arguments = as_arguments(message, parameters, takes_keywords)
                if arguments:
                    error.args = (f"{message}{HINT_START}{'; '.join(arguments)}",)
            raise

    return advising


def as_arguments(message: str, parameters: Collection[str], takes_keywords: bool) -> list[str]:
    """How to pass the options that a message names, to a function with these parameters.

    It takes settings as keywords of its own, or else as one object.
    """
    arguments = []
    for option, word in OPTION.findall(message):
        value = "" if word in LINKING_WORDS else word.rstrip(",").strip("'")
        name = PARAMETER_OF_OPTION.get(option, option.replace("-", "_"))
        if option == "preset" and value and "settings" in parameters:
            arguments.append(f"settings=quora_han.load_settings({value!r})")
        elif option in ("set", *SETTING_OF_OPTION) and "settings" in parameters:
            pair = value if option == "set" else f"{SETTING_OF_OPTION[option]}={value or '...'}"
            if keyword := as_keyword(pair):
                whole = f"settings=quora_han.load_settings(..., {keyword})"
                arguments.append(keyword if takes_keywords else whole)
        elif name in parameters:
            arguments.append(f"{name}=...")
    return list(dict.fromkeys(arguments))


def as_keyword(pair: str) -> str:
    """`key=value` as Python writes it, or "" if it is not a setting with its value."""
    key, equals, text = pair.partition("=")
    if not equals:
        return ""
    if text == "...":
        return pair
    try:
        return f"{key}={parse_overrides([pair])[key]!r}"
    except InputError:  # The value is a placeholder.
        return f"{key}={text!r}"
