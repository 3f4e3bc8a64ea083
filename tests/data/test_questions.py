"""Reading a CSV file of questions, as any program may have saved it, and naming its faults."""

import csv
import gzip
import io
import tracemalloc
import zipfile
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from quora_han.core.errors import InputError
from quora_han.core.settings import RunSettings
from quora_han.data.input_files import find_table
from quora_han.data.questions import read_ids, read_labelled, read_questions
from quora_han.data.rows import MAX_TEXT_CHARS
from quora_han.tasks.binary import Binary

HEADER = "qid,question_text,target\n"
IDS = ["000123", "1e10", "NA", "d", "e"]
TEXTS = ['Why "this", or\nthat; or\tnot?', "NA", "null", "Où est 東京 👩‍🎨?", ""]
LABELS = [0, 1, 0, 1, 0]
ROWS = [["qid", "question_text", "target"], *map(list, zip(IDS, TEXTS, LABELS, strict=True))]


def as_csv(rows=ROWS, **dialect):
    """The rows as the standard library writes them."""
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n"} | dialect).writerows(rows)
    return text.getvalue()


def relabelled(negative, positive):
    """The clean file, with other spellings of its labels."""
    return as_csv([ROWS[0], *([*row[:2], positive if row[2] else negative] for row in ROWS[1:])])


def zipped(members):
    """The bytes of a zip of these files."""
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(zipfile.ZipInfo(name), content)
    return packed.getvalue()


def read(folder, content, name="train.csv", labelled=True, **columns):
    """Write text or bytes to a file, and read its questions."""
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    settings = RunSettings(**columns)
    if labelled:
        task = None if "positive_label" in columns else Binary()
        return read_labelled(folder / name, settings, task)[0]
    return read_questions(folder / name, settings)


def assert_clean(questions):
    """Check that these are the questions of the clean file."""
    assert questions.ids == IDS
    assert questions.texts == TEXTS
    assert questions.targets[:, 0].tolist() == LABELS
    assert questions.targets[:, 0].dtype == np.int8


