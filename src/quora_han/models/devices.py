"""The libraries that can train on a GPU, and a trial of whether each really does in this process.

A GPU that the driver lists may fail one library and serve the other. So each is tried on its own,
by a real training step, and one that fails keeps to the CPU for the rest of the process.
"""

from typing import NamedTuple

from quora_han.core.logs import log_only_to

TENSORFLOW = "TensorFlow"
PYTORCH = "PyTorch"


class Trial(NamedTuple):
    """How a library's training step went."""

    fault: str  # Why it could not run on the GPU, or "" if it did.
    notes: list[str]  # What it logged, such as a faster path that failed.


def try_gpu(library: str) -> Trial:
    """Import the library, and have it take a training step on this process's GPU."""
    notes: list[str] = []
    with log_only_to(lambda record: notes.append(record.getMessage())):
        if library == TENSORFLOW:
            from quora_han.models.neural.probe import tensorflow_gpu_fault

            return Trial(tensorflow_gpu_fault(), notes)
        from quora_han.models.transformer_torch import torch_gpu_fault

        return Trial(torch_gpu_fault(), notes)
