"""Reading vector files in every accepted form, and refusing faulty ones by file and line."""

import bz2
import gzip
import io
import pickle
import tracemalloc
import zipfile
from contextlib import suppress
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from quora_han.core.errors import InputError
from quora_han.data.vector_files import VectorFile, vector_files_in
from quora_han.data.vector_formats import FEW_NUMBERS, TEXT_PADDING, parse_decimals, space_offsets
from quora_han.data.vector_sets import locate_vector_file

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=100)

CLEAN = "the 0.5 -0.25 1.5\ncafé 1e-05 2 -3.125\n, 0.1 0.2 12.3\n".encode()
EXPECTED = {"the": [0.5, -0.25, 1.5], "café": [1e-5, 2, -3.125], ",": [0.1, 0.2, 12.3]}
MEMBERS = {
    "glove": "glove.840B.300d/glove.840B.300d.txt",
    "paragram": "paragram_300_sl999/paragram_300_sl999.txt",
    "fasttext": "wiki-news-300d-1M/wiki-news-300d-1M.vec",
    "word2vec": "GoogleNews-vectors-negative300/GoogleNews-vectors-negative300.bin",
}


def as_binary(vectors, between=b""):
    """The vectors in word2vec's format, with `between` after each record."""
    dim = len(next(iter(vectors.values())))
    records = (f"{token} ".encode() + np.float32(row).tobytes() for token, row in vectors.items())
    return f"{len(vectors)} {dim}\n".encode() + b"".join(record + between for record in records)


def saved(folder, content, name="v.txt"):
    (folder / name).write_bytes(content)
    return VectorFile(folder / name)


def assert_holds(file, vectors):
    """Both a full read and a look-up give exactly these vectors."""
    expected = np.float32(list(vectors.values()))
    blocks = list(file.blocks())
    assert [token for block in blocks for token in block.tokens] == list(vectors)
    assert np.concatenate([block.vectors for block in blocks]).tobytes() == expected.tobytes()
    found = file.lookup(["absent", *vectors])
    assert found.rows[0] == -1 and found.rows.dtype == np.int32
    assert found.matrix[found.rows[1:]].tobytes() == expected.tobytes()


SAME_AS_CLEAN = {
    "clean.txt": CLEAN,
    "packed.vec.bz2": bz2.compress(b"3 3\n" + CLEAN),
    "packed.bin.bz2": bz2.compress(as_binary(EXPECTED)),
    "header.vec": b"3 3\n" + CLEAN,
    "mark.vec": b"\xef\xbb\xbf3 3\r\n" + CLEAN,
    "mark.txt": b"\xef\xbb\xbf" + CLEAN,
    "crlf.txt": CLEAN.replace(b"\n", b"\r\n"),
    "cr.txt": CLEAN.replace(b"\n", b"\r"),
    "trailing.txt": CLEAN.replace(b"\n", b"  \r\n"),
    "blank.txt": b"\n" + CLEAN.replace(b"\n", b"\n\n"),
    "unended.txt": CLEAN.rstrip(),
    "tabs.txt": CLEAN.replace(b" ", b"\t"),
    "aligned.txt": CLEAN.replace(b" ", b"   "),
    "packed.vec.gz": gzip.compress(CLEAN),
    "tight.bin": as_binary(EXPECTED),
    "lines.bin": as_binary(EXPECTED, b"\n"),
    "packed.bin.gz": gzip.compress(as_binary(EXPECTED)),
}


@pytest.mark.parametrize("name", SAME_AS_CLEAN)
def test_saved_forms_read_as_the_clean_file(tmp_path, name):
    assert_holds(saved(tmp_path, SAME_AS_CLEAN[name], name), EXPECTED)


def test_odd_tokens_keep_their_own_vectors(tmp_path):
    tokens = [". . .", ".", "at a@b.com", "a\xa0b", "\xa0", " ", "\x85", "route 66", "0.5", "nan"]
    vectors = {token: [row, 0.5] for row, token in enumerate([*tokens, "Web 2.0"])}
    text = "".join(f"{token} {row} 0.5\n" for token, (row, _) in vectors.items())
    assert_holds(saved(tmp_path, text.encode()), vectors)


def test_invalid_bytes_do_not_become_another_word(tmp_path):
    assert_holds(saved(tmp_path, b"caf\xe9 1 2\ncaf 3 4\n"), {"caf\\xe9": [1, 2], "caf": [3, 4]})


def test_width_one_is_told_from_a_header(tmp_path):
    assert_holds(saved(tmp_path, b"7 3\na 2\n"), {"7": [3], "a": [2]})
    assert_holds(saved(tmp_path, b"1 1\na 2\n"), {"a": [2]})


