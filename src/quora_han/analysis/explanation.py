"""An explanation of one text, and how it is shown: as a dict, as HTML and in a terminal."""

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

# The strongest word gets the full colour only from these on, so that effects which are all tiny,
# and attention that is spread evenly, stay pale.
FULL_COLOUR_EFFECT = 0.02
FULL_COLOUR_TIMES_MEAN_HEAT = 3

TERMINAL_BLUE = (70, 140, 255)
TERMINAL_RED = (240, 90, 80)
TERMINAL_WORDS = 40  # The table of effects lists this many.

# Every value is escaped, so a user's text stays text.
TEMPLATES = Environment(
    loader=PackageLoader("quora_han.analysis"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
TEMPLATES.filters.update(
    thousands="{:,}".format,
    percent="{:.1%}".format,
    fixed=lambda value, places=3: "undefined" if value is None else f"{value:.{places}f}",
    signed="{:+z.3f}".format,
)


@dataclass
class Word:
    """One token, as it was typed."""

    text: str  # The characters `start:end` of the explained text.
    start: int
    end: int
    cut: bool  # It lies past max_words or max_sentences, so the model never read it.
    unknown: bool = False  # It has no vector.
    weight: float | None = None  # Its attention, which sums to 1 over the sentence.
    effect: float | None = None  # The probability, less the probability without this word.

    @property
    def mark(self) -> str:
        """Why the model could not read the word, or "" if it could."""
        if self.cut:
            return "cut off"
        return "unknown" if self.unknown else ""


@dataclass
class Sentence:
    """The characters `start:end` of the explained text, with their words."""

    start: int
    end: int
    cut: bool
    words: list[Word]
    weight: float | None = None  # Its attention, which sums to 1 over the text.

    def heat(self, word: Word) -> float:
        """A word's attention on the paper's scale, where a key word of a minor sentence shows."""
        return math.sqrt(self.weight or 0) * (word.weight or 0)


class Piece(NamedTuple):
    """A word, or what was typed between two, with its strength of colour from -1 to 1."""

    text: str
    word: Word | None = None
    shade: float = 0.0


@dataclass
class Explanation:
    """What a run saw in one text. A notebook shows it as a heat map."""

    text: str
    probability: float
    threshold: float | None  # None where the likeliest class wins.
    member: str  # Whose attention, text rules and vectors these are.
    sentences: list[Sentence]
    notes: list[str] = field(default_factory=list)
    label: float | None = None  # Its true target, such as 1 if it has the class, where known.
    class_name: str | None = None  # Whose probability this is, unless it is the positive class's.
    answer: str | float | None = None  # The run's prediction. It comes with `class_name`.
    quantity: str = "probability"  # In a regression, `probability` is the target's "estimate".

    @property
    def prediction(self) -> float | str:
        """The predicted class or number, or else 1 for positive and 0 for negative."""
        if self.answer is not None:
            return self.answer
        return int(self.probability >= (self.threshold or 0))

    @property
    def predicted(self) -> str:
        """The prediction in words."""
        if self.answer is not None:
            return in_words(self.answer)
        return "positive" if self.prediction else "negative"

    @property
    def figures(self) -> str:
        """The probability and the threshold in words."""
        of_what = "" if self.class_name is None else f" of {self.class_name}"
        against = "" if self.threshold is None else f", threshold {self.threshold:.3f}"
        return f"{self.quantity}{of_what} {self.probability:.3f}{against}"

    @property
    def words(self) -> list[Word]:
        """Every word, in the order of the text."""
        return [word for sentence in self.sentences for word in sentence.words]

    @property
    def has_attention(self) -> bool:
        """Whether the model has attention to show."""
        return any(sentence.weight is not None for sentence in self.sentences)

    def strongest(self, limit: int) -> list[Word]:
        """The words with the largest effects, in either direction."""
        measured = [word for word in self.words if word.effect is not None]
        return sorted(measured, key=lambda word: -abs(word.effect or 0))[:limit]

    def lines(self, *, by_effect: bool = False) -> Iterator[tuple[Sentence, list[Piece]]]:
        """Each sentence in pieces, shaded by attention or by effect. They spell the whole text."""

        def strength(sentence: Sentence, word: Word) -> float:
            return (word.effect or 0) if by_effect else sentence.heat(word)

        strengths = [
            abs(strength(sentence, word)) for sentence in self.sentences for word in sentence.words
        ]
        if by_effect:
            least_full = FULL_COLOUR_EFFECT
        else:
            mean = sum(strengths) / max(len(strengths), 1)
            least_full = min(FULL_COLOUR_TIMES_MEAN_HEAT * mean, 1)
        full = max([*strengths, least_full]) or 1

        for sentence in self.sentences:
            pieces = []
            done = sentence.start
            for word in sentence.words:
                pieces.append(Piece(self.text[done : word.start]))
                pieces.append(Piece(word.text, word, strength(sentence, word) / full))
                done = word.end
            pieces.append(Piece(self.text[done : sentence.end]))
            yield sentence, pieces

    def to_dict(self) -> Json:
        """What `explain --json` prints: the fields that have a value, and the prediction."""
        content = asdict(self) | {"prediction": self.prediction}
        del content["answer"]  # The prediction says the same.
        del content["quantity"]
        keys = {"probability": self.quantity}
        return {keys.get(key, key): value for key, value in content.items() if value is not None}

    def __repr__(self) -> str:
        return f"Explanation({self.text!r:.60}, {self.quantity}={self.probability:.3f})"

    def _repr_html_(self) -> str:
        return render("explanation.html", explanation=self)


def in_words(answer: str | float) -> str:
    """A prediction or a label for a reader."""
    return (answer or "no label") if isinstance(answer, str) else f"{answer:.5g}"


def render(template: str, **values: object) -> str:
    """Fill in one of the files in templates/."""
    return printable(TEMPLATES.get_template(template).render(values).replace("\r\n", "\n"))


def write_heat_map(explanation: Explanation, path: Path) -> None:
    """Write the explanation as a page that needs no other file."""
    write_output(path, render("explanation_page.html", explanation=explanation))


def print_explanation(explanation: Explanation) -> None:
    """Print a heat map in terminal colours, and a table that reads without them."""
    console = Console(markup=False, highlight=False, emoji=False)
    verdict = printable(f"{explanation.figures}: predicted {explanation.predicted}\n")
    console.print(verdict, soft_wrap=True)
    console.print(terminal_heat_map(explanation), "", word_table(explanation), "")
    notes = [f"A word's effect is how far the {explanation.quantity} falls when it is left out."]
    if explanation.has_attention:
        notes.append("Its attention is its share within its own sentence.")
    if len(explanation.words) > TERMINAL_WORDS:
        notes.append("The table lists the largest effects; --json has every word.")
    for note in notes + explanation.notes:
        console.print(printable(note), style="dim", soft_wrap=True)


def terminal_heat_map(explanation: Explanation) -> Table:
    """A row for each sentence: its attention, and its words shaded by theirs."""
    table = Table(box=None, pad_edge=False)
    table.add_column("sentence", justify="right")
    table.add_column("words (underlined: unknown; struck out: cut off)", overflow="fold")
    for sentence, pieces in explanation.lines():
        if sentence.weight is None:
            weight = Text("cut off" if sentence.cut else "", "dim")
        else:
            weight = Text.assemble((f"{sentence.weight:.2f}", tint(TERMINAL_RED, sentence.weight)))
        words = [(printable(piece.text.replace("\n", " ")), style_of(piece)) for piece in pieces]
        table.add_row(weight, Text.assemble(*words))
    return table


def word_table(explanation: Explanation) -> Table:
    """The words with the largest effects, in the order of the text."""
    table = Table("word", "attention", "effect", "", box=None, pad_edge=False)
    for word in sorted(explanation.strongest(TERMINAL_WORDS), key=lambda word: word.start):
        weight = "" if word.weight is None else f"{word.weight:.3f}"
        table.add_row(Text(printable(word.text[:40])), weight, f"{word.effect:+z.3f}", word.mark)
    return table


def style_of(piece: Piece) -> str:
    """The terminal style of one piece of a sentence."""
    word = piece.word
    if word is None:
        return ""
    if word.cut:
        return "dim strike"
    colour = "" if word.weight is None else tint(TERMINAL_BLUE, piece.shade)
    return f"underline {colour}" if word.unknown else colour


def tint(colour: tuple[int, int, int], strength: float) -> str:
    """The style of black text on a background between white, at 0, and `colour`, at 1."""
    red, green, blue = (round(255 + (part - 255) * strength) for part in colour)
    return f"#000000 on rgb({red},{green},{blue})"
