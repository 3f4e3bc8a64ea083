import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from conftest import tiny_settings
from hypothesis import given
from hypothesis import strategies as st

import quora_han
from quora_han.analysis import explain as questions
from quora_han.analysis.attention import attention_notes, read_attention, typed_sentences
from quora_han.analysis.explanation import Explanation, Sentence, Word
from quora_han.cli.runs import explain
from quora_han.core.sample import SAMPLE
from quora_han.data.corpus import build_corpus
from quora_han.data.rows import Rows
from quora_han.data.text_rules import TextRules
from quora_han.models.catalog import learner_class

QUESTION = 'I like zzqxv cats. "Why are people so stupid?"'
FRAGMENTS = ["a", "Don't", " ", "\n", ".", "?", '"', "[math]", "[/math]", "formula", "é", "\0", "-"]


def test_words_line_up_with_the_text_and_weights_sum_to_one(tiny_run):
    explanation = quora_han.explain(tiny_run, QUESTION)
    lines = ["".join(piece.text for piece in pieces) for _, pieces in explanation.lines()]
    assert lines == ["I like zzqxv cats. ", '"Why are people so stupid?"']
    assert sum(sentence.weight for sentence in explanation.sentences) == pytest.approx(1)
    for sentence in explanation.sentences:
        assert sum(word.weight for word in sentence.words) == pytest.approx(1)
    unknown = {word.text for word in explanation.words if word.unknown}
    assert "zzqxv" in unknown and "people" not in unknown
    assert explanation.notes == []


def test_an_effect_is_the_fall_in_probability_without_the_word(tiny_run):
    explanation = quora_han.explain(tiny_run, QUESTION)
    whole, without = tiny_run.predict_proba([QUESTION, QUESTION.replace("people ", "")])
    [word] = [word for word in explanation.words if word.text == "people"]
    assert explanation.probability == pytest.approx(whole, abs=1e-6)
    assert word.effect == pytest.approx(whole - without, abs=1e-6)
    assert abs(word.effect) > 1e-5


@given(st.lists(st.sampled_from(FRAGMENTS)).map("".join), st.booleans(), st.booleans())
def test_any_text_is_covered_once_and_cut_as_the_corpus_cuts_it(text, punctuation, normalize):
    rules = TextRules(punctuation, normalize, max_words=3, max_sentences=2)
    sentences = typed_sentences(text, rules)
    edges = [
        edge
        for sentence in sentences
        for edge in (
            sentence.start,
            *(place for word in sentence.words for place in (word.start, word.end)),
            sentence.end,
        )
    ]
    assert edges == sorted(edges)
    assert "".join(text[sentence.start : sentence.end] for sentence in sentences) == text
    read = [sum(not word.cut for word in s.words) or 1 for s in sentences if not s.cut]
    assert read == np.diff(build_corpus([text], rules).sentence_offsets).tolist()


def test_a_formula_is_one_word():
    [sentence] = typed_sentences("Is [math]x^2. y[/math] big", TextRules(False, True, 40, 12))
    assert [word.text for word in sentence.words] == ["Is", "[math]x^2. y[/math]", "big"]


def test_a_long_text_is_marked_where_cut_and_its_effects_are_bounded(tiny_run, monkeypatch):
    monkeypatch.setattr(questions, "EFFECT_WORDS", 1000)
    explanation = quora_han.explain(tiny_run, "why " * 44 + "so? " + "People ask. " * 34)
    assert [sentence.cut for sentence in explanation.sentences] == [False] * 12 + [True] * 23
    assert [word.cut for word in explanation.sentences[0].words] == [False] * 40 + [True] * 5
    assert all((word.weight is None) == word.cut for word in explanation.words)
    assert sum(word.effect is not None for word in explanation.words) == 1000 // 113
    assert "8 of its 113 words" in explanation.notes[-1]
    assert "cut off" in explanation._repr_html_()


def test_a_text_without_words_has_a_probability(tiny_run):
    explanation = quora_han.explain(tiny_run, "?!")
    assert explanation.words == []
    assert explanation.probability == pytest.approx(tiny_run.predict_proba([""])[0])
    assert "no words" in explanation._repr_html_()


def test_each_text_is_drawn_by_its_own_fold(tiny_run):
    def weights(sentences):
        return np.array([word.weight for sentence in sentences for word in sentence.words])

    second, _, first = read_attention(tiny_run, Rows([QUESTION, "", QUESTION]), [1, 1, 0])
    [alone], [mean] = (read_attention(tiny_run, Rows([QUESTION]), folds) for folds in ([1], None))
    assert weights(second) == pytest.approx(weights(alone), abs=1e-6)
    assert weights(second) != pytest.approx(weights(first), abs=1e-4)
    assert weights(mean) == pytest.approx((weights(first) + weights(second)) / 2, abs=1e-6)


