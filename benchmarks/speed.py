"""Times the product beside its peers, and exits 1 below a floor. Name parts to run only those."""

import json
import os
import re
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import distributed
import numpy as np
import pandas as pd

from benchmarks.generate import (
    GLOVE,
    WORK,
    generate,
    repeated_questions,
    source_folder,
    vector_lines,
)
from benchmarks.hostile import HOSTILE_UNITS
from benchmarks.serving import serving
from benchmarks.timing import Result, timed, whole_process
from benchmarks.vector_peers import load_dict
from quora_han import load_settings, train
from quora_han.base.process import own_process
from quora_han.learners.neural.batch import BatchMaker
from quora_han.learners.neural.engine import Trainer
from quora_han.learners.texts import Embedded
from quora_han.settings.combine import DataShape, resolve_member
from quora_han.tasks.binary import Binary
from quora_han.text.corpus import Corpus, build_corpus
from quora_han.text.rules import TextRules
from quora_han.vectors.building import build_store, cached_store
from quora_han.vectors.files import VectorFile
from quora_han.vectors.given import locate_vector_file
from quora_han.vectors.store import open_store

ROWS, TEXT_LINES = 300_000, 500_000
CROSS_VALIDATION = ["--set=folds=4", "--set=batch_size=512", "--set=epochs=1", "--no-report"]
HAN = load_settings("han")


def questions_and_store() -> tuple[Path, Path]:
    folder, source = WORK / "repeated", source_folder()
    folder.mkdir(parents=True, exist_ok=True)
    repeated_questions(source, ROWS).to_csv(folder / "train.csv", index=False)
    return folder, cached_store(locate_vector_file(source / "embeddings.zip"), WORK).path


def corpus_of(*tables: Path) -> Corpus:
    texts = pd.concat([pd.read_csv(table, na_filter=False) for table in tables])["question_text"]
    return build_corpus(texts.tolist(), TextRules.of(HAN))


def stand_in_batches(corpus: Corpus) -> BatchMaker:
    words = len(corpus.vocabulary)
    vectors = np.random.default_rng(0).standard_normal((words, 300), np.float32) / 3
    return BatchMaker(Embedded(corpus, vectors, np.ones(words, bool), np.zeros((words, 2), bool)))


def trainer_for(preset: str, path: str) -> "Trainer":
    from quora_han.learners.neural.engine import Blueprint, Trainer

    member = resolve_member(preset, load_settings(preset), DataShape(ROWS), {})
    return Trainer(Blueprint(member, Binary(), 300, path))


def training() -> Iterator[Result]:
    folder, store = questions_and_store()
    for preset in ("han", "standard"):
        data = ["--input", folder, "--vectors", store, "--out", WORK / "run", "--overwrite"]
        ours, _ = whole_process("quora_han", "train", *data, "--preset", preset, *CROSS_VALIDATION)
        if preset == "han":
            part, output = whole_process(
                "benchmarks.keras_peers", "textbook", preset, folder, store
            )
            whole = part + json.loads(output)["untimed_rest"]
            yield Result("Cross-validate `han`; textbook Keras", whole, ours, 8, 10)
        peer, _ = whole_process("benchmarks.keras_peers", "bucketed", preset, folder, store)
        yield Result(f"Cross-validate `{preset}`; bucketed Keras", peer, ours, 1.2, 1.4)


def cluster() -> Iterator[Result]:
    """Dask, started as `docs/running.md` says, against as many local workers."""
    dask, address = str(Path(sys.executable).with_name("dask")), "tcp://127.0.0.1:18786"
    scheduler = ["scheduler", "--host=127.0.0.1", "--port=18786", "--no-dashboard"]
    scheduler.append("--dashboard-address=127.0.0.1:0")
    worker = ["worker", address, "--nworkers=2", "--nthreads=1", "--memory-limit=0"]
    worker += ["--host=127.0.0.1", "--no-dashboard", "--dashboard-address=127.0.0.1:0"]
    run = ["train", "--input", source_folder(), "--out", WORK / "run", "--overwrite", "--no-report"]
    run.append("--set=folds=4")
    local, _ = whole_process("quora_han", *run, "--workers=2")
    quiet = {"WORKER__PROFILE__ENABLED": "false", "ADMIN__TICK__INTERVAL": "1s"}
    environment = os.environ | {f"DASK_DISTRIBUTED__{key}": value for key, value in quiet.items()}
    servers = [
        subprocess.Popen([dask, *words], stderr=subprocess.DEVNULL, env=environment)
        for words in (scheduler, worker)
    ]
    try:
        with distributed.Client(address) as client:
            client.wait_for_workers(2, 60)
        ours, _ = whole_process("quora_han", *run, "--scheduler", address)
    finally:
        for server in servers[::-1]:
            server.terminate()
            server.wait()
    yield Result("Cross-validate `standard` on Dask; local workers", local, ours, 0.9, 1)


def step() -> Iterator[Result]:
    """The packed recurrent layers must earn their keep against Keras' own, in the same network."""
    corpus, random = corpus_of(source_folder() / "train.csv"), np.random.default_rng(0)
    make, targets, seconds = stand_in_batches(corpus), np.zeros((512, 1)), []
    batches = [make(random.integers(len(corpus), size=512)) for _ in range(30)]
    for path in ("plain", "packed"):
        (trainer := trainer_for("han", path)).start(random)
        steps = [timed(trainer.step, trainer.pack(b, targets, (0, 0)), 0.001) for b in batches]
        seconds.append(sum(steps[1:]))
    yield Result("Training steps of `han`; its own padded path", *seconds, 1.15, 1.15)


