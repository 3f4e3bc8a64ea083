"""The linear models of every fold as one table, so that a text is looked up once."""

import numpy as np

from quora_han.learners.learner import Weights
from quora_han.serving.file import Parts


def linear_parts(models: list[Weights], kind: type) -> Parts:
    widths = [len(model["terms"]) + len(model["grams"]) + 1 for model in models]
    weights = [model["weights"].reshape(n, -1) for model, n in zip(models, widths, strict=True)]
    parts: Parts = {"bias.npy": np.stack([own[-1] for own in weights])}
    for block in ("terms", "grams"):
        features = np.unique(np.concatenate([model[block] for model in models]))
        table: np.ndarray = np.zeros((len(features), len(models), weights[0].shape[1] + 1), kind)
        for at, (model, own) in enumerate(zip(models, weights, strict=True)):
            start, idf = len(model["terms"]) * (block == "grams"), model[f"{block}_idf"][:, None]
            values = idf * np.hstack([own[start : start + len(idf)], idf])
            table[np.searchsorted(features, model[block]), at] = values
        parts |= {f"{block}.npy": features, f"{block}-table.npy": table}
    return parts
