"""Times the product beside its peers, and exits 1 below a floor. Name parts to run only those."""

import os
import re
import subprocess
import sys
import zipfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import distributed
import numpy as np

from benchmarks.first_minute import first_minute
from benchmarks.generate import (
    GLOVE,
    WORK,
    generate,
    source_folder,
    vector_lines,
)
from benchmarks.hostile import HOSTILE_UNITS
from benchmarks.serving import serving
from benchmarks.timing import Result, least_seconds, timed, whole_process
from benchmarks.training import prediction, questions_in, step, training
from benchmarks.vector_peers import load_dict
from quora_han import load_settings
from quora_han.core.process import configure_process
from quora_han.data.corpus import build_corpus
from quora_han.data.text_rules import TextRules
from quora_han.data.vector_files import VectorFile

EMBED_LINES, ZIP_SCALE = 500_000, 0.25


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


def vectors() -> Iterator[Result]:
    """Whole processes. The peers only read, where `embed` also checks, writes and syncs a store."""
    WORK.mkdir(parents=True, exist_ok=True)
    with (text := WORK / "vectors.txt").open("wb") as file:
        file.writelines(vector_lines(source_folder(), EMBED_LINES))
        os.fsync(file)
    floors = {"dict": (3, 6), "pandas": (1, 2), "pyarrow": (1, 2)}
    readers = [partial(whole_process, "benchmarks.vector_peers", name, text) for name in floors]
    embed = partial(whole_process, "quora_han", "embed", text, "--out", WORK / "store")
    own, *peers = least_seconds(embed, *readers)
    for reader, peer in zip(floors, peers, strict=True):
        yield Result(f"`embed`; reading with {reader}", peer, own, *floors[reader])
    text.unlink()

    folder = generate(source_folder(), ZIP_SCALE)
    words = build_corpus(questions_in(folder), TextRules.of(load_settings("han"))).vocabulary

    def by_dict() -> np.ndarray:
        loaded = load_dict(zipfile.Path(folder / "embeddings.zip", GLOVE))
        return np.stack([loaded[word] for word in words if word in loaded])

    ours = timed(VectorFile(folder / "embeddings.zip", GLOVE).lookup, words)
    yield Result("The kernel's vectors from the zip; a dict", timed(by_dict), ours, 3, 5)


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
    texts = questions_in(generate(source_folder(), 1))
    plain = TextRules.of(load_settings("han"))
    rules = TextRules.of(load_settings("standard", max_words=40, max_sentences=12))
    sides = [partial(build_corpus, texts, each) for each in (plain, rules)]
    peer, han, standard = least_seconds(partial(regex_and_dict, texts), *sides)
    yield Result("Text to token ids, `han`; regex and dict", peer, han, 2, 3)
    yield Result("The same with `standard`'s rules", peer, standard, 2, 3)

    def hostile(unit: str, size: int) -> float:
        return min(timed(build_corpus, [unit * (size // len(unit))], rules) for _ in range(2))

    pairs = [(10 * hostile(unit, 100_000), hostile(unit, 1_000_000)) for unit in HOSTILE_UNITS]
    worst = min(pairs, key=lambda pair: pair[0] / pair[1])
    yield Result("The worst hostile text; ten texts of a tenth its size", *worst, 0.5, 1)


def main(names: list[str]) -> int:
    every = text, vectors, step, prediction, cluster, training, serving, first_minute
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
    configure_process()
    sys.exit(main(sys.argv[1:]))
