"""Moving data between this machine and Kaggle.

Vector stores and encoders go up as private datasets, which a kernel can attach. The project's
ledger notes what each upload held, so unchanged files are not sent twice, and an interrupted
command goes back to waiting for the version that it sent.

A competition's files come down as one zip, which is unpacked into the input folder.
"""

import hashlib
import json
import shutil
import zipfile
import zlib
from pathlib import Path, PurePosixPath
from typing import NamedTuple, TypedDict

from quora_han.core.cache import user_cache
from quora_han.core.contest import CONTEST_FILE, ContestRules
from quora_han.core.errors import InputError, RunError
from quora_han.core.files import folder_lock, remove_all, write_json, write_text
from quora_han.core.logs import log
from quora_han.core.settings import Settings
from quora_han.data.input_files import tables_for
from quora_han.data.vector_store import STORE_FILES, VectorStore
from quora_han.kaggle.client import (
    KaggleError,
    StateTimeout,
    require,
    run_client,
    wait_for,
    with_retries,
)
from quora_han.kaggle.kernel import QUORA
from quora_han.kaggle.metadata import VECTORS_PREFIX, slugify
from quora_han.kaggle.project import UPLOAD_KEY, recall, record, remember_rules
from quora_han.kaggle.recipe import Competition
from quora_han.models.encoders import (
    FLAT_POOLING_FILE,
    encoder_files,
    encoder_slug,
    find_encoder,
    pooling_file,
)

LONGEST_SLUG = 50  # Kaggle's limit for a dataset.
NOT_LISTED = "not listed"  # Our name for the state of a version that Kaggle does not show.
LISTING_SECONDS = 1800  # A version that is still not listed after this long is given up.
FAILED_STATES = {"failed", "deleted"}

QUORA_FILES = ("train.csv", "test.csv", "embeddings.zip")
# This file names the competition whose files an input folder holds. Without it, they are Quora's.
COMPETITION_MARKER = ".competition"


# Uploading a dataset.


class Upload(NamedTuple):
    """Files that are to become a dataset."""

    slug: str
    files: dict[str, Path]  # By the name that each has in the dataset.
    fingerprint: str  # It changes when the files do.
    version_note: str
    licence: str = "other"

    @property
    def folder(self) -> Path:
        """Where the files are, for a message."""
        return next(iter(self.files.values())).parent


class UploadRecord(TypedDict):
    """The ledger's entry for a dataset: the fingerprint last sent, and the version that it made."""

    content: str
    version: int


class DatasetStatus(NamedTuple):
    """What Kaggle says of a dataset's current version."""

    state: str
    version: int


ABSENT = DatasetStatus(NOT_LISTED, 0)


def store_upload(store: VectorStore) -> Upload:
    """The upload of a vector store's own files."""
    slug = f"{VECTORS_PREFIX}{slugify(store.name)}"
    tokens_digest = hashlib.sha256(store.tokens_json).hexdigest()
    return Upload(
        slug=slugify(slug[:LONGEST_SLUG]),  # Again, since the cut may leave a dash at the end.
        files={name: store.path / name for name in STORE_FILES},
        fingerprint=f"{store.manifest.get('checksum')} {tokens_digest}",
        version_note=f"{store.name} vectors",
        licence="PDDL" if store.name == "glove" else "other",
    )


def encoder_upload(name: str, revision: str) -> Upload:
    """The upload of the files that a pretrained encoder is loaded from."""
    encoder = find_encoder(name, revision)
    files = {path.name: path for path in encoder_files(encoder.folder)}
    if pooling_file(encoder.folder).is_file():
        files[FLAT_POOLING_FILE] = pooling_file(encoder.folder)
    return Upload(
        slug=encoder_slug(name),
        files=files,
        fingerprint=" ".join([encoder.revision, *files]),
        version_note=f"encoder at {encoder.revision}",
    )


