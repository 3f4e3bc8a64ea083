"""Works out what a run saw in a text: its attention, and each word's effect on the probability.

Attention belongs to one member, and shows only where it looked. An effect is measured by leaving
the word out and asking the whole run again, so it works for every model.
"""

import re
from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from quora_han.analysis.explanation import Explanation, Sentence, Word, in_words
from quora_han.core.errors import InputError, brief_list
from quora_han.data.rows import TEXT_JOINER, Rows, checked_rows, checked_texts
from quora_han.data.text_rules import (
    MATH_CLOSE,
    MATH_OPEN,
    MATH_WORD,
    TextRules,
    Token,
    split_sentences,
)
from quora_han.models.features import Texts
from quora_han.models.learner import Learner
from quora_han.tasks.labels import label_key
from quora_han.training.records import mistaken_rows
from quora_han.training.run import Run, as_run

# Each effect costs a copy of the text. All the copies together hold at most this much.
EFFECT_WORDS = 250_000
EFFECT_CHARACTERS = 3_000_000
# A mistake's text is drawn up to this length.
MISTAKE_CHARACTERS = 5000
# The space between two sentences, with the bullet that may open the second.
SENTENCE_GAP = re.compile(r"\s+(?P<bullet>[-*+–•⁃‣◦▪]\s*)?")


