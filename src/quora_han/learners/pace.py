"""Counts a job's steps, and shortens the job when they would overrun its deadline."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

PROBE_SECONDS, PROBE_STEPS = 0.8, 4
WARM_UP_SHARE = 0.2


@dataclass
class Pace:
    planned: int
    seconds: float = math.inf  # Allowed from now.
    most: int = 0  # It may grow to this many steps, if there is time.
    probe: bool = False  # Stop as soon as the speed is known.
    report: Callable[[float], None] = lambda share_done: None
    clock: Callable[[], float] = time.monotonic

    def __post_init__(self) -> None:
        self.started, self.set_up_seconds = self.clock(), 0.0

    def begin(self) -> None:
        """Call this after the set-up that every job repeats, and again to start over."""
        self.first_done = self.last_done = self.clock()
        self.set_up_seconds = self.set_up_seconds or self.first_done - self.started
        self.done, self.total = 0, self.planned

    def advance(self) -> bool:
        """Count one step, and say whether to take another."""
        self.done, self.last_done = self.done + 1, self.clock()
        spent = self.last_done - self.started
        if self.done == 1:  # The first step also traces the graph, so it says nothing of speed.
            self.first_done = self.last_done
        elif self.probe:
            if self.done >= PROBE_STEPS and self.last_done - self.first_done >= PROBE_SECONDS:
                self.total = self.done
        elif spent > WARM_UP_SHARE * self.seconds:  # An early estimate could cut a job that fits.
            affordable = self.done + max(0, int((self.seconds - spent) / self.step_seconds()))
            self.total = min(max(self.planned, self.most), affordable)
        self.report(self.done / self.total)
        return self.done < self.total

    def progress(self) -> float:
        """Where the middle of the next step lies, from 0 to 1."""
        return (self.done + 0.5) / self.total

    def step_seconds(self) -> float:
        return max(self.last_done - self.first_done, 1e-9) / max(self.done - 1, 1)
