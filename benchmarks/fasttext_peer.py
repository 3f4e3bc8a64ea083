"""fastText beside finished Quora runs, in cost and in score on their folds: RUN [RUN...].

It needs `pip install fasttext`. Its settings are the best of a few on the rows that score it.
"""

import sys
from pathlib import Path

import fasttext
import numpy as np
import pandas as pd

import quora_han
from benchmarks.generate import WORK, source_folder
from benchmarks.serving import probed
from benchmarks.serving_probe import fasttext_words
from benchmarks.timing import whole_process
from quora_han.tasks.blend import cross_fit
from quora_han.tasks.metrics import average_precision

TRIED = [{"epoch": epoch, "wordNgrams": n} for epoch in (5, 15) for n in (1, 2)]
# With ten threads or fewer, its training ends in NaN.
FIXED = {"dim": 16, "lr": 0.3, "bucket": 200_000, "thread": 12, "verbose": 0}


def fitted(rows: pd.DataFrame, settings: dict) -> fasttext.FastText._FastText:
    lines = "__label__" + rows.target.astype(str) + " " + rows.words + "\n"
    (path := WORK / "fasttext.txt").write_text("".join(lines), encoding="utf-8")
    return fasttext.train_supervised(str(path), **settings | FIXED)


def scores(run: quora_han.Run, table: pd.DataFrame, settings: dict) -> tuple[float, float]:
    chances, targets = np.zeros((len(table), 1, 1)), table[["target"]].to_numpy()
    for fold, own in table.groupby("fold"):
        labels, found = fitted(table[table.fold != fold], settings).predict(list(own.words), k=2)
        chances[own.index, 0, 0] = np.array(found)[np.array(labels) == "__label__1"]
    answers = cross_fit(run.task, targets, chances, table.fold.to_numpy(), [])[0]
    return run.task.score(answers), average_precision(targets, answers.probabilities)


def show(name: str, f1: float, precision: float, kind: str, file: Path) -> None:
    cost = probed(kind, file)
    cells = [name, f"{f1:.3f}", f"{precision:.3f}", f"{cost['alone']:.3g}", f"{cost['cold']:.2f}"]
    cells += [f"{1000 / cost['bulk']:,.0f}", f"{cost['peak']:.0f}"]
    print(f"| {' | '.join(cells)} | {file.stat().st_size / 1e6:.1f} |", flush=True)


def main(paths: list[str]) -> None:
    WORK.mkdir(parents=True, exist_ok=True)
    runs, file = list(map(quora_han.load_run, paths)), WORK / "peer.model"
    texts = pd.read_csv(source_folder() / "train.csv", dtype=str, na_filter=False, index_col="qid")
    table = runs[0].oof()
    table["words"] = list(map(fasttext_words, texts.question_text[table.qid]))
    print(
        "| Model | F1 | AP | One question, ms | From cold, s | Rows a second | Peak MB | File MB |"
    )
    print("|---" * 8 + "|")
    for run in runs:
        whole_process("quora_han", "export", run.path, "--input", source_folder(), "--out", file)
        own = run.metrics["score"], run.metrics["oof_average_precision"]
        show(run.path.name, *own, "exported", file)
    tried = [(*scores(runs[0], table, settings), settings) for settings in TRIED]
    *best, settings = max(tried, key=lambda found: found[1])
    fitted(table, settings).save_model(str(WORK / "fasttext.bin"))
    show(f"fastText, {settings}", *best, "fasttext", WORK / "fasttext.bin")


if __name__ == "__main__":
    main(sys.argv[1:])
