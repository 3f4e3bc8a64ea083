"""Spending one of the day's submissions, at most once for each version or file."""

import hashlib
import json
import re
from dataclasses import dataclass
from pathlib import Path

from quora_han.core.errors import InputError, RunError
from quora_han.core.files import folder_lock
from quora_han.core.logs import log, printable
from quora_han.data.submission import check_against_sample
from quora_han.kaggle.client import KaggleError, require, run_client, wait_for, with_retries
from quora_han.kaggle.kernel import SMOKE_MARKER
from quora_han.kaggle.project import recall, record
from quora_han.kaggle.push import Version
from quora_han.kaggle.recipe import Competition

UNANSWERED = "sent, no answer"


@dataclass(frozen=True)
class Entry:
    """What is submitted."""

    competition: Competition
    name: str  # It tags the submission, so that it can be found again.
    folder: Path
    options: tuple[str, ...]  # For the client.
    by_hand: str  # The same on the website.


def version_entry(version: Version) -> Entry:
    check_submittable(version)
    options = ("-f", "submission.csv", "-k", version.kernel, "-v", str(version.number))
    by_hand = (
        f"open https://www.kaggle.com/code/{version.kernel}, choose version {version.number}, "
        'and press "Submit to Competition" on its output.'
    )
    return Entry(Competition(version.competition), str(version), version.output, options, by_hand)


def file_entry(run: Path, competition: Competition) -> Entry:
    path = run / "submission.csv"
    if competition.is_quora:
        raise InputError(
            "The Quora contest takes only a kernel's output: use `quora-han kaggle push "
            "--from-run RUN`. For another contest, name it with --competition SLUG."
        )
    if not (path.is_file() and (run / "metrics.json").is_file()):
        raise InputError(
            f"{run}: not a finished run with a submission.csv. Train on a folder with a test.csv."
        )
    check_against_sample(path, None, None)
    name = f"{competition.slug} file {hashlib.sha256(path.read_bytes()).hexdigest()[:12]}"
    by_hand = (
        f"upload {path} at https://www.kaggle.com/competitions/{competition.slug}/submissions. If "
        "the contest takes only kernels, use `quora-han kaggle push --from-run RUN`."
    )
    return Entry(competition, name, run, ("-f", str(path.resolve())), by_hand)


def submit_entry(entry: Entry, message: str, timeout: float, *, again: bool = False) -> str:
    """Submit `entry`, unless that was done before, and return its scores as text."""
    key = f"submission of {entry.name}"
    with folder_lock(entry.folder):
        ref = None if again else recall(key)
        if ref == UNANSWERED:
            ref = find_submission(entry)
        if ref:
            log.info(
                "%s is already submitted, as %s. --again submits it once more.", entry.name, ref
            )
        else:
            ref = send(entry, message, key)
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


def send(entry: Entry, message: str, key: str) -> str:
    record(key, UNANSWERED)  # Before the call, so that a kill leaves the same trace.
    try:
        said = run_client(
            *("competitions", "submit", entry.competition.slug, *entry.options),
            f"--message={tag(entry)} {message}".strip(),
        )
    except KaggleError as error:
        if not error.outcome_unknown:
            record(key, None)
            raise RunError(f"{error}\n{after_refusal(error, entry)}") from None
        raise RunError(
            f"{error}\nKaggle may have counted the submission. Run the command again: it looks "
            "through your submissions before it sends another."
        ) from None
    if allowance := re.search(r"\d+ submissions remaining today", said):
        log.info("%s", allowance[0])
    return require(r"Submission ref: (\d+)", said, "Kaggle did not take the submission.")[1]


def after_refusal(error: KaggleError, entry: Entry) -> str:
    advice = ["Nothing was submitted."]
    if error.status == 403 and "rules" in (error.reason.lower() or "rules"):
        advice.append(entry.competition.accept_the_rules)
    if error.status not in (401, 429):
        advice.append(f"The website may take what the API refuses: {entry.by_hand}")
    return " ".join(advice)


def tag(entry: Entry) -> str:
    return f"[{entry.name}]"


def find_submission(entry: Entry) -> str | None:
    command = ("competitions", "submissions", entry.competition.slug, "--format", "json")
    said = with_retries(lambda: run_client(*command))
    if said.strip() == "No submissions found":
        return None
    listing = require(r"(?s)^\[.*\]", said, "Your submissions could not be listed.")[0]
    refs = [row["ref"] for row in json.loads(listing) if tag(entry) in row.get("description", "")]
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
