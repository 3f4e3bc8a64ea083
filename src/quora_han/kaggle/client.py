"""Running the `kaggle` client, whose exit code alone does not say whether it succeeded.

It runs as a subprocess, because importing it already tries to log in.

Retries, back-off and deadlines, which the client lacks for most calls.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path
from time import monotonic, sleep
from typing import TypeVar

from quora_han.core.errors import RunError
from quora_han.core.files import Json
from quora_han.core.logs import log, printable
from quora_han.kaggle.recipe import PLACEHOLDER_OWNER

SILENCE_LIMIT_SECONDS = 600.0  # The client's own API calls have no timeout.
LEAKS_CREDENTIALS = {"VERBOSE", "VERBOSE_OUTPUT"}  # They make it print the Authorization header.
LOG_IN = (
    "Kaggle credentials are missing or were refused. Run `kaggle auth login`, or make a token at "
    "https://www.kaggle.com/settings/api and save it as ~/.kaggle/access_token."
)
LAUNCHER = Path(__file__).with_name("launcher.py")


class KaggleError(RunError):
    """A call that failed. `status` is the HTTP status, or None when no answer came."""

    def __init__(self, message: str, status: int | None, reason: str = "") -> None:
        super().__init__(message)
        self.status, self.reason = status, reason

    @property
    def outcome_unknown(self) -> bool:
        """Whether Kaggle may have acted on the request in spite of the failure."""
        return self.status is None or self.status >= 500


def run_client(*arguments: str | Path, if_forbidden: str = "", show_progress: bool = False) -> str:
    """Run one command and return its stdout, in which the caller must find the success text."""
    words = [str(argument) for argument in arguments]
    action = f"`kaggle {words[0]} {words[1]}`"
    environment = {key: value for key, value in os.environ.items() if key not in LEAKS_CREDENTIALS}
    with (
        tempfile.TemporaryFile() as out,
        tempfile.TemporaryFile() as err,
        tempfile.NamedTemporaryFile() as record,
    ):
        # -P keeps a local folder named kaggle from standing in for the client.
        process = subprocess.Popen(
            [sys.executable, "-P", "-X", "utf8", str(LAUNCHER), record.name, "--no-warn", *words],
            stdin=subprocess.DEVNULL,
            stdout=out,
            stderr=err,
            env=environment,
        )
        try:
            wait_while_active(process, err.fileno(), action, show_progress and sys.stderr.isatty())
        finally:
            process.kill()
            process.wait()
        stdout, stderr = (
            bytes_after(file.fileno(), 0).decode(errors="replace") for file in (out, err)
        )
        refusal = json.loads(record.read() or "{}")
    if "User cancelled operation" in stdout:
        raise KeyboardInterrupt
    if process.returncode:
        raise explain_failure(action, refusal, stdout, stderr, if_forbidden)
    return stdout


def bytes_after(descriptor: int, offset: int) -> bytes:
    return os.pread(descriptor, os.fstat(descriptor).st_size - offset, offset)


def wait_while_active(process: subprocess.Popen, stderr: int, action: str, echo: bool) -> None:
    """Wait for the client. A transfer may take hours, but its progress bar keeps moving."""
    seen, last_heard = 0, time.monotonic()
    while process.poll() is None:
        with suppress(subprocess.TimeoutExpired):
            process.wait(0.5)
        if news := bytes_after(stderr, seen):
            seen, last_heard = seen + len(news), time.monotonic()
            if echo:
                print(news.decode(errors="replace"), end="", file=sys.stderr, flush=True)
        elif time.monotonic() - last_heard > SILENCE_LIMIT_SECONDS:
            raise KaggleError(
                f"{action} got no answer for {SILENCE_LIMIT_SECONDS:.0f} s. Check the connection.",
                None,
            )


def explain_failure(
    action: str, refusal: Json, stdout: str, stderr: str, if_forbidden: str
) -> KaggleError:
    status = 401 if "Authentication required" in stdout else refusal.get("status")
    reason = last_lines(refusal["reason"][:1000], 5) if refusal.get("reason") else ""
    said = f' Kaggle says: "{reason}"' if reason else ""
    if status == 401:
        message = LOG_IN + said
    elif status == 403:
        message = f"Kaggle refused {action} (HTTP 403).{said} {if_forbidden}".rstrip()
    elif status == 429:
        message = f"Kaggle is rate-limiting {action} (HTTP 429).{said} Try again in a few minutes."
    elif reason:
        message = f"{action} failed (HTTP {status}).{said}"
    else:
        message = f"{action} failed: {last_lines(stderr or stdout, 3)}"
    return KaggleError(message, status, reason)


def last_lines(text: str, count: int) -> str:
    lines = [line for line in text.splitlines() if line.strip()]
    return printable("\n".join(lines[-count:])) or "(no message)"


def require(pattern: str, stdout: str, failure: str) -> re.Match[str]:
    """The client reports several failures only in its text, and exits 0."""
    found = re.search(pattern, stdout, re.MULTILINE)
    if not found:
        raise RunError(f"{failure} The client said: {last_lines(stdout, 1)}")
    return found


def resolve_owner(known: str) -> str:
    """`known`, unless it is the placeholder: then the account that the client is logged in to."""
    if known != PLACEHOLDER_OWNER:
        return known
    return require(
        r"^- username: (?!None$)(\S+)$",
        run_client("config", "view"),
        "Your Kaggle settings hold no username. Pass --owner NAME.",
    )[1]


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
