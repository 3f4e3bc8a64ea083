"""This process and its machine: the set-up for training, and the cores, memory and GPUs at hand.

Nothing here starts TensorFlow.
"""

import ctypes
import gc
import logging
import os
import subprocess
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from itertools import cycle, islice
from pathlib import Path

# A kernel sets this variable to the folder of its mounts, and its workers inherit it.
KERNEL_INPUT = "QUORA_HAN_KERNEL_INPUT"
MAX_WORKERS = 256
WORKER_MEMORY_GIB = 2.0  # What is set aside for each worker process.
DRIVER_TIMEOUT_SECONDS = 30
# A process that seems older than this is misread: a container may report its own uptime beside
# the host's clock ticks.
LONGEST_CREDIBLE_AGE_SECONDS = 600
# The codes of two of glibc's `mallopt` parameters, from malloc.h.
M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3

IMPORTED_AT = time.monotonic()
# Set in the command, the kernel and the workers. A user's own program keeps its process as it was.
PROCESS_IS_OURS = threading.Event()


def configure_process() -> None:
    """Make the process-wide choices of our own processes. Call it before TensorFlow is imported."""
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
    # Other C libraries have no `mallopt`, and on Windows `CDLL` takes no None.
    with suppress(AttributeError, TypeError):
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_THRESHOLD, 2**25)
        libc.mallopt(M_TRIM_THRESHOLD, 2**28)


def process_start() -> float:
    """The start of this process on the `time.monotonic` clock. A time budget counts from it."""
    stat = Path("/proc/self/stat")
    if not stat.exists():
        return IMPORTED_AT
    # The program's name, in brackets, may hold spaces. The start is the 20th field after it.
    fields_after_name = stat.read_bytes().rpartition(b")")[2].split()
    seconds_after_boot = int(fields_after_name[19]) / os.sysconf("SC_CLK_TCK")
    uptime = float(Path("/proc/uptime").read_text().split()[0])
    age = uptime - seconds_after_boot
    if age >= LONGEST_CREDIBLE_AGE_SECONDS:
        return IMPORTED_AT
    return min(IMPORTED_AT, time.monotonic() - age)


def core_count() -> int:
    """The CPU cores that this process may use."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def memory_gib() -> float:
    """The machine's memory, or its container's limit if that is lower."""
    size = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with suppress(OSError, ValueError):  # Without a limit, the file is missing or says "max".
        size = min(size, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return size / 2**30


def ask_driver(*options: str) -> str:
    """What `nvidia-smi` prints with these options, or nothing if it is missing or fails."""
    try:
        command = ["nvidia-smi", *options]
        return subprocess.check_output(command, text=True, timeout=DRIVER_TIMEOUT_SECONDS)
    except (OSError, subprocess.SubprocessError):
        return ""


def visible_gpus() -> list[str]:
    """The names by which CUDA_VISIBLE_DEVICES can pick each NVIDIA GPU that we may use."""
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    if chosen is None:
        return ask_driver("--query-gpu=index", "--format=csv,noheader").split()
    names = [name.strip() for name in chosen.split(",")]
    return [name for name in names if name not in ("", "-1")]


def worker_devices(
    workers: int | None, gpus: Sequence[str], gpu_jobs: int, cpu_jobs: int
) -> list[str]:
    """A device for each worker to start: the name of a GPU, or "" for a CPU core.

    `workers` is how many the user asked for, if any. `gpu_jobs` counts the jobs that can use a
    GPU, and `cpu_jobs` the rest. No worker is started without a job for it.
    """
    use_gpus = bool(gpus) and gpu_jobs > 0
    if workers:
        total = workers
    else:
        total = core_count()
        if use_gpus:  # One for each GPU and one for the CPU's jobs, even on fewer cores.
            total = max(total, len(gpus) + 1)
        fit_in_memory = int(memory_gib() / WORKER_MEMORY_GIB) - 1  # The parent keeps one share.
        total = min(total, max(1, fit_in_memory))
    if not use_gpus:
        return [""] * min(total, gpu_jobs + cpu_jobs)

    # Workers share a GPU only if the user asked for more of them and the CPU has no jobs.
    most_on_gpus = total if workers and not cpu_jobs else len(gpus)
    on_gpus = min(total, gpu_jobs, most_on_gpus)
    on_cpu = min(total - on_gpus, cpu_jobs)
    return list(islice(cycle(gpus), on_gpus)) + [""] * on_cpu
