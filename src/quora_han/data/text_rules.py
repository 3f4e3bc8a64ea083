"""The text rules: edits of a whole text, and then the tokens of each whitespace-free chunk.

A chunk's tokens never depend on its neighbours. So a corpus needs those rules only once for each
distinct chunk, and everything else is array work.

Applies the text rules of plug-ins, once for each distinct chunk.

One text's tokens with their places as typed, for a reader or a lone prediction.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, reduce
from typing import NamedTuple
from unicodedata import category, normalize

from quora_han.core.plugins import AddedPart
from quora_han.core.settings import ADDED_PARTS, MemberSettings
from quora_han.data.prose import (
    Edits,
    ends_glued_sentence,
    entities,
    list_items,
    markup,
    sentence_ends,
)

SHORTEST_AUTO, LONGEST_AUTO = (40, 12), (640, 192)  # max_words and max_sentences.


@dataclass(frozen=True)
class TextRules:
    punctuation: bool
    normalize: bool
    max_words: int
    max_sentences: int
    added: tuple[AddedPart, ...] = ()  # The rules of plug-ins.
    prose: bool = False

    @classmethod
    def of(cls, member: MemberSettings) -> "TextRules":
        added = tuple(ADDED_PARTS["text_rules"][name].of(member) for name in member.text_rules)
        asked = zip((member.max_words, member.max_sentences), LONGEST_AUTO, strict=True)
        words, sentences = (limit if isinstance(limit, int) else most for limit, most in asked)
        return cls(member.punctuation, member.normalize, words, sentences, added, member.prose)

    def editors(self, sentences: bool = True) -> list[Callable[[str], Edits]]:
        own = [own_editor(self.added)] if self.added else []
        return own + [entities, markup, *[list_items, sentence_ends] * sentences] * self.prose


def edited(text: str, editor: Callable[[str], Edits]) -> str:
    parts, done = list[str](), 0
    for start, end, new in editor(text):
        parts += text[done:start], new
        done = end
    return "".join([*parts, text[done:]])


class Token(NamedTuple):
    """A token, the characters `start:end` that it came from, and whether a sentence ends here."""

    text: str
    start: int
    end: int
    closes: bool


# `\w` leaves out combining marks, which would cut Hindi words and decomposed accents apart.
COMBINING_MARKS = "".join(c for c in map(chr, range(0x300, 0x2000)) if category(c)[0] == "M")
WORD_PATTERN = rf"[^\W_](?:[^\W_]|[{COMBINING_MARKS}])*+"
TOKEN_PATTERN = re.compile(
    rf"(?P<word>{WORD_PATTERN}(?:(?:['’]|(?<=\d)[.,](?=\d)){WORD_PATTERN})*+)"
    r"|(?P<stop>[.?!…。？！।؟]++)"
    r"|[^\x00-\x1f\x7f-\x9f\u200b-\u200f\ufe0f\ufeff]"
)
EMOJI = r"[\u2190-\u2bff\U0001f000-\U0001faff][\ufe0f\U0001f3fb-\U0001f3ff\U000e0020-\U000e007f]*+"
DOMAIN = r"(?<![\w.@-])[\w-]++(?:\.[\w-]+){0,4}\.(?:com|org|net|edu|gov|io|ly|co|uk)\b(?:\.\w\w\b)?"
PROSE_PATTERN = re.compile(  # Marks at the end of a link belong to the sentence.
    rf"(?P<whole>(?:(?i:(?:https?|ftp)://|www\.(?=\w))|{DOMAIN}(?=/\w))(?:[!#-;=?-~]*[\w/=])?"
    rf"|(?<![\w.+-])[\w.+-]++@[\w-]++(?:\.[\w-]++)+|(?<!\w)@\w++(?:\.[a-z]\w*+)*|{DOMAIN})"
    rf"|(?P<emoji>[🇦-🇿]{{2}}|[#*\d]\ufe0f?\u20e3|{EMOJI}(?:\u200d{EMOJI})*+)"
    rf"|(?P<end>\x03)|{TOKEN_PATTERN.pattern}"
)
LINK_HOST = re.compile(r"(?i)(?:\w+://|(?=www\.|[^/]+/))(?:www\.)?([^/?#]*)")
# Chinese, Japanese, Thai, Lao, Burmese and Khmer put no spaces between words.
UNSPACED_SCRIPT = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]")
CONTRACTION = re.compile(r"(?i)(?<=\w)(?:n't|'(?:s|m|d|re|ve|ll))$")
# Each stays one character, so that tokens keep their places in the text as typed.
PLAIN_MARKS = str.maketrans("‘’´`“”„–—？！。", "''''\"\"\"--?!.")
ABBREVIATIONS = frozenset(
    ("mr", "mrs", "ms", "dr", "prof", "st", "jr", "sr", "vs", "etc", "rs", "approx", "inc", "eg")
)
MATH_OPEN, MATH_CLOSE, MATH_WORD = "[math]", "[/math]", "formula"


def mask_math(text: str) -> str:
    """Put one word in place of each [math] span, padded so that nothing else moves."""
    parts, done = [], 0
    while (start := text.find(MATH_OPEN, done)) >= 0 and (end := text.find(MATH_CLOSE, start)) >= 0:
        end += len(MATH_CLOSE)
        parts += [text[done:start], f" {MATH_WORD}".ljust(end - start)]
        done = end
    return "".join(parts) + text[done:]


def split_chunk(chunk: str, rules: TextRules) -> list[Token]:
    """Tokenise a chunk. A dropped mark that ends a sentence stays, as a token without text."""
    if rules.normalize:
        chunk = chunk.translate(PLAIN_MARKS)
    if rules.prose:
        return [t for match in PROSE_PATTERN.finditer(chunk) for t in prose_tokens(match, rules)]
    found = list(TOKEN_PATTERN.finditer(chunk))
    last_word = max((index for index, match in enumerate(found) if match["word"]), default=-1)
    tokens, ends_sentence = list[Token](), False
    for index, match in enumerate(found):
        text, (start, end) = match[0], match.span()
        if match["word"]:
            tokens += split_word(text, start, rules)
            continue
        closes = False
        if match["stop"] and index > last_word:
            ends_sentence |= text != "." or not (index and is_abbreviation(found, index - 1))
        elif match["stop"]:
            closes = text.strip(".…") != ""  # "Why?Because" has two sentences, "B.Tech" one.
        if rules.punctuation:
            tokens.append(Token(text[-1], start, end, closes))
        elif closes:
            tokens.append(Token("", start, end, True))
    if ends_sentence:  # Only now, so that a closing quote stays with its sentence.
        tokens.append(Token("", len(chunk), len(chunk), True))
    return tokens


def prose_tokens(match: re.Match[str], rules: TextRules) -> list[Token]:
    text, (start, end) = match[0], match.span()
    if match["word"]:
        return split_word(text, start, rules)
    if match["whole"]:  # A link reads as its host, since the rest of it seldom recurs.
        link = LINK_HOST.match(text)
        return [Token(f"http://{link[1].lower()}" if link else text, start, end, False)]
    closes = match["end"] or (match["stop"] and ends_glued_sentence(match.string, start, end))
    mark = text.replace("\ufe0f", "") if match["emoji"] else text[-1].strip("\3")
    return [Token(mark * rules.punctuation, start, end, bool(closes))]


def is_abbreviation(found: list[re.Match[str]], index: int) -> bool:
    word = found[index][0]
    initial = len(word) == 1 and word.isalpha()
    after_dot = index > 0 and found[index - 1][0] == "."
    return word.lower() in ABBREVIATIONS or (initial and (word.isupper() or after_dot))


def split_word(word: str, start: int, rules: TextRules) -> list[Token]:
    """Part a contraction as GloVe does: it knows "Trump" and "'s", but not "Trump's"."""
    word = word.replace("’", "'")
    ending = CONTRACTION.search(word)
    cut = ending.start() if ending else len(word)
    stem = normalize("NFKC", word[:cut]) if rules.normalize else word[:cut]
    first = Token(stem, start, start + cut, False)
    return [first, Token(ending[0], first.end, start + len(word), False)] if ending else [first]


def own_editor(rules: Sequence[AddedPart]) -> Callable[[str], Edits]:
    rewritten = cache(lambda chunk: reduce(lambda text, rule: rule(text), rules, chunk))

    def edits(text: str) -> Edits:
        for chunk in re.finditer(r"[^\s\0]+", text):
            if (new := rewritten(chunk[0])) != chunk[0]:
                yield *chunk.span(), new.replace("\0", "\1")

    return edits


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
