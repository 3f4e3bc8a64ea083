"""Named columns of a CSV file, each row with the line on which it starts."""

import io
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec, module_from_spec
from itertools import islice
from operator import itemgetter
from pathlib import Path, PurePosixPath
from types import ModuleType

from quora_han.base.errors import InputError, brief_repr
from quora_han.base.streams import is_zip_name, open_input_bytes, source_label, zip_members
from quora_han.tables.dataset import column_key

Wanted = Sequence[tuple[str, str]]  # Each is a setting, and a column that it names.
MAX_ROW_CHARS = 4_000_000
HEADER_SEARCH_LINES = 100
TABLE_SEPARATORS = ",;\t|"
# Bytes that do not decode arrive as lone surrogates, so that their line can be named.
UNDECODED_BYTE = re.compile(r"[\ud800-\udfff]")


def own_csv_parser() -> ModuleType:
    """The standard library's parser with a field limit of its own, as `csv`'s is process-wide."""
    spec = find_spec("_csv")
    assert spec and spec.loader
    parser = module_from_spec(spec)
    spec.loader.exec_module(parser)
    parser.field_size_limit(MAX_ROW_CHARS)
    return parser


wide_csv = own_csv_parser()


@dataclass(frozen=True)
class TableHeader:
    line: int
    separator: str
    names: list[str]
    padded: bool  # A space follows each separator, as in a typed file.


def table_member(path: Path) -> str | None:
    """Which member to read when `path` is a zip: its only table, or the one named like it."""
    if not is_zip_name(path):
        return None
    members = list(zip_members(path))
    tables = [name for name in members if name.lower().endswith((".csv", ".tsv"))]
    stem = path.name.lower().partition(".")[0]
    namesakes = [name for name in tables if PurePosixPath(name).stem.lower() == stem]
    for candidates in (members, tables, namesakes):
        if len(candidates) == 1:
            return candidates[0]
    listed = ", ".join(map(brief_repr, members[:10])) or "nothing"
    raise InputError(f"{path}: expected one table in the zip, found {listed}. Unpack it first.")


def table_lines(text: io.TextIOWrapper, label: str) -> Iterator[str]:
    readline, number = text.readline, 1
    try:
        line = readline(MAX_ROW_CHARS + 1).removeprefix("\ufeff")
        if "\0" in line:  # UTF-16 without its mark is valid UTF-8, but it is not text.
            raise UnicodeError
        while line:
            if not line.isascii() and UNDECODED_BYTE.search(line):
                raise UnicodeError
            if len(line) >= MAX_ROW_CHARS:
                raise overlong_row(label, number)
            yield line
            number += 1
            line = readline(MAX_ROW_CHARS + 1)
    except UnicodeError:
        raise InputError(
            f"{label}, line {number}: not {text.encoding.upper()} text. Save the file as UTF-8, "
            "or name its encoding in the `encoding` setting, as in --set encoding=cp1252 or "
            "--set encoding=utf-16."
        ) from None


def overlong_row(label: str, line: int) -> InputError:
    return InputError(
        f"{label}, line {line}: the row passes the limit of {MAX_ROW_CHARS:,} characters. "
        "Shorten it, or close the quote that it leaves open."
    )


def nearest_header(lines: Iterator[str], likely: Iterable[str], label: str) -> TableHeader:
    """Consume lines up to the first that has every likely name, or give the one with the most."""
    keys, nearest, nearest_score = set(map(column_key, likely)), None, (-1, False, 0, 0)
    for number, line in enumerate(islice(lines, HEADER_SEARCH_LINES), 1):
        for separator in TABLE_SEPARATORS if line.strip() and not line.startswith("sep=") else "":
            names = next(wide_csv.reader([line], delimiter=separator, skipinitialspace=True))
            padded = 0 < line.count(separator) == line.count(separator + " ")
            header = TableHeader(number, separator, names, padded)
            matches = len(keys.intersection(map(column_key, names)))
            score = (matches, len(names) > 1, -number, len(names))
            if matches == len(keys):
                return header
            if score > nearest_score:
                nearest, nearest_score = header, score
    if nearest is None:
        raise InputError(f"{label}, line 1: no header and no rows. Check that the file is whole.")
    return nearest


