"""Finds a pretrained encoder's files: in a folder, among a kernel's datasets, or on the hub."""

import hashlib
import os
import re
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from quora_han.core.errors import InputError
from quora_han.core.logs import log
from quora_han.core.process import KERNEL_INPUT

WEIGHT_FILES = "model*.safetensors"
# The files of an encoder that are fetched, digested and uploaded. None is code or a pickle.
ENCODER_FILES = ("*.json", "*.txt", "*.model", WEIGHT_FILES)
# Where sentence-transformers saves an encoder's pooling, and its name in a dataset, which is flat.
POOLING_FILE = "1_Pooling/config.json"
FLAT_POOLING_FILE = "1_Pooling.config"
LONGEST_WINDOW = 512  # A frozen encoder reads no more tokens at once, since their cost is squared.
# A revision that starts with this is the digest of a folder. Any other is one of the hub's.
FOLDER_REVISION = "sha256:"
# The most characters that Kaggle allows in a dataset's name.
LONGEST_SLUG = 50


def require_extra(*libraries: str) -> None:
    """Refuse, with the command that installs them, if any of these libraries is missing."""
    missing = [name for name in libraries if not find_spec(name)]
    if missing:
        raise InputError(
            f"This encoder needs {' and '.join(missing)}. Run `make install EXTRAS=transformer`, "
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
            allow_patterns=[*ENCODER_FILES, POOLING_FILE],
            ignore_patterns="[!1]*/*",  # Other folders hold copies of the model in other formats.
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


def pooling_file(folder: Path) -> Path:
    """The file that says how the encoder pools its states. It need not exist."""
    flat = folder / FLAT_POOLING_FILE
    return flat if flat.is_file() else folder / POOLING_FILE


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
