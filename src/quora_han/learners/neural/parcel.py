"""Hands a batch's many arrays to TensorFlow as four, since each one costs a copy to the card."""

from collections.abc import Sequence
from itertools import chain, islice

import numpy as np

from quora_han.learners.neural.backend import Tensor, tf

Feed = dict[str, list]  # Arrays by the name of the stage that reads them.
Parcel = tuple[np.ndarray, ...]


class Packer:
    """On a card, TensorFlow keeps int32 on the host, so there indices are int64 and only the
    shapes and the seed are int32. Nothing then has to come back from the card.
    """

    def __init__(self, example: Feed, dim: int, path: str) -> None:
        self.example, self.index_type = example, np.int32 if path == "packed" else np.int64
        lines = [tf.TensorSpec([None], kind) for kind in (tf.float32, self.index_type, tf.int32)]
        self.signature = (tf.TensorSpec([None, dim]), *lines)

    def pack(self, vectors: np.ndarray, feed: Feed, seed: Sequence[int] = (0, 0)) -> Parcel:
        joined: dict[bool, list[np.ndarray]] = {False: [], True: []}
        places, ends = [], [0, 0]
        for part in chain(*feed.values()):
            joined[is_index := part.dtype.kind == "i"].append(part)
            places += [ends[is_index], part.size, *part.shape]
            ends[is_index] += part.size
        floats = np.concatenate(joined[False], axis=None, dtype=np.float32)
        indices = np.concatenate(joined[True], axis=None, dtype=self.index_type)
        places += np.array(seed, np.int64).view(np.int32).tolist()
        return vectors, floats, indices, np.array(places, np.int32)

    def unpack(self, parcel: tuple) -> tuple[Tensor, Feed, Tensor]:
        vectors, *joined, places = parcel
        widths = [width for part in chain(*self.example.values()) for width in (1, 1, part.ndim)]
        places = iter(tf.split(places, [*widths, 4]))

        def next_like(example: np.ndarray) -> Tensor:
            is_index, (start, size, shape) = example.dtype.kind == "i", islice(places, 3)
            part = tf.slice(joined[is_index], start, size)
            part = part if example.ndim == 1 else tf.reshape(part, shape)
            return part if is_index else tf.ensure_shape(part, [None, *example.shape[1:]])

        feed = {name: list(map(next_like, parts)) for name, parts in self.example.items()}
        return vectors, feed, next(places)
