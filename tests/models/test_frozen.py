"""The frozen encoder, the preset `quick`, and word vectors that come from the encoder."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from conftest import ROOT, TINY, read_result_table, run_command, write_task
from sklearn.linear_model import LogisticRegression

import quora_han
from quora_han.core.errors import InputError
from quora_han.core.sample import SAMPLE
from quora_han.core.settings import MINILM
from quora_han.data.language import is_foreign
from quora_han.kaggle.datasets import encoder_upload
from quora_han.models import encoder_cache
from quora_han.models.dense_layer import PrincipalComponents, suitable_c
from quora_han.models.encoder_cache import TrainingEncoder
from quora_han.models.encoder_sources import (
    description_of,
    frozen_files,
    open_network,
    pinned_encoder,
)
from quora_han.models.linear_fit import LinearProblem
from quora_han.models.sentence_encoder import EncoderChoice, SentenceEncoder
from quora_han.tasks.binary import Binary
from quora_han.tasks.multiclass import Multiclass

QUESTIONS = pd.read_csv(SAMPLE / "train.csv")
TEXTS = pd.read_csv(SAMPLE / "test.csv").question_text[:12].tolist()
TICKETS = pd.DataFrame(
    {"body": QUESTIONS.question_text, "tone": QUESTIONS.target.map({0: "fine", 1: "rude"})}
)[:150]
QUICK = quora_han.load_settings("quick", folds=2)


def opened(name=MINILM, revision=""):
    choice = pinned_encoder(EncoderChoice(str(name), revision))
    return SentenceEncoder(frozen_files(choice), open_network)


@pytest.fixture(scope="module")
def minilm():
    return opened()


@pytest.fixture(scope="module")
def quick_run(tmp_path_factory):
    return quora_han.train(TICKETS, tmp_path_factory.mktemp("quick") / "run")


@pytest.mark.slow
def test_an_encoding_does_not_depend_on_its_batch(minilm):
    texts = [*TEXTS, "", "word " * 300]
    alone = np.concatenate([minilm.encode([text]) for text in texts])
    np.testing.assert_allclose(minilm.encode(texts), alone, atol=1e-6)
    np.testing.assert_allclose(np.linalg.norm(alone, axis=1), 1, atol=1e-5)


@pytest.mark.slow
def test_a_long_text_is_read_to_its_end(minilm):
    opening = "The meeting went on and on. " * 60
    assert [len(window) for window in minilm.windows(opening)] == [212, 212]
    endings = ["He scored a goal in the final. " * 30, "She baked a cake with apples. " * 30]
    texts = minilm.encode([opening + ending for ending in endings])
    topics = minilm.encode(["He scored a goal.", "She baked a cake."])
    likeness = texts @ topics.T
    assert likeness[0, 0] > likeness[1, 0] + 0.1 and likeness[1, 1] > likeness[0, 1] + 0.1


@pytest.mark.slow
def test_onnx_runtime_and_pytorch_agree(minilm, tiny_encoder):
    original = opened(revision="main")
    assert "model.safetensors" in original.files and original.description == minilm.description
    texts = [*TEXTS, "Où est 東京?", "word " * 300]
    np.testing.assert_allclose(original.encode(texts), minilm.encode(texts), atol=1e-4)


@pytest.mark.parametrize(
    ("name", "files", "expected"),
    [
        ("bert-base", {}, ("mean", "", 510)),
        ("intfloat/e5-small-v2", {}, ("mean", "query: ", 510)),
        (
            "mine",
            {"config.json": {"_name_or_path": "tmp/multilingual-e5-base"}},
            ("mean", "query: ", 510),
        ),
        ("bge", {"1_Pooling/config.json": {"pooling_mode_cls_token": True}}, ("cls", "", 510)),
        ("mine", {"1_Pooling.config": {"pooling_mode": "max"}}, ("max", "", 510)),
        ("mine", {"sentence_bert_config.json": {"max_seq_length": 128}}, ("mean", "", 128)),
        (
            "mine",
            {"config_sentence_transformers.json": {"prompts": {"Classification": "class: "}}},
            ("mean", "class: ", 510),
        ),
    ],
)
def test_an_encoder_is_read_as_it_was_trained(tmp_path, name, files, expected):
    (tmp_path / "1_Pooling").mkdir()
    for file, content in files.items():
        (tmp_path / file).write_text(json.dumps(content))
    assert tuple(description_of(name, tmp_path, 510).values()) == expected


@pytest.mark.slow
def test_any_encoder_keeps_its_pooling_and_prefix_in_a_run_an_export_and_an_upload(
    tmp_path, tiny_encoder
):
    from quora_han.models.transformer_torch import torch, transformers

    folder = Path(shutil.copytree(tiny_encoder, tmp_path / "e5-tiny"))
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text('{"pooling_mode_cls_token": true}')
    tokens = transformers.AutoTokenizer.from_pretrained(folder)("query: " + TEXTS[0])
    states = transformers.AutoModel.from_pretrained(folder)(torch.tensor([tokens.input_ids]))[0]
    first = torch.nn.functional.normalize(states[:, 0]).detach()
    np.testing.assert_allclose(opened(folder).encode(TEXTS[:1]), first, atol=1e-5)
    assert "1_Pooling.config" in encoder_upload(str(folder), "").files

    run = quora_han.train(TICKETS, tmp_path / "run", QUICK.with_shared({"encoder": str(folder)}))
    shutil.rmtree(folder)
    model = quora_han.load_model(quora_han.export_model(run, tmp_path / "model"))
    np.testing.assert_allclose(model.predict_proba(TEXTS), run.predict_proba(TEXTS), atol=1e-3)


@pytest.mark.slow
def test_each_text_is_encoded_once_and_a_damaged_cache_costs_only_time(minilm, tmp_path, capsys):
    def encode(texts):
        return TrainingEncoder(EncoderChoice("a", "b"), minilm.files, tmp_path).encode(texts)

    first = encode(TEXTS[:3] * 2)
    assert np.array_equal(encode(TEXTS[:4])[:3], first[:3])
    logged = capsys.readouterr().err
    assert "encoding 3 texts; 0 more" in logged and "encoding 1 text; 3 more" in logged
    [file] = tmp_path.iterdir()
    assert TEXTS[0].encode() not in file.read_bytes()
    file.write_bytes(b"damaged" * 100)
    np.testing.assert_allclose(encode(TEXTS[:3]), first[:3], atol=1e-6)
    assert "encodings are not cached" in capsys.readouterr().err


@pytest.mark.parametrize("classes", [2, 4])
def test_the_layer_is_scikit_learns_logistic_regression(classes):
    random = np.random.default_rng(0)
    labels = random.integers(classes, size=300)
    points = (random.normal(size=(300, 8)) + np.eye(8)[labels] + 3).astype(np.float32)
    weights = random.uniform(size=(300, 1))
    weights /= weights.mean()
    task = Binary() if classes == 2 else Multiclass(tuple("abcd"))
    targets = labels[:, None] if classes == 2 else np.eye(4)[labels]
    components = PrincipalComponents(points, np.arange(300), weights)
    problem = LinearProblem(components, task, targets, weights, 1, c=2)
    layer = components.on_matrix(problem.solve(1e-9, iter([True] * 50 + [False]).__next__))
    ours = task.by_class(task.probabilities(points @ layer[:-1] + layer[-1]))
    columns = components.matrix[:, :-1]
    peer = LogisticRegression(C=2, tol=1e-8).fit(columns, labels, weights[:, 0])
    np.testing.assert_allclose(ours, peer.predict_proba(columns), atol=1e-3)


def test_the_penalty_follows_the_noise():
    random = np.random.default_rng(0)
    points = random.normal(size=(400, 32)).astype(np.float32)
    ones = np.ones((400, 1))
    components = PrincipalComponents(points, np.arange(400), ones)
    labels = [points[:, :1] + noise * random.normal(size=(400, 1)) > 0 for noise in (0, 1.5, 100)]
    clean, noisy, chance = (
        suitable_c(components, Binary(), own.astype(int), ones) for own in labels
    )
    assert clean > 3 * noisy > 3 * chance


@pytest.mark.slow
def test_a_dataframe_without_vectors_trains_quick_and_evaluates(quick_run):
    assert list(quick_run.members) == ["frozen", "tfidf"] and quick_run.metrics["score"] > 0.7
    later = pd.DataFrame({"words": QUESTIONS.question_text, "tone": QUESTIONS.target})[150:250]
    later["tone"] = later.tone.map({0: "fine", 1: "rude"})
    found = quora_han.evaluate(quick_run.path, later, text_column="words")
    assert found["rows"] == 100 and found["interval"][0] < found["score"] > 0.6
    assert max(abs(word.effect) for word in quora_han.explain(quick_run, TEXTS[0]).words) > 0


@pytest.mark.slow
def test_a_run_a_blend_and_an_export_hold_the_encoder_once_and_need_no_hub(
    quick_run, tmp_path, command
):
    shutil.copytree(quick_run.path, tmp_path / "copy")
    command(f"blend {quick_run.path} {tmp_path / 'copy'} --out {tmp_path / 'blend'}")
    assert len(list((tmp_path / "blend").rglob("*.onnx"))) == 1
    model = quora_han.export_model(tmp_path / "blend", tmp_path / "model")
    assert 90e6 < model.stat().st_size < 100e6
    (tmp_path / "texts").write_text("\n".join(TEXTS))
    offline = {"HF_HOME": str(tmp_path / "nothing"), "HF_HUB_OFFLINE": "1"}
    for name in ("blend", "model"):
        arguments = ["predict", name, "texts", "--lines", "--out", f"{name}.csv"]
        done = run_command(*arguments, cwd=tmp_path, **offline)
        assert done.returncode == 0, done.stderr
    answers = [read_result_table(tmp_path / f"{name}.csv") for name in ("blend", "model")]
    np.testing.assert_allclose(answers[0].probability, answers[1].probability, atol=1e-3)

    [graph] = (tmp_path / "copy").rglob("*.onnx")
    graph.write_bytes(graph.read_bytes()[:1000])
    with pytest.raises(InputError, match=r"model\.onnx: cut off or changed"):
        quora_han.load_run(tmp_path / "copy").predict(TEXTS)
    quora_han.train(SAMPLE, tmp_path / "copy", quora_han.load_settings("tfidf"), overwrite=True)
    assert not list((tmp_path / "copy").rglob("encoder.*"))


@pytest.mark.slow
def test_the_first_command_needs_no_setting_and_no_heavy_library(tmp_path, monkeypatch):
    TICKETS.to_csv(tmp_path / "tickets.csv", index=False)
    train = ["train", "--input", "tickets.csv", "--out", "run"]
    offline = {"HF_HOME": str(tmp_path / "nothing"), "HF_HUB_OFFLINE": "1"}
    refused = run_command(*train, cwd=tmp_path, **offline)
    assert refused.returncode == 2 and "--preset tfidf" in refused.stderr

    monkeypatch.setenv("QUORA_HAN_CACHE", str(tmp_path / "nothing"))
    done = run_command(*train, cwd=tmp_path, PYTHONPROFILEIMPORTTIME="1")
    assert done.returncode == 0 and (tmp_path / "run/report.html").is_file(), done.stderr[-2000:]
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "onnxruntime" in imported and not imported & {"tensorflow", "keras", "torch"}
    assert {path.name for path in tmp_path.iterdir()} <= {"tickets.csv", "run", "nothing"}

    in_one_process = quora_han.train(tmp_path / "tickets.csv", tmp_path / "again").oof()
    in_workers = quora_han.load_run(tmp_path / "run").oof()
    np.testing.assert_allclose(in_one_process.probability, in_workers.probability, atol=1e-5)


@pytest.mark.slow
def test_resume_keeps_quick_though_vectors_have_come(quick_run, tmp_path):
    shutil.copytree(quick_run.path, tmp_path / "run")
    (tmp_path / "run/metrics.json").unlink()
    vectors = SAMPLE / "embeddings.zip"
    resumed = quora_han.train(TICKETS, tmp_path / "run", vectors=vectors, resume=True)
    assert resumed.oof().equals(quick_run.oof())


@pytest.mark.slow
def test_an_encoder_that_is_too_slow_for_the_budget_is_left_out(tmp_path, monkeypatch):
    monkeypatch.setenv("QUORA_HAN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("quora_han.training.stages.ENCODING_SHARE", 0)
    monkeypatch.setattr(encoder_cache, "CHUNK_CHARS", 100)
    run = quora_han.train(TICKETS, tmp_path / "run", QUICK.with_shared({"time_budget": 1000}))
    assert list(run.members) == ["tfidf"] and "frozen is left out" in run.summary()


@pytest.mark.slow
def test_a_network_without_vectors_takes_the_encoders(tmp_path, capsys):
    folder = write_task(tmp_path / "input", "binary")
    (folder / "embeddings.zip").unlink()
    settings = quora_han.load_settings("standard", **TINY | {"epochs": 6})
    run = quora_han.train(folder, tmp_path / "run", settings)
    logged = capsys.readouterr().err
    assert "(vectors=encoder)" in logged and "the preset quick is faster" in logged
    assert run.settings.vectors == ("encoder",) and run.metrics["oof_average_precision"] > 0.6
    expected = run.table("test.csv").probability[:12]
    alone = [run.predict_proba([text])[0] for text in TEXTS]
    np.testing.assert_allclose(alone, expected, atol=1e-5)
    assert not any(word.unknown for word in quora_han.explain(run, "Qwzx blorfing").words)
    model = quora_han.load_model(quora_han.export_model(run, tmp_path / "model"))
    np.testing.assert_allclose(model.predict_proba(TEXTS), expected, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(("vectors", "is_warned"), [("auto", True), ("encoder", False)])
def test_an_estimator_warns_of_the_samples_vectors_only_if_it_reads_them(
    vectors, is_warned, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    model = quora_han.HANClassifier(settings=TINY | {"vectors": vectors})
    model.fit(TICKETS.body, TICKETS.tone)
    assert ("the sample's vectors" in capsys.readouterr().err) == is_warned
    record = json.loads(model.files_["run.json"])
    assert bool(record["vectors"]) == is_warned


def test_quoras_files_still_ask_for_the_contests_vectors(sample_copy, tmp_path, command):
    (sample_copy / "embeddings.zip").unlink()
    for options in ("--preset standard", "--require-test"):  # `make submit` passes the second.
        with pytest.raises(InputError, match="no glove vectors"):
            command(f"train --input {sample_copy} --out {tmp_path / 'run'} {options}")


@pytest.mark.slow
def test_quick_exports_to_the_light_install(quick_run, tmp_path):
    def run(*command, **options):
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, **options)
        assert done.returncode == 0, done.stderr
        return done.stdout

    quora_han.export_model(quick_run, tmp_path / "model")
    run(sys.executable, "-m", "uv", "venv", "--python", sys.executable, "light")
    install = sys.executable, "-m", "uv", "pip", "install", "--python", "light/bin/python"
    run(*install, "--requirement", ROOT / "requirements-serve.txt")
    run(*install, "--no-deps", "tokenizers", ROOT)
    table = run("light/bin/quora-han", "predict", "model", "-", "--lines", input="\n".join(TEXTS))
    found = [float(row.split(",")[1]) for row in table.splitlines()[1:]]
    np.testing.assert_allclose(found, quick_run.predict_proba(TEXTS), atol=1e-3)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Where is my card? It has not come.", False),
        ("acid absorption, abatement of pollution, la paz hotel", False),
        ("Die Karte ist noch nicht da, und ich warte.", True),
        ("La carte n'est pas arrivée et je veux une autre.", True),
        ("Моя карта ещё не пришла", True),
        ("我的卡还没有到", True),
        ("Thẻ của tôi chưa đến", True),
    ],
)
def test_other_languages_are_noticed(text, expected):
    assert is_foreign([text]) == expected


@pytest.mark.slow
@pytest.mark.slowest
def test_another_language_gets_the_setting_for_its_encoder(tmp_path, capsys):
    table = pd.DataFrame(
        {"text": [f"Das ist nicht gut {at}" for at in range(8)], "label": [0, 1] * 4}
    )
    quora_han.train(table, tmp_path / "run", QUICK)
    assert "--set encoder=sentence-transformers/paraphrase-multilingual" in capsys.readouterr().err
