"""No command writes over what it reads, or over stored work."""

import shutil
from pathlib import Path

import pytest
from conftest import write_task

import quora_han
from quora_han.core.errors import InputError

WRITERS = [
    "predict run data/test.csv --out",
    "mistakes run --out",
    "report run --out",
    "explain run hello --html",
    "export run --out",
]
KEPT = [
    "data/train.csv",
    "data/test.csv",
    "data/sample_submission.csv",
    "linked.csv",
    "moved.csv",
    "run/oof.csv",
    "run/report.html",
    "other/metrics.json",
    "model",
]
REPLACED = {("report run --out", "run/report.html"), ("export run --out", "model")}


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    data = write_task(folder / "data", "binary")
    quora_han.train(data, folder / "run", quora_han.load_settings("tfidf", folds=2))
    (folder / "run/report.html").write_text("the report")
    shutil.copytree(folder / "run", folder / "other")
    (folder / "linked.csv").symlink_to(data / "train.csv")
    shutil.copy(data / "train.csv", folder / "moved.csv")
    return folder


@pytest.fixture(autouse=True)
def inside_project(project, command, monkeypatch):
    monkeypatch.chdir(project)
    if not Path("model").exists():
        command("export run --out model")


@pytest.mark.parametrize("writer", WRITERS)
def test_every_writer_refuses_what_must_be_kept(command, writer):
    for name in KEPT:
        if (writer, name) not in REPLACED:
            before = Path(name).read_bytes()
            with pytest.raises(InputError, match=f"^{name}: this is"):
                command(f"{writer} {name}")
            assert Path(name).read_bytes() == before


@pytest.mark.parametrize("name", ["moved.csv", "data/test.csv", "model"])
def test_an_exported_model_knows_its_training_table(command, name):
    with pytest.raises(InputError, match=f"^{name}: this is"):
        command(f"predict model data/test.csv --out {name}")


def test_earlier_answers_are_replaced(command):
    for _ in range(2):
        assert "100 rows" in command("predict run data/test.csv --out new/answers.csv").out


@pytest.mark.parametrize("writer", WRITERS)
def test_an_unwritable_place_is_refused_under_its_own_name(command, writer):

    for place in ("moved.csv/below.csv", "/proc/out.csv"):
        with pytest.raises(InputError, match=f"^{place}: cannot be written"):
            command(f"{writer} {place}")
