"""An explanation in terminal colours, with a table that reads without them."""

from rich.console import Console
from rich.table import Table
from rich.text import Text

from quora_han.analysis.explain.explanation import Explanation, Piece
from quora_han.base.logs import printable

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
