"""Abstaining, `predict --top` and `--keep`, `suggest`, and `compare --on`, for runs and models."""

import io
import json
import shutil

import numpy as np
import pandas as pd
import pytest
from conftest import ROOT, run_command

import quora_han
from quora_han import InputError
from quora_han.analysis.suggest import covering_picks
from quora_han.tasks.multiclass import Multiclass
from quora_han.training.blending import blend_runs

WORDS = {
    "cards": "card plastic chip pin expired",
    "loans": "loan borrow interest repay credit",
    "travel": "abroad flight hotel currency visa",
    "fraud": "stolen scam hacked thief suspicious",
}
FILLER = [
    "please",
    "help",
    "with",
    "my",
    "the",
    "about",
    "why",
    "is",
    "can",
    "you",
    "today",
    "again",
    "still",
    "need",
]


def tickets(count, seed, teams=("cards", "loans", "travel")):
    """A fifth of them have no word of their team's, so nothing can tell it."""
    random = np.random.default_rng(seed)
    labels = random.choice(teams, count)
    texts = [
        " ".join([*random.choice(FILLER, 6), *random.choice(WORDS[team].split(), 2 * is_clear)])
        for team, is_clear in zip(labels, random.random(count) > 0.2, strict=True)
    ]
    return pd.DataFrame(
        {"id": [f"{seed}-{n}" for n in range(count)], "text": texts, "team": labels}
    )


def trained(table, out, extra=None, **settings):
    chosen = quora_han.load_settings("tfidf", folds=3, text_column="text", **settings)
    return quora_han.train(table, out, chosen, extra_train=extra)


def saved(table, path):
    table.to_csv(path, index=False)
    return path


def read(source):
    return pd.read_csv(source, keep_default_na=False, dtype={"id": str})


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("routing")
    saved(tickets(200, 99).drop(columns="team"), folder / "test.csv")
    saved(tickets(600, 0), folder / "train.csv")
    return trained(folder, folder / "run", threshold="precision:0.95")


@pytest.fixture(scope="module")
def model(run):
    path = quora_han.export_model(run, run.path.parent / "model", precision="float32")
    return quora_han.load_model(path)


@pytest.fixture(scope="module")
def check(tmp_path_factory):
    return saved(tickets(1000, 1), tmp_path_factory.mktemp("check") / "check.csv")


@pytest.fixture(scope="module", params=["binary", "multilabel", "regression"])
def other(request, tmp_path_factory):
    """A run of each other task, and a labelled table for it."""
    folder = tmp_path_factory.mktemp(request.param)
    labels = {
        "binary": {"cards": "yes", "loans": "no", "travel": "no"},
        "multilabel": {"cards": "a|b", "loans": "b", "travel": "c"},
        "regression": {"cards": 0.5, "loans": 1.5, "travel": 3.25},
    }[request.param]
    train, test = (tickets(200, seed).replace({"team": labels}) for seed in (2, 3))
    return trained(train, folder / "run", label_column="team"), saved(test, folder / "check.csv")


def test_the_promised_accuracy_holds_on_new_rows_and_is_reported(run, check):
    table = read(check)
    answers = run.predict(table.text.tolist())
    answered = answers != ""
    accuracy = (answers == table.team)[answered].mean()
    assert accuracy > 0.93 and 0.75 < answered.mean() < 0.95

    result = quora_han.evaluate(run, check)
    assert (result["answered"], result["precision"]) == (answered.mean(), accuracy)
    assert result["score"] < accuracy  # It counts every row.
    assert run.metrics["cross_fold_answered"] == pytest.approx(answered.mean(), abs=0.06)
    assert "accuracy on the answered rows" in run.summary()
    assert "Accuracy when answered" in quora_han.write_report(run).read_text()


def test_a_submission_never_abstains(run):
    assert set(read(run.path / "submission.csv").prediction) == {"cards", "loans", "travel"}


def test_the_threshold_is_the_lowest_that_keeps_the_accuracy():
    confidence = np.array([0.95, 0.9, 0.8, 0.7, 0.6, 0.55])
    probabilities = np.column_stack([confidence, 1 - confidence, 0 * confidence])
    targets = np.eye(3)[[0, 0, 1, 0, 1, 1]]
    task = Multiclass(("a", "b", "c"), "accuracy", "precision:0.75")
    assert task.fit_thresholds(targets, probabilities).tolist() == [0.7]


