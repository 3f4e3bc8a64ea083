"""Tables whose cells have types: JSON Lines and Parquet. Each cell reads as a CSV's would."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any

from quora_han.base.errors import InputError
from quora_han.base.messages import brief_repr
from quora_han.base.streams import open_input_bytes
from quora_han.tables.table import UNDECODED_BYTE, Rows, TableFile, no_rows, wrong_encoding

NAMING_RECORDS = 2000
PARQUET_BATCH_ROWS = 1024


def cell_text(value: Any, key: str, place: str, encoding: str) -> str:
    """`key` is the setting that names the cell's column, if any does."""
    if isinstance(value, str):  # JSON can spell half an emoji, which no file could then hold.
        return value if value.isascii() else UNDECODED_BYTE.sub("\ufffd", value)
    if isinstance(value, bytes):
        try:
            return value.decode(encoding) if key else value.decode(encoding, "ignore")
        except UnicodeError:
            raise wrong_encoding(place, encoding) from None
    if not isinstance(value, list | tuple | dict):
        return "" if value is None or value != value else str(value)
    if isinstance(value, list) and key in ("", "label_column"):
        labels = [cell_text(item, key and "item", place, encoding) for item in value]
        if len(set(labels)) == len(labels):  # A list of 0 and 1 for each label has repeats.
            return "|".join(labels)
    if key:
        wanted = "one label, or a list of distinct ones" if key == "label_column" else "one value"
        raise InputError(
            f"{place}: a cell holds {brief_repr(str(value))}, where {wanted} is needed. "
            "Give each value a column of its own, or join a text's parts."
        )
    return ""


class RecordTable:
    """A record is one row's values, by their columns' names."""

    remedy, unit = "", "line"
    names: list[str]

    def __init__(self, file: TableFile) -> None:
        self.file, self.place = file, f"{file}, {self.unit} 1"

    def records(self, names: list[str]) -> Iterator[tuple[int, dict]]:
        raise NotImplementedError

    def rows(self, positions: list[int], keys: Sequence[str] = ()) -> Rows:
        names, number, label = [self.names[at] for at in positions], 0, f"{self.file}, {self.unit}"
        columns = list(zip(names, keys or [""] * len(names), strict=True))
        for number, record in self.records(names):
            place, encoding = f"{label} {number}", self.file.encoding
            yield number, [cell_text(record.get(n), key, place, encoding) for n, key in columns]
        if not number:
            raise no_rows(self.place, "no rows")


def without_doubled_keys(pairs: list[tuple[str, Any]]) -> dict:
    if len(record := dict(pairs)) < len(pairs):
        raise ValueError("a key is given twice")
    return record


class JsonLines(RecordTable):
    # Numbers stay as written. pandas would round long ids, and turn others into dates.
    decoder = json.JSONDecoder(
        parse_float=str, parse_int=str, strict=False, object_pairs_hook=without_doubled_keys
    )

    def __init__(self, file: TableFile) -> None:
        super().__init__(file)
        first = islice(self.records([]), NAMING_RECORDS)
        self.names = list(dict.fromkeys(name for _, record in first for name in record))
        if not self.names:
            raise no_rows(self.place, "no rows")

    def records(self, names: list[str]) -> Iterator[tuple[int, dict]]:
        for number, line in enumerate(self.file.lines(), 1):
            if not (line := line.removeprefix("\ufeff").strip()):
                continue
            try:
                if not line.startswith("{"):
                    raise ValueError(f"it starts with {brief_repr(line[:20])}")
                yield number, self.decoder.decode(line)
            except (ValueError, RecursionError) as error:
                raise InputError(
                    f"{self.file}, line {number}: not one JSON object "
                    f"({getattr(error, 'msg', error)}). JSON Lines has a whole object on each "
                    "line, as pandas writes with to_json(orient='records', lines=True)."
                ) from None


class Parquet(RecordTable):
    unit = "row"

    def __init__(self, file: TableFile) -> None:
        super().__init__(file)
        with self.opened() as parquet:
            self.names = [n for n in parquet.schema_arrow.names if not n.startswith("__index_")]

    @contextmanager
    def opened(self) -> Iterator[Any]:
        from pyarrow import ArrowException, parquet

        with open_input_bytes(self.file.path, self.file.member, {}) as stream:
            try:
                yield parquet.ParquetFile(stream, page_checksum_verification=True)
            except (ArrowException, OSError, OverflowError, ValueError) as error:
                if isinstance(error, InputError):
                    raise
                raise InputError(
                    f"{self.file}: cut off, damaged, or not Parquet ({str(error).strip():.150}). "
                    "Download it again, or give it the suffix of its format."
                ) from None

    def records(self, names: list[str]) -> Iterator[tuple[int, dict]]:
        with self.opened() as parquet:
            columns = list(dict.fromkeys(names))
            batches = parquet.iter_batches(PARQUET_BATCH_ROWS, columns=columns, use_threads=False)
            yield from enumerate((row for batch in batches for row in batch.to_pylist()), 1)