CLEAN = as_csv()
SAME_AS_CLEAN = {
    "clean": CLEAN,
    "byte-order mark": "\ufeff" + as_csv(quoting=csv.QUOTE_ALL),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "doubled cr": as_csv(lineterminator="\r\r\n"),
    "no last line break": CLEAN.rstrip("\n"),
    "semicolons": as_csv(delimiter=";"),
    "tabs": as_csv(delimiter="\t"),
    "bars": as_csv(delimiter="|"),
    "excel's hint": "sep=;\n" + as_csv(delimiter=";"),
    "other case": CLEAN.replace(HEADER, " QID ,Question Text,TARGET \n"),
    "other order": as_csv([row[::-1] for row in ROWS]),
    "pandas index": as_csv([[at - 1 if at else "", *row] for at, row in enumerate(ROWS)]),
    "extra columns": as_csv([[*row, "a;b", "a;b"] for row in ROWS]),
    "empty rows": as_csv([[], ROWS[0], ["", "", ""], *ROWS[1:3], [" "], *ROWS[3:], []]),
    "title": 'My "best, questions; qid\n\n' + CLEAN,
    "separator after each row": HEADER + as_csv([[*row, ""] for row in ROWS[1:]]),
    "joined files": as_csv(ROWS[:3]) + as_csv([ROWS[0], *ROWS[3:]]),
    "joined files with marks": "\ufeff"
    + as_csv(ROWS[:3])
    + "\ufeff"
    + as_csv([ROWS[0], *ROWS[3:]]),
    "typed with spaces": as_csv(quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "float labels": relabelled("0.0", "1.0"),
    "comma labels": relabelled("0,00", "1,00"),
    "savetxt labels": relabelled("0.000e+00", "1.000e+00"),
    "boolean labels": relabelled("false", " TRUE"),
}


@pytest.mark.parametrize("form", SAME_AS_CLEAN)
def test_saved_forms_read_as_the_clean_file(tmp_path, form):
    assert_clean(read(tmp_path, SAME_AS_CLEAN[form], "mes données.csv"))


@pytest.mark.parametrize(
    "name, content",
    [
        ("train.csv", CLEAN),
        ("Train.CSV", CLEAN),
        ("train.csv.gz", gzip.compress(CLEAN.encode(), mtime=0)),
        ("train.csv.zip", zipped({"a/x.csv": CLEAN, "__MACOSX/a/._x.csv": "?"})),
        ("train.zip", zipped({"test.csv": "?", "train.csv": CLEAN})),
    ],
    ids=lambda value: value if len(value) < 20 else "",
)
def test_tables_are_found_and_unpacked(tmp_path, name, content):
    assert_clean(read(tmp_path, content, name))
    assert find_table(tmp_path, "train") == tmp_path / name
    assert find_table(tmp_path, "test") is None
    assert find_table(tmp_path / "absent", "train") is None


TWO_LINES = HEADER + 'a,"Two\nlines?",0\n\n'  # The next row starts on line 5.
FAULTS = {
    "line 5: not UTF-8 text.*`encoding` setting": TWO_LINES.encode() + b"b,caf\xe9,1\n",
    "line 1: not UTF-8 text": CLEAN.encode("utf-16"),
    "line 1: not UTF-8": HEADER.encode("utf-16-le"),
    "line 2: no column 'target' among 'qid', 'question_text'.*label_column": (
        "Title\nqid;question_text\na;b\n"
    ),
    "no column 'qid'.*numbers the rows from 0": "question_text,target\nWhy?,0\n",
    "line 1: 2 columns are called 'target'": "qid,question_text,target,target\na,b,0,1\n",
    "line 2: no row has a label": HEADER + "a,Why?,\nb,How?,NaN\n",
    "line 2: '2' is not a class": HEADER + "a,x,2\nb,x,0\nc,x,1\n",
    "line 6: '0.5' is not a class": TWO_LINES + "b,x,1\nc,x,0.5\n",
    "line 2: 'no' is not a class": relabelled("no", "yes"),
    "line 2: 'insincere' is not a class": HEADER + "a,x,insincere\n",
    "line 5: the id 'a' is repeated from line 2": TWO_LINES + "a,Why?,1\n",
    "line 5: the id is missing": TWO_LINES + " ,Why?,1\n",
    "line 5: found 4 fields, expected 3": TWO_LINES + "b,Why, then?,1\n",
    "line 5: found 2 fields, expected 3": TWO_LINES + "b,Why?\n",
    "line 5: a quote.*unclosed.*line 6": TWO_LINES + 'b,"Why?,1\nc,How?,0\n',
    "line 5: a quote.*line 7": TWO_LINES + 'b,"Why?,1\nc,How?,0\nd,"So, who?",0\n',
    "line 1: no rows below the header": HEADER + ",,\n",
    "no header and no rows": "",
    "Git LFS pointer": "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n",
    "HTML": "\n<!DOCTYPE html>\n<html><body>Sign in</body></html>\n",
    "workbook": zipped({"xl/workbook.xml": "<x/>"}),
}


@pytest.mark.parametrize("message", FAULTS)
def test_faults_name_file_line_and_cause(tmp_path, message):
    with pytest.raises(InputError, match=rf"train\.csv.*{message}"):
        read(tmp_path, FAULTS[message])


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("a.csv.zip", zipped({"a.csv": CLEAN})[:-30], "cut off"),
        ("a.csv.zip", zipped({"a.csv": CLEAN}).replace(b"null", b"nill"), "damaged"),
        ("a.csv.gz", gzip.compress(CLEAN.encode())[:-12], "cut off"),
        ("a.csv.zip", "<html>", "HTML"),
        ("a.csv.gz", "version https://git-lfs", "Git LFS"),
        ("a.zip", zipped({"b.csv": CLEAN, "c.csv": CLEAN}), "'b.csv', 'c.csv'"),
    ],
    ids=range(6),
)
def test_bad_archives(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, content, name)


def test_a_missing_file(tmp_path):
    for path in (tmp_path / "absent.csv", tmp_path / "absent.zip", tmp_path / "absent.xlsx"):
        with pytest.raises(InputError, match="cannot be read"):
            read_ids(path, RunSettings())


def test_settings_name_columns_labels_and_encoding(tmp_path):
    text = relabelled("Fine", "Toxic").replace(HEADER, "id,body,kind\n")
    names = {"id_column": "id", "text_column": "body", "label_column": "kind"}
    assert_clean(
        read(tmp_path, text.encode("utf-16"), positive_label="toxic", encoding="utf-16", **names)
    )
    assert read(tmp_path, HEADER.encode() + b"a,caf\xe9,1", encoding="cp1252").texts == ["café"]
    with pytest.raises(InputError, match="'utf-9' is not a text encoding"):
        read(tmp_path, CLEAN, encoding="utf-9")


def test_exact_column_name_beats_a_similar_one(tmp_path):
    questions = read(tmp_path, "qid,question_text,Target,target\na,b,0,1\n")
    assert questions.targets[:, 0].tolist() == [1]


