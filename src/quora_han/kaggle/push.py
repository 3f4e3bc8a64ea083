"""Running the kernel on Kaggle: pushing a new version, and following it to its output.

`push_project` bundles the kernel, uploads what it must attach, and starts a version.
`follow_version` waits for a version to end, then downloads and checks its output. The project's
ledger remembers each push, so a later command can follow a version without starting another.
"""

import json
import re
import shutil
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import NamedTuple

from quora_han.core.errors import InputError, RunError
from quora_han.core.files import folder_lock
from quora_han.core.logs import log
from quora_han.core.settings import RunSettings
from quora_han.data.input_files import find_sample, find_table
from quora_han.data.questions import read_ids
from quora_han.data.submission import filled_columns
from quora_han.data.tables import open_table, read_columns
from quora_han.data.vector_store import open_store
from quora_han.kaggle.client import (
    KaggleError,
    last_lines,
    require,
    resolve_owner,
    run_client,
    wait_for,
    with_retries,
)
from quora_han.kaggle.datasets import (
    Upload,
    encoder_upload,
    store_upload,
    upload_dataset,
)
from quora_han.kaggle.kernel import QUORA, SMOKE_MARKER
from quora_han.kaggle.metadata import METADATA_FILE, VECTORS_PREFIX, KernelName
from quora_han.kaggle.project import (
    KAGGLE_RUNS,
    last_name,
    recall,
    record,
    remember_competition,
    remembered_competition,
    uploaded_datasets,
    write_bundle,
)
from quora_han.kaggle.recipe import Recipe
from quora_han.kaggle.validation import check_against_sample, check_submission
from quora_han.models.encoders import encoder_slug

FINAL_STATES = {"COMPLETE", "ERROR", "CANCEL_ACKNOWLEDGED"}
NOT_STARTED = "not started"  # Our name for the state of a version that is not even queued.
START_SECONDS = 900  # A version that is still not started after this long is given up.
KAGGLE_SESSION_SECONDS = 12 * 3600  # Kaggle stops any kernel after this long.
LOG_TAIL_LINES = 30  # How much of a failed version's log is shown.
CHECK_THE_OWNER = "Check that this version exists, and that you are logged in as its owner."
VECTORS_NEEDED = (
    "This kernel needs word vectors, and no store has been uploaded. Make one with `quora-han "
    "embed glove` and push with --vectors STORE, or do without them: --preset quick or "
    "--preset tfidf."
)


@dataclass(frozen=True)
class Version:
    """One version of a kernel on Kaggle. As text it is owner/slug/number."""

    owner: str
    slug: str
    number: int
    competition: str = QUORA

    def __str__(self) -> str:
        return f"{self.kernel}/{self.number}"

    @property
    def kernel(self) -> str:
        """The kernel's name, as owner/slug."""
        return f"{self.owner}/{self.slug}"

    @property
    def output(self) -> Path:
        """The local folder for its output, which exists only once its submission is checked."""
        return KAGGLE_RUNS / self.owner / f"{self.slug}-v{self.number}"

    def longest_run(self) -> float:
        """The seconds for which it may run: its time budget, or else all that Kaggle allows."""
        return recall(f"time budget of {self}") or KAGGLE_SESSION_SECONDS

    @property
    def resume_command(self) -> str:
        """The command that follows this version again."""
        return f"quora-han kaggle push --resume --version {self.number}"


class Ending(NamedTuple):
    """How a version ended: one of `FINAL_STATES`, and Kaggle's reason if it gave one."""

    state: str
    reason: str


# Pushing a new version.


def push_project(
    name: KernelName, recipe: Recipe, store_folders: Sequence[Path], *, smoke: bool, timeout: float
) -> Version:
    """Bundle the project, make sure that Kaggle has its stores and encoders, and push.

    The project's own bundle gets the recipe and its usual datasets. `smoke`, and the choice of
    `store_folders`, hold for this version alone.
    """
    stores, encoders = uploads_for(recipe, store_folders)
    name = replace(name, owner=resolve_owner(name.owner))
    check_has_vectors(recipe, stores)

    # Bundling comes first, so that a fault in the source shows before a long upload.
    bundled_datasets = usual_datasets(recipe)
    write_bundle(Path(), name, recipe, bundled_datasets)
    remember_competition(recipe.competition)
    log.info("Bundled %s: %s%s", name.ref, recipe, ", as a smoke test" if smoke else "")

    if stores and recipe.competition.is_quora:
        log.warning(
            "The contest allows no second data source, so a version with attached vectors may not "
            "be eligible for a score. Push without --vectors for the version that you submit."
        )
    datasets = [] if stores else usual_vectors(recipe)
    datasets += [upload_dataset(upload, name.owner, timeout) for upload in (*stores, *encoders)]
    if datasets:
        log.info("Attaching %s", ", ".join(datasets))
    if usual_datasets(recipe) != bundled_datasets:  # An upload has just become a usual dataset.
        write_bundle(Path(), name, recipe, usual_datasets(recipe))
    return push_version(name, replace(recipe, smoke=smoke), datasets)


