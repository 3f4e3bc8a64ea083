"""Each folder of fixtures/cases stands for a kind of fault that people have met."""

import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from conftest import ROOT, TINY_ARGUMENTS, run_command
from data.advice import read_as_advised

import quora_han
from quora_han.core.errors import InputError
from quora_han.core.settings import RunSettings
from quora_han.data.inputs import read_inputs
from quora_han.data.text_rules import TextRules, split_sentences
from quora_han.data.vector_sets import locate_vector_file
from quora_han.kaggle.metadata import METADATA_FILE
from quora_han.training.run import rows_of_run

CASES = ROOT / "tests/fixtures/cases"
STANDARD = TextRules.of(quora_han.load_settings("standard"))


def sentences_of(text):
    """Each sentence's tokens under the `standard` preset, with spaces between them."""
    return [" ".join(t.text for t in sentence) for sentence in split_sentences(text, STANDARD)]


SENTENCES = {
    "backslash-words": ["Is \\ nu a Greek letter , and is C : \\ new a folder ?"],
    "bare-links": ["Is http://shop.example.org safe to open"],
    "glued-sentences": ["The lid broke .", "Then it leaked ."],
    "golden-rules": [
        "We met Green & Co . near Mt . Hood on Monday .",
        "So did I .",
        "Nobody else came .",
    ],
    "html-entities": ["Tea & toast is n't lunch"],
    "line-breaks": ["Hello team", "The printer is broken", "Please send help"],
    "links": ["Is http://example.org safe to open"],
    "markup-breaks": ["The start was slow .", "The end was good ."],
}
TABLES = {  # The advice that is followed, the labels, and the first text.
    "backslash-quotes": ({"quoting": "backslash"}, [1, 0], 'A "quiet" play.'),
    "jsonl-parquet": ({}, [0, 1] * 6, "table tunnel stone pencil cloud"),
    "mixed-encoding": ({"encoding": "latin-1"}, [1, 0], "Storm \x97 roads shut"),
    "no-header": (
        {"header": False, "text_column": "1", "label_column": "2"},
        [1, 0],
        "warm , funny and short",
    ),
    "tsv-rows-merged": ({"quoting": "none"}, [1, 0, 0, 1], '"Best screen ever'),
    "unquoted-tsv": ({}, [1, 0], '"Fresh" bread was stale'),
}
FAULTS = ("brakes", "gears", "tyres")
LABELS = {  # The input, its task, its classes, and the rows of each.
    "choices-cells": ("train.csv", "multilabel", FAULTS, [18] * 3),
    "class-folders": ("train", "multiclass", FAULTS, [10] * 3),
    "hash-joined-labels": ("train.csv", "multilabel", FAULTS, [18] * 3),
    "joined-tags": ("train.tsv", "multilabel", FAULTS, [18] * 3),
    "label-prefix-lines": ("train.txt", "multilabel", FAULTS, [18] * 3),
    "list-cells": ("train.csv", "multilabel", FAULTS, [18] * 3),
    "multi-hot": ("train.csv", "multilabel", ("0", "1", "2"), [18] * 3),
    "score-map-cells": ("train.jsonl", "multiclass", FAULTS, [10] * 3),
    "workbook": (".", "multiclass", FAULTS, [10] * 3),
}
COLUMNS = {  # The label column, and the task.
    "label-sorted": ("label", "binary"),
    "label-sparse": ("labels", "multilabel"),
    "label-with-flags": ("label", "binary"),
}
TRAIN = "train --preset tfidf --set folds=2 --workers 1 --no-report --overwrite --out run --input"


@pytest.fixture
def case(request, tmp_path, monkeypatch):
    """Makes a copy of the folder that the test is named after the current one."""
    name = request.node.originalname.removeprefix("test_").replace("_", "-")
    monkeypatch.chdir(shutil.copytree(CASES / name, tmp_path / name))


def submitted():
    return Path("run/submission.csv").read_text().splitlines()


