"""An explanation in a terminal."""

from rich.console import Console
from rich.table import Table
from rich.text import Text

from quora_han.analysis.explanation import Explanation, Piece
from quora_han.core.logs import printable

# The colours of heat_map.html.
WORD_BLUE = (70, 140, 255)
SENTENCE_ORANGE = (245, 165, 36)
TERMINAL_WORDS = 40  # The table of effects lists this many.


def print_explanation(explanation: Explanation) -> None:
    """Print a heat map in terminal colours, and a table that reads without them."""
    console = Console(markup=False, highlight=False, emoji=False)
    verdict = printable(f"{explanation.figures}: predicted {explanation.predicted}\n")
    console.print(verdict, soft_wrap=True)
    console.print(terminal_heat_map(explanation), "", word_table(explanation), "")
    for other in explanation.others:
        console.print(printable(f"{other.figures}\n"), soft_wrap=True)
        console.print(word_table(other), "")
    notes = [f"A word's effect is how far the {explanation.quantity} falls when it is left out."]
    if any(one.is_in_log_odds for one in (explanation, *explanation.others)):
        notes.append("So near 0 or 1 a probability hardly moves, so the effect is on its log-odds.")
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
            weight = Text.assemble(
                (f"{sentence.weight:.2f}", tint(SENTENCE_ORANGE, sentence.weight))
            )
        words = [(printable(piece.text.replace("\n", " ")), style_of(piece)) for piece in pieces]
        table.add_row(weight, Text.assemble(*words))
    return table


def word_table(explanation: Explanation) -> Table:
    """The words with the largest effects, in the order of the text."""
    title = "effect on log-odds" if explanation.is_in_log_odds else "effect"
    table = Table(
        "word",
        "attention" if explanation.has_attention else "",
        title,
        "",
        box=None,
        pad_edge=False,
    )
    for word in sorted(explanation.strongest(TERMINAL_WORDS), key=lambda word: word.start):
        weight = "" if word.weight is None else f"{word.weight:.3f}"
        effect = f"{explanation.shown_effect(word):+z.3f}"
        table.add_row(Text(printable(word.text[:40])), weight, effect, word.mark)
    return table


def style_of(piece: Piece) -> str:
    """The terminal style of one piece of a sentence."""
    word = piece.word
    if word is None:
        return ""
    if word.cut:
        return "dim strike"
    colour = "" if word.weight is None else tint(WORD_BLUE, piece.shade)
    return f"underline {colour}" if word.unknown else colour


def tint(colour: tuple[int, int, int], strength: float) -> str:
    """The style of black text on a background between white, at 0, and `colour`, at 1."""
    red, green, blue = (round(255 + (part - 255) * strength) for part in colour)
    return f"#000000 on rgb({red},{green},{blue})"
