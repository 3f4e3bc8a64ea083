"""Running a plug-in's file, and carrying what it added to the workers."""

import pickle
import runpy
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path

import cloudpickle

from quora_han.base.errors import InputError
from quora_han.plugins.adding import add_part
from quora_han.settings.catalog import ADDED_PARTS


def load_plugin(path: Path | str) -> None:
    """Run a Python file that adds networks, losses or text rules. Load only what you trust."""
    path, before = Path(path), added_parts()
    if not path.is_file():
        raise InputError(f"{path}: no such file. Check the path of the plug-in.")
    try:
        runpy.run_path(str(path), run_name="quora_han_plugin")
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == str(path)]
        line = lines[-1] if lines else getattr(error, "lineno", None) or 1
        cause = error if isinstance(error, InputError) else f"{error!r:.300}. Mend the plug-in."
        raise InputError(f"{path}, line {line}: {cause}") from None
    if added_parts() == before:
        raise InputError(
            f"{path}: adds nothing. Decorate a function with quora_han.add_network, add_loss or "
            "add_text_rule, outside any `if __name__` block."
        )


def added_parts() -> list[tuple[str, str, Callable]]:
    return [
        (key, name, part.function) for key in ADDED_PARTS for name, part in ADDED_PARTS[key].items()
    ]


def plugins_for_workers() -> Callable[[], None]:
    """A call that adds this process's parts to another, which need not have their files."""
    try:
        return partial(restore_parts, cloudpickle.dumps(added_parts()))
    except (TypeError, pickle.PicklingError) as error:
        raise InputError(
            f"A plug-in cannot be sent to the workers ({error}). Make that object inside its "
            "function, or pass --workers 1."
        ) from None


def restore_parts(packed: bytes) -> None:
    for part in pickle.loads(packed):
        add_part(*part)
