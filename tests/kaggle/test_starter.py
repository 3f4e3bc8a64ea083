"""The starter kernel: its parts, its clock, and the whole of it where the package is absent."""

import importlib
import os
import re
import subprocess
import sys
import time
import zipfile
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import nbformat
import numpy as np
import pandas as pd
import pytest
from conftest import ROOT
from nbclient import NotebookClient
from sklearn.metrics import average_precision_score, f1_score
from sklearn.model_selection import StratifiedKFold

from quora_han.core.sample import SAMPLE

pytestmark = pytest.mark.slow  # Even the smallest of these tests has to import Keras.

COMPETITION = "quora-insincere-questions-classification"
TABLES = ("train.csv", "test.csv")
OUTPUTS = {"submission.csv", "oof_probabilities.csv", "test_probabilities.csv"}
BRIEF = {"FOLDS": 2, "EPOCHS": 3, "UNITS": 8, "SMALL_DATA_BATCH_SIZE": 32}
TRAIN = pd.read_csv(SAMPLE / "train.csv", dtype={"qid": str})
TEST = pd.read_csv(SAMPLE / "test.csv", dtype={"qid": str})


@pytest.fixture
def starter(tmp_path, monkeypatch):
    """The kernel as a module, with the sample as its input and an empty folder to work in."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KAGGLE_INPUT_DIR", str(SAMPLE))
    return importlib.import_module("kernel.starter")


def mount(folder, *names):
    folder.mkdir(parents=True, exist_ok=True)
    for name in names:
        (folder / name).symlink_to(SAMPLE / name)
    return folder


def read_output(path):
    return pd.read_csv(path, dtype={"qid": str})


# The files


@pytest.mark.parametrize("layout", [COMPETITION, f"competitions/{COMPETITION}", "."])
def test_the_competition_is_found_in_every_layout(starter, tmp_path, monkeypatch, layout):
    monkeypatch.setenv("KAGGLE_INPUT_DIR", str(tmp_path))
    mount(tmp_path / "another-contest", *TABLES, "embeddings.zip")
    folder = mount(tmp_path / layout, *TABLES, "embeddings.zip")
    assert starter.find_inputs()[0] == folder


@pytest.mark.parametrize("place", [".", "glove.840B.300d", "embeddings/glove.840B.300d"])
def test_unpacked_vectors_are_read_as_zipped_ones_are(starter, tmp_path, monkeypatch, place):
    vocabulary = ["<padding>", "Why", "floors", "?"]
    zipped = starter.find_inputs()[1]
    expected = starter.load_glove(zipped, vocabulary)
    monkeypatch.setenv("KAGGLE_INPUT_DIR", str(mount(tmp_path, *TABLES)))
    (mount(tmp_path / place) / zipped.name).write_bytes(zipped.read_bytes())
    assert expected[1:].any(axis=1).all()
    assert np.array_equal(starter.load_glove(starter.find_inputs()[1], vocabulary), expected)


@pytest.mark.parametrize(
    ("mounted", "message"),
    [(TABLES, "no glove.840B.300d"), (("train.csv", "embeddings.zip"), "no train.csv and test")],
)
def test_a_missing_file_is_named_with_what_is_mounted(
    starter, tmp_path, monkeypatch, mounted, message
):
    monkeypatch.setenv("KAGGLE_INPUT_DIR", str(tmp_path))
    mount(tmp_path / "competitions" / COMPETITION, *mounted)
    with pytest.raises(FileNotFoundError, match=message) as refusal:
        starter.main()
    assert f"  competitions/{COMPETITION}/train.csv" in str(refusal.value)


def test_an_archive_without_glove_is_refused_at_once(starter, tmp_path, monkeypatch):
    monkeypatch.setenv("KAGGLE_INPUT_DIR", str(mount(tmp_path, *TABLES)))
    with zipfile.ZipFile(tmp_path / "embeddings.zip", "w") as archive:
        archive.writestr("paragram_300_sl999/paragram_300_sl999.txt", "why 1 2\n")
    with pytest.raises(FileNotFoundError, match="no glove"):
        starter.find_inputs()


# Text and vectors


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Why don’t they? It's 3.5%!", ["Why do n't they ?", "It 's 3.5 % !"]),
        ("Is Mr. Lee in the U.S. Army?", ["Is Mr . Lee in the U . S . Army ?"]),
        ("Cats etc.  are 'small'.\nWhy?", ["Cats etc . are ' small ' .", "Why ?"]),
        ("Is [math]x^2. Y[/math] even?", ["Is formula even ?"]),
        (" \n", ["<blank>"]),
    ],
)
def test_questions_are_split_as_glove_was(starter, text, expected):
    assert [" ".join(sentence) for sentence in starter.split_question(text)] == expected


def test_a_huge_question_stays_within_the_limits(starter):
    sentences = starter.split_question("word " * 5000)
    assert np.shape(sentences) == (starter.MAX_SENTENCES, starter.MAX_WORDS)


def test_a_word_takes_its_own_vector_or_else_that_of_another_case(starter, tmp_path):
    lines = [(". . .", 1), ("at name@domain.com", 2), (".\xa0.", 3), (".", 4), ("us", 5)]
    lines += [("US", 6), ("Paris", 7), ("us", 8)]
    path = tmp_path / "glove.txt"
    path.write_text("".join(f"{word}{f' {value}' * 300}\n" for word, value in lines), "utf-8")
    vectors = starter.load_glove(path, ["<padding>", ".", "at", "us", "US", "Us", "PARIS"])
    assert vectors.tolist() == [[value] * 300 for value in (0, 4, 0, 5, 6, 5, 7)]
    with pytest.raises(ValueError, match="no line holds"):
        starter.load_glove(path, ["<padding>", "absent"])


# The network and the threshold


@pytest.mark.filterwarnings("ignore:.*was passed an input with a mask")
def test_the_backward_gru_reads_as_keras_own_bidirectional_layer_does(starter):
    values = np.random.default_rng(0).normal(size=(3, 5, 4)).astype(np.float32)
    keep = np.float32(np.arange(5) < np.array([[5], [2], [1]]))
    both = starter.layers.Bidirectional(starter.layers.GRU(3, return_sequences=True))
    expected = np.array(both(values, mask=keep > 0))[:, :, 3:]
    gru = starter.layers.GRU(3, return_sequences=True)
    gru.build(values.shape)
    gru.set_weights(both.backward_layer.get_weights())
    found = np.array(starter.reverse_steps(gru(starter.reverse_steps(values, keep)), keep))
    np.testing.assert_allclose(found[keep > 0], expected[keep > 0], atol=1e-6)


@pytest.mark.filterwarnings("ignore:You are using a softmax")
def test_a_probability_does_not_depend_on_the_batch(starter):
    texts = ["", "Why?", "One two three four five six seven eight", "No. " * 5 + "long " * 30]
    questions, vocabulary = starter.tokenise(texts)
    random = np.random.default_rng(0)
    vectors = random.normal(size=(len(vocabulary), 6)).astype(np.float32)
    vectors[0] = 0
    model = starter.Han(vectors, units=4, cnn_widths=(1, 2, 3), cnn_filters=4)
    batcher = starter.Batcher(questions, batch_size=4)
    everything = batcher.pad(np.arange(len(texts)))
    model(everything)
    for weight in model.trainable_weights:  # Biases start at zero, which would hide the padding.
        weight.assign_add(random.normal(0, 0.3, weight.shape))

    together = np.array(model(everything))
    alone = [model(np.array([questions[row]]))[0] for row in range(3)]  # With no padding at all.
    np.testing.assert_allclose(alone, together[:3], atol=1e-5)
    assert np.ptp(together) > 0.01


@pytest.mark.parametrize("decimals", [1, 6])
@pytest.mark.parametrize("seed", range(3))
def test_no_threshold_has_a_better_f1(starter, seed, decimals):
    random = np.random.default_rng(seed)
    probabilities = random.random(60).round(decimals)
    labels = random.random(60) < probabilities / 2
    threshold, f1 = starter.best_threshold(labels, probabilities)
    assert f1 == pytest.approx(f1_score(labels, probabilities >= threshold))
    assert f1 == pytest.approx(max(f1_score(labels, probabilities >= p) for p in probabilities))


# The clock


def run_on_a_fake_clock(starter, monkeypatch, budget, slowdown=1):
    """Run the kernel with models that only take time: 10 s to train on a batch, 4 s to predict one.

    A whole fold is 4 epochs of 16 batches, and takes about 730 s. From the second fold on, training
    takes `slowdown` times as long. Returns the seconds used, and what each model was given.
    """
    clock = SimpleNamespace(now=0, strftime=time.strftime, monotonic=lambda: clock.now)
    models = []

    class TimedModel:
        def __init__(self, vectors, **sizes):
            self.step_seconds = 10 * slowdown if models else 10
            self.optimizer = SimpleNamespace()
            self.rates = []
            self.trained_on = set()
            models.append(self)

        def compile(self, *arguments, **options):
            pass

        def train_on_batch(self, rows, labels):
            clock.now += self.step_seconds
            self.rates.append(self.optimizer.learning_rate)
            self.trained_on.update(rows.tolist())
            assert labels[:, 0].tolist() == TRAIN["target"][rows].tolist()
            return 0.5

        def predict_on_batch(self, rows):
            clock.now += 4
            return (1 + rows[:, None]) / 1000

    monkeypatch.setattr(starter, "time", clock)
    monkeypatch.setattr(starter, "Han", TimedModel)
    monkeypatch.setattr(starter.Batcher, "pad", lambda self, rows: rows)
    monkeypatch.setattr(starter, "SMALL_DATA_BATCH_SIZE", 32)
    monkeypatch.setattr(starter, "SPARE_SECONDS", 0)
    monkeypatch.setattr(starter, "TIME_BUDGET", budget)
    starter.main()
    return clock.now, models


@pytest.mark.parametrize(
    ("budget", "slowdown", "whole_folds", "cut_folds"),
    [(6900, 1, 5, 0), (2000, 1, 2, 0), (450, 1, 0, 1), (1600, 2, 1, 1)],
)
def test_a_short_budget_cuts_folds_and_then_epochs(
    starter, monkeypatch, capsys, budget, slowdown, whole_folds, cut_folds
):
    seconds, models = run_on_a_fake_clock(starter, monkeypatch, budget, slowdown)
    shown = capsys.readouterr().out
    assert seconds <= budget
    assert [len(model.rates) == 64 for model in models].count(True) == whole_folds
    assert len(models) == whole_folds + cut_folds
    assert shown.count("out of time") == cut_folds
    assert ("no time for another fold" in shown) == (len(models) < 5)
    for model in models:  # The schedule reaches its peak and comes down again, even when it is cut.
        assert max(model.rates) > 0.95 * starter.PEAK_LEARNING_RATE
        assert model.rates[-1] < 0.03 * starter.PEAK_LEARNING_RATE

    folds = StratifiedKFold(5, shuffle=True, random_state=0).split(TRAIN, TRAIN["target"])
    scored = []
    for model, (train_rows, held_out) in zip(models, folds, strict=False):
        assert model.trained_on == set(train_rows)
        scored.extend(held_out)
    scored = np.sort(scored)
    out_of_fold = read_output("oof_probabilities.csv")
    assert out_of_fold["qid"].tolist() == TRAIN["qid"][scored].tolist()
    np.testing.assert_allclose(out_of_fold["probability"], (1 + scored) / 1000)
    threshold, f1 = starter.best_threshold(out_of_fold["target"], out_of_fold["probability"])
    assert f"F1 {f1:.4f} at threshold {threshold:.4f} (tuned on these same rows" in shown
    assert read_output("submission.csv")["qid"].tolist() == TEST["qid"].tolist()


def test_time_to_spare_leaves_the_schedule_alone(starter, monkeypatch):
    _, models = run_on_a_fake_clock(starter, monkeypatch, 6900)
    assert models[0].rates == [starter.learning_rate(step / 64) for step in range(64)]


def test_a_budget_with_no_time_to_train_writes_no_submission(starter, monkeypatch):
    with pytest.raises(TimeoutError, match="TIME_BUDGET"):
        run_on_a_fake_clock(starter, monkeypatch, 50)
    assert not Path("submission.csv").exists()


# The whole kernel, alone


def edited_text(**constants):
    """The kernel's text with other values for some constants, as a user would edit it."""
    text = (ROOT / "kernel/starter.py").read_text(encoding="utf-8")
    for name, value in constants.items():
        text, count = re.subn(rf"(?m)^{name} = .*", f"{name} = {value!r}", text)
        assert count == 1, name
    return text


