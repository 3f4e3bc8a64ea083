"""A competition's files are found under their real names, or else asked for."""

import pytest

from quora_han import InputError, load_settings
from quora_han.data.input_files import find_input_files
from quora_han.data.inputs import read_inputs


def found(folder, names, require_test=True, **settings):
    for name in names.split():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).touch()
    files = find_input_files(folder, load_settings(**settings), require_test)
    return " ".join(path.name for path in files if path)


@pytest.mark.parametrize(
    ("wanted", "others"),
    [
        ("train_essays.csv test_essays.csv sample_submission.csv", "train_prompts.csv"),
        (
            "labeledTrainData.tsv.zip testData.tsv.zip sampleSubmission.csv",
            "unlabeledTrainData.tsv.zip",
        ),
        ("train.json test.json sampleSubmission.csv", "notes.txt"),
        ("train.csv test_stage_1.tsv", "test_labels.csv test_with_solutions.csv"),
        ("Training-Set.csv TEST2.csv", "latest.csv constraints.csv"),
        ("v1.train.csv v1.test.csv", "v1.train.parquet"),
    ],
)
def test_the_words_of_a_name_tell_a_files_role(tmp_path, wanted, others):
    assert found(tmp_path, f"{wanted} {others}") == wanted


def test_unclear_files_are_asked_for_and_then_taken(tmp_path):
    names = "prompts_train.csv prompts_test.csv summaries_train.csv summaries_test.csv a/form.csv"
    with pytest.raises(InputError, match=r"summaries_train.*train_file=NAME --set test_file=NAME"):
        found(tmp_path, names)
    chosen = {"train_file": "summaries_train.csv", "sample_file": "a/form.csv"}
    assert found(tmp_path, names, **chosen) == "summaries_train.csv summaries_test.csv form.csv"
    with pytest.raises(InputError, match=r"no such file.*prompts_test.csv.*Correct test_file"):
        found(tmp_path, names, test_file="tets.csv")


def test_a_run_that_needs_no_test_file_only_warns_of_two(tmp_path, capsys):
    assert found(tmp_path, "train.csv test_a.csv test_b.csv", require_test=False) == "train.csv"
    assert "--set test_file=NAME" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("in_train", "in_test", "settings"),
    [("id", "test_id", {}), ("qid", "row_id", {}), ("key", "test_id", {"id_column": "key"})],
)
def test_the_id_may_have_another_name_in_the_test_file(tmp_path, in_train, in_test, settings):
    rows = "".join(f"{row},some words {'x' * row},{row % 2}\n" for row in range(12))
    (tmp_path / "train.csv").write_text(f"{in_train},text,label\n{rows}")
    (tmp_path / "test.csv").write_text(f"{in_test},text\nb,two words\na,more words\n")
    (tmp_path / "sample_submission.csv").write_text(f"{in_test},label\na,0\nb,0\n")
    dataset = read_inputs(tmp_path, load_settings(**settings))
    assert (dataset.test_ids, dataset.submission.rows.tolist()) == (["b", "a"], [1, 0])


def test_the_sample_of_the_test_files_stage_wins(tmp_path):
    names = "train.csv test_stage_2.csv sample_submission_stage_1.csv sample_submission_stage_2.csv"
    assert found(tmp_path, names).endswith("sample_submission_stage_2.csv")


def test_a_test_file_with_no_labels_is_found_and_one_that_is_missed_draws_a_warning(
    tmp_path, capsys
):
    found(tmp_path, "train.csv to_score.csv sample_submission.csv", require_test=False)
    assert "Name it with --set test_file=NAME" in capsys.readouterr().err
    assert "test_no_labels.csv" in found(tmp_path, "test_no_labels.csv")
