"""Retries, back-off and deadlines, which the client lacks for most calls."""

from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from time import monotonic, sleep
from typing import TypeVar

from quora_han.base.errors import RunError
from quora_han.base.logs import log
from quora_han.kaggle.service.client import KaggleError

Result = TypeVar("Result")

RETRIES = 5
LONGEST_PAUSE_SECONDS = 60.0


def pauses() -> Iterator[float]:
    pause = 2.0
    while True:
        yield pause
        pause = min(2 * pause, LONGEST_PAUSE_SECONDS)


def with_retries(call: Callable[[], Result], *, safe_to_repeat: bool = True) -> Result:
    """Retry a 429. Retry a lost answer too, unless doing the thing twice would matter."""
    for pause in islice(pauses(), RETRIES):
        try:
            return call()
        except KaggleError as error:
            if not (error.status == 429 or (safe_to_repeat and error.outcome_unknown)):
                raise
            cause = f"HTTP {error.status}" if error.status else "no answer"
            log.warning("A call to Kaggle failed (%s). Trying again in %.0f s.", cause, pause)
            sleep(pause)
    return call()


def wait_for(
    subject: str,
    look: Callable[[], tuple[str, Result | None]],
    timeout: float,
    patience: Mapping[str, float] | None = None,
) -> Result:
    """Call `look`, which gives a state and perhaps a result, until there is a result.

    `patience` has shorter timeouts for some states.
    """
    began, delays, last_state = monotonic(), pauses(), None
    while True:
        state, result = with_retries(look)
        if state != last_state:
            log.info("%s: %s", subject, state)
        if result is not None:
            return result
        limit = min(timeout, (patience or {}).get(state, timeout))
        last_state, seconds_left = state, began + limit - monotonic()
        if seconds_left <= 0:
            raise RunError(f"{subject} is still {state} after {limit:.0f} s.")
        sleep(min(next(delays), seconds_left))
