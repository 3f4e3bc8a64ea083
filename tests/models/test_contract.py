"""What every learner owes, the example plug-in included."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from conftest import EXAMPLE, read_result_table, run_python, tiny_member, tiny_settings, write_task
from sklearn.metrics import roc_auc_score

import quora_han
from quora_han.core.sample import SAMPLE
from quora_han.models.catalog import LEARNERS, learner_class
from quora_han.tasks.binary import Binary

TRAIN, TEST = (pd.read_csv(SAMPLE / f"{name}.csv") for name in ("train", "test"))
TEXTS = TEST.question_text.tolist()


@pytest.fixture(params=[*(name for name in LEARNERS if name not in ("outside", "table")), "own"])
def model(request):
    """The settings that choose it. `table` reads no words, and joins the runs with side columns."""
    if request.param != "transformer":
        return {"model": request.param, "learning_rate": 0.01}
    encoder = request.getfixturevalue("tiny_encoder")
    return {"model": "transformer", "encoder": encoder, "learning_rate": 0.002}


@pytest.fixture(autouse=True)
def example():
    quora_han.load_plugin(EXAMPLE)


@pytest.mark.slow
def test_it_fits_saves_loads_and_answers_alike_alone_in_a_batch_and_in_threads(tmp_path, model):
    quora_han.train(SAMPLE, tmp_path / "run", tiny_settings(**model, epochs=12))
    run = quora_han.load_run(tmp_path / "run")
    written = read_result_table(tmp_path / "run/test.csv")
    assert run.metrics["oof_average_precision"] > 0.6
    with ThreadPoolExecutor(4) as threads:
        for found in threads.map(run.predict_proba, [TEXTS] * 24):
            np.testing.assert_allclose(found, written.probability, atol=1e-5)
    alone = [run.predict_proba([text])[0] for text in TEXTS[:5]]
    np.testing.assert_allclose(alone, written.probability[:5], atol=1e-5)
    assert np.isfinite(run.predict_proba(["", "word " * 500])).all()
    doubtful = TEXTS[(written.probability - 0.5).abs().argmin()]
    assert max(abs(word.effect) for word in quora_han.explain(run, doubtful).words) > 0.01


@pytest.mark.slow
def test_fits_in_threads_do_not_spoil_each_other(tmp_path, model):
    def train(name, seed):
        return quora_han.train(
            SAMPLE, tmp_path / name, tiny_settings(**model, seed=seed, fold_seed=seed)
        )

    with ThreadPoolExecutor(2) as threads:
        together = list(threads.map(train, "ab", (0, 1)))
    for seed, run in enumerate(together):
        assert run.oof().equals(train(f"alone-{seed}", seed).oof())
        assert (run.path / "train.log").read_text().count("plan: ") == 1


@pytest.mark.slow
@pytest.mark.parametrize("task", ["multiclass", "multilabel"])
def test_it_learns_every_task(tmp_path, model, task):
    settings = tiny_settings(**model, epochs=12)
    run = quora_han.train(write_task(tmp_path / "input", task), tmp_path / "run", settings)
    assert run.metrics["task"] == task and run.metrics["score"] > 0.7
    written = run.table("test.csv").iloc[:, 1:]
    np.testing.assert_allclose(run.predict_proba(TEXTS), written, atol=1e-5)


def with_pairs_and_sides(texts, seed, strangers=None):
    """Rows whose second text is their first, or else one of the first so many texts."""
    random = np.random.default_rng(seed)
    is_same = random.random(len(texts)) < 0.5
    return pd.DataFrame(
        {
            "first": texts,
            "second": np.where(is_same, texts, random.choice(texts[:strangers], len(texts))),
            "size": np.where(
                random.random(len(texts)) < 0.1, np.nan, random.normal(size=len(texts))
            ),
            "shop": random.choice(["north", "south", "east"], len(texts)),
        }
    )


def targets_of(rows, task):
    """The label columns, and the metric that sets the task."""
    same = (rows["first"] == rows.second).astype(int)
    south = (rows.shop == "south").astype(int)
    return {
        "binary": ({"y": same}, "auc"),
        "soft": ({"y": 0.15 + 0.7 * same}, "auc"),
        "multiclass": (
            {"y": np.where(south, "south", np.where(same, "same", "other"))},
            "accuracy",
        ),
        "multilabel": ({"y": same, "z": (rows["size"] > 0).astype(int)}, "auc"),
        "regression": ({"y": 500 + 90.5 * same, "z": rows["size"].fillna(0) / 100}, "pearson"),
        "ratings": ({"y": 1 + 2 * same + south}, "qwk"),
    }[task]


@pytest.mark.slow
@pytest.mark.parametrize(
    "task", ["binary", "soft", "multiclass", "multilabel", "regression", "ratings"]
)
def test_it_learns_every_task_from_pairs_and_side_columns(tmp_path, model, task):
    short = TRAIN.question_text.str.split().str[:4].str.join(" ")
    # Only pretraining teaches an encoder to compare, so a random one must know strangers by sight.
    strangers = 2 if model["model"] == "transformer" else None
    train, test = with_pairs_and_sides(short, 0, strangers), with_pairs_and_sides(short[:30], 1)
    labels, metric = targets_of(train, task)
    train.assign(**labels).to_csv(tmp_path / "train.csv", index=False)
    test.to_csv(tmp_path / "test.csv", index=False)
    columns = {"pair_columns": ("first", "second"), "feature_columns": "auto"}
    settings = tiny_settings(**model, **columns, epochs=10, metric=metric, label_column=[*labels])
    run = quora_han.train(tmp_path, tmp_path / "run", settings, vectors=[SAMPLE / "embeddings.zip"])
    assert list(run.members) == [model["model"], "side"] and not run.metrics["failures"]
    assert run.metrics["score"] > 0.75

    spreads = run.task.spreads()
    written = run.table("test.csv")[run.task.columns("probability")].to_numpy()
    np.testing.assert_allclose(run.probabilities(test) / spreads, written / spreads, atol=1e-5)
    alone = run.probabilities(test[3:4].to_dict("records"))
    np.testing.assert_allclose(alone / spreads, written[3:4] / spreads, atol=1e-5)


@pytest.mark.slow
def test_it_learns_a_number_in_any_units(tmp_path, model):
    prices = TRAIN.assign(target=-70_000.5 + 9_000 * TRAIN.target)
    settings = tiny_settings(**model, epochs=12)
    run = quora_han.train(prices, tmp_path / "run", settings, vectors=[SAMPLE / "embeddings.zip"])
    assert run.metrics["task"] == "regression" and run.metrics["score"] < 0.85 * prices.target.std()


@pytest.mark.slow
def test_its_export_agrees_on_pairs_and_side_columns(tmp_path, model):
    if model["model"] == "own":
        pytest.skip("a plug-in's network cannot be exported")
    rows = with_pairs_and_sides(TRAIN.question_text[:120], 0)
    labels, _ = targets_of(rows, "regression")
    columns = {"pair_columns": ("first", "second"), "feature_columns": ("size", "shop")}
    more = {"cnn": "document", "count_features": True, "tuned_words": 5}
    settings = tiny_settings(**model, **columns, **more, label_column=[*labels])
    run = quora_han.train(
        rows.assign(**labels), tmp_path / "run", settings, vectors=[SAMPLE / "embeddings.zip"]
    )
    served = quora_han.load_model(quora_han.export_model(run, tmp_path / "m", precision="float32"))
    new = with_pairs_and_sides(["", "Qwzx", "Why? No. " * 40, *TEXTS[:20]], 1).assign(shop="west")
    for part in (new, new[:1], new[5:6], new[:0]):
        spreads = run.task.spreads()
        np.testing.assert_allclose(
            served.predict(part) / spreads, run.predict(part) / spreads, atol=1e-5
        )


@pytest.mark.slow
def test_it_follows_the_weights_of_the_rows(tmp_path, model):
    """Every text stands twice, and the copy with the wrong label weighs nothing."""
    right = TRAIN.assign(weight=2)
    wrong = TRAIN.assign(qid=TRAIN.qid + "x", target=1 - TRAIN.target, weight=0)
    pd.concat([right, wrong]).assign(pair=lambda t: t.qid.str[:20]).to_csv(tmp_path / "rows.csv")
    settings = tiny_settings(**model, epochs=8, weight_column="weight", group_column="pair")
    vectors = [SAMPLE / "embeddings.zip"]
    scored = quora_han.train(
        tmp_path / "rows.csv", tmp_path / "run", settings, vectors=vectors
    ).oof()
    first, second = scored[: len(TRAIN)], scored[len(TRAIN) :]
    assert first.fold.tolist() == second.fold.tolist()
    assert roc_auc_score(first.target, first.probability) > 0.8


@pytest.mark.parametrize(
    ("settings", "gaps"),
    [
        ({}, []),
        ({"cnn": "document", "count_features": True}, ["a CNN branch", "count features"]),
        ({"pooling": "attention+max"}, ["max pooling"]),
        ({"pooling": "mean"}, None),
        ({"model": "flat"}, None),
        ({"model": "own"}, None),
        ({"model": "linear"}, None),
        ({"model": "transformer"}, None),
    ],
)
def test_only_a_han_with_attention_says_what_bypasses_it(settings, gaps):
    member = tiny_member(**settings)
    assert learner_class(member)(member, Binary()).attention_gaps() == gaps


def test_networks_and_transformers_can_be_students():
    learners = {name: learner_class(tiny_member(model=name)) for name in [*LEARNERS, "own"]}
    students = {name for name, learner in learners.items() if learner.can_be_student}
    assert students == {"han", "flat", "own", "transformer"}


def test_the_catalog_imports_no_heavy_library():
    program = """
        import sys
        import quora_han.models.catalog
        print(*{"onnx", "pandas", "scipy", "tensorflow", "torch"} & set(sys.modules))
    """
    assert run_python(program).split() == []


@pytest.mark.slow
def test_tfidf_fits_each_of_many_labels_as_it_would_fit_that_one_alone(tmp_path, monkeypatch):
    """The two go through different optimisers."""
    monkeypatch.setattr("quora_han.models.linear.MANY_CLASSES_TOLERANCE", 1e-9)
    table = write_task(tmp_path / "input", "multilabel") / "train.csv"

    def answers(labels):
        settings = quora_han.load_settings(
            "tfidf", folds=2, linear_c=2, label_column=labels, group_column="half"
        )
        frame = pd.read_csv(table).assign(half=lambda rows: rows.id % 2)
        return quora_han.train(frame, tmp_path / labels, settings).predict_proba(TEXTS)

    np.testing.assert_allclose(answers("rude,why,how")[:, 0], answers("rude"), atol=2e-3)
