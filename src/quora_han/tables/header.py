"""Where a delimited file's header is, and what parts its fields."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from importlib.util import find_spec, module_from_spec
from itertools import islice
from types import ModuleType

from quora_han.base.errors import InputError
from quora_han.tables.dataset import column_key
from quora_han.tables.table import MAX_ROW_CHARS, TableFile, no_rows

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
