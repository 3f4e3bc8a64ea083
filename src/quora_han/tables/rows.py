"""Named columns of a table file of any kind, each row with the line on which it starts."""

from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from pathlib import Path, PurePosixPath

from quora_han.base.errors import InputError
from quora_han.base.messages import brief_repr
from quora_han.base.streams import is_zip_name, zip_members
from quora_han.settings.settings import RunSettings
from quora_han.tables.dataset import column_key
from quora_han.tables.delimited import DelimitedTable
from quora_han.tables.records import JsonLines, Parquet
from quora_han.tables.table import OpenTable, Rows, TableFile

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


def read_table(path: Path, wanted: Wanted, settings: RunSettings) -> Rows:
    keys, names = zip(*wanted, strict=True)
    table = open_table(path, names, settings)
    check_columns(table, wanted)
    return table.rows([column_position(table, name) for name in names], keys)


def read_columns(table: OpenTable, most: int | None = None) -> list[tuple]:
    """Every column's first values."""
    rows = islice(table.rows(list(range(len(table.names)))), most)
    return list(zip(*(values for _, values in rows), strict=True))
