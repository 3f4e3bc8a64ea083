"""The contest, and its files as Kaggle mounts them."""

import zipfile
from pathlib import Path

import numpy as np
import pandas as pd

from quora_han.base.errors import InputError
from quora_han.base.logs import log
from quora_han.learners.learner import learner_class
from quora_han.settings.settings import Settings
from quora_han.tables.dataset import (
    Dataset,
    Questions,
    column_key,
    dataset_of,
    find_table,
    training_part,
)
from quora_han.tasks.binary import task_for
from quora_han.tasks.task import Task
from quora_han.vectors.sources import VectorShelf, by_set_name
from quora_han.vectors.store import is_store, open_store

COMPETITION = "quora-insincere-questions-classification"
SMOKE_MARKER = "SMOKE_TEST.txt"
MOUNT_LISTING_LIMIT = 60


def missing_mount(root: Path, cause: str) -> InputError:
    patterns = ("*", "*/*", "competitions/*/*", "datasets/*/*", "datasets/*/*/*")
    found = sorted(f"  {path.relative_to(root)}" for each in patterns for path in root.glob(each))
    listed = "\n".join(found[:MOUNT_LISTING_LIMIT]) or "  nothing"
    return InputError(
        f"{cause} Attach the whole competition. If it is attached, run again: a first run "
        f"sometimes finds a new source missing.\nMounted under {root}:\n{listed}"
    )


def read_mounts(root: Path, settings: Settings) -> tuple[Dataset, VectorShelf]:
    """Find the competition and any attached vector stores, in each of Kaggle's layouts."""
    places = (root / COMPETITION, root / "competitions" / COMPETITION, root)
    folder = next((place for place in places if find_table(place, "train")), root)
    if not ((train := find_table(folder, "train")) and (test := find_table(folder, "test"))):
        raise missing_mount(root, f"Found no train.csv and test.csv of {COMPETITION}.")
    # One mount can show up in two layouts, through a link.
    mounts = {path.resolve() for pattern in ("*", "datasets/*/*") for path in root.glob(pattern)}
    stores = sorted(filter(is_store, mounts))
    log.info("inputs: %s", ", ".join(map(str, [folder, *stores])))
    shelf = VectorShelf(by_set_name(map(open_store, stores)), folder)
    members = settings.named_members()
    if not shelf.sets and any(learner_class(member).uses_vectors for member in members.values()):
        raise missing_mount(root, f"Found neither embeddings.zip in {folder} nor a vector store.")
    task = task_for(settings)
    rows = training_part(read_mounted_table(train, settings, task), task, settings, train)
    return dataset_of(task, settings, rows, read_mounted_table(test, settings, None)), shelf


def read_mounted_table(path: Path, settings: Settings, task: Task | None) -> Questions:
    """Kaggle's own files are regular, so they need none of the allowances of `tables/rows.py`."""
    options = {"sep": "\t" if ".tsv" in path.name else ",", "encoding": settings.encoding}
    try:
        table = pd.read_csv(path, dtype=object, na_filter=False, **options)
        table.columns = table.columns.map(column_key)
        texts = table[column_key(settings.text_column)].tolist()
        ids = table[column_key(settings.id_column)] if settings.id_column else table.index.map(str)
        labels = table[column_key(settings.label_column)].tolist() if task else []
        if ids.empty or not ids.is_unique or not all(ids):
            raise ValueError("no rows, or a missing or repeated id")
    except (KeyError, ValueError, zipfile.BadZipFile) as error:
        cause = f"no column {error}" if isinstance(error, KeyError) else str(error).strip()
        remedy = "The kernel reads plain CSV with the header first. Check the column settings."
        raise InputError(f"{path}: {cause}. {remedy}") from None
    targets = task.encode(labels, lambda row: f"{path}, row {row + 1}") if task else np.empty(0)
    return Questions(ids.tolist(), texts, targets)
