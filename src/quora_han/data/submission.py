"""Writes a submission in the form of a competition's sample.

The sample's rows are matched with the test rows by a key, and its columns with the run's classes
by name. Whatever is left over on either side is refused, or named in a warning.
"""

import re
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import numpy as np

from quora_han.core.errors import InputError, brief_list, brief_repr, counted
from quora_han.core.logs import log
from quora_han.core.settings import RunSettings, column_names
from quora_han.data.columns import ID_NAME
from quora_han.data.dataset import Table
from quora_han.data.preview import NUMBER
from quora_han.data.table_files import column_key
from quora_han.tasks.labels import is_fraction, label_key
from quora_han.tasks.task import Task

# A table as it was read: its header, and a column of cells for each name.
Sample = tuple[list[str], Sequence[Sequence[str]]]
# The places of the columns to fill in. Each has its class's number, or None for the only one.
AnswerColumns = dict[int, int | None]
# The places of the columns that say which row is which, and the test row for each sample row.
Join = tuple[list[int], np.ndarray]

# Where a class's name may begin after a prefix, as in class_3 or label3.
PREFIX_END = re.compile(r"[_:. -]|\D(?=\d)")


@dataclass
class SubmissionForm:
    """A sample submission, of which the header, the order and the spellings are kept."""

    header: list[str]
    columns: dict[int, Sequence[str]]  # By place. One that holds no answer is copied.
    rows: np.ndarray  # The test row for each of the sample's rows.
    answers: AnswerColumns
    shown: set[str]  # The values that the sample has where the answers go.
    is_by_id: bool = True  # Whether the sample has the run's ids.

    def __call__(
        self, task: Task, ids: list[str], probabilities: np.ndarray, decided: np.ndarray
    ) -> Table:
        """Fill in the form, from the test rows' probabilities and decisions."""
        probabilities = probabilities[self.rows]
        decided = decided[self.rows]
        columns: dict[int, Sequence[object]] = dict(self.columns)
        for place, number in self.answers.items():
            if number is None:
                columns[place] = task.answer_cells(probabilities, decided, self.shown)
            else:
                columns[place] = task.class_cells(probabilities, decided, self.shown, number)
        return [self.header[place] for place in columns], list(columns.values())


