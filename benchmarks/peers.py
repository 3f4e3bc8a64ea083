"""Our presets beside four other ways to classify texts: score, training time and serving time.

All train on the same four fifths of the slice, and are scored on the rest. An argument of ROWS
takes only the slice's first rows. It needs the `transformer` extra and `pip install fasttext`.
"""

import shutil
import sys
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn.metrics import average_precision_score
from sklearn.model_selection import train_test_split

from benchmarks.generate import WORK, source_folder, store_of
from benchmarks.serving import FEW_ROWS, probed
from benchmarks.serving_probe import LOADERS
from benchmarks.timing import at_their_best, whole_process

FOLDER = WORK / "peers"
PEERS = {
    "tfidf": "TF-IDF and logistic regression",
    "fasttext": "fastText",
    "frozen": "Frozen MiniLM and logistic regression",
    "fine_tuned": "Fine-tuned MiniLM",
}
PRESETS = "tfidf", "quick", "standard"
RESAMPLES = 500


class Trained(NamedTuple):
    name: str
    kind: str  # How `serving_probe` loads it.
    path: Path
    seconds: float


def train_peer(kind: str, table: Path) -> Trained:
    seconds, _ = whole_process("benchmarks.peer_training", kind, table, FOLDER / kind)
    return Trained(PEERS[kind], kind, FOLDER / kind, seconds)


def train_preset(preset: str, table: Path) -> Trained:
    """Cross-validation and export, with no encodings cached from an earlier run."""
    run, model = FOLDER / f"{preset}-run", FOLDER / f"{preset}.model"
    train = ["train", "--input", table, "--preset", preset, "--out", run, "--no-report"]
    if preset == "standard":
        train += ["--vectors", store_of(source_folder())]
    with TemporaryDirectory() as cache:
        commands = train, ["export", run, "--out", model]
        turns = [whole_process("quora_han", *words, QUORA_HAN_CACHE=cache) for words in commands]
    return Trained(f"Our `{preset}`", "exported", model, sum(seconds for seconds, _ in turns))


def lead_interval(labels: np.ndarray, scores: np.ndarray, baseline: np.ndarray) -> str:
    """The paired 95% interval of the lead in average precision."""
    draws = np.random.default_rng(0).integers(len(labels), size=(RESAMPLES, len(labels)))
    leads = [
        average_precision_score(labels[rows], scores[rows])
        - average_precision_score(labels[rows], baseline[rows])
        for rows in draws
    ]
    return "{:+.3f} to {:+.3f}".format(*np.quantile(leads, [0.025, 0.975]))


def main(rows: int | None) -> None:
    if not (find_spec("fasttext") and find_spec("torch")):
        raise SystemExit("Run `make install EXTRAS=transformer` and `pip install fasttext` first.")
    table = pd.read_csv(source_folder() / "train.csv", na_filter=False, nrows=rows)
    train, test = train_test_split(table, test_size=0.2, stratify=table.target, random_state=0)
    shutil.rmtree(FOLDER, ignore_errors=True)
    FOLDER.mkdir(parents=True)
    train.to_csv(path := FOLDER / "train.csv", index=False)

    models = [train_peer(kind, path) for kind in PEERS]
    models += [train_preset(preset, path) for preset in PRESETS]
    costs = at_their_best(*(partial(probed, model.kind, model.path, FEW_ROWS) for model in models))
    texts, labels = test.question_text.tolist(), test.target.to_numpy()
    scores = [LOADERS[model.kind](str(model.path))(texts) for model in models]

    columns = "Model", "AP", f"Lead over `{PRESETS[-1]}`, 95% interval", "Training, s"
    columns += "One question, ms", "Questions a second", "From cold, s", "Peak MB"
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for model, cost, own in zip(models, costs, scores, strict=True):
        lead = "" if model is models[-1] else lead_interval(labels, own, scores[-1])
        cells = model.name, f"{average_precision_score(labels, own):.3f}", lead
        cells += f"{model.seconds:.0f}", f"{cost['alone']:.2g}", f"{1000 / cost['bulk']:,.0f}"
        cells += f"{cost['cold']:.2f}", f"{cost['peak']:.0f}"
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else None)
