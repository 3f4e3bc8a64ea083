"""Process-wide choices. Only our own processes make them: the command, the kernel, the workers."""

import ctypes
import gc
import logging
import os
import threading
import time
from contextlib import suppress
from pathlib import Path

IMPORTED_AT = time.monotonic()
PROCESS_IS_OURS = threading.Event()
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


def own_process() -> None:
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
