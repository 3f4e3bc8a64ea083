"""Pieces that, repeated without end, would show a text rule that takes more than linear time."""

HOSTILE_UNITS = [
    *("a", "a'", "1,", ".", "a.", "[math]", "n't", "\u0301", "? ", "a\u0301", ". ", '."'),
    *("&amp;", "amp;", "<a b=", "<p ", "\n ", "\\", "1. ", "a-", "a@", "a+", "@a.", "www.", "a.co"),
    *("http://", "http://!", "👩\u200d", "。", "好"),
]
