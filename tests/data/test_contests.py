"""A contest's files, however they are ordered and spelled, give each id the same answer."""

import csv
import io
import random
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import quora_han
from quora_han.core.errors import InputError
from quora_han.core.settings import RunSettings
from quora_han.data.inputs import read_inputs

WORDS = {"bank": "card loan money", "sport": "goal team match", "weather": "rain snow wind"}
TOPICS = list(WORDS)


def text_about(topic, number):
    return f"{WORDS[topic]} and other words {'x' * (number + 1)}"


def submission_of(folder, **settings):
    """What a perfect model would submit, as rows of cells."""
    dataset = read_inputs(folder, RunSettings(folds=2, **settings))
    task, train_rows = dataset.task, len(dataset.train_ids)
    pairs = zip(dataset.texts[:train_rows], dataset.targets, strict=False)
    by_word = {text.split()[0]: targets for text, targets in pairs}
    decided = np.array([by_word[text.split()[0]] for text in dataset.texts[train_rows:]], bool)
    header, columns = dataset.submission(
        task, dataset.test_ids, np.where(decided, 0.9, 0.05), decided
    )
    return [",".join(map(str, row)) for row in [header, *zip(*columns, strict=True)]]


def write_contest(folder, sample, labels=TOPICS, keys=("id",), **more):
    train = pd.DataFrame({"text": [text_about(TOPICS[at % 3], at) for at in range(12)]})
    train = train.assign(label=[labels[at % 3] for at in range(12)], **more)
    test = pd.DataFrame({"text": [text_about(topic, 20) for topic in TOPICS]})
    for key in keys:
        test[key] = [7, 8, 9]
    train.to_csv(folder / "train.csv", index=False)
    test.to_csv(folder / "test.csv", index=False)
    (folder / "sample_submission.csv").write_text(sample.replace(" / ", "\n"))
    return folder


def save(table, path, chance):
    """Write a table in some format, with its rows and columns in some order."""
    table = table.sample(frac=1, random_state=chance.randrange(2**32))
    table = table[chance.sample(list(table), len(table.columns))]
    suffix = chance.choice([".csv", ".csv", ".tsv", ".csv.gz", ".jsonl", ".json", ".xlsx"])
    path = path.with_name(path.name + suffix)
    if "json" in suffix:
        table.to_json(path, orient="records", lines=suffix == ".jsonl")
    elif suffix == ".xlsx":
        table.to_excel(path, index=False)
    else:
        table.to_csv(path, index=False, sep="\t" if suffix == ".tsv" else chance.choice(",;"))


def outcome_of_variation(folder, seed):
    """Whether the contest was answered. If it was, every id has its right answer."""
    chance = random.Random(seed)
    key = chance.choice(["id", "Row ID", "ticket", "qid", "No."])
    text = chance.choice(["text", "Body", "note", "question_text"])
    label = chance.choice(["label", "Category", "target", "kind"])
    names = chance.choice([TOPICS, ["0", "1", "2"], ["3", "1", "2"], ["A, B", "c#", "Émeute"]])
    names = dict(zip(TOPICS, chance.sample(names, 3), strict=True))
    respellings = [str, str, str.upper, " {} ".format]
    if names["bank"].isdigit():
        respellings.append("{}.0".format)

    topics = TOPICS * 8
    train = pd.DataFrame({key: range(24), text: list(map(text_about, topics, range(24)))})
    train[label] = [chance.choice(respellings)(names[topic]) for topic in topics]
    truth = {str(100 + at): chance.choice(TOPICS) for at in range(9)}
    texts = [text_about(topic, 30 + at) for at, topic in enumerate(truth.values())]
    test = pd.DataFrame({key: list(truth), text: texts})
    for extra in chance.sample(["source", "verified", "fold"], chance.randrange(3)):
        train[extra] = [chance.randrange(2) for _ in topics]
        if chance.random() < 0.5:
            test[extra] = [at % 2 for at in range(9)]

    sample_key = chance.choice([key, key.upper(), "Id"])
    has_class_columns = chance.random() < 0.4
    answers = dict.fromkeys(names.values(), 0.33)
    if not has_class_columns:
        answers = {chance.choice([label, "Predicted"]): names["bank"]}
    save(train, folder / "train", chance)
    save(test, folder / "test", chance)
    sample_name = chance.choice(["sample_submission", "sampleSubmission", "sample_submission_null"])
    save(pd.DataFrame({sample_key: list(truth), **answers}), folder / sample_name, chance)

    try:
        run = quora_han.train(folder, folder / "run", quora_han.load_settings("tfidf", folds=2))
    except InputError as refusal:
        assert "could be the label. Pass --set" in str(refusal) and label in str(refusal)
        return False
    rows = list(csv.DictReader(io.StringIO(run.files["submission.csv"].decode())))
    assert set(rows[0]) == {sample_key, *answers}
    given = {}
    for row in rows:
        row_id = row.pop(sample_key)
        [*cells] = row.values()
        given[row_id] = max(row, key=lambda name: float(row[name])) if len(cells) > 1 else cells[0]
    plain = {row_id: name.casefold().removesuffix(".0") for row_id, name in given.items()}
    assert plain == {row_id: names[topic].casefold() for row_id, topic in truth.items()}, seed
    return True


