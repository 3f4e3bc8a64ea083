"""Parsers for the two formats of word vectors: lines of text, and word2vec's binary records.

Each takes a file as chunks of bytes and yields its vectors a block at a time, so a file of
several gigabytes is never in memory. The number parser that text needs comes first.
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
from itertools import chain, dropwhile

import numpy as np

from quora_han.core.errors import InputError, brief_repr
from quora_han.core.logs import log

MAX_LINE_BYTES = 1 << 20  # Bounds the memory that a file without line breaks can take.
LAYOUT_SAMPLE_LINES = 25  # The first lines vote on the width and the separator.
PARSER_THREADS = 2
MAX_BLOCKS_WAITING = 2 * PARSER_THREADS  # Bounds the memory of blocks that are being parsed.
FLOAT32_BYTES = 4

HEADER = re.compile(rb"(?P<count>[0-9]{1,12}) (?P<dim>[0-9]{1,9})\s*")
DECIMAL_FIELD = re.compile(rb"[-+]?[0-9]*\.[0-9]+(?:[eE][-+]?[0-9]+)?")
DAMAGED_LINE_REMEDY = "Correct the line, or download the file again if it is damaged."

TEXT_PADDING = bytes(16)  # Ends a block's text, as `parse_decimals` reads past its last field.
FEW_NUMBERS = 2000  # Up to this many unusual numbers go to `float`, and more go to pyarrow.
EIGHT_ZEROS = np.uint64(int.from_bytes(b"00000000", "little"))
# Indexed by a number's length without its sign, this keeps the bytes that hold its decimals.
# The first two characters are the units and the point, so "0.123" keeps three bytes.
DECIMALS_MASKS = np.array([0, 0, *((1 << 8 * places) - 1 for places in range(9))], np.uint64)

NumberedLine = tuple[int, bytes]  # A line's number in the file, counted from 1, and its bytes.


@dataclass
class VectorBlock:
    """Some of a file's tokens in the file's order, and their vectors."""

    tokens: list[str]
    vectors: np.ndarray  # (len(tokens), dim), float32


@dataclass(frozen=True)
class VectorSelection:
    """What a partial read parses: the first `leading` vectors, and those of `tokens`."""

    leading: int
    tokens: Sequence[str]


def decode_token(token: bytes) -> str:
    """Decode UTF-8, spelling out invalid bytes so that the token cannot become another word.

    The competition's Paragram file holds such bytes.
    """
    return token.decode("utf-8", "backslashreplace")


def check_vector_count(place: str, found: int, promised: int) -> None:
    """Refuse a file that does not hold as many vectors as its header says."""
    if found != promised:
        raise InputError(
            f"{place}: the file ends after {found:,} vectors, but its header says {promised:,}. "
            "Download it again if it is truncated, or correct the header."
        )


# Numbers


def parse_decimals(text: bytes, before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """Parse many fields of `text` to float32, bit for bit as `np.float32(float(field))` would.

    `before` and `after` are the offsets of the spaces around each field, and the result has
    their shape. A field that is no number becomes NaN. `text` must end in `TEXT_PADDING`.

    Nearly every number in a vector file looks like -0.12345: a sign or none, one digit, a point
    and up to eight decimals. Eight characters fit in one 64-bit integer, so a few array
    operations convert all such fields at once. Only the rest, such as 1e-05 or 12.5, need a
    general parser. The arrays are changed in place, so that they stay in the CPU's cache.
    """
    characters = np.frombuffer(text, np.uint8)
    # A view with a stride of one byte: item i is the eight bytes that start at offset i.
    eight_bytes_at = np.ndarray(len(text) - 7, "<u8", text, strides=(1,))

    starts = before + 1
    negative = characters.take(starts) == ord("-")
    starts += negative  # Step over the sign.
    # Indexing a view that starts n bytes later saves adding n to every offset.
    units = characters.take(starts) - np.uint8(ord("0"))
    points = characters[1:].take(starts)
    decimals = eight_bytes_at[2:][starts]
    lengths = np.subtract(after, starts, out=starts)

    # XOR turns "0" to "9" into 0 to 9, and any other character into more than 9. The mask then
    # clears what follows the field, which pads its decimals with zeros: .123 becomes .12300000.
    decimals ^= EIGHT_ZEROS
    decimals &= DECIMALS_MASKS.take(lengths, mode="clip")
    usual = (units < 10) & (points == ord("."))
    usual &= lengths < len(DECIMALS_MASKS)
    usual &= (decimals.view(np.uint8) > 9).view(np.uint64) == 0  # All eight bytes are digits.

    hundred_millionths = join_eight_digits(decimals)
    hundred_millionths += units * np.int32(10**8)
    # Both sides of the division are exact in float64, so it rounds once, just as `float` does.
    values = (hundred_millionths / 1e8).astype(np.float32)
    values *= 1 - 2 * negative.view(np.int8)  # The sign comes last, so that -0.0 keeps it.

    others = np.flatnonzero(~usual)
    with np.errstate(over="ignore"):  # What is too large for float32 becomes an infinity.
        values.flat[others] = parse_any_numbers(text, before.flat[others] + 1, after.flat[others])
    return values


def join_eight_digits(digits: np.ndarray) -> np.ndarray:
    """Turn each uint64 whose bytes are eight digits into the int32 that they spell.

    Three rounds join neighbours: 1 2 3 4 5 6 7 8, then 12 34 56 78, 1234 5678 and 12345678.
    A round views each two neighbours as one integer, which is little-endian, so `left` is its
    lower half and `right` its upper half. Multiplying by `(scale << half_bits) + 1` adds
    `left * scale` to the upper half, while the unwanted `right * scale` overflows and is lost.
    The shift then brings `left * scale + right` down. `digits` is overwritten.
    """
    for pair_type, half_bits, scale in ("<u2", 8, 10), ("<u4", 16, 100), ("<u8", 32, 10_000):
        pairs = digits.view(pair_type)
        pairs *= (scale << half_bits) + 1
        pairs >>= half_bits
    return digits.astype(np.int32)


def parse_any_numbers(text: bytes, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Parse each `text[start:end]` to float64, in any form that `float` accepts, or else to NaN."""
    spans = np.column_stack([starts, ends]).astype(np.int64)
    if len(spans) > FEW_NUMBERS:
        import pyarrow as pa  # It is slow to load, and most files never need it.

        # Read as Arrow's offsets, the spans cut the text into a field, a gap, a field and so on.
        buffers = [None, pa.py_buffer(spans), pa.py_buffer(text)]
        fields_and_gaps = pa.Array.from_buffers(pa.large_binary(), spans.size - 1, buffers)
        with suppress(pa.ArrowInvalid):  # One bad field fails the cast, and `float` then finds it.
            return fields_and_gaps[::2].cast(pa.float64()).to_numpy()
    return np.array([float_or_nan(text[start:end]) for start, end in spans.tolist()])


