import re
from pathlib import Path

import quora_han

PACKAGE = Path(quora_han.__file__).parent
TRAVELLING = ["base", "config", "data", "vectors", "model", "training", "pipeline"]


def test_travelling_code_imports_only_its_own_layer_and_those_before_it():
    for index, layer in enumerate(TRAVELLING):
        modules = list((PACKAGE / layer).glob("*.py"))
        assert modules
        for module in modules:
            text = module.read_text(encoding="utf-8")
            imported = set(re.findall(r"(?:from|import) quora_han\.?(\w*)", text))
            assert imported <= set(TRAVELLING[: index + 1]), module
