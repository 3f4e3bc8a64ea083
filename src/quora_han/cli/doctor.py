"""The `doctor` command: what this machine can run, and the remedy for what it cannot."""

import platform
import re
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import click

from quora_han.cli.options import command
from quora_han.core.cache import cached_path
from quora_han.core.errors import RunError
from quora_han.core.logs import printable
from quora_han.core.process import (
    ask_driver,
    configure_process,
    core_count,
    memory_gib,
    visible_gpus,
)

BOTH_ON_A_GPU = "pip install 'tensorflow[and-cuda]==2.20.*' 'torch==2.10.*'"


class Part(NamedTuple):
    """Some of the product, and the distributions that it needs."""

    name: str
    distributions: tuple[str, ...]
    extra: str = ""  # The extra that installs them, if they are optional.


PARTS = (
    Part("tables", ("numpy", "pandas", "pyarrow", "scikit-learn", "scipy")),
    Part("networks", ("tensorflow", "keras")),
    Part("quick, export", ("huggingface_hub", "tokenizers", "onnx", "onnxruntime")),
    Part("Kaggle", ("kaggle",)),
    Part("transformer", ("torch", "transformers", "sentencepiece", "onnxscript"), "transformer"),
    Part("tune", ("optuna",), "tune"),
    Part("--scheduler", ("distributed",), "cluster"),
    Part("notebooks", ("jupyterlab",), "notebook"),
)


class Finding(NamedTuple):
    """One line of the report."""

    verdict: str  # "ok", "absent" for something optional, or "FAULT".
    subject: str
    text: str


@command()
def doctor() -> None:
    """Say what this machine can run. It takes a real training step on each GPU.

    It exits with 1 if something that is installed does not work.
    """
    faults = 0
    for finding in findings():
        click.echo(printable(f"{finding.verdict:<8}{finding.subject:<15}{finding.text}"))
        faults += finding.verdict == "FAULT"
    if faults:
        raise RunError(f"Faults found: {faults}. The lines above give the remedies.")


def findings() -> Iterator[Finding]:
    """Every check, the quick ones first."""
    versions = {normal_name(one.name): one.version for one in metadata.distributions()}
    system = f"{platform.system()} on {platform.machine()}, Python {platform.python_version()}"
    if platform.system() == "Windows":
        yield Finding("absent", "machine", f"{system}. It can serve a model. To train, use WSL.")
        return
    yield Finding("ok", "machine", f"{system}, {core_count()} cores, {memory_gib():.0f} GiB")
    yield from (check_part(part, versions) for part in PARTS)
    yield check_vectors()
    yield from check_cudnn(versions)
    yield from check_libraries(versions)


def normal_name(distribution: str) -> str:
    """One spelling for a distribution, whose CPU build may go by a name of its own."""
    return distribution.lower().replace("_", "-").removesuffix("-cpu")


def check_part(part: Part, versions: dict[str, str]) -> Finding:
    """The versions that a part runs on, or the command that installs what it lacks."""
    missing = ", ".join(name for name in part.distributions if normal_name(name) not in versions)
    if missing and part.extra:
        return Finding("absent", part.name, f"Needs {missing}: pip install '.[{part.extra}]'")
    if missing:
        return Finding("FAULT", part.name, f"Needs {missing}: pip install .")
    found = (f"{name} {versions[normal_name(name)]}" for name in part.distributions)
    return Finding("ok", part.name, ", ".join(found))


def check_vectors() -> Finding:
    """The word vectors that `make submit` would find."""
    from quora_han.data.vector_sets import CachedVectorSets
    from quora_han.data.vector_store import GLOVE_STORE, is_store

    if is_store(cached_path(GLOVE_STORE)):
        return Finding("ok", "word vectors", f"GloVe, in {cached_path(GLOVE_STORE)}")
    if sets := CachedVectorSets({}, Path("input")).sets:
        return Finding("ok", "word vectors", f"{', '.join(sets)}, in input/")
    remedy = "`quora-han embed glove` fetches GloVe (2 GB). The preset quick needs none."
    return Finding("absent", "word vectors", remedy)


def check_cudnn(versions: dict[str, str]) -> Iterator[Finding]:
    """The builds of cuDNN for two CUDA versions install the same files, and the last one wins."""
    builds = sorted(name for name in versions if re.fullmatch(r"nvidia-cudnn-cu\d+", name))
    if len(builds) > 1:
        yield Finding(
            "FAULT",
            "cuDNN",
            f"{' and '.join(builds)} overwrite each other's files. Run `pip uninstall "
            f"{' '.join(builds)}`, and then `{BOTH_ON_A_GPU}`.",
        )


def check_libraries(versions: dict[str, str]) -> Iterator[Finding]:
    """Try each installed library on each GPU, in a process of its own, which may crash."""
    from quora_han.models.devices import PYTORCH, TENSORFLOW, try_gpu
    from quora_han.training.workers import ProcessWorker, outcome_of

    gpus = visible_gpus()
    if not gpus:
        yield Finding("absent", "GPU", "nvidia-smi shows this process none, so the CPU trains.")
        return
    if cuda := re.search(r"CUDA Version: [\d.]+", ask_driver()):
        yield Finding("ok", "driver", cuda[0])
    else:
        yield Finding(
            "absent", "driver", "nvidia-smi does not answer. Is NVIDIA's driver installed?"
        )
    remedies = {
        ("tensorflow", TENSORFLOW): "pip install 'tensorflow[and-cuda]'",
        ("torch", PYTORCH): "pip install --force-reinstall torch",
    }
    installed = {key: remedy for key, remedy in remedies.items() if key[0] in versions}
    for gpu in gpus:
        for (_, library), remedy in installed.items():
            worker = ProcessWorker(Path(), gpu, (library,), configure_process)
            try:
                trial = outcome_of(worker.executor.submit(try_gpu, library), library)
            finally:
                worker.close()
            if trial.fault:
                command = BOTH_ON_A_GPU if len(installed) > 1 else remedy
                text = f"{trial.fault}. Its jobs run on the CPU. Try `{command}`."
                yield Finding("FAULT", f"GPU {gpu}", text)
            else:
                text = "; ".join([f"{library} took a training step", *trial.notes])
                yield Finding("ok", f"GPU {gpu}", text)
