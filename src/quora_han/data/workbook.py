"""An Excel workbook, as the lines of the CSV file that its sheet would be saved as."""

import csv
import io
import warnings
from collections.abc import Iterator
from functools import cached_property

from quora_han.core.errors import InputError, brief_list, brief_repr
from quora_han.data.streams import open_input_bytes
from quora_han.data.table_files import TableFile

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")


class WorkbookFile(TableFile):
    """A workbook with one sheet of data. Each row is one line, so messages give Excel's numbers."""

    known_separator = ","

    def lines(self) -> Iterator[str]:
        """Each row with all its cells in quotes, or a blank line for an empty row."""
        width = max(map(len, self.sheet), default=0)
        for row in self.sheet:
            line = io.StringIO()
            cells = row + [""] * (width - len(row)) if row else []
            csv.writer(line, quoting=csv.QUOTE_ALL, lineterminator="\n").writerow(cells)
            yield line.getvalue()

    @cached_property
    def sheet(self) -> list[list[str]]:
        """The rows of the only sheet that holds a table. One of a single column may be notes."""
        sheets = {name: rows for name, rows in self.read_sheets().items() if any(rows)}
        sheets = {name: rows for name, rows in sheets.items() if is_table(rows)} or sheets
        if len(sheets) > 1:
            names = brief_list(list(map(brief_repr, sheets)))
            raise InputError(
                f"{self}: {len(sheets)} sheets hold data ({names}). Hide the others, or save the "
                "one to read as a file of its own."
            )
        return next(iter(sheets.values()), [])

    def read_sheets(self) -> dict[str, list[list[str]]]:
        """Each visible sheet's rows, by its name. A formula gives the value that Excel saved."""
        from openpyxl import load_workbook  # An exported model runs without it.

        with open_input_bytes(self.path, self.member, {}, is_archive=True) as stream:
            content = io.BytesIO(stream.read())
        sheets = {}
        try:
            with warnings.catch_warnings(action="ignore"):  # They are about styles and macros.
                for sheet in load_workbook(content, read_only=True, data_only=True).worksheets:
                    if sheet.sheet_state == "visible":
                        sheet.reset_dimensions()  # Some programs record too few rows.
                        sheets[sheet.title] = list(map(row_texts, sheet.values))
        except Exception as error:  # openpyxl passes on whatever its zip and XML readers raise.
            raise InputError(
                f"{self}: cut off, damaged, locked, or not a workbook ({error!s:.150}). Save it "
                "again as .xlsx without a password, or give it the suffix of its format."
            ) from None
        return sheets


def is_table(rows: list[list[str]]) -> bool:
    """Whether at least two of a sheet's rows have more than one cell filled."""
    return sum(sum(map(bool, row)) > 1 for row in rows) > 1


def row_texts(values: tuple[object, ...]) -> list[str]:
    """A row's cells as text, without the empty ones at its end."""
    # Excel stores the carriage return of a line break as _x000D_, and openpyxl leaves it so.
    cells = ["" if value is None else str(value).replace("_x000D_", "") for value in values]
    while cells and not cells[-1]:
        cells.pop()
    return cells
