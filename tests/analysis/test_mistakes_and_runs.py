import shutil

import pandas as pd
import pytest
from click.testing import CliRunner
from conftest import tiny_settings, write_task

import quora_han
from quora_han.cli.runs import mistakes, runs
from quora_han.core.sample import SAMPLE

LINEAR = tiny_settings(model="linear")


def mistakes_of(run, out):
    done = CliRunner().invoke(mistakes, [str(run.path), f"--out={out}"], catch_exceptions=False)
    table = pd.read_csv(out, dtype={"qid": str}, na_filter=False)
    assert f"{len(table)} mistakes" in done.stdout
    return table


@pytest.mark.parametrize("task", ["binary", "multiclass", "multilabel"])
def test_every_mistake_is_written_with_its_text(tmp_path, task):
    run = quora_han.train(write_task(tmp_path / "input", task), tmp_path / "run", LINEAR)
    table, (targets, chances, _) = mistakes_of(run, tmp_path / "out.csv"), run.answers()
    wrong = (run.task.decide(chances, run.decision) != targets).any(axis=1)
    assert sorted(table.qid) == sorted(run.oof().qid[wrong]) and all(
        table.label != table.prediction
    )
    texts = pd.read_csv(tmp_path / "input/train.csv").body
    assert table.text.tolist() == texts[table.qid.astype(int)].tolist()


def test_flipped_labels_come_first_and_their_texts_stay_text(tmp_path):
    texts = [f"{('fine', 'rude')[row % 2]} {'other' * (row % 3)} {row}" for row in range(300)]
    texts[0], texts[2] = "=fine+fine", " @fine é"
    rows = pd.DataFrame({"text": texts, "label": [row % 2 for row in range(300)]})
    rows.loc[[0, 2], "label"] = 1
    rows.to_csv(tmp_path / "train.csv", index=False)
    run = quora_han.train(tmp_path, tmp_path / "run", tiny_settings(model="linear", threshold=0.5))
    table = mistakes_of(run, tmp_path / "out.csv")
    assert set(table.text[:2]) == {"'=fine+fine", "' @fine é"}
    assert (table.probability - table.label).abs().is_monotonic_decreasing
    with pytest.raises(quora_han.InputError, match="this is an input"):
        mistakes_of(run, tmp_path / "train.csv")


def test_likely_label_errors_are_mostly_the_planted_ones(tmp_path):
    rows = pd.read_csv(SAMPLE / "train.csv")
    rows.loc[flipped := rows.index % 15 == 0, "target"] ^= 1
    rows.to_csv(tmp_path / "train.csv", index=False)
    run = quora_han.train(tmp_path, tmp_path / "run", tiny_settings(model="linear", folds=5))
    table = mistakes_of(run, tmp_path / "out.csv")
    planted = table.qid.isin(rows.qid[flipped]).groupby(table.likely_label_error).mean()
    assert planted[1] > 0.6 > planted[0]


@pytest.mark.slow
def test_runs_are_listed_once_each_with_what_sets_them_apart(tmp_path):
    for name, strength in {"a": 4, "b": 4, "old/c": 0.5}.items():
        run = quora_han.train(
            SAMPLE, tmp_path / name, tiny_settings(model="linear", linear_c=strength)
        )
    (tmp_path / "latest").symlink_to("b")
    (shutil.copytree(run.path, tmp_path / "d") / "metrics.json").unlink()
    _, a, b, c, d = CliRunner().invoke(runs, [str(tmp_path)]).stdout.splitlines()
    assert a.startswith(f"{tmp_path}/a ") and b.startswith(f"{tmp_path}/b ") and "=" not in a + b
    assert f"f1 {run.metrics['score']:.4f}" in c and "sample/train.csv, 602 rows" in c
    assert c.endswith("  linear_c=0.5") and "unfinished" in d
    assert "holds no runs" in str(CliRunner().invoke(runs, [str(tmp_path / "none")]).exception)
