"""One question's sentences and words, each with its place in the text as typed."""

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import NamedTuple

from quora_han.analysis.pages import render
from quora_han.base.files import Json
from quora_han.base.outputs import write_output
from quora_han.runs.outputs import check_output

FAINTEST_FULL_EFFECT = 0.02  # So that effects which are all tiny stay pale.
FAINTEST_FULL_HEAT = 3  # Times the mean, so that attention spread evenly stays pale.


@dataclass
class Word:
    text: str  # The question's characters `start:end`.
    start: int
    end: int
    cut: bool  # Past max_words or max_sentences, so never read.
    unknown: bool = False
    weight: float | None = None  # Sums to 1 over the sentence.
    effect: float | None = None  # The probability, less the probability without this word.

    @property
    def mark(self) -> str:
        return "cut off" if self.cut else "unknown" if self.unknown else ""


@dataclass
class Sentence:
    start: int
    end: int
    cut: bool
    words: list[Word]
    weight: float | None = None  # Sums to 1 over the question.

    def heat(self, word: Word) -> float:
        """The paper's scale, on which a key word in a minor sentence still shows."""
        return math.sqrt(self.weight or 0) * (word.weight or 0)


class Piece(NamedTuple):
    """A word, or what was typed between two, with its strength of colour from -1 to 1."""

    text: str
    word: Word | None = None
    shade: float = 0.0


@dataclass
class Explanation:
    text: str
    probability: float
    threshold: float | None  # None where the likeliest class wins.
    member: str  # Whose attention, text rules and vectors these are.
    sentences: list[Sentence]
    notes: list[str] = field(default_factory=list)
    label: int | None = None  # Whether the text truly has the class, where that is known.
    class_name: str | None = None  # Whose probability this is, unless it is the positive class's.
    answer: str | None = None  # The run's prediction by name, with `class_name`.

    @property
    def prediction(self) -> int | str:
        return (
            int(self.probability >= (self.threshold or 0)) if self.answer is None else self.answer
        )

    @property
    def predicted(self) -> str:
        return (
            ("negative", "positive")[int(self.prediction)]
            if self.answer is None
            else self.answer or "no label"
        )

    @property
    def figures(self) -> str:
        of_what = "" if self.class_name is None else f" of {self.class_name}"
        against = "" if self.threshold is None else f", threshold {self.threshold:.3f}"
        return f"probability{of_what} {self.probability:.3f}{against}"

    @property
    def words(self) -> list[Word]:
        return [word for sentence in self.sentences for word in sentence.words]

    @property
    def has_attention(self) -> bool:
        return any(sentence.weight is not None for sentence in self.sentences)

    def strongest(self, limit: int) -> list[Word]:
        """The words with the largest effects, in either direction."""
        measured = [word for word in self.words if word.effect is not None]
        return sorted(measured, key=lambda word: -abs(word.effect or 0))[:limit]

    def lines(self, *, by_effect: bool = False) -> Iterator[tuple[Sentence, list[Piece]]]:
        """Each sentence in pieces, which together spell the whole text."""

        def strength(sentence: Sentence, word: Word) -> float:
            return (word.effect or 0) if by_effect else sentence.heat(word)

        strengths = [abs(strength(s, word)) for s in self.sentences for word in s.words]
        mean = sum(strengths) / (len(strengths) or 1)
        floor = FAINTEST_FULL_EFFECT if by_effect else min(FAINTEST_FULL_HEAT * mean, 1)
        full = max([*strengths, floor]) or 1
        for sentence in self.sentences:
            pieces, done = [], sentence.start
            for word in sentence.words:
                pieces.append(Piece(self.text[done : word.start]))
                pieces.append(Piece(word.text, word, strength(sentence, word) / full))
                done = word.end
            yield sentence, [*pieces, Piece(self.text[done : sentence.end])]

    def to_dict(self) -> Json:
        content = asdict(self) | {"prediction": self.prediction, "answer": None}
        return {key: value for key, value in content.items() if value is not None}

    def __repr__(self) -> str:
        return f"Explanation({self.text!r:.60}, probability={self.probability:.3f})"

    def _repr_html_(self) -> str:
        return render("explanation.html", explanation=self)


def write_heat_map(explanation: Explanation, path: Path) -> None:
    check_output(path, but="report.html")
    write_output(path, render("explanation_page.html", explanation=explanation))
