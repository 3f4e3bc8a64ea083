"""A text as a model read it: its sentences and words, with the attention on each.

Attention belongs to one member, and shows only where that member looked.
"""

import re
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from quora_han.analysis.explanation import Sentence, Word
from quora_han.core.settings import Member
from quora_han.data.rows import TEXT_JOINER, Rows
from quora_han.data.text_rules import (
    MATH_CLOSE,
    MATH_OPEN,
    MATH_WORD,
    TextRules,
    Token,
    split_sentences,
)
from quora_han.models.features import Texts
from quora_han.serving.scorer import MemberView, Scorer

# The space between two sentences, with the bullet that may open the second.
SENTENCE_GAP = re.compile(r"\s+(?P<bullet>[-*+–•⁃‣◦▪]\s*)?")


def shown_member(model: Scorer) -> MemberView:
    """The member that counts most in the blend, among those that have the most to show."""

    def worth(entry: tuple[MemberView, float]) -> tuple[bool, bool, float]:
        view, blend_weight = entry
        return view.attention_gaps is not None, view.uses_vectors, blend_weight

    view, _ = max(zip(model.member_views(), model.blend.weights, strict=True), key=worth)
    return view


def attention_notes(model: Scorer) -> list[str]:
    """What the heat map does not cover."""
    member, _, gaps = shown_member(model)
    if gaps is None:
        return ["This model has no attention to show."]
    notes = []
    if gaps:
        notes.append(f"Attention does not cover the model's other paths: {', '.join(gaps)}.")
    names = [view.member.name for view in model.member_views()]
    if others := [name for name in names if name != member.name]:
        notes.append(
            f"The attention and the marks are those of the member {member.name}. They do not cover "
            f"the rest of the blend: {', '.join(others)}."
        )
    return notes


def read_attention(
    model: Scorer, rows: Rows, folds: Sequence[int] | None = None
) -> list[list[Sentence]]:
    """Each row's sentences, weighed by the models of its own fold, or else of every fold."""
    if not rows:
        return []
    member, uses_vectors, attention_gaps = shown_member(model)
    rules = TextRules.of(member)
    documents = [typed_sentences(text, rules) for text in rows.every_text()]

    # The corpus holds the same sentences and words in the same order, less those that were cut.
    prepared = model.texts(rows)
    corpus = prepared.corpus(rules)
    read = [sentence for sentences in documents for sentence in sentences if not sentence.cut]
    word_at = {
        position: word
        for sentence, offset in zip(read, corpus.sentence_offsets[:-1].tolist(), strict=True)
        for position, word in enumerate(sentence.words[: rules.max_words], offset)
    }

    if uses_vectors:
        known = prepared.embedded(member).known
        for position, word in word_at.items():
            word.unknown = not known[corpus.tokens[position]]
    if attention_gaps is not None:
        word_weights, sentence_weights = mean_attention(model, member, prepared, folds)
        for position, word in word_at.items():
            word.weight = float(word_weights[position])
        for sentence, weight in zip(read, sentence_weights.tolist(), strict=True):
            sentence.weight = weight
    if rows.second_texts is None:
        return documents
    return list(map(joined_sentences, documents[::2], documents[1::2]))


def joined_sentences(first: list[Sentence], second: list[Sentence]) -> list[Sentence]:
    """The sentences of a pair's two texts, placed in its whole text."""
    first[-1].end += len(TEXT_JOINER)
    shift = first[-1].end
    for sentence in second:
        spans: list[Sentence | Word] = [sentence, *sentence.words]
        for span in spans:
            span.start += shift
            span.end += shift
    return first + second


def mean_attention(
    model: Scorer, member: Member, texts: Texts, folds: Sequence[int] | None
) -> tuple[np.ndarray, np.ndarray]:
    """The attention on each token of the corpus, and on each sentence, as a mean over models."""
    corpus = texts.corpus(TextRules.of(member))
    texts_per_row = texts.rows.texts_per_row
    token_counts = np.diff(corpus.token_offsets()[::texts_per_row])
    sentence_counts = np.diff(corpus.document_offsets[::texts_per_row])
    on_tokens = np.zeros(token_counts.sum())
    on_sentences = np.zeros(sentence_counts.sum())

    fold_of_text = [None] * len(texts.rows) if folds is None else folds
    for fold in set(fold_of_text):
        is_own = np.array([own == fold for own in fold_of_text])
        tokens, sentences = model.attention(member.name, texts, np.flatnonzero(is_own), fold)
        on_tokens[np.repeat(is_own, token_counts)] = tokens
        on_sentences[np.repeat(is_own, sentence_counts)] = sentences
    return on_tokens, on_sentences


def typed_sentences(text: str, rules: TextRules) -> list[Sentence]:
    """Sentences that cover the whole of `text`. A text without words is one empty sentence."""
    words_by_sentence = [
        [
            typed_word(text, token, number >= rules.max_sentences or position >= rules.max_words)
            for position, token in enumerate(tokens)
        ]
        for number, tokens in enumerate(split_sentences(text, rules))
    ]
    starts = [
        sentence_start(text, before[-1].end, after[0].start)
        for before, after in pairwise(words_by_sentence)
    ]
    spans = pairwise([0, *starts, len(text)])
    return [
        Sentence(start, end, number >= rules.max_sentences, words)
        for number, (words, (start, end)) in enumerate(
            zip(words_by_sentence or [[]], spans, strict=True)
        )
    ]


def sentence_start(text: str, last_word_end: int, next_word_start: int) -> int:
    """Where a sentence begins. Closing marks go with the one before, and opening marks with it."""
    gaps = list(SENTENCE_GAP.finditer(text, last_word_end, next_word_start))
    if not gaps:
        return next_word_start
    return gaps[-1].start("bullet") if gaps[-1]["bullet"] else gaps[-1].end()


def typed_word(text: str, token: Token, cut: bool) -> Word:
    """A token as it was typed. The one that stands for a formula spans all of it, tags included."""
    start, end = token.start, token.end
    if token.text == MATH_WORD and start and text.startswith(MATH_OPEN, start - 1):
        end = text.index(MATH_CLOSE, start) + len(MATH_CLOSE)
        start -= 1
    return Word(text[start:end], start, end, cut)