def upload_dataset(upload: Upload, owner: str, timeout: float) -> str:
    """Make `upload` the current version of its dataset, and wait until it is ready.

    Returns the dataset's name, as owner/slug.
    """
    dataset = f"{owner}/{upload.slug}"
    key = UPLOAD_KEY + dataset
    before = with_retries(lambda: dataset_status(dataset))
    last: UploadRecord | None = recall(key)
    if last and last["content"] == upload.fingerprint and is_still_current(last, before):
        log.info("%s is unchanged since it was uploaded as %s.", upload.folder, dataset)
        version = last["version"]
    else:
        send_files(upload, dataset, exists=before != ABSENT)
        version = before.version + 1
        record(key, UploadRecord(content=upload.fingerprint, version=version))

    state = wait_for_processing(dataset, version, before, timeout)
    if state != "ready":
        record(key, None)
        raise RunError(
            f"Kaggle reports {dataset} as {state}. Look for the reason at "
            f"https://www.kaggle.com/datasets/{dataset}, then run the command again."
        )
    return dataset


def is_still_current(last: UploadRecord, status: DatasetStatus) -> bool:
    """Whether Kaggle still has the last upload, and nothing has been sent over it."""
    if status == ABSENT or status.state in FAILED_STATES:
        return False
    return status.version <= last["version"]  # It is less while Kaggle lists the previous one.


def wait_for_processing(dataset: str, version: int, before: DatasetStatus, timeout: float) -> str:
    """Wait until `version` is ready or has failed, and return its state.

    For a while after an upload, Kaggle goes on reporting the status from `before` it.
    """

    def poll() -> tuple[str, str | None]:
        status = dataset_status(dataset)
        if status.state in FAILED_STATES and status != before:
            return status.state, status.state
        if status.version < version:
            return NOT_LISTED, None
        if status.state == "ready":
            return status.state, status.state
        return status.state, None

    try:
        return wait_for(
            f"{dataset}, version {version}", poll, timeout, {NOT_LISTED: LISTING_SECONDS}
        )
    except StateTimeout as error:
        record(UPLOAD_KEY + dataset, None)
        raise RunError(
            f"{error}\nKaggle may have dropped the upload, as it does over the quota for private "
            "datasets. Check that at https://www.kaggle.com/settings, then run the command again."
        ) from None
    except RunError as error:
        raise RunError(f"{error}\nRun the command again to keep waiting.") from None


def dataset_status(dataset: str) -> DatasetStatus:
    """Ask Kaggle about a dataset. One that it does not show is `ABSENT`."""
    try:
        stdout = run_client("datasets", "status", dataset, "--format", "json")
    except KaggleError as error:
        if error.status in (403, 404):  # Kaggle does not tell an unknown dataset from a hidden one.
            return ABSENT
        raise
    status = json.loads(require(r"^\{.*\}$", stdout, "Kaggle gave no status.")[0])
    return DatasetStatus(status["status"], status["current_version_number"] or 0)


def send_files(upload: Upload, dataset: str, *, exists: bool) -> None:
    """Create the dataset, or add a version to it if it `exists`."""
    owner, slug = dataset.split("/")
    command = ["version", "-m", upload.version_note] if exists else ["create"]
    # The client sends a whole folder, and wants its metadata there. A folder of links leaves the
    # user's own folder untouched, and sends none of its other files.
    staging = user_cache() / "uploads" / owner / slug
    with folder_lock(staging):
        remove_all([path for path in staging.iterdir() if path.is_symlink()])
        for name, path in upload.files.items():
            (staging / name).symlink_to(path.resolve())
        write_json(
            staging / "dataset-metadata.json",
            {"id": dataset, "title": slug, "licenses": [{"name": upload.licence}]},
        )
        log.info("Uploading %s to %s", upload.folder, dataset)
        advice = f"Check that you are logged in as {owner}."
        stdout = run_client(
            "datasets", *command, "-p", staging, if_forbidden=advice, show_progress=True
        )
    require(r"Dataset (version )?is being created", stdout, "The upload failed.")


# Downloading a competition's files.


