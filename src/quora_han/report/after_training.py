"""The report that follows `train`, which may neither fail the run nor break its time budget."""

import math
import time
from pathlib import Path

from quora_han.base.logs import log
from quora_han.pipeline.run import Run

CHART_SECONDS, CHART_SECONDS_PER_ROW = 6.0, 4e-6


def report_if_possible(run: Run, started: float) -> Path | None:
    deadline = started + (run.settings.time_budget or math.inf)
    needed = CHART_SECONDS + CHART_SECONDS_PER_ROW * run.metrics["rows"]["train"]
    cause = "the time budget left no room for it"
    if time.monotonic() + needed <= deadline:
        try:
            from quora_han.report.page import write_report

            return write_report(run, deadline=deadline)
        except Exception as error:
            cause = f"it failed with {error!r}"
    log.warning("the run has no report: %s. `quora-han report %s` makes it", cause, run.path)
    return None
