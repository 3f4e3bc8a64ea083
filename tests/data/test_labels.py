"""Labels in the forms that people store them in."""

import json

import numpy as np
import pandas as pd
import pytest

from quora_han.core.errors import InputError
from quora_han.core.settings import RunSettings
from quora_han.data.inputs import read_inputs
from quora_han.data.targets import read_targets
from quora_han.tasks.binary import Binary
from quora_han.tasks.label_cells import list_writer
from quora_han.tasks.multiclass import Multiclass
from quora_han.tasks.multilabel import Multilabel

NAMES = ["a", "b b", "c"]
ROWS = [["a"], ["b b"], ["c"], ["a", "b b"], ["c", "a"], ["b b", "c"], ["c", "b b", "a"], []]
FLAGS = [[int(name in row) for name in NAMES] for row in ROWS]
FORMS = {
    "python": repr,
    "json": json.dumps,
    "numpy": lambda row: str(np.array(row)),
    "numpy 2": lambda row: repr(list(np.array(row))),
    "nan for none": lambda row: repr(row or [np.nan]),
    "tuple": lambda row: repr(tuple(row)) if row else "",
    "set": lambda row: "{" + ", ".join(map(repr, row)) + "}",
    "spark": lambda row: f"[{', '.join(row)}]",
    "postgres": lambda row: "{" + ",".join(row) + "}",
    "r": lambda row: f"c({json.dumps(row)[1:-1]})" if len(row) > 1 else "".join(row),
    "choices": lambda row: json.dumps({"choices": row}) if len(row) > 1 else "".join(row),
    "map": lambda row: json.dumps({name: float(name in row) for name in NAMES}),
    "map of bools": lambda row: repr({name: name in row for name in NAMES}),
    "sparse map": lambda row: json.dumps(dict.fromkeys(row, 1)),
    **{f"joined by {mark!r}": mark.join for mark in ("|", " | ", ",", ", ", ";", "; ", "#")},
}


def read(*columns, task=None, known=None, **settings):
    if task:
        settings["task"] = task
    columns = [list(column) for column in columns]
    return read_targets(columns, lambda row: f"row {row}", RunSettings(**settings), known)


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_list_gives_the_same_targets(form):
    cells = list(map(FORMS[form], ROWS))
    task, _, targets = read(cells)
    assert (task.name, task.classes, targets.tolist()) == ("multilabel", tuple(NAMES), FLAGS)
    assert read(cells[3:4], known=task).values.tolist() == FLAGS[3:4]


@pytest.mark.parametrize("form", [repr, lambda row: str(np.array(row, float)), str])
def test_flags_have_a_label_for_each_place(form):
    task, _, targets = read(map(form, FLAGS))
    assert (task.classes, targets.tolist()) == (("0", "1", "2"), FLAGS)


def test_lists_of_numbers_that_differ_in_length_are_labels():
    task, _, targets = read(["[0]", "[1, 0]", "[27]"])
    assert task.classes == ("0", "1", "27")
    assert targets.tolist() == [[1, 0, 0], [1, 1, 0], [0, 0, 1]]
    assert read(["[1, 0]"], known=task).values.tolist() == [[1, 1, 0]]


def test_ranges_may_be_names(capsys):
    read(["[0, 10]", "[10, 20]", "[20, 30]"])
    assert "such as a range, pass --set label_separator=none" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("cells", "name", "classes"),
    [
        (["['x']", "['y']", "['z']"], "multiclass", ("x", "y", "z")),
        (["[1, 0, 0]", "[0, 1, 0]", "[0, 0, 1]"] * 5, "multiclass", ("0", "1", "2")),
        (['{"POS": 1, "NEG": 0}', '{"POS": 0, "NEG": 1}'], "binary", ("NEG", "POS")),
        (['{"spam": 1}', '{"spam": "0E-8"}'], "binary", ("0", "1")),
        (["[spam]", "[ham]", "(other)"], "multiclass", ("(other)", "[ham]", "[spam]")),
        (["C#", "C++", "F#"], "multiclass", ("C#", "C++", "F#")),
    ],
)
def test_one_label_for_each_row_is_a_class(cells, name, classes, capsys):
    task = read(cells).task
    assert (task.name, task.classes) == (name, classes) and not capsys.readouterr().err


@pytest.mark.parametrize("suffix", [".jsonl", ".json", ".parquet", ".csv", ".xlsx"])
@pytest.mark.parametrize("form", ["list", "flags", "map", "choices"])
def test_typed_cells_read_alike_in_every_format(tmp_path, suffix, form):
    cells = {
        "list": ROWS,
        "flags": FLAGS,
        "map": [dict(zip(NAMES, flags, strict=True)) for flags in FLAGS],
        "choices": [{"choices": row} for row in ROWS],
    }[form]
    table = pd.DataFrame({"note": [f"text {'x' * at}" for at in range(8)], "tags": cells})
    path = tmp_path / f"notes{suffix}"
    if "json" in suffix:
        table.to_json(path, orient="records", lines=suffix == ".jsonl")
    else:
        {".parquet": table.to_parquet, ".csv": table.to_csv, ".xlsx": table.to_excel}[suffix](path)
    assert read_inputs(path, RunSettings(folds=2)).targets.tolist() == FLAGS


