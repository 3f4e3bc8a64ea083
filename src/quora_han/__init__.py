"""A Hierarchical Attention Network pipeline for Quora's insincere questions.

Names load on first use, so that importing the package, and `--help`, stay quick.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from quora_han.base.errors import InputError, RunError
    from quora_han.config.load import load_settings
    from quora_han.config.settings import Settings
    from quora_han.pipeline.run import Run, load_run
    from quora_han.pipeline.train import train

HOMES = {
    "InputError": "base.errors",
    "Run": "pipeline.run",
    "RunError": "base.errors",
    "Settings": "config.settings",
    "load_run": "pipeline.run",
    "load_settings": "config.load",
    "train": "pipeline.train",
}
__all__ = ["InputError", "Run", "RunError", "Settings", "load_run", "load_settings", "train"]


def __getattr__(name: str) -> Any:
    if name not in HOMES:
        raise AttributeError(f"module 'quora_han' has no attribute {name!r}")
    return getattr(import_module(f"quora_han.{HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
