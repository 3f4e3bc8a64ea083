import re
from pathlib import Path

import quora_han

PACKAGE = Path(quora_han.__file__).parent
LAYERS = [
    *("base", "locations", "settings", "plugins", "text", "tasks", "tables", "vectors", "learners"),
    *("jobs", "serving", "runs", "export", "training", "kaggle", "analysis", "tuning"),
    *("classifier", "cli", "__main__"),
]


def test_each_layer_imports_only_itself_and_those_before_it():
    for module in set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"}:
        layer = LAYERS.index(module.relative_to(PACKAGE).parts[0].removesuffix(".py"))
        imported = re.findall(r"from quora_han\.(\w+)", module.read_text(encoding="utf-8"))
        assert set(imported) <= set(LAYERS[: layer + 1]), module


def test_nothing_outside_the_catalog_asks_which_model_it_has():
    for module in PACKAGE.rglob("*.py"):
        assert not re.search(r"\.model (==|!=|in )", module.read_text(encoding="utf-8")), module
