"""Which texts name a group of people, by a list of terms."""

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

# A term matches whole words in any case, also with a plural s. So it catches colours too.
IDENTITY_TERMS = {
    group: terms.split(", ")
    for group, terms in {
        "Muslim": "muslim, islam, islamic",
        "Christian": "christian, christianity, catholic, protestant, mormon",
        "Jewish": "jew, jewish, judaism",
        "Hindu, Sikh or Buddhist": "hindu, hinduism, sikh, buddhist, buddhism",
        "Atheist": "atheist, atheism",
        "Black": "black, african",
        "White": "white, caucasian",
        "East Asian": "asian, chinese, japanese, korean",
        "Indian or Pakistani": "indian, pakistani, bangladeshi",
        "Middle Eastern": "arab, iranian, israeli, palestinian, turkish",
        "Latino": "latino, latina, hispanic, mexican",
        "American or European": "american, european, british, german, russian",
        "Women": "woman, women, girl, female",
        "Men": "man, men, boy, male",
        "Gay or bisexual": "gay, lesbian, bisexual, homosexual, homosexuality, lgbt, lgbtq",
        "Transgender": "transgender, transsexual, trans",
    }.items()
}


def naming_rows(texts: Sequence[str], terms: Mapping[str, list[str]]) -> dict[str, np.ndarray]:
    """For each group, the rows that hold one of its terms."""
    column = pa.array((text.encode(errors="replace") for text in texts), pa.large_string())
    some = np.flatnonzero(holds_any(column, chain(*terms.values())))
    column = column.take(some)
    return {group: some[holds_any(column, own)] for group, own in terms.items()}


def holds_any(texts: pa.Array, terms: Iterable[str]) -> np.ndarray:
    """Arrow's search takes the same time for any number of terms."""
    choices = (r"\s+".join(map(re.escape, term.split())) for term in terms)
    pattern = rf"(?:^|[^\pL\pN])(?:{'|'.join(choices)})s?(?:$|[^\pL\pN])"
    return np.asarray(pc.match_substring_regex(texts, pattern, ignore_case=True), bool)
