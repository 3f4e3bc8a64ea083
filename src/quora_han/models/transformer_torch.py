"""A transformer in PyTorch: the model, and the loop that fine-tunes it.

This is the only module that imports PyTorch and transformers. Others take them from here, so that
the libraries always load in an order that is safe beside TensorFlow.
"""

from __future__ import annotations

import gc
import json
import math
import pickle
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Self

import numpy as np

from quora_han.core.errors import InputError, RunError
from quora_han.core.files import Json
from quora_han.core.logs import log
from quora_han.core.process import PROCESS_IS_OURS
from quora_han.core.ragged import offsets_of, ragged_take
from quora_han.core.settings import Member
from quora_han.models.encoders import find_encoder, has_safetensors
from quora_han.models.features import LONGEST_TOKEN, PackedStrings
from quora_han.models.learner import (
    TENSOR_FILE,
    FitInputs,
    FitResult,
    Predictor,
    Weights,
    check_finite,
)
from quora_han.tasks.task import Task

# PyTorch's CUDA build loads Triton late, and Triton's LLVM crashes beside that of a loaded
# TensorFlow (tensorflow/tensorflow#124205). We compile nothing, so Triton loads first or never.
if "tensorflow" in sys.modules:
    sys.modules.setdefault("triton", None)  # type: ignore[arg-type]
with suppress(ImportError):
    import triton  # noqa: F401

import safetensors.torch
import tokenizers
import torch
import transformers

# By device: what one more pass through the encoder costs, and the most that a pass may hold.
# Both are counted in tokens, padding included.
PASS_TOKENS = {"cpu": (64, 4096), "cuda": (2048, 8192)}
# The tokeniser is given this many texts at a time, which bounds the memory of its results.
TOKENISED_ROWS = 10_000
# To predict, the rows are sorted by length, and this many at a time are split into passes.
PREDICTED_ROWS = 512
# A fit warns if more than this share of its texts were truncated.
NOTABLE_TRUNCATION = 0.05
# A config's keys that contain any of these are dropped. They could ask for code from the hub,
# such as an attention kernel.
CODE_KEYS = ("auto_map", "implementation", "quantization", "kernel_config", "transformers_weights")

# Under `one_cycle`, the learning rate rises for this share of the steps, and then falls to zero.
WARM_UP_SHARE = 0.1
WEIGHT_DECAY = 0.01
MAX_GRADIENT_NORM = 1.0
# The last layer's learning rate is this many times the encoder's, since it is not pretrained.
LAST_LAYER_RATE_FACTOR = 10
# An NVIDIA GPU has bfloat16 in hardware from this compute capability, which is Ampere's.
BFLOAT16_CAPABILITY = 8
# A CPU has bfloat16 in hardware if Linux lists either of these flags.
BFLOAT16_CPU_FLAGS = {"avx512_bf16", "amx_bf16"}

TORCH_RANDOM_LOCK = threading.RLock()

# In someone else's program, the library's logging is theirs to set.
if PROCESS_IS_OURS.is_set():
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()


@cache
def torch_gpu_fault() -> str:
    """Say why PyTorch cannot train on a GPU here, or return "" if it can.

    It lists a GPU for which its build has no kernels, so only a real step can tell.
    """
    name = f"PyTorch {torch.__version__}"
    if not torch.cuda.is_available():
        if torch.version.cuda is None:
            return f"this {name} was built without CUDA"
        return f"{name} finds no GPU that its CUDA {torch.version.cuda} can use"
    try:
        take_step("cuda")
    except Exception as error:  # CUDA's faults come as errors of several kinds.
        cause = " ".join(str(error).split())
        log.warning(f"{name} fails on the GPU ({cause:.300}), so the CPU does the work")
        return f"{name} fails on the GPU: {cause:.300}"
    return ""


def take_step(device: str) -> None:
    """One step of attention and AdamW. It draws no random number, so no generator moves."""
    with torch.inference_mode(False), torch.enable_grad():
        weight = torch.eye(8, device=device, requires_grad=True)
        states = (weight @ weight)[None, None]
        torch.nn.functional.scaled_dot_product_attention(states, states, states).sum().backward()
        torch.optim.AdamW([weight], fused=True).step()
        weight.sum().item()  # A GPU reports a fault only when its result is fetched.


