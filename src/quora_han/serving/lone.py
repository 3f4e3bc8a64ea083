"""One short text, for which setting up the arrays of a corpus would cost more than reading it."""

import numpy as np

from quora_han.learners.texts import Texts, shared
from quora_han.text.corpus import Corpus
from quora_han.text.rules import TextRules
from quora_han.text.sentences import split_sentences

LONE_CHARS = 400


class LoneText(Texts):
    @shared
    def corpus(self, rules: TextRules) -> Corpus:
        ids, tokens, offsets = {"": 0}, list[int](), [0]
        for sentence in split_sentences(self.strings[0], rules)[: rules.max_sentences]:
            tokens += (ids.setdefault(word.text, len(ids)) for word in sentence[: rules.max_words])
            offsets.append(len(tokens))
        if not tokens:
            tokens, offsets = [0], [0, 1]
        documents = np.array([0, len(offsets) - 1])
        return Corpus(list(ids), np.array(tokens, np.int32), np.array(offsets), documents)