def find_header(lines: Iterator[str], wanted: Wanted, label: str) -> TableHeader:
    nearest = nearest_header(lines, [name for _, name in wanted], label)
    present = set(map(column_key, nearest.names))
    if not (missing := {key: name for key, name in wanted if column_key(name) not in present}):
        return nearest
    remedy = f"Correct the header, or name the right column in the setting {' and '.join(missing)}."
    if "id_column" in missing:
        remedy += ' An empty id_column (--set id_column="") numbers the rows from 0.'
    raise InputError(
        f"{label}, line {nearest.line}: no column {' or '.join(map(repr, missing.values()))} "
        f"among {', '.join(map(brief_repr, nearest.names[:12]))}. {remedy}"
    )


def column_position(header: TableHeader, name: str, label: str) -> int:
    places = [at for at, found in enumerate(header.names) if column_key(found) == column_key(name)]
    places = [at for at in places if header.names[at].strip() == name] or places
    if len(places) > 1:
        raise InputError(
            f"{label}, line {header.line}: {len(places)} columns are called {name!r}. "
            "Rename all but one."
        )
    return places[0]


def rows_below(
    header: TableHeader, positions: list[int], lines: Iterator[str], label: str
) -> Iterator[tuple[int, Sequence[str]]]:
    """The values at `positions` of each row that holds anything and is as wide as the header."""
    start, row_chars, width, is_empty = header.line + 1, 0, len(header.names), True
    pick = (
        itemgetter(*positions) if len(positions) > 1 else lambda row: [row[at] for at in positions]
    )

    # Joined files repeat their header, byte-order mark and all.
    first, *others = header.names
    repeats = [header.names, ["\ufeff" + first, *others]] if others else []

    def metered_lines() -> Iterator[str]:
        nonlocal row_chars
        for line in lines:
            row_chars += len(line)
            if row_chars >= MAX_ROW_CHARS:
                raise overlong_row(label, start)
            yield line

    reader = wide_csv.reader(
        metered_lines(), delimiter=header.separator, skipinitialspace=header.padded, strict=True
    )
    try:
        for row in reader:
            # In a table of one column, a quoted empty field is a value, not an empty row.
            if row and (row[0].strip() or "".join(row).strip() or width == len(row) == 1):
                if len(row) != width and (len(row) < width or "".join(row[width:]).strip()):
                    raise InputError(
                        f"{label}, line {start}: found {len(row)} fields, expected {width}. "
                        f"Complete the row, and put text that holds {header.separator!r} or a "
                        "line break in double quotes."
                    )
                if row not in repeats:
                    is_empty = False
                    yield start, pick(row)
            start, row_chars = header.line + reader.line_num + 1, 0
    except wide_csv.Error as error:
        raise InputError(
            f"{label}, line {start}: a quote in this row is unclosed or misplaced ({error} on "
            f'line {header.line + reader.line_num}). Close it, and write a quote inside it as "".'
        ) from None
    if is_empty:
        raise InputError(
            f"{label}, line {header.line}: no rows below the header. Check that the file is whole."
        )


@contextmanager
def opened_table(path: Path, encoding: str) -> Iterator[tuple[Iterator[str], str]]:
    """The file's lines, and its name for messages."""
    member = table_member(path)
    label = source_label(path, member)
    with open_input_bytes(path, member) as stream:
        try:
            text = io.TextIOWrapper(stream, encoding, errors="surrogateescape")
        except LookupError:
            raise InputError(
                f"{label}: the `encoding` setting {encoding!r} is not a text encoding. "
                "Try utf-8, cp1252 or utf-16."
            ) from None
        yield table_lines(text, label), label


def read_table(path: Path, wanted: Wanted, encoding: str) -> Iterator[tuple[int, Sequence[str]]]:
    """Yield (line, values) for each row."""
    with opened_table(path, encoding) as (lines, label):
        header = find_header(lines, wanted, label)
        positions = [column_position(header, name, label) for _, name in wanted]
        yield from rows_below(header, positions, lines, label)


def read_header(path: Path, likely: Iterable[str], encoding: str) -> TableHeader:
    with opened_table(path, encoding) as (lines, label):
        return nearest_header(lines, likely, label)


def read_columns(path: Path, header: TableHeader, encoding: str, most: int | None) -> list[tuple]:
    """Every column's first values."""
    with opened_table(path, encoding) as (lines, label):
        positions, below = list(range(len(header.names))), islice(lines, header.line, None)
        rows = islice(rows_below(header, positions, below, label), most)
        return list(zip(*(values for _, values in rows), strict=True))
