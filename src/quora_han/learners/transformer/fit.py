"""The training loop of a transformer."""

import math
from contextlib import suppress
from functools import partial
from itertools import chain, count
from pathlib import Path
from typing import Any

import numpy as np

from quora_han.learners.learner import Fitted, Fitting, check_finite
from quora_han.learners.transformer.backend import seeded_torch, torch
from quora_han.learners.transformer.encoder import find_encoder
from quora_han.learners.transformer.model import EncoderModel, warn_of_cut_texts
from quora_han.learners.transformer.strings import PackedStrings
from quora_han.settings.settings import Member
from quora_han.tasks.task import Task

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
    member: Member, task: Task, features: PackedStrings, fitting: Fitting
) -> Fitted:
    try:
        return fine_tuned(member, task, features, fitting)
    finally:
        torch.cuda.empty_cache()  # The card's next job may be TensorFlow's.


def fine_tuned(member: Member, task: Task, features: PackedStrings, fitting: Fitting) -> Fitted:
    pace, random, rows = fitting.pace, np.random.default_rng(fitting.seed), len(fitting.rows)
    folder = find_encoder(member.encoder, member.encoder_revision).folder
    model = EncoderModel.pretrained(folder, member, task, int(random.integers(2**62)))
    network, device = model.network, model.device.type
    tokens = model.token_ids(features, fitting.rows)
    warn_of_cut_texts(tokens, model.tokenizer.truncation["max_length"])
    on_device = partial(torch.tensor, dtype=torch.float32, device=device)
    targets, row_weights = on_device(fitting.targets), on_device(fitting.row_weights)
    network.last.bias.data = on_device(task.first_logits(fitting.targets))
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
            group["lr"] *= rate_share(member, pace.progress())
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        return total.item()

    epoch_steps, losses, history = math.ceil(rows / member.batch_size), [], []
    # Batches are random, and only a batch's own parts are of like length.
    epochs = (np.array_split(random.permutation(rows), epoch_steps) for _ in count())
    network.train()
    pace.begin()
    for batch in chain.from_iterable(epochs):
        with seeded_torch(int(random.integers(2**62))):
            losses.append(step(batch))
        check_finite(losses[-1], f"the loss at step {pace.done + 1}")
        going = pace.advance()
        if pace.done % epoch_steps == 0 or not going:
            network.eval()
            point = {"epoch": pace.done / epoch_steps, "loss": float(np.mean(losses))}
            history.append(point | fitting.curve_point(model))
            network.train()
            losses.clear()
        if not going:
            break
    where = f"GPU ({str(precision).removeprefix('torch.')})" if device == "cuda" else "CPU"
    return Fitted(model.weights(), history, where)
