"""A look at a table's header and at some of its rows, which shows what each column holds."""

import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import islice
from pathlib import Path

import numpy as np

from quora_han.core.errors import InputError, brief_list, brief_repr
from quora_han.core.logs import log
from quora_han.core.settings import RunSettings
from quora_han.data.delimited import DelimitedTable
from quora_han.data.table_files import column_key, spelled_in
from quora_han.data.tables import LISTED_COLUMNS, open_table
from quora_han.tasks.label_cells import MAP_START
from quora_han.tasks.labels import NO_WORDS, YES_WORDS, label_key
from quora_han.tasks.numbers import holds_fractions, numbers_in

PREVIEW_ROWS = 2000  # A preview has this many first rows, and up to as many of the later ones.
FEW_VALUES = 30  # If a column has no more values than this, a preview shows every one.

LABEL_NAMES = ("label", "labels", "class", "category", "sentiment", "intent", "y")
TEXT_WORDS = "text|question|sentence|comment|review|tweet|message|content|title|body"
# A name that is common in a header and rare in a row: `label`, `comment_text` or `question1`.
USUAL_NAME = re.compile(
    rf"(?i)(\w*[_ ])?({'|'.join(LABEL_NAMES)}|target|(q?id)|index|({TEXT_WORDS})\d?)"
)
SPLIT_NAME = re.compile(r"(\w+_)?(split|k?fold)|partition|is_(train|valid|val|test)")
HELD_OUT_WORDS = "valid|validation|val|dev|devel|development|eval|evaluation|holdout"
SPLIT_VALUE = re.compile(rf"train|training|test|testing|{HELD_OUT_WORDS}")
NOT_A_WORD = re.compile(r"://|^(?=.*\d)[!-~]+$")  # A link, or ASCII with a digit, such as a hash.
NUMBER = re.compile(r"[-+]?\d+([.,]\d+)?")  # `3`, `-0.5` or `1,5`.


def telling_rows(rows: Iterator[Sequence[str]], first: list[Sequence[str]]) -> list[Sequence[str]]:
    """Of the rows after the `first`, an even spread, and each that shows a column's new value.

    So a table that is sorted by its label, or a label that is rare, looks as it does in the whole.
    """
    seen = {place: set(cells) for place, cells in enumerate(zip(*first, strict=True))}
    watched = [(place, values) for place, values in seen.items() if len(values) < FEW_VALUES]
    novel: list[Sequence[str]] = []
    spread: list[Sequence[str]] = []
    step = 1
    for number, row in enumerate(rows):
        if any(row[place] not in values for place, values in watched):
            novel.append(row)
            for place, values in watched:
                values.add(row[place])
            watched = [(place, values) for place, values in watched if len(values) < FEW_VALUES]
        elif number % step == 0:
            spread.append(row)
            if len(spread) > PREVIEW_ROWS:
                spread = spread[::2]
                step *= 2
    return novel + spread


