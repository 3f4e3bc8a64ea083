"""An encoder with its tokeniser and a last layer on the mean of its states."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from quora_han.base.errors import InputError, RunError
from quora_han.base.files import Json
from quora_han.base.logs import log
from quora_han.base.ragged import offsets_of, ragged_take
from quora_han.learners.learner import TENSOR_FILE, Predictor, Weights
from quora_han.learners.transformer.backend import (
    safetensors,
    seeded_torch,
    tokenizers,
    torch,
    torch_device,
    transformers,
)
from quora_han.learners.transformer.strings import LONGEST_TOKEN, PackedStrings
from quora_han.settings.settings import Member
from quora_han.tasks.task import Task

# By device, in tokens: what one more pass costs, and the most that a pass takes.
PASS_TOKENS = {"cpu": (64, 4096), "cuda": (2048, 8192)}
ENCODED_ROWS, SORTED_ROWS = 10_000, 512
# A config could otherwise ask for code from the hub, such as an attention kernel.
CODE_KEYS = ("auto_map", "implementation", "quantization", "kernel_config", "transformers_weights")


def encoder_config(values: Json) -> Any:
    kept = {k: v for k, v in values.items() if k[0] != "_" and not any(c in k for c in CODE_KEYS)}
    return transformers.AutoConfig.for_model(**kept)


@dataclass
class TokenIds:
    ids: np.ndarray
    offsets: np.ndarray
    cut_rows: int


def parts_of_like_length(lengths: np.ndarray, device: str) -> list[np.ndarray]:
    """Places in `lengths`, grouped so that padding and passes together cost the least."""
    (overhead, most), order = PASS_TOKENS[device], np.argsort(lengths, kind="stable")
    costs, starts = np.zeros(len(order) + 1), [0]
    for end, longest in enumerate(lengths[order].tolist(), 1):
        first = max(0, end - max(1, most // longest))
        options = costs[first:end] + np.arange(end - first, 0, -1) * longest + overhead
        costs[end] = options.min()
        starts.append(first + int(options.argmin()))
    parts, end = [], len(order)
    while end:
        parts.append(order[starts[end] : end])
        end = starts[end]
    return parts


class EncoderModel(Predictor[PackedStrings]):
    def __init__(self, encoder: Any, tokenizer: Any, outputs: int) -> None:
        last = torch.nn.Linear(encoder.config.hidden_size, outputs)
        self.tokenizer, self.device = tokenizer, torch_device()
        self.network = torch.nn.ModuleDict({"encoder": encoder, "last": last})
        self.network.to(self.device, torch.float32).eval()
        self.padding = getattr(encoder.config, "pad_token_id", None) or 0

    @classmethod
    def pretrained(cls, folder: Path, member: Member, task: Task, seed: int) -> Self:
        with seeded_torch(seed):
            try:
                config = encoder_config(json.loads((folder / "config.json").read_bytes()))
                if config.is_encoder_decoder:
                    raise ValueError("it has a decoder too")
                safe = {"trust_remote_code": False, "local_files_only": True, "config": config}
                reader = transformers.AutoTokenizer.from_pretrained(folder, **safe)
                tokenizer = reader.backend_tokenizer
                if torch_device().type == "cpu":  # With dropout, its fused attention is slower.
                    safe["attn_implementation"] = "eager"
                encoder, loading = transformers.AutoModel.from_pretrained(
                    folder, use_safetensors=True, output_loading_info=True, **safe
                )
                if missing := [key for key in loading["missing_keys"] if "pooler" not in key]:
                    raise ValueError(f"its file lacks {min(missing)}")
                if tokenizer.get_vocab_size() <= len(reader.all_special_ids):
                    raise ValueError("it has no tokenizer.json")
            except Exception as error:
                raise RunError(
                    f"encoder={member.encoder} cannot be used ({error!s:.200}). Name an encoder "
                    "that transformers knows, with its tokeniser. Code from the hub is never run."
                ) from None
            positions = getattr(config, "max_position_embeddings", 10**6) - 2  # RoBERTa skips two.
            tokenizer.no_padding()
            tokenizer.enable_truncation(min(member.max_tokens, positions))
            return cls(encoder, tokenizer, task.outputs)

    def weights(self) -> Weights:
        """All that it needs to predict offline. Half precision halves the run."""
        state = self.network.state_dict()
        tensors = {k: (v.half() if v.is_floating_point() else v.clone()) for k, v in state.items()}
        content = safetensors.torch.save({k: v.cpu().contiguous() for k, v in tensors.items()})
        return {
            TENSOR_FILE: np.frombuffer(content, np.uint8),
            "config": np.array(self.network.encoder.config.to_json_string(False).encode()),
            "tokenizer": np.array(self.tokenizer.to_str().encode()),
        }

    @classmethod
    def restored(cls, weights: Weights, member: Member, task: Task) -> Self:
        try:
            config = encoder_config(json.loads(weights["config"].item()))
            tokenizer = tokenizers.Tokenizer.from_str(weights["tokenizer"].item().decode())
            with seeded_torch(0):
                encoder = transformers.AutoModel.from_config(config, trust_remote_code=False)
                model = cls(encoder, tokenizer, task.outputs)
            model.network.load_state_dict(safetensors.torch.load(weights[TENSOR_FILE].tobytes()))
        except (KeyError, RuntimeError, ValueError, safetensors.SafetensorError) as error:
            raise InputError(
                f"The weights of {member.name} cannot be loaded ({error!r:.200}). Copy the run "
                "again, with its .safetensors files."
            ) from None
        return model

    def token_ids(self, features: PackedStrings, rows: np.ndarray) -> TokenIds:
        texts, cut = list[np.ndarray](), 0
        most = LONGEST_TOKEN * self.tokenizer.truncation["max_length"]
        for start in range(0, len(rows), ENCODED_ROWS):
            block = [text[:most] for text in features.take(rows[start : start + ENCODED_ROWS])]
            for text in self.tokenizer.encode_batch(block):
                texts.append(np.array(text.ids or [self.padding], np.int32))
                cut += bool(text.overflowing)
        return TokenIds(np.concatenate(texts), offsets_of(np.array(list(map(len, texts)))), cut)

    def passes(
        self, tokens: TokenIds, places: np.ndarray, dropout: float = 0
    ) -> Iterator[tuple[np.ndarray, Any]]:
        """Parts of `places`, each with its logits."""
        lengths = tokens.offsets[places + 1] - tokens.offsets[places]
        for part in parts_of_like_length(lengths, self.device.type):
            present = np.arange(lengths[part].max()) < lengths[part, None]
            ids = np.full(present.shape, self.padding, np.int64)
            ids[present] = tokens.ids[ragged_take(tokens.offsets, places[part])[0]]
            ids, mask = (torch.from_numpy(x).to(self.device).long() for x in (ids, present))
            yield places[part], self.forward(ids, mask, dropout)

    def forward(self, ids: Any, mask: Any, dropout: float = 0) -> Any:
        states = self.network.encoder(input_ids=ids, attention_mask=mask)[0]
        mean = (states.float() * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
        return self.network.last(torch.nn.functional.dropout(mean, dropout, dropout > 0)).float()

    def logits(self, features: PackedStrings, rows: np.ndarray, threads: int = 1) -> np.ndarray:
        """A CPU keeps to float32, so that a text's batch does not matter."""
        tokens = self.token_ids(features, rows)
        order = np.argsort(np.diff(tokens.offsets), kind="stable")
        logits = np.empty((len(rows), self.network.last.out_features), np.float32)
        on_card = self.device.type == "cuda"
        with torch.inference_mode(), torch.autocast(self.device.type, enabled=on_card):
            for start in range(0, len(rows), SORTED_ROWS):
                for places, found in self.passes(tokens, order[start : start + SORTED_ROWS]):
                    logits[places] = found.cpu().numpy()
        return logits


def warn_of_cut_texts(tokens: TokenIds, most: int) -> None:
    if (share := tokens.cut_rows / (len(tokens.offsets) - 1)) > 0.05:
        log.warning(f"{share:.0%} of the texts are cut at {most} tokens, by max_tokens or encoder")