def explain(
    run: Run | Path | str,
    text: str | tuple[str, str] | Mapping[str, Any],
    class_name: str | None = None,
) -> Explanation:
    """The run's attention over `text`, and each word's effect on a class's probability.

    The class is the named one, or else the positive one of two, or else the predicted one. In a
    regression it is a target, by default the first. A pair is a tuple, and a row with side columns
    is a dict.
    """
    run = as_run(run)
    task = run.task
    number = None if class_name is None else class_number(run, class_name)
    row = row_to_explain(run, text)
    [whole] = row.whole_texts()
    [sentences] = read_attention(run, row)
    words = words_by_attention(sentences)
    affordable = min(EFFECT_WORDS // max(len(words), 1), EFFECT_CHARACTERS // max(len(whole), 1))
    measured = words[: max(affordable, 1)]
    probabilities = run.probabilities(row + without_each(row, measured))
    decided = task.decide(probabilities[:1], run.decision)

    if number is None:
        output = task.leading_output(probabilities[0], decided[0])
        number = task.class_of_output(output)
        shown_name = task.output_name(output)
    else:
        output, shown_name = number, run.classes[number]
    probability, *remaining = task.by_class(probabilities)[:, number].tolist()
    for word, without_word in zip(measured, remaining, strict=True):
        word.effect = probability - without_word

    notes = effect_notes(run, len(measured), len(words))
    if row.side and not any(cell for [cell] in row.side.values()):
        notes.append("No side column was given, so each counts as missing.")
    return Explanation(
        whole,
        probability,
        task.class_threshold(run.decision, number),
        shown_member(run),
        sentences,
        notes,
        class_name=shown_name,
        answer=None if shown_name is None else task.shown_answer(decided, output),
        quantity=task.quantity,
    )


def row_to_explain(run: Run, given: Any) -> Rows:
    """The one row that the user means. A bare text or pair has every side column missing."""
    if hasattr(given, "keys") and not hasattr(given, "columns"):  # A dict, or a DataFrame's row.
        return checked_rows([dict(given)], run.settings)
    blank = Rows.blank(run.settings)
    texts = checked_texts(given if isinstance(given, tuple | list) else [given])
    if len(texts) != blank.texts_per_row:
        reads = "a pair of texts" if run.settings.pair_columns else "one text"
        raise InputError(f"{run.path} reads {reads}, and was given {len(texts)}.")
    return blank.with_columns([*([text] for text in texts), *blank.side.values()])


def without_each(row: Rows, words: list[Word]) -> Rows:
    """A copy of the row for each word, which it lacks. Words are placed in its whole text."""
    copies = row.take([0] * len(words))
    start = 0
    for column, [text] in zip(copies.text_columns(), row.text_columns(), strict=True):
        for at, word in enumerate(words):
            if start <= word.start < start + len(text):
                column[at] = f"{text[: word.start - start]} {text[word.end - start :]}"
        start += len(text) + len(TEXT_JOINER)
    return copies


def explain_mistakes(run: Run | Path | str, *, attention: bool = True) -> list[Explanation]:
    """The most confident false alarms, then misses, as the models that held them out saw them.

    Without `attention` they are plain text, which needs neither the vectors nor TensorFlow.
    """
    run = as_run(run)
    task = run.task
    records = run.analysis()["mistakes"]
    whole = mistaken_rows(records)
    rows = whole.with_columns(
        [[text[:MISTAKE_CHARACTERS] for text in own] for own in whole.columns()]
    )
    texts, whole_texts = rows.whole_texts(), whole.whole_texts()
    if attention:
        member = shown_member(run)
        documents = read_attention(run, rows, [record["fold"] for record in records])
    else:
        member = next(iter(run.members))
        documents = [[Sentence(0, len(text), cut=False, words=[])] for text in texts]

    outputs = [record.get("output", 0) for record in records]
    names = [task.output_name(output) for output in outputs]
    # Reading oof.csv is slow, and only an explanation that names its class needs it.
    predictions = run.tuned_answers() if any(name is not None for name in names) else None
    mistakes = []
    for at, record in enumerate(records):
        mistake = Explanation(
            texts[at],
            record["probability"],
            task.class_threshold(run.decision, task.class_of_output(outputs[at])),
            member,
            documents[at],
            label=record["target"],
            class_name=names[at],
            quantity=task.quantity,
        )
        if mistake.text != whole_texts[at]:
            mistake.notes.append(f"Only the first {len(mistake.text):,} characters are drawn.")
        if predictions is not None:
            own = predictions.take(np.array([record["row"]]))
            mistake.answer = task.shown_answer(own.decided, outputs[at])
            labelled = in_words(task.shown_answer(own.targets, outputs[at]))
            mistake.notes.append(f"Labelled {labelled}; predicted {mistake.predicted}.")
        mistakes.append(mistake)
    return mistakes


def class_number(run: Run, name: str) -> int:
    """The place in `run.classes` of the class that the user names, in any spelling."""
    keys = [label_key(own) for own in run.classes]
    key = label_key(str(name))
    if key not in keys:
        [nearest] = get_close_matches(key, keys, n=1, cutoff=0)
        raise InputError(
            f"The run has no class {name!r}, only {brief_list(run.classes)}. "
            f"Did you mean {run.classes[keys.index(nearest)]!r}?"
        )
    return keys.index(key)


def words_by_attention(sentences: list[Sentence]) -> list[Word]:
    """Every word, in the order in which they deserve an effect. Those that were cut come last."""
    ranked = [
        ((word.cut, -sentence.heat(word)), word)
        for sentence in sentences
        for word in sentence.words
    ]
    return [word for _, word in sorted(ranked, key=lambda pair: pair[0])]


def shown_member(run: Run) -> str:
    """The member that counts most in the blend, among those that have the most to show."""
    blend_weights = dict(zip(run.learners, run.blend.weights, strict=True))

    def worth(name: str) -> tuple[bool, bool, float]:
        learner = run.learners[name]
        return learner.attention_gaps() is not None, learner.uses_vectors, blend_weights[name]

    return max(run.learners, key=worth)


def attention_notes(run: Run) -> list[str]:
    """What the heat map does not cover."""
    name = shown_member(run)
    gaps = run.learners[name].attention_gaps()
    if gaps is None:
        return ["This run has no attention to show."]
    notes = []
    if gaps:
        notes.append(f"Attention does not cover the model's other paths: {', '.join(gaps)}.")
    if others := [other for other in run.learners if other != name]:
        notes.append(
            f"The attention and the marks are those of the member {name}. They do not cover the "
            f"rest of the blend: {', '.join(others)}."
        )
    return notes


def effect_notes(run: Run, measured: int, words: int) -> list[str]:
    """The notes for a text of so many words, of which some have had their effects measured."""
    if not words:
        source = "the training rows' average" if run.prior else "that of an empty text"
        return [f"There was nothing to read, as the text has no words. This is {source}."]
    notes = attention_notes(run)
    if notes:
        notes.append("The word effects cover everything that makes the prediction.")
    if measured < words:
        notes.append(f"The text is long, so {measured:,} of its {words:,} words have effects.")
    return notes


def read_attention(
    run: Run, rows: Rows, folds: Sequence[int] | None = None
) -> list[list[Sentence]]:
    """Each row's sentences, weighed by the models of its own fold, or else of every fold."""
    if not rows:
        return []
    learner = run.learners[shown_member(run)]
    rules = TextRules.of(learner.member)
    documents = [typed_sentences(text, rules) for text in rows.every_text()]

    # The corpus holds the same sentences and words in the same order, less those that were cut.
    prepared = run.texts(rows)
    corpus = prepared.corpus(rules)
    read = [sentence for sentences in documents for sentence in sentences if not sentence.cut]
    word_at = {
        position: word
        for sentence, offset in zip(read, corpus.sentence_offsets[:-1].tolist(), strict=True)
        for position, word in enumerate(sentence.words[: rules.max_words], offset)
    }

    if learner.uses_vectors:
        known = prepared.embedded(learner.member).known
        for position, word in word_at.items():
            word.unknown = not known[corpus.tokens[position]]
    if learner.attention_gaps() is not None:
        word_weights, sentence_weights = mean_attention(run, learner, prepared, folds)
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
    run: Run, learner: Learner[Any], texts: Texts, folds: Sequence[int] | None
) -> tuple[np.ndarray, np.ndarray]:
    """The attention on each token of the corpus, and on each sentence, as a mean over models."""
    corpus = texts.corpus(TextRules.of(learner.member))
    features = learner.prepare(texts)
    texts_per_row = texts.rows.texts_per_row
    token_counts = np.diff(corpus.token_offsets()[::texts_per_row])
    sentence_counts = np.diff(corpus.document_offsets[::texts_per_row])
    on_tokens = np.zeros(token_counts.sum())
    on_sentences = np.zeros(sentence_counts.sum())

    fold_of_text = [None] * len(texts.rows) if folds is None else folds
    for fold in set(fold_of_text):
        is_own = np.array([own == fold for own in fold_of_text])
        predictors = run.predictors(learner.member.name, fold)
        for predictor in predictors:
            tokens, sentences = predictor.attention(features, np.flatnonzero(is_own))
            on_tokens[np.repeat(is_own, token_counts)] += tokens / len(predictors)
            on_sentences[np.repeat(is_own, sentence_counts)] += sentences / len(predictors)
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
