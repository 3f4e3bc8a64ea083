"""A pandas DataFrame in place of a table's file."""

import hashlib
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from quora_han.core.cache import user_cache
from quora_han.core.errors import InputError
from quora_han.core.files import write_text

if TYPE_CHECKING:
    import pandas as pd

TableSource: TypeAlias = "Path | str | pd.DataFrame"


def table_path(table: TableSource) -> Path:
    """The path itself, or for a DataFrame that of a copy in the user's cache.

    So it is read by the same rules as any file, and a run can find its texts again, for a report
    or an export. An index becomes a column only if it has a name.
    """
    if isinstance(table, str | PathLike):
        return Path(table)
    if not hasattr(table, "to_json"):
        raise InputError(f"Pass a table's path or a pandas DataFrame, not {table!r:.40}.")
    if table.ndim != 2 or table.empty:
        raise InputError("The DataFrame needs rows, and columns for the text and the label.")
    try:
        has_named_index = any(name not in (None, *table.columns) for name in table.index.names)
        lines = (table.reset_index() if has_named_index else table).to_json(
            orient="records",
            lines=True,
            date_format="iso",
            double_precision=15,
            default_handler=str,
        )
    except (ValueError, OverflowError) as error:
        raise InputError(
            f"The DataFrame cannot be read ({error}). Give each column its own name, and each cell "
            "a text, a number or a list."
        ) from None
    digest = hashlib.sha256(lines.encode()).hexdigest()[:12]
    path = user_cache() / "tables" / f"DataFrame-{digest}.jsonl"
    write_text(path, lines)
    return path


def table_paths(tables: "TableSource | Sequence[TableSource] | None") -> list[Path]:
    """`table_path` for no table, one or several."""
    if tables is None or (isinstance(tables, str) and not tables):
        return []
    if isinstance(tables, str | PathLike) or hasattr(tables, "to_json"):
        return [table_path(tables)]
    return list(map(table_path, tables))
