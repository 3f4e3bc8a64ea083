"""Opens a table file of any format, and reads its columns by name.

CSV and TSV files are left to `delimited.py`. JSON Lines and Parquet are read here. Their cells
have types, and each is turned into the text that a CSV file would hold, so that later code sees
strings whatever the format.
"""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import Any

from quora_han.core.errors import InputError, brief_repr
from quora_han.core.settings import RunSettings
from quora_han.data.delimited import DelimitedTable
from quora_han.data.streams import is_zip_name, open_input_bytes, zip_members
from quora_han.data.table_files import (
    BYTE_ORDER_MARK,
    UNDECODED_BYTE,
    NumberedRows,
    OpenTable,
    TableFile,
    column_key,
    no_rows,
    wrong_encoding,
)

Record = dict[str, Any]  # One row's values, by the names of their columns.
# Each is a setting or option, and a column that it names: ("label_column", "target").
WantedColumns = Sequence[tuple[str, str]]

NAMING_RECORDS = 2000  # JSON Lines has no header, so its columns are the keys of this many rows.
PARQUET_BATCH_ROWS = 1024  # How many rows become Python objects at a time.
LISTED_COLUMNS = 12  # The most column names that a message lists.
LISTED_MEMBERS = 10  # The most files of a zip that a message lists.


def cell_text(value: Any, key: str, place: str, encoding: str) -> str:
    """A typed cell as text. A missing value is empty, and a list of labels is joined by `|`.

    `key` is the setting that names the cell's column. It is empty in a preview, which refuses
    no cell, since it also reads the columns that nobody will use.
    """
    if isinstance(value, str):
        # JSON can spell half of an emoji, which could not be written to any file again.
        return value if value.isascii() else UNDECODED_BYTE.sub("\ufffd", value)
    if isinstance(value, bytes):
        try:
            return value.decode(encoding, "strict" if key else "ignore")
        except UnicodeError:
            raise wrong_encoding(place, encoding) from None
    if isinstance(value, list | tuple | dict):
        return nested_cell_text(value, key, place, encoding)
    is_missing = value is None or value != value  # Only NaN differs from itself.
    return "" if is_missing else str(value)


def nested_cell_text(value: Any, key: str, place: str, encoding: str) -> str:
    """`cell_text` for a list, tuple or dict. Only a list of distinct labels has a meaning."""
    if isinstance(value, list) and key in ("", "label_column"):
        item_key = "item" if key else ""  # Under this key, a list within the list is refused.
        labels = [cell_text(item, item_key, place, encoding) for item in value]
        if len(set(labels)) == len(labels):  # Repeats suggest flags, as in [0, 1, 0], not labels.
            return "|".join(labels)
    if not key:
        return ""
    wanted = "one label, or a list of distinct ones" if key == "label_column" else "one value"
    raise InputError(
        f"{place}: a cell holds {brief_repr(str(value))}, where {wanted} is needed. "
        "Give each value a column of its own, or join a text's parts."
    )


class RecordTable(ABC):
    """An `OpenTable` whose rows are records of typed values."""

    unit = "line"  # What a message calls the place of a record.
    remedy = ""
    names: list[str]

    def __init__(self, file: TableFile) -> None:
        self.file = file
        self.place = f"{file}, {self.unit} 1"

    @abstractmethod
    def records(self, names: list[str]) -> Iterator[tuple[int, Record]]:
        """Each record with its number, counted from 1. Columns not in `names` may be left out."""

    def rows(self, positions: list[int], keys: Sequence[str] = ()) -> NumberedRows:
        """Each row's values in the columns at `positions`, as `cell_text` gives them."""
        names = [self.names[position] for position in positions]
        columns = list(zip(names, keys or [""] * len(names), strict=True))
        label = f"{self.file}, {self.unit}"
        encoding = self.file.encoding
        is_empty = True
        for number, record in self.records(names):
            is_empty = False
            place = f"{label} {number}"
            values = [cell_text(record.get(name), key, place, encoding) for name, key in columns]
            yield number, values
        if is_empty:
            raise no_rows(self.place, "no rows")


def record_of(pairs: list[tuple[str, Any]]) -> Record:
    """A JSON object as a dict. A repeated key is refused, since one value would be lost."""
    record = dict(pairs)
    if len(record) < len(pairs):
        raise ValueError("a key is given twice")
    return record


class JsonLines(RecordTable):
    """A file with one JSON object on each line."""

    # Numbers stay as they were written, so that a long id is never rounded.
    decoder = json.JSONDecoder(
        parse_float=str, parse_int=str, strict=False, object_pairs_hook=record_of
    )

    def __init__(self, file: TableFile) -> None:
        super().__init__(file)
        first_records = islice(self.records([]), NAMING_RECORDS)
        self.names = list(dict.fromkeys(name for _, record in first_records for name in record))
        if not self.names:
            raise no_rows(self.place, "no rows")

    def records(self, names: list[str]) -> Iterator[tuple[int, Record]]:
        """Each line's whole object, with the line's number. Blank lines are skipped."""
        for number, line in enumerate(self.file.lines(), 1):
            line = line.removeprefix(BYTE_ORDER_MARK).strip()  # Joined files repeat the mark.
            if not line:
                continue
            try:
                if not line.startswith("{"):
                    raise ValueError(f"it starts with {brief_repr(line[:20])}")
                record = self.decoder.decode(line)
            except (ValueError, RecursionError) as error:
                cause = error.msg if isinstance(error, json.JSONDecodeError) else error
                raise InputError(
                    f"{self.file}, line {number}: not one JSON object ({cause}). JSON Lines has a "
                    "whole object on each line, as pandas writes with "
                    "to_json(orient='records', lines=True)."
                ) from None
            yield number, record


