"""Vector stores as private Kaggle datasets."""

import hashlib
import json
from pathlib import Path
from typing import NamedTuple

from quora_han.base.errors import RunError
from quora_han.base.files import write_json
from quora_han.base.locks import folder_lock
from quora_han.base.logs import log
from quora_han.kaggle.bundle.metadata import slugify
from quora_han.kaggle.service.client import KaggleError, require, run_client
from quora_han.kaggle.service.ledger import read_ledger, recall, record
from quora_han.kaggle.service.polling import wait_for, with_retries
from quora_han.vectors.store import STORE_FILES, VectorStore

UPLOAD_STAGING = Path(".cache/kaggle")
DEAD_STATES = {"failed", "deleted"}


class Status(NamedTuple):
    state: str
    version: int


ABSENT = Status("not listed", 0)


def dataset_slug(store: VectorStore) -> str:
    return slugify(f"quora-han-vectors-{slugify(store.name)}"[:50])


def upload_store(store: VectorStore, owner: str, timeout: float) -> str:
    """Make `store` the ready, current version of its dataset. Returns owner/slug."""
    dataset = f"{owner}/{dataset_slug(store)}"
    key = f"upload of {dataset}"
    content = f"{store.manifest.get('checksum')} {hashlib.sha256(store.tokens_json).hexdigest()}"
    before, last = with_retries(lambda: dataset_status(dataset)), recall(key)
    if (
        last
        and last["content"] == content
        and before != ABSENT
        and before.state not in DEAD_STATES
        and before.version <= last["version"]  # Less, while Kaggle still lists the previous one.
    ):
        log.info("%s is unchanged since it was uploaded as %s.", store.path, dataset)
        expected = last["version"]
    else:
        send_files(store, dataset, exists=before != ABSENT)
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
    """The stores that this project has uploaded."""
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


def send_files(store: VectorStore, dataset: str, *, exists: bool) -> None:
    owner, slug = dataset.split("/")
    # Links in a folder of our own leave the store untouched, and send nothing else that is in it.
    staging = UPLOAD_STAGING / slug
    with folder_lock(staging):
        for name in STORE_FILES:
            (staging / name).unlink(missing_ok=True)
            (staging / name).symlink_to((store.path / name).resolve())
        licence = "PDDL" if store.name == "glove" else "other"
        write_json(
            staging / "dataset-metadata.json",
            {"id": dataset, "title": slug, "licenses": [{"name": licence}]},
        )
        log.info("Uploading %s to %s", store.path, dataset)
        command = ["version", "-m", f"{store.name} vectors"] if exists else ["create"]
        said = run_client(
            *("datasets", *command, "-p", str(staging)),
            if_forbidden=f"Check that you are logged in as {owner}.",
            show_progress=True,
        )
    require(r"Dataset (version )?is being created", said, "The upload failed.")
