"""Finds a competition's training table, test table and sample submission, by their names."""

import re
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from quora_han.core.errors import InputError, brief_list
from quora_han.core.files import visible_files
from quora_han.core.logs import log
from quora_han.core.settings import RunSettings
from quora_han.data.table_files import class_folders, text_files

# What `find_table` looks for, in order of preference.
TABLE_SUFFIXES = [
    ".csv",
    ".csv.zip",
    ".csv.gz",
    ".zip",
    ".tsv",
    ".tsv.zip",
    ".tsv.gz",
    ".jsonl",
    ".jsonl.zip",
    ".jsonl.gz",
    ".ndjson",
    ".parquet",
]
# These are as often something else, such as settings or notes, so they come second.
DOUBTFUL_SUFFIXES = [".json", ".json.zip", ".json.gz", ".xlsx"]
# A name such as sample_submission, sampleSubmission or sample_submission_null.
SAMPLE_NAME = re.compile(
    r"(?i)(sample|example)[_ -]?(sub|solution)|submission[_ -]?(sample|example|format|template)"
)
# A word of a name such as `labeledTrainData`, `train_essays` or `TEST2`.
NAME_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+")
ROLE_WORDS = {
    "train": re.compile(r"train(ing)?(set|data)?"),
    "test": re.compile(r"test(ing)?(set|data)?"),
}
# A table with one of these in its name has no labels to train on, or has the test rows' answers.
PASSED_OVER_WORDS = {
    "train": {"unlabeled", "unlabelled", "unsup"},
    "test": {"label", "labels", "solution", "solutions", "answers", "key", "gold", "submission"},
}


class InputFiles(NamedTuple):
    """Where a run's tables are."""

    train: Path
    test: Path | None = None
    sample: Path | None = None


def find_input_files(source: Path, settings: RunSettings, require_test: bool = False) -> InputFiles:
    """The tables of the folder `source`, or the table itself, with any that the settings name."""
    folder = source.parent if source.is_file() else source
    test = named_file(folder, settings, "test_file")
    sample = named_file(folder, settings, "sample_file")
    train = source if source.is_file() else named_file(folder, settings, "train_file")
    if not source.is_file():
        train = train or find_table(folder, "train")
        test = test or find_table(folder, "test")
        sample = sample or find_sample(folder)
        if train is None and (texts := find_texts(folder)):
            return InputFiles(texts.train, test or texts.test, sample)
        if not (train or test or sample) and len(others := other_tables(folder)) == 1:
            train = others[0]
            log.info("training on %s, the folder's only table", train)
        train, test = tables_by_role(folder, train, test, require_test)
        if test and not settings.sample_file:
            sample = find_sample(folder, test)
        if train and sample and not (test or require_test or tables_for(folder, "test")):
            log.warning(
                f"{folder} has {sample.name}, but no test file was found, so no submission is "
                "written. Name it with --set test_file=NAME"
            )

    missing = []
    if train is None:
        missing.append("train.csv")
    if test is None and require_test:
        missing.append("test.csv")
    if train is None or missing:
        raise missing_input(source, missing)
    return InputFiles(train, test, sample)


def named_file(folder: Path, settings: RunSettings, key: str) -> Path | None:
    """The file that the setting `key` names, if it names one."""
    name = getattr(settings, key)
    if not name:
        return None
    if path := stored_as(folder, name):
        return path
    held = brief_list([path.name for path in visible_files(folder)], 12) or "nothing"
    raise InputError(f"{folder / name}: no such file. {folder} holds {held}. Correct {key}.")


def stored_as(folder: Path, name: str) -> Path | None:
    """The file of this name. Kaggle may offer it zipped in one place, and unpacked in another."""
    names = (name, f"{name}.zip", name.removesuffix(".zip"))
    return next((folder / one for one in names if (folder / one).exists()), None)


def find_table(folder: Path, stem: str) -> Path | None:
    """The folder's table called `stem`, plain or compressed, in any letter case."""
    files = sorted(path for path in folder.glob("*") if path.is_file() or path.is_symlink())
    by_name = {path.name.lower(): path for path in files}
    for suffix in TABLE_SUFFIXES + DOUBTFUL_SUFFIXES:
        name = stem.lower() + suffix
        if name in by_name:
            return by_name[name]
    return None


def find_sample(folder: Path, test: Path | None = None) -> Path | None:
    """The folder's sample submission, under its usual name or else the shortest like it.

    One that has the test file's numbers wins, as for the second stage of a contest.
    """
    stems = {path.name.partition(".")[0] for path in folder.glob("*")}
    likely = sorted(filter(SAMPLE_NAME.search, stems), key=lambda stem: (len(stem), stem))
    tables = (find_table(folder, stem) for stem in ("sample_submission", *likely))
    samples = list(filter(None, tables))
    if test and (stage := set(filter(str.isdigit, name_words(test)))):
        samples.sort(key=lambda sample: not stage.issubset(name_words(sample)))
    return next(iter(samples), None)


