"""Columns, the task and the submission's form, as they follow from the tables."""

import shlex

import numpy as np
import pandas as pd
import pytest

from quora_han import InputError, load_settings
from quora_han.core.config import parse_overrides
from quora_han.data.inputs import read_inputs

ROWS = 60
TEXTS = [f"some words about the thing called {'x' * row}" for row in range(ROWS)]
TWO = [0, 0, 1] * 20  # Labels of two classes.
THREE = ["red", "green", "blue"] * 20


def read(folder, train, test=None, sample=None, **settings):
    """Write an input folder and read it. `test` lists the columns of `train` that test.csv has."""
    train = pd.DataFrame(train)
    train.to_csv(folder / "train.csv", index=False)
    if test:
        train[test][:3].to_csv(folder / "test.csv", index=False)
    if sample:
        pd.DataFrame(sample).to_csv(folder / "sample_submission.csv", index=False)
    return read_inputs(folder, load_settings(**settings))


def table(**labels):
    """The columns `id` and `body`, and the given ones."""
    return {"id": range(ROWS), "body": TEXTS} | labels


def test_the_columns_follow_from_the_sample_the_test_file_and_the_lengths(tmp_path, capsys):
    links = [f"https://example.org/{'long' * 30}/{row}" for row in range(ROWS)]
    train = {"Key": [f"k{row}" for row in range(ROWS)], "url": links, "place": "New York"}
    train |= {"Tweet": TEXTS, "rater": THREE, "Spam": TWO}
    sample = {"Key": ["k0", "k1", "k2"], "Spam": 0}
    rows = read(tmp_path, train, ["Key", "url", "place", "Tweet"], sample)
    assert rows.chosen == {
        "id_column": "Key",
        "text_column": "Tweet",
        "label_column": "Spam",
        "feature_columns": (),
    }
    assert "id_column=Key; text_column=Tweet; label_column=Spam" in capsys.readouterr().err


@pytest.mark.parametrize("separator", [",", ";", "\t"])
def test_one_table_needs_no_setting(tmp_path, separator):
    pd.DataFrame({"Review": TEXTS, "Colour": THREE}).to_csv(tmp_path / "mine.csv", sep=separator)
    rows = read_inputs(tmp_path / "mine.csv", load_settings())
    assert (rows.texts, rows.task.classes) == (TEXTS, ("blue", "green", "red"))


@pytest.mark.parametrize(
    ("train", "test"),
    [
        (table(**{"Other text": TEXTS, "y": TWO}), ["id", "body", "Other text"]),
        (table(colour=THREE, size=THREE[::-1]), ["id", "body"]),
        (table(first=TWO, second=TWO[::-1]), None),
    ],
)
def test_every_setting_that_an_ambiguous_table_is_offered_works(tmp_path, train, test):
    with pytest.raises(InputError, match=r"train\.csv, line 1: .*several could be") as refusal:
        read(tmp_path, train, test)
    words = shlex.split(str(refusal.value).partition("Pass ")[2].removesuffix("."))
    offers = [words[at + 1] for at, word in enumerate(words) if word == "--set"]
    chosen = [read(tmp_path, train, test, **parse_overrides([pair])).chosen for pair in offers]
    assert len(set(map(str, chosen))) == len(offers) > 1


@pytest.mark.parametrize("value", ["title,body", "[title, body]", '["title", "body"]'])
def test_several_texts_are_joined(tmp_path, value):
    rows = read(tmp_path, table(title="Hello", y=TWO), **parse_overrides([f"text_column={value}"]))
    assert rows.texts[0] == f"Hello\n\n{TEXTS[0]}"


def test_the_text_needs_no_spaces_and_a_wordy_label_is_not_it(tmp_path):
    texts = [f"这是第{row}条很长很长的评论文字内容" for row in range(ROWS)]
    assert read(tmp_path, {"a": ["quite good", "bad"] * 30, "b": texts}).texts == texts


