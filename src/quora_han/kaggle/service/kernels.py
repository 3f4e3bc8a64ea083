"""Following a kernel version to its end and fetching what it made."""

import json
import re
import shutil
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from quora_han.base.errors import InputError, RunError
from quora_han.base.locks import folder_lock
from quora_han.base.logs import log
from quora_han.kaggle.bundle.project import last_name
from quora_han.kaggle.competition import QUORA, SMOKE_MARKER
from quora_han.kaggle.service.client import (
    KaggleError,
    last_lines,
    require,
    resolve_owner,
    run_client,
)
from quora_han.kaggle.service.ledger import KAGGLE_RUNS, recall, remembered_competition
from quora_han.kaggle.service.polling import wait_for, with_retries
from quora_han.runs.submission import check_against_sample, check_submission
from quora_han.settings.settings import RunSettings
from quora_han.tables.dataset import find_table
from quora_han.tables.form import filled_columns
from quora_han.tables.questions import read_ids
from quora_han.tables.rows import open_table, read_columns

FINAL_STATES = {"COMPLETE", "ERROR", "CANCEL_ACKNOWLEDGED"}
NOT_STARTED = "not started"
START_SECONDS = 900  # A version that has no run by then never will.
LOG_TAIL_LINES = 30
CHECK_THE_OWNER = "Check that this version exists, and that you are logged in as its owner."


@dataclass(frozen=True)
class Version:
    owner: str
    slug: str
    number: int
    competition: str = QUORA

    def __str__(self) -> str:
        return f"{self.kernel}/{self.number}"

    @property
    def kernel(self) -> str:
        return f"{self.owner}/{self.slug}"

    @property
    def output(self) -> Path:
        """This folder exists only once the version has finished and its submission is checked."""
        return KAGGLE_RUNS / self.owner / f"{self.slug}-v{self.number}"

    @property
    def resume_command(self) -> str:
        return f"quora-han kaggle push --resume --version {self.number}"


def known_version(number: int | None, competition: str | None = None) -> Version:
    """The version last pushed from this folder, or another of the same kernel."""
    if last := recall("last push"):
        version = replace(Version(**last), number=number or last["number"])
    elif number:
        name, usual = last_name(), remembered_competition().slug
        version = Version(resolve_owner(name.owner), name.slug, number, usual)
    else:
        raise InputError(
            "Nothing has been pushed from this folder. Run `quora-han kaggle push` first, name "
            "an existing version with --version N, or submit a run's file with --run RUN."
        )
    pushed_for = recall(f"push of {version}")
    if pushed_for and competition not in (None, pushed_for):
        raise InputError(
            f"{version} ran on {pushed_for}, not on {competition}. Push a version for that, or "
            "submit a run's file with --run RUN."
        )
    return replace(version, competition=competition or pushed_for or version.competition)


def follow_version(version: Version, input_dir: Path, timeout: float) -> Path:
    """Wait for `version`, then download and check its output. Returns its submission.csv."""
    hint = f"To follow {version} again without pushing another, run: {version.resume_command}"
    try:
        state, reason = wait_for(
            str(version), lambda: look_at(version), timeout, {NOT_STARTED: START_SECONDS}
        )
    except RunError as error:
        raise RunError(f"{error}\n{hint}") from None
    except KeyboardInterrupt:
        log.warning("The kernel keeps running on Kaggle. %s", hint)
        raise
    with folder_lock(version.output.parent):
        # Whatever does not pass the check stays under this name, with its log.
        unchecked = version.output.with_name(f"{version.output.name}-unchecked")
        shutil.rmtree(unchecked, ignore_errors=True)
        if state != "COMPLETE":
            with suppress(KaggleError):
                download_output(version, unchecked, "--file-pattern", "^$")  # The log alone.
            raise RunError(
                f"{version} ended as {state}. {reason}\n{end_of_log(version, unchecked)}"
            )
        try:
            download_output(version, unchecked)
        except KaggleError as error:
            raise RunError(f"{error}\n{hint}") from None
        check_output(version, unchecked, input_dir)
        shutil.rmtree(version.output, ignore_errors=True)
        unchecked.rename(version.output)
    if (smoke := version.output / SMOKE_MARKER).is_file():
        log.info("%s", smoke.read_text(encoding="utf-8").rstrip())
    return version.output / "submission.csv"


def look_at(version: Version) -> tuple[str, tuple[str, str] | None]:
    """Just after a push, Kaggle may know of no run yet, or call the version a new script."""
    try:
        said = run_client("kernels", "status", str(version), if_forbidden=CHECK_THE_OWNER)
    except KaggleError as error:
        if error.status != 404:
            raise
        return NOT_STARTED, None
    state = require(r'has status "(?:\w+\.)?(\w+)"', said, "Kaggle gave no status.")[1]
    if state == "NEW_SCRIPT":
        return NOT_STARTED, None
    reason = re.search(r'Failure message: "(.*)"', said, re.DOTALL)
    ending = state, last_lines(reason[1], 5) if reason else ""
    return state.lower(), ending if state in FINAL_STATES else None


def download_output(version: Version, folder: Path, *options: str) -> None:
    command = ("kernels", "output", str(version), "-p", str(folder), "-o", *options)
    with_retries(lambda: run_client(*command, if_forbidden=CHECK_THE_OWNER))


def check_output(version: Version, folder: Path, input_dir: Path) -> None:
    submission = folder / "submission.csv"
    if not submission.is_file():
        raise RunError(
            f"{version} finished, but its output holds no submission.csv.\n"
            + end_of_log(version, folder)
        )
    stem = "test" if version.competition == QUORA else "sample_submission"
    test_file = find_table(input_dir, stem)
    try:
        if version.competition == QUORA:
            ids = read_ids(test_file, RunSettings()) if test_file else None
            rows = check_submission(submission, ids)
        elif test_file:
            sample = open_table(test_file, ["id"], RunSettings())
            header, columns = filled_columns((sample.names, read_columns(sample)))
            rows = check_against_sample(submission, header, columns[0])
        else:
            rows = check_against_sample(submission, None, None)
    except (InputError, RunError) as error:
        if not test_file:
            raise
        raise RunError(
            f"{error}\nIf {test_file} is not the competition's file, name the folder that holds "
            f"it: {version.resume_command} --input DIR"
        ) from None
    against = f"one for each id in {test_file}" if test_file else f"no {stem}.csv in {input_dir}"
    log.info("The submission is valid: %d rows (%s)", rows, against)


def end_of_log(version: Version, folder: Path) -> str:
    path = folder / f"{version.slug}.log"
    if not path.is_file():
        return f"Its log is at https://www.kaggle.com/code/{version.kernel}"
    text = path.read_text(encoding="utf-8")
    with suppress(KeyError, TypeError, ValueError):  # Kaggle may wrap each line in a JSON record.
        text = "".join(entry["data"] for entry in json.loads(text))
    return f"The end of {path}:\n{last_lines(text, LOG_TAIL_LINES)}"
