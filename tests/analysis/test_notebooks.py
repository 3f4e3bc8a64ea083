import re
import shutil

import nbformat
import pandas as pd
import pytest
from conftest import ROOT, write_task
from nbclient import NotebookClient

import quora_han
from quora_han.core.sample import SAMPLE

NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


@each_notebook
def test_no_output_is_committed(path):
    assert not any(cell.get("outputs") for cell in nbformat.read(path, 4).cells)


def test_notebooks_use_input_once_it_has_data(tmp_path, monkeypatch):
    (tmp_path / "notebooks").mkdir()
    monkeypatch.chdir(tmp_path / "notebooks")
    assert quora_han.start_notebook() == SAMPLE
    shutil.copytree(SAMPLE, tmp_path / "input")
    folder = quora_han.start_notebook()
    assert folder.samefile(tmp_path / "input")
    assert quora_han.question_table(folder)["sentences"].min() == 1


@pytest.mark.slow
@each_notebook
def test_it_runs_on_the_sample(path, tmp_path):
    folder, notebook = tmp_path / "notebooks", nbformat.read(path, 4)
    folder.mkdir()
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": folder}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("SAMPLE" in output.get("text", "") for output in outputs)
    assert any("text/html" in output.get("data", {}) for output in outputs)
    assert list(folder.iterdir()) == []


@pytest.mark.slow
def test_following_notebook_4_with_an_uploaded_file_leaves_it_unchanged(tmp_path):
    folder = tmp_path / "notebooks"
    folder.mkdir()
    own = (write_task(tmp_path / "mine", "binary") / "train.csv").rename(folder / "my.csv")
    before = own.read_bytes()
    notebook = nbformat.read(ROOT / "notebooks/4-your-own-table.ipynb", 4)
    introduction, choices = notebook.cells[:2]
    advice = re.search(r"set `(table = .*?)`", introduction.source)[1]
    choices.source = re.sub(r"(?m)^table = .*", advice, choices.source)
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": folder}}).execute()
    assert own.read_bytes() == before
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert not any("TqdmWarning" in output.get("text", "") for output in outputs)
    assert quora_han.load_run(tmp_path / "runs/notebook-table").settings.label_column == "verdict"
    assert re.search(r"idiots\?\s+rude", notebook.cells[-1].outputs[-1].data["text/plain"])


@pytest.mark.parametrize("task", ["binary", "multiclass", "multilabel", "regression"])
def test_notebook_1_works_on_any_table(task, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    if task == "regression":
        table = pd.read_csv(SAMPLE / "train.csv").question_text.to_frame("review")
        (tmp_path / "input").mkdir()
        table.assign(label=table.review.str.len() / 7).to_csv("input/train.csv", index=False)
    else:
        write_task(tmp_path / "input", task)
    names = {}
    with pd.option_context("display.max_colwidth", 50):
        for cell in nbformat.read(NOTEBOOKS[0], 4).cells:
            if cell.cell_type == "code":
                exec(cell.source, names)
    first = {"binary": "rude", "multiclass": "Why", "multilabel": "rude, why"}.get(task)
    assert first in set(names["rows"]["label"]) if first else len(names["shares"]) == 5


def test_a_table_that_is_nowhere_is_named(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(quora_han.InputError, match=r"my\.csv: not found beside the notebook"):
        quora_han.start_notebook("my.csv")


def test_answers_are_shown_by_their_names(tiny_run):
    texts = pd.read_csv(SAMPLE / "test.csv").question_text.tolist()
    table = quora_han.answer_table(tiny_run, texts)
    assert table.prediction.tolist() == [
        ("sincere", "insincere")[one] for one in tiny_run.predict(texts)
    ]
    assert f"insincere ({tiny_run.predict_proba(texts)[0]:.2f})" in table.likeliest[0]
