"""The log, progress bars and the cost of each stage."""

import logging
import re
import resource
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from tqdm import tqdm

from quora_han.base.process import PROCESS_IS_OURS

Listener = Callable[[logging.LogRecord], None]
StageCosts = dict[str, dict[str, float]]
# Control characters other than tab and line feed, and the marks that reorder text.
UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Spell out the characters that a terminal would obey instead of showing."""
    return UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def log_line(record: logging.LogRecord) -> str:
    level = "" if record.levelno < logging.WARNING else f"{record.levelname.lower()}: "
    return printable(f"{time.strftime('%H:%M:%S')} {level}{record.getMessage()}")


def tell_user(record: logging.LogRecord) -> None:
    """Write to stderr, unless the program has given the `quora_han` logger a handler."""
    if record.levelno >= (theirs := logging.getLogger("quora_han")).level:
        theirs.handle(record) if theirs.handlers else tqdm.write(log_line(record), file=sys.stderr)


LISTENERS: ContextVar[tuple[Listener, ...]] = ContextVar("listeners", default=(tell_user,))


class RoutedLog(logging.Logger):
    """Outside `logging`'s registry, so it changes nobody's set-up, and each thread has its own."""

    def handle(self, record: logging.LogRecord) -> None:
        for listener in LISTENERS.get():
            listener(record)


log = RoutedLog("quora_han")


@contextmanager
def log_only_to(*listeners: Listener) -> Iterator[None]:
    token = LISTENERS.set(listeners)
    try:
        yield
    finally:
        LISTENERS.reset(token)


def progress_bar(description: str, total: float | None, **options: Any) -> tqdm:
    """A bar on a terminal. It stays silent in a log file, where redrawing is noise."""
    return tqdm(desc=description, total=total, disable=None, leave=False, **options)


def peak_memory_gib() -> float:
    """This process's peak resident memory, since the current stage began where Linux tells."""
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**30
    found = re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())
    return (int(found[1]) if found else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss) / 2**20


@contextmanager
def stage(name: str, costs: StageCosts) -> Iterator[None]:
    """Log what the block cost, and record it in `costs`."""
    if PROCESS_IS_OURS.is_set():
        with suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")  # Restarts the peak-memory count.
    start = time.perf_counter()
    yield
    seconds, peak = time.perf_counter() - start, peak_memory_gib()
    costs[name] = {"seconds": round(seconds, 3), "peak_memory_gib": round(peak, 3)}
    log.info("%s: %.1f s, peak memory %.2f GiB", name, seconds, peak)