def test_with_random_labels_no_threshold_seems_to_keep_its_promise(tmp_path):
    table = tickets(600, 4)
    table["team"] = np.random.default_rng(0).permutation(table.team)
    run = trained(table, tmp_path / "run", threshold="precision:0.95")
    assert run.metrics["cross_fold_answered"] < 0.05
    assert "no row is answered" in run.summary() and set(run.predict(["card", "loan"])) == {""}
    assert "undefined" in quora_han.write_report(run).read_text()


def test_a_run_and_its_export_decide_abstain_and_explain_alike(run, model, check):
    texts = read(check).text.tolist()
    assert run.predict(texts).tolist() == model.predict(texts).tolist()
    for text in texts[:12]:
        ours, theirs = (quora_han.explain(one, text) for one in (run, model))
        assert (ours.prediction, ours.class_name) == (theirs.prediction, theirs.class_name)
        effects = ([word.effect for word in one.words] for one in (ours, theirs))
        np.testing.assert_allclose(*effects, atol=1e-4)
    assert quora_han.evaluate(model, check)["classes"] == quora_han.evaluate(run, check)["classes"]


def test_top_keep_and_a_threshold_by_hand(model, check, command):
    printed = command(f"predict {model.path} {check} --top 2 --keep team,text --threshold 0.9").out
    table, source = read(io.StringIO(printed)), read(check)
    tops = ["top1", "top1_probability", "top2", "top2_probability"]
    assert list(table) == ["qid", "team", "text", *tops, "prediction"]
    assert table[["team", "text"]].equals(source[["team", "text"]])
    ranked = np.sort(model.predict_proba(source.text.tolist()), axis=1)
    np.testing.assert_allclose(table[tops[1::2]], ranked[:, :0:-1])
    assert table.prediction.equals(table.top1.where(table.top1_probability >= 0.9, ""))


def test_a_kept_cell_stays_text_in_a_spreadsheet(model, tmp_path, command):
    source = saved(
        pd.DataFrame({"text": ["card", "loan"], "note": ["=1+1", "-2.5"]}), tmp_path / "in.csv"
    )
    command(f"predict {model.path} {source} --keep note --out {tmp_path}/out.csv")
    assert read(tmp_path / "out.csv").note.tolist() == ["'=1+1", "-2.5"]


@pytest.mark.parametrize(
    "options, message",
    [
        ("--keep nothing", "no column 'nothing'"),
        ("--keep prediction", "already"),
        ("--keep id --lines", "Pass a table"),
    ],
)
def test_a_column_that_cannot_be_kept_is_refused(model, check, command, options, message):
    with pytest.raises(InputError, match=message):
        command(f"predict {model.path} {check} {options}")


def test_evaluate_shows_each_class_and_no_bias_table_for_a_few_rows(model, tmp_path, command):
    table = tickets(200, 5)
    table.loc[:4, "text"] += " women"
    printed = command(f"evaluate {model.path} {saved(table, tmp_path / 'few.csv')}").out
    assert "loans" in printed and "Error rate" not in printed
    table.loc[:49, "text"] += " women"
    assert (
        "Error rate" in command(f"evaluate {model.path} {saved(table, tmp_path / 'many.csv')}").out
    )


def test_suggestions_are_unsure_new_and_can_be_fed_back(run, model, tmp_path, command):
    fresh = tickets(500, 6).drop(columns="team").assign(note="=2+2")
    labelled = tickets(600, 0).drop(columns="team")
    copies = [labelled.assign(text=labelled.text.str.upper()), fresh.assign(id="again")]
    pool = saved(pd.concat([fresh, *copies, pd.DataFrame({"text": [" "]})]), tmp_path / "pool.csv")
    for scorer in (run, model):
        command(f"suggest {scorer.path} {pool} --rows 40 --out {tmp_path}/{scorer.path.name}.csv")
    sheet = read(tmp_path / "model.csv")
    assert sheet.equals(read(tmp_path / "run.csv"))
    assert list(sheet) == ["id", "text", "note", "team"] and len(sheet) == 40
    assert set(sheet.id) <= set(fresh.id) and sheet.text.is_unique
    assert set(sheet.note) == {"'=2+2"} and set(sheet.team) == {""}
    assert np.median(model.predict_proba(sheet.text.tolist()).max(axis=1)) < 0.6

    filled = saved(sheet.assign(team="cards"), tmp_path / "filled.csv")
    second = trained(tickets(600, 0), tmp_path / "second", extra=filled)
    for scorer in (f"{second.path}", f"{model.path} --skip {filled}"):
        again = read(io.StringIO(command(f"suggest {scorer} {pool} --rows 500").out))
        assert set(again.id) == set(fresh.id) - set(sheet.id)


