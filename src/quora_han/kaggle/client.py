"""Calling Kaggle through its own command-line client, with retries and deadlines.

The client runs as a subprocess, because importing it already tries to log in. Its exit code alone
does not say whether it succeeded, so callers also `require` the text that it prints on success.
It has no retries or timeouts for most calls, and this module adds them.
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
from typing import IO, NamedTuple, TypedDict, TypeVar

from quora_han.core.errors import RunError
from quora_han.core.logs import log, printable
from quora_han.kaggle.metadata import PLACEHOLDER_OWNER

LAUNCHER = Path(__file__).with_name("launcher.py")
# These environment variables make the client print its Authorization header.
LEAKS_CREDENTIALS = {"VERBOSE", "VERBOSE_OUTPUT"}
SILENCE_LIMIT_SECONDS = 600.0  # A client that prints nothing for this long is killed.
LONGEST_REASON = 1000  # Characters kept of Kaggle's reason for a refusal.
RETRIES = 5
FIRST_PAUSE_SECONDS = 2.0  # Each pause between tries is twice the last, up to the longest.
LONGEST_PAUSE_SECONDS = 60.0
LOG_IN = (
    "Kaggle credentials are missing or were refused. Run `kaggle auth login`, or make a token at "
    "https://www.kaggle.com/settings/api and save it as ~/.kaggle/access_token."
)

Result = TypeVar("Result")


class KaggleError(RunError):
    """A call that failed. `status` is the HTTP status, or None when no answer came."""

    def __init__(self, message: str, status: int | None, reason: str = "") -> None:
        super().__init__(message)
        self.status = status
        self.reason = reason  # In Kaggle's own words, if it gave any.

    @property
    def outcome_unknown(self) -> bool:
        """Whether Kaggle may have acted on the request in spite of the failure."""
        return self.status is None or self.status >= 500


class StateTimeout(RunError):
    """A wait that was given up early, since its subject stayed in a state that should be brief."""


class Refusal(TypedDict, total=False):
    """What the launcher saw of Kaggle's last answer. It is empty unless that was a refusal."""

    status: int
    reason: str


class ClientOutput(NamedTuple):
    """What one run of the client left behind."""

    exit_code: int
    stdout: str
    stderr: str
    refusal: Refusal


def run_client(*arguments: str | Path, if_forbidden: str = "", show_progress: bool = False) -> str:
    """Run `kaggle ARGUMENTS` and return its stdout, in which the caller must find the success text.

    `if_forbidden` is the advice to give on HTTP 403. `show_progress` passes the client's progress
    bar on to a terminal.
    """
    words = [str(argument) for argument in arguments]
    action = f"`kaggle {words[0]} {words[1]}`"
    output = launch(words, action, echo=show_progress and sys.stderr.isatty())
    if "User cancelled operation" in output.stdout:  # The client catches Ctrl-C, and exits 0.
        raise KeyboardInterrupt
    if output.exit_code:
        raise explain_failure(action, output, if_forbidden)
    return output.stdout


def launch(words: list[str], action: str, echo: bool) -> ClientOutput:
    """Run the client to its end, through the launcher. `action` names the call in an error."""
    environment = {key: value for key, value in os.environ.items() if key not in LEAKS_CREDENTIALS}
    # -P keeps the modules beside the launcher from hiding any that the client imports.
    python = [sys.executable, "-P", "-X", "utf8"]
    with (
        tempfile.TemporaryFile() as stdout,
        tempfile.TemporaryFile() as stderr,
        tempfile.NamedTemporaryFile() as refusal,
    ):
        process = subprocess.Popen(
            [*python, str(LAUNCHER), refusal.name, "--no-warn", *words],
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=stderr,
            env=environment,
        )
        try:
            wait_while_active(process, stderr, action, echo)
        finally:
            process.kill()
            process.wait()
        return ClientOutput(
            process.returncode,
            read_from(stdout, 0).decode(errors="replace"),
            read_from(stderr, 0).decode(errors="replace"),
            json.loads(refusal.read() or "{}"),
        )