def kaggle_like(tmp_path, *hidden):
    """An empty working folder, and an environment that cannot import the package or `hidden`."""
    mount(tmp_path / "input/competitions" / COMPETITION, *TABLES, "embeddings.zip")
    startup = mount(tmp_path / "startup")
    hide = f"import sys\nsys.modules.update(dict.fromkeys({['quora_han', *hidden]}))\n"
    (startup / "sitecustomize.py").write_text(hide)
    environment = {
        "PATH": os.environ["PATH"],
        "HOME": str(startup),
        "PYTHONPATH": str(startup),
        "KAGGLE_INPUT_DIR": str(tmp_path / "input"),
        "CUDA_VISIBLE_DEVICES": "",
        "MKL_NUM_THREADS": "1",  # PyTorch's threads crawl when tests share the cores.
    }
    return mount(tmp_path / "working"), environment


def run_as_script(text, working, environment):
    script = working.parent / "script.py"
    script.write_text(text, encoding="utf-8")
    done = subprocess.run(
        [sys.executable, script],
        cwd=working,
        env=environment,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def assert_learned_and_submitted(working):
    assert {path.name for path in working.iterdir()} == OUTPUTS
    out_of_fold = read_output(working / "oof_probabilities.csv")
    assert out_of_fold["qid"].tolist() == TRAIN["qid"].tolist()
    # Guessing would score 0.22, the share of positives.
    assert average_precision_score(TRAIN["target"], out_of_fold["probability"]) > 0.6
    submission = pd.read_csv(working / "submission.csv", dtype=str)
    assert list(submission) == ["qid", "prediction"]
    assert submission["qid"].tolist() == TEST["qid"].tolist()
    assert set(submission["prediction"]) == {"0", "1"}
    probabilities = read_output(working / "test_probabilities.csv")["probability"]
    flagged = submission["prediction"] == "1"
    assert probabilities[flagged].min() > probabilities[~flagged].max()


def test_it_runs_as_a_script(tmp_path):
    working, environment = kaggle_like(tmp_path)
    assert "on tensorflow" in run_as_script(edited_text(**BRIEF), working, environment)
    assert_learned_and_submitted(working)


@pytest.mark.slowest
def test_it_runs_as_a_notebook_cell(tmp_path):
    working, environment = kaggle_like(tmp_path)
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(edited_text(**BRIEF))])
    NotebookClient(notebook, timeout=600).execute(cwd=working, env=environment)
    assert_learned_and_submitted(working)


def test_it_runs_on_pytorch_without_tensorflow(tmp_path):
    if not (find_spec("torch") or os.environ.get("CI")):
        pytest.skip("needs `make install EXTRAS=transformer`")
    working, environment = kaggle_like(tmp_path, "tensorflow")
    environment["KERAS_BACKEND"] = "torch"
    assert "on torch" in run_as_script(edited_text(**BRIEF), working, environment)
    assert_learned_and_submitted(working)
