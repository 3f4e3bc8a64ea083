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
LAST_SECONDS, SLOW_EXIT_SECONDS = 1.5, 30.0
OUT_OF_TIME = "time_budget ran out before the run was finished. Raise it, or train less."


class Watchdog:
    deadline, timer = math.inf, None

    def arm(self, started: float, budget: float) -> None:
        if budget >= SHORTEST_ENFORCED_BUDGET:
            self.deadline = started + budget
            self.timer = threading.Timer(self.deadline - LAST_SECONDS - time.monotonic(), self.stop)
            self.timer.daemon = True
            self.timer.start()

    def stop(self) -> None:
        log.error(OUT_OF_TIME)
        os._exit(1)

    def exit(self, code: int) -> NoReturn:
        if self.timer:
            self.timer.cancel()
        if time.monotonic() + SLOW_EXIT_SECONDS > self.deadline:  # Skip TensorFlow's teardown.
            atexit._run_exitfuncs()
            sys.stdout.flush()
            os._exit(code)
        sys.exit(code)
