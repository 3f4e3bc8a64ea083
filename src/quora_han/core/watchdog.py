"""Ends one of our own processes inside its time budget, however slow the machine has become."""

import atexit
import math
import os
import sys
import threading
import time
from typing import NoReturn

from quora_han.core.logs import log

SHORTEST_ENFORCED_BUDGET = 30.0  # A shorter one may overrun, to measure what budget would do.
LAST_SECONDS = 1.5  # The process is stopped this long before the deadline.
SLOW_EXIT_SECONDS = 30.0  # With less time left than this, it skips TensorFlow's teardown.
OUT_OF_TIME = "time_budget ran out before the run was finished. Raise it, or train less."


class Watchdog:
    """The last resort of a time budget. Training plans to finish in time without it."""

    def __init__(self) -> None:
        self.deadline = math.inf
        self.timer: threading.Timer | None = None

    def arm(self, started: float, budget: float) -> None:
        """Stop the process within `budget` seconds of `started`, on the `time.monotonic` clock."""
        if budget < SHORTEST_ENFORCED_BUDGET:  # That includes 0, which is no budget.
            return
        self.deadline = started + budget
        self.timer = threading.Timer(self.deadline - LAST_SECONDS - time.monotonic(), self.stop)
        self.timer.daemon = True
        self.timer.start()

    def stop(self) -> None:
        """Say that time ran out, and end the process at once, whatever its threads are doing."""
        log.error(OUT_OF_TIME)
        os._exit(1)

    def exit(self, code: int) -> NoReturn:
        """End a process whose work is over. Near the deadline, it waits for no other thread."""
        if self.timer:
            self.timer.cancel()
        if time.monotonic() + SLOW_EXIT_SECONDS > self.deadline:
            # `os._exit` would skip these two as well as the teardown.
            atexit._run_exitfuncs()
            sys.stdout.flush()
            os._exit(code)
        sys.exit(code)
