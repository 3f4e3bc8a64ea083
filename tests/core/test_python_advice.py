import re

import pandas as pd
import pytest

import quora_han
from quora_han.core.python_advice import as_arguments


@pytest.mark.parametrize(
    "message, expected",
    [
        ("Pass --set header=false.", ["header=False"]),
        ("Pass --metric rmse, or --set task=multiclass.", ["metric='rmse'", "task='multiclass'"]),
        ("Pass --set 'label_separator=,'.", ["label_separator=','"]),
        ('An empty one (--set id_column="") numbers the rows.', ["id_column=''"]),
        ("Compare them with --pair a,b.", ["pair_columns=('a', 'b')"]),
        ("Check --label and the spelling.", ["label_column=..."]),
        ("Pass --input PATH, or --by.", ["source=...", "by=..."]),
        ("Pass overwrite=True (--overwrite).", []),
        ("Its cell is a--b, and --set takes a key.", []),
    ],
)
def test_options_become_arguments(message, expected):
    assert as_arguments(message, {"settings", "source", "by", "overwrite"}, True) == expected


def test_the_advice_can_be_typed_and_a_command_does_not_get_it(tmp_path, command):
    table = pd.DataFrame({"text": [f"text {n}" for n in range(60)], "label": [0, 1] * 29 + [1, 2]})
    table.to_csv(tmp_path / "train.csv", index=False)
    with pytest.raises(quora_han.InputError) as error:
        quora_han.train(table, tmp_path / "run", quora_han.load_settings("tfidf"))
    advice = re.search(r"In Python: settings=(.*?\))", str(error.value))[1]
    settings = eval(advice.replace("...", "'tfidf'"))
    assert quora_han.train(table, tmp_path / "run", settings).classes == ["0", "1", "2"]

    with pytest.raises(quora_han.InputError, match="--set task=multiclass") as error:
        command(f"train --input {tmp_path}/train.csv --preset tfidf --out {tmp_path}/other")
    assert "Python" not in str(error.value)
