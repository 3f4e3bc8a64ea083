"""An exported model's file: a zip of JSON, arrays and ONNX graphs, in folders."""

import json
import zipfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

MODEL_VERSION, MODEL_HEADER = 1, "model.json"
Parts = dict[str, Any]  # By file name: an array for .npy, any value for .json, or else bytes.


@dataclass(frozen=True)
class PartReader:
    """The zip's checksums vouch for each part as it is read."""

    archive: zipfile.ZipFile
    folder: str = ""

    def within(self, folder: str) -> "PartReader":
        return replace(self, folder=f"{self.folder}{folder}/")

    def __contains__(self, name: str) -> bool:
        return self.folder + name in self.archive.namelist()

    def content(self, name: str) -> bytes:
        return self.archive.read(self.folder + name)

    def json(self, name: str) -> Any:
        return json.loads(self.content(name))

    def array(self, name: str) -> np.ndarray:
        with self.archive.open(self.folder + name) as file:
            array = np.lib.format.read_array(file, allow_pickle=False)
            if file.read(1):
                raise ValueError(f"{name} is longer than its shape")
        return array


def write_parts(archive: zipfile.ZipFile, folder: str, parts: Parts) -> None:
    for name, part in parts.items():
        with archive.open(folder + name, "w", force_zip64=True) as file:
            if isinstance(part, np.ndarray):
                np.lib.format.write_array(file, part, allow_pickle=False)
            else:
                file.write(part if isinstance(part, bytes) else json.dumps(part).encode())


def is_model_file(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return MODEL_HEADER in archive.namelist()
    except zipfile.BadZipFile:
        return False