def float_or_nan(field: bytes) -> float:
    """The field's value, or NaN if it is no number."""
    try:
        return float(field)
    except ValueError:
        return np.nan


def space_offsets(text: bytes) -> np.ndarray:
    """The offset of every space in `text`."""
    return np.flatnonzero(np.frombuffer(text, np.uint8) == ord(" "))


# Text: a token and its numbers on each line, as in GloVe's and fastText's files


@dataclass(frozen=True)
class TextLayout:
    """What the first lines of a text file tell about all of it."""

    dim: int
    header_count: int | None  # The number of vectors that the header promises, if there is one.
    loose_spacing: bool  # Whether tabs or runs of spaces part the fields.


class NeededLines:
    """The blocks of a text file's lines, without those that a partial read need not parse."""

    def __init__(
        self, blocks: Iterable[list[NumberedLine]], selection: VectorSelection | None
    ) -> None:
        self.blocks = blocks
        self.selection = selection
        # A line's first word shows whether it can matter, even if its token holds spaces.
        tokens = selection.tokens if selection else ()
        self.first_words = {token.partition(" ")[0] for token in tokens}
        self.count = 0  # The lines seen so far, needed or not.
        self.last: NumberedLine = (0, b"")

    def __iter__(self) -> Iterator[list[NumberedLine]]:
        needed: list[NumberedLine] = []
        for block in self.blocks:
            if not block:
                continue
            needed = self.needed_in(block)
            self.count += len(block)
            self.last = block[-1]
            if needed:
                yield needed
        if self.last not in needed:
            yield [self.last]  # It is always parsed, since a truncated file shows there.

    def needed_in(self, block: list[NumberedLine]) -> list[NumberedLine]:
        """The lines of the next block that the selection may want."""
        if self.selection is None:
            return block
        leading = max(0, self.selection.leading - self.count)
        return block[:leading] + [
            (number, line)
            for number, line in block[leading:]
            if decode_token(line[: line.find(b" ")]) in self.first_words
        ]


