"""Networks, losses and text rules from outside."""

from itertools import chain

import numpy as np
import pandas as pd
import pytest
from conftest import EXAMPLE, TINY_ARGUMENTS, read_result_table, run_command, tiny_settings
from fake_kaggle import run_without_package
from hypothesis import given
from hypothesis import strategies as st

import quora_han
from quora_han import InputError, RunError, add_loss, add_network, add_text_rule
from quora_han.core.plugins import AddedPart
from quora_han.core.sample import SAMPLE
from quora_han.core.settings import ADDED_PARTS
from quora_han.data.corpus import build_corpus
from quora_han.data.text_rules import TextRules, split_sentences
from quora_han.models.neural.backend import keras, tf

TEXTS = pd.read_csv(SAMPLE / "test.csv").question_text.tolist()
CHOICES = {"model": "own", "loss": "focal", "text_rules": "squeeze", "blocks": 2, "dropout": 0.1}


def train(tmp_path, name="run", **overrides):
    return quora_han.train(SAMPLE, tmp_path / name, tiny_settings(**overrides))


class Nested(keras.layers.Layer):
    """Its inner layers' weights all share their names."""

    def __init__(self):
        super().__init__()
        self.inner = [keras.layers.Dense(4, "tanh", kernel_regularizer="l2") for _ in range(3)]

    def build(self, shape):
        for layer in self.inner:
            layer.build(shape)

    def call(self, values):
        return sum(layer(values) for layer in self.inner)


@pytest.mark.slowest
@pytest.mark.slow
def test_the_example_trains_in_workers_reloads_and_gives_the_same_from_the_kernel(tmp_path):
    choices = [*TINY_ARGUMENTS, *(f"--set={key}={value}" for key, value in CHOICES.items())]
    plugin, out = f"--plugin={EXAMPLE}", tmp_path / "run"
    done = run_command("train", "--sample", plugin, *choices, "--workers=2", "--out", out)
    assert done.returncode == 0 and "2 worker processes" in done.stderr, done.stderr
    written = read_result_table(out / "test.csv")
    predicting = [out, SAMPLE / "test.csv", "--out=p.csv"]

    refused = run_command("predict", *predicting, cwd=tmp_path)
    assert refused.returncode == 2 and "--plugin" in refused.stderr
    assert run_command("predict", plugin, *predicting, cwd=tmp_path).returncode == 0
    for arguments in (["--from-run", out, plugin], ["--check"]):
        done = run_command("bundle", *arguments, cwd=tmp_path)
        assert done.returncode == 0, done.stderr
    done = run_without_package([tmp_path / "kernel/kernel.py"], tmp_path / "working", SAMPLE)
    assert done.returncode == 0 and "2 worker processes" in done.stdout, done.stdout
    for table in ("p.csv", "working/run/test.csv"):
        found = read_result_table(tmp_path / table).probability
        np.testing.assert_allclose(found, written.probability, rtol=0, atol=1e-5)


@pytest.mark.slow
def test_every_nested_weight_is_saved_and_a_job_is_untouched_by_those_before_it(tmp_path):
    @add_network("nested")
    def network(vectors, mask):
        states = keras.layers.GRU(4)(keras.layers.Dropout(0.3)(vectors), mask=mask)
        return keras.layers.BatchNormalization()(Nested()(states))

    run = train(tmp_path, model="nested", members=[{"seed": 3}, {"name": "second"}])
    job = np.load(run.path / "models/second/seed0-fold0.npz")
    assert sum(key.startswith("weight.own.") for key in job) == 3 + 6 + 4
    alone = np.load(train(tmp_path, "alone", model="nested").path / "models/nested/seed0-fold0.npz")
    assert (job["held_out_logits"] == alone["held_out_logits"]).all()


class Forgetful(keras.layers.Layer):
    def build(self, shape):
        scale = tf.Variable(1.0)
        self.scaled = lambda values: values * scale

    def call(self, values):
        return self.scaled(values)


@pytest.mark.parametrize(
    ("network", "message"),
    [
        (lambda vectors, mask: keras.ops.mean(vectors, axis=1), "reads its padding"),
        (lambda vectors, mask: keras.ops.sum(keras.layers.Dense(2)(vectors), 1), "its padding"),
        (lambda vectors, mask: keras.layers.Dense(2)(vectors), "Pool it"),
        (lambda vectors, mask: Forgetful()(keras.ops.sum(vectors, axis=1)), "could not be saved"),
    ],
    ids=["padding", "padding once trained", "unpooled", "untracked"],
)
def test_a_network_that_would_be_silently_wrong_is_refused(tmp_path, network, message):
    add_network("wrong")(network)
    with pytest.raises(RunError, match=message):
        train(tmp_path, model="wrong")


