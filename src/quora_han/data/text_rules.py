"""How a text becomes sentences of tokens.

There are two steps. First, editors rewrite the whole text: the rules of plug-ins, and then those
of `prose.py`. Second, the text is cut at whitespace into chunks, and each chunk into tokens: the
chunk `isn't.` gives `is`, `n't` and `.`.

A chunk's tokens never depend on its neighbours. So `corpus.py` takes the second step only once
for each distinct chunk. `split_sentences` takes both steps for one text, and also tells where
each token was typed.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import NamedTuple
from unicodedata import category, normalize

from quora_han.core.plugins import AddedPart
from quora_han.core.settings import ADDED_PARTS, MemberSettings
from quora_han.data.prose import (
    DOCUMENT_BREAK,
    FILLER,
    STOPS,
    Editor,
    Edits,
    ends_glued_sentence,
    entities,
    list_items,
    markup,
    sentence_ends,
)

# The range within which `auto` chooses the settings max_words and max_sentences.
FEWEST_AUTO_WORDS = 40
MOST_AUTO_WORDS = 640
FEWEST_AUTO_SENTENCES = 12
MOST_AUTO_SENTENCES = 192

# Quora writes a formula as `[math]x^2[/math]`. With `normalize`, it reads as one word.
MATH_OPEN = "[math]"
MATH_CLOSE = "[/math]"
MATH_WORD = "formula"

# What `normalize` does to marks. Each stays one character, so that tokens keep their places.
PLAIN_MARKS = str.maketrans(
    {
        **dict.fromkeys("‘’´`", "'"),
        **dict.fromkeys("“”„", '"'),
        **dict.fromkeys("–—", "-"),
        "？": "?",
        "！": "!",
        "。": ".",
    }
)
EMOJI_STYLE = "\ufe0f"  # An invisible request to draw the character before it in colour.

# Without `prose`, a full stop after one of these ends no sentence.
ABBREVIATIONS = frozenset(
    {"mr", "mrs", "ms", "dr", "prof", "st", "jr", "sr", "vs", "etc", "rs", "approx", "inc", "eg"}
)

# `\w` leaves out combining marks, which would cut Hindi words and decomposed accents apart.
COMBINING_MARKS = "".join(c for c in map(chr, range(0x300, 0x2000)) if category(c).startswith("M"))
# A run of letters and digits, in any script. `[^\W_]` is `\w` without the underscore.
LETTERS = rf"[^\W_](?:[^\W_]|[{COMBINING_MARKS}])*+"
# One token of a chunk: a word, a run of stops or any other mark.
TOKEN = rf"""
    (?P<word>  # Runs may be joined by an apostrophe, or inside a number: O'Brien, 10,000.50.
        {LETTERS} (?: (?: ['’] | (?<=\d)[.,](?=\d) ) {LETTERS} )*+
    )
  | (?P<stop> [{STOPS}]++ )
  | [^\x00-\x1f\x7f-\x9f\u200b-\u200f\ufe0f\ufeff]  # Control and zero-width characters are dropped.
"""
TOKEN_PATTERN = re.compile(TOKEN, re.VERBOSE)

# A host with a common ending, such as `example.org` or `news.bbc.co.uk`.
DOMAIN = r"""
    (?<![\w.@-]) [\w-]++ (?:\.[\w-]+){0,4}
    \.(?:com|org|net|edu|gov|io|ly|co|uk)\b
    (?:\.\w\w\b)?  # A country, as in `.com.au`.
"""
# A host that has no scheme, but goes on as a link does. By `prose_version`.
BARE_LINK_START = {
    1: rf"{DOMAIN}(?=/\w)",
    2: rf"""
        {DOMAIN} (?= (?::\d+)?/ | \?[\w-]+= | \#[\w!/] )  # A path, a query or a fragment follows.
      | (?<![\w.@-]) [\w-]++ (?:\.[\w-]+){{0,4}}           # A rarer ending needs a path.
        \.(?:info|biz|app|dev|xyz|ai|me|tv|gg|gl|eu|us|ca|au|in|be|ch|de|es|fr|it|nl|pl|ru|br|cn|jp)
        (?= (?::\d+)?/ )
    """,
}
# What follows a link's start is visible ASCII other than quotation marks and angle brackets. Marks
# at its end belong to the sentence.
LINK_REST = r"(?: [!#-;=?-~]* [\w/=] )?"
EMAIL = r"(?<![\w.+-])[\w.+-]++@[\w-]++(?:\.[\w-]++)+"  # `ann.lee@example.org`.
HANDLE = r"(?<!\w)@\w++(?:\.[a-z]\w*+)*"  # `@ann` or `@ann.lee`, but only `@ann` of `@ann.Then`.
# An arrow, symbol or picture, with its modifiers: colour, skin tone, or the tags of a region.
PICTURE = r"""
    [\u2190-\u2bff\U0001f000-\U0001faff]
    [\ufe0f\U0001f3fb-\U0001f3ff\U000e0020-\U000e007f]*+
"""
EMOJI = rf"""
    [\U0001f1e6-\U0001f1ff]{{2}}       # A flag, which is spelt with two regional letters.
  | [#*\d]\ufe0f?\u20e3                # A keycap.
  | {PICTURE} (?:\u200d{PICTURE})*+    # Joined pictures: a woman and a palette are an artist.
"""
# One token of a chunk under `prose`, which keeps more things whole. By `prose_version`.
PROSE_TOKEN_PATTERNS = {
    version: re.compile(
        rf"""
        (?P<address>
            (?: (?i: (?:https?|ftp):// | www\.(?=\w) ) | {bare_start} ) {LINK_REST}
          | {EMAIL} | {HANDLE} | {DOMAIN}
        )
      | (?P<emoji> {EMOJI} )
      | (?P<sentence_mark> \x03 )
      | {TOKEN}
        """,
        re.VERBOSE,
    )
    for version, bare_start in BARE_LINK_START.items()
}
# The host of a link: `a.org` in `https://www.a.org/b`. Other addresses do not match.
LINK_HOST = re.compile(
    r"""
    (?: \w+:// | (?= www\. | [^/?#]+[/?#] ) )  # A link has a scheme, or `www.`, or goes on.
    (?:www\.)?
    (?P<host> [^/?#]* )
    """,
    re.VERBOSE | re.IGNORECASE,
)
# The ending of a contraction or a possessive: `n't` in `isn't`, or `'s` in `Trump's`.
CONTRACTION = re.compile(r"(?<=\w)(?:n't|'(?:s|m|d|re|ve|ll))$", re.IGNORECASE)
# A character of a script that puts no spaces between words.
UNSPACED_SCRIPT = re.compile(
    "["
    "\u0e00-\u0eff"  # Thai and Lao.
    "\u1000-\u109f"  # Burmese.
    "\u1780-\u17ff"  # Khmer.
    "\u3040-\u30ff"  # Japanese kana.
    "\u3400-\u9fff"  # Chinese characters.
    "]"
)
CHUNK = re.compile(r"[^\s\0]+")  # All that lies between spaces, within one document.


@dataclass(frozen=True)
class TextRules:
    """The settings that decide a text's tokens. Members with equal rules share one corpus."""

    punctuation: bool  # Whether marks are tokens too.
    normalize: bool  # Whether formulas, curly quotes and odd forms of letters are made plain.
    max_words: int  # In a sentence.
    max_sentences: int  # In a text.
    added: tuple[AddedPart, ...] = ()  # The rules of plug-ins.
    prose: bool = False  # Whether the rules of `prose.py` apply.
    prose_version: int = MemberSettings.prose_version

    @classmethod
    def of(cls, member: MemberSettings) -> "TextRules":
        """A member's rules. A limit that is still `auto` takes its largest value."""
        words = member.max_words
        sentences = member.max_sentences
        return cls(
            punctuation=member.punctuation,
            normalize=member.normalize,
            max_words=words if isinstance(words, int) else MOST_AUTO_WORDS,
            max_sentences=sentences if isinstance(sentences, int) else MOST_AUTO_SENTENCES,
            added=tuple(ADDED_PARTS["text_rules"][name].of(member) for name in member.text_rules),
            prose=member.prose,
            prose_version=member.prose_version,
        )

    def editors(self, sentences: bool = True) -> list[Editor]:
        """The editors to apply, in order. Without `sentences`, lists and stops are left alone."""
        editors: list[Editor] = []
        if self.added:
            editors.append(plugin_editor(self.added))
        if self.prose:
            editors += [entities, partial(markup, version=self.prose_version)]
            if sentences:
                editors += [list_items, sentence_ends]
        return editors


class Token(NamedTuple):
    """A token, the characters `start:end` that it came from, and whether a sentence ends here."""

    text: str
    start: int
    end: int
    closes: bool


# Step one: edits of the whole text.


def mask_math(text: str) -> str:
    """Put one word in place of each [math] span, padded so that nothing else moves."""
    parts = []
    done = 0
    while True:
        start = text.find(MATH_OPEN, done)
        close = text.find(MATH_CLOSE, start)
        if start < 0 or close < 0:
            break
        end = close + len(MATH_CLOSE)
        parts += [text[done:start], f" {MATH_WORD}".ljust(end - start)]
        done = end
    return "".join(parts) + text[done:]


def plugin_editor(rules: Sequence[AddedPart]) -> Editor:
    """An editor that passes each chunk through the plug-ins' rules, once per distinct chunk."""

    @cache
    def rewritten(chunk: str) -> str:
        for rule in rules:
            chunk = rule.rewrite(chunk)
        return chunk

    def editor(text: str) -> Edits:
        for chunk in CHUNK.finditer(text):
            new = rewritten(chunk[0])
            if new != chunk[0]:
                yield chunk.start(), chunk.end(), new.replace(DOCUMENT_BREAK, FILLER)

    return editor


def edited(text: str, editor: Editor) -> str:
    """The text after the editor's edits."""
    parts = []
    done = 0
    for start, end, new in editor(text):
        parts.append(text[done:start])
        parts.append(new)
        done = end
    parts.append(text[done:])
    return "".join(parts)


# Step two: the tokens of one chunk.


def split_chunk(chunk: str, rules: TextRules) -> list[Token]:
    """A chunk's tokens. One without text is no word: it only tells whether a sentence ends."""
    if rules.normalize:
        chunk = chunk.translate(PLAIN_MARKS)
    if not rules.prose:
        return plain_tokens(chunk, rules)
    tokens = []
    for match in PROSE_TOKEN_PATTERNS[rules.prose_version].finditer(chunk):
        tokens += prose_tokens(match, rules)
    return tokens


def plain_tokens(chunk: str, rules: TextRules) -> list[Token]:
    """A chunk's tokens without `prose`. The chunk alone decides whether a sentence ends."""
    matches = list(TOKEN_PATTERN.finditer(chunk))
    last_word = max((index for index, match in enumerate(matches) if match["word"]), default=-1)
    tokens = []
    ends_in_stop = False
    for index, match in enumerate(matches):
        text = match[0]
        start, end = match.span()
        if match["word"]:
            tokens += split_word(text, start, rules)
            continue
        closes = False
        if match["stop"] and index < last_word:
            closes = text.strip(".…") != ""  # `Why?Because` has two sentences, and `B.Tech` one.
        elif match["stop"] and (text != "." or not follows_abbreviation(matches, index)):
            ends_in_stop = True
        if rules.punctuation:
            tokens.append(Token(text[-1], start, end, closes))  # A run of stops reads as its last.
        elif closes:
            tokens.append(Token("", start, end, True))
    if ends_in_stop:  # The sentence closes last, so that a closing quote stays inside it.
        tokens.append(Token("", len(chunk), len(chunk), True))
    return tokens


def follows_abbreviation(matches: list[re.Match[str]], index: int) -> bool:
    """Whether the dot at `index` follows an abbreviation (`Dr.`) or an initial (`J.`, `p.m.`)."""
    if index == 0:
        return False
    word = matches[index - 1][0]
    if word.lower() in ABBREVIATIONS:
        return True
    is_letter = len(word) == 1 and word.isalpha()
    follows_dot = index > 1 and matches[index - 2][0] == "."
    return is_letter and (word.isupper() or follows_dot)


def prose_tokens(match: re.Match[str], rules: TextRules) -> list[Token]:
    """The tokens of one match of PROSE_TOKEN_PATTERNS."""
    text = match[0]
    start, end = match.span()
    if match["word"]:
        return split_word(text, start, rules)
    if match["sentence_mark"]:
        return [Token("", start, end, True)]
    if match["address"]:
        link = LINK_HOST.match(text)
        if link:  # A link reads as its host, since the rest of it seldom recurs.
            text = f"http://{link['host'].lower()}"
        return [Token(text, start, end, False)]

    closes = bool(match["stop"]) and ends_glued_sentence(match.string, start, end)
    if not rules.punctuation:
        mark = ""
    elif match["emoji"]:
        mark = text.replace(EMOJI_STYLE, "")
    else:
        mark = text[-1]  # A run of stops reads as its last.
    return [Token(mark, start, end, closes)]


def split_word(word: str, start: int, rules: TextRules) -> list[Token]:
    """Split a contraction as GloVe does: it knows `Trump` and `'s`, but not `Trump's`."""
    word = word.replace("’", "'")
    ending = CONTRACTION.search(word)
    stem = word[: ending.start()] if ending else word
    stem_end = start + len(stem)
    if rules.normalize:
        stem = normalize("NFKC", stem)
    tokens = [Token(stem, start, stem_end, False)]
    if ending:
        tokens.append(Token(ending[0], stem_end, start + len(word), False))
    return tokens


# Both steps for one text, keeping track of where each token was typed.


def split_sentences(
    text: str, rules: TextRules, split: Callable[[str, TextRules], list[Token]] = split_chunk
) -> list[list[Token]]:
    """Every sentence of `text`, with each token's place in the text as it was typed.

    No token is cut off by the limits. `split` may be a cached version of `split_chunk`.
    """
    text, places = edited_with_places(text, rules)
    sentences: list[list[Token]] = [[]]
    for chunk in CHUNK.finditer(text):
        offset = chunk.start()
        for word, start, end, closes in split(chunk[0], rules):
            if word:
                if rules.prose and len(sentences[-1]) == rules.max_words:
                    sentences.append([])  # A long sentence goes on as a new one.
                token = Token(word, places[offset + start], places[offset + end], closes)
                sentences[-1].append(token)
            if closes:
                sentences.append([])
    return [sentence for sentence in sentences if sentence]


def edited_with_places(text: str, rules: TextRules) -> tuple[str, list[int]]:
    """The text after all edits, and where each of its characters, and its end, was typed."""
    if rules.normalize:
        text = mask_math(text)
    text = text.replace(DOCUMENT_BREAK, FILLER)
    places = list(range(len(text) + 1))
    for editor in rules.editors():
        if any(editor(text)):
            places = [places[place] for place in places_before_edits(text, editor(text))]
            text = edited(text, editor)
    return text, places


def places_before_edits(text: str, edits: Edits) -> list[int]:
    """For each character of the edited text, and for its end, the matching place in `text`."""
    places: list[int] = []
    done = 0
    for start, end, new in edits:
        places += range(done, start)
        places += [start + place for place in aligned_places(text[start:end], new)]
        done = end
    places += range(done, len(text) + 1)
    return places


def aligned_places(old: str, new: str) -> Sequence[int]:
    """For each character of `new`, where it starts in `old`, the text that it replaces.

    The start and the end that the two share line up. The first character between them stands
    for all that changed, and any others have no width.
    """
    if len(old) == len(new) or not new:
        return range(len(new))
    # One character of `new` is kept out of both shared parts, so that it can carry the change.
    head = shared_prefix_length(old, new[:-1])
    tail = shared_prefix_length(old[head:][::-1], new[head + 1 :][::-1])
    tail_start = len(old) - tail
    without_width = [tail_start] * (len(new) - head - tail - 1)
    return [*range(head + 1), *without_width, *range(tail_start, len(old))]


def shared_prefix_length(first: str, second: str) -> int:
    """How many characters the two strings have in common at their start."""
    for index, (one, other) in enumerate(zip(first, second, strict=False)):
        if one != other:
            return index
    return min(len(first), len(second))
