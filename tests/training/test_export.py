"""An exported model answers as its run does."""

import json
import os
import shutil
from functools import partial

import numpy as np
import pandas as pd
import pytest
from conftest import EXAMPLE, ROOT, run_command, tiny_member, tiny_settings, write_task

import quora_han
from quora_han import InputError
from quora_han.core.sample import SAMPLE
from quora_han.data.rows import Rows
from quora_han.data.vector_store import open_store
from quora_han.models.catalog import LEARNERS, add_learner, learner_class
from quora_han.models.features import Texts
from quora_han.models.learner import Learner
from quora_han.models.linear import LinearLearner
from quora_han.serving.members import MEMBER_KINDS, Networks
from quora_han.tasks.multiclass import Multiclass
from quora_han.training.blending import blend_runs
from quora_han.training.export import Compaction, export_run
from quora_han.training.imported import runs_or_predictions

FIXTURES = ROOT / "tests/fixtures"
STORE = FIXTURES / "version-1/store"
ODD = [
    "",
    " ",
    "?",
    "Qwzx",
    "word " * 700,
    "Why? No. " * 40,
    "我不知道 <br> 12,000 \0 \ud800 a@b.co",
]
TEXTS = [*pd.read_csv(SAMPLE / "test.csv").question_text, *ODD]
EXACT = Compaction(precision="float32")
close = partial(np.testing.assert_allclose, rtol=0)


def exported(run, out, how=EXACT, source=None):
    export_run(run, out, source, how)
    return quora_han.load_model(out)


def assert_answers_alike(model, run):
    expected = run.predict_proba(TEXTS)
    close(model.predict_proba(TEXTS), expected, atol=1e-5)
    close([model.predict_proba([text])[0] for text in TEXTS[-12:]], expected[-12:], atol=1e-5)
    assert model.predict(TEXTS).tolist() == run.predict(TEXTS).tolist()
    assert model.classes == run.classes
    assert model.predict_proba([]).shape == run.predict_proba([]).shape


def test_every_built_in_learner_exports_as_a_kind_that_can_be_served():
    kinds = {learner.exported_kind for name, learner in LEARNERS.items() if name != "outside"}
    assert kinds == set(MEMBER_KINDS)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"pooling": "attention+max", "attention_activation": "tanh", "cnn": "document"},
        {"pooling": "mean", "cell": "lstm", "cnn": "hierarchical", "cnn_widths": (1, 4)},
        {"pooling": "max", "count_features": True, "tuned_words": 3},
        {"model": "flat", "cnn": "hierarchical", "cell": "lstm", "count_features": True},
    ],
    ids=lambda settings: "-".join(map(str, settings.values())),
)
def test_every_stage_of_a_network_is_the_same_in_onnx(settings, monkeypatch):
    from quora_han.models.neural.engine import GraphSpec, forward_pass_for

    member = tiny_member(**settings, cnn_filters=5)
    task = Multiclass(("a", "b", "c"))
    learner = learner_class(member)(member, task)
    random = np.random.default_rng(0)
    shapes = forward_pass_for(GraphSpec(member, task, 8, "packed")).shapes
    models = [
        {name: random.normal(0, 0.7, shape).astype(np.float32) for name, shape in shapes.items()}
        | {"tuned_words": np.array(json.dumps(words[: member.tuned_words]).encode())}
        for words in (["the", "Why", "is"], ["to", "the"])
    ]
    texts = Texts(Rows(TEXTS), [member], lambda name: open_store(STORE), open_encoder=None)
    features = learner.prepare(texts)
    rows = np.arange(len(TEXTS))

    class Parts(dict):
        content = json = dict.__getitem__

    parts = Parts(learner.exported_parts(models, np.float32))
    expected = [learner.load(weights).logits(features, rows) for weights in models]
    networks = Networks(member, parts)
    assert networks.bulk is not networks.graph
    for tokens in (0, 10**9):  # Each of the two graphs.
        monkeypatch.setattr("quora_han.serving.members.BULK_TOKENS", tokens)
        close(networks.logits(texts), expected, atol=1e-4)
    many = Networks(member, Parts(learner.exported_parts(models * 3, np.float32)))
    assert many.bulk is many.graph
    close(many.logits(texts), expected * 3, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["version-1/run", "version-1/two-sets", "version-2/run"])
def test_a_stored_run_exports_once_its_texts_are_named(tmp_path, name):
    run = quora_han.load_run(FIXTURES / name, [STORE, FIXTURES / "version-1/faint.txt"])
    with pytest.raises(InputError, match="--input PATH"):
        exported(run, tmp_path / "model")
    assert_answers_alike(exported(run, tmp_path / "model", source=SAMPLE), run)


@pytest.mark.slow
@pytest.mark.parametrize("task", ["binary", "multiclass", "multilabel"])
def test_each_task_exports_with_its_blend_and_thresholds(tmp_path, task):
    members = [{"model": "linear", "prose": True}, {"model": "linear", "seeds": 2, "linear_c": 0.1}]
    settings = tiny_settings(members=members)
    run = quora_han.train(write_task(tmp_path / "input", task), tmp_path / "run", settings)
    assert_answers_alike(exported(run, tmp_path / "model"), run)
    half = exported(run, tmp_path / "half", Compaction())
    close(half.predict_proba(TEXTS), run.predict_proba(TEXTS), atol=0.001)


