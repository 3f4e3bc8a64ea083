"""The rows of a CSV or TSV file, whichever way it quotes."""

import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import islice
from operator import itemgetter

from quora_han.base.errors import InputError
from quora_han.base.logs import log
from quora_han.settings.settings import RunSettings
from quora_han.tables.header import nearest_header, numbered_header, wide_csv
from quora_han.tables.table import MAX_ROW_CHARS, Rows, TableFile, no_rows, overlong_row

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

    def rows(self, positions: list[int], keys: Sequence[str] = ()) -> Rows:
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