def table_stem(path: Path) -> str:
    """A table's name without its format's suffixes, or "" if it is no table's."""
    suffixes = [
        one for one in TABLE_SUFFIXES + DOUBTFUL_SUFFIXES if path.name.lower().endswith(one)
    ]
    return path.name[: -max(map(len, suffixes))] if suffixes else ""


def name_words(path: Path) -> list[str]:
    """The words of a table's name, in lower case."""
    return [word.lower() for word in NAME_WORD.findall(table_stem(path))]


def tables_for(folder: Path, role: str) -> list[Path]:
    """The tables whose names say that they are for this role, "train" or "test"."""

    def has_role(path: Path) -> bool:
        words = name_words(path)
        held = [word for before, word in pairwise(["", *words]) if before not in ("no", "without")]
        is_passed_over = PASSED_OVER_WORDS[role].intersection(held) or SAMPLE_NAME.search(path.name)
        return any(map(ROLE_WORDS[role].fullmatch, words)) and not is_passed_over

    stems = dict.fromkeys(map(table_stem, filter(has_role, visible_files(folder))))
    return list(filter(None, (find_table(folder, stem) for stem in stems)))


def tables_by_role(
    folder: Path, train: Path | None, test: Path | None, require_test: bool
) -> tuple[Path | None, Path | None]:
    """The training and the test table. One that is not yet known is told by the words of its name.

    Of several, two that are named alike win, as `train_essays` and `test_essays` are.
    """

    def subject(path: Path) -> list[str]:
        roles = ROLE_WORDS.values()
        return [word for word in name_words(path) if not any(one.fullmatch(word) for one in roles)]

    trains = [train] if train else [path for path in tables_for(folder, "train") if path != test]
    tests = [test] if test else [path for path in tables_for(folder, "test") if path not in trains]
    alike = [(one, other) for one in trains for other in tests if subject(one) == subject(other)]
    if len(alike) == 1:
        [(train, test)] = alike
    elif len(trains) > 1:
        raise InputError(unclear_files(folder, {"train": trains, "test": tests}))
    elif len(tests) > 1:
        if require_test:
            raise InputError(unclear_files(folder, {"test": tests}))
        log.warning(f"no test file is read. {unclear_files(folder, {'test': tests})}")
        train = next(iter(trains), None)
    else:
        train, test = next(iter(trains), None), next(iter(tests), None)

    found = {role: path for role, path in (("train", train), ("test", test)) if path}
    if any(table_stem(path).lower() != role for role, path in found.items()):
        log.info("files: %s", "; ".join(f"{role}_file={path.name}" for role, path in found.items()))
    return train, test


def unclear_files(folder: Path, candidates: dict[str, list[Path]]) -> str:
    """The message for a folder in which several tables could have a role."""
    unclear = {role: paths for role, paths in candidates.items() if len(paths) > 1}
    causes = (
        f"the {role} file could be {brief_list([path.name for path in paths])}"
        for role, paths in unclear.items()
    )
    options = " ".join(f"--set {role}_file=NAME" for role in unclear)
    return f"{folder}: {'; and '.join(causes)}. Choose with {options}."


def find_texts(folder: Path) -> InputFiles | None:
    """The training texts and the test texts, if they are fastText's files or folders of files."""
    by_name = {path.name.lower(): path for path in folder.glob("*")}
    if "train.txt" in by_name:
        return InputFiles(by_name["train.txt"], by_name.get("test.txt"))
    if "train" in by_name and has_classes(by_name["train"]):
        test = by_name.get("test")
        return InputFiles(by_name["train"], test if test and text_files(test) else None)
    if has_classes(folder) and not other_tables(folder):
        return InputFiles(folder)
    return None


def has_classes(folder: Path) -> bool:
    """Whether this holds a folder of texts for each class. A vector set's has only one file."""
    classes = class_folders(folder)
    return len(classes) > 1 and any(len(visible_files(path)) > 1 for path in classes)


def other_tables(folder: Path) -> list[Path]:
    """The folder's tables that do not have a competition's names."""
    files = [
        path
        for path in visible_files(folder)
        if path.name.lower().partition(".")[0] not in ("train", "test")
        and not SAMPLE_NAME.search(path.name)
    ]
    for suffixes in (TABLE_SUFFIXES, DOUBTFUL_SUFFIXES):
        endings = tuple(set(suffixes) - {".zip"})  # A bare zip is as likely to hold vectors.
        if tables := [path for path in files if path.name.lower().endswith(endings)]:
            return tables
    return []


def missing_input(folder: Path, names: list[str]) -> InputError:
    """The error for an input that lacks these files, with the remedy that suits what is there."""
    others = [path.name for path in other_tables(folder)]
    if others:
        hint = (
            f"It holds {brief_list(others)}: name them with --set train_file=NAME and test_file. "
        )
    elif folder.name == "input" and not find_table(folder, "train"):
        hint = "For a competition, `quora-han kaggle download` fetches its files. "
    elif folder.exists():
        hint = ""
    elif folder.suffix:
        return InputError(f"{folder}: no such file. Name a table or a folder in --input.")
    else:
        hint = "There is no such folder. "
    return InputError(
        f"{folder}: missing {', '.join(names)}. {hint}"
        "To train on one table, pass it to `quora-han train --input`."
    )
