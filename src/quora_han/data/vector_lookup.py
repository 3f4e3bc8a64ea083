"""From a corpus's vocabulary to its own small matrix, out of one or several vector sets.

A run keeps no vectors. It keeps digests of those that it read, which the end of this file makes
and checks, so that the run can recognise its set wherever that is found later.
"""

import hashlib
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, TypedDict

import numpy as np

from quora_han.core.errors import InputError
from quora_han.core.settings import Member
from quora_han.data.vector_files import FoundVectors, VectorFile
from quora_han.data.vector_store import VectorStore, damaged_store

# Vectors are copied this many at a time, to bound the memory. Runs store digests that were taken
# over blocks of this size, so it must not change.
COPY_ROWS = 20_000
SAMPLED_WORDS = 200  # The most words in the sample by which a run recognises a set.
SAMPLED_WORDS_KEY = "witnesses"  # What run.json calls that sample.
# As a share of UNK's deviation. UNK is drawn anew for each store, and moves a little when words
# are added to the file.
UNK_TOLERANCE = 0.01

NUMBER = re.compile(r"(?P<whole>[\d,]+)(\.\d+)?")
MAX_ROUND_ZEROS = 6  # Any number from a million up is looked up as 1000000.
# The start of a link, a mention, an email address or a compound emoji. The group, where there is
# one, is the word that stands in for it.
SPECIAL_TOKEN = re.compile(r"(http)://|(@)\w|[^@]+@|([\u2190-\u2bff\U0001f000-\U0001faff]).")

VectorSource = VectorFile | VectorStore


class HasVectors(Protocol):
    """What words can be looked up in: a `VectorSource`, or an encoder."""

    @property
    def path(self) -> Path:
        """How a message names it."""

    def lookup(self, tokens: Sequence[str]) -> FoundVectors:
        """The vectors of distinct `tokens`."""


@dataclass(frozen=True)
class VectorRecipe:
    """Which sets a member reads, and how it makes one vector of them."""

    names: tuple[str, ...]
    weights: tuple[float, ...]  # One for each name.
    merge: str  # "mean", "scaled" or "concat".
    case_fallback: bool  # Whether a missing word tries its `other_spellings` before UNK.
    prose: bool = False

    @classmethod
    def of(cls, member: Member) -> "VectorRecipe":
        """The recipe in a member's settings. Without weights, the sets count equally."""
        weights = member.vector_weights or (1.0,) * len(member.vectors)
        return cls(member.vectors, weights, member.vector_merge, member.case_fallback, member.prose)


def other_spellings(word: str, prose: bool = False) -> tuple[str, ...]:
    """What to try before UNK: a round number, a word for its kind, or other letter cases."""
    number = NUMBER.fullmatch(word)
    # Without `prose` a lone comma counts as a number, since stored runs were trained that way.
    if number and not (prose and word == ","):
        digits = len(number["whole"].replace(",", ""))
        return ("1" + "0" * min(digits - 1, MAX_ROUND_ZEROS),)
    special = SPECIAL_TOKEN.match(word)
    if special:
        link, mention, emoji = special.groups()
        return (link or mention or emoji or "email",)
    return word.lower(), word.capitalize(), word.upper()


def spellings(vocabulary: Iterable[str], case_fallback: bool) -> list[str]:
    """Every token that a look-up of `vocabulary` may ask for, once each."""
    words = dict.fromkeys(vocabulary)
    if case_fallback:
        words |= dict.fromkeys(other for word in words for other in other_spellings(word))
    return list(words)


class WordVectors:
    """What one vector set holds for some distinct tokens, fetched in one pass."""

    def __init__(self, source: HasVectors, tokens: Sequence[str]) -> None:
        self.path = source.path
        self.found = source.lookup(tokens)
        self.dim = len(self.found.unk)
        token_rows = zip(tokens, self.found.rows.tolist(), strict=True)
        self.row_of = {token: row for token, row in token_rows if row >= 0}

    def rows(self, vocabulary: list[str], case_fallback: bool, prose: bool = False) -> np.ndarray:
        """Each word's row for `take`, as (words,), or -1 where the set has no vector for it."""
        rows = np.array([self.row_of.get(word, -1) for word in vocabulary], int)
        if case_fallback:
            for index in np.flatnonzero(rows < 0):
                for spelling in other_spellings(vocabulary[index], prose):
                    if spelling in self.row_of:
                        rows[index] = self.row_of[spelling]
                        break
        return rows

    def take(self, rows: np.ndarray) -> np.ndarray:
        """The vectors of `rows`, as (rows, dim) float32. Row -1 gives UNK."""
        vectors = np.tile(self.found.unk, (len(rows), 1))
        known = rows >= 0
        vectors[known] = self.found.matrix[rows[known]]
        # Opening a store does not read its matrix, so damage first shows here. One NaN or
        # infinity spoils the sum.
        if not np.isfinite(vectors.sum() + self.found.unk.sum()):
            raise damaged_store(self.path, "a vector holds NaN or infinity")
        return vectors

    def sampled_words(self) -> list[str]:
        """A few known words from all over the vocabulary, to recognise this set by."""
        step = len(self.row_of) // SAMPLED_WORDS + 1
        return list(self.row_of)[::step]

    def digest(self, words: list[str]) -> str:
        """A SHA-256 of which of `words` the set has, and of their vectors."""
        rows = self.rows(words, case_fallback=False)
        known = rows >= 0
        # UNK stays out, since its last bits may differ between versions of numpy.
        return hashlib.sha256(known.tobytes() + self.take(rows[known]).tobytes()).hexdigest()


