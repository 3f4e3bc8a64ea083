"""HTML from templates. Every value is escaped, so a question stays text.

One question's sentences and words, each with its place in the text as typed.

An explanation in terminal colours, with a table that reads without them.
"""

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined
from rich.console import Console
from rich.table import Table
from rich.text import Text

from quora_han.core.files import Json, write_output
from quora_han.core.logs import printable
from quora_han.training.folder import check_output

TEMPLATES = Environment(
    loader=PackageLoader("quora_han.analysis"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
TEMPLATES.filters["thousands"] = "{:,}".format
TEMPLATES.filters["percent"] = "{:.1%}".format
TEMPLATES.filters["fixed"] = lambda value, places=3: f"{value:.{places}f}"
TEMPLATES.filters["signed"] = "{:+z.3f}".format


def render(template: str, **values: object) -> str:
    return printable(TEMPLATES.get_template(template).render(values).replace("\r\n", "\n"))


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


BLUE, RED = (70, 140, 255), (240, 90, 80)
LISTED_WORDS = 40


def tint(colour: tuple[int, int, int], strength: float) -> str:
    red, green, blue = (round(255 + (part - 255) * strength) for part in colour)
    return f"#000000 on rgb({red},{green},{blue})"


def styled(piece: Piece) -> tuple[str, str]:
    text, word = printable(piece.text.replace("\n", " ")), piece.word
    if word and word.cut:
        return text, "dim strike"
    colour = tint(BLUE, piece.shade) if word and word.weight is not None else ""
    return text, f"underline {colour}" if word and word.unknown else colour


def heat_map(explanation: Explanation) -> Table:
    table = Table(box=None, pad_edge=False)
    table.add_column("sentence", justify="right")
    table.add_column("words (underlined: unknown; struck out: cut off)", overflow="fold")
    for sentence, pieces in explanation.lines():
        weight = Text("cut off" if sentence.cut else "", "dim")
        if sentence.weight is not None:
            weight = Text.assemble((f"{sentence.weight:.2f}", tint(RED, sentence.weight)))
        table.add_row(weight, Text.assemble(*map(styled, pieces)))
    return table


def word_table(explanation: Explanation) -> Table:
    table = Table("word", "attention", "effect", "", box=None, pad_edge=False)
    for word in sorted(explanation.strongest(LISTED_WORDS), key=lambda word: word.start):
        weight = "" if word.weight is None else f"{word.weight:.3f}"
        table.add_row(Text(printable(word.text[:40])), weight, f"{word.effect:+z.3f}", word.mark)
    return table


def print_explanation(explanation: Explanation) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    verdict = printable(f"{explanation.figures}: predicted {explanation.predicted}\n")
    console.print(verdict, soft_wrap=True)
    console.print(heat_map(explanation), "", word_table(explanation), "")
    notes = ["A word's effect is how far the probability falls when it is left out."]
    if explanation.has_attention:
        notes.append("Its attention is its share within its own sentence.")
    if len(explanation.words) > LISTED_WORDS:
        notes.append("The table lists the largest effects; --json has every word.")
    for note in notes + explanation.notes:
        console.print(printable(note), style="dim", soft_wrap=True)
