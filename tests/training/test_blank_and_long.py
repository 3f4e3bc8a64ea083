"""Texts with nothing to read, and texts with very much."""

import numpy as np
import pandas as pd
import pytest
from conftest import tiny_settings, write_task

import quora_han
from quora_han.core.sample import SAMPLE
from quora_han.models.neural import engine, fit
from quora_han.training.blending import blend_runs
from quora_han.training.export import Compaction, export_run

BLANK = ["", " \t\n", "\u00a0"]


@pytest.mark.slow
@pytest.mark.parametrize("task", ["binary", "multiclass", "multilabel"])
def test_a_blank_text_gets_the_prior_wherever_it_is_scored(tmp_path, task):
    folder = write_task(tmp_path / "input", task)
    for name in ("train.csv", "test.csv"):
        table = pd.read_csv(folder / name)
        table.loc[4, "body"] = " "
        table.to_csv(folder / name, index=False)
    members = [tiny_settings(model="linear", linear_c=strength) for strength in (1, 10)]
    runs = [quora_han.train(folder, tmp_path / str(at), own) for at, own in enumerate(members)]
    for run in (runs[0], blend_runs(runs, tmp_path / "blend")):
        oof = run.oof()
        probability_columns = run.task.columns("probability")
        targets = oof[run.task.columns("target")]
        export_run(run, tmp_path / "model", None, Compaction())
        for scorer in (run, quora_han.load_model(tmp_path / "model")):
            *blank, other = scorer.probabilities([*BLANK, "Why?"])
            assert blank == pytest.approx(np.tile(targets.mean(), (3, 1)))
            assert any(other != blank[0])
        test = run.table("test.csv")
        assert test.loc[4, probability_columns].tolist() == targets.mean().tolist()
        other_folds = targets[oof.fold != oof.fold[4]]
        assert oof.loc[4, probability_columns].tolist() == other_folds.mean().tolist()


def test_explain_says_when_there_was_nothing_to_read(tiny_run):
    for text in [*BLANK, "?!"]:  # This run reads no punctuation.
        explanation = quora_han.explain(tiny_run, text)
        assert explanation.probability == tiny_run.oof().target.mean()
        assert "nothing to read" in explanation.notes[0]


@pytest.mark.slow
def test_a_batch_of_long_texts_trains_in_parts_that_weigh_as_the_whole(tmp_path, monkeypatch):
    table = pd.read_csv(SAMPLE / "train.csv")[:64]
    table["question_text"] = (table.question_text + " ") * 30
    table.to_csv(tmp_path / "long.csv", index=False)
    steps = []
    pack = engine.Trainer.pack

    def watched(trainer, batch, targets, seed, weights):
        steps.append((len(batch.words), batch.texts.max(), weights.mean()))
        return pack(trainer, batch, targets, seed, weights)

    monkeypatch.setattr(fit, "PART_TOKENS", 3000)
    monkeypatch.setattr(engine.Trainer, "pack", watched)
    settings = tiny_settings(max_sentences=100)
    vectors = [SAMPLE / "embeddings.zip"]
    run = quora_han.train(tmp_path / "long.csv", tmp_path / "run", settings, vectors=vectors)
    tokens, longest, shares = np.transpose(steps)
    assert [job["steps_taken"] for job in run.metrics["jobs"]] == [2, 2]
    assert len(steps) > 10
    assert all(tokens <= 3000 + longest)
    assert shares.sum() == pytest.approx(4)  # Two folds of two batches, each of weight 1.
