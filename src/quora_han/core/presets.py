"""The named starting points. Each lists where it differs from the defaults of `Settings`.

The presets that start from outside weights, which the Quora contest bars.
"""

from typing import Any

BETTER_BASICS = {"punctuation": True, "normalize": True, "prose": True, "threshold": "smooth"}
BETTER_BASICS |= {"max_words": "auto", "max_sentences": "auto"}
BETTER_NETWORK = BETTER_BASICS | {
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
TFIDF = BETTER_BASICS | {"model": "linear", "linear_c": "auto", "positive_weight": 1.0}
ENSEMBLE = STANDARD | {
    "vectors": ("auto", "paragram?"),
    "vector_weights": (0.7, 0.3),
    "vector_merge": "scaled",
    "members": [
        {"name": "han"},
        {"name": "tfidf"} | TFIDF,
        {"name": "bilstm", "seeds": "auto"} | BILSTM,
        {"name": "han-lstm", "seeds": "auto", "cell": "lstm"},
        {"name": "bigru", "seeds": "auto"} | BILSTM | {"cell": "gru", "units": 96},
    ],
}
TRANSFORMER = BETTER_BASICS | {
    "model": "transformer",
    "epochs": "auto",
    "batch_size": "auto",
    "learning_rate": 0.0001,
    "schedule": "one_cycle",
    "dropout": 0.0,
    "positive_weight": 1.0,
}
# As a teacher, the transformer has seven tenths of the say.
LEADING_TEACHER = TRANSFORMER | {"name": "transformer", "teaching_weight": 7.0}
BEST = ENSEMBLE | {
    "members": [
        LEADING_TEACHER,
        {"name": "han"},
        {"name": "tfidf"} | TFIDF,
        {"name": "bilstm"} | BILSTM,
    ]
}
DISTILLED = STANDARD | {
    "members": [
        {"name": "han", "teacher": ("transformer", "first-han")},
        LEADING_TEACHER | {"in_blend": False},
        {"name": "first-han", "teaching_weight": 3.0, "in_blend": False},
    ]
}

PRESETS: dict[str, dict[str, Any]] = {
    "han": {},
    "standard": STANDARD,
    "ensemble": ENSEMBLE,
    "bilstm": BILSTM,
    "tfidf": TFIDF,
    "transformer": TRANSFORMER,
    "best": BEST,
    "distilled": DISTILLED,
}