def test_a_shorter_text_column_is_pointed_out(tmp_path, capsys):
    read(tmp_path, {"title": TEXTS, "body": [text * 3 for text in TEXTS], "y": TWO})
    assert "--set text_column=title,body" in capsys.readouterr().err


def test_a_small_class_named_like_the_others_is_no_typo(tmp_path):
    labels = ["topic_a", "topic_b"] * 300 + ["topic_c"] * 8
    assert read(tmp_path, {"question_text": "Why?", "y": labels}).task.outputs == 3


def test_a_name_may_hold_a_comma(tmp_path):
    assert read(tmp_path, {"a, b": TEXTS, "y": TWO}, text_column="a, b").texts == TEXTS


@pytest.mark.parametrize(
    ("labels", "positive"),
    [
        (["negative", "positive", "positive"], "positive"),
        (["No", "Yes", "Yes"], "Yes"),
        ([False, True, True], "True"),
        (["ham", "ham", "spam"], "spam"),
        (["no", "spam", "spam"], "spam"),
        ([-1, 1, 1], "1"),
    ],
)
def test_the_positive_class_says_so_or_is_the_rarer(tmp_path, labels, positive):
    rows = read(tmp_path, table(y=labels * 20))
    assert rows.task.classes[1] == positive and rows.targets[2, 0] == 1


@pytest.mark.parametrize(
    ("two", "typo"), [(["0", "1"], "2"), (["yes", "no"], "maybe"), (["ham", "spam"], "sapm")]
)
def test_a_typo_is_not_a_third_class_unless_asked(tmp_path, two, typo):
    train = table(y=[*(two * 30)[1:], typo])
    with pytest.raises(InputError, match=f"line 61: a third label, '{typo}'.*task=multiclass"):
        read(tmp_path, train)
    assert read(tmp_path, train, task="multiclass").task.outputs == 3


def test_a_rare_class_draws_a_warning(tmp_path, capsys):
    rows = read(tmp_path, table(y=[*THREE[1:], "mauve"]), train_rows=50)
    assert rows.task.outputs == 4 and np.bincount(rows.folds).tolist() == [10] * 5
    assert "'mauve' (1)" in capsys.readouterr().err


def test_a_class_is_one_however_its_letters_are_composed(tmp_path):
    rows = read(
        tmp_path, table(y=["caf\u00e9", "Cafe\u0301", "tea", "milk"] * 15, note="", lang="en")
    )
    assert rows.task.classes == ("caf\u00e9", "milk", "tea")


def test_labels_joined_by_bars_are_several(tmp_path):
    rows = read(tmp_path, table(y=["a", "a|b", "b"] * 20))
    assert (rows.task.name, rows.targets[:3].tolist()) == ("multilabel", [[1, 0], [1, 1], [0, 1]])


@pytest.mark.parametrize(
    ("labels", "settings", "message"),
    [
        ({"y": ["no", "yes"] * 30}, {"positive_label": "x"}, "positive_label.*found 'no', 'yes'"),
        ({"y": THREE}, {"task": "binary"}, "line \\d: a third label"),
        ({"y": np.arange(ROWS) * 7}, {"label_column": "y"}, "hardly look like classes.*rmse"),
        ({"a": TWO, "b": [*TWO[1:], 2]}, {"label_column": ["a", "b"]}, "line 61: the label 'b'"),
        ({"a": TWO, "b": TWO}, {"label_column": ["a", "b"], "task": "multiclass"}, "0 classes"),
        ({"y": THREE}, {"threshold": "recall:0.9"}, "no meaning"),
        ({"y": TWO, "w": [*TWO[1:], -1]}, {"weight_column": "w"}, "line 61: the weight is '-1'"),
        ({"y": TWO, "w": [*["0,125", "1,5"] * 29, 1, "1,500"]}, {"weight_column": "w"}, "line 61"),
        ({"y": TWO, "g": THREE}, {"group_column": "g"}, r"groups \(3\) than folds"),
        ({"y": TWO}, {"text_column": "nope"}, "no column 'nope'"),
    ],
)
def test_faults_are_named(tmp_path, labels, settings, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, table(**labels), **settings)


