"""TensorFlow and Keras, and the choice of how a network runs on this machine.

This is the one module that imports them. A *compute path* is a way to run the recurrent layers.
All four read the same weights, so a network that trained on one can predict on another:

- "packed", on a CPU: our own GRU and LSTM, which do no work on padding (see `recurrent`).
- "mixed", on a GPU: Keras' layers on cuDNN, in float16. Everything else stays in float32.
- "cudnn", on a GPU: the same in float32.
- "plain", on a GPU: Keras' layers without cuDNN, for when cuDNN fails.

Where the GPU fails all three of its paths, the work ends up on the CPU's.
A path's name is shown in the log and stored in a run's metrics.
"""

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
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
# The compute paths that this process has given up on, and why.
FAILED_PATHS: dict[str, str] = {}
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


@cache
def has_gpu() -> bool:
    """Whether TensorFlow sees a GPU. One that it cannot even start is hidden from it."""
    try:
        return bool(tf.config.list_logical_devices("GPU"))
    except (tf.errors.OpError, RuntimeError) as error:
        log.warning(f"TensorFlow cannot start the GPU ({excerpt(error)})")
        tf.config.set_visible_devices([], "GPU")
        return False


def excerpt(error: Exception) -> str:
    """The end of an error, on one line. That is where TensorFlow gives the cause."""
    return " ".join(str(error).split())[-ERROR_EXCERPT:]


def compute_paths(mixed_precision: bool) -> list[str]:
    """The compute paths for this machine: the fastest first, then those to fall back on."""
    if not has_gpu():
        return ["packed"]
    if mixed_precision:
        return ["mixed", "cudnn", "plain", "packed"]
    return ["cudnn", "plain", "packed"]


def on_best_path(mixed_precision: bool, work: Callable[[str], Result]) -> Result:
    """Return `work(path)` for the first compute path on which it succeeds.

    A path that fails where a later one succeeds is not tried again in this process. If every path
    fails, the fault lies with the work: the last error is raised, and no path is given up on.
    """
    check_tensorflow_is_usable()
    failed = {}
    for path in compute_paths(mixed_precision):
        if path in FAILED_PATHS:
            continue
        try:
            with placed_for(path):
                result = work(path)
            break
        except Exception as error:
            # The CPU would take hours to meet a fault of the work again.
            if path == "packed" or (path == "plain" and is_fault_of_work(error)):
                raise
            failed[path] = excerpt(error)
            outcome = ", so the CPU does the work" if path == "plain" else ""
            log.warning(f"the {path} path failed ({failed[path]}){outcome}")
    FAILED_PATHS.update(failed)
    return result


def is_fault_of_work(error: Exception) -> bool:
    """Whether a healthy GPU would raise it too, as for a fit that diverges or a batch too large."""
    is_full = "Dst tensor is not initialized" in str(error)  # So a copy to a full GPU fails.
    return is_full or isinstance(error, InputError | RunError | tf.errors.ResourceExhaustedError)


def placed_for(path: str) -> AbstractContextManager[object]:
    """Within the block, the CPU's path keeps this thread's tensors off any GPU."""
    return tf.device("CPU") if path == "packed" and has_gpu() else nullcontext()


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
        with placed_for(path):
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
