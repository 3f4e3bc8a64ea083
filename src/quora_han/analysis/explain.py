"""Reads a run's attention, and lines it up with the words as typed.

Explains one question in full, or a run's worst mistakes by their attention alone.
"""

import re
from collections.abc import Callable, Sequence
from difflib import get_close_matches
from itertools import compress, pairwise
from pathlib import Path

import numpy as np

from quora_han.analysis.explanation import Explanation, Sentence, Word
from quora_han.core.errors import InputError, brief_list
from quora_han.core.settings import Member
from quora_han.data.questions import checked_texts
from quora_han.data.text_rules import (
    MATH_CLOSE,
    MATH_OPEN,
    MATH_WORD,
    TextRules,
    Token,
    split_sentences,
)
from quora_han.data.vector_lookup import VectorRecipe
from quora_han.models.features import Texts
from quora_han.models.learner import Learner
from quora_han.tasks.labels import label_key
from quora_han.tasks.multilabel import class_names
from quora_han.training.run import Run, as_run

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


# Each effect costs a copy of the text, so these bound the sum over the copies.
EFFECT_WORDS, EFFECT_CHARACTERS = 250_000, 3_000_000
MISTAKE_CHARACTERS = 5000


def explain(run: Run | Path | str, text: str, class_name: str | None = None) -> Explanation:
    """The run's attention over `text`, and each word's effect on a class's probability.

    The class is the named one, or else the positive one of two, or else the predicted one.
    """
    run = as_run(run)
    named = None if class_name is None else class_number(run, class_name)
    [sentences] = read_attention(run, checked_texts([text]))
    ranked = sorted(
        ((sentence, word) for sentence in sentences for word in sentence.words),
        key=lambda pair: (pair[1].cut, -pair[0].heat(pair[1])),
    )
    limit = max(1, min(EFFECT_WORDS // (len(ranked) or 1), EFFECT_CHARACTERS // (len(text) or 1)))
    tried = [word for _, word in ranked[:limit]]
    shortened = [f"{text[: word.start]} {text[word.end :]}" for word in tried]
    probabilities = run.probabilities([text, *shortened])
    decided, by_class = (
        run.task.decide(probabilities[:1], run.decision),
        run.task.by_class(probabilities),
    )
    leading = 1 if run.task.outputs == 1 else int((decided[0] + probabilities[0]).argmax())
    number = leading if named is None else named
    probability, *without = by_class[:, number].tolist()
    for word, remaining in zip(tried, without, strict=True):
        word.effect = probability - remaining

    notes = attention_notes(run)
    if notes:
        notes.append("The word effects cover everything that makes the prediction.")
    if len(tried) < len(ranked):
        notes.append(f"The text is long, so {limit:,} of its {len(ranked):,} words have effects.")
    if not ranked:
        source = "the class's share in training" if run.prior else "that of an empty text"
        notes = [f"There was nothing to read, as the text has no words. This is {source}."]
    threshold = threshold_of(run, number)
    explanation = Explanation(text, probability, threshold, shown_member(run), sentences, notes)
    if run.task.outputs > 1 or named is not None:
        explanation.class_name = run.classes[number]
        explanation.answer = class_names(run.task, decided)[0]
    return explanation


def class_number(run: Run, name: str) -> int:
    keys = list(map(label_key, run.classes))
    if (key := label_key(str(name))) not in keys:
        nearest = run.classes[keys.index(get_close_matches(key, keys, 1, 0)[0])]
        raise InputError(
            f"The run has no class {name!r}, only {brief_list(run.classes)}. "
            f"Did you mean {nearest!r}?"
        )
    return keys.index(key)


def threshold_of(run: Run, number: int) -> float | None:
    return float(run.task.by_class(run.decision)[number]) if run.decision.size else None


def explain_mistakes(run: Run | Path | str, *, attention: bool = True) -> list[Explanation]:
    """The most confident false alarms, then misses, as the models that held them out saw them.

    Without `attention` they are plain text, which needs neither the vectors nor TensorFlow.
    """
    run = as_run(run)
    rows = run.read("analysis.json")["mistakes"]
    texts = [row["text"][:MISTAKE_CHARACTERS] for row in rows]
    if attention:
        documents = read_attention(run, texts, [row["fold"] for row in rows])
    else:
        documents = [[Sentence(0, len(text), False, [])] for text in texts]
    member, mistakes = shown_member(run) if attention else next(iter(run.members)), []
    answers = run.answers() if run.task.outputs > 1 else None
    for row, text, sentences in zip(rows, texts, documents, strict=True):
        notes = [f"Only the first {len(text):,} characters are drawn."] * (text != row["text"])
        threshold = threshold_of(run, row["output"] if answers else 1)
        mistake = Explanation(text, row["probability"], threshold, member, sentences, notes)
        mistake.label = row["target"]
        if answers:
            targets, chances, _ = answers.take(np.array([row["row"]]))
            mistake.class_name = run.classes[row["output"]]
            mistake.answer = class_names(run.task, run.task.decide(chances, run.decision))[0]
            labelled = class_names(run.task, targets)[0] or "no label"
            notes.append(f"Labelled {labelled}; predicted {mistake.predicted}.")
        mistakes.append(mistake)
    return mistakes
