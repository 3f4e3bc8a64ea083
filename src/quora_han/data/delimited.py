"""Reads CSV and TSV files, working out where the header is, the separator and the quoting.

A wrong guess would lose or merge rows without a sign. So every row must be as wide as the header,
and a file that can be read in two ways draws an error or a warning that names the setting to use.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from importlib.util import find_spec, module_from_spec
from itertools import islice
from operator import itemgetter
from types import ModuleType
from typing import Any

from quora_han.core.errors import InputError
from quora_han.core.logs import log
from quora_han.core.settings import RunSettings
from quora_han.data.table_files import (
    BYTE_ORDER_MARK,
    MAX_ROW_CHARS,
    NumberedRows,
    TableFile,
    column_key,
    no_rows,
    overlong_row,
)

ParsedRows = Iterator[tuple[int, list[str]]]  # The line where each row starts; all its fields.

HEADER_SEARCH_LINES = 100  # How far down the header may be, below titles and notes.
COMPARED_LINES = 20  # How many lines below the header decide between two separators.
# The separators to try, the likeliest first.
CSV_SEPARATORS = ",;\t|"
TSV_SEPARATORS = "\t,;|"
# A backslash, with the quote or backslash that it escapes if there is one.
BACKSLASH = re.compile(r'(?P<escape>\\[\\"])|\\')
# The last sentence of a MisreadError, which says how to mend the row.
ROW_REMEDY = re.compile(r"\. (Close|Complete|Shorten) .*")


def private_csv_module() -> ModuleType:
    """A copy of the standard library's CSV parser that accepts long fields.

    The limit on a field's length belongs to the module, so raising it in `csv` itself would
    change it for the whole of a user's program.
    """
    spec = find_spec("_csv")
    assert spec and spec.loader
    module = module_from_spec(spec)
    spec.loader.exec_module(module)
    module.field_size_limit(MAX_ROW_CHARS)
    return module


wide_csv = private_csv_module()
# The parser's options for each value of the setting `quoting`, other than `auto`.
QUOTING_OPTIONS: dict[str, dict[str, Any]] = {
    "double": {},
    "none": {"quoting": wide_csv.QUOTE_NONE},
    "backslash": {"escapechar": "\\"},
}


@dataclass(frozen=True)
class TableHeader:
    """One line of a file, read as the header with one separator."""

    line: int  # Counted from 1. The rows start on the next.
    separator: str
    names: list[str]
    padded: bool  # Whether a space follows each separator, as in a file that was typed.


def split_line(line: str, separator: str) -> list[str]:
    """The fields of a single line."""
    return next(wide_csv.reader([line], delimiter=separator, skipinitialspace=True))


def candidate_headers(line: str, number: int, file: TableFile) -> list[TableHeader]:
    """The line as a header, once for each separator, the likeliest first."""
    if not line.strip() or line.startswith("sep="):  # Excel may start a file with `sep=;`.
        return []
    is_tabbed = file.suffix == ".tsv" or "\t" in line
    headers = []
    for separator in file.known_separator or (TSV_SEPARATORS if is_tabbed else CSV_SEPARATORS):
        padded = separator in line and line.count(separator) == line.count(separator + " ")
        headers.append(TableHeader(number, separator, split_line(line, separator), padded))
    return headers


def most_consistent(candidates: list[TableHeader], file: TableFile) -> TableHeader:
    """Of one line's candidates, the one whose width most of the lines below it share."""
    wide = [header for header in candidates if len(header.names) > 1]
    if not wide:
        return candidates[0]
    if len(wide) == 1:
        return wide[0]
    first_row = wide[0].line
    below = list(islice(file.lines(), first_row, first_row + COMPARED_LINES))

    def fitting_lines(header: TableHeader) -> int:
        return sum(len(split_line(line, header.separator)) == len(header.names) for line in below)

    return max(wide, key=fitting_lines)


def find_header(file: TableFile, likely_names: Iterable[str]) -> TableHeader:
    """The first line that has all the likely names, or else the first that has the most."""
    likely_keys = set(map(column_key, likely_names))

    def score(header: TableHeader) -> tuple[int, bool]:
        # A tie goes to a line of several cells, because a lone cell may be a title.
        shared_names = likely_keys.intersection(map(column_key, header.names))
        return len(shared_names), any(header.names[1:])

    best: list[TableHeader] = []
    best_score = (-1, False)
    for number, line in enumerate(islice(file.lines(), HEADER_SEARCH_LINES), 1):
        if number == 1:
            refuse_json(line, file)
        candidates = candidate_headers(line, number, file)
        line_score = max(map(score, candidates), default=best_score)
        if line_score > best_score:
            best_score = line_score
            best = [header for header in candidates if score(header) == line_score]
        if best_score[0] == len(likely_keys):
            break
    if not best:
        raise no_rows(f"{file}, line 1", "no header and no rows")
    return most_consistent(best, file)


