"""A result is never built from parts that do not belong together."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from conftest import tiny_settings

import quora_han
from quora_han import InputError
from quora_han.core.sample import SAMPLE
from quora_han.data.vector_sets import locate_vector_file
from quora_han.data.vector_store import STORE_UNK_ROW, build_store
from quora_han.training.blending import blend_runs
from quora_han.training.imported import runs_or_predictions

TRAIN, TEST = (pd.read_csv(SAMPLE / f"{name}.csv") for name in ("train", "test"))
LINEAR = tiny_settings(model="linear")


def trained_on(folder, train=TRAIN, test=TEST, settings=LINEAR):
    folder.mkdir()
    train.to_csv(folder / "train.csv", index=False)
    test.to_csv(folder / "test.csv", index=False)
    return quora_han.train(folder, folder / "run", settings)


def edit_json(path, change):
    change(content := json.loads(path.read_text()))
    path.write_text(json.dumps(content))


@pytest.mark.slow
@pytest.mark.parametrize("ids", [{}, {"qid": range(100)}], ids=["no ids", "numbered"])
def test_a_blend_refuses_another_test_file_under_the_same_ids(tmp_path, ids):
    train = TRAIN if ids else TRAIN.drop(columns="qid")
    texts = TEST[["question_text"]]
    a = trained_on(tmp_path / "a", train, texts.assign(**ids))
    b = trained_on(tmp_path / "b", train, texts.replace(texts.iloc[7, 0], "Why?").assign(**ids))
    with pytest.raises(InputError, match="different test files"):
        blend_runs([a, b], tmp_path / "blend")
    assert not (tmp_path / "blend").exists()


def test_the_same_rows_blend_when_cleaned_if_they_have_ids(tmp_path):
    lower = [t.assign(question_text=t.question_text.str.lower()) for t in (TRAIN, TEST)]
    runs = [trained_on(tmp_path / "a"), trained_on(tmp_path / "b", *lower)]
    assert len(blend_runs(runs, tmp_path / "blend").record["inputs"]) == 4


def test_predictions_for_other_test_rows_are_known_by_their_disagreement(tmp_path):
    run = trained_on(tmp_path / "a")
    (theirs := tmp_path / "theirs").mkdir()
    shutil.copy(run.path / "oof.csv", theirs)
    tested = run.table("test.csv")
    shuffled = np.random.default_rng(0).permutation(tested.probability)
    tested.assign(probability=shuffled).to_csv(theirs / "test.csv", index=False)
    with pytest.raises(InputError, match="different test files"):
        blend_runs(runs_or_predictions([run, theirs]), tmp_path / "blend")


def test_rows_in_another_order_without_ids_neither_blend_nor_teach(tmp_path):
    train, test = TRAIN.drop(columns="qid").sort_values("target"), TEST.drop(columns="qid")
    a = trained_on(tmp_path / "a", train, test)
    b = trained_on(tmp_path / "b", train[::-1].sort_values("target", kind="stable"), test)
    assert a.oof().fold.equals(b.oof().fold)
    with pytest.raises(InputError, match="different training files"):
        blend_runs([a, b], tmp_path / "blend")
    with pytest.raises(InputError, match="seen this run's held-out labels"):
        quora_han.train(
            tmp_path / "a", tmp_path / "c", tiny_settings(teach_on_test=True), teacher=b
        )


@pytest.mark.slow
def test_a_blend_remembers_what_the_budget_cut(tmp_path):
    a, b = (quora_han.train(SAMPLE, tmp_path / name, LINEAR) for name in "ab")
    cuts = [{"member": "linear", "seed": 0, "share": 0.4}, {"member": "han", "seed": 0, "share": 0}]
    edit_json(b.path / "plan.json", lambda plan: plan.update(models=cuts))
    first = blend_runs([a, quora_han.load_run(b.path)], tmp_path / "first")
    assert first.metrics["cuts"] == ["linear-2 seed 0 to 40.0% of its steps", "member han"]
    assert blend_runs([first, a], tmp_path / "second").summary().count("cut for time") == 2


@pytest.fixture
def store(tmp_path):
    return build_store(locate_vector_file(SAMPLE / "embeddings.zip"), tmp_path / "store")


def change_row(store, row, value):
    matrix = np.lib.format.open_memmap(store.path / "vectors.npy", "r+")
    matrix[row] = value
    matrix.flush()


@pytest.mark.parametrize("word", [None, "unsampled"])
def test_a_change_to_any_vector_that_was_used_is_refused(tmp_path, tiny_run, store, word):
    record = tiny_run.record["vectors"]["glove"]
    unsampled = min(set(record["used"]["words"].split()) - set(record["witnesses"]))
    change_row(store, store.tokens().index(unsampled) if word else STORE_UNK_ROW, 0.5)
    with pytest.raises(InputError, match="are different"):
        quora_han.load_run(tiny_run.path, [store.path]).predict_proba(["Why?"])
    out = shutil.copytree(tiny_run.path, tmp_path / "run")
    with pytest.raises(InputError, match="vectors changed"):
        quora_han.train(SAMPLE, out, tiny_settings(), vectors=[store.path], resume=True)


def test_a_store_with_nan_neither_trains_nor_predicts(tmp_path, tiny_run, store):
    change_row(store, STORE_UNK_ROW, np.nan)
    with pytest.raises(InputError, match=r"store: a damaged store.*NaN"):
        quora_han.train(SAMPLE, tmp_path / "run", tiny_settings(), vectors=[store.path])
    with pytest.raises(InputError, match="NaN"):
        quora_han.load_run(tiny_run.path, [store.path]).predict_proba(["Why?"])


def test_vectors_that_know_no_word_are_named(tmp_path):
    (tmp_path / "other.txt").write_text("zzzq 1 2\nqqqz 3 4\n")
    with pytest.raises(InputError, match="No word has a vector in other"):
        quora_han.train(SAMPLE, tmp_path / "run", tiny_settings(), vectors=[tmp_path / "other.txt"])


def test_an_edited_count_of_folds_is_refused(tmp_path):
    config = quora_han.train(SAMPLE, tmp_path, tiny_settings(model="linear", folds=3)).path
    config /= "config.toml"
    config.write_text(config.read_text().replace("folds = 3", "folds = 2"))
    with pytest.raises(InputError, match="says folds = 2, but the run was trained with 3"):
        quora_han.load_run(tmp_path)


def test_edited_folds_in_the_out_of_fold_table_are_refused(tmp_path, tiny_run):
    out = shutil.copytree(tiny_run.path, tmp_path / "run")
    table = tiny_run.oof()
    table.assign(fold=table.fold.to_numpy()[::-1]).to_csv(out / "oof.csv", index=False)
    with pytest.raises(InputError, match=r"oof\.csv: its folds"):
        quora_han.compare(out, out)


def test_a_model_of_another_fold_neither_predicts_nor_blends(tmp_path, tiny_run):
    jobs = shutil.copytree(tiny_run.path, tmp_path / "run") / "models/han"
    shutil.copy(jobs / "seed0-fold1.npz", jobs / "seed0-fold0.npz")
    run = quora_han.load_run(tmp_path / "run")
    with pytest.raises(InputError, match="not the model that was scored"):
        run.predict_proba(["Why?"])
    with pytest.raises(InputError, match="do not fit its folds"):
        blend_runs([run, tiny_run], tmp_path / "blend")
    assert not (tmp_path / "blend").exists()
