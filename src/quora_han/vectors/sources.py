"""Which of the vector sets at hand a member uses."""

from collections.abc import Iterable
from itertools import zip_longest
from pathlib import Path

from quora_han.base.errors import InputError
from quora_han.base.names import unused_name
from quora_han.settings.settings import MemberSettings
from quora_han.vectors.files import VectorFile, vector_files_in
from quora_han.vectors.lookup import VectorSource


def by_set_name(sources: Iterable[VectorSource]) -> dict[str, VectorSource]:
    named: dict[str, VectorSource] = {}
    for source in sources:
        named[unused_name(source.name, set(named))] = source
    return named


class VectorShelf:
    """The sets that the user gave, and those in the input folder."""

    file_kind = VectorFile

    def __init__(self, given: dict[str, VectorSource], folder: Path | None) -> None:
        found = vector_files_in(folder, self.file_kind) if folder else {}
        self.sets: dict[str, VectorSource] = {**found, **given}
        self.automatic = list(given) or (list(self.sets) if len(self.sets) == 1 else ["glove"])
        self.folder = folder

    def weights_for(self, member: MemberSettings) -> dict[str, float]:
        """The member's sets by their real names, without the optional ones that are absent."""
        weights: dict[str, float] = {}
        for wanted, weight in zip_longest(member.vectors, member.vector_weights, fillvalue=1.0):
            for name in self.automatic if wanted == "auto" else [str(wanted).removesuffix("?")]:
                if name in self.sets:
                    weights[name] = float(weight)
                elif not str(wanted).endswith("?"):
                    raise self.missing(name)
        if not weights:
            raise self.missing(member.vectors[0])
        return weights

    def open(self, name: str) -> VectorSource:
        return self.sets[name]

    def missing(self, name: str) -> InputError:
        cause = f"only {', '.join(self.sets)} at hand" if self.sets else "embeddings.zip is missing"
        return InputError(
            f"{self.folder or 'vectors'}: no {name} vectors ({cause}). Fetch GloVe with "
            "`quora-han embed glove`, pass a vector file or store with --vectors, put the "
            "competition's embeddings.zip in the input folder, or do without: --preset tfidf."
        )
