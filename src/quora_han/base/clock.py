"""When this process began, for a time budget that includes start-up."""

import os
import time
from pathlib import Path

IMPORTED_AT = time.monotonic()


def process_start() -> float:
    """The start of this process on the `time.monotonic` clock."""
    stat = Path("/proc/self/stat")
    if not stat.exists():
        return IMPORTED_AT
    ticks_after_boot = int(stat.read_bytes().rpartition(b")")[2].split()[19])
    uptime = float(Path("/proc/uptime").read_text().split()[0])
    age = uptime - ticks_after_boot / os.sysconf("SC_CLK_TCK")
    # A container may report its own uptime beside the host's ticks.
    return min(IMPORTED_AT, time.monotonic() - age) if age < 600 else IMPORTED_AT
