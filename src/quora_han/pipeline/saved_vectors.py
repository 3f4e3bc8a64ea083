"""Finds the vectors that a saved run was trained with, wherever the run now is."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from quora_han.base.errors import InputError
from quora_han.pipeline.sources import STORE_CACHE, as_stores, given_sources
from quora_han.vectors.files import VectorFile
from quora_han.vectors.lookup import (
    VectorRecipe,
    VectorSource,
    WordVectors,
    spellings,
    vocabulary_vectors,
)
from quora_han.vectors.store import open_store


class SavedVectors:
    def __init__(
        self, run: Path, records: dict[str, dict[str, Any]], given: Sequence[Path]
    ) -> None:
        self.run, self.records, self.given = run, records, given
        self.sources: dict[str, VectorSource] = {}

    def of(self, vocabulary: list[str], recipe: VectorRecipe) -> tuple[np.ndarray, np.ndarray]:
        """One vector for each word, and whether any set knows it."""
        tokens = spellings(vocabulary, recipe.case_fallback)
        sets = {name: WordVectors(self.source(name), tokens) for name in recipe.names}
        return vocabulary_vectors(vocabulary, recipe, sets)

    def source(self, name: str) -> VectorSource:
        if name not in self.sources:
            self.sources[name] = self.find(name)
        return self.sources[name]

    def find(self, name: str) -> VectorSource:
        record, different = self.records[name], []
        words = record["witnesses"]
        for source in self.candidates(record):
            if WordVectors(source, words).digest(words) == record["digest"]:
                return source
            different.append(str(source.path))
        cause = (
            f"those in {', '.join(different)} are different" if different else "they are missing"
        )
        raise InputError(
            f"{self.run} was trained with the {name} vectors at {record['path']}, and {cause}. "
            "Make a store from the same vector file with `quora-han embed FILE --out STORE`, and "
            "pass --vectors STORE."
        )

    def candidates(self, record: dict[str, Any]) -> Iterator[VectorSource]:
        """The stores that the user names; or else the recorded place, then this folder's cache."""
        if self.given:
            yield from as_stores(given_sources(self.given)).values()
            return
        recorded = Path(record["path"])
        if recorded.is_file():
            with suppress(InputError):
                yield from as_stores({"": VectorFile(recorded, record["member"])}).values()
        for folder in (recorded, *sorted(STORE_CACHE.glob("*"))):
            with suppress(InputError):
                yield open_store(folder)
