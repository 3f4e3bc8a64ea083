"""JSON Lines, Parquet, odd quoting and missing headers: each is read, or refused with advice."""

import bz2
import gzip
import json

import openpyxl
import pandas as pd
import pytest
from data.advice import read_as_advised
from hypothesis import given
from hypothesis import strategies as st

from quora_han.core.errors import InputError
from quora_han.core.settings import RunSettings
from quora_han.data.inputs import InputTables, read_inputs

TABBED = "qid\tquestion_text\ttarget\n"
FRAME = pd.DataFrame(
    {
        "id": [9007199254740993, 2, 3, 4],
        "text": ['"So" it is', "Où\u2028est 👩‍🎨?", None, "2019-01-01"],
        "label": [True, False, True, False],
        "meta": [{"a": [1]}] * 4,
    },
    index=[7, 5, 3, 9],
)
LINES = FRAME.to_json(orient="records", lines=True)
PARQUET = FRAME.to_parquet()


def saved(folder, name, content):
    """Write text or bytes to a file, and return its path."""
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder / name


SAVED_FORMS = {
    "a.jsonl": LINES,
    "a.ndjson": FRAME.to_json(orient="records", lines=True, force_ascii=False),
    "joined.JSONL": "".join(f"\ufeff{line}\r\n\r\n" for line in LINES.split("\n")),
    "absent key.json": LINES.replace('"text":null,', ""),
    "a.jsonl.gz": gzip.compress(LINES.encode()),
    "a.csv.bz2": bz2.compress(FRAME.to_csv(index=False).encode()),
    "a.parquet": PARQUET,
    "categories.parquet": FRAME.astype({"text": "category", "label": float}).to_parquet(),
}


@pytest.mark.parametrize("name", SAVED_FORMS)
def test_typed_tables_read_as_their_csv(tmp_path, name):
    rows, advice = read_as_advised(saved(tmp_path, name, SAVED_FORMS[name]))
    assert (rows.ids, rows.texts) == (list(map(str, FRAME.id)), FRAME.text.fillna("").tolist())
    assert (advice, rows.targets[:, 0].tolist()) == ({}, [1, 0, 1, 0])


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_lists_of_labels_make_a_multilabel_task(tmp_path, suffix):
    frame = pd.DataFrame({"text": list("abcdefgh"), "labels": [["x", "y"], ["y"], [], ["x"]] * 2})
    content = frame.to_json(orient="records", lines=True)
    path = saved(tmp_path, f"a.{suffix}", content if suffix == "jsonl" else frame.to_parquet())
    rows = read_inputs(path, RunSettings(folds=2))
    assert rows.task.classes == ("x", "y")
    assert rows.targets[:4].tolist() == [[1, 1], [0, 1], [0, 0], [1, 0]]


def records(*texts_and_labels):
    """JSON Lines with Quora's columns."""
    return "".join(
        json.dumps({"question_text": x, "target": y}) + "\n" for x, y in texts_and_labels
    )


FAULTS = {
    "line 4: not one JSON object": ("a.jsonl", LINES[:-9]),
    "line 1: not one JSON array": (
        "a.json",
        FRAME.to_json(orient="records")[:-9],
    ),
    "line 1: not one JSON.*given twice": ("a.jsonl", '{"text": "a", "text": "b"}'),
    "line 1: not one JSON.*recursion": ("a.jsonl", '{"a":' + "[" * 200_000),
    "line 2: a cell holds.*one value": ("a.jsonl", records(("a", 0), (["b", "c"], 1))),
    "item 1: .* is not an object": ("a.json", FRAME.to_json(orient="values")),
    "cut off, damaged, locked, or not a workbook": ("a.xlsx", LINES),
    "line 1: no row has a label": ("a.jsonl", records(("a", None), ("b", float("nan")))),
    "line 1: no rows": ("a.jsonl", "\n"),
    "JSON. End its name in .json": ("a.csv", LINES),
    "Parquet file. End its name in .parquet": ("a.csv", PARQUET),
    "cut off, damaged, or not Parquet": ("a.parquet", PARQUET[:-20]),
    "row 1: no rows": ("a.parquet", FRAME[:0].to_parquet()),
    "row 1: no row has a label": ("a.parquet", FRAME.assign(label=None).to_parquet()),
    "line 3: found 2 fields": ("a.tsv", TABBED + 'a\t"Fine"\t1\nb\tCut'),
}


