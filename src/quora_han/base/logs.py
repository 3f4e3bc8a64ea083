"""The log, progress bars and the cost of each stage."""

import logging
import re
import resource
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from tqdm import tqdm

log = logging.getLogger("quora_han")

# Control characters other than tab and line feed, and the marks that reorder text.
UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Spell out the characters that a terminal would obey instead of showing."""
    return UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


class PlainFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        level = "" if record.levelno < logging.WARNING else f"{record.levelname.lower()}: "
        return printable(f"{self.formatTime(record, '%H:%M:%S')} {level}{record.getMessage()}")


class ConsoleHandler(logging.Handler):
    """Writes to stderr above any progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(self.format(record), file=sys.stderr)


def log_to_console() -> None:
    if not any(isinstance(handler, ConsoleHandler) for handler in log.handlers):
        console = ConsoleHandler()
        console.setFormatter(PlainFormatter())
        log.addHandler(console)
    log.setLevel(logging.INFO)
    log.propagate = False


class FileLog(logging.Handler):
    """Holds lines back until there is a run folder to put them in."""

    def __init__(self) -> None:
        super().__init__()
        self.setFormatter(PlainFormatter())
        self.held: list[str] = []
        self.path: Path | None = None

    def start(self, path: Path) -> None:
        self.path = path

    def emit(self, record: logging.LogRecord) -> None:
        self.held.append(self.format(record) + "\n")
        if self.path:
            # A full disk is reported by the write that matters, not by the log.
            with suppress(OSError), self.path.open("a", encoding="utf-8") as file:
                file.writelines(self.held)
            self.held.clear()


@contextmanager
def log_to_file() -> Iterator[Callable[[Path], None]]:
    """Record the log from now on. The yielded function names the file."""
    handler = FileLog()
    log.addHandler(handler)
    try:
        yield handler.start
    finally:
        log.removeHandler(handler)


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
def stage(name: str, costs: dict[str, dict[str, float]]) -> Iterator[None]:
    """Log what the block cost, and record it in `costs`."""
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")  # Restarts the peak-memory count.
    start = time.perf_counter()
    yield
    seconds, peak = time.perf_counter() - start, peak_memory_gib()
    costs[name] = {"seconds": round(seconds, 3), "peak_memory_gib": round(peak, 3)}
    log.info("%s: %.1f s, peak memory %.2f GiB", name, seconds, peak)
