"""Chooses a run's side columns, and measures how much each one alone says about the label."""

import math
import re
from dataclasses import replace
from datetime import UTC, datetime
from typing import TypedDict

import numpy as np

from quora_han.core.errors import InputError, brief_repr
from quora_han.core.logs import log
from quora_han.core.settings import MAX_SIDE_COLUMNS, MISSING_LABELS, RunSettings, column_names
from quora_han.data.columns import ID_NAME, unclaimed_columns
from quora_han.data.dataset import Dataset
from quora_han.data.preview import TablePreview
from quora_han.data.table_files import column_key
from quora_han.tasks.labels import label_key
from quora_han.tasks.numbers import has_decimal_commas, number_in

MISSING_KEYS = {label_key(spelling) for spelling in (*MISSING_LABELS, "None")}
ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d([T ].*)?")
# A date such as 2/3/24, whose order is unclear, or such as 2 Mar 2024.
OTHER_DATE = re.compile(r"(\d{1,4}[/.]\d\d?[/.]\d{2,4}|\d\d?[- ](\w{3,9}|\d\d?)[- ]\d{4})\b")
LONGEST_CATEGORY = 60  # A column whose cells have more characters, on average, is free text.
MEASURED_ROWS = 20_000  # The most rows on which a column is measured by itself.
TREE_LEAVES = 64
# A column that alone explains this share of the label's variance was probably written after it.
GIVEAWAY_SHARE = 0.8
# A column teaches little if no more than this share of its cells are numbers or recur.
LEAST_USABLE_SHARE = 0.2


class SideColumnRecord(TypedDict):
    """What the report says of one side column."""

    name: str
    kind: str  # "numbers" or "categories".
    missing: float  # The share of the rows.
    explained: float  # The share of the targets' variance that it alone explains, out of fold.
    gives_away: bool


def category_key(cell: str) -> str:
    """One key for all spellings of a value. It is "" for a missing one."""
    key = label_key(cell)
    return "" if key in MISSING_KEYS else key


def side_number(cell: str, decimal_comma: bool = False) -> float:
    """A cell's number, or its ISO date in seconds, or NaN."""
    if not ISO_DATE.fullmatch(cell.strip()):
        return number_in(cell, decimal_comma)
    try:
        moment = datetime.fromisoformat(cell.strip())
    except ValueError:
        return math.nan
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def with_side_columns(
    settings: RunSettings, train: TablePreview, test: TablePreview | None
) -> RunSettings:
    """The settings with `feature_columns` checked, or chosen if it is `auto`."""
    if settings.feature_columns == ("auto",):
        names = [name for name in unclaimed_columns(train, settings) if is_feature(train, name)]
        names = [name for name in names if not test or is_filled_in(test, name)]
        if not names:
            log.warning("feature_columns=auto finds no column of numbers, dates or categories")
        return replace(settings, feature_columns=tuple(names[:MAX_SIDE_COLUMNS]))

    labels = set(map(column_key, column_names(settings.label_column)))
    for name in settings.feature_columns:
        if column_key(name) in labels:
            raise InputError(f"{name!r} is the label, so it cannot be a feature. Leave it out.")
        if test and name in train and not is_filled_in(test, name):
            raise InputError(
                f"{test.path}: it has no values in the column {name!r}, so a model that learned "
                "from it could not answer. Leave it out of --features, or pass --features auto."
            )
    return replace(settings, feature_columns=tuple(dict.fromkeys(settings.feature_columns)))


def is_filled_in(table: TablePreview, name: str) -> bool:
    """Whether the table has this column, with a value in some row."""
    return name in table and any(map(category_key, set(table.values[table.spelled(name)])))


def is_feature(table: TablePreview, name: str) -> bool:
    """Whether a column varies, and is not an id, a row number, a split, a list or free text."""
    cells = table.values[name]
    filled = [cell.strip() for cell in cells if category_key(cell)]
    distinct = len(set(filled))
    if len(set(map(category_key, cells))) < 2 or table.is_split(name):
        return False
    if any(cell.startswith(("[", "{")) for cell in filled):
        return False
    recurs = 2 * distinct <= len(filled)
    if ID_NAME.fullmatch(name) or name.startswith("Unnamed: "):
        return recurs
    numbers = np.array([side_number(cell) for cell in filled])
    if np.isfinite(numbers).mean() > 0.5:
        counts_rows = table.could_be_ids(name) and np.median(np.diff(np.sort(numbers))) == 1
        return not counts_rows
    return recurs and sum(map(len, filled)) <= LONGEST_CATEGORY * len(filled)


