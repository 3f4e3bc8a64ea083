"""How long the texts are, and the length limits that suit them."""

from collections.abc import Sequence

import numpy as np

from quora_han.settings.combine import DataShape
from quora_han.text.corpus import build_corpus
from quora_han.text.rules import LONGEST_AUTO, SHORTEST_AUTO, TextRules

MEASURED_TEXTS = 2000
TOLERATED_CUT = 0.005  # Of the average text, so that one huge text moves no limit.


def shape_of(texts: Sequence[str], rules: TextRules, rows: int, outputs: int) -> DataShape:
    """Each limit doubles until it cuts hardly anything."""
    corpus = build_corpus(texts[:: len(texts) // MEASURED_TEXTS + 1], rules)
    words, sentences = np.diff(corpus.sentence_offsets), np.diff(corpus.document_offsets)
    tokens, (max_words, max_sentences) = np.diff(corpus.token_offsets()), SHORTEST_AUTO
    sizes = np.repeat(tokens, sentences)
    while (np.maximum(words - max_words, 0) / sizes).sum() > TOLERATED_CUT * len(corpus):
        max_words *= 2
    if rules.prose:
        parts = np.add.reduceat(-(-words // max_words), corpus.document_offsets[:-1])
        sentences = np.minimum(parts, LONGEST_AUTO[1])
    while np.maximum(1 - max_sentences / sentences, 0).mean() > TOLERATED_CUT:
        max_sentences *= 2
    return DataShape(rows, outputs, float(tokens.mean()), max_words, max_sentences)