def text_vector_blocks(
    chunks: Iterable[bytes], label: str, selection: VectorSelection | None
) -> Iterator[VectorBlock]:
    """Parse a text file: all of it, or at least `selection`. `label` names it in messages."""
    later_blocks = numbered_lines(chunks, label)
    head: list[NumberedLine] = []
    for block in later_blocks:
        head += block
        if len(head) >= LAYOUT_SAMPLE_LINES:
            break
    layout = text_layout(head[:LAYOUT_SAMPLE_LINES], label)
    if layout.header_count is not None:
        del head[0]

    blocks: Iterable[list[NumberedLine]] = chain([head], later_blocks)
    if layout.loose_spacing:
        blocks = map(with_single_spaces, blocks)
    lines = NeededLines(blocks, selection)
    yield from parse_in_threads(lines, layout.dim, label)

    last_number, last_line = lines.last
    if layout.header_count is not None:
        check_vector_count(f"{label}, line {last_number}", lines.count, layout.header_count)
    if not last_line[-1:].isspace():
        log.warning("%s, line %d: no line break ends the file. Is it whole?", label, last_number)


def numbered_lines(chunks: Iterable[bytes], label: str) -> Iterator[list[NumberedLine]]:
    """For each chunk, the lines that end in it, with their line breaks. Blank ones are dropped."""
    unfinished = b""
    next_number = 1
    lines_end_in_cr = False
    for index, chunk in enumerate(chunks):
        if index == 0:
            # The chunk's last byte could be the first half of a CRLF.
            lines_end_in_cr = b"\n" not in chunk and b"\r" in chunk[:-1]
            chunk = chunk.removeprefix(codecs.BOM_UTF8)
        if lines_end_in_cr:
            chunk = chunk.replace(b"\r", b"\n")
        lines = io.BytesIO(chunk).readlines() or [b""]
        lines[0] = unfinished + lines[0]
        longest = max(lines, key=len)
        if len(longest) > MAX_LINE_BYTES:
            raise InputError(
                f"{label}, line {next_number + lines.index(longest)}: the line passes the limit "
                f"of {MAX_LINE_BYTES:,} bytes. Check that this is a vector file."
            )
        unfinished = b"" if lines[-1].endswith(b"\n") else lines.pop()
        numbered = enumerate(lines, next_number)
        yield [(number, line) for number, line in numbered if not line.isspace()]
        next_number += len(lines)
    if unfinished.strip():
        yield [(next_number, unfinished)]


def text_layout(sample: list[NumberedLine], label: str) -> TextLayout:
    """Find the separator, the header and the width from a file's first lines."""
    loose_lines = sum(has_loose_spacing(line) for _, line in sample)
    loose_spacing = loose_lines > len(sample) / 2
    if loose_spacing:
        sample = with_single_spaces(sample)
    lines = [line for _, line in sample]

    header = HEADER.fullmatch(lines[0]) if lines else None
    dim = commonest_width(lines[1:] if header else lines)
    if header and dim == 1 and int(header["dim"]) != 1:
        header = None  # In a file of width 1, "7 3" is the vector of the token "7".
    if dim == 0 or (header and int(header["dim"]) == 0):
        first_number = sample[0][0] if sample else 1
        raise InputError(
            f"{label}, line {first_number}: no vectors found. Expected UTF-8 lines of "
            "a token and its numbers, parted by spaces, or a word2vec file named *.bin."
        )
    if header:
        return TextLayout(int(header["dim"]), int(header["count"]), loose_spacing)
    return TextLayout(dim, None, loose_spacing)