def review_side_columns(dataset: Dataset) -> list[SideColumnRecord]:
    """Measure each side column alone, and warn of one that gives the label away or is useless."""
    targets, folds = dataset.scored()
    kept = np.sort(np.random.default_rng(0).permutation(len(folds))[:MEASURED_ROWS])
    targets = dataset.task.link_targets(targets[kept])
    records = []
    for name, column in dataset.rows.side.items():
        cells = [column[row] for row in kept.tolist()]
        decimal_comma = has_decimal_commas(cells)
        numbers = np.array([side_number(cell, decimal_comma) for cell in cells])
        keys = np.array(list(map(category_key, cells)), object)
        _, codes, counts = np.unique(keys, return_inverse=True, return_counts=True)
        filled = np.count_nonzero(keys != "")
        is_numeric = 2 * np.isfinite(numbers).sum() > filled
        explained = explained_share(numbers if is_numeric else None, codes, targets, folds[kept])
        record = SideColumnRecord(
            name=name,
            kind="numbers" if is_numeric else "categories",
            missing=1 - filled / len(cells),
            explained=explained,
            gives_away=explained >= GIVEAWAY_SHARE,
        )
        records.append(record)

        is_unusable = (keys != "") & np.isnan(numbers) & (counts[codes] == 1)
        dates = [cell for cell in cells if OTHER_DATE.match(cell.strip())]
        if 2 * len(dates) > filled:
            log.warning(
                f"the side column {name!r} is read as categories. If {brief_repr(dates[0])} is a "
                "date, write them all as YYYY-MM-DD"
            )
        elif is_unusable.sum() > (1 - LEAST_USABLE_SHARE) * filled:
            log.warning(
                f"the side column {name!r} teaches little: its cells, such as "
                f"{brief_repr(cells[is_unusable.argmax()])}, are not plain numbers, and seldom "
                "recur"
            )
        if record["gives_away"]:
            log.warning(
                f"the side column {name!r} alone almost gives the label away. If it is known only "
                "after the label is, the score is false: leave it out of --features"
            )
    return records


def explained_share(
    numbers: np.ndarray | None, codes: np.ndarray, targets: np.ndarray, folds: np.ndarray
) -> float:
    """The share of the targets' variance that one column explains, out of fold.

    A row is given the mean target of its like in the other folds: the rows with its category's
    code, or those in its leaf of a small tree on the `numbers`.
    """
    errors = 0.0
    for fold in np.unique(folds):
        fitted, scored = folds != fold, folds == fold
        kinds = codes if numbers is None else tree_leaves(numbers, targets, fitted)
        sums = np.zeros((kinds.max() + 1, targets.shape[1]))
        np.add.at(sums, kinds[fitted], targets[fitted])
        rows = np.bincount(kinds[fitted], minlength=len(sums))[:, None]
        means = np.where(rows, sums / np.maximum(rows, 1), targets[fitted].mean(axis=0))
        errors += ((targets[scored] - means[kinds[scored]]) ** 2).sum()
    total = targets.var(axis=0).sum() * len(targets)
    return max(0.0, float(1 - errors / total)) if total else 0.0


def tree_leaves(numbers: np.ndarray, targets: np.ndarray, fitted: np.ndarray) -> np.ndarray:
    """Each row's leaf in a tree that is grown on the masked rows. Missing numbers rank last."""
    from sklearn.tree import DecisionTreeRegressor  # An exported model runs without scikit-learn.

    ranks = np.unique(numbers, return_inverse=True)[1][:, None]
    leaf_rows = max(2, min(len(numbers) // TREE_LEAVES, TREE_LEAVES) // 2)
    tree = DecisionTreeRegressor(
        max_leaf_nodes=TREE_LEAVES, min_samples_leaf=leaf_rows, random_state=0
    )
    return tree.fit(ranks[fitted], targets[fitted]).apply(ranks)
