"""An exported model's file, opened without its run, its vectors or the training libraries."""

import io
import json
import pickle
import shutil
import socket
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import requests
from conftest import ROOT, run_python

import quora_han
from quora_han import InputError
from quora_han.core.sample import SAMPLE

FIXTURES = ROOT / "tests/fixtures/exported-1"
MODEL = FIXTURES / "binary.model"
TEXTS = pd.read_csv(SAMPLE / "test.csv").question_text.tolist()
RECORDED = json.loads((FIXTURES / "answers.json").read_text())


@pytest.fixture(scope="module")
def model():
    return quora_han.load_model(MODEL)


def with_part(out, name, content):
    """Copy the model to `out`, with the part `name` passed through the function `content`."""
    with zipfile.ZipFile(MODEL) as old, zipfile.ZipFile(out, "w") as new:
        for part in old.namelist():
            new.writestr(part, content(old.read(part)) if part == name else old.read(part))
    return out


@pytest.mark.parametrize(
    "name",
    ["binary", "multiclass", "multilabel", pytest.param("transformer", marks=pytest.mark.slow)],
)
def test_a_file_of_version_1_answers_as_it_did(request, name):
    if name == "transformer":
        request.getfixturevalue("tiny_encoder")  # It is skipped without the extra.
    model = quora_han.load_model(FIXTURES / f"{name}.model")
    recorded = RECORDED[name]
    assert model.classes == recorded["classes"]
    assert model.predict(TEXTS[:20]).tolist() == recorded["predictions"]
    found = model.predict_proba(TEXTS[:20])
    np.testing.assert_allclose(found, recorded["probabilities"], atol=1e-5)


def test_it_imports_no_heavy_library():
    code = """
        import sys, quora_han
        quora_han.load_model(sys.argv[1]).predict(["Why?"])
        print(*sys.modules)
    """
    heavy = {"tensorflow", "keras", "pandas", "sklearn", "scipy", "torch", "onnx", "pyarrow"}
    assert not heavy & set(run_python(code, MODEL).split())


def test_threads_share_it_and_a_fork_in_their_midst_answers_alike():
    code = """
        import multiprocessing, sys, threading, quora_han
        model, texts = quora_han.load_model(sys.argv[1]), sys.argv[2:] * 3
        expected, done = model.predict_proba(texts), threading.Event()
        def is_alike(_=None):
            return bool((model.predict_proba(texts) == expected).all())
        def busy():
            while not done.is_set():
                verdicts.append(is_alike())
        verdicts, threads = [], [threading.Thread(target=busy) for _ in range(2)]
        for thread in threads:
            thread.start()
        for _ in range(5):
            with multiprocessing.get_context("fork").Pool(1) as pool:
                verdicts += pool.map_async(is_alike, [0]).get(60)
        done.set()
        print(len(verdicts) > 5 and all(verdicts))
    """
    assert run_python(code, MODEL, *TEXTS) == "True\n"


def test_it_pickles_as_its_path(model):
    assert (pickle.loads(pickle.dumps(model)).predict(TEXTS) == model.predict(TEXTS)).all()


def test_a_pickle_from_an_earlier_release_finds_its_loader(model):
    stored = f"cquora_han.serving.model\nload_model\n(V{MODEL}\ntR.".encode("raw_unicode_escape")
    assert repr(pickle.loads(stored)) == repr(model)


def test_damage_anywhere_is_named_or_harmless(tmp_path, model):
    content = MODEL.read_bytes()
    path = tmp_path / "damaged"
    expected = model.predict_proba(TEXTS)
    random = np.random.default_rng(0)
    refused = 0
    places = [*random.integers(len(content), size=20), *(-random.integers(1, 1500, size=20))]
    flipped = [content[:at] + bytes([content[at] ^ 16]) + content[at:][1:] for at in places]
    for damaged in (b"", b"qid,text\n", content[:-1], content[:5000], *flipped):
        path.write_bytes(damaged)
        try:
            assert (quora_han.load_model(path).predict_proba(TEXTS) == expected).all()
        except InputError as error:
            assert str(error).startswith(f"{path}: damaged")
            refused += 1
    assert refused > 20


def test_a_newer_file_a_folder_and_no_file_are_refused_by_name(tmp_path):
    newer = with_part(tmp_path / "newer", "model.json", lambda _: '{"format_version": 3}')
    causes = {newer: "format_version 3 is newer", tmp_path: "a folder", "none": "no such file"}
    for path, cause in causes.items():
        with pytest.raises(InputError, match=f"{path}: {cause}"):
            quora_han.load_model(path)


def test_a_pickle_in_it_is_never_executed(tmp_path):
    class Trap:
        def __reduce__(self):
            return Path.touch, (tmp_path / "sprung",)

    trap = io.BytesIO()
    np.save(trap, np.array([Trap()], object))
    with pytest.raises(InputError, match="damaged"):
        quora_han.load_model(
            with_part(tmp_path / "model", "vectors/0/vectors.npy", lambda _: trap.getvalue())
        )
    assert not (tmp_path / "sprung").exists()