def has_loose_spacing(line: bytes) -> bool:
    """Whether a tab or a run of spaces parts any of the line's fields."""
    line = line.strip()
    return b"\t" in line or b"  " in line


def with_single_spaces(lines: list[NumberedLine]) -> list[NumberedLine]:
    """The lines with one space between fields. A token that is itself a space is kept."""
    return [
        (number, re.sub(rb"(?<=\S) {2,}", b" ", line.replace(b"\t", b" ")))
        for number, line in lines
    ]


def commonest_width(lines: list[bytes]) -> int:
    """How many numbers most lines hold, so that no odd line sets the width. 0 if none has any."""
    widths: Counter[int] = Counter()
    for line in lines:
        _, *fields = line.rstrip().split(b" ")
        numbers = list(dropwhile(is_word, fields))  # A token may be several words.
        if numbers:
            widths[len(numbers)] += 1
    # On a tie the wider wins, as a short line is an error and a long one could pass for a token.
    return max(widths, key=lambda width: (widths[width], width), default=0)


def is_word(field: bytes) -> bool:
    """Whether a field is no number. "nan" counts as a number, so that it is refused as one."""
    return math.isnan(float_or_nan(field)) and field.lower() != b"nan"


def parse_in_threads(
    blocks: Iterable[list[NumberedLine]], dim: int, label: str
) -> Iterator[VectorBlock]:
    """Parse a few blocks at once, as numpy releases the interpreter lock, and keep their order."""
    with ThreadPoolExecutor(PARSER_THREADS) as parsers:
        waiting: deque[Future[VectorBlock]] = deque()
        for block in blocks:
            # The context tells the log where a thread's warnings go.
            waiting.append(parsers.submit(copy_context().run, parse_lines, block, dim, label))
            if len(waiting) > MAX_BLOCKS_WAITING:
                yield waiting.popleft().result()
        for parsed in waiting:
            yield parsed.result()


def parse_lines(block: list[NumberedLine], dim: int, label: str) -> VectorBlock:
    """Parse and check lines. The last `dim` fields are numbers, and the rest is the token."""
    line_numbers = [number for number, _ in block]
    lines = [line.rstrip() for _, line in block]
    # Joined by spaces, each usual line has dim + 1 of them: one before each number, and one after.
    text = b" ".join([*lines, TEXT_PADDING])
    spaces = space_offsets(text)
    line_starts = np.cumsum([0, *(len(line) + 1 for line in lines)])  # (lines + 1,)
    first_spaces = spaces.searchsorted(line_starts)  # Each line's first index into `spaces`.

    odd_rows = np.flatnonzero(np.diff(first_spaces) != dim + 1)
    if odd_rows.size:
        for row in odd_rows:
            check_token_with_spaces(lines[row], dim, f"{label}, line {line_numbers[row]}")
        # Keep each line's last dim + 1 spaces, as any before them belong to its token.
        spaces = spaces[first_spaces[1:, None] + np.arange(-dim - 1, 0)]
    spaces = spaces.reshape(len(lines), dim + 1)

    vectors = parse_decimals(text, before=spaces[:, :-1], after=spaces[:, 1:])
    if not np.isfinite(vectors).all():
        row, column = np.argwhere(~np.isfinite(vectors))[0]
        field = decode_token(lines[row].split(b" ")[-dim:][column])
        raise InputError(
            f"{label}, line {line_numbers[row]}: found {brief_repr(field)} where a finite number "
            f"should be, one of {dim} after the token. {DAMAGED_LINE_REMEDY}"
        )
    token_spans = zip(line_starts[:-1].tolist(), spaces[:, 0].tolist(), strict=True)
    return VectorBlock([decode_token(text[start:end]) for start, end in token_spans], vectors)


