"""Where word vectors come from: the paths that the user names, the input folder, or a download.

A vector set is one file or store under a short name, such as `glove`, by which settings ask for it.
"""

import os
import shlex
import urllib.request
from collections.abc import Iterable, Sequence
from http import HTTPStatus
from http.client import HTTPException
from pathlib import Path
from urllib.error import HTTPError

from quora_han.core.cache import cached_path, user_cache
from quora_han.core.errors import InputError, RunError, brief_repr, unused_name
from quora_han.core.files import folder_lock
from quora_han.core.logs import log, progress_bar
from quora_han.core.settings import ENCODER_VECTORS, MemberSettings
from quora_han.data.streams import is_zip_name, zip_members
from quora_han.data.vector_files import VectorFile, vector_files_in, zipped_vector_files
from quora_han.data.vector_lookup import VectorSource
from quora_han.data.vector_store import (
    GLOVE_STORE,
    VectorStore,
    cached_store,
    check_store_target,
    is_store,
    open_store,
    write_store,
)

MAX_LISTED_MEMBERS = 20  # How many of a zip's members a message names.

DEFAULT_HUB = "https://huggingface.co"  # $HF_ENDPOINT may name a mirror.
GLOVE_HUB_FOLDER = "stanfordnlp/glove/resolve/main"  # GloVe's authors' own; it needs no account.
GLOVE_ZIP = "downloads/glove.840B.300d.zip"  # Its place in the cache.
DOWNLOAD_TIMEOUT_SECONDS = 60  # The longest that the server may stay silent.
DOWNLOAD_BLOCK_BYTES = 1 << 16


class VectorSets:
    """The sets that the user gave, and those in the input folder. A given one wins its name."""

    encodings_cache: Path | None = None  # Where an encoder's work is kept for later runs.

    def __init__(self, given: dict[str, VectorSource], folder: Path | None) -> None:
        self.folder = folder
        found = vector_files_in(folder) if folder else {}
        self.sets: dict[str, VectorSource] = {**found, **given}
        # The names that `auto` stands for in the setting `vectors`.
        if given:
            self.automatic = list(given)
        elif len(found) == 1:
            self.automatic = list(found)
        else:
            self.automatic = ["glove"]

    def weights_for(self, member: MemberSettings) -> dict[str, float]:
        """The weight of each set that a member reads, by its real name.

        A name that ends in "?" is optional: if that set is absent, it is left out.
        """
        listed_weights = member.vector_weights or (1.0,) * len(member.vectors)
        weights: dict[str, float] = {}
        for wanted, weight in zip(member.vectors, listed_weights, strict=True):
            names = self.automatic if wanted == "auto" else [wanted.removesuffix("?")]
            for name in names:
                if name in self.sets or name == ENCODER_VECTORS:
                    weights[name] = float(weight)
                elif not wanted.endswith("?"):
                    raise self.missing(name)
        if not weights:
            raise self.missing(member.vectors[0])
        return weights

    def open(self, name: str) -> VectorSource:
        """The file or store of that name."""
        return self.sets[name]

    def missing(self, name: str) -> InputError:
        """The error for a set that is not at hand, with the ways to get one."""
        cause = f"only {', '.join(self.sets)} at hand" if self.sets else "embeddings.zip is missing"
        return InputError(
            f"{self.folder or 'vectors'}: no {name} vectors ({cause}). Fetch GloVe with "
            "`quora-han embed glove`, pass a vector file or store with --vectors, put the "
            "competition's embeddings.zip in the input folder, take them from a pretrained encoder "
            "with --set vectors=encoder, or do without: --preset tfidf."
        )


class CachedVectorSets(VectorSets):
    """Reads a vector file only once, into a store that later runs open in seconds.

    With no other vectors at hand, it uses the store that `embed glove` made.
    """

    def __init__(self, given: dict[str, VectorSource], folder: Path | None) -> None:
        super().__init__(given, folder)
        self.encodings_cache = user_cache() / "encodings"
        if not self.sets and is_store(glove := cached_path(GLOVE_STORE)):
            self.sets["glove"] = open_store(glove)

    def open(self, name: str) -> VectorSource:
        """The store of that name, which is built first if the set is a file."""
        self.sets[name] = as_store(self.sets[name])
        return self.sets[name]


def as_store(source: VectorSource) -> VectorStore:
    """The store itself, or a file's store in the cache."""
    if isinstance(source, VectorStore):
        return source
    return cached_store(source)


# The files and stores that the user names


