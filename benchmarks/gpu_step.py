"""Counts what would stall a GPU in one training step, from the traced graph. It needs no GPU.

Each operation goes where TensorFlow's kernel registry would put it. A copy is a tensor that is
made in the host's memory and read in the GPU's, or the other way round. Constants are left out,
as they are sent once. It exits 1 past a floor.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple
from unittest import mock

import numpy as np
import pandas as pd

from benchmarks.generate import source_folder
from quora_han import load_settings
from quora_han.core.config import DataShape, resolve_member
from quora_han.data.corpus import Corpus, build_corpus
from quora_han.data.text_rules import TextRules
from quora_han.models.neural.backend import tf
from quora_han.models.neural.engine import GraphSpec, Trainer
from quora_han.models.neural.recurrent import LENGTH_GROUPS, padded_order
from quora_han.tasks.binary import Binary

FULL_ROWS, BATCH = 1_044_898, 512
FLOORS = {"to the host": 2, "to the GPU": 10, "padding": 2}


class Copies(NamedTuple):
    to_host: int
    to_card: int


@contextmanager
def keras_sees_a_card() -> Iterator[None]:
    """Keras then traces its cuDNN operations."""
    with mock.patch("keras.src.backend.tensorflow.rnn._is_gpu_available", return_value=True):
        yield


def host_arguments(operation: tf.Operation) -> set[str] | None:
    """What the operation's GPU kernel keeps on the host, or None if it runs on the CPU."""
    from tensorflow.python.framework.kernels import get_registered_kernels_for_op

    kernels = get_registered_kernels_for_op(operation.type).kernel
    for device in () if "CPU" in operation.device else ("GPU", "DEFAULT"):
        for kernel in kernels:
            if kernel.device_type == device and all(
                operation.node_def.attr[rule.name].type in rule.allowed_values.list.type
                for rule in kernel.constraint
            ):
                return set(kernel.host_memory_arg)
    return None


def on_host(operation: tf.Operation, side: str) -> list[bool]:
    """For each of the operation's inputs or outputs, whether it lies in the host's memory."""
    hosted, attributes, found = host_arguments(operation), operation.node_def.attr, []
    for argument in getattr(operation.op_def, f"{side}_arg"):
        width = attributes[argument.number_attr].i if argument.number_attr else 1
        if argument.type_list_attr:
            width = len(attributes[argument.type_list_attr].list.type)
        tensors = getattr(operation, f"{side}s")[len(found) : len(found) + width]
        # TensorFlow keeps int32 on the host in a list of mixed types too.
        found += [
            hosted is None
            or argument.name in hosted
            or (bool(argument.type_list_attr) and tensor.dtype == tf.int32)
            for tensor in tensors
        ]
    return found


def count_copies(graph: tf.Graph) -> Copies:
    needed, waiting = set(), [*graph.control_outputs, *(tensor.op for tensor in graph.outputs)]
    while waiting:
        if (operation := waiting.pop()) not in needed:
            needed.add(operation)
            waiting += [tensor.op for tensor in operation.inputs]
    constant, crossings = set(), set()
    for operation in graph.get_operations():
        if operation.type in ("While", "StatelessWhile", "If", "StatelessIf", "PartitionedCall"):
            crossings.add((operation.name, True))  # At the least, its condition comes back.
        varies = operation.type == "Placeholder" or operation.op_def.is_stateful
        if not varies and all(tensor.op in constant for tensor in operation.inputs):
            constant.add(operation)
        if operation not in needed:
            continue
        for tensor, wanted in zip(operation.inputs, on_host(operation, "input"), strict=True):
            if tensor.op in constant or tensor.dtype == tf.resource:
                continue
            is_fed = tensor.op.type == "Placeholder"
            if wanted != (is_fed or on_host(tensor.op, "output")[tensor.value_index]):
                crossings.add((tensor.name, wanted))
    to_host = sum(wanted for _, wanted in crossings)
    return Copies(to_host + len(graph.outputs), len(crossings) - to_host)


def step_graph(spec: GraphSpec) -> tf.Graph:
    with keras_sees_a_card():
        graph = Trainer(spec).traced_step.graph
    if not any(operation.type.startswith("CudnnRNN") for operation in graph.get_operations()):
        raise SystemExit(f"The {spec.path} path does not use cuDNN.")
    return graph


def steps_for_each_word(corpus: Corpus, over: str, groups: int) -> float:
    """Over random batches: the recurrent steps taken, padding included, for each real one."""
    random, taken, real = np.random.default_rng(0), 0, 0
    for _ in range(50):
        tokens, sentences, documents = corpus.select(random.integers(len(corpus), size=BATCH))
        texts = np.add.reduceat(sentences, np.cumsum(documents) - documents)
        order = padded_order(sentences if over == "sentences" else texts, tokens, groups)
        taken, real = taken + sum(rows.size for rows in order[1 : groups + 1]), real + len(tokens)
    return taken / real


def main() -> int:
    texts = pd.read_csv(source_folder() / "train.csv", na_filter=False)["question_text"].tolist()
    print(
        "| Member | Path | Copies to the host | Copies to the GPU | Steps a word | In one group |"
    )
    print("|---|---|---|---|---|---|")
    missed = False
    for name, asked in load_settings("ensemble").named_members().items():
        if asked.model == "linear":
            continue
        member = resolve_member(name, asked, DataShape(FULL_ROWS), {})
        corpus, over = (
            build_corpus(texts, TextRules.of(member)),
            "sentences" if asked.model == "han" else "texts",
        )
        padding, ungrouped = (
            steps_for_each_word(corpus, over, n) for n in (LENGTH_GROUPS[over], 1)
        )
        for path in ("mixed", "cudnn"):
            copies = count_copies(step_graph(GraphSpec(member, Binary(), 300, path)))
            missed |= any(np.greater([*copies, padding], list(FLOORS.values())))
            print("", name, path, *copies, f"{padding:.2f}", f"{ungrouped:.2f}", "", sep=" | ")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
