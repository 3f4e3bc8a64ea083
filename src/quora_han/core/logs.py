"""What a run shows while it works: the log, progress bars and the cost of each stage.

`log` hands each record to the current listeners: stderr by default, and during training the
run's own log file too. Each thread has its own listeners, so two runs keep their logs apart.
"""

import io
import logging
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from tqdm import tqdm

from quora_han.core.errors import in_notebook
from quora_han.core.process import PROCESS_IS_OURS

# A bar that is advanced by hand. Only tqdm's type stubs let it take a type argument.
if TYPE_CHECKING:
    ProgressBar = tqdm[NoReturn]
else:
    ProgressBar = tqdm

Listener = Callable[[logging.LogRecord], None]
StageCosts = dict[str, dict[str, float]]  # By stage, its "seconds" and "peak_memory_gib".

LOGGER_NAME = "quora_han"  # A program sets its own level and handlers on the logger of this name.
LOGGED_PROGRESS_SECONDS = 30
# Control characters other than tab and line feed, the marks that reorder text, and surrogates.
UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Spell out the characters that a terminal would obey instead of showing."""
    return UNPRINTABLE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def log_line(record: logging.LogRecord) -> str:
    """A record as a line: the time of day, the level if it is a warning or worse, the message."""
    message = record.getMessage()
    if record.levelno >= logging.WARNING:
        message = f"{record.levelname.lower()}: {message}"
    return printable(f"{time.strftime('%H:%M:%S')} {message}")


def log_to_stderr(record: logging.LogRecord) -> None:
    """Write to stderr, unless the program has given the `quora_han` logger a handler."""
    logger = logging.getLogger(LOGGER_NAME)
    if record.levelno < logger.level:
        return
    if logger.handlers:
        logger.handle(record)
    else:
        tqdm.write(log_line(record), file=sys.stderr)  # Unlike `print`, it keeps a bar intact.


LISTENERS: ContextVar[tuple[Listener, ...]] = ContextVar("listeners", default=(log_to_stderr,))


class RoutedLog(logging.Logger):
    """A logger outside `logging`'s registry, so that it changes nothing in a program's set-up."""

    def handle(self, record: logging.LogRecord) -> None:
        """Pass the record to each of this thread's listeners."""
        for listener in LISTENERS.get():
            listener(record)


log = RoutedLog(LOGGER_NAME)


@contextmanager
def log_only_to(*listeners: Listener) -> Iterator[None]:
    """Within the block, this thread's log goes to these listeners. With none, it is silent."""
    token = LISTENERS.set(listeners)
    try:
        yield
    finally:
        LISTENERS.reset(token)


def tell_reader(record: logging.LogRecord) -> None:
    """The listener for a notebook, which shows stderr as an error: only warnings go there."""
    logger = logging.getLogger(LOGGER_NAME)
    if logger.handlers or record.levelno >= logging.WARNING:
        log_to_stderr(record)
    elif record.levelno >= logger.level:
        print(log_line(record))


def log_suited_to_notebook() -> AbstractContextManager[None]:
    """Within the block, a notebook gets `tell_reader` in place of `log_to_stderr`."""
    listeners = list(LISTENERS.get())
    if in_notebook():
        listeners = [tell_reader if each is log_to_stderr else each for each in listeners]
    return log_only_to(*listeners)


def progress_bar(description: str, total: float | None, **options: Any) -> ProgressBar:
    """A bar on a terminal. Elsewhere redrawing is noise, so long work is logged now and then."""
    if sys.stderr and sys.stderr.isatty():
        return tqdm(desc=description, total=total, leave=False, **options)
    options.update(delay=LOGGED_PROGRESS_SECONDS, mininterval=LOGGED_PROGRESS_SECONDS)
    return LoggedBar(desc=description, total=total, file=io.StringIO(), **options)


class LoggedBar(ProgressBar):
    """A bar that writes a line of the log in place of drawing itself."""

    monitor_interval = 0  # tqdm's own thread would write to another thread's listeners.

    def display(self, msg: str | None = None, pos: int | None = None) -> bool:
        """Log the share done and the time left. tqdm calls this in place of writing."""
        spent = self.format_dict["elapsed"]
        gone = f"{self.format_interval(spent)} gone"
        if self.disable:  # It is being closed.
            return False
        if self.total and self.n > 0:
            left = self.format_interval(spent * max(self.total / self.n - 1, 0))
            log.info(f"{self.desc}: {self.n / self.total:.0%}, {gone}, about {left} left")
        else:
            log.info(f"{self.desc}: {gone}")
        return True


class NotebookBar(ProgressBar):
    """A bar for a notebook, which counts from 0 to 1. It is plain HTML, and needs no widgets."""

    def __init__(self, **options: Any) -> None:
        from IPython.display import display

        self.output = display({"text/plain": ""}, raw=True, display_id=True)
        super().__init__(file=io.StringIO(), **options)

    def display(self, msg: str | None = None, pos: int | None = None) -> bool:
        """Redraw the bar in its cell. tqdm calls this in place of writing to a terminal."""
        text = str(self)
        html = f'<progress value="{self.n:.3f}" style="width: 40%"></progress> {escape(text)}'
        self.output.update({"text/html": html, "text/plain": text}, raw=True)
        return True


@contextmanager
def stage(name: str, costs: StageCosts) -> Iterator[None]:
    """Log the seconds and the peak memory that the block took, and record them in `costs`."""
    if PROCESS_IS_OURS.is_set():
        with suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")  # Restarts Linux's count of the peak.
    start = time.perf_counter()
    yield
    seconds = time.perf_counter() - start
    peak = peak_memory_gib()
    costs[name] = {"seconds": round(seconds, 3), "peak_memory_gib": round(peak, 3)}
    log.info("%s: %.1f s, peak memory %.2f GiB", name, seconds, peak)


def peak_memory_gib() -> float:
    """This process's peak resident memory. On Linux, `stage` can restart the count."""
    import resource  # Not at the top: Windows lacks it, and serving measures no memory.

    lifetime_peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    if sys.platform == "darwin":
        return lifetime_peak / 2**30  # macOS counts bytes, and Linux KiB.
    found = re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())
    kibibytes = int(found[1]) if found else lifetime_peak
    return kibibytes / 2**20
