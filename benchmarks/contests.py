"""`quick` on six real contests, beside the script that a good engineer would write instead.

`python -m benchmarks.contests [NAME...]` scores both on the same folds, and exits 1 if `quick` is
clearly behind the script's best variant. It reads $QUORA_HAN_CONTESTS, or else contests/ beside the
slice's folder.
"""

import os
import sys
from pathlib import Path

import numpy as np
import pandas as pd

import quora_han
from benchmarks.contest_peer import out_of_fold
from benchmarks.generate import WORK, source_folder
from quora_han.analysis.evaluation import score_interval
from quora_han.training.run import rows_of_run

# All that each run is told.
CONTESTS = {
    "spooky": {"metric": "log_loss"},
    "readability": {"metric": "rmse"},
    "patent": {"metric": "pearson", "pair_columns": ("anchor", "target"), "group_column": "anchor"},
    "pizza": {
        "metric": "auc",
        "text_column": ("request_title", "request_text_edit_aware"),
        "feature_columns": "auto",
    },
    "insults": {"metric": "auc"},
    "german": {"metric": "macro_f1"},
}


def compare(name: str) -> bool:
    """Print a row of scores, and say whether `quick` keeps up with the script's best variant."""
    folder = Path(os.environ.get("QUORA_HAN_CONTESTS") or source_folder().parent / "contests")
    settings = quora_han.load_settings("quick", **CONTESTS[name])
    out = WORK / "contests" / name
    run = quora_han.train(folder / name, out, settings, overwrite=True, workers=None)
    task, ours = run.task, run.answers()

    rows, _ = rows_of_run(run, None)
    is_regression = task.name == "regression"
    labels = ours.targets[:, 0] if is_regression else task.by_class(ours.targets).argmax(axis=1)
    texts = list(map(pd.Series, rows.text_columns()))
    side = pd.DataFrame(rows.side).astype(float)
    variants = {
        variant: task.apply(ours.targets, values[:, -task.outputs :], np.array([0.5]))
        for variant, values in out_of_fold(texts, side, labels, run.oof().fold.to_numpy()).items()
    }
    best = max(variants.values(), key=lambda own: task.better_sign * task.score(own))
    low, high = sorted(task.better_sign * end for end in score_interval(task, ours, best))
    shown = [variants["TF-IDF"], variants["Frozen"], variants["Both"], ours]
    scores = " | ".join(f"{task.score(own):.3f}" for own in shown)
    print(f"| `{name}`, {task.metric} | {scores} | {low:+.3f} to {high:+.3f} |", flush=True)
    return high >= 0


def main(names: list[str]) -> int:
    print("| Contest | TF-IDF | Frozen | Both | `quick` | Its gain on the best, 95% |")
    print("|---|---|---|---|---|---|")
    keeps_up = [compare(name) for name in names or CONTESTS]
    return 0 if all(keeps_up) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
