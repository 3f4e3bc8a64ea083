"""Texts in the forms that learners read.

- A network reads an `EmbeddedCorpus`, one `Batch` at a time.
- The linear model reads `HashedWords`.
- A transformer reads `PackedStrings`.
- A layer on a frozen encoder reads `encodings`.

These forms have an entry for each text. A pair's two texts follow each other.
`row_features.py` has what the linear models make of a whole row.

Each form is made once, for all the members that ask for it with the same rules. An exported model
makes its features here too, so this module needs only numpy.
"""

from array import array
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import reduce, wraps
from itertools import repeat
from typing import Any, NamedTuple, TypeVar
from zlib import crc32

import numpy as np

from quora_han.core.ragged import offsets_of, ragged_take, segment_ids
from quora_han.core.settings import ENCODER_VECTORS, Member, MemberSettings
from quora_han.data.corpus import Corpus, build_corpus
from quora_han.data.prose import SENTENCE_BREAK
from quora_han.data.rows import Rows, text_numbers
from quora_han.data.text_rules import UNSPACED_SCRIPT, TextRules, edited
from quora_han.data.vector_lookup import (
    VectorRecipe,
    VectorSource,
    WordVectors,
    spellings,
    vocabulary_vectors,
)
from quora_han.models.sentence_encoder import EncoderChoice, SentenceEncoder

# How many figures `BatchMaker.counts` gives for each text.
COUNT_FEATURES = 5
# They are scaled by constants, so that nothing about them is fitted to the data.
TYPICAL_TOKENS = 12
SHARE_SCALE = 4
# The correction of a tuned word's vector is scaled down by this. Adam moves a rare word's code as
# fast as any other weight, so at full scale the codes would learn the labels by heart.
CORRECTION_SCALE = 0.02

# The lengths of a word's n-grams, in bytes, counting a space on either side of the word.
GRAM_SIZES = (2, 3, 4, 5)
# Only this many of a word's first bytes give n-grams.
GRAM_WORD_LENGTH = 30
# In a script without spaces, a token is a whole clause. These n-grams, in characters, stand in
# for its short words.
UNSPACED_GRAM_SIZES = (1, 2, 3)
# A pair's hash is its first word's hash times this, plus its second's. It is a prime near
# 2**32 over the golden ratio, the usual multiplier for scattering hashes.
PAIR_MULTIPLIER = np.uint32(0x9E3779B1)
# What stands for the hash of the word before a document's first.
START_HASH = 1

# A transformer's text is first cut to this many characters for each token that it may have.
# Otherwise a huge text would be tokenised in full, only to be truncated.
LONGEST_TOKEN = 50

Form = TypeVar("Form")


def shared(make: Callable[..., Form]) -> Callable[..., Form]:
    """Decorate `make(texts, *arguments)`, so that its results are cached in `texts.made`."""

    @wraps(make)
    def cached(texts: "Texts", *arguments: Hashable) -> Form:
        key = make, arguments
        if key not in texts.made:
            texts.made[key] = make(texts, *arguments)
        return texts.made[key]

    return cached


