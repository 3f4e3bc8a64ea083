"""Works out each word's effect on an answer, by leaving the word out and asking the model again.

That works for every model, and for an exported one too.
"""

from collections.abc import Mapping
from copy import deepcopy
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import numpy as np

from quora_han.analysis.attention import attention_notes, read_attention, shown_member
from quora_han.analysis.explanation import Explanation, Sentence, Word
from quora_han.core.errors import InputError, brief_list
from quora_han.data.rows import TEXT_JOINER, Rows, checked_rows, checked_texts
from quora_han.serving.scorer import Scorer
from quora_han.tasks.labels import label_key
from quora_han.tasks.metrics import log_odds
from quora_han.training.run import as_scorer

# Each effect costs a copy of the text. All the copies together hold at most this much.
EFFECT_WORDS = 250_000
EFFECT_CHARACTERS = 3_000_000


def explain(
    run: Scorer | Path | str,
    text: str | tuple[str, str] | Mapping[str, Any],
    class_name: str | None = None,
) -> Explanation:
    """Each word's effect on a class's probability, and a run's attention over `text`.

    `run` may be an exported model. The class is the named one, or else the positive one of two, or
    else the predicted one; any further labels, or a close runner-up, are in `others`. In a
    regression it is a target, by default the first. A pair is a tuple, and a row with side columns
    is a dict.
    """
    model = as_scorer(run)
    task = model.task
    asked = None if class_name is None else class_number(model, class_name)
    row = row_to_explain(model, text)
    [whole] = row.whole_texts()
    [sentences] = read_attention(model, row)
    words = words_by_attention(sentences)
    affordable = min(EFFECT_WORDS // max(len(words), 1), EFFECT_CHARACTERS // max(len(whole), 1))
    measured = words[: max(affordable, 1)]
    probabilities = model.probabilities(row + without_each(row, measured))
    decided = task.decide_or_abstain(probabilities[:1], model.decision)

    def of_class(number: int, output: int, name: str | None) -> Explanation:
        values = task.by_class(probabilities)[:, number]
        return Explanation(
            whole,
            float(values[0]),
            task.class_threshold(model.decision, number),
            shown_member(model).member.name,
            with_effects(sentences, values, are_probabilities=task.quantity == "probability"),
            class_name=name,
            answer=None if name is None else task.shown_answer(decided, output),
            quantity=task.quantity,
            titles=task.class_titles(model.settings),
        )

    if asked is None:
        outputs = task.explained_outputs(probabilities[0], decided[0])
        explanation, *others = (
            of_class(task.class_of_output(output), output, task.output_name(output))
            for output in outputs
        )
        explanation.others = others
    else:
        explanation = of_class(asked, asked, model.classes[asked])
    explanation.notes = effect_notes(model, len(measured), len(words))
    if not np.array_equal(decided, task.decide(probabilities[:1], model.decision)):
        explanation.notes.insert(0, "No class reaches the threshold, so the model abstains.")
    if row.side and not any(cell for [cell] in row.side.values()):
        explanation.notes.append("No side column was given, so each counts as missing.")
    return explanation


def with_effects(
    sentences: list[Sentence], values: np.ndarray, are_probabilities: bool
) -> list[Sentence]:
    """A copy of the sentences, with effects on their words.

    `values` are one class's: for the whole text, and then without each of `words_by_attention`.
    """
    sentences = deepcopy(sentences)
    odds = log_odds(values, margin=1e-15)
    for at, word in enumerate(words_by_attention(sentences)[: len(values) - 1], start=1):
        word.effect = float(values[0] - values[at])
        if are_probabilities:
            word.log_odds_effect = float(odds[0] - odds[at])
    return sentences


def row_to_explain(model: Scorer, given: Any) -> Rows:
    """The one row that the user means. A bare text or pair has every side column missing."""
    if hasattr(given, "keys") and not hasattr(given, "columns"):  # A dict, or a DataFrame's row.
        return checked_rows([dict(given)], model.settings)
    blank = Rows.blank(model.settings)
    texts = checked_texts(given if isinstance(given, tuple | list) else [given])
    if len(texts) != blank.texts_per_row:
        reads = "a pair of texts" if model.settings.pair_columns else "one text"
        raise InputError(f"This model reads {reads}, and was given {len(texts)}.")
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


def class_number(model: Scorer, name: str) -> int:
    """The place in `model.classes` of the class that the user names, in any spelling."""
    keys = [label_key(own) for own in model.classes]
    key = label_key(str(name))
    if key not in keys:
        [nearest] = get_close_matches(key, keys, n=1, cutoff=0)
        raise InputError(
            f"The model has no class {name!r}, only {brief_list(model.classes)}. "
            f"Did you mean {model.classes[keys.index(nearest)]!r}?"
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


def effect_notes(model: Scorer, measured: int, words: int) -> list[str]:
    """The notes for a text of so many words, of which some have had their effects measured."""
    if not words:
        source = "the training rows' average" if model.prior else "that of an empty text"
        return [f"There was nothing to read, as the text has no words. This is {source}."]
    notes = attention_notes(model)
    if notes:
        notes.append("The word effects cover everything that makes the prediction.")
    if measured < words:
        notes.append(f"The text is long, so {measured:,} of its {words:,} words have effects.")
    return notes
