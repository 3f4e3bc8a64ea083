"""The script that a good engineer would write for a contest, scored on a run's own folds.

It fits a linear model on TF-IDF, another on a frozen encoder, and a third on any side columns. Each
penalty is the best of three on a fifth of the training rows. It uses nothing of this package.
"""

from collections.abc import Callable

import numpy as np
import pandas as pd
from scipy import sparse, stats
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import log_loss, mean_squared_error
from sklearn.preprocessing import QuantileTransformer

from benchmarks.script_peer import BareEncoder, tfidf

PENALTIES = (0.03, 0.3, 3)

# Makes every row's features, having been fitted on the masked rows.
Features = Callable[[np.ndarray], np.ndarray]


def compared(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """A pair's product, difference and cosine."""
    product = sparse.csr_matrix(first).multiply(second)
    return sparse.hstack([product, abs(first - second), product.sum(axis=1)]).tocsr()


def feature_makers(texts: list[pd.Series], side: pd.DataFrame) -> dict[str, Features]:
    """By variant. `texts` is one column, or the two of a pair."""
    encode = BareEncoder(threads=1)  # More would only spin, where the machine is busy.
    encodings = [encode(column.tolist()) for column in texts]

    def of_words(fitted: np.ndarray) -> np.ndarray:
        words = tfidf().fit(pd.concat([column[fitted] for column in texts]))
        matrices = list(map(words.transform, texts))
        return compared(*matrices) if len(texts) > 1 else matrices[0]

    def of_encoder(fitted: np.ndarray) -> np.ndarray:
        return compared(*encodings).toarray() if len(texts) > 1 else encodings[0]

    def of_side(fitted: np.ndarray) -> np.ndarray:
        numbers = side.assign(length=texts[0].str.len())
        return QuantileTransformer().fit(numbers[fitted]).transform(numbers)

    return {"TF-IDF": of_words, "Frozen": of_encoder} | ({} if side.empty else {"Side": of_side})


def answers(features: np.ndarray, labels: np.ndarray, fitted: np.ndarray) -> np.ndarray:
    """The other rows' estimates, or their probabilities for each class, as (rows, outputs)."""
    is_regression = labels.dtype == float

    def predicted(penalty: float, on: np.ndarray, rows: np.ndarray) -> np.ndarray:
        if is_regression:
            return (
                Ridge(10 * penalty).fit(features[on], labels[on]).predict(features[rows])[:, None]
            )
        model = LogisticRegression(C=1 / penalty, max_iter=300).fit(features[on], labels[on])
        return model.predict_proba(features[rows])

    rows = np.random.default_rng(0).permutation(np.flatnonzero(fitted))
    check, fit = np.split(rows, [len(rows) // 5])
    loss = mean_squared_error if is_regression else log_loss
    best = min(PENALTIES, key=lambda penalty: loss(labels[check], predicted(penalty, fit, check)))
    return predicted(best, rows, np.flatnonzero(~fitted))


def out_of_fold(
    texts: list[pd.Series], side: pd.DataFrame, labels: np.ndarray, folds: np.ndarray
) -> dict[str, np.ndarray]:
    """Each variant's answers for every row. "Both" is the mean of all the others."""
    order = stats.rankdata(folds, "ordinal") - 1
    variants = {}
    for name, make in feature_makers(texts, side).items():
        by_fold = [answers(make(folds != fold), labels, folds != fold) for fold in np.unique(folds)]
        variants[name] = np.concatenate(by_fold)[order]
    return variants | {"Both": np.mean(list(variants.values()), axis=0)}
