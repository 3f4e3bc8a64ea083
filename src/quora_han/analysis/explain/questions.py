"""Explains one question in full, or a run's worst mistakes by their attention alone."""

from pathlib import Path

from quora_han.analysis.explain.attention import attention_notes, read_attention, shown_member
from quora_han.analysis.explain.explanation import Explanation, Sentence
from quora_han.runs.run import Run, as_run
from quora_han.tables.questions import checked_texts

# Each effect costs a copy of the text, so these bound the sum over the copies.
EFFECT_WORDS, EFFECT_CHARACTERS = 250_000, 3_000_000
MISTAKE_CHARACTERS = 5000


def explain(run: Run | Path | str, text: str) -> Explanation:
    """The run's attention over `text`, and each word's effect on the probability."""
    run = as_run(run)
    [sentences] = read_attention(run, checked_texts([text]))
    ranked = sorted(
        ((sentence, word) for sentence in sentences for word in sentence.words),
        key=lambda pair: (pair[1].cut, -pair[0].heat(pair[1])),
    )
    limit = max(1, min(EFFECT_WORDS // (len(ranked) or 1), EFFECT_CHARACTERS // (len(text) or 1)))
    tried = [word for _, word in ranked[:limit]]
    shortened = [f"{text[: word.start]} {text[word.end :]}" for word in tried]
    probabilities = run.probabilities([text, *shortened])
    output = probabilities[0].argmax()
    probability, *without = probabilities[:, output].tolist()
    for word, remaining in zip(tried, without, strict=True):
        word.effect = probability - remaining

    notes = attention_notes(run)
    if notes:
        notes.append("The word effects cover everything that makes the prediction.")
    if len(tried) < len(ranked):
        notes.append(f"The text is long, so {limit:,} of its {len(ranked):,} words have effects.")
    if not ranked:
        notes.append("The text has no words. The probability is that of an empty question.")
    threshold = float(run.decision[output])
    return Explanation(text, probability, threshold, shown_member(run), sentences, notes)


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
    for row, text, sentences in zip(rows, texts, documents, strict=True):
        notes = [f"Only the first {len(text):,} characters are drawn."] * (text != row["text"])
        threshold = float(run.decision[row.get("output", 0)])
        mistakes.append(
            Explanation(
                text, row["probability"], threshold, member, sentences, notes, row["target"]
            )
        )
    return mistakes
