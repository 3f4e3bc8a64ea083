"""Training and prediction beside bucketed Keras, in the best of its set-ups on the same cores.

As a program, it prints our own warm seconds for a document: PRESET FOLDER.
"""

import os
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from benchmarks.generate import WORK, repeated_questions, source_folder, store_of
from benchmarks.timing import (
    BATCH,
    FOLDS,
    WARM_BATCHES,
    Result,
    at_their_best,
    timed,
    whole_process,
)
from quora_han import load_settings, train
from quora_han.core.config import DataShape, resolve_member
from quora_han.core.process import configure_process
from quora_han.data.corpus import build_corpus
from quora_han.data.text_rules import TextRules
from quora_han.models.features import BatchMaker, EmbeddedCorpus
from quora_han.tasks.binary import Binary

ROWS, PEER, CORES = 200_000, "benchmarks.keras_peers", sorted(os.sched_getaffinity(0))[:FOLDS]
# Our own processes make glibc keep its freed memory, so the peer's do too.
KEPT_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**28)}


class SetUp(NamedTuple):
    parallel: bool  # A process on each core, or one with TensorFlow's own threads.
    onednn: bool

    def __str__(self) -> str:
        folds = "parallel" if self.parallel else "serial"
        return f"{folds} folds, oneDNN {'on' if self.onednn else 'off'}"

    def run(self, *program: Any) -> list[str]:
        """Each process's output. The processes share out the folds, as their last arguments."""
        shares = [[core] for core in CORES] if self.parallel else [CORES]
        environment = KEPT_MEMORY | {"TF_ENABLE_ONEDNN_OPTS": str(int(self.onednn))}

        def process(at: int) -> str:
            folds = range(at, FOLDS, len(shares))
            threads = {"TF_NUM_INTRAOP_THREADS": str(len(shares[at]))}
            return whole_process(*program, *folds, cores=shares[at], **environment, **threads)[1]

        with ThreadPoolExecutor(len(shares)) as threads:
            return list(threads.map(process, range(len(shares))))

    def warm(self, *program: Any) -> dict[str, float]:
        """What a document costs, in microseconds of one core."""
        return {"cost": 1e6 * len(CORES) / sum(1 / float(each) for each in self.run(*program))}


def questions_and_store() -> tuple[Path, Path]:
    folder, source = WORK / "repeated", source_folder()
    folder.mkdir(parents=True, exist_ok=True)
    repeated_questions(source, ROWS).to_csv(folder / "train.csv", index=False)
    return folder, store_of(source)


def questions_in(folder: Path) -> list[str]:
    return pd.read_csv(folder / "train.csv", na_filter=False)["question_text"].tolist()


def warm_seconds(preset: str, folder: Path, path: str = "packed") -> float:
    """For a document, with the making of its batch. Any vectors and labels cost the same."""
    from quora_han.models.neural.engine import GraphSpec, Trainer

    member = resolve_member(preset, load_settings(preset), DataShape(ROWS), {})
    corpus = build_corpus(questions_in(folder), TextRules.of(member))
    random, words = np.random.default_rng(0), len(corpus.vocabulary)
    vectors = random.standard_normal((words, 300), np.float32) / 3
    make = BatchMaker(
        EmbeddedCorpus(corpus, vectors, np.ones(words, bool), np.zeros((words, 2), bool))
    )
    (trainer := Trainer(GraphSpec(member, Binary(), 300, path))).start(random)

    def steps() -> None:
        for rows in random.choice(len(corpus), (WARM_BATCHES, BATCH), replace=False):
            trainer.step(trainer.pack(make(rows), random.random((BATCH, 1)), (0, 0)), 0.001)

    steps()
    return timed(steps) / (WARM_BATCHES * BATCH)


def training() -> Iterator[Result]:
    folder, store = questions_and_store()
    options = f"--set=folds={FOLDS}", f"--set=batch_size={BATCH}", "--set=epochs=1", "--no-report"
    data = "--input", folder, "--vectors", store, "--out", WORK / "run", "--overwrite"
    set_ups, our_way = list(map(SetUp._make, product((True, False), repeat=2))), SetUp(True, False)
    for preset in ("han", "standard"):
        sides = [partial(each.warm, PEER, "warm", preset, folder, store) for each in set_ups]
        sides.append(partial(our_way.warm, __name__, preset, folder))
        *peers, own = at_their_best(*sides, rounds=2)
        tried = {each: peer["cost"] for each, peer in zip(set_ups, peers, strict=True)}
        print(*(f"{key}: {cost:.0f} µs" for key, cost in tried.items()), sep="; ", file=sys.stderr)
        best = min(tried, key=tried.__getitem__)
        yield Result(f"Train `{preset}` warm, µs for a row; Keras", tried[best], own["cost"], 2, 3)
        command = "quora_han", "train", *data, "--preset", preset, *options
        ours, _ = whole_process(*command, cores=CORES)
        peer = timed(best.run, PEER, "folds", preset, folder, store)
        yield Result(f"Cross-validate `{preset}`; Keras with {best}", peer, ours, 2, 3)


def step() -> Iterator[Result]:
    """The packed recurrent layers must earn their keep against Keras' own, in the same network."""

    def turn(path: str) -> dict[str, float]:
        return {"cost": 1e6 * warm_seconds("han", source_folder(), path)}

    sides = at_their_best(partial(turn, "plain"), partial(turn, "packed"))
    costs = [best["cost"] for best in sides]
    yield Result("Train `han` warm, µs for a row; its own padded path", *costs, 1.15, 1.15)


def prediction() -> Iterator[Result]:
    """From strings to one model's probabilities, after a warm-up on each side."""
    folder, store = questions_and_store()
    settings = load_settings("han", folds=2, epochs=1, train_rows=2000)
    run = train(folder, WORK / "run", settings, vectors=[store], overwrite=True)
    texts = questions_in(folder)
    run.predict_proba(texts[:5000], fold=0)
    ours = timed(lambda: run.predict_proba(texts, fold=0))
    program = PEER, "predict", "han", folder, store
    peer = min(float(*SetUp(False, onednn).run(*program)) for onednn in (True, False))
    yield Result("Predict with `han`; Keras", peer, ours, 1, 1.3)


if __name__ == "__main__":
    configure_process()
    print(warm_seconds(sys.argv[1], Path(sys.argv[2])))
