"""The two layouts of a vector file: lines of text, and word2vec's binary records."""

import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice, takewhile

import numpy as np

from quora_han.base.errors import InputError
from quora_han.base.logs import log
from quora_han.data.streams import brief_repr
from quora_han.vectors.decimals import float_or_nan, parse_decimals

MAX_VECTOR_LINE_BYTES = 1 << 20
WIDTH_SAMPLE_LINES = 25
VECTOR_HEADER = re.compile(rb"(?:\xef\xbb\xbf)?([0-9]{1,12})[ \t]([0-9]{1,9})\s*")
DECIMAL_FIELD = re.compile(rb"[-+]?[0-9]*\.[0-9]+(?:[eE][-+]?[0-9]+)?")
DAMAGED_VECTORS_REMEDY = "Correct the line, or download the file again if it is damaged."


@dataclass
class VectorBlock:
    tokens: list[str]
    vectors: np.ndarray  # (len(tokens), dim), float32


@dataclass(frozen=True)
class VectorSelection:
    """What a partial read parses: the first `leading` vectors, and those of `tokens`."""

    leading: int
    tokens: Iterable[str]


def decode_vector_token(token: bytes) -> str:
    # Paragram holds invalid bytes. Spelled out, they cannot turn into another word.
    return token.decode("utf-8", "backslashreplace")


def numbered_vector_lines(chunks: Iterable[bytes], label: str) -> Iterator[list[tuple[int, bytes]]]:
    """Blocks of (line number, line), without blank lines."""
    rest, next_number, old_mac = b"", 1, None
    for chunk in chunks:
        if old_mac is None:
            old_mac = b"\n" not in chunk and b"\r" in chunk[:-1]
            chunk = chunk.removeprefix(b"\xef\xbb\xbf")
        lines = io.BytesIO(chunk.replace(b"\r", b"\n") if old_mac else chunk).readlines() or [b""]
        lines[0] = rest + lines[0]
        if len(longest := max(lines, key=len)) > MAX_VECTOR_LINE_BYTES:
            raise InputError(
                f"{label}, line {next_number + lines.index(longest)}: the line passes the limit "
                f"of {MAX_VECTOR_LINE_BYTES:,} bytes. Check that this is a vector file."
            )
        rest = b"" if lines[-1].endswith(b"\n") else lines.pop()
        yield [entry for entry in enumerate(lines, next_number) if not entry[1].isspace()]
        next_number += len(lines)
    if rest.strip():
        yield [(next_number, rest)]


def usual_vector_width(lines: list[bytes]) -> int:
    """The commonest count of numbers that end a line; one odd line cannot set the width."""
    widths: Counter[int] = Counter()
    for line in lines:
        fields = reversed(line.rstrip().split(b" ")[1:])
        numbers = takewhile(lambda field: not np.isnan(float_or_nan(field)), fields)
        widths[sum(1 for _ in numbers)] += 1
    del widths[0]
    return widths.most_common(1)[0][0] if widths else 0


def split_spaced_token(label: str, number: int, line: bytes, dim: int) -> tuple[bytes, bytes]:
    """Split a line that has not exactly `dim` spaces into its token and its numbers."""
    fields = line.split(b" ")
    words = fields[:-dim]
    surplus = len(list(takewhile(DECIMAL_FIELD.fullmatch, reversed(words[1:]))))
    if not words or surplus > 1 or (surplus and b"" in fields[-dim:]):
        raise InputError(
            f"{label}, line {number}: found {len(fields) - 1 - fields[1:].count(b'')} numbers, "
            f"expected {dim} with one space between them. {DAMAGED_VECTORS_REMEDY}"
        )
    token = b" ".join(words)
    if surplus:
        log.warning(
            "%s, line %d: read %s as the token. If its end is a number too many, correct the line.",
            *(label, number, brief_repr(decode_vector_token(token))),
        )
    return token, line[len(token) + 1 :]


def parse_vector_lines(label: str, entries: list[tuple[int, bytes]], dim: int) -> VectorBlock:
    tokens, numbers = [], []
    for number, line in entries:
        line = line.rstrip()
        if line.count(b" ") == dim:
            token, _, fields = line.partition(b" ")
        else:
            token, fields = split_spaced_token(label, number, line, dim)
        tokens.append(decode_vector_token(token))
        numbers.append(fields)
    vectors = parse_decimals(b" ".join([*numbers, b""])).reshape(len(tokens), dim)
    if not np.isfinite(vectors).all():
        row, column = np.argwhere(~np.isfinite(vectors))[0]
        field = decode_vector_token(numbers[row].split(b" ")[column])
        raise InputError(
            f"{label}, line {entries[row][0]}: found {brief_repr(field)} where a finite number "
            f"should be, one of {dim} after the token. {DAMAGED_VECTORS_REMEDY}"
        )
    return VectorBlock(tokens, vectors)