@pytest.mark.parametrize("name", LABELS)
def test_labels(name, tmp_path):
    source, task, classes, rows = LABELS[name]
    named = {"text_column": "text", "label_column": "fault"} if name == "choices-cells" else {}
    settings = quora_han.load_settings("tfidf", folds=2, **named)
    run = quora_han.train(CASES / name / source, tmp_path / "run", settings)
    assert (run.task.name, run.task.classes) == (task, classes)
    assert run.oof()[run.task.columns("target")].sum().tolist() == rows
    assert not any("__label__" in text for text in rows_of_run(run, None)[0].texts)


@pytest.mark.parametrize("name", COLUMNS)
def test_columns(name):
    rows = read_inputs(CASES / name / "train.csv", RunSettings())
    assert (rows.chosen["label_column"], rows.task.name) == COLUMNS[name]


@pytest.mark.parametrize("case", SENTENCES)
def test_sentences(case):
    assert sentences_of((CASES / case / "text.txt").read_text()) == SENTENCES[case]


@pytest.mark.parametrize("case", TABLES)
def test_tables(case):
    rows, advice = read_as_advised(CASES / case)
    assert (advice, rows.targets[:, 0].tolist(), rows.texts[0]) == TABLES[case]


@pytest.mark.parametrize("name", ["", "messages.csv"])
def test_own_file_name(tmp_path, name):
    settings = quora_han.load_settings("tfidf", folds=2)
    run = quora_han.train(CASES / "own-file-name" / name, tmp_path / "run", settings)
    assert len(run.oof()) == 12


def test_repeated_texts(tmp_path, capsys):
    rows = read_inputs(CASES / "repeated-texts", RunSettings())
    assert len(set(zip(rows.texts, rows.folds, strict=True))) == len(set(rows.texts))
    assert f"{2 * len(rows.texts) // 3} rows repeat a text" in capsys.readouterr().err
    run = quora_han.train(CASES / "repeated-texts", tmp_path, quora_han.load_settings("tfidf"))
    assert run.metrics["oof_average_precision"] < 0.7


def test_submission_header(tmp_path):
    settings = quora_han.load_settings("tfidf", folds=2, id_column="id")
    quora_han.train(CASES / "submission-header", tmp_path, settings)
    assert (tmp_path / "submission.csv").read_text().startswith("id,target\nx,")


def test_title_length(tmp_path):
    shutil.copy(CASES / "title-length" / METADATA_FILE, tmp_path)
    done = run_command("bundle", cwd=tmp_path)
    assert done.returncode == 2 and re.search(r"\b51\b", done.stderr) and "50" in done.stderr


@pytest.mark.slow
def test_unspaced_script(tmp_path, capsys):
    folder = CASES / "unspaced-script"
    random = np.random.default_rng(0)
    clause = (folder / "text.txt").read_text().strip()
    # The telling word lies far past the first 30 bytes.
    texts = [
        "".join(random.permutation(list(clause * 4))) + ["下雨", "出门"][row % 2] + clause
        for row in range(200)
    ]
    table = tmp_path / "weather.csv"
    table.write_text("text,label\n" + "".join(f"{x},{at % 2}\n" for at, x in enumerate(texts)))
    for prose in (True, False):
        settings = quora_han.load_settings("tfidf", folds=2, prose=prose)
        run = quora_han.train(table, tmp_path / str(prose), settings)
        assert (run.metrics["oof_average_precision"] > 0.95) == prose
    table.write_text(table.read_text().replace(",0\n", " 今天,0\n"))
    settings = quora_han.load_settings("standard", folds=2, epochs=1, units=4)
    quora_han.train(table, tmp_path / "network", settings, vectors=folder / "vectors.vec")
    assert "a script without spaces has no vectors. Part its words" in capsys.readouterr().err


