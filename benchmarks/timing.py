"""One clock for the product and its peers."""

import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple


def timed(work: Callable[..., Any], *arguments: Any) -> float:
    began = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - began


class Result(NamedTuple):
    work: str
    peer: float  # In seconds, unless `work` names another unit.
    ours: float
    floor: float
    goal: float


def whole_process(*arguments: Any) -> tuple[float, str]:
    began = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-m", *map(str, arguments)], capture_output=True, text=True
    )
    if done.returncode:
        raise SystemExit(done.stderr)
    return time.perf_counter() - began, done.stdout
