"""Tables whose cells have types: JSON Lines and Parquet. Each cell reads as a CSV's would.

Named columns of a table file of any kind, each row with the line on which it starts.
"""

import json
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
    UNDECODED_BYTE,
    NumberedRows,
    OpenTable,
    TableFile,
    column_key,
    no_rows,
    wrong_encoding,
)

NAMING_RECORDS = 2000
PARQUET_BATCH_ROWS = 1024


def cell_text(value: Any, key: str, place: str, encoding: str) -> str:
    """`key` is the setting that names the cell's column, if any does."""
    if isinstance(value, str):  # JSON can spell half an emoji, which no file could then hold.
        return value if value.isascii() else UNDECODED_BYTE.sub("\ufffd", value)
    if isinstance(value, bytes):
        try:
            return value.decode(encoding) if key else value.decode(encoding, "ignore")
        except UnicodeError:
            raise wrong_encoding(place, encoding) from None
    if not isinstance(value, list | tuple | dict):
        return "" if value is None or value != value else str(value)
    if isinstance(value, list) and key in ("", "label_column"):
        labels = [cell_text(item, key and "item", place, encoding) for item in value]
        if len(set(labels)) == len(labels):  # A list of 0 and 1 for each label has repeats.
            return "|".join(labels)
    if key:
        wanted = "one label, or a list of distinct ones" if key == "label_column" else "one value"
        raise InputError(
            f"{place}: a cell holds {brief_repr(str(value))}, where {wanted} is needed. "
            "Give each value a column of its own, or join a text's parts."
        )
    return ""


class RecordTable:
    """A record is one row's values, by their columns' names."""

    remedy, unit = "", "line"
    names: list[str]

    def __init__(self, file: TableFile) -> None:
        self.file, self.place = file, f"{file}, {self.unit} 1"

    def records(self, names: list[str]) -> Iterator[tuple[int, dict]]:
        raise NotImplementedError

    def rows(self, positions: list[int], keys: Sequence[str] = ()) -> NumberedRows:
        names, number, label = [self.names[at] for at in positions], 0, f"{self.file}, {self.unit}"
        columns = list(zip(names, keys or [""] * len(names), strict=True))
        for number, record in self.records(names):
            place, encoding = f"{label} {number}", self.file.encoding
            yield number, [cell_text(record.get(n), key, place, encoding) for n, key in columns]
        if not number:
            raise no_rows(self.place, "no rows")


def without_doubled_keys(pairs: list[tuple[str, Any]]) -> dict:
    if len(record := dict(pairs)) < len(pairs):
        raise ValueError("a key is given twice")
    return record


class JsonLines(RecordTable):
    # Numbers stay as written. pandas would round long ids, and turn others into dates.
    decoder = json.JSONDecoder(
        parse_float=str, parse_int=str, strict=False, object_pairs_hook=without_doubled_keys
    )

    def __init__(self, file: TableFile) -> None:
        super().__init__(file)
        first = islice(self.records([]), NAMING_RECORDS)
        self.names = list(dict.fromkeys(name for _, record in first for name in record))
        if not self.names:
            raise no_rows(self.place, "no rows")

    def records(self, names: list[str]) -> Iterator[tuple[int, dict]]:
        for number, line in enumerate(self.file.lines(), 1):
            if not (line := line.removeprefix("\ufeff").strip()):
                continue
            try:
                if not line.startswith("{"):
                    raise ValueError(f"it starts with {brief_repr(line[:20])}")
                yield number, self.decoder.decode(line)
            except (ValueError, RecursionError) as error:
                raise InputError(
                    f"{self.file}, line {number}: not one JSON object "
                    f"({getattr(error, 'msg', error)}). JSON Lines has a whole object on each "
                    "line, as pandas writes with to_json(orient='records', lines=True)."
                ) from None


