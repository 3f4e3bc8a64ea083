"""Opens the bytes of an input file, whether it is plain, compressed or a member of a zip.

A file that is not what its name says, such as a sign-in page saved as `train.csv`, is told by
its first bytes and refused with the cause.
"""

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
from typing import IO, Any, cast

from quora_han.core.errors import InputError

# A pattern for a file's first bytes, and the words that complete "this is ..." in the message.
Signatures = dict[bytes, str]

SIGNATURE_BYTES = 512  # Enough to reach the signature of a tar file, which starts at byte 257.
# What a failed download leaves in place of the data.
FAILED_DOWNLOADS: Signatures = {
    rb"version https://git-lfs": "a Git LFS pointer, not the data. Run `git lfs pull`",
    rb"(?i)\s*<(!doctype html|html>|html [a-z]|head>|\?xml )": (
        "an HTML or XML page, not the data. Sign in and download the file again"
    ),
}
# Data that is still packed after the unpacking that its name calls for.
STILL_PACKED: Signatures = {
    # A zip, which includes .xlsx, or an .xls workbook.
    rb"PK\x03\x04|\xd0\xcf\x11\xe0": (
        "a workbook or an archive. Save it as .xlsx or plain text, or end its name in .zip if it "
        "is a zip"
    ),
    rb"\x1f\x8b": "gzip data. Unpack it, or end its name in .gz",
    rb"BZh\d1AY&SY": "bzip2 data. Unpack it, or end its name in .bz2",
    # xz, Zstandard, 7-Zip, RAR or tar.
    rb"\xfd7zXZ\0|\x28\xb5\x2f\xfd|7z\xbc\xaf|Rar!\x1a|(?s:.{257})ustar[ \0]": (
        "an archive of a kind that is not read. Unpack it first"
    ),
}
# By a file's last suffix, what turns its packed stream into a plain one.
UNPACKERS: dict[str, Callable[[IO[bytes]], Any]] = {".gz": gzip.open, ".bz2": bz2.open}


def source_label(path: Path, member: str | None) -> str:
    """How a message names a file, or a member of a zip: `data.zip (train.csv)`."""
    return f"{path} ({member})" if member else str(path)


def is_zip_name(path: Path) -> bool:
    """Whether the name ends in .zip, in any letter case."""
    return path.suffix.lower() == ".zip"


@contextmanager
def read_faults_named(label: str) -> Iterator[None]:
    """Turn a failure to read or unpack, inside the block, into an InputError about `label`."""
    try:
        yield
    except (zipfile.BadZipFile, gzip.BadGzipFile, EOFError, zlib.error, lzma.LZMAError) as error:
        raise InputError(
            f"{label}: the archive is cut off or damaged ({error}). Download it again."
        ) from None
    except OSError as error:
        # An OSError without a number is how bzip2 reports damaged data.
        remedy = "Check the path" if error.errno else "Download it again"
        raise InputError(
            f"{label}: cannot be read ({error.strerror or error}). {remedy}."
        ) from None


def refuse_signatures(stream: IO[bytes], label: str, signatures: Signatures) -> None:
    """Raise an InputError if the stream starts with one of the signatures. Nothing is consumed."""
    start = cast(io.BufferedReader, stream).peek(SIGNATURE_BYTES)[:SIGNATURE_BYTES]
    start = start.removeprefix(codecs.BOM_UTF8)
    for signature, cause in signatures.items():
        if re.match(signature, start):
            raise InputError(f"{label}, line 1: this is {cause}.")


def zip_members(path: Path) -> dict[str, zipfile.ZipInfo]:
    """The files in a zip by their names, without the hidden ones that macOS adds."""
    with read_faults_named(str(path)), path.open("rb") as file:
        refuse_signatures(file, str(path), FAILED_DOWNLOADS)
        with zipfile.ZipFile(file) as archive:
            return {
                entry.filename: entry
                for entry in archive.infolist()
                if not entry.is_dir() and not PurePosixPath(entry.filename).name.startswith(".")
            }


@contextmanager
def open_input_bytes(
    path: Path, member: str | None, refused: Signatures, is_archive: bool = False
) -> Iterator[IO[bytes]]:
    """Open a file, or its `member` if it is a zip, and yield the unpacked bytes.

    `refused` adds the formats that this caller cannot read to those that nobody can. Packed data
    is among them, unless the format `is_archive`, as a workbook is. Any failure to read inside the
    block becomes an InputError.
    """
    label = source_label(path, member)
    suffix = path.suffix.lower()
    with read_faults_named(label), ExitStack() as stack:
        stream: IO[bytes] = stack.enter_context(path.open("rb"))
        refuse_signatures(stream, label, FAILED_DOWNLOADS)
        if member is not None:
            archive = stack.enter_context(zipfile.ZipFile(stream))
            try:
                stream = stack.enter_context(archive.open(member))
            except (KeyError, RuntimeError) as error:  # Absent, encrypted, or an unknown method.
                raise InputError(
                    f"{label}: cannot be unpacked ({error}). Unpack it, and pass the file itself."
                ) from None
        elif suffix in UNPACKERS:
            stream = stack.enter_context(UNPACKERS[suffix](stream))
        packed = {} if is_archive else STILL_PACKED
        refuse_signatures(stream, label, refused | FAILED_DOWNLOADS | packed)
        yield stream