def check_token_with_spaces(line: bytes, dim: int, place: str) -> None:
    """Refuse a line that has not exactly `dim` spaces, unless its token explains the extra ones.

    GloVe has tokens such as ". . .", but numbers inside a token are more likely damage.
    One of them, as in "Web 2.0", passes with a warning.
    """
    fields = line.split(b" ")
    token_words = fields[:-dim]
    surplus_numbers = sum(1 for word in token_words[1:] if DECIMAL_FIELD.fullmatch(word))
    has_doubled_space = b"" in fields[-dim:]
    if not token_words or surplus_numbers > 1 or (surplus_numbers and has_doubled_space):
        found = sum(1 for field in fields[1:] if field)
        raise InputError(
            f"{place}: found {found} numbers, expected {dim} with one space between them. "
            f"{DAMAGED_LINE_REMEDY}"
        )
    if surplus_numbers:
        log.warning(
            "%s: read %s as the token. If that is a number too many, correct the line.",
            place,
            brief_repr(decode_token(b" ".join(token_words))),
        )


# word2vec's binary format


def binary_vector_blocks(
    chunks: Iterable[bytes], label: str, selection: VectorSelection | None
) -> Iterator[VectorBlock]:
    """Parse a word2vec file: all of it, or only `selection`. `label` names it in messages.

    After a header line, each record is a token, a space and little-endian float32 values.
    """
    chunks = iter(chunks)
    first_line, _, first_chunk = next(chunks, b"").partition(b"\n")
    promised, dim = binary_header(first_line, label)
    wanted = set(selection.tokens) if selection else set()
    count = 0
    unfinished = b""
    for chunk in chain([first_chunk], chunks):
        data = unfinished + chunk
        start = 0
        tokens, values, record_numbers = [], [], []
        while True:
            space = data.find(b" ", start)
            end = space + 1 + FLOAT32_BYTES * dim
            if space < 0 or end > len(data):
                break
            # Some writers put a line break between records.
            token = decode_token(data[start:space].lstrip(b"\n"))
            count += 1
            if selection is None or count <= selection.leading or token in wanted:
                tokens.append(token)
                values.append(data[space + 1 : end])
                record_numbers.append(count)
            start = end
        unfinished = data[start:]

        vectors = np.frombuffer(b"".join(values), "<f4").reshape(len(tokens), dim)
        check_finite_records(vectors, record_numbers, label)
        if len(unfinished) > MAX_LINE_BYTES:
            raise InputError(
                f"{label}, vector {count + 1}: the record passes the limit of "
                f"{MAX_LINE_BYTES:,} bytes. Check that this is a word2vec file."
            )
        if tokens:
            yield VectorBlock(tokens, vectors)

    if unfinished.strip():
        raise InputError(
            f"{label}, vector {count + 1}: the file is truncated, or is not word2vec binary. "
            "Download it again, or end its name in .txt if it is text."
        )
    check_vector_count(f"{label}, vector {count}", count, promised)


def binary_header(line: bytes, label: str) -> tuple[int, int]:
    """The number of vectors and their width, from a word2vec file's first line."""
    dim_limit = MAX_LINE_BYTES // FLOAT32_BYTES
    header = HEADER.fullmatch(line)
    if not header or int(header["count"]) == 0 or not 0 < int(header["dim"]) < dim_limit:
        raise InputError(
            f"{label}, line 1: expected word2vec's header, a count of vectors and a width below "
            f"{dim_limit:,}. For a fastText model, use its .vec file."
        )
    return int(header["count"]), int(header["dim"])


def check_finite_records(vectors: np.ndarray, record_numbers: list[int], label: str) -> None:
    """Refuse the first of `vectors`, (records, dim), that holds a NaN or an infinity."""
    finite = np.isfinite(vectors).all(axis=1)
    if not finite.all():
        raise InputError(
            f"{label}, vector {record_numbers[finite.argmin()]}: holds a NaN or an infinity. "
            "Download the file again."
        )