def as_paths(paths: Path | str | Sequence[Path | str]) -> list[Path]:
    """One path or several, as a list."""
    if isinstance(paths, str | Path):
        return [Path(paths)]
    return [Path(path) for path in paths]


def given_sources(paths: Sequence[Path]) -> dict[str, VectorSource]:
    """The sets that --vectors names. A path that is given twice counts once."""
    return by_set_name(given_source(path) for path in dict.fromkeys(paths))


def given_source(path: Path) -> VectorSource:
    """The vector file or the store at `path`."""
    if not path.is_file():
        return open_store(path)
    # Only `embed` has --member, so a zip whose member is not plain has to go through it.
    embed = f"quora-han embed {shlex.quote(str(path))} --member NAME --out STORE"
    return locate_vector_file(path, remedy=f"Run `{embed}`, and pass --vectors STORE")


def by_set_name(sources: Iterable[VectorSource]) -> dict[str, VectorSource]:
    """The sources by name. Where names repeat, the later ones are numbered: glove, glove-2."""
    named: dict[str, VectorSource] = {}
    for source in sources:
        named[unused_name(source.name, set(named))] = source
    return named


def locate_vector_file(
    path: Path, member: str | None = None, remedy: str = "Choose one with --member"
) -> VectorFile:
    """The vector file at `path`, or the one that `member` picks from a zip there.

    `member` is a member's name or a short one. The default is the zip's only vector file, or
    else GloVe. `remedy` ends the message if that does not pick exactly one.
    """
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
    if len(matches) == 1:
        return matches[0]
    cause = "several members match" if matches else "no member matches"
    listed = ", ".join(brief_repr(str(file.member)) for file in files[:MAX_LISTED_MEMBERS])
    raise InputError(f"{path}: {cause} {name!r}. The zip holds {listed or 'nothing'}. {remedy}.")


# Downloading GloVe


def build_glove_store(out: Path, member: str | None) -> VectorStore:
    """Download GloVe 840B unless its zip is already in the cache, and make a store at `out`."""
    hub = (os.environ.get("HF_ENDPOINT") or DEFAULT_HUB).rstrip("/")
    archive = cached_path(GLOVE_ZIP)
    with folder_lock(out), folder_lock(archive.parent):
        check_store_target(out)
        if not archive.exists():
            download(f"{hub}/{GLOVE_HUB_FOLDER}/{archive.name}", archive)
        try:
            # Reading it checks the zip's checksum, which shows whether a resumed download is whole.
            return write_store(locate_vector_file(archive, member), out)
        except InputError as error:
            if member:  # The fault may be in that name, so the download is kept.
                raise
            archive.unlink()
            raise RunError(
                f"The download was damaged, and is removed. Run the command again.\n{error}"
            ) from None


def download(url: str, target: Path) -> None:
    """Fetch `url` to `target`. A later call resumes from the .part file of a broken transfer."""
    partial = target.with_name(f"{target.name}.part")
    try:
        fetch_the_rest(url, partial)
    except (OSError, HTTPException) as error:
        was_already_whole = (
            isinstance(error, HTTPError)
            and error.code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE
        )
        if not was_already_whole:
            raise RunError(
                f"{url}: {error}. Run the command again, and it goes on where it stopped. Or "
                "fetch the file another way, and name it: quora-han embed FILE --out DIR"
            ) from None
    partial.replace(target)


def fetch_the_rest(url: str, partial: Path) -> None:
    """Ask the server for the bytes that `partial` lacks, and append them."""
    start = partial.stat().st_size if partial.exists() else 0
    request = urllib.request.Request(url)
    if start:
        log.info("downloading %s, from byte %s", url, f"{start:,}")
        request.add_header("Range", f"bytes={start}-")
    else:
        log.info("downloading %s", url)
    with urllib.request.urlopen(request, timeout=DOWNLOAD_TIMEOUT_SECONDS) as reply:
        if reply.status != HTTPStatus.PARTIAL_CONTENT:
            start = 0  # The server sends the whole file.
        total = start + reply.length if reply.length else None
        with (
            partial.open("ab" if start else "wb") as file,
            progress_bar("download", total, initial=start, unit="B", unit_scale=True) as bar,
        ):
            while block := reply.read1(DOWNLOAD_BLOCK_BYTES):
                file.write(block)
                bar.update(len(block))
        if reply.length:  # It counts down as the reply is read.
            raise ConnectionError(f"the transfer broke off {reply.length:,} bytes early")
