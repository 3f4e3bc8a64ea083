"""Other ways to read word vectors, as peers to time against.

Run `python -m benchmarks.vector_peers READER FILE`, where READER is dict, pandas or pyarrow.
It reads the file and prints the number of vectors.
"""

import csv
import io
import sys
import zipfile
from pathlib import Path

import numpy as np

DIM = 300  # GloVe 840B's width.


def get_coefs(word: str, *numbers: str) -> tuple[str, np.ndarray]:
    """A line's word and its vector, under the name that Kaggle's kernels give this function."""
    return word, np.asarray(numbers, dtype="float32")


def load_dict(path: Path | zipfile.Path) -> dict[str, np.ndarray]:
    """Every word's vector in a dict, which is the usual way in a Kaggle kernel."""
    with path.open("rb") as stream:
        lines = io.TextIOWrapper(stream, encoding="utf-8", errors="ignore")
        return dict(get_coefs(*line.rstrip().split(" ")) for line in lines)


def load_pandas(path: Path) -> np.ndarray:
    """The vectors as (words, DIM), by pandas. It skips the tokens that hold a space."""
    import pandas as pd

    column_types = {0: str} | dict.fromkeys(range(1, DIM + 1), np.float32)
    options = {"quoting": csv.QUOTE_NONE, "na_filter": False, "on_bad_lines": "skip"}
    return pd.read_csv(
        path, sep=" ", header=None, index_col=0, dtype=column_types, **options
    ).to_numpy()


def load_pyarrow(path: Path) -> np.ndarray:
    """The same by pyarrow's CSV reader, on all cores."""
    import pyarrow as pa
    import pyarrow.csv as reader

    column_types = {"token": pa.binary()} | dict.fromkeys(map(str, range(DIM)), pa.float32())
    table = reader.read_csv(
        path,
        reader.ReadOptions(column_names=list(column_types)),
        reader.ParseOptions(delimiter=" ", quote_char=False, invalid_row_handler=lambda _: "skip"),
        reader.ConvertOptions(column_types=column_types, null_values=[]),
    )
    blocks = table.drop_columns("token").to_batches()
    return np.concatenate([block.to_tensor().to_numpy() for block in blocks])


READERS = {"dict": load_dict, "pandas": load_pandas, "pyarrow": load_pyarrow}

if __name__ == "__main__":
    name, file = sys.argv[1:]
    print(len(READERS[name](Path(file))))