def test_a_graph_cannot_take_its_weights_from_another_file(tmp_path, monkeypatch):
    import onnx

    def pointing_outside(content):
        graph = onnx.load_from_string(content)
        onnx.save(graph, tmp_path / "graph", save_as_external_data=True, location="private")
        return (tmp_path / "graph").read_bytes()

    path = with_part(tmp_path / "model", "members/flat/networks.onnx", pointing_outside)
    monkeypatch.chdir(tmp_path)
    assert (tmp_path / "private").stat().st_size
    with pytest.raises(InputError, match="damaged"):
        quora_han.load_model(path)


@pytest.mark.parametrize(
    "texts", ["one string", [None], pd.DataFrame({"a": ["b"]})], ids=["string", "None", "table"]
)
def test_what_is_not_a_list_of_texts_is_refused(model, texts):
    with pytest.raises(InputError):
        model.predict_proba(texts)


def test_the_example_serves_it_on_loopback(model):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    web = requests.Session()
    web.trust_env = False
    with subprocess.Popen([sys.executable, ROOT / "examples/serve.py", MODEL, str(port)]) as server:
        try:
            while server.poll() is None and socket.socket().connect_ex(("127.0.0.1", port)):
                time.sleep(0.1)
            answer = web.post(url, json={"texts": TEXTS}).json()
            assert answer["probabilities"] == model.predict_proba(TEXTS).tolist()
            assert answer["predictions"] == model.predict(TEXTS).tolist()
            assert "words" not in answer
            too_many = {"texts": ["a"] * 21, "explain": True}
            for wrong in ([], {"texts": "one"}, {"texts": [1]}, too_many):
                assert web.post(url, json=wrong).status_code == 400
        finally:
            server.terminate()


@pytest.mark.slow
def test_the_light_install_predicts_with_the_run_and_the_vectors_gone(
    tmp_path, sample_copy, monkeypatch
):
    monkeypatch.setenv("QUORA_HAN_CACHE", str(tmp_path / "cache"))

    def run(*command, **options):
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, **options)
        assert done.returncode == 0, done.stderr
        return done.stdout

    full = sys.executable, "-m", "quora_han"
    brief = "--set=folds=2", "--set=epochs=2", "--no-report", "--workers=1"
    run(*full, "train", "--input", sample_copy, "--out", "run", *brief)
    run(*full, "export", "run", "--out", "model")
    expected = pd.read_csv(tmp_path / "run/test.csv")
    for gone in ("run", "input", "cache"):
        shutil.rmtree(tmp_path / gone)

    run(sys.executable, "-m", "uv", "venv", "--python", sys.executable, "light")
    install = sys.executable, "-m", "uv", "pip", "install", "--python", "light/bin/python"
    oldest = "--resolution=lowest-direct", "--only-binary=:all:"  # Other tests have the newest.
    run(*install, *oldest, "--requirement", ROOT / "requirements-serve.txt")
    run(*install, "--no-deps", ROOT)
    installed = {path.name for path in tmp_path.glob("light/lib/*/site-packages/*")}
    assert "quora_han" in installed and not installed & {"pandas", "scipy", "tensorflow"}

    table = run(
        "light/bin/quora-han", "predict", "model", "-", input=(SAMPLE / "test.csv").read_text()
    )
    np.testing.assert_allclose(
        pd.read_csv(io.StringIO(table)).probability, expected.probability, atol=0.005
    )
    explained = run("light/bin/quora-han", "explain", "model", "Why so rude?", "--html", "map.html")
    assert "rude" in explained and "rude" in (tmp_path / "map.html").read_text()
    done = subprocess.run(
        ["light/bin/quora-han", "train", "--sample", "--out", "run"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1 and "pip install ." in done.stderr


def test_serving_needs_nothing_that_windows_lacks(tmp_path):
    model = next((ROOT / "tests/fixtures/exported-1").glob("*.model"))
    program = """
        import ctypes, os, signal, sys
        import numpy, onnxruntime, pandas, pyarrow  # They look at the platform for themselves.

        sys.modules.update(dict.fromkeys(["fcntl", "resource", "termios", "pwd", "grp", "pty"]))
        del os.pread, os.sysconf, os.sched_getaffinity, signal.pthread_sigmask, signal.SIGKILL
        import quora_han
        from quora_han.cli.main import main

        print(len(quora_han.load_model(sys.argv[1]).predict_proba(["Why?", "How?"])))
        ctypes.CDLL = lambda name: "/" in name  # As on Windows, where None is a TypeError.
        sys.argv = ["quora-han", "predict", *sys.argv[1:], "--out", "out.csv"]
        main()
    """
    out = run_python(program, model, SAMPLE / "test.csv", cwd=tmp_path)
    assert out == "2\nout.csv: 100 rows\n"