@pytest.mark.slow
def test_a_transformer_exports_beside_a_network(tmp_path, tiny_encoder):
    members = [{"model": "transformer", "encoder": tiny_encoder, "learning_rate": 0.002}, {}]
    folder = write_task(tmp_path / "input", "multiclass")
    run = quora_han.train(folder, tmp_path / "run", tiny_settings(members=members))
    assert_answers_alike(exported(run, tmp_path / "model"), run)
    assert b"site-packages" not in (tmp_path / "model").read_bytes()


def test_smaller_vectors_make_a_smaller_file_and_the_cost_is_measured(tmp_path, tiny_run):
    expected = tiny_run.predict_proba(TEXTS[:100])
    sizes = []
    gaps = []
    for how in (EXACT, Compaction(), Compaction(precision="int8"), Compaction(0, "int8")):
        facts = export_run(tiny_run, tmp_path / "model", None, how)
        found = quora_han.load_model(tmp_path / "model").predict_proba(TEXTS[:100])
        gaps.append(np.abs(found - expected).max())
        sizes.append((tmp_path / "model").stat().st_size)
        assert float(facts["largest difference"]) == pytest.approx(gaps[-1], abs=1e-6)
    assert sizes == sorted(set(sizes), reverse=True)
    assert gaps == sorted(set(gaps)) and gaps[0] < 1e-5 and gaps[2] < 0.005


def test_the_training_words_are_kept_however_few_are_asked_for(tmp_path, tiny_run):
    texts = pd.read_csv(SAMPLE / "train.csv").question_text
    model = exported(tiny_run, tmp_path / "model", Compaction(0, "float32", fold=1))
    close(model.predict_proba(texts), tiny_run.predict_proba(texts, fold=1), atol=1e-5)


@pytest.mark.slow
def test_the_texts_are_found_by_their_record_or_named_and_checked(tmp_path, sample_copy):
    run = quora_han.train(sample_copy, tmp_path / "run", tiny_settings(model="linear"))
    export = partial(run_command, "export", run.path, "--out", tmp_path / "model")
    moved = sample_copy.rename(tmp_path / "moved")
    done = export()
    assert done.returncode == 2 and "has moved or changed" in done.stderr
    done = export("--input", moved)
    assert done.returncode == 0 and "100 test rows" in done.stdout
    table = pd.read_csv(moved / "train.csv")
    for other in (table[1:], table.assign(question_text=table.question_text + " Or not?")):
        other.to_csv(tmp_path / "other.csv", index=False)
        with pytest.raises(InputError, match="is missing, or has another text"):
            exported(run, tmp_path / "model", source=tmp_path / "other.csv")


def test_only_an_exported_model_is_replaced(tmp_path, tiny_run):
    (tmp_path / "notes.txt").write_text("mine")
    os.mkfifo(tmp_path / "fifo")
    for out in (tmp_path / "notes.txt", tmp_path / "fifo"):
        with pytest.raises(InputError, match="Choose another --out"):
            exported(tiny_run, out)
    with pytest.raises(InputError, match=r"part of the run .*\. Choose another name"):
        exported(tiny_run, tiny_run.path / "models/model")
    assert (tmp_path / "notes.txt").read_text() == "mine"
    with pytest.raises(InputError, match="--fold must be from 0 to 1"):
        exported(tiny_run, tmp_path / "model", Compaction(fold=2))


@pytest.mark.slow
def test_a_plug_ins_code_is_refused_with_the_reason_and_its_settings_are_left_behind(tmp_path):
    quora_han.load_plugin(EXAMPLE)
    quora_han.add_text_rule("shout")(lambda chunk, *, times=1: chunk.upper() * times)
    settings = tiny_settings(model="linear", text_rules="shout")
    with pytest.raises(InputError, match="text rule shout is a plug-in's Python code"):
        exported(quora_han.train(SAMPLE, tmp_path / "rule", settings), tmp_path / "model")
    run = quora_han.train(SAMPLE, tmp_path / "run", tiny_settings(model="linear", times=2))
    exported(run, tmp_path / "model")
    assert run_command("predict", tmp_path / "model", SAMPLE / "test.csv").returncode == 0
    record = json.loads((run.path / "run.json").read_text())
    record["members"]["linear"]["model"] = "own"
    (run.path / "run.json").write_text(json.dumps(record))
    with pytest.raises(InputError, match="network own is a plug-in's Python code"):
        exported(quora_han.load_run(run.path), tmp_path / "model")


def test_a_learner_with_no_exported_form_is_refused_before_any_work(tmp_path):
    class Unexported(LinearLearner):
        exported_kind = Learner.exported_kind

    add_learner("unexported", Unexported)
    run = quora_han.train(SAMPLE, tmp_path / "run", tiny_settings(model="unexported"))
    with pytest.raises(InputError, match="model=unexported has no exported form"):
        exported(run, tmp_path / "model", source=tmp_path / "never-read.csv")
    assert not (tmp_path / "model").exists()


def test_a_blend_exports_unless_it_holds_someone_elses_predictions(tmp_path, tiny_run):
    linear = quora_han.train(SAMPLE, tmp_path / "linear", tiny_settings(model="linear"))
    blend = blend_runs([tiny_run, linear], tmp_path / "blend")
    assert_answers_alike(exported(blend, tmp_path / "model"), blend)
    theirs = tmp_path / "theirs"
    theirs.mkdir()
    for name in ("oof.csv", "test.csv"):
        shutil.copy(linear.path / name, theirs)
    mixed = blend_runs(runs_or_predictions([tiny_run, theirs]), tmp_path / "mixed")
    with pytest.raises(InputError, match="only a table of predictions"):
        exported(mixed, tmp_path / "other")
    assert not (tmp_path / "other").exists()