class Parquet(RecordTable):
    """A Parquet file, without the column in which pandas saves an unnamed index."""

    unit = "row"

    def __init__(self, file: TableFile) -> None:
        super().__init__(file)
        with self.opened() as parquet:
            names = parquet.schema_arrow.names
        self.names = [name for name in names if not name.startswith("__index_")]

    @contextmanager
    def opened(self) -> Iterator[Any]:
        """Yield pyarrow's reader. Damage that it finds inside the block becomes an InputError."""
        from pyarrow import ArrowException, parquet  # An exported model runs without pyarrow.

        with open_input_bytes(self.file.path, self.file.member, {}) as stream:
            try:
                yield parquet.ParquetFile(stream, page_checksum_verification=True)
            except InputError:  # It is a ValueError too, and already says what is wrong.
                raise
            except (ArrowException, OSError, OverflowError, ValueError) as error:
                raise InputError(
                    f"{self.file}: cut off, damaged, or not Parquet ({str(error).strip():.150}). "
                    "Download it again, or give it the suffix of its format."
                ) from None

    def records(self, names: list[str]) -> Iterator[tuple[int, Record]]:
        """Each row with its number. Only the columns in `names` are read from the file."""
        with self.opened() as parquet:
            columns = list(dict.fromkeys(names))
            batches = parquet.iter_batches(PARQUET_BATCH_ROWS, columns=columns, use_threads=False)
            yield from enumerate((row for batch in batches for row in batch.to_pylist()), 1)


# A file with any other suffix is read as CSV or TSV.
RECORD_FORMATS: dict[str, Callable[[TableFile], OpenTable]] = {
    ".jsonl": JsonLines,
    ".ndjson": JsonLines,
    ".json": JsonLines,
    ".parquet": Parquet,
    ".pq": Parquet,
}


def read_table(path: Path, wanted: WantedColumns, settings: RunSettings) -> NumberedRows:
    """Each row's line, and its values in the wanted columns, which must all be there."""
    keys, names = zip(*wanted, strict=True)
    table = open_table(path, names, settings)
    check_columns(table, wanted)
    return table.rows([column_position(table, name) for name in names], keys)


def open_table(path: Path, likely_names: Iterable[str], settings: RunSettings) -> OpenTable:
    """Open a table by its suffix. `likely_names` tell a header from any lines above it."""
    file = TableFile(path, table_member(path), settings.encoding)
    if file.suffix in RECORD_FORMATS:
        return RECORD_FORMATS[file.suffix](file)
    return DelimitedTable(file, likely_names, settings)


def read_columns(table: OpenTable, max_rows: int | None = None) -> list[tuple[str, ...]]:
    """The values of every column, in the order of `table.names`, for the first rows or for all."""
    every_column = list(range(len(table.names)))
    rows = [values for _, values in islice(table.rows(every_column), max_rows)]
    return list(zip(*rows, strict=True))


def table_member(path: Path) -> str | None:
    """Which member to read if `path` is a zip: its only file or table, or the one named like it."""
    if not is_zip_name(path):
        return None
    members = list(zip_members(path))
    tables = [name for name in members if name.lower().endswith((".csv", ".tsv"))]
    if not tables:
        tables = [name for name in members if name.lower().endswith(tuple(RECORD_FORMATS))]
    stem = path.name.lower().partition(".")[0]
    namesakes = [name for name in tables if PurePosixPath(name).stem.lower() == stem]
    for candidates in (members, tables, namesakes):
        if len(candidates) == 1:
            return candidates[0]
    listed = ", ".join(map(brief_repr, members[:LISTED_MEMBERS])) or "nothing"
    raise InputError(f"{path}: expected one table in the zip, found {listed}. Unpack it first.")


def line_word(path: Path) -> str:
    """What a message calls a place in this file: a `line`, or in Parquet a `row`."""
    is_parquet = RECORD_FORMATS.get(path.suffix.lower()) is Parquet
    return Parquet.unit if is_parquet else RecordTable.unit


def check_columns(table: OpenTable, wanted: WantedColumns) -> None:
    """Raise an InputError that names the missing columns, and the settings that ask for them."""
    present = set(map(column_key, table.names))
    missing = {key: name for key, name in wanted if column_key(name) not in present}
    if not missing:
        return
    sources = [key if key.startswith("--") else f"the setting {key}" for key in missing]
    remedy = f"Correct the header, or name the right column in {' and '.join(sources)}."
    if "id_column" in missing:
        remedy += ' An empty id_column (--set id_column="") numbers the rows from 0.'
    may_lack_header = len(missing) == len(wanted) or any(map(str.isdigit, missing.values()))
    if may_lack_header:
        remedy += table.remedy
    raise InputError(
        f"{table.place}: no column {' or '.join(map(repr, missing.values()))} among "
        f"{', '.join(map(brief_repr, table.names[:LISTED_COLUMNS]))}. {remedy}"
    )


def column_position(table: OpenTable, name: str) -> int:
    """The position of a column that the table has. The exact spelling beats a similar one."""
    key = column_key(name)
    similar = [position for position, own in enumerate(table.names) if column_key(own) == key]
    exact = [position for position in similar if table.names[position].strip() == name]
    positions = exact or similar
    if len(positions) > 1:
        raise InputError(
            f"{table.place}: {len(positions)} columns are called {name!r}. Rename all but one."
        )
    return positions[0]
