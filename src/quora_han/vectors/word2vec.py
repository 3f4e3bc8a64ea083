"""word2vec's binary format."""

from collections.abc import Iterable, Iterator
from itertools import chain

import numpy as np

from quora_han.base.errors import InputError
from quora_han.vectors.text_format import (
    MAX_VECTOR_LINE_BYTES,
    VECTOR_HEADER,
    VectorBlock,
    VectorSelection,
    check_vector_count,
    decode_vector_token,
)


def binary_vector_blocks(
    chunks: Iterable[bytes], label: str, selection: VectorSelection | None
) -> Iterator[VectorBlock]:
    """After a header line, each record is a token, a space and little-endian float32 values."""
    chunks = iter(chunks)
    first_line, _, first_chunk = next(chunks, b"").partition(b"\n")
    header = VECTOR_HEADER.fullmatch(first_line)
    if not header or not int(header[1]) or not 0 < 4 * int(header[2]) < MAX_VECTOR_LINE_BYTES:
        raise InputError(
            f"{label}, line 1: expected word2vec's header, a count of vectors and a width below "
            f"{MAX_VECTOR_LINE_BYTES // 4:,}. For a fastText model, use its .vec file."
        )
    dim, count, rest = int(header[2]), 0, b""
    wanted = set(selection.tokens) if selection else set()
    for chunk in chain([first_chunk], chunks):
        data, start = rest + chunk, 0
        tokens, records, numbers = [], [], []
        while (space := data.find(b" ", start)) >= 0 and (end := space + 1 + 4 * dim) <= len(data):
            token = decode_vector_token(data[start:space].lstrip(b"\n"))
            start, count = end, count + 1
            if selection is None or count <= selection.leading or token in wanted:
                tokens.append(token)
                records.append(data[space + 1 : end])
                numbers.append(count)
        rest = data[start:]
        vectors = np.frombuffer(b"".join(records), "<f4").reshape(len(tokens), dim)
        if not (finite := np.isfinite(vectors).all(axis=1)).all():
            raise InputError(
                f"{label}, vector {numbers[finite.argmin()]}: holds a NaN or an infinity. "
                "Download the file again."
            )
        if len(rest) > MAX_VECTOR_LINE_BYTES:
            raise InputError(
                f"{label}, vector {count + 1}: the record passes the limit of "
                f"{MAX_VECTOR_LINE_BYTES:,} bytes. Check that this is a word2vec file."
            )
        if tokens:
            yield VectorBlock(tokens, vectors)
    if rest.strip():
        raise InputError(
            f"{label}, vector {count + 1}: the file is truncated, or is not word2vec binary. "
            "Download it again, or end its name in .txt if it is text."
        )
    check_vector_count(f"{label}, vector {count}", count, int(header[1]))
