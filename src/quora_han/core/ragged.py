"""Rows of different lengths, laid end to end in one array, with no padding.

In the examples, the rows "ab", "" and "cde" are stored as "abcde". Their lengths are [2, 0, 3],
and their offsets are [0, 2, 2, 5].
"""

import numpy as np


def offsets_of(lengths: np.ndarray) -> np.ndarray:
    """Where each row starts, and then where the last one ends: (rows,) -> (rows + 1,)."""
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])


def segment_ids(lengths: np.ndarray) -> np.ndarray:
    """The row of each item: [2, 0, 3] -> [0, 0, 2, 2, 2]."""
    return np.repeat(np.arange(len(lengths)), lengths)


def positions_within(lengths: np.ndarray) -> np.ndarray:
    """The position of each item in its row: [2, 0, 3] -> [0, 1, 0, 1, 2]."""
    starts = np.cumsum(lengths) - lengths
    return np.arange(lengths.sum()) - np.repeat(starts, lengths)


def ragged_take(offsets: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The indices of every item in the chosen rows, and those rows' lengths.

    The rows [2, 0] give the indices [2, 3, 4, 0, 1] and the lengths [3, 2].
    """
    starts = offsets[rows]
    lengths = offsets[rows + 1] - starts
    # An item's index is its place in the result, plus how far its row has moved.
    starts_in_result = np.cumsum(lengths) - lengths
    shifts = np.repeat(starts - starts_in_result, lengths)
    return shifts + np.arange(lengths.sum()), lengths


def split_by_size(items: np.ndarray, sizes: np.ndarray, most: int) -> list[np.ndarray]:
    """Split `items` (n,), in order, into parts whose `sizes` (n,) add up to about `most`.

    A part passes `most` by no more than its first item's size.
    """
    part_of_item = np.cumsum(sizes) // most
    part_starts = np.flatnonzero(np.diff(part_of_item)) + 1
    return np.split(items, part_starts)
