"""The UNK vector, which a full and a partial read of a file must draw alike."""

import math

import numpy as np

UNK_SAMPLE_VECTORS, UNK_SEED = 10_000, 2016


class UnknownVector:
    """A Gaussian draw with the mean and deviation of the first vectors that it observes."""

    def __init__(self) -> None:
        # Kept by row, so that rounding does not depend on where the blocks were cut.
        self.dim, self.sums, self.squares = 0, list[float](), list[float]()

    def observe(self, vectors: np.ndarray) -> None:
        self.dim = vectors.shape[1]
        sample = vectors[: UNK_SAMPLE_VECTORS - len(self.sums)].astype(np.float64)
        self.sums += sample.sum(axis=1).tolist()
        self.squares += np.square(sample).sum(axis=1).tolist()

    def draw(self) -> np.ndarray:
        count = len(self.sums) * self.dim
        mean = math.fsum(self.sums) / count
        deviation = math.sqrt(max(0.0, math.fsum(self.squares) / count - mean**2))
        # Unlike Generator, RandomState promises the same numbers in every numpy release.
        return np.random.RandomState(UNK_SEED).normal(mean, deviation, self.dim).astype(np.float32)