def test_any_variation_gives_each_id_its_answer_or_names_a_cause(tmp_path):
    answered = []
    for seed in range(40):
        (tmp_path / str(seed)).mkdir()
        answered.append(outcome_of_variation(tmp_path / str(seed), seed))
    assert sum(answered) > 30


@pytest.mark.parametrize(
    ("keys", "sample", "expected"),
    [
        (["ref"], "Key,y / 9,x / 7,x / 8,x", ["Key,y", "9,weather", "7,bank", "8,sport"]),
        (["id"], "y,Key / x,9 / x,7 / x,8", ["y,Key", "weather,9", "bank,7", "sport,8"]),
        ([], "ImageId,y / 3,x / 1,x / 2,x", ["ImageId,y", "3,weather", "1,bank", "2,sport"]),
        ([], "y,Id / x,a / x,c / x,b", ["y,Id", "bank,a", "sport,c", "weather,b"]),
        (["ref"], "N,y / 9.0,x / 07,x / 8,x", ["N,y", "9.0,weather", "07,bank", "8,sport"]),
        (["id"], ",N,y / 7,9,x / 8,7,x / 9,8,x", [",N,y", "7,9,weather", "8,7,bank", "9,8,sport"]),
        (["id"], "label / x / x / x", ["label", "bank", "sport", "weather"]),
        ([], "n,y / a,x / c,x / b,x", ["n,y", "a,bank", "c,sport", "b,weather"]),
    ],
)
def test_rows_are_joined_by_whatever_key_there_is(tmp_path, keys, sample, expected):
    assert submission_of(write_contest(tmp_path, sample, keys=keys)) == expected


def test_ids_that_match_nothing_draw_a_warning(tmp_path, capsys):
    submission_of(write_contest(tmp_path, "Id,y / t9,x / t7,x / t8,x", keys=["ref"]))
    assert "nothing in the test file matches 'Id'" in capsys.readouterr().err


@pytest.mark.parametrize(("name", "expected"), [("spam", "0.9"), ("P_ham", "0.09")])
def test_a_lone_column_answers_for_the_class_that_names_it(tmp_path, name, expected):
    sample = f"id,{name} / 7,0.5 / 8,0.5 / 9,0.5"
    rows = submission_of(write_contest(tmp_path, sample, ["spam", "ham", "ham"]))
    assert rows[1].startswith(f"7,{expected}")


def test_fasttext_lines_may_have_a_test_file_without_labels(tmp_path):
    lines = [f"__label__{TOPICS[at % 3]} {text_about(TOPICS[at % 3], at)}" for at in range(9)]
    write_texts(tmp_path, {"train.txt": "\n".join(lines), "test.txt": "rain falls, a lot\ngoal\n"})
    assert submission_of(tmp_path) == ["qid,prediction", "0,weather", "1,sport"]


def test_a_mostly_empty_rival_for_the_label_is_named(tmp_path, capsys):
    assert (
        chosen_label(tmp_path, {"team": ["a", "b", "", "", "", ""] * 2, "lang": HALVES}) == "lang"
    )
    assert "pass --set label_column=team" in capsys.readouterr().err