class TablePreview:
    """A table's header and some of its rows, with the questions that inference asks of a column.

    The rows come from the `whole` file, or else only from its start, as a pipe's must.
    """

    def __init__(
        self, path: Path, likely_names: Sequence[str], settings: RunSettings, whole: bool = False
    ) -> None:
        self.path = path
        self.is_whole = whole
        self.table = open_table(path, likely_names, settings)
        self.names = [name.strip() for name in self.table.names if name.strip()]
        has_likely_name = any(name in self and not name.isdigit() for name in likely_names)
        if not settings.header:
            self.warn_of_header()
        elif settings.header == "auto" and not has_likely_name:
            self.check_header()

    def __contains__(self, name: str) -> bool:
        """Whether the table has this column, in any letter case or spacing."""
        return bool(self.spelled(name))

    @cached_property
    def values(self) -> dict[str, tuple[str, ...]]:
        """Each column's cells in the previewed rows. They are read only if something asks."""
        rows = (values for _, values in self.table.rows(list(range(len(self.table.names)))))
        kept = list(islice(rows, PREVIEW_ROWS))
        if self.is_whole:
            kept += telling_rows(rows, kept)
        return dict(zip(map(str.strip, self.table.names), zip(*kept, strict=True), strict=True))

    def spelled(self, name: str) -> str:
        """A column's name as the table spells it, or "" if there is no such column."""
        return spelled_in(self.names, name)

    def keys(self, name: str) -> set[str]:
        """The `label_key` of each of the column's values, but for the empty one."""
        return set(map(label_key, set(self.values[name]))) - {""}

    def listed_names(self) -> str:
        """The columns' names, for a message."""
        return brief_list([brief_repr(name) for name in self.names], LISTED_COLUMNS)

    def is_unique(self, name: str) -> bool:
        """Whether the column's cells are all filled and all different, as ids are."""
        cells = self.values[name]
        return len({cell.strip() for cell in cells} - {""}) == len(cells)

    def could_be_ids(self, name: str) -> bool:
        """Whether the column's cells all differ, and are not measurements with fractions."""
        return self.is_unique(name) and not holds_fractions(self.values[name])

    def is_numeric(self, name: str) -> bool:
        """Whether most of the column's filled cells are numbers. A few may say `NA`."""
        filled = [cell for cell in self.values[name] if cell.strip()]
        return 2 * int(np.isfinite(numbers_in(filled)).sum()) > len(filled)

    def is_yes_or_no(self, name: str) -> bool:
        """Whether the column's values are all spellings of yes or no, such as 1 or `false`."""
        keys = self.keys(name)
        return bool(keys) and keys <= YES_WORDS | NO_WORDS

    def could_be_labels(self, name: str) -> bool:
        """Whether the column is mostly filled, and varies.

        A column of yes or no need not vary, since a small table may lack a rare label.
        """
        cells = self.values[name]
        filled = [cell.strip() for cell in cells if cell.strip()]
        if 2 * len(filled) <= len(cells):
            return False
        return len(set(filled)) > 1 or self.is_yes_or_no(name)

    def is_split(self, name: str) -> bool:
        """Whether the column says which rows are for training and which are held out."""
        keys = self.keys(name)
        is_named_so = bool(SPLIT_NAME.fullmatch(column_key(name))) and len(keys) < FEW_VALUES
        return len(keys) > 1 and (is_named_so or all(map(SPLIT_VALUE.fullmatch, keys)))

    def has_phrases(self, name: str) -> bool:
        """Whether any of the column's cells has several words."""
        return any(" " in cell.strip() for cell in self.values[name])

    def text_score(self, name: str) -> float:
        """How much text the column holds: the letters in its average cell, less links and hashes.

        The score is lowered for cells that repeat, as labels do, and for single words, as names
        often are. A map holds labels, and no text.
        """
        cells = ["" if MAP_START.match(cell) else cell for cell in self.values[name]]
        words = (word for cell in cells for word in cell.split() if not NOT_A_WORD.search(word))
        mean_letters = sum(map(str.isalpha, "".join(words))) / len(cells)
        distinct_share = len(set(cells)) / len(cells)
        score = mean_letters * distinct_share**0.5
        return score if self.has_phrases(name) else score / 3

    def check_header(self) -> None:
        """Refuse a header that looks like a row, because that row would be lost without a sign."""
        if not isinstance(self.table, DelimitedTable):  # The other formats always name columns.
            return
        is_numbered_by_pandas = self.names == [str(number) for number in range(len(self.names))]
        if is_numbered_by_pandas or any(map(USUAL_NAME.fullmatch, self.names)):
            return
        if self.header_looks_like_a_row():
            raise InputError(
                f"{self.table.place}: {self.listed_names()} looks like a row, not a header. "
                f"To name the columns by position, pass {self.headerless_options()}. "
                "If it is a header, pass --set header=true."
            )

    def header_looks_like_a_row(self) -> bool:
        """Whether the names are like the cells below them: repeated there, numbers or sentences."""
        if any(name in map(str.strip, self.values[name]) for name in self.names):
            return True
        numeric = [name for name, cells in self.values.items() if all(map(NUMBER.fullmatch, cells))]
        if numeric:
            return all(map(NUMBER.fullmatch, numeric))
        sentence_words = 4 if len(self.names) > 1 else 2
        return any(len(name.split()) >= sentence_words for name in self.names)

    def headerless_options(self) -> str:
        """The options that read this table without a header, with its likeliest text and label."""
        numbers = {name.strip(): number for number, name in enumerate(self.table.names, 1)}
        text = max(self.names, key=self.text_score)
        options = f"--set header=false --set text_column={numbers[text]}"
        labels = [name for name in self.names if name != text and self.could_be_labels(name)]
        if labels:  # The one with the fewest distinct values, and of those the last.
            label = min(reversed(labels), key=lambda name: len(set(self.values[name])))
            options += f" --set label_column={numbers[label]}"
        return options

    def warn_of_header(self) -> None:
        """Warn if a file that is read without a header seems to start with one."""
        if not self.names or self.names[0] != "1":  # JSON Lines and Parquet keep their names.
            return
        first_row = [cells[0] for cells in self.values.values()]
        usual_names = [cell for cell in first_row if USUAL_NAME.fullmatch(cell)]
        if len(usual_names) >= min(2, len(first_row)):
            log.warning(f"{self.path}: its first row may be a header. If so, --set header=true")
