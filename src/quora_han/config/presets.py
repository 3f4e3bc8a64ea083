"""The named starting points, and how `auto` settings follow the size of the data."""

import math
from dataclasses import replace
from typing import Any

from quora_han.config.settings import Settings

BETTER_TEXT = {"punctuation": True, "normalize": True}
BETTER_NETWORK = BETTER_TEXT | {
    "case_fallback": True,
    "count_features": True,
    "spatial_dropout": "auto",
    "epochs": "auto",
    "batch_size": "auto",
    "learning_rate": 0.003,
    "schedule": "one_cycle",
    "positive_weight": 1.0,
}
STANDARD = BETTER_NETWORK | {
    "units": 64,
    "attention_units": 64,
    "attention_activation": "tanh",
    "pooling": "attention+max",
    "cnn": "document",
    "cnn_widths": (1, 2),
    "cnn_filters": 128,
    "dropout": 0.2,
}
BILSTM = BETTER_NETWORK | {
    "model": "flat",
    "cell": "lstm",
    "units": 128,
    "cnn": "none",
    "cnn_filters": 128,
    "dropout": 0.0,
}
TFIDF = BETTER_TEXT | {"model": "linear", "linear_c": 2.0, "positive_weight": 1.0}
ENSEMBLE = STANDARD | {
    "vectors": ("auto", "paragram?"),
    "vector_weights": (0.7, 0.3),
    "members": [
        {"name": "han"},
        {"name": "tfidf"} | TFIDF,
        {"name": "bilstm", "seeds": "auto"} | BILSTM,
        {"name": "han-lstm", "seeds": "auto", "cell": "lstm"},
        {"name": "bigru", "seeds": "auto"} | BILSTM | {"cell": "gru", "units": 96},
    ],
}
PRESETS: dict[str, dict[str, Any]] = {
    "han": {},
    "standard": STANDARD,
    "ensemble": ENSEMBLE,
    "bilstm": BILSTM,
    "tfidf": TFIDF,
}

SMALL_ROWS, LARGE_ROWS = 24_000, 1_000_000
ROWS_FOR_A_SEED, MOST_SEEDS = 125_000, 8


def scaled_to(settings: Settings, rows: int) -> Settings:
    """Fill in the `auto` settings for a model that trains on `rows` rows.

    They move with the logarithm of the rows, from what we measured to be best at `SMALL_ROWS` to
    the contest winners' range at `LARGE_ROWS`. Seeds grow so as to fill the contest's two hours.
    """
    size = min(max(math.log(rows / SMALL_ROWS) / math.log(LARGE_ROWS / SMALL_ROWS), -1), 1)
    chosen: dict[str, Any] = {
        "epochs": round(4 - 4 * min(size, 0)),
        "batch_size": 2 ** round(7 + 2 * size),
        "spatial_dropout": round(0.2 - 0.1 * max(size, 0), 2),
        "seeds": min(max(rows // ROWS_FOR_A_SEED, 1), MOST_SEEDS),
    }
    automatic = {key: value for key, value in chosen.items() if getattr(settings, key) == "auto"}
    return replace(settings, **automatic)
