"""Decimal text to float32, a whole block at a time and bit for bit as `float` reads it."""

import io
from contextlib import suppress

import numpy as np

EVERY_BYTE = 0x0101010101010101
# Masks that keep the first n bytes of a little-endian word.
FIRST_BYTES = np.array([(1 << 8 * count) - 1 for count in range(9)], dtype=np.uint64)


def float_or_nan(field: bytes) -> float:
    try:
        return float(field)
    except ValueError:
        return np.nan


def space_offsets(text: bytes) -> np.ndarray:
    return np.flatnonzero(np.frombuffer(text, np.uint8) == ord(" "))


def parse_decimals(text: bytes, ends: np.ndarray) -> np.ndarray:
    """Parse the fields that the spaces at `ends` close. One that is no number becomes NaN.

    Nearly every number in a vector file has a sign or none, one digit, a point and up to eight
    decimals. Those decimals fit one 64-bit word, so array arithmetic converts them all at once,
    several times faster than a general parser, which gets the remaining fields.
    """
    padded = text + bytes(16)
    characters = np.frombuffer(padded, np.uint8)
    word_at = np.ndarray(len(padded) - 7, "<u8", padded, strides=(1,))
    starts = np.concatenate(([0], ends + 1))[:-1]

    negative = characters.take(starts) == ord("-")
    first_digit = starts + negative
    units = characters.take(first_digit) - np.uint8(ord("0"))
    places = ends - first_digit - 2
    usual = (units < 10) & (characters[1:].take(first_digit) == ord(".")) & (places <= 8)

    digits = word_at[2:][first_digit]
    digits ^= np.uint64(ord("0") * EVERY_BYTE)
    digits &= FIRST_BYTES.take(places, mode="clip")
    # Adding 118 sets a byte's top bit when the byte is above 9.
    usual &= ((digits + np.uint64(118 * EVERY_BYTE)) | digits) & np.uint64(128 * EVERY_BYTE) == 0
    # Join neighbours: eight digits, four pairs, two groups of four, one number.
    for bits, scale, keep in ((8, 10, 0x00FF00FF00FF00FF), (16, 100, 0x0000FFFF0000FFFF)):
        digits *= np.uint64((scale << bits) + 1)
        digits >>= np.uint64(bits)
        digits &= np.uint64(keep)
    digits *= np.uint64((10_000 << 32) + 1)
    digits >>= np.uint64(32)

    # Both sides of the division are exact, so it rounds once, as `float` does.
    values = units * 1e8
    values += digits.view(np.int64)
    values /= 1e8 - 2e8 * negative

    others = np.flatnonzero(~usual)
    with np.errstate(over="ignore"):
        if len(others) > len(values) // 2 and not text.translate(None, b"0123456789.+-eE "):
            with suppress(ValueError):
                line = io.BytesIO(text[:-1] + b" 0")  # Never blank, which loadtxt warns about.
                return np.loadtxt(line, delimiter=" ")[:-1].astype(np.float32)
        spans = zip(starts[others].tolist(), ends[others].tolist(), strict=True)
        values[others] = [float_or_nan(text[start:end]) for start, end in spans]
        return values.astype(np.float32)
