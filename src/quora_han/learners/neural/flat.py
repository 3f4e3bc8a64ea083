"""A reference model in the style of the contest's first place."""

from quora_han.learners.neural.backend import Tensor
from quora_han.learners.neural.layers import NgramCnn
from quora_han.learners.neural.network import Network, RunStage
from quora_han.learners.neural.recurrent import BiRnn
from quora_han.settings.settings import Member


class FlatRnn(Network):
    """One RNN over the whole text, a convolution of width 1, and the maximum."""

    def assemble(self, member: Member, dim: int, path: str) -> int:
        self.add(BiRnn("word_states", "texts", dim, member, path), on_words=True)
        self.add(NgramCnn("state_cnn", "texts", 2 * member.units, (1,), member.cnn_filters))
        return member.cnn_filters + self.add_cnn()

    def encode(self, run: RunStage, table: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        return [run("state_cnn", run("word_states", table)), *self.cnn_features(run, table)], []
