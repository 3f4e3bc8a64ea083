"""A record of every vector that training read, by which a store is known to be the same."""

import hashlib

import numpy as np

from quora_han.base.files import Json
from quora_han.vectors.lookup import COPY_ROWS, VectorSource, WordVectors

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
