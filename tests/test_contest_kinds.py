"""Regression, pairs and side columns, from a contest's folder to every command that uses a run."""

import json
import pickle
import re

import numpy as np
import pandas as pd
import pytest
from conftest import tiny_settings
from sklearn.base import clone
from sklearn.metrics import cohen_kappa_score

import quora_han
from quora_han import InputError, load_settings
from quora_han.core.sample import SAMPLE
from quora_han.data.inputs import read_inputs

pytestmark = pytest.mark.usefixtures("no_charts")

WORDS = {"awful": -2, "poor": -1, "fine": 0, "good": 1, "superb": 2}
THINGS = ["soup", "bread", "cake", "tea", "rice", "fish", "salad", "pie", "wine", "cheese"]
PAIR = {"pair_columns": ("anchor", "target")}


def reviews(rows, seed):
    """The number of stars follows a word and the shop, and the price that word alone."""
    random = np.random.default_rng(seed)
    word, shop = random.choice(list(WORDS), rows), random.choice(["north", "south", ""], rows)
    quality = np.array([WORDS[one] for one in word])
    things = random.choice(THINGS, (rows, 3))
    return pd.DataFrame(
        {
            "id": [f"r{seed}-{row}" for row in range(rows)],
            "text": [
                f"{one} {a}, {b} and {c}" for one, (a, b, c) in zip(word, things, strict=True)
            ],
            "shop": shop,
            "visits": random.integers(0, 500, rows),
            "price": (-3.25 + 40 * quality + random.normal(0, 4, rows)).round(2),
            "stars": (3 + quality + (shop == "south")).clip(1, 5),
        }
    )


def phrases(rows, seed):
    """The score is the share of the words that two phrases have in common."""
    random = np.random.default_rng(seed)
    anchors = [random.choice(THINGS, 2, replace=False) for _ in range(rows)]
    targets = [np.where(random.random(2) < 0.5, own, random.choice(THINGS, 2)) for own in anchors]
    return pd.DataFrame(
        {
            "id": [f"p{seed}-{row}" for row in range(rows)],
            "anchor": list(map(" ".join, anchors)),
            "target": list(map(" ".join, targets)),
            "score": [np.isin(*pair).mean() for pair in zip(anchors, targets, strict=True)],
        }
    )


def contest(folder, make, labels, withheld=()):
    """A folder whose sample has another order. Returns the test rows, in that order."""
    folder.mkdir(exist_ok=True)
    test = make(40, 1)
    make(240, 0).to_csv(folder / "train.csv", index=False)
    test.drop(columns=[*labels, *withheld]).to_csv(folder / "test.csv", index=False)
    sample = test[["id"]].assign(**dict.fromkeys(labels, 0))
    sample[::-1].to_csv(folder / "sample_submission.csv", index=False)
    return test[::-1].reset_index(drop=True)


def train(source, out, **settings):
    return quora_han.train(source, out, load_settings("tfidf", folds=3, **settings))


@pytest.fixture(scope="module")
def priced(tmp_path_factory):
    folder = tmp_path_factory.mktemp("priced")
    test = contest(folder, reviews, ["price"], ["stars"])
    return train(folder, folder / "run"), test


