"""An exported model, opened."""

import zipfile
from pathlib import Path

import numpy as np

from quora_han.base.errors import InputError
from quora_han.base.files import Json, check_version
from quora_han.learners.texts import Texts
from quora_han.serving.file import MODEL_HEADER, MODEL_VERSION, PartReader
from quora_han.serving.members import MEMBER_KINDS
from quora_han.serving.scorer import Scorer
from quora_han.serving.texts import LONE_CHARS, LoneText, ServedTexts
from quora_han.serving.vectors import compact_store
from quora_han.settings.settings import Member, Settings
from quora_han.tasks.blend import Blend
from quora_han.tasks.choice import named_task


def with_tuples(values: Json) -> Json:
    return {key: tuple(v) if isinstance(v, list) else v for key, v in values.items()}


class Model(Scorer):
    """It is all in memory and never changes, so threads and forked processes may share it."""

    chunk_chars = 1_000_000

    def __init__(self, path: Path, parts: PartReader) -> None:
        self.path, header = path.resolve(), parts.json(MODEL_HEADER)
        check_version(path, header["format_version"], MODEL_VERSION)
        self.classes, self.threshold = list(header["classes"]), header["threshold"]
        self.settings, self.prior = Settings(**header["reading"]), header.get("prior")
        self.task = named_task(header["task"], tuple(self.classes), self.settings)
        self.blend = Blend(**header["blend"], task=self.task)
        self.stores = {
            name: compact_store(path, name, parts.within(f"vectors/{at}"))
            for at, name in enumerate(header["vectors"])
        }
        self.members = [Member(**with_tuples(entry["settings"])) for entry in header["members"]]
        self.readers = [
            MEMBER_KINDS[entry["kind"]](member, parts.within(f"members/{member.name}"))
            for entry, member in zip(header["members"], self.members, strict=True)
        ]
        self.predict(["Do its parts fit?"])  # This also builds the stores' indexes.

    def __repr__(self) -> str:
        return f"load_model({str(self.path)!r})"

    def __reduce__(self) -> tuple:
        return load_model, (self.path,)

    def holds(self, path: Path) -> bool:
        return path.resolve() == self.path

    def texts(self, strings: list[str]) -> Texts:
        kind = LoneText if len(strings) == 1 and len(strings[0]) <= LONE_CHARS else ServedTexts
        return kind(strings, self.members, self.stores.__getitem__)

    def member_probabilities(self, texts: Texts) -> np.ndarray:
        each = (self.task.probabilities(reader.logits(texts)) for reader in self.readers)
        return np.stack([of_models.mean(axis=0) for of_models in each], axis=-1)


def load_model(path: Path | str) -> Model:
    """Open a file that `quora-han export` wrote: `predict_proba`, `predict` and `classes`."""
    if not (path := Path(path)).is_file():
        cause = "a folder, not a model's file" if path.is_dir() else "no such file"
        raise InputError(f"{path}: {cause}. Make one with `quora-han export RUN --out MODEL`.")
    with path.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                return Model(path, PartReader(archive))
        except (InputError, MemoryError):
            raise
        except Exception as error:  # Those of ONNX Runtime have no other base class.
            raise InputError(
                f"{path}: damaged, or not an exported model ({' '.join(str(error).split()):.200}). "
                "Copy it again, or make it with `quora-han export RUN --out MODEL`."
            ) from None
