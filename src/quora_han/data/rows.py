"""What a model is given about each row: a text, perhaps a second one, and perhaps side columns."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, Self, TypeAlias, TypeVar
from zlib import crc32

import numpy as np

from quora_han.core.errors import InputError, brief_list
from quora_han.core.settings import RunSettings, text_columns
from quora_han.data.table_files import column_key

Item = TypeVar("Item")
# What a program may pass: strings, pairs as tuples, dicts of cells by column, or a DataFrame.
GivenRows: TypeAlias = "Rows | Iterable[Any]"

MAX_TEXT_CHARS = 1_000_000  # A longer text is refused.
CHUNK_CHARS = 8_000_000  # The size at which a chunk of rows is full.
CELL_CHARS = 20  # Added to each cell's size, so that empty ones fill a chunk too.
TEXT_JOINER = "\n\n"  # Between the texts of several columns.


@dataclass(frozen=True)
class Rows:
    """Some rows, by column. A side column's cells are text, as a file spells them."""

    texts: list[str]
    second_texts: list[str] | None = None  # Each is compared with its row's first.
    side: dict[str, list[str]] = field(default_factory=dict)

    @classmethod
    def of(cls, settings: RunSettings, texts: list[str], columns: Sequence[list[str]]) -> Self:
        """From the first texts, and then the columns of any second texts and any side cells."""
        second_texts = columns[0] if settings.pair_columns else None
        side = columns[1:] if settings.pair_columns else columns
        return cls(texts, second_texts, dict(zip(settings.feature_columns, side, strict=True)))

    @classmethod
    def blank(cls, settings: RunSettings, count: int = 1, text: str = "") -> Self:
        """So many rows of the form that the settings describe, with `text` in every cell."""
        return cls.of(settings, [text] * count, [[text] * count] * other_cells(settings))

    def __len__(self) -> int:
        return len(self.texts)

    def __add__(self, other: "Rows") -> "Rows":
        """These rows, and then the others, which have the same columns."""
        pairs = zip(self.columns(), other.columns(), strict=True)
        return self.with_columns([ours + theirs for ours, theirs in pairs])

    def columns(self) -> list[list[str]]:
        """The first texts, any second texts, and any side columns."""
        return [*self.text_columns(), *self.side.values()]

    def with_columns(self, columns: list[list[str]]) -> "Rows":
        """Rows of the same form, with these in place of `columns()`."""
        second_texts = None if self.second_texts is None else columns[1]
        side = dict(zip(self.side, columns[self.texts_per_row :], strict=True))
        return Rows(columns[0], second_texts, side)

    def take(self, rows: np.ndarray | Sequence[int]) -> "Rows":
        """The rows with these numbers, in that order."""
        numbers = np.asarray(rows).tolist()
        return self.with_columns([[cells[row] for row in numbers] for cells in self.columns()])

    def part(self, rows: slice) -> "Rows":
        """A slice of the rows."""
        return self.with_columns([cells[rows] for cells in self.columns()])

    def text_columns(self) -> list[list[str]]:
        """The first texts, and any second ones."""
        return [self.texts] if self.second_texts is None else [self.texts, self.second_texts]

    @property
    def texts_per_row(self) -> int:
        """1, or 2 for pairs."""
        return len(self.text_columns())

    def every_text(self) -> list[str]:
        """All the texts, row by row. `text_numbers` finds a row's among them."""
        if self.second_texts is None:
            return self.texts
        return list(chain.from_iterable(zip(self.texts, self.second_texts, strict=True)))

    def whole_texts(self) -> list[str]:
        """Each row's text for a reader. A pair's two are joined."""
        if self.second_texts is None:
            return self.texts
        return list(map(TEXT_JOINER.join, zip(self.texts, self.second_texts, strict=True)))

    def copy_keys(self) -> list[str]:
        """One key for all copies of a row's text, whatever their letter case, spacing and order."""
        keys = [["".join(text.casefold().split()) for text in own] for own in self.text_columns()]
        if self.second_texts is None:
            return keys[0]
        return [" ".join(sorted(pair)).strip() for pair in zip(*keys, strict=True)]

    def chunks(self, max_chars: int | None = None) -> Iterator["Rows"]:
        """The rows in order, in parts that `sized_chunks` cuts."""
        start = 0
        for chunk in sized_chunks(zip(*self.columns(), strict=True), cells_size, max_chars):
            yield self.part(slice(start, start + len(chunk)))
            start += len(chunk)


def copy_hashes(keys: Iterable[str]) -> np.ndarray:
    """A CRC-32 of each of some `Rows.copy_keys`, by which a model knows a text that it trained on.

    Apostrophes are left out, since a table that we write for a spreadsheet may gain some.
    """
    hashes = (crc32(key.replace("'", "").encode(errors="replace")) for key in keys)
    return np.fromiter(hashes, np.uint32)


def text_numbers(rows: np.ndarray, texts_per_row: int) -> np.ndarray:
    """Where these rows' texts are in `Rows.every_text`, as (len(rows) * texts_per_row,)."""
    return (texts_per_row * rows[:, None] + np.arange(texts_per_row)).ravel()