FAULTS = {
    "line 4: found 2 numbers, expected 3": CLEAN + b"a 1 2\n" + CLEAN,
    "line 1: found 2 numbers, expected 3": b"a 0.1 0.2\nb 0.1 0.2 0.3\n",
    "line 4: found 0 numbers": CLEAN + b"a",
    "line 3: found 2 numbers": CLEAN[:-6],
    "line 4: found 6 numbers": CLEAN + b"a 0.1 0.2 0.3b 0.4 0.5 0.6\n",
    "line 4: found 3 numbers.*one space": CLEAN + b"a 0.1  0.2 0.3\n",
    "line 5: found 'nan'": CLEAN + b"\na 1 nan 3\n",
    "line 1: found 'NaN'": b"a NaN 2 3\n",
    "line 4: found '-inf'": CLEAN + b"a 1 2 -inf\n",
    "line 4: found '1e39'": CLEAN + b"a 1 2 1e39\n",
    "line 4: found '0.1x'": CLEAN + b"a 1 0.1x 3\n",
    "line 4: found '-'": CLEAN + b"a 1 2 -",
    "line 4: the file ends after 3 vectors, but its header says 4": b"4 3\n" + CLEAN,
    "line 2: found 3 numbers, expected 4": b"3 4\n" + CLEAN,
    "line 1: no vectors found": b"",
    "line 1: no vectors": b"3 300\n",
    "no vectors found.*UTF-8": CLEAN.decode().encode("utf-16"),
    "no vectors.*parted by spaces": b"a 0,1 0,2\n",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\nsize 12\n",
}
BINARY_FAULTS = {
    "vector 3: the file is truncated": as_binary(EXPECTED)[:-1],
    "vector 2: the file ends after 2 vectors": as_binary(EXPECTED)[:-14],
    "vector 2: holds a NaN": as_binary({"a": [1], "b": [np.nan]}),
    "line 1: expected word2vec's header": CLEAN,
    "line 1: expected.*width below": b"1 999999999\n",
    "vector 1: the record passes the limit": b"1 3\n" + b"x" * 3_000_000,
}


@pytest.mark.parametrize("message", FAULTS | BINARY_FAULTS)
def test_faults_name_file_line_and_cause(tmp_path, message):
    name = "v.txt" if message in FAULTS else "v.bin"
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        saved(tmp_path, (FAULTS | BINARY_FAULTS)[message], name).lookup(["a"])


def test_a_partial_read_checks_the_lines_it_uses_and_the_last(tmp_path):
    filler = b"".join(b"w%d 0.1 0.2\n" % row for row in range(10_000))
    file = saved(tmp_path, filler + b"bad 0.1\n. . 1 2\n. 3 4\n. 5 6\n")
    found = file.lookup([".", ". ."])
    assert found.matrix[found.rows].tolist() == [[3, 4], [1, 2]]
    with pytest.raises(InputError, match="line 10001: found 1 numbers"):
        file.lookup(["bad"])
    with pytest.raises(InputError, match="line 10001: found 1 numbers"):
        saved(tmp_path, filler + b"cut 0.").lookup(["w1"])


def test_an_endless_line_is_refused_in_bounded_memory(tmp_path):
    file = saved(tmp_path, CLEAN + b"1 " * 20_000_000)
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match="line 4: the line passes the limit"):
            file.lookup(["the"])
        assert tracemalloc.get_traced_memory()[1] < 25_000_000
    finally:
        tracemalloc.stop()


