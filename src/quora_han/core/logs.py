"""The log, progress bars and the cost of each stage.

Training as a notebook shows it, where stderr looks like an error and cannot be redrawn.
"""

import io
import logging
import re
import resource
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from html import escape
from pathlib import Path
from typing import Any

from tqdm import tqdm

from quora_han.core.errors import in_notebook
from quora_han.core.process import PROCESS_IS_OURS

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


def log_to_stderr(record: logging.LogRecord) -> None:
    """Write to stderr, unless the program has given the `quora_han` logger a handler."""
    if record.levelno >= (theirs := logging.getLogger("quora_han")).level:
        theirs.handle(record) if theirs.handlers else tqdm.write(log_line(record), file=sys.stderr)


LISTENERS: ContextVar[tuple[Listener, ...]] = ContextVar("listeners", default=(log_to_stderr,))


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


def tell_reader(record: logging.LogRecord) -> None:
    if (theirs := logging.getLogger("quora_han")).handlers or record.levelno >= logging.WARNING:
        log_to_stderr(record)
    elif record.levelno >= theirs.level:
        print(log_line(record))


def log_suited_to_notebook() -> AbstractContextManager[None]:
    own = tell_reader if in_notebook() else log_to_stderr
    return log_only_to(
        *(own if listener is log_to_stderr else listener for listener in LISTENERS.get())
    )


class NotebookBar(tqdm):
    """Plain HTML, so it needs no widget extension."""

    def __init__(self, **options: Any) -> None:
        from IPython.display import display

        self.place = display({"text/plain": ""}, raw=True, display_id=True)
        super().__init__(file=io.StringIO(), **options)

    def display(self, msg: str | None = None, pos: int | None = None) -> bool:
        text = str(self)
        html = f'<progress value="{self.n:.3f}" style="width: 40%"></progress> {escape(text)}'
        self.place.update({"text/html": html, "text/plain": text}, raw=True)
        return True
