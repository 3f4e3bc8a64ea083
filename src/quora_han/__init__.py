"""A Hierarchical Attention Network pipeline for Quora's insincere questions.

Names load on first use, so that importing the package, and `--help`, stay quick.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

# Type checkers and editors read these imports. At run time, `__getattr__` stands in for them.
if TYPE_CHECKING:
    from quora_han.analysis.comparison import compare
    from quora_han.analysis.evaluation import evaluate
    from quora_han.analysis.explain import explain
    from quora_han.analysis.mistakes import explain_mistakes
    from quora_han.analysis.notebooks import answer_table, question_table, start_notebook
    from quora_han.analysis.report import write_report
    from quora_han.classifier import HANClassifier
    from quora_han.core.config import load_settings
    from quora_han.core.errors import InputError, RunError
    from quora_han.core.plugins import add_loss, add_network, add_text_rule, load_plugin
    from quora_han.core.settings import Settings
    from quora_han.regressor import HANRegressor
    from quora_han.serving.model import load_model
    from quora_han.training.export import export_model
    from quora_han.training.local import train
    from quora_han.training.run import Run, load_run

# The module that defines each public name.
HOMES = {
    "HANClassifier": "classifier",
    "HANRegressor": "regressor",
    "InputError": "core.errors",
    "Run": "training.run",
    "RunError": "core.errors",
    "Settings": "core.settings",
    "add_loss": "core.plugins",
    "add_network": "core.plugins",
    "add_text_rule": "core.plugins",
    "answer_table": "analysis.notebooks",
    "compare": "analysis.comparison",
    "evaluate": "analysis.evaluation",
    "explain": "analysis.explain",
    "explain_mistakes": "analysis.mistakes",
    "export_model": "training.export",
    "load_model": "serving.model",
    "load_plugin": "core.plugins",
    "load_run": "training.run",
    "load_settings": "core.config",
    "question_table": "analysis.notebooks",
    "start_notebook": "analysis.notebooks",
    "train": "training.local",
    "write_report": "analysis.report",
}
__all__ = [
    "HANClassifier",
    "HANRegressor",
    "InputError",
    "Run",
    "RunError",
    "Settings",
    "add_loss",
    "add_network",
    "add_text_rule",
    "answer_table",
    "compare",
    "evaluate",
    "explain",
    "explain_mistakes",
    "export_model",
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
    """Import a public name's module when the name is asked for."""
    if name not in HOMES:
        raise AttributeError(f"module 'quora_han' has no attribute {name!r}")
    return getattr(import_module(f"quora_han.{HOMES[name]}"), name)


def __dir__() -> list[str]:
    """The public names, for tab completion."""
    return __all__
