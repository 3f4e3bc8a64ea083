"""A Hierarchical Attention Network pipeline for Quora's insincere questions.

Names load on first use, so that importing the package, and `--help`, stay quick.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from quora_han.analysis.comparison import compare
    from quora_han.analysis.explain.questions import explain, explain_mistakes
    from quora_han.analysis.notebooks import question_table, start_notebook
    from quora_han.analysis.report.page import write_report
    from quora_han.base.errors import InputError, RunError
    from quora_han.classifier import HANClassifier
    from quora_han.plugins.adding import add_loss, add_network, add_text_rule
    from quora_han.plugins.loading import load_plugin
    from quora_han.runs.run import Run, load_run
    from quora_han.serving.model import load_model
    from quora_han.settings.config import load_settings
    from quora_han.settings.settings import Settings
    from quora_han.training.local import train

HOMES = {
    "HANClassifier": "classifier",
    "InputError": "base.errors",
    "Run": "runs.run",
    "RunError": "base.errors",
    "Settings": "settings.settings",
    "add_loss": "plugins.adding",
    "add_network": "plugins.adding",
    "add_text_rule": "plugins.adding",
    "compare": "analysis.comparison",
    "explain": "analysis.explain.questions",
    "explain_mistakes": "analysis.explain.questions",
    "load_model": "serving.model",
    "load_plugin": "plugins.loading",
    "load_run": "runs.run",
    "load_settings": "settings.config",
    "question_table": "analysis.notebooks",
    "start_notebook": "analysis.notebooks",
    "train": "training.local",
    "write_report": "analysis.report.page",
}
__all__ = [
    "HANClassifier",
    "InputError",
    "Run",
    "RunError",
    "Settings",
    "add_loss",
    "add_network",
    "add_text_rule",
    "compare",
    "explain",
    "explain_mistakes",
    "load_model",
    "load_plugin",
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
