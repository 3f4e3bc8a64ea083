"""A frozen encoder on PyTorch, which runs any that transformers knows, on a GPU if there is one."""

import json
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from quora_han.core.errors import InputError
from quora_han.models.encoders import LONGEST_WINDOW, require_extra

require_extra("torch", "transformers")

from quora_han.models.transformer_torch import (
    PASS_TOKENS,
    encoder_config,
    read_pretrained,
    safetensors,
    seeded_torch,
    torch,
    torch_device,
    transformers,
)


def pretrained_files(folder: Path) -> tuple[dict[str, bytes], int]:
    """The network and the tokeniser in `folder` as three files, and the most tokens it can read."""
    try:
        with seeded_torch(0):
            network, tokenizer = read_pretrained(folder, LONGEST_WINDOW)
    except Exception as error:  # Each architecture's loader has errors of its own.
        raise InputError(
            f"The encoder in {folder} cannot be used ({error!s:.200}). Name an encoder that "
            "transformers knows, with its tokeniser. Code from the hub is never run."
        ) from None
    tensors = {name: tensor.clone().contiguous() for name, tensor in network.state_dict().items()}
    files = {
        "tokenizer.json": tokenizer.to_str().encode(),
        "config.json": network.config.to_json_string(use_diff=False).encode(),
        "model.safetensors": safetensors.torch.save(tensors),
    }
    return files, (tokenizer.truncation or {})["max_length"]


class TorchEncoderNetwork:
    """An `EncoderNetwork` from the files that `pretrained_files` gave."""

    threads = 1  # PyTorch spreads each batch over the cores by itself.

    def __init__(self, files: Mapping[str, bytes]) -> None:
        config = encoder_config(json.loads(files["config.json"]))
        # Building the layers draws random numbers, which must not move the caller's generator.
        with seeded_torch(0):
            self.layers = transformers.AutoModel.from_config(config, trust_remote_code=False)
        self.layers.load_state_dict(safetensors.torch.load(files["model.safetensors"]))
        self.device = torch_device()
        self.layers.to(self.device, torch.float32).eval()
        _, self.batch_tokens = PASS_TOKENS[self.device.type]

    def states(self, ids: np.ndarray) -> np.ndarray:
        """The last layer's states, (windows, tokens, width)."""
        with torch.inference_mode():
            tokens = torch.from_numpy(ids).to(self.device)
            output = self.layers(input_ids=tokens, attention_mask=torch.ones_like(tokens))
        return output.last_hidden_state.cpu().numpy()
