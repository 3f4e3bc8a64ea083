"""Decimal text to float32, a whole block at a time and bit for bit as `float` reads it.

Vector files that are lines of text, as GloVe's are.

word2vec's binary format.
"""

import codecs
import io
import math
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from dataclasses import dataclass
from functools import partial
from itertools import chain, dropwhile, islice

import numpy as np

from quora_han.core.errors import InputError, brief_repr
from quora_han.core.logs import log

EVERY_BYTE = 0x0101010101010101
READ_AHEAD = bytes(16)
FEW_NUMBERS = 2000
# By a number's length without its sign: the mask that keeps its decimals in a little-endian word.
DECIMAL_BYTES = np.array([0, 0, *((1 << 8 * places) - 1 for places in range(9))], np.uint64)


def float_or_nan(field: bytes) -> float:
    try:
        return float(field)
    except ValueError:
        return np.nan


def space_offsets(text: bytes) -> np.ndarray:
    return np.flatnonzero(np.frombuffer(text, np.uint8) == ord(" "))


def parse_any_numbers(text: bytes, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    spans = np.column_stack([starts, ends]).astype(np.int64)
    if len(spans) > FEW_NUMBERS:
        import pyarrow as pa  # Slow to load, and most files never need it.

        buffers = [None, pa.py_buffer(spans), pa.py_buffer(text)]
        fields_and_gaps = pa.Array.from_buffers(pa.large_binary(), spans.size - 1, buffers)
        with suppress(pa.ArrowInvalid):
            return fields_and_gaps[::2].cast(pa.float64()).to_numpy()
    return np.array([float_or_nan(text[start:end]) for start, end in spans.tolist()])


def parse_decimals(text: bytes, before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """Parse the fields between the offsets `before` and `after`. One that is no number becomes NaN.

    Nearly every number in a vector file has a sign or none, one digit, a point and up to eight
    decimals. Those decimals fit one 64-bit word, so array arithmetic converts them all at once,
    faster than a general parser, which gets the remaining fields. `text` ends in `READ_AHEAD`.
    """
    characters = np.frombuffer(text, np.uint8)
    word_at = np.ndarray(len(text) - 7, "<u8", text, strides=(1,))
    # Each array is reused, since the work is bound by the cache.
    at = before + 1
    negative = characters.take(at) == ord("-")
    at += negative
    units = characters.take(at) - np.uint8(ord("0"))
    usual = (units < 10) & (characters[1:].take(at) == ord("."))
    digits = word_at[2:][at]
    lengths = np.subtract(after, at, out=at)
    usual &= lengths < len(DECIMAL_BYTES)

    digits ^= np.uint64(ord("0") * EVERY_BYTE)
    digits &= DECIMAL_BYTES.take(lengths, mode="clip")
    usual &= (digits.view(np.uint8) > 9).view(np.uint64) == 0
    # Join neighbours: eight digits, four pairs, two groups of four, one number.
    for size, scale in (2, 10), (4, 100), (8, 10_000):
        halves = digits.view(f"<u{size}")
        halves *= (scale << 4 * size) + 1
        halves >>= 4 * size
    whole = digits.astype(np.int32)
    whole += units * np.int32(10**8)
    # Both sides of the division are exact, so it rounds once, as `float` does.
    values = (whole / 1e8).astype(np.float32)
    values *= 1 - 2 * negative.view(np.int8)

    others = np.flatnonzero(~usual)
    with np.errstate(over="ignore"):
        values.flat[others] = parse_any_numbers(text, before.flat[others] + 1, after.flat[others])
    return values


MAX_VECTOR_LINE_BYTES = 1 << 20
WIDTH_SAMPLE_LINES = 25
VECTOR_PARSER_THREADS = 2
VECTOR_HEADER = re.compile(rb"([0-9]{1,12}) ([0-9]{1,9})\s*")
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
    tokens: Sequence[str]


def decode_vector_token(token: bytes) -> str:
    # Paragram holds invalid bytes. Spelled out, they cannot turn into another word.
    return token.decode("utf-8", "backslashreplace")


def numbered_vector_lines(chunks: Iterable[bytes], label: str) -> Iterator[list[tuple[int, bytes]]]:
    """Blocks of (line number, line), without blank lines."""
    rest, next_number, old_mac = b"", 1, None
    for chunk in chunks:
        if old_mac is None:
            old_mac = b"\n" not in chunk and b"\r" in chunk[:-1]
            chunk = chunk.removeprefix(codecs.BOM_UTF8)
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


def with_single_spaces(line: bytes) -> bytes:
    return re.sub(rb"(?<=\S) {2,}", b" ", line.replace(b"\t", b" "))


def usual_vector_width(lines: list[bytes]) -> int:
    """The commonest count of fields from a line's first number on, so no odd line can set it."""
    widths: Counter[int] = Counter()
    for line in lines:
        fields = line.rstrip().split(b" ")[1:]
        widths[len(list(dropwhile(is_token_word, fields)))] += 1
    del widths[0]
    # On a tie the wider wins, as a short line is an error and a long one could pass for a token.
    return max(widths, key=lambda width: (widths[width], width), default=0)


def is_token_word(field: bytes) -> bool:
    return math.isnan(float_or_nan(field)) and field.lower() != b"nan"


def check_spaced_token(label: str, number: int, line: bytes, dim: int) -> None:
    """A line that has not exactly `dim` spaces must owe the rest to its token."""
    fields = line.split(b" ")
    words = fields[:-dim]
    surplus = sum(bool(DECIMAL_FIELD.fullmatch(word)) for word in words[1:])
    if not words or surplus > 1 or (surplus and b"" in fields[-dim:]):
        raise InputError(
            f"{label}, line {number}: found {len(fields) - 1 - fields[1:].count(b'')} numbers, "
            f"expected {dim} with one space between them. {DAMAGED_VECTORS_REMEDY}"
        )
    if surplus:
        token = b" ".join(words)
        cause = f"read {brief_repr(decode_vector_token(token))} as the token"
        remedy = "If that is a number too many, correct the line."
        log.warning("%s, line %d: %s. %s", label, number, cause, remedy)


def parse_vector_lines(label: str, entries: list[tuple[int, bytes]], dim: int) -> VectorBlock:
    lines = [line.rstrip() for _, line in entries]
    text = b" ".join([*lines, READ_AHEAD])
    spaces = space_offsets(text)
    line_edges = np.cumsum([0, *(len(line) + 1 for line in lines)])
    first_spaces = spaces.searchsorted(line_edges)
    if (odd := np.flatnonzero(np.diff(first_spaces) != dim + 1)).size:
        for row in odd:
            check_spaced_token(label, entries[row][0], lines[row], dim)
        spaces = spaces[first_spaces[1:, None] + np.arange(-dim - 1, 0)]
    spaces = spaces.reshape(len(lines), dim + 1)
    vectors = parse_decimals(text, spaces[:, :-1], spaces[:, 1:])
    if not np.isfinite(vectors).all():
        row, column = np.argwhere(~np.isfinite(vectors))[0]
        field = decode_vector_token(lines[row].split(b" ")[column - dim])
        raise InputError(
            f"{label}, line {entries[row][0]}: found {brief_repr(field)} where a finite number "
            f"should be, one of {dim} after the token. {DAMAGED_VECTORS_REMEDY}"
        )
    spans = zip(line_edges.tolist(), spaces[:, 0].tolist(), strict=False)
    return VectorBlock([decode_vector_token(text[start:end]) for start, end in spans], vectors)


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
    gaps = [b"\t" in line or b"  " in line for line in map(bytes.strip, sample)]
    loose = sum(gaps) * 2 > len(sample)  # The file parts its fields by tabs or runs of spaces.
    sample = list(map(with_single_spaces, sample)) if loose else sample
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
    count, last = 0, head[-1]

    def needed_lines() -> Iterator[list[tuple[int, bytes]]]:
        nonlocal count, last
        needed: list[tuple[int, bytes]] = []
        for block in filter(None, chain([head], blocks)):
            if loose:
                block = [(number, with_single_spaces(line)) for number, line in block]
            leading = max(0, selection.leading - count) if selection else len(block)
            count, last = count + len(block), block[-1]
            needed = block[:leading] + [
                entry
                for entry in islice(block, leading, None)
                if decode_vector_token(entry[1][: entry[1].find(b" ")]) in first_words
            ]
            if needed:
                yield needed
        if last not in needed[-1:]:
            yield [last]  # A truncated file shows in its last line.

    # numpy lets go of the interpreter lock, so a few blocks are parsed side by side.
    parse = partial(parse_vector_lines, label)
    with ThreadPoolExecutor(VECTOR_PARSER_THREADS) as parsers:
        parsing: deque[Future[VectorBlock]] = deque()
        for entries in needed_lines():
            parsing.append(parsers.submit(copy_context().run, parse, entries, dim))
            if len(parsing) > 2 * VECTOR_PARSER_THREADS:
                yield parsing.popleft().result()
        yield from (block.result() for block in parsing)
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