def refuse_json(first_line: str, file: TableFile) -> None:
    """Raise an InputError if the file holds JSON, whose commas would pass for separators."""
    if first_line.lstrip("[ ").startswith('{"'):
        remedy = "End its name in .json" if file.path.is_file() else "Pass it as a .json file"
        raise InputError(f"{file}, line 1: this is JSON. {remedy}.")


def numbered_header(file: TableFile) -> TableHeader:
    """A header for a file that has none. It calls the columns 1, 2 and so on."""
    for number, line in enumerate(file.lines(), 1):
        candidates = candidate_headers(line, number, file)
        if candidates:
            first_row = most_consistent(candidates, file)
            names = [str(position + 1) for position in range(len(first_row.names))]
            return replace(first_row, line=number - 1, names=names, padded=False)
    raise no_rows(f"{file}, line 1", "no rows")


def column_picker(positions: list[int]) -> Callable[[list[str]], Sequence[str]]:
    """A function that takes the fields at `positions` from a row."""
    if len(positions) > 1:
        return itemgetter(*positions)
    return lambda row: [row[positions[0]]]  # Here `itemgetter` would give a bare string.


def keep_lone_backslashes(line: str) -> str:
    """Double each backslash that escapes nothing, as in a Windows path, or the parser drops it."""
    return BACKSLASH.sub(lambda found: found["escape"] or r"\\", line)


class MisreadError(InputError):
    """A row that does not parse with one way of quoting, though it may with another."""


