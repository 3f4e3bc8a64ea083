"""Opens a table of any format, and reads its columns by name."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath

from quora_han.core.errors import InputError, brief_repr
from quora_han.core.settings import RunSettings
from quora_han.data.delimited import DelimitedTable
from quora_han.data.record_tables import (
    FastTextLines,
    JsonArray,
    JsonLines,
    Parquet,
    RecordTable,
    TextFolder,
    has_fasttext_labels,
)
from quora_han.data.streams import is_zip_name, zip_members
from quora_han.data.table_files import NumberedRows, OpenTable, TableFile, column_key, is_folder
from quora_han.data.workbook import WORKBOOK_SUFFIXES, WorkbookFile

# Each is a setting or option, and a column that it names: ("label_column", "target").
WantedColumns = Sequence[tuple[str, str]]

LISTED_COLUMNS = 12  # The most column names that a message lists.
LISTED_MEMBERS = 10  # The most files of a zip that a message lists.
DELIMITED_SUFFIXES = (".csv", ".tsv")
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
PARQUET_SUFFIXES = (".parquet", ".pq")


def read_table(path: Path, wanted: WantedColumns, settings: RunSettings) -> NumberedRows:
    """Each row's line, and its values in the wanted columns, which must all be there."""
    keys, names = zip(*wanted, strict=True)
    table = open_table(path, names, settings)
    check_columns(table, wanted)
    return table.rows([column_position(table, name) for name in names], keys)


def open_table(path: Path, likely_names: Iterable[str], settings: RunSettings) -> OpenTable:
    """Open a table. `likely_names` tell a header from any lines above it."""
    file = TableFile(path, table_member(path), settings.encoding)
    if file.suffix in WORKBOOK_SUFFIXES:
        sheet = WorkbookFile(file.path, file.member, file.encoding)
        return DelimitedTable(sheet, likely_names, replace(settings, quoting="double"))
    kind = record_format(file)
    if kind is FastTextLines and not settings.header:  # The user has numbered its columns.
        kind = None
    return kind(file) if kind else DelimitedTable(file, likely_names, settings)


def record_format(file: TableFile) -> type[RecordTable] | None:
    """The reader for a table of records, or None for a file that is read as CSV or TSV."""
    if is_folder(file.path):
        return TextFolder
    if file.suffix in PARQUET_SUFFIXES:
        return Parquet
    if file.suffix in JSON_SUFFIXES:
        return JsonArray if file.start().startswith("[") else JsonLines
    if file.suffix in (*DELIMITED_SUFFIXES, *WORKBOOK_SUFFIXES):
        return None
    train = replace(file, path=file.path.with_name("train.txt"))
    is_its_test = file.path.name == "test.txt" and train.path.is_file()  # It may have no labels.
    is_fasttext = has_fasttext_labels(file) or (is_its_test and has_fasttext_labels(train))
    return FastTextLines if is_fasttext else None


def read_columns(table: OpenTable) -> list[tuple[str, ...]]:
    """The values of every column, in the order of `table.names`."""
    every_column = list(range(len(table.names)))
    rows = [values for _, values in table.rows(every_column)]
    return list(zip(*rows, strict=True))


def table_member(path: Path) -> str | None:
    """Which member to read if `path` is a zip: its only file or table, or the one named like it."""
    if not is_zip_name(path):
        return None
    members = list(zip_members(path))
    tables = [name for name in members if name.lower().endswith(DELIMITED_SUFFIXES)]
    if not tables:
        suffixes = (*JSON_SUFFIXES, *PARQUET_SUFFIXES, *WORKBOOK_SUFFIXES)
        tables = [name for name in members if name.lower().endswith(suffixes)]
    stem = path.name.lower().partition(".")[0]
    namesakes = [name for name in tables if PurePosixPath(name).stem.lower() == stem]
    for candidates in (members, tables, namesakes):
        if len(candidates) == 1:
            return candidates[0]
    listed = ", ".join(map(brief_repr, members[:LISTED_MEMBERS])) or "nothing"
    raise InputError(f"{path}: expected one table in the zip, found {listed}. Unpack it first.")


def line_word(path: Path, settings: RunSettings) -> str:
    """What a message calls a place in this table, such as a `line`, or in Parquet a `row`."""
    kind = record_format(TableFile(path, table_member(path), settings.encoding))
    return (kind or RecordTable).unit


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
