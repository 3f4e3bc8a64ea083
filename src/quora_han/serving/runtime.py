"""The one place that imports ONNX Runtime."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from quora_han.jobs.hardware import core_count

# Otherwise it reports to its makers, from a thread that a fork would leave behind.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime

GROUP_TOKENS = 3000  # Padding included. More share more words, but leave the CPU's cache.


def open_graph(content: bytes) -> onnxruntime.InferenceSession:
    """With no threads and no memory pool of its own, so that a fork finds no lock held."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.enable_cpu_mem_arena = options.enable_mem_pattern = False
    options.log_severity_level = 4
    options.add_session_config_entry("session.load_model_format", "ONNX")
    # A graph may name other files to take its weights from. Under this folder there are none.
    options.add_session_config_entry(
        "session.model_external_initializers_file_folder_path", os.devnull
    )
    return onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])


def in_like_groups(
    logits: Callable[[np.ndarray], np.ndarray], segments: np.ndarray, longest: np.ndarray
) -> np.ndarray:
    """`logits` of all rows, as (models, rows, outputs). Each pads `segments` to its `longest`."""
    if len(longest) == 1:
        return logits(np.zeros(1, int))

    def groups_of(rows: np.ndarray) -> list[np.ndarray]:
        if len(rows) == 1 or segments[rows].sum() * longest[rows].max() <= GROUP_TOKENS:
            return [rows]
        return groups_of(rows[: len(rows) // 2]) + groups_of(rows[len(rows) // 2 :])

    groups = groups_of(order := np.lexsort([longest, segments]))
    if (threads := min(core_count(), len(groups))) > 1:
        with ThreadPoolExecutor(threads) as pool:
            parts = list(pool.map(logits, groups))
    else:
        parts = list(map(logits, groups))
    return np.concatenate(parts, axis=1)[:, np.argsort(order)]