def uploads_for(recipe: Recipe, store_folders: Sequence[Path]) -> tuple[list[Upload], list[Upload]]:
    """The uploads of the stores, and of the recipe's encoders. No two may share a dataset."""
    stores = [store_upload(open_store(folder)) for folder in store_folders]
    if len({store.slug for store in stores}) < len(stores):
        raise InputError("Two of the stores hold vectors of the same name. Attach one of them.")
    encoders = [encoder_upload(name, revision) for name, revision in recipe.uploaded_encoders()]
    if len({encoder.slug for encoder in encoders}) < len(encoders):
        raise InputError("Two encoders have one name. Save one in a folder under another.")
    return stores, encoders


def check_has_vectors(recipe: Recipe, stores: Sequence[Upload]) -> None:
    """Refuse a kernel that would find no word vectors."""
    if needs_attached_vectors(recipe) and not stores and not usual_vectors(recipe):
        raise InputError(VECTORS_NEEDED)


def needs_attached_vectors(recipe: Recipe) -> bool:
    """Whether the kernel needs word vectors that its competition does not bring."""
    return recipe.uses_vectors() and not recipe.competition.is_quora


def usual_datasets(recipe: Recipe) -> list[str]:
    """The earlier uploads that a kernel attaches without being asked: its vectors and encoders."""
    wanted = {encoder_slug(name) for name, _ in recipe.uploaded_encoders()}
    encoders = {}  # By slug, so that an encoder that two owners uploaded is attached once.
    if wanted:
        for dataset in uploaded_datasets():
            slug = dataset.partition("/")[2]
            if slug in wanted:
                encoders[slug] = dataset
    return [*usual_vectors(recipe), *encoders.values()]


def usual_vectors(recipe: Recipe) -> list[str]:
    """At most one store, if the kernel needs one: the uploaded GloVe, or else the last upload."""
    if not needs_attached_vectors(recipe):
        return []
    stores = [dataset for dataset in uploaded_datasets() if f"/{VECTORS_PREFIX}" in dataset]
    glove = [dataset for dataset in stores if dataset.endswith("-vectors-glove")]
    candidates = glove or stores
    return [candidates[-1]] if candidates else []


def push_version(name: KernelName, recipe: Recipe, datasets: Sequence[str]) -> Version:
    """Start a new version with `datasets` attached, and note it in the ledger."""
    page = f"https://www.kaggle.com/code/{name.ref}"
    try:
        stdout = send_kernel(name, recipe, datasets)
    except KaggleError as error:
        if not error.outcome_unknown:
            raise
        raise RunError(
            f"{error}\nKaggle may have started the version all the same. If {page} shows a "
            "new one, follow it with `quora-han kaggle push --resume --version N`."
        ) from None
    pushed = require(r"Kernel version (\d+) successfully pushed", stdout, "The push failed.")
    version = Version(name.owner, name.slug, int(pushed[1]), recipe.competition.slug)
    record("last push", asdict(version))
    record(f"push of {version}", version.competition)
    record(f"time budget of {version}", recipe.time_budget())

    # Kaggle starts the version even if it cannot attach one of its sources.
    if rejected := re.search(r"not valid (dataset|competition|kernel) sources.*: (.*)", stdout):
        kind, sources = rejected.groups()
        if kind == "competition":
            remedy = recipe.competition.accept_the_rules
        else:
            remedy = f"Upload it, or remove it from {METADATA_FILE}, then push again."
        raise RunError(
            f"Kaggle started {version} without the {kind} {sources}, which it calls "
            f"not valid. Cancel that run at {page} to save GPU time. {remedy}"
        )
    log.info("Pushed %s. Watch it at %s", version, page)
    return version


def send_kernel(name: KernelName, recipe: Recipe, datasets: Sequence[str]) -> str:
    """Have the client push the kernel, and return what it printed."""
    advice = f"Check that you are logged in as {name.owner}. {recipe.competition.accept_the_rules}"
    # A private copy keeps smoke settings and attached datasets out of the project's own files.
    with tempfile.TemporaryDirectory() as staging:
        write_bundle(Path(staging), name, recipe, datasets)
        return with_retries(
            lambda: run_client("kernels", "push", "-p", staging, if_forbidden=advice),
            safe_to_repeat=False,  # A second version would spend GPU time too.
        )


# Following a version to its output.


