"""Where a delimited file's header is, and what parts its fields.

The rows of a CSV or TSV file, whichever way it quotes.
"""

import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from importlib.util import find_spec, module_from_spec
from itertools import islice
from operator import itemgetter
from types import ModuleType

from quora_han.core.errors import InputError
from quora_han.core.logs import log
from quora_han.core.settings import RunSettings
from quora_han.data.table_files import (
    MAX_ROW_CHARS,
    NumberedRows,
    TableFile,
    column_key,
    no_rows,
    overlong_row,
)

HEADER_SEARCH_LINES = 100
COMPARED_LINES = 20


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
    line: int  # The last before the rows.
    separator: str
    names: list[str]
    padded: bool  # A space follows each separator, as in a typed file.


def fields_of(line: str, separator: str) -> list[str]:
    return next(wide_csv.reader([line], delimiter=separator, skipinitialspace=True))


def readings(line: str, number: int, file: TableFile) -> list[TableHeader]:
    """The line as a header, by each separator, the likeliest first."""
    if not line.strip() or line.startswith("sep="):
        return []
    return [
        TableHeader(
            number, mark, fields_of(line, mark), 0 < line.count(mark) == line.count(mark + " ")
        )
        for mark in ("\t,;|" if file.suffix == ".tsv" or "\t" in line else ",;\t|")
    ]


def evenest(headers: list[TableHeader], file: TableFile) -> TableHeader:
    """Of one line's readings, that whose width most lines below it share."""
    if len(parted := [header for header in headers if header.names[1:]]) < 2:
        return (parted or headers)[0]
    below = list(islice(file.lines(), parted[0].line, parted[0].line + COMPARED_LINES))
    return max(
        parted, key=lambda h: sum(len(fields_of(x, h.separator)) == len(h.names) for x in below)
    )


def nearest_header(file: TableFile, likely: Iterable[str]) -> TableHeader:
    """The first line that has every likely name, or else the most. A lone cell is a title."""
    keys, nearest, nearest_score = set(map(column_key, likely)), [], (-1, False)
    for number, line in enumerate(islice(file.lines(), HEADER_SEARCH_LINES), 1):
        if number == 1 and line.lstrip("[ ").startswith('{"'):
            remedy = "End its name in .jsonl" if file.path.is_file() else "Pass it as a .jsonl file"
            raise InputError(f"{file}, line 1: this is JSON Lines. {remedy}.")
        headers = readings(line, number, file)
        scores = [
            (len(keys.intersection(map(column_key, h.names))), any(h.names[1:])) for h in headers
        ]
        if scores and max(scores) > nearest_score:
            nearest_score = max(scores)
            nearest = [
                h for h, score in zip(headers, scores, strict=True) if score == nearest_score
            ]
        if nearest_score[0] == len(keys):
            break
    if not nearest:
        raise no_rows(f"{file}, line 1", "no header and no rows")
    return evenest(nearest, file)


def numbered_header(file: TableFile) -> TableHeader:
    """For a file without one: its columns are called 1, 2 and so on."""
    lines = (readings(line, number, file) for number, line in enumerate(file.lines(), 1))
    if not (headers := next(filter(None, lines), None)):
        raise no_rows(f"{file}, line 1", "no rows")
    first = evenest(headers, file)
    names = [str(at + 1) for at in range(len(first.names))]
    return replace(first, line=first.line - 1, names=names, padded=False)


Records = Iterator[tuple[int, list[str], list[str]]]  # A row's first line, its lines, its fields.
QUOTINGS: dict[str, dict] = {
    "double": {},
    "none": {"quoting": wide_csv.QUOTE_NONE},
    "backslash": {"escapechar": "\\"},
}
# The parser drops every backslash, but those of `\n` and `C:\Users` belong to the text.
BACKSLASH = re.compile(r'(\\[\\"])|\\')


class MisreadError(InputError):
    """Another way of quoting may read the row."""


