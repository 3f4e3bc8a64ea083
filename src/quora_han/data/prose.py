"""The `prose` rules that look at more than one word: entities, markup, lists and sentence ends.

Each rule is an editor: it reads a text and yields the edits to make, from left to right. The
text may be many documents joined by `DOCUMENT_BREAK`, so no rule reads past that character.

The patterns use possessive repeats (`*+`, `++`), which never give back what they matched, and
look back only a fixed distance. That keeps their time linear in the length of the text.
"""

import heapq
import html
import re
from collections.abc import Callable, Iterator
from functools import cache

Edits = Iterator[tuple[int, int, str]]  # The characters `start:end`, and what replaces them.
Editor = Callable[[str], Edits]

# Three control characters carry notes in the edited text. None of them becomes a token.
DOCUMENT_BREAK = "\0"  # Separates the documents that are edited together.
FILLER = "\1"  # Replaces a NUL that was typed. After a stop, it keeps the sentence open.
SENTENCE_MARK = "\3"  # Ends a sentence.
SENTENCE_BREAK = f" {SENTENCE_MARK} "

STOPS = ".?!…。？！।؟"  # The marks that can end a sentence.
OPENERS = "\"'([“‘「«"
CLOSERS = "\"')]”’"
ITEM_MARKS = ".)*+–-"  # The last character of a list's marker, as in `1.`, `a)` or `-`.
NAMES_WITH_STOPS = ("yahoo!", "jeopardy!")

# How many characters a rule reads on one side of a mark.
STOP_LOOK_BACK = 30
STOP_LOOK_AHEAD = 15
ITEM_LOOK_BACK = 16

# An HTML entity, however many times it was escaped: `&eacute;`, `&#39;` or `&amp;quot;`.
ENTITY = re.compile(
    r"""
    &(?:amp;)*
    (?:
        (?: \#\d{1,7} | \#[xX]\w{1,6} | \w{2,31} );  # By decimal number, hex number or name.
      | amp\b;?                                      # An ampersand may lack its semicolon.
    )
    """,
    re.VERBOSE,
)
# The start of an entity that was escaped again, such as the `&amp;` of `&amp;quot;`.
EXTRA_ESCAPES = re.compile("^&(amp;)+(?=.)")

# Layout that is not part of the text: `<br />`, `<a href="x">`, a blank line, a bullet or `\n`.
MARKUP = re.compile(
    r"""
    </?(?i:
        (?P<inline> [abiu] | em | strong | span | font | img )  # These tags end no sentence.
      | br | p | div | li | [ou]l | h[r1-6] | tr | blockquote
    )
    (?: \s++[\w-]++=[^<>\0]*+ )? \s*+/?>       # The tag's attributes, and its end.
  | \n[^\S\n]*+\n | \r\r | \u2029              # A blank line, or the paragraph separator.
  | • | ⁃ | ‣ | ◦ | ▪
  | \\(?:
        (?P<windows_path> (?<=\b[C-F]:\\)\S++ )  # Matched only so that C:\new is passed over.
      | (?P<written> (?:r\\)? n ) (?! eq\b | abla\b | otin\b )  # \n or \r\n, but not LaTeX's \neq.
    )
    """,
    re.VERBOSE,
)
# What follows the backslash in LaTeX's commands that begin with an n.
LATEX_COMMAND = re.compile(
    r"""
    n(?:
        u | um | e(?!\.g|-) | e[gq] | (?<=\s\\n)i | ot(?:in|ag)? | abla | atural | [ew]arrow | mid
      | less | gtr | [lg]eq(?:slant)? | sim | cong | parallel | exists | su[bp]set(?:eq)? | icefrac
      | (?:[Ll]eft|[Rr]ight|[Ll]eftright)arrow | ew(?:line|page|command|theorem|environment)
      | o(?:indent|number|limits|break|cite|de|rm|rmalsize|rmalfont)
    )(?![A-Za-z])
    """,
    re.VERBOSE,
)
# The start of a path, up to a backslash: `Z:`, `%APPDATA%`, `..`, `\\server` or `C:\Program Files`.
PATH_START = re.compile(
    r"""
    (?: \b[B-PR-Zb-pr-z]: | %\w+% | (?<!\S)(?:\.\.?|~|\\\\\w+) | \\[^\W\dnrtux]\w+ )
    (?: \\[\w.()-]+ (?:[ ][A-Z(][\w()]*)* )* \Z
    """,
    re.VERBOSE,
)
# The rest of a path, from after a backslash: `new\file` or `notes.txt`.
PATH_END = re.compile(
    r"[\w.-]+(\\[^\W\dnrtux]|(\\[\w.-]+)*\.(txt|csv|exe|dll|ini|log|py|json|xml|docx?|xlsx?|pdf)\b)"
)
PATH_REACH = 80  # How many characters of a path are read on each side of a backslash.
# All markup starts with one of these, and they are much quicker to find than the pattern.
MARKUP_STARTS = "<\n\r\u2029•⁃‣◦▪\\"