@pytest.fixture(scope="module")
def rated(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rated")
    test = contest(folder, reviews, ["stars"], ["price"])
    return train(folder, folder / "run", metric="qwk", feature_columns="auto"), test


@pytest.fixture(scope="module")
def paired(tmp_path_factory):
    folder = tmp_path_factory.mktemp("paired")
    test = contest(folder, phrases, ["score"])
    return train(folder, folder / "run", **PAIR, metric="pearson", group_column="anchor"), test


# Regression


def test_a_real_valued_target_is_submitted_predicted_and_exported(priced, command, tmp_path):
    run, test = priced
    assert (run.task.name, run.task.metric) == ("regression", "rmse") and run.metrics["score"] < 9
    assert list(run.oof()) == ["qid", "fold", "target", "prediction"]
    submission = run.table("submission.csv")
    assert submission.id.tolist() == test.id.tolist()
    np.testing.assert_allclose(submission.price, test.price, atol=25)

    model = quora_han.export_model(run, tmp_path / "model", precision="float32")
    for scorer in (run.path, model):
        command(f"predict {scorer} {run.path.parent}/test.csv --out {tmp_path}/out.csv")
        written = pd.read_csv(tmp_path / "out.csv")
        assert list(written) == ["qid", "prediction"]
        np.testing.assert_allclose(written.prediction[::-1], submission.price, atol=1e-3)
    with pytest.raises(InputError, match="--threshold has no meaning for a regression"):
        command(f"predict {run.path} {run.path.parent}/test.csv --threshold 0.5")


def test_a_regression_is_evaluated_explained_and_reported(priced, command, tmp_path):
    run, test = priced
    result = quora_han.evaluate(run, test)
    errors = run.predict(test.text) - test.price
    assert result["score"] == pytest.approx(np.sqrt((errors**2).mean()))
    assert result["mae"] == pytest.approx(errors.abs().mean())
    assert result["interval"][0] < result["score"] < result["interval"][1]
    with pytest.raises(InputError, match="a regression has none"):
        quora_han.evaluate(run, test, by="shop")

    explained = json.loads(command(f"explain {run.path} 'superb soup, tea and pie' --json").out)
    effects = {word["text"]: word["effect"] for word in explained["sentences"][0]["words"]}
    assert max(effects, key=effects.get) == "superb" and "probability" not in explained
    assert explained["estimate"] == explained["prediction"] > 50

    command(f"mistakes {run.path} --out {tmp_path}/mistakes.csv")
    mistakes = pd.read_csv(tmp_path / "mistakes.csv")
    np.testing.assert_allclose(mistakes.error, mistakes.prediction - mistakes.label)
    assert mistakes.error.abs().is_monotonic_decreasing and mistakes.label.min() < 0

    page = quora_han.write_report(run, tmp_path / "report.html").read_text()
    assert "Chart: Targets against estimates" in page and "RMSE of a guess" in page
    assert "robability" not in page.partition("<main")[2].partition("<details>")[0]


def test_regressions_are_compared_and_blended_with_each_other_and_with_a_table(
    priced, command, tmp_path
):
    run, _ = priced
    timid = train(run.path.parent, tmp_path / "timid", linear_c=0.001, max_words=1, prose=False)
    outside = tmp_path / "outside"
    outside.mkdir()
    oof = run.oof()
    oof.assign(prediction=oof.target + 0.5).round(3).to_csv(outside / "oof.csv", index=False)
    run.table("test.csv").to_csv(outside / "test.csv", index=False)
    verdicts = quora_han.compare(run, timid, outside).scores.verdict.tolist()
    assert verdicts[0::2] == ["baseline", "better"]
    assert quora_han.compare(outside, outside).scores.cross_fold_rmse.max() < 0.6

    command(f"blend {run.path} {timid.path} --out {tmp_path}/blend")
    blend = quora_han.load_run(tmp_path / "blend")
    assert blend.oof().target.equals(oof.target)
    assert blend.metrics["score"] < 1.05 * min(run.metrics["score"], timid.metrics["score"])
    assert list(blend.table("submission.csv")) == ["id", "price"]


def test_several_targets_each_get_their_column(tmp_path):
    test = contest(tmp_path, reviews, ["stars", "price"])
    run = train(tmp_path, tmp_path / "run")
    assert list(run.table("test.csv")) == ["qid", "prediction:price", "prediction:stars"]
    submission = run.table("submission.csv")
    assert list(submission) == ["id", "stars", "price"]
    assert submission.corrwith(test[["stars", "price"]]).dropna().gt(0.9).sum() == 2
    assert run.predict(test.text).shape == (40, 2)
    assert quora_han.evaluate(run, test, label_column="stars,price")["score"] < 6
    assert quora_han.explain(run, "superb soup", "stars").prediction < 7
    assert 'id="targets"' in quora_han.write_report(run).read_text()

    test[["id"]].assign(stars=0).to_csv(tmp_path / "sample_submission.csv", index=False)
    both = train(tmp_path, tmp_path / "both", label_column=("price", "stars"))
    assert both.table("submission.csv").stars.equals(submission.stars)


def test_ratings_are_whole_and_their_score_is_that_of_the_table(rated, tmp_path):
    run, test = rated
    oof = run.oof()
    assert list(oof) == ["qid", "fold", "target", "estimate", "prediction"]
    kappa = cohen_kappa_score(oof.target, oof.prediction, weights="quadratic")
    assert run.metrics["score"] == pytest.approx(kappa) and kappa > 0.9
    assert "cut points" in run.summary() and len(run.threshold) == 4
    lines = (run.path / "submission.csv").read_text().splitlines()
    assert all(re.fullmatch(r"r1-\d+,[1-5]", line) for line in lines[1:])
    served = quora_han.load_model(quora_han.export_model(run, tmp_path / "model"))
    assert served.predict(test).tolist() == run.table("submission.csv").stars.tolist()


@pytest.mark.slow
def test_a_regression_is_tuned_toward_less_error_and_each_trial_has_its_own_penalty(
    priced, command, tmp_path
):
    run, _ = priced
    search = "--preset tfidf --search linear_c=0.001,10 --trials 4 --workers 1 --set folds=2"
    command(f"tune --input {run.path.parent} --out {tmp_path}/study {search}")
    assert pd.read_csv(tmp_path / "study/trials.csv").cross_fold_rmse.nunique() == 2
    assert load_settings(config=tmp_path / "study/best.toml").linear_c == 10


@pytest.mark.slow
def test_a_network_learns_numbers_from_a_teacher_with_side_columns(priced, tmp_path):
    folder = priced[0].path.parent
    teacher = train(folder, tmp_path / "teacher", feature_columns="shop")
    settings = tiny_settings(folds=3, epochs=15, learning_rate=0.02, feature_columns="shop")
    given = {
        "vectors": [SAMPLE / "embeddings.zip"],
        "teacher": teacher,
        "unlabelled": reviews(200, 2),
    }
    student = quora_han.train(folder, tmp_path / "student", settings, **given)
    assert student.metrics["oof_correlation"] > 0.7
    with pytest.raises(InputError, match="the same --pair and --features"):
        quora_han.train(folder, tmp_path / "other", tiny_settings(folds=3), **given)


def test_the_regressor_follows_scikit_learn():
    table = reviews(200, 0)
    regressor = quora_han.HANRegressor("tfidf", folds=2)
    fitted = pickle.loads(pickle.dumps(clone(regressor).fit(table.text, table.price)))
    assert fitted.score(table.text, table.price) > 0.9
    assert regressor.fit(table.text, table[["price"]]).predict(table.text).shape == (200, 1)

    regressor.set_params(metric="qwk", settings={"text_column": "text", "feature_columns": "shop"})
    assert set(regressor.fit(table, table.stars).predict(table)) == {1, 2, 3, 4, 5}
    with pytest.raises(InputError, match="y must hold numbers"):
        regressor.fit(table, table.shop)


def test_soft_labels_teach_more_than_their_cut_does(tmp_path):
    table = reviews(240, 0)
    soft = table[["text"]].assign(label=(table.price + 100) / 200)
    run = train(soft, tmp_path / "run", metric="auc", linear_c=30)
    assert set(run.oof().target) == {0, 1} and run.metrics["score"] > 0.9
    assert run.predict_proba(["good soup, tea and pie"])[0] == pytest.approx(0.68, abs=0.06)
    assert quora_han.evaluate(run, soft)["score"] > 0.9


# Pairs


def test_a_pair_is_compared_and_its_first_text_is_the_group(paired):
    run, test = paired
    assert run.settings.label_column == "score" and run.metrics["score"] > 0.9
    anchors = pd.read_csv(run.path.parent / "train.csv").anchor
    assert run.oof().fold.groupby(anchors).nunique().max() == 1

    expected = run.table("submission.csv").score
    tuples = list(zip(test.anchor, test.target, strict=True))
    for given in (test, test.rename(columns=str.upper), test.to_dict("records"), tuples):
        np.testing.assert_allclose(run.predict(given), expected, atol=1e-5)
    with pytest.raises(InputError, match="reads the columns anchor, target"):
        run.predict(["ab", "cd"])
    with pytest.raises(InputError, match="Row 0 lacks 'target'"):
        run.predict([{"anchor": "soup"}])


def test_a_pair_is_explained_predicted_from_a_file_and_listed_among_mistakes(
    paired, command, tmp_path
):
    run, test = paired
    explanation = quora_han.explain(run, ("soup tea", "soup wine"))
    assert [explanation.text[word.start : word.end] for word in explanation.words] == [
        *("soup", "tea", "soup", "wine")
    ]
    assert [word.effect > 0 for word in explanation.words] == [True, False, True, False]
    assert "estimate of score" in command(f"explain {run.path} 'soup tea' 'soup wine'").out
    with pytest.raises(InputError, match="reads a pair of texts, and was given 1"):
        quora_han.explain(run, "soup")

    test.rename(columns={"anchor": "a", "target": "b"}).to_csv(tmp_path / "new.csv", index=False)
    command(f"predict {run.path} {tmp_path}/new.csv --pair a,b --out {tmp_path}/out.csv")
    np.testing.assert_allclose(pd.read_csv(tmp_path / "out.csv").prediction, run.predict(test))
    for option, message in (("--text a", "--pair A,B"), ("--lines", "without --lines")):
        with pytest.raises(InputError, match=message):
            command(f"predict {run.path} {tmp_path}/new.csv {option}")

    command(f"mistakes {run.path} --out {tmp_path}/mistakes.csv")
    assert list(pd.read_csv(tmp_path / "mistakes.csv"))[-2:] == ["text", "second_text"]
    assert quora_han.write_report(run, tmp_path / "page.html").read_text().count('"mistake"') == 12


@pytest.mark.slow
def test_attention_covers_each_text_of_a_pair(paired, tmp_path):
    vectors = [SAMPLE / "embeddings.zip"]
    run = quora_han.train(paired[0].path.parent, tmp_path, tiny_settings(**PAIR), vectors=vectors)
    sentences = quora_han.explain(run, ("Good soup. Bad tea.", "wine")).sentences
    assert [len(sentence.words) for sentence in sentences] == [2, 2, 1]
    assert sentences[0].weight + sentences[1].weight == pytest.approx(sentences[2].weight)
    assert all(mistake.has_attention for mistake in quora_han.explain_mistakes(run))


def test_two_likely_texts_are_offered_joined_and_as_a_pair(tmp_path):
    contest(tmp_path, phrases, ["score"])
    renamed = {"anchor": "one", "target": "other"}
    for name in ("train.csv", "test.csv"):
        pd.read_csv(tmp_path / name).rename(columns=renamed).to_csv(tmp_path / name, index=False)
    with pytest.raises(InputError, match=r"--text one,other to join .* --pair one,other"):
        read_inputs(tmp_path, load_settings())
    with pytest.raises(InputError, match="two different columns"):
        load_settings(pair_columns=["one"])


def test_a_pair_and_its_mirror_image_share_a_fold(tmp_path):
    table = phrases(60, 0)
    mirrored = table.rename(columns={"anchor": "target", "target": "anchor"}).assign(
        id=table.id + "m"
    )
    pd.concat([table, mirrored]).to_csv(tmp_path / "rows.csv", index=False)
    folds = read_inputs(tmp_path / "rows.csv", load_settings(**PAIR, label_column="score")).folds
    assert folds[:60].tolist() == folds[60:].tolist()


# Side columns


def test_side_columns_add_to_the_score_and_the_report_says_so(rated, command, tmp_path):
    run, test = rated
    assert run.settings.feature_columns == ("shop", "visits")
    assert run.metrics["score"] > run.metrics["score_without_side_columns"]
    page = quora_han.write_report(run, tmp_path / "page.html").read_text()
    assert f"{run.metrics['score_without_side_columns']:.4f} without it" in page
    assert 'id="cut-points"' in page and "gives the label away" not in page

    row = {"text": "fine soup, tea and pie", "visits": None}
    shops = ["south", " SOUTH", "north", "never seen", None, float("nan"), "NA"]
    south, shouted, north, unseen, *missing = run.predict_proba(
        [row | {"shop": one} for one in shops]
    )
    assert south == shouted and north < unseen < south and len(set(missing)) == 1
    said = command(f"explain {run.path} '{row['text']}' --feature shop=south --json").out
    assert json.loads(said)["estimate"] == pytest.approx(south)
    with pytest.raises(InputError, match="reads the columns text, shop, visits"):
        run.predict(test.text)


def test_the_runs_own_config_trains_the_same_members_again(rated, tmp_path):
    run, _ = rated
    settings = load_settings(config=run.path / "config.toml")
    assert quora_han.train(run.path.parent, tmp_path / "again", settings).oof().equals(run.oof())
    without = settings.with_shared({"feature_columns": ()})
    assert list(quora_han.train(run.path.parent, tmp_path / "less", without).members) == ["linear"]


def test_auto_takes_no_id_free_text_list_or_column_that_the_test_file_lacks(tmp_path):
    def with_others(rows, seed):
        table = reviews(rows, seed)
        return table.assign(
            user=table.id + "u",
            row=range(rows),
            note=table.text * 5,
            tags="['a']",
            day=pd.date_range("2020-01-01", periods=rows),
            later=table.visits if seed == 0 else None,
        )

    contest(tmp_path, with_others, ["stars"], ["price"])
    dataset = read_inputs(tmp_path, load_settings(feature_columns="auto"))
    assert list(dataset.rows.side) == ["shop", "visits", "day"]
    for name, message in (
        ("price", "no values"),
        ("later", "no values"),
        ("stars", "is the label"),
    ):
        with pytest.raises(InputError, match=message):
            read_inputs(tmp_path, load_settings(feature_columns=name, label_column="stars"))


@pytest.mark.parametrize(
    "leak", [lambda y: y.map({0: "no", 1: "sent"}), lambda y: y * 7 + y.index / 99]
)
def test_a_column_that_gives_the_label_away_is_named(tmp_path, leak):
    table = reviews(240, 0).assign(label=lambda rows: (rows.stars == 5).astype(int))
    run = train(
        table.assign(after=leak(table.label)), tmp_path / "run", feature_columns=("after", "shop")
    )
    assert "the side column 'after' alone almost gives the label away" in run.summary()
    assert "“after” alone almost gives" in quora_han.write_report(run).read_text()


def test_a_side_column_may_bend(tmp_path):
    table = reviews(400, 0).assign(label=lambda rows: rows.visits.between(150, 350).astype(int))
    assert train(table, tmp_path / "run", feature_columns="visits").metrics["score"] > 0.85


@pytest.mark.parametrize(("metric", "chance"), [("auc", 0.5), ("qwk", 0)])
def test_with_random_targets_no_side_column_scores_above_chance(tmp_path, metric, chance):
    random = np.random.default_rng(99)
    table = reviews(1500, 0).assign(user=random.integers(0, 400, 1500).astype(str) + "u")
    table["label"] = random.integers(0, 2 if metric == "auc" else 5, 1500)
    columns = ("shop", "visits", "price", "user")
    run = train(table, tmp_path / "run", metric=metric, feature_columns=columns)
    assert run.metrics["score"] < chance + 0.04
    assert max(column["explained"] for column in run.analysis()["side_columns"]) < 0.01


def test_a_blend_reads_the_side_columns_of_all_its_runs(rated, paired, command, tmp_path):
    run, test = rated
    plain = train(run.path.parent, tmp_path / "plain", metric="rmse")
    command(f"blend {plain.path} {run.path} --out {tmp_path}/blend")
    blend = quora_han.load_run(tmp_path / "blend")
    np.testing.assert_allclose(blend.predict(test), blend.table("submission.csv").stars, atol=1e-5)

    columns = {"text_column": "anchor,target", "label_column": "score", "group_column": "anchor"}
    joined = train(paired[0].path.parent, tmp_path / "joined", **columns)
    with pytest.raises(InputError):
        command(f"blend {paired[0].path} {joined.path} --out {tmp_path}/mixed")


# Log loss


def test_naive_bayes_joins_a_blend_only_under_log_loss():
    def members(preset, **settings):
        return list(load_settings(preset, **settings).named_members())

    assert members("quick", metric="log_loss") == ["frozen", "tfidf", "bayes"]
    assert members("quick", metric="auc") == ["frozen", "tfidf"]
    assert "bayes" in members("best", metric="log_loss") and "bayes" not in members("ensemble")


# Tables that would go wrong in silence


def test_a_stray_fraction_is_no_rating_and_a_code_for_no_value_is_pointed_out(tmp_path, capsys):
    table = reviews(240, 0).drop(columns="price").astype({"stars": float})
    table.loc[3, "stars"] = 3.5
    run = train(table, tmp_path / "run", metric="qwk", label_column="stars")
    assert run.task.ratings == [1, 2, 3, 4, 5] and "such as 3.5" in capsys.readouterr().err
    table.loc[3, "stars"] = -999
    train(table, tmp_path / "coded", metric="rmse", label_column="stars")
    assert "mostly from 1 to 5, but reaches -999" in capsys.readouterr().err


def test_a_row_that_lacks_one_of_its_targets_is_set_aside(tmp_path):
    table = reviews(60, 0)
    table.loc[3, "price"] = np.nan
    run = train(table, tmp_path, label_column=("price", "stars"))
    assert len(run.oof()) == 59 and "r0-3" not in set(run.oof().qid)


def test_shares_that_add_up_to_one_are_classes(tmp_path):
    table = reviews(120, 0)
    shares = np.exp(np.outer(table.stars - 3, [-1, 0, 1]))
    table[["low", "tie", "high"]] = (shares / shares.sum(axis=1, keepdims=True)).round(3)
    run = train(table, tmp_path, metric="log_loss", label_column=("low", "tie", "high"))
    probabilities = run.predict_proba(["awful tea", "superb tea"])
    np.testing.assert_allclose(probabilities.sum(axis=1), 1)
    assert probabilities.argmax(axis=1).tolist() == [0, 2]


def test_a_side_column_that_is_no_longer_numbers_draws_one_warning(rated, capsys):
    run, test = rated
    run.predict(test)
    assert "count as missing" not in capsys.readouterr().err
    run.predict(test.assign(visits=test.visits.astype(str) + " times"))
    assert capsys.readouterr().err.count("'visits' was numbers in training") == 1


def test_a_sample_that_asks_for_another_of_the_training_columns_draws_a_warning(tmp_path, capsys):
    contest(tmp_path, reviews, ["stars"], ["price"])
    read_inputs(tmp_path, load_settings(label_column="stars"))
    assert "learns another column" not in capsys.readouterr().err
    read_inputs(tmp_path, load_settings(label_column="price"))
    assert "asks for 'stars', which the training table has too" in capsys.readouterr().err


def test_one_long_token_does_not_throw_an_estimate_off_the_scale(priced):
    run, _ = priced
    short, long = run.predict([f"good soup, tea and pie {'x' * size}" for size in (30, 3000)])
    assert abs(short - long) < 10


def test_a_row_of_totals_and_dates_in_a_local_form_are_pointed_out(tmp_path, capsys):
    table = reviews(60, 0).assign(day=["3/2/2024", "2 Mar 2024", "02.03.2024"] * 20)
    table.loc[60] = table.loc[0].to_dict() | {"id": "Total", "stars": table.stars.sum()}
    train(table, tmp_path, metric="rmse", label_column="stars", feature_columns=("day", "shop"))
    log = capsys.readouterr().err
    assert "'stars' is the sum of the others" in log and log.count("as YYYY-MM-DD") == 1
