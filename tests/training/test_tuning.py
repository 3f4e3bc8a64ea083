"""What a study searches, how it prunes and resumes, and what it refuses."""

import pandas as pd
import pytest
from click.testing import CliRunner
from conftest import TINY_ARGUMENTS, run_command, tiny_member, tiny_settings
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

import quora_han
from quora_han.cli.training import tune
from quora_han.core.sample import SAMPLE
from quora_han.models.learner import Learner
from quora_han.models.neural.learner import HanLearner
from quora_han.tasks.binary import Binary
from quora_han.tasks.multiclass import Multiclass
from quora_han.training import workers
from quora_han.training.tuning import search_space, starting_point, tune_settings

NETWORK = HanLearner(tiny_member(), Binary())
LINEAR = tiny_settings(model="linear", train_rows=200)


def trials_of(study):
    return pd.read_csv(study / "trials.csv")


@pytest.fixture
def jobs(monkeypatch):
    """Every job that is run, in order."""
    seen = []
    run_job = workers.run_job

    def record_and_run(job, *rest):
        seen.append(job)
        return run_job(job, *rest)

    monkeypatch.setattr(workers, "run_job", record_and_run)
    return seen


@pytest.mark.slow
def test_the_best_config_repeats_the_best_score(tiny_run, tmp_path):
    study = tmp_path / "a study?"
    options = ["--trials=2", "--workers=1", "--search=learning_rate=0.001..0.03", f"--out={study}"]
    result = CliRunner().invoke(
        tune, ["--sample", *TINY_ARGUMENTS, *options], catch_exceptions=False
    )
    assert "flattered" in result.stdout and "starting cross_fold_f1" in result.stdout
    scores = trials_of(study)["cross_fold_f1"]
    assert scores[0] == pytest.approx(tiny_run.metrics["cross_fold_f1"])
    best = quora_han.load_settings(config=study / "best.toml")
    run = quora_han.train(SAMPLE, tmp_path / "run", best)
    assert run.metrics["cross_fold_f1"] == pytest.approx(scores.max())
    names = {path.name for path in study.iterdir()}
    assert names == {"best.toml", "study.db", "study.json", "trials.csv"}


@pytest.mark.slow
def test_weak_trials_are_pruned_before_their_last_fold(tmp_path, jobs):
    tune_settings(SAMPLE, tmp_path, LINEAR, 10, search=["linear_c=1e-4..1e4"])
    pruned = (trials_of(tmp_path)["state"] == "pruned").sum()
    assert pruned > 0 and len(jobs) == 2 * 10 - pruned


@pytest.mark.slow
def test_an_interrupted_study_repeats_only_the_unfinished_trial(tmp_path, jobs, monkeypatch):
    submit = workers.ThreadWorker.submit

    def interrupt_the_fourth(worker, job):
        if len(jobs) == 3:
            raise KeyboardInterrupt
        return submit(worker, job)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(workers.ThreadWorker, "submit", interrupt_the_fourth)
        tune_settings(SAMPLE, tmp_path, LINEAR, 3)
    assert (tmp_path / "best.toml").exists()
    for _ in range(2):
        assert "3 complete" in tune_settings(SAMPLE, tmp_path, LINEAR, 3)
    assert len(jobs) == 7 and jobs[3] == jobs[2]
    assert trials_of(tmp_path)["linear_c"].is_unique


def test_a_study_refuses_other_settings_data_ranges_and_folders(tmp_path, sample_copy):
    study = tmp_path / "study"
    tune_settings(sample_copy, study, LINEAR, 1)
    with pytest.raises(quora_han.InputError, match=r"settings \(train_rows\) changed"):
        tune_settings(sample_copy, study, tiny_settings(model="linear"), 2)
    with pytest.raises(quora_han.InputError, match=r"ranges \(linear_c\) changed"):
        tune_settings(sample_copy, study, LINEAR, 2, fixed=["linear_c"])
    train = sample_copy / "train.csv"
    train.write_bytes(train.read_bytes().replace(b"Why", b"How"))
    with pytest.raises(quora_han.InputError, match="data changed"):
        tune_settings(sample_copy, study, LINEAR, 2)
    with pytest.raises(quora_han.InputError, match="not a study's"):
        tune_settings(sample_copy, sample_copy, LINEAR, 2)


