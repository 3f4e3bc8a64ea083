"""From a corpus's vocabulary to its own small matrix, out of one or several vector sets.

A record of every vector that training read, by which a store is known to be the same.
"""

import hashlib
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from quora_han.core.errors import InputError
from quora_han.core.files import Json
from quora_han.core.settings import Member
from quora_han.data.vector_files import VectorFile
from quora_han.data.vector_store import VectorStore, damaged_store

VectorSource = VectorFile | VectorStore
SAMPLED_WORDS, SAMPLED_WORDS_KEY = 200, "witnesses"
COPY_ROWS = 20_000


@dataclass(frozen=True)
class VectorRecipe:
    """Which sets a member reads, and how it makes one vector of them."""

    names: tuple[str, ...]
    weights: tuple[float, ...]
    merge: str
    case_fallback: bool
    prose: bool = False

    @classmethod
    def of(cls, member: Member) -> "VectorRecipe":
        weights = member.vector_weights or (1.0,) * len(member.vectors)
        return cls(member.vectors, weights, member.vector_merge, member.case_fallback, member.prose)


def other_spellings(word: str, prose: bool = False) -> tuple[str, ...]:
    """What to try before UNK: other letter cases, a round number, or a word for its kind."""
    # Without `prose` a comma counts as a number, since stored runs learned it so.
    if (number := re.fullmatch(r"([\d,]+)(\.\d+)?", word)) and not (prose and word == ","):
        return ("1" + "0" * min(len(number[1].replace(",", "")) - 1, 6),)
    if kind := re.match(r"(http)://|(@)\w|[^@]+@|([\u2190-\u2bff\U0001f000-\U0001faff]).", word):
        return (kind[1] or kind[2] or kind[3] or "email",)
    return word.lower(), word.capitalize(), word.upper()


def spellings(vocabulary: Iterable[str], case_fallback: bool) -> list[str]:
    """Every token that a look-up of `vocabulary` may ask for."""
    words = dict.fromkeys(vocabulary)
    if case_fallback:
        words |= dict.fromkeys(other for word in words for other in other_spellings(word))
    return list(words)


class WordVectors:
    """What one vector set holds for some tokens, fetched in one pass."""

    def __init__(self, source: VectorSource, tokens: Sequence[str]) -> None:
        self.found, self.path = source.lookup(tokens), source.path
        pairs = zip(tokens, self.found.rows.tolist(), strict=True)
        self.row_of = {token: row for token, row in pairs if row >= 0}
        self.dim = len(self.found.unk)

    def rows(self, vocabulary: list[str], case_fallback: bool, prose: bool = False) -> np.ndarray:
        rows = np.array([self.row_of.get(word, -1) for word in vocabulary], int)
        for index in np.flatnonzero(rows < 0) if case_fallback else ():
            others = other_spellings(vocabulary[index], prose)
            rows[index] = next((self.row_of[o] for o in others if o in self.row_of), -1)
        return rows

    def take(self, rows: np.ndarray) -> np.ndarray:
        vectors = np.tile(self.found.unk, (len(rows), 1))
        vectors[rows >= 0] = self.found.matrix[rows[rows >= 0]]
        if not np.isfinite(vectors.sum() + self.found.unk.sum()):
            raise damaged_store(self.path, "a vector holds NaN or infinity")
        return vectors

    def sampled_words(self) -> list[str]:
        """A few known words from all over the vocabulary, to recognise this set by."""
        return list(self.row_of)[:: len(self.row_of) // SAMPLED_WORDS + 1]

    def digest(self, words: list[str]) -> str:
        # UNK stays out: its last bits may differ between versions of numpy.
        rows = self.rows(words, case_fallback=False)
        content = (rows >= 0).tobytes() + self.take(rows[rows >= 0]).tobytes()
        return hashlib.sha256(content).hexdigest()


def vocabulary_vectors(
    vocabulary: list[str], recipe: VectorRecipe, parts: list[WordVectors]
) -> tuple[np.ndarray, np.ndarray]:
    """One vector for each word, and whether any set knows it. The empty token gets NULL."""
    dims = [part.dim for part in parts]
    averaged = recipe.merge != "concat"
    if averaged and len(set(dims)) > 1:
        raise InputError(
            f"The vector sets {', '.join(recipe.names)} have widths {dims}, so they have no mean. "
            "Set vector_merge=concat."
        )
    rows = np.stack([part.rows(vocabulary, recipe.case_fallback, recipe.prose) for part in parts])
    known = rows.max(axis=0) >= 0
    weights = np.array(recipe.weights, np.float32)[:, None]
    if averaged:  # Over the sets that know the word; over their UNKs if none does.
        weights = weights * ((rows >= 0) | ~known)
        weights /= weights.sum(axis=0)
    if recipe.merge == "scaled":  # UNK is drawn with its set's deviation, whatever the texts.
        deviations = np.array([part.found.unk.std() or 1 for part in parts], np.float32)
        weights *= deviations[0] / deviations[:, None]
    weights = np.broadcast_to(weights, rows.shape)

    matrix = np.empty((len(vocabulary), dims[0] if averaged else sum(dims)), np.float32)
    for start in range(0, len(vocabulary), COPY_ROWS):
        block = slice(start, start + COPY_ROWS)
        scaled = [p.take(rows[i, block]) * weights[i, block, None] for i, p in enumerate(parts)]
        matrix[block] = sum(scaled) if averaged else np.hstack(scaled)
    matrix[0], known[0] = 0, True
    return matrix, known


UNK_TOLERANCE = 0.01  # Of its deviation. It is drawn anew, and moves a little when words are added.


def full_digest(vectors: WordVectors, words: list[str]) -> str:
    blocks = (words[at : at + COPY_ROWS] for at in range(0, len(words), COPY_ROWS))
    return hashlib.sha256("".join(map(vectors.digest, blocks)).encode()).hexdigest()


def used_record(vectors: WordVectors, rows: np.ndarray) -> Json:
    """Only words that the set has are listed, so no rare word of the texts is kept."""
    wanted = set(rows.tolist())
    words = [word for word, row in vectors.row_of.items() if row in wanted]
    unknown = " ".join(f"{value:.6g}" for value in vectors.found.unk)
    return {"digest": full_digest(vectors, words), "unknown": unknown, "words": "\n".join(words)}


def holds_used(source: VectorSource, record: Json) -> bool:
    words = record["words"].split("\n") if record["words"] else []
    vectors, unknown = WordVectors(source, words), np.array(record["unknown"].split(), float)
    tolerance = UNK_TOLERANCE * unknown.std()
    return (
        full_digest(vectors, words) == record["digest"]
        and vectors.dim == len(unknown)
        and np.allclose(vectors.found.unk, unknown, atol=tolerance)
    )


def are_same_vectors(one: Json, other: Json) -> bool:
    """Of two records of a set. One made by a kernel or in version 1 has only sampled words."""
    used = [record["used"] for record in (one, other) if "used" in record]
    return one["digest"] == other["digest"] and used[:1] == used[-1:]
