"""The one place that imports TensorFlow and Keras.

Where a network runs: on a CPU, or on a GPU by the best path that works there.
"""

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import chain, count, pairwise
from typing import TypeAlias, TypeVar

from quora_han.core.errors import InputError, RunError
from quora_han.core.logs import log

OTHER_BACKEND = "Our networks need Keras on TensorFlow. Set KERAS_BACKEND=tensorflow."
if os.environ.get("KERAS_BACKEND", "tensorflow") != "tensorflow":
    raise InputError(OTHER_BACKEND)

import keras
import tensorflow as tf
from tensorflow.python.eager import context as eager_context

__all__ = ["eager_context", "keras", "tf"]

Tensor: TypeAlias = tf.Tensor


TENSORFLOW_PROCESS = os.getpid()
FAILED_PATHS: set[str] = set()
PathResult = TypeVar("PathResult")
UNOPTIMISED = tf.compat.v1.ConfigProto()
UNOPTIMISED.graph_options.rewrite_options.disable_meta_optimizer = True


def check_tensorflow_is_usable() -> None:
    if keras.backend.backend() != "tensorflow":
        raise InputError(OTHER_BACKEND)
    if os.getpid() != TENSORFLOW_PROCESS:
        raise RunError(
            "TensorFlow would hang in a process that was forked after using it. Use threads, or "
            'multiprocessing.get_context("spawn").'
        )


def has_gpu() -> bool:
    return bool(tf.config.list_logical_devices("GPU"))


def tensorflow_gpu_fault() -> str:
    name, cuda = f"TensorFlow {tf.__version__}", tf.sysconfig.get_build_info().get("cuda_version")
    if not tf.test.is_built_with_cuda():
        return f"this {name} was built without CUDA"
    try:
        if not has_gpu():
            return f"{name} cannot load the CUDA {cuda or 12} libraries or driver that it needs"
        tf.matmul([[1.0]], [[1.0]]).numpy()
    except (tf.errors.OpError, RuntimeError) as error:
        return f"{name} fails on the GPU: {error}"[:300]
    return ""


def compute_paths(mixed_precision: bool) -> list[str]:
    """The ways to run the recurrent layers here: the fastest, then what to fall back on."""
    return ["mixed", "cudnn", "plain"][not mixed_precision :] if has_gpu() else ["packed"]


def on_best_path(mixed_precision: bool, work: Callable[[str], PathResult]) -> PathResult:
    """A path that fails where a later one succeeds is not tried again in this process."""
    check_tensorflow_is_usable()
    paths = [path for path in compute_paths(mixed_precision) if path not in FAILED_PATHS]
    for tried in count():
        try:
            result = work(paths[tried])
            break
        except Exception as error:
            if tried == len(paths) - 1:
                raise
            log.warning(f"the {paths[tried]} path failed ({' '.join(str(error).split())[-300:]})")
    FAILED_PATHS.update(paths[:tried])
    return result


@contextmanager
def execution_for(path: str) -> Iterator[None]:
    """On a CPU, run this thread's graphs inline and as written. The default executor's scheduling
    costs as much as our small operations do, and the graph optimiser makes them slower.
    """
    context = eager_context.context()
    before, lean = context.function_call_options, ("SINGLE_THREADED_EXECUTOR", UNOPTIMISED)
    if path == "packed":
        context.function_call_options = eager_context.FunctionCallOptions(*lean)
    try:
        yield
    finally:
        context.function_call_options = before


def ready_ahead(make: Callable, groups: Iterable, path: str) -> Iterator:
    """Pack the next batch while the GPU works on this one. A CPU's other cores are busy."""
    if path == "packed":
        yield from map(make, groups)
        return
    with ThreadPoolExecutor(1) as thread:
        for current, _ in pairwise(chain((thread.submit(make, g) for g in groups), [None])):
            yield current.result()  # type: ignore[union-attr]


BUILD_LOCK = threading.RLock()
