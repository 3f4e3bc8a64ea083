"""Texts in the forms that learners read. Each form is made once, for all members that share it.

A batch without padding: its distinct vectors, and lengths that say what belongs where.

Words, pairs and character n-grams as CRC-32 hashes, so that a model needs no vocabulary.

Texts as one array of bytes, for a learner that brings its own tokeniser.
"""

from array import array
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, field
from functools import reduce
from itertools import repeat
from typing import Any, NamedTuple, TypeVar
from zlib import crc32

import numpy as np

from quora_han.core.ragged import offsets_of, ragged_take, segment_ids
from quora_han.core.settings import Member
from quora_han.data.corpus import Corpus, build_corpus
from quora_han.data.prose import SENTENCE_BREAK
from quora_han.data.text_rules import UNSPACED_SCRIPT, TextRules, edited
from quora_han.data.vector_lookup import (
    VectorRecipe,
    VectorSource,
    WordVectors,
    spellings,
    vocabulary_vectors,
)

Shared = TypeVar("Shared")


def shared(make: Callable[..., Shared]) -> Callable[..., Shared]:
    def once(texts: "Texts", *arguments: Hashable) -> Shared:
        if (make, arguments) not in texts.made:
            texts.made[make, arguments] = make(texts, *arguments)
        return texts.made[make, arguments]

    return once


@dataclass
class EmbeddedCorpus:
    """A corpus, and a row about each word of its vocabulary."""

    corpus: Corpus
    vectors: np.ndarray
    known: np.ndarray  # Whether any vector set has the word.
    capitals: np.ndarray  # Whether it is capitalised, and whether it is all upper case.


@dataclass
class Texts:
    strings: list[str]
    members: Collection[Member]
    vector_source: Callable[[str], VectorSource]
    made: dict[Hashable, Any] = field(default_factory=dict)

    @shared
    def corpus(self, rules: TextRules) -> Corpus:
        return build_corpus(self.strings, rules)

    def wordless(self) -> np.ndarray:
        """Whether no member finds anything to read in each text."""
        corpora = map(self.corpus, set(map(TextRules.of, self.members)))
        return ~np.any([corpus.tokens[corpus.token_offsets()[:-1]] for corpus in corpora], axis=0)

    @shared
    def vector_set(self, name: str) -> WordVectors:
        """One pass over a set serves every member."""
        words = (word for m in self.members for word in self.corpus(TextRules.of(m)).vocabulary)
        tokens = spellings(words, any(member.case_fallback for member in self.members))
        return WordVectors(self.vector_source(name), tokens)

    @shared
    def embedded(self, rules: TextRules, recipe: VectorRecipe) -> EmbeddedCorpus:
        words, sets = self.corpus(rules).vocabulary, list(map(self.vector_set, recipe.names))
        capitals = np.array([(w[:1].isupper(), w.isupper() and len(w) > 1) for w in words])
        return EmbeddedCorpus(
            self.corpus(rules), *vocabulary_vectors(words, recipe, sets), capitals
        )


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
    def __init__(self, features: "EmbeddedCorpus", tuned_words: Sequence[str] = ()) -> None:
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
        size, owner = len(self.tuned_rows), segment_ids(texts)
        capitals, shouts = (np.bincount(owner, trait) for trait in self.features.capitals[tokens].T)
        pairs = np.sort(owner * size + tokens)
        repeats = np.bincount(pairs // size, np.diff(pairs, prepend=-1) == 0)
        # The scales are constants, so nothing is fitted to the data.
        shares = [4 * amount / texts for amount in (capitals, shouts, repeats)]
        return np.stack([np.log(texts / 12), np.log(documents), *shares], axis=1).astype(np.float32)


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


LONGEST_TOKEN = 50  # In characters. A huge text would be tokenised only to be cut.


@dataclass
class PackedStrings:
    content: np.ndarray
    offsets: np.ndarray

    def take(self, rows: np.ndarray) -> list[str]:
        spans = zip(self.offsets[rows].tolist(), self.offsets[rows + 1].tolist(), strict=True)
        return [self.content[start:end].tobytes().decode() for start, end in spans]


@shared
def packed_strings(texts: Texts, rules: TextRules) -> PackedStrings:
    """With entities and markup read, as an encoder's own training text had them."""
    editors = rules.editors(sentences=False)
    plain = (reduce(edited, editors, text).replace(SENTENCE_BREAK, " ") for text in texts.strings)
    encoded = [" ".join(text.split()).encode(errors="replace") for text in plain]
    lengths = np.array(list(map(len, encoded)), np.int64)
    # One byte more, since an empty array cannot be mapped.
    return PackedStrings(np.frombuffer(b"".join([*encoded, b" "]), np.uint8), offsets_of(lengths))