def prediction() -> Iterator[Result]:
    """From strings to one model's probabilities, after a warm-up on each side."""
    folder, store = questions_and_store()
    settings = load_settings("han", folds=2, epochs=1, train_rows=2000)
    run = train(folder, WORK / "run", settings, vectors=[store], overwrite=True)
    texts = pd.read_csv(folder / "train.csv", na_filter=False)["question_text"].tolist()
    run.predict_proba(texts[:5000], fold=0)
    ours = timed(lambda: run.predict_proba(texts, fold=0))
    _, output = whole_process("benchmarks.keras_peers", "predict", "han", folder, store)
    yield Result("Predict; bucketed Keras", json.loads(output)["seconds"], ours, 1, 1.3)


def vectors() -> Iterator[Result]:
    text, store = WORK / "vectors.txt", WORK / "store"
    with text.open("wb") as file:
        file.writelines(vector_lines(source_folder(), TEXT_LINES))
    ours = timed(build_store, locate_vector_file(text), store)
    yield Result("Vector text to a store; dict loader", timed(load_dict, text, None), ours, 3, 5)
    text.unlink()

    full = generate(source_folder(), 1)
    words = corpus_of(full / "train.csv", full / "test.csv").vocabulary
    file = locate_vector_file(full / "embeddings.zip")

    def by_dict() -> np.ndarray:
        loaded = load_dict(file.path, GLOVE)
        return np.stack([loaded[word] for word in words if word in loaded])

    def by_product(source: Callable[[], Any]) -> np.ndarray:
        found = source().lookup(words)
        return found.matrix[found.rows[found.rows >= 0]]

    peer = timed(by_dict)
    yield Result(
        "A corpus's vectors from the zip; dict loader",
        peer,
        timed(by_product, lambda: VectorFile(file.path, file.member)),
        3,
        5,
    )
    store = cached_store(file, WORK).path
    ours = timed(by_product, lambda: open_store(store))
    yield Result("Open the store and look up a corpus; dict loader", peer, ours, 50, 100)


def regex_and_dict(texts: list[str]) -> list[list[list[int]]]:
    sentence_end, word = re.compile(r"(?<=[.?!])\s+"), re.compile(r"\w+(?:'\w+)?")
    ids: dict[str, int] = {}
    return [
        [
            [ids.setdefault(token, len(ids)) for token in word.findall(sentence)[:40]]
            for sentence in sentence_end.split(text)[:12]
        ]
        for text in texts
    ]


def text() -> Iterator[Result]:
    table = pd.read_csv(generate(source_folder(), 1) / "train.csv", na_filter=False)
    texts = table["question_text"].tolist()
    ours = timed(build_corpus, texts, TextRules.of(HAN))
    peer = timed(regex_and_dict, texts)
    yield Result("Text to token ids, `han`; regex and dict", peer, ours, 2, 3)
    rules = TextRules.of(load_settings("standard", max_words=40, max_sentences=12))
    yield Result("The same with `standard`'s rules", peer, timed(build_corpus, texts, rules), 2, 3)

    def hostile(unit: str, size: int) -> float:
        return min(timed(build_corpus, [unit * (size // len(unit))], rules) for _ in range(2))

    pairs = [(10 * hostile(unit, 100_000), hostile(unit, 1_000_000)) for unit in HOSTILE_UNITS]
    worst = min(pairs, key=lambda pair: pair[0] / pair[1])
    yield Result("The least linear hostile text; ten of a tenth its size", *worst, 0.5, 1)

    corpus = build_corpus(texts, rules)
    make, trainer = stand_in_batches(corpus), trainer_for("standard", "mixed")
    targets = np.zeros((512, 1))
    groups = np.random.default_rng(0).permutation(len(corpus))[: 512 * 500].reshape(500, 512)
    ours = timed(lambda: sum(len(trainer.pack(make(g), targets, (0, 0))) for g in groups))
    yield Result(
        "Pack batches for a card on one core; 50,000 documents a second",
        groups.size / 50_000,
        ours,
        1,
        1,
    )


def main(names: list[str]) -> int:
    every = text, vectors, step, prediction, cluster, training, serving
    parts = {part.__name__: part for part in every}
    if unknown := set(names) - set(parts):
        raise SystemExit(f"Unknown part {min(unknown)}. Choose from {', '.join(parts)}.")
    print("| Work; peer | Peer, s | Ours, s | Ratio | Floor | Goal |\n|---|---|---|---|---|---|")
    missed = 0
    for name in names or parts:
        for work, peer, ours, floor, goal in parts[name]():
            below = peer / ours < floor
            missed += below
            ratio = f"{peer / ours:.2f}×{' BELOW THE FLOOR' * below}"
            print(
                f"| {work} | {peer:.4g} | {ours:.4g} | {ratio} | {floor}× | {goal}× |", flush=True
            )
    return 1 if missed else 0


if __name__ == "__main__":
    own_process()
    sys.exit(main(sys.argv[1:]))
