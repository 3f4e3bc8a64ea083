"""The rules that need more than one chunk: markup, lists, and where a sentence ends.

Each yields edits of a text, or of many texts parted by NUL, and never reads past a NUL.
"""

import heapq
import html
import re
from collections.abc import Iterator

Edits = Iterator[tuple[int, int, str]]  # The characters `start:end`, and what replaces them.
SENTENCE_BREAK = " \3 "
STOPS, OPENERS, LOOK_BACK = ".?!…。？！।؟", "\"'([“‘「«", 30
ENTITY = re.compile(r"&(?:amp;)*(?:(?:#\d{1,7}|#[xX]\w{1,6}|\w{2,31});|amp\b;?)")
MARKUP = re.compile(
    r"</?(?i:(?P<inline>[abiu]|em|strong|span|font|img)|br|p|div|li|[ou]l|h[r1-6]|tr|blockquote)"
    r"(?:\s++[\w-]++=[^<>\0]*+)?\s*+/?>|\n[^\S\n]*+\n|\r\r|\u2029|•|⁃|‣|◦|▪"
    r"|\\(?:(?P<inline_path>(?<=\b[C-F]:\\)\S++)|(?:r\\)?n(?!eq\b|abla\b|otin\b))"
)
MARKUP_STARTS = "<\n\r\u2029•⁃‣◦▪\\"  # Found far quicker than the pattern.
ITEM_MARKS, AFTER_ITEM_MARK = ".)*+–-", r"(?<!\w{3}.)(?<![i-z].)\)?(?=\s+[^\s\0])"
ITEM = re.compile(r"(?:(^|[\n\3]|[:.?!](?=\s))\s*|\s)(\(?(\d\d?|[a-h])(\.?\)|\.)|[-*+–])\Z")
AFTER_STOP = (
    r"(?! \0)(?=(?P<sure>(?:(?<=[a-z]{4}[a-wyz]\.)|(?<=[a-z]\?)) [A-Z])?)"  # The usual case.
    rf"(?P<unspaced>(?<=[。？！]))?(?P<closers>[^\w\s(“「{STOPS}]*+)"
    r"(?=(?(unspaced)\s*+|\s++)(?P<after>[^\s\0]{1,12}))"
)
TITLES = re.compile(r"mrs?|ms|dr|prof|mt|vs?|rs|approx|e\.?g|i\.?e|cf|capt|col|gov|lt|rev|sgt")
ABBREVIATION = re.compile(
    r"(\w{1,2}\.)*[^\W\d]|(\w{1,2}\.)+[a-z]{2}|co|corp|inc|ltd|bros|dept|st|ave|rd|blvd|ft|[js]r"
    r"|etc|al|gen|sen|rep|govt|univ|est|esp|lbs?|oz|jan|feb|apr|aug|sept?|oct|nov|dec"
)
BEFORE_NUMBERS = re.compile(r"nos?|n[°º]|pp|figs?|vols?|ch|sec|art|eq|ed|tel|ca|mar|ju[nl]")
# After an abbreviation a capital may begin a name. These words begin only sentences.
STARTER = re.compile(
    r"(A|An|The|Th(is|at|ese|ose|ere|en|ey|eir)|I[tfns]?|Its|S?[Hh]e|His|Her|We|You|Your|My|Our"
    r"|Wh(at|y|o|en|ere|ich|ile)|How(ever)?|(No|Some|Every|Any)(body|one|thing)?|Not|Now|Are|Was"
    r"|Were|Do(es)?|Did|Can|[CW]ould|Should|Ha(s|ve|d)|But|And|So|Or|Yet|A[st]|On|For|To|With|All"
    r"|After|Also|Because|Many|Most|Please|Thanks?|Yes|Let)(?<!he)(n['’]t)?\b(?!\.)"
)


def marks_in(text: str, marks: str, after: str) -> Iterator[re.Match[str]]:
    """The matches of `[marks]after`. One character is found ten times as fast as one of a set."""
    searches = (re.finditer(re.escape(mark) + after, text) for mark in marks if mark in text)
    return heapq.merge(*searches, key=re.Match.end)


