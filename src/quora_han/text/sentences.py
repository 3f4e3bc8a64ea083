"""One text's tokens with their places as typed, for a reader or a lone prediction."""

import re
from collections.abc import Callable, Sequence

from quora_han.text.prose import Edits
from quora_han.text.rules import TextRules, Token, edited, mask_math, split_chunk


def split_sentences(
    text: str, rules: TextRules, split: Callable[[str, TextRules], list[Token]] = split_chunk
) -> list[list[Token]]:
    """Every sentence of `text`, uncut, with places counted from the start of `text`."""
    text = (mask_math(text) if rules.normalize else text).replace("\0", "\1")
    places = list(range(len(text) + 1))
    for editor in rules.editors():
        if any(editor(text)):
            places = [places[at] for at in earlier_places(text, editor(text))]
            text = edited(text, editor)
    sentences: list[list[Token]] = [[]]
    for chunk in re.finditer(r"\S+", text):
        for word, start, end, closes in split(chunk[0], rules):
            if word and rules.prose and len(sentences[-1]) == rules.max_words:
                sentences.append([])
            if word:
                start, end = places[chunk.start() + start], places[chunk.start() + end]
                sentences[-1].append(Token(word, start, end, closes))
            if closes:
                sentences.append([])
    return [sentence for sentence in sentences if sentence]


def earlier_places(text: str, edits: Edits) -> list[int]:
    """For each place in the edited text, one in `text`."""
    places, done = list[int](), 0
    for start, end, new in edits:
        places += [*range(done, start), *(start + at for at in typed_places(text[start:end], new))]
        done = end
    return [*places, *range(done, len(text) + 1)]


def typed_places(typed: str, new: str) -> Sequence[int]:
    """Where each character of `new` starts in `typed`. What changed goes to its first token."""
    if len(typed) == len(new) or not new:
        return range(len(new))
    head = shared_start(typed, new[:-1])
    tail = shared_start(typed[head:][::-1], new[head + 1 :][::-1])
    changed = [len(typed) - tail] * (len(new) - head - tail - 1)
    return [*range(head + 1), *changed, *range(len(typed) - tail, len(typed))]


def shared_start(first: str, second: str) -> int:
    differing = (at for at, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))