@pytest.mark.slow
def test_a_loss_gets_its_own_setting_and_the_run_records_it(tmp_path):
    @add_loss("toward")
    def toward(targets, logits, *, aim=3.0):
        return (logits - aim) ** 2

    run = train(
        tmp_path, model="flat", loss="toward", learning_rate=0.05, members=[{}, {"aim": -3}]
    )
    assert [member.flat()["aim"] for member in run.members.values()] == [3, -3]
    high, low = (
        np.load(run.path / f"models/{name}/seed0-fold0.npz")["test_logits"] for name in run.members
    )
    assert high.min() > 1 and low.max() < -1
    assert quora_han.load_settings("han", run.path / "config.toml") == run.settings


def test_a_run_keeps_the_default_that_it_trained_with_and_will_not_resume_under_another(tmp_path):
    add_text_rule("cut")(lambda chunk, *, letters=3: chunk[:letters])
    run = train(tmp_path, model="linear", text_rules="cut")
    add_text_rule("cut")(lambda chunk, *, letters=9: chunk[:letters])
    found = quora_han.load_run(run.path).predict_proba(TEXTS)
    np.testing.assert_allclose(found, run.table("test.csv").probability, atol=1e-5)
    with pytest.raises(InputError, match=r"defaults changed \(letters\)"):
        quora_han.train(SAMPLE, run.path, run.settings, resume=True)


def test_a_text_rule_sees_every_chunk_and_explain_still_shows_the_text_as_typed(tmp_path):
    @add_text_rule("slang")
    def slang(chunk, *, meaning="so stupid"):
        return {"dumb1": meaning, "um": ""}.get(chunk, chunk)

    run = train(tmp_path, model="linear", text_rules=["slang"])
    typed, meant = run.predict_proba(["Why um are they dumb1", "Why are they so stupid"])
    words = quora_han.explain(run, "Why um are they dumb1").words
    assert typed == meant and [word.text for word in words] == ["Why", "are", "they", "dumb1", ""]
    assert words[3].effect > 0.01


@given(st.text("ab .?", max_size=12), st.text("ab .", max_size=4))
def test_rewritten_text_is_explained_as_the_corpus_reads_it(text, replacement):
    rule = AddedPart(lambda chunk: chunk.replace("b", replacement), (), "text_rules=b", "")
    rules = TextRules(True, True, 99, 99, (rule,))
    tokens, corpus = list(chain(*split_sentences(text, rules))), build_corpus([text], rules)
    assert [token.text for token in tokens] == [corpus.vocabulary[t] for t in corpus.tokens if t]
    edges = [0, *(edge for token in tokens for edge in (token.start, token.end)), len(text)]
    assert edges == sorted(edges)


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("def broken(:", "line 2: SyntaxError"),
        ("\n1 / 0", "line 3: ZeroDivisionError"),
        ("pass", "adds nothing"),
        ("add_network('han')(print)", "line 2: model=han is built in"),
        ("add_network('../up')(print)", "cannot name a part"),
        ("add_network('a')(lambda *, depth: 0)", "depth needs a default"),
        ("add_network('a')(lambda *, folds=2: 0)", "cannot take folds"),
    ],
)
def test_a_faulty_plugin_is_named_with_its_line(tmp_path, code, message):
    (tmp_path / "mine.py").write_text(f"from quora_han import add_network\n{code}\n")
    with pytest.raises(InputError, match=f"mine.py.*{message}"):
        quora_han.load_plugin(tmp_path / "mine.py")


RULE = """
import quora_han
MARKS = "#@"
UNUSED = 1
def bare(chunk):
    return chunk.strip(MARKS)
@quora_han.add_text_rule("mine")
def mine(chunk, *, limit=9):
    return bare(chunk)[:limit]
"""


@pytest.mark.parametrize(
    ("old", "new", "is_edit"),
    [
        ('"#@"', '"#"', True),
        ("strip", "lstrip", True),
        ("[:limit]", "[limit:]", True),
        ("UNUSED = 1", "UNUSED = 2", False),
        ("limit=9", "limit=8", False),
        ("    return bare", '    """Why."""\n\n    # How.\n    return bare', False),
    ],
)
def test_only_an_edit_to_what_a_part_runs_changes_its_digest(tmp_path, old, new, is_edit):
    digests = []
    for name, code in {"a.py": RULE, "b.py": RULE.replace(old, new)}.items():
        (tmp_path / name).write_text(code)
        quora_han.load_plugin(tmp_path / name)
        digests.append(ADDED_PARTS["text_rules"]["mine"].digest)
    assert (digests[0] != digests[1]) == is_edit
