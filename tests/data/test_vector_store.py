"""Building, opening and caching a vector store, and what survives a failure."""

import hashlib
import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from quora_han.core.errors import InputError
from quora_han.core.files import folder_lock
from quora_han.data.vector_files import VectorFile
from quora_han.data.vector_store import build_store, cached_store, is_store, open_store

STORE_FILES = ["manifest.json", "tokens.json", "vectors.npy"]


@pytest.fixture
def source(tmp_path):
    path = tmp_path / "words.txt"
    path.write_bytes(b'NULL 1 2\nUNK 3 4\n"a" \\ 5 6\nUNK 7 8\ncaf\xe9 9 10\n')
    return VectorFile(path)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "store"


def vector_of(store, token):
    found = store.lookup([token])
    return found.matrix[found.rows[0]].tolist()


def test_layout(source, out):
    assert not is_store(out)
    store = build_store(source, out)
    assert is_store(out) and (store.path, store.name) == (out, "words")
    assert sorted(path.name for path in out.iterdir()) == STORE_FILES
    tokens = json.loads((out / "tokens.json").read_text())
    assert tokens == [None, None, "NULL", "UNK", '"a" \\', "caf\\xe9"]
    matrix = np.load(out / "vectors.npy", mmap_mode="r")
    assert matrix[[0, 2, 3, 4, 5]].tolist() == [[0, 0], [1, 2], [3, 4], [5, 6], [9, 10]]
    gaussian = np.random.RandomState(2016).normal(5.5, np.arange(1, 11).std(), 2)
    np.testing.assert_allclose(matrix[1], gaussian, rtol=1e-6)
    manifest = json.loads((out / "manifest.json").read_text())
    assert [manifest[key] for key in ("format_version", "rows", "dim")] == [1, 6, 2]
    digest = hashlib.sha256((out / "vectors.npy").read_bytes()).hexdigest()
    assert manifest["checksum"] == f"sha256:{digest}"
    assert store.lookup(["UNK", "absent", "NULL"]).rows.tolist() == [3, -1, 2]
    assert len(store.lookup([]).rows) == len(source.lookup([]).rows) == 0


def test_store_and_partial_read_agree_bit_for_bit(source, out):
    vectors = np.random.default_rng(0).normal(0.5, 2, (14_000, 20))
    vectors[10_000:] += 100  # UNK must not see these.
    source.path.write_text(
        "".join(
            f"w{row % 13_000} {' '.join(map('{:.5g}'.format, vector))}\n"
            for row, vector in enumerate(vectors.tolist())
        )
    )
    rows = list(range(12_999, 0, -7))
    tokens = [f"w{row}" for row in rows]
    mapped, streamed = build_store(source, out).lookup(tokens), source.lookup(tokens)
    assert isinstance(mapped.matrix, np.memmap) and len(streamed.matrix) == len(tokens)
    assert mapped.matrix[mapped.rows].tobytes() == streamed.matrix[streamed.rows].tobytes()
    np.testing.assert_allclose(mapped.matrix[mapped.rows], vectors[rows], rtol=1e-4)
    assert mapped.unk.tobytes() == streamed.unk.tobytes()
    assert np.abs(mapped.unk).max() < 10


def test_a_failed_rebuild_leaves_the_old_store(source, out):
    build_store(source, out)
    source.path.write_text("UNK 0 0\nb 1 nan\n")
    with pytest.raises(InputError, match="line 2"):
        build_store(source, out)
    assert vector_of(open_store(out), "UNK") == [3, 4]
    assert sorted(path.name for path in out.iterdir()) == STORE_FILES


def test_an_open_store_survives_a_rebuild(source, out):
    old = build_store(source, out)
    source.path.write_text("UNK 0 1 2\n")
    assert vector_of(build_store(source, out), "UNK") == [0, 1, 2]
    assert vector_of(old, "UNK") == [3, 4]


@pytest.mark.parametrize("name", STORE_FILES)
def test_a_half_replaced_store_is_never_opened(source, out, monkeypatch, name):
    build_store(source, out)
    replace = Path.replace

    def interrupted(path, target):
        if target.name == name:
            raise KeyboardInterrupt
        return replace(path, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", interrupted)
        build_store(source, out)
    (out / ".partial-0123abcd-vectors.npy").write_bytes(b"left by a kill")
    with pytest.raises(InputError, match="not a finished vector store"):
        open_store(out)
    assert vector_of(build_store(source, out), "UNK") == [3, 4]
    assert sorted(path.name for path in out.iterdir()) == STORE_FILES


@pytest.mark.parametrize("name", ["notes.txt", *STORE_FILES])
def test_a_foreign_folder_is_left_alone(source, out, name):
    out.mkdir()
    (out / name).write_text("{}")
    with pytest.raises(InputError, match=f"not a vector store.*{name}"):
        build_store(source, out)
    assert [path.read_text() for path in out.iterdir()] == ["{}"]


def test_a_second_builder_is_refused(source, out):
    with folder_lock(out), pytest.raises(InputError, match="another command"):
        build_store(source, out)


@pytest.mark.parametrize(
    "name, old, new, message",
    [
        ("manifest.json", b'"format_version": 1', b'"format_version": 2', "format_version 2"),
        ("manifest.json", b'"rows": 6', b'"rows": 5', "damaged"),
        ("manifest.json", b'"dim"', b'"width"', "lacks 'dim'"),
        ("tokens.json", b'"NULL", ', b"", "tokens.json has .* bytes"),
        ("tokens.json", b'"NULL", ', b"        ", "a token for each row"),
        ("tokens.json", b'"NULL"', b"[1, 2]", "then text"),
        ("tokens.json", b"]", b",", "damaged"),
        ("vectors.npy", np.float32(10).tobytes(), b"", "vectors.npy has .* bytes"),
        ("vectors.npy", b"'<f4'", b"'|O' ", "damaged"),  # Objects would be unpickled.
    ],
)
def test_a_damaged_or_newer_store_is_refused(source, out, name, old, new, message):
    build_store(source, out)
    (out / name).write_bytes((out / name).read_bytes().replace(old, new))
    with pytest.raises(InputError, match=message):
        open_store(out).lookup(["UNK"])


def test_the_cache_is_reused_until_the_source_changes(source, out, monkeypatch):
    monkeypatch.setenv("QUORA_HAN_CACHE", str(out))
    with ThreadPoolExecutor(3) as pool:
        folders = {store.path for store in pool.map(cached_store, [source] * 3)}
    (folder,) = folders
    built = (folder / "vectors.npy").stat().st_ino
    assert (cached_store(source).path / "vectors.npy").stat().st_ino == built

    source.path.write_bytes(source.path.read_bytes().replace(b"3 4", b"4 3"))
    os.utime(source.path, (1, 1))
    assert vector_of(cached_store(source), "UNK") == [4, 3]
    (folder / "vectors.npy").unlink()
    assert vector_of(cached_store(source), "UNK") == [4, 3]
    assert list(out.glob("*/*")) == [folder]


def test_the_cache_is_the_users_unless_the_folder_has_its_own(source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("QUORA_HAN_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "caches"))
    store = cached_store(source).path
    assert store.parent == tmp_path / "caches/quora-han/vectors"
    (tmp_path / "caches/quora-han").rename(tmp_path / ".cache")
    assert cached_store(source).path.samefile(tmp_path / ".cache/vectors" / store.name)