def test_picks_spread_over_the_clusters_and_pass_over_a_lone_oddity():
    cluster = np.array([0, 0, 0, 0, 1, 1, 1, 2, 2, 3])
    likeness = np.where(cluster[:, None] == cluster, 0.9, 0) + 0.1 * np.eye(10)
    picks = covering_picks(likeness, np.linspace(1, 0.9, 10), 3)
    assert cluster[picks].tolist() == [0, 1, 2]


def test_suggest_refuses_what_it_cannot_do(run, check, command):
    training = run.path.parent / "train.csv"
    for options, message in {
        f"{training}": "labelled already",
        f"{check} --rows 5001": "past the limit",
        f"{check} --out {check}": "an input of this command",
        "-": "Save it to a file",
    }.items():
        with pytest.raises(InputError, match=message):
            command(f"suggest {run.path} {options}")


def test_a_released_model_says_that_it_does_not_know_its_training_texts(command):
    model = next((ROOT / "tests/fixtures/exported-1").glob("*.model"))
    table = ROOT / "src/quora_han/sample/test.csv"
    printed = command(f"suggest {model} {table} --rows 5")
    assert len(read(io.StringIO(printed.out))) == 5 and "--skip" in printed.err


def test_a_new_class_is_added_and_counts_as_wrong_for_the_old_model(model, tmp_path, capsys):
    every = tuple(WORDS)
    new = trained(tickets(600, 0), tmp_path / "new", extra=tickets(200, 7, every))
    assert new.classes == [*model.classes, "fraud"] and "adds classes" in new.summary()

    table = tickets(400, 8, every)
    likeliest = np.array(model.classes)[model.predict_proba(table.text.tolist()).argmax(axis=1)]
    old_score = (likeliest == table.team).mean()
    assert quora_han.evaluate(model, table)["score"] == pytest.approx(old_score)
    assert "count as wrong: 'fraud'" in capsys.readouterr().err

    scores = quora_han.compare(model, new, on=table).scores
    assert scores.accuracy.tolist() == pytest.approx(
        [old_score, quora_han.evaluate(new, table)["score"]]
    )
    assert scores.verdict.tolist() == ["baseline", "better"]
    backwards = quora_han.compare(new, model, on=table)
    assert backwards.scores.high.iloc[1] == pytest.approx(-scores.low.iloc[1], abs=0.01)
    assert backwards.worse_classes["model"].index[0] == "fraud"


def test_models_are_paired_by_the_names_of_their_classes(tmp_path):
    every = tuple(WORDS)
    in_order = trained(tickets(400, 9, every), tmp_path / "sorted")
    appended = trained(tickets(300, 0), tmp_path / "appended", extra=tickets(200, 7, every))
    assert in_order.classes != appended.classes
    table = tickets(400, 8, every)
    expected = [quora_han.evaluate(one, table)["score"] for one in (in_order, appended)]
    assert quora_han.compare(in_order, appended, on=table).scores.accuracy.tolist() == expected


@pytest.mark.slow
def test_only_a_worse_model_fails_the_check(model, check, tmp_path):
    table = tickets(300, 0)
    worse = trained(
        table.replace({"team": {"cards": "loans", "loans": "cards"}}), tmp_path / "worse"
    )
    done = run_command("compare", model.path, worse.path, "--on", check, "--fail-if-worse")
    assert done.returncode == 1 and "Classes that got worse in worse" in done.stdout
    assert (
        run_command("compare", worse.path, model.path, "--on", check, "--fail-if-worse").returncode
        == 0
    )


