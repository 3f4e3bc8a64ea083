"""Texts as an exported model reads them: the same results, with less work for each call."""

from functools import lru_cache
from itertools import compress
from typing import cast

import numpy as np

from quora_han.learners.texts import Texts, shared
from quora_han.text.corpus import Corpus
from quora_han.text.rules import TextRules, split_chunk
from quora_han.text.sentences import split_sentences
from quora_han.vectors.indexed import IndexedStore
from quora_han.vectors.lookup import WordVectors, spellings

LONE_CHARS = 400
remembered_split = lru_cache(5000)(split_chunk)  # Most of a question's words are common ones.


class ServedTexts(Texts):
    @shared
    def vector_set(self, name: str) -> WordVectors:
        """An open store can be asked twice, so only unknown words need their other spellings."""
        store = cast(IndexedStore, self.vector_source(name))
        words = [word for m in self.members for word in self.corpus(TextRules.of(m)).vocabulary]
        others = spellings(compress(words, store.rows_of(words) < 0), case_fallback=True)
        return WordVectors(store, list({*words, *others}))


class LoneText(ServedTexts):
    """One short text, for which setting up a corpus's arrays would cost more than reading it."""

    def wordless(self) -> np.ndarray:
        return np.array([not any(self.corpus(TextRules.of(m)).tokens[0] for m in self.members)])

    @shared
    def corpus(self, rules: TextRules) -> Corpus:
        ids, tokens, offsets = {"": 0}, list[int](), [0]
        sentences = split_sentences(self.strings[0], rules, remembered_split)
        for sentence in sentences[: rules.max_sentences]:
            tokens += (ids.setdefault(word.text, len(ids)) for word in sentence[: rules.max_words])
            offsets.append(len(tokens))
        if not tokens:
            tokens, offsets = [0], [0, 1]
        documents = np.array([0, len(offsets) - 1])
        return Corpus(list(ids), np.array(tokens, np.int32), np.array(offsets), documents)