class SampleSubmission:
    """The sample submission at `path`, on its way to becoming a `SubmissionForm`."""

    def __init__(self, path: Path, sample: Sample, task: Task, settings: RunSettings) -> None:
        self.path = path
        self.task = task
        self.settings = settings
        self.header, self.columns = filled_columns(sample)
        self.keys = list(map(column_key, self.header))

    def form(
        self,
        test_ids: list[str],
        train_names: Iterable[str],
        test_names: Iterable[str],
        read_test: Callable[[], Sample],
    ) -> SubmissionForm | None:
        """The form that the sample shows, or None, with a warning, if it fits no answer.

        The names are those of each table's columns. `read_test` is called only if the sample does
        not have the run's ids.
        """
        in_test = set(map(column_key, test_names))
        by_id = self.join_by_id(test_ids, in_test)
        key_places, rows = by_id or self.join_without_ids(read_test())
        others = self.columns_beside(key_places)
        candidates = [place for place in others if self.keys[place] not in in_test] or others
        answers = self.answer_columns(candidates)
        if not answers:
            log.warning(
                f"{self.path} has columns that fit no answer ({self.listed(candidates)}), so the "
                "submission's header differs from it"
            )
            return None

        shown = self.values_in(answers)
        has_class_columns = None not in answers.values()
        self.task.review_sample(self.path, shown, has_class_columns)
        unanswered = [place for place in candidates if place not in answers]
        columns = self.accounted_for(answers, unanswered, set(map(column_key, train_names)))
        return SubmissionForm(self.header, columns, rows, answers, shown, by_id is not None)

    def form_of_run(self, test_ids: list[str], order: list[int]) -> SubmissionForm | None:
        """The form of a run's own submission, which was checked when that run wrote it.

        `order` is the run's `submission_order`. If it has neither that nor ids, rows keep theirs.
        """
        by_id = None if order else self.join_by_id(test_ids, set())
        key_places, rows = by_id or (self.own_id(), np.array(order or range(len(test_ids))))
        answers = self.answer_columns(self.columns_beside(key_places))
        if not answers:
            return None
        columns = dict(enumerate(self.columns))
        return SubmissionForm(self.header, columns, rows, answers, self.values_in(answers))

    def columns_beside(self, key_places: list[int]) -> list[int]:
        """The places of the other columns that have a name."""
        return [place for place, key in enumerate(self.keys) if key and place not in key_places]

    def values_in(self, places: Iterable[int]) -> set[str]:
        """The distinct values of these columns."""
        return {cell.strip() for place in places for cell in set(self.columns[place])}

    def listed(self, places: Iterable[int]) -> str:
        """Some columns' names, for a message."""
        return brief_list([brief_repr(self.header[place]) for place in places])

    # The rows

    def join_by_id(self, test_ids: list[str], in_test: set[str]) -> Join | None:
        """By the column with the id's name or values, or else by one that is not `in_test`."""
        if not self.settings.id_column:
            return None
        id_key = column_key(self.settings.id_column)
        if id_key in self.keys:
            place = self.keys.index(id_key)
            return [place], self.rows_by_key(place, test_ids)
        for place in self.named_first():
            if (rows := matching_rows(stripped(self.columns[place]), test_ids)) is not None:
                return [place], rows
        for place in self.own_id():
            if self.keys[place] not in in_test:
                return [place], self.rows_by_key(place, test_ids)
        return None

    def join_without_ids(self, test: Sample) -> Join:
        """By whatever else tells the rows apart, and by position only if nothing does."""
        test_header, test_columns = filled_columns(test)
        test_rows = len(test_columns[0])
        self.check_length(test_rows)
        namesakes = dict(zip(map(column_key, test_header), test_columns, strict=True))
        places = self.named_first()
        distinct = list(filter(self.could_be_key, places))

        # A column with the values of one of the test file's, whatever the two are called.
        for spelled, place in product((stripped, as_keys), distinct):
            for cells in (namesakes.get(self.keys[place], ()), *test_columns):
                rows = matching_rows(spelled(self.columns[place]), spelled(cells))
                if rows is not None:
                    return [place], rows

        # The columns that both files have, taken together.
        shared = [at for at in places if self.keys[at] in namesakes and not self.names_answer(at)]
        ours = list(zip(*(stripped(self.columns[place]) for place in shared), strict=True))
        theirs = zip(*(stripped(namesakes[self.keys[place]]) for place in shared), strict=True)
        if shared and (rows := matching_rows(ours, list(theirs))) is not None:
            return shared, rows

        # The test rows' numbers, counted from 0 or from 1.
        for place in distinct:
            for first in (0, 1):
                numbers = list(map(str, range(first, first + test_rows)))
                if (rows := matching_rows(stripped(self.columns[place]), numbers)) is not None:
                    return [place], rows

        if unmatched := shared or self.own_id():
            log.warning(
                f"{self.path}: nothing in the test file matches {self.listed(unmatched)}, so the "
                "rows are paired by position. Check that the two files have the same order"
            )
        return self.own_id(), np.arange(test_rows)

    def named_first(self) -> list[int]:
        """Every column's place. One without a name comes last, as it may only number the rows."""
        return sorted(range(len(self.header)), key=lambda place: not self.keys[place])

    def own_id(self) -> list[int]:
        """The place of the column that seems to be the sample's id, or nothing if none does.

        It is one that is named so, or else the first, unless that holds a placeholder.
        """
        if len(self.header) == 1:
            return []
        named = [place for place, name in enumerate(self.header) if ID_NAME.fullmatch(name)]
        for place in (*named, 0):
            cells = self.columns[place]
            if not self.names_answer(place) and (len(set(cells)) > 1 or len(cells) == 1):
                return [place]
        return []

    def could_be_key(self, place: int) -> bool:
        """Whether a column's cells all differ, and it is not where the answers go."""
        cells = self.columns[place]
        is_distinct = len(set(cells)) == len(cells)
        return is_distinct and len(self.header) > 1 and not self.names_answer(place)

    def names_answer(self, place: int) -> bool:
        """Whether a column is called as a class or a label column is."""
        names = (*self.task.classes, *column_names(self.settings.label_column))
        return class_key(self.header[place]) in map(class_key, names)

    def rows_by_key(self, place: int, test_ids: list[str]) -> np.ndarray:
        """The test row for each of the ids in this column, which must be the test file's."""
        ids = stripped(self.columns[place])
        row_of_id = {test_id: row for row, test_id in enumerate(test_ids)}
        if unmatched := row_of_id.keys() ^ ids:
            raise InputError(
                f"{self.path} and the test file differ in {counted(len(unmatched), 'id')}, such "
                f"as {min(unmatched)!r}. Their first ids are {ids[0]!r} and {test_ids[0]!r}. Spell "
                f"them alike, download both again, or remove {self.path.name}. If another file is "
                "the sample, name it in the setting sample_file."
            )
        self.check_length(len(test_ids))
        return np.array([row_of_id[sample_id] for sample_id in ids])

    def check_length(self, test_rows: int) -> None:
        """Refuse a sample with more or fewer rows than the test file."""
        if len(self.columns[0]) != test_rows:
            raise InputError(
                f"{self.path} has {counted(len(self.columns[0]), 'row')}, and the test file "
                f"{test_rows:,}. Download both again, or remove {self.path.name}. If another file "
                "is the sample, name it in the setting sample_file."
            )

    # The columns

    def answer_columns(self, candidates: list[int]) -> AnswerColumns:
        """Which to fill in: the only one, those that each name a class, or the label's own."""
        numbers = {class_key(name): number for number, name in enumerate(self.task.classes)}
        answers: AnswerColumns = {}
        for place in candidates:
            name = self.header[place]
            endings = [name, *(name[prefix.end() :] for prefix in PREFIX_END.finditer(name))]
            if found := [key for key in map(class_key, endings) if key in numbers]:
                answers[place] = numbers[found[0]]
        if len(candidates) == 1:
            if self.asks_for_one_class(answers) or not self.task.fits_one_column:
                return answers
            return {candidates[0]: None}
        if len(answers) > 1 and len(set(answers.values())) == len(answers):
            return answers
        if not self.task.fits_one_column:
            return {}
        label = column_key(str(self.settings.label_column))
        return {self.keys.index(label): None} if label in self.keys else {}

    def asks_for_one_class(self, answers: AnswerColumns) -> bool:
        """Whether a lone column is about one of two classes, as `spam` is if it holds numbers."""
        is_named = bool(answers) and len(self.task.classes) == 2
        classes = set(map(class_key, self.task.classes))
        return is_named and classes.isdisjoint(map(class_key, self.values_in(answers)))

    def accounted_for(
        self, answers: AnswerColumns, unanswered: list[int], in_training: set[str]
    ) -> dict[int, Sequence[str]]:
        """The columns to write, by place. No placeholder of the sample's passes for an answer.

        `in_training` holds the keys of the training table's columns.
        """
        others = [
            at for at in answers if self.keys[at] in in_training and not self.names_answer(at)
        ]
        if others and None in answers.values():
            log.warning(
                f"{self.path} asks for {self.listed(others)}, which the training table has too, "
                "but this run learns another column. Its answers go there; check --label"
            )
        columns = dict(enumerate(self.columns))
        placeholders = [
            place
            for place in unanswered
            if self.keys[place] in in_training or all(map(is_placeholder, set(columns[place])))
        ]
        if copied := [place for place in unanswered if place not in placeholders]:
            log.warning(f"{self.path}: the submission repeats its cells in {self.listed(copied)}")

        unseen_classes = []
        if len(answers) > 1 or not self.task.fits_one_column:
            unseen_classes = [at for at in placeholders if self.keys[at] not in in_training]
            self.check_classes(answers, unseen_classes)
        for place in unseen_classes:
            columns[place] = ["0"] * len(columns[place])
        if untrained := [place for place in placeholders if place not in unseen_classes]:
            log.warning(
                f"{self.path} also asks for {self.listed(untrained)}, which this run does not "
                "predict. The submission leaves them out, so it is not complete"
            )
        return {place: cells for place, cells in columns.items() if place not in untrained}

    def check_classes(self, answers: AnswerColumns, unseen: list[int]) -> None:
        """Name the classes without a column, and the `unseen` columns without a class."""
        classes = enumerate(self.task.classes)
        lacking = [brief_repr(name) for number, name in classes if number not in answers.values()]
        if lacking and unseen:
            raise InputError(
                f"{self.path}: the class {brief_list(lacking)} has no column, and the column "
                f"{self.listed(unseen)} has no class, so the two files may name the classes "
                "differently. Rename the training table's classes as the sample does."
            )
        if lacking:
            log.warning(f"{self.path} has no column for {brief_list(lacking)}, so that is left out")
        if unseen:
            log.warning(
                f"{self.path} has a column for {self.listed(unseen)}, which no training row has. "
                "The submission holds 0 there"
            )


