"""The presets that start from outside weights, which the Quora contest bars."""

from quora_han.settings.presets import BETTER_BASICS, BILSTM, ENSEMBLE, STANDARD, TFIDF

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
