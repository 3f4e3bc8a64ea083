"""Counts a job's steps, and shortens the job when they would overrun its deadline."""

import math
import time
from collections.abc import Callable

from quora_han.config.settings import Settings
from quora_han.training.job import Job

PROBE_SECONDS, PROBE_STEPS = 0.8, 4
WARM_UP_SHARE = 0.2


class Pace:
    def __init__(
        self,
        job: Job,
        full_steps: int,
        report: Callable[[float], None],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.job, self.full_steps, self.report, self.clock = job, full_steps, report, clock
        self.planned = self.total = max(1, round(full_steps * job.share))
        self.done = 0
        self.begin()

    def begin(self) -> None:
        self.began = self.first_done = self.last_done = self.clock()

    def advance(self) -> bool:
        """Count one step, and say whether to take another."""
        self.done += 1
        self.last_done = self.clock()
        if self.done == 1:  # The first step also traces the graph, so it says nothing of speed.
            self.first_done = self.last_done
        elif self.job.probe:
            if self.done >= PROBE_STEPS and self.last_done - self.first_done >= PROBE_SECONDS:
                self.total = self.done
        elif (allowed := self.job.train_seconds) is not None:
            spent = self.last_done - self.began
            if spent > WARM_UP_SHARE * allowed:  # An early estimate could cut a job that fits.
                affordable = self.done + max(0, int((allowed - spent) / self.step_seconds()))
                self.total = min(self.planned, affordable)
        self.report(self.done / self.total)
        return self.done < self.total

    def progress(self) -> float:
        """Where the middle of the next step lies, from 0 to 1."""
        return (self.done + 0.5) / self.total

    def step_seconds(self) -> float:
        return max(self.last_done - self.first_done, 1e-9) / max(self.done - 1, 1)


def learning_rate_at(settings: Settings, progress: float) -> float:
    if settings.schedule == "constant":
        return settings.learning_rate
    rise = 0.2  # One cycle (Smith 2018): a short climb to the peak, then a cosine descent.
    if progress < rise:
        return settings.learning_rate * (0.1 + 0.9 * progress / rise)
    descent = (progress - rise) / (1 - rise)
    return settings.learning_rate * (0.01 + 0.495 * (1 + math.cos(math.pi * descent)))