def filled_columns(sample: Sample) -> tuple[list[str], list[Sequence[str]]]:
    """The table without the nameless, empty columns that a spreadsheet leaves behind."""
    header, columns = [], []
    for name, cells in zip(*sample, strict=True):
        if name or any(cells):
            header.append(name.strip())
            columns.append(cells)
    return header, columns


def class_key(name: str) -> str:
    """The form in which a column's name is compared with a class's."""
    return column_key(label_key(name))


def is_placeholder(cell: str) -> bool:
    """Whether a cell is a number or empty, as a placeholder for an answer is."""
    return not cell.strip() or bool(NUMBER.fullmatch(cell.strip()) or is_fraction(cell))


def stripped(cells: Iterable[str]) -> list[str]:
    """The cells, without the spaces around them."""
    return [cell.strip() for cell in cells]


def as_keys(cells: Iterable[str]) -> list[str]:
    """The cells in a form in which `10`, `010` and `10.0` are the same."""
    return list(map(label_key, cells))


def matching_rows(ours: Sequence[object], theirs: Sequence[object]) -> np.ndarray | None:
    """For each of our keys, the row of theirs that has it, or None unless all rows pair up.

    Rows with equal keys are paired in their order.
    """
    if len(ours) != len(theirs) or set(ours) != set(theirs):
        return None
    rows_with: defaultdict[object, deque[int]] = defaultdict(deque)
    for row, key in enumerate(theirs):
        rows_with[key].append(row)
    rows = [rows_with[key].popleft() for key in ours if rows_with[key]]
    return np.array(rows) if len(rows) == len(ours) else None