def entities(text: str) -> Edits:
    for found in ENTITY.finditer(text):
        yield *found.span(), html.unescape(re.sub("^&(amp;)+(?=.)", "&", found[0]))


def markup(text: str) -> Edits:
    for found in MARKUP.finditer(text) if any(map(text.__contains__, MARKUP_STARTS)) else ():
        if not found["inline_path"]:
            yield *found.span(), " " if found["inline"] else SENTENCE_BREAK


def list_items(text: str) -> Edits:
    """A bullet starts a line. A number opens a list, or is the one that comes next."""
    expected, done = "", 0
    for end in dict.fromkeys(found.end() for found in marks_in(text, ITEM_MARKS, AFTER_ITEM_MARK)):
        before = text[max(0, end - 16) : end].rpartition("\0")[2]
        if not (item := ITEM.search(before)):
            continue
        (lead, marker, name, stop), start = item.groups(), end - len(item[2])
        if not name:
            yield from [(start, end, SENTENCE_BREAK)] * (lead in ("", "\n", "\3"))
            continue
        opens = (lead is not None and name in "1a") or (lead in ("", "\3") and name.isdigit())
        if opens or (marker == expected and text.find("\0", done, start) < 0):
            yield from [(start, start, SENTENCE_BREAK), (end - len(stop), end, f" {stop[-1]}\1")]
            following = str(int(name) + 1) if name.isdigit() else chr(ord(name) + 1)
            expected, done = marker.replace(name, following), end
        elif marker == expected:
            expected = ""


def sentence_ends(text: str) -> Edits:
    for found in marks_in(text, STOPS, AFTER_STOP):
        before = text[max(0, found.start() - LOOK_BACK) : found.start() + 1].rpartition("\0")[2]
        if found["sure"] or ends_sentence(before, found["closers"], found["after"]):
            yield found.end(), found.end(), SENTENCE_BREAK


def ends_sentence(before: str, closers: str, after: str) -> bool:
    """`before` ends with the stop, and `closers` are the marks that cling to it."""
    body, opening = before.rstrip(f"{STOPS} "), after.lstrip(OPENERS)
    stop = before[len(body) :].replace(" ", "").replace("…", "...")
    previous, typed = ["", "", *body.split()][-2:]
    word, is_lower = typed.lstrip(OPENERS).lower(), opening[:1].islower()
    if after[0] in STOPS or closers.strip("\"')]”’") in (",", ";", "\1") or not word:
        return False
    if is_lower and (closers[:1] in tuple("\"')]”’") or word + stop in ("yahoo!", "jeopardy!")):
        return False
    if stop != ".":  # An ellipsis of four dots holds a full stop, and one of three may.
        begins = opening[:1].isupper() and not re.match(r"I\b", opening)
        return bool(stop.strip(".")) or (not is_lower if len(stop) > 3 else begins)
    if TITLES.fullmatch(word) or (opening[:1].isdigit() and BEFORE_NUMBERS.fullmatch(word)):
        return False
    if word == "etc" or (typed == "I" and previous.islower()):
        return opening[:1].isupper()
    return not ABBREVIATION.fullmatch(word) or bool(STARTER.match(opening))


def ends_glued_sentence(chunk: str, start: int, end: int) -> bool:
    """There are two sentences in `It broke.Then`, and one in `B.Tech` or `notes.txt`."""
    before = chunk[max(0, start - LOOK_BACK) : end]
    if not (rest := re.match(r"(\W{0,3})(\w.*)", chunk[end : end + 15])):
        return False
    has_starter = re.search(r"\w\w\W*\Z", before) and STARTER.match(rest[2])
    has_capital = before.rstrip(".")[-1:].islower() and re.match("[A-Z][a-z]{2}", rest[2])
    is_likely = has_starter or has_capital
    return bool(is_likely or chunk[start:end].strip(".…")) and ends_sentence(before, *rest.groups())