def other_cells(settings: RunSettings) -> int:
    """How many cells a row has beside its first text."""
    return len(settings.pair_columns[1:]) + len(settings.feature_columns)


def cells_size(cells: Sequence[str]) -> int:
    """The size of a row's cells, for `sized_chunks`."""
    return sum(map(len, cells)) + CELL_CHARS * (len(cells) - 1)


def sized_chunks(
    items: Iterable[Item], chars: Callable[[Item], int], max_chars: int | None = None
) -> Iterator[list[Item]]:
    """The items in order, in chunks. `chars` gives an item's size.

    A chunk ends with the item that takes it to `max_chars`, which is CHUNK_CHARS by default.
    """
    max_chars = max_chars or CHUNK_CHARS
    chunk: list[Item] = []
    size = 0
    for item in items:
        chunk.append(item)
        size += chars(item) + CELL_CHARS
        if size >= max_chars:
            yield chunk
            chunk = []
            size = 0
    if chunk:
        yield chunk


# Rows from a user's program


def checked_rows(given: GivenRows, settings: RunSettings) -> Rows:
    """What a program passed, as the rows of a model with these settings."""
    if isinstance(given, Rows):
        return given
    if not other_cells(settings):
        return Rows(checked_texts(given))

    text_names = text_columns(settings)
    names = [*text_names, *settings.feature_columns]
    columns = frame_columns(given, names) if hasattr(given, "columns") else None
    cells = [list(map(as_cell, column)) for column in columns or record_columns(given, settings)]
    texts, side = cells[: len(text_names)], cells[len(text_names) :]
    if not settings.pair_columns:
        texts = [[joined_text(parts) for parts in zip(*texts, strict=True)]]
    first, *second = map(checked_texts, texts)
    return Rows.of(settings, first, [*second, *side])


def frame_columns(frame: Any, names: list[str]) -> list[list[Any]]:
    """These columns of a DataFrame."""
    own_names = matched_names(frame.columns, names, "The DataFrame")
    if len(frame[list(set(own_names))].columns) > len(set(own_names)):
        raise InputError("The DataFrame has two columns of the same name. Rename one.")
    return [list(frame[name]) for name in own_names]


def record_columns(records: Any, settings: RunSettings) -> list[list[Any]]:
    """The model's columns, from a dict for each row, or for a lone pair a tuple."""
    names = [*text_columns(settings), *settings.feature_columns]
    takes_tuples = not settings.feature_columns
    forms = "a DataFrame, or a list of dicts" + (" or of tuples" if takes_tuples else "")
    advice = f"This model reads the columns {brief_list(names)}. Pass {forms}"
    if isinstance(records, str | bytes | Mapping) or not np.iterable(records):
        raise InputError(f"{advice}, not {records!r:.40}.")
    columns: list[list[Any]] = [[] for _ in names]
    for number, record in enumerate(records):
        if isinstance(record, Mapping):
            cells = [record[name] for name in matched_names(record, names, f"Row {number}")]
        elif takes_tuples and isinstance(record, tuple | list | np.ndarray) and len(record) == 2:
            cells = list(record)
        else:
            raise InputError(f"Row {number} is {record!r:.40}. {advice}.")
        for column, cell in zip(columns, cells, strict=True):
            column.append(cell)
    return columns


def matched_names(present: Iterable[Any], names: list[str], owner: str) -> list[Any]:
    """Each of `names` as it is spelled among those `present`, which must have them all."""
    exact = {str(name): name for name in present}
    alike = {column_key(spelling): name for spelling, name in exact.items()}
    if missing := [repr(name) for name in names if column_key(name) not in alike]:
        raise InputError(
            f"{owner} lacks {brief_list(missing)}, which the model's settings name. Add it, with "
            "None for a missing value."
        )
    return [exact.get(name, alike[column_key(name)]) for name in names]


def as_cell(value: Any) -> str:
    """A value as a file would spell it. A missing one is empty."""
    if isinstance(value, str):
        return value
    if np.iterable(value):
        raise InputError(f"A cell holds {value!r:.40}, where one text or number is needed.")
    spelling = str(value)
    return "" if spelling in ("None", "nan", "<NA>", "NaT") else spelling


def joined_text(parts: Iterable[str]) -> str:
    """One text from the cells of several columns."""
    return TEXT_JOINER.join(filter(None, parts))


def checked_texts(texts: Any) -> list[str]:
    """The texts as a list, after checking that each is a string and is not too long."""
    # A string, a dict or a DataFrame would iterate without complaint, over letters or names.
    if isinstance(texts, str | bytes) or hasattr(texts, "columns"):
        raise InputError("Pass a list or a column of strings, not one string or a whole table.")
    if isinstance(texts, Mapping) or not np.iterable(texts):
        raise InputError(
            f"Pass a list or a column of strings, not {texts!r:.40}. Of a dict, pass its values."
        )
    texts = list(texts)
    for index, text in enumerate(texts):
        if not isinstance(text, str):
            raise InputError(
                f"Text {index} is {text!r:.40}, not a string. Use '' for a missing one."
            )
        if len(text) > MAX_TEXT_CHARS:
            raise InputError(f"Text {index} has over {MAX_TEXT_CHARS:,} characters. Shorten it.")
    return texts
