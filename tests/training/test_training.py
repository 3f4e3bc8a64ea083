"""Whole runs on the sample, in this process."""

import gc
import json
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from conftest import read_result_table, tiny_settings
from sklearn.metrics import average_precision_score, f1_score

import quora_han
from quora_han import InputError, RunError
from quora_han.core.files import folder_lock
from quora_han.core.sample import SAMPLE
from quora_han.data.dataset import Dataset
from quora_han.models.neural import fit
from quora_han.tasks.classification import warn_of_shift
from quora_han.tasks.metrics import best_threshold

TRAIN, TEST = (
    pd.read_csv(SAMPLE / f"{name}.csv", dtype={"qid": str}) for name in ("train", "test")
)


def train(tmp_path, folder=SAMPLE, options=None, **overrides):
    return quora_han.train(folder, tmp_path / "run", tiny_settings(**overrides), **options or {})


def log_of(run):
    return (run.path / "train.log").read_text()


def test_the_run_folder_keeps_the_contract(tiny_run):
    oof, metrics = tiny_run.oof(), tiny_run.metrics
    assert list(oof) == ["qid", "fold", "target", "probability"]
    assert oof[["qid", "target"]].equals(TRAIN[["qid", "target"]])
    assert metrics["threshold"] in set(oof.probability)
    assert metrics["oof_f1"] == pytest.approx(
        f1_score(oof.target, oof.probability >= tiny_run.threshold)
    )
    expected = average_precision_score(oof.target, oof.probability)
    assert metrics["oof_average_precision"] == pytest.approx(expected, abs=1e-12)
    others = [oof[oof.fold != fold] for fold in (0, 1)]
    cuts = np.array([best_threshold(part.target, part.probability) for part in others])
    assert metrics["cross_fold_f1"] == pytest.approx(
        f1_score(oof.target, oof.probability >= cuts[oof.fold])
    )
    assert list(metrics["stages"]) == [
        "read",
        "tokenise",
        "vectors",
        "cross-validate",
        "threshold",
        "write",
    ]

    test, submission = (
        read_result_table(tiny_run.path / n) for n in ("test.csv", "submission.csv")
    )
    assert list(submission) == ["qid", "prediction"] and submission.qid.equals(TEST.qid)
    assert submission.prediction.tolist() == (test.probability >= tiny_run.threshold).tolist()
    assert quora_han.load_settings(config=tiny_run.path / "config.toml") == tiny_settings()
    assert "of tokens have none" in log_of(tiny_run) and "cut off" in log_of(tiny_run)
    assert not list(tiny_run.path.glob(".*"))


def test_test_probabilities_are_the_mean_of_the_fold_models_that_scored_the_held_out_rows(tiny_run):
    by_fold = [tiny_run.predict_proba(TEST.question_text, fold=fold) for fold in (0, 1)]
    written = read_result_table(tiny_run.path / "test.csv").probability
    np.testing.assert_allclose(np.mean(by_fold, axis=0), written, atol=1e-5)
    held_out = tiny_run.oof().query("fold == 1")
    again = tiny_run.predict_proba(TRAIN.question_text[held_out.index], fold=1)
    np.testing.assert_allclose(again, held_out.probability, atol=1e-5)


@pytest.mark.parametrize("model", ["han", "linear"])
def test_real_labels_are_learned_and_shuffled_ones_stay_at_chance(tmp_path, sample_copy, model):
    hard = {"model": model, "epochs": 12, "learning_rate": 0.01}
    assert train(tmp_path, **hard).metrics["oof_average_precision"] > 0.7
    shuffled = TRAIN.assign(target=np.random.default_rng(0).permutation(TRAIN.target))
    shuffled.to_csv(sample_copy / "train.csv", index=False)
    run = train(tmp_path, sample_copy, {"overwrite": True}, **hard)
    assert run.metrics["oof_average_precision"] < TRAIN.target.mean() + 0.06
    # The models did learn those labels by heart, so a leak would have shown.
    assert average_precision_score(shuffled.target, run.predict_proba(TRAIN.question_text)) > 0.6


TRACED_ANEW = [
    {"units": 5},
    {"cell": "lstm"},
    {"positive_weight": 5},
    {"attention_activation": "tanh"},
    {"pooling": "mean"},
    {"optimizer": "sgd"},
    {"max_words": 4},
    {"max_sentences": 1},
    {"spatial_dropout": 0.3},
    {"dropout": 0.3},
    {"tuned_words": 100},
]


