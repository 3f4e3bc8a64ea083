"""A run's rows in one order, each with its fold.

Which rows train, and which fold scores each. Workers are spared the slow scikit-learn.

Groups of rows that must share a fold.

A remedy for bias: harmless texts that name a group count for more in training.
"""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

import numpy as np

from quora_han.core.errors import InputError
from quora_han.core.files import Json
from quora_han.core.logs import log
from quora_han.core.settings import RunSettings
from quora_han.tasks.task import Task

Table = tuple[list[str], Sequence[Sequence]]  # A header, and the columns.
EXTRA_ROW, TEST_ROW, UNLABELLED_ROW = -1, -2, -3


@dataclass
class Questions:
    ids: list[str]
    texts: list[str]
    targets: np.ndarray = field(default_factory=lambda: np.empty(0))
    weights: np.ndarray | None = None
    groups: np.ndarray | None = None  # Rows with one value share a fold.

    def take(self, rows: np.ndarray) -> "Questions":
        ids, texts = ([column[row] for row in rows.tolist()] for column in (self.ids, self.texts))
        optional = (None if part is None else part[rows] for part in (self.weights, self.groups))
        return Questions(ids, texts, self.targets[rows], *optional)


def plain_submission(task: Task, ids: list[str], chances: np.ndarray, decided: np.ndarray) -> Table:
    if not task.is_graded:
        return ["qid", "prediction"], [ids, task.predictions(decided).tolist()]
    names = task.columns("probability") if task.outputs > 1 else ["prediction"]
    return ["qid", *names], [ids, *chances.T.tolist()]


@dataclass
class Dataset:
    """Training rows, then extra rows, test rows and those for a teacher to label."""

    task: Task
    train_ids: list[str]
    test_ids: list[str]
    texts: list[str]
    targets: np.ndarray  # Zero for test rows.
    folds: np.ndarray  # The fold that scores each row, or its kind, such as TEST_ROW.
    weights: np.ndarray = field(default_factory=lambda: np.empty(0))  # Test rows have none.
    chosen: Json = field(default_factory=dict)  # The settings that followed from the tables.
    sources: list[tuple[str, Path, int]] = field(default_factory=list)  # Role, file and rows.
    blank: Json = field(default_factory=lambda: {"train": [], "test": []})  # Rows without words.
    submission: Callable[[Task, list[str], np.ndarray, np.ndarray], Table] = plain_submission

    def scored(self) -> tuple[np.ndarray, np.ndarray]:
        """The training rows' targets and folds."""
        return self.targets[: len(self.train_ids)], self.folds[: len(self.train_ids)]

    def size(self) -> int:
        """In rows of one output, by what it costs to score and write the results."""
        return len(self.texts) * (self.task.outputs + 7) // 8

    def digest(self) -> str:
        digest = hashlib.sha256(self.targets.tobytes() + self.folds.tobytes())
        for strings in (self.train_ids, self.test_ids, self.texts):
            digest.update("\0".join(strings).encode(errors="replace"))
        digest.update(self.weights.tobytes() if (self.weights != 1).any() else b"")
        return digest.hexdigest()


def training_part(rows: Questions, task: Task, settings: RunSettings, source: Path) -> Questions:
    """The rows that `train_rows` keeps, after a check that they suit the folds."""
    task.check(rows.targets, settings.folds, source)
    if not 0 < settings.train_rows < len(rows.ids):
        return rows
    return rows.take(np.sort(kept_rows(task.strata(rows.targets), settings, task.outputs == 1)))


def dataset_of(
    task: Task, settings: RunSettings, train: Questions, test: Questions, *extras: Questions
) -> Dataset:
    labelled, blank = (train, *extras), np.zeros((len(test.ids), task.outputs), np.int8)
    texts = [text for part in (*labelled, test) for text in part.texts]
    targets = np.concatenate([*(part.targets for part in labelled), blank])
    weights = [np.ones(len(p.ids)) if p.weights is None else p.weights for p in labelled]
    folds = np.full(len(texts), EXTRA_ROW, np.int16)
    folds[len(texts) - len(test.ids) :] = TEST_ROW
    firsts = first_copies(train.texts, train.targets)
    folds[: len(firsts)] = folds_of(task.strata(train.targets), firsts, train.groups, settings)
    share = f" ({train.targets.mean():.1%} positive)" * (task.outputs == 1)
    counts = len(train.ids), share, np.sum(folds == EXTRA_ROW), len(test.ids)
    log.info("rows: %d training%s, %d extra, %d test", *counts)
    rows = Dataset(task, train.ids, test.ids, texts, targets, folds, np.concatenate(weights))
    return rows if (weight := settings.identity_weight) == 1 else with_identity_weight(rows, weight)


