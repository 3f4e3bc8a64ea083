"""The tables whose rows are records: JSON, Parquet, fastText's lines and a folder for each class.

Their cells have types, and each is turned into the text that a CSV file would hold, so that later
code sees strings whatever the format.
"""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import islice
from typing import Any

from quora_han.core.errors import InputError, brief_repr, counted
from quora_han.core.files import visible_files
from quora_han.core.logs import log
from quora_han.data.streams import open_input_bytes
from quora_han.data.table_files import (
    BYTE_ORDER_MARK,
    MAX_ROW_CHARS,
    UNDECODED_BYTE,
    NumberedRows,
    TableFile,
    class_folders,
    no_rows,
    overlong_row,
    text_files,
    wrong_encoding,
)
from quora_han.tasks.labels import label_key

Record = dict[str, Any]  # One row's values, by the names of their columns.

NAMING_RECORDS = 2000  # JSON has no header, so its columns are the keys of this many rows.
PARQUET_BATCH_ROWS = 1024  # How many rows become Python objects at a time.
FASTTEXT_LABEL = re.compile(r"(?<!\S)__label__(\S+)\s*")
UNLABELLED_FOLDERS = ("unsup", "unlabeled", "unlabelled")  # Their texts have no class.


def cell_text(value: Any, key: str, place: str, encoding: str) -> str:
    """A typed cell as text. A missing value is empty, and a list or a map of labels is JSON.

    `key` is the setting that names the cell's column. It is empty in a preview, which refuses
    no cell, since it also reads the columns that nobody will use.
    """
    if isinstance(value, str):
        # JSON can spell half of an emoji, which could not be written to any file again.
        return value if value.isascii() else UNDECODED_BYTE.sub("\ufffd", value)
    if isinstance(value, bytes):
        try:
            return value.decode(encoding, "strict" if key else "ignore")
        except UnicodeError:
            raise wrong_encoding(place, encoding) from None
    if isinstance(value, list | tuple | dict):
        return nested_cell_text(value, key, place, encoding)
    is_missing = value is None or value != value  # Only NaN differs from itself.
    return "" if is_missing else str(value)


def nested_cell_text(value: Any, key: str, place: str, encoding: str) -> str:
    """`cell_text` for a list or a map. Only labels may come in that form."""

    def with_texts(part: Any) -> Any:
        if isinstance(part, dict):
            return {with_texts(name): with_texts(item) for name, item in part.items()}
        if isinstance(part, list | tuple):
            return list(map(with_texts, part))
        return cell_text(part, key, place, encoding)

    if key not in ("", "label_column"):
        raise InputError(
            f"{place}: a cell holds {brief_repr(str(value))}, where one value is needed. "
            "Give each value a column of its own, or join a text's parts."
        )
    if isinstance(value, list) and value and isinstance(value[0], tuple):
        value = dict(value)  # pyarrow gives a map as a list of pairs.
    if not key and not could_be_labels(value):
        return ""
    return json.dumps(with_texts(value), ensure_ascii=False, separators=(",", ":"))


def could_be_labels(value: Any) -> bool:
    """Whether this is a flat list, a map that wraps one, or a map of names to 0 and 1."""
    if not isinstance(value, dict):
        return not any(isinstance(item, list | dict) for item in value)
    items = list(value.values())
    if len(items) == 1 and isinstance(items[0], list):
        return could_be_labels(items[0])
    return all(label_key(str(item or 0)) in ("0", "1") for item in items)


class RecordTable(ABC):
    """An `OpenTable` whose rows are records of typed values."""

    unit = "line"  # What a message calls the place of a record.
    remedy = ""
    names: list[str]

    def __init__(self, file: TableFile) -> None:
        self.file = file
        self.place = f"{file}, {self.unit} 1"

    @abstractmethod
    def records(self, names: list[str]) -> Iterator[tuple[int, Record]]:
        """Each record with its number, counted from 1. Columns not in `names` may be left out."""

    def rows(self, positions: list[int], keys: Sequence[str] = ()) -> NumberedRows:
        """Each row's values in the columns at `positions`, as `cell_text` gives them."""
        names = [self.names[position] for position in positions]
        columns = list(zip(names, keys or [""] * len(names), strict=True))
        label = f"{self.file}, {self.unit}"
        encoding = self.file.encoding
        is_empty = True
        for number, record in self.records(names):
            is_empty = False
            place = f"{label} {number}"
            values = [cell_text(record.get(name), key, place, encoding) for name, key in columns]
            yield number, values
        if is_empty:
            raise no_rows(self.place, "no rows")


def record_of(pairs: list[tuple[str, Any]]) -> Record:
    """A JSON object as a dict. A repeated key is refused, since one value would be lost."""
    record = dict(pairs)
    if len(record) < len(pairs):
        raise ValueError("a key is given twice")
    return record


class JsonTable(RecordTable):
    """A table of JSON objects, whose columns are the keys of its first ones."""

    # Numbers stay as they were written, so that a long id is never rounded.
    decoder = json.JSONDecoder(
        parse_float=str, parse_int=str, strict=False, object_pairs_hook=record_of
    )

    def __init__(self, file: TableFile) -> None:
        super().__init__(file)
        first_records = islice(self.records([]), NAMING_RECORDS)
        self.names = list(dict.fromkeys(name for _, record in first_records for name in record))
        if not self.names:
            raise no_rows(self.place, "no rows")


