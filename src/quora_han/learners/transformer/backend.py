"""The one place that imports PyTorch and transformers."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from quora_han.base.process import PROCESS_IS_OURS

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