class Parquet(RecordTable):
    unit = "row"

    def __init__(self, file: TableFile) -> None:
        super().__init__(file)
        with self.opened() as parquet:
            self.names = [n for n in parquet.schema_arrow.names if not n.startswith("__index_")]

    @contextmanager
    def opened(self) -> Iterator[Any]:
        from pyarrow import ArrowException, parquet

        with open_input_bytes(self.file.path, self.file.member, {}) as stream:
            try:
                yield parquet.ParquetFile(stream, page_checksum_verification=True)
            except (ArrowException, OSError, OverflowError, ValueError) as error:
                if isinstance(error, InputError):
                    raise
                raise InputError(
                    f"{self.file}: cut off, damaged, or not Parquet ({str(error).strip():.150}). "
                    "Download it again, or give it the suffix of its format."
                ) from None

    def records(self, names: list[str]) -> Iterator[tuple[int, dict]]:
        with self.opened() as parquet:
            columns = list(dict.fromkeys(names))
            batches = parquet.iter_batches(PARQUET_BATCH_ROWS, columns=columns, use_threads=False)
            yield from enumerate((row for batch in batches for row in batch.to_pylist()), 1)


Wanted = Sequence[tuple[str, str]]  # Each is a setting, and a column that it names.
RECORD_FORMATS: dict[str, Callable[[TableFile], OpenTable]] = {
    ".jsonl": JsonLines,
    ".ndjson": JsonLines,
    ".json": JsonLines,
    ".parquet": Parquet,
    ".pq": Parquet,
}


def table_member(path: Path) -> str | None:
    """Which member to read when `path` is a zip: its only table, or the one named like it."""
    if not is_zip_name(path):
        return None
    members = list(zip_members(path))
    tables = [name for name in members if name.lower().endswith((".csv", ".tsv"))]
    tables = tables or [name for name in members if name.lower().endswith(tuple(RECORD_FORMATS))]
    stem = path.name.lower().partition(".")[0]
    namesakes = [name for name in tables if PurePosixPath(name).stem.lower() == stem]
    for candidates in (members, tables, namesakes):
        if len(candidates) == 1:
            return candidates[0]
    listed = ", ".join(map(brief_repr, members[:10])) or "nothing"
    raise InputError(f"{path}: expected one table in the zip, found {listed}. Unpack it first.")


def open_table(path: Path, likely: Iterable[str], settings: RunSettings) -> OpenTable:
    """`likely` names tell a header from the lines above it."""
    file = TableFile(path, table_member(path), settings.encoding)
    if file.suffix in RECORD_FORMATS:
        return RECORD_FORMATS[file.suffix](file)
    return DelimitedTable(file, likely, settings)


def line_word(path: Path) -> str:
    return Parquet.unit if RECORD_FORMATS.get(path.suffix.lower()) is Parquet else "line"


def check_columns(table: OpenTable, wanted: Wanted) -> None:
    present = set(map(column_key, table.names))
    if not (missing := {key: name for key, name in wanted if column_key(name) not in present}):
        return
    places = (key if key.startswith("--") else f"the setting {key}" for key in missing)
    remedy = f"Correct the header, or name the right column in {' and '.join(places)}."
    if "id_column" in missing:
        remedy += ' An empty id_column (--set id_column="") numbers the rows from 0.'
    raise InputError(
        f"{table.place}: no column {' or '.join(map(repr, missing.values()))} among "
        f"{', '.join(map(brief_repr, table.names[:12]))}. {remedy}"
        + table.remedy
        * (len(missing) == len(wanted) or any(map(str.isdigit, missing.values())))
    )


def column_position(table: OpenTable, name: str) -> int:
    places = [at for at, found in enumerate(table.names) if column_key(found) == column_key(name)]
    places = [at for at in places if table.names[at].strip() == name] or places
    if len(places) > 1:
        raise InputError(
            f"{table.place}: {len(places)} columns are called {name!r}. Rename all but one."
        )
    return places[0]


def read_table(path: Path, wanted: Wanted, settings: RunSettings) -> NumberedRows:
    keys, names = zip(*wanted, strict=True)
    table = open_table(path, names, settings)
    check_columns(table, wanted)
    return table.rows([column_position(table, name) for name in names], keys)


def read_columns(table: OpenTable, most: int | None = None) -> list[tuple]:
    """Every column's first values."""
    rows = islice(table.rows(list(range(len(table.names)))), most)
    return list(zip(*(values for _, values in rows), strict=True))
