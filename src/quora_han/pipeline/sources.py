"""Decides which vector sets a run uses, and finds them."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from quora_han.base.errors import InputError
from quora_han.config.settings import Settings, unused_name
from quora_han.vectors.files import VectorFile, locate_vector_file, vector_files_in
from quora_han.vectors.lookup import VectorRecipe, VectorSource
from quora_han.vectors.store import cached_store, open_store

STORE_CACHE = Path(".cache/vectors")


def given_sources(paths: Sequence[Path]) -> dict[str, VectorSource]:
    """The stores or vector files that the user named, by the name of their set."""
    sources: dict[str, VectorSource] = {}
    for path in dict.fromkeys(paths):
        source = locate_vector_file(path) if path.is_file() else open_store(path)
        sources[unused_name(source.name, set(sources))] = source
    return sources


def choose_sources(
    members: dict[str, Settings], given: Sequence[Path], folder: Path | None
) -> tuple[dict[str, Settings], dict[str, VectorSource]]:
    """The members with their vector sets spelled out, and where each of those sets is."""
    stores = given_sources(given)
    available: dict[str, VectorSource] = {**(vector_files_in(folder) if folder else {}), **stores}
    automatic = list(stores) or (list(available) if len(available) == 1 else ["glove"])
    chosen, used = dict(members), {}
    for name, member in members.items():
        if member.model == "linear":
            continue
        weights: dict[str, float] = {}
        for wanted, weight in zip(member.vectors, VectorRecipe.of(member).weights, strict=True):
            for found in automatic if wanted == "auto" else [wanted.removesuffix("?")]:
                if found in available:
                    weights[found], used[found] = weight, available[found]
                elif not wanted.endswith("?"):
                    raise missing_vectors(found, folder, list(available))
        if not weights:
            raise missing_vectors(member.vectors[0], folder, list(available))
        chosen[name] = replace(
            member, vectors=tuple(weights), vector_weights=tuple(weights.values())
        )
    return chosen, used


def missing_vectors(name: str, folder: Path | None, available: list[str]) -> InputError:
    cause = f"only {', '.join(available)} at hand" if available else "embeddings.zip is missing"
    return InputError(
        f"{folder or 'vectors'}: no {name} vectors ({cause}). Put the competition's embeddings.zip "
        "in the input folder, or pass a store made by `quora-han embed` with --vectors."
    )


def as_stores(sources: dict[str, VectorSource]) -> dict[str, VectorSource]:
    return {
        name: cached_store(source, STORE_CACHE) if isinstance(source, VectorFile) else source
        for name, source in sources.items()
    }
