"""Words, pairs and character n-grams as CRC-32 hashes, so that a model needs no vocabulary."""

from array import array
from dataclasses import dataclass
from zlib import crc32

import numpy as np

from quora_han.base.ragged import offsets_of, ragged_take
from quora_han.learners.texts import Texts, shared
from quora_han.text.corpus import Corpus
from quora_han.text.rules import UNSPACED_SCRIPT, TextRules

GRAM_SIZES, GRAM_WORD_LENGTH = (2, 3, 4, 5), 30


def columns_of(hashes: np.ndarray, features: np.ndarray) -> np.ndarray:
    """Each hash's place among the sorted `features`, or -1."""
    distinct, inverse = np.unique(hashes, return_inverse=True)
    first, after = np.searchsorted(features, distinct), np.searchsorted(features, distinct, "right")
    return np.where(after > first, first, -1).astype(np.int32)[inverse].ravel()


@dataclass
class HashedWords:
    corpus: Corpus
    words: np.ndarray  # A hash for each word of the vocabulary.
    grams: np.ndarray  # The hashes of each word's character n-grams, end to end.
    gram_offsets: np.ndarray

    def select(self, documents: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The tokens, where each document starts, and two hashes a token: it, and its pair."""
        places, lengths = ragged_take(self.corpus.token_offsets(), documents)
        tokens, offsets = self.corpus.tokens[places], offsets_of(lengths)
        previous = np.roll(single := self.words[tokens], 1)
        previous[offsets[:-1]] = 1
        return tokens, offsets, np.stack([single, previous * np.uint32(0x9E3779B1) + single], 1)


@shared
def hashed_words(texts: Texts, rules: TextRules) -> HashedWords:
    corpus, grams, ends = texts.corpus(rules), array("I"), [0]
    spelled = [f" {word.lower()} ".encode(errors="replace") for word in corpus.vocabulary]
    for word, typed in zip(spelled, corpus.vocabulary, strict=True):
        if rules.prose and UNSPACED_SCRIPT.search(typed):  # A whole clause, of short words.
            pieces = (typed[at : at + size] for size in (1, 2, 3) for at in range(len(typed)))
            grams.extend(crc32(piece.encode(errors="replace")) for piece in pieces)
        for size in GRAM_SIZES:
            starts = range(min(len(word), GRAM_WORD_LENGTH) - size + 1)
            grams.extend([crc32(word[start : start + size]) for start in starts])
        ends.append(len(grams))
    words = np.array(list(map(crc32, spelled)), np.uint32)
    return HashedWords(corpus, words, np.array(grams), np.array(ends))
