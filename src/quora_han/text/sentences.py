"""One text's tokens with their places as typed, for showing them to a reader."""

import re
from collections.abc import Sequence

from quora_han.text.rules import TextRules, Token, mask_math, split_chunk


def split_sentences(text: str, rules: TextRules) -> list[list[Token]]:
    """Every sentence of `text`, uncut, with places counted from the start of `text`."""
    sentences: list[list[Token]] = [[]]
    for chunk in re.finditer(r"\S+", mask_math(text) if rules.normalize else text):
        rewritten = rules.rewritten(chunk[0])
        places = typed_places(chunk[0], rewritten)
        for piece in re.finditer(r"\S+", rewritten):
            for word, start, end, closes in split_chunk(piece[0], rules):
                if word:
                    start, end = (chunk.start() + places[piece.start() + at] for at in (start, end))
                    sentences[-1].append(Token(word, start, end, closes))
                if closes:
                    sentences.append([])
    return [sentence for sentence in sentences if sentence]


def typed_places(typed: str, rewritten: str) -> Sequence[int]:
    """For each place in `rewritten`, one in `typed`. What changed goes to its first token."""
    if len(typed) == len(rewritten):
        return range(len(typed) + 1)
    head = shared_start(typed, rewritten)
    tail = shared_start(typed[head:][::-1], rewritten[head:][::-1])
    changed = [len(typed) - tail] * (len(rewritten) - head - tail)
    return [*range(head + 1), *changed, *range(len(typed) - tail + 1, len(typed) + 1)]


def shared_start(first: str, second: str) -> int:
    differing = (at for at, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))