class DelimitedTable:
    """A CSV or TSV file, as an `OpenTable`."""

    def __init__(self, file: TableFile, likely_names: Iterable[str], settings: RunSettings) -> None:
        self.file = file
        self.quoting = settings.quoting
        self.has_header = bool(settings.header)
        if self.has_header:
            self.header = find_header(file, likely_names)
            self.remedy = (
                " If the file has no header, --set header=false calls its columns 1, 2 and so on."
            )
        else:
            self.header = numbered_header(file)
            self.remedy = ""
        self.names = self.header.names
        self.place = f"{file}, line {max(self.header.line, 1)}"

    def rows(self, positions: list[int], keys: Sequence[str] = ()) -> NumberedRows:
        """Each row's values in the columns at `positions`. All are text, so none is refused."""
        pick = column_picker(positions)
        repeated_headers = self.repeated_headers()
        quoting = self.guess_quoting() if self.quoting == "auto" else self.quoting
        is_unsure = self.quoting == "auto" and quoting == "double"
        skipped: list[int] = []
        last_line = 0
        try:
            for line, row in self.parse(quoting, is_unsure, skipped):
                if row in repeated_headers:
                    skipped.append(line)
                else:
                    last_line = line
                    yield line, pick(row)
        except MisreadError as error:
            if is_unsure:
                raise self.with_quoting_advice(error) from None
            raise
        if not last_line:
            raise no_rows(self.place, "no rows below the header")
        # Without ids, only its place ties an answer to a row.
        if keys and {"id_column", "label_column"}.isdisjoint(keys):
            self.warn_of_shift([line for line in skipped if line < last_line])

    def warn_of_shift(self, skipped: list[int]) -> None:
        """Say which lines between the rows were skipped, since no answer stands for them."""
        if skipped:
            log.warning(
                f"{self.file}: skipped {len(skipped):,} blank lines or repeated headers, from line "
                f"{skipped[0]} on, so later answers move up. An id column ties each to its row"
            )

    def repeated_headers(self) -> list[list[str]]:
        """The rows to skip: files that were joined repeat their header, byte-order mark and all."""
        first, *others = self.names
        if not self.has_header or not others:
            return []
        return [self.names, [BYTE_ORDER_MARK + first, *others]]

    def body(self) -> Iterator[str]:
        """The lines below the header."""
        return islice(self.file.lines(), self.header.line, None)

    def parse(
        self, quoting: str, check_merges: bool = False, skipped: list[int] | None = None
    ) -> ParsedRows:
        """Each row that is not blank. One that does not fit the header raises a MisreadError.

        With `check_merges`, each row of several lines goes through `check_merge`. The lines of
        blank rows are added to `skipped`.
        """
        width = len(self.names)
        start = self.header.line + 1  # The first line of the row that is being parsed,
        row_lines: list[str] = []  # the lines that the parser has taken for it,
        row_chars = 0  # and their length.

        def recorded_lines() -> Iterator[str]:
            nonlocal row_chars
            for line in self.body():
                row_lines.append(line)
                row_chars += len(line)
                if row_chars >= MAX_ROW_CHARS:
                    raise MisreadError(overlong_row(str(self.file), start))
                yield line

        try:
            for row in self.reader(recorded_lines(), quoting):
                is_usual = len(row) == width and row[0].strip()
                if is_usual or self.check_row(row, start):
                    if check_merges and len(row_lines) > 1:
                        self.check_merge(row_lines, start)
                    yield start, row
                elif skipped is not None:
                    skipped.append(start)
                start += len(row_lines)
                row_lines.clear()
                row_chars = 0
        except wide_csv.Error as error:
            end = start + len(row_lines) - 1
            raise MisreadError(
                f"{self.file}, line {start}: a quote in this row is unclosed or misplaced ({error} "
                f'on line {end}). Close it, and write a quote inside it as "".'
            ) from None

    def reader(self, lines: Iterator[str], quoting: str) -> Iterator[list[str]]:
        """The CSV parser over `lines`, with the header's separator."""
        if quoting == "backslash":
            lines = map(keep_lone_backslashes, lines)
        return wide_csv.reader(
            lines,
            strict=True,
            delimiter=self.header.separator,
            skipinitialspace=self.header.padded,
            **QUOTING_OPTIONS[quoting],
        )

    def check_row(self, row: list[str], line: int) -> bool:
        """Whether to keep the row. A blank one is skipped, and one of the wrong width refused."""
        width = len(self.names)
        if len(row) == width == 1:  # In a table of one column, `""` is an empty value.
            return True
        if not "".join(row).strip():
            return False
        if not self.fits(row):
            raise MisreadError(
                f"{self.file}, line {line}: found {len(row)} fields, expected {width}. "
                f"Complete the row, and put text that holds {self.header.separator!r} or a line "
                "break in double quotes."
            )
        return True

    def fits(self, row: list[str]) -> bool:
        """Whether the row has a field for each column, and nothing but blank ones after those."""
        width = len(self.names)
        return len(row) >= width and not "".join(row[width:]).strip()

    # The rest serves `quoting=auto`.

    def guess_quoting(self) -> str:
        """`double`, unless this is a TSV file that parses only if its quotes are plain text."""
        if self.header.separator != "\t" or self.parses_with("double"):
            return "double"
        if self.parses_unquoted and not self.has_backslash_quotes():
            return "none"
        return "double"  # It will fail at the faulty row, with advice.

    def parses_with(self, quoting: str) -> bool:
        """Whether the whole file can be read with this quoting."""
        try:
            for _ in self.parse(quoting):
                pass
        except MisreadError:
            return False
        return True

    @cached_property
    def parses_unquoted(self) -> bool:
        """Whether each line is a row of the right width when quotes are plain text."""
        return self.parses_with("none")

    def has_backslash_quotes(self) -> bool:
        """Whether the file has a backslash before a quote, and parses with that as an escape."""
        return any('\\"' in line for line in self.body()) and self.parses_with("backslash")

    def with_quoting_advice(self, error: MisreadError) -> InputError:
        """The error, with each other value of `quoting` that would read the whole file."""
        message = str(error)
        unquoted = self.parses_unquoted
        if self.has_backslash_quotes():
            message = ROW_REMEDY.sub(".", message)
            message += ' The file seems to write quotes as \\". Pass --set quoting=backslash.'
        if unquoted:
            message += " If the file quotes nothing, pass --set quoting=none."
        return InputError(message)

    def check_merge(self, lines: list[str], start: int) -> None:
        """Object to a row of several lines if each of them looks like a row by itself.

        A stray quote swallows all the rows up to the next quote, and the result still parses.
        """
        separator = self.header.separator
        if not all(self.fits(line.split(separator)) for line in lines if line.strip()):
            return
        message = (
            f"{self.file}, line {start}: a quote joins {len(lines)} lines that look like rows. "
            "If they are rows, pass --set quoting=none; if they are one text, --set quoting=double."
        )
        if separator == "\t":
            if self.has_backslash_quotes():
                raise MisreadError(message)  # It gains the advice about backslashes.
            raise InputError(message)
        # Commas are common in text, so here it may be chance, and a warning is enough.
        if len(self.names) > 1 and self.parses_unquoted:
            log.warning("%s", message)