def test_dataframes_stand_in_for_the_training_and_the_extra_table(tmp_path):
    table = pd.DataFrame({"text": [text_about(TOPICS[at % 3], at) for at in range(18)]})
    table["label"] = TOPICS * 6
    table.index = pd.Index(range(100, 118), name="id")
    settings = quora_han.load_settings("tfidf", folds=2)
    run = quora_han.train(table[:12], tmp_path / "run", settings, extra_train=table[12:])
    assert [one["rows"] for one in run.record["inputs"]] == [12, 6] and run.oof().qid[0] == "100"


def test_a_sample_that_repeats_the_texts_is_joined_by_them(tmp_path):
    rows = [f"x,{text_about(topic, 20)}" for topic in reversed(TOPICS)]
    found = submission_of(write_contest(tmp_path, " / ".join(["label,text", *rows]), keys=[]))
    assert [row.split(",")[0] for row in found] == ["label", "weather", "sport", "bank"]


@pytest.mark.parametrize(
    ("header", "cells", "expected", "warning"),
    [
        ("bank,sport,weather", ".3,.3,.3", "0.9,0.05,0.05", "holds probabilities, so"),
        ("bank,sport,weather", "1,0,0", "1,0,0", "--set metric=log_loss"),
        ("sport,food,bank,weather", ".2,.2,.2,.2", "0.05,0,0.9,0.05", "for 'food', which no"),
        ("sport,bank", ".5,.5", "0.05,0.9", "no column for 'weather'"),
        ("label,grammar,style", "3.0,3.0,3.0", "bank", "also asks for 'grammar', 'style'"),
        ("label,Usage", "bank,Public", "bank,Public", "repeats its cells in 'Usage'"),
    ],
)
def test_every_column_and_class_is_accounted_for(
    tmp_path, capsys, header, cells, expected, warning
):
    sample = " / ".join([f"id,{header}", *(f"{row},{cells}" for row in (7, 8, 9))])
    assert submission_of(write_contest(tmp_path, sample))[1] == f"7,{expected}"
    assert warning in capsys.readouterr().err


@pytest.mark.parametrize(
    ("labels", "placeholder", "expected", "is_warned"),
    [
        ((2, 4, 4), "0", "2,4,4", True),
        ((1, 2, 2), "1.0", "1.0,2,2", False),
        ((1, -1, -1), "0", "1,0,0", True),
        (("spam", "ham", "ham"), "0", "1,0,0", True),
        (("yes", "no", "no"), "0", "1,0,0", False),
        ((1, 0, 0), "0.5", "0.9,0.05,0.05", False),
    ],
)
def test_two_classes_meet_a_samples_placeholder(
    tmp_path, capsys, labels, placeholder, expected, is_warned
):
    sample = " / ".join(["id,label", *(f"{row},{placeholder}" for row in (7, 8, 9))])
    rows = submission_of(write_contest(tmp_path, sample, labels))
    assert ",".join(row.split(",")[1] for row in rows[1:]) == expected
    assert ("which is not a class" in capsys.readouterr().err) == is_warned


def test_the_summary_repeats_every_warning(tmp_path):
    folder = write_contest(tmp_path, "")
    (folder / "sample_submission.csv").rename(folder / "valid.csv")
    run = quora_han.train(folder, tmp_path / "run", quora_han.load_settings("tfidf", folds=2))
    logged = [
        line.partition("warning: ")[2] for line in run.files["train.log"].decode().split("\n")
    ]
    assert list(filter(None, logged)) == run.metrics["warnings"]
    assert "no sample submission was found" in run.summary()
    assert f"`quora-han evaluate RUN {folder / 'valid.csv'}`" in run.summary()


def chosen_label(folder, train, test=None, **settings):
    texts = [text_about(TOPICS[at % 3], at) for at in range(12)]
    pd.DataFrame({"text": texts, **train}).to_csv(folder / "train.csv", index=False)
    if test is not None:
        pd.DataFrame({"text": texts, **test}).to_csv(folder / "test.csv", index=False)
    return read_inputs(folder, RunSettings(folds=2, **settings)).chosen["label_column"]


HALVES, THIRDS = [0, 1] * 6, ["a", "b", "c"] * 4


