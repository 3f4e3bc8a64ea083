"""Finds the texts that name a group of people, by a list of terms for each group."""

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

# A term matches as a whole word in any letter case, with or without a plural s. The search knows
# nothing of meaning, so `black` and `white` match the colours too.
IDENTITY_TERMS = {
    "Muslim": ["muslim", "islam", "islamic"],
    "Christian": ["christian", "christianity", "catholic", "protestant", "mormon"],
    "Jewish": ["jew", "jewish", "judaism"],
    "Hindu, Sikh or Buddhist": ["hindu", "hinduism", "sikh", "buddhist", "buddhism"],
    "Atheist": ["atheist", "atheism"],
    "Black": ["black", "african"],
    "White": ["white", "caucasian"],
    "East Asian": ["asian", "chinese", "japanese", "korean"],
    "Indian or Pakistani": ["indian", "pakistani", "bangladeshi"],
    "Middle Eastern": ["arab", "iranian", "israeli", "palestinian", "turkish"],
    "Latino": ["latino", "latina", "hispanic", "mexican"],
    "American or European": ["american", "european", "british", "german", "russian"],
    "Women": ["woman", "women", "girl", "female"],
    "Men": ["man", "men", "boy", "male"],
    "Gay or bisexual": [
        "gay",
        "lesbian",
        "bisexual",
        "homosexual",
        "homosexuality",
        "lgbt",
        "lgbtq",
    ],
    "Transgender": ["transgender", "transsexual", "trans"],
}
# Neither a letter nor a digit, in any script. Arrow's own `\b` knows only ASCII.
NOT_IN_WORD = r"[^\pL\pN]"


def naming_rows(texts: Sequence[str], terms: Mapping[str, list[str]]) -> dict[str, np.ndarray]:
    """For each group, the numbers of the rows whose text holds one of its terms."""
    column = pa.array((text.encode(errors="replace") for text in texts), pa.large_string())
    # One search for all the terms leaves few texts for the search of each group.
    candidates = np.flatnonzero(holds_any(column, chain.from_iterable(terms.values())))
    column = column.take(candidates)
    return {group: candidates[holds_any(column, own)] for group, own in terms.items()}


def holds_any(texts: pa.Array, terms: Iterable[str]) -> np.ndarray:
    """Whether each text holds one of the terms: (texts,). A term may have several words.

    Arrow's search takes the same time for any number of terms, which Python's does not.
    """
    any_term = "|".join(r"\s+".join(map(re.escape, term.split())) for term in terms)
    pattern = f"(?:^|{NOT_IN_WORD})(?:{any_term})s?(?:$|{NOT_IN_WORD})"
    return np.asarray(pc.match_substring_regex(texts, pattern, ignore_case=True), bool)
