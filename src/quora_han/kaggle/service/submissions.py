"""Spending one of the day's submissions, at most once for each version."""

import json
import re

from quora_han.base.errors import InputError, RunError
from quora_han.base.locks import folder_lock
from quora_han.base.logs import log, printable
from quora_han.kaggle.competition import COMPETITION, SMOKE_MARKER
from quora_han.kaggle.service.client import ACCEPT_THE_RULES, KaggleError, require, run_client
from quora_han.kaggle.service.kernels import Version
from quora_han.kaggle.service.ledger import recall, record
from quora_han.kaggle.service.polling import wait_for, with_retries

UNANSWERED = "sent, no answer"


def submit_version(version: Version, message: str, timeout: float, *, again: bool = False) -> str:
    """Submit `version`, unless that was done before, and return its scores as text."""
    check_submittable(version)
    key = f"submission of {version}"
    with folder_lock(version.output):
        ref = None if again else recall(key)
        if ref == UNANSWERED:
            ref = find_submission(version)
        if ref:
            log.info("%s is already submitted, as %s. --again submits it once more.", version, ref)
        else:
            ref = send(version, message, key)
        record(key, ref)
    try:
        result = wait_for(f"Submission {ref}", lambda: look_at_submission(ref), timeout)
    except RunError as error:
        raise RunError(
            f"{error}\nThe submission itself went through. Run the command again, without "
            "--again, to wait for its score."
        ) from None
    if result["Status"] != "COMPLETE":
        raise RunError(f"Kaggle could not score submission {ref}: {result.get('Error', '')}")
    return "\n".join(
        f"{board} score: {result.get(f'{board} Score') or 'not published'}"
        for board in ("Public", "Private")
    )


def check_submittable(version: Version) -> None:
    if not (version.output / "submission.csv").is_file():
        raise InputError(
            f"{version} has no checked output here, so it is not submitted. If it has not failed, "
            f"fetch its output with: {version.resume_command}"
        )
    if (version.output / SMOKE_MARKER).exists():
        raise InputError(
            f"{version} is a smoke test, trained on a few thousand rows, so it is not submitted. "
            "Run `quora-han kaggle push` without --smoke first."
        )


def send(version: Version, message: str, key: str) -> str:
    record(key, UNANSWERED)  # Before the call, so that a kill leaves the same trace.
    try:
        said = run_client(
            *("competitions", "submit", COMPETITION, "-f", "submission.csv"),
            *("-k", version.kernel, "-v", str(version.number)),
            f"--message={tag(version)} {message}".strip(),
            if_forbidden="",
        )
    except KaggleError as error:
        if not error.outcome_unknown:
            record(key, None)
            raise RunError(f"{error}\n{after_refusal(error, version)}") from None
        raise RunError(
            f"{error}\nKaggle may have counted the submission. Run the command again: it looks "
            "through your submissions before it sends another."
        ) from None
    if allowance := re.search(r"\d+ submissions remaining today", said):
        log.info("%s", allowance[0])
    return require(r"Submission ref: (\d+)", said, "Kaggle did not take the submission.")[1]


def after_refusal(error: KaggleError, version: Version) -> str:
    advice = ["Nothing was submitted."]
    if error.status == 403 and "rules" in (error.reason.lower() or "rules"):
        advice.append(ACCEPT_THE_RULES)
    if error.status not in (401, 429):
        advice.append(
            f"The website may take what the API refuses: open https://www.kaggle.com/code/"
            f'{version.kernel}, choose version {version.number}, and press "Submit to '
            'Competition" on its output.'
        )
    return " ".join(advice)


def tag(version: Version) -> str:
    return f"[{version}]"


def find_submission(version: Version) -> str | None:
    command = ("competitions", "submissions", COMPETITION, "--format", "json")
    said = with_retries(lambda: run_client(*command))
    if said.strip() == "No submissions found":
        return None
    listing = require(r"(?s)^\[.*\]", said, "Your submissions could not be listed.")[0]
    refs = [row["ref"] for row in json.loads(listing) if tag(version) in row.get("description", "")]
    return str(max(refs, key=int)) if refs else None


def look_at_submission(ref: str) -> tuple[str, dict[str, str] | None]:
    try:
        said = run_client("competitions", "submission", ref)
    except KaggleError as error:
        if error.status != 404:
            raise
        return "pending", None  # A new submission takes a moment to appear.
    state = require(r"^Status: +(\w+)", said, "Kaggle gave no status.")[1]
    fields = dict(re.findall(r"^(\w[\w ]*): *(.*)$", printable(said), re.MULTILINE))
    return state.lower(), fields if state in ("COMPLETE", "ERROR") else None
