"""The bytes of an input file, whether it is plain, compressed or a member of a zip."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path, PurePosixPath
from typing import IO, cast

from quora_han.core.errors import InputError

# What a failed download leaves in place of the data.
FAILED_DOWNLOADS = {
    rb"version https://git-lfs": "a Git LFS pointer, not the data. Run `git lfs pull`",
    rb"(?i)\s*<(!doctype html|html>|html [a-z]|head>|\?xml )": (
        "an HTML or XML page, not the data. Sign in and download the file again"
    ),
}
STILL_PACKED = {
    rb"PK\x03\x04|\xd0\xcf\x11\xe0": (
        "a workbook or an archive. Save it as plain text, or end its name in .zip if it is a zip"
    ),
    rb"\x1f\x8b": "gzip data. Unpack it, or end its name in .gz",
    rb"BZh\d1AY&SY": "bzip2 data. Unpack it, or end its name in .bz2",
    rb"\xfd7zXZ\0|\x28\xb5\x2f\xfd|7z\xbc\xaf|Rar!\x1a|(?s:.{257})ustar[ \0]": (
        "an archive of a kind that is not read. Unpack it first"
    ),
}
UNPACKERS: dict[str, Callable] = {".gz": gzip.open, ".bz2": bz2.open}


def source_label(path: Path, member: str | None) -> str:
    return f"{path} ({member})" if member else str(path)


def is_zip_name(path: Path) -> bool:
    return path.suffix.lower() == ".zip"


@contextmanager
def read_faults_named(label: str) -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, gzip.BadGzipFile, EOFError, zlib.error, lzma.LZMAError) as error:
        raise InputError(
            f"{label}: the archive is cut off or damaged ({error}). Download it again."
        ) from None
    except OSError as error:  # bzip2 reports damage with no number.
        remedy = "Check the path" if error.errno else "Download it again"
        raise InputError(
            f"{label}: cannot be read ({error.strerror or error}). {remedy}."
        ) from None


def refuse_impostors(stream: IO[bytes], label: str, signatures: dict[bytes, str]) -> None:
    start = cast(io.BufferedReader, stream).peek(512)[:512].removeprefix(codecs.BOM_UTF8)
    for signature, cause in signatures.items():
        if re.match(signature, start):
            raise InputError(f"{label}, line 1: this is {cause}.")


def zip_members(path: Path) -> dict[str, zipfile.ZipInfo]:
    """The files in a zip, without the hidden ones that macOS adds."""
    with read_faults_named(str(path)), path.open("rb") as file:
        refuse_impostors(file, str(path), FAILED_DOWNLOADS)
        with zipfile.ZipFile(file) as archive:
            return {
                entry.filename: entry
                for entry in archive.infolist()
                if not entry.is_dir() and not PurePosixPath(entry.filename).name.startswith(".")
            }


@contextmanager
def open_input_bytes(
    path: Path, member: str | None, impostors: dict[bytes, str]
) -> Iterator[IO[bytes]]:
    """Open for reading. Any read fault inside the block becomes an InputError."""
    label = source_label(path, member)
    with read_faults_named(label), ExitStack() as stack:
        stream: IO[bytes] = stack.enter_context(path.open("rb"))
        refuse_impostors(stream, label, FAILED_DOWNLOADS)
        if member is not None:
            archive = stack.enter_context(zipfile.ZipFile(stream))
            try:
                stream = stack.enter_context(archive.open(member))
            except (KeyError, RuntimeError) as error:  # Absent, encrypted, or an unknown method.
                raise InputError(
                    f"{label}: cannot be unpacked ({error}). Unpack it, and pass the file itself."
                ) from None
        elif unpacker := UNPACKERS.get(path.suffix.lower()):
            stream = stack.enter_context(unpacker(stream))
        refuse_impostors(stream, label, impostors | FAILED_DOWNLOADS | STILL_PACKED)
        yield stream
