"""Settings as the text of a config file, for code that stays on the user's machine."""

import tomli_w

from quora_han.base.files import Json
from quora_han.settings.combine import config_text
from quora_han.settings.settings import Settings


def library_toml(values: Json) -> str:
    return tomli_w.dumps(values)


def stored_config(settings: Settings) -> str:
    return config_text(settings, library_toml)
