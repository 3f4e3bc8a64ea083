"""Rows in chunks, so that memory follows neither their number nor their length."""

import threading
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

Row = TypeVar("Row")
CHUNK_CHARS = 8_000_000
ROW_CHARS = 20  # What even an empty text costs.


def sized_chunks(
    rows: Iterable[Row], chars: Callable[[Row], int], most: int | None = None
) -> Iterator[list[Row]]:
    chunk, size = list[Row](), 0
    for row in rows:
        chunk.append(row)
        if (size := size + chars(row) + ROW_CHARS) >= (most or CHUNK_CHARS):
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def chunks_as_they_come(rows: Iterable[Row], chars: Callable[[Row], int]) -> Iterator[list[Row]]:
    """Each holds what arrived while the last was in use. A fault follows the rows before it."""
    change, waiting, size, ending = threading.Condition(), list[Row](), 0, list[Exception]()

    def read() -> None:
        nonlocal size
        try:
            for row in rows:
                with change:
                    while size >= CHUNK_CHARS:
                        change.wait()
                    waiting.append(row)
                    size += chars(row) + ROW_CHARS
                    change.notify()
            raise StopIteration
        except Exception as error:
            with change:
                ending.append(error)
                change.notify()

    threading.Thread(target=read, daemon=True).start()
    while True:
        with change:
            change.wait_for(lambda: waiting or ending)
            chunk, size = waiting.copy(), 0
            waiting.clear()
            change.notify()
        if chunk:
            yield chunk
        elif isinstance(ending[0], StopIteration):
            return
        else:
            raise ending[0]
