"""`predict` as a part of a pipe."""

import io
import os
import select
import stat
import subprocess
import sys
import threading

import numpy as np
import pandas as pd
import pytest
from conftest import ROOT
from hypothesis import given
from hypothesis import strategies as st

import quora_han
from quora_han import InputError
from quora_han.core.sample import SAMPLE
from quora_han.data import questions, rows
from quora_han.serving.predict import AnswerForm, predict_file

FIXTURES = ROOT / "tests/fixtures/exported-1"
MODEL, TABLE = FIXTURES / "binary.model", SAMPLE / "test.csv"
PREDICT = [sys.executable, "-m", "quora_han", "predict", MODEL]
PIPES = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)


@pytest.fixture(scope="module")
def model():
    return quora_han.load_model(MODEL)


@pytest.fixture
def expected(tmp_path, model):
    predict_file(model, TABLE, tmp_path / "expected.csv", {})
    return pd.read_csv(tmp_path / "expected.csv")


def assert_same(content, expected):
    pd.testing.assert_frame_equal(pd.read_csv(io.BytesIO(content)), expected, atol=1e-5)


def next_line(process):
    assert select.select([process.stdout], [], [], 60)[0], "no answer came"
    return process.stdout.readline().decode()


@pytest.mark.parametrize(("source", "out"), [("-", "-"), ("/dev/stdin", "/dev/stdout")])
def test_stdout_gets_the_table_and_nothing_else(expected, source, out):
    command = [*PREDICT, source, "--out", out]
    done = subprocess.run(command, input=TABLE.read_bytes(), capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
    assert_same(done.stdout, expected)


def test_stdout_that_leads_to_a_file_is_added_to(tmp_path, expected):
    (log := tmp_path / "log").write_bytes(b"earlier\n")
    with log.open("ab") as file:
        subprocess.run([*PREDICT, TABLE, "--out", "/dev/stdout"], stdout=file, check=True)
    first, rest = log.read_bytes().split(b"\n", 1)
    assert first == b"earlier"
    assert_same(rest, expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "header", "row"),
    [
        (["--lines"], "", "Why {}?"),
        ([], "qid,question_text\n", "{},Why?"),
        ([], "question_text\n", "Why {}?"),
    ],
)
def test_each_answer_comes_before_the_next_row_and_a_closed_pipe_ends_it_quietly(
    flags, header, row
):
    with subprocess.Popen([*PREDICT, "-", *flags], bufsize=0, **PIPES) as process:
        process.stdin.write(header.encode())
        assert next_line(process) == "qid,probability,prediction\n"
        for number in range(3):
            process.stdin.write(f"{row.format(number)}\n".encode())
            assert next_line(process).startswith(f"{number},0.")
        process.stdout.close()
        process.stdin.write(f"{row.format(3)}\n".encode())
        assert process.wait(60) == 0
        assert b"rror" not in process.stderr.read()


def test_a_fault_in_a_pipe_is_named_after_the_rows_before_it():
    done = subprocess.run([*PREDICT, "-", "--lines"], input=b"a\n\xe9\n", capture_output=True)
    assert done.returncode == 2 and b"stdin, line 2: not UTF-8" in done.stderr
    assert done.stdout.count(b"\n") == 2


def test_fifos_are_read_and_written_and_a_link_stays_a_link(tmp_path, model, expected):
    source, out, received = tmp_path / "in", tmp_path / "out", []
    for fifo in (source, out):
        os.mkfifo(fifo)
    tabbed = pd.read_csv(TABLE).to_csv(sep="\t", index=False)
    threading.Thread(target=source.write_text, args=[tabbed], daemon=True).start()
    (
        reader := threading.Thread(target=lambda: received.append(out.read_bytes()), daemon=True)
    ).start()
    assert predict_file(model, source, out, {}) == 100
    reader.join(60)
    assert stat.S_ISFIFO(out.stat().st_mode)
    assert_same(received[0], expected)
    (link := tmp_path / "link").symlink_to("target.csv")
    predict_file(model, TABLE, link, {})
    assert link.is_symlink()
    assert_same((tmp_path / "target.csv").read_bytes(), expected)


@pytest.mark.parametrize("saved", ['"Why, me\n\nqid\n', '\ufeff"Why, me\r\n\r\nqid'])
def test_every_line_is_a_text(tmp_path, model, saved):
    (tmp_path / "lines").write_bytes(saved.encode())
    assert predict_file(model, tmp_path / "lines", tmp_path / "out.csv", {}, lines=True) == 3
    table = pd.read_csv(tmp_path / "out.csv")
    assert table.qid.tolist() == [0, 1, 2]
    np.testing.assert_allclose(table.probability, model.predict_proba(['"Why, me', "", "qid"]))


def test_a_threshold_from_0_to_1_replaces_the_models_own(tmp_path, model, expected):
    cut, out = expected.probability.quantile(0.9), tmp_path / "out.csv"
    predict_file(model, TABLE, out, {}, form=AnswerForm(threshold=cut))
    assert pd.read_csv(out).prediction.sum() == 10 != expected.prediction.sum()
    labels = quora_han.load_model(FIXTURES / "multilabel.model")
    predict_file(labels, TABLE, out, {"text_column": "question_text"}, form=AnswerForm(threshold=0))
    assert set(pd.read_csv(out).prediction) == {"|".join(labels.classes)}
    classes = quora_han.load_model(FIXTURES / "multiclass.model")
    for scorer, threshold in ((classes, -0.5), (model, 1.5), (model, float("nan"))):
        with pytest.raises(InputError, match="--threshold"):
            predict_file(scorer, TABLE, out, {}, form=AnswerForm(threshold=threshold))


def test_a_model_and_a_run_know_their_own_files(model, tiny_run):
    for scorer, own in ((model, MODEL), (tiny_run, tiny_run.path / "models/han/seed0-fold0.npz")):
        assert scorer.holds(own) and not scorer.holds(TABLE)


@given(
    st.lists(st.integers(0, 300)),
    st.sampled_from([rows.sized_chunks, questions.chunks_as_they_come]),
)
def test_chunks_keep_every_row_in_order_and_are_bounded_by_size(sizes, split):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rows, "CHUNK_CHARS", 200)
        patch.setattr(questions, "CHUNK_CHARS", 200)
        found = list(split(iter(sizes), int))
    assert [size for chunk in found for size in chunk] == sizes
    assert all(chunk and sum(chunk[:-1]) < 200 for chunk in found)


@pytest.mark.parametrize("texts", [None, 7, b"bytes", {"text": "Why?"}])
def test_what_is_no_list_of_texts_is_refused(tiny_run, texts):
    with pytest.raises(InputError, match="Pass a list or a column of strings"):
        tiny_run.predict_proba(texts)
