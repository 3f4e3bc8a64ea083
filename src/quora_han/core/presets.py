"""The named starting points. Each lists where it differs from the defaults of `Settings`.

Those defaults are the `han` preset. `quick` and the last three presets start from a pretrained
encoder, which the Quora contest bars. `docs/scores.md` has the evidence for the values.
"""

from quora_han.core.files import Json
from quora_han.core.settings import SIDE_MODEL

# What every preset but `han` has.
BETTER_BASICS: Json = {
    "punctuation": True,
    "normalize": True,
    "prose": True,
    "threshold": "smooth",
    "max_words": "auto",
    "max_sentences": "auto",
}
# What every network over word vectors has, but for `han`.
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

# A HAN with max pooling beside attention, and an n-gram CNN.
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

# A flat BiLSTM in first place's style. It spells out `cnn` and `dropout`, because as a member of
# an ensemble it would inherit those of `STANDARD`.
BILSTM = BETTER_NETWORK | {
    "model": "flat",
    "cell": "lstm",
    "units": 128,
    "cnn": "none",
    "cnn_filters": 128,
    "dropout": 0.0,
}

# Logistic regression on words, word pairs and character n-grams.
TFIDF = BETTER_BASICS | {"model": "linear", "linear_c": "auto", "positive_weight": 1.0}

# A linear layer on a sentence encoder that is not trained.
FROZEN = TFIDF | {"model": "frozen"}

# Naive Bayes on the same features. It errs in other ways than `TFIDF`, and believes rare words.
BAYES = TFIDF | {"model": "bayes", "name": "bayes", "blend_weight": 0.2}

# The model of the side columns, which joins any run that has some.
SIDE: Json = {
    "model": SIDE_MODEL,
    "linear_c": "auto",
    "positive_weight": 1.0,
    "seeds": 1,
    "teacher": (),
    "in_blend": True,
}

# A good model in the first minute: it needs no word vectors, and trains no network.
# Where rows are too few to tell which member is better, it is nearly always the encoder.
QUICK = FROZEN | {
    "members": [
        {"name": "frozen", "blend_weight": 0.8},
        TFIDF | {"name": "tfidf", "blend_weight": 0.2},
    ]
}

# The best members come first, because a time budget cuts from the end.
ENSEMBLE = STANDARD | {
    "vectors": ("auto", "paragram?"),
    "vector_weights": (0.7, 0.3),
    "vector_merge": "scaled",
    "members": [
        {"name": "han"},
        TFIDF | {"name": "tfidf"},
        BILSTM | {"name": "bilstm", "seeds": "auto"},
        {"name": "han-lstm", "seeds": "auto", "cell": "lstm"},
        BILSTM | {"name": "bigru", "seeds": "auto", "cell": "gru", "units": 96},
    ],
}

# A pretrained encoder, fine-tuned.
TRANSFORMER = BETTER_BASICS | {
    "model": "transformer",
    "epochs": "auto",
    "batch_size": "auto",
    "learning_rate": 0.0001,
    "schedule": "one_cycle",
    "dropout": 0.0,
    "positive_weight": 1.0,
}
# As a teacher, the transformer weighs 7 against the 3 of the other members together.
LEADING_TEACHER = TRANSFORMER | {"name": "transformer", "teaching_weight": 7.0}

# The transformer, blended with the frozen encoder and the first three members of the ensemble.
BEST = ENSEMBLE | {
    "members": [
        LEADING_TEACHER,
        {"name": "han"},
        TFIDF | {"name": "tfidf"},
        FROZEN | {"name": "frozen"},
        BILSTM | {"name": "bilstm"},
    ]
}

# One HAN that predicts alone, after learning from a transformer and from another HAN.
DISTILLED = STANDARD | {
    "members": [
        {"name": "han", "teacher": ("transformer", "first-han")},
        LEADING_TEACHER | {"in_blend": False},
        {"name": "first-han", "teaching_weight": 3.0, "in_blend": False},
    ]
}

PRESETS: dict[str, Json] = {
    "han": {},
    "standard": STANDARD,
    "ensemble": ENSEMBLE,
    "bilstm": BILSTM,
    "tfidf": TFIDF,
    "quick": QUICK,
    "transformer": TRANSFORMER,
    "best": BEST,
    "distilled": DISTILLED,
}


def preset_layer(name: str, metric: str) -> Json:
    """A preset's values. Under log loss, naive Bayes joins a blend that has `TFIDF`.

    That metric pays for every further opinion. The others gain too little for its size.
    """
    preset = PRESETS[name]
    if metric != "log_loss" or "members" not in preset:
        return preset
    members = []
    for member in preset["members"]:
        members += [member, BAYES] if member.get("model") == "linear" else [member]
    return preset | {"members": members}