def kept_rows(strata: np.ndarray, settings: RunSettings, needs_all: bool) -> np.ndarray:
    """`train_rows` of them, evenly through the strata."""
    size, total, counts = settings.train_rows, len(strata), np.bincount(strata)
    if not needs_all:
        order = np.lexsort([np.random.default_rng(settings.fold_seed).random(total), strata])
        return order[np.arange(size) * total // size]
    if size * counts.min() // total < settings.folds:
        raise InputError(
            f"train_rows={size} leaves too few rows of one class for {settings.folds} folds. "
            f"Raise it to {-(-settings.folds * total // counts.min())} or more."
        )
    from sklearn.model_selection import train_test_split

    size = min(size, total - len(counts))  # The split leaves a row of each class.
    options = {"train_size": size, "stratify": strata, "random_state": settings.fold_seed}
    return train_test_split(np.arange(total), **options)[0]


def text_key(text: str) -> str:
    """The same for copies in another case or spacing."""
    return "".join(text.casefold().split())


def first_copies(texts: list[str], targets: np.ndarray) -> np.ndarray:
    """For each row, the first with its text. Empty texts have nothing to give away."""
    seen: dict[str | int, int] = {}
    firsts = np.array([seen.setdefault(text_key(text) or at, at) for at, text in enumerate(texts)])
    if copies := len(texts) - len(seen):
        conflicts = np.count_nonzero((targets != targets[firsts]).any(axis=1))
        log.info("copies: %d rows repeat a text, %d with a conflicting label", copies, conflicts)
    return firsts


def folds_of(
    strata: np.ndarray, firsts: np.ndarray, groups: np.ndarray | None, settings: RunSettings
) -> np.ndarray:
    """Copies share a fold, as groups do: a model would score them from memory."""
    rows, leaders = np.arange(len(strata)), np.unique(firsts)
    if len(leaders) == len(rows):
        return split_rows(strata, groups, settings)
    if np.sort(np.bincount(strata[leaders], minlength=2))[-2] < settings.folds:
        log.warning("too few texts differ for copies to share a fold, so the scores flatter")
        return split_rows(strata, groups, settings)
    if groups is None and len(leaders) >= 0.99 * len(rows):  # Too few to unbalance the folds.
        return split_rows(strata[leaders], None, settings)[np.searchsorted(leaders, firsts)]
    if groups is not None:
        firsts = joined_groups(firsts, groups)
    return split_rows(strata, firsts, settings)


def split_rows(strata: np.ndarray, groups: np.ndarray | None, settings: RunSettings) -> np.ndarray:
    """Each stratum is shared out evenly, and a group stays together."""
    if groups is not None or np.unique(strata, return_counts=True)[1].min() < settings.folds:
        return dealt_folds(strata, np.arange(len(strata)) if groups is None else groups, settings)
    from sklearn.model_selection import StratifiedKFold

    folds = np.empty(len(strata), int)
    splitter = StratifiedKFold(settings.folds, shuffle=True, random_state=settings.fold_seed)
    for fold, (_, held_out) in enumerate(splitter.split(strata, strata)):
        folds[held_out] = fold
    return folds


def dealt_folds(strata: np.ndarray, groups: np.ndarray, settings: RunSettings) -> np.ndarray:
    """Largest first, each group goes to the fold that has the least of its strata."""
    _, groups, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    if len(sizes) < settings.folds:
        raise InputError(
            f"Fewer rows or groups ({len(sizes)}) than folds ({settings.folds}). Lower the "
            "setting folds, or check train_rows, group_column and repeated texts."
        )
    members = np.split(strata[np.argsort(groups, kind="stable")], sizes.cumsum()[:-1])
    shares = 1 / np.maximum(np.bincount(strata), 1)
    held, rows = np.zeros((len(shares), settings.folds)), np.zeros(settings.folds)
    folds, random = np.empty(len(sizes), int), np.random.default_rng(settings.fold_seed)
    leading = np.array([own[0] for own in members])
    for group in np.lexsort([random.random(len(sizes)), leading, -sizes]):
        own = members[group]
        folds[group] = fold = np.lexsort([rows, shares[own] ** 2 @ held[own]])[0]
        np.add.at(held[:, fold], own, 1)
        rows[fold] += len(own)
    return folds[groups]


def joined_groups(firsts: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Two groups become one where a row of each has the same first copy."""
    from scipy import sparse  # An exported model runs without SciPy.

    _, heads, places = np.unique(groups, return_index=True, return_inverse=True)
    links = sparse.coo_matrix((np.ones(len(firsts)), (firsts, heads[places])), (len(firsts),) * 2)
    return sparse.csgraph.connected_components(links, directed=False)[1][firsts]


def with_identity_weight(rows: Dataset, weight: float) -> Dataset:
    # An exported model runs without pyarrow, which this module loads.
    from quora_han.data.identities import IDENTITY_TERMS, naming_rows

    terms = {"any": list(chain(*IDENTITY_TERMS.values()))}
    named = naming_rows(rows.texts[: len(rows.weights)], terms)["any"]
    negative = named[~rows.targets[named].any(axis=1)]
    rows.weights[negative] *= weight
    say = log.info if len(negative) else log.warning
    say("identity_weight: %d negative rows name a group, and weigh %g", len(negative), weight)
    return rows
