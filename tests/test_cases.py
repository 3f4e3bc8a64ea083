"""Each folder of fixtures/cases stands for a kind of fault that people have met."""

import re
import shlex
import shutil

import numpy as np
import pytest
from conftest import ROOT, TINY_ARGUMENTS, run_command
from data.advice import read_as_advised

import quora_han
from quora_han.core.errors import InputError
from quora_han.core.settings import RunSettings
from quora_han.data.inputs import read_inputs
from quora_han.data.text_rules import TextRules, split_sentences
from quora_han.data.vector_sets import locate_vector_file
from quora_han.kaggle.recipe import METADATA_FILE

CASES = ROOT / "tests/fixtures/cases"
STANDARD = TextRules.of(quora_han.load_settings("standard"))


def sentences_of(text):
    """Each sentence's tokens under the `standard` preset, with spaces between them."""
    return [" ".join(t.text for t in sentence) for sentence in split_sentences(text, STANDARD)]


SENTENCES = {
    "glued-sentences": ["The lid broke .", "Then it leaked ."],
    "golden-rules": [
        "We met Green & Co . near Mt . Hood on Monday .",
        "So did I .",
        "Nobody else came .",
    ],
    "html-entities": ["Tea & toast is n't lunch"],
    "line-breaks": ["Hello team", "The printer is broken", "Please send help"],
    "links": ["Is http://example.org safe to open"],
    "markup-breaks": ["The start was slow .", "The end was good ."],
}
TABLES = {  # The advice that is followed, the labels, and the first text.
    "backslash-quotes": ({"quoting": "backslash"}, [1, 0], 'A "quiet" play.'),
    "jsonl-parquet": ({}, [0, 1] * 6, "table tunnel stone pencil cloud"),
    "mixed-encoding": ({"encoding": "latin-1"}, [1, 0], "Storm \x97 roads shut"),
    "no-header": (
        {"header": False, "text_column": "1", "label_column": "2"},
        [1, 0],
        "warm , funny and short",
    ),
    "tsv-rows-merged": ({"quoting": "none"}, [1, 0, 0, 1], '"Best screen ever'),
    "unquoted-tsv": ({}, [1, 0], '"Fresh" bread was stale'),
}


@pytest.mark.parametrize("case", SENTENCES)
def test_sentences(case):
    assert sentences_of((CASES / case / "text.txt").read_text()) == SENTENCES[case]


@pytest.mark.parametrize("case", TABLES)
def test_tables(case):
    rows, advice = read_as_advised(CASES / case)
    assert (advice, rows.targets[:, 0].tolist(), rows.texts[0]) == TABLES[case]


@pytest.mark.parametrize("name", ["", "messages.csv"])
def test_own_file_name(tmp_path, name):
    settings = quora_han.load_settings("tfidf", folds=2)
    run = quora_han.train(CASES / "own-file-name" / name, tmp_path / "run", settings)
    assert len(run.oof()) == 12


def test_repeated_texts(tmp_path, capsys):
    rows = read_inputs(CASES / "repeated-texts", RunSettings())
    assert len(set(zip(rows.texts, rows.folds, strict=True))) == len(set(rows.texts))
    assert f"{2 * len(rows.texts) // 3} rows repeat a text" in capsys.readouterr().err
    run = quora_han.train(CASES / "repeated-texts", tmp_path, quora_han.load_settings("tfidf"))
    assert run.metrics["oof_average_precision"] < 0.7


def test_submission_header(tmp_path):
    settings = quora_han.load_settings("tfidf", folds=2, id_column="id")
    quora_han.train(CASES / "submission-header", tmp_path, settings)
    assert (tmp_path / "submission.csv").read_text().startswith("id,target\nx,")


def test_title_length(tmp_path):
    shutil.copy(CASES / "title-length" / METADATA_FILE, tmp_path)
    done = run_command("bundle", cwd=tmp_path)
    assert done.returncode == 2 and re.search(r"\b51\b", done.stderr) and "50" in done.stderr


@pytest.mark.slow
def test_unspaced_script(tmp_path, capsys):
    folder = CASES / "unspaced-script"
    random = np.random.default_rng(0)
    clause = (folder / "text.txt").read_text().strip()
    # The telling word lies far past the first 30 bytes.
    texts = [
        "".join(random.permutation(list(clause * 4))) + ["下雨", "出门"][row % 2] + clause
        for row in range(200)
    ]
    table = tmp_path / "weather.csv"
    table.write_text("text,label\n" + "".join(f"{x},{at % 2}\n" for at, x in enumerate(texts)))
    for prose in (True, False):
        settings = quora_han.load_settings("tfidf", folds=2, prose=prose)
        run = quora_han.train(table, tmp_path / str(prose), settings)
        assert (run.metrics["oof_average_precision"] > 0.95) == prose
    table.write_text(table.read_text().replace(",0\n", " 今天,0\n"))
    settings = quora_han.load_settings("standard", folds=2, epochs=1, units=4)
    quora_han.train(table, tmp_path / "network", settings, vectors=folder / "vectors.vec")
    assert "a script without spaces has no vectors. Part its words" in capsys.readouterr().err


def test_other_vector_containers():
    with pytest.raises(InputError, match=r"pickle.*gensim model.*save_word2vec_format"):
        locate_vector_file(CASES / "other-vector-containers/words.bin").lookup(["a"])


@pytest.mark.slow
def test_zip_of_several_widths(tmp_path):
    train = ["train", "--sample", "--out=run", *TINY_ARGUMENTS, "--set=epochs=1", "--vectors"]
    refused = run_command(*train, CASES / "zip-of-several-widths/words.zip", cwd=tmp_path)
    assert refused.returncode == 2 and "pass --vectors STORE" in refused.stderr, refused.stderr
    member = re.search(r"holds '(.+?)'", refused.stderr)[1]
    advised = re.search(r"`quora-han (embed .+)`", refused.stderr)[1].replace("NAME", member)
    assert run_command(*shlex.split(advised), cwd=tmp_path).returncode == 0
    done = run_command(*train, "STORE", cwd=tmp_path)
    assert done.returncode == 0, done.stderr


def test_every_case_has_a_test():
    tests = [name for name in globals() if name.startswith("test_")]
    named = {name.removeprefix("test_").replace("_", "-") for name in tests}
    assert {path.name for path in CASES.glob("*/")} <= {*SENTENCES, *TABLES, *named}
