"""TensorFlow and Keras, and the choice of how a network runs on this machine.

This is the one module that imports them. A *compute path* is a way to run the recurrent layers.
All four read the same weights, so a network that trained on one can predict on another:

- "packed", on a CPU: our own GRU and LSTM, which do no work on padding (see `recurrent`).
- "mixed", on a GPU: Keras' layers on cuDNN, in float16. Everything else stays in float32.
- "cudnn", on a GPU: the same in float32.
- "plain", on a GPU: Keras' layers without cuDNN, for when cuDNN fails.

A path's name is shown in the log and stored in a run's metrics.
"""

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeAlias, TypeVar

from quora_han.core.errors import InputError, RunError
from quora_han.core.logs import log

# Keras chooses its backend while it is imported, so this check has to come first.
WRONG_BACKEND_MESSAGE = "Our networks need Keras on TensorFlow. Set KERAS_BACKEND=tensorflow."
if os.environ.get("KERAS_BACKEND", "tensorflow") != "tensorflow":
    raise InputError(WRONG_BACKEND_MESSAGE)

import keras
import tensorflow as tf
from tensorflow.python.eager import context as eager_context

__all__ = ["keras", "tf"]

Tensor: TypeAlias = tf.Tensor
Item = TypeVar("Item")
Result = TypeVar("Result")

# The process that imported TensorFlow. A forked child has another id.
IMPORTING_PROCESS = os.getpid()
# TensorFlow's errors can run to pages, so a message quotes only this many characters of one.
ERROR_EXCERPT = 300
# Held while a network is built or traced, so that only one thread does that at a time.
BUILD_LOCK = threading.RLock()
# The compute paths that this process has given up on.
FAILED_PATHS: set[str] = set()
# The options that make TensorFlow run a graph as it was written.
NO_GRAPH_OPTIMISER = tf.compat.v1.ConfigProto(
    graph_options={"rewrite_options": {"disable_meta_optimizer": True}}
)


def check_tensorflow_is_usable() -> None:
    """Raise an error if Keras has another backend, or if TensorFlow would hang in this process."""
    if keras.backend.backend() != "tensorflow":
        raise InputError(WRONG_BACKEND_MESSAGE)
    if os.getpid() != IMPORTING_PROCESS:
        raise RunError(
            "TensorFlow would hang in a process that was forked after using it. Use threads, or "
            'multiprocessing.get_context("spawn").'
        )


def has_gpu() -> bool:
    """Whether TensorFlow sees a GPU."""
    return bool(tf.config.list_logical_devices("GPU"))


def tensorflow_gpu_fault() -> str:
    """Say why TensorFlow cannot compute on a GPU here, or return "" if it can."""
    name = f"TensorFlow {tf.__version__}"
    if not tf.test.is_built_with_cuda():
        return f"this {name} was built without CUDA"
    cuda = tf.sysconfig.get_build_info().get("cuda_version") or 12
    try:
        if not has_gpu():
            return f"{name} cannot load the CUDA {cuda} libraries or driver that it needs"
        tf.matmul([[1.0]], [[1.0]]).numpy()
    except (tf.errors.OpError, RuntimeError) as error:
        return f"{name} fails on the GPU: {error}"[:ERROR_EXCERPT]
    return ""


def compute_paths(mixed_precision: bool) -> list[str]:
    """The compute paths for this machine: the fastest first, then those to fall back on."""
    if not has_gpu():
        return ["packed"]
    if mixed_precision:
        return ["mixed", "cudnn", "plain"]
    return ["cudnn", "plain"]


def on_best_path(mixed_precision: bool, work: Callable[[str], Result]) -> Result:
    """Return `work(path)` for the first compute path on which it succeeds.

    A path that fails where a later one succeeds is not tried again in this process. If every path
    fails, the fault lies with the work: the last error is raised, and no path is given up on.
    """
    check_tensorflow_is_usable()
    paths = [path for path in compute_paths(mixed_precision) if path not in FAILED_PATHS]
    failed = []
    for path in paths:
        try:
            result = work(path)
            break
        except Exception as error:
            if path == paths[-1]:
                raise
            one_line = " ".join(str(error).split())
            log.warning(f"the {path} path failed ({one_line[-ERROR_EXCERPT:]})")
            failed.append(path)
    FAILED_PATHS.update(failed)
    return result


@contextmanager
def execution_for(path: str) -> Iterator[None]:
    """Within this block, trace and run this thread's graphs in the way that suits `path`.

    On a CPU they run on the calling thread, and as they were written. The default executor spends
    as long scheduling our small operations as running them, and the graph optimiser makes them
    slower. A GPU keeps TensorFlow's defaults.
    """
    context = eager_context.context()
    options_before = context.function_call_options
    if path == "packed":
        context.function_call_options = eager_context.FunctionCallOptions(
            executor_type="SINGLE_THREADED_EXECUTOR", config_proto=NO_GRAPH_OPTIMISER
        )
    try:
        yield
    finally:
        context.function_call_options = options_before


def prefetch(make: Callable[[Item], Result], items: Iterable[Item], path: str) -> Iterator[Result]:
    """Yield `make(item)` for each item, in order.

    With a GPU, a thread makes the next batch while the GPU works on this one. On a CPU there is no
    such thread, because the other cores are busy with other jobs.
    """
    if path == "packed":
        yield from map(make, items)
        return
    with ThreadPoolExecutor(1) as thread:
        current: Future[Result] | None = None
        for item in items:
            following = thread.submit(make, item)
            if current is not None:
                yield current.result()
            current = following
        if current is not None:
            yield current.result()
