"""From vector sets to the matrix that a member trains on."""

import zipfile

import numpy as np
import pandas as pd
import pytest

from quora_han import InputError, Settings
from quora_han.core.config import DataShape, resolve_member
from quora_han.data.vector_files import VectorFile, vector_files_in
from quora_han.data.vector_lookup import VectorRecipe, WordVectors, spellings, vocabulary_vectors
from quora_han.data.vector_sets import VectorSets
from quora_han.data.vector_store import build_store

VOCABULARY = ["", "cat", "dog", "PARIS", "4821", "zzz"]


@pytest.fixture
def folder(tmp_path):
    binary = b"1 2\ncat " + np.array([7, 8], "<f4").tobytes()
    with zipfile.ZipFile(tmp_path / "embeddings.zip", "w") as archive:
        archive.writestr("glove.840B.300d/glove.840B.300d.txt", "cat 1 2\nParis 3 4\n1000 5 6\n")
        archive.writestr(
            "paragram_300_sl999/paragram_300_sl999.txt", b"\xff 0 0\ncat 5 6\ndog 7 8\n"
        )
        archive.writestr("wiki-news-300d-1M/wiki-news-300d-1M.vec", "1 3\ncat 1 1 1 \n")
        archive.writestr(
            "GoogleNews-vectors-negative300/GoogleNews-vectors-negative300.bin", binary
        )
    return tmp_path


def looked_up(folder, **overrides):
    """The matrix of `VOCABULARY` under these settings, which words are known, and the sets."""
    vector_sets = VectorSets({}, folder)
    asked = Settings(**overrides)
    recipe = VectorRecipe.of(
        resolve_member("m", asked, DataShape(100), vector_sets.weights_for(asked))
    )
    tokens = spellings(VOCABULARY, recipe.case_fallback)
    sets = {name: WordVectors(vector_sets.open(name), tokens) for name in recipe.names}
    return *vocabulary_vectors(VOCABULARY, recipe, list(sets.values())), sets


def test_a_scaled_mean_gives_each_set_its_weight_whatever_its_scale(tmp_path):
    random = np.random.default_rng(0)
    words = ["cat", *(f"w{number}" for number in range(500))]
    sets = {"loud": random.normal(0, 0.49, (501, 300)), "faint": random.normal(0, 0.11, (501, 300))}
    (tmp_path / "embeddings" / "all").mkdir(parents=True)
    for name, vectors in sets.items():
        pd.DataFrame(vectors, words).to_csv(
            tmp_path / f"embeddings/all/{name}.txt", sep=" ", header=False
        )

    def share_of_faint(merge):
        matrix, _, _ = looked_up(
            tmp_path, vectors=list(sets), vector_weights=[0.7, 0.3], vector_merge=merge
        )
        cat = matrix[1]
        sizes = np.linalg.lstsq(np.c_[sets["loud"][0] / 0.49, sets["faint"][0] / 0.11], cat)[0]
        return sizes[1] / sizes.sum()

    assert share_of_faint("scaled") == pytest.approx(0.3, abs=0.005)
    assert share_of_faint("mean") < 0.1


def test_a_streamed_pass_finds_what_a_store_does(tmp_path, folder):
    # The text is longer than a chunk, and its odd lines lie past those that are always parsed.
    lines = [f"w{number} {number / 7:.5f} -1e-05" for number in range(100_000)]
    lines += [". . . 1 2", "no\u00a0break 3 4", "w99999 5 6", ". 7 8"]
    (tmp_path / "long.txt").write_text("\n".join(lines) + "\n", encoding="utf-8")
    tokens = [*VOCABULARY, "w3", "w50000", "w99999", ".", "no\u00a0break"]
    for file in (VectorFile(tmp_path / "long.txt"), *vector_files_in(folder).values()):
        streamed = WordVectors(file, tokens)
        stored = WordVectors(build_store(file, tmp_path / "store"), tokens)
        assert streamed.row_of.keys() == stored.row_of.keys()
        assert (streamed.take(streamed.found.rows) == stored.take(stored.found.rows)).all()


@pytest.mark.parametrize(
    "content, message",
    [
        ("", "line 1: no vectors found"),
        ("cat 1 2\ndog 3\n", "line 2: found 1 numbers, expected 2"),
        ("cat 1 2\ndog 3 nan\n", "line 2: found 'nan'"),
        ("<html>\n", "line 1: this is an HTML"),
    ],
)
def test_a_streamed_pass_refuses_what_is_not_vectors(tmp_path, content, message):
    (tmp_path / "bad.txt").write_text(content)
    with pytest.raises(InputError, match=rf"bad\.txt, {message}"):
        VectorFile(tmp_path / "bad.txt").lookup(["dog"])


def test_glove_by_default_with_null_for_nothing_and_unk_for_strangers(folder):
    matrix, known, sets = looked_up(folder)
    assert matrix[:2].tolist() == [[0, 0], [1, 2]]
    assert known.tolist() == [True, True, False, False, False, False]
    assert (matrix[2:] == sets["glove"].found.unk).all()


def test_other_cases_and_round_numbers_come_before_unk(folder):
    matrix, known, _ = looked_up(folder, case_fallback=True)
    assert matrix[3:5].tolist() == [[3, 4], [5, 6]] and not known[5]


def test_a_weighted_mean_counts_only_the_sets_that_know_the_word(folder):
    matrix, _, _ = looked_up(folder, vectors=["glove", "paragram"], vector_weights=[3, 1])
    assert matrix[1:3].tolist() == [[2, 3], [7, 8]]


def test_all_four_sets_concatenate(folder):
    names = ["glove", "paragram", "fasttext", "word2vec"]
    matrix, _, _ = looked_up(folder, vectors=names, vector_merge="concat")
    assert matrix[1].tolist() == [1, 2, 5, 6, 1, 1, 1, 7, 8]
    with pytest.raises(InputError, match="vector_merge=concat"):
        looked_up(folder, vectors=names)


def test_a_missing_set_is_an_error_unless_marked_optional(folder):
    matrix, _, _ = looked_up(folder, vectors=["auto", "mine?"], vector_weights=[0.7, 0.3])
    assert matrix[1].tolist() == [1, 2]
    with pytest.raises(InputError, match="no mine vectors"):
        looked_up(folder, vectors=["mine"])
