"""Rows of different lengths, laid end to end in one array."""

import numpy as np


def offsets_of(lengths: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])


def ragged_take(offsets: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The places of every item in the chosen rows of a ragged array, and the rows' lengths."""
    starts = offsets[rows]
    lengths = offsets[rows + 1] - starts
    ends = np.cumsum(lengths)
    return np.repeat(starts - ends + lengths, lengths) + np.arange(lengths.sum()), lengths


def positions_within(lengths: np.ndarray) -> np.ndarray:
    """0, 1, 2... starting again for each row."""
    return np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths)


def split_by_size(items: np.ndarray, sizes: np.ndarray, most: int) -> list[np.ndarray]:
    """In order. A part passes `most` by no more than its first item's size."""
    return np.split(items, np.flatnonzero(np.diff(np.cumsum(sizes) // most)) + 1)


def segment_ids(lengths: np.ndarray) -> np.ndarray:
    """The row of each item."""
    return np.repeat(np.arange(len(lengths)), lengths)
