import os
import re
import shlex
import shutil
import subprocess
import sys
import textwrap
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import pandas as pd
import pytest
from hypothesis import settings as hypothesis_settings

import quora_han
from quora_han.cli.main import quora_han as cli
from quora_han.core.config import DataShape, resolve_member
from quora_han.core.process import configure_process
from quora_han.core.sample import SAMPLE
from quora_han.core.settings import ADDED_PARTS, SETTING_RULES
from quora_han.models.catalog import LEARNERS

configure_process()  # So that results here equal those of the command, bit for bit.
os.environ["MKL_NUM_THREADS"] = "1"  # PyTorch's threads crawl when tests share the cores.
os.environ["KAGGLE_API_ENVIRONMENT"] = "LOCALHOST"  # No slip in a test reaches the real Kaggle.
hypothesis_settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis_settings.load_profile("seeded")

ROOT = Path(__file__).parents[1]
EXAMPLE = ROOT / "examples/own_model.py"
TINY = {"folds": 2, "epochs": 2, "units": 8, "attention_units": 8, "batch_size": 32}
TINY_ARGUMENTS = ["--preset", "han", *(f"--set={key}={value}" for key, value in TINY.items())]


def tiny_settings(**overrides):
    return quora_han.load_settings("han", **TINY | overrides)


def tiny_member(**overrides):
    return resolve_member("tiny", tiny_settings(**overrides), DataShape(300), {})


def write_task(folder, task):
    """The sample's questions as another competition, with other columns and labels."""
    train, test = (pd.read_csv(SAMPLE / f"{name}.csv") for name in ("train", "test"))
    opening = train.question_text.str.split().str[0]
    labels = {
        "binary": {"verdict": train.target.map({0: "fine", 1: "rude"})},
        "multiclass": {"opening": opening.where(opening.isin(["Why", "What", "How"]), "other")},
        "multilabel": {"rude": train.target, "why": opening == "Why", "how": opening == "How"},
    }[task]
    folder.mkdir(parents=True)
    (folder / "embeddings.zip").symlink_to(SAMPLE / "embeddings.zip")
    train = pd.DataFrame({"id": train.index, "body": train.question_text, "lang": "en"} | labels)
    test = pd.DataFrame({"id": test.index + 1000, "body": test.question_text, "lang": "en"})
    example = {name: 0 if task == "multilabel" else train[name].min() for name in labels}
    sample = test[["id"]].assign(**example)
    for name, table in {"train": train, "test": test, "sample_submission": sample}.items():
        table.to_csv(folder / f"{name}.csv", index=False)
    return folder


def read_result_table(path):
    return pd.read_csv(path, dtype={"qid": str}, na_filter=False, converters={"probability": float})


def heading_anchors(page):
    """The anchors that GitHub gives to the headings of a Markdown page."""
    prose = re.sub(r"(?s)```.*?```", "", page.read_text(encoding="utf-8"))
    headings = re.findall(r"(?m)^#+ (.*)", prose)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def run_python(code, *arguments, cwd=None):
    """Run a program in a process that has made none of our choices, and return what it printed."""
    environment = {
        key: value for key, value in os.environ.items() if not key.startswith(("TF_", "KERAS_"))
    }
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    done = subprocess.run(
        command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def run_command(*arguments, cwd=None, **environment):
    """Run `quora-han` in a process of its own."""
    return subprocess.run(
        [sys.executable, "-m", "quora_han", *map(str, arguments)],
        cwd=cwd,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=600,
    )


@pytest.fixture
def command(capfd):
    """Runs a command line in this process, which is far quicker, and returns what it printed."""

    def run(line):
        capfd.readouterr()
        cli.main(shlex.split(line), standalone_mode=False, obj=mock.Mock())
        return capfd.readouterr()

    return run


@pytest.fixture(autouse=True, scope="session")
def away_from_the_checkout(tmp_path_factory):
    """No test writes to the checkout, or to the user's own cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("work"))
        patch.setenv("QUORA_HAN_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def plugins_forgotten():
    with ExitStack() as stack:
        for names in (LEARNERS, SETTING_RULES, *ADDED_PARTS.values()):
            stack.enter_context(mock.patch.dict(names))
        yield


@pytest.fixture(scope="session")
def tiny_encoder(tmp_path_factory):
    """A folder with a random BERT of one layer, which knows the sample's words."""
    if not (find_spec("torch") or os.environ.get("CI")):
        pytest.skip("needs `make install EXTRAS=transformer`")
    from quora_han.models.transformer_torch import seeded_torch, transformers

    folder = tmp_path_factory.mktemp("encoders") / "tiny-bert"
    texts = " ".join(pd.read_csv(SAMPLE / "train.csv").question_text).lower()
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *sorted(set(re.findall(r"\w+", texts)))]
    sizes = {"hidden_size": 64, "intermediate_size": 64, "max_position_embeddings": 66}
    config = transformers.BertConfig(
        vocab_size=len(words), num_hidden_layers=1, num_attention_heads=2, **sizes
    )
    with seeded_torch(0):
        encoder = transformers.BertModel(config)
    encoder.get_input_embeddings().weight.data *= 50  # Or random positions drown the words.
    encoder.save_pretrained(folder)
    (folder / "vocab.txt").write_text("\n".join(words))
    return str(folder)


@pytest.fixture
def no_charts(monkeypatch):
    monkeypatch.setattr("quora_han.analysis.charts.as_image", lambda draw: "data:,")


@pytest.fixture
def sample_copy(tmp_path):
    return shutil.copytree(SAMPLE, tmp_path / "input")


@pytest.fixture(scope="session")
def tiny_run(tmp_path_factory):
    """A finished `han` run on the sample. Tests must not change it."""
    return quora_han.train(SAMPLE, tmp_path_factory.mktemp("tiny") / "run", tiny_settings())
