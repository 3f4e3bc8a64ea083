"""Submitting a kernel version or a run's file, and waiting for its score.

A competition allows only a few submissions a day, so running the command again must never spend
a second one by accident. The project's ledger holds each submission's reference. Before a request
is sent, it holds `UNANSWERED` instead. A command that finds that mark cannot know whether Kaggle
counted the request, so it searches the user's submissions for the entry's tag before it sends one.
"""

import hashlib
import json
import re
from dataclasses import dataclass
from pathlib import Path

from quora_han.core.errors import InputError, RunError
from quora_han.core.files import folder_lock
from quora_han.core.logs import log, printable
from quora_han.kaggle.client import KaggleError, require, run_client, wait_for, with_retries
from quora_han.kaggle.kernel import SMOKE_MARKER
from quora_han.kaggle.project import recall, record, remembered_rules
from quora_han.kaggle.push import Version
from quora_han.kaggle.recipe import Competition
from quora_han.kaggle.validation import check_against_sample

UNANSWERED = "sent, no answer"
FINAL_STATES = {"COMPLETE", "ERROR"}


@dataclass(frozen=True)
class Entry:
    """Something to submit: a kernel version's output, or a file."""

    competition: Competition
    name: str  # The same version or file always has the same name.
    folder: Path  # It is locked, so that two commands cannot both submit.
    options: tuple[str, ...]  # What tells the client which version or file it is.
    by_hand: str  # How to submit it on the website.

    @property
    def tag(self) -> str:
        """The start of the submission's description, by which it can be found again."""
        return f"[{self.name}]"

    @property
    def ledger_key(self) -> str:
        """Where the ledger keeps the submission's reference."""
        return f"submission of {self.name}"


def version_entry(version: Version) -> Entry:
    """The entry for a kernel version, which must be a full run whose output has been checked."""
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
    options = ("-f", "submission.csv", "-k", version.kernel, "-v", str(version.number))
    by_hand = (
        f"open https://www.kaggle.com/code/{version.kernel}, choose version {version.number}, "
        'and press "Submit to Competition" on its output.'
    )
    return Entry(Competition(version.competition), str(version), version.output, options, by_hand)


def file_entry(run: Path, competition: Competition) -> Entry:
    """The entry for a finished run's submission.csv, named after the file's content."""
    path = run / "submission.csv"
    if remembered_rules(competition).is_kernels_only:
        raise InputError(
            f"{competition.slug} takes only a kernel's output: use `quora-han kaggle push "
            f"--from-run {run}`, and then `quora-han kaggle submit`."
        )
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
    digest = hashlib.sha256(path.read_bytes()).hexdigest()
    name = f"{competition.slug} file {digest[:12]}"
    by_hand = (
        f"upload {path} at https://www.kaggle.com/competitions/{competition.slug}/submissions. If "
        "the contest takes only kernels, use `quora-han kaggle push --from-run RUN`."
    )
    return Entry(competition, name, run, ("-f", str(path.resolve())), by_hand)


def submit_entry(entry: Entry, message: str, timeout: float, *, again: bool = False) -> str:
    """Submit `entry`, and return its scores as text. Only `again` submits it a second time."""
    with folder_lock(entry.folder):
        ref = None if again else earlier_submission(entry)
        if ref:
            log.info(
                "%s is already submitted, as %s. --again submits it once more.", entry.name, ref
            )
        else:
            ref = send(entry, message)
        record(entry.ledger_key, ref)
    return wait_for_scores(ref, timeout)


def earlier_submission(entry: Entry) -> str | None:
    """The reference of the entry's last submission, if it has had one."""
    ref: str | None = recall(entry.ledger_key)
    if ref != UNANSWERED:
        return ref
    command = ("competitions", "submissions", entry.competition.slug, "--format", "json")
    stdout = with_retries(lambda: run_client(*command))
    if stdout.strip() == "No submissions found":
        return None
    listing = require(r"(?s)^\[.*\]", stdout, "Your submissions could not be listed.")[0]
    refs = [row["ref"] for row in json.loads(listing) if entry.tag in row.get("description", "")]
    return str(max(refs, key=int)) if refs else None


def send(entry: Entry, message: str) -> str:
    """Make one try at submitting, and return the submission's reference."""
    record(entry.ledger_key, UNANSWERED)  # Before the call, so that a kill leaves the mark too.
    command = ("competitions", "submit", entry.competition.slug, *entry.options)
    try:
        stdout = run_client(*command, f"--message={entry.tag} {message}".strip())
    except KaggleError as error:
        if error.outcome_unknown:
            raise RunError(
                f"{error}\nKaggle may have counted the submission. Run the command again: it looks "
                "through your submissions before it sends another."
            ) from None
        record(entry.ledger_key, None)
        raise RunError(f"{error}\n{advice_after_refusal(error, entry)}") from None
    if allowance := re.search(r"\d+ submissions remaining today", stdout):
        log.info("%s", allowance[0])
    return require(r"Submission ref: (\d+)", stdout, "Kaggle did not take the submission.")[1]


def advice_after_refusal(error: KaggleError, entry: Entry) -> str:
    """What the user can do about a submission that Kaggle has refused."""
    advice = ["Nothing was submitted."]
    may_be_the_rules = not error.reason or "rules" in error.reason.lower()
    if error.status == 403 and may_be_the_rules:
        advice.append(entry.competition.accept_the_rules)
    if error.status not in (401, 429):  # The messages for these two hold their own remedies.
        advice.append(f"The website may take what the API refuses: {entry.by_hand}")
    return " ".join(advice)


def wait_for_scores(ref: str, timeout: float) -> str:
    """Wait until Kaggle has scored a submission, and return a line for each leaderboard."""
    try:
        fields = wait_for(f"Submission {ref}", lambda: poll_submission(ref), timeout)
    except RunError as error:
        raise RunError(
            f"{error}\nThe submission itself went through. Run the command again, without "
            "--again, to wait for its score."
        ) from None
    if fields["Status"] != "COMPLETE":
        raise RunError(f"Kaggle could not score submission {ref}: {fields.get('Error', '')}")
    lines = []
    for board in ("Public", "Private"):
        score = fields.get(f"{board} Score") or "not published"
        lines.append(f"{board} score: {score}")
    return "\n".join(lines)


def poll_submission(ref: str) -> tuple[str, dict[str, str] | None]:
    """A submission's state and, once that is final, the client's "Name: value" lines as a dict."""
    try:
        stdout = run_client("competitions", "submission", ref)
    except KaggleError as error:
        if error.status != 404:
            raise
        return "pending", None  # A new submission takes a moment to appear.
    state = require(r"^Status: +(\w+)", stdout, "Kaggle gave no status.")[1]
    if state not in FINAL_STATES:
        return state.lower(), None
    fields = re.findall(r"^(\w[\w ]*): *(.*)$", printable(stdout), re.MULTILINE)
    return state.lower(), dict(fields)
