"""Which rows train, and which fold scores each. Workers are spared the slow scikit-learn."""

import numpy as np

from quora_han.base.errors import InputError
from quora_han.base.logs import log
from quora_han.settings.catalog import JOINED_GROUPS, find_part
from quora_han.settings.settings import RunSettings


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
        firsts = find_part(JOINED_GROUPS)(firsts, groups)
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