@pytest.mark.parametrize(
    "change",
    [
        {"learning_rate": 0.01},
        {"batch_size": 16},
        {"epochs": 1},
        {"seed": 1},
        {"schedule": "one_cycle"},
    ]
    + [pytest.param(change, marks=pytest.mark.slow) for change in TRACED_ANEW],
    ids=str,
)
def test_each_setting_takes_effect_and_is_kept_for_prediction(tmp_path, tiny_run, change):
    run = train(tmp_path, **change)
    assert run.oof().fold.equals(tiny_run.oof().fold)
    assert np.abs(run.oof().probability - tiny_run.oof().probability).max() > 1e-3
    written = read_result_table(run.path / "test.csv").probability
    np.testing.assert_allclose(run.predict_proba(TEST.question_text), written, atol=1e-5)


@pytest.mark.slow
def test_a_job_is_untouched_by_the_jobs_before_it(tmp_path, tiny_run):
    run = train(tmp_path, members=[{"seed": 5}, {"name": "same"}])
    for fold in (0, 1):
        new, old = (
            np.load(path / f"seed0-fold{fold}.npz")["held_out_logits"]
            for path in (run.path / "models/same", tiny_run.path / "models/han")
        )
        assert (new == old).all()


def test_a_fixed_threshold_and_a_part_of_the_rows(tmp_path):
    run = train(tmp_path, model="linear", threshold=0.3, train_rows=200)
    assert run.threshold == 0.3 and run.metrics["cross_fold_f1"] == run.metrics["oof_f1"]
    assert (len(run.oof()), run.oof().target.sum()) == (200, 44)
    assert run.oof().qid.tolist() == TRAIN.qid[TRAIN.qid.isin(run.oof().qid)].tolist()


def test_extra_rows_train_but_are_never_scored_and_repeats_are_dropped(tmp_path):
    rows = [(f"x{n}", f"zebra crossing {n}", 1) for n in range(30)]
    rows.append(("again", f" {TRAIN.question_text[0].upper()}", 1))
    pd.DataFrame(rows, columns=list(TRAIN)).to_csv(tmp_path / "extra.csv", index=False)
    run = train(tmp_path, options={"extra_train": tmp_path / "extra.csv"}, model="linear")
    assert run.oof().qid.equals(TRAIN.qid)
    assert min(run.predict_proba(["zebra crossing"], fold=fold)[0] for fold in (0, 1)) > 0.6
    assert "dropped 1 extra rows" in log_of(run) and "30 extra" in log_of(run)


def test_odd_ids_and_empty_questions_keep_their_rows(tmp_path, sample_copy):
    ids = ["000123", "1e10", "NA", 'a,"b"', "ü", TRAIN.qid[0]]
    texts = ["", "NA", "null", "?!", "🙂 你好", "word " * 20_000]
    pd.DataFrame({"qid": ids, "question_text": texts}).to_csv(sample_copy / "test.csv", index=False)
    with pytest.raises(InputError, match=r"sample_submission\.csv and the test file differ"):
        train(tmp_path, sample_copy)
    (sample_copy / "sample_submission.csv").unlink()
    run = train(tmp_path, sample_copy)
    test = read_result_table(run.path / "test.csv")
    assert test.qid.tolist() == ids and np.isfinite(test.probability).all()
    assert "warning: 1 test ids also appear in training" in log_of(run)


@pytest.mark.slow
def test_another_table_with_long_documents_and_no_test_file(tmp_path, sample_copy):
    random = np.random.default_rng(0)
    kinds = {"rant": TRAIN.query("target == 1"), "query": TRAIN.query("target == 0")}
    rows = [(" ".join(random.choice(kinds[k].question_text, 35)), k) for k in list(kinds) * 20]
    (tmp_path / "posts").mkdir()
    pd.DataFrame(rows, columns=["Post", "Kind"]).to_csv(tmp_path / "posts/train.csv", index=False)
    columns = {
        "id_column": "",
        "text_column": "post",
        "label_column": "kind",
        "positive_label": "rant",
    }
    options = {"vectors": [SAMPLE / "embeddings.zip"]}
    run = train(tmp_path, tmp_path / "posts", options, max_sentences=60, epochs=15, **columns)
    assert run.metrics["oof_average_precision"] > 0.9
    assert np.load(run.path / "lengths.npy")[:, 1].min() >= 30
    assert not (run.path / "submission.csv").exists()


