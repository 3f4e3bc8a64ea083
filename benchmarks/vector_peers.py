"""The usual way to load word vectors in a Kaggle kernel, as a peer to time against."""

import io
import zipfile
from contextlib import ExitStack
from pathlib import Path
from typing import IO

import numpy as np


def get_coefs(word: str, *numbers: str) -> tuple[str, np.ndarray]:
    return word, np.asarray(numbers, dtype="float32")


def load_dict(path: Path, member: str | None) -> dict[str, np.ndarray]:
    """Every vector of a headerless text file, or of the zip's `member`."""
    with ExitStack() as stack:
        stream: IO[bytes]
        if member is None:
            stream = stack.enter_context(path.open("rb"))
        else:
            archive = stack.enter_context(zipfile.ZipFile(path))
            stream = stack.enter_context(archive.open(member))
        lines = io.TextIOWrapper(stream, encoding="utf-8", errors="ignore")
        return dict(get_coefs(*line.rstrip().split(" ")) for line in lines)
