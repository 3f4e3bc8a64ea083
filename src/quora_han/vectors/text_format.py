"""Vector files that are lines of text, as GloVe's are."""

import codecs
import io
import math
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import dataclass
from functools import partial
from itertools import chain, dropwhile, islice

import numpy as np

from quora_han.base.errors import InputError
from quora_han.base.logs import log
from quora_han.base.messages import brief_repr
from quora_han.vectors.decimals import READ_AHEAD, float_or_nan, parse_decimals, space_offsets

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
