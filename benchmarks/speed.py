"""Times the product beside its peers, and exits 1 below a floor. Name parts to run only those."""

import json
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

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
from benchmarks.timing import timed
from benchmarks.vector_peers import load_dict
from quora_han import load_settings, train
from quora_han.data.corpus import Corpus, build_corpus
from quora_han.data.text import TextRules
from quora_han.model.batches import BatchMaker
from quora_han.vectors.files import locate_vector_file
from quora_han.vectors.store import build_store, cached_store, open_store

ROWS, TEXT_LINES = 300_000, 500_000
CROSS_VALIDATION = ["--set=folds=4", "--set=batch_size=512", "--set=epochs=1", "--no-report"]
HAN = load_settings("han")


class Result(NamedTuple):
    work: str
    peer_seconds: float
    seconds: float
    floor: float
    goal: float


def whole_process(*arguments: Any) -> tuple[float, str]:
    began = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-m", *map(str, arguments)], capture_output=True, text=True
    )
    if done.returncode:
        raise SystemExit(done.stderr)
    return time.perf_counter() - began, done.stdout


def questions_and_store() -> tuple[Path, Path]:
    folder, source = WORK / "repeated", source_folder()
    folder.mkdir(parents=True, exist_ok=True)
    repeated_questions(source, ROWS).to_csv(folder / "train.csv", index=False)
    return folder, cached_store(locate_vector_file(source / "embeddings.zip"), WORK).path


def corpus_of(*tables: Path) -> Corpus:
    texts = pd.concat([pd.read_csv(table, na_filter=False) for table in tables])["question_text"]
    return build_corpus(texts.tolist(), TextRules.of(HAN))


def stand_in_vectors(corpus: Corpus) -> np.ndarray:
    return np.random.default_rng(0).standard_normal((len(corpus.vocabulary), 300), np.float32) / 3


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


def step() -> Iterator[Result]:
    """The packed recurrent layers must earn their keep against Keras' own, in the same network."""
    from quora_han.model.engine import Engine

    corpus, random = corpus_of(source_folder() / "train.csv"), np.random.default_rng(0)
    make = BatchMaker(corpus, stand_in_vectors(corpus), [])
    batches = [make(random.integers(len(corpus), size=512)) for _ in range(30)]
    labels, seconds = np.zeros(512, np.float32), []
    for path in ("plain", "packed"):
        engine = Engine(HAN, 300, path)
        engine.start_training(random)
        steps = [timed(engine.step, batch, labels, 0.001, np.array([0, 0])) for batch in batches]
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
        "A corpus's vectors from the zip; dict loader", peer, timed(by_product, lambda: file), 3, 5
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
    yield Result("Text to token ids; regex and dict", timed(regex_and_dict, texts), ours, 1.5, 3)

    corpus = build_corpus(texts, TextRules.of(load_settings("standard")))
    make = BatchMaker(corpus, stand_in_vectors(corpus), [])
    groups = np.random.default_rng(0).permutation(len(corpus))[: 512 * 500].reshape(500, 512)
    ours = timed(lambda: sum(len(make(group).words) for group in groups))
    yield Result(
        "Prepare batches on one core; 50,000 documents a second", groups.size / 50_000, ours, 1, 1
    )


def main(names: list[str]) -> int:
    parts = {part.__name__: part for part in (text, vectors, step, prediction, training)}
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
                f"| {work} | {peer:.1f} | {ours:.1f} | {ratio} | {floor}× | {goal}× |", flush=True
            )
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
