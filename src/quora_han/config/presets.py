"""The named starting points, and how `auto` settings follow the size of the data."""

import math
from dataclasses import replace
from typing import Any

from quora_han.config.settings import Settings

BETTER_TEXT = {"punctuation": True, "normalize": True, "case_fallback": True}
PRESETS: dict[str, dict[str, Any]] = {
    "han": {},
    "standard": {},
    "ensemble": {},
    "bilstm": {},
    "tfidf": {"model": "linear"},
}

SMALL_ROWS, LARGE_ROWS = 24_000, 1_000_000


def scaled_to(settings: Settings, rows: int) -> Settings:
    """Fill in the `auto` settings for a model that trains on `rows` rows.

    Each moves with the logarithm of the rows, from what we measured to be best at `SMALL_ROWS`
    to the contest winners' range at `LARGE_ROWS`.
    """
    size = math.log(rows / SMALL_ROWS) / math.log(LARGE_ROWS / SMALL_ROWS)
    bounded = min(max(size, 0), 1)
    chosen: dict[str, Any] = {
        "epochs": round(6 - 2 * bounded),
        "batch_size": 2 ** round(7 + 2 * min(max(size, -1), 1)),
        "vector_dropout": round(0.3 - 0.2 * bounded, 2),
    }
    automatic = {key: value for key, value in chosen.items() if getattr(settings, key) == "auto"}
    return replace(settings, **automatic)
