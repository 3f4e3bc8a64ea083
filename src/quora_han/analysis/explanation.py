"""An explanation of one text, with its words and their shades."""

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import NamedTuple

from quora_han.core.files import Json

# The strongest word gets the full colour only from these on, so that effects which are all tiny,
# and attention that is spread evenly, stay pale.
FULL_COLOUR_EFFECT = 0.02
FULL_COLOUR_LOG_ODDS = 0.5
FULL_COLOUR_TIMES_MEAN_HEAT = 3
# Effects are shown in log-odds if the probability stays this near to 0 or 1 without any one word.
SATURATION = 0.05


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
    log_odds_effect: float | None = None  # The same for the probability's log-odds.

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
    """What a model saw in one text. A notebook shows it as a heat map."""

    text: str
    probability: float
    threshold: float | None  # None where nothing is cut.
    member: str  # Whose attention, text rules and vectors these are.
    sentences: list[Sentence]
    notes: list[str] = field(default_factory=list)
    label: float | None = None  # Its true target, such as 1 if it has the class, where known.
    class_name: str | None = None  # Whose probability this is, unless it is the positive class's.
    answer: str | float | None = None  # The run's prediction. It comes with `class_name`.
    quantity: str = "probability"  # In a regression, `probability` is the target's "estimate".
    titles: tuple[str, ...] = ("negative", "positive")  # What a reader is shown for each class.
    others: list["Explanation"] = field(default_factory=list)  # Further labels, or the runner-up.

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
        return self.titles[int(self.prediction)]

    @property
    def subject(self) -> str:
        """The class or the target whose figure is explained."""
        return self.titles[1] if self.class_name is None else self.class_name

    @property
    def figures(self) -> str:
        """The probability and the threshold in words."""
        against = "" if self.threshold is None else f", threshold {self.threshold:.3f}"
        return f"{self.quantity} of {self.subject}: {self.probability:.3f}{against}"

    @property
    def words(self) -> list[Word]:
        """Every word, in the order of the text."""
        return [word for sentence in self.sentences for word in sentence.words]

    @property
    def has_attention(self) -> bool:
        """Whether the model has attention to show."""
        return any(sentence.weight is not None for sentence in self.sentences)

    @cached_property
    def is_in_log_odds(self) -> bool:
        """Whether the probability is so near 0 or 1 that only its log-odds show the effects."""
        measured = (word for word in self.words if word.log_odds_effect is not None)
        values = [self.probability - (word.effect or 0) for word in measured]
        if not values:
            return False
        values.append(self.probability)
        return max(values) < SATURATION or min(values) > 1 - SATURATION

    def shown_effect(self, word: Word) -> float:
        """A word's effect on the scale that suits this text."""
        return (word.log_odds_effect if self.is_in_log_odds else word.effect) or 0

    def strongest(self, limit: int) -> list[Word]:
        """The words with the largest effects, in either direction."""
        measured = [word for word in self.words if word.effect is not None]
        return sorted(measured, key=lambda word: -abs(self.shown_effect(word)))[:limit]

    def lines(self, *, by_effect: bool = False) -> Iterator[tuple[Sentence, list[Piece]]]:
        """Each sentence in pieces, shaded by attention or by effect. They spell the whole text."""

        def strength(sentence: Sentence, word: Word) -> float:
            return self.shown_effect(word) if by_effect else sentence.heat(word)

        strengths = [
            abs(strength(sentence, word)) for sentence in self.sentences for word in sentence.words
        ]
        if by_effect:
            least_full = FULL_COLOUR_LOG_ODDS if self.is_in_log_odds else FULL_COLOUR_EFFECT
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
        del content["quantity"], content["titles"]
        content["others"] = [other.to_dict() for other in self.others] or None
        keys = {"probability": self.quantity}
        return {keys.get(key, key): value for key, value in content.items() if value is not None}

    def __repr__(self) -> str:
        return f"Explanation({self.text!r:.60}, {self.quantity}={self.probability:.3f})"

    def _repr_html_(self) -> str:
        from quora_han.analysis.pages import render  # A server explains without Jinja.

        return render("explanation.html", explanation=self)


def in_words(answer: str | float) -> str:
    """A prediction or a label for a reader."""
    return (answer or "nothing") if isinstance(answer, str) else f"{answer:.5g}"
