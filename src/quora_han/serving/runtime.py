"""The one place that imports ONNX Runtime."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from quora_han.jobs.hardware import core_count

# Otherwise it reports to its makers, from a thread that a fork would leave behind.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime

GROUP_TOKENS = 2500  # Padding included. More share more words, but leave the CPU's cache.
# Once it has freed a block this large, glibc keeps smaller ones. Otherwise each group would
# return its memory to the system, and pay to fault it in again. The block is never touched.
np.empty(31 << 20, np.uint8)


def open_graph(content: bytes) -> onnxruntime.InferenceSession:
    """With no threads and no memory pool of its own, so that a fork finds no lock held."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.enable_cpu_mem_arena = options.enable_mem_pattern = False
    options.enable_mem_reuse = False  # The allocator's last freed block is the warmer one.
    options.log_severity_level = 4
    options.add_session_config_entry("session.load_model_format", "ONNX")
    # A graph may name other files to take its weights from. Under this folder there are none.
    options.add_session_config_entry(
        "session.model_external_initializers_file_folder_path", os.devnull
    )
    return onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])


def group_starts(segments: list[int], longest: list[int]) -> Iterator[int]:
    """Where each group but the first begins, when each is as full as it may be."""
    height = width = 0
    for row, (count, steps) in enumerate(zip(segments, longest, strict=True)):
        height, width = height + count, max(width, steps)
        if row and height * width > GROUP_TOKENS:
            height, width = count, steps
            yield row


def in_like_groups(
    logits: Callable[[np.ndarray], np.ndarray], segments: np.ndarray, longest: np.ndarray
) -> np.ndarray:
    """`logits` of all rows, as (models, rows, outputs). Each pads `segments` to its `longest`."""
    if len(longest) == 1:
        return logits(np.zeros(1, int))

    order = np.lexsort([longest, segments])
    groups = np.split(order, list(group_starts(segments[order].tolist(), longest[order].tolist())))
    if (threads := min(core_count(), len(groups))) > 1:
        with ThreadPoolExecutor(threads) as pool:
            parts = list(pool.map(logits, groups))
    else:
        parts = list(map(logits, groups))
    return np.concatenate(parts, axis=1)[:, np.argsort(order)]
