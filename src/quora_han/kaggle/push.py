"""Following a kernel version to its end and fetching what it made.

Starting a new kernel version on Kaggle.
"""

import json
import re
import shutil
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from quora_han.core.errors import InputError, RunError
from quora_han.core.files import folder_lock
from quora_han.core.logs import log
from quora_han.core.settings import RunSettings
from quora_han.data.questions import read_ids
from quora_han.data.submission import check_against_sample, check_submission, filled_columns
from quora_han.data.table_files import find_table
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
    VECTORS_PREFIX,
    encoder_upload,
    store_upload,
    upload_dataset,
    uploaded_datasets,
)
from quora_han.kaggle.kernel import QUORA, SMOKE_MARKER
from quora_han.kaggle.project import (
    KAGGLE_RUNS,
    last_name,
    recall,
    record,
    remember_competition,
    remembered_competition,
    write_bundle,
)
from quora_han.kaggle.recipe import KernelName, Recipe
from quora_han.models.transformer import encoder_slug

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


VECTORS_NEEDED = (
    "This kernel needs word vectors, and no store has been uploaded. Make one with `quora-han "
    "embed glove` and push with --vectors STORE, or do without them: --preset tfidf."
)


def push_project(
    name: KernelName, recipe: Recipe, store_folders: Sequence[Path], *, smoke: bool, timeout: float
) -> Version:
    """Bundle the project, make sure that Kaggle has its stores and encoders, and push."""
    stores = [store_upload(open_store(folder)) for folder in store_folders]
    if len({store.slug for store in stores}) < len(stores):
        raise InputError("Two of the stores hold vectors of the same name. Attach one of them.")
    encoders = [encoder_upload(*encoder) for encoder in recipe.encoders()]
    if len({encoder.slug for encoder in encoders}) < len(encoders):
        raise InputError("Two encoders have one name. Save one in a folder under another.")
    pushed_recipe = replace(recipe, smoke=smoke)
    name = replace(name, owner=resolve_owner(name.owner))
    usual = usual_datasets(recipe)
    if lacks_vectors(recipe) and not (stores or usual_vectors(recipe)):
        raise InputError(VECTORS_NEEDED)
    write_bundle(Path(), name, recipe, usual)
    remember_competition(recipe.competition)
    log.info("Bundled %s: %s%s", name.ref, recipe, ", as a smoke test" * smoke)
    if stores and recipe.competition.is_quora:
        log.warning(
            "The contest allows no second data source, so a version with attached vectors may not "
            "be eligible for a score. Push without --vectors for the version that you submit."
        )
    datasets = [] if stores else usual_vectors(recipe)
    datasets += [upload_dataset(upload, name.owner, timeout) for upload in (*stores, *encoders)]
    if datasets:
        log.info("Attaching %s", ", ".join(datasets))
    if (now := usual_datasets(recipe)) != usual:
        write_bundle(Path(), name, recipe, now)
    return push_version(name, pushed_recipe, datasets)


def lacks_vectors(recipe: Recipe) -> bool:
    return recipe.uses_vectors() and not recipe.competition.is_quora


def usual_datasets(recipe: Recipe) -> list[str]:
    slugs = {encoder_slug(name) for name, _ in recipe.encoders()}
    uploads = uploaded_datasets() if slugs else []
    encoders = {slug: name for name in uploads if (slug := name.partition("/")[2]) in slugs}
    return [*usual_vectors(recipe), *encoders.values()]


def usual_vectors(recipe: Recipe) -> list[str]:
    """Where the competition brings no vectors: the uploaded GloVe, or else the last upload."""
    uploads = uploaded_datasets() if lacks_vectors(recipe) else []
    uploads = [name for name in uploads if f"/{VECTORS_PREFIX}" in name]
    return [name for name in uploads if name.endswith("-vectors-glove")][-1:] or uploads[-1:]


def push_version(name: KernelName, recipe: Recipe, datasets: Sequence[str]) -> Version:
    page, rules = f"https://www.kaggle.com/code/{name.ref}", recipe.competition.accept_the_rules
    forbidden = f"Check that you are logged in as {name.owner}. {rules}"
    # A private copy keeps smoke settings and attached datasets out of the project's own files.
    with tempfile.TemporaryDirectory() as staging:
        write_bundle(Path(staging), name, recipe, datasets)
        try:
            said = with_retries(
                lambda: run_client("kernels", "push", "-p", staging, if_forbidden=forbidden),
                safe_to_repeat=False,
            )
        except KaggleError as error:
            if not error.outcome_unknown:
                raise
            raise RunError(
                f"{error}\nKaggle may have started the version all the same. If {page} shows a "
                "new one, follow it with `quora-han kaggle push --resume --version N`."
            ) from None
    pushed = require(r"Kernel version (\d+) successfully pushed", said, "The push failed.")
    version = Version(name.owner, name.slug, int(pushed[1]), recipe.competition.slug)
    record("last push", asdict(version))
    record(f"push of {version}", version.competition)
    if rejected := re.search(r"not valid (dataset|competition) sources.*: (.*)", said):
        remedy = rules if rejected[1] == "competition" else "Upload it, then push again."
        raise RunError(
            f"Kaggle started {version} without the {rejected[1]} {rejected[2]}, which it calls "
            f"not valid. Cancel that run at {page} to save GPU time. {remedy}"
        )
    log.info("Pushed %s. Watch it at %s", version, page)
    return version