@pytest.mark.slow
def test_a_warning_when_most_tokens_have_no_vector(tmp_path):
    (tmp_path / "few.txt").write_text("the " + " ".join(["0.5"] * 300) + "\n")
    run = train(tmp_path, options={"vectors": [tmp_path / "few.txt"]})
    assert "warning: most tokens have no vector" in log_of(run)


@pytest.mark.parametrize(
    ("share", "rows", "warned"), [(0.12, 10**4, True), (0.065, 10**4, False), (0.12, 50, False)]
)
def test_a_warning_when_the_positive_share_shifts(capsys, share, rows, warned):
    warn_of_shift(0.06, share, rows)
    assert ("predicted positive" in capsys.readouterr().err) == warned


@pytest.mark.slow
def test_a_nan_loss_stops_its_member_and_never_reaches_the_submission(tmp_path, monkeypatch):
    monkeypatch.setattr(fit, "learning_rate_at", lambda *_: float("nan"))
    with pytest.raises(RunError, match="loss by step 10 is nan"):
        train(tmp_path)
    assert not (tmp_path / "run/submission.csv").exists()
    run = train(tmp_path, members=[{"model": "linear"}, {}])
    assert list(run.members) == ["linear"] and "nan" in run.metrics["failures"][0]
    assert "dropped" in run.summary() and (run.path / "submission.csv").exists()


@pytest.mark.slow
def test_tensorboard_gets_each_folds_curves_and_a_graph_with_readable_stages(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    folders = sorted((train(tmp_path, tensorboard=True).path / "tensorboard").iterdir())
    assert [folder.name for folder in folders] == ["han-seed0-fold0", "han-seed0-fold1"]
    events = EventAccumulator(str(folders[0])).Reload()
    assert [point.step for point in events.Scalars("held_out_loss")] == [1, 2]
    scopes = {part for node in events.Graph().node for part in node.name.split("/")[:2]}
    stages = (
        "inputs word_states word_attention gather sentence_states sentence_attention classification"
    )
    assert set(stages.split()) <= scopes


def test_a_finished_run_or_a_strange_folder_is_not_overwritten_unasked(tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/notes.txt").write_text("mine")
    with pytest.raises(InputError, match="not a run's"):
        train(tmp_path, model="linear")
    before = train(tmp_path, options={"overwrite": True}, model="linear").metrics
    with pytest.raises(InputError, match="finished run"):
        train(tmp_path, model="linear")
    with pytest.raises(InputError, match=r"missing train\.csv"):
        train(tmp_path, tmp_path / "nowhere", {"overwrite": True})
    assert json.loads((tmp_path / "run/metrics.json").read_text()) == before
    assert (tmp_path / "run/notes.txt").read_text() == "mine"


def test_a_run_is_never_written_over_its_own_input(sample_copy):
    with pytest.raises(InputError, match="overwrite the input"):
        quora_han.train(sample_copy, sample_copy, tiny_settings(), overwrite=True)


def test_a_finished_training_frees_its_table_without_waiting_for_the_collector(tmp_path):
    def tables_in_memory():
        return sum(type(one) is Dataset for one in gc.get_objects())

    gc.disable()
    try:
        before = tables_in_memory()
        train(tmp_path, model="linear")
        assert tables_in_memory() == before
    finally:
        gc.enable()


def test_a_second_writer_is_refused(tmp_path, tiny_run):
    with folder_lock(tiny_run.path), pytest.raises(InputError, match="another command"):
        quora_han.train(SAMPLE, tiny_run.path, tiny_settings(), overwrite=True)


def test_resume_refuses_other_settings_data_or_vectors(tmp_path, tiny_run, sample_copy):
    out = shutil.copytree(tiny_run.path, tmp_path / "run")
    (out / "metrics.json").unlink()
    with pytest.raises(InputError, match="Pass resume=True"):
        train(tmp_path)
    with pytest.raises(InputError, match=r"settings changed \(seed\)"):
        quora_han.train(SAMPLE, out, replace(tiny_settings(), seed=3), resume=True)
    (tmp_path / "other.txt").write_text("the 1 2\n")
    with pytest.raises(InputError, match="vectors changed"):
        train(tmp_path, options={"resume": True, "vectors": [tmp_path / "other.txt"]})
    TRAIN.replace("Why", "How", regex=True).to_csv(sample_copy / "train.csv", index=False)
    with pytest.raises(InputError, match="data or its folds changed"):
        train(tmp_path, sample_copy, {"resume": True})
    assert train(tmp_path, options={"resume": True}).oof().equals(tiny_run.oof())
