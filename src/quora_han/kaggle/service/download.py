"""Fetching the competition's files."""

import shutil
import zipfile
import zlib
from pathlib import Path, PurePosixPath

from quora_han.base.errors import RunError
from quora_han.base.locks import folder_lock
from quora_han.base.logs import log
from quora_han.kaggle.competition import COMPETITION
from quora_han.kaggle.service.client import run_client
from quora_han.kaggle.service.polling import with_retries

NEEDED_FILES = ("train.csv", "test.csv", "embeddings.zip")


def download_competition(folder: Path, *, force: bool = False) -> None:
    """Download and unpack into `folder`. Files already there are replaced only by `force`."""
    if not force and all((folder / name).is_file() for name in NEEDED_FILES):
        log.info("%s already holds the competition's files. --force fetches them again.", folder)
        return
    with folder_lock(folder):
        # A fixed name lets the client resume a broken transfer.
        staging = folder / ".download"
        log.info("Downloading %s (about 6 GiB)", COMPETITION)
        command = ("competitions", "download", COMPETITION, "-p", str(staging))
        with_retries(lambda: run_client(*command, show_progress=True))
        try:
            unpacked = unpack(staging / f"{COMPETITION}.zip", staging / "unpacked")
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
    if missing := [name for name in NEEDED_FILES if name not in unpacked]:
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
