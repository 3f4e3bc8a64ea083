"""Tells whether texts are in a language other than English, which the default models expect."""

from collections import Counter
from collections.abc import Sequence
from unicodedata import name as character_name

SAMPLED_TEXTS = 1000
SAMPLED_CHARACTERS = 500  # Of each text.
ENGLISH = "the and of to is it you that for with this are was have not what how my be on"
# Common words of each language, which English texts seldom hold.
OTHER_LANGUAGES = (
    "der das und ist nicht ich ein eine zu mit den auf für sie sich auch "  # German
    "le les et est une des pas que qui pour dans je ce du sur avec "  # French
    "el los las y es una por para con del se lo como pero muy "  # Spanish
    "não uma com os é em da muito "  # Portuguese
    "il che di non per è della sono "  # Italian
    "het een en niet ik dat voor zijn "  # Dutch
    "och att det är på som jag og ikke er "  # Swedish, Danish and Norwegian
    "nie się jest na że bir ve bu için çok yang dan ini tidak untuk"  # Polish, Turkish, Indonesian
)
NOTABLE_WORD_SHARE = 0.03
NOTABLE_ACCENTED_SHARE = 0.15  # Of the words. English has accents only in names and loans.


def is_foreign(texts: Sequence[str]) -> bool:
    """Whether most of the texts seem not to be English. Without clear signs, they are taken to be.

    The signs are another script, or that other languages' words and accents outnumber English ones.
    """
    sample = texts[:: len(texts) // SAMPLED_TEXTS + 1]
    joined = " ".join(text[:SAMPLED_CHARACTERS] for text in sample).lower()
    letters = Counter(filter(str.isalpha, joined))
    latin = sum(count for letter, count in letters.items() if "LATIN" in character_name(letter, ""))
    if 2 * latin < letters.total():
        return True

    words = Counter(filter(str.isalpha, joined.split()))
    english = sum(words[word] for word in ENGLISH.split())
    other = sum(words[word] for word in OTHER_LANGUAGES.split())
    accented = sum(count for word, count in words.items() if not word.isascii())
    is_other = other > max(english, NOTABLE_WORD_SHARE * words.total())
    return is_other or accented > max(english, NOTABLE_ACCENTED_SHARE * words.total())