def known_version(number: int | None, competition: str | None = None) -> Version:
    """The version last pushed from this folder, or version `number` of the same kernel.

    A `competition` is refused if the ledger shows that the version ran on another.
    """
    if last := recall("last push"):
        version = replace(Version(**last), number=number or last["number"])
    elif number:
        name = last_name()
        usual_competition = remembered_competition().slug
        version = Version(resolve_owner(name.owner), name.slug, number, usual_competition)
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
        ending = wait_for(
            str(version), lambda: poll_version(version), timeout, {NOT_STARTED: START_SECONDS}
        )
    except RunError as error:
        raise RunError(f"{error}\n{hint}") from None
    except KeyboardInterrupt:
        log.warning("The kernel keeps running on Kaggle. %s", hint)
        raise

    with folder_lock(version.output.parent):
        # Output that fails the check keeps this name, so it can be read but never submitted.
        unchecked = version.output.with_name(f"{version.output.name}-unchecked")
        shutil.rmtree(unchecked, ignore_errors=True)
        if ending.state != "COMPLETE":
            download_log(version, unchecked)
            log_tail = end_of_log(version, unchecked)
            raise RunError(f"{version} ended as {ending.state}. {ending.reason}\n{log_tail}")
        try:
            download_output(version, unchecked)
        except KaggleError as error:
            raise RunError(f"{error}\n{hint}") from None
        check_output(version, unchecked, input_dir)
        shutil.rmtree(version.output, ignore_errors=True)
        unchecked.rename(version.output)

    smoke_report = version.output / SMOKE_MARKER
    if smoke_report.is_file():
        log.info("%s", smoke_report.read_text(encoding="utf-8").rstrip())
    return version.output / "submission.csv"


def poll_version(version: Version) -> tuple[str, Ending | None]:
    """A version's state and, once that is final, how it ended.

    Just after a push, Kaggle may know of no run yet, or call the version a new script.
    """
    try:
        stdout = run_client("kernels", "status", str(version), if_forbidden=CHECK_THE_OWNER)
    except KaggleError as error:
        if error.status != 404:
            raise
        return NOT_STARTED, None
    state = require(r'has status "(?:\w+\.)?(\w+)"', stdout, "Kaggle gave no status.")[1]
    if state == "NEW_SCRIPT":
        return NOT_STARTED, None
    if state not in FINAL_STATES:
        return state.lower(), None
    failure = re.search(r'Failure message: "(.*)"', stdout, re.DOTALL)
    reason = last_lines(failure[1], 5) if failure else ""
    return state.lower(), Ending(state, reason)


def download_output(version: Version, folder: Path, *options: str) -> None:
    """Download a version's files and its log into `folder`. `options` go to the client."""
    command = ("kernels", "output", str(version), "-p", str(folder), "-o", *options)
    with_retries(lambda: run_client(*command, if_forbidden=CHECK_THE_OWNER))


def download_log(version: Version, folder: Path) -> None:
    """Download a version's log alone, if Kaggle will give it."""
    with suppress(KaggleError):
        download_output(version, folder, "--file-pattern", "^$")  # The pattern matches no file.


def end_of_log(version: Version, folder: Path) -> str:
    """The last lines of the log in `folder`, or where to read it if it is not there."""
    path = folder / f"{version.slug}.log"
    if not path.is_file():
        return f"Its log is at https://www.kaggle.com/code/{version.kernel}"
    text = path.read_text(encoding="utf-8")
    with suppress(KeyError, TypeError, ValueError):  # Kaggle may wrap each line in a JSON record.
        text = "".join(entry["data"] for entry in json.loads(text))
    return f"The end of {path}:\n{last_lines(text, LOG_TAIL_LINES)}"


def check_output(version: Version, folder: Path, input_dir: Path) -> None:
    """Check the submission in `folder`, against the competition's ids if `input_dir` has them."""
    submission = folder / "submission.csv"
    if not submission.is_file():
        raise RunError(
            f"{version} finished, but its output holds no submission.csv.\n"
            + end_of_log(version, folder)
        )
    is_quora = version.competition == QUORA
    ids_file = find_table(input_dir, "test") if is_quora else find_sample(input_dir)
    try:
        rows = count_valid_rows(submission, version.competition, ids_file)
    except (InputError, RunError) as error:
        if not ids_file:
            raise
        raise RunError(
            f"{error}\nIf {ids_file} is not the competition's file, name the folder that holds "
            f"it: {version.resume_command} --input DIR"
        ) from None
    if ids_file:
        log.info("The submission is valid: %d rows (one for each id in %s)", rows, ids_file)
    elif is_quora:
        log.info("The submission is valid: %d rows (no test.csv in %s)", rows, input_dir)
    else:
        log.warning(
            f"The submission has {rows} rows. Its header and ids are not checked, as there is no "
            f"sample submission in {input_dir}"
        )


def count_valid_rows(submission: Path, competition: str, ids_file: Path | None) -> int:
    """Check a submission, and count its rows. `ids_file` is Quora's test file, or else a sample."""
    if competition == QUORA:
        ids = read_ids(ids_file, RunSettings()) if ids_file else None
        return check_submission(submission, ids)
    if not ids_file:
        return check_against_sample(submission, None, None)
    sample = open_table(ids_file, ["id"], RunSettings())
    header, columns = filled_columns((sample.names, read_columns(sample)))
    return check_against_sample(submission, header, columns[0])