def test_rows_are_numbered_without_an_id_column(tmp_path):
    questions = read(tmp_path, 'question_text\nA; b?\n\n""\nC\0\n', labelled=False, id_column="")
    assert (questions.ids, questions.texts) == (["0", "1", "2"], ["A; b?", "", "C\0"])
    assert questions.targets.size == 0


@pytest.mark.parametrize("label", [0, 1])
def test_one_class_is_read(tmp_path, label):
    assert read(tmp_path, relabelled(label, label)).targets[:, 0].tolist() == [label] * 5


def test_check_classes(tmp_path):
    Binary().check(np.c_[[0, 1, 0, 1]], 2, tmp_path)
    for labels, message in [
        ([0, 0], "one class only.*positive"),
        ([1], "one class only.*negative"),
        ([0, 0, 1], r"fewer positive rows \(1\) than folds \(2\)"),
        ([0, 1, 1], r"fewer negative rows \(1\) than folds \(2\)"),
    ]:
        with pytest.raises(InputError, match=message):
            Binary().check(np.c_[labels], 2, tmp_path)


def test_ids_and_take(tmp_path):
    questions = read(tmp_path, CLEAN)
    path = tmp_path / "train.csv"
    path.write_text("qid,prediction\n007,0\nNA,0\n")
    assert read_ids(path, RunSettings()) == ["007", "NA"]
    part = questions.take(np.array([3, 2]))
    assert part.ids == ["d", "NA"]
    assert part.texts == [TEXTS[3], TEXTS[2]]
    assert part.targets[:, 0].tolist() == [1, 0]
    assert questions.take(np.flatnonzero(questions.targets)).ids == ["1e10", "d"]
    assert questions.take(np.array([], int)).ids == []


def test_question_length_limit(tmp_path):
    longest = "x" * MAX_TEXT_CHARS
    assert read(tmp_path, f"{HEADER}a,{longest},0\n").texts == [longest]
    with pytest.raises(InputError, match=r"line 2: the text has 1,000,001 characters"):
        read(tmp_path, f"{HEADER}a,{longest}x,0\n")


@pytest.mark.slow
@pytest.mark.parametrize("piece", ["x", "x" * 999 + "\n", '","' + "x" * 996 + "\n"], ids=range(3))
@pytest.mark.slowest
def test_an_endless_row_is_refused_in_bounded_memory(tmp_path, piece):
    path = tmp_path / "train.csv"
    path.write_text(f'{HEADER}a,"' + piece * (40_000_000 // len(piece)))
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match="line 2: the row passes the limit"):
            read_labelled(path, RunSettings(), Binary())
        assert tracemalloc.get_traced_memory()[1] < 30_000_000
    finally:
        tracemalloc.stop()


@settings(derandomize=True, deadline=None, database=None, max_examples=100)
@given(
    rows=st.lists(
        st.tuples(
            st.text(
                st.sampled_from('",;\t|\n ') | st.characters(codec="utf-8").filter("\r".__ne__)
            ),
            st.integers(0, 1),
        ),
        min_size=1,
        max_size=6,
    ),
    order=st.permutations(range(3)),
    delimiter=st.sampled_from(",;\t|"),
    ending=st.sampled_from(["\n", "\r\n", "\r"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    preamble=st.sampled_from(["", "\ufeff", "Title, 2019\n\n"]),
)
def test_what_is_written_is_read(
    tmp_path_factory, rows, order, delimiter, ending, quoting, preamble
):
    table = [ROWS[0], *([f"{at:03}", *row] for at, row in enumerate(rows))]
    text = as_csv(
        [[row[at] for at in order] for row in table], delimiter=delimiter, quoting=quoting
    )
    questions = read(tmp_path_factory.getbasetemp(), (preamble + text).replace("\n", ending))
    assert questions.ids == [row[0] for row in table[1:]]
    assert list(zip(questions.texts, questions.targets[:, 0].tolist(), strict=True)) == rows


@settings(derandomize=True, deadline=None, database=None, max_examples=200)
@given(st.integers(0, len(CLEAN)), st.integers(0, 20), st.binary(max_size=4) | st.just(b'"'))
def test_damage_gives_rows_or_a_message(tmp_path_factory, at, cut, noise):
    with suppress(InputError):
        content = CLEAN.encode()[:at] + noise + CLEAN.encode()[at + cut :]
        questions = read(tmp_path_factory.getbasetemp(), content)
        assert len(set(questions.ids)) == len(questions.texts) == len(questions.targets[:, 0]) > 0
