"""Counts what would stall a GPU in one training step, from the traced graph. It needs no GPU.

Each operation goes where TensorFlow's kernel registry would put it. A copy is a tensor that is
made in the host's memory and read in the GPU's, or the other way round. Constants are left out,
as they are sent once. The exit code is 1 if a figure is worse than its floor.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Literal, NamedTuple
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

# The training rows of one of five folds of the whole contest. They decide the `auto` settings.
FULL_ROWS = 1_044_898
VECTOR_DIM = 300
# Padding is measured over this many random batches of this many questions.
BATCHES = 50
BATCH_SIZE = 512
# The floors: the worst figures that pass.
MOST_COPIES_TO_HOST = 2
MOST_COPIES_TO_GPU = 10
MOST_STEPS_FOR_EACH_WORD = 2
# Operations that hold a graph of their own, which the count does not look inside.
NESTED_GRAPHS = ("While", "StatelessWhile", "If", "StatelessIf", "PartitionedCall")


class Copies(NamedTuple):
    """How many tensors cross between the host and the GPU in one step."""

    to_host: int
    to_gpu: int


@contextmanager
def keras_sees_a_gpu() -> Iterator[None]:
    """Make Keras believe that there is a GPU, so that it traces its cuDNN operations."""
    with mock.patch("keras.src.backend.tensorflow.rnn._is_gpu_available", return_value=True):
        yield


def host_arguments(operation: tf.Operation) -> set[str] | None:
    """The arguments that the operation's GPU kernel keeps on the host. None if it runs on a CPU."""
    from tensorflow.python.framework.kernels import get_registered_kernels_for_op

    if "CPU" in operation.device:
        return None
    kernels = get_registered_kernels_for_op(operation.type).kernel
    for device in ("GPU", "DEFAULT"):
        for kernel in kernels:
            if kernel.device_type == device and all(
                operation.node_def.attr[rule.name].type in rule.allowed_values.list.type
                for rule in kernel.constraint
            ):
                return set(kernel.host_memory_arg)
    return None


def on_host(operation: tf.Operation, side: Literal["input", "output"]) -> list[bool]:
    """For each of the operation's inputs or outputs, whether it lies in the host's memory."""
    hosted = host_arguments(operation)
    attributes = operation.node_def.attr
    tensors = iter(getattr(operation, f"{side}s"))
    found = []
    for argument in getattr(operation.op_def, f"{side}_arg"):
        # One argument may be a list of tensors, of mixed types or of one type.
        if argument.type_list_attr:
            count = len(attributes[argument.type_list_attr].list.type)
        elif argument.number_attr:
            count = attributes[argument.number_attr].i
        else:
            count = 1
        for tensor in islice(tensors, count):
            # TensorFlow keeps int32 on the host in a list of mixed types too.
            is_listed_int32 = bool(argument.type_list_attr) and tensor.dtype == tf.int32
            found.append(hosted is None or argument.name in hosted or is_listed_int32)
    return found


def needed_operations(graph: tf.Graph) -> set[tf.Operation]:
    """The operations that the graph's outputs and side effects depend on."""
    needed = set()
    waiting = [*graph.control_outputs, *(tensor.op for tensor in graph.outputs)]
    while waiting:
        operation = waiting.pop()
        if operation not in needed:
            needed.add(operation)
            waiting += [tensor.op for tensor in operation.inputs]
    return needed


def constant_operations(graph: tf.Graph) -> set[tf.Operation]:
    """The operations whose results are the same in every step."""
    constant = set()
    for operation in graph.get_operations():
        varies = operation.type == "Placeholder" or operation.op_def.is_stateful
        if not varies and all(tensor.op in constant for tensor in operation.inputs):
            constant.add(operation)
    return constant


def count_copies(graph: tf.Graph) -> Copies:
    """Count the tensors that are made in one memory and read in the other."""
    constant = constant_operations(graph)
    to_host = set()
    to_gpu = set()
    for operation in needed_operations(graph):
        for tensor, read_on_host in zip(operation.inputs, on_host(operation, "input"), strict=True):
            if tensor.op in constant or tensor.dtype == tf.resource:
                continue
            is_argument = tensor.op.type == "Placeholder"
            made_on_host = is_argument or on_host(tensor.op, "output")[tensor.value_index]
            if read_on_host and not made_on_host:
                to_host.add(tensor.name)
            elif made_on_host and not read_on_host:
                to_gpu.add(tensor.name)
    # A loop or a branch sends at least its condition back to the host.
    nested = [operation for operation in graph.get_operations() if operation.type in NESTED_GRAPHS]
    return Copies(len(to_host) + len(nested) + len(graph.outputs), len(to_gpu))


def step_graph(spec: GraphSpec) -> tf.Graph:
    """The training step as it would be traced beside a GPU. It must use cuDNN."""
    with keras_sees_a_gpu():
        graph = Trainer(spec).traced_step.graph
    if not any(operation.type.startswith("CudnnRNN") for operation in graph.get_operations()):
        raise SystemExit(f"The {spec.path} path does not use cuDNN.")
    return graph


def steps_for_each_word(corpus: Corpus, within: str, groups: int) -> float:
    """The recurrent steps taken for each real word, padding included, over random batches.

    The RNN runs `within` "sentences" or whole "texts", in this many groups of similar length.
    """
    random = np.random.default_rng(0)
    steps = 0
    words = 0
    for _ in range(BATCHES):
        tokens, sentences, documents = corpus.select(random.integers(len(corpus), size=BATCH_SIZE))
        texts = np.add.reduceat(sentences, np.cumsum(documents) - documents)
        order = padded_order(sentences if within == "sentences" else texts, tokens, groups)
        forward_groups = order[1 : groups + 1]
        steps += sum(rows.size for rows in forward_groups)
        words += len(tokens)
    return steps / words


def main() -> int:
    """Print a table of the networks in the `ensemble` preset, and return the exit code."""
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
        corpus = build_corpus(texts, TextRules.of(member))
        within = "sentences" if asked.model == "han" else "texts"
        grouped = steps_for_each_word(corpus, within, LENGTH_GROUPS[within])
        ungrouped = steps_for_each_word(corpus, within, 1)
        for path in ("mixed", "cudnn"):
            copies = count_copies(step_graph(GraphSpec(member, Binary(), VECTOR_DIM, path)))
            if (
                copies.to_host > MOST_COPIES_TO_HOST
                or copies.to_gpu > MOST_COPIES_TO_GPU
                or grouped > MOST_STEPS_FOR_EACH_WORD
            ):
                missed = True
            print("", name, path, *copies, f"{grouped:.2f}", f"{ungrouped:.2f}", "", sep=" | ")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
