"""A batch without padding: its distinct vectors, and lengths that say what belongs where."""

from collections.abc import Sequence
from itertools import repeat
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from quora_han.base.ragged import owners_of

if TYPE_CHECKING:
    from quora_han.learners.texts import Embedded


COUNT_FEATURES = 5


class Batch(NamedTuple):
    vectors: np.ndarray  # (distinct words, dim)
    tuned_rows: np.ndarray  # Each distinct word's row in the trainable correction, or 0.
    words: np.ndarray  # Each token's row in `vectors`.
    sentences: np.ndarray  # The tokens in each sentence.
    documents: np.ndarray  # The sentences in each document.
    texts: np.ndarray  # The tokens in each document.
    counts: np.ndarray  # (documents, COUNT_FEATURES)


class BatchMaker:
    def __init__(self, features: "Embedded", tuned_words: Sequence[str] = ()) -> None:
        self.features, words = features, features.corpus.vocabulary
        rows = {word: row for row, word in enumerate(tuned_words, 1)}
        self.tuned_rows = np.fromiter(map(rows.get, words, repeat(0)), int, len(words))

    def __call__(self, rows: np.ndarray) -> Batch:
        tokens, sentences, documents = self.features.corpus.select(rows)
        distinct, words = np.unique(tokens, return_inverse=True)
        texts = np.add.reduceat(sentences, np.cumsum(documents) - documents)
        vectors, counts = self.features.vectors[distinct], self.counts(tokens, texts, documents)
        return Batch(vectors, self.tuned_rows[distinct], words, sentences, documents, texts, counts)

    def counts(self, tokens: np.ndarray, texts: np.ndarray, documents: np.ndarray) -> np.ndarray:
        """Length, sentences, and the shares of capitalised, shouted and repeated words."""
        size, owner = len(self.tuned_rows), owners_of(texts)
        capitals, shouts = (np.bincount(owner, trait) for trait in self.features.capitals[tokens].T)
        pairs = np.sort(owner * size + tokens)
        repeats = np.bincount(pairs // size, np.diff(pairs, prepend=-1) == 0)
        # The scales are constants, so nothing is fitted to the data.
        shares = [4 * amount / texts for amount in (capitals, shouts, repeats)]
        return np.stack([np.log(texts / 12), np.log(documents), *shares], axis=1).astype(np.float32)
