"""Which of the vector sets at hand a member uses.

The vector files and stores that a user names.

GloVe 840B from its authors' repository at Hugging Face, which needs no account.
"""

import os
import shlex
import urllib.request
from collections.abc import Iterable, Sequence
from http.client import HTTPException
from itertools import zip_longest
from pathlib import Path
from urllib.error import HTTPError

from quora_han.core.errors import InputError, RunError, brief_repr, unused_name
from quora_han.core.files import folder_lock
from quora_han.core.logs import log, progress_bar
from quora_han.core.settings import MemberSettings
from quora_han.data.streams import is_zip_name, zip_members
from quora_han.data.vector_files import (
    VectorFile,
    vector_files_in,
    zipped_vector_files,
)
from quora_han.data.vector_lookup import VectorSource
from quora_han.data.vector_store import (
    GLOVE_STORE,
    STORE_CACHE,
    VectorStore,
    cached_store,
    check_store_target,
    is_store,
    open_store,
    write_store,
)


def by_set_name(sources: Iterable[VectorSource]) -> dict[str, VectorSource]:
    named: dict[str, VectorSource] = {}
    for source in sources:
        named[unused_name(source.name, set(named))] = source
    return named


class VectorSets:
    """The sets that the user gave, and those in the input folder."""

    def __init__(self, given: dict[str, VectorSource], folder: Path | None) -> None:
        found = vector_files_in(folder) if folder else {}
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


def locate_vector_file(
    path: Path, member: str | None = None, remedy: str = "Choose one with --member"
) -> VectorFile:
    """`member` is a member's name or a short one. The default is GloVe, or the only file."""
    if not path.is_file():
        raise InputError(f"{path}: no such file. Pass a vector file, or a zip that holds one.")
    if not is_zip_name(path):
        if member not in (None, VectorFile(path).name):
            raise InputError(f"{path}: not a zip, so it has no member {member!r}. Leave that out.")
        return VectorFile(path)
    if member in zip_members(path):
        return VectorFile(path, member)
    files = zipped_vector_files(path)
    if member is None and len(files) == 1:
        return files[0]
    name = (member or "glove").lower()
    matches = [file for file in files if name in (file.name.lower(), file.file_name.name.lower())]
    if len(matches) != 1:
        listed = ", ".join(brief_repr(str(file.member)) for file in files[:20]) or "nothing"
        raise InputError(
            f"{path}: {'several members match' if matches else 'no member matches'} {name!r}. "
            f"The zip holds {listed}. {remedy}."
        )
    return matches[0]


def given_sources(paths: Sequence[Path]) -> dict[str, VectorSource]:
    return by_set_name(map(given_source, dict.fromkeys(paths)))


def given_source(path: Path) -> VectorSource:
    """Only `embed` has --member."""
    if not path.is_file():
        return open_store(path)
    embed = f"quora-han embed {shlex.quote(str(path))} --member NAME --out STORE"
    return locate_vector_file(path, None, f"Run `{embed}`, and pass --vectors STORE")


def as_paths(paths: Path | str | Sequence[Path | str]) -> list[Path]:
    return [Path(paths)] if isinstance(paths, str | Path) else [Path(path) for path in paths]


GLOVE_ZIP = Path(".cache/downloads/glove.840B.300d.zip")
SILENCE_SECONDS, BLOCK_BYTES = 60, 2**16


def build_glove_store(out: Path, member: str | None) -> VectorStore:
    hub = (os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")
    with folder_lock(out), folder_lock(GLOVE_ZIP.parent):
        check_store_target(out)
        if not GLOVE_ZIP.exists():
            download(f"{hub}/stanfordnlp/glove/resolve/main/{GLOVE_ZIP.name}", GLOVE_ZIP)
        try:  # The zip's own checksum shows whether the pieces fit together.
            return write_store(locate_vector_file(GLOVE_ZIP, member), out)
        except InputError as error:
            if member:
                raise
            GLOVE_ZIP.unlink()
            raise RunError(
                f"The download was damaged, and is removed. Run the command again.\n{error}"
            ) from None


def download(url: str, target: Path) -> None:
    partial = target.with_name(f"{target.name}.part")
    try:
        fetch_the_rest(url, partial)
    except (OSError, HTTPException) as error:
        if not (isinstance(error, HTTPError) and error.code == 416):  # 416: nothing is missing.
            raise RunError(
                f"{url}: {error}. Run the command again, and it goes on where it stopped. Or "
                "fetch the file another way, and name it: quora-han embed FILE --out DIR"
            ) from None
    partial.replace(target)


def fetch_the_rest(url: str, partial: Path) -> None:
    have = partial.stat().st_size if partial.exists() else 0
    log.info("downloading %s%s", url, f", from byte {have:,}" * bool(have))
    request = urllib.request.Request(url, headers={"Range": f"bytes={have}-"} if have else {})
    with urllib.request.urlopen(request, timeout=SILENCE_SECONDS) as reply:
        have *= reply.status == 206  # Otherwise the server starts from the beginning.
        total = have + reply.length if reply.length else None
        bar = progress_bar("download", total, initial=have, unit="B", unit_scale=True)
        with partial.open("ab" if have else "wb") as file, bar:
            while block := reply.read1(BLOCK_BYTES):
                bar.update(file.write(block))
        if reply.length:
            raise ConnectionError(f"the transfer broke off {reply.length:,} bytes early")


def as_store(source: VectorSource, cache: Path = STORE_CACHE) -> VectorStore:
    if isinstance(source, VectorStore):
        return source
    return cached_store(VectorFile(source.path, source.member), cache)


class CachedVectorSets(VectorSets):
    """Reads a vector file only once, into a store that later runs open in seconds."""

    def __init__(self, given: dict[str, VectorSource], folder: Path | None) -> None:
        super().__init__(given, folder)
        if not self.sets and is_store(GLOVE_STORE):
            self.sets["glove"] = open_store(GLOVE_STORE)

    def open(self, name: str) -> VectorSource:
        self.sets[name] = as_store(self.sets[name])
        return self.sets[name]
