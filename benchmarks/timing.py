"""One clock for the product and its peers."""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

FOLDS, BATCH, WARM_BATCHES = 4, 512, 20


def timed(work: Callable[..., Any], *arguments: Any) -> float:
    began = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - began


def at_their_best(*sides: Callable[[], dict], rounds: int = 3) -> list[dict[str, float]]:
    """The sides take turns, since a shared machine's speed drifts from minute to minute."""
    turns = zip(*([side() for side in sides] for _ in range(rounds)), strict=True)
    return [{key: min(turn[key] for turn in own) for key in own[0]} for own in turns]


def least_seconds(*sides: Callable[[], Any]) -> list[float]:
    def turn(side: Callable[[], Any]) -> dict[str, float]:
        return {"seconds": timed(side)}

    return [best["seconds"] for best in at_their_best(*(partial(turn, side) for side in sides))]


class Result(NamedTuple):
    work: str
    peer: float  # In seconds, unless `work` names another unit.
    ours: float
    floor: float
    goal: float


def whole_process(*arguments: Any, cores: Sequence[int] = (), **changes: str) -> tuple[float, str]:
    """A module's seconds and output, on `cores` or all, with `changes` to its environment."""
    command = ["taskset", "--cpu-list", ",".join(map(str, cores))] if cores else []
    command += [sys.executable, "-m", *map(str, arguments)]
    began = time.perf_counter()
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | changes)
    if done.returncode:
        raise SystemExit(done.stderr)
    return time.perf_counter() - began, done.stdout
