"""Applies the text rules of plug-ins, once for each distinct chunk."""

import re
from collections.abc import Callable, Sequence
from functools import cache, reduce

from quora_han.plugins.part import AddedPart
from quora_han.text.prose import Edits


def own_editor(rules: Sequence[AddedPart]) -> Callable[[str], Edits]:
    rewritten = cache(lambda chunk: reduce(lambda text, rule: rule(text), rules, chunk))

    def edits(text: str) -> Edits:
        for chunk in re.finditer(r"[^\s\0]+", text):
            if (new := rewritten(chunk[0])) != chunk[0]:
                yield *chunk.span(), new.replace("\0", "\1")

    return edits
