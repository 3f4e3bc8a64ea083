"""Reads a run's attention, and lines it up with the words as typed."""

import re
from collections.abc import Sequence
from itertools import cycle, pairwise

import numpy as np

from quora_han.config.settings import Settings
from quora_han.data.corpus import Corpus, build_corpus
from quora_han.data.text import MATH_CLOSE, MATH_OPEN, MATH_WORD, TextRules, Token, split_sentences
from quora_han.explaining.explanation import Sentence, Word
from quora_han.pipeline.run import Run
from quora_han.vectors.lookup import VectorRecipe

SPACES = re.compile(r"\s+")


def has_attention(member: Settings) -> bool:
    return member.model == "han" and "attention" in member.pooling


def shown_member(run: Run) -> str:
    """The member that counts most in the blend, among those with the most to show."""
    weights = dict(zip(run.members, run.blend.weights, strict=True))

    def rank(name: str) -> tuple[bool, bool, float]:
        member = run.members[name]
        return has_attention(member), member.model != "linear", weights[name]

    return max(run.members, key=rank)


def attention_notes(run: Run) -> list[str]:
    """What the heat map does not cover."""
    name = shown_member(run)
    member, notes = run.members[name], []
    if not has_attention(member):
        return ["This run has no attention to show."]
    bypasses = {
        "a CNN branch": member.cnn != "none",
        "max pooling": "max" in member.pooling,
        "count features": member.count_features,
    }
    if present := [branch for branch, used in bypasses.items() if used]:
        notes.append(f"Attention does not cover the model's other paths: {', '.join(present)}.")
    if others := [other for other in run.members if other != name]:
        notes.append(
            f"The attention and the marks are those of the member {name}. They do not cover the "
            f"rest of the blend: {', '.join(others)}."
        )
    return notes


def typed_word(text: str, token: Token, cut: bool) -> Word:
    start, end = token.start, token.end
    if token.text == MATH_WORD and start and text.startswith(MATH_OPEN, start - 1):
        start, end = start - 1, text.index(MATH_CLOSE, start) + len(MATH_CLOSE)
    return Word(text[start:end], start, end, cut)


def typed_sentences(text: str, rules: TextRules) -> list[Sentence]:
    """Sentences that cover the whole of `text`. A text without words is one empty sentence."""
    groups = [
        [
            typed_word(text, token, number >= rules.max_sentences or place >= rules.max_words)
            for place, token in enumerate(tokens)
        ]
        for number, tokens in enumerate(split_sentences(text, rules))
    ] or [[]]
    # Between sentences, closing marks go with the first and opening marks with the second.
    edges = [0]
    for before, after in pairwise(groups):
        spaces = list(SPACES.finditer(text, before[-1].end, after[0].start))
        edges.append(spaces[-1].end() if spaces else after[0].start)
    return [
        Sentence(start, end, number >= rules.max_sentences, words)
        for number, (words, (start, end)) in enumerate(
            zip(groups, pairwise([*edges, len(text)]), strict=True)
        )
    ]


def read_attention(
    run: Run, texts: Sequence[str], folds: Sequence[int] | None = None
) -> list[list[Sentence]]:
    """Each text's sentences, weighed by the models of its own fold, or else of every fold."""
    name = shown_member(run)
    member = run.members[name]
    rules = TextRules.of(member)
    documents = [typed_sentences(text, rules) for text in texts]
    if member.model == "linear" or not texts:
        return documents

    corpus = build_corpus(texts, rules)
    read = [sentence for sentences in documents for sentence in sentences if not sentence.cut]
    words = {
        int(offset) + place: word
        for sentence, offset in zip(read, corpus.sentence_offsets[:-1], strict=True)
        for place, word in enumerate(sentence.words[: rules.max_words])
    }
    _, known = run.vectors.of(corpus.vocabulary, VectorRecipe.of(member))
    for place, word in words.items():
        word.unknown = not known[corpus.tokens[place]]
    if has_attention(member):
        word_weights, sentence_weights = mean_attention(run, name, corpus, folds)
        for place, word in words.items():
            word.weight = float(word_weights[place])
        for sentence, weight in zip(read, sentence_weights.tolist(), strict=True):
            sentence.weight = weight
    return documents


def mean_attention(
    run: Run, name: str, corpus: Corpus, folds: Sequence[int] | None
) -> tuple[np.ndarray, np.ndarray]:
    """The weight of every token and every sentence of `corpus`."""
    rows = np.arange(len(corpus))
    wanted = range(run.settings.folds) if folds is None else sorted(set(folds))
    tokens, sentences = np.diff(corpus.token_offsets()), np.diff(corpus.document_offsets)
    word_sums, sentence_sums = np.zeros(tokens.sum()), np.zeros(sentences.sum())
    for fold, (engine, make) in zip(cycle(wanted), run.engines(name, corpus, wanted)):
        own = np.ones(len(rows), bool) if folds is None else np.equal(folds, fold)
        outputs = engine.outputs(make(rows[own]))
        word_sums[np.repeat(own, tokens)] += outputs.word_attention
        sentence_sums[np.repeat(own, sentences)] += outputs.sentence_attention
    models = len(run.models[name]) * (len(wanted) if folds is None else 1)
    return word_sums / models, sentence_sums / models