def vocabulary_vectors(
    vocabulary: list[str], recipe: VectorRecipe, sets: list[WordVectors]
) -> tuple[np.ndarray, np.ndarray]:
    """A vector for each word, as (words, dim), and whether any set knows it, as (words,).

    `sets` follows `recipe.names`. The vocabulary starts with the empty token, which gets zeros.
    """
    dims = [vectors.dim for vectors in sets]
    averaged = recipe.merge != "concat"
    if averaged and len(set(dims)) > 1:
        raise InputError(
            f"The vector sets {', '.join(recipe.names)} have widths {dims}, so they have no mean. "
            "Set vector_merge=concat."
        )
    rows = np.stack(  # (sets, words)
        [vectors.rows(vocabulary, recipe.case_fallback, recipe.prose) for vectors in sets]
    )
    in_set = rows >= 0
    known = in_set.sum(axis=0) > 0
    # A mean is over the sets that know the word, or over all their UNKs if none does.
    weights = merge_weights(recipe, sets, counted=in_set | ~known)

    matrix = np.empty((len(vocabulary), dims[0] if averaged else sum(dims)), np.float32)
    for start in range(0, len(vocabulary), COPY_ROWS):
        block = slice(start, start + COPY_ROWS)
        weighted = [
            vectors.take(rows[index, block]) * weights[index, block, None]
            for index, vectors in enumerate(sets)
        ]
        matrix[block] = sum(weighted) if averaged else np.hstack(weighted)
    matrix[0] = 0
    known[0] = True
    return matrix, known


def merge_weights(recipe: VectorRecipe, sets: list[WordVectors], counted: np.ndarray) -> np.ndarray:
    """The factor on each set's vector for each word, as (sets, words) float32.

    `counted` has that shape too, and says which sets take part in each word's mean.
    """
    weights = np.array(recipe.weights, np.float32)[:, None]
    if recipe.merge == "concat":
        return np.broadcast_to(weights, counted.shape)
    weights = np.where(counted, weights, 0)
    weights /= weights.sum(axis=0)
    if recipe.merge == "scaled":
        # Bring each set to the first one's scale. UNK was drawn with its set's deviation, so it
        # measures that scale whatever the texts are.
        deviations = np.array([vectors.found.unk.std() or 1 for vectors in sets], np.float32)
        weights *= deviations[0] / deviations[:, None]
    return weights


class UsedVectors(TypedDict):
    """A run's record of every vector that training read from one set."""

    digest: str  # Of the vectors of `words`.
    unknown: str  # UNK's numbers, parted by spaces.
    words: str  # One on each line.


def used_record(vectors: WordVectors, rows: np.ndarray) -> UsedVectors:
    """Record that training read `rows`.

    Only words that the set has are listed, so the record gives away no rare word of the texts.
    """
    used_rows = set(rows.tolist())
    words = [word for word, row in vectors.row_of.items() if row in used_rows]
    return {
        "digest": full_digest(vectors, words),
        "unknown": " ".join(f"{value:.6g}" for value in vectors.found.unk),
        "words": "\n".join(words),
    }


def holds_used(source: VectorSource, record: UsedVectors) -> bool:
    """Whether `source` has exactly the recorded vectors, and nearly the same UNK."""
    words = record["words"].split("\n") if record["words"] else []
    vectors = WordVectors(source, words)
    unknown = np.array(record["unknown"].split(), float)
    return (
        full_digest(vectors, words) == record["digest"]
        and vectors.dim == len(unknown)
        and np.allclose(vectors.found.unk, unknown, atol=UNK_TOLERANCE * unknown.std())
    )


def full_digest(vectors: WordVectors, words: list[str]) -> str:
    """A digest of the vectors of any number of words, taken a block at a time."""
    starts = range(0, len(words), COPY_ROWS)
    digests = [vectors.digest(words[start : start + COPY_ROWS]) for start in starts]
    return hashlib.sha256("".join(digests).encode()).hexdigest()


def are_same_vectors(one: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
    """Whether two runs' records of a set describe the same vectors.

    A record of version 1, or from an older kernel, has no `used`: the sampled words decide.
    """
    if one["digest"] != other["digest"]:
        return False
    if "used" in one and "used" in other:
        return one["used"] == other["used"]
    return True
