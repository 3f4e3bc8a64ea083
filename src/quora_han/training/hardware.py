"""What this machine offers, found without starting TensorFlow."""

import os
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

WORKER_MEMORY_GIB = 2.0


def visible_gpus() -> list[str]:
    """The names by which CUDA_VISIBLE_DEVICES can pick each NVIDIA card that we may use."""
    if (chosen := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [name.strip() for name in chosen.split(",") if name.strip() not in ("", "-1")]
    if not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"]
    with suppress(subprocess.SubprocessError):
        return subprocess.check_output(query, text=True, timeout=30).split()
    return []


def core_count() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def memory_gib() -> float:
    size = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with suppress(OSError, ValueError):  # A container's limit, if there is one.
        size = min(size, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return size / 2**30


def worker_devices(workers: int | None, gpus: list[str], cores: int, memory: float) -> list[str]:
    """Each worker's card, or "" for a CPU core. One share of the memory stays with the parent."""
    if workers is None:
        workers = max(1, min(len(gpus) or cores, int(memory / WORKER_MEMORY_GIB) - 1))
    return [gpus[index % len(gpus)] if gpus else "" for index in range(workers)]
