"""A Hierarchical Attention Network pipeline for Quora's insincere questions.

Names load on first use, so that importing the package, and `--help`, stay quick.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from quora_han.base.errors import InputError, RunError
    from quora_han.classifier import HANClassifier
    from quora_han.config.load import load_settings
    from quora_han.config.settings import Settings
    from quora_han.explaining.questions import explain, explain_mistakes
    from quora_han.pipeline.run import Run, load_run
    from quora_han.pipeline.train import train
    from quora_han.report.comparison import compare
    from quora_han.report.notebooks import question_table, start_notebook
    from quora_han.report.page import write_report

HOMES = {
    "HANClassifier": "classifier",
    "InputError": "base.errors",
    "Run": "pipeline.run",
    "RunError": "base.errors",
    "Settings": "config.settings",
    "compare": "report.comparison",
    "explain": "explaining.questions",
    "explain_mistakes": "explaining.questions",
    "load_run": "pipeline.run",
    "load_settings": "config.load",
    "question_table": "report.notebooks",
    "start_notebook": "report.notebooks",
    "train": "pipeline.train",
    "write_report": "report.page",
}
__all__ = [
    "HANClassifier",
    "InputError",
    "Run",
    "RunError",
    "Settings",
    "compare",
    "explain",
    "explain_mistakes",
    "load_run",
    "load_settings",
    "question_table",
    "start_notebook",
    "train",
    "write_report",
]


def __getattr__(name: str) -> Any:
    if name not in HOMES:
        raise AttributeError(f"module 'quora_han' has no attribute {name!r}")
    return getattr(import_module(f"quora_han.{HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
