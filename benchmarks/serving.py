"""An exported `standard` beside MiniLM on ONNX Runtime, and beside the limits on its size."""

import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from huggingface_hub import snapshot_download

from benchmarks.generate import WORK, generate, source_folder, store_of
from benchmarks.script_peer import REPOSITORY, REVISION
from benchmarks.serving_probe import GRAPH, TOKENIZER
from benchmarks.timing import Result, at_their_best, whole_process

BRIEFLY = "--set=epochs=1", "--set=train_rows=2000", "--no-report"  # Any weights cost the same.
# An encoder takes a minute or two for the many rows, so it is timed on the few.
FEW_ROWS, MANY_ROWS = 4000, 20_000


def probed(kind: str, path: Path, rows: int) -> dict[str, float]:
    """Milliseconds for a question alone and in bulk, MB at the peak, and seconds from cold."""
    probe = "benchmarks.serving_probe", kind, path
    found = json.loads(whole_process(*probe, source_folder() / "test.csv", rows)[1])
    return found | {"cold": whole_process(*probe)[0]}


def light_install_mb() -> float:
    with TemporaryDirectory() as folder:
        whole_process("uv", "venv", folder)
        install = "uv", "pip", "install", "--python", f"{folder}/bin/python"
        whole_process(*install, "--requirement", "requirements-serve.txt")
        whole_process(*install, "--no-deps", ".")
        files = (path for path in Path(folder).rglob("*") if not path.is_symlink())
        return sum(path.stat().st_size for path in files if path.is_file()) / 1e6


def under_limit(what: str, size: float, limit: float, goal: float) -> Result:
    return Result(f"{what}, MB; the limit", limit, size, 1, round(limit / goal, 1))


def serving() -> Iterator[Result]:
    source, run = source_folder(), WORK / "run"
    export = "quora_han", "export", run, "--input", source, "--out"
    models = {}
    for size, folder in {"small": source, "full-size": generate(source, 1)}.items():
        data = "--input", source, "--vectors", store_of(folder), "--out", run, "--overwrite"
        whole_process("quora_han", "train", *data, *BRIEFLY)
        models[size] = WORK / f"{size}.model"
        whole_process(*export, models[size])
    network = WORK / "network.model"  # The student of `distilled` is one such network.
    whole_process(*export, network, "--fold=0")

    minilm = snapshot_download(REPOSITORY, revision=REVISION, allow_patterns=[GRAPH, TOKENIZER])
    sides = [partial(probed, "exported", path, MANY_ROWS) for path in (network, *models.values())]
    sides.append(partial(probed, "minilm", Path(minilm), FEW_ROWS))
    one_network, *whole, peer = at_their_best(*sides)
    for (size, path), ours in zip(models.items(), whole, strict=True):
        for work, key, floor, goal in (
            ("One question, ms", "alone", 2, 4),
            ("A new process to its first answer, s", "cold", 0.5, 1),
            ("A row in bulk, ms", "bulk", 8, 15),
            ("Peak memory, MB", "peak", 0.5, 1),
        ):
            yield Result(f"{work}, {size} store; MiniLM", peer[key], ours[key], floor, goal)
        yield under_limit(f"Peak memory, {size} store", ours["peak"], 400, 150)
        yield under_limit(f"The file, {size} store", path.stat().st_size / 1e6, 200, 50)
    work = "A row in bulk, ms, one network; MiniLM"
    yield Result(work, peer["bulk"], one_network["bulk"], 15, 40)
    work = "One question to a run that is not exported, ms; MiniLM"
    yield Result(work, peer["alone"], probed("run", run, FEW_ROWS)["alone"], 0.2, 1)
    yield under_limit("The light install", light_install_mb(), 300, 150)
