"""Tables that people will open in a spreadsheet, where their text must stay text."""

import codecs
import csv
import io
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from quora_han.core.files import is_stream, user_output

# A spreadsheet would run a cell that starts like this as a formula.
FORMULA_START = re.compile(r"[\t\r]|\s*[=+\-@＝＋－＠]")
# One that splits at semicolons or tabs ignores our quotes, and would start a formula here too.
INNER_FORMULA = re.compile(r"""(?<=[;\t\r\n])(?=[ "]{0,20}[=+\-@＝＋－＠])""")
SIGNED_NUMBER = re.compile(r"[-+]\d+(\.\d+)?([eE][-+]?\d+)?")  # It starts so too, and is harmless.


def as_text(cell: str) -> str:
    """The cell, with an apostrophe wherever a spreadsheet might start to run it as a formula."""
    if SIGNED_NUMBER.fullmatch(cell):
        return cell
    cell = INNER_FORMULA.sub("'", cell)
    return f"'{cell}" if FORMULA_START.match(cell) else cell


def write_sheet(
    path: Path, header: Sequence[str], rows: Iterable[Iterable[object]], encoding: str = "utf-8"
) -> None:
    """Write a CSV in which every text is quoted, and none is a formula. `header` may be empty."""
    if codecs.lookup(encoding).name == "utf-8" and not is_stream(path):
        encoding = "utf-8-sig"  # Without the byte-order mark, Excel would not read it as UTF-8.
    content = io.StringIO()
    if header:
        csv.writer(content).writerow(map(as_text, header))
    writer = csv.writer(content, quoting=csv.QUOTE_NONNUMERIC)
    for row in rows:
        writer.writerow(as_text(cell) if isinstance(cell, str) else cell for cell in row)
    with user_output(path) as file:
        file.write(content.getvalue().encode(encoding, "replace"))
