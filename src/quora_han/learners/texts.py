"""Texts in the forms that learners read. Each form is made once, for all members that share it."""

from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from quora_han.settings.settings import Member
from quora_han.text.corpus import Corpus, build_corpus
from quora_han.text.rules import TextRules
from quora_han.vectors.lookup import (
    VectorRecipe,
    VectorSource,
    WordVectors,
    spellings,
    vocabulary_vectors,
)

Shared = TypeVar("Shared")


def shared(make: Callable[..., Shared]) -> Callable[..., Shared]:
    def once(texts: "Texts", *arguments: Hashable) -> Shared:
        if (make, arguments) not in texts.made:
            texts.made[make, arguments] = make(texts, *arguments)
        return texts.made[make, arguments]

    return once


@dataclass
class Embedded:
    """A corpus, and a row about each word of its vocabulary."""

    corpus: Corpus
    vectors: np.ndarray
    known: np.ndarray  # Whether any vector set has the word.
    capitals: np.ndarray  # Whether it is capitalised, and whether it is all upper case.


@dataclass
class Texts:
    strings: list[str]
    members: Collection[Member]
    vector_source: Callable[[str], VectorSource]
    made: dict[Hashable, Any] = field(default_factory=dict)

    @shared
    def corpus(self, rules: TextRules) -> Corpus:
        return build_corpus(self.strings, rules)

    def wordless(self) -> np.ndarray:
        """Whether no member finds anything to read in each text."""
        corpora = map(self.corpus, set(map(TextRules.of, self.members)))
        return ~np.any([corpus.tokens[corpus.token_offsets()[:-1]] for corpus in corpora], axis=0)

    @shared
    def vector_set(self, name: str) -> WordVectors:
        """One pass over a set serves every member."""
        words = (word for m in self.members for word in self.corpus(TextRules.of(m)).vocabulary)
        tokens = spellings(words, any(member.case_fallback for member in self.members))
        return WordVectors(self.vector_source(name), tokens)

    @shared
    def embedded(self, rules: TextRules, recipe: VectorRecipe) -> Embedded:
        words, sets = self.corpus(rules).vocabulary, list(map(self.vector_set, recipe.names))
        capitals = np.array([(w[:1].isupper(), w.isupper() and len(w) > 1) for w in words])
        return Embedded(self.corpus(rules), *vocabulary_vectors(words, recipe, sets), capitals)