class JsonLines(JsonTable):
    """A file with one JSON object on each line."""

    def records(self, names: list[str]) -> Iterator[tuple[int, Record]]:
        """Each line's whole object, with the line's number. Blank lines are skipped."""
        for number, line in enumerate(self.file.lines(), 1):
            line = line.removeprefix(BYTE_ORDER_MARK).strip()  # Joined files repeat the mark.
            if not line:
                continue
            try:
                if not line.startswith("{"):
                    raise ValueError(f"it starts with {brief_repr(line[:20])}")
                record = self.decoder.decode(line)
            except (ValueError, RecursionError) as error:
                cause = error.msg if isinstance(error, json.JSONDecodeError) else error
                raise InputError(
                    f"{self.file}, line {number}: not one JSON object ({cause}). JSON Lines has a "
                    "whole object on each line, as pandas writes with "
                    "to_json(orient='records', lines=True)."
                ) from None
            yield number, record


class JsonArray(JsonTable):
    """A file that is one JSON array of objects. It is read into memory whole."""

    unit = "item"

    @cached_property
    def items(self) -> list[Any]:
        """The array's items."""
        try:
            return self.decoder.decode(self.file.text())
        except (ValueError, RecursionError) as error:
            place, cause = str(self.file), str(error)
            if isinstance(error, json.JSONDecodeError):
                place, cause = f"{self.file}, line {error.lineno}", error.msg
            raise InputError(
                f"{place}: not one JSON array ({cause}). Check that the file is whole."
            ) from None

    def records(self, names: list[str]) -> Iterator[tuple[int, Record]]:
        """Each item, with its number."""
        for number, item in enumerate(self.items, 1):
            if not isinstance(item, dict):
                raise InputError(
                    f"{self.file}, item {number}: {brief_repr(str(item))} is not an object. Give "
                    "each row as one, as pandas writes with to_json(orient='records')."
                )
            yield number, item


class Parquet(RecordTable):
    """A Parquet file, without the column in which pandas saves an unnamed index."""

    unit = "row"

    def __init__(self, file: TableFile) -> None:
        super().__init__(file)
        with self.opened() as parquet:
            names = parquet.schema_arrow.names
        self.names = [name for name in names if not name.startswith("__index_")]

    @contextmanager
    def opened(self) -> Iterator[Any]:
        """Yield pyarrow's reader. Damage that it finds inside the block becomes an InputError."""
        from pyarrow import ArrowException, parquet  # An exported model runs without pyarrow.

        with open_input_bytes(self.file.path, self.file.member, {}) as stream:
            try:
                yield parquet.ParquetFile(stream, page_checksum_verification=True)
            except InputError:  # It is a ValueError too, and already says what is wrong.
                raise
            except (ArrowException, OSError, OverflowError, ValueError) as error:
                raise InputError(
                    f"{self.file}: cut off, damaged, or not Parquet ({str(error).strip():.150}). "
                    "Download it again, or give it the suffix of its format."
                ) from None

    def records(self, names: list[str]) -> Iterator[tuple[int, Record]]:
        """Each row with its number. Only the columns in `names` are read from the file."""
        with self.opened() as parquet:
            columns = list(dict.fromkeys(names))
            batches = parquet.iter_batches(PARQUET_BATCH_ROWS, columns=columns, use_threads=False)
            yield from enumerate((row for batch in batches for row in batch.to_pylist()), 1)


def has_fasttext_labels(file: TableFile) -> bool:
    """Whether the first line that is not blank has a `__label__` word."""
    return bool(FASTTEXT_LABEL.search(next(filter(str.strip, file.lines()), "")))


class FastTextLines(RecordTable):
    """A file with a text on each line, and its labels among the words as `__label__spam`."""

    def __init__(self, file: TableFile) -> None:
        super().__init__(file)
        self.is_labelled = has_fasttext_labels(file)
        self.names = ["text", "label"] if self.is_labelled else ["text"]

    def records(self, names: list[str]) -> Iterator[tuple[int, Record]]:
        """Each line with its number. Among test texts a blank one counts, so that none moves up."""
        for number, line in enumerate(self.file.lines(), 1):
            if self.is_labelled and not line.strip():
                continue
            line = line.removeprefix(BYTE_ORDER_MARK)  # Joined files repeat the mark.
            labels = list(dict.fromkeys(FASTTEXT_LABEL.findall(line)))
            text = FASTTEXT_LABEL.sub("", line).strip()
            yield number, {"text": text, "label": labels if len(labels) > 1 else "".join(labels)}


class TextFolder(RecordTable):
    """A folder with a file for each text, in a folder for each class if the texts have labels.

    A text's id is its file's path within the folder.
    """

    unit = "file"

    def __init__(self, file: TableFile) -> None:
        super().__init__(file)
        self.classes = class_folders(file.path)
        self.names = ["id", "text", "label"] if self.classes else ["id", "text"]
        self.place = str(file)

    def rows(self, positions: list[int], keys: Sequence[str] = ()) -> NumberedRows:
        """Also name the files that are left out, unless this is only a preview."""
        if keys:
            every = set(visible_files(self.file.path))
            every.update(path for folder in self.classes for path in visible_files(folder, "**/*"))
            if others := sorted(every.difference(text_files(self.file.path))):
                unread = counted(len(others), "file is", "files are")
                log.warning(f"{self.file}: {unread} not read, such as {others[0]}")
        return super().rows(positions, keys)

    def records(self, names: list[str]) -> Iterator[tuple[int, Record]]:
        """Each file with its number. Its text is read only if `names` asks for it."""
        for number, path in enumerate(text_files(self.file.path), 1):
            within = path.relative_to(self.file.path)
            label = "" if within.parts[0].lower() in UNLABELLED_FOLDERS else within.parts[0]
            record = {"id": within.as_posix(), "label": label}
            if "text" in names:
                if path.stat().st_size > 4 * MAX_ROW_CHARS:  # No character takes more bytes.
                    raise overlong_row(str(path), 1)
                record["text"] = TableFile(path, None, self.file.encoding).text().strip()
            yield number, record
