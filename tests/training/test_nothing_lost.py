"""We delete only what we wrote, and only when the replacement is ready."""

import json
import shutil
from dataclasses import replace

import click
import pandas as pd
import pytest
from click.testing import CliRunner
from conftest import tiny_settings

import quora_han
from quora_han import InputError, RunError
from quora_han.cli.main import quora_han as group
from quora_han.core.sample import SAMPLE
from quora_han.models.linear import LinearLearner
from quora_han.training.blending import blend_runs
from quora_han.training.results import RunResults

LINEAR = tiny_settings(model="linear", train_rows=100)


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def put(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("mine")


def invoke(*arguments):
    return CliRunner().invoke(group, list(map(str, arguments)))


@pytest.fixture
def run(tmp_path):
    return quora_han.train(SAMPLE, tmp_path / "run", LINEAR)


@pytest.mark.parametrize(
    "name",
    ["config.toml", "test.csv", "run.json", "models", "oof.csv/a", "models/a/seed0-fold0.npz"],
)
def test_a_users_file_with_a_runs_name_is_never_replaced(tmp_path, name):
    put(tmp_path, name)
    before = contents(tmp_path)
    with pytest.raises(InputError, match=f"would replace {name.removesuffix('/a')}"):
        quora_han.train(SAMPLE, tmp_path, LINEAR, overwrite=True)
    assert contents(tmp_path) == before


@pytest.mark.slow
def test_a_users_files_among_the_models_outlive_every_overwrite(tmp_path):
    names = "models/best.h5", "models/linear/notes", "tensorboard/x/events", ".scratch/idea"
    put(tmp_path, *names)
    with pytest.raises(InputError, match="Nothing useful fits"):
        quora_han.train(SAMPLE, tmp_path, replace(LINEAR, time_budget=0.1), overwrite=True)
    for name in ("linear", "other"):
        quora_han.train(SAMPLE, tmp_path, tiny_settings(model="linear", name=name), overwrite=True)
    assert all((tmp_path / name).read_text() == "mine" for name in names)
    assert {path.parent.name for path in tmp_path.rglob("*.npz")} == {"other"}


def test_a_test_file_beside_a_run_that_wrote_none_is_the_users(tmp_path):
    quora_han.train(SAMPLE / "train.csv", tmp_path, LINEAR)
    put(tmp_path, "test.csv")
    with pytest.raises(InputError, match=r"would replace test\.csv"):
        quora_han.train(SAMPLE / "train.csv", tmp_path, LINEAR, overwrite=True)


def test_a_blend_does_not_replace_the_competitions_test_file(tmp_path, run, sample_copy):
    other, before = quora_han.train(SAMPLE, tmp_path / "other", LINEAR), contents(sample_copy)
    with pytest.raises(InputError, match=r"would replace test\.csv"):
        blend_runs([run, other], sample_copy, overwrite=True)
    assert contents(sample_copy) == before


def test_a_refused_budget_leaves_the_finished_run(run):
    before, hurried = contents(run.path), tiny_settings(model="linear", time_budget=0.1)
    with pytest.raises(InputError, match="Nothing useful fits"):
        quora_han.train(SAMPLE, run.path, hurried, overwrite=True)
    assert contents(run.path) == before


def test_a_resume_that_fails_leaves_the_run_finished(run, monkeypatch):
    before = contents(run.path)
    monkeypatch.setattr(RunResults, "score", lambda _: (run.path / "nowhere").read_text())
    with pytest.raises(OSError, match="nowhere"):
        quora_han.train(SAMPLE, run.path, LINEAR, resume=True)
    assert contents(run.path) == before


def test_a_refused_resume_names_the_runs_own_files(run):
    with pytest.raises(InputError, match=f"^{run.path}: cannot resume.*{run.path}/config.toml"):
        quora_han.train(SAMPLE, run.path, replace(LINEAR, seed=1), resume=True)


def test_a_resume_of_a_finished_run_trains_what_had_failed(tmp_path, monkeypatch):
    settings, fit = tiny_settings(model="linear", members=[{}, {"name": "x"}]), LinearLearner.fit

    def fit_all_but_x(learner, *arguments):
        if learner.member.name == "x":
            raise RunError("out of memory")
        return fit(learner, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(LinearLearner, "fit", fit_all_but_x)
        assert list(quora_han.train(SAMPLE, tmp_path, settings).members) == ["linear"]
    assert list(quora_han.train(SAMPLE, tmp_path, settings, resume=True).members) == ["linear", "x"]


@pytest.mark.slow
@pytest.mark.parametrize("place", ["run/models/linear/seed0-fold0.npz", "twin/oof.csv", "link"])
@pytest.mark.parametrize("command", ["predict", "export", "report", "explain"])
def test_no_result_is_written_into_any_run(tmp_path, run, command, place):
    shutil.copytree(run.path, tmp_path / "twin")
    (tmp_path / "link").symlink_to(tmp_path / "twin/metrics.json")
    more = {"predict": [SAMPLE / "test.csv", "--out"], "explain": ["Why?", "--html"]}
    before = contents(tmp_path)
    done = invoke(command, run.path, *more.get(command, ["--out"]), tmp_path / place)
    assert "part of the run" in str(done.exception) and contents(tmp_path) == before


def test_no_result_is_written_over_a_store(tmp_path, run):
    assert invoke("embed", SAMPLE / "embeddings.zip", "--out", tmp_path / "store").exit_code == 0
    done = invoke("predict", run.path, SAMPLE / "test.csv", "--out", tmp_path / "store/vectors.npy")
    assert "part of a vector store" in str(done.exception)


def test_every_extra_file_is_used_and_recorded_with_the_command(tmp_path):
    for name, rows in {"a.csv": 3, "b.csv": 4}.items():
        texts = [f"{name} {row}" for row in range(rows)]
        table = pd.DataFrame({"qid": texts, "question_text": texts, "target": 1})
        table.to_csv(tmp_path / name, index=False)
    arguments = ["train", "--sample", "--preset=tfidf", "--workers=1", "--no-report"]
    arguments += [f"--extra-train={tmp_path / name}" for name in ("a.csv", "b.csv", "a.csv")]
    arguments += ["--set=folds=2", f"--out={tmp_path / 'run'}"]
    assert invoke(*arguments).exit_code == 0
    assert "7 extra" in (tmp_path / "run/train.log").read_text()
    record = json.loads((tmp_path / "run/run.json").read_text())
    inputs = [
        (one["role"], one["path"].rpartition("/")[2], one["rows"]) for one in record["inputs"]
    ]
    assert inputs[1:3] == [("extra", "a.csv", 3), ("extra", "b.csv", 4)] and len(inputs) == 4
    assert len({one["sha256"] for one in record["inputs"]}) == 4
    assert record["command"] == ["quora-han", *arguments]
    assert record["version"] in invoke("--version").stdout


def single_path_options():
    commands = {(name,): command for name, command in group.commands.items()}
    commands |= {("kaggle", name): own for name, own in group.commands["kaggle"].commands.items()}
    for names, command in commands.items():
        for option in command.params:
            if isinstance(option, click.Option) and isinstance(option.type, click.Path):
                yield from [(*names, option.opts[0])] * (not option.multiple)


@pytest.mark.parametrize("words", list(single_path_options()), ids=" ".join)
def test_an_option_that_takes_one_path_refuses_two(words):
    done = invoke(*words, "one", words[-1], "two")
    assert done.exit_code == 2 and f"{words[-1]} takes one path" in done.stderr