@dataclass
class Texts:
    """Some rows, the members that will read them, and the forms made of their texts so far."""

    rows: Rows
    members: Collection[Member]
    vector_source: Callable[[str], VectorSource]  # Opens a set of word vectors by its name.
    open_encoder: Callable[[EncoderChoice], SentenceEncoder]
    made: dict[Hashable, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.strings = self.rows.every_text()

    def blank_rows(self) -> np.ndarray:
        """For each row, whether the members have nothing to go by: no word, and no side column."""
        if self.rows.side:
            return np.zeros(len(self.rows), bool)
        return np.logical_and.reduce(self.wordless().reshape(len(self.rows), -1), axis=1)

    @shared
    def corpus(self, rules: TextRules) -> Corpus:
        """The texts as sentences of token ids."""
        return build_corpus(self.strings, rules)

    def wordless(self) -> np.ndarray:
        """For each text, whether no member finds a word in it. Such a text holds only token 0."""
        corpora = [self.corpus(rules) for rules in set(map(TextRules.of, self.members))]
        first_tokens = [corpus.tokens[corpus.token_offsets()[:-1]] for corpus in corpora]
        return ~np.any(first_tokens, axis=0)

    @shared
    def vector_set(self, name: str) -> WordVectors:
        """One set's vectors for the words of every member, so that its file is read only once."""
        corpora = [self.corpus(TextRules.of(member)) for member in self.members]
        words = (word for corpus in corpora for word in corpus.vocabulary)
        tokens = spellings(words, any(member.case_fallback for member in self.members))
        return WordVectors(self.vector_source(name), tokens)

    @shared
    def encoded_words(self, rules: TextRules, choice: EncoderChoice) -> WordVectors:
        """The encoder's vector for each word. It knows them all, so no other spelling is tried."""
        return WordVectors(self.open_encoder(choice).word_vectors, self.corpus(rules).vocabulary)

    def embedded(self, member: Member) -> "EmbeddedCorpus":
        """The member's corpus, with a vector for each word of its vocabulary."""
        return self.embedded_by(TextRules.of(member), VectorRecipe.of(member), word_encoder(member))

    @shared
    def embedded_by(
        self, rules: TextRules, recipe: VectorRecipe, encoder: EncoderChoice | None
    ) -> "EmbeddedCorpus":
        """`embedded`, from only those settings that matter to it, so that members can share it."""
        corpus = self.corpus(rules)
        words = corpus.vocabulary
        vector_sets = [
            self.encoded_words(rules, encoder)
            if encoder and name == ENCODER_VECTORS
            else self.vector_set(name)
            for name in recipe.names
        ]
        vectors, known = vocabulary_vectors(words, recipe, vector_sets)
        capitals = [(word[:1].isupper(), word.isupper() and len(word) > 1) for word in words]
        return EmbeddedCorpus(corpus, vectors, known, np.array(capitals), self.rows.texts_per_row)


def word_encoder(member: MemberSettings) -> EncoderChoice | None:
    """The encoder that gives a network its word vectors, if one does.

    Training pins its revision. Without that, `encoder` is the name of a user's own vector file.
    """
    is_encoded = ENCODER_VECTORS in member.vectors and member.encoder_revision
    return EncoderChoice.of(member) if is_encoded else None


def stored_sets(member: MemberSettings) -> list[str]:
    """The names of a network's vector sets that are files or stores."""
    return [name for name in member.vectors if name != ENCODER_VECTORS or not word_encoder(member)]


@dataclass
class EmbeddedCorpus:
    """What a network reads: a corpus, and arrays with a row for each word of its vocabulary."""

    corpus: Corpus
    vectors: np.ndarray  # (words, dim)
    known: np.ndarray  # (words,): whether any vector set has the word.
    capitals: np.ndarray  # (words, 2): whether it is capitalised, and whether it is all upper case.
    texts_per_row: int = 1

    def documents_of(self, rows: np.ndarray) -> np.ndarray:
        """The numbers in the corpus of these rows' texts."""
        return text_numbers(rows, self.texts_per_row)

    def by_row(self, values: np.ndarray) -> np.ndarray:
        """A value for each text of the corpus, as (rows, texts_per_row)."""
        return values.reshape(-1, self.texts_per_row)


class Batch(NamedTuple):
    """Some documents without padding: their tokens end to end, and lengths that divide them up."""

    vectors: np.ndarray  # (distinct words, dim)
    tuned_rows: np.ndarray  # (distinct words,): the word's row in the trainable correction, or 0.
    words: np.ndarray  # (tokens,): the token's row in `vectors`.
    sentences: np.ndarray  # (sentences,): the number of tokens in the sentence.
    documents: np.ndarray  # (documents,): the number of sentences in the document.
    texts: np.ndarray  # (documents,): the number of tokens in the document.
    counts: np.ndarray  # (documents, COUNT_FEATURES)


class BatchMaker:
    """Cuts batches from a corpus. The vectors of `tuned_words` get a trainable correction."""

    def __init__(self, features: EmbeddedCorpus, tuned_words: Sequence[str] = ()) -> None:
        self.features = features
        words = features.corpus.vocabulary
        row_of = {word: row for row, word in enumerate(tuned_words, start=1)}
        self.tuned_rows = np.fromiter(map(row_of.get, words, repeat(0)), int, len(words))

    def __call__(self, rows: np.ndarray) -> Batch:
        """The batch of these rows, each of which is one document or a pair of them."""
        tokens, sentences, documents = self.features.corpus.select(self.features.documents_of(rows))
        distinct, words = np.unique(tokens, return_inverse=True)
        first_sentences = np.cumsum(documents) - documents
        texts = np.add.reduceat(sentences, first_sentences)
        return Batch(
            vectors=self.features.vectors[distinct],
            tuned_rows=self.tuned_rows[distinct],
            words=words,
            sentences=sentences,
            documents=documents,
            texts=texts,
            counts=self.counts(tokens, texts, documents),
        )

    def counts(self, tokens: np.ndarray, texts: np.ndarray, documents: np.ndarray) -> np.ndarray:
        """The count features (documents, COUNT_FEATURES), from lengths as they are in `Batch`.

        They are the logarithms of the numbers of tokens and sentences, and the shares of the
        tokens that are capitalised, that are all upper case, and that repeat an earlier one.
        """
        document_of = segment_ids(texts)
        is_capitalised, is_upper_case = self.features.capitals[tokens].T
        capitalised = np.bincount(document_of, is_capitalised)
        upper_case = np.bincount(document_of, is_upper_case)

        # Each (document, word) becomes one number. Once sorted, a repeat equals its predecessor.
        vocabulary_size = len(self.tuned_rows)
        pairs = np.sort(document_of * vocabulary_size + tokens)
        repeated = np.bincount(pairs // vocabulary_size, np.diff(pairs, prepend=-1) == 0)

        lengths = [np.log(texts / TYPICAL_TOKENS), np.log(documents)]
        shares = [SHARE_SCALE * count / texts for count in (capitalised, upper_case, repeated)]
        return np.stack(lengths + shares, axis=1).astype(np.float32)


@dataclass
class HashedWords:
    """What the linear model reads: a corpus, and CRC-32 hashes of its words and their n-grams.

    A hash is the same in every corpus, so a fitted model needs no vocabulary.
    """

    corpus: Corpus
    words: np.ndarray  # (words,): the hash of each word of the vocabulary, in lower case.
    grams: np.ndarray  # The hashes of each word's character n-grams, end to end.
    gram_offsets: np.ndarray  # (words + 1,): where each word's part of `grams` starts.
    # (documents, figures), all 0 or more: a pair's likeness, or a text's size. Usually none.
    figures: np.ndarray | None = None

    def select(self, documents: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The documents' token ids, the offsets at which documents start, and hashes (tokens, 2).

        A token's two hashes are its word's, and that of its pair with the word before it.
        """
        places, lengths = ragged_take(self.corpus.token_offsets(), documents)
        tokens = self.corpus.tokens[places]
        offsets = offsets_of(lengths)
        words = self.words[tokens]
        previous = np.roll(words, 1)
        previous[offsets[:-1]] = START_HASH
        pairs = previous * PAIR_MULTIPLIER + words
        return tokens, offsets, np.stack([words, pairs], axis=1)


@shared
def hashed_words(texts: Texts, rules: TextRules) -> HashedWords:
    """Tokenise the texts, and hash each distinct word and its character n-grams."""
    corpus = texts.corpus(rules)
    # The spaces let an n-gram tell the start and the end of a word from its middle.
    spaced_words = [f" {word.lower()} ".encode(errors="replace") for word in corpus.vocabulary]
    grams = array("I")
    gram_offsets = [0]
    for word, spaced in zip(corpus.vocabulary, spaced_words, strict=True):
        if rules.prose and UNSPACED_SCRIPT.search(word):
            for size in UNSPACED_GRAM_SIZES:
                pieces = [word[start : start + size] for start in range(len(word))]
                grams.extend([crc32(piece.encode(errors="replace")) for piece in pieces])
        for size in GRAM_SIZES:
            starts = range(min(len(spaced), GRAM_WORD_LENGTH) - size + 1)
            grams.extend([crc32(spaced[start : start + size]) for start in starts])
        gram_offsets.append(len(grams))
    words = np.array(list(map(crc32, spaced_words)), np.uint32)
    return HashedWords(corpus, words, np.array(grams), np.array(gram_offsets))


def columns_of(hashes: np.ndarray, features: np.ndarray) -> np.ndarray:
    """The place of each hash among the sorted hashes `features`, or -1, as a flat array."""
    distinct, inverse = np.unique(hashes, return_inverse=True)
    first = np.searchsorted(features, distinct, side="left")
    after = np.searchsorted(features, distinct, side="right")
    columns = np.where(after > first, first, -1).astype(np.int32)
    return columns[inverse].ravel()


@dataclass
class PackedStrings:
    """What a transformer reads, since it brings its own tokeniser: the texts, in one array."""

    content: np.ndarray  # The UTF-8 bytes of all the texts, end to end.
    offsets: np.ndarray  # (texts + 1,): where each text starts in `content`.
    texts_per_row: int = 1

    def take(self, rows: np.ndarray, most_chars: int) -> list[tuple[str, ...]]:
        """Each of these rows' text, or its two texts, of up to so many characters each."""
        numbers = text_numbers(rows, self.texts_per_row)
        spans = zip(self.offsets[numbers].tolist(), self.offsets[numbers + 1].tolist(), strict=True)
        texts = [self.content[start:end].tobytes().decode()[:most_chars] for start, end in spans]
        starts = range(0, len(texts), self.texts_per_row)
        return [tuple(texts[start : start + self.texts_per_row]) for start in starts]


def plain_strings(strings: list[str], rules: TextRules) -> Iterator[str]:
    """The texts with single spaces. Under `prose`, HTML entities and markup become plain text."""
    editors = rules.editors(sentences=False)
    for text in strings:
        plain = reduce(edited, editors, text).replace(SENTENCE_BREAK, " ")
        # Encoding replaces any lone surrogate, which a tokeniser would refuse.
        yield " ".join(plain.split()).encode(errors="replace").decode()


@shared
def encodings(texts: Texts, rules: TextRules, choice: EncoderChoice) -> np.ndarray:
    """What a frozen encoder makes of each of the `plain_strings`, as (texts, width)."""
    return texts.open_encoder(choice).encode(list(plain_strings(texts.strings, rules)))


@shared
def packed_strings(texts: Texts, rules: TextRules) -> PackedStrings:
    """The `plain_strings`, in one array."""
    encoded = [text.encode() for text in plain_strings(texts.strings, rules)]
    lengths = np.array(list(map(len, encoded)), np.int64)
    # One byte is added, because workers map the array from a file and an empty one cannot be.
    content = np.frombuffer(b"".join([*encoded, b" "]), np.uint8)
    return PackedStrings(content, offsets_of(lengths), texts.rows.texts_per_row)