# What surrounds one of ITEM_MARKS if it may end a list's marker. It passes over most full stops.
AFTER_ITEM_MARK = r"""
    (?<!\w{3}.) (?<![i-z].)  # The mark follows neither a long word nor a letter past h.
    \)?                      # The bracket of `1.)`.
    (?=\s+[^\s\0])           # The item's text follows.
"""
# A list's marker at the very end of a text, such as the `2)` of `Bring these: 2)`.
ITEM = re.compile(
    r"""
    (?:
        (?P<lead> ^ | [\n\3] | [:.?!](?=\s) ) \s*  # What a list can start after,
      | \s                                         # or a mere space.
    )
    (?P<marker>
        \(? (?P<number> \d\d? | [a-h] ) (?P<stop> \.?\) | \. )  # `1.`, `2)`, `(a)` or `b.)`.
      | [-*+–]                                                  # A bullet.
    )
    \Z
    """,
    re.VERBOSE,
)

# What follows one of STOPS if it may end a sentence. In `Go." He`, the closers are `"`.
AFTER_STOP = rf"""
    (?![ ]\0)  # The end of a document ends its sentence anyway.
    # The usual case needs no more thought: `house. The` or `why? The`, but not `approx. Ten`.
    (?=(?P<sure> (?: (?<=[a-z]{{4}}[a-wyz]\.) | (?<=[a-z]\?) ) [ ][A-Z] )?)
    (?P<unspaced> (?<=[。？！]) )?  # Chinese and Japanese stops need no space after them.
    (?P<closers> [^\w\s(“「{STOPS}]*+ )
    (?= (?(unspaced)\s*+|\s++) (?P<after> [^\s\0]{{1,12}} ) )  # The start of the next word.
"""
# Abbreviations that lead on to something, and so never end a sentence: `Dr. Who`, `e.g. Ohio`.
TITLE = re.compile(r"mrs?|ms|dr|prof|mt|vs?|rs|approx|e\.?g|i\.?e|cf|capt|col|gov|lt|rev|sgt")
# Words that are abbreviations when a number follows: `no. 4`, `fig. 2`, `Mar. 3`.
BEFORE_NUMBER = re.compile(r"nos?|n[°º]|pp|figs?|vols?|ch|sec|art|eq|ed|tel|ca|mar|ju[nl]")
# Abbreviations that may or may not end a sentence: `the U.N. Charter`, but `the U.K. Nobody`.
ABBREVIATION = re.compile(
    r"""
    (\w{1,2}\.)*[^\W\d]   # One letter, perhaps after other short parts: `j`, `u.s`, `ph.d`.
  | (\w{1,2}\.)+[a-z]{2}  # Two letters after such parts: `b.sc`.
  | co|corp|inc|ltd|bros|dept|st|ave|rd|blvd|ft|[js]r|etc|al|gen|sen|rep|govt|univ|est|esp|lbs?|oz
  | jan|feb|apr|aug|sept?|oct|nov|dec
    """,
    re.VERBOSE,
)
# After an abbreviation, a capital may begin a name. These words have one only to begin a sentence.
SENTENCE_STARTER = re.compile(
    r"""
    (
        A|An|The|Th(is|at|ese|ose|ere|en|ey|eir)|I[tfns]?|Its|S?[Hh]e|His|Her|We|You|Your|My|Our
      | Wh(at|y|o|en|ere|ich|ile)|How(ever)?|(No|Some|Every|Any)(body|one|thing)?|Not|Now
      | Are|Was|Were|Do(es)?|Did|Can|[CW]ould|Should|Ha(s|ve|d)
      | But|And|So|Or|Yet|A[st]|On|For|To|With|All|After|Also|Because|Many|Most
      | Please|Thanks?|Yes|Let
    )
    (?<!he)    # Rules out `he`, and with it `The` and `She`. Saved models expect that.
    (n['’]t)?  # As in `Don't`.
    \b(?!\.)   # The whole word, and not an initial such as `A.`.
    """,
    re.VERBOSE,
)
PRONOUN_I = re.compile(r"I\b")  # Its capital says nothing about where a sentence begins.