def torch_device() -> torch.device:
    """The GPU if PyTorch can train on it, or else the CPU."""
    return torch.device("cpu" if torch_gpu_fault() else "cuda")


def empty_gpu_cache() -> None:
    """Give the driver the memory of every tensor that is no longer in use."""
    if not torch_gpu_fault():
        gc.collect()  # A model's modules refer to each other.
        torch.cuda.empty_cache()


@contextmanager
def seeded_torch(seed: int) -> Iterator[None]:
    """Seed PyTorch's random generator for the block, and restore its state afterwards.

    A process has only one such generator, so threads take turns.
    """
    gpus = 0 if torch_gpu_fault() else torch.cuda.device_count()
    with TORCH_RANDOM_LOCK, torch.random.fork_rng(range(gpus)):
        torch.manual_seed(seed)
        yield


@dataclass
class TokenIds:
    """Some texts as the encoder's token ids, without padding."""

    ids: np.ndarray  # The ids of all the texts, end to end.
    offsets: np.ndarray  # (texts + 1,): where each text starts in `ids`.
    truncated_share: float  # The share of the texts that had too many tokens.
    types: np.ndarray | None = None  # Like `ids`: 1 in a pair's second text, if the encoder asks.


class EncoderModel(Predictor[PackedStrings]):
    """An encoder, its tokeniser, and a linear last layer on the mean of the encoder's states."""

    def __init__(
        self,
        encoder: transformers.PreTrainedModel,
        tokenizer: tokenizers.Tokenizer,
        outputs: int,
        mixed_precision: bool,
    ) -> None:
        self.tokenizer = tokenizer
        self.padding_id = getattr(encoder.config, "pad_token_id", None) or 0
        self.device = torch_device()
        self.predicts_in_half = mixed_precision and self.device.type == "cuda"
        last = torch.nn.Linear(encoder.config.hidden_size, outputs)
        self.network = torch.nn.ModuleDict({"encoder": encoder, "last": last})
        self.network.to(self.device, torch.float32).eval()

    @classmethod
    def pretrained(cls, folder: Path, member: Member, task: Task, seed: int) -> Self:
        """The encoder in `folder`, under a last layer that is drawn at random from `seed`."""
        with seeded_torch(seed):
            try:
                encoder, tokenizer = read_pretrained(folder, member.max_tokens)
            except Exception as error:  # Each architecture's loader has errors of its own.
                raise RunError(
                    f"encoder={member.encoder} cannot be used ({error!s:.200}). Name an encoder "
                    "that transformers knows, with its tokeniser. Code from the hub is never run."
                ) from None
            return cls(encoder, tokenizer, task.outputs, member.mixed_precision)

    @classmethod
    def restored(cls, weights: Weights, member: Member, task: Task) -> Self:
        """The model that gave these `weights`."""
        try:
            config = encoder_config(json.loads(weights["config"].item()))
            tokenizer = tokenizers.Tokenizer.from_str(weights["tokenizer"].item().decode())
            # Building the layers draws random numbers, which must not move the caller's generator.
            with seeded_torch(0):
                encoder = transformers.AutoModel.from_config(config, trust_remote_code=False)
                model = cls(encoder, tokenizer, task.outputs, member.mixed_precision)
            model.network.load_state_dict(safetensors.torch.load(weights[TENSOR_FILE].tobytes()))
        except (KeyError, RuntimeError, ValueError, safetensors.SafetensorError) as error:
            raise InputError(
                f"The weights of {member.name} cannot be loaded ({error!r:.200}). Copy the run "
                "again, with its .safetensors files."
            ) from None
        return model

    def weights(self) -> Weights:
        """All that `restored` needs. The tensors are in half precision, to halve the run's size."""
        tensors = {}
        for name, tensor in self.network.state_dict().items():
            copy = tensor.half() if tensor.is_floating_point() else tensor.clone()
            tensors[name] = copy.cpu().contiguous()
        config = self.network.encoder.config.to_json_string(use_diff=False)
        return {
            TENSOR_FILE: np.frombuffer(safetensors.torch.save(tensors), np.uint8),
            "config": np.array(config.encode()),
            "tokenizer": np.array(self.tokenizer.to_str().encode()),
        }

    @property
    def max_tokens(self) -> int:
        """The length at which the tokeniser truncates a text."""
        truncation = self.tokenizer.truncation
        assert truncation is not None, "read_pretrained turns it on, and it is saved with the model"
        return truncation["max_length"]

    def tokenise(self, features: PackedStrings, rows: np.ndarray) -> TokenIds:
        """The token ids of these rows' texts or pairs. A row with none gets one padding id."""
        reads_types = self.reads_types(features.texts_per_row)
        ids, types = [], []
        truncated = 0
        for start in range(0, len(rows), TOKENISED_ROWS):
            texts = features.take(
                rows[start : start + TOKENISED_ROWS], LONGEST_TOKEN * self.max_tokens
            )
            inputs = texts if features.texts_per_row > 1 else [text for [text] in texts]
            for encoding in self.tokenizer.encode_batch(inputs):
                ids.append(np.array(encoding.ids or [self.padding_id], np.int32))
                if reads_types:
                    types.append(np.array(encoding.type_ids or [0], np.int8))
                if encoding.overflowing:
                    truncated += 1
        offsets = offsets_of(np.array(list(map(len, ids))))
        all_types = np.concatenate(types) if reads_types else None
        return TokenIds(np.concatenate(ids), offsets, truncated / len(rows), all_types)

    def reads_types(self, texts_per_row: int) -> bool:
        """Whether the encoder is told which text of a pair each token is from, as BERT is."""
        return texts_per_row > 1 and getattr(self.network.encoder.config, "type_vocab_size", 0) > 1

    def forward(
        self,
        ids: torch.Tensor,
        mask: torch.Tensor,
        types: torch.Tensor | None = None,
        dropout: float = 0,
    ) -> torch.Tensor:
        """The logits (texts, outputs). `ids`, their 0/1 `mask` and `types` are (texts, tokens)."""
        typed = {} if types is None else {"token_type_ids": types}
        states = self.network.encoder(input_ids=ids, attention_mask=mask, **typed)[0]
        mean = (states.float() * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
        mean = torch.nn.functional.dropout(mean, dropout, training=dropout > 0)
        return self.network.last(mean).float()

    def passes(
        self, tokens: TokenIds, batch: np.ndarray, dropout: float = 0
    ) -> Iterator[tuple[np.ndarray, torch.Tensor]]:
        """Run the texts numbered `batch` in parts of similar length, so that little is padding.

        Yields the numbers of each part's texts, and their logits (texts, outputs).
        """
        lengths = tokens.offsets[batch + 1] - tokens.offsets[batch]
        for part in parts_of_like_length(lengths, self.device.type):
            present = np.arange(lengths[part].max()) < lengths[part, None]
            places, _ = ragged_take(tokens.offsets, batch[part])
            ids = self.padded(tokens.ids[places], present, self.padding_id)
            types = None if tokens.types is None else self.padded(tokens.types[places], present, 0)
            mask = torch.from_numpy(present).to(self.device).long()
            yield batch[part], self.forward(ids, mask, types, dropout)

    def padded(self, values: np.ndarray, present: np.ndarray, filler: int) -> torch.Tensor:
        """The values where the mask `present` is true, and the filler elsewhere, on the device."""
        table = np.full(present.shape, filler, np.int64)
        table[present] = values
        return torch.from_numpy(table).to(self.device)

    def logits(self, features: PackedStrings, rows: np.ndarray, threads: int = 1) -> np.ndarray:
        """The logits (len(rows), outputs).

        A CPU predicts in float32, so that a text's result does not depend on the rest of its batch.
        """
        tokens = self.tokenise(features, rows)
        logits = self.predict(tokens, np.arange(len(rows)), self.predicts_in_half)
        if self.predicts_in_half:  # Some encoders' states are too large for float16.
            overflowed = np.flatnonzero(~np.isfinite(logits).all(axis=1))
            logits[overflowed] = self.predict(tokens, overflowed, in_half=False)[overflowed]
        return logits

    def predict(self, tokens: TokenIds, texts: np.ndarray, in_half: bool) -> np.ndarray:
        """A row of logits for each text of `tokens`. Only those numbered `texts` are filled in."""
        lengths = np.diff(tokens.offsets)
        by_length = texts[np.argsort(lengths[texts], kind="stable")]
        logits = np.empty((len(lengths), self.network.last.out_features), np.float32)
        with torch.inference_mode(), torch.autocast(self.device.type, torch.float16, in_half):
            for start in range(0, len(texts), PREDICTED_ROWS):
                batch = by_length[start : start + PREDICTED_ROWS]
                for part, part_logits in self.passes(tokens, batch):
                    logits[part] = part_logits.cpu().numpy()
        return logits


def encoder_config(values: Json) -> transformers.PretrainedConfig:
    """The config with these values, leaving out private keys and those that could ask for code."""
    safe = {
        key: value
        for key, value in values.items()
        if not key.startswith("_") and not any(word in key for word in CODE_KEYS)
    }
    return transformers.AutoConfig.for_model(**safe)


def read_pretrained(
    folder: Path, max_tokens: int
) -> tuple[transformers.PreTrainedModel, tokenizers.Tokenizer]:
    """The encoder in `folder`, and its tokeniser, which is set to truncate and not to pad."""
    config = encoder_config(json.loads((folder / "config.json").read_bytes()))
    if config.is_encoder_decoder:
        raise ValueError("it has a decoder too")
    options = {"config": config, "trust_remote_code": False, "local_files_only": True}
    wrapper = transformers.AutoTokenizer.from_pretrained(folder, **options)
    tokenizer = wrapper.backend_tokenizer

    if torch_device().type == "cpu":
        options["attn_implementation"] = "eager"  # With dropout, a CPU's fused attention is slower.
    # Older weights are a pickle. With `weights_only`, PyTorch reads its tensors and runs no code.
    options |= {"use_safetensors": has_safetensors(folder), "weights_only": True}
    try:
        encoder, loading = transformers.AutoModel.from_pretrained(
            folder, output_loading_info=True, **options
        )
    except pickle.UnpicklingError:
        raise ValueError("its pytorch_model.bin is damaged, or holds more than tensors") from None

    # transformers would carry on with random weights, or with a tokeniser that knows no word.
    missing = [key for key in loading["missing_keys"] if "pooler" not in key]
    if missing:
        raise ValueError(f"its file lacks {min(missing)}")
    if tokenizer.get_vocab_size() <= len(wrapper.all_special_ids):
        raise ValueError("it has no tokenizer.json")

    tokenizer.no_padding()
    tokenizer.enable_truncation(min(max_tokens, most_positions(encoder) or max_tokens))
    return encoder, tokenizer


def most_positions(encoder: transformers.PreTrainedModel) -> int | None:
    """How many tokens the encoder can place, or None if it has no limit."""
    config = encoder.config
    positions = getattr(config, "max_position_embeddings", 0)
    # DeBERTa-v3 names a number of positions, but reads only the distances between tokens.
    if positions <= 0 or not getattr(config, "position_biased_input", True):
        return None
    table = getattr(getattr(encoder, "embeddings", None), "position_embeddings", None)
    padding_id = getattr(table, "padding_idx", None)
    # RoBERTa and its kin number their positions from just after the padding id.
    return positions if padding_id is None else positions - padding_id - 1


def parts_of_like_length(lengths: np.ndarray, device: str) -> list[np.ndarray]:
    """Split the places in `lengths` into the parts that cost the least to run, one pass each.

    A part costs its size once padded to its longest text, plus the overhead of a pass. The best
    parts are runs of the sorted lengths, so dynamic programming finds them: `costs[end]` is the
    least cost of the `end` shortest texts, and `starts[end]` is where their last part starts.
    """
    overhead, most_tokens = PASS_TOKENS[device]
    order = np.argsort(lengths, kind="stable")
    costs = np.zeros(len(order) + 1)
    starts = [0]
    for end, longest in enumerate(lengths[order].tolist(), start=1):
        most_texts = max(1, most_tokens // longest)
        earliest = max(0, end - most_texts)
        part_sizes = np.arange(end - earliest, 0, -1)
        cost_by_start = costs[earliest:end] + part_sizes * longest + overhead
        costs[end] = cost_by_start.min()
        starts.append(earliest + int(cost_by_start.argmin()))

    parts = []
    end = len(order)
    while end > 0:
        parts.append(order[starts[end] : end])
        end = starts[end]
    return parts


def sigmoid_loss(targets: torch.Tensor, logits: torch.Tensor, weight: float) -> torch.Tensor:
    """Binary cross-entropy (texts, outputs), in which a positive counts `weight` times."""
    softplus = torch.nn.functional.softplus
    return weight * targets * softplus(-logits) + (1 - targets) * softplus(logits)


def softmax_loss(targets: torch.Tensor, logits: torch.Tensor, weight: float) -> torch.Tensor:
    """The terms (texts, outputs) of the cross-entropy. It has no positive class to `weight`."""
    return -targets * logits.log_softmax(1)


def squared_loss(targets: torch.Tensor, logits: torch.Tensor, weight: float) -> torch.Tensor:
    """Half the squared error (texts, outputs). It has no positive class to `weight`."""
    return (logits - targets) ** 2 / 2


# The loss for each value of `Task.link`.
LOSSES = {"sigmoid": sigmoid_loss, "softmax": softmax_loss, "identity": squared_loss}


def training_precision(device: str, mixed: bool) -> torch.dtype:
    """Half precision if it is asked for and the hardware has it. Emulated, it is far slower."""
    if not mixed:
        return torch.float32
    if device == "cuda":
        major, _ = torch.cuda.get_device_capability()
        return torch.bfloat16 if major >= BFLOAT16_CAPABILITY else torch.float16
    try:
        cpu_flags = Path("/proc/cpuinfo").read_text().split()
    except OSError:
        return torch.float32
    return torch.bfloat16 if BFLOAT16_CPU_FLAGS.intersection(cpu_flags) else torch.float32


def schedule_factor(member: Member, progress: float) -> float:
    """What the learning rate is multiplied by, when a fit's `progress` is between 0 and 1."""
    if member.schedule == "constant":
        return 1
    rising = progress / WARM_UP_SHARE
    falling = (1 - progress) / (1 - WARM_UP_SHARE)
    return min(rising, falling)


def random_batches(random: np.random.Generator, rows: int, count: int) -> Iterator[np.ndarray]:
    """Batches of row numbers without end: each epoch is a new shuffle, cut into `count` batches."""
    while True:
        yield from np.array_split(random.permutation(rows), count)


class FineTuning:
    """One fit of a transformer: the model, its training rows and its optimiser."""

    def __init__(
        self, member: Member, task: Task, features: PackedStrings, fitting: FitInputs
    ) -> None:
        self.member = member
        self.fitting = fitting
        self.loss = LOSSES[task.link]
        self.random = np.random.default_rng(fitting.seed)

        folder = find_encoder(member.encoder, member.encoder_revision).folder
        self.model = EncoderModel.pretrained(folder, member, task, self.next_seed())
        self.device = self.model.device.type
        self.model.network.last.bias.data = self.tensor(task.initial_logits(fitting.targets))

        self.tokens = self.model.tokenise(features, fitting.rows)
        self.targets = self.tensor(task.link_targets(fitting.targets))
        self.row_weights = self.tensor(fitting.row_weights)
        if self.tokens.truncated_share > NOTABLE_TRUNCATION:
            log.warning(
                f"{self.tokens.truncated_share:.0%} of the texts are cut at "
                f"{self.model.max_tokens} tokens, by max_tokens or encoder"
            )

        self.optimizer = self.make_optimizer()
        self.precision = training_precision(self.device, member.mixed_precision)
        # Small gradients would underflow in float16, unless the loss is scaled up first.
        self.scaler = torch.amp.GradScaler(self.device, enabled=self.precision == torch.float16)

    def next_seed(self) -> int:
        """A seed for PyTorch that follows from the job's own."""
        return int(self.random.integers(2**62))

    def tensor(self, values: np.ndarray | float) -> torch.Tensor:
        """The values in float32, on the model's device."""
        return torch.tensor(values, dtype=torch.float32, device=self.device)

    def make_optimizer(self) -> torch.optim.Optimizer:
        """AdamW for all but the word embeddings, with a higher rate for the last layer."""
        network = self.model.network
        # The embeddings are half of a small encoder, and most of their rows would get no gradient.
        network.encoder.get_input_embeddings().requires_grad_(False)
        trainable = [weight for weight in network.encoder.parameters() if weight.requires_grad]
        groups = [
            {"params": trainable, "rate_factor": 1},
            {"params": list(network.last.parameters()), "rate_factor": LAST_LAYER_RATE_FACTOR},
        ]
        return torch.optim.AdamW(groups, weight_decay=WEIGHT_DECAY, fused=True)

    def run(self) -> FitResult:
        """Take steps until the budget ends, adding a point to the learning curve each epoch."""
        budget = self.fitting.step_budget
        rows = len(self.fitting.rows)
        epoch_steps = math.ceil(rows / self.member.batch_size)
        epoch_losses: list[float] = []
        history = []
        self.model.network.train()
        budget.begin()
        for batch in random_batches(self.random, rows, epoch_steps):
            with seeded_torch(self.next_seed()):
                loss = self.step(batch)
            check_finite(loss, f"the loss at step {budget.done + 1}")
            epoch_losses.append(loss)
            finished = not budget.advance()
            if finished or budget.done % epoch_steps == 0:
                history.append(self.curve_point(budget.done / epoch_steps, epoch_losses))
                epoch_losses.clear()
            if finished:
                break
        return FitResult(self.model.weights(), history, self.device_name())

    def step(self, batch: np.ndarray) -> float:
        """Update the weights once from the rows numbered `batch`, and return their mean loss."""
        loss = self.accumulate_gradients(batch)
        self.scaler.unscale_(self.optimizer)
        torch.nn.utils.clip_grad_norm_(self.model.network.parameters(), MAX_GRADIENT_NORM)
        factor = schedule_factor(self.member, self.fitting.step_budget.progress())
        for group in self.optimizer.param_groups:
            group["lr"] = group["rate_factor"] * self.member.learning_rate * factor
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        return loss.item()

    def accumulate_gradients(self, batch: np.ndarray) -> torch.Tensor:
        """Add up the gradient of the batch's mean loss, a pass at a time, and return that loss.

        So a batch can be a random sample of the rows, and still need little padding.
        """
        total = self.tensor(0)
        with torch.autocast(self.device, self.precision, enabled=self.precision != torch.float32):
            for part, logits in self.model.passes(self.tokens, batch, self.member.dropout):
                losses = self.loss(self.targets[part], logits, self.member.positive_weight)
                loss = (losses * self.row_weights[part]).sum() / len(batch)
                with torch.autocast(self.device, enabled=False):
                    self.scaler.scale(loss).backward()
                total += loss.detach()
        return total

    def curve_point(self, epoch: float, losses: list[float]) -> dict[str, float]:
        """The epoch's mean training loss, with the job's own scores of the model as it stands."""
        self.model.network.eval()
        scores = self.fitting.curve_point(self.model)
        self.model.network.train()
        return {"epoch": epoch, "loss": float(np.mean(losses))} | scores

    def device_name(self) -> str:
        """Where the fit ran, as the log and the run's record give it."""
        if self.device == "cuda":
            return f"GPU ({str(self.precision).removeprefix('torch.')})"
        return "CPU"
