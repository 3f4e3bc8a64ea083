"""An exported model beside the release's run that it came from, and beside MiniLM."""

import io
import json
import subprocess
import tarfile
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.generate import WORK, generate, source_folder, store_of
from benchmarks.timing import Result, at_their_best, whole_process

RELEASE, MINILM = "7c8a1b1", "Xenova/all-MiniLM-L6-v2"
BRIEFLY = "--set=epochs=1", "--set=train_rows=2000", "--no-report"  # Any weights cost the same.


def probed(kind: str, path: Path, **changes: str) -> dict[str, float]:
    """Milliseconds for a question alone and in bulk, MB at the peak, and seconds from cold."""
    probe = "benchmarks.serving_probe", kind, path
    found = json.loads(whole_process(*probe, source_folder() / "test.csv", **changes)[1])
    return found | {"cold": whole_process(*probe, **changes)[0]}


def released_source() -> str:
    archive = subprocess.check_output(["git", "archive", RELEASE, "src"])
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(WORK / "release", filter="data")
    return str((WORK / "release/src").absolute())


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
    source, run, model = source_folder(), WORK / "released-run", WORK / "exported.model"
    export = "quora_han", "export", run, "--input", source, "--out", model
    as_released = {"PYTHONPATH": released_source()}
    exported = partial(probed, "exported", model)
    for name, folder in {"slice's": source, "full-size": generate(source, 1)}.items():
        data = "--input", source, "--vectors", store_of(folder), "--out", run, "--overwrite"
        whole_process("quora_han", "train", *data, *BRIEFLY, **as_released)
        whole_process(*export)
        peer, ours = at_their_best(partial(probed, "run", run, **as_released), exported)
        for work, key, floor, goal in (
            ("One question, ms", "alone", 30, 200),
            ("A new process to its first answer, s", "cold", 5, 15),
            ("A row in bulk, ms", "bulk", 1, 2),
        ):
            yield Result(
                f"{work}, {name} store; the released run", peer[key], ours[key], floor, goal
            )
        yield under_limit(f"Peak memory, {name} store", ours["peak"], 400, 150)
        yield under_limit(f"The file, {name} store", model.stat().st_size / 1e6, 200, 50)
    work = "One question to a loaded run, ms, full-size store; the release"
    yield Result(work, peer["alone"], probed("run", run)["alone"], 1, 1)
    yield under_limit("The light install", light_install_mb(), 300, 150)

    if not find_spec("tokenizers"):
        raise SystemExit("MiniLM, the last peer, needs `make install EXTRAS=transformer`.")
    from huggingface_hub import snapshot_download

    folder = Path(snapshot_download(MINILM, allow_patterns=["onnx/model.onnx", "tokenizer.json"]))
    whole_process(*export, "--fold=0")  # The student of `distilled` is a `standard` network.
    peer, ours = at_their_best(partial(probed, "minilm", folder), exported)
    yield Result("A row in bulk, ms, one network; MiniLM", peer["bulk"], ours["bulk"], 15, 40)
