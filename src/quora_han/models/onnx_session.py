"""Runs ONNX graphs. This is the only module that imports ONNX Runtime."""

import os

import numpy as np

from quora_han.core.process import core_count

# This must be set before the import. Otherwise ONNX Runtime sends telemetry, from a thread that a
# forked process would lack.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime

ONLY_FATAL_ERRORS = 4  # One of ONNX Runtime's log levels.


def open_graph(content: bytes) -> onnxruntime.InferenceSession:
    """Load an ONNX graph for the CPU.

    It gets no threads and no memory pool of its own, so a forked process finds no lock held.
    """
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.inter_op_num_threads = 1
    options.enable_cpu_mem_arena = False
    options.enable_mem_pattern = False
    # The block that the system's allocator freed last is likelier to be in the CPU's cache.
    options.enable_mem_reuse = False
    options.log_severity_level = ONLY_FATAL_ERRORS
    options.add_session_config_entry("session.load_model_format", "ONNX")
    # A graph may name other files to take its weights from. Under the null device there are none,
    # so a stranger's model cannot read this machine's files.
    options.add_session_config_entry(
        "session.model_external_initializers_file_folder_path", os.devnull
    )
    return onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])


class OnnxEncoderNetwork:
    """A frozen encoder's layers, as an `EncoderNetwork`."""

    batch_tokens = 512  # A larger batch outgrows the CPU's cache, and is no quicker.

    def __init__(self, content: bytes) -> None:
        self.graph = open_graph(content)
        self.input_names = [graph_input.name for graph_input in self.graph.get_inputs()]
        self.threads = core_count()

    def states(self, ids: np.ndarray) -> np.ndarray:
        """The last layer's states, (windows, tokens, width)."""
        inputs = {
            "input_ids": ids,
            "attention_mask": np.ones_like(ids),
            "token_type_ids": np.zeros_like(ids),
        }
        return self.graph.run(None, {name: inputs[name] for name in self.input_names})[0]
