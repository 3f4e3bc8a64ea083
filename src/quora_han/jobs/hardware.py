"""What this machine offers, found without starting TensorFlow."""

import os
import subprocess
from contextlib import suppress
from itertools import cycle, islice
from pathlib import Path

WORKER_MEMORY_GIB = 2.0


def ask_driver(*options: str) -> str:
    with suppress(OSError, subprocess.SubprocessError):
        return subprocess.check_output(["nvidia-smi", *options], text=True, timeout=30)
    return ""


def visible_gpus() -> list[str]:
    """The names by which CUDA_VISIBLE_DEVICES can pick each NVIDIA card that we may use."""
    if (chosen := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [name.strip() for name in chosen.split(",") if name.strip() not in ("", "-1")]
    return ask_driver("--query-gpu=index", "--format=csv,noheader").split()


def core_count() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def memory_gib() -> float:
    size = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with suppress(OSError, ValueError):  # A container's limit, if there is one.
        size = min(size, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return size / 2**30


def worker_devices(workers: int | None, gpus: list, card_jobs: int, cpu_jobs: int) -> list[str]:
    """Each worker's card, or "" for a CPU core. One share of the memory stays with the parent."""
    room = workers or max(1, int(memory_gib() / WORKER_MEMORY_GIB) - 1)
    if not (gpus and card_jobs):
        return [""] * min(room, workers or core_count(), card_jobs + cpu_jobs)
    total = min(room, workers or max(core_count(), len(gpus) + 1))
    cards = min(total, card_jobs, total if workers and not cpu_jobs else len(gpus))
    return list(islice(cycle(gpus), cards)) + [""] * min(total - cards, cpu_jobs)