def competition_zip(folder, names):
    with zipfile.ZipFile(folder / "embeddings.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("paragram_300_sl999/README.txt", "Read me.")
        for name in names:
            archive.writestr(MEMBERS[name], as_binary(EXPECTED) if name == "word2vec" else CLEAN)
    return folder / "embeddings.zip"


def test_the_four_files_by_name(tmp_path):
    path = competition_zip(tmp_path, MEMBERS)
    assert vector_files_in(tmp_path) == {name: VectorFile(path, MEMBERS[name]) for name in MEMBERS}
    assert locate_vector_file(path).name == "glove"
    for name, member in MEMBERS.items():
        assert locate_vector_file(path, name) == locate_vector_file(path, member)
        assert_holds(locate_vector_file(path, name), EXPECTED)
    with pytest.raises(InputError, match=r"no member matches 'other'.*wiki-news-300d-1M\.vec"):
        locate_vector_file(path, "other")
    assert locate_vector_file(competition_zip(tmp_path, ["fasttext"])).name == "fasttext"


@pytest.mark.parametrize("under", [".", "embeddings"])
def test_unpacked_files_are_found(tmp_path, under):
    (tmp_path / "notes.txt").touch()
    assert vector_files_in(tmp_path) == {}
    with zipfile.ZipFile(competition_zip(tmp_path, MEMBERS)) as archive:
        archive.extractall(tmp_path / under)
    (tmp_path / "embeddings.zip").unlink()
    expected = {name: VectorFile(tmp_path / under / member) for name, member in MEMBERS.items()}
    assert vector_files_in(tmp_path) == expected


def test_plain_absent_and_damaged_sources(tmp_path):
    plain = saved(tmp_path, CLEAN, "my.vectors.txt")
    assert locate_vector_file(plain.path) == plain and plain.name == "my.vectors"
    with pytest.raises(InputError, match="not a zip"):
        locate_vector_file(plain.path, "paragram")
    with pytest.raises(InputError, match="no such file"):
        locate_vector_file(tmp_path / "absent.txt")
    with zipfile.ZipFile(tmp_path / "v.zip", "w") as archive:
        archive.writestr("v.txt", CLEAN)
    whole = (tmp_path / "v.zip").read_bytes()
    for content in (whole[:-30], whole.replace(b"12.3", b"12.4")):
        with pytest.raises(InputError, match="cut off or damaged"):
            locate_vector_file(saved(tmp_path, content, "v.zip").path).lookup(["the"])


NUMBER_LIKE = (
    st.builds(
        "{}{}.{}".format, st.sampled_from(["", "-"]), st.integers(0, 11), st.text("0123456789")
    )
    | st.floats(-1e30, 1e30).map(repr)
    | st.text("0123456789.-+e/:é", max_size=6)
)


@pytest.mark.slow
@settings(seeded, max_examples=200)
@given(st.lists(NUMBER_LIKE, min_size=1, max_size=20), st.sampled_from([1, FEW_NUMBERS + 1]))
def test_decimals_equal_float_bit_for_bit(fields, repeats):
    expected = np.full(len(fields), np.nan, np.float32)
    for at, field in enumerate(fields):
        with suppress(ValueError), np.errstate(over="ignore"):
            expected[at] = float(field)
    text = " ".join(["token", *fields * repeats, ""]).encode() + TEXT_PADDING
    spaces = space_offsets(text)
    assert parse_decimals(text, spaces[:-1], spaces[1:]).tobytes() == expected.tobytes() * repeats


def test_numbers_are_rounded_by_way_of_float64_in_any_form_that_float_reads(tmp_path):
    just_past_halfway = "1.00000005960464477539062500000001"  # Straight to float32, it rounds up.
    assert_holds(saved(tmp_path, f"a {just_past_halfway} -0.0\n".encode()), {"a": [1, -0.0]})
    assert_holds(saved(tmp_path, b"a +1 1_0 .5 5.\n"), {"a": [1, 10, 0.5, 5]})


@seeded
@given(
    tokens=st.lists(st.text("ab.é\xa0 東", min_size=1, max_size=4), min_size=1, unique=True),
    dim=st.integers(1, 6),
    style=st.sampled_from(["{:.5g}", "{:.6f}", "{!r}", "{:e}", "binary"]),
    header=st.booleans(),
    ending=st.sampled_from(["\n", "\r\n", " \n"]),
    chunk_bytes=st.integers(64, 200),
)
def test_what_is_written_is_read(tmp_path_factory, tokens, dim, style, header, ending, chunk_bytes):
    tokens = ["first", "second", *(token for token in tokens if "  " not in token + " ")]
    rows = np.random.default_rng(dim).normal(0, 4, (len(tokens), dim)).tolist()
    if style == "binary":
        vectors = {token.replace(" ", "_"): row for token, row in zip(tokens, rows, strict=True)}
        name, content = "v.bin", as_binary(vectors)
    else:
        fields = {t: list(map(style.format, row)) for t, row in zip(tokens, rows, strict=True)}
        vectors = {token: list(map(float, row)) for token, row in fields.items()}
        lines = [" ".join([token, *fields[token]]) for token in tokens]
        if header:
            lines.insert(0, f"{len(tokens)} {dim}")
        name, content = "v.txt", "".join(line + ending for line in lines).encode()
    # Small chunks cut lines anywhere, and a small sample leaves most lines to the partial read.
    with mock.patch.multiple(
        "quora_han.data.vector_files", VECTOR_CHUNK_BYTES=chunk_bytes, UNK_SAMPLE_VECTORS=1
    ):
        assert_holds(saved(tmp_path_factory.getbasetemp(), content, name), vectors)


@seeded
@given(st.sampled_from(["header.vec", "tight.bin"]), st.integers(0, 60), st.binary(max_size=3))
def test_damage_gives_finite_vectors_or_a_message(tmp_path_factory, name, at, noise):
    content = SAME_AS_CLEAN[name][:at] + noise + SAME_AS_CLEAN[name][at + 2 :]
    with suppress(InputError):
        found = saved(tmp_path_factory.getbasetemp(), content, name).lookup(list(EXPECTED))
        assert np.isfinite(found.matrix).all()


ARRAY = io.BytesIO()
np.save(ARRAY, np.ones((3, 3)))
NOT_VECTORS = {
    "a pickle": ("v.kv", pickle.dumps(EXPECTED)),
    "fastText model. Pass the .vec": ("v.bin", b"\xba\x16\x4f\x2f\x0c\0\0\0"),
    "numpy array, which has no words": ("v.npy", ARRAY.getvalue()),
    "database or tensors": ("v.magnitude", b"SQLite format 3\0"),
    "JSON": ("v.json", b'{"the": [0.5, 1]}'),
    "cut|damaged": ("v.txt.bz2", bz2.compress(CLEAN)[:-9]),
}


@pytest.mark.parametrize("message", NOT_VECTORS)
def test_other_containers_are_named(tmp_path, message):
    name, content = NOT_VECTORS[message]
    with pytest.raises(InputError, match=message):
        saved(tmp_path, content, name).lookup(["the"])