def wait_while_active(
    process: subprocess.Popen[bytes], stderr: IO[bytes], action: str, echo: bool
) -> None:
    """Wait for the client, unless it falls silent.

    A transfer may take hours, so there is no limit on the whole. Its progress bar keeps moving.
    """
    bytes_seen = 0
    last_heard = time.monotonic()
    while process.poll() is None:
        with suppress(subprocess.TimeoutExpired):
            process.wait(0.5)
        if news := read_from(stderr, bytes_seen):
            bytes_seen += len(news)
            last_heard = time.monotonic()
            if echo:
                print(news.decode(errors="replace"), end="", file=sys.stderr, flush=True)
        elif time.monotonic() - last_heard > SILENCE_LIMIT_SECONDS:
            raise KaggleError(
                f"{action} got no answer for {SILENCE_LIMIT_SECONDS:.0f} s. Check the connection.",
                status=None,
            )


def read_from(file: IO[bytes], offset: int) -> bytes:
    """The file's bytes from `offset` on, without moving the position at which the client writes."""
    size = os.fstat(file.fileno()).st_size
    return os.pread(file.fileno(), size - offset, offset)


def explain_failure(action: str, output: ClientOutput, if_forbidden: str) -> KaggleError:
    """The error for a client that has failed, with Kaggle's reason and a remedy if we know one."""
    status = output.refusal.get("status")
    if "Authentication required" in output.stdout:  # Without credentials, no request is sent.
        status = 401
    reason = output.refusal.get("reason", "")
    quote = ""
    if reason:
        reason = last_lines(reason[:LONGEST_REASON], 5)
        quote = f' Kaggle says: "{reason}"'

    if status == 401:
        message = LOG_IN + quote
    elif status == 403:
        message = f"Kaggle refused {action} (HTTP 403).{quote} {if_forbidden}".rstrip()
    elif status == 429:
        message = f"Kaggle is rate-limiting {action} (HTTP 429).{quote} Try again in a few minutes."
    elif reason:
        message = f"{action} failed (HTTP {status}).{quote}"
    else:
        message = f"{action} failed: {last_lines(output.stderr or output.stdout, 3)}"
    return KaggleError(message, status, reason)


def last_lines(text: str, count: int) -> str:
    """The last `count` lines of `text` that are not blank, made safe to print."""
    lines = [line for line in text.splitlines() if line.strip()]
    return printable("\n".join(lines[-count:])) or "(no message)"


def require(pattern: str, stdout: str, failure: str) -> re.Match[str]:
    """Find `pattern` in the client's output, or raise a RunError that starts with `failure`."""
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


def pauses() -> Iterator[float]:
    """The seconds to sleep between one try and the next, without end."""
    pause = FIRST_PAUSE_SECONDS
    while True:
        yield pause
        pause = min(2 * pause, LONGEST_PAUSE_SECONDS)


def with_retries(call: Callable[[], Result], *, safe_to_repeat: bool = True) -> Result:
    """Call `call`, and again after a rate limit.

    After a lost answer or a server error, Kaggle may have acted. So that is tried again only if
    the call is `safe_to_repeat`.
    """
    for pause in islice(pauses(), RETRIES):
        try:
            return call()
        except KaggleError as error:
            may_retry = error.status == 429 or (safe_to_repeat and error.outcome_unknown)
            if not may_retry:
                raise
            cause = f"HTTP {error.status}" if error.status else "no answer"
            log.warning("A call to Kaggle failed (%s). Trying again in %.0f s.", cause, pause)
            sleep(pause)
    return call()


def wait_for(
    subject: str,
    poll: Callable[[], tuple[str, Result | None]],
    timeout: float,
    state_timeouts: Mapping[str, float] | None = None,
) -> Result:
    """Call `poll` until it has a result, and log each change in the state of `subject`.

    `poll` returns the state's name, and the result or None. `state_timeouts` gives up sooner than
    `timeout` in some states, with a `StateTimeout`. Both count seconds from this call.
    """
    state_timeouts = state_timeouts or {}
    began = monotonic()
    delays = pauses()
    last_state = None
    while True:
        state, result = with_retries(poll)
        if state != last_state:
            log.info("%s: %s", subject, state)
            last_state = state
        if result is not None:
            return result
        limit = min(timeout, state_timeouts.get(state, timeout))
        seconds_left = began + limit - monotonic()
        if seconds_left <= 0:
            kind = StateTimeout if limit < timeout else RunError
            raise kind(f"{subject} is still {state} after {limit:.0f} s.")
        sleep(min(next(delays), seconds_left))
