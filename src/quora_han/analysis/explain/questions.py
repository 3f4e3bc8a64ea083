"""Explains one question in full, or a run's worst mistakes by their attention alone."""

from difflib import get_close_matches
from pathlib import Path

import numpy as np

from quora_han.analysis.explain.attention import attention_notes, read_attention, shown_member
from quora_han.analysis.explain.explanation import Explanation, Sentence
from quora_han.base.errors import InputError
from quora_han.runs.run import Run, as_run
from quora_han.tables.questions import checked_texts
from quora_han.tasks.classes import some_of
from quora_han.tasks.labels import label_key
from quora_han.tasks.many import class_names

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
            f"The run has no class {name!r}, only {some_of(run.classes)}. Did you mean {nearest!r}?"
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
