"""Tokens and sentences, and that a corpus holds the same ones as each text read alone."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.hostile import HOSTILE_UNITS
from quora_han import load_settings
from quora_han.data import corpus as corpus_module
from quora_han.data.corpus import build_corpus, shape_of
from quora_han.data.rows import Rows
from quora_han.data.text_rules import TextRules, split_sentences
from quora_han.serving.model import LoneText

PLAIN = TextRules(punctuation=False, normalize=False, max_words=40, max_sentences=12)
RICH = TextRules(punctuation=True, normalize=True, max_words=40, max_sentences=12)


def spelled(text, rules):
    """The text's tokens, with spaces between them and a bar between sentences."""
    return " | ".join(
        " ".join(t.text for t in sentence) for sentence in split_sentences(text, rules)
    )


def documents_of(corpus):
    """The corpus as nested lists: documents of sentences of words."""
    words = [corpus.vocabulary[token] for token in corpus.tokens]
    sentences = [
        list(part) for part in np.split(np.array(words, object), corpus.sentence_offsets[1:-1])
    ]
    offsets = corpus.document_offsets
    return [sentences[offsets[row] : offsets[row + 1]] for row in range(len(corpus))]


def token_count(documents):
    """The number of words in such nested lists."""
    return sum(len(sentence) for document in documents for sentence in document)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Why is the Sky blue? I have 2 ideas", "Why is the Sky blue | I have 2 ideas"),
        ("well-known and/or snake_case", "well known and or snake case"),
        ("Is Dr. Who in the U.S. now, e.g. Ohio?", "Is Dr Who in the U S now e g Ohio"),
        ("Why?Because. A B.Tech costs 10,000.50", "Why | Because | A B Tech costs 10,000.50"),
        ("I don’t like O'Brien's dog", "I do n't like O'Brien 's dog"),
        ("one\u00a0two\0three\r\nfour", "one two three four"),
        ("भारत क्या है। 你好", "भारत क्या है | 你好"),
        ("?!...", ""),
    ],
)
def test_plain_rules(text, expected):
    assert spelled(text, PLAIN) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("He said “stop.” Why??? Really", 'He said " stop . " | Why ? | Really'),
        ("It‘s 3.5%, isn´t it", "It 's 3.5 % , is n't it"),
        ("Is [math]x! = a.b? c[/math] true?", "Is formula true ?"),
        ("an unclosed [math] span", "an unclosed [ math ] span"),
        ("cafe\u0301 ｆｕｌｌ 🙂", "café full 🙂"),
    ],
)
def test_rich_rules(text, expected):
    assert spelled(text, RICH) == expected


# Random characters seldom trigger a rule, so texts are also made from pieces that do.
pieces = st.sampled_from(
    ["a", "Mr", "n't", "’s", "1", ".", "?", " ", " ", "\n", "\0", "-", '"', "[math]", "[/math]"]
) | st.sampled_from(
    [
        "<br>",
        "<",
        "&amp;",
        "&#0;",
        "\\n",
        "1. ",
        "2) ",
        "The",
        "U.S",
        "http://",
        "@",
        "。",
        "\3",
        "👩",
    ]
)
texts = st.text(max_size=30) | st.lists(pieces, max_size=25).map("".join)
limits = st.integers(1, 5), st.integers(1, 3)
any_rules = st.builds(TextRules, st.booleans(), st.booleans(), *limits, prose=st.booleans())


@settings(max_examples=400)
@given(st.lists(texts, max_size=7), any_rules)
def test_the_corpus_holds_each_texts_own_sentences_within_the_limits(texts, rules):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(corpus_module, "BLOCK_DOCUMENTS", 3)
        patch.setattr(corpus_module, "LOOKUP_DOCUMENTS", 2)
        corpus = build_corpus(texts, rules)
    whole = [[[t.text for t in sentence] for sentence in split_sentences(x, rules)] for x in texts]
    cut = [[s[: rules.max_words] for s in document[: rules.max_sentences]] for document in whole]
    assert documents_of(corpus) == [document or [[""]] for document in cut]
    assert corpus.cut_tokens == token_count(whole) - token_count(cut)
    alone = [
        documents_of(LoneText(Rows([text]), [], dict, None).corpus(rules))[0] for text in texts
    ]
    assert alone == documents_of(corpus)


def test_the_layout_of_a_corpus():
    corpus = build_corpus(["Why not? Go", "Go"], PLAIN)
    assert corpus.vocabulary == ["", "Why", "not", "Go"]
    assert corpus.tokens.tolist() == [1, 2, 3, 3]
    assert corpus.sentence_offsets.tolist() == [0, 2, 3, 4]
    assert corpus.document_offsets.tolist() == [0, 2, 3]


@pytest.mark.parametrize("bits", [1, 17])
def test_words_that_start_alike_or_share_a_slot_stay_apart(monkeypatch, bits):
    monkeypatch.setattr(corpus_module, "SLOT_BITS", bits)
    monkeypatch.setattr(corpus_module, "LOOKUP_DOCUMENTS", 2)
    words = [letter * size + end for letter in "aé" for size in range(1, 20) for end in ("", "b")]
    random = np.random.default_rng(0)
    documents = random.choice(words, (200, 5)).tolist()
    texts = [random.choice([" ", " ", "  ", "\t", "\xa0"]).join(each) for each in documents]
    assert documents_of(build_corpus(texts, PLAIN)) == [[each] for each in documents]


@given(texts, st.booleans())
def test_tokens_point_at_what_was_typed(text, punctuation):
    tokens = [t for s in split_sentences(text, TextRules(punctuation, False, 9, 9)) for t in s]
    places = [place for token in tokens for place in (token.start, token.end)]
    assert places == sorted(places)
    for token in tokens:
        assert (
            text[token.start : token.end].replace("’", "'").endswith(token.text.replace("’", "'"))
        )


@settings(max_examples=400)
@given(texts)
def test_prose_tokens_keep_their_order_and_plain_words_their_spelling(text):
    rules = TextRules(True, False, 9, 9, prose=True)
    tokens = [token for sentence in split_sentences(text, rules) for token in sentence]
    places = [0, *(place for token in tokens for place in (token.start, token.end)), len(text)]
    assert places == sorted(places)
    if "&" not in text:  # An entity changes a word's spelling.
        for token in tokens:
            assert not token.text.isalnum() or text[token.start : token.end] == token.text


@pytest.mark.slow
@pytest.mark.parametrize("prose", [False, True])
@pytest.mark.parametrize("unit", HOSTILE_UNITS)
def test_a_huge_question_is_cut_and_leaves_its_neighbours_alone(unit, prose):
    # A pattern that took quadratic time would not get through this at all.
    texts = ["Short one?", unit * (200_000 // len(unit)), "Another"]
    corpus = build_corpus(texts, replace(RICH, prose=prose))
    first, huge, last = documents_of(corpus)
    assert (first, last) == ([["Short", "one", "?"]], [["Another"]])
    assert len(huge) <= 12 and max(map(len, huge)) <= 40


def test_auto_limits_follow_most_texts_and_not_one_outlier():
    def limits(texts):
        shape = shape_of(texts, TextRules.of(load_settings("standard")), rows=1, outputs=1)
        return shape.max_words, shape.max_sentences

    short = ["Why is it so?"] * 500
    long = ("word " * 70 + ". ") * 30
    assert limits(short) == limits([*short, long]) == (40, 12)
    assert limits(short + [long] * 100) == (80, 48)
    assert limits(["word " * 5000 + "a. " * 1000] * 3) == (640, 192)
