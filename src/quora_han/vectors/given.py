"""The vector files and stores that a user names."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from quora_han.base.errors import InputError
from quora_han.base.messages import brief_repr
from quora_han.base.streams import is_zip_name, zip_members
from quora_han.vectors.any_file import AnyVectorFile
from quora_han.vectors.files import zipped_vector_files
from quora_han.vectors.lookup import VectorSource
from quora_han.vectors.sources import VectorShelf, by_set_name
from quora_han.vectors.store import open_store


def locate_vector_file(
    path: Path, member: str | None = None, remedy: str = "Choose one with --member"
) -> AnyVectorFile:
    """`member` is a member's name or a short one. The default is GloVe, or the only file."""
    if not path.is_file():
        raise InputError(f"{path}: no such file. Pass a vector file, or a zip that holds one.")
    if not is_zip_name(path):
        if member not in (None, AnyVectorFile(path).name):
            raise InputError(f"{path}: not a zip, so it has no member {member!r}. Leave that out.")
        return AnyVectorFile(path)
    if member in zip_members(path):
        return AnyVectorFile(path, member)
    files = zipped_vector_files(path, AnyVectorFile)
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


class StreamShelf(VectorShelf):
    file_kind = AnyVectorFile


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
