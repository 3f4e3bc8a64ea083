import re
import shutil
from itertools import pairwise

import nbformat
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
def test_following_notebook_4_with_ones_own_file_leaves_it_unchanged(tmp_path):
    own = write_task(tmp_path / "mine", "binary") / "train.csv"
    own = own.rename(tmp_path / "my.csv")
    before = own.read_bytes()
    notebook = nbformat.read(ROOT / "notebooks/4-your-own-table.ipynb", 4)
    for text, code in pairwise(notebook.cells):
        if advice := re.search(r"set `(table = .*?)`", text.source):
            code.source = re.sub(r"(?m)^table = .*", advice[1], code.source)
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    assert own.read_bytes() == before
    assert quora_han.load_run(tmp_path / "runs/notebook-table").settings.label_column == "verdict"