def test_other_vector_containers():
    with pytest.raises(InputError, match=r"pickle.*gensim model.*save_word2vec_format"):
        locate_vector_file(CASES / "other-vector-containers/words.bin").lookup(["a"])


@pytest.mark.slow
def test_zip_of_several_widths(case, command):
    tiny = shlex.join(TINY_ARGUMENTS)
    train = f"train --sample --out=run {tiny} --set=epochs=1 --workers 1 --no-report --vectors"
    with pytest.raises(InputError, match="pass --vectors STORE") as refusal:
        command(f"{train} words.zip")
    member = re.search(r"holds '(.+?)'", str(refusal.value))[1]
    command(re.search(r"`quora-han (embed .+)`", str(refusal.value))[1].replace("NAME", member))
    assert "cross_fold_f1" in command(f"{train} STORE").out


def test_accept_reject(case, command):
    with pytest.raises(InputError, match="the column 'answer'") as refusal:
        command(f"{TRAIN} train.jsonl")
    advice = re.search(r"--set .*\w", str(refusal.value))[0]
    command(f"{TRAIN} train.jsonl {advice}")
    run = quora_han.load_run("run")
    assert (run.classes, len(run.oof()), run.oof().target.sum()) == (["reject", "accept"], 28, 14)


def test_binary_foreign_label(case, command):
    with pytest.raises(InputError, match=r"other.csv, line \d+: '2' is not a class"):
        command(f"{TRAIN} train.csv --extra-train other.csv")
    command(f"{TRAIN} train.csv")
    with pytest.raises(InputError, match=r"other.csv, line \d+: '2' is not a class"):
        command("evaluate run other.csv")


def test_class_column_unmatched(case, command):
    with pytest.raises(InputError, match=r"class '0' has no column.*'Class_3' has no class"):
        command(f"{TRAIN} . --set metric=log_loss")


def test_evaluate_column_order(case, command):
    command(f"{TRAIN} train.csv")
    reordered = command("evaluate run train.csv --set label_column=sport,weather,bank").out
    assert reordered == command("evaluate run train.csv").out
    assert float(reordered.split()[1]) > 0.9


def test_labels_1_2(case, command):
    assert "'0', which is not a class" in command(f"{TRAIN} .").out
    assert {row.split(",")[1] for row in submitted()[1:]} == {"1", "2"}


def test_merged_or_missing_class(case, command):
    merged = re.search("merged into one class: (.*)", command(f"{TRAIN} case.csv").err)[1]
    assert merged == "'m' = 'M', 'k' = 'K'"
    assert "'NA'). If such a spelling is a class" in command(f"{TRAIN} na.csv").out
    command(f"{TRAIN} na.csv --set missing_labels=")
    assert quora_han.load_run("run").classes == ["APAC", "EU", "NA"]


def test_minus_one_evaluate(case, command):
    command(f"{TRAIN} train.csv")
    with pytest.raises(InputError, match="line 2: '-1' is not a class"):
        command("evaluate run hidden.csv")
    with pytest.raises(InputError, match="no row has a label"):
        command("evaluate run hidden.csv --set missing_labels=-1")


def test_minus_one_rows(case, command):
    assert "pass --set missing_labels=-1" in command(f"{TRAIN} train.csv").out
    assert quora_han.load_run("run").classes == ["-1", "0", "1"]
    assert "8 rows have no label" in command(f"{TRAIN} train.csv --set missing_labels=-1").err
    run = quora_han.load_run("run")
    assert (run.task.name, run.classes, len(run.oof())) == ("binary", ["0", "1"], 28)


def test_mistakes_semicolon(case, command):
    command(f"{TRAIN} train.csv")
    command("mistakes run --out mistakes.csv")
    lines = Path("mistakes.csv").read_text().splitlines()
    assert any("=1+1" in line for line in lines)
    assert not any(cell.startswith("=") for line in lines for cell in line.split(";"))
    assert all(line.endswith('"') for line in lines[1:])