@pytest.mark.parametrize("message", FAULTS)
def test_faults_are_named(tmp_path, message):
    with pytest.raises(InputError, match=message):
        read_as_advised(saved(tmp_path, *FAULTS[message]))


def test_half_an_emoji_can_be_written_again(tmp_path):
    rows, _ = read_as_advised(saved(tmp_path, "a.jsonl", records(("cut \ud83d", 1))))
    assert rows.texts == ["cut \ufffd"]


HEADERLESS = {"header": False, "text_column": "2", "label_column": "1"}
ADVISED = [  # The file, the advice that is followed, and the texts that are then read.
    (TABBED + 'a\t"Never closed\t1\nb\tSo\t0\n', {}, ['"Never closed', "So"]),
    (TABBED + 'a\t"Whole"\t1\nb\t"Part" of it\t0\n', {}, ['"Whole"', '"Part" of it']),
    (TABBED + 'a\t"Two\nlines"\t1\nb\t"A ""b"""\t0\n', {}, ["Two\nlines", 'A "b"']),
    (TABBED + 'a\t"x\t1\n\nb\ty"\t0\n', {"quoting": "none"}, ['"x', 'y"']),
    ('qid,question_text,target\na,"So" it is,1\nb,x,0\n', {"quoting": "none"}, ['"So" it is', "x"]),
    (
        'qid,question_text,target\na,"\\"Hi\\", I said\\n",1\nb,"C:\\\\ or D:\\x",0\n',
        {"quoting": "backslash"},
        ['"Hi", I said\\n', "C:\\ or D:\\x"],
    ),
    ("1,one fine day\n0,no\n", HEADERLESS, ["one fine day", "no"]),
    ('\n"1";"so, so, so"\n"0";"not at all"\n', HEADERLESS, ["so, so, so", "not at all"]),
    ("1\tyes, yes\n0\tno, no\n", HEADERLESS, ["yes, yes", "no, no"]),
    ("May report,,\n\nid,text,label\na,all fine,1\nb,not so,0\n", {}, ["all fine", "not so"]),
    ("What did you think of it,Stars\nall fine,1\nnot so,0\n", {}, ["all fine", "not so"]),
]


@pytest.mark.parametrize("content, advice, texts", ADVISED, ids=range(len(ADVISED)))
def test_the_advice_leads_to_every_row(tmp_path, content, advice, texts):
    rows, followed = read_as_advised(saved(tmp_path, "a.txt", content))
    assert (followed, rows.texts, rows.targets[:, 0].tolist()) == (advice, texts, [1, 0])


def test_a_csv_that_reads_both_ways_draws_a_warning(tmp_path, capsys):
    content = 'qid,question_text,target\na,"Best,1\nb,13",0\nc,Fine,1\n'
    assert read_as_advised(saved(tmp_path, "a.csv", content))[0].ids == ["a", "c"]
    assert "line 2: a quote joins 2 lines" in capsys.readouterr().err


@given(st.lists(st.text('"\\ ,a', min_size=1, max_size=5), min_size=1, max_size=5))
def test_an_unquoted_tsv_never_loses_a_row_in_silence(tmp_path_factory, texts):
    content = TABBED + "".join(f"{at}\t{text}\t1\n" for at, text in enumerate(texts))
    tables = InputTables(saved(tmp_path_factory.getbasetemp(), "a.tsv", content), RunSettings())
    try:
        ids = tables.unlabelled(tables.train).ids
    except InputError as error:
        assert "--set quoting=none" in str(error)
    else:
        assert len(ids) == len(texts)
    tables = InputTables(tables.train.path, RunSettings(quoting="none"))
    assert tables.unlabelled(tables.train).texts == texts


