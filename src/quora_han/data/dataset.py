"""A run's rows in one order, each with its fold.

scikit-learn, SciPy and pyarrow are imported inside functions here, because workers and exported
models load this module and need none of them.
"""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import NamedTuple, TypedDict

import numpy as np

from quora_han.core.errors import InputError, counted
from quora_han.core.files import Json
from quora_han.core.logs import log
from quora_han.core.settings import RunSettings
from quora_han.data.rows import Rows, copy_hashes
from quora_han.tasks.task import Task

# A row that no fold scores has one of these in place of its fold.
EXTRA_ROW = -1  # Every fold trains on it.
TEST_ROW = -2
UNLABELLED_ROW = -3  # A teacher labels it for a student.

# If this share of the texts are distinct, the few copies cannot unbalance the folds.
MOSTLY_DISTINCT = 0.99

# A header, and a column of cells for each of its names.
Table = tuple[list[str], Sequence[Sequence[object]]]
# Makes the submission from the task and the test rows' ids, probabilities and decisions.
SubmissionMaker = Callable[[Task, list[str], np.ndarray, np.ndarray], Table]


@dataclass
class Questions:
    """The rows of one table."""

    ids: list[str]
    rows: Rows
    targets: np.ndarray = field(default_factory=lambda: np.empty(0))  # (rows, outputs)
    weights: np.ndarray | None = None  # (rows,)
    groups: np.ndarray | None = None  # (rows,). Rows with the same value share a fold.
    # Where each row is in its table, if `read_labelled` gave them. It leaves out unlabelled rows.
    table_rows: np.ndarray = field(default_factory=lambda: np.empty(0, int))

    @classmethod
    def none(cls, settings: RunSettings) -> "Questions":
        """A table without rows, as where there is no test file."""
        return cls([], Rows.blank(settings, 0))

    @property
    def texts(self) -> list[str]:
        """Each row's text, for a reader."""
        return self.rows.whole_texts()

    def take(self, rows: np.ndarray) -> "Questions":
        """The labelled rows with these numbers, in that order."""
        return Questions(
            ids=[self.ids[row] for row in rows.tolist()],
            rows=self.rows.take(rows),
            targets=self.targets[rows],
            weights=None if self.weights is None else self.weights[rows],
            groups=None if self.groups is None else self.groups[rows],
        )


class InputFile(NamedTuple):
    """A table that a run read."""

    role: str  # "train", "extra", "test", "unlabelled", or a "sample" that a setting names.
    path: Path
    rows: int


class BlankRows(TypedDict):
    """The numbers of the training rows, and of the test rows, in which no member finds a word."""

    train: list[int]
    test: list[int]


def default_submission(
    task: Task, ids: list[str], probabilities: np.ndarray, decided: np.ndarray
) -> Table:
    """The submission where there is no sample to follow."""
    answers = task.default_submission(probabilities, decided)
    return ["qid", *answers], [ids, *answers.values()]


@dataclass
class Dataset:
    """Every row of a run: training rows, then extra rows, test rows and unlabelled rows."""

    task: Task
    train_ids: list[str]
    test_ids: list[str]
    rows: Rows
    targets: np.ndarray  # (rows, outputs), as they train, with zeros where there is no label.
    folds: np.ndarray  # (rows,): the fold that scores each row, or its kind, such as TEST_ROW.
    weights: np.ndarray = field(default_factory=lambda: np.empty(0))  # Of the labelled rows only.
    groups: np.ndarray | None = None  # A number for each labelled row's group, if there are any.
    # The `copy_hashes` of the labelled rows.
    labelled_hashes: np.ndarray = field(default_factory=lambda: np.empty(0, np.uint32))
    chosen: Json = field(default_factory=dict)  # The column settings that were inferred.
    sources: list[InputFile] = field(default_factory=list)
    blank: BlankRows = field(default_factory=lambda: BlankRows(train=[], test=[]))
    submission: SubmissionMaker = default_submission
    # The test row for each row of the submission, if the submission has no ids that tell.
    submission_order: list[int] = field(default_factory=list)

    @property
    def texts(self) -> list[str]:
        """Each row's text, for a reader."""
        return self.rows.whole_texts()

    def training_texts(self) -> list[str]:
        """Every text of the training rows."""
        return self.rows.part(slice(len(self.train_ids))).every_text()

    def scored(self) -> tuple[np.ndarray, np.ndarray]:
        """The targets that the training rows are scored by, and their folds."""
        rows = len(self.train_ids)
        return self.task.scored_targets(self.targets[:rows]), self.folds[:rows]

    def size(self) -> int:
        """What it costs to score and write the results, counted in rows of one output."""
        return len(self.rows) * (self.task.outputs + 7) // 8

    def digest(self) -> str:
        """A hash of all that training reads, by which a resumed run knows its data again."""
        digest = hashlib.sha256(self.targets.tobytes() + self.folds.tobytes())
        for strings in (self.train_ids, self.test_ids, *self.rows.columns()):
            digest.update("\0".join(strings).encode(errors="replace"))
        if (self.weights != 1).any():  # Version 1 had no weights, and its digests must still hold.
            digest.update(self.weights.tobytes())
        return digest.hexdigest()


