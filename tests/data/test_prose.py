"""The `prose` rules: where sentences start, and how markup, links and emoji are read."""

import numpy as np
import pytest

import quora_han
from quora_han import load_settings
from quora_han.core.presets import PRESETS
from quora_han.data.corpus import build_corpus
from quora_han.data.text_rules import TextRules, split_sentences
from quora_han.data.vector_lookup import other_spellings

PROSE = TextRules(punctuation=True, normalize=True, max_words=40, max_sentences=12, prose=True)


def spelled(text, rules=PROSE):
    """The text's tokens, with spaces between them and a bar between sentences."""
    return " | ".join(" ".join(t.text for t in part) for part in split_sentences(text, rules))


@pytest.mark.parametrize(
    "marked",
    [
        "Turn to p. 12 first. |Then read no. 4 again.",
        "She joined Finch Bros. in May. |They sold hats.",
        "We bank with Alder & Co. |It is near St. Anne's.",
        "He moved to the U.K. |Nobody knows why.",
        "The U.N. Charter is long.",
        "They asked Tom and I. |We said no.",
        "Mary J. Blige sang, e.g. Be Happy.",
        'She shouted "Run!" and left. |He said "Fine." |Nothing else happened.',
        "It works (or so I hear.) |Try it.",
        "1. Boil water |2. Add rice |3. Wait",
        "Bring these: |a) a torch |b) a map",
        "It cost 2. |So I paid 3.",
        "I was . . . not sure . . . at all.",
        "It faded . . . . |Then it was gone.",
        "It snapped.|Then we left.",
        "Open notes.txt in ASP.NET please.",
        "Really?! |Yes... |Good.",
        "Ask ann.lee@mail.example.org or @Dr.who today.",
        "See https://a.example/x?y=1.Then&z=! |It helps.",
        "A line that is\nmerely wrapped.",
        "Shopping\n- |eggs\n- |milk",
    ],
)
def test_sentences_start_at_the_bars(marked):
    text = marked.replace("|", "")
    starts = [0]
    for part in marked.split("|")[:-1]:
        starts.append(starts[-1] + len(part))
    assert [sentence[0].start for sentence in split_sentences(text, PROSE)] == starts


@pytest.mark.parametrize(
    "text, expected",
    [
        ("one<BR>two<p class='x'>three</p>four\\nfive\r\n\r\nsix", "one|two|three|four|five|six"),
        ("a <b>bold</b> claim that 1 < 2", "a bold claim that 1 < 2"),
        ("one&lt;br /&gt;two", "one|two"),
        ("caf&eacute; &amp;amp; &#x41;&nbsp;B &nosuch;", "café & A B & nosuch ;"),
        ("(see WWW.Example.com/a.b), t.co/xyz.", "( see http://example.com ) , http://t.co ."),
        ("@some_one: write to a.b@c.org!", "@some_one : write to a.b@c.org !"),
        ("👩🏽‍🎨🇳🇴🇸🇪❤️", "👩🏽‍🎨 🇳🇴 🇸🇪 ❤"),
        ("今天很好。明天呢？", "今天很好 .|明天呢 ?"),
    ],
)
def test_tokens(text, expected):
    assert spelled(text) == expected.replace("|", " | ")


def test_a_long_sentence_goes_on_as_a_new_one():
    rules = TextRules(punctuation=False, normalize=False, max_words=2, max_sentences=9, prose=True)
    assert spelled("It was a long day. Yes", rules) == "It was | a long | day | Yes"


def test_a_text_is_read_apart_from_the_one_before_it():
    corpus = build_corpus(["Before", ". 0"], PROSE)
    assert corpus.select(np.array([1]))[1].tolist() == [2]


def test_tokens_point_at_what_was_typed_through_every_edit():
    text = "Caf&eacute; isn&#39;t<br />at https://x.org/a &amp; b"
    typed = [text[t.start : t.end] for sentence in split_sentences(text, PROSE) for t in sentence]
    assert typed == ["Caf&eacute;", "is", "n&#39;t", "at", "https://x.org/a", "&amp;", "b"]


def test_stand_ins_for_words_without_vectors():
    assert "1" not in other_spellings(",", prose=True)
    assert other_spellings("2,500", prose=True) == ("1000",)
    stand_ins = {"http://t.co": "http", "@ann": "@", "a@b.org": "email", "👩‍🎨": "👩"}
    assert {word: other_spellings(word, prose=True)[0] for word in stand_ins} == stand_ins


@pytest.mark.parametrize("preset", PRESETS)
def test_every_preset_but_han_has_the_rules(preset):
    members = load_settings(preset).named_members().values()
    assert {member.prose for member in members} == {preset != "han"}


def sentence_count(text, version=2):
    settings = quora_han.load_settings("standard", prose_version=version)
    return len(split_sentences(text, TextRules.of(settings)))


@pytest.mark.parametrize(
    "text",
    [
        r"Is E = h\nu when x \ne y",
        r"Why does \newcommand fail after \noindent",
        r"Open Z:\new or %APPDATA%\npm now",
        r"Open C:\Program Files\nodejs now",
        r"Open ..\notes or \\server\news now",
        r"Open docs\notes.txt or src\new\file now",
        "Is example.org/?q=a!B safe",
        "Is example.org?q=A safe",
        "Is example.com:8080/~ann/?Is safe",
        "Is youtu.be/x?Time=1 safe",
    ],
)
def test_a_command_path_or_link_ends_no_sentence_but_a_stored_run_keeps_its_tokens(text):
    assert sentence_count(text) == 1 < sentence_count(text, version=1)


@pytest.mark.parametrize(
    "text",
    [
        r"It broke\nthen it leaked",
        r"It broke\nnot again",
        r"It broke\ni think",
        r"Q:\nwhy",
        r"It said \"no\"\nunder oath",
        "Have you seen example.org?What a site",
    ],
)
def test_a_written_line_break_or_a_question_mark_still_does(text):
    assert sentence_count(text) == 2
