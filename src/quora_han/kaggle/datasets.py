"""Vector stores and encoders as private Kaggle datasets.

Fetching the competition's files.
"""

import hashlib
import json
import shutil
import zipfile
import zlib
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from quora_han.core.errors import InputError, RunError
from quora_han.core.files import folder_lock, remove_all, write_json, write_text
from quora_han.core.logs import log
from quora_han.data.table_files import find_table
from quora_han.data.vector_store import STORE_FILES, VectorStore
from quora_han.kaggle.client import KaggleError, require, run_client, wait_for, with_retries
from quora_han.kaggle.kernel import QUORA
from quora_han.kaggle.project import read_ledger, recall, record
from quora_han.kaggle.recipe import Competition, slugify
from quora_han.models.transformer import encoder_files, encoder_slug, find_encoder

UPLOAD_STAGING = Path(".cache/kaggle")
VECTORS_PREFIX = "quora-han-vectors-"
DEAD_STATES = {"failed", "deleted"}


class Status(NamedTuple):
    state: str
    version: int


ABSENT = Status("not listed", 0)


class Upload(NamedTuple):
    slug: str
    files: list[Path]
    content: str  # It changes when the files do.
    about: str
    licence: str = "other"


def store_upload(store: VectorStore) -> Upload:
    return Upload(
        slugify(f"{VECTORS_PREFIX}{slugify(store.name)}"[:50]),
        [store.path / name for name in STORE_FILES],
        f"{store.manifest.get('checksum')} {hashlib.sha256(store.tokens_json).hexdigest()}",
        f"{store.name} vectors",
        "PDDL" if store.name == "glove" else "other",
    )


def encoder_upload(name: str, revision: str) -> Upload:
    encoder = find_encoder(name, revision)
    files = encoder_files(encoder.folder)
    return Upload(encoder_slug(name), files, encoder.revision, f"encoder at {encoder.revision}")


def upload_dataset(upload: Upload, owner: str, timeout: float) -> str:
    """Make `upload` the ready, current version of its dataset. Returns owner/slug."""
    dataset, content = f"{owner}/{upload.slug}", upload.content
    key = f"upload of {dataset}"
    before, last = with_retries(lambda: dataset_status(dataset)), recall(key)
    if (
        last
        and last["content"] == content
        and before != ABSENT
        and before.state not in DEAD_STATES
        and before.version <= last["version"]  # Less, while Kaggle still lists the previous one.
    ):
        log.info("%s is unchanged since it was uploaded as %s.", upload.files[0].parent, dataset)
        expected = last["version"]
    else:
        send_files(upload, dataset, exists=before != ABSENT)
        expected = before.version + 1
        record(key, {"content": content, "version": expected})

    def look() -> tuple[str, Status | None]:
        now = dataset_status(dataset)
        if now.state in DEAD_STATES and now != before:
            return now.state, now
        if now.version < expected:  # A `ready` here would be the previous version's.
            return "not listed", None
        return now.state, now if now.state == "ready" else None

    try:
        outcome = wait_for(f"{dataset}, version {expected}", look, timeout)
    except RunError as error:
        raise RunError(f"{error}\nRun the command again to keep waiting.") from None
    if outcome.state != "ready":
        record(key, None)
        raise RunError(
            f"Kaggle reports {dataset} as {outcome.state}. Look for the reason at "
            f"https://www.kaggle.com/datasets/{dataset}, then run the command again."
        )
    return dataset


def uploaded_datasets() -> list[str]:
    """Those that this project has uploaded."""
    uploads = (
        key for key, value in read_ledger().items() if key.startswith("upload of ") and value
    )
    return [key.removeprefix("upload of ") for key in uploads]


def dataset_status(dataset: str) -> Status:
    try:
        said = run_client("datasets", "status", dataset, "--format", "json")
    except KaggleError as error:
        if error.status in (403, 404):  # Kaggle does not tell an unknown dataset from a hidden one.
            return ABSENT
        raise
    status = json.loads(require(r"^\{.*\}$", said, "Kaggle gave no status.")[0])
    return Status(status["status"], status["current_version_number"] or 0)


def send_files(upload: Upload, dataset: str, *, exists: bool) -> None:
    owner, slug = dataset.split("/")
    # Links in a folder of our own leave the files untouched, and send nothing else.
    staging = UPLOAD_STAGING / slug
    with folder_lock(staging):
        remove_all([path for path in staging.iterdir() if path.is_symlink()])
        for path in upload.files:
            (staging / path.name).symlink_to(path.resolve())
        write_json(
            staging / "dataset-metadata.json",
            {"id": dataset, "title": slug, "licenses": [{"name": upload.licence}]},
        )
        log.info("Uploading %s to %s", upload.files[0].parent, dataset)
        command = ["version", "-m", upload.about] if exists else ["create"]
        said = run_client(
            *("datasets", *command, "-p", str(staging)),
            if_forbidden=f"Check that you are logged in as {owner}.",
            show_progress=True,
        )
    require(r"Dataset (version )?is being created", said, "The upload failed.")


QUORA_FILES = ("train.csv", "test.csv", "embeddings.zip")
MARKER = ".competition"  # Whose files the folder holds. Without it, they count as Quora's.


def download_competition(folder: Path, competition: Competition, *, force: bool = False) -> None:
    """Download and unpack into `folder`. Files already there are replaced only by `force`."""
    slug, marker = competition.slug, folder / MARKER
    needed = QUORA_FILES if competition.is_quora else (MARKER,)
    holder = marker.read_text(encoding="utf-8").strip() if marker.is_file() else QUORA
    train = None if force else find_table(folder, "train")
    if train and holder != slug:
        raise InputError(
            f"{train} did not come from a download of {slug}. Choose another folder with --input, "
            "or replace the files with --force."
        )
    if train and all((folder / n).is_file() for n in needed):
        log.info("%s already holds the competition's files. --force fetches them again.", folder)
        return
    with folder_lock(folder):
        # A fixed name lets the client resume a broken transfer.
        staging = folder / ".download"
        log.info("Downloading %s%s", slug, " (about 6 GiB)" * competition.is_quora)
        command = ("competitions", "download", slug, "-p", str(staging))
        advice = competition.accept_the_rules
        with_retries(lambda: run_client(*command, if_forbidden=advice, show_progress=True))
        try:
            unpacked = unpack(staging / f"{slug}.zip", staging / "unpacked")
        except RunError:
            shutil.rmtree(staging, ignore_errors=True)  # Or the client would keep the bad copy.
            raise
        for name in unpacked:
            target = folder / name
            if target.exists() and not force:
                log.warning("Kept the existing %s. --force replaces it.", target)
                continue
            target.parent.mkdir(parents=True, exist_ok=True)
            (staging / "unpacked" / name).replace(target)
        shutil.rmtree(staging)
        if competition.is_quora:
            marker.unlink(missing_ok=True)
        else:
            write_text(marker, slug)
    expected = QUORA_FILES if competition.is_quora else ("train", "test")
    if missing := [name for name in expected if not any(n.startswith(name) for n in unpacked)]:
        log.warning("Kaggle's archive holds no %s.", " or ".join(missing))


def unpack(path: Path, folder: Path) -> list[str]:
    """Extract every file, and return their names."""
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
