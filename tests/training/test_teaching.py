import numpy as np
import pandas as pd
import pytest
from conftest import run_command, tiny_settings, write_task

import quora_han
from quora_han import InputError, load_settings
from quora_han.core.sample import SAMPLE
from quora_han.models.linear import LinearLearner
from quora_han.training.blending import blend_runs

TRAIN = pd.read_csv(SAMPLE / "train.csv")
VECTORS = [SAMPLE / "embeddings.zip"]
TEACHERS = [
    {"name": "words", "model": "linear", "in_blend": False, "teaching_weight": 3},
    {"name": "first", "in_blend": False},
]
STUDENT = {"name": "student", "teacher": ["words", "first"]}


def taught(**changes):
    return tiny_settings(members=[STUDENT, *TEACHERS], **changes)


def saved(path, table):
    table.to_csv(path, index=False)
    return path


@pytest.fixture
def fixed_split(monkeypatch):
    monkeypatch.setattr("quora_han.data.dataset.folds_of", lambda s, *_: np.arange(len(s)) % 2)


@pytest.mark.slow
@pytest.mark.parametrize("finished", [False, True])
def test_a_folds_student_never_hears_of_its_held_out_labels(tmp_path, fixed_split, finished):
    """The unlabelled texts are copies of the held-out ones, the easiest way for labels to leak."""

    def student(name, table):
        rows, out = saved(tmp_path / f"{name}.csv", table), tmp_path / name
        options = {"vectors": VECTORS, "unlabelled": rows}
        if finished:
            members = [teacher | {"in_blend": True} for teacher in TEACHERS]
            settings, options["teacher"] = tiny_settings(members=members), out / "teacher"
            quora_han.train(rows, out / "teacher", settings, vectors=VECTORS)
        run = quora_han.train(rows, out / "run", taught(), **options)
        assert list(run.members) == ["student"]
        assert (run.path / "models/words").exists() != finished
        return run.oof().probability

    first = student("first", TRAIN)
    second = student("second", TRAIN.assign(target=TRAIN.target ^ (TRAIN.index % 2 == 0)))
    np.testing.assert_allclose(first[::2], second[::2], atol=1e-5)
    assert (first[1::2] - second[1::2]).abs().mean() > 0.05


@pytest.mark.slow
def test_a_student_learns_what_only_its_teacher_knows_and_no_label_of_the_file(tmp_path):
    def student(name, files, **teacher):
        members = [
            {"name": "student", "model": "linear", "teacher": ["words"]},
            TEACHERS[0] | teacher,
        ]
        settings = tiny_settings(members=members)
        return quora_han.train(SAMPLE, tmp_path / name, settings, unlabelled=files)

    texts = TRAIN[["question_text"]]
    whole = saved(tmp_path / "whole.csv", texts)
    parts = [
        saved(tmp_path / "a.csv", TRAIN[:200].assign(target=1, qid="same")),
        saved(tmp_path / "b.csv", TRAIN[200:].assign(target="nonsense")),
    ]
    plain = student("plain", whole).oof()
    assert plain.equals(student("labelled", parts).oof())
    alarmed = student("alarmed", whole, positive_weight=1000).oof()
    assert alarmed.probability.mean() > plain.probability.mean() + 0.1


@pytest.mark.slow
@pytest.mark.parametrize("task", ["multiclass", "multilabel"])
def test_every_task_is_taught_in_a_chain_on_the_test_texts(tmp_path, task):
    members = [
        {"name": "student", "teacher": ["middle"], "epochs": 12, "learning_rate": 0.01},
        {"name": "middle", "model": "linear", "teacher": ["words"]},
        TEACHERS[0],
    ]
    settings = tiny_settings(members=members, teach_on_test=True, time_budget=3000)
    run = quora_han.train(write_task(tmp_path / "input", task), tmp_path / "run", settings)
    assert list(run.members) == ["student", "middle"] and run.metrics["score"] > 0.7
    assert run.metrics["rows"]["test"] == 100 and not run.metrics["cuts"]
    assert run.metrics["jobs"][0]["steps_taken"] == 12 * -(-(301 + 100) // 32)


@pytest.mark.slow
def test_a_resumed_student_is_the_same_and_the_run_blends(tmp_path, tiny_run):
    settings, out = taught(teach_on_test=True), tmp_path / "run"
    expected = quora_han.train(SAMPLE, out, settings).oof()
    for lost in ("metrics.json", "models/student/seed0-fold1.npz", "models/words/seed0-fold1.npz"):
        (out / lost).unlink()
    with pytest.raises(InputError, match="data or its folds changed"):
        quora_han.train(SAMPLE, out, settings, unlabelled=SAMPLE / "train.csv", resume=True)
    run = quora_han.train(SAMPLE, out, settings, resume=True)
    assert run.oof().equals(expected)
    assert list(blend_runs([run, tiny_run], tmp_path / "blend").members) == ["student", "han"]
    bundled = run_command("bundle", "--from-run", "blend", cwd=tmp_path)
    assert bundled.returncode == 0 and "which the kernel will not have" in bundled.stderr


def test_a_student_without_teachers_is_dropped_and_the_rest_go_on(tmp_path, monkeypatch):
    monkeypatch.setattr(LinearLearner, "fit", lambda *_: 1 / 0)
    members = [{"name": "student", "teacher": ["words"]}, TEACHERS[0], {}]
    run = quora_han.train(SAMPLE, tmp_path, tiny_settings(members=members, teach_on_test=True))
    assert list(run.members) == ["han"]
    assert "student seed 0: none of its teachers finished" in run.metrics["failures"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (taught(), "no texts to label. Pass --unlabelled"),
        (tiny_settings(teach_on_test=True), "No member has a teacher"),
        (tiny_settings(teacher="bert"), "teacher names 'bert', but the members are han"),
        (tiny_settings(in_blend=False), "nobody's teacher"),
        (taught(teacher=["words", "first"]), "form a circle"),
    ],
)
def test_teaching_that_cannot_work_is_refused_first(tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        quora_han.train(SAMPLE, tmp_path / "run", settings)
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_a_finished_teacher_must_share_the_folds_and_replaces_the_presets(tmp_path, tiny_run):
    settings = load_settings("distilled", folds=2, epochs=1, units=4, teach_on_test=True)
    run = quora_han.train(SAMPLE, tmp_path / "run", settings, teacher=tiny_run)
    assert [path.name for path in run.path.glob("models/*")] == ["han"]
    with pytest.raises(InputError, match="its rows or folds differ"):
        shuffled = settings.with_shared({"fold_seed": 1})
        quora_han.train(SAMPLE, tmp_path / "other", shuffled, teacher=tiny_run.path)
    with pytest.raises(InputError, match="this is the teacher"):
        quora_han.train(SAMPLE, run.path, settings, teacher=run.path, overwrite=True)
    other = quora_han.train(SAMPLE, tmp_path / "other", tiny_settings(model="linear"))
    with pytest.raises(InputError, match="the teacher changed"):
        quora_han.train(SAMPLE, run.path, settings, teacher=other.path, resume=True)
