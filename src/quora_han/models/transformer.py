"""A pretrained encoder as a learner, and how its files are found.

The files come from a folder, from a dataset attached to a kernel, or from the Hugging Face hub.
PyTorch is imported only when a transformer fits, predicts or is exported.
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

WEIGHT_FILES = "model*.safetensors"
# The files of an encoder that are fetched, digested and uploaded. None is code or a pickle.
ENCODER_FILES = ("*.json", "*.txt", "*.model", WEIGHT_FILES)
# A revision that starts with this is the digest of a folder. Any other is one of the hub's.
FOLDER_REVISION = "sha256:"
# The most characters that Kaggle allows in a dataset's name.
LONGEST_SLUG = 50
# A learning rate above this draws a warning, as it would undo the encoder's pretraining.
DESTRUCTIVE_RATE = 5e-4


class TransformerLearner(Learner[PackedStrings]):
    """`model=transformer`: the pretrained `encoder`, fine-tuned under a new last layer."""

    uses_encoder = True
    uses_gpu = True
    can_be_student = True
    exported_kind = "encoders"

    def resolved(self, asked: Settings) -> Self:
        """Fetch the encoder, and pin its revision so that every fold starts from the same files.

        An encoder knows the language already, so `auto` gives half a network's epochs and batch.
        """
        require_extra("torch", "transformers")
        member = self.member
        if asked.epochs == "auto":
            member = replace(member, epochs=math.ceil(member.epochs / 2))
        if asked.batch_size == "auto":
            member = replace(member, batch_size=math.ceil(member.batch_size / 2))
        revision = find_encoder(member.encoder, member.encoder_revision).revision
        log.info("encoder: %s at %.19s", member.encoder, revision)
        if member.learning_rate > DESTRUCTIVE_RATE:
            log.warning("so high a learning_rate erases what an encoder knows. Try 0.0001")
        return replace(self, member=replace(member, encoder_revision=revision))

    def prepare(self, texts: Texts) -> PackedStrings:
        """Clean the texts. Each job tokenises its own rows, with the encoder's tokeniser."""
        return packed_strings(texts, TextRules.of(self.member))

    def steps(self, rows: int) -> int:
        """A step is one batch."""
        return math.ceil(rows / self.member.batch_size) * self.member.epochs

    def fit(self, features: PackedStrings, fitting: FitInputs) -> FitResult:
        """Fine-tune the encoder with PyTorch."""
        from quora_han.models.transformer_torch import fit_transformer

        return fit_transformer(self.member, self.task, features, fitting)

    def load(self, weights: Weights) -> Predictor[PackedStrings]:
        """The fine-tuned encoder. It needs none of the pretrained one's files."""
        require_extra("torch", "transformers")
        from quora_han.models.transformer_torch import EncoderModel

        return EncoderModel.restored(weights, self.member, self.task)

    def gpu_fault(self) -> str:
        """Why PyTorch cannot use this process's GPU, or "" if it can."""
        from quora_han.models.transformer_torch import torch

        if not torch.cuda.is_available():
            return f"PyTorch {torch.__version__} finds no GPU that it can use"
        # This raises if PyTorch sees the GPU but cannot run anything on it.
        torch.ones(1, device="cuda").sum().item()
        return ""

    def search_ranges(self) -> SearchRanges:
        """How fast and how long the encoder is fine-tuned."""
        return {"learning_rate": (1e-5, 3e-4), "epochs": (1, 5)}

    def exported_parts(self, models: list[Weights], float_type: type[np.floating]) -> Parts:
        """An ONNX graph for each model, and the tokeniser. The weights stay in half precision."""
        require_extra("torch", "transformers", "onnxscript")
        from quora_han.models.transformer_onnx import encoder_parts

        return encoder_parts(self.member, self.task, models)


def require_extra(*libraries: str) -> None:
    """Refuse, with the command that installs them, if any of these libraries is missing."""
    missing = [name for name in libraries if not find_spec(name)]
    if missing:
        raise InputError(
            f"A transformer needs {' and '.join(missing)}. Run `make install EXTRAS=transformer`, "
            "or `pip install '.[transformer]'`."
        )


