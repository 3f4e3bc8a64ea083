"""The manual's links, and its tutorials' commands, run as they are written."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from conftest import ROOT, heading_anchors

import quora_han
from quora_han.core.sample import SAMPLE

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_a_heading(page):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", page.read_text(encoding="utf-8")):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        assert not anchor or anchor in heading_anchors(target), link


def code_blocks(name, language="sh"):
    page = (ROOT / "docs" / name).read_text(encoding="utf-8")
    return re.findall(rf"(?s)```{language}\n(.*?)```", page)


@pytest.fixture
def shell(tmp_path):
    """Runs a block of commands in an activated environment, and returns what it printed."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])

    def run_block(block):
        done = subprocess.run(
            ["bash", "-c", f"set -e; trap 'kill $(jobs -p) 2>/dev/null || true' EXIT\n{block}"],
            cwd=tmp_path,
            env=os.environ | {"PATH": path, "no_proxy": "127.0.0.1"},
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run_block


@pytest.fixture
def labelled_tickets():
    """The sample's questions as tickets, whose team is their first word."""
    texts = pd.read_csv(SAMPLE / "train.csv").question_text.drop_duplicates()
    opening = texts.str.split().str[0]
    team = opening.where(opening.isin(["Why", "What", "How", "Is"]), "other")
    return pd.DataFrame({"id": "T" + texts.index.astype(str), "text": texts, "team": team})


@pytest.mark.slow
def test_the_first_tutorial_goes_from_a_table_to_predictions(tmp_path, shell, labelled_tickets):
    labelled_tickets[["text", "team"]][:200].to_csv(tmp_path / "tickets.csv", index=False)
    new = labelled_tickets[200:250]
    new[["text"]].to_csv(tmp_path / "new.csv", index=False)

    train, mistakes, compare, predict = code_blocks("your-data.md")
    assert "cross_fold_accuracy" in shell(train)
    assert "probability of" in shell(mistakes)
    assert "verdict" in shell(compare)
    shell(predict)
    predictions = pd.read_csv(tmp_path / "predictions.csv")
    assert predictions.text.tolist() == new.text.tolist()
    assert (predictions.prediction == new.team.to_numpy()).mean() > 0.8

    [program] = code_blocks("your-data.md", "python")
    shell(f"python - <<'END'\n{program}END")
    for name in ("tickets.model", "python.model"):
        answers = quora_han.load_model(tmp_path / name).predict(new.text.tolist())
        assert list(answers) == predictions.prediction.tolist()


@pytest.mark.slow
def test_the_routing_tutorial_goes_through_one_update(tmp_path, shell, labelled_tickets):
    labelled_tickets[:150].to_csv(tmp_path / "check.csv", index=False)
    tickets = labelled_tickets[150:].copy()
    tickets.loc[(tickets.index >= 300) | (tickets.team == "Is"), "team"] = ""
    tickets.to_csv(tmp_path / "tickets.csv", index=False)
    (tmp_path / "examples").symlink_to(ROOT / "examples")

    train, use, serve, suggest, update = code_blocks("routing.md")
    assert "cross_fold_answered" in shell(train)

    assert "accuracy on the answered rows" in shell(use)
    routed = pd.read_csv(tmp_path / "routed.csv", keep_default_na=False)
    assert routed.text.tolist() == tickets.text.tolist()
    answered = routed.prediction != ""
    assert routed.top1_probability[answered].min() > routed.top1_probability[~answered].max()

    answer = json.loads(shell(serve).splitlines()[-1])
    assert answer["predictions"][0] in (None, answer["top"][0][0]["class"])
    assert {one["word"] for one in answer["words"][0]} == {"My", "card", "has", "not", "arrived"}

    shell(suggest)
    sheet = pd.read_csv(tmp_path / "to-label.csv")
    assert len(sheet) == 100 and sheet.team.isna().all()
    sheet["team"] = sheet.id.map(labelled_tickets.set_index("id").team)
    sheet.to_csv(tmp_path / "to-label.csv", index=False)

    printed = shell(update)
    assert "adds classes" in printed and re.search(r"verdict +baseline +better", printed)
