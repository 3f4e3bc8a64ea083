"""Reads a run's attention, and lines it up with the words as typed."""

import re
from collections.abc import Callable, Sequence
from itertools import compress, pairwise

import numpy as np

from quora_han.analysis.explain.explanation import Sentence, Word
from quora_han.learners.learner import Learner
from quora_han.learners.texts import Texts
from quora_han.runs.run import Run
from quora_han.settings.settings import Member
from quora_han.text.rules import MATH_CLOSE, MATH_OPEN, MATH_WORD, TextRules, Token
from quora_han.text.sentences import split_sentences
from quora_han.vectors.lookup import VectorRecipe

SPACES = re.compile(r"\s+(?:[-*+–•⁃‣◦▪]\s*)?")  # A bullet goes with its item.


def han_gaps(member: Member) -> list[str] | None:
    used = member.cnn != "none", "max" in member.pooling, member.count_features
    gaps = list(compress(["a CNN branch", "max pooling", "count features"], used))
    return gaps if "attention" in member.pooling else None


MODELS_WITH_ATTENTION: dict[str, Callable[[Member], list[str] | None]] = {"han": han_gaps}


def attention_gaps(learner: Learner) -> list[str] | None:
    """The paths that go around the attention, or None for a model without any."""
    return MODELS_WITH_ATTENTION.get(learner.member.model, lambda _: None)(learner.member)


def shown_member(run: Run) -> str:
    """The member that counts most in the blend, among those with the most to show."""
    weights = dict(zip(run.learners, run.blend.weights, strict=True))

    def rank(name: str) -> tuple[bool, bool, float]:
        learner = run.learners[name]
        return attention_gaps(learner) is not None, learner.uses_vectors, weights[name]

    return max(run.learners, key=rank)


def attention_notes(run: Run) -> list[str]:
    """What the heat map does not cover."""
    name, notes = shown_member(run), []
    if (gaps := attention_gaps(run.learners[name])) is None:
        return ["This run has no attention to show."]
    if gaps:
        notes.append(f"Attention does not cover the model's other paths: {', '.join(gaps)}.")
    if others := [other for other in run.learners if other != name]:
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
        last = spaces[-1] if spaces else None
        edges.append(last.end() - len(last[0].lstrip()) if last else after[0].start)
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
    learner = run.learners[shown_member(run)]
    rules, prepared = TextRules.of(learner.member), run.texts(list(texts))
    documents = [typed_sentences(text, rules) for text in texts]
    if not texts:
        return documents

    corpus = prepared.corpus(rules)
    read = [sentence for sentences in documents for sentence in sentences if not sentence.cut]
    words = {
        int(offset) + place: word
        for sentence, offset in zip(read, corpus.sentence_offsets[:-1], strict=True)
        for place, word in enumerate(sentence.words[: rules.max_words])
    }
    if learner.uses_vectors:
        known = prepared.embedded(rules, VectorRecipe.of(learner.member)).known
        for place, word in words.items():
            word.unknown = not known[corpus.tokens[place]]
    if attention_gaps(learner) is not None:
        word_weights, sentence_weights = mean_attention(run, learner, prepared, folds)
        for place, word in words.items():
            word.weight = float(word_weights[place])
        for sentence, weight in zip(read, sentence_weights.tolist(), strict=True):
            sentence.weight = weight
    return documents


def mean_attention(
    run: Run, learner: Learner, texts: Texts, folds: Sequence[int] | None
) -> list[np.ndarray]:
    """The weight of every token and of every sentence."""
    corpus, features = texts.corpus(TextRules.of(learner.member)), learner.prepare(texts)
    sizes = np.diff(corpus.token_offsets()), np.diff(corpus.document_offsets)
    means = [np.zeros(size.sum()) for size in sizes]
    for fold in [None] if folds is None else set(folds):
        own = np.ones(len(corpus), bool) if folds is None else np.array(folds) == fold
        predictors = run.predictors(learner.member.name, fold)
        for predictor in predictors:
            weights = predictor.attention(features, np.flatnonzero(own))
            for mean, size, part in zip(means, sizes, weights, strict=True):
                mean[np.repeat(own, size)] += part / len(predictors)
    return means
