"""Process-wide choices. Only our own processes make them: the command, the kernel, the workers.

What this machine offers, found without starting TensorFlow.
"""

import ctypes
import gc
import logging
import os
import subprocess
import threading
import time
from contextlib import suppress
from itertools import cycle, islice
from pathlib import Path

# A kernel sets this variable to the folder of its mounts, and its workers inherit it.
KERNEL_INPUT = "QUORA_HAN_KERNEL_INPUT"
IMPORTED_AT = time.monotonic()
PROCESS_IS_OURS = threading.Event()
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


def configure_process() -> None:
    """Call this before TensorFlow is imported."""
    PROCESS_IS_OURS.set()
    os.environ["KERAS_BACKEND"] = "tensorflow"
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    # oneDNN prepares and keeps a routine for each matrix shape, and ours change with every step.
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")
    # One thread fixes the order of sums, and cores are better spent on whole jobs.
    os.environ["TF_NUM_INTRAOP_THREADS"] = "1"
    logging.getLogger("tensorflow").setLevel(logging.ERROR)
    gc.set_threshold(50_000)  # Importing and tracing make millions of objects that never die.
    # By default glibc hands each freed tensor back to the system, and pays to fault it in again.
    with suppress(AttributeError):
        ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 2**25)
        ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, 2**28)


def process_start() -> float:
    """The start of this process on the `time.monotonic` clock."""
    stat = Path("/proc/self/stat")
    if not stat.exists():
        return IMPORTED_AT
    ticks_after_boot = int(stat.read_bytes().rpartition(b")")[2].split()[19])
    uptime = float(Path("/proc/uptime").read_text().split()[0])
    age = uptime - ticks_after_boot / os.sysconf("SC_CLK_TCK")
    # A container may report its own uptime beside the host's ticks.
    return min(IMPORTED_AT, time.monotonic() - age) if age < 600 else IMPORTED_AT


WORKER_MEMORY_GIB = 2.0


def ask_driver(*options: str) -> str:
    with suppress(OSError, subprocess.SubprocessError):
        return subprocess.check_output(["nvidia-smi", *options], text=True, timeout=30)
    return ""


def visible_gpus() -> list[str]:
    """The names by which CUDA_VISIBLE_DEVICES can pick each NVIDIA GPU that we may use."""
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


def worker_devices(workers: int | None, gpus: list, gpu_jobs: int, cpu_jobs: int) -> list[str]:
    """Each worker's GPU, or "" for a CPU core. One share of the memory stays with the parent."""
    room = workers or max(1, int(memory_gib() / WORKER_MEMORY_GIB) - 1)
    if not (gpus and gpu_jobs):
        return [""] * min(room, workers or core_count(), gpu_jobs + cpu_jobs)
    total = min(room, workers or max(core_count(), len(gpus) + 1))
    cards = min(total, gpu_jobs, total if workers and not cpu_jobs else len(gpus))
    return list(islice(cycle(gpus), cards)) + [""] * min(total - cards, cpu_jobs)
