"""The one place that imports PyTorch and transformers.

An encoder with its tokeniser and a last layer on the mean of its states.

The training loop of a transformer.
"""

import json
import math
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain, count
from pathlib import Path
from typing import Any, Self

import numpy as np

from quora_han.core.errors import InputError, RunError
from quora_han.core.files import Json
from quora_han.core.logs import log
from quora_han.core.process import PROCESS_IS_OURS
from quora_han.core.ragged import offsets_of, ragged_take
from quora_han.core.settings import Member
from quora_han.models.features import LONGEST_TOKEN, PackedStrings
from quora_han.models.learner import (
    TENSOR_FILE,
    FitInputs,
    FitResult,
    Predictor,
    Weights,
    check_finite,
)
from quora_han.models.transformer import find_encoder
from quora_han.tasks.task import Task

# PyTorch's CUDA build loads Triton late, and Triton's LLVM crashes beside that of a loaded
# TensorFlow (tensorflow/tensorflow#124205). We compile nothing, so it loads first or never.
if "tensorflow" in sys.modules:
    sys.modules.setdefault("triton", None)  # type: ignore[arg-type]
with suppress(ImportError):
    import triton  # noqa: F401

import safetensors.torch
import tokenizers
import torch
import transformers

__all__ = ["safetensors", "seeded_torch", "tokenizers", "torch", "torch_device", "transformers"]

TORCH_RANDOM_LOCK = threading.RLock()
if PROCESS_IS_OURS.is_set():
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()


def torch_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@contextmanager
def seeded_torch(seed: int) -> Iterator[None]:
    """PyTorch has one generator for a process, so threads take turns, and leave it as it was."""
    with TORCH_RANDOM_LOCK, torch.random.fork_rng(range(torch.cuda.device_count())):
        torch.manual_seed(seed)
        yield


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
        on_gpu = self.device.type == "cuda"
        with torch.inference_mode(), torch.autocast(self.device.type, enabled=on_gpu):
            for start in range(0, len(rows), SORTED_ROWS):
                for places, found in self.passes(tokens, order[start : start + SORTED_ROWS]):
                    logits[places] = found.cpu().numpy()
        return logits


def warn_of_cut_texts(tokens: TokenIds, most: int) -> None:
    if (share := tokens.cut_rows / (len(tokens.offsets) - 1)) > 0.05:
        log.warning(f"{share:.0%} of the texts are cut at {most} tokens, by max_tokens or encoder")


WARM_UP, WEIGHT_DECAY, LONGEST_GRADIENT = 0.1, 0.01, 1.0
LAST_LAYER_HASTE = 10  # It alone starts from nothing.
TORCH_LOSSES = {
    "sigmoid": lambda targets, logits, weight: (
        weight * targets * torch.nn.functional.softplus(-logits)
        + (1 - targets) * torch.nn.functional.softplus(logits)
    ),
    "softmax": lambda targets, logits, weight: -targets * logits.log_softmax(1),
}


def training_precision(device: str, mixed: bool) -> Any:
    """Half precision where the hardware has it. Emulated, it is many times slower."""
    if mixed and device == "cuda":
        return torch.bfloat16 if torch.cuda.get_device_capability()[0] >= 8 else torch.float16
    with suppress(OSError):
        if mixed and {"avx512_bf16", "amx_bf16"} & set(Path("/proc/cpuinfo").read_text().split()):
            return torch.bfloat16
    return torch.float32


def rate_share(member: Member, progress: float) -> float:
    if member.schedule == "constant":
        return 1
    return min(progress / WARM_UP, (1 - progress) / (1 - WARM_UP))


def fit_transformer(
    member: Member, task: Task, features: PackedStrings, fitting: FitInputs
) -> FitResult:
    try:
        return fine_tuned(member, task, features, fitting)
    finally:
        torch.cuda.empty_cache()  # The GPU's next job may be TensorFlow's.


def fine_tuned(
    member: Member, task: Task, features: PackedStrings, fitting: FitInputs
) -> FitResult:
    step_budget, random, rows = (
        fitting.step_budget,
        np.random.default_rng(fitting.seed),
        len(fitting.rows),
    )
    folder = find_encoder(member.encoder, member.encoder_revision).folder
    model = EncoderModel.pretrained(folder, member, task, int(random.integers(2**62)))
    network, device = model.network, model.device.type
    tokens = model.token_ids(features, fitting.rows)
    warn_of_cut_texts(tokens, model.tokenizer.truncation["max_length"])
    on_device = partial(torch.tensor, dtype=torch.float32, device=device)
    targets, row_weights = on_device(fitting.targets), on_device(fitting.row_weights)
    network.last.bias.data = on_device(task.initial_logits(fitting.targets))
    # The word table is half of a small encoder, and most of its rows would get no gradient.
    network.encoder.get_input_embeddings().requires_grad_(False)
    groups = [
        {"params": [p for p in part.parameters() if p.requires_grad], "haste": haste}
        for part, haste in ((network.encoder, 1), (network.last, LAST_LAYER_HASTE))
    ]
    optimizer = torch.optim.AdamW(groups, weight_decay=WEIGHT_DECAY, fused=True)
    precision = training_precision(device, member.mixed_precision)
    scaler = torch.amp.GradScaler(device, enabled=precision == torch.float16)

    def step(batch: np.ndarray) -> float:
        total = on_device(0)
        with torch.autocast(device, precision, precision != torch.float32):
            for part, logits in model.passes(tokens, batch, member.dropout):
                losses = TORCH_LOSSES[task.link](targets[part], logits, member.positive_weight)
                loss = (losses * row_weights[part]).sum() / len(batch)
                with torch.autocast(device, enabled=False):
                    scaler.scale(loss).backward()
                total += loss.detach()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(network.parameters(), LONGEST_GRADIENT)
        for group in optimizer.param_groups:
            group["lr"] = group["haste"] * member.learning_rate
            group["lr"] *= rate_share(member, step_budget.progress())
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        return total.item()

    epoch_steps, losses, history = math.ceil(rows / member.batch_size), [], []
    # Batches are random, and only a batch's own parts are of like length.
    epochs = (np.array_split(random.permutation(rows), epoch_steps) for _ in count())
    network.train()
    step_budget.begin()
    for batch in chain.from_iterable(epochs):
        with seeded_torch(int(random.integers(2**62))):
            losses.append(step(batch))
        check_finite(losses[-1], f"the loss at step {step_budget.done + 1}")
        going = step_budget.advance()
        if step_budget.done % epoch_steps == 0 or not going:
            network.eval()
            point = {"epoch": step_budget.done / epoch_steps, "loss": float(np.mean(losses))}
            history.append(point | fitting.curve_point(model))
            network.train()
            losses.clear()
        if not going:
            break
    where = f"GPU ({str(precision).removeprefix('torch.')})" if device == "cuda" else "CPU"
    return FitResult(model.weights(), history, where)