def test_oof_without_probability(case, command):
    command(f"{TRAIN} train.csv")
    Path("other").mkdir()
    quora_han.load_run("run").oof()[["qid", "fold", "target"]].to_csv("other/oof.csv", index=False)
    with pytest.raises(InputError, match="no column probability"):
        command("compare run other")


def test_plugin_edited(case, command):
    train = f"{TRAIN} train.csv --set text_rules=mine"
    command(f"{train} --plugin before.py")
    assert "differs" not in command("predict run test.csv --plugin before.py").err
    warned = command("predict run test.csv --plugin after.py").err
    assert "text_rules=mine in after.py differs from the code" in warned
    both = command("predict run test.csv --plugin after.py --plugin before.py").err
    assert "before.py and after.py both add text_rules=mine" in both
    Path("run/metrics.json").unlink()
    with pytest.raises(InputError, match=r"plug-in changed \(text_rules=mine\)"):
        command(f"{train.replace('--overwrite', '--resume')} --plugin after.py")


@pytest.mark.parametrize(
    ("plugin", "message"),
    [
        ("raises.py", r"raises.py, line 4: text_rules=mine failed on '\w+' with IndexError"),
        ("none.py", r"none.py, line 2: text_rules=mine returned None on '\w+'"),
    ],
)
def test_plugin_raises(case, command, plugin, message):
    with pytest.raises(InputError, match=message):
        command(f"{TRAIN} train.csv --set text_rules=mine --plugin {plugin}")


def test_predict_overwrites(case, command):
    command(f"{TRAIN} train.csv")
    with pytest.raises(InputError, match=r"train.csv: this is an input"):
        command("predict run test.csv --out train.csv")
    assert Path("train.csv").read_bytes() == (CASES / "predict-overwrites/train.csv").read_bytes()


def test_row_shift(case, command):
    command(f"{TRAIN} train.csv")
    notes = command("predict run blank.csv").err
    assert notes.count("skipped 1 blank lines or repeated headers, from line 3") == 1
    Path("lines.txt").write_bytes(b"card\rmoney\nrain\n")
    assert len(command("predict run lines.txt --lines").out.splitlines()) == 1 + 2


def test_sample_name(case, command):
    command(f"{TRAIN} .")
    sample = Path("sampleSubmission.csv").read_text().splitlines()
    assert submitted()[0] == "NoteId,Fault" and len(sample) == 1 + 6
    assert [row.split(",")[0] for row in submitted()] == [row.split(",")[0] for row in sample]


def test_split_column(case, command):
    summary = command(f"{TRAIN} train.csv").out
    assert "the column 'split'" in summary and "quora-han evaluate" in summary
    assert len(quora_han.load_run("run").oof()) == 36


@pytest.mark.parametrize("name", ["leak.csv", "chinese.csv"])
def test_text_loses(case, name):
    assert read_inputs(Path(name), RunSettings()).chosen["text_column"] == "text"


def test_unnamed_id(case, command):
    command(f"{TRAIN} .")
    assert submitted() == [",label", "102,sport", "101,weather", "100,bank"]
    shutil.copytree("run", "second")
    command("blend run second --out blend")
    assert Path("blend/submission.csv").read_text().splitlines() == submitted()


def test_every_case_has_a_test():
    tests = [name for name in globals() if name.startswith("test_")]
    named = {name.removeprefix("test_").replace("_", "-") for name in tests}
    assert {path.name for path in CASES.glob("*/")} <= {
        *SENTENCES,
        *TABLES,
        *LABELS,
        *COLUMNS,
        *named,
    }


@pytest.mark.slow
def test_encoder_positions(case, command, tiny_encoder):
    brief = "--set folds=2 --set epochs=1 --workers 1 --no-report"
    done = command(
        f"train --input train.csv --out run --preset transformer --set encoder=encoder {brief}"
    )
    assert "cut at 510 tokens" in done.err and len(quora_han.load_run("run").oof()) == 30
