"""The one place that imports TensorFlow and Keras, without their start-up noise."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress


@contextmanager
def native_stderr_silenced() -> Iterator[None]:
    """TensorFlow's C++ writes some notices before it has read its own log level."""
    saved = os.dup(2)
    with open(os.devnull, "w") as nowhere:  # noqa: PTH123
        os.dup2(nowhere.fileno(), 2)
    try:
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)


os.environ["KERAS_BACKEND"] = "tensorflow"
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
# oneDNN prepares and keeps a routine for each matrix shape, and ours change with every step.
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")

with native_stderr_silenced():
    import keras
    import tensorflow as tf

__all__ = ["keras", "tf"]

tf.get_logger().setLevel("ERROR")
# One thread fixes the order of sums, so a job gives one result wherever it runs. Cores are
# better spent on whole jobs anyway. A program that already ran TensorFlow keeps its own choice.
with suppress(RuntimeError):
    tf.config.threading.set_intra_op_parallelism_threads(1)


def has_gpu() -> bool:
    with native_stderr_silenced():
        return bool(tf.config.list_logical_devices("GPU"))
