"""The report that follows `train`, which may neither fail the run nor break its time budget."""

import math
import threading
import time
from pathlib import Path

from quora_han.base.logs import log
from quora_han.runs.run import Run

CHART_SECONDS, CHART_SECONDS_PER_ROW = 6.0, 4e-6
EXIT_SECONDS = 4.0


def report_if_possible(run: Run, started: float) -> Path | None:
    deadline = started + (run.settings.time_budget or math.inf)
    needed = CHART_SECONDS + CHART_SECONDS_PER_ROW * run.metrics["rows"]["train"]
    outcomes: list[Path | str] = ["the time budget left no room for it"]

    def write() -> None:
        try:
            from quora_han.analysis.report.page import write_report

            outcomes.append(write_report(run, deadline=deadline))
        except Exception as error:
            outcomes.append(f"it failed with {error!r}")

    if deadline == math.inf:
        write()
    elif time.monotonic() + needed <= deadline:  # On a slow machine it is abandoned.
        (writer := threading.Thread(target=write, daemon=True)).start()
        writer.join(deadline - EXIT_SECONDS - time.monotonic())
    if isinstance(outcome := outcomes[-1], Path):
        return outcome
    log.warning("the run has no report: %s. `quora-han report %s` makes it", outcome, run.path)
    return None