WORDS = {"y": ["negative", "positive", "positive"] * 20}
IDS = {"id": [0, 1, 2]}


@pytest.mark.parametrize(
    ("labels", "sample", "metric", "expected"),
    [
        ({"y": TWO}, None, "auto", {"qid": ["0", "1", "2"], "prediction": [0, 0, 1]}),
        ({"y": TWO}, None, "auc", {"qid": ["0", "1", "2"], "prediction": [0.25, 0.25, 0.75]}),
        ({"y": THREE}, None, "auto", {"prediction": THREE[:3]}),
        ({"y": THREE}, None, "log_loss", {"probability:red": [0.75, 0.25, 0.25]}),
        ({"y": TWO}, {"Out": 0, "id": [2, 0, 1]}, "auto", {"Out": list("100"), "id": list("201")}),
        ({"y": TWO}, IDS | {"y": False}, "auto", {"y": ["False", "False", "True"]}),
        ({"y": TWO}, IDS | {"y": 0.0}, "auto", {"y": ["0.0", "0.0", "1.0"]}),
        ({"y": TWO}, IDS | {"y": 0.5}, "auc", {"y": [0.25, 0.25, 0.75]}),
        (WORDS, IDS | {"y": "negative"}, "auto", {"y": WORDS["y"][:3]}),
        (WORDS, IDS | {"y": 0, "note": "x"}, "auto", {"y": list("011"), "note": list("xxx")}),
        (WORDS, IDS | {"y": 0}, "auto", {"y": list("011")}),
        (WORDS, IDS | {"negative": 0.5, "positive": 0.5}, "auc", {"negative": [0.75, 0.25, 0.25]}),
        ({"y": THREE}, IDS | {"y": "RED"}, "auto", {"y": ["RED", "GREEN", "BLUE"]}),
        ({"y": THREE}, IDS | {"red": 0, "blue": 1, "green": 0}, "auto", {"blue": list("001")}),
        (
            {"y": [3, 1, 2] * 20},
            IDS | {"c_3": 0, "c_1": 0, "c_2": 0},
            "auc",
            {"c_3": [0.75, 0.25, 0.25]},
        ),
        ({"a": TWO, "b": [1, 0, 1] * 20}, IDS | {"b": 0, "a": 0}, "auto", {"b": list("101")}),
        (
            {"a": TWO, "b": [1, 0, 1] * 20},
            IDS | {"tags": "a b"},
            "auto",
            {"tags": ["b", "", "a b"]},
        ),
    ],
)
def test_the_submission_has_the_samples_form(tmp_path, labels, sample, metric, expected):
    rows = read(tmp_path, table(**labels), ["id", "body"], sample, metric=metric)
    truth = rows.targets[:3]
    header, columns = rows.submission(rows.task, rows.test_ids, 0.25 + truth / 2, truth == 1)
    assert header == list(sample or header) and header[0] == next(iter(sample or ["qid"]))
    assert {name: list(columns[header.index(name)]) for name in expected} == expected


def test_a_sample_of_probabilities_draws_a_warning_under_another_metric(tmp_path, capsys):
    read(tmp_path, table(y=TWO), ["id", "body"], IDS | {"y": 0.5})
    assert "--set metric=auc" in capsys.readouterr().err


def test_extra_rows_of_a_training_group_are_dropped(tmp_path):
    pd.DataFrame(table(y=TWO, author=range(ROWS))).to_csv(tmp_path / "train.csv")
    extra = {"body": ["new text", "newer text"], "y": 1, "author": [3, 300]}
    pd.DataFrame(extra).to_csv(tmp_path / "extra.csv")
    rows = read_inputs(tmp_path, load_settings(group_column="author"), [tmp_path / "extra.csv"])
    assert rows.texts[ROWS:] == ["newer text"]
