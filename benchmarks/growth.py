"""Time and memory at ten times the rows, the text length and the seeds, as whole processes.

It exits 1 if either grows faster than the job, or if memory that should be bounded is not.
"""

import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd

from benchmarks.generate import WORK, repeated_questions, source_folder
from benchmarks.rehearsal import GROWTH_ALLOWED, Watched, watch
from quora_han.core.settings import MAX_MEMBERS

ROWS, LONG_ROWS, QUESTIONS_IN_A_TEXT, SEEDS = 30_000, 256, 60, 100
BOUNDED, START_SECONDS = 1.5, 30
FOLDER = WORK / "growth"
QUIET = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}


def table(rows: int, questions: int = 1) -> Path:
    """Each text joins so many questions, and has a number that sets it apart from its copies."""
    path, joined = FOLDER / f"{rows}x{questions}.csv", repeated_questions(source_folder(), rows)
    texts = repeated_questions(source_folder(), rows * questions).question_text
    texts = texts.groupby(texts.index // questions).agg(" ".join)
    joined.assign(question_text=texts + pd.Series(range(rows)).map(" {}".format)).to_csv(
        path, index=False
    )
    return path


def command(*arguments: Any) -> list[str]:
    return [sys.executable, "-m", "quora_han", *map(str, arguments)]


def training(data: Path, *more: Any, **settings: Any) -> list[str]:
    pairs = (
        f"--set={key}={value}" for key, value in ({"folds": 2, "epochs": 1} | settings).items()
    )
    places = (
        "--input",
        data,
        "--vectors",
        source_folder() / "embeddings.zip",
        "--out",
        FOLDER / "run",
    )
    return command("train", *places, "--overwrite", "--no-report", "--workers=1", *pairs, *more)


def pairs_of_sizes() -> Iterator[tuple[str, float, list[Watched]]]:
    """The work, how far its memory may grow, and its costs at both sizes."""
    limits, sizes = {"max_words": 2000, "max_sentences": 1000, "batch_size": 128}, (1, 10)
    predict = "predict", FOLDER / "run", "--out", FOLDER / "answers.csv"
    watch(training(table(200)), **QUIET)  # It builds the store.
    by_rows, by_length = (
        [table(ROWS * n) for n in sizes],
        [table(LONG_ROWS, QUESTIONS_IN_A_TEXT * n) for n in sizes],
    )
    for work, allowed, commands in (
        ("`train`, rows", GROWTH_ALLOWED, [training(data, batch_size=128) for data in by_rows]),
        ("`predict`, rows", BOUNDED, [command(*predict, data) for data in by_rows]),
        ("`train`, text length", BOUNDED, [training(data, **limits) for data in by_length]),
        (
            "`predict`, text length",
            BOUNDED,
            [command(*predict, table(2000, QUESTIONS_IN_A_TEXT * n)) for n in sizes],
        ),
        (
            "`train`, seeds",
            BOUNDED,
            [training(table(200), seeds=SEEDS * n, units=4, cnn="none") for n in sizes],
        ),
    ):
        yield work, allowed, [watch(each, **QUIET) for each in commands]


def seconds_to_first_job() -> float:
    """With the most members, seeds and folds that the settings allow."""
    (config := FOLDER / "largest.toml").write_text("[[members]]\n" * MAX_MEMBERS)
    largest = training(table(3000), "--config", config, model="linear", seeds=1000, folds=100)
    began = time.monotonic()
    with subprocess.Popen(largest, stderr=subprocess.PIPE, text=True) as process:
        started = any("seed 0 fold 0" in line for line in process.stderr or ())
        process.kill()
    return time.monotonic() - began if started else float("inf")


def main() -> int:
    FOLDER.mkdir(parents=True, exist_ok=True)
    print("| Ten times | Seconds | Growth | GiB | Growth | Its limit |\n" + "|---" * 6 + "|")
    missed = False
    for work, allowed, (small, large) in pairs_of_sizes():
        seconds, memory = large.seconds / small.seconds, large.private_gib / small.private_gib
        cells = [work, f"{small.seconds:.0f}; {large.seconds:.0f}", f"{seconds:.1f}×"]
        cells += [f"{small.private_gib:.2f}; {large.private_gib:.2f}", f"{memory:.2f}×"]
        print(f"| {' | '.join(cells)} | {allowed}× |", flush=True)
        missed |= seconds > GROWTH_ALLOWED or memory > allowed
    start = seconds_to_first_job()
    print(f"\nThe largest settings finish their first job in {start:.0f} s.")
    return int(missed or start > START_SECONDS)


if __name__ == "__main__":
    sys.exit(main())
