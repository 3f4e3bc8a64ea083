"""Inputs of the competition's size, made from a slice of it. They measure cost, never score."""

import os
import zipfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from quora_han.core.files import atomic_path
from quora_han.data.vector_sets import locate_vector_file
from quora_han.data.vector_store import cached_store

TRAIN_ROWS, TEST_ROWS, VECTOR_LINES, DISTINCT_TOKENS = 1_306_122, 375_806, 2_196_017, 250_000
GLOVE = "glove.840B.300d/glove.840B.300d.txt"
WORK = Path(".cache/benchmarks")
os.environ.setdefault("QUORA_HAN_CACHE", str(WORK.absolute()))  # Made-up stores stay with the rest.


def source_folder() -> Path:
    folder = Path(os.environ.get("QUORA_HAN_INPUT") or "input")
    if not (folder / "train.csv").exists():
        raise SystemExit(f"{folder}: no train.csv. Name the real questions' folder with INPUT=dir.")
    return folder


def store_of(folder: Path) -> Path:
    return cached_store(locate_vector_file(folder / "embeddings.zip")).path


def repeated_questions(source: Path, rows: int, first_id: int = 0) -> pd.DataFrame:
    table = pd.read_csv(source / "train.csv", dtype={"qid": str}, na_filter=False)
    table = table.iloc[np.arange(rows) % len(table)].reset_index(drop=True)
    return table.assign(qid=[f"{number:020x}" for number in range(first_id, first_id + rows)])


def made_up_word(number: int) -> str:
    return f"zq{number:x}"


def vector_lines(source: Path, count: int) -> Iterator[bytes]:
    """The source's own lines, then made-up words that borrow their numbers in turn."""
    file = locate_vector_file(source / "embeddings.zip")
    numbers: list[bytes] = []
    with zipfile.ZipFile(file.path) as archive, archive.open(str(file.member)) as lines:
        for line, _ in zip(lines, range(min(count, 60_000)), strict=False):
            numbers.append(b" " + b" ".join(line.split(b" ")[-300:]))
            yield line
    for number in range(count - len(numbers)):
        yield made_up_word(number).encode() + numbers[number % len(numbers)]


def generate(source: Path, scale: float) -> Path:
    """The competition's folder at `scale` times its size. It is made once and kept."""
    folder = WORK / f"input-{scale:g}"
    if (folder / "embeddings.zip").exists():
        return folder
    folder.mkdir(parents=True, exist_ok=True)
    train_rows, test_rows, lines = (round(n * scale) for n in (TRAIN_ROWS, TEST_ROWS, VECTOR_LINES))
    table = repeated_questions(source, train_rows + test_rows)
    # Rare words from all over the vector file bring the vocabulary up to size.
    random = np.random.default_rng(0)
    new_words = round((DISTINCT_TOKENS - 32_000) * scale)
    rows = random.choice(len(table), new_words, replace=False)
    words = [made_up_word(n) for n in random.choice(lines, new_words, replace=False)]
    texts = table["question_text"].tolist()
    for row, word in zip(rows, words, strict=True):
        texts[row] = texts[row].replace(" ", f" {word} ", 1)
    table["question_text"] = texts
    table[:train_rows].to_csv(folder / "train.csv", index=False)
    test = table[train_rows:]
    test[["qid", "question_text"]].to_csv(folder / "test.csv", index=False)
    test[["qid"]].assign(prediction=0).to_csv(folder / "sample_submission.csv", index=False)
    with (
        atomic_path(folder / "embeddings.zip") as partial,
        zipfile.ZipFile(partial, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        archive.open(GLOVE, "w", force_zip64=True) as member,
    ):
        member.writelines(vector_lines(source, lines))
    return folder