def check_vector_count(place: str, found: int, promised: int) -> None:
    if found != promised:
        raise InputError(
            f"{place}: the file ends after {found:,} vectors, but its header says {promised:,}. "
            "Download it again if it is truncated, or correct the header."
        )


def text_vector_blocks(
    chunks: Iterable[bytes], label: str, selection: VectorSelection | None
) -> Iterator[VectorBlock]:
    blocks = numbered_vector_lines(chunks, label)
    head: list[tuple[int, bytes]] = []
    while len(head) < WIDTH_SAMPLE_LINES and (block := next(blocks, None)) is not None:
        head += block
    sample = [line for _, line in head[:WIDTH_SAMPLE_LINES]]
    tabbed = sum(b"\t" in line.rstrip() for line in sample) * 2 > len(sample)
    sample = [line.replace(b"\t", b" ") for line in sample] if tabbed else sample
    header = VECTOR_HEADER.fullmatch(sample[0]) if sample else None
    dim = usual_vector_width(sample[1:] if header else sample)
    if header and dim == 1 != int(header[2]):
        header = None  # A numeral's vector, in a file of width 1.
    if not dim or (header and not int(header[2])):
        raise InputError(
            f"{label}, line {head[0][0] if head else 1}: no vectors found. Expected UTF-8 lines of "
            "a token and its numbers, parted by spaces, or a word2vec file named *.bin."
        )
    if header:
        dim, head = int(header[2]), head[1:]

    # A line's first word shows whether it can matter, even if its token holds spaces.
    first_words = {token.partition(" ")[0] for token in selection.tokens} if selection else set()
    count, last, last_parsed = 0, head[-1], head[-1]
    for block in filter(None, chain([head], blocks)):
        if tabbed:
            block = [(number, line.replace(b"\t", b" ")) for number, line in block]
        leading = max(0, selection.leading - count) if selection else len(block)
        count, last = count + len(block), block[-1]
        needed = block[:leading] + [
            entry
            for entry in islice(block, leading, None)
            if decode_vector_token(entry[1][: entry[1].find(b" ")]) in first_words
        ]
        if needed:
            last_parsed = needed[-1]
            yield parse_vector_lines(label, needed, dim)
    if last_parsed != last:
        parse_vector_lines(label, [last], dim)  # A truncated file shows in its last line.
    if header:
        check_vector_count(f"{label}, line {last[0]}", count, int(header[1]))
    if not last[1][-1:].isspace():
        log.warning("%s, line %d: no line break ends the file. Is it whole?", label, last[0])


def binary_vector_blocks(
    chunks: Iterable[bytes], label: str, selection: VectorSelection | None
) -> Iterator[VectorBlock]:
    """After a header line, each record is a token, a space and little-endian float32 values."""
    chunks = iter(chunks)
    first_line, _, first_chunk = next(chunks, b"").partition(b"\n")
    header = VECTOR_HEADER.fullmatch(first_line)
    if not header or not int(header[1]) or not 0 < 4 * int(header[2]) < MAX_VECTOR_LINE_BYTES:
        raise InputError(
            f"{label}, line 1: expected word2vec's header, a count of vectors and a width below "
            f"{MAX_VECTOR_LINE_BYTES // 4:,}. For a fastText model, use its .vec file."
        )
    dim, count, rest = int(header[2]), 0, b""
    wanted = set(selection.tokens) if selection else set()
    for chunk in chain([first_chunk], chunks):
        data, start = rest + chunk, 0
        tokens, records, numbers = [], [], []
        while (space := data.find(b" ", start)) >= 0 and (end := space + 1 + 4 * dim) <= len(data):
            token = decode_vector_token(data[start:space].lstrip(b"\n"))
            start, count = end, count + 1
            if selection is None or count <= selection.leading or token in wanted:
                tokens.append(token)
                records.append(data[space + 1 : end])
                numbers.append(count)
        rest = data[start:]
        vectors = np.frombuffer(b"".join(records), "<f4").reshape(len(tokens), dim)
        if not (finite := np.isfinite(vectors).all(axis=1)).all():
            raise InputError(
                f"{label}, vector {numbers[finite.argmin()]}: holds a NaN or an infinity. "
                "Download the file again."
            )
        if len(rest) > MAX_VECTOR_LINE_BYTES:
            raise InputError(
                f"{label}, vector {count + 1}: the record passes the limit of "
                f"{MAX_VECTOR_LINE_BYTES:,} bytes. Check that this is a word2vec file."
            )
        if tokens:
            yield VectorBlock(tokens, vectors)
    if rest.strip():
        raise InputError(
            f"{label}, vector {count + 1}: the file is truncated, or is not word2vec binary. "
            "Download it again, or end its name in .txt if it is text."
        )
    check_vector_count(f"{label}, vector {count}", count, int(header[1]))
