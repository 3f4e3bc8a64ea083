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

# An encoder's config and tokeniser, which are fetched, digested and uploaded with its weights.
DESCRIBING_FILES = ("*.json", "*.txt", "*.model")
SAFETENSORS_FILES = "model*.safetensors"
PICKLED_FILES = "pytorch_model*.bin"  # Used only where there are no safetensors, as for DeBERTa-v3.
# The handle of a model that Kaggle hosts: OWNER/MODEL/FRAMEWORK/VARIATION/VERSION.
KAGGLE_MODEL = re.compile(r"(\w[\w.-]*/){4}\d+")
# Where sentence-transformers saves an encoder's pooling, and its name in a dataset, which is flat.
POOLING_FILE = "1_Pooling/config.json"
FLAT_POOLING_FILE = "1_Pooling.config"
LONGEST_WINDOW = 512  # A frozen encoder reads no more tokens at once, since their cost is squared.
# A revision that starts with this is the digest of a folder. Any other is one of the hub's.
FOLDER_REVISION = "sha256:"
ENCODER_PREFIX = "quora-han-encoder-"  # It starts the name of each dataset that holds an encoder.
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
    """The Kaggle model or the dataset that `kaggle push` attached, or else the only encoder."""
    if KAGGLE_MODEL.fullmatch(name):
        return mounted_model(name.lower(), kernel_input)
    places = ("*", "datasets/*/*", "models/*/*/*/*/*")
    mounts = [folder for place in places for folder in kernel_input.glob(place)]
    encoders = sorted({folder.resolve() for folder in mounts if holds_encoder(folder)})
    for folder in encoders:
        if folder.name == encoder_slug(name):
            return folder
    if len(encoders) == 1:
        log.warning("taking %s, the only encoder attached, for %s", encoders[0], name)
        return encoders[0]
    return None


def mounted_model(handle: str, kernel_input: Path) -> Path | None:
    """A Kaggle model's encoder, which may be in a subfolder. An older layout has no owner."""
    for mount in (kernel_input / "models" / handle, kernel_input / handle.partition("/")[2]):
        folders = [config.parent for config in mount.rglob("config.json")]
        if encoders := list(filter(holds_encoder, folders)):
            return min(encoders)
    return None


def is_kaggle_model(name: str) -> bool:
    """Whether `name` is the handle of a model that Kaggle hosts, and no folder on this machine."""
    return bool(KAGGLE_MODEL.fullmatch(name)) and not Path(name).is_dir()


def download_encoder(name: str, revision: str) -> Path:
    """Fetch the encoder's files into the hub's cache, unless they are there. Gives their folder."""
    require_extra("huggingface_hub")
    from huggingface_hub import snapshot_download

    def fetch(weight_files: str) -> Path:
        folder = snapshot_download(
            name,
            revision=revision or None,
            allow_patterns=[*DESCRIBING_FILES, POOLING_FILE, weight_files],
            ignore_patterns="[!1]*/*",  # Other folders hold copies of the model in other formats.
        )
        return Path(folder)

    try:
        folder = fetch(SAFETENSORS_FILES)
        return folder if has_safetensors(folder) else fetch(PICKLED_FILES)
    except Exception as error:  # The hub's client passes on the errors of its HTTP library.
        cause = " ".join(str(error).split())
        raise InputError(
            f"encoder={name}: not a folder, and it cannot be fetched from Hugging Face "
            f"({cause:.200}). Check the name, or run `hf download NAME --local-dir DIR` where "
            "there is a network, and pass --set encoder=DIR. In a kernel, `quora-han kaggle push` "
            "attaches it."
        ) from None


def has_safetensors(folder: Path) -> bool:
    """Whether the folder has weights as safetensors."""
    return any(folder.glob(SAFETENSORS_FILES))


def holds_encoder(folder: Path) -> bool:
    """Whether the folder has a model's config and its weights."""
    has_weights = has_safetensors(folder) or any(folder.glob(PICKLED_FILES))
    return has_weights and (folder / "config.json").is_file()


def check_holds_encoder(folder: Path, name: str) -> None:
    """Refuse a folder from which no encoder can be loaded."""
    if not holds_encoder(folder):
        raise InputError(
            f"encoder={name}: it lacks config.json, or weights in model.safetensors or "
            "pytorch_model.bin. Name a model in the format that transformers saves."
        )
    # Without this library, transformers tries another format, and advises installing tiktoken.
    if any(folder.glob("*.model")) and not (folder / "tokenizer.json").is_file():
        require_extra("sentencepiece")


def encoder_files(folder: Path) -> list[Path]:
    """The files in the folder that belong to the encoder, in a fixed order."""
    patterns = (*DESCRIBING_FILES, SAFETENSORS_FILES if has_safetensors(folder) else PICKLED_FILES)
    paths = (path for pattern in patterns for path in folder.glob(pattern))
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
    return f"{ENCODER_PREFIX}{short}"[:LONGEST_SLUG].strip("-")
