"""The Quora contest's tables. They are regular, and need none of the allowances of `tables/`."""

import zipfile
from pathlib import Path

import numpy as np
import pandas as pd

from quora_han.base.errors import InputError
from quora_han.settings.settings import Settings
from quora_han.tables.dataset import (
    Dataset,
    Questions,
    column_key,
    dataset_of,
    find_table,
    training_part,
)
from quora_han.tasks.binary import Binary

OTHER_TABLES = "This kernel reads Quora's plain CSV. For other tables, bundle with --competition."


def read_quora(folder: Path, settings: Settings) -> Dataset:
    task = Binary(("0", "1"), settings.metric.replace("auto", "f1"), settings.threshold)
    path, (ids, texts, labels) = quora_columns(folder, "train", "target")
    targets = pd.to_numeric(pd.Series(labels), errors="coerce").to_numpy()[:, None]
    if len(wrong := np.flatnonzero(~np.isin(targets, (0, 1)))):
        raise InputError(f"{path}, row {wrong[0] + 1}: the target is not 0 or 1. {OTHER_TABLES}")
    train = training_part(Questions(ids, texts, targets.astype(np.int8)), task, settings, path)
    test_ids, test_texts = quora_columns(folder, "test")[1]
    return dataset_of(task, settings, train, Questions(test_ids, test_texts))


def quora_columns(folder: Path, stem: str, *more: str) -> tuple[Path, list[list[str]]]:
    path = find_table(folder, stem) or folder / f"{stem}.csv"
    try:
        separator = "\t" if ".tsv" in path.name else ","
        table = pd.read_csv(path, sep=separator, dtype=object, na_filter=False)
        ids = (table := table.rename(columns=column_key))["qid"]
        if ids.empty or not ids.is_unique or not all(ids):
            raise ValueError("no rows, or a missing or repeated id")
        return path, [table[name].tolist() for name in ("qid", "question_text", *more)]
    except (KeyError, ValueError, zipfile.BadZipFile) as error:
        cause = f"no column {error}" if isinstance(error, KeyError) else str(error).strip()
        raise InputError(f"{path}: {cause}. {OTHER_TABLES}") from None
