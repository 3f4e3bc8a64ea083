"""Finds an encoder's files: in a folder, among a kernel's mounts, or on the Hugging Face hub."""

import hashlib
import os
import re
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from quora_han.base.errors import InputError
from quora_han.base.logs import log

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
    if "KERNEL_PRESET" not in globals():
        return None
    root = Path(os.environ.get("KAGGLE_INPUT_DIR") or "/kaggle/input")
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
