"""Decimal text to float32, a whole block at a time and bit for bit as `float` reads it."""

from contextlib import suppress

import numpy as np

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
