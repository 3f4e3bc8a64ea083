"""Finds out whether TensorFlow can train on this process's GPU.

A matrix product proves little: it passes without cuDNN, and without the libdevice with which
TensorFlow compiles an optimiser's arithmetic. So the probe is a step of a small HAN with a CNN.
"""

from functools import cache

import numpy as np

from quora_han.core.config import DataShape, load_settings, resolve_member
from quora_han.models.features import COUNT_FEATURES, Batch
from quora_han.models.neural import backend
from quora_han.models.neural.backend import tf
from quora_han.models.neural.engine import GraphSpec, Trainer
from quora_han.tasks.binary import Binary

PROBE_WIDTH = 8  # Of the word vectors, and of each layer.
PROBE_WORDS = 50
PROBE_DOCUMENTS = 32


@cache
def tensorflow_gpu_fault() -> str:
    """Say why TensorFlow cannot train on a GPU here, or return "" if it can."""
    name = f"TensorFlow {tf.__version__}"
    if backend.has_gpu():
        path = backend.on_best_path(mixed_precision=True, work=take_step)
        return (
            f"{name} fails on the GPU: {backend.FAILED_PATHS['plain']}" if path == "packed" else ""
        )
    if not tf.test.is_built_with_cuda():
        return f"this {name} was built without CUDA"
    cuda = tf.sysconfig.get_build_info().get("cuda_version") or 12
    return f"{name} cannot load the CUDA {cuda} libraries or driver that it needs"


def take_step(path: str) -> str:
    """Train a small network for one step on a compute path, and return the path."""
    settings = load_settings("standard", units=PROBE_WIDTH, attention_units=PROBE_WIDTH)
    member = resolve_member("probe", settings, DataShape(rows=1000), {})
    spec = GraphSpec(member, Binary(), PROBE_WIDTH, path)
    with backend.BUILD_LOCK:
        trainer = Trainer(spec)
    random = np.random.default_rng(0)
    trainer.start(random)
    batch = made_up_batch(random)
    labels = random.integers(2, size=(len(batch.documents), 1))
    trainer.step(trainer.pack(batch, labels, seed=(0, 0)), member.learning_rate)
    trainer.loss_sum.numpy()  # A GPU reports a fault only when its result is fetched.
    return path


def made_up_batch(random: np.random.Generator) -> Batch:
    """Short documents of unequal lengths, as a real batch has."""
    documents = random.integers(1, 4, PROBE_DOCUMENTS)
    sentences = random.integers(1, 20, documents.sum())
    return Batch(
        vectors=random.standard_normal((PROBE_WORDS, PROBE_WIDTH), np.float32),
        tuned_rows=np.zeros(PROBE_WORDS, int),
        words=random.integers(PROBE_WORDS, size=sentences.sum()),
        sentences=sentences,
        documents=documents,
        texts=np.add.reduceat(sentences, documents.cumsum() - documents),
        counts=np.zeros((PROBE_DOCUMENTS, COUNT_FEATURES), np.float32),
    )
