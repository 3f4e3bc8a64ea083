"""Finds the vectors that a saved run was trained with, wherever the run now is."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from quora_han.base.errors import InputError
from quora_han.base.files import Json
from quora_han.vectors.any_file import AnyVectorFile
from quora_han.vectors.building import STORE_CACHE, as_store
from quora_han.vectors.given import given_sources
from quora_han.vectors.indexed import IndexedStore
from quora_han.vectors.lookup import SAMPLED_WORDS_KEY, WordVectors
from quora_han.vectors.store import VectorStore, open_store
from quora_han.vectors.used import holds_used


class SavedVectors:
    """Its places are fixed when it is made, so a later change of directory does not move them."""

    def __init__(self, run: Path, records: dict[str, Json], given: Sequence[Path]) -> None:
        self.run, self.records, self.given = run, records, [path.absolute() for path in given]
        self.cache = STORE_CACHE.absolute()
        self.sources: dict[str, IndexedStore] = {}

    def __getstate__(self) -> Json:
        return vars(self) | {"sources": {}}

    def source(self, name: str) -> IndexedStore:
        if name not in self.sources:
            self.sources[name] = self.find(name)
        return self.sources[name]

    def find(self, name: str) -> IndexedStore:
        record, different = self.records[name], []
        words = record[SAMPLED_WORDS_KEY]
        for store in self.candidates(record):
            source = IndexedStore(**vars(store))
            if WordVectors(source, words).digest(words) == record["digest"] and (
                "used" not in record or holds_used(source, record["used"])
            ):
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

    def candidates(self, record: Json) -> Iterator[VectorStore]:
        """The stores that the user names; or else the recorded place, then this folder's cache."""
        if self.given:
            yield from (
                as_store(source, self.cache) for source in given_sources(self.given).values()
            )
            return
        recorded = Path(record["path"])
        if recorded.is_file():
            with suppress(InputError):
                yield as_store(AnyVectorFile(recorded, record["member"]), self.cache)
        for folder in (recorded, *sorted(self.cache.glob("*"))):
            with suppress(InputError):
                yield open_store(folder)