@dataclass(frozen=True)
class Encoder:
    """A pretrained encoder's files on this machine."""

    folder: Path
    revision: str  # The hub's commit, or a digest of the folder's files.


def find_encoder(name: str, revision: str) -> Encoder:
    """The encoder that the settings `encoder` and `encoder_revision` ask for.

    `name` is tried as a folder, then among a kernel's datasets, and last on the hub.
    """
    folder = local_folder(name)
    if folder is None:
        snapshot = download_encoder(name, revision)
        check_holds_encoder(snapshot, name)
        return Encoder(snapshot, snapshot.name)  # The hub names the folder after its commit.
    check_holds_encoder(folder, name)
    found = folder_revision(folder)
    if revision.startswith(FOLDER_REVISION) and revision != found:
        raise InputError(f"{folder}: its files are not those of encoder_revision. Restore them.")
    return Encoder(folder, found)


def local_folder(name: str) -> Path | None:
    """The folder that `name` is, or that stands for it in a kernel, if there is one."""
    folder = Path(name).expanduser()
    if name and folder.is_dir():
        return folder
    if KERNEL_INPUT in os.environ:
        return attached_encoder(name, Path(os.environ[KERNEL_INPUT]))
    return None


def attached_encoder(name: str, kernel_input: Path) -> Path | None:
    """The dataset that `kaggle push` made of the encoder, or else the only encoder attached."""
    datasets = [*kernel_input.glob("*"), *kernel_input.glob("datasets/*/*")]
    encoders = sorted({folder.resolve() for folder in datasets if holds_encoder(folder)})
    for folder in encoders:
        if folder.name == encoder_slug(name):
            return folder
    if len(encoders) == 1:
        log.warning("taking %s, the only encoder attached, for %s", encoders[0], name)
        return encoders[0]
    return None


def download_encoder(name: str, revision: str) -> Path:
    """Fetch the encoder's files into the hub's cache, unless they are there. Gives their folder."""
    require_extra("huggingface_hub")
    from huggingface_hub import snapshot_download

    try:
        folder = snapshot_download(
            name,
            revision=revision or None,
            allow_patterns=list(ENCODER_FILES),
            ignore_patterns="*/*",
        )
    except Exception as error:  # The hub's client passes on the errors of its HTTP library.
        cause = " ".join(str(error).split())
        raise InputError(
            f"encoder={name}: not a folder, and it cannot be fetched from Hugging Face "
            f"({cause:.200}). Check the name, or run `hf download NAME --local-dir DIR` where "
            "there is a network, and pass --set encoder=DIR. In a kernel, `quora-han kaggle push` "
            "attaches it."
        ) from None
    return Path(folder)


def holds_encoder(folder: Path) -> bool:
    """Whether the folder has a model's config, and its weights as safetensors."""
    return (folder / "config.json").is_file() and any(folder.glob(WEIGHT_FILES))


def check_holds_encoder(folder: Path, name: str) -> None:
    """Refuse a folder from which no encoder can be loaded safely."""
    if not holds_encoder(folder):
        raise InputError(
            f"encoder={name}: it lacks config.json or model.safetensors. Other weights are pickles "
            "and could run code. If you trust it, convert it with save_pretrained."
        )


def encoder_files(folder: Path) -> list[Path]:
    """The files in the folder that belong to the encoder, in a fixed order."""
    paths = (path for pattern in ENCODER_FILES for path in folder.glob(pattern))
    return sorted(path for path in paths if path.is_file())


def folder_revision(folder: Path) -> str:
    """A digest of the encoder's files, which stands in for a commit."""
    digest = hashlib.sha256()
    for path in encoder_files(folder):
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return FOLDER_REVISION + digest.hexdigest()


def encoder_slug(name: str) -> str:
    """The name of the Kaggle dataset that `kaggle push` makes of the encoder."""
    short = re.sub(r"[^a-z0-9]+", "-", Path(name).name.lower()).strip("-")
    return f"quora-han-encoder-{short}"[:LONGEST_SLUG].strip("-")