@pytest.mark.parametrize(
    "cells",
    [
        ["Health, Beauty", "Toys", "Home, Garden"],
        ["Health, Beauty", "Health", "Beauty"],
        ["good, strong", "good, weak", "bad, strong", "bad, weak"],
    ],
)
def test_what_may_be_one_name_is_kept_with_a_warning(cells, capsys):
    assert len(read(cells).task.classes) == len(cells)
    assert "--set 'label_separator=,'" in capsys.readouterr().err
    assert read(cells, label_separator=",").task.name == "multilabel"


def test_a_split_can_be_turned_off(capsys):
    cells = ["a", "b", "a,b", "b,a"]
    assert read(cells).task.classes == ("a", "b")
    assert "--set label_separator=none" in capsys.readouterr().err
    assert read(cells, label_separator="none").task.classes == tuple(sorted(cells))
    assert read(cells, task="multiclass").task.classes == tuple(sorted(cells))
    assert read(["a b", "b", "c a"], label_separator=" ").task.classes == ("a", "b", "c")


def test_a_run_whose_classes_look_like_lists_still_reads_them():
    classes = ("['a', 'b']", "['a']", "a#b")
    assert read(classes, known=Multiclass(classes)).values.tolist() == np.eye(3).tolist()


@pytest.mark.parametrize(
    ("cell", "cause"),
    [
        ("['a', 'b", "not a whole, flat list"),
        ("[['a'], ['b']]", "not a whole, flat list"),
        ("(10,20]", "not a whole, flat list"),
        ("[0.2, 0.8]", "holds fractions"),
        ("[2, 2, 0]", "repeats a label"),
        ('{"a": 0.7, "b": 0.3}', "marks 'a' with '0.7'"),
        ('{"a": print(1)}', "neither JSON nor a Python literal"),
        ("['a|b', 'c']", "has a label with"),
    ],
)
def test_a_cell_that_is_no_list_of_labels_is_refused(cell, cause):
    with pytest.raises(InputError, match=f"row 2: .*{cause}.*label_separator=none"):
        read(["['a']", "['a', 'b']", cell])


def test_rows_without_a_class_are_set_aside_and_counted(capsys):
    task, rows, targets = read(["x", "", "z", " n/a ", "z", " "])
    assert (task.name, rows.tolist(), targets[:, 0].tolist()) == ("binary", [0, 2, 4], [1, 0, 0])
    assert "row 1: 3 rows have no label, and are set aside (2 empty, 1 'n/a')" in (
        capsys.readouterr().err
    )


def test_weights_and_groups_follow_the_rows_that_are_kept(tmp_path):
    path = tmp_path / "notes.csv"
    path.write_text("text,label,w,g\na,0,1,p\nb,,,p\nc,1,2,p\nd,0,3,q\ne,1,4,q\n")
    rows = read_inputs(path, RunSettings(folds=2, weight_column="w", group_column="g"))
    assert (rows.train_ids, rows.weights.tolist()) == (["0", "2", "3", "4"], [1, 2, 3, 4])
    assert rows.folds[0] == rows.folds[1] != rows.folds[2] == rows.folds[3]


@pytest.mark.parametrize(
    ("columns", "missing", "rows", "targets"),
    [
        ((["1", "", ""], ["", "1", ""]), [], [0, 1, 2], [[1, 0], [0, 1], [0, 0]]),
        ((["1", "0", ""], ["0", "1", ""]), [], [0, 1], [[1, 0], [0, 1]]),
        ((["1", "0", "-1"], ["0", "1", "-1"]), ["-1"], [0, 1], [[1, 0], [0, 1]]),
    ],
)
def test_columns_of_labels_may_have_gaps(columns, missing, rows, targets):
    found = read(*columns, label_column=("a", "b"), missing_labels=missing)
    assert (found.rows.tolist(), found.values.tolist()) == (rows, targets)


def test_a_gap_beside_zeros_is_refused():
    with pytest.raises(InputError, match="row 2: the label 'a' is '', not 0 or 1"):
        read(["1", "0", ""], ["0", "1", "1"], label_column=("a", "b"))


def test_label_columns_that_only_partly_match_the_run_are_refused():
    with pytest.raises(InputError, match="the run's labels are a, b"):
        read(["1"], ["0"], label_column=("b", "z"), known=Multilabel(("a", "b")))


@pytest.mark.parametrize("cells", [["ham", "spam", "eggs"], ["spam", "eggs"], ["eggs"]])
def test_an_unknown_label_is_never_the_negative(cells):
    with pytest.raises(InputError, match="'eggs' is not a class"):
        read(cells, known=Binary(("ham", "spam")))


def test_a_version_1_run_guesses_its_negative_aloud(capsys):
    found = read(["ham", "spam"], known=Binary(("0", "spam"), knows_negative=False))
    assert found.values.tolist() == [[0], [1]]
    assert "'ham' is read as the negative" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("example", "expected"),
    [
        ("['b']", "['a', 'c']"),
        ('["b"]', '["a", "c"]'),
        ("[0, 0, 0]", "[1, 0, 1]"),
        ('{"choices": ["b"]}', '{"choices": ["a", "c"]}'),
        ('{"a": 0, "b": 0, "c": 0}', '{"a": 1, "b": 0, "c": 1}'),
    ],
)
def test_a_submission_lists_labels_as_its_sample_does(example, expected):
    assert list_writer({example}, ("a", "b", "c"))(["a", "c"]) == expected
