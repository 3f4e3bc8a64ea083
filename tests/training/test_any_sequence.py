"""Commands, refusals and kills in any order, in folders that also hold the user's files."""

import shutil
import signal
from itertools import count
from pathlib import Path
from tempfile import mkdtemp

import pandas as pd
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule
from mortal import exit_code

import quora_han
from quora_han.core.sample import SAMPLE

TEXTS = ["Why are they all so stupid?", "How do I boil rice?"]
USERS_FILES = [
    *("a/notes.txt", "a/models/mine.pkl", "a/models/linear/seed0-fold0 copy.npz"),
    *("b/tensorboard/mine/events.out.tfevents.0", "b/.partial-draft"),
    *("mine/config.toml", "mine/test.csv", "mine/models/best.h5", "mine/.scratch/idea"),
]
KILLED = -signal.SIGKILL
folders, strengths = st.sampled_from(["a", "a", "b", "b", "mine"]), st.sampled_from([0.1, 1, 10])
kills = st.none() | st.integers(0, 70)


def training(out, strength, *more):
    values = {"model": "linear", "folds": 2, "train_rows": 80, "linear_c": strength}
    pairs = [f"--set={key}={value}" for key, value in values.items()]
    return "train", "--sample", "--no-report", "--workers=1", "--out", out, *pairs, *more


def answers_of(folder):
    if not (folder / "metrics.json").exists():
        return None
    run = quora_han.load_run(folder)
    assert len(run.oof()) == 80
    tested = pd.read_csv(SAMPLE / "test.csv").question_text
    assert run.predict_proba(tested) == pytest.approx(run.table("test.csv").probability, abs=1e-5)
    return run.predict_proba(TEXTS).tolist()


def replacement_is_whole(folder):
    return any(path.exists() for path in folder.glob("**/metrics.json"))


class Session(RuleBasedStateMachine):
    @initialize()
    def begin(self):
        self.root, self.answers = Path(mkdtemp()), dict.fromkeys(["a", "b", "mine"])
        for name in USERS_FILES:
            (self.root / name).parent.mkdir(parents=True, exist_ok=True)
            (self.root / name).write_text(name)
        assert self.write("a", training("a", 1, "--overwrite")) == 0
        assert self.write("b", training("b", 10, "--overwrite")) == 0

    def teardown(self):
        if hasattr(self, "root"):
            shutil.rmtree(self.root)

    def write(self, out, arguments, kill=None):
        """Only success changes a finished run, or a kill once its replacement is whole."""
        code, before = exit_code(self.root, *arguments, fatal_write=kill), self.answers[out]
        self.answers[out] = after = answers_of(self.root / out)
        assert code in (0, 2, KILLED) and (after or code)
        if before and code == KILLED:
            assert replacement_is_whole(self.root / out)
        elif before and code:
            assert after == before
        return code

    @rule(
        out=folders,
        strength=strengths,
        how=st.sampled_from(["--overwrite", "--resume"]),
        kill=kills,
    )
    def train(self, out, strength, how, kill):
        self.write(out, training(out, strength, how), kill)

    @rule(out=folders, how=st.sampled_from(["--overwrite", "--resume"]))
    def train_without_time(self, out, how):
        assert self.write(out, training(out, 1, how, "--set=time_budget=0.1")) == 2

    @rule(out=folders)
    def train_unasked(self, out):
        assert self.write(out, training(out, 1)) == 2

    @rule(kill=kills)
    def blend(self, kill):
        if not (self.root / "c").exists():
            assert exit_code(self.root, *training("c", 3)) == 0
        self.write("b", ["blend", "a", "c", "--out", "b", "--overwrite"], kill)
        assert self.write("mine", ["blend", "a", "c", "--out", "mine", "--overwrite"]) == 2

    @rule(
        command=st.sampled_from([("predict", "a", SAMPLE / "test.csv"), ("export", "a")]),
        out=st.sampled_from(["a/result", "a/models/linear/seed0-fold0.npz", "b/oof.csv"]),
        kill=st.none() | st.integers(0, 3),
    )
    def use(self, command, out, kill):
        (self.root / "a/result").unlink(missing_ok=True)
        code = exit_code(self.root, *command, "--out", out, fatal_write=kill)
        assert code in (KILLED, 0 if out == "a/result" and self.answers["a"] else 2)

    @invariant()
    def nothing_is_lost(self):
        assert [(self.root / name).read_text() for name in USERS_FILES] == USERS_FILES
        assert {name: answers_of(self.root / name) for name in self.answers} == self.answers


TestSession = pytest.mark.slow(Session.TestCase)
TestSession.settings = settings(max_examples=8, stateful_step_count=12)


@pytest.mark.slow
@pytest.mark.slowest
def test_an_overwrite_killed_at_any_write_leaves_the_old_run_or_resumes_to_the_new(tmp_path):
    assert (
        exit_code(tmp_path, *training("old", 1)) == exit_code(tmp_path, *training("new", 10)) == 0
    )
    old, new, seen = answers_of(tmp_path / "old"), answers_of(tmp_path / "new"), set()
    for write in count():
        out = shutil.copytree(tmp_path / "old", tmp_path / str(write))
        if exit_code(tmp_path, *training(out, 10, "--overwrite"), fatal_write=write) == 0:
            break
        seen.add([old, None, new].index(found := answers_of(out)))
        if found != old or any(out.glob(".*/models/*/seed*.npz")):
            assert exit_code(tmp_path, *training(out, 10, "--resume")) == 0
            assert answers_of(out) == new and not list(out.rglob(".*"))
    assert seen == {0, 1, 2}
