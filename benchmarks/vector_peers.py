"""Other ways to read word vectors, as peers to time against. As a program: READER FILE."""

import csv
import io
import sys
import zipfile
from pathlib import Path

import numpy as np

DIM = 300


def get_coefs(word: str, *numbers: str) -> tuple[str, np.ndarray]:
    return word, np.asarray(numbers, dtype="float32")


def load_dict(path: Path | zipfile.Path) -> dict[str, np.ndarray]:
    """The usual way in a Kaggle kernel."""
    with path.open("rb") as stream:
        lines = io.TextIOWrapper(stream, encoding="utf-8", errors="ignore")
        return dict(get_coefs(*line.rstrip().split(" ")) for line in lines)


def load_pandas(path: Path) -> np.ndarray:
    import pandas as pd

    kinds = {0: str} | dict.fromkeys(range(1, DIM + 1), np.float32)
    options = {"quoting": csv.QUOTE_NONE, "na_filter": False, "on_bad_lines": "skip"}
    return pd.read_csv(path, sep=" ", header=None, index_col=0, dtype=kinds, **options).to_numpy()


def load_pyarrow(path: Path) -> np.ndarray:
    """On all cores. Like pandas, it skips the tokens that hold a space."""
    import pyarrow as pa
    import pyarrow.csv as reader

    kinds = {"token": pa.binary()} | dict.fromkeys(map(str, range(DIM)), pa.float32())
    table = reader.read_csv(
        path,
        reader.ReadOptions(column_names=list(kinds)),
        reader.ParseOptions(delimiter=" ", quote_char=False, invalid_row_handler=lambda _: "skip"),
        reader.ConvertOptions(column_types=kinds, null_values=[]),
    )
    blocks = table.drop_columns("token").to_batches()
    return np.concatenate([block.to_tensor().to_numpy() for block in blocks])


if __name__ == "__main__":
    print(len(globals()[f"load_{sys.argv[1]}"](Path(sys.argv[2]))))
