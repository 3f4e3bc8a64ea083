"""What this project has sent to Kaggle, so that an interrupted command can carry on."""

from pathlib import Path
from typing import Any

from quora_han.base.files import Json, read_versioned_json, write_json
from quora_han.base.locks import folder_lock
from quora_han.kaggle.bundle.metadata import Competition
from quora_han.kaggle.bundle.project import bundled_competition

KAGGLE_RUNS = Path("runs/kaggle")
LEDGER_FILE = KAGGLE_RUNS / "ledger.json"
LEDGER_VERSION = 1


def read_ledger() -> Json:
    if not LEDGER_FILE.exists():
        return {"format_version": LEDGER_VERSION}
    return read_versioned_json(LEDGER_FILE, LEDGER_VERSION)


def recall(key: str) -> Any:
    return read_ledger().get(key)


def remembered_competition() -> Competition:
    """The one last named: to a download since the last bundle, or else to that bundle."""
    slug = recall("competition")
    return Competition(slug) if slug else bundled_competition()


def remember_competition(competition: Competition) -> None:
    slug = None if competition == bundled_competition() else competition.slug
    if slug != recall("competition"):
        record("competition", slug)


def record(key: str, value: Any) -> None:
    with folder_lock(KAGGLE_RUNS, wait=True):
        write_json(LEDGER_FILE, read_ledger() | {key: value})
