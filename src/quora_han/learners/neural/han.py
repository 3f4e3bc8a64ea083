"""The Hierarchical Attention Network (Yang et al. 2016)."""

from quora_han.learners.neural.backend import Tensor, tf
from quora_han.learners.neural.layers import Pool
from quora_han.learners.neural.network import Network, RunStage
from quora_han.learners.neural.recurrent import BiRnn
from quora_han.settings.settings import Member


class Han(Network):
    """An RNN and attention over each sentence's words, then over each document's sentences."""

    def assemble(self, member: Member, dim: int, path: str) -> int:
        self.add(BiRnn("word_states", "sentences", dim, member, path), on_words=True)
        width = self.add(Pool("word_attention", "sentences", 2 * member.units, member)).width
        self.add(BiRnn("sentence_states", "documents", width, member, path))
        self.add(Pool("sentence_attention", "documents", 2 * member.units, member))
        return width + self.add_cnn()

    def encode(self, run: RunStage, table: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        sentences, on_words = run("word_attention", run("word_states", table))
        sentences = tf.identity(sentences, "gather")  # They lie in document order already.
        documents, on_sentences = run("sentence_attention", run("sentence_states", sentences))
        attention = [] if on_words is None else [on_words, on_sentences]
        return [documents, *self.cnn_features(run, table)], attention