# For a stop without a space after it. In `broke."Then`, the closers are `"` and `Then` is after.
AFTER_GLUED_STOP = re.compile(r"(?P<closers>\W{0,3})(?P<after>\w.*)")
ENDS_IN_WORD = re.compile(r"\w\w\W*\Z")  # Two letters or digits at least: `go.`, but not `B.`.
CAPITALISED_WORD = re.compile("[A-Z][a-z]{2}")  # `Water`, but not `NET`.


def entities(text: str) -> Edits:
    """Replace each HTML entity with its character."""
    for found in ENTITY.finditer(text):
        yield found.start(), found.end(), html.unescape(EXTRA_ESCAPES.sub("&", found[0]))


def markup(text: str, version: int) -> Edits:
    """Replace each inline tag with a space, and all other markup with a sentence break.

    `version` is the setting `prose_version`.
    """
    if not any(start in text for start in MARKUP_STARTS):
        return
    for found in MARKUP.finditer(text):
        if found["inline"]:
            yield found.start(), found.end(), " "
        elif found["written"] == "n" and version > 1 and starts_word(text, found.start()):
            continue
        elif not found["windows_path"]:
            yield found.start(), found.end(), SENTENCE_BREAK


def starts_word(text: str, backslash: int) -> bool:
    """Whether the n after this backslash begins a LaTeX command, or a name in a path."""
    if LATEX_COMMAND.match(text, backslash + 1):
        return True
    if not text[backslash + 2 : backslash + 3].islower():
        return False
    before = text[max(backslash - PATH_REACH, 0) : backslash].rpartition(DOCUMENT_BREAK)[2]
    after = text[backslash + 1 : backslash + PATH_REACH]
    return bool(PATH_START.search(before) or PATH_END.match(after))


def list_items(text: str) -> Edits:
    """Start a sentence at each item of a list.

    A bullet counts at the start of a line, and is dropped. A number or letter counts if it opens
    a list or is the one that comes next, so `It cost 2. So I paid 3.` is no list. It is kept.
    """
    expected = ""  # The marker that would continue the open list.
    previous_end = 0
    marks = find_marks(text, ITEM_MARKS, AFTER_ITEM_MARK)
    for end in dict.fromkeys(found.end() for found in marks):  # Both marks of `1.)` end alike.
        item = ITEM.search(text_before(text, end, ITEM_LOOK_BACK))
        if not item:
            continue
        lead, marker, number, stop = item.groups()
        start = end - len(marker)
        if not number:
            if lead in ("", "\n", SENTENCE_MARK):
                yield start, end, SENTENCE_BREAK
            continue
        continues = marker == expected and text.find(DOCUMENT_BREAK, previous_end, start) < 0
        if continues or opens_list(lead, number):
            yield start, start, SENTENCE_BREAK
            yield end - len(stop), end, f" {stop[-1]}{FILLER}"
            expected = marker.replace(number, next_number(number))
            previous_end = end
        elif marker == expected:  # The list belongs to an earlier document.
            expected = ""


def opens_list(lead: str | None, number: str) -> bool:
    """Whether a marker opens a list: `1` or `a` after any lead, or a number that starts a block."""
    if lead is not None and number in ("1", "a"):
        return True
    return lead in ("", SENTENCE_MARK) and number.isdigit()


def next_number(number: str) -> str:
    """The next item's number or letter: `10` after `9`, and `b` after `a`."""
    if number.isdigit():
        return str(int(number) + 1)
    return chr(ord(number) + 1)


def sentence_ends(text: str) -> Edits:
    """Put a sentence break after each stop that ends a sentence, and after its closing quotes."""
    for found in find_marks(text, STOPS, AFTER_STOP):
        if not found["sure"]:
            before = text_before(text, found.start() + 1, STOP_LOOK_BACK + 1)
            if not ends_sentence(before, found["closers"], found["after"]):
                continue
        yield found.end(), found.end(), SENTENCE_BREAK


