"""What every learner owes, the example plug-in included."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
from conftest import EXAMPLE, read_result_table, tiny_settings

import quora_han
from quora_han.locations import SAMPLE
from quora_han.runs.blend import blend_runs
from quora_han.runs.predict import predict_file
from quora_han.settings.catalog import LEARNERS
from quora_han.tasks.binary import Binary
from quora_han.tuning.study import tune_settings

TRAIN, TEST = (pd.read_csv(SAMPLE / f"{name}.csv") for name in ("train", "test"))
TEXTS = TEST.question_text.tolist()
each_model = pytest.mark.parametrize("model", [*LEARNERS, "own"])


@pytest.fixture(autouse=True)
def example():
    quora_han.load_plugin(EXAMPLE)


@each_model
def test_it_fits_saves_loads_and_answers_alike_alone_in_a_batch_and_in_threads(tmp_path, model):
    quora_han.train(
        SAMPLE, tmp_path / "run", tiny_settings(model=model, epochs=12, learning_rate=0.01)
    )
    run, written = (
        quora_han.load_run(tmp_path / "run"),
        read_result_table(tmp_path / "run/test.csv"),
    )
    assert run.metrics["oof_average_precision"] > 0.6
    with ThreadPoolExecutor(4) as threads:
        for found in threads.map(run.predict_proba, [TEXTS] * 24):
            np.testing.assert_allclose(found, written.probability, atol=1e-5)
    alone = [run.predict_proba([text])[0] for text in TEXTS[:5]]
    np.testing.assert_allclose(alone, written.probability[:5], atol=1e-5)
    assert np.isfinite(run.predict_proba(["", "word " * 500])).all()
    doubtful = TEXTS[(written.probability - 0.5).abs().argmin()]
    assert max(abs(word.effect) for word in quora_han.explain(run, doubtful).words) > 0.01


@each_model
def test_fits_in_threads_do_not_spoil_each_other(tmp_path, model):
    def train(name, seed):
        return quora_han.train(
            SAMPLE, tmp_path / name, tiny_settings(model=model, seed=seed, fold_seed=seed)
        )

    with ThreadPoolExecutor(2) as threads:
        together = list(threads.map(train, "ab", (0, 1)))
    for seed, run in enumerate(together):
        assert run.oof().equals(train(f"alone-{seed}", seed).oof())
        assert (run.path / "train.log").read_text().count("plan: ") == 1


@dataclass(frozen=True)
class TwoLabels(Binary):
    """A task with two outputs: the label, and its opposite."""

    outputs = 2

    def encode(self, spellings, place):
        labels = super().encode(spellings, place)
        return np.hstack([labels, 1 - labels])

    def check(self, targets, folds, source):
        super().check(targets[:, :1], folds, source)

    def plain(self, values):
        return values

    def columns(self, stem):
        return [f"{stem}:insincere", f"{stem}:sincere"]


@pytest.mark.slow
def test_nothing_outside_the_task_assumes_one_output_or_one_threshold(tmp_path, monkeypatch):
    monkeypatch.setattr("quora_han.tasks.binary.Binary", TwoLabels)
    members = [{"model": model} for model in LEARNERS]
    run = quora_han.train(
        SAMPLE, tmp_path / "run", tiny_settings(epochs=6, learning_rate=0.01, members=members)
    )
    assert not run.metrics["failures"] and len(set(run.threshold)) == 2
    assert min(member["average_precision"] for member in run.metrics["members"]) > 0.8
    np.testing.assert_allclose(
        run.predict_proba(TEXTS), run.table("test.csv").iloc[:, 1:], atol=1e-5
    )
    predict_file(run, SAMPLE / "test.csv", tmp_path / "out.csv", {})
    submission = run.table("submission.csv")
    assert pd.read_csv(tmp_path / "out.csv", dtype={"qid": str})[list(submission)].equals(
        submission
    )

    linear = quora_han.train(SAMPLE, tmp_path / "linear", tiny_settings(model="linear"))
    blend = blend_runs([run, linear], tmp_path / "blend")
    assert "95% interval" in repr(quora_han.compare(linear, blend))
    assert quora_han.explain(run, TEXTS[0]).threshold in run.threshold
    assert quora_han.write_report(run).exists()
    assert "2 complete" in tune_settings(SAMPLE, tmp_path / "study", linear.settings, 2)
