"""The commands of docs/routing.md, run as they are written."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from conftest import ROOT

from quora_han.core.sample import SAMPLE


@pytest.mark.slow
def test_the_tutorial_goes_from_a_partly_labelled_table_through_one_update(tmp_path):
    texts = pd.read_csv(SAMPLE / "train.csv").question_text.drop_duplicates()
    opening = texts.str.split().str[0]
    team = opening.where(opening.isin(["Why", "What", "How", "Is"]), "other")
    truth = pd.DataFrame({"id": "T" + texts.index.astype(str), "text": texts, "team": team})
    truth[:150].to_csv(tmp_path / "check.csv", index=False)
    tickets = truth[150:].copy()
    tickets.loc[(tickets.index >= 300) | (tickets.team == "Is"), "team"] = ""
    tickets.to_csv(tmp_path / "tickets.csv", index=False)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])

    def run(block):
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

    page = (ROOT / "docs/routing.md").read_text(encoding="utf-8")
    train, use, serve, suggest, update = re.findall(r"(?s)```sh\n(.*?)```", page)
    assert "cross_fold_answered" in run(train)

    assert "accuracy on the answered rows" in run(use)
    routed = pd.read_csv(tmp_path / "routed.csv", keep_default_na=False)
    assert routed.text.tolist() == tickets.text.tolist()
    answered = routed.prediction != ""
    assert routed.top1_probability[answered].min() > routed.top1_probability[~answered].max()

    answer = json.loads(run(serve).splitlines()[-1])
    assert answer["predictions"][0] in (None, answer["top"][0][0]["class"])
    assert {one["word"] for one in answer["words"][0]} == {"My", "card", "has", "not", "arrived"}

    run(suggest)
    sheet = pd.read_csv(tmp_path / "to-label.csv")
    assert len(sheet) == 100 and sheet.team.isna().all()
    sheet["team"] = sheet.id.map(truth.set_index("id").team)
    sheet.to_csv(tmp_path / "to-label.csv", index=False)

    printed = run(update)
    assert "adds classes" in printed and re.search(r"verdict +baseline +better", printed)