class DelimitedTable:
    remedy = " If the file has no header, --set header=false calls its columns 1, 2 and so on."

    def __init__(self, file: TableFile, likely: Iterable[str], settings: RunSettings) -> None:
        self.file, self.quoting, self.has_header = file, settings.quoting, bool(settings.header)
        self.header = nearest_header(file, likely) if self.has_header else numbered_header(file)
        self.names, self.place = self.header.names, f"{file}, line {max(self.header.line, 1)}"
        self.remedy *= self.has_header

    def rows(self, positions: list[int], keys: Sequence[str] = ()) -> NumberedRows:
        pick = itemgetter(*positions) if positions[1:] else lambda row: [row[positions[0]]]
        # Joined files repeat their header, byte-order mark and all.
        first, *others = self.names
        repeats = [self.names, ["\ufeff" + first, *others]] if others and self.has_header else []
        is_empty = True
        for line, _, row in self.guessed() if self.quoting == "auto" else self.read(self.quoting):
            if row not in repeats:
                is_empty = False
                yield line, pick(row)
        if is_empty:
            raise no_rows(self.place, "no rows below the header")

    def body(self) -> Iterator[str]:
        return islice(self.file.lines(), self.header.line, None)

    def read(self, quoting: str) -> Records:
        """Each row that holds anything. All are as wide as the header."""
        header, width = self.header, len(self.names)
        start, taken, size = header.line + 1, list[str](), 0

        def metered_lines() -> Iterator[str]:
            nonlocal size
            for line in self.body():
                taken.append(line)
                if (size := size + len(line)) >= MAX_ROW_CHARS:
                    raise MisreadError(overlong_row(str(self.file), start))
                yield line

        lines = metered_lines()
        if quoting == "backslash":
            lines = (BACKSLASH.sub(lambda found: found[1] or r"\\", line) for line in lines)
        dialect = {"delimiter": header.separator, "skipinitialspace": header.padded}
        try:
            for row in wide_csv.reader(lines, strict=True, **dialect, **QUOTINGS[quoting]):
                # In a table of one column, a quoted empty field is a value, not an empty row.
                if row and (row[0].strip() or "".join(row).strip() or width == len(row) == 1):
                    if len(row) != width and not self.fits(row):
                        raise MisreadError(
                            f"{self.file}, line {start}: found {len(row)} fields, expected "
                            f"{width}. Complete the row, and put text that holds "
                            f"{header.separator!r} or a line break in double quotes."
                        )
                    yield start, taken, row
                start, taken, size = start + len(taken), [], 0
        except wide_csv.Error as error:
            raise MisreadError(
                f"{self.file}, line {start}: a quote in this row is unclosed or misplaced ({error} "
                f'on line {start + len(taken) - 1}). Close it, and write a quote inside it as "".'
            ) from None

    def fits(self, row: list[str]) -> bool:
        return len(row) >= len(self.names) and not "".join(row[len(self.names) :]).strip()

    def is_valid(self, quoting: str) -> bool:
        try:
            deque(self.read(quoting), 0)
        except MisreadError:
            return False
        return True

    @cached_property
    def is_even(self) -> bool:
        """Every line has the header's fields."""
        return self.is_valid("none")

    def has_backslash_quotes(self) -> bool:
        return any('\\"' in line for line in self.body()) and self.is_valid("backslash")

    def guessed(self) -> Records:
        """Quoted, unless it is a TSV that cannot be. A file that reads two ways is not guessed."""
        is_tabbed = self.header.separator == "\t"
        is_unquoted = is_tabbed and not self.is_valid("double") and self.is_even
        if is_unquoted and not self.has_backslash_quotes():
            yield from self.read("none")
            return
        try:
            for record in self.read("double"):
                if len(record[1]) > 1:
                    self.check_unmerged(record[0], record[1])
                yield record
        except MisreadError as error:
            plain = " If the file quotes nothing, pass --set quoting=none." * self.is_even
            if self.has_backslash_quotes():
                fault = re.sub(r"\. (Close|Complete|Shorten) .*", ".", str(error))
                raise InputError(
                    f'{fault} The file seems to write quotes as \\". '
                    f"Pass --set quoting=backslash.{plain}"
                ) from None
            raise InputError(f"{error}{plain}") from None

    def check_unmerged(self, start: int, lines: list[str]) -> None:
        """A stray quote swallows the rows up to the next one."""
        separator = self.header.separator
        if not all(self.fits(line.split(separator)) for line in lines if line.strip()):
            return
        message = (
            f"{self.file}, line {start}: a quote joins {len(lines)} lines that look like rows. "
            "If they are rows, pass --set quoting=none; if they are one text, --set quoting=double."
        )
        if separator == "\t":
            raise MisreadError(message) if self.has_backslash_quotes() else InputError(message)
        if self.names[1:] and self.is_even:  # Commas are common in text, so this is no proof.
            log.warning("%s", message)
