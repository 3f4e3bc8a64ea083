"""Where a frozen encoder's files come from: the default's ONNX copy, or any other's own folder."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path

from quora_han.core.errors import InputError
from quora_han.core.files import Json
from quora_han.core.logs import log
from quora_han.core.process import KERNEL_INPUT
from quora_han.core.settings import MINILM
from quora_han.models.encoders import find_encoder, is_kaggle_model, pooling_file, require_extra
from quora_han.models.sentence_encoder import (
    DESCRIPTION_FILE,
    ONNX_FILE,
    POOLINGS,
    TOKENIZER_FILE,
    EncoderChoice,
    EncoderDescription,
    EncoderNetwork,
)

# MiniLM in float32. The copy's int8 file is quicker, but its encodings move with their batch.
ONNX_COPY = EncoderChoice("Xenova/all-MiniLM-L6-v2", "751bff37182d3f1213fa05d7196b954e230abad9")
ONNX_COPY_FILES = {ONNX_FILE: "onnx/model.onnx", TOKENIZER_FILE: "tokenizer.json"}
MINILM_DESCRIPTION = EncoderDescription(pooling="mean", prefix="", window=256)

# Families that were trained with a prefix, but say so only in their model cards.
KNOWN_PREFIXES = {
    r"(^|[-_/])e5[-_](?!.*(instruct|mistral))": "query: ",
    "nomic-embed": "classification: ",
}
POOLING_KEYS = {"cls": "cls_token", "max": "max_tokens", "lasttoken": "lasttoken"}


def pinned_encoder(asked: EncoderChoice) -> EncoderChoice:
    """The encoder with its revision pinned. It is fetched now, so that a fault shows at once."""
    is_default = asked.name in (MINILM, ONNX_COPY.name) and not Path(asked.name).is_dir()
    # Kaggle's image may lack ONNX Runtime, so a kernel takes the attached original.
    if is_default and asked.revision in ("", ONNX_COPY.revision) and KERNEL_INPUT not in os.environ:
        fetch_onnx_copy()
        return EncoderChoice(asked.name, ONNX_COPY.revision)
    require_extra("torch", "transformers")
    return EncoderChoice(asked.name, find_encoder(*asked).revision)


def frozen_files(choice: EncoderChoice) -> dict[str, bytes]:
    """The files that a `SentenceEncoder` is made from, for a choice that `pinned_encoder` gave."""
    if choice.revision == ONNX_COPY.revision:
        files = {name: path.read_bytes() for name, path in fetch_onnx_copy().items()}
        description = MINILM_DESCRIPTION
    else:
        from quora_han.models.encoder_torch import pretrained_files

        folder = find_encoder(*choice).folder
        files, most_tokens = pretrained_files(folder)
        description = description_of(choice.name, folder, most_tokens)
    log.info(
        "encoder: %s at %.19s, with %s pooling, windows of %d tokens and %s",
        *choice,
        description["pooling"],
        description["window"],
        f"the prefix {description['prefix']!r}" if description["prefix"] else "no prefix",
    )
    return files | {DESCRIPTION_FILE: json.dumps(description).encode()}


def open_network(files: Mapping[str, bytes]) -> EncoderNetwork:
    """The layers in an encoder's files. Only the library that runs them is imported."""
    if ONNX_FILE in files:
        from quora_han.models.onnx_session import OnnxEncoderNetwork

        return OnnxEncoderNetwork(files[ONNX_FILE])
    from quora_han.models.encoder_torch import TorchEncoderNetwork

    return TorchEncoderNetwork(files)


def fetch_onnx_copy() -> dict[str, Path]:
    """The ONNX copy's files in the hub's cache. Once they are there, no network is needed."""
    from huggingface_hub import hf_hub_download

    try:
        return {
            name: Path(hf_hub_download(ONNX_COPY.name, place, revision=ONNX_COPY.revision))
            for name, place in ONNX_COPY_FILES.items()
        }
    except Exception as error:  # The hub's client passes on the errors of its HTTP library.
        cause = str(error).partition(". ")[0]
        raise InputError(
            f"The encoder {ONNX_COPY.name} (90 MB) cannot be fetched from Hugging Face "
            f"({cause:.200}). Run the command once with a network, or do without an encoder: "
            "--preset tfidf."
        ) from None


def description_of(name: str, folder: Path, most_tokens: int) -> EncoderDescription:
    """How the encoder was trained to read, from the files that sentence-transformers saves."""
    window = read_config(folder / "sentence_bert_config.json").get("max_seq_length") or most_tokens
    return EncoderDescription(
        pooling=pooling_of(folder), prefix=prefix_of(name, folder), window=min(window, most_tokens)
    )


def pooling_of(folder: Path) -> str:
    """The encoder's own pooling. A plain language model has none, and takes the mean."""
    config = read_config(pooling_file(folder))
    named = (mode for mode, key in POOLING_KEYS.items() if config.get(f"pooling_mode_{key}"))
    pooling = config.get("pooling_mode") or next(named, "mean")
    if not isinstance(pooling, str) or pooling not in POOLINGS:
        raise InputError(
            f"{pooling_file(folder)}: the pooling {pooling!r} is not one of {', '.join(POOLINGS)}. "
            "Choose another encoder."
        )
    return pooling


def prefix_of(name: str, folder: Path) -> str:
    """The prompt that the encoder names for classifying or by default, or else its family's."""
    config = read_config(folder / "config_sentence_transformers.json")
    prompts = {key.lower(): prompt for key, prompt in (config.get("prompts") or {}).items()}
    for key in ("classification", (config.get("default_prompt_name") or "").lower()):
        if prompts.get(key):
            return prompts[key]
    origin = read_config(folder / "config.json").get("_name_or_path", "")
    names = [own if is_kaggle_model(own) else Path(own).name for own in (name, origin)]
    for pattern, prefix in KNOWN_PREFIXES.items():
        if any(re.search(pattern, own.lower()) for own in names):
            return prefix
    return ""


def read_config(path: Path) -> Json:
    """One of an encoder's JSON files, or nothing if it has no such file."""
    if not path.is_file():
        return {}
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise InputError(f"{path}: not a JSON object ({error}). Fetch the encoder again.") from None