def training_part(rows: Questions, task: Task, settings: RunSettings, source: Path) -> Questions:
    """The rows that `train_rows` keeps, after a check that their labels suit the folds."""
    targets = task.scored_targets(rows.targets)
    task.check(targets, settings.folds, source)
    if not 0 < settings.train_rows < len(rows.ids):
        return rows
    sample = sample_with_every_stratum if task.samples_every_stratum else sample_evenly
    return rows.take(np.sort(sample(task.strata(targets), settings)))


def sample_evenly(strata: np.ndarray, settings: RunSettings) -> np.ndarray:
    """`train_rows` random rows, taken at even steps through the strata. A rare one may drop out."""
    noise = np.random.default_rng(settings.fold_seed).random(len(strata))
    by_stratum = np.lexsort([noise, strata])
    return by_stratum[np.arange(settings.train_rows) * len(strata) // settings.train_rows]


def sample_with_every_stratum(strata: np.ndarray, settings: RunSettings) -> np.ndarray:
    """`train_rows` random rows, of which every fold can still have one of each stratum."""
    from sklearn.model_selection import train_test_split

    counts = np.bincount(strata)
    if settings.train_rows * counts.min() // len(strata) < settings.folds:
        needed = -(-settings.folds * len(strata) // counts.min())
        raise InputError(
            f"train_rows={settings.train_rows} leaves too few rows of one class for "
            f"{settings.folds} folds. Raise it to {needed} or more."
        )
    kept, _ = train_test_split(
        np.arange(len(strata)),
        # The split insists on leaving out a row of each stratum.
        train_size=min(settings.train_rows, len(strata) - len(counts)),
        stratify=strata,
        random_state=settings.fold_seed,
    )
    return kept


def dataset_of(
    task: Task, settings: RunSettings, train: Questions, test: Questions, *extras: Questions
) -> Dataset:
    """Put the tables' rows in one order, and give each training row its fold."""
    labelled = (train, *extras)
    rows = sum((part.rows for part in (*extras, test)), train.rows)
    no_targets = np.zeros((len(test.ids), task.outputs), np.int8)
    own_targets = [widened(part.targets, task.outputs) for part in labelled]
    targets = np.concatenate([*own_targets, no_targets])
    weights = np.concatenate(
        [np.ones(len(part.ids)) if part.weights is None else part.weights for part in labelled]
    )

    scored = task.scored_targets(own_targets[0])
    task = task.fitted_to(scored)
    keys = [part.rows.copy_keys() for part in labelled]
    firsts = first_copies(keys[0], scored)
    extra_rows = sum(len(part.ids) for part in extras)
    folds = np.concatenate(
        [
            folds_of(task.strata(scored), firsts, train.groups, settings),
            np.full(extra_rows, EXTRA_ROW),
            np.full(len(test.ids), TEST_ROW),
        ]
    ).astype(np.int16)
    training_rows = task.describe_rows(scored)
    log.info("rows: %s, %d extra, %d test", training_rows, extra_rows, len(test.ids))

    dataset = Dataset(task, train.ids, test.ids, rows, targets, folds, weights)
    dataset.labelled_hashes = copy_hashes(chain(*keys))
    if train.groups is not None:
        names = np.concatenate([part.groups for part in labelled if part.groups is not None])
        dataset.groups = np.unique(names, return_inverse=True)[1]
    if settings.identity_weight != 1:
        weigh_identity_rows(dataset, settings.identity_weight)
    return dataset


def widened(values: np.ndarray, outputs: int) -> np.ndarray:
    """An array of (rows, outputs), with zeros for the classes that were added after it was made."""
    return np.pad(values, ((0, 0), (0, outputs - values.shape[1])))


def weigh_identity_rows(dataset: Dataset, weight: float) -> None:
    """A remedy for bias: harmless texts that name a group of people count for more in training."""
    from quora_han.data.identities import IDENTITY_TERMS, naming_rows

    if not dataset.task.has_false_positives:
        raise InputError(f"identity_weight has no meaning in a {dataset.task.name}. Leave it out.")
    labelled_texts = dataset.texts[: len(dataset.weights)]
    named = naming_rows(labelled_texts, {"any": list(chain(*IDENTITY_TERMS.values()))})["any"]
    negative = named[~dataset.task.scored_targets(dataset.targets[named]).any(axis=1)]
    dataset.weights[negative] *= weight
    say = log.info if len(negative) else log.warning
    say("identity_weight: %d negative rows name a group, and weigh %g", len(negative), weight)


def first_copies(keys: list[str], targets: np.ndarray) -> np.ndarray:
    """For each row, the number of the first row with the same key, which its copies share."""
    first_with: dict[str | int, int] = {}
    # An empty text gives nothing away, so its row's number stands in for its key.
    firsts = np.array([first_with.setdefault(key or row, row) for row, key in enumerate(keys)])
    if copies := len(keys) - len(first_with):
        conflicts = np.count_nonzero((targets != targets[firsts]).any(axis=1))
        repeats = counted(copies, "row repeats", "rows repeat")
        log.info("copies: %s a text, %d with a conflicting label", repeats, conflicts)
    return firsts


def folds_of(
    strata: np.ndarray, firsts: np.ndarray, groups: np.ndarray | None, settings: RunSettings
) -> np.ndarray:
    """Each row's fold. Copies share one, as groups do, since a model would score them from memory.

    `firsts` are as `first_copies` gives them.
    """
    originals = np.unique(firsts)
    if len(originals) == len(strata):
        return split_rows(strata, groups, settings)
    second_largest_stratum = np.sort(np.bincount(strata[originals], minlength=2))[-2]
    if second_largest_stratum < settings.folds:
        log.warning("too few texts differ for copies to share a fold, so the scores flatter")
        return split_rows(strata, groups, settings)
    if groups is not None:
        return split_rows(strata, groups_joined_by_copies(firsts, groups), settings)
    if len(originals) >= MOSTLY_DISTINCT * len(strata):
        # This is far quicker than dealing groups: each copy follows its original.
        return split_rows(strata[originals], None, settings)[np.searchsorted(originals, firsts)]
    return split_rows(strata, firsts, settings)


def groups_joined_by_copies(firsts: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Each row's group, where groups that hold copies of the same text count as one."""
    from scipy import sparse

    _, first_of_group, group_numbers = np.unique(groups, return_index=True, return_inverse=True)
    rows = len(firsts)
    edges = (firsts, first_of_group[group_numbers])
    graph = sparse.coo_matrix((np.ones(rows), edges), shape=(rows, rows))
    _, components = sparse.csgraph.connected_components(graph, directed=False)
    return components[firsts]


def split_rows(strata: np.ndarray, groups: np.ndarray | None, settings: RunSettings) -> np.ndarray:
    """Each row's fold, so that each stratum is shared out evenly and a group stays together."""
    if groups is not None:
        return deal_groups(strata, groups, settings)
    if np.unique_counts(strata).counts.min() < settings.folds:  # Too few for StratifiedKFold.
        return deal_groups(strata, np.arange(len(strata)), settings)
    from sklearn.model_selection import StratifiedKFold

    folds = np.empty(len(strata), int)
    splitter = StratifiedKFold(settings.folds, shuffle=True, random_state=settings.fold_seed)
    for fold, (_, held_out) in enumerate(splitter.split(strata, strata)):
        folds[held_out] = fold
    return folds


def deal_groups(strata: np.ndarray, groups: np.ndarray, settings: RunSettings) -> np.ndarray:
    """Each row's fold. Largest first, a group goes to the fold that has the least of its strata."""
    _, group_numbers, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    if len(sizes) < settings.folds:
        raise InputError(
            f"Fewer rows or groups ({len(sizes)}) than folds ({settings.folds}). Lower the "
            "setting folds, or check train_rows, group_column and repeated texts."
        )
    by_group = strata[np.argsort(group_numbers, kind="stable")]
    strata_of_group = np.split(by_group, sizes.cumsum()[:-1])
    first_strata = np.array([own[0] for own in strata_of_group])
    noise = np.random.default_rng(settings.fold_seed).random(len(sizes))

    rarity = 1 / np.maximum(np.bincount(strata), 1)  # A row of a rare stratum counts for more.
    stratum_rows = np.zeros((len(rarity), settings.folds))
    fold_rows = np.zeros(settings.folds)
    fold_of_group = np.empty(len(sizes), int)
    for group in np.lexsort([noise, first_strata, -sizes]):
        own = strata_of_group[group]
        crowding = rarity[own] ** 2 @ stratum_rows[own]
        fold = np.lexsort([fold_rows, crowding])[0]  # Of equals, the smallest fold wins.
        fold_of_group[group] = fold
        np.add.at(stratum_rows[:, fold], own, 1)
        fold_rows[fold] += len(own)
    return fold_of_group[group_numbers]