def test_failed_trials_count_and_give_their_cause(tmp_path, monkeypatch):
    monkeypatch.setattr(workers, "run_job", lambda *_: 1 / 0)
    with pytest.raises(quora_han.RunError, match="ZeroDivisionError"):
        tune_settings(SAMPLE, tmp_path, LINEAR, 2)
    assert trials_of(tmp_path)["state"].tolist() == ["fail", "fail"]


def test_several_members_are_refused(tmp_path):
    with pytest.raises(quora_han.InputError, match="2 members"):
        tune_settings(SAMPLE, tmp_path, quora_han.Settings(members=(LINEAR, LINEAR)), 1)


def test_the_usual_ranges_hold_the_start_and_leave_fixed_settings_alone():
    space = search_space(NETWORK, [], fixed=["epochs"])
    assert "epochs" not in space
    assert starting_point(tiny_member(), space).keys() == space.keys()


def test_positive_weight_is_searched_only_where_there_is_a_positive_class():
    assert "positive_weight" in search_space(NETWORK, [], [])
    many_classes = HanLearner(tiny_member(), Multiclass(("a", "b", "c")))
    assert "positive_weight" not in search_space(many_classes, [], [])


def test_a_learner_without_ranges_needs_search():
    class Plain(HanLearner):
        search_ranges = Learner.search_ranges

    learner = Plain(tiny_member(), Binary())
    with pytest.raises(quora_han.InputError, match="Name one with --search"):
        search_space(learner, [], [])
    assert search_space(learner, ["epochs=1..3"], []) == {"epochs": IntDistribution(1, 3)}


def test_a_setting_that_changes_the_shared_corpus_is_refused_before_any_trial(tmp_path, jobs):
    with pytest.raises(quora_han.InputError, match="prose cannot be searched"):
        tune_settings(SAMPLE, tmp_path, LINEAR, 2, search=["prose=true,false"])
    assert not jobs and not list(tmp_path.iterdir())


def test_a_text_rules_own_setting_cannot_be_searched():
    quora_han.add_text_rule("repeat")(lambda chunk, *, times=1: chunk * times)
    with pytest.raises(quora_han.InputError, match="times cannot be searched"):
        search_space(NETWORK, ["times=1..3"], [])


def test_ranges_and_choices():
    search = ["units=32..64", "learning_rate=1e-4..0.01", "cell=gru, lstm"]
    assert search_space(NETWORK, search, []) == {
        "units": IntDistribution(32, 64),
        "learning_rate": FloatDistribution(1e-4, 0.01, log=True),
        "cell": CategoricalDistribution(["gru", "lstm"]),
    }


@pytest.mark.parametrize(
    ("pair", "message"),
    [
        ("unit=1..2", "Did you mean 'units'"),
        ("units=0..2", "from 1 to"),
        ("units=9..2", "takes a range"),
        ("units", "takes a range"),
        ("cell=gru..lstm", "takes a range"),
        ("max_words=10,20", "cannot be searched"),
        ("prose=true,false", "cannot be searched"),
        ("folds=2..5", "cannot be searched"),
        ("cnn_widths=1,2", "cannot be searched"),
        ("epochs=1,2", "both --set and --search"),
    ],
)
def test_a_bad_range_is_refused(pair, message):
    with pytest.raises(quora_han.InputError, match=message):
        search_space(NETWORK, [pair], ["epochs"])


@pytest.mark.slow
def test_trials_run_on_worker_processes(tmp_path):
    options = ["--set=model=linear", "--trials=3", "--workers=2", "--out", tmp_path]
    result = run_command("tune", "--sample", *TINY_ARGUMENTS, *options)
    assert result.returncode == 0, result.stderr
    assert "2 worker processes" in result.stderr and "3 complete" in result.stdout
