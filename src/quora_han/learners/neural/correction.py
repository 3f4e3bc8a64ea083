"""Fine-tuning of the commonest words, as a low-rank change to their frozen vectors."""

import numpy as np

from quora_han.learners.neural.backend import Tensor, tf
from quora_han.learners.neural.batch import Batch
from quora_han.learners.neural.layers import Stage, take
from quora_han.settings.settings import Member
from quora_han.text.corpus import Corpus

# Adam moves a rare word's code as fast as any weight, which learns the labels by heart.
CORRECTION_SCALE = 0.02


class VectorCorrection(Stage):
    """Shapes: vectors (distinct, dim) -> the same. Row 0 of the codes, for other words, is zero."""

    def __init__(self, member: Member, dim: int) -> None:
        super().__init__("correction")
        shape = (member.tuned_words, member.tuned_rank)
        self.codes = self.add_weight(shape=shape, initializer="zeros", name="codes")
        self.kernel = self.add_weight(shape=(member.tuned_rank, dim), name="kernel")

    @staticmethod
    def commonest_words(corpus: Corpus, rows: np.ndarray, limit: int) -> list[str]:
        counts = np.bincount(corpus.select(rows)[0])
        counts[0] = 0
        order = np.argsort(-counts, kind="stable")[:limit]
        return [corpus.vocabulary[token] for token in order[counts[order] > 0]]

    def indices(self, batch: Batch) -> list[np.ndarray]:
        return [batch.tuned_rows]

    def call(self, vectors: Tensor, indices: list, training: bool) -> Tensor:
        codes = take(tf.pad(self.codes, [[1, 0], [0, 0]]), indices[0])
        return vectors + tf.matmul(CORRECTION_SCALE * codes, self.kernel)