@pytest.mark.parametrize(
    ("train", "test", "expected"),
    [
        ({"target": THIRDS, "stance": HALVES}, {"target": THIRDS}, "stance"),
        ({"target": THIRDS, "stance": HALVES}, {}, "target"),
        ({"target": THIRDS, "label": HALVES}, {"target": THIRDS}, "label"),
        ({"target": THIRDS, "label": HALVES}, {"label": HALVES}, "target"),
        ({"target": HALVES, "label": ["no", "yes"] * 6}, None, "target"),
        ({"label": THIRDS, "checked": HALVES}, {"label": [""] * 12}, "label"),
        ({"sentiment": HALVES, "retweet": HALVES, "verified": HALVES}, None, "sentiment"),
        ({"kind": THIRDS, "kfold": HALVES}, None, "kind"),
    ],
)
def test_the_label_is_chosen_where_it_is_clear(tmp_path, train, test, expected):
    assert chosen_label(tmp_path, train, test) == expected


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ({"target": THIRDS, "label": HALVES}, None),
        ({"label": THIRDS, "labels": HALVES}, None),
        ({"label": THIRDS, "checked": HALVES}, {"label": THIRDS}),
        ({"category": ["a", "b", "", "", "", ""] * 2, "lang": HALVES}, None),
    ],
)
def test_the_user_is_asked_where_it_is_not(tmp_path, train, test):
    with pytest.raises(InputError, match="several could be the label") as refusal:
        chosen_label(tmp_path, train, test)
    assert all(f"label_column={name}" in str(refusal.value) for name in train)


def test_a_target_that_the_sample_asks_for_is_kept(tmp_path):
    (tmp_path / "sample_submission.csv").write_text("target\n" + "a\n" * 12)
    train, test = {"target": THIRDS, "annotator": HALVES}, {"target": THIRDS}
    assert chosen_label(tmp_path, train, test) == "target"


def test_a_target_that_the_user_names_is_kept(tmp_path):
    train, test = {"target": THIRDS, "stance": HALVES}, {"target": THIRDS}
    assert chosen_label(tmp_path, train, test, label_column="target") == "target"


def test_a_label_that_only_varies_far_down_is_seen(tmp_path):
    rows = 9000
    table = {"body": [f"some words {at}" for at in range(rows)], "lang": ["en", "de"] * 4500}
    table["class"] = ["rare" if at in (7001, 8003) else "usual" for at in range(rows)]
    pd.DataFrame(table).to_csv(tmp_path / "notes.csv", index=False)
    assert read_inputs(tmp_path, RunSettings(folds=2)).chosen["label_column"] == "class"


def test_a_longer_column_does_not_beat_a_usual_name_in_silence(tmp_path, capsys):
    reasons = [f"the annotator explains the label at length {'y' * at}" for at in range(12)]
    tweets = [f"a {'b' * at}" for at in range(12)]
    table = pd.DataFrame({"tweet": tweets, "reason": reasons, "label": HALVES})
    table.to_csv(tmp_path / "train.csv", index=False)
    read_inputs(tmp_path, RunSettings(folds=2))
    assert "pass --set text_column=tweet" in capsys.readouterr().err


def write_texts(folder, files):
    for name, text in files.items():
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_text(text)


def test_folders_of_texts_under_train_and_test(tmp_path, capsys):
    files = {f"train/{TOPICS[at % 3]}/{at}.txt": text_about(TOPICS[at % 3], at) for at in range(9)}
    files |= {"train/unsup/1.txt": "unknown", "train/bank/.DS_Store": "", "train/bank/a.png": ""}
    write_texts(tmp_path, files | {"test/b.txt": "rain", "test/a.txt": "\ufeffgoal\r\n"})
    assert submission_of(tmp_path) == ["qid,prediction", "a.txt,sport", "b.txt,weather"]
    notes = capsys.readouterr().err
    assert "1 row has no label" in notes and "1 file is not read, such as" in notes


def test_a_run_inside_its_folder_of_texts_still_finds_them(tmp_path, command, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_texts(".", {f"{TOPICS[at % 3]}/{at}": text_about(TOPICS[at % 3], at) for at in range(9)})
    command("train --input . --out run --preset tfidf --set folds=2 --workers 1 --no-report")
    assert command("mistakes run --out mistakes.csv").out.startswith("mistakes.csv: ")
    assert command("evaluate run .").out.split()[:2] == ["accuracy", "1.0000"]
    with pytest.raises(InputError, match="this is an input"):
        command("mistakes run --out bank/0")