def ends_sentence(before: str, closers: str, after: str) -> bool:
    """Whether a stop ends its sentence.

    In `He said "Go." Then`, `before` is `He said "Go.`, `closers` is `"` and `after` is `Then`.
    """
    body = before.rstrip(STOPS + " ")
    words = body.split()
    # The sentence goes on if more stops follow, or a comma, or if this is a list's `1.`.
    if not words or after[0] in STOPS or closers.strip(CLOSERS) in (",", ";", FILLER):
        return False
    word = words[-1].lstrip(OPENERS).lower()
    if not word:
        return False

    stop = before[len(body) :].replace(" ", "").replace("…", "...")
    next_word = after.lstrip(OPENERS)
    if next_word[:1].islower():  # As in `"Run!" she said`, or `Yahoo! is a firm`.
        is_quoted = closers.startswith(tuple(CLOSERS))
        if is_quoted or word + stop in NAMES_WITH_STOPS:
            return False

    if stop == ".":
        return full_stop_ends_sentence(words, word, next_word)
    if stop.strip("."):  # A question mark, an exclamation mark or another script's stop.
        return True
    return ellipsis_ends_sentence(stop, next_word)


def full_stop_ends_sentence(words: list[str], word: str, next_word: str) -> bool:
    """Whether one dot ends a sentence. `word` is the last of `words`, unquoted, in lower case."""
    if TITLE.fullmatch(word):
        return False
    if next_word[:1].isdigit() and BEFORE_NUMBER.fullmatch(word):
        return False
    # The `I` of `Tom and I.` is the pronoun, and that of `Albert I. Jones` is an initial.
    is_pronoun = words[-1] == "I" and len(words) > 1 and words[-2].islower()
    if is_pronoun or word == "etc":
        return next_word[:1].isupper()
    if ABBREVIATION.fullmatch(word):
        return bool(SENTENCE_STARTER.match(next_word))
    return True


def ellipsis_ends_sentence(dots: str, next_word: str) -> bool:
    """Whether a run of dots ends a sentence. Four include a full stop; fewer need a capital."""
    if len(dots) > 3:
        return not next_word[:1].islower()
    return next_word[:1].isupper() and not PRONOUN_I.match(next_word)


def ends_glued_sentence(chunk: str, start: int, end: int) -> bool:
    """Whether the stop at `chunk[start:end]` ends a sentence, though no space follows it.

    There are two sentences in `It broke.Then`, and one in `B.Tech` or `notes.txt`.
    """
    rest = AFTER_GLUED_STOP.match(chunk[end : end + STOP_LOOK_AHEAD])
    if not rest:
        return False
    before = chunk[max(0, start - STOP_LOOK_BACK) : end]
    closers, after = rest.groups()
    is_only_dots = not chunk[start:end].strip(".…")
    if is_only_dots:  # Names and file names hold dots too, so a dot needs more evidence.
        has_starter = ENDS_IN_WORD.search(before) and SENTENCE_STARTER.match(after)
        has_capital = before.rstrip(".")[-1:].islower() and CAPITALISED_WORD.match(after)
        if not (has_starter or has_capital):
            return False
    return ends_sentence(before, closers, after)


def text_before(text: str, end: int, length: int) -> str:
    """The `length` characters before `end`, or fewer if their document starts later."""
    return text[max(0, end - length) : end].rpartition(DOCUMENT_BREAK)[2]


def find_marks(text: str, marks: str, after: str) -> Iterator[re.Match[str]]:
    """Each place where one of `marks` is followed by the verbose pattern `after`, in order.

    Each mark has a search of its own, because `re` finds a pattern that starts with one fixed
    character about ten times as fast as one that starts with a set.
    """
    searches = (mark_pattern(mark, after).finditer(text) for mark in marks if mark in text)
    return heapq.merge(*searches, key=re.Match.end)


@cache
def mark_pattern(mark: str, after: str) -> re.Pattern[str]:
    """The pattern for one mark followed by `after`, compiled when it is first needed."""
    return re.compile(re.escape(mark) + after, re.VERBOSE)
