"""Fetching the competition's files."""

import shutil
import zipfile
import zlib
from pathlib import Path, PurePosixPath

from quora_han.base.errors import InputError, RunError
from quora_han.base.files import write_text
from quora_han.base.locks import folder_lock
from quora_han.base.logs import log
from quora_han.kaggle.bundle.metadata import Competition
from quora_han.kaggle.competition import QUORA
from quora_han.kaggle.service.client import run_client
from quora_han.kaggle.service.polling import with_retries
from quora_han.tables.dataset import find_table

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
