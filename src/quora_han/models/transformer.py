"""Finds an encoder's files: in a folder, among a kernel's mounts, or on the Hugging Face hub.

A pretrained encoder, as a learner. PyTorch loads only where one fits or predicts.
"""

import hashlib
import math
import os
import re
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Self

import numpy as np

from quora_han.core.errors import InputError
from quora_han.core.files import Json
from quora_han.core.logs import log
from quora_han.core.process import KERNEL_INPUT
from quora_han.core.settings import Settings
from quora_han.data.text_rules import TextRules
from quora_han.models.features import PackedStrings, Texts, packed_strings
from quora_han.models.learner import (
    FitInputs,
    FitResult,
    Learner,
    Parts,
    Predictor,
    SearchRanges,
    Weights,
)

# Neither code nor pickles.
ENCODER_FILES = ("*.json", "*.txt", "*.model", "model*.safetensors")
FOLDER_REVISION = "sha256:"


@dataclass(frozen=True)
class Encoder:
    folder: Path
    revision: str  # The hub's commit, or a digest of a folder's files.


def require_extra(*libraries: str) -> None:
    if missing := [name for name in libraries if not find_spec(name)]:
        raise InputError(
            f"A transformer needs {' and '.join(missing)}. Run `make install EXTRAS=transformer`, "
            "or `pip install '.[transformer]'`."
        )


def encoder_files(folder: Path) -> list[Path]:
    return sorted(path for each in ENCODER_FILES for path in folder.glob(each) if path.is_file())


def holds_encoder(folder: Path) -> bool:
    return (folder / "config.json").is_file() and any(folder.glob(ENCODER_FILES[-1]))


def encoder_slug(name: str) -> str:
    """What its Kaggle dataset is called."""
    short = re.sub(r"[^a-z0-9]+", "-", Path(name).name.lower()).strip("-")
    return f"quora-han-encoder-{short}"[:50].strip("-")


def find_encoder(name: str, revision: str) -> Encoder:
    folder = Path(name).expanduser()
    own = folder if name and folder.is_dir() else mounted_encoder(name)
    folder = own or downloaded_encoder(name, revision)
    if not holds_encoder(folder):
        raise InputError(
            f"encoder={name}: it lacks config.json or model.safetensors. Other weights are pickles "
            "and could run code. If you trust it, convert it with save_pretrained."
        )
    if not own:
        return Encoder(folder, folder.name)
    digest = hashlib.sha256()
    for path in encoder_files(folder):
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    found = FOLDER_REVISION + digest.hexdigest()
    if revision.startswith(FOLDER_REVISION) and revision != found:
        raise InputError(f"{folder}: its files are not those of encoder_revision. Restore them.")
    return Encoder(folder, found)


def mounted_encoder(name: str) -> Path | None:
    """In a kernel: the dataset that `push` made of it, or else the only encoder attached."""
    if KERNEL_INPUT not in os.environ:
        return None
    root = Path(os.environ[KERNEL_INPUT])
    paths = (path for pattern in ("*", "datasets/*/*") for path in root.glob(pattern))
    mounts = sorted({path.resolve() for path in paths if holds_encoder(path)})
    if named := [path for path in mounts if path.name == encoder_slug(name)]:
        return named[0]
    if len(mounts) == 1:
        log.warning("taking %s, the only encoder attached, for %s", mounts[0], name)
        return mounts[0]
    return None


def downloaded_encoder(name: str, revision: str) -> Path:
    require_extra("huggingface_hub")
    from huggingface_hub import snapshot_download

    wanted = {"allow_patterns": list(ENCODER_FILES), "ignore_patterns": "*/*"}
    try:
        return Path(snapshot_download(name, revision=revision or None, **wanted))
    except Exception as error:  # The hub's client passes on those of its HTTP library.
        raise InputError(
            f"encoder={name}: not a folder, and it cannot be fetched from Hugging Face "
            f"({' '.join(str(error).split()):.200}). Check the name, or run `hf download NAME "
            "--local-dir DIR` where there is a network, and pass --set encoder=DIR. In a kernel, "
            "`quora-han kaggle push` attaches it."
        ) from None


DESTRUCTIVE_RATE = 5e-4


class TransformerLearner(Learner[PackedStrings]):
    uses_encoder = True
    uses_gpu = True
    can_be_student = True
    exported_kind = "encoders"

    def resolved(self, asked: Settings) -> Self:
        """An encoder knows the language already, so `auto` is half of what a network takes."""
        require_extra("torch", "transformers")
        member, keys = self.member, ("epochs", "batch_size")
        values: Json = {
            k: (getattr(member, k) + 1) // 2 for k in keys if getattr(asked, k) == "auto"
        }
        revision = find_encoder(member.encoder, member.encoder_revision).revision
        log.info("encoder: %s at %s", member.encoder, revision[:19])
        if member.learning_rate > DESTRUCTIVE_RATE:
            log.warning("so high a learning_rate erases what an encoder knows. Try 0.0001")
        return replace(self, member=replace(member, encoder_revision=revision, **values))

    def prepare(self, texts: Texts) -> PackedStrings:
        return packed_strings(texts, TextRules.of(self.member))

    def steps(self, rows: int) -> int:
        return math.ceil(rows / self.member.batch_size) * self.member.epochs

    def fit(self, features: PackedStrings, fitting: FitInputs) -> FitResult:
        from quora_han.models.transformer_torch import fit_transformer

        return fit_transformer(self.member, self.task, features, fitting)

    def load(self, weights: Weights) -> Predictor[PackedStrings]:
        require_extra("torch", "transformers")
        from quora_han.models.transformer_torch import EncoderModel

        return EncoderModel.restored(weights, self.member, self.task)

    def search_ranges(self) -> SearchRanges:
        return {"learning_rate": (1e-5, 3e-4), "epochs": (1, 5)}

    def exported_parts(self, models: list[Weights], float_type: type[np.floating]) -> Parts:
        from quora_han.models.transformer_onnx import encoder_parts

        return encoder_parts(self.member, self.task, models)

    def gpu_fault(self) -> str:
        from quora_han.models.transformer_torch import torch

        if not torch.cuda.is_available():
            return f"PyTorch {torch.__version__} finds no GPU that it can use"
        torch.ones(1, device="cuda").sum().item()
        return ""