def download_competition(folder: Path, competition: Competition, *, force: bool = False) -> None:
    """Download and unpack into `folder`. Files already there are replaced only by `force`."""
    if not force and is_downloaded(folder, competition):
        log.info("%s already holds the competition's files. --force fetches them again.", folder)
        if not (folder / CONTEST_FILE).exists():
            record_rules(folder, competition)
        return
    with folder_lock(folder):
        staging = folder / ".download"  # A fixed name lets the client resume a broken transfer.
        unpacked = staging / "unpacked"
        archive = fetch_archive(competition, staging)
        try:
            names = unpack(archive, unpacked)
        except RunError:
            shutil.rmtree(staging, ignore_errors=True)  # Or the client would keep the bad copy.
            raise
        move_files(names, unpacked, folder, force)
        shutil.rmtree(staging)
        record_rules(folder, competition)
        if competition.is_quora:
            (folder / COMPETITION_MARKER).unlink(missing_ok=True)
        else:
            write_text(folder / COMPETITION_MARKER, competition.slug)

    expected = QUORA_FILES if competition.is_quora else ("train", "test")
    missing = [start for start in expected if not any(start in name.lower() for name in names)]
    if missing:
        log.warning("Kaggle's archive holds no %s.", " or ".join(missing))


def record_rules(folder: Path, competition: Competition) -> None:
    """Keep what Kaggle says of the competition: beside its files, and in the ledger for a kernel.

    The files are of use without it, so a failure is only a warning.
    """
    (folder / CONTEST_FILE).unlink(missing_ok=True)
    if competition.is_quora:  # Our defaults are its rules.
        return
    try:
        stdout = with_retries(lambda: run_client("competitions", "rules", competition.slug))
        rules = ContestRules(*json.loads(require(r"^\[.*\]$", stdout, "Kaggle gave no rules.")[0]))
    except RunError as error:
        log.warning("The contest's metric is not known, so pass --metric when you train. %s", error)
        return
    rules.save(folder)
    remember_rules(competition, rules)
    rules.changes_to(Settings())
    if rules.is_kernels_only:
        log.info("It takes only a kernel's output, from `quora-han kaggle push`.")


def is_downloaded(folder: Path, competition: Competition) -> bool:
    """Whether `folder` has the competition's files. If it has another's, that is an InputError."""
    train = next(iter(tables_for(folder, "train")), None)
    if not train:
        return False
    marker = folder / COMPETITION_MARKER
    slug = marker.read_text(encoding="utf-8").strip() if marker.is_file() else QUORA
    if slug != competition.slug:
        raise InputError(
            f"{train} did not come from a download of {competition.slug}. Choose another folder "
            "with --input, or replace the files with --force."
        )
    if competition.is_quora:
        return all((folder / name).is_file() for name in QUORA_FILES)
    return True  # The marker is written last, so the download was whole.


def fetch_archive(competition: Competition, folder: Path) -> Path:
    """Download the competition's zip into `folder`, and return its path."""
    size = " (about 6 GiB)" if competition.is_quora else ""
    log.info("Downloading %s%s", competition.slug, size)
    command = ("competitions", "download", competition.slug, "-p", str(folder))
    advice = competition.accept_the_rules
    with_retries(lambda: run_client(*command, if_forbidden=advice, show_progress=True))
    return folder / f"{competition.slug}.zip"


def unpack(path: Path, folder: Path) -> list[str]:
    """Extract every file of a zip into `folder`, and return their names, each once."""
    try:
        with zipfile.ZipFile(path) as archive:
            names = [member.filename for member in archive.infolist() if not member.is_dir()]
            for name in names:
                if name.startswith("/") or ".." in PurePosixPath(name).parts:
                    raise RunError(
                        f"The download holds {name!r}, which points outside the input folder, so "
                        "nothing was unpacked. Fetch the files from the competition's page."
                    )
            log.info("Unpacking %d files", len(names))
            archive.extractall(folder)
    except (FileNotFoundError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise RunError(
            f"The download is not a whole zip archive ({error}). Run the command again."
        ) from None
    return list(dict.fromkeys(names))


def move_files(names: list[str], source: Path, folder: Path, force: bool) -> None:
    """Move the named files from `source` into `folder`, over existing ones only by `force`."""
    for name in names:
        target = folder / name
        if target.exists() and not force:
            log.warning("Kept the existing %s. --force replaces it.", target)
            continue
        target.parent.mkdir(parents=True, exist_ok=True)
        (source / name).replace(target)