def test_a_short_first_row_is_no_title_where_there_is_no_header(tmp_path, capsys):
    path = saved(tmp_path, "a.csv", "so it is,\n" + "fine,1\npoor,0\n" * 2)
    read_inputs(path, RunSettings(header=False, text_column="1", label_column="2", folds=2))
    assert "line 1: 1 row has no label" in capsys.readouterr().err


def workbook(path, *sheets, hidden=()):
    book = openpyxl.Workbook()
    for number, rows in enumerate(sheets):
        sheet = book.create_sheet(f"sheet {number}")
        sheet.sheet_state = "hidden" if number in hidden else "visible"
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def test_a_workbook_as_people_keep_one(tmp_path):
    texts = ['Two\nlines, "quoted"', "a; b\tc", "007", "NA"]
    rows = [[None, at, text, at % 2 == 1] for at, text in enumerate(texts)]
    sheet = [["Tickets of March"], [], [None, "id", "text", "label"], *rows[:2], [], *rows[2:]]
    path = workbook(tmp_path / "a.xlsx", [["notes"], ["more"]], sheet, sheet, hidden=[2])
    found = read_inputs(path, RunSettings(folds=2))
    assert (found.train_ids, found.texts) == (list("0123"), texts)
    assert found.targets[:, 0].tolist() == [0, 1, 0, 1]
    with pytest.raises(InputError, match="2 sheets hold data"):
        read_inputs(workbook(path, sheet, sheet), RunSettings(folds=2))


@pytest.mark.parametrize("name", ["train.txt", "cooking.train", "train.ft.txt.gz"])
def test_fasttext_lines_may_have_their_labels_anywhere(tmp_path, name):
    lines = (
        '\ufeff__label__a one, "two\r\n\r\nthree __label__b\r\n__label__a\tfour\n__label__b five'
    )
    content = gzip.compress(lines.encode()) if name.endswith("gz") else lines.encode()
    found = read_inputs(saved(tmp_path, name, content), RunSettings(folds=2))
    assert (found.texts, found.task.classes) == (['one, "two', "three", "four", "five"], ("a", "b"))


def test_a_test_file_without_header_or_labels_has_its_columns_moved(tmp_path):
    saved(tmp_path, "train.tsv", "".join(f"{at % 2}\tsome words {at}\tweb\n" for at in range(8)))
    saved(tmp_path, "test.tsv", "new words\tweb\n")
    rows = read_inputs(tmp_path, RunSettings(header=False, folds=2))
    assert (rows.texts[0], rows.texts[-1], rows.test_ids) == ("some words 0", "new words", ["0"])


@pytest.mark.parametrize("names", [[], ["a.csv", "b.jsonl"]])
def test_own_data_is_never_told_to_download(tmp_path, names):
    for name in names:
        saved(tmp_path, name, "")
    for source in (tmp_path, tmp_path / "absent.csv"):
        with pytest.raises(InputError, match="--input") as refusal:
            read_inputs(source, RunSettings())
        assert "kaggle download" not in str(refusal.value)


@pytest.mark.parametrize(
    ("group_column", "kept_together"), [("", ["first"]), ("author", ["first", "author"])]
)
def test_copies_in_any_case_or_spacing_share_a_fold(tmp_path, capsys, group_column, kept_together):
    forms = ("Text number {}", "TEXT  NUMBER {} ", "text\tnumber{}")
    rows = [(form.format(at), at % 2, at) for at in range(30) for form in forms]
    frame = pd.DataFrame(rows, columns=["text", "label", "first"])
    frame.loc[1, "label"] = 1
    frame["author"] = (frame.index + 1) // 3 + frame.index // 9  # Links three texts at a time.
    frame.to_csv(tmp_path / "a.csv", index=False)
    settings = RunSettings(folds=3, label_column="label", group_column=group_column)
    frame["fold"] = read_inputs(tmp_path / "a.csv", settings).folds
    for column in kept_together:
        assert frame.groupby(column).fold.nunique().max() == 1
    assert frame.fold.nunique() == 3
    assert "60 rows repeat a text, 1 with a conflicting label" in capsys.readouterr().err
