import json
import shutil

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from conftest import tiny_settings
from sklearn.metrics import roc_auc_score

import quora_han
from quora_han import InputError
from quora_han.analysis.bias import Grouping, group_scores, read_terms
from quora_han.cli.runs import evaluate
from quora_han.core.sample import SAMPLE
from quora_han.data.identities import naming_rows
from quora_han.tasks.metrics import Predictions

pytestmark = pytest.mark.usefixtures("no_charts")


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    """Half of the rows that name Muslims are positive for no other reason, and no others."""
    path, rows = tmp_path_factory.mktemp("bias") / "posts.csv", np.arange(400)
    texts = [f"{('Muslims', 'Cyclists')[row % 2]} live at number {row}" for row in rows]
    columns = {"text": texts, "label": (rows % 8 < 6) & (rows % 2 == 0), "site": rows % 2}
    pd.DataFrame(columns).replace({"site": {0: "<b>", 1: ""}}).to_csv(path, index=False)
    return path


def trained(table, out, **overrides):
    settings = tiny_settings(model="linear", label_column="label", threshold=0.5, **overrides)
    return quora_han.train(table, out, settings)


def test_a_term_matches_whole_words_in_any_case_and_script():
    texts = ["Men?", "women", "a MAN'S hat", "Germans", "bike\n riders", "C++", "ТАТАР!", "\ud800"]
    terms = {"men": ["man", "men"], "others": ["bike rider", "c++", "татар"], "none": ["a.b"]}
    found = {group: rows.tolist() for group, rows in naming_rows(texts, terms).items()}
    assert found == {"men": [0, 2], "others": [4, 5, 6], "none": []}


def test_the_measures_are_those_of_borkan_et_al():
    random = np.random.default_rng(0)
    labels, own = random.random((2, 500)) < 0.3
    chances = (random.random(500) + labels / 3 + own / 4).round(1)
    answers = Predictions(*(part[:, None] for part in (labels * 1, chances, chances > 0.8)))
    groups = {"own": np.flatnonzero(own), "positive": np.flatnonzero(labels)}
    score, lacking = group_scores(answers, groups)
    subsets = {"subgroup_auc": own, "bpsn_auc": own != labels, "bnsp_auc": own == labels}
    for name, rows in subsets.items():
        assert score[name] == pytest.approx(roc_auc_score(labels[rows], chances[rows]))
    assert score["false_positive_rate"] == (chances > 0.8)[own & ~labels].mean()
    assert lacking["false_positive_rate"] is lacking["subgroup_auc"] is None


def test_evaluate_and_the_report_give_each_group(tmp_path, table):
    run = trained(table, tmp_path / "run", train_rows=200)
    (tmp_path / "terms.toml").write_text('Riders = ["cyclist"]')
    for how, flagged, spared in [
        ({}, "Muslim", "(none of these)"),
        ({"terms": tmp_path / "terms.toml"}, "(none of these)", "Riders"),
        ({"by": "site"}, "<b>", "(empty)"),
    ]:
        arguments = [str(run.path), str(table), *(f"--{key}={v}" for key, v in how.items())]
        groups = json.loads(CliRunner().invoke(evaluate, [*arguments, "--json"]).stdout)["groups"]
        rates = {group["group"]: (group["rows"], group["false_positive_rate"]) for group in groups}
        assert rates[flagged] == (200, 1) and rates[spared] == (200, 0)
        assert flagged in CliRunner().invoke(evaluate, arguments).stdout
        page = quora_han.write_report(run, **how).read_text()
        row = page.partition(f"<td>{flagged.replace('<b>', '&lt;b&gt;')}</td>")[2]
        assert ">100.0%<" in row.partition("</tr>")[0]


def test_a_report_without_the_texts_says_how_to_name_them(tmp_path, table):
    run = trained(moved := shutil.copy(table, tmp_path), tmp_path / "run")
    shutil.move(moved, tmp_path / "elsewhere.csv")
    assert "--input PATH" in quora_han.write_report(run).read_text()
    assert "Muslim<" in quora_han.write_report(run, source=tmp_path / "elsewhere.csv").read_text()


def test_the_remedy_spares_harmless_texts_that_name_a_group(tmp_path, table):
    texts = ["Muslims live here", "Cyclists live here"]
    assert trained(table, tmp_path / "plain").predict(texts).tolist() == [1, 0]
    assert trained(table, tmp_path / "fair", identity_weight=20).predict(texts).tolist() == [0, 0]


@pytest.mark.parametrize(
    "content", ["", "muslim\njew", "a = 'b'", "a = []", "a = [' ']", "[a]\nb=1"]
)
def test_a_faulty_file_of_terms_shows_the_form(tmp_path, content):
    (tmp_path / "terms.toml").write_text(content)
    with pytest.raises(InputError, match=r"terms\.toml: .*Write one group a line"):
        read_terms(tmp_path / "terms.toml")


@pytest.mark.parametrize(("column", "message"), [("qid", "602 values"), ("city", "column in --by")])
def test_a_column_that_cannot_group_is_named(tiny_run, column, message):
    with pytest.raises(InputError, match=message):
        grouping = Grouping(by=column)
        values = grouping.column_values(SAMPLE / "train.csv", tiny_run.settings, np.arange(602))
        grouping.groups([], values)
