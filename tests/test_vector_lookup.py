"""From vector sets to the matrix that a member trains on."""

import zipfile

import numpy as np
import pytest

from quora_han import InputError, Settings
from quora_han.pipeline.sources import choose_sources
from quora_han.vectors.lookup import VectorRecipe, WordVectors, spellings, vocabulary_vectors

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
    members, sources = choose_sources({"m": Settings(**overrides)}, [], folder)
    recipe = VectorRecipe.of(members["m"])
    tokens = spellings(VOCABULARY, recipe.case_fallback)
    sets = {name: WordVectors(source, tokens) for name, source in sources.items()}
    return *vocabulary_vectors(VOCABULARY, recipe, sets), sets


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
    assert looked_up(folder, vectors=["auto", "mine?"], vector_weights=[0.7, 0.3])[0][
        1
    ].tolist() == [1, 2]
    with pytest.raises(InputError, match="no mine vectors"):
        looked_up(folder, vectors=["mine"])