def test_it_says_what_attention_does_not_cover(tiny_run):
    run = quora_han.load_run(tiny_run.path)
    learner = run.learners["han"]
    han = replace(learner.member, cnn="document", pooling="attention+max")
    members = {"flat": replace(han, name="flat", model="flat"), "han": han}
    run.learners = {name: learner_class(one)(one, run.task) for name, one in members.items()}
    run.blend = replace(run.blend, weights=[0.9, 0.1])
    branches, members = attention_notes(run)
    assert "a CNN branch, max pooling" in branches
    assert "member han" in members and "blend: flat" in members


def test_a_run_without_attention_still_has_effects(tmp_path):
    run = quora_han.train(SAMPLE, tmp_path / "run", tiny_settings(model="linear"))
    explanation = quora_han.explain(run.path, QUESTION)
    assert not explanation.has_attention
    assert max(abs(word.effect) for word in explanation.words) > 0.001
    assert "no attention" in CliRunner().invoke(explain, [str(run.path), QUESTION]).stdout
    assert "no attention" in explanation._repr_html_()


def test_the_command_prints_json_and_writes_a_page(tiny_run, tmp_path):
    page = tmp_path / "map.html"
    arguments = [str(tiny_run.path), "<b>Why</b> \x9b caf\udce9?", "--json", "--html", str(page)]
    output = CliRunner().invoke(explain, arguments, catch_exceptions=False).stdout
    content = json.loads(output)
    assert output.isascii()
    assert content["prediction"] == (content["probability"] >= tiny_run.threshold)
    assert [word["text"] for word in content["sentences"][0]["words"]] == ["b", "Why", "b", "caf"]
    assert "<b>" not in page.read_text(encoding="utf-8")


def test_the_terminal_gets_colour_but_no_control_characters_or_markup(tiny_run):
    arguments = [str(tiny_run.path), "Why \x1b[2J\x07 [bold]so[/bold]\u202e"]
    terminal = {"FORCE_COLOR": "1", "TERM": "xterm-256color", "COLORTERM": "truecolor"}
    runner = CliRunner(env=terminal | {"NO_COLOR": None})
    output = runner.invoke(explain, arguments, catch_exceptions=False).stdout
    assert "48;2;" in output
    assert "\\x1b[" in output and "[/" in output
    assert not any(raw in output for raw in ("\x1b[2J", "\x07", "\u202e"))


def test_the_page_never_replaces_a_file_of_the_run(tiny_run):
    arguments = [str(tiny_run.path), "Why?", "--html", str(tiny_run.path / "oof.csv")]
    with pytest.raises(quora_han.InputError, match="part of the run"):
        CliRunner().invoke(explain, arguments, catch_exceptions=False)


def test_the_page_of_a_real_attention_run_names_the_class(tiny_run, tmp_path, command):
    command(f"explain {tiny_run.path} '{QUESTION}' --html {tmp_path}/map.html")
    html = (tmp_path / "map.html").read_text(encoding="utf-8")
    assert 'title="sentence attention"' in html and "probability of insincere" in html
    assert "positive" not in html


@pytest.mark.parametrize("names", [["red", "green", "blue"], ["red", "green", "blue", "red|green"]])
def test_further_labels_and_a_close_runner_up_are_explained_too(tmp_path, names):
    rows = [(f"{name.replace('|', ' ')} thing {n}", name) for name in names for n in range(30)]
    table = pd.DataFrame(rows, columns=["text", "label"])
    run = quora_han.train(table, tmp_path / "run", quora_han.load_settings("tfidf", folds=2))

    both = quora_han.explain(run, "red green thing")
    for one in (both, *both.others):
        assert max(one.words, key=one.shown_effect).text == one.class_name
    assert {both.class_name, *(one.class_name for one in both.others)} == {"red", "green"}
    assert quora_han.explain(run, "blue thing").others == []


def test_a_sure_answer_still_shows_its_deciding_words():
    words = [
        Word("so", 0, 2, cut=False, effect=1e-6, log_odds_effect=0.1),
        Word("bad", 3, 6, cut=False, effect=2e-4, log_odds_effect=3.0),
    ]
    sure = Explanation("so bad", 0.99999, 0.5, "linear", [Sentence(0, 6, False, words)])
    assert "+3.000" in sure._repr_html_() and "log-odds" in sure._repr_html_()