def test_a_refusal_to_pair_names_the_way_that_works(run, model, tmp_path):
    more_rows = trained(tickets(300, 10), tmp_path / "rows")
    more_classes = trained(tickets(600, 0), tmp_path / "classes", extra=tickets(40, 7, ("fraud",)))
    for second in (more_rows, more_classes, model, model.path):
        with pytest.raises(InputError, match="--on FILE"):
            quora_han.compare(run, second)


def test_a_binary_run_still_refuses_a_third_label(tmp_path):
    two, three = tickets(100, 0, ("cards", "loans")), tickets(100, 1)
    with pytest.raises(InputError, match="travel"):
        trained(two, tmp_path / "refused", extra=three)
    binary = trained(two, tmp_path / "run")
    with pytest.raises(InputError, match="travel"):
        quora_han.compare(binary, binary, on=three)


def test_each_command_serves_the_other_tasks_or_says_why_not(other, run, tmp_path, command):
    own, table = other
    model = quora_han.export_model(own, tmp_path / "model")
    copy = shutil.copytree(own.path, tmp_path / "copy")
    assert "within noise" in command(f"compare {model} {copy} --on {table} --fail-if-worse").out
    score = json.loads(command(f"evaluate {model} {table} --json").out)["score"]
    assert score == pytest.approx(quora_han.evaluate(own, table)["score"], abs=0.01)
    assert "chip" in command(f"explain {model} 'my chip'").out
    with pytest.raises(InputError):
        quora_han.compare(own, run, on=table)

    top, suggest = f"predict {model} {table} --top 9", f"suggest {model} {table} --rows 7"
    if own.task.name == "regression":
        for line, reason in {top: "has none", suggest: "how sure it is"}.items():
            with pytest.raises(InputError, match=reason):
                command(line)
    else:
        assert command(top).out.splitlines()[0].count("_probability") == len(own.classes)
        assert len(command(suggest).out.splitlines()) == 8


def test_a_model_that_stops_answering_is_worse(model, check, tmp_path):
    silent = trained(tickets(600, 0), tmp_path / "silent", threshold=1.0)
    assert quora_han.compare(model, silent, on=check).scores.verdict.iloc[1] == "worse"


def test_runs_whose_new_classes_differ_in_order_are_not_blended(tmp_path):
    extras = [tickets(30, 11, ("fraud",)), tickets(30, 12, ("cards",)).assign(team="plastic")]
    runs = [trained(tickets(99, 0), tmp_path / str(step), extras[::step]) for step in (1, -1)]
    with pytest.raises(InputError, match="differ in their classes"):
        blend_runs(runs, tmp_path / "blend")


def test_suggest_passes_over_labelled_rows_and_never_replaces_labels(model, tmp_path, command):
    table = tickets(60, 13)
    table.loc[:19, "team"] = ["", "NA"] * 10
    out = tmp_path / "sheet.csv"
    line = f"suggest {model.path} {saved(table, tmp_path / 'pool.csv')} --out {out}"
    command(line)
    command(line)  # Nothing is filled in yet.
    assert set(read(out).id) == set(table.id[:20])
    before = saved(read(out).assign(team="cards"), out).read_bytes()
    with pytest.raises(InputError, match="labels that would be lost"):
        command(line)
    assert out.read_bytes() == before


def test_a_sheet_has_the_encoding_that_training_will_read(tmp_path, command):
    train, pool = tickets(60, 0), tickets(9, 14).drop(columns="team")
    train.to_csv(tmp_path / "train.csv", index=False)
    pool.assign(text=pool.text + " £").to_csv(tmp_path / "pool.csv", index=False, encoding="cp1252")
    run = trained(tmp_path / "train.csv", tmp_path / "run", encoding="cp1252")
    command(f"suggest {run.path} {tmp_path}/pool.csv --out {tmp_path}/sheet.csv")
    assert set(pd.read_csv(tmp_path / "sheet.csv", encoding="cp1252").text) == set(pool.text + " £")


def test_blank_extra_rows_among_lists_of_labels_draw_a_warning(tmp_path):
    train, extra = (
        tickets(60, seed).replace({"team": {"cards": "loans|travel"}}) for seed in (0, 1)
    )
    extra.loc[:29, "team"] = ""
    assert "50% of the rows have no label" in trained(train, tmp_path / "run", extra).summary()
