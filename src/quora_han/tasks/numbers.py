"""Numbers as people write them in a table: `1.5`, `1,5`, `1,500.25` or `1.500,25`."""

import math
import re
from collections.abc import Collection, Iterable
from itertools import chain
from unicodedata import normalize

import numpy as np

from quora_han.core.errors import InputError, brief_repr
from quora_han.tasks.task import LabelColumns, RowLocator

SHARES_ROUNDING = 0.02  # Shares that were rounded may add up to this much more or less than 1.
WITH_POINT = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)
WITH_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?", re.ASCII)
WITH_COMMA = re.compile(r"[-+]?(\d+|[1-9]\d{0,2}(\.\d{3})+),\d+([eE][-+]?\d+)?", re.ASCII)
LARGEST_NUMBER = 1e100  # So that a sum of squares is still finite.


def plain(cell: str) -> str:
    """The cell without spaces around it, and with ASCII digits and signs."""
    return cell.strip() if cell.isascii() else normalize("NFKC", cell).strip().replace("−", "-")


def number_in(cell: str, decimal_comma: bool = False) -> float:
    """The number that a cell spells, or NaN. `decimal_comma` decides only for one like `1,500`."""
    cell = plain(cell)
    if WITH_POINT.fullmatch(cell):
        number = float(cell)
    elif WITH_COMMA.fullmatch(cell) and (decimal_comma or not WITH_THOUSANDS.fullmatch(cell)):
        number = float(cell.replace(".", "").replace(",", "."))
    elif WITH_THOUSANDS.fullmatch(cell):
        number = float(cell.replace(",", ""))
    else:
        return math.nan
    return number if abs(number) <= LARGEST_NUMBER else math.nan


def has_decimal_commas(cells: Iterable[str]) -> bool:
    """Whether some cell has a comma that can only be a decimal one."""
    with_commas = (plain(cell) for cell in cells if "," in cell)
    return any(
        WITH_COMMA.fullmatch(one) and not WITH_THOUSANDS.fullmatch(one) for one in with_commas
    )


def numbers_in(cells: Collection[str]) -> np.ndarray:
    """A column's numbers, with NaN for each cell that is none."""
    decimal_comma = has_decimal_commas(cells)
    return np.array([number_in(cell, decimal_comma) for cell in cells], float)


def checked_numbers(cells: list[str], name: str, locate: RowLocator) -> np.ndarray:
    """The numbers of the column `name`. A cell that is none, or that could be two, is refused."""

    def fault(cell: str, cause: str) -> InputError:
        return InputError(f"{locate(cells.index(cell))}: {name!r} is {brief_repr(cell)}, {cause}")

    numbers = numbers_in(cells)
    if np.isnan(numbers).all() and len(cells) > 1:
        raise fault(
            cells[0],
            "and no row has a number. Write ordered labels as numbers, remove any units, or check "
            "label_column.",
        )
    if np.isnan(numbers).any():
        raise fault(
            cells[np.isnan(numbers).argmax()],
            "not a number. Correct it, or write NA to set the row aside.",
        )
    with_comma = [cell for cell in cells if "," in cell]
    with_point = [cell for cell in cells if "." in cell]
    if has_decimal_commas(with_comma):
        if mixed := [cell for cell in with_point if not WITH_COMMA.fullmatch(plain(cell))]:
            raise fault(mixed[0], "but other rows have a decimal comma. Write them all one way.")
    elif with_comma and not with_point and all(cell.count(",") == 1 for cell in with_comma):
        raise fault(
            with_comma[0],
            "whose comma may mark thousands or a fraction. Save the numbers without commas.",
        )
    return numbers


def holds_fractions(cells: Iterable[str]) -> bool:
    """Whether all the filled cells are numbers, and not all are whole ones."""
    distinct = {cell for cell in cells if cell.strip()}
    if any(math.isnan(number_in(cell)) for cell in distinct):
        return False
    return bool((numbers_in(distinct) % 1).any())


def are_soft_labels(cells: Iterable[str]) -> bool:
    """Whether all the filled cells are numbers from 0 to 1, and some lie between the two."""
    distinct = {cell for cell in cells if cell.strip()}
    return holds_fractions(distinct) and all(0 <= number <= 1 for number in numbers_in(distinct))


def are_shares_of_one(columns: LabelColumns) -> bool:
    """Whether these are several columns of soft labels that add up to 1 in each filled row."""
    if len(columns) < 2 or not are_soft_labels(chain(*columns)):
        return False
    shares = np.column_stack([numbers_in(cells) for cells in columns])
    totals = shares[~np.isnan(shares).all(axis=1)].sum(axis=1)
    return bool((np.abs(totals - 1) <= SHARES_ROUNDING).all())
