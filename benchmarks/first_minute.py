"""`quick` and `tfidf` on a user's own table, beside the script that they would write instead.

`make bench ARGS=first_minute` times them. `python -m benchmarks.first_minute` compares their scores
on held-out rows, and exits 1 if `quick` is clearly behind. Both read Banking77 and the disaster
tweets from $QUORA_HAN_TASKS, or else from tasks/ beside the slice's folder.
"""

import json
import os
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from sklearn.metrics import accuracy_score, f1_score

import quora_han
from benchmarks.generate import WORK, source_folder
from benchmarks.script_peer import BareEncoder
from benchmarks.timing import Result, least_seconds, timed, whole_process

FOLDER = WORK / "first-minute"
LABEL_COLUMNS = {"banking": "category", "tweets": "target"}
HELD_OUT_ROWS = 2000
RESAMPLES = 500


def task_table(name: str) -> pd.DataFrame:
    """A task's training rows as `text` and `label`, shuffled."""
    tasks = Path(os.environ.get("QUORA_HAN_TASKS") or source_folder().parent / "tasks")
    table = pd.read_csv(tasks / name / "train.csv", keep_default_na=False)
    table = table.rename(columns={LABEL_COLUMNS[name]: "label"})[["text", "label"]]
    return table.drop_duplicates("text").sample(frac=1, random_state=0)


def saved(name: str, train: pd.DataFrame, test: pd.DataFrame) -> Path:
    folder = FOLDER / name
    folder.mkdir(parents=True, exist_ok=True)
    train.to_csv(folder / "train.csv", index=False)
    test[["text"]].to_csv(folder / "test.csv", index=False)
    return folder


def run_script(folder: Path) -> None:
    files = (folder / name for name in ("train.csv", "test.csv", "script.csv"))
    whole_process("benchmarks.script_peer", *files)


def run_command(source: Path, run: Path, *options: str, **environment: str) -> None:
    arguments = ["train", "--input", source, "--out", run, "--overwrite", *options]
    whole_process("quora_han", *arguments, **environment)


def first_minute() -> Iterator[Result]:
    banking = task_table("banking")
    # One test row lets the script finish, so both sides are timed on their training alone.
    few = saved("timed", banking.groupby("label").head(10), banking[:1])

    def with_no_cache() -> None:
        with TemporaryDirectory() as cache:
            run_command(few / "train.csv", few / "run", "--preset=quick", QUORA_HAN_CACHE=cache)

    peer, ours = least_seconds(partial(run_script, few), with_no_cache)
    yield Result("`quick` on 770 rows, with its report; the script", peer, ours, 0.33, 0.67)

    model = quora_han.load_model(quora_han.export_model(few / "run", few / "model"))
    encoder = BareEncoder(threads=1)  # An exported model answers one text on one thread too.
    texts = banking.text[-500:].tolist()
    pairs = [(timed(encoder.batch, [one]), timed(model.predict_proba, [one])) for one in texts]
    peer, ours = (1000 * median(side) for side in zip(*pairs, strict=True))
    yield Result("One text from it, exported, ms; the bare encoder", peer, ours, 0.77, 0.91)

    table = saved("whole", banking, banking[:1]) / "train.csv"
    run = table.with_name("run")
    accuracies = []

    def run_peer() -> None:
        accuracies.append(float(whole_process("benchmarks.tfidf_peer", table, run)[1]))

    ours, peer = least_seconds(
        partial(run_command, table, run, "--preset=tfidf", "--no-report"), run_peer
    )
    score = json.loads((run / "metrics.json").read_text())["score"]
    work = f"`tfidf` on Banking77, accuracy {score:.3f}; scikit-learn, {accuracies[0]:.3f}"
    yield Result(work, peer, ours, 1.43, 3)


def compare_scores(name: str, train: pd.DataFrame, test: pd.DataFrame, score: Callable) -> bool:
    """Print a row of scores, and say whether `quick` keeps up with the script's best variant."""
    folder = saved(name, train, test)
    run_script(folder)
    run_command(folder, folder / "run", "--preset=quick", "--no-report")
    labels = test.label.to_numpy()
    variants = pd.read_csv(folder / "script.csv")
    ours = pd.read_csv(folder / "run/submission.csv").prediction.to_numpy()
    scores = {variant: score(labels, variants[variant]) for variant in variants}
    best = variants[max(scores, key=scores.get)].to_numpy()

    draws = np.random.default_rng(0).integers(len(labels), size=(RESAMPLES, len(labels)))
    leads = [score(labels[rows], ours[rows]) - score(labels[rows], best[rows]) for rows in draws]
    low, high = np.quantile(leads, [0.025, 0.975])
    cells = " | ".join(f"{value:.3f}" for value in (*scores.values(), score(labels, ours)))
    print(f"| {name} | {len(train):,} | {cells} | {low:+.3f} to {high:+.3f} |", flush=True)
    return high >= 0


def main() -> int:
    print("| Data | Rows | TF-IDF | Frozen | Both | `quick` | Its lead over the best, 95% |")
    print("|---|---|---|---|---|---|---|")
    keeps_up = []
    for name, score in {"banking": accuracy_score, "tweets": f1_score}.items():
        table = task_table(name)
        test, train = table[:HELD_OUT_ROWS], table[HELD_OUT_ROWS:]
        few = train.groupby("label").head(10) if name == "banking" else train[:200]
        keeps_up += [compare_scores(name, rows, test, score) for rows in (train, few)]
    return 0 if all(keeps_up) else 1


if __name__ == "__main__":
    sys.exit(main())
